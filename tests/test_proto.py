"""The loop, the peer, the framing and the validator, with both ends in this process."""

import json
import os
import random
import socket
import time
from typing import Any, Literal, NotRequired, Protocol, TypedDict

import pytest
from harness import finish

import mini_proto as proto
from mini_proto import Disconnected, Failure, Future, Lines, Loop, Peer, Token, ends_of, validate


class Order(TypedDict):
    dish: Literal["soup", "tea"]
    count: int
    note: NotRequired[str | None]


class EchoApi(Protocol):
    async def say(self, text: str, suffix: str | None = None) -> str: ...
    async def postponed(self, text: "str | None") -> None: ...
    async def order(self, names: list[str], tip: float, hot: bool, order: Order) -> list[Any]: ...
    async def who(self, *, caller: str | None = None) -> str | None: ...
    async def hang(self) -> None: ...
    async def crash(self) -> None: ...


ECHO = Token("echo", EchoApi)
TEA = {"dish": "tea", "count": 2}


class Echo:
    def __init__(self):
        self.began = Future()
        self.cancelled = Future()

    async def say(self, text, suffix=None):
        return text + (suffix or "")

    async def order(self, *args):
        return args

    async def who(self, *, caller):
        return caller

    async def hang(self):
        self.began.resolve(True)
        try:
            await Future()
        finally:
            self.cancelled.resolve(True)

    async def crash(self):
        raise KeyError("a bug")

    async def undeclared(self):
        raise AssertionError("must not be reachable")


@pytest.fixture
def loop():
    return Loop()


def pair(loop, **right_options):
    left, right = map(ends_of, socket.socketpair())
    return Peer(loop, left, "other"), Peer(loop, right, "other", **right_options)


@pytest.fixture
def caller(loop):
    """A peer whose other end provides the echo service."""
    left, right = pair(loop)
    right.provide(ECHO, Echo())
    return left


@pytest.fixture
def bare(loop):
    """Makes a peer whose other end is a plain socket."""
    sockets = []

    def make():
        ours, theirs = socket.socketpair()
        theirs.settimeout(20)
        sockets.append(theirs)
        return Peer(loop, ends_of(ours), "other"), theirs

    yield make
    for each in sockets:
        each.close()


# --- Calls ---


def test_both_ends_provide_and_call(loop):
    left, right = pair(loop)
    left.provide(ECHO, Echo())
    right.provide(ECHO, Echo())
    assert finish(loop, left.use(ECHO).say("a")) == "a"
    assert finish(loop, right.use(ECHO).say("b", "!")) == "b!"
    assert left.announced == ["echo"]


def test_any_text_crosses_unchanged(loop, caller):
    text = "a\u2028\n\r\0\udcff😀"
    assert finish(loop, caller.use(ECHO).say(text)) == text


@pytest.mark.parametrize("tip", [0.5, 2])
def test_a_service_takes_any_json_type(loop, caller, tip):
    assert finish(loop, caller.use(ECHO).order(["a"], tip, False, TEA)) == [["a"], tip, False, TEA]


@pytest.mark.parametrize(
    ("method", "args", "complaint"),
    [
        ("echo.undeclared", [], "Unknown method"),
        ("echo.__init__", [], "Unknown method"),
        ("echo.say", [], r"takes \(text, suffix\?\)"),
        ("echo.say", [1], "text must be a string"),
        ("echo.say", ["a", None, "c"], "Bad arguments"),
        ("echo.postponed", [1], "text must be a string"),
        ("echo.who", ["someone else"], "Bad arguments"),
        ("echo.order", [["a", 1], 1, True, TEA], r"names\[1\] must be a string"),
        ("echo.order", [[], True, True, TEA], "tip must be a number"),
        ("echo.order", [[], 1, 1, TEA], "hot must be true or false"),
        ("echo.order", [[], 1, True, {"dish": "tea"}], "order needs count"),
        ("other.say", [], r"this end has \['echo'\]"),
    ],
)
def test_a_call_outside_the_contract_is_refused(loop, caller, method, args, complaint):
    with pytest.raises(Failure, match=complaint):
        finish(loop, caller.call(method, args))


def test_a_method_that_asks_for_its_caller_is_told(loop, caller):
    assert finish(loop, caller.call("echo.who", [], sender="p1")) == "p1"


def test_a_call_that_waits_holds_up_no_other(loop, caller):
    loop.spawn(caller.use(ECHO).hang())
    assert finish(loop, caller.use(ECHO).say("meanwhile")) == "meanwhile"


def test_a_bug_in_a_handler_is_logged_and_costs_one_call(loop, caller, home):
    with pytest.raises(Failure, match="Internal error"):
        finish(loop, caller.use(ECHO).crash())
    assert "KeyError: 'a bug'" in (home / "server.log").read_text()
    assert finish(loop, caller.use(ECHO).say("still here")) == "still here"


@pytest.mark.parametrize(("how", "raised"), [("cancel", []), ("timeout", [Failure]), ("close", [Disconnected])])
def test_giving_up_reaches_the_handler_through_a_router(loop, how, raised):
    back, provider = pair(loop)
    front, _router = pair(loop, forward=back.call)
    echo = Echo()
    provider.provide(ECHO, echo)
    failures = []

    async def wait():
        try:
            await front.use(ECHO, timeout=0.01 if how == "timeout" else None).hang()
        except Failure as failure:
            failures.append(type(failure))

    task = loop.spawn(wait())
    finish(loop, echo.began)
    if how == "cancel":
        task.cancel()
    elif how == "close":
        front.close()
    finish(loop, echo.cancelled)
    assert failures == raised


def test_a_call_on_a_closed_connection_fails_at_once(loop, caller):
    caller.close()
    with pytest.raises(Disconnected):
        finish(loop, caller.use(ECHO).say("anyone?"))


def test_a_call_id_that_is_still_in_use_closes_the_connection(loop, bare):
    peer, theirs = bare()
    peer.provide(ECHO, Echo())
    theirs.sendall(b'{"kind":"call","id":1,"method":"echo.hang","args":[]}\n' * 2)
    assert "malformed" in finish(loop, peer.closed)


def test_an_event_goes_to_its_listener_or_else_to_the_relay(loop):
    heard, relayed = [], Future()
    left, right = pair(loop, relay=relayed.resolve)
    right.on(ECHO, heard.append)
    unknown = Token("unknown", EchoApi).event(2, to="p1")
    left.send(ECHO.event(1))
    left.send(unknown)
    assert finish(loop, relayed) == unknown
    assert heard == [1]


# --- The connection ---


@pytest.fixture
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(proto, "PING_S", 0.01)
    monkeypatch.setattr(proto, "DEAD_S", 0.03)


@pytest.mark.parametrize("how_long", ["until its next frame", "always"])
def test_silence_closes_a_connection_unless_excused(loop, bare, quick_heartbeat, how_long):
    excused, theirs = bare()
    excused.excuse_silence(how_long)
    plain, _ = bare()
    assert "silent" in finish(loop, plain.closed)
    assert not excused.closed.done
    assert theirs.recv(16) == b'{"kind":"ping"}\n'


def test_a_lasting_excuse_is_not_shortened_by_a_passing_one(loop, bare, quick_heartbeat):
    excused, theirs = bare()
    excused.excuse_silence("always")
    excused.excuse_silence("until its next frame")
    theirs.sendall(b'{"kind":"ping"}\n')
    for _ in range(2):
        finish(loop, bare()[0].closed)
    assert not excused.closed.done


def test_time_for_which_this_process_stood_still_is_not_silence(loop, bare, monkeypatch):
    peer, theirs = bare()
    real = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + 1000)
    finish(loop, loop.sleep(0.01))
    assert not peer.closed.done
    assert theirs.recv(16) == b'{"kind":"ping"}\n'


def test_a_reader_that_falls_behind_is_dropped(loop, bare):
    peer, _never_read = bare()
    for _ in range(70):
        peer.send(ECHO.event("x" * (1 << 20)))
    assert "behind" in finish(loop, peer.closed)


def test_a_frame_too_large_to_send_fails_its_call_and_nothing_else(loop, caller, monkeypatch):
    monkeypatch.setattr(proto, "MAX_FRAME_BYTES", 1000)
    with pytest.raises(Failure, match="too large"):
        finish(loop, caller.use(ECHO).say("x" * 1000))
    assert finish(loop, caller.use(ECHO).say("small")) == "small"


def test_what_was_sent_just_before_a_close_still_leaves(loop, bare):
    peer, theirs = bare()
    peer.send(ECHO.event("goodbye"))
    peer.close()
    assert json.loads(theirs.recv(1000))["payload"] == "goodbye"


@pytest.mark.parametrize("seed", range(20))
def test_lines_do_not_depend_on_how_the_bytes_arrive(seed):
    rng = random.Random(seed)
    data = bytes(rng.choices(b"ab\n\r\x85\xe2", k=300))
    cuts = sorted(rng.choices(range(300), k=20))
    lines = Lines()
    found = [line for a, b in zip([0, *cuts], [*cuts, 300], strict=True) for line in lines.feed(data[a:b])]
    assert [*found, lines.unfinished] == data.split(b"\n")


# --- The loop ---


async def soon(loop, value):
    await loop.sleep(0.001)
    if isinstance(value, Exception):
        raise value
    return value


def test_each_run_of_a_loop_has_its_own_result(loop):
    assert [finish(loop, soon(loop, value)) for value in (1, 2)] == [1, 2]


def test_a_loop_runs_again_after_an_error(loop):
    with pytest.raises(Failure, match="first"):
        finish(loop, soon(loop, Failure("first")))
    assert finish(loop, soon(loop, 2)) == 2


def test_an_error_in_any_task_ends_the_run(loop):
    loop.spawn(soon(loop, Failure("from the side")))
    with pytest.raises(Failure, match="from the side"):
        finish(loop, Future())


def test_a_task_carries_on_at_the_next_run(loop):
    go, went = Future(), Future()

    async def wait():
        went.resolve(await soon(loop, await go))

    loop.spawn(wait())
    finish(loop, soon(loop, None))
    go.resolve("on")
    assert finish(loop, went) == "on"


def test_timers_fire_in_order_of_time_unless_cancelled(loop):
    fired = []
    loop.later(0.2, lambda: fired.append("late"))
    loop.later(0, lambda: fired.append("early"))
    loop.later(0, lambda: fired.append("never")).cancel()
    finish(loop, loop.sleep(0.2))
    assert fired == ["early", "late"]


def test_a_future_keeps_its_first_result():
    future = Future()
    future.resolve(1)
    future.resolve(2)
    future.fail(Failure("late"))
    assert future.result() == 1


def test_a_threads_result_comes_back_to_the_loop(loop):
    assert finish(loop, loop.in_thread(os.getpid)) == os.getpid()


def test_a_threads_error_comes_back_to_the_loop(loop):
    with pytest.raises(ZeroDivisionError):
        finish(loop, loop.in_thread(lambda: 1 / 0))


# --- Validation ---


class Tree(TypedDict):
    children: "list[Tree]"
    label: "NotRequired[str]"


@pytest.mark.parametrize(
    ("shape", "value"),
    [
        (Order, TEA),
        (Order, TEA | {"note": None}),
        (Order, TEA | {"from a newer writer": 1}),
        (Tree, {"children": [{"children": [], "label": "leaf"}]}),
        (dict[str, float], {"a": 1, "b": 1.5}),
        (list[int | str], [1, "a"]),
        (list, [1, None]),
        (Any, {"a": [None]}),
    ],
)
def test_a_value_of_the_right_shape_passes(shape, value):
    assert proto.validator(shape)(value) == ""


@pytest.mark.parametrize(
    ("shape", "value", "complaint"),
    [
        (int, True, "it must be a whole number."),
        (int, 1.5, "it must be a whole number."),
        (Literal[1], True, "it must be 1."),
        (Order, [], "it must be an object."),
        (Order, {"count": 1}, "it needs dish."),
        (Order, TEA | {"dish": "ale"}, 'it.dish must be "soup" or "tea".'),
        (Order, TEA | {"dish": ["tea"]}, 'it.dish must be "soup" or "tea".'),
        (Tree, {"children": [{"children": [], "label": 1}]}, "it.children[0].label must be a string."),
        (dict[str, list[str]], {"a": "text"}, "it.a must be a list."),
        (proto.Frame, {"kind": "cancle", "id": 1}, "it is of an unknown kind."),
        (proto.Frame, {"kind": "cancel"}, "it needs id."),
        (proto.Journaled, {"type": "queue_update"}, "it needs queues."),
        (proto.Journaled, {"type": "message_end"}, "it is of an unknown kind."),
        (proto.Message, {"role": "user", "content": [{"type": "image"}]}, 'it.content[0].type must be "text".'),
    ],
)
def test_a_value_of_the_wrong_shape_is_refused_with_the_place(shape, value, complaint):
    with pytest.raises(Failure) as refusal:
        validate(value, shape, "it")
    assert str(refusal.value) == complaint


def test_a_shape_that_json_cannot_hold_is_the_programmers_error():
    with pytest.raises(TypeError, match="not a JSON type"):
        validate([], set[int], "it")


# --- Text ---


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_believed(codec):
    assert proto.decode_text("\ufeffé漢".encode(codec), "f") == "é漢"


def test_encodings_are_not_guessed():
    assert proto.decode_text(b"caf\xe9", "f") == "caf\ufffd"
    with pytest.raises(Failure, match="not text"):
        proto.decode_text("hi".encode("utf-16-le"), "f")
