"""Hanabi: a cooperative card game, one player at a time."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxmarl import environments

from zoo_bridge.core.env import State
from zoo_bridge.suites.jaxmarl.base import Family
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
