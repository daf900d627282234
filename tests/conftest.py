import signal

import pytest
from harness import Box

WATCHDOG_S = 180


@pytest.fixture(autouse=True)
def watchdog():
    """Every wait should have a deadline of its own. This fails a test that is stuck in one that has not."""

    def bark(*_):
        pytest.fail(f"still running after {WATCHDOG_S} s")

    signal.signal(signal.SIGALRM, bark)
    signal.setitimer(signal.ITIMER_REAL, WATCHDOG_S, 30)  # It repeats, since cleaning up may be stuck too.
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.fixture
def box():
    made = Box()
    yield made
    made.close()
    assert "Traceback" not in made.log


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A state folder for tests that call the modules directly."""
    monkeypatch.setenv("MINI_HOME", str(tmp_path))
    return tmp_path
