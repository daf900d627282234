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

from __future__ import annotations

import os
import sys

if sys.platform == "win32":
    sys.exit("mini needs Linux or macOS. On Windows, run it inside WSL: https://learn.microsoft.com/windows/wsl/")
if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"mini needs Python 3.11 or newer; this is {sys.version.split()[0]}.")
if __name__ == "__main__" and not sys.flags.safe_path:
    sys.path.append(sys.path.pop(0))  # These files may sit in a project that has a json.py of its own.

import getopt
import select
import selectors
import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import mini_proto as proto
from mini_proto import Client, Failure, Future, Loop

if TYPE_CHECKING:
    from collections.abc import Callable

    from mini_proto import AttachOptions, Entry, Event, Json, Message, ModelRef

__version__ = "0.1.0"

# --- Flags ---

LONG_FLAGS = ["continue", "new", "session=", "list", "json", "model=", "trace=", "serve", "help", "version"]
ALIASES = {"-c": "--continue", "-h": "--help"}
EXCLUSIVE = (("--continue", "--new", "--session", "--list", "--serve"), ("-p", "--list", "--serve"))


def parse_flags(words: list[str]) -> dict[str, str]:
    pairs, extra = getopt.gnu_getopt(words, "chp:", LONG_FLAGS)
    flags = {ALIASES.get(flag, flag): value for flag, value in pairs}
    if extra:
        raise getopt.GetoptError(f"unexpected {extra[0]!r}; a prompt goes last, in quotes, after -p")
    for group in EXCLUSIVE:
        if len(given := [flag for flag in group if flag in flags]) > 1:
            raise getopt.GetoptError(f"{given[0]} cannot be used with {given[1]}")
    if "--json" in flags and "-p" not in flags:
        raise getopt.GetoptError("--json needs -p")
    if not all(flags.get("--model", "any/any").partition("/")):
        raise getopt.GetoptError("--model takes PROVIDER/ID, as in ollama/qwen3")
    return flags


def tracer(path: str) -> Callable[[str, Json], None]:
    file = open(path, "w", buffering=1, opener=proto.open_private)  # noqa: SIM115 (open until exit)

    def trace(direction: str, frame: Json) -> None:
        args = frame.get("args", [])
        if frame.get("method") == "models.authReply":
            frame = frame | {"args": [args[0], "(withheld)"]}
        elif frame.get("method") == "sessions.attach":
            frame = frame | {"args": [*args[:3], args[3] | {"env": "(withheld)"}]}
        print(proto.to_json({"trace": direction} | frame), file=file)

    return trace


# --- Print mode ---

MAX_PIPED_BYTES = 16 << 20


def read_piped_input() -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    data, mentioned = bytearray(), False
    while len(data) <= MAX_PIPED_BYTES:
        if not mentioned and not select.select([0], [], [], 1)[0]:
            mentioned = True
            print("mini: waiting for stdin to close (use </dev/null to skip it)", file=sys.stderr)
        if not (piece := os.read(0, 1 << 20)):
            return proto.decode_text(bytes(data), "stdin")
        data += piece
    raise Failure("The piped input is over 16 MiB. Save it to a file, and name the file in the prompt.")


class Printer:
    """The presentation behind `-p`. It follows one input through the replica, so a reconnection changes nothing."""

    def __init__(self, loop: Loop, client: Client, as_json: bool) -> None:
        self.status: Future[int] = Future()
        self._loop, self._client, self._as_json = loop, client, as_json
        self._id = proto.new_id()
        self._accepted: Future[None] = Future()
        self._entry: Entry | None = None
        self._answer: Message | None = None
        self._changed: Future[None] = Future()
        self._last_event = ""
        self._stopping = False
        client.on_snapshot, client.on_event = self._on_snapshot, self._on_event

    async def ask(self, text: str) -> None:
        await self._client.send("followUp", text, self._id)  # On an idle lane, this starts a run.
        self._accepted.resolve(None)
        while not self._over():
            self._changed = Future()
            await self._changed
        await self._withdraw()
        if not self._stopping:
            self.status.resolve(self._report())

    async def stop(self, status: int) -> None:
        """On a signal, take back what this command asked for, so that nothing resumes later."""
        self._stopping = True
        self._loop.later(3, lambda: self.status.resolve(status))
        if self._client.state:  # Otherwise nothing was sent.
            await self._accepted
            await self._withdraw()
            operation = self._client.snapshot["lane"]["operation"]
            if operation and self._entry and operation["fromTipId"] == self._entry["parentId"]:  # This run is ours.
                await self._client.insist(lambda: self._client.lane.abort())
        self.status.resolve(status)

    def _queued(self) -> bool:
        return any(queued["entryId"] == self._id for queued in self._client.snapshot["lane"]["queues"])

    async def _withdraw(self) -> None:
        if self._queued():
            await self._client.insist(lambda: self._client.lane.dequeue(self._id))

    def _over(self) -> bool:
        lane = self._client.snapshot["lane"]
        if lane["operation"]:
            return not self._entry and not self._queued()  # Someone took it off the queue.
        return not self._queued() or proto.run_failed(lane)

    def _on_snapshot(self) -> None:
        transcript = self._client.snapshot["lane"]["transcript"]
        if any(entry["id"] == self._id for entry in transcript):
            self._entry = None  # Find it again, so that nothing before it is taken for the answer.
        for entry in transcript:
            self._see(entry)
        self._changed.resolve(None)

    def _on_event(self, event: Event) -> None:
        if self._as_json and not self.status.done:
            print(proto.to_json(event), flush=True)
            self._last_event = event["type"]
        if "entry" in event:
            self._see(event["entry"])
        self._changed.resolve(None)

    def _see(self, entry: Entry) -> None:
        message = entry.get("message", {})
        if entry["id"] == self._id:
            self._entry = entry
        elif self._entry and not self._answer and message.get("role") == "assistant" and not proto.calls_of(message):
            self._answer = message

    def _report(self) -> int:
        result = self._client.snapshot["lane"].get("lastResult", {})
        if self._as_json and self._last_event != "run_end" and result:  # It ended while the connection was down.
            error = {"error": result["error"]} if "error" in result else {}
            end = {"type": "run_end", "lane": "main", "runId": result["operationId"], "status": result["status"]}
            print(proto.to_json(end | error))
        if not self._answer or self._answer["stopReason"] not in ("stop", "length"):
            cause = (self._answer or {}).get("errorMessage") or result.get("error", {}).get("message")
            raise Failure(cause or "The run was aborted before it answered.")
        if not self._as_json:
            text = proto.text_of(self._answer).removesuffix("\n")
            print(proto.printable(text) if sys.stdout.isatty() else text, flush=True)
        if self._answer["stopReason"] == "length":
            raise Failure("The answer was cut short at the model's output limit.")
        return 0


def print_mode(loop: Loop, client: Client, prompt: str, as_json: bool) -> int:
    text = "\n\n".join(part for part in (prompt, read_piped_input()) if part.strip())
    if not text:
        raise Failure("The prompt is empty.")
    printer = Printer(loop, client, as_json)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.on_signal(number, lambda status=128 + number: loop.spawn(printer.stop(status)))  # type: ignore[misc]
    loop.spawn(client.run())
    loop.spawn(printer.ask(text))
    return loop.run(printer.status)


# --- Handing over to a role ---


def start_server() -> None:
    import mini_server

    mini_server.start_detached()


async def list_sessions(loop: Loop) -> int:
    peer = await proto.connect(loop, start_server)
    for session in await peer.use(proto.SESSIONS, timeout=60).list(os.getcwd()):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(session["updatedAt"] / 1000))
        print(session["id"], used, proto.printable(session["title"]), sep="  ")
    return 0


def run(flags: dict[str, str]) -> int:
    if "--help" in flags or "--version" in flags:
        print(__doc__ if "--help" in flags else f"mini {__version__}")
        return 0
    if "--serve" in flags:
        import mini_server

        mini_server.serve_in_foreground()
        return 0
    if not os.path.isdir(os.curdir) or not os.stat(os.curdir).st_nlink:
        raise Failure("The current directory no longer exists.")
    loop = Loop(selectors.SelectSelector())  # On macOS, only select() takes a terminal.
    if "--list" in flags:
        return loop.run(list_sessions(loop))

    printing = "-p" in flags
    join = not (printing or "--new" in flags or "--continue" in flags)
    options: AttachOptions = {"latest": "--continue" in flags, "join": join, "print": printing}
    provider, _, model_id = flags.get("--model", "").partition("/")
    model: ModelRef | None = {"provider": provider, "modelId": model_id} if model_id else None
    client = Client(loop, start_server, flags.get("--session"), options, model)
    client.trace = tracer(flags["--trace"]) if "--trace" in flags else None
    if printing:
        return print_mode(loop, client, flags["-p"], "--json" in flags)
    if not (os.isatty(0) and os.isatty(1)):
        raise Failure("There is no terminal here. Use -p TEXT to run one prompt.")
    loop.spawn(client.run())
    loop.run_ready()  # Send the attach now: the worker starts while this process loads its view.
    import mini_tui

    return mini_tui.main(loop, client)


def main() -> None:
    status, complaint = 1, ""
    try:
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
        status = run(parse_flags(sys.argv[1:]))
        sys.stdout.flush()
    except getopt.GetoptError as error:
        status, complaint = 2, f"{error}. See mini --help."
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        status = 141
    except (Failure, OSError) as error:
        complaint = str(error)
    except Exception as error:
        complaint = proto.report_bug(error)
    with suppress(OSError):
        sys.stdout.flush()
    if complaint:
        with suppress(OSError):
            print("mini:", proto.printable(complaint), file=sys.stderr, flush=True)
    os._exit(status)  # Nothing is left to save, and tearing the interpreter down takes longer than a turn.


if __name__ == "__main__":
    main()
