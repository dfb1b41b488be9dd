"""`league`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zoo_bridge.cli import options as shared_options
from zoo_bridge.cli.interrupts import INTERRUPTED
from zoo_bridge.cli.options import counting, flags_of, run_folder
from zoo_bridge.cli.output import nash_conv_text, note, progress, show

if TYPE_CHECKING:
    from zoo_bridge.league import League


def league(
    game: shared_options.ConfiguredGame = None,
    config_file: shared_options.ConfigFile = None,
    options: shared_options.GameOptions = None,
    out: shared_options.Folder = None,
    iterations: Annotated[int | None, counting("Total PSRO iterations. Default: 10.")] = None,
    oracle: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="exact, sb3 or an algorithm such as PPO. Default: exact where that is possible.",
        ),
    ] = None,
    timesteps: Annotated[
        int | None, counting("Training timesteps for each best response. Default: 1e5.")
    ] = None,
    ppo: shared_options.PPOOptions = None,
    critic: shared_options.Critic = None,
    memory: shared_options.Memory = None,
    network: shared_options.Network = None,
    ignore_inactive: shared_options.IgnoreInactive = None,
    shaping: shared_options.Shaping = None,
    normalize: shared_options.Normalize = None,
    solver: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The meta-solver, such as alpha_rank. Default: nash if zero-sum, else replicator.",
        ),
    ] = None,
    episodes: Annotated[
        int | None,
        counting("Episodes for each pair of policies. Default: exact payoffs, or else 1000."),
    ] = None,
    shared: Annotated[
        bool | None,
        typer.Option(
            "--shared/--per-side", help="One population for both sides. Default: one for each."
        ),
    ] = None,
    target: Annotated[
        float | None, typer.Option(metavar="X", help="Stop once the exact NashConv is at most X.")
    ] = None,
    seed: shared_options.RunSeed = None,
    ray: shared_options.Ray = None,
    resume: shared_options.Resume = False,
    overwrite: shared_options.Overwrite = False,
    as_json: shared_options.AsJson = False,
) -> int:
    """Grow a league by PSRO.

    Each iteration is saved. Ctrl-C drops the one that is under way and exits.
    """
    flags = flags_of(locals())
    from zoo_bridge.experiments.config import LeagueConfig, merged_config
    from zoo_bridge.league import League
    from zoo_bridge.league.league import holds_league
    from zoo_bridge.league.plan import grow_league

    config = merged_config(LeagueConfig, config_file, flags)
    assert config.game is not None
    folder, interrupted = run_folder(config.out, config.game, "_league"), False
    is_ours = config.resume  # else a league in the folder may be the one that was to be replaced

    def watch(league: "League") -> None:
        nonlocal is_ours
        is_ours, iterations = True, league.meta_data["command"]["iterations"]
        advance(len(league.history) - 1, iterations, _state(league))

    with (
        progress(f"League on {config.game}") as advance,
        shared_options.executor(config.ray) as executor,
    ):
        try:
            grown = grow_league(config, folder, executor, watch)
        except KeyboardInterrupt:
            if not (is_ours and holds_league(folder)):
                raise
            grown, interrupted = League.load(folder), True
    _show(grown, folder, interrupted, config.as_json)
    if interrupted:
        note("Stopped. To continue from that iteration, repeat the command with --resume.")
    return INTERRUPTED if interrupted else 0


def _state(league: "League") -> str:
    *earlier, last = league.history
    if league.table.cooperative:
        return f"value {last.value:z.3g} at {len(earlier)}"
    if last.nash_conv is not None:
        return f"NashConv {nash_conv_text(last.nash_conv)} at {len(earlier)}"
    if not earlier:
        return ""
    return f"NashConv at least {earlier[-1].lower_bound or 0:.3g} at {len(earlier) - 1}"


def _show(league: "League", folder: Path, interrupted: bool, as_json: bool) -> None:
    *earlier, last = league.history
    sides = league.table.sides or ("both sides",)
    rivals = not league.table.cooperative  # partners have no equilibrium to measure
    exact = last.nash_conv if rivals else None
    bound = earlier[-1].lower_bound if earlier and rivals else None
    values = league.table.values(last.mixtures)
    result = {
        "folder": folder,
        "game": league.settings["game"],
        "sides": league.table.sides or [None],
        "iterations": len(earlier),
        "value": last.value,
        "values": values[: len(sides)],
        "nash_conv": exact,
        "previous_lower_bound": bound,
        "mixtures": last.mixtures,
        "interrupted": interrupted,
    }
    rows: dict[str, Any] = {
        "Iterations": len(earlier),
        f"Value for {sides[0]}": f"{last.value:z.4f}",
    }
    if len(sides) == 2 and not league.table.zero_sum:
        rows[f"Value for {sides[1]}"] = f"{values[1]:z.4f}"
    if exact is not None:
        rows["NashConv"] = nash_conv_text(exact)
    elif bound is not None:
        rows["NashConv"] = f"at least {bound:.3g} before the last iteration (lower bound)"
    for side, mixture in zip(sides, last.mixtures, strict=True):
        ranked = sorted(mixture, key=mixture.__getitem__, reverse=True)
        shares = [f"{name} {mixture[name]:.2f}" for name in ranked[:5]]
        rows[f"Mixture of {side}"] = ", ".join(shares) + (" and more" if ranked[5:] else "")
    show(result, {**rows, "Saved in": folder}, as_json)
