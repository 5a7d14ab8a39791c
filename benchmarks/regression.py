"""Single fits beside statsmodels and pyfixest. `Experiment(...)` is inside the timing."""

import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pyfixest as pf
import statsmodels.formula.api as smf
from harness import cost, peak_bytes, race, row, users

import regadjust as ra

TERMS = "x0 + x1 + x2 + x3 + x4"
ANCOVA, LIN = f"y ~ t + {TERMS}", f"y ~ t * ({TERMS})"


def ours(data, formula, **design):
    return lambda: ra.Experiment(data, treatment="t", **design).fit(formula).effects


def peers(data, formula, cluster=None):
    """They are not charged for the centring that Lin needs, and pyfixest skips its copies."""
    options = (
        {"cov_type": "cluster", "cov_kwds": {"groups": data[cluster]}} if cluster else {"cov_type": "HC2"}
    )
    vcov = {"CRV1": cluster} if cluster else "HC2"
    return {
        "statsmodels": lambda: smf.ols(formula, data).fit(**options).bse,
        "pyfixest": lambda: pf.feols(formula, data, vcov=vcov, copy_data=False, store_data=False).se(),
    }


def clustered(n, clusters):
    data, rng = users(n), np.random.default_rng(1)
    data["shop"] = rng.integers(0, clusters, n)
    data["t"] = rng.integers(0, 2, clusters)[data.shop]
    return data


def at_size(n, target):
    data = users(n)
    for name, formula in (("ANCOVA", ANCOVA), ("Lin", LIN)):
        race(f"{name}, HC2, {n:,} rows", ours(data, formula), peers(data, formula), target)
    cost(
        f"compare, {n:,} rows",
        lambda: ra.Experiment(data, treatment="t").compare(ANCOVA).effects,
        "Lin",
        ours(data, LIN),
        2,
    )
    if n >= 10**6:
        extra, read = peak_bytes(ours(data, LIN)), data.memory_usage().sum()
        row(
            f"Lin's extra memory, {n:,} rows",
            f"{extra / 1e6:.0f} MB",
            f"columns {read / 1e6:.0f} MB",
            f"{extra / read:.0%}",
            "under 25%",
            extra < read / 4,
        )
        data = clustered(n, n // 10)
        race(
            f"CR2 against CR1, {n:,} rows, n/10 clusters",
            ours(data, ANCOVA, unit="shop"),
            peers(data, ANCOVA, "shop"),
            4,
        )


ESTIMATR = """
data <- read.csv(commandArgs(TRUE)[1])
formula <- as.formula(commandArgs(TRUE)[2])
library(estimatr)
cat(system.time(lm_robust(formula, data, clusters = shop, se_type = "CR2"))[["elapsed"]])
"""


def against_estimatr():
    label, data = "CR2, 100,000 rows in 200 clusters", clustered(100_000, 200)
    if not shutil.which("Rscript"):
        print(f"{label}: not run, for want of Rscript with estimatr", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(path := f"{folder}/data.csv", index=False)
        theirs = float(
            subprocess.check_output(["Rscript", "-e", ESTIMATR.strip().replace("\n", ";"), path, ANCOVA])
        )
    race(label, ours(data, ANCOVA, unit="shop"), {"R estimatr": theirs}, 200)


def main():
    against_estimatr()
    for n, target in ((1000, 3), (3_000_000, 15), (10_000_000, 15)):
        at_size(n, target)
