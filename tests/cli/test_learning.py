"""`zoo-bridge train` learns, with no setting but the steps."""

import pytest

from benchmarks.tic_tac_toe import lines_lost
from tests.ecosystem.consumers import require
from zoo_bridge.selfplay import evaluate
from zoo_bridge.training import Run

pytestmark = pytest.mark.learning


def assert_learned(done, least):
    print(done)
    for before, after, bar in zip(done["before"], done["after"], least, strict=True):
        assert before["high"] < bar < after["mean_return"]


@pytest.mark.parametrize(
    ("game", "steps", "least"),
    [
        ("gymnax/CartPole-v1", 5e5, [300]),
        ("gymnax/Pendulum-v1", 4e5, [-600]),
        ("jaxmarl/MPE_simple_speaker_listener_v4", 2e5, [-25]),
        ("jaxmarl/switch_riddle", 1.5e5, [-0.1]),  # it learns not to guess, and no more
        ("jaxmarl/MPE_simple_tag_v3", 3e5, [15, -12]),
    ],
)
def test_the_defaults_learn(game, steps, least, result_of):
    assert_learned(result_of(f"train {game} --steps {steps}"), least)


@pytest.mark.parametrize(
    ("package", "game", "steps", "least"),
    [
        ("flax", "funcenv/CartPole-v1", 5e5, 150),
        ("brax", "brax/inverted_pendulum", 5e5, 500),
        ("navix", "navix/Navix-DoorKey-5x5-v0", 5e5, 0.7),
        ("xminigrid", "xminigrid/MiniGrid-DoorKey-5x5", 5e5, 0.7),
        ("mujoco_playground", "playground/CartpoleBalance", 1e6, 700),
        ("craftax", "craftax/Craftax-Classic-Symbolic-v1", 3e5, 3),
    ],
)
def test_a_game_of_each_single_agent_suite(package, game, steps, least, result_of):
    require(package)
    assert_learned(result_of(f"train {game} --steps {steps}"), [least])


def test_tic_tac_toe_cannot_be_beaten(result_of):
    lost, lines = lines_lost(result_of("train pgx/tic_tac_toe")["folder"])
    assert (lost, lines > 500) == (0, True)


def test_the_prey_escapes_the_final_predators_better_than_a_random_one(result_of):
    run = Run.load(result_of("train jaxmarl/MPE_simple_tag_v3")["folder"])
    predators = {"adversary": run.populations["adversary"]["latest"]}
    random, trained = (
        evaluate(run.game, run.populations["agent"][name], predators)
        for name in ("random", "latest")
    )
    assert trained.return_interval[0] > random.return_interval[1] + 20
