"""The manual is held to the code: what it prints is so, and what it says to do works."""

import copy
import json
import random
import re
import subprocess
import sys
import typing
from importlib.util import find_spec

import pytest
import traces
import vectors
from harness import PATIENCE_S, PROJECT, eventually
from scripted import Say, error, use

import mini
import mini_proto as proto
import mini_tui
import mini_worker

PAGES = {path.name: path.read_text() for path in [*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")]}
SPECIFICATION = PAGES["specification.md"]
VECTORS = json.loads((PROJECT / "docs" / "vectors.json").read_text())
MODULES = (mini, proto, mini_tui, mini_worker, __import__("mini_server"))


def section(page, title):
    return re.search(rf"(?ms)^#+ {title}\n(.*?)(?=^## |\Z)", PAGES[page])[1]


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def tags(union):
    return {proto.tag_of(shape)[1] for shape in typing.get_args(union)}


def start_python(box, source, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = box.env | {"PYTHONPATH": str(PROJECT)}
    box.children.append(subprocess.Popen([sys.executable, "-c", source, *arguments], env=env, cwd=box.cwd, **pipes))
    return box.children[-1]


# --- Traces and examples ---


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    ("page", "title", "run"),
    [
        ("protocol.md", "A walk through a trace", traces.presentations_side),
        ("worker.md", "The same story, from the pipes", traces.workers_side),
    ],
)
def test_a_printed_trace_is_what_a_real_run_gives(box, page, title, run):
    assert "".join(blocks(section(page, title), "text")).splitlines() == run(box)


@pytest.mark.parametrize("number", [0, 1], ids=["bare socket", "mini_proto"])
def test_a_client_prints_only_the_answer_that_counts(box, number):
    box.connect()
    box.script(use("bash", command="true"), Say("It is 4", ending="cut"), Say(["It is ", "42."], pace=0.06))
    client = start_python(box, blocks(PAGES["protocol.md"], "python")[number], "How many?")
    out, err = client.communicate(timeout=PATIENCE_S)
    assert (client.returncode, out) == (0, "It is 42.\n")
    assert {"It is 4", "It is 42."} <= set(re.split(r"\n\x1b\[K", err))
    assert err.endswith("\x1b[K")


@pytest.mark.parametrize("number", [0, 1], ids=["bare socket", "mini_proto"])
def test_a_client_reports_a_failure_in_one_line(box, number):
    if number == 0:
        box.mini("--list")
    box.script(error(401, "bad key"))
    client = start_python(box, blocks(PAGES["protocol.md"], "python")[number], "hi")
    _, err = client.communicate(timeout=PATIENCE_S)
    assert client.returncode == 1
    assert "bad key" in err
    assert "Traceback" not in err


def test_the_small_worker_serves_the_real_server_terminal_and_print_mode(box):
    worker, holder = blocks(PAGES["worker.md"], "python")
    (box.cwd / "shout.py").write_text(worker)
    assert "Now run mini" in start_python(box, holder).stdout.readline()
    terminal = traces.Pty(box)
    try:
        terminal.until("shout")
        terminal.write("hello there")
        terminal.until("there")
        terminal.write("\r")
        terminal.until("HELLO THERE")
        wire = box.attach(join=True)
        assert proto.validator(proto.Snapshot)(wire.first_snapshot) == ""
        assert len(wire.call("lane.branch")) == 2
        assert box.mini("--session", wire.session, "-p", "again") == (0, "AGAIN\n", "")
    finally:
        terminal.close()


def follow(box, title):
    steps = re.findall(r"(?ms)^In `(\S+)`, above `(.*?)`:\n\n```\w+\n(.*?)^```", section("code.md", title))
    for module, anchor, code in steps:
        box.change_source(module, f"\n{anchor}\n", f"\n{code}{anchor}\n")
    if find_spec("mypy"):
        command = [sys.executable, "-m", "mypy", "--strict", "mini_worker.py"]
        checked = subprocess.run(command, cwd=box.own_copy(), capture_output=True, text=True, timeout=2 * PATIENCE_S)
        assert checked.returncode == 0, checked.stdout


def test_a_tool_can_be_added_as_the_manual_says(box):
    follow(box, "Add a tool")
    (box.cwd / "file").touch()
    assert box.tool("exist", paths=[".", "file", "absent"], folders_only=True) == (False, ".")
    assert "Say which of some paths exist." in box.model.requests[0].text


def test_a_service_can_be_added_as_the_manual_says(box):
    follow(box, "Add a service")
    wire = box.attach()
    assert wire.call("math.mean", [1, 2.5]) == 1.75
    assert "must be a number" in wire.refusal("math.mean", ["one"])


def test_the_demo_runs():
    command = [sys.executable, PROJECT / "tests" / "demo.py", "-p", "hi"]
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0
    assert "model is scripted" in done.stdout


# --- The specification ---


def check_vector(vector):
    lane = copy.deepcopy(vector["snapshot"])
    answers = [proto.reduce(lane, event) for event in vector["events"]]
    assert (lane, "rebase" in answers) == (vector["state"], vector["rebase"]), vector["name"]


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_the_reducer_passes_the_published_vectors(vector):
    check_vector(vector)


def test_the_vectors_have_every_event():
    assert tags(proto.Event) <= {event["type"] for vector in VECTORS for event in vector["events"]}


def check_order(types):
    rules = dict(re.findall(r"(?m)^(\w+) += (.*)", blocks(section("specification.md", "Their order"), "text")[0]))

    def pattern(name):
        if name not in rules:
            return f"(?:{name};)"
        return "(?:" + re.sub(r"\w+", lambda word: pattern(word[0]), rules[name]).replace(" ", "") + ")"

    in_order = "".join(f"{name};" for name in types if name not in rules["anywhere"].split(" | "))
    assert re.fullmatch(pattern("session"), in_order), in_order


def test_vectors_that_are_recorded_today_are_of_the_same_kind_and_in_the_specified_order(box):
    recorder = vectors.record(box)
    assert [vector["name"] for vector in recorder.vectors] == [vector["name"] for vector in VECTORS]
    for vector in recorder.vectors:
        check_vector(vector)
    for types in recorder.streams:
        check_order(types)


@pytest.mark.parametrize("seed", range(4))
def test_events_keep_the_specified_order_whatever_a_presentation_does(box, seed):
    rng = random.Random(seed)
    box.configure(window=3000)
    replies = [use("bash", command="sleep 0.05"), use("nothing"), Say("word " * 700), Say("par", ending="cut"), Say("")]
    replies += [error(400, "prompt is too long"), error(401, "no"), Say(["a", "b"], pace=0.02)]
    models_rng = random.Random(seed)
    box.model.policy = lambda request: models_rng.choice(replies)
    wire = box.attach()
    calls = [("steer", "go"), ("followUp", "then"), ("shell", "sleep 0.03"), ("abort",), ("compact",), ("dequeue",)]
    for _ in range(60):
        method, *arguments = rng.choice([*calls, ("steer", "more"), ("navigate", None)])
        seen = len(wire.frames)
        wire.start(f"lane.{method}", *arguments)
        eventually(lambda seen=seen: len(wire.frames) > seen)
    wire.call("lane.abort")
    check_order([payload["event"]["type"] for payload in wire.payloads("lane")])


def test_the_specification_has_every_frame_method_option_event_and_field():
    tokens = [value for value in vars(proto).values() if isinstance(value, proto.Token)]
    wanted = [f"`{token.name}.{method}(" for token in tokens for method in token.methods]
    unions = (proto.Frame, proto.Event, proto.ModelsEvent, proto.SessionsEvent)
    wanted += [f"`{name}`" for union in unions for name in tags(union)]
    shapes = [value for value in vars(proto).values() if typing.is_typeddict(value)]
    fields = {field.name for shape in shapes for field in proto.fields_of(shape)} - {"opaque"}  # It is never sent.
    assert [name for name in wanted if name not in SPECIFICATION] == []
    assert [name for name in fields if not re.search(rf"\b{name}\b", SPECIFICATION)] == []


def test_the_specification_says_which_events_are_journaled():
    rows = re.findall(r"(?m)^\| (`.*?`) \| .* \| yes \|$", section("specification.md", "Events"))
    assert {name for row in rows for name in re.findall(r"\w+", row)} == tags(proto.Journaled)


# --- Names and links ---


def test_flags_commands_and_providers_are_documented():
    flags = mini.SWITCHES + mini.WITH_VALUE
    assert [name for name in (*flags, *mini_tui.COMMANDS) if name not in PAGES["usage.md"]] == []
    assert [flag for flag in flags if flag not in mini.__doc__] == []
    names = [*mini_worker.BUILT_IN, *(model["id"] for model in mini_worker.DEFAULT_MODELS.values())]
    assert [name for name in names if f"`{name}`" not in PAGES["models.md"]] == []


def test_the_map_names_only_code_that_exists():
    def exists(name):
        owner, _, member = name.partition(".")
        found = [getattr(module, owner) for module in MODULES if hasattr(module, owner)]
        return any(not member or hasattr(each, member) for each in found)

    names = re.findall(r"`([A-Z]\w+(?:\.\w+)?)`", PAGES["code.md"])
    assert [name for name in names if not exists(name)] == ["F_FULLFSYNC"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = PROJECT if (PROJECT / page).exists() else PROJECT / "docs"
    for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        assert (folder / (target or page)).exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", (folder / (target or page)).read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
