"""`play`, against scripted opponents, and the heartbeat of a command that is busy."""

import io
import re
import time

import jax
import pytest

from zoo_bridge.cli import output
from zoo_bridge.league import play
from zoo_bridge.policies import JaxPolicy


def _first_legal(params, observation, mask, key):
    return mask.argmax()


def played(game, *entries, **options):
    typed, shown = iter(entries), []
    result = play(
        game, JaxPolicy(_first_legal), ask=lambda _: next(typed), show=shown.append, **options
    )
    return result, "\n".join(shown)


def test_a_wrong_entry_asks_again_and_the_board_shows_both_players_moves():
    pytest.importorskip("pgx")
    wrong = ("", "9", "-1", "four", "4.0", "4")  # the last is taken by then
    result, text = played("pgx/tic_tac_toe", " 4 ", *wrong, "2", "6", agent="player_0", seed=0)
    assert result == 1
    assert text.count("is not a legal move") == len(wrong)
    assert "O 1 2\n3 X 5\n6 7 8\nYou are X.\nLegal moves: 1, 2, 3, 5, 6, 7, 8" in text
    assert text.endswith("O O X\n. X .\nX . .\nYou are X.\nYou won. Your return is 1.")


def test_poker_shows_only_the_players_own_card_and_takes_moves_by_name():
    result, text = played("zoo/leduc_poker", "Raise", agent="player_1", seed=0)
    assert result == 1  # the opponent checks, and folds to a raise
    assert len(set(re.findall(r"card: (\w)", text))) == 1
    assert "Round 1: call\nLegal moves: 1 call, 2 raise" in text


def test_the_command_ends_with_its_input(shell, error_of, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\x1b[2J\n"))
    status, out, _ = shell("play zoo/kuhn_poker --agent player_0")
    assert (status, "\x1b" in out, out.count("Your move: ")) == (0, False, 2)
    assert "take turns" in error_of("play zoo/rock_paper_scissors")
    assert "player_0" in error_of("play zoo/kuhn_poker --agent player0")


def test_a_silent_command_says_that_it_compiles_and_for_how_long(capsys, monkeypatch):
    monkeypatch.setattr(output, "SILENT_SECONDS", 0)
    beat, said = output.Heartbeat(), []

    def wait_for_a_line():
        capsys.readouterr()
        while not (line := capsys.readouterr().err):
            time.sleep(0.05)
        said.append(line.splitlines()[-1])

    while output.CLOCK.is_compiling:  # for an earlier test
        time.sleep(0.05)
    with beat.running():
        wait_for_a_line()
        jax.jit(wait_for_a_line)()
    assert [re.sub(r"\d+", "N", line) for line in said] == ["[N s] working", "[N s] compiling"]
