"""What the model is shown: after a compaction, a missed edit, a long command and an odd reply."""

import itertools
import json
import os
import random
import re
import sys

import bill
import near_misses
import pytest
from harness import APIS, MESSAGES, check_history, eventually
from scripted import Say, error, use

import mini_worker as worker

OK = {"ok": True}
RULE = "Keep the public names as they are."
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
FORMAT_1_BILL = 492_600  # What `python tests/bill.py FOLDER` gives for version 0.2.0.


def work(box, *turns):
    """The turns answer the requests that carry on the work, and the summaries quote nothing."""
    turns = list(turns)

    def policy(request):
        if request.is_summary:
            return Say(f"SUMMARY {sum(each.is_summary for each in box.model.requests)}")
        return turns.pop(0) if turns else Say("done")

    box.model.policy = policy


def noise(count):
    return [use("bash", command=f"seq {number}0000 {number}0999") for number in range(1, count + 1)]


def summaries(box):
    return [request for request in box.model.requests if request.is_summary]


def last_result(box):
    return box.model.requests[-1].body["messages"][-1]["content"]


# --- Compaction ---


def test_the_users_words_and_the_files_changed_outlive_compaction_after_compaction(box):
    box.configure(window=8000)
    wire = box.attach()
    work(box, use("write", path="made.py", content="x = 1\n"), Say("ok"), *noise(25))
    wire.call("lane.prompt", RULE)
    assert wire.call("lane.prompt", "Now the real task.") == OK
    assert len(summaries(box)) >= 2
    recap = box.model.requests[-1].body["messages"][1]["content"]
    assert re.search(rf"(?s)made\.py.*{RULE}.*Now the real task\.", recap)


def test_an_earlier_summary_is_marked_and_no_summary_is_cached(box):
    box.configure(MESSAGES, window=8000)
    work(box, *noise(25))
    box.mini("-p", "go")
    assert re.search(r"an earlier summary[^]]*] SUMMARY 1", summaries(box)[1].text)
    assert not any("cache_control" in request.text for request in summaries(box))


def test_a_long_prompt_that_is_being_worked_on_keeps_both_ends(box):
    box.configure(window=8000)
    work(box, *noise(12))
    status, _, err = box.mini("-p", f"START {'log ' * 3000} END")
    recap = box.model.requests[-1].body["messages"][1]["content"]
    assert re.search(r"(?s)START.*characters left out.*END", recap)
    assert len(recap) < 8500
    assert (status, "quarter" in err) == (0, True)


def test_the_task_is_kept_when_steering_has_come_after_it(box):
    box.configure(window=8000)
    wire = box.attach()
    task = f"{RULE} " * 150  # Too long for the share of earlier prompts.

    def steer(_):
        wire.call("lane.steer", "and be quick")
        return use("bash", command="true")

    box.script(steer)
    work(box, *noise(15))
    wire.call("lane.prompt", task)
    assert wire.lane()["transcript"][0]["prompts"] == [task, "and be quick"]


def test_the_task_is_kept_when_it_was_interrupted_and_told_to_go_on(box):
    box.configure(window=8000)
    wire = box.attach()
    task = f"{RULE} " * 150
    box.script(error(400, "not today"))
    work(box, *noise(15))
    for text in (task, "go on"):
        wire.call("lane.prompt", text)
    assert wire.lane()["transcript"][0]["prompts"] == [task, "go on"]


def test_long_instructions_do_not_bring_a_compaction_every_turn(box):
    box.configure(window=8000)
    (box.cwd / "AGENTS.md").write_text("rule " * 2400)
    turns = [[("bash", {"command": f"seq {number}00000 {number}00130"})] for number in range(1, 31)]

    def policy(request):
        if request.is_summary or not turns:
            return Say("words " * 150)
        return Say(calls=turns.pop(), tokens=len(request.raw) // 4)

    box.model.policy = policy
    assert box.mini("-p", "go")[0] == 0
    assert 0 < len(summaries(box)) < 10


def test_more_results_than_can_be_clipped_to_fit_are_summarised(box):
    box.configure(window=8000)
    box.script(Say(calls=[call for turn in noise(40) for call in turn.calls]))
    box.model.policy = lambda request: error(400, "prompt is too long") if len(request.raw) > 32_000 else Say("fine")
    assert box.mini("-p", "go")[:2] == (0, "fine\n")


def test_a_pasted_log_does_not_push_out_the_rules_before_it(box):
    box.configure(window=16_000)
    wire = box.attach()
    work(box, Say("ok"), Say("ok"), *noise(25))
    for text in (RULE, "log " * 4000, "go"):
        wire.call("lane.prompt", text)
    assert wire.lane()["transcript"][0]["prompts"] == [RULE, "go"]


def test_after_a_switch_to_a_smaller_model_every_prompt_reaches_the_summary_or_the_model(box):
    wire = box.attach()
    prompts = [f"Rule {number}: {'be careful. ' * 40}" for number in range(10)]
    for text in prompts:
        box.script(*noise(6), Say("words " * 500))
        wire.call("lane.prompt", text)
    box.model.policy = lambda request: error(400, "prompt is too long") if len(request.raw) > 16_000 else Say("fine")
    before = len(box.model.requests)
    assert wire.call("lane.prompt", "go on") == OK
    accepted = "".join(request.text for request in box.model.requests[before:] if len(request.raw) <= 16_000)
    assert [text for text in prompts if text not in accepted] == []


@pytest.mark.parametrize("seed", range(20))
def test_a_summary_request_fits_and_cuts_the_users_words_last(seed):
    rng = random.Random(seed)
    sources = ("tool", "assistant", "user")
    parts = [worker.Part(rng.choice(sources), "é" * rng.choice([5, 300, 4000])) for _ in range(rng.randint(1, 60))]
    room = rng.choice([1000, 20_000, 100_000])
    shrunk = parts
    for source in sources:
        shrunk = worker.shrink(shrunk, source, room)
    own = [part for part in parts if part.source == "user"]
    assert sum(len(part.text.encode()) for part in shrunk) <= room
    if sum(len(part.text.encode()) for part in own) <= room:
        assert [part for part in shrunk if part.source == "user"] == own


def test_a_server_that_reports_too_few_tokens_does_not_put_compaction_off(box):
    box.configure(window=8000)
    work(box, *noise(12))  # Each reply claims that the context is 55 tokens.
    box.mini("-p", "go")
    assert max(len(request.raw) for request in box.model.requests) // 4 < 2 * 8000


def test_the_note_on_a_clipped_read_names_the_first_line_that_is_not_shown(box):
    (box.cwd / "f").write_text("".join(f"line {number} of the file\n" for number in range(1, 3000)))
    box.script(use("read", path="f", offset="11"))
    box.model.policy = lambda request: error(400, "prompt is too long") if len(request.raw) > 20_000 else Say("fine")
    assert box.mini("-p", "go")[1] == "fine\n"
    *lines, note = last_result(box).split("\n")
    assert lines == [f"line {number} of the file" for number in range(11, 11 + len(lines))]
    assert note.endswith(f"offset={11 + len(lines)}.]")


def test_a_long_output_that_is_clipped_again_still_says_where_all_of_it_is(box):
    box.script(use("bash", command="seq 100000"))
    box.model.policy = lambda request: error(400, "prompt is too long") if len(request.raw) > 15_000 else Say("fine")
    assert box.mini("-p", "go")[1] == "fine\n"
    (saved,) = (box.state / "output").iterdir()
    assert last_result(box).endswith(f"[The whole output had 100000 lines. All of it is in {saved}.]")


# --- Bounds ---


@pytest.mark.parametrize("call", [use("read", path="f"), use("bash", command="cat f")], ids=["read", "bash"])
def test_no_result_is_above_a_quarter_of_the_window(box, call):
    box.configure(window=6000)
    (box.cwd / "f").write_text("some words\n" * 5000)
    box.script(call)
    box.mini("-p", "go")
    assert 4000 < len(last_result(box)) <= 6000


def test_what_python_printed_before_it_was_killed_is_shown(box):
    program = "import os; print('so far'); os.kill(os.getpid(), 9)"
    assert "so far" in box.tool("bash", command=f'{sys.executable} -c "{program}"')[1].split("\n")


def test_the_bill_is_a_fifth_below_the_first_releases_and_each_request_extends_the_last(box):
    requests = bill.session(box)
    assert len(requests) == 20
    assert bill.tokens(requests) < 0.8 * FORMAT_1_BILL
    assert bill.tokens(requests[:1]) < 600
    for earlier, later in itertools.pairwise(requests):
        assert later.raw.startswith(earlier.raw.removesuffix(b"]}"))


# --- Errors that the model can recover from ---


def test_a_missed_edit_shows_the_right_place_whole_97_times_in_100():
    tried, right = near_misses.measure(count=300, seed=2)
    assert right.total() >= 0.97 * tried.total()


def miss(box, content, old):
    (box.cwd / "f").write_text(content)
    failed, text = box.tool("edit", path="f", edits=[{"oldText": old, "newText": "new"}])
    assert failed
    return text


def test_of_two_places_that_start_alike_the_one_that_was_meant_is_shown(box):
    method = "class {}:\n    def close(self):\n        self.flush()\n        self.{} = None\n" + "\n# gap\n" * 3
    text = miss(
        box, method.format("A", "reader") + method.format("B", "writer"), "\tself.flush()\n\tself.writer = None"
    )
    assert "class B:" in text
    assert "reader" not in text


def test_a_quote_that_is_like_nothing_gets_no_place(box):
    assert "Nothing there is like it" in miss(box, "def area(r):\n    return 3 * r * r\n", "def volume(width, depth):")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("price =\xa0total - tax", "NO-BREAK SPACE"),
        ("price = total \u2013 tax", "EN DASH"),
        ("price = to\u200btal - tax", "ZERO WIDTH SPACE"),
        ("price = t\u043etal - tax", "CYRILLIC SMALL LETTER O"),
        ("price = total - tax  ", "white space at the end"),
    ],
)
def test_a_difference_that_cannot_be_seen_is_named(box, line, named):
    assert named in miss(box, f"one\n{line}\ntwo\n", "price = total - tax\ntwo")


def test_a_miss_in_a_minified_file_shows_only_its_own_part_of_the_line(box):
    text = miss(box, "".join(f"f{number}(a,b);" for number in range(50_000)), "f31337(a, b);")
    assert "f31337(a,b);" in text
    assert len(text) < 1000
    assert "ELLIPSIS" not in text


def test_a_minified_file_is_not_like_everything(box):
    content = "".join(f"f{number}(a,b);" for number in range(50_000))
    assert "Nothing there is like it" in miss(box, content, "9081726354 5463728190")


def test_each_line_of_a_long_quote_is_compared_with_few_of_the_files():
    class Counted(list):
        looks = 0

        def __getitem__(self, index):
            self.looks += 1
            return super().__getitem__(index)

    have = Counted(["here"] * 2000)
    worker.follow(have, 0, ["absent"] * 1000, step=1)
    assert have.looks < 100 * 1000


@pytest.mark.parametrize(
    ("asked", "expected"),
    [("src/Parser.py", "parser.py"), ("scr/parser.py", "src"), ("a b.txt", "NO-BREAK SPACE"), ("zzz", "Nothing in")],
)
def test_a_missing_file_gets_the_nearest_names(box, asked, expected):
    (box.cwd / "src").mkdir()
    for name in ("src/parser.py", "a\u202fb.txt"):
        (box.cwd / name).touch()
    assert expected in box.tool("read", path=asked)[1].partition("directory.")[2]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("said", ["", "I will delete"])
def test_the_model_is_told_that_the_user_stopped_its_reply(box, api, said):
    box.configure(api)
    wire = box.attach()
    box.script(Say(said, ending="hang"))
    wire.call("lane.steer", "one")
    box.requests(1)
    eventually(lambda: not said or wire.events("message_delta"))
    wire.call("lane.abort")
    wire.call("lane.prompt", "two")
    check_history(box.model.requests[-1])
    assert re.search(f"{said}.*The user stopped this reply.*two", box.model.requests[-1].text)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("arguments", ["", '{"path": "f", "content": "ha'])
def test_the_model_is_told_that_its_call_was_cut_at_the_limit(box, api, arguments):
    box.configure(api)
    box.script(Say(calls=[("write", arguments)], ending="length"))
    box.mini("-p", "go")
    assert "cut off at your output limit" in box.model.requests[-1].text


def test_the_model_is_told_why_an_image_is_left_out(box):
    (box.cwd / "pic").write_bytes(PNG)
    box.script(use("read", path="pic"), error(400, "image width exceeds 8000 pixels"))
    box.mini("-p", "go")
    assert "width exceeds 8000 pixels" in last_result(box)


# --- Odd replies ---


@pytest.mark.parametrize(
    ("script", "status", "out", "err"),
    [
        ([Say(""), Say("late")], 0, "late\n", ""),
        ([Say(""), Say("")], 1, "", "empty reply"),
        ([use("bash", command="true"), Say(""), Say("")], 0, "\n", "without a word"),
        ([use("bash", command="true"), Say(""), Say("", ending="length")], 1, "", "output limit"),
    ],
    ids=["once", "twice", "twice after results", "cut after results"],
)
def test_an_empty_reply_is_asked_again_once(box, script, status, out, err):
    box.script(*script)
    outcome = box.mini("-p", "go")
    assert outcome[:2] == (status, out)
    assert err in outcome[2]
    assert len(box.model.requests) == len(script)


@pytest.mark.parametrize("api", APIS)
def test_leading_think_tags_are_thinking_while_they_stream_and_after(box, api):
    box.configure(api)
    wire = box.attach()
    box.script(Say(["\n<th", "ink>", "so", " then", "</think>", "\n\nYes: <think>"], pace=0.06))
    wire.call("lane.prompt", "go")
    expected = [{"type": "thinking", "thinking": "so then"}, {"type": "text", "text": "Yes: <think>"}]
    assert wire.messages("assistant")[0]["content"] == expected
    assert [event["block"]["type"] for event in wire.events("message_delta") if "block" in event] == [
        "thinking",
        "text",
    ]


def test_a_think_tag_that_is_never_closed_is_text(box):
    box.script(Say("<think> is a tag."))
    assert box.mini("-p", "go")[1] == "<think> is a tag.\n"


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ('<tool_call>\n{"name": "bash"}\n</tool_call>\n', True),
        ("<function=bash><parameter=command>ls</parameter></function>", True),
        ('Next:\n```json\n{"name": "read", "arguments": {"path": "f"}}\n```', True),
        ('[TOOL_CALLS]bash{"command": "ls"}', True),
        ("It sends <tool_call></tool_call> tags, which the server reads.", False),
        ('{"name": "mini", "arguments": []}', False),
    ],
)
def test_a_call_that_is_written_as_text_is_shown_with_a_notice(box, text, is_call):
    box.script(Say(text))
    _, out, err = box.mini("-p", "go")
    assert out.strip() == text.strip()
    assert ("--jinja" in err) == is_call


def test_a_call_that_is_still_arriving_reports_its_progress(box):
    wire = box.attach()
    arguments = {"path": "f", "content": "x" * 200}
    box.script(Say(calls=[("write", arguments)], ending="hang", text="so"))
    wire.call("lane.steer", "go")

    def received():
        content = wire.lane()["operation"].get("streamingMessage", {}).get("content", [])
        return [block.get("received") for block in content[1:]]

    eventually(lambda: received() == [len(json.dumps(arguments))])


def test_the_system_prompt_names_the_system_and_what_not_to_do(box):
    box.mini("-p", "go")
    system = box.model.requests[0].body["messages"][0]["content"]
    assert ("macOS" if sys.platform == "darwin" else os.uname().sysname) in system
    assert "Do not commit unless asked" in system
