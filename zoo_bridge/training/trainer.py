"""`train`: one run or several seeds, in this process or through an executor."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, overload

from zoo_bridge.core.errors import import_extra, whole_number
from zoo_bridge.experiments import Run
from zoo_bridge.experiments.folder import held, require_writable
from zoo_bridge.experiments.run import own_seed_folders, read_runs
from zoo_bridge.experiments.settings import MAX_SEEDS, Settings
from zoo_bridge.pools import Folder
from zoo_bridge.storage.files import as_folder, require_no_link
from zoo_bridge.training.executors import Executor

if TYPE_CHECKING:
    from stable_baselines3.common.type_aliases import MaybeCallback

Progress = Callable[[Run, int], bool | None]


@overload
def train(
    env_id: object, folder: Folder, steps: int | None = None, *, seeds: None = None, **others: Any
) -> Run: ...
@overload
def train(
    env_id: object, folder: Folder, steps: int | None = None, *, seeds: int, **others: Any
) -> list[Run]: ...
def train(  # type: ignore[misc]
    env_id: object,
    folder: Folder,
    steps: int | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    init: object = None,
    against: object = None,
    side: str | None = None,
    copies: int | None = None,
    shared: bool | None = None,
    matchmaker: str | None = None,
    ppo: Mapping[str, Any] | None = None,
    critic: str | None = None,
    memory: str | None = None,
    network: str | None = None,
    ignore_inactive: bool | None = None,
    shaping: float | None = None,
    normalize: bool | None = None,
    episodes: int | None = None,
    threads: int | None = None,
    other_game: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    executor: Executor | None = None,
    progress: Progress | None = None,
    callback: "MaybeCallback" = None,
) -> Run | list[Run]:
    """Train PPO, with the game's action masks, and by self-play where the game has sides.

    What is left as None takes a default that suits the game, or in a resumed run its own value.

    Args:
        env_id: The game: an id, `"file.py:Name"` or `"package.module:Name"` as for `zb.make`, an
            `Env`, or a suite's own environment.
        folder: Where the run is saved, about 20 times and at least every 500,000 steps.
        steps: Game steps in all, those before a resume included. Default: a million.
        options: The game's own, as JSON values.
        seed: Decides the weights and the games.
        seeds: Train so many independent runs, with the seeds from `seed` on, each in the folder
            `seed_<seed>`. A resume may ask for more.
        init: Start from stored weights with the same spaces. The network and the observation
            statistics follow them. It is the folder of a run, of seeds, of a league or of a pool,
            `"FOLDER:POLICY"`, an SB3 `.zip`, a population, a policy or an SB3 model.
        against: A fixed pool to play against, or beside in a game of one team, in place of
            self-play. It is given as `init` is, or as `"random"`; runs stand for all their
            snapshots. It is never changed, and the run keeps a copy.
        side: With `against`, the side that learns; in a game of one team, the agents that learn,
            with commas between them. Default: every side, or one agent in each episode.
        copies: Copies of the game.
        shared: One model for all sides, or else one each. Default: one wherever it fits them all.
        matchmaker: A name from `selfplay.matchmaking.MATCHMAKERS`.
        ppo: Any plain argument of SB3's PPO, such as `vf_coef`, and of its `policy_kwargs`, such
            as `net_arch`. An activation or an optimizer is given as torch's class or by its name.
        critic: "global" for a centralized critic, which sees the global state, or "local".
        memory: "lstm" for a recurrent policy, or "none".
        network: "cnn" for convolutions over a board or a grid, or "mlp".
        ignore_inactive: As in `FusedPPO`. Default: in teams.
        shaping: The share of the run over which the game's shaped reward fades out.
        normalize: Whether observations are normalized. Default: if they can lie beyond ±1.
        episodes: Games for the scores before and after; 0 for none. Default: 500. Each point of
            the learning curve is from at most 64.
        threads: For torch. Default: 1.
        other_game: Accept an `against` that was made for another game, or on resuming, that your
            game's code has changed. The run's `notes` then say so.
        resume: Go on with the run in `folder`, if there is one.
        overwrite: Replace the run in `folder`, if there is one.
        executor: Where the runs are trained, such as a `RayExecutor`. Each is one task, and is
            saved when that ends. Default: one after another, here.
        progress: Called often with the run and its steps so far; with an `executor`, when a run
            ends. If it returns False, the run is saved and the training stops.
        callback: SB3 callbacks, as `learn` takes them. Each run is one training to them, in which
            `model` is the learner whose turn it is. False from `_on_step` stops as `progress` does.

    Returns:
        The run as it was last saved. With `seeds`, a list of them all, as from `load_runs`.

    Raises:
        InvalidArgumentError: A value is out of range, or needs more memory than there is.
        IncompatibleError: A setting or a source does not fit the game, or the game or a setting
            differs from the resumed run's.
        UnsupportedError: `init` has no network that PPO can go on with.
        StorageError: The folder holds a run and neither `resume` nor `overwrite` is given, another
            process is writing to it, or a file in it is damaged.

    Examples:
        >>> run = train("pgx/tic_tac_toe", "runs/board", steps=500_000)  # doctest: +SKIP
        >>> policy = run.populations["latest"]  # doctest: +SKIP
        >>> seeds = train("jaxmarl/overcooked", "runs/cooks", seeds=5)  # doctest: +SKIP
        >>> run = train("jaxmarl/overcooked", "runs/fcp", against="runs/cooks")  # doctest: +SKIP
    """
    chosen = {name: value for name, value in locals().items() if name in Settings.model_fields}
    sources = {name: one for name in ("init", "against") if (one := chosen.pop(name)) is not None}
    given, path = Settings.of(chosen).given, as_folder(folder)
    seeds = None if seeds is None else whole_number("seeds", seeds, maximum=MAX_SEEDS)
    import_extra("sb3_contrib", "sb3", "Training")
    from zoo_bridge.training.loop import train_runs
    from zoo_bridge.training.plan import Request, plan_runs

    def begun() -> bool:
        return any(run.history for run in read_runs(path, lost_too=True))

    request = Request(env_id, options or {}, path, given, sources, seeds, other_game, resume)
    with contextlib.ExitStack() as locks:
        stored = [path, *own_seed_folders(path)]
        for one in stored:
            locks.enter_context(held(one))
        require_writable(path, ("run", "seeds"), resume, overwrite, begun)
        plans = plan_runs(request, callback)
        for run in (runs := [plan.run for plan in plans]):
            if run.folder not in stored:
                require_no_link(run.folder)
                locks.enter_context(held(run.folder))
        train_runs(plans, stored, overwrite, executor, progress)
    return runs[0] if seeds is None else runs
