"""A torch network as data: the calls that it makes, which JAX can run and a pool can store."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge._compat import is_tracer
from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.policies.sb3.operations import (
    OPERATIONS,
    RANDOM_OPERATIONS,
    Chance,
    Indexed,
    learning_linear,
)

CONSTANT = "constant."  # starts the names of weights that are neither parameters nor buffers
Call = tuple[str, tuple[Any, ...], tuple[tuple[str, Any], ...]]  # operation, arguments, keywords
Named = tuple[tuple[str, str], ...]


class UntranslatableError(UnsupportedError):
    """JAX cannot be trusted to do what torch does here. The message completes "because ..."."""


@dataclasses.dataclass(frozen=True)
class Graph:
    """Calls of `OPERATIONS` on a batch of one size, in order. It is hashable and equal by value.

    In an argument, "$name" is an input, "@name" a weight under its name in torch, "%3" the results
    of call 3, "%3.0" the first of them, and "=inf" a number that JSON cannot hold.

    Attributes:
        writes: The buffers that a run overwrites, such as running means, with their new values.
    """

    calls: tuple[Call, ...]
    outputs: Named
    writes: Named = ()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(**with_tuples(fields))

    def __call__(
        self,
        weights: Mapping[str, Array],
        inputs: Mapping[str, PyTree],
        chance: Chance | None = None,
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The outputs, which are NaN after an index that torch refuses, and the new buffers.

        Only a network that learns is given a `chance`.
        """
        operations = OPERATIONS if chance is None else OPERATIONS | {"linear": learning_linear}
        values = {f"${name}": value for name, value in inputs.items()}
        values |= {f"@{name}": value for name, value in weights.items()}
        valid = []

        def read(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(read, argument))
            if isinstance(argument, str) and argument.startswith(("$", "@", "%", "=")):
                return float(argument[1:]) if argument[0] == "=" else values[argument]
            return argument

        for index, (name, arguments, keywords) in enumerate(self.calls):
            if f"%{index}.0" in values:
                continue
            if chance is not None and (siblings := self._sibling_layers.get(index)):
                layers = [read(self.calls[one][1][1:]) for one in siblings]
                products = _as_one_product(operations["linear"], read(arguments[0]), layers)
                values.update(zip((f"%{one}.0" for one in siblings), products, strict=True))
                continue
            options = dict(read(keywords))
            if name in RANDOM_OPERATIONS and chance is not None:
                options["chance"] = chance._replace(key=jax.random.fold_in(chance.key, index))
            results = operations[name](*read(arguments), **options)
            if isinstance(results, Indexed):
                results, within = results
                valid.append(within)
            values[f"%{index}"] = results = jax.tree.leaves(results)
            values.update({f"%{index}.{place}": one for place, one in enumerate(results)})
        outputs = {name: read(value) for name, value in self.outputs}
        if valid:
            all_valid = jnp.stack(valid).all()
            outputs = jax.tree.map(lambda one: jnp.where(all_valid, one, jnp.nan), outputs)
        return outputs, {name: read(value) for name, value in self.writes}

    @property
    def is_random(self) -> bool:
        return any(name in RANDOM_OPERATIONS for name, _, _ in self.calls)

    def transposed(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The weights with the matrices of linear layers and LSTMs transposed.

        Held that way, they need no transposing at each move: in compiled code, XLA cancels the way
        back against the transposition in `linear`.
        """
        return {
            name: (one if is_tracer(one) else np.asarray(one)).T if name in self._matrices else one
            for name, one in weights.items()
        }

    @functools.cached_property
    def _matrices(self) -> frozenset[str]:
        read = [arguments[1] for name, arguments, _ in self.calls if name == "linear"]
        for name, arguments, _ in self.calls:
            if name == "unrolled_lstm":
                read += [matrix for layer in arguments[2] for matrix in layer[:2]]
        return frozenset(name[1:] for name in read if name.startswith("@"))

    @functools.cached_property
    def _sibling_layers(self) -> dict[int, list[int]]:
        """The calls of linear layers that read the same value, by the first of them.

        An actor's and a critic's first layers learn up to a quarter faster as one product.
        """
        readers = collections.defaultdict(list)
        for index, (name, arguments, _) in enumerate(self.calls):
            if name == "linear" and [str(part)[0] for part in arguments[1:]] == ["@", "@"]:
                readers[arguments[0]].append(index)
        return {calls[0]: calls for calls in readers.values() if len(calls) > 1}


def with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a hashable record, after JSON has made lists of its tuples."""

    def convert(value: Any) -> Any:
        return tuple(map(convert, value)) if type(value) in (list, tuple) else value

    return {name: convert(value) for name, value in fields.items()}


def _as_one_product(
    linear: Callable[..., Array], input: Array, layers: list[tuple[Array, Array]]
) -> list[Array]:
    matrices, biases = zip(*layers, strict=True)
    product = linear(input, jnp.concatenate(matrices))
    parts = jnp.split(product, np.cumsum([len(bias) for bias in biases])[:-1], axis=-1)
    return [part + bias for part, bias in zip(parts, biases, strict=True)]
