from types import SimpleNamespace


def spec_of(ids, **meta_data):
    """All that a matchmaker reads of a StrategySpec."""
    return SimpleNamespace(policy_ids=tuple(ids), meta_data=meta_data)


def play(matchmaker, win_rates, games=20):
    """Record `games` games against each opponent, each scored at its win rate."""
    matchmaker.mixture(spec_of(win_rates))
    for name, win_rate in win_rates.items():
        matchmaker.record([name] * games, [win_rate] * games)
    return matchmaker
