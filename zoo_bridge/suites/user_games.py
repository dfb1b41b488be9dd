"""Imports a user's own game, which is named as `file.py:Name` or `package.module:Name`."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import jax

from zoo_bridge._compat import used_inputs
from zoo_bridge.core.errors import InvalidArgumentError, ZooBridgeError, unknown_id
from zoo_bridge.suites._foreign import limits
from zoo_bridge.suites._foreign.env import idle_actions
from zoo_bridge.suites._foreign.upstream import keyword_names, silenced


def is_import_path(text: str) -> bool:
    """Whether the text has the form `file.py:Name` or `package.module:Name`.

    Examples:
        >>> [is_import_path(text) for text in (r"C:\\games\\meet.py:Meet", "lab.games:meet")]
        [True, True]
        >>> [is_import_path(text) for text in (r"C:\\runs\\meet", "suite/maze:small")]
        [False, False]
    """
    where, _, name = os.path.splitdrive(text)[1].rpartition(":")
    is_module = all(part.isidentifier() for part in where.split("."))
    return name.isidentifier() and (where.endswith(".py") or is_module)


def find(import_path: str) -> object:
    """Import what the path names.

    Raises:
        InvalidArgumentError: The import fails.
        UnknownIdError: The module has nothing of that name.
    """
    where, _, name = import_path.rpartition(":")
    module = _import(where)
    if not hasattr(module, name):
        members = vars(module).items()
        own = [key for key, one in members if getattr(one, "__module__", None) == module.__name__]
        raise unknown_id(f"class or function in {where} named", name, own)
    return getattr(module, name)


def build(
    import_path: str, factory: Any, options: Mapping[str, Any], max_cycles: int | None
) -> object:
    """Call a class or a factory with the options. Any other object is taken as it is.

    Raises:
        InvalidArgumentError: The call fails, or an option is not one of its own.
    """
    if not callable(factory):
        if options:
            raise InvalidArgumentError(f"{import_path} is built already, so it takes no options.")
        return factory
    if max_cycles is not None and "max_cycles" in keyword_names(factory):
        options = {**options, "max_cycles": max_cycles}
    if problem := _problem_with(options, factory):
        known = list(dict.fromkeys([*keyword_names(factory), "max_cycles"]))
        raise InvalidArgumentError(f"{import_path}: {problem}. Its options are {known}.")
    try:
        return factory(**options)
    except ZooBridgeError:
        raise
    except Exception as error:
        file = getattr(inspect.getmodule(factory), "__file__", None)
        raise InvalidArgumentError(
            f"{import_path} cannot be built: {_cause(error, file)}. Check its code and its options."
        ) from error


def require_no_earlier_limit(game: Any, max_cycles: int) -> None:
    """Refuse a game that cuts its episodes off by itself before `max_cycles` could."""
    in_python = hasattr(game, "_truncated_after")
    own = game._truncated_after if in_python else game.time_limit
    own = own or limits.declared_limit(game.upstream or game)
    if own is None or own >= max_cycles:
        return
    if not in_python:
        key, idle = limits.any_key(), idle_actions(game)
        state = jax.eval_shape(game.reset, key)[0]
        # A game that never truncates has a longest episode by its rules, which no limit could move.
        if not any(used_inputs(lambda state: game.step(state, idle, key)[1].truncated, state)):
            return
    raise InvalidArgumentError(
        f"max_cycles={max_cycles} cannot take effect, because {game.name} has a limit of {own} "
        "steps. Raise that with the game's own option, or give its class or factory a parameter "
        "max_cycles."
    )


def _problem_with(options: Mapping[str, Any], factory: Callable[..., object]) -> str | None:
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        return str(error)
    except ValueError:  # it has no signature, so the call must tell
        return None
    for name in options.keys() - keyword_names(factory):
        if _drops(factory, options, name):
            return f"it takes the option {name!r} into its ** arguments, and never uses it"
    return None


class _Probe:
    """The value of an option that fails on any use."""

    def _fail(self, *args: object) -> Any:
        raise TypeError("The option is used.")

    __bool__ = __eq__ = __hash__ = __repr__ = __getattribute__ = _fail


def _drops(factory: Callable[..., object], options: Mapping[str, Any], name: str) -> bool:
    """Whether `factory` builds its game without reading or keeping the option `name`."""
    probe = _Probe()
    kept = weakref.ref(probe)
    try:
        with silenced():
            game = factory(**{**options, name: probe})
    except Exception:  # the game's own code can raise anything
        return False
    del probe
    return game is not None and kept() is None


def _import(where: str) -> ModuleType:
    file = Path(where).expanduser().resolve() if where.endswith(".py") else None
    if file is not None and not file.is_file():
        raise InvalidArgumentError(f"There is no file {where}. Give its path from {os.getcwd()}.")
    if file is None and os.getcwd() not in sys.path:  # a console script, unlike `python -m`
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    # So that a command which fails leaves no __pycache__ behind.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(where) if file is None else _import_file(file)
    except (Exception, SystemExit) as error:
        check = f"python {where}" if file else f"python -c 'import {where}'"
        raise InvalidArgumentError(
            f"{where} cannot be imported: {_cause(error, file)}. Make `{check}` work first."
        ) from error
    finally:
        sys.dont_write_bytecode = before


def _import_file(file: Path) -> ModuleType:
    """As `python file.py` would run it, with its folder first on the path, but as a module."""
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    name = file.stem
    if not name.isidentifier() or (name in sys.modules and _file_of(sys.modules[name]) != file):
        name = f"game_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    known = set(sys.modules) - {name}
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    # An executor's workers have neither this file nor its siblings.
    for new in sys.modules.keys() - known:
        found = _file_of(sys.modules[new])
        if found in (file, file.parent / f"{new}.py", file.parent / new / "__init__.py"):
            cloudpickle.register_pickle_by_value(sys.modules[new])
    return sys.modules[name]


def _file_of(module: ModuleType) -> Path | None:
    file = inspect.getattr_static(module, "__file__", None)
    return Path(file).resolve() if isinstance(file, str) else None


def _cause(error: BaseException, file: str | Path | None) -> str:
    """The error, with the last line of the user's file that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(file)]
    place = f" (line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {str(error)[:300].rstrip('.')}{place}"
