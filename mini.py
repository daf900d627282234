#!/usr/bin/env python3
"""mini: a terminal coding agent that survives any crash.

usage: mini [-c | --new | --session ID] [--model PROVIDER/ID] [-p TEXT [--json]] [--trace FILE]

With no flags, mini joins the session that another terminal has open here, or else starts one.

  -c, --continue       the most recently used session of this directory
  --new                a new session
  --session ID         that session; a unique prefix will do
  --list               list this directory's sessions
  -p TEXT              answer one prompt and exit; piped input is appended
  --json               with -p: print the lane's events, one a line
  --model PROVIDER/ID  the model for this session; the default stays
  --trace FILE         record every frame, less secrets and the environment
  --serve              run the server in the foreground
  -h, --help, --version

State is kept in $MINI_HOME, by default ~/.mini. Inside mini, /help lists the keys.
"""

# This file is compiled on every run, and nothing can start until it is. So it is small, and it imports late.
from __future__ import annotations

import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from mini_proto import AttachOptions, Client, Json, Loop, ModelRef

__version__ = "0.1.0"

# --- Flags ---

LONG_FLAGS = ["continue", "new", "session=", "list", "json", "model=", "trace=", "serve", "help", "version"]
EXCLUSIVE = (("--continue", "--new", "--session", "--list", "--serve"), ("-p", "--list", "--serve"))


def parse_flags(words: list[str]) -> dict[str, str]:
    import getopt

    try:
        pairs, extra = getopt.gnu_getopt(words, "chp:", LONG_FLAGS)
        flags = {{"-c": "--continue", "-h": "--help"}.get(flag, flag): value for flag, value in pairs}
        if extra:
            raise getopt.GetoptError(f"unexpected {extra[0]!r}; a prompt goes after -p, in quotes")
        for group in EXCLUSIVE:
            if len(given := [flag for flag in group if flag in flags]) > 1:
                raise getopt.GetoptError(f"{given[0]} cannot be used with {given[1]}")
        if "--json" in flags and "-p" not in flags:
            raise getopt.GetoptError("--json needs -p")
        if "--model" in flags and "/" not in flags["--model"].strip("/"):
            raise getopt.GetoptError("--model takes PROVIDER/ID, as in ollama/qwen3")
    except getopt.GetoptError as error:
        print(f"mini: {error}. See mini --help.", file=sys.stderr)
        sys.exit(2)
    return flags


def tracer(path: str) -> Callable[[str, Json], None]:
    from mini_proto import open_private, to_json

    file = open(path, "w", buffering=1, opener=open_private)  # noqa: SIM115 (open until exit)

    def trace(direction: str, frame: Json) -> None:
        args = frame.get("args", [])
        if frame.get("method") == "models.authReply":
            frame = frame | {"args": [args[0], "(withheld)"]}
        elif frame.get("method") == "sessions.attach":
            frame = frame | {"args": [*args[:3], args[3] | {"env": "(withheld)"}]}
        print(to_json({"trace": direction} | frame), file=file)

    return trace


# --- Starting the other roles ---

# This interpreter and this copy of mini. -I and -S keep the user's modules out, and save time.
WORKER_START = "import gc, sys; gc.disable(); sys.path.append(sys.argv[1]); import mini_worker; mini_worker.main()"
WORKER_COMMAND = [sys.executable, "-I", "-S", "-Xutf8", "-c", WORKER_START, os.path.dirname(os.path.realpath(__file__))]


class HeadStart:
    """A worker that loads while this process does, on another core, which takes a quarter off a cold start.

    If this process goes on to start the server, the server takes the worker over. Otherwise it is killed, unused.
    """

    def __init__(self) -> None:
        (reader, its_stdout), (its_stdin, writer) = os.pipe(), os.pipe()
        stdio = [(os.POSIX_SPAWN_DUP2, its_stdin, 0), (os.POSIX_SPAWN_DUP2, its_stdout, 1)]
        quiet = (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)
        self.pid = os.posix_spawn(sys.executable, WORKER_COMMAND, os.environ, file_actions=[*stdio, quiet])
        self._pipes = [reader, writer]
        self._taken = False
        os.close(its_stdin)
        os.close(its_stdout)

    def start_server(self) -> None:
        import mini_server

        spare = (self.pid, self._pipes[0], self._pipes[1]) if self._pipes else None
        self._taken = mini_server.start_detached(WORKER_COMMAND, spare)
        self.release()

    def release(self) -> None:
        if self._pipes and not self._taken:
            from contextlib import suppress

            with suppress(OSError):
                os.kill(self.pid, 9)
                os.waitpid(self.pid, 0)
        while self._pipes:
            os.close(self._pipes.pop())


# --- Print mode ---

MAX_PIPED_BYTES = 16 << 20


def read_piped_input() -> str:
    import select

    from mini_proto import Failure, decode_text

    data, mentioned = bytearray(), False
    while len(data) <= MAX_PIPED_BYTES:
        if not mentioned and not select.select([0], [], [], 1)[0]:
            mentioned = True
            print("mini: waiting for stdin to close (use </dev/null to skip it)", file=sys.stderr)
        if not (piece := os.read(0, 1 << 20)):
            return decode_text(bytes(data), "stdin")
        data += piece
    raise Failure("The piped input is over 16 MiB. Save it to a file, and name the file in the prompt.")


def print_mode(loop: Loop, client: Client, text: str, as_json: bool) -> int:
    import signal

    from mini_proto import Errand, Failure, Future, is_stalled, printable, text_of, to_json

    def print_event(event: object) -> None:
        client.excuse_silence()  # The reader may be a pager, and block this for minutes.
        try:
            print(to_json(event), flush=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            loop.soon(lambda: stop(signal.SIGPIPE))

    async def ask() -> None:
        await client.attached
        if client.snapshot["lane"]["queues"] and is_stalled(client.snapshot["lane"]):
            for stale in (await client.insist(lambda: client.lane.dequeue()))["queued"]:
                print("mini: not sent, as the run before it failed:", printable(stale), file=sys.stderr)
        answer = await errand.ask(text)
        if not as_json:
            said = text_of(answer).removesuffix("\n")
            print(printable(said) if sys.stdout.isatty() else said, flush=True)
        if answer["stopReason"] == "length":
            raise Failure("The answer was cut short at the model's output limit.")
        status.resolve(0)

    def stop(number: int) -> None:
        async def call_off() -> None:
            await errand.call_off()
            status.resolve(128 + number)

        asking.cancel()
        loop.spawn(call_off())
        loop.later(3, lambda: status.resolve(128 + number))

    def suspend() -> None:
        client.excuse_silence()
        os.kill(os.getpid(), signal.SIGSTOP)

    status: Future[int] = Future()
    errand = Errand(client, print_event if as_json else None)
    loop.on_signal(signal.SIGINT, lambda: stop(signal.SIGINT))
    loop.on_signal(signal.SIGTERM, lambda: stop(signal.SIGTERM))
    loop.on_signal(signal.SIGTSTP, suspend)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        loop.on_signal(signal.SIGHUP, lambda: stop(signal.SIGHUP))
    asking = loop.spawn(ask())
    return loop.run(status)


async def list_sessions(loop: Loop, head_start: HeadStart) -> int:
    import time

    from mini_proto import SESSIONS, connect, printable

    head_start.release()
    peer = await connect(loop, head_start.start_server)
    for session in await peer.use(SESSIONS, timeout=60).list(os.getcwd()):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(session["updatedAt"] / 1000))
        print(session["id"], used, printable(str(session["title"])), sep="  ")
    return 0


# --- main ---


def run(flags: dict[str, str], head_start: HeadStart) -> int:
    import selectors

    from mini_proto import Client, Failure, Loop

    if "--help" in flags or "--version" in flags:
        print(__doc__ if "--help" in flags else f"mini {__version__}")
        return 0
    if "--serve" in flags:
        import mini_server

        head_start.release()
        return mini_server.serve_in_foreground(WORKER_COMMAND)
    if not os.stat(os.curdir).st_nlink:
        raise Failure("The current directory no longer exists.")
    loop = Loop(selectors.SelectSelector())  # On macOS, only select() takes a terminal.
    if "--list" in flags:
        return loop.run(list_sessions(loop, head_start))

    if printing := "-p" in flags:
        parts = flags["-p"], read_piped_input() if sys.stdin and not sys.stdin.isatty() else ""
        if not (text := "\n\n".join(filter(str.strip, parts))):
            raise Failure("The prompt is empty.")
    elif not (os.isatty(0) and os.isatty(1)):
        raise Failure("There is no terminal here. Use -p TEXT to run one prompt.")
    join = not (printing or "--new" in flags or "--continue" in flags)
    options: AttachOptions = {"latest": "--continue" in flags, "join": join, "print": printing}
    options |= {"command": WORKER_COMMAND, "headStart": head_start.pid}
    provider, _, model_id = flags.get("--model", "").partition("/")
    model: ModelRef | None = {"provider": provider, "modelId": model_id} if model_id else None
    client = Client(loop, head_start.start_server, flags.get("--session"), options, model)
    client.trace = tracer(flags["--trace"]) if "--trace" in flags else None
    loop.spawn(client.run())
    head_start.release()
    loop.run_ready()  # Send the attach now, so that the session opens while the view loads.
    if printing:
        gc.enable()
        return print_mode(loop, client, text, "--json" in flags)
    import mini_tui

    gc.freeze()
    gc.enable()
    return mini_tui.main(loop, client)


def run_and_report(head_start: HeadStart) -> int:
    """Whatever goes wrong ends in one line."""
    from mini_proto import Failure, printable, report_bug

    try:
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
        status = run(parse_flags(sys.argv[1:]), head_start)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        return 141
    except Exception as error:
        complaint = str(error) if isinstance(error, Failure | OSError) else report_bug(error)
        print("mini:", printable(complaint), file=sys.stderr, flush=True)
        return 1
    finally:
        head_start.release()


def main() -> None:
    if os.name != "posix":
        sys.exit("mini needs Linux or macOS. On Windows, run it inside WSL: https://learn.microsoft.com/windows/wsl/")
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"mini needs Python 3.11 or newer; this is {sys.version.split()[0]}.")
    # The standard library first, then these five files: they, or PYTHONPATH, may sit beside someone's json.py.
    standard = os.path.dirname(os.__file__)
    sys.path.sort(key=lambda path: (not path.startswith(standard), path != WORKER_COMMAND[-1]))
    gc.disable()  # Loading makes no garbage, but collecting would take a tenth of the time.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:  # No pipe or socket may pass for a closed stdin.
        pass
    os.close(fd)
    try:
        os._exit(run_and_report(HeadStart()))  # Tearing the interpreter down would take longer than a turn.
    except KeyboardInterrupt:
        os._exit(130)
    except OSError as error:
        sys.exit(f"mini: {error}")


if __name__ == "__main__":
    main()
