"""A batch of games between two calls."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from zoo_bridge.core import Env
from zoo_bridge.core.batching import over_copies
from zoo_bridge.core.env import Statistics
from zoo_bridge.runner import saving
from zoo_bridge.runner.batch import Copy
from zoo_bridge.runner.program import Buffers, Layout, Program


class Moment(NamedTuple):
    """Everything that changes, replaced as a whole so that an interruption cannot split it."""

    env: Env
    data: Buffers
    program: Program
    state: Any = None  # buffers, once the games run
    report: Any = None

    @classmethod
    def unstarted(cls, env: Env, layout: Layout, program: Program | None = None) -> "Moment":
        if program is None or not program.runs(env):
            program = Program.of(env, layout)
        return cls(env, jax.device_put(jax.tree.leaves(env), layout.placement.shared), program)

    def advanced(self, buffers: tuple[Buffers, Buffers]) -> "Moment":
        return Moment(self.env, self.data, self.program, *buffers)

    def blank(self) -> "Moment":
        """With zeros for the first reset to overwrite."""
        return self._placed(*saving.zeros([self.program.state.shapes, self.program.report.shapes]))

    def arrays(self) -> dict[str, Any]:
        """The games and their last report, as they are saved."""
        report = self.program.report.view(self.report)
        return {"copies": saving.as_dicts(self.on_host()), "report": saving.as_dicts(report)}

    def holding(self, arrays: Mapping[str, Any]) -> "Moment":
        """With the games that `arrays` gave."""
        state, report = (
            packing.pack_on_host(saving.fitted(packing.template, saving.as_dicts(arrays[name])))
            for name, packing in (("copies", self.program.state), ("report", self.program.report))
        )
        return self._placed(state, report)

    def on_host(self) -> Copy:
        """The copies' states. Large arrays stay on the device until they are read."""
        words, *loose = self.state
        return self.program.state.unpack([np.asarray(words), *loose])

    def on_one_device(self) -> Copy:
        first = self.program.layout.placement.devices[0]
        return jax.device_put(self.program.unpack(self.state), first)

    def followed(self) -> "Moment":
        """With the pools as they are now."""
        if not self.env.outdated:
            return self
        return self.moved(self.env.refreshed(None if self.state is None else self.on_host().game))

    def moved(self, env: Env) -> "Moment":
        """The same games in another `env`."""
        moved = Moment.unstarted(env, self.program.layout, self.program)
        if self.state is None or moved.program.state.fits(self.program.state):
            return moved.advanced((self.state, self.report))
        # A new kind of opponent may bring a new kind of memory, which no running game uses yet.
        return moved.holding(self.arrays())

    def with_statistics(self, statistics: Statistics, frozen: bool | None) -> "Moment":
        moved = self.moved(self.env.with_statistics(statistics, frozen))
        if moved.state is None:
            return moved
        copies = moved.on_one_device()
        games = over_copies(lambda game: moved.env.load_statistics(game, statistics))(copies.game)
        split = jax.device_put(copies._replace(game=games), self.program.layout.placement.split)
        return moved._replace(state=moved.program.pack(split))

    def _placed(self, state: Buffers, report: Buffers) -> "Moment":
        return self.advanced(jax.device_put((state, report), self.program.layout.placement.split))
