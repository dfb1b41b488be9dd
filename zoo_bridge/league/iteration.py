"""One round of a league."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Iteration:
    """The league after one round of responses. Iteration 0 is the league as it began.

    Attributes:
        mixtures: For each population, the probability of each policy that has any.
        value: The rows' expected return against the columns under those mixtures.
        nash_conv: Exact, where the game can be enumerated and the policies give probabilities.
        lower_bound: On NashConv: what the next iteration's responses gain, by the payoff table.
        seconds: How long the iteration took.
    """

    mixtures: tuple[dict[str, float], ...]
    value: float
    nash_conv: float | None
    lower_bound: float | None
    seconds: float
