"""One small game as a third party would write it for each suite, in any kind of record.

A walker gains 0.25 a step, and its `trail` is where it was a step ago. Action 1 is a fall, which
ends the game by the rules. So does the limit of three steps, through the same flag.
"""

import dataclasses
from collections import OrderedDict, namedtuple
from functools import cached_property

import chex
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pgx
from flax import struct
from flax.core import FrozenDict
from gymnax.environments import environment
from gymnax.environments import spaces as gymnax_spaces
from jaxmarl.environments import MultiAgentEnv
from jaxmarl.environments import spaces as jaxmarl_spaces
from jumanji import specs, types

import zoo_bridge as zb


def _classes(decorate):
    made = {}

    def record(**fields):
        names = tuple(fields)
        if names not in made:
            made[names] = decorate(names)
        return made[names](**fields)

    return record


def _decorated(decorator):
    return _classes(
        lambda names: decorator(
            type("Record", (), {"__annotations__": dict.fromkeys(names, object)})
        )
    )


RECORDS = {
    "dict": dict,
    "ordered dict": OrderedDict,
    "frozen dict": FrozenDict,
    "named tuple": _classes(lambda names: namedtuple("Record", names)),
    "dataclass": _decorated(dataclasses.dataclass),
    "flax": _decorated(struct.dataclass),
    "chex": _decorated(chex.dataclass),
}


def get(record, name):
    return record[name] if isinstance(record, dict | FrozenDict) else getattr(record, name)


class Walk:
    """The rules. `changes` replace methods and attributes, in a class of their own."""

    record = staticmethod(RECORDS["named tuple"])
    start = 0.0
    max_steps = 3

    @classmethod
    def having(cls, **changes):
        if "record" in changes:
            changes["record"] = staticmethod(changes["record"])
        return type(cls.__name__, (cls,), changes)()

    def begin(self, key):
        return self.record(place=jnp.array(self.start), trail=jnp.array(self.start), time=0)

    def walk(self, state, key, stride=0.25):
        place = get(state, "place")
        return self.record(place=place + stride, trail=place, time=get(state, "time") + 1)

    def ends(self, state, action, limit):
        return (action == 1) | (get(state, "time") >= limit)

    def view(self, state):
        return self.record(place=get(state, "place")[None], trail=get(state, "trail")[None])

    def notes(self, state):
        return {}

    def pay(self, state):
        return get(state, "place")


def _declared(spaces):
    return spaces.Dict({name: spaces.Box(0, 9, (1,), jnp.float32) for name in ("place", "trail")})


class GymnaxWalk(Walk, environment.Environment):
    max_steps = None

    @property
    def default_params(self):
        return self.record(stride=0.25, max_steps_in_episode=3)

    def reset_env(self, key, params):
        state = self.begin(key)
        return self.view(state), state

    def step_env(self, key, state, action, params):
        state = self.walk(state, key, get(params, "stride"))
        done = self.ends(state, action, self.max_steps or get(params, "max_steps_in_episode"))
        return self.view(state), state, self.pay(state), done, self.notes(state)

    def action_space(self, params):
        return gymnax_spaces.Discrete(2)

    def observation_space(self, params):
        return _declared(gymnax_spaces)


class JaxMarlWalk(Walk, MultiAgentEnv):
    def __init__(self):
        super().__init__(2)
        self.agents = self.names()
        self.action_spaces = dict.fromkeys(self.agents, jaxmarl_spaces.Discrete(2))
        self.observation_spaces = dict.fromkeys(self.agents, _declared(jaxmarl_spaces))

    def names(self):
        return ["agent_0", "agent_1"]

    def to_each(self, value):
        return dict.fromkeys(self.agents, value)

    def reset(self, key):
        state = self.begin(key)
        return self.to_each(self.view(state)), state

    def step_env(self, key, state, actions):
        state = self.walk(state, key)
        done = self.ends(state, actions[self.agents[0]], self.max_steps)
        seen, paid = self.to_each(self.view(state)), self.to_each(self.pay(state))
        return seen, state, paid, {"__all__": done}, self.notes(state)


class JumanjiWalk(Walk, jumanji.Environment):
    @cached_property
    def observation_spec(self):
        place = specs.BoundedArray((1,), float, 0, 9)
        return specs.Spec(self.record, place=place, trail=place)

    @cached_property
    def action_spec(self):
        return specs.DiscreteArray(2)

    def reset(self, key):
        state = self.begin(key)
        return state, types.TimeStep(
            step_type=types.StepType.FIRST, reward=None, discount=None, observation=self.view(state)
        )

    def step(self, state, action):
        state = self.walk(state, None)
        done = self.ends(state, action.ravel()[0], self.max_steps)
        return state, types.TimeStep(
            step_type=jnp.where(done, types.StepType.LAST, types.StepType.MID),
            reward=self.pay(state),
            discount=1.0 - done,
            observation=self.view(state),
            extras=self.notes(state),
        )


@struct.dataclass
class PgxState:
    """With the fields of `pgx.State`, from which it does not derive."""

    walker: object
    observation: object = None
    current_player: object = np.int32(0)
    rewards: object = dataclasses.field(default_factory=lambda: jnp.zeros(2))
    terminated: object = np.False_
    truncated: object = np.False_
    legal_action_mask: object = dataclasses.field(default_factory=lambda: jnp.ones(2, bool))
    _step_count: object = np.int32(0)


class PgxWalk(Walk, pgx.Env):
    id, version, num_players = "walk", "v0", 2

    def _init(self, key):
        return PgxState(jax.tree.map(lambda x: x + np.int32(0), self.begin(key)))

    def _step(self, state, action, key):
        walker = self.walk(state.walker, key)
        done = self.ends(walker, action, self.max_steps)
        return state.replace(walker=walker, terminated=done, rewards=self.paid(walker, done))

    def paid(self, walker, done):
        return jnp.full(2, self.pay(walker), jnp.float32)

    def _observe(self, state, player_id):
        return self.view(state.walker)


WALKS = {"gymnax": GymnaxWalk, "jaxmarl": JaxMarlWalk, "jumanji": JumanjiWalk, "pgx": PgxWalk}


def timesteps(game, actions=(0, 0, 0)):
    """The timesteps of the reset and of each action, which every agent takes."""
    return jax.device_get(_run(zb.wrap(game), np.int32(actions)))


@jax.jit
def _run(env, actions):
    def step(state, move):
        return env.step(state, dict.fromkeys(env.agents, move[0]), move[1])

    key, other = jax.random.split(jax.random.key(0))
    state, first = env.reset(key)
    _, later = jax.lax.scan(step, state, (actions, jax.random.split(other, len(actions))))
    return jax.tree.map(lambda one, rest: jnp.concatenate([one[None], rest]), first, later)
