"""Times each feature at a usual size and at ten times that, with no peer (Linux only).

    python3 tests/bench.py [PART OF A NAME]

A case yields (label, milliseconds or megabytes). The last column is the ratio within this run: about 1 for what must
not depend on the size, and at most about 10 for the rest. The tool cases write up to 1 GB under /tmp.
"""

import json
import statistics
import sys
import time
from functools import partial

from harness import APIS, Box, Pty, peak_mb
from scripted import EVENTS, Http, Say, serial, sse, use

CASES = []


def case(name, usual, large, **options):
    def register(function):
        CASES.append((name, usual, large, partial(function, **options)))
        return function

    return register


def timed(action):
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def ready_made(say, api=APIS[0]):
    """Encoded beforehand, so that the stopwatch does not time the scripted model."""
    return Http(200, sse(*EVENTS[api.partition("-")[2]](say)))


def terminal(box, *flags, until="actor"):
    (pty := Pty(box, *flags)).until(until)
    return pty


def ask(box, pty, reply=None):
    box.script(*filter(None, [reply]), Say(mark := "ΩΨΦ"[next(serial) % 3] + "ЖЯ"))
    return timed(lambda: (pty.write("go\r"), pty.until(mark[1:])))


def keystroke(pty):
    return statistics.median(timed(lambda c=c: (pty.write(c), pty.until(c))) for c in "αβγδεζηθικλμν")


def resize(pty):
    while pty.read(0.1):
        pass
    return statistics.median(timed(lambda w=w: (pty.resize(w, 40), pty.until("actor"))) for w in range(100, 107))


def long_session(box, turns):
    wire = box.attach()
    box.model.policy = lambda request: box.model.requests.clear() or Say("An **answer** of a few lines.\n" * 10)
    for n in range(turns):
        wire.call("lane.prompt", f"question {n}")
    return wire


@case("turns in the session", 200, 2000)
def turns(box, size):
    wire = long_session(box, size)
    yield "socket: one more turn", statistics.median(timed(lambda: wire.call("lane.prompt", "x")) for _ in range(9))
    yield "socket: snapshot", timed(wire.snapshot)
    wire.leave()
    box.stop_server()
    yield "-p: cold, with --continue", timed(lambda: box.mini("-c", "-p", "more"))
    box.stop_server()
    yield "terminal: reopen, to first paint", timed(lambda: terminal(box, "-c").close())
    pty = terminal(box, "-c")
    time.sleep(0.5)  # The older entries load after the first paint.
    yield "terminal: keystroke", keystroke(pty)
    yield "terminal: resize", resize(pty)
    box.configure(window=size * 100)
    wire = box.attach(latest=True)
    yield "socket: compaction", timed(lambda: wire.call("lane.compact")["ok"] or sys.exit("not compacted"))


@case("stored sessions", 200, 2000)
def stored(box, size):
    journal = long_session(box, 2).journal
    for n in range(size):
        journal.with_name(f"s{n}.jsonl").write_bytes(journal.read_bytes())
    yield "socket: sessions.list", timed(lambda: box.wires[0].call("sessions.list"))
    for label, flags in (("terminal: start", ()), ("terminal: --continue", ("-c",))):
        box.stop_server()
        yield label, timed(lambda flags=flags: terminal(box, *flags).close())
    box.stop_server()
    yield "--list", timed(lambda: box.mini("--list"))


@case("answer, bytes of lines", 100_000, 1_000_000, start="", unit="A line with **some** `style`.\n")
@case("answer, bytes of one paragraph", 100_000, 1_000_000, start="", unit="Words with **some** `style`. ")
@case("answer, bytes of one code block", 100_000, 1_000_000, start="```python\n", unit="    return fold(state, 'x')\n")
def answer(box, size, start, unit):
    reply = ready_made(Say([start, *[unit] * (size // len(unit)), "\nЖЯ"]))
    box.script(reply, reply, reply)
    wire, pty = box.attach(print=True), terminal(box)
    yield "socket", timed(lambda: wire.call("lane.prompt", "go"))
    yield "-p", timed(lambda: box.mini("-p", "go"))
    yield "terminal", timed(lambda: (pty.write("go\r"), pty.until("ЖЯ")))
    yield "terminal: keystroke after it", keystroke(pty)


@case("deltas on each API", 10_000, 100_000)
def apis(box, size):
    for api in APIS:
        box.configure(api)
        box.script(ready_made(Say(["word "] * size), api))
        wire = box.attach()
        yield f"socket: {api}", timed(lambda wire=wire: wire.call("lane.prompt", "go"))


@case("prompt, bytes", 100_000, 1_000_000)
def paste(box, size):
    text, wire, pty = "pasted words é\n" * (size // 16), box.attach(print=True), terminal(box)
    yield "terminal: paste", timed(lambda: (pty.write(f"\x1b[200~{text}ΞΠ\x1b[201~"), pty.until("ΞΠ")))
    yield "terminal: keystroke in it", keystroke(pty)
    yield "terminal: send", ask(box, pty)
    yield "-p: piped", timed(lambda: box.mini("-p", "go", stdin=text))
    yield "socket", timed(lambda: wire.call("lane.prompt", text))


@case("write argument, bytes", 100_000, 1_000_000)
def write(box, size):
    reply = ready_made(use("write", path="f", content="a line of a file\n" * (size // 17)))
    wire, pty = box.attach(print=True), terminal(box)
    yield "terminal", ask(box, pty, reply)
    box.script(reply, Say("ok"), reply)
    yield "-p", timed(lambda: box.mini("-p", "go"))
    yield "socket", timed(lambda: wire.call("lane.prompt", "go"))


@case("presentations on one session", 5, 50)
def presentations(box, size):
    first = box.attach()
    wires = [box.attach(first.session) for _ in range(size - 1)]
    box.script(ready_made(Say(["word "] * 10_000)))
    yield (
        "socket: an answer reaches all",
        timed(lambda: [first.call("lane.prompt", "go"), *(w.call("sessions.list") for w in wires)]),
    )


@case("sessions at once", 5, 50)
def sessions(box, size):
    yield (
        "-p: all answer, from cold",
        timed(lambda: [p.communicate() for p in [box.start("-p", "go") for _ in range(size)]]),
    )


def measure_tool(box, name, **arguments):
    box.tool("bash", command="true")
    yield f"{name}: ms", timed(lambda: box.tool(name, **arguments))
    assert not box.result["isError"], json.dumps(box.result)
    yield f"{name}: worker's peak MB", peak_mb(*box.workers())


def fill(path, size):
    with open(path, "wb") as file:
        for _ in range(size // 100_000):
            file.write((b"." * 99 + b"\n") * 1000)
        file.write(b"the last line\n")


@case("tool: bytes of a log, read at its end", 100_000, 1_000_000_000)
def read_tool(box, size):
    fill(box.cwd / "log", size)
    yield from measure_tool(box, "read", path="log", offset=size // 100 + 1)


@case("tool: bytes of a file", 100_000, 50_000_000)
def edit_tool(box, size):
    fill(box.cwd / "f", size)
    yield from measure_tool(box, "edit", path="f", edits=[{"oldText": "last", "newText": "final"}])


@case("tool: bytes written", 10_000, 5_000_000)
def write_tool(box, size):
    reply = ready_made(use("write", path="f", content="x" * size))
    box.tool("bash", command="true")
    box.script(reply)
    yield "write: ms", timed(lambda: box.wires[0].call("lane.prompt", "go"))
    yield "write: worker's peak MB", peak_mb(*box.workers())


@case("tool: bytes of output", 10_000, 1_000_000_000)
def bash_tool(box, size):
    yield from measure_tool(box, "bash", command=f"yes 'a line of output' | head -c {size}")


def run(function, size):
    box = Box()
    box.configure(window=10**8)
    try:
        box.mini("-p", "the first run writes bytecode", cwd=box.root)
        box.stop_server()
        return dict(function(box, size))
    finally:
        box.close()


def main(wanted=""):
    print("| size | case | usual | large | ratio |\n|---|---|--:|--:|--:|")
    for name, *sizes, function in CASES:
        if wanted in name:
            usual, large = ([run(function, size) for _ in range(3)] for size in sizes)
            heading = f"{sizes[0]:,} → {sizes[1]:,} {name}"
            for label in usual[0]:
                a, b = (statistics.median(each[label] for each in runs) for runs in (usual, large))
                print(f"| {heading} | {label} | {a:,.1f} | {b:,.1f} | {b / a:.1f} |", flush=True)
                heading = ""


if __name__ == "__main__":
    main(*sys.argv[1:])
