"""Tianshou's DQN learns tic-tac-toe against random play through `to_aec`. Needs `tianshou`.

python examples/ecosystem/with_tianshou.py
"""

import argparse

import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.multiagent.marl import MultiAgentOffPolicyAlgorithm
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.algorithm.random import MARLRandomDiscreteMaskedOffPolicyAlgorithm
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, PettingZooEnv
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step

import zoo_bridge as zb


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)

    # Tianshou looks for masks in the observation only. With strict, an illegal move would raise.
    game = zb.wrappers.MaskInObservation(zb.make("pgx/tic_tac_toe"))
    env = PettingZooEnv(zb.to_aec(game, strict=True))
    board, moves = env.observation_space["observation"], env.action_space
    network = Net(state_shape=board.shape, action_shape=moves.n, hidden_sizes=[128, 128])
    policy = DiscreteQLearningPolicy(model=network, action_space=moves, eps_training=0.2)
    learner = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), target_update_freq=100)
    opponent = MARLRandomDiscreteMaskedOffPolicyAlgorithm(moves)
    players = MultiAgentOffPolicyAlgorithm(algorithms=[learner, opponent], env=env)

    venv = DummyVectorEnv([lambda: env])
    collector = Collector(players, venv, VectorReplayBuffer(20_000, 1), exploration_noise=True)
    collector.reset(gym_reset_kwargs={"seed": 0})
    losses = []
    with policy_within_training_step(players.policy):
        for _ in range(options.steps // 10):
            collector.collect(n_step=10)
            losses += players.update(collector.buffer, 64).get_loss_stats_dict().values()
    returns = Collector(players, venv).collect(n_episode=100, reset_before_collect=True).returns
    print(f"Mean return against random play: {returns[:, 0].mean():.2f}")
    return losses, returns


if __name__ == "__main__":
    main()
