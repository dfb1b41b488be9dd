import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "pure_jax.py"


@pytest.mark.parametrize(
    ("arguments", "gain"),
    [
        (["--quick", "--env", "gymnax/CartPole-v1"], 30),
        pytest.param([], 3, marks=pytest.mark.learning),
    ],
)
def test_the_example_learns(arguments, gain, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    returns = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(returns) == 10
    assert returns[-1] > returns[0] + gain
