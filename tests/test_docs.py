"""The manual is held to the code."""

import re
import subprocess
import sys

import pytest
from harness import PROJECT
from scripted import Say, error, use

import mini
import mini_proto as proto
import mini_tui
import mini_worker

PROTOCOL = (PROJECT / "docs" / "protocol.md").read_text()
REFERENCE = PROTOCOL.partition("## Reference")[2]
CLIENTS = re.findall(r"```python\n(.*?)```", PROTOCOL, re.S)
SOURCE = "".join(path.read_text() for path in PROJECT.glob("mini*.py"))


@pytest.mark.parametrize("number", [0, 1], ids=["bare socket", "mini_proto"])
def test_the_clients_run_as_printed(box, number):
    if number == 0:
        box.mini("--list")
    command = [sys.executable, "-c", CLIENTS[number], "a prompt"]
    options = {"env": box.env | {"PYTHONPATH": str(PROJECT)}, "cwd": box.cwd, "capture_output": True, "text": True}
    box.script(use("bash", command="true"), Say(["an ", "answer"], pace=0.06), error(401, "bad key"))
    answered, failed = (subprocess.run(command, **options) for _ in range(2))
    assert answered.returncode == 0 and "an answer\n" in answered.stdout
    assert failed.returncode == 1 and "bad key" in failed.stderr and "Traceback" not in failed.stderr


def test_the_reference_has_every_frame_method_and_event():
    tokens = [value for value in vars(proto).values() if isinstance(value, proto.Token)]
    methods = [f"`{token.name}.{method}(" for token in tokens for method in token.methods]
    reducer = SOURCE[SOURCE.index("def reduce(") : SOURCE.index("def is_stalled(")]
    cases = {name for line in re.findall(r"case (.*?)(?: if |:)", reducer) for name in re.findall(r'"(\w+)"', line)}
    direct = re.findall(r'(?:MODELS|SESSIONS)\.event\(\s*\{"type": "(\w+)"', SOURCE)
    emitted = re.findall(r'(?:emit|commit|show)\(\s*\{"type": "(\w+)"', SOURCE)
    assert len(methods) > 20 and len(cases) > 15 and len(direct) > 3 and set(emitted) - cases == {"tool_intent"}
    names = [f"`{name}`" for name in (*proto.FRAME_FIELDS, *cases, *direct)]
    assert [name for name in methods + names if name not in REFERENCE] == []


def test_flags_commands_and_providers_are_documented():
    usage, models = ((PROJECT / "docs" / name).read_text() for name in ("usage.md", "models.md"))
    flags = [f"--{flag.rstrip('=')}" for flag in mini.LONG_FLAGS]
    assert all(name in usage for name in (*flags, *mini_tui.COMMANDS)) and all(flag in mini.__doc__ for flag in flags)
    assert all(f"`{name}`" in models for name in mini_worker.BUILT_IN)
    assert all(f"`{model['id']}`" in models for model in mini_worker.DEFAULT_MODELS.values())


def test_the_map_names_only_code_that_exists():
    names = re.findall(r"`([A-Z]\w+)\.(\w+)`", (PROJECT / "docs" / "code.md").read_text())
    bodies = re.findall(r"^class (\w+)(.*?)^(?=\S)", SOURCE + "\n.", re.S | re.M)
    assert names and [n for n in names if not any(c == n[0] and f"def {n[1]}(" in body for c, body in bodies)] == []


def test_the_demo_runs():
    done = subprocess.run(
        [sys.executable, PROJECT / "tests" / "demo.py", "-p", "hi"], input="", capture_output=True, text=True
    )
    assert done.returncode == 0 and "model is scripted" in done.stdout and "splits on **tabs**" in done.stdout
