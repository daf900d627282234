"""The protocol: everything that a presentation, the server and a worker have in common.

A *presentation* (a terminal, or `mini -p`) holds one connection to the server. The server answers the `sessions`
service itself and forwards the rest to the session's worker. The worker owns the session; a presentation holds a
replica, made of one snapshot and the events that follow it.

Sections, each using only those above it:
    Wire types, Services, The reducer, Text and state folder, Tasks, The loop, Connection, Peer, Client
"""

from __future__ import annotations

import heapq
import json
import os
import re
import selectors
import socket
import time
from collections import deque
from contextlib import chdir, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

# --- Wire types ---

PROTOCOL = 1
THINKING_LEVELS = ("off", "low", "medium", "high", "xhigh")

if TYPE_CHECKING:  # Only mypy needs the shapes; on the wire they are plain JSON.
    from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
    from typing import Literal, NoReturn, NotRequired, TypedDict

    Json = dict[str, Any]
    InputKind = Literal["steer", "followUp"]
    Usage = dict[str, int]  # input, output, cacheRead, cacheWrite, totalTokens

    class Block(TypedDict, total=False):
        type: str
        text: str  # text
        thinking: str  # thinking
        id: str  # toolCall
        name: str
        arguments: Json
        invalid: str  # why a toolCall's arguments could not be read
        data: str  # image; empty outside the worker
        mimeType: str
        opaque: Json  # what the model that made the block needs back; never leaves the worker

    class Message(TypedDict, total=False):
        role: str
        content: list[Block]
        provider: str  # assistant
        model: str
        api: str
        usage: Usage
        stopReason: str
        errorMessage: str
        toolCallId: str  # toolResult
        toolName: str
        isError: bool
        details: Json

    class Entry(TypedDict, total=False):
        id: str
        parentId: str | None
        timestamp: int
        type: str
        message: Message  # message
        summary: str  # compaction
        tokensBefore: int
        retainedTail: list[Message]

    class Queued(TypedDict):
        entryId: str
        kind: InputKind
        type: Literal["message"]
        message: Message

    class ModelRef(TypedDict):
        provider: str
        modelId: str

    class Operation(TypedDict):
        id: str
        kind: str
        startedAt: int
        fromTipId: str | None
        status: Literal["open", "aborting"]
        runningTools: list[Json]
        streamingMessage: NotRequired[Message]
        retry: NotRequired[Json]
        resumed: NotRequired[bool]
        compacting: NotRequired[bool]

    class LaneState(TypedDict):
        lane: Literal["main"]
        transcript: list[Entry]
        tipId: str | None
        configuration: Json  # model, thinkingLevel, activeToolNames
        stats: Json  # messageCount, usage
        operation: Operation | None
        lastResult: NotRequired[Json]  # operationId, kind, tipId, status, error?, resumed?
        queues: list[Queued]
        faulted: bool

    class Event(TypedDict, total=False):
        """One change to a lane. docs/protocol.md says which fields each type has."""

        type: str
        lane: str
        runId: str
        operationId: str
        startedAt: int
        endedAt: int
        reason: str
        status: str
        error: Json
        tipId: str | None
        message: Any  # a Message; for `fault`, a string
        index: int
        delta: str
        block: Block
        toolCallId: str
        toolName: str
        args: Json
        partialResult: Json
        entry: Entry
        attempt: int
        maxAttempts: int
        notBefore: int
        errorMessage: str
        queues: list[Queued]
        totals: Usage
        property: str
        value: Any

    class LaneEvent(TypedDict):
        subscriptionId: str
        event: Event

    class ModelsState(TypedDict):
        models: list[Json]  # provider, modelId, name, contextWindow
        accounts: list[Json]  # id, name, authType, configured, interactive, source?
        refreshing: bool
        error: NotRequired[str]

    class ModelsEvent(TypedDict, total=False):
        type: Literal["state", "prompt", "notice"]
        state: ModelsState
        requestId: str
        request: Json
        notice: Json

    class SessionsEvent(TypedDict):
        type: Literal["worker_lost"]
        reason: str

    class Snapshot(TypedDict):
        sessionId: str
        cwd: str
        sessionPath: str
        lane: LaneState
        models: ModelsState
        partial: NotRequired[bool]  # the transcript lacks its older entries

    class Watch(TypedDict):
        subscriptionId: str
        snapshot: Snapshot

    class SessionInfo(TypedDict):
        id: str
        path: str
        cwd: str
        createdAt: int
        updatedAt: int
        title: str

    class AttachOptions(TypedDict, total=False):
        protocol: int
        join: bool  # with no id: share what a terminal has open in this directory
        latest: bool  # with no id: this directory's most recently used session
        create: bool  # with an id: make the session if it was never stored
        print: bool  # this presentation does not invite others to join
        command: list[str]  # how to start a worker, should one be needed
        env: dict[str, str]
        umask: int
        headStart: int  # the process id of a worker that this presentation started early and gave to the server

    class Outcome(TypedDict):
        ok: bool
        error: NotRequired[str]
        queued: NotRequired[list[str]]


class Failure(Exception):
    """Something expected went wrong. The message is written for the user and is shown with no traceback."""


class Disconnected(Failure):
    """The connection closed, so a call in flight may or may not have taken effect."""


# --- Services ---

Api = TypeVar("Api")
Payload = TypeVar("Payload")
T = TypeVar("T")


class Token(Generic[Api, Payload]):
    """A service's name, tied to the type of its methods and of its events, so that mypy checks both ends."""

    def __init__(self, name: str, contract: type) -> None:
        self.name = name
        self.methods = {method: declared for method, declared in vars(contract).items() if method[0] != "_"}

    def event(self, payload: Payload, to: str | None = None) -> Json:
        """A frame for one presentation, or with no `to`, for all that are attached."""
        return {"kind": "event", "service": self.name, "payload": payload} | ({"to": to} if to else {})

    def check(self, method: str, args: list[Any]) -> None:
        """Hold a call from the wire to the same contract."""
        if method not in self.methods:
            raise Failure(f"Unknown method {self.name}.{method}; {self.name} has: {', '.join(self.methods)}.")
        declared = self.methods[method]
        hints = {name: hint for name, hint in declared.__annotations__.items() if name != "return"}
        required = len(hints) - len(declared.__defaults__ or ())
        if not required <= len(args) <= len(hints) or not all(map(_matches, args, hints.values())):
            wanted = ", ".join(f"{name}: {hint}" for name, hint in hints.items())
            raise Failure(f"Bad arguments: {self.name}.{method} takes ({wanted}).")


def _matches(value: object, hint: str) -> bool:
    plain = {"str": str, "int": int, "bool": bool, "None": type(None)}  # Any other hint names a JSON object.
    return any(isinstance(value, plain.get(name, dict)) for name in hint.split(" | "))


class SessionsApi(Protocol):
    async def list(self, cwd: str | None = None) -> list[SessionInfo]: ...
    async def attach(
        self, session_id: str | None, cwd: str, presentation_id: str, options: AttachOptions | None = None
    ) -> str: ...
    async def suspend(self) -> None: ...


class LaneApi(Protocol):
    async def watch(self, presentation_id: str, newest: int | None = None) -> Watch: ...
    async def start(self, subscription_id: str) -> None: ...
    async def unwatch(self, subscription_id: str) -> None: ...
    async def prompt(self, text: str, entry_id: str | None = None) -> Outcome: ...
    async def steer(self, text: str, entry_id: str | None = None) -> Outcome: ...
    async def followUp(self, text: str, entry_id: str | None = None) -> Outcome: ...
    async def abort(self, keep_queued: bool = False) -> Outcome: ...
    async def dequeue(self, entry_id: str | None = None) -> Outcome: ...
    async def compact(self) -> Outcome: ...
    async def navigate(self, entry_id: str | None) -> Outcome: ...
    async def setModel(self, model: ModelRef, keep_default: bool = False) -> Outcome: ...
    async def setThinkingLevel(self, level: str) -> Outcome: ...


class ModelsApi(Protocol):
    async def refresh(self) -> Outcome: ...
    async def login(self, provider_id: str, auth_type: str) -> Outcome: ...
    async def logout(self, provider_id: str) -> Outcome: ...
    async def authReply(self, request_id: str, answer: str | None) -> None: ...


class WorkerApi(Protocol):
    async def describe(self, state_folder: str, journal_path: str, cwd: str) -> Json: ...
    async def detach(self, presentation_id: str) -> None: ...


SESSIONS: Token[SessionsApi, SessionsEvent] = Token("sessions", SessionsApi)
LANE: Token[LaneApi, LaneEvent] = Token("lane", LaneApi)
MODELS: Token[ModelsApi, ModelsEvent] = Token("models", ModelsApi)
WORKER: Token[WorkerApi, None] = Token("worker", WorkerApi)


# --- The reducer ---


def reduce(lane: LaneState, event: Event) -> Literal["rebase"] | None:
    """Apply one event. The worker and every replica change a lane through this function alone, so they agree."""
    operation = lane["operation"]
    match event["type"]:
        case "compaction_start" | "compaction_end" if operation and operation["kind"] == "run":
            operation["compacting"] = event["type"] == "compaction_start"  # The run stays the operation.
        case "run_start" | "compaction_start":
            lane["faulted"] = False
            lane["operation"] = {
                "id": event["runId"],
                "kind": event["type"].removesuffix("_start"),
                "startedAt": event["startedAt"],
                "fromTipId": lane["tipId"],
                "status": "open",
                "runningTools": [],
            }
        case "run_end" | "compaction_end" if operation:
            result: Json = {"operationId": operation["id"], "kind": operation["kind"], "tipId": lane["tipId"]}
            result["status"] = event["status"]
            result |= {"error": event["error"]} if "error" in event else {}
            result |= {"resumed": True} if "resumed" in operation else {}
            lane["lastResult"], lane["operation"] = result, None
        case "operation_abort" if operation:
            operation["status"], lane["queues"] = "aborting", event["queues"]
        case "entry_added":
            _add_entry(lane, event["entry"])
        case "queue_update":
            lane["queues"] = event["queues"]
        case "usage":
            lane["stats"]["usage"] = event["totals"]
        case "config_update":
            lane["configuration"][event["property"]] = event["value"]
        case "fault":
            lane["faulted"] = True
        case "navigation_end":
            return "rebase"  # The new branch may hold entries that a replica has never seen.
        case _ if operation:
            _show_progress(operation, event)
    return None


def _add_entry(lane: LaneState, entry: Entry) -> None:
    lane["tipId"] = entry["id"]
    if entry["type"] == "compaction":
        lane["transcript"] = [entry]
        return
    lane["transcript"].append(entry)
    lane["stats"]["messageCount"] += 1
    lane["queues"] = [queued for queued in lane["queues"] if queued["entryId"] != entry["id"]]
    if operation := lane["operation"]:
        answered = entry["message"].get("toolCallId")
        operation["runningTools"] = [tool for tool in operation["runningTools"] if tool["toolCallId"] != answered]


def _show_progress(operation: Operation, event: Event) -> None:
    """The events that are never journaled: they say what the operation is doing now."""
    match event["type"]:
        case "run_resume":
            operation["resumed"] = True
        case "message_start":
            operation["streamingMessage"] = {**event["message"], "content": []}  # type: ignore[typeddict-item]
        case "message_delta" if "block" in event:
            operation["streamingMessage"]["content"].insert(event["index"], event["block"].copy())
        case "message_delta":
            block = operation["streamingMessage"]["content"][event["index"]]
            block["text" if block["type"] == "text" else "thinking"] += event["delta"]
        case "message_end":
            operation.pop("streamingMessage", None)
        case "tool_start":
            tool = {"toolCallId": event["toolCallId"], "toolName": event["toolName"], "args": event["args"]}
            operation["runningTools"].append({"status": "running", "startedAt": event["startedAt"], **tool})
        case "tool_update":
            operation["runningTools"][-1]["result"] = event["partialResult"]  # Tools run one at a time.
        case "retry_scheduled":
            attempts = {"attempt": event["attempt"], "maxAttempts": event["maxAttempts"]}
            operation["retry"] = {**attempts, "nextAttemptAt": event["notBefore"], "error": event["errorMessage"]}
        case "retry_start":
            operation.pop("retry", None)


def is_stalled(lane: LaneState) -> bool:
    """Whether the lane is idle after a failed run. What is queued then waits to be taken back; it starts nothing."""
    result = lane.get("lastResult", {})
    return not lane["operation"] and (
        lane["faulted"] or (result.get("kind"), result.get("status")) == ("run", "failed")
    )


def text_of(message: Message) -> str:
    return "".join(block.get("text", "") for block in message["content"])


def messages_of(transcript: list[Entry]) -> Iterator[Message]:
    """Those that a compaction kept are included."""
    for entry in transcript:
        yield from entry["retainedTail"] if entry["type"] == "compaction" else [entry["message"]]


def calls_of(message: Message) -> list[Block]:
    return [block for block in message["content"] if block["type"] == "toolCall"]


def estimate_tokens(messages: Iterable[Message]) -> int:
    """Four characters to a token, and a flat rate for an image."""
    characters = 0
    for block in (block for message in messages for block in message["content"]):
        characters += 6000 if block["type"] == "image" else len(block.get("text") or block.get("thinking") or "")
        characters += sum(len(str(value)) for value in block.get("arguments", {}).values())
    return characters // 4


def context_tokens(transcript: list[Entry]) -> int:
    """The size of the context: the last usage that a model reported, plus an estimate for what came after."""
    tokens = 0
    for entry in reversed(transcript):
        if entry["type"] == "compaction":
            return tokens + len(entry["summary"]) // 4 + estimate_tokens(entry["retainedTail"])
        if reported := entry["message"].get("usage", {}).get("totalTokens"):
            return tokens + reported
        tokens += estimate_tokens([entry["message"]])
    return tokens


# --- Text and state folder ---

MAX_LOG_BYTES = 1 << 20


def new_id() -> str:
    return os.urandom(6).hex()


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def strip_escapes(text: str) -> str:
    """Remove terminal escape sequences: CSI, the string kinds (titles, links), and the short ones."""
    if "\x1b" not in text:
        return text
    return re.sub(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])?", "", text)


def printable(text: str) -> str:
    """Text that cannot drive a terminal: of the control characters, only tab and newline are left."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "", strip_escapes(text))


def sniff(head: bytes, name: str) -> tuple[bytes, str]:
    """The one place that decides what is text. Returns its byte-order mark and its codec.

    A mark is believed. With none the text is UTF-8, unless it holds a NUL: encodings are never guessed.
    """
    for codec in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8"):
        if head[:1] in b"\0\xef\xfe\xff" and head.startswith(mark := "\ufeff".encode(codec)):
            return mark, codec
    if b"\0" in head[:8192]:
        raise Failure(f"{name} is not text: it holds NUL bytes and has no byte-order mark.")
    return b"", "utf-8"


def decode_text(data: bytes, name: str) -> str:
    mark, codec = sniff(data, name)
    return data[len(mark) :].decode(codec, "replace")


def state_path(*names: str) -> str:
    return os.path.join(os.path.abspath(os.path.expanduser(os.environ.get("MINI_HOME") or "~/.mini")), *names)


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def open_log() -> int:
    try:
        log = open_private(state_path("server.log"), os.O_WRONLY | os.O_APPEND)
    except OSError:  # No reason to stop anyone working.
        return os.open(os.devnull, os.O_WRONLY)
    if os.fstat(log).st_size > MAX_LOG_BYTES:
        os.ftruncate(log, 0)
    return log


def report_bug(error: BaseException) -> str:
    """Put an unexpected error's traceback in the log, and return the line that the user sees in its place."""
    import traceback

    with suppress(OSError), open(open_log(), "a", errors="replace") as log:
        traceback.print_exception(error, file=log)
    return f"Internal error ({type(error).__name__}); the details are in {state_path('server.log')}."


def at_socket(action: Callable[[str], None]) -> None:
    """Bind or connect to the server's address. A path too long for AF_UNIX is reached from inside its folder."""
    path = state_path("mini.sock")
    too_long = len(os.fsencode(path)) > 100  # macOS allows 103 bytes, Linux 107.
    with chdir(state_path()) if too_long else nullcontext():
        action("mini.sock" if too_long else path)


# --- Tasks ---
# `async def` is used as plain syntax, with no asyncio: a coroutine pauses on a Future, and goes on the moment that
# Future is settled. So a reply is always acted on before the frame that follows it.


class Cancelled(BaseException):
    """Raised inside a task, at the `await` where it is paused."""


class Future(Generic[T]):
    """A result that comes later. The first `resolve` or `fail` counts."""

    def __init__(self) -> None:
        self.done = False
        self.waiters: list[Callable[[], None]] = []
        self._value: T
        self._error: BaseException | None = None

    def resolve(self, value: T) -> None:
        if not self.done:
            self._value = value
            self._wake()

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self._error = error
            self._wake()

    def result(self) -> T:
        if self._error:
            raise self._error
        return self._value

    def _wake(self) -> None:
        self.done = True
        while self.waiters:
            self.waiters.pop(0)()

    def __await__(self) -> Generator[Future[T], None, T]:
        if not self.done:
            yield self
        return self.result()


class Task:
    """Drives one coroutine. Whatever it raises, apart from Cancelled, goes to `on_error`."""

    def __init__(self, coroutine: Coroutine[Any, Any, object], on_error: Callable[[Exception], None]) -> None:
        self._coroutine, self._on_error = coroutine, on_error
        self._paused_on: Future[Any] | None = None

    def step(self, error: Cancelled | None = None) -> None:
        self._paused_on = None
        try:
            future = self._coroutine.throw(error) if error else self._coroutine.send(None)
        except (StopIteration, Cancelled):
            return
        except Exception as unhandled:
            self._on_error(unhandled)
            return
        self._paused_on = future
        future.waiters.append(self.step)

    def cancel(self) -> None:
        if self._paused_on:
            self._paused_on.waiters.remove(self.step)
            self.step(Cancelled())


# --- The loop ---


class Timer:
    def __init__(self, due: float, callback: Callable[[], object]) -> None:
        self.due = due
        self.callback: Callable[[], object] | None = callback

    def __lt__(self, other: Timer) -> bool:
        return self.due < other.due

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """A process's one loop. All state changes on its thread; other threads and signals get in through `post`."""

    def __init__(self, selector: selectors.BaseSelector | None = None) -> None:
        self._selector = selector or selectors.DefaultSelector()
        self._ready: deque[Callable[[], object]] = deque()
        self._timers: list[Timer] = []
        self._outcome: Future[Any] = Future()
        alarm, self._doorbell = os.pipe()
        os.set_blocking(self._doorbell, False)
        self.watch(alarm, lambda: os.read(alarm, 4096))

    def run(self, main: Awaitable[T]) -> T:
        """Run until `main` ends, or until any task raises."""

        async def finish() -> None:
            self._outcome.resolve(await main)

        self.spawn(finish())
        while not self._outcome.done:
            self._turn()
        return cast("T", self._outcome.result())

    def _turn(self) -> None:
        until_timer = max(0.0, self._timers[0].due - time.monotonic()) if self._timers else None
        for key, _ in self._selector.select(0 if self._ready else until_timer):
            if self._selector.get_map().get(key.fd) is key:  # An earlier callback may have closed this one.
                key.data()
        now = time.monotonic()
        while self._timers and self._timers[0].due <= now:
            if callback := heapq.heappop(self._timers).callback:
                callback()
        self.run_ready()

    def run_ready(self) -> None:
        while self._ready:
            self._ready.popleft()()

    def watch(self, fd: int, callback: Callable[[], object], event: int = selectors.EVENT_READ) -> None:
        self._selector.register(fd, event, callback)

    def unwatch(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def soon(self, callback: Callable[[], object]) -> None:
        """Call back once the present work is done, before the loop sleeps."""
        self._ready.append(callback)

    def later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        heapq.heappush(self._timers, timer := Timer(time.monotonic() + seconds, callback))
        return timer

    def post(self, callback: Callable[[], object]) -> None:
        """Like `soon`, from another thread."""
        self._ready.append(callback)
        with suppress(BlockingIOError):  # A full pipe wakes the loop just as well.
            os.write(self._doorbell, b"!")

    def on_signal(self, number: int, callback: Callable[[], object]) -> None:
        import signal

        signal.set_wakeup_fd(self._doorbell, warn_on_full_buffer=False)
        signal.signal(number, lambda *_: self.post(callback))

    def task(self, coroutine: Coroutine[Any, Any, object]) -> Task:
        return Task(coroutine, self._outcome.fail)

    def spawn(self, coroutine: Coroutine[Any, Any, object]) -> Task:
        task = self.task(coroutine)
        task.step()
        return task

    def sleep(self, seconds: float) -> Future[None]:
        woken: Future[None] = Future()
        self.later(seconds, lambda: woken.resolve(None))
        return woken

    async def settles(self, future: Future[Any], within: float | None) -> bool:
        """Wait for a future, at most `within` seconds; say whether it is done."""
        woken: Future[None] = Future()
        future.waiters.append(lambda: woken.resolve(None))
        timer = self.later(within, lambda: woken.resolve(None)) if within else None
        try:
            if not future.done:
                await woken
        finally:
            if timer:
                timer.cancel()
        return future.done

    def in_thread(self, work: Callable[[], T]) -> Future[T]:
        """Do blocking work off the loop. A task that stops waiting simply abandons the thread."""
        import threading

        future: Future[T] = Future()

        def run() -> None:
            try:
                value = work()
                self.post(lambda: future.resolve(value))
            except Exception as raised:
                error = raised  # Python unbinds `raised` at the end of this block.
                self.post(lambda: future.fail(error))

        threading.Thread(target=run, daemon=True).start()
        return future


class Throttle:
    """Merges a burst: the first request is served at once, and later ones at most once in `interval` seconds."""

    def __init__(self, loop: Loop, interval: float, action: Callable[[], object]) -> None:
        self._loop, self._interval, self._action = loop, interval, action
        self._not_before = 0.0
        self._timer: Timer | None = None

    def request(self, urgent: bool = False) -> None:
        if urgent or not self._timer:
            self.cancel()
            self._timer = self._loop.later(0 if urgent else self._not_before - time.monotonic(), self._serve)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _serve(self) -> None:
        self._timer, self._not_before = None, time.monotonic() + self._interval
        self._action()


# --- Connection ---

MAX_FRAME_BYTES = 64 << 20
MAX_DEPTH = 64  # Of JSON from outside, so that no later hop can run out of stack on it.


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
from_json = json.JSONDecoder(parse_constant=_refuse_constant).decode


def too_deep(value: object, allowed: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return allowed == 0 or any(too_deep(item, allowed - 1) for item in inner)


class Lines:
    """Cuts a byte stream at b"\\n" and nowhere else, in time linear in its length."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        *lines, rest = data.split(b"\n")
        if lines and self.unfinished:
            self.unfinished += lines[0]
            lines[0], self.unfinished = cast("bytes", self.unfinished), bytearray()  # Handed over, not copied.
        self.unfinished += rest
        return lines


class Connection:
    """Lines over two descriptors, which it owns. It never blocks: what cannot be written yet waits here."""

    def __init__(self, loop: Loop, reader: int, writer: int) -> None:
        self.on_line: Callable[[bytes], None] = lambda line: None
        self.on_close: Callable[[str], None] = lambda reason: None
        self.closed = False
        self.max_backlog = MAX_FRAME_BYTES
        self.heard_at = time.monotonic()
        self._loop, self._reader, self._writer = loop, reader, writer
        self._incoming, self._outgoing = Lines(), bytearray()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        loop.watch(reader, self.read)

    @classmethod
    def over(cls, loop: Loop, connected: socket.socket) -> Connection:
        writer = os.dup(connected.fileno())
        return cls(loop, connected.detach(), writer)

    def read(self) -> None:
        try:
            data = os.read(self._reader, 1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            return self.close("closed the connection")
        self.heard_at = time.monotonic()
        lines = self._incoming.feed(data)
        if max(len(self._incoming.unfinished), len(lines[0]) if lines else 0) > MAX_FRAME_BYTES:
            self.close("sent a frame over 64 MiB")
        for line in lines:
            if line and not self.closed:
                self.on_line(line)

    def write(self, line: bytes) -> None:
        if self.closed or not line:
            return
        if len(self._outgoing) > self.max_backlog:  # Closing calls back, so not from inside the writer's stack.
            return self._loop.soon(lambda: self.close("fell 64 MiB behind"))
        if not self._outgoing:
            self._loop.soon(self.flush)  # Frames made together leave in one write.
        self._outgoing += line

    def flush(self) -> None:
        if self.closed:
            return
        try:
            del self._outgoing[: os.write(self._writer, self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:  # The other side is gone. Reading finds that out, after whatever it had still sent.
            self._outgoing.clear()
        self._loop.unwatch(self._writer)
        if self._outgoing:
            self._loop.watch(self._writer, self.flush, selectors.EVENT_WRITE)

    def close(self, reason: str) -> None:
        if self.closed:
            return
        self.flush()
        self.closed = True
        self._outgoing.clear()
        for fd in (self._reader, self._writer):
            self._loop.unwatch(fd)
            os.close(fd)
        self.on_close(reason)


# --- Peer ---

PING_S = 5
DEAD_S = 15

FRAME_FIELDS: dict[str, dict[str, type | tuple[type, ...]]] = {
    "call": {"id": (int, str), "method": str, "args": list},
    "result": {"id": (int, str)},
    "error": {"id": (int, str), "error": str},
    "cancel": {"id": (int, str)},
    "event": {"service": str},
    "announce": {"services": list},
    "ping": {},
}


def parse_frame(line: bytes) -> Json | None:
    """The frame on a line, or None if it is malformed."""
    try:
        frame: Json = from_json(line.decode())
        valid = all(isinstance(frame[name], kind) for name, kind in FRAME_FIELDS[frame["kind"]].items())
        return frame if valid and len(str(frame.get("id"))) <= 200 and not too_deep(frame.get("args")) else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def parse_result(line: bytes) -> Json | None:
    """A result frame that is only passing through. The result, which may be megabytes, stays a view of its JSON."""
    head = line[:64].partition(b',"result":')[0]
    if head.startswith(b'{"kind":"result"') and (frame := parse_frame(head + b"}")):
        return frame | {"result": memoryview(line)[len(head) + len(b',"result":') : -1]}
    return None


def encode_frame(frame: Json) -> bytes:
    """All ASCII, so that any text survives, even a file name that is not Unicode."""
    if isinstance(result := frame.get("result"), memoryview):
        line = b'{"kind":"result","id":%b,"result":%b}\n' % (to_json(frame["id"]).encode(), cast("bytes", result))
    else:
        line = (to_json(frame) + "\n").encode()
    if len(line) > MAX_FRAME_BYTES:
        raise Failure(f"That is too large to send: {len(line) >> 20} MiB, and a frame holds 64 MiB.")
    return line


class Peer:
    """One end of a connection: it owns the calls it waits on and the calls it is answering. Both ends are alike."""

    def __init__(self, loop: Loop, connection: Connection, name: str) -> None:
        self.name = name  # Of the other end, for messages.
        self.provided: dict[str, tuple[Token[Any, Any], object]] = {}
        self.announced: list[str] = []
        self.caller: str | None = None  # The `from` of the call being dispatched; read it before the first `await`.
        self.excused = False  # From the rule that silence means death, until its next frame.
        self.closed: Future[str] = Future()
        self.forward: Callable[[str, list[Any]], Awaitable[Any]] | None = None  # Takes calls not provided here.
        # For a router: it gets each event with its line, and its calls return their results still encoded.
        self.relay: Callable[[Json, bytes], None] | None = None
        self.trace: Callable[[str, Json], None] | None = None
        self.connection = connection
        self._loop = loop
        self._listeners: dict[str, Callable[[Any], None]] = {}
        self._waiting: dict[int, Future[Any]] = {}
        self._answering: dict[int | str, Task] = {}
        self._last_id = 0
        self._heartbeat = loop.later(PING_S, self._beat)
        connection.on_line, connection.on_close = self._receive, self._on_close

    def provide(self, token: Token[Api, Any], service: Api) -> None:
        self.provided[token.name] = token, service
        self.send({"kind": "announce", "services": list(self.provided)})

    def use(self, token: Token[Api, Any], timeout: float | None = None) -> Api:
        """The service as an object. Timeouts are opt-in, since a run has no bounded length."""
        return cast("Api", _Remote(self, token.name, timeout))

    def on(self, token: Token[Any, Payload], listener: Callable[[Payload], None]) -> None:
        self._listeners[token.name] = listener

    async def call(self, method: str, args: list[Any], sender: str | None = None, timeout: float | None = None) -> Any:
        if self.connection.closed:
            raise Disconnected(f"The {self.name} is not connected.")
        call_id = self._last_id = self._last_id + 1
        frame = {"kind": "call", "id": call_id, "method": method, "args": args}
        self.send(frame | {"from": sender} if sender else frame)
        reply = self._waiting[call_id] = Future()
        try:
            if not await self._loop.settles(reply, within=timeout):
                raise Failure(f"{method} got no answer in {timeout:g} s.")
            return reply.result()
        finally:
            if self._waiting.pop(call_id, None):  # Timed out or cancelled: the other end can stop too.
                self.send({"kind": "cancel", "id": call_id})

    def send(self, frame: Json) -> None:
        self.connection.write(encode_frame(frame))
        if self.trace:
            self.trace("sent", frame)

    def close(self, reason: str = "was disconnected") -> None:
        self.connection.close(reason)

    def _receive(self, line: bytes) -> None:
        frame = (self.relay and parse_result(line)) or parse_frame(line)
        if frame is None or (frame["kind"] == "call" and frame["id"] in self._answering):
            return self.close("sent a malformed frame")
        self.excused = False
        if self.trace:
            self.trace("received", frame)
        match frame["kind"]:
            case "call":
                task = self._answering[frame["id"]] = self._loop.task(self._answer(frame))
                task.step()
            case "result" if frame["id"] in self._waiting:
                self._waiting.pop(frame["id"]).resolve(frame.get("result"))
            case "error" if frame["id"] in self._waiting:
                self._waiting.pop(frame["id"]).fail(Failure(frame["error"]))
            case "cancel" if frame["id"] in self._answering:
                self._answering[frame["id"]].cancel()
            case "event" if self.relay:
                self.relay(frame, line)
            case "event" if frame["service"] in self._listeners:
                self._listeners[frame["service"]](frame.get("payload"))
            case "announce":
                self.announced = [str(name) for name in frame["services"]]

    async def _answer(self, call: Json) -> None:
        try:
            self.send({"kind": "result", "id": call["id"], "result": await self._dispatch(call)})
        except Cancelled:
            self.send({"kind": "error", "id": call["id"], "error": "Cancelled."})
        except Exception as error:
            message = str(error) if isinstance(error, Failure) else report_bug(error)
            self.send({"kind": "error", "id": call["id"], "error": message})
        finally:
            del self._answering[call["id"]]

    async def _dispatch(self, call: Json) -> Any:
        """The routing rule: answer what is provided here, and forward the rest."""
        name, _, method = call["method"][:200].partition(".")
        if name in self.provided:
            token, service = self.provided[name]
            token.check(method, call["args"])
            self.caller = call.get("from")
            return await getattr(service, method)(*call["args"])
        if self.forward:
            return await self.forward(call["method"][:200], call["args"])
        raise Failure(f"No service {name!r}: this end has {list(self.provided)}, the {self.name} {self.announced}.")

    def _beat(self) -> None:
        self._heartbeat = self._loop.later(PING_S, self._beat)
        self.connection.read()  # It may be this process that was stopped: hear what is waiting before judging.
        if time.monotonic() - self.connection.heard_at < DEAD_S or self.excused:
            self.send({"kind": "ping"})
        else:
            self.close(f"was silent for {DEAD_S} s")

    def _on_close(self, reason: str) -> None:
        self._heartbeat.cancel()
        for task in list(self._answering.values()):
            task.cancel()
        self.closed.resolve(reason)
        for reply in list(self._waiting.values()):
            reply.fail(Disconnected(f"The {self.name} {reason}."))


class _Remote:
    """Turns `lane.steer("x")` into `peer.call("lane.steer", ["x"])`."""

    def __init__(self, peer: Peer, service: str, timeout: float | None) -> None:
        self._peer, self._service, self._timeout = peer, service, timeout

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return lambda *args: self._peer.call(f"{self._service}.{method}", list(args), timeout=self._timeout)


# --- Client ---

RECONNECT_DELAYS_S = (0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # One for each try that made no progress.
REMEDY = "Close every other mini, and try again in 10 s."
LEFT = "was left for a new session"
SERVER_WAIT_S = 5  # For whoever won the election to start listening.


def checked(outcome: Outcome) -> Outcome:
    if not outcome["ok"]:
        raise Failure(outcome["error"])
    return outcome


async def connect(loop: Loop, start_server: Callable[[], None]) -> Peer:
    """Connect to the server, starting one if none listens."""
    deadline = time.monotonic() + SERVER_WAIT_S
    attempts = 0
    while True:
        with socket.socket(socket.AF_UNIX) as candidate:
            candidate.setblocking(False)
            try:
                at_socket(candidate.connect)
                return Peer(loop, Connection.over(loop, candidate), "server")
            except OSError as error:
                if time.monotonic() > deadline:
                    raise Failure(
                        f"Cannot reach the server at {state_path('mini.sock')}: {error.strerror}. {REMEDY}"
                    ) from None
        if attempts:
            await loop.sleep(0.01)
        attempts += 1
        start_server()


class Client:
    """A presentation's half of a session: it owns the connection and the replica, and restores both after a crash."""

    snapshot: Snapshot  # These four exist once `attached` has first resolved.
    sessions: SessionsApi
    lane: LaneApi
    models: ModelsApi

    def __init__(
        self,
        loop: Loop,
        start_server: Callable[[], None],
        session_id: str | None = None,
        options: AttachOptions | None = None,
        model: ModelRef | None = None,
    ) -> None:
        self.on_snapshot: Callable[[], None] = lambda: None  # The replica was replaced.
        self.on_event: Callable[[Event], None] = lambda event: None  # The replica has taken this event.
        self.on_models: Callable[[ModelsEvent], None] = lambda event: None
        self.on_lost: Callable[[], None] = lambda: None
        self.trace: Callable[[str, Json], None] | None = None
        self.attached: Future[None] = Future()  # Done while there is a connection; replaced when that is lost.
        self.preview: int | None = None  # Get this many entries first, to have something to show while the rest loads.
        self.session_id = session_id
        self._loop, self._start_server, self._model = loop, start_server, model
        self._options: AttachOptions = options or {}
        self._cwd = os.getcwd()
        self._peer: Peer | None = None
        self._presentation_id = self._subscription_id = ""

    @property
    def replica(self) -> LaneState | None:
        return self.snapshot["lane"] if hasattr(self, "snapshot") else None

    async def run(self) -> NoReturn:
        """Stay attached. Raises Failure when the server refuses, or after several tries that got nowhere."""
        fruitless = 0
        tip = None
        while True:
            began, attached = time.monotonic(), self.attached
            reason = await self._stay_connected()
            lane, lasted = self.replica if attached.done else None, time.monotonic() - began
            # Attaching is no progress in itself: a worker may crash each time it resumes the same step.
            if lane and (lane["tipId"] != tip or lasted > (60 if lane["operation"] else 1) or reason == LEFT):
                fruitless, tip = 0, lane["tipId"]
            if fruitless == len(RECONNECT_DELAYS_S):
                raise Failure(f"Gave up after {fruitless} tries: the server {reason}. See {state_path('server.log')}.")
            await self._loop.sleep(RECONNECT_DELAYS_S[fruitless])
            fruitless += 1

    async def insist(self, command: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Make a call that is safe to repeat, again after each lost connection. A refusal raises Failure.

        `command` looks `lane` or `models` up anew each time, since each connection has its own.
        """
        while True:
            await self.attached
            with suppress(Disconnected):
                return checked(await command())

    async def send(self, kind: InputKind, text: str, entry_id: str) -> None:
        """Return once the input is durable; on an idle lane it starts a run. The id marks a resent copy as such."""
        await self.insist(lambda: (self.lane.steer if kind == "steer" else self.lane.followUp)(text, entry_id))

    def excuse_silence(self) -> None:
        """Call before anything that stops the loop for long, or the server will take this presentation for dead."""
        if self._peer:
            self._peer.send({"kind": "call", "id": new_id(), "method": "sessions.suspend", "args": []})
            self._peer.connection.flush()

    def switch_to_new_session(self) -> None:
        self.session_id, self._model = None, None
        self._options |= {"join": False, "latest": False}
        if self._peer:
            self._peer.close(LEFT)

    async def _stay_connected(self) -> str:
        """One connection, from start to end. Returns how it ended."""
        peer = self._peer = await connect(self._loop, self._start_server)
        peer.trace = self.trace
        self.sessions, self.lane, self.models = peer.use(SESSIONS), peer.use(LANE), peer.use(MODELS)
        peer.on(LANE, self._fold)
        peer.on(MODELS, self._fold_models)
        peer.on(SESSIONS, lambda event: peer.close(f"reported that the worker {event['reason']}"))
        with suppress(Disconnected):
            await self._attach()
            await self._watch(newest=None if self.replica else self.preview)
            if self.snapshot.get("partial"):
                await self._watch()
            self.attached.resolve(None)
        reason = await peer.closed
        if self.attached.done:
            self.attached = Future()
        if self.replica and self.snapshot["sessionId"] == self.session_id:  # After a switch it is the old one's.
            unused = not self.replica["transcript"]  # Then it may have no journal, and its model is known only here.
            model = self.replica["configuration"]["model"]
            self._options["create"], self._model = unused, model if unused and model["modelId"] else None
        self.on_lost()
        return reason

    async def _attach(self) -> None:
        os.umask(umask := os.umask(0o077))
        options: AttachOptions = {"protocol": PROTOCOL, "env": dict(os.environ), "umask": umask, **self._options}
        self._presentation_id, self._subscription_id = new_id(), ""
        named = self.session_id
        self.session_id = await self.sessions.attach(named, self._cwd, self._presentation_id, options)
        if not named:
            self._options["create"] = True  # Should the worker die now, the session has no journal yet.
        if self._model:
            keep_default = True
            checked(await self.lane.setModel(self._model, keep_default))

    async def _watch(self, newest: int | None = None) -> None:
        """First attach and rebase are the same: take a new subscription, then drop the old one.

        The worker holds back the events between `watch` and `start`, so none is missed and none comes twice.
        """
        opened = await self.lane.watch(self._presentation_id, newest)
        previous, self._subscription_id = self._subscription_id, opened["subscriptionId"]
        self.snapshot = opened["snapshot"]
        self.on_snapshot()
        await self.lane.start(self._subscription_id)
        if previous:
            await self.lane.unwatch(previous)

    async def _rebase(self) -> None:
        with suppress(Disconnected):  # The next connection watches anew.
            await self._watch()

    def _fold(self, payload: LaneEvent) -> None:
        if payload["subscriptionId"] == self._subscription_id:
            if reduce(self.snapshot["lane"], payload["event"]) == "rebase":
                self._loop.spawn(self._rebase())
            self.on_event(payload["event"])

    def _fold_models(self, event: ModelsEvent) -> None:
        if event["type"] == "state" and self.replica:
            self.snapshot["models"] = event["state"]
        self.on_models(event)


class Errand:
    """One prompt, followed to its answer, as `-p` does. It goes by the replica, so a reconnection changes nothing.

    With `on_event`, it passes the lane's events on, and stays until the `run_end`.
    """

    def __init__(self, client: Client, on_event: Callable[[Event], None] | None = None) -> None:
        self._client, self._pass_on = client, on_event
        self._id, self._text = new_id(), ""
        self._delivered = False  # The prompt is in the transcript.
        self._answer: Message | None = None
        self._moved_on = False  # The run has gone on to someone else's prompt.
        self._changed: Future[None] = Future()
        self._last_event = ""
        client.on_snapshot, client.on_event = self._on_snapshot, self._on_event

    async def ask(self, text: str) -> Message:
        await self._client.attached
        self._text = text
        await self._client.send("followUp", text, self._id)
        while not self._is_over():
            self._changed = Future()
            await self._changed
        lane, pass_on, self._pass_on = self._client.snapshot["lane"], self._pass_on, None
        result = lane.get("lastResult", {})
        if pass_on and self._last_event != "run_end" and not lane["operation"]:  # It was missed in an outage.
            end: Event = {"type": "run_end", "lane": "main", "runId": result["operationId"], "status": result["status"]}
            pass_on({**end, "error": result["error"]} if "error" in result else end)
        await self._withdraw()
        if self._answer and self._answer["stopReason"] in ("stop", "length"):
            return self._answer
        cause = (self._answer or {}).get("errorMessage") or result.get("error", {}).get("message")
        raise Failure(cause or "The run was aborted before it answered.")

    async def call_off(self) -> None:
        """Leave nothing of this prompt to resume later, and disturb no one else's."""
        if not self._text:
            return
        await self._client.send("followUp", self._text, self._id)  # Settles whether it arrived.
        await self._withdraw()
        if self._delivered and not self._answer and self._client.snapshot["lane"]["operation"]:
            keep_queued = True
            await self._client.insist(lambda: self._client.lane.abort(keep_queued))

    def _is_queued(self) -> bool:
        return any(queued["entryId"] == self._id for queued in self._client.snapshot["lane"]["queues"])

    async def _withdraw(self) -> None:
        if self._is_queued():
            await self._client.insist(lambda: self._client.lane.dequeue(self._id))

    def _is_over(self) -> bool:
        lane = self._client.snapshot["lane"]
        if lane["operation"]:
            taken_back = not self._delivered and not self._is_queued()
            return taken_back or (self._moved_on and not self._pass_on)
        return not self._is_queued() or is_stalled(lane)

    def _on_snapshot(self) -> None:
        transcript = self._client.snapshot["lane"]["transcript"]
        if any(entry["id"] == self._id for entry in transcript):
            self._delivered = False  # Find it again, so that nothing before it is taken for the answer.
        for entry in transcript:
            self._see(entry)
        self._changed.resolve(None)

    def _on_event(self, event: Event) -> None:
        if self._pass_on:
            self._pass_on(event)
        self._last_event = event["type"]
        if "entry" in event:
            self._see(event["entry"])
        self._changed.resolve(None)

    def _see(self, entry: Entry) -> None:
        message = entry.get("message", {})
        if entry["id"] == self._id:
            self._delivered = True
        elif self._delivered and self._answer:
            self._moved_on = self._moved_on or message.get("role") == "user"
        elif self._delivered and message.get("role") == "assistant" and not calls_of(message):
            self._answer = message
