"""Whole episodes from a vector adapter, and the same from the plain game in a Python loop."""

import dataclasses

import jax
import numpy as np

import zoo_bridge as zb
from tests.selfplay.bids import CARD


@dataclasses.dataclass
class Episode:
    """What one learner agent saw. `observations` has the last one too."""

    copy: int
    observations: list
    actions: list = dataclasses.field(default_factory=list)
    rewards: list = dataclasses.field(default_factory=list)
    info: dict = None

    @property
    def opponent(self):
        return self.info["opponent_id"]

    @property
    def seat(self):
        return int(self.info["seat"])

    def moves_of(self, player):
        return [move for move in self.info["log"][:, player].tolist() if move >= 0]

    @property
    def opposing_moves(self):
        return self.moves_of(1 - self.seat)


class Recorder:
    """Steps copies of a wrapped `Bids` with small random bids, and keeps their episodes."""

    def __init__(self, env, copies=32, seed=0):
        self.venv = zb.to_vector(env, copies, "SameStep")
        self._generator = np.random.default_rng(seed)
        self.reset(seed)

    def reset(self, seed=None):
        observations, _ = self.venv.reset(seed=seed)
        self.running = [Episode(slot, [seen]) for slot, seen in enumerate(observations)]

    def play(self, steps, move=None):
        finished = []
        for _ in range(steps):
            slots = len(self.running)
            moves = self._generator.integers(0, 6, slots) if move is None else np.full(slots, move)
            observations, rewards, terminated, truncated, infos = self.venv.step(moves)
            for slot, episode in enumerate(self.running):
                episode.actions.append(int(moves[slot]))
                episode.rewards.append(float(rewards[slot]))
                if terminated[slot] or truncated[slot]:
                    episode.observations.append(infos["final_obs"][slot])
                    episode.info = {key: value[slot] for key, value in infos["final_info"].items()}
                    finished.append(episode)
                    self.running[slot] = Episode(slot, [])
                self.running[slot].observations.append(observations[slot])
        return finished


_reset = jax.jit(lambda game: game.reset(jax.random.key(0)))
_step = jax.jit(lambda game, state, actions: game.step(state, actions, jax.random.key(0)))
_decide = jax.jit(lambda policy, *seen: policy.step(*seen, jax.random.key(0)))


def assert_replays(game, episode, others):
    """The episode is what the plain game gives, with `others` in the other seats, in order."""
    own = game.agents[episode.seat]
    policies = dict(zip([a for a in game.agents if a != own], others, strict=True))
    memories = {agent: policy.initial_memory() for agent, policy in policies.items()}
    state, now = jax.device_get(_reset(game))
    card = episode.observations[0][CARD]
    state = state._replace(card=card)
    seen = {agent: np.append(now.observation[agent][:CARD], card) for agent in game.agents}
    script, observations, totals = iter(episode.actions), [], []
    returns = np.zeros(len(game.agents))
    while not now.done:
        actions = dict.fromkeys(game.agents, np.int32(0))
        for agent in np.array(game.agents)[now.to_move].tolist():
            if agent == own:
                observations.append(seen[own])
                totals.append(returns[episode.seat])
                actions[own] = np.int32(next(script))
            else:
                asked = policies[agent], memories[agent], seen[agent], now.action_mask[agent]
                memories[agent], actions[agent] = _decide(*asked)
        state, now = jax.device_get(_step(game, state, actions))
        seen, returns = now.observation, returns + now.reward
    np.testing.assert_array_equal(episode.info["log"], state.log)
    np.testing.assert_array_equal(episode.observations, [*observations, seen[own]])
    # What came before the first move is paid with it.
    assert episode.rewards == np.diff([0, *totals[1:], returns[episode.seat]]).tolist()
    np.testing.assert_array_equal(episode.info["raw_returns"], returns)
    lead = returns[episode.seat] - np.delete(returns, episode.seat).max()
    assert episode.info["outcome"] == np.sign(lead)
