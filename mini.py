#!/usr/bin/env python3
"""mini: a terminal coding agent that survives any crash.

usage: mini [-c | --new | --session ID] [--model PROVIDER/ID] [--tools LIST] [-p [--json]] [TEXT]

With no flags, mini joins the session that another terminal has open here, or else starts one.

  TEXT                 a prompt to send at once, in a new session unless -c or --session is given
  -c, --continue       the session that was last used in this directory
  --new                a new session
  --session ID         that session; a unique prefix will do
  --list               list this directory's sessions
  -p                   print the answer and exit; the prompt is TEXT, piped input, or both
  --json               with -p: print the lane's events, one a line
  --model PROVIDER/ID  the model for this session; the default stays
  --tools LIST         limit this session's tools, as in read,bash or none
  --trace FILE         record every frame, less secrets and the environment
  --serve              run the server in the foreground
  -h, --help, --version

State is kept in $MINI_HOME, by default ~/.mini. Inside mini, /help lists the keys.
"""

# The lesson is "Starting the roles". Print mode, Flags and main follow it.
from __future__ import annotations

import os
import sys

# This much must come before any other import.
if os.name != "posix":
    sys.exit("mini needs Linux or macOS. On Windows, run it inside WSL: https://learn.microsoft.com/windows/wsl/")
if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"mini needs Python 3.11 or newer; this is {sys.version.split()[0]}.")
HERE = os.path.dirname(os.path.realpath(__file__))
# The standard library first, then these five files: they, or PYTHONPATH, may sit beside someone's json.py.
sys.path.sort(key=lambda path: (not path.startswith(os.path.dirname(os.__file__)), path != HERE))

try:
    import functools
    import select
    import selectors
    import signal
    import time
    from collections.abc import Callable

    import mini_proto as proto
    from mini_proto import AttachOptions, Client, Failure, Loop, printable, to_json
except KeyboardInterrupt:
    sys.exit(130)

__version__ = "0.3.0"

# --- Starting the roles ---
# This process is always a presentation, unless it is told to be the server. Its client starts a server whenever it
# finds none, and tells the server how to start a worker: with this interpreter, and this copy of mini.

WORKER_START = "import sys; sys.path.append(sys.argv[1]); import mini_worker; mini_worker.main()"
WORKER_COMMAND = [sys.executable, "-I", "-S", "-Xutf8", "-c", WORKER_START, HERE]  # -I and -S: no module of the user's.


def start_server() -> None:
    import mini_server

    mini_server.start_detached(WORKER_COMMAND)


def run(flags: dict[str, str], text: str) -> int:
    proto.check_state_folder()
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
        return PrintMode(loop, client, "--json" in flags).run(prompt)
    return terminal_mode(loop, flags, text)


def terminal_mode(loop: Loop, flags: dict[str, str], prompt: str) -> int:
    if not (os.isatty(0) and os.isatty(1)):
        raise Failure("There is no terminal here. Use -p TEXT to run one prompt.")
    try:
        import curses  # noqa: F401
    except ImportError:
        raise Failure("This Python has no curses module. Install one that has, or use -p TEXT.") from None
    join = not (prompt or "--new" in flags or "--continue" in flags)
    screenful = os.get_terminal_size(1).lines // 2  # Of entries, which are a row each and a blank one between.
    client = start_client(loop, flags, {"screen": True, "join": join}, preview=screenful)
    import mini_tui

    return mini_tui.main(loop, client, prompt)


def start_client(loop: Loop, flags: dict[str, str], options: AttachOptions, preview: int | None = None) -> Client:
    options = {**options, "latest": "--continue" in flags, "patient": True, "command": WORKER_COMMAND}
    if "--tools" in flags:
        options["tools"] = [name for name in flags["--tools"].replace(",", " ").split() if name != "none"]
    if "--model" in flags:
        provider, _, model_id = flags["--model"].partition("/")
        options["model"] = {"provider": provider, "modelId": model_id}
    trace = tracer(flags["--trace"]) if "--trace" in flags else None
    client = Client(loop, start_server, flags.get("--session"), options, preview=preview, trace=trace)
    loop.spawn(client.run())
    loop.run_ready()  # Send the attach now, so that the session opens while the view loads.
    return client


async def list_sessions(loop: Loop) -> int:
    sessions = proto.Peer(loop, await proto.connect(loop, start_server), "server").use(proto.SESSIONS, timeout=60)
    found = await sessions.list(os.getcwd())
    if not found:  # This may be the new name of a directory that had some.
        found = [each for each in await sessions.list() if each["cwd"] and not os.path.isdir(each["cwd"])]
        for session in found:
            session["title"] += f"  (in {session['cwd']}, which is gone)"
    for session in found:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(session["updatedAt"] / 1000))
        print(session["id"], used, printable(session["title"]), sep="  ")
    return 0


def tracer(path: str) -> proto.Trace:
    file = open(path, "w", buffering=1, opener=proto.open_private)  # noqa: SIM115 (open until exit)

    def trace(direction: str, frame: proto.Frame) -> None:
        if frame["kind"] == "call" and frame["method"] == "models.authReply":
            frame = {**frame, "args": [frame["args"][0], "(withheld)"]}
        elif frame["kind"] == "call" and frame["method"] == "sessions.attach":
            *arguments, options = frame["args"]
            frame = {**frame, "args": [*arguments, options | {"env": "(withheld)"}]}
        print(to_json({"trace": direction, **frame}), file=file)

    return trace


# The lesson ends here.

# --- Print mode ---

MAX_PIPED_BYTES = 16 << 20
CALL_OFF_S = 3


def with_piped_input(text: str) -> str:
    parts = [text]
    if sys.stdin and not sys.stdin.isatty():
        parts.append(read_piped_input())
    prompt = "\n\n".join(filter(str.strip, parts))
    if not prompt:
        raise Failure("The prompt is empty.")
    return prompt


def read_piped_input() -> str:
    data = bytearray()
    mentioned = False
    while len(data) <= MAX_PIPED_BYTES:
        if not mentioned and not select.select([0], [], [], 1)[0]:
            print("mini: waiting for stdin to close (use </dev/null to skip it)", file=sys.stderr)
            mentioned = True
        piece = os.read(0, 1 << 20)
        if not piece:
            break
        data += piece
    if len(data) > MAX_PIPED_BYTES:
        raise Failure("The piped input is over 16 MiB. Save it to a file, and name the file in the prompt.")
    text = proto.decode_text(bytes(data), "stdin")
    if "\ufffd" in text:
        print("mini: stdin is not valid text, so the model gets \ufffd for some of its characters.", file=sys.stderr)
    return text


class PrintMode:
    """One errand, its output, and the exit status."""

    def __init__(self, loop: Loop, client: Client, as_json: bool) -> None:
        self._loop = loop
        self._client = client
        self._as_json = as_json
        self._named_session = False
        self._status: proto.Future[int] = proto.Future()
        self._stdout = Printer(loop, 1, on_broken=self._lose_stdout)
        self._stderr = Printer(loop, 2, on_broken=lambda error: None)  # A lost notice is no reason to stop.
        self._errand = proto.Errand(client, self._print_event if as_json else None, self._warn)
        self._asking: proto.Task | None = None

    def run(self, prompt: str) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
                self._loop.on_signal(number, functools.partial(self._stop, 128 + number))
        self._asking = self._loop.spawn(self._ask_and_report(prompt))
        return self._loop.run(self._status)

    async def _ask_and_report(self, prompt: str) -> None:
        status = 0
        try:
            await self._ask(prompt)
        except Failure as failure:
            self._warn(str(failure))
            status = 1
        await self._stderr.until_written()
        await self._stdout.until_written()
        self._status.resolve(status)

    async def _ask(self, prompt: str) -> None:
        client = self._client
        await client.until_connected()
        self._name_session()
        if client.snapshot["lane"]["queues"] and proto.is_stalled(client.snapshot["lane"]):
            for stale in (await client.command(client.lane.dequeue))["queued"]:
                self._warn(f"Not sent, as the run before it failed: {stale}")
        answer = await self._errand.ask(prompt)
        if not self._as_json:
            text = proto.text_of(answer).removesuffix("\n")
            self._stdout.write_line(printable(text) if os.isatty(1) else text)
        if answer["stopReason"] == "length":
            raise Failure("The answer was cut short at the model's output limit.")

    def _lose_stdout(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            self._stop(128 + signal.SIGPIPE)
        else:
            self._warn(f"Cannot write to stdout: {error.strerror}.")
            self._stop(1)

    def _stop(self, status: int) -> None:
        """A script that ends early must leave nothing to resume later."""
        if not self._asking:
            return

        async def call_off() -> None:
            await self._errand.call_off()
            await self._stderr.until_written()
            self._status.resolve(status)

        self._asking.cancel()
        self._asking = None
        self._loop.spawn(call_off())
        self._loop.later(CALL_OFF_S, lambda: self._status.resolve(status))

    def _name_session(self) -> None:
        if self._as_json and not self._named_session:
            self._named_session = True
            self._stdout.write_line(to_json({"type": "session", "sessionId": self._client.session_id}))

    def _print_event(self, event: proto.Event) -> None:
        self._name_session()
        self._stdout.write_line(to_json(event))

    def _warn(self, message: str) -> None:
        self._stderr.write_line(f"mini: {printable(message)}")


class Printer:
    """Writes on a thread. Its reader may be a pager that blocks for an hour, and Ctrl+C must still stop the run."""

    def __init__(self, loop: Loop, fd: int, on_broken: Callable[[OSError], None]) -> None:
        self._loop = loop
        self._fd = fd
        self._on_broken = on_broken
        self._is_broken = False
        self._pending = bytearray()
        self._writing: proto.Task | None = None

    def write_line(self, text: str) -> None:
        if self._is_broken:
            return
        self._pending += f"{text}\n".encode(errors="replace")
        if not self._writing or self._writing.finished.done:
            self._writing = self._loop.spawn(self._write_pending())

    async def until_written(self) -> None:
        if self._writing:
            await self._writing.finished

    async def _write_pending(self) -> None:
        try:
            while self._pending:
                piece = self._pending[: 1 << 16]
                written = await self._loop.in_thread(functools.partial(self._write_some, piece))
                del self._pending[:written]
        except OSError as error:  # The reader has left, the disk is full, or the terminal is gone.
            self._is_broken = True
            self._on_broken(error)

    def _write_some(self, data: bytearray) -> int:
        select.select([], [self._fd], [])  # Another program may have made it non-blocking.
        return os.write(self._fd, data)


# --- Flags ---

SWITCHES = ("--continue", "--new", "--list", "--json", "--serve", "--help", "--version")
WITH_VALUE = ("--session", "--model", "--tools", "--trace")
LETTERS = {"c": "--continue", "h": "--help", "p": "-p"}
EXCLUSIVE = (("--continue", "--new", "--session", "--list", "--serve"), ("-p", "--list", "--serve"))


class BadUsage(Exception):
    pass


def parse_flags(arguments: list[str]) -> tuple[dict[str, str], str]:
    """The flags, and the text. Straight after -p, all but a flag itself is text, even if it starts with a dash."""
    flags: dict[str, str] = {}
    texts: list[str] = []
    words = iter(arguments)
    after_p = False
    for word in words:
        name, has_value, value = word.partition("=")
        is_one_value = len(word.split()) == 1 or name == "--tools"  # A limit must never pass for text.
        is_flag = word in ("-c", "-h", "-p", *SWITCHES) or (name in WITH_VALUE and is_one_value)
        starts_like_flag = word.startswith("-") and word[1:2].strip() and not after_p
        after_p = False
        if word == "--":
            texts += words
        elif not (is_flag or starts_like_flag):
            texts.append(word)
        elif word.startswith("--"):
            flag = full_name(name)
            if flag in WITH_VALUE and not has_value:
                value = next(words, "")
            if bool(value) != (flag in WITH_VALUE):
                raise BadUsage(f"{flag} takes no value" if value else f"{flag} needs a value")
            flags[flag] = value
        else:
            letters, p, attached = word[1:].partition("p")  # As in -cp TEXT, or -pTEXT.
            if not LETTERS.keys() >= set(letters):
                raise BadUsage(f"there is no flag {word}")
            flags |= {LETTERS[letter]: "" for letter in letters + p}
            texts += filter(None, [attached])
            after_p = bool(p) and not attached
    check_flags(flags, texts)
    return flags, "".join(texts)


def full_name(start: str) -> str:
    names = [name for name in SWITCHES + WITH_VALUE if name.startswith(start)]
    if len(names) != 1:
        raise BadUsage(f"{start} could be {' or '.join(names)}" if names else f"there is no flag {start}")
    return names[0]


def check_flags(flags: dict[str, str], texts: list[str]) -> None:
    if len(texts) > 1:
        raise BadUsage(f"unexpected {texts[1]!r}; a prompt goes in quotes")
    if texts and ("--list" in flags or "--serve" in flags):
        raise BadUsage(f"unexpected {texts[0]!r}")
    for group in EXCLUSIVE:
        given = [flag for flag in group if flag in flags]
        if len(given) > 1:
            raise BadUsage(f"{given[0]} cannot be used with {given[1]}")
    if "--json" in flags and "-p" not in flags:
        raise BadUsage("--json needs -p")
    if "--model" in flags and "/" not in flags["--model"].strip("/"):
        raise BadUsage("--model takes PROVIDER/ID, as in ollama/qwen3")


# --- main ---


def run_and_report() -> int:
    """Whatever goes wrong ends in one line."""
    try:
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
        flags, text = parse_flags(sys.argv[1:])
        status = 0
        if "--help" in flags:
            print(__doc__)
        elif "--version" in flags:
            print(f"mini {__version__}")
        else:
            status = run(flags, text)
        sys.stdout.flush()
        return status
    except BadUsage as error:
        print(f"mini: {printable(str(error))}. See mini --help.", file=sys.stderr, flush=True)
        return 2
    except BrokenPipeError:
        return 141
    except Exception as error:
        complaint = str(error) if isinstance(error, OSError) else proto.explain(error)
        print("mini:", printable(complaint), file=sys.stderr, flush=True)
        return 1


def main() -> None:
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
