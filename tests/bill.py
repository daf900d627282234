"""The input that one scripted session of 20 requests sends: `python tests/bill.py [FOLDER]`.

The model reads six files, edits five, and runs a noisy test suite three times. FOLDER holds another copy of mini to
measure instead. A token is taken to be four bytes of the request.
"""

import sys
from pathlib import Path

from harness import Box
from scripted import Say, use

MODULES = ("lexer", "parser", "checker", "emitter", "cache", "cli")
NOISY_TESTS = "seq -f 'tests/test_parser.py::test_case_%g PASSED' 1500; echo '1 failed, 1500 passed'; exit 1"


def source(name):
    function = (
        "def {name}_step_{n}(state, token):\n    state.count += {n}\n    return advance(state, token, depth={n})\n\n\n"
    )
    return "".join(function.format(name=name, n=n) for n in range(70))


def read(name):
    return use("read", path=f"{name}.py")


def edit(name):
    old = f"def {name}_step_7(state, token):"
    return use("edit", path=f"{name}.py", edits=[{"oldText": old, "newText": f"{old}\n    state.check()"}])


def session(box):
    """Returns the requests."""
    for name in MODULES:
        (box.cwd / f"{name}.py").write_text(source(name))
    run_tests = use("bash", command=NOISY_TESTS)
    search = use("bash", command="grep -n step_7 *.py")
    box.script(use("bash", command="ls"), search, read("lexer"), read("parser"), run_tests, edit("lexer"))
    box.script(edit("parser"), read("checker"), read("emitter"), edit("checker"), run_tests, read("cache"))
    box.script(edit("emitter"), read("cli"), edit("cli"), use("write", path="NOTES.md", content="# Notes\n" * 40))
    box.script(run_tests, use("bash", command="wc -l *.py"), use("bash", command="grep -c check *.py"), Say("Done."))
    status, out, err = box.mini("-p", "Make the seventh step of each module check its state, and run the tests.")
    assert (status, out) == (0, "Done.\n"), err
    return box.model.requests


def tokens(requests):
    return sum(len(request.raw) for request in requests) // 4


if __name__ == "__main__":
    box = Box()
    try:
        if sys.argv[1:]:
            box.command[-1] = str(Path(sys.argv[1]).resolve() / "mini.py")
        requests = session(box)
        print(f"{len(requests)} requests, {tokens(requests):,} tokens; the first has {tokens(requests[:1])}")
    finally:
        box.close()
