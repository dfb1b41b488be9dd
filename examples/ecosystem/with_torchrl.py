"""TorchRL's PPO trains a policy for each team of simple_tag. Needs the extra `torchrl`.

python examples/ecosystem/with_torchrl.py
"""

import argparse

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.modules import MLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

import zoo_bridge as zb


def make_loss(env, group):
    seen = (group, "observation")
    inputs, choices = env.observation_spec[seen].shape[-1], env.full_action_spec[group, "action"].n
    actor = ProbabilisticActor(
        TensorDictModule(MLP(inputs, choices, 2, 64), [seen], [(group, "logits")]),
        in_keys={"logits": (group, "logits")},
        out_keys=[(group, "action")],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(MLP(inputs, 1, 2, 64), [seen], [(group, "value")])
    by_agent = {"normalize_advantage": True, "normalize_advantage_exclude_dims": [-2]}
    loss = ClipPPOLoss(actor, critic, functional=False, **by_agent).to(env.device)
    keys = ("action", "advantage", "done", "reward", "terminated", "value", "value_target")
    loss.set_keys(**{key: (group, key) for key in keys})
    loss.make_value_estimator(gamma=0.9, lmbda=0.9)
    return loss


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4000, help="of all 128 copies")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)

    env = zb.to_torchrl("jaxmarl/MPE_simple_tag_v3", num_envs=128)
    env.set_seed(0)
    losses = torch.nn.ModuleList(make_loss(env, group) for group in env.group_map)
    policy = TensorDictSequential(*(loss.actor_network for loss in losses))
    optimizer = torch.optim.Adam(losses.parameters(), 3e-3)
    sizes = {"frames_per_batch": 128 * 25, "total_frames": 128 * options.steps}
    for batch in Collector(env, policy, **sizes, auto_register_policy_transforms=True):
        for loss in losses:
            with torch.no_grad():
                loss.value_estimator(batch)
            for part in batch.reshape(-1).chunk(2) * 4:
                terms = loss(part)
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                optimizer.step()
        print(*(f"{group}: {batch['next', group, 'reward'].mean():.2f}" for group in env.group_map))
    return policy


if __name__ == "__main__":
    main()
