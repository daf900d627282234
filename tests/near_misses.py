"""How often a missed edit shows the place that was meant: `python tests/near_misses.py [COUNT [SEED [FOLDER]]]`.

Each case quotes a few lines of real source, by default this Python's standard library, with one slip of a kind that
models make. The place shown counts as right only if it holds every quoted line.
"""

import random
import re
import sys
import sysconfig
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from mini_worker import explain_miss

SUFFIXES = (".py", ".js", ".ts", ".c", ".h", ".rs", ".go")
COMMENT = r"\s*(#|//)"


def mistype(text, rng):
    words = list(re.finditer(r"[A-Za-z]{5,}", text))
    if not words:
        return text
    at = rng.choice(words).start() + 2
    return text[:at] + text[at + 1 :]


SLIPS = {
    "indentation": lambda text, rng: re.sub(r"(?m)^(  |\t)", rng.choice(["", "    \\1"]), text),
    "tabs": lambda text, rng: text.replace("\t", "    ") if "\t" in text else text.replace("    ", "\t"),
    "quotes": lambda text, rng: text.translate(str.maketrans("'\"", "\"'")),
    "blank line": lambda text, rng: re.sub(r"\n\s*\n", "\n", text),
    "comment": lambda text, rng: "\n".join(line for line in text.split("\n") if not re.match(COMMENT, line)),
    "typo": mistype,
}


def sources(folder):
    """Tests are left out: they repeat themselves so much that a quote seldom means one place."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in SUFFIXES and path.is_file())
    skipped = {"test", "tests", "site-packages", "encodings", "idle_test"}
    return [path for path in paths if not skipped & set(path.relative_to(folder).parts) and path.stat().st_size > 5000]


def cases(count, seed, folder):
    """Each is the kind of slip, the file's text, the slipped quote, and the first and last line that it means."""
    rng = random.Random(seed)
    paths = sources(folder)
    for number in range(count):
        kind = list(SLIPS)[number % len(SLIPS)]
        while True:
            text = rng.choice(paths).read_text(errors="ignore")
            lines = text.split("\n")
            first = rng.randrange(len(lines))
            quoted = lines[first : first + rng.randint(1, 12)]
            quote = "\n".join(quoted)
            has_code_at_both_ends = all(
                line.strip() and not re.match(COMMENT, line) for line in (quoted[0], quoted[-1])
            )
            slipped = SLIPS[kind](quote, rng)
            if has_code_at_both_ends and 20 < len(quote) < 3000 and text.count(quote) == 1 and slipped not in text:
                yield kind, text, slipped, first + 1, first + len(quoted)
                break


def measure(count, seed, folder=None):
    """How many cases there were of each kind, and how many came out right."""
    tried, right = Counter(), Counter()
    for kind, text, slipped, first, last in cases(count, seed, folder or Path(sysconfig.get_path("stdlib"))):
        shown = re.search(r"lines (\d+)-(\d+):", explain_miss(text, slipped))
        tried[kind] += 1
        right[kind] += bool(shown) and int(shown[1]) <= first and last <= int(shown[2])
    return tried, right


if __name__ == "__main__":
    count, seed, folder = [*sys.argv[1:], *["1200", "1", ""][len(sys.argv) - 1 :]]
    tried, right = measure(int(count), int(seed), Path(folder) if folder else None)
    for kind in tried:
        print(f"{kind:12} {right[kind]} of {tried[kind]}")
    print(f"{'all':12} {right.total()} of {tried.total()}")
