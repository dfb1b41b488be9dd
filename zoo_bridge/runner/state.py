"""What a runner holds between two calls."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import numpy as np

from zoo_bridge.core import Env, PyTree, Statistics
from zoo_bridge.core.batching import over_copies
from zoo_bridge.core.node import STORED_KEYS, stored_as
from zoo_bridge.runner.batch import CopyState
from zoo_bridge.runner.program import Buffers, Layout, Program
from zoo_bridge.storage import pytrees


class RunnerState(NamedTuple):
    """Everything on the device, replaced as a whole so that an interruption cannot split it."""

    env: Env
    leaves: Buffers  # those of `env`
    program: Program
    copies: Buffers  # a packed `CopyState`; empty before the first reset
    output: Buffers  # the latest `StepOutput`, likewise

    @classmethod
    def unstarted(cls, env: Env, layout: Layout) -> Self:
        leaves = jax.device_put(jax.tree.leaves(env), layout.placement.shared)
        return cls(env, leaves, Program.of(env, layout), [], [])

    def with_buffers(self, buffers: tuple[Buffers, Buffers]) -> "RunnerState":
        return RunnerState(self.env, self.leaves, self.program, *buffers)

    def blank(self) -> "RunnerState":
        """With zeros for the first reset to overwrite."""
        return self._placed(
            *pytrees.zeros([self.program.copies.shapes, self.program.output.shapes])
        )

    def arrays(self) -> dict[str, PyTree]:
        """The copies and their latest output, as they are saved."""
        output = self.program.output.view(self.output)
        return {"copies": pytrees.as_dicts(self.on_host()), "output": pytrees.as_dicts(output)}

    def with_arrays(self, arrays: Mapping[str, PyTree]) -> "RunnerState":
        """With what `arrays` gave, here or in another process."""
        copies, output = (
            packing.pack_on_host(pytrees.fitted(packing.template, arrays[name]))
            for name, packing in (("copies", self.program.copies), ("output", self.program.output))
        )
        return self._placed(copies, output)

    def on_host(self) -> CopyState:
        """The copies' states. Large arrays stay on the device until they are read."""
        words, *loose = self.copies
        return self.program.copies.unpack([np.asarray(words), *loose])

    def on_one_device(self) -> CopyState:
        first = self.program.layout.placement.devices[0]
        return jax.device_put(self.program.unpack(self.copies), first)

    def synced(self) -> "RunnerState":
        """With the pools that the environment follows as they are now."""
        if not self.env.outdated:
            return self
        return self.with_env(self.env.refreshed(self.on_host().game if self.copies else None))

    def with_env(self, env: Env) -> "RunnerState":
        """The same games in another `env`. Only arrays that are new go to the device."""
        layout = self.program.layout
        program = self.program if self.program.runs(env) else Program.of(env, layout)
        placed = dict(zip(map(id, jax.tree.leaves(self.env)), self.leaves, strict=True))
        leaves = [placed.get(id(leaf), leaf) for leaf in jax.tree.leaves(env)]
        leaves = jax.device_put(leaves, layout.placement.shared)
        moved = RunnerState(env, leaves, program, self.copies, self.output)
        if not self.copies or program.copies.fits(self.program.copies):
            return moved
        # A new kind of opponent may bring a new kind of hidden state, which no game uses yet.
        return moved.with_arrays(self.arrays())

    def with_statistics(self, statistics: Statistics, frozen: bool | None) -> "RunnerState":
        moved = self.with_env(self.env.with_statistics(statistics, frozen))
        if not moved.copies:
            return moved
        copies = moved.on_one_device()
        games = over_copies(lambda game: moved.env.load_statistics(game, statistics))(copies.game)
        split = jax.device_put(copies._replace(game=games), self.program.layout.placement.split)
        return moved._replace(copies=moved.program.pack(split))

    def _placed(self, copies: list[np.ndarray], output: list[np.ndarray]) -> "RunnerState":
        split = self.program.layout.placement.split
        return self.with_buffers(jax.device_put((copies, output), split))


@stored_as("needs_entropy", "ever_seeded", "just_seeded")
class Seeding(NamedTuple):
    """Whether a reset without a seed goes on in the copies' streams, or starts fresh ones."""

    needs_entropy: bool = True
    ever_seeded: bool = False
    just_seeded: bool = False  # a single copy, with nothing played since

    def saved(self) -> dict[str, bool]:
        return dict(zip(STORED_KEYS[Seeding], self, strict=True))

    @classmethod
    def restored(cls, saved: Mapping[str, bool]) -> Self:
        return cls(*(saved[key] for key in STORED_KEYS[cls]))

    def after_reset(self, seeded: np.ndarray, chosen: np.ndarray) -> "Seeding":
        given = bool(seeded.any())
        return Seeding(
            self.needs_entropy and not chosen.all(),
            self.ever_seeded or given,
            given and len(chosen) == 1,
        )

    def of_clone(self) -> "Seeding":
        """A clone that steps first resumes a run. One that resets first may be one of many.

        SuperSuit fills a vector with clones, often of an environment that was just seeded, and
        they must not all play the same games.
        """
        return self._replace(needs_entropy=self.just_seeded or not self.ever_seeded)
