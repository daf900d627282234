"""The traces that the manual prints, from real runs: `python tests/traces.py` shows them.

Ids are renamed, and `…` stands for fields that are left out. Frames that come or not by timing are left out too.
"""

import json
import os
import re
import signal
import threading

from harness import PATIENCE_S, Box, Pty, eventually, process_table, worker_after
from scripted import Say, use

BY_TIMING = ("ping", "tool_update", "call_progress")
SHOWN = """
    kind id method args result service payload to from services type event subscriptionId snapshot lane transcript
    operation resumed entry parentId message role index block text name toolName status tipId reason ok command
""".split()  # noqa: SIM905
ID_PREFIXES = {"subscriptionId": "w", "runId": "r", "operationId": "r", "toolCallId": "c"}


class Names:
    """Short names for ids, by what they are of: s1 is the first session, p1 the first presentation, and so on."""

    def __init__(self, frames):
        self._names = {}
        for frame in frames:
            if frame.get("method") == "sessions.attach":
                self._name(frame["args"][2], "p")
            if frame.get("method") == "lane.steer":
                self._name(frame["args"][1], "e")
            if isinstance(frame.get("result"), str):
                self._name(frame["result"], "s")
            self._name(frame.get("from"), "p")
            self._search(frame)

    def _search(self, value):
        for name, field in value.items() if isinstance(value, dict) else ():
            if name in ID_PREFIXES:
                self._name(field, ID_PREFIXES[name])
            elif name == "id" and value.get("type") in ("message", "toolCall"):
                self._name(field, "e" if value["type"] == "message" else "c")
            self._search(field)

    def _name(self, given, prefix):
        if given and given not in self._names:
            self._names[given] = prefix + str(1 + sum(name[0] == prefix for name in self._names.values()))

    def of(self, text):
        return self._names.get(text, text)


def brief(value, names, key=""):
    if isinstance(value, str):
        return '"/…"' if value.startswith("/") else json.dumps(names.of(value))
    if isinstance(value, list):
        is_long = key in ("transcript", "result") and value
        return "[…]" if is_long else f"[{','.join(brief(item, names, key) for item in value)}]"
    if not isinstance(value, dict):
        return json.dumps(value)
    shown = [name for name in value if name in SHOWN and value[name] != "main"]
    if key == "args" and "protocol" in value:
        shown = ["protocol"]
    if key in ("entry", "operation", "snapshot"):
        shown = [name for name in shown if name not in ("type", "kind", "status")]
    fields = [f'"{name}":{brief(value[name], names, name)}' for name in shown]
    return "{" + ",".join(fields + ["…"] * (len(shown) < len(value))) + "}"


def lines_of(path):
    """Of a lane's events, only the first is shown with the frame around it."""
    frames = [json.loads(line) for line in path.read_text().splitlines()]
    names = Names(frames)
    lines = []
    for frame in frames:
        arrow = "→" if frame.pop("trace") == "sent" else "←"
        event = frame["payload"]["event"] if frame.get("service") == "lane" else None
        if frame["kind"] in BY_TIMING or (event and event["type"] in BY_TIMING):
            continue
        if event and event["type"] != "run_start":
            lines.append(f"{arrow}   {brief(event, names)}")
        else:
            lines.append(f"{arrow} {brief(frame, names)}")
    return lines


def presentations_side(box):
    """A terminal sends a prompt, loses its worker in the middle of the answer, and rewinds."""
    trace = box.root / "trace"
    watching_again = threading.Event()

    def wait_for(pattern):
        eventually(lambda: terminal.read(0) is None or (trace.exists() and re.search(pattern, trace.read_text(), re.S)))

    def once_watched(_):
        watching_again.wait(PATIENCE_S)
        return Say("It said hi.")

    box.script(use("bash", command="echo hi"), Say("It said", ending="hang"), once_watched)
    terminal = Pty(box, "--trace", trace)
    try:
        wait_for(r'"id":3,"result"')
        terminal.write("run echo")
        terminal.until("echo")
        terminal.write("\r")
        wait_for("It said")
        (worker,) = (pid for pid, (parent, _) in process_table().items() if parent == box.server_pid())
        os.kill(worker, signal.SIGKILL)
        wait_for(r'worker_lost.*"id":3,"result"')
        watching_again.set()
        wait_for("run_end")
        terminal.write("/rewind")
        terminal.until("wind")
        terminal.write("\r")
        terminal.until("which prompt")
        terminal.write("\r")
        wait_for(r'lane\.unwatch.*"result":null')
        return lines_of(trace)
    finally:
        terminal.close()


def workers_side(box):
    """What crosses a worker's pipes for one prompt, while a second presentation comes and goes."""
    trace = box.root / "trace"
    write = f"print(p.to_json({{'trace': way, **frame}}), file=open({str(trace)!r}, 'a'), flush=True)"
    traced = f"import mini_proto as p; p.Peer.__init__.__kwdefaults__['trace'] = lambda way, frame: {write}"
    box.script(Say("Hello."))
    wire = box.attach(command=worker_after(traced))
    wire.call("lane.steer", "hi", "mine")
    eventually(lambda: wire.events("run_end"))
    other = box.connect()
    other.call("sessions.attach", wire.session, str(box.cwd), "p2")
    other.leave()
    eventually(lambda: re.search(r'worker\.detach.*"result":null}\n', trace.read_text(), re.S))
    return lines_of(trace)


if __name__ == "__main__":
    for side in (presentations_side, workers_side):
        box = Box()
        try:
            print(*side(box), "", sep="\n")
        finally:
            box.close()
