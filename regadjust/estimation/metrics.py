"""Metrics that are functions of arm means: ratios, complier effects and quantiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from regadjust.arrays import Array
from regadjust.errors import RegadjustError
from regadjust.estimation.differences import df_of_differences
from regadjust.estimation.means import ArmMeans, Question, fieller, to_effects

_WINDOW = 1.959964  # standard errors on each side of a quantile's rank


def ratios(means: ArmMeans, units: Array | None, power: float, paired: bool) -> ArmMeans:
    """Each arm's ratio of its two adjusted means, linearised at that arm's own values.

    `units` is each arm's effective number of units, plainly and by their share of the denominator. A unit's
    leverage on a ratio is that share, so the second count takes the place of the first. `paired` arms
    share their units, and so have half the degrees of freedom.
    """
    levels = means.to_levels
    top, bottom = means.value.reshape(2, -1) @ levels.T
    by_arm = np.concatenate([levels / bottom[:, None], -levels * (top / bottom**2)[:, None]], axis=1)
    if units is not None:
        plain, by_share = units[0], units.min(0)
        by_arm *= (((1 - 1 / plain) / (1 - 1 / by_share)) ** power)[:, None]
        if power == 0.5:
            added = 1 / df_of_differences(by_share) - 1 / df_of_differences(plain)
            means = replace(means, df=1 / (1 / means.df + np.maximum(added, 0) * (1 + paired)))
    effects = to_effects(means.arms)
    return means.mapped(effects @ (top / bottom), effects @ by_arm)


@dataclass(frozen=True)
class Compliers(ArmMeans):
    """The means of the outcome and of take-up. An effect is the ratio of their two effects."""

    def _weights(self, a: int, b: int) -> Array:
        return np.kron(np.eye(2), self.difference(a, b)[: self.arms])

    def gradient(self, a: int, b: int) -> Array:
        weights = self._weights(a, b)
        outcome, take_up = weights @ self.value
        return np.asarray((weights[0] - outcome / take_up * weights[1]) / take_up)

    def estimate(self, a: int, b: int) -> float:
        outcome, take_up = self._weights(a, b) @ self.value
        return float(outcome / take_up)

    def effect(self, a: int, b: int, question: Question) -> dict[str, Any]:
        """The test is Anderson and Rubin's and the interval its inverse, so weak take-up cannot fool them."""
        weights, df = self._weights(a, b), float(self.df[a, b])
        outcome, take_up = weights @ self.value
        covariance = weights @ self.covariance(question.target) @ weights.T
        if abs(take_up) <= 1e-12 * np.abs(self.value[self.arms :]).max():
            raise RegadjustError(
                "Those two arms have the same take-up, so there are no compliers. Fit the outcome on the "
                "treatment."
            )
        null = np.array([1, -question.margin])
        lean, error = self.leans(a, b)[0], float(np.sqrt(null @ covariance @ null))
        statistic = float(np.sign(take_up)) * lean.score(float(null @ [outcome, take_up]), error or math.nan)
        low, high = question.bounds(
            *fieller(float(outcome), float(take_up), covariance, question.critical(df), lean)
        )
        return {
            "estimate": self.estimate(a, b),
            "std_error": math.sqrt(max(self.variance(a, b, question.target), 0)),
            "statistic": statistic,
            "df": df,
            "p_value": question.p_value(statistic, df),
            "conf_low": low,
            "conf_high": high,
        } | dict.fromkeys(("lift", "lift_low", "lift_high"), math.nan)


@dataclass(frozen=True)
class Distribution:
    """One arm's sorted outcomes. Row i fills the ranks from `ends[i - 1]` to `ends[i]`."""

    values: Array
    ends: Array

    @classmethod
    def of(cls, values: Array, weights: Array | None, rows: int) -> "Distribution":
        if weights is None:
            return cls(np.sort(values), np.arange(1.0, rows + 1))
        order = values.argsort()
        return cls(values[order], weights[order].cumsum() * (rows / weights.sum()))

    def quantile(self, q: float) -> float:
        """The mean value over one rank, which without weights is NumPy's default quantile."""
        start = min(max(q, 0), 1) * (self.ends[-1] - 1)
        first, last = self.ends[:-1].searchsorted([start, start + 1])
        values = self.values[first : last + 1]
        return float(values[0] + (values[1:] - values[:-1]).dot(start + 1 - self.ends[first:last]))

    def cut(self, q: float) -> tuple[float, float]:
        """The value c whose share of rows at or below it is nearest q, but is neither none nor all; and that
        share.
        """
        at = self.values[min(int(self.ends.searchsorted(q * self.ends[-1])), len(self.ends) - 1)]
        below, through = self.values.searchsorted(at, "left") - 1, self.values.searchsorted(at, "right") - 1
        inner = [row for row in (below, through) if 0 <= row < len(self.values) - 1] or [through]
        row = min(inner, key=lambda row: abs(self.ends[row] / self.ends[-1] - q))
        return float(self.values[row]), float(self.ends[row] / self.ends[-1])

    def slope(self, q: float, error: float) -> float:
        """The rise of the quantile across a window of ranks. Ties make a step, so take the steeper side."""
        if not error > 0:
            return 0.0
        reach = _WINDOW * error
        if self._is_tied(q, reach):
            return float(np.diff([self.quantile(q + side * reach) for side in (-1, 0, 1)]).max()) / reach
        if reach < (wider := _hall_sheather(q, error)) and not self._is_tied(q, wider):
            reach = wider
        return (self.quantile(q + reach) - self.quantile(q - reach)) / (2 * reach)

    def _is_tied(self, q: float, reach: float) -> bool:
        low, high = self.quantile(q - reach), self.quantile(q + reach)
        window = self.values[self.values.searchsorted(low, "left") : self.values.searchsorted(high, "right")]
        rows = self.ends[-1] * max(2 * reach, len(window) / len(self.values))
        return bool(np.count_nonzero(np.diff(window)) + 1 < rows / 4)


def _hall_sheather(q: float, error: float) -> float:
    """The half-width in ranks that best serves coverage. Woodruff's holds too few rows for a steady slope."""
    if not 0 < q < 1:
        return 0.0
    z, n = float(special.ndtri(q)), q * (1 - q) / error**2
    density = math.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return min(math.cbrt(_WINDOW**2 * 1.5 * density**2 / (2 * z**2 + 1) / n), q, 1 - q)


def quantiles(shares: ArmMeans, arms: Sequence[Distribution], q: float) -> ArmMeans:
    """Marginal quantiles, from the adjusted shares of rows at or below each arm's cut.

    If the covariates say that an arm drew too many low rows, its quantile is read that much further up.
    """
    levels = shares.to_levels
    ranks = q + np.array([arm.cut(q)[1] for arm in arms]) - levels @ shares.value
    ranks = np.where(np.abs(ranks - q) < 1e-12, q, ranks)
    errors = np.sqrt((levels @ shares.population @ levels.T).diagonal().clip(0))
    values = [arm.quantile(rank) for arm, rank in zip(arms, ranks, strict=True)]
    slopes = [arm.slope(rank, error) for arm, rank, error in zip(arms, ranks, errors, strict=True)]
    effects = to_effects(shares.arms)
    return shares.mapped(effects @ values, -effects * slopes @ levels, may_be_exact=True)
