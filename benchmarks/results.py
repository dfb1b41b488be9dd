"""The benchmark's figures as the tables and the plot of docs/performance.md."""

import itertools

from benchmarks import suites, training
from benchmarks.pages import DOCS, replace_section, table
from benchmarks.peers import SUPERSUIT
from zoo_bridge.bench.contenders import LIMIT, PLAIN_LOOP, PURE_JAX
from zoo_bridge.bench.games import GAMES
from zoo_bridge.bench.timing import brief

COPIES = 1, 16, 256, 4096
VECTOR, SUITES_WRAPPER = "to_vector", "suite's wrapper"
COLUMNS = PURE_JAX, VECTOR, "to_sb3", PLAIN_LOOP
SMAX = "smax_3m", "smax_5m_vs_6m"

# (what, in which race, against what, the ratio that we aim for)
GOALS = [
    (VECTOR, "simple_spread/4096", PURE_JAX, 1.6),
    *((VECTOR, f"{game}/4096", PURE_JAX, 1.2) for game in SMAX),
    *((VECTOR, f"{game}/4096", PURE_JAX, 0.9) for game in ("snake", "cartpole")),
    (VECTOR, "connect_four/4096", PURE_JAX, 0.8),
    (VECTOR, "connect_four/4096", PLAIN_LOOP, 1.1),
    *((VECTOR, f"{game}/4096", LIMIT, 0.8) for game in ("simple_spread", *SMAX)),
    (VECTOR, "simple_spread/256", PURE_JAX, 0.9),
    (VECTOR, "simple_spread/16", PURE_JAX, 0.8),
    *((VECTOR, f"{game}/16", PURE_JAX, 0.7) for game in SMAX),
    (VECTOR, "simple_spread/16", PLAIN_LOOP, 5),
    ("to_sb3", "simple_spread/256", VECTOR, 0.8),
    ("to_sb3", "simple_spread/4096", VECTOR, 0.5),
    ("to_sb3", "simple_spread/256", SUPERSUIT, 100),
    ("to_sb3", "simple_spread/4096", SUPERSUIT, 250),
    ("to_parallel", "simple_spread/1", "mpe2", 5),
    ("to_parallel_vector", "by-agent", VECTOR, 0.9),
    *((VECTOR, game, peer, 1) for game in suites.GAMES for peer in (PLAIN_LOOP, SUITES_WRAPPER)),
    ("six wrappers", "stack", "no wrappers", 0.9),
    ("16 networks", "opponents", "PettingZoo with model.predict", 100),
    ("16 networks", "opponents", "a random opponent", 0.5),
    ("256 networks", "opponents", "16 networks", 0.5),
]
TRAINING_GOALS = [
    (training.PLAIN, "training/simple_spread", training.THROUGH_SUPERSUIT, 6),
    (training.OURS, "training/simple_spread", training.THROUGH_SUPERSUIT, 9),
    (training.OURS, "training/simple_spread", training.PLAIN, 4),
    (training.WITH_CALLBACKS, "training/simple_spread", training.PLAIN, 3),
    (training.OURS, "training/simple_spread", training.IPPO, 2),
    (training.OURS, "training/overcooked", training.IPPO, 1.3),
    (training.RECURRENT, "training/smax_2s3z", training.IPPO, 1.5),
    *(
        (training.OURS, f"training/{game}", training.ONE_CORE, 1.6)
        for game in ("simple_spread", "overcooked")
    ),
    *(
        (training.OURS, f"training/{game}", peer, goal)
        for game in ("cartpole", "breakout")
        for peer, goal in (("rejax", 1.3), ("SBX", 1))
    ),
]


def best_settings(race):
    ranked = sorted(race.items(), key=lambda item: item[1]["median"])
    return {name.partition("#")[0]: speed for name, speed in ranked}


def cell(speed):
    spread = (speed["high"] - speed["low"]) / 2 / speed["median"]
    return f"{brief(speed['median'])} ±{spread:.0%}"


def cells_of(race, ours=VECTOR):
    """A peer that beats `ours` is in bold."""
    cells = {name: cell(speed) for name, speed in race.items()}
    for name, speed in race.items():
        theirs = name != LIMIT and not name.startswith(("to_", "Fused"))
        if theirs and speed["median"] > race[ours]["median"]:
            cells[name] = f"**{cells[name]}**"
    return cells


def step_rows(found):
    for game, copies in itertools.product(GAMES, COPIES):
        if race := best_settings(found.get(f"{game}/{copies}", {})):
            cells = cells_of(race)
            rest = [name for name in reversed(race) if name not in (LIMIT, *COLUMNS)]
            others = "; ".join(f"{name} {cells[name]}" for name in rest)
            yield [game, copies, *(cells.get(name, "") for name in COLUMNS), others]


def suite_rows(found):
    for game in filter(found.__contains__, suites.GAMES):
        cells = cells_of(found[game])
        yield [game, *(cells.get(name, "") for name in (VECTOR, PLAIN_LOOP, SUITES_WRAPPER))]


def training_rows(found):
    for name in filter(found.__contains__, training.RACES):
        ours = training.OURS if training.OURS in found[name] else training.RECURRENT
        cells = cells_of(found[name], ours)
        own = cells.pop(ours)
        others = "; ".join(f"{peer} {speed}" for peer, speed in cells.items())
        yield [name.removeprefix("training/"), own, others]


def self_play_rows(found):
    if seconds := found.get("self-play-start"):
        ratio = (seconds["random"] + seconds["network"]) / seconds["pgx"]
        yield [*(f"{seconds[part]:.2f} s" for part in ("random", "network", "pgx")), f"{ratio:.0f}"]


def goal_rows(found, goals):
    for ours, race, theirs, goal in goals:
        if theirs in found.get(race, ()):
            ratio = found[race][ours]["median"] / found[race][theirs]["median"]
            shown = f"{ratio:.0f}" if ratio > 20 else f"{ratio:.2f}"
            where = race.replace("/", " x ")
            yield [where, ours, theirs, goal, shown if ratio >= goal else f"{shown}, short"]


def goals(found):
    """The ratios that we aim for. They guide development, and are not in the manual."""
    rows = goal_rows(found, GOALS + TRAINING_GOALS)
    return table(["where", "what", "against", "goal", "ratio"], rows)


def tables(found):
    races = [
        [race, name, cell(speed)]
        for race in ("opponents", "stack", "by-agent")
        for name, speed in found.get(race, {}).items()
    ]
    start_up = [
        [game, figures["copies"], f"{figures['seconds']:.1f}", f"{figures['megabytes']:.0f}"]
        for game, figures in found.get("start-up", {}).items()
    ]
    memory = [
        [
            game,
            f"{sizes['rollout']:.0f}",
            f"{sizes['peak']:.0f}",
            f"{sizes['peak'] / sizes['rollout']:.1f}",
        ]
        for game, sizes in found.get("memory", {}).items()
    ]
    parts = {
        "steps": (["game", "copies", *COLUMNS, "others"], [*step_rows(found)]),
        "races": (["part", "contender", "per second"], races),
        "suites": (["game", VECTOR, PLAIN_LOOP, SUITES_WRAPPER], [*suite_rows(found)]),
        "start-up": (["game", "copies", "seconds", "peak MB"], start_up),
        "self-play start": (
            ["to the first step", "when a network joins", "Pgx alone", "ratio"],
            [*self_play_rows(found)],
        ),
        "training": (["game", "compiled PPO", "others"], [*training_rows(found)]),
        "memory": (["game", "rollout MB", "peak MB", "ratio"], memory),
    }
    made = {name: table(*part) for name, part in parts.items() if part[1]}
    # The two groups take long, so each may be measured without the other.
    for name, first in [("machine", "steps"), ("training machine", "training")]:
        if first in made:
            made[name] = f"Measured on {found['machine']}."
    return made


def plot(found):
    """The README's picture: the bridge beside the Python environment that it replaces."""
    from matplotlib.figure import Figure

    bars = {
        "MPE simple_spread in Stable-Baselines3": {
            "zoo_bridge": found["simple_spread/256"]["to_sb3"],
            "mpe2 and SuperSuit": found["simple_spread/256"][SUPERSUIT],
        },
        "Connect Four against a pool of 16 networks": {
            "zoo_bridge": found["opponents"]["16 networks"],
            "PettingZoo": found["opponents"]["PettingZoo with model.predict"],
        },
    }
    figure = Figure(figsize=(7.5, 2.6), layout="constrained")
    for axes, (title, speeds) in zip(figure.subplots(2), bars.items(), strict=True):
        rates = [speed["median"] for speed in speeds.values()]
        drawn = axes.barh(list(speeds), rates, color=["C0", "0.5"])
        axes.bar_label(drawn, [f"{brief(rate)} steps/s" for rate in rates], padding=4)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.22 * max(rates)), ylim=(1.6, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def write_docs(found):
    made = tables(found)
    if {"simple_spread/256", "opponents"} <= found.keys():
        plot(found).savefig(DOCS / "images" / "speed.png", dpi=100)
    for name, text in made.items():
        replace_section("performance.md", name, text)
