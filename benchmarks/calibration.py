"""Bias, coverage and width over a seeded grid: python benchmarks/calibration.py [--draws 2000] [--peers].

Writes every cell to calibration.csv and prints the summary that the docs show.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the worker processes fill the cores

import argparse
import gc
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from scenarios import QUANTILE, SCENARIOS, draw, truths
from tqdm import tqdm

import regadjust as ra

FLOOR, NEAR_FLOOR = 0.935, 0.94
COMPARED = ("unadjusted", "cuped", "ancova", "lin")
FORMULAS = {
    "folds": "y ~ t + cuped(x, folds=5)",
    "cupac": "y ~ t + cupac(x, model=line, folds=2)",
    "glm": "y ~ t + x",
    "ratio": "ratio(y, visits) ~ t + x",
    "quantile": f"quantile(y, {QUANTILE}) ~ t + x",
    "complier": "y_took ~ [took ~ t] + x",
}
BOUNDS = ("estimate", "conf_low", "conf_high", "lift_low", "lift_high")


class Line:
    """A learner that costs the grid no time."""

    def fit(self, x, y):
        self.line = np.polyfit(x[:, 0], y, 1)

    def predict(self, x):
        return np.polyval(self.line, x[:, 0])


def applies(name, scenario):
    """A 0/1 outcome has no quantile worth the name, and a normal one needs no family."""
    return (name, scenario.outcome) not in (("quantile", "conversion"), ("glm", "normal"))


def ours(data, scenario, names):
    experiment = ra.Experiment(data, treatment="t", context={"line": Line()}, **scenario.declared)
    compared = {}
    if set(names) & set(COMPARED):
        compared = {row["method"]: row for row in experiment.compare("y ~ t + x").records()["effects"]}
    for name in names:
        family = {"revenue": "poisson", "conversion": "binomial"}[scenario.outcome] if name == "glm" else None
        try:
            row = compared.get(name) or experiment.fit(FORMULAS[name], family=family).effect_rows()[0]
            yield [row[column] for column in BOUNDS]
        except ra.RegadjustError:
            yield [np.nan] * len(BOUNDS)


def peers(data, scenario, names):
    """Each one's usual covariate adjustment and robust errors. tea-tasting takes independent rows only."""
    import pyfixest
    import statsmodels.formula.api as smf
    import tea_tasting

    clustered, formula = (
        scenario.design == "clustered",
        "y ~ t + x" + " + C(group)" * (scenario.design == "stratified"),
    )
    for name in names:
        if name == "statsmodels":
            errors = (
                {"cov_type": "cluster", "cov_kwds": {"groups": data.group}}
                if clustered
                else {"cov_type": "HC2"}
            )
            fit = smf.ols(formula, data).fit(**errors, use_t=True)
            yield [fit.params["t"], *fit.conf_int().loc["t"], np.nan, np.nan]
        elif name == "pyfixest":
            fit = pyfixest.feols(formula, data, vcov={"CRV1": "group"} if clustered else "HC2")
            yield [fit.coef()["t"], *fit.confint().loc["t"], np.nan, np.nan]
        else:
            row = tea_tasting.Mean("y", "x").analyze(data, 0, 1, "t")
            yield [
                row.effect_size,
                *(row.effect_size_ci_lower, row.effect_size_ci_upper),
                *(row.rel_effect_size_ci_lower, row.rel_effect_size_ci_upper),
            ]


def cells(scenario, names, draws, analyse=ours, more=0):
    """Of a thousand cells, a few come near the floor by chance. Those get `more` draws."""
    rng = np.random.default_rng(SCENARIOS.index(scenario))

    def run(names, draws):
        runs = np.array([list(analyse(draw(rng, scenario), scenario, names)) for _ in range(draws)])
        return dict(zip(names, runs.transpose(1, 2, 0), strict=True))

    runs = run(names, draws)
    near = [name for name in names if lowest(cell(scenario, name, runs[name])) < NEAR_FLOOR]
    if near and more:
        runs |= {name: np.hstack([runs[name], later]) for name, later in run(near, more).items()}
    return [cell(scenario, name, bounds) for name, bounds in runs.items()]


@np.errstate(invalid="ignore")
def cell(scenario, name, bounds):
    """Bias and width are in standard deviations of the estimate. A withheld lift is not counted."""
    estimate, low, high, lift_low, lift_high = bounds
    truth = truths(scenario.outcome, scenario.design, scenario.effect)
    (effect, lift), fitted = truth.get(name, truth["mean"]), ~np.isnan(low)
    return scenario._asdict() | {
        "estimator": name,
        "draws": len(estimate),
        "refused": 1 - fitted.mean(),
        "bias": (np.nanmean(estimate) - effect) / np.nanstd(estimate),
        "coverage": ((low <= effect) & (effect <= high))[fitted].mean(),
        "lift_coverage": ((lift_low <= lift) & (lift <= lift_high)).sum() / np.sum(~np.isnan(lift_low)),
        "width": np.nanmedian(high - low) / np.nanstd(estimate),
    }


def lowest(cells):
    return np.fmin(cells["coverage"], cells["lift_coverage"])


def grid(tasks, path):
    rows = []
    with ProcessPoolExecutor(initializer=gc.freeze) as pool:
        for found in tqdm(pool.map(cells, *zip(*tasks, strict=True)), total=len(tasks)):
            rows += found
            pd.DataFrame(rows).round(4).to_csv(path, index=False)
    return pd.DataFrame(rows)


def peer_tasks(draws):
    """The hardest corner only, since the peers take ten times as long."""
    for scenario in SCENARIOS:
        if (scenario.split, scenario.size, scenario.effect) == ("90/10", "small", "constant"):
            names = ["statsmodels", "pyfixest", "tea-tasting"][: 2 + (scenario.design == "independent")]
            yield scenario, names, draws, peers


def summary(table):
    groups = table.assign(bias=table.bias.abs(), low=lowest(table) < FLOOR)
    return groups.groupby("estimator", sort=False).agg(
        cells=("low", "size"),
        under_floor=("low", "sum"),
        worst_bias=("bias", "max"),
        lowest=("coverage", "min"),
        median=("coverage", "median"),
        highest=("coverage", "max"),
        lowest_lift=("lift_coverage", "min"),
        median_lift=("lift_coverage", "median"),
        width=("width", "median"),
        most_refused=("refused", "max"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument(
        "--only", nargs="+", default=[], help="levels and estimators to keep, as in 90/10 lin"
    )
    parser.add_argument("--peers", action="store_true", help="run the peers, in place of regadjust")
    parser.add_argument("--output", default="calibration.csv")
    options = parser.parse_args()
    known = (*COMPARED, *FORMULAS)
    chosen, levels = set(options.only).intersection(known) or known, set(options.only).difference(known)
    tasks = [
        (scenario, names, options.draws, ours, 4 * options.draws)
        for scenario in SCENARIOS
        if levels <= set(scenario)
        and (names := [name for name in known if name in chosen and applies(name, scenario)])
    ]
    table = grid(list(peer_tasks(options.draws)) if options.peers else tasks, options.output)
    print(summary(table).round(3).to_string())
    print(table[lowest(table) < FLOOR].round(3).to_string(index=False))


if __name__ == "__main__":
    main()
