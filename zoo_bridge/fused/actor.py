"""An SB3 policy as the compiled rollout calls it: for all slots at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from zoo_bridge.core.masks import blanket_mask
from zoo_bridge.core.node import Node, PyTree
from zoo_bridge.policies.sb3.live import read_live
from zoo_bridge.policies.sb3.translation import translate
from zoo_bridge.runner.views import Sight


class Choice(NamedTuple):
    """What SB3's buffer keeps of a decision, beside the observation."""

    action: Array  # a Gaussian draw as it fell, before it was clipped to the space
    mask: Array | None


class Actor(Node):
    """The present weights of a PPO policy. One that cannot be translated is refused."""

    data_fields = ("network",)

    def __init__(self, policy: Any, masked: bool) -> None:
        self.network = translate(read_live(policy, 0.0), None, deterministic=False)
        self.space = policy.action_space
        self.masked = masked

    def __call__(self, sight: Sight, key: Array) -> tuple[PyTree, Choice]:
        slots = len(sight.active)
        outputs = jax.vmap(lambda seen: self.network.forward((), seen)[1])(sight.observation)
        if "std" in outputs:
            mean = outputs["mean"]
            drawn = mean + outputs["std"] * jax.random.normal(key, mean.shape, mean.dtype)
            drawn = drawn.reshape(slots, *self.space.shape)
            return jnp.clip(drawn, self.space.low, self.space.high), Choice(drawn, None)
        mask = sight.mask if self.masked else None
        if self.masked and mask is None:
            mask = blanket_mask(self.space, sight.active)
        action = jax.vmap(self.network.choose)(outputs, mask, jax.random.split(key, slots))
        return action, Choice(action, mask)
