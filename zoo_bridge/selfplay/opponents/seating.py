"""Which side the learner plays, and which population plays each of the others."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.pools import PolicySource, PoolSpec, Population, StrategySpec
from zoo_bridge.pools.teams import Role, Teams, TeamsLike, first_shapes, opposing_teams, side_index
from zoo_bridge.wrappers.records import wrappers_in_play

Opponents = Population | StrategySpec | Mapping[Any, Population | StrategySpec]


class Seat(NamedTuple):
    """The place of one opponent."""

    pool: int  # an index into `Seating.pools`
    sides: tuple[int, ...]  # the side that it plays in each rotation


@dataclasses.dataclass(frozen=True)
class Seating:
    """Who plays which side. Sides are indices into `teams`.

    A learner that changes sides has a rotation for each, and every episode draws one.

    Attributes:
        seats: The opponents' places.
        pools: Each population once, with what its policies see and do in `roles`.
        learner: The name of the learner's side, if that is fixed.
        learner_sides: The learner's side in each rotation. Empty where policies play all sides.
        learner_role: What the learner sees and does if it changes sides. The agents of a fixed
            side may differ from each other, so it has none.
    """

    teams: Teams
    seats: tuple[Seat, ...]
    pools: tuple[Population, ...] = ()
    roles: tuple[Role, ...] = ()
    learner: str | None = None
    learner_sides: tuple[int, ...] = ()
    learner_role: Role | None = None

    @classmethod
    def without_learner(cls, teams: Teams) -> Self:
        """A seat for every side."""
        return cls(teams, tuple(Seat(side, (side,)) for side in range(len(teams))))

    @cached_property
    def members(self) -> tuple[tuple[str, ...], ...]:
        """The agents of each side."""
        return tuple(self.teams.values())

    def team_size(self, seat: Seat) -> int:
        return len(self.members[seat.sides[0]])

    @cached_property
    def facing(self) -> dict[int, list[int]]:
        """By the learner's side, the indices of the seats that it meets, in the order of sides."""
        facing = {}
        for rotation, own in enumerate(self.learner_sides):
            by_side = {seat.sides[rotation]: index for index, seat in enumerate(self.seats)}
            facing[own] = [by_side[side] for side in sorted(by_side) if side != own]
        return facing

    def serials_from(self, pool: int, serials: ArrayLike) -> set[int]:
        """Of `serials`, whose last axis is the seats, those that were drawn from that pool."""
        own = np.array([seat.pool == pool for seat in self.seats])
        return set(np.unique(np.asarray(serials)[..., own]).tolist())

    def rotation_of(self, side: str) -> int:
        """The rotation in which the learner plays `side`."""
        index = side_index(self.teams, side)
        if index not in self.learner_sides:
            raise InvalidArgumentError(f"The learner always plays {self.learner!r}.")
        return self.learner_sides.index(index)

    def ids_by_seat(self, opponent: str | Mapping[str, str] | None) -> tuple[str | None, ...]:
        """A policy id or None for each seat. Each id must be in that seat's pool."""
        if isinstance(opponent, Mapping):
            by_side: dict[tuple[int, ...], str] = {
                (side_index(self.teams, side),): name for side, name in opponent.items()
            }
            played = [tuple(set(seat.sides)) for seat in self.seats]
            if not by_side.keys() <= set(played):
                raise InvalidArgumentError(
                    f"{opponent!r} names a side that has no population of its own. Pass one id."
                )
            ids = tuple(map(by_side.get, played))
        else:
            ids = (opponent,) * len(self.seats)
        for name, seat in zip(ids, self.seats, strict=True):
            if name is not None:
                self.pools[seat.pool].entry(name)
        return ids


def assign_seats(
    game: Env,
    opponents: Opponents,
    learner: str | None,
    teams: TeamsLike | None,
    policies: PolicySource,
) -> Seating:
    """The seating for the arguments of `OpponentWrapper`, once every pool fits its sides."""
    teams = opposing_teams(game, teams)
    names, first = list(teams), first_shapes(game)[1]
    opponents = _own_pools(opponents) if policies is None else opponents
    taken = _taken_sides(teams, opponents)
    free = [name for index, name in enumerate(names) if index not in taken]
    if learner is None and taken and len(free) == 1:
        learner = free[0]
    learner_sides = tuple(range(len(names))) if learner is None else (side_index(teams, learner),)
    learner_role = _shared_role(game, teams, first) if learner is None else None

    wrappers = wrappers_in_play(game)
    seats: list[Seat] = []
    pools: list[Population] = []
    roles: list[Role] = []
    indices: dict[int, int] = {}  # by the identity of what the user gave
    for sides in _sides_of_seats(len(names), learner_sides, isinstance(opponents, Mapping)):
        name = names[sides[0]]
        if isinstance(opponents, Mapping) and name not in opponents:
            raise InvalidArgumentError(
                f"No population is given for the side {name!r}. Give one for each of {names} but "
                "the learner's."
            )
        source = opponents[name] if isinstance(opponents, Mapping) else opponents
        index = indices.setdefault(id(source), len(pools))
        if index == len(pools):
            pools.append(_as_population(game, source, name, teams, policies))
        agents = [agent for side in sides for agent in teams[names[side]]]
        role = Role.of(game, agents, first, "Split that side with teams=")
        if index == len(roles):
            roles.append(role)
        pools[index]._require_role(role, f"{name} in {game.name}")
        _require_own_side(teams, pools[index], sides)
        pools[index].require_game(game)
        pools[index]._validator.meet(wrappers, role.masked, pools[index]._entries.values())
        seats.append(Seat(index, sides))
    return Seating(
        teams, tuple(seats), tuple(pools), tuple(roles), learner, learner_sides, learner_role
    )


def _own_pools(opponents: Opponents) -> Opponents:
    """With each spec that belongs to a population replaced by that population."""

    def own(source: Population | StrategySpec) -> Population | StrategySpec:
        return source.pool if isinstance(source, PoolSpec) else source

    if isinstance(opponents, Mapping):
        return {side: own(source) for side, source in opponents.items()}
    return own(opponents)


def _taken_sides(teams: Teams, opponents: Opponents) -> set[int]:
    if isinstance(opponents, Mapping):
        return {side_index(teams, side) for side in opponents}
    side = getattr(opponents, "side", None)
    return {_side_or_team_of(teams, side)} if side is not None and len(teams) == 2 else set()


def _sides_of_seats(
    count: int, learner_sides: Sequence[int], pool_for_each_side: bool
) -> list[tuple[int, ...]]:
    if len(learner_sides) == 1:
        return [(side,) for side in range(count) if side not in learner_sides]
    if pool_for_each_side:  # the seat at the learner's side stays empty for that episode
        return [(side,) * count for side in range(count)]
    return [tuple((side + gap) % count for side in learner_sides) for gap in range(1, count)]


def _side_or_team_of(teams: Teams, name: str) -> int:
    """The side with this name, or else the side of the agent with this name."""
    for index, members in enumerate(teams.values()):
        if name not in teams and name in members:
            return index
    return side_index(teams, name)


def _shared_role(game: Env, teams: Teams, first: TimeStep) -> Role:
    remedy = f"Choose the learner's side with learner=, one of {list(teams)}"
    if len(set(map(len, teams.values()))) > 1:
        raise IncompatibleError(f"The sides {teams} differ in size. {remedy}.")
    return Role.of(game, game.agents, first, remedy)


def _as_population(
    game: Env, source: Population | StrategySpec, side: str, teams: Teams, policies: PolicySource
) -> Population:
    if not isinstance(source, Population):
        pool = Population.from_spec(source, game, policies, side=side, teams=teams)
        pool.side = None  # a spec plays wherever it fits
        return pool
    if policies is not None:
        raise InvalidArgumentError("policies= goes with a StrategySpec. A Population has its own.")
    return source


def _require_own_side(teams: Teams, pool: Population, sides: Sequence[int]) -> None:
    if pool.side is not None and set(sides) != {_side_or_team_of(teams, pool.side)}:
        played = sorted({list(teams)[side] for side in sides})
        raise IncompatibleError(
            f"This pool was made for the side {pool.side!r}, but would have to play {played}. "
            "Pass {side: population} for those."
        )
