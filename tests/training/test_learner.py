"""The defaults that follow from the kind of game, and the shaped reward."""

import numpy as np
import pytest

import zoo_bridge as zb
from tests.adapters.games import Clock
from zoo_bridge.fused import FusedPPO
from zoo_bridge.pools import GameRecipe
from zoo_bridge.training.defaults import default_settings
from zoo_bridge.training.games import for_training, learnable_recipes, offers_shaping
from zoo_bridge.training.learner import ShapingSchedule


@pytest.mark.parametrize(
    ("game", "options", "expected"),
    [
        ("gymnax/CartPole-v1", {}, ("local", "mlp", False, 0)),
        ("jaxmarl/MPE_simple_spread_v3", {}, ("local", "mlp", True, 0)),
        ("jaxmarl/HeuristicEnemySMAX", {"scenario": "3m"}, ("global", "mlp", True, 0)),
        ("jaxmarl/overcooked", {"layout": "coord_ring"}, ("local", "mlp", True, 0.6)),
        ("jaxmarl/overcooked", {"shaped_reward_weight": 0.5}, ("local", "mlp", True, 0)),
        ("jaxmarl/overcooked", {"shaped_reward_weight": 0}, ("local", "mlp", True, 0)),
        ("pgx/tic_tac_toe", {}, ("local", "mlp", False, 0)),
        ("pgx/othello", {}, ("local", "cnn", False, 0)),
    ],
)
def test_defaults_follow_from_the_kind_of_game(game, options, expected):
    chosen = default_settings(learnable_recipes(GameRecipe.for_game(game, options))[-1].env)
    assert (chosen.critic, chosen.network, chosen.ignore_inactive, chosen.shaping) == expected


class Hinting(Clock):
    def _timestep(self, state, actions, key):
        timestep = super()._timestep(state, actions, key)
        return timestep.replace(agent_info={"shaped_reward": np.float32([100, 200])})


def test_a_shaped_reward_fades_out_and_never_counts_in_the_returns():
    game = Hinting()
    assert offers_shaping(game)
    shaped = for_training(game, 0.9, shaped=True).env.env  # without the normalizers
    venv = zb.to_sb3(shaped, 2)
    model = FusedPPO("MlpPolicy", venv, n_steps=2, batch_size=8, n_epochs=1, gamma=0.0)
    progress = iter([0, 0.25, 0.75])
    fading = ShapingSchedule(progress.__next__, span=0.5)
    for weight in (1, 0.5, 0):
        buffer = model.learn(1, fading, reset_num_timesteps=False).rollout_buffer
        own = buffer.actions[..., 0] + 10 * (buffer.observations[..., 0] + 1)
        np.testing.assert_allclose(buffer.rewards - own, [[100 * weight, 200 * weight] * 2] * 2)
    assert 0 < max(episode["r"] for episode in model.ep_info_buffer) <= 108
