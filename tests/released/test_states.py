"""A released state brings back the opponents that its pool has lost."""

import pickle
from pathlib import Path

import pytest

import zoo_bridge as zb
from tests.released.evicted import adapter, rewards

pytestmark = pytest.mark.filterwarnings("ignore::zoo_bridge.policies.HostPolicyWarning")


@pytest.fixture(params=["v1", "v2"])
def recorded(request):
    return pickle.loads((Path(__file__).parent / request.param / "evicted.pickle").read_bytes())


def test_our_own_kinds_need_no_trust(recorded):
    (state, expected), venv = recorded["known"], adapter()
    venv.set_state(state)
    assert rewards(venv) == expected


def test_the_users_code_needs_trust(recorded):
    (state, expected), venv = recorded["own"], adapter()
    with pytest.raises(zb.ZooBridgeError, match="trust=True"):
        venv.set_state(state)
    venv.set_state(state, trust=True)
    assert rewards(venv) == expected


def test_hosted_opponents_come_back_with_their_statistics():
    state, expected = pickle.loads((Path(__file__).parent / "v2" / "hosted.pickle").read_bytes())
    venv = adapter()
    venv.set_state(state, trust=True)
    assert rewards(venv) == expected
