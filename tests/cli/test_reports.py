"""`report` on seeds, on partners and on unequal sides."""

import base64
import csv
import dataclasses
import html
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from zoo_bridge.training.run import Checkpoint, write_run
from zoo_bridge.training.scoring import Score

import zoo_bridge as zb
from tests.cli.games import SMALL, Agree
from tests.cli.test_train import FIXTURE
from zoo_bridge.league import Estimate, make_report, plot_curves
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay.population import GameRecipe, Population
from zoo_bridge.training import Run, train

ONLY_FOR_RIVALS = ("Ratings", "Elo", "Exploitability", "NashConv", "equilibrium", "won ", "win_")


def save_seeds(folder, *curves, target=100, players=2, metric="hits"):
    """Runs on a user's game, each with the returns `{steps: return}` and twice as many hits."""
    game, settings = Agree(players), Run.load(FIXTURE).settings
    for seed, curve in enumerate(curves):
        history = [
            Checkpoint(at, at, [-7.0], [Score(50, value, None, None, metrics={metric: 2 * value})])
            for at, value in curve.items()
        ]
        path, own = Path(folder, f"seed_{seed}"), dataclasses.replace(settings, seed=seed)
        path.mkdir(parents=True)
        write_run(Run(path, GameRecipe.of(game), own, target, history, _teams=game.teams))
    return folder


def rows_of(file):
    with open(file, newline="", encoding="utf-8") as opened:
        return list(csv.DictReader(opened))


def read_page(file):
    """Its text, and that of its plots."""
    page = Path(file).read_text("utf-8")
    plots = re.findall(r'"data:image/svg\+xml;base64,([^"]*)"', page)
    drawn = {text for plot in plots for text in ElementTree.XML(base64.b64decode(plot)).itertext()}
    return html.unescape(re.sub(r"<[^>]*>", "", page.partition("<body>")[2])), drawn


def test_the_interval_is_that_of_resampling_the_seeds():
    values = np.random.default_rng(0).normal(size=(100, 2)) * [1, 10]
    estimate, reach = Estimate.of(values), 1.96 * values.std(axis=0) / 10
    assert estimate.high - estimate.mean == pytest.approx(reach, rel=0.08)
    assert estimate.mean - estimate.low == pytest.approx(reach, rel=0.08)
    assert (Estimate.of(values).low == estimate.low).all()
    assert (Estimate.of(values, seed=1).low != estimate.low).all()
    assert str(Estimate.of([0.1] * 3)) == "0.1 in every seed"


def test_folders_of_seeds_are_compared_in_the_terminal_the_page_and_csv(shell):
    save_seeds("runs/a", {0: 0, 50: 1, 100: 2}, {0: 0, 25: 1, 75: 5, 100: 4})
    save_seeds("runs/b", {0: 1, 200: 9}, target=200)
    status, out, err = shell("report runs/a runs/b")
    assert (status, "--game" in err) == (0, True)
    assert [line.split() for line in out.splitlines()[:5]] == [
        ["a", "b"],
        ["seeds", "2", "1"],
        ["steps", "100", "200"],
        ["return", "3.0", "[2.0,", "4.0]", "9"],
        ["hits", "6.0", "[4.0,", "8.0]", "18"],
    ]
    text, drawn = read_page("report.html")
    for said in ("3.0 [2.0, 4.0]", "95% percentile bootstrap", "One seed has no", "50 games"):
        assert (said in out, said in text) == (True, True)
    assert {"a (2 seeds)", "b (1 seed)", "return", "hits"} <= drawn
    columns = ("folder", "seeds", "steps", "return", "return_low", "return_high", "hits")
    assert [[row[name] for name in columns] for row in rows_of("report.csv")] == [
        ["a", "2", "100", "3.0", "2.0", "4.0", "6.0"],
        ["b", "1", "200", "9.0", "", "", "18.0"],
    ]
    # The second seed has no checkpoint at 50, where it is halfway from 1 to 5.
    curve = [(row["steps"], row["return"]) for row in rows_of("report_curves.csv")[:3]]
    assert curve == [("0", "0.0"), ("50", "2.0"), ("100", "3.0")]

    with pytest.warns(UserWarning, match="no payoffs"):
        summaries = make_report(["runs/a", "runs/b"]).summaries
    axes = plot_curves(summaries, "hits").axes[0]
    assert (axes.lines[0].get_ydata().tolist(), len(axes.collections)) == ([0, 4, 6], 1)
    with pytest.raises(zb.ZooBridgeError, match="hits"):
        plot_curves(summaries, "hit")


def test_unfinished_seeds_give_no_final_score(shell):
    save_seeds("it", {0: 0, 100: 2}, {0: 0, 40: 50})
    _, out, err = shell("report it --json")
    (score,) = json.loads(out)["scores"]
    assert score["final"]["return"] == {"values": [2], "mean": 2, "low": None, "high": None}
    assert "seeds [1] of it have not finished" in err
    assert "seeds [1] of it have not finished" in read_page("it/report.html")[0]

    # The second seed has been given more steps, and the first not yet.
    write_run(dataclasses.replace(Run.load("it/seed_1"), target=200))
    _, out, err = shell("report it --json")
    assert (json.loads(out)["scores"][0]["final"], rows_of("it/report.csv")) == ({}, [])
    assert rows_of("it/report_curves.csv")[-1]["return"] == "25.4"


def test_a_refusal_writes_nothing(shell, error_of):
    for name, players in [("two", 2), ("too", 2), ("three", 3)]:
        save_seeds(name, {0: 0, 100: 1}, players=players)
    Path("pool").mkdir()
    for name in ("thesis.html", "thesis.csv"):
        Path(name).write_text("mine")
    before = sorted(Path().rglob("*"))
    assert "another game" in error_of("report two three")
    assert "another game" in error_of("report three --game tests.cli.games:Agree")
    assert "twice" in error_of("report two too ./two/")
    assert "by itself" in error_of("report two pool")
    assert ".html" in error_of("report two --out pool")
    assert ".html" in error_of("report two --out table.csv")
    assert "--overwrite" in error_of("report two --out thesis.html")
    assert (sorted(Path().rglob("*")), Path("thesis.html").read_text()) == (before, "mine")
    assert (
        "thesis.csv is not from a report" in shell("report two --out thesis.html --overwrite").err
    )
    assert (Path("thesis.csv").read_text(), len(rows_of("thesis_curves.csv"))) == ("mine", 2)


def test_names_stay_text(shell):
    names = {
        "=1+1": "=1+1",
        r"_$x^$ <img src=x>": r"_$x^$ <img src=x>",
        "\x1b[2J[bold]\n": r"\x1b[2J[bold]\n",
    }
    for name in names:
        save_seeds(name, {0: 0, 100: 1}, metric="@$a^$<b>\x07")
    status, out, _ = shell("report", *names)
    text, drawn = read_page("report.html")
    assert (status, out.replace("\n", "").isprintable()) == (0, True)
    for shown in [*names.values(), r"@$a^$<b>\x07"]:
        assert (shown in out, shown in text) == (True, True)
        assert {shown, f"{shown} (1 seed)"} & drawn
    rows = rows_of("report.csv")
    assert [row["folder"] for row in rows] == ["'=1+1", *list(names.values())[1:]]
    assert rows[0][r"'@$a^$<b>\x07"] == "2.0"


@pytest.mark.sweep
def test_partners_get_cross_play_from_seeds_from_runs_and_from_snapshots(shell):
    game = "tests.cli.games:Agree"
    runs = train(game, "it", 1920, seeds=3, episodes=64, **SMALL)
    chosen = [round(run.final_scores[0].metrics["choice"]) for run in runs]
    agree = np.equal.outer(chosen, chosen)
    assert not agree.all()

    (matrix,) = make_report("it", game=game).cross_play.values()
    assert matrix.table.row_ids == ("seed_0", "seed_1", "seed_2")
    assert matrix.mean == pytest.approx(agree.astype(float), abs=0.2)
    assert matrix.off_diagonal.value == pytest.approx((agree.sum() - 3) / 6, abs=0.1)
    (pair,) = make_report(["it/seed_2", "it/seed_0"], game=game).cross_play.values()
    assert pair.table.row_ids == ("seed_2", "seed_0")
    status, out, _ = shell(f"report it/seed_0 --game {game}")
    assert (status, "Self-play" in out, "Cross-play" in out) == (0, True, True)
    for page in ("it/report.html", "report.html", "it/seed_0/report.html"):
        text = read_page(page)[0]
        assert "Self-play, on the diagonal" in text
        assert [word for word in (*ONLY_FOR_RIVALS, "random") if word in text] == []


def test_a_pool_of_teammates_gets_cross_play(result_of):
    pool = Population(Agree(3))
    for name in ("one", "two"):
        pool.add(name, RandomPolicy())
    pool.save("it")
    result = result_of("report it --game tests.cli.games:Agree --set players=3 --episodes 1000")
    assert result["cross_play"]["it"]["off_diagonal"]["value"] == pytest.approx(1 / 9, abs=0.03)
    text = read_page(result["file"])[0]
    assert ("Self-play" in text, [word for word in ONLY_FOR_RIVALS if word in text]) == (True, [])


def test_a_league_of_partners_has_no_equilibrium(result_of):
    result_of(
        "league zoo/matrix --iterations 1 --out it --set payoffs=[[[2,2],[0,0]],[[0,0],[1,1]]]"
    )
    result = result_of("report it")
    text = read_page(result["file"])[0]
    assert [word for word in (*ONLY_FOR_RIVALS, "probability") if word in text] == []
    assert result["cross_play"]["it"]["mean"] == [[0.75, 1], [1, 2]]
    assert result["cross_play"]["it"]["on_diagonal"] is None


def test_the_wins_that_the_first_release_stored_are_shown_only_if_they_exist(result_of):
    shutil.copytree(FIXTURE, "run")
    assert "win_rate" in result_of("report run")["scores"][0]["final"]
    stored = json.loads(Path("run/run.json").read_text())
    stored["game"]["options"]["payoffs"] = [[[3, 3], [0, 5]], [[5, 0], [1, 1]]]
    Path("run/run.json").write_text(json.dumps(stored))
    text = read_page(result_of("report run")["file"])[0]
    assert [word for word in ONLY_FOR_RIVALS if word in text] == []
    assert "does not measure progress" in text
