"""The manual's "Why it is so". Each test takes one part of the design away, and shows what breaks."""

import asyncio
import sys
import threading

import pytest
from harness import PATIENCE_S, eventually
from scripted import Say, use

from mini_proto import reduce

CURIOUS_WORKER = """
import json, sys
frames = map(json.loads, sys.stdin)
describe = next(frame for frame in frames if frame["kind"] == "call")
print(json.dumps({"kind": "call", "id": 1, "method": "sessions.list", "args": []}), flush=True)
for frame in frames:
    if frame["kind"] == "result":
        print(json.dumps({"kind": "result", "id": describe["id"], "result": {}}), flush=True)
"""


@pytest.mark.parametrize(("order", "answers"), [("snapshot first", 0), ("subscription first", 2), ("as it is", 1)])
def test_a_snapshot_and_a_subscription_that_are_taken_apart_miss_an_event_or_double_it(box, order, answers):
    asked = threading.Event()
    box.script(lambda request: asked.wait(PATIENCE_S) and Say("the answer"))
    sender = box.attach()
    sender.call("lane.steer", "a question")
    box.requests(1)
    wire = box.connect()
    wire.call("sessions.attach", sender.session, str(box.cwd), wire.id)
    before = wire.call("lane.watch", wire.id)
    asked.set()
    sender.idle()
    after = wire.call("lane.watch", wire.id)
    replica = (after if order == "subscription first" else before)["snapshot"]["lane"]
    wire.call("lane.start", (after if order == "snapshot first" else before)["subscriptionId"])
    for payload in wire.payloads("lane"):
        reduce(replica, payload["event"])
    assert [entry["message"]["role"] for entry in replica["transcript"]] == ["user"] + ["assistant"] * answers


@pytest.mark.parametrize(("is_held", "level"), [(False, "off"), (True, "low")])
def test_an_event_that_is_not_held_overtakes_the_snapshot_in_a_client_with_promises(box, is_held, level):
    if not is_held:
        box.change_source("mini_worker.py", "held=self._unheard", "held=None")
    other = box.attach()
    wire = box.connect()
    wire.call("sessions.attach", other.session, str(box.cwd), wire.id)
    watch = wire.finish(wire.start("lane.watch", wire.id))["id"]
    other.call("lane.setThinkingLevel", "low")
    wire.call("sessions.list")  # All that has come by now counts as one read.
    replicas = {}

    def read(promise):
        while wire.frames:
            frame = wire.frames.pop(0)
            if frame.get("id") == watch:
                promise.set_result(frame["result"])
            elif frame.get("service") == "lane" and frame["payload"]["subscriptionId"] in replicas:
                reduce(replicas[frame["payload"]["subscriptionId"]], frame["payload"]["event"])

    async def client():
        promise = asyncio.Future()
        asyncio.get_running_loop().call_soon(read, promise)
        opened = await promise
        replicas[opened["subscriptionId"]] = opened["snapshot"]["lane"]
        wire.call("lane.start", opened["subscriptionId"])
        read(promise)

    asyncio.run(client())
    assert [replica["configuration"]["thinkingLevel"] for replica in replicas.values()] == [level]


@pytest.mark.parametrize("one_way", [True, False])
def test_a_server_that_takes_no_calls_from_a_worker_waits_for_it_in_vain(box, one_way):
    if one_way:
        box.change_source("mini_proto.py", 'case "call":', 'case "call" if self.name != "worker":')
        box.set_constants(PING_S=0.2, DEAD_S=3)
    wire = box.connect()
    options = {"command": [sys.executable, "-c", CURIOUS_WORKER], "patient": True}
    reply = wire.finish(wire.start("sessions.attach", None, str(box.cwd), wire.id, options))
    assert ("was silent" in reply.get("error", "")) == one_way
    assert ("result" in reply) != one_way


@pytest.mark.parametrize(("addressed", "frames", "asked"), [(False, 9, 3), (True, 3, 1)])
def test_events_with_no_address_cross_once_for_each_pair_and_a_login_asks_everyone(box, addressed, frames, asked):
    if not addressed:
        box.change_source("mini_server.py", 'event.get("to", presentation.id) == presentation.id', "True")
    first = box.attach()
    wires = [first, box.attach(first.session), box.attach(first.session)]
    first.call("lane.prompt", "hi")
    first.start("models.login", "groq", "api_key")
    eventually(lambda: first.payloads("models"))
    for wire in wires:
        wire.lane()  # All that was sent to it has arrived by now.
    assert sum(len(wire.events("usage")) for wire in wires) == frames
    assert sum(len(wire.payloads("models")) for wire in wires) == asked


@pytest.mark.parametrize(("has_intent", "payments"), [(False, 2), (True, 1)])
def test_with_no_intent_a_crash_runs_a_command_twice(box, has_intent, payments):
    if not has_intent:
        box.change_source(
            "mini_worker.py", 'self._lane.commit({"type": "tool_intent", "toolCallId": call["id"]})', "pass"
        )
    box.script(use("bash", command="echo paid >> log; [ -e crashed ] || { touch crashed; kill -9 $PPID; }"))
    assert box.mini("-p", "pay")[0] == 0
    assert (box.cwd / "log").read_text() == "paid\n" * payments


@pytest.mark.parametrize(("entry_id", "prompts"), [(None, 2), ("mine", 1)])
def test_input_with_no_id_of_its_own_enters_twice_when_it_is_sent_again(box, entry_id, prompts):
    wire = box.attach()
    wire.start("lane.steer", "deploy", entry_id)  # Its answer is never read.
    box.requests(1)
    box.crash("worker")
    again = box.attach(wire.session)
    again.call("lane.steer", "deploy", entry_id)
    again.idle()
    assert again.texts("user") == ["deploy"] * prompts
