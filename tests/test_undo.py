"""The journal as an undo log, and a random walk that checks that no tool loses the user's work."""

import base64
import itertools
import json
import os
import random
import re
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
from harness import PROJECT, eventually, said, worker_after
from scripted import Say, serial, use

SEEDS = int(os.environ.get("MINI_TEST_SEEDS", "6"))  # Raise it for a longer search.


def write(path, content):
    return use("write", path=path, content=content)


def edit(path, old, new):
    return use("edit", path=path, edits=[{"oldText": old, "newText": new}])


def turn(box, wire, *replies):
    """One prompt, answered with these replies. Returns the tip that it left."""
    box.script(*replies, Say("ok"))
    assert wire.call("lane.prompt", "go") == {"ok": True}
    return wire.lane()["tipId"]


def undo(box, wire, tip=None):
    """Rewinds with the files. Returns the names of those that were put back, and of those that were left."""
    outcome = wire.call("lane.navigate", tip, True)
    assert outcome["ok"], outcome
    return tuple(sorted(os.path.relpath(path, box.cwd) for path in outcome[key]) for key in ("restored", "left"))


def files_in(folder):
    """Apart from the scratch file that a kill may strand."""
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.match(".mini-*.tmp"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def marks_in(wire):
    return [entry["changed"] for entry in wire.call("lane.branch") if "changed" in entry]


def open_copy(box, wire, content):
    """Attaches to a new session beside `wire`'s, whose journal is `content`."""
    name = f"copy{next(serial)}"
    wire.journal.with_name(f"{name}.jsonl").write_bytes(content)
    return box.attach(name)


def worker_with_fuse(box):
    """Once the file `fuse` holds a number, this worker lets so many syncs pass, and kills itself at the next."""
    code = f"""if True:
        import os, pathlib, mini_worker
        fuse = pathlib.Path({str(box.root / "fuse")!r})
        real_sync = mini_worker.sync
        def sync(fd):
            if fuse.exists() and fuse.read_text() == "0":
                fuse.unlink()
                os.kill(os.getpid(), 9)
            if fuse.exists():
                fuse.write_text(str(int(fuse.read_text()) - 1))
            real_sync(fd)
        mini_worker.sync = sync
    """
    return worker_after(f"exec({code!r})")


def call_with_fuse(box, wire, syncs, method, *args):
    """Says whether the worker died in the call. If so it is gone, and the session can be opened again."""
    fuse = box.root / "fuse"
    fuse.write_text(str(syncs))
    reply = wire.finish(wire.start(method, *args))
    if fuse.exists():
        fuse.unlink()
        assert reply["result"]["ok"], reply
        return False
    eventually(lambda: not box.workers())
    wire.leave()
    return True


# --- Putting files back ---


def test_a_rewind_puts_back_every_byte(box):
    (box.cwd / "dos").write_bytes(b"\xef\xbb\xbfone\r\ntwo\nthree")
    (box.cwd / "latin").write_bytes(b"caf\xe9 = 1\n")
    (box.cwd / "wide").write_bytes("\ufeffé\r\n".encode("utf-16-be"))
    (box.cwd / "empty").touch()
    before = files_in(box.cwd)
    wire = box.attach()
    turn(box, wire, use("read", path="dos"), write("dos", "other\n"), edit("dos", "other", "a\nb"))
    turn(box, wire, edit("latin", "1", "22"), edit("wide", "é", "😀"), write("empty", "full"), write("new", "x"))
    assert undo(box, wire) == (["dos", "empty", "latin", "new", "wide"], [])
    assert files_in(box.cwd) == before


def test_a_rewind_undoes_only_the_entries_that_it_leaves(box):
    wire = box.attach()
    tip = turn(box, wire, write("f", "first"), write("g", "stays"))
    turn(box, wire, write("f", "second"))
    assert undo(box, wire, tip) == (["f"], [])
    assert files_in(box.cwd) == {"f": b"first", "g": b"stays"}


@pytest.mark.parametrize("flag", [(), (False,)])
def test_a_rewind_keeps_the_files_unless_it_is_asked(box, flag):
    wire = box.attach()
    turn(box, wire, write("f", "stays"))
    assert wire.call("lane.navigate", None, *flag) == {"ok": True}
    assert files_in(box.cwd) == {"f": b"stays"}


def test_a_file_that_a_command_has_changed_since_is_left_alone(box):
    wire = box.attach()
    turn(box, wire, write("f", "a"), write("g", "a"), use("bash", command="printf b >> f; printf c > h"))
    assert undo(box, wire) == (["g"], ["f"])
    assert files_in(box.cwd) == {"f": b"ab", "h": b"c"}


def test_a_file_that_the_user_changed_between_two_edits_is_left_alone(box):
    (box.cwd / "f").write_text("a\n")
    wire = box.attach()
    turn(box, wire, edit("f", "a", "b"))
    (box.cwd / "f").write_text("b\nmine\n")
    turn(box, wire, edit("f", "b", "c"))
    assert undo(box, wire) == ([], ["f"])
    assert files_in(box.cwd) == {"f": b"c\nmine\n"}


def test_a_file_that_has_become_a_link_is_left_alone(box):
    (box.cwd / "f").write_text("a")
    wire = box.attach()
    turn(box, wire, edit("f", "a", "b"))
    (box.cwd / "f").rename(box.cwd / "g")
    (box.cwd / "f").symlink_to("g")
    assert undo(box, wire) == ([], ["f"])
    assert (box.cwd / "g").read_text() == "b"


def test_a_file_that_is_put_back_keeps_its_links_and_its_mode(box):
    (box.cwd / "f").write_text("a")
    (box.cwd / "f").chmod(0o751)
    os.link(box.cwd / "f", box.cwd / "twin")
    (box.cwd / "link").symlink_to("f")
    wire = box.attach()
    turn(box, wire, edit("link", "a", "longer"))
    undo(box, wire)
    assert files_in(box.cwd) == {"f": b"a", "twin": b"a", "link": b"a"}
    assert (box.cwd / "f").stat().st_mode & 0o777 == 0o751


@pytest.mark.parametrize("paths", [["old/a/b/f"], ["old/a/f", "old/a/g"], ["old/a/f", "old/a/b/g"]])
def test_the_folders_that_were_made_for_new_files_go_with_them(box, paths):
    (box.cwd / "old").mkdir()
    wire = box.attach()
    turn(box, wire, *(write(path, "x") for path in paths))
    undo(box, wire)
    assert list(box.cwd.rglob("*")) == [box.cwd / "old"]


def test_a_new_folder_stays_if_the_user_has_put_something_in_it(box):
    wire = box.attach()
    turn(box, wire, write("a/f", "x"))
    (box.cwd / "a/mine").write_text("y")
    undo(box, wire)
    assert files_in(box.cwd) == {"a/mine": b"y"}


def test_a_rewind_reaches_across_a_compaction_and_a_crash(box):
    box.configure(window=8000)
    wire = box.attach()
    turn(box, wire, write("f", "x"))
    box.script(Say("at length " * 1000))
    wire.call("lane.prompt", "talk")
    assert wire.call("lane.compact")["ok"]
    box.crash("worker")
    assert undo(box, box.attach(wire.session)) == (["f"], [])


def test_the_branch_has_the_compacted_entries_and_marks_those_that_changed_files(box):
    box.configure(window=8000)
    wire = box.attach()
    turn(box, wire, write("f", "x"), use("read", path="f"), edit("f", "absent", "y"), use("bash", command="touch g"))
    box.script(Say("at length " * 1000))
    wire.call("lane.prompt", "talk")
    assert wire.call("lane.compact")["ok"]
    added = [event["entry"]["id"] for event in wire.events("entry_added")]
    assert [entry["id"] for entry in wire.call("lane.branch")] == added
    assert marks_in(wire) == [{"path": "f", "undoable": True}]


def test_a_rewind_is_refused_while_a_run_is_open(box):
    wire = box.attach()
    box.script(write("f", "x"), Say(ending="hang"))
    wire.start("lane.prompt", "go")
    box.requests(2)
    assert "busy" in wire.call("lane.navigate", None, True)["error"]
    assert files_in(box.cwd) == {"f": b"x"}


# --- The records ---


def test_a_one_line_edit_of_a_huge_file_adds_little_to_the_journal_and_can_be_undone(box):
    half = b"a line like all of the others\r\n" * 810_000
    (box.cwd / "f").write_bytes(half + b"needle\r\n" + half)
    wire = box.attach()
    turn(box, wire, edit("f", "needle", "pin"))
    assert wire.journal.stat().st_size < 5000
    assert undo(box, wire) == (["f"], [])
    is_back = (box.cwd / "f").read_bytes() == half + b"needle\r\n" + half  # Or a failure would print 50 MB.
    assert is_back


def test_a_rewrite_records_only_the_lines_that_differ(box):
    lines = "".join(f"line {number}\n" for number in range(1500))
    (box.cwd / "f").write_text(f"first\n{lines}last\n")
    wire = box.attach()
    turn(box, wire, use("read", path="f"), write("f", f"start\n{lines}end\n"))
    [record] = [line for line in wire.journal.read_text().splitlines() if '"file_change"' in line]
    assert len(record) < 1000


def test_what_reverses_a_change_reaches_no_presentation_and_no_model(box):
    (box.cwd / "f").write_text("the old text")
    wire = box.attach()
    turn(box, wire, edit("f", "the old text", "new"))
    wire.call("lane.branch")
    kept = base64.b64encode(b"the old text").decode()
    assert kept in wire.journal.read_text()
    assert kept not in json.dumps(wire.frames) + box.model.requests[-1].text


def test_a_change_is_on_the_disk_before_its_file_is_touched(box):
    (box.cwd / "f").write_text("a")
    notes = box.root / "synced"
    note = f"print(os.fstat(fd).st_size, open('f').read(), file=open({str(notes)!r}, 'a'), flush=True)"
    spy = f"import os, mini_worker; real = mini_worker.sync; mini_worker.sync = lambda fd: (real(fd), {note})"
    wire = box.attach(command=worker_after(spy))
    turn(box, wire, edit("f", "a", "b"))
    journal = wire.journal.read_bytes()
    end_of_record = journal.index(b"\n", journal.index(b'"file_change"')) + 1
    assert f"{end_of_record} a" in notes.read_text().splitlines()


def test_a_damaged_record_puts_nothing_back(box):
    (box.cwd / "f").write_text("old")
    wire = box.attach()
    turn(box, wire, edit("f", "old", "new"))
    damaged = wire.journal.read_bytes().replace(base64.b64encode(b"old"), base64.b64encode(b"odd"))
    assert undo(box, open_copy(box, wire, damaged)) == ([], ["f"])
    assert files_in(box.cwd) == {"f": b"new"}


# --- Crashes ---

ORIGINAL = {"a": b"one\r\ntwo\n", "b": b"caf\xe9 two"}


def spoil(box, wire):
    """Makes the original files, and then changes them in a turn of its own. Returns the tip before that turn."""
    for name, content in ORIGINAL.items():
        (box.cwd / name).write_bytes(content)
    tip = turn(box, wire)
    turn(box, wire, edit("a", "one", "1"), write("new/c", "x"), edit("b", "two", "2"), edit("a", "two", "2\n3"))
    return tip


def test_a_change_can_be_undone_wherever_its_worker_is_killed(box):
    (box.cwd / "f").write_text("old")
    wire = box.attach(command=worker_with_fuse(box))
    tip = turn(box, wire)
    found = set()
    for syncs in itertools.count():
        box.script(edit("f", "old", "new"))
        if not call_with_fuse(box, wire, syncs, "lane.prompt", "go"):
            break
        found.add((box.cwd / "f").read_text())
        wire = box.attach(wire.session, command=worker_with_fuse(box))
        wire.idle()
        undo(box, wire, tip)
        assert files_in(box.cwd) == {"f": b"old"}
    assert found == {"old", "new"}


def test_a_restore_can_be_finished_wherever_its_worker_is_killed(box):
    wire = box.attach(command=worker_with_fuse(box))
    for syncs in itertools.count():
        tip = spoil(box, wire)
        spoilt = files_in(box.cwd)
        if not call_with_fuse(box, wire, syncs, "lane.navigate", tip, True):
            break
        assert files_in(box.cwd).items() <= spoilt.items() | ORIGINAL.items()
        wire = box.attach(wire.session, command=worker_with_fuse(box))
        assert undo(box, wire, tip)[1] == []
        assert files_in(box.cwd) == ORIGINAL
    assert syncs > 3


@pytest.mark.parametrize("kept", [0, 20])
def test_a_restore_whose_record_was_cut_can_be_made_again(box, kept):
    wire = box.attach()
    tip = spoil(box, wire)
    size = wire.journal.stat().st_size
    undo(box, wire, tip)
    again = open_copy(box, wire, wire.journal.read_bytes()[: size + kept])
    assert undo(box, again, tip) == (["a", "b", "new/c"], [])
    assert files_in(box.cwd) == ORIGINAL


def test_every_cut_of_a_journal_leaves_each_file_whole(box):
    wire = box.attach()
    spoil(box, wire)
    spoilt = files_in(box.cwd)
    lines = wire.journal.read_bytes().splitlines(keepends=True)
    for count in (count for count, line in enumerate(lines, 1) if b'"file_change"' in line):
        for torn in (0, 30):
            (box.cwd / "new").mkdir(exist_ok=True)
            for name, content in spoilt.items():
                (box.cwd / name).write_bytes(content)
            kept = b"".join(lines[:count])
            cut = open_copy(box, wire, kept[: len(kept) - torn])
            cut.idle()
            undo(box, cut)
            assert files_in(box.cwd).items() <= spoilt.items() | ORIGINAL.items()
            cut.leave()


def test_a_kill_while_a_linked_file_is_half_put_back_leaves_a_copy_of_it(box):
    (box.cwd / "f").write_text("old")
    os.link(box.cwd / "f", box.cwd / "twin")
    wire = box.attach()
    turn(box, wire, edit("f", "old", "much newer"))
    box.crash("worker")
    die = "import os, mini_worker; mini_worker.write_all = lambda f, data: (f.write(data), os.kill(os.getpid(), 9))"
    doomed = box.attach(wire.session, command=worker_after(die))
    doomed.refusal("lane.navigate", None, True)
    assert [path.read_text() for path in box.state.glob("backup-*")] == ["much newer"]


# --- Stored sessions ---


def stored(box, name):
    return (PROJECT / "tests" / name).read_text().replace("/project", str(box.cwd))


def open_stored(box, text):
    wire = box.attach()
    turn(box, wire)  # This makes the folder of sessions.
    return open_copy(box, wire, text.encode())


@pytest.fixture
def old_session(box):
    """The stored session of format 1, with its last call turned into a `write` that succeeded."""
    call = '"name":"write","arguments":{"path":"./f","content":"written"}'
    text = stored(box, "format-1.jsonl").replace('"name":"bash","arguments":{"command":"true"}', call)
    result = {"role": "toolResult", "toolCallId": "c1", "toolName": "write", "isError": False}
    result["content"] = [{"type": "text", "text": "Wrote f."}]
    entry = {"id": "e7", "parentId": "e5", "timestamp": 1798900000000, "type": "message", "message": result}
    (box.cwd / "f").write_text("written")
    wire = open_stored(box, text + json.dumps({"type": "entry_added", "entry": entry}) + "\n")
    assert wire.idle() == "completed"
    return wire


def test_a_session_of_format_1_opens_whole_with_its_changes_marked_as_not_undoable(old_session):
    assert old_session.texts("user") == ["keep", "run it", "queued"]
    assert marks_in(old_session) == [{"path": "f", "undoable": False}]


def test_a_rewind_in_a_session_of_format_1_puts_back_only_what_was_changed_since(box, old_session):
    turn(box, old_session, edit("f", "written", "edited"), write("g", "x"))
    assert undo(box, old_session) == (["g"], ["f"])
    assert files_in(box.cwd) == {"f": b"edited"}


@pytest.fixture
def stored_session(box):
    """The stored session of format 2, and the files as it left them."""
    (box.cwd / "notes.txt").write_bytes(b"\xef\xbb\xbfone\r\n2\r\n")
    (box.cwd / "new").mkdir()
    (box.cwd / "new/made.txt").write_text("made\n")
    return open_stored(box, stored(box, "format-2.jsonl"))


def test_a_session_of_format_2_opens_whole(box, stored_session):
    entries = [json.loads(line).get("entry") for line in stored(box, "format-2.jsonl").splitlines()]
    ids = [entry["id"] for entry in entries if entry and "abandoned" not in json.dumps(entry)]
    assert [entry["id"] for entry in stored_session.call("lane.branch")] == ids


def test_a_session_of_format_2_can_be_undone(box, stored_session):
    assert undo(box, stored_session) == (["new/made.txt", "notes.txt"], [])
    assert files_in(box.cwd) == {"notes.txt": b"\xef\xbb\xbfone\r\ntwo\r\n"}


def test_a_session_of_format_2_knows_what_its_model_has_read(box, stored_session):
    turn(box, stored_session, write("notes.txt", "other\n"))
    assert (box.cwd / "notes.txt").read_bytes() == b"\xef\xbb\xbfother\r\n"


# --- A random walk ---
# The oracle shares no code with mini, and never looks into the journal. It knows what was on the disk before and after
# each call, and what each request held. Every line is unique, so a line's text tells whether the model was shown it.

NAMES = ("a", "b", "deep/er/c")
STEPS = 120
MARKS = {b"\xff\xfe\0\0": "utf-32-le", b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be", b"\xef\xbb\xbf": "utf-8"}
FILLERS = ("", "", "\t", "é ", "漢\u2028", "😀\f")
BAD_BYTES = ("\udce9 ", "\udc95\\", "\udcc4\udce3 ")  # As `surrogateescape` spells them.


class Text(NamedTuple):
    """A file's content, taken apart."""

    mark: bytes
    lines: list
    ends: list  # The last may be empty.

    @classmethod
    def of(cls, data):
        mark = next((mark for mark in MARKS if (data or b"").startswith(mark)), b"")
        text = (data or b"")[len(mark) :].decode(MARKS.get(mark, "utf-8"), "surrogateescape")
        pairs = [pair for pair in re.findall(r"([^\r\n]*)(\r\n|\r|\n|\Z)", text) if any(pair)]
        return cls(mark, [line for line, _ in pairs], [end for _, end in pairs])

    def data(self):
        text = "".join(line + end for line, end in zip(self.lines, self.ends, strict=True))
        return self.mark + text.encode(MARKS.get(self.mark, "utf-8"), "surrogateescape")

    def shown(self):
        return "".join(line + "\n" * bool(end) for line, end in zip(self.lines, self.ends, strict=True))

    def is_valid(self):
        return not re.search("[\udc80-\udcff]", self.shown())


class Call(NamedTuple):
    tool: str
    name: str
    before: bytes | None
    after: bytes | None
    interrupted: bool


class Walk:
    """Plays the model and the user in one session, and checks each step."""

    def __init__(self, box, seed):
        self.box = box
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.calls = {}  # By id: those that succeeded or were interrupted.
        self.tally = Counter()
        self.next_calls = []
        self.request = None  # The one that the latest calls answered.
        box.configure(window=16_000)
        box.model.policy = self.answer
        for name in NAMES[:2]:
            (box.cwd / name).write_bytes(self.new_text().data())
        self.wire = box.attach(command=worker_with_fuse(box))
        self.wire.call("lane.prompt", "begin")

    def answer(self, request):
        if request.is_summary:
            return Say("THE SUMMARY")
        if not self.next_calls:
            return Say("ok")
        self.request = request
        calls = self.next_calls
        self.next_calls = []
        return Say(calls=calls)

    def step(self):
        weights = {self.read: 6, self.write: 6, self.edit: 5, self.meddle: 2, self.rewind: 2, self.compact: 1}
        weights[self.crash] = 0.3
        [action] = self.random.choices(list(weights), list(weights.values()))
        action(self.random.choice(NAMES))

    def new_line(self, fillers=FILLERS):
        return f"{self.random.choice(fillers)}<{next(self.numbers)}>"

    def new_text(self):
        mark = self.random.choice([b"", b"", b"", *MARKS])
        fillers = FILLERS
        if MARKS.get(mark, "utf-8") == "utf-8" and self.random.random() < 0.3:
            fillers += BAD_BYTES
        lines = [self.new_line(fillers) for _ in range(self.random.randrange(8))]
        ends = self.random.choices(self.random.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n"]]), k=len(lines))
        if lines and self.random.random() < 0.3:
            ends[-1] = ""
        return Text(mark, lines, ends)

    def content(self, name):
        return files_in(self.box.cwd).get(name)

    def reopen(self):
        self.wire = self.box.attach(self.wire.session, command=worker_with_fuse(self.box))
        self.wire.idle()

    # What the model does

    def run(self, name, *calls):
        """One reply with these calls, in which the worker may be killed. Returns how the last call ended."""
        others = files_in(self.box.cwd)
        before = others.pop(name, None)
        self.next_calls = [(tool, {"path": name, **arguments}) for tool, arguments in calls]
        syncs = self.random.randrange(6) if self.random.random() < 0.08 else 1000
        if call_with_fuse(self.box, self.wire, syncs, "lane.prompt", "go"):
            self.reopen()
        files = files_in(self.box.cwd)
        after = files.pop(name, None)
        assert files == others
        messages = [entry["message"] for entry in self.wire.call("lane.branch") if entry["type"] == "message"]
        for result in [message for message in messages if message["role"] == "toolResult"][-len(calls) :]:
            ending = "refused" if result["isError"] else "done"
            if "interrupted" in said(result):
                ending = "interrupted"
            if ending != "refused":
                call = Call(result["toolName"], name, before, after, ending == "interrupted")
                self.calls[result["toolCallId"]] = call
        self.tally[f"{calls[-1][0]} {ending}"] += 1
        return ending

    def read(self, name):
        before = self.content(name)
        pages = [{}, {}, {"limit": 3}, {"offset": 4}, {"offset": 2, "limit": 2}, {"offset": 3}]
        self.run(name, *(("read", page) for page in self.random.sample(pages, self.random.randint(1, 2))))
        assert self.content(name) == before

    def write(self, name):
        before = self.content(name)
        old = Text.of(before)
        lines = [line for line in old.lines if self.random.random() < 0.7]
        for _ in range(self.random.randrange(4)):
            lines.insert(self.random.randint(0, len(lines)), self.new_line())
        content = "".join(f"{line}\n" for line in lines).removesuffix(self.random.choice(["", "", "\n"]))
        content = content.encode(errors="surrogateescape").decode(errors="replace")
        too_late = [("read", {})] * (self.random.random() < 0.15)
        ending = self.run(name, *too_late, ("write", {"content": content}))
        if ending == "refused":
            assert not old.is_valid() or not self.has_seen(name, before, beyond_doubt=True)
        if ending == "done" or self.content(name) != before:
            assert old.is_valid()
            assert self.has_seen(name, before, beyond_doubt=False)
        self.check_change(name, before, content, ending)

    def edit(self, name):
        before = self.content(name)
        old = Text.of(before)
        edits = []
        content = old.shown()
        for line, end in self.random.sample(list(zip(old.lines, old.ends, strict=True)), min(2, len(old.lines))):
            number = line[line.index("<") :]
            choices = [(number, f"{number}\n{self.new_line()}")]
            if not line.startswith(BAD_BYTES):
                choices += [(line, self.new_line()), (line + "\n" * bool(end), "")]
            old_text, new_text = self.random.choice(choices)
            edits.append({"oldText": old_text, "newText": new_text})
            content = content.replace(old_text, new_text)
        ending = self.run(name, ("edit", {"edits": edits}))
        allowed = bool(edits) and (old.is_valid() or json.dumps(edits, ensure_ascii=False).isascii())
        assert ending in ("interrupted", "done" if allowed else "refused")
        self.check_change(name, before, content, ending)

    def check_change(self, name, before, wanted, ending):
        after = self.content(name)
        if ending == "refused" or (ending == "interrupted" and after == before):
            assert after == before
            return
        old = Text.of(before)
        new = Text.of(after)
        assert new.shown() == wanted
        assert new.mark == old.mark
        assert set(new.ends) - {""} <= (set(old.ends) - {""} or {"\n"})
        old_ends = dict(zip(old.lines, old.ends, strict=True))
        for line, end in zip(new.lines, new.ends, strict=True):
            assert not end or not old_ends.get(line) or end == old_ends[line]

    def has_seen(self, name, content, beyond_doubt):
        """Whether the request showed every line of this very content.

        mini may go either way on what is in doubt: an interrupted call, or an edit of a file that was seen in part.
        """
        seen = defaultdict(set)
        for message in self.request.body["messages"]:
            call = self.calls.get(message.get("tool_call_id"))
            if not call or call.name != name or (call.interrupted and beyond_doubt):
                continue
            old = set(Text.of(call.before).lines)
            new = set(Text.of(call.after).lines)
            if call.tool == "read":
                seen[call.before] |= old & set(message["content"].split("\n"))
            elif call.tool == "write" and (call.after != call.before or not call.interrupted):
                seen[call.after] = new
            elif not beyond_doubt or seen[call.before] >= old:
                seen[call.after] |= seen[call.before] | (new - old)
        return seen[content] >= set(Text.of(content).lines)

    # What the user and fate do

    def meddle(self, name):
        path = self.box.cwd / name
        text = Text.of(self.content(name))
        how = self.random.choice(["add", "add", "cut", "replace", "delete"])
        if how == "delete":
            path.unlink(missing_ok=True)
            return
        if how == "replace" or len(text.lines) < 2:
            text = self.new_text()
        elif how == "add":
            text = Text(text.mark, [self.new_line(), *text.lines], [text.ends[0], *text.ends])
        else:
            text = Text(text.mark, text.lines[1:], text.ends[1:])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.data())

    def crash(self, _):
        self.box.crash(self.random.choice(["worker", "server"]))
        self.wire.leave()
        self.reopen()

    def compact(self, _):
        """The long reply fills a random share of the part that is kept."""
        self.box.script(Say("word " * self.random.randrange(2400, 3400)))
        assert self.wire.call("lane.prompt", "talk")["ok"]
        self.tally["compactions"] += self.wire.call("lane.compact")["ok"]

    def rewind(self, _):
        branch = self.wire.call("lane.branch")
        if not branch:
            return
        messages = [entry.get("message", {}) for entry in branch]
        prompts = [index for index, message in enumerate(messages) if message.get("role") == "user"]
        index = self.random.choice(prompts[-self.random.choice([3, 8, 100]) :])
        tip = branch[index]["parentId"]
        before = files_in(self.box.cwd)
        if self.random.random() < 0.2:
            assert self.wire.call("lane.navigate", tip, False)["ok"]
            assert files_in(self.box.cwd) == before
            return
        stamps = {name: (self.box.cwd / name).stat().st_mtime_ns for name in before}
        lists = None
        if self.random.random() < 0.75:
            lists = undo(self.box, self.wire, tip)
        elif call_with_fuse(self.box, self.wire, self.random.randrange(3), "lane.navigate", tip, True):
            self.tally["restores interrupted"] += 1
            self.reopen()
            undo(self.box, self.wire, tip)
        calls = [self.calls[each["toolCallId"]] for each in messages[index:] if each.get("toolCallId") in self.calls]
        for name in NAMES:
            own = [call for call in calls if call.name == name and call.tool != "read"]
            self.check_restore(name, own, before.get(name), lists)
            if name in before and self.content(name) == before[name]:
                assert (self.box.cwd / name).stat().st_mtime_ns == stamps[name]

    def check_restore(self, name, calls, before, lists):
        after = self.content(name)
        changes = [call for call in calls if call.before != call.after]
        if not changes:
            assert after == before
            return
        original = changes[0].before
        if is_unbroken([call for call in calls if call in changes or call.interrupted], before):
            self.tally["put back"] += 1
            assert after == original
        elif not is_unbroken(changes, before):
            self.tally["left"] += 1
            assert after == before
        assert after in (original, before)
        if lists and not any(call.interrupted for call in calls):
            restored, left = lists
            assert name in (restored if after == original else left)


def is_unbroken(calls, now):
    """Whether nothing else has changed the file since the first of these calls."""
    found = [*(call.before for call in calls[1:]), now]
    return all(
        then == call.after or (call.interrupted and then == call.before)
        for call, then in zip(calls, found, strict=True)
    )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_order_of_events_loses_a_byte_that_the_model_was_not_shown(box, seed):
    walk = Walk(box, seed)
    for _ in range(STEPS):
        walk.step()
    print(dict(walk.tally))
    assert walk.tally["write done"] and walk.tally["edit done"], "the walk tried too little"


def resumed_after_a_kill_in(box, function):
    """The model edits the file f, and its worker dies as soon as the save reaches that function."""
    dies = f"import os, mini_worker; {function} = lambda *_: os._exit(1)"
    wire = box.attach(command=worker_after(dies))
    box.script(use("edit", path="f", edits=[{"oldText": "old", "newText": "new"}]))
    wire.start("lane.steer", "go")
    eventually(lambda: not wire.open)
    resumed = box.attach(wire.session)
    resumed.idle()
    return resumed


def test_a_save_that_is_killed_leaves_nothing_in_the_project(box):
    (box.cwd / "f").write_text("old")
    resumed_after_a_kill_in(box, "os.replace")
    assert {path.name: path.read_text() for path in box.cwd.iterdir()} == {"f": "old"}


def test_after_a_kill_in_a_save_in_place_the_user_and_the_model_are_told_where_the_old_content_is(box):
    (box.cwd / "f").write_text("old")
    (box.cwd / "link").hardlink_to(box.cwd / "f")
    wire = resumed_after_a_kill_in(box, "mini_worker.overwrite")
    (backup,) = box.state.glob("backup-*")
    assert backup.read_text() == "old"
    assert str(backup) in wire.events("notice")[0]["message"]
    assert str(backup) in wire.texts("toolResult")[0]
