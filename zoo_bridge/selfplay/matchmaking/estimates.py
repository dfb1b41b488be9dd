"""How often the learner loses to each opponent: a Gaussian belief for each arm."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, logsumexp

from zoo_bridge.selfplay.matchmaking.results import Results

_GAME_VARIANCE = 0.25  # the most that a score from 0 to 1 can have
_ARM_VARIANCE = 1 / 12  # that of a loss rate about which nothing is known
_RESIDUAL_VARIANCE = 0.1**2  # how far an arm may lie from what its features predict
_WEIGHT_VARIANCE = 0.25**2


class Estimates(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray
    games: np.ndarray
    features: np.ndarray  # [arms, 2]: age and rating; [arms, 0] without the linear model


def estimate(results: Results, linear: bool) -> Estimates:
    """The posterior of `loss = 0.5 + weights @ [1, *features] + the arm's own offset`.

    Without `linear` only the offset is left, so arms learn nothing from each other.
    """
    records = list(results.records.values())
    games = np.array([record.games for record in records])
    excess = 0.5 - np.array([results.win_rate(name) for name in results.records])
    features = design = np.empty((len(records), 0))
    if linear:
        age = np.log1p(np.arange(len(records))[::-1])
        lead = (np.array([record.rating for record in records]) - results.rating()) / 400
        features = np.column_stack([age, lead])
        design = np.column_stack([np.ones(len(records)), features])
    own_variance = _RESIDUAL_VARIANCE if linear else _ARM_VARIANCE
    precision = games / (games * own_variance + _GAME_VARIANCE)
    covariance = np.linalg.inv(
        np.eye(design.shape[1]) / _WEIGHT_VARIANCE + (design.T * precision) @ design
    )
    predicted = design @ covariance @ design.T.dot(precision * excess)
    doubt = 1 - own_variance * precision  # the prediction's share in the estimate
    mean = 0.5 + doubt * predicted + (1 - doubt) * excess
    variance = doubt * own_variance + doubt**2 * ((design @ covariance) * design).sum(axis=1)
    return Estimates(np.clip(mean, 0, 1), np.sqrt(variance), games, features)


def chance_of_highest(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """For independent normal draws, the probability that each is the highest, by quadrature."""
    low, high = (mean - 7 * deviation).max(), (mean + 7 * deviation).max()
    # An arm matters only within 14 of its own deviations above `low`, so a grid that widens with
    # the distance from there resolves narrow and wide arms alike.
    scale = 7 * deviation.min()
    steps = np.linspace(0, np.arcsinh((high - low) / scale), 384)
    z = (low + scale * np.sinh(steps) - mean[:, None]) / deviation[:, None]
    log_below = log_ndtr(z)
    log_density = -0.5 * z**2 - np.log(deviation)[:, None] + np.log(np.cosh(steps))
    log_chance = logsumexp(log_density + log_below.sum(axis=0) - log_below, axis=1)
    return np.exp(log_chance - logsumexp(log_chance))
