"""`zoo-bridge export` writes what a stored source plays."""

import numpy as np
from sb3_contrib import MaskablePPO

import zoo_bridge as zb
from tests.cli.conftest import result_of, shell  # noqa: F401
from tests.export.episodes import assert_plays_alike
from tests.export.player import run_file
from tests.policies import models
from tests.suites.pettingzoo.games import Heap
from zoo_bridge import wrappers
from zoo_bridge.fused import FusedPPO
from zoo_bridge.policies import RandomPolicy, from_sb3
from zoo_bridge.selfplay import OpponentWrapper, Population
from zoo_bridge.training import Run


def test_a_run_is_exported_with_its_statistics(shell, result_of):  # noqa: F811
    result_of("train gymnax/Pendulum-v1 --steps 32 --copies 4 --episodes 4 --normalize --out run")
    ports = result_of("export run")
    assert ports["inputs"] == {"observation": "float32[batch, 3]"}
    run = Run.load("run")
    assert_plays_alike("agent.onnx", run.game, run.populations["latest"])
    assert "--overwrite" in shell("export run").err
    assert "another game" in result_of("export run --set g=5 --overwrite")["notes"][0]


def test_a_pool_needs_the_name_of_one_policy(shell, result_of):  # noqa: F811
    game = wrappers.FlattenObservation(zb.make("pgx/tic_tac_toe"))
    pool = Population(game)
    pool.add("random", RandomPolicy())
    pool.add("net", models.build(MaskablePPO, zb.to_sb3(OpponentWrapper(game, pool), 1)))
    pool.save("pool")
    status, _, err = shell("export pool")
    assert status == 1
    assert "--policy" in err
    ports = result_of("export pool --policy net --out files/net.onnx")
    assert ports["inputs"] == {
        "observation": "bool[batch, 3, 3, 2]",
        "action_mask": "bool[batch, 9]",
    }
    assert_plays_alike("files/net.onnx", game, pool["net"], steps=9)


def test_a_saved_model_brings_its_wrappers_to_the_bare_game(result_of):  # noqa: F811
    stack = wrappers.FrameStack(wrappers.FlattenObservation(zb.make("gymnax/Catch-bsuite")), 2)
    model = models.build(FusedPPO, zb.to_sb3(stack, 1))
    model.save("model.zip")
    result_of("export model.zip --game gymnax/Catch-bsuite")
    assert_plays_alike("agent.onnx", stack, from_sb3(model), steps=8)


def test_a_python_game_gives_a_file_for_its_own_observations(tmp_path):
    game = zb.wrap(Heap, teams=[[agent] for agent in Heap.possible_agents])
    pool = Population(game)
    pool.add("random", RandomPolicy())
    model = models.build(MaskablePPO, zb.to_sb3(OpponentWrapper(game, pool), 1))
    zb.policies.export_onnx(model, tmp_path / "heap.onnx")
    seen, masks = models.draw(game.observation_space("ann")), np.tri(8, 4, dtype=bool)
    (result,) = run_file(tmp_path / "heap.onnx", [[{"observation": seen, "action_mask": masks}]])
    expected = model.predict(seen, action_masks=masks, deterministic=True)[0]
    np.testing.assert_array_equal(result["action"], expected)
