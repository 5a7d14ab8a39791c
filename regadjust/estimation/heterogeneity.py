"""Whether effects differ between segments, and whether they trend."""

import math

import numpy as np
from scipy import special

from regadjust.arrays import Array
from regadjust.estimation.means import joint_test


def equal_effects(
    effects: Array, covariance: Array, df: Array, *, independent: bool
) -> tuple[float, int, float, float]:
    """F, its degrees of freedom and the p-value. `effects` and `df` are (segments, arms less control).

    Independent segments get Johansen's correction, which is Welch's ANOVA for one arm. Segments that share
    clusters get Hotelling's.
    """
    segments, arms = effects.shape
    differences = np.kron(np.diff(np.eye(segments), axis=0), np.eye(arms))
    typical = 1 / (1 / df).mean(1)
    values, spread = differences @ effects.reshape(-1), differences @ covariance @ differences.T
    statistic, q, left, p = joint_test(
        values, spread, float(1 / (1 / typical).mean()), hotelling=not independent
    )
    if not independent or math.isnan(p):
        return statistic, q, left, p
    blocks = covariance.reshape(segments, arms, segments, arms)[range(segments), :, range(segments)]
    precision = np.linalg.pinv(blocks)
    rest = np.eye(arms) - np.linalg.pinv(precision.sum(0)) @ precision
    a = float(((np.einsum("sij,sji->s", rest, rest) + np.einsum("sii->s", rest) ** 2) / typical).sum() / 2)
    statistic, left = statistic * q / (q + 2 * a - 6 * a / (q + 2)), q * (q + 2) / (3 * a)
    return statistic, q, left, float(special.fdtrc(q, left, statistic))


def trend(x: Array, effects: Array, covariance: Array, df: Array, *, independent: bool) -> dict[str, float]:
    """The precision-weighted slope of one arm's effects on x."""
    variances = covariance.diagonal()
    # With few units a variance is noisy, and weighting by it would understate the slope's error.
    precision = 1 / variances if df.min() > 30 else df
    centred = x - x @ precision / precision.sum()
    weights = precision * centred / (precision @ centred**2)
    slope, variance = float(weights @ effects), float(weights @ covariance @ weights)
    parts = weights**2 * variances
    freedom = float(parts.sum() ** 2 / (parts**2 / df).sum() if independent else 1 / (1 / df).mean())
    p = 2 * float(special.stdtr(freedom, -abs(slope) / math.sqrt(variance)))
    return {"slope": slope, "std_error": math.sqrt(variance), "df": freedom, "p_value": p}


def shares_differ(units: Array) -> bool:
    """Whether the arms' shares differ between groups far beyond chance. `units` is (arms, groups)."""
    units = units[:, units.sum(0) > 0]
    expected = np.outer(units.sum(1), units.sum(0)) / units.sum()
    freedom = (units.shape[0] - 1) * (units.shape[1] - 1)
    return bool(freedom and special.chdtrc(freedom, ((units - expected) ** 2 / expected).sum()) < 0.001)
