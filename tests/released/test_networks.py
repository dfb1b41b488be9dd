"""The networks in a release's pools make the moves that they made there."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.released.networks import SPACES, moves
from zoo_bridge.selfplay import Population

FOLDER = Path(__file__).parent / "v2" / "networks"
RECORDED = json.loads((FOLDER / "moves.json").read_text())


@pytest.mark.parametrize("name", SPACES)
def test_they_play_as_they_did_also_after_another_save(name, tmp_path):
    Population.load(FOLDER / name).save(tmp_path)
    for folder in (FOLDER / name, tmp_path):
        pool = Population.load(folder)
        assert list(pool) == list(RECORDED[name])
        for label, expected in RECORDED[name].items():
            found = moves(pool[label], SPACES[name][0])
            np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0, err_msg=label)
