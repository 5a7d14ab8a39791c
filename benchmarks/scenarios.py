"""Simulated experiments with known effects, for the calibration grid."""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

QUANTILE = 0.9
CLUSTER_ROWS = 10


class Scenario(NamedTuple):
    outcome: str
    split: str
    size: str
    design: str
    effect: str

    @property
    def declared(self):
        return {"clustered": {"unit": "group"}, "stratified": {"strata": "group"}}.get(self.design, {})


SCENARIOS = [
    Scenario(*choice)
    for choice in product(
        ("normal", "revenue", "conversion"),
        ("50/50", "90/10"),
        ("small", "large"),
        ("independent", "clustered", "stratified"),
        ("null", "constant", "heterogeneous"),
    )
]


def _population(rng, n, outcome, design, effect):
    """Covariates, groups and both potential outcomes."""
    if design == "clustered":
        group = np.repeat(np.arange(n // CLUSTER_ROWS), rng.integers(5, 16, n // CLUSTER_ROWS))
        shared = rng.normal(0, 0.4, n // CLUSTER_ROWS)[group]
    else:
        group = rng.integers(0, 4, n)
        shared = (group - 1.5) * 0.35 * (design == "stratified")
    n = len(group)
    x, noise, chance = rng.normal(size=n), rng.normal(size=n), rng.random(n)
    dose = {"null": 0 * x, "constant": 1 + 0 * x, "heterogeneous": 1 + x + shared}[effect]
    if outcome == "normal":
        base = 10 + 2 * (x + shared + noise)
        both = base, base + 5 * dose * (1 if effect == "constant" else 0.4)
    elif outcome == "revenue":  # 15% buy, and what they spend is log-normal
        base = (chance < expit(-1.95 + 0.8 * x + shared)) * np.exp(3 + 0.3 * x + noise)
        both = base, base * 1.5**dose
    else:  # 5% convert
        both = [1.0 * (chance < expit(-3.25 + 0.8 * x + shared + 0.45 * dose * t)) for t in (0, 1)]
    return x, group, both, rng.poisson(2, n) + 1.0, rng.random(n) < expit(0.5 + x / 2)


def draw(rng, scenario):
    n, share = {"small": 500, "large": 5000}[scenario.size], {"50/50": 0.5, "90/10": 0.1}[scenario.split]
    x, group, (y0, y1), visits, complier = _population(
        rng, n, scenario.outcome, scenario.design, scenario.effect
    )
    if scenario.design == "clustered":
        t = (rng.permutation(n // CLUSTER_ROWS) < share * n / CLUSTER_ROWS)[group]
    elif scenario.design == "stratified":  # shares differ by stratum
        t = np.zeros(n, dtype=bool)
        for stratum, factor in enumerate((0.7, 0.9, 1.1, 1.3)):
            size = np.count_nonzero(group == stratum)
            t[group == stratum] = rng.permutation(size) < share * factor * size
    else:
        t = rng.permutation(n) < share * n
    took = t & complier
    columns = {"t": t.astype(int), "group": group, "x": x, "y": np.where(t, y1, y0), "visits": visits}
    return pd.DataFrame(columns | {"took": took, "y_took": np.where(took, y1, y0)}, copy=False)


@cache
def truths(outcome, design, effect):
    """Each metric's true effect and lift, from four million units."""
    _, _, (y0, y1), visits, complier = _population(
        np.random.default_rng(0), 4_000_000, outcome, design, effect
    )
    metrics = {
        "mean": (y0.mean(), y1.mean()),
        "ratio": (y0.mean() / visits.mean(), y1.mean() / visits.mean()),
        "quantile": (np.quantile(y0, QUANTILE), np.quantile(y1, QUANTILE)),
        "complier": (y0[complier].mean(), y1[complier].mean()),
    }
    return {name: (new - old, new / old - 1 if old else np.nan) for name, (old, new) in metrics.items()}
