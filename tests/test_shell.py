"""`lane.shell`: the user's own command, which is as durable and as shared as anything else."""

import pytest
from harness import eventually
from scripted import Say, error, use

OK = {"ok": True}
HANGS = "echo begun; echo once >> log; sleep 600"


def results(wire):
    return [message["shell"] for message in wire.messages("user") if "shell" in message]


def start_hanging(box):
    wire = box.attach()
    wire.call("lane.shell", HANGS, "mine")
    eventually(lambda: wire.events("tool_update") and (box.cwd / "log").exists())
    return wire


def test_a_command_asks_no_model_and_is_seen_with_the_next_prompt(box):
    wire = box.attach()
    other = box.attach(wire.session)
    assert wire.call("lane.shell", "echo $((6 * 7)); exit 3") == OK
    wire.idle()
    assert results(other) == [{"command": "echo $((6 * 7)); exit 3", "output": "42\n[Exit status 3.]", "isError": True}]
    assert not box.model.requests
    wire.call("lane.prompt", "why?")
    assert "42" in box.model.requests[0].body["messages"][1]["content"]


def test_a_command_needs_no_model_and_names_its_session(box):
    box.providers()
    wire = box.attach()
    wire.call("lane.shell", "echo hi")
    assert wire.idle() == "completed"
    assert [session["title"] for session in wire.call("sessions.list")] == ["!echo hi"]


def test_a_command_has_no_time_limit(box):
    box.set_constants(DEFAULT_TIMEOUT_S=0.01)
    wire = box.attach()
    wire.call("lane.shell", "sleep 0.3; echo late")
    wire.idle()
    assert results(wire)[0]["output"] == "late"


def test_a_command_is_refused_while_the_session_is_busy(box):
    wire = box.attach()
    box.script(Say(ending="hang"))
    wire.call("lane.steer", "go")
    assert "busy" in wire.call("lane.shell", "touch ran")["error"]


@pytest.mark.parametrize("call", [("lane.shell", "true"), ("lane.compact",)], ids=str)
def test_no_other_operation_sets_off_input_that_a_failed_run_left_queued(box, call):
    box.script(use("bash", command="until [ -e go ]; do sleep .02; done"), error(401, "no"))
    wire = box.attach()
    wire.call("lane.steer", "first")
    wire.call("lane.followUp", "second")
    (box.cwd / "go").touch()
    assert wire.idle() == "failed"
    assert "Take it back" in wire.call(*call)["error"]


def test_a_command_that_is_sent_again_runs_once(box):
    wire = start_hanging(box)
    assert wire.call("lane.shell", HANGS, "mine") == OK
    wire.call("lane.abort")
    assert wire.call("lane.shell", HANGS, "mine") == OK
    assert wire.idle() == "aborted"
    assert (box.cwd / "log").read_text() == "once\n"


@pytest.mark.parametrize(("how", "told"), [("abort", "Aborted"), ("crash", "not run again")])
def test_a_command_that_does_not_end_keeps_its_output_and_is_not_run_again(box, how, told):
    wire = start_hanging(box)
    if how == "abort":
        wire.call("lane.abort")
    else:
        wire.lane()  # By the time of this answer, what was shown has been kept too.
        box.crash("worker")
        wire = box.attach(wire.session)
    wire.idle()
    (result,) = results(wire)
    assert result["output"].startswith("begun\n")
    assert told in result["output"]
    assert (box.cwd / "log").read_text() == "once\n"


def test_a_prompt_that_is_typed_meanwhile_follows_the_command(box):
    wire = box.attach()
    wire.call("lane.shell", "until [ -e go ]; do sleep 0.01; done; echo finished")
    wire.call("lane.steer", "and then?")
    (box.cwd / "go").touch()
    messages = box.requests(1)[0].body["messages"]
    assert [message["content"].split("\n")[-1] for message in messages[1:]] == ["finished", "and then?"]
