"""Connect Four against pools of 64 x 64 MLPs, in learner steps per second."""

import itertools

import numpy as np
import torch
from pettingzoo.classic.connect_four.connect_four import raw_env

import zoo_bridge as zb
from benchmarks.payoff_table import untrained_models
from zoo_bridge.bench.contenders import sb3
from zoo_bridge.policies import RandomPolicy, from_sb3
from zoo_bridge.selfplay import OpponentWrapper, Population

COPIES = 256


def against(game, policies):
    pool = Population(game)
    for index, policy in enumerate(policies):
        pool.add(str(index), policy)
    return sb3(OpponentWrapper(game, pool), COPIES)


def in_pettingzoo(models):
    """The usual hand-made wrapper, on the bare game: one `predict` for each reply."""
    env, opponents = raw_env(), itertools.cycle(models)
    moves, opponent = np.random.default_rng(0).random((50, 7)), next(opponents)
    env.reset()

    def play():
        nonlocal opponent
        for preferences in moves:
            env.step(int((preferences * env.observe(env.agent_selection)["action_mask"]).argmax()))
            if not any(env.terminations.values()):
                seen = env.observe(env.agent_selection)
                reply, _ = opponent.predict(seen["observation"], action_masks=seen["action_mask"])
                env.step(int(reply))
            if any(env.terminations.values()):
                env.reset()
                opponent = next(opponents)
        return len(moves)

    return play


def contenders():
    torch.set_num_threads(1)
    game = zb.make("pgx/connect_four")
    models = untrained_models(game, 256)
    policies = [from_sb3(model) for model in models]
    return {
        "PettingZoo with model.predict": lambda: in_pettingzoo(models[:16]),
        "a random opponent": lambda: against(game, [RandomPolicy()]),
        "16 networks": lambda: against(game, policies[:16]),
        "256 networks": lambda: against(game, policies),
    }
