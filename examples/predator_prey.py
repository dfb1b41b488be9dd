"""Predators and prey take turns to train, each against a pool of the other's snapshots.

python examples/predator_prey.py --rounds 8
"""

import argparse

import jax.numpy as jnp
import torch

import zoo_bridge as zb
from zoo_bridge.fused import FusedPPO
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population, SelfPlayCallback, evaluate

PREDATORS, PREY = "adversary", "agent"  # the game's names for its sides, in its order


def caught_or_escaped(returns, seat):
    """The predators win if they touch the prey at all. Its own return is never above theirs."""
    return jnp.where((returns[0] > 0) == (seat == 0), 1, -1)


def make_learner(env, slots, seed):
    # On rewards of 10 a touch, the critic's loss would use up all of the clipped gradient.
    env = zb.wrappers.NormalizeVecReward(env, gamma=0.9)
    venv = zb.to_sb3(env, num_envs=max(1, slots // len(env.agents)))
    return FusedPPO(
        "MlpPolicy",
        venv,
        n_steps=25,
        batch_size=5 * venv.num_envs,
        n_epochs=3,
        learning_rate=2e-3,
        gamma=0.9,
        gae_lambda=0.9,
        ent_coef=0.01,
        policy_kwargs={"activation_fn": torch.nn.ReLU},
        seed=seed,
        device="cpu",
    )


def train(game, rounds, steps, slots, seed):
    """Each side's pool, with a snapshot from each round."""
    pools = {side: Population(game, side) for side in (PREDATORS, PREY)}
    for pool in pools.values():
        pool.add("random", RandomPolicy())
    turns = {}
    for side, other in ((PREDATORS, PREY), (PREY, PREDATORS)):
        env = OpponentWrapper(game, {other: pools[other]}, outcome=caught_or_escaped)
        callback = SelfPlayCallback(pools[side], every=steps, opponents=pools[other])
        turns[side] = make_learner(env, slots, seed), callback
    for number in range(1, rounds + 1):
        for side, (model, callback) in turns.items():
            model.learn(steps, callback, reset_num_timesteps=False)
            print(f"Round {number}: {side} won {callback.win_rate:.0%} of its last games")
    return pools


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=96_000, help="for each side in each round")
    parser.add_argument("--slots", type=int, default=192, help="agents that learn at once")
    parser.add_argument("--episodes", type=int, default=4000, help="for the final table")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)  # more threads only slow networks this small

    game = zb.make("jaxmarl/MPE_simple_tag_v3", max_cycles=25)
    pools = train(game, options.rounds, options.steps, options.slots, options.seed)
    catches = {}
    for hunter in ("random", pools[PREDATORS].ids[-1]):
        for hunted in ("random", pools[PREY].ids[-1]):
            predators = {PREDATORS: pools[PREDATORS][hunter]}
            result = evaluate(
                game, pools[PREY][hunted], predators, options.episodes, outcome=caught_or_escaped
            )
            low, high = result.loss_interval
            catches[hunter, hunted] = result.loss_rate
            # The prey also pays for leaving the arena, so only its return shows all that it learnt.
            print(
                f"Predators {hunter} catch prey {hunted} in {result.loss_rate:.1%} of games "
                f"({low:.1%} to {high:.1%}), and the prey's return is {result.mean_return:.1f}"
            )
    return catches


if __name__ == "__main__":
    main()
