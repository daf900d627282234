"""Real processes in a scratch home: a server, clients on its socket, the command line, and terminals."""

import compileall
import fcntl
import itertools
import json
import os
import pty
import re
import select
import shlex
import shutil
import signal
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from contextlib import suppress
from pathlib import Path

from scripted import Model, Say, use

PROJECT = Path(__file__).resolve().parent.parent
CHAT, MESSAGES, RESPONSES = APIS = ("openai-completions", "anthropic-messages", "openai-responses")
KEY = "sk-test-0123456789abcdef"
LINUX = sys.platform == "linux"
PATIENCE_S = 60  # For any one wait. It is there to end a hang, and measures nothing.


def eventually(check, describe=lambda: "", patience=20):
    """The first true value of `check()`. The limit is there to end a hang; it measures nothing."""
    deadline = time.monotonic() + patience
    while not (value := check()):
        assert time.monotonic() < deadline, f"never happened\n{describe()}"
        time.sleep(0.01)
    return value


def finish(loop, awaitable, patience=20):
    """`loop.run`, with a deadline."""

    def give_up():
        raise AssertionError("the loop never finished")

    timer = loop.later(patience, give_up)
    try:
        return loop.run(awaitable)
    finally:
        timer.cancel()


def process_table():
    """{pid: (parent, command line)} of what is running."""
    if not LINUX:
        command = ["ps", "-Aww", "-o", "pid=,ppid=,stat=,args="]
        rows = subprocess.check_output(command, text=True, errors="replace", timeout=PATIENCE_S)
        fields = (row.split(None, 3) for row in rows.splitlines())
        return {int(f[0]): (int(f[1]), f[3]) for f in fields if len(f) == 4 and not f[2].startswith("Z")}
    table = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError):  # It has just ended.
            state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            words = Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0").replace(b"\0", b" ")
            if state != b"Z":
                table[int(pid)] = (int(parent), words.decode(errors="replace"))
    return table


def running(pid):
    return pid in process_table()


def is_reaped(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def peak_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def certified(box, name):
    """Give the box a scripted model behind TLS, for the `name` "IP:…" or "DNS:…". Returns the certificate's path."""
    pem, key = box.root / "cert.pem", box.root / "key.pem"
    make = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName={name}"
    subprocess.run([*make.split(), "-out", pem, "-keyout", key], check=True, capture_output=True, timeout=PATIENCE_S)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key)
    box.model.close()
    box.model = Model(context)
    return pem


def worker_after(code):
    """The command for a real worker that runs `code` first."""
    start = f"import sys; sys.path.append({str(PROJECT)!r}); {code}; import mini_worker; mini_worker.main()"
    return [sys.executable, "-I", "-c", start]


SHORT_SLEEPS = (  # For `worker_after`: a retry's wait passes a thousand times faster.
    "from mini_proto import Loop; sleep = Loop.sleep; Loop.sleep = lambda loop, seconds: sleep(loop, seconds / 1000)"
)


def python_after(code):
    """For `inside`: runs `python FILE ARGUMENTS` as it would run anyway, but `code` first."""
    place = "import os, runpy, sys; del sys.argv[:2]; sys.path[0] = os.path.dirname(sys.argv[0])"
    return [sys.executable, "-c", f"{code}\n{place}; runpy.run_path(sys.argv[0], run_name='__main__')"]


def said(message):
    return "".join(block.get("text", "") for block in message["content"])


def check_history(request):
    """What a strict provider demands of a request, on any of the three APIs."""
    body, steps = request.body, []
    json.dumps(body, ensure_ascii=False).encode()  # Raises on a lone surrogate.
    for item in body.get("messages") or body["input"]:
        content = item.get("content")
        parts = content if isinstance(content, list) and "type" not in item else []
        calls = [(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in item.get("tool_calls", ())]
        calls += [(p["id"], p["name"], json.dumps(p["input"])) for p in parts if p["type"] == "tool_use"]
        results = [p["tool_use_id"] for p in parts if p["type"] == "tool_result"]
        if item.get("type") == "function_call":
            calls.append((item["call_id"], item["name"], item["arguments"]))
        if item.get("role") == "tool" or item.get("type") == "function_call_output":
            results.append(item.get("tool_call_id") or item["call_id"])
        assert calls or results or item.get("type") == "reasoning" or str(content or "").strip(), item
        assert all(part["text"].strip() for part in parts if part["type"] == "text")
        steps.append((calls, results))
    owed, seen = set(), set()
    for calls, results in steps:
        assert calls or results or not owed, "a call with no result"
        for call_id, name, arguments in calls:
            assert call_id and call_id not in seen and name and isinstance(json.loads(arguments), dict)
            seen.add(call_id)
            owed.add(call_id)
        for call_id in results:
            owed.remove(call_id)
    assert not owed, "a call with no result"


def output_of(process, stdin=None):
    """What a process prints, up to its end."""
    return process.communicate(stdin, timeout=PATIENCE_S)[0]


class Wire:
    """A presentation on a bare socket. It shares no code with mini."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.connect(str(path))
        except OSError:
            self.socket.close()
            raise
        self.id, self.frames, self.replies, self.open = os.urandom(4).hex(), [], {}, True
        self.answers_pings = True
        self._numbers, self._arrived = itertools.count(1), threading.Condition()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        with suppress(OSError, ValueError), self.socket, self.socket.makefile("rb", 1 << 18) as lines:
            for frame in map(json.loads, lines):
                with self._arrived:
                    self.frames.append(frame)
                    self.replies[frame.get("id")] = frame
                    self._arrived.notify_all()
                if frame["kind"] == "ping" and self.answers_pings:
                    self.send(frame)
        with self._arrived:
            self.open = False
            self._arrived.notify_all()

    def send(self, frame):
        with suppress(OSError):
            self.socket.sendall(frame if isinstance(frame, bytes) else json.dumps(frame).encode() + b"\n")

    def start(self, method, *args):
        self.send({"kind": "call", "id": (number := next(self._numbers)), "method": method, "args": args})
        return number

    def finish(self, number):
        with self._arrived:
            self._arrived.wait_for(lambda: number in self.replies or not self.open, PATIENCE_S)
        assert number in self.replies, "no answer came" if self.open else "the connection closed"
        return self.replies[number]

    def call(self, method, *args):
        reply = self.finish(self.start(method, *args))
        assert reply["kind"] == "result", reply
        return reply["result"]

    def refusal(self, method, *args):
        return self.finish(self.start(method, *args))["error"]

    def payloads(self, service):
        return [frame["payload"] for frame in self.frames if frame.get("service") == service]

    def events(self, kind):
        return [payload["event"] for payload in self.payloads("lane") if payload["event"]["type"] == kind]

    def snapshot(self):
        opened = self.call("lane.watch", self.id)
        self.call("lane.unwatch", opened["subscriptionId"])
        return opened["snapshot"]

    def lane(self):
        return self.snapshot()["lane"]

    def messages(self, role):
        return [e["message"] for e in self.lane()["transcript"] if e.get("message", {}).get("role") == role]

    def texts(self, role):
        return [said(message) for message in self.messages(role)]

    def idle(self):
        """How the last operation ended, once none is open."""
        eventually(lambda: not self.lane()["operation"])
        return self.lane().get("lastResult", {}).get("status")

    def go_silent(self):
        self.answers_pings = False
        self.call("sessions.list")  # Any answer to a ping that was under way has left by now.

    def leave(self):
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class Pane:
    """A shell in tmux, for looking at the screen as a person would."""

    def __init__(self, box, line, env):
        self._tmux, self._env = ["tmux", "-u", "-f", os.devnull, "-S", f"{box.root}/tmux{len(box.panes)}"], env
        shell = ["env", "PS1=$ ", "sh", "-i"]  # As one word it would go through the account's login shell, if any.
        self.tmux("new", "-d", "-x", 90, "-y", 28, "-c", box.cwd, *shell, ";", "set", "escape-time", 0)
        self.type(line, "Enter")

    def tmux(self, *words, stdin=None):
        command = [*self._tmux, *map(str, words)]
        return subprocess.check_output(command, input=stdin, env=self._env, encoding="utf-8", timeout=PATIENCE_S)

    def type(self, *keys):
        for key in keys:
            self.tmux("send-keys", key)
        return self

    def paste(self, text):
        self.tmux("load-buffer", "-", ";", "paste-buffer", "-p", stdin=text)
        return self

    def text(self):
        return self.tmux("capture-pane", "-p")

    def shows(self, *texts):
        eventually(lambda: all(text in self.text() for text in texts), lambda: f"{texts} on\n{self.text()}")
        return self

    def close(self):
        """Waits for what ran in it: a presentation that is still there would start the server again."""
        with suppress(subprocess.CalledProcessError):
            shell = int(self.tmux("display", "-p", "#{pane_pid}"))
            inside = [pid for pid, (parent, _) in process_table().items() if parent == shell]
            self.tmux("kill-server")
            eventually(lambda: not any(map(running, inside)))

    def hides(self, text):
        eventually(lambda: text not in self.text(), self.text)
        return self


class Pty:
    """mini on a bare pseudo-terminal, for the benchmark and the soak."""

    def __init__(self, box, *flags):
        self.fd, child = pty.openpty()
        self.resize(120, 40)
        self.process = subprocess.Popen(
            [*box.command, *flags], env=box.env, cwd=box.cwd, pass_fds=[child], preexec_fn=lambda: os.login_tty(child)
        )
        box.children.append(self.process)
        os.close(child)

    def resize(self, columns, lines):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))

    def write(self, text):
        data = memoryview(text.encode())
        while data:
            data = data[os.write(self.fd, data) :]

    def read(self, seconds):
        return os.read(self.fd, 1 << 16) if select.select([self.fd], [], [], seconds)[0] else b""

    def until(self, text):
        recent = b""
        deadline = time.monotonic() + PATIENCE_S
        while text.encode() not in recent:
            data = self.read(PATIENCE_S)
            assert data and time.monotonic() < deadline, f"{text!r} never came"
            recent = recent[-200:] + data

    def close(self):
        self.process.kill()
        self.process.wait(PATIENCE_S)
        os.close(self.fd)


class Box:
    """A home, a working directory and a scripted model. `close` ends every process that was started in it."""

    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="mini", dir="/tmp")).resolve()  # Short enough for a socket.
        self.cwd, self.state = self.root / "work", self.root / ".mini"
        self.cwd.mkdir()
        self.state.mkdir()
        self.model = Model()
        self.command = [sys.executable, str(PROJECT / "mini.py")]
        self.env = {"HOME": str(self.root), "PATH": os.environ["PATH"], "LANG": "C.UTF-8", "TERM": "xterm-256color"}
        self.server, self.children, self.wires, self.panes = None, [], [], []
        self.configure()

    def configure(self, api=CHAT, window=200_000, name="scripted", **fields):
        provider = {"baseUrl": self.model.url, "api": api, "apiKey": KEY}
        provider["models"] = [{"id": "actor", "contextWindow": window}]
        self.providers(**{name: provider | fields})

    def providers(self, **providers):
        (self.state / "models.json").write_text(json.dumps({"providers": providers}))

    def own_copy(self):
        """From now on run a copy of mini, in every role. Returns its folder, for the test to change."""
        copy = self.root / "copy"
        if not copy.exists():
            copy.mkdir()
            for path in PROJECT.glob("mini*.py"):
                shutil.copy(path, copy)
        self.command[-1] = str(copy / "mini.py")
        return copy

    def change_source(self, module, old, new):
        path = self.own_copy() / module
        source = path.read_text()
        assert source.count(old) == 1, f"{module} has {old!r} {source.count(old)} times"
        path.write_text(source.replace(old, new))

    def set_constants(self, **constants):
        """So that no test waits long."""
        missing = set(constants)
        for path in self.own_copy().glob("*.py"):
            source = path.read_text()
            for name, value in constants.items():
                source, count = re.subn(rf"(?m)^{name} = (\(\n[^)]*\)|.*)", f"{name} = {value!r}", source)
                if count:
                    missing.discard(name)
            path.write_text(source)
        assert not missing, f"mini has no constants {missing}"
        compileall.compile_dir(self.own_copy(), quiet=1)  # Or a slow first start might pass for silence.

    def script(self, *replies):
        self.model.script += replies

    def requests(self, count):
        eventually(lambda: len(self.model.requests) >= count)
        return self.model.requests

    def start(self, *flags, cwd=None, stdin=subprocess.DEVNULL, inside=(), **env):
        """`inside` is a command that runs the rest of its words, as `nohup` does."""
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        self.children.append(
            subprocess.Popen([*inside, *self.command, *flags], env=self.env | env, cwd=cwd or self.cwd, **pipes)
        )
        return self.children[-1]

    def mini(self, *flags, stdin="", **options):
        process = self.start(*flags, stdin=subprocess.PIPE, **options)
        out, err = process.communicate(stdin, timeout=PATIENCE_S)
        assert "Traceback" not in err
        return process.returncode, out, err

    def connect(self):
        def attempt():
            try:
                return Wire(self.state / "mini.sock")
            except OSError:
                if not self.server or self.server.poll() is not None:
                    self.server = self.start("--serve")

        self.wires.append(eventually(attempt))
        return self.wires[-1]

    def attach(self, session=None, **options):
        wire = self.connect()
        wire.session = wire.call("sessions.attach", session, str(self.cwd), wire.id, options)
        opened = wire.call("lane.watch", wire.id)
        wire.first_snapshot, wire.journal = opened["snapshot"], Path(opened["snapshot"]["sessionPath"])
        wire.call("lane.start", opened["subscriptionId"])
        return wire

    def tool(self, name, **arguments):
        """The result of one call, as (failed, text). All of a test's calls go to one worker."""
        wire = self.wires[0] if self.wires else self.attach()
        self.script(use(name, **arguments), Say("ok"))
        assert wire.call("lane.prompt", "go") == {"ok": True}
        self.result = wire.events("entry_added")[-2]["entry"]["message"]
        return self.result["isError"], said(self.result)

    def outwait_silence(self):
        """Returns once a plain client that fell silent just now has been dropped."""
        witness = self.connect()
        witness.go_silent()
        eventually(lambda: not witness.open)

    def workers(self):
        return [pid for pid, (parent, _) in process_table().items() if parent == self.server.pid]

    def crash(self, victim):
        """SIGKILL the "server" or its "worker"s, and wait until the workers are gone."""
        workers = self.workers()
        for pid in workers if victim == "worker" else [self.server.pid]:
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: not any(map(running, workers)))
        if victim == "server":
            self.server.wait(PATIENCE_S)
        else:  # Its other threads hold its pipe a moment longer, and until then the server would attach to it.
            eventually(lambda: all(map(is_reaped, workers)))

    def pane(self, *flags, **env):
        line = shlex.join(["env", *(f"{k}={v}" for k, v in env.items()), *self.command, *flags])
        self.panes.append(Pane(self, f"clear; {line}; echo status=$?", self.env))
        return self.panes[-1]

    def server_pid(self):
        """Of whichever server listens now, detached or not."""
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            folder = os.open(self.state, os.O_RDONLY)
            try:
                probe.connect(
                    f"/proc/self/fd/{folder}/mini.sock" if sys.platform == "linux" else f"{self.state}/mini.sock"
                )
            finally:
                os.close(folder)
            level, option = (socket.SOL_SOCKET, socket.SO_PEERCRED) if sys.platform == "linux" else (0, 2)
            return struct.unpack_from("i", probe.getsockopt(level, option, 12))[0]

    def stop_server(self):
        if pid := self.server_pid():
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: self.server_pid() != pid)

    def processes(self):
        """{pid: command line} of all that was started in this box, known by its scratch home. Linux only."""
        found = {}
        for pid, (_, words) in process_table().items():
            with suppress(OSError):
                if f"HOME={self.root}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    found[pid] = words
        return found

    def signal_all(self, number):
        """Returns the processes that got it."""
        pids = list(self.processes())
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return pids

    def close(self):
        for pane in self.panes:
            pane.close()
        for child in self.children:
            if child is not self.server:
                child.kill()
                child.wait(PATIENCE_S)
        self.stop_server()
        if self.server:
            self.server.kill()
            self.server.wait(PATIENCE_S)
        eventually(lambda: not self.signal_all(signal.SIGKILL))
        for child in self.children:
            for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
                with suppress(OSError):
                    pipe.close()
        self.model.close()
        log = self.state / "server.log"
        self.log = log.read_text() if log.exists() else ""
        shutil.rmtree(self.root, ignore_errors=True)
