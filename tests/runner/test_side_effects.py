"""A game with side effects hears of every move and restart that counts, and of no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo_bridge as zb
from tests.adapters.games import clock
from tests.selfplay.bids import Bids, gambler, pool_of
from zoo_bridge.selfplay import OpponentWrapper
from zoo_bridge.wrappers import ActionRepeat


class Heard(zb.StatefulWrapper):
    """Counts its calls twice: on the host, and in a state that keeps only those that counted."""

    def __init__(self, env):
        super().__init__(env)
        self.on_host = []

    def active_where(self, state, flag, anew=False):
        active, calls = state.own
        return state._replace(own=(flag & (active | anew), calls))

    def reset(self, key):
        inner, first = self.env.reset(key)
        return zb.WrapperState(inner, (jnp.bool(True), jnp.int32(0))), first

    def restart(self, state, key):
        return self._counted(state, *self.env.reset(key))

    def step(self, state, actions, key):
        return self._counted(state, *self.env.step(state.inner, actions, key))

    def _counted(self, state, inner, timestep):
        active, calls = state.own
        calls = jax.pure_callback(self._hear, calls, active, calls, vmap_method="broadcast_all")
        return zb.WrapperState(inner, (active, calls)), timestep

    def _hear(self, active, calls):
        self.on_host.append(np.count_nonzero(active))
        return np.asarray(calls) + np.int32(1)


def against_a_gambler():
    game = Heard(Bids())
    return game, OpponentWrapper(game, pool_of(game, rash=gambler(0.5)))


def repeated():
    game = Heard(clock("solo"))
    return game, ActionRepeat(game, 3)


@pytest.mark.parametrize(
    ("build", "copies", "mode", "array"),
    [(against_a_gambler, 36, "NextStep", "numpy"), (repeated, 5, "SameStep", "jax")],
)
def test_the_host_hears_what_the_state_keeps(build, copies, mode, array):
    game, env = build()
    venv = zb.to_vector(env, copies, mode, array=array)
    venv.reset(seed=0)
    for step in range(9):
        venv.step(jnp.ones(copies, jnp.int32))
        if step == 4:
            venv.reset(options={"reset_mask": np.arange(copies) % 3 == 0})
            with pytest.raises(zb.ZooBridgeError, match="out of range"):
                venv.step(jnp.full(copies, 99, jnp.int32))
    state = venv.get_state()["copies"]["game"]
    active, calls = (state["inner"] if isinstance(env, OpponentWrapper) else state)["own"].values()
    assert active.all()
    assert sum(game.on_host) == calls.sum() > 9 * copies
