"""The compiled reset and step of a batch of copies."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode
from jax import Array

from zoo_bridge.core import Env, Wrapper
from zoo_bridge.core.batching import over_copies, select, strongly_typed
from zoo_bridge.core.compiling import tuned_jit
from zoo_bridge.core.env import State
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.wrapper import layers
from zoo_bridge.runner.packing import Packing
from zoo_bridge.runner.seeding import key_at
from zoo_bridge.runner.views import Outcome, Sight, View

Buffers = list[Any]

# Above this many copies, a restart runs on parts of the batch that hold only finished ones.
_RESTART_ALL_UP_TO = 32
_RESTART_PARTS = 8


class Copy(NamedTuple):
    """All that one copy carries from step to step."""

    game: State
    position: Array  # its seed's stream, plus (episode, step)
    origin: Array  # the second word at step 0
    done: Array
    view: PyTree


class Report(NamedTuple):
    """What one call brings to the host."""

    sight: Sight
    outcome: Outcome
    final: Sight | None  # with SAME_STEP: the sight before finished copies restarted


class Program:
    """Pure functions over packed buffers, for one structure of environment.

    The environment's leaves are arguments, so new weights or parameters run without a recompile.
    Nothing is donated: a call that fails or is interrupted leaves the last state usable.
    """

    def __init__(self, env: Env, view: View, copies: int, mode: AutoresetMode) -> None:
        self._view, self._copies, self._mode = view, copies, mode
        self._signature = _signature(env)
        self._structure = jax.tree.structure(env)
        self._carries_over = any(
            type(layer).restart not in (Env.restart, Wrapper.restart) for layer in layers(env)
        )
        self._action_shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((copies, *leaf.shape), leaf.dtype),
            view.blank_actions(env),
        )
        positions = jax.ShapeDtypeStruct((copies, 2), np.uint32)
        state, sight = jax.eval_shape(self._begin_all, env, positions)
        self._report_shapes = Report(
            sight,
            jax.eval_shape(self._blank_outcome, env, state),
            sight if mode is AutoresetMode.SAME_STEP else None,
        )
        self.state = Packing(state)
        self.report = Packing(jax.eval_shape(self._for_host, self._report_shapes))
        self.actions = Packing(jax.eval_shape(self._for_host, self._action_shapes))
        self.reset = tuned_jit(self._reset)
        self.step = tuned_jit(self._step)
        self.unpack = tuned_jit(self.state.unpack)
        self.pack = tuned_jit(self.state.pack)
        self.global_state = tuned_jit(functools.partial(self._read, "global_state"))
        self.statistics = tuned_jit(functools.partial(self._read, "statistics"))

    def runs(self, env: Env) -> bool:
        """Whether `env` differs from the one that this was built for in values only."""
        return _signature(env) == self._signature

    def _reset(
        self,
        data: Buffers,
        state: Buffers,
        report: Buffers,
        streams: Array,
        seeded: Array,
        chosen: Array,
        afresh: Array,
    ) -> tuple[Buffers, Buffers]:
        """Reset the `chosen` copies; those that are `seeded` go to the start of their stream."""
        env = self._structure.unflatten(data)
        old = self.state.unpack(state)
        positions = select(seeded, streams, jax.vmap(_next_episode)(old))
        if self._carries_over:
            new, sight = jax.lax.cond(
                afresh,
                lambda: self._begin_all(env, positions),
                lambda: over_copies(lambda *one: self._begin(env, *one))(positions, old),
            )
        else:
            new, sight = self._begin_all(env, positions)
        before = _reshaped(self.report.unpack(report), self._report_shapes)
        blank = jax.tree.map(jnp.zeros_like, before)
        after = select(chosen, blank._replace(sight=sight), before)
        return self.state.pack(select(chosen, new, old)), self.report.pack(self._for_host(after))

    def _step(self, data: Buffers, state: Buffers, actions: Buffers) -> tuple[Buffers, Buffers]:
        env = self._structure.unflatten(data)
        old = self.state.unpack(state)
        chosen = _reshaped(self.actions.unpack(actions), self._action_shapes)
        new, sight, outcome = over_copies(lambda *one: self._advance(env, *one))(old, chosen)
        _require_same_trees(env, "state", old.game, new.game)
        _require_same_trees(env, "timestep", self._report_shapes.sight, sight)
        final = None
        if self._mode is AutoresetMode.SAME_STEP:
            final = sight
            new, sight = self._restart_where(env, new.done, new, sight)
        elif self._mode is AutoresetMode.NEXT_STEP:
            # The finished copies stepped too, which keeps their shared statistics up to date.
            new, sight = self._restart_where(env, old.done, new, sight)
            outcome = select(old.done, jax.tree.map(jnp.zeros_like, outcome), outcome)
        return self.state.pack(new), self.report.pack(self._for_host(Report(sight, outcome, final)))

    def _read(self, method: str, data: Buffers, state: Buffers) -> PyTree:
        env = self._structure.unflatten(data)
        return over_copies(getattr(env, method))(self.state.unpack(state).game)

    def _begin(self, env: Env, position: Array, old: Copy | None = None) -> tuple[Copy, Sight]:
        key = key_at(position)
        game, first = strongly_typed(env.reset(key) if old is None else env.restart(old.game, key))
        memory, sight = self._view.begin(env, game, first)
        return Copy(game, position, position[1], jnp.bool(False), memory), sight

    def _begin_all(self, env: Env, positions: Array) -> tuple[Copy, Sight]:
        return over_copies(lambda position: self._begin(env, position))(positions)

    def _advance(self, env: Env, old: Copy, actions: PyTree) -> tuple[Copy, Sight, Outcome]:
        position = old.position + np.array([0, 1], np.uint32)
        stepped = env.step(old.game, self._view.game_actions(env, actions), key_at(position))
        game, timestep = strongly_typed(stepped)
        memory, sight, outcome = self._view.advance(env, old.view, game, timestep)
        return Copy(game, position, old.origin, timestep.done, memory), sight, outcome

    def _blank_outcome(self, env: Env, copies: Copy) -> Outcome:
        """An outcome's shapes, taken from `reset`, which is quicker to trace than `step`."""

        def outcome(copy: Copy) -> Outcome:
            return self._view.advance(env, copy.view, *env.reset(key_at(copy.position)))[2]

        return over_copies(outcome)(copies)

    def _restart_where(
        self, env: Env, due: Array, copies: Copy, sight: Sight
    ) -> tuple[Copy, Sight]:
        restart = over_copies(lambda old: self._begin(env, _next_episode(old), old))

        def restart_all() -> tuple[Copy, Sight]:
            return select(due, restart(copies), (copies, sight))

        def restart_in_parts() -> tuple[Copy, Sight]:
            size = -(-self._copies // _RESTART_PARTS)
            (order,) = jnp.nonzero(due, size=size * _RESTART_PARTS, fill_value=self._copies)

            def restart_part(part: Array, whole: tuple[Copy, Sight]) -> tuple[Copy, Sight]:
                rows = jax.lax.dynamic_slice_in_dim(order, part * size, size)
                fresh = restart(jax.tree.map(lambda leaf: leaf.at[rows].get(mode="clip"), whole[0]))
                return jax.tree.map(
                    lambda leaf, new: leaf.at[rows].set(new, mode="drop"), whole, fresh
                )

            return jax.lax.fori_loop(0, -(-due.sum() // size), restart_part, (copies, sight))

        few = self._copies <= _RESTART_ALL_UP_TO
        restart_due = restart_all if few else restart_in_parts
        return jax.lax.cond(due.any(), restart_due, lambda: (copies, sight))

    def _for_host(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.reshape(self._view.host_shape(leaf.shape)), tree)


def _next_episode(copy: Copy) -> Array:
    return jnp.stack([copy.position[0] + 1, copy.origin])


def _reshaped(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, model: leaf.reshape(model.shape), tree, like)


def _signature(env: Env) -> Any:
    leaves, structure = jax.tree.flatten(env)
    return structure, [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]


def _require_same_trees(env: Env, what: str, from_reset: PyTree, from_step: PyTree) -> None:
    before, after = (
        {
            jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape[1:])}"
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for tree in (from_reset, from_step)
    )
    for path in {**before, **after}:
        if before.get(path) != after.get(path):
            raise IncompatibleError(
                f"In {env.name}, {what}{path} is {before.get(path, 'missing')} from reset but "
                f"{after.get(path, 'missing')} from step. They must return the same tree, shapes "
                "and dtypes; zb.check(env) lists such faults."
            )
