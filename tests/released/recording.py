"""The files that a release stores, and what is read from each of them.

The tests read them with today's code, and must find what the release itself found. To pin a new
release, run this file with that release on the path: `python recording.py FOLDER`.
"""

import functools
import json
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO

import zoo_bridge as zb
from zoo_bridge import wrappers
from zoo_bridge.fused import FusedMaskablePPO, FusedPPO
from zoo_bridge.league import League, nash_conv, payoff_table
from zoo_bridge.league.table import attached
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population
from zoo_bridge.training import Run, train

TESTS = Path(__file__).parents[1]
LEDUC = "zoo/leduc_poker"
_UNEQUAL_SIDES = {"payoffs": [[0, -1, 0], [1, 0, 1]], "rounds": 2}
_SMALL = {"n_steps": 8, "batch_size": 16, "n_epochs": 1}


def against(pool):
    return zb.to_sb3(wrappers.NormalizeVecReward(OpponentWrapper(zb.make(LEDUC), pool)), 8)


def _stack():
    game = wrappers.FrameStack(zb.make("zoo/matrix", rounds=5), 2)
    return wrappers.NormalizeVecReward(wrappers.RunningNormalizeObservation(game))


# Each is built from the folder of the files.
ADAPTERS = {
    "opponents": lambda folder: against(Population.load(folder / "pool")),
    "stack": lambda folder: zb.to_vector(_stack(), 2),
    "gymnax": lambda folder: zb.to_vector("gymnax/CartPole-v1", 2),
    "jaxmarl": lambda folder: zb.to_parallel("jaxmarl/MPE_simple_spread_v3"),
    "pgx": lambda folder: zb.to_aec("pgx/tic_tac_toe"),
}
MODELS = {"fused": (FusedPPO, PPO), "fused_maskable": (FusedMaskablePPO, MaskablePPO)}
RUNS = {
    "shared_policy": ("jaxmarl/MPE_simple_spread_v3", {"options": {"max_cycles": 4}}),
    "self_play": ("zoo/matrix", {"options": _UNEQUAL_SIDES, "matchmaker": "pfsp_hard"}),
}


def next_steps(env, count=4):
    """Observations, rewards and ends, under actions that depend on nothing but the masks."""
    steps = []
    for number in range(count):
        if hasattr(env, "agent_selection"):
            env.step(int(env.last()[4]["action_mask"].argmax()))
            steps.append([env.agent_selection, *env.last()[:3]])
        elif hasattr(env, "possible_agents"):
            steps.append(env.step(dict.fromkeys(env.agents, number))[:3])
        elif hasattr(env, "step_async"):
            masks = np.array(env.env_method("action_masks"))
            observation, reward, done, infos = env.step((masks * [1, 3, 2]).argmax(axis=1))
            met = [info["opponent_id"] for info, ended in zip(infos, done, strict=True) if ended]
            steps.append([observation, reward, done, met])
        else:
            steps.append(env.step((np.arange(env.num_envs) + number) % 2)[:3])
    return steps


def resumed_state(folder, name):
    env = ADAPTERS[name](folder)
    env.set_state(pickle.loads((folder / f"state_{name}.pickle").read_bytes()))
    return next_steps(env)


def _observations(space):
    values = np.sin(np.arange(3 * np.prod(space.shape))).reshape(3, *space.shape)
    return np.clip(values, space.low, space.high).astype(space.dtype)


def predictions(model):
    seen = model.policy.obs_to_tensor(_observations(model.observation_space))[0]
    chances = model.policy.get_distribution(seen).distribution.probs
    return [chances.detach().numpy(), model.policy.predict_values(seen).detach().numpy()]


def updates(model):
    """The gradient steps that its optimiser has counted."""
    return max(int(state["step"]) for state in model.policy.optimizer.state.values())


def _model(folder, name):
    model = MODELS[name][0].load(folder / f"{name}.zip")
    return [model.num_timesteps, updates(model), predictions(model)]


def pool_contents(pool):
    seen, mask = _observations(pool.observation_space)[0], np.ones(pool.action_space.n, bool)
    chances = {name: pool[name].probabilities((), seen, mask) for name in pool}
    labels = {name: [pool.entry(name).pinned, pool.entry(name).tags] for name in pool}
    return [pool.ids, pool.mixture, labels, chances]


def _table(table):
    return [table.mean, table.column_mean, table.standard_error, table.score, table.count]


def _pool(folder):
    pool = Population.load(folder / "pool", LEDUC)
    return [pool_contents(pool), _table(attached(pool.attachments, "the pool").table)]


def _league(folder):
    league = League.load(TESTS / "league" / "kuhn_league_v1")
    history = [[one.mixtures, one.value, one.nash_conv] for one in league.history]
    return [history, _table(league.table), nash_conv("zoo/kuhn_poker", league.populations)]


def _run(folder, name):
    run = Run.load(folder / name)
    pools = run.populations
    history = [
        [one.steps, one.returns, [score.mean_return for score in one.scores or ()]]
        for one in run.history
    ]
    settings = [getattr(run.settings, name) for name in ("seed", "copies", "shared", "matchmaker")]
    pools = pools.values() if isinstance(pools, dict) else [pools]
    return [run.target, settings, history, [pool_contents(pool) for pool in pools]]


def _each(read, names, kind):
    return {f"{kind} {name}": functools.partial(read, name=name) for name in names}


READINGS = {
    "pool": _pool,
    "league": _league,
    "statistics": lambda folder: wrappers.load_statistics(folder / "statistics.safetensors"),
    **_each(resumed_state, ADAPTERS, "state"),
    **_each(_model, MODELS, "model"),
    **_each(_run, RUNS, "run"),
}


def flattened(reading):
    """A list of values for each path in it."""
    leaves = jax.tree.leaves_with_path(reading)
    return {jax.tree_util.keystr(path): np.ravel(leaf).tolist() for path, leaf in leaves}


def _store(folder):
    pool, network = Population(LEDUC), {"policy_kwargs": {"net_arch": [4]}, "seed": 0, **_SMALL}
    pool.add("random", RandomPolicy(), pinned=True)
    model = FusedMaskablePPO("MlpPolicy", against(pool), learning_rate=0.2, **network)
    for name in ("young", "old"):
        pool.add(name, model.learn(64, reset_num_timesteps=False), tags={"age": name})
    model.save(folder / "fused_maskable")
    pool.spec.update_prob_list({"random": 0.0, "young": 0.4, "old": 0.6})
    payoff_table(LEDUC, pool, 8)
    pool.save(folder / "pool")
    model = FusedPPO("MlpPolicy", zb.to_sb3("gymnax/CartPole-v1", 2), **network)
    model.learn(32).save(folder / "fused")

    for name, build in ADAPTERS.items():
        env = against(pool) if name == "opponents" else build(folder)
        if name == "opponents":
            env.seed(0)
            env.reset()
        else:
            env.reset(seed=0)
        if name == "gymnax":
            env.set_params({"gravity": 3.0})
        next_steps(env, 3)
        (folder / f"state_{name}.pickle").write_bytes(pickle.dumps(env.get_state()))
        if name == "stack":
            wrappers.save_statistics(env.get_statistics(), folder / "statistics.safetensors")

    for name, (game, settings) in RUNS.items():
        ppo = {**_SMALL, "net_arch": [4]}
        train(game, folder / name, 64, seed=3, copies=2, ppo=ppo, episodes=6, **settings)
    for lock in folder.rglob(".*"):
        lock.unlink()


def _record(folder):
    folder.mkdir()
    _store(folder)
    lines = [
        f"{json.dumps(name)}: {json.dumps(flattened(read(folder)), separators=(',', ':'))}"
        for name, read in READINGS.items()
    ]
    (folder / "readings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    _record(Path(sys.argv[1]))
