"""PPO's update as pure functions: advantages, the clipped loss, and the loop over minibatches."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Sharding

from zoo_bridge._compat import WIDE_VECTORS
from zoo_bridge.core.node import PyTree
from zoo_bridge.fused.networks import ActorCritic, Weights, with_agent_ids
from zoo_bridge.fused.optimizer import Adam
from zoo_bridge.policies.sb3.operations import Chance, Sequences
from zoo_bridge.runner.views import Values
from zoo_bridge.tuning import ONE_THREAD, tuned_jit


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


def ppo_loss(
    log_probs: Array,
    entropies: Array,
    values: Array,
    batch: Samples,
    real: Array | None,
    coefficients: Coefficients,
    normalize_advantage: bool,
) -> Losses:
    """The loss of SB3's `PPO.train`, over the rows that count."""
    real = jnp.ones(len(values), bool) if real is None else real
    counted = real if batch.active is None else real & batch.active
    count = counted.sum(dtype=jnp.float32)

    def mean(terms: Array) -> Array:
        return jnp.where(counted, terms, 0).sum() / jnp.maximum(count, 1)

    advantages = batch.advantages
    if normalize_advantage:
        centred = advantages - mean(advantages)
        variance = mean(jnp.square(centred)) * count / jnp.maximum(count - 1, 1)
        advantages = jnp.where(count > 1, centred / (jnp.sqrt(variance) + 1e-8), advantages)

    log_ratio = jnp.where(counted, log_probs - batch.log_probs, 0)
    ratio, clip = jnp.exp(log_ratio), coefficients.clip_range
    policy_loss = -mean(
        jnp.minimum(advantages * ratio, advantages * ratio.clip(1 - clip, 1 + clip))
    )

    if (limit := coefficients.clip_range_vf) is not None:
        values = batch.values + (values - batch.values).clip(-limit, limit)
    value_loss = jnp.square(batch.returns - values).mean(where=real)

    entropy_loss = -mean(entropies)
    loss = policy_loss + coefficients.ent_coef * entropy_loss + coefficients.vf_coef * value_loss
    clipped = (jnp.abs(ratio - 1) > clip).astype(jnp.float32)
    return Losses(
        loss, policy_loss, value_loss, entropy_loss, mean(ratio - 1 - log_ratio), mean(clipped)
    )


def _update(
    network: ActorCritic,
    normalize_advantage: bool,
    split: Sharding | None,
    adam: Adam,
    others: dict[str, Array],
    samples: Samples,
    global_states: Array | None,
    minibatches: Minibatch,
    coefficients: Coefficients,
    seed: Array,
    only: Array,
) -> UpdateState:
    """Take a gradient step for each minibatch, until one is past `target_kl` or is not finite.

    `global_states` has a row for each step and copy. With `split`, each device works on a share of
    every minibatch. If `only` is not negative, it is the one minibatch to take, without chance.
    """

    def loss_of(
        trained: Weights, others: Weights, index: Array
    ) -> tuple[Array, tuple[Losses, dict[str, Array]]]:
        rows, real, sequences = jax.tree.map(lambda column: column[index], minibatches)
        if split is not None:
            rows = _shared_out(rows, sequences, split)
        batch: Samples = jax.tree.map(lambda column: _take(column, rows), samples)
        states = None
        if global_states is not None:
            agents = len(samples.values) // len(global_states)
            states = with_agent_ids(_take(global_states, rows // agents), rows % agents, agents)
        weights, key = {**others, **trained}, jax.random.fold_in(jax.random.key(seed), index)
        outputs = network(weights, batch.observations, states, sequences, Chance(key, only >= 0))
        log_probs, entropies = network.distribution.evaluate(
            outputs.actor, batch.action_masks, batch.actions
        )
        losses = ppo_loss(
            log_probs, entropies, outputs.values, batch, real, coefficients, normalize_advantage
        )
        return losses.loss, (losses, outputs.written)

    def step(old: UpdateState) -> UpdateState:
        gradient, (losses, written) = jax.grad(loss_of, has_aux=True)(
            old.adam.weights(), old.others, old.seen
        )
        adam, norm = old.adam.step(gradient, coefficients.max_grad_norm)
        past = losses.approx_kl > 1.5 * coefficients.target_kl
        return UpdateState(
            adam=jax.tree.map(functools.partial(jnp.where, past), old.adam, adam),
            others=old.others | written,
            losses=old.losses.at[old.seen].set(jnp.stack(losses).astype(jnp.float32)),
            seen=old.seen + 1,
            past_target_kl=past,
            finite=jnp.isfinite(losses.loss) & jnp.isfinite(norm),
        )

    def goes_on(now: UpdateState) -> Array:
        return (now.seen < end) & now.finite & ~now.past_target_kl

    losses = jnp.zeros((len(minibatches.rows), len(Losses._fields)), jnp.float32)
    end = jnp.where(only < 0, len(minibatches.rows), only + 1)
    start = UpdateState(adam, others, losses, jnp.maximum(only, 0), jnp.bool(False), jnp.bool(True))
    return jax.lax.while_loop(goes_on, step, start)


def _take(column: Array, rows: Array) -> Array:
    return column.at[rows].get(mode="promise_in_bounds")


def _shared_out(rows: Array, sequences: Sequences | None, split: Sharding) -> Array:
    if sequences is None:
        return jax.lax.with_sharding_constraint(rows, split)
    by_sequence = rows.reshape(sequences.keep.shape).T
    return jax.lax.with_sharding_constraint(by_sequence, split).T.ravel()


@functools.cache
def compiled_update(shared: Sharding, small: bool) -> Callable[..., UpdateState]:
    """`_update`, on the devices of `shared`. A `small` one keeps to one thread."""
    options = {**WIDE_VECTORS, **ONE_THREAD} if small else WIDE_VECTORS
    return tuned_jit(
        _update, options, static_argnums=(0, 1, 2), in_shardings=shared, out_shardings=shared
    )
