"""Scores simple_tag's predators against random prey, in JaxMARL's own game."""

import jax
import jaxmarl
import numpy as np

COPIES = 512


def predators_return(act=None):
    """`act(observations)` gives actions by agent, from NumPy arrays. None plays at random."""
    game, rng = jaxmarl.make("MPE_simple_tag_v3"), np.random.default_rng(0)
    keys = jax.random.split(jax.random.key(0), COPIES)
    (observations, state), step, total = jax.vmap(game.reset)(keys), jax.jit(jax.vmap(game.step)), 0
    for _ in range(25):
        actions = {agent: rng.integers(5, size=COPIES) for agent in game.agents}
        if act is not None:
            chosen = act(jax.tree.map(np.array, observations))
            actions |= {agent: np.ravel(chosen[agent]) for agent in game.adversaries}
        observations, state, rewards, _, _ = step(keys, state, actions)
        total += float(rewards["adversary_0"].mean())
    return total
