"""RLlib's PPO trains one policy for all agents of `to_parallel`. Needs `ray[rllib]`.

python examples/ecosystem/with_rllib.py
"""

import argparse

import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune.registry import register_env

import zoo_bridge as zb


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="jaxmarl/MPE_simple_spread_v3")
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--runners", type=int, default=1, help="processes that collect")
    options = parser.parse_args(arguments)

    ray.init("local", include_dashboard=False)
    register_env("game", lambda _: ParallelPettingZooEnv(zb.to_parallel(options.game)))
    algorithm = (
        PPOConfig()
        .environment("game")
        .env_runners(num_env_runners=options.runners)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .training(train_batch_size_per_learner=500, num_epochs=4)
        .build_algo()
    )
    for _ in range(options.iterations):
        result = algorithm.train()
        episodes, loss = result["env_runners"], result["learners"]["shared"]["total_loss"]
        print(
            f"Return {episodes['episode_return_mean']:.1f} "
            f"in {episodes['episode_len_mean']:.1f} steps, loss {loss:.3f}"
        )
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    main()
