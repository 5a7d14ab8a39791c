"""CUPED metrics beside tea-tasting, and an absorbed factor and text columns beside pyfixest."""

import numpy as np
import polars as pl
import pyfixest as pf
import tea_tasting as tt
from harness import race, users

import regadjust as ra


def metric_table(n, metrics):
    rng = np.random.default_rng(0)
    columns = {"t": rng.integers(0, 2, n)}
    for j in range(metrics):
        columns[f"x{j}"] = rng.gamma(2, 5, n)
        columns[f"y{j}"] = 0.6 * columns[f"x{j}"] + 0.1 * columns["t"] + rng.normal(0, 4, n)
    return pl.DataFrame(columns)


def race_scorecard(label, table, metrics, target):
    formulas = [f"y{j} ~ t + cuped(x{j})" for j in range(metrics)]
    peer = tt.Experiment({f"y{j}": tt.Mean(f"y{j}", f"x{j}") for j in range(metrics)}, variant="t")
    race(
        label,
        lambda: ra.Experiment(table, treatment="t").scorecard(formulas).effects,
        {"tea-tasting": lambda: peer.analyze(table)},
        target,
    )


def main():
    race_scorecard("CUPED, 10,000,000 rows in Polars", metric_table(10_000_000, 1), 1, 2)
    race_scorecard("50 CUPED metrics, 1,000,000 rows in Polars", metric_table(1_000_000, 50), 50, 2)

    n, rng = 3_000_000, np.random.default_rng(1)
    data = users(n).assign(
        store=rng.integers(0, 100_000, n),
        arm=np.array(["control", "green", "red"])[rng.integers(0, 3, n)],
        country=np.array([f"country {j}" for j in range(12)])[rng.integers(0, 12, n)],
        spend=rng.gamma(2, 5, n),
    )
    for label, treatment, formula, vcov, target in (
        (
            "100,000 absorbed levels, HC2 against HC1, 3,000,000 rows",
            "t",
            "y ~ t + x0 + x1 + x2 + x3 + x4 | store",
            "HC1",
            3,
        ),
        (
            "3 text arms, 12 text levels and a log, 3,000,000 rows",
            "arm",
            "y ~ arm + country + np.log(spend)",
            "HC2",
            4,
        ),
    ):
        race(
            label,
            lambda t=treatment, f=formula: ra.Experiment(data, treatment=t).fit(f).effects,
            {
                "pyfixest": lambda f=formula, v=vcov: pf.feols(
                    f, data, vcov=v, copy_data=False, store_data=False
                ).se()
            },
            target,
        )
