"""`Client` in this process, against a real server and worker."""

import pytest
from harness import finish, said

from mini_proto import Client, Errand, Loop


class Presentation:
    """A client that stays attached, and every frame that it has received."""

    def __init__(self, box):
        self.loop = Loop()
        self.received = []
        self.client = Client(self.loop, lambda: None, options={"env": box.env})
        self.client.trace = lambda direction, frame: direction == "received" and self.received.append(frame)
        self.staying = self.loop.spawn(self.client.run())


@pytest.fixture
def shown(box, monkeypatch):
    box.connect()
    monkeypatch.setenv("MINI_HOME", str(box.state))
    monkeypatch.chdir(box.cwd)
    made = Presentation(box)
    yield made
    made.staying.cancel()


def test_another_subscriptions_events_are_ignored(shown):
    client = shown.client

    async def ask_while_subscribed_twice():
        await client.attached
        await client.lane.start((await client.lane.watch("stale"))["subscriptionId"])
        await Errand(client).ask("once")

    finish(shown.loop, ask_while_subscribed_twice())
    assert [said(entry["message"]) for entry in client.replica["transcript"]] == ["once", "done"]


def test_a_rebase_drops_the_old_subscription(shown):
    client = shown.client

    async def rewind_and_ask():
        await Errand(client).ask("first")
        await client.lane.navigate(None)
        for _ in range(3):  # A rebase is three calls, one after the other.
            await client.lane.dequeue()
        shown.received.clear()
        await client.lane.prompt("second")

    finish(shown.loop, rewind_and_ask())
    assert len({frame["payload"]["subscriptionId"] for frame in shown.received if frame.get("service") == "lane"}) == 1
