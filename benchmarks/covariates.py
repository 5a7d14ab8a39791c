"""Screening and cross-fitting."""

import statsmodels.formula.api as smf
from harness import cost, race, users

import regadjust as ra


def main():
    data = users(1_000_000, 101)
    candidates = [f"x{j}" for j in range(1, 101)]
    race(
        "Screen 100 candidates, 1,000,000 rows",
        lambda: ra.Experiment(data, treatment="t").screen("y ~ t + x0", candidates=candidates).table,
        {
            "100 statsmodels fits": lambda: [
                smf.ols(f"y ~ t + x0 + {term}", data).fit().scale for term in candidates
            ]
        },
        20,
    )

    def cuped(options):
        return lambda: (
            ra.Experiment(data, treatment="t").fit(f"y ~ t + cuped(x0, x1, x2, x3, x4{options})").effects
        )

    cost("Five folds, 1,000,000 rows", cuped(", folds=5"), "CUPED", cuped(""), 2)
