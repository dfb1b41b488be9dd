"""TorchRL collects from `to_parallel` and trains one policy for all agents. Needs `torchrl`.

python examples/ecosystem/with_torchrl.py
"""

import argparse

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import PettingZooWrapper
from torchrl.modules import MLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

import zoo_bridge as zb

# TorchRL puts agent_0, agent_1, ... into one group, "agent".
OBSERVATION = ("agent", "observation")


def make_loss(env):
    inputs = env.observation_spec[OBSERVATION].shape[-1]
    choices = env.full_action_spec[env.action_key].n
    actor = ProbabilisticActor(
        TensorDictModule(MLP(inputs, choices, 2, 64), [OBSERVATION], [("agent", "logits")]),
        in_keys={"logits": ("agent", "logits")},
        out_keys=[env.action_key],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(MLP(inputs, 1, 2, 64), [OBSERVATION], [("agent", "value")])
    loss = ClipPPOLoss(actor, critic)
    keys = ("action", "done", "reward", "terminated", "value")
    loss.set_keys(**{key: ("agent", key) for key in keys})
    loss.make_value_estimator(gamma=0.9, lmbda=0.9)
    return actor, loss


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)

    game = zb.to_parallel("jaxmarl/MPE_simple_spread_v3", numeric_infos=True)
    env = PettingZooWrapper(game, seed=0)
    actor, loss = make_loss(env)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
    losses = []
    sizes = {"frames_per_batch": 250, "total_frames": options.steps}
    for batch in Collector(env, actor, **sizes, auto_register_policy_transforms=True):
        with torch.no_grad():
            loss.value_estimator(batch)
        for _ in range(8):
            terms = loss(batch)
            total = terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]
            optimizer.zero_grad()
            total.backward()
            optimizer.step()
            losses.append(total.item())
        print(f"Reward per step {batch['next', 'agent', 'reward'].mean():.3f}")
    return losses


if __name__ == "__main__":
    main()
