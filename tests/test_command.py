"""Flags, print mode, and running from a copy."""

import json
import os
import select
import shutil
import signal
import subprocess
from contextlib import closing

import pytest
from harness import KEY, PATIENCE_S, PROJECT, SHORT_SLEEPS, Pty, eventually, output_of, worker_after
from scripted import Say, error, use


def test_only_the_final_answer_is_printed(box):
    box.script(Say("let me see", calls=[("bash", {"command": "echo x"})]), Say("the answer"))
    assert box.mini("-p", "ask", stdin="\ufeffpiped é") == (0, "the answer\n", "")
    assert box.model.requests[0].body["messages"][-1]["content"] == "ask\n\npiped é"


def test_an_answer_cannot_drive_the_terminal_that_it_is_printed_on(box):
    box.script(Say("before\x1b[2Jafter"))
    with closing(Pty(box, "-p", "hi")) as terminal:
        terminal.until("beforeafter")


def test_an_answer_goes_into_a_pipe_as_it_is(box):
    box.script(Say("before\x1b[2Jafter"))
    assert box.mini("-p", "hi")[1] == "before\x1b[2Jafter\n"


def test_piped_input_that_is_not_valid_text_is_mentioned(box):
    (box.root / "piped").write_bytes("café".encode("cp1252"))
    with open(box.root / "piped") as piped:
        _, err = box.start("-p", "go", stdin=piped).communicate(timeout=PATIENCE_S)
    assert "stdin is not valid text" in err


def test_continue_session_and_list(box):
    for prompt in ("first", "second"):
        box.mini("-p", prompt)
    newest, oldest = (line.split() for line in box.mini("--list")[1].splitlines())
    assert (newest[-1], oldest[-1]) == ("second", "first")
    box.mini("--session", oldest[0][:8], "-p", "third", cwd=box.root)
    box.mini("-c", "-p", "fourth")
    asked = [m["content"] for m in box.model.requests[-1].body["messages"] if m["role"] == "user"]
    assert asked == ["first", "third", "fourth"]


def test_json_is_the_sessions_id_and_then_the_lanes_events(box):
    first, *events = map(json.loads, box.mini("-p", "hi", "--json")[1].splitlines())
    assert first == {"type": "session", "sessionId": box.mini("--list")[1].split()[0]}
    assert (events[0]["type"], events[-1]["type"], events[-1]["status"]) == ("run_start", "run_end", "completed")


def test_json_names_its_session_once_even_across_a_crash(box):
    box.connect()
    box.script(Say(ending="hang"))
    process = box.start("-p", "hi", "--json")
    box.requests(1)
    box.crash("worker")
    kinds = [json.loads(line)["type"] for line in output_of(process).splitlines()]
    assert (kinds.count("session"), kinds.count("run_end")) == (1, 1)


@pytest.mark.parametrize(
    ("words", "stdin", "prompt"),
    [
        (["ask", "-p"], "", "ask"),
        (["-p", "--new", "ask"], "", "ask"),
        (["-p", "--model", "scripted/actor", "ask"], "", "ask"),
        (["--model=scripted/actor", "ask", "--json", "-p"], "", "ask"),
        (["-p"], "piped", "piped"),
        (["-p", "--model=scripted/actor", "ask"], "", "ask"),
        (["--tools=read, bash", "-p", "ask"], "", "ask"),
        (["-p", "--tools=read, bash"], "piped", "piped"),
        (["-p", "--json"], "piped", "piped"),
        (["ask", "-p"], "piped", "ask\n\npiped"),
        (["-p", "--", "--json"], "", "--json"),
    ],
    ids=str,
)
def test_the_prompt_is_the_other_argument_or_stdin_in_any_order(box, words, stdin, prompt):
    assert box.mini(*words, stdin=stdin)[0] == 0
    assert box.model.requests[0].body["messages"][-1]["content"] == prompt


@pytest.mark.parametrize(
    ("words", "prompt"),
    [
        *[(["-p", text], text) for text in ("- a list", "--json is broken", "--force", "-x", "-1", "-", "--js")],
        (["-p", "--model=x is ignored"], "--model=x is ignored"),
        (["-p", "!echo hi"], "!echo hi"),
        (["-cp", "ask"], "ask"),
        (["-cp", "-x"], "-x"),
        (["-pask"], "ask"),
        (["--cont", "-p", "ask"], "ask"),
    ],
    ids=str,
)
def test_text_after_p_is_the_prompt_unless_it_is_exactly_a_flag(box, words, prompt):
    assert box.mini(*words)[0] == 0
    assert box.model.requests[0].body["messages"][-1]["content"] == prompt


def test_model_flag_leaves_the_default_alone(box):
    box.mini("--model", "scripted/org/unlisted", "-p", "hi")
    box.mini("-p", "hi")
    assert [request.body["model"] for request in box.model.requests] == ["org/unlisted", "actor"]


def test_a_trace_has_the_frames_and_not_the_environment(box):
    box.mini("-p", "hi", "--trace", box.root / "trace", SECRET="hunter2")
    trace = (box.root / "trace").read_text()
    assert "lane.followUp" in trace and "run_end" in trace and "hunter2" not in trace and KEY not in trace


@pytest.mark.parametrize(
    ("flags", "status", "complaint"),
    [
        (["--frobnicate"], 2, "frobnicate"),
        (["--json"], 2, "needs -p"),
        (["-c", "--new"], 2, "cannot be used with"),
        (["--model", "bare", "-p", "x"], 2, "PROVIDER/ID"),
        ([], 1, "no terminal"),
        (["-p", " "], 1, "empty"),
        (["-p"], 1, "empty"),
        (["-p", "two", "words"], 2, "quotes"),
        (["-p", "x", "--frobnicate"], 2, "frobnicate"),
        (["-p", "x", "--tools"], 2, "--tools"),
        (["--session", "../../etc", "-p", "x"], 1, "not a session id"),
        (["--model", "nobody/x", "-p", "x"], 1, "Unknown provider"),
        (["--model", "groq/x", "-p", "x"], 1, "set GROQ_API_KEY"),
        (["--trace", "/no/such/folder", "-p", "x"], 1, "/no/such/folder"),
    ],
)
def test_a_mistake_gets_one_line(box, flags, status, complaint):
    code, out, err = box.mini(*flags)
    assert (code, out, err.count("\n")) == (status, "", 1) and complaint in err


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"providers": {\n  "a": {:}}}', "line 2, column 9"),
        ('{"providers": {"a": {"models": [{"id": "m", "contextWindow": "8k"}]}}}', "a.models[0].contextWindow"),
        ('{"providers": {"a": {"api": "smoke", "models": [{"id": "m"}]}}}', "'smoke' is not one of"),
        ('{"providers": {"a": {"models": [{"id": "m"}]}}}', "needs a baseUrl"),
    ],
)
def test_a_broken_models_file_is_named_and_left_alone(box, content, complaint):
    (box.state / "models.json").write_text(content)
    code, _, err = box.mini("-p", "precious words")
    assert code == 1 and "models.json" in err and complaint in err
    assert (box.state / "models.json").read_text() == content and "precious words" in box.mini("--list")[1]


def test_a_refused_connection_is_named_at_each_retry_and_at_the_end(box):
    box.model.close()
    wire = box.attach(command=worker_after(SHORT_SLEEPS))
    code, _, err = box.mini("--session", wire.session, "-p", "hi")
    assert code == 1
    assert ["connection refused" in line for line in err.splitlines()] == [True] * 4


def test_a_state_folder_that_cannot_be_made(box):
    code, _, err = box.mini("-p", "hi", MINI_HOME="/dev/null/state")
    assert code == 1 and "Cannot use the state folder /dev/null/state" in err


@pytest.mark.parametrize(
    ("reply", "out", "complaint"),
    [(Say("half", ending="length"), "half\n", "cut short"), (Say(), "", "empty"), (error(400, "nope"), "", "nope")],
)
def test_an_incomplete_answer_exits_1(box, reply, out, complaint):
    box.script(reply, reply)
    code, printed, err = box.mini("-p", "hi")
    assert (code, printed) == (1, out) and complaint in err


def test_a_long_wait_for_stdin_is_mentioned(box):
    process = box.start("-p", "hi", stdin=subprocess.PIPE)
    assert select.select([process.stderr], [], [], 20)[0]
    assert "stdin" in process.stderr.readline()
    assert output_of(process, "") == "done\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_aborts_the_run_so_that_nothing_resumes(box, number):
    box.script(Say("part", ending="hang"))
    process = box.start("-p", "hi")
    box.requests(1)
    process.send_signal(number)
    assert process.wait(20) == 128 + number
    assert box.attach(latest=True).idle() == "aborted" and len(box.model.requests) == 1


def test_on_a_busy_session_it_queues_and_aborts_no_one(box):
    owner = box.attach()
    box.script(lambda request: box.model.released.wait(30) and Say("theirs"), Say("mine"))
    owner.start("lane.prompt", "long job")
    box.requests(1)
    impatient, patient = (box.start("-c", "-p", text) for text in ("withdrawn", "kept"))
    eventually(lambda: len(owner.lane()["queues"]) == 2)
    impatient.send_signal(signal.SIGINT)
    assert impatient.wait(20) == 130
    box.model.released.set()
    assert output_of(patient) == "mine\n"
    assert owner.idle() == "completed" and owner.texts("user") == ["long job", "kept"]


def test_a_signal_aborts_its_own_prompt_and_leaves_what_others_queued(box):
    box.script(Say(ending="hang"))
    process = box.start("-p", "mine")
    box.requests(1)
    other = box.attach(latest=True)
    other.call("lane.followUp", "theirs")
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 130
    assert other.idle() == "completed" and other.texts("user") == ["mine", "theirs"]


def test_a_reader_that_leaves_aborts_the_run(box):
    box.script(Say(["word "] * 2000, pace=0.01))
    process = box.start("-p", "hi", "--json")
    box.requests(1)
    process.stdout.close()
    assert process.wait(20) == 141 and box.attach(latest=True).idle() == "aborted"


def test_nohup_is_respected(box):
    box.script(lambda request: box.model.released.wait(30) and Say("still here"))
    box.command.insert(0, "nohup")
    process = box.start("-p", "hi")
    box.requests(1)
    process.send_signal(signal.SIGHUP)
    box.model.released.set()
    assert output_of(process) == "still here\n"


def test_input_left_behind_a_failed_run_is_reported_and_not_sent(box):
    wire = box.attach()
    box.script(lambda request: box.model.released.wait(30) and error(400, "no"))
    for text in ("first", "stale"):
        wire.call("lane.followUp", text)
    box.model.released.set()
    wire.idle()
    assert "stale" in box.mini("-c", "-p", "new")[2] and wire.texts("user") == ["first", "new"]


def test_many_cold_starts_elect_one_server(box):
    started = [box.start("-p", f"job {n}") for n in range(6)]
    assert [output_of(process) for process in started] == ["done\n"] * 6
    assert "already running" in box.mini("--serve")[2]


def test_a_state_folder_too_deep_for_a_socket(box):
    box.state = box.state.rename(box.root / ("deep" * 40))
    assert box.mini("-p", "hi", MINI_HOME=str(box.state))[1] == "done\n"


def test_five_files_run_through_a_symlink_from_inside_a_hostile_project(box):
    for path in PROJECT.glob("mini*.py"):
        shutil.copy(path, box.cwd)
    for name in ("json", "socket", "getopt", "subprocess"):
        (box.cwd / f"{name}.py").write_text("raise SystemExit('imported from the project')")
    os.symlink(box.cwd / "mini.py", box.root / "link")
    box.command[1] = str(box.root / "link")
    box.script(use("bash", command="true"))
    assert box.mini("-p", "hi", PYTHONPATH=":/elsewhere") == (0, "done\n", "")


def test_instructions_come_from_state_and_ancestors_but_not_from_shared_folders(box):
    inner = box.cwd / "shared" / "inner"
    inner.mkdir(parents=True)
    inner.parent.chmod(0o777)
    (box.state / "AGENTS.md").write_text("rule one")
    (box.cwd / "AGENTS.md").write_bytes("rule\r\ntwo é".encode("utf-16"))
    (inner.parent / "AGENTS.md").write_text("planted")
    box.mini("-p", "hi", cwd=inner)
    box.mini("-c", "-p", "again", cwd=inner)
    first, second = (request.body["messages"] for request in box.model.requests)
    system = first[0]["content"]
    assert system.index("rule one") < system.index("rule\ntwo é") and "planted" not in system
    assert second[: len(first)] == first
