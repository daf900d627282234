"""read, write, edit and bash, the secrets that they hide, and instruction files: all through a real worker."""

import json
import os
import random
import re
import signal
from pathlib import Path

import pytest
from harness import KEY, check_history, eventually, running, worker_after
from scripted import Say, error, use

from mini_worker import clean_output

STAND_IN = "[key withheld]"
SECRET = "Zq7Xw2Vv9Kj4Yy8Q"  # Just long enough, and no three letters of it come up in other text.


@pytest.fixture
def file(box):
    """The file that the helpers below work on."""
    return box.cwd / "f"


def read(box, path="f", **page):
    failed, text = box.tool("read", path=path, **page)
    assert not failed, text
    return text


def write(box, content, path="f"):
    """Why it was refused, or None."""
    failed, text = box.tool("write", path=path, content=content)
    return text if failed else None


def edit(box, *pairs, path="f"):
    """Why it was refused, or None."""
    failed, text = box.tool("edit", path=path, edits=[{"oldText": old, "newText": new} for old, new in pairs])
    return text if failed else None


def numbered(count):
    return "".join(f"<{number}>\n" for number in range(1, count + 1))


# --- Reading ---


def test_a_path_may_be_relative_absolute_or_in_the_home_folder(box):
    write(box, "x", path="~/новая папка/файл 1")
    assert read(box, str(box.root / "новая папка/файл 1")) == read(box, "../новая папка/файл 1") == "x"


@pytest.mark.parametrize("seed", range(4))
def test_following_the_offsets_reads_every_line_once(box, file, seed):
    rng = random.Random(seed)
    lines = [f"{n}" + "漢" * rng.choice([0, 3, 60 * (seed % 2)]) for n in range([2000, 4001][seed // 2])]
    file.write_bytes(rng.choice(["\n", "\r\n"]).join(lines).encode(rng.choice(["utf-8", "utf-16"])))
    box.configure(window=2_000_000)
    seen = []
    offset = 1
    while offset:
        text = read(box, offset=offset)
        assert len(text.encode()) <= 50_000
        page, _, note = text.partition("\n[Lines")
        seen += page.split("\n")
        offset = note and int(re.search(r"offset=(\d+)", note)[1])
    assert seen == lines


def test_read_bounds_an_endless_line_and_names_the_next(box, file):
    file.write_text("x" * 3_000_000 + "\nnext\n")
    text = read(box)
    assert len(text) < 50_000
    assert read(box, offset=int(re.search(r"offset=(\d+)", text)[1])) == "next\n"


@pytest.mark.parametrize("content", ["a\nb\n", "a\nb"])
@pytest.mark.parametrize("offset", [3, 9])
def test_an_offset_past_the_end_gets_the_number_of_lines(box, file, content, offset):
    file.write_text(content)
    assert "has 2 lines" in box.tool("read", path="f", offset=offset)[1]


def test_a_missing_path_of_any_depth_is_the_tools_error(box):
    assert "Cannot" in box.tool("read", path="a/" * 1100 + "f")[1]


def test_read_and_edit_agree_on_what_is_not_text(box, file):
    file.write_bytes(b"a" * 5000 + b"\0")
    assert "not text" in box.tool("read", path="f")[1]
    assert "not text" in box.tool("edit", path="f", edits=[{"oldText": "a", "newText": "b"}])[1]


@pytest.mark.parametrize(
    ("path", "why"), [("pipe", "not a file"), (os.devnull, "not a file"), (".", "directory"), ("bin", "not text")]
)
def test_what_is_not_text_is_refused(box, path, why):
    os.mkfifo(box.cwd / "pipe")
    (box.cwd / "bin").write_bytes(b"\x7fELF\0\0")
    assert why in box.tool("read", path=path)[1]
    assert why in edit(box, ("a", "b"), path=path)
    assert why in write(box, "a", path=path)


# --- Editing ---


def random_edit(rng):
    """A file, some edits, and the file that they should make."""
    codec = rng.choice(["utf-8", "utf-8", "latin-1", "cp1251", "utf-16-le", "utf-16-be", "utf-32-le"])
    mark = "\ufeff" if codec[:5] in ("utf-1", "utf-3") or (codec == "utf-8" and rng.random() < 0.5) else ""
    accent = {"latin-1": "é", "cp1251": "ж"}.get(codec, "é\u2028😀")
    ends = rng.choices(rng.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n"]]), k=12)
    ends[-1] = rng.choice([ends[-1], ""])
    before = [f"{accent}\t<{n}> " if n % 4 == 0 else f"<{n}>" for n in range(12)]
    before = [line + end for line, end in zip(before, ends, strict=True)]
    after = list(before)
    pairs = []
    for n in rng.sample([1, 5, 9], rng.randint(1, 3)):
        new = rng.choice(["", "x", "x\ny", "\\1\nx\n$&"])
        pairs.append((f"<{n}>\n<{n + 1}>", new))
        after[n : n + 2] = new.replace("\n", ends[n]), ends[n + 1]
    return (mark + "".join(before)).encode(codec), pairs, (mark + "".join(after)).encode(codec)


@pytest.mark.parametrize("seed", range(3))
def test_an_edit_changes_only_the_bytes_it_names(box, file, seed):
    rng = random.Random(seed)
    for _ in range(60):
        before, pairs, after = random_edit(rng)
        file.write_bytes(before)
        edit(box, *pairs)
        assert file.read_bytes() == after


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
def test_line_ends_at_the_edges_of_a_match_are_kept(box, file, before, old, new, after):
    file.write_bytes(before)
    edit(box, (old, new))
    assert file.read_bytes() == after


@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([("aa", "b")], id="two matches that overlap"),
        pytest.param([("x = 1", "y"), ("absent", "z")], id="one of two is missing"),
        pytest.param([("if x:\n    x = 1", "z")], id="other white space"),
        pytest.param([("if x", "a"), ("x:", "b")], id="edits that overlap"),
        pytest.param([("", "a")], id="no old text"),
        pytest.param([("if", "if")], id="no change"),
        pytest.param([], id="no edits"),
    ],
)
def test_an_uncertain_edit_is_refused_and_changes_nothing(box, file, pairs):
    file.write_bytes(content := b"aaa\nif x:\n\tx = 1\n")
    assert edit(box, *pairs)
    assert file.read_bytes() == content


def test_the_diff_is_numbered(box, file):
    file.write_text(numbered(29))
    edit(box, ("<20>", "twenty"), ("<1>\n", "one\nmore\n"))
    details = box.result["details"]
    changes = [row for row in details["diff"].split("\n") if row[0] != " "]
    assert changes == ["-1 <1>", "+1 one", "+2 more", "-20 <20>", "+21 twenty"]
    assert details["firstChangedLine"] == 1


# --- `write` replaces only what the model has seen ---


@pytest.mark.parametrize("content", [None, b""])
def test_a_new_or_empty_file_needs_no_read(box, file, content):
    if content is not None:
        file.write_bytes(content)
    write(box, "new")
    assert file.read_text() == "new"


def test_write_refuses_a_file_that_was_never_read_and_says_to_read_or_edit(box, file):
    file.write_text("precious")
    assert re.search("Read.*edit", write(box, "new"))
    assert file.read_text() == "precious"


def test_write_replaces_a_file_that_was_read_under_another_name(box, file):
    file.write_text("old")
    (box.cwd / "link").symlink_to("f")
    read(box, "link")
    assert not write(box, "new", path=str(file))


def test_reading_a_copy_does_not_count(box, file):
    file.write_text("precious")
    (box.cwd / "copy").write_text("precious")
    read(box, "copy")
    assert write(box, "new")


def test_what_a_command_printed_does_not_count(box, file):
    file.write_text("precious")
    box.tool("bash", command="cat f")
    assert write(box, "new")


@pytest.mark.parametrize(
    ("pages", "unseen"),
    [([{}], 2001), ([{"offset": 2}, {"offset": 2000}], 1), ([{"limit": 600}, {"offset": 602}], 601)],
)
def test_write_refuses_a_file_that_was_read_in_part_and_says_where_to_go_on(box, file, pages, unseen):
    file.write_text(numbered(2001))
    for page in pages:
        read(box, **page)
    assert f"offset={unseen} " in write(box, "new")


def test_pages_add_up_in_any_order(box, file):
    file.write_text(numbered(9))
    for offset in (7, 1, 4):
        read(box, offset=offset, limit=3)
    assert not write(box, "new")


def test_pages_of_two_versions_do_not_add_up(box, file):
    file.write_text("a\nb\n")
    read(box, limit=1)
    file.write_text("mine\nb\n")
    read(box, offset=2)
    assert write(box, "new")


def test_a_line_that_was_cut_has_not_been_seen(box, file):
    file.write_text("x" * 60_000 + "\nnext\n")
    read(box)
    read(box, offset=2)
    assert write(box, "new")


def test_a_read_that_failed_does_not_count(box, file):
    file.write_text("precious")
    box.tool("read", path="f", offset=50)
    assert write(box, "new")


def test_write_refuses_a_file_that_has_changed_though_its_size_and_time_have_not(box, file):
    file.write_text("before")
    read(box)
    status = file.stat()
    file.write_text("theirs")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "Read it again" in write(box, "new")
    assert file.read_text() == "theirs"


def test_a_file_that_was_saved_again_unchanged_is_still_seen(box, file):
    file.write_text("same")
    read(box)
    file.unlink()
    file.write_text("same")
    assert not write(box, "new")


def test_the_models_own_write_counts_as_seen(box):
    write(box, "first")
    assert not write(box, "second")


def test_the_models_own_edits_of_what_it_has_seen_count_as_seen(box, file):
    file.write_text("a\nb\n")
    read(box)
    edit(box, ("a", "c\nd"))
    edit(box, ("b\n", ""))
    assert not write(box, "new")


def test_an_edit_does_not_make_the_rest_of_a_file_seen(box, file):
    file.write_text("a\nprecious\n")
    edit(box, ("a", "b"))
    assert write(box, "new")


def test_an_edit_does_not_cover_up_a_change_from_outside(box, file):
    file.write_text("a\n")
    read(box)
    file.write_text("a\nprecious\n")
    edit(box, ("a", "b"))
    assert write(box, "new")


def test_unseen_lines_move_with_an_edit_above_them(box, file):
    file.write_text(numbered(9))
    read(box, limit=5)
    edit(box, ("<2>\n<3>\n", ""))
    assert "offset=4 " in write(box, "new")
    read(box, offset=4)
    assert not write(box, "new")


def test_the_offset_in_a_refusal_can_be_read_after_an_edit_has_removed_the_unseen_end(box, file):
    file.write_text(numbered(4))
    read(box, limit=3)
    edit(box, ("<4>\n", ""))
    for offset in re.findall(r"offset=(\d+)", write(box, "new") or ""):
        assert not box.tool("read", path="f", offset=int(offset))[0]


def test_a_read_in_the_same_reply_comes_too_late(box, file):
    file.write_text("precious")
    box.script(Say(calls=[("read", {"path": "f"}), ("write", {"path": "f", "content": "new"})]))
    box.mini("-p", "go")
    assert file.read_text() == "precious"


@pytest.mark.parametrize(("meanwhile", "after"), [(b"", b"new\r\n"), (b"mine\r\n", b"old\r\nmine\r\n")])
def test_after_continue_a_file_is_seen_unless_it_has_changed(box, file, meanwhile, after):
    file.write_bytes(b"old\r\n")
    box.script(use("read", path="f"))
    box.mini("-p", "look")
    box.stop_server()
    file.write_bytes(b"old\r\n" + meanwhile)
    box.script(use("write", path="f", content="new\n"))
    box.mini("--continue", "-p", "rewrite")
    assert file.read_bytes() == after


def test_a_rewind_undoes_a_read(box, file):
    file.write_text("precious")
    read(box)
    box.wires[0].call("lane.navigate", None)
    assert write(box, "new")


def test_a_compaction_undoes_a_read(box, file):
    box.configure(window=8000)
    file.write_text("precious")
    read(box)
    box.script(Say("at length " * 1000))
    box.wires[0].call("lane.prompt", "talk")
    assert box.wires[0].call("lane.compact")["ok"]
    assert write(box, "new")


@pytest.mark.parametrize("lines", [10, 1900])
def test_a_read_outlives_a_compaction_only_if_it_is_kept_whole(box, file, lines):
    """A provider's refusal forces a compaction between the read and the write."""
    file.write_text(numbered(lines))
    wire = box.attach()
    box.script(Say("at length " * 1000))
    wire.call("lane.prompt", "talk")
    replies = [
        use("read", path="f"),
        error(400, "prompt is too long"),
        use("write", path="f", content="new"),
        Say("ok"),
    ]
    box.model.policy = lambda request: Say("THE SUMMARY") if request.is_summary else replies.pop(0)
    assert wire.call("lane.prompt", "rewrite")["ok"]
    was_shown = any(message["content"] == numbered(lines) for message in box.model.requests[-2].body["messages"])
    assert (file.read_text() == "new") == was_shown


# --- What the model was not shown is kept ---


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\r\nb\r\n", b"a\r\nb\r\nc\r\n"),
        (b"a\rb\r", b"a\rb\rc\r"),
        (b"a\nb\r\n", b"a\nb\r\nc\r\n"),
        (b"\xef\xbb\xbfa\n", b"\xef\xbb\xbfa\nc\n"),
        ("\ufeffé\r\n".encode("utf-16-le"), "\ufeffé\r\nc\r\n".encode("utf-16-le")),
        ("\ufeffé\n".encode("utf-32-be"), "\ufeffé\nc\n".encode("utf-32-be")),
        pytest.param(b"a\r\nb\r\r\nd\r\n", b"a\r\nb\r\r\nd\r\nc\r\n", id="a doubled CR"),
        pytest.param(b"\xef\xbb\xbf" * 2 + b"a\n", b"\xef\xbb\xbf" * 2 + b"a\nc\n", id="a doubled mark"),
    ],
)
def test_a_rewrite_keeps_the_line_ends_and_the_mark(box, file, before, after):
    file.write_bytes(before)
    write(box, read(box) + "c\n")
    assert file.read_bytes() == after


def test_a_mark_that_the_model_writes_is_not_doubled(box, file):
    file.write_bytes(b"\xef\xbb\xbfa")
    read(box)
    write(box, "\ufeffb")
    assert file.read_bytes() == b"\xef\xbb\xbfb"


def test_the_model_can_choose_crlf(box, file):
    file.write_bytes(b"a\n")
    read(box)
    write(box, "a\r\nb\r\n")
    assert file.read_bytes() == b"a\r\nb\r\n"


NOT_UTF_8 = {
    "latin-1": "café".encode("latin-1"),
    "gbk": "中文注释".encode("gbk"),
    "shift-jis": "日本語の表".encode("shift-jis"),
    "euc-kr": "한국어".encode("euc-kr"),
    "one stray byte": "é漢".encode() * 50 + b"\xff",
    "far down": b"a\n" * 10_000 + b"\xe9",
}
not_utf_8 = pytest.mark.parametrize("comment", NOT_UTF_8.values(), ids=NOT_UTF_8)


@not_utf_8
def test_a_file_with_invalid_bytes_takes_an_ascii_edit(box, file, comment):
    file.write_bytes(comment + b"\nx = 1\n")
    edit(box, ("x = 1", "x = 2"))
    assert file.read_bytes() == comment + b"\nx = 2\n"


@not_utf_8
def test_a_file_with_invalid_bytes_takes_no_other_edit(box, file, comment):
    file.write_bytes(comment + b"\nx = 1\n")
    assert "ASCII" in edit(box, ("x = 1", "x = '中'"))
    assert file.read_bytes() == comment + b"\nx = 1\n"


@pytest.mark.parametrize("content", [b"caf\xe9", b"\xff\xfea\0\0\xd8b\0", b"\xff\xfea\0b"])
def test_a_file_with_invalid_bytes_takes_no_write(box, file, content):
    file.write_bytes(content)
    assert write(box, read(box) + "more")
    assert file.read_bytes() == content


def test_a_real_replacement_character_is_valid_text(box, file):
    file.write_bytes("\ufffd".encode())
    assert not write(box, read(box) + "é")


def test_write_refuses_to_save_the_stand_in_for_a_key(box, file):
    assert STAND_IN in write(box, f"key = {STAND_IN}")
    assert not file.exists()


def test_edit_refuses_to_save_the_stand_in_for_a_key(box, file):
    file.write_text("key = ?")
    assert STAND_IN in edit(box, ("?", STAND_IN))
    assert file.read_text() == "key = ?"


def test_a_file_that_really_holds_the_stand_in_can_be_changed(box, file):
    file.write_text(f"mini shows {STAND_IN}.")
    assert not write(box, read(box) + " More.")
    assert not edit(box, (f"shows {STAND_IN}", f"prints {STAND_IN}"))


def test_a_file_with_a_hidden_key_takes_no_write(box, file):
    file.write_text(f"key = {KEY}\n")
    read(box)
    assert "Use edit" in write(box, "no key\n")


@pytest.mark.parametrize("content", ["x" * 60_000, "line\n" * 2_000_000], ids=["long line", "large"])
def test_write_does_not_advise_a_read_that_could_never_be_enough(box, file, content):
    file.write_text(content)
    read(box)
    assert "Use edit, or bash" in box.tool("write", path="f", content="new")[1]


def test_an_edit_beside_a_key_keeps_it_and_shows_it_to_nobody(box, file):
    file.write_text(f"port = 1, key = {KEY}\n")
    edit(box, ("port = 1", "port = 2"))
    assert file.read_text() == f"port = 2, key = {KEY}\n"
    assert KEY not in json.dumps(box.wires[0].frames) + box.model.requests[-1].text


def test_an_edit_does_not_match_inside_a_hidden_key(box, file):
    file.write_text(f"key = {KEY}\n")
    edit(box, ("test", "live"))
    assert file.read_text() == f"key = {KEY}\n"


# --- Saving ---


def identity_of(path):
    status = path.stat()
    return status.st_mode, status.st_uid, status.st_gid


@pytest.mark.parametrize("linked", [False, True])
def test_saving_keeps_links_mode_and_owner(box, file, linked):
    real = box.cwd / "real"
    real.write_text("old")
    file.symlink_to("real")
    if linked:
        os.link(real, box.cwd / "twin")
    if os.geteuid() == 0:
        os.chown(real, 1234, 5678)
    real.chmod(0o2751)
    identity = identity_of(real)
    names = sorted(box.cwd.iterdir())
    read(box)
    edit(box, ("old", "new"))
    write(box, "newer")
    assert {path: path.read_text() for path in box.cwd.iterdir()} == dict.fromkeys(names, "newer")
    assert file.is_symlink()
    assert identity_of(real) == identity


@pytest.mark.parametrize("linked", [False, True])
def test_a_save_that_fails_part_way_leaves_the_old_content(box, file, linked):
    content = "start\n" + "x\n" * 499_000
    file.write_text(content)
    if linked:
        os.link(file, box.cwd / "twin")
    names = sorted(box.cwd.iterdir())
    box.attach(command=worker_after("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))"))
    assert "too large" in edit(box, ("start", "y" * 5000))
    assert file.read_text() == content
    assert sorted(box.cwd.iterdir()) == names


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_read_only_file_is_not_changed(box, file):
    file.write_text("a")
    file.chmod(0o444)
    assert "Permission denied" in edit(box, ("a", "b"))
    assert file.read_text() == "a"


def test_a_file_that_changes_while_its_record_is_written_is_left_alone(box, file):
    file.write_text("a")
    meddle = f"""if True:
        import os, mini_worker
        real_sync = mini_worker.sync
        def sync(fd):
            with open({str(file)!r}, "a") as file:
                file.write(".")
            real_sync(fd)
        mini_worker.sync = sync
    """
    box.attach(command=worker_after(f"exec({meddle!r})"))
    assert "left alone" in edit(box, ("a", "b"))
    assert file.read_text().startswith("a")


# --- Secrets ---


def test_commands_get_no_gpg_tty(box):
    box.env["GPG_TTY"] = "/dev/pts/99"
    assert box.tool("bash", command="echo ${GPG_TTY-unset}")[1] == "unset"


def test_a_providers_key_is_hidden_from_results_and_from_the_journal(box):
    assert STAND_IN in box.tool("bash", command="cat ~/.mini/models.json")[1]
    assert STAND_IN in read(box, "~/.mini/models.json")
    assert KEY not in box.wires[0].journal.read_text()


def test_keys_are_hidden_even_if_their_file_was_broken_from_the_start(box):
    models = box.state / "models.json"
    models.write_text(models.read_text()[:-1])
    (box.state / "auth.json").write_text(json.dumps({"groq": {"type": "api_key", "key": SECRET}}))
    wire = box.attach()
    wire.call("lane.shell", "cat ~/.mini/models.json ~/.mini/auth.json")
    wire.idle()
    assert wire.messages("user")[0]["shell"]["output"].count(STAND_IN) == 2


def test_a_key_in_an_address_is_hidden(box):
    box.configure(baseUrl=f"{box.model.url}?version=1&api-key={SECRET}")
    assert f"version=1&api-key={STAND_IN}" in box.tool("bash", command="cat ~/.mini/models.json")[1]


def test_a_key_that_an_address_takes_from_any_variable_is_hidden(box):
    box.configure(baseUrl=box.model.url + "?key=${GATEWAY}")
    box.attach(env=box.env | {"GATEWAY": SECRET})
    assert box.tool("bash", command="echo $GATEWAY")[1] == STAND_IN


@pytest.mark.parametrize("start", range(975, 1000, 8))
def test_a_long_error_is_not_cut_inside_a_key(box, start):
    box.script(error(401, f"{'x' * start} {KEY} is wrong"))
    assert KEY[:6] not in box.mini("-p", "hi")[2]


@pytest.mark.parametrize("name", ["STRIPE_KEY", "GH_TOKEN", "APP_SECRET", "DB_PASSWORD", "TOKEN", "npm_token"])
def test_the_value_of_a_secret_variable_is_hidden(box, name):
    box.env[name] = SECRET
    assert box.tool("bash", command=f"echo ${name} ${{#{name}}}")[1] == f"{STAND_IN} 16"


@pytest.mark.parametrize(("name", "value"), [("MONKEY", SECRET), ("KEY_ID", SECRET), ("A_KEY", SECRET[:15])])
def test_other_names_and_short_values_are_shown(box, name, value):
    box.env[name] = value
    assert box.tool("bash", command=f"echo ${name}")[1] == value


def test_a_value_that_names_an_existing_path_is_shown(box):
    box.env["SSH_KEY"] = str(box.state / "models.json")
    assert box.tool("bash", command="echo $SSH_KEY")[1] == box.env["SSH_KEY"]


def test_a_secret_of_many_lines_is_hidden_on_a_page_that_starts_inside_it(box, file):
    box.env["PRIVATE_KEY"] = f"the first line of the key\n{SECRET}"
    file.write_text(box.env["PRIVATE_KEY"])
    assert read(box, offset=2) == STAND_IN


def pieces_of_secret_in(text):
    return [SECRET[at : at + 3] for at in range(len(SECRET) - 2) if SECRET[at : at + 3] in text]


@pytest.mark.parametrize("shift", [0, 5, 11])
def test_no_clipping_leaves_a_piece_of_a_secret(box, file, shift):
    box.env["A_KEY"] = SECRET
    file.write_text("start" + "." * shift + SECRET * 20_000)
    read(box)
    box.tool("bash", command="cat f")
    edit(box, ("start", "begin"))
    saved = "".join(path.read_text() for path in (box.state / "output").iterdir())
    assert not pieces_of_secret_in(box.wires[0].journal.read_text() + saved)


def test_a_running_command_does_not_show_a_secret_that_has_only_half_arrived(box):
    box.env["A_KEY"] = SECRET
    wire = box.attach()
    box.script(use("bash", command="printf 'the key is %.15s' $A_KEY; sleep 99"))
    wire.start("lane.prompt", "go")
    eventually(lambda: wire.events("tool_update"))
    assert not pieces_of_secret_in(json.dumps(wire.events("tool_update")))


def test_a_secret_that_is_printed_in_two_pieces_is_hidden(box):
    box.env["A_KEY"] = SECRET
    assert box.tool("bash", command='printf %.8s $A_KEY; sleep .05; echo "${A_KEY#????????}"')[1] == STAND_IN


# --- Instruction files ---


def instructions(box, cwd=None):
    """The system prompt, and what the user was told."""
    _, _, told = box.mini("-p", "hi", cwd=cwd)
    return box.model.requests[0].body["messages"][0]["content"], told


def link_instructions(box, folder, target, repositories=()):
    for repository in repositories:
        (box.root / repository / ".git").mkdir(parents=True)
    (box.root / target).parent.mkdir(parents=True, exist_ok=True)
    (box.root / target).write_text("the linked rule")
    (folder / "AGENTS.md").symlink_to(box.root / target)


@pytest.mark.parametrize(("target", "repositories"), [("work/docs/rules.md", ["work"]), ("work/rules.md", [])])
def test_a_link_to_markdown_in_the_same_project_is_sent(box, target, repositories):
    link_instructions(box, box.cwd, target, repositories)
    assert "the linked rule" in instructions(box)[0]


@pytest.mark.parametrize(
    ("target", "repositories"),
    [
        ("work/.env", ["work"]),
        ("private.md", ["work"]),
        ("work-other/rules.md", ["work", "work-other"]),
        ("work/docs/rules.md", []),
    ],
)
def test_any_other_link_is_not_sent_and_the_user_is_told(box, target, repositories):
    link_instructions(box, box.cwd, target, repositories)
    system, told = instructions(box)
    assert "the linked rule" not in system
    assert "AGENTS.md was not sent" in told


def test_a_chain_of_links_is_judged_by_its_end(box):
    (box.root / "private").write_text("the linked rule")
    (box.cwd / "rules.md").symlink_to(box.root / "private")
    (box.cwd / "AGENTS.md").symlink_to("rules.md")
    assert "the linked rule" not in instructions(box)[0]


def test_the_state_folders_instructions_may_link_anywhere(box):
    link_instructions(box, box.state, "dotfiles/rules.txt")
    assert "the linked rule" in instructions(box)[0]


def test_a_secret_in_the_instructions_is_hidden(box):
    (box.cwd / "AGENTS.md").write_text(f"Use {KEY}.")
    assert f"Use {STAND_IN}." in instructions(box)[0]


# --- Commands ---


@pytest.mark.parametrize(
    ("raw", "clean"),
    [
        (b"\x1b[1;31mred\x1b[0m \x1b]8;;http://x\x1b\\link\x1b]8;;\x07\x1b(B", "red link"),
        (b"10%\r100%\r\x1b[K\ndos\r\n", "100%\ndos\n"),
        (b"a\xffb\0\x07\tc", "a\ufffdb␀\tc"),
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


def test_a_file_that_a_command_makes_its_stdin_is_not_run(box, file):
    file.write_text("header\ntouch ran\n")
    assert box.tool("bash", command="exec <f; read first; echo $first") == (False, "header")
    assert not (box.cwd / "ran").exists()


def test_progress_bars_do_not_crowd_out_an_error_between_them(box, file):
    bar = "".join(f"\r{step:>100}" for step in range(2000))
    file.write_text(f"{bar}\nthe real cause\n{bar}\n")
    assert box.tool("bash", command="cat f")[1].split() == ["1999", "the", "real", "cause", "1999"]


def test_the_count_of_bytes_left_out_is_of_the_text_as_it_is_shown(box):
    whole = "".join(f"{number}␀" for number in range(1, 3001))
    start, note, end = box.tool("bash", command="seq 3000 | tr '\\n' '\\0'")[1].split("\n")
    assert note.startswith(f"[{len(whole.encode()) - len((start + end).encode())} bytes")


def test_long_output_keeps_a_third_from_its_start_and_two_thirds_from_its_end(box):
    _, text = box.tool("bash", command="seq 3000000")
    start, end = re.split(r"\[.*]", text)
    assert 15_000 < len(text.encode()) <= 16_000
    assert start.startswith("1\n2\n")
    assert end.endswith("2999999\n3000000")
    assert len(end) / len(start) == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("count", [9000, 300_000])
def test_long_output_says_exactly_what_it_left_out(box, count):
    _, text = box.tool("bash", command=f"seq {count}")
    missing = sorted(set(range(1, count + 1)) - {int(line) for line in text.split("\n") if line.isdigit()})
    size = sum(len(f"{number}\n") for number in missing)
    assert f"[{size} bytes are left out here, from line {missing[0]} to line {missing[-1]} of {count}." in text


def test_long_output_is_saved_up_to_a_cap(box):
    _, text = box.tool("bash", command="seq 3000000")
    saved = Path(re.search(r"in (\S+)\.]", text)[1]).read_text()
    assert saved.startswith("1\n2\n")
    assert len(saved) == 8 << 20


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
    assert len(tail[0].split("\n")) <= 200
    os.killpg(int(tail[0].split()[-1]), signal.SIGKILL)
    assert wire.idle() == "completed" and "signal 9" in wire.texts("toolResult")[0]


def test_a_vanished_directory_is_named(box):
    box.tool("bash", command='rmdir "$PWD"')
    for failed, text in (box.tool("bash", command="true"), box.tool("write", path="f", content="")):
        assert failed and str(box.cwd) in text


# --- Arguments ---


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


def test_the_prompt_and_the_schemas_stay_small(box):
    box.mini("-p", "hi")
    assert len(box.model.requests[0].raw) < 3000


def test_a_diff_shows_a_change_that_is_far_along_a_line(box):
    (box.cwd / "f").write_text("x" * 900 + " old " + "y" * 900)
    box.tool("edit", path="f", edits=[{"oldText": "old", "newText": "new"}])
    assert re.fullmatch(r"-1 …x+ old y+…\n\+1 …x+ new y+…", box.result["details"]["diff"])
