"""`Client` and `Errand` in this process, against a real server and worker."""

import copy
import os
import sys

import pytest
from harness import eventually, finish, said, worker_after
from scripted import Say, error, use

import mini_proto
from mini_proto import Client, Errand, Failure, Future, Loop, Observer, reduce


class Presentation(Observer):
    """A client that stays attached, with a record of what it was told and of the frames that it got."""

    def __init__(self, box, session_id=None, model=None, preview=None, **options):
        self.loop = Loop()
        self.told = []
        self.received = []
        self.snapshot_sizes = []
        options["env"] = box.env
        self.client = Client(self.loop, box.connect, session_id, options, model, preview=preview, trace=self._trace)
        self.client.observers.append(self)
        self.staying = self.loop.spawn(self.client.run())

    def _trace(self, direction, frame):
        if direction == "received":
            self.received.append(frame)

    def on_snapshot(self):
        self.told.append("snapshot")
        self.snapshot_sizes.append(len(self.client.replica["transcript"]))

    def on_event(self, event):
        self.told.append(event["type"])

    def on_lost(self):
        self.told.append("lost")

    def finish(self, awaitable):
        return finish(self.loop, awaitable)

    def until(self, check):
        async def poll():
            while not check():
                await self.loop.sleep(0.005)

        self.finish(poll())

    def ask(self, text):
        return said(self.finish(Errand(self.client).ask(text)))

    def start(self, coroutine):
        """Runs it on the side. Returns its task, and a future for its result."""
        result = Future()

        async def settle():
            try:
                result.resolve(await coroutine)
            except Failure as failure:
                result.fail(failure)

        return self.loop.spawn(settle()), result

    def texts(self):
        return [said(entry["message"]) for entry in self.client.replica["transcript"]]


@pytest.fixture
def present(box, monkeypatch):
    monkeypatch.setenv("MINI_HOME", str(box.state))
    monkeypatch.chdir(box.cwd)
    made = []

    def make(**options):
        made.append(Presentation(box, **options))
        return made[-1]

    yield make
    for each in made:
        each.staying.cancel()


@pytest.fixture
def shown(present):
    made = present()
    made.finish(made.client.until_connected())
    return made


def echo(request):
    return Say(f"re: {request.body['messages'][-1]['content']}")


# --- The replica ---


def test_there_is_no_replica_before_the_first_snapshot(present):
    assert present().client.replica is None


def test_the_replica_equals_the_workers_lane(box, shown):
    shown.ask("hi")
    assert shown.client.replica == box.attach(shown.client.session_id).lane()


def test_another_subscriptions_events_are_ignored(shown):
    stale = shown.finish(shown.client.lane.watch("stale"))
    shown.finish(shown.client.lane.start(stale["subscriptionId"]))
    shown.ask("once")
    assert shown.texts() == ["once", "done"]


def test_a_rewind_by_someone_else_replaces_the_replica(box, shown):
    for text in ("kept", "undone"):
        shown.ask(text)
    box.attach(shown.client.session_id).call("lane.navigate", shown.client.replica["transcript"][1]["id"])
    shown.until(lambda: shown.told[-2:] == ["navigation_end", "snapshot"])
    assert shown.texts() == ["kept", "done"]


def test_a_prompt_sent_right_behind_a_rewind_is_answered_once(shown):
    shown.ask("undone")
    shown.start(shown.client.lane.navigate(None))
    shown.finish(shown.client.lane.prompt("instead"))
    shown.until(lambda: shown.told.count("snapshot") == 2 and not shown.client.replica["operation"])
    assert shown.texts() == ["instead", "done"]


def test_a_rebase_drops_the_old_subscription(shown):
    shown.ask("first")
    shown.finish(shown.client.lane.navigate(None))
    for _ in range(3):  # A rebase is three calls, one after the other.
        shown.finish(shown.client.lane.dequeue())
    shown.received.clear()
    shown.ask("second")
    assert len({frame["payload"]["subscriptionId"] for frame in shown.received if frame.get("service") == "lane"}) == 1


def test_a_preview_comes_first_and_then_the_whole(box, present):
    wire = box.attach()
    for text in "abc":
        wire.call("lane.prompt", text)
    shown = present(session_id=wire.session, preview=2)
    shown.finish(shown.client.until_connected())
    assert shown.snapshot_sizes == [2, 6]


def test_one_that_slept_through_events_takes_no_later_one_before_a_new_snapshot(box, present):
    box.set_constants(PING_S=0.1, DEAD_S=2, BACKED_UP_BYTES=1000)
    box.configure(window=10**8)
    shown = present(patient=True)
    shown.finish(shown.client.until_connected())  # From here its loop stands still, as if it were suspended.
    other = box.attach(shown.client.session_id)
    box.script(Say("x" * 1_000_000))
    other.call("lane.prompt", "more than a socket holds")
    box.outwait_silence()
    other.call("lane.prompt", "missed")
    shown.start(shown.client.lane.setThinkingLevel("high"))  # A call makes the server send events again.
    shown.loop.run_ready()
    eventually(lambda: other.events("config_update"))
    shown.until(lambda: shown.told.count("snapshot") == 2)
    assert "config_update" not in shown.told
    assert shown.client.replica == other.lane()


# --- Crashes ---


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_after_a_crash_it_attaches_to_the_same_session(box, shown, victim):
    shown.ask("before")
    shown.told.clear()
    box.crash(victim)
    shown.ask("after")
    assert shown.told[:2] == ["lost", "snapshot"]
    assert shown.texts() == ["before", "done", "after", "done"]


def test_a_session_with_no_journal_yet_keeps_its_id_and_model_across_a_crash(box, shown):
    session_id = shown.client.session_id
    shown.finish(shown.client.lane.setModel({"provider": "scripted", "modelId": "understudy"}, keep_default=True))
    box.crash("worker")
    shown.ask("hi")
    assert shown.client.session_id == session_id
    assert box.model.requests[0].body["model"] == "understudy"


def test_a_reconnection_does_not_undo_a_later_choice_of_model(box, present):
    shown = present(model={"provider": "scripted", "modelId": "first"})
    shown.ask("hi")
    shown.finish(shown.client.lane.setModel({"provider": "scripted", "modelId": "second"}))
    box.crash("worker")
    shown.ask("again")
    assert [request.body["model"] for request in box.model.requests] == ["first", "second"]


def test_a_crash_before_a_new_sessions_first_snapshot_loses_nothing(box, present):
    fuse = box.root / "fuse"
    die_once = f"os.path.exists('{fuse}') and (os.unlink('{fuse}'), os._exit(1))"
    patch = "import os, mini_worker as w; watch = w.LaneService.watch; "
    patch += f"w.LaneService.watch = lambda *args, **named: {die_once} or watch(*args, **named)"
    shown = present(command=worker_after(patch))
    shown.ask("old")
    fuse.touch()
    shown.client.switch_to_new_session()
    shown.ask("new")
    assert not fuse.exists()
    assert shown.texts() == ["new", "done"]


def test_a_session_whose_journal_was_deleted_is_not_made_again_in_silence(box, shown):
    shown.ask("hi")
    os.unlink(shown.client.snapshot["sessionPath"])
    box.crash("worker")
    with pytest.raises(Failure, match="No session"):
        shown.finish(Future())


def test_it_gives_up_on_a_worker_that_never_starts(present, monkeypatch):
    monkeypatch.setattr(mini_proto, "RECONNECT_DELAYS_S", (0, 0, 0))
    shown = present(command=[sys.executable, "-c", "raise SystemExit('out of cheese')"])
    with pytest.raises(Failure, match=r"Gave up after 3 tries.*out of cheese"):
        shown.finish(Future())


def test_it_outlasts_any_number_of_crashes_with_progress_between_them(box, shown, monkeypatch):
    monkeypatch.setattr(mini_proto, "RECONNECT_DELAYS_S", (0, 0))
    for _ in range(4):
        shown.ask("hi")
        box.crash("worker")
    assert shown.ask("hi") == "done"


def test_it_gives_up_on_a_worker_that_crashes_at_the_same_step_each_time(box, shown, monkeypatch):
    monkeypatch.setattr(mini_proto, "RECONNECT_DELAYS_S", (0, 0))
    box.model.policy = lambda request: Say(ending="hang")
    shown.finish(shown.client.send("steer", "go", "id"))
    with pytest.raises(Failure, match="Gave up"):
        for _ in range(4):
            connections = shown.client.connections
            box.crash("worker")
            shown.until(lambda connections=connections: shown.client.connections > connections)


# --- Errands ---


def test_two_errands_share_a_client_and_each_gets_its_own_answer(box, shown):
    box.model.policy = echo
    answers = [shown.start(Errand(shown.client).ask(text))[1] for text in ("one", "two")]
    assert [said(shown.finish(answer)) for answer in answers] == ["re: one", "re: two"]


def test_an_errand_does_not_wait_for_a_prompt_that_was_queued_behind_it(box, shown):
    other = box.attach(shown.client.session_id)
    box.script(lambda request: other.call("lane.followUp", "theirs") and Say("mine"), Say(ending="hang"))
    assert shown.ask("go") == "mine"
    assert other.lane()["operation"]


def test_an_errand_leaves_the_clients_observers_as_they_were(shown):
    passed_on = []
    shown.told.clear()
    shown.finish(Errand(shown.client, passed_on.append).ask("hi"))
    assert shown.told == [event["type"] for event in passed_on]
    assert shown.client.observers == [shown]


def test_an_errand_raises_its_runs_failure(box, shown):
    box.script(error(400, "not today"))
    with pytest.raises(Failure, match="not today"):
        shown.ask("hi")


def test_an_errand_behind_a_failed_run_takes_its_prompt_back(box, shown):
    box.script(lambda request: box.model.released.wait(30) and error(400, "not today"))
    shown.finish(shown.client.send("steer", "doomed", "id"))
    _, answer = shown.start(Errand(shown.client).ask("behind it"))
    shown.until(lambda: shown.client.replica["queues"])
    box.model.released.set()
    with pytest.raises(Failure, match="not today"):
        shown.finish(answer)
    assert shown.client.replica["queues"] == []


def test_an_errand_that_is_called_off_aborts_its_run(box, shown):
    box.script(Say(ending="hang"))
    errand = Errand(shown.client)
    asking, _ = shown.start(errand.ask("never mind"))
    shown.until(lambda: box.model.requests)
    asking.cancel()
    shown.finish(errand.call_off())
    assert shown.client.replica["lastResult"]["status"] == "aborted"


def test_an_errand_reports_an_end_that_it_missed_while_disconnected(box, shown):
    box.script(Say(ending="hang"), Say("found"))
    passed_on = []
    _, answer = shown.start(Errand(shown.client, passed_on.append).ask("go"))
    shown.until(lambda: box.model.requests and "message_start" in shown.told)
    box.crash("server")
    other = box.attach(shown.client.session_id)  # The client's loop stands still meanwhile.
    eventually(lambda: other.idle() == "completed")
    assert said(shown.finish(answer)) == "found"
    assert [event["status"] for event in passed_on if event["type"] == "run_end"] == ["completed"]


def miss_what_follows(box, shown, **errand):
    """Starts an errand, and takes the server away. Returns its answer to come, and another presentation."""
    _, answer = shown.start(Errand(shown.client, **errand).ask("mine"))
    shown.until(lambda: box.model.requests and "message_start" in shown.told)
    box.crash("server")
    return answer, box.attach(shown.client.session_id)  # The client's loop stands still meanwhile.


def test_an_errand_never_takes_the_answer_to_a_later_prompt_for_its_own(box, shown):
    box.script(Say(ending="hang"), use("bash", command="sleep 600"), Say("theirs"))
    answer, other = miss_what_follows(box, shown)
    eventually(lambda: other.lane()["operation"]["runningTools"])
    other.call("lane.abort")
    other.call("lane.prompt", "another")
    with pytest.raises(Failure, match="aborted"):
        shown.finish(answer)


def test_an_errand_that_was_steered_in_a_gap_still_gets_its_answer(box, shown):
    box.script(Say(ending="hang"), use("bash", command="until [ -e go ]; do sleep .02; done"), Say("steered"))
    answer, other = miss_what_follows(box, shown)
    box.requests(2)
    other.call("lane.steer", "and this")
    (box.cwd / "go").touch()
    other.idle()
    assert said(shown.finish(answer)) == "steered"


def test_an_errand_finds_an_answer_that_was_compacted_in_a_gap(box, shown):
    box.script(Say(ending="hang"), Say("found " * 20_000), Say("theirs"), Say("a summary"))
    answer, other = miss_what_follows(box, shown)
    other.idle()
    other.call("lane.prompt", "another")
    assert other.call("lane.compact") == {"ok": True}
    other.call("lane.prompt", "one more")
    assert said(shown.finish(answer)).startswith("found")


@pytest.mark.parametrize("step", [Say("half", ending="hang"), use("bash", command="echo begun; sleep 600")])
def test_the_events_that_an_errand_passes_on_lead_to_the_replica_across_a_crash(box, shown, step):
    box.script(step, Say("whole"))
    own = copy.deepcopy(shown.client.replica)
    passed_on = []
    _, answer = shown.start(Errand(shown.client, lambda event: passed_on.append(copy.deepcopy(event))).ask("go"))
    shown.until(lambda: "message_delta" in shown.told if step.ending == "hang" else "tool_update" in shown.told)
    box.crash("worker")
    shown.finish(answer)
    for event in passed_on:
        reduce(own, event)
    assert own["transcript"] == shown.client.replica["transcript"]
    bounds = [event["type"] for event in passed_on if event["type"] in ("message_start", "message_end")]
    assert bounds == ["message_start", "message_end"] * 2


def test_an_errand_refuses_a_second_prompt(shown):
    errand = Errand(shown.client)
    shown.finish(errand.ask("one"))
    with pytest.raises(Failure, match="asks once"):
        shown.finish(errand.ask("two"))


# --- Misuse and accidents ---


def test_input_in_flight_is_not_sent_again_to_a_new_session(shown):
    _, sent = shown.start(shown.client.send("steer", "deploy", "id"))
    shown.client.switch_to_new_session()
    with pytest.raises(Failure, match="was left"):
        shown.finish(sent)
    assert shown.texts() == []


def test_a_client_leaves_the_options_that_it_was_given_alone(box, shown):
    options = {"env": box.env}
    client = Client(shown.loop, box.connect, options=options)
    staying = shown.loop.spawn(client.run())
    shown.finish(client.until_connected())
    staying.cancel()
    assert options == {"env": box.env}


def test_a_client_that_was_refused_says_so_to_every_later_call(box, shown):
    client = Client(shown.loop, box.connect, "no-such-session")
    shown.loop.spawn(client.run())
    for _ in range(2):
        with pytest.raises(Failure, match="No session"):
            shown.finish(client.until_connected())


def test_an_observers_error_does_not_leave_the_replica_wrong(shown):
    class Clumsy(Observer):
        def on_event(self, event):
            shown.client.observers.remove(self)
            raise KeyError

    shown.client.observers.append(Clumsy())
    shown.start(shown.client.send("steer", "hi", "id"))
    with pytest.raises(KeyError):
        shown.until(lambda: False)
    shown.until(lambda: shown.texts() == ["hi", "done"])
