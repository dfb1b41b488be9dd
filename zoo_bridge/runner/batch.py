"""The reset and step of a batch of copies, as pure functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode
from jax import Array

from zoo_bridge.core import Env, PyTree, State
from zoo_bridge.core.batching import count_below, over_copies, select, strongly_typed
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.node import stored_as
from zoo_bridge.core.seeds import key_at
from zoo_bridge.core.wrapper import overrides
from zoo_bridge.runner import validation
from zoo_bridge.runner.packing import Packing
from zoo_bridge.runner.views import Feedback, ObservationBatch, View
from zoo_bridge.tuning import vectorized

# Above this many copies, a restart runs on parts of the batch that hold only finished ones.
_RESTART_ALL_UP_TO = 32
_RESTART_PARTS = 8
_Blocks = tuple[list[Array], list[Array]]


@stored_as("game", "position", "origin", "done", "view")
class CopyState(NamedTuple):
    """All that one copy, or sub-environment, carries from step to step."""

    game: State
    position: Array  # of its key: its seed's origin, plus (episode, step)
    origin: Array  # the second word at step 0
    done: Array
    view: PyTree


@stored_as("observed", "feedback", "final")
class StepOutput(NamedTuple):
    """What a step or a reset gives to the consumer."""

    observed: ObservationBatch
    feedback: Feedback
    final: ObservationBatch | None  # with SAME_STEP: before finished copies were reset

    @property
    def in_order(self) -> tuple[ObservationBatch, ...]:
        """The final observations, if there are any, and then the next ones."""
        return (self.observed,) if self.final is None else (self.final, self.observed)


@dataclasses.dataclass(frozen=True)
class Batch:
    """Copies of `env`, each array with a leading axis of them. It lives only during a trace."""

    env: Env
    view: View
    mode: AutoresetMode

    def example(self, position: Array) -> tuple[CopyState, StepOutput]:
        """One copy's results, in the shapes of a step's. A `reset` traces sooner than a step."""
        game, first = strongly_typed(self.env.reset(key_at(position)))
        own, observed = self.view.begin(self.env, game, first)
        feedback = self.view.advance(self.env, own, game, first)[2]
        final = observed._replace(error_code=None) if self.mode is AutoresetMode.SAME_STEP else None
        copy = CopyState(game, position, position[1], first.done, own)
        return copy, StepOutput(observed, feedback, final)

    def reset(
        self,
        afresh: bool,
        old: CopyState,
        before: StepOutput,
        origins: Array,
        seeded: Array,
        chosen: Array,
    ) -> tuple[CopyState, StepOutput]:
        """Restart the `chosen` copies; those that are `seeded` go to their origin.

        To start `afresh` is to reset and seed them all, and to keep nothing of the `old` ones.
        """
        begin, blank = _batched(self._begin), jax.tree.map(jnp.zeros_like, before)
        if afresh:
            new, observed = begin(origins)
            return new, blank._replace(observed=observed)
        positions = select(seeded, origins, jax.vmap(_next_episode)(old))
        new, observed = begin(positions, self._active(old, chosen))
        return select(chosen, (new, blank._replace(observed=observed)), (old, before))

    def step(
        self, old: CopyState, actions: PyTree, like: ObservationBatch, wanted: Array
    ) -> tuple[CopyState, StepOutput]:
        """Step every copy and restart those that are due.

        `like` has the shapes of a reset's. Unless `wanted`, the caller throws the results away.
        """
        playing = self._active(old, wanted & ~old.done)
        new, observed, feedback = _batched(self._advance)(playing, actions)
        _require_same_trees(self.env, "state", old.game, new.game)
        _require_same_trees(self.env, "timestep", like, observed)
        final = None
        if self.mode is AutoresetMode.SAME_STEP:
            error_code, final = observed.error_code, observed._replace(error_code=None)
            new, observed = self._restart_where(wanted & new.done, new, observed)
            observed = observed._replace(
                error_code=jnp.where(error_code > 0, error_code, observed.error_code)
            )
        elif self.mode is AutoresetMode.NEXT_STEP:
            # The finished copies stepped too, which keeps their shared statistics up to date.
            new, observed = self._restart_where(wanted & old.done, new, observed)
            feedback = select(old.done, jax.tree.map(jnp.zeros_like, feedback), feedback)
        return new, StepOutput(observed, feedback, final)

    def _active(self, copies: CopyState, flags: Array) -> CopyState:
        if not overrides(self.env, "active_where"):
            return copies
        notify = functools.partial(self.env.active_where, anew=True)
        return copies._replace(game=jax.vmap(notify)(copies.game, flags))

    def _begin(
        self, position: Array, old: CopyState | None = None
    ) -> tuple[CopyState, ObservationBatch]:
        env, key = self.env, key_at(position)
        game, first = strongly_typed(env.reset(key) if old is None else env.restart(old.game, key))
        own, observed = self.view.begin(env, game, first)
        return CopyState(game, position, position[1], jnp.bool(False), own), observed

    def _advance(
        self, old: CopyState, actions: PyTree
    ) -> tuple[CopyState, ObservationBatch, Feedback]:
        env, position = self.env, old.position + np.array([0, 1], np.uint32)
        stepped = env.step(old.game, self.view.game_actions(env, actions), key_at(position))
        game, timestep = strongly_typed(stepped)
        own, observed, feedback = self.view.advance(env, old.view, game, timestep)
        error_code = observed.error_code
        if feedback.totals is not None:
            error_code = validation.check_rewards(
                error_code, validation.RAW_REWARD, feedback.totals[0]
            )
        observed = observed._replace(
            error_code=validation.check_rewards(error_code, validation.REWARD, feedback.reward)
        )
        return CopyState(game, position, old.origin, timestep.done, own), observed, feedback

    def _restart_where(
        self, due: Array, copies: CopyState, observed: ObservationBatch
    ) -> tuple[CopyState, ObservationBatch]:
        restart = _batched(lambda old: self._begin(_next_episode(old), old))
        count = len(due)
        # Joined, the many small arrays take one operation for each dtype.
        packing = Packing((copies, observed), copies=count)
        whole = packing.to_blocks((copies, observed))

        def restart_all() -> _Blocks:
            blocks, loose = packing.to_blocks(restart(self._active(copies, due)))
            return select(due[None], blocks, whole[0]), select(due, loose, whole[1])

        if count <= _RESTART_ALL_UP_TO:
            return packing.from_blocks(*jax.lax.cond(due.any(), restart_all, lambda: whole))

        size = -(-count // _RESTART_PARTS)
        ranks = jnp.cumsum(due, dtype=jnp.int32)

        def restart_part(part: Array, whole: _Blocks) -> _Blocks:
            # The finished copies' indices, then indices past the end.
            rows = count_below(ranks, part * size + jnp.arange(1, size + 1, dtype=jnp.int32))
            finished, _ = packing.from_blocks(
                [jnp.take(block, rows, 1, mode="clip") for block in whole[0]],
                [jnp.take(leaf, rows, 0, mode="clip") for leaf in whole[1]],
            )
            blocks, loose = packing.to_blocks(restart(self._active(finished, rows < count)))
            return (
                jax.tree.map(
                    lambda old, new: old.at[:, rows].set(new, mode="drop"), whole[0], blocks
                ),
                jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), whole[1], loose),
            )

        parts = -(-ranks[-1] // size)
        return packing.from_blocks(*jax.lax.fori_loop(0, parts, restart_part, whole))


def _batched(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function` of one copy, for a batch."""

    def call(*arguments: PyTree) -> PyTree:
        copies = len(jax.tree.leaves(arguments)[-1])
        return vectorized(over_copies(function), copies)(*arguments)

    return call


def _next_episode(copy: CopyState) -> Array:
    return jnp.stack([copy.position[0] + 1, copy.origin])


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
