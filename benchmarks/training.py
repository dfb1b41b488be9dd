"""PPO here and in its peers, with equal settings, counted in agents' samples per second."""

import contextlib
import functools
import importlib.util
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

import jax
import torch
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import zoo_bridge as zb
from benchmarks.peers import mpe2_spread, through_supersuit
from zoo_bridge.fused import FusedPPO, FusedRecurrentPPO
from zoo_bridge.wrappers import FlattenObservation

OURS, PLAIN, IPPO = "FusedPPO", "PPO", "JaxMARL's IPPO"
WITH_CALLBACKS, RECURRENT = "FusedPPO with callbacks", "FusedRecurrentPPO"
ONE_CORE = "FusedPPO on one core"
THROUGH_SUPERSUIT = "PPO on mpe2 through SuperSuit"


class Settings(NamedTuple):
    copies: int
    steps: int
    minibatches: int
    epochs: int
    rollouts: int  # in one timed call, so that a peer's start does not count for much


def sb3_style(algorithm, venv, settings, policy="MlpPolicy", callback=None, **options):
    samples = settings.steps * venv.num_envs
    options |= {"n_steps": settings.steps, "n_epochs": settings.epochs, "ent_coef": 0.01}
    model = algorithm(policy, venv, batch_size=samples // settings.minibatches, **options)

    def play():
        model.learn(settings.rollouts * samples, callback, reset_num_timesteps=False)
        return settings.rollouts * samples

    return play


def on_adapter(algorithm, game, settings, **options):
    return lambda: sb3_style(algorithm, zb.to_sb3(game, settings.copies), settings, **options)


def on_one_core(build):
    """The same contender, while all threads of the process are held to one core. Linux only."""
    play, cores = build(), os.sched_getaffinity(0)

    def hold(allowed):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), allowed)

    def held():
        hold({min(cores)})
        try:
            return play()
        finally:
            hold(cores)

    return held


def ippo(checkout, name, settings, **config):
    """One of JaxMARL's scripts as it is, but with its logging service and its launcher left out."""
    folder = Path(checkout) / "baselines" / "IPPO"
    silent = types.SimpleNamespace(log=lambda *_: None, main=lambda **_: lambda function: function)
    spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
    script = importlib.util.module_from_spec(spec)
    absent = {"wandb": silent, "hydra": silent, "omegaconf": types.SimpleNamespace(OmegaConf=None)}
    sys.modules.update(absent)
    try:
        spec.loader.exec_module(script)
    finally:
        for module in absent:
            del sys.modules[module]
    config = yaml.safe_load((folder / "config" / f"{name}.yaml").read_text()) | config
    config |= {"NUM_ENVS": settings.copies, "NUM_STEPS": settings.steps, "LR": 3e-4}
    config |= {"NUM_MINIBATCHES": settings.minibatches, "UPDATE_EPOCHS": settings.epochs}
    config["TOTAL_TIMESTEPS"] = settings.rollouts * settings.steps * settings.copies
    train = jax.jit(script.make_train(config))

    def play():
        jax.block_until_ready(train(jax.random.PRNGKey(0)))
        return settings.rollouts * settings.steps * config["NUM_ACTORS"]

    return play


def rejax_ppo(name, settings):
    import gymnax
    from rejax import PPO

    env, params = gymnax.make(name)
    step = env.step

    def step_with_one_flag(*arguments):  # as Gymnax had it when rejax was written
        observation, state, reward, terminated, truncated, info = step(*arguments)
        return observation, state, reward, terminated | truncated, info

    env.step = step_with_one_flag
    algorithm = PPO.create(
        env=env,
        env_params=params,
        num_envs=settings.copies,
        num_steps=settings.steps,
        num_minibatches=settings.minibatches,
        num_epochs=settings.epochs,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh"},
    )
    state = algorithm.init_state(jax.random.PRNGKey(0))

    @jax.jit
    def train(state):
        return jax.lax.fori_loop(
            0, settings.rollouts, lambda _, s: algorithm.train_iteration(s), state
        )

    def play():
        jax.block_until_ready(train(state))
        return settings.rollouts * settings.steps * settings.copies

    return play


def simple_spread(checkout):
    game = zb.make("jaxmarl/MPE_simple_spread_v3", max_cycles=25)
    settings = Settings(copies=128, steps=32, minibatches=6, epochs=4, rollouts=10)
    one = settings._replace(rollouts=1)

    def with_callbacks():
        folder, every = tempfile.TemporaryDirectory(), settings.rollouts * settings.steps
        judge = EvalCallback(zb.to_sb3(game, 16), n_eval_episodes=48, eval_freq=every, verbose=0)
        play = on_adapter(
            FusedPPO, game, settings, callback=[judge, CheckpointCallback(every, folder.name)]
        )()
        play.folder = folder  # it is deleted with the contender
        return play

    found = {
        THROUGH_SUPERSUIT: lambda: sb3_style(PPO, through_supersuit(mpe2_spread(), 128), one),
        PLAIN: on_adapter(PPO, game, one),
        OURS: on_adapter(FusedPPO, game, settings),
        WITH_CALLBACKS: with_callbacks,
        ONE_CORE: lambda: on_one_core(on_adapter(FusedPPO, game, settings)),
    }
    return found | ({IPPO: lambda: ippo(checkout, "ippo_ff_mpe", settings)} if checkout else {})


def overcooked(checkout):
    from jaxmarl.environments import overcooked_layouts

    game = zb.make("jaxmarl/overcooked", layout="cramped_room", shaped_reward_weight=1.0)
    settings = Settings(copies=16, steps=128, minibatches=4, epochs=4, rollouts=20)
    config = {
        "ENV_KWARGS": {"layout": overcooked_layouts["cramped_room"]},
        "REW_SHAPING_HORIZON": 2.5e6,
    }
    found = {OURS: on_adapter(FusedPPO, FlattenObservation(game), settings)}
    found[ONE_CORE] = lambda: on_one_core(found[OURS])
    peer = functools.partial(ippo, checkout, "ippo_ff_overcooked", settings, **config)
    return found | ({IPPO: peer} if checkout else {})


class Embedding(BaseFeaturesExtractor):
    """The layer that JaxMARL has before its GRU."""

    def __init__(self, space):
        super().__init__(space, 128)
        self.linear = torch.nn.Linear(space.shape[0], 128)

    def forward(self, observations):
        return self.linear(observations).relu()


def smax(checkout):
    options = {"see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}
    game = zb.make("jaxmarl/HeuristicEnemySMAX", scenario="2s3z", **options)
    settings = Settings(copies=128, steps=128, minibatches=4, epochs=4, rollouts=1)
    network = {"features_extractor_class": Embedding, "net_arch": [128], "lstm_hidden_size": 128}
    network |= {"shared_lstm": True, "enable_critic_lstm": False, "activation_fn": torch.nn.ReLU}
    ours = on_adapter(
        FusedRecurrentPPO, game, settings, policy="MlpLstmPolicy", policy_kwargs=network
    )
    peer = functools.partial(ippo, checkout, "ippo_rnn_smax", settings)
    return {RECURRENT: ours} | ({IPPO: peer} if checkout else {})


def gymnax_game(name, checkout):
    game = FlattenObservation(zb.make(f"gymnax/{name}"))
    settings = Settings(copies=64, steps=64, minibatches=16, epochs=8, rollouts=5)
    found = {OURS: on_adapter(FusedPPO, game, settings)}
    if importlib.util.find_spec("rejax"):
        found["rejax"] = lambda: rejax_ppo(name, settings)
    if importlib.util.find_spec("sbx"):
        import sbx

        found["SBX"] = on_adapter(sbx.PPO, game, settings._replace(rollouts=1))
    return found


# Each takes the path of a JaxMARL checkout, or None.
RACES = {
    "training/simple_spread": simple_spread,
    "training/overcooked": overcooked,
    "training/smax_2s3z": smax,
    "training/cartpole": functools.partial(gymnax_game, "CartPole-v1"),
    "training/breakout": functools.partial(gymnax_game, "Breakout-MinAtar"),
}


def contenders(race, checkout=None):
    torch.set_num_threads(1)
    return RACES[race](checkout)
