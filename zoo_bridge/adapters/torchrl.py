"""TorchRL's batched environments, with agents in groups as its multi-agent wrappers have them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from tensordict import TensorDict, TensorDictBase
from torchrl import data
from torchrl.envs import EnvBase

from zoo_bridge.adapters.parallel_vector import ByAgent, ParallelVectorAdapter
from zoo_bridge.core import Env, PyTree
from zoo_bridge.core.env import alike
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.masks import component_sizes
from zoo_bridge.core.spaces import bounds

_FLAGS = ("done", "terminated", "truncated")


class TorchRLAdapter(EnvBase):
    """A game as a `torchrl.envs.EnvBase`; see `zb.to_torchrl`.

    A group holds `observation`, `action`, `reward`, the three flags, `mask` (the agent's next
    action counts) and, where the game has one, `action_mask`. The root holds the flags of whole
    copies, and the global `state` if there is one.

    Attributes:
        group_map: The agents of each group, in the order of its axis of agents.
        adapter: The `to_parallel_vector` environment underneath, for `get_state` and the like.
    """

    def __init__(self, adapter: ParallelVectorAdapter) -> None:
        game, (device,) = adapter.game, adapter.devices
        place = "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"
        super().__init__(device=place, batch_size=[adapter.num_envs])
        self.adapter, self.group_map = adapter, _groups(game)
        self._seed: int | None = None
        masked = adapter._runner.output_shapes.observed.mask
        seen: dict[str, Any] = {}
        actions: dict[str, Any] = {}
        rewards: dict[str, Any] = {}
        flags = dict.fromkeys(_FLAGS, _bools(1))
        for group, agents in self.group_map.items():
            space = game.action_space(agents[0])
            own = {"observation": _spec(game.observation_space(agents[0])), "mask": _bools()}
            if all(agent in masked for agent in agents):
                own["action_mask"] = _bools(sum(component_sizes(space)))
            reward = data.Unbounded(game.reward_space(agents[0]).shape or (1,))
            ends = {flag: _bools(1) for flag in _FLAGS}
            parts = own, {"action": _spec(space)}, {"reward": reward}, ends
            for specs, part in zip((seen, actions, rewards, flags), parts, strict=True):
                specs[group] = data.Composite(part).expand(len(agents))
        if game.state_space is not None:
            seen["state"] = _spec(game.state_space)
        self.observation_spec, self.full_action_spec, self.full_reward_spec, self.full_done_spec = (
            data.Composite(specs).expand(adapter.num_envs).to(place).clone()
            for specs in (seen, actions, rewards, flags)
        )

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.adapter.close()
        super().close(raise_if_closed=raise_if_closed)

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        options = None if chosen is None else {"reset_mask": chosen.reshape(-1)}
        first = self._seen(*self.adapter.reset(self._seed, options))
        self._seed = None
        return first.update(self.full_done_spec.zero())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = {}
        for group, agents in self.group_map.items():
            for agent, action in zip(agents, tensordict[group, "action"].unbind(1), strict=True):
                actions[agent] = action.to_dict() if isinstance(action, TensorDictBase) else action
        observations, rewards, terminated, truncated, infos = self.adapter.step(actions)
        result = self._seen(observations, infos)
        columns = {"reward": rewards, "terminated": terminated, "truncated": truncated}
        for group, agents in self.group_map.items():
            own = result[group]
            for key, values in columns.items():
                own[key] = _stacked(values, agents).reshape(*own.shape, -1)
            own["done"] = own["terminated"] | own["truncated"]
        # A copy is terminated only if no agent was merely cut off.
        cut = _stacked(truncated, self.adapter.possible_agents).any(1, keepdim=True)
        done = own["done"][:, 0].clone()
        return result.update({"done": done, "terminated": done & ~cut, "truncated": cut})

    def _seen(self, observations: ByAgent, infos: ByAgent) -> TensorDictBase:
        seen = TensorDict({}, self.batch_size, self.device)
        for group, agents in self.group_map.items():
            own = {"observation": _stacked(observations, agents)}
            for key, info in (("mask", "active"), ("action_mask", "action_mask")):
                if key in self.observation_spec[group]:
                    own[key] = _stacked({agent: infos[agent][info] for agent in agents}, agents)
            seen[group] = TensorDict(own, [*self.batch_size, len(agents)], self.device)
        if "state" in self.observation_spec:
            seen["state"] = self.adapter.state()
        return seen


def _groups(game: Env) -> dict[str, list[str]]:
    """The teams. Where a team's spaces differ, each of its agents is a group."""
    groups: dict[str, list[str]] = {}
    for team, agents in game.teams.items():
        groups |= {team: list(agents)} if alike(game, agents) else {one: [one] for one in agents}
    return groups


def _stacked(values: Mapping[str, PyTree], agents: list[str]) -> PyTree:
    if isinstance(first := values[agents[0]], dict):
        return {key: _stacked({one: values[one][key] for one in agents}, agents) for key in first}
    return torch.stack([values[agent] for agent in agents], 1)


def _bools(*shape: int) -> data.TensorSpec:
    return data.Categorical(2, shape, dtype=torch.bool)


def _spec(space: Space) -> data.TensorSpec:
    if isinstance(space, Dict):
        return data.Composite({key: _spec(part) for key, part in space.spaces.items()})
    if isinstance(space, Tuple):
        raise UnsupportedError(
            f"A TensorDict has no tuples, so it cannot hold {space}. Use a Dict."
        )
    dtype, (low, high) = getattr(torch, np.dtype(space.dtype).name), bounds(space)
    if isinstance(space, Discrete) and not low:
        return data.Categorical(int(space.n), dtype=dtype)
    if isinstance(space, MultiDiscrete) and not low.any():
        return data.MultiCategorical(space.nvec.tolist(), dtype=dtype)
    if isinstance(space, MultiBinary):
        return data.Binary(shape=space.shape, dtype=dtype)
    if np.isfinite(low).all() and np.isfinite(high).all():
        return data.Bounded(torch.tensor(low), torch.tensor(high), space.shape, dtype=dtype)
    return data.Unbounded(space.shape, dtype=dtype)
