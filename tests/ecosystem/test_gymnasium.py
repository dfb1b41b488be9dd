"""Gymnasium's vector wrappers, on our batch and on Gymnasium's own loop over single games."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector

import zoo_bridge as zb
from tests.ecosystem.games import Drawn, episode_totals
from tests.wrappers.games import PUSH

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GAME = Drawn(1, action=PUSH)


@pytest.fixture
def twins():
    """Two copies, batched by us and by Gymnasium. In 1.2, a dropped wrapper closes its batch."""
    return zb.to_vector(GAME, 2), SyncVectorEnv([lambda: zb.to_gymnasium(GAME)] * 2)


def play(venv, steps=20):
    venv.reset(seed=1)
    actions = np.random.default_rng(0).uniform(0, 1, (steps, venv.num_envs, 2)).astype(np.float32)
    return [venv.step(action) for action in actions]


@pytest.mark.parametrize(
    "wrap",
    [
        vector.NormalizeObservation,
        vector.NormalizeReward,
        vector.FlattenObservation,
        vector.ClipAction,
        lambda venv: vector.RescaleAction(venv, np.float32(0), np.float32(1)),
        lambda venv: vector.RescaleObservation(venv, np.float32(-1), np.float32(1)),
        lambda venv: vector.ClipReward(venv, 0, 1),
    ],
)
def test_a_wrapper_gives_the_same_on_both(twins, wrap):
    for ours, theirs in zip(*(play(wrap(venv)) for venv in twins), strict=True):
        for found, expected in zip(ours[:4], theirs[:4], strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_episode_statistics(twins):
    infos = [step[4] for step in play(vector.RecordEpisodeStatistics(twins[0]))]
    for slot, expected in enumerate(episode_totals(GAME, [1, 2], 3)):
        ends = [info["episode"] for info in infos if "episode" in info and info["_episode"][slot]]
        found = [(end["r"][slot], end["l"][slot]) for end in ends[:3]]
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_infos_as_a_list(twins):
    ours, theirs = (play(vector.DictInfoToList(venv)) for venv in twins)
    for step, twin in zip(ours, theirs, strict=True):
        for info, expected in zip(step[4], twin[4], strict=True):
            assert info.keys() - {"active"} == expected.keys()
            np.testing.assert_allclose(info["actions"]["zoe"], expected["actions"]["zoe"])


def test_final_observations_as_a_list_of_infos(twins):
    same_step = vector.DictInfoToList(zb.to_vector(GAME, 2, AutoresetMode.SAME_STEP))
    ours, theirs = (
        next(step for step in play(venv) if step[2][0] or step[3][0])
        for venv in (same_step, twins[1])
    )
    np.testing.assert_allclose(ours[4][0]["final_obs"], theirs[0][0], rtol=1e-6)
    assert ours[4][0]["final_info"]["seat"] == 0


def test_the_checker_accepts_the_single_game():
    check_env(zb.to_gymnasium(Drawn(1, masks=True)), skip_render_check=True)
