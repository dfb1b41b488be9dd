import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from zoo_bridge.tuning import kernel, kernel_jit, survey, tuned_jit


def _suits(function, *arguments):
    return kernel.suits_one_kernel(
        [*survey.live_equations(jax.make_jaxpr(function)(*arguments).jaxpr)]
    )


def _game(board, key, unused, empty):
    board = lax.while_loop(lambda b: b.sum() < 500, lambda b: b.at[b.argmin()].add(b.max()), board)
    noise = jax.random.randint(key, board.shape, 0, 9)
    return lax.cond(board[0] > 3, jnp.cumsum, jnp.negative, board + noise), empty, board @ board


def _idle_sort(board, *_):
    return lax.while_loop(lambda b: b[0] < 5, lambda b: (jnp.sort(b), b + 1)[1], board)


def _two_long_loops(board, key, unused, empty):
    def stir(_, board):
        return functools.reduce(lambda b, step: (b * step + 1) % 97, range(80), board)

    early, fixed = (jax.random.fold_in(key, 1), empty + 1, board + 0), jnp.arange(6)
    turned = lax.cond(board[0] > 0, jnp.negative, jnp.abs, jnp.outer(board, board[:4])).T
    first = lax.fori_loop(0, board[2], stir, board + fixed)
    second = lax.fori_loop(0, board[3], stir, turned + first[::-1] + fixed)
    return first, first, second, jax.random.bits(early[0]), early[1:], board


@pytest.mark.parametrize(
    "function",
    [
        *(_game, _idle_sort, _two_long_loops),
        *(lambda *given: given[0], lambda *_: jnp.ones(3), lambda *given: given[2:]),
    ],
    ids=["a game", "an unused sort", "two halves", "an argument", "a constant", "no work"],
)
def test_a_kernel_gives_what_jit_gives(function):
    arguments = np.arange(6), jax.random.key(1), np.float32(np.nan), np.zeros((0, 2), np.float32)
    assert _suits(function, *arguments)
    found, expected = kernel_jit(function)(*arguments), jax.jit(function)(*arguments)
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), found, expected)


@pytest.mark.skipif((0, 11, 0) < jax.__version_info__ < (0, 12, 1), reason="its XLA cannot")
@pytest.mark.parametrize(("function", "kernels"), [(_game, 1), (_two_long_loops, 2)])
def test_xla_keeps_each_kernel_in_one_piece(monkeypatch, function, kernels):
    jitted = []

    def noting(*given, **options):
        jitted.append(tuned_jit(*given, **options))
        return jitted[-1]

    monkeypatch.setattr(kernel, "tuned_jit", noting)
    arguments = np.arange(6), jax.random.key(1), np.float32(1), np.zeros(1)
    kernel_jit(function)(*arguments)
    entry = jitted[0].lower(*arguments).compile().as_text().partition("ENTRY")[2]
    assert sum(" call(" in line and "small_call" in line for line in entry.split("\n")) == kernels
    assert " while(" not in entry
    assert "{0,1}" not in entry  # a layout that the next kernel would need a copy to undo


@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        lambda x: jax.pure_callback(np.negative, x, x),
        lambda x: lax.cond(x[0] > 0, jnp.sort, jnp.negative, x),
        lambda x: jnp.convolve(x, x),
        lambda x: jnp.resize(x, 2**20).sum(),
        lambda x: (jnp.resize(x, (128, 128)) @ jnp.resize(x, (128, 128))).sum(),
    ],
    ids=[
        "a sort",
        "a callback",
        "a sort in a branch",
        "a convolution",
        "a large array",
        "a large product",
    ],
)
def test_what_a_kernel_cannot_do_well_is_left_to_xla(function):
    values = np.array([3, 1, 2], np.int32)
    assert not _suits(function, values)
    np.testing.assert_array_equal(kernel_jit(function)(values), jax.jit(function)(values))
