"""`make_report`: reads folders of any kind, lets their policies meet, and writes the page."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from zoo_bridge.core.env import alike
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    UnsupportedError,
    whole_number,
)
from zoo_bridge.experiments import RANDOM, Checkpoint, Lineup, Member, Run, load_runs, open_source
from zoo_bridge.experiments.folder import kind_of
from zoo_bridge.experiments.lineup import bounded
from zoo_bridge.experiments.run import run_facts
from zoo_bridge.league import CrossPlay, League, PayoffTable, cross_play, payoff_table, review
from zoo_bridge.league import replay as replay_frames
from zoo_bridge.pools import LATEST, Folder
from zoo_bridge.report import scores, sections
from zoo_bridge.report.page import Page, require_free
from zoo_bridge.report.scores import HEAD_TO_HEAD, Measurement, Summary
from zoo_bridge.selfplay.matches import MAX_EPISODES
from zoo_bridge.storage.files import as_folder
from zoo_bridge.training.reward_structure import has_winners

_REPLAY_STEPS = 150
_MOST_SNAPSHOTS, _MOST_POLICIES = 8, 32  # in the cross-play matrix of one run, and of a pool


@dataclasses.dataclass(frozen=True)
class Report:
    """What `make_report` wrote, and the numbers in it.

    Attributes:
        file: The HTML page.
        csv_files: Of runs, the final scores and the learning curves. Else the payoffs.
        summaries: For each folder of runs and each of its learners, the results over the seeds.
        cross_play: In a cooperative game, the matrices by the names of their folders.
        measurements: Every number of every seed that counts, as one tidy table.
        differences: For each setting in which the folders differ, its value by folder.
        notes: What the page leaves out, and where its numbers do not compare.
    """

    file: Path
    csv_files: list[Path]
    summaries: list[Summary]
    cross_play: dict[str, CrossPlay]
    measurements: list[Measurement]
    differences: dict[str, dict[str, Any]]
    notes: list[str]


def make_report(
    folders: Folder | Sequence[Folder],
    out: str | os.PathLike[str] | None = None,
    *,
    game: object = None,
    options: Mapping[str, Any] | None = None,
    other_game: bool = False,
    episodes: int = 200,
    replay: bool = True,
    seed: int = 0,
    overwrite: bool = False,
) -> Report:
    """Write the report of stored results, as `zoo-bridge report` does.

    Args:
        folders: That of a run, of seeds, of a league or of a pool. Or several of runs or seeds on
            one game, to compare them.
        out: The page. Default: `report.html` in the one folder, or else in the current one. The
            CSV files go beside it, and take their names from it.
        game: Your own game, as for `train`, since a folder never imports it. Without it, the
            report has only what is stored.
        options: For `zb.make`.
        other_game: Accept folders of different games, or a `game` that is not theirs. The page
            then says how the games differ.
        episodes: Games for each pair of policies. A league's are stored.
        replay: Show one episode, if there is one folder and the game can draw itself.
        seed: Decides the games.
        overwrite: If `out` is not an unchanged report, keep that file under another name.

    Returns:
        The files, and the numbers in them. Each of its `notes` is also given as a warning.

    Raises:
        IncompatibleError: The folders are of different games, or `game` is another game.
        InvalidArgumentError: A folder is given twice, or a league or a pool beside another folder.
        MissingExtraError: The extra `report` is not installed.
        StorageError: A folder holds none of those or has lost a seed, or a file is in the way.

    Examples:
        >>> report = make_report(["runs/ippo", "runs/mappo"])  # doctest: +SKIP
        >>> for one in report.summaries:  # doctest: +SKIP
        ...     print(one.folder, one.final["return"])
    """
    paths = _named(folders)
    episodes = whole_number("episodes", episodes, maximum=MAX_EPISODES)
    seed, (first, *others) = whole_number("seed", seed, minimum=0), paths.values()
    file = as_folder(out) if out is not None else Path("." if others else first, "report.html")
    page = Page()
    runs = _counted_runs(paths, other_game, page.notes)
    require_free(file, overwrite)

    league = League.load(first) if kind_of(first) == "league" else None
    page.title = league.settings["game"] if league else ""
    lineups = {}
    if replay or not league:
        lineups = _playable(paths, game, options, other_game, page.notes)
    runs = {name: _with_true_rates(own, lineups.get(name)) for name, own in runs.items()}
    recipes = [*(own[0].recipe for own in runs.values()), *(one.recipe for one in lineups.values())]
    if recipe := next(filter(None, recipes), None):
        page.title = recipe.id
        if recipe.options:
            page.facts["Options"] = ", ".join(f"{k}={v!r}" for k, v in recipe.options.items())

    table = [row for name, own in runs.items() for row in scores.measurements(name, own)]
    if league:
        page.add_league(league)
        played = {next(iter(paths)): sections.as_cross_play(league)}
    else:
        played, measured = _add_tables(page, lineups, runs, episodes, seed)
        table += measured
    summaries = [one for name, own in runs.items() for one in scores.summarize(table, name, own)]
    differences = _differences(runs)
    scored = sections.run_tables(summaries, differences) + sections.curve_sections(summaries, table)
    every = [run for own in runs.values() for run in own]
    if len(every) == 1:
        page.facts = run_facts(every[0]) | page.facts
        scored += [sections.training_section(every[0])] if every[0].steps else []
    page.sections = scored + page.sections
    if replay and lineups and not others:
        _add_replay(page, next(iter(lineups.values())), every, seed)

    if runs:
        tables = {"": scores.scores_csv(summaries, True)}
        tables["_curves"] = scores.scores_csv(summaries, False)
    else:
        tables = {"": scores.payoffs_csv(next(iter(played.values())).table)} if played else {}
    csv_files = page.write(file, overwrite, tables)
    for note in page.notes:
        warnings.warn(note, stacklevel=2)
    matrices = {name: one for name, one in played.items() if one.table.cooperative}
    return Report(file, csv_files, summaries, matrices, table, differences, page.notes)


def _named(folders: Folder | Sequence[Folder]) -> dict[str, Path]:
    """The folders, by the ends of their paths that tell them apart."""
    if isinstance(folders, str) or not isinstance(folders, Sequence):
        folders = [folders]
    paths = [as_folder(one) for one in folders]
    if not paths:
        raise InvalidArgumentError("A report needs at least one folder.")
    for index, path in enumerate(paths):
        if not path.is_dir():
            raise StorageError(f"{path} is not the folder of a run, a league or a pool.")
        if any(map(path.samefile, paths[:index])):
            raise InvalidArgumentError(f"{path} is given twice. Give each folder once.")
    parts, depth = [Path(os.path.abspath(path)).parts for path in paths], 1
    while len({own[-depth:] for own in parts}) < len(paths) and depth < max(map(len, parts)):
        depth += 1
    return {"/".join(own[-depth:]): path for own, path in zip(parts, paths, strict=True)}


def _counted_runs(
    paths: Mapping[str, Path], other_game: bool, notes: list[str]
) -> dict[str, list[Run]]:
    """Each folder's runs that belong in its means. A league or a pool has none."""
    runs = {}
    for name, path in paths.items():
        if kind_of(path) in ("run", "seeds"):
            runs[name] = _counted_seeds(name, path, notes)
        elif len(paths) > 1:
            raise InvalidArgumentError(
                f"{path} is not a run or a folder of seeds, and only those can be compared. "
                "Report a league or a pool by itself."
            )
    for name in list(runs)[1:]:
        first = next(iter(runs))
        recipe = runs[first][0].recipe
        if difference := recipe.difference(runs[name][0].recipe, wrappers=False):
            said = f"{first} is for {recipe}, and {name} is for another game: {difference}."
            if not other_game:
                raise IncompatibleError(
                    f"{said} Report each by itself, or pass other_game=True to show them together."
                )
            notes.append(f"{said} Their scores do not compare.")
    if len({own[0].opponents_id for own in runs.values()}) > 1:
        notes.append(
            "The folders were scored with other opponents or partners, and do not compare."
        )
    return runs


def _counted_seeds(name: str, path: Path, notes: list[str]) -> list[Run]:
    """Those that have finished; or if none has, those that have begun."""
    stored = load_runs(path)
    begun, longest = [run for run in stored if run.history], max(stored, key=lambda run: run.steps)
    # Up to version 2, a run that was stopped on its way could end up to a rollout later.
    slack = longest.settings.rollout * len(begun[0].history[0].returns) - 1
    needed = max(longest.steps - slack, *(run.target for run in stored))
    done = [run for run in stored if run.steps >= needed]
    counted = done or begun
    notes += [f"{name}: {note}" for note in dict.fromkeys(n for run in counted for n in run.notes)]
    if left_out := {run.settings.seed: f"{run.steps:,}" for run in stored if run not in counted}:
        notes.append(
            f"The seeds {list(left_out)} of {name} have not finished, and are left out. They have "
            f"{' and '.join(left_out.values())} steps, and train --resume finishes them."
        )
    if not done:
        notes.append(f"{name} has not finished training, so it has no final scores.")
        # Those that have reached a lower target of their own must not pass for finished.
        unreached = {"steps": max(max(run.target, run.steps + 1) for run in stored)}
        return [dataclasses.replace(run, settings=run.settings.changed(unreached)) for run in begun]
    if not all(run.final_scores for run in done):
        notes.append(f"{name} has no final scores. train --resume --episodes 500 adds them.")
    return done


def _playable(
    paths: Mapping[str, Path],
    game: object,
    options: Mapping[str, Any] | None,
    other_game: bool,
    notes: list[str],
) -> dict[str, Lineup]:
    """Each folder's policies, if its game can be built. Stored results are reported without."""
    lineups = {}
    for name, path in paths.items():
        try:
            lineup = open_source(path, game, options, other_game=other_game)
            _ = lineup.game
        except (StorageError, UnsupportedError) as error:
            if kind_of(path) in (None, "pool"):  # which has no results without them
                raise
            lacking = "replay" if kind_of(path) == "league" else "payoffs, cross-play or replay"
            notes.append(f"{name} has no {lacking}. {error}")
        else:
            told = {note for run in lineup.runs for note in run.notes}
            notes += [note for note in lineup.notes if note not in told]
            lineups[name] = lineup
    return lineups


def _with_true_rates(runs: list[Run], lineup: Lineup | None) -> list[Run]:
    """Without the wins that the first release counted by the higher return, in any game."""
    firsts = (score for run in runs for score in run.history[0].scores or ())
    doubtful = any(score.win_rate is not None and score.rating is None for score in firsts)
    if not (lineup and doubtful) or has_winners(lineup.game):
        return runs

    def without_rates(checkpoint: Checkpoint) -> Checkpoint:
        changed = {
            part: [one.model_copy(update=dict.fromkeys(scores.RATES)) for one in scored]
            for part in ("scores", "full_scores")
            if (scored := getattr(checkpoint, part))
        }
        return checkpoint.model_copy(update=changed)

    return [dataclasses.replace(run, history=[*map(without_rates, run.history)]) for run in runs]


def _differences(runs: Mapping[str, Sequence[Run]]) -> dict[str, dict[str, Any]]:
    """None stands for a setting that a folder leaves at its default."""
    configs = {name: own[0].config for name, own in runs.items()}
    for source in ("init", "against"):  # which are the same if their policies are
        digests = {name: own[0].digests.get(source) for name, own in runs.items()}
        found, labels = set(digests.values()), {config[source] for config in configs.values()}
        for name, config in configs.items():
            if len(found) == 1 and None not in found:
                del config[source]
            elif None not in found and len(labels) < len(found):
                config[source] += f" (policies {digests[name]:.8})"
    settings = dict.fromkeys(key for config in configs.values() for key in config if key != "seed")
    values = {key: {name: config.get(key) for name, config in configs.items()} for key in settings}
    return {
        key: own for key, own in values.items() if any(a != b for a, b in pairwise(own.values()))
    }


def _add_tables(
    page: Page,
    lineups: Mapping[str, Lineup],
    runs: Mapping[str, Sequence[Run]],
    episodes: int,
    seed: int,
) -> tuple[dict[str, CrossPlay], list[Measurement]]:
    """Let the policies meet: a pool's, the snapshots of one run, or the last one of each run.

    Returns:
        The tables by the names of their folders, and each run's return against the other folders.
    """
    count = sum(map(len, runs.values()))
    over_time = count <= 1
    seated = {name: one.seated() for name, one in lineups.items()}
    groups = {
        name: one for name, one in seated.items() if _are_partners(one) or len(one.teams) == 2
    }
    if not (runs or groups):
        page.notes.append("There are no payoffs, since those are for two sides or for partners.")
    if over_time:
        groups = {name: _over_time(one, runs.get(name, ())) for name, one in groups.items()}
    else:
        groups = _last_policies(groups, runs, page.notes)
    played = {}
    measured: list[Measurement] = []
    for name, group in groups.items():
        group, whose = _readable(group, page.notes), f" in {name}" * (len(groups) > 1)
        if not group.sides:
            continue
        game, teams = bounded(group.game), group.teams
        if _are_partners(group):
            (pool,) = group.populations().values()
            most = _MOST_SNAPSHOTS if runs and over_time else max(_MOST_POLICIES, count)
            played[name] = cross_play(game, pool, episodes, seed, most=most)
            page.sections.append(sections.cross_play_section(played[name], whose))
            continue
        try:
            shared = group.populations().get(None) if None in group.sides else None
            players = shared or group.every_side()
        except (InvalidArgumentError, StorageError) as error:  # a fixed pool needs code, or is lost
            page.notes.append(f"There are no payoffs{whose}. {error}")
            continue
        if over_time:
            league = review(game, players, episodes, seed, teams=teams)
            # A run's own ratings come from other games, and a page has one scale.
            lasts = (score for run in group.runs for score in run.history[-1].scores or ())
            page.add_league(league, rated=all(score.rating is None for score in lasts))
            played[name] = sections.as_cross_play(league)
        else:
            table = payoff_table(game, players, episodes, seed, teams=teams)
            played[name] = CrossPlay(table, teams)
            page.sections += sections.last_policy_sections(played[name], whose)
            measured += () if table.cooperative else _head_to_head(table, group, runs)
    return played, measured


def _add_replay(page: Page, lineup: Lineup, runs: Sequence[Run], seed: int) -> None:
    """One episode of the source's mixture; of seeds, of those `runs`."""
    if lineup.kind == "seeds":
        lineup = lineup.only({run.folder.name for run in runs})
    else:
        lineup = lineup.select()
    # A league's payoffs are stored, so only this finds out whether its policies can be read.
    if not (lineup.game.can_render or lineup.kind == "league"):
        return
    lineup = lineup.seated()
    try:
        pools = lineup.every_side()
    except (InvalidArgumentError, StorageError) as error:  # a policy needs code, or is lost
        page.notes.append(f"There is no replay. {error}")
        return
    if not lineup.game.can_render:
        return
    frames = replay_frames(lineup.game, pools, seed, teams=lineup.teams, max_steps=_REPLAY_STEPS)
    page.frames, page.fps = list(frames), lineup.game.render_fps
    players = ", ".join(
        f"{pool.ids[0] if len(pool) == 1 else f'one of {len(pool)} policies'} as {side}"
        for side, pool in pools.items()
    )
    page.replay_note = f"One episode of up to {_REPLAY_STEPS} steps, with {players}."


def _head_to_head(
    table: PayoffTable, group: Lineup, runs: Mapping[str, Sequence[Run]]
) -> Iterator[Measurement]:
    """Each finished run's mean return against the last policies of the other folders."""
    owners = {id: one.tags for own in group.sides.values() for id, one in own.items()}
    views = [(table.row_ids, table.column_ids, table.mean)]
    views += [(table.column_ids, table.row_ids, table.column_mean.T)] if table.sides else []
    for side, (ids, others, means) in zip(table.sides or [None], views, strict=True):
        if side not in group.sides or not {*ids, *others} <= owners.keys():  # a fixed pool plays
            continue
        for id, returns in zip(ids, means, strict=True):
            name = owners[id]["folder"]
            run = runs[name][owners[id]["run"]]
            met = [owners[other]["folder"] != name for other in others]
            if any(met) and run.final_scores:
                place = name, side, run.settings.seed, True, run.steps
                games = int(table.count.min()) * sum(met)
                yield Measurement(*place, HEAD_TO_HEAD, float(returns[met].mean()), games)


def _are_partners(lineup: Lineup) -> bool:
    """Whether any of these policies can play beside any other."""
    game = lineup.game
    one_team = len(game.teams) == 1 < len(game.agents)
    return one_team and len(lineup.sides) == 1 and alike(game, game.agents)


def _over_time(lineup: Lineup, runs: Sequence[Run]) -> Lineup:
    """A pool's policies, or the snapshots of the one run."""
    if not runs:
        return lineup
    within = f"{runs[0].folder.name}/" if lineup.kind == "seeds" else ""
    # The latest policy is also the newest snapshot, and random play is nobody's partner.
    unwanted = {LATEST, RANDOM} if _are_partners(lineup) else {LATEST}
    sides = {}
    for side, own in lineup.sides.items():
        members = {id.removeprefix(within): own[id] for id in own if id.startswith(within)}
        sides[side] = {id: members[id] for id in members if id not in unwanted} or members
    return dataclasses.replace(lineup, sides=sides, runs=tuple(runs))


def _last_policies(
    lineups: Mapping[str, Lineup], runs: Mapping[str, Sequence[Run]], notes: list[str]
) -> dict[str, Lineup]:
    """The last policy of each run, in as few groups as can meet, by the names of their folders."""
    groups: list[tuple[object, list[str]]] = []
    for name, lineup in lineups.items():
        # Cross-play between the seeds of one method is a measure of that method.
        apart = name if _are_partners(lineup) and len(runs[name]) > 1 else None
        terms = apart, lineup.recipe, lineup.teams, list(lineup.sides), runs[name][0].opponents_id
        if (names := next((names for known, names in groups if known == terms), None)) is None:
            groups.append((terms, names := []))
        names.append(name)
    joined = {}
    for _, names in groups:
        sides: dict[str | None, dict[str, Member]] = {side: {} for side in lineups[names[0]].sides}
        for name in names:
            for index, run in enumerate(runs[name]):
                stored = run.folder.name if lineups[name].kind == "seeds" else LATEST
                label = f"{name}/{stored}" if len(names) > 1 else stored
                label = name if stored == LATEST else label
                for side, own in sides.items():
                    read = lineups[name].sides[side][stored].read
                    own[label] = Member(read, tags={"folder": name, "run": index})
        joined[", ".join(names)] = dataclasses.replace(lineups[names[0]], sides=sides)
    if len(joined) > 1 and not all(map(_are_partners, joined.values())):
        notes.append(
            f"The policies of {' and of '.join(joined)} do not play each other, since they differ "
            "in their game, its wrappers, their sides or their fixed opponents."
        )
    return joined


def _readable(lineup: Lineup, notes: list[str]) -> Lineup:
    """Equally likely, and without the policies whose files are lost, each of which gets a note."""
    sides: dict[str | None, dict[str, Member]] = {side: {} for side in lineup.sides}
    for side, own in lineup.sides.items():
        for id, member in own.items():
            try:
                member.read()
                sides[side][id] = member
            except StorageError as error:
                notes.append(f"{id} is left out. {error}")
    ids = {id for own in sides.values() for id in own}
    return dataclasses.replace(lineup, sides=sides).only(ids)
