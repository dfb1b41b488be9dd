"""Oracles, which find a best response to a mixture, and the exploitability that they show."""

import contextlib
import copy
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from zoo_bridge.api import to_sb3
from zoo_bridge.core import Env
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    import_extra,
    unknown_id,
    whole_number,
)
from zoo_bridge.core.seeds import Stream, derived_seed
from zoo_bridge.experiments.settings import MODEL_CHOICES, LearnerSettings
from zoo_bridge.league.exact import respond
from zoo_bridge.league.meta_game import GameLike, MetaGame, Mixture, PoolLike, pool_of
from zoo_bridge.policies import HostPolicy, Policy, RandomPolicy, as_policy, from_sb3
from zoo_bridge.pools.teams import Teams, TeamsLike
from zoo_bridge.runner.runner import MAX_COPIES
from zoo_bridge.selfplay.matches import MAX_EPISODES, play_matches
from zoo_bridge.selfplay.opponents import OpponentWrapper
from zoo_bridge.storage.signature import known_game
from zoo_bridge.storage.upgrade import ORACLE_PPO_IN_VERSION_1
from zoo_bridge.training.defaults import default_settings
from zoo_bridge.training.executors import Executor, InProcess
from zoo_bridge.training.games import for_training, require_fit

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

_COUNTS = {"n_steps", "batch_size", "n_epochs", "buffer_size", "learning_starts"}
# With these options, the model may not compile, and the default networks may not fit it.
_OWN_MODEL = {"policy", "policy_kwargs", "rollout_buffer_class", "use_sde"}


@dataclasses.dataclass(frozen=True)
class ResponseTask:
    """What an oracle is asked. Its answer should depend on nothing else.

    Attributes:
        game: The bare game.
        teams: Each side's agents.
        mixtures: For each side, its meta-strategy as `{id: (policy, probability)}`.
        side: The side to play; None for any, where all sides share one population.
        seed: For all chance in the oracle.
    """

    game: Env
    teams: Teams
    mixtures: Mapping[str, Mixture]
    side: str | None
    seed: int

    def env(self) -> OpponentWrapper:
        """The game against those mixtures, for any adapter."""
        others = [side for side in self.teams if side != self.side]
        pools = {
            side: pool_of(self.mixtures[side or others[0]], self.game, side, self.teams)
            for side in ([None] if self.side is None else others)
        }
        opponents = pools.get(None, pools)
        return OpponentWrapper(self.game, opponents, learner=self.side, teams=self.teams)


# It may return anything that `Population.add` takes.
Oracle = Callable[[ResponseTask], object]
OracleLike = Oracle | str | type["BaseAlgorithm"]


def exact_oracle(task: ResponseTask) -> Policy:
    """The exact best response, for a game that can be enumerated."""
    return respond(task.game, task.teams, task.mixtures, task.side).policy


class SB3Oracle:
    """Trains a new Stable-Baselines3 model for each response.

    A PPO gets the hyperparameters that `train` chooses for the game. A compiled one also gets its
    critic and networks, unless `options` has `policy`, `policy_kwargs`, `rollout_buffer_class` or
    `use_sde`. Any other algorithm has SB3's defaults.

    Args:
        algorithm: A class, or its name in SB3 or sb3-contrib. Default: MaskablePPO where the game
            has action masks, else PPO. By default or by name, those two and RecurrentPPO are
            compiled.
        timesteps: How long each model learns.
        num_envs: Copies of the game.
        deterministic: Keep the model's most likely action, as a best response would.
        threads: For torch. A fixed number makes the result the same on any executor.
        critic: "global" for a centralized critic, or "local".
        memory: "lstm" for a recurrent policy, or "none".
        network: "cnn" for convolutions over a board or a grid, or "mlp".
        ppo: As in `train`, where it changes the defaults one by one.
        shaping: As in `train`, and so is `normalize`.
        **options: For the algorithm, `policy` included.

    Raises:
        InvalidArgumentError: A count is out of range, or the algorithm lacks that critic or memory.
        UnknownIdError: There is no algorithm of that name.

    Examples:
        >>> oracle = SB3Oracle("PPO", timesteps=200_000, ent_coef=0.02)  # for psro(oracle=)
    """

    def __init__(
        self,
        algorithm: "str | type[BaseAlgorithm] | None" = None,
        timesteps: int = 50_000,
        *,
        num_envs: int = 128,
        deterministic: bool = True,
        threads: int = 1,
        critic: str | None = None,
        memory: str | None = None,
        network: str | None = None,
        ppo: Mapping[str, Any] | None = None,
        shaping: float | None = None,
        normalize: bool | None = None,
        **options: Any,
    ) -> None:
        if taken := {"env", "seed"} & options.keys():
            raise InvalidArgumentError(f"SB3Oracle gets {sorted(taken)} from each of its tasks.")
        self.algorithm = _algorithm(algorithm) if isinstance(algorithm, str) else algorithm
        given: dict[str, Any] = {"critic": critic, "memory": memory, "network": network}
        given |= {"ppo": ppo or None, "shaping": shaping, "normalize": normalize}
        self._choices = LearnerSettings.of(given).given
        self._defaults_version = 2
        if self.algorithm and critic == "global" and not self._is_compiled():
            raise InvalidArgumentError(
                f"{self.algorithm.__name__} has no global critic. Use PPO, or the local critic."
            )
        if self.algorithm and memory == "lstm" and not self._is_recurrent():
            raise InvalidArgumentError(
                f"{self.algorithm.__name__} has no memory (LSTM). Leave the algorithm out."
            )
        self.timesteps = whole_number("timesteps", timesteps, maximum=2**62)
        self.num_envs = whole_number("num_envs", num_envs, maximum=MAX_COPIES)
        self.threads = whole_number("threads", threads, maximum=1024)
        for name in options.keys() & _COUNTS:
            if options[name] is not None:
                options[name] = whole_number(name, options[name], 0, 2**31 - 1)
        self.deterministic, self.options = deterministic, options

    def __call__(self, task: ResponseTask) -> Policy:
        """Train a model against the task's mixtures.

        Returns:
            The model as a policy, with its observation statistics inside.

        Raises:
            IncompatibleError: The network does not take the game's observations.
            UnsupportedError: The critic is global, and the game has no global state.
        """
        settings = self._settings(task.game)
        from zoo_bridge.training.learner import Learner, torch_threads

        # Compiling takes longer than learning, so one task's program is to serve the next. That
        # takes pools with the same kinds of policy: random play first, and then these networks.
        never_met = {"random": (RandomPolicy(), 0.0)}
        mixtures = {side: never_met | dict(own) for side, own in task.mixtures.items()}
        env = dataclasses.replace(task, game=known_game(task.game), mixtures=mixtures).env()
        gamma = self.options.get("gamma", settings.ppo.get("gamma", 0.99))
        stack = for_training(env, gamma, bool(settings.shaping), settings.normalize)
        with (
            torch_threads(self.threads),
            contextlib.closing(to_sb3(stack, self.num_envs, monitor=False)) as venv,
        ):
            learner = Learner(task.game, venv, settings, task.seed, self.algorithm, self.options)
            untrained = from_sb3(learner.model, self.deterministic)
            for pool in () if isinstance(untrained, HostPolicy) else env.populations:
                with contextlib.suppress(IncompatibleError):  # that side has other spaces
                    pool._expect(untrained)
            learner.learn(self.timesteps, lambda: learner.model.num_timesteps / self.timesteps)
            return from_sb3(learner.model, self.deterministic)

    def _settings(self, game: Env) -> LearnerSettings:
        """The defaults for the game, as far as they apply to this algorithm and policy."""
        import_extra("sb3_contrib", "sb3", "SB3Oracle")
        is_ppo = self.algorithm is None or self.algorithm.__name__.endswith("PPO")
        settings: LearnerSettings = default_settings(game, network=self._choices.get("network"))
        if self._defaults_version == 1:
            settings = LearnerSettings(ppo=ORACLE_PPO_IN_VERSION_1 if is_ppo else {})
        elif not self._is_compiled() or self.options.keys() & _OWN_MODEL:
            ppo = {name: value for name, value in settings.ppo.items() if name != "net_arch"}
            settings = LearnerSettings(ppo=ppo if is_ppo else {}, shaping=settings.shaping)
        settings = settings.changed(self._choices)
        require_fit(game, settings)
        return settings

    def _with_defaults_of(self, oracle_settings: Mapping[str, Any]) -> Self:
        """A copy for resuming a league, which keeps the defaults that it began with."""
        oracle = copy.copy(self)
        oracle._defaults_version = oracle_settings.get("defaults_version", 1)
        return oracle

    def _is_compiled(self) -> bool:
        from zoo_bridge.training.learner import COMPILED_PPOS

        return self.algorithm is None or issubclass(self.algorithm, COMPILED_PPOS)

    def _is_recurrent(self) -> bool:
        return self.algorithm is not None and "MlpLstmPolicy" in self.algorithm.policy_aliases

    def _as_json(self, game: Env) -> dict[str, Any]:
        """A league's `oracle_settings`. A class or a function in the options stands as its name."""
        settings = self._settings(game)
        from zoo_bridge.training.learner import default_algorithm

        algorithm = self.algorithm or default_algorithm(game, settings)
        values = {
            **self.options,
            **self._choices,
            **{name: getattr(settings, name) for name in MODEL_CHOICES},
            "algorithm": algorithm.__name__.removeprefix("Fused"),
            "timesteps": self.timesteps,
            "num_envs": self.num_envs,
            "deterministic": bool(self.deterministic),
            "defaults_version": self._defaults_version,
        }
        return json.loads(json.dumps(values, default=name_of, skipkeys=True), parse_constant=str)


def find_oracle(oracle: OracleLike) -> Oracle:
    """An oracle from "exact", "sb3", an SB3 algorithm or its name, or a function of a task."""
    if oracle == "exact":
        return exact_oracle
    if isinstance(oracle, str | type):
        return SB3Oracle(None if oracle == "sb3" else oracle)
    if not callable(oracle):
        raise InvalidArgumentError(
            f"An oracle is 'exact', an SB3 algorithm or a function of a task, not {oracle!r}."
        )
    return oracle


def responses(
    meta_game: MetaGame, oracle: Oracle, seed: int, executor: Executor | None
) -> dict[str, Policy]:
    """The oracle's answer for each side; one answer for all where they share a population."""
    game, teams, mixtures = meta_game.game, meta_game.teams, meta_game.mixtures
    jobs = [
        (oracle, ResponseTask(game, teams, mixtures, side, derived_seed(seed, index)))
        for index, side in enumerate([None] if meta_game.shared else teams)
    ]
    found = list((executor or InProcess()).map(_answer, jobs))
    return dict(zip(teams, found * len(teams), strict=False))


def name_of(function: object) -> str:
    """What a league's settings call an oracle, a solver or an option that is not JSON."""
    return getattr(function, "__name__", type(function).__name__)


def _answer(job: tuple[Oracle, ResponseTask]) -> Policy:
    oracle, task = job
    return as_policy(oracle(task))


def _algorithm(name: str) -> "type[BaseAlgorithm]":
    known = {}
    for package in ("stable_baselines3", "sb3_contrib"):
        members = vars(import_extra(package, "sb3", "SB3Oracle"))
        known.update({key: item for key, item in members.items() if hasattr(item, "learn")})
    from zoo_bridge.training.learner import COMPILED_PPOS

    known.update({ppo.__name__.removeprefix("Fused"): ppo for ppo in COMPILED_PPOS})
    for key, algorithm in known.items():
        if key.lower() == name.lower():
            return algorithm
    raise unknown_id("oracle", name, ["exact", "sb3", *known])


class LowerBound(NamedTuple):
    """An estimate of a lower bound on NashConv: a better response may gain much more.

    Attributes:
        value: The sum of the `gains` that are positive.
        standard_error: That of `value`, or of the sum of all gains if none is positive.
        gains: For each side, its response's mean return less its mixture's.
        responses: For each side, the policy that was found.
    """

    value: float
    standard_error: float
    gains: dict[str, float]
    responses: dict[str, Policy]

    def __repr__(self) -> str:
        error = f"standard error {self.standard_error:.2g}"
        return f"<NashConv is at least {self.value:.4g} (lower bound, {error})>"


def nash_conv_lower_bound(
    game: GameLike,
    pool: PoolLike,
    oracle: OracleLike = "sb3",
    episodes: int = 10_000,
    seed: int = 0,
    *,
    teams: TeamsLike | None = None,
    executor: Executor | None = None,
) -> LowerBound:
    """Train a response for each side, and measure its gain on fresh games.

    Args:
        game: The bare game.
        pool: A `Population` with its mixture or one policy, or `{side: either}`.
        oracle: As for `psro`.
        episodes: Games for each response, and for the mixtures against each other.
        seed: Decides the training and the games.
        teams: Who plays together, as `{side: agents}`. Default: the game's own.
        executor: Where the responses are trained.

    Returns:
        The bound with its standard error, and each side's gain and response.

    Raises:
        IncompatibleError: A population is for other spaces or another side.
        InvalidArgumentError: `oracle` is none of those, or a count is out of range.
    """
    meta_game = MetaGame.of(game, pool, teams)
    episodes = whole_number("episodes", episodes, 2, MAX_EPISODES)
    seed = whole_number("seed", seed, minimum=0)
    found = responses(meta_game, find_oracle(oracle), derived_seed(seed, "responses"), executor)
    mixtures = meta_game.mixtures
    before = _returns(meta_game, mixtures, episodes, derived_seed(seed, "mixtures"))
    after = np.empty_like(before)
    for index, (side, policy) in enumerate(found.items()):
        deviating = {**mixtures, side: {"the response": (policy, 1.0)}}
        own_seed = derived_seed(seed, "response", index)
        after[:, index] = _returns(meta_game, deviating, episodes, own_seed)[:, index]
    gains = (after - before).mean(axis=0)
    # In a zero-sum game, the mixtures' noise cancels only if both sides' gains are counted.
    counted = gains > 0 if gains.max() > 0 else np.ones(len(gains), bool)
    error = (after - before)[:, counted].sum(axis=1).std(ddof=1) / np.sqrt(episodes)
    by_side = dict(zip(found, gains.tolist(), strict=True))
    return LowerBound(float(gains.clip(0).sum()), float(error), by_side, found)


def _returns(
    meta_game: MetaGame, mixtures: dict[str, Mixture], episodes: int, seed: int
) -> np.ndarray:
    generator, lineups, drawn = Stream.LINEUPS.generator(seed), [], []
    for mixture in mixtures.values():
        lineups.append({name: policy for name, (policy, _) in mixture.items()})
        shares = np.array([share for _, share in mixture.values()])
        drawn.append(generator.choice(len(shares), episodes, p=shares / shares.sum()))
    pairings = np.column_stack(drawn)
    played = play_matches(meta_game.game, lineups, pairings, seed=seed, teams=meta_game.teams)
    return played.returns.astype(float)
