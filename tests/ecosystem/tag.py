"""Judges policies for simple_tag in JaxMARL's own game."""

import jax
import jaxmarl
import numpy as np

COPIES = 2048


def assert_both_sides_have_learned(act):
    """Against the trained other side, each must do far better than random play.

    `act(observations)` gives every agent's actions, from NumPy arrays by agent.
    """
    game, rng = jaxmarl.make("MPE_simple_tag_v3"), np.random.default_rng(0)
    keys, step = jax.random.split(jax.random.key(0), COPIES), jax.jit(jax.vmap(game.step))

    def returns(at_random=()):
        (observations, state), total = jax.vmap(game.reset)(keys), np.zeros(2)
        for _ in range(25):
            actions = jax.tree.map(np.ravel, act(jax.tree.map(np.array, observations)))
            actions |= {agent: rng.integers(5, size=COPIES) for agent in at_random}
            observations, state, rewards, _, _ = step(keys, state, jax.tree.map(np.int32, actions))
            total += [rewards["adversary_0"].mean(), rewards["agent_0"].mean()]
        return total

    predators, prey = returns()
    random_predators, random_prey = returns(game.adversaries)[0], returns(game.good_agents)[1]
    print(f"Predators {predators:.1f}, at random {random_predators:.1f}")
    print(f"Prey {prey:.1f}, at random {random_prey:.1f}")
    assert predators > 2 * random_predators
    assert prey > random_prey + 3
