import re

import pytest

from examples import demo
from zoo_bridge.training import Run


@pytest.mark.learning
@pytest.mark.usefixtures("shell")
def test_the_demo_reaches_its_scores(capsys, tmp_path):
    demo.main(["--out", str(tmp_path)])
    spread, board = (Run.load(tmp_path / name) for name in ("simple_spread", "tic_tac_toe"))
    before, after = spread.first_scores[0].mean_return, spread.final_scores[0].mean_return
    in_mpe2 = float(re.search(r"in mpe2: return (\S+)", capsys.readouterr().out)[1])
    assert before == pytest.approx(-26, abs=1.5)
    assert after > -18
    assert in_mpe2 == pytest.approx(after, rel=0.1)
    assert board.final_scores[0].win_rate >= 0.9
    assert "Replay" in (tmp_path / "tic_tac_toe" / "report.html").read_text()


@pytest.mark.sweep
@pytest.mark.usefixtures("shell")
def test_the_demo_gives_the_same_scores_when_it_is_run_again(tmp_path):
    scores = []
    for _ in range(2):
        demo.main(["--out", str(tmp_path), "--size", "0.01"])
        history = Run.load(tmp_path / "tic_tac_toe").history
        scores.append([(one.steps, one.returns, one.scores) for one in history])
    assert scores[0] == scores[1]
    assert history[-1].steps >= 0.01 * demo.BOARD_STEPS
