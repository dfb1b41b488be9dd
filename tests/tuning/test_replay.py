"""Tuned code against JAX's own, on whole numbers, so that every bit must agree."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from zoo_bridge.tuning import axes, indexing, replay, survey, threefry, vectorized

# One of the table's axes has as many entries as the second number of copies.
TABLE, COPIES = (3, 4, 2), (5, 4)
SHARED = np.arange(24).reshape(TABLE) % 7


def _counting_loop(table, at):
    def turn(carry):
        return carry[0] + 1, carry[1] * 2 + carry[0]

    return lax.while_loop(lambda carry: carry[0] < at[0], turn, (0, table))


def _scan(table, at, **options):
    def turn(carry, row):
        return carry + row * at[0], (carry - row, row.sum())

    return lax.scan(turn, table[0], table, **options)


# Each is a function of one copy's table and three indices, some of which are out of range.
OPERATIONS = {
    "arithmetic": lambda t, at: [
        t * at[0] - SHARED,
        jnp.clip(t, at[0], 6),
        jnp.where(t > 3, t, at[:, None, None]),
        (t % 3) << 2 | at[1],
        lax.stop_gradient(t / 2),
        jax.nn.relu(t - 4.0),
    ],
    "bit casts": lambda t, at: [t.view(jnp.float32).view(jnp.uint32), t.view(jnp.uint8)],
    "reductions": lambda t, at: [
        *(t.sum(over) for over in (0, 2, (0, 2), None)),
        *(t.argmax(axis) for axis in range(3)),
        (t > 2).all(1),
        *(
            ask(jnp.arange(70)[:, None] == 13 * at, 0)
            for ask in (jnp.any, lambda x, a: (~x).all(a))
        ),
        (jnp.arange(70) == 23 * at[:, None]).any(1),
        (jnp.arange(70) < 23 * at[:, None]).sum(1),
        t.min(0, keepdims=True),
    ],
    "running totals": lambda t, at: [t.cumsum(0), t.cumsum(2), lax.cummax(t, 1, reverse=True)],
    "transposes": lambda t, at: [t.transpose(p) for p in itertools.permutations(range(3))],
    "reshapes": lambda t, at: [
        *(t.reshape(shape) for shape in ((24,), (4, 6), (2, 1, 12), (4, 3, 2))),
        t.T.reshape(3, 8),
        t[:, :1].squeeze(1),
        lax.reshape(t, (8, 3), (2, 0, 1)),
    ],
    "broadcasts": lambda t, at: [
        jnp.broadcast_to(at, (4, 5, 3)),
        t + lax.broadcasted_iota(t.dtype, TABLE, 1),
        jnp.tile(t, (2, 1, 3)),
        t.repeat(2, axis=1),
    ],
    "slices": lambda t, at: [
        t[1:, ::2, ::-1],
        lax.pad(t, 9, ((1, 0, 1), (0, -1, 0), (2, 2, 0))),
        jnp.roll(t, 1, axis=1),
        *jnp.split(t, [1], axis=1),
        *jnp.unstack(t, axis=2),
    ],
    "joins": lambda t, at: [
        *(jnp.concatenate([t, SHARED], axis) for axis in range(3)),
        *(jnp.stack([SHARED, t], axis) for axis in range(4)),
    ],
    "gathers": lambda t, at: [
        *(t[at], t[:, at], t[at, :, at], t[at[0], at[1]], t[..., at[2]]),
        *(t[np.array([2, 0])], t[:, np.array([[1, 3], [0, 0]])], jnp.asarray(SHARED)[at, at]),
        t.at[at].get(mode="fill", fill_value=-1),
        jnp.take_along_axis(t, t % 4, 1),
        lax.dynamic_slice(t, at, (2, 2, 1)),
        jax.vmap(lambda row, index: row[index])(t, at),
    ],
    "scatters": lambda t, at: [
        *(t.at[at[0]].set(7), t.at[:, at].add(t[:, :3]), t.at[at, at].max(at[:, None])),
        *(t.at[np.array([2, 0])].multiply(t[:2]), t.at[1, :, 0].set(at[0])),
        jnp.asarray(SHARED).at[at].min(t),
        t.at[at].set(t + 10),  # the same place may be set twice
        t.at[at].subtract(1, mode="clip"),
        lax.dynamic_update_slice(t, t[:2, :2, :1], at),
    ],
    "shared indices": lambda t, at: lax.fori_loop(
        0, 3, lambda turn, t: t.at[turn].add(t[2 - turn, turn]), t
    ),
    "branches": lambda t, at: [
        lax.cond(at[0] > 1, lambda: t[np.array([1, 0])], lambda: t[:2] * 2),
        lax.switch(at[1], [jnp.negative, jnp.square, lambda t: t.at[0].set(1)], t),
        lax.cond(jnp.asarray(SHARED).sum() > 3, lambda: (t, 1), lambda: (t[::-1], 2)),
    ],
    "loops": lambda t, at: [_counting_loop(t, at), _scan(t, at), _scan(t, at, reverse=True)],
    "nested loops": lambda t, at: jax.vmap(_counting_loop)(t, jnp.stack([at, at + 1, at - 1])),
    "no rule": lambda t, at: [jnp.sort(t, 1), t[..., 0] @ t[..., 1].T, lax.top_k(t, 1)],
    "empty arrays": lambda t, at: [t[:0] + 1, t[:, :0].sum(1), jnp.concatenate([t[:0], t])],
}


@pytest.fixture
def in_lanes(monkeypatch):
    monkeypatch.setattr(replay, "suits_lanes", lambda jaxpr, copies: True)


def _inputs(copies):
    rng = np.random.default_rng(copies)
    return rng.integers(9, size=(copies, *TABLE)), rng.integers(-1, 5, size=(copies, 3))


def _require_same(function, copies, *arguments):
    expected = jax.jit(function)(*arguments)
    found = jax.jit(vectorized(function, copies))(*arguments)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for left, right in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_array_equal(left, right, strict=True)


@pytest.mark.parametrize("copies", COPIES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_the_same_with_the_copies_last(in_lanes, name, copies):
    _require_same(jax.vmap(OPERATIONS[name]), copies, *_inputs(copies))


def _across_copies(tables, at):
    block = lax.dynamic_slice(tables, (at[0, 0], *at[1]), (len(at), 2, 3, 1))
    return [
        lax.dynamic_update_slice(tables, block[:2] + 1, (at[0, 1], *at[2])),
        *(
            block,
            tables[at[:, 0]],
            tables.at[at[:, 1]].add(tables),
            tables.at[at[:, 1]].set(tables),
        ),
        jax.vmap(lambda table: lax.psum((table, table[0]), "copies"), axis_name="copies")(tables),
        *(tables.sum(0), tables.cumsum(0), tables[::-1], tables.reshape(-1, 2)),
        lax.scan(lambda total, table: (total + table, total), tables[0], tables),
    ]


@pytest.mark.parametrize("copies", COPIES)
def test_operations_across_the_copies_give_the_same(in_lanes, copies):
    _require_same(_across_copies, copies, *_inputs(copies))


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_constant_may_have_an_axis_as_long_as_the_copies(in_lanes, name):
    shared, indices = jnp.asarray(SHARED), _inputs(4)[1]
    _require_same(jax.vmap(lambda at: OPERATIONS[name](shared, at)), 4, indices)


def test_shared_weights_are_not_laid_out_anew(in_lanes):
    weights = jnp.ones((5, 3, 2))
    pick = vectorized(lambda at: at @ lax.dynamic_index_in_dim(weights, at[0, 0], 0, False), 5)
    found = survey.equations(jax.make_jaxpr(pick)(_inputs(5)[1]).jaxpr)
    assert max(survey.size_of(result) for one in found for result in one.outvars) < weights.size


@pytest.mark.parametrize("seed", range(8))
def test_operations_give_the_same_on_each_others_results(in_lanes, seed):
    rng = np.random.default_rng(seed)
    names = rng.choice([name for name in OPERATIONS if name != "empty arrays"], 4)
    picks, copies = rng.integers(100, size=4), COPIES[seed % 2]

    def chain(table, at):
        for name, pick in zip(names, picks, strict=True):
            results = jax.tree.leaves(OPERATIONS[name](table, at))
            table += jnp.resize(results[pick % len(results)], TABLE).astype(table.dtype) % 5
        return table

    axis = seed % 4
    tables, indices = _inputs(copies)
    _require_same(jax.vmap(chain, (axis, 0)), copies, np.moveaxis(tables, 0, axis), indices)


def test_the_operations_above_reach_every_rule_that_renumbers_axes():
    functions = _across_copies, *map(jax.vmap, OPERATIONS.values())
    traced = [jax.make_jaxpr(function)(*_inputs(5)) for function in functions]
    seen = {step.primitive.name for one in traced for step in survey.equations(one.jaxpr)}
    # Older releases of JAX spell these with other operations; the others share a rule.
    spared = {"stack", "unstack", "tile", "cumprod", "cummin", *axes.ARITHMETIC}
    assert (axes.RULES | indexing.RULES).keys() - seen - spared == set()


def _draws(seed, impl):
    key = jax.random.key(seed, impl=impl)
    first, second, third = jax.random.split(jax.random.fold_in(key, seed + 3), 3)
    return [
        jax.random.key_data(jax.random.split(first, (2, 4))),
        jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(second, np.arange(3))),
        *(jax.random.bits(third, shape, np.uint32) for shape in ((), (5,), (2, 4, 3), (0,))),
        jax.random.bits(third, (3,), np.uint8),
        jax.random.randint(first, (4,), 0, 1000),
        jax.random.permutation(second, 6),
        jax.random.uniform(third, (2,)),
    ]


@pytest.mark.parametrize(
    ("impl", "partitionable", "x64", "lanes"),
    [
        ("threefry2x32", True, False, False),
        ("threefry2x32", True, False, True),
        ("threefry2x32", True, True, True),
        ("threefry2x32", False, False, True),
        ("rbg", True, False, True),
    ],
)
def test_random_draws_are_jaxs_own(monkeypatch, impl, partitionable, x64, lanes):
    monkeypatch.setattr(replay, "suits_lanes", lambda jaxpr, copies: lanes)
    with jax.threefry_partitionable(partitionable), jax.enable_x64(x64):
        _require_same(jax.vmap(lambda seed: _draws(seed, impl)), 4, np.array([0, 1, 77, 2**31 - 9]))


def test_default_random_draws_are_written_out():
    draw = jax.vmap(lambda key: jax.random.uniform(jax.random.split(jax.random.fold_in(key, 1))[0]))
    keys = jax.random.split(jax.random.key(0), 4)

    def random_operations(function):
        found = survey.equations(jax.make_jaxpr(function)(keys).jaxpr)
        return {one.primitive.name for one in found} & threefry.RULES.keys()

    assert random_operations(draw) == threefry.RULES.keys()
    assert random_operations(vectorized(draw, 4)) == set()


def test_physics_goes_into_lanes_and_large_boards_do_not():
    def physics(points):
        for _ in range(3):
            gaps = points[:, None] - points
            points += (gaps / jnp.linalg.norm(gaps, axis=-1, keepdims=True)).sum(0)
        return points

    def robot(jacobian):
        return physics(jacobian) @ (jacobian.T @ jacobian)

    def board(cells):
        for _ in range(9):
            cells = cells * 3 + 1
        return cells

    def suits(function, copies, *shape, dtype):
        traced = jax.make_jaxpr(jax.vmap(function))(np.zeros((copies, *shape), dtype))
        return survey.suits_lanes(traced.jaxpr, copies)

    assert suits(physics, 16, 3, 2, dtype=np.float32)
    assert not suits(physics, 4, 3, 2, dtype=np.float32)
    assert not suits(board, 16, 64, dtype=np.int32)
    assert suits(physics, 16, 2, 24, dtype=np.float32)
    assert not suits(robot, 16, 2, 24, dtype=np.float32)


def test_a_rule_that_fails_leaves_jaxs_own_code_and_a_warning(in_lanes, monkeypatch):
    calls = []

    def noting(table, at):
        jax.debug.callback(calls.append, at)
        return table[::-1]

    monkeypatch.setitem(replay._LAYOUT, "rev", lambda op: op.params["renamed"])
    with pytest.warns(UserWarning, match="could not tune .*renamed"):
        _require_same(jax.vmap(lambda table, at: table[::-1]), 5, *_inputs(5))
    with pytest.warns(UserWarning, match="could not tune"):
        jax.jit(vectorized(jax.vmap(noting), 5))(*_inputs(5))
    jax.effects_barrier()
    assert len(calls) == 5


def test_a_function_with_a_ref_is_tuned_and_has_each_side_effect_once():
    calls = []

    def drift(place):
        jax.debug.callback(calls.append, place)
        for _ in range(20):
            place = jnp.sin(place)
        return jax.new_ref(place)[...]

    places = np.ones((16, 2), np.float32)
    found = jax.jit(vectorized(jax.vmap(drift), 16))(places)
    jax.effects_barrier()
    assert len(calls) == 16
    np.testing.assert_allclose(found, jax.vmap(drift)(places), rtol=1e-6)
