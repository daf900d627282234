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

# The lesson is "Starting the roles". Print mode, Flags and main follow it.
# Imports are late, so that `main` can first check the Python and decide where modules come from.
from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mini_proto import AttachOptions, Client, Event, Frame, Loop, ModelRef, Trace

__version__ = "0.2.0"

# --- Starting the roles ---
# This process is always a presentation, unless it is told to be the server. Its client starts a server whenever it
# finds none, and tells the server how to start a worker: with this interpreter, and this copy of mini.

HERE = os.path.dirname(os.path.realpath(__file__))
WORKER_START = "import sys; sys.path.append(sys.argv[1]); import mini_worker; mini_worker.main()"
WORKER_COMMAND = [sys.executable, "-I", "-S", "-Xutf8", "-c", WORKER_START, HERE]  # -I and -S: no module of the user's.


def start_server() -> None:
    import mini_server

    mini_server.start_detached(WORKER_COMMAND)


def run(flags: dict[str, str], text: str) -> int:
    import selectors

    from mini_proto import Failure, Loop, check_state_folder

    check_state_folder()
    if "--serve" in flags:
        import mini_server

        mini_server.serve_in_foreground(WORKER_COMMAND)
        return 0
    if not os.stat(os.curdir).st_nlink:
        raise Failure("The current directory no longer exists.")
    loop = Loop(selectors.SelectSelector())  # On macOS, only select() takes a terminal.
    if "--list" in flags:
        return loop.run(list_sessions(loop))
    if "-p" in flags:
        prompt = with_piped_input(text)
        client = start_client(loop, flags, {"print": True})
        return print_mode(loop, client, prompt, "--json" in flags)
    return terminal_mode(loop, flags, text)


def terminal_mode(loop: Loop, flags: dict[str, str], prompt: str) -> int:
    from mini_proto import Failure

    if not (os.isatty(0) and os.isatty(1)):
        raise Failure("There is no terminal here. Use -p TEXT to run one prompt.")
    try:
        import curses  # noqa: F401
    except ImportError:
        raise Failure("This Python has no curses module. Install one that has, or use -p TEXT.") from None
    join = not (prompt or "--new" in flags or "--continue" in flags)
    client = start_client(loop, flags, {"screen": True, "join": join}, preview=os.get_terminal_size(1).lines)
    import mini_tui

    return mini_tui.main(loop, client, prompt)


def start_client(loop: Loop, flags: dict[str, str], options: AttachOptions, preview: int | None = None) -> Client:
    from mini_proto import Client

    options = {**options, "latest": "--continue" in flags, "patient": True, "command": WORKER_COMMAND}
    model: ModelRef | None = None
    if "--model" in flags:
        provider, _, model_id = flags["--model"].partition("/")
        model = {"provider": provider, "modelId": model_id}
    trace = tracer(flags["--trace"]) if "--trace" in flags else None
    client = Client(loop, start_server, flags.get("--session"), options, model, preview=preview, trace=trace)
    loop.spawn(client.run())
    loop.run_ready()  # Send the attach now, so that the session opens while the view loads.
    return client


async def list_sessions(loop: Loop) -> int:
    import time

    from mini_proto import SESSIONS, Peer, connect, printable

    sessions = Peer(loop, await connect(loop, start_server), "server").use(SESSIONS, timeout=60)
    for session in await sessions.list(os.getcwd()):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(session["updatedAt"] / 1000))
        print(session["id"], used, printable(session["title"]), sep="  ")
    return 0


def tracer(path: str) -> Trace:
    from mini_proto import open_private, to_json

    file = open(path, "w", buffering=1, opener=open_private)  # noqa: SIM115 (open until exit)

    def trace(direction: str, frame: Frame) -> None:
        if frame["kind"] == "call" and frame["method"] == "models.authReply":
            frame = {**frame, "args": [frame["args"][0], "(withheld)"]}
        elif frame["kind"] == "call" and frame["method"] == "sessions.attach":
            *arguments, options = frame["args"]
            frame = {**frame, "args": [*arguments, options | {"env": "(withheld)"}]}
        print(to_json({"trace": direction, **frame}), file=file)

    return trace


# --- Print mode ---

MAX_PIPED_BYTES = 16 << 20


def with_piped_input(text: str) -> str:
    from mini_proto import Failure

    parts = [text]
    if sys.stdin and not sys.stdin.isatty():
        parts.append(read_piped_input())
    prompt = "\n\n".join(filter(str.strip, parts))
    if not prompt:
        raise Failure("The prompt is empty.")
    return prompt


def read_piped_input() -> str:
    import select

    from mini_proto import Failure, decode_text

    data = bytearray()
    mentioned = False
    while len(data) <= MAX_PIPED_BYTES:
        if not mentioned and not select.select([0], [], [], 1)[0]:
            print("mini: waiting for stdin to close (use </dev/null to skip it)", file=sys.stderr)
            mentioned = True
        piece = os.read(0, 1 << 20)
        if not piece:
            return decode_text(bytes(data), "stdin")
        data += piece
    raise Failure("The piped input is over 16 MiB. Save it to a file, and name the file in the prompt.")


def print_mode(loop: Loop, client: Client, text: str, as_json: bool) -> int:
    import signal

    from mini_proto import Errand, Failure, Future, is_stalled, printable, text_of, to_json

    def print_event(event: Event) -> None:
        try:
            print(to_json(event), flush=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            loop.soon(lambda: stop(signal.SIGPIPE))

    async def ask() -> None:
        await client.until_connected()
        if client.snapshot["lane"]["queues"] and is_stalled(client.snapshot["lane"]):
            for stale in (await client.command(lambda: client.lane.dequeue()))["queued"]:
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

    status: Future[int] = Future()
    errand = Errand(client, print_event if as_json else None)
    loop.on_signal(signal.SIGINT, lambda: stop(signal.SIGINT))
    loop.on_signal(signal.SIGTERM, lambda: stop(signal.SIGTERM))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        loop.on_signal(signal.SIGHUP, lambda: stop(signal.SIGHUP))
    asking = loop.spawn(ask())
    return loop.run(status)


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


# --- main ---


def run_and_report() -> int:
    """Whatever goes wrong ends in one line."""
    from mini_proto import explain, printable

    try:
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
        flags = parse_flags(sys.argv[1:])
        text = flags.get("-p", "")
        status = 0
        if "--help" in flags:
            print(__doc__)
        elif "--version" in flags:
            print(f"mini {__version__}")
        else:
            status = run(flags, text)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        return 141
    except Exception as error:
        complaint = str(error) if isinstance(error, OSError) else explain(error)
        print("mini:", printable(complaint), file=sys.stderr, flush=True)
        return 1


def main() -> None:
    if os.name != "posix":
        sys.exit("mini needs Linux or macOS. On Windows, run it inside WSL: https://learn.microsoft.com/windows/wsl/")
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"mini needs Python 3.11 or newer; this is {sys.version.split()[0]}.")
    # The standard library first, then these five files: they, or PYTHONPATH, may sit beside someone's json.py.
    standard = os.path.dirname(os.__file__)
    sys.path.sort(key=lambda path: (not path.startswith(standard), path != HERE))
    try:
        fill_closed_stdio()
        os._exit(run_and_report())  # A thread may still be blocked, and nothing is left to clean up.
    except KeyboardInterrupt:
        os._exit(130)
    except OSError as error:
        sys.exit(f"mini: {error}")


def fill_closed_stdio() -> None:
    """Otherwise the next pipe or socket would take a closed stdin's number, and pass for it."""
    while True:
        fd = os.open(os.devnull, os.O_RDWR)
        if fd > 2:
            os.close(fd)
            return


if __name__ == "__main__":
    main()
