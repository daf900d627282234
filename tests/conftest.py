import pytest
from harness import Box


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
