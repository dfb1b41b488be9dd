"""A wrapped game gives what the game gives when it is stepped directly, with the same seed."""

import functools
import importlib
import os

import numpy as np
import pytest
from pettingzoo import AECEnv

import zoo_bridge as zb
from tests.suites import playing
from tests.suites.pettingzoo.games import Heap, Relay

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def stock(path, needs=None, **options):
    """A factory that imports its game only when a test runs."""

    def make():
        if needs and not os.environ.get("ZOO_BRIDGE_REQUIRE_CONSUMERS"):
            pytest.importorskip(needs)
        module, _, name = path.partition(":")
        return getattr(importlib.import_module(module), name)(**options)

    return make


def knights():
    import supersuit

    game = stock("pettingzoo.butterfly.knights_archers_zombies_v11:parallel_env", max_cycles=60)()
    return supersuit.frame_stack_v1(supersuit.flatten_v0(supersuit.black_death_v3(game)), 2)


GAMES = {
    "heap": Heap,
    "relay": Relay,
    "tic-tac-toe": stock("pettingzoo.classic.tictactoe_v3:env"),
    "connect four": stock("pettingzoo.classic.connect_four_v3:env"),
    "rock-paper-scissors": stock("pettingzoo.classic.rps_v2:env"),
    "simple_tag": stock("mpe2.simple_tag_v4:parallel_env", continuous_actions=True),
    "knights": knights,
    "chess": stock("pettingzoo.classic.chess_v6:env", needs="chess"),
    "leduc": stock("pettingzoo.classic.leduc_holdem_v4:env", needs="rlcard"),
}


def split(observation, info):
    """Their observation and action mask, as we give them."""
    if isinstance(observation, dict) and "action_mask" in observation:
        return observation["observation"], observation["action_mask"]
    return observation, info.get("action_mask")


assert_same = functools.partial(playing.assert_same, rtol=1e-6, atol=0)


def choose(space, our_info, their_mask):
    mask = our_info.get("action_mask")
    assert (mask is None) == (their_mask is None)
    if mask is None:
        return space.sample()
    assert_same(np.hstack(mask), their_mask)
    return space.sample(mask)


def compare_turns(ours, theirs, seed):
    ours.reset(seed=seed)
    theirs.reset(seed=seed)
    owed, moves = dict.fromkeys(theirs.possible_agents, 0.0), 0
    for agent in theirs.agent_iter():
        observation, _, terminated, truncated, info = theirs.last()
        seen, mask = split(observation, info)
        if terminated or truncated:  # those that leave together may do so in any order
            assert (ours.terminations[agent], ours.truncations[agent]) == (terminated, truncated)
            assert_same(ours.observe(agent), seen)
            assert ours._cumulative_rewards[agent] == pytest.approx(owed[agent])
            theirs.step(None)
            continue
        while ours.terminations[ours.agent_selection] or ours.truncations[ours.agent_selection]:
            ours.step(None)
        assert ours.agent_selection == agent
        our_view, reward, *_, our_info = ours.last()
        assert_same(our_view, seen)
        assert reward == pytest.approx(owed[agent])
        assert our_info.get("passes") == info.get("passes")
        if isinstance(theirs, Heap):
            assert_same(ours.state(), theirs.state())
        action, owed[agent] = choose(ours.action_space(agent), our_info, mask), 0.0
        ours.step(action)
        theirs.step(action)
        owed = {one: total + theirs.rewards.get(one, 0) for one, total in owed.items()}
        moves += 1
    assert all(ours.terminations[agent] or ours.truncations[agent] for agent in ours.agents)
    return moves


def compare_rounds(ours, theirs, seed):
    (our_views, our_infos), (views, infos) = ours.reset(seed=seed), theirs.reset(seed=seed)
    moves = 0
    while True:
        for agent, view in views.items():
            assert_same(our_views[agent], split(view, {})[0])
        if hasattr(ours, "state_space"):
            assert_same(ours.state(), theirs.state())
        if not theirs.agents:
            assert not ours.agents
            return moves
        actions = {
            one: choose(ours.action_space(one), our_infos[one], split(views[one], infos[one])[1])
            for one in theirs.agents
        }
        our_views, *our_results, our_infos = ours.step(actions)
        views, *results, infos = theirs.step(actions)
        results[2] = {one: cut and not results[1][one] for one, cut in results[2].items()}
        for own, wanted in zip(our_results, results, strict=True):
            assert_same({agent: own[agent] for agent in wanted}, dict(wanted))
        moves += 1


@pytest.mark.parametrize("name", GAMES)
def test_the_episodes_are_the_games_own(name):
    theirs, game = GAMES[name](), zb.wrap(GAMES[name])
    is_aec = isinstance(theirs, AECEnv)
    ours = (zb.to_aec if is_aec else zb.to_parallel)(game)
    for index, agent in enumerate(game.agents):
        ours.action_space(agent).seed(index)
    compare, episodes = compare_turns if is_aec else compare_rounds, 1 if name == "chess" else 6
    assert sum(compare(ours, theirs, seed) for seed in range(100, 100 + episodes)) > episodes
    assert game.turn_based == (is_aec and name != "rock-paper-scissors")
    if len(game.agents) == 2:
        assert game.teams == {agent: (agent,) for agent in game.agents}
