"""The loop, the peer and the framing, with both ends in this process."""

import random
import socket
import time
from typing import Protocol

import pytest
from harness import finish

import mini_proto as proto
from mini_proto import Connection, Disconnected, Failure, Future, Lines, Loop, Peer, Token


class EchoApi(Protocol):
    async def say(self, text: "str", suffix: "str | None" = None) -> str: ...
    async def hang(self) -> None: ...


ECHO = Token("echo", EchoApi)


class Echo:
    def __init__(self):
        self.cancelled = Future()

    async def say(self, text, suffix=None):
        return text + (suffix or "")

    async def hang(self):
        try:
            await Future()
        finally:
            self.cancelled.resolve(True)

    async def undeclared(self):
        raise AssertionError("must not be reachable")


@pytest.fixture
def loop():
    return Loop()


def pair(loop):
    return [Peer(loop, Connection.over(loop, end), "other") for end in socket.socketpair()]


def test_both_ends_provide_and_call(loop):
    left, right = pair(loop)
    left.provide(ECHO, Echo())
    right.provide(ECHO, Echo())

    async def talk():
        return await left.use(ECHO).say("a\u2028\n\udcff"), await right.use(ECHO).say("b", "!")

    assert finish(loop, talk()) == ("a\u2028\n\udcff", "b!")
    assert left.announced == ["echo"]


@pytest.mark.parametrize(
    ("method", "args", "complaint"),
    [
        ("echo.undeclared", [], "Unknown method"),
        ("echo.__init__", [], "Unknown method"),
        ("echo.say", [], "Bad arguments"),
        ("echo.say", [1], "Bad arguments"),
        ("echo.say", ["a", None, "c"], "Bad arguments"),
        ("other.say", [], r"this end has \['echo'\]"),
    ],
)
def test_a_call_outside_the_contract_is_refused(loop, method, args, complaint):
    left, right = pair(loop)
    right.provide(ECHO, Echo())
    with pytest.raises(Failure, match=complaint):
        finish(loop, left.call(method, args))


@pytest.mark.parametrize("how", ["cancel", "timeout", "close"])
def test_giving_up_reaches_the_handler_through_a_router(loop, how):
    (caller, front), (back, provider) = pair(loop), pair(loop)
    front.forward = back.call
    provider.provide(ECHO, echo := Echo())
    failures = []

    async def wait():
        try:
            await caller.use(ECHO, timeout=0.01 if how == "timeout" else None).hang()
        except Failure as failure:
            failures.append(type(failure))

    task = loop.spawn(wait())
    if how != "timeout":
        loop.later(0.01, task.cancel if how == "cancel" else caller.close)
    assert finish(loop, echo.cancelled)
    assert failures == {"cancel": [], "timeout": [Failure], "close": [Disconnected]}[how]


def test_silence_closes_a_connection_unless_excused(loop, monkeypatch):
    monkeypatch.setattr(proto, "PING_S", 0.01)
    monkeypatch.setattr(proto, "DEAD_S", 0.03)
    ends = [socket.socketpair() for _ in range(2)]
    excused, plain = (Peer(loop, Connection.over(loop, ours), "other") for ours, _ in ends)
    excused.excused = True
    assert "silent" in finish(loop, plain.closed)
    assert not excused.closed.done
    assert ends[0][1].recv(16) == b'{"kind":"ping"}\n'


def test_what_is_waiting_is_read_before_silence_is_judged(loop):
    ours, theirs = socket.socketpair()
    peer = Peer(loop, Connection.over(loop, ours), "other")
    peer.connection.heard_at = time.monotonic() - 1000
    theirs.sendall(b'{"kind":"ping"}\n')
    peer._beat()
    assert not peer.closed.done


def test_a_reader_that_falls_behind_is_dropped(loop):
    ours, _never_read = socket.socketpair()
    peer = Peer(loop, Connection.over(loop, ours), "other")
    for _ in range(70):
        peer.send(ECHO.event("x" * (1 << 20)))
    assert len(peer.connection._outgoing) < 66 << 20
    assert "behind" in finish(loop, peer.closed)


@pytest.mark.parametrize("seed", range(20))
def test_lines_do_not_depend_on_how_the_bytes_arrive(seed):
    rng = random.Random(seed)
    data = bytes(rng.choices(b"ab\n\r\x85\xe2", k=300))
    cuts = sorted(rng.choices(range(300), k=20))
    lines = Lines()
    found = [line for a, b in zip([0, *cuts], [*cuts, 300], strict=True) for line in lines.feed(data[a:b])]
    assert [*found, lines.unfinished] == data.split(b"\n")


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_believed(codec):
    assert proto.decode_text("\ufeffé漢".encode(codec), "f") == "é漢"


def test_encodings_are_not_guessed():
    assert proto.decode_text(b"caf\xe9", "f") == "caf\ufffd"
    with pytest.raises(Failure, match="not text"):
        proto.decode_text("hi".encode("utf-16-le"), "f")
