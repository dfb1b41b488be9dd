"""Every kind of source opens as a line-up, in the folders that both releases wrote."""

import json
import shutil
from pathlib import Path

import pytest

import zoo_bridge as zb
from zoo_bridge.experiments import Run, load_runs, open_source
from zoo_bridge.selfplay import Population

V1, V2 = Path(__file__).parents[1] / "released" / "v1", Path(__file__).parent / "v2"


def drawn(lineup):
    sides = lineup.select().sides
    return {side: {name: one.weight for name, one in own.items()} for side, own in sides.items()}


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (V1 / "self_play", "run"),
        (V1 / "shared_policy", "run"),
        (V1 / "pool", "pool"),
        (V1.parents[1] / "league" / "kuhn_league_v1", "league"),
        (V2 / "seeds", "seeds"),
        (V2 / "response", "run"),
        (V2 / "league", "league"),
        (V2 / "ppo_league", "league"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_released_folder_gives_a_mixture_for_each_side(source, kind):
    lineup = open_source(source)
    assert lineup.kind == kind
    for shares in drawn(lineup).values():
        assert sum(shares.values()) == pytest.approx(1)
    assert len(lineup.select().policies) == sum(map(len, drawn(lineup).values()))


def test_seeds_stand_for_their_latest_policies_or_for_one_of_each():
    assert drawn(open_source(V2 / "seeds")) == {None: {"seed_0": 0.5, "seed_1": 0.5}}
    steps = load_runs(V2 / "seeds")[0].history[1].steps
    chosen = drawn(open_source(f"{V2 / 'seeds'}:step_{steps}"))
    assert list(chosen[None]) == [f"seed_0/step_{steps}", f"seed_1/step_{steps}"]


@pytest.mark.parametrize("folder", [V2 / "response", V2 / "walk", V2 / "seeds" / "seed_1"])
def test_a_run_of_version_2_keeps_all_that_it_stored(folder):
    stored, run = json.loads((folder / "run.json").read_text()), Run.load(folder)
    assert (run.target, run.episodes) == (stored["target"], stored["episodes"])
    assert run.settings.ppo == stored["settings"]["ppo"] | stored["settings"]["policy_kwargs"]
    assert run.final_scores[0].mean_return == stored["history"][-1]["scores"][0]["mean_return"]
    assert [one.logs for one in run.history] == [one["logs"] for one in stored["history"]]


@pytest.mark.parametrize("fault", ["lost record", "renamed"])
def test_a_seed_is_never_left_out_in_silence(fault, tmp_path):
    folder = shutil.copytree(V2 / "seeds", tmp_path / "seeds")
    if fault == "renamed":
        (folder / "seed_1").rename(folder / "seed_01")
    else:
        (folder / "seed_1" / "run.json").unlink()
    with pytest.raises(zb.ZooBridgeError, match=r"seed_0?1"):
        load_runs(folder)


def test_a_pool_of_the_first_release_is_a_source_also_once_it_is_loaded():
    loaded = open_source(Population.load(V1 / "pool"))
    assert drawn(loaded) == drawn(open_source(V1 / "pool"))
