"""What a report says about runs, payoff tables and leagues, by the kind of game."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from zoo_bridge.experiments import Run
from zoo_bridge.league import CrossPlay, League, PayoffTable
from zoo_bridge.report import plots
from zoo_bridge.report.scores import (
    HEAD_TO_HEAD,
    RATES,
    RATING,
    RETURN,
    Measurement,
    Summary,
    interval_text,
)
from zoo_bridge.selfplay.outcome import WIN_FLAG

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LISTED = 40  # policies on a side of a table that is also given as text
_HEADINGS = {RATING: "Rating", RETURN: "Return", RATES[0]: "Win rate"}
_ODDS = "A lead of 400 means odds of ten to one."
_RATING_NOTE = "The rating is Elo, from games against earlier snapshots, with random play at 0."
_OWN_SNAPSHOTS = "Each run meets only its own, so the higher one need not be the stronger."


class Section(NamedTuple):
    """One card of the page. Its `table` begins with a row of headings."""

    heading: str
    note: str
    figure: "Figure | None" = None
    table: Sequence[Sequence[str]] = ()


def run_tables(
    summaries: Sequence[Summary], differences: Mapping[str, Mapping[str, object]]
) -> list[Section]:
    """The final scores, and the settings in which the folders differ. The terminal shows both."""
    scored = [one for one in summaries if one.final]
    sections = [_score_section(scored)] if scored else []
    if len(folders := dict.fromkeys(one.folder for one in summaries)) > 1:
        rows = [
            [name, *("default" if value is None else _text(value) for value in values.values())]
            for name, values in differences.items()
        ]
        note = "All other settings are the same." if rows else "None differs, but for the seeds."
        table = [["", *folders], *rows] if rows else []
        sections.append(Section("Settings that differ", note, table=table))
    return sections


def _score_section(scored: Sequence[Summary]) -> Section:
    figures = dict.fromkeys(name for one in scored for name in one.final)
    table = [
        ["", *(one.label for one in scored)],
        ["seeds", *(str(len(one.seeds)) for one in scored)],
        ["steps", *(f"{one.steps[-1]:,}" for one in scored)],
        *([name, *(str(one.final.get(name, "")) for one in scored)] for name in figures),
    ]
    games = f"{_span([one.episodes for one in scored])} games"
    if len({one.opposition for one in scored}) > 1:
        table.insert(3, ["scored", *(one.opposition or "by itself" for one in scored)])
    else:
        games = f"{games} {scored[0].opposition}".strip()
    sentences = [f"A seed's score is its mean over {games}."]
    if RATING in figures:
        sentences.append(_RATING_NOTE)
        sentences += [_OWN_SNAPSHOTS] if len({one.folder for one in scored}) > 1 else []
    if HEAD_TO_HEAD in figures:
        sentences.append(f"{HEAD_TO_HEAD} is the return against the other folders' last policies.")
    if any(len(one.seeds) > 1 for one in scored):
        sentences.append("Shown is the mean over the seeds [with its 95% interval, Student's t].")
    if any(len(one.seeds) == 1 for one in scored):
        sentences.append("One seed has no interval.")
    return Section("Final scores", " ".join(sentences), table=table)


def curve_sections(summaries: Sequence[Summary], table: Sequence[Measurement]) -> list[Section]:
    """A learning curve for each figure and side, but for the game's own that never move."""
    sections = []
    for name, side in dict.fromkeys((name, one.side) for one in summaries for name in one.curves):
        drawn = [one for one in summaries if one.side == side and name in one.curves]
        rows = [row for row in table if (row.final, row.side, row.figure) == (False, side, name)]
        moves = len({row.value for row in rows}) > 1
        if name in (*_HEADINGS, WIN_FLAG) or (moves and name not in RATES):
            heading = _HEADINGS.get(name, name) + (f" of {side}" if side else "")
            figure = plots.plot_curves(summaries, name, side)
            sections.append(Section(heading, _curve_note(name, drawn, rows), figure))
    return sections


def _curve_note(name: str, drawn: Sequence[Summary], rows: Sequence[Measurement]) -> str:
    games = [row.episodes for row in rows]
    others = " or ".join(sorted({one.opposition or "by itself" for one in drawn}))
    note = f"Each checkpoint's policy, over {_span(games)} games {others}."
    if name == RATING:
        note = f"{_RATING_NOTE} {_ODDS if len(drawn) == 1 else _OWN_SNAPSHOTS}"
    elif min(games) < max(games):
        note += " Points of fewer games are noisier, so a step between them may be chance."
    if any(len(one.seeds) > 1 for one in drawn):
        note += " Thin lines are seeds, and the band is the 95% interval of their mean."
    measured = {(row.folder, row.seed, row.steps) for row in rows}
    points = {(one.folder, seed, at) for one in drawn for seed in one.seeds for at in one.steps}
    if name != RATING and not points <= measured:
        note += " A seed that has other checkpoints is interpolated."
    return note


def training_section(run: Run) -> Section:
    """The returns of the training episodes."""
    note = "The last training episodes before each checkpoint."
    if run.is_self_play:
        note += " The opponents grow stronger too, so this does not measure progress."
    return Section("Training return", note, plots.plot_returns(run))


def payoff_sections(
    table: PayoffTable, whose: str = "", left_out: Sequence[str] = ()
) -> list[Section]:
    """The payoffs of rivals. `whose` ends each heading."""
    means, margins = (table.mean, table.column_mean), (table.margin, table.column_margin)
    # In a zero-sum game, and in one population, the columns' table says nothing new.
    sides = table.sides if table.sides and not table.zero_sum else [None]
    return [
        Section(
            f"Payoffs of {side}{whose}" if side else f"Payoffs{whose}",
            f"The mean return of the {('row', 'column')[index]} policy against the "
            f"{('column', 'row')[index]} policy. {_matrix_note(table, margins[index], left_out)}",
            plots.plot_payoffs(table, side),
            _numbers(table, means[index], margins[index]),
        )
        for index, side in enumerate(sides)
    ]


def cross_play_facts(result: CrossPlay) -> dict[str, str]:
    """The team's mean return on the diagonal and off it, and which policies that averages."""
    ids, facts = result.table.row_ids, {}
    if own := result.on_diagonal:
        whom = (
            ids[0] if len(ids) == 1 else f"the mean of {len(ids)} policies, {ids[0]} to {ids[-1]}"
        )
        facts["Self-play"] = f"{interval_text(own.value, result.margin_of_mean(True))} ({whom})"
    if mixed := result.off_diagonal:
        text = interval_text(mixed.value, result.margin_of_mean(False))
        facts["Cross-play"] = f"{text} (the mean of all {'other ' if own else ''}pairs)"
    return facts


def cross_play_section(result: CrossPlay, whose: str = "") -> Section:
    """The matrix of partners. `whose` ends its heading."""
    sentences = [
        "The return per agent of each row policy with each column policy as its partner.",
        *(f"{name}: {text}." for name, text in cross_play_facts(result).items()),
        _matrix_note(result.table, result.margin, result.left_out),
    ]
    numbers = _numbers(result.table, result.mean, result.margin)
    return Section(
        f"Cross-play{whose}", " ".join(sentences), plots.plot_cross_play(result), numbers
    )


def last_policy_sections(result: CrossPlay, whose: str) -> list[Section]:
    """The last policies of several runs with each other. `whose` ends each heading."""
    if result.table.cooperative:
        return [cross_play_section(result, whose)]
    return payoff_sections(result.table, f"{whose} between the last policies")


def _matrix_note(table: PayoffTable, margins: np.ndarray, left_out: Sequence[str]) -> str:
    if table.exact:
        note = "The numbers are exact."
    elif np.isinf(margins).any():
        note = "There are too few games for intervals, so all differences may be chance."
    elif np.isnan(margins).any():
        note = "The release that played some of these games kept no errors for this side."
    else:
        note = (
            f"± is the 95% interval over {table.count.min():,} games a pair, "
            f"at most {margins.max():.2g}."
        )
    if others := list(dict.fromkeys(left_out)):
        shown = len({*table.row_ids, *table.column_ids} - set(others))
        names = ", ".join(others[:_MAX_LISTED]) + ", …" * (len(others) > _MAX_LISTED)
        note += f" Shown are {shown} of the {shown + len(others):,} policies."
        note += f" These did not play: {names}."
    return note


def _numbers(table: PayoffTable, means: np.ndarray, margins: np.ndarray) -> list[list[str]]:
    if max(means.shape) > _MAX_LISTED:
        return []
    rows = zip(table.row_ids, means, margins, strict=True)
    return [["", *table.column_ids], *([name, *map(interval_text, *row)] for name, *row in rows)]


def as_cross_play(league: League) -> CrossPlay:
    """The table of a league whose sides are partners."""
    teams = {side: tuple(agents) for side, agents in league.teams.items()}
    return CrossPlay(league.table, teams, tuple(league.settings.get("left_out", ())))


def league_sections(league: League, rated: bool) -> list[Section]:
    """Its table, the measures of progress that mean something in its game, and its policies."""
    table, rated = league.table, rated and league.table.has_winners
    if table.cooperative:
        sections = [cross_play_section(as_cross_play(league))]
    else:
        sections = payoff_sections(table, left_out=league.settings.get("left_out", ()))
    if table.sides and not (table.cooperative or table.zero_sum):
        note = "Each policy against the other side's oldest and newest one."
        note += "" if table.exact else " Bars are 95% intervals."
        sections.insert(0, Section("Returns of each side", note, plots.plot_side_returns(table)))
    if rated:
        note = f"Fitted to all the games of the payoff table. {_ODDS}"
        sections.append(Section("Ratings", note, plots.plot_ratings(table)))
    if _is_solved(league):
        sections += _solution_sections(league)
    return sections + _policy_sections(league, rated)


def _solution_sections(league: League) -> list[Section]:
    note = "What the solver makes of the policies so far."
    if not league.settings.get("oracle"):
        note = "The equilibrium of the policies so far. Steady progress follows the diagonal."
        note += "" if league.table.exact else " Among equally strong policies, chance decides."
    sections = [Section("Mixture over time", note, plots.plot_mixtures(league))]
    if any(step.nash_conv is not None or step.lower_bound is not None for step in league.history):
        note = "What a best response gains against that mixture."
        if any(step.nash_conv is None for step in league.history):
            note += " A lower bound is what later policies gain: the truth may be far higher."
        sections.append(Section("Exploitability", note, plots.plot_exploitability(league)))
    return sections


def _policy_sections(league: League, rated: bool) -> list[Section]:
    table, sections = league.table, []
    elos = plots.anchored_ratings(table) if rated else None
    for index, side in enumerate(table.sides or [None]):
        ids = (table.row_ids, table.column_ids)[index]
        columns = [["id", *ids]]
        if _is_solved(league):
            mixture = league.history[-1].mixtures[index]
            columns.append(["probability", *(f"{mixture.get(name, 0):.3f}" for name in ids)])
        if elos:
            columns.append(["Elo", *(f"{elo:z.0f}" for elo in elos[index])])
        tags = [league.tags[index].get(name, {}).items() for name in ids]
        if any(tags):
            columns.append(
                ["tags", *(", ".join(f"{k}: {_text(v)}" for k, v in own) for own in tags)]
            )
        heading = f"Policies of {side}" if side else "Policies"
        sections.append(Section(heading, "", table=list(zip(*columns, strict=True))))
    return sections


def league_facts(league: League) -> dict[str, Any]:
    """The lines at the top of a league's page."""
    table, last = league.table, league.history[-1]
    facts: dict[str, Any] = {}
    if league.settings.get("oracle"):
        facts["Iterations"] = len(league.history) - 1
        facts["Solver"] = league.settings.get("solver")
    if _is_solved(league):
        sides = (table.sides or ())[: 1 if table.zero_sum else 2]
        for side, value in zip(sides, table.values(last.mixtures), strict=False):
            facts[f"Value of the last mixture for {side}"] = f"{value:z.4g}"
        if last.nash_conv is not None:
            facts["NashConv of the last mixture"] = f"{round(last.nash_conv, 9):z.3g}"
    facts["Payoffs"] = "exact" if table.exact else f"{table.count.min():,} games a pair"
    return facts


def _is_solved(league: League) -> bool:
    """Whether its mixtures mean something. A review's are equilibria only of a zero-sum game."""
    table = league.table
    return table.zero_sum or (bool(league.settings.get("oracle")) and not table.cooperative)


def _span(counts: Sequence[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
