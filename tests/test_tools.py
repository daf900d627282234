"""read, write and edit, called directly; bash and argument checking, through a worker."""

import os
import random
import re
import signal
from pathlib import Path

import pytest
from harness import KEY, check_history, eventually, running, worker_after
from scripted import Say, use

import mini_worker
from mini_proto import Failure, to_json
from mini_worker import FileTools, clean_output


@pytest.fixture
def files(home):
    return FileTools(str(home))


def edit(files, *pairs, path="f"):
    return files.edit(path, [{"oldText": old, "newText": new} for old, new in pairs])


@pytest.mark.parametrize("seed", range(300))
def test_an_edit_changes_only_the_bytes_it_names(files, home, seed):
    rng = random.Random(seed)
    codec = rng.choice(["utf-8", "utf-8", "latin-1", "cp1251", "utf-16-le", "utf-16-be", "utf-32-le"])
    mark = "\ufeff" if codec[:5] in ("utf-1", "utf-3") or (codec == "utf-8" and rng.random() < 0.5) else ""
    accent = {"latin-1": "é", "cp1251": "ж"}.get(codec, "é\u2028😀")
    ends = rng.choices(rng.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n"]]), k=12)
    ends[-1] = rng.choice([ends[-1], ""])
    before = [f"{accent}\t<{n}> " if n % 4 == 0 else f"<{n}>" for n in range(12)]
    before = [line + end for line, end in zip(before, ends, strict=True)]
    after, pairs = list(before), []
    for n in rng.sample([1, 5, 9], rng.randint(1, 3)):
        new = rng.choice(["", "x", "x\ny", "\\1\nx\n$&"])
        pairs.append((f"<{n}>\n<{n + 1}>", new))
        after[n : n + 2] = new.replace("\n", ends[n]), ends[n + 1]
    (home / "f").write_bytes((mark + "".join(before)).encode(codec))
    edit(files, *pairs)
    assert (home / "f").read_bytes() == (mark + "".join(after)).encode(codec)


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\n\r\n\r\nb\n", "b\n", "c\n", b"a\r\n\r\n\r\nc\n"),
        (b"a\nb\n", "a\r\nb", "c\r\nd", b"c\nd\n"),
        (b"", "", "new", b"new"),
        (b"x\nsed 's/\r//'\n", "sed", "a\nsed", b"x\na\nsed 's/\r//'\n"),
    ],
)
def test_line_ends_at_the_edges_of_a_match(files, home, before, old, new, after):
    (home / "f").write_bytes(before)
    edit(files, (old, new))
    assert (home / "f").read_bytes() == after


@pytest.mark.parametrize(
    ("pairs", "advice"),
    [
        ([("aa", "b")], "more than once"),
        ([("x = 1", "y"), ("absent", "z")], r"edits\[1\].*not in the file"),
        ([("if x:\n    x = 1", "z")], "closest text is at line 2.*\nif x:\n\tx = 1"),
        ([("if x", "a"), ("x:", "b")], "overlap"),
        ([("", "a")], "empty"),
        ([("if", "if")], "the same"),
        ([("if", "é")], "not UTF-8"),
    ],
)
def test_an_uncertain_edit_changes_nothing_and_says_what_to_do(files, home, pairs, advice):
    (home / "f").write_bytes(content := b"aaa \xe9\nif x:\n\tx = 1\n")
    with pytest.raises(Failure, match=advice):
        edit(files, *pairs)
    assert (home / "f").read_bytes() == content


def test_the_diff_is_numbered(files, home):
    (home / "f").write_text("".join(f"line {n}.\n" for n in range(1, 30)))
    details = edit(files, ("line 20.", "twenty"), ("line 1.\n", "one\nmore\n")).details
    assert details["firstChangedLine"] == 1
    changes = [row for row in details["diff"].split("\n") if row[0] != " "]
    assert changes == ["-1 line 1.", "+1 one", "+2 more", "-20 line 20.", "+21 twenty"]


@pytest.mark.parametrize("linked", [False, True])
def test_saving_keeps_links_mode_and_owner(files, home, linked):
    (home / "real").write_text("old")
    (home / "f").symlink_to("real")
    if linked:
        os.link(home / "real", home / "twin")
    if os.geteuid() == 0:
        os.chown(home / "real", 1234, 5678)
    (home / "real").chmod(0o2751)
    before, names = (home / "real").stat(), sorted(home.iterdir())
    edit(files, ("old", "new"))
    files.write("f", "newer")
    after = (home / "real").stat()
    assert (home / ("twin" if linked else "real")).read_text() == "newer" and (home / "f").is_symlink()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert sorted(home.iterdir()) == names


@pytest.mark.parametrize("linked", [False, True])
def test_a_write_that_fails_part_way_leaves_the_old_content(files, home, linked):
    resource = pytest.importorskip("resource")
    (home / "f").write_text("precious")
    if linked:
        os.link(home / "f", home / "twin")
    names, limits = sorted(home.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            files.write("f", "x" * (2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (home / "f").read_text() == "precious" and sorted(home.iterdir()) == names


def test_write_refuses_a_file_that_changed_since_it_was_seen(files, home):
    (home / "f").write_text("never read")
    files.write("f", "mine")
    (home / "f").write_text("theirs")
    with pytest.raises(Failure, match="past the end"):
        files.read("f", 50)
    with pytest.raises(Failure, match="Read it again"):
        files.write("./f", "mine again")
    files.read("f")
    files.write("f", "mine again")
    assert (home / "f").read_text() == "mine again"


def test_a_rewrite_keeps_what_read_did_not_show(files, home):
    (home / "f").write_bytes("\ufeffa\r\nb\r\n".encode("utf-16-le"))
    files.write("f", files.read("f").text + "c\n")
    assert (home / "f").read_bytes() == "\ufeffa\r\nb\r\nc\r\n".encode("utf-16-le")
    (home / "g").write_bytes(b"caf\xe9")
    with pytest.raises(Failure, match="Use edit"):
        files.write("g", "caf\ufffd")


def test_paths(files, home, monkeypatch):
    monkeypatch.setenv("HOME", str(home / "me"))
    files.write("~/новая папка/файл 1", "x")
    assert files.read(str(home / "me/новая папка/файл 1")).text == files.read("me/новая папка/файл 1").text == "x"


@pytest.mark.parametrize("seed", range(8))
def test_following_the_offsets_reads_every_line_once(files, home, seed):
    rng = random.Random(seed)
    lines = [f"{n}" + "漢" * rng.choice([0, 3, 300 * (seed % 2)]) for n in range(rng.choice([2000, 4001]))]
    (home / "f").write_bytes(rng.choice(["\n", "\r\n"]).join(lines).encode(rng.choice(["utf-8", "utf-16"])))
    seen, offset = [], 1
    while offset:
        text = files.read("f", offset).text
        assert len(text.encode()) <= 50_000
        page, _, note = text.partition("\n[Lines")
        seen += page.split("\n")
        offset = note and int(re.search(r"offset=(\d+)", note)[1])
    assert seen == lines


def test_read_bounds_an_endless_line(files, home):
    (home / "f").write_text("x" * 3_000_000 + "\nnext\n")
    text = files.read("f").text
    assert len(text) < 50_000 and "offset=2" in text and files.read("f", 2).text == "next\n"
    with pytest.raises(Failure, match="past the end"):
        files.read("f", 3)


@pytest.mark.parametrize(
    ("path", "why"), [("pipe", "not a file"), ("/dev/zero", "not a file"), (".", "directory"), ("bin", "not text")]
)
def test_what_is_not_text_is_refused(files, home, path, why):
    os.mkfifo(home / "pipe")
    (home / "bin").write_bytes(b"\x7fELF\0\0")
    for attempt in (lambda: files.read(path), lambda: edit(files, ("a", "b"), path=path)):
        with pytest.raises(Failure, match=why):
            attempt()


@pytest.mark.parametrize(
    ("raw", "clean"),
    [
        (b"\x1b[1;31mred\x1b[0m \x1b]8;;http://x\x1b\\link\x1b]8;;\x07\x1b(B", "red link"),
        (b"10%\r100%\r\x1b[K\ndos\r\n", "100%\ndos\n"),
        (b"a\xffb\0\x07\tc", "a\ufffdb\tc"),
    ],
)
def test_output_is_cleaned(raw, clean):
    assert clean_output(raw) == clean


def test_bash_decodes_one_stream_and_states_the_status(box):
    result = box.tool("bash", command=r"printf '\346\274'; sleep .05; printf '\242\n' >&2; exit 3")
    assert result == (True, "漢\n[Exit status 3.]")


def test_bash_takes_a_command_of_any_length_and_offers_no_terminal(box):
    box.env["EDITOR"] = "vim"
    command = f"wc -c <<'END' | tr -d ' '\n{'x' * 299_999}\nEND\ncat; echo $EDITOR $PAGER $#; tty"
    assert box.tool("bash", command=command)[1].startswith("300000\nfalse cat 0\nnot a tty")


def test_output_through_a_process_substitution_is_kept(box):
    box.attach(command=worker_after("import mini_worker; mini_worker.LINGER_S = 30"))
    assert box.tool("bash", command="exec > >(sleep .1; cat); echo x")[1] == "x"


def test_long_output_keeps_its_end_and_a_capped_copy(box):
    _, text = box.tool("bash", command="seq 3000000")
    saved = Path(re.search(r"in (\S+)\.]", text)[1])
    assert text.endswith("2999999\n3000000") and len(text) < 50_000 and text.count("\n") < 2000
    assert saved.stat().st_size == 8 << 20 and saved.read_text().startswith("1\n2\n")


def test_output_that_cannot_be_saved_is_still_reported(box):
    (box.state / "output").write_text("in the way")
    failed, text = box.tool("bash", command="seq 9000")
    assert not failed and "could not be saved" in text and text.endswith("9000")


def test_a_background_job_outlives_its_call_and_its_worker(box):
    job = "(until [ -e go ]; do sleep .02; done; seq 200000 && touch finished) & echo started"
    assert box.tool("bash", command=job) == (False, "started")
    box.crash("worker")
    (box.cwd / "go").touch()
    eventually((box.cwd / "finished").exists)


def test_a_timeout_ends_the_whole_group(box):
    failed, text = box.tool("bash", command="trap '' TERM; sleep 99 & echo $!; wait", timeout=1)
    assert failed and "Timed out" in text
    eventually(lambda: not running(int(text.split()[0])))


def test_a_running_command_shows_its_tail(box):
    wire = box.attach()
    box.script(use("bash", command="seq 5000; echo $$; sleep 99"))
    wire.start("lane.prompt", "go")
    tail = eventually(
        lambda: [t for e in wire.events("tool_update") if "5000\n" in (t := e["partialResult"]["content"][0]["text"])]
    )
    assert len(tail[0]) < 200
    os.killpg(int(tail[0].split()[-1]), signal.SIGKILL)
    assert wire.idle() == "completed" and "signal 9" in wire.texts("toolResult")[0]


def test_a_vanished_directory_is_named(box):
    box.tool("bash", command='rmdir "$PWD"')
    for failed, text in (box.tool("bash", command="true"), box.tool("write", path="f", content="")):
        assert failed and str(box.cwd) in text


def test_keys_are_withheld_from_results(box):
    assert KEY not in box.tool("bash", command="cat ~/.mini/models.json")[1]
    shown = box.tool("read", path="~/.mini/models.json")[1]
    assert box.tool("write", path="~/.mini/models.json", content=shown)[0]
    assert KEY not in box.wires[0].journal.read_text() and KEY in (box.state / "models.json").read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        {"path": "f", "edits": '[{"oldText": "a", "newText": "b"}]'},
        {"path": "f", "edits": {"oldText": "a", "newText": "b"}},
        {"path": "f", "oldText": "a", "newText": "b"},
    ],
)
def test_a_near_shape_with_one_reading_is_accepted(box, arguments):
    (box.cwd / "f").write_text("a")
    assert not box.tool("edit", **arguments)[0] and (box.cwd / "f").read_text() == "b"


def test_bad_calls_run_nothing_and_the_run_goes_on(box):
    calls = [
        ("bash", '{"command": "touch ran'),
        ("bash", '{"command": "touch ran", "timeout": NaN}'),
        ("bash", {"command": ["touch", "ran"]}),
        ("bash", {"command": "touch ran", "timeout": -1}),
        ("write", {"path": "ran", "content": 5}),
        ("write", {"path": "ran"}),
        ("write", {"path": "ran", "content": "", "append": True}),
        ("read", {"path": "a\0b"}),
        ("no such tool!", {}),
        ("", "[]"),
    ]
    wire = box.attach()
    box.script(Say(calls=calls))
    assert wire.call("lane.prompt", "go")["ok"] and not list(box.cwd.iterdir())
    assert [message["isError"] for message in wire.messages("toolResult")] == [True] * len(calls)
    check_history(box.model.requests[-1])


def test_a_model_that_repeats_itself_is_told(box):
    wire = box.attach()
    box.script(*[use("bash", command="echo same")] * 3)
    wire.call("lane.prompt", "go")
    assert ["repeating" in text for text in wire.texts("toolResult")] == [False, False, True]


def test_the_prompt_and_the_schemas_stay_small():
    assert len(mini_worker.SYSTEM_PROMPT + to_json(mini_worker.TOOL_SCHEMAS)) < 3000
