"""The server: it keeps one worker for each session that is attached, and routes frames between the two.

It holds nothing that matters. Kill it, and its workers see their pipes close and exit; the next presentation starts
another server, which starts new workers, which read their journals.

The lesson is Routing and Workers. The appendices are Stored sessions, Marks, The election, and Starting.
"""

import fcntl
import gc
import os
import re
import resource
import signal
import socket
import stat
import subprocess
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypedDict, cast

from mini_proto import (
    CATALOG,
    MAX_NAME_LENGTH,
    OPEN_ELSEWHERE,
    PROTOCOL,
    SESSIONS,
    WORKER,
    AttachOptions,
    Choices,
    EventFrame,
    Failure,
    Future,
    Loop,
    Peer,
    SessionInfo,
    Signal,
    Timer,
    at_socket,
    check_state_folder,
    ends_of,
    explain,
    from_json,
    new_id,
    now_ms,
    open_log,
    open_private,
    socket_path,
    state_path,
    validate,
)

# --- Routing ---
# A presentation has one connection, and reaches every service through it. The server provides `sessions` itself. Its
# `attach` ties the connection to a worker, and from then on any other call goes to that worker, so a presentation never
# learns who answers what. The server knows nothing of lanes or models: it routes by what the worker has announced.

IDLE_EXIT_S = 10  # Long enough for the last presentation to restart. Short, so that an upgrade soon takes effect.


class Catalog:
    """The part of the `sessions` service that needs no attachment. It is all that a worker gets."""

    async def list(self, cwd: str | None = None) -> list[SessionInfo]:
        return list(stored_sessions(cwd and real_directory(cwd)))


class Presentation(Catalog):
    """One connection to the socket. It owns that connection's `sessions` service, and its route to a worker."""

    def __init__(self, loop: Loop, ends: tuple[int, int], workers: "Workers") -> None:
        self.id = ""
        self.options: AttachOptions = {}
        self.peer = Peer(loop, ends, "presentation", forward=self._forward)
        self._workers = workers
        self._worker: Worker | None = None
        self._stands_in = False
        self._misses_events = False
        self.peer.provide(SESSIONS, self)

    async def _forward(self, method: str, args: list[Any]) -> Any:
        """The routing rule's other half: what the server does not provide goes to the attached worker."""
        missing = f"No service provides {method}: the server has {[SESSIONS.name]}"
        if not self._worker:
            raise Failure(f"{missing}, and no worker is attached (call sessions.attach).")
        offered = [name for name in self._worker.peer.announced if name != WORKER.name]
        if method.partition(".")[0] not in offered:
            raise Failure(f"{missing}, and the worker has {offered}.")
        self._misses_events = False  # It is reading again. It has been sent `events_lost`, so it will watch anew.
        return await self._worker.peer.call(method, args, sender=self.id)

    def relay(self, event: EventFrame) -> None:
        """A terminal may be suspended all night. To drop it would end its run, so it is its events that are dropped."""
        if self._misses_events:
            return
        if self.options.get("patient") and self.peer.is_backed_up():
            self._misses_events = True
            event = SESSIONS.event({"type": "events_lost"})
        self.peer.send(event)

    async def attach(
        self, session_id: str | None, cwd: str, presentation_id: str, options: AttachOptions | None = None
    ) -> str:
        options = options or {}
        check_attach(presentation_id, options)
        session = self._choose(session_id, real_directory(cwd), options)
        worker = self._workers.worker_for(session, options)
        if worker.presentations.get(presentation_id, self) is not self:
            raise Failure(f"The presentation id {presentation_id!r} is already attached.")
        if session_id is None and worker.has_screen() and options.get("screen"):
            self._tell("This is another terminal's session, and you both steer it. /new gives you one of your own.")
        self.leave(next_worker=worker)
        self.id = presentation_id
        self.options = options
        self._worker = worker
        worker.add(self)
        if options.get("patient"):
            self.peer.excuse_silence("always")
        try:
            await worker.open_session(choices_in(options))
        except BaseException:
            if self._worker is worker:
                self.leave()
            raise
        note_arrival(session, options)
        return session["id"]

    def _choose(self, session_id: str | None, cwd: str, options: AttachOptions) -> SessionInfo:
        if session_id is not None:
            return find_session(session_id, cwd, self._workers.sessions(), options.get("create", False))
        if options.get("latest"):
            latest = latest_session(cwd)
            if latest:
                return latest
            self._tell("There is no session to continue in this directory, so this is a new one.")
        if options.get("join"):
            shared = self._workers.shared_in(cwd)
            if shared:
                return shared.session
            for flags in take_unseen(cwd):
                self._tell(f"A run ended here while no terminal was showing it. To see it: mini {flags}")
        return new_session(new_id(), cwd)

    def _tell(self, message: str) -> None:
        self.peer.send(SESSIONS.event({"type": "notice", "message": message}))

    async def suspend(self) -> None:
        self.peer.excuse_silence("until its next frame")

    async def others(self) -> int:
        return len(self._attached_worker().presentations) - 1

    async def standIn(self) -> None:
        """A terminal that has lost its screen stays, so that its worker does. This returns when it is relieved."""
        worker = self._attached_worker()
        self.options["screen"] = False
        self._stands_in = True
        while not worker.has_screen():
            await worker.gained_presentation.wait()

    def _attached_worker(self) -> "Worker":
        if not self._worker:
            raise Failure("No worker is attached (call sessions.attach).")
        return self._worker

    def leave(self, next_worker: "Worker | None" = None) -> None:
        """A worker ends with its last presentation. If a run was open, the next worker takes it up."""
        worker = self._worker
        if not worker:
            return
        self._worker = None
        worker.remove(self)
        ended_unseen = self._stands_in and not worker.has_screen()  # Only a screen or the run's end sends one away.
        note_departure(worker.session, self.options, ended_unseen)
        if not worker.presentations and worker is not next_worker:
            worker.peer.close()


def check_attach(presentation_id: str, options: AttachOptions) -> None:
    if options.get("protocol", PROTOCOL) != PROTOCOL:
        raise Failure(
            f"The running server speaks protocol {PROTOCOL}, and this client {options['protocol']}. "
            f"Close every other mini, wait {IDLE_EXIT_S} s, and try again."
        )
    if not 0 < len(presentation_id) <= MAX_NAME_LENGTH:
        raise Failure(f"A presentation id has 1 to {MAX_NAME_LENGTH} characters.")


def choices_in(options: AttachOptions) -> Choices:
    return cast("Choices", {name: value for name, value in options.items() if name in Choices.__annotations__})


class Server:
    """Owns the listening socket, and retires once nobody has been connected for a while."""

    def __init__(self, loop: Loop, listener: socket.socket, worker_command: list[str]) -> None:
        self.retired: Future[None] = Future()
        self._loop = loop
        self._listener = listener
        self._workers = Workers(loop, worker_command)
        self._connections = 0
        self._retirement = self._schedule_retirement()
        self._listen()

    def _listen(self) -> None:
        self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            with self._listener.accept()[0] as accepted:
                ends = ends_of(accepted)
        except OSError:  # Most likely out of descriptors: pause, rather than spin.
            self._loop.unwatch(self._listener.fileno())
            self._loop.later(0.1, self._listen)
            return
        if not is_alive(state_path("mini.sock")):
            tidy_sockets()
        self._loop.spawn(self._host(Presentation(self._loop, ends, self._workers)))

    async def _host(self, presentation: Presentation) -> None:
        self._retirement.cancel()
        self._connections += 1
        await presentation.peer.closed
        presentation.leave()
        self._connections -= 1
        if not self._connections:
            self._retirement = self._schedule_retirement()

    def _schedule_retirement(self) -> Timer:
        return self._loop.later(IDLE_EXIT_S, lambda: self.retired.resolve(None))


# --- Workers ---
# A worker is a subprocess whose stdin and stdout are its connection. Closing that is how the server dismisses it, and
# how each learns that the other has died. The server never restarts a worker. It hangs up on the worker's presentations
# instead: they attach again, as they must when the server itself dies, and attaching starts a worker.

GRACE_S = 1  # Between closing a worker's pipe and killing it.


class Worker:
    """Owns one session's process, and knows the presentations that are attached to it."""

    def __init__(self, loop: Loop, session: SessionInfo, command: list[str], options: AttachOptions) -> None:
        self.session = session
        self.presentations: dict[str, Presentation] = {}
        self.gained_presentation = Signal()
        self._loop = loop
        self._log_start = len(read_log())
        self._process, ends = start_process(command, options)
        self.peer = Peer(loop, ends, "worker", relay=self._relay)
        self.peer.provide(CATALOG, Catalog())

    async def open_session(self, choices: Choices) -> None:
        """Returns once the journal is open, or raises why it is not."""
        worker = self.peer.use(WORKER)
        if choices:
            await worker.describe(state_path(), self.session["path"], self.session["cwd"], choices)
        else:  # Someone's own worker may take no more than these.
            await worker.describe(state_path(), self.session["path"], self.session["cwd"])

    def _relay(self, event: EventFrame) -> None:
        """An addressed event crosses once, to its presentation. Any other goes to all."""
        for presentation in self.presentations.values():
            if event.get("to", presentation.id) == presentation.id:
                presentation.relay(event)

    def add(self, presentation: Presentation) -> None:
        self.presentations[presentation.id] = presentation
        self.gained_presentation.fire()

    def has_screen(self) -> bool:
        return any(presentation.options.get("screen") for presentation in self.presentations.values())

    def remove(self, presentation: Presentation) -> None:
        del self.presentations[presentation.id]
        self._loop.spawn(self._detach(presentation.id))

    async def _detach(self, presentation_id: str) -> None:
        """Otherwise the worker would go on making events for a presentation that has left."""
        with suppress(Failure):
            await self.peer.use(WORKER).detach(presentation_id)

    async def see_out(self, reason: str) -> None:
        """Once the pipe has closed. With nobody attached the worker was dismissed, and may first stop its command."""
        if self.presentations:
            self._report_loss(reason)
        elif await self._exits_in_time():
            return
        self._process.kill()
        await self._exits_in_time()

    def _report_loss(self, reason: str) -> None:
        last_words = read_log()[self._log_start :].strip().rpartition(b"\n")[2]
        if last_words:
            reason += f" ({last_words[:300].decode(errors='replace')})"
        for presentation in self.presentations.values():
            presentation.peer.send(SESSIONS.event({"type": "worker_lost", "reason": reason}))
            self._loop.soon(presentation.peer.close)  # After their pending calls have been failed.

    async def _exits_in_time(self) -> bool:
        deadline = self._loop.time() + GRACE_S
        while self._process.poll() is None and self._loop.time() < deadline:
            await self._loop.sleep(0.02)
        return self._process.returncode is not None


class Workers:
    """Owns the table of workers: at most one for each session."""

    def __init__(self, loop: Loop, default_command: list[str]) -> None:
        self._loop = loop
        self._default_command = default_command
        self._by_session: dict[str, Worker] = {}

    def worker_for(self, session: SessionInfo, options: AttachOptions) -> Worker:
        if session["id"] not in self._by_session:
            worker = Worker(self._loop, session, options.get("command", self._default_command), options)
            self._by_session[session["id"]] = worker
            self._loop.spawn(self._supervise(worker))
        return self._by_session[session["id"]]

    async def _supervise(self, worker: Worker) -> None:
        reason = await worker.peer.closed
        del self._by_session[worker.session["id"]]
        await worker.see_out(reason)

    def sessions(self) -> list[SessionInfo]:
        return [worker.session for worker in self._by_session.values()]

    def shared_in(self, cwd: str) -> Worker | None:
        """The newest that a terminal has open in a directory."""
        for worker in reversed(self._by_session.values()):
            has_terminal = any(not each.options.get("print") for each in worker.presentations.values())
            if has_terminal and worker.session["cwd"] == cwd:
                return worker
        return None


def start_process(command: list[str], options: AttachOptions) -> tuple[subprocess.Popen[bytes], tuple[int, int]]:
    """Start a worker as its presentation would have. Returns it, and the pipes from it and to it."""
    try:
        with open(open_log(), "wb") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=options.get("env"),
                umask=options.get("umask", -1),
                preexec_fn=open_files_setter(options.get("openFiles")),
                start_new_session=True,  # Out of reach of a Ctrl+C that is meant for `--serve`.
            )
        assert process.stdout and process.stdin
        with process.stdout, process.stdin:
            return process, (os.dup(process.stdout.fileno()), os.dup(process.stdin.fileno()))
    except (OSError, ValueError, IndexError, OverflowError, subprocess.SubprocessError) as error:
        raise Failure(f"Cannot start a worker: {error}.") from None


def open_files_setter(wanted: int | None) -> Callable[[], None] | None:
    """None if there is nothing to change, as is usual, which lets Popen start the process sooner."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if wanted is None or wanted == soft:
        return None

    def set_limit() -> None:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, max(wanted, hard)))
        except (OSError, ValueError):  # Only root may raise the hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    return set_limit


def read_log() -> bytes:
    with suppress(OSError), open(state_path("server.log"), "rb") as log:
        return log.read()
    return b""


# The lesson ends here.

# --- Stored sessions ---
# A journal is sessions/FOLDER/ID.jsonl, with a folder for each directory. The server reads only its first line.

MAX_HEADER_BYTES = 1 << 16


class Header(TypedDict):
    cwd: str
    createdAt: int
    title: str


def real_directory(cwd: str) -> str:
    if not os.path.isabs(cwd) or "\0" in cwd:
        raise Failure(f"The directory must be an absolute path, not {cwd[:200]!r}.")
    return os.path.realpath(cwd)


def folder_of(cwd: str) -> str:
    return state_path("sessions", folder_name(cwd))


def folder_name(cwd: str) -> str:
    """Short and legal for any directory. Two directories could share one, so the header has the last word."""
    label = "".join(character for character in os.path.basename(cwd) if character.isascii() and character.isalnum())
    return f"{label[:32]}-{zlib.crc32(cwd.encode(errors='surrogateescape')):08x}"


def new_session(session_id: str, cwd: str) -> SessionInfo:
    path = os.path.join(folder_of(cwd), f"{session_id}.jsonl")
    return {"id": session_id, "path": path, "cwd": cwd, "createdAt": now_ms(), "updatedAt": now_ms(), "title": ""}


def files_in(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise Failure(f"Cannot list {folder}: {error.strerror}.") from None


def journals(cwd: str | None) -> list[os.DirEntry[str]]:
    """Those of one directory, or of all."""
    if cwd:
        files = files_in(folder_of(cwd))
    else:
        files = [file for folder in files_in(state_path("sessions")) for file in files_in(folder.path)]
    return [file for file in files if file.name.endswith(".jsonl") and file.is_file()]


def read_header(path: str) -> Header | None:
    try:
        with open(path, "rb") as file:
            header: Header = from_json(file.readline(MAX_HEADER_BYTES).decode("utf-8-sig"))
        validate(header, Header, path)
    except (OSError, ValueError, RecursionError, Failure):
        return None
    return header


def session_info(journal: os.DirEntry[str], askers_cwd: str | None) -> SessionInfo:
    updated_at = journal.stat().st_mtime_ns // 1_000_000
    header = read_header(journal.path)
    if not header:
        header = {"cwd": "", "createdAt": updated_at, "title": "(its first line is unreadable)"}
    return {
        "id": journal.name.removesuffix(".jsonl"),
        "path": journal.path,
        "cwd": directory_of(os.path.dirname(journal.path), header["cwd"], askers_cwd),
        "createdAt": header["createdAt"],
        "updatedAt": updated_at,
        "title": header["title"],
    }


def directory_of(folder: str, in_header: str, askers_cwd: str | None) -> str:
    """The header's, unless the journal has been moved to another's folder or the header is damaged."""
    if in_header and folder_name(in_header) == os.path.basename(folder):
        return in_header
    if askers_cwd and folder_of(askers_cwd) == folder:
        return askers_cwd
    with suppress(OSError), open(os.path.join(folder, "directory"), "rb") as file:
        return os.fsdecode(file.read())
    return in_header


def stored_sessions(cwd: str | None, used_at: Callable[[str], float] = os.path.getmtime) -> Iterator[SessionInfo]:
    """Most recently used first. Lazy, so that `--continue` opens one file however many there are."""
    for journal in sorted(journals(cwd), key=lambda file: used_at(file.path), reverse=True):
        if journal.stat().st_size:
            session = session_info(journal, cwd)
            if not cwd or session["cwd"] == cwd:
                yield session


def find_session(prefix: str, cwd: str, open_sessions: list[SessionInfo], create: bool) -> SessionInfo:
    """The one session whose id starts so. An open one may have no journal yet."""
    if not re.fullmatch(r"[\w-]{1,64}", prefix):  # With `create` it would become a file name.
        raise Failure(f"No session {prefix[:80]!r}: that is not a session id. `mini --list` shows them.")
    stored = [session_info(journal, cwd) for journal in journals(None) if journal.name.startswith(prefix)]
    matches = {session["id"]: session for session in stored + open_sessions if session["id"].startswith(prefix)}
    if not matches and create:
        return new_session(prefix, cwd)
    if not matches:
        raise Failure(f"No session {prefix!r}. `mini --list` shows this directory's sessions.")
    if len(matches) > 1 and prefix not in matches:
        raise Failure(f"{len(matches)} sessions start with {prefix!r}; give more of the id.")
    session = matches[min(matches)]
    if not session["cwd"]:
        raise Failure(f"The first line of {session['path']} is unreadable. Open it from its own directory.")
    if not os.path.isdir(session["cwd"]) and os.path.isdir(cwd) and session not in open_sessions:
        return move_session(session, cwd)
    return session


def move_session(session: SessionInfo, cwd: str) -> SessionInfo:
    """Only the file moves. The worker sees that its directory is not the journal's, and does the rest."""
    if is_locked(session["path"]):
        raise Failure(OPEN_ELSEWHERE)
    moved: SessionInfo = {**session, "cwd": cwd, "path": new_session(session["id"], cwd)["path"]}
    try:
        os.makedirs(folder_of(cwd), 0o700, exist_ok=True)
        with open(os.path.join(folder_of(cwd), "directory"), "wb", opener=open_private) as file:
            file.write(os.fsencode(cwd))
        os.rename(session["path"], moved["path"])
    except OSError as error:
        raise Failure(f"Cannot move the session from {session['cwd']}: {error.strerror}.") from None
    for mark in ("used", "unseen"):
        remove_mark(session, mark)
    return moved


# --- Marks ---
# Empty files beside a journal. The time of ID.used is when a presentation last came or a terminal last left. It decides
# what `--continue` opens, because by the journals' own times that would be a `mini -p` that a terminal's command ran.
# ID.unseen says that a run ended with no screen attached. Marks are hints, so a failure to make one is ignored.


def mark_path(journal_path: str, mark: str) -> str:
    return f"{journal_path.removesuffix('.jsonl')}.{mark}"


def set_mark(session: SessionInfo, mark: str) -> None:
    with suppress(OSError):
        os.makedirs(state_path("sessions"), 0o700, exist_ok=True)
        os.makedirs(os.path.dirname(session["path"]), 0o700, exist_ok=True)
        with open(mark_path(session["path"], mark), "w", opener=open_private) as file:
            now = time.time_ns()  # The file system's own clock is too coarse to order two quick commands.
            os.utime(file.fileno(), ns=(now, now))


def remove_mark(session: SessionInfo, mark: str) -> None:
    with suppress(OSError):
        os.unlink(mark_path(session["path"], mark))


def note_arrival(session: SessionInfo, options: AttachOptions) -> None:
    if options.get("print") or os.path.exists(session["path"]):
        set_mark(session, "used")
    if options.get("screen"):
        remove_mark(session, "unseen")


def note_departure(session: SessionInfo, options: AttachOptions, unseen: bool) -> None:
    if not os.path.exists(session["path"]):
        remove_mark(session, "used")
    elif not options.get("print"):
        set_mark(session, "used")
        if unseen:
            set_mark(session, "unseen")


def latest_session(cwd: str) -> SessionInfo | None:
    def used_at(journal_path: str) -> float:
        with suppress(OSError):
            return os.path.getmtime(mark_path(journal_path, "used"))
        return os.path.getmtime(journal_path)

    return next(stored_sessions(cwd, used_at), None)


def take_unseen(cwd: str) -> Iterator[str]:
    """The flags that open each session whose run ended unseen. Each is given only once."""
    for file in files_in(folder_of(cwd)):
        session_id, _, mark = file.name.partition(".")
        if mark == "unseen":
            latest = latest_session(cwd)
            remove_mark(new_session(session_id, cwd), "unseen")
            yield "--continue" if latest and latest["id"] == session_id else f"--session {session_id}"


# --- The election ---
# Each server has servers/NAME.sock, and holds a lock on NAME.lock for as long as it lives. A lock dies with its holder,
# and can be seen from another sandbox or host, so that is how the living are told from the dead. mini.sock is a link to
# one of the living, for plain clients. All of these change only under one more lock, which is held for a moment.


class Office(NamedTuple):
    """What the winner of an election holds."""

    lock: int
    listener: socket.socket


def elect() -> Office | None:
    """None if these surroundings have a server already."""
    check_state_folder()
    try:
        make_state_folder()
        path = socket_path()
        with election_lock():
            if is_alive(path):
                return None
            remove_the_dead()
            office = take_office(path)
            link_plain_socket()
            return office
    except OSError as error:
        reason = f"{error.strerror or error}. Set MINI_HOME to a folder that you can write to"
        raise Failure(f"Cannot use the state folder {state_path()}: {reason}.") from None


def make_state_folder() -> None:
    os.makedirs(state_path(), 0o700, exist_ok=True)
    mode = os.stat(state_path()).st_mode
    if mode & 0o077 and not mode & stat.S_ISVTX:  # Never a folder like /tmp.
        os.chmod(state_path(), mode & 0o700)
    os.makedirs(state_path("servers"), 0o700, exist_ok=True)


@contextmanager
def election_lock() -> Iterator[None]:
    with open(state_path("election.lock"), "w", opener=open_private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def lock_beside(path: str) -> str:
    return f"{os.path.splitext(path)[0]}.lock"


def is_alive(socket_file: str) -> bool:
    """A server whose socket was deleted counts as dead. It serves those it has, and another takes its name."""
    return os.path.exists(socket_file) and is_locked(lock_beside(os.path.realpath(socket_file)))


def is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def remove_the_dead() -> None:
    for file in files_in(state_path("servers")):
        if not is_alive(f"{os.path.splitext(file.path)[0]}.sock"):
            os.unlink(file.path)


def take_office(path: str) -> Office:
    lock = open_private(lock_beside(path), os.O_RDWR)
    fcntl.flock(lock, fcntl.LOCK_EX)
    listener = socket.socket(socket.AF_UNIX)
    at_socket(path, listener.bind)
    os.chmod(path, 0o600)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return Office(lock, listener)


def link_plain_socket() -> None:
    """It stays with its server while that lives. Then it goes to another, this process's own if possible."""
    link = state_path("mini.sock")
    if is_alive(link):
        return
    with suppress(FileNotFoundError):
        os.unlink(link)
    for path in (socket_path(), *(file.path for file in files_in(state_path("servers")))):
        if path.endswith(".sock") and is_alive(path):
            os.symlink(os.path.relpath(path, state_path()), link)
            return


def tidy_sockets() -> None:
    with suppress(OSError, Failure), election_lock():  # The state folder may be gone.
        remove_the_dead()
        link_plain_socket()


# --- Starting ---


def serve(office: Office, worker_command: list[str]) -> None:
    if "MINI_HOME" in os.environ:
        os.environ["MINI_HOME"] = state_path()  # It may be relative to the directory that is about to be left.
    os.chdir("/")
    loop = Loop()
    office.listener.listen(socket.SOMAXCONN)  # Again, so that a client asking who listens is told of this process.
    server = Server(loop, office.listener, worker_command)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.on_signal(number, lambda: server.retired.resolve(None))
    loop.run(server.retired)
    office.listener.close()
    os.close(office.lock)
    tidy_sockets()


def serve_in_foreground(worker_command: list[str]) -> None:
    office = elect()
    if not office:
        raise Failure(f"A server is already running at {socket_path()}.")
    serve(office, worker_command)


def start_detached(worker_command: list[str]) -> None:
    """Fork a server from this presentation, unless one is running.

    A fork skips an interpreter's start. The socket listens before the fork, so the presentation can connect at once,
    and it is the presentation that reports a bad state folder.
    """
    office = elect()
    if not office:
        return
    middle = os.fork()
    if middle:
        os.close(office.lock)
        office.listener.close()
        with suppress(ChildProcessError):  # If SIGCHLD is ignored, there is nothing to wait for.
            os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        if not os.fork():  # A second fork makes the server nobody's child.
            forget_parent(keep=(office.lock, office.listener.fileno()))
            serve(office, worker_command)
    except BaseException as error:
        explain(error)
    finally:
        os._exit(0)  # Never return into the presentation's stack.


def forget_parent(keep: tuple[int, ...]) -> None:
    """Drop the presentation's terminal, descriptors and signal handlers."""
    gc.freeze()  # Collecting one of its files would close a descriptor number that is the server's by then.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT, signal.SIGQUIT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    first = 3
    for fd in sorted(keep):
        os.closerange(first, fd)
        first = fd + 1
    os.closerange(first, max(first, min(os.sysconf("SC_OPEN_MAX"), 1 << 16)))
