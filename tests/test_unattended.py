"""A run outlives accidents, stops when it is told to, and ends by itself when nobody is there."""

import fcntl
import json
import os
import signal
import subprocess
import time

import pytest
from harness import LINUX, PATIENCE_S, check_history, eventually, output_of, running
from scripted import Say, error, use

import mini_worker as worker

needs_linux = pytest.mark.skipif(not LINUX, reason="needs Linux")

UNTIL_RELEASED = "echo $$ > pid; until [ -e release ]; do sleep .02; done; echo survived"


def started(box):
    """The process id of the command that is running."""
    pid = box.cwd / "pid"
    return int(eventually(lambda: pid.exists() and pid.read_text()))


def last_result(box):
    """As the model got it."""
    return [message["content"] for message in box.model.requests[-1].body["messages"] if message["role"] == "tool"][-1]


def prompts_of(request):
    return [message["content"] for message in request.body["messages"] if message["role"] == "user"]


def left(box, wire):
    """Leaves as a terminal does on /quit, and waits until the workers have gone."""
    wire.leave()
    eventually(lambda: not box.workers())


# --- Accidents ---


def impatient(box):
    box.set_constants(PING_S=0.1, DEAD_S=2, LONGEST_SLEEP_S=0.1)


@needs_linux
def test_a_pause_of_every_process_kills_nothing(box):
    impatient(box)
    box.script(use("bash", command=UNTIL_RELEASED))
    printer = box.start("-p", "go")
    started(box)
    box.signal_all(signal.SIGSTOP)
    time.sleep(2.5)  # Longer than any of them bears silence.
    for pid in sorted(box.processes()):  # The server wakes well before its worker, and so judges it first.
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.05)
    (box.cwd / "release").touch()
    assert output_of(printer) == "done\n"
    assert last_result(box) == "survived"


def test_a_stopped_presentation_keeps_its_command_running(box):
    impatient(box)
    box.connect()
    box.script(use("bash", command=UNTIL_RELEASED))
    printer = box.start("-p", "go")
    started(box)
    printer.send_signal(signal.SIGSTOP)
    box.outwait_silence()
    printer.send_signal(signal.SIGCONT)
    (box.cwd / "release").touch()
    assert output_of(printer) == "done\n"
    assert last_result(box) == "survived"


def test_a_presentation_whose_output_is_blocked_keeps_its_command_running(box):
    impatient(box)
    box.connect()
    box.script(Say("x" * 200_000, calls=[("bash", {"command": UNTIL_RELEASED})]))
    printer = box.start("-p", "go", "--json")  # Nothing reads the pipe yet.
    started(box)
    box.outwait_silence()
    (box.cwd / "release").touch()
    assert json.loads(output_of(printer).splitlines()[-1])["status"] == "completed"
    assert last_result(box) == "survived"


def test_a_wedged_worker_is_killed_and_its_run_resumed(box):
    impatient(box)
    box.connect()
    box.script(Say(ending="hang"), Say("from the next worker"))
    printer = box.start("-p", "go")
    box.requests(1)
    (worker,) = box.workers()
    os.kill(worker, signal.SIGSTOP)
    assert output_of(printer) == "from the next worker\n"
    assert not running(worker)


def test_a_silent_plain_client_is_dropped_and_its_worker_ends(box):
    impatient(box)
    wire = box.attach()
    wire.go_silent()
    eventually(lambda: not wire.open and not box.workers())


# --- Ending a command ---

HOLDS_A_LOCK = "touch lock; trap 'rm lock; exit' TERM; echo $$ > pid; while :; do sleep .02; done"


@pytest.mark.parametrize("command", [HOLDS_A_LOCK, f'sh -c "{HOLDS_A_LOCK}"; true'], ids=["shell", "child"])
@pytest.mark.parametrize("how", ["abort", "timeout", "quit", "server stopped"])
def test_a_command_that_is_ended_on_purpose_can_first_remove_its_lock(box, how, command):
    wire = box.attach()
    box.script(use("bash", command=command, timeout=1 if how == "timeout" else 100))
    wire.call("lane.steer", "go")
    pid = started(box)
    if how == "abort":
        wire.call("lane.abort")
    elif how == "quit":
        wire.leave()
    elif how == "server stopped":
        box.server.terminate()
    eventually(lambda: not running(pid) and not (box.cwd / "lock").exists())


def test_a_command_that_ignores_sigterm_does_not_outlive_a_quit(box):
    wire = box.attach()
    box.script(use("bash", command=f"trap '' TERM; {UNTIL_RELEASED}"))
    wire.call("lane.steer", "go")
    pid = started(box)
    wire.leave()
    eventually(lambda: not running(pid))


@needs_linux
def test_the_grace_is_not_spent_on_a_dead_process_that_nobody_has_reaped():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as command:
        assert worker.is_running(command.pid)
        command.kill()
        os.waitid(os.P_PID, command.pid, os.WEXITED | os.WNOWAIT)
        assert not worker.is_running(command.pid)


def test_a_quit_pauses_a_run_and_does_not_abort_it(box):
    wire = box.attach()
    box.script(use("bash", command=UNTIL_RELEASED))
    wire.call("lane.steer", "go")
    started(box)
    left(box, wire)
    assert len(box.model.requests) == 1
    assert box.attach(wire.session).idle() == "completed"


def pause_a_request(box):
    box.script(Say(ending="hang"))
    wire = box.attach()
    wire.call("lane.steer", "go")
    box.requests(1)
    wire.leave()
    eventually(lambda: not box.workers())


def test_a_paused_run_resumes_on_the_model_that_the_flag_names(box):
    pause_a_request(box)
    assert box.mini("-c", "--model", "scripted/other", "-p", "more")[0] == 0
    assert [request.body["model"] for request in box.model.requests] == ["actor", "other", "other"]


def test_a_mistyped_model_resumes_nothing(box):
    box.script(use("bash", command=UNTIL_RELEASED))
    wire = box.attach()
    wire.call("lane.steer", "go")
    started(box)
    wire.leave()
    eventually(lambda: not box.workers())
    before = wire.journal.read_bytes()
    assert "Unknown provider" in box.mini("-c", "--model", "nope/x", "-p", "more")[2]
    assert wire.journal.read_bytes() == before


def test_a_call_that_kills_its_worker_each_time_fails_the_run_in_the_end(box):
    box.model.policy = lambda request: use("bash", command="kill -9 $PPID")
    status, _, complaint = box.mini("-p", "go")
    assert (status, len(box.model.requests)) == (1, 10)
    assert "same call 10 times" in complaint


@pytest.mark.parametrize("how", ["worker", "server", "quit"])
def test_what_a_command_had_printed_outlives_its_worker(box, how):
    wire = box.attach()
    box.script(use("bash", command="echo step $((40 + 2)) is done; sleep 99"))
    wire.call("lane.steer", "go")
    eventually(lambda: wire.events("tool_update"))
    if how == "quit":
        left(box, wire)
    else:
        box.crash(how)
    wire = box.attach(wire.session)
    wire.idle()
    assert "step 42 is done" in last_result(box)
    assert "step 42 is done" in wire.texts("toolResult")[0]


def test_an_interrupted_command_is_not_given_an_earlier_ones_output(box):
    wire = box.attach()
    box.script(use("bash", command="echo earlier"), use("bash", command=UNTIL_RELEASED))
    wire.call("lane.steer", "go")
    started(box)
    box.crash("worker")
    box.attach(wire.session).idle()
    assert "earlier" not in last_result(box)


# --- Finding a session again ---


def test_continue_opens_the_terminals_session_though_a_nested_run_wrote_last(box):
    terminal = box.attach(screen=True)
    terminal.call("lane.prompt", "in the terminal")
    box.mini("-p", "nested")
    left(box, terminal)
    box.mini("-c", "-p", "again")
    assert prompts_of(box.model.requests[-1]) == ["in the terminal", "again"]


def test_continue_opens_a_printers_session_if_it_started_after_the_terminal_left(box):
    terminal = box.attach(screen=True)
    terminal.call("lane.prompt", "in the terminal")
    left(box, terminal)
    box.mini("-p", "scripted")
    box.mini("-c", "-p", "again")
    assert prompts_of(box.model.requests[-1]) == ["scripted", "again"]


def test_continue_goes_by_when_a_printer_started_and_not_when_it_ended(box):
    box.script(lambda request: box.model.released.wait(30) and Say("slow"))
    slow = box.start("-p", "started first")
    box.requests(1)
    box.mini("-p", "started last")
    box.model.released.set()
    output_of(slow)
    box.mini("-c", "-p", "again")
    assert prompts_of(box.model.requests[-1]) == ["started last", "again"]


def test_continue_passes_over_a_terminal_in_which_nothing_was_said(box):
    box.connect()
    for text in ("older", "newer"):
        box.mini("-p", text)
    left(box, box.attach(screen=True))
    box.mini("-c", "-p", "again")
    assert prompts_of(box.model.requests[-1]) == ["newer", "again"]


def test_continue_says_when_it_finds_no_session(box):
    status, answer, notice = box.mini("-c", "-p", "hi")
    assert (status, answer) == (0, "done\n")
    assert "session" in notice


@pytest.fixture
def stranded(box):
    """The id of a session that was quit between two commands, and whose directory has since been renamed."""
    wire = box.attach()
    box.script(Say(calls=[("bash", {"command": UNTIL_RELEASED}), ("bash", {"command": "touch pending"})]))
    wire.call("lane.steer", "before the move")
    started(box)
    left(box, wire)
    box.cwd = box.cwd.rename(box.root / "renamed")
    return wire.session


def test_a_session_whose_directory_is_gone_moves_here_and_says_so(box, stranded):
    box.script(use("bash", command="pwd"))
    status, _, notice = box.mini("--session", stranded, "-p", "where are we?")
    assert status == 0
    assert str(box.root / "work") in notice
    assert last_result(box) == str(box.cwd)


def test_a_moved_session_runs_no_pending_command(box, stranded):
    assert box.attach(stranded).idle() == "aborted"
    assert not (box.cwd / "pending").exists()
    assert len(box.model.requests) == 1


def test_a_moved_session_belongs_to_its_new_directory_from_then_on(box, stranded):
    box.mini("--session", stranded, "-p", "moved")
    assert box.mini("-c", "-p", "again")[2] == ""
    assert prompts_of(box.model.requests[-1]) == ["before the move", "moved", "again"]
    assert [session["cwd"] for session in box.connect().call("sessions.list")] == [str(box.cwd)]


def test_a_session_whose_directory_exists_is_not_moved(box):
    wire = box.attach()
    wire.call("lane.prompt", "hi")
    left(box, wire)
    box.script(use("bash", command="pwd"))
    box.mini("--session", wire.session, "-p", "where are we?", cwd=box.root)
    assert last_result(box) == str(box.cwd)


def test_a_session_that_is_open_elsewhere_is_not_moved(box, stranded):
    (journal,) = box.state.rglob("*.jsonl")
    with journal.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "other surroundings" in box.mini("--session", stranded, "-p", "hi")[2]
    assert journal.exists()


def test_list_shows_stranded_sessions_only_where_it_has_no_others(box, stranded):
    assert stranded in box.mini("--list")[1]
    box.mini("-p", "one of its own")
    assert stranded not in box.mini("--list")[1]


def test_list_never_shows_the_sessions_of_a_directory_that_exists(box):
    box.mini("-p", "elsewhere", cwd=box.root)
    assert box.mini("--list")[1] == ""


# --- A signal to print mode ---


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_aborts_the_run_while_stdout_is_blocked(box, number):
    box.connect()
    box.script(Say("x" * 200_000, calls=[("bash", {"command": UNTIL_RELEASED})]))
    printer = box.start("-p", "go", "--json")  # Nothing ever reads the pipe.
    started(box)
    printer.send_signal(number)
    assert printer.wait(PATIENCE_S) == 128 + number
    assert box.attach(latest=True).idle() == "aborted"


def test_a_signal_ends_print_mode_while_its_answer_is_blocked(box):
    box.script(Say("x" * 200_000))
    printer = box.start("-p", "go")
    eventually(lambda: os.read(printer.stdout.fileno(), 1))
    printer.terminate()
    assert printer.wait(PATIENCE_S) == 128 + signal.SIGTERM


# --- Time limits ---


def test_the_schema_states_the_default_timeout(box):
    box.mini("-p", "hi")
    (bash,) = (tool for tool in box.model.requests[0].body["tools"] if tool["function"]["name"] == "bash")
    assert "300" in json.dumps(bash)


def test_a_command_with_no_timeout_of_its_own_gets_the_default(box):
    box.set_constants(DEFAULT_TIMEOUT_S=0.2)
    failed, text = box.tool("bash", command="sleep 99")
    assert failed
    assert "timed out" in text.lower()


def test_a_timeout_that_looks_like_milliseconds_is_refused(box):
    failed, text = box.tool("bash", command="touch ran", timeout=10_000)
    assert failed
    assert "seconds" in text
    assert not (box.cwd / "ran").exists()


def test_the_longest_timeout_is_taken(box):
    assert box.tool("bash", command="echo ran", timeout=9_999) == (False, "ran")


# --- Loops ---

SAME = use("bash", command="echo same")


def test_the_third_repeat_gets_a_note(box):
    wire = box.attach()
    box.script(SAME, SAME, SAME)
    wire.call("lane.prompt", "go")
    assert [text == "same" for text in wire.texts("toolResult")] == [True, True, False]


@pytest.mark.parametrize(
    "reply",
    [
        SAME,
        use("read", path="missing"),
        use("no_such_tool"),
        use("bash", wrong="argument"),
        Say(calls=[("bash", '{"command": ')]),
        Say(calls=[("write", '{"path": "a", "content": "and so o')], ending="length"),
    ],
    ids=["command", "error", "unknown tool", "wrong argument", "malformed", "cut off"],
)
def test_the_tenth_repeat_fails_the_run(box, reply):
    wire = box.attach()
    box.script(*[reply] * 30)
    wire.call("lane.prompt", "go")
    assert wire.idle() == "failed"
    assert len(box.model.requests) == 10


def test_a_loop_of_several_calls_fails_too(box):
    wire = box.attach()
    box.script(*[use("bash", command=f"echo {word}") for word in "abcdefg"] * 15)
    wire.call("lane.prompt", "go")
    assert wire.idle() == "failed"


def test_a_loop_with_long_output_fails_too(box):
    wire = box.attach()
    box.script(*[use("bash", command="seq 30000")] * 15)
    wire.call("lane.prompt", "go")
    assert wire.idle() == "failed"


def test_a_loop_that_keeps_compacting_fails_too(box):
    box.configure(window=4000)
    replies = [Say("musing " * 150, calls=SAME.calls, tokens=3900)] * 30
    box.model.policy = lambda request: replies.pop() if replies and not request.is_summary else Say("so far")
    wire = box.attach()
    wire.call("lane.prompt", "go")
    assert wire.events("compaction_end")
    assert wire.idle() == "failed"
    assert len(replies) == 20


def test_a_call_whose_result_changes_is_no_loop(box):
    box.script(*[use("bash", command="echo >> tally; wc -l < tally")] * 12)
    assert box.attach().call("lane.prompt", "go")["ok"]


def test_a_new_call_in_between_starts_the_count_again(box):
    box.script(*[SAME] * 9, use("bash", command="echo new"), *[SAME] * 9)
    assert box.attach().call("lane.prompt", "go")["ok"]


def test_input_in_between_starts_the_count_again(box):
    wire = box.attach()
    box.script(*[SAME] * 7, lambda request: wire.call("lane.steer", "keep at it") and SAME, *[SAME] * 8)
    assert wire.call("lane.prompt", "go")["ok"]


def test_a_session_goes_on_after_a_loop_has_failed_its_run(box):
    wire = box.attach()
    box.script(*[SAME] * 9, Say(calls=SAME.calls * 3))
    assert not wire.call("lane.prompt", "go")["ok"]
    box.script(SAME)
    assert wire.call("lane.prompt", "once more")["ok"]
    check_history(box.model.requests[-1])


POLL = use("bash", command="sleep .06; echo not yet")


def test_polling_is_borne(box):
    box.set_constants(POLLING_S=0.05)
    box.script(*[POLL] * 12)
    assert box.attach().call("lane.prompt", "go")["ok"]


def test_polling_is_not_borne_for_ever(box):
    box.set_constants(POLLING_S=0.05, POLLING_BORNE_S=0.3)
    box.script(*[POLL] * 40)
    wire = box.attach()
    wire.call("lane.prompt", "go")
    assert wire.idle() == "failed"


def test_a_call_that_times_out_is_not_polling(box):
    box.set_constants(POLLING_S=0.02, DEFAULT_TIMEOUT_S=0.05)
    box.script(*[use("bash", command="sleep 99")] * 12)
    wire = box.attach()
    wire.call("lane.prompt", "go")
    assert wire.idle() == "failed"


# --- What print mode says on stderr ---


def test_a_loop_is_reported_before_it_fails(box):
    box.script(SAME, SAME, SAME)
    status, answer, notice = box.mini("-p", "go")
    assert (status, answer) == (0, "done\n")
    assert "repeat" in notice or "same" in notice


def test_a_run_that_a_loop_fails_exits_1(box):
    box.script(*[SAME] * 10)
    assert box.mini("-p", "go")[:2] == (1, "")


def test_a_retry_is_reported(box):
    box.script(error(503, "mind the queue"))
    status, answer, notice = box.mini("-p", "go")
    assert (status, answer) == (0, "done\n")
    assert "mind the queue" in notice


def redirected(redirection):
    return ["sh", "-c", f'exec "$@" {redirection}', "sh"]


@needs_linux
def test_a_notice_that_cannot_be_written_does_not_end_the_run(box):
    box.script(SAME, SAME, SAME, SAME)
    assert box.mini("-p", "go", inside=redirected("2>/dev/full"))[:2] == (0, "done\n")


@needs_linux
@pytest.mark.parametrize("flags", [[], ["--json"]], ids=str)
def test_output_that_cannot_be_written_is_reported(box, flags):
    status, _, complaint = box.mini("-p", "go", *flags, inside=redirected(">/dev/full"))
    assert status == 1
    assert complaint.count("No space left") == 1


@needs_linux
def test_output_that_cannot_be_written_leaves_nothing_to_resume(box):
    box.script(Say(ending="hang"))
    box.mini("-p", "go", "--json", inside=redirected(">/dev/full"))
    assert box.attach(latest=True).idle() == "aborted"


# --- Limiting the tools ---


def offered(request):
    return [tool["function"]["name"] for tool in request.body.get("tools", ())]


@pytest.mark.parametrize(("flag", "names"), [("read,bash", {"read", "bash"}), ("none", set())])
def test_only_the_chosen_tools_are_offered(box, flag, names):
    assert box.mini("-p", "hi", "--tools", flag)[0] == 0
    assert set(offered(box.model.requests[0])) == names


@pytest.mark.parametrize("flag", ["read", "none"])
def test_a_tool_that_was_not_chosen_is_not_run(box, flag):
    box.script(Say(calls=[("bash", {"command": "touch ran"}), ("write", {"path": "written", "content": "x"})]))
    assert box.mini("-p", "hi", "--tools", flag)[0] == 0
    assert list(box.cwd.iterdir()) == []


def test_the_choice_of_tools_lasts_until_another(box):
    for flags in (["--tools", "read"], ["-c"], ["-c", "--tools", "bash"], ["-c"]):
        box.mini("-p", "hi", *flags)
    assert [offered(request) for request in box.model.requests] == [["read"], ["read"], ["bash"], ["bash"]]


def test_the_choice_of_tools_is_for_one_session(box):
    box.mini("-p", "hi", "--tools", "read")
    box.mini("-p", "hi")
    assert len(offered(box.model.requests[1])) == 4


def test_the_choice_of_tools_reaches_a_session_that_is_open(box):
    wire = box.attach()
    box.attach(wire.session, tools=["read"])
    assert wire.lane()["configuration"]["activeToolNames"] == ["read"]


def test_the_choice_of_tools_comes_before_anything_resumes(box):
    wire = box.attach()
    box.script(Say(calls=[("bash", {"command": UNTIL_RELEASED}), ("bash", {"command": "touch pending"})]))
    wire.call("lane.steer", "go")
    started(box)
    box.crash("worker")
    assert box.attach(wire.session, tools=["read"]).idle() == "completed"
    assert not (box.cwd / "pending").exists()


def test_the_choice_of_tools_outlives_a_crash(box):
    box.connect()
    box.script(Say(ending="hang"))
    printer = box.start("-p", "hi", "--tools", "read")
    box.requests(1)
    box.crash("worker")
    output_of(printer)
    assert offered(box.model.requests[1]) == ["read"]


def test_a_tool_that_does_not_exist_is_refused_by_name(box):
    status, _, complaint = box.mini("-p", "hi", "--tools", "read,grep")
    assert status != 0
    assert "grep" in complaint
    assert box.model.requests == []
