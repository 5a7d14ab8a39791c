"""Each arm's slopes, and the test that they are parallel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from regadjust.analyses.result import Result, Row, frame
from regadjust.display.view import Table, View, number, p_value
from regadjust.estimation.means import joint_test
from regadjust.model.scores import Estimate


@dataclass(frozen=True, repr=False)
class Slopes(Result):
    """The slope of each covariate in each arm, with a robust F test that the interacted ones are parallel.

    `statistic`, `df` (two numbers) and `p_value` are missing if the formula has no interaction.
    """

    _rows: tuple[Row, ...]
    statistic: float = math.nan
    df: tuple[float, float] = (math.nan, math.nan)
    p_value: float = math.nan
    notes: tuple[str, ...] = ()

    @property
    def table(self) -> pd.DataFrame:
        """`covariate, arm, slope, std_error`."""
        return frame(self._rows, ["covariate", "arm", "slope", "std_error"])

    def records(self) -> dict[str, Sequence[Row]]:
        test = {"statistic": self.statistic, "df1": self.df[0], "df2": self.df[1], "p_value": self.p_value}
        return {"slopes": self._rows, "parallel_slopes": [test]}

    def sentence(self) -> str:
        if math.isnan(self.df[0]):
            return "The formula gives all arms the same slopes. To test that, interact them: treatment * x."
        if math.isnan(self.p_value):
            return "There are too few units to test whether the slopes are parallel."
        found = (
            "The slopes differ between arms"
            if self.p_value < 0.05
            else "There is no clear sign that the slopes differ between arms"
        )
        return (
            f"{found} (parallel-slopes test: p {'' if self.p_value < 1e-4 else '= '}{p_value(self.p_value)})."
        )

    def view(self) -> View:
        cells = [
            [r["covariate"], str(r["arm"]), *(number(r[c], r["std_error"]) for c in ("slope", "std_error"))]
            for r in self._rows
        ]
        return View(
            "Slopes by arm", self.sentence(), [Table(["covariate", "arm", "slope", "std error"], cells, 2)]
        )


def slopes_of(estimate: Estimate, arms: Sequence[object]) -> Slopes:
    linear = estimate.linear
    beta = linear.regression.solution.beta
    p, outcomes = beta.shape
    position = {slope: index for index, slope in enumerate(linear.slopes) if slope[0]}
    values = np.append(beta, np.zeros((1, outcomes)), axis=0).T.reshape(-1)
    covariance = estimate.variance.coefficients
    rows, tested = [], []
    for start, outcome in zip(range(0, len(values), p + 1), linear.model.outcomes, strict=True):
        tested += [start + index for (_, arm), index in position.items() if arm]
        for covariate in (name for name, arm in position if not arm):
            for arm, label in enumerate(arms):
                used = [
                    start + position[key] for key in {(covariate, 0), (covariate, arm)} if key in position
                ]
                variance = sum(covariance[i, j] for i in used for j in used)
                name = covariate if outcomes == 1 else f"{outcome} ~ {covariate}"
                rows.append(
                    {
                        "covariate": name,
                        "arm": label,
                        "slope": sum(values[i] for i in used),
                        "std_error": math.sqrt(max(variance, 0)),
                    }
                )
    if not tested:
        return Slopes(tuple(rows))
    exact = linear.sample.se == "classical"
    statistic, q, df, p_parallel = joint_test(
        values[tested], covariance[np.ix_(tested, tested)], estimate.slope_df, hotelling=not exact
    )
    return Slopes(tuple(rows), statistic, (q, df), p_parallel)
