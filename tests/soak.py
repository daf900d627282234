"""Crash, quit, hang up and pause mini at random moments, then count the damage (Linux only).

    python3 tests/soak.py [FAULTS] [SEED]

One session has a terminal and a stream of `mini -p` commands. An input counts as acknowledged when the sender's own
trace shows it, so the count holds even for a sender that was killed. Exits 1 unless every count is zero.

A crash or a quit may kill the running command, and a hangup or a pause may not. To tell them apart, the soak lets the
session settle before it goes from the first kind of fault to the second. A command that dies from then on, before the
next crash or quit, was killed needlessly.
"""

import collections
import json
import os
import random
import signal
import sys
import time
from contextlib import suppress

from harness import Box, Pty, check_history, eventually, process_table, said
from scripted import Say, error, serial

LONG_SLEEP = "sleep 9999"  # Ends only by being killed.
DEAD_S = 3  # Shortened, so that a pause can outlast it.


def frames_of(trace, start=0):
    for line in trace.read_bytes()[start:].splitlines() if trace.exists() else ():
        with suppress(ValueError):  # A killed sender's last line may be torn.
            yield json.loads(line)


def acknowledged(trace):
    sent = {}
    for frame in frames_of(trace):
        if frame.get("method") in ("lane.steer", "lane.followUp"):
            sent[frame["id"]] = frame["args"][0]
        elif frame.get("method") == "sessions.attach":
            sent.clear()  # Call ids start again with each connection.
        elif frame["kind"] == "result" and frame["id"] in sent and frame["result"]["ok"]:
            yield sent.pop(frame["id"])


class Commands:
    """What the model's commands have written of themselves: a line as each begins, and another as it ends."""

    def __init__(self, folder):
        self._begun = folder / "begun"
        self._ended = folder / "ended"
        self._begun.touch()
        self._ended.touch()

    @staticmethod
    def around(work):
        number = next(serial)
        return f"echo {number} $$ >> begun; {work}; echo {number} >> ended"

    def starts(self):
        """(number, process id) for each time that one began."""
        return [tuple(map(int, line.split())) for line in self._begun.read_text().splitlines()]

    def unfinished(self):
        """{number: its parent's process id}, which is None if it was killed."""
        starts = self.starts()
        table = process_table()  # In this order, so that one that begins or ends meanwhile is not taken for killed.
        ended = set(map(int, self._ended.read_text().split()))
        return {number: table[pid][0] if pid in table else None for number, pid in starts if number not in ended}

    def killed(self):
        return {number for number, parent in self.unfinished().items() if parent is None}


class Soak:
    def __init__(self, seed):
        self.box = Box()
        self.rng = random.Random(seed)
        self.commands = Commands(self.box.cwd)
        self.faults = collections.Counter()
        self.traces = []
        self.printers = []
        self.calm = False
        self.invalid_requests = 0
        self.shaken = False  # There has been a crash or a quit since the session last settled.
        self.excused = set()  # The commands that those have killed,
        self.needlessly_killed = set()  # and the others.
        self.exposed = 0  # How many hangups and pauses came while a command ran.
        self.box.set_constants(PING_S=0.2, DEAD_S=DEAD_S, LONGEST_SLEEP_S=0.2, IDLE_EXIT_S=2)
        self.box.configure(window=6000)
        self.box.mini("-p", "input0")
        self.box.model.policy = self.reply
        self.open_terminal()

    # The work

    def reply(self, request):
        self.box.model.requests.clear()
        try:
            check_history(request)
        except (AssertionError, KeyError):
            self.invalid_requests += 1
        roll = self.rng.random()
        if request.is_summary or self.calm or roll < 0.55:
            return Say(["word " * 20] * 4, pace=0.003, tokens=len(request.raw) // 4)
        if roll < 0.56:
            return error(503, "busy")
        work = self.rng.choice(["true"] * 5 + ["sleep .03"] * 3 + ["sleep 1", f"[ -e calm ] || {LONG_SLEEP} & wait"])
        calls = [("bash", {"command": Commands.around(work)}) for _ in range(self.rng.randint(1, 2))]
        return Say(calls=calls, tokens=len(request.raw) // 4)

    def traced(self):
        self.traces.append(self.box.root / f"trace{len(self.traces)}")
        return "--trace", str(self.traces[-1])

    def open_terminal(self):
        self.terminal = Pty(self.box, "-c", *self.traced())
        self.terminal_trace = self.traces[-1]
        self.terminal.until("actor")

    def watch_terminal(self, seconds):
        deadline = time.monotonic() + seconds
        with suppress(OSError):
            while (left := deadline - time.monotonic()) > 0:
                self.terminal.read(left)

    def replace_terminal_if_gone(self):
        if self.terminal.process.poll() is not None:
            self.terminal.close()
            self.open_terminal()

    def step(self):
        self.printers = [printer for printer in self.printers if printer.poll() is None or not printer.communicate()]
        if len(self.printers) < 2 and self.rng.random() < 0.4:
            self.printers.append(self.box.start("-c", "-p", f"input{next(serial)}", *self.traced()))
        self.replace_terminal_if_gone()
        fault = self.rng.choice(
            [self.kill_worker, self.kill_server, self.kill_presentation, self.quit, self.hang_up, self.pause]
        )
        if fault in (self.hang_up, self.pause):
            self.settle()
        if self.rng.random() < 0.5:
            with suppress(OSError):
                self.terminal.write(f"input{next(serial)}" + self.rng.choice(["\r", "\x1b\r"]))
        self.watch_terminal(self.rng.uniform(0, 0.4))
        with suppress(IndexError, ProcessLookupError):  # There was no such process just then.
            fault()
            self.faults[fault.__name__] += 1

    # Faults that may kill a command

    def shake(self):
        if not self.shaken:
            self.needlessly_killed |= self.commands.killed() - self.excused
        self.shaken = True

    def workers(self):
        return [pid for pid, words in self.box.processes().items() if "mini_worker" in words]

    def kill_one_of(self, pids):
        victim = self.rng.choice(list(filter(None, pids)))
        self.shake()
        os.kill(victim, signal.SIGKILL)

    def kill_worker(self):
        self.kill_one_of(self.workers())

    def kill_server(self):
        self.kill_one_of([self.box.server_pid()])

    def kill_presentation(self):
        self.kill_one_of(each.pid for each in (self.terminal.process, *self.printers) if each.poll() is None)

    def quit(self):
        def has_quit():
            with suppress(OSError):
                self.terminal.write("\x05\x15\x7f\x04")  # Ctrl+D quits only once the editor is empty.
            self.watch_terminal(0.05)
            return self.terminal.process.poll() is not None

        self.shake()
        eventually(has_quit)

    # Faults that may not

    def settle(self):
        """Wait until the terminal is attached to the only worker, and no earlier worker's command is left."""
        if not self.shaken:
            return
        trace, start = self.terminal_trace, self.terminal_trace.stat().st_size

        def is_settled():
            self.watch_terminal(0.02)
            self.replace_terminal_if_gone()
            news = frames_of(self.terminal_trace, start if self.terminal_trace == trace else 0)
            steps = " ".join(frame.get("method") or f"{frame['trace']} {frame['kind']}" for frame in news)
            since_attach = steps.rpartition("sessions.attach")[2]
            workers = self.workers()
            strays = set(self.commands.unfinished().values()) - {None, *workers}
            return since_attach.count("received ping") >= 2 and len(workers) == 1 and not strays

        eventually(is_settled, patience=60)
        self.excused |= self.commands.killed() - self.needlessly_killed
        self.shaken = False

    def note_exposure(self):
        self.exposed += any(self.commands.unfinished().values())

    def hang_up(self):
        self.note_exposure()
        os.close(self.terminal.fd)
        time.sleep(self.rng.uniform(0, 0.6))
        self.open_terminal()

    def pause(self):
        self.note_exposure()
        self.box.signal_all(signal.SIGSTOP)
        stopped = self.box.signal_all(signal.SIGSTOP)  # Again, for any that was being started.
        time.sleep(self.rng.choice([0.1, 0.5, DEAD_S + 0.5]))
        self.rng.shuffle(stopped)
        for pid in stopped:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
        self.box.signal_all(signal.SIGCONT)
        self.watch_terminal(0.3)

    # The count

    def finish(self):
        """Let the session run dry, hang up, and see what stays."""
        self.calm = True
        (self.box.cwd / "calm").touch()
        self.shake()
        self.box.stop_server()  # Which ends the long command, if one is running.
        self.settle()
        last = self.box.start("-c", "-p", f"input{next(serial)}", *self.traced())
        eventually(lambda: self.watch_terminal(0.05) or last.poll() is not None, patience=60)
        os.close(self.terminal.fd)
        with suppress(AssertionError):
            eventually(lambda: not self.box.processes())
        self.shake()
        orphans = self.box.processes()
        (journal,) = self.box.state.rglob("*.jsonl")
        messages = [record["entry"].get("message") for record in frames_of(journal) if "entry" in record]
        inputs = collections.Counter(said(message) for message in messages if message and message["role"] == "user")
        acked = {text for trace in self.traces for text in acknowledged(trace)}
        commands = collections.Counter(number for number, _ in self.commands.starts())
        print(f"faults: {dict(self.faults)}")
        print(f"{len(acked)} inputs, {len(commands)} commands, {messages.count(None)} compactions")
        print(f"{len(self.excused)} commands killed by a crash or a quit; {self.exposed} hung up on or paused")
        return {
            "lost inputs": len(acked - inputs.keys()),
            "doubled inputs": sum(count > 1 for count in inputs.values()),
            "repeated commands": sum(count > 1 for count in commands.values()),
            "needlessly killed commands": len(self.needlessly_killed),
            "orphans": len(orphans),
            "invalid requests": self.invalid_requests,
            "tracebacks": (self.box.state / "server.log").read_text().count("Traceback"),
        }


def main(faults=500, seed=1):
    soak = Soak(seed)
    try:
        while soak.faults.total() < faults:
            soak.step()
        damage = soak.finish()
    finally:
        soak.box.close()
    print(damage, soak.box.log[-3000:])
    return any(damage.values())


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
