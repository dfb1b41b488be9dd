"""The video recorders of Gymnasium, SB3 and PettingZoo, read back frame by frame."""

import imageio.v2 as imageio
import numpy as np
import pytest
from gymnasium import wrappers
from pettingzoo.utils.wrappers import RecordVideo, RecordVideoParallel
from stable_baselines3.common.vec_env import VecVideoRecorder

import zoo_bridge as zb
from tests.ecosystem.consumers import require
from tests.ecosystem.games import Lasting, parallel_episode

require("moviepy")

# JAX takes the reader's start of ffmpeg for a fork.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:os.fork")

EPISODE = [0, 1, 2, 3, 4, 5]


def steps_shown(folder):
    """`Lasting` draws its step count as a shade of grey."""
    (video,) = folder.glob("*.mp4")
    with imageio.get_reader(video) as frames:
        return [round(frame[4, 4].mean() / 40) for frame in frames]


def first(index):
    return index == 0


def test_gymnasium_records_one_game(tmp_path):
    env = zb.to_gymnasium(Lasting(1), render_mode="rgb_array")
    env = wrappers.RecordVideo(env, str(tmp_path / "new"), episode_trigger=first)
    env.reset(seed=0)
    for _ in range(5):
        env.step(0)
    env.close()
    assert steps_shown(tmp_path / "new") == EPISODE


def test_gymnasium_records_a_batch(tmp_path):
    venv = zb.to_vector(Lasting(), 2, render_mode="rgb_array")
    venv = wrappers.vector.RecordVideo(venv, str(tmp_path / "new"), episode_trigger=first)
    venv.reset(seed=0)
    for _ in range(5):
        venv.step(np.zeros(4, int))
    venv.close()
    assert steps_shown(tmp_path / "new") == EPISODE


def test_sb3_records_a_batch(tmp_path):
    venv = zb.to_sb3(Lasting(), 2, render_mode="rgb_array")
    venv = VecVideoRecorder(venv, str(tmp_path), first, video_length=20)
    venv.reset()
    for _ in range(7):
        venv.step(np.zeros(4, int))
    venv.close()
    assert steps_shown(tmp_path)[:7] == [0, 1, 2, 3, 4, 0, 1]  # MoviePy may round away the last


def test_pettingzoo_records_a_parallel_game(tmp_path):
    env = zb.to_parallel(Lasting(), render_mode="rgb_array")
    env = RecordVideoParallel(env, str(tmp_path / "new"), episode_trigger=first)
    parallel_episode(env, 0)
    env.close()
    assert steps_shown(tmp_path / "new") == EPISODE


def test_pettingzoo_records_turns(tmp_path):
    env = zb.to_aec(Lasting(turn_based=True), render_mode="rgb_array")
    env = RecordVideo(env, str(tmp_path / "new"), episode_trigger=first)
    env.reset(seed=0)
    for _ in range(5):
        env.step(0)
    env.close()
    assert steps_shown(tmp_path / "new") == EPISODE
