import sys

import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest
from pgx.tic_tac_toe import TicTacToe

import zoo_bridge as zb
from tests.suites import playing
from tests.suites.playing import assert_cut_off_after, assert_draws, assert_same, play
from zoo_bridge.core.errors import InvalidArgumentError, MissingExtraError, UnsupportedError

CHEAP = {"tic_tac_toe", "connect_four", "kuhn_poker", "minatar-breakout"}


def assert_plays_like_pgx(env, upstream):
    init, step = jax.jit(upstream.init), jax.jit(upstream.step)
    for seed, legal in [(0, True), (1, True), (2, True), (3, False), (4, False)]:
        moves = play(env, seed, steps=600, legal=legal)
        state = init(moves[0].key)
        for actions, key, _, timestep in moves:
            if actions is not None:
                state = step(state, actions[env.agents[int(state.current_player)]], key)
            state = jax.tree.map(np.asarray, state)
            player = int(state.current_player)
            assert_same(timestep.observation[env.agents[player]], state.observation)
            assert_same(timestep.reward, state.rewards)
            assert timestep.done == state.terminated
            if timestep.truncated.any():
                assert state._step_count == env.time_limit
            if not timestep.done:
                assert np.flatnonzero(timestep.acting).tolist() == [player]
                assert_same(timestep.action_mask[env.agents[player]], state.legal_action_mask)
        assert len(moves) - 1 <= (env.time_limit or 600)
    if env.can_render:
        assert assert_draws(env, moves[0].state).shape == assert_draws(env, moves[-1].state).shape
    playing.assert_traces_in_every_setting(env)


@pytest.mark.parametrize("name", playing.ids(pgx.available_envs(), CHEAP))
def test_same_numbers_as_pgx(name):
    env = zb.make(f"pgx/{name}")
    assert env.can_render
    assert_plays_like_pgx(env, pgx.make(name))


def test_players_and_sides():
    env = zb.make("pgx/tic_tac_toe")
    assert env.turn_based
    assert env.teams == {"player_0": ("player_0",), "player_1": ("player_1",)}
    assert isinstance(env.upstream, TicTacToe)
    alone = zb.make("pgx/minatar-breakout")
    assert (alone.agents, alone.turn_based) == (("agent_0",), False)


def test_each_player_sees_the_board_from_its_own_side_to_the_end():
    env = zb.make("pgx/connect_four")
    moves = play(env, policy=lambda index: index % 2)
    winner = int(moves[0].timestep.acting.argmax())
    last = moves[-1].timestep
    assert last.terminated.all()
    assert (last.reward[winner], last.reward[1 - winner]) == (1, -1)
    won, lost = (last.observation[env.agents[player]] for player in (winner, 1 - winner))
    assert won[2:, 0, 0].all()
    np.testing.assert_array_equal(lost, won[..., ::-1])


def test_a_card_shows_only_to_its_holder():
    env = zb.make("pgx/kuhn_poker")
    for seed in range(6):
        for _, _, state, timestep in play(env, seed):
            for player, agent in enumerate(env.agents):
                shown = np.flatnonzero(timestep.observation[agent][:3])
                assert shown.tolist() == [state._cards[player]]


def test_a_waiting_players_mask_says_nothing():
    env = zb.make("pgx/tic_tac_toe")
    for *_, timestep in play(env)[1:-1]:
        mover, waiter = (env.agents[index] for index in np.argsort(~timestep.acting))
        assert timestep.action_mask[waiter].all()
        assert not timestep.action_mask[mover].all()


def test_a_waiting_backgammon_player_sees_its_own_side():
    env = zb.make("pgx/backgammon")
    state, before = playing.reset(env, jax.random.key(0))
    mover, waiter = (env.agents[index] for index in np.argsort(~before.acting))
    _, after = playing.step(
        env, state, dict.fromkeys(env.agents, before.action_mask[mover].argmax()), jax.random.key(0)
    )
    own, other = (np.asarray(after.observation[agent][:24]) for agent in (mover, waiter))
    assert not np.array_equal(own, other)
    np.testing.assert_array_equal(other, -own[::-1])


def test_a_finished_game_stays_finished_and_pays_once():
    env = zb.make("pgx/tic_tac_toe")
    last = play(env, policy=lambda index: index)[-1]
    _, after = playing.step(env, last.state, last.actions, last.key)
    assert after.terminated.all()
    assert not after.reward.any()


@pytest.mark.parametrize(("max_cycles", "steps"), [(None, 2501), (2600, 2600)])
def test_freeway_ends_by_time_limit(max_cycles, steps):
    env = zb.make("pgx/minatar-freeway", max_cycles=max_cycles)

    def advance(state, key):
        state, timestep = env.step(state, {"agent_0": 0}, key)
        return state, (timestep.terminated[0], timestep.truncated[0])

    keys = jax.random.split(jax.random.key(0), steps)
    _, (terminated, truncated) = jax.lax.scan(advance, playing.reset(env, keys[0])[0], keys)
    assert not terminated.any()
    assert np.flatnonzero(truncated).tolist() == [steps - 1]


@pytest.mark.parametrize(
    "name", playing.ids(["animal_shogi", "gardner_chess", "chess", "shogi"], {"animal_shogi"})
)
def test_a_move_cap_truncates_and_an_end_by_the_rules_on_that_move_terminates(name):
    env = zb.make(f"pgx/{name}")
    _, key, state, timestep = play(env, steps=0)[0]
    state = state.replace(_step_count=jnp.int32(env.time_limit - 1))
    mask = timestep.action_mask[env.agents[timestep.acting.argmax()]]
    for action, by_the_rules in [(mask.argmax(), False), (mask.argmin(), True)]:
        _, last = playing.step(env, state, dict.fromkeys(env.agents, np.int32(action)), key)
        assert last.terminated.tolist() == [by_the_rules] * 2
        assert last.truncated.tolist() == [not by_the_rules] * 2
        assert last.reward.any() == by_the_rules


def test_go_scores_at_its_own_cap_and_not_at_max_cycles():
    scored = play(zb.make("pgx/go_9x9", size=5, max_terminal_steps=3), policy=lambda index: index)
    assert len(scored) == 4
    assert scored[-1].timestep.terminated.all()
    assert sorted(scored[-1].timestep.reward) == [-1, 1]
    cut = play(zb.make("pgx/go_9x9", size=5, max_cycles=3), policy=lambda index: index)
    assert_cut_off_after(cut, 3)
    assert not cut[-1].timestep.reward.any()


def test_a_board_that_pgx_cannot_draw_says_so():
    env = zb.make("pgx/go_9x9", size=5)
    assert not env.can_render
    with pytest.raises(UnsupportedError):
        env.render(None)


def test_frames_show_their_text():
    env = zb.make("pgx/kuhn_poker")
    state, _ = playing.reset(env, jax.random.key(0))
    swapped = state.replace(_cards=state._cards[::-1])
    assert not np.array_equal(env.render(state), env.render(swapped))


def test_drawing_names_its_extra(monkeypatch):
    env = zb.make("pgx/tic_tac_toe")
    monkeypatch.setitem(sys.modules, "resvg_py", None)
    with pytest.raises(MissingExtraError, match=r"\[render\]"):
        env.render(playing.reset(env, jax.random.key(0))[0])


def test_options_take_effect():
    assert (
        zb.make("pgx/minatar-breakout", use_minimal_action_set=False).action_space("agent_0").n == 6
    )
    assert zb.make("pgx/go_9x9", komi=0.5).observation_space("player_0").shape[:2] == (9, 9)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tic_tac_toe", {"size": 4}, "no option 'size'"),
        ("hex", {"size": "big"}, "must be one number"),
        ("hex", {"size": 5}, "cannot be built"),  # Pgx starts every Hex on 11 x 11
        ("go_9x9", {"max_cycles": 5, "max_terminal_steps": 9}, "one limit"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        zb.make(f"pgx/{name}", **options)


def test_bridge_without_its_table_names_the_remedy(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MissingExtraError, match="download_dds_results"):
        zb.make("pgx/bridge_bidding")
    (tmp_path / "broken.npy").write_text("not a table")
    with pytest.raises(InvalidArgumentError, match="not a table of solved deals"):
        zb.make("pgx/bridge_bidding", dds_results_table_path="broken.npy")
    assert capfd.readouterr() == ("", "")


@pytest.mark.sweep
def test_bridge_with_a_table(tmp_path):
    # One deal, in which each seat holds a whole suit, and any declarer takes seven tricks.
    deal = [int(str(seat) * 13, 4) for seat in range(4)]
    np.save(tmp_path / "deals.npy", np.int32([[deal], [[0x77777] * 4]]))
    env = zb.make("pgx/bridge_bidding", dds_results_table_path=tmp_path / "deals.npy")
    assert_plays_like_pgx(env, env.upstream)
    vulnerabilities = set()
    for seed in range(8):
        moves = play(env, seed)
        views = [moves[0].timestep.observation[agent] for agent in env.agents]
        assert np.sum([view[-52:] for view in views], axis=0).tolist() == [1] * 52
        assert views[0][:4].tolist() == views[1][:4].tolist() == views[2][[2, 3, 0, 1]].tolist()
        vulnerabilities.add(tuple(views[0][:4]))
        rewards = dict(zip(env.agents, moves[-1].timestep.reward, strict=True))
        assert all(rewards[one] == rewards[other] for one, other in env.teams.values())
    assert len(vulnerabilities) > 2


def test_a_subclass_keeps_its_own_step_and_its_whole_state():
    class Taxed(TicTacToe):
        def step(self, state, action, key=None):
            tax = state.observation.sum() + state._step_count
            state = super().step(state, action, key)
            return state.replace(rewards=state.rewards - tax, observation=~state.observation)

    assert_plays_like_pgx(zb.wrap(Taxed()), Taxed())
