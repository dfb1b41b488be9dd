"""SB3's callbacks in a run, and the figures by which a run is watched."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.callbacks import BaseCallback

import zoo_bridge as zb
from zoo_bridge._clock import CLOCK
from zoo_bridge.training import Run, train

SMALL = {"copies": 16, "ppo": {"n_steps": 4, "net_arch": [8]}}


class Draw(zb.Env):
    """One step, which pays a random share of the prize whatever is played."""

    agents, data_fields, time_limit = ("ann",), ("prize",), 1

    def __init__(self):
        self.prize = np.float32(1)

    def with_params(self, params):
        return self.replace(prize=np.float32(params["prize"]))

    def observation_space(self, agent):
        return Box(0, 1, (1,), np.float32)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, key):
        return (), self._at(jnp.zeros(1), False)

    def step(self, state, actions, key):
        return (), self._at(self.prize * jax.random.uniform(key, (1,)), True)

    def _at(self, reward, done):
        return zb.TimeStep(
            observation={"ann": jnp.zeros(1)},
            reward=reward,
            terminated=jnp.full(1, done),
            truncated=jnp.zeros(1, bool),
        )


PRIZES = np.zeros(5000, np.float32)  # large, since a printed program might shorten that


class Lookup(Draw):
    def step(self, state, actions, key):
        return (), self._at(jnp.array(PRIZES)[2500 + actions["ann"], None], True)


class Curriculum(BaseCallback):
    def __init__(self, stop_at):
        super().__init__()
        self.stop_at, self.events = stop_at, []

    def _on_training_start(self):
        self.events.append(("start", self.locals["total_timesteps"]))

    def _on_rollout_end(self):
        self.training_env.set_params({"prize": 100})
        self.model.ent_coef = 0.5
        self.logger.record("curriculum/prize", 100)

    def _on_step(self):
        assert len(self.locals["rewards"]) == 16
        return self.num_timesteps != self.stop_at

    def _on_training_end(self):
        self.events.append(("end", self.model.ent_coef))


def test_a_callback_sees_one_training_steers_it_and_stops_it(tmp_path):
    callback = Curriculum(stop_at=208)
    run = train(Draw(), tmp_path, 640, callback=callback, **SMALL)
    assert callback.events == [("start", 640), ("end", 0.5)]
    assert [one.steps for one in Run.load(tmp_path).history] == [0, 64, 128, 192]
    assert run.history[1].returns[0] < 1 < 30 < run.history[2].returns[0]
    assert run.history[2].scores[0].mean_return < 1  # scores are of the game as it was given
    assert "curriculum/prize" in (tmp_path / "curves" / "progress.csv").read_text()
    assert train(Draw(), tmp_path, resume=True).steps == 640
    with pytest.raises(zb.ZooBridgeError, match="SB3 callback"):
        train(Draw(), tmp_path, callback=Curriculum, overwrite=True)
    assert Run.load(tmp_path).steps == 640


def test_the_points_of_a_curve_are_measured_alike_on_fresh_episodes(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")  # not UTF-8, as from a Windows archive
    run = train(Draw(), folder, 640, **SMALL)
    curve = [one.scores[0] for one in run.history]
    assert {score.episodes for score in curve} == {64}
    assert len({score.mean_return for score in curve}) == len(curve) == 11
    assert (run.first_scores[0].episodes, run.final_scores[0].episodes) == (500, 500)


def test_a_game_that_has_changed_is_compiled_again(tmp_path):
    game = Lookup()
    for prize in (1, 2):
        PRIZES[2500:2502] = prize
        run = train(game, tmp_path / str(prize), 64, episodes=8, **SMALL)
        assert run.history[-1].returns[0] == run.final_scores[0].mean_return == prize
    with pytest.raises(zb.ZooBridgeError, match="computes something else"):
        train(game, tmp_path / "1", resume=True)


def test_the_clock_stands_still_while_jax_compiles():
    readings = []

    def traced():
        for _ in range(2):
            jax.jit(lambda: 0)()  # a compilation inside another
            time.sleep(0.01)
            readings.append(CLOCK.now())

    jax.jit(traced)()
    time.sleep(0.01)
    assert readings[0] == readings[1] < CLOCK.now()
