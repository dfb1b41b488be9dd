"""Oracles: ways to find a policy that does well against a mixture."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.spaces import Dict

from zoo_bridge.api import to_sb3
from zoo_bridge.core import Env
from zoo_bridge.core.errors import InvalidArgumentError, import_extra, unknown_id, whole_number
from zoo_bridge.league.contest import Contest, Mixture
from zoo_bridge.league.exact.values import respond
from zoo_bridge.league.executor import Executor, InProcess
from zoo_bridge.league.identity import derived_seed
from zoo_bridge.league.learning import for_training, torch_threads
from zoo_bridge.policies import Policy, from_sb3
from zoo_bridge.selfplay.opponents import OpponentWrapper
from zoo_bridge.selfplay.population import Population
from zoo_bridge.selfplay.sides import Teams, first_shapes
from zoo_bridge.selfplay.snapshots import frozen_policy


@dataclasses.dataclass(frozen=True)
class ResponseTask:
    """What an oracle is asked. Its answer should depend on nothing else.

    Attributes:
        mixtures: For each side, `{id: (policy, probability)}`.
        side: The side to play; None for any, where all sides share one population.
    """

    game: Env
    teams: Teams
    mixtures: Mapping[str, Mixture]
    side: str | None
    seed: int

    def env(self) -> OpponentWrapper:
        """The game against those mixtures, for any adapter."""
        if self.side is None:
            opponents: Any = self._pool(None, next(iter(self.mixtures.values())))
        else:
            others = (side for side in self.teams if side != self.side)
            opponents = {side: self._pool(side, self.mixtures[side]) for side in others}
        return OpponentWrapper(self.game, opponents, learner=self.side, teams=self.teams)

    def _pool(self, side: str | None, mixture: Mixture) -> Population:
        pool = Population(self.game, side, teams=self.teams)
        for name, (policy, _) in mixture.items():
            pool.add(name, policy)
        pool.spec.update_prob_list({name: share for name, (_, share) in mixture.items()})
        return pool


# It may return anything that `Population.add` takes.
Oracle = Callable[[ResponseTask], Any]


def exact_oracle(task: ResponseTask) -> Policy:
    """The exact best response, for a game that can be enumerated."""
    return respond(task.game, task.teams, task.mixtures, task.side).policy


# SB3's own defaults are for one environment. These suit many copies of a small game.
_PPO_OPTIONS = {"n_steps": 16, "batch_size": 512, "n_epochs": 4, "learning_rate": 3e-3}


class SB3Oracle:
    """Trains a new Stable-Baselines3 model for each response.

    Args:
        algorithm: A class, or its name in SB3 or sb3-contrib. Default: MaskablePPO where the game
            has masks, else PPO.
        timesteps: How long each model learns.
        num_envs: Copies of the game.
        deterministic: Keep the model's most likely action, as a best response would.
        threads: For torch. A fixed number makes the result the same on any executor.
        **options: For the algorithm, `policy` included.
    """

    def __init__(
        self,
        algorithm: Any = None,
        timesteps: int = 50_000,
        *,
        num_envs: int = 128,
        deterministic: bool = True,
        threads: int = 1,
        **options: Any,
    ) -> None:
        if taken := {"env", "seed"} & options.keys():
            raise InvalidArgumentError(f"SB3Oracle gets {sorted(taken)} from each of its tasks.")
        self.algorithm = _algorithm(algorithm) if isinstance(algorithm, str) else algorithm
        self.timesteps = whole_number("timesteps", timesteps)
        self.num_envs = whole_number("num_envs", num_envs)
        self.threads = whole_number("threads", threads)
        self.deterministic, self.options = deterministic, options

    def __call__(self, task: ResponseTask) -> Policy:
        masked = bool(first_shapes(task.game)[1].action_mask)
        algorithm = self.algorithm or _algorithm("MaskablePPO" if masked else "PPO")
        env = for_training(task.env(), self.options.get("gamma", 0.99))
        venv = to_sb3(env, self.num_envs, seed=task.seed, monitor=False)
        prefix = "MultiInput" if isinstance(venv.observation_space, Dict) else "Mlp"
        policy = next(name for name in algorithm.policy_aliases if name.startswith(prefix))
        defaults = _PPO_OPTIONS if algorithm.__name__.endswith("PPO") else {}
        options = {"policy": policy, "device": "cpu", **defaults, **self.options}
        with torch_threads(self.threads), contextlib.closing(venv):
            model = algorithm(env=venv, seed=task.seed, **options).learn(self.timesteps)
            return from_sb3(model, self.deterministic)


def _algorithm(name: str) -> Any:
    known = {}
    for package in ("stable_baselines3", "sb3_contrib"):
        members = vars(import_extra(package, "sb3", "SB3Oracle"))
        known.update({key: item for key, item in members.items() if hasattr(item, "learn")})
    for key, algorithm in known.items():
        if key.lower() == name.lower():
            return algorithm
    raise unknown_id("oracle", name, ["exact", "sb3", *known])


def find_oracle(oracle: Any) -> Oracle:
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
    contest: Contest, oracle: Oracle, seed: int, executor: Executor | None
) -> dict[str, Policy]:
    """The oracle's answer for each side; one answer for all where they share a population."""
    mixtures = contest.mixtures
    jobs = [
        (
            oracle,
            ResponseTask(contest.game, contest.teams, mixtures, side, derived_seed(seed, index)),
        )
        for index, side in enumerate([None] if contest.shared else contest.teams)
    ]
    found = list((executor or InProcess()).map(_answer, jobs))
    return dict(zip(contest.teams, found * len(contest.teams), strict=False))


def _answer(job: tuple[Oracle, ResponseTask]) -> Policy:
    oracle, task = job
    return frozen_policy(oracle(task))
