"""Ten million steps, with a thousand snapshots through a capped pool."""

import gc

import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.selfplay.bids import BIDS, Bids, pool_of
from tests.support.compiles import counting_compiles
from tests.support.memory import resident_megabytes
from zoo_bridge.policies import JaxPolicy
from zoo_bridge.selfplay import OpponentWrapper
from zoo_bridge.selfplay.matchmaking import make_matchmaker

SNAPSHOT_BYTES = 2**18


def _first_weight(weights, observation, mask, key):
    return weights[0]


def snapshot(index):
    return JaxPolicy(_first_weight, np.full(SNAPSHOT_BYTES // 4, index % BIDS, np.int32))


def memory_in_use():
    """The bytes of the process, and those of its JAX arrays."""
    gc.collect()
    resident = int(resident_megabytes() * 2**20)
    return np.array([resident, sum(array.nbytes for array in jax.live_arrays())])


@pytest.mark.sweep
def test_memory_stays_flat(tmp_path):
    game, copies = Bids(steps=7, at_once=True), 2048
    pool = pool_of(game, max_size=16, **{"0": snapshot(0)})
    venv, matchmaker = zb.to_sb3(OpponentWrapper(game, pool), copies, 0), make_matchmaker("quality")
    actions, marks, played = np.full(copies, 6), [], set()
    venv.reset()
    venv.step(actions)
    with counting_compiles() as compiles:
        for index in range(1, 1001):
            pool.add(str(index), snapshot(index))
            pool.spec.update_prob_list(matchmaker.mixture(pool.spec))
            for _ in range(5):
                _, _, dones, infos = venv.step(actions)
                games = [infos[slot] for slot in np.flatnonzero(dones)]
                names, outcomes = (
                    [one[key] for one in games] for key in ("opponent_id", "outcome")
                )
                assert outcomes == [np.sign(6 - int(name) % BIDS) for name in names]
                matchmaker.record(names, (np.array(outcomes) + 1) / 2)
                played.update(names)
            if index % 100 == 0:
                pool.save(tmp_path)
                marks.append(memory_in_use())
    assert compiles.names == []
    assert len(played) > 990
    assert len(list((tmp_path / "weights").iterdir())) <= 16
    resident, arrays = np.max(marks[-3:], axis=0) - np.max(marks[:3], axis=0)
    print(f"Growth: {resident / 2**20:.1f} MiB resident, {arrays / 2**20:.1f} MiB of arrays")
    # Keeping the snapshots in between would take 700 times their size.
    assert resident < 100 * SNAPSHOT_BYTES
    assert arrays < 4 * SNAPSHOT_BYTES
