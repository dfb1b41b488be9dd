"""The SB3 model that runs and leagues train. Importing this needs the extra `sb3`."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, cast

import jax
import numpy as np
import torch
from gymnasium.spaces import Dict
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback

from zoo_bridge.adapters.sb3 import SB3Adapter
from zoo_bridge.api import to_sb3
from zoo_bridge.core import Env
from zoo_bridge.core.errors import InvalidArgumentError, StorageError, ZooBridgeError
from zoo_bridge.core.memory import require_memory
from zoo_bridge.core.seeds import derived_seed
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.experiments import Pools, Run
from zoo_bridge.experiments.folder import ExperimentFolder, learner_files
from zoo_bridge.experiments.lineup import opponents_of
from zoo_bridge.experiments.settings import LearnerSettings, PolicyArguments, Settings
from zoo_bridge.fused import FusedMaskablePPO, FusedPPO, FusedRecurrentPPO, GridCNN
from zoo_bridge.fused.algorithms import rollout_bytes
from zoo_bridge.fused.collecting import reads_locals
from zoo_bridge.policies import from_sb3
from zoo_bridge.policies.sb3.archive import open_archive
from zoo_bridge.pools import LATEST, MANIFEST, read_manifest
from zoo_bridge.pools.teams import first_shapes
from zoo_bridge.selfplay import OpponentWrapper
from zoo_bridge.selfplay.callback import SelfPlayCallback
from zoo_bridge.storage.files import write_atomically
from zoo_bridge.training.games import (
    for_training,
    is_board_game,
    teams_in_training,
    with_shaping_weight,
)
from zoo_bridge.training.scores import snapshot_id
from zoo_bridge.training.warm_start import WarmStart
from zoo_bridge.wrappers import load_statistics, save_statistics

COMPILED_PPOS = (FusedPPO, FusedMaskablePPO, FusedRecurrentPPO)
_RETURNS_AVERAGED = 1000
_BRIEF_RUN = 2**15  # game steps, which unoptimized code plays in less time than optimizing takes


class Learner:
    """A new model, built from settings.

    Args:
        game: The bare game.
        venv: What the model trains on: a stack from `for_training`.
        settings: Its hyperparameters and networks.
        seed: Decides the weights and the games.
        algorithm: Default: `default_algorithm`.
        options: For the algorithm. They take the place of what follows from `settings`.
    """

    def __init__(
        self,
        game: Env,
        venv: SB3Adapter,
        settings: LearnerSettings,
        seed: int,
        algorithm: type[BaseAlgorithm] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.venv, self.settings, options = venv, settings, options or {}
        algorithm = algorithm or default_algorithm(game, settings)
        prefix = "MultiInput" if isinstance(venv.observation_space, Dict) else "Mlp"
        policy = next(name for name in algorithm.policy_aliases if name.startswith(prefix))
        ppo = {k: v for k, v in settings.ppo.items() if k not in PolicyArguments.model_fields}
        arguments: dict[str, Any] = {"policy": policy, "device": "cpu", **ppo}
        if "batch_size" in arguments:
            samples = options.get("n_steps", arguments["n_steps"]) * venv.num_envs
            arguments["batch_size"] = min(arguments["batch_size"], samples)
        if issubclass(algorithm, COMPILED_PPOS):
            arguments |= {"critic": settings.critic, "ignore_inactive": settings.ignore_inactive}
            arguments.setdefault("stats_window_size", _RETURNS_AVERAGED)
        network = _policy_kwargs(game, settings) | (options.get("policy_kwargs") or {})
        arguments |= {**options, "policy_kwargs": network}
        try:
            self.model = algorithm(env=venv, seed=seed, **arguments)
        except ZooBridgeError:
            raise
        except (
            AssertionError,
            NotImplementedError,
            TypeError,
            ValueError,
        ) as error:
            raise InvalidArgumentError(
                f"{algorithm.__name__.removeprefix('Fused')} refuses its settings for {game.name}: "
                f"{str(error).rstrip('.')}. Change that setting, or leave it out."
            ) from error

    def learn(
        self,
        timesteps: int,
        progress: Callable[[], float],
        callbacks: Sequence[BaseCallback] = (),
        **options: Any,
    ) -> None:
        """SB3's `learn`, with its `options`. `progress` gives the share of the training done."""
        if self.settings.shaping:
            callbacks = [*callbacks, ShapingSchedule(progress, self.settings.shaping)]
        self.model.learn(timesteps, list(callbacks), **options)


class WholeRunCallback(CallbackList):
    """The user's callbacks, for which all the stretches of a run are one training.

    Attributes:
        has_stopped: Whether one of them has returned False.
        total_timesteps: What they are told at the start that the model has yet to learn.
    """

    def __init__(self, given: MaybeCallback) -> None:
        listed = list(given) if isinstance(given, list | tuple) else [given] if given else []
        for one in listed:
            if isinstance(one, type) or not (isinstance(one, BaseCallback) or callable(one)):
                raise InvalidArgumentError(
                    f"callback takes an SB3 callback, a function or a list of those, not {one!r}."
                )
        super().__init__(
            [one if isinstance(one, BaseCallback) else ConvertCallback(one) for one in listed]
        )
        self._reads_locals = any(map(reads_locals, self.callbacks))
        self.has_stopped = self._has_started = False
        self.total_timesteps = 0

    def _on_training_start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self.locals = {**self.locals, "total_timesteps": self.total_timesteps}
            super()._on_training_start()

    def _on_step(self) -> bool:
        self.has_stopped = not super()._on_step()
        return not self.has_stopped

    def _on_training_end(self) -> None:
        pass

    def end(self) -> None:
        if self._has_started:
            super()._on_training_end()


class RunLearner(Learner):
    """Learner number `index` of a run, which trains in stretches and keeps snapshots in a pool.

    Args:
        run: If it has a history, the model goes on from the last checkpoint.
        index: Which of the pools is its own.
        pools: Every learner's pool, by its side.
        opponents: Fixed pools that play the other sides, in place of the learners' own.
        start: The weights with which a new model begins.
    """

    model: FusedPPO | FusedMaskablePPO | FusedRecurrentPPO

    def __init__(
        self, run: Run, index: int, pools: Pools, opponents: Pools, start: WarmStart | None
    ) -> None:
        self._run, self._index = run, index
        self.side, self.pool = list(pools.items())[index]
        self._callbacks: list[BaseCallback] = []
        env, settings = run.game, run.settings
        if opponents:
            met, teams = opponents_of(self.side, opponents), teams_in_training(env, settings)
            env = OpponentWrapper(env, met, learner=self.side, teams=teams)
        elif len(env.teams) > 1:
            others = {side: pool for side, pool in pools.items() if side != self.side}
            env = OpponentWrapper(env, others or self.pool, learner=self.side)
            self._callbacks.append(
                SelfPlayCallback(
                    self.pool,
                    matchmaker=settings.matchmaker,
                    latest=True,
                    opponents=next(iter(others.values()), None),
                )
            )
        self._agents = len(env.agents)
        stack = for_training(env, settings.ppo["gamma"], bool(settings.shaping), settings.normalize)
        # Copy `i` gets `seed + i`, so seeds 0 and 1 would share their games if they were not
        # hashed. And a resumed run must not play the games of its beginning again.
        seed = derived_seed(settings.seed, index, len(run.history))
        super().__init__(run.game, to_sb3(stack, settings.copies), settings, seed)
        self.venv._runner.few_rollouts = run.target <= _BRIEF_RUN
        self.model.set_logger(Logger(None, []))
        self._annealed = self._schedules()
        if run.history:
            self._restore()
            self.model.num_timesteps = run.steps // len(pools) * self._agents
        elif start is not None:
            start.load_into(self.model, self.venv)
        if snapshot_id(run.steps) in self.pool.lost:
            self.snapshot(run.steps)
        else:
            self.pool.add(LATEST, self.model, pinned=True, replace=True)

    def advance(
        self,
        done: int,
        rollouts: int,
        remaining: float,
        go_on: Callable[[int], bool],
        callback: WholeRunCallback,
    ) -> int:
        """Train for one stretch.

        Args:
            done: The run's game steps so far.
            rollouts: How many to play and learn from.
            remaining: The share of the run that is left, for `_anneal`.
            go_on: Is given the run's steps after each step. After a False, no rollout is begun.
            callback: The user's.

        Returns:
            The rollouts that it has learned from.
        """
        model, run = self.model, self._run
        self._anneal(remaining)
        model.ep_info_buffer = None
        model.logger.name_to_value.clear()
        start, size = model.num_timesteps, run.settings.rollout * self._agents

        def count() -> int:
            return done + (model.num_timesteps - start) // self._agents

        stretch = _Stretch(lambda: go_on(count()))
        callback.total_timesteps = run.target // len(run.sides) * self._agents
        callbacks = [stretch, *self._callbacks, callback]
        try:
            options = {"log_interval": None, "reset_num_timesteps": False}
            self.learn(rollouts * size, lambda: count() / run.target, callbacks, **options)
        except _StopError:
            for one in self._callbacks:
                one.on_training_end()
        model.num_timesteps = start + stretch.rollouts * size
        return stretch.rollouts

    def mean_return(self) -> float | None:
        """Of the stretch's last training episodes, if any ended."""
        episodes = cast(Sequence[dict[str, float]], self.model.ep_info_buffer)
        return float(np.mean([one["r"] for one in episodes])) if episodes else None

    def logs(self) -> dict[str, float]:
        """SB3's figures of the last update, and the numbers that a user's callback has recorded."""
        # The first starts anew at a resume, and the others are not on the run's own scale.
        left_out = ("train/n_updates", "selfplay/")
        return {
            name: float(value)
            for name, value in self.model.logger.name_to_value.items()
            if not name.startswith(left_out) and isinstance(value, Real) and np.isfinite(value)
        }

    def snapshot(self, steps: int) -> None:
        """Put the model into its pool as it is after so many steps of the run."""
        policy = from_sb3(self.model)
        self.pool.add(snapshot_id(steps), policy, replace=True, tags={"steps": steps})
        self.pool.add(LATEST, policy, pinned=True, replace=True)

    def save(self, folder: ExperimentFolder, model: bool) -> None:
        """Write the pool and, if asked to, the model, while the caller is `writing` them."""
        model_name, statistics_name = learner_files(self._index)
        path = folder.folder / f"pool_{self._index}"
        stored = read_manifest(path).recipe if os.path.lexists(path / MANIFEST) else None
        self.pool.save(path, overwrite=stored not in (None, self.pool.recipe))
        if model:
            self.model.save(content := io.BytesIO(), exclude=["_last_obs", "ep_info_buffer"])
            folder.set_aside(model_name)
            write_atomically(folder.folder / model_name, content.getvalue())
        if model or not folder.present([statistics_name]):
            folder.set_aside(statistics_name)
            save_statistics(self.venv.get_statistics(), folder.folder / statistics_name)

    def close(self) -> None:
        self.venv.close()

    def _schedules(self) -> tuple[tuple[object, object], float]:
        return (self.model.learning_rate, self.model.lr_schedule), self.model.ent_coef

    def _anneal(self, remaining: float) -> None:
        """The rate and the entropy bonus fade over the second half, unless a callback sets them."""
        model, fade, ppo = self.model, min(1, 2 * remaining), self.settings.ppo
        rate, entropy = self._annealed
        if self._schedules()[0] == rate:
            model.learning_rate = fade * ppo["learning_rate"]
            model._setup_lr_schedule()
            rate = self._schedules()[0]
        if model.ent_coef == entropy:
            model.ent_coef = entropy = fade * ppo["ent_coef"]
        self._annealed = rate, entropy

    def _restore(self) -> None:
        model_file, statistics_file = (self._run.folder / one for one in learner_files(self._index))
        remedy = (
            "Restore the file, or start a new run from this one's policy, with --init "
            f"{self._run.folder / f'pool_{self._index}'}:{LATEST}."
        )
        try:
            # Unlike `load`, this reads the tensors only and runs no pickle.
            self.model.set_parameters(os.fspath(model_file), device="cpu")
        except Exception as error:  # zipfile and torch raise a dozen kinds for a damaged file
            raise StorageError(
                f"{model_file} is not this run's model ({type(error).__name__}: "
                f"{str(error)[:200]}). {remedy}"
            ) from error
        try:
            inputs = open_archive(model_file).inputs  # which models of earlier releases lack
            statistics = inputs.record.statistics if inputs else load_statistics(statistics_file)
        except StorageError as error:
            raise StorageError(f"{str(error).rstrip('.')}. {remedy}") from error
        self.venv.set_statistics(statistics)


def default_algorithm(game: Env, settings: LearnerSettings) -> type[BaseAlgorithm]:
    """The compiled PPO that has the hidden state, or obeys the action masks, if there are any."""
    if settings.memory == "lstm":
        return FusedRecurrentPPO
    return FusedMaskablePPO if first_shapes(game)[1].action_mask else FusedPPO


def require_room(game: Env, settings: Settings) -> None:
    """Refuse a run that cannot fit into memory. The estimates err on the low side."""
    for agents in game.teams.values():
        space, samples = game.observation_space(agents[0]), settings.rollout * len(agents)
        require_memory("copies times n_steps", settings.rollout, rollout_bytes(space, samples))
        inputs = sum(leaf.size for leaf in jax.tree.leaves(placeholder(space)))
        actor, critic = ([inputs, *_widths(settings, part)] for part in ("pi", "vf"))
        weights = sum(left * right for left, right in (*pairwise(actor), *pairwise(critic)))
        # In float32, each with its gradient and Adam's two moments.
        require_memory("The number of weights in net_arch", weights, 16 * weights)
        batch = min(settings.ppo["batch_size"], samples)
        require_memory("batch_size", batch, 4 * batch * sum(actor + critic))


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """A block in which torch has so many threads. More than one slow a small network down."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _widths(settings: LearnerSettings, part: str) -> list[int]:
    """The hidden layers of the actor, "pi", or of the critic, "vf"."""
    widths = settings.ppo.get("net_arch", [])
    return widths[part] if isinstance(widths, dict) else widths


def _policy_kwargs(game: Env, settings: LearnerSettings) -> dict[str, Any]:
    """Without a `net_arch`, the hidden layers are SB3's own."""
    options = {k: v for k, v in settings.ppo.items() if k in PolicyArguments.model_fields}
    if "net_arch" in options:
        options.setdefault("activation_fn", "ReLU")
    if settings.network == "cnn":
        options["features_extractor_class"] = GridCNN
        if is_board_game(game):  # a filter then spans a whole line of stones
            given = options.get("features_extractor_kwargs", {})
            options["features_extractor_kwargs"] = {"channels": [32], "kernel_size": 4} | given
    if settings.memory == "lstm":
        options.setdefault("lstm_hidden_size", (_widths(settings, "pi") or [64])[0])
    for name, module in [("activation_fn", torch.nn), ("optimizer_class", torch.optim)]:
        if name in options:
            options[name] = getattr(module, options[name])
    return options


class ShapingSchedule(BaseCallback):
    """Anneals the weight of the shaped reward in a stack from `for_training`.

    Args:
        progress: Gives the share of the training that is done.
        span: The share at which the weight, which starts at 1, reaches 0.
    """

    _reads_locals = False

    def __init__(self, progress: Callable[[], float], span: float) -> None:
        super().__init__()
        self._progress, self._span = progress, span

    def _on_rollout_start(self) -> None:
        weight = max(0.0, 1 - self._progress() / self._span)
        adapter = cast(SB3Adapter, self.training_env.unwrapped)
        adapter._runner.change_env(lambda stack: with_shaping_weight(stack, weight))

    def _on_step(self) -> bool:
        return True


class _StopError(Exception):
    """Leaves `learn` between two rollouts, where SB3's callbacks have no way to."""


class _Stretch(BaseCallback):
    """Counts the rollouts, and begins no further one once `go_on` has given False."""

    _reads_locals = False

    def __init__(self, go_on: Callable[[], bool]) -> None:
        super().__init__()
        self._go_on, self._stopping, self.rollouts = go_on, False, 0

    def _on_rollout_start(self) -> None:
        if self._stopping:
            raise _StopError

    def _on_step(self) -> bool:
        self._stopping = not self._go_on()
        return True

    def _on_rollout_end(self) -> None:
        self.rollouts += 1
