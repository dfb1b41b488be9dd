"""What CrazyRL's usual six wrappers cost, on continuous simple_spread through `to_vector`."""

import zoo_bridge as zb
from zoo_bridge import wrappers
from zoo_bridge.bench.contenders import vector

COPIES = 256


def contenders():
    game = zb.make("jaxmarl/MPE_simple_spread_v3", continuous_actions=True)
    stack = wrappers.AddIDToObs(wrappers.NormalizeObservation(game))
    stack = wrappers.VecEnv(wrappers.AutoReset(wrappers.LogWrapper(stack)))
    stack = wrappers.NormalizeVecReward(stack, 0.99)
    return {
        "no wrappers": lambda: vector(game, COPIES),
        "six wrappers": lambda: vector(stack, COPIES),
    }
