"""The server: it finds sessions, keeps one worker for each that is attached, and routes frames between the two.

It holds nothing that matters: kill it, and the next presentation starts another.

Sections, each using only those above it:
    Stored sessions, Workers, Routing, Election and start
"""

from __future__ import annotations

import fcntl
import gc
import os
import re
import signal
import socket
import stat
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mini_proto import (
    PROTOCOL,
    SESSIONS,
    WORKER,
    Connection,
    Failure,
    Future,
    Loop,
    Peer,
    at_socket,
    from_json,
    new_id,
    now_ms,
    open_log,
    open_private,
    report_bug,
    state_path,
)

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from mini_proto import AttachOptions, Json, SessionInfo, Timer

# --- Stored sessions ---
# sessions/FOLDER/ID.jsonl, with a folder for each directory. The server reads only a journal's first line.

MAX_HEADER_BYTES = 1 << 16


def folder_of(cwd: str) -> str:
    """Short and legal for any directory. Two directories could share one, so the header has the last word."""
    label = "".join(c for c in os.path.basename(cwd) if c.isascii() and c.isalnum())[:32]
    return state_path("sessions", f"{label}-{zlib.crc32(os.fsencode(cwd)):08x}")


def files_in(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise Failure(f"Cannot list {folder}: {error.strerror}.") from None


def journals(cwd: str | None) -> list[os.DirEntry[str]]:
    folders = [folder_of(cwd)] if cwd else [folder.path for folder in files_in(state_path("sessions"))]
    return [file for folder in folders for file in files_in(folder) if file.name.endswith(".jsonl") and file.is_file()]


def session_info(journal: os.DirEntry[str], cwd: str | None) -> SessionInfo:
    """`cwd` is the asker's directory. It stands in for a damaged header's, if the folder agrees."""
    used = journal.stat().st_mtime_ns // 1_000_000
    info: SessionInfo = {
        "id": journal.name.removesuffix(".jsonl"),
        "path": journal.path,
        "cwd": "",
        "createdAt": used,
        "updatedAt": used,
        "title": "(its first line is unreadable)",
    }
    try:
        with open(journal.path, "rb") as file:
            header = from_json(file.readline(MAX_HEADER_BYTES).decode("utf-8-sig"))
        info["createdAt"], info["title"], info["cwd"] = int(header["createdAt"]), header["title"], str(header["cwd"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        info["cwd"] = cwd if cwd and os.path.dirname(journal.path) == folder_of(cwd) else ""
    return info


def stored_sessions(cwd: str | None) -> Iterator[SessionInfo]:
    """Most recently used first. Lazy, so that `--continue` opens one file however many there are."""
    for journal in sorted(journals(cwd), key=lambda file: file.stat().st_mtime_ns, reverse=True):
        if journal.stat().st_size and (info := session_info(journal, cwd))["cwd"] == (cwd or info["cwd"]):
            yield info


def new_session(session_id: str, cwd: str) -> SessionInfo:
    path = os.path.join(folder_of(cwd), f"{session_id}.jsonl")
    return {"id": session_id, "path": path, "cwd": cwd, "createdAt": now_ms(), "updatedAt": now_ms(), "title": ""}


def real_directory(cwd: str) -> str:
    if not os.path.isabs(cwd) or "\0" in cwd:
        raise Failure(f"The directory must be an absolute path, not {cwd[:200]!r}.")
    return os.path.realpath(cwd)


# --- Workers ---

GRACE_S = 1  # Between closing a worker's pipe and killing it.


if TYPE_CHECKING:
    Process = tuple[int, int, int]  # A worker's id, and the pipes from it and to it.


def spawn_worker(options: AttachOptions) -> Process:
    """With the interpreter, environment and umask of the presentation that asked for it."""
    log = open_log()
    (reader, its_stdout), (its_stdin, writer) = os.pipe(), os.pipe()
    stdio, own_umask = (its_stdin, its_stdout, log), os.umask(0o077)
    try:
        os.umask(options.get("umask", own_umask))
        actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(stdio)]
        command, env = options["command"], options.get("env", os.environ)
        return os.posix_spawnp(command[0], command, env, file_actions=actions), reader, writer
    except (OSError, ValueError, TypeError, LookupError, OverflowError) as error:
        os.close(reader)
        os.close(writer)
        raise Failure(f"Cannot start a worker: {error}.") from None
    finally:
        os.umask(own_umask)
        for fd in stdio:
            os.close(fd)


def reap(pid: int, wait: bool = False) -> bool:
    """Says whether the process is gone. One that had a head start is not a child, so it can only be probed."""
    try:
        return os.waitpid(pid, 0 if wait else os.WNOHANG) != (0, 0)
    except ChildProcessError:
        with suppress(OSError):
            os.kill(pid, 0)
            return False
    return True


def read_log() -> bytes:
    with suppress(OSError), open(state_path("server.log"), "rb") as log:
        return log.read()
    return b""


class WorkerProcess:
    """One session's process, and the presentations attached to it."""

    def __init__(self, loop: Loop, session: SessionInfo, process: Process) -> None:
        self.session = session
        self.presentations: dict[str, Presentation] = {}
        self._loop = loop
        self._pid, reader, writer = process
        self._log_start = len(read_log())
        self.peer = Peer(loop, Connection(loop, reader, writer), "worker")
        self.peer.relay = self._relay

    def _relay(self, event: Json, line: bytes) -> None:
        """An addressed event crosses once, to its presentation; any other goes to all. The bytes pass unchanged."""
        everyone = self.presentations
        for name in [event["to"]] if "to" in event else everyone:
            if name in everyone:
                everyone[name].peer.connection.write(line + b"\n")

    async def supervise(self, forget: Callable[[], object]) -> None:
        """Wait until the pipe closes, for any reason, then see the process out."""
        reason = await self.peer.closed
        forget()
        died = bool(self.presentations)  # Otherwise it was dismissed, and may finish a write.
        for presentation in self.presentations.values():
            presentation.peer.send(SESSIONS.event({"type": "worker_lost", "reason": reason + self._last_words()}))
            self._loop.soon(presentation.peer.close)  # After their pending calls have been failed.
        if died or not await self._exits_within(GRACE_S):
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
            await self._exits_within(GRACE_S)

    async def _exits_within(self, seconds: int) -> bool:
        for _ in range(50 * seconds):
            if reap(self._pid):
                return True
            await self._loop.sleep(0.02)
        return False

    def _last_words(self) -> str:
        lines = read_log()[self._log_start :].strip().splitlines()
        return f" ({lines[-1][:300].decode(errors='replace')})" if lines else ""


# --- Routing ---

IDLE_EXIT_S = 10  # Outlasts a quick restart of the last presentation.


class Catalog:
    """The `sessions` service as a worker sees it."""

    async def list(self, cwd: str | None = None) -> list[SessionInfo]:
        return list(stored_sessions(cwd and real_directory(cwd)))

    async def attach(
        self, session_id: str | None, cwd: str, presentation_id: str, options: AttachOptions | None = None
    ) -> str:
        raise Failure("Only a presentation can attach.")

    async def suspend(self) -> None:
        raise Failure("Only a presentation can suspend.")


class Presentation(Catalog):
    """One connection to the socket: its own `sessions` service, and its route to a worker."""

    def __init__(
        self, peer: Peer, worker_for: Callable[[str | None, str, AttachOptions], WorkerProcess], loop: Loop
    ) -> None:
        self.peer = peer
        self.id = ""
        self.worker: WorkerProcess | None = None
        self.invites_others = False
        self._worker_for, self._loop = worker_for, loop
        peer.provide(SESSIONS, self)
        peer.forward = self._forward

    async def _forward(self, method: str, args: list[Any]) -> Any:
        """The routing rule's other half: what the server does not provide goes to the attached worker."""
        offered = [name for name in self.worker.peer.announced if name != WORKER.name] if self.worker else []
        if self.worker and method.partition(".")[0] in offered:
            return await self.worker.peer.call(method, args, sender=self.id)
        theirs = f"the worker has {offered}" if self.worker else "no worker is attached (call sessions.attach)"
        raise Failure(f"No service provides {method}: the server has {list(self.peer.provided)}, and {theirs}.")

    async def attach(
        self, session_id: str | None, cwd: str, presentation_id: str, options: AttachOptions | None = None
    ) -> str:
        options = options or {}
        if options.get("protocol", PROTOCOL) != PROTOCOL:
            raise Failure(
                f"The running server speaks protocol {PROTOCOL}, and this client {options['protocol']}. "
                f"Close every other mini, wait {IDLE_EXIT_S} s, and try again."
            )
        if not 0 < len(presentation_id) <= 200:
            raise Failure("A presentation id has 1 to 200 characters.")
        worker = self._worker_for(session_id, real_directory(cwd), options)
        if worker.presentations.get(presentation_id, self) is not self:
            raise Failure(f"The presentation id {presentation_id!r} is already attached.")
        self.leave(dismiss=worker is not self.worker)
        self.id, self.worker, self.invites_others = presentation_id, worker, not options.get("print")
        worker.presentations[self.id] = self
        try:
            # Answered once the journal is open, or with why it is not.
            await worker.peer.use(WORKER).describe(state_path(), worker.session["path"], worker.session["cwd"])
        except BaseException:
            if self.worker is worker:
                self.leave()
            raise
        return worker.session["id"]

    async def suspend(self) -> None:
        self.peer.excused = True

    def leave(self, dismiss: bool = True) -> None:
        worker, self.worker = self.worker, None
        if not worker:
            return
        del worker.presentations[self.id]
        if worker.presentations or not dismiss:
            self._loop.spawn(self._detach(worker))
        else:
            worker.peer.close()

    async def _detach(self, worker: WorkerProcess) -> None:
        with suppress(Failure):
            await worker.peer.use(WORKER).detach(self.id)


class Server:
    """Owns the listening socket and the table of workers."""

    def __init__(self, loop: Loop, listener: socket.socket, worker_command: list[str], spare: Process | None) -> None:
        self.retired: Future[None] = Future()
        self._loop, self._listener = loop, listener
        self._worker_command, self._spare = worker_command, spare
        self._workers: dict[str, WorkerProcess] = {}
        self._connections = 0
        self._retirement = self._schedule_retirement()
        self._listen()

    def _schedule_retirement(self) -> Timer:
        return self._loop.later(IDLE_EXIT_S, lambda: self.retired.resolve(None))

    def _listen(self) -> None:
        self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            with self._listener.accept()[0] as accepted:
                connection = Connection.over(self._loop, accepted)
        except OSError:  # Most likely out of descriptors: pause, rather than spin.
            self._loop.unwatch(self._listener.fileno())
            self._loop.later(0.1, self._listen)
        else:
            self._loop.spawn(self._host(Peer(self._loop, connection, "presentation")))

    async def _host(self, peer: Peer) -> None:
        self._retirement.cancel()
        self._connections += 1
        presentation = Presentation(peer, self._worker_for, self._loop)
        await peer.closed
        presentation.leave()
        self._connections -= 1
        if not self._connections:
            self._retirement = self._schedule_retirement()

    def _worker_for(self, session_id: str | None, cwd: str, options: AttachOptions) -> WorkerProcess:
        try:
            session = self._choose(cwd, options) if session_id is None else self._find(session_id, cwd, options)
            if session["id"] not in self._workers:
                worker = self._workers[session["id"]] = WorkerProcess(self._loop, session, self._process_for(options))
                worker.peer.provide(SESSIONS, Catalog())
                self._loop.spawn(worker.supervise(forget=lambda: self._workers.pop(session["id"])))
        except OSError as error:
            raise Failure(f"Cannot open the session: {error}.") from None
        return self._workers[session["id"]]

    def _process_for(self, options: AttachOptions) -> Process:
        if (spare := self._spare) and options.get("headStart") == spare[0]:
            self._spare = None
            return spare
        return spawn_worker({"command": self._worker_command, **options})

    def _choose(self, cwd: str, options: AttachOptions) -> SessionInfo:
        if options.get("latest") and (latest := next(stored_sessions(cwd), None)):
            return latest
        if options.get("join"):
            for worker in reversed(self._workers.values()):
                if worker.session["cwd"] == cwd and any(p.invites_others for p in worker.presentations.values()):
                    return worker.session
        return new_session(new_id(), cwd)

    def _find(self, prefix: str, cwd: str, options: AttachOptions) -> SessionInfo:
        if prefix in self._workers:
            return self._workers[prefix].session
        if not re.fullmatch(r"[\w-]{1,64}", prefix):  # With `create` it would become a file name.
            raise Failure(f"No session {prefix[:80]!r}: that is not a session id. `mini --list` shows them.")
        stored = [session_info(journal, cwd) for journal in journals(None) if journal.name.startswith(prefix)]
        live = [worker.session for name, worker in self._workers.items() if name.startswith(prefix)]
        matches = {session["id"]: session for session in stored + live}
        if not matches and options.get("create"):
            return new_session(prefix, cwd)
        if not matches:
            raise Failure(f"No session {prefix!r}. `mini --list` shows this directory's sessions.")
        if len(matches) > 1:
            raise Failure(f"{len(matches)} sessions start with {prefix!r}; give more of the id.")
        (session,) = matches.values()
        if not session["cwd"]:
            raise Failure(f"The first line of {session['path']} is unreadable. Open it from its own directory.")
        return session


# --- Election and start ---


def elect() -> tuple[int, socket.socket] | None:
    """The lock and the listening socket, or None if another server has them. The lock dies with its holder."""
    try:
        os.makedirs(state_path(), 0o700, exist_ok=True)
        lock = open_private(state_path("mini.lock"), os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return None
        if (mode := os.stat(state_path()).st_mode) & 0o077 and not mode & stat.S_ISVTX:  # Never a folder like /tmp.
            os.chmod(state_path(), mode & 0o700)
        with suppress(FileNotFoundError):
            os.unlink(state_path("mini.sock"))
        listener = socket.socket(socket.AF_UNIX)
        at_socket(listener.bind)
        os.chmod(state_path("mini.sock"), 0o600)
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        reason = f"{error.strerror or error}. Set MINI_HOME to a folder that you can write to"
        raise Failure(f"Cannot use the state folder {state_path()}: {reason}.") from None
    listener.setblocking(False)
    return lock, listener


def serve(listener: socket.socket, worker_command: list[str], spare: Process | None = None) -> None:
    if "MINI_HOME" in os.environ:
        os.environ["MINI_HOME"] = state_path()  # It may be relative to the directory that is about to be left.
    os.chdir("/")
    path = state_path("mini.sock")
    ours = os.stat(path)
    loop = Loop()
    listener.listen(socket.SOMAXCONN)  # Again, so that a client asking who listens is told of this process.
    server = Server(loop, listener, worker_command, spare)
    gc.enable()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.on_signal(number, lambda: server.retired.resolve(None))
    loop.run(server.retired)
    with suppress(OSError):
        if os.path.samestat(os.stat(path), ours):  # The folder may have been replaced, and have a new server.
            os.unlink(path)


def serve_in_foreground(worker_command: list[str]) -> int:
    if not (won := elect()):
        raise Failure(f"A server is already running at {state_path('mini.sock')}.")
    serve(won[1], worker_command)
    return 0


def start_detached(worker_command: list[str], spare: Process | None) -> bool:
    """Fork a server from this presentation and give it the spare worker. Returns False if one is running already.

    A fork skips an interpreter's start. The socket listens before the fork, so the presentation can connect at once,
    and it is the presentation that reports a bad state folder.
    """
    if not (won := elect()):
        return False
    lock, listener = won
    if middle := os.fork():
        os.close(lock)
        listener.close()
        reap(middle, wait=True)
        return True
    try:
        os.setsid()
        if not os.fork():  # A second fork makes the server nobody's child.
            forget_parent(keep=(lock, listener.fileno(), *(spare[1:] if spare else ())))
            serve(listener, worker_command, spare)
    except BaseException as error:
        report_bug(error)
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
    for fd in map(int, os.listdir("/dev/fd")):
        if fd > 2 and fd not in keep:
            with suppress(OSError):  # One of them was the listing's own.
                os.close(fd)
