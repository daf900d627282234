"""The worker: one process that owns one session. It provides the `lane` and `models` services over its pipes.

The journal says what has happened, and the run loop looks at that to choose the next step. A fresh run and a run
resumed after a crash are therefore the same code, and `Agent._drive` is the heart of it.

The lesson is The journal, The lane, The run loop, Compaction and Services. The appendices are in three parts:

    tools     The toolbox, Repeats, Text files, Reading, Changing, Near misses, Undoing, Commands, Instructions, Saving
    models    Asking, Requests, Replies, the three APIs, Model errors, HTTP
    accounts  Settings, Providers, Secrets, The models service, Login
"""

from __future__ import annotations

import errno
import fcntl
import functools
import io
import itertools
import json
import os
import re
import signal
import socket
import stat
import sys
import time
import types
import typing
from collections import Counter, deque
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
    TypedDict,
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
    THINKING_LEVELS,
    WORKER,
    AssistantMessage,
    Block,
    Cancelled,
    Check,
    CompactionEntry,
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
    ModelRef,
    ModelsState,
    ModelUpdate,
    Operation,
    OperationKind,
    OperationResult,
    Outcome,
    PartialResult,
    Peer,
    Progress,
    Queued,
    ReplyBlock,
    ResultBlock,
    Snapshot,
    StartEvent,
    Starting,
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
    too_deep,
    validate,
    validator,
)

if TYPE_CHECKING:  # These are slow to load, so each is imported where it is first needed.
    import http.client
    import ssl
    import subprocess
    import urllib.request

T = TypeVar("T")
P = ParamSpec("P")

# --- The journal ---
# One file of JSON lines: a header, and then the lane's journaled events, with a few records that no presentation sees.
# It is only ever appended to, so a crash can tear its last line and nothing else. A lock keeps a second worker out.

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
        try:
            with open(self._open().fileno(), "rb", 1 << 16, closefd=False) as lines:
                lines.seek(0)
                for line in lines:
                    self.size += len(line)
                    self._ends_mid_line = not line.endswith(b"\n")
                    if not line.isspace():
                        yield self._parse(line)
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
        """For when no record of that can be written. Even a full disk has room for a name, if its file is empty."""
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

    def _parse(self, line: bytes) -> Record | None:
        """Damage that is still JSON is caught here too, before it can poison a request."""
        try:
            record = from_json(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            return None
        match record:
            case {"type": "session", "version": int(version)} if version > FORMAT_VERSION:
                formats = f"format {version}, and this one reads up to {FORMAT_VERSION}"
                raise Failure(f"{self.path} is from a newer mini: it has {formats}. Upgrade mini to open it.")
        if check_record(record):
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
        self._open_inputs: list[str] = []
        self._publish = publish
        self._owed: list[Record] = []  # Applied while the journal could not be written.

    def commit(self, *records: Record) -> None:
        """If the journal cannot be written, nothing happens, unless the records are ones that stop something."""
        try:
            self._write([*self._owed, *records])
            self._owed = []
        except OSError as error:
            message = f"Cannot write the journal {self.journal.path}: {error.strerror}. Fix that, then send again."
            self.report({"type": "fault", "message": message})
            if not all(map(self._stops_something, records)):
                raise Failure(message) from None
            self._owed += records
            if self.state["operation"] and any(record["type"] != "queue_update" for record in records):
                self.journal.mark_stopped(self.operation["id"])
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
            else:
                self.begun.update(call["id"] for call in self.unanswered_calls())  # The lost line may be an intent.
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
            self._publish({"type": "queue_update", "queues": self.state["queues"]})  # The original client needs it.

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


class Agent:
    """Owns the one task that carries out the lane's open operation."""

    def __init__(self, loop: Loop, lane: Lane, tools: Toolbox, asker: Asker, compactor: Compactor) -> None:
        self.ended: Future[OperationResult] = Future()  # Of the latest operation.
        self._loop = loop
        self._lane = lane
        self._tools = tools
        self._asker = asker
        self._compactor = compactor
        self._task: Task | None = None
        self._system = ""
        self._history = History()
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
            return self._tools.unfinished(call, "The call was interrupted and was not run again.")
        try:
            arguments = self._tools.arguments_of(call)
        except Failure as error:
            return result_message(call, f"{error} Nothing was run.", failed=True)
        if not repeatable:
            self._lane.commit({"type": "tool_intent", "toolCallId": call["id"]})
        return await self._tools.run(call, arguments)

    async def _ask_model(self) -> None:
        if not await self._compactor.if_full():
            self._record(await self._reply())

    async def _reply(self) -> Message:
        """The model's next message. An overflow and a refusal each have a remedy; a failure is a message too."""
        self._system = self._system or self._tools.system_prompt()
        history, compacted, plain_before = self._history, False, self._history.plain

        def request(target: Target) -> bytes:
            return history.request(target, self._system, self._tools.offered(), self._lane.context.messages())

        while True:
            try:
                return await self._asker.ask(request, shown=True)
            except ModelError as error:
                kind, complaint = error.kind, str(error)
            if kind == "overflow" and not compacted and await self._compactor.within_run("overflow"):
                compacted = True
            elif kind not in ("refused", "overflow") or not history.simplify(self._lane.context.messages(), complaint):
                history.plain = plain_before  # Images and old thinking were not the cause, so they stay.
                return assistant_message(self._asker.target().maker, [], "error", complaint)

    def _deliver(self, queued: Queued) -> None:
        self._record(queued["message"], queued["entryId"])
        self._repeats.start_again()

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
        self._compactor.has_failed = False
        self._repeats = Repeats()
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
        if operation["kind"] == "run":
            await self._drive()
        elif not any(self._lane.this_operation()):
            await self._compactor.compact("manual")

    def _wind_down(self, operation: Operation) -> None:
        """After an abort or a failure: keep the partial text, and give every call a result."""
        why = "Aborted by the user." if operation["status"] == "aborting" else "The run failed."
        if operation.get("compacting"):
            self._lane.commit(self._lane.ending("compaction", "aborted"))
        partial = operation.get("streamingMessage")
        if partial:
            self._lane.report({"type": "message_end"})
            content: list[ReplyBlock] = [block for block in partial["content"] if block["type"] != "toolCall"]
            if content:
                self._record({**partial, "content": content, "stopReason": "aborted"})
        for call in self._lane.unanswered_calls():
            if call["id"] in self._lane.begun:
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

KEEP_TOKENS = 20_000
SMALLEST_SUMMARY_REQUEST = 1000  # Characters. A model that refuses this cannot be helped.
SUMMARY_SYSTEM = "You summarise a coding session, so that another agent can carry on from your summary alone."
SUMMARY_PROMPT = """<session>
{session}
</session>

Summarise the session above in at most {words} words; do not continue it. Give the user's goals and constraints, what \
is done, decisions and their reasons, the files read and changed, and what remains. Keep exact paths and errors."""


def split_for_summary(messages: list[Message], window: int) -> tuple[list[Message], list[Message]]:
    """Split between exchanges: what is to be summarised, and the newest part, which stays as it is."""
    groups, room = exchanges(messages), min(KEEP_TOKENS, window // 4)
    tail: list[Message] = []
    while groups and (size := estimate_tokens(groups[-1])) <= room:
        tail, room = groups.pop() + tail, room - size
    if groups and not tail:  # The newest exchange is too large by itself, yet it is what the model must answer.
        first, *results = groups[-1]
        if first["role"] == "user" or (results and estimate_tokens([first]) <= room):
            share = 4 * max(room, window // 4) // max(1, len(results))
            tail = [first]
            for result in results:
                tail.append({**result, "content": [{"type": "text", "text": elide(text_of(result), share)}]})
            groups.pop()
    return [message for group in groups for message in group], tail


def as_prose(message: Message) -> str:
    """For a summary request, which has no tools and so can hold no calls."""
    if message["role"] == "toolResult":
        return f"[result] {elide(text_of(message), 2000)}"
    calls = (f"\n[call] {call['name']} {elide(to_json(call['arguments']), 1000)}" for call in calls_of(message))
    return f"[{message['role']}] {text_of(message)}{''.join(calls)}"


def without_thinking(message: Message) -> Message:
    """Signed thinking is bound to all that came before it, so it cannot outlive a compaction."""
    return {
        **message,
        "content": [without_opaque(block) for block in message["content"] if block["type"] != "thinking"],
    }


class Compactor:
    """Replaces the older part of the lane's context with a summary."""

    def __init__(self, lane: Lane, asker: Asker) -> None:
        self.has_failed = False  # In this run, which then does not try again before every request.
        self._lane, self._asker = lane, asker

    async def if_full(self) -> bool:
        target, transcript = self._asker.target(), self._lane.state["transcript"]
        if self.has_failed or transcript[-1]["type"] == "compaction":
            return False
        return context_tokens(transcript) > target.window - target.reserve and await self.within_run("threshold")

    async def within_run(self, reason: str) -> bool:
        """Says whether it worked. A failure is reported, and the run goes on as it was."""
        if not self.can_help(reason):
            return False
        self._lane.commit(
            {"type": "compaction_start", "reason": reason, "runId": self._lane.operation["id"], "startedAt": now_ms()}
        )
        try:
            await self.compact(reason)
        except ModelError as error:
            self.has_failed = True
            self._lane.commit(self._lane.ending("compaction", "failed", str(error)))
            return False
        self._lane.commit(self._lane.ending("compaction", "completed"))
        return True

    def can_help(self, reason: str) -> bool:
        """Whether there is more to summarise than an earlier summary, or results to clip."""
        old, tail = self._split(reason, sys.maxsize)
        has_summary = any(entry["type"] == "compaction" for entry in self._lane.state["transcript"][:1])
        clipped = estimate_tokens(self._lane.context.messages()) - estimate_tokens(old + tail)
        return len(old) > (1 if has_summary else 0) or clipped > 100

    async def compact(self, reason: str) -> None:
        window = self._asker.target().window
        room = 3 * window  # In characters, so a quarter of the window is left for the summary.
        while True:
            old, tail = self._split(reason, room)
            session = elide("\n\n".join(map(as_prose, old)), room)
            try:
                summary = await self._summarise(session, words=max(150, min(1500, room // 60)))
                break
            except ModelError as error:
                room = min(room, len(session)) // 2
                if error.kind != "overflow" or room < SMALLEST_SUMMARY_REQUEST:
                    raise
        entry: Entry = {"type": "compaction", "summary": summary, "retainedTail": list(map(without_thinking, tail))}
        entry["tokensBefore"] = context_tokens(self._lane.state["transcript"])
        entry |= {"id": new_id(), "parentId": self._lane.state["tipId"], "timestamp": now_ms()}
        self._lane.commit({"type": "entry_added", "entry": well_formed(entry)})

    def _split(self, reason: str, room: int) -> tuple[list[Message], list[Message]]:
        messages, window = self._lane.context.messages(), self._asker.target().window
        if reason == "overflow":  # Whatever was declared, the real window is smaller than any request it refused.
            window = min(window, estimate_tokens(messages), room)
        return split_for_summary(messages, window)

    async def _summarise(self, session: str, words: int) -> str:
        def request(target: Target) -> bytes:
            prompt = user_message(SUMMARY_PROMPT.format(session=session, words=words))
            return History().request(target, SUMMARY_SYSTEM, [], [prompt])

        reply = await self._asker.ask(request, shown=False)
        if reply["stopReason"] != "stop":
            raise ModelError(f"The summary failed, so nothing changed. {reply.get('errorMessage', 'It was cut off.')}")
        return text_of(reply)


# --- Services ---
# A presentation needs a snapshot and then every later event, with no gap and no overlap. One call cannot give it that,
# since events could overtake the answer that they belong to. So there are two. `watch` takes the snapshot and starts
# holding events, in one step of the loop, and `start` lets them flow once the presentation is ready.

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
        self.asker = Asker(loop, self.lane, self.accounts)
        self.compactor = Compactor(self.lane, self.asker)
        tools = Toolbox(loop, self.lane, env, self.accounts)
        self.agent = Agent(loop, self.lane, tools, self.asker, self.compactor)
        self.models = ModelsService(loop, peer, self.accounts, self.lane)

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

    def limit_tools(self, names: list[str] | None) -> None:
        if names is not None and names != self.lane.state["configuration"]["activeToolNames"]:
            self.lane.commit(tools_update(names))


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
            raise Failure(f"The session is busy with a {operation['kind']}. Wait for it, or abort it.")

    @command
    async def abort(self, keep_queued: bool = False) -> Outcome:
        queues = self._lane.state["queues"]
        ended = self._agent.ended
        busy = self._lane.state["operation"] is not None
        taken = [] if keep_queued else queues
        if busy:
            self._agent.abort([queued for queued in queues if queued not in taken])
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
        self._require_idle()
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

    async def describe(self, state_folder: str, journal_path: str, cwd: str, tools: list[str] | None = None) -> Json:
        limit = None if tools is None else known_tools(tools)
        if not self._opening:
            os.environ["MINI_HOME"] = state_folder
            self._opening = self._loop.spawn(self._open(Journal(journal_path), cwd, limit))
        session = await self._opened
        session.limit_tools(limit)
        return {"sessionPath": journal_path, "cwd": cwd}

    async def _open(self, journal: Journal, cwd: str, limit: list[str] | None) -> None:
        """A task of its own, since the presentation that asked first may leave before it is done."""
        with suppress(OSError):  # If it is gone, the tools say so.
            os.chdir(cwd)
        try:
            session = Session(self._loop, self._peer, journal, cwd, self._env)
            await session.lane.replay(self._loop)
            session.abort_if_unsafe()
            session.limit_tools(limit)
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
        self.compaction: CompactionEntry | None = None  # If there is one, the first exchange is made from it.

    def add(self, entry: Entry) -> None:
        if entry["type"] == "message":
            self._add_message(entry["id"], entry["message"])
            return
        self.compaction = entry
        self.exchanges = [Exchange(entry["id"], user_message(recap(entry)))]
        for index, message in enumerate(entry["retainedTail"]):
            self._add_message(f"{entry['id']}/{index}", message)

    def _add_message(self, name: str, message: Message) -> None:
        if message["role"] != "toolResult":
            self.exchanges.append(Exchange(name, message))
        elif self.exchanges and any(call["id"] == message["toolCallId"] for call in calls_of(self.exchanges[-1].first)):
            self.exchanges[-1].add(message)

    def messages(self) -> list[Message]:
        return [message for exchange in self.exchanges for message in exchange.messages]


def recap(entry: CompactionEntry) -> str:
    return f"This summary replaces our earlier conversation:\n\n{entry['summary']}"


def check_record(record: object) -> str:
    return record_validator()(record)


@functools.cache
def record_validator() -> Check:
    return validator(Record)


def title_of(records: Sequence[Record]) -> str | None:
    """The start of the input among some records, if there is any."""
    for record in records:
        if record["type"] == "entry_added" and record["entry"]["type"] == "message":
            return " ".join(text_of(record["entry"]["message"])[:400].split())[:80]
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


class Job(NamedTuple):
    """One call, and what it may use."""

    call_id: str
    loop: Loop
    lane: Lane
    shell: Shell
    secrets: Secrets
    room: int  # How many bytes its result may have.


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

    def __init__(self, loop: Loop, lane: Lane, env: dict[str, str], accounts: Accounts) -> None:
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

    async def run(self, call: ToolCall, arguments: Json, window: int = 1 << 20) -> ToolResultMessage:
        room = max(MIN_RESULT_BYTES, min(MAX_RESULT_BYTES, window // 4 * CHARACTERS_PER_TOKEN))
        job = Job(call["id"], self._loop, self._lane, self._shell, self._accounts.secrets(), room)
        self._lane.report(tool_start(call["id"], call["name"], call["arguments"]))
        failed = True
        try:
            result = await TOOLS[call["name"]].function(job, **arguments)
            failed = False
        except Failure as error:
            result = Result(str(error))
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            result = Result(f"Cannot {call['name']} {str(arguments.get('path', ''))[:500]}: {reason}.")
        message = result_message(call, elide(job.secrets.hide(result.text), room), failed)
        if result.image:
            message["content"].append(result.image)
        if result.details:
            message["details"] = result.details
        return message

    def unfinished(self, call: ToolCall, why: str) -> ToolResultMessage:
        """The result of a call that began and did not end, with whatever it had printed."""
        verdict = f"[{why} It may have taken effect: check before repeating it.]"
        text = f"{recall_output(self._lane, call['id'])}\n{verdict}"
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


class Repeats:
    """Counts how often each call has had the same result since anything new happened in this run."""

    def __init__(self) -> None:
        self._ever_seen: set[int] = set()
        self._counts: Counter[int] = Counter()
        self._news_at = 0.0

    def start_again(self) -> None:
        self._counts.clear()
        self._ever_seen.clear()

    def count(self, call: ToolCall, result: ToolResultMessage, began: float, ended: float) -> int:
        key = hash((call["name"], json.dumps(call["arguments"], sort_keys=True), to_json(result["content"])))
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


def note_repeats(result: ToolResultMessage, times: int) -> None:
    note = "\n[You keep repeating this call and getting the same result. Try another way, or ask the user.]"
    result["content"][0] = text_block(text_of(result) + note)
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
    status = os.stat(path)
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


def first_bytes(text: str, size: int) -> str:
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")


def last_bytes(text: str, size: int) -> str:
    return first_bytes(text[::-1], size)[::-1]


def elide(text: str, size: int) -> str:
    """At most `size` bytes, taken from both ends, with a count of what is between them."""
    if len(text.encode(errors="replace")) <= size:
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
    with open(real, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
        head = file.peek(8192)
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


def text_from_line(file: io.TextIOWrapper[Any], first: int, size: int) -> str:
    """Up to `size` characters. Memory stays bounded, however long the file or its lines."""
    line_number = 1
    text = ""
    while line_number < first:
        piece = file.read(1 << 18)
        if not piece:
            break
        skipped = min(piece.count("\n"), first - line_number)
        line_number += skipped
        if line_number == first:
            text = piece.split("\n", skipped)[-1]
    text = text[:size] + file.read(max(0, size - len(text)))
    if not text and first > 1:
        raise Failure(f"offset {first} is past the end: the file has {line_number - 1} complete lines.")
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
    if file.mark:
        content = content.removeprefix("\ufeff")
    if "\r\n" in content:  # The model has chosen the line ends itself.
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
    if gaps == []:
        return
    if job.secrets.hide(file.text) != file.text:
        raise Failure(f"{file.name} holds a key that cannot be read, which write would lose. Use edit.")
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


def locate(file: TextFile, edits: list[Edit], secrets: Secrets) -> list[Splice]:
    """Where each edit applies. Raises unless every one is certain."""
    if not edits:
        raise Failure("edits is empty.")
    all_ascii = all(each["oldText"].isascii() and each["newText"].isascii() for each in edits)
    if not all_ascii and file.has_invalid_bytes:
        raise Failure("The file is not UTF-8, so oldText and newText must be ASCII. For more, use bash (iconv).")
    text = file.shown
    splices = []
    for number, each in enumerate(edits):
        old = unify_line_ends(each["oldText"])
        new = unify_line_ends(each["newText"])
        which = f"edits[{number}].oldText"
        if not old and text:
            raise Failure(f"{which} is empty. Quote the text to replace, or use write.")
        start = text.find(old)
        if start < 0:
            raise Failure(f"{which} is not in the file. {explain_miss(secrets.hide(text), old)}")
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


def diff_of(text: str, splices: list[Splice], secrets: Secrets) -> ToolDetails:
    """Numbered lines around each change. Only those places are compared, so a huge file costs no more."""
    rows: list[str] = []
    line = 1
    counted_to = 0
    growth = 0
    for start, end, inside in hunks_of(text, splices):
        line += text.count("\n", counted_to, start)
        counted_to = start
        old = lines_of(text[start:end])
        new = lines_of(splice_all(text, inside, start, end))
        for sign, number, content in diff_rows(old, new, line, line + growth):
            content = secrets.hide(content.rstrip("\r\n"))
            rows.append(f"{sign}{number} {content[:300]}")
        growth += len(new) - len(old)
        if len(rows) > MAX_DIFF_ROWS:
            break
    changed = [int(row[1:].partition(" ")[0]) for row in rows if row[0] != " "]
    if not changed:
        return {}
    return {"diff": "\n".join(rows[:MAX_DIFF_ROWS]), "firstChangedLine": changed[0]}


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


def explain_miss(text: str, old: str) -> str:
    """Show the place that shares the longest start or end with `old`."""
    import bisect

    if WITHHELD in old or "\ufffd" in old:
        return f"{WITHHELD} and \ufffd stand for bytes that cannot be shown. Match only the text beside them."
    old = old.strip()
    sizes = range(1, min(len(old), 400) + 1)
    head = old[: bisect.bisect(sizes, False, key=lambda size: old[:size] not in text)]
    tail = old[len(old) - bisect.bisect(sizes, False, key=lambda size: old[-size:] not in text) :]
    if len(shared := max(head, tail, key=len)) < min(3, len(old) + 1):
        return "Nothing there is like it. Read the file again."
    at, span = text.find(shared), min(old.count("\n"), 20)
    start = line_start(text, at, 0 if shared is head else max(0, span - shared.count("\n")))
    excerpt = text[max(start, at - 500) : at + 1500].split("\n")[: span + 1]
    number = text.count("\n", 0, start) + 1
    return f"The closest text is at line {number}; copy it exactly, white space included:\n" + "\n".join(excerpt)


def line_start(text: str, at: int, lines_back: int) -> int:
    for _ in range(lines_back + 1):
        at = text.rfind("\n", 0, max(0, at))
    return at + 1


def explain_ambiguity(text: str, old: str) -> str:
    starts = [text.find(old)]
    while len(starts) < 5 and text.find(old, starts[-1] + 1) >= 0:
        starts.append(text.find(old, starts[-1] + 1))
    count = max(text.count(old), len(starts))  # `count` alone would miss those that overlap.
    lines = ", ".join(str(text.count("\n", 0, start) + 1) for start in starts)
    more = ", …" if count > len(starts) else ""
    return f"matches more than once: {count} times, at lines {lines}{more}. Add nearby text to make it unique."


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
    for path, touches in by_file.items():
        restored = False
        with suppress(OSError, ValueError, Failure):
            restored = put_back(path, touches)
        outcome["restored" if restored else "left"].append(path)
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
            keep_output(job, output.report())
            raise
        finally:
            pipe.close()
            progress.cancel()
        text = output.report()
        if problem:
            raise Failure(f"{text}\n[{problem}]".removeprefix("\n"))
        return Result(text or "(no output)")

    def _start(self, pipe: OutputPipe) -> subprocess.Popen[bytes]:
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
        self, shell: subprocess.Popen[bytes], pipe: OutputPipe, command: str, timeout: float | None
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

    async def _stop(self, group: int, pipe: OutputPipe) -> None:
        """The shell may go at once, so the grace lasts until its children have gone too."""
        self._guard.watch(group)
        self._guard.terminate()
        deadline = self._loop.time() + STOP_GRACE_S
        try:
            while self._loop.time() < deadline and (group_exists(group) or not pipe.ended.done):
                await self._loop.sleep(0.01)
        finally:
            guard = self._guard.release()
        await self._loop.in_thread(guard.wait)


def show_output(job: Job, output: Output) -> None:
    tail: PartialResult = {"content": [text_block(output.latest())]}
    job.lane.report({"type": "tool_update", "toolCallId": job.call_id, "toolName": "bash", "partialResult": tail})
    keep_output(job, output.report(save=False))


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
    """It goes in on stdin, so it may have any length. Cut short by a crash, it lacks its brace and none of it runs."""
    quoted = command.replace("'", "'\\''")
    return f"{{ exec </dev/null; eval ' {quoted}'; }}\n".encode()


def group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def spawn(
    command: list[str],
    stdin: int | None = None,
    output: int | None = None,
    cwd: str = "/",
    env: dict[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    """In a session of its own, so with no terminal. By default it reads from a pipe, and its output is dropped."""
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

    def release(self) -> subprocess.Popen[bytes]:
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

    def __init__(self, secrets: Secrets, room: int) -> None:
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
        lines = last_bytes(self._clean(self._tail), LIVE_BYTES).split("\n")
        return "\n".join(lines[-LIVE_LINES:])

    def report(self, save: bool = True) -> str:
        """All of it if it fits. Otherwise its start, where the first error is, and its end, where the verdict is."""
        if self._passed_bytes <= RAW_END_BYTES:
            opening = closing = self._clean(self._head + self._tail)
            if len(opening.encode()) <= self._room:
                return opening
        else:
            opening = self._clean(self._head[:RAW_END_BYTES])
            closing = self._clean(self._tail)
        start = first_bytes(opening, self._room // 3)
        end = last_bytes(closing, self._room * 2 // 3)
        # A line that was cut is dropped, unless that would leave little else.
        start = start[: start.rfind("\n", len(start) // 2) + 1] or start
        cut_line, _, whole_lines = end.partition("\n")
        if len(cut_line) < len(whole_lines):
            end = whole_lines
        note = self._left_out(start, end, end_is_whole=end == whole_lines)
        if save:
            note += f" {self._save()}"
        return "\n".join([start.removesuffix("\n"), f"[{note}]", end])

    def _clean(self, data: bytes | bytearray) -> str:
        """Hidden again, since colours may have broken a secret up."""
        return self._secrets.hide(clean_output(data)).removesuffix("\n")

    def _left_out(self, start: str, end: str, end_is_whole: bool) -> str:
        size = self._passed_bytes + len(self._tail.removesuffix(b"\n")) - len(start.encode()) - len(end.encode())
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
    if folder != os.path.dirname(folder):
        yield from folders_above(os.path.dirname(folder))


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


def replace_file(path: str, data: bytes, mode: int, prepare: Callable[[str], object] = str) -> None:
    """Swap in new content in one step. `prepare` may adjust the new file first."""
    scratch = os.path.join(os.path.dirname(path), f".mini-{new_id()}.tmp")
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
    folder = os.path.dirname(path)
    if os.path.exists(folder):
        return []
    return [*missing_folders(folder), folder]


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
    backup = state_path(f"backup-{new_id()}-{os.path.basename(path)[-40:]}")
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

CHAT = "openai-completions"
MESSAGES = "anthropic-messages"
RESPONSES = "openai-responses"
WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)  # What odd JSON makes code raise.


class Asker:
    """Asks the lane's model, and asks again after a passing error. It journals nothing but usage."""

    def __init__(self, loop: Loop, lane: Lane, accounts: Accounts) -> None:
        self._loop, self._lane, self._accounts = loop, lane, accounts

    def get_ready(self) -> None:
        """The slow imports wait until a presentation has its snapshot, and are then done while the user types."""
        self._loop.later(0.001, finish_loading)

    def target(self) -> Target:
        chosen = self._lane.state["configuration"]
        if chosen["model"] == NO_MODEL:
            self._accounts.default_model()  # A broken settings file is the likelier cause, and this raises it.
            ways = "Type /login, set a key such as ANTHROPIC_API_KEY, or use --model (as in ollama/NAME)"
            raise Failure(f"There is no model to use. {ways}.")
        provider = self._accounts.provider(chosen["model"]["provider"])
        target = Target(provider, chosen["model"]["modelId"], chosen["thinkingLevel"], self._lane.session_id)
        if target.api not in APIS:
            raise Failure(f"{self._accounts.declared.path}: the api {target.api!r} is not one of {', '.join(APIS)}.")
        return target

    async def ask(self, request: Callable[[Target], bytes], shown: bool) -> Message:
        attempt = 1
        while True:
            target = self.target()  # Each time: during a wait the user may have changed the model or the key.
            try:
                return await self._attempt(target, request(target), self._lane.report if shown else lambda event: None)
            except ModelError as error:
                error.args = (self._accounts.hide_keys(f"{target.provider.name}: {error}"),)
                if self.target().maker != target.maker:  # The user has moved on from the model that failed.
                    continue
                if error.kind != "passing" or attempt >= error.attempts:
                    raise
                delay, attempt = max(2 ** (attempt - 1), error.delay), attempt + 1
                retry: Event = {"attempt": attempt, "maxAttempts": error.attempts, "errorMessage": str(error)}
            retry["notBefore"] = now_ms() + int(delay * 1000)
            self._lane.report({"type": "retry_scheduled", **retry})
            await self._loop.sleep(delay)
            self._lane.report({"type": "retry_start", **retry})

    async def _attempt(self, target: Target, body: bytes, show: Callable[[Event], None]) -> Message:
        show({"type": "message_start", "message": assistant_message(target.maker, [], "pending")})
        try:
            reply = await stream_reply(self._loop, target, body, show)
        except Failure:  # Not on an abort, which keeps the partial message.
            show({"type": "message_end"})
            raise
        show({"type": "message_end"})
        message = finished_message(target, reply, self._lane.call_ids)
        totals = self._lane.state["stats"]["usage"]
        totals = {name: totals.get(name, 0) + count for name, count in message["usage"].items()}
        self._lane.commit({"type": "usage", "totals": totals})
        return message


# --- Replies ---

MAX_REPLY_CHARACTERS = 8 << 20  # Far past any model's limit, and small enough for one frame.


class EventStream:
    """Server-sent events: bytes in, the JSON of each `data:` field out."""

    def __init__(self) -> None:
        self.head = b""  # For the error message, should this not be an event stream at all.
        self._lines = Lines()
        self._unfinished = ""

    def feed(self, data: bytes) -> Iterator[Json]:
        self.head += data[: 2048 - len(self.head)]
        if len(self._lines.unfinished) + len(self._unfinished) > MAX_FRAME_BYTES:
            raise ModelError("it sent an event of over 64 MiB.")
        for line in b"\n".join(self._lines.feed(data)).decode("utf-8-sig", "replace").split("\n"):
            if line.startswith("error: {"):  # Older builds of llama.cpp.
                yield {"error": json.loads(line[6:])}
            if not line.startswith("data:"):
                continue
            text = line[5:].strip()
            if text == "[DONE]" and not self._unfinished:
                yield {"type": "[DONE]"}
            elif self._unfinished or text.startswith("{"):  # Anything else is a keep-alive.
                try:
                    event, self._unfinished = json.loads(self._unfinished + text), ""
                except ValueError:  # An event may span several lines. If it never ends, the stream counts as cut.
                    self._unfinished += text
                    if re.match(r'\[DONE]|\{"(id|type|choices)"', text) and self._unfinished != text:
                        raise
                else:
                    yield event


class Draft:
    """One block of a reply as it arrives. `pieces` are its text, or a call's arguments."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.pieces: list[str] = []
        self.id = self.name = ""
        self.opaque: Json = {}
        self.reported: int | None = None  # How many pieces presentations have had.

    def block(self, text: str) -> Block:
        if self.kind == "toolCall":
            return {"type": "toolCall", "id": str(self.id), "name": str(self.name) or "unnamed", "arguments": {}}
        return cast("Block", {"type": self.kind, self.kind: text})


class Reply:
    """What the three APIs' events are folded into."""

    def __init__(self) -> None:
        self.drafts: dict[object, Draft] = {}
        self.counts: Json = {}  # The provider's latest usage figures, under its own names.
        self.stop = ""  # The provider's reason for stopping. With none, the stream was cut.
        self.ended = False  # The end marker came.
        self._characters = 0

    def draft(self, key: object, kind: str) -> Draft:
        return self.drafts.get(key) or self.drafts.setdefault(key, Draft(kind))

    def news(self) -> Iterator[Event]:
        """The `message_delta` events for everything since the last call."""
        for index, draft in enumerate(self.drafts.values()):
            text = well_formed("".join(draft.pieces[draft.reported :]))
            self._characters += len(text)
            if self._characters > MAX_REPLY_CHARACTERS:
                raise ModelError("its reply passed 8 million characters.")
            if draft.reported is None:
                yield {"type": "message_delta", "index": index, "block": draft.block(text)}
            elif text and draft.kind != "toolCall":
                yield {"type": "message_delta", "index": index, "delta": text}
            draft.reported = len(draft.pieces)

    def blocks(self, taken_ids: set[str]) -> list[Block]:
        """The finished content. A call whose id is missing or taken gets a new one."""
        blocks, ids = [], set()
        for draft in self.drafts.values():
            block = draft.block(text := "".join(draft.pieces))
            if draft.kind == "toolCall":
                if not block["id"] or block["id"] in taken_ids or block["id"] in ids:
                    block["id"] = new_id()[:9]
                ids.add(block["id"])
                block.update(parse_arguments(text))
            if draft.opaque:
                block["opaque"] = draft.opaque
            if text or draft.opaque or draft.kind == "toolCall":
                blocks.append(block)
        return blocks


def parse_arguments(text: str) -> Block:
    try:
        arguments = json.loads(text.strip() or "{}", strict=False)
        arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments  # Encoded twice.
        if isinstance(arguments, dict) and not too_deep(arguments) and to_json(arguments):
            return {"arguments": arguments}
    except (ValueError, RecursionError):
        return {"invalid": "The arguments are not valid JSON. If they were cut off, send less in one call."}
    return {"invalid": "The arguments must be a JSON object."}


class Target:
    """Whom a request is for, and how hard they should think."""

    def __init__(self, provider: Provider, model_id: str, level: str, session_id: str) -> None:
        self.provider, self.quirks, self.session_id = provider, provider.quirks, session_id
        self.model = provider.models().get(model_id, {"id": model_id})
        self.id, self.window = model_id, provider.window(self.model)
        self.api: str = self.model.get("api", provider.api)
        thinks = level != "off" and self.model.get("reasoning", True)
        self.effort: str | None = self.quirks["efforts"].get(level, level) if thinks else None
        self.sees_images = "image" in self.model.get("input", ["image"])
        self.maker: Message = {"provider": provider.id, "model": model_id, "api": self.api}
        self.reserve = min(16_384, self.window // 4)  # Of the window, for the answer.

    def output_limit(self) -> int | None:
        """Where the limit is optional it counts against the window, so it is sent only if it is sure to fit."""
        limit = int(self.model.get("maxTokens", 0))
        return limit if 0 < limit <= self.reserve else None


def data_url(image: Block) -> str:
    return f"data:{image['mimeType']};base64,{image['data']}"


def images_in(message: Message) -> list[Block]:
    return [block for block in message["content"] if block["type"] == "image"]


def present(**fields: object) -> Json:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value}


# --- Chat Completions ---
# Each API is a request's frame, an exchange in its shape, its events folded into a Reply, and its usage.
# An exchange is a user's message, or an assistant's followed by one result for each of its calls.


def chat_body(target: Target, system: str, tools: list[Json]) -> Json:
    quirks = target.quirks
    body = present(
        tools=[{"type": "function", "function": tool} for tool in tools],
        stream_options=not quirks.get("no_stream_options") and {"include_usage": True},
        cache_control=quirks.get("cache_claude") and "claude" in target.id and {"type": "ephemeral"},
    )
    if quirks["limit_field"] and target.output_limit():
        body[quirks["limit_field"]] = target.output_limit()
    if effort := target.effort:
        body |= {"reasoning": {"effort": effort}} if quirks.get("nested_effort") else {"reasoning_effort": effort}
    return body | {"messages": [{"role": "system", "content": system}]}


def chat_exchange(target: Target, first: Message, results: list[Message], after_results: bool) -> list[Json]:
    bridge = (
        [{"role": "assistant", "content": "I have the results."}] if target.quirks.get("no_user_after_tool") else []
    )
    if first["role"] == "user":
        return [*(bridge if after_results else []), {"role": "user", "content": text_of(first)}]
    messages = [chat_assistant(target, first)]
    messages += [{"role": "tool", "tool_call_id": each["toolCallId"], "content": text_of(each)} for each in results]
    if images := [image for result in results for image in images_in(result)]:  # A tool message holds only text.
        parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
        messages += [*bridge, {"role": "user", "content": [{"type": "text", "text": "The images read:"}, *parts]}]
    return messages


def chat_assistant(target: Target, message: Message) -> Json:
    wire: Json = {"role": "assistant", "content": text_of(message) or None}
    for block in message["content"]:
        opaque = block.get("opaque", {})
        if block["type"] == "toolCall":
            function = {"name": block["name"], "arguments": json.dumps(block["arguments"], ensure_ascii=False)}
            wire.setdefault("tool_calls", []).append(
                {"id": block["id"], "type": "function", "function": function} | opaque
            )
        elif "details" in opaque:
            wire["reasoning_details"] = opaque["details"]
        elif opaque.get("field") == "content":
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": block["thinking"]}]}
            wire["content"] = [thought, {"type": "text", "text": wire["content"]}] if wire["content"] else [thought]
        elif "field" in opaque:
            wire[opaque["field"]] = block["thinking"]
    if "tool_calls" in wire and "unsigned_call" in target.quirks:
        wire["tool_calls"][0].setdefault("extra_content", target.quirks["unsigned_call"])
    if target.quirks.get("always_reasoning_content"):
        wire.setdefault("reasoning_content", "")
    return wire


def chat_fold(reply: Reply, event: Json) -> None:
    reply.counts = event.get("usage") or reply.counts
    for choice in event.get("choices") or ():
        if choice.get("error"):
            raise error_in_stream(choice)
        delta = choice.get("delta") or {}
        field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if delta.get(field):
            chat_thought(reply, field, delta[field])
        for detail in delta.get("reasoning_details") or ():
            chat_detail(reply.draft("thinking", "thinking").opaque.setdefault("details", []), detail)
        if content := delta.get("content") or delta.get("refusal"):
            chat_content(reply, content)
        for piece in delta.get("tool_calls") or ():
            chat_call(reply, piece)
        reply.stop = (choice.get("finish_reason") or reply.stop).partition(":")[0]  # Gemini appends a detail.


def chat_thought(reply: Reply, field: str, text: str) -> None:
    draft = reply.draft("thinking", "thinking")
    draft.pieces.append(text)
    draft.opaque["field"] = field  # It goes back under the name it came in.


def chat_content(reply: Reply, content: str | list[Json]) -> None:
    if isinstance(content, str):
        return reply.draft("text", "text").pieces.append(content)
    for part in content:  # Mistral's form.
        if part["type"] == "thinking":
            chat_thought(reply, "content", "".join(piece.get("text", "") for piece in part["thinking"]))
        elif part["type"] == "text":
            chat_content(reply, part["text"])


def chat_detail(details: list[Json], piece: Json) -> None:
    """OpenRouter streams readable reasoning in pieces, its signature last. Encrypted entries come whole."""
    last = details[-1] if details else {}
    field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece.get("type", ""))
    if field and all(last.get(name) == piece.get(name) for name in ("type", "index")) and not last.get("signature"):
        text = last.pop(field, None) or ""
        text += piece.get(field) or ""  # With no other reference to it, this grows in place.
        last |= present(**piece) | {field: text}
    else:
        details.append(piece)


def chat_call(reply: Reply, piece: Json) -> None:
    """Pieces of one call share an index. Where a provider gives none, or always the same, a new id starts a call."""
    function, index = piece.get("function") or {}, piece.get("index")
    draft = reply.draft(("call", index), "toolCall")
    same_id = (piece.get("id") or None) == draft.id if index is None else piece.get("id") in (draft.id, "", None)
    if draft.name and function.get("name") and not same_id:
        reply.drafts = {id(each) if each is draft else key: each for key, each in reply.drafts.items()}  # Retire it.
        draft = reply.draft(("call", index), "toolCall")
    draft.id, draft.name = draft.id or piece.get("id") or "", draft.name or function.get("name") or ""
    if arguments := function.get("arguments"):
        draft.pieces.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
    draft.opaque |= present(extra_content=piece.get("extra_content"))


def openai_usage(counts: Json, prompt_field: str = "prompt_tokens", output_field: str = "completion_tokens") -> Usage:
    """The prompt count includes cached tokens. Some providers count reasoning only in the total."""
    prompt, cached = (
        counts.get(prompt_field) or 0,
        (counts.get(f"{prompt_field}_details") or {}).get("cached_tokens") or 0,
    )
    output = max(counts.get(output_field) or 0, (counts.get("total_tokens") or 0) - prompt)
    return usage_of(prompt - cached, output, cached)


# --- Anthropic Messages ---

THINKING_BUDGETS = {"low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576}
BEFORE_ADAPTIVE_THINKING = r"claude-(3|\w+-4([-.][015])?(-\d{8})?$)"


def messages_body(target: Target, system: str, tools: list[Json]) -> Json:
    limit, cached = int(target.model.get("maxTokens", min(32_000, target.window // 4))), {"type": "ephemeral"}
    body: Json = {"max_tokens": limit, "cache_control": cached}
    body["system"] = [{"type": "text", "text": system, "cache_control": cached}]
    body |= present(tools=[messages_tool(**tool) for tool in tools])
    if target.effort and not re.search(BEFORE_ADAPTIVE_THINKING, target.id):
        body |= {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": target.effort}}
    elif target.effort and limit >= 2048:  # The budget is at least 1,024, and must leave room for the answer.
        body["thinking"] = {"type": "enabled", "budget_tokens": min(THINKING_BUDGETS[target.effort], limit // 2)}
    return body | {"messages": []}


def messages_tool(name: str, description: str, parameters: Json) -> Json:
    return {"name": name, "description": description, "input_schema": parameters}


def messages_exchange(target: Target, first: Message, results: list[Message], after_results: bool) -> list[Json]:
    answers = [
        {"type": "tool_result", "tool_use_id": result["toolCallId"], "content": messages_content(result)}
        | present(is_error=result["isError"])
        for result in results
    ]
    message = {"role": first["role"], "content": messages_content(first)}
    return [message, {"role": "user", "content": answers}] if answers else [message]


def messages_content(message: Message) -> list[Json]:
    content: list[Json] = []
    for block in message["content"]:
        match block["type"], block.get("opaque"):
            case "text", _:
                content.append({"type": "text", "text": block["text"]})
            case "toolCall", _:
                content.append(
                    {"type": "tool_use", "id": block["id"], "name": block["name"], "input": block["arguments"]}
                )
            case "image", _:
                source = {"type": "base64", "media_type": block["mimeType"], "data": block["data"]}
                content.append({"type": "image", "source": source})
            case "thinking", {"data": data}:
                content.append({"type": "redacted_thinking", "data": data})
            case "thinking", {"signature": signature}:
                content.append({"type": "thinking", "thinking": block["thinking"], "signature": signature})
    return content


def messages_fold(reply: Reply, event: Json) -> None:
    kinds = {"text": "text", "thinking": "thinking", "redacted_thinking": "thinking", "tool_use": "toolCall"}
    match event.get("type"):
        case "message_start":
            reply.counts = event["message"].get("usage") or {}
        case "content_block_start" if (block := event["content_block"])["type"] in kinds:
            draft = reply.draft(event["index"], kinds[block["type"]])
            draft.id, draft.name = block.get("id") or "", block.get("name") or ""
            draft.opaque = present(signature=block.get("signature"), data=block.get("data"))
            whole_input = json.dumps(block["input"]) if block.get("input") else ""  # Some gateways send no deltas.
            draft.pieces.append(block.get("text") or block.get("thinking") or whole_input)
        case "content_block_delta" if event["index"] in reply.drafts:
            draft, delta = reply.drafts[event["index"]], event["delta"]
            draft.pieces.append(delta.get("text") or delta.get("thinking") or delta.get("partial_json") or "")
            draft.opaque |= present(signature=draft.opaque.get("signature", "") + (delta.get("signature") or ""))
        case "message_delta":
            reply.counts |= present(**event.get("usage") or {})
            reply.stop = event["delta"].get("stop_reason") or reply.stop
        case "message_stop":
            reply.ended = True


def messages_usage(counts: Json) -> Usage:
    names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return usage_of(*(counts.get(name) or 0 for name in names))


# --- OpenAI Responses ---

ITEM_KINDS = {"message": "text", "reasoning": "thinking", "function_call": "toolCall"}
DELTA_KINDS = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "thinking",
    "response.reasoning_summary_text.delta": "thinking",
}


def responses_body(target: Target, system: str, tools: list[Json]) -> Json:
    reasons = target.model.get("reasoning", not re.match(r"gpt-[34]|chatgpt", target.id))
    optional = present(
        tools=[{"type": "function", **tool, "strict": False} for tool in tools],
        include=reasons and ["reasoning.encrypted_content"],
        reasoning=reasons and target.effort and {"effort": target.effort, "summary": "auto"},
        max_output_tokens=(limit := target.output_limit()) and max(16, limit),
        prompt_cache_key=target.quirks.get("cache_key") and target.session_id,
    )
    return {"store": False, "instructions": system, **optional, "input": []}


def responses_exchange(target: Target, first: Message, results: list[Message], after_results: bool) -> list[Json]:
    if first["role"] == "user":
        return [{"role": "user", "content": responses_parts(first)}]
    blocks = first["content"]
    # Its own items go back whole, or not at all: an item's id is refused without the reasoning that came before it.
    thoughts = [block["opaque"] for block in blocks if block["type"] == "thinking"]
    whole = all("opaque" in block for block in blocks) and blocks[-1]["type"] != "thinking"
    whole = whole and all(item.get("encrypted_content") or item.get("content") for item in thoughts)
    items: list[Json] = []
    for block in blocks:
        if block["type"] == "toolCall":
            arguments = json.dumps(block["arguments"], ensure_ascii=False)
            call = {"type": "function_call", "call_id": block["id"], "name": block["name"], "arguments": arguments}
            own = block["opaque"] if whole else {}
            items.append(own | call | ({} if "invalid" in block else present(arguments=own.get("arguments"))))
        elif whole:
            items.append(block["opaque"])
        elif block["type"] == "text":
            items.append({"role": "assistant", "content": block["text"]})
    for result in results:
        output = responses_parts(result) if images_in(result) else text_of(result)
        items.append({"type": "function_call_output", "call_id": result["toolCallId"], "output": output})
    return items


def responses_parts(message: Message) -> list[Json]:
    images = [{"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in images_in(message)]
    return [{"type": "input_text", "text": text_of(message)}, *images]


def responses_fold(reply: Reply, event: Json) -> None:
    kind, item = event.get("type", ""), event.get("item") or {}
    key = event.get("output_index", event.get("item_id") or item.get("call_id") or item.get("id"))
    if kind in DELTA_KINDS:
        reply.draft(key, DELTA_KINDS[kind]).pieces.append(event["delta"])
    elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
        reply.draft(key, "thinking").pieces.append("\n\n")
    elif kind == "response.output_item.added" and item["type"] in ITEM_KINDS:
        reply.draft(key, ITEM_KINDS[item["type"]]).name = item.get("name") or ""
    elif kind == "response.output_item.done":
        responses_item(reply, key, item)
    elif kind == "response.failed":
        raise error_in_stream({"error": event["response"].get("error") or "the response failed"})
    elif kind in ("response.completed", "response.incomplete"):
        response = event["response"]
        if not any(draft.opaque for draft in reply.drafts.values()) and response.get("output"):  # None came singly.
            for key, item in zip([*reply.drafts, *map(id, response["output"])], response["output"], strict=False):
                responses_item(reply, key, item)
        reply.counts, reply.ended = response.get("usage") or {}, True
        reason = (response.get("incomplete_details") or {}).get("reason")
        reply.stop = "stop" if kind == "response.completed" else reason or "length"


def responses_item(reply: Reply, key: object, item: Json) -> None:
    """A finished item has the last word over its deltas, which some servers leave out."""
    if item["type"] not in ITEM_KINDS:
        return
    draft = reply.draft(key, ITEM_KINDS[item["type"]])
    draft.opaque, draft.id, draft.name = item, item.get("call_id") or "", item.get("name") or ""
    parts = [part.get("text") or part.get("refusal") or "" for part in item.get("summary") or item.get("content") or ()]
    text = item.get("arguments") or ("\n\n" if draft.kind == "thinking" else "").join(parts)
    if text and text != "".join(draft.pieces):
        draft.pieces = [text]


# --- Requests ---


class Api(NamedTuple):
    path: str
    body: Callable[[Target, str, list[Json]], Json]  # Its last field is the list that the history goes into.
    exchange: Callable[[Target, Message, list[Message], bool], list[Json]]
    fold: Callable[[Reply, Json], None]
    usage: Callable[[Json], Usage]


APIS = {
    CHAT: Api("/chat/completions", chat_body, chat_exchange, chat_fold, openai_usage),
    MESSAGES: Api("/messages", messages_body, messages_exchange, messages_fold, messages_usage),
    RESPONSES: Api(
        "/responses",
        responses_body,
        responses_exchange,
        responses_fold,
        lambda counts: openai_usage(counts, "input_tokens", "output_tokens"),
    ),
}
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


def exchanges(messages: list[Message]) -> list[list[Message]]:
    grouped: list[list[Message]] = []
    for message in messages:
        if message["role"] != "toolResult":
            grouped.append([message])
        elif grouped:
            grouped[-1].append(message)
    return grouped


def short_id(call_id: str) -> str:
    """Nine letters and digits, which every provider takes; the same each time, so that prompt caches hit."""
    import base64
    import hashlib

    return base64.b32encode(hashlib.sha256(call_id.encode()).digest())[:9].decode()


def valid_exchange(target: Target, exchange: list[Message], plain: set[str]) -> tuple[Message, list[Message]] | None:
    """An exchange as any provider accepts it, whatever was stored; None if there is nothing left to send.

    `plain` says what else to leave out: "image", "opaque", or both.
    """
    first, *stored = exchange
    own = all(first.get(name) == value for name, value in target.maker.items())
    content, results = [], []
    for block in first["content"]:
        block = block.copy() if own and "opaque" not in plain else without_opaque(block)
        if block["type"] == "toolCall":
            lost = result_message(block, "No result was recorded. The call may or may not have run.", failed=True)
            result = next((each for each in stored if each["toolCallId"] == block["id"]), lost)
            block["id"] = block["id"] if own and not target.quirks.get("short_ids") else short_id(block["id"])
            block["name"] = re.sub(r"[^A-Za-z0-9_-]", "_", block["name"][:64])
            images, text = images_in(result), text_of(result)
            if images and ("image" in plain or not target.sees_images):
                images, text = [], f"{text}\n[The image is left out: this model did not accept it.]"
            said: Block = {"type": "text", "text": text if text.strip() else "(only white space)"}
            results.append({**result_message(block, "", result["isError"]), "content": [said, *images]})
        if block["type"] == "toolCall" or block.get("text", "").strip() or ("thinking" in block and "opaque" in block):
            content.append(block)
    if first.get("stopReason") == "error" or all(block["type"] == "thinking" for block in content):
        return None
    return {"role": first["role"], "content": content}, results


class History:
    """Turns messages into a request. Each exchange is encoded once, so a turn does not pay for those before it."""

    def __init__(self) -> None:
        self.plain: dict[int, set[str]] = {}  # By the id() of an exchange's first message; see `simplify`.
        self._made_for: object = None
        self._encoded: dict[object, tuple[Message, bytes, bool]] = {}  # The message is held to keep its id() its own.

    def request(self, target: Target, system: str, tools: list[Json], messages: list[Message]) -> bytes:
        api = APIS[target.api]
        if self._made_for != (made_for := (target.maker, target.quirks, target.sees_images)):
            self._made_for, self._encoded = made_for, {}
        known, self._encoded = self._encoded, {}
        parts, after_results = [], False
        for exchange in exchanges(messages):
            plain = self.plain.get(id(exchange[0]), set())
            key = id(exchange[0]), id(exchange[-1]), after_results, len(plain)
            if key not in known:
                valid = valid_exchange(target, exchange, plain)
                encoded = to_json(api.exchange(target, *valid, after_results))[1:-1].encode() if valid else b""
                known[key] = exchange[0], encoded, bool(valid[1]) if valid else after_results
            _, encoded, after_results = self._encoded[key] = known[key]
            parts += [b",", encoded] if encoded else []
        frame = to_json(well_formed({"model": target.id, "stream": True, **api.body(target, system, tools)})).encode()
        parts = parts[1:] if frame.endswith(b"[]}") else parts  # No comma at the start of a list.
        return b"".join([frame[:-2], *parts, b"]}"])  # Spliced into the list that the frame ends with.

    def simplify(self, messages: list[Message], complaint: str) -> bool:
        """After a refusal, leave out images and old thinking from now on. Says whether that changes anything."""
        before = self.plain
        self.plain = {key: set(value) for key, value in before.items()}
        old = bool(re.search(r"thinking.{0,3} block|invalid.{0,3}signature|different conversation", complaint, re.I))
        for exchange in reversed(exchanges(messages)):
            old = old or exchange[0]["role"] == "user"  # What follows the last prompt is the model's present thought.
            if any(map(images_in, exchange)):
                self.plain.setdefault(id(exchange[0]), set()).add("image")
            if old and any("opaque" in block for block in exchange[0]["content"]):
                self.plain.setdefault(id(exchange[0]), set()).add("opaque")
        return self.plain != before


async def stream_reply(loop: Loop, target: Target, body: bytes, emit: Callable[[Event], None]) -> Reply:
    """One attempt. Raises ModelError unless the stream reaches a proper end."""
    api, provider, reply, events = APIS[target.api], target.provider, Reply(), EventStream()

    def consume(data: bytes) -> bool:
        try:
            for event in () if reply.ended else events.feed(data):
                if event.get("error") or "error" in (event.get("type"), event.get("object")):
                    raise error_in_stream(event)
                api.fold(reply, event)
                if reply.ended or (event.get("type") == "[DONE]" and target.api == CHAT):
                    reply.ended = True
                    break
            news = list(reply.news())
        except WRONG_SHAPE as error:
            raise ModelError(f"it sent an event that mini cannot read ({error!r:.100}).", "passing") from None
        for delta in news:
            emit(delta)
        return reply.ended

    url, headers = provider.endpoint(target.api, api.path), provider.headers(target.api)
    await Transfer(loop, url, headers | {"Accept": "text/event-stream"}, body, provider.timeout).stream(consume)
    consume(b"\n")  # The last line may have no end.
    if not reply.ended and events.head.lstrip()[:1] in (b"{", b"[", b"<"):
        error = classify(400, events.head.decode(errors="replace"), {}, in_stream=True)
        raise ModelError(f"{url} did not answer with an event stream: {error}", error.kind)
    if reply.stop in BROKEN or not (reply.ended or (reply.stop and target.api == CHAT)):
        raise ModelError(f"the stream ended early ({reply.stop or 'no end marker'}).", "passing")
    return reply


def assistant_message(maker: Message, content: list[Block], stop: str, error: str = "") -> Message:
    message: Message = {"role": "assistant", "content": content, **maker, "usage": usage_of(), "stopReason": stop}
    return {**message, "errorMessage": error} if error else message


def finished_message(target: Target, reply: Reply, taken_ids: set[str]) -> Message:
    message = assistant_message(target.maker, reply.blocks(taken_ids), "length" if reply.stop in CUT_SHORT else "stop")
    with suppress(*WRONG_SHAPE, OverflowError):  # Odd figures are no reason to lose a reply.
        message["usage"] = APIS[target.api].usage(reply.counts)
    if reply.stop in BLOCKED:
        message["content"] = [block for block in message["content"] if block["type"] != "toolCall"]
        problem = f"The provider stopped the reply ({reply.stop}). Rephrase, or use /rewind."
    elif calls_of(message):
        return message if reply.stop in CUT_SHORT else {**message, "stopReason": "toolUse"}
    elif text_of(message).strip():
        return message
    else:
        problem = "The model gave an empty reply" + (
            ": it reached its output limit." if reply.stop in CUT_SHORT else "."
        )
    return {**message, "stopReason": "error", "errorMessage": problem}


# --- Model errors ---

MAX_ATTEMPTS = 6
MAX_RETRY_AFTER_S = 600  # A longer wait is a quota in all but name.

OVERFLOW = (
    r"prompt (is )?too long|request_too_large|context_length_exceeded|exceeds the (available )?context"
    r"|maximum (context|prompt) length|input token count.*exceeds|reduce the length of the messages"
    r"|(greater|longer) than the (model's |maximum )?(context|model) length|exceeds? (the )?context (limit|size)"
    r"|context (size|length|window) (has been )?exceed|context (the )?overflow|input is too long|model token limit"
    r"|prompt token count.*exceeds|range of input length"
)
OUT_OF_CREDIT = r"insufficient_quota|enforced_spend_limit_reached|limit: 0\b|credit balance is too low"
BAD_KEY = r"(incorrect|invalid).{0,3}api.key|api.key (is )?(not valid|invalid|expired)|valid api key"
CLIENT_ERROR_CODE = r"invalid|authenticat|permission|not_found|policy|billing|filter"


class ModelError(Failure):
    """`kind` says what may help: "passing" a retry, "overflow" a compaction, "refused" a plainer request."""

    def __init__(self, message: str, kind: str = "fatal", delay: float = 0, attempts: int = MAX_ATTEMPTS) -> None:
        super().__init__(message)
        self.kind, self.delay, self.attempts = kind, delay, attempts


def words_in(error: object) -> str:
    """The provider's own words, from any of the shapes that error bodies take."""
    if isinstance(error, list) and error:
        return words_in(error[0])
    if not isinstance(error, dict):
        return str(error)
    inner = next((error[name] for name in ("error", "message", "detail") if error.get(name)), None)
    cause = error["metadata"].get("raw") if isinstance(error.get("metadata"), dict) else None
    return (words_in(inner) if inner else json.dumps(error)) + (f": {cause}" if cause else "")


def retry_delay(headers: Mapping[str, str], body: str) -> float:
    import email.utils

    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return float(hint[1]) if (hint := re.search(r"retry in (\d+(?:\.\d+)?)s", body)) else 0


def classify(status: int, body: str, headers: Mapping[str, str], in_stream: bool = False) -> ModelError:
    words, where = body, "in the stream" if in_stream else f"status {status}"
    with suppress(*WRONG_SHAPE):
        words = words_in(json.loads(body))
    said = f"{' '.join(words.split())[:1000] or 'no explanation'} ({where})."
    body = re.sub(r'"failed_generation": ?"(\\.|[^"\\])*"', "", body)  # The model's own text, which may say anything.

    def mentions(pattern: str) -> bool:
        return bool(re.search(pattern, body, re.IGNORECASE))

    if 300 <= status < 400:
        return ModelError(f"redirected to {headers.get('location')}, and mini follows no redirect. Check the baseUrl.")
    if mentions(OVERFLOW) or (status == 413 and not mentions("rate_limit")):
        return ModelError(f"{said} Try /rewind, /new, or a model with a larger context.", "overflow")
    if status == 402 or mentions(OUT_OF_CREDIT):
        return ModelError(f"{said} Add credit with the provider, or choose another with /model.")
    if status in (401, 403) or mentions(BAD_KEY):
        return ModelError(f"{said} Check the key; /login sets a new one.")
    # Local servers refuse an image with a 500; Groq reports a malformed call, which is just bad luck, with a 400.
    passing = (status in (408, 409, 429) or status >= 500 or mentions("tool_use_failed")) and not mentions(
        "image input"
    )
    if not {"true": True, "false": False}.get(headers.get("x-should-retry", ""), passing):
        if mentions(r"effort|support thinking|thinking\.type"):
            return ModelError(f"{said} Shift+Tab changes the thinking level.", "refused")
        return ModelError(f"{said} Check the address and the model's name." if status == 404 else said, "refused")
    if (delay := retry_delay(headers, body)) > MAX_RETRY_AFTER_S:
        return ModelError(f"{said} It asks for a wait of {delay / 60:.0f} minutes. Try later, or another /model.")
    return ModelError(said, "passing", delay)


def error_in_stream(event: Json) -> ModelError:
    """An error inside a 200 response has no status of its own. Unless its code blames the request, it may pass."""
    error = event["error"] if isinstance(event.get("error"), dict) else event
    codes = " ".join(str(error.get(name)) for name in ("code", "status_code", "status", "type"))
    number = re.search(r"\b[45]\d\d\b", codes)
    status = int(number[0]) if number else 400 if re.search(CLIENT_ERROR_CODE, codes, re.IGNORECASE) else 503
    return classify(status, json.dumps(event), {}, in_stream=True)


def network_error(error: BaseException, url: str) -> ModelError:
    import ssl

    cause = error.reason if isinstance(getattr(error, "reason", None), Exception) else error  # type: ignore[attr-defined]
    if isinstance(cause, ssl.SSLCertVerificationError):
        remedy = "To trust another authority, set SSL_CERT_FILE."
        return ModelError(f"the certificate of {url} is not trusted: {cause.verify_message}. {remedy}")
    if isinstance(cause, ConnectionRefusedError):  # Worth waiting for a restart, but not for half a minute.
        return ModelError(f"connection refused at {url}. Is the server running?", "passing", attempts=4)
    return ModelError(f"the connection to {url} failed: {getattr(cause, 'strerror', None) or cause}.", "passing")


# --- HTTP ---

CONNECT_TIMEOUT_S = 30
STREAM_INTERVAL_S = 0.05  # Deltas are merged to twenty frames a second, however fast they come.


def finish_loading() -> None:
    import urllib.request  # noqa: F401


@functools.cache
def tls_context() -> ssl.SSLContext:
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


def open_url(url: str, headers: dict[str, str], body: bytes | None, connect: object) -> http.client.HTTPResponse:
    """urllib with only the handlers that mini wants: a redirect would carry the key to another host."""
    import http.client
    import urllib.parse
    import urllib.request

    def connection(host: str, **_: object) -> http.client.HTTPConnection:
        secure = request.type == "https"
        made = http.client.HTTPSConnection(host, context=tls_context()) if secure else http.client.HTTPConnection(host)
        made._create_connection = connect  # type: ignore[attr-defined]
        made.send = functools.partial(send, made)  # type: ignore[method-assign]
        return made

    def send(made: http.client.HTTPConnection, data: bytes) -> None:
        """A server may refuse a large request and hang up before it has all been sent. Its answer says why."""
        if not made.sock:
            made.connect()
        with suppress(BrokenPipeError, ConnectionResetError):
            made.sock.sendall(data)

    class Handler(urllib.request.AbstractHTTPHandler):
        http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

        def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
            return self.do_open(connection, request)

        https_open = http_open

    request = urllib.request.Request(url, body, {"User-Agent": "mini", "Content-Type": "application/json", **headers})
    opener = urllib.request.OpenerDirector()
    opener.add_handler(Handler())
    opener.add_handler(urllib.request.UnknownHandler())
    if not re.fullmatch(r"(.+\.)?localhost\.?|127\.[\d.]+|0\.0\.0\.0|::1", urllib.parse.urlsplit(url).hostname or ""):
        opener.add_handler(urllib.request.ProxyHandler())
    return cast("http.client.HTTPResponse", opener.open(request))


class Transfer:
    """One HTTP request. Its thread only moves bytes into `_inbox`; they are looked at on the loop."""

    def __init__(self, loop: Loop, url: str, headers: dict[str, str], body: bytes | None, timeout: float) -> None:
        self._loop, self._url, self._headers, self._body, self._timeout = loop, url, headers, body, timeout
        self._inbox: deque[bytes] = deque()
        self._handle: socket.socket | None = None
        self._abandoned = False

    async def stream(self, consume: Callable[[bytes], object]) -> None:
        """Give the body to `consume`, in bursts, until it ends or `consume` returns true."""

        def drain() -> bool:
            pieces = []
            while self._inbox:
                pieces.append(self._inbox.popleft())
            return bool(pieces and consume(b"".join(pieces)))

        def on_burst() -> None:
            try:
                if not self._abandoned and drain():
                    transferred.resolve(None)
            except Exception as error:
                transferred.fail(error)

        finish_loading()  # Here, so that two threads never import the same modules at once.
        bursts = Throttle(self._loop, STREAM_INTERVAL_S, on_burst)
        transferred = self._loop.in_thread(lambda: self._transfer(bursts.request))
        try:
            broken = await transferred
            if not drain() and broken:  # A break after the end marker loses nothing.
                raise broken
        finally:
            self._hang_up()

    async def json(self) -> Any:
        body = bytearray()
        await self.stream(body.extend)
        try:
            return json.loads(body)
        except ValueError:
            raise ModelError(f"{self._url} did not answer with JSON.") from None

    def _transfer(self, on_data: Callable[[], None]) -> ModelError | None:
        import http.client

        try:
            with open_url(self._url, self._headers, self._body, self._connect) as response:
                if response.status >= 300:
                    headers = {name.lower(): value for name, value in response.headers.items()}
                    return classify(response.status, response.read(1 << 16).decode(errors="replace"), headers)
                for piece in iter(lambda: response.read1(1 << 18), b""):
                    self._inbox.append(piece)
                    if len(self._inbox) == 1:  # Otherwise the loop has been told already.
                        self._loop.post(on_data)
        except (OSError, ValueError, http.client.HTTPException) as error:
            return network_error(error, self._url)
        return None

    def _connect(self, address: tuple[str, int], *_: object) -> socket.socket:
        host: Any = address[0].encode() if address[0].isascii() else address[0]  # A str would load the idna codec.
        connected = socket.create_connection((host, address[1]), min(self._timeout, CONNECT_TIMEOUT_S))
        connected.settimeout(self._timeout)
        self._handle = connected.dup()  # TLS takes the original over, and closing a response can block.
        if self._abandoned:
            self._hang_up()
        return connected

    def _hang_up(self) -> None:
        """Wakes the thread, wherever it waits, and tells the provider to stop generating."""
        self._abandoned = True
        if handle := self._handle:
            with suppress(OSError), handle:
                handle.shutdown(socket.SHUT_RDWR)


# --- Providers ---


# fmt: off
BUILT_IN = {  # name, base URL, API, key variable (none for a local server)
    "anthropic":  ("Anthropic",     "https://api.anthropic.com/v1",   MESSAGES,  "ANTHROPIC_API_KEY"),
    "openai":     ("OpenAI",        "https://api.openai.com/v1",      RESPONSES, "OPENAI_API_KEY"),
    "google":     ("Google Gemini", "https://generativelanguage.googleapis.com/v1beta/openai", CHAT, "GEMINI_API_KEY"),
    "openrouter": ("OpenRouter",    "https://openrouter.ai/api/v1",   CHAT,      "OPENROUTER_API_KEY"),
    "groq":       ("Groq",          "https://api.groq.com/openai/v1", CHAT,      "GROQ_API_KEY"),
    "deepseek":   ("DeepSeek",      "https://api.deepseek.com/v1",    CHAT,      "DEEPSEEK_API_KEY"),
    "mistral":    ("Mistral",       "https://api.mistral.ai/v1",      CHAT,      "MISTRAL_API_KEY"),
    "xai":        ("xAI",           "https://api.x.ai/v1",            RESPONSES, "XAI_API_KEY"),
    "ollama":     ("Ollama",        "http://localhost:11434/v1",      CHAT,      ""),
    "llamacpp":   ("llama.cpp",     "http://localhost:9931/v1",       CHAT,      ""),
    "lmstudio":   ("LM Studio",     "http://localhost:1234/v1",       CHAT,      ""),
    "vllm":       ("vLLM",          "http://localhost:8000/v1",       CHAT,      ""),
}
DEFAULT_MODELS: dict[str, Json] = {  # So that a key alone is enough to start, with no list fetched.
    "anthropic":  {"id": "claude-opus-5-5", "contextWindow": 1_000_000, "maxTokens": 128_000, "reasoning": True},
    "openai":     {"id": "gpt-6.2-sol", "contextWindow": 272_000, "reasoning": True},
    "google":     {"id": "gemini-3.8-flash", "contextWindow": 1_048_576},
    "openrouter": {"id": "moonshotai/kimi-k2.7-code", "contextWindow": 262_144},
    "groq":       {"id": "openai/gpt-oss-120b", "contextWindow": 131_072, "input": ["text"]},
    "deepseek":   {"id": "deepseek-flash", "contextWindow": 1_000_000},
    "mistral":    {"id": "mistral-medium-latest", "contextWindow": 262_144},
    "xai":        {"id": "grok-4.7", "contextWindow": 500_000},
}
# fmt: on

# `efforts` maps a thinking level that the provider lacks to one that it has.
QUIRKS: dict[str, Json] = {
    "anthropic": {"efforts": {}, "list_query": "?limit=1000"},
    "openai": {"efforts": {}, "limit_field": "max_completion_tokens", "cache_key": True},
    "google": {"unsigned_call": {"google": {"thought_signature": "skip_thought_signature_validator"}}},
    "openrouter": {"efforts": {}, "nested_effort": True, "cache_claude": True, "oauth": True},
    "groq": {"limit_field": None},  # It counts the limit against the tokens allowed per minute.
    "deepseek": {"always_reasoning_content": True},
    "mistral": {
        "efforts": dict.fromkeys(THINKING_LEVELS, "high"),
        "short_ids": True,
        "no_stream_options": True,
        "no_user_after_tool": True,
    },
    "xai": {"cache_key": True},
    "ollama": {"hint": "Start it with OLLAMA_CONTEXT_LENGTH=64000, or it silently drops the start of long prompts."},
    "lmstudio": {"loaded_sizes": "/api/v1/models"},
    "vllm": {"hint": "Start it with --enable-auto-tool-choice and --tool-call-parser NAME."},
}
NO_QUIRKS: Json = {"efforts": {"xhigh": "high"}, "limit_field": "max_tokens"}

UNKNOWN_WINDOW, UNKNOWN_LOCAL_WINDOW = 128_000, 32_000  # A wrong guess costs one overflow, which compacts.

TEXT, NUMBER = (str, "a string"), (int | float, "a positive number")
PROVIDER_FIELDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("name", "baseUrl", "api", "apiKey", "key"), TEXT),
    "timeoutSeconds": NUMBER,
    "headers": (dict, "an object"),
    "models": (list, "a list"),
}
MODEL_FIELDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("id", "name", "api"), TEXT),
    **dict.fromkeys(("contextWindow", "maxTokens"), NUMBER),
    "reasoning": (bool, "true or false"),
    "input": (list, "a list"),
}


def known_fields(value: object, fields: dict[str, tuple[Any, str]], where: str) -> Json:
    """The fields of a settings object that mini uses, each checked. Others are left for the programs that do."""
    if not isinstance(value, dict):
        raise Failure(f"{where} must be an object.")
    trimmed = {name: field.strip() if isinstance(field, str) else field for name, field in value.items()}
    known = {name: field for name, field in trimmed.items() if name in fields and field not in (None, "")}
    for name, field in known.items():
        if not isinstance(field, fields[name][0]) or (fields[name] is NUMBER and not 0 < field < 1e9):
            raise Failure(f"{where}.{name} must be {fields[name][1]}.")
    return known


class JsonFile:
    """A JSON object in the state folder, which several workers share. It is read again whenever it changes."""

    def __init__(self, name: str) -> None:
        self.path = state_path(name)
        self._stamp: object = None
        self._content: Json = {}

    def read(self) -> Json:
        try:
            if (stamp := stamp_of(self.path)) != self._stamp:
                self._content = self._parse() if stamp else {}
                self._stamp = stamp
        except OSError as error:
            raise Failure(f"Cannot read {self.path}: {error.strerror}.") from None
        return self._content

    def _parse(self) -> Json:
        with open(self.path, "rb") as file:
            text = decode_text(file.read(), self.path)
        try:
            content = json.loads(text if text.strip() else "{}")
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


def expand(value: str) -> str:
    """A setting is a literal, or `$NAME` for an environment variable."""
    return os.environ.get(value[1:].strip("{}"), "") if value.startswith("$") else value


class Provider:
    """A built-in row, with the user's models.json and auth.json laid over it."""

    def __init__(self, provider_id: str, declared: Json, saved: Json, listed: list[Json]) -> None:
        name, url, api, self.variable = BUILT_IN.get(provider_id, (provider_id, "", CHAT, ""))
        self.id, self.declared, self.saved, self._listed = provider_id, declared, saved, listed
        self.local = provider_id in BUILT_IN and not self.variable
        self.name: str = declared.get("name", name)
        self.api: str = declared.get("api", api)
        self.url: str = (saved.get("baseUrl") or declared.get("baseUrl", url)).rstrip("/")
        self.timeout: float = declared.get("timeoutSeconds", 600)
        same_url = next((other for other, row in BUILT_IN.items() if row[1] == self.url), "")
        self.quirks = NO_QUIRKS | QUIRKS.get(provider_id, QUIRKS.get(same_url, {}))

    def _keys(self) -> dict[str, str]:
        """By where they come from, in order of precedence."""
        keys = self.saved.get("key", ""), expand(self.declared.get("apiKey", "")), os.environ.get(self.variable, "")
        return dict(zip(("auth.json", "models.json", self.variable), map(str.strip, keys), strict=True))

    def find_key(self) -> tuple[str, str]:
        """The key, and where it came from; both empty if there is none."""
        return next(((key, place) for place, key in self._keys().items() if key), ("", ""))

    def _own_headers(self) -> dict[str, str]:
        return {name: expand(str(value)).strip() for name, value in self.declared.get("headers", {}).items()}

    def secrets(self) -> list[str]:
        headers = [value for name, value in self._own_headers().items() if re.search("(?i)auth|key|token", name)]
        return [*self._keys().values(), *(value.removeprefix("Bearer ") for value in headers)]

    @property
    def needs_key(self) -> bool:
        return bool(self.variable or self.declared.get("apiKey"))

    @property
    def configured(self) -> bool:
        return bool(self.find_key()[0]) if self.needs_key else bool(self.declared or self.saved)

    def models(self) -> dict[str, Json]:
        """By id: the user's first, then the default, then the fetched list."""
        merged: dict[str, Json] = {}
        default = [DEFAULT_MODELS[self.id]] if self.id in DEFAULT_MODELS else []
        for model in (*self.declared.get("models", ()), *default, *self._listed):
            merged[model["id"]] = model | merged.get(model["id"], {})
        return merged

    def window(self, model: Json) -> int:
        return int(model.get("contextWindow", UNKNOWN_LOCAL_WINDOW if self.local else UNKNOWN_WINDOW))

    def endpoint(self, api: str, path: str) -> str:
        if not re.match(r"https?://[^/@]+(/|$)", self.url):
            raise Failure(f"{self.name} needs a baseUrl like https://HOST/v1, in {state_path('models.json')}.")
        return (self.url.removesuffix("/v1") + "/v1" if api == MESSAGES else self.url) + path

    def headers(self, api: str) -> dict[str, str]:
        key, place = self.find_key()
        if self.needs_key and not key:
            variable = self.declared.get("apiKey", "").strip("${} ") or self.variable
            raise Failure(f"No API key for {self.name}. Type /login, or set {variable}.")
        headers = {"anthropic-version": "2023-06-01"} if api == MESSAGES else {}
        if key:
            headers |= {"x-api-key": key} if api == MESSAGES else {"Authorization": f"Bearer {key}"}
        headers |= self._own_headers()
        for name, value in headers.items():  # Left to urllib, the error would quote the key.
            if not (value.isascii() and value.isprintable()):
                what = f"key from {place}" if key and key in value else f"header {name}"
                raise Failure(f"{self.name}'s {what} holds a line break or a character that is not ASCII.")
        return headers


class Accounts:
    """Owns the settings files. Every question goes to them afresh, so an edit or another worker's login is seen."""

    def __init__(self) -> None:
        self.declared, self.auth = JsonFile("models.json"), JsonFile("auth.json")
        self.settings, self.lists = JsonFile("settings.json"), JsonFile("model-lists.json")
        self._sources: object = None
        self._providers: dict[str, Provider] = {}

    def providers(self) -> dict[str, Provider]:
        """Those of models.json first, in its order."""
        content, auth, lists = self.declared.read(), self.auth.read(), {}
        with suppress(Failure):  # Only a cache: a refresh makes it again.
            lists = self.lists.read()
        if (content, auth, lists) != self._sources:
            declared = content.get("providers", content)
            if not isinstance(declared, dict):
                raise Failure(f"{self.declared.path}: providers must be an object.")
            self._providers = {name: self._provider(name, declared, auth, lists) for name in (*declared, *BUILT_IN)}
            self._sources = content, auth, lists
        return self._providers

    def _provider(self, name: str, declared: Json, auth: Json, lists: Json) -> Provider:
        where = f"{self.declared.path}: providers.{name}"
        own = known_fields(declared.get(name, {}), PROVIDER_FIELDS, where)
        if "models" in own:
            own["models"] = [known_fields(m, MODEL_FIELDS, f"{where}.models[{n}]") for n, m in enumerate(own["models"])]
            if not all(model.get("id") for model in own["models"]):
                raise Failure(f"{where}.models: every model needs an id.")
        saved = known_fields(auth.get(name, {}), PROVIDER_FIELDS, f"{self.auth.path}: {name}")
        return Provider(name, own, saved, lists.get(name, []))

    def provider(self, provider_id: str) -> Provider:
        providers = self.providers()
        if provider_id not in providers:
            raise Failure(f"Unknown provider {provider_id[:80]!r}. The providers are: {', '.join(providers)}.")
        return providers[provider_id]

    def default_model(self) -> ModelRef:
        providers, last = self.providers(), self.settings.read().get("model")
        if isinstance(last, dict) and str(last.get("provider")) in providers and last.get("modelId"):
            return {"provider": last["provider"], "modelId": str(last["modelId"])}
        declaring = [provider for provider in providers.values() if provider.declared.get("models")]
        for provider in declaring + [provider for provider in providers.values() if provider.configured]:
            if models := provider.models():
                return {"provider": provider.id, "modelId": next(iter(models))}
        return NO_MODEL

    def default_level(self, ref: ModelRef) -> str:
        if (last := self.settings.read().get("thinkingLevel")) in THINKING_LEVELS:
            return str(last)
        model = self.provider(ref["provider"]).models().get(ref["modelId"], {}) if ref["provider"] else {}
        return "medium" if model.get("reasoning") else "off"

    def secrets(self) -> Secrets:
        """Short keys are usually placeholders such as "ollama", which would match ordinary text."""
        return Secrets([*self._keys(), *secrets_in_environment()], shortest=16)

    def hide_keys(self, complaint: str) -> str:
        """For a provider's own words, where even a short key is no accident."""
        return Secrets(self._keys(), shortest=7).hide(complaint)

    def _keys(self) -> list[str]:
        with suppress(Failure):  # If a file has become unreadable, those that it last held still count.
            self.providers()
        return [key for provider in self._providers.values() for key in provider.secrets()]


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

    def hide_in_bytes(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value.encode(errors="replace"), WITHHELD.encode())
        return data


@functools.cache
def secrets_in_environment() -> list[str]:
    values = [value for name, value in os.environ.items() if re.search(SECRET_NAME, name)]
    return [value for value in values if value.strip() and not os.path.exists(os.path.expanduser(value))]


# --- The models service ---


class ModelsService:
    """`models`: the catalog, the choice of model, and the logins in progress."""

    def __init__(self, loop: Loop, peer: Peer, accounts: Accounts, lane: Lane) -> None:
        self._loop = loop
        self._peer = peer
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
            self._accounts.settings.put("model", chosen)

    def choose_level(self, level: str) -> None:
        if level not in THINKING_LEVELS:
            raise Failure(f"The thinking levels are {', '.join(THINKING_LEVELS)}.")
        self._lane.commit(level_update(level))
        self._accounts.settings.put("thinkingLevel", level)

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
                account = {"id": provider.id, "name": provider.name, "configured": provider.configured}
                account |= {"interactive": True, "local": provider.local, "stored": bool(provider.saved)}
                account |= present(source=provider.find_key()[1])
                kinds = ("api_key", "oauth") if provider.quirks.get("oauth") else ("api_key",)
                state["accounts"] += [account | {"authType": kind} for kind in kinds]
                for name, model in provider.models().items() if provider.configured else ():
                    ref = {"provider": provider.id, "modelId": name}
                    state["models"].append(
                        ref | {"name": model.get("name", name), "contextWindow": provider.window(model)}
                    )
            self._accounts.settings.read()
        except Failure as error:
            state["error"] = str(error)
        return state

    def _publish(self) -> None:
        self.adopt_default()
        self._peer.send(MODELS.event({"type": "state", "state": self.state()}))

    @command
    async def refresh(self) -> None:
        providers = [provider for provider in self._accounts.providers().values() if provider.configured]
        problems: list[Future[str]] = [Future() for _ in providers]
        self._refreshes += 1
        self._publish()
        tasks = [self._loop.spawn(self._refresh(*pair)) for pair in zip(providers, problems, strict=True)]
        try:
            if found := " ".join([await problem for problem in problems]).strip():
                raise Failure(found)
        finally:
            for task in tasks:
                task.cancel()
            self._refreshes -= 1
            self._publish()

    async def _refresh(self, provider: Provider, problem: Future[str]) -> None:
        try:
            self._store_list(provider, await fetch_models(self._loop, provider))
            problem.resolve("")
        except Failure as error:
            problem.resolve(self._accounts.hide_keys(str(error)))

    def _store_list(self, provider: Provider, models: list[Json] | None) -> None:
        try:
            self._accounts.lists.read()
        except Failure:
            os.unlink(self._accounts.lists.path)
        self._accounts.lists.put(provider.id, models)

    @command
    async def login(self, provider_id: str, auth_type: str, *, caller: str | None = None) -> None:
        provider, dialog = self._accounts.provider(provider_id), LoginPrompts(self._peer, caller)
        ways = {"api_key": login_with_address if provider.local else login_with_key}
        ways |= {"oauth": login_with_browser} if provider.quirks.get("oauth") else {}
        if auth_type not in ways:
            raise Failure(f"{provider.name} has no {auth_type[:40]!r} login; it has {' and '.join(ways)}.")
        self._dialogs.append(dialog)
        try:
            saved = await ways[auth_type](self._loop, provider, dialog)
        finally:
            self._dialogs.remove(dialog)
        if provider.local:  # It has no default model, and its list is the proof that the address is right.
            if not (models := await fetch_models(self._loop, Provider(provider.id, provider.declared, saved, []))):
                raise Failure(f"{provider.name} is running, but has no model. Load one, then log in again.")
            self._store_list(provider, models)
        self._accounts.auth.put(provider.id, saved)
        self._publish()

    @command
    async def logout(self, provider_id: str) -> None:
        provider = self._accounts.provider(provider_id)
        if provider.saved:
            self._accounts.auth.put(provider.id, None)
        self._publish()

    async def authReply(self, request_id: str, answer: str | None, *, caller: str | None = None) -> None:
        for dialog in self._dialogs:
            if (dialog.request_id, dialog.caller) == (request_id, caller):
                return dialog.answer.resolve(answer)


# --- Login ---

LIST_TIMEOUT_S = 20
SIZE_FIELDS = ("max_input_tokens", "context_length", "context_window", "max_context_length", "max_model_len", "n_ctx")


async def fetch_models(loop: Loop, provider: Provider) -> list[Json]:
    url = provider.endpoint(provider.api, "/models" + provider.quirks.get("list_query", ""))
    headers, models, loaded = provider.headers(provider.api), [], {}
    if path := provider.quirks.get("loaded_sizes"):
        with suppress(ModelError, *WRONG_SHAPE):  # Older versions have no such list.
            native = await Transfer(loop, provider.url.removesuffix("/v1") + path, headers, None, LIST_TIMEOUT_S).json()
            loaded = {each["id"]: each["config"] for model in native["models"] for each in model["loaded_instances"]}
    try:
        for row in (await Transfer(loop, url, headers, None, LIST_TIMEOUT_S).json())["data"] or ():
            facts = row | (row.get("meta") or {}) | loaded.get(row["id"], {})
            window = next((facts[name] for name in SIZE_FIELDS if facts.get(name)), None)
            sizes = present(contextWindow=window, maxTokens=provider.api == MESSAGES and row.get("max_tokens"))
            if not re.search(r"embed|whisper|tts|dall-e|moderation", row["id"]):
                models.append(
                    {"id": row["id"].removeprefix("models/")} | {k: int(v) for k, v in sizes.items() if v > 0}
                )
    except ModelError as error:
        raise Failure(f"{provider.name}: {error}") from None
    except WRONG_SHAPE:
        raise Failure(f"{provider.name}: {url} is not a list of models.") from None
    return models


class LoginPrompts:
    """One login's questions and notices. They are addressed to its caller, and only that caller can answer."""

    def __init__(self, peer: Peer, caller: str | None) -> None:
        self._peer, self.caller = peer, caller
        self.request_id = ""
        self.answer: Future[str | None] = Future()

    def tell(self, **notice: str) -> None:
        self._peer.send(MODELS.event({"type": "notice", "notice": notice}, self.caller))

    async def ask(self, kind: str, message: str) -> str:
        self.request_id, self.answer = new_id(), Future()
        request = {"type": kind, "message": message}
        self._peer.send(MODELS.event({"type": "prompt", "requestId": self.request_id, "request": request}, self.caller))
        if (answer := await self.answer) is None:
            raise Failure("The login was cancelled.")
        return answer.strip()


async def login_with_key(loop: Loop, provider: Provider, dialog: LoginPrompts) -> Json:
    key = await dialog.ask("secret", f"API key for {provider.name}")
    if not re.fullmatch(r"[!-~]{1,4096}", key):
        raise Failure("That is not an API key: a key is one word, in ASCII. Nothing was saved.")
    return {"type": "api_key", "key": key}


async def login_with_address(loop: Loop, provider: Provider, dialog: LoginPrompts) -> Json:
    if "hint" in provider.quirks:
        dialog.tell(type="progress", message=provider.quirks["hint"])
    url = await dialog.ask("text", f"Address of {provider.name} (Enter for {provider.url})") or provider.url
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    return {"baseUrl": url if url.count("/") > 2 else f"{url}/v1"}


async def login_with_browser(loop: Loop, provider: Provider, dialog: LoginPrompts) -> Json:
    """OpenRouter's PKCE flow. The code comes from the browser's callback or is pasted, whichever is first."""
    import base64
    import hashlib
    from urllib.parse import parse_qs, urlencode, urljoin

    verifier = base64.urlsafe_b64encode(os.urandom(32)).rstrip(b"=")
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier).digest()).rstrip(b"=")
    proof = {"code_challenge": challenge.decode(), "code_challenge_method": "S256"}
    page = f"{urljoin(provider.url, '/auth')}?{urlencode(proof)}"
    callback = Callback(loop, lambda address: dialog.answer.resolve(address))
    try:
        dialog.tell(type="auth_url", url=f"{page}&{urlencode({'callback_url': callback.url})}")
        dialog.tell(type="progress", message=f"With no browser on this machine, open: {page}&key_label=mini")
        answer = await dialog.ask("manual_code", "Approve in the browser, or paste the code")
    finally:
        callback.close()
    dialog.tell(type="progress", message="Exchanging the code for a key…")
    code = parse_qs(answer.partition("?")[2]).get("code", [answer])[0]
    body = to_json({"code": code, "code_verifier": verifier.decode(), "code_challenge_method": "S256"}).encode()
    try:
        granted = await Transfer(loop, provider.endpoint(CHAT, "/auth/keys"), {}, body, LIST_TIMEOUT_S).json()
        return {"type": "api_key", "key": granted["key"].strip()}
    except ModelError as error:
        raise Failure(f"{provider.name}: {error} A code works once, for ten minutes.") from None
    except WRONG_SHAPE:
        raise Failure(f"{provider.name} answered with no key.") from None


class Callback:
    """The page on loopback that the browser is sent back to. Its random path keeps other pages from calling it."""

    def __init__(self, loop: Loop, on_code: Callable[[str], None]) -> None:
        self._loop, self._on_code, self._path = loop, on_code, f"/{new_id()}{new_id()}"
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._visitors: list[Connection] = []
        self.url = f"http://localhost:{self._listener.getsockname()[1]}{self._path}"
        self._listener.setblocking(False)
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        with suppress(OSError):
            ends = ends_of(self._listener.accept()[0])
            visitor = Connection(
                self._loop, ends, lambda line: self._serve(visitor, line.decode(errors="replace")), lambda reason: None
            )
            self._visitors.append(visitor)

    def _serve(self, visitor: Connection, request_line: str) -> None:
        found = re.match(rf"GET ({self._path}\?(\S*&)?code=\S+)", request_line)
        page = "200 OK", "You can close this tab and go back to mini."
        status, text = page if found else ("404 Not Found", "There is no code in this address.")
        visitor.write(f"HTTP/1.0 {status}\r\nContent-Type: text/plain\r\n\r\n{text}\n".encode())
        visitor.close("was answered")
        if found:
            self._on_code(found[1])

    def close(self) -> None:
        self._loop.unwatch(self._listener.fileno())
        self._listener.close()
        for visitor in self._visitors:
            visitor.close("came too late")
