"""`export_onnx`: finds the policy, its game and its agents in whatever a user has."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from gymnasium import Space
from jax import Array

from zoo_bridge.core import Actions, Env, State, TimeStep, Wrapper, layers
from zoo_bridge.core.env import alike
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    UnsupportedError,
    ZooBridgeError,
    import_extra,
    unknown_id,
)
from zoo_bridge.core.masks import all_legal
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.experiments.lineup import Lineup
from zoo_bridge.experiments.sources import open_source
from zoo_bridge.export.decision import Decision
from zoo_bridge.policies import HostPolicy, NormalizedPolicy, Policy, as_policy
from zoo_bridge.policies.conversion import is_sb3
from zoo_bridge.policies.inputs import with_training_wrappers
from zoo_bridge.policies.normalized import without_normalizer
from zoo_bridge.policies.sb3.training import training_adapter
from zoo_bridge.selfplay import OpponentWrapper
from zoo_bridge.storage.files import write_atomically
from zoo_bridge.suites.registry import make, wrap
from zoo_bridge.wrappers import RunningNormalizeObservation

if TYPE_CHECKING:
    import onnx

Teams = Mapping[str, tuple[str, ...]]


def export_onnx(
    source: object,
    path: str | os.PathLike[str],
    game: object = None,
    *,
    options: Mapping[str, Any] | None = None,
    policy: str | None = None,
    side: str | None = None,
    agent: str | None = None,
    other_game: bool = False,
    overwrite: bool = False,
) -> "onnx.ModelProto":
    """Write a policy, with the wrappers that it trained in, as an ONNX file.

    The file takes `observation` as the game gives it, and where needed `action_mask`, `agent` (an
    index into `game.agents`) and `hidden_state` (zeros when an episode starts). It gives the most
    likely `action` in the game's own space, `probabilities` for discrete actions, and
    `next_hidden_state`. Each has a batch axis of any length.

    Args:
        source: The folder of a run, a league or a pool; a `Population`; an SB3 model or its `.zip`;
            or a `Policy`.
        path: The file to write. It is written only once onnxruntime has given the policy's results.
        game: An id, an `Env` or a suite's environment. Default: the game that the source names or
            trains on, or else the spaces of a model that trained without wrappers.
        options: For `zb.make`.
        policy: The id of a stored policy. Default: a run's latest.
        side: The side to export, where the sides have different policies or spaces.
        agent: The one agent to export. Default: all that the policy plays.
        other_game: Accept another game in place of a folder's own.
        overwrite: Replace a file at `path`.

    Returns:
        The model that was written. Its `doc_string` says so if it is for another game.

    Raises:
        UnsupportedError: If the policy or one of its wrappers has no ONNX form. Nothing is written.
        InvalidArgumentError: If the source has several policies, and none is named.
        StorageError: If the source cannot be read, or `path` exists or cannot be written.

    Examples:
        >>> import tempfile
        >>> import zoo_bridge as zb
        >>> from stable_baselines3 import PPO
        >>> model = PPO("MlpPolicy", zb.to_sb3("zoo/matrix", 1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     exported = export_onnx(model, f"{folder}/agent.onnx")
        >>> [port.name for port in exported.graph.output]
        ['action', 'probabilities']
    """
    file = _target(path, overwrite)
    for package in ("onnx", "onnxruntime"):
        import_extra(package, "onnx", "Exporting an agent")
    notes: tuple[str, ...] = ()
    if isinstance(source, Policy) or is_sb3(source) or callable(source) or _is_zip(source):
        if policy is not None:
            raise InvalidArgumentError(
                f"policy={policy!r} picks among stored policies. Leave it out."
            )
        player = _compiled(as_policy(source))
        stack, teams, own_side = _game_of(source, player, game, options)
        side = side or (own_side if agent is None else None)
    else:
        lineup = open_source(source, game, options, other_game=other_game).select(policy)
        player, side = _only_policy(lineup, side, agent)
        stack, teams, notes = lineup.game, lineup.seated().teams, lineup.notes
    stack = with_training_wrappers(stack, player.trained_on)
    model = _translated(player, stack, _agents(stack, teams, side, agent))
    model.doc_string = "\n".join(notes)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"{file} cannot be written: {error.strerror}.") from error
    write_atomically(file, model.SerializeToString())
    return model


def _target(path: object, overwrite: bool) -> Path:
    if not isinstance(path, str | os.PathLike) or not str(path) or "\0" in str(path):
        raise InvalidArgumentError(
            f"path is the file to write, such as 'agent.onnx', not {path!r}."
        )
    file = Path(path).expanduser()
    if file.suffix.lower() != ".onnx" or os.path.isdir(file):
        raise InvalidArgumentError(f"{file} must be a file whose name ends in .onnx.")
    if os.path.lexists(file) and not overwrite:
        raise StorageError(f"{file} exists. Pass overwrite=True, or name another file.")
    return file


def _is_zip(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = os.path.expanduser(source)  # SB3 adds the suffix to the name that it is given
    return os.path.isfile(path) or (not os.path.exists(path) and os.path.isfile(f"{path}.zip"))


def _compiled(policy: Policy) -> Policy:
    """The policy, if it is a JAX function of its observations."""
    if isinstance(policy, HostPolicy):
        reason = getattr(without_normalizer(policy), "reason", "it is a HostPolicy")
        raise _refusal(f"it plays in Python, and not in JAX, because {reason}")
    if policy.reads_state:
        raise _refusal("it reads the game's state, and a file gets only observations")
    return policy


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(f"The policy cannot be exported: {cause.rstrip('. ')}.")


def _only_policy(lineup: Lineup, side: str | None, agent: str | None) -> tuple[Policy, str | None]:
    """The one policy that is meant, and the side that it plays."""
    teams, members = lineup.seated().teams, lineup.sides
    if side is None and agent is not None:
        side = next((one for one, agents in teams.items() if agent in agents), None)
    if side is None and len(members) == 1:
        (side,) = members
    if None not in members and side not in members:
        raise InvalidArgumentError(
            f"{lineup.label} has a policy for {' and for '.join(map(str, members))}. Name one of "
            "these with side=."
        )
    own = members.get(side) or members[None]
    if len(own) > 1:
        raise InvalidArgumentError(
            f"{lineup.label} plays a mixture of {list(own)}, and a file holds one policy. Name it "
            "with policy=."
        )
    (member,) = own.values()
    return _compiled(member.policy), side


def _game_of(
    source: object, player: Policy, game: object, options: Mapping[str, Any] | None
) -> tuple[Env, Teams, str | None]:
    """The game of a single policy, without opponents; its sides; and the learner's, if fixed."""
    if options and not isinstance(game, str):
        raise InvalidArgumentError(f"The options {list(options)} go with an id, given as game.")
    if game is None:
        adapter = training_adapter(source)
        if adapter is None:
            game = _OnlySpaces.of(source, player)
        else:
            from zoo_bridge.adapters.sb3 import LearnableSpaces

            game = _without(LearnableSpaces, adapter.game)  # a policy encodes by itself
    stack = (make(game, **options or {}) if isinstance(game, str) else wrap(game)).plain()
    for layer in layers(stack):
        if isinstance(layer, OpponentWrapper):  # `with_training_wrappers` adds those outside it
            (side,) = layer.teams
            if side not in layer.sides:
                return layer.env, layer.env.teams, None
            return layer.env, {**layer.env.teams, **layer.teams}, side
    if isinstance(player, NormalizedPolicy):  # it has taken the statistics along
        stack = _without(RunningNormalizeObservation, stack)
    return stack, stack.teams, None


def _without(kind: type[Wrapper], stack: Env) -> Env:
    if not isinstance(stack, Wrapper):
        return stack
    return stack.env if isinstance(stack, kind) else stack.replace(env=_without(kind, stack.env))


class _OnlySpaces(Env):
    """Stands for the unknown game of a policy that takes its observations as they come."""

    agents, name = ("agent_0",), "an unknown game"

    def __init__(self, observations: Space, actions: Space, masked: bool) -> None:
        self._observations, self._actions, self._masked = observations, actions, masked

    @classmethod
    def of(cls, source: Any, player: Policy) -> "_OnlySpaces":
        spaces = player.own_spaces
        if spaces is None or player.trained_on.wrappers:
            raise InvalidArgumentError(
                "The file takes a game's own observations, and this policy does not say what it "
                "plays. Give that with game=."
            )
        return cls(*spaces, player.trained_on.masked)

    def observation_space(self, agent: str) -> Space:
        return self._observations

    def action_space(self, agent: str) -> Space:
        return self._actions

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        return (), TimeStep(
            observation=dict.fromkeys(self.agents, placeholder(self._observations)),
            action_mask=dict.fromkeys(self.agents * self._masked, all_legal(self._actions)),
            reward=jnp.zeros(1),
            terminated=jnp.zeros(1, bool),
            truncated=jnp.zeros(1, bool),
        )

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        raise UnsupportedError("Only the spaces of this game are known.")


def _agents(stack: Env, teams: Teams, side: str | None, agent: str | None) -> tuple[str, ...]:
    if side is not None and side not in teams:
        raise unknown_id("side", side, teams)
    agents = tuple(stack.agents if side is None else teams[side])
    if agent is not None and agent not in agents:
        raise unknown_id("agent" if side is None else f"agent of {side} named", agent, agents)
    if agent is None and not alike(stack, agents):
        raise InvalidArgumentError(
            f"The agents {list(agents)} have different spaces, so one policy cannot play them all. "
            f"Name its side with side=, one of {list(teams)}, or its agent with agent=."
        )
    return agents if agent is None else (agent,)


def _translated(policy: Policy, stack: Env, agents: tuple[str, ...]) -> "onnx.ModelProto":
    from zoo_bridge.export.model import build_model, check_model

    try:
        decision = Decision(policy, stack, agents)
        model = build_model(decision)
        check_model(model.SerializeToString(), decision)
    except IncompatibleError:
        raise
    except Exception as error:  # the user's policy and wrappers can raise anything
        cause = str(error).strip().partition("\n")[0]
        if not isinstance(error, ZooBridgeError):
            cause = f"tracing and running it raised {type(error).__name__}: {cause}"
        raise _refusal(cause) from error
    return model
