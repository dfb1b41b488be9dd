"""The compiled calls that run a batch of copies, over packed buffers."""

import contextlib
import dataclasses
import functools
import hashlib
import weakref
from collections import deque
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode
from jax import Array
from jax.typing import ArrayLike

from zoo_bridge._compat import ONE_KERNEL, QUICK_COMPILE
from zoo_bridge.core import Env, PyTree, layers
from zoo_bridge.core.batching import over_copies
from zoo_bridge.core.memory import bytes_of
from zoo_bridge.core.wrapper import overrides
from zoo_bridge.runner.batch import Batch, CopyState, StepOutput
from zoo_bridge.runner.packing import Packing
from zoo_bridge.runner.placement import Placement
from zoo_bridge.runner.validation import check_actions
from zoo_bridge.runner.views import ObservationBatch, SlotView, View
from zoo_bridge.tuning import ONE_THREAD, kernel_jit, tuned_jit

Buffers = list[Array]
# Up to these sizes a rollout is fastest on one thread: slots times actor's bytes; output's bytes.
_SMALL_ACTOR, _SMALL_OUTPUT = 2**25, 2**18
_ROLLOUT_OPTIONS = {"large": {}, "small": ONE_THREAD, "rare": {**ONE_KERNEL, **QUICK_COMPILE}}


class Actor(Protocol):
    """Chooses the actions of a rollout, and says what to record. It is a pytree."""

    needs_global_state: bool

    def begin(self, observed: ObservationBatch, global_state: PyTree) -> tuple[PyTree, PyTree]:
        """Its own state, and an input for each step. `global_state` has a row for each copy."""

    def act(
        self, state: PyTree, observed: ObservationBatch, input: PyTree, /
    ) -> tuple[PyTree, PyTree]:
        """The slots' actions, and what `observe` must know of the choice."""

    def observe(
        self, state: PyTree, choice: PyTree, output: StepOutput, /
    ) -> tuple[PyTree, PyTree]:
        """Its next state, and its record of the step."""

    def finish(self, state: PyTree, /) -> PyTree:
        """Its record of where the rollout stopped."""


class Layout(NamedTuple):
    """All that shapes a program, but for its environment."""

    view: View
    copies: int
    mode: AutoresetMode
    placement: Placement


class StepSummary(NamedTuple):
    """The little that the host must know of a step whose arrays stay on the device."""

    refused: Array  # the actions were invalid, or a finished copy had to be reset first
    any_ended: Array
    any_error: Array
    infos: list[PyTree]  # final and next ones, if the game reads them on the host


class Program:
    """Pure functions for one structure of environment.

    The environment's leaves are arguments, so new weights or parameters run without a recompile.
    Nothing is donated: a call that fails or is interrupted leaves the last state usable.
    """

    def __init__(self, env: Env, layout: Layout) -> None:
        self.layout = layout
        self._signature = _signature(env)
        self._structure: Any = jax.tree.structure(env._without_pools())
        self._game, self._contents = env.unwrapped._identity, _contents(env)
        self.reports_faults = overrides(env, "fault")
        position = jax.ShapeDtypeStruct((2,), np.uint32)
        example = jax.eval_shape(lambda env, at: self._batch(env).example(at), env, position)
        copies, self._output_shapes, self._action_shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((layout.copies, *leaf.shape), leaf.dtype),
            (*example, layout.view.blank_actions(env)),
        )
        packing = functools.partial(Packing, joined=not layout.placement.sharded)
        self.copies = packing(copies, copies=layout.copies)
        self.output = packing(jax.eval_shape(self._for_host, self._output_shapes))
        self.actions = packing(jax.eval_shape(self._for_host, self._action_shapes))

        split = layout.placement.split
        # Where the step restarts finished copies by itself, a reset is rare.
        rare = layout.mode is not AutoresetMode.DISABLED
        self.reset = kernel_jit(functools.partial(self._reset, False), split, rare)
        self.start = self.reset
        if overrides(env, "restart"):
            self.start = kernel_jit(functools.partial(self._reset, True), split, rare)
        self.step = kernel_jit(self._step, out_shardings=split)
        self.step_on_device = kernel_jit(self._step_on_device, out_shardings=(split, split, None))
        self.hand_over = tuned_jit(self._hand_over, out_shardings=(split, None))
        self._serial = layout.placement.on_one_thread.split
        self._rollouts = {
            kind: tuned_jit(
                self._rollout,
                options,
                out_shardings=(split if kind == "large" else self._serial, None),
            )
            for kind, options in _ROLLOUT_OPTIONS.items()
        }
        self.unpack = tuned_jit(self.copies.unpack)
        self.pack = tuned_jit(self.copies.pack, out_shardings=split)
        self.global_state = tuned_jit(functools.partial(self._read, "global_state"))
        self.statistics = tuned_jit(functools.partial(self._read, "statistics"))
        self.first_statistics = jax.jit(self._first_statistics)

    @classmethod
    def of(cls, env: Env, layout: Layout) -> "Program":
        """A program for `env`. Adapters over one game object share it, and so compile once."""
        for program in list(_IN_USE):
            same_game = program._game is env.unwrapped._identity and program.layout == layout
            if same_game and program.runs(env) and program._contents == _contents(env):
                return program
        program = cls(env, layout)
        _IN_USE.add(program)
        for game, kept in _KEPT.items():
            if game.unwrapped._identity is program._game:
                kept.append(program)
        return program

    def runs(self, env: Env) -> bool:
        """Whether `env` differs from the one that this was built for in values only."""
        return _signature(env) == self._signature

    def rollout(
        self, leaves: Buffers, copies: Buffers, output: Buffers, actor: Actor, rare: bool
    ) -> tuple[tuple[Buffers, Buffers], PyTree]:
        """The buffers after a rollout, and the actor's records with what the host must check.

        For a small game, a `rare` one is not optimized, which would take longer than all its calls.
        """
        work = self.output.template.observed.active.size * bytes_of(actor)
        small = (rare or work <= _SMALL_ACTOR) and bytes_of(output) <= _SMALL_OUTPUT
        if not small:
            return self._rollouts["large"](leaves, copies, output, actor)
        given = leaves, copies, output
        if self._serial != self.layout.placement.split:
            given = jax.device_put(given, self._serial)
        buffers, results = self._rollouts["rare" if rare else "small"](*given, actor)
        return jax.device_put(buffers, self.layout.placement.split), results

    def _reset(
        self, afresh: bool, leaves: Buffers, copies: Buffers, output: Buffers, orders: PyTree
    ) -> tuple[Buffers, Buffers]:
        def reset(env: Env, own: PyTree) -> tuple[CopyState, StepOutput]:
            return self._batch(env).reset(afresh, *own)

        before = _reshaped(self.output.unpack(output), self._output_shapes)
        new, after = self.layout.placement.on_each(reset)(
            self._structure.unflatten(leaves),
            (self.copies.unpack(copies), before, *orders),
        )
        return self._packed(new, self._for_host(after))

    def _step(self, leaves: Buffers, copies: Buffers, actions: Buffers) -> tuple[Buffers, Buffers]:
        env, old = self._structure.unflatten(leaves), self.copies.unpack(copies)
        return self._packed(*self._stepped(env, old, self.actions.unpack(actions)))

    def _step_on_device(
        self, leaves: Buffers, copies: Buffers, actions: PyTree
    ) -> tuple[tuple[Buffers, Buffers], StepOutput, StepSummary]:
        env, old = self._structure.unflatten(leaves), self.copies.unpack(copies)
        actions, valid = check_actions(cast(SlotView, self.layout.view).action_space(env), actions)
        if self.layout.mode is AutoresetMode.DISABLED:
            valid &= ~old.done.any()
        new, output = self._stepped(env, old, actions, valid)
        return self._packed(new, output), *_summarized(env, output, ~valid)

    def _hand_over(self, leaves: Buffers, output: Buffers) -> tuple[StepOutput, StepSummary]:
        env = self._structure.unflatten(leaves)
        return _summarized(env, self.output.unpack(output), jnp.bool(False))

    def _rollout(
        self, leaves: Buffers, copies: Buffers, output: Buffers, actor: Actor
    ) -> tuple[tuple[Buffers, Buffers], PyTree]:
        env, games, global_state = self._structure.unflatten(leaves), self, None
        view = cast(SlotView, self.layout.view)
        if actor.needs_global_state:
            global_state = self._read("global_state", leaves, copies)
            if not view.global_state:
                with_state = dataclasses.replace(view, global_state=True)
                games = Program(env, self.layout._replace(view=with_state))

        def step(last: tuple[CopyState, StepOutput, PyTree], input: PyTree) -> PyTree:
            copies, output, own = last
            actions, choice = actor.act(own, output.observed, input)
            copies, output = games._stepped(env, copies, actions)
            own, record = actor.observe(own, choice, output)
            if not view.global_state:
                final, observed = (one._replace(global_state=None) for one in output.in_order)
                output = output._replace(observed=observed, final=final)
            infos = [one.info for one in output.in_order] if self.reports_faults else []
            return (copies, output, own), (record, infos, output.observed.error_code)

        first = self.output.unpack(output)
        own, inputs = actor.begin(first.observed, global_state)
        start = self.copies.unpack(copies), first, own
        (copies, last, own), history = jax.lax.scan(step, start, inputs)
        return self._packed(copies, last), (*history, actor.finish(own))

    def _read(self, method: str, leaves: Buffers, copies: Buffers) -> PyTree:
        env = self._structure.unflatten(leaves)
        return over_copies(getattr(env, method))(self.copies.unpack(copies).game)

    def _first_statistics(self, leaves: Buffers) -> PyTree:
        env = self._structure.unflatten(leaves)
        return env.statistics(env.reset(jax.random.key(0))[0])

    def _batch(self, env: Env) -> Batch:
        return Batch(env, self.layout.view, self.layout.mode)

    def _stepped(
        self, env: Env, old: CopyState, actions: PyTree, wanted: ArrayLike = np.True_
    ) -> tuple[CopyState, StepOutput]:
        def step(shared: tuple[Env, Array], own: PyTree) -> tuple[CopyState, StepOutput]:
            batch, like = self._batch(shared[0]), self._output_shapes.observed
            return batch.step(own[0], own[1], like, shared[1])

        by_copy = _reshaped(actions, self._action_shapes)
        copies, output = self.layout.placement.on_each(step)((env, wanted), (old, by_copy))
        return copies, self._for_host(output)

    def _packed(self, copies: CopyState, output: StepOutput) -> tuple[Buffers, Buffers]:
        return self.copies.pack(copies), self.output.pack(output)

    def _for_host(self, tree: PyTree) -> PyTree:
        shape = self.layout.view.host_shape
        return jax.tree.map(lambda leaf: leaf.reshape(shape(leaf.shape)), tree)


_IN_USE: weakref.WeakSet[Program] = weakref.WeakSet()
_KEPT: weakref.WeakKeyDictionary[Env, deque[Program]] = weakref.WeakKeyDictionary()


def keep_programs(game: Env) -> None:
    """Keep the last few programs of `game` for later adapters, as long as that object lives.

    The caller vouches that nothing that the game's code reads will change.
    """
    _KEPT.setdefault(game, deque(maxlen=4))


def _summarized(env: Env, output: StepOutput, refused: Array) -> tuple[StepOutput, StepSummary]:
    read_on_host = overrides(env, "fault") or overrides(env, "annotate")
    infos = [one.info for one in output.in_order] if read_on_host else []
    summary = StepSummary(
        refused, output.feedback.ended.any(), output.observed.error_code.any(), infos
    )
    return output._replace(observed=output.observed._replace(error_code=None)), summary


def _reshaped(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, model: leaf.reshape(model.shape), tree, like)


def _contents(env: Env) -> bytes:
    """A hash of the numbers that are compiled in, which a user may have changed in place."""
    digest = hashlib.sha256()
    static = [layer._identity.attributes for layer in layers(env)]
    for attributes in (*static, getattr(env.upstream, "__dict__", {})):
        for value in attributes.values():
            with contextlib.suppress(TypeError, ValueError):  # a dict whose keys JAX cannot sort
                for leaf in jax.tree.leaves(value):
                    if isinstance(leaf, np.ndarray | np.generic | int | float):
                        digest.update(np.asarray(leaf).tobytes())
    return digest.digest()


def _signature(env: Env) -> object:
    leaves, structure = jax.tree.flatten(env._without_pools())
    shapes = [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]
    return structure, shapes, jnp.result_type(float)
