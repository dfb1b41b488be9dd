"""The stateful wrappers as plain float64 NumPy loops, written from their descriptions."""

import numpy as np


class Moments:
    """Recomputed from all samples and the prior, so it shares no formula with the wrapper."""

    def __init__(self):
        self.samples = []

    def read(self):
        samples, count = np.array(self.samples, float), len(self.samples) + 1e-4
        mean = samples.sum(axis=0) / count
        squares = ((samples - mean) ** 2).sum(axis=0) + 1e-4 * (1 + mean**2)
        return {"mean": mean, "var": squares / count, "count": count}

    def normalize(self, value, clip=10):
        moments = self.read()
        return np.clip((value - moments["mean"]) / np.sqrt(moments["var"] + 1e-8), -clip, clip)


class RewardLoop:
    def __init__(self, copies, gamma):
        self.gamma, self.returns, self.moments = gamma, [0.0] * copies, Moments()

    def step(self, rewards, done, stepped=None):
        """The scaled `rewards` `[copies, agents, ...]` of one team."""
        for copy, reward in enumerate(rewards):
            if stepped is None or stepped[copy]:
                kept = self.gamma * self.returns[copy] * (1 - done[copy])
                self.returns[copy] = kept + reward.sum(axis=0)
                self.moments.samples.append(self.returns[copy])
        return rewards / np.sqrt(self.moments.read()["var"] + 1e-8)


class EpisodeLoop:
    """One copy's metrics."""

    def __init__(self):
        self.rewards, self.last, self.total = [], [], 0

    def step(self, reward, done):
        self.rewards.append(np.asarray(reward, float))
        self.total += 1
        length = len(self.rewards)
        if done:
            self.last, self.rewards = self.rewards, []
        nothing = np.zeros(np.shape(reward)[1:])
        return {
            "returned_episode": done,
            "returned_episode_returns": np.atleast_1d(sum((r.sum(0) for r in self.last), nothing)),
            "returned_episode_lengths": len(self.last),
            "timestep": length,
            "total_timestep": self.total,
            "episode_metrics": {
                "episode_return": sum((r.mean(0) for r in self.last), nothing),
                "episode_length": len(self.last),
                "is_terminal_step": done,
            },
        }
