"""Owns a batch of running games: one compiled call and one trip to the host for each step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np
from gymnasium.vector import AutoresetMode

from zoo_bridge.core import Env
from zoo_bridge.core.batching import over_copies
from zoo_bridge.core.env import State, Statistics
from zoo_bridge.core.errors import (
    ClosedError,
    InvalidArgumentError,
    ResetNeededError,
    unknown_id,
    whole_number,
)
from zoo_bridge.core.node import PyTree
from zoo_bridge.runner.packing import zeros
from zoo_bridge.runner.program import Buffers, Copy, Program, Report
from zoo_bridge.runner.seeding import seeds_per_copy, stream
from zoo_bridge.runner.views import View

MAX_COPIES = 2**22


class _Moment(NamedTuple):
    """Everything that changes, replaced as a whole so that an interruption cannot split it."""

    env: Env
    data: Buffers
    program: Program
    state: Buffers | None = None
    report: Buffers | None = None


class Runner:
    """Runs `copies` of a stack. `VecEnv` and `AutoReset` in it are left out: that is done here."""

    def __init__(self, env: Env, view: View, copies: int, mode: AutoresetMode) -> None:
        self.copies = whole_number("num_envs", copies, maximum=MAX_COPIES)
        self.mode = mode
        self._view = view
        self._seeded = False
        self._needs_entropy = True
        self._closed = False
        self._moment = self._unstarted(env.plain())

    @property
    def env(self) -> Env:
        return self._moment.env

    def reset(self, seed: Any = None, chosen: np.ndarray | None = None) -> Report:
        """Reset all copies, or the `chosen` ones. Only seeding all of them starts afresh."""
        seeds = seeds_per_copy(seed, self.copies)
        if chosen is None:
            chosen = np.ones(self.copies, bool)
        elif not chosen.all():
            self._running("A reset of some copies")
        env, data, program, state, report = self._followed(self._open())
        given = np.array([one is not None for one in seeds]) & chosen
        seeded = given | (chosen & self._needs_entropy)
        streams = np.zeros((self.copies, 2), np.uint32)
        for copy in np.flatnonzero(seeded):
            streams[copy] = stream(seeds[copy])
        afresh = np.bool_(state is None or given.all())
        if state is None:
            state, report = program.state.blank(), program.report.blank()
        buffers = program.reset(data, state, report, streams, seeded, chosen, afresh)
        fetched = self._commit(_Moment(env, data, program, *buffers))
        self._seeded |= bool(given.any())
        self._needs_entropy &= not chosen.all()
        return fetched

    def step(self, actions: PyTree) -> Report:
        """Step every copy. `actions` are checked NumPy arrays, laid out as the view has them."""
        env, data, program, state, _ = self._followed(self._running("step"))
        buffers = program.step(data, state, program.actions.pack_on_host(actions))
        return self._commit(_Moment(env, data, program, *buffers))

    def latest(self, purpose: str) -> Report:
        """The last report once more, in arrays of its own."""
        moment = self._running(purpose)
        return moment.program.report.fetch(moment.report)  # type: ignore[arg-type]

    def require_running(self, purpose: str) -> None:
        self._running(purpose)

    def game_states(self, purpose: str) -> State:
        """The games' states, with a leading axis of copies."""
        moment = self._running(purpose)
        return moment.program.unpack(moment.state).game

    def global_state(self) -> PyTree:
        moment = self._running("state")
        return jax.tree.map(np.array, moment.program.global_state(moment.data, moment.state))

    def statistics(self) -> dict[str, PyTree]:
        env = self.env
        if self._moment.state is not None:
            return jax.tree.map(
                lambda leaf: np.array(leaf[0]),
                self._moment.program.statistics(self._moment.data, self._moment.state),
            )
        initial = jax.jit(lambda env: env.statistics(env.reset(jax.random.key(0))[0]))
        return jax.tree.map(np.array, initial(env))

    def set_statistics(self, statistics: Statistics | None, frozen: bool | None) -> None:
        current = self.statistics()
        if not current:
            raise InvalidArgumentError(
                f"{self.env!r} keeps no statistics. Wrap it in NormalizeVecReward or "
                "RunningNormalizeObservation."
            )
        statistics = current if statistics is None else statistics
        for name in statistics.keys() - current.keys():
            raise unknown_id("statistic", name, current)
        moment = self._moved(self._open(), self.env.with_statistics(statistics, frozen))
        if moment.state is not None:
            copies = moment.program.unpack(moment.state)
            load = over_copies(lambda game: moment.env.load_statistics(game, statistics))
            state = moment.program.pack(copies._replace(game=load(copies.game)))
            moment = moment._replace(state=state)
        self._moment = moment

    def change_env(self, change: Callable[[Env], Env]) -> None:
        """Carry the running games on in `change(env)`."""
        moment = self._followed(self._open())
        self._moment = self._moved(moment, change(moment.env))

    def close(self) -> None:
        """Refuse further play. Statistics stay readable, for snapshots of a finished run."""
        self._closed = True

    def _open(self) -> _Moment:
        if self._closed:
            raise ClosedError("This environment is closed. Make a new one.")
        return self._moment

    def _running(self, purpose: str) -> _Moment:
        moment = self._open()
        if moment.state is None:
            raise ResetNeededError(f"{purpose} needs a running game. Call reset() first.")
        return moment

    def _commit(self, moment: _Moment) -> Report:
        report: Report = moment.program.report.fetch(moment.report)  # type: ignore[arg-type]
        for sight in (report.final, report.sight):
            if sight is not None and (fault := moment.env.fault(sight.info)) is not None:
                raise fault
        self._moment = moment
        return report

    def _unstarted(self, env: Env) -> _Moment:
        program = Program(env, self._view, self.copies, self.mode)
        return _Moment(env, jax.device_put(jax.tree.leaves(env)), program)

    def _followed(self, moment: _Moment) -> _Moment:
        if not moment.env.outdated:
            return moment
        games = None if moment.state is None else _on_host(moment).game
        return self._moved(moment, moment.env.refreshed(games))

    def _moved(self, moment: _Moment, env: Env) -> _Moment:
        if moment.program.runs(env):
            return moment._replace(env=env, data=jax.device_put(jax.tree.leaves(env)))
        moved = self._unstarted(env)
        if moment.state is None or moved.program.state.fits(moment.program.state):
            return moved._replace(state=moment.state, report=moment.report)
        # A new kind of opponent may bring a new kind of memory, which no running game uses yet.
        old = dict(jax.tree.leaves_with_path(moment.program.unpack(moment.state)))
        copies = jax.tree.map_with_path(
            lambda path, like: old[path] if path in old else zeros(like),
            moved.program.state.template,
        )
        return moved._replace(state=moved.program.pack(copies), report=moment.report)

    def __getstate__(self) -> dict[str, Any]:
        moment = self._moment
        # Suites keep lambdas in their environments, which the standard pickler refuses.
        kept = cloudpickle.dumps((moment.env, moment.state, moment.report))
        return {**vars(self), "_moment": kept}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        # Clones that nobody seeded must not all play the same games after their next reset.
        self._needs_entropy |= not self._seeded
        env, state, report = cloudpickle.loads(attributes["_moment"])
        self._moment = self._unstarted(env)._replace(state=state, report=report)


def _on_host(moment: _Moment) -> Copy:
    words, *loose = moment.state  # type: ignore[misc]
    return moment.program.state.unpack([np.asarray(words), *loose])
