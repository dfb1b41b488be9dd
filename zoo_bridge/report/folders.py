"""`make_report`: from the folders of runs, seeds, a league or a pool to a page and its tables."""

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    UnsupportedError,
    whole_number,
)
from zoo_bridge.experiments import (
    Checkpoint,
    Lineup,
    Run,
    finished,
    kind_of,
    open_source,
    read_runs,
    run_facts,
)
from zoo_bridge.league import CrossPlay, League
from zoo_bridge.pools import Folder
from zoo_bridge.report import matches, scores, sections
from zoo_bridge.report.page import Page, require_free
from zoo_bridge.report.scores import Measurement, Summary
from zoo_bridge.selfplay.matches import MAX_EPISODES
from zoo_bridge.storage.files import as_folder
from zoo_bridge.training.reward_structure import has_winners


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
        played, measured = matches.add_tables(page, lineups, runs, episodes, seed)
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
        matches.add_replay(page, next(iter(lineups.values())), every, seed)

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
    stored = read_runs(path)
    begun = [run for run in stored if run.history]
    if not begun:
        raise StorageError(f"{path} holds no training run that has begun.")
    done = finished(stored)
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
