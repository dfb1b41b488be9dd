"""What the release stored still opens, and goes on as it did there."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO

import zoo_bridge as zb
from tests.released import recording
from tests.released.recording import MODELS, READINGS, RUNS, flattened, predictions, updates
from tests.wrappers.games import Toy
from zoo_bridge.selfplay import Population
from zoo_bridge.training import Run, train
from zoo_bridge.wrappers import load_statistics

V1 = Path(__file__).parent / "v1"
RECORDED = json.loads((V1 / "readings.json").read_text())


def assert_as_recorded(reading, name):
    found = flattened(reading)
    assert found.keys() == RECORDED[name].keys()
    for path, values in RECORDED[name].items():
        close = [pytest.approx(x, rel=1e-4, abs=1e-5) if type(x) is float else x for x in values]
        assert found[path] == close, path


@pytest.mark.parametrize("name", [name for name in RECORDED if name != "state opponents"])
def test_a_file_gives_what_it_gave_the_release(name):
    assert_as_recorded(READINGS[name](V1), name)


def test_running_opponents_are_found_in_the_pool_or_else_in_the_state():
    pool = Population.load(V1 / "pool")
    env = recording.against(pool)
    for _ in range(2):
        env.set_state(pickle.loads((V1 / "state_opponents.pickle").read_bytes()))
        assert_as_recorded(recording.next_steps(env), "state opponents")
        for name in ("young", "old"):  # the same weights, which the state takes for other policies
            pool.add(name, pool[name], replace=True)

    # Saved again, the state names no class, and still brings back opponents that the pool lost.
    env.set_state(pickle.loads((V1 / "state_opponents.pickle").read_bytes()))
    saved = env.get_state()
    assert b"zoo_bridge.policies" not in pickle.dumps(saved)
    env = recording.against(pool)
    env.set_state(saved)
    assert_as_recorded(recording.next_steps(env), "state opponents")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_in_plain_sb3_and_trains_on(name):
    fused, plain = MODELS[name]
    model = plain.load(V1 / f"{name}.zip")
    steps, counted, before = model.num_timesteps, updates(model), predictions(model)
    assert_as_recorded([steps, counted, before], f"model {name}")

    game = Toy((model.observation_space,), (model.action_space,), masks=plain is not PPO)
    venv = zb.to_sb3(game, 2)
    model = fused.load(V1 / f"{name}.zip", venv).learn(1, reset_num_timesteps=False)
    rollout = model.n_steps * venv.num_envs
    assert model.num_timesteps == steps + rollout
    assert updates(model) == counted + rollout // model.batch_size
    assert not np.array_equal(predictions(model)[1], before[1])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_with_its_weights_optimiser_and_statistics(name, tmp_path):
    folder = shutil.copytree(V1 / name, tmp_path / name)
    before = Run.load(folder)
    after = train(RUNS[name][0], folder, before.steps + 1, resume=True, episodes=0)
    assert after.history[:-1] == before.history
    assert after.steps == before.steps + 16 * len(before.history[0].returns)

    old, new = (PPO.load(one / "model_0.zip") for one in (V1 / name, folder))
    assert updates(old) < updates(new) < 2 * updates(old)
    moved = np.abs(new.policy.parameters_to_vector() - old.policy.parameters_to_vector())
    assert 0 < moved.max() < 0.01
    old, new = (load_statistics(one / "statistics_0.safetensors") for one in (V1 / name, folder))
    old, new = flattened(old), flattened(new)
    counts = [path for path in old if "count" in path]
    assert counts
    assert all(sum(new[path]) > sum(old[path]) for path in counts)
