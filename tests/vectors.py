"""Makes the reducer's test vectors from real sessions: `python tests/vectors.py > docs/vectors.json`.

Each is a worker's snapshot, the events that it then sent, and its next snapshot. So what a vector expects does not
come from a replica. The last few stop where no snapshot can be taken, and are made with `reduce`.
"""

import copy
import json
import sys
import threading
from pathlib import Path

from harness import PATIENCE_S, Box, eventually
from scripted import Say, error, use

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from mini_proto import reduce

WAITS = "echo so far; until [ -e go ]; do sleep 0.01; done"
LONG = "word " * 90


class Recorder:
    def __init__(self, box):
        self.vectors = []
        self.streams = []  # The types of each session's events, from first to last.
        self._box = box

    def open(self, session=None):
        self.wire = self._box.attach(session)
        self._lane = self.wire.first_snapshot["lane"]
        self._taken = 0
        self.streams.append([])
        return self.wire

    def cut(self, name, after, count=1):
        """End a vector, once that many events of the type `after` have come in this session."""
        wire = self.wire
        eventually(lambda: len(wire.events(after)) >= count)
        answer = wire.finish(wire.start("lane.watch", wire.id))
        frames = wire.frames[: wire.frames.index(answer)]
        events = [frame["payload"]["event"] for frame in frames if frame.get("service") == "lane"][self._taken :]
        state = answer["result"]["snapshot"]["lane"]
        self.vectors.append({"name": name, "snapshot": self._lane, "events": events, "state": state, "rebase": False})
        self.streams[-1] += [event["type"] for event in events]
        self._taken += len(events)
        self._lane = state

    def derive(self, name, snapshot, events):
        state = copy.deepcopy(snapshot)
        answers = [reduce(state, event) for event in events]
        vector = {"name": name, "snapshot": snapshot, "events": events, "state": state, "rebase": "rebase" in answers}
        self.vectors.append(vector)


def gated(gate, reply):
    return lambda request: gate.wait(PATIENCE_S) and reply


def streaming_and_abort(box, recorder):
    wire = recorder.open()
    pieces = ["<think>Let ", "me ", "see.</think>", "It ", "is ", "so."]
    box.script(Say(pieces, [("write", {"path": "f"})], pace=0.08, ending="hang"))
    wire.call("lane.steer", "think")
    recorder.cut("a message streams", after="call_progress")
    wire.call("lane.followUp", "later", "later")
    wire.call("lane.steer", "sooner")
    wire.call("lane.dequeue", "later")
    recorder.cut("input is queued and taken back", after="queue_update", count=3)
    wire.call("lane.abort")
    recorder.cut("an abort keeps the partial text", after="run_end")


def tool_and_steering(box, recorder):
    wire = recorder.open()
    gate = threading.Event()
    box.script(use("bash", command=WAITS), gated(gate, Say("<tool_call></tool_call>")))
    wire.call("lane.steer", "run it")
    recorder.cut("a tool runs", after="tool_update")
    wire.call("lane.steer", "and then stop")
    (box.cwd / "go").touch()
    recorder.cut("a result ends its tool, and steering leaves the queue", after="message_start", count=2)
    gate.set()
    recorder.cut("a run completes", after="run_end")
    (box.cwd / "go").unlink()


def retry_and_failure(box, recorder):
    wire = recorder.open()
    gate = threading.Event()
    box.script(Say("It is 4", ending="cut"), gated(gate, Say("It is 42.")), error(401, "No."))
    wire.call("lane.steer", "how many?")
    recorder.cut("a cut message is discarded, and a retry waits", after="retry_scheduled")
    recorder.cut("the retry starts", after="retry_start")
    gate.set()
    eventually(lambda: wire.events("run_end"))
    wire.call("lane.steer", "again")
    recorder.cut("a run fails", after="run_end", count=2)


def settings_and_shell(box, recorder):
    wire = recorder.open()
    wire.call("lane.setModel", {"provider": "scripted", "modelId": "another"}, True)
    wire.call("lane.setThinkingLevel", "off")
    box.attach(wire.session, tools=["read"])
    wire.call("lane.shell", WAITS)
    recorder.cut("the configuration changes, and the user's command runs", after="tool_update")
    wire.start("lane.abort")
    recorder.cut("the user's command is aborting", after="operation_abort")
    recorder.cut("the user's command ends", after="shell_end")


def compactions(box, recorder):
    box.configure(window=4000)
    wire = recorder.open()
    summarised, answered = threading.Event(), threading.Event()
    box.script(Say(LONG * 9, tokens=3500), gated(summarised, Say("Much was said.")), gated(answered, Say(LONG * 9)))
    wire.call("lane.prompt", "talk")
    wire.call("lane.steer", "go on")
    recorder.cut("a run compacts", after="compaction_start")
    summarised.set()
    recorder.cut("a compaction replaces the transcript, and the run goes on", after="compaction_end")
    answered.set()
    wire.idle()
    wire.call("lane.compact")
    recorder.cut("a manual compaction is an operation", after="compaction_end", count=2)
    box.configure()


def resumption_and_fault(box, recorder):
    gate = threading.Event()
    box.model.requests.clear()
    box.script(Say(ending="hang"), gated(gate, Say("Back.")))
    first = box.attach()
    first.call("lane.steer", "survive")
    box.requests(1)
    box.crash("worker")
    wire = recorder.open(first.session)
    gate.set()
    recorder.cut("a resumed run ends", after="run_end")
    recorder.streams.pop()  # It starts in the middle of a run.
    moved = wire.journal.rename(box.root / "moved")
    wire.call("lane.steer", "lost")
    recorder.cut("the journal cannot be written", after="fault")
    moved.rename(wire.journal)
    wire.call("lane.prompt", "found")
    recorder.cut("the next operation clears a fault", after="run_end", count=2)


def between_snapshots(recorder):
    state = {vector["name"]: vector["state"] for vector in recorder.vectors}
    event = {each["type"]: each for vector in recorder.vectors for each in vector["events"]}
    idle = state["the next operation clears a fault"]
    streaming = state["input is queued and taken back"]
    (steering,) = streaming["queues"]
    follow_up = steering | {"entryId": "later", "kind": "followUp"}
    queued = streaming | {"queues": [follow_up, steering]}
    entry = {"type": "message", "id": steering["entryId"], "parentId": queued["tipId"], "timestamp": 0}
    abort = event["operation_abort"] | {"queues": [follow_up]}
    interleaved = [
        {"type": "message_delta", "index": 3, "block": {"type": "toolCall", "id": "c", "name": "ls", "arguments": {}}},
        {"type": "message_delta", "index": 0, "delta": " More thought."},
        {"type": "message_delta", "index": 1, "delta": " More text."},
        {"type": "call_progress", "index": 2, "received": 500},
    ]
    names = ("message_start", "tool_start", "retry_scheduled", "run_end")
    stray = [abort, event["compaction_start"] | {"reason": "threshold"}, *(event[name] for name in names)]
    delivery = {"type": "entry_added", "entry": entry | {"message": steering["message"]}}
    recorder.derive("a delta goes to the block that it names", streaming, interleaved)
    recorder.derive("input leaves the queue by its id", queued, [delivery])
    recorder.derive("an abort keeps only what it names", queued, [abort])
    recorder.derive("an operation's events do nothing to an idle lane", idle, stray)
    recorder.derive("the tip moves", idle, recorder.wire.events("navigation_end"))
    recorder.derive("a new worker takes the run up", state["a run compacts"], [{"type": "run_resume"}])
    recorder.derive("an unknown event changes nothing", idle, [{"type": "from_the_future"}])


def record(box):
    recorder = Recorder(box)
    scenes = (streaming_and_abort, tool_and_steering, retry_and_failure, settings_and_shell, compactions)
    for scene in (*scenes, resumption_and_fault):
        scene(box, recorder)
    recorder.wire.call("lane.navigate", None)
    between_snapshots(recorder)
    return recorder


if __name__ == "__main__":
    box = Box()
    try:
        lines = [json.dumps(vector, separators=(",", ":")) for vector in record(box).vectors]
        print("[\n" + ",\n".join(lines).replace(str(box.root), "/home/me") + "\n]")
    finally:
        box.close()
