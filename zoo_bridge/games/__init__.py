"""The suite `zoo`: small games whose exact answers are known. They need no extra."""

import inspect
from collections.abc import Callable
from typing import Any

from zoo_bridge.core import Env
from zoo_bridge.core.errors import InvalidArgumentError
from zoo_bridge.games.matrix import MatrixGame, rock_paper_scissors
from zoo_bridge.games.poker import KuhnPoker, LeducPoker

__all__ = ["KuhnPoker", "LeducPoker", "MatrixGame"]

_GAMES: dict[str, Callable[..., Env]] = {
    "kuhn_poker": KuhnPoker,
    "leduc_poker": LeducPoker,
    "matrix": MatrixGame,
    "rock_paper_scissors": rock_paper_scissors,
}


def env_ids() -> list[str]:
    return list(_GAMES)


def make(name: str, **options: Any) -> Env:
    known = list(inspect.signature(_GAMES[name]).parameters)
    if unknown := [option for option in options if option not in known]:
        raise InvalidArgumentError(
            f"zoo/{name} has no option {unknown[0]!r}. It takes: {[*known, 'max_cycles']}."
        )
    return _GAMES[name](**options)


def wrap(upstream: object) -> None:
    return None
