"""The centre of the package: adjusted arm means, their covariance, and what follows from the two."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from regadjust.arrays import Array
from regadjust.errors import require_between, require_choice
from regadjust.estimation.skew import Lean, Skew


@dataclass(frozen=True)
class Question:
    """The options of a fit: its errors and working model, what is tested, and how sure the intervals are."""

    se: str | None = None
    target: str = "population"
    alpha: float = 0.05
    alternative: str = "two-sided"
    margin: float = 0.0
    family: str | None = None

    def __post_init__(self) -> None:
        if self.family is not None:
            require_choice("family", self.family, ("binomial", "poisson"))
        require_choice("target", self.target, ("population", "sample"))
        require_choice("alternative", self.alternative, ("two-sided", "greater", "less"))
        require_between("alpha", self.alpha, 0, 0.5 + 1e-12, 0.05)
        require_between("margin", self.margin, -math.inf, math.inf, -0.5)

    def critical(self, df: float) -> float:
        return -float(special.stdtrit(df, self.alpha / (2 if self.alternative == "two-sided" else 1)))

    def p_value(self, statistic: float, df: float) -> float:
        if self.alternative == "two-sided":
            return 2 * float(special.stdtr(df, -abs(statistic)))
        return float(special.stdtr(df, -statistic if self.alternative == "greater" else statistic))

    def bounds(self, low: float, high: float) -> tuple[float, float]:
        """A one-sided test bounds the effect on one side."""
        if math.isnan(low):
            return low, high
        return (
            -math.inf if self.alternative == "less" else low,
            math.inf if self.alternative == "greater" else high,
        )


def to_effects(arms: int) -> Array:
    """The map from the mean of each arm to [control, effects]."""
    effects = np.eye(arms)
    effects[1:, 0] = -1
    return effects


class Influence(NamedTuple):
    """Each cluster's influence on the arm means, under each target."""

    ids: Array
    sample: Array
    population: Array


@dataclass(frozen=True)
class ArmMeans:
    """[control mean, effect of arm 1, ...] for each outcome in turn."""

    value: Array
    sample: Array  # covariance given the covariates
    population: Array  # covariance that counts the covariate means as estimates
    df: Array  # (arms, arms)
    influence: Influence | None = None
    may_be_exact: bool = False  # a quantile deep inside a run of ties has no error
    skew: Skew | None = None

    @property
    def arms(self) -> int:
        return len(self.df)

    @property
    def to_levels(self) -> Array:
        """The map from [control, effects] to the mean of each arm."""
        levels = np.eye(self.arms)
        levels[:, 0] = 1
        return levels

    def covariance(self, target: str) -> Array:
        return self.sample if target == "sample" else self.population

    def levels(self, target: str) -> tuple[Array, Array]:
        """Each arm's mean of the first outcome, and their covariance."""
        levels = np.pad(self.to_levels, ((0, 0), (0, len(self.value) - self.arms)))
        return levels @ self.value, levels @ self.covariance(target) @ levels.T

    def mapped(self, value: Array, jacobian: Array, *, may_be_exact: bool = False) -> "ArmMeans":
        """The delta method."""

        def carried(part: Array) -> Array:
            """A variance that cancels to rounding error, as a constant ratio's does, is zero."""
            mapped = jacobian @ part @ jacobian.T
            real = mapped.diagonal() > 1e-12 * (jacobian**2 @ part.diagonal())
            return np.asarray(mapped * np.outer(real, real))

        sample, population = carried(self.sample), carried(self.population)
        by_cluster = self.influence
        if by_cluster is not None:
            by_cluster = Influence(
                by_cluster.ids, by_cluster.sample @ jacobian.T, by_cluster.population @ jacobian.T
            )
        return ArmMeans(value, sample, population, self.df, by_cluster, may_be_exact)

    def difference(self, a: int, b: int) -> Array:
        weights = np.zeros(len(self.value))
        weights[a], weights[b], weights[0] = 1, -1, 0
        return weights

    def estimate(self, a: int, b: int) -> float:
        return float(self.difference(a, b) @ self.value)

    def gradient(self, a: int, b: int) -> Array:
        """Of `estimate`, in the means."""
        return self.difference(a, b)

    def variance(self, a: int, b: int, target: str) -> float:
        weights = self.gradient(a, b)
        return float(weights.dot(self.covariance(target)).dot(weights))

    def leans(self, a: int, b: int) -> tuple[Lean, Lean]:
        """Of the effect, and of the lift, whose interval already scales the arms beyond the estimate."""
        if self.skew is None:
            return Lean(), Lean()
        weights = self.difference(a, b)
        error = math.sqrt(max(weights.dot(self.population).dot(weights), 0))
        return self.skew.lean(a, b, float(weights.dot(self.value)), error), self.skew.lean(a, b, 0, error)

    def effect(self, a: int, b: int, question: Question) -> dict[str, Any]:
        """Arm a less arm b, with its test, interval and lift."""
        df, (lean, lift_lean) = float(self.df[a, b]), self.leans(a, b)
        critical = question.critical(df)
        weights = np.zeros((2, len(self.value)))
        weights[0], weights[1, 0], weights[1, b] = self.difference(a, b), 1, 1
        estimate, base = (weights @ self.value).tolist()
        variance = self.variance(a, b, question.target)
        error = math.sqrt(variance) if variance > 0 else math.nan
        statistic = lean.score(estimate - question.margin, error)
        if self.may_be_exact and not variance > 0:
            error, statistic = (
                0.0,
                0.0 if estimate == question.margin else (estimate - question.margin) * math.inf,
            )
        below, above = lean.reach(error, critical)
        low, high = question.bounds(estimate - below, estimate + above)
        covariance = weights @ self.population @ weights.T
        lift_low, lift_high = fieller(estimate, base, covariance, critical, lift_lean)
        lift = estimate / base if base > 0 and math.isfinite(lift_low) else math.nan
        known = not math.isnan(lift + error)
        lift_low, lift_high = question.bounds(lift_low, lift_high) if known else (math.nan, math.nan)
        return {
            "estimate": estimate,
            "std_error": error,
            "statistic": statistic,
            "df": df,
            "p_value": question.p_value(statistic, df),
            "conf_low": low,
            "conf_high": high,
            "lift": lift,
            "lift_low": lift_low,
            "lift_high": lift_high,
        }


def fieller(top: float, bottom: float, covariance: Array, critical: float, lean: Lean) -> tuple[float, float]:
    """The r at which the score of top - r bottom is not critical; unbounded if bottom may be 0."""
    ends = [*_fieller(top, bottom, covariance, critical)]
    for shift in (critical * side / 2 for side in (-lean.down, lean.up) if side and math.isfinite(critical)):
        ends += _fieller(top + critical * shift, bottom, covariance + np.diag([shift**2, 0]), critical)
    return min(ends), max(ends)


def _fieller(top: float, bottom: float, covariance: Array, critical: float) -> tuple[float, float]:
    (v_top, v_both), (_, v_bottom) = (covariance * critical**2).tolist()
    clear = bottom**2 - v_bottom
    if not clear > 0:
        return -math.inf, math.inf
    # Solved for the step from top / bottom, which cancels no digits when the interval is narrow.
    ratio = top / bottom
    tilt = ratio * v_bottom - v_both
    width = math.sqrt(max(tilt**2 + clear * (v_top - 2 * ratio * v_both + ratio**2 * v_bottom), 0))
    return ratio + (tilt - width) / clear, ratio + (tilt + width) / clear


def joint_test(
    values: Array, covariance: Array, df: float, *, hotelling: bool
) -> tuple[float, int, float, float]:
    """Wald's test that all values are zero: F, its two degrees of freedom, and the p-value.

    `df` is that of one variance. Hotelling's scaling allows for having estimated a whole matrix of them.
    """
    scale = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
    q = len(values)
    spread, directions = np.linalg.eigh(covariance / np.outer(scale, scale))
    left = df - q + 1 if hotelling else df
    if not (spread[0] > 1e-10 and left > 0):
        return math.nan, q, math.nan, math.nan
    statistic = float(((directions.T @ (values / scale)) ** 2 / spread).sum()) * left / (df * q)
    return statistic, q, left, float(special.fdtrc(q, left, statistic))
