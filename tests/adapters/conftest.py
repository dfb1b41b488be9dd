import pytest

from zoo_bridge.runner.program import _IN_USE


@pytest.fixture(scope="module")
def _programs():
    return set()


@pytest.fixture(autouse=True)
def _keep_compiled_code(_programs):
    """A module's tests use the same few games, which need not compile for each of them."""
    yield
    _programs.update(_IN_USE)
