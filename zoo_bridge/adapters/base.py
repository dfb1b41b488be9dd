"""What every adapter offers beside its consumer's API."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from zoo_bridge.adapters.window import Window
from zoo_bridge.core import Env
from zoo_bridge.core.env import Statistics
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, UnsupportedError
from zoo_bridge.core.node import PyTree
from zoo_bridge.runner import Runner, saving

RENDER_MODES = ("human", "rgb_array")
Method = TypeVar("Method", bound=Callable[..., Any])


def all_or_nothing(method: Method) -> Method:
    """Undo a call that does not return, as on Ctrl-C. It must rebind attributes, not edit them."""

    @functools.wraps(method)
    def call(self: "Adapter", *args: Any, **kwargs: Any) -> Any:
        own, runners = vars(self).copy(), vars(self._runner).copy()
        try:
            return method(self, *args, **kwargs)
        except BaseException:
            vars(self).update(own)
            vars(self._runner).update(runners)
            raise

    return call  # type: ignore[return-value]


class Adapter:
    """The methods that all adapters share."""

    render_mode: str | None
    metadata: dict[str, Any]
    # The attributes that change as games are played.
    _HOST_STATE: tuple[str, ...] = ()

    def _attach(self, runner: Runner, render_mode: str | None, strict: bool) -> None:
        game = runner.env
        if render_mode not in (None, *RENDER_MODES):
            raise InvalidArgumentError(
                f"render_mode must be None or one of {RENDER_MODES}, not {render_mode!r}."
            )
        if render_mode is not None and not game.can_render:
            raise UnsupportedError(f"{game.name} cannot draw itself. Leave render_mode unset.")
        self._runner = runner
        self._strict = strict
        self._window = Window(game.name, game.render_fps) if render_mode == "human" else None
        self.render_mode = render_mode
        self.metadata = {
            "name": game.name,
            "render_modes": list(RENDER_MODES) if game.can_render else [],
            "render_fps": game.render_fps,
        }

    @property
    def game(self) -> Env:
        """The `zb.Env` stack that this adapter runs."""
        return self._runner.env

    def get_state(self) -> dict[str, Any]:
        """All that it takes to go on from here: games, keys, statistics and running opponents.

        The result holds builtins and NumPy arrays only, and later steps do not change it.
        """
        return saving.versioned(
            adapter=type(self).__name__,
            runner=self._runner.saved(),
            host={name: copy.deepcopy(getattr(self, name)) for name in self._HOST_STATE},
        )

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on, bit for bit, from the `get_state()` of an adapter that was built like this one.

        An opponent that its pool no longer holds is unpickled, so trust the state as a pickle.
        """
        saving.require_version(state)
        if state["host"].keys() != set(self._HOST_STATE):
            raise IncompatibleError(
                f"The state is that of a {state['adapter']}, and this is a {type(self).__name__}."
            )
        host = copy.deepcopy(state["host"])
        self._runner.restore(state["runner"])
        vars(self).update(host)

    def get_statistics(self) -> dict[str, PyTree]:
        """The running statistics of the stack's wrappers, as NumPy arrays."""
        return self._runner.statistics()

    def set_statistics(
        self, statistics: Statistics | None = None, *, frozen: bool | None = None
    ) -> None:
        """Load statistics (default: the current ones), which then outlive seeded resets too.

        `frozen=True` stops their updates, and `frozen=False` resumes them.
        """
        self._runner.set_statistics(statistics, frozen)

    def set_params(self, params: PyTree) -> None:
        """Change the game's parameters from the next step on, without a recompile."""
        self._runner.change_env(lambda game: game.with_params(params))

    def pin(
        self, opponent: Any = None, seat: str | None = None, copies: Iterable[int] | None = None
    ) -> None:
        """Fix the opponent or the learner's seat, from the next episode of `copies` (default: all).

        What is left as None is drawn again as usual.
        """
        if copies is not None:
            copies = list(copies)
            if not set(copies) <= set(range(self._runner.copies)):
                raise InvalidArgumentError(
                    f"copies must be indices below {self._runner.copies}, not {copies}."
                )
        self._runner.change_env(lambda game: game.pinned(opponent, seat, copies))

    def _shown(self, info: dict[str, Any]) -> dict[str, Any]:
        hidden = self.game.annotated_info
        return {key: value for key, value in info.items() if key not in hidden} if hidden else info

    def _frames(self, count: int) -> list[np.ndarray]:
        """A picture of each of the first `count` copies."""
        states = self._runner.game_states("render")
        return [
            self.game.render(jax.tree.map(lambda leaf, index=index: leaf[index], states))
            for index in range(count)
        ]

    def _show(self) -> None:
        if self._window is not None:
            self._window.show(self._frames(1)[0])

    def _render_first(self) -> np.ndarray | None:
        self._show()
        return self._frames(1)[0] if self.render_mode == "rgb_array" else None

    def _release(self) -> None:
        if self._window is not None:
            self._window.close()
        self._runner.close()
