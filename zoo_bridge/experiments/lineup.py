"""Policies by side, with their weights: what a source stands for, whichever kind it is."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from zoo_bridge.core import Env
from zoo_bridge.core.env import alike
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    unknown_id,
    whole_number,
)
from zoo_bridge.core.node import is_key
from zoo_bridge.core.seeds import Stream
from zoo_bridge.experiments.run import RANDOM, Pools, Populations, Run
from zoo_bridge.policies import Policy, RandomPolicy
from zoo_bridge.policies.conversion import as_greedy
from zoo_bridge.policies.inputs import with_training_wrappers
from zoo_bridge.pools import LATEST, GameRecipe, Population
from zoo_bridge.pools.teams import Teams, side_index
from zoo_bridge.selfplay import Evaluation, evaluate
from zoo_bridge.selfplay.evaluation import joined
from zoo_bridge.selfplay.matches import MAX_EPISODES
from zoo_bridge.wrappers import TimeLimit

# A mixture's policies play in batches of one size, and so compile once, unless they play very much.
_MIXTURE_BATCH, _LARGE_EVALUATION = 64, 2**16
PLAY_ANYWAY = "To play it all the same, pass other_game=True."
_LONGEST_EPISODE = 10_000  # since a good policy may never end a game that has no limit of its own


@dataclasses.dataclass(frozen=True)
class Member:
    """One policy of a line-up.

    Attributes:
        read: Gives the policy, and reads its file the first time.
        weight: Its probability in its side's mixture.
        tags: As in its pool.
    """

    read: Callable[[], Policy]
    weight: float = 1.0
    tags: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, policy: Policy, weight: float = 1.0, tags: Mapping[str, Any] = {}) -> Self:
        return cls(lambda: policy, weight, tags)

    @property
    def policy(self) -> Policy:
        return self.read()

    def greedy(self) -> Self:
        return dataclasses.replace(self, read=lambda: as_greedy(self.policy))


Sides = Mapping[str | None, Mapping[str, Member]]
RANDOM_PLAY: Sides = {None: {RANDOM: Member(RandomPolicy)}}


@dataclasses.dataclass(frozen=True)
class Lineup:
    """The policies of a source, and the game that they are to play.

    Attributes:
        label: The source as the user gave it.
        kind: "run", "seeds", "league", "pool", "model", "game" or "object".
        sides: By side, or under None for any side: the policies by id, from the oldest on.
        recipe: The game, if it is known.
        runs: Those that the policies come from.
        notes: What any output of results must say, such as that this is not the policies' game.
        side: The one side that the policies take, once they are `seated`.
        chosen: The one id that `FOLDER:POLICY` or `select` has asked for.
        knows_options: False for a folder of version 1 that has only the name of its game.
    """

    label: str
    kind: str
    sides: Sides
    recipe: GameRecipe | None = None
    runs: tuple[Run, ...] = ()
    notes: tuple[str, ...] = ()
    side: str | None = None
    chosen: str | None = None
    knows_options: bool = True
    _teams: Teams | None = None

    @property
    def game(self) -> Env:
        """The game with the wrappers that the policies see it through."""
        if self.recipe is None:
            raise InvalidArgumentError(
                f"{self.label} does not say what it plays. Give it with --game."
            )
        return self.recipe.env

    @property
    def teams(self) -> Teams:
        """The sides: the game's own, unless these policies play parts of its one team."""
        if self._teams is not None:
            return self._teams
        if parts := [side for side in self.sides if side not in (None, *self.game.teams)]:
            return partner_teams(self.game.agents, parts[0])
        return self.game.teams

    @property
    def policies(self) -> list[Policy]:
        """Those that are drawn, of all sides."""
        members = (member for own in self.sides.values() for member in own.values())
        return [member.policy for member in members if member.weight > 0]

    def sides_with(self, name: str) -> list[str | None]:
        """The sides on which `select` finds that id."""
        return [side for side, own in self.sides.items() if self._named(own, name)]

    def select(self, name: str | None = None, greedy: bool = False) -> Self:
        """Only the policies that are drawn.

        Args:
            name: The one that takes the mixture's place, on the sides that have it. Of seeds, a
                name such as "latest" stands for that policy of each.
            greedy: Whether they take their most likely actions.

        Raises:
            StorageError: Seeds of unequal length would be mixed.
        """
        if name is not None and not self.sides_with(name):
            ids = (one for own in self.sides.values() for one in own)
            raise unknown_id("policy", name, (one.rpartition("/")[2] for one in ids))
        sides = {}
        for side, own in self.sides.items():
            named = {} if name is None else self._named(own, name)
            sides[side] = named or {id: one for id, one in own.items() if one.weight > 0}
            if self.kind == "seeds" and name not in own and self.chosen is None:
                self._require_every_seed(sides[side], same_steps=name in (None, LATEST))
        if greedy:
            sides = {side: {id: own[id].greedy() for id in own} for side, own in sides.items()}
        return dataclasses.replace(self, sides=sides, chosen=name or self.chosen)

    def snapshots(self) -> Self:
        """Of runs, all their snapshots, equally likely. Of any other source, what is drawn."""
        drawn = self.select()
        if not self.runs or self.chosen is not None:
            return drawn
        # The last snapshot is the latest policy, which must not count twice.
        ids = {id for own in self.sides.values() for id in own}
        taken = {id for id in ids if id.rpartition("/")[2].startswith("step_")}
        return self.only(taken) if taken else drawn

    def only(self, ids: Collection[str]) -> Self:
        """Those of these policies that it has, equally likely."""
        sides = {side: [id for id in own if id in ids] for side, own in self.sides.items()}
        kept = {side: _uniform(self.sides[side], own) for side, own in sides.items() if own}
        return dataclasses.replace(self, sides=kept)

    def on(self, recipe: GameRecipe, other_game: bool = False) -> Self:
        """These policies for another line-up's game, or a new run's.

        Raises:
            IncompatibleError: They were made for another game, and `other_game` is not set.
        """
        own, notes = self.recipe, self.notes
        if own is not None and not self.knows_options:
            own = dataclasses.replace(recipe, id=own.id)
        if own is not None and (difference := own.difference(recipe, wrappers=False)):
            said = f"{self.label} was made for {self.recipe}, and this is another game"
            if not other_game:
                raise IncompatibleError(f"{said}: {difference}. {PLAY_ANYWAY}")
            notes = (*notes, f"{said}: {difference}.")
        return dataclasses.replace(self, recipe=recipe, notes=notes)

    def wrap(self, recipe: GameRecipe) -> GameRecipe:
        """The game with the wrappers that these policies were trained with, where it lacks them.

        Raises:
            IncompatibleError: It has others, which would show them something else.
        """
        policies = [one for one in self.policies if not isinstance(one, RandomPolicy)]
        # A folder also knows the wrappers of policies that have no record of their own.
        if policies and self.recipe is not None and self.kind != "model":
            own, given = self.recipe.views, recipe.views
            if given == own[: len(given)]:
                recipe = recipe.wrapped(own[len(given) :]) if own != given else recipe
            # The spaces tell whether a policy minds that one.
            elif own != [one for one in given if one != "FlattenObservation" or one in own]:
                raise IncompatibleError(
                    f"{self.label} sees its game through the wrappers {own}, and here it would "
                    f"have {given}. Give policies that were trained with the same wrappers."
                )
        for policy in policies:
            game = with_training_wrappers(recipe.env, policy.trained_on, self.label)
            if game is not recipe.env:
                recipe = GameRecipe.for_game(game)
        return recipe

    def seated(self, side: str | None = None, partners: bool = False) -> Self:
        """On a side, by default that of their training.

        Args:
            side: A side's name; in a game of one team, agents with commas between them.
            partners: Whether others play beside them, so that a single team is split into sides.
                That is always so for a run that was trained with partners.
        """
        settings = self.runs[0].settings if self.runs else None
        side = settings.side if settings and side is None else side
        teams, agents = self.teams, self.game.agents
        if len(teams) == 1 < len(agents) and (partners or (settings and settings.against)):
            teams = partner_teams(agents, side)
        if side is not None:
            side_index(teams, side)
        return dataclasses.replace(self, side=side, _teams=teams)

    def populations(self) -> Pools:
        """New pools of all these policies with their mixtures, for the sides that they fit."""
        game, teams, sides = self.game, self.teams, self.sides
        if None in sides and not alike(game, game.agents):
            first = next(iter(sides[None].values())).policy
            fitting = [side for side, agents in teams.items() if takes(first, game, agents[0])]
            sides = dict.fromkeys(fitting or teams, sides[None])  # the pool says why none fits
        pools: Pools = {}
        for side, own in sides.items():
            if side is None or side in teams:
                pools[side] = pool = Population(game, side, teams=teams)
                for name, member in own.items():
                    pool.add(name, member.policy, tags=member.tags)
                pool.spec.update_prob_list({name: own[name].weight for name in own})
        return pools

    def every_side(self) -> dict[str, Population]:
        """A pool for each side. One that has none is played by a run's fixed pool, or at random."""
        pools = self.populations()
        if None not in pools and pools.keys() < self.teams.keys():
            fixed = self.runs[0].opponents if self.runs else {}
            others = sides_of_pools(fixed) or RANDOM_PLAY
            pools = {**dataclasses.replace(self, sides=others).populations(), **pools}
        return {side: pools[side if side in pools else None] for side in self.teams}

    def seats(self, opponents: "Lineup") -> list[str]:
        """The sides that these policies can take against those.

        Raises:
            IncompatibleError: There is none.
        """
        return self._seats(self.populations(), opponents.populations(), opponents.label)

    def evaluate(
        self, opponents: "Lineup", episodes: int, seed: int
    ) -> dict[str | None, Evaluation]:
        """Each side's mixture against those opponents, or by itself where there is one side.

        Returns:
            By side, or under None where one mixture takes all sides in turn.

        Raises:
            IncompatibleError: These policies and those do not make up a game together.
        """
        episodes = whole_number("episodes", episodes, maximum=MAX_EPISODES)
        own = self.populations()
        met = opponents.populations() if len(self.teams) > 1 else {}
        seats = self._seats(own, met, opponents.label)
        generator = Stream.MIXTURE.generator(seed)
        play = functools.partial(self._play, met=met, generator=generator)
        if None in own and seats == list(self.teams) and self.side is None:
            each = -(-episodes // len(seats))
            if len(own[None]) == 1 and met.keys() <= {None}:
                return {None: play(own[None], None, each * len(seats))}  # which compiles once
            return {None: joined([play(own[None], seat, each) for seat in seats])}
        return {seat: play(own[seat if seat in own else None], seat, episodes) for seat in seats}

    def digest(self) -> str:
        """A hash of the policies that are drawn and of their weights, wherever they are stored."""
        digest = hashlib.sha256()
        for side, own in self.sides.items():
            for member in (one for one in own.values() if one.weight > 0):
                digest.update(ascii((side, round(member.weight, 9))).encode())
                for leaf in jax.tree.leaves(member.policy):
                    data = jax.random.key_data(leaf) if is_key(leaf) else leaf
                    digest.update(np.asarray(data).tobytes())
        return digest.hexdigest()

    def _seats(self, own: Pools, met: Pools, label: str) -> list[str]:
        seats = [
            seat
            for seat in ([self.side] if self.side else self.teams)
            if own.keys() & {seat, None}
            and all(met.keys() & {other, None} for other in self.teams if other != seat)
        ]
        if not seats:
            wanted = f" with the first as {self.side}" if self.side else ""
            raise IncompatibleError(
                f"{self.label} plays {_in_words(own)}, and {label} plays {_in_words(met)}, which "
                f"leaves no game{wanted}. Choose other policies."
            )
        return seats

    def _play(
        self,
        pool: Population,
        seat: str | None,
        episodes: int,
        met: Pools,
        generator: np.random.Generator,
    ) -> Evaluation:
        """Each episode draws its own policy, so that the episodes are independent."""
        others = {side: met.get(side) or met[None] for side in self.teams if met and side != seat}
        opponents = met.get(None) if seat is None else others or None
        counts = generator.multinomial(episodes, list(pool.mixture.values()))
        settings: dict[str, Any] = {"learner": seat if opponents else None, "teams": self.teams}
        if len(pool) > 1 and episodes <= _LARGE_EVALUATION:
            settings["batch_size"] = _MIXTURE_BATCH
        parts = [
            evaluate_to_end(self.game, pool[name], opponents, count, seed=seed, **settings)
            for name, count, seed in zip(
                pool, counts, generator.integers(2**31, size=len(pool)), strict=True
            )
            if count
        ]
        return joined(parts)

    def _named(self, own: Mapping[str, Member], name: str) -> dict[str, Member]:
        if name in own or self.kind != "seeds":
            return _uniform(own, [name] if name in own else [])
        if name == LATEST:
            return _uniform(own, [id for id in own if "/" not in id])
        return _uniform(own, [id for id in own if id.partition("/")[2] == name])

    def _require_every_seed(self, drawn: Collection[str], same_steps: bool) -> None:
        present = {id.partition("/")[0] for id in drawn}
        steps = {run.folder.name: run.steps for run in self.runs}
        round_of_rollouts = self.runs[0].settings.rollout * len(self.sides)
        uneven = max(steps.values()) - min(steps.values()) >= round_of_rollouts
        if len(present) == len(steps) and not (same_steps and uneven):
            return
        raise StorageError(
            f"The seeds in {self.label} have not come equally far, or do not all have that policy: "
            f"their steps are {steps}. Finish them with train --resume, or give one seed's folder."
        )


def sides_of_pools(pools: Pools) -> Sides:
    """The policies that these pools hold now."""
    return {
        side: {id: Member.of(pool[id], p, pool.entry(id).tags) for id, p in pool.mixture.items()}
        for side, pool in pools.items()
        if len(pool)
    }


def partner_teams(agents: Sequence[str], side: str | None) -> Teams:
    """One team split into sides: the agents that `side` lists, and each other agent by itself.

    Examples:
        >>> partner_teams(["a", "b", "c"], "a,c")
        {'a,c': ('a', 'c'), 'b': ('b',)}
    """
    if side is None or side in agents:
        return {agent: (agent,) for agent in agents}
    listed = [name.strip() for name in side.split(",")]
    if unknown := [name for name in listed if name not in agents]:
        raise unknown_id("agent", unknown[0], agents)
    others = {agent: (agent,) for agent in agents if agent not in listed}
    if not others:
        raise InvalidArgumentError(f"The side {side!r} leaves no agent to a partner. Name fewer.")
    return {side: tuple(agent for agent in agents if agent in listed), **others}


def bounded(game: Env) -> Env:
    """The game with an end to every episode."""
    return game if game.time_limit else TimeLimit(game, _LONGEST_EPISODE)


def evaluate_to_end(
    game: Env,
    policy: Policy,
    opponents: Policy | Population | Mapping[str, Population] | None,
    episodes: int,
    **settings: Any,
) -> Evaluation:
    """`evaluate` on the `bounded` game, however long its own time limit is."""
    return evaluate(bounded(game), policy, opponents, episodes, max_steps=2**31 - 1, **settings)


def opponents_of(side: str | None, pools: Pools) -> Populations:
    """Those pools that a learner on this side meets, as `OpponentWrapper` takes them."""
    if None in pools:
        return pools[None]
    return {str(other): pool for other, pool in pools.items() if other != side}


def takes(policy: Policy, game: Env, agent: str) -> bool:
    """Whether the policy has the agent's spaces, as far as it knows its own."""
    try:
        policy.fitted(game.observation_space(agent), game.action_space(agent))
    except IncompatibleError:
        return False
    return True


def _uniform(members: Mapping[str, Member], ids: Sequence[str]) -> dict[str, Member]:
    return {id: dataclasses.replace(members[id], weight=1 / len(ids)) for id in ids}


def _in_words(pools: Pools) -> str:
    return " and ".join(side or "any side" for side in pools) or "no side"
