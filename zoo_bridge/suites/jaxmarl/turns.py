"""Hanabi and Switch Riddle, in which one player of a team acts at a time."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxmarl import environments

from zoo_bridge.core.env import Actions, State
from zoo_bridge.suites._foreign.limits import time_limit
from zoo_bridge.suites.jaxmarl.base import Family, Played
from zoo_bridge.suites.jaxmarl.options import construct

# Upstream takes these, and then never sets what they stand for.
_DROPPED = ("action_spaces", "observation_spaces", "num_moves")


class Hanabi(Family):
    """Upstream indexes hands and the turn by seat, and `seat_order` says who sits there."""

    games: ClassVar = {"hanabi": environments.Hanabi}
    upstream_types = (environments.Hanabi,)
    turn_based = _one_mover = True

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        return cls(construct(name, cls.games[name], options, without=_DROPPED))

    def _masks(self, state: State) -> Mapping[str, Array]:
        legal = self.upstream.get_legal_moves(state)
        return {**legal, **super()._masks(state)}

    def _acting(self, state: State) -> Array:
        return jnp.arange(len(self.agents)) == state.seat_order[state.cur_player_idx.argmax()]

    def _global_state(self, state: State) -> Array:
        table = (state.fireworks, state.info_tokens, state.life_tokens, state.discard_pile.sum(0))
        seats = (state.cur_player_idx, jax.nn.one_hot(state.seat_order, len(self.agents)))
        hands = (state.player_hands, state.card_knowledge)
        return self._in_a_row([hands, table, seats, state.last_round_count])


class SwitchRiddle(Family):
    """Only the agent in the room acts."""

    games: ClassVar = {"switch_riddle": environments.SwitchRiddle}
    upstream_types = (environments.SwitchRiddle,)
    turn_based = True

    def __init__(self, upstream: environments.SwitchRiddle) -> None:
        super().__init__(upstream)
        self.time_limit = time_limit(upstream.max_steps)

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        upstream = construct(name, cls.games[name], options)
        if max_cycles is not None:
            upstream.max_steps = max_cycles  # the constructor has no option for it
        return cls(upstream)

    def _step_env(self, key: Array, state: State, actions: Actions) -> Played:
        played = super()._step_env(key, state, actions)
        # The reward does not show it: an answer may be worth 0, as running out of time is.
        told = self._stacked(actions)[state.agent_in_room] == self.upstream.game_actions["TELL"]
        return played._replace(dones={**played.dones, "__told__": told})

    def _cut_off(self, played: Played) -> Array:
        return (played.state.step >= self.upstream.max_steps) & ~played.dones["__told__"]

    def _acting(self, state: State) -> Array:
        return jnp.arange(len(self.agents)) == state.agent_in_room

    def _global_state(self, state: State) -> Array:
        return self._in_a_row([state.bulb_state, self._acting(state), state.has_been, state.step])
