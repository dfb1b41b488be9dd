"""skrl's MAPPO trains a network for each agent of simple_tag. Needs `skrl`.

python examples/ecosystem/with_skrl.py
"""

import argparse

from skrl.envs.wrappers.torch import wrap_env
from skrl.utils.runner.torch import Runner

import zoo_bridge as zb


def network(kind, seen, output):
    layers = {"name": "net", "input": seen, "layers": [64, 64], "activations": "tanh"}
    return {"class": kind, "network": [layers], "output": output}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4000, help="of all 128 copies")
    options = parser.parse_args(arguments)

    env = wrap_env(zb.to_parallel_vector("jaxmarl/MPE_simple_tag_v3", 128), "pettingzoo")
    policy = network("CategoricalMixin", "OBSERVATIONS", "ACTIONS")
    value = network("DeterministicMixin", "STATES", "ONE")
    mappo = {"class": "MAPPO", "rollouts": 26, "learning_epochs": 4, "discount_factor": 0.9}
    mappo |= {"learning_rate": 3e-3, "value_preprocessor": "RunningStandardScaler"}
    # skrl 2.1 refuses its own empty default for this.
    mappo["learning_rate_scheduler_kwargs"] = {agent: {} for agent in env.possible_agents}
    settings = {
        "seed": 0,
        "models": {"separate": True, "policy": policy, "value": value},
        "memory": {"class": "RandomMemory", "memory_size": -1},
        "agent": {**mappo, "experiment": {"write_interval": 0, "checkpoint_interval": 0}},
        "trainer": {"class": "SequentialTrainer", "timesteps": options.steps, "headless": True},
    }
    runner = Runner(env, settings)
    runner.run()
    return runner.agent


if __name__ == "__main__":
    main()
