"""Plays random legal games in PettingZoo's standard loop, on a game from its registry.

python examples/ecosystem/with_pettingzoo.py --game pgx/connect_four
"""

import argparse

import pettingzoo

import zoo_bridge  # noqa: F401  (registers the games)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="pgx/connect_four")
    parser.add_argument("--games", type=int, default=100)
    options = parser.parse_args(arguments)

    env = pettingzoo.make("aec", options.game)
    totals = dict.fromkeys(env.possible_agents, 0.0)
    for seed in range(options.games):
        env.reset(seed=seed)
        for agent in env.agent_iter():
            _, reward, terminated, truncated, info = env.last()
            totals[agent] += reward
            if terminated or truncated:
                env.step(None)
            else:
                env.step(env.action_space(agent).sample(info.get("action_mask")))
    print(f"Total rewards: {totals}")
    return totals


if __name__ == "__main__":
    main()
