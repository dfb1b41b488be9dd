"""What `import zoo_bridge` arranges for the whole process, without loading JAX."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MEMORY_SETTINGS = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
)

forked_after_jax = False
jax_preallocates = False  # it started before `prepare`, and the user has not chosen that


class _ImportWatcher:
    """A finder for `sys.meta_path`, which reports when certain modules have been imported."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ReportingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _ReportingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _WATCHER.waiting.pop(module.__name__, ()):
            callback(module)


_WATCHER = _ImportWatcher()


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback(module)` now, or else once somebody has imported that module."""
    if (module := sys.modules.get(name)) is not None:
        callback(module)
    elif callback not in (waiting := _WATCHER.waiting.setdefault(name, [])):
        waiting.append(callback)
        if _WATCHER not in sys.meta_path:
            sys.meta_path.insert(0, _WATCHER)


def _note_fork() -> None:
    global forked_after_jax
    forked_after_jax = _jax_has_started()


def _jax_has_started() -> bool:
    if "jax" not in sys.modules:
        return False
    from zoo_bridge._compat import has_started

    return has_started()


def prepare() -> None:
    global jax_preallocates
    # JAX would claim three quarters of a GPU at once, and leave too little for torch.
    if not any(name in os.environ for name in _MEMORY_SETTINGS):
        # JAX reads this only when it starts, which importing Pgx, Gymnax or JaxMARL makes it do.
        jax_preallocates = _jax_has_started()
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
