"""Jumanji: puzzles, packing and routing, for one agent or a team."""

import contextlib
from typing import Any

import jumanji
import numpy as np
from jumanji import registration, wrappers

from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, MissingExtraError
from zoo_bridge.suites._foreign import (
    building,
    check_options,
    in_working_precision,
    keyword_names,
    layers,
    with_counts,
    with_limit,
)
from zoo_bridge.suites.jumanji.env import JumanjiEnv
from zoo_bridge.suites.jumanji.teams import JumanjiTeamEnv, layout_of

__all__ = ["env_ids", "make", "wrap"]

_DRIVERS = (wrappers.AutoResetWrapper, wrappers.VmapAutoResetWrapper, wrappers.VmapWrapper)


def env_ids() -> list[str]:
    """Jumanji's ids, those added with `jumanji.register` included."""
    return sorted(jumanji.registered_environments())


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env:
    """The game `name`. Options are the arguments of its class."""
    game = f"jumanji/{name}"
    kind = registration.load(registration._REGISTRY[name].entry_point)
    accepted = keyword_names(kind)
    check_options(game, options, accepted)
    if "time_limit" in accepted:
        options = with_limit(options, "time_limit", max_cycles)
    options = with_counts(options, kind)
    if name == "Sokoban-v0" and options.get("generator") is None:
        _require_boxoban()
    with building(game, options), contextlib.ExitStack() as afterwards:
        if name == "MMST-v0":  # its viewer seeds NumPy's global generator, which learners use
            afterwards.callback(np.random.set_state, np.random.get_state())
        return in_working_precision(lambda: _translated(jumanji.make(name, **options)))


def wrap(upstream: object) -> Env | None:
    """The `Env` for any `jumanji.Environment` that plays one copy and one episode at a time."""
    if not isinstance(upstream, jumanji.Environment):
        return None
    return in_working_precision(lambda: _translated(upstream))


def _translated(upstream: jumanji.Environment) -> Env:
    for layer in layers(upstream):
        if isinstance(layer, _DRIVERS):
            raise IncompatibleError(
                f"This stack holds Jumanji's {type(layer).__name__}, but zoo_bridge batches and "
                "resets by itself. Pass the environment without it, such as env.unwrapped; in "
                "pure JAX, add zb.wrappers.AutoReset and zb.wrappers.VecEnv."
            )
    layout = layout_of(upstream)
    env = JumanjiEnv(upstream) if layout is None else JumanjiTeamEnv(upstream, layout)
    env.find_limit()
    return env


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
