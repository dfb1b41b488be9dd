"""PPO's update as pure functions: advantages, the clipped loss, and the loop over minibatches."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge._compat import LIBRARY_PRODUCTS, WIDE_VECTORS
from zoo_bridge.core import PyTree
from zoo_bridge.core.batching import select
from zoo_bridge.fused.networks import ActorCritic, Weights, with_agent_ids
from zoo_bridge.fused.optimizer import Adam
from zoo_bridge.policies.sb3.operations import Chance, Sequences
from zoo_bridge.runner.placement import Placement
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
    target_kl: Values  # or None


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
    real: Array,
    coefficients: Coefficients,
    normalize_advantage: bool,
) -> Losses:
    """The loss of SB3's `PPO.train`, over the `real` rows."""
    counted = real if batch.active is None else real & batch.active
    count, advantages = counted.sum(dtype=jnp.float32), batch.advantages

    def mean(terms: Array) -> Array:
        return terms.sum(where=counted) / jnp.maximum(count, 1)

    if normalize_advantage:
        centred = advantages - mean(advantages)
        variance = jnp.square(centred).sum(where=counted) / jnp.maximum(count - 1, 1)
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


@dataclasses.dataclass(frozen=True)
class Update:
    """Takes a gradient step for each minibatch, until one is past `target_kl` or is not finite.

    Attributes:
        placement: Its devices split each minibatch between them.
        small: XLA keeps the work between matrix products on one thread.
    """

    network: ActorCritic
    normalize_advantage: bool
    placement: Placement
    small: bool

    def __call__(self, adam: Adam, others: Weights, work: Work) -> UpdateState:
        """The state after the update, in NumPy."""
        return jax.tree.map(np.asarray, _compiled(self)(adam, dict(others), work))

    def _update(self, adam: Adam, others: dict[str, Array], work: Work) -> UpdateState:
        count = len(work.minibatches.rows)
        losses = jnp.zeros((count, len(Losses._fields)), jnp.float32)
        end = jnp.where(work.only < 0, count, work.only + 1)
        return jax.lax.while_loop(
            lambda now: (now.seen < end) & now.finite & ~now.past_target_kl,
            functools.partial(self._step, work),
            UpdateState(
                adam, others, losses, jnp.maximum(work.only, 0), jnp.bool(False), jnp.bool(True)
            ),
        )

    def _step(self, work: Work, old: UpdateState) -> UpdateState:
        samples, network, coefficients = work.samples, self.network, work.coefficients
        rows, real, sequences = jax.tree.map(lambda column: column[old.seen], work.minibatches)
        real = jnp.ones(len(rows), bool) if real is None else real
        if self.placement.sharded:
            by_sequence = rows.reshape(1 if sequences is None else len(sequences.keep), -1).T
            rows = jax.lax.with_sharding_constraint(by_sequence, self.placement.split).T.ravel()
        batch: Samples = jax.tree.map(lambda column: _take(column, rows), samples)
        states = work.global_states
        if states is not None:
            agents = len(samples.values) // len(states)
            states = with_agent_ids(_take(states, rows // agents), rows % agents, agents)
        chance = Chance(jax.random.fold_in(jax.random.key(work.seed), old.seen), work.only >= 0)

        def loss_of(trained: Weights) -> tuple[Array, tuple[Losses, dict[str, Array]]]:
            outputs = network(
                {**old.others, **trained}, batch.observations, states, sequences, chance
            )
            chances = network.distribution.evaluate(
                outputs.actor, batch.action_masks, batch.actions
            )
            losses = ppo_loss(
                *chances, outputs.values, batch, real, coefficients, self.normalize_advantage
            )
            return losses.loss, (losses, outputs.written)

        gradient, (losses, written) = jax.grad(loss_of, has_aux=True)(old.adam.weights())
        adam, norm = old.adam.step(gradient, coefficients.max_grad_norm)
        past = old.past_target_kl
        if coefficients.target_kl is not None:
            past = losses.approx_kl > 1.5 * coefficients.target_kl
            adam = select(past, old.adam, adam)
        return UpdateState(
            adam=adam,
            others=old.others | written,
            losses=old.losses.at[old.seen].set(jnp.stack(losses, dtype=jnp.float32)),
            seen=old.seen + 1,
            past_target_kl=past,
            finite=jnp.isfinite(losses.loss) & jnp.isfinite(norm),
        )


def _take(column: Array, rows: Array) -> Array:
    return column.at[rows].get(mode="promise_in_bounds")


@functools.lru_cache(maxsize=64)
def _compiled(update: Update) -> jax.stages.Wrapped:
    shared = update.placement.shared
    options = ONE_THREAD if update.small else LIBRARY_PRODUCTS
    return tuned_jit(
        update._update, {**WIDE_VECTORS, **options}, in_shardings=shared, out_shardings=shared
    )
