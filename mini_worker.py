"""The worker: one process that owns one session. It provides the `lane` and `models` services over its pipes.

The journal says what has happened, and the run loop looks at that to choose the next step. A fresh run and a run
resumed after a crash are therefore the same code, and `Agent._drive` is the heart of it.

The lesson is The journal, The lane, The run loop, Compaction and Services. The appendices are in four parts:

    context   Messages, What a compaction keeps
    tools     The toolbox, Repeats, Text files, Reading, Changing, Near misses, Undoing, Commands, Instructions, Saving
    models    Asking, Learning from a refusal, Requests, Replies, the three APIs, Model errors, HTTP
    accounts  Settings, Providers, Secrets, The models service, Login
"""

import codecs
import errno
import fcntl
import functools
import io
import itertools
import json
import os
import re
import stat
import sys
import time
import types
import typing
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    BinaryIO,
    Literal,
    NamedTuple,
    ParamSpec,
    TextIO,
    TypedDict,
    TypeGuard,
    TypeVar,
    cast,
)

from mini_proto import (
    CHARACTERS_PER_TOKEN,
    LANE,
    MAX_FRAME_BYTES,
    MAX_NAME_LENGTH,
    MODELS,
    OPEN_ELSEWHERE,
    SNIFFED_BYTES,
    THINKING_LEVELS,
    WORKER,
    Account,
    AssistantMessage,
    Block,
    Cancelled,
    Check,
    Choices,
    CompactionEntry,
    CompactionReason,
    Connection,
    EndEvent,
    Ending,
    EndStatus,
    Entry,
    EntryAdded,
    Event,
    Failure,
    Field,
    Future,
    ImageBlock,
    InputKind,
    Journaled,
    Json,
    LaneEvent,
    LaneState,
    LevelUpdate,
    Lines,
    Loop,
    Message,
    MessageEntry,
    MessageProgress,
    ModelInfo,
    ModelRef,
    ModelsEvent,
    ModelsState,
    ModelUpdate,
    Operation,
    OperationKind,
    OperationResult,
    Outcome,
    PartialResult,
    Peer,
    Progress,
    Question,
    Queued,
    ReplyBlock,
    ResultBlock,
    Retrying,
    ShellResult,
    ShellStart,
    Snapshot,
    StartEvent,
    Starting,
    StopReason,
    Task,
    TextBlock,
    Throttle,
    ToolCall,
    ToolDetails,
    ToolResultMessage,
    ToolStart,
    ToolsUpdate,
    Usage,
    UserMessage,
    Watch,
    calls_of,
    context_tokens,
    decode_text,
    ends_of,
    estimate_tokens,
    explain,
    fields_of,
    from_json,
    is_prompt,
    is_stalled,
    new_id,
    now_ms,
    open_private,
    parameters_of,
    printable,
    reduce,
    refuse_constant,
    sniff,
    state_path,
    text_of,
    to_json,
    tokens_in,
    too_deep,
    validate,
    validator,
)

if TYPE_CHECKING:  # These are slow to load, so each is imported where it is first needed.
    import http.client
    import socket
    import ssl
    import subprocess
    import urllib.request

T = TypeVar("T")
P = ParamSpec("P")

# --- The journal ---
# One file of JSON lines: a header, and then the lane's journaled events, with a few records that no presentation sees.
# It is only ever appended to, so a crash can tear its last line, and a power cut only what was not yet synced. A lock
# keeps a second worker out.

FORMAT_VERSION = 2  # Format 1 is the same, with fewer kinds of record.
LOCK_WAIT_S = 3  # A dismissed worker has one second to go.


class Header(TypedDict):
    type: Literal["session"]
    version: int
    id: str
    cwd: str
    createdAt: int
    title: str


class ToolIntent(TypedDict):
    """A call with side effects is about to start. An intent with no result means that it may have had them."""

    type: Literal["tool_intent"]
    toolCallId: str


class FileRead(TypedDict):
    """Which lines of which content a `read` showed."""

    type: Literal["file_read"]
    toolCallId: str
    path: str
    digest: str
    firstLine: int
    lastLine: int | None  # None for the end of the file.


class Patch(TypedDict):
    at: int  # Where the new bytes are,
    length: int  # how many they are,
    was: str  # and the old ones, in base64.
    firstLine: int  # The lines that the old ones were on.
    lastLine: int
    addedLines: int


class FileChange(TypedDict):
    """Enough to reverse a `write` or an `edit`, so the journal is also the undo log. It may hold secrets."""

    type: Literal["file_change"]
    toolCallId: str
    path: str
    before: str | None  # Digests of the content; None if there was no file.
    after: str
    patches: list[Patch]
    newFolders: int


class Moved(TypedDict):
    """The session's directory was gone, and it goes on in this one."""

    type: Literal["moved"]
    cwd: str


Private = Header | ToolIntent | FileRead | FileChange | Moved
Record = Journaled | Private


def must_sync(record: Record) -> bool:
    """To wait for the disk is slow. What a model or a tool produced can ride on the next record that must wait."""
    if record["type"] == "entry_added":
        entry = record["entry"]
        return entry["type"] == "compaction" or entry["message"]["role"] == "user"
    return record["type"] not in ("usage", "file_read")


class Journal:
    """Owns the session's file and the lock on it. There is no file until `create`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.size = 0
        self._file: io.FileIO | None = None
        self._ends_mid_line = False
        self._stop_marks: set[str] = set()

    def beside(self, suffix: str) -> str:
        return f"{self.path.removesuffix('.jsonl')}.{suffix}"

    def load(self) -> Iterator[Record | None]:
        """Each record in turn, and None for a line that cannot be read."""
        if not os.path.exists(self.path):
            return
        check = validator(Record)
        try:
            with open(self._open().fileno(), "rb", 1 << 16, closefd=False) as lines:
                lines.seek(0)
                for line in lines:
                    self.size += len(line)
                    self._ends_mid_line = not line.endswith(b"\n")
                    if not line.isspace():
                        yield self._parse(line, check)
        except OSError as error:
            raise Failure(f"Cannot open the journal {self.path}: {error.strerror}.") from None

    def create(self, header: Header, records: Sequence[Record]) -> None:
        folder = os.path.dirname(self.path)
        for path in (os.path.dirname(folder), folder):
            os.makedirs(path, 0o700, exist_ok=True)
            sync_folder(os.path.dirname(path))
        if os.fstat(self._open().fileno()).st_size:
            raise Failure(f"Another worker has created {self.path}. Open the session again.")
        try:
            self.append([header, *records])
        except OSError:
            os.unlink(self.path)
            self._file = None
            self._ends_mid_line = False
            raise
        sync_folder(folder)

    def append(self, records: Sequence[Record]) -> None:
        """All of the records are written, or none."""
        file = self._open()
        data = "".join(f"{to_json(record)}\n" for record in records).encode()
        if self._ends_mid_line:
            data = b"\n" + data
        try:
            write_all(file, data)
            if any(map(must_sync, records)):
                sync(file.fileno())
                self._require_in_place(file)
        except OSError:
            self._ends_mid_line = True  # In case the truncation fails too.
            file.truncate(self.size)
            raise
        self.size += len(data)
        self._ends_mid_line = False
        while self._stop_marks:
            with suppress(OSError):
                os.unlink(self._stop_marks.pop())

    def mark_stopped(self, operation_id: str) -> None:
        """For when the journal cannot take the record of a stop. A full disk still has room for an empty file."""
        path = self.beside(f"stopped-{operation_id}")
        self._stop_marks.add(path)
        with suppress(OSError):
            os.close(open_private(path, os.O_WRONLY))
            sync_folder(os.path.dirname(path))

    def was_stopped(self, operation_id: str) -> bool:
        if not os.path.exists(self.beside(f"stopped-{operation_id}")):
            return False
        self.mark_stopped(operation_id)  # So that the mark goes once the record is written.
        return True

    def _require_in_place(self, file: io.FileIO) -> None:
        """Writes to a file that has been deleted or replaced succeed, and no one will ever read them."""
        if not os.path.exists(self.path) or not os.path.samestat(os.stat(self.path), os.fstat(file.fileno())):
            raise OSError(errno.ESTALE, "it was deleted or replaced, so the session must be closed and opened again")

    def _parse(self, line: bytes, check: Check) -> Record | None:
        """Damage that is still JSON is caught here too, before it can poison a request."""
        try:
            record = from_json(line.removeprefix(codecs.BOM_UTF8).decode())
        except (ValueError, RecursionError):
            return None
        match record:
            case {"type": "session", "version": int(version)} if version > FORMAT_VERSION:
                formats = f"format {version}, and this one reads up to {FORMAT_VERSION}"
                raise Failure(f"{self.path} is from a newer mini: it has {formats}. Upgrade mini to open it.")
        if check(record):
            return None
        return cast("Record", record)

    def _open(self) -> io.FileIO:
        deadline = time.monotonic() + LOCK_WAIT_S
        while not self._file:
            file = io.FileIO(self.path, "a+", opener=open_private)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._file = file
            except BlockingIOError:
                file.close()
                if time.monotonic() > deadline:
                    raise Failure(OPEN_ELSEWHERE) from None
                time.sleep(0.005)
        return self._file


# --- The lane ---
# The state that presentations copy, and what the worker alone knows. It has two verbs. `commit` writes records to the
# journal and only then applies and publishes them, so nobody is told of something that a crash could take back.
# `report` is for progress, and skips the journal. To open a session is to apply the journal's records again.
#
# `commit` has two exceptions. Before the first input there is no journal, so settings are only applied. And when the
# journal cannot be written, a record that stops something is applied anyway, and is *owed* to the next write.

NO_MODEL: ModelRef = {"provider": "", "modelId": ""}


class Lane:
    """Owns the session's state, all of which follows from the records and the progress that it has been given."""

    def __init__(self, journal: Journal, cwd: str, publish: Callable[[Event], None]) -> None:
        self.journal = journal
        self.cwd = cwd
        self.session_id = os.path.basename(journal.path).removesuffix(".jsonl")
        self.state: LaneState = {
            "lane": "main",
            "transcript": [],
            "tipId": None,
            "configuration": {"model": NO_MODEL, "thinkingLevel": "off", "activeToolNames": list(TOOLS)},
            "stats": {"messageCount": 0, "usage": usage_of()},
            "operation": None,
            "queues": [],
            "faulted": False,
        }
        self.context = Context()  # The transcript, as the model is to see it.
        self.entries: dict[str, Entry] = {}  # Of every branch, with the parts that the wire leaves out.
        self.input_ids: set[str] = set()
        self.call_ids: set[str] = set()
        self.begun: set[str] = set()  # The calls whose intent is on record.
        self.file_records: dict[str, FileRead | FileChange] = {}  # By call.
        self.results: dict[str, OperationResult] = {}  # By input: how the operation that took it ended.
        self.recorded_cwd = cwd
        self.shell: ShellStart | None = None  # The user's latest command.
        self._open_inputs: list[str] = []  # The prompts that the open run has taken.
        self._publish = publish
        self._owed: list[Record] = []  # Applied while the journal could not be written.

    def commit(self, *records: Record) -> None:
        try:
            self._write([*self._owed, *records])
            self._owed = []
        except OSError as error:
            self._fault(records, error)
        for record in records:
            self._apply(record)

    def report(self, event: Progress) -> None:
        if self.state["operation"]:
            event["runId"] = self.operation["id"]
        self._emit(event)

    def notify(self, message: str) -> None:
        self.report({"type": "notice", "message": message})

    async def replay(self, loop: Loop) -> None:
        breathed_at = loop.time()
        for record in self.journal.load():
            if record and self._fit(record):
                self._apply(record)
            else:  # The lost line may have been an intent, and no call may run twice.
                self.begun.update(call["id"] for call in self.unanswered_calls())
            if loop.time() - breathed_at > 1:  # Otherwise a huge journal would make this worker seem wedged.
                await loop.sleep(0.001)
                breathed_at = loop.time()

    def _apply(self, record: Record) -> None:
        match record["type"]:
            case "session" | "moved":
                self.recorded_cwd = record["cwd"]
            case "tool_intent":
                self.begun.add(record["toolCallId"])
            case "file_read" | "file_change":
                self.file_records[record["toolCallId"]] = record
            case "entry_added":
                self._add_entry(record["entry"])
                self._emit({**record, "entry": for_the_wire(record["entry"])})
            case "queue_update":
                self.input_ids.update(queued["entryId"] for queued in record["queues"])
                self._emit(record)
            case "shell_start":
                self.shell = record
                self.input_ids.add(record["entryId"])
                self._emit(record)
            case "run_end":
                self._emit(record)
                while self._open_inputs and "lastResult" in self.state:
                    self.results[self._open_inputs.pop()] = self.state["lastResult"]
            case _:
                self._emit(record)

    def _add_entry(self, entry: Entry) -> None:
        self.entries[entry["id"]] = entry
        self.context.add(entry)
        if entry["type"] == "message":
            self.call_ids.update(call["id"] for call in calls_of(entry["message"]))
            if is_prompt(entry["message"]):
                self._open_inputs.append(entry["id"])

    def _emit(self, event: Event) -> None:
        queues_before = self.state["queues"]
        if reduce(self.state, event) == "rebase":
            self._rebase(self.state["tipId"])
        self._publish(event)
        if event["type"] != "queue_update" and len(self.state["queues"]) != len(queues_before):
            # A client that is older than this reducer may follow the queue by this event alone.
            self._publish({"type": "queue_update", "queues": self.state["queues"]})

    def _rebase(self, tip: str | None) -> None:
        """What a replica does by watching again: replace the state with that of another branch."""
        branch = self.branch(tip)
        starts = [index for index, entry in enumerate(branch) if entry["type"] == "compaction"]
        transcript = branch[max(starts, default=0) :]
        self.state = {**self.state, "tipId": tip, "transcript": list(map(for_the_wire, transcript))}
        self.context = Context()
        for entry in transcript:
            self.context.add(entry)

    def _write(self, records: list[Record]) -> None:
        """A session that is opened and never used leaves nothing behind: its first input makes the journal."""
        if not records:
            return
        if self.journal.size:
            self.journal.append(records)
            return
        title = title_of(records)
        if title is None:
            return
        header: Header = {
            "type": "session",
            "version": FORMAT_VERSION,
            "id": self.session_id,
            "cwd": self.cwd,
            "createdAt": now_ms(),
            "title": title,
        }
        chosen = self.state["configuration"]
        settings: list[Record] = [model_update(chosen["model"]), level_update(chosen["thinkingLevel"])]
        if chosen["activeToolNames"] != list(TOOLS):
            settings.append(tools_update(chosen["activeToolNames"]))
        self.journal.create(header, [*settings, *records])

    def _fault(self, records: Sequence[Record], error: OSError) -> None:
        """Nothing starts unrecorded. But the user must always be able to stop something, so those records wait."""
        message = f"Cannot write the journal {self.journal.path}: {error.strerror}. Fix that, then send again."
        self.report({"type": "fault", "message": message})
        if not all(map(self._stops_something, records)):
            raise Failure(message) from None
        self._owed += records
        if self.state["operation"] and any(record["type"] != "queue_update" for record in records):
            self.journal.mark_stopped(self.operation["id"])

    def _stops_something(self, record: Record) -> bool:
        match record["type"]:
            case "operation_abort" | "run_end" | "compaction_end" | "shell_end":
                return True
            case "queue_update":
                return len(record["queues"]) < len(self.state["queues"])
            case "entry_added":
                return self.state["operation"] is not None and self.operation["status"] == "aborting"
        return False

    def _fit(self, record: Record) -> bool:
        """Join a record to those before it, in case a line between them was lost. False if that cannot be done."""
        if record["type"] == "navigation_end":
            return record["tipId"] is None or record["tipId"] in self.entries
        if record["type"] == "run_end" and record["tipId"] and record["tipId"] not in self.entries:
            record["status"] = "failed"
            record["error"] = {"message": "The end of this run is missing from the journal. Send a prompt to go on."}
        if record["type"] != "entry_added":
            return True
        entry = record["entry"]
        if entry["id"] in self.entries:
            return False
        if entry["parentId"] is not None and entry["parentId"] not in self.entries:
            entry["parentId"] = self.state["tipId"]
        elif entry["parentId"] != self.state["tipId"]:
            self._rebase(entry["parentId"])
        return True

    # Questions about the state

    @property
    def operation(self) -> Operation:
        """For code that runs only while one is open."""
        assert self.state["operation"]
        return self.state["operation"]

    def branch(self, tip: str | None) -> list[Entry]:
        """Every entry from the first to `tip`, those before a compaction included."""
        entries = []
        while tip is not None:
            entries.append(self.entries[tip])
            tip = entries[-1]["parentId"]
        return entries[::-1]

    def this_operation(self) -> Iterator[Entry]:
        """The entries that the open operation has added to the transcript, newest first."""
        operation = self.state["operation"]
        for entry in reversed(self.state["transcript"]):
            if not operation or entry["id"] == operation["fromTipId"]:
                return
            yield entry

    def last_reply(self) -> AssistantMessage | None:
        """The model's message, if that is the newest thing in this operation."""
        entry = next(self.this_operation(), None)
        if entry and entry["type"] == "message" and entry["message"]["role"] == "assistant":
            return entry["message"]
        return None

    def model_is_next(self) -> bool:
        return any(self.this_operation()) and not self.last_reply()

    def unanswered_calls(self) -> list[ToolCall]:
        answered = set()
        for entry in self.this_operation():
            if entry["type"] == "compaction":
                break
            message = entry["message"]
            if message["role"] != "toolResult":
                return [call for call in calls_of(message) if call["id"] not in answered]
            answered.add(message["toolCallId"])
        return []

    def next_queued(self, kind: InputKind) -> Queued | None:
        return next((queued for queued in self.state["queues"] if queued["kind"] == kind), None)

    # Records that depend on the state

    def next_message(self, message: Message, entry_id: str | None = None) -> EntryAdded:
        entry: MessageEntry = {
            "type": "message",
            "id": entry_id or new_id(),
            "parentId": self.state["tipId"],
            "timestamp": now_ms(),
            "message": well_formed(message),
        }
        if self.state["operation"]:
            return {"type": "entry_added", "entry": entry, "runId": self.operation["id"]}
        return {"type": "entry_added", "entry": entry}

    def ending(self, kind: OperationKind, status: EndStatus, problem: str = "") -> EndEvent:
        ending: Ending = {
            "runId": self.operation["id"],
            "status": status,
            "tipId": self.state["tipId"],
            "endedAt": now_ms(),
        }
        if problem:
            ending["error"] = {"message": problem}
        return cast("EndEvent", {"type": f"{kind}_end", **ending})


# --- The run loop ---
# `_drive` keeps nothing in its head. Each time round it looks at the lane, takes the one step that is due, and records
# the outcome. A new worker calls it on the replayed lane, and so carries on where the last one stopped.
#
# A model request can simply be made again. A command cannot, and no journal can tell whether it ran. So its *intent*
# is synced before it starts. A call that has an intent and no result is never run: the model is told to check.

MAX_INPUT_BYTES = 16 << 20  # As JSON, with all that is queued: a snapshot has to fit in a frame.
LEAVING_S = 0.9  # The server kills a dismissed worker after one second.
ABORTED = "Aborted by the user."
INTERRUPTED = "The call was interrupted and was not run again."


class Agent:
    """Owns the one task that carries out the lane's open operation."""

    def __init__(self, loop: Loop, lane: Lane, tools: "Toolbox", asker: "Asker", compactor: "Compactor") -> None:
        self.ended: Future[OperationResult] = Future()  # Of the latest operation.
        self._loop = loop
        self._lane = lane
        self._tools = tools
        self._asker = asker
        self._compactor = compactor
        self._task: Task | None = None
        self._system = ""
        self._repeats = Repeats()
        self._leaving = False

    async def _drive(self) -> None:
        lane = self._lane
        while lane.operation["status"] == "open":
            reply = lane.last_reply()
            calls = lane.unanswered_calls()
            steering = lane.next_queued("steer")
            follow_up = lane.next_queued("followUp")
            if reply and reply["stopReason"] == "error":  # A failure is a message, so that a crash keeps it too.
                raise Failure(reply.get("errorMessage", "The request failed."))
            if calls:
                await self._answer_call(calls[0])
            elif steering:
                self._deliver(steering)
            elif lane.model_is_next():
                await self._ask_model()
            elif follow_up:
                self._deliver(follow_up)
            else:
                return

    async def _answer_call(self, call: ToolCall) -> None:
        began = self._loop.time()
        result = await self._run_call(call)
        times = self._repeats.count(call, result, began, self._loop.time())
        if times >= REPEATS_NOTED:
            note_repeats(result, times)
        self._record(result)
        if times == REPEATS_NOTED:
            self._lane.notify(f"The model keeps repeating one call to {call['name'][:80]}, and has been told.")
        if times >= REPEATS_FATAL:
            raise Failure(f"The run was stopped: the model made the same call {times} times, with the same result.")

    async def _run_call(self, call: ToolCall) -> ToolResultMessage:
        repeatable = call["name"] in TOOLS and TOOLS[call["name"]].repeatable
        if call["id"] in self._lane.begun and not repeatable:
            return self._tools.unfinished(call, INTERRUPTED)
        try:
            arguments = self._tools.arguments_of(call)
        except Failure as error:
            return result_message(call, f"{error} Nothing was run.", failed=True)
        window = await self._asker.window()
        if not repeatable:
            self._lane.commit({"type": "tool_intent", "toolCallId": call["id"]})
        return await self._tools.run(call, arguments, window)

    async def _ask_model(self) -> None:
        if await self._compactor.if_full(self._request()):
            return
        try:
            reply = await self._asker.next_reply(self._request, self._compactor.after_overflow)
        except ModelError as error:
            reply = failed(assistant_message(self._asker.maker(), "error"), str(error))
        self._record(reply)

    def _request(self) -> "Request":
        self._system = self._system or self._tools.system_prompt()
        counted = context_tokens(self._lane.state["transcript"])
        return Request(self._system, self._tools.offered(), self._lane.context.exchanges, counted)

    def _deliver(self, queued: Queued) -> None:
        self._record(queued["message"], queued["entryId"])
        self._repeats = Repeats()

    def _record(self, message: Message, entry_id: str | None = None) -> None:
        self._lane.commit(self._lane.next_message(message, entry_id))

    # Starting and ending operations

    def submit(self, kind: InputKind, text: str, entry_id: str) -> None:
        """Make input durable: as the start of a run, or in the queue of the open one."""
        state = self._lane.state
        check_input(text, state["queues"])
        message = user_message(well_formed(text))
        if state["operation"]:
            queued: Queued = {"entryId": entry_id, "kind": kind, "type": "message", "message": message}
            self._lane.commit({"type": "queue_update", "queues": [*state["queues"], queued]})
        else:
            self.begin({"type": "run_start", **starting()}, self._lane.next_message(message, entry_id))

    def begin(self, start: StartEvent, *then: Record) -> None:
        self._lane.commit(start, *then)
        self._launch()

    def carry_on(self) -> None:
        """With no task running: take up an operation that a crash left open, or input that waited for one to end."""
        state = self._lane.state
        if state["operation"]:
            self._lane.report({"type": "run_resume"})
            self._launch()
        elif state["queues"] and not is_stalled(state):
            with suppress(Failure):  # The lane has faulted, and has said so.
                self.begin({"type": "run_start", **starting()})

    def abort(self, stays_queued: list[Queued]) -> None:
        """The abort is recorded first, so if the worker dies now the next one finishes it."""
        operation = self._lane.operation
        if operation["status"] == "open" and self._task:
            self._lane.commit({"type": "operation_abort", "operationId": operation["id"], "queues": stays_queued})
            self._task.cancel()

    async def leave(self) -> None:
        """Before the process exits: stop the present step gently, and leave the operation open for the next worker."""
        self._leaving = True
        if self._task:
            self._task.cancel()
            await self._loop.settles(self._task.finished, within=LEAVING_S)
        self._lane.commit()  # What the journal is owed.

    def _launch(self) -> None:
        self.ended = Future()
        self._repeats = repeats_in(self._lane.context)
        self._task = self._loop.task(self._operate(self._lane.operation, self.ended))
        self._loop.soon(self._task.step)

    async def _operate(self, operation: Operation, ended: Future[OperationResult]) -> None:
        status: EndStatus = "completed"
        problem = ""
        try:
            with suppress(Cancelled):
                await self._carry_out(operation)
        except Exception as error:
            status = "failed"
            problem = explain(error)
        if operation["status"] == "aborting":
            status = "aborted"
        elif self._leaving and not problem:
            return
        with suppress(Failure):  # The lane has faulted, and has said so.
            self._wind_down(operation)
        self._lane.commit(self._lane.ending(operation["kind"], status, problem))
        result = self._lane.state["lastResult"]
        self._tools.forget_output()
        self.carry_on()
        ended.resolve(result)

    async def _carry_out(self, operation: Operation) -> None:
        if self._leaving or operation["status"] == "aborting":
            return
        has_summary = any(self._lane.this_operation())  # The last worker may have died just after writing it.
        match operation["kind"]:
            case "run":
                await self._drive()
            case "compaction" if not has_summary:
                await self._compactor.compact("manual")
            case "shell" if "resumed" not in operation:  # Its start is its intent, so it is never run twice.
                call = shell_call(self._lane)
                result = await self._tools.run_for_user(call, await self._asker.window())
                self._record(shell_message(call, result), call["id"])

    def _wind_down(self, operation: Operation) -> None:
        """Whatever was left unfinished gets an entry that says so, for the model as much as for the user."""
        lane = self._lane
        aborted = operation["status"] == "aborting"
        if operation["kind"] == "shell" and not any(lane.this_operation()):
            call = shell_call(lane)
            result = self._tools.unfinished(call, ABORTED if aborted else INTERRUPTED)
            self._record(shell_message(call, result), call["id"])
        if operation.get("compacting"):
            lane.commit(lane.ending("compaction", "aborted"))
        partial = operation.get("streamingMessage")
        if partial:
            lane.report({"type": "message_end"})
        calls = lane.unanswered_calls()
        if aborted and operation["kind"] == "run" and lane.model_is_next() and not calls:
            self._record(cut_off(partial or assistant_message(self._asker.maker(), "pending")))
        why = ABORTED if aborted else "The run failed."
        for call in calls:
            if call["id"] in lane.begun:
                self._record(self._tools.unfinished(call, why))
            else:
                self._record(result_message(call, f"{why} It was not run.", failed=True))


def starting() -> Starting:
    return {"runId": new_id(), "startedAt": now_ms()}


def check_input(text: str, queues: list[Queued]) -> None:
    if not text.strip():
        raise Failure("The text is empty.")
    if len(text) > MAX_INPUT_BYTES or len(to_json([text, queues])) > MAX_INPUT_BYTES:
        raise Failure("The text, with what is queued, is over 16 MiB. Save it to a file, and name the file.")


# --- Compaction ---
# A model's window is finite, and a session is not. A compaction is one more entry, which stands in for all before it:
# nothing is deleted, and a crash before that entry is written changes nothing. A summary is a model's work and may
# leave anything out, so the facts go beside it as they are: the user's words, the files changed, the newest exchanges.

SMALLEST_WINDOW = 500  # In tokens. If a summary request of this size still overflows, compaction gives up.
WORTH_CLIPPING_TOKENS = 100  # A compaction that would only clip results must save more than this.


class Compactor:
    """Replaces the older part of the lane's context with a summary."""

    def __init__(self, lane: Lane, asker: "Asker") -> None:
        self._failed_in = ""  # The id of a run, which then does not try again before every request.
        self._lane = lane
        self._asker = asker

    async def if_full(self, request: "Request") -> bool:
        """Says whether it compacted."""
        await self._asker.window(needed=request.estimate)
        just_compacted = self._lane.state["transcript"][-1]["type"] == "compaction"
        if just_compacted or self._failed_in == self._lane.operation["id"]:
            return False
        return self._asker.target().is_full(request) and await self._within_run("threshold")

    async def after_overflow(self) -> bool:
        return await self._within_run("overflow")

    async def _within_run(self, reason: CompactionReason) -> bool:
        """A failure is reported, and the run goes on as it was."""
        lane = self._lane
        if not self.can_help(reason):
            return False
        lane.commit(
            {"type": "compaction_start", "reason": reason, "runId": lane.operation["id"], "startedAt": now_ms()}
        )
        try:
            await self.compact(reason)
        except ModelError as error:
            self._failed_in = lane.operation["id"]
            lane.commit(lane.ending("compaction", "failed", str(error)))
            return False
        lane.commit(lane.ending("compaction", "completed"))
        return True

    async def compact(self, reason: CompactionReason) -> None:
        """Any request can overflow, whatever window was declared, so the plan shrinks until one is accepted."""
        await self._asker.window(needed=self._lane.context.tokens)
        window = self._window(reason)
        while True:
            old, tail = split_for_summary(self._lane.context, window)
            request = summary_request(self._lane.context, old, window)
            try:
                summary = await self._asker.summary(request)
                break
            except ModelError as error:
                window = min(window // 2, request.estimate)
                if error.kind != "overflow" or window < SMALLEST_WINDOW:
                    raise
        self._lane.commit({"type": "entry_added", "entry": compaction_entry(self._lane, summary, tail, window)})

    def can_help(self, reason: CompactionReason) -> bool:
        """Whether there is anything to summarise besides an earlier summary, or a result to clip."""
        context = self._lane.context
        old, tail = split_for_summary(context, self._window(reason))
        clipped = sum(exchange.tokens for exchange in context.recent) - estimate_tokens(tail)
        return bool(old) or clipped > WORTH_CLIPPING_TOKENS

    def _window(self, reason: CompactionReason) -> int:
        window = self._asker.target().window
        if reason == "overflow":  # The real window is smaller than the request that was refused.
            return min(window, max(self._lane.context.tokens, SMALLEST_WINDOW))
        return window


# --- Services ---
# A presentation needs a snapshot and then every later event, with no gap and no overlap. One call cannot give it that,
# since a client with promises could handle the events before it wakes to the answer. So there are two. `watch` takes
# the snapshot and starts holding events, in one step of the loop, and `start` lets them flow when the client is ready.

MAX_HELD_EVENTS = 100_000


class Subscription:
    def __init__(self, presentation_id: str, held: list[Event]) -> None:
        self.presentation_id = presentation_id
        self.held: list[Event] | None = held  # The events since the snapshot, until `start`.


class Subscriptions:
    """Owns them all. Each gets its own copy of an event, addressed to its presentation."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._by_id: dict[str, Subscription] = {}
        self._unheard: list[Event] = []  # Notices from before anyone watched. No snapshot holds them.

    def open(self, presentation_id: str) -> str:
        subscription_id = new_id()
        self._by_id[subscription_id] = Subscription(presentation_id, held=self._unheard)
        self._unheard = []
        return subscription_id

    def start(self, subscription_id: str) -> None:
        if subscription_id not in self._by_id:
            raise Failure("There is no such subscription, or it was not started in time. Watch again.")
        subscription = self._by_id[subscription_id]
        held = subscription.held or []
        subscription.held = None
        for event in held:
            self._deliver(subscription_id, event)

    def publish(self, event: Event) -> None:
        event["lane"] = "main"
        if event["type"] == "notice" and not self._by_id:
            self._unheard.append(event)
        for subscription_id in list(self._by_id):
            self._deliver(subscription_id, event)

    def _deliver(self, subscription_id: str, event: Event) -> None:
        subscription = self._by_id[subscription_id]
        if subscription.held is None:
            payload: LaneEvent = {"subscriptionId": subscription_id, "event": event}
            self._peer.send(LANE.event(payload, to=subscription.presentation_id))
        elif len(subscription.held) < MAX_HELD_EVENTS:
            subscription.held.append(event)
        else:
            self.close(subscription_id)

    def close(self, subscription_id: str) -> None:
        self._by_id.pop(subscription_id, None)

    def close_all_of(self, presentation_id: str) -> None:
        for subscription_id, subscription in list(self._by_id.items()):
            if subscription.presentation_id == presentation_id:
                self.close(subscription_id)


def command(method: Callable[P, Awaitable[Outcome | None]]) -> Callable[P, Coroutine[Any, Any, Outcome]]:
    """Turns a method that raises Failure to refuse into one that answers {"ok": …}."""

    async def answer(*args: P.args, **kwargs: P.kwargs) -> Outcome:
        try:
            return await method(*args, **kwargs) or {"ok": True}
        except Failure as error:
            return {"ok": False, "error": str(error)}

    return answer


class Session:
    """Everything that a worker has, put together."""

    def __init__(self, loop: Loop, peer: Peer, journal: Journal, cwd: str, env: dict[str, str]) -> None:
        self.subscriptions = Subscriptions(peer)
        self.lane = Lane(journal, cwd, self.subscriptions.publish)
        self.accounts = Accounts()
        http = Http(loop)
        self.models = ModelsService(loop, peer, self.accounts, self.lane, http)
        self.asker = Asker(loop, self.lane, self.accounts, http, self.models.publish)
        self.compactor = Compactor(self.lane, self.asker)
        tools = Toolbox(loop, self.lane, env, self.accounts)
        self.agent = Agent(loop, self.lane, tools, self.asker, self.compactor)

    def abort_if_unsafe(self) -> None:
        """An open operation resumes, unless it was stopped on a full disk or would now run in another directory."""
        lane = self.lane
        operation = lane.state["operation"]
        moved = lane.recorded_cwd != lane.cwd
        if operation and (moved or lane.journal.was_stopped(operation["id"])):
            for queued in lane.state["queues"]:
                lane.notify(f"Not sent, as the run before it was aborted: {text_of(queued['message'])}")
            lane.commit({"type": "operation_abort", "operationId": operation["id"], "queues": []})
        if moved:
            lane.notify(f"This session's directory {lane.recorded_cwd} is gone, so it has moved to {lane.cwd}.")
            lane.commit({"type": "moved", "cwd": lane.cwd})

    def apply(self, choices: Choices) -> None:
        """If either choice is refused, neither is made."""
        chosen = self.lane.state["configuration"]
        tools = known_tools(choices["tools"]) if "tools" in choices else chosen["activeToolNames"]
        if "model" in choices and choices["model"] != chosen["model"]:
            self.models.choose_model(choices["model"], keep_default=True)
        if tools != chosen["activeToolNames"]:
            self.lane.commit(tools_update(tools))


class LaneService:
    """`lane`: it checks each command against the state, and hands it on. It owns nothing."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lane = session.lane
        self._agent = session.agent
        self._subscriptions = session.subscriptions

    async def watch(self, presentation_id: str, newest: int | None = None, *, caller: str | None = None) -> Watch:
        """The snapshot is encoded as this returns, so it and the held events meet exactly."""
        lane = self._lane
        snapshot: Snapshot = {
            "sessionId": lane.session_id,
            "cwd": lane.cwd,
            "sessionPath": lane.journal.path,
            "lane": lane.state,
            "models": self._session.models.state(),
        }
        transcript = lane.state["transcript"]
        if newest and newest > 0:
            transcript = transcript[-newest:]
        transcript = self._newest_that_fit(transcript)
        if len(transcript) < len(lane.state["transcript"]):
            snapshot["lane"] = {**lane.state, "transcript": transcript}
            snapshot["partial"] = True
        return {"subscriptionId": self._subscriptions.open(caller or presentation_id), "snapshot": snapshot}

    async def start(self, subscription_id: str) -> None:
        self._subscriptions.start(subscription_id)
        self._session.asker.get_ready()

    async def unwatch(self, subscription_id: str) -> None:
        self._subscriptions.close(subscription_id)

    @command
    async def prompt(self, text: str, entry_id: str | None = None) -> None:
        lane = self._lane
        if entry_id is None:
            entry_id = new_id()
        if self._is_new(entry_id):
            self._require_idle()
            self._submit("followUp", text, entry_id)
        while entry_id not in lane.results and lane.state["operation"]:
            await self._agent.ended
        if entry_id not in lane.results:
            raise Failure("That input was queued, and no run took it.")
        require_completion(lane.results[entry_id])

    @command
    async def steer(self, text: str, entry_id: str | None = None) -> None:
        if self._is_new(entry_id):
            self._submit("steer", text, entry_id)

    @command
    async def followUp(self, text: str, entry_id: str | None = None) -> None:
        if self._is_new(entry_id):
            self._submit("followUp", text, entry_id)

    @command
    async def shell(self, command: str, entry_id: str | None = None) -> None:
        """It answers once the command is on record, as `steer` does. Events tell the rest."""
        if self._is_new(entry_id):
            self._require_nothing_pending()
            check_input(command, [])
            command = well_formed(command)
            self._agent.begin(
                {"type": "shell_start", "command": command, "entryId": entry_id or new_id(), **starting()}
            )

    def _submit(self, kind: InputKind, text: str, entry_id: str | None) -> None:
        self._session.models.adopt_default()  # Settings may have been written since the session opened.
        self._agent.submit(kind, text, entry_id or new_id())

    def _is_new(self, entry_id: str | None) -> bool:
        """A sender whose connection broke cannot know whether its input arrived, so it sends the same id again."""
        if entry_id is not None and not 0 < len(entry_id) <= MAX_NAME_LENGTH:
            raise Failure(f"An entry id has 1 to {MAX_NAME_LENGTH} characters.")
        return entry_id not in self._lane.input_ids and entry_id not in self._lane.entries

    def _require_idle(self) -> None:
        operation = self._lane.state["operation"]
        if operation:
            raise Failure(
                f"The session is busy with a {operation['kind'].replace('shell', 'command')}. Wait, or abort it."
            )

    def _require_nothing_pending(self) -> None:
        """For an operation that is not a run. Its end would send the model what a failed run has left queued."""
        self._require_idle()
        if self._lane.state["queues"]:
            raise Failure("Input is still queued behind a run that failed. Take it back first.")

    @command
    async def abort(self, keep_queued: bool = False) -> Outcome:
        queues = self._lane.state["queues"]
        ended = self._agent.ended
        busy = self._lane.state["operation"] is not None
        taken = [] if keep_queued else queues
        if busy:
            self._agent.abort(queues if keep_queued else [])
        outcome = self._take_back(taken)  # For when it was idle, or already aborting.
        if busy:
            await ended
        return outcome

    @command
    async def dequeue(self, entry_id: str | None = None) -> Outcome:
        queues = self._lane.state["queues"]
        return self._take_back([queued for queued in queues if entry_id in (None, queued["entryId"])])

    def _take_back(self, taken: list[Queued]) -> Outcome:
        queues = self._lane.state["queues"]
        left = [queued for queued in queues if queued not in taken]
        if left != queues:
            self._lane.commit({"type": "queue_update", "queues": left})
        return {"ok": True, "queued": [text_of(queued["message"]) for queued in taken]}

    @command
    async def compact(self) -> None:
        self._require_nothing_pending()
        if not self._session.compactor.can_help("manual"):
            raise Failure("Nothing to compact: the whole conversation is recent enough to stay as it is.")
        self._agent.begin({"type": "compaction_start", "reason": "manual", **starting()})
        require_completion(await self._agent.ended)

    async def branch(self, tip_id: str | None = None) -> list[Entry]:
        """As much of its end as a frame holds."""
        self._require_entry(tip_id)
        branch = self._lane.branch(tip_id or self._lane.state["tipId"])
        touches = {touch.entry_id: touch for touch in touches_in(self._lane, branch)}
        entries = list(map(for_the_wire, branch))
        for entry in entries:
            touch = touches.get(entry["id"])
            if touch and entry["type"] == "message":
                entry["changed"] = {"path": touch.name, "undoable": touch.change is not None}
        return self._newest_that_fit(entries)

    def _newest_that_fit(self, entries: list[Entry]) -> list[Entry]:
        room = MAX_FRAME_BYTES - MAX_INPUT_BYTES - MAX_REPLY_CHARACTERS  # A snapshot also has a queue and a reply.
        if self._lane.journal.size < room:
            return entries
        for count, entry in enumerate(reversed(entries)):
            room -= len(to_json(entry))
            if room < 0:
                return entries[-max(count, 1) :]
        return entries

    @command
    async def navigate(self, entry_id: str | None, restore_files: bool = False) -> Outcome:
        self._require_idle()
        self._require_entry(entry_id)
        outcome: Outcome = {"ok": True}
        if restore_files:
            outcome = put_files_back(self._lane, entry_id)
        self._lane.commit({"type": "navigation_end", "tipId": entry_id})
        return outcome

    def _require_entry(self, entry_id: str | None) -> None:
        if entry_id is not None and entry_id not in self._lane.entries:
            raise Failure(f"There is no entry {entry_id[:80]!r} in this session.")

    @command
    async def setModel(self, model: ModelRef, keep_default: bool = False) -> None:
        self._session.models.choose_model(model, keep_default)
        self._session.asker.get_ready()

    @command
    async def setThinkingLevel(self, level: str) -> None:
        self._session.models.choose_level(level)


def require_completion(result: OperationResult) -> None:
    if "error" in result:
        raise Failure(result["error"]["message"])
    if result["status"] != "completed":
        raise Failure(f"The {result['kind']} was aborted.")


class WorkerService:
    """`worker`, for the server alone. The first `describe` says which session this process is for."""

    def __init__(self, loop: Loop, peer: Peer) -> None:
        self.session: Session | None = None
        self._loop = loop
        self._peer = peer
        self._env = dict(os.environ)  # Commands get the terminal's environment as it was.
        self._opening: Task | None = None
        self._opened: Future[Session] = Future()

    async def describe(self, state_folder: str, journal_path: str, cwd: str, choices: Choices | None = None) -> Json:
        choices = choices or {}
        if not self._opening:
            os.environ["MINI_HOME"] = state_folder
            self._opening = self._loop.spawn(self._open(Journal(journal_path), cwd, choices))
        session = await self._opened
        session.apply(choices)
        return {"sessionPath": journal_path, "cwd": cwd}

    async def _open(self, journal: Journal, cwd: str, choices: Choices) -> None:
        """A task of its own, since the presentation that asked first may leave before it is done."""
        with suppress(OSError):  # If it is gone, the tools say so.
            os.chdir(cwd)
        try:
            session = Session(self._loop, self._peer, journal, cwd, self._env)
            await session.lane.replay(self._loop)
            session.abort_if_unsafe()
            session.apply(choices)
        except Failure as error:
            self._opened.fail(error)
            return
        session.models.adopt_default()
        self._peer.provide(LANE, LaneService(session))
        self._peer.provide(MODELS, session.models)
        session.agent.carry_on()
        self.session = session
        self._opened.resolve(session)

    async def detach(self, presentation_id: str) -> None:
        if self.session:
            self.session.subscriptions.close_all_of(presentation_id)


def main() -> None:
    loop = Loop()
    # One event for fifty presentations may be a lot, but the server keeps up, so the backlog needs no limit.
    peer = Peer(loop, (os.dup(0), os.dup(1)), "server", max_backlog=sys.maxsize)
    for fd in (0, 1):  # A stray print must not become a frame.
        os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    worker = WorkerService(loop, peer)
    peer.provide(WORKER, worker)
    loop.run(peer.closed)
    if worker.session:
        loop.run(worker.session.agent.leave())
    os._exit(0)  # Leaving is just a crash that nobody minds: the journal has all that the next worker needs.


# The lesson ends here.

# --- Messages ---
# Small makers of values, and the transcript in the form that requests are built from.


class Exchange:
    """A user's message, or an assistant's with the results of its calls. A history is cut only between exchanges."""

    def __init__(self, name: str, first: UserMessage | AssistantMessage) -> None:
        self.name = name  # Unique in the session.
        self.first = first
        self.results: list[ToolResultMessage] = []
        self.tokens = estimate_tokens([first])

    def add(self, result: ToolResultMessage) -> None:
        self.results.append(result)
        self.tokens += estimate_tokens([result])

    @property
    def messages(self) -> list[Message]:
        return [self.first, *self.results]


class Context:
    """What the model is to know: the branch from its last compaction on."""

    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self.compaction: CompactionEntry | None = None  # If there is one, the first exchange is made from it,
        self.retained = 0  # and this many more are those that it kept.

    def add(self, entry: Entry) -> None:
        if entry["type"] == "message":
            self._add_message(entry["id"], entry["message"])
            return
        self.compaction = entry
        self.exchanges = [Exchange(entry["id"], user_message(recap(entry)))]
        for index, message in enumerate(entry["retainedTail"]):
            self._add_message(f"{entry['id']}/{index}", message)
        self.retained = len(self.recent)

    def _add_message(self, name: str, message: Message) -> None:
        if message["role"] != "toolResult":
            self.exchanges.append(Exchange(name, message))
        elif self.exchanges and any(call["id"] == message["toolCallId"] for call in calls_of(self.exchanges[-1].first)):
            self.exchanges[-1].add(message)

    @property
    def recent(self) -> list[Exchange]:
        """Those that no summary covers."""
        return self.exchanges[1:] if self.compaction else self.exchanges

    @property
    def tokens(self) -> int:
        return sum(exchange.tokens for exchange in self.exchanges)


def title_of(records: Sequence[Record]) -> str | None:
    """The start of the input among some records, if there is any."""
    for record in records:
        if record["type"] == "shell_start":
            text = f"!{record['command']}"
        elif record["type"] == "entry_added" and record["entry"]["type"] == "message":
            text = text_of(record["entry"]["message"])
        else:
            continue
        return " ".join(text[:400].split())[:80]
    return None


def model_update(model: ModelRef) -> ModelUpdate:
    return {"type": "config_update", "property": "model", "value": model}


def level_update(level: str) -> LevelUpdate:
    return {"type": "config_update", "property": "thinkingLevel", "value": level}


def tools_update(names: list[str]) -> ToolsUpdate:
    return {"type": "config_update", "property": "activeToolNames", "value": names}


def usage_of(uncached: int = 0, output: int = 0, cache_read: int = 0, cache_write: int = 0) -> Usage:
    total = uncached + output + cache_read + cache_write
    return {
        "input": uncached,
        "output": output,
        "cacheRead": cache_read,
        "cacheWrite": cache_write,
        "totalTokens": total,
    }


def text_block(text: str) -> TextBlock:
    return {"type": "text", "text": text}


def user_message(text: str) -> UserMessage:
    return {"role": "user", "content": [text_block(text)]}


def shell_call(lane: Lane) -> ToolCall:
    """The user's own command, as the call to `bash` that it is run as."""
    assert lane.shell
    return {
        "type": "toolCall",
        "id": lane.shell["entryId"],
        "name": "bash",
        "arguments": {"command": lane.shell["command"]},
    }


def shell_message(call: ToolCall, result: ToolResultMessage) -> UserMessage:
    shell: ShellResult = {
        "command": call["arguments"]["command"],
        "output": text_of(result),
        "isError": result["isError"],
    }
    message = user_message(f"I ran this command myself:\n$ {shell['command']}\n{shell['output']}")
    message["shell"] = shell
    return message


class Maker(TypedDict):
    """What made a reply. Its opaque state goes back to the same three, and to no other."""

    provider: str
    model: str
    api: str


def assistant_message(maker: Maker, stop: StopReason) -> AssistantMessage:
    return {
        "role": "assistant",
        "content": [],
        "provider": maker["provider"],
        "model": maker["model"],
        "api": maker["api"],
        "usage": usage_of(),
        "stopReason": stop,
    }


def failed(reply: AssistantMessage, problem: str) -> AssistantMessage:
    return {**reply, "stopReason": "error", "errorMessage": problem}


def without_calls(content: list[ReplyBlock]) -> list[ReplyBlock]:
    return [block for block in content if block["type"] != "toolCall"]


def cut_off(partial: AssistantMessage) -> AssistantMessage:
    return {**partial, "content": without_calls(partial["content"]), "stopReason": "aborted"}


def result_message(call: ToolCall, text: str, failed: bool = False) -> ToolResultMessage:
    return {
        "role": "toolResult",
        "toolCallId": call["id"],
        "toolName": call["name"],
        "content": [text_block(text)],
        "isError": failed,
    }


def without_opaque(block: ReplyBlock) -> ReplyBlock:
    plain = block.copy()
    plain.pop("opaque", None)
    return plain


def for_the_wire(entry: Entry) -> Entry:
    """Image data and opaque state are for the model alone."""
    if entry["type"] == "compaction":
        return {**entry, "retainedTail": list(map(public_message, entry["retainedTail"]))}
    return {**entry, "message": public_message(entry["message"])}


def public_message(message: Message) -> Message:
    match message["role"]:
        case "assistant":
            return {**message, "content": list(map(without_opaque, message["content"]))}
        case "toolResult":
            return {**message, "content": list(map(without_data, message["content"]))}
    return message


def without_data(block: ResultBlock) -> ResultBlock:
    if block["type"] == "image":
        return {**block, "data": ""}
    return block


def well_formed(value: T) -> T:
    """JSON with valid Unicode throughout: the halves of a surrogate pair are joined, and a lone one is replaced."""
    if isinstance(value, dict):
        return cast("T", {well_formed(key): well_formed(item) for key, item in value.items()})
    if isinstance(value, list):
        return cast("T", [well_formed(item) for item in value])
    if isinstance(value, str) and not value.isascii():
        return cast("T", value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace"))
    return value


# --- What a compaction keeps ---
# Each part has a share of the window: a quarter for the newest exchanges, a quarter at most for the prompt being worked
# on, an eighth for the user's earlier words, and a sixteenth each for the summary and the names of files.

KEEP_TOKENS = 20_000  # The most that the newest exchanges get, and the user's earlier words too.
SHORTEST_PART_BYTES = 200  # In a summary request. Rather than cut a part shorter, it is left out.
SUMMARISED_RESULT_BYTES = 2000
SUMMARY_SYSTEM = "You summarise a coding session, so that another agent can carry on from your summary alone."
SUMMARY_PROMPT = """<session>
{session}
</session>

Summarise the session above in at most {words} words; do not continue it. Give the user's goals and constraints, what \
is done, decisions and their reasons, the files read and changed, and what remains. Keep exact paths and errors."""


class Part(NamedTuple):
    """A message as prose. A summary request has no tools, and so can hold no calls."""

    source: Literal["tool", "assistant", "user"]
    text: str


def split_for_summary(context: Context, window: int) -> tuple[list[Exchange], list[Message]]:
    """The exchanges that are to be summarised, and the newest messages, which stay."""
    old = list(context.recent)
    room = min(KEEP_TOKENS, window // 4)
    tail: list[Message] = []
    # Nothing stays twice. Beside long instructions or a long task, a full tail would fill the window every turn.
    stayed = context.retained if len(old) > context.retained else 0
    while len(old) > stayed and old[-1].tokens <= room:
        room -= old[-1].tokens
        tail = old.pop().messages + tail
    if tail or not old:
        return old, tail
    newest = old[-1]  # It is too large by itself, yet it is what the model must answer.
    if is_prompt(newest.first) and newest.tokens <= window // 2:
        return old[:-1], newest.messages
    most_results = 2 * quarter_in_bytes(window) // MIN_RESULT_BYTES
    if 0 < len(newest.results) <= most_results and estimate_tokens([newest.first]) <= room:
        share = max(MIN_RESULT_BYTES, quarter_in_bytes(window) // len(newest.results))
        return old[:-1], [newest.first, *(clipped(newest, result, share) for result in newest.results)]
    return old, []


def quarter_in_bytes(window: int) -> int:
    return window // 4 * CHARACTERS_PER_TOKEN


def clipped(exchange: Exchange, result: ToolResultMessage, size: int) -> ToolResultMessage:
    """A page of a file loses its end and not its middle, so that its note on where to go on can be made true."""
    if estimate_tokens([result]) * CHARACTERS_PER_TOKEN <= size:
        return result
    text = text_of(result)
    details: ToolDetails = {**result.get("details", {}), "clipped": True}
    if images_in(result):
        text += "\n[The image is left out, to make room. Read it again if you need it.]"
    elif result["toolName"] == "read" and not result["isError"]:
        call = next(call for call in calls_of(exchange.first) if call["id"] == result["toolCallId"])
        first = straighten(call["arguments"].get("offset"), schema_of(int), "offset") or 1
        text, details["lines"], _ = page_of(text, first, details.get("lines", MAX_PAGE_LINES), size, at_end=False)
    else:
        text = elide_result(text, size)
    return {**result, "content": [text_block(text)], "details": details}


def elide_result(text: str, size: int) -> str:
    """The middle of a command's output may say that there was more, and where that is. That must not be lost."""
    note = re.search(OUTPUT_NOTE, text)
    if not note:
        return elide(text, size)
    ending = f"\n[The whole output had {note[1]} lines. {note[2]}]"
    return elide(text, size - size_of(ending)) + ending


def summary_request(context: Context, old: list[Exchange], window: int) -> "Request":
    parts = [part_of(message) for exchange in old for message in exchange.messages]
    room = window * 5 // 2  # In bytes. Even dense text then leaves room for the answer.
    earlier = ""
    if context.compaction:
        summary = elide(context.compaction["summary"], room // 3)
        earlier = f"[an earlier summary: carry forward all of it that still holds] {summary}\n\n"
    for source in ("tool", "assistant", "user"):
        parts = shrink(parts, source, room - size_of(earlier))
    session = earlier + "\n\n".join(part.text for part in parts)
    prompt = user_message(SUMMARY_PROMPT.format(session=session, words=max(150, min(1500, window // 20))))
    return Request(SUMMARY_SYSTEM, [], [Exchange(new_id(), prompt)], is_one_off=True)


def part_of(message: Message) -> Part:
    if is_prompt(message):
        return Part("user", f"[user] {text_of(message)}")
    if message["role"] != "assistant":
        return Part("tool", f"[result] {elide(text_of(message), SUMMARISED_RESULT_BYTES)}")
    calls = [f"[call] {call['name']} {elide(to_json(call['arguments']), 1000)}" for call in calls_of(message)]
    return Part("assistant", "\n".join([f"[assistant] {text_of(message)}", *calls]))


def shrink(parts: list[Part], source: str, room: int) -> list[Part]:
    """Make the parts fit, as far as those from one source can: the longest are cut, and then the oldest go."""
    room -= sum(size_of(part.text) for part in parts if part.source != source)
    sizes = [size_of(part.text) for part in parts if part.source == source]
    longest = max(SHORTEST_PART_BYTES, fair_share(sizes, room))
    kept = []
    for part in reversed(parts):
        if part.source == source:
            part = Part(part.source, elide(part.text, longest))
            room -= size_of(part.text)
            if room < 0:
                continue
        kept.append(part)
    return kept[::-1]


def fair_share(sizes: list[int], room: int) -> int:
    """The largest size such that all fit, once the larger ones are cut to it."""
    for index, size in enumerate(sorted(sizes)):
        share = room // (len(sizes) - index)
        if size > share:
            return share
        room -= size
    return sys.maxsize


def compaction_entry(lane: Lane, summary: str, tail: list[Message], window: int) -> CompactionEntry:
    """The facts come from the whole branch, so that one compaction after another does not wear them away."""
    branch = lane.branch(lane.state["tipId"])
    changed = {touch.name: None for touch in reversed(touches_in(lane, branch)) if touch.succeeded}
    entry: CompactionEntry = {
        "type": "compaction",
        "id": new_id(),
        "parentId": lane.state["tipId"],
        "timestamp": now_ms(),
        "summary": summary,
        "prompts": prompts_to_keep(lane, branch, tail, window),
        "changedFiles": sorted(those_that_fit({name: name for name in changed}, window // 16)),
        "retainedTail": list(map(without_thinking, tail)),
        "tokensBefore": context_tokens(lane.state["transcript"]),
    }
    return well_formed(entry)


def prompts_to_keep(lane: Lane, branch: list[Entry], tail: list[Message], window: int) -> list[str]:
    entries = [entry for entry in branch if entry["type"] == "message" and is_prompt(entry["message"])]
    worked_on = prompts_worked_on(branch)
    before_tail = entries[: len(entries) - sum(map(is_prompt, tail))]
    texts = {entry["id"]: text_of(entry["message"]) for entry in before_tail}
    share = fair_share([size_of(texts[name]) for name in worked_on & texts.keys()], quarter_in_bytes(window))
    kept = {name: elide(texts[name], share) for name in worked_on & texts.keys()}
    if any(kept[name] != texts[name] for name in kept):
        lane.notify(
            "The task's prompts are over a quarter of the model's window, so their middles are only summarised."
        )
    earlier = {name: texts[name] for name in reversed(texts) if name not in kept}
    kept |= those_that_fit(earlier, min(KEEP_TOKENS, window // 8))
    return [kept[name] for name in texts if name in kept]


def prompts_worked_on(branch: list[Entry]) -> set[str]:
    """The last, and those before it that the model has not finished: it may be only "be quick", or "go on"."""
    names: set[str] = set()
    for entry in reversed(branch):
        if entry["type"] != "message":
            continue
        message = entry["message"]
        if is_prompt(message):
            names.add(entry["id"])
        elif names and message["role"] == "assistant" and message["stopReason"] == "stop":
            break
    return names


def those_that_fit(texts: dict[str, str], tokens: int) -> dict[str, str]:
    """In order. One that is too large is passed over, so that a pasted log does not push out the rules before it."""
    fitting = {}
    for name, text in texts.items():
        size = tokens_in(text) + 2
        if size <= tokens:
            fitting[name] = text
            tokens -= size
    return fitting


def without_thinking(message: Message) -> Message:
    """Signed thinking is bound to all that came before it, so it cannot outlive a compaction."""
    if message["role"] != "assistant":
        return message
    return {
        **message,
        "content": [without_opaque(block) for block in message["content"] if block["type"] != "thinking"],
    }


def recap(entry: CompactionEntry) -> str:
    """A compaction, as the model reads it."""
    parts = [f"This summary replaces our earlier conversation:\n\n{entry['summary']}"]
    if entry.get("changedFiles"):
        parts.append(f"Files that you have changed: {', '.join(entry['changedFiles'])}")
    if entry.get("prompts"):
        parts.append("What I wrote, word for word and oldest first:")
        parts += [f"<user>\n{prompt}\n</user>" for prompt in entry["prompts"]]
    return "\n\n".join(parts)


# --- The toolbox ---
# A tool is an async function. Its name, its docstring and its annotations are what the model is told, and what a call
# is checked against. It gets a Job first, and returns a Result or raises Failure.

MIN_RESULT_BYTES = 1000
MAX_RESULT_BYTES = 50_000
REMARKS = ("description", "explanation", "reason")  # Harmless. Any other unknown argument may change a call's meaning.
SCHEMA_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


class Result(NamedTuple):
    text: str
    image: ImageBlock | None = None
    details: ToolDetails | None = None


class Job:
    """One call, and what it may use."""

    def __init__(self, call_id: str, loop: Loop, lane: Lane, shell: "Shell", secrets: "Secrets", room: int) -> None:
        self.call_id = call_id
        self.loop = loop
        self.lane = lane
        self.shell = shell
        self.secrets = secrets
        self.room = room  # How many bytes its result may have.


ToolFunction = Callable[..., Awaitable[Result]]


class Tool(NamedTuple):
    function: ToolFunction
    repeatable: bool  # Safe to run again after a crash.


TOOLS: dict[str, Tool] = {}


def tool(repeatable: bool = False) -> Callable[[ToolFunction], ToolFunction]:
    def register(function: ToolFunction) -> ToolFunction:
        TOOLS[function.__name__] = Tool(function, repeatable)
        return function

    return register


class Toolbox:
    """Checks a call, runs it, and turns whatever happens into its result."""

    def __init__(self, loop: Loop, lane: Lane, env: dict[str, str], accounts: "Accounts") -> None:
        self._loop = loop
        self._lane = lane
        self._accounts = accounts
        self._shell = Shell(loop, lane.cwd, env)

    @property
    def _names(self) -> list[str]:
        return [name for name in TOOLS if name in self._lane.state["configuration"]["activeToolNames"]]

    def offered(self) -> list[Json]:
        return list(map(description_of, self._names))

    def arguments_of(self, call: ToolCall) -> Json:
        name = call["name"]
        if name not in self._names:
            raise Failure(f"There is no tool {name[:80]!r}. The tools are: {', '.join(self._names) or 'none'}.")
        if "invalid" in call:
            raise Failure(call["invalid"])
        arguments: Json = straighten(call["arguments"], description_of(name)["parameters"], name)
        for parameter in parameters_of(TOOLS[name].function):
            if parameter.name in arguments:
                validate(arguments[parameter.name], parameter.shape, f"{name}.{parameter.name}")
            elif parameter.required:
                raise Failure(f"{name} needs {parameter.name}.")
        return arguments

    def system_prompt(self) -> str:
        prompt = system_prompt(self._lane.cwd, self._shell.program, self._lane.notify)
        return self._accounts.secrets().hide(prompt)

    async def run(self, call: ToolCall, arguments: Json, window: int) -> ToolResultMessage:
        return await self._perform(call, window, lambda job: TOOLS[call["name"]].function(job, **arguments))

    async def run_for_user(self, call: ToolCall, window: int) -> ToolResultMessage:
        command = call["arguments"]["command"]
        return await self._perform(call, window, lambda job: self._shell.run(job, command, timeout=None))

    async def _perform(self, call: ToolCall, window: int, act: Callable[[Job], Awaitable[Result]]) -> ToolResultMessage:
        room = max(MIN_RESULT_BYTES, min(MAX_RESULT_BYTES, quarter_in_bytes(window)))
        job = Job(call["id"], self._loop, self._lane, self._shell, self._accounts.secrets(), room)
        self._lane.report(tool_start(call["id"], call["name"], call["arguments"]))
        is_error = True
        try:
            result = await act(job)
            is_error = False
        except Failure as error:
            result = Result(str(error))
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            result = Result(f"Cannot {call['name']} {str(call['arguments'].get('path', ''))[:500]}: {reason}.")
        message = result_message(call, elide(job.secrets.hide(result.text), room), is_error)
        if result.image:
            message["content"].append(result.image)
        if result.details:
            message["details"] = result.details
        return message

    def unfinished(self, call: ToolCall, why: str) -> ToolResultMessage:
        """The result of a call that began and did not end, with whatever it had printed."""
        verdict = f"[{why} It may have taken effect: check before repeating it.]"
        traces = recall_output(self._lane, call["id"])
        record = self._lane.file_records.get(call["id"])
        if record and record["type"] == "file_change":
            traces = after_cut_save(os.path.join(self._lane.cwd, record["path"]), self._lane.notify)
        text = f"{traces}\n{verdict}"
        return result_message(call, text.removeprefix("\n"), failed=True)

    def forget_output(self) -> None:
        with suppress(OSError):
            os.unlink(self._lane.journal.beside("output"))


def known_tools(names: list[str]) -> list[str]:
    for name in names:
        if name not in TOOLS:
            raise Failure(f"There is no tool {name[:80]!r}. The tools are {', '.join(TOOLS)}.")
    return [name for name in TOOLS if name in names]


def tool_start(call_id: str, name: str, arguments: Json) -> ToolStart:
    return {"type": "tool_start", "toolCallId": call_id, "toolName": name, "args": arguments, "startedAt": now_ms()}


@functools.cache
def description_of(name: str) -> Json:
    function = TOOLS[name].function
    purpose = " ".join((function.__doc__ or "").split())
    return {"name": name, "description": purpose, "parameters": object_schema(parameters_of(function))}


def object_schema(fields: list[Field]) -> Json:
    return {
        "type": "object",
        "properties": {field.name: schema_of(field.shape) for field in fields},
        "required": [field.name for field in fields if field.required],
    }


def schema_of(shape: Any) -> Json:
    """The JSON Schema for an annotation. `Annotated[int, "text"]` adds a description."""
    origin = typing.get_origin(shape) or shape
    inner = typing.get_args(shape)
    if shape in SCHEMA_TYPES:
        return {"type": SCHEMA_TYPES[shape]}
    if origin is Annotated:
        return schema_of(inner[0]) | {"description": inner[1]}
    if origin is Literal:
        return schema_of(type(inner[0])) | {"enum": list(inner)}
    if origin in (typing.Union, types.UnionType):
        options = [schema_of(option) for option in inner if option is not type(None)]
        return options[0] if len(options) == 1 else {"anyOf": options}
    if origin in (list, Sequence):
        return {"type": "array", "items": schema_of(inner[0] if inner else Any)}
    if origin in (dict, Mapping):
        return {"type": "object"}
    if typing.is_typeddict(shape):
        return object_schema(fields_of(shape))
    return {}


def straighten(value: Any, schema: Json, where: str) -> Any:
    """Models often send a near shape, such as a list as a string of JSON. Take what has only one reading."""
    kind = schema.get("type")
    if isinstance(value, str) and kind not in ("string", None):
        with suppress(ValueError, RecursionError):
            value = well_formed(json.loads(value, strict=False, parse_constant=refuse_constant))
    if kind == "integer" and isinstance(value, float) and value.is_integer():
        return int(value)
    if kind == "array" and isinstance(value, dict):
        value = [value]
    if kind == "array" and isinstance(value, list):
        return [straighten(item, schema["items"], f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict) and "properties" in schema:
        return straighten_object(value, schema["properties"], where)
    return value


def straighten_object(given: Json, properties: Json, where: str) -> Json:
    if "edits" in properties and "edits" not in given and "oldText" in given:
        given = {"path": given.get("path"), "edits": {name: given[name] for name in given if name != "path"}}
    straight = {}
    for name, value in given.items():
        if name in properties and value is not None:
            straight[name] = straighten(value, properties[name], f"{where}.{name}")
        elif value and name not in REMARKS:
            raise Failure(f"{where} has no {name[:80]!r}; it takes {', '.join(properties)}.")
    return straight


# --- Repeats ---
# A model can go round in circles for ever, and with nobody watching, that is paid for by the request.

REPEATS_NOTED = 3
REPEATS_FATAL = 10
POLLING_S = 5  # A call that takes longer is waiting for something,
POLLING_BORNE_S = 3600  # and may do so for this long.
REPEAT_NOTE = "\n[You keep repeating this call and getting the same result. Try another way, or ask the user.]"


class Repeats:
    """Counts how often each call has had the same result since anything new happened in this run."""

    def __init__(self) -> None:
        self._ever_seen: set[int] = set()
        self._counts: Counter[int] = Counter()
        self._news_at = 0.0

    def count(self, call: ToolCall, result: ToolResultMessage, began: float, ended: float) -> int:
        outcome = (text_of(result).removesuffix(REPEAT_NOTE), to_json(images_in(result)))
        key = hash((call["name"], json.dumps(call["arguments"], sort_keys=True), outcome))
        if key not in self._ever_seen:
            self._ever_seen.add(key)
            self._counts.clear()
            self._news_at = ended
        timed_out = result["isError"] and text_of(result).endswith(f"{TIMED_OUT}]")
        is_polling = ended - began > POLLING_S and not timed_out
        if is_polling and ended - self._news_at < POLLING_BORNE_S:
            return 0
        self._counts[key] += 1
        return self._counts[key]


def repeats_in(context: Context) -> Repeats:
    """The count since the last input. A call that kills its worker each time must not get a fresh one each time."""
    since_input = itertools.takewhile(lambda exchange: exchange.first["role"] != "user", reversed(context.exchanges))
    repeats = Repeats()
    for exchange in reversed(list(since_input)):
        for call, result in zip(calls_of(exchange.first), exchange.results, strict=False):
            repeats.count(call, result, began=0, ended=0)
    return repeats


def note_repeats(result: ToolResultMessage, times: int) -> None:
    result["content"][0] = text_block(text_of(result) + REPEAT_NOTE)
    result.setdefault("details", {})["repeated"] = times


# --- Text files ---
# The model is shown text with no byte-order mark and with \n for every line end. Changes are worked out on that text as
# *splices*, and then carried over to the file's own, so that every byte outside them stays as it was.

MAX_EDIT_BYTES = 256 << 20


class Splice(NamedTuple):
    """Some text, and what takes its place."""

    start: int
    end: int
    new: str


class TextFile:
    """A whole file as text that encodes back to the very same bytes, even those that are invalid."""

    def __init__(self, path: str, name: str) -> None:
        self.path = path
        self.name = name  # As the model wrote it.
        self.stamp = stamp_of(path)
        data = b""
        if self.stamp:
            if require_file(path, name).st_size > MAX_EDIT_BYTES:
                raise Failure(f"{name} is over 256 MiB. Change it with bash.")
            with open(path, "r+b") as file:  # Opened for writing, so that a read-only file is refused now.
                data = file.read()
        self.digest = digest_of(data) if self.stamp else None
        self.mark, self._codec = sniff(data, name)
        self._errors = "surrogateescape" if self._codec == "utf-8" else "surrogatepass"
        self.text = str(memoryview(data)[len(self.mark) :], self._codec, self._errors)
        self.shown = unify_line_ends(self.text, lone_cr=ends_lines_with_cr(self.text))

    def encode(self, text: str) -> bytes:
        return text.encode(self._codec, self._errors)

    @property
    def has_invalid_bytes(self) -> bool:
        return not self.text.isascii() and bool(re.search("[\ud800-\udfff]", self.text))

    def carry_over(self, splices: list[Splice]) -> Iterator[Splice]:
        """From `shown` to `text`, where a line end may be two characters."""
        if self.shown == self.text:
            yield from splices
            return
        position = 0
        extra = 0  # How many carriage returns come before `position`.

        def advance(in_shown: int) -> int:
            nonlocal position, extra
            while position < in_shown + extra:
                goal = in_shown + extra
                extra += self.text.count("\r\n", position, goal + 1)
                position = goal
            return position

        for splice in splices:
            start = advance(splice.start)
            yield Splice(start, advance(splice.end), splice.new.replace("\n", self._line_end_at(start)))

    def _line_end_at(self, position: int) -> str:
        """New lines end as this one does; on a last line with no end, as the one before it."""
        line_end = re.compile(r"\r\n?|\n" if ends_lines_with_cr(self.text) else r"\r?\n")
        found = line_end.search(self.text, position) or line_end.search(self.text, max(self.text.rfind("\n") - 1, 0))
        return found[0] if found else "\n"


def resolve(cwd: str, path: str) -> str:
    if not path or "\0" in path:
        raise Failure("path must name a file.")
    path = os.path.expanduser(path)
    if not os.path.isabs(path) and not os.path.isdir(cwd):
        raise Failure(f"The session's directory {cwd} no longer exists. Use an absolute path.")
    return os.path.realpath(os.path.join(cwd, path))


def recorded_name(cwd: str, path: str) -> str:
    """Relative where it can be, so that it still holds if the directory is renamed."""
    return path.removeprefix(os.path.join(cwd, ""))


def require_file(path: str, name: str) -> os.stat_result:
    """Checked before opening, which on a pipe or a device could block for ever."""
    try:
        status = os.stat(path)
    except FileNotFoundError as error:
        raise Failure(f"Cannot find {name}: {error.strerror}.{explain_absence(path)}") from None
    if stat.S_ISDIR(status.st_mode):
        raise Failure(f"{name} is a directory. List it with bash.")
    if not stat.S_ISREG(status.st_mode):
        raise Failure(f"{name} is a device, pipe or socket, not a file.")
    return status


def digest_of(data: bytes | bytearray) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()[:32]


def ends_lines_with_cr(head: str) -> bool:
    """Only in a file from a classic Mac. In any other, a lone CR is part of its line."""
    return "\r" in head[:2000] and "\n" not in head[:2000]


def unify_line_ends(text: str, lone_cr: bool = False) -> str:
    text = text.replace("\r\n", "\n")
    if lone_cr:
        return text.replace("\r", "\n")
    return text


def size_of(text: str) -> int:
    return len(text.encode(errors="replace"))


def first_bytes(text: str, size: int) -> str:
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")


def last_bytes(text: str, size: int) -> str:
    return first_bytes(text[-size:][::-1], size)[::-1]


def elide(text: str, size: int) -> str:
    """At most `size` bytes, taken from both ends, with a count of what is between them."""
    if size_of(text) <= size:
        return text
    half = max(0, size - 40) // 2
    start = first_bytes(text, half)
    end = last_bytes(text, half)
    return f"{start}\n[… {len(text) - len(start) - len(end)} characters left out …]\n{end}"


# --- Reading ---

MAX_PAGE_LINES = 2000
MAX_IMAGE_BYTES = 3 << 20
MAX_SEEN_BYTES = 8 << 20  # No context holds a larger file, so what was read of one is not worth recording.
NOTE_BYTES = 300  # Of a result's room, for saying what was left out.
IMAGE_TYPES = {rb"\x89PNG\r\n": "png", rb"\xff\xd8\xff": "jpeg", rb"GIF8[79]a": "gif", rb"(?s)RIFF....WEBP": "webp"}


class Page(NamedTuple):
    text: str
    whole_lines: int
    reaches_end: bool


@tool(repeatable=True)
async def read(
    job: Job, path: str, offset: Annotated[int, "First line, from 1"] = 0, limit: Annotated[int, "Number of lines"] = 0
) -> Result:
    """Read a text file (up to 2000 lines or 50 KB a call) or an image."""
    if offset < 0 or limit < 0:
        raise Failure("offset and limit must be positive.")
    real = resolve(job.lane.cwd, path)
    first = offset or 1
    limit = min(limit or MAX_PAGE_LINES, MAX_PAGE_LINES)
    result, sight = await job.loop.in_thread(lambda: read_file(job, real, path, first, limit))
    if sight:
        job.lane.commit(sight)
    return result


def read_file(job: Job, real: str, name: str, first: int, limit: int) -> tuple[Result, FileRead | None]:
    size = require_file(real, name).st_size
    unbuffered = io.FileIO(real, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK))
    with io.BufferedReader(unbuffered, SNIFFED_BYTES) as file:
        head = file.peek()
        for magic, kind in IMAGE_TYPES.items():
            if re.match(magic, head):
                return image_result(file.read(MAX_IMAGE_BYTES + 1), kind, name), None
        data = file.read(MAX_SEEN_BYTES + 1) if size <= MAX_SEEN_BYTES else None
        source: BinaryIO = file if data is None else io.BytesIO(data)  # So that page and digest are of one content.
        mark, codec = sniff(head, name)
        source.read(len(mark))
        lone_cr = ends_lines_with_cr(head[len(mark) :].decode(codec, "replace"))
        wanted = job.room + job.secrets.longest
        raw = text_from_line(io.TextIOWrapper(source, codec, "replace", None if lone_cr else "\n"), first, wanted + 1)
    at_end = len(raw) <= wanted
    raw = unify_line_ends(raw)
    text = job.secrets.hide(raw)
    hid_something = text != raw
    if not at_end:
        text = text[: len(text) - job.secrets.longest]  # Its end may be the start of a secret.
    page = page_of(text, first, limit, job.room, at_end)
    result = Result(page.text, details={"lines": page.whole_lines})
    if data is None or (hid_something and WITHHELD in page.text):
        return result, None
    sight: FileRead = {
        "type": "file_read",
        "toolCallId": job.call_id,
        "path": recorded_name(job.lane.cwd, real),
        "digest": digest_of(data),
        "firstLine": first,
        "lastLine": None if page.reaches_end else first + page.whole_lines - 1,
    }
    return result, sight


def image_result(data: bytes, kind: str, name: str) -> Result:
    import base64

    if len(data) > MAX_IMAGE_BYTES:
        raise Failure(f"{name} is an image of over 3 MB. Make a smaller copy with bash, and read that.")
    image: ImageBlock = {"type": "image", "data": base64.b64encode(data).decode(), "mimeType": f"image/{kind}"}
    return Result(f"{name}: a {kind} image of {len(data)} bytes.", image)


def text_from_line(file: TextIO, first: int, size: int) -> str:
    """Up to `size` characters. Memory stays bounded, however long the file or its lines."""
    line_number = 1
    text = ""
    ends_mid_line = False
    while line_number < first:
        piece = file.read(1 << 18)
        if not piece:
            break
        skipped = min(piece.count("\n"), first - line_number)
        line_number += skipped
        ends_mid_line = line_number < first and not piece.endswith("\n")
        if line_number == first:
            text = piece.split("\n", skipped)[-1]
    text = text[:size] + file.read(max(0, size - len(text)))
    if not text and first > 1:
        lines = line_number if ends_mid_line else line_number - 1
        raise Failure(f"offset {first} is past the end: the file has {lines} lines.")
    return text


def page_of(text: str, first: int, limit: int, room: int, at_end: bool) -> Page:
    """The whole lines that fit, and a note of how to get the next."""
    fitting = first_bytes(text, room - NOTE_BYTES)
    *lines, rest = fitting.split("\n", limit)
    if at_end and fitting == text and (not rest or len(lines) < limit):
        return Page(text or "(empty file)", len(lines) + bool(rest), reaches_end=True)
    if not lines:
        remedy = f"Use bash for the rest of it (cut -c), or offset={first + 1} for the next line."
        return Page(f"{rest}\n[Line {first} is cut after {len(rest)} characters. {remedy}]", 0, reaches_end=False)
    last = first + len(lines) - 1
    note = f"[Lines {first}-{last} shown. Continue with offset={last + 1}.]"
    return Page("\n".join([*lines, note]), len(lines), reaches_end=False)


# --- Changing ---
# One rule keeps the user's work safe: nothing that the model was not shown is written back. `edit` replaces only text
# that the model has quoted. `write` replaces everything, so the model must have seen everything, as it is now. Both
# come down to splices, and the record that can reverse those is synced before the file is touched.

DIFF_CONTEXT_LINES = 2
MAX_DIFF_ROWS = 400
MAX_DIFF_COLUMNS = 300
MAX_COMPARED_LINES = 10_000  # Comparing more could take minutes.

Gaps = list[tuple[int, int]]  # The first and last line of each part of a file that has not been seen.
ALL_UNSEEN: Gaps = [(1, 1 << 40)]


class Edit(TypedDict):
    oldText: str
    newText: str


@tool()
async def write(job: Job, path: str, content: str) -> Result:
    """Create a file, making its parent folders, or replace one that you have read in full."""
    if path.endswith("/"):
        raise Failure(f"{path} names a directory. Give a file's path.")
    real = resolve(job.lane.cwd, path)
    file = await job.loop.in_thread(lambda: TextFile(real, path))
    if file.text:
        require_seen(job, file)
    require_no_stand_in(file.text, content)
    if file.mark and not file.text.startswith("\ufeff"):
        content = content.removeprefix("\ufeff")
    if "\r\n" in content and "\r\n" not in file.shown:  # The model has chosen the line ends itself.
        file.shown = file.text
    splices = await job.loop.in_thread(lambda: differences(file.shown, content))
    details = await apply_splices(job, file, splices)
    details["lines"] = len(lines_of(content))
    kept = ", keeping its line ends" if file.shown != file.text else ""
    return Result(f"Wrote {path}{kept}.", details=details)


@tool()
async def edit(job: Job, path: str, edits: list[Edit]) -> Result:
    """Replace exact text in a file. Each oldText must match the original file once, white space included, and none
    may overlap. All edits apply, or none does."""
    real = resolve(job.lane.cwd, path)
    require_file(real, path)
    file = await job.loop.in_thread(lambda: TextFile(real, path))
    try:
        splices = await job.loop.in_thread(lambda: locate(file, edits, job.secrets))
    except Failure as miss:
        raise Failure(f"Nothing was changed in {path}. {miss}") from None
    details = await apply_splices(job, file, splices)
    return Result(f"Edited {path}, from line {details.get('firstChangedLine', 1)}.", details=details)


def require_seen(job: Job, file: TextFile) -> None:
    if file.has_invalid_bytes:
        raise Failure(f"{file.name} holds bytes that are not valid text, which write would lose. Use edit.")
    versions = unseen_parts(job.lane, recorded_name(job.lane.cwd, file.path))
    gaps = versions.get(file.digest)
    last_line = file.shown.count("\n", 0, -1) + 1
    if gaps is not None and all(start > last_line for start, _ in gaps):
        return
    if job.secrets.hide(file.text) != file.text:
        raise Failure(f"{file.name} holds a key that cannot be read, which write would lose. Use edit.")
    too_large = size_of(file.text) > MAX_SEEN_BYTES
    if too_large or max(map(size_of, lines_of(file.shown))) > job.room - NOTE_BYTES:
        raise Failure(f"{file.name} is too large, or has a line too long, to be read whole. Use edit, or bash.")
    if gaps:
        problem = f"You have not seen all of {file.name}. Read it from offset={gaps[0][0]}"
    elif versions:
        problem = f"{file.name} has changed since you last saw it. Read it again"
    else:
        problem = f"{file.name} exists, and none of it is in your context. Read it"
    raise Failure(f"Nothing was written. {problem} and then write, or use edit.")


def unseen_parts(lane: Lane, name: str) -> dict[str | None, Gaps]:
    """For each version of a file that the model has met, by digest: the lines that its last request did not show.

    This is worked out from the context, and so it holds after a restart, and is undone by a rewind or a compaction.
    """
    versions: dict[str | None, Gaps] = {}
    for exchange in lane.context.exchanges:
        was_sent = exchange is not lane.context.exchanges[-1]  # The model has not had the results of these calls yet.
        for result in exchange.results:
            record = lane.file_records.get(result["toolCallId"])
            if not record or record["path"] != name or result["isError"] or "clipped" in result.get("details", {}):
                continue
            if record["type"] == "file_read":
                gaps = versions.get(record["digest"], ALL_UNSEEN)
                if was_sent:
                    versions[record["digest"]] = gaps_after_read(gaps, record)
            elif result["toolName"] == "write":
                versions[record["after"]] = []
            elif record["before"] in versions:
                versions[record["after"]] = gaps_after_edit(versions[record["before"]], record)
    return versions


def gaps_after_read(gaps: Gaps, sight: FileRead) -> Gaps:
    last = sys.maxsize if sight["lastLine"] is None else sight["lastLine"]
    before = [(start, min(end, sight["firstLine"] - 1)) for start, end in gaps]
    after = [(max(start, last + 1), end) for start, end in gaps]
    return sorted({(start, end) for start, end in before + after if start <= end})


def gaps_after_edit(gaps: Gaps, change: FileChange) -> Gaps:
    """Gaps move with their lines, and one that touches a patch takes in the whole of it."""
    for patch in reversed(change["patches"]):
        moved = []
        for start, end in gaps:
            if start > patch["lastLine"]:
                moved.append((start + patch["addedLines"], end + patch["addedLines"]))
            elif end >= patch["firstLine"]:
                moved.append((min(start, patch["firstLine"]), max(end, patch["lastLine"]) + patch["addedLines"]))
            else:
                moved.append((start, end))
        gaps = moved
    return gaps


def require_no_stand_in(old: str, new: str) -> None:
    if new.count(WITHHELD) > old.count(WITHHELD):
        raise Failure(f"{WITHHELD} only stands for a key, and must not be saved. Edit around it, or copy with bash.")


def locate(file: TextFile, edits: list[Edit], secrets: "Secrets") -> list[Splice]:
    """Where each edit applies. Raises unless every one is certain."""
    if not edits:
        raise Failure("edits is empty.")
    all_ascii = all(each["oldText"].isascii() and each["newText"].isascii() for each in edits)
    if not all_ascii and file.has_invalid_bytes:
        raise Failure("The file is not UTF-8, so oldText and newText must be ASCII. For more, use bash (iconv).")
    text = file.shown
    visible = secrets.hide(text)
    splices = []
    for number, each in enumerate(edits):
        old = unify_line_ends(each["oldText"])
        new = unify_line_ends(each["newText"])
        which = f"edits[{number}].oldText"
        if not old and text:
            raise Failure(f"{which} is empty. Quote the text to replace, or use write.")
        start = text.find(old)
        if start < 0 or secrets.hide(old) not in visible:  # A match inside a hidden key is an accident.
            raise Failure(f"{which} is not in the file. {explain_miss(visible, old)}")
        if text.find(old, start + 1) >= 0:
            raise Failure(f"{which} {explain_ambiguity(text, old)}")
        require_no_stand_in(old, new)
        splices.append(Splice(start, start + len(old), new))
    splices.sort()
    if any(one.end > other.start or one.start == other.start for one, other in itertools.pairwise(splices)):
        raise Failure("Two edits overlap. Merge them into one.")
    if all(text[splice.start : splice.end] == splice.new for splice in splices):
        raise Failure("newText is the same as oldText.")
    return splices


def lines_of(text: str) -> list[str]:
    """With their ends. `str.splitlines` would also break at a form feed, and at several characters more."""
    return io.StringIO(text, newline="\n").readlines()


def differences(old: str, new: str) -> list[Splice]:
    """The splices that turn one text into another, by whole lines."""
    import difflib

    old_lines = lines_of(old)
    new_lines = lines_of(new)
    offsets = [0, *itertools.accumulate(map(len, old_lines))]
    head = common_length(old_lines, new_lines)
    tail = common_length(old_lines[head:][::-1], new_lines[head:][::-1])
    removed = old_lines[head : len(old_lines) - tail]
    added = new_lines[head : len(new_lines) - tail]
    if max(len(removed), len(added)) > MAX_COMPARED_LINES:
        return [Splice(offsets[head], offsets[head + len(removed)], "".join(added))]
    return [
        Splice(offsets[head + old_start], offsets[head + old_end], "".join(added[new_start:new_end]))
        for step, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, removed, added).get_opcodes()
        if step != "equal"
    ]


def common_length(one: list[str], other: list[str]) -> int:
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


async def apply_splices(job: Job, file: TextFile, splices: list[Splice]) -> ToolDetails:
    data, change = await job.loop.in_thread(lambda: plan_change(job, file, splices))
    details = await job.loop.in_thread(lambda: diff_of(file.shown, splices, job.secrets)) if file.stamp else {}
    job.lane.commit(change)

    def save_unless_changed() -> None:
        if stamp_of(file.path) != file.stamp:
            raise Failure(f"Something else changed {file.name} just now, so it was left alone. Read it again.")
        if change["before"] != change["after"]:
            save(file.path, data)

    saved = job.loop.in_thread(save_unless_changed)
    try:
        await saved
    finally:
        await job.loop.settles(saved, within=None)  # Even after an abort, nothing else may start until this is over.
    return details


def plan_change(job: Job, file: TextFile, splices: list[Splice]) -> tuple[bytes, FileChange]:
    """The new content, and the record that can reverse it."""
    import base64

    data = bytearray(file.mark)
    patches: list[Patch] = []
    copied_to = 0
    line = 1
    counted_to = 0
    for shown, own in zip(splices, file.carry_over(splices), strict=True):
        data += file.encode(file.text[copied_to : own.start])
        copied_to = own.end
        line += file.shown.count("\n", counted_to, shown.start)
        counted_to = shown.start
        old_line_ends = file.shown.count("\n", shown.start, shown.end)
        new = file.encode(own.new)
        patch: Patch = {
            "at": len(data),
            "length": len(new),
            "was": base64.b64encode(file.encode(file.text[own.start : own.end])).decode(),
            "firstLine": line,
            "lastLine": line + old_line_ends,
            "addedLines": shown.new.count("\n") - old_line_ends,
        }
        patches.append(patch)
        data += new
    data += file.encode(file.text[copied_to:])
    change: FileChange = {
        "type": "file_change",
        "toolCallId": job.call_id,
        "path": recorded_name(job.lane.cwd, file.path),
        "before": file.digest,
        "after": digest_of(data),
        "patches": patches,
        "newFolders": len(missing_folders(file.path)),
    }
    return cast("bytes", data), change


def diff_of(text: str, splices: list[Splice], secrets: "Secrets") -> ToolDetails:
    """Numbered lines around each change. Only those places are compared, so a huge file costs no more."""
    rows: list[str] = []
    line = 1
    counted_to = 0
    growth = 0
    for start, end, inside in hunks_of(text, splices):
        line += text.count("\n", counted_to, start)
        counted_to = start
        column = inside[0].start - text.rfind("\n", 0, inside[0].start)
        old = lines_of(text[start:end])
        new = lines_of(splice_all(text, inside, start, end))
        for sign, number, content in diff_rows(old, new, line, line + growth):
            content = secrets.hide(content.rstrip("\r\n"))
            rows.append(f"{sign}{number} {part_at(content, column)}")
        growth += len(new) - len(old)
        if len(rows) > MAX_DIFF_ROWS:
            break
    changed = [int(row[1:].partition(" ")[0]) for row in rows if row[0] != " "]
    if not changed:
        return {}
    return {"diff": "\n".join(rows[:MAX_DIFF_ROWS]), "firstChangedLine": changed[0]}


def part_at(line: str, column: int) -> str:
    """Of a long line, the part where the change starts."""
    start = max(0, min(column - MAX_DIFF_COLUMNS // 3, len(line) - MAX_DIFF_COLUMNS))
    end = start + MAX_DIFF_COLUMNS
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))


def hunks_of(text: str, splices: list[Splice]) -> list[tuple[int, int, list[Splice]]]:
    """Each splice with some lines around it, joined where those touch."""
    hunks: list[tuple[int, int, list[Splice]]] = []
    for splice in splices:
        start = splice.start
        end = splice.end
        for _ in range(DIFF_CONTEXT_LINES + 1):
            start = text.rfind("\n", 0, max(0, start))
            end = text.find("\n", end) + 1 or len(text)
        start += 1
        inside: list[Splice] = []
        if hunks and start <= hunks[-1][1]:
            start, _, inside = hunks.pop()
        inside.append(splice)
        hunks.append((start, end, inside))
    return hunks


def splice_all(text: str, splices: list[Splice], start: int, end: int) -> str:
    pieces = []
    for splice in splices:
        pieces += [text[start : splice.start], splice.new]
        start = splice.end
    return "".join([*pieces, text[start:end]])


def diff_rows(old: list[str], new: list[str], old_line: int, new_line: int) -> Iterator[tuple[str, int, str]]:
    import difflib

    matcher = difflib.SequenceMatcher(None, old[:MAX_COMPARED_LINES], new[:MAX_COMPARED_LINES])
    for group in matcher.get_grouped_opcodes(DIFF_CONTEXT_LINES):
        for step, old_start, old_end, new_start, new_end in group:
            if step != "equal":
                yield from (("-", old_line + index, old[index]) for index in range(old_start, old_end))
            sign = " " if step == "equal" else "+"
            yield from ((sign, new_line + index, new[index]) for index in range(new_start, new_end))


# --- Near misses ---
# An edit is never applied loosely. But when it misses, the model is shown the place that it meant, and will copy what
# it is shown, so the wrong place is worse than none. Texts are compared *squeezed*: without what models get wrong.

MISS_CONTEXT_LINES = 2
MAX_CANDIDATES = 20  # From each way of finding them.
MAX_SKIPPED_LINES = 30  # As many as a comment that the model dropped may have.
MIN_LIKENESS = 0.55
MAX_NAMES_COMPARED = 20_000
SQUEEZED = {
    **dict.fromkeys(" \t\r\f\v'\"`‘’‚“”„«»\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufe0f\ufeff", ""),
    **dict.fromkeys("‐‒–—―−", "-"),
}


def squeeze(text: str) -> str:
    """Line ends stay. Look-alikes, such as a no-break space or a ligature, first become what they look like."""
    import unicodedata

    text = unicodedata.normalize("NFKD", text)
    for character, replacement in SQUEEZED.items():  # `translate` is far slower, on any text that is not all ASCII.
        text = text.replace(character, replacement)
    return text.lower()


def explain_miss(text: str, old: str) -> str:
    if WITHHELD in old or "\ufffd" in old:
        return f"{WITHHELD} and \ufffd stand for bytes that cannot be shown. Match only the text beside them."
    lines = text.removesuffix("\n").split("\n")
    place = place_meant(lines, old)
    if not place:
        return "Nothing there is like it. Read the file again."
    shown = range(max(0, place.start - MISS_CONTEXT_LINES), min(len(lines), place.stop + MISS_CONTEXT_LINES))
    excerpt = "\n".join(part_near(lines[number], old) for number in shown)
    meant = "\n".join(part_near(lines[number], old, mark="") for number in place)
    return (
        f"The closest text is at line {place.start + 1}.{unseen_difference(meant, old)} If it is the place that you "
        f"meant, copy from it exactly. These are lines {shown.start + 1}-{shown.stop}:\n{excerpt}"
    )


def place_meant(lines: list[str], old: str) -> range | None:
    """The numbers, from 0, of the lines that are most like `old`. Blank lines take no part in the search."""
    squeezed = squeeze("\n".join(lines)).split("\n")
    numbers = [number for number, line in enumerate(squeezed) if line]
    have = [squeezed[number] for number in numbers]
    wanted = squeeze(old).split()
    if not have or not wanted:
        return None
    wanted_trigrams = trigrams("".join(wanted))

    def rank(span: range) -> tuple[float, float]:
        """Of two that are the same when squeezed, the one with the nearer indentation wins."""
        raw = "\n".join(lines[numbers[span.start] : numbers[span.stop - 1] + 1])
        return likeness(wanted_trigrams, "".join(have[span.start : span.stop])), likeness(trigrams(old), raw)

    spans = dict.fromkeys([*spans_by_vote(have, wanted), *spans_by_ends(have, "".join(wanted))])
    best = max(spans, key=rank, default=None)
    if not best:
        return None
    place = range(numbers[best.start], numbers[best.stop - 1] + 1)
    shown = "".join(part_near(lines[number], old) for number in place)  # A very long line has a bit of everything.
    if found_share(wanted_trigrams, squeeze(shown)) < MIN_LIKENESS:
        return None
    return place


def spans_by_vote(have: list[str], wanted: list[str]) -> Iterator[range]:
    """Each wanted line votes for where the text would start. One that is long and rare has more of a say."""
    positions: dict[str, list[int]] = {line: [] for line in wanted}
    for position, line in enumerate(have):
        if line in positions:
            positions[line].append(position)
    votes: defaultdict[int, float] = defaultdict(float)
    first_voter: dict[int, int] = {}
    for index, line in enumerate(wanted):
        for position in positions[line][:1000]:
            votes[position - index] += len(line) / len(positions[line])
            first_voter.setdefault(position - index, index)
    for start in sorted(votes, key=lambda start: -votes[start])[:MAX_CANDIDATES]:
        index = first_voter[start]
        first = follow(have, start + index, wanted[:index][::-1], step=-1)
        last = follow(have, start + index, wanted[index + 1 :], step=1)
        yield range(max(0, first), min(len(have), last + 1))


def follow(have: list[str], position: int, wanted: list[str], step: int) -> int:
    """Where a walk over the wanted lines ends. A line that is not found is taken to have been changed."""
    changed = 0
    for line in wanted:
        reach = MAX_SKIPPED_LINES + min(changed, MAX_SKIPPED_LINES)  # Bounded, or a long quote would take minutes.
        ahead = range(position + step, position + step * reach, step)
        found = next((each for each in ahead if 0 <= each < len(have) and line in have[each]), None)
        if found is None:
            changed += 1
        else:
            position = found
            changed = 0
    return position + step * changed


def spans_by_ends(have: list[str], wanted: str) -> Iterator[range]:
    """The places that share the longest start with it, or the longest end. A line with a typo gets no votes."""
    import bisect

    flat = "".join(have)
    line_ends = list(itertools.accumulate(map(len, have)))
    head = longest_start(wanted, flat)
    tail = longest_start(wanted[::-1], flat[::-1])[::-1]
    for shared, before in ((head, 0), (tail, len(wanted) - len(tail))):
        for found in itertools.islice(re.finditer(re.escape(shared[:1000]), flat), MAX_CANDIDATES):
            first = bisect.bisect(line_ends, found.start() - before)
            last = bisect.bisect(line_ends, found.start() - before + len(wanted) - 1)
            if shared:
                yield range(first, min(len(have), last + 1))


def longest_start(wanted: str, text: str) -> str:
    import bisect

    return wanted[: bisect.bisect(range(1, len(wanted) + 1), False, key=lambda size: wanted[:size] not in text)]


def trigrams(text: str) -> Counter[str]:
    return Counter(text[start : start + 3] for start in range(max(1, min(len(text), MAX_RESULT_BYTES) - 2)))


def likeness(wanted: Counter[str], text: str) -> float:
    """What the text has besides counts for less than what it lacks, since a quote may be a part of a line."""
    own = trigrams(text)
    return (wanted & own).total() / (wanted.total() + (own - wanted).total() / 5)


def found_share(wanted: Counter[str], text: str) -> float:
    return sum(count for trigram, count in wanted.items() if trigram in text) / wanted.total()


def part_near(line: str, old: str, mark: str = "…") -> str:
    """Of a very long line, such as a minified file's."""
    if len(line) < len(old) + 1000:
        return line
    start = max(0, line.find(longest_start(old.strip(), line)) - 200)
    return mark + line[start : start + len(old) + 400] + mark


def unseen_difference(real: str, given: str) -> str:
    """Names what the model could stare at and not see."""
    import unicodedata

    def names(characters: set[str]) -> str:
        odd = sorted(each for each in characters if each != "\n" and not " " <= each <= "~")
        odd.sort(key=str.isalpha)  # A letter is the likeliest to be visible.
        return ", ".join(f"U+{ord(each):04X} {unicodedata.name(each, repr(each))}" for each in odd[:3])

    remark = ""
    if names(set(real) - set(given)):
        remark += f" It has {names(set(real) - set(given))}, which yours lacks."
    if names(set(given) - set(real)):
        remark += f" Yours has {names(set(given) - set(real))}, which it lacks."
    if re.search(r"[ \t]\n", real) and not re.search(r"[ \t]\n", given):
        remark += " It has white space at the end of a line."
    return remark


def explain_ambiguity(text: str, old: str) -> str:
    starts = [text.find(old)]
    while len(starts) < 5 and text.find(old, starts[-1] + 1) >= 0:
        starts.append(text.find(old, starts[-1] + 1))
    count = max(text.count(old), len(starts))  # `count` alone would miss those that overlap.
    lines = ", ".join(str(text.count("\n", 0, start) + 1) for start in starts)
    more = ", …" if count > len(starts) else ""
    return f"matches more than once: {count} times, at lines {lines}{more}. Add nearby text to make it unique."


def explain_absence(path: str) -> str:
    """The nearest names, in the last folder of the path that exists."""
    import difflib

    folder, missing = os.path.split([*missing_folders(path), path][0])
    names: dict[str, str] = {}
    with suppress(OSError):
        names = {squeeze(name): name for name in os.listdir(folder)[:MAX_NAMES_COMPARED]}
    nearest = [names[name] for name in difflib.get_close_matches(squeeze(missing[:255]), names, cutoff=0.5)]
    if not nearest:
        return f" Nothing in {folder} has a name like {missing[:255]}."
    remark = f" The nearest names in {folder}: {', '.join(nearest)}."
    if squeeze(nearest[0]) == squeeze(missing):
        remark += unseen_difference(nearest[0], missing)
    return remark


# --- Undoing ---
# A file goes back only along an unbroken chain: it must be just as the last change left it, and each change must have
# started from the one before. Each file is put back in one step, and the tip moves only afterwards. So after a crash
# in between, the same call finds some files back already, and finishes.


class Touch(NamedTuple):
    """A call that changed a file, or may have."""

    entry_id: str  # Of its result, or failing that, of the call.
    name: str
    change: FileChange | None  # None in a session of format 1.
    succeeded: bool


def touches_in(lane: Lane, branch: list[Entry]) -> list[Touch]:
    entries = [entry for entry in branch if entry["type"] == "message"]
    results = {
        entry["message"]["toolCallId"]: (entry["id"], not entry["message"]["isError"])
        for entry in entries
        if entry["message"]["role"] == "toolResult"
    }
    touches = []
    for entry in entries:
        for call in calls_of(entry["message"]):
            entry_id, succeeded = results.get(call["id"], (entry["id"], False))
            record = lane.file_records.get(call["id"])
            if record and record["type"] == "file_change":
                if record["before"] != record["after"]:
                    touches.append(Touch(entry_id, record["path"], record, succeeded))
            elif succeeded and call["name"] in ("write", "edit"):
                path = os.path.join(lane.cwd, os.path.expanduser(str(call["arguments"].get("path"))))
                touches.append(Touch(entry_id, recorded_name(lane.cwd, os.path.normpath(path)), None, succeeded))
    return touches


def put_files_back(lane: Lane, new_tip: str | None) -> Outcome:
    """Undo the changes of the entries that a move to `new_tip` leaves."""
    kept = {entry["id"] for entry in lane.branch(new_tip)}
    by_file: dict[str, list[Touch]] = {}
    for touch in touches_in(lane, lane.branch(lane.state["tipId"])):
        if touch.entry_id not in kept:
            by_file.setdefault(os.path.join(lane.cwd, touch.name), []).append(touch)
    outcome: Outcome = {"ok": True, "restored": [], "left": []}
    for path, touches in reversed(by_file.items()):  # Newest first, so a new folder is empty in its turn.
        after_cut_save(path, lane.notify)  # This may be the second try at a restore.
        restored = False
        with suppress(OSError, ValueError, Failure):
            restored = put_back(path, touches)
        outcome["restored" if restored else "left"].insert(0, path)
    return outcome


def put_back(path: str, touches: list[Touch]) -> bool:
    """Says whether the file is now as it was before them all."""
    import base64

    oldest = touches[0].change
    if not oldest or os.path.realpath(path) != path:
        return False
    data = bytearray()
    digest = None
    if os.path.exists(path):
        if require_file(path, path).st_size > 2 * MAX_EDIT_BYTES:
            return False
        with open(path, "rb") as file:
            data += file.read()
        digest = digest_of(data)
    if digest == oldest["before"]:
        return True
    for _, _, change, succeeded in reversed(touches):
        if change and digest == change["after"]:
            for patch in reversed(change["patches"]):
                data[patch["at"] : patch["at"] + patch["length"]] = base64.b64decode(patch["was"])
            digest = change["before"]
        elif not change or succeeded or digest != change["before"]:  # A call that failed may have changed nothing.
            return False
    if digest is None:
        remove(path, oldest["newFolders"])
        return True
    if digest_of(data) != digest:
        return False  # A damaged record.
    save(path, bytes(data))
    return True


# --- Commands ---
# A command runs in a session of its own, so it has no terminal, and all that it starts can be found. A killed worker
# can clean nothing up, so a small `sh` stands guard: it is told each command's id, and kills that command if its pipe
# from the worker closes. The worker stops a command through the guard too, so the killing is written once.

DEFAULT_TIMEOUT_S = 300
MAX_TIMEOUT_S = 10_000
TIMED_OUT = "and was killed. Give a longer timeout, or start it with &."
LINGER_S = 0.05  # After the shell exits, for the last words of a `> >(tee log)`.
STOP_GRACE_S = 0.5  # Between SIGTERM and SIGKILL: enough for git to remove its lock.
PROGRESS_INTERVAL_S = 0.1
FIRST_PROGRESS_S = 0.03  # Most commands are over by then.
MAX_SAVED_OUTPUT_BYTES = 8 << 20
SAVED_OUTPUTS = 16
MAX_OUTPUT_BYTES = 16_000  # It is sent again with every later request.
RAW_END_BYTES = 64 << 10  # Of each end, before cleaning, which may shrink it a lot.
LIVE_BYTES = 8000
LIVE_LINES = 200
OUTPUT_NOTE = r"(?m)^\[\d+ bytes are left out here, .*? of (\d+)\. (.{1,500})]$"  # Finds what `Output.report` writes.

# Some children, such as timeout(1), leave the process group. On Linux, /proc finds those that are still in the session.
GUARD = """
signal() {
    name=$1
    kill "-$name" "-$id"
    for stat in /proc/[0-9]*/stat; do
        read -r fields <"$stat" || continue
        set -- ${fields##*) }
        if [ "$4" = "$id" ] && [ "$3" != "$id" ]; then kill "-$name" "${fields%% *}"; fi
    done
}
id=
while read -r line; do
    if [ "$line" = TERM ]; then signal TERM; else id=$line; fi
done
if [ -n "$id" ]; then signal KILL; fi
"""
NO_INTERACTION = {
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "HGEDITOR", "SVN_EDITOR"), "false"),
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER", "GH_PAGER", "SYSTEMD_PAGER", "AWS_PAGER"), "cat"),
    "GIT_TERMINAL_PROMPT": "0",
    "TERM": "dumb",
    "PYTHONUNBUFFERED": "1",  # Or a program that is killed takes what it printed with it.
}


@tool()
async def bash(
    job: Job, command: str, timeout: Annotated[float, f"Seconds; default {DEFAULT_TIMEOUT_S}"] = 0
) -> Result:
    """Run a command in a new shell in the working directory, with no terminal or stdin. Returns its output (the start
    and end, if over 16 KB) when the shell exits. Start servers with & and redirect their output to a file."""
    if not 0 <= timeout < MAX_TIMEOUT_S:
        raise Failure(f"Nothing was run: timeout is in seconds, not milliseconds, and is below {MAX_TIMEOUT_S}.")
    return await job.shell.run(job, command, timeout or DEFAULT_TIMEOUT_S)


class Shell:
    """Runs one command at a time. The loop reads its output, and a thread only waits for it to exit."""

    def __init__(self, loop: Loop, cwd: str, env: dict[str, str]) -> None:
        self._loop = loop
        self._cwd = cwd
        self._env = env | NO_INTERACTION | {"PWD": cwd}
        self._env.pop("GPG_TTY", None)  # With it, a passphrase dialog would share mini's keyboard.
        self._guard = Guard()

    @functools.cached_property
    def program(self) -> str:
        import shutil

        bash = shutil.which("bash", path=self._env.get("PATH", os.defpath))
        return bash if bash and os.path.isabs(bash) else "/bin/sh"

    async def run(self, job: Job, command: str, timeout: float | None) -> Result:
        if "\0" in command:
            raise Failure("The command holds a NUL character. Write it as \\0 in printf.")
        output = Output(job.secrets, min(job.room, MAX_OUTPUT_BYTES))
        progress = Throttle(self._loop, PROGRESS_INTERVAL_S, lambda: show_output(job, output), FIRST_PROGRESS_S)

        def take(data: bytes) -> None:
            output.add(data)
            progress.request()

        pipe = OutputPipe(self._loop, take)
        try:
            problem = await self._supervise(self._start(pipe), pipe, command, timeout)
        except Cancelled:
            keep_output(job, job.secrets.without_a_start(output.report()))
            raise
        finally:
            pipe.close()
            progress.cancel()
        text = output.report()
        if problem:
            raise Failure(f"{text}\n[{problem}]".removeprefix("\n"))
        return Result(text or "(no output)")

    def _start(self, pipe: "OutputPipe") -> "subprocess.Popen[bytes]":
        cwd = self._cwd
        try:
            return spawn([self.program], output=pipe.write_end, cwd=cwd, env=self._env)
        except OSError as error:
            if not os.path.isdir(cwd):
                raise Failure(f"The session's directory {cwd} no longer exists, so no command can run there.") from None
            raise Failure(f"Cannot start {self.program}: {error}.") from None
        finally:
            os.close(pipe.write_end)

    async def _supervise(
        self, shell: "subprocess.Popen[bytes]", pipe: "OutputPipe", command: str, timeout: float | None
    ) -> str:
        """Returns what went wrong, if anything did. The shell gets its command only once the guard knows of it."""
        self._guard.watch(shell.pid)
        exited = self._loop.in_thread(lambda: shell.communicate(script_for(command)))
        try:
            in_time = await self._loop.settles(exited, within=timeout)
        except Cancelled:
            await self._stop(shell.pid, pipe)
            raise
        if not in_time:
            await self._stop(shell.pid, pipe)
            return f"Timed out after {timeout:g} s, {TIMED_OUT}"
        self._guard.stand_down()  # Background jobs live on.
        await self._loop.settles(pipe.ended, within=LINGER_S)
        if shell.returncode < 0:
            return f"Killed by signal {-shell.returncode}."
        if shell.returncode:
            return f"Exit status {shell.returncode}."
        return ""

    async def _stop(self, group: int, pipe: "OutputPipe") -> None:
        """The shell may go at once, so the grace lasts until its children have gone too."""
        self._guard.watch(group)
        self._guard.terminate()
        deadline = self._loop.time() + STOP_GRACE_S
        try:
            while self._loop.time() < deadline and (not pipe.ended.done or is_running(group)):
                await self._loop.sleep(0.01)
        finally:
            guard = self._guard.release()
        await self._loop.in_thread(guard.wait)


def show_output(job: Job, output: "Output") -> None:
    tail: PartialResult = {"content": [text_block(output.latest())]}
    job.lane.report({"type": "tool_update", "toolCallId": job.call_id, "toolName": "bash", "partialResult": tail})
    keep_output(job, job.secrets.without_a_start(output.report(final=False)))


def keep_output(job: Job, text: str) -> None:
    """Beside the journal, in case the command does not end. In the journal, each version would be kept for ever."""
    with suppress(OSError), open(open_private(job.lane.journal.beside("output"), os.O_WRONLY), "w") as file:
        file.write(to_json([job.call_id, text]) + "\n")  # Over the last one, so that the file is never empty.


def recall_output(lane: Lane, call_id: str) -> str:
    with suppress(OSError, ValueError), open(lane.journal.beside("output")) as file:
        match from_json(file.readline()):
            case [kept_id, str(text)] if kept_id == call_id:
                return text
    return ""


def script_for(command: str) -> bytes:
    """It goes in on stdin, so it may have any length. Cut short by a crash, it lacks its brace and none of it runs.

    The redirection ends with the braces. Otherwise, after an `exec <file`, the shell would run that file's lines.
    """
    quoted = command.replace("'", "'\\''")
    return f"{{ eval ' {quoted}'; }} </dev/null\n".encode()


def is_running(group: int) -> bool:
    """A dead orphan stays in its group until process 1 reaps it, which in a container may be never."""
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return set(states_in(group)) != {b"Z"}


def states_in(group: int) -> Iterator[bytes]:
    """Of its processes. Without Linux's /proc, there are none."""
    import glob

    for path in glob.glob("/proc/[0-9]*/stat"):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            state, _, own_group, *_ = file.read().rpartition(b")")[2].split()
            if int(own_group) == group:
                yield state


def spawn(
    command: list[str],
    stdin: int | None = None,
    output: int | None = None,
    cwd: str = "/",
    env: dict[str, str] | None = None,
) -> "subprocess.Popen[bytes]":
    """In a session of its own, so with no terminal. By default it reads from a pipe, and its output is dropped."""
    import signal
    import subprocess

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it was inherited as ignored, every status would read as 0.
    return subprocess.Popen(
        command,
        bufsize=0,
        stdin=stdin or subprocess.PIPE,
        stdout=output or subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        cwd=cwd,
        env=env or {"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
        start_new_session=True,
    )


class Guard:
    """Owns the process that runs GUARD. It is started when it is first needed, and again if it has gone."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def watch(self, group: int) -> None:
        if not self._process or self._process.poll() is not None:
            self._process = spawn(["/bin/sh", "-c", GUARD])
        self._tell(str(group))

    def stand_down(self) -> None:
        self._tell("")

    def terminate(self) -> None:
        self._tell("TERM")

    def release(self) -> "subprocess.Popen[bytes]":
        """Make it do what it would at this worker's death. Returns its process, which exits when that is done."""
        process = self._process
        assert process and process.stdin
        process.stdin.close()
        self._process = None
        return process

    def _tell(self, line: str) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())


class OutputPipe:
    """Owns the reading end of a command's output."""

    def __init__(self, loop: Loop, on_data: Callable[[bytes], None]) -> None:
        self.ended: Future[None] = Future()  # No process has the writing end any more.
        self._loop = loop
        self._on_data = on_data
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        loop.watch(self._read_end, self._read)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._read_end, 1 << 20)
            if data:
                self._on_data(data)
            else:
                self._loop.unwatch(self._read_end)
                self.ended.resolve(None)

    def close(self) -> None:
        """Background jobs may go on writing, even after this worker. With `cat` reading, they come to no harm."""
        self._read()
        self._loop.unwatch(self._read_end)
        if not self.ended.done:
            os.set_blocking(self._read_end, True)
            with suppress(OSError):
                spawn(["cat"], stdin=self._read_end)
        os.close(self._read_end)


class Output:
    """A command's output in bounded memory. It passes through `_tail`, where secrets are hidden before any is cut."""

    def __init__(self, secrets: "Secrets", room: int) -> None:
        self._secrets = secrets
        self._room = room - NOTE_BYTES
        self._tail = b""
        self._head = bytearray()  # The start of what has left the tail.
        self._passed_bytes = 0
        self._passed_lines = 0

    def add(self, data: bytes) -> None:
        recent = self._secrets.hide_in_bytes(self._tail + data)
        passing = recent[:-RAW_END_BYTES]
        self._tail = recent[-RAW_END_BYTES:]
        self._head += passing[: MAX_SAVED_OUTPUT_BYTES - len(self._head)]
        self._passed_bytes += len(passing)
        self._passed_lines += passing.count(b"\n")

    def latest(self) -> str:
        lines = last_bytes(self._secrets.without_a_start(self._clean(self._tail)), LIVE_BYTES).split("\n")
        return "\n".join(lines[-LIVE_LINES:])

    def report(self, final: bool = True) -> str:
        """All of it if it fits. Otherwise its start, where the first error is, and its end, where the verdict is."""
        worth_cleaning = MAX_SAVED_OUTPUT_BYTES if final else RAW_END_BYTES  # Progress bars shrink to almost nothing.
        if self._passed_bytes <= worth_cleaning:
            opening = closing = self._clean(self._head + self._tail)
            size = size_of(opening)
            if size <= self._room:
                return opening
        else:
            opening = self._clean(self._head[:RAW_END_BYTES])
            closing = self._clean(self._tail)
            size = self._passed_bytes + len(self._tail.removesuffix(b"\n"))
        start = first_bytes(opening, self._room // 3)
        end = last_bytes(closing, self._room * 2 // 3)
        # A line that was cut is dropped, unless that would leave little else.
        start = start[: start.rfind("\n", len(start) // 2) + 1] or start
        cut_line, _, whole_lines = end.partition("\n")
        if len(cut_line) < len(whole_lines):
            end = whole_lines
        note = self._left_out(size, start, end, end_is_whole=end == whole_lines)
        if final:
            note += f" {self._save()}"
        return "\n".join([start.removesuffix("\n"), f"[{note}]", end])

    def _clean(self, data: bytes | bytearray) -> str:
        """Hidden again, since colours may have broken a secret up."""
        return self._secrets.hide(clean_output(data)).removesuffix("\n")

    def _left_out(self, whole_size: int, start: str, end: str, end_is_whole: bool) -> str:
        size = whole_size - size_of(start) - size_of(end)
        lines = self._passed_lines + self._tail.removesuffix(b"\n").count(b"\n") + 1
        first = start.count("\n") + 1
        last = lines - end.count("\n") - end_is_whole
        return f"{size} bytes are left out here, from line {first} to line {last} of {lines}."

    def _save(self) -> str:
        data = (self._head + self._tail)[:MAX_SAVED_OUTPUT_BYTES]
        folder = state_path("output")
        path = os.path.join(folder, f"{digest_of(data)[:12]}.log")  # By content, so that the same result is the same.
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            with suppress(FileNotFoundError):  # Another worker is doing this too.
                for old in sorted(os.scandir(folder), key=os.path.getmtime)[: 1 - SAVED_OUTPUTS]:
                    os.unlink(old)
            with open(path, "wb", opener=open_private) as file:
                file.write(data)
        except OSError as error:
            return f"They could not be saved ({error.strerror}); redirect the output to a file to see them."
        if len(data) < self._passed_bytes + len(self._tail):
            return f"The first 8 MiB are in {path}."
        return f"All of it is in {path}."


def clean_output(data: bytes | bytearray) -> str:
    """What a terminal would have left on the screen, more or less."""
    text = data.decode(errors="replace").replace("\0", "␀")
    if "\r" not in text:
        return printable(text)
    lines = []
    for line in text.split("\n"):
        frames = map(printable, reversed(line.split("\r")))  # As of a progress bar, which ends on its last.
        lines.append(next(filter(None, frames), ""))
    return "\n".join(lines)


# --- Instructions ---

MAX_INSTRUCTIONS_BYTES = 256 << 10
INSTRUCTION_NAMES = ("AGENTS.md", "CLAUDE.md")
SYSTEM_PROMPT = """You are mini, a coding agent in the user's terminal, on {system}. The working directory is {cwd}.
Use the tools to do what is asked, and keep going until it is done: look before you change, keep changes small, and \
check your work. Use read, not cat; edit to change a file, and write for a new one. Do not commit unless asked. \
Answer briefly, in Markdown."""


def system_prompt(cwd: str, shell: str, notify: Callable[[str], None]) -> str:
    """It holds no date or other changing fact, so that prompt caches hit."""
    system = "macOS" if sys.platform == "darwin" else os.uname().sysname
    parts = [SYSTEM_PROMPT.format(system=system, cwd=cwd)]
    if not shell.endswith("bash"):
        parts.append("There is no bash here, so commands run in POSIX sh.")
    for folder in dict.fromkeys([state_path(), *reversed(list(folders_above(cwd)))]):
        path = instruction_file_in(folder)
        if not path:
            continue
        try:
            text = read_instructions(path)
        except (OSError, Failure) as error:
            notify(f"{path} was not sent to the model: {getattr(error, 'strerror', error)}")
            continue
        if "\ufffd" in text:
            notify(f"{path} is not valid text, so the model gets \ufffd for some of its characters. Save it as UTF-8.")
        parts.append(f"Instructions from {path}:\n\n{unify_line_ends(text, lone_cr=True).strip()}")
    return "\n\n".join(parts)


def folders_above(folder: str) -> Iterator[str]:
    """From the folder itself to the root."""
    yield folder
    while folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
        yield folder


def instruction_file_in(folder: str) -> str | None:
    names: list[str] = []
    with suppress(OSError):  # A folder that cannot be listed may still have one under its usual name.
        names = os.listdir(folder)
    for wanted in INSTRUCTION_NAMES:
        for name in (wanted, *sorted(name for name in names if name.lower() == wanted.lower())):
            path = os.path.join(folder, name)
            if os.path.lexists(path):
                return path
    return None


def read_instructions(path: str) -> str:
    """A cloned repository is not trusted to name a file outside itself, such as a private key."""
    folder = os.path.dirname(path)
    if os.stat(folder).st_mode & stat.S_IWOTH:
        raise Failure("anyone can write to its folder, and so could have planted it.")
    if os.path.islink(path) and folder != state_path():
        target = os.path.realpath(path)
        if not target.lower().endswith((".md", ".markdown")) or project_of(target) != project_of(path):
            raise Failure("it is a link, and not to a Markdown file of the same project.")
    if require_file(path, "it").st_size > MAX_INSTRUCTIONS_BYTES:
        raise Failure("it is over 256 KiB, and would go with every request. Shorten it.")
    with open(path, "rb") as file:
        return decode_text(file.read(), "it")


def project_of(path: str) -> str:
    """The repository that a file is in, or with none, its folder."""
    folder = os.path.dirname(path)
    return next((each for each in folders_above(folder) if os.path.exists(os.path.join(each, ".git"))), folder)


# --- Saving ---


def sync(fd: int) -> None:
    if sys.platform == "darwin":  # There fsync stops at the drive's cache.
        with suppress(OSError):  # Not every file system has the stronger call.
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def sync_folder(path: str) -> None:
    """A new name is durable only once its folder is."""
    with suppress(OSError):  # A folder may be writable but unreadable, or on a file system that cannot sync it.
        folder = os.open(path, os.O_RDONLY)
        try:
            sync(folder)
        finally:
            os.close(folder)


def write_all(file: io.FileIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def stamp_of(path: str) -> tuple[int, int, int] | None:
    """Changes when the file does. None if there is no file."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def write_new(path: str, data: bytes, mode: int = 0o600) -> None:
    """Create a file, whole and synced, or leave nothing."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        try:
            file.write(data)
            file.flush()
            sync(file.fileno())
        except OSError:
            os.unlink(path)
            raise


def tag_for(path: str) -> str:
    """It is in the name of whatever a save makes on the way, so that the next worker can find that."""
    return digest_of(os.fsencode(path))[:8]


def after_cut_save(path: str, notify: Callable[[str], None]) -> str:
    """Clear away what a killed save has left. If it was writing in place, say so, and return the same words.

    The old content is not put back, since the user may have changed the file since.
    """
    import glob

    for scratch in glob.glob(f"{glob.escape(os.path.dirname(path))}/.mini-{tag_for(path)}-*.tmp"):
        with suppress(OSError):
            os.unlink(scratch)
    backups = glob.glob(f"{glob.escape(state_path())}/backup-{tag_for(path)}-*")
    if not backups:
        return ""
    warning = f"A save of {path} was cut off, so it may be half written. Its old content is in {' or '.join(backups)}."
    notify(warning)
    return warning


def replace_file(path: str, data: bytes, mode: int, prepare: Callable[[str], object] = str) -> None:
    """Swap in new content in one step. `prepare` may adjust the new file first."""
    scratch = os.path.join(os.path.dirname(path), f".mini-{tag_for(path)}-{new_id()}.tmp")
    write_new(scratch, data, mode)
    try:
        prepare(scratch)
        os.replace(scratch, path)
    except OSError:
        os.unlink(scratch)
        raise
    sync_folder(os.path.dirname(path))


def missing_folders(path: str) -> list[str]:
    """Those that a path needs and lacks, outermost first."""
    above = folders_above(os.path.dirname(path))
    return list(itertools.takewhile(lambda folder: not os.path.exists(folder), above))[::-1]


def save(path: str, data: bytes) -> None:
    """Replace a file's content, keeping its links, owner and mode. No failure or kill leaves the only copy cut."""
    import shutil

    if not os.path.exists(path):
        for folder in missing_folders(path):
            os.mkdir(folder)
            sync_folder(os.path.dirname(folder))
        replace_file(path, data, 0o666)
        return

    def take_identity(scratch: str) -> None:
        os.chown(scratch, status.st_uid, status.st_gid)
        shutil.copystat(path, scratch)  # The mode, and on Linux ACLs and other attributes.
        os.utime(scratch)

    with open(path, "r+b", buffering=0) as file:  # Also makes sure that a read-only file stays as it is.
        status = os.fstat(file.fileno())
        if status.st_nlink == 1:
            with suppress(OSError):  # Someone else's file, a locked folder, a mount point: those need the other way.
                replace_file(path, data, 0o600, take_identity)
                return
        save_in_place(file, path, data)


def save_in_place(file: io.FileIO, path: str, data: bytes) -> None:
    """Until it is done, the old content is kept in the state folder."""
    old = file.readall()
    backup = state_path(f"backup-{tag_for(path)}-{new_id()}-{os.path.basename(path)[-40:]}")
    write_new(backup, old)
    sync_folder(state_path())
    try:
        overwrite(file, data)
    except OSError:
        try:
            overwrite(file, old)
        except OSError as error:
            raise Failure(f"Writing {path} failed: {error.strerror}. Its old content is in {backup}.") from None
        os.unlink(backup)
        raise
    os.unlink(backup)


def overwrite(file: io.FileIO, data: bytes) -> None:
    mode = os.fstat(file.fileno()).st_mode
    file.seek(0)
    write_all(file, data)
    file.truncate()
    with suppress(PermissionError):  # Writing clears setuid and setgid, and only the owner can put them back.
        os.fchmod(file.fileno(), mode)
    sync(file.fileno())


def remove(path: str, folders: int) -> None:
    """Remove a file, and that many of the folders around it if they are then empty."""
    os.unlink(path)
    with suppress(OSError):
        for _ in range(folders):
            os.rmdir(os.path.dirname(path))
            path = os.path.dirname(path)
    sync_folder(os.path.dirname(path))


# --- Asking ---
# A request can fail in ways that each have a remedy: wait, ask in another form, or ask with less. The run loop sees
# none of that. It gets a reply, or a ModelError once nothing is left to try.

CHAT = "openai-completions"
MESSAGES = "anthropic-messages"
RESPONSES = "openai-responses"

USEFUL_WINDOW = 16_000
OLLAMA_USUAL_WINDOW = 4096
SURELY_FITS_TOKENS = 1000  # Half of the least that Ollama has ever started with.
NO_MODEL_ADVICE = "Type /login, set a key such as ANTHROPIC_API_KEY, or use --model (as in ollama/NAME)."
OLLAMA_ADVICE = "For real work, restart it with OLLAMA_CONTEXT_LENGTH=64000."
CALL_AS_TEXT = (
    "The model wrote a tool call as text, so nothing was run. Its server has to read such calls: start llama.cpp with "
    "--jinja, or vLLM with --enable-auto-tool-choice and --tool-call-parser."
)

Show = Callable[[MessageProgress], None]


class Asker:
    """Asks the lane's model. It owns what has been learnt about each model, and journals nothing but usage."""

    def __init__(
        self, loop: Loop, lane: Lane, accounts: "Accounts", http: "Http", on_new_window: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._lane = lane
        self._accounts = accounts
        self._http = http
        self._on_new_window = on_new_window
        self._lessons: dict[tuple[str, str], Lessons] = {}
        self._history = History()

    async def next_reply(
        self, request: "Callable[[], Request]", compact: Callable[[], Awaitable[bool]]
    ) -> AssistantMessage:
        reply = await self._ask(request, self._lane.report, compact)
        if is_empty(reply):
            reply = await self._ask(request, self._lane.report, compact)
        if not is_empty(reply):
            if not calls_of(reply) and ends_in_written_call(text_of(reply)):
                self._lane.notify(CALL_AS_TEXT)
            return reply
        if reply["stopReason"] == "length":
            return failed(reply, "The model gave an empty reply: it reached its output limit.")
        if not request().exchanges[-1].results:
            return failed(reply, "The model gave an empty reply, twice.")
        self._lane.notify("The model ended its work without a word.")
        return reply

    async def summary(self, request: "Request") -> str:
        reply = await self._ask(lambda: request, show=lambda event: None, compact=None)
        if reply["stopReason"] == "stop" and text_of(reply).strip():
            return text_of(reply)
        problem = "It was cut off." if reply["stopReason"] == "length" else "It was empty."
        raise ModelError(f"The summary failed, so nothing changed. {reply.get('errorMessage', problem)}")

    async def _ask(
        self, make_request: "Callable[[], Request]", show: Show, compact: Callable[[], Awaitable[bool]] | None
    ) -> AssistantMessage:
        """Only an answer proves a lesson, so a failure or an abort teaches nothing."""
        lessons_before = dict(self._lessons)
        try:
            return await self._try_remedies(make_request, show, compact)
        except BaseException:
            self._lessons = lessons_before
            raise

    async def _try_remedies(
        self, make_request: "Callable[[], Request]", show: Show, compact: Callable[[], Awaitable[bool]] | None
    ) -> AssistantMessage:
        proven = dict(self._lessons)
        attempt = 1
        while True:
            target = self.target()  # Each time, since the user may change the model or the key during a wait.
            request = make_request()
            try:
                return await self._attempt(target, request, show)
            except ModelError as raised:
                error = raised.told_as(self._accounts.hide_keys(f"{target.provider.name}: {raised}"))
            if self.maker() != target.maker:
                continue
            if error.kind == "passing" and attempt < error.attempts:
                attempt += 1
                await self._wait(attempt, error)
                continue
            lessons = another_form(target, request, error)
            if not lessons and error.kind == "overflow" and compact:
                compacted = await compact()
                compact = None
                if compacted:
                    continue
            if not lessons:  # The options that were given up on the way here were not the cause.
                known = proven.get(target.key, Lessons())
                lessons = plainer_history(target.lessons._replace(refused=known.refused), request, error)
            lessons = lessons or shorter_answer(target, request, error)
            if not lessons:
                raise error
            self._lessons[target.key] = lessons

    async def _wait(self, attempt: int, error: "ModelError") -> None:
        delay = max(2 ** (attempt - 2), error.delay)
        retry: Retrying = {
            "attempt": attempt,
            "maxAttempts": error.attempts,
            "notBefore": now_ms() + int(delay * 1000),
            "errorMessage": str(error),
        }
        self._lane.report({"type": "retry_scheduled", **retry})
        await self._loop.sleep(delay)
        self._lane.report({"type": "retry_start", **retry})

    async def _attempt(self, target: "Target", request: "Request", show: Show) -> AssistantMessage:
        if target.quirks.get("drops_silently") and max(request.tokens, request.estimate) > target.window:
            raise ModelError(f"it holds {target.window} tokens, and would drop the start. {OLLAMA_ADVICE}", "overflow")
        api = APIS[target.api]
        history = History() if request.is_one_off else self._history
        body = {"model": target.id, "stream": True, **api.body(target, request, history.items(target, request))}
        post = target.provider.fetch(api.path, to_json(body).encode())
        show({"type": "message_start", "message": assistant_message(target.maker, "pending")})
        try:
            reply = await stream_reply(self._http, api, post, show)
        except Failure:  # Not on an abort, which keeps the partial message.
            show({"type": "message_end"})
            raise
        show({"type": "message_end"})
        message = finished_message(target, reply, self._lane.call_ids)
        self._lane.commit({"type": "usage", "totals": total_of(self._lane.state["stats"]["usage"], message["usage"])})
        if message["stopReason"] == "length":  # The limit may have been lowered for a reason that has gone since.
            self._lessons[target.key] = target.lessons._replace(output_limit=sys.maxsize)
        return message

    # The model that is asked

    def target(self) -> "Target":
        chosen = self._lane.state["configuration"]
        if chosen["model"] == NO_MODEL:
            self._accounts.default_model()  # A broken settings file is the likelier cause, and this raises it.
            raise Failure(f"There is no model to use. {NO_MODEL_ADVICE}")
        provider = self._accounts.provider(chosen["model"]["provider"])
        model = provider.model(chosen["model"]["modelId"])
        target = Target(
            provider.serving(model),
            model,
            self._accounts.window(provider, model),
            chosen["thinkingLevel"],
            self._lane.session_id,
            self._lessons.get((provider.id, model["id"]), Lessons()),
        )
        if target.api not in APIS:
            raise Failure(f"{state_path('models.json')}: the api {target.api!r} is not one of {', '.join(APIS)}.")
        return target

    def maker(self) -> Maker:
        with suppress(Failure):
            return self.target().maker
        model = self._lane.state["configuration"]["model"]
        return {"provider": model["provider"], "model": model["modelId"], "api": ""}

    def get_ready(self) -> None:
        """Load what is slow, and connect, while the user types."""

        def connect() -> None:
            with suppress(Failure):  # The first request will say what is wrong.
                self._http.open_ahead(self.target().provider.fetch(""))

        self._loop.later(0.001, connect)

    async def window(self, needed: int = 0) -> int:
        """Ollama never objects to a long prompt. It drops the start, so it has to be asked what it can hold."""
        try:
            target = self.target()
        except Failure:
            return UNKNOWN_WINDOW  # A command can run with no model.
        if not target.quirks.get("drops_silently"):
            return target.window
        known = self._accounts.running_windows
        running = await running_window(self._http, target, load=needed > SURELY_FITS_TOKENS)
        if running and running != known.get(target.key):
            known[target.key] = running
            self._on_new_window()
            if running < USEFUL_WINDOW:
                self._lane.notify(f"Ollama holds only {running} tokens, so mini compacts often. {OLLAMA_ADVICE}")
        return self._accounts.window(target.provider, target.model)


async def running_window(http: "Http", target: "Target", load: bool) -> int:
    """0 until the model is loaded."""
    provider = target.provider
    names = (target.id.lower(), f"{target.id.lower()}:latest")
    with suppress(Failure):  # The request itself will meet the same trouble, and explain it.
        for model in objects_at(await http.json(provider.native_fetch("/api/ps")), "models"):
            if text_at(model, "name").lower() in names:
                guess = int(target.model.get("contextWindow", OLLAMA_USUAL_WINDOW))  # Old versions do not say.
                return count_at(model, "context_length") or guess
        if load:  # A request with no prompt does only that.
            await http.json(provider.native_fetch("/api/generate", to_json({"model": target.id}).encode()))
            return await running_window(http, target, load=False)
    return 0


def is_empty(reply: AssistantMessage) -> bool:
    return reply["stopReason"] != "error" and not calls_of(reply) and not text_of(reply).strip()


def ends_in_written_call(text: str) -> bool:
    text = text.rstrip("` \n")
    if re.search(r"</(tool_?calls?|function(_calls)?)>$|tool.calls?.end\W{1,2}$", text[-40:]):
        return True
    as_json = rf'\[TOOL_CALLS]|"name":\s*"({"|".join(TOOLS)})",\s*"(arguments|parameters)"'
    return text.endswith(("}", "]")) and bool(re.search(as_json, text))


def total_of(one: Usage, other: Usage) -> Usage:
    total = usage_of(
        one["input"] + other["input"],
        one["output"] + other["output"],
        one["cacheRead"] + other["cacheRead"],
        one["cacheWrite"] + other["cacheWrite"],
    )
    if "cost" in one or "cost" in other:
        total["cost"] = one.get("cost", 0) + other.get("cost", 0)
    return total


# --- Learning from a refusal ---
# No table can keep up with what each model, account and gateway accepts. So a request asks for the best form of all
# that is optional, through `Target.choose`. If a refusal names one of those, the next form is tried, and then none.

DEFAULT_OUTPUT_LIMIT = 32_000
LEAST_HALVED_LIMIT = 4096
LAST_RESORT_LIMIT = 1024
LEAST_OUTPUT_LIMIT = 16  # The Responses API takes no less.

NAMES_LIMIT = r"max(imum)?.?(completion.?|output.?|new.?)?tokens|can only afford"

# Each option, and the words by which a refusal names it. The first that a request held is blamed.
OPTIONS = {
    "cache": r"cache_control",
    "cache key": r"prompt_cache_key",
    "eager input": r"eager_input_streaming",
    "usage": r"stream_options|include_usage",
    "summary": r"reasoning\.summary|reasoning summar|thinking\.(adaptive\.)?display",
    "sealed reasoning": r"encrypted.content|\Winclude['\"]",
    "thinking kind": r"adaptive|budget_tokens|thinking(\.type|['\":])|support thinking",
    "effort": r"effort|output_config|(?<![\w-])(think(ing)?|reasoning|xhigh)\b",  # Not in a model's name.
    # A gateway's refusal has the name that the server behind it gives the limit.
    "max_tokens": r"max(imum)?.?(output.?|new.?)?tokens",
    "max_completion_tokens": NAMES_LIMIT,
    "max_output_tokens": NAMES_LIMIT,
}
NAMES_OLD_THINKING = (
    r"thinking.{0,3} block|invalid.{0,3}(signature|encrypted)|different conversation|reasoning. item|type .reasoning"
)


class Lessons(NamedTuple):
    """What refusals have shown about one model. They last as long as the worker."""

    refused: frozenset[tuple[str, str]] = frozenset()  # Each an option and a form of it.
    output_limit: int = sys.maxsize
    no_images: Mapping[str, str] = types.MappingProxyType({})  # By exchange, with the provider's reason.
    no_thinking: frozenset[str] = frozenset()


class Target:
    """Whom one request is for. It notes which forms that request holds."""

    def __init__(
        self, provider: "Provider", model: "Model", window: int, level: str, session_id: str, lessons: Lessons
    ) -> None:
        self.provider = provider
        self.model = model
        self.window = window
        self.session_id = session_id
        self.lessons = lessons
        self.id = model["id"]
        self.key = (provider.id, self.id)
        self.api = provider.api
        self.quirks = provider.quirks
        self.maker: Maker = {"provider": provider.id, "model": self.id, "api": self.api}
        self.level = level if model.get("reasoning", True) else "off"
        self.held: dict[str, str] = {}

    def choose(self, option: str, *forms: str) -> str | None:
        """The first form that has not been refused. An option with no forms named is simply on."""
        for form in forms or ("on",):
            if (option, form) not in self.lessons.refused:
                self.held[option] = form
                return form
        return None

    def effort(self) -> str | None:
        if self.level == "off":
            return None
        return self.choose("effort", self.level, "high")  # Whatever has levels has that one.

    def output_limit(self, request: "Request") -> int:
        """Without one, some providers stop very early. It counts against the window, so it leaves a margin."""
        room = (self.window - request.tokens) * 3 // 4
        room = max(room, self.reserve // 2, LEAST_OUTPUT_LIMIT)
        return min(int(self.model.get("maxTokens", DEFAULT_OUTPUT_LIMIT)), self.lessons.output_limit, room)

    @property
    def reserve(self) -> int:
        """Of the window, for the answer."""
        return min(16_384, self.window // 4)

    def is_full(self, request: "Request") -> bool:
        tokens = request.tokens
        if self.quirks.get("drops_silently"):  # There, a guess that is too low costs the task, and not just a retry.
            tokens = max(tokens, request.estimate) + request.exchanges[-1].tokens
        return tokens > self.window - self.reserve


def another_form(target: Target, request: "Request", error: "ModelError") -> Lessons | None:
    lessons = target.lessons
    limit = target.output_limit(request)
    if error.kind == "overflow" and limit > max(LEAST_HALVED_LIMIT, request.tokens, request.estimate):
        return lessons._replace(output_limit=max(LEAST_HALVED_LIMIT, limit // 2))
    if error.kind != "refused" or error.mentions(NAMES_OLD_THINKING):
        return None
    allowed = [figure for figure in limits_named(error) if LEAST_OUTPUT_LIMIT <= figure < limit]
    if allowed:
        return lessons._replace(output_limit=max(allowed))
    for option, words in OPTIONS.items():
        if option in target.held and error.mentions(words) and not error.mentions("can only afford"):
            return lessons._replace(refused=lessons.refused | {(option, target.held[option])})
    if error.mentions(NAMES_LIMIT) and target.api == MESSAGES and limit > LEAST_HALVED_LIMIT:  # It cannot go without.
        return lessons._replace(output_limit=max(LEAST_HALVED_LIMIT, limit // 2))
    return None


def shorter_answer(target: Target, request: "Request", error: "ModelError") -> Lessons | None:
    """For a window, or a minute's allowance, so small that the usual limit leaves no room for a compacted prompt."""
    limit = target.output_limit(request)
    if error.kind != "overflow" or limit <= LAST_RESORT_LIMIT:
        return None
    if request.is_one_off and request.estimate > limit:  # A summary can be asked for with less instead.
        return None
    return target.lessons._replace(output_limit=max(LAST_RESORT_LIMIT, min(limit, LEAST_HALVED_LIMIT) // 2))


def limits_named(error: "ModelError") -> list[int]:
    """The figures in a refusal of the output limit. One that is short or part of a word is a status or a date."""
    if not error.mentions(NAMES_LIMIT):
        return []
    figures = re.findall(r"(?<=afford )\d{1,9}|(?<![\w.-])\d{4,9}(?![\w-])", str(error))
    return list(map(int, figures))


def plainer_history(lessons: Lessons, request: "Request", error: "ModelError") -> Lessons | None:
    """The last resort. One image, or thinking that has gone stale, would otherwise block every later request."""
    if error.kind not in ("refused", "overflow"):
        return None
    blames_thinking = error.mentions(NAMES_OLD_THINKING)
    is_old = blames_thinking
    images = {}
    thinking = set()
    for exchange in reversed(request.exchanges):
        is_old = is_old or exchange.first["role"] == "user"  # What follows the last prompt is the present thought.
        if is_old and any("opaque" in block for block in exchange.first["content"]):
            thinking.add(exchange.name)
        if any(map(images_in, exchange.results)) and not blames_thinking:
            images[exchange.name] = str(error)
    plainer = lessons._replace(no_images={**images, **lessons.no_images}, no_thinking=lessons.no_thinking | thinking)
    return None if plainer == lessons else plainer


# --- Requests ---
# The journal's messages belong to no provider. Each request is built from them afresh, so a session can change models.

STOPPED_NOTE = "[The user stopped this reply here.]"


class Request:
    """What is to be asked, before it has any API's shape. `counted` is its size by the provider's last report."""

    def __init__(
        self, system: str, tools: list[Json], exchanges: list[Exchange], counted: int = 0, is_one_off: bool = False
    ) -> None:
        self.system = well_formed(system)
        self.tools = tools
        self.exchanges = exchanges
        self.is_one_off = is_one_off  # No later request starts as it does, so to cache it would be a waste.
        self.estimate = tokens_in(system + to_json(tools)) + sum(exchange.tokens for exchange in exchanges)
        self.tokens = max(counted or self.estimate, self.estimate // 2)  # Some servers report too little.


class History:
    """Keeps each exchange in the API's shape, so that a turn does not pay for building those before it."""

    def __init__(self) -> None:
        self._built_for: object = None
        self._built: dict[tuple[str, int, bool], list[Json]] = {}

    def items(self, target: Target, request: Request) -> list[Json]:
        built_for = (target.maker, target.model, target.quirks, target.lessons)
        known = self._built if built_for == self._built_for else {}
        self._built_for = built_for
        self._built = {}
        items: list[Json] = []
        for exchange in request.exchanges:
            after_results = bool(items) and items[-1].get("role") == "tool"
            key = (exchange.name, len(exchange.results), after_results)
            if key not in known:
                valid = valid_exchange(target, exchange)
                known[key] = APIS[target.api].exchange(target, valid, after_results) if valid else []
            self._built[key] = known[key]
            items += known[key]
        return items


def valid_exchange(target: Target, stored: Exchange) -> Exchange | None:
    """An exchange as any provider accepts it, whatever was stored. None if there is nothing left to send."""
    reply = stored.first
    if reply["role"] == "user":
        return stored if text_of(reply).strip() else None
    is_own = (reply["provider"], reply["model"], reply["api"]) == (*target.key, target.api)
    content = reply["content"]
    if not is_own or stored.name in target.lessons.no_thinking:
        content = list(map(without_opaque, content))
    content = [block.copy() for block in content if is_worth_sending(block)]
    if reply["stopReason"] == "aborted":
        content.append(text_block(f"\n{STOPPED_NOTE}"))
    if reply["stopReason"] == "error" or all(block["type"] == "thinking" for block in content):
        return None
    valid = Exchange(stored.name, {**reply, "content": content})
    for call in calls_of(valid.first):
        result = valid_result(target, stored, call)
        if not is_own or target.quirks.get("short_ids"):
            call["id"] = short_id(call["id"])
        call["name"] = re.sub(r"[^A-Za-z0-9_-]", "_", call["name"][:64])
        valid.add({**result, "toolCallId": call["id"]})
    return valid


def is_worth_sending(block: ReplyBlock) -> bool:
    if block["type"] == "text":
        return bool(block["text"].strip())
    return block["type"] == "toolCall" or "opaque" in block


def valid_result(target: Target, stored: Exchange, call: ToolCall) -> ToolResultMessage:
    lost = result_message(call, "No result was recorded. The call may or may not have run.", failed=True)
    result = next((each for each in stored.results if each["toolCallId"] == call["id"]), lost)
    text = text_of(result) if text_of(result).strip() else "(only white space)"
    images = images_in(result)
    reason = target.lessons.no_images.get(stored.name)
    if "image" not in target.model.get("input", ["image"]):
        reason = "This model takes only text."
    if images and reason:
        text += f"\n[The image is left out. {reason}]"
        images = []
    return {**result, "content": [text_block(text), *images]}


def short_id(call_id: str) -> str:
    """Nine letters and digits, which every provider takes. It is the same each time, so that prompt caches hit."""
    import base64
    import hashlib

    return base64.b32encode(hashlib.sha256(call_id.encode()).digest())[:9].decode()


def images_in(result: ToolResultMessage) -> list[ImageBlock]:
    return [block for block in result["content"] if block["type"] == "image"]


def data_url(image: ImageBlock) -> str:
    return f"data:{image['mimeType']};base64,{image['data']}"


# --- Replies ---
# Each API streams events of its own, which are folded into one Reply. Providers add fields and send nulls freely, so a
# fold reads through `text_at` and its kin, to which a value of another type is no value.

MAX_REPLY_CHARACTERS = 8 << 20  # Far past any model's limit, and small enough for one frame.
CUT_SHORT = ("length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
BLOCKED = ("refusal", "content_filter", "sensitive")
BROKEN = (
    "error",
    "abort",
    "function_call_filter",
    "network_error",
    "schema_enforcement_failed",
    "insufficient_system_resource",
)
CUT_CALL = "The call was cut off at your output limit. Send less at once: write a first part, and add to it with edit."

BlockKind = Literal["text", "thinking", "toolCall"]


class Draft:
    """One block of a reply as it arrives."""

    def __init__(self, kind: BlockKind) -> None:
        self.kind = kind
        self.pieces: list[str] = []  # Of its text, or of a call's arguments.
        self.id = ""
        self.name = ""
        self.opaque: Json = {}

    @property
    def text(self) -> str:
        self.pieces = ["".join(self.pieces)]
        return self.pieces[0]

    def block(self, kind: BlockKind, text: str) -> ReplyBlock:
        if kind == "text":
            return text_block(text)
        if kind == "thinking":
            return {"type": "thinking", "thinking": text}
        return {"type": "toolCall", "id": self.id, "name": self.name or "unnamed", "arguments": {}}


class Reply:
    """What has arrived of a reply, and how much of that presentations have had."""

    def __init__(self) -> None:
        self.drafts: list[Draft] = []
        self.counts: Json = {}  # The provider's latest usage figures, under its own names.
        self.stop = ""  # The provider's reason for stopping.
        self.ended = False  # The end marker came.
        self.open: dict[str, Draft] = {}  # By whatever the API's events name a block by.
        self._shown: dict[tuple[Draft, BlockKind], tuple[int, int]] = {}  # Each block's index and length.

    def draft(self, key: str, kind: BlockKind) -> Draft:
        if key not in self.open:
            self.open[key] = Draft(kind)
            self.drafts.append(self.open[key])
        return self.open[key]

    def parts(self, is_whole: bool) -> Iterator[tuple[Draft, BlockKind, str]]:
        """One for each draft, but two for a first text that starts with thinking."""
        first_text = next((draft for draft in self.drafts if draft.kind == "text"), None)
        for draft in self.drafts:
            text = draft.text
            if draft is first_text:
                thinking, text = split_thinking(text, is_whole)
                yield draft, "thinking", thinking
            yield draft, draft.kind, text

    def news(self) -> Iterator[MessageProgress]:
        """The events for what has arrived since the last call."""
        if sum(len(draft.text) for draft in self.drafts) > MAX_REPLY_CHARACTERS:
            raise ModelError("its reply passed 8 million characters.")
        for draft, kind, text in self.parts(is_whole=False):
            if not text and kind != "toolCall":
                continue
            is_new = (draft, kind) not in self._shown
            index, length = self._shown.get((draft, kind), (len(self._shown), 0))
            self._shown[draft, kind] = (index, len(text))
            if is_new:
                yield {"type": "message_delta", "index": index, "block": well_formed(draft.block(kind, text))}
            if len(text) > length and kind == "toolCall" and not self.ended:
                yield {"type": "call_progress", "index": index, "received": len(text)}
            elif len(text) > length and kind != "toolCall" and not is_new:
                yield {"type": "message_delta", "index": index, "delta": well_formed(text[length:])}

    def blocks(self, taken_ids: set[str]) -> list[ReplyBlock]:
        """The finished content. A call whose id is missing or taken gets a new one."""
        blocks = []
        own_ids: set[str] = set()
        was_cut = self.stop in CUT_SHORT
        for draft, kind, text in self.parts(is_whole=not was_cut):
            block = draft.block(kind, text)
            if draft.opaque and kind == draft.kind and is_storable(draft.opaque):
                block["opaque"] = draft.opaque
            if block["type"] == "toolCall":
                if not block["id"] or block["id"] in taken_ids or block["id"] in own_ids:
                    block["id"] = new_id()[:9]
                own_ids.add(block["id"])
                read_arguments(block, text, was_cut and draft is self.drafts[-1])
            if text or "opaque" in block or kind == "toolCall":
                blocks.append(block)
        return blocks


def split_thinking(text: str, is_whole: bool) -> tuple[str, str]:
    """The thinking and the answer, from a server that leaves a model's <think> tags in its text."""
    opening = text.lstrip()
    if not is_whole and "<think>".startswith(opening):
        return "", ""  # It is too early to tell.
    if not opening.startswith("<think>"):
        return "", text
    thinking, closed, answer = opening.removeprefix("<think>").partition("</think>")
    if is_whole and not closed:
        return "", text
    return thinking.strip(), answer.lstrip()


def read_arguments(call: ToolCall, text: str, may_be_cut: bool) -> None:
    arguments: object = text.strip() or ("" if may_be_cut else "{}")
    try:
        for _ in range(2):  # Some models encode them twice.
            if isinstance(arguments, str):
                arguments = json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        call["invalid"] = (
            CUT_CALL if may_be_cut else "The arguments are not valid JSON. If they were cut off, send less."
        )
        return
    if isinstance(arguments, dict) and is_storable(arguments):
        call["arguments"] = arguments
    else:
        call["invalid"] = "The arguments must be a JSON object."


def is_storable(value: Json) -> bool:
    """Python reads NaN, which is not JSON."""
    with suppress(ValueError):
        return not too_deep(value) and bool(to_json(value))
    return False


def finished_message(target: Target, reply: Reply, taken_ids: set[str]) -> AssistantMessage:
    message = assistant_message(target.maker, "stop")
    message["content"] = reply.blocks(taken_ids)
    message["usage"] = priced(APIS[target.api].usage(reply.counts), reply.counts.get("cost"), target.model.get("cost"))
    if reply.stop in BLOCKED:
        message["content"] = without_calls(message["content"])
        return failed(message, f"The provider stopped the reply ({reply.stop}). Rephrase, or use /rewind.")
    if reply.stop in CUT_SHORT:
        message["stopReason"] = "length"
    elif calls_of(message):
        message["stopReason"] = "toolUse"
    return message


def priced(usage: Usage, charged: object, declared: object) -> Usage:
    price = {}
    if isinstance(declared, dict):
        price = {name: amount for name, amount in declared.items() if is_amount(amount)}
    if is_amount(charged):
        usage["cost"] = charged
    elif any(price.values()):  # Zeros are what people write for a price that they do not know.
        names: tuple[Literal["input", "output", "cacheRead", "cacheWrite"], ...]
        names = ("input", "output", "cacheRead", "cacheWrite")
        usage["cost"] = sum(usage[name] * price.get(name, price.get("input", 0)) for name in names) / 1e6
    return usage


def is_amount(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and 0 <= value < MAX_SETTING


async def stream_reply(http: "Http", api: "Api", post: "Fetch", show: Show) -> Reply:
    """One attempt. Raises ModelError unless the stream reaches a proper end."""
    reply = Reply()
    stream = EventStream()

    def consume(data: bytes) -> bool:
        for event in stream.feed(data):
            if event.get("error") or "error" in (event.get("type"), event.get("object")):
                raise error_in_stream(event)
            api.fold(reply, event)
            if reply.ended:
                break
        for news in reply.news():
            show(news)
        return reply.ended

    await http.stream(post._replace(headers={"Accept": "text/event-stream", **post.headers}), consume, api.end_marker)
    if not reply.ended:
        consume(b"\n")  # The last line may have no end.
    if not reply.ended and stream.head.lstrip().startswith((b"{", b"[", b"<")):
        error = classify(400, stream.head.decode(errors="replace"), {}, in_stream=True)
        raise error.told_as(f"{post.place} did not answer with an event stream: {error}")
    has_end = reply.ended or (reply.stop and api is APIS[CHAT])  # On that API, a reason to stop will do.
    if reply.stop in BROKEN or not has_end:
        raise ModelError(f"the stream ended early ({reply.stop or 'no end marker'}).", "passing")
    return reply


class EventStream:
    """Server-sent events: bytes in, and the JSON of each `data:` field out."""

    def __init__(self) -> None:
        self.head = b""  # For the error message, should this not be an event stream at all.
        self._lines = Lines()
        self._unfinished = bytearray()  # An event may span several lines.

    def feed(self, data: bytes) -> Iterator[Json]:
        self.head += data[: 2048 - len(self.head)]
        if len(self._lines.unfinished) + len(self._unfinished) > MAX_FRAME_BYTES:
            raise ModelError("it sent an event of over 64 MiB.")
        for line in self._lines.feed(data):
            if line or self._unfinished:
                event = self._read(line.decode(errors="replace"))
                if event is not None:
                    yield event

    def _read(self, line: str) -> Json | None:
        field, _, value = line.removeprefix("\ufeff").partition(":")
        value = value.strip()
        if self._unfinished and not line.strip():
            return self._finish()
        if field == "error":  # Older builds of llama.cpp.
            return {"error": parse_leniently(value) or value}
        if field != "data":
            return None
        if not self._unfinished and not value.startswith("{"):  # Anything else is a keep-alive.
            return {"type": "[DONE]"} if value == "[DONE]" else None
        event: Json | None = None
        if not self._unfinished:  # Not every server ends an event with a blank line, so a whole one is taken at once.
            event = parse_leniently(value)
        if event is None:
            self._unfinished += value.encode()
        return event

    def _finish(self) -> Json:
        text = self._unfinished.decode()
        self._unfinished.clear()
        event: Json | None = parse_leniently(text)
        if event is None:
            raise ModelError(f"it sent an event that is not JSON: {excerpt_of(text, 100)}", "passing")
        return event


def parse_leniently(text: str) -> Any:
    """None for what is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def text_at(holder: Json, name: str) -> str:
    value = holder.get(name)
    return value if isinstance(value, str) else ""


def count_at(holder: Json, name: str) -> int:
    value = holder.get(name)
    return int(value) if isinstance(value, int | float) and 0 < value < MAX_SETTING else 0


def object_at(holder: Json, name: str) -> Json:
    value = holder.get(name)
    return value if isinstance(value, dict) else {}


def objects_at(holder: Json, name: str) -> list[Json]:
    value = holder.get(name)
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def present(fields: Json) -> Json:
    """Those that have a value."""
    return {name: value for name, value in fields.items() if value}


# --- Chat Completions ---
# Each API is four functions: a request's body, an exchange in its shape, a fold for its events, and its usage.

CACHED = {"type": "ephemeral"}


def chat_body(target: Target, request: Request, history: list[Json]) -> Json:
    body: Json = {}
    if request.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
    if target.choose("usage"):
        body["stream_options"] = {"include_usage": True}
    needs_marker = target.quirks.get("cache_claude") and "claude" in target.id
    if needs_marker and not request.is_one_off and target.choose("cache"):
        body["cache_control"] = CACHED
    if target.choose("max_tokens"):
        body["max_tokens"] = target.output_limit(request)
    elif target.choose("max_completion_tokens"):
        body["max_completion_tokens"] = target.output_limit(request)
    effort = target.effort()
    if effort and target.quirks.get("nested_effort"):
        body["reasoning"] = {"effort": effort}
    elif effort:
        body["reasoning_effort"] = effort
    body["messages"] = [{"role": "system", "content": request.system}, *history]
    return body


def chat_exchange(target: Target, exchange: Exchange, after_results: bool) -> list[Json]:
    bridge: list[Json] = []
    if target.quirks.get("no_user_after_tool"):
        bridge = [{"role": "assistant", "content": "I have the results."}]
    if exchange.first["role"] == "user":
        prompt: Json = {"role": "user", "content": text_of(exchange.first)}
        return [*bridge, prompt] if after_results else [prompt]
    messages = [chat_assistant(target, exchange.first)]
    images = []
    for result in exchange.results:
        messages.append({"role": "tool", "tool_call_id": result["toolCallId"], "content": text_of(result)})
        images += [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images_in(result)]
    if images:  # A tool's message holds only text.
        messages += [*bridge, {"role": "user", "content": [text_block("The images read:"), *images]}]
    return messages


def chat_assistant(target: Target, message: AssistantMessage) -> Json:
    text = text_of(message)
    wire: Json = {"role": "assistant", "content": text or None}
    for block in message["content"]:
        opaque = block.get("opaque", {})
        if block["type"] == "toolCall":
            call = {"id": block["id"], "type": "function", "function": function_of(block), **opaque}
            wire.setdefault("tool_calls", []).append(call)
        elif "details" in opaque:
            wire["reasoning_details"] = opaque["details"]
        elif block["type"] == "thinking" and opaque.get("field") == "content":
            wire["content"] = [{"type": "thinking", "thinking": [text_block(block["thinking"])]}]
            if text:
                wire["content"].append(text_block(text))
        elif block["type"] == "thinking" and "field" in opaque:
            wire[opaque["field"]] = block["thinking"]
    if "tool_calls" in wire and "unsigned_call" in target.quirks:
        wire["tool_calls"][0].setdefault("extra_content", target.quirks["unsigned_call"])
    if target.quirks.get("always_reasoning_content"):
        wire.setdefault("reasoning_content", "")
    return wire


def function_of(call: ToolCall) -> Json:
    return {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}


def chat_fold(reply: Reply, event: Json) -> None:
    reply.ended = event.get("type") == "[DONE]"
    reply.counts = object_at(event, "usage") or reply.counts
    for choice in objects_at(event, "choices"):
        if choice.get("error"):
            raise error_in_stream(choice)
        chat_delta(reply, object_at(choice, "delta"))
        reason = text_at(choice, "finish_reason")
        if reason:
            reply.stop = reason.partition(":")[0]  # Gemini appends a detail.


def chat_delta(reply: Reply, delta: Json) -> None:
    field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
    if text_at(delta, field):
        chat_thought(reply, field, delta[field])
    for detail in objects_at(delta, "reasoning_details"):
        chat_detail(reply.draft("thinking", "thinking").opaque.setdefault("details", []), detail)
    text = text_at(delta, "content") or text_at(delta, "refusal")
    for part in objects_at(delta, "content"):  # Mistral's form.
        text += text_at(part, "text")
        for thought in objects_at(part, "thinking"):
            chat_thought(reply, "content", text_at(thought, "text"))
    if text:
        reply.draft("text", "text").pieces.append(text)
    for piece in objects_at(delta, "tool_calls"):
        chat_call(reply, piece)


def chat_thought(reply: Reply, field: str, text: str) -> None:
    draft = reply.draft("thinking", "thinking")
    draft.pieces.append(text)
    draft.opaque["field"] = field  # It goes back under the name that it came in.


def chat_detail(details: list[Json], piece: Json) -> None:
    """OpenRouter streams readable reasoning in pieces, its signature last. Encrypted entries come whole."""
    last = details[-1] if details else {}
    field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(text_at(piece, "type"))
    is_same_entry = all(last.get(name) == piece.get(name) for name in ("type", "index"))
    if not field or not is_same_entry or last.get("signature"):
        details.append(piece)
        return
    text = text_at(last, field)
    last |= {**present(piece), field: ""}
    text += text_at(piece, field)  # With no other reference to it, the text grows in place.
    last[field] = text


def chat_call(reply: Reply, piece: Json) -> None:
    """Pieces of one call share an index. Where a provider gives none, or always the same, a new id starts a call."""
    function = object_at(piece, "function")
    name = text_at(function, "name")
    call_id = text_at(piece, "id")
    key = f"call {piece.get('index')}"
    draft = reply.draft(key, "toolCall")
    is_same_call = call_id == draft.id if call_id else piece.get("index") is not None
    if name and draft.name and not is_same_call:
        del reply.open[key]
        draft = reply.draft(key, "toolCall")
    draft.id = draft.id or call_id
    draft.name = draft.name or name
    if function.get("arguments"):
        draft.pieces.append(text_at(function, "arguments") or json.dumps(function["arguments"]))
    if piece.get("extra_content"):
        draft.opaque["extra_content"] = piece["extra_content"]


def chat_usage(counts: Json, prompt_field: str = "prompt_tokens", output_field: str = "completion_tokens") -> Usage:
    """The prompt's count includes cached tokens. Some providers count reasoning only in the total."""
    prompt = count_at(counts, prompt_field)
    cached = min(prompt, count_at(object_at(counts, f"{prompt_field}_details"), "cached_tokens"))
    output = max(count_at(counts, output_field), count_at(counts, "total_tokens") - prompt)
    return usage_of(prompt - cached, output, cached)


# --- Anthropic Messages ---

THINKING_BUDGETS = {"low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576}
LEAST_THINKING_BUDGET = 1024
MESSAGES_KINDS: dict[str, BlockKind] = {
    "text": "text",
    "thinking": "thinking",
    "redacted_thinking": "thinking",
    "tool_use": "toolCall",
}


def messages_body(target: Target, request: Request, history: list[Json]) -> Json:
    limit = target.output_limit(request)
    system: Json = {"type": "text", "text": request.system}
    body: Json = {"max_tokens": limit, "system": [system], **messages_thinking(target, limit, history)}
    if request.tools:
        body["tools"] = [messages_tool(target, tool) for tool in request.tools]
    cache = None if request.is_one_off else target.choose("cache", "at the top", "on blocks")
    if cache:
        system["cache_control"] = CACHED
    if cache == "at the top":
        body["cache_control"] = CACHED
    if cache == "on blocks":
        *earlier, last = history[-1]["content"]
        history = [*history[:-1], {**history[-1], "content": [*earlier, {**last, "cache_control": CACHED}]}]
    body["messages"] = history
    return body


def messages_thinking(target: Target, limit: int, history: list[Json]) -> Json:
    if target.level == "off":
        return {}
    kind = target.choose("thinking kind", "adaptive", "with a budget")
    budget = min(THINKING_BUDGETS.get(target.level, 0), limit // 2)  # It must leave room for the answer.
    if kind == "with a budget" and budget >= LEAST_THINKING_BUDGET and not began_without_thinking(history):
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}
    if kind != "adaptive":
        return {}
    fields = {"thinking": present({"type": "adaptive", "display": target.choose("summary", "summarized")})}
    effort = target.effort()
    if effort:
        fields["output_config"] = {"effort": effort}
    return fields


def began_without_thinking(history: list[Json]) -> bool:
    """Whether the turn since the last prompt did, as after a compaction. With a budget, it cannot start in mid-turn."""
    first_block = "thinking"
    for message in reversed(history):
        kind = message["content"][0]["type"]
        if message["role"] == "assistant":
            first_block = kind
        elif kind != "tool_result":
            break
    return not first_block.endswith("thinking")


def messages_tool(target: Target, tool: Json) -> Json:
    wire = {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
    if target.choose("eager input"):  # Without it, a long `write` is minutes of silence.
        wire["eager_input_streaming"] = True
    return wire


def messages_exchange(target: Target, exchange: Exchange, after_results: bool) -> list[Json]:
    messages = [{"role": exchange.first["role"], "content": messages_content(exchange.first)}]
    answers = []
    for result in exchange.results:
        answer: Json = {"type": "tool_result", "tool_use_id": result["toolCallId"], "content": messages_content(result)}
        if result["isError"]:
            answer["is_error"] = True
        answers.append(answer)
    if answers:
        messages.append({"role": "user", "content": answers})
    return messages


def messages_content(message: Message) -> list[Json]:
    blocks: Sequence[Block] = message["content"]
    content: list[Json] = []
    for block in blocks:
        match block["type"]:
            case "text":
                content.append({"type": "text", "text": block["text"]})
            case "toolCall":
                content.append(
                    {"type": "tool_use", "id": block["id"], "name": block["name"], "input": block["arguments"]}
                )
            case "image":
                source = {"type": "base64", "media_type": block["mimeType"], "data": block["data"]}
                content.append({"type": "image", "source": source})
            case "thinking" if "data" in block["opaque"]:
                content.append({"type": "redacted_thinking", "data": block["opaque"]["data"]})
            case "thinking" if "signature" in block["opaque"]:
                signature = block["opaque"]["signature"]
                content.append({"type": "thinking", "thinking": block["thinking"], "signature": signature})
    return content


def messages_fold(reply: Reply, event: Json) -> None:
    key = str(event.get("index"))
    block = object_at(event, "content_block")
    delta = object_at(event, "delta")
    match event.get("type"):
        case "message_start":
            reply.counts = object_at(object_at(event, "message"), "usage")
        case "content_block_start" if text_at(block, "type") in MESSAGES_KINDS:
            draft = reply.draft(key, MESSAGES_KINDS[block["type"]])
            draft.id = text_at(block, "id")
            draft.name = text_at(block, "name")
            draft.opaque = present({"data": text_at(block, "data")})
            messages_delta(draft, block)
            if block.get("input"):  # Some gateways send no deltas.
                draft.pieces.append(json.dumps(block["input"]))
        case "content_block_delta" if key in reply.open:
            messages_delta(reply.open[key], delta)
        case "message_delta":
            reply.counts |= present(object_at(event, "usage"))
            reply.stop = text_at(delta, "stop_reason") or reply.stop
        case "message_stop":
            reply.ended = True


def messages_delta(draft: Draft, delta: Json) -> None:
    draft.pieces.append(text_at(delta, "text") or text_at(delta, "thinking") or text_at(delta, "partial_json"))
    if text_at(delta, "signature"):
        draft.opaque["signature"] = text_at(draft.opaque, "signature") + delta["signature"]


def messages_usage(counts: Json) -> Usage:
    names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return usage_of(*(count_at(counts, name) for name in names))


# --- OpenAI Responses ---

ITEM_KINDS: dict[str, BlockKind] = {"message": "text", "reasoning": "thinking", "function_call": "toolCall"}
DELTA_KINDS: dict[str, BlockKind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "thinking",
    "response.reasoning_summary_text.delta": "thinking",
    "response.function_call_arguments.delta": "toolCall",
}


def responses_body(target: Target, request: Request, history: list[Json]) -> Json:
    body: Json = {"store": False, "instructions": request.system}
    if request.tools:
        body["tools"] = [{"type": "function", **tool, "strict": False} for tool in request.tools]
    if target.model.get("reasoning", True) and target.choose("sealed reasoning"):
        body["include"] = ["reasoning.encrypted_content"]
    effort = target.effort()
    if effort:
        body["reasoning"] = present({"effort": effort, "summary": target.choose("summary", "auto")})
    if target.choose("max_output_tokens"):
        body["max_output_tokens"] = max(LEAST_OUTPUT_LIMIT, target.output_limit(request))
    if target.quirks.get("cache_key") and not request.is_one_off and target.choose("cache key"):
        body["prompt_cache_key"] = target.session_id
    body["input"] = history
    return body


def responses_exchange(target: Target, exchange: Exchange, after_results: bool) -> list[Json]:
    if exchange.first["role"] == "user":
        return [{"role": "user", "content": [{"type": "input_text", "text": text_of(exchange.first)}]}]
    blocks = exchange.first["content"]
    as_they_came = can_go_back_whole(blocks)
    items: list[Json] = []
    for block in blocks:
        own = block["opaque"] if as_they_came else {}
        if block["type"] == "toolCall":
            call = {**own, "type": "function_call", "call_id": block["id"], **function_of(block)}
            if text_at(own, "arguments") and "invalid" not in block:
                call["arguments"] = own["arguments"]
            items.append(call)
        elif own:
            items.append(own)
        elif block["type"] == "text":
            items.append({"role": "assistant", "content": block["text"]})
    return items + list(map(responses_result, exchange.results))


def can_go_back_whole(blocks: list[ReplyBlock]) -> bool:
    """An item's id is refused without the reasoning before it, and reasoning without its content or what follows."""
    if not all("opaque" in block for block in blocks) or blocks[-1]["type"] == "thinking":
        return False
    thoughts = [block["opaque"] for block in blocks if block["type"] == "thinking"]
    return all(item.get("encrypted_content") or item.get("content") for item in thoughts)


def responses_result(result: ToolResultMessage) -> Json:
    images = [{"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in images_in(result)]
    output = [{"type": "input_text", "text": text_of(result)}, *images] if images else text_of(result)
    return {"type": "function_call_output", "call_id": result["toolCallId"], "output": output}


def responses_fold(reply: Reply, event: Json) -> None:
    kind = text_at(event, "type")
    item = object_at(event, "item")
    response = object_at(event, "response")
    key = str(event.get("output_index", event.get("item_id") or item.get("id") or item.get("call_id")))
    match kind:
        case _ if kind in DELTA_KINDS:
            reply.draft(key, DELTA_KINDS[kind]).pieces.append(text_at(event, "delta"))
        case "response.reasoning_summary_part.added" if event.get("summary_index"):
            reply.draft(key, "thinking").pieces.append("\n\n")
        case "response.output_item.added" if text_at(item, "type") in ITEM_KINDS:
            draft = reply.draft(key, ITEM_KINDS[item["type"]])
            draft.id = text_at(item, "call_id")
            draft.name = text_at(item, "name")
        case "response.output_item.done":
            responses_item(reply, key, item)
        case "response.failed":
            raise error_in_stream({"error": response.get("error") or "the response failed"})
        case "response.completed":
            responses_end(reply, response, "stop")
        case "response.incomplete":
            responses_end(reply, response, text_at(object_at(response, "incomplete_details"), "reason") or "length")


def responses_item(reply: Reply, key: str, item: Json) -> None:
    """A finished item has the last word over its deltas, which some servers leave out."""
    if text_at(item, "type") not in ITEM_KINDS:
        return
    draft = reply.draft(key, ITEM_KINDS[item["type"]])
    draft.opaque = item
    draft.id = text_at(item, "call_id")
    draft.name = text_at(item, "name")
    parts = objects_at(item, "summary") or objects_at(item, "content")
    separator = "\n\n" if draft.kind == "thinking" else ""
    text = separator.join(text_at(part, "text") or text_at(part, "refusal") for part in parts)
    draft.pieces = [text_at(item, "arguments") or text or draft.text]


def responses_end(reply: Reply, response: Json, stop: str) -> None:
    items = [item for item in objects_at(response, "output") if text_at(item, "type") in ITEM_KINDS]
    if not any(draft.opaque for draft in reply.drafts):  # None came singly.
        for item in items:
            unfinished = (key for key, draft in reply.open.items() if draft.kind == ITEM_KINDS[item["type"]])
            responses_item(reply, next((key for key in unfinished if not reply.open[key].opaque), new_id()), item)
    sealed = {text_at(item, "id"): text_at(item, "encrypted_content") for item in items}
    for draft in reply.drafts:  # Azure may give it only here.
        if sealed.get(text_at(draft.opaque, "id")) and not draft.opaque.get("encrypted_content"):
            draft.opaque["encrypted_content"] = sealed[text_at(draft.opaque, "id")]
    reply.counts = object_at(response, "usage")
    reply.stop = stop
    reply.ended = True


def responses_usage(counts: Json) -> Usage:
    return chat_usage(counts, "input_tokens", "output_tokens")


class Api(NamedTuple):
    path: str
    body: Callable[[Target, Request, list[Json]], Json]
    exchange: Callable[[Target, Exchange, bool], list[Json]]
    fold: Callable[[Reply, Json], None]
    usage: Callable[[Json], Usage]
    end_marker: bytes


APIS = {
    CHAT: Api("/chat/completions", chat_body, chat_exchange, chat_fold, chat_usage, b"[DONE]"),
    MESSAGES: Api("/messages", messages_body, messages_exchange, messages_fold, messages_usage, b"message_stop"),
    RESPONSES: Api("/responses", responses_body, responses_exchange, responses_fold, responses_usage, b".completed"),
}


# --- Model errors ---

MAX_ATTEMPTS = 6
MAX_RETRY_AFTER_S = 600  # A longer wait is a quota in all but name.
SECONDS_IN = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}

OVERFLOW = (
    r"prompt (is )?too long|request_too_large|exceeds the (available )?context"
    r"|maximum (context|prompt) length|(input|prompt) token count.*exceed|reduce the length of the messages"
    r"|(greater|longer) than the (model's |maximum )?(context|model) length|exceed.{0,30}context.(limit|size|window)"
    r"|context.(size|length|window).(has been )?exceed|context (the )?overflow|input is too long|model token limit"
    r"|range of input length|all messages is too long|maximum (allowed )?input length|input length.{0,30}exceed"
    r"|inputs.? (tokens \+|must have less)|tokens in request more than"
    r"|prompt exceeds max length|request too large"  # The last is above a minute's allowance, which no wait mends.
)
OUT_OF_CREDIT = r"insufficient_quota|enforced_spend_limit_reached|limit: 0\b|credit balance is too low"
BAD_KEY = r"(incorrect|invalid).{0,3}api.key|api.key (is )?(not valid|invalid|expired)|valid api key"
CLIENT_ERROR_CODE = r"invalid|authenticat|permission|not_found|policy|billing|filter"
PROXY_ADVICE = "Check https_proxy, http_proxy and no_proxy."

# What may help: a wait, a compaction, a request in another form, a key, or nothing.
ErrorKind = Literal["passing", "overflow", "refused", "unauthorised", "fatal"]


class ModelError(Failure):
    """`body` is the provider's whole answer. It may quote a key, and is never shown."""

    def __init__(
        self, message: str, kind: ErrorKind = "fatal", body: str = "", delay: float = 0, attempts: int = MAX_ATTEMPTS
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.body = body
        self.delay = delay
        self.attempts = attempts

    def mentions(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.body, re.IGNORECASE))

    def told_as(self, message: str, kind: ErrorKind | None = None) -> "ModelError":
        return ModelError(message, kind or self.kind, self.body, self.delay, self.attempts)


def classify(status: int, body: str, headers: Mapping[str, str], in_stream: bool = False) -> ModelError:
    words = excerpt_of(" ".join(words_in(parse_leniently(body) or body).split()), 1000) or "no explanation"
    said = f"{words} (in the stream)." if in_stream else f"{words} (status {status})."
    body = re.sub(r'"failed_generation": ?"(\\.|[^"\\])*"', "", body)  # The model's own text, which may say anything.
    error = ModelError(said, "refused", body, retry_delay(headers, body))
    if 300 <= status < 400:
        return ModelError(f"redirected to {headers.get('location')}, and mini follows no redirect. Check the baseUrl.")
    if status == 407:
        return ModelError(f"the proxy wants a name and a password (status 407). {PROXY_ADVICE}")
    if error.mentions(OVERFLOW) or status == 413:
        return error.told_as(f"{said} Try /rewind, /new, or a model with a larger context.", "overflow")
    if status == 402 or error.mentions(OUT_OF_CREDIT):
        kind: ErrorKind = "refused" if error.mentions("can only afford") else "fatal"
        return error.told_as(f"{said} Add credit with the provider, or choose another with /model.", kind)
    if status in (401, 403) or error.mentions(BAD_KEY):
        return error.told_as(f"{said} Check the key; /login sets a new one.", "unauthorised")
    if not may_pass(status, error, headers):
        return error.told_as(f"{said} Check the address and the model's name.") if status == 404 else error
    if error.delay > MAX_RETRY_AFTER_S:
        return ModelError(f"{said} It asks for a wait of {error.delay / 60:.0f} minutes. Try later, or another /model.")
    return error.told_as(said, "passing")


def excerpt_of(text: str, length: int) -> str:
    """It never ends inside a word, which might be a key: a part of one could not be found and hidden."""
    if len(text) <= length:
        return text
    return re.sub(r"(?a)[\w.+/=-]+$", "", text[:length]) + "…"


def may_pass(status: int, error: ModelError, headers: Mapping[str, str]) -> bool:
    if headers.get("x-should-retry") in ("true", "false"):
        return headers["x-should-retry"] == "true"
    if error.mentions(r"image input|reasoning.effort"):  # Local servers refuse these with a 500.
        return False
    is_bad_luck = error.mentions("tool_use_failed")  # Groq reports a malformed call with a 400.
    return status in (408, 409, 429) or status >= 500 or is_bad_luck


def words_in(error: object) -> str:
    """The provider's own words, from any of the shapes that error bodies take."""
    if too_deep(error):
        return ""
    if isinstance(error, list) and error:
        return words_in(error[0])
    if not isinstance(error, dict):
        return str(error)
    inner = error.get("error") or error.get("message") or error.get("detail")
    words = words_in(inner) if inner else json.dumps(error)
    cause = object_at(error, "metadata").get("raw")
    return f"{words}: {cause}" if cause else words


def retry_delay(headers: Mapping[str, str], body: str) -> float:
    import email.utils

    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    amount = r"(\d{1,9}(?:\.\d+)?) ?(ms|mil|s|m|h)[a-z]* ?"  # As in "3.2s", "1m26s" or "20 seconds".
    named = re.search(rf"(?:retry|again) (?:in|after) (?:{amount})+", body.lower())
    if not named:
        return 0
    return sum(float(number) * SECONDS_IN[unit] for number, unit in re.findall(amount, named[0]))


def error_in_stream(event: Json) -> ModelError:
    """An error inside a 200 response has no status of its own. Unless its code blames the request, it may pass."""
    error = object_at(event, "error") or event
    codes = " ".join(str(error.get(name)) for name in ("code", "status_code", "status", "type"))
    number = re.search(r"\b[45]\d\d\b", codes)
    status = 503
    if number:
        status = int(number[0])
    elif re.search(CLIENT_ERROR_CODE, codes, re.IGNORECASE):
        status = 400
    return classify(status, json.dumps(event), {}, in_stream=True)


def network_error(error: Exception, place: str, proxy: str) -> ModelError:
    import ssl

    reason = getattr(error, "strerror", None) or error
    if isinstance(error, ssl.SSLCertVerificationError):
        remedy = "To trust another authority, set SSL_CERT_FILE."
        return ModelError(f"the certificate of {place} is not trusted: {error.verify_message}. {remedy}")
    was_refused = isinstance(error, ConnectionRefusedError)
    attempts = 4 if was_refused else MAX_ATTEMPTS  # A restart is worth a wait, but not of half a minute.
    if proxy:
        kind: ErrorKind = "fatal" if re.match(r"Tunnel connection failed: 40[1357]", str(error)) else "passing"
        return ModelError(
            f"no way to {place} through the proxy {proxy}: {reason}. {PROXY_ADVICE}", kind, attempts=attempts
        )
    if was_refused:
        return ModelError(f"connection refused at {place}. Is the server running?", "passing", attempts=attempts)
    return ModelError(f"the connection to {place} failed: {reason}.", "passing")


# --- HTTP ---
# A new connection costs two round trips and starts slowly, so one is opened while the user types, and is kept. urllib
# prepares each request and finds its proxy, and then hands it to a Link, since by itself it would hang up every time.
# It blocks, so it runs on a thread. That thread only moves bytes, which are looked at on the loop.

CONNECT_TIMEOUT_S = 30
DRAIN_S = 2  # For the end of a body, once its last event has come.
STREAM_INTERVAL_S = 0.05  # Deltas are merged to twenty frames a second, however fast they come.
MAX_JSON_BYTES = 64 << 20
LOOPBACK = r"(.+\.)?localhost\.?|127\.[\d.]+|0\.0\.0\.0|::1"
DEAD_LINK_OPTIONS = {  # A link that has died in silence is found in about a minute. Each system has some of these.
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPALIVE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 60_000,
}


class Fetch(NamedTuple):
    """One HTTP request: a POST if it has a body."""

    url: str
    headers: dict[str, str]
    body: bytes | None
    timeout: float  # For each silence.

    @property
    def place(self) -> str:
        """For messages. A query may hold a key."""
        return self.url.partition("?")[0]

    @property
    def origin(self) -> str:
        return "/".join(self.place.split("/")[:3])


class Http:
    """Owns the links that are not in use, on the loop."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._idle: defaultdict[str, list[Link]] = defaultdict(list)

    def open_ahead(self, fetch: Fetch) -> None:
        if fetch.origin not in self._idle:
            link = self._new_link(fetch)
            self._idle[fetch.origin].append(link)
            self._loop.in_thread(lambda: link.open_ahead(fetch))

    def _new_link(self, fetch: Fetch) -> "Link":
        """The first has to load the authorities and urllib. Both are slow, so they load side by side."""
        import ssl  # noqa: F401 (first, so that the thread is soon in OpenSSL, where it needs no turn of Python's)

        link = Link()
        if fetch.url.startswith("https:"):
            self._loop.in_thread(link.authorities)
        import urllib.request  # noqa: F401

        return link

    async def stream(self, fetch: Fetch, consume: Callable[[bytes], bool], end_marker: bytes | None = None) -> None:
        """Give the body to `consume`, until it ends or `consume` returns true."""
        idle = self._idle[fetch.origin]
        link = idle.pop() if idle else self._new_link(fetch)
        inbox = Inbox(self._loop, consume, end_marker)
        fetched = self._loop.in_thread(lambda: link.perform(fetch, inbox.put))
        fetched.waiters.append(inbox.close)
        try:
            was_enough = await inbox.done
        except BaseException:
            inbox.done.resolve(True)
            link.hang_up()  # Which tells the provider to stop generating.
            raise
        self._loop.spawn(self._keep(link, idle, fetched))
        if not was_enough:  # A break after the end marker loses nothing.
            fetched.result()

    async def _keep(self, link: "Link", idle: "list[Link]", fetched: Future[None]) -> None:
        if await self._loop.settles(fetched, within=DRAIN_S):
            idle.append(link)
        else:
            link.hang_up()

    async def json(self, fetch: Fetch) -> Json:
        body = bytearray()

        def collect(data: bytes) -> bool:
            body.extend(data)
            return len(body) > MAX_JSON_BYTES

        await self.stream(fetch, collect)
        answer = parse_leniently(body.decode("utf-8-sig", "replace"))
        if not isinstance(answer, dict):
            raise ModelError(f"{fetch.place} did not answer with a JSON object.")
        return answer


class Inbox:
    """Takes a body from its thread to the loop, in bursts. Its end never waits for the next burst."""

    def __init__(self, loop: Loop, consume: Callable[[bytes], bool], end_marker: bytes | None) -> None:
        self.done: Future[bool] = Future()  # With whether `consume` has had enough.
        self._loop = loop
        self._consume = consume
        self._end_marker = end_marker
        self._pieces: deque[bytes] = deque()
        self._bursts = Throttle(loop, STREAM_INTERVAL_S, self._empty)

    def put(self, piece: bytes) -> None:
        """The only method that the thread calls."""
        self._pieces.append(piece)
        if self._end_marker and self._end_marker in piece:
            self._loop.post(self._empty)
        elif len(self._pieces) == 1:  # Otherwise the loop has been told already.
            self._loop.post(self._bursts.request)

    def close(self) -> None:
        self._empty()
        self.done.resolve(False)

    def _empty(self) -> None:
        pieces = []
        while self._pieces:
            pieces.append(self._pieces.popleft())
        try:
            has_had_enough = not self.done.done and self._consume(b"".join(pieces))
        except Exception as error:
            self.done.fail(error)
            return
        if has_had_enough:
            self.done.resolve(True)


class Link:
    """A connection to one origin, which is made again when it has died. All but `hang_up` runs on a thread."""

    def __init__(self) -> None:
        import threading

        self._in_use = threading.Lock()  # A request may come while the connection is still being opened ahead.
        self._loading = threading.Lock()
        self._connection: http.client.HTTPConnection | None = None
        self._handle: socket.socket | None = None
        self._proxy = ""
        self._hung_up = False

    def authorities(self) -> "ssl.SSLContext":
        with self._loading:
            return tls_context()

    def open_ahead(self, fetch: Fetch) -> None:
        with self._in_use, suppress(OSError, ValueError):  # The request will meet the same trouble, and explain it.
            if not self._connection:
                through_urllib(fetch, self._connect)

    def perform(self, fetch: Fetch, on_data: Callable[[bytes], None]) -> None:
        import http.client

        with self._in_use:
            try:
                with self._response_to(fetch) as response:
                    self._read(response, on_data)
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._close()
                raise network_error(error, fetch.place, self._proxy) from None

    def hang_up(self) -> None:
        """Wakes the thread, wherever it waits."""
        import socket

        self._hung_up = True
        handle = self._handle
        if handle:
            with suppress(OSError), handle:
                handle.shutdown(socket.SHUT_RDWR)

    def _response_to(self, fetch: Fetch) -> "http.client.HTTPResponse":
        """A server may close an idle connection at any moment. That is no failure, so it costs no retry."""
        import http.client

        if self._connection and self._connection.sock and is_quiet(self._connection.sock):
            try:
                response = through_urllib(fetch, self._send)
                if response.status != 408:
                    return response
            except (OSError, http.client.HTTPException) as error:
                was_only_silent = isinstance(error, TimeoutError) and not error.errno
                if was_only_silent or self._hung_up:
                    raise
        self._close()
        return through_urllib(fetch, self._send)

    def _read(self, response: "http.client.HTTPResponse", on_data: Callable[[bytes], None]) -> None:
        if response.status < 300:
            for piece in iter(lambda: response.read1(1 << 18), b""):
                on_data(piece)
            return
        body = response.read(1 << 16).decode(errors="replace")
        if not response.isclosed():
            self._close()
        raise classify(response.status, body, {name.lower(): value for name, value in response.headers.items()})

    def _send(self, request: "urllib.request.Request") -> "http.client.HTTPResponse":
        import ssl

        connection = self._connection or self._connect(request)
        if self._hung_up:
            raise ConnectionAbortedError
        assert connection.sock
        connection.sock.settimeout(request.timeout)
        headers = {name.title(): value for name, value in request.header_items()}
        if is_tunnelled(request):
            headers.pop("Proxy-Authorization", None)  # It is not the provider's to see.
        # A server may refuse a large request and hang up before it has all been sent. Its answer says why.
        with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
            connection.request(request.get_method(), request.selector, request.data, headers)
        response = connection.getresponse()
        while response.status < 200:  # Left unread, the real answer would pass for that to the next request.
            response.headers = cast("Any", None)
            response.begin()
        return response

    def _connect(self, request: "urllib.request.Request") -> "http.client.HTTPConnection":
        """TLS is added last, and not by HTTPSConnection, so that the authorities can load during the first trip."""
        import http.client
        import urllib.parse

        wanted = urllib.parse.urlsplit(request.full_url)
        first_hop = urllib.parse.urlsplit(f"//{request.host}")
        self._proxy = request.host if request.host != wanted.netloc else ""
        usual_port = 443 if request.type == "https" else 80
        timeout = min(request.timeout or CONNECT_TIMEOUT_S, CONNECT_TIMEOUT_S)
        connection = http.client.HTTPConnection(first_hop.hostname or "", first_hop.port or usual_port, timeout)
        connection.auto_open = False  # It would connect again with no TLS.
        destination = first_hop
        if is_tunnelled(request):
            login = present({"Proxy-Authorization": request.get_header("Proxy-authorization")})
            connection.set_tunnel(wanted.hostname or "", wanted.port or usual_port, login)
            destination = wanted
        connection.connect()
        self._handle = handle_on(connection.sock)
        if request.type == "https":
            connection.sock = self.authorities().wrap_socket(connection.sock, server_hostname=destination.hostname)
        self._connection = connection
        return connection

    def _close(self) -> None:
        for closable in (self._connection, self._handle):
            if closable:
                closable.close()
        self._connection = None
        self._handle = None


def handle_on(connected: "socket.socket") -> "socket.socket":
    """A second one, to hang up with: TLS takes the first over, and to close a response could block."""
    import socket

    handle = connected.dup()
    handle.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in DEAD_LINK_OPTIONS.items():
        with suppress(AttributeError, OSError):
            handle.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return handle


def is_quiet(idle: "socket.socket") -> bool:
    """What a server says unasked is a farewell, and no answer to the next request."""
    import ssl

    idle.setblocking(False)
    try:
        idle.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    return False


def is_tunnelled(request: "urllib.request.Request") -> bool:
    import urllib.parse

    wanted = urllib.parse.urlsplit(request.full_url)
    return wanted.scheme == "https" and request.host != wanted.netloc


def through_urllib(fetch: Fetch, send: "Callable[[urllib.request.Request], T]") -> T:
    """With only the handlers that mini wants: a redirect would carry the key to another host."""
    import urllib.parse
    import urllib.request

    class Handler(urllib.request.AbstractHTTPHandler):
        http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_
        http_open = https_open = staticmethod(send)

    opener = urllib.request.OpenerDirector()
    opener.add_handler(Handler())
    opener.add_handler(urllib.request.UnknownHandler())
    if not re.fullmatch(LOOPBACK, urllib.parse.urlsplit(fetch.url).hostname or ""):
        opener.add_handler(urllib.request.ProxyHandler())
    headers = {"User-Agent": "mini", "Content-Type": "application/json", **fetch.headers}
    return cast("T", opener.open(urllib.request.Request(fetch.url, fetch.body, headers), timeout=fetch.timeout))


@functools.cache
def tls_context() -> "ssl.SSLContext":
    """Made once and late: loading the authorities takes longer than starting Python. OpenSSL reads SSL_CERT_*."""
    import ssl

    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 sets it, which refuses many an office's authority.
    bundles = [os.environ.get(name, "") for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")]
    own = ssl.get_default_verify_paths()
    has_own = own.cafile or (own.capath and os.listdir(own.capath))
    if not has_own:  # As with python.org's build for macOS.
        bundles.append("/etc/ssl/cert.pem")
    for bundle in filter(os.path.isfile, bundles):
        context.load_verify_locations(bundle)
    return context


# --- Settings ---
# models.json is in pi's format, and fields that mini has no use for are let through.

MAX_SETTING = 1e9
STRING_OR_COMMENT = r'(?s)("(?:\\.|[^"\\])*")|//[^\r\n]*|/\*.*?\*/'
STRING_OR_LAST_COMMA = r'("(?:\\.|[^"\\])*")|,(?=\s*[]}])'
VARIABLE = r"\$\{(\w+)\}|(?<!\S)\$((?!\d)\w+|[$!])"  # A $ inside a word is a part of it, as it may be of a key.
SIZE_SETTING = r"(models\[\d+]|modelOverrides\..+)\.(contextWindow|maxTokens)$|(?<!])\.timeoutSeconds$"


class Route(TypedDict, total=False):
    """What a provider and each of its models can both set."""

    name: str
    api: str
    baseUrl: str
    headers: dict[str, str | float | bool]
    compat: Json


class ModelFacts(Route, total=False):
    contextWindow: float
    maxTokens: float
    reasoning: bool
    input: list[str]
    cost: Any  # In dollars for a million tokens. It is only shown, so one that makes no sense stops nothing.


class Model(ModelFacts):
    id: str


class Declared(Route, total=False):
    """A provider in models.json."""

    apiKey: str
    authHeader: bool
    oauth: Any
    timeoutSeconds: float
    models: list[Model]
    modelOverrides: dict[str, ModelFacts]


class Saved(TypedDict, total=False):
    """A provider in auth.json."""

    type: str
    key: str
    baseUrl: str


def checked_settings(value: object, shape: type[T], where: str) -> T:
    tidy = tidied(value, where)
    validate(tidy, shape, where)
    return cast("T", tidy)


def tidied(value: object, where: str) -> object:
    """Text is trimmed, and a field that is null or empty is not set."""
    if isinstance(value, dict):
        fields = {name: tidied(field, f"{where}.{name}") for name, field in value.items()}
        unset = (None,) if where.endswith(".headers") else (None, "")  # An empty header replaces mini's own.
        return {name: field for name, field in fields.items() if field not in unset}
    if isinstance(value, list):
        return [tidied(item, f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, int | float) and not 0 < value < MAX_SETTING and re.search(SIZE_SETTING, where):
        raise Failure(f"{where} must be a positive number.")
    return value.strip() if isinstance(value, str) else value


def expand(setting: str, where: str) -> str:
    """With the environment's variables filled in."""

    def value_of(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        if name in ("$", "!"):
            return name
        if name not in os.environ:
            raise Failure(f"{where} needs the variable {name}, which is not set.")
        return os.environ[name]

    if setting.startswith("!"):
        raise Failure(f"{where} is a command, and mini runs none for a setting. Use $NAME, and set that variable.")
    return re.sub(VARIABLE, value_of, setting).strip()


def without_comments(text: str) -> str:
    """They become spaces, so that an error's line and column stay true."""
    for pattern in (STRING_OR_COMMENT, STRING_OR_LAST_COMMA):
        text = re.sub(pattern, lambda found: found[1] or re.sub(".", " ", found[0]), text)
    return text


class JsonFile:
    """A JSON object in the state folder, which several workers share. It is read again whenever it changes."""

    def __init__(self, name: str, may_have_comments: bool = False) -> None:
        self.path = state_path(name)
        self._may_have_comments = may_have_comments  # Not one that mini writes, since they would be lost.
        self._stamp: object = None
        self._content: Json = {}

    def read(self) -> Json:
        try:
            stamp = stamp_of(self.path)
            if stamp != self._stamp:
                self._content = self._parse() if stamp else {}
                self._stamp = stamp
        except OSError as error:
            raise Failure(f"Cannot read {self.path}: {error.strerror}.") from None
        return self._content

    def text(self) -> str:
        with open(self.path, "rb") as file:
            return decode_text(file.read(), self.path)

    def _parse(self) -> Json:
        text = self.text()
        if self._may_have_comments:
            text = without_comments(text)
        try:
            content = json.loads(text if text.strip() else "{}", parse_constant=str)
        except json.JSONDecodeError as error:
            position = f"line {error.lineno}, column {error.colno}"
            raise Failure(f"{self.path} is not valid JSON: {error.msg} at {position}.") from None
        if not isinstance(content, dict):
            raise Failure(f"{self.path} must hold a JSON object.")
        return content

    def put(self, name: str, value: object) -> None:
        """Set one key, or remove it with None. A file that does not parse is never overwritten."""
        try:
            with open(state_path("files.lock"), "w", opener=open_private) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._stamp = "unknown"
                content = {key: item for key, item in (self.read() | {name: value}).items() if item is not None}
                replace_file(os.path.realpath(self.path), f"{json.dumps(content, indent=2)}\n".encode(), 0o600)
        except OSError as error:
            raise Failure(f"Cannot write {self.path}: {error.strerror}.") from None


# --- Providers ---
# A request goes where the user said, or nowhere. A setting that would decide where, or with what authority, is either
# obeyed or refused by name.


class BuiltIn(NamedTuple):
    name: str
    url: str
    api: str
    key_variable: str  # A local server has none.


# fmt: off
BUILT_IN = {
    "anthropic":  BuiltIn("Anthropic",     "https://api.anthropic.com/v1",   MESSAGES,  "ANTHROPIC_API_KEY"),
    "openai":     BuiltIn("OpenAI",        "https://api.openai.com/v1",      RESPONSES, "OPENAI_API_KEY"),
    "google":     BuiltIn("Google Gemini", "https://generativelanguage.googleapis.com/v1beta/openai",
                                                                             CHAT,      "GEMINI_API_KEY"),
    "openrouter": BuiltIn("OpenRouter",    "https://openrouter.ai/api/v1",   CHAT,      "OPENROUTER_API_KEY"),
    "groq":       BuiltIn("Groq",          "https://api.groq.com/openai/v1", CHAT,      "GROQ_API_KEY"),
    "deepseek":   BuiltIn("DeepSeek",      "https://api.deepseek.com/v1",    CHAT,      "DEEPSEEK_API_KEY"),
    "mistral":    BuiltIn("Mistral",       "https://api.mistral.ai/v1",      CHAT,      "MISTRAL_API_KEY"),
    "xai":        BuiltIn("xAI",           "https://api.x.ai/v1",            RESPONSES, "XAI_API_KEY"),
    "ollama":     BuiltIn("Ollama",        "http://localhost:11434/v1",      CHAT,      ""),
    "llamacpp":   BuiltIn("llama.cpp",     "http://localhost:9931/v1",       CHAT,      ""),
    "lmstudio":   BuiltIn("LM Studio",     "http://localhost:1234/v1",       CHAT,      ""),
    "vllm":       BuiltIn("vLLM",          "http://localhost:8000/v1",       CHAT,      ""),
}
DEFAULT_MODELS: dict[str, Model] = {  # So that a key alone is enough to start, with no list fetched.
    "anthropic":  {"id": "claude-opus-5-5", "contextWindow": 1_000_000, "maxTokens": 128_000, "reasoning": True},
    "openai":     {"id": "gpt-6.2-sol", "reasoning": True},
    "google":     {"id": "gemini-3.8-flash"},
    "openrouter": {"id": "moonshotai/kimi-k2.7-code", "contextWindow": 262_144},
    "groq":       {"id": "openai/gpt-oss-120b", "contextWindow": 131_072, "input": ["text"]},
    "deepseek":   {"id": "deepseek-flash", "contextWindow": 1_000_000},
    "mistral":    {"id": "mistral-medium-latest", "contextWindow": 262_144},
    "xai":        {"id": "grok-4.7", "contextWindow": 500_000},
}
# fmt: on


class Quirks(TypedDict, total=False):
    """What no refusal would teach."""

    address_variable: str
    window: int  # Of its models, since its list gives none.
    list_query: str
    loaded_sizes: str  # Where a second list has the windows.
    drops_silently: bool
    oauth: bool
    hint: str
    cache_key: bool
    cache_claude: bool
    nested_effort: bool
    unsigned_call: Json
    always_reasoning_content: bool
    short_ids: bool
    no_user_after_tool: bool


QUIRKS: dict[str, Quirks] = {
    "anthropic": {"address_variable": "ANTHROPIC_BASE_URL", "list_query": "?limit=1000"},
    "openai": {"address_variable": "OPENAI_BASE_URL", "window": 272_000, "cache_key": True},
    "google": {
        "window": 1_048_576,
        "unsigned_call": {"google": {"thought_signature": "skip_thought_signature_validator"}},
    },
    "openrouter": {"nested_effort": True, "cache_claude": True, "oauth": True},
    "deepseek": {"always_reasoning_content": True},
    "mistral": {"short_ids": True, "no_user_after_tool": True},
    "xai": {"cache_key": True},
    "ollama": {"address_variable": "OLLAMA_HOST", "drops_silently": True},
    "lmstudio": {"loaded_sizes": "/api/v1/models"},
    "vllm": {"hint": "Start it with --enable-auto-tool-choice and --tool-call-parser NAME."},
}
OLLAMA_PORT = 11434
UNKNOWN_WINDOW = 128_000  # A wrong guess costs one overflow, which compacts.
UNKNOWN_LOCAL_WINDOW = 32_000
SILENCE_S = 600  # Local models can pause for minutes.
LIST_TIMEOUT_S = 20
ADDRESS = r"https?://(\[[\w:.%]+]|[\w.-]+)(:(?P<port>\d{0,5}))?([/?][^#\s]*)?"
CREDENTIAL_HEADER = "(?i)auth|key|token"
KEY_IN_QUERY = r"(?i)[?&][\w-]*(?:key|token)=([^&]+)"
KEY_IN_JSON = r'(?i)(?:key|token|authorization)(?:"\s*:\s*"(?:Bearer )?|=)([^"&\s]+)'
ROUTING_FIELDS = ("openRouterRouting", "vercelGatewayRouting")


class Provider:
    """A built-in row, with the environment, models.json and auth.json laid over it in that order."""

    def __init__(self, provider_id: str, declared: Declared, saved: Saved, listed: list[Model]) -> None:
        self.id = provider_id
        self.declared = declared
        self.saved = saved
        self._listed = listed
        self._row = BUILT_IN.get(provider_id, BuiltIn(provider_id, "", CHAT, ""))
        self.name = declared.get("name", self._row.name)
        self.api = declared.get("api", self._row.api)
        self.is_local = provider_id in BUILT_IN and not self._row.key_variable
        own_address = saved.get("baseUrl") or declared.get("baseUrl", "")
        self.quirks = QUIRKS.get(provider_id) or quirks_at(own_address)
        inherited = "" if own_address else address_in(self.quirks.get("address_variable", ""))
        self.address = own_address or inherited or self._row.url
        self._is_redirected = bool(inherited) and inherited.removesuffix("/v1") != self._row.url.removesuffix("/v1")

    # Its models

    @functools.cached_property
    def models(self) -> dict[str, Model]:
        """By id: the user's first, then the default, then the fetched list."""
        default = [DEFAULT_MODELS[self.id]] if self.id in DEFAULT_MODELS else []
        merged: dict[str, Model] = {}
        for model in (*self.declared.get("models", ()), *default, *self._listed):
            merged[model["id"]] = {**model, **merged.get(model["id"], model)}
        return merged

    def model(self, model_id: str) -> Model:
        """Any id will do, listed or not."""
        overrides = self.declared.get("modelOverrides", {}).get(model_id, {})
        return {**self.models.get(model_id, {"id": model_id}), **overrides, "id": model_id}

    def serving(self, model: Model) -> "Provider":
        """This provider as it is for one model, which may have an address, an API and headers of its own."""
        declared = self.declared.copy()
        saved = self.saved.copy()
        declared["api"] = model.get("api", self.api)
        declared["headers"] = self.declared.get("headers", {}) | model.get("headers", {})
        declared["compat"] = self.declared.get("compat", {}) | model.get("compat", {})
        if "baseUrl" in model:
            declared["baseUrl"] = model["baseUrl"]
            saved.pop("baseUrl", None)
        return Provider(self.id, declared, saved, [])

    # Its keys

    def find_key(self) -> tuple[str, str]:
        """The key, and where it came from. Both are empty if there is none."""
        for source, key in self._keys().items():
            is_stored = source != self._row.key_variable
            if key and not (is_stored and self._is_redirected):  # A stored key was given for another address.
                return key, source
        return "", ""

    def _keys(self) -> dict[str, str]:
        declared = ""
        with suppress(Failure):  # `_require_key` explains it, if no other key will do.
            declared = expand(self.declared.get("apiKey", ""), "")
        variable = self._row.key_variable
        return {
            "auth.json": self.saved.get("key", ""),
            "models.json": declared,
            variable: os.getenv(variable, "").strip(),
        }

    def secrets(self) -> Iterator[str]:
        yield from self._keys().values()
        routes: list[Route] = [{"baseUrl": self.address}, self.declared, *self.declared.get("models", ())]
        for route in (*routes, *self.declared.get("modelOverrides", {}).values()):
            settings = re.findall(KEY_IN_QUERY, route.get("baseUrl", ""))
            settings += [
                value for name, value in route.get("headers", {}).items() if re.search(CREDENTIAL_HEADER, name)
            ]
            for setting in settings:
                with suppress(Failure):
                    yield expand(str(setting), "").removeprefix("Bearer ")

    @property
    def is_configured(self) -> bool:
        if self._row.key_variable or "apiKey" in self.declared:
            return bool(self.find_key()[0])
        return bool(self.declared or self.saved or self._is_redirected)

    # Its requests

    def fetch(self, path: str, body: bytes | None = None) -> Fetch:
        timeout = self.declared.get("timeoutSeconds", SILENCE_S) if body else LIST_TIMEOUT_S
        return Fetch(self.url(path), self._headers(), body, timeout)

    def native_fetch(self, path: str, body: bytes | None = None) -> Fetch:
        """To a local server's own API, which is beside /v1."""
        return self.fetch(path, body)._replace(url=self.url(path, is_versioned=False))

    def url(self, path: str, is_versioned: bool = True) -> str:
        address = expand(self.address, self._where("baseUrl"))
        parts = re.fullmatch(ADDRESS, address)
        if not parts or not address.isascii() or int(parts["port"] or 0) > 0xFFFF:
            raise Failure(f"{self.name} needs a baseUrl like https://HOST/v1, in {state_path('models.json')}.")
        base, _, own_query = address.partition("?")
        base = base.rstrip("/")
        if not is_versioned:
            base = base.removesuffix("/v1")
        elif self.api == MESSAGES:
            base = base.removesuffix("/v1") + "/v1"
        if not own_query:
            return base + path
        return base + path + ("&" if "?" in path else "?") + own_query

    def _headers(self) -> dict[str, str]:
        self._require_supported()
        key, source = self._require_key()
        headers = {}
        if self.api == MESSAGES:
            headers = present({"anthropic-version": "2023-06-01", "x-api-key": key})
        if key and (self.api != MESSAGES or self.declared.get("authHeader")):
            headers["Authorization"] = f"Bearer {key}"
        for name, setting in self.declared.get("headers", {}).items():
            if not (self._is_redirected and re.search(CREDENTIAL_HEADER, name)):
                headers[name] = expand(str(setting), self._where(f"headers.{name}"))
        for name, value in headers.items():  # Left to urllib, the error would quote the key.
            if not (value.isascii() and value.isprintable()):
                what = f"key from {source}" if key and key in value else f"header {name}"
                raise Failure(f"{self.name}'s {what} holds a line break or a character that is not ASCII.")
        return headers

    def _require_key(self) -> tuple[str, str]:
        key, source = self.find_key()
        variable = self._row.key_variable
        if self._is_redirected:
            if variable and not key:
                address = self.quirks["address_variable"]
                raise Failure(f"No API key for {self.name}. {address} is set, so the key must come from {variable}.")
            return key, source
        setting = self.declared.get("apiKey", "")
        if not key or (setting.startswith("!") and source == variable):
            expand(setting, f"No API key for {self.name}: {self._where('apiKey')}")
        if not key and (variable or setting):
            raise Failure(f"No API key for {self.name}. Type /login, or set {setting.strip('${}') or variable}.")
        return key, source

    def _require_supported(self) -> None:
        unsupported = [f"compat.{name}" for name in ROUTING_FIELDS if self.declared.get("compat", {}).get(name)]
        if self.declared.get("oauth"):
            unsupported.append("oauth")
        if unsupported:
            raise Failure(f"{self._where(unsupported[0])} is not supported, so nothing was sent. Remove it to go on.")

    def _where(self, field: str) -> str:
        return f"providers.{self.id}.{field} in {state_path('models.json')}"


def quirks_at(address: str) -> Quirks:
    """For a built-in provider that the user has given another name."""
    if f":{OLLAMA_PORT}/" in f"{address}/":
        return QUIRKS["ollama"]
    names = [name for name, row in BUILT_IN.items() if row.url == address.rstrip("/")]
    return QUIRKS.get(names[0], {}) if names else {}


def address_in(variable: str) -> str:
    address = os.environ.get(variable, "").strip().rstrip("/")
    if not address or variable != "OLLAMA_HOST":
        return address
    if "://" not in address:  # Then Ollama takes a missing host or port to be the usual one.
        host, slash, path = address.partition("/")
        if host.startswith(":"):
            host = f"localhost{host}"
        if not re.search(r":\d+$", host):
            host += f":{OLLAMA_PORT}"
        address = f"http://{host}{slash}{path}"
    return address.removesuffix("/v1") + "/v1"


class Accounts:
    """Owns the settings files. Every question goes to them afresh, so an edit or another worker's login is seen."""

    def __init__(self) -> None:
        self.declared = JsonFile("models.json", may_have_comments=True)
        self.auth = JsonFile("auth.json")
        self.settings = JsonFile("settings.json")
        self.lists = JsonFile("model-lists.json")
        self.running_windows: dict[tuple[str, str], int] = {}  # What a local server has said, by provider and model.
        self._sources: object = None
        self._providers: dict[str, Provider] = {}

    def providers(self) -> dict[str, Provider]:
        """Those of models.json first, in its order."""
        content = self.declared.read()
        auth = self.auth.read()
        lists = {}
        with suppress(Failure):  # It is only a cache, which a refresh makes again.
            lists = self.lists.read()
        if (content, auth, lists) != self._sources:
            declared = content.get("providers", content)
            validate(declared, Json, f"{self.declared.path}: providers")
            self._providers = {name: self._provider(name, declared, auth, lists) for name in (*declared, *BUILT_IN)}
            self._sources = (content, auth, lists)
        return self._providers

    def _provider(self, name: str, declared: Json, auth: Json, lists: Json) -> Provider:
        own = checked_settings(declared.get(name, {}), Declared, f"{self.declared.path}: providers.{name}")
        saved = checked_settings(auth.get(name, {}), Saved, f"{self.auth.path}: {name}")
        listed = lists.get(name, [])
        return Provider(name, own, saved, [] if validator(list[Model])(listed) else listed)

    def provider(self, provider_id: str) -> Provider:
        providers = self.providers()
        if provider_id not in providers:
            raise Failure(f"Unknown provider {provider_id[:80]!r}. The providers are: {', '.join(providers)}.")
        return providers[provider_id]

    def window(self, provider: Provider, model: Model) -> int:
        sizes = [model.get("contextWindow"), self.running_windows.get((provider.id, model["id"]))]
        guess = UNKNOWN_LOCAL_WINDOW if provider.is_local else UNKNOWN_WINDOW
        return int(min(filter(None, sizes), default=provider.quirks.get("window", guess)))

    def default_model(self) -> ModelRef:
        providers = self.providers()
        last = object_at(self.settings.read(), "model")
        if text_at(last, "provider") in providers and text_at(last, "modelId"):
            return {"provider": last["provider"], "modelId": last["modelId"]}
        declaring = [provider for provider in providers.values() if provider.declared.get("models")]
        configured = [provider for provider in providers.values() if provider.is_configured]
        for provider in declaring + configured:
            for model_id in provider.models:
                return {"provider": provider.id, "modelId": model_id}
        return NO_MODEL

    def default_level(self, model: ModelRef) -> str:
        last = text_at(self.settings.read(), "thinkingLevel")
        if last in THINKING_LEVELS:
            return last
        return "medium" if self.provider(model["provider"]).model(model["modelId"]).get("reasoning") else "off"

    def secrets(self) -> "Secrets":
        """Short keys are usually placeholders such as "ollama", which would match ordinary text."""
        return Secrets([*self._keys(), *secrets_in_environment()], shortest=16)

    def hide_keys(self, complaint: str) -> str:
        """For a provider's own words, where even a short key is no accident."""
        return Secrets(self._keys(), shortest=7).hide(complaint)

    def _keys(self) -> list[str]:
        """A file that is broken is just what a user will look at, so then whatever looks like a key in it counts."""
        guessed = []
        try:
            self.providers()
        except Failure:
            for file in (self.declared, self.auth):
                with suppress(OSError, Failure):
                    guessed += re.findall(KEY_IN_JSON, file.text())
        return [*guessed, *(key for provider in self._providers.values() for key in provider.secrets())]


# --- Secrets ---

WITHHELD = "[key withheld]"
SECRET_NAME = r"(?i)((^|[\W_])(KEY|TOKEN|SECRET)|PASSWORD)$"


class Secrets:
    """Values that no model, presentation or transcript is to get. It never changes, so any thread may use it."""

    def __init__(self, values: Iterable[str], shortest: int) -> None:
        hidden: set[str] = set()
        for value in values:
            # One of many lines is hidden line by line, since a page of a file may start in its middle.
            lines = [line for line in map(str.strip, value.split("\n")) if len(line) >= shortest]
            if len(value) >= shortest:
                hidden.update(lines or [value])
        self._values = sorted(hidden, key=len, reverse=True)  # One may be a part of another.
        self.longest = max(map(len, hidden), default=0)

    def hide(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, WITHHELD)
        return text

    def without_a_start(self, text: str) -> str:
        """For text that is still arriving, whose end may turn out to be a secret."""
        for size in range(min(self.longest, len(text)), 3, -1):
            if any(value.startswith(text[-size:]) for value in self._values):
                return text[:-size]
        return text

    def hide_in_bytes(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value.encode(errors="replace"), WITHHELD.encode())
        return data


@functools.cache
def secrets_in_environment() -> list[str]:
    values = [value for name, value in os.environ.items() if re.search(SECRET_NAME, name)]
    return [value for value in values if value.strip() and not os.path.exists(os.path.expanduser(value))]


# --- The models service ---

SIZE_FIELDS = ("max_input_tokens", "context_length", "context_window", "max_context_length", "max_model_len", "n_ctx")
NOT_FOR_CHAT = r"embed|whisper|tts|dall-e|moderation"


class ModelsService:
    """`models`: the catalog, the choice of model, and the logins in progress."""

    def __init__(self, loop: Loop, peer: Peer, accounts: Accounts, lane: Lane, http: Http) -> None:
        self._loop = loop
        self._peer = peer
        self._http = http
        self._accounts = accounts
        self._lane = lane
        self._dialogs: list[LoginPrompts] = []
        self._refreshes = 0

    def choose_model(self, model: ModelRef, keep_default: bool) -> None:
        if not 0 < len(model["modelId"]) <= 500:
            raise Failure("A model's id has 1 to 500 characters.")
        chosen: ModelRef = {"provider": self._accounts.provider(model["provider"]).id, "modelId": model["modelId"]}
        self._lane.commit(model_update(chosen))
        with suppress(Failure):  # Until a level has been chosen, it follows the model.
            if "thinkingLevel" not in self._accounts.settings.read():
                self._lane.commit(level_update(self._accounts.default_level(chosen)))
        if not keep_default:
            self._save_default("model", chosen)

    def choose_level(self, level: str) -> None:
        if level not in THINKING_LEVELS:
            raise Failure(f"The thinking levels are {', '.join(THINKING_LEVELS)}.")
        self._lane.commit(level_update(level))
        self._save_default("thinkingLevel", level)

    def _save_default(self, name: str, value: object) -> None:
        try:
            self._accounts.settings.put(name, value)
        except Failure as error:
            self._lane.notify(f"That holds for this session, but was not saved as the default. {error}")

    def adopt_default(self) -> None:
        """A lane with no model takes the default as soon as there is one."""
        if self._lane.state["configuration"]["model"] != NO_MODEL:
            return
        with suppress(Failure):  # A broken settings file must not lock anyone out of a session. The state names it.
            model = self._accounts.default_model()
            if model != NO_MODEL:
                self._lane.commit(model_update(model), level_update(self._accounts.default_level(model)))

    def state(self) -> ModelsState:
        state: ModelsState = {"models": [], "accounts": [], "refreshing": self._refreshes > 0}
        try:
            for provider in self._accounts.providers().values():
                state["accounts"] += [account_of(provider, way) for way in ways_to_log_in(provider)]
                if provider.is_configured:
                    state["models"] += self._models_of(provider)
            self._accounts.settings.read()
        except Failure as error:
            state["error"] = str(error)
        return state

    def _models_of(self, provider: Provider) -> Iterator[ModelInfo]:
        running = [model_id for owner, model_id in self._accounts.running_windows if owner == provider.id]
        for model_id in dict.fromkeys([*provider.models, *running]):
            model = provider.model(model_id)
            window = self._accounts.window(provider, model)
            name = model.get("name", model_id)
            yield {"provider": provider.id, "modelId": model_id, "name": name, "contextWindow": window}

    def publish(self) -> None:
        self.adopt_default()
        self._peer.send(MODELS.event({"type": "state", "state": self.state()}))

    @command
    async def refresh(self) -> None:
        providers = [provider for provider in self._accounts.providers().values() if provider.is_configured]
        problems: list[str] = []
        self._refreshes += 1
        self.publish()
        tasks = [self._loop.spawn(self._refresh(provider, problems)) for provider in providers]
        try:
            for task in tasks:
                await task.finished
        finally:
            for task in tasks:
                task.cancel()
            self._refreshes -= 1
            self.publish()
        if problems:
            raise Failure(self._accounts.hide_keys(" ".join(problems)))

    async def _refresh(self, provider: Provider, problems: list[str]) -> None:
        try:
            self._store_list(provider, await fetch_models(self._http, provider))
        except Failure as error:
            problems.append(str(error))

    def _store_list(self, provider: Provider, models: list[Model]) -> None:
        try:
            self._accounts.lists.read()
        except Failure:
            os.unlink(self._accounts.lists.path)
        self._accounts.lists.put(provider.id, models)

    @command
    async def login(self, provider_id: str, auth_type: str, *, caller: str | None = None) -> None:
        provider = self._accounts.provider(provider_id)
        ways = ways_to_log_in(provider)
        if auth_type not in ways:
            raise Failure(f"{provider.name} has no {auth_type[:40]!r} login; it has {' and '.join(ways)}.")
        dialog = LoginPrompts(self._peer, caller)
        self._dialogs.append(dialog)
        try:
            if auth_type == "oauth":
                saved = await login_with_browser(self._loop, self._http, provider, dialog)
            elif provider.is_local:
                saved, models = await login_to_local_server(self._http, provider, dialog)
                self._store_list(provider, models)
            else:
                saved = await login_with_key(provider, dialog)
        finally:
            self._dialogs.remove(dialog)
        self._accounts.auth.put(provider.id, saved)
        self.publish()

    @command
    async def logout(self, provider_id: str) -> None:
        provider = self._accounts.provider(provider_id)
        if provider.saved:
            self._accounts.auth.put(provider.id, None)
        self.publish()

    async def authReply(self, request_id: str, answer: str | None, *, caller: str | None = None) -> None:
        for dialog in list(self._dialogs):
            if dialog.request_id == request_id and dialog.caller == caller:
                dialog.answer.resolve(answer)


def ways_to_log_in(provider: Provider) -> list[Literal["api_key", "oauth"]]:
    return ["api_key", "oauth"] if provider.quirks.get("oauth") else ["api_key"]


def account_of(provider: Provider, way: Literal["api_key", "oauth"]) -> Account:
    account: Account = {
        "id": provider.id,
        "name": provider.name,
        "authType": way,
        "configured": provider.is_configured,
        "interactive": True,
        "local": provider.is_local,
        "stored": bool(provider.saved),
    }
    _, source = provider.find_key()
    if source:
        account["source"] = source
    return account


async def fetch_models(http: Http, provider: Provider) -> list[Model]:
    fetch = provider.fetch("/models" + provider.quirks.get("list_query", ""))
    try:
        answer = await http.json(fetch)
    except ModelError as error:
        raise error.told_as(f"{provider.name}: {error}") from None
    if "data" not in answer:
        raise Failure(f"{provider.name}: {fetch.place} is not a list of models.")
    loaded = await loaded_sizes(http, provider)
    models = []
    for row in objects_at(answer, "data"):
        model: Model = {"id": text_at(row, "id").removeprefix("models/")}
        facts = row | object_at(row, "meta") | loaded.get(model["id"], {})
        windows = [count_at(facts, name) for name in SIZE_FIELDS if count_at(facts, name)]
        if windows:
            model["contextWindow"] = windows[0]
        if provider.api == MESSAGES and count_at(row, "max_tokens"):
            model["maxTokens"] = count_at(row, "max_tokens")
        if model["id"] and not re.search(NOT_FOR_CHAT, model["id"]):
            models.append(model)
    return models


async def loaded_sizes(http: Http, provider: Provider) -> dict[str, Json]:
    sizes = {}
    if "loaded_sizes" in provider.quirks:
        with suppress(ModelError):  # Older versions have no such list.
            native = await http.json(provider.native_fetch(provider.quirks["loaded_sizes"]))
            for model in objects_at(native, "models"):
                for instance in objects_at(model, "loaded_instances"):
                    sizes[text_at(instance, "id")] = object_at(instance, "config")
    return sizes


# --- Login ---
# A login is a call that asks questions of its caller while it waits. They go out as addressed events, and each answer
# comes back as a call of its own.


class LoginPrompts:
    """One login's questions and notices. They are addressed to its caller, and only that caller can answer."""

    def __init__(self, peer: Peer, caller: str | None) -> None:
        self.caller = caller
        self.request_id = ""
        self.answer: Future[str | None] = Future()
        self._peer = peer

    def tell(self, message: str) -> None:
        self._send({"type": "notice", "notice": {"type": "progress", "message": message}})

    def point_to(self, url: str) -> None:
        self._send({"type": "notice", "notice": {"type": "auth_url", "url": url}})

    async def ask(self, question: Question) -> str:
        self.request_id = new_id()
        self.answer = Future()
        self._send({"type": "prompt", "requestId": self.request_id, "request": question})
        answer = await self.answer
        if answer is None:
            raise Failure("The login was cancelled.")
        return answer.strip()

    def _send(self, event: ModelsEvent) -> None:
        self._peer.send(MODELS.event(event, to=self.caller))


async def login_with_key(provider: Provider, dialog: LoginPrompts) -> Saved:
    key = await dialog.ask({"type": "secret", "message": f"API key for {provider.name}"})
    if not re.fullmatch(r"[!-~]{1,4096}", key):
        raise Failure("That is not an API key: a key is one word, in ASCII. Nothing was saved.")
    return {"type": "api_key", "key": key}


async def login_to_local_server(http: Http, provider: Provider, dialog: LoginPrompts) -> tuple[Saved, list[Model]]:
    """It has no default model, and its list is the proof that the address is right."""
    if "hint" in provider.quirks:
        dialog.tell(provider.quirks["hint"])
    saved = await ask_for_address(provider, dialog)
    while True:
        candidate = Provider(provider.id, provider.declared, saved, [])
        try:
            models = await fetch_models(http, candidate)
            break
        except Failure as error:
            dialog.tell(Secrets([saved.get("key", ""), *provider.secrets()], shortest=7).hide(str(error)))
            wants_key = isinstance(error, ModelError) and error.kind == "unauthorised"
        if wants_key:  # A key is for one address, so that is saved with it.
            saved = {"baseUrl": candidate.address, **await login_with_key(provider, dialog)}
        else:
            saved = await ask_for_address(provider, dialog)
    if not models:
        raise Failure(f"{provider.name} is running, but has no model. Load one, then log in again.")
    return saved, models


async def ask_for_address(provider: Provider, dialog: LoginPrompts) -> Saved:
    question: Question = {"type": "text", "message": f"Address of {provider.name} (Enter for {provider.address})"}
    address = await dialog.ask(question) or provider.saved.get("baseUrl")
    if not address:  # To save the one that was offered would overrule a later OLLAMA_HOST or models.json.
        return {"type": "local"}
    if "://" not in address:
        address = f"http://{address}"
    address = address.rstrip("/")
    has_path = address.count("/") > 2
    return {"baseUrl": address if has_path else f"{address}/v1"}


async def login_with_browser(loop: Loop, http: Http, provider: Provider, dialog: LoginPrompts) -> Saved:
    """OpenRouter's PKCE flow. The code comes from the browser's callback or is pasted, whichever is first."""
    import base64
    import hashlib
    from urllib.parse import parse_qs, urlencode, urljoin

    verifier = base64.urlsafe_b64encode(os.urandom(32)).rstrip(b"=")
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier).digest()).rstrip(b"=")
    proof = {"code_challenge": challenge.decode(), "code_challenge_method": "S256"}
    page = f"{urljoin(provider.url(''), '/auth')}?{urlencode(proof)}"
    callback = Callback(loop, lambda address: dialog.answer.resolve(address))
    try:
        dialog.point_to(f"{page}&{urlencode({'callback_url': callback.url})}")
        dialog.tell(f"With no browser on this machine, open: {page}&key_label=mini")
        answer = await dialog.ask({"type": "manual_code", "message": "Approve in the browser, or paste the code"})
    finally:
        callback.close()
    dialog.tell("Exchanging the code for a key…")
    code = parse_qs(answer.partition("?")[2]).get("code", [answer])[0]
    body = to_json({"code": code, "code_verifier": verifier.decode(), "code_challenge_method": "S256"}).encode()
    try:
        granted = await http.json(Fetch(provider.url("/auth/keys"), {}, body, LIST_TIMEOUT_S))
    except ModelError as error:
        raise Failure(f"{provider.name}: {error} A code works once, for ten minutes.") from None
    key = text_at(granted, "key").strip()
    if not key:
        raise Failure(f"{provider.name} answered with no key.")
    return {"type": "api_key", "key": key}


class Callback:
    """The page on loopback that the browser is sent back to. Its random path keeps other pages from calling it."""

    def __init__(self, loop: Loop, on_code: Callable[[str], None]) -> None:
        import socket

        self._loop = loop
        self._on_code = on_code
        self._path = f"/{new_id()}{new_id()}"
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._visitors: list[Connection] = []
        self.url = f"http://localhost:{self._listener.getsockname()[1]}{self._path}"
        self._listener.setblocking(False)
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        def on_line(line: bytes) -> None:
            self._serve(visitor, line.decode(errors="replace"))

        with suppress(OSError):
            accepted, _ = self._listener.accept()
            visitor = Connection(self._loop, ends_of(accepted), on_line, on_close=lambda reason: None)
            self._visitors.append(visitor)

    def _serve(self, visitor: Connection, request_line: str) -> None:
        found = re.match(rf"GET ({self._path}\?(\S*&)?code=\S+)", request_line)
        status = "200 OK" if found else "404 Not Found"
        text = "You can close this tab and go back to mini." if found else "There is no code in this address."
        visitor.write(f"HTTP/1.0 {status}\r\nContent-Type: text/plain\r\n\r\n{text}\n".encode())
        visitor.close("was answered")
        if found:
            self._on_code(found[1])

    def close(self) -> None:
        self._loop.unwatch(self._listener.fileno())
        self._listener.close()
        for visitor in self._visitors:
            visitor.close("came too late")
