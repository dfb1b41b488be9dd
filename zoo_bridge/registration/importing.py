"""Acts on a package once it is imported, without being the one who imports it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def when_imported(package: str, action: Action) -> None:
    """Call `action(module)` now if `package` is imported, and else as soon as it is."""
    if (module := sys.modules.get(package)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _Finder(package, action))


class _Finder:
    """Leaves the finding to the finders behind it, and adds the action to their loader."""

    def __init__(self, package: str, action: Action) -> None:
        self._package, self._action = package, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._package:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, action: Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # leave no trace on the package
        self._loader.exec_module(module)
        self._action(module)
