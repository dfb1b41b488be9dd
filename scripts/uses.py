"""What a user does first with each way of installing. install.py runs this outside the checkout."""

import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

import zoo_bridge as zb

COMMAND = Path(sys.executable).with_name("zoo-bridge")


def play(env_id, **options):
    env = zb.to_parallel(env_id, **options)
    env.reset(seed=0)
    observations, *_ = env.step({agent: env.action_space(agent).sample() for agent in env.agents})
    assert all(env.observation_space(agent).contains(seen) for agent, seen in observations.items())
    return env


def command(*arguments):
    """By its module where the program itself belongs to the environment below this one."""
    program = [COMMAND] if COMMAND.exists() else [sys.executable, "-m", "zoo_bridge.cli"]
    subprocess.run([*program, *arguments], check=True, input=b"4\nq\n")  # for `play`


def base():
    from zoo_bridge.league import psro
    from zoo_bridge.policies import RandomPolicy
    from zoo_bridge.selfplay import OpponentWrapper, Population

    play("zoo/rock_paper_scissors")
    aec = zb.to_aec("zoo/kuhn_poker")
    aec.reset(seed=0)
    for _ in aec.agent_iter():
        aec.step(None if aec.last()[2] else 1)
    venv = zb.to_vector("zoo/rock_paper_scissors", 1)
    venv.reset(seed=0)
    assert venv.step(np.array([0, 1]))[1].tolist() == [-1, 1]
    game = zb.make("zoo/rock_paper_scissors")
    pool = Population(game)
    pool.add("random", RandomPolicy())
    pool.save("pool")
    single = zb.to_gymnasium(OpponentWrapper(game, Population.load("pool")))
    single.reset(seed=0)
    assert single.step(0)[4]["opponent_id"] == "random"
    assert len(psro("zoo/kuhn_poker", 1).history) == 2
    command("--help")

    assert not importlib.util.find_spec("torch")
    for extra, use in {
        "sb3": lambda: zb.to_sb3(game, 1),
        "jumanji": lambda: zb.to_jumanji(game),
        "pgx": lambda: zb.make("pgx/chess"),
    }.items():
        assert f"[{extra}]" in refusal(use)


def refusal(use):
    try:
        use()
    except zb.ZooBridgeError as error:
        return str(error)
    raise AssertionError("it worked without its extra")


def jumanji():
    import jax

    play("jumanji/Snake-v1")
    assert zb.to_jumanji("zoo/rock_paper_scissors").reset(jax.random.key(0))[1].first()


def sb3():
    from sb3_contrib import MaskablePPO

    from zoo_bridge.policies import from_sb3

    venv = zb.to_sb3("zoo/rock_paper_scissors", 4)
    MaskablePPO("MlpPolicy", venv, n_steps=8).learn(64).save("model")
    from_sb3("model.zip")


def render():
    assert play("pgx/tic_tac_toe", render_mode="rgb_array").render().ndim == 3
    play("pgx/tic_tac_toe", render_mode="human").close()


def video():
    command("record", "pgx/tic_tac_toe", "--out", "game.mp4")
    assert Path("game.mp4").stat().st_size


def report():
    command("league", "zoo/kuhn_poker", "--iterations", "1", "--out", "league")
    command("report", "league", "--out", "report.html")
    assert "<html" in Path("report.html").read_text()


def torchrl():
    assert zb.to_torchrl("zoo/rock_paper_scissors", 4).rollout(1).shape == (4, 1)


def ray():
    from zoo_bridge.league import psro
    from zoo_bridge.league.ray import RayExecutor

    with RayExecutor("local") as executor:
        assert len(psro("zoo/rock_paper_scissors", 1, executor=executor).history) == 2


def onnx():
    import onnxruntime

    from zoo_bridge.policies import RandomPolicy, export_onnx

    export_onnx(RandomPolicy(), "agent.onnx", game="zoo/rock_paper_scissors")
    outputs = onnxruntime.InferenceSession("agent.onnx").get_outputs()
    assert "action" in [one.name for one in outputs]


def readme():
    """The README's and the tutorial's code, in full."""
    root = Path(__file__).parents[1]
    for page in (root / "README.md", root / "docs" / "tutorial.md"):
        namespace = {}
        blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        for language, code in blocks:
            if language == "python":
                exec(code, namespace)
            for line in re.findall("^zoo-bridge (.*)", code, re.M):
                command(*shlex.split(line, comments=True))


def everything():
    assert COMMAND.exists()
    assert {name.partition("/")[0] for name in zb.env_ids()} >= {"zoo", *SUITES}
    command("train", "pgx/tic_tac_toe", "--steps", "4096", "--out", "run")
    assert any(Path("run").iterdir())


SUITES = {
    "jaxmarl": lambda: play("jaxmarl/MPE_simple_spread_v3"),
    "pgx": lambda: play("pgx/tic_tac_toe"),
    "jumanji": jumanji,
    "gymnax": lambda: play("gymnax/CartPole-v1"),
    "brax": lambda: play("brax/inverted_pendulum"),
    "playground": lambda: play("playground/CartpoleBalance"),
    "navix": lambda: play("navix/Navix-Empty-5x5-v0"),
    "xminigrid": lambda: play("xminigrid/MiniGrid-Empty-5x5"),
    "funcenv": lambda: play("funcenv/CartPole-v1"),
}
USES = {
    "base": base,
    **SUITES,
    "mabrax": lambda: play("jaxmarl/hopper_3x1"),
    "craftax": lambda: play("craftax/Craftax-Classic-Symbolic-v1"),
    **{use.__name__: use for use in (sb3, torchrl, render, video, report, onnx, ray)},
    "readme": readme,
    "all": everything,
}

if __name__ == "__main__":
    assert "site-packages" in Path(zb.__file__).parts, f"{zb.__file__} is not an installed copy"
    USES[sys.argv[1]]()
