"""Routing, sessions and lifetimes, through the socket."""

import json
import os
import random
import socket
import sys

import pytest
from harness import PATIENCE_S, eventually, running
from scripted import Say, use

from mini_proto import reduce


def test_every_presentation_gets_each_event_once(box):
    first = box.attach()
    others = [box.attach(first.session) for _ in range(3)]
    box.script(use("bash", command="echo hi"), Say(["a", "b"]))
    first.call("lane.prompt", "go")
    for other in others:
        eventually(lambda other=other: other.events("run_end"))
        assert [p["event"] for p in other.payloads("lane")] == [p["event"] for p in first.payloads("lane")]
    assert len(box.workers()) == 1


@pytest.mark.parametrize("seed", range(6))
def test_a_snapshot_and_its_events_equal_a_fresh_snapshot(box, seed):
    rng = random.Random(seed)
    box.configure(window=2000)
    replies = [Say(["w "] * 8, thinking="hm", pace=0.004), Say("long " * 400), use("bash", command="seq 3; sleep .02")]
    box.model.policy = lambda request: Say("summary") if request.is_summary else rng.choice(replies)
    driver = box.attach()
    watchers = []
    actions = [
        *[(verb, "text") for verb in ("lane.prompt", "lane.steer", "lane.followUp")] * 2,
        *[("lane.abort",), ("lane.dequeue",), ("lane.compact",), ("lane.setThinkingLevel", "high")],
    ]
    for _ in range(30):
        driver.start(*rng.choice(actions))
        if rng.random() < 0.3:
            watchers.append(box.attach(driver.session))
        for _ in range(rng.randrange(30)):
            driver.snapshot()
    driver.idle()
    for watcher in [driver, *watchers]:
        fresh, replica = watcher.lane(), watcher.first_snapshot["lane"]
        for payload in watcher.payloads("lane"):
            reduce(replica, payload["event"])
        assert replica == fresh


@pytest.mark.parametrize(
    "line",
    [
        b"not json",
        b"null",
        b'{"kind":[]}',
        b'{"kind":"call","id":1,"method":"lane.prompt","args":[NaN]}',
        b'{"kind":"call","id":1,"method":"lane.prompt","args":[1e999]}',
        b'{"kind":"call","id":{},"method":"x","args":[]}',
        b'{"kind":"call","id":1,"method":"lane.setModel","args":' + b"[" * 500 + b"]" * 500 + b"}",
        b'{"kind":"call","id":"' + b"x" * 500 + b'","method":"x","args":[]}',
        b'"' + b"x" * (65 << 20),
    ],
    ids=["syntax", "null", "kind", "nan", "infinite", "id", "deep", "long id", "huge"],
)
def test_a_malformed_frame_closes_only_its_sender(box, line):
    good = box.attach()
    bad = box.attach(good.session)
    bad.send(line + b"\n")
    eventually(lambda: not bad.open)
    assert good.call("lane.prompt", "hi") == {"ok": True}


def test_refusals_name_their_cause(box):
    wire, cwd = box.attach(), str(box.cwd)
    assert "['sessions']" in (unroutable := wire.refusal("tea.brew")) and "['lane', 'models']" in unroutable
    assert "No service" in wire.refusal("worker.detach", wire.id)
    assert "Bad arguments" in wire.refusal("lane.prompt", 7)
    assert "No session 'zz'" in wire.refusal("sessions.attach", "zz", cwd, "p")
    assert "not a session id" in wire.refusal("sessions.attach", "../x", cwd, "p", {"create": True})
    assert "protocol" in wire.refusal("sessions.attach", None, cwd, "p", {"protocol": 99})
    assert "absolute" in wire.refusal("sessions.attach", None, "here", "p")
    assert "Cannot start" in wire.refusal("sessions.attach", None, cwd, "p", {"command": ["/no/such/python"]})
    assert wire.call("lane.prompt", "still attached") == {"ok": True}


def test_a_presentation_that_never_reads_delays_no_one_and_is_dropped(box):
    box.configure(window=10**8)
    reader = box.attach()
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.settimeout(PATIENCE_S)
        deaf.connect(str(box.state / "mini.sock"))
        lines = deaf.makefile("rb")

        def call(number, method, *args):
            deaf.sendall(json.dumps({"kind": "call", "id": number, "method": method, "args": args}).encode() + b"\n")
            return next(frame for frame in map(json.loads, lines) if frame.get("id") == number)["result"]

        call(1, "sessions.attach", reader.session, str(box.cwd), "deaf")
        call(2, "lane.start", call(3, "lane.watch", "deaf")["subscriptionId"])
        for _ in range(6):  # Each sends it 12 MB.
            box.script(Say("x" * 6_000_000))
            assert reader.call("lane.prompt", "more") == {"ok": True}
        assert len(lines.read()) < 1 << 20  # Only what the kernel held; then the end.


def test_a_worker_can_call_the_server(box):
    box.attach().call("lane.prompt", "stored")
    script = """if True:
        import json, sys
        print(json.dumps({"kind": "call", "id": 1, "method": "sessions.list", "args": []}), flush=True)
        got = {}
        while not {"call", "result"} <= got.keys():
            frame = json.loads(input())
            got[frame["kind"]] = frame
        title = got["result"]["result"][0]["title"]
        print(json.dumps({"kind": "error", "id": got["call"]["id"], "error": title}), flush=True)
        sys.stdin.read()
    """
    options = {"command": [sys.executable, "-c", script]}
    assert box.connect().refusal("sessions.attach", None, str(box.cwd), "p", options) == "stored"


def test_the_worker_leaves_with_its_last_presentation_and_the_server_follows(box):
    box.set_constants(IDLE_EXIT_S=1)
    first = box.attach()
    second = box.attach(first.session)
    (worker,) = box.workers()
    first.leave()
    assert second.call("lane.prompt", "hi")["ok"] and running(worker)
    second.leave()
    eventually(lambda: not running(worker))
    assert box.server.wait(30) == 0 and not (box.state / "mini.sock").exists()


def test_a_presentations_subscriptions_end_when_it_leaves(box):
    staying = box.attach()
    leaving = box.attach(staying.session)
    leaving.leave()
    namesake = box.connect()

    def takes_over_the_id():
        number = namesake.start("sessions.attach", staying.session, str(box.cwd), leaving.id)
        return namesake.finish(number)["kind"] == "result"

    eventually(takes_over_the_id)
    assert namesake.call("lane.prompt", "hi")["ok"]
    assert namesake.payloads("lane") == []


def test_a_presentation_id_that_is_in_use_is_refused(box):
    wire = box.attach()
    assert "already attached" in box.connect().refusal("sessions.attach", wire.session, str(box.cwd), wire.id)


def test_attaching_to_the_same_session_again_keeps_its_worker(box):
    wire = box.attach()
    workers = box.workers()
    wire.call("sessions.attach", wire.session, str(box.cwd), wire.id)
    assert wire.call("lane.prompt", "hi")["ok"]
    assert box.workers() == workers


def test_no_event_follows_an_unwatch(box):
    wire = box.attach()
    second = wire.call("lane.watch", wire.id)["subscriptionId"]
    wire.call("lane.start", second)
    wire.call("lane.unwatch", second)
    wire.call("lane.prompt", "hi")
    assert len(wire.events("run_end")) == 1


def test_events_go_to_the_watcher_whichever_presentation_it_names(box):
    named = box.attach()
    watcher = box.attach(named.session)
    watcher.call("lane.start", watcher.call("lane.watch", named.id)["subscriptionId"])
    watcher.call("lane.prompt", "hi")
    assert len(watcher.events("run_end")) == 2


def test_events_wait_between_watch_and_start(box):
    wire = box.attach()
    held = wire.call("lane.watch", wire.id)["subscriptionId"]
    wire.call("lane.prompt", "hi")
    live = wire.payloads("lane")
    assert held not in {payload["subscriptionId"] for payload in live}
    wire.call("lane.start", held)
    assert [payload["event"] for payload in wire.payloads("lane")] == [payload["event"] for payload in live] * 2


def test_a_suspended_presentation_outlasts_one_that_is_merely_silent(box):
    box.set_constants(PING_S=0.1, DEAD_S=1)
    suspended = box.connect()
    suspended.go_silent()
    suspended.call("sessions.suspend")
    silent = box.connect()
    silent.go_silent()
    eventually(lambda: not silent.open)
    assert suspended.call("sessions.list") == []


def test_a_suspension_ends_with_the_next_frame(box):
    box.set_constants(PING_S=0.1, DEAD_S=1)
    wire = box.connect()
    wire.go_silent()
    wire.call("sessions.suspend")
    wire.send({"kind": "ping"})
    eventually(lambda: not wire.open)


def test_join_shares_a_terminals_session_but_never_a_printers(box):
    printer = box.attach(print=True)
    terminal = box.attach(join=True)
    assert terminal.session != printer.session
    assert box.attach(join=True).session == terminal.session


def test_a_worker_has_its_presentations_environment_and_umask(box):
    box.attach(env={"PATH": os.environ["PATH"], "FLAVOUR": "quince", "PYTHONPATH": "/theirs"}, umask=0o027)
    assert box.tool("bash", command="echo $FLAVOUR $PYTHONPATH; umask") == (False, "quince /theirs\n0027")
    assert not any(b"FLAVOUR=" in path.read_bytes() for path in box.state.rglob("*") if path.is_file())


def test_state_is_private(box):
    box.attach(umask=0).call("lane.setThinkingLevel", "low")
    box.tool("bash", command="seq 100000")
    made = [box.state, *(path for path in box.state.rglob("*") if path.name != "models.json")]
    assert len(made) > 8 and [path for path in made if path.stat().st_mode & 0o077] == []


def test_every_directory_finds_only_its_own_sessions(box):
    names = ["a-b", "a/b", "a_b", "漢字 é", "x" * 250, "line\nbreak", os.fsdecode(b"\xff")]
    for name in names[: -1 if sys.platform == "darwin" else None]:
        (box.cwd / name).mkdir(parents=True)
        assert box.mini("-p", ascii(name)[:20], cwd=box.cwd / name)[0] == 0
    wire = box.connect()
    for session in wire.call("sessions.list"):
        assert wire.call("sessions.list", session["cwd"]) == [session]
        assert session["title"] == ascii(os.path.relpath(session["cwd"], box.cwd))[:20]
