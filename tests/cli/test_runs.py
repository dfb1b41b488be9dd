"""Seeds and their curves, fixed pools, and warm starts."""

import contextlib
import csv
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo_bridge as zb
from tests.cli.games import ODD_NAME, SMALL, Agree, assert_same, contents, lose, stop_at_once
from tests.league.players import Remote, playing
from zoo_bridge.fused import GridCNN
from zoo_bridge.league import nash_conv
from zoo_bridge.policies import from_sb3
from zoo_bridge.selfplay import Population
from zoo_bridge.storage.tables import printable
from zoo_bridge.training import Run, load_runs, train
from zoo_bridge.wrappers import FrameStack, load_statistics

GAME = "tests.cli.games:Agree"
V2 = Path(__file__).parents[1] / "experiments" / "v2"


def curves(run):
    with open(run.folder / "curves" / "progress.csv", newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two seeds, which were stopped within the first and then resumed."""
    folder = tmp_path_factory.mktemp("seeds")
    first, _ = train(
        GAME, folder, 192, seeds=2, episodes=16, progress=lambda _, steps: steps < 100, **SMALL
    )
    assert (first.steps, first.final_scores) == (128, None)
    stopped = [(run.steps, run.final_scores) for run in load_runs(folder)]
    assert stopped == [(128, None), (0, None)]  # a seed that has not begun is not left out
    with open(first.folder / "curves" / "progress.csv", "a") as file:
        file.write("half a row")
    with pytest.warns(UserWarning, match="kept as progress.kept.csv"):
        train(GAME, folder, seeds=2, resume=True)
    return folder


@pytest.fixture
def seeds(trained, shell):
    return Path(shutil.copytree(trained, "seeds"))


def test_each_checkpoint_is_one_row_of_the_curves(trained):
    runs = load_runs(trained)
    assert [(run.settings.seed, run.steps) for run in runs] == [(0, 192), (1, 192)]
    for run in runs:
        rows, steps = curves(run), [checkpoint.steps for checkpoint in run.history]
        assert [int(row["time/game_steps"]) for row in rows] == steps
        score = run.final_scores[0]
        assert float(rows[-1][f"game/{printable(ODD_NAME)}"]) == score.mean_return
        assert score.metrics[ODD_NAME] == score.mean_return > 0
        assert float(rows[-1]["train/value_loss"]) > 0
        assert "eval/win_rate" not in rows[-1]
        events = EventAccumulator(str(run.folder / "curves"), purge_orphaned_data=False).Reload()
        assert [event.step for event in events.Scalars("time/game_steps")] == steps


def test_other_settings_in_a_folder_of_seeds_are_refused(seeds, error_of):
    before = contents(seeds)
    assert "--resume or --overwrite" in error_of(f"train {GAME} --out seeds --seeds 3")
    assert "copies 16, not 8" in error_of(f"train {GAME} --out seeds --resume --seeds 3 --copies 8")
    assert "single run" in error_of(f"train {GAME} --out seeds/seed_0 --resume --seeds 3")
    assert "own source" in error_of(f"train {GAME} --out seeds --overwrite --init seeds/seed_0")
    assert (contents(seeds), len(list(seeds.glob("seed_*")))) == (before, 2)
    path = seeds / "seed_1" / "run.json"
    path.write_text(path.read_text().replace('"gae_lambda": 0.9', '"gae_lambda": 0.5'))
    assert "gae_lambda 0.5, not 0.9" in error_of(f"train {GAME} --out seeds --resume")
    assert "gae_lambda 0.5, not 0.9" in error_of(f"evaluate seeds --game {GAME}")


def test_seeds_stay_equally_long(seeds, error_of):
    before = contents(seeds)
    assert "equally long" in error_of(f"train {GAME} --out seeds --resume --seeds 3 --steps 64")
    assert contents(seeds) == before


@pytest.mark.sweep
def test_seeds_and_steps_are_added_and_then_all_replaced(seeds, result_of):
    done = result_of(f"train {GAME} --out seeds --resume --seeds 3 --steps 256")["seeds"]
    assert [(one["seed"], one["steps"]) for one in done] == [(0, 256), (1, 256), (2, 256)]
    assert result_of(f"evaluate seeds --game {GAME} --against seeds --policy seed_2")["scores"]
    (seeds / "seed_2" / "notes.txt").write_text("mine")
    result_of(f"train {GAME} --out seeds --overwrite --steps 1 --copies 2 --episodes 0")
    kept = sorted(path for path in contents(seeds) if "seed_" in str(path))
    assert kept == [seeds / "seed_0/curves/progress.kept.csv", seeds / "seed_2/notes.txt"]


def test_resuming_mends_each_seed(seeds, error_of, result_of):
    expected = Run.load(seeds / "seed_1").populations["latest"]
    lose("latest", seeds / "seed_1")
    (seeds / "seed_1" / "statistics_0.safetensors").unlink()
    assert "--resume" in error_of(f"evaluate seeds --game {GAME}")
    result_of(f"train {GAME} --out seeds --resume")
    mended = Run.load(seeds / "seed_1").populations
    assert_same(mended["latest"], expected)
    assert (mended.lost, (seeds / "seed_1" / "statistics_0.safetensors").exists()) == ((), True)


def test_seeds_go_on_from_an_init_that_has_moved(seeds):
    options = {"seeds": 2, "episodes": 0, "copies": 16, "ppo": {"n_steps": 4}}
    train(GAME, "tuned", 64, init=seeds / "seed_0", progress=stop_at_once, **options)
    seeds.rename("moved")
    for init, words in [(None, "wherever it is now"), ("moved/seed_1", "other policies")]:
        with pytest.raises(zb.ZooBridgeError, match=words):
            train(GAME, "tuned", seeds=2, init=init, resume=True)
    train(GAME, "tuned", seeds=2, init="moved/seed_0", resume=True)
    found = [(run.steps, run.settings.init) for run in load_runs("tuned")]
    assert found == [(64, "moved/seed_0")] * 2


def test_overwriting_deletes_only_the_runs_own_unchanged_files(seeds, error_of):
    run, line = seeds / "seed_1", f"train {GAME} --copies 16 --ppo n_steps=4 --steps 64 --overwrite"
    shutil.copy(run / "model_0.zip", run / "model_500.zip")
    shutil.copytree(run / "pool_0", run / "pool_2024")
    shutil.copytree(run, seeds / "seed_1_best")
    (run / "curves" / "figure.png").write_bytes(b"mine")
    (run / "config.yaml").write_text("# mine")
    before = contents(seeds)
    assert "seed_1_best" in error_of(f"{line} --out seeds")
    assert "compiled" in error_of(f"{line} --out {run} --ppo optimizer_class=SGD")  # at its update
    assert contents(seeds) == before

    assert train(GAME, run, 64, overwrite=True, episodes=0, **SMALL).steps == 64
    mine = ("model_500", "pool_2024", "figure", "config.yaml")
    kept = {path: data for path, data in before.items() if any(one in str(path) for one in mine)}
    assert kept.items() <= contents(seeds).items()
    assert len(list(run.glob("pool_0/weights/*"))) == 1


@pytest.mark.parametrize("name", ["curves/progress.csv", "config.yaml", "curves", "pool_0", "."])
def test_nothing_is_written_through_a_link(name, seeds):
    link, outside = seeds / "seed_1" / name, Path("outside").resolve()
    outside.mkdir()
    link.rename(outside / "mine")
    link.symlink_to(outside / "mine")
    before = contents(outside)
    with pytest.raises(zb.ZooBridgeError) if link.is_dir() else contextlib.nullcontext():
        train(GAME, seeds, 256, seeds=2, resume=True)
    assert contents(outside) == before


@pytest.mark.parametrize("name", ["seeds", "response", "walk"])
def test_a_run_of_version_2_goes_on_and_can_then_be_replaced(name, result_of):
    before = load_runs(shutil.copytree(V2 / name, "run"))
    steps = before[0].steps + before[0].settings.rollout
    game = V2 / "walk.py:Walk" if name == "walk" else "zoo/matrix"
    result_of(f"train --out run --resume --steps {steps}", game)
    for old, new in zip(before, load_runs("run"), strict=True):
        assert (new.history[:-1], new.steps) == (old.history, steps)
    assert not list(Path("run").rglob("*.kept*"))
    train(GAME, "run", 1, overwrite=True, episodes=0, **SMALL)
    assert len(list(Path("run").rglob("*.safetensors"))) == 2  # statistics and one policy


def test_a_model_that_is_copied_out_of_its_run_plays_as_the_run_does(seeds):
    run, seen = Run.load(seeds / "seed_0"), np.float32([6])
    shipped = from_sb3(shutil.copy(run.folder / "model_0.zip", "agent.zip"))
    own = run.populations["latest"].probabilities((), seen, None)
    np.testing.assert_allclose(shipped.probabilities((), seen, None), own, atol=1e-6)
    # Plain SB3 takes normalized observations, as it always has.
    moments = load_statistics(run.folder / "statistics_0.safetensors")["observation"]
    mean, var = (np.ravel(jax.tree.leaves(moments[name])) for name in ("mean", "var"))
    policy = PPO.load("agent.zip").policy
    plain = policy.get_distribution(policy.obs_to_tensor((seen - mean) / var**0.5)[0])
    np.testing.assert_allclose(plain.distribution.probs.detach()[0], own, atol=1e-4)


def test_a_source_brings_the_wrappers_that_the_game_lacks(result_of):
    options = {"episodes": 0, "progress": stop_at_once, **SMALL}
    source = train(FrameStack(zb.make("zoo/matrix"), 2), "stacked", **options)
    for name in ("init", "against"):
        run = train("zoo/matrix", name, **{name: "stacked/model_0.zip"}, **options)
        assert run.recipe == source.recipe
    scored = result_of("evaluate stacked/model_0.zip --game zoo/matrix")
    assert scored["nash_conv"] == nash_conv(source.game, source.populations["latest"])
    with pytest.raises(zb.ZooBridgeError, match="same wrappers"):
        train(FrameStack(zb.make("zoo/matrix"), 3), "other", against="stacked", **options)


def test_an_executor_trains_the_same_seed_without_its_folder(seeds):
    expected = Run.load(seeds / "seed_1")
    weights = expected.populations["latest"]
    shutil.rmtree(expected.folder)
    first, second = train(GAME, seeds, seeds=2, resume=True, executor=(remote := Remote()))
    assert len(remote.tasks) == 1
    assert_same(second.populations["latest"], weights)
    assert second.final_scores == expected.final_scores
    assert len(curves(second)) == len(expected.history)
    assert first.history[0].scores != second.history[0].scores


@pytest.mark.sweep
@pytest.mark.usefixtures("shell")
def test_some_agents_learn_to_follow_a_scripted_partner():
    game = Agree(players=3)
    pool = Population(game)
    pool.add("stubborn", playing(0, 0, 1))
    arguments = {"against": pool, "side": "a,c", "episodes": 32, **SMALL}
    (score,) = train(game, "run", 640, **arguments).final_scores
    assert (score.mean_return > 0.8, score.metrics["choice"] > 1.8) == (True, True)
    assert (score.win_rate, pool.ids) == (None, ("stubborn",))
    with pytest.raises(zb.ZooBridgeError, match=r"stubborn.* again"):
        train(game, "run", resume=True)
    assert train(game, "run", 704, resume=True, against=pool).steps == 704


def test_a_run_keeps_a_copy_of_the_snapshots_that_are_its_partners(seeds, result_of):
    before = contents(seeds)
    train(GAME, "fcp", 64, against="seeds", episodes=0, progress=stop_at_once, **SMALL)
    assert contents(seeds) == before
    runs = load_runs(seeds)
    expected = [f"{run.folder.name}/step_{one.steps}" for run in runs for one in run.history[1:]]
    shutil.rmtree(seeds)
    assert result_of(f"train {GAME} --against seeds --out fcp --resume")["steps"] == 64
    uniform = dict.fromkeys(expected, 1 / len(expected))
    assert Run.load("fcp").opponents[None].mixture == pytest.approx(uniform)
    scores = result_of(f"evaluate fcp --game {GAME} --episodes 16")["scores"]
    assert [(one["side"], one["win_rate"]) for one in scores] == [
        (side, None) for side in (None, "a", "b")
    ]
    assert scores[0]["metrics"][ODD_NAME] == scores[0]["mean_return"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("zoo/matrix --against seeds", "another game"),
        ("zoo/matrix --init seeds", "same spaces"),
        (f"{GAME} --init seeds --ppo net_arch=[4]", "net_arch [8], not [4]"),
        (f"{GAME} --init seeds:random", "no SB3 network"),
        (f"{GAME} --init seeds:step_65", "Did you mean 'step_64'"),
        (f"{GAME} --init nowhere", "not a run"),
        (f"{GAME} --against seeds --side a,b", "leaves no agent"),
        (f"{GAME} --against seeds --side x", "no agent 'x'"),
        (f"{GAME} --against seeds --matchmaker window", "own mixture"),
        (f"{GAME} --set players=1 --against random", "one agent"),
        (f"{GAME} --set players=3 --against seeds", "another game"),
        (f"{GAME} --side a", "needs"),
        (f"{GAME} --seeds 0", "seeds must be"),
    ],
)
def test_a_source_that_does_not_fit_is_one_line(line, words, seeds, error_of):
    assert words in error_of(f"train {line} --out run")
    assert list(Path().iterdir()) == [seeds]


def test_a_warm_start_has_the_sources_actor_statistics_and_critic(seeds):
    source, arguments = Run.load(seeds / "seed_1"), {"episodes": 0, "progress": stop_at_once}
    run = train(Agree(players=3), "run", init=seeds, seed=1, **arguments)
    assert_same(run.populations["latest"], source.populations["latest"])
    critics = (PPO.load(one.folder / "model_0.zip").policy.value_net for one in (run, source))
    np.testing.assert_array_equal(*(critic.weight.detach() for critic in critics))
    run = train(GAME, "early", init=f"{source.folder}/pool_0:step_64", **arguments)
    assert_same(run.populations["latest"], source.populations["step_64"])
    shutil.rmtree(seeds)
    assert train(GAME, "early", resume=True, progress=stop_at_once).settings.normalize


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["zip", "lstm", "cnn", "continuous", "VecNormalize"])
def test_the_network_follows_a_model_from_sb3(kind, tmp_path):
    game = zb.make("gymnax/Pendulum-v1" if kind == "continuous" else "gymnax/Catch-bsuite")
    venv, options = zb.to_sb3(game, 2), {"net_arch": [5, 6]}
    if kind == "cnn":
        options["features_extractor_class"] = GridCNN
        options["features_extractor_kwargs"] = {"features_dim": 7, "channels": [2, 3]}
    if kind == "lstm":
        options |= {"lstm_hidden_size": 9, "n_lstm_layers": 2}
        model = RecurrentPPO("MlpLstmPolicy", venv, 0.05, 8, 16, policy_kwargs=options)
    else:
        venv = VecNormalize(venv) if kind == "VecNormalize" else venv
        model = PPO("MlpPolicy", venv, 0.05, 8, 16, policy_kwargs=options)
    model.learn(16).save(tmp_path / "model.zip")
    init = model if kind == "VecNormalize" else tmp_path / "model.zip"
    run = train(game.name, tmp_path / "run", init=init, copies=2, episodes=0, progress=stop_at_once)
    seen = np.asarray(game.reset(jax.random.key(0))[1].observation[game.agents[0]])
    ours, theirs = (
        policy.forward(policy.initial_memory(), seen)
        for policy in (run.populations["latest"], from_sb3(model))
    )
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), ours, theirs)
    assert train(game.name, run.folder, 1, resume=True).steps == 64


@pytest.mark.sweep
def test_another_algorithms_network_is_refused(tmp_path):
    model = DQN("MlpPolicy", zb.to_sb3("gymnax/CartPole-v1", 1), buffer_size=10)
    with pytest.raises(zb.ZooBridgeError, match="not a network that train builds"):
        train("gymnax/CartPole-v1", tmp_path / "run", init=model)
    assert not list(tmp_path.iterdir())


@pytest.mark.sweep
def test_unequal_sides_with_a_league_as_the_source(result_of, error_of):
    game = "zoo/matrix --set payoffs=[[0,-1,0],[1,0,1]]"
    small = "--copies 16 --ppo n_steps=4 --ppo learning_rate=0.03 --steps 640 --episodes 64"
    result_of(f"league {game} --oracle ppo --iterations 1 --timesteps 1 --episodes 8 --out league")
    both = result_of(f"train {game} {small} --init league --against random --out both")
    assert both["sides"] == ["player_0", "player_1"]
    rows = result_of(f"train {game} {small} --against both/pool_1:latest --out rows")
    assert (rows["sides"], rows["after"][0]["mean_return"] > -0.1) == (["player_0"], True)
    assert [one["side"] for one in result_of("evaluate rows")["scores"]] == ["player_0"]
    assert "no policies for ['player_1']" in error_of(
        f"train {game} --against rows --side player_0"
    )
    assert json.loads(Path("rows/against_0/manifest.json").read_text())["side"] == "player_1"
