"""The types are the specification: mypy holds code to them, and what really crosses the wire fits them."""

import json
import os
import re
import subprocess
import sys
import typing

import pytest
from harness import PROJECT, eventually
from scripted import Say, error, use

import mini_proto as proto

PREAMBLE = "from mini_proto import *\nasync def examples(lane: LaneState, client: Client, event: Event) -> None:\n"

MISTAKES = {  # Each is a right line, and the change that makes it wrong.
    "a misspelt event": ('reduce(lane, {"type": "navigation_end", "tipId": None})', "navigation", "navigaton"),
    "a misspelt frame": ('encode_frame({"kind": "cancel", "id": 1})', "cancel", "cancle"),
    "a misspelt block": ('text_of({"role": "user", "content": [{"type": "text", "text": ""}]})', '"text",', '"txt",'),
    "a misspelt comparison": ('print(event["type"] == "run_end")', "run_end", "run_ended"),
    "an event that lacks a field": ('reduce(lane, {"type": "queue_update", "queues": []})', ', "queues": []', ""),
    "a frame that lacks a field": ('encode_frame({"kind": "error", "id": 1, "error": ""})', ', "error": ""', ""),
    "a field of the wrong type": ('reduce(lane, {"type": "fault", "message": "full"})', '"full"', "7"),
    "another event's field": ('print(event["type"] == "usage" and event["totals"])', "totals", "queues"),
    "a role that does not exist": ('text_of({"role": "user", "content": []})', "user", "system"),
    "a role without its fields": ('calls_of({"role": "user", "content": []})', "user", "assistant"),
    "a misspelt method": ("await client.lane.compact()", "compact", "compress"),
    "a wrong argument": ('await client.lane.prompt("hi")', '"hi"', "7"),
    "another service's event": ('SESSIONS.event({"type": "worker_lost", "reason": ""})', "SESSIONS", "LANE"),
}


def test_mypy_rejects_each_mistake_and_none_of_the_right_lines(tmp_path):
    pytest.importorskip("mypy")
    lines = {}
    for name, (right, old, new) in MISTAKES.items():
        lines[f"the right form of {name}"] = right
        lines[name] = right.replace(old, new)
    (tmp_path / "examples.py").write_text(PREAMBLE + "".join(f"    {line}\n" for line in lines.values()))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "examples.py"]
    env = os.environ | {"MYPYPATH": str(PROJECT)}
    report = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=150).stdout
    names = dict(enumerate(lines, start=PREAMBLE.count("\n") + 1))
    rejected = {names[int(number)] for number in re.findall(r"examples\.py:(\d+): error", report)}
    assert rejected == set(MISTAKES)


def tags_of(union):
    return {typing.get_args(typing.get_type_hints(each)["type"])[0] for each in typing.get_args(union)}


def test_no_event_is_both_journaled_and_progress():
    assert not tags_of(proto.Journaled) & tags_of(proto.Progress)


@pytest.fixture
def eventful(box):
    """A presentation that has seen thinking, tools, a retry, a queue, an abort, a compaction and a rewind."""
    box.configure(window=4000)
    wire = box.attach()
    box.script(error(503, "busy"), use("bash", command="echo hi"), Say(["word " * 700] * 2, thinking="hm"))
    wire.call("lane.prompt", "one")
    box.script(Say("part", ending="hang"))
    deltas = len(wire.events("message_delta"))
    wire.call("lane.steer", "two")
    eventually(lambda: len(wire.events("message_delta")) > deltas)
    wire.call("lane.followUp", "three")
    wire.snapshot()
    wire.call("lane.abort")
    wire.call("lane.setThinkingLevel", "low")
    wire.call("lane.compact")
    wire.snapshot()
    wire.call("lane.navigate", None)
    assert wire.events("compaction_end")
    return wire


def test_every_frame_event_and_snapshot_of_a_session_fits_its_type(eventful):
    for frame in eventful.frames:
        proto.validate(frame, proto.Frame, "frame")
        if frame.get("service") == "lane":
            proto.validate(frame["payload"], proto.LaneEvent, frame["payload"]["event"]["type"])
        elif "snapshot" in str(frame.get("result")):
            proto.validate(frame["result"], proto.Watch, "watch")


def test_an_events_type_decides_whether_it_is_journaled(eventful):
    told = {payload["event"]["type"] for payload in eventful.payloads("lane")}
    written = {json.loads(line)["type"] for line in eventful.journal.read_text().splitlines()}
    assert told & written == told & tags_of(proto.Journaled)
