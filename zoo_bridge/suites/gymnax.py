"""Gymnax: classic control, bsuite, MinAtar and others.

A game's parameters, in any kind of record, become arrays whose new values need no recompile. The
`fixed` ones are compiled in instead, as are static fields and those that hold no numbers.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from gymnax.environments import bsuite, misc
from gymnax.environments.classic_control import cartpole
from gymnax.environments.environment import Environment, EnvParams
from gymnax.utils.load_mnist import load_mnist
from jax import Array

from zoo_bridge._compat import is_tracer, used_inputs
from zoo_bridge.core import Env, PyTree, State
from zoo_bridge.core.batching import select, strongly_typed
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    MissingExtraError,
    import_extra,
    unknown_id,
)
from zoo_bridge.core.spaces import bounds, placeholder, space_leaves
from zoo_bridge.suites._foreign import limits
from zoo_bridge.suites._foreign.drawing import drawn_through_pyplot
from zoo_bridge.suites._foreign.env import ForeignEnv, Outcome
from zoo_bridge.suites._foreign.upstream import (
    accepts,
    check_options,
    declared_space,
    defined_in,
    is_stock,
    keyword_names,
    silenced,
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
    from_tree,
    is_number,
)

_REPEATS_THE_TIMESTEP = ("discount", "final_observation", "terminated", "truncated")
_LIMIT = "max_steps_in_episode"
Names = frozenset[str]
_ANY = (-np.inf, np.inf)
_CLOCK = (-1, np.inf)  # steps so far, raw or scaled from -1 without regard to the limit
_TIME_LEFT = (-1e-6, 1)  # 1 - steps / length, which a fused multiply-add rounds to below 0
# For each game, the entries of the observation that leave their declared bounds.
_TRUE_BOUNDS: dict[type, list[tuple[int | slice, tuple[float, float]]]] = {
    bsuite.MemoryChain: [(0, _TIME_LEFT), (np.s_[2:], (-1, 1))],
    bsuite.UmbrellaChain: [(2, _TIME_LEFT)],
    bsuite.MNISTBandit: [(np.s_[:], (-1, 1))],  # its pixels are read as signed bytes
    misc.BernoulliBandit: [(-1, _ANY)],
    misc.GaussianBandit: [(0, _ANY), (-1, _CLOCK)],
    misc.MetaMaze: [(-2, _ANY), (-1, _CLOCK)],
}
_CLASSIC_CONTROL = (
    "Acrobot-v1",
    "CartPole-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
)
_MINATAR = ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
_PLOTS = {
    **{f"{game}-MinAtar": "minatar" for game in _MINATAR},
    "Catch-bsuite": "catch",
    "FourRooms-misc": "maze",
    "MetaMaze-misc": "maze",
    "PointRobot-misc": "circle",
    "Pong-misc": "minatar",
}


def env_ids() -> list[str]:
    """Gymnax's ids, those added with `gymnax.register` included."""
    return list(gymnax.registered_envs)


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env:
    """The game `name`. Options: its constructor's arguments, fields of its params, `params`."""
    if name == "MNISTBandit-bsuite":
        _require_mnist()
    factory = gymnax.registration._registry[name]
    arguments = keyword_names(factory)
    given = with_counts({key: options[key] for key in options if key in arguments}, factory)
    upstream, defaults = gymnax.make(name, **given)
    check_options(f"gymnax/{name}", options, [*arguments, *_named_fields(defaults), "params"])
    changes = {key: options[key] for key in options.keys() - {*arguments, "params"}}
    if _LIMIT in _named_fields(defaults):
        changes = with_limit(changes, _LIMIT, max_cycles)
    return GymnaxEnv(upstream, options.get("params"), changes)


def wrap(upstream: object) -> Env | None:
    """The `Env` for any Gymnax environment, bare or in wrappers that keep its interface."""
    if isinstance(stack_of(upstream)[-1], Environment) and hasattr(upstream, "default_params"):
        return GymnaxEnv(upstream, None, {})
    return None


def _require_mnist() -> None:
    folder = Path(inspect.signature(load_mnist).parameters["directory"].default)
    parts = itertools.product(("train", "t10k"), ("images-idx3", "labels-idx1"))
    files = [f"{split}-{kind}-ubyte.gz" for split, kind in parts]
    if not all((folder / name).is_file() for name in files):
        raise MissingExtraError(
            f"gymnax/MNISTBandit-bsuite needs the MNIST files, which are not in {folder}. "
            "Download them with gymnax.utils.load_mnist.load_mnist(), or put these there: "
            f"{', '.join(files)}."
        )


class GymnaxEnv(ForeignEnv):
    """`params` is the game's `EnvParams`, with arrays for its values.

    Where some of them cannot be arguments of compiled code, it is a dict of those that can.
    """

    data_fields = ("params",)
    render_fps = 30
    params: EnvParams | dict[str, PyTree] = None
    _fixed: Names = frozenset()
    _first_limit: int | None = None
    # The whole record, if `params` is a dict of some of its fields.
    _record: tuple[EnvParams, ...] = ()

    def __init__(
        self, upstream: Environment, params: EnvParams, changes: Mapping[str, Any]
    ) -> None:
        self.upstream, self.name = upstream, f"gymnax/{upstream.name}"
        *wrappers, game = stack_of(upstream)
        # A wrapper or an override acts in `step`, so `step_env` would go around it.
        self._bare = not wrappers and defined_in("gymnax", upstream, "step")
        self._drawable = game.name in (*_CLASSIC_CONTROL, *_PLOTS) or bool(_render_arguments(game))
        defaults = _as_arrays(upstream.default_params)
        if _is_dict_of_changes(params, defaults):
            params, changes = None, {**params, **changes}
        base = defaults if params is None else _converted(params, defaults)
        arrays = _with_changes(base, changes, frozenset())
        self._actions = _declared_actions(upstream, arrays)
        self._declared = _declared_observations(upstream, arrays)
        if not self._bare:
            self._check_step(arrays)

        stock = is_stock("gymnax", upstream)
        try:
            self._hold_params(arrays, {})
        except Exception:  # the game's own code can raise anything
            if stock or not self._hold_some_fixed(arrays, {**_named_fields(params), **changes}):
                raise
        _with_changes(base, changes, self._unread)  # refuses those that the game never reads
        self._declare(self._declared, self._actions)
        states_truncation = self._bare and limits.states_truncation(self._info)
        self._info = {k: v for k, v in self._info.items() if k not in _REPEATS_THE_TIMESTEP}
        if self._counts_steps(from_tree(self._state), arrays, own=False):
            self._first_limit = limits.time_limit(_named_fields(arrays).get(_LIMIT))
        # Before Gymnax 1.0, `step_env` folded the step limit into its flag, and many still do.
        if not stock and not states_truncation:
            self._find_limit("gymnax")

    @property
    def time_limit(self) -> int | None:  # type: ignore[override]
        """`params.max_steps_in_episode`; inside compiled code, its value at construction."""
        if self._first_limit is None or _is_traced(self.params):
            return self._first_limit
        return limits.time_limit(_named_fields(self._whole_params)[_LIMIT])

    def _reset(self, key: Array) -> Outcome:
        # Gymnax's `reset` only compiles `reset_env`, which would trace the fixed parameters too.
        direct = len(stack_of(self.upstream)) == 1 and defined_in("gymnax", self.upstream, "reset")
        reset = self.upstream.reset_env if direct else self.upstream.reset
        observation, state = reset(key, self._whole_params)
        return Outcome(as_member(self._declared, observation), as_tree(state))

    def _step(self, state: State, action: PyTree, key: Array) -> Outcome:
        game, params, state = self.upstream, self._whole_params, from_tree(state)
        if self._bare:
            seen, state, reward, ended, info = game.step_env(key, state, action, params)
            cut = game.is_truncated(state, params) if self._counts_steps(state, params) else False
        else:
            seen, state, reward, ended, cut, info = game.step(key, state, action, params)
            seen = select(jnp.logical_or(ended, cut), info["final_observation"], seen)
        ended, cut = (jnp.asarray(flag, bool).reshape(()) for flag in (ended, cut))
        seen, reward, info = as_member(self._declared, seen), jnp.asarray(reward), as_info(info)
        over = ended | cut
        if self._bare and (stated := limits.stated_truncation(info)) is not None:
            ended &= ~stated
        return Outcome(seen, as_tree(state), reward, ended, over, info)

    def with_params(self, params: PyTree) -> Self:
        """This game with another `EnvParams`, or with the fields that a dict names changed."""
        before = self._whole_params
        if _is_dict_of_changes(params, before):
            params = _with_changes(before, params, self._unread, self._fixed)
        params = _converted(params, before, self._fixed)
        given, data = _named_fields(params), _traced_fields(before, self._fixed)
        for name, old in _named_fields(before).items():
            if not (name in data or given[name] is old or np.array_equal(given[name], old)):
                raise InvalidArgumentError(
                    f"The static parameter {name!r} of {self.name} cannot change while it runs. "
                    "Make a new game."
                )
        if not _is_traced(_traced_fields(params)) and not (
            _lies_within(_declared_observations(self.upstream, params), self._declared)
            and _lies_within(_declared_actions(self.upstream, params), self._actions)
        ):
            raise IncompatibleError(
                f"These parameters widen the spaces of {self.name}, which are fixed. Build the "
                "game with the widest values that you will use, as options of zb.make or as its "
                "default_params, and narrow them afterwards."
            )
        return self.replace(params=_traced_fields(params, self._fixed) if self._record else params)

    def _draw(self, state: State) -> np.ndarray:
        """By the game's own `render`, or by the functions behind Gymnax's `Visualizer`."""
        *wrappers, game = stack_of(self.upstream)
        state, params = from_tree(jax.tree.map(jnp.asarray, state)), self._whole_params
        for _ in wrappers:
            state = getattr(state, "env_state", state)
        count = _render_arguments(game)
        if not count or defined_in("gymnax", game, "render"):
            if game.name in _CLASSIC_CONTROL:
                return _draw_in_gymnasium(game.name, state, params)
            if game.name in _PLOTS:
                return drawn_through_pyplot(lambda: _plot(game, state, params))
        return drawn_through_pyplot(lambda: game.render(*(state, params)[:count]))

    @property
    def _whole_params(self) -> EnvParams:
        """The record that the game takes."""
        return _replaced(self._record[0], self.params) if self._record else self.params

    def _counts_steps(self, state: State, params: EnvParams, own: bool = True) -> bool:
        """Whether `is_truncated` works: the game's `own`, or Gymnax's, which needs a clock."""
        if not defined_in("gymnax", self.upstream, "is_truncated"):
            return own
        return hasattr(params, _LIMIT) and (hasattr(state, "time") or not self._bare)

    def _with_later_limit(self) -> Self:
        params = self._whole_params
        later = _replaced(params, limits.later_limits(_named_fields(params)))
        return self.replace(upstream=self._longer, params={}, _record=(later,))

    def _hold_params(self, arrays: EnvParams, fixed: Mapping[str, Any]) -> None:
        """Take these parameters if the game traces with the `fixed` values compiled in."""
        record = _replaced(arrays, fixed)
        data = _traced_fields(record, frozenset(fixed))

        def first_step(data: dict[str, PyTree]) -> PyTree:
            game = self.replace(params=data, _record=(record,))
            first = game._reset(self._any_key())
            action = jax.tree.map(jnp.asarray, placeholder(self._actions))
            return first, game._step(first.state, action, self._any_key())

        read = self._with_either_key(lambda: used_inputs(lambda data: first_step(data), data))
        names = [path[0].key for path, _ in jax.tree.leaves_with_path(data)]
        self._unread = frozenset(names) - {*itertools.compress(names, read), _LIMIT}
        self._fixed = frozenset(fixed)
        is_tree = data and not fixed and all(map(is_number, jax.tree.leaves(record)))
        self.params, self._record = (record, ()) if is_tree else (data, (record,))

    def _hold_some_fixed(self, arrays: EnvParams, given: Mapping[str, Any]) -> bool:
        """For a game that needs values in Python, as for a shape: compile in only those."""
        written = _named_fields(self.upstream.default_params)
        # A given 1e3 is an int where the default is one.
        written |= {key: int(x) if type(written[key]) is int else x for key, x in given.items()}
        fixed = {name: written[name] for name in _traced_fields(arrays)}
        try:
            self._hold_params(arrays, fixed)
        except Exception:
            return False
        for free in list(fixed):
            with contextlib.suppress(Exception):
                fewer = {name: value for name, value in fixed.items() if name != free}
                self._hold_params(arrays, fewer)
                fixed = fewer
        return True

    def _check_step(self, params: EnvParams) -> None:
        """Refuse a `step` that does not report the last observation before it resets."""
        reset_key, key = jax.random.split(jax.random.PRNGKey(0))
        first = self.upstream.reset(reset_key, params)
        stepped = self.upstream.step(key, first[1], placeholder(self._actions), params)
        if isinstance(stepped, tuple) and len(stepped) == 6 and "final_observation" in stepped[5]:
            observation, _, _, ended, cut, info = stepped
            both = map(jax.tree.leaves, (observation, info["final_observation"]))
            if ended or cut or all(map(np.array_equal, *both)):
                return
        raise IncompatibleError(
            f"{type(self.upstream).__name__}.step would lose each episode's last observation. It "
            "must return Gymnax's six values, and change info['final_observation'] as it changes "
            "the observation. Or pass the bare environment, and use zb.wrappers."
        )


def _is_traced(params: PyTree) -> bool:
    """Whether some values are unknown until the compiled code runs."""
    return any(is_tracer(leaf) for leaf in jax.tree.leaves(params))


def _named_fields(params: EnvParams) -> dict[str, Any]:
    """The fields that can be replaced. Only named tuples, dataclasses and dicts have any."""
    if dataclasses.is_dataclass(params):
        return {
            one.name: getattr(params, one.name) for one in dataclasses.fields(params) if one.init
        }
    named = isinstance(params, Mapping) or hasattr(params, "_fields")
    return (fields_of(params) or {}) if named else {}


def _replaced(params: EnvParams, changes: Mapping[str, Any]) -> EnvParams:
    if not changes:
        return params
    if dataclasses.is_dataclass(params) and not isinstance(params, type):
        return dataclasses.replace(params, **changes)
    if isinstance(params, Mapping):
        return type(params)({**params, **changes})  # type: ignore[call-arg]
    return params._replace(**changes)


def _is_dict_of_changes(given: object, params: EnvParams) -> bool:
    """Whether `given` is a dict of some fields, rather than a whole record like `params`."""
    same_fields = _named_fields(given).keys() == _named_fields(params).keys()
    return isinstance(given, Mapping) and not (same_fields and type(given) is type(params))


def _traced_fields(params: EnvParams, fixed: Names = frozenset()) -> dict[str, PyTree]:
    """The fields that are arguments of the compiled step."""
    declared = getattr(params, "__dataclass_fields__", {}).values()
    static = {
        one.name
        for one in declared
        if one.metadata.get("static") or not one.metadata.get("pytree_node", True)
    }
    return {
        name: value
        for name, value in _named_fields(params).items()
        if name not in static | fixed and set(map(is_number, jax.tree.leaves(value))) == {True}
    }


def _as_arrays(params: EnvParams) -> EnvParams:
    """The data as arrays. A field annotated `float` is one, even if its default is whole."""
    floats = {
        name
        for base in type(params).__mro__
        for name, kind in getattr(base, "__annotations__", {}).items()
        if getattr(kind, "__forward_arg__", kind) in (float, "float")
    }
    data = {
        name: float(value) if name in floats and type(value) is int else value
        for name, value in _traced_fields(params).items()
    }
    return _replaced(params, strongly_typed(data))


def _with_changes(
    params: EnvParams, changes: Mapping[str, Any], unread: Names, fixed: Names = frozenset()
) -> EnvParams:
    """`params` with the named fields changed, and with those that follow from them."""
    names = list(_named_fields(params))
    if unknown := changes.keys() - set(names):
        raise unknown_id("parameter", min(unknown), names)
    is_cartpole = isinstance(params, cartpole.EnvParams)
    if idle := changes.keys() & unread - ({"masscart"} if is_cartpole else set()):
        raise InvalidArgumentError(
            f"The game never reads its parameter {min(idle)!r}, so a new value would change "
            f"nothing. It reads: {', '.join(sorted(set(names) - unread))}."
        )
    new = _converted(_replaced(params, changes), params, fixed)
    if not is_cartpole:
        return new
    # CartPole stores these two beside the values that they are made of.
    follow = {}
    if changes.keys() & {"masscart", "masspole"}:
        follow["total_mass"] = new.masscart + new.masspole
    if changes.keys() & {"masspole", "length"}:
        follow["polemass_length"] = new.masspole * new.length
    return new.replace(**{name: follow[name] for name in follow.keys() - changes.keys()})


def _converted(params: EnvParams, model: EnvParams, fixed: Names = frozenset()) -> EnvParams:
    """`params` in the dtypes of `model`. Another class or shape, or a lossy value, is refused."""
    if type(params) is not type(model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise InvalidArgumentError(
            f"The parameters must be a {kind}, such as the game's default_params, or a dict of its "
            f"fields, not {params!r}."
        )
    given = _named_fields(params)
    values = {
        name: jax.tree.map(functools.partial(_converted_leaf, name), part, given[name])
        for name, part in _traced_fields(model, fixed).items()
    }
    return _replaced(params, values)


def _converted_leaf(name: str, model: jax.Array, value: Any) -> jax.Array:
    takes_fractions = jnp.issubdtype(model.dtype, jnp.floating)
    if _is_traced(value):
        value = jnp.asarray(value)
        fits = value.shape == model.shape
        fits = fits and (takes_fractions or not jnp.issubdtype(value.dtype, jnp.floating))
    else:
        value = np.asarray(value)
        fits = value.dtype.kind in "biuf" and value.shape == model.shape
        fits = fits and not np.isnan(value).any() and (name != _LIMIT or value >= 1)
        with np.errstate(all="ignore"):  # NumPy warns of the losses that are refused here
            if fits and takes_fractions:
                fits = (np.isfinite(value.astype(model.dtype)) == np.isfinite(value)).all()
            elif fits:
                fits = np.isfinite(value).all() and (value.astype(model.dtype) == value).all()
    if not fits:
        raise InvalidArgumentError(
            f"The parameter {name!r} takes {model.dtype} values of shape {model.shape}, "
            f"such as {model}, not {value}."
        )
    return jnp.asarray(value, model.dtype)


def _declared_actions(upstream: Environment, params: EnvParams) -> Space:
    space = declared_space(upstream.action_space, params)
    if space is None:
        raise IncompatibleError(f"{upstream.name} declares no actions. Define its action_space.")
    return space


def _declared_observations(upstream: Environment, params: EnvParams) -> Space | None:
    """The observation space under `params`, with true bounds but the declared shape and dtype."""
    space = declared_space(upstream.observation_space, params)
    if not isinstance(space, Box):
        return space
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    # Gymnax writes "no bound" as the greatest float, which overflows in any arithmetic on it.
    greatest = np.finfo(np.float32).max
    low[low <= -greatest], high[high >= greatest] = _ANY
    for game, corrections in _TRUE_BOUNDS.items():
        if isinstance(stack_of(upstream)[-1], game):
            for entries, (least, most) in corrections:
                low[entries], high[entries] = least, most
    return box(low, high, space.shape, space.dtype)


def _lies_within(inner: Space | None, outer: Space | None) -> bool:
    """Whether every member of `inner` is one of `outer`. None stands for no declaration."""
    if inner is None or outer is None:
        return outer is None
    inside, outside = (dict(space_leaves(space)) for space in (inner, outer))
    return inside.keys() == outside.keys() and all(
        leaf.shape == outside[path].shape
        and (bounds(leaf)[0] >= bounds(outside[path])[0]).all()
        and (bounds(leaf)[1] <= bounds(outside[path])[1]).all()
        for path, leaf in inside.items()
    )


def _render_arguments(game: Environment) -> int:
    """How many of `state` and `params` the game's `render` takes; 0 if it has no such method."""
    render = getattr(game, "render", None)
    return next((n for n in (2, 1) if accepts(render, *[None] * n)), 0)


def _plot(game: Environment, state: State, params: EnvParams) -> None:
    from matplotlib import pyplot

    kind = _PLOTS[game.name]
    module = importlib.import_module(f"gymnax.visualize.vis_{kind}")
    _, axes = pyplot.subplots(figsize=(4.8, 4.8), layout="constrained")
    getattr(module, f"init_{kind}")(axes, game, state, params)


def _draw_in_gymnasium(name: str, state: State, params: EnvParams) -> np.ndarray:
    from gymnax.visualize import vis_gym

    with silenced():
        pygame = import_extra("pygame", "render", f"Drawing {name}")
    # It is never closed: that would quit pygame, and any window that shows these frames.
    twin: Any = gymnasium.make(name, render_mode="rgb_array").unwrapped
    # Given a surface, Gymnasium does not start pygame, which would look for a screen and a speaker.
    if hasattr(twin, "screen_width"):
        twin.screen = pygame.Surface((twin.screen_width, twin.screen_height))
    else:
        twin.screen = pygame.Surface((getattr(twin, "screen_dim", None) or twin.SCREEN_DIM,) * 2)
    vis_gym.set_gym_params(twin, name, params)
    twin.state = vis_gym.get_gym_state(state, name)
    if name == "Pendulum-v1":
        twin.last_u = float(state.last_u)
    return np.array(twin.render())
