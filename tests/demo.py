"""Try mini with no key: `python3 tests/demo.py`.

The terminal, the server, the worker and the tools are the real ones. The model is a script, and the folder is scratch.
"""

import itertools
import os
import re
import subprocess
import sys

from harness import Box
from scripted import Say

LEXER = '''def words(text):
    """Split text into words."""
    found = [""]
    for ch in text:
        if ch == " ":
            found.append("")
        else:
            found[-1] += ch
    return [word for word in found if word]
'''
BROKEN = 'ch == " "'
FIXED = 'ch in " \\t"'
CHECK = """import time
from lex import words

for text in ["a b", "a  b", "a\\tb", "\\ta \\t b"]:
    time.sleep(0.7)
    assert words(text) == ["a", "b"], text
    print("ok", repr(text), flush=True)
"""
ANSWER = """The lexer now splits on **tabs** as well as spaces:

```python
if ch in " \\t":  # was: ch == " "
```

| check | result |
|---|---|
| spaces | passed before |
| tabs | passes now |

*This model is scripted*, so it does the same whatever you type. Ask again, and meanwhile:

- press `Esc` to abort, or type more to steer
- quit with `Ctrl+D` and start it again, to see the run resume

Afterwards, try `!cat lex.py`, `/log`, and `/rewind` to put the file back.
"""
USERS_OWN = ("TERM", "TERMINFO", "NO_COLOR", "PAGER", "VISUAL", "EDITOR", "SSH_TTY")


def speak(text="", *calls, thinking=""):
    return Say(re.findall(r"\s*\S+", text), list(calls), thinking, tokens=2400, pace=0.02)


def edit(old, new):
    return "edit", {"path": "lex.py", "edits": [{"oldText": old, "newText": new}]}


def play(box):
    """Chooses by the history and the file alone, as a real model does, so it carries on after a crash."""
    (box.cwd / "check.py").write_text(CHECK)
    lexer = box.cwd / "lex.py"
    lexer.write_text(LEXER)
    read = ("read", {"path": "lex.py"})
    steps = [
        speak("I'll look at the lexer first.", read, thinking="Tabs are probably not handled."),
        speak("", edit(BROKEN, FIXED)),
        speak("", ("bash", {"command": "python3 check.py"})),
        speak(ANSWER),
    ]

    def policy(request):
        if request.is_summary:
            return speak("The lexer was made to split on tabs.")
        since_prompt = list(itertools.takewhile(lambda m: m["role"] != "user", reversed(request.body["messages"])))
        if not since_prompt and lexer.exists() and FIXED in lexer.read_text():
            return speak("I'll put the bug back, to have something to fix.", read, edit(FIXED, BROKEN))
        begun = sum(m["role"] == "assistant" for m in since_prompt)
        interrupted = sum(m["role"] == "tool" and "interrupted" in m["content"] for m in since_prompt)
        return steps[min(max(0, begun - interrupted), 3)]

    box.model.policy = policy
    made_up_prices = {"input": 3, "output": 15}
    box.configure(models=[{"id": "scripted-demo", "contextWindow": 32_000, "cost": made_up_prices}])


def main():
    box = Box()
    play(box)
    env = box.env | {name: os.environ[name] for name in USERS_OWN if name in os.environ}
    flags = sys.argv[1:]
    try:
        while subprocess.call([*box.command, *flags], cwd=box.cwd, env=env) == 0:
            if (
                sys.argv[1:]
                or input("The demo's folder is about to go. Reopen its session first? [y/N] ").lower() != "y"
            ):
                break
            flags = ["--continue"]
    except (KeyboardInterrupt, EOFError):
        print()
    finally:
        box.close()


if __name__ == "__main__":
    main()
