"""Small SB3 learners whose every move is known, and a callback that watches them train."""

import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback

STEPS = 4


def learner(venv, algorithm=MaskablePPO, **options):
    """A model that takes `STEPS` steps to a rollout, and learns nothing unless told to."""
    options = {"learning_rate": 0.0, "batch_size": STEPS * venv.num_envs, "n_epochs": 1, **options}
    small = {"net_arch": [4]}
    return algorithm(
        "MlpPolicy", venv, n_steps=STEPS, policy_kwargs=small, seed=0, device="cpu", **options
    )


def make_bid(model, bid):
    """From now on the model always plays `bid`."""
    with torch.no_grad():
        model.policy.action_net.bias.fill_(-50)[bid] = 50
    return model


class Watcher(BaseCallback):
    """Keeps the info of each finished slot. With `bids`, rollout i is played with `bids[i]`."""

    def __init__(self, bids=()):
        super().__init__()
        self.bids, self.rollout, self.games = bids, 0, []

    def _on_training_start(self):
        self._next_bid()

    def _on_step(self):
        for slot in np.flatnonzero(self.locals["dones"]):
            self.games.append({**self.locals["infos"][slot], "rollout": self.rollout})
        return True

    def _on_rollout_end(self):
        self.rollout += 1
        self._next_bid()

    def _next_bid(self):
        if self.rollout < len(self.bids):
            make_bid(self.model, self.bids[self.rollout])

    def bids_by_opponent(self, rollout=None):
        """For a game of two players: the set of moves that each opponent was seen to make."""
        seen = {}
        for game in self.games:
            if rollout in (None, game["rollout"]):
                moves = game["log"][:, 1 - game["seat"]]
                seen.setdefault(game["opponent_id"], set()).update(moves[moves >= 0].tolist())
        return seen
