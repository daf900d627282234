"""The protocol: everything that a presentation, the server and a worker have in common.

Three kinds of process talk JSON, one object to a line:

    presentation  <-- unix socket -->  server  <-- pipes -->  worker

A *worker* owns one session: its journal, its tools and its model. A *presentation* (a terminal, or `mini -p`) owns
nothing. The *server* starts workers and routes frames between the two. Any of them may be killed at any instant, and
three ideas make that harmless.

1. There is one state, and one function that changes it. A session's state is a *lane*. It changes only when `reduce`
   applies an event to it. The worker reduces each event, and so does every presentation, to a copy of its own: the
   *replica*. To get a replica a presentation *attaches* to the session, takes a snapshot with `lane.watch`, and lets
   the later events flow with `lane.start`.

2. What matters is written down before it is told. The events of the type `Journaled` go to the journal first; those of
   the type `Progress` say only what is happening just now. A new worker replays the journal through the same `reduce`,
   and looks at the lane to see what to do next. So there is no recovery code apart from the run loop itself.

3. A presentation mends everything in one way: it watches again. After a crash it connects, attaches and watches. When
   the conversation is rewound, which no event could describe, it watches too. That is a *rebase*.

A lane is idle or has one open *operation*: a *run* (from a prompt, through model replies and tool calls, to an answer),
a compaction, or a command that the user typed. These are an operation's states. Only journaled events move between
them, so a crash changes none: the last column is all that recovery means.

    state     event                         next      a new worker that finds this state
    --------  ----------------------------  --------  -----------------------------------------------
    idle      run_start, shell_start,       open      starts a run if input is queued, unless the last
              a manual compaction_start               run failed
    idle      navigation_end                idle
    open      entry_added                   open      takes the next step, and repeats no side effect
    open      operation_abort               aborting
    open      run_end, compaction_end,      idle
              shell_end
    aborting  entry_added                   aborting  gives each call a result, and ends the operation
    aborting  the same three ends           idle

The code waits with `async def`, but over a small Future, Task and Loop of its own. For the lesson it is enough to know
that a Future is a result to come, a Task runs one coroutine, and a Signal wakes all who wait each time it fires.

The lesson is Frames, State, Events, Services, The reducer, The peer and The client.
The appendices are An errand, Reading a lane, The connection, Tasks, The loop, Validation, Text, The state folder
and Surroundings.
"""

# Annotations are not postponed here, nor in the server or the worker: `typing` would compile them at every start.
import functools
import heapq
import itertools
import json
import math
import os
import re
import selectors
import time
import types
import typing
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, suppress
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NoReturn,
    NotRequired,
    Protocol,
    TypedDict,
    TypeVar,
    cast,
)

if TYPE_CHECKING:  # A worker starts sooner without what only the others need, so that is imported where it is used.
    import socket

PROTOCOL = 1

T = TypeVar("T")
Json = dict[str, Any]


class Failure(Exception):
    """Something expected went wrong. The message is written for the user and is shown with no traceback."""


class Disconnected(Failure):
    """The connection closed, so a call in flight may or may not have taken effect."""


# --- Frames ---
# There are two verbs. A *call* asks a question and gets one answer, matched by its id. An *event* tells, and gets none.
# So a call may wait for an hour while events flow past it. Both ends of a connection may use both verbs: the server
# is called by presentations, calls workers, and can be called by them.

CallId = int | str

CallFrame = TypedDict(
    "CallFrame",
    {
        "kind": Literal["call"],
        "id": CallId,
        "method": str,  # "service.name"
        "args": list[Any],
        "from": NotRequired[str],  # The presentation's id, which the server adds when it forwards.
    },
)


class ResultFrame(TypedDict):
    kind: Literal["result"]
    id: CallId
    result: NotRequired[Any]


class ErrorFrame(TypedDict):
    kind: Literal["error"]
    id: CallId
    error: str


class CancelFrame(TypedDict):
    """The caller has stopped waiting."""

    kind: Literal["cancel"]
    id: CallId


class EventFrame(TypedDict):
    kind: Literal["event"]
    service: str
    payload: NotRequired[Any]
    to: NotRequired[str]  # One presentation's id. Without it, the event is for all that are attached.


class AnnounceFrame(TypedDict):
    """The services that the sender provides. The server routes by it."""

    kind: Literal["announce"]
    services: list[str]


class PingFrame(TypedDict):
    """A dead process closes its connection, but a wedged one only goes silent."""

    kind: Literal["ping"]


Frame = CallFrame | ResultFrame | ErrorFrame | CancelFrame | EventFrame | AnnounceFrame | PingFrame


# --- State ---
# Blocks make a message, and a message makes an *entry*. Each entry names its parent, so a session is a tree. The *tip*
# is the entry that the next one will follow, and the *transcript* is the way to the tip from the last compaction.
# Times are milliseconds since the epoch.


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str
    opaque: NotRequired[Json]  # What the model that made the block needs back. It never leaves the worker.


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    opaque: NotRequired[Json]


class ToolCall(TypedDict):
    type: Literal["toolCall"]
    id: str
    name: str
    arguments: Json
    invalid: NotRequired[str]  # Why the arguments could not be read.
    received: NotRequired[int]  # While it streams: how many characters of the arguments have come.
    opaque: NotRequired[Json]


class ImageBlock(TypedDict):
    type: Literal["image"]
    data: str  # Base64, and empty outside the worker.
    mimeType: str


ReplyBlock = TextBlock | ThinkingBlock | ToolCall
ResultBlock = TextBlock | ImageBlock
Block = TextBlock | ThinkingBlock | ToolCall | ImageBlock


class Usage(TypedDict):
    """Counts of tokens. `input` leaves out those that were read from a cache or written to one."""

    input: int
    output: int
    cacheRead: int
    cacheWrite: int
    totalTokens: int
    cost: NotRequired[float]  # In dollars, where a price is known.


class ShellResult(TypedDict):
    command: str
    output: str
    isError: bool


class UserMessage(TypedDict):
    role: Literal["user"]
    content: list[TextBlock]
    shell: NotRequired[ShellResult]  # Not a prompt but a command that the user ran, which `content` describes.


StopReason = Literal["pending", "stop", "toolUse", "length", "error", "aborted"]


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: list[ReplyBlock]
    provider: str
    model: str
    api: str
    usage: Usage
    stopReason: StopReason
    errorMessage: NotRequired[str]


class ToolDetails(TypedDict, total=False):
    """What a presentation can show of a result, beyond the text that the model gets."""

    diff: str  # Rows such as "-41 old", "+41 new" and " 42 same".
    firstChangedLine: int
    lines: int
    repeated: int  # How many times in a row the same call has had this result.
    clipped: bool  # A compaction has shortened the text.


class ToolResultMessage(TypedDict):
    role: Literal["toolResult"]
    toolCallId: str
    toolName: str
    content: list[ResultBlock]
    isError: bool
    details: NotRequired[ToolDetails]


Message = UserMessage | AssistantMessage | ToolResultMessage


class ChangedFile(TypedDict):
    path: str
    undoable: bool  # False in a session from before the journal was an undo log.


class MessageEntry(TypedDict):
    type: Literal["message"]
    id: str
    parentId: str | None
    timestamp: int
    message: Message
    changed: NotRequired[ChangedFile]  # Only in the answer to `lane.branch`.


class CompactionEntry(TypedDict):
    """For the model, this stands in for every entry before it."""

    type: Literal["compaction"]
    id: str
    parentId: str | None
    timestamp: int
    summary: str
    prompts: NotRequired[list[str]]  # The user's own words, oldest first.
    changedFiles: NotRequired[list[str]]
    retainedTail: list[Message]  # The newest messages, which were not summarised.
    tokensBefore: int


Entry = MessageEntry | CompactionEntry
InputKind = Literal["steer", "followUp"]  # To enter before the next request, or when the run would otherwise end.


class Queued(TypedDict):
    entryId: str
    kind: InputKind
    type: Literal["message"]
    message: UserMessage


class PartialResult(TypedDict):
    content: list[TextBlock]


class RunningTool(TypedDict):
    status: Literal["running"]
    toolCallId: str
    toolName: str
    args: Json
    startedAt: int
    result: NotRequired[PartialResult]


class Retry(TypedDict):
    attempt: int
    maxAttempts: int
    nextAttemptAt: int
    error: str


OperationKind = Literal["run", "compaction", "shell"]
EndStatus = Literal["completed", "failed", "aborted"]


class Operation(TypedDict):
    id: str
    kind: OperationKind
    startedAt: int
    fromTipId: str | None
    status: Literal["open", "aborting"]
    runningTools: list[RunningTool]
    streamingMessage: NotRequired[AssistantMessage]
    retry: NotRequired[Retry]
    resumed: NotRequired[bool]
    compacting: NotRequired[bool]


class Problem(TypedDict):
    message: str


class OperationResult(TypedDict):
    operationId: str
    kind: OperationKind
    tipId: str | None
    status: EndStatus
    error: NotRequired[Problem]
    resumed: NotRequired[bool]


class ModelRef(TypedDict):
    """Both are empty while there is no model to use."""

    provider: str
    modelId: str


THINKING_LEVELS = ("off", "low", "medium", "high", "xhigh")


class Configuration(TypedDict):
    model: ModelRef
    thinkingLevel: str
    activeToolNames: list[str]


class Stats(TypedDict):
    messageCount: int
    usage: Usage


class LaneState(TypedDict):
    lane: Literal["main"]
    transcript: list[Entry]
    tipId: str | None
    configuration: Configuration
    stats: Stats
    operation: Operation | None
    lastResult: NotRequired[OperationResult]
    queues: list[Queued]
    faulted: bool


# --- Events ---
# Each event is one change to a lane, and its type decides whether it is journaled. A message is first streamed, which
# is progress, and then added as an entry, which is not. So what a crash loses is exactly what can be asked for again.


class Stamped(TypedDict):
    """What the worker adds to every event that it sends."""

    lane: NotRequired[Literal["main"]]


class Starting(Stamped):
    runId: str  # The operation's id, whatever its kind.
    startedAt: int


class Ending(Stamped):
    runId: str
    status: EndStatus
    error: NotRequired[Problem]
    tipId: str | None
    endedAt: int


class RunStart(Starting):
    type: Literal["run_start"]


class RunEnd(Ending):
    type: Literal["run_end"]


CompactionReason = Literal["manual", "threshold", "overflow"]


class CompactionStart(Starting):
    """A manual one is an operation. Any other is a step of a run, which stays the operation."""

    type: Literal["compaction_start"]
    reason: CompactionReason


class CompactionEnd(Ending):
    type: Literal["compaction_end"]


class ShellStart(Starting):
    type: Literal["shell_start"]
    command: str
    entryId: str  # Of the entry that will hold its output.


class ShellEnd(Ending):
    type: Literal["shell_end"]


class OperationAbort(Stamped):
    type: Literal["operation_abort"]
    operationId: str
    queues: list[Queued]  # What stays queued. It is part of this event so that the two happen together.


class EntryAdded(Stamped):
    type: Literal["entry_added"]
    entry: Entry
    runId: NotRequired[str]


class QueueUpdate(Stamped):
    type: Literal["queue_update"]
    queues: list[Queued]


class UsageUpdate(Stamped):
    type: Literal["usage"]
    totals: Usage


class ModelUpdate(Stamped):
    type: Literal["config_update"]
    property: Literal["model"]
    value: ModelRef


class LevelUpdate(Stamped):
    type: Literal["config_update"]
    property: Literal["thinkingLevel"]
    value: str


class ToolsUpdate(Stamped):
    type: Literal["config_update"]
    property: Literal["activeToolNames"]
    value: list[str]


class NavigationEnd(Stamped):
    """The tip moved, so every replica must watch again."""

    type: Literal["navigation_end"]
    tipId: str | None


class OfOperation(Stamped):
    runId: NotRequired[str]  # The worker adds it, as it does `lane`.


class RunResume(OfOperation):
    """A new worker has taken up the open operation."""

    type: Literal["run_resume"]


class MessageStart(OfOperation):
    type: Literal["message_start"]
    message: AssistantMessage  # With no content yet.


class MessageDelta(OfOperation):
    """Either a new block, or text to append to the block at `index`."""

    type: Literal["message_delta"]
    index: int
    block: NotRequired[ReplyBlock]
    delta: NotRequired[str]


class CallProgress(OfOperation):
    """A call's arguments come only with its entry. Until then, this says how much of them has arrived."""

    type: Literal["call_progress"]
    index: int
    received: int


class MessageEnd(OfOperation):
    """Discard the streamed message. If it is to be kept, an entry follows."""

    type: Literal["message_end"]


class ToolStart(OfOperation):
    type: Literal["tool_start"]
    toolCallId: str
    toolName: str
    args: Json
    startedAt: int


class ToolUpdate(OfOperation):
    type: Literal["tool_update"]
    toolCallId: str
    toolName: str
    partialResult: PartialResult


class Retrying(OfOperation):
    attempt: int  # The coming one.
    maxAttempts: int
    notBefore: int
    errorMessage: str


class RetryScheduled(Retrying):
    type: Literal["retry_scheduled"]


class RetryStart(Retrying):
    type: Literal["retry_start"]


class Fault(OfOperation):
    """The journal cannot be written."""

    type: Literal["fault"]
    message: str


class Notice(OfOperation):
    """A warning for the user. It changes nothing."""

    type: Literal["notice"]
    message: str


StartEvent = RunStart | CompactionStart | ShellStart
EndEvent = RunEnd | CompactionEnd | ShellEnd
ConfigUpdate = ModelUpdate | LevelUpdate | ToolsUpdate
Journaled = (
    EntryAdded | UsageUpdate | StartEvent | EndEvent | OperationAbort | QueueUpdate | ConfigUpdate | NavigationEnd
)
MessageProgress = MessageStart | MessageDelta | CallProgress | MessageEnd
Progress = RunResume | MessageProgress | ToolStart | ToolUpdate | RetryScheduled | RetryStart | Fault | Notice
Event = Journaled | Progress


# --- Services ---
# A service is a set of methods and a type of event, under a name. Its contract is a Protocol, and a token ties the
# three together. mypy holds both the provider and the caller to the contract, and the peer holds the wire to it.

Api = TypeVar("Api")
Payload = TypeVar("Payload")


class Token(Generic[Api, Payload]):
    """Names a service. One end calls `peer.provide(LANE, service)`, and the other `await peer.use(LANE).steer("x")`.

    A contract's methods are `async`, and take and return JSON types. One that has a keyword-only `caller` is given the
    id of the presentation that called it.
    """

    def __init__(self, name: str, contract: type) -> None:
        self.name = name
        self.methods = {name: getattr(contract, name) for name in dir(contract) if not name.startswith("_")}

    def event(self, payload: Payload, to: str | None = None) -> EventFrame:
        frame: EventFrame = {"kind": "event", "service": self.name, "payload": payload}
        if to:
            frame["to"] = to
        return frame

    def invoke(self, service: Api, method: str, args: list[Any], caller: str | None) -> Awaitable[Any]:
        if method not in self.methods:
            raise Failure(f"Unknown method {self.name}.{method}; {self.name} has: {', '.join(self.methods)}.")
        validate_arguments(args, self.methods[method], f"Bad arguments: {self.name}.{method}")
        implementation: Callable[..., Awaitable[Any]] = getattr(service, method)
        if "caller" in keyword_names(self.methods[method]):
            return implementation(*args, caller=caller)
        return implementation(*args)


class Outcome(TypedDict):
    """The answer to a *command*: a call that can be refused for an ordinary reason, such as a busy lane."""

    ok: bool
    error: NotRequired[str]
    queued: NotRequired[list[str]]  # The texts that were taken off the queue.
    restored: NotRequired[list[str]]  # The files that were put back,
    left: NotRequired[list[str]]  # and those that could not be.


class SessionInfo(TypedDict):
    id: str
    path: str
    cwd: str
    createdAt: int
    updatedAt: int
    title: str


class Choices(TypedDict, total=False):
    """What a presentation can set as it attaches. The worker applies it before any paused run resumes."""

    tools: list[str]
    model: ModelRef  # The default for new sessions stays as it is.


class AttachOptions(Choices, total=False):
    protocol: int
    # Which session, when no id is given:
    join: bool  # the one that a terminal has open in this directory,
    latest: bool  # or the one that was last used there.
    create: bool  # With an id: make the session if it was never stored.
    # What kind of presentation this is:
    print: bool  # a script's, which invites no one to join;
    screen: bool  # one that a person is looking at;
    patient: bool  # one that may be suspended or blocked, and so is never dropped for silence.
    # How to start a worker, should one be needed:
    command: list[str]
    env: dict[str, str]
    umask: int
    openFiles: int


class WorkerLost(TypedDict):
    """The connection closes next."""

    type: Literal["worker_lost"]
    reason: str


class EventsLost(TypedDict):
    """A patient presentation read nothing for so long that the server stopped keeping events for it. Watch again."""

    type: Literal["events_lost"]


SessionsEvent = WorkerLost | EventsLost | Notice


class CatalogApi(Protocol):
    """The part of `sessions` that the server provides to workers too."""

    async def list(self, cwd: str | None = None) -> "list[SessionInfo]": ...  # Unquoted, 3.14 finds this method.


class SessionsApi(CatalogApi, Protocol):
    """The server provides it to presentations."""

    async def attach(
        self, session_id: str | None, cwd: str, presentation_id: str, options: AttachOptions | None = None
    ) -> str: ...
    async def suspend(self) -> None: ...  # mini's own presentations attach as `patient` instead.
    async def others(self) -> int: ...
    async def standIn(self) -> None: ...


class ModelInfo(ModelRef):
    name: str
    contextWindow: int


class Account(TypedDict):
    """One way to log in to a provider."""

    id: str
    name: str
    authType: Literal["api_key", "oauth"]
    configured: bool
    interactive: bool
    local: bool
    stored: bool
    source: NotRequired[str]  # Where its key comes from.


class ModelsState(TypedDict):
    models: list[ModelInfo]
    accounts: list[Account]
    refreshing: bool
    error: NotRequired[str]


class Snapshot(TypedDict):
    sessionId: str
    cwd: str
    sessionPath: str
    lane: LaneState
    models: ModelsState
    partial: NotRequired[bool]  # The transcript lacks its older entries.


class Watch(TypedDict):
    subscriptionId: str
    snapshot: Snapshot


class LaneEvent(TypedDict):
    subscriptionId: str
    event: Event


class LaneApi(Protocol):
    """A worker provides it. Input is named by its sender, with `entry_id`, so that sending it twice is harmless."""

    async def watch(self, presentation_id: str, newest: int | None = None, *, caller: str | None = None) -> Watch: ...
    async def start(self, subscription_id: str) -> None: ...
    async def unwatch(self, subscription_id: str) -> None: ...
    async def prompt(self, text: str, entry_id: str | None = None) -> Outcome: ...
    async def steer(self, text: str, entry_id: str | None = None) -> Outcome: ...
    async def followUp(self, text: str, entry_id: str | None = None) -> Outcome: ...
    async def shell(self, command: str, entry_id: str | None = None) -> Outcome: ...
    async def abort(self, keep_queued: bool = False) -> Outcome: ...
    async def dequeue(self, entry_id: str | None = None) -> Outcome: ...
    async def compact(self) -> Outcome: ...
    async def branch(self, tip_id: str | None = None) -> list[Entry]: ...
    async def navigate(self, entry_id: str | None, restore_files: bool = False) -> Outcome: ...
    async def setModel(self, model: ModelRef, keep_default: bool = False) -> Outcome: ...
    async def setThinkingLevel(self, level: str) -> Outcome: ...


class ModelsChanged(TypedDict):
    type: Literal["state"]
    state: ModelsState


class Question(TypedDict):
    type: Literal["secret", "text", "manual_code"]
    message: str


class LoginPrompt(TypedDict):
    """Answer it with `models.authReply`."""

    type: Literal["prompt"]
    requestId: str
    request: Question


class LoginPage(TypedDict):
    type: Literal["auth_url"]
    url: str


class LoginProgress(TypedDict):
    type: Literal["progress"]
    message: str


class LoginNotice(TypedDict):
    type: Literal["notice"]
    notice: LoginPage | LoginProgress


ModelsEvent = ModelsChanged | LoginPrompt | LoginNotice


class ModelsApi(Protocol):
    """A worker provides it."""

    async def refresh(self) -> Outcome: ...
    async def login(self, provider_id: str, auth_type: str, *, caller: str | None = None) -> Outcome: ...
    async def logout(self, provider_id: str) -> Outcome: ...
    async def authReply(self, request_id: str, answer: str | None, *, caller: str | None = None) -> None: ...


class WorkerApi(Protocol):
    """A worker provides it, for the server alone."""

    async def describe(
        self, state_folder: str, journal_path: str, cwd: str, choices: Choices | None = None
    ) -> Json: ...
    async def detach(self, presentation_id: str) -> None: ...


SESSIONS: Token[SessionsApi, SessionsEvent] = Token("sessions", SessionsApi)
CATALOG: Token[CatalogApi, None] = Token("sessions", CatalogApi)
LANE: Token[LaneApi, LaneEvent] = Token("lane", LaneApi)
MODELS: Token[ModelsApi, ModelsEvent] = Token("models", ModelsApi)
WORKER: Token[WorkerApi, None] = Token("worker", WorkerApi)


# --- The reducer ---
# A lane is either changed by `reduce` or replaced whole, in the worker and in every replica. They start from the same
# snapshot and get the same events in the same order, so they cannot disagree. It does no I/O, and ignores an event
# that it does not know.


def reduce(lane: LaneState, event: Event) -> Literal["rebase"] | None:
    """Apply one event. "rebase" means that the transcript is now wrong, and the lane must be replaced."""
    operation = lane["operation"]
    match event["type"]:
        case "compaction_start" if event["reason"] != "manual":
            if operation:
                operation["compacting"] = True
        case "compaction_end" if operation and operation["kind"] == "run":
            operation["compacting"] = False
        case "run_start" | "compaction_start" | "shell_start":
            start_operation(lane, event)
        case "run_end" | "compaction_end" | "shell_end":
            if operation:
                end_operation(lane, operation, event)
        case "operation_abort":
            if operation:
                operation["status"] = "aborting"
                lane["queues"] = event["queues"]
        case "entry_added":
            add_entry(lane, event["entry"])
        case "queue_update":
            lane["queues"] = event["queues"]
        case "usage":
            lane["stats"]["usage"] = event["totals"]
        case "config_update":
            cast("Json", lane["configuration"])[event["property"]] = event["value"]
        case "fault":
            lane["faulted"] = True
        case "navigation_end":
            lane["operation"] = None
            lane["tipId"] = event["tipId"]
            return "rebase"  # The new branch may hold entries that a replica has never seen.
        case _ if operation:
            show_progress(operation, event)
    return None


def start_operation(lane: LaneState, event: StartEvent) -> None:
    lane["faulted"] = False
    lane["operation"] = {
        "id": event["runId"],
        "kind": cast("OperationKind", event["type"].removesuffix("_start")),
        "startedAt": event["startedAt"],
        "fromTipId": lane["tipId"],
        "status": "open",
        "runningTools": [],
    }


def end_operation(lane: LaneState, operation: Operation, event: EndEvent) -> None:
    result: OperationResult = {
        "operationId": operation["id"],
        "kind": operation["kind"],
        "tipId": lane["tipId"],
        "status": event["status"],
    }
    if "error" in event:
        result["error"] = event["error"]
    if "resumed" in operation:
        result["resumed"] = True
    lane["lastResult"] = result
    lane["operation"] = None


def add_entry(lane: LaneState, entry: Entry) -> None:
    lane["tipId"] = entry["id"]
    if entry["type"] == "compaction":
        lane["transcript"] = [entry]
        return
    lane["transcript"].append(entry)
    lane["stats"]["messageCount"] += 1
    # Input leaves the queue and enters the transcript by this one event, so a crash can neither lose nor double it.
    lane["queues"] = [queued for queued in lane["queues"] if queued["entryId"] != entry["id"]]
    if lane["operation"]:
        lane["operation"]["runningTools"] = []  # Tools run one at a time, and the next entry is the result.


def show_progress(operation: Operation, event: Event) -> None:
    match event["type"]:
        case "run_resume":
            operation["resumed"] = True
            operation.pop("compacting", None)
        case "message_start":
            operation["streamingMessage"] = {**event["message"], "content": []}
        case "message_delta":
            add_delta(operation["streamingMessage"]["content"], event)
        case "call_progress":
            call = cast("ToolCall", operation["streamingMessage"]["content"][event["index"]])
            call["received"] = event["received"]
        case "message_end":
            operation.pop("streamingMessage", None)
        case "tool_start":
            tool: RunningTool = {
                "status": "running",
                "toolCallId": event["toolCallId"],
                "toolName": event["toolName"],
                "args": event["args"],
                "startedAt": event["startedAt"],
            }
            operation["runningTools"] = [tool]
        case "tool_update":
            operation["runningTools"][0]["result"] = event["partialResult"]
        case "retry_scheduled":
            operation["retry"] = {
                "attempt": event["attempt"],
                "maxAttempts": event["maxAttempts"],
                "nextAttemptAt": event["notBefore"],
                "error": event["errorMessage"],
            }
        case "retry_start":
            operation.pop("retry", None)


def add_delta(content: list[ReplyBlock], event: MessageDelta) -> None:
    if "block" in event:
        content.append(event["block"].copy())  # A copy, since it will grow and others may hold the event.
        return
    block = content[event["index"]]
    if block["type"] == "text":
        block["text"] += event["delta"]
    elif block["type"] == "thinking":
        block["thinking"] += event["delta"]


def is_stalled(lane: LaneState) -> bool:
    """Whether the lane is idle after a failed run. What is queued then waits to be taken back; it starts nothing."""
    if lane["operation"]:
        return False
    result = lane.get("lastResult")
    run_failed = result is not None and result["kind"] == "run" and result["status"] == "failed"
    return run_failed or lane["faulted"]


# --- The peer ---
# Each end of a connection is a Peer, and both ends are alike. Its one rule is to answer what it provides and pass on
# the rest, which is all that makes the server a router. A call's handler is a task. A `cancel` frame or a closed
# connection cancels that task, and a cancelled task cancels the call that it was waiting on. So giving up travels
# from a presentation, through the server, to the worker, with no code of its own.

PING_S = 5
DEAD_S = 15
BACKED_UP_BYTES = 8 << 20

Trace = Callable[[Literal["sent", "received"], Frame], None]


class Peer:
    """Owns a connection, the calls that it waits on, and the calls that it is answering.

    `forward` takes the calls that are not provided here, and `relay` the events that nobody here listens to.
    """

    def __init__(
        self,
        loop: "Loop",
        ends: tuple[int, int],
        name: str,
        *,
        forward: Callable[[str, list[Any]], Awaitable[Any]] | None = None,
        relay: Callable[[EventFrame], None] | None = None,
        trace: Trace | None = None,
        max_backlog: int | None = None,
    ) -> None:
        self.name = name  # Of the other end, for messages.
        self.announced: list[str] = []
        self.closed: Future[str] = Future()  # With how it ended.
        self._loop = loop
        self._forward = forward
        self._relay = relay
        self._trace = trace
        self._provided: dict[str, tuple[Token[Any, Any], object]] = {}
        self._listeners: dict[str, Callable[[Any], None]] = {}
        self._waiting: dict[CallId, Future[Any]] = {}
        self._answering: dict[CallId, Task] = {}
        self._last_id = 0
        self._excused: Literal["no", "until its next frame", "always"] = "no"
        self._heartbeat = loop.later(PING_S, self._beat)
        self._connection = Connection(loop, ends, self._receive, self._on_close, max_backlog or MAX_FRAME_BYTES)

    def provide(self, token: Token[Api, Any], service: Api) -> None:
        self._provided[token.name] = (token, service)
        self.send({"kind": "announce", "services": list(self._provided)})

    def use(self, token: Token[Api, Any], timeout: float | None = None) -> Api:
        """The other end's service, as an object. Timeouts are opt-in, since a run has no bounded length."""
        return remote(token, functools.partial(self.call, timeout=timeout))

    def on(self, token: Token[Any, Payload], listener: Callable[[Payload], None]) -> None:
        self._listeners[token.name] = listener

    async def call(self, method: str, args: list[Any], sender: str | None = None, timeout: float | None = None) -> Any:
        if self.closed.done:
            raise Disconnected(f"The {self.name} is not connected.")
        self._last_id += 1
        frame: CallFrame = {"kind": "call", "id": self._last_id, "method": method, "args": args}
        if sender:
            frame["from"] = sender
        self.send(frame)
        reply: Future[Any] = Future()
        self._waiting[frame["id"]] = reply
        try:
            if not await self._loop.settles(reply, within=timeout):
                raise Failure(f"{method} got no answer in {timeout:g} s.")
            return reply.result()
        finally:
            if self._waiting.pop(frame["id"], None):  # Timed out or cancelled: the other end can stop too.
                self.send({"kind": "cancel", "id": frame["id"]})

    def send(self, frame: Frame) -> None:
        self._connection.write(encode_frame(frame))
        if self._trace:
            self._trace("sent", frame)

    def excuse_silence(self, how_long: Literal["until its next frame", "always"]) -> None:
        if self._excused != "always":
            self._excused = how_long

    def is_backed_up(self) -> bool:
        """Whether the other end has stopped, with much left to read."""
        return self._connection.backlog > BACKED_UP_BYTES and self._connection.silent_for() > DEAD_S

    def close(self, reason: str = "was disconnected") -> None:
        self._connection.close(reason)

    def _receive(self, line: bytes) -> None:
        frame = parse_frame(line)
        if frame is None or (frame["kind"] == "call" and frame["id"] in self._answering):
            self.close("sent a malformed frame")
            return
        if self._excused == "until its next frame":
            self._excused = "no"
        if self._trace:
            self._trace("received", frame)
        match frame["kind"]:
            case "call":
                task = self._loop.task(self._answer(frame))
                self._answering[frame["id"]] = task
                task.step()
            case "result" if frame["id"] in self._waiting:
                self._waiting.pop(frame["id"]).resolve(frame.get("result"))
            case "error" if frame["id"] in self._waiting:
                self._waiting.pop(frame["id"]).fail(Failure(frame["error"]))
            case "cancel" if frame["id"] in self._answering:
                self._answering[frame["id"]].cancel()
            case "event" if frame["service"] in self._listeners:
                self._listeners[frame["service"]](frame.get("payload"))
            case "event" if self._relay:
                self._relay(frame)
            case "announce":
                self.announced = frame["services"]

    async def _answer(self, call: CallFrame) -> None:
        try:
            self.send({"kind": "result", "id": call["id"], "result": await self._dispatch(call)})
        except Cancelled:
            self.send({"kind": "error", "id": call["id"], "error": "Cancelled."})
        except Exception as error:
            self.send({"kind": "error", "id": call["id"], "error": explain(error)})
        finally:
            del self._answering[call["id"]]

    async def _dispatch(self, call: CallFrame) -> Any:
        """The routing rule: answer what is provided here, and forward the rest."""
        name, _, method = call["method"].partition(".")
        if name in self._provided:
            token, service = self._provided[name]
            return await token.invoke(service, method, call["args"], call.get("from"))
        if self._forward:
            return await self._forward(call["method"], call["args"])
        raise Failure(f"No service {name!r}: this end has {list(self._provided)}, the {self.name} {self.announced}.")

    def _beat(self) -> None:
        self._heartbeat = self._loop.later(PING_S, self._beat)
        if self._excused != "no" or self._connection.silent_for() < DEAD_S:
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


def remote(token: Token[Api, Any], call: Callable[[str, list[Any]], Awaitable[Any]]) -> Api:
    """An object that turns `lane.steer("x")` into `call("lane.steer", ["x"])`."""

    def stub(method: str) -> Callable[..., Awaitable[Any]]:
        return lambda *args, **named: call(f"{token.name}.{method}", in_order(token.methods[method], args, named))

    return cast("Api", types.SimpleNamespace(**{method: stub(method) for method in token.methods}))


# --- The client ---
# A presentation's half of a session. It connects, attaches and watches, and when the connection ends, for whatever
# reason, it does all three again. A call that was in flight then may or may not have happened, so the calls that
# matter are safe to repeat, and `insist` repeats them.

RECONNECT_DELAYS_S = (0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # One for each try that made no progress.
STEADY_IDLE_S = 1
STEADY_BUSY_S = 60
LEFT = "was left for a new session"


class Observer:
    """Whatever follows a client. Override what you need, and add it to `client.observers`."""

    def on_snapshot(self) -> None:
        """The replica was replaced."""

    def on_event(self, event: Event) -> None:
        """The replica has taken this event."""

    def on_models(self, event: ModelsEvent) -> None:
        """The catalog changed, or a login has something to say."""

    def on_notice(self, message: str) -> None:
        """The server or the worker has something to tell the user."""

    def on_lost(self) -> None:
        """The connection ended. The replica stays as it was until the next snapshot."""


class Client:
    """Owns the connection and the replica. Spawn `run`, and then call through `sessions`, `lane` and `models`.

    With `preview`, the first snapshot has only that many entries, to have something to show while the rest loads.
    """

    def __init__(
        self,
        loop: "Loop",
        start_server: Callable[[], object],
        session_id: str | None = None,
        options: AttachOptions | None = None,
        model: ModelRef | None = None,
        *,
        preview: int | None = None,
        trace: Trace | None = None,
    ) -> None:
        self.session_id = session_id
        self.options: AttachOptions = {**(options or {})}  # For the next attach.
        if model:
            self.options["model"] = model
        self.observers: list[Observer] = []
        self.connected = False  # Attached, with a replica that is up to date.
        self.connections = 0  # How many times that has become so.
        self.sessions = remote(SESSIONS, self._call)
        self.lane = remote(LANE, self._call)
        self.models = remote(MODELS, self._call)
        self._loop = loop
        self._start_server = start_server
        self._preview = preview
        self._trace = trace
        self._cwd = os.getcwd()
        self._peer: Peer | None = None
        self._snapshot: Snapshot | None = None
        self._presentation_id = ""
        self._subscription_id = ""
        self._has_gap = False  # The server dropped some events, so the rest are ignored until the next snapshot.
        self._failure: Failure | None = None  # Why `run` has ended.
        self._became_connected = Signal()

    @property
    def snapshot(self) -> Snapshot:
        if not self._snapshot:
            raise Failure("The session is not open yet.")
        return self._snapshot

    @property
    def replica(self) -> LaneState | None:
        return self._snapshot["lane"] if self._snapshot else None

    async def run(self) -> NoReturn:
        """Stay attached. Raises Failure when the server refuses, or after several tries that got nowhere."""
        self._failure = None
        try:
            await self._reconnect_until_hopeless()
        except Failure as failure:
            self._failure = failure
            raise

    async def _reconnect_until_hopeless(self) -> NoReturn:
        fruitless = 0
        tip = None
        while True:
            began = self._loop.time()
            connections_before = self.connections
            reason = await self._stay_connected()
            if self.connections > connections_before:
                lane = self.snapshot["lane"]
                if reason == LEFT or made_progress(lane, tip, self._loop.time() - began):
                    fruitless = 0
                tip = lane["tipId"]
            if fruitless == len(RECONNECT_DELAYS_S):
                raise Failure(f"Gave up after {fruitless} tries: the server {reason}. See {state_path('server.log')}.")
            await self._loop.sleep(RECONNECT_DELAYS_S[fruitless])
            fruitless += 1

    async def _stay_connected(self) -> str:
        """One connection, from start to end. Returns how it ended."""
        peer = Peer(self._loop, await connect(self._loop, self._start_server), "server", trace=self._trace)
        peer.on(LANE, self._fold)
        peer.on(MODELS, self._fold_models)
        peer.on(SESSIONS, self._hear_server)
        self._peer = peer
        try:
            with suppress(Disconnected):
                await self._attach()
                await self._watch_whole()
                self.connected = True
                self.connections += 1
                self._became_connected.fire()
            reason = await peer.closed
        finally:
            self.connected = False
            peer.close()
        self._prepare_to_attach_again()
        for observer in list(self.observers):
            observer.on_lost()
        return reason

    async def _attach(self) -> None:
        self._presentation_id = new_id()
        self._subscription_id = ""
        options: AttachOptions = {"protocol": PROTOCOL, **what_commands_inherit(), **self.options}
        named = self.session_id
        self.session_id = await self.sessions.attach(named, self._cwd, self._presentation_id, options)
        if not named:
            self.options["create"] = True  # Should the worker die now, the session has no journal yet.

    async def _watch(self, newest: int | None = None) -> None:
        """First attach and rebase are the same: take a new subscription, then drop the old one.

        The worker holds back the events between `watch` and `start`, so none is missed and none comes twice.
        """
        opened = await self.lane.watch(self._presentation_id, newest)
        previous = self._subscription_id
        self._subscription_id = opened["subscriptionId"]
        self._snapshot = opened["snapshot"]
        self._has_gap = False
        for observer in list(self.observers):
            observer.on_snapshot()
        await self.lane.start(opened["subscriptionId"])
        if previous:
            await self.lane.unwatch(previous)

    def _fold(self, payload: LaneEvent) -> None:
        if payload["subscriptionId"] != self._subscription_id or self._has_gap:
            return  # The old subscription's last events are in the new snapshot already, or will come again.
        event = payload["event"]
        if reduce(self.snapshot["lane"], event) == "rebase":
            self._loop.spawn(self._rebase())
        for observer in list(self.observers):
            observer.on_event(event)
            if event["type"] == "notice":
                observer.on_notice(event["message"])

    async def _rebase(self) -> None:
        with suppress(Disconnected):  # The next connection watches anew.
            await self._watch()

    async def until_connected(self) -> None:
        while not self.connected:
            if self._failure:
                raise self._failure
            await self._became_connected.wait()

    async def insist(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call that is safe to repeat, again after each lost connection. It is safe only in the same session."""
        await self.until_connected()
        session_id = self.session_id
        while self.session_id == session_id:
            with suppress(Disconnected):
                return await call()
            await self.until_connected()
        raise Failure("The session was left before it had answered.")

    async def command(self, call: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Like `insist`, and a refusal raises Failure."""
        return checked(await self.insist(call))

    async def send(self, kind: InputKind, text: str, entry_id: str) -> None:
        """Return once the input is durable. On an idle lane it starts a run."""
        method = self.lane.steer if kind == "steer" else self.lane.followUp
        await self.command(lambda: method(text, entry_id))

    async def whole_branch(self) -> list[Entry]:
        """Every entry from the first to the tip. A branch too long for one frame comes in parts, newest first."""
        entries = await self.insist(self.lane.branch)
        while entries and entries[0]["parentId"]:
            entries = await self.insist(functools.partial(self.lane.branch, entries[0]["parentId"])) + entries
        return entries

    def switch_to_new_session(self) -> None:
        self.session_id = None
        self.options.pop("model", None)
        self.options["join"] = False
        self.options["latest"] = False
        if self._peer:
            self._peer.close(LEFT)

    async def _call(self, method: str, args: list[Any]) -> Any:
        if not self._peer:
            raise Disconnected("The server is not connected.")
        return await self._peer.call(method, args)

    async def _watch_whole(self) -> None:
        if self._preview and not self._snapshot:
            await self._watch(self._preview)
            if not self.snapshot.get("partial"):
                return
        await self._watch()

    def _prepare_to_attach_again(self) -> None:
        """Ask for the session as it is now, so that a choice made at the start does not undo a later one.

        A session has no journal until its first input. If its worker is lost before that, it has to be made again.
        """
        if not self._snapshot or self._snapshot["sessionId"] != self.session_id:
            return
        lane = self._snapshot["lane"]
        unused = not lane["transcript"]
        self.options["create"] = unused
        self.options.pop("model", None)
        if unused and lane["configuration"]["model"]["modelId"]:
            self.options["model"] = lane["configuration"]["model"]
        if "tools" in self.options:
            self.options["tools"] = lane["configuration"]["activeToolNames"]

    def _fold_models(self, event: ModelsEvent) -> None:
        if event["type"] == "state" and self._snapshot:
            self._snapshot["models"] = event["state"]
        for observer in list(self.observers):
            observer.on_models(event)

    def _hear_server(self, event: SessionsEvent) -> None:
        if event["type"] == "worker_lost" and self._peer:
            self._peer.close(f"reported that the worker {event['reason']}")
        elif event["type"] == "events_lost":
            self._has_gap = True
            self._loop.spawn(self._rebase())
        elif event["type"] == "notice":
            for observer in list(self.observers):
                observer.on_notice(event["message"])


def made_progress(lane: LaneState, old_tip: str | None, lasted_s: float) -> bool:
    """To attach is not enough, because a worker may crash each time it resumes the same step."""
    if lane["tipId"] != old_tip:
        return True
    if lane["operation"]:
        return lasted_s > STEADY_BUSY_S
    return lasted_s > STEADY_IDLE_S


def checked(outcome: Outcome) -> Outcome:
    if not outcome["ok"]:
        raise Failure(outcome["error"])
    return outcome


# The lesson ends here.

# --- An errand ---


class Errand(Observer):
    """One prompt, followed to its answer, as `-p` does. After a gap in the events, it reads the entries again.

    With `on_event`, it passes the lane's events on, and stays until the `run_end`. `on_warning` gets
    notices, and word of each retry.
    """

    def __init__(
        self,
        client: Client,
        on_event: Callable[[Event], None] | None = None,
        on_warning: Callable[[str], None] = lambda message: None,
    ) -> None:
        client.observers.append(self)
        self._client = client
        self._narrator = Narrator(on_event, client.replica) if on_event else None
        self._warn = on_warning
        self._id = new_id()
        self._has_asked = False
        self._text = ""
        self._stage: Literal["unsent", "waiting", "delivered", "overtaken"] = "unsent"
        self._answer: AssistantMessage | None = None
        self._is_behind = False
        self._changed = Signal()

    async def ask(self, text: str) -> AssistantMessage:
        if self._has_asked:
            raise Failure("An Errand asks once. Make another.")
        self._has_asked = True
        self._text = text
        try:
            await self._client.until_connected()
            self._stage = "waiting"
            await self._client.send("followUp", text, self._id)
            await self._follow()
        finally:
            self._client.observers.remove(self)
        if self._narrator:
            self._narrator.finish()
        result = self._client.snapshot["lane"].get("lastResult")
        await self._withdraw()
        if self._answer and self._answer["stopReason"] in ("stop", "length"):
            return self._answer
        if self._answer and "errorMessage" in self._answer:
            raise Failure(self._answer["errorMessage"])
        if result and "error" in result:
            raise Failure(result["error"]["message"])
        raise Failure("The run was aborted before it answered.")

    async def call_off(self) -> None:
        """Once `ask` is cancelled: leave nothing of this prompt to resume later, and disturb no one else's."""
        if self._stage == "unsent":
            return
        await self._client.send("followUp", self._text, self._id)  # Settles whether it arrived.
        await self._withdraw()
        await self._read_again()
        if self._stage == "delivered" and not self._answer and self._client.snapshot["lane"]["operation"]:
            await self._client.command(lambda: self._client.lane.abort(keep_queued=True))

    def on_snapshot(self) -> None:
        if self._narrator:
            self._narrator.catch_up(self._client.snapshot["lane"])
        self._is_behind = self._stage != "unsent"
        self._changed.fire()

    def on_event(self, event: Event) -> None:
        if self._narrator:
            self._narrator.tell(event, self._client.snapshot["lane"])
        if event["type"] == "entry_added":
            self._see(event["entry"])
        elif event["type"] == "retry_scheduled":
            wait = max(0, event["notBefore"] - now_ms()) / 1000
            self._warn(f"{event['errorMessage']} Try {event['attempt']} of {event['maxAttempts']} is in {wait:.0f} s.")
        elif event["type"] == "compaction_end" and "error" in event:
            self._warn(f"Compaction failed. {event['error']['message']}")
        self._changed.fire()

    def on_notice(self, message: str) -> None:
        self._warn(message)

    async def _follow(self) -> None:
        while self._is_behind or not self._is_over():
            if self._is_behind:
                await self._catch_up()
            else:
                await self._changed.wait()

    async def _catch_up(self) -> None:
        """Entries do not say where a run ends. If another prompt came before any answer, only the worker can tell."""
        self._is_behind = False
        messages = [entry["message"] for entry in await self._read_again() if entry["type"] == "message"]
        turns = [message for message in messages if message["role"] != "toolResult" and not calls_of(message)]
        if turns[1:] and turns[1]["role"] == "user":
            await self._client.command(lambda: self._client.lane.prompt(self._text, self._id))

    async def _read_again(self) -> list[Entry]:
        """Sees the entries from the prompt on, and returns them. A compaction may have taken it from the transcript."""
        entries = self._client.snapshot["lane"]["transcript"]
        if not self._is_queued() and all(entry["id"] != self._id for entry in entries):
            branch = await self._client.whole_branch()
            newest = self._client.snapshot["lane"]["transcript"]  # More may have come meanwhile.
            entries = list({entry["id"]: entry for entry in branch + newest}.values())
        own = list(itertools.dropwhile(lambda entry: entry["id"] != self._id, entries))
        for entry in own:
            self._see(entry)
        return own

    def _see(self, entry: Entry) -> None:
        if entry["id"] == self._id:
            self._stage = "delivered"
            self._answer = None
        elif self._stage == "delivered" and entry["type"] == "message":
            message = entry["message"]
            if self._answer and message["role"] == "user":
                self._stage = "overtaken"  # The run has gone on to someone else's prompt.
            elif not self._answer and message["role"] == "assistant" and not calls_of(message):
                self._answer = message

    def _is_over(self) -> bool:
        lane = self._client.snapshot["lane"]
        if self._is_queued():
            return is_stalled(lane)
        if not lane["operation"]:
            return True
        taken_back = self._stage == "waiting"
        return taken_back or (self._stage == "overtaken" and not self._narrator)

    def _is_queued(self) -> bool:
        return any(queued["entryId"] == self._id for queued in self._client.snapshot["lane"]["queues"])

    async def _withdraw(self) -> None:
        if self._is_queued():
            await self._client.command(lambda: self._client.lane.dequeue(self._id))


class Narrator:
    """Passes events on to a reader that has no snapshot, and so makes up those that fell into a gap."""

    def __init__(self, reader: Callable[[Event], None], lane: LaneState | None) -> None:
        self._reader = reader
        self._lane: LaneState | None = lane  # The replica, as far as the reader has been told.
        self._told_run_end = False

    def tell(self, event: Event, lane: LaneState) -> None:
        self._lane = lane
        self._told_run_end = event["type"] == "run_end"
        event["lane"] = "main"
        self._reader(event)

    def catch_up(self, lane: LaneState) -> None:
        if self._lane:
            for event in events_between(self._lane, lane):
                self.tell(event, lane)
        self._lane = lane

    def finish(self) -> None:
        """The run may have ended in a gap."""
        lane = self._lane
        if self._told_run_end or not lane or lane["operation"] or "lastResult" not in lane:
            return
        result = lane["lastResult"]
        end: RunEnd = {
            "type": "run_end",
            "runId": result["operationId"],
            "status": result["status"],
            "tipId": result["tipId"],
            "endedAt": now_ms(),
        }
        if "error" in result:
            end["error"] = result["error"]
        self.tell(end, lane)


def events_between(old: LaneState, new: LaneState) -> Iterator[Event]:
    """Enough to lead a reader from one snapshot's entries and progress to another's."""
    before = old["operation"]
    now = new["operation"]
    known = {entry["id"] for entry in old["transcript"]}
    missed = list(itertools.takewhile(lambda entry: entry["id"] not in known, reversed(new["transcript"])))
    if before and "streamingMessage" in before:
        yield {"type": "message_end", "runId": before["id"]}
    if not before and now and now["kind"] == "run":
        yield {"type": "run_start", "runId": now["id"], "startedAt": now["startedAt"]}
    for entry in reversed(missed):
        yield {"type": "entry_added", "entry": entry}
    if not now:
        return
    for tool in now["runningTools"]:
        call = {name: value for name, value in tool.items() if name not in ("status", "result")}
        yield cast("ToolStart", {"type": "tool_start", "runId": now["id"], **call})
    if "streamingMessage" in now:
        message = now["streamingMessage"]
        yield {"type": "message_start", "runId": now["id"], "message": {**message, "content": []}}
        for index, block in enumerate(message["content"]):
            yield {"type": "message_delta", "runId": now["id"], "index": index, "block": block.copy()}


# --- Reading a lane ---

CHARACTERS_PER_TOKEN = 4
IMAGE_TOKENS = 1500


def text_of(message: Message | PartialResult) -> str:
    blocks: Sequence[Block] = message["content"]
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def calls_of(message: Message) -> list[ToolCall]:
    if message["role"] != "assistant":
        return []
    return [block for block in message["content"] if block["type"] == "toolCall"]


def is_prompt(message: Message) -> bool:
    return message["role"] == "user" and "shell" not in message


def messages_of(transcript: Iterable[Entry]) -> Iterator[Message]:
    """Those that a compaction kept are included."""
    for entry in transcript:
        if entry["type"] == "compaction":
            yield from entry["retainedTail"]
        else:
            yield entry["message"]


def estimate_tokens(messages: Iterable[Message]) -> int:
    tokens = 0
    for message in messages:
        blocks: Sequence[Block] = message["content"]
        for block in blocks:
            match block["type"]:
                case "text":
                    tokens += tokens_in(block["text"])
                case "thinking":
                    tokens += tokens_in(block["thinking"])
                case "toolCall":
                    tokens += sum(tokens_in(str(value)) for value in block["arguments"].values())
                case "image":
                    tokens += IMAGE_TOKENS
    return tokens


def tokens_in(text: str) -> int:
    """It goes by bytes, since a character of Chinese or Thai costs far more than a Latin one."""
    return len(text.encode(errors="replace")) // CHARACTERS_PER_TOKEN


def context_tokens(transcript: list[Entry]) -> int:
    """The size of the context: the last usage that a model reported, plus an estimate for what came after."""
    tokens = 0
    for entry in reversed(transcript):
        if entry["type"] == "compaction":
            kept = [entry["summary"], *entry.get("prompts", ()), *entry.get("changedFiles", ())]
            return tokens + sum(map(tokens_in, kept)) + estimate_tokens(entry["retainedTail"])
        message = entry["message"]
        if message["role"] == "assistant" and message["usage"]["totalTokens"]:
            return tokens + message["usage"]["totalTokens"]
        tokens += estimate_tokens([message])
    return tokens


# --- The connection ---

MAX_FRAME_BYTES = 64 << 20
MAX_NAME_LENGTH = 200  # Of ids and methods, which are quoted in answers.
MAX_DEPTH = 64  # Of JSON from outside, so that no later hop can run out of stack on it.
SERVER_WAIT_S = 5  # For whoever won the election to start listening.


def refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def finite_float(digits: str) -> float:
    """1e999 is JSON, but it would be read as infinity, which could not be passed on."""
    number = float(digits)
    if math.isinf(number):
        raise ValueError(f"{digits[:20]} is too large")
    return number


to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
from_json = json.JSONDecoder(parse_constant=refuse_constant, parse_float=finite_float).decode


def encode_frame(frame: Frame) -> bytes:
    """All ASCII, so that any text survives, even a file name that is not Unicode."""
    line = f"{to_json(frame)}\n".encode()
    if len(line) > MAX_FRAME_BYTES:
        raise Failure(f"That is too large to send: {len(line) >> 20} MiB, and a frame holds 64 MiB.")
    return line


def parse_frame(line: bytes) -> Frame | None:
    """The frame on a line, or None if it is malformed."""
    try:
        frame: Frame = from_json(line.decode())
    except (ValueError, RecursionError):
        return None
    if validator(Frame)(frame):
        return None
    if frame["kind"] == "call":
        longest_name = max(len(str(frame["id"])), len(frame["method"]))
        if longest_name > MAX_NAME_LENGTH or too_deep(frame["args"]):
            return None
    return frame


def too_deep(value: object, allowed: int = MAX_DEPTH) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return False
    return allowed == 0 or any(too_deep(item, allowed - 1) for item in value)


class Lines:
    """Cuts a byte stream at b"\\n" and nowhere else, in time linear in its length."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        *lines, rest = data.split(b"\n")
        if lines and self.unfinished:
            lines[0] = b"".join([self.unfinished, lines[0]])
            self.unfinished.clear()
        self.unfinished += rest
        return lines


class Connection:
    """Lines over a descriptor to read and one to write, which it owns. What cannot be written yet waits here."""

    def __init__(
        self,
        loop: "Loop",
        ends: tuple[int, int],
        on_line: Callable[[bytes], None],
        on_close: Callable[[str], None],
        max_backlog: int = MAX_FRAME_BYTES,
    ) -> None:
        self._loop = loop
        self._reader, self._writer = ends
        self._on_line = on_line
        self._on_close = on_close
        self._max_backlog = max_backlog
        self._closed = False
        self._heard_at = loop.time()
        self._incoming = Lines()
        self._outgoing = bytearray()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        loop.watch(self._reader, self._read)

    @property
    def backlog(self) -> int:
        return len(self._outgoing)

    def silent_for(self) -> float:
        return self._loop.time() - self._heard_at

    def write(self, line: bytes) -> None:
        if self._closed:
            return
        if len(self._outgoing) > self._max_backlog:
            # Closing calls back, so it is not done from inside the writer's stack.
            self._loop.soon(lambda: self.close("fell 64 MiB behind"))
            return
        if not self._outgoing:
            self._loop.soon(self._flush)  # Frames made together leave in one write.
        self._outgoing += line

    def close(self, reason: str) -> None:
        if self._closed:
            return
        self._flush()
        self._closed = True
        self._outgoing.clear()
        for fd in (self._reader, self._writer):
            self._loop.unwatch(fd)
            os.close(fd)
        self._on_close(reason)

    def _read(self) -> None:
        try:
            data = os.read(self._reader, 1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close("closed the connection")
            return
        self._heard_at = self._loop.time()
        lines = self._incoming.feed(data)
        if max(map(len, [*lines[:1], self._incoming.unfinished])) > MAX_FRAME_BYTES:
            self.close("sent a frame over 64 MiB")
        try:
            for line in lines:
                if line and not self._closed:
                    self._on_line(line)
        except Exception:
            self.close("was dropped after an error")  # The lines after that one are lost, so a client must watch anew.
            raise

    def _flush(self) -> None:
        if self._closed:
            return
        try:
            written = os.write(self._writer, self._outgoing)
            del self._outgoing[:written]
        except BlockingIOError:
            pass
        except OSError:  # The other side is gone. Reading finds that out, after whatever it had still sent.
            self._outgoing.clear()
        self._loop.unwatch(self._writer)
        if self._outgoing:
            self._loop.watch(self._writer, self._flush, selectors.EVENT_WRITE)


def ends_of(connected: "socket.socket") -> tuple[int, int]:
    """Take a socket over, as a descriptor to read and one to write."""
    writer = os.dup(connected.fileno())
    return connected.detach(), writer


async def connect(loop: "Loop", start_server: Callable[[], object]) -> tuple[int, int]:
    """Connect to the server of this process's surroundings, starting one if none listens."""
    import socket

    check_state_folder()
    path = socket_path()
    deadline = loop.time() + SERVER_WAIT_S
    pause = 0.0
    while True:
        with socket.socket(socket.AF_UNIX) as candidate:
            candidate.setblocking(False)
            try:
                at_socket(path, candidate.connect)
                return ends_of(candidate)
            except OSError as error:
                if loop.time() > deadline:
                    remedy = "Close every other mini, and try again in 10 s."
                    raise Failure(f"Cannot reach the server at {path}: {error.strerror}. {remedy}") from None
        if pause:
            await loop.sleep(pause)
        pause = 0.01
        start_server()


def at_socket(path: str, action: Callable[[str], None]) -> None:
    """Bind or connect to a path. One that is too long for AF_UNIX is reached from inside its folder."""
    if len(os.fsencode(path)) <= 100:  # macOS allows 103 bytes, Linux 107.
        action(path)
        return
    with chdir(os.path.dirname(path)):
        action(os.path.basename(path))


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

    def __await__(self) -> Generator["Future[T]", None, T]:
        if not self.done:
            yield self
        return self.result()


class Signal:
    """Something that happens again and again. Wait for it in a loop that tests a condition."""

    def __init__(self) -> None:
        self._next: Future[None] = Future()

    def wait(self) -> Future[None]:
        return self._next

    def fire(self) -> None:
        waited_on = self._next
        self._next = Future()
        waited_on.resolve(None)


class Task:
    """Drives one coroutine. Whatever it raises, apart from Cancelled, goes to `on_error`."""

    def __init__(self, coroutine: Coroutine[Any, Any, object], on_error: Callable[[Exception], None]) -> None:
        self.finished: Future[None] = Future()
        self._coroutine = coroutine
        self._on_error = on_error
        self._paused_on: Future[Any] | None = None

    def step(self, error: Cancelled | None = None) -> None:
        self._paused_on = None
        try:
            future = self._coroutine.throw(error) if error else self._coroutine.send(None)
        except (StopIteration, Cancelled):
            pass
        except Exception as unhandled:
            self._on_error(unhandled)
        else:
            self._paused_on = future
            future.waiters.append(self.step)
            return
        self.finished.resolve(None)

    def cancel(self) -> None:
        if self._paused_on:
            self._paused_on.waiters.remove(self.step)
            self.step(Cancelled())


# --- The loop ---

LONGEST_SLEEP_S = 5


class Timer:
    def __init__(self, due: float, callback: Callable[[], object]) -> None:
        self.due = due
        self.callback: Callable[[], object] | None = callback

    def __lt__(self, other: "Timer") -> bool:
        return self.due < other.due

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """A process's one loop. All state changes on its thread; other threads and signals get in through `post`."""

    def __init__(self, selector: selectors.BaseSelector | None = None) -> None:
        self._selector = selector or selectors.DefaultSelector()
        self._ready: deque[Callable[[], object]] = deque()
        self._timers: list[Timer] = []
        self._errors: deque[Exception] = deque()  # That tasks have raised, and `run` has not.
        self._clock = 0.0
        self._clock_read_at = time.monotonic()
        alarm, self._doorbell = os.pipe()
        os.set_blocking(self._doorbell, False)
        self.watch(alarm, lambda: os.read(alarm, 4096))

    def run(self, main: Awaitable[T]) -> T:
        """Run until `main` ends, or until any task raises. Other tasks carry on at the next call."""
        outcome: Future[T] = Future()

        async def finish() -> None:
            outcome.resolve(await main)

        task = self.spawn(finish())
        while not outcome.done:
            if self._errors:
                task.cancel()
                raise self._errors.popleft()
            self._turn()
        return outcome.result()

    def time(self) -> float:
        """Seconds, on a clock that all but stands still while this process does.

        A process that was stopped or blocked has heard nothing, and its children may have been stopped too. Were that
        time counted, it would wake up, take every peer for dead and time out every command.
        """
        now = time.monotonic()
        self._clock += min(now - self._clock_read_at, LONGEST_SLEEP_S + 1)
        self._clock_read_at = now
        return self._clock

    def _turn(self) -> None:
        for key, _ in self._selector.select(self._time_to_sleep()):
            if self._selector.get_map().get(key.fd) is key:  # An earlier callback may have closed this one.
                key.data()
        now = self.time()
        while self._timers and self._timers[0].due <= now:
            timer = heapq.heappop(self._timers)
            if timer.callback:
                timer.callback()
        self.run_ready()

    def _time_to_sleep(self) -> float:
        if self._ready:
            return 0
        if not self._timers:
            return LONGEST_SLEEP_S
        return max(0.0, min(self._timers[0].due - self.time(), LONGEST_SLEEP_S))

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
        timer = Timer(self.time() + seconds, callback)
        heapq.heappush(self._timers, timer)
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
        """A task that has not taken its first step."""
        return Task(coroutine, self._errors.append)

    def spawn(self, coroutine: Coroutine[Any, Any, object]) -> Task:
        task = self.task(coroutine)
        task.step()
        return task

    def sleep(self, seconds: float) -> Future[None]:
        woken: Future[None] = Future()
        self.later(seconds, lambda: woken.resolve(None))
        return woken

    async def settles(self, future: Future[Any], within: float | None) -> bool:
        """Wait for a future, at most `within` seconds, and say whether it is done."""
        if future.done:
            return True
        woken: Future[None] = Future()
        wake = functools.partial(woken.resolve, None)
        future.waiters.append(wake)
        timer = None if within is None else self.later(within, wake)
        try:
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
                self.post(functools.partial(future.resolve, work()))
            except Exception as error:
                self.post(functools.partial(future.fail, error))

        threading.Thread(target=run, daemon=True).start()
        return future


class Throttle:
    """Merges a burst: requests are served at most once in `interval` seconds, and not in the first `delay`."""

    def __init__(self, loop: Loop, interval: float, action: Callable[[], object], delay: float = 0) -> None:
        self._loop = loop
        self._interval = interval
        self._action = action
        self._not_before = loop.time() + delay
        self._timer: Timer | None = None

    def request(self, urgent: bool = False) -> None:
        if urgent:
            self.cancel()
            self._not_before = 0.0
        if not self._timer:
            self._timer = self._loop.later(self._not_before - self._loop.time(), self._serve)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _serve(self) -> None:
        self._timer = None
        self._not_before = self._loop.time() + self._interval
        self._action()


# --- Validation ---
# The annotations that mypy checks are also the only statement of each shape at run time. Frames, arguments, journal
# records and settings all go through `validator`. Fields that a shape does not name are let through, so that an older
# reader can ignore what a newer writer adds.

Check = Callable[[Any], str]  # Returns what is wrong, as in ".edits[0] must be an object", or else "".

SCALARS: dict[object, tuple[tuple[type, ...], str]] = {
    str: ((str,), "a string"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    bool: ((bool,), "true or false"),
    type(None): ((type(None),), "null"),
}


class Field(NamedTuple):
    """A key of a TypedDict, or a parameter of a function."""

    name: str
    shape: Any
    required: bool


def validate(value: object, shape: Any, where: str) -> None:
    problem = validator(shape)(value)
    if problem:
        raise Failure(f"{where}{problem}.")


def validate_arguments(args: list[Any], function: Callable[..., Any], where: str) -> None:
    parameters = parameters_of(function)
    if not sum(parameter.required for parameter in parameters) <= len(args) <= len(parameters):
        names = [parameter.name + ("" if parameter.required else "?") for parameter in parameters]
        raise Failure(f"{where} takes ({', '.join(names)}).")
    for value, parameter in zip(args, parameters, strict=False):
        validate(value, parameter.shape, f"{where}: {parameter.name}")


@functools.cache
def validator(shape: Any) -> Check:
    origin = typing.get_origin(shape) or shape
    inner = typing.get_args(shape)
    if shape is Any or shape is object:
        return lambda value: ""
    if shape in SCALARS:
        kinds, wanted = SCALARS[shape]
        return lambda value: "" if type(value) in kinds else f" must be {wanted}"
    if origin is Literal:
        return literal_validator(inner)
    if origin is typing.Annotated:
        return validator(inner[0])
    if origin in (typing.Union, types.UnionType):
        return union_validator(inner)
    if origin in (list, Sequence):
        return list_validator(inner[0] if inner else Any)
    if origin in (dict, Mapping):
        return dict_validator(inner[1] if inner else Any)
    if typing.is_typeddict(shape):
        return object_validator(shape)
    raise TypeError(f"{shape} is not a JSON type")


def literal_validator(values: tuple[Any, ...]) -> Check:
    kinds = set(map(type, values))  # Otherwise true would pass for 1.
    problem = f" must be {' or '.join(map(to_json, values))}"
    return lambda value: "" if type(value) in kinds and value in values else problem


def union_validator(options: tuple[Any, ...]) -> Check:
    tagged = [(tag_of(option), validator(option)) for option in options]

    def check(value: Any) -> str:
        first_problem = ""
        for tag, check_option in tagged:
            if tag and isinstance(value, dict) and value.get(tag[0]) != tag[1]:
                continue
            problem = check_option(value)
            if not problem:
                return ""
            first_problem = first_problem or problem
        return first_problem or " is of an unknown kind"

    return check


def tag_of(shape: Any) -> tuple[str, object] | None:
    """The field that tells a TypedDict from the others of its union, and its one value."""
    if typing.is_typeddict(shape):
        for field in fields_of(shape):
            values = typing.get_args(field.shape)
            if field.required and typing.get_origin(field.shape) is Literal and len(values) == 1:
                return field.name, values[0]
    return None


def list_validator(item_shape: Any) -> Check:
    check_item = validator(item_shape)

    def check(value: Any) -> str:
        if not isinstance(value, list):
            return " must be a list"
        for index, item in enumerate(value):
            problem = check_item(item)
            if problem:
                return f"[{index}]{problem}"
        return ""

    return check


def dict_validator(item_shape: Any) -> Check:
    check_item = validator(item_shape)

    def check(value: Any) -> str:
        if not isinstance(value, dict):
            return " must be an object"
        for name, item in value.items():
            problem = check_item(item)
            if problem:
                return f".{name[:MAX_NAME_LENGTH]}{problem}"
        return ""

    return check


def object_validator(shape: Any) -> Check:
    @functools.cache
    def checks() -> list[tuple[str, bool, Check]]:
        """Made on first use, since a shape may contain itself."""
        return [(field.name, field.required, validator(field.shape)) for field in fields_of(shape)]

    def check(value: Any) -> str:
        if not isinstance(value, dict):
            return " must be an object"
        for name, required, check_field in checks():
            if name in value:
                problem = check_field(value[name])
                if problem:
                    return f".{name}{problem}"
            elif required:
                return f" needs {name}"
        return ""

    return check


@functools.cache
def fields_of(shape: Any) -> list[Field]:
    fields = []
    for name, hint in typing.get_type_hints(shape, include_extras=True).items():
        marker: object = typing.get_origin(hint)
        if marker in (typing.Required, NotRequired):  # `__required_keys__` misses these in a postponed annotation.
            fields.append(Field(name, typing.get_args(hint)[0], marker is typing.Required))
        else:
            fields.append(Field(name, hint, name in shape.__required_keys__))
    return fields


@functools.cache
def parameters_of(function: Callable[..., Any]) -> list[Field]:
    """The positional ones, after the first. (Importing `inspect` for this would slow every start by a tenth.)"""
    hints = typing.get_type_hints(function, include_extras=True)
    names = function.__code__.co_varnames[1 : function.__code__.co_argcount]
    required = len(names) - len(function.__defaults__ or ())
    return [Field(name, hints.get(name, Any), index < required) for index, name in enumerate(names)]


def in_order(method: Callable[..., Any], args: Sequence[Any], named: Json) -> list[Any]:
    """On the wire, arguments have no names."""
    if not named:
        return list(args)
    import inspect

    bound = inspect.signature(method).bind(None, *args, **named)
    bound.apply_defaults()
    return list(bound.args[1:])


def keyword_names(function: Callable[..., Any]) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]


# --- Text ---

ESCAPE_SEQUENCE = (
    r"\x1b(?:"
    r"\[[0-?]*[ -/]*[@-~]"  # colours and cursor movements
    r"|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"  # those that carry a string: titles, links
    r"|[ -/]*[0-~]"  # the short ones
    r")?"
)
CONTROL_CHARACTER = "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
SNIFFED_BYTES = 8192
BYTE_ORDER_MARKS = {  # UTF-32's come first, as one of them starts with UTF-16's.
    b"\xff\xfe\0\0": "utf-32-le",
    b"\0\0\xfe\xff": "utf-32-be",
    b"\xff\xfe": "utf-16-le",
    b"\xfe\xff": "utf-16-be",
    b"\xef\xbb\xbf": "utf-8",
}


def new_id() -> str:
    return os.urandom(6).hex()


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def printable(text: str) -> str:
    """Text that cannot drive a terminal: of the control characters, only tab and newline are left."""
    if "\x1b" in text:
        text = re.sub(ESCAPE_SEQUENCE, "", text)
    return re.sub(CONTROL_CHARACTER, "", text)


def sniff(head: bytes, name: str) -> tuple[bytes, str]:
    """The one place that decides what is text. Returns its byte-order mark and its codec.

    A mark is believed. With none the text is UTF-8, unless it holds a NUL: encodings are never guessed.
    """
    for mark, codec in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return mark, codec
    if b"\0" in head[:SNIFFED_BYTES]:
        raise Failure(f"{name} is not text: it holds NUL bytes and has no byte-order mark.")
    return b"", "utf-8"


def decode_text(data: bytes, name: str) -> str:
    mark, codec = sniff(data, name)
    return data[len(mark) :].decode(codec, "replace")


# --- The state folder ---

MAX_LOG_BYTES = 1 << 20


def state_path(*names: str) -> str:
    folder = os.environ.get("MINI_HOME") or "~/.mini"
    if folder.startswith("~"):
        home = os.path.expanduser(folder.partition("/")[0])
        if not (os.path.isabs(home) and os.path.isdir(home)) or os.environ.get("HOME") == "":
            raise Failure("There is no home folder to keep sessions in. Set HOME, or MINI_HOME, to a folder of yours.")
    return os.path.join(os.path.abspath(os.path.expanduser(folder)), *names)


def check_state_folder() -> None:
    """Files of root's in a user's folder would lock that user out, and whoever owns the folder could plant a socket."""
    folder = state_path()
    existing = folder
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    owner = os.stat(existing).st_uid
    if owner != os.geteuid() and (existing == folder or os.geteuid() == 0):
        remedy = "Set HOME or MINI_HOME to a folder of your own (with sudo, use -H and not -E)"
        raise Failure(f"Cannot keep state in {folder}: {existing} belongs to another user ({owner}). {remedy}.")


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


def explain(error: BaseException) -> str:
    """The line that the user sees. Anything but a Failure is a bug, and its traceback goes to the log."""
    if isinstance(error, Failure):
        return str(error)
    import traceback

    with suppress(OSError), open(open_log(), "a", errors="replace") as log:
        traceback.print_exception(error, file=log)
    return f"Internal error ({type(error).__name__}); the details are in {state_path('server.log')}."


# --- Surroundings ---
# A worker is the server's child, and a child cannot shed what confines its parent, nor take on what confines another
# process. Were there one server, a mini inside a sandbox would run its commands outside it. So each set of surroundings
# has a server, whose socket is named after them. What two ordinary terminals differ in is left out, and is sent along.

NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
CONFINEMENT_IN_STATUS = ("NoNewPrivs", "Seccomp", "CapBnd")
OPEN_ELSEWHERE = (
    "This session is open in a mini that has other surroundings: another host, a sandbox, or other limits. "
    "Close it there, or use --new."
)


def socket_path() -> str:
    import zlib

    return state_path("servers", f"{zlib.crc32(ascii(surroundings()).encode()):08x}.sock")


def surroundings() -> list[object]:
    import resource

    root = os.stat("/")
    facts: list[object] = [os.uname().nodename, root.st_dev, root.st_ino]
    facts += [os.getuid(), os.geteuid(), os.getegid(), sorted({os.getegid(), *os.getgroups()})]
    limits = (resource.RLIMIT_FSIZE, resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_CPU)
    facts += map(resource.getrlimit, limits)
    # The rest is Linux's. Namespaces have the same numbers on every host, and two hosts may have one name.
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as boot_id:
        facts.append(boot_id.read())
    for name in NAMESPACES:
        with suppress(OSError):
            facts.append(os.readlink(f"/proc/self/ns/{name}"))
    with suppress(OSError), open("/proc/self/status", errors="replace") as status:
        facts += [line for line in status if line.startswith(CONFINEMENT_IN_STATUS)]
    return facts


def what_commands_inherit() -> AttachOptions:
    """What a worker takes from the presentation that asked for it, and not from the server that starts it."""
    import resource

    umask = os.umask(0o077)
    os.umask(umask)
    return {"env": dict(os.environ), "umask": umask, "openFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[0]}
