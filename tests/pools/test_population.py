import copy
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.selfplay.bids import Bids, constant, play_constant, pool_of
from tests.selfplay.episodes import Recorder
from zoo_bridge import wrappers
from zoo_bridge.policies import JaxPolicy, Policy, RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population, StrategySpec

ROOT = Path(__file__).parents[2]
NETWORKS = ROOT / "tests/released/v2/networks/choices"
GAME = Bids(steps=1, at_once=True)


def never_called(**recipe):
    raise AssertionError("an untrained policy was asked for")


def meta(**more):
    return {"policy_cls": never_called, "kwargs": {}, "experiment_tag": "test", **more}


def bid_of(policy):
    return int(policy.act(np.zeros(4, np.float32), None, jax.random.key(0)))


def bids(pool):
    return {name: bid_of(pool[name]) for name in pool}


def test_the_cap_evicts_the_oldest_that_is_not_pinned():
    pool = Population(GAME, max_size=3)
    for bid, name in enumerate("abc"):
        pool.add(name, constant(bid), pinned=name == "a")
    pool.spec.update_prob_list({"a": 0.1, "b": 0.6, "c": 0.3})
    pool.add("d", constant(3))
    assert pool.mixture == pytest.approx({"a": 0.25, "c": 0.75, "d": 0})
    pool.add("a", constant(9), replace=True)
    pool.add("e", constant(4), pinned=True)
    pool.add("f", constant(5), pinned=True)
    assert bids(pool) == {"a": 9, "e": 4, "f": 5}
    with pytest.raises(zb.ZooBridgeError, match="pinned"):
        pool.add("g", constant(6))
    assert pool.ids == ("a", "e", "f")


def test_a_pool_of_one_passes_its_probability_on():
    pool = pool_of(GAME, max_size=1, a=constant(1))
    pool.spec.update_prob_list({"a": 1})
    pool.add("b", constant(2))
    assert pool.mixture == {"b": 1}


def _lookup(table, observation, mask, key):
    return table[0].astype(int)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("a", constant(2)), "already holds 'a'"),
        ((3, constant(2)), "string"),
        (("b", RandomPolicy), "is a class"),
        (("b", 7), "cannot play"),
        (("b", JaxPolicy(_lookup, np.array([np.nan]))), "NaN"),
        (("b", JaxPolicy(_lookup, np.array([np.nan], jax.numpy.bfloat16))), "NaN"),
        (("b", JaxPolicy(_lookup, np.array([1, np.inf]))), "infinity"),
        (
            (
                "b",
                JaxPolicy(
                    lambda p, seen, *_: (seen @ p).argmax(), [[-np.inf, 0]] * np.ones((4, 1))
                ),
            ),
            "infinity",
        ),
        (("b", JaxPolicy(lambda p, seen, *_: seen @ p, np.ones(5))), "cannot turn"),
        (("b", JaxPolicy(lambda p, seen, *_: seen)), "cannot turn"),
        (("b", JaxPolicy(lambda p, seen, *_: 1 if seen[0] else 0)), "HostPolicy"),
        (("b", JaxPolicy(lambda _, key, *seen: (key, 1), memory=jax.random.key(0))), "key_data"),
        (("b", constant(2), {"when": object()}), "JSON"),
        (("b", constant(2), 5), "JSON"),
    ],
)
def test_a_refused_policy_changes_and_evicts_nothing(arguments, words):
    pool = pool_of(GAME, max_size=1, a=constant(1))
    name, policy, *tags = arguments
    with pytest.raises(zb.ZooBridgeError, match=words):
        pool.add(name, policy, tags=tags[0] if tags else None)
    assert bids(pool) == {"a": 1}


def test_minus_infinity_in_a_table_of_logits_is_no_divergence():
    table = JaxPolicy(lambda logits, *_: logits.argmax(), np.array([-np.inf, 0]))
    assert bids(pool_of(GAME, table=table)) == {"table": 1}


def test_the_pool_keeps_a_copy_of_a_policy_that_trains_on():
    class Table(Policy):
        data_fields = ("table",)

        def __init__(self):
            self.table = np.array([1], np.int32)

        def step(self, memory, observation, mask, key):
            return memory, self.table[0]

    learner = Table()
    pool = pool_of(GAME, own=learner, function=JaxPolicy(_lookup, learner.table))
    learner.table += 1
    assert bids(pool) == {"own": 1, "function": 1}
    learner.table = np.array([3], np.int32)
    assert bids(pool) == {"own": 1, "function": 1}


def test_unequal_sides_need_a_side():
    game = zb.make("zoo/matrix", payoffs=np.zeros((2, 3)))
    with pytest.raises(zb.ZooBridgeError, match=r"side=\.\.\."):
        Population(game)
    with pytest.raises(KeyError, match="Did you mean 'player_1'"):
        Population(game, side="player1")
    assert Population(game, side="player_1").action_space.n == 3


class MalibSpec:
    """The members of MALib's class, which also updates its list in place."""

    def __init__(self, policy_ids, meta_data):
        self.id, self.policy_ids, self.meta_data = "malib", tuple(policy_ids), meta_data

    def register_policy_id(self, policy_id):
        self.policy_ids += (policy_id,)
        self.meta_data["prob_list"].append(0.0)

    def update_prob_list(self, policy_probs):
        for name, chance in policy_probs.items():
            self.meta_data["prob_list"][self.policy_ids.index(name)] = chance

    def load_from_checkpoint(self, policy_id):
        raise NotImplementedError


@pytest.mark.parametrize(
    "kind",
    [MalibSpec, lambda *given: StrategySpec("ours", *given)],
)
def test_a_bare_spec_plays_and_is_followed(kind):
    spec = kind(["1", "2"], meta(prob_list=[0.0, 1.0]))
    recorder = Recorder(OpponentWrapper(GAME, spec, policies=lambda n: constant(int(n))), 4)

    def met():
        recorder.play(1)
        return {(episode.opponent, *episode.opposing_moves) for episode in recorder.play(3)}

    assert met() == {("2", 2)}
    spec.register_policy_id("7")
    assert met() == {("2", 2)}
    spec.update_prob_list({"2": 0, "7": 1})
    assert met() == {("7", 7)}


@pytest.mark.parametrize("policies", [None, {"b": constant(1)}, lambda name: None])
@pytest.mark.parametrize("spec", [MalibSpec(["a"], meta()), StrategySpec("s", ["a"], meta())])
def test_a_spec_without_weights_is_an_error_and_never_an_untrained_policy(spec, policies):
    with pytest.raises(zb.ZooBridgeError, match="no weights for 'a'"):
        OpponentWrapper(GAME, spec, policies=policies)


def test_weights_lent_to_one_wrapper_do_not_stay_with_the_spec():
    spec = StrategySpec("s", ["a"], meta())
    OpponentWrapper(GAME, spec, policies={"a": constant(1)})
    with pytest.raises(zb.ZooBridgeError, match="no weights for 'a'"):
        OpponentWrapper(GAME, spec)


def test_a_pools_spec_stands_for_the_live_pool():
    spec = StrategySpec("s", ["a"], meta())
    for pool in (
        pool_of(GAME, a=constant(1)),
        Population.from_spec(spec, GAME, {"a": constant(1)}),
    ):
        assert OpponentWrapper(GAME, pool.spec).populations == (pool,)
        assert bid_of(pool.spec.load_from_checkpoint("a")) == 1


@pytest.mark.parametrize("followed", [False, True])
def test_a_pools_spec_is_a_view_of_it(followed):
    weights, given = {"a": constant(1), "b": constant(2)}, MalibSpec("ab", meta())
    pool = Population.from_spec(given, GAME, weights) if followed else pool_of(GAME, **weights)
    meta_data = pool.spec.meta_data
    meta_data["prob_list"] = [0.25, 0.75]
    assert pool.mixture == {"a": 0.25, "b": 0.75}
    meta_data["prob_list"][:] = [1, 0]
    pool.add("c", constant(3))
    with pytest.raises(zb.ZooBridgeError, match="sum to 2"):
        meta_data["prob_list"][1] = 1
    for spec in (pool.spec, given) if followed else (pool.spec,):
        assert (spec.policy_ids, spec.meta_data["prob_list"]) == (("a", "b", "c"), [1, 0, 0])

    detached, other = copy.deepcopy(pool.spec), copy.deepcopy(pool)
    detached.meta_data["prob_list"][:] = [0, 1, 0]
    other.spec.update_prob_list({"a": 0, "c": 1})
    assert (pool.mixture["a"], detached.sample(), other.mixture["c"]) == (1, "b", 1)

    del meta_data["prob_list"]
    pool.remove("a")
    assert (pool.mixture, "prob_list" in meta_data) == ({"b": 0.5, "c": 0.5}, False)


def test_weights_come_from_the_specs_own_checkpoint_unless_given():
    spec = SimpleNamespace(
        id="s", policy_ids=("3", "4"), meta_data=meta(), load_from_checkpoint=lambda n: constant(3)
    )
    assert bids(Population.from_spec(spec, GAME, {"4": constant(8)})) == {"3": 3, "4": 8}


_ELSEWHERE = """
import pickle, sys, numpy as np
from tests.selfplay.bids import Bids, constant
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import Population

unpickled = []
sys.addaudithook(lambda event, _: event == "pickle.find_class" and unpickled.append(event))
chances = Population.load(sys.argv[2])["masked"].probabilities((), np.ones(5), None)
with open(sys.argv[1] + "/played", "w") as file:
    print(chances[0], "torch" in sys.modules, unpickled, file=file)

pool = Population(Bids(steps=1, at_once=True), max_size=3)
pool.add("../first", constant(4), pinned=True, tags={"note": [1]})
pool.add("random", RandomPolicy())
pool.add("last", constant(6))
pool.spec.update_prob_list({"../first": 0.25, "last": 0.75})
pool.spec.meta_data["optim_config"] = {"lr": 0.5}
pool.save(sys.argv[1])
sys.stdout.buffer.write(pickle.dumps(pool.spec))
"""


@pytest.fixture(scope="module")
def saved_elsewhere(tmp_path_factory):
    """The folder and the spec of a pool that another process saved."""
    folder = tmp_path_factory.mktemp("pool")
    output = subprocess.check_output([sys.executable, "-c", _ELSEWHERE, folder, NETWORKS], cwd=ROOT)
    return folder, lambda: pickle.loads(output)


def test_another_process_plays_an_sb3_policy_without_torch_or_pickle(saved_elsewhere):
    chance, *rest = (saved_elsewhere[0] / "played").read_text().split()
    here = Population.load(NETWORKS)["masked"].probabilities((), np.ones(5), None)
    assert (float(chance), rest) == (pytest.approx(float(here[0])), ["False", "[]"])


def test_a_pool_loads_in_another_process(saved_elsewhere):
    pool = Population.load(saved_elsewhere[0], GAME, lambda name: play_constant)
    assert pool.mixture == {"../first": 0.25, "random": 0, "last": 0.75}
    assert pool.entry("../first").tags == {"note": [1]}
    assert pool.spec.meta_data["optim_config"] == {"lr": 0.5}
    pool.add("new", constant(7))
    assert bids(pool) == {"../first": 4, "last": 6, "new": 7}


def test_a_spec_finds_its_weights_in_another_process(saved_elsewhere):
    spec, code = saved_elsewhere[1](), dict.fromkeys(["../first", "last"], play_constant)
    assert bid_of(spec.load_from_checkpoint("last", code)) == 6
    assert isinstance(spec.load_from_checkpoint("random"), RandomPolicy)
    with pytest.raises(zb.ZooBridgeError, match="policies="):
        spec.load_from_checkpoint("last")
    pool = Population.from_spec(spec, GAME, code)
    assert (bid_of(pool["../first"]), pool.mixture["last"]) == (4, 0.75)


def test_a_stored_pool_that_does_not_fit_is_refused_with_both_spaces(saved_elsewhere):
    folder, spec = saved_elsewhere
    typed = StrategySpec("typed", ["last"], meta(checkpoint_dir=folder))
    other, code = wrappers.AddIDToObs(GAME), dict.fromkeys(["../first", "last"], play_constant)
    for attempt in (
        lambda: Population.load(folder, other, code),
        lambda: OpponentWrapper(other, Population.load(folder, policies=code)),
        lambda: Population.from_spec(spec(), other, code),
        lambda: OpponentWrapper(other, typed, policies=code),
    ):
        with pytest.raises(zb.ZooBridgeError, match=r"(?s)\(4,\).*\(6,\)"):
            attempt()


def test_a_pool_plays_another_game_only_on_request(tmp_path):
    own, other = (zb.make("zoo/matrix", payoffs=scale * np.eye(2)) for scale in (1, 2))
    pool = Population(own, max_size=5)
    pool.add("a", RandomPolicy(), pinned=True, tags={"note": 1})
    pool.add("b", RandomPolicy())
    pool.spec.update_prob_list({"a": 0.25, "b": 0.75})
    pool.save(tmp_path)
    for game in (other, wrappers.NormalizeObservation(own, 0, 1), Bids()):
        for attempt in (
            pool.require_game,
            lambda game: Population.load(tmp_path, game),
            lambda game: Population.from_spec(pool.spec, game),
            lambda game: Population.from_spec(pickle.loads(pickle.dumps(pool.spec)), game),
        ):
            with pytest.raises(zb.ZooBridgeError, match=r"for_game|observations"):
                attempt(game)
    assert Population.load(tmp_path, wrappers.TimeLimit(own, 3)).ids == ("a", "b")
    moved = pool.for_game(other)
    moved.require_game(other)
    assert (moved.mixture, moved.max_size) == (pool.mixture, 5)
    assert (moved.entry("a").pinned, moved.entry("a").tags) == (True, {"note": 1})
    with pytest.raises(zb.ZooBridgeError, match="observations"):
        pool.for_game("zoo/kuhn_poker")


def test_meta_data_that_cannot_be_saved_is_refused(tmp_path):
    pool = pool_of(GAME, a=RandomPolicy())
    pool.spec.meta_data["optimizer"] = object()
    with pytest.raises(zb.ZooBridgeError, match=r"'optimizer'.*JSON"):
        pool.save(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_evictions_and_replacements_reach_the_folder(tmp_path):
    pool = pool_of(GAME, max_size=2, a=constant(1), b=constant(2))
    pool.save(tmp_path)
    pool.add("c", constant(3))
    pool.add("b", constant(9), replace=True)
    pool.save(tmp_path)
    loaded = Population.load(tmp_path, policies=lambda name: play_constant)
    assert list(bids(loaded).items()) == [("b", 9), ("c", 3)]
    loaded.remove("c")
    loaded.save(tmp_path)
    assert Population.load(tmp_path, policies={"b": play_constant}).ids == ("b",)


def test_a_loaded_pool_refuses_a_misfit_at_once(tmp_path):
    pool_of(GAME, a=RandomPolicy()).save(tmp_path)
    pool = Population.load(tmp_path)
    with pytest.raises(zb.ZooBridgeError, match="cannot turn"):
        pool.add("b", JaxPolicy(lambda p, seen, *_: seen @ p, np.ones(5)))
    pool.add("masked", JaxPolicy(lambda p, seen, mask, key: mask.argmax()))
    assert pool.ids == ("a", "masked")
