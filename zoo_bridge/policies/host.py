"""Policies that cannot be compiled, and so play in Python between the parts of a step."""

import contextlib
import inspect
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import InvalidArgumentError, OpponentError, UnsupportedError
from zoo_bridge.core.spaces import device_dtype, map_space, placeholder
from zoo_bridge.policies.base import Policy
from zoo_bridge.policies.torch_state import as_array, frozen_copy, torch_modules

_global_generators = threading.RLock()
_already_told: set[str] = set()


class HostPolicyWarning(UserWarning):
    """An opponent plays in Python, which is slower than inside the compiled step."""


class HostPolicy(Policy):
    """A policy from any Python function, which gets NumPy arrays.

    Args:
        function: `function(observation, mask, rng) -> action`, where `rng` is a NumPy generator.
            It may leave out `rng`, or `mask` and `rng`. With `memory`, it is
            `function(memory, observation, mask, rng) -> (memory, action)`.
        batched: The function takes all decisions that are due at once, along a leading axis.
        memory: The hidden state at the start of an episode, as a pytree of arrays.
        reads_state: `observation` is a `StateObservation`, which has the game's state too.

    Warns:
        HostPolicyWarning: Once for each function, since this is slower than a `JaxPolicy`.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        *,
        batched: bool = False,
        memory: PyTree = None,
        reads_state: bool = False,
    ) -> None:
        self.batched, self.reads_state = batched, reads_state
        self._argument_count = _argument_count(function, bool(jax.tree.leaves(memory)))
        name = getattr(function, "__qualname__", type(function).__qualname__)
        self._adopt(frozen_copy(function), memory, f"The Python policy {name}")

    def _adopt(self, player: Any, memory: PyTree, subject: str) -> None:
        self.player = player
        self.memory = () if memory is None else jax.tree.map(_as_on_device, memory)
        self.game_spaces: tuple[Space, Space] | None = None
        if subject not in _already_told:
            _already_told.add(subject)
            warnings.warn(
                f"{subject} plays on the host, which is slower than the compiled step.",
                HostPolicyWarning,
                stacklevel=3,
            )

    def fitted(self, observation_space: Space, action_space: Space) -> "HostPolicy":
        return self.replace(game_spaces=(observation_space, action_space))

    def initial_memory(self) -> PyTree:
        return self.memory

    def decide(
        self, memory: PyTree, observations: PyTree, masks: np.ndarray | None, seeds: np.ndarray
    ) -> tuple[PyTree, PyTree]:
        """Choose N actions on the host. All arrays are NumPy's, with a leading axis of N.

        The global generators of Python, NumPy and torch are seeded for the call and then put back.

        Args:
            memory: The hidden states.
            observations: The observations.
            masks: The action masks, bool `[N, actions]`, or None where the game has none.
            seeds: uint32 `[N]`.

        Returns:
            The next hidden states, and the actions in the dtype of the action space.

        Raises:
            OpponentError: If the function's result does not have the form of an action.
        """
        # Copies, since what JAX hands to a callback is read-only.
        memory, observations, masks, seeds = jax.tree.map(
            np.array, (memory, observations, masks, seeds)
        )
        space = self._action_space(masks)
        with _seeded_globals(seeds):
            memory, actions = self._decide(memory, observations, masks, seeds)
        memory = jax.tree.map(
            lambda like, new: np.asarray(new, like.dtype).reshape(len(seeds), *like.shape),
            self.initial_memory(),
            memory,
        )
        return memory, map_space(
            lambda leaf, part: _checked(leaf, part, len(seeds)), space, actions
        )

    def step(
        self, memory: PyTree, observation: PyTree, mask: Array | None, key: Array
    ) -> tuple[PyTree, PyTree]:
        def call(*arguments: PyTree) -> PyTree:
            batch = arguments[-1].shape  # the axes of every vmap around this step
            count = int(np.prod(batch))
            flat = jax.tree.map(
                lambda x: np.asarray(x).reshape(count, *x.shape[len(batch) :]), arguments
            )
            return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), self.decide(*flat))

        mask = None if mask is None else jnp.asarray(mask, bool)
        like = self.initial_memory(), placeholder(self._action_space(mask))
        seed = jax.random.bits(key, (), jnp.uint32)
        return jax.pure_callback(
            call, like, memory, observation, mask, seed, vmap_method="broadcast_all"
        )

    def _action_space(self, mask: PyTree) -> Space:
        if self.game_spaces is not None:
            return self.game_spaces[1]
        if mask is None:
            raise InvalidArgumentError(
                "Without an action mask, a HostPolicy needs to know the actions. "
                "Use policy.fitted(observation_space, action_space), or add it to a Population."
            )
        return Discrete(mask.shape[-1])

    def _decide(
        self, memory: PyTree, observations: PyTree, masks: np.ndarray | None, seeds: np.ndarray
    ) -> tuple[PyTree, PyTree]:
        if self.batched:
            return self._call(memory, observations, masks, seeds)
        rows = [
            self._call(*jax.tree.map(lambda x: x[row], (memory, observations, masks, seeds)))  # noqa: B023
            for row in range(len(seeds))
        ]
        memories, actions = zip(*rows, strict=True)
        return (
            jax.tree.map(lambda _, *parts: np.stack(parts), self.memory, *memories),
            map_space(_stack_actions, self._action_space(masks), *actions),
        )

    def _call(
        self, memory: PyTree, observation: PyTree, mask: np.ndarray | None, seed: np.ndarray
    ) -> PyTree:
        arguments = (observation, mask)[: self._argument_count]
        if self._argument_count == 3:
            arguments = (*arguments, np.random.default_rng(seed))
        if jax.tree.leaves(self.memory):
            return self.player(memory, *arguments)
        return memory, self.player(*arguments)


def _as_on_device(value: ArrayLike) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _argument_count(function: Callable[..., PyTree], remembers: bool) -> int:
    """How many of the observation, the mask and the generator the function asks for."""
    try:
        parameters = list(
            inspect.signature(getattr(function, "forward", function)).parameters.values()
        )
    except (TypeError, ValueError):
        parameters = []
    wanted = 0
    for parameter in parameters[remembers:]:
        if parameter.kind is parameter.VAR_POSITIONAL:
            return 3
        named = "mask" in parameter.name or parameter.name == "rng"
        if parameter.kind > parameter.VAR_POSITIONAL or not (
            parameter.default is parameter.empty or named
        ):
            break
        wanted += 1
    if not 1 <= wanted <= 3:
        raise InvalidArgumentError(
            f"A Python policy is a function of (observation, mask, rng), of which the last two "
            f"are optional; {function!r} is not. For apply(params, observation, mask, key), use "
            "JaxPolicy(apply, params)."
        )
    return wanted


def _stack_actions(space: Space, *actions: object) -> np.ndarray:
    return np.concatenate([_checked(space, action, 1) for action in actions])


def _checked(space: Space, actions: object, count: int) -> np.ndarray:
    """`count` actions in the space's shape and dtype. The cast must not hide a wrong value."""
    array, shape = as_array(actions), space.shape or ()
    if array.dtype.kind in "biuf" and array.size == count * np.prod(shape):
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(device_dtype(space))
        if np.isfinite(cast).all() if cast.dtype.kind == "f" else (cast == array).all():
            return cast.reshape(count, *shape)
    raise OpponentError(f"The policy returned {actions!r} for {count} action(s) in {space}.")


@contextlib.contextmanager
def _seeded_globals(seeds: np.ndarray) -> Iterator[None]:
    # NumPy and torch share an algorithm, so one seed would give both the same bits.
    own_seeds = np.random.SeedSequence(seeds).generate_state(3).tolist()
    generators: list[tuple[Any, Any, Any]] = [
        (random.getstate, random.seed, random.setstate),
        (np.random.get_state, np.random.seed, np.random.set_state),
    ]
    if (torch := sys.modules.get("torch")) is not None:
        cpu = torch.default_generator
        generators.append((cpu.get_state, cpu.manual_seed, cpu.set_state))
    with _global_generators, contextlib.ExitStack() as restore:
        for (get_state, set_seed, set_state), seed in zip(generators, own_seeds, strict=False):
            restore.callback(set_state, get_state())
            set_seed(seed)
        yield


class MalibPolicy(HostPolicy):
    """A policy with MALib's interface, played on the host.

    Args:
        policy: An object with `compute_action(observation, act_mask, evaluate, hidden_state)`. It
            gets a batch, as float32 tensors if it holds torch modules, and returns the actions or a
            tuple that starts with them. A recurrent one has `get_initial_state(batch_size)`, with
            the batch on the leading axis, and returns its next hidden state last.
        evaluate: Passed on to `compute_action`.
    """

    def __init__(self, policy: Any, *, evaluate: bool = False) -> None:
        if not callable(getattr(policy, "compute_action", None)):
            raise InvalidArgumentError(f"{policy!r} has no method compute_action.")
        self.evaluate = evaluate
        state = policy.get_initial_state(1) if hasattr(policy, "get_initial_state") else None
        memory = jax.tree.map(lambda part: as_array(part)[0], state)
        self._adopt(frozen_copy(policy), memory, f"The policy {type(policy).__qualname__}")

    def _decide(
        self, memory: PyTree, observations: PyTree, masks: np.ndarray | None, seeds: np.ndarray
    ) -> tuple[PyTree, PyTree]:
        recurrent = bool(jax.tree.leaves(self.memory))
        arguments = observations, masks, memory if recurrent else None
        with contextlib.ExitStack() as stack:
            if modules := torch_modules(self.player):
                torch = sys.modules["torch"]
                stack.enter_context(torch.no_grad())
                weights = (weight for part in modules.values() for weight in part.parameters())
                device = next(weights, torch.empty(0)).device
                arguments = jax.tree.map(
                    lambda x: torch.as_tensor(x, dtype=torch.float32, device=device), arguments
                )
            observation, mask, state = arguments
            result = self.player.compute_action(
                observation=observation, act_mask=mask, evaluate=self.evaluate, hidden_state=state
            )
        if not isinstance(result, tuple):
            result = result, None
        if recurrent:
            return jax.tree.map(as_array, result[-1]), result[0]
        if len(result) == 4 and jax.tree.leaves(result[-1]):
            raise UnsupportedError(
                "The policy returns a hidden state, so it needs get_initial_state(batch_size)."
            )
        return memory, result[0]
