"""Self-play, fictitious play and double oracle on poker: one loop with three solvers.

python examples/psro.py --game zoo/leduc_poker --iterations 100 --report leduc.html
"""

import argparse

from zoo_bridge.league import psro, write_report

SOLVERS = {"self-play": "latest", "fictitious play": "uniform", "double oracle": "nash"}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="zoo/kuhn_poker")
    parser.add_argument("--iterations", type=int, default=15)
    parser.add_argument("--oracle", default="exact", help="or an SB3 algorithm, such as PPO")
    parser.add_argument("--report", help="an HTML file for the last of the three")
    options = parser.parse_args(arguments)

    for name, solver in SOLVERS.items():
        league = psro(options.game, options.iterations, oracle=options.oracle, solver=solver)
        last = league.history[-1]
        print(f"{name:16} NashConv {last.nash_conv:z.4f}, first player's value {last.value:z.4f}")
    if options.report:
        write_report(options.report, league)


if __name__ == "__main__":
    main()
