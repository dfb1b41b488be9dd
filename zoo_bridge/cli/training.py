"""The commands that train: `train` and `league`."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from zoo_bridge.cli import flags
from zoo_bridge.cli.flags import assignments, counting, option
from zoo_bridge.cli.interrupts import INTERRUPTED, INTERRUPTS
from zoo_bridge.cli.output import nash_conv_text, note, progress, show

if TYPE_CHECKING:
    from zoo_bridge.experiments import Run
    from zoo_bridge.experiments.config import Config
    from zoo_bridge.league import Executor, League

C = TypeVar("C", bound="Config")
_SWITCHES = {"as_json", "other_game", "overwrite", "resume"}


def train(
    game: flags.ConfiguredGame = None,
    config_file: flags.ConfigFile = None,
    options: flags.Options = None,
    out: flags.Folder = None,
    steps: Annotated[
        int | None, counting("Total game steps. Default: 1e6, or 3e5 in a Python game.")
    ] = None,
    seed: flags.RunSeed = None,
    seeds: Annotated[
        int | None, counting("Independent runs, from --seed on, each in a folder seed_N.")
    ] = None,
    init: Annotated[
        str | None, option("SOURCE", "Start from the weights in a folder, FOLDER:POLICY or a .zip.")
    ] = None,
    against: Annotated[
        str | None,
        option("SOURCE", "A fixed pool to play against, or of partners in a team; or 'random'."),
    ] = None,
    side: Annotated[
        str | None, option("NAME", "With --against: who learns. A side, or agents A,B.")
    ] = None,
    copies: Annotated[
        int | None, counting("Sub-environments that run at once. Default: 128 to 512.")
    ] = None,
    shared: Annotated[
        bool | None,
        typer.Option(
            "--shared/--per-side",
            help="One model for all sides, or one for each. Default: one if it fits them all.",
        ),
    ] = None,
    matchmaker: Annotated[
        str | None, option("NAME", "How opponents are sampled. Default: by game.")
    ] = None,
    ppo: flags.PPO = None,
    critic: flags.Critic = None,
    memory: flags.Memory = None,
    network: flags.Network = None,
    ignore_inactive: flags.IgnoreInactive = None,
    shaping: flags.Shaping = None,
    normalize: flags.Normalize = None,
    episodes: Annotated[
        int | None, counting("Evaluation episodes, before and after. Default: 500.")
    ] = None,
    threads: Annotated[int | None, counting("Threads for torch. Default: 1.")] = None,
    other_game: flags.OtherGame = False,
    ray: flags.Ray = None,
    resume: flags.Resume = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.AsJson = False,
) -> int:
    """Train PPO, by self-play where the game has sides.

    Ctrl-C saves and exits.
    """
    arguments = dict(locals())
    from zoo_bridge import training
    from zoo_bridge.experiments.config import TrainConfig
    from zoo_bridge.experiments.folder import kinds_in

    config = _merged_config(TrainConfig, arguments)
    folder, settings = run_folder(config.out, config.game), config.settings
    if config.resume and config.seeds is None and "seeds" in kinds_in(folder):
        settings["seeds"] = 1  # and all others that are there
    seen: dict[int, Run] = {}

    def watch(run: "Run", done: int) -> bool:
        seen[run.settings.seed] = run
        words = [f"seed {run.settings.seed}" if "seeds" in settings else "", _run_state(run)]
        advance(min(done, run.target), run.target, ", ".join(filter(None, words)))
        # Until steps are made here there is nothing to save, so Ctrl-C acts at once.
        INTERRUPTS.deferred |= done > run.steps
        return not INTERRUPTS.asked

    watch._reads_first_scores = False  # type: ignore[attr-defined]
    with (
        progress(f"Training {config.game}") as advance,
        INTERRUPTS.also_sigterm(),
        contextlib.redirect_stdout(sys.stderr),  # where SB3 prints, with `verbose`
        _executor(config.ray) as executor,
    ):
        played, game_options = config.game_and_options()
        settings |= {
            "options": game_options,
            "resume": config.resume,
            "overwrite": config.overwrite,
        }
        try:
            trained = training.train(played, folder, executor=executor, progress=watch, **settings)
        except KeyboardInterrupt:
            if not seen or INTERRUPTS.deferred:
                raise
            runs = list(seen.values())
            trained = runs if "seeds" in settings else runs[0]
            INTERRUPTS.asked = True
    _show_runs(trained, {"folder": folder, "game": config.game}, config.as_json)
    if INTERRUPTS.asked:
        note("Stopped and saved a checkpoint. To continue, repeat the command with --resume.")
    return INTERRUPTED if INTERRUPTS.asked else 0


def league(
    game: flags.ConfiguredGame = None,
    config_file: flags.ConfigFile = None,
    options: flags.Options = None,
    out: flags.Folder = None,
    iterations: Annotated[int | None, counting("Total PSRO iterations. Default: 10.")] = None,
    oracle: Annotated[
        str | None,
        option(
            "NAME", "exact, sb3 or an algorithm such as PPO. Default: exact where that is possible."
        ),
    ] = None,
    timesteps: Annotated[
        int | None, counting("Training timesteps for each best response. Default: 1e5.")
    ] = None,
    ppo: flags.PPO = None,
    critic: flags.Critic = None,
    memory: flags.Memory = None,
    network: flags.Network = None,
    ignore_inactive: flags.IgnoreInactive = None,
    shaping: flags.Shaping = None,
    normalize: flags.Normalize = None,
    solver: Annotated[
        str | None,
        option(
            "NAME",
            "The meta-solver, such as alpha_rank. Default: nash if zero-sum, else replicator.",
        ),
    ] = None,
    episodes: Annotated[
        int | None,
        counting("Episodes for each pair of policies. Default: exact payoffs, or else 1000."),
    ] = None,
    shared: Annotated[
        bool | None,
        typer.Option(
            "--shared/--per-side", help="One population for both sides. Default: one for each."
        ),
    ] = None,
    target: Annotated[
        float | None, option("X", "Stop once the exact NashConv is at most X.")
    ] = None,
    seed: flags.RunSeed = None,
    ray: flags.Ray = None,
    resume: flags.Resume = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.AsJson = False,
) -> int:
    """Grow a league by PSRO.

    Each iteration is saved. Ctrl-C drops the one that is under way and exits.
    """
    arguments = dict(locals())
    from zoo_bridge.experiments.config import LeagueConfig
    from zoo_bridge.league import League
    from zoo_bridge.league.league import holds_league
    from zoo_bridge.league.psro import psro_from_config

    config = _merged_config(LeagueConfig, arguments)
    folder, interrupted = run_folder(config.out, config.game, "_league"), False
    is_ours = config.resume  # else a league in the folder may be the one that was to be replaced

    def watch(league: "League") -> None:
        nonlocal is_ours
        is_ours, iterations = True, league.meta_data["command"]["iterations"]
        advance(len(league.history) - 1, iterations, _league_state(league))

    with (
        progress(f"League on {config.game}") as advance,
        _executor(config.ray) as executor,
    ):
        try:
            grown = psro_from_config(config, folder, executor, watch)
        except KeyboardInterrupt:
            if not (is_ours and holds_league(folder)):
                raise
            grown, interrupted = League.load(folder), True
    _show_league(grown, folder, interrupted, config.as_json)
    if interrupted:
        note("Stopped. To continue from that iteration, repeat the command with --resume.")
    return INTERRUPTED if interrupted else 0


def _merged_config(model: type[C], arguments: Mapping[str, Any]) -> C:
    """A command's arguments over its `--config`. A switch that is off counts as left out."""
    from zoo_bridge.experiments.config import merged_config

    given = dict(arguments)
    path, options = given.pop("config_file"), given.pop("options")
    given |= {name: given[name] or None for name in _SWITCHES & given.keys()}
    given |= {"set": assignments(options), "ppo": assignments(given["ppo"], "--ppo")}
    return merged_config(model, path, given)


def run_folder(given: str | None, env_id: str, suffix: str = "") -> Path:
    """The given folder, or else one named after the id in characters that Windows allows too."""
    if given:
        return Path(given).expanduser()
    name = re.sub(r"^.*?([^/\\]*)\.py:(\w+)$", r"\1_\2", env_id).replace("/", "_") + suffix
    if os.path.isdir(earlier := Path("runs", name)):  # as the first release named it
        return earlier
    return Path("runs", re.sub(r'[<>:"\\|?*\x00-\x1f]', "_", name))


def _executor(ray: str | None) -> "contextlib.AbstractContextManager[Executor | None]":
    if ray is None:
        return contextlib.nullcontext()
    from zoo_bridge.league.ray import RayExecutor

    return RayExecutor(ray)


def _show_runs(trained: "Run | list[Run]", result: dict[str, Any], as_json: bool) -> None:
    from zoo_bridge.experiments.run import run_facts, score_facts

    runs = trained if isinstance(trained, list) else [trained]
    rows: dict[str, str] = {}
    if isinstance(trained, list):
        result["seeds"] = [_run_result(run) for run in runs]
        for run in runs:
            name = f"Seed {run.settings.seed}"
            rows |= score_facts(run, name, run.final_scores) or {name: f"{run.steps:,} game steps"}
    else:
        result, rows = result | _run_result(trained), run_facts(trained)
    notes = [text for run in runs for text in run.notes]
    result["interrupted"] = INTERRUPTS.asked
    show(result, {**rows, "Saved in": result["folder"]}, as_json, notes)


def _run_result(run: "Run") -> dict[str, Any]:
    return {
        "folder": run.folder,
        "seed": run.settings.seed,
        "sides": run.sides,
        "steps": run.steps,
        "steps_per_second": run.steps_per_second,
        "before": [dict(score) for score in run.first_scores or ()],
        "after": [dict(score) for score in run.final_scores or ()],
    }


def _run_state(run: "Run") -> str:
    """The speed and the last checkpoint's figure, with what that was measured against."""
    if run.steps_per_second is None:
        return ""
    last, speed = run.history[-1], f"{run.steps_per_second:,.0f} steps/s"
    if last.scores and last.scores[0].rating is not None:
        ratings = " and ".join(f"{score.rating:z.0f}" for score in last.scores)
        return f"{speed}, rating {ratings} Elo above random play"
    if last.scores:
        returns = " and ".join(f"{score.mean_return:.3g}" for score in last.scores)
        return f"{speed}, return {returns} {run.opposition}".rstrip()
    returns = " and ".join(f"{one:.3g}" for one in last.returns if one is not None)
    words = f", training return {returns} {run.training_opposition}" if returns else ""
    return f"{speed}{words}".rstrip()


def _league_state(league: "League") -> str:
    *earlier, last = league.history
    if league.table.cooperative:
        return f"value {last.value:z.3g} at {len(earlier)}"
    if last.nash_conv is not None:
        return f"NashConv {nash_conv_text(last.nash_conv)} at {len(earlier)}"
    if not earlier:
        return ""
    return f"NashConv at least {earlier[-1].lower_bound or 0:.3g} at {len(earlier) - 1}"


def _show_league(league: "League", folder: Path, interrupted: bool, as_json: bool) -> None:
    *earlier, last = league.history
    sides = league.table.sides or ("both sides",)
    rivals = not league.table.cooperative  # partners have no equilibrium to measure
    exact = last.nash_conv if rivals else None
    bound = earlier[-1].lower_bound if earlier and rivals else None
    values = league.table.values(last.mixtures)
    result = {
        "folder": folder,
        "game": league.settings["game"],
        "sides": league.table.sides or [None],
        "iterations": len(earlier),
        "value": last.value,
        "values": values[: len(sides)],
        "nash_conv": exact,
        "previous_lower_bound": bound,
        "mixtures": last.mixtures,
        "interrupted": interrupted,
    }
    rows: dict[str, Any] = {
        "Iterations": len(earlier),
        f"Value for {sides[0]}": f"{last.value:z.4f}",
    }
    if len(sides) == 2 and not league.table.zero_sum:
        rows[f"Value for {sides[1]}"] = f"{values[1]:z.4f}"
    if exact is not None:
        rows["NashConv"] = nash_conv_text(exact)
    elif bound is not None:
        rows["NashConv"] = f"at least {bound:.3g} before the last iteration (lower bound)"
    for side, mixture in zip(sides, last.mixtures, strict=True):
        ranked = sorted(mixture, key=mixture.__getitem__, reverse=True)
        shares = [f"{name} {mixture[name]:.2f}" for name in ranked[:5]]
        rows[f"Mixture of {side}"] = ", ".join(shares) + (" and more" if ranked[5:] else "")
    show(result, {**rows, "Saved in": folder}, as_json)
