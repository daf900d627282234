"""Crashes, cut and damaged journals, queues, abort, compaction and rewind."""

import fcntl
import itertools
import json
import random
import re
import resource
import select
import shutil
import socket
import sys

import pytest
from harness import PROJECT, SHORT_SLEEPS, check_history, eventually, output_of, running, said, worker_after
from scripted import Say, error, serial, use

OVERFLOW = error(400, "prompt is too long")


def reopen(box, wire, content):
    """Attach to a copy of `wire`'s session whose journal is `content`."""
    name = f"copy{next(serial)}"
    wire.journal.with_name(f"{name}.jsonl").write_bytes(content)
    return box.attach(name)


def diligent(request):
    """Two commands for each prompt, then an answer. It goes by the request alone, so it can take up any history."""
    if request.is_summary:
        return Say("THE SUMMARY")
    if request.body["messages"][-1]["role"] == "tool":
        return Say("answered " + "at length " * 200)
    return Say(calls=[("bash", {"command": f"echo mark{next(serial)}. >> log"}) for _ in range(2)])


def test_a_run_resumes_from_every_cut_of_its_journal(box):
    box.configure(window=4000)
    box.model.policy = diligent
    wire = box.attach()
    wire.call("lane.prompt", "input0")
    box.script(error(503, "busy"), Say(calls=[("read", {"path": "log"})], tokens=10))
    wire.start("lane.prompt", "input1")
    eventually(lambda: wire.events("retry_scheduled"))
    wire.call("lane.followUp", "input3")
    wire.call("lane.steer", "input2")
    box.script(Say("a full context " * 200, tokens=3900))
    assert wire.idle() == "completed" and wire.events("compaction_end")
    lines, log = wire.journal.read_bytes().splitlines(keepends=True), box.cwd / "log"

    for count in range(1, len(lines) + 1):
        for torn in {b"", b"".join(lines[count : count + 1])[:25]}:
            kept = b"".join(lines[:count])
            log.write_text("")
            box.model.requests.clear()
            resumed = reopen(box, wire, kept + torn)
            assert resumed.idle() in ("completed", None)
            after = [json.loads(line) for line in resumed.journal.read_bytes().splitlines() if line != torn]
            messages = [record["entry"].get("message") for record in after if "entry" in record]
            messages = [message for message in messages if message]
            inputs = [said(message) for message in messages if message["role"] == "user"]
            assert inputs == sorted(set(re.findall(r"input\d", kept.decode().partition("\n")[2]))), (
                "input was lost, doubled or reordered"
            )
            calls = {b["id"]: b for message in messages for b in message["content"] if b["type"] == "toolCall"}
            assert sorted(calls) == sorted(m["toolCallId"] for m in messages if m["role"] == "toolResult")
            may_have_run = [r for r in map(json.loads, lines[: count + bool(torn)]) if r["type"] == "tool_intent"]
            ran = log.read_text().split()
            assert len(ran) == len(set(ran))
            assert not {calls[r["toolCallId"]]["arguments"]["command"].split()[1] for r in may_have_run} & set(ran)
            assert not messages or messages[-1]["stopReason"] == "stop"
            for request in box.model.requests:
                check_history(request)
            resumed.leave()


def noting_synced_sizes(notes):
    """A worker that, whenever it syncs a journal, writes down how much of it is durable from then on."""
    spy = f"""if True:
        import os
        real_fsync = os.fsync
        def fsync(fd):
            real_fsync(fd)
            if os.readlink(f"/proc/self/fd/{{fd}}").endswith(".jsonl"):
                with open({str(notes)!r}, "a") as notes:
                    print(os.fstat(fd).st_size, file=notes)
        os.fsync = fsync
    """
    return worker_after(f"exec({spy!r})")


@pytest.fixture
def recorded(box):
    """A finished session's presentation, and its journal as pairs: what one sync had saved, and what the next added.

    Input arrives while a reply streams, just after other input was delivered, and while a command runs.
    """
    wire = box.attach(command=noting_synced_sizes(box.root / "notes"))
    numbers = itertools.count(1)

    def interrupted_by(*methods):
        return lambda request: all(wire.call(m, f"input{next(numbers)}") for m in methods) and diligent(request)

    box.model.policy = diligent
    box.script(interrupted_by("lane.steer"), interrupted_by("lane.steer"), diligent, interrupted_by("lane.followUp"))
    box.script(interrupted_by("lane.followUp", "lane.followUp"))
    wire.call("lane.prompt", "input0")
    journal = wire.journal.read_bytes()
    sizes = [int(size) for size in (box.root / "notes").read_text().split()]
    assert sizes[-1] == len(journal)
    return wire, [(journal[:before], journal[before:after]) for before, after in itertools.pairwise(sizes)]


def check_recovery(box, wire, synced, unsynced):
    """Whatever became of the unsynced bytes, the synced ones are promises: input was acknowledged, commands began."""
    log = box.cwd / "log"
    log.write_text("")
    box.model.requests.clear()
    resumed = reopen(box, wire, synced + unsynced)
    status = resumed.idle()
    inputs = resumed.texts("user")
    assert len(inputs) == len(set(inputs)), "input was doubled"
    assert set(inputs) >= set(re.findall(r"input\d", synced.decode())), "input was lost"
    records = [json.loads(line) for line in synced.splitlines()]
    begun = {record["toolCallId"] for record in records if record["type"] == "tool_intent"}
    blocks = [block for record in records if "entry" in record for block in record["entry"]["message"]["content"]]
    marks = {block["arguments"]["command"].split()[1] for block in blocks if block.get("id") in begun}
    assert not marks & set(log.read_text().split()), "a command ran twice"
    if status == "failed":  # The run's ending has outlived its answer.
        assert "missing from the journal" in resumed.lane()["lastResult"]["error"]["message"]
    else:
        assert resumed.messages("assistant")[-1]["stopReason"] == "stop"
    for request in box.model.requests:
        check_history(request)
    resumed.leave()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_power_cut_may_take_any_unsynced_record(box, recorded):
    wire, syncs = recorded
    for synced, unsynced in syncs:
        lines = unsynced.splitlines(keepends=True)
        for lost in range(len(lines) - 1):  # Losing the last is a cut, which has its own test.
            hole = bytes(len(lines[lost]) - 1) + b"\n"
            check_recovery(box, wire, synced, b"".join([*lines[:lost], hole, *lines[lost + 1 :]]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("seed", range(2))
def test_a_power_cut_may_take_any_unsynced_blocks(box, recorded, seed):
    rng = random.Random(seed)
    wire, syncs = recorded
    for synced, unsynced in syncs:
        size = rng.choice([64, 512])
        blocks = [unsynced[at : at + size] for at in range(0, len(unsynced), size)]
        check_recovery(box, wire, synced, b"".join(rng.choice([block, block, bytes(len(block))]) for block in blocks))


@pytest.mark.parametrize("damage", [b"\0\0\0", b"[1]", b'{"type":"entry_added","entry":{"type":"message"}}'])
def test_any_damaged_line_costs_that_line_alone(box, damage):
    box.model.policy = diligent
    wire = box.attach()
    for text in ("one", "two"):
        wire.call("lane.prompt", text)
    lines, whole = wire.journal.read_bytes().splitlines(), [entry["id"] for entry in wire.lane()["transcript"]]
    box.model.policy = lambda request: Say("fine")
    for at, line in enumerate(lines):
        copy = reopen(box, wire, b"\n".join([*lines[:at], damage, *lines[at + 1 :], b""]))
        lost = json.loads(line).get("entry", {}).get("id")
        assert copy.call("lane.followUp", "three")["ok"] and copy.idle() == "completed"
        assert [entry["id"] for entry in copy.lane()["transcript"]][:-2] == [each for each in whole if each != lost]
        check_history(box.model.requests[-1])
        copy.leave()
    assert len((box.cwd / "log").read_text().split()) == 4


def in_format_1(box):
    """A journal that was cut in mid-command, as if from this box's directory."""
    return (PROJECT / "tests" / "format-1.jsonl").read_bytes().replace(b"/project", bytes(box.cwd))


def test_a_session_of_format_1_opens_whole(box):
    wire = box.attach()
    wire.call("lane.prompt", "make the folder")
    old = reopen(box, wire, in_format_1(box))
    assert old.idle() == "completed"
    assert old.texts("user") == ["keep", "run it", "queued"]
    assert "interrupted" in old.texts("toolResult")[0] and old.lane()["configuration"]["thinkingLevel"] == "low"


def test_a_newer_format_is_refused_untouched(box):
    wire = box.attach()
    wire.call("lane.prompt", "hi")
    newer = wire.journal.with_name("newer.jsonl")
    content = re.sub(rb'"version":\d+', b'"version":999', wire.journal.read_bytes()) + b"torn"
    newer.write_bytes(content)
    code, _, err = box.mini("--session", "newer", "-p", "hi")
    assert code == 1 and "newer mini" in err and newer.read_bytes() == content


def limited_to(size):
    """A worker whose files cannot grow past `size`: a full disk, with no need for root."""
    return worker_after(f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, -1))")


def test_a_full_disk_refuses_input_and_changes_nothing(box):
    wire = box.attach(command=limited_to(4000))
    assert "Cannot write the journal" in wire.call("lane.prompt", "x" * 5000)["error"] and not wire.journal.exists()
    assert wire.call("lane.prompt", "fits")["ok"] and wire.call("sessions.list")[0]["title"] == "fits"
    before = wire.journal.read_bytes()
    assert not wire.call("lane.prompt", "x" * 5000)["ok"]
    assert wire.lane()["faulted"] and wire.journal.read_bytes() == before and len(box.model.requests) == 1
    assert wire.call("lane.prompt", "fits too")["ok"] and not wire.lane()["faulted"]


def test_a_full_disk_runs_nothing_unrecorded(box):
    wire = box.attach(command=limited_to(2000))
    box.script(use("bash", command="touch ran #" + "x" * 2000))
    assert "Cannot write the journal" in wire.call("lane.prompt", "go")["error"]
    assert wire.events("fault") and not (box.cwd / "ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_an_abort_on_a_full_disk_is_recorded_once_there_is_room(box):
    wire = box.attach()
    box.script(Say(ending="hang"))
    wire.call("lane.steer", "go")
    box.requests(1)
    wire.call("lane.followUp", "taken back")
    (worker,) = box.workers()
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (1, -1))
    assert wire.call("lane.abort")["queued"] == ["taken back"]
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (-1, -1))
    wire.leave()
    eventually(lambda: not running(worker))
    assert box.attach(wire.session).idle() == "aborted" and len(box.model.requests) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
@pytest.mark.parametrize("end", ["crash", "quit"])
def test_an_abort_on_a_full_disk_holds_though_its_worker_never_finds_room(box, end):
    wire = box.attach()
    box.script(Say(calls=[("bash", {"command": "echo up; sleep 99"}), ("bash", {"command": "touch deployed"})]))
    wire.call("lane.steer", "go")
    eventually(lambda: wire.events("tool_update"))
    wire.call("lane.followUp", "taken back")
    (worker,) = box.workers()
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (0, -1))
    assert wire.call("lane.abort") == {"ok": True, "queued": ["taken back"]}
    if end == "crash":
        box.crash("worker")
    wire.leave()
    eventually(lambda: not running(worker))
    wire = box.attach(wire.session)
    assert wire.idle() == "aborted"
    assert not (box.cwd / "deployed").exists()
    assert len(box.model.requests) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_an_abort_on_a_full_disk_does_not_stop_a_later_run(box):
    wire = box.attach()
    box.script(Say(ending="hang"), Say(ending="hang"))
    wire.call("lane.steer", "aborted")
    box.requests(1)
    (worker,) = box.workers()
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (0, -1))
    wire.call("lane.abort")
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (-1, -1))
    wire.call("lane.steer", "wanted")
    box.requests(2)
    box.crash("worker")
    assert box.attach(wire.session).idle() == "completed"


def delete(journal):
    journal.unlink()


def delete_its_folder(journal):
    shutil.rmtree(journal.parent)


def replace_by_a_copy(journal):
    shutil.copy(journal, journal.with_name("copy"))
    journal.with_name("copy").replace(journal)


@pytest.mark.parametrize("meddle", [delete, delete_its_folder, replace_by_a_copy])
def test_input_is_acknowledged_only_into_the_file_at_the_journals_path(box, meddle):
    wire = box.attach()
    wire.call("lane.prompt", "before")
    meddle(wire.journal)
    acknowledged = wire.call("lane.steer", "precious")["ok"]
    stored = wire.journal.exists() and "precious" in wire.journal.read_text()
    assert acknowledged == stored


def test_a_session_larger_than_a_frame_opens(box):
    wire = box.attach()
    wire.call("lane.prompt", "first")
    lines = wire.journal.read_bytes().splitlines(keepends=True)
    template = wire.lane()["transcript"][0]
    parent = wire.lane()["tipId"]
    for number in range(70):
        message = {"role": "user", "content": [{"type": "text", "text": "x" * (1 << 20)}]}
        entry = template | {"id": f"big{number}", "parentId": parent, "message": message}
        lines.append(json.dumps({"type": "entry_added", "entry": entry}).encode() + b"\n")
        parent = entry["id"]
    large = reopen(box, wire, b"".join(lines))
    assert large.first_snapshot["lane"]["transcript"][-1]["id"] == "big69"
    assert large.call("lane.navigate", template["id"])["ok"]


def test_a_queue_record_with_a_damaged_kind_is_skipped(box):
    wire = box.attach()
    wire.call("lane.prompt", "make the folder")
    stored = in_format_1(box).replace(b"followUp", b"followUq")
    assert reopen(box, wire, stored).idle() == "completed"


def test_input_and_intents_are_synced_before_they_count(box):
    note = f"os.system('echo %d >> {box.root}/synced' % os.fstat(fd).st_size)"
    spy = f"import os; real = os.fsync; os.fsync = lambda fd: (real(fd), {note})"
    if sys.platform == "darwin":
        pytest.skip("it syncs with fcntl there")
    wire = box.attach(command=worker_after(spy))
    box.script(Say(ending="hang"))
    for text in ("starts a run", "is queued"):
        wire.call("lane.steer", text)
        assert str(wire.journal.stat().st_size) in (box.root / "synced").read_text().split()
        box.requests(1)
    wire.call("lane.abort")
    _, sizes = box.tool("bash", command=f"wc -c < {wire.journal}; tail -n 1 {box.root}/synced")
    assert len(set(sizes.split())) == 1


def noting_synced_folders(notes):
    """A worker that, whenever it syncs a folder, writes down the names that this makes durable."""
    spy = f"""if True:
        import os, stat
        real_fsync = os.fsync
        def fsync(fd):
            if stat.S_ISDIR(os.fstat(fd).st_mode):
                with open({str(notes)!r}, "a") as notes:
                    print(*os.listdir(fd), file=notes)
            real_fsync(fd)
        os.fsync = fsync
    """
    return worker_after(f"exec({spy!r})")


@pytest.mark.skipif(sys.platform == "darwin", reason="it syncs with fcntl there")
def test_a_new_journals_name_is_synced_before_its_input_is_acknowledged(box):
    wire = box.attach(command=noting_synced_folders(box.root / "notes"))
    box.script(Say(ending="hang"))
    wire.call("lane.steer", "go")
    durable_names = (box.root / "notes").read_text().split()
    assert set(wire.journal.relative_to(box.state).parts) <= set(durable_names)


@pytest.mark.skipif(sys.platform == "darwin", reason="it syncs with fcntl there")
def test_a_written_files_name_is_synced(box):
    box.attach(command=noting_synced_folders(box.root / "notes"))
    box.tool("write", path="fresh.txt", content="hi")
    assert "fresh.txt" in (box.root / "notes").read_text().split()


def test_a_worker_holds_the_lock_on_its_journal(box):
    wire = box.attach()
    wire.call("lane.prompt", "hi")
    with wire.journal.open("rb") as journal, pytest.raises(BlockingIOError):
        fcntl.flock(journal, fcntl.LOCK_SH | fcntl.LOCK_NB)


def test_a_journal_that_is_locked_is_refused_untouched(box):
    box.set_constants(LOCK_WAIT_S=0.1)
    wire = box.attach()
    wire.call("lane.prompt", "hi")
    locked = wire.journal.with_name("held.jsonl")
    locked.write_bytes(wire.journal.read_bytes())
    with locked.open("rb") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert box.mini("--session", "held", "-p", "hi")[0] == 1
    assert locked.read_bytes() == wire.journal.read_bytes()


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_a_killed_command_is_not_repeated_and_leaves_nothing_running(box, victim):
    wire, pids = box.attach(), box.cwd / "pids"
    own_group = "set -m" if sys.platform == "linux" else "true"
    box.script(use("bash", command=f"sleep 99 & echo $! >> pids; {own_group}; sleep 99 & echo $! $$ >> pids; wait"))
    wire.start("lane.prompt", "go")
    eventually(lambda: pids.exists() and len(pids.read_text().split()) == 3)
    box.crash(victim)
    eventually(lambda: not any(running(int(pid)) for pid in pids.read_text().split()))
    wire = box.attach(wire.session)
    assert wire.idle() == "completed" and wire.lane()["lastResult"]["resumed"]
    assert len(pids.read_text().split()) == 3 and "may have taken effect" in wire.texts("toolResult")[0]


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_print_mode_reconnects_without_doubling_its_prompt(box, victim):
    box.connect()
    box.script(Say("lost", ending="hang"), Say("found"))
    process = box.start("-p", "once")
    box.requests(1)
    box.crash(victim)
    assert output_of(process) == "found\n" and box.model.requests[1].text.count('"once"') == 1


def test_a_worker_that_always_crashes_ends_in_a_message(box):
    for path in PROJECT.glob("mini*.py"):
        (box.root / path.name).write_text(path.read_text())
    (box.root / "mini_worker.py").write_text("raise SystemExit('out of cheese')")
    box.command[1] = str(box.root / "mini.py")
    code, _, err = box.mini("-p", "hi")
    assert code == 1 and "Gave up" in err and "out of cheese" in err


def test_an_entry_id_is_taken_once_even_across_a_crash(box):
    wire = box.attach()
    box.script(Say(ending="hang"))
    for _ in range(2):
        assert wire.call("lane.steer", "a", "id-a")["ok"] and box.requests(1)
        assert wire.call("lane.followUp", "b", "id-b")["ok"]
    box.crash("worker")
    wire = box.attach(wire.session)
    assert wire.call("lane.followUp", "b", "id-b")["ok"] and wire.call("lane.prompt", "a", "id-a")["ok"]
    assert wire.texts("user") == ["a", "b"]


@pytest.mark.parametrize("restart", [False, True], ids=["same worker", "next worker"])
def test_a_prompt_sent_again_gets_its_own_runs_result(box, restart):
    wire = box.attach()
    box.script(Say("fine"), error(400, "not this one"), Say("fine"), Say(ending="hang"), Say(ending="hang"))
    first_time = [wire.call("lane.prompt", "go", entry_id) for entry_id in "abc"]
    wire.call("lane.steer", "a run that never ends")
    box.requests(4)
    if restart:
        box.crash("worker")
        wire = box.attach(wire.session)
    assert [outcome["ok"] for outcome in first_time] == [True, False, True]
    assert [wire.call("lane.prompt", "go", entry_id) for entry_id in "abc"] == first_time


def test_a_prompt_sent_again_waits_for_its_run_if_that_is_still_open(box):
    wire = box.attach()
    box.script(Say(ending="hang"), lambda request: box.model.released.wait(30) and error(400, "in the end, no"))
    wire.start("lane.prompt", "go", "a")
    box.requests(1)
    box.crash("worker")
    wire = box.attach(wire.session)
    again = wire.start("lane.prompt", "go", "a")
    wire.snapshot()
    box.model.released.set()
    assert "in the end, no" in wire.finish(again)["result"]["error"]


@pytest.mark.parametrize(
    ("reply", "sign"),
    [
        (Say(ending="hang"), "message_start"),
        (Say("so far", ending="hang"), "message_delta"),
        (error(429, "later", retry_after=500), "retry_scheduled"),
        (Say(calls=[("bash", {"command": "trap '' TERM; echo up; sleep 500"})] * 2), "tool_update"),
    ],
    ids=["headers", "stream", "backoff", "stubborn command"],
)
def test_abort_from_each_state(box, reply, sign):
    wire = box.attach()
    box.script(reply)
    prompt = wire.start("lane.prompt", "go")
    eventually(lambda: wire.events(sign) and box.model.requests)
    assert not wire.call("lane.prompt", "refused")["ok"]
    wire.call("lane.followUp", "take me back")
    assert wire.call("lane.abort") == {"ok": True, "queued": ["take me back"]}
    assert wire.idle() == "aborted" and not wire.finish(prompt)["result"]["ok"]
    assert len(wire.messages("toolResult")) == 2 * (sign == "tool_update")
    if sign == "message_delta":
        assert [(said(m), m["stopReason"]) for m in wire.messages("assistant")] == [("so far", "aborted")]
    assert wire.call("lane.prompt", "next")["ok"]
    check_history(box.model.requests[-1])


def has_hung_up(connection):
    if connection.fileno() < 0 or not select.select([connection], [], [], 0)[0]:
        return False
    try:
        return not connection.recv(1, socket.MSG_PEEK)
    except ConnectionResetError:
        return True


@pytest.mark.parametrize("text", ["", "so far"], ids=["before the headers", "in mid-stream"])
def test_an_abort_hangs_up_on_the_model(box, text):
    connections = []
    box.model.verify_request = lambda connection, _: connections.append(connection) or True
    wire = box.attach()
    box.script(Say(text, ending="hang"))
    wire.call("lane.steer", "go")
    eventually(lambda: box.model.requests and (not text or wire.events("message_delta")))
    assert not any(map(has_hung_up, connections))
    wire.call("lane.abort")
    eventually(lambda: any(map(has_hung_up, connections)))


def test_each_retry_waits_twice_as_long_as_the_last(box):
    stopped_clock = "import mini_proto as p; p.now_ms = lambda: 0"  # So a retry's `notBefore` is its delay.
    wire = box.attach(command=worker_after(f"{stopped_clock}; {SHORT_SLEEPS}"))
    box.model.policy = lambda request: error(503, "busy")
    assert not wire.call("lane.prompt", "go")["ok"]
    assert [event["notBefore"] for event in wire.events("retry_scheduled")] == [1000, 2000, 4000, 8000, 16000]


def test_an_abort_that_was_cut_short_is_finished(box):
    wire = box.attach()
    box.script(use("bash", command="echo up; sleep 500"))
    wire.start("lane.prompt", "go")
    eventually(lambda: wire.events("tool_update"))
    wire.call("lane.abort")
    resumed = reopen(box, wire, b"".join(wire.journal.read_bytes().splitlines(keepends=True)[:-2]))
    assert resumed.idle() == "aborted" and len(resumed.messages("toolResult")) == len(box.model.requests) == 1


def test_what_was_queued_behind_a_failure_does_not_fire(box):
    wire = box.attach()
    box.script(lambda request: box.model.released.wait(30) and error(400, "no"))
    wire.start("lane.prompt", "go")
    wire.call("lane.followUp", "later")
    box.model.released.set()
    assert wire.idle() == "failed"
    box.crash("worker")
    assert box.attach(wire.session).call("lane.dequeue")["queued"] == ["later"] and len(box.model.requests) == 1


def grown(box, window=200_000, turns=8, size=20_000):
    box.configure(window=window)
    wire = box.attach()
    for n in range(turns):
        box.script(Say(f"turn{n} " + "x" * size))
        wire.call("lane.prompt", f"ask{n}")
    return wire


@pytest.mark.parametrize("window", [8000, 1_000_000])
def test_a_tool_loop_compacts_and_goes_on(box, window):
    box.configure(window=window)
    (box.cwd / "big").write_text("a line of the file\n" * (2000 if window > 8000 else 150))
    turns = iter(range(24))

    def looping(request):
        if request.is_summary:
            return Say("THE SUMMARY")
        turn = next(turns, None)
        used = len(request.raw) // 4 + (0 if "THE SUMMARY" in request.text or window == 8000 else 900_000)
        assert used < window
        return (
            Say("finished") if turn is None else Say(calls=[("read", {"path": "big", "offset": turn + 1})], tokens=used)
        )

    box.model.policy = looping
    wire = box.attach()
    assert wire.call("lane.prompt", "go")["ok"] and wire.texts("assistant")[-1] == "finished"
    assert 1 <= len(wire.events("compaction_end")) <= 8 and len(wire.events("run_end")) == 1
    for request in box.model.requests:
        check_history(request)


def test_overflow_is_survived_whatever_window_was_declared(box):
    wire = grown(box, window=1_000_000)
    small = box.model.policy
    box.model.policy = lambda request: OVERFLOW if len(request.raw) > 30_000 else small(request)
    assert wire.call("lane.prompt", "the question")["ok"]
    assert "THE SUMMARY" in box.model.requests[-1].text and "the question" in box.model.requests[-1].text


def test_one_result_larger_than_the_window_is_clipped(box):
    box.configure(window=8000)
    box.script(use("bash", command="echo $((6 * 7))00; printf %45000s | tr ' ' x; echo $((7 * 7))00"))
    assert box.attach().call("lane.prompt", "go")["ok"]
    sent = box.model.requests[-1]
    assert len(sent.raw) < 20_000 and "4200" in sent.text and "4900" in sent.text


@pytest.mark.parametrize("summary", [Say(" "), Say("half", ending="length"), error(400, "no")])
def test_a_bad_summary_changes_nothing(box, summary):
    wire = grown(box)
    before = wire.lane()["transcript"]
    box.script(summary)
    assert not wire.call("lane.compact")["ok"] and wire.lane()["transcript"] == before


def test_a_compaction_survives_a_crash_and_then_delivers_input(box):
    wire = grown(box)
    box.script(Say(ending="hang"))
    wire.start("lane.compact")
    box.requests(9)
    wire.call("lane.steer", "meanwhile")
    box.crash("worker")
    wire = box.attach(wire.session)
    eventually(lambda: wire.texts("assistant") == ["done"])
    last = box.model.requests[-1].text
    assert all(part in last for part in ("THE SUMMARY", "turn7", "meanwhile")) and "turn0" not in last


def test_a_compaction_can_be_aborted(box):
    wire = grown(box)
    box.script(Say(ending="hang"))
    wire.start("lane.compact")
    box.requests(9)
    wire.call("lane.abort")
    assert wire.idle() == "aborted" and len(wire.lane()["transcript"]) == 16


def test_navigation_deletes_nothing_and_crosses_a_compaction(box):
    wire = grown(box)
    before = wire.lane()["transcript"]
    wire.call("lane.compact")
    (compaction,) = wire.lane()["transcript"]
    for tip, transcript in ((None, []), (compaction["id"], [compaction]), (compaction["parentId"], before)):
        assert wire.call("lane.navigate", tip)["ok"]
        box.crash("worker")
        wire = box.attach(wire.session)
        assert wire.lane()["transcript"] == transcript
    assert not wire.call("lane.navigate", "nowhere")["ok"] and len(box.model.requests) == 9
