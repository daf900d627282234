"""SIGKILL workers, servers and presentations at random moments, then count the damage (Linux only).

    python3 tests/soak.py [KILLS] [SEED]

One session has a terminal and a stream of `mini -p` commands. An input counts as acknowledged when the sender's own
trace shows it, so the count holds even for a sender that was killed. Exits 1 unless every count is zero.
"""

import collections
import json
import os
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from harness import Box, Pty, check_history, eventually, process_table, said
from scripted import Say, error, serial

LONG_SLEEP = f"sleep 9{os.getpid()}"  # Ends only by being killed, and is easy to find.


def acknowledged(trace):
    sent = {}
    for line in trace.read_text().splitlines() if trace.exists() else ():
        with suppress(ValueError):  # A killed sender's last line may be torn.
            frame = json.loads(line)
            if frame.get("method") in ("lane.steer", "lane.followUp"):
                sent[frame["id"]] = frame["args"][0]
            elif frame.get("method") == "sessions.attach":
                sent.clear()  # Call ids start again with each connection.
            elif frame["kind"] == "result" and frame["id"] in sent and frame["result"]["ok"]:
                yield sent.pop(frame["id"])


class Soak:
    def __init__(self, seed):
        self.box, self.rng = Box(), random.Random(seed)
        self.calm, self.invalid_requests = False, 0
        self.traces, self.printers, self.kills = [], [], collections.Counter()
        self.box.configure(window=6000)
        self.box.mini("-p", "input0")
        self.box.model.policy = self.reply
        self.terminal = Pty(self.box, "-c", *self.traced())

    def traced(self):
        self.traces.append(self.box.root / f"trace{len(self.traces)}")
        return "--trace", str(self.traces[-1])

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
        after = self.rng.choice(["true"] * 6 + ["sleep .03"] * 3 + [f"[ -e calm ] || {LONG_SLEEP} & wait"])
        calls = [("bash", {"command": f"echo {next(serial)} >> log; {after}"}) for _ in range(self.rng.randint(1, 2))]
        return Say(calls=calls, tokens=len(request.raw) // 4)

    def ours(self, marker):
        """Processes of this soak, known by its scratch home."""
        found = []
        for pid, (_, args) in process_table().items():
            with suppress(OSError):
                if marker in args and f"HOME={self.box.root}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(pid)
        return found

    def step(self):
        self.printers = [printer for printer in self.printers if printer.poll() is None or not printer.communicate()]
        if len(self.printers) < 2 and self.rng.random() < 0.4:
            self.printers.append(self.box.start("-c", "-p", f"input{next(serial)}", *self.traced()))
        if self.terminal.process.poll() is not None:
            self.terminal.close()
            self.terminal = Pty(self.box, "-c", *self.traced())
            self.terminal.until("actor")
        with suppress(OSError):
            if self.rng.random() < 0.4:
                self.terminal.write(f"input{next(serial)}" + self.rng.choice(["\r", "\x1b\r"]))
            deadline = time.monotonic() + self.rng.uniform(0, 0.4)
            while (left := deadline - time.monotonic()) > 0:
                self.terminal.read(left)
        victim = self.rng.choice(["worker", "server", "presentation"])
        presentations = [each.pid for each in (self.terminal.process, *self.printers) if each.poll() is None]
        pids = {"worker": self.ours("mini_worker"), "server": [self.box.server_pid()], "presentation": presentations}
        with suppress(IndexError, TypeError, ProcessLookupError):
            os.kill(self.rng.choice(pids[victim]), signal.SIGKILL)
            self.kills[victim] += 1

    def finish(self):
        """Let the session run dry, end everything, and count."""
        self.calm = True
        (self.box.cwd / "calm").touch()
        self.terminal.close()
        for printer in self.printers:
            printer.kill()
        self.box.stop_server()
        while self.box.mini("-c", "-p", f"input{next(serial)}")[0]:
            pass
        self.box.stop_server()
        with suppress(AssertionError):
            eventually(lambda: not self.ours(""), patience=5)
        orphans = self.ours("")
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
        (journal,) = self.box.state.rglob("*.jsonl")
        entries = []
        for line in journal.read_text().splitlines():
            with suppress(ValueError, KeyError):
                entries.append(json.loads(line)["entry"]["message"])
        inputs = collections.Counter(said(message) for message in entries if message["role"] == "user")
        acked = {text for trace in self.traces for text in acknowledged(trace)}
        commands = collections.Counter((self.box.cwd / "log").read_text().split())
        compactions = journal.read_text().count('"retainedTail"')
        print(f"kills: {dict(self.kills)}; {len(acked)} inputs, {len(commands)} commands, {compactions} compactions")
        return {
            "lost inputs": len(acked - inputs.keys()),
            "doubled inputs": sum(count > 1 for count in inputs.values()),
            "repeated commands": sum(count > 1 for count in commands.values()),
            "orphans": len(orphans),
            "invalid requests": self.invalid_requests,
            "tracebacks": (self.box.state / "server.log").read_text().count("Traceback"),
        }


def main(kills=500, seed=1):
    soak = Soak(seed)
    try:
        soak.terminal.until("actor")
        while soak.kills.total() < kills:
            soak.step()
        damage = soak.finish()
    finally:
        soak.box.close()
    print(damage, soak.box.log[-3000:])
    return any(damage.values())


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
