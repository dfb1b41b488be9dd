"""The learner's side of a compiled rollout: it chooses actions and records what PPO needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import Space
from gymnasium.spaces import Box
from jax import Array

from zoo_bridge.core import PyTree
from zoo_bridge.core.batching import select
from zoo_bridge.core.masks import blanket_mask
from zoo_bridge.core.node import ArrayT, Node
from zoo_bridge.fused.networks import (
    ActorCritic,
    HiddenState,
    Outputs,
    Weights,
    critic_input,
    with_agent_ids,
)
from zoo_bridge.fused.vec_wrappers import ObservationPipeline
from zoo_bridge.policies.sb3.operations import Sequences
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.views import Feedback, ObservationBatch, Values


class ActorState(NamedTuple):
    """The learner's inputs at a step, for all slots. A slot is one agent of one copy."""

    observation: PyTree  # as the `VecEnv` wrappers show it
    global_state: Values  # a flat row for each copy
    starts: Values  # bool: this is an episode's first step
    hidden: HiddenState
    pipeline: ObservationPipeline
    exploration: Values = None  # gSDE's noise, for each stretch of steps that keeps one


class ActorOutput(NamedTuple):
    """The policy's outputs at a step, as SB3's rollout buffer keeps them."""

    actions: Values  # a Gaussian sample is not yet clipped to the space
    values: Values
    log_probs: Values
    action_masks: Values
    active: Values


class Transition(NamedTuple):
    """One step of all slots. A rollout gives them stacked."""

    observation: PyTree  # that the action was chosen on
    global_state: Values
    hidden: HiddenState
    decision: ActorOutput
    feedback: Feedback
    final_values: Values  # of the last observation where an episode was truncated, else 0
    output: StepOutput | None  # without its observation, if that is the next step's


class RolloutEnd(NamedTuple):
    """The observation, hidden state and bootstrap values after a rollout's last step."""

    observation: PyTree
    hidden: HiddenState
    values: Values


class RolloutOptions(NamedTuple):
    """The settings that a rollout is compiled for."""

    steps: int
    action_space: Space
    rescale: bool  # actions in [-1, 1] are mapped onto their bounds
    noise_steps: int  # under gSDE, for how many steps its noise stays; else 0
    masked: bool
    state_space: Space | None  # for a global critic
    agents: int
    keeps_outputs: bool


def played(options: RolloutOptions, actions: ArrayT) -> ArrayT:
    """The actions that the games get for those that the policy drew."""
    space = options.action_space
    if not isinstance(space, Box):
        return actions
    if options.rescale:
        actions = space.low + 0.5 * (actions + 1) * (space.high - space.low)
    return actions.clip(space.low, space.high)


class Actor(Node):
    """Samples actions from an SB3 policy, in JAX, at each step of `Runner.rollout`."""

    data_fields = ("transposed", "start", "seed")

    def __init__(
        self,
        network: ActorCritic,
        weights: Weights,
        options: RolloutOptions,
        start: ActorState,
        seed: Values,
    ) -> None:
        self.network, self.options, self.start, self.seed = network, options, start, seed
        self.transposed = network.graph.transposed(weights)
        self.needs_global_state = options.state_space is not None

    def begin(self, observed: ObservationBatch, global_state: PyTree) -> tuple[ActorState, Array]:
        observation = self.start.pipeline.shown(observed.observation)
        position = self.start._replace(
            observation=observation, global_state=self._flat(global_state)
        )
        key = jax.random.wrap_key_data(self.seed, impl="threefry2x32")
        steps, stretch = self.options.steps, self.options.noise_steps
        shape = -(-steps // (stretch or 1)), len(observed.active), *self.network.noise_shape
        noise = self.network.distribution.noise(key, shape)
        if not stretch:
            return position, noise
        return position._replace(exploration=noise), jnp.arange(steps) // stretch

    def act(
        self, position: ActorState, observed: ObservationBatch, noise: Array
    ) -> tuple[Array, tuple[ActorOutput, HiddenState]]:
        space, distribution = self.options.action_space, self.network.distribution
        mask = observed.mask if self.options.masked else None
        if self.options.masked and mask is None:
            mask = blanket_mask(space, observed.active)
        outputs = self._outputs(position)
        if position.exploration is not None:
            noise = position.exploration[noise]
        drawn = distribution.sample(outputs.actor, mask, noise)
        log_probs, _ = distribution.evaluate(outputs.actor, mask, drawn)
        actions = played(self.options, drawn.reshape(-1, *space.shape or ()))
        decision = ActorOutput(drawn, outputs.values, log_probs, mask, observed.active)
        return actions, (decision, outputs.hidden)

    def observe(
        self, before: ActorState, choice: tuple[ActorOutput, HiddenState], output: StepOutput
    ) -> tuple[ActorState, Transition]:
        decision, hidden = choice
        observed, feedback, final = output.observed, output.feedback, output.in_order[0]
        pipeline, observation, last = before.pipeline.step(
            observed.observation, final.observation, feedback.ended
        )
        states = self._of_copies(observed)
        after = ActorState(
            observation, states, feedback.ended, hidden, pipeline, before.exploration
        )

        def final_values() -> Array:
            # The network need not take the last observation of an episode that terminated.
            seen = select(feedback.truncated, last, observation)
            starts = jnp.zeros_like(after.starts)
            at_end = ActorState(seen, self._of_copies(final), starts, hidden, pipeline)
            return jnp.where(feedback.truncated, self._outputs(at_end).values, 0)

        bootstrap = jax.lax.cond(
            feedback.truncated.any(), final_values, lambda: jnp.zeros_like(decision.values)
        )
        if not pipeline.transforms:
            output = output._replace(observed=observed._replace(observation=None))
        return after, Transition(
            observation=before.observation,
            global_state=before.global_state,
            hidden=before.hidden,
            decision=decision,
            feedback=feedback,
            final_values=bootstrap,
            output=output if self.options.keeps_outputs else None,
        )

    def finish(self, position: ActorState) -> RolloutEnd:
        return RolloutEnd(position.observation, position.hidden, self._outputs(position).values)

    def _outputs(self, position: ActorState) -> Outputs:
        states, agents = position.global_state, self.options.agents
        if states is not None:
            ids = jnp.tile(jnp.arange(agents), len(states))
            states = with_agent_ids(jnp.repeat(states, agents, axis=0), ids, agents)
        sequences = None
        if position.hidden:
            sequences = Sequences(position.hidden, (~position.starts)[None].astype(jnp.float32))
        weights = self.network.graph.transposed(self.transposed)
        return self.network(weights, position.observation, states, sequences)

    def _of_copies(self, observed: ObservationBatch) -> Array | None:
        """The flat global state of each copy, taken from its first slot."""
        return self._flat(
            jax.tree.map(lambda leaf: leaf[:: self.options.agents], observed.global_state)
        )

    def _flat(self, global_state: PyTree) -> Array | None:
        space = self.options.state_space
        return None if space is None else critic_input(space, global_state)
