"""The games that a report plays: stored policies against each other, and one replay."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from zoo_bridge.core.env import alike
from zoo_bridge.core.errors import InvalidArgumentError, StorageError
from zoo_bridge.experiments import RANDOM, Lineup, Member, Run
from zoo_bridge.experiments.scoring import bounded
from zoo_bridge.league import CrossPlay, PayoffTable, cross_play, payoff_table, replay, review
from zoo_bridge.pools import LATEST
from zoo_bridge.report import sections
from zoo_bridge.report.page import Page
from zoo_bridge.report.scores import HEAD_TO_HEAD, Measurement

_REPLAY_STEPS = 150
_MOST_SNAPSHOTS, _MOST_POLICIES = 8, 32  # in the cross-play matrix of one run, and of a pool


def add_tables(
    page: Page,
    lineups: Mapping[str, Lineup],
    runs: Mapping[str, Sequence[Run]],
    episodes: int,
    seed: int,
) -> tuple[dict[str, CrossPlay], list[Measurement]]:
    """Let the policies meet: a pool's, the snapshots of one run, or the last one of each run.

    Returns:
        The tables by the names of their folders, and each run's return against the other folders.
    """
    count = sum(map(len, runs.values()))
    over_time = count <= 1
    seated = {name: one.seated() for name, one in lineups.items()}
    groups = {
        name: one for name, one in seated.items() if _are_partners(one) or len(one.teams) == 2
    }
    if not (runs or groups):
        page.notes.append("There are no payoffs, since those are for two sides or for partners.")
    if over_time:
        groups = {name: _over_time(one, runs.get(name, ())) for name, one in groups.items()}
    else:
        groups = _last_policies(groups, runs, page.notes)
    played = {}
    measured: list[Measurement] = []
    for name, group in groups.items():
        group, whose = _readable(group, page.notes), f" in {name}" * (len(groups) > 1)
        if not group.sides:
            continue
        game, teams = bounded(group.game), group.teams
        if _are_partners(group):
            (pool,) = group.populations().values()
            most = _MOST_SNAPSHOTS if runs and over_time else max(_MOST_POLICIES, count)
            played[name] = cross_play(game, pool, episodes, seed, most=most)
            page.sections.append(sections.cross_play_section(played[name], whose))
            continue
        try:
            shared = group.populations().get(None) if None in group.sides else None
            players = shared or group.every_side()
        except (InvalidArgumentError, StorageError) as error:  # a fixed pool needs code, or is lost
            page.notes.append(f"There are no payoffs{whose}. {error}")
            continue
        if over_time:
            league = review(game, players, episodes, seed, teams=teams)
            # A run's own ratings come from other games, and a page has one scale.
            page.add_league(league, rated=not _has_ratings(group.runs))
            played[name] = sections.as_cross_play(league)
        else:
            table = payoff_table(game, players, episodes, seed, teams=teams)
            played[name] = CrossPlay(table, teams)
            page.sections += sections.last_policy_sections(played[name], whose)
            measured += () if table.cooperative else _head_to_head(table, group, runs)
    return played, measured


def add_replay(page: Page, lineup: Lineup, runs: Sequence[Run], seed: int) -> None:
    """One episode of the source's mixture; of seeds, of those `runs`."""
    if lineup.kind == "seeds":
        lineup = lineup.only({run.folder.name for run in runs})
    else:
        lineup = lineup.select()
    # A league's payoffs are stored, so only this finds out whether its policies can be read.
    if not (lineup.game.can_render or lineup.kind == "league"):
        return
    lineup = lineup.seated()
    try:
        pools = lineup.every_side()
    except (InvalidArgumentError, StorageError) as error:  # a policy needs code, or is lost
        page.notes.append(f"There is no replay. {error}")
        return
    if not lineup.game.can_render:
        return
    page.frames = list(
        replay(lineup.game, pools, seed, teams=lineup.teams, max_steps=_REPLAY_STEPS)
    )
    page.fps = lineup.game.render_fps
    players = ", ".join(
        f"{pool.ids[0] if len(pool) == 1 else f'one of {len(pool)} policies'} as {side}"
        for side, pool in pools.items()
    )
    page.replay_note = f"One episode of up to {_REPLAY_STEPS} steps, with {players}."


def _head_to_head(
    table: PayoffTable, group: Lineup, runs: Mapping[str, Sequence[Run]]
) -> Iterator[Measurement]:
    """Each finished run's mean return against the last policies of the other folders."""
    owners = {id: one.tags for own in group.sides.values() for id, one in own.items()}
    views = [(table.row_ids, table.column_ids, table.mean)]
    views += [(table.column_ids, table.row_ids, table.column_mean.T)] if table.sides else []
    for side, (ids, others, means) in zip(table.sides or [None], views, strict=True):
        if side not in group.sides or not {*ids, *others} <= owners.keys():  # a fixed pool plays
            continue
        for id, returns in zip(ids, means, strict=True):
            name = owners[id]["folder"]
            run = runs[name][owners[id]["run"]]
            met = [owners[other]["folder"] != name for other in others]
            if any(met) and run.final_scores:
                place = name, side, run.settings.seed, True, run.steps
                games = int(table.count.min()) * sum(met)
                yield Measurement(*place, HEAD_TO_HEAD, float(returns[met].mean()), games)


def _has_ratings(runs: Sequence[Run]) -> bool:
    return any(score.rating is not None for run in runs for score in run.history[-1].scores or ())


def _are_partners(lineup: Lineup) -> bool:
    """Whether any of these policies can play beside any other."""
    game = lineup.game
    one_team = len(game.teams) == 1 < len(game.agents)
    return one_team and len(lineup.sides) == 1 and alike(game, game.agents)


def _over_time(lineup: Lineup, runs: Sequence[Run]) -> Lineup:
    """A pool's policies, or the snapshots of the one run."""
    if not runs:
        return lineup
    within = f"{runs[0].folder.name}/" if lineup.kind == "seeds" else ""
    # The latest policy is also the newest snapshot, and random play is nobody's partner.
    unwanted = {LATEST, RANDOM} if _are_partners(lineup) else {LATEST}
    sides = {}
    for side, own in lineup.sides.items():
        members = {id.removeprefix(within): own[id] for id in own if id.startswith(within)}
        sides[side] = {id: members[id] for id in members if id not in unwanted} or members
    return dataclasses.replace(lineup, sides=sides, runs=tuple(runs))


def _last_policies(
    lineups: Mapping[str, Lineup], runs: Mapping[str, Sequence[Run]], notes: list[str]
) -> dict[str, Lineup]:
    """The last policy of each run, in as few groups as can meet, by the names of their folders."""
    groups: list[tuple[object, list[str]]] = []
    for name, lineup in lineups.items():
        # Cross-play between the seeds of one method is a measure of that method.
        apart = name if _are_partners(lineup) and len(runs[name]) > 1 else None
        terms = apart, lineup.recipe, lineup.teams, list(lineup.sides), runs[name][0].opponents_id
        if (names := next((names for known, names in groups if known == terms), None)) is None:
            groups.append((terms, names := []))
        names.append(name)
    joined = {}
    for _, names in groups:
        sides: dict[str | None, dict[str, Member]] = {side: {} for side in lineups[names[0]].sides}
        for name in names:
            for index, run in enumerate(runs[name]):
                stored = run.folder.name if lineups[name].kind == "seeds" else LATEST
                label = f"{name}/{stored}" if len(names) > 1 else stored
                label = name if stored == LATEST else label
                for side, own in sides.items():
                    read = lineups[name].sides[side][stored].read
                    own[label] = Member(read, tags={"folder": name, "run": index})
        joined[", ".join(names)] = dataclasses.replace(lineups[names[0]], sides=sides)
    if len(joined) > 1 and not all(map(_are_partners, joined.values())):
        notes.append(
            f"The policies of {' and of '.join(joined)} do not play each other, since they differ "
            "in their game, its wrappers, their sides or their fixed opponents."
        )
    return joined


def _readable(lineup: Lineup, notes: list[str]) -> Lineup:
    """Equally likely, and without the policies whose files are lost, each of which gets a note."""
    sides: dict[str | None, dict[str, Member]] = {side: {} for side in lineup.sides}
    for side, own in lineup.sides.items():
        for id, member in own.items():
            try:
                member.read()
                sides[side][id] = member
            except StorageError as error:
                notes.append(f"{id} is left out. {error}")
    ids = {id for own in sides.values() for id in own}
    return dataclasses.replace(lineup, sides=sides).only(ids)
