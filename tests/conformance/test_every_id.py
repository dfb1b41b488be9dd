"""An id through `zb.check`, the consumers' own checkers and one frame. New ids join unasked."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.utils.env_checker import check_env as gymnasium_check_env
from pettingzoo import test as pettingzoo_kit
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as sb3_check_env

import zoo_bridge as zb
from tests.conformance import records
from tests.conformance.setups import in_slots, made_or_skipped
from tests.support.compiles import quick_compiles
from zoo_bridge.adapters.sb3 import LearnableSpaces

# The checkers also give advice on a game's design, such as its agents' names and open bounds.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEPS = 40
EPISODES = 4

# The sweep has all others, and tests/suites holds their numbers and spaces to the suites' own.
ONE_OF_EACH_KIND = [
    "zoo/rock_paper_scissors",
    "zoo/kuhn_poker",
    "jaxmarl/MPE_simple_spread_v3",
    "jaxmarl/switch_riddle",
    "pgx/tic_tac_toe",
    "jumanji/Snake-v1",
    "gymnax/CartPole-v1",
    "funcenv/CliffWalking-v0",
]


@pytest.fixture(autouse=True)
def _quick_compiles():
    """The checkers play few steps, so optimising the code would take longer than running it."""
    with quick_compiles():
        yield


@pytest.mark.parametrize("env_id", ONE_OF_EACH_KIND)
def test_one_id_of_each_kind(env_id):
    prove(zb.make(env_id, max_cycles=STEPS))


def test_a_jumanji_team_in_one_adapter():
    game = zb.make("jumanji/Cleaner-v0", max_cycles=STEPS)
    pettingzoo_kit.parallel_api_test(seeded(zb.to_parallel(game)), num_cycles=STEPS + 1)


@pytest.mark.sweep
@pytest.mark.parametrize("env_id", zb.env_ids())
def test_every_id(env_id):
    jax.clear_caches()  # a process may have only so many memory maps
    records.path_of(env_id).unlink(missing_ok=True)
    game = made_or_skipped(env_id, lambda why: records.write(env_id, needs=why), max_cycles=STEPS)
    facts = prove(game)
    records.write(env_id, **facts, sb3=train_briefly(game))


def prove(game):
    """Run every check, and return the facts for the table of environments."""
    assert zb.check(game, episodes=EPISODES, max_steps=STEPS).finished_episodes == EPISODES
    # While it lives, the checkers' adapters share its compiled code.
    env = zb.to_parallel(game, render_mode="rgb_array" if game.can_render else None)
    pass_pettingzoo(game)
    pass_one_agent_checkers(game)
    _, infos = env.reset(seed=0)
    if game.can_render:
        frame = env.render()
        assert (type(frame), frame.dtype, frame.shape[2:]) == (np.ndarray, np.uint8, (3,))
        assert (frame != frame[0, 0]).any(), "the frame is blank"
    return {
        "agents": len(game.agents),
        "teams": len(game.teams),
        "turn_based": game.turn_based and len(game.agents) > 1,
        "observations": records.by_agent(game.observation_space, game.agents),
        "actions": records.by_agent(game.action_space, game.agents),
        "masks": any("action_mask" in info for info in infos.values()),
        "state": None if game.state_space is None else records.in_brief(game.state_space),
        "frames": game.can_render,
    }


def train_briefly(game):
    """A few PPO updates through `to_sb3`. Returns what the game had to be wrapped in."""
    game, wrappers = in_slots(game)
    env = zb.to_sb3(game, 2)
    algorithm = PPO if isinstance(env.action_space, Box) else MaskablePPO
    policy = "MultiInputPolicy" if isinstance(env.observation_space, Dict) else "MlpPolicy"
    steps = STEPS // 2 + 1
    model = algorithm(
        policy, env, n_steps=steps, batch_size=steps * env.num_envs, n_epochs=1, seed=0
    )
    model.learn(2 * steps * env.num_envs)
    assert model.ep_info_buffer, "no episode ended"
    assert np.isfinite(model.policy.parameters_to_vector()).all()
    return " and ".join(wrappers)


def pass_pettingzoo(game):
    pettingzoo_kit.parallel_api_test(seeded(zb.to_parallel(game)), num_cycles=STEPS + 1)
    pettingzoo_kit.api_test(seeded(zb.to_aec(game)), num_cycles=STEPS + 1)
    pettingzoo_kit.parallel_seed_test(lambda: zb.to_parallel(game), num_cycles=8)
    pettingzoo_kit.seed_test(lambda: zb.to_aec(game), num_cycles=8)
    if game.state_space is not None:
        pettingzoo_kit.state_test(seeded(zb.to_aec(game)), zb.to_parallel(game), num_cycles=4)


def pass_one_agent_checkers(game):
    """Several agents are made one. SB3's checker gets the spaces that `to_sb3` would give it."""
    alone = game if len(game.agents) == 1 else zb.wrappers.Centralize(game)
    (agent,) = alone.agents
    learnable = LearnableSpaces(alone)
    if (learnable.observation_space(agent), learnable.action_space(agent)) == (
        alone.observation_space(agent),
        alone.action_space(agent),
    ):
        learnable = alone
    for check_env, stack in (
        (gymnasium_check_env, game if alone is game else learnable),
        (sb3_check_env, learnable),
    ):
        env = zb.to_gymnasium(stack)
        env.reset(seed=0)
        env.action_space.seed(0)
        check_env(env)


def seeded(env):
    """The checkers sample their actions from the spaces."""
    for seat, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(seat)
    return env
