"""One game of each suite that `[dev]` lacks, through every checker. The sweep takes all ids."""

import pytest

import zoo_bridge as zb
from tests.conformance.test_every_id import STEPS, prove, train_briefly
from tests.ecosystem.consumers import require
from zoo_bridge.registration import KNOWN_IDS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GAMES = {
    "craftax": "craftax/Craftax-Classic-Symbolic-v1",
    "mujoco_playground": "playground/CartpoleBalance",
    "navix": "navix/Navix-DoorKey-5x5-v0",
    "xminigrid": "xminigrid/MiniGrid-DoorKey-5x5",
}


@pytest.mark.parametrize("package", GAMES)
def test_a_game_passes_the_checkers_and_the_suites_ids_are_registered(package):
    require(package)
    suite = GAMES[package].partition("/")[0]
    assert set(zb.env_ids(suite)) == {one for one in KNOWN_IDS if one.startswith(f"{suite}/")}
    game = zb.make(GAMES[package], max_cycles=STEPS)
    assert prove(game)["frames"]
    assert train_briefly(game) == ""
