import itertools

import jax
import numpy as np
import pyspiel
import pytest

import zoo_bridge as zb


def child(state, action, cards):
    """OpenSpiel's next decision or end, with the cards dealt from `cards`."""
    state = state.clone() if action is None else state.child(action)
    while state.is_chance_node():
        dealt = sum(move.player < 0 for move in state.full_history())
        state.apply_action(cards[dealt])
    return state


@pytest.mark.parametrize(
    ("name", "deck", "dealt", "terminals"), [("kuhn_poker", 3, 2, 30), ("leduc_poker", 6, 3, 5880)]
)
def test_every_history_agrees_with_openspiel(name, deck, dealt, terminals):
    game, root = zb.make(f"zoo/{name}"), pyspiel.load_game(name).new_initial_state()
    deals = list(itertools.permutations(range(deck), dealt))
    assert game.deal_probabilities() == pytest.approx([1 / len(deals)] * len(deals))

    @jax.jit
    @jax.vmap
    def step(state, action):
        return game.step(state, dict.fromkeys(game.agents, action), jax.random.key(0))

    def walk(state, timestep, oracles):
        # Betting does not depend on the cards, so all deals go down the tree together.
        timestep = jax.device_get(timestep)
        np.testing.assert_array_equal(timestep.reward, [oracle.returns() for oracle in oracles])
        assert timestep.terminated.tolist() == [[oracle.is_terminal()] * 2 for oracle in oracles]
        assert not timestep.truncated.any()
        for seat, agent in enumerate(game.agents):
            seen = [oracle.information_state_tensor(seat) for oracle in oracles]
            np.testing.assert_array_equal(timestep.observation[agent], seen)
            assert (timestep.acting[:, seat] == (oracles[0].current_player() == seat)).all()
        if oracles[0].is_terminal():
            assert not step(state, np.ones(len(deals), np.int32))[1].reward.any()
            return len(oracles)
        mask = timestep.action_mask[game.agents[oracles[0].current_player()]]
        np.testing.assert_array_equal(mask, [oracle.legal_actions_mask() for oracle in oracles])
        return sum(
            walk(
                *step(state, np.full(len(deals), action, np.int32)),
                [child(old, action, cards) for old, cards in zip(oracles, deals, strict=True)],
            )
            for action in oracles[0].legal_actions()
        )

    start = jax.jit(jax.vmap(game.deal))(np.arange(len(deals)))
    assert walk(*start, [child(root, None, cards) for cards in deals]) == terminals


def test_reset_deals_uniformly():
    game = zb.make("zoo/kuhn_poker")
    state, _ = jax.jit(jax.vmap(game.reset))(jax.random.split(jax.random.key(0), 6000))
    _, counts = np.unique(state.cards, axis=0, return_counts=True)
    assert counts == pytest.approx([1000] * 6, abs=120)


@pytest.mark.parametrize(("masked", "legal"), [([0], [1]), ([2, 2, 2], [2, 2, 1])])
def test_a_masked_leduc_action_is_a_call(masked, legal):
    game, key = zb.make("zoo/leduc_poker"), jax.random.key(0)
    step = jax.jit(game.step)

    def after(actions):
        state, _ = jax.jit(game.reset)(key)
        for action in actions:
            state, _ = step(state, dict.fromkeys(game.agents, action), key)
        return state

    jax.tree.map(np.testing.assert_array_equal, after(masked), after(legal))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", ["kuhn_poker", "leduc_poker"])
def test_reset_and_step_have_one_type(name, x64):
    game, key = zb.make(f"zoo/{name}"), jax.random.PRNGKey(0)
    with jax.enable_x64(x64):
        first = jax.eval_shape(game.reset, key)
        second = jax.eval_shape(game.step, first[0], dict.fromkeys(game.agents, 1), key)
    assert jax.tree.leaves(first) == jax.tree.leaves(second)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(second))
