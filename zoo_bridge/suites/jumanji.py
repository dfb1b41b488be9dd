"""Jumanji: puzzles, packing and routing, for one agent or a team."""

import contextlib
import dataclasses
from numbers import Integral
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from jax import Array
from jumanji import environments, registration, specs, wrappers
from jumanji.environments.logic import graph_coloring
from jumanji.environments.routing import mmst
from jumanji.types import TimeStep as JumanjiTimeStep
from matplotlib import pyplot

from zoo_bridge.core import Actions, Env, PyTree, State, TimeStep
from zoo_bridge.core.batching import strongly_typed
from zoo_bridge.core.errors import IncompatibleError, MissingExtraError
from zoo_bridge.core.masks import component_sizes, flat_mask, split_mask
from zoo_bridge.core.node import stored_as
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.suites._foreign import limits
from zoo_bridge.suites._foreign.drawing import drawn_through_pyplot
from zoo_bridge.suites._foreign.env import AGENT, ForeignEnv, Outcome, objectives
from zoo_bridge.suites._foreign.upstream import (
    accepts,
    check_options,
    driver_error,
    is_stock,
    keyword_names,
    stack_of,
    with_counts,
    with_limit,
)
from zoo_bridge.suites._foreign.values import (
    as_info,
    as_member,
    as_tree,
    box,
    fields_of,
    fitted_space,
    from_tree,
    is_sequence,
    row,
)

_DRIVERS = (wrappers.AutoResetWrapper, wrappers.VmapAutoResetWrapper, wrappers.VmapWrapper)
_JOINT_MASKS = (
    environments.BinPack,
    environments.FlatPack,
    environments.Minesweeper,
    environments.Sudoku,
    environments.Tetris,
)
# The games of a team, each with the fields of its observation that hold a row for each agent. All
# agents see the others whole. Shapes alone cannot tell the two kinds apart.
_PER_AGENT_FIELDS = {
    environments.Cleaner: (),
    environments.Connector: (),
    environments.LevelBasedForaging: ("agents_view",),
    environments.MMST: (),
    environments.MultiCVRP: (),
    environments.RobotWarehouse: ("agents_view",),
    environments.SearchAndRescue: ("searcher_views",),
}
# In all others, an agent must be told who it is.
_WITHOUT_ID = environments.LevelBasedForaging, environments.RobotWarehouse


def env_ids() -> list[str]:
    """Jumanji's ids, those added with `jumanji.register` included."""
    return sorted(jumanji.registered_environments())


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env | None:
    """The game `name`. Options are the arguments of its class."""
    kind = registration.load(registration._REGISTRY[name].entry_point)
    check_options(f"jumanji/{name}", options, keyword_names(kind))
    if "time_limit" in keyword_names(kind):
        options = with_limit(options, "time_limit", max_cycles)
    options = with_counts(options, kind)
    if name == "Sokoban-v0" and options.get("generator") is None:
        _require_boxoban()
    with contextlib.ExitStack() as afterwards:
        if name == "MMST-v0":  # its viewer seeds NumPy's global generator, which learners use
            afterwards.callback(np.random.set_state, np.random.get_state())
        return wrap(jumanji.make(name, **options))


def wrap(upstream: Any) -> Env | None:
    """The `Env` for any `jumanji.Environment` that plays one sub-environment and one episode."""
    if not isinstance(upstream, jumanji.Environment):
        return None
    stack = stack_of(upstream)
    for layer in stack:
        if isinstance(layer, _DRIVERS):
            raise driver_error(layer)
    known = (fields for game, fields in _PER_AGENT_FIELDS.items() if isinstance(stack[-1], game))
    private: Any = getattr(upstream, "per_agent_fields", next(known, None))
    alone = private is None or any(isinstance(one, wrappers.MultiToSingleWrapper) for one in stack)
    env = JumanjiEnv(upstream) if alone else JumanjiTeamEnv(upstream, tuple(private))
    env.find_limit()
    return env


class JumanjiEnv(ForeignEnv):
    """One agent, `agent_0`. Its observation is Jumanji's, as dicts and without the mask."""

    # The state keeps the key: in its raw form, the state is the same for both kinds of key.
    _raw_keys = True
    _unlimited: Any = None  # `upstream` with a later limit, where that changes nothing else

    def __init__(self, upstream: jumanji.Environment) -> None:
        self.upstream = upstream
        game = stack_of(upstream)[-1]
        self.name = f"jumanji/{type(game).__name__}"
        inherited = jumanji.Environment.render, wrappers.Wrapper.render
        renders = [one.render for one in stack_of(upstream) if type(one).render not in inherited]
        self._drawable = bool(renders) and accepts(renders[0], None)
        self._action_spec = _spec_of(upstream, "action")  # it cannot be built inside a trace
        self._actions = _action_space(self._action_spec)
        played = self._trace(placeholder(self._actions))
        self._info = {name: self._info[name] for name in played.info}
        self._reward_shape = self._objectives(played.reward.shape)
        seen, mask = self._without_mask(self._observation)
        self._observation_spaces = {AGENT: _observation_space(upstream, seen)}
        self._joint_shape = None if mask is None else self._joint_mask_shape(game, mask.shape)
        if self._joint_shape is not None:
            self._actions = Discrete(int(np.prod(self._joint_shape)))
        self._action_spaces = {AGENT: self._actions}

    def _reset(self, key: Array) -> Outcome:
        state, first = self.upstream.reset(key)
        return Outcome(self._observed(first), as_tree(state), info=as_info(first.extras))

    def _step(self, state: State, action: PyTree, key: Array) -> Outcome:
        action = _as_spec_value(self._action_spec, action)
        game = self._unlimited or self.upstream
        state, timestep = game.step(from_tree(strongly_typed(state)), action)
        last, count = timestep.last(), len(self.agents)
        if self._unlimited is not None:
            last |= state.step_count >= self.upstream.time_limit
        going = _as_floats(timestep.discount) != 0
        going = going.reshape(count, -1).any(axis=1) if going.size >= count else going.any()
        return Outcome(
            self._observed(timestep),
            as_tree(state),
            _as_floats(timestep.reward),
            terminated=last & ~going,
            truncated=last,
            info=as_info(timestep.extras),
            # A member of a team that is through may still be paid, so it stays until the end.
            acting=going | ~going.any(),
        )

    def _ended_by_rules(self, timestep: TimeStep, again: TimeStep) -> Array:
        # A member of a team that is through only stops acting while the game goes on.
        return again.terminated | ~(again.acting | again.done)

    def _draw(self, state: State) -> np.ndarray:
        state = from_tree(jax.tree.map(jnp.asarray, state))
        if isinstance(state, graph_coloring.State | mmst.State):
            # Their layout reads the graph entry by entry, which is very slow on a JAX array.
            state = dataclasses.replace(state, adj_matrix=np.asarray(state.adj_matrix))

        def render() -> np.ndarray | None:
            frame = self.upstream.render(state)
            if not (isinstance(state, mmst.State) and pyplot.get_fignums()):
                return frame
            # Its viewer leaves the limits to Matplotlib, which does not count the graph in them.
            pyplot.gca().set(xlim=(0, 1), ylim=(0, 1))
            return None

        return drawn_through_pyplot(render)

    def find_limit(self) -> None:
        """Most Jumanji games give discount 0 at their time limit too. Call it last."""
        upstream = self.upstream
        if not is_stock("jumanji", upstream):
            self._find_limit("jumanji")
        elif hasattr(self._state, "step_count"):
            self._unlimited = limits.one_step_longer(upstream, ["time_limit"])
        else:  # SearchAndRescue, whose rewards may shrink toward the limit
            self._longer = limits.one_step_longer(upstream, ["time_limit"])
        game = stack_of(upstream)[-1]
        limit = getattr(game, "time_limit", None)
        if isinstance(limit, Integral) and (self._longer is not None or "time_limit" in vars(game)):
            self.time_limit = int(limit)

    def _objectives(self, reward_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of an agent's reward."""
        shape = objectives(reward_shape)
        if shape and (self._actions.shape or ())[:1] == reward_shape[:1]:
            raise _unclear_agents_error(self.upstream, "pays several agents")
        return shape

    def _joint_mask_shape(
        self, game: jumanji.Environment, mask_shape: tuple[int, ...]
    ) -> tuple[int, ...] | None:
        """The shape of a mask that has an entry for each combination of the components."""
        if not isinstance(self._actions, MultiDiscrete) or mask_shape != tuple(
            self._actions.nvec.ravel()
        ):
            return None
        # Two components of two choices: only here does a row for each have the same shape.
        if mask_shape != (2, 2) or isinstance(game, _JOINT_MASKS):
            return mask_shape
        if type(game).__module__.startswith("jumanji."):
            return None
        raise IncompatibleError(
            f"The 2 x 2 mask of {self.name} may be joint or hold a row for each component. "
            "Declare one DiscreteArray of 4 actions, or concatenate the rows."
        )

    def _observed(self, timestep: JumanjiTimeStep) -> PyTree:
        seen = as_member(None, timestep.observation, by_name=True)
        if parts := fields_of(self._without_mask(seen)[1]):  # a mask for each component
            seen["action_mask"] = jnp.concatenate(list(parts.values()), axis=-1)
        return seen

    def _without_mask(self, observation: PyTree) -> tuple[PyTree, PyTree]:
        """Where the action space takes no mask, the field stays part of the observation."""
        if not (isinstance(observation, dict) and component_sizes(self._actions)):
            return observation, None
        seen = dict(observation)
        return seen, seen.pop("action_mask", None)

    def _joined(self, actions: Actions) -> PyTree:
        """The agents' actions as one member of the space of Jumanji's action spec."""
        action = actions[AGENT]
        if self._joint_shape is None:
            return action
        return jnp.stack(jnp.unravel_index(action, self._joint_shape))

    def _per_agent(self, state: State, seen: PyTree, timestep: TimeStep) -> tuple[State, TimeStep]:
        seen, mask = self._without_mask(seen)
        masks = {} if mask is None else {AGENT: _never_empty(self._actions, mask.ravel())}
        return state, timestep.replace(observation={AGENT: seen}, action_mask=masks)


@stored_as("game", "observation")
class TeamState(NamedTuple):
    """Jumanji's state, and its whole observation, which is the global state."""

    game: State
    observation: PyTree


class JumanjiTeamEnv(JumanjiEnv):
    """Agent `agent_i` has row i of the actions, the masks and the private fields."""

    def __init__(self, upstream: jumanji.Environment, private: tuple[str, ...]) -> None:
        super().__init__(upstream)
        rows = (self._actions.shape or ())[:1]
        whole = self._observation_spaces[AGENT]
        if not rows or not isinstance(whole, Dict):
            raise _unclear_agents_error(
                upstream, "lacks an action array with a row per agent, or named fields"
            )
        for name in private:
            if name not in whole.spaces or {
                part.shape[:1] for part in jax.tree.leaves(self._observation[name])
            } != {rows}:
                raise _unclear_agents_error(upstream, f"has no field {name!r} with {rows[0]} rows")
        if isinstance(upstream.unwrapped, environments.MultiCVRP):
            # Its spec has one node more than the map.
            self._actions = MultiDiscrete([self._observation["action_mask"].shape[1]] * rows[0])
        self.agents = tuple(f"agent_{index}" for index in range(rows[0]))
        self.state_space = whole
        self._private = private
        own_fields = hasattr(upstream, "per_agent_fields")
        self._needs_id = own_fields or not isinstance(stack_of(upstream)[-1], _WITHOUT_ID)
        views = {}
        for index, agent in enumerate(self.agents):
            fields = {
                **whole.spaces,
                **{name: _space_of_row(whole[name], index) for name in private},
            }
            if self._needs_id:
                fields["agent_id"] = Discrete(len(self.agents))
            views[agent] = Dict(dict(sorted(fields.items())))
        self._observation_spaces = views
        self._action_spaces = {
            agent: _space_of_row(self._actions, index) for index, agent in enumerate(self.agents)
        }

    def global_state(self, state: TeamState) -> PyTree:
        return state.observation

    def _draw(self, state: TeamState) -> np.ndarray:
        return super()._draw(state.game)

    def _objectives(self, reward_shape: tuple[int, ...]) -> tuple[int, ...]:
        return objectives(reward_shape[1:])

    def _joint_mask_shape(self, game: jumanji.Environment, mask_shape: tuple[int, ...]) -> None:
        return None

    def _advance(self, state: TeamState, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        return super()._advance(state.game, actions, key)

    def _joined(self, actions: Actions) -> Array:
        return jnp.stack([jnp.asarray(actions[agent]) for agent in self.agents])

    def _per_agent(
        self, state: State, seen: PyTree, timestep: TimeStep
    ) -> tuple[TeamState, TimeStep]:
        (seen, mask), views, masks = self._without_mask(seen), {}, {}
        for index, agent in enumerate(self.agents):
            private = {name: seen[name] for name in self._private}
            views[agent] = {**seen, **row(private, index)}
            if self._needs_id:
                views[agent]["agent_id"] = jnp.int32(index)
            if mask is not None:
                masks[agent] = _never_empty(self.action_space(agent), mask[index])
        # MMST keeps the discount at 1 for an agent that is through.
        acting = timestep.acting & ~getattr(state, "finished_agents", jnp.bool_(False))
        shared_out = timestep.replace(observation=views, action_mask=masks, acting=acting)
        return TeamState(state, seen), shared_out


def _spec_of(upstream: jumanji.Environment, name: str) -> specs.Spec:
    """The spec `name`. Before Jumanji 1.0, specs were methods."""
    spec = getattr(upstream, f"{name}_spec")
    return spec() if callable(spec) else spec


def _as_floats(value: PyTree) -> Array:
    """A reward or a discount as floats. Jumanji allows a record of them, which becomes a vector."""
    fields = fields_of(value)
    if fields is None:
        return jnp.asarray(value, jnp.float32)
    return jnp.concatenate([_as_floats(part).ravel() for part in fields.values()])


def _as_spec_value(spec: specs.Spec, value: PyTree) -> PyTree:
    """A member of `_action_space(spec)` as the game takes it."""
    if isinstance(spec, specs.Array):
        return jnp.asarray(value).astype(spec.dtype).reshape(spec.shape)
    parts = {name: _as_spec_value(part, value[name]) for name, part in _parts(spec).items()}
    return spec._constructor(**parts) if isinstance(spec, specs.Spec) else parts


def _action_space(spec: specs.Spec) -> Space:
    """The space for an action spec. Bounded integers are choices, whatever their spec's class."""
    if not isinstance(spec, specs.Array):
        return Dict({name: _action_space(part) for name, part in _parts(spec).items()})
    if not (isinstance(spec, specs.BoundedArray) and jnp.issubdtype(spec.dtype, jnp.integer)):
        return _declared_space(spec)
    low, high = (
        np.broadcast_to(side, spec.shape).astype(np.int64) for side in (spec.minimum, spec.maximum)
    )
    if spec.shape == ():
        return Discrete(int(high - low + 1), start=int(low))
    return MultiDiscrete(high - low + 1, start=low)


def _observation_space(upstream: jumanji.Environment, emitted: PyTree) -> Space:
    """The true space of `emitted`, the shapes of an observation as dicts."""
    space = _declared_space(_spec_of(upstream, "observation"))
    if isinstance(space, Dict):
        true = _corrected_spaces(upstream.unwrapped)
        space = Dict({name: true.get(name, part) for name, part in space.spaces.items()})
    return fitted_space(space, emitted)


def _parts(spec: specs.Spec) -> dict[str, specs.Spec]:
    return spec._specs if isinstance(spec, specs.Spec) else fields_of(spec) or {}


def _declared_space(spec: specs.Spec) -> Space:
    if not isinstance(spec, specs.Array):
        parts = {name: _declared_space(part) for name, part in _parts(spec).items()}
        return Tuple(parts.values()) if is_sequence(spec) else Dict(parts)
    if isinstance(spec, specs.DiscreteArray):
        return Discrete(spec.num_values)
    low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return box(low, high, spec.shape, spec.dtype)


def _corrected_spaces(game: jumanji.Environment) -> dict[str, Space]:
    """The fields whose values leave their specs."""
    if isinstance(game, environments.Snake | environments.Tetris):
        return {"step_count": box(0, game.time_limit, (), np.int32)}
    if isinstance(game, environments.TSP):
        return {"position": Discrete(game.num_cities + 1, start=-1)}
    if isinstance(game, environments.PacMan):  # its spec has the two axes the wrong way round
        sizes = {"x": game.y_size, "y": game.x_size}
        axes = {axis: box(0, size - 1, (), np.int32) for axis, size in sizes.items()}
        return {"player_locations": Dict(dict(axes))}
    return {}


def _never_empty(space: gymnasium.Space, mask: PyTree) -> Array:
    """One agent's mask as a vector. Where Jumanji allows nothing and yet goes on, anything goes."""
    parts = split_mask(space, flat_mask(space, mask))
    return jnp.concatenate([part | ~part.any() for part in parts])


def _unclear_agents_error(upstream: jumanji.Environment, problem: str) -> IncompatibleError:
    """The error for a game that seems to have several agents, but does not say who sees what."""
    return IncompatibleError(
        f"{type(upstream).__name__} {problem}. Give it the attribute per_agent_fields, naming the "
        "fields of its observation that hold a row for each agent (it may be empty), or make it "
        "one agent with jumanji.wrappers.MultiToSingleWrapper."
    )


def _space_of_row(space: Any, index: int) -> gymnasium.Space:
    if isinstance(space, Dict):
        return Dict({name: _space_of_row(part, index) for name, part in space.spaces.items()})
    if isinstance(space, Box):
        return box(space.low[index], space.high[index], space.shape[1:], space.dtype)
    if space.nvec.ndim == 1:
        return Discrete(int(space.nvec[index]), start=int(space.start[index]))
    return MultiDiscrete(space.nvec[index], start=space.start[index])


def _require_boxoban() -> None:
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(
        try_to_load_from_cache("InstaDeepAI/boxoban-levels", "unfiltered-train.npy"), str
    ):
        raise MissingExtraError(
            "jumanji/Sokoban-v0 needs the Boxoban levels, which are not downloaded yet. Fetch them "
            "once with jumanji.make('Sokoban-v0'), or pass generator=, such as "
            "jumanji.environments.routing.sokoban.generator.ToyGenerator()."
        )
