"""`train`."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zoo_bridge.cli import options as shared_options
from zoo_bridge.cli.options import assignments, counting, run_folder
from zoo_bridge.cli.output import INTERRUPTED, note, progress, show

if TYPE_CHECKING:
    from zoo_bridge.training import Run


def train(
    env_id: shared_options.GameId,
    options: shared_options.GameOptions = None,
    out: shared_options.Folder = None,
    steps: Annotated[int | None, counting("Total game steps to train for. Default: 1e6.")] = None,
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
    per_side: Annotated[
        bool, typer.Option("--per-side", help="A model for each side, even where one fits all.")
    ] = False,
    matchmaker: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="How opponents are sampled. Default: by game."),
    ] = None,
    ppo: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="A hyperparameter such as gamma=0.99. May be repeated."
        ),
    ] = None,
    critic: shared_options.Critic = None,
    memory: shared_options.Memory = None,
    network: shared_options.Network = None,
    episodes: Annotated[
        int | None, counting("Evaluation episodes, before and after. Default: 500.")
    ] = None,
    threads: Annotated[int | None, counting("Threads for torch. Default: 1.")] = None,
    ray: shared_options.Ray = None,
    resume: shared_options.Resume = False,
    overwrite: shared_options.Overwrite = False,
    as_json: shared_options.AsJson = False,
) -> int:
    """Train PPO, by self-play where the game has sides.

    Ctrl-C saves and exits.
    """
    game_options, ppo_settings = assignments(options), assignments(ppo, "--ppo")
    folder = run_folder(out, env_id)
    with progress(f"Training {env_id}") as advance, _stop_requests() as is_asked_to_stop:
        from zoo_bridge import training
        from zoo_bridge.league.ray import RayExecutor
        from zoo_bridge.training.run import run_facts
        from zoo_bridge.training.seeds import seed_folders

        if resume and seeds is None and seed_folders(folder):
            seeds = 1  # and all others that are there

        def watch(run: "Run", done: int) -> bool:
            words = [f"seed {run.settings.seed}" if seeds else "", _state(run)]
            advance(min(done, run.target), run.target, ", ".join(filter(None, words)))
            # On a cluster there is nothing here to save, so Ctrl-C acts at once.
            return ray is not None or not is_asked_to_stop()

        with contextlib.nullcontext() if ray is None else RayExecutor(ray) as executor:
            trained = training.train(
                env_id,
                folder,
                steps,
                options=game_options,
                seed=seed,
                seeds=seeds,
                init=init,
                against=against,
                side=side,
                copies=copies,
                shared=False if per_side else None,
                matchmaker=matchmaker,
                ppo=ppo_settings or None,
                critic=critic,
                memory=memory,
                network=network,
                episodes=episodes,
                threads=threads,
                resume=resume,
                overwrite=overwrite,
                executor=executor,
                progress=watch,
            )
        interrupted = is_asked_to_stop()
    if isinstance(trained, list):
        result: dict[str, Any] = {"seeds": [_result(run) for run in trained]}
        rows = {label: text for run in trained for label, text in _seed_facts(run).items()}
    else:
        result, rows = _result(trained), run_facts(trained)
    result = {"folder": folder, "game": env_id, **result, "interrupted": interrupted}
    show(result, {**rows, "Saved in": folder}, as_json)
    if interrupted:
        note("Stopped and saved a checkpoint. To continue, repeat the command with --resume.")
    return INTERRUPTED if interrupted else 0


def _seed_facts(run: "Run") -> dict[str, str]:
    from zoo_bridge.training.run import score_facts

    name = f"Seed {run.settings.seed}"
    return score_facts(run, name, run.final_scores) or {name: f"{run.steps:,} game steps"}


def _result(run: "Run") -> dict[str, Any]:
    return {
        "folder": run.folder,
        "seed": run.settings.seed,
        "sides": run.sides,
        "steps": run.steps,
        "steps_per_second": run.steps_per_second,
        "before": [vars(score) for score in run.history[0].scores or ()],
        "after": [vars(score) for score in run.final_scores or ()],
    }


def _state(run: "Run") -> str:
    if len(run.history) < 3 or run.steps_per_second is None:  # the first stretch also compiles
        return ""
    returns = " and ".join(f"{one:.3g}" for one in run.history[-1].returns if one is not None)
    return f"{run.steps_per_second:,.0f} steps/s{returns and ', return '}{returns}"


@contextlib.contextmanager
def _stop_requests() -> Iterator[Callable[[], bool]]:
    """From the first time that it is asked, Ctrl-C and SIGTERM only set a flag, once.

    Until then there is nothing to save, so they act at once.
    """
    before: dict[int, Any] = {}
    asked = False

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        nonlocal asked
        asked = True
        restore()

    def is_asked() -> bool:
        if not before and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before[number] = signal.signal(number, request)
        return asked

    try:
        yield is_asked
    finally:
        restore()
