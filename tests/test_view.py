"""The pure parts of the view, with no terminal."""

import itertools
import os
import random
import shutil
import subprocess
import unicodedata

import pytest

import mini_tui as tui
from mini_proto import Loop
from mini_tui import Choice, Drafts, Editor, Key, KeyDecoder, Markdown, Screen, layout, menu_of, row_width

NASTY = [
    *[
        "word ",
        "a",
        " ",
        "\n",
        "\n\n",
        "\t",
        "\r",
        "漢字",
        "e\u0301",
        "😀",
        "\u200d",
        "\ud83d",
        "\u202e",
        "\u2028",
        "\0",
    ],
    *["\x1b[2J", "\x1b]0;t\x07", "\x9b", "\x1b", "**", "*", "_", "`", "```", "\n```py\n", "# ", "- ", "1. ", "> "],
    *["|", "\n| a | b |\n|---|--:|\n", "[l](u)", "~~", "\\", "---", "x" * 90],
]


NO_USAGE = {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0, "totalTokens": 0}


def noise(rng, size=40):
    return "".join(rng.choices(NASTY, k=rng.randrange(size)))


def plain(rows):
    return ["".join(text for text, _ in row).rstrip() for row in rows]


def render(text, width=40):
    return [row for piece in Markdown().update(text) for row in layout(piece, width)]


def editor_with(text, masked=False):
    editor = Editor(masked)
    editor.set(text)
    return editor


def entry(number, role, text="", **fields):
    message = {"role": role, "content": [{"type": "text", "text": text}], "stopReason": "stop", "usage": NO_USAGE}
    message |= fields
    return {"id": str(number), "type": "message", "message": message}


def snapshot_of(transcript, streaming=None):
    operation = {"kind": "run", "status": "open", "startedAt": 0, "runningTools": []}
    message = {"role": "assistant", "content": [{"type": "text", "text": streaming}], "stopReason": "pending"}
    lane = {
        "transcript": transcript,
        "tipId": None,
        "configuration": {"model": {"provider": "p", "modelId": "m"}, "thinkingLevel": "off"},
        "stats": {"usage": NO_USAGE},
        "operation": None if streaming is None else operation | {"streamingMessage": message},
        "queues": [],
    }
    return {"cwd": "/here", "lane": lane, "models": {"models": []}}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("## A *b* `c*d*` ***e***", [" A b c*d* e"]),
        ("**bold `code`** and ~~gone~~", [" bold code and ~~gone~~"]),
        ("Pass **kwargs to src/**/*.py", [" Pass **kwargs to src/**/*.py"]),
        ("in **src/** and **a**/b", [" in src/ and a/b"]),
        ("handlers[0](x) grid[0][1](y)", [" handlers[0](x) grid[0][1](y)"]),
        (">= 3 is needed\n|| true is added", [" >= 3 is needed", " || true is added"]),
        ("2 * 3 * 4, snake_case_name, __init__, \\*x\\*", [" 2 * 3 * 4, snake_case_name, __init__,", " *x*"]),
        ("[docs](http://x) [http://y](http://y)", [" docs (http://x) http://y"]),
        ("- " + "word " * 9 + "\n  10. in", [" • " + "word " * 6 + "word", "   word word", "   10. in"]),
        ("a/**/*.py b/**/*.py x**2 + y**2", [" a/**/*.py b/**/*.py x**2 + y**2"]),
        ("f(*args, **kwargs) and g(**opts)", [" f(*args, **kwargs) and g(**opts)"]),
        ("**with `a**b` in it**", [" with a**b in it"]),
        ("- ```py\n  x\n  ```\n**after**", ["     x", " after"]),
        ("| `a \\| b` | c |", [" a | b │ c"]),
        ("> quoted", [" │ quoted"]),
        ("````md\n```\n# **raw**\n````\nafter", ["   ```", "   # **raw**", " after"]),
        ("| a | n |\n|---|--:|\n| 漢字 | 10 |", [" a    │  n", " ─────┼───", " 漢字 │ 10"]),
        ("漢" * 25, [" " + "漢" * 19, " " + "漢" * 6]),
    ],
)
def test_markdown(source, expected):
    assert plain(render(source)) == expected


def test_styles():
    styles = dict(render("**b** *i* `c`")[0])
    assert (styles["b"], styles["i"], styles["c"]) == (tui.BOLD, tui.ITALIC, tui.CYAN)


@pytest.mark.parametrize("seed", range(100))
def test_markdown_that_streams_ends_up_as_if_it_came_whole(seed, monkeypatch):
    monkeypatch.setattr(tui, "PIECE_CHARACTERS", 250)
    rng = random.Random(seed)
    text, parser = noise(rng, 150), Markdown()
    for end in sorted(rng.choices(range(len(text) + 1), k=60)):
        parser.update(text[:end])
    assert parser.update(text) == Markdown().update(text)


@pytest.mark.parametrize("seed", range(200))
def test_any_text_fits_any_window_and_holds_no_control_character(seed):
    rng = random.Random(seed)
    call = {"type": "toolCall", "id": "c", "name": "bash", "arguments": {"command": noise(rng), "offset": noise(rng)}}
    result = {"toolCallId": "c", "toolName": rng.choice(["bash", "read", noise(rng)]), "isError": rng.random() < 0.5}
    transcript = [
        entry(1, "user", noise(rng)),
        entry(2, "assistant", content=[{"type": "thinking", "thinking": noise(rng)}, call]),
        entry(3, "toolResult", noise(rng), **result, details=rng.choice([{}, {"diff": noise(rng)}])),
        entry(4, "assistant", noise(rng), stopReason="error", errorMessage=noise(rng)),
    ]
    snapshot, screen = snapshot_of(transcript, noise(rng)) | {"cwd": noise(rng)}, Screen()
    snapshot["lane"]["queues"] = [{"kind": "steer", "message": transcript[0]["message"]}]
    screen.dialog = rng.choice([None, menu_of(noise(rng), [Choice(noise(rng), noise(rng), 0)])])
    screen.hint = noise(rng)
    screen.notices.add(tui.warning(noise(rng)))
    if rng.random() < 0.5:
        screen.transcript.toggle_folding()
    for _ in range(12):
        screen.editor.press(rng.choice([Key("text", noise(rng)), *map(Key, rng.sample(sorted(tui.EDITING_KEYS), 2))]))
        width = rng.choice([1, 2, 3, 9, 40, 200])
        height = rng.choice([1, 2, 5, 9, 50])
        screen.transcript.scroll(rows=rng.randint(-20, 20))
        rows, y, x = screen.compose(snapshot, width, height, 0)
        assert len(rows) == height and 0 <= y < height and 0 <= x < width
        assert all(row_width(row) <= width for row in rows)
        assert not [c for c in "".join(plain(rows)) if unicodedata.category(c) in ("Cc", "Cs", "Zl") or c == "\u202e"]


def test_a_reader_who_scrolled_up_keeps_the_place():
    screen, text = Screen(), "".join(f"line {n}\n" for n in range(100))
    snapshot = snapshot_of([], text)
    screen.compose(snapshot, 40, 20, 0)
    screen.transcript.scroll(rows=-30)
    held = screen.compose(snapshot, 40, 20, 0)[0][:10]
    snapshot["lane"]["operation"]["streamingMessage"]["content"][0]["text"] += "more\n" * 50
    assert screen.compose(snapshot, 40, 20, 0)[0][:10] == held
    finished = snapshot_of([entry(1, "assistant", text + "more\n" * 50), entry(2, "user", "the end")])
    assert screen.compose(finished, 40, 20, 0)[0][:10] == held
    screen.transcript.scroll(rows=500)
    assert " > the end" in plain(screen.compose(finished, 40, 20, 0)[0])


def seen(snapshot, screen=None, width=80, height=40):
    return "\n".join(plain((screen or Screen()).compose(snapshot, width, height, 0).rows))


def test_a_notice_outlives_a_new_snapshot():
    screen = Screen()
    screen.notices.add(tui.warning("mind this"))
    screen.forget_layout()
    assert "mind this" in seen(snapshot_of([]), screen)


def test_a_notice_that_is_repeated_is_shown_once():
    screen = Screen()
    for text in ("mind this", "and that", "mind this"):
        screen.notices.add(tui.warning(text))
    assert seen(snapshot_of([]), screen).count("mind this") == 1


def test_an_empty_reply_takes_no_room():
    prompt = entry(1, "user", "go")
    assert seen(snapshot_of([prompt, entry(2, "assistant", content=[])])) == seen(snapshot_of([prompt]))


@pytest.mark.parametrize("shape", ["{}\n", "{} ", "```\n{}\n"], ids=["lines", "one paragraph", "code"])
def test_the_work_for_a_token_does_not_grow_with_what_came_before(shape, monkeypatch):
    def characters_laid_out(entries, words):
        text = "".join(shape.format(f"w{n}") for n in range(words))
        snapshot, screen = snapshot_of([entry(n, "user", f"p{n}") for n in range(entries)], text), Screen()
        screen.compose(snapshot, 80, 24, 0)
        sizes, line_at, visible = [], tui.line_at, tui.visible
        with monkeypatch.context() as patch:
            patch.setattr(tui, "visible", lambda text: sizes.append(len(text)) or visible(text))
            patch.setattr(tui, "line_at", lambda *args: sizes.append(1) or line_at(*args))
            snapshot["lane"]["operation"]["streamingMessage"]["content"][0]["text"] += "token"
            screen.compose(snapshot, 80, 24, 0)
        return sum(sizes)

    assert 0 < characters_laid_out(5000, 100_000) < characters_laid_out(5, 100) + tui.PIECE_CHARACTERS


SEQUENCES = {
    "\r": "enter", "\n": "ctrl+j", "\x1b\r": "alt+enter", "\x1b[13;2u": "shift+enter", "\x1b[27;2;13~": "shift+enter",
    "\x1b[99;5u": "ctrl+c", "\x1b[27u": "escape", "\x1bOA": "up", "\x1b[1;3A": "alt+up", "\x1b\x1b[A": "alt+up",
    "\x1b[Z": "shift+tab", "\x1b[9;2u": "shift+tab", "\x1b[5~": "pageup", "\x1b[<64;3;9M": "wheelup",
    "\x1b[Ma!!": "wheeldown", "\x1b[<0;3;9m": "", "\x1bb": "alt+b", "\x1b\x7f": "alt+backspace", "\x1b[[A": "",
    "\x1b[1089::99;5u": "ctrl+c",
    "\x1b[57417u": "left", "\x1b[57414u": "enter", "\x1bOM": "enter", "\x1b[57414;3u": "alt+enter",
    "\x1b[109;5u": "enter", "\x1b[27;5;13~": "enter", "\x1b[27;5;105~": "tab", "\x1b[91;5u": "escape",
    "\x1b[27;6;65~": "ctrl+a",
}  # fmt: skip


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_keys_do_not_depend_on_how_the_bytes_arrive(size):
    data = ("é" + "".join(SEQUENCES) + "\x1b[200~a\r\n\tb\r\x1b[A漢\x1b[201~").encode()
    decoder = KeyDecoder()
    keys = [key for at in range(0, len(data), size) for key in decoder.feed(data[at : at + size])]
    assert keys == [Key("text", "é"), *map(Key, SEQUENCES.values()), Key("paste", "a\n\tb\n\x1b[A漢")]


def test_a_lone_escape_is_told_by_time():
    decoder = KeyDecoder()
    assert decoder.feed(b"\x1b") == [] and decoder.wait_s()
    assert decoder.give_up() == [Key("escape")] and not decoder.wait_s()


@pytest.mark.parametrize("seed", range(100))
def test_no_input_raises(seed):
    rng, decoder = random.Random(seed), KeyDecoder()
    parts = [
        b"\x1b",
        b"\x1b[",
        b"O",
        b"M",
        b"<",
        b";",
        b":",
        b"u",
        b"~",
        b"27",
        b"9" * 30,
        b"\xff",
        b"\x1b[200~",
        b"\0",
    ]
    for _ in range(30):
        decoder.feed(b"".join(rng.choices(parts, k=rng.randrange(6))))
    decoder.give_up()
    assert decoder.feed(b"\x1b[201~\r")[-1] == Key("enter")


@pytest.mark.parametrize(
    ("before", "keys", "after"),
    [
        ("one two|", "ctrl+w", "one |"),
        ("one two three|", "ctrl+w ctrl+w ctrl+y", "one two three|"),
        ("a/b.c|", "alt+backspace", "a/b.|"),
        ("one |two\nx", "ctrl+k ctrl+a ctrl+y", "two|one \nx"),
        ("x\none |two", "ctrl+u", "x\n|two"),
        ("one two|", "alt+b alt+b alt+f", "one| two"),
        ("ae\u0301|", "backspace", "a|"),
        ("ที่|", "backspace", "ที|"),
        ("aที่|", "left", "a|ที่"),
        ("漢字漢\nabcd|", "up", "漢字|漢\nabcd"),
        ("|", "backspace delete left ctrl+k ctrl+u", "|"),
    ],
)
def test_editing(before, keys, after):
    editor = editor_with(before.replace("|", ""))
    editor.cursor = before.index("|")
    for name in keys.split():
        editor.press(Key(name))
    assert f"{editor.text[: editor.cursor]}|{editor.text[editor.cursor :]}" == after


def test_history_gives_the_draft_back():
    editor = editor_with("sent")
    editor.take()
    editor.insert("draft")
    assert [editor.vertical(step) or editor.text for step in (-1, -1, 1, 1)] == ["sent", "sent", "draft", "draft"]
    editor.vertical(-1)
    assert (editor.take().text, editor.text) == ("sent", "draft")


def test_a_listed_model_comes_before_the_name_as_typed():
    snapshot = snapshot_of([])
    snapshot["models"] = {
        "models": [{"provider": "p", "modelId": "two", "contextWindow": 9}],
        "accounts": [{"id": "p"}],
    }
    assert [label for label, _, _ in tui.model_choices(snapshot, "p/tw")] == ["p/two", "p/tw"]


def test_the_editor_wraps_at_words_and_masks_secrets():
    assert plain(editor_with("one two three").view(13, 5)[0]) == [" > one two", "   three"]
    assert editor_with("one 漢字").view(40, 5)[1:] == (0, 11)
    assert plain(editor_with("secret", masked=True).view(40, 5)[0]) == [" > ••••••"]


def test_a_dialog_filters_by_every_word():
    dialog = menu_of("", [Choice(f"{a} {b}", "", a + b) for a, b in itertools.product("xy", "12")])
    for key in (Key("text", "Y"), Key("down"), Key("enter")):
        dialog.press(key)
    assert dialog.answer.result() == "y2"


def test_path_completion(tmp_path):
    (tmp_path / "src").mkdir()
    for name in ("src/lex.py", "src/lib.py", "src/.hidden"):
        (tmp_path / name).touch()
    (tmp_path / "my notes").touch()
    assert tui.completions("read my n", str(tmp_path)) == ("my n", ["my notes"])
    assert tui.completions("read @s", str(tmp_path)) == ("s", ["src/"])
    assert tui.path_completions("src/", str(tmp_path)) == ["src/lex.py", "src/lib.py"]


def test_rewind_lists_prompts_from_before_a_compaction_and_no_commands():
    command = entry(3, "user", "ran ls", shell={"command": "ls", "output": "", "isError": False})
    branch = [entry(1, "user", "first"), {"id": "2", "type": "compaction"}, command, entry(4, "user", "second")]
    assert [choice.value for choice in tui.rewind_choices(branch)] == [(3, "second"), (0, "first")]


def test_rewind_lists_a_pasted_log_with_the_question_after_it():
    choices = tui.rewind_choices([entry(1, "user", "an error\n" * 100 + "why?")])
    assert plain(menu_of("", choices).rows(80, 5))[0].endswith("why?")


def test_rewind_says_that_an_old_sessions_changes_cannot_be_undone():
    report = tui.rewind_report([{"path": "/here/f.py", "undoable": False}], {"ok": True}, "/here")
    assert plain(tui.rows_of(report, 80))[-1] == " ! Changes by an older mini cannot be undone: f.py"


def drafts_of(text="", warn=pytest.fail):
    return Drafts(Loop(), lambda: text, warn)


def test_a_live_terminals_draft_is_never_taken(home):
    drafts_of("mine").save()
    assert drafts_of().recover() == ""


@pytest.mark.parametrize("text", ["two\nlines\n", "a NUL \0 and 漢字"])
def test_a_draft_that_was_left_comes_back_as_it_was(home, text):
    drafts_of().leave(text)
    assert drafts_of().recover() == text


def test_a_draft_comes_back_to_one_terminal_only(home):
    drafts_of().leave("left")
    drafts_of().recover()
    assert drafts_of().recover() == ""


def test_the_drafts_of_several_dead_terminals_become_one(home):
    for text in ("one", "two"):
        drafts_of().leave(text)
    assert sorted(drafts_of().recover().split()) == ["one", "two"]
    assert len(list(home.glob("drafts/*"))) == 1


def test_a_draft_stays_in_its_directory(home, monkeypatch):
    drafts_of().leave("left")
    monkeypatch.chdir(home)
    assert drafts_of().recover() == ""


def test_a_draft_that_nobody_came_back_for_is_removed_in_the_end(home, monkeypatch):
    drafts_of().leave("left")
    os.utime(next(home.glob("drafts/*")), (0, 0))
    monkeypatch.chdir(home)
    drafts_of().recover()
    assert not list(home.glob("drafts/*"))


def test_connecting_does_not_take_the_draft_from_under_an_editor(home):
    drafts = drafts_of("")
    with drafts.lent("in the editor") as path:
        drafts.recover()
        assert tui.read_draft(path) == "in the editor"


def test_a_draft_is_private(home):
    drafts_of("mine").save()
    assert {path.stat().st_mode & 0o777 for path in home.rglob("*")} == {0o700, 0o600}


def test_a_draft_that_cannot_be_saved_gets_a_warning(home):
    (home / "drafts").touch()
    warnings = []
    drafts_of("mine", warnings.append).save()
    assert warnings == ["The draft cannot be saved: File exists."]


def typed(*reads, editor=None):
    """An editor, after these reads of the keyboard. Enter is left out."""
    editor = editor or Editor()
    decoder = KeyDecoder()
    for read in reads:
        for key in decoder.feed(read.encode()):
            editor.press(key)
    return editor


def bracketed(text):
    return f"\x1b[200~{text}\x1b[201~"


@pytest.mark.parametrize("reads", [["!ls"], ["!", bracketed("ls")], [bracketed("ls"), "\x01", "!"]])
def test_a_typed_bang_makes_a_shell_command(reads):
    assert typed(*reads).take() == ("!ls", True)


@pytest.mark.parametrize(
    "reads",
    [
        [bracketed("!ls")],
        ["!ls\rmore"],
        ["!ls\nmore"],
        [bracketed("x!ls"), "\x01", "\x04"],
        ["!", bracketed("!ls"), "\x01", "\x04"],
        ["!x", "\x01", bracketed("!ls ")],
        [bracketed("!ls"), "\x15", "\x19"],
    ],
    ids=["pasted", "bare", "bare, with LF", "uncovered", "behind a typed one", "before a typed one", "yanked"],
)
def test_a_pasted_bang_never_makes_a_shell_command(reads):
    draft = typed(*reads).take()
    assert draft.text.startswith("!ls")
    assert not draft.is_shell


@pytest.mark.parametrize(("read", "is_shell"), [("!ls", True), (bracketed("!ls"), False)])
def test_the_history_remembers_whether_a_bang_was_typed(read, is_shell):
    editor = typed(read)
    editor.take()
    assert typed("\x1b[A", editor=editor).is_shell == is_shell


def test_a_refused_shell_command_does_not_swallow_what_was_typed_since():
    editor = typed("a prompt")
    editor.give_back(tui.Draft("!ls", is_shell=True))
    assert not editor.is_shell


def with_history(*texts):
    editor = Editor()
    editor.history = [tui.Draft(text) for text in texts]
    return editor


def test_up_moves_past_a_recalled_prompt_in_one_step():
    assert typed("\x1b[A" * 2, editor=with_history("older", "a\nlong\nprompt")).text == "older"


def test_up_moves_by_rows_once_the_cursor_is_inside_a_recalled_prompt():
    assert typed("\x1b[A\x1b[D\x1b[A", editor=with_history("older", "a\nlong\nprompt")).text == "a\nlong\nprompt"


def test_a_draft_that_is_taller_than_the_editor_says_where_there_is_more():
    editor = typed(bracketed("a\nb\nc\nd"))
    assert plain(editor.view(40, 2).rows) == [" ↑ c", "   d"]
    editor.move(0)
    assert plain(editor.view(40, 2).rows) == [" > a", " ↓ b"]


def test_an_enter_with_text_behind_it_is_a_newline():
    assert KeyDecoder().feed(b"one\r\ttwo\r\n\rthree\r") == [Key("paste", "one\n\ttwo\n\nthree"), Key("enter")]


def test_a_bare_paste_with_line_feeds_keeps_its_tabs():
    assert typed("all:\n\tcc main.c").text == "all:\n\tcc main.c"


@pytest.mark.parametrize(("end", "kept"), [("\r", "\n"), ("\r\r", "\n\n"), ("\r\t", "\n\t"), ("\r\n", "\n")])
def test_an_enter_at_the_end_of_a_full_read_waits_for_what_follows(end, kept):
    assert typed("x" * 4094 + end, "rest").text == "x" * 4094 + kept + "rest"


def test_an_enter_at_the_end_of_a_full_read_sends_if_nothing_follows():
    decoder = KeyDecoder()
    decoder.feed(b"x" * 4095 + b"\r")
    assert decoder.give_up() == [Key("enter")]


@pytest.mark.parametrize("newline", ["\x1b[27;5;106~", "\x1b[106;5u", "\x1b[109;5u\x1b[106;5u"])
def test_a_newline_that_a_multiplexer_encoded_in_a_paste_is_a_newline(newline):
    assert typed(bracketed(f"one{newline}two")).text == "one\ntwo"


@pytest.mark.parametrize("sequences", ["\x1b[57400;129u\x1b[57413u\x1b[57408u\x1b[57415u", "\x1bOq\x1bOk\x1bOy\x1bOX"])
def test_the_keypad_types(sequences):
    assert typed(sequences).text == "1+9="


def test_a_cut_sequence_is_given_longer_over_ssh():
    decoder = KeyDecoder(is_remote=True)
    decoder.feed(b"\x1b")
    assert decoder.wait_s() >= 0.1


@pytest.mark.parametrize(
    "text", [" /help", "/usr/bin/env is missing", "/tmp is full", "/notes.md", "/* a */", "a /new"]
)
def test_a_path_or_a_leading_space_makes_a_prompt(text):
    assert tui.split_command(text) == ("", "")


@pytest.mark.parametrize("text", ["/claer", "/", "/login sk-123", "/compact keep the notes", "/quit\nand more"])
def test_an_unknown_word_or_an_unwanted_argument_is_refused(text):
    assert tui.objection_to(*tui.split_command(text))


def test_a_key_typed_after_login_is_neither_kept_nor_offered_to_the_model():
    assert editor_with("/login sk-123").unsent() == ""
    assert "model" not in tui.objection_to("/login", "sk-123")


def test_a_draft_is_still_unsent_while_an_earlier_prompt_is_recalled():
    editor = editor_with("earlier")
    editor.take()
    editor.set("draft")
    editor.press(Key("up"))
    assert editor.unsent() == "draft"
    editor.press(Key("text", ", changed"))
    assert editor.unsent() == "draft\n\nearlier, changed"


def exchange(name, arguments, output="", **fields):
    call = {"type": "toolCall", "id": "c", "name": name, "arguments": arguments}
    result = {"toolCallId": "c", "toolName": name, "isError": False} | fields
    return [entry(1, "assistant", content=[call], model="m"), entry(2, "toolResult", output, **result)]


def unfolded():
    screen = Screen()
    screen.transcript.toggle_folding()
    return screen


@pytest.mark.parametrize(
    "command", ["cd .\nrm -f precious", "echo " + "word " * 40 + "; rm -f precious", "echo '\x1b]'; rm -f precious"]
)
def test_a_short_command_is_shown_whole(command):
    assert "precious" in seen(snapshot_of(exchange("bash", {"command": command})))


@pytest.mark.parametrize("padding", ["\n" * 20, " " * 1000, "\u200b" * 5000], ids=["lines", "spaces", "zero width"])
def test_a_long_command_says_that_there_is_more(padding):
    assert "in all · ctrl+o" in seen(snapshot_of(exchange("bash", {"command": f"cd .{padding}; rm precious"})))


def test_a_long_command_unfolds():
    assert "precious" in seen(snapshot_of(exchange("bash", {"command": "true\n" * 20 + "rm precious"})), unfolded())


def test_a_long_line_of_output_gets_a_second_row_and_no_third():
    screen = seen(snapshot_of(exchange("bash", {"command": "make"}, f"{'.' * 100} expected=3 {'.' * 100} far")))
    assert [text in screen for text in ("expected=3", "…", "far")] == [True, True, False]


def test_a_running_command_unfolds():
    snapshot = snapshot_of([], "")
    output = {"content": [{"type": "text", "text": "".join(f"row {n}.\n" for n in range(20))}]}
    tool = {"toolName": "bash", "args": {"command": "make"}, "startedAt": 0, "result": output}
    snapshot["lane"]["operation"]["runningTools"] = [tool]
    assert "row 0." not in seen(snapshot)
    assert "row 0." in seen(snapshot, unfolded())


def test_a_rewritten_file_is_shown_as_a_diff():
    transcript = exchange("write", {"path": "f", "content": "kept\n"}, details={"diff": " 1 kept\n-2 precious"})
    assert "2 - precious" in seen(snapshot_of(transcript))


def test_changes_that_are_far_apart_have_a_mark_between_them():
    transcript = exchange("write", {"path": "f"}, details={"diff": "-1 a\n-2 b\n 1 c\n 40 d\n-42 e\n+41 f"})
    assert seen(snapshot_of(transcript)).count("⋮") == 1
    assert "-b\n c\n ⋮\n d\n-e\n" in tui.branch_as_markdown(transcript)


def test_an_arriving_call_shows_its_progress():
    snapshot = snapshot_of([], "")
    call = {"type": "toolCall", "id": "c", "name": "write", "arguments": {}, "received": 12_000}
    snapshot["lane"]["operation"]["streamingMessage"]["content"] = [call]
    assert "12k characters" in seen(snapshot)


@pytest.mark.parametrize("separator", ["\n", " "], ids=["lines", "one line"])
def test_a_long_prompt_folds_in_its_middle(separator):
    log = separator.join(f"error {n}." for n in range(1000))
    screen = seen(snapshot_of([entry(1, "user", f"look:{separator}{log}{separator}why?")]))
    assert [text in screen for text in ("look:", "error 500.", "ctrl+o", "why?")] == [True, False, True, True]


def footer_with(width=120, **usage):
    snapshot = snapshot_of([])
    snapshot["lane"]["stats"]["usage"] = NO_USAGE | usage
    return seen(snapshot, width=width).splitlines()[-1]


def test_the_footer_has_the_cached_share_of_input():
    assert "cached 80%" in footer_with(input=100, cacheRead=800, cacheWrite=100)


def test_the_footer_has_a_cost_only_where_one_is_known():
    assert "$2.50" in footer_with(cost=2.5)
    assert "$" not in footer_with()


def test_a_narrow_footer_drops_whole_facts():
    assert footer_with(width=50, cost=2.5, cacheRead=1).endswith("$2.50")


def test_the_log_has_a_call_and_its_output_unwrapped_and_in_a_fence_that_holds_them():
    command = "echo " + "long " * 100 + "line"
    log = tui.branch_as_markdown(exchange("bash", {"command": command}, "```\nout\n"))
    assert log == f"### bash\n\n```sh\n{command}\n```\n\n````\n```\nout\n````\n"


def test_a_files_own_name_counts_for_more_than_its_folders():
    paths = ["lexer/a.py", "deep/down/Lexer.py", "other.py"]
    assert tui.files_like("lexer", paths) == ["deep/down/Lexer.py", "lexer/a.py"]


def make_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_files_are_the_whole_repositorys_less_the_ignored(tmp_path):
    make_files(tmp_path, "here/a é", "there/b", "built/c")
    (tmp_path / ".gitignore").write_text("built\n.gitignore\n")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True, timeout=60)
    assert sorted(tui.files_of(str(tmp_path / "here"))) == ["../there/b", "a é"]


def test_with_no_git_the_files_are_those_under_the_directory(tmp_path, monkeypatch):
    make_files(tmp_path, "a", "sub/b", ".hidden/c")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sorted(tui.files_of(str(tmp_path))) == ["a", "sub/b"]
