import re

import pytest

from examples import demo
from zoo_bridge.training import Run


@pytest.mark.learning
@pytest.mark.usefixtures("shell")
def test_the_demo_reaches_its_scores(capsys, tmp_path):
    demo.main(["--out", str(tmp_path)])
    spread, board = (Run.load(tmp_path / name).history for name in ("simple_spread", "tic_tac_toe"))
    before, after = (spread[at].scores[0].mean_return for at in (0, -1))
    in_mpe2 = float(re.search(r"in mpe2: return (\S+)", capsys.readouterr().out)[1])
    assert before == pytest.approx(-26, abs=1.5)
    assert after > -18
    assert in_mpe2 == pytest.approx(after, rel=0.1)
    assert board[-1].scores[0].win_rate >= 0.9
    assert "Replay" in (tmp_path / "tic_tac_toe" / "report.html").read_text()


@pytest.mark.sweep
@pytest.mark.usefixtures("shell")
def test_the_demo_can_be_run_twice(tmp_path):
    for _ in range(2):
        demo.main(["--out", str(tmp_path), "--size", "0.01"])
    assert Run.load(tmp_path / "tic_tac_toe").history[0].steps == 0
