import base64
import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest

import zoo_bridge as zb
from tests.cli.games import Agree
from tests.league.players import RPS, playing, pool_of
from zoo_bridge import league as leagues
from zoo_bridge.league import payoff_table, psro, ratings, replay, review, write_report
from zoo_bridge.policies import JaxPolicy, RandomPolicy
from zoo_bridge.report.plots import plot_side_returns
from zoo_bridge.selfplay import Population

# Each id, and how it is shown.
HOSTILE = {
    "<img src=x onerror=document.title='hacked'>": None,
    "</script><script>document.title='hacked'</script>": None,
    "{{ 7 * 7 }} &amp;": None,
    r"$\nocommand$ _%": None,
    "围棋 🙂 \"'": None,
    "a\0\n\u202e\ud800": r"a\x00\n\u202e\ud800",
}
SHOWN = [shown or name for name, shown in HOSTILE.items()]

# A page around the report that works its controls and writes down what it finds.
VISITOR = """<!DOCTYPE html><meta charset="utf-8"><pre></pre>
<iframe src="report.html" width="1000" height="800"></iframe>
<script>
onload = async () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const visible = () => all("#replay img").filter((img) => img.offsetWidth).map((img) => img.alt);
  const found = {
    title: page.title,
    ids: all("section > .scroll th[scope]").map((cell) => cell.textContent),
    tags: all("section > .scroll td:last-child").map((tag) => tag.textContent),
    scripts: all("script").length,
    decoded: all("img").map((img) => img.naturalWidth > 0),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    shown: [visible()],
  };
  all("input")[0].value = 1;
  all("input")[0].dispatchEvent(new Event("input"));
  found.shown.push(visible());
  all("button")[0].click();
  await new Promise((resolve) => setTimeout(resolve, 1000));
  found.shown.push(visible());
  document.querySelector("pre").textContent = JSON.stringify(found);
};
</script>"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    pool = Population(RPS)
    for index, name in enumerate(HOSTILE):
        pool.add(name, playing(*np.eye(3)[index % 3]), tags={name: name})
    frames = [np.full((900, 600, 3), shade, np.uint8) for shade in (0, 80, 160, 240)]
    path = tmp_path_factory.mktemp("report") / "report.html"
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        write_report(path, review(RPS, pool), frames=frames, title=SHOWN[1])
    return path


def test_the_file_needs_nothing_else_and_its_plots_show_ids_as_text(report):
    page = report.read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 8
    assert all(source.startswith("data:image/") for source in sources)
    for source in sources[:3]:
        drawing = ElementTree.fromstring(base64.b64decode(source.partition(",")[2]))
        texts = {element.text for element in drawing.iter() if element.tag.endswith("}text")}
        assert {"<img src=x…'hacked'>", *SHOWN[2:]} <= texts


def test_in_a_browser(report, tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if browser is None:
        pytest.skip("needs chromium or google-chrome on PATH")
    (visitor := report.with_name("visitor.html")).write_text(VISITOR)
    flags = [
        *("--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path}"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *("--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--allow-file-access-from-files", "--virtual-time-budget=10000", "--dump-dom"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    dump = subprocess.check_output([browser, *flags, visitor.as_uri()], timeout=200).decode()
    assert json.loads(html.unescape(re.search("<pre>(.*)</pre>", dump)[1])) == {
        "title": SHOWN[1],
        "ids": SHOWN,
        "tags": [f"{name}: {name}" for name in SHOWN],
        "scripts": 1,
        "decoded": [True] * 8,
        "overflows": False,
        "shown": [["Step 3"], ["Step 1"], ["Step 3"]],
    }


def test_the_plots_show_the_numbers_of_the_league():
    league = psro("zoo/kuhn_poker", 3)
    table, last = league.table, league.history[-1]
    axes = leagues.plot_payoffs(table).axes[0]
    np.testing.assert_array_equal(axes.images[0].get_array(), table.mean)
    assert tuple(label.get_text() for label in axes.get_xticklabels()) == table.column_ids
    for axes, elo in zip(leagues.plot_ratings(table).axes, ratings(table), strict=True):
        np.testing.assert_array_equal(axes.lines[0].get_ydata(), elo - elo[0])  # random play
    shares = leagues.plot_mixtures(league).axes[1].images[0].get_array()
    assert shares[:, -1].tolist() == [last.mixtures[1].get(name, 0) for name in table.column_ids]
    (line,) = leagues.plot_exploitability(league).axes[0].lines
    assert (line.get_ydata()[0], line.get_label()) == (pytest.approx(11 / 24), "exact")


def throw(shares, observation, mask, key):
    return shares.argmax()


def test_a_review_shows_a_cycle_and_labels_what_is_only_a_bound():
    pool = pool_of(RPS, {name: JaxPolicy(throw, np.eye(3)[i]) for i, name in enumerate("rps")})
    league = review(RPS, pool)
    assert [list(step.mixtures[0]) for step in league.history] == [["r"], ["p"], ["r", "p", "s"]]
    assert [step.lower_bound for step in league.history] == pytest.approx([2, 2, None], abs=0.1)
    (line,) = leagues.plot_exploitability(league).axes[0].lines
    assert line.get_label() == "lower bound"
    assert (pool.attachments, pool.spec.meta_data.get("prob_list")) == ({}, None)
    assert review(RPS, pool, 2, most=2).table.row_ids == ("r", "s")


@pytest.mark.parametrize("payoffs", [[[1, -1], [-1, 1]], [[(1, 3), (0, 0)], [(0, 0), (3, 1)]]])
def test_noise_stays_pale_and_an_effect_does_not(payoffs):
    game = zb.make("zoo/matrix", payoffs=payoffs)

    def farthest_from_neutral(*shares):
        pool = pool_of(game, {str(i): playing(p, 1 - p) for i, p in enumerate(shares)})
        table = payoff_table(game, dict.fromkeys(game.teams, pool), 200)
        (image,) = leagues.plot_payoffs(table).axes[0].images
        return abs(2 * image.norm(table.mean) - 1).max()

    assert farthest_from_neutral(0.5, 0.5, 0.5, 0.5) < 0.5
    assert farthest_from_neutral(0, 0.5, 0.5, 1) == pytest.approx(1)


def test_ratings_count_from_random_play_on_a_scale_that_dwarfs_noise():
    pool = pool_of(RPS, {"rock": playing(1, 0, 0), "random": RandomPolicy()})
    (axes,) = leagues.plot_ratings(payoff_table(RPS, pool, 200)).axes
    assert (axes.lines[0].get_ydata()[1], axes.get_ylabel()) == (0, "Elo, random = 0")
    assert np.ptp(axes.get_ylim()) == pytest.approx(200)


def test_policies_that_do_not_play_are_named(tmp_path):
    pool = pool_of(RPS, {name: playing(1, 0, 0) for name in ("old", "middling", "new")})
    write_report(tmp_path / "report.html", review(RPS, pool, most=2))
    assert "did not play: middling." in (tmp_path / "report.html").read_text()
    result = leagues.cross_play(RPS, pool, 2, most=2)
    assert result.left_out == ("middling",)
    assert leagues.plot_cross_play(result).axes[0].get_title("left") == "2 of 3 policies"


def test_a_page_replaces_only_an_unchanged_report(tmp_path):
    page = tmp_path / "report.html"
    for title in ("first", "second"):
        write_report(page, None, title=title)
    page.write_text(annotated := page.read_text().replace("second", "for the paper"))
    with pytest.raises(zb.ZooBridgeError, match="has been changed"):
        write_report(page, None)
    assert page.read_text() == annotated
    with pytest.warns(UserWarning, match="report.kept.html"):
        write_report(page, None, overwrite=True)
    assert (tmp_path / "report.kept.html").read_text() == annotated


def test_one_policy_makes_a_report(tmp_path):
    write_report(tmp_path / "one.html", psro(RPS, 0, shared=True))
    assert "Exploitability" in (tmp_path / "one.html").read_text()
    with pytest.raises(zb.ZooBridgeError, match="review"):
        write_report(tmp_path / "two.html", payoff_table(RPS, playing(1, 0, 0), exact=True))


def test_unequal_sides_get_a_table_each_with_error_bars_and_no_ratings(tmp_path):
    game = zb.make("zoo/matrix", payoffs=[[(10, -1), (0, -3)], [(4, 0), (20, -9)]])
    pool = pool_of(game, {"mixed": playing(0.5, 0.5), "second": playing(0, 1)})
    sampled = payoff_table(game, dict.fromkeys(game.teams, pool), episodes=100)
    league = dataclasses.replace(review(game, dict.fromkeys(game.teams, pool)), table=sampled)
    write_report(tmp_path / "report.html", league)
    page = (tmp_path / "report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", page)[:4] == [
        "Returns of each side",
        "Payoffs of player_0",
        "Payoffs of player_1",
        "Policies of player_0",
    ]
    mean, margin = sampled.column_mean[0, 1], sampled.column_margin[0, 1]
    assert f"{mean:.2f} ± {margin:.2f}" in page
    assert "Elo" not in page
    axes = leagues.plot_payoffs(sampled, "player_1").axes[0]
    np.testing.assert_array_equal(axes.images[0].get_array(), sampled.column_mean)
    # The columns' policy "second" against the rows' oldest.
    bar = plot_side_returns(sampled).axes[1].collections[0].get_segments()[1]
    assert bar[:, 1] == pytest.approx([mean - margin, mean + margin], abs=1e-3)


def test_cross_play_pairs_a_row_in_the_first_seat_with_a_column_in_the_others():
    game, shares = Agree(3), np.array([[0.9, 0.1, 0], [0.2, 0.2, 0.6], [0.5, 0.5, 0]])
    pool = pool_of(game, {name: playing(*row) for name, row in zip("xyz", shares, strict=True)})
    result, expected = leagues.cross_play(game, pool, episodes=2000), shares @ (shares**2).T
    errors = np.sqrt(expected * (1 - expected) / 2000)
    assert result.teams == {"a": ("a",), "b and c": ("b", "c")}
    assert (abs(result.mean - expected) < 4 * errors).all()
    assert result.standard_error == pytest.approx(errors, rel=0.15)
    for mean, cells in [(result.on_diagonal, np.eye(3)), (result.off_diagonal, 1 - np.eye(3))]:
        assert mean.value == pytest.approx(expected[cells > 0].mean(), abs=4 * mean.standard_error)
        error = np.sqrt((errors**2 * cells).sum()) / cells.sum()
        assert mean.standard_error == pytest.approx(error, rel=0.1)
    assert pool.attachments == {}
    with pytest.raises(zb.ZooBridgeError, match="one agent"):
        leagues.cross_play(Agree(1), pool)


class Drawn(zb.Wrapper):
    """Kuhn poker, whose picture is its stakes."""

    def render(self, state):
        return np.asarray(state.stakes, np.uint8)


def bets_the_second_time(params, moves, observation, mask, key):
    return moves + 1, moves


def test_a_replay_is_the_game_that_the_policies_play():
    game = Drawn(zb.make("zoo/kuhn_poker"))
    slow = JaxPolicy(bets_the_second_time, memory=np.int32(0))
    frames = replay(game, {"player_0": slow, "player_1": playing(0, 1)})
    assert [frame.tolist() for frame in frames] == [[1, 1], [1, 1], [1, 2], [2, 2]]
    with pytest.raises(zb.ZooBridgeError, match="cannot render"):
        replay(RPS, playing(1, 0, 0))
