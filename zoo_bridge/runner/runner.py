"""Owns a batch of running games: one compiled call and one trip to the host for each step."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle
import jax
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode

from zoo_bridge import _process
from zoo_bridge.core import Env, PyTree, State, Statistics
from zoo_bridge.core.errors import (
    ClosedError,
    InvalidArgumentError,
    ResetNeededError,
    StorageError,
    require_own_jax,
    unknown_id,
    whole_number,
)
from zoo_bridge.core.memory import bytes_of, require_memory
from zoo_bridge.core.seeds import Seeds, origin_of, seeds_per_copy
from zoo_bridge.core.sessions import require_pure, session_of
from zoo_bridge.core.wrapper import overrides
from zoo_bridge.runner import checkpoint, validation
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.placement import Devices, Placement
from zoo_bridge.runner.program import Actor, Layout, StepSummary
from zoo_bridge.runner.state import RunnerState, Seeding
from zoo_bridge.runner.views import AgentView, View

MAX_COPIES = 2**22
_MOST_PLACED = 1024


class Runner:
    """Runs `copies` of a stack. `VecEnv` and `AutoReset` in it are left out: that is done here.

    With `on_device`, `reset` leaves its output on the device, as `step_on_device` does.

    Attributes:
        few_rollouts: Set by a caller who knows that compiling them is most of the work.
    """

    few_rollouts = False

    def __init__(
        self,
        env: Env,
        view: View,
        copies: int,
        mode: AutoresetMode,
        devices: Devices = None,
        on_device: bool = False,
    ) -> None:
        require_own_jax()
        self.copies = whole_number("num_envs", copies, maximum=MAX_COPIES)
        self.placement = Placement.of(self.copies, devices, on_device)
        if self.placement.sharded:
            require_pure(env, "Running on several devices")
        self.session = session_of(env)
        layout = Layout(view, self.copies, mode, self.placement)
        self._state = RunnerState.unstarted(env.plain(), layout)
        self._seeding = Seeding()
        self._closed = False
        self._originals: checkpoint.Originals = {}
        # A step has the old and the new of both; the host has its copies of both outputs too.
        program = self._state.program
        games, outputs = (2 * bytes_of(one.template) for one in (program.copies, program.output))
        require_memory("num_envs", self.copies, games + outputs, self.devices, on_host=outputs)

    @property
    def env(self) -> Env:
        return self._state.env

    @property
    def devices(self) -> tuple[jax.Device, ...]:
        return self.placement.devices

    @property
    def running(self) -> bool:
        return bool(self._state.copies)

    @property
    def output_shapes(self) -> StepOutput:
        """The shapes and dtypes of what a step returns."""
        return self._state.program.output.template

    @property
    def action_shapes(self) -> PyTree:
        """The shapes and dtypes of what a step takes."""
        return self._state.program.actions.template

    def reset(self, seed: Seeds = None, chosen: np.ndarray | None = None) -> StepOutput:
        """Reset all copies, or the `chosen` ones. Only seeding all of them starts afresh."""
        seeds = seeds_per_copy(seed, self.copies)
        if chosen is None:
            chosen = np.ones(self.copies, bool)
        elif not chosen.all():
            self.require_running("A reset of some sub-environments")
        state, seeding = self._open().synced(), self._seeding
        given = np.array([one is not None for one in seeds]) & chosen
        seeded = given | (chosen & seeding.needs_entropy)
        origins = np.zeros((self.copies, 2), np.uint32)
        for index in np.flatnonzero(seeded):
            origins[index] = origin_of(seeds[index])
        afresh = not state.copies or given.all()
        _, leaves, program, copies, output = state if state.copies else state.blank()
        reset = program.start if afresh else program.reset
        with self.session.starting(seeds):
            buffers = _with_host_arguments(reset, leaves, copies, output, (origins, seeded, chosen))
            buffers[0][0].block_until_ready()
        state = state.with_buffers(buffers)
        if self.placement.handed_out:
            result, summary = program.hand_over(leaves, state.output)
            self._commit_summarized(state, jax.device_get(summary))
        else:
            result = self._fetched(state)
        self._seeding = seeding.after_reset(given, chosen)
        return result

    def step(self, actions: PyTree) -> StepOutput:
        """Step every copy. `actions` are checked NumPy arrays, laid out as the view has them."""
        env, leaves, program, copies, _ = state = self.require_running("step")
        if env.outdated:
            env, leaves, program, copies, _ = state.synced()
        if placed := self._placed_choices:
            buffers = program.step(leaves, copies, placed(*map(int, actions)))
        else:
            packed = program.actions.pack_on_host(actions)
            buffers = _with_host_arguments(program.step, leaves, copies, packed)
        return self._fetched(RunnerState(env, leaves, program, *buffers))

    @functools.cached_property
    def _placed_choices(self) -> Callable[..., PyTree] | None:
        """For a single game with few joint actions, a function that keeps each on the device.

        Passing a NumPy array takes a fifth of such a game's step.
        """
        env, split = self.env, self.placement.split
        spaces = [env.action_space(agent) for agent in env.agents]
        sizes = [int(space.n) if isinstance(space, Discrete) else math.inf for space in spaces]
        count = sum(sizes) if env.turn_based else math.prod(sizes)
        if count > _MOST_PLACED or not isinstance(self._state.program.layout.view, AgentView):
            return None
        remembered = functools.lru_cache(_MOST_PLACED)
        return remembered(lambda *choices: [jax.device_put(np.array(choices, np.int32), split)])

    def step_on_device(self, actions: PyTree) -> tuple[StepOutput, StepSummary]:
        """Step with unchecked arrays, and leave the output on the device.

        If the summary says `refused`, nothing has changed.
        """
        state = self.require_running("step").synced()
        actions = jax.device_put(actions, self.placement.split)
        buffers, output, summary = state.program.step_on_device(state.leaves, state.copies, actions)
        summary = jax.device_get(summary)
        if not summary.refused:
            self._commit_summarized(state.with_buffers(buffers), summary)
        return output, summary

    def rollout(self, actor: Actor, check: Callable[[PyTree], None]) -> tuple[PyTree, PyTree]:
        """Let `actor` play many steps in one call. Returns its records, stacked, and its last one.

        They are NumPy arrays that must not be changed. If `check(records)` raises, the games are as
        they were.
        """
        _, leaves, program, copies, output = state = self.require_running("A rollout").synced()
        arguments = leaves, copies, output, actor, self.few_rollouts
        buffers, results = _with_host_arguments(program.rollout, *arguments)
        records, infos, codes, ending = jax.device_get(results)
        if not codes.any():  # else the game is to blame, and not the actor
            check(records)
        self._commit(state.with_buffers(buffers), jax.tree.map(np.concatenate, infos), codes)
        return records, ending

    def latest(self, purpose: str) -> StepOutput:
        """The last output once more, in arrays that must not be changed or handed out."""
        state = self.require_running(purpose)
        return state.program.output.view(state.output)

    def require_running(self, purpose: str) -> RunnerState:
        state = self._state
        if self._closed or _process.forked_after_jax or not state.copies:
            self._open()
            raise ResetNeededError(f"{purpose} needs a running game. Call reset() first.")
        return state

    def game_states(self, purpose: str) -> State:
        """The games' states, with a leading axis of copies."""
        return self.require_running(purpose).on_one_device().game

    def global_state(self) -> PyTree:
        state = self.require_running("state")
        batch = state.program.global_state(state.leaves, state.copies)
        return batch if self.placement.handed_out else jax.tree.map(np.array, batch)

    def statistics(self) -> dict[str, PyTree]:
        env, leaves, program, copies, _ = self._state
        if not overrides(env, "statistics"):
            return {}
        if not copies:
            return jax.tree.map(np.array, program.first_statistics(leaves))
        return jax.tree.map(lambda leaf: np.array(leaf)[0, ...], program.statistics(leaves, copies))

    def set_statistics(self, statistics: Statistics | None, frozen: bool | None) -> None:
        current = self.statistics()
        if not current:
            raise InvalidArgumentError(
                f"{self.env!r} keeps no statistics. Wrap it in NormalizeVecReward or "
                "RunningNormalizeObservation."
            )
        statistics = current if statistics is None else statistics
        if unknown := [name for name in statistics if name not in current]:
            raise unknown_id("statistic", unknown[0], current)
        self._state = self._open().with_statistics(statistics, frozen)

    def change_env(self, change: Callable[[Env], Env]) -> None:
        """Carry the running games on in `change(env)`."""
        state = self._open().synced()
        self._state = state.with_env(change(state.env))

    def set_params(self, params: PyTree) -> None:
        state = self._open().synced()
        env = state.env.with_params(params)
        checkpoint.require_same_interface(state.env, env)
        self._keep_originals()
        self._state = state.with_env(env)

    def saved(self) -> dict[str, Any]:
        """All that a runner built like this one needs to go on from here."""
        saved = checkpoint.save(self.require_running("get_state"), self._originals, self.session)
        signature = copy.deepcopy(self._signature)
        return {**saved, "signature": signature, "seeding": self._seeding.saved()}

    def restore(self, saved: Mapping[str, Any], trust: bool, other_game: bool) -> None:
        seeding = Seeding.restored(saved["seeding"])
        state = checkpoint.restore(self._open().synced(), self._originals, saved, trust)
        if saved["signature"] is not None and not other_game:
            checkpoint.require_same_game(saved["signature"], self._signature, self.env.name)
        state = checkpoint.with_instances(state, self.session, saved, trust)
        self._keep_originals()
        self._state, self._seeding = state, seeding

    @functools.cached_property
    def _signature(self) -> dict[str, Any]:
        return checkpoint.signature_of(self.env, self._originals)

    def _keep_originals(self) -> None:
        self._originals = self._originals or checkpoint.originals_of(self.env)

    def close(self) -> None:
        """Refuse further play. Statistics stay readable, for snapshots of a finished run."""
        self._closed = True
        self.session.close()

    def _open(self) -> RunnerState:
        require_own_jax()
        if self._closed:
            raise ClosedError("This environment is closed. Make a new one.")
        return self._state

    def _fetched(self, state: RunnerState) -> StepOutput:
        output: StepOutput = state.program.output.fetch(state.output)
        infos = [one.info for one in output.in_order] if state.program.reports_faults else ()
        self._commit(state, infos, output.observed.error_code)
        return output

    def _commit_summarized(self, state: RunnerState, summary: StepSummary) -> None:
        output = state.program.output
        codes = output.view(state.output).observed.error_code if summary.any_error else None
        self._commit(state, summary.infos, codes)

    def _commit(
        self, state: RunnerState, infos: Iterable[PyTree], codes: np.ndarray | None
    ) -> None:
        """Keep `state`, unless the infos or the error codes of its steps report an error."""
        for info in infos:
            if (fault := state.env.fault(info)) is not None:
                raise fault
        # Comparing bytes starts up sooner than any of NumPy's reductions.
        if codes is not None and codes.tobytes() != bytes(codes.nbytes):
            raise validation.error(state.env, self.copies, codes)
        self._state = state
        if self._seeding.needs_entropy or self._seeding.just_seeded:
            self._seeding = Seeding(False, self._seeding.ever_seeded)

    def __getstate__(self) -> dict[str, Any]:
        state = self._state
        view, copies, mode, placement = state.program.layout
        return checkpoint.versioned(
            layout=(view, copies, mode, len(placement.devices), placement.handed_out),
            # Suites keep lambdas in their environments, which the standard pickler refuses.
            env=cloudpickle.dumps((state.env, self._originals)),
            arrays=state.arrays() if state.copies else None,
            seeding=self._seeding.saved(),
            closed=self._closed,
            renders=self.session.renders,
        )

    def __setstate__(self, saved: dict[str, Any]) -> None:
        require_own_jax()
        if saved["version"] != checkpoint.versioned()["version"]:
            raise StorageError(
                "This adapter was pickled by another release of zoo_bridge. Load it there, save "
                "its get_state(), and pass that to set_state() of a new adapter."
            )
        view, self.copies, mode, *devices = saved["layout"]
        self.placement = Placement.up_to(self.copies, *devices)
        self._seeding, self._closed = Seeding.restored(saved["seeding"]).of_clone(), saved["closed"]
        env, self._originals = cloudpickle.loads(saved["env"])
        self.session = session_of(env)
        self.session.renders = saved["renders"]
        state = RunnerState.unstarted(env, Layout(view, self.copies, mode, self.placement))
        self._state = state if saved["arrays"] is None else state.with_arrays(saved["arrays"])


def _with_host_arguments(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Call it with NumPy arguments, which is several times faster than `device_put`."""
    if jax.transfer_guard_host_to_device.value is None:
        return function(*arguments)
    with jax.transfer_guard_host_to_device("allow"):
        return function(*arguments)
