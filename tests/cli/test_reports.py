"""`report` on seeds, on partners and on unequal sides."""

import base64
import codecs
import csv
import html
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

import zoo_bridge as zb
from tests.cli.games import SMALL, Agree
from zoo_bridge.experiments import Checkpoint, Score
from zoo_bridge.league import make_report, plot_curves
from zoo_bridge.policies import JaxPolicy, RandomPolicy
from zoo_bridge.report import Estimate
from zoo_bridge.selfplay import Population
from zoo_bridge.training import Run, plot_returns, train

FIXTURE = Path(__file__).parent / "matrix_run_v1"
RELEASED = Path(__file__).parents[1] / "experiments" / "v2"
ONLY_FOR_RIVALS = ("Ratings", "Elo", "Exploitability", "NashConv", "equilibrium", "won ", "win_")


def save_seeds(folder, *curves, players=2, metric="hits", digests=(), **settings):
    """Runs on a user's game, each with the returns `{steps: return}`, twice as many hits, and a
    rating of a hundred times as much."""
    game, like = Agree(players), Run.load(FIXTURE).settings
    pool = Population(game)
    for seed, curve in enumerate(curves):
        history = []
        for at, value in curve.items():
            more = {"metrics": {metric: 2.0 * value}, "rating": 100.0 * value}
            scores = [Score(episodes=50, mean_return=float(value), **more)]
            fields = {"returns": [-7.0], "scores": scores, "full_scores": scores}
            history.append(Checkpoint(steps=at, seconds=float(at), **fields))
        own = like.changed({"seed": seed, "steps": 100, "copies": 1, **settings})
        path = Path(folder, f"seed_{seed}")
        pool.save(path / "pool_0")
        run = Run(path, pool.recipe, own, history, [], dict(digests), game.teams)
        (path / "run.json").write_bytes(run.as_bytes())


def set_target(folder, steps):
    stored = json.loads((path := Path(folder, "run.json")).read_text())
    stored["settings"]["steps"] = steps
    path.write_text(json.dumps(stored))


def noted(*folders, **options):
    """The report of folders that give it something to note."""
    with pytest.warns(UserWarning) as said:  # noqa: PT030
        report = make_report(folders, **options)
    assert set(report.notes) <= {str(one.message) for one in said}
    return report


def rows_of(file):
    with open(file, newline="", encoding="utf-8-sig") as opened:
        return list(csv.DictReader(opened))


def read_page(file):
    """Its text, and that of its plots."""
    page = Path(file).read_text("utf-8")
    plots = re.findall(r'"data:image/svg\+xml;base64,([^"]*)"', page)
    drawn = {text for plot in plots for text in ElementTree.XML(base64.b64decode(plot)).itertext()}
    return html.unescape(re.sub(r"<[^>]*>", "", page.partition("<body>")[2])), drawn


def test_the_interval_over_seeds_is_students():
    values = np.random.default_rng(0).normal(size=(5, 2)) * [1, 10]
    estimate, expected = Estimate.of(values), stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose([estimate.low, estimate.high], expected)
    assert str(Estimate.of([0.1] * 3)) == "0.1 in every seed"


def test_folders_of_seeds_are_compared_in_the_terminal_the_page_and_csv(shell):
    save_seeds("runs/a", {0: 0, 50: 1, 100: 2}, {0: 0, 25: 1, 75: 5, 100: 4})
    save_seeds("runs/b", {0: 1, 200: 9}, steps=200, ppo={"vf_coef": 0.25})
    status, out, err = shell("report runs/a runs/b")
    assert (status, "--game" in err) == (0, True)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[:6] == [
        "Final scores a b",
        "seeds 2 1",
        "steps 100 200",
        "rating 300 [-971, 1571] 900",
        "return 3 [-10, 16] 9",
        "hits 6 [-19, 31] 18",
    ]
    assert lines[8:11] == ["Settings that differ a b", "steps 100 200", "ppo.vf_coef default 0.25"]
    text, drawn = read_page("report.html")
    for said in ("3 [-10, 16]", "Student's t", "One seed has no", "50 games", "ppo.vf_coef"):
        assert (said in out, said in text) == (True, True)
    assert {"a (2 seeds)", "b (1 seed)", "return", "hits", "Elo, random play = 0"} <= drawn
    columns = ("folder", "seeds", "steps", "return", "return_low", "return_high", "hits")
    assert [[row[name] for name in columns] for row in rows_of("report.csv")] == [
        ["a", "2", "100", "3.0", "-9.706205", "15.7062", "6.0"],
        ["b", "1", "200", "9.0", "", "", "18.0"],
    ]
    # The second seed has no checkpoint at 50, where it is halfway from 1 to 5.
    curve = [(row["steps"], row["return"]) for row in rows_of("report_curves.csv")[:3]]
    assert curve == [("0", "0.0"), ("50", "2.0"), ("100", "3.0")]

    report = noted("runs/a", "runs/b")
    summaries, last = report.summaries, report.measurements[-1]
    assert last == ("b", None, 0, True, 200, "hits", 18, 50)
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
    set_target("it/seed_1", 200)
    _, out, err = shell("report it --json")
    assert (json.loads(out)["scores"][0]["final"], rows_of("it/report.csv")) == ({}, [])
    assert rows_of("it/report_curves.csv")[-1]["return"] == "25.4"


def test_a_seed_that_was_finished_sooner_is_named_and_left_out(tmp_path):
    save_seeds(tmp_path, {0: 0, 640: 2}, {0: 0, 64: 50})
    set_target(tmp_path / "seed_0", 640)
    set_target(tmp_path / "seed_1", 64)
    report = noted(tmp_path)
    (summary,) = report.summaries
    assert (summary.seeds, summary.final["return"].mean) == ((0,), 2)
    assert "seeds [1]" in report.notes[0]


@pytest.mark.parametrize("damage", ["renamed", "without its record"])
def test_a_damaged_seed_is_refused(tmp_path, damage):
    seed = shutil.copytree(RELEASED / "seeds", tmp_path / "it") / "seed_1"
    if damage == "renamed":
        seed.rename(seed.with_name("seed_01"))
    else:
        (seed / "run.json").unlink()
    with pytest.raises(zb.ZooBridgeError, match=r"seed_0?1"):
        make_report(seed.parent)


def test_fixed_opponents_are_told_apart_by_their_policies(tmp_path):
    for name, label, digest in [("a", "pool", "1"), ("moved", "there", "1"), ("b", "pool", "2")]:
        save_seeds(tmp_path / name, {0: 0, 100: 1}, against=label, digests={"against": digest})
    same, other = (noted(tmp_path / "a", tmp_path / n, out=tmp_path / "x") for n in ("moved", "b"))
    assert same.differences == {}
    assert other.differences == {"against": {"a": "pool (policies 1)", "b": "pool (policies 2)"}}
    assert ["other opponents" in one.notes[0] for one in (same, other)] == [False, True]


def test_other_games_are_shown_together_only_on_request(result_of, error_of):
    for name, players in [("two", 2), ("three", 3)]:
        save_seeds(name, {0: 0, 100: 1}, players=players)
    assert "--other-game" in error_of("report two three")
    assert "another game" in result_of("report two three --other-game")["notes"][0]
    assert "do not compare" in read_page("report.html")[0]


def test_a_table_that_the_user_has_changed_stays_as_it_is(tmp_path):
    save_seeds(folder := tmp_path / "größer", {0: 0, 100: 1})
    table, curves = noted(folder).csv_files
    assert table.read_bytes().startswith(codecs.BOM_UTF8)
    assert rows_of(table)[0]["folder"] == "größer"
    table.write_bytes(annotated := table.read_bytes() + b"use this in the paper")
    for _ in range(2):
        report = noted(folder)
        assert report.csv_files == [folder / "report_2.csv", curves]
        assert (table.read_bytes(), "report_2.csv" in report.notes[-1]) == (annotated, True)


def test_the_files_of_an_earlier_release_are_kept(tmp_path):
    save_seeds(tmp_path, {0: 0, 100: 1})
    (tmp_path / "report.csv").write_text(earlier := '"folder","side","opposition","notes"')
    assert noted(tmp_path).csv_files[0].name == "report.csv"
    assert (tmp_path / "report.kept.csv").read_text() == earlier


def test_nothing_is_written_through_a_link(tmp_path):
    save_seeds(folder := tmp_path / "it", {0: 0, 100: 1})
    for name in ("report.html", "report.csv"):
        (folder / name).symlink_to(tmp_path / name)
    noted(folder, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["it"]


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
    assert Path("thesis.kept.html").read_text() == "mine"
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
        assert re.search(r"Self-play: .*the mean of \d policies", text)
        assert [word for word in (*ONLY_FOR_RIVALS, "random") if word in text] == []


def test_the_last_policies_of_released_seeds_meet_and_a_lost_one_is_named(tmp_path):
    folder = shutil.copytree(RELEASED / "seeds", tmp_path / "it")
    again = shutil.copytree(folder / "seed_0", tmp_path / "again")
    both = make_report([folder, again], tmp_path / "both.html")
    text, drawn = read_page(both.file)
    ours, theirs = (one.final["head_to_head"] for one in both.summaries)
    assert (len(ours.values), ours.mean) == (2, pytest.approx(-theirs.mean))
    assert ours.mean != 0
    assert "between the last policies" in text
    assert {"it/seed_0", "it/seed_1", "again"} <= drawn
    assert "grows stronger" in plot_returns(Run.load(again)).axes[0].get_title("left")

    for path in folder.glob("seed_1/pool_0/weights/*"):
        path.unlink()
    report = noted(folder)
    assert [note.split()[0] for note in report.notes] == ["seed_1"]
    assert report.summaries[0].seeds == (0, 1)


def first_action(params, observation, mask, key):
    return params


@pytest.mark.sweep
def test_a_run_against_a_script_has_its_scores_without_payoffs(tmp_path):
    script = JaxPolicy(first_action, np.int32(0))
    train("zoo/matrix", tmp_path, 64, against=script, side="player_0", episodes=8, **SMALL)
    report = noted(tmp_path)
    assert ("no payoffs" in report.notes[0], "return" in report.summaries[0].final) == (True, True)


@pytest.mark.sweep
def test_unequal_sides_are_compared_side_by_side(tmp_path):
    options = {"payoffs": [[0, -1, 0], [1, 0, 1]]}
    for name, steps in [("short", 128), ("long", 2560)]:
        train("zoo/matrix", tmp_path / name, steps, options=options, episodes=8, **SMALL)
    report = make_report([tmp_path / "short", tmp_path / "long"], tmp_path / "both.html")
    met = {one.label: one.final["head_to_head"].mean for one in report.summaries}
    assert met["long as player_0"] == -met["short as player_1"] > 0.3
    assert met["long as player_1"] == -met["short as player_0"]
    assert list(report.differences) == ["steps"]


def test_a_pool_says_whom_it_leaves_out_and_has_its_payoffs_as_csv(tmp_path):
    pool = Population("zoo/rock_paper_scissors")
    for index in range(40):
        pool.add(f"<{index}>", RandomPolicy())
    pool.add("lost", JaxPolicy(first_action, np.int32(0)))
    pool.save(tmp_path)
    shutil.rmtree(tmp_path / "weights")
    report = noted(tmp_path)
    text = read_page(report.file)[0]
    assert "lost is left out" in text
    assert "32 of the 40 policies" in text
    assert set(re.findall(r"<\d+>", text)) == set(pool.ids[:40])
    rows = rows_of(*report.csv_files)
    assert (len(rows), rows[1]["column"], float(rows[1]["row_return"])) == (32 * 32, "<1>", 0)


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
