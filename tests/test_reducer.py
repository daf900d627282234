"""`reduce`, event by event. It does no I/O, so these tests need nothing but values."""

import copy

import pytest

from mini_proto import is_stalled, reduce

USAGE = {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0, "totalTokens": 0}
PENDING = {"role": "assistant", "content": [], "provider": "p", "model": "m", "api": "a", "usage": USAGE}

RUN_START = {"type": "run_start", "runId": "r", "startedAt": 5}
MESSAGE_START = {"type": "message_start", "message": PENDING | {"stopReason": "pending"}}
TOOL_START = {"type": "tool_start", "toolCallId": "c", "toolName": "bash", "args": {"command": "ls"}, "startedAt": 6}
RETRY = {"attempt": 2, "maxAttempts": 6, "notBefore": 99, "errorMessage": "busy"}
FAULT = {"type": "fault", "message": "the disk is full"}


def lane_after(*events):
    lane = {
        "lane": "main",
        "transcript": [],
        "tipId": None,
        "configuration": {"model": {"provider": "", "modelId": ""}, "thinkingLevel": "off", "activeToolNames": []},
        "stats": {"messageCount": 0, "usage": USAGE},
        "operation": None,
        "queues": [],
        "faulted": False,
    }
    for event in events:
        assert reduce(lane, event) is None
    return lane


def user(text):
    return {"role": "user", "content": [{"type": "text", "text": text}]}


def added(entry_id, message=None):
    entry = {"type": "message", "id": entry_id, "parentId": None, "timestamp": 0, "message": message or user("hi")}
    return {"type": "entry_added", "entry": entry}


def queued(entry_id):
    return {"entryId": entry_id, "kind": "steer", "type": "message", "message": user("later")}


def queue_of(*entry_ids):
    return {"type": "queue_update", "queues": [queued(entry_id) for entry_id in entry_ids]}


def ended(kind="run", status="completed", **fields):
    return {"type": f"{kind}_end", "runId": "r", "status": status, "tipId": None, "endedAt": 9, **fields}


def compaction_start(reason):
    return {"type": "compaction_start", "runId": "r", "startedAt": 5, "reason": reason}


def delta(index, **fields):
    return {"type": "message_delta", "index": index, **fields}


def test_a_run_opens_an_operation_from_the_tip():
    operation = lane_after(added("a"), RUN_START)["operation"]
    expected = {"id": "r", "kind": "run", "startedAt": 5, "fromTipId": "a", "status": "open", "runningTools": []}
    assert operation == expected


def test_an_end_leaves_the_lane_idle_with_a_result():
    lane = lane_after(RUN_START, added("a"), ended(tipId="a"))
    assert lane["operation"] is None
    assert lane["lastResult"] == {"operationId": "r", "kind": "run", "tipId": "a", "status": "completed"}


def test_a_failures_cause_is_kept_in_the_result():
    lane = lane_after(RUN_START, ended(status="failed", error={"message": "no"}))
    assert lane["lastResult"]["error"] == {"message": "no"}


def test_a_resumed_operation_says_so_in_its_result():
    assert lane_after(RUN_START, {"type": "run_resume"}, ended())["lastResult"]["resumed"] is True


def test_an_entry_becomes_the_tip_and_is_counted():
    lane = lane_after(added("a"), added("b"))
    assert [entry["id"] for entry in lane["transcript"]] == ["a", "b"]
    assert lane["tipId"] == "b"
    assert lane["stats"]["messageCount"] == 2


def test_an_entry_takes_its_own_input_off_the_queue():
    assert lane_after(RUN_START, queue_of("a", "b"), added("a"))["queues"] == [queued("b")]


def test_a_compaction_entry_replaces_the_transcript_but_not_the_count():
    entry = {"type": "compaction", "id": "c", "parentId": "a", "timestamp": 0}
    entry |= {"summary": "so far", "retainedTail": [], "tokensBefore": 9}
    lane = lane_after(added("a"), {"type": "entry_added", "entry": entry})
    assert lane["transcript"] == [entry]
    assert lane["tipId"] == "c"
    assert lane["stats"]["messageCount"] == 1


def test_a_manual_compaction_is_an_operation():
    assert lane_after(compaction_start("manual"))["operation"]["kind"] == "compaction"


@pytest.mark.parametrize("reason", ["threshold", "overflow"])
def test_a_run_stays_the_operation_while_it_compacts(reason):
    lane = lane_after(RUN_START, compaction_start(reason))
    assert lane["operation"]["kind"] == "run"
    assert lane["operation"]["compacting"]
    reduce(lane, ended("compaction"))
    assert not lane["operation"].get("compacting")
    assert "lastResult" not in lane


def test_a_compaction_inside_a_run_whose_start_was_lost_opens_nothing():
    assert lane_after(compaction_start("threshold")) == lane_after()


def test_a_resumed_run_is_no_longer_compacting():
    lane = lane_after(RUN_START, compaction_start("threshold"), {"type": "run_resume"})
    assert not lane["operation"].get("compacting")


def test_a_typed_command_is_an_operation():
    start = {"type": "shell_start", "runId": "r", "startedAt": 5, "command": "ls", "entryId": "a"}
    assert lane_after(start, ended("shell"))["lastResult"]["kind"] == "shell"


def test_an_abort_marks_the_operation_and_sets_the_queue_in_one_step():
    abort = {"type": "operation_abort", "operationId": "r", "queues": [queued("b")]}
    lane = lane_after(RUN_START, queue_of("a", "b"), abort)
    assert lane["operation"]["status"] == "aborting"
    assert lane["queues"] == [queued("b")]


def test_deltas_grow_the_block_that_they_name():
    thinking = delta(0, block={"type": "thinking", "thinking": "h"})
    text = delta(1, block={"type": "text", "text": "It "})
    lane = lane_after(RUN_START, MESSAGE_START, thinking, text, delta(0, delta="m"), delta(1, delta="is"))
    content = lane["operation"]["streamingMessage"]["content"]
    assert content == [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "It is"}]


def test_a_call_that_is_arriving_shows_how_much_has_come():
    call = {"type": "toolCall", "id": "c", "name": "write", "arguments": {}}
    progress = {"type": "call_progress", "index": 0, "received": 400}
    lane = lane_after(RUN_START, MESSAGE_START, delta(0, block=call), progress)
    assert lane["operation"]["streamingMessage"]["content"] == [call | {"received": 400}]


def test_streaming_changes_none_of_its_events():
    events = [RUN_START, MESSAGE_START, delta(0, block={"type": "text", "text": "a"}), delta(0, delta="b")]
    reduced = copy.deepcopy(events)
    lane_after(*reduced)
    assert reduced == events


def test_a_message_end_discards_what_was_streamed():
    streamed = [MESSAGE_START, delta(0, block={"type": "text", "text": "It is 4"}), {"type": "message_end"}]
    assert lane_after(RUN_START, *streamed) == lane_after(RUN_START)


def test_a_running_tool_shows_only_its_newest_output():
    results = [{"content": [{"type": "text", "text": text}]} for text in ("old", "new")]
    updates = [{"type": "tool_update", "toolCallId": "c", "toolName": "bash", "partialResult": r} for r in results]
    (tool,) = lane_after(RUN_START, TOOL_START, *updates)["operation"]["runningTools"]
    started = {"toolCallId": "c", "toolName": "bash", "args": {"command": "ls"}, "startedAt": 6}
    assert tool == {"status": "running", **started, "result": results[1]}


def test_a_result_ends_its_running_tool():
    result = {"role": "toolResult", "toolCallId": "c", "toolName": "bash", "content": [], "isError": False}
    assert lane_after(RUN_START, TOOL_START, added("a", result))["operation"]["runningTools"] == []


def test_a_retry_is_shown_until_it_starts():
    lane = lane_after(RUN_START, {"type": "retry_scheduled", **RETRY})
    assert lane["operation"]["retry"] == {"attempt": 2, "maxAttempts": 6, "nextAttemptAt": 99, "error": "busy"}
    reduce(lane, {"type": "retry_start", **RETRY})
    assert lane == lane_after(RUN_START)


def test_usage_is_a_total_and_so_replaces_the_last():
    events = [{"type": "usage", "totals": USAGE | {"input": count}} for count in (3, 5)]
    assert lane_after(*events)["stats"]["usage"]["input"] == 5


@pytest.mark.parametrize(
    ("name", "value"),
    [("model", {"provider": "p", "modelId": "m"}), ("thinkingLevel", "high"), ("activeToolNames", ["read"])],
)
def test_a_config_update_sets_one_property(name, value):
    lane = lane_after({"type": "config_update", "property": name, "value": value})
    assert lane["configuration"] == lane_after()["configuration"] | {name: value}


def test_a_fault_lasts_until_the_next_operation_starts():
    assert lane_after(RUN_START, FAULT, ended())["faulted"]
    assert not lane_after(FAULT, RUN_START)["faulted"]


def test_navigation_asks_for_a_rebase():
    assert reduce(lane_after(added("a")), {"type": "navigation_end", "tipId": None}) == "rebase"


@pytest.mark.parametrize("before", [[], [RUN_START]], ids=["idle", "busy"])
@pytest.mark.parametrize("event", [{"type": "not_yet_invented"}, {"type": "notice", "message": "mind the gap"}])
def test_a_notice_or_an_unknown_event_changes_nothing(before, event):
    assert lane_after(*before, event) == lane_after(*before)


@pytest.mark.parametrize(
    "event",
    [ended(), ended("compaction"), MESSAGE_START, TOOL_START, {"type": "operation_abort", "queues": [queued("a")]}],
    ids=lambda event: event["type"],
)
def test_an_event_whose_start_was_lost_changes_nothing(event):
    assert lane_after(event) == lane_after()


@pytest.mark.parametrize(
    ("events", "stalled"),
    [
        ([], False),
        ([RUN_START, ended()], False),
        ([RUN_START, ended(status="aborted")], False),
        ([RUN_START, ended(status="failed")], True),
        ([RUN_START, ended(status="failed"), RUN_START], False),
        ([compaction_start("manual"), ended("compaction", "failed")], False),
        ([FAULT], True),
    ],
)
def test_only_a_failed_run_or_a_fault_stalls_the_queue(events, stalled):
    assert is_stalled(lane_after(*events)) is stalled
