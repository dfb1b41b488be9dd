"""What every adapter offers beside its consumer's API."""

import copy
import enum
import functools
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from zoo_bridge.core import Env, PyTree, Statistics, layers
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    UnsupportedError,
    ZooBridgeError,
    import_extra,
    whole_number,
)
from zoo_bridge.core.learnable import learnable_observation_space
from zoo_bridge.core.memory import is_exhaustion
from zoo_bridge.core.seeds import Seeds
from zoo_bridge.core.timestep import free_key
from zoo_bridge.runner import Runner, checkpoint
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.views import ObservationBatch

RENDER_MODES = ("human", "rgb_array")
# The infos that SB3, Gymnasium and SuperSuit write and read. Each adapter can end up under them.
_CONSUMERS_KEYS = frozenset(
    ("episode", "terminal_observation", "TimeLimit.truncated", "final_obs", "final_info")
)
# What a goal-conditioned game offers for hindsight experience replay (HER).
_GOAL_METHODS = ("compute_reward", "compute_terminated", "compute_truncated")
Method = TypeVar("Method", bound=Callable[..., Any])


class StatisticsSource(enum.Enum):
    """Where an adapter's running statistics are from, if not from training on it."""

    GIVEN = enum.auto()  # to `set_statistics`
    OTHER_ENV = enum.auto()  # copied by SB3 for an evaluation, and frozen until a model learns here
    UNTRAINED_PLAY = enum.auto()  # gathered while an untrained model was scored


def all_or_nothing(method: Method) -> Method:
    """Undo a call that does not return, as on Ctrl-C. It must rebind attributes, not edit them."""

    @functools.wraps(method)
    def call(self: "Adapter", *args: Any, **kwargs: Any) -> Any:
        own, runners = vars(self).copy(), vars(self._runner).copy()
        try:
            return method(self, *args, **kwargs)
        except BaseException as error:
            vars(self).update(own)
            vars(self._runner).update(runners)
            if is_exhaustion(error):
                raise InvalidArgumentError(
                    f"The memory does not hold num_envs={self._runner.copies} of {self.game!r}. "
                    "Use fewer sub-environments, or smaller counts in the game and its wrappers."
                ) from error
            raise

    return call  # type: ignore[return-value]


class Adapter:
    """The methods that all adapters share."""

    # The attributes that change as games are played, by their keys in a saved state.
    _HOST_STATE: ClassVar[Mapping[str, str]] = {}
    _keeps_statistics = False  # through seeded resets, since an SB3 model may have learned on them
    _statistics_source: StatisticsSource | None = None
    _shown_at: float | None = None  # while a window is open

    def __init__(self, runner: Runner, render_mode: str | None, strict: bool) -> None:
        game = runner.env
        if render_mode not in (None, *RENDER_MODES):
            raise InvalidArgumentError(
                f"render_mode must be None or one of {RENDER_MODES}, not {render_mode!r}."
            )
        if render_mode is not None and not game.can_render:
            raise UnsupportedError(f"{game.name} cannot render. Leave render_mode unset.")
        if render_mode == "human":
            import_extra("pygame", "render", 'render_mode="human"')
        self._runner, runner.session.renders = runner, render_mode is not None
        self._strict, self.render_mode = strict, render_mode
        self.metadata: dict[str, Any] = {
            "name": game.name,
            "render_modes": list(RENDER_MODES) if game.can_render else [],
            "render_fps": game.render_fps,
        }

    @property
    def game(self) -> Env:
        """The `zb.Env` stack that this adapter runs."""
        return self._runner.env

    @property
    def has_masks(self) -> bool:
        """Whether the game gives action masks."""
        return bool(jax.tree.leaves(self._runner.output_shapes.observed.mask))

    def get_state(self) -> dict[str, Any]:
        """Take a checkpoint: the games, their keys, statistics and running opponents.

        Returns:
            Builtins and NumPy arrays only, which later steps do not change.
        """
        saved = self._runner.saved()
        host = {key: copy.deepcopy(getattr(self, name)) for key, name in self._HOST_STATE.items()}
        return checkpoint.versioned(adapter=type(self).__name__, host=host, **saved)

    def set_state(
        self, state: Mapping[str, Any], *, trust: bool = False, other_game: bool = False
    ) -> None:
        """Resume from a checkpoint, bit for bit.

        Args:
            state: The `get_state()` of an adapter that was built like this one.
            trust: Unpickle policies and parameters of your own classes, which can run any code.
            other_game: Go on although the game's options or code have changed since.

        Raises:
            IncompatibleError: That adapter was built otherwise. Nothing has changed.
            StorageError: The state is damaged, or needs `trust`. Nothing has changed.
        """
        if not isinstance(trust, bool) or not isinstance(other_game, bool):
            raise InvalidArgumentError(
                f"trust and other_game must be True or False, not {trust!r} and {other_game!r}."
            )
        state = checkpoint.migrated(state)
        try:
            if state["host"].keys() != self._HOST_STATE.keys():
                raise IncompatibleError(
                    f"The state is that of a {state['adapter']}, not of a {type(self).__name__}."
                )
            host = copy.deepcopy(state["host"])
            self._runner.restore(state, trust, other_game)
        except ZooBridgeError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise StorageError(f"The state is damaged: {error!r}. Use another one.") from error
        for key, name in self._HOST_STATE.items():
            setattr(self, name, host[key])
        self._statistics_source = None

    def get_statistics(self) -> dict[str, PyTree]:
        """The running statistics of the stack's wrappers, as NumPy arrays."""
        return self._runner.statistics()

    def set_statistics(
        self, statistics: Statistics | None = None, *, frozen: bool | None = None
    ) -> None:
        """Load running statistics, which then outlive seeded resets too.

        Args:
            statistics: What `get_statistics` or `load_statistics` gave. Default: the current ones.
            frozen: True stops their updates, and False resumes them.
        """
        self._runner.set_statistics(statistics, frozen)
        borrowed = self._statistics_source is StatisticsSource.OTHER_ENV
        if borrowed or "observation" in (statistics or ()):
            self._statistics_source = StatisticsSource.GIVEN

    def set_params(self, params: PyTree) -> None:
        """Change the game's parameters from the next step on, without a recompile.

        Args:
            params: What the game's `with_params` takes, in the shapes of the present ones.
        """
        self._runner.set_params(params)

    def pin(
        self,
        opponent: str | Mapping[str, str] | None = None,
        seat: str | None = None,
        copies: Iterable[int] | None = None,
    ) -> None:
        """Fix the opponent or the learner's side from the next episode on. None is drawn as usual.

        Args:
            opponent: A policy's id, or `{side: id}` where each side has its own population.
            seat: The learner's side.
            copies: The indices of the sub-environments that this is for. Default: all.
        """
        if copies is not None:
            count = self._runner.copies
            try:
                copies = [whole_number("An index", index, 0, count - 1) for index in copies]
            except (TypeError, InvalidArgumentError):
                message = f"copies must be indices below {count}, not {copies!r}."
                raise InvalidArgumentError(message) from None
        self._runner.change_env(lambda game: game.pinned(opponent, seat, copies))

    def get_wrapper_attr(self, name: str) -> Any:
        """An attribute of this adapter, or else of the game, its wrappers or its `params`."""
        return getattr(self, name) if hasattr(self, name) else game_attribute(self.game, name)

    def has_wrapper_attr(self, name: str) -> bool:
        """Whether `get_wrapper_attr` finds this name."""
        try:
            self.get_wrapper_attr(name)
        except AttributeError:
            return False
        return True

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        """As in Gymnasium. An attribute of the game is refused: change it with `set_params`."""
        if not hasattr(self, name) and self.has_wrapper_attr(name):
            raise cannot_set(name)
        if done := force or hasattr(self, name):
            setattr(self, name, value)
        return done

    def _own_keys(self) -> set[str]:
        """The infos that this adapter gives, or that its API reserves."""
        return {"action_mask"} if self.has_masks else set()

    def _renamed_infos(self, observed: ObservationBatch) -> tuple[dict[str, Any], dict[str, Any]]:
        """The game's `info` and `agent_info`, under keys that nothing else needs."""
        changes, agent_changes = self._changed_keys
        return _renamed(observed.info, changes), _renamed(observed.agent_info, agent_changes)

    @functools.cached_property
    def _changed_keys(self) -> tuple[dict[str, str | None], dict[str, str | None]]:
        """The new keys in `info` and in `agent_info`. None hides an entry."""
        observed = self._runner.output_shapes.observed
        hidden = observed.info.keys() & set(self.game.annotated_info)
        shared, own = observed.info.keys() - hidden, set(observed.agent_info)
        needed = {*_CONSUMERS_KEYS, *self._own_keys()}
        needed |= {f"_{key}" for key in needed | shared | own}  # Gymnasium's marks of presence
        taken, changes = needed | shared | own, []
        for keys in (own & needed, shared & (needed | own)):
            changes.append({key: free_key(key, taken) for key in sorted(keys)})
            taken |= set(changes[-1].values())
            for key, new in changes[-1].items():
                warnings.warn(
                    f"The info {key!r} of {self.game.name} is given as {new!r}, because its own "
                    "key has another meaning here. Rename it in the game to end this warning.",
                    stacklevel=1,
                )
        return {**changes[1], **dict.fromkeys(hidden)}, {**changes[0]}

    def _reset_games(self, seed: Seeds, seeded: bool) -> StepOutput:
        if seeded and self._keeps_statistics and self._runner.running and self.get_statistics():
            self._runner.set_statistics(None, None)  # as the ones that a seeded reset starts from
        return self._runner.reset(seed)

    def _check_options(self, options: Collection[str] | None) -> None:
        """Refuse options of `reset`, which would go nowhere. PettingZoo's tests pass one probe."""
        if options and list(options) != ["options"]:
            raise UnsupportedError(
                f"{self.game.name} starts from a random key alone, so it cannot take the reset "
                f"options {list(options)}. Use set_params, or the options of zb.make."
            )

    def _frames(self, count: int) -> list[np.ndarray]:
        """A picture of each of the first `count` copies."""
        games = self._runner.game_states("render")
        return [
            self.game.render(jax.tree.map(lambda leaf, index=index: leaf[index], games))
            for index in range(count)
        ]

    def _show(self) -> None:
        """For `render_mode="human"`: draw the first copy in a window, at a steady rate."""
        if self.render_mode != "human":
            return
        import pygame

        picture = pygame.surfarray.make_surface(self._frames(1)[0].swapaxes(0, 1))
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != picture.get_size():
            pygame.display.init()
            screen = pygame.display.set_mode(picture.get_size())
        if self._shown_at is None:
            pygame.display.set_caption(self.game.name)
        elif self.game.render_fps:
            time.sleep(max(0, 1 / self.game.render_fps - abs(time.time() - self._shown_at)))
        screen.blit(picture, (0, 0))
        pygame.event.pump()
        pygame.display.flip()
        self._shown_at = time.time()

    def close(self) -> None:
        """Refuse further play, and close the window and the instances of a Python game."""
        if self._shown_at is not None:
            import pygame

            self._shown_at = None
            pygame.display.quit()
        self._runner.close()


def _renamed(info: dict[str, Any], changes: Mapping[str, str | None]) -> dict[str, Any]:
    if not changes:
        return info
    return {new: value for key, value in info.items() if (new := changes.get(key, key)) is not None}


def game_attribute(env: Env, name: str) -> Any:
    """The attribute of the outermost layer that has it, or else a field of the game's `params`."""
    stack, params = layers(env), getattr(env.unwrapped, "params", None)
    for depth, layer in enumerate(() if name.startswith("_") else stack):
        # Only a game with goals means the goal method: SMAX has a `compute_reward` of its own.
        if name in _GOAL_METHODS and (
            hasattr(layer, name)
            or (layer is env.unwrapped and hasattr(layer.upstream, name) and has_goals(layer))
        ):
            return functools.partial(_call_goal_method, stack[: depth + 1], name)
        if hasattr(layer, name):
            value = getattr(layer, name)
            return functools.partial(_call, layer, name) if callable(value) else value
    if name in getattr(params, "__dataclass_fields__", ()):
        return _on_host(getattr(params, name))
    raise AttributeError(f"Neither the adapter nor {env!r} has the attribute {name!r}.")


def has_goals(env: Env) -> bool:
    """Whether the observations have SB3's `achieved_goal` and `desired_goal`."""
    return None not in _goals(env)


def cannot_set(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"Setting {name!r} could not reach the compiled game. "
        "Use set_params, set_statistics or pin, or make a new environment."
    )


def _call(layer: Env, name: str, /, *args: Any, **kwargs: Any) -> Any:
    clone = layer.replace()
    before = dict(vars(clone))
    result = getattr(clone, name)(*args, **kwargs)
    for key, value in clone.__getstate__().items():
        is_cache = isinstance(getattr(type(clone), key, None), functools.cached_property)
        if not is_cache and (key not in before or before[key] is not value):
            raise cannot_set(key)
    return _on_host(result)


def _call_goal_method(stack: list[Env], name: str, /, *args: Any, **kwargs: Any) -> Any:
    *wrappers, owner = stack
    for wrapper, inner in zip(wrappers, stack[1:], strict=True):
        if getattr(wrapper, "_statistic", None) == "reward" or _goals(wrapper) != _goals(inner):
            raise IncompatibleError(
                f"{type(wrapper).__name__} changes the goals or rewards of {owner.name}, so its "
                f"{name} would give wrong values. Leave the wrapper out; SB3's VecNormalize works."
            )
    return _on_host(
        getattr(owner if hasattr(owner, name) else owner.upstream, name)(*args, **kwargs)
    )


def _goals(env: Env) -> tuple[Space | None, Space | None]:
    space = learnable_observation_space(env.observation_space(env.agents[0]))
    parts = space.spaces if isinstance(space, Dict) else {}
    return parts.get("achieved_goal"), parts.get("desired_goal")


def _on_host(result: object) -> object:
    return np.array(result) if isinstance(result, jax.Array) else result
