"""`train`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zoo_bridge.cli import options as shared_options
from zoo_bridge.cli.interrupts import INTERRUPTED, INTERRUPTS
from zoo_bridge.cli.options import counting, flags_of, run_folder
from zoo_bridge.cli.output import note, progress, show

if TYPE_CHECKING:
    from zoo_bridge.experiments import Run


def train(
    game: shared_options.ConfiguredGame = None,
    config_file: shared_options.ConfigFile = None,
    options: shared_options.GameOptions = None,
    out: shared_options.Folder = None,
    steps: Annotated[
        int | None,
        counting("Total game steps. Default: 1e6, or 3e5 in a Python game."),
    ] = None,
    seed: shared_options.RunSeed = None,
    seeds: Annotated[
        int | None, counting("Independent runs, from --seed on, each in a folder seed_N.")
    ] = None,
    init: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE", help="Start from the weights in a folder, FOLDER:POLICY or a .zip."
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="A fixed pool to play against, or of partners in a team; or 'random'.",
        ),
    ] = None,
    side: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With --against: who learns. A side, or agents A,B."),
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
        str | None,
        typer.Option(metavar="NAME", help="How opponents are sampled. Default: by game."),
    ] = None,
    ppo: shared_options.PPOOptions = None,
    critic: shared_options.Critic = None,
    memory: shared_options.Memory = None,
    network: shared_options.Network = None,
    ignore_inactive: shared_options.IgnoreInactive = None,
    shaping: shared_options.Shaping = None,
    normalize: shared_options.Normalize = None,
    episodes: Annotated[
        int | None, counting("Evaluation episodes, before and after. Default: 500.")
    ] = None,
    threads: Annotated[int | None, counting("Threads for torch. Default: 1.")] = None,
    other_game: shared_options.OtherGame = False,
    ray: shared_options.Ray = None,
    resume: shared_options.Resume = False,
    overwrite: shared_options.Overwrite = False,
    as_json: shared_options.AsJson = False,
) -> int:
    """Train PPO, by self-play where the game has sides.

    Ctrl-C saves and exits.
    """
    flags = flags_of(locals())
    from zoo_bridge import training
    from zoo_bridge.experiments.config import TrainConfig, merged_config
    from zoo_bridge.experiments.folder import kinds_in

    config = merged_config(TrainConfig, config_file, flags)
    assert config.game is not None
    folder, settings = run_folder(config.out, config.game), config.settings
    if config.resume and config.seeds is None and "seeds" in kinds_in(folder):
        settings["seeds"] = 1  # and all others that are there
    seen: dict[int, Run] = {}

    def watch(run: "Run", done: int) -> bool:
        seen[run.settings.seed] = run
        words = [f"seed {run.settings.seed}" if "seeds" in settings else "", _state(run)]
        advance(min(done, run.target), run.target, ", ".join(filter(None, words)))
        # Until steps are made here there is nothing to save, so Ctrl-C acts at once.
        INTERRUPTS.deferred |= done > run.steps
        return not INTERRUPTS.asked

    watch._reads_first_scores = False  # type: ignore[attr-defined]
    with (
        progress(f"Training {config.game}") as advance,
        INTERRUPTS.also_sigterm(),
        contextlib.redirect_stdout(sys.stderr),  # where SB3 prints, with `verbose`
        shared_options.executor(config.ray) as executor,
    ):
        played, game_options = config.game_and_options()
        switches = {"resume": config.resume, "overwrite": config.overwrite}
        try:
            trained: Run | list[Run] = training.train(
                played,
                folder,
                options=game_options,
                executor=executor,
                progress=watch,
                **switches,
                **settings,
            )
        except KeyboardInterrupt:
            if not seen or INTERRUPTS.deferred:
                raise
            runs = list(seen.values())
            trained = runs if "seeds" in settings else runs[0]
            INTERRUPTS.asked = True
    _show(trained, {"folder": folder, "game": config.game}, config.as_json)
    if INTERRUPTS.asked:
        note("Stopped and saved a checkpoint. To continue, repeat the command with --resume.")
    return INTERRUPTED if INTERRUPTS.asked else 0


def _show(trained: "Run | list[Run]", result: dict[str, Any], as_json: bool) -> None:
    from zoo_bridge.experiments.run import run_facts, score_facts

    runs = trained if isinstance(trained, list) else [trained]
    rows: dict[str, str] = {}
    if isinstance(trained, list):
        result["seeds"] = [_result(run) for run in runs]
        for run in runs:
            name = f"Seed {run.settings.seed}"
            rows |= score_facts(run, name, run.final_scores) or {name: f"{run.steps:,} game steps"}
    else:
        result, rows = result | _result(trained), run_facts(trained)
    notes = list(dict.fromkeys(text for run in runs for text in run.notes))
    result["interrupted"] = INTERRUPTS.asked
    show(result, {**rows, "Saved in": result["folder"]}, as_json, notes)


def _result(run: "Run") -> dict[str, Any]:
    return {
        "folder": run.folder,
        "seed": run.settings.seed,
        "sides": run.sides,
        "steps": run.steps,
        "steps_per_second": run.steps_per_second,
        "before": [dict(score) for score in run.first_scores or ()],
        "after": [dict(score) for score in run.final_scores or ()],
    }


def _state(run: "Run") -> str:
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
    self_play = len(run.teams) > 1 and run.settings.against is None
    rivals = "against a pool that grows stronger too" if self_play else run.opposition
    return f"{speed}, training return {returns} {rivals}".rstrip() if returns else speed
