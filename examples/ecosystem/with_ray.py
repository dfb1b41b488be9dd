"""Grows a league whose responses are trained, and whose payoffs are played, on a Ray cluster.

python examples/ecosystem/with_ray.py --address auto
"""

import argparse

from zoo_bridge.league import SB3Oracle, psro
from zoo_bridge.league.ray import RayExecutor


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", default="auto", help="host:port, auto or local")
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--steps", type=int, default=50_000, help="for each response")
    options = parser.parse_args(arguments)

    with RayExecutor(options.address) as executor:
        return psro(
            "zoo/kuhn_poker",
            options.iterations,
            oracle=SB3Oracle(timesteps=options.steps),
            episodes=10_000,
            executor=executor,
            progress=lambda league: print(f"NashConv {league.history[-1].nash_conv:.3f}"),
        )


if __name__ == "__main__":
    main()
