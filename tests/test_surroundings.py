"""Tools run where the user started mini, and on any box."""

import os
import pwd
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import suppress

import pytest
from harness import LINUX, PATIENCE_S, PROJECT, Pty, eventually, output_of, python_after, running, worker_after
from scripted import Model, use

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
needs_linux = pytest.mark.skipif(not LINUX, reason="needs Linux")


def after(commands):
    """For `inside`: a shell that runs these first."""
    return ["sh", "-c", f'{commands} && exec "$@"', "sh"]


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_S, check=True, **options).stdout


def available(inside):
    """Skips the test on a system that lacks this way of confining a process, or forbids it."""
    try:
        run(*inside, "true")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"cannot run {inside[0]} so here")
    return inside


def printed_by(box, command, **options):
    """What a command prints when the model runs it in a new `mini -p`."""
    box.script(use("bash", command=command))
    assert box.mini("-p", "go", **options) == (0, "done\n", "")
    return box.model.requests[-1].body["messages"][-1]["content"].strip()


def serving(box, inside):
    """Starts a server in those surroundings, and returns once it listens."""
    before = sockets_of(box)
    server = box.start("--serve", inside=inside)
    eventually(lambda: sockets_of(box) - before)
    box.mini("--list", inside=inside)
    return server


def sockets_of(box):
    return {path for path in box.state.rglob("*") if path.is_socket()}


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


# --- One server for each set of surroundings ---

LIMITED = after("ulimit -f 400000")
NO_NEW_PRIVILEGES = ["setpriv", "--no-new-privs"]
OWN_USERS = ["unshare", "--map-current-user"]
CONFINEMENTS = {  # How to confine a process, and a command whose output shows it.
    "file size": (LIMITED, "ulimit -f"),
    "memory": (after("ulimit -v 30000000"), "ulimit -v"),
    "data size": (after("ulimit -d 30000000"), "ulimit -d"),
    "CPU time": (after("ulimit -t 5000"), "ulimit -t"),
    "no_new_privs": (NO_NEW_PRIVILEGES, "grep NoNewPrivs /proc/self/status"),
    "user namespace": (OWN_USERS, "cat /proc/self/uid_map"),
    "groups": (["setpriv", "--groups", "4242"], "id -G"),
}


def confinement(name):
    """The way in, the command, and what the command prints outside and inside."""
    inside, probe = CONFINEMENTS[name]
    outputs = [run(*way, "bash", "-c", probe).strip() for way in ((), available(inside))]
    if outputs[0] == outputs[1]:
        pytest.skip("the tests themselves are confined so")
    return inside, probe, *outputs


@pytest.mark.parametrize("name", CONFINEMENTS)
def test_a_confined_mini_does_not_use_a_free_server(box, name):
    inside, probe, _, confined = confinement(name)
    box.connect()
    assert printed_by(box, probe, inside=inside) == confined


@pytest.mark.parametrize("name", CONFINEMENTS)
def test_a_free_mini_does_not_use_a_confined_server(box, name):
    inside, probe, free, _ = confinement(name)
    serving(box, inside)
    assert printed_by(box, probe) == free


@needs_linux
def test_a_seccomp_filter_counts_by_itself(box):
    pytest.importorskip("ctypes")
    allow_everything = """if True:
        import ctypes, os, struct, sys
        rule = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
        program = struct.pack("HP", 1, ctypes.addressof(rule))
        assert ctypes.CDLL(None).prctl(22, 2, program, 0, 0) == 0
        os.execvp(sys.argv[1], sys.argv[1:])
    """
    filtered = available([*NO_NEW_PRIVILEGES, sys.executable, "-c", allow_everything])
    probe = "grep Seccomp /proc/self/status"
    serving(box, NO_NEW_PRIVILEGES)
    assert printed_by(box, probe, inside=filtered) == run(*filtered, "sh", "-c", probe).strip()


def test_a_project_that_is_mounted_read_only_stays_as_it_is(box):
    (box.cwd / "precious").touch()
    mount = f"mount --bind -o ro {box.cwd} {box.cwd} && cd {box.cwd}"
    sandbox = available(["unshare", "--map-root-user", "--mount", *after(mount)])
    box.connect()
    assert "Read-only" in printed_by(box, "rm precious", inside=sandbox)
    assert (box.cwd / "precious").exists()


def test_two_sandboxes_of_one_kind_do_not_share_a_server(box):
    def sandbox(label):
        mount = f"mount -t tmpfs none {box.root}/private && echo {label} > {box.root}/private/label"
        return available(["unshare", "--map-root-user", "--mount", *after(mount)])

    (box.root / "private").mkdir()
    assert [printed_by(box, "cat ../private/label", inside=sandbox(label)) for label in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    "another_login",
    [
        after("ulimit -n 200"),
        after("ulimit -c 0 && ulimit -s 4096 && umask 077"),
        ["env", "DISPLAY=:0", "SSH_TTY=/dev/pts/9", "TERM=vt100", "nice"],
    ],
    ids=["open files", "other limits", "environment and priority"],
)
def test_two_ordinary_logins_share_a_session(box, another_login):
    wire = box.attach()
    box.mini("--session", wire.session, "-p", "from the other", inside=another_login)
    assert wire.texts("user") == ["from the other"]


@pytest.mark.parametrize(("servers", "ours"), [(300, 200), (200, 300)])
def test_the_limit_on_open_files_travels_with_the_presentation(box, servers, ours):
    serving(box, after(f"ulimit -Sn {servers}"))
    assert printed_by(box, "ulimit -n", inside=after(f"ulimit -Sn {ours}")) == str(ours)


def test_a_limit_on_open_files_that_the_server_cannot_give_stops_no_one(box):
    serving(box, after("ulimit -n 200"))
    assert printed_by(box, "ulimit -n", inside=after("ulimit -Sn 300")) == "200"


# --- Sessions under another server ---


def test_a_session_that_is_open_under_another_server_is_refused_by_name(box):
    wire = box.attach()
    wire.call("lane.prompt", "outside")
    status, _, complaint = box.mini("--session", wire.session, "-p", "inside", inside=LIMITED)
    assert status == 1
    assert "surroundings" in complaint
    assert wire.texts("user") == ["outside"]


def test_continue_never_joins_a_session_under_another_server(box):
    wire = box.attach(screen=True)
    wire.call("lane.prompt", "outside")
    before = wire.journal.read_bytes()
    box.mini("-c", "-p", "inside", inside=LIMITED)
    assert wire.journal.read_bytes() == before


def test_a_session_that_was_left_opens_in_other_surroundings(box):
    box.mini("-p", "outside")
    assert box.mini("-c", "-p", "inside", inside=LIMITED)[0] == 0
    assert "outside" in box.model.requests[-1].text


# --- Sockets ---


def test_the_plain_socket_stays_with_the_first_server(box):
    box.connect()
    serving(box, LIMITED)
    assert box.server_pid() == box.server.pid


def test_a_second_server_leaves_the_plain_socket_behind_when_it_ends(box):
    box.connect()
    second = serving(box, LIMITED)
    second.terminate()
    second.wait(PATIENCE_S)
    assert box.server_pid() == box.server.pid


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_next_server_takes_the_plain_socket(box, number):
    first = serving(box, ())
    first.send_signal(number)
    first.wait(PATIENCE_S)
    second = box.start("--serve", inside=LIMITED)
    eventually(lambda: box.server_pid() == second.pid)


def test_a_deleted_socket_blocks_no_one(box):
    wire = box.attach()
    for path in sockets_of(box):
        path.unlink()
    assert box.mini("-p", "hi") == (0, "done\n", "")
    assert wire.call("lane.prompt", "still served")["ok"]


def test_a_server_whose_socket_was_deleted_spares_its_successors(box):
    first = serving(box, ())
    for path in sockets_of(box):
        path.unlink()
    serving(box, ())
    successors = sockets_of(box)
    first.terminate()
    first.wait(PATIENCE_S)
    assert sockets_of(box) == successors


def test_what_dead_servers_leave_does_not_pile_up(box):
    counts = []
    for seconds in range(5000, 5005):
        server = box.start("--serve", inside=after(f"ulimit -t {seconds}"))
        eventually(lambda server=server: box.server_pid() == server.pid)
        box.connect().call("sessions.list")
        server.kill()
        server.wait(PATIENCE_S)
        counts.append(len(files_under(box.state)))
    assert counts[-1] <= counts[1]


ANOTHER_HOST = python_after("""if True:
    import os, socket
    system, _, *rest = os.uname()
    os.uname = lambda: os.uname_result([system, "elsewhere", *rest])
    socket.gethostname = lambda: "elsewhere"
""")


@pytest.fixture
def their_sockets(box):
    """Of a live server on another host. Over a shared disk they are files that refuse every connection."""
    serving(box, ANOTHER_HOST)
    paths = {path for path in sockets_of(box) if not path.is_symlink()}
    for path in paths:
        path.unlink()
        with socket.socket(socket.AF_UNIX) as unreachable:
            unreachable.bind(str(path))
    return paths


def test_a_server_on_another_host_blocks_no_one(box, their_sockets):
    assert box.mini("-p", "hi") == (0, "done\n", "")


def test_another_hosts_socket_is_not_taken_for_dead(box, their_sockets):
    box.mini("-p", "hi")
    assert their_sockets <= sockets_of(box)


# --- The state folder ---


def assert_refused(box, **options):
    before = files_under(box.root)
    status, _, complaint = box.mini("-p", "hi", **options)
    assert status == 1
    assert complaint.count("\n") == 1
    assert "HOME" in complaint or "sudo" in complaint, "it names no remedy"
    assert files_under(box.root) == before


@needs_root
def test_a_state_folder_that_is_someone_elses_is_refused(box):
    os.chown(box.state, NOBODY, NOBODY)
    assert_refused(box)


@needs_root
def test_root_makes_no_state_folder_in_someone_elses_home(box):
    shutil.rmtree(box.state)
    os.chown(box.root, NOBODY, NOBODY)
    assert_refused(box)


@needs_root
def test_root_may_keep_its_own_state_folder_whatever_its_home(box):
    own = box.state.rename(box.cwd / "state")
    os.chown(box.root, NOBODY, NOBODY)
    assert box.mini("-p", "hi", MINI_HOME=str(own)) == (0, "done\n", "")


def test_a_home_that_does_not_exist_is_refused(box):
    assert_refused(box, HOME=str(box.root / "nonexistent"))


def test_a_user_with_no_home_at_all_is_refused(box):
    stranger = 54321
    with suppress(KeyError):
        pytest.skip(f"{pwd.getpwuid(stranger).pw_name} has that id here")
    assert_refused(box, inside=available(["unshare", f"--map-user={stranger}", "env", "-u", "HOME"]))


def test_a_state_folder_of_ones_own_needs_no_home(box):
    nowhere = after(f"export HOME={box.root}/nonexistent")
    assert box.mini("-p", "hi", inside=nowhere, MINI_HOME=str(box.state)) == (0, "done\n", "")


def enter_the_manuals_sandbox(box):
    """With one session made outside it."""
    available(
        ["bwrap", "--ro-bind", "/", "/", "--proc", "/proc", "--unshare-pid", "/usr/bin/python3", "-c", "import tomllib"]
    )
    recipe = re.search(r"(?s)boxed_mini\(\).*?\n}", (PROJECT / "docs" / "usage.md").read_text())[0]
    box.mini("-p", "outside")
    box.command = ["sh", "-c", f'{recipe}\nboxed_mini "$@"', "sh"]


def test_the_manuals_sandbox_can_write_to_the_project_and_sees_no_other_session(box):
    enter_the_manuals_sandbox(box)
    box.script(use("bash", command="touch inside ../outside; find ~/.mini -name '*.jsonl' | wc -l"))
    assert box.mini("-p", "go", MINI=str(PROJECT))[:2] == (0, "done\n")
    assert box.model.requests[-1].body["messages"][-1]["content"] == "1"
    assert [(box.cwd / "inside").exists(), (box.root / "outside").exists()] == [True, False]


def test_the_manuals_sandbox_hides_the_real_state_folder_even_if_the_project_is_the_home(box):
    enter_the_manuals_sandbox(box)
    box.script(use("bash", command="find ~/.mini -name '*.jsonl' | wc -l"))
    assert box.mini("-p", "go", cwd=box.root, MINI=str(PROJECT))[:2] == (0, "done\n")
    assert box.model.requests[-1].body["messages"][-1]["content"] == "1"


# --- Any box ---


def only(box, *programs):
    """A PATH that has these programs and no other."""
    folder = box.root / "bin"
    folder.mkdir()
    for program in programs:
        (folder / program).symlink_to(shutil.which(program))
    return str(folder)


def test_with_no_bash_commands_run_in_sh(box):
    assert os.path.basename(printed_by(box, "echo $0", PATH=only(box, "sh"))) == "sh"


def test_the_model_is_told_of_sh_only_where_there_is_no_bash(box):
    box.mini("-p", "hi", PATH=only(box, "sh"))
    box.mini("-p", "hi")
    assert [bool(re.search(r"\bsh\b", request.text)) for request in box.model.requests] == [True, False]


@pytest.mark.parametrize("shells", [["sh"], ["sh", "bash"]], ids=" and ".join)
@pytest.mark.parametrize("end", ["abort", "crash"])
def test_ending_a_commands_children_needs_no_other_program(box, shells, end):
    wire = box.attach(env=box.env | {"PATH": only(box, *shells, "sleep")})
    own_group = "set -m" if LINUX and "bash" in shells else ":"
    box.script(use("bash", command=f"sleep 99 & echo $! >> pids; {own_group}; sleep 99 & echo $! $$ >> pids; wait"))
    wire.call("lane.steer", "go")
    pids = box.cwd / "pids"
    eventually(lambda: pids.exists() and len(pids.read_text().split()) == 3)
    if end == "abort":
        wire.call("lane.abort")
    else:
        box.crash("worker")
    eventually(lambda: not any(running(int(pid)) for pid in pids.read_text().split()))


NO_CURSES = python_after("import sys; sys.modules['_curses'] = None")


def test_with_no_curses_one_line_points_to_print_mode(box):
    box.command[:0] = NO_CURSES
    terminal = Pty(box)
    shown = b""
    with suppress(OSError):  # That is how Linux says that the terminal's other end has closed.
        while data := terminal.read(PATIENCE_S):
            shown += data
    status = terminal.process.wait(PATIENCE_S)
    terminal.close()
    (line,) = shown.decode().splitlines()
    assert status == 1
    assert "curses" in line
    assert "-p" in line


def test_print_mode_needs_no_curses(box):
    assert output_of(box.start("-p", "hi", inside=NO_CURSES)) == "done\n"


# --- Authorities ---

# No key usage, as in many a company's own authority: OpenSSL accepts that, unless it is told to be strict.
OPENSSL_CONFIG = """
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = CA:TRUE
[server]
subjectAltName = IP:127.0.0.1
"""


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("certificates")
    (folder / "config").write_text(OPENSSL_CONFIG)
    request = "req -config config -newkey rsa:2048 -nodes -subj /CN={0} -keyout {0}.key -out {0}.pem"
    for line in (
        request.format("authority") + " -x509 -extensions authority",
        request.format("stranger") + " -x509 -extensions authority",
        request.format("server"),
        "x509 -req -in server.pem -CA authority.pem -CAkey authority.key -set_serial 1 -sha256"
        " -extfile config -extensions server -out signed.pem",
    ):
        run("openssl", *line.split(), cwd=folder)
    return folder


@pytest.fixture
def behind_tls(box, certificates):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "signed.pem", certificates / "server.key")
    box.model.close()
    box.model = Model(tls=context)
    box.configure()
    return box


STRICT_BY_DEFAULT = """if True:
    import ssl
    lenient = ssl.create_default_context
    def strict(*args, **named):
        context = lenient(*args, **named)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context
    ssl.create_default_context = ssl._create_default_https_context = strict
"""


def outcome_trusting(box, authority):
    """Of a prompt, in a worker whose defaults are those of Python 3.13."""
    env = box.env | {"SSL_CERT_FILE": str(authority)}
    return box.attach(env=env, command=worker_after(f"exec({STRICT_BY_DEFAULT!r})")).call("lane.prompt", "hi")


def test_a_private_authority_is_accepted_on_every_python(behind_tls, certificates):
    assert outcome_trusting(behind_tls, certificates / "authority.pem") == {"ok": True}


def test_an_authority_that_is_not_trusted_gets_no_request(behind_tls, certificates):
    assert "certificate" in outcome_trusting(behind_tls, certificates / "stranger.pem")["error"]
    assert behind_tls.model.requests == []


def test_a_certificate_for_another_name_gets_no_request(behind_tls, certificates):
    behind_tls.configure(baseUrl=behind_tls.model.url.replace("127.0.0.1", "localhost"))
    assert "certificate" in outcome_trusting(behind_tls, certificates / "authority.pem")["error"]
    assert behind_tls.model.requests == []


NO_AUTHORITIES = """if True:
    import ssl
    ssl.SSLContext.set_default_verify_paths = lambda context: None
    ssl.get_default_verify_paths = lambda: ssl.DefaultVerifyPaths(None, None, "SSL_CERT_FILE", "", "SSL_CERT_DIR", "")
"""


def with_system_bundle(bundle):
    """Code for a worker that is to find this file at /etc/ssl/cert.pem."""
    return f"""if True:
        import os, ssl
        def moved(path):
            return {str(bundle)!r} if path == "/etc/ssl/cert.pem" else path
        stat, load = os.stat, ssl.SSLContext.load_verify_locations
        os.stat = lambda path, **named: stat(moved(path), **named)
        ssl.SSLContext.load_verify_locations = lambda context, cafile=None, *rest: load(context, moved(cafile), *rest)
    \n"""


def test_a_python_with_no_authorities_uses_the_systems_bundle(behind_tls, certificates):
    code = with_system_bundle(certificates / "authority.pem") + NO_AUTHORITIES
    assert behind_tls.attach(command=worker_after(f"exec({code!r})")).call("lane.prompt", "hi") == {"ok": True}


def test_a_python_with_authorities_of_its_own_keeps_to_them(behind_tls, certificates):
    code = with_system_bundle(certificates / "authority.pem")
    env = behind_tls.env | {"SSL_CERT_FILE": str(certificates / "stranger.pem")}
    outcome = behind_tls.attach(env=env, command=worker_after(f"exec({code!r})")).call("lane.prompt", "hi")
    assert "certificate" in outcome["error"]
