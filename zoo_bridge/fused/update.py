"""PPO's update as pure functions: advantages, the clipped loss, and the loop over minibatches."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge._compat import WIDE_VECTORS
from zoo_bridge.core.node import PyTree
from zoo_bridge.fused.networks import ActorCritic, Weights, with_agent_ids
from zoo_bridge.fused.optimizer import Adam
from zoo_bridge.policies.sb3.operations import Chance, Sequences
from zoo_bridge.runner.placement import Placement
from zoo_bridge.runner.views import Values
from zoo_bridge.tuning import ONE_THREAD, tuned_jit

T = TypeVar("T")


class Samples(NamedTuple):
    """A rollout as rows, ordered by step and then by slot."""

    observations: PyTree
    actions: Values
    values: Values
    log_probs: Values
    advantages: Values
    returns: Values
    action_masks: Values  # or None
    active: Values  # given where inactive agents are left out of the policy loss


class Minibatch(NamedTuple):
    """The rows of one gradient step. All minibatches have one size, so some rows may be padding."""

    rows: Values
    real: Values  # None where there is no padding
    sequences: Sequences | None


class Coefficients(NamedTuple):
    """SB3's arguments of these names. They are traced, so a schedule compiles nothing."""

    clip_range: Values
    clip_range_vf: Values  # or None
    ent_coef: Values
    vf_coef: Values
    max_grad_norm: Values
    target_kl: Values  # infinite for none


class Work(NamedTuple):
    """All that an update reads.

    Attributes:
        global_states: A row for each step and sub-environment, for a centralized critic.
        only: If it is not negative, the one minibatch to take, without chance.
    """

    samples: Samples
    global_states: Values
    minibatches: Minibatch
    coefficients: Coefficients
    seed: Values = np.uint32(0)
    only: Values = np.int32(-1)


class Tally(NamedTuple):
    """What depends on a whole minibatch, by row: its advantage and its weight in each loss."""

    advantages: Array
    in_policy_loss: Array
    in_value_loss: Array


class Losses(NamedTuple):
    """One minibatch's figures, under the names that SB3 logs."""

    loss: Array
    policy_gradient_loss: Array
    value_loss: Array
    entropy_loss: Array
    approx_kl: Array
    clip_fraction: Array


class UpdateState(NamedTuple):
    """The state of an update."""

    adam: Adam
    others: dict[str, Array]  # frozen weights, constants and running statistics
    losses: Array  # [minibatches, figures]
    seen: Array  # how many minibatches were evaluated
    past_target_kl: Array
    finite: Array

    @property
    def goes_on(self) -> Array:
        return self.finite & ~self.past_target_kl


class Gradient(NamedTuple):
    """Of a minibatch, or of a share of it. Those of the shares add up."""

    vectors: list[Array]  # one for each of Adam's groups
    losses: Array
    written: dict[str, Array]


@jax.jit
def compute_gae(
    rewards: Array, values: Array, starts: Array, gamma: Array, gae_lambda: Array
) -> Array:
    """GAE for `[steps, slots]`. `values` and `starts` have a last row for the step that follows."""
    discounts = gamma * (1 - starts[1:])
    errors = rewards + discounts * values[1:] - values[:-1]

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = now[0] + gae_lambda * now[1] * later
        return advantage, advantage

    return jax.lax.scan(step, jnp.zeros_like(errors[0]), (errors, discounts), reverse=True)[1]


def tally(advantages: Array, active: Array | None, real: Array | None, normalize: bool) -> Tally:
    real = jnp.ones(len(advantages), bool) if real is None else real
    counted = real if active is None else real & active
    count = counted.sum(dtype=jnp.float32)
    if normalize:
        centred = advantages - advantages.sum(where=counted) / jnp.maximum(count, 1)
        variance = jnp.square(centred).sum(where=counted) / jnp.maximum(count - 1, 1)
        advantages = jnp.where(count > 1, centred / (jnp.sqrt(variance) + 1e-8), advantages)
    return Tally(advantages, counted / jnp.maximum(count, 1), real / real.sum(dtype=jnp.float32))


def ppo_loss(
    log_probs: Array,
    entropies: Array,
    values: Array,
    batch: Samples,
    weights: Tally,
    coefficients: Coefficients,
) -> Losses:
    """What these rows add to the loss of SB3's `PPO.train`."""
    advantages, counted = weights.advantages, weights.in_policy_loss > 0

    def mean(terms: Array, weight: Array = weights.in_policy_loss) -> Array:
        return jnp.where(weight > 0, weight * terms, 0).sum()

    log_ratio = jnp.where(counted, log_probs - batch.log_probs, 0)
    ratio, clip = jnp.exp(log_ratio), coefficients.clip_range
    policy_loss = -mean(
        jnp.minimum(advantages * ratio, advantages * ratio.clip(1 - clip, 1 + clip))
    )

    if (limit := coefficients.clip_range_vf) is not None:
        values = batch.values + (values - batch.values).clip(-limit, limit)
    value_loss = mean(jnp.square(batch.returns - values), weights.in_value_loss)

    entropy_loss = -mean(entropies)
    loss = policy_loss + coefficients.ent_coef * entropy_loss + coefficients.vf_coef * value_loss
    clipped = (jnp.abs(ratio - 1) > clip).astype(jnp.float32)
    return Losses(
        loss, policy_loss, value_loss, entropy_loss, mean(ratio - 1 - log_ratio), mean(clipped)
    )


@dataclasses.dataclass(frozen=True)
class Update:
    """Takes a gradient step for each minibatch, until one is past `target_kl` or is not finite.

    Attributes:
        network: For one share of a minibatch.
        placement: Its devices split each minibatch between them.
        shares: On one device, so many threads do that. The network must treat each row by itself.
        small: XLA keeps the work between matrix products on one thread.
    """

    network: ActorCritic
    normalize_advantage: bool
    placement: Placement
    shares: int
    small: bool

    def __call__(self, adam: Adam, others: Weights, work: Work) -> UpdateState:
        """The state after the update, in NumPy."""
        losses = np.zeros((len(work.minibatches.rows), len(Losses._fields)), np.float32)
        first = np.maximum(work.only, 0)
        start = UpdateState(adam, dict(others), losses, first, np.False_, np.True_)  # type: ignore[arg-type]
        run = _compiled(self, Update._loop) if self.shares == 1 else self._in_threads
        return jax.tree.map(np.asarray, run(start, work))

    def _loop(self, start: UpdateState, work: Work) -> UpdateState:
        end = jnp.where(work.only < 0, len(start.losses), work.only + 1)
        return jax.lax.while_loop(
            lambda now: (now.seen < end) & now.goes_on,
            lambda now: self._step(now, work, [self._gradient(now, work, 0)])[0],
            start,
        )

    def _in_threads(self, start: UpdateState, work: Work) -> UpdateState:
        """XLA gains little from more cores at these sizes, so each gets a call of its own."""
        steps = len(start.losses) if work.only < 0 else 1
        arguments = start, work, np.arange(self.shares, dtype=np.int32).tolist()
        start, work, shares = jax.device_put(arguments, self.placement.shared)
        # As flat lists, which a call takes several times faster.
        (state, given), forms = zip(*map(jax.tree.flatten, (start, work)), strict=True)
        gradient, step = (_compiled(self, one, forms) for one in (Update._gradient, Update._step))
        # A single step comes first, and two threads would each compile it.
        with _side_by_side(gradient, shares, threads=steps > 1) as gradients:
            for _ in range(steps):
                state, goes_on = step(state, given, gradients(state, given))
                if not goes_on:
                    break
        return forms[0].unflatten(state)

    def _gradient(self, now: UpdateState, work: Work, share: Array | int) -> Gradient:
        samples, network = work.samples, self.network
        rows, real, sequences = jax.tree.map(lambda column: column[now.seen], work.minibatches)
        active = None if samples.active is None else _take(samples.active, rows)
        weights = tally(_take(samples.advantages, rows), active, real, self.normalize_advantage)
        steps = 1 if sequences is None else len(sequences.keep)
        rows, weights = jax.tree.map(
            lambda one: self._share(one.reshape(steps, -1), share).ravel(), (rows, weights)
        )
        if sequences is not None:
            own = jax.tree.map(lambda x: self._share(x, share), sequences._replace(spliced=None))
            sequences = own._replace(spliced=sequences.spliced)
        batch: Samples = jax.tree.map(lambda column: _take(column, rows), samples)
        states = work.global_states
        if states is not None:
            agents = len(samples.values) // len(states)
            states = with_agent_ids(_take(states, rows // agents), rows % agents, agents)
        key = jax.random.fold_in(jax.random.key(work.seed), now.seen)

        def loss_of(trained: Weights) -> tuple[Array, tuple[Losses, dict[str, Array]]]:
            inputs = batch.observations, states, sequences, Chance(key, work.only >= 0)
            outputs = network({**now.others, **trained}, *inputs)
            chances = network.distribution.evaluate(
                outputs.actor, batch.action_masks, batch.actions
            )
            losses = ppo_loss(*chances, outputs.values, batch, weights, work.coefficients)
            return losses.loss, (losses, outputs.written)

        gradient, (losses, written) = jax.grad(loss_of, has_aux=True)(now.adam.weights())
        return Gradient(now.adam.flattened(gradient), jnp.stack(losses, dtype=jnp.float32), written)

    def _share(self, array: Array, share: Array | int) -> Array:
        """This thread's or this device's part of the second axis."""
        size = array.shape[1] // self.shares
        if self.placement.sharded:
            by_device = jax.lax.with_sharding_constraint(array.swapaxes(0, 1), self.placement.split)
            return by_device.swapaxes(0, 1)
        return jax.lax.dynamic_slice_in_dim(array, share * size, size, axis=1)

    def _step(
        self, old: UpdateState, work: Work, shares: list[Gradient]
    ) -> tuple[UpdateState, Array]:
        gradient: Gradient = jax.tree.map(lambda first, *rest: sum(rest, first), *shares)
        losses, coefficients = Losses(*gradient.losses), work.coefficients
        adam, norm = old.adam.step(gradient.vectors, coefficients.max_grad_norm)
        past = losses.approx_kl > 1.5 * coefficients.target_kl
        new = UpdateState(
            adam=jax.tree.map(functools.partial(jnp.where, past), old.adam, adam),
            others=old.others | gradient.written,
            losses=old.losses.at[old.seen].set(gradient.losses),
            seen=old.seen + 1,
            past_target_kl=past,
            finite=jnp.isfinite(losses.loss) & jnp.isfinite(norm),
        )
        return new, new.goes_on


@contextlib.contextmanager
def _side_by_side(
    function: Callable[..., T], shares: list[Array], threads: bool
) -> Iterator[Callable[..., list[T]]]:
    """Gives a function that calls `function(*arguments, share)` for all shares at once.

    A future for each call would take a tenth of a small update, so the threads wait at queues.
    """
    lines = [(SimpleQueue[Any](), SimpleQueue[Any]()) for _ in shares[1:] if threads]

    def serve(share: Array, orders: SimpleQueue[Any], results: SimpleQueue[Any]) -> None:
        try:
            for arguments in iter(orders.get, None):
                results.put(function(*arguments, share))
        finally:
            results.put(None)

    def call(*arguments: PyTree) -> list[T]:
        for orders, _ in lines:
            orders.put(arguments)
        own = [function(*arguments, share) for share in shares[: len(shares) - len(lines)]]
        # A thread that has failed gives None, and its future raises the error.
        rest: list[Any] = [
            results.get() or job.result() for (_, results), job in zip(lines, jobs, strict=True)
        ]
        return own + rest

    with ThreadPoolExecutor(len(shares)) as pool:
        try:
            jobs = [pool.submit(serve, shares[n + 1], *line) for n, line in enumerate(lines)]
            yield call
        finally:
            for orders, _ in lines:
                orders.put(None)


def _take(column: Array, rows: Array) -> Array:
    return column.at[rows].get(mode="promise_in_bounds")


@functools.lru_cache(maxsize=64)
def _compiled(update: Update, method: Callable[..., Any], forms: Any = None) -> Callable[..., Any]:
    """A method of `update`. With `forms`, its states and its work are flat lists."""

    @functools.wraps(method)
    def call(state: PyTree, work: PyTree, *rest: PyTree) -> PyTree:
        if forms is None:
            return method(update, state, work)
        result = method(update, forms[0].unflatten(state), forms[1].unflatten(work), *rest)
        return result if isinstance(result, Gradient) else (jax.tree.leaves(result[0]), result[1])

    shared, options = update.placement.shared, {**WIDE_VECTORS}
    options |= ONE_THREAD if update.small else {}
    return tuned_jit(call, options, in_shardings=shared, out_shardings=shared)
