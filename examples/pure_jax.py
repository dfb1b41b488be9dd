"""Train a small actor-critic on the wrapper stack with no adapter: one `lax.scan`, one compile.

    python examples/pure_jax.py [--env jaxmarl/MPE_simple_spread_v3] [--quick]

All agents share the policy. Any simultaneous game with Discrete actions works.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import zoo_bridge as zb
from zoo_bridge import wrappers
from zoo_bridge.adapters.jumanji import batchify, unbatchify

GAMMA, LAMBDA = 0.9, 0.9
LEARNING_RATE, ENTROPY_BONUS = 3e-3, 0.01
HIDDEN, ROLLOUT = 64, 16


def make_stack(game):
    env = wrappers.AddIDToObs(wrappers.PadSpaces(wrappers.FlattenObservation(game)))
    env = wrappers.MaskInObservation(wrappers.RunningNormalizeObservation(env))
    env = wrappers.RecordEpisodeMetrics(env)  # inside the scaling, so it reports true returns
    return wrappers.VecEnv(wrappers.AutoReset(wrappers.NormalizeVecReward(env, GAMMA)))


def initial_weights(inputs, actions, seed):
    random = np.random.default_rng(seed)
    sizes = [(inputs, HIDDEN, 1.0), (HIDDEN, HIDDEN, 1.0), (HIDDEN, actions + 1, 0.01)]
    return [
        (jnp.float32(random.normal(0, gain / np.sqrt(rows), (rows, columns))), jnp.zeros(columns))
        for rows, columns, gain in sizes
    ]


def network(weights, seen):
    """The log-probabilities of the actions, and the value."""
    hidden = seen["observation"]
    for matrix, bias in weights[:-1]:
        hidden = jnp.tanh(hidden @ matrix + bias)
    outputs = hidden @ weights[-1][0] + weights[-1][1]
    logits = jnp.where(seen["action_mask"], outputs[..., :-1], -1e9)
    return jax.nn.log_softmax(logits), outputs[..., -1]


def loss(weights, rollout):
    """Every array of the rollout is `[steps, agents, copies, ...]`."""
    log_probabilities, values = network(weights, rollout["seen"])
    # The final observation is the one from before any reset, so a time limit is bootstrapped.
    next_values = network(weights, rollout["final"])[1] * ~rollout["terminated"]
    errors = jax.lax.stop_gradient(rollout["reward"] + GAMMA * next_values - values)

    def accumulate(later, step):
        error, out = step
        advantage = error + GAMMA * LAMBDA * later * ~out
        return advantage, advantage

    _, advantages = jax.lax.scan(accumulate, 0 * errors[0], (errors, rollout["out"]), reverse=True)
    chosen = jnp.take_along_axis(log_probabilities, rollout["action"][..., None], -1)[..., 0]
    entropy = -(jnp.exp(log_probabilities) * log_probabilities).sum(-1)
    standardized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    actor = -(standardized * chosen + ENTROPY_BONUS * entropy) * rollout["acting"]
    critic = (values - jax.lax.stop_gradient(values + advantages)) ** 2
    return (actor + 0.5 * critic).mean()


def train(env, weights, key, copies, updates):
    """The trained weights, and the episode metrics of every step, `[updates, steps, copies]`."""

    def update(carry, inputs):
        (weights, squares, state, timestep), (count, key) = carry, inputs

        def play(carry, key):
            (state, before), (action_key, step_key) = carry, jax.random.split(key)
            seen = batchify(before.observation, env.agents)
            action = jax.random.categorical(action_key, network(weights, seen)[0])
            keys = jax.random.split(step_key, copies)
            state, after = env.step(state, unbatchify(action, env.agents), keys)
            record = {
                "seen": seen,
                "action": action,
                "acting": before.acting.T,
                "reward": after.reward.T,
                "terminated": after.terminated.T,
                "out": (after.terminated | after.truncated).T,
                "final": batchify(after.info["final_observation"], env.agents),
            }
            return (state, after), (record, after.info["episode_metrics"])

        (state, timestep), (rollout, metrics) = jax.lax.scan(
            play, (state, timestep), jax.random.split(key, ROLLOUT)
        )
        gradients = jax.grad(loss)(weights, rollout)
        # RMSProp, with a step size that falls to zero.
        decay, rate = jnp.minimum(0.99, count / (count + 1)), LEARNING_RATE * (1 - count / updates)
        squares = jax.tree.map(lambda s, g: decay * s + (1 - decay) * g**2, squares, gradients)
        weights = jax.tree.map(
            lambda w, s, g: w - rate * g / (jnp.sqrt(s) + 1e-8), weights, squares, gradients
        )
        return (weights, squares, state, timestep), metrics

    reset_key, key = jax.random.split(key)
    squares = jax.tree.map(jnp.zeros_like, weights)
    start = weights, squares, *env.reset(jax.random.split(reset_key, copies))
    schedule = jnp.arange(updates), jax.random.split(key, updates)
    (weights, *_), metrics = jax.lax.scan(update, start, schedule)
    return weights, metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="jaxmarl/MPE_simple_spread_v3")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="train for a few seconds only")
    options = parser.parse_args()
    copies, updates = (16, 200) if options.quick else (64, 1000)

    env = make_stack(zb.make(options.env))
    (inputs,) = env.observation_space(env.agents[0])["observation"].shape
    weights = initial_weights(inputs, env.action_space(env.agents[0]).n, options.seed)
    run = jax.jit(train, static_argnames=("copies", "updates"))
    _, metrics = run(env, weights, jax.random.key(options.seed), copies, updates)

    for end in range(updates // 10, updates + 1, updates // 10):
        part = {name: values[end - updates // 10 : end] for name, values in metrics.items()}
        final, any_ended = wrappers.get_final_step_metrics(part)
        result = f"{final['episode_return'].mean():.2f}" if any_ended else "no episode ended"
        print(f"{end * ROLLOUT * copies:>9,} steps: mean return {result}")


if __name__ == "__main__":
    main()
