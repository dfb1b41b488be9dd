"""Self-play against populations, with the opponents' moves inside the compiled step."""

from typing import TYPE_CHECKING, Any

from zoo_bridge.core.errors import import_extra
from zoo_bridge.pools import GameRecipe, Population, StrategySpec, validate_meta_data
from zoo_bridge.selfplay import matchmaking
from zoo_bridge.selfplay.evaluation import Evaluation, evaluate
from zoo_bridge.selfplay.matchmaking import Matchmaker
from zoo_bridge.selfplay.opponents import OpponentWrapper, carried_over

if TYPE_CHECKING:
    from zoo_bridge.selfplay.callback import SelfPlayCallback

__all__ = [
    "Evaluation",
    "GameRecipe",
    "Matchmaker",
    "OpponentWrapper",
    "Population",
    "SelfPlayCallback",
    "StrategySpec",
    "carried_over",
    "evaluate",
    "matchmaking",
    "validate_meta_data",
]


def __getattr__(name: str) -> Any:
    # The callback subclasses SB3's, so importing it imports torch.
    if name != "SelfPlayCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_extra("stable_baselines3", "sb3", name)
    from zoo_bridge.selfplay.callback import SelfPlayCallback

    return SelfPlayCallback
