"""A fixture for a folder's conftest.py, whose tests use the same few games."""

import pytest

from zoo_bridge.runner.program import _IN_USE

_ALIVE = set()


@pytest.fixture(autouse=True)
def _keep_compiled_code():
    """Adapters over one game object share their program only for as long as it lives."""
    yield
    _ALIVE.update(_IN_USE)
