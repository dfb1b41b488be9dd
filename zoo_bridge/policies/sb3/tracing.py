"""From a torch module to a `Graph`, by running a copy once and recording its ATen operators.

At that level all spellings of a function are one, and the device makes no difference.
"""

import contextlib
import dataclasses
import enum
import io
import itertools
import math
import pickle
import random
import re
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from zoo_bridge.policies.sb3.graph import CONSTANT, Call, Graph, UntranslatableError
from zoo_bridge.policies.sb3.operations import OPERATIONS
from zoo_bridge.policies.sb3.training import LIBRARIES
from zoo_bridge.policies.torch_state import copy_modules

_RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_CASTS = {"to", "_to_copy", "type_as", "contiguous", "clone", "alias", "lift_fresh"}
_SYNONYMS = {"_unsafe_index": "index", "_index_put_impl": "index_put"}
_DROPOUTS = {"dropout": False, "feature_dropout": True}  # whether whole channels are dropped
_NOISES = {"rand", "rand_like", "randn", "randn_like"}
_OF_SHAPE_ONLY = re.compile(r"(zeros|ones|full|empty)_like|new_(zeros|ones|full|empty)")
# How a result is stored. Its dtype is recorded from the result itself.
_STORAGE_OPTIONS = {"dtype", "device", "layout", "memory_format", "pin_memory", "non_blocking"}
# These take a tensor's values to Python, or change its gradient, without an ATen operator.
_ESCAPES = {"numpy", "__array__", "tolist", "__dlpack__", "register_hook", "__set__"}
_LIBRARIES = ("torch.nn.", *LIBRARIES)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class _Origin(enum.IntEnum):
    """The most changeable thing that a value depends on."""

    CONSTANT = 0
    BUFFER = 1
    DATA = 2  # an input, a parameter or chance


@dataclasses.dataclass(frozen=True)
class _Value:
    reference: str
    origin: _Origin
    tensor: Tensor  # held, so that its id and its memory are not used again
    writes_seen: int = 0


Traced = tuple[Graph, dict[str, Tensor]]
Function = Callable[[Any, "Recorder"], Mapping[str, Tensor]]
_TRACED: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def trace(module: nn.Module, function: Function, key: Hashable = None) -> Traced:
    """What `function` computes with a copy of `module`, and the tensors that the graph names.

    The module's mode counts, and nothing in it is changed.

    Args:
        module: Parameters and buffers keep their names in it.
        function: Gets the copy and the recorder, whose `input` it calls for each of its inputs.
        key: Stands for the function and its inputs' shapes. With one, a module that is made of
            library layers is traced again only when it has changed.

    Raises:
        UntranslatableError: The graph would not do all that the function does.
    """
    _require_unhooked(module)
    fingerprint, known = _fingerprint(module), _TRACED.setdefault(module, {})
    if key is None or fingerprint is None:
        return _record(module, function)
    if known.get(key, [None])[0] != fingerprint:
        known[key] = fingerprint, _record(module, function)
    return known[key][1]


def is_stock(module: nn.Module) -> bool:
    """Whether it is made of library layers alone, with no code of the user's."""
    return _fingerprint(module) is not None


def _fingerprint(module: nn.Module) -> list[object] | None:
    """Each part's class, settings and tensors. None if one is a user's, which may do anything."""
    fingerprint: list[object] = []
    parts = []
    for name, part in module.named_modules(remove_duplicate=False):
        tensors = filter(torch.is_tensor, (*part._parameters.values(), *part._buffers.values()))
        fingerprint.append([name, *((id(one), one.shape) for one in tensors)])  # type: ignore[union-attr]
        parts += [part, *filter(None, [vars(part).get("action_dist")])]
    for part in parts:
        values = vars(part).values()
        if not type(part).__module__.startswith(_LIBRARIES) or any(map(_is_code, values)):
            return None
        settings = [one for one in values if isinstance(one, int | float | str | tuple)]
        fingerprint.append((type(part), settings))
    return fingerprint


def _is_code(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _record(module: nn.Module, function: Function) -> Traced:
    with explaining_failures():
        twin = copy_modules(module, "cpu")
        recorder, state = Recorder(twin, module), _python_state(twin)
        # Inference mode shows operators whole. Gradients are on so that `no_grad` shows too.
        with torch.inference_mode(), torch.enable_grad(), _plain_kernels():
            with _NoEscape(recorder), recorder:
                outputs = function(twin, recorder)
            traced = recorder.finish(outputs)
        after = _python_state(twin)
    changed = sorted(name for name in state | after if state.get(name) != after.get(name))
    if changed:
        raise UntranslatableError(f"it changes {changed[0]} as it runs")
    return traced


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    """Any error in a block that runs the user's network, or its graph, leaves the work to torch."""
    try:
        yield
    except UntranslatableError:
        raise
    except Exception as error:
        raise UntranslatableError(
            f"trying its network raised {type(error).__name__}: {str(error)[:200].rstrip('.')}"
        ) from error


def _require_unhooked(module: nn.Module) -> None:
    """A hook may do anything, and would not be called again."""
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
        raise UntranslatableError("torch has a hook on all modules")
    for name, part in module.named_modules():
        if any(getattr(part, hooks) for hooks in _HOOKS):
            raise UntranslatableError(f"{name or 'the policy'} has a hook")


class Recorder(TorchDispatchMode):
    """Notes each operator on the inputs, the weights and what comes of them."""

    def __init__(self, twin: nn.Module, original: nn.Module) -> None:
        super().__init__()
        self._twin, self._buffers = twin, dict(twin.named_buffers())
        self._tensors: dict[str, Tensor] = dict(original.named_parameters())
        self._tensors |= dict(original.named_buffers())
        self._originals = set(map(id, self._tensors.values()))
        self._calls: dict[Call, int] = {}  # a call that is made twice is there once
        self._values = {
            id(tensor): _Value(f"@{name}", origin, tensor)
            for origin, named in (
                (_Origin.DATA, twin.named_parameters()),
                (_Origin.BUFFER, self._buffers.items()),
            )
            for name, tensor in named
        }
        self._writes: dict[int, list[_Value]] = {}  # by the address of the memory, in order
        self._reads_buffers = False
        self._draws = itertools.count()

    def input(self, name: str, example: Tensor) -> Tensor:
        """A tensor that stands for the graph's input of this name."""
        tensor = example.clone()
        self.note("astype", [f"${name}", _dtype(tensor)], [tensor])
        return tensor

    def note(
        self,
        name: str,
        arguments: Sequence[Any],
        results: Sequence[Tensor],
        keywords: Mapping[str, Any] | None = None,
    ) -> None:
        """Record that an entry of `OPERATIONS` gave these results."""
        used: list[_Value] = []
        call = (
            name,
            self._encoded(arguments, used),
            self._encoded([*(keywords or {}).items()], used),
        )
        origin = max((value.origin for value in used), default=_Origin.DATA)
        dtypes = {value.tensor.dtype for value in used}
        index = self._index(call)
        for place, result in enumerate(results):
            reference = f"%{index}.{place}"
            # Torch and JAX promote types by different rules.
            if name != "astype" and dtypes | {result.dtype} != {torch.float32}:
                reference = self._single("astype", reference, _dtype(result))
            if not torch.is_grad_enabled() and result.is_floating_point():
                reference = self._single("detach", reference)
            seen = len(self._writes.get(_address(result), ()))
            self._values[id(result)] = _Value(reference, origin, result, seen)

    def is_traced(self, tensor: object) -> bool:
        if not isinstance(tensor, Tensor):
            return False
        if id(tensor) in self._originals:
            raise UntranslatableError("it reaches its weights from outside its own attributes")
        return id(tensor) in self._values or _address(tensor) in self._writes

    def same_value(self, left: object, right: Tensor) -> bool:
        """Whether `left` is `right`, perhaps reshaped, and has not been written to."""
        return (
            isinstance(left, Tensor)
            and (_address(left), left.numel()) == (_address(right), right.numel())
            and left.is_contiguous()
            and _address(left) not in self._writes
        )

    def source(self, tensor: Tensor) -> tuple[str, tuple[Any, ...]]:
        """The operation that gave the tensor its values, and its arguments."""
        calls, reference = list(self._calls), self._read(tensor).reference
        while reference[0] == "%":
            name, arguments, _ = calls[_call_of(reference)]
            if name not in ("astype", "reshape", "detach"):
                known = {value.reference: value.tensor for value in self._values.values()}
                return name, tuple(known.get(one, one) for one in arguments)
            reference = arguments[0]
        return "", ()

    def finish(self, outputs: Mapping[str, Tensor]) -> Traced:
        """The calls that the outputs and the buffers need, and the tensors that those name."""
        if any(_address(one) in self._writes for one in self._twin.parameters()):
            raise UntranslatableError("it changes a parameter as it runs")
        named = tuple((name, self._read(tensor).reference) for name, tensor in outputs.items())
        buffers = [(name, self._read(one).reference) for name, one in self._twin.named_buffers()]
        writes = tuple((name, value) for name, value in buffers if value != f"@{name}")
        if writes and self._reads_buffers:
            raise UntranslatableError("it takes the value of a buffer to Python")
        graph, renamed = _pruned(list(self._calls), named, writes)
        tensors = {new[1:]: self._tensors[old[1:]] for old, new in renamed.items() if old[0] == "@"}
        return graph, tensors | {name: self._tensors[name] for name, _ in writes}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, full_name = kwargs or {}, func.overloadpacket.__name__
        in_place = full_name.endswith("_") and not full_name.endswith("__")
        name = full_name.removesuffix("_") if in_place else full_name
        name = _SYNONYMS.get(name, name)
        traced = [one for one in jax.tree.leaves((args, kwargs)) if self.is_traced(one)]
        if name in _DROPOUTS or name in _NOISES:
            return self._draw(name, in_place, args)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not (traced or is_random) or _OF_SHAPE_ONLY.fullmatch(name):
            return func(*args, **kwargs)
        if name == "_nested_tensor_from_mask_left_aligned":  # only a transformer's fast path asks
            return False
        if name == "_local_scalar_dense":
            return self._to_python(args[0])
        call = _as_operation(name, func._overloadname, args)
        if call is None or "out" in kwargs:
            return self._taken_apart(func, args, kwargs)
        # Before the operator runs, since it may change them.
        arguments = self._frozen(call[1:])
        result = func(*args, **kwargs)
        if any(result is one for one in traced) and not in_place:
            return result
        results = jax.tree.leaves(result)
        keywords = {
            key: value
            for key, value in kwargs.items()
            if key not in _STORAGE_OPTIONS and value is not None
        }
        if call[0] in ("reshape", "expand"):
            arguments.append(tuple(result.shape))
        elif call[0] == "astype":
            arguments, keywords = [*arguments, _dtype(result)], {}
        elif name.startswith("adaptive_max_pool"):
            results = results[:1]
            self._values[id(result[1])] = _Value("$pooling indices", _Origin.DATA, result[1])
        written = [args[0]] if in_place and torch.Tag.inplace_view not in func.tags else []
        if name == "batch_norm" and args[5] and args[3] is not None:
            written = list(args[3:5])
            results += written
        self.note(call[0], arguments, results, keywords)
        for tensor in written:
            self._written(tensor)
        return result

    def _taken_apart(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self:
            result = func.decompose(*args, **kwargs)
            if result is NotImplemented and func in decomposition_table:
                with contextlib.suppress(RecursionError, UntranslatableError):
                    result = decomposition_table[func](*args, **kwargs)
        if result is NotImplemented:
            raise UntranslatableError(f"it calls torch's {func.overloadpacket.__name__}")
        return result

    def _draw(self, name: str, in_place: bool, args: Sequence[Any]) -> Tensor:
        """It is not run, since that would draw from the user's generator."""
        if name in _NOISES:
            result = torch.full(args[0].shape if name.endswith("_like") else args[0], 0.5)
            arguments: list[object] = [tuple(result.shape)]
            name = name.removesuffix("_like")
        else:
            input, p, training = args
            if not training or not p:
                return input
            result = input if in_place else input.clone()
            name, arguments = "dropout", [input, p, _DROPOUTS[name]]
        # The keyword keeps two equal draws apart. The graph replaces it.
        self.note(name, arguments, [result], {"chance": next(self._draws)})
        self._values[id(result)] = dataclasses.replace(
            self._values[id(result)], origin=_Origin.DATA
        )
        if in_place:
            self._written(result)
        return result

    def _to_python(self, tensor: Tensor) -> object:
        if self._read(tensor).origin is _Origin.DATA:
            raise UntranslatableError("it takes a tensor's value to Python, as `if` and `item` do")
        self._reads_buffers = True
        return tensor.item()

    def _written(self, tensor: Tensor) -> None:
        writes = self._writes.setdefault(_address(tensor), [])
        writes.append(self._values[id(tensor)])
        self._values[id(tensor)] = dataclasses.replace(writes[-1], writes_seen=len(writes))

    def _read(self, tensor: Tensor) -> _Value:
        """The tensor's value now, after all that was written to its memory through other views."""
        value = self._values.get(id(tensor)) or self._constant(tensor)
        for write in self._writes.get(_address(tensor), [])[value.writes_seen :]:
            reference, layouts = write.reference, (_layout(tensor), _layout(write.tensor))
            if (tensor.shape, layouts[0]) != (write.tensor.shape, layouts[1]):
                parts = value.reference, layouts[0], write.reference, layouts[1]
                reference = self._single("overwritten", *parts)
            value = _Value(reference, max(value.origin, write.origin), tensor)
        return value

    def _constant(self, tensor: Tensor) -> _Value:
        if tensor.requires_grad:
            raise UntranslatableError("it uses a tensor that has a gradient and is no parameter")
        name = f"{CONSTANT}{len(self._tensors)}"
        self._tensors[name] = tensor.clone()
        return _Value(f"@{name}", _Origin.CONSTANT, tensor)

    def _frozen(self, arguments: Sequence[Any]) -> list[Any]:
        return jax.tree.map(
            lambda one: self._read(one) if isinstance(one, Tensor) else one, list(arguments)
        )

    def _encoded(self, argument: object, used: list[_Value]) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(self._encoded(part, used) for part in argument)
        if isinstance(argument, Tensor | _Value):
            used.append(self._read(argument) if isinstance(argument, Tensor) else argument)
            return used[-1].reference
        if isinstance(argument, float) and not math.isfinite(argument):
            return f"={argument}"
        if isinstance(argument, torch.dtype):
            return None
        if argument is None or isinstance(argument, int | float | str):
            return argument
        raise UntranslatableError(f"it passes {argument!r} to a torch function")

    def _index(self, call: Call) -> int:
        return self._calls.setdefault(call, len(self._calls))

    def _single(self, name: str, *arguments: Any) -> str:
        return f"%{self._index((name, arguments, ()))}.0"


def _as_operation(name: str, overload: str, args: Sequence[Any]) -> list[Any] | None:
    """The name of an entry of `OPERATIONS` and its arguments, or None if there is none for it."""
    if name in _CASTS:
        return ["astype", args[0]]
    if name in _RESHAPES and overload != "dtype":
        return ["reshape", args[0]]
    if name in ("expand", "copy", "fill", "zero"):
        return ["expand", args[0] if name == "expand" else (*args, 0)[1]]
    if name in ("max", "min") and overload != "dim":
        return [f"a{name}" if len(args) == 1 else f"{name}imum", *args]
    if name in ("var", "std") and overload != "correction":
        return None
    if name == "index" and any(one is not None and one.dtype == torch.bool for one in args[1]):
        raise UntranslatableError("it picks values by a mask, so its shapes depend on the data")
    if name == "one_hot" and (*args, -1)[1] < 0:
        raise UntranslatableError("its one_hot has no num_classes")
    return [name, *args] if name in OPERATIONS else None


def _pruned(calls: Sequence[Call], outputs: Any, writes: Any) -> tuple[Graph, dict[str, str]]:
    """The graph of only the calls that are needed, and the new form of each reference in it."""
    needed = set(_references((outputs, writes)))
    kept = {_call_of(one) for one in needed if one[0] == "%"}
    for index in reversed(range(len(calls))):
        if index in kept:
            needed.update(found := list(_references(calls[index])))
            kept.update(_call_of(one) for one in found if one[0] == "%")
    places = {old: new for new, old in enumerate(sorted(kept))}
    renamed = {one: one for one in sorted(needed)}
    renamed |= {
        one: f"%{places[_call_of(one)]}.{one.partition('.')[2]}" for one in needed if one[0] == "%"
    }
    constants = sorted(
        (one for one in needed if one.startswith(f"@{CONSTANT}")), key=lambda x: (len(x), x)
    )
    renamed |= {one: f"@{CONSTANT}{number}" for number, one in enumerate(constants)}
    parts = tuple(calls[index] for index in places), outputs, writes
    return Graph(*jax.tree.map(lambda one: renamed.get(one, one), parts)), renamed


def _references(tree: Any) -> Iterator[str]:
    return (one for one in jax.tree.leaves(tree) if str(one).startswith(("@", "%")))


def _call_of(reference: str) -> int:
    return int(reference[1:].partition(".")[0])


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _layout(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    return tensor.stride(), int(tensor.storage_offset())


def _dtype(tensor: Tensor) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return {"int64": "int32", "float64": "float32"}.get(name, name)


class _NoEscape(TorchFunctionMode):
    """Refuses what the recorder would miss. It also keeps attention off torch's fused kernels."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in _ESCAPES and self._recorder.is_traced(args[0]):
            doing = (
                "sets an attribute of"
                if func.__name__ == "__set__"
                else f"calls {func.__name__} on"
            )
            raise UntranslatableError(f"it {doing} a tensor")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _plain_kernels() -> Iterator[None]:
    """Attention and LSTMs as the ordinary operators that they are made of."""
    before = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mkldnn.enabled = before


def _python_state(module: nn.Module) -> dict[str, bytes]:
    """What a network can change without torch's knowledge, such as a counter, by its name."""
    ignored = vars(nn.Module()).keys() | {"observation_space", "action_space", "action_dist"}
    found: dict[str, object] = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in ignored
    }
    found["Python's random generator"] = hash(random.getstate())
    found["NumPy's random generator"] = np.random.get_state()
    state = {}
    for name, value in found.items():
        _ByIdentity(file := io.BytesIO()).dump(value)
        state[name] = file.getvalue()
    return state


class _ByIdentity(pickle.Pickler):
    """Pickles data by value, and code and torch's objects by identity."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # else equal values could give other bytes

    def persistent_id(self, value: object) -> int | None:
        code = type | types.FunctionType | types.ModuleType | weakref.ref
        return id(value) if isinstance(value, Tensor | nn.Module | code) else None
