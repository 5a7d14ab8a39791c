"""The error types, and what each of them yields."""

from typing import NamedTuple

import numpy as np

from regadjust.arrays import Array
from regadjust.estimation.means import Influence

ROW_ERRORS = ("classical", "HC0", "HC1", "HC2", "HC3")
CLUSTER_ERRORS = ("CR0", "CR1", "CR2", "CR3")


def leverage_power(se: str) -> float:
    """The power of 1 - leverage by which this error type divides a residual."""
    return {"2": 0.5, "3": 1.0}.get(se[-1], 0.0)


class Covariance(NamedTuple):
    """bread @ meat @ bread'. Kept apart: with collinear covariates the product loses twice the digits."""

    bread: Array
    meat: Array

    def of(self, maps: Array) -> "Covariance":
        return Covariance(maps @ self.bread, self.meat)

    @property
    def matrix(self) -> Array:
        return np.asarray(self.bread @ self.meat @ self.bread.T)

    @property
    def errors(self) -> Array:
        return np.asarray(np.sqrt(np.vecdot(self.bread @ self.meat, self.bread).clip(0)))


class Variance(NamedTuple):
    coefficients: Covariance  # of [beta, mean outcome], outcome by outcome
    sample: Array  # of the arm means, from the scores alone
    population: Array  # with the covariate means' part
    df: Array  # for each contrast
    unseen: Array  # the share of each contrast's variance that rests on rows of leverage 1
    df_is_settled: bool
    influence: Influence | None
