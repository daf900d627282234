"""Times each feature at a usual size and at a large one, with no peer (Linux only).

    python3 tests/bench.py [PART OF A NAME]

A case yields (label, milliseconds or megabytes). The last column is the ratio within this run: about 1 for what must
not depend on the size, and at most the ratio of the sizes for the rest. It writes up to 1 GB under /tmp.
"""

import json
import statistics
import subprocess
import sys
import time
from functools import partial

from harness import APIS, PATIENCE_S, Box, Pty, peak_mb
from scripted import EVENTS, Http, Say, sse, use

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
    pty = Pty(box, *flags)
    pty.until(until)
    return pty


def settle(pty):
    while pty.read(0.05):
        pass


def response(pty, keys, text):
    """From keys to a text on the screen. curses writes only cells that change, so the text must be new and unbroken."""
    return timed(lambda: (pty.write(keys), pty.until(text)))


def command(pty, line, text):
    """The stopwatch starts at Enter."""
    pty.write(line)
    settle(pty)
    return response(pty, "\r", text)


def ask(box, pty, *replies):
    box.script(*replies, Say("ЖЯ"))
    return response(pty, "go\r", "ЖЯ")


def keystroke(pty):
    """It leaves the editor as it was."""
    letters = "αβγδεζηθικλμνξοπρστυφχψω"
    settle(pty)
    median = statistics.median(response(pty, letter, letter) for letter in letters)
    pty.write("\x7f" * len(letters))
    settle(pty)
    return median


def resize(pty):
    settle(pty)
    return statistics.median(timed(lambda w=w: (pty.resize(w, 40), pty.until("actor"))) for w in range(114, 121))


def long_session(box, turns):
    """Every tenth turn changes a file."""
    wire = box.attach()
    for n in range(1, turns + 1):
        if n % 10 == 0:
            box.script(use("write", path=f"file{n % 100}", content=f"as of turn {n}\n"))
        box.script(ready_made(Say("An **answer** of a few lines.\n" * 10)))
        wire.call("lane.prompt", f"question {n}")
        box.model.requests.clear()
    return wire


@case("turns in the session", 200, 2000)
def turns(box, size):
    """Building the session takes longer than all the rest, so every figure is taken from one."""
    yield from over_the_socket(long_session(box, size))
    yield from reopening(box)
    yield from in_the_terminal(box)
    box.configure(window=size * 100)
    box.stop_server()
    wire = box.attach(latest=True)
    yield "socket: compaction", timed(lambda: succeed(wire, "lane.compact"))


def succeed(wire, method, *arguments):
    outcome = wire.call(method, *arguments)
    assert outcome["ok"], outcome


def shell(wire, line):
    """The call answers once the command is on record. An event says that it has ended."""
    seen = len(wire.frames)
    succeed(wire, "lane.shell", line)
    while "shell_end" not in str(wire.frames[seen:]):
        assert wire.open
        time.sleep(0.0002)


def over_the_socket(wire):
    yield "socket: one more turn", statistics.median(timed(lambda: succeed(wire, "lane.prompt", "x")) for _ in range(9))
    yield "socket: !command", statistics.median(timed(lambda: shell(wire, "true")) for _ in range(9))
    yield "socket: snapshot", timed(wire.snapshot)
    wire.leave()


def reopening(box):
    box.stop_server()
    yield "-p: cold, with --continue", timed(lambda: box.mini("-c", "-p", "more"))
    box.stop_server()
    yield "terminal: reopen, to first paint", timed(lambda: terminal(box, "-c").close())


def in_the_terminal(box):
    box.env["PAGER"] = "cat >/dev/null; echo ПЖ"
    pty = terminal(box, "-c")
    command(pty, "!printf '\\316\\251'", "Ω")  # It waits for the older entries, which load after the first paint.
    yield "terminal: keystroke", keystroke(pty)
    yield "terminal: resize", resize(pty)
    yield "terminal: !command", command(pty, "!printf '\\316\\236'", "Ξ")
    yield "terminal: /log, to the pager's end", command(pty, "/log", "ПЖ")
    usage = {"prompt_tokens": 50, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 40}}
    finish = {"choices": [{"delta": {"content": "done"}, "finish_reason": "stop"}], "usage": usage}
    box.script(use("write", path="last", content="to be undone"), Http(200, sse(finish, "[DONE]")))
    yield "terminal: a turn with a write, to the footer's figures", command(pty, "go", "cached")
    yield "terminal: /rewind, to its list", command(pty, "/rewind", "which")
    yield "terminal: keystroke in that list", keystroke(pty)
    command(pty, "", "undone")
    yield "terminal: /rewind, to the file put back", command(pty, "", "✓")
    pty.write("\x03")  # The prompt came back to the editor.
    yield "terminal: a second one joins", timed(lambda: terminal(box, until="steer").close())
    settle(pty)
    yield "terminal: exit", timed(lambda: (pty.write("\x04"), pty.until("--session"), pty.process.wait()))


@case("files in the repository", 1000, 100_000)
def repository(box, size):
    for n in range(size):
        path = box.cwd / f"src/part{n // 100}/module{n}.py"
        if n % 100 == 0:
            path.parent.mkdir(parents=True)
        path.touch()
    (box.cwd / "src/part0/the_lexer_Ω.py").touch()
    for words in (["init"], ["add", "."]):
        subprocess.run(["git", *words], cwd=box.cwd, env=box.env, capture_output=True, check=True, timeout=PATIENCE_S)
    pty = terminal(box)
    yield "terminal: keystroke", keystroke(pty)
    yield "terminal: Tab, on the start of a path", response(pty, "src/part0/the\t", "Ω")
    pty.write("\x03")
    settle(pty)
    yield "terminal: Tab, on part of one name", response(pty, "lexer\t", "Ω")
    yield "terminal: Tab, on part of every name", response(pty, " dule\t", "cancels")
    pty.write("\x03 nowhere\t")
    yield "terminal: slowest keystroke while Tab searches", max(typing(pty))


def typing(pty):
    """Half a second of it."""
    for point in range(0x430, 0x450):  # Cyrillic letters, of which the screen has none yet.
        time.sleep(0.015)
        yield response(pty, chr(point), chr(point))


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
    yield "terminal", response(pty, "go\r", "ЖЯ")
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
    yield "terminal: paste", response(pty, f"\x1b[200~{text}ΞΠ\x1b[201~", "ΞΠ")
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
    (box.cwd / "f").unlink()  # A session may not replace a file that it has not read.
    yield "-p", timed(lambda: box.mini("-p", "go"))
    (box.cwd / "f").unlink()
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


@case("tool: lines of a file", 200, 200_000)
def missed_edit(box, size):
    """The error quotes the nearest lines, which takes a search."""
    lines = [f"    total_{n} = price({n}) * count\n" for n in range(size)]
    (box.cwd / "f.py").write_text("".join(lines))
    misquoted = "".join(lines[-20:-15]).replace("count", "amount")
    box.tool("read", path="f.py")
    edits = [{"oldText": misquoted, "newText": "pass\n"}]
    yield "a missed edit: ms", timed(lambda: box.tool("edit", path="f.py", edits=edits))
    assert box.result["isError"], json.dumps(box.result)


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
