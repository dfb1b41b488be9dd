"""What dicts by agent cost: `to_parallel_vector` beside `to_vector`, on simple_spread."""

import zoo_bridge as zb
from zoo_bridge.bench.contenders import random_actions, vector

COPIES = 256


def parallel_vector(game):
    env = zb.to_parallel_vector(game, COPIES)
    rows = [
        dict(zip(game.agents, row.T.copy(), strict=True)) for row in random_actions(game, COPIES)
    ]
    env.reset(seed=0)

    def play():
        for actions in rows:
            env.step(actions)
        return len(rows) * COPIES

    return play


def contenders():
    game = zb.make("jaxmarl/MPE_simple_spread_v3")
    return {
        "to_vector": lambda: vector(game, COPIES),
        "to_parallel_vector": lambda: parallel_vector(game),
    }
