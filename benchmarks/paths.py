"""Untidy inputs and odd shapes beside pyfixest, and the remaining calls and commands in units of one fit."""

import subprocess
import sys
import tempfile

import numpy as np
import pyfixest as pf
from harness import cost, race, users
from regression import ANCOVA, clustered, ours

import regadjust as ra


def against_pyfixest(label, data, formula, unit=None):
    vcov = {"CRV1": unit} if unit else "HC2"
    peer = {"pyfixest": lambda: pf.feols(formula, data, vcov=vcov, copy_data=False, store_data=False).se()}
    race(f"{label}, {len(data):,} rows", ours(data, formula, unit=unit), peer, 2)


def shapes(n):
    data, rng = users(n), np.random.default_rng(2)
    against_pyfixest("1 covariate", data, "y ~ t + x0")
    against_pyfixest(
        "100 covariates", users(n // 4, 100), "y ~ t + " + " + ".join(f"x{j}" for j in range(100))
    )
    against_pyfixest("float32", data.astype("float32"), ANCOVA)
    against_pyfixest(
        "Missing covariates", data.assign(x1=data.x1.mask(data.x2 > 13), x3=data.x3.mask(data.x4 < 7)), ANCOVA
    )
    against_pyfixest("A 90/10 split", data.assign(t=1 * (rng.random(n) < 0.1)), ANCOVA)
    arms = data.assign(t=np.array(list("abcdefghij"))[rng.integers(0, 10, n)])
    against_pyfixest("10 text arms", arms, ANCOVA)
    against_pyfixest("10 text arms, Lin", arms, "y ~ t * (x0 + x1 + x2)")
    against_pyfixest(
        "A 40-level category",
        data.assign(g=rng.integers(0, 40, n)).astype({"g": "category"}),
        "y ~ t + x0 + g",
    )
    against_pyfixest("10 clusters, CR2 against CR1", clustered(n, 10), ANCOVA, "shop")
    many = clustered(n, n // 2)
    against_pyfixest("n/2 clusters, CR2 against CR1", many, ANCOVA, "shop")
    against_pyfixest("The same with text ids", many.assign(shop="u" + many.shop.astype(str)), ANCOVA, "shop")


def calls(n):
    data = users(n).assign(
        g=lambda d: np.arange(n) % 6, flag=lambda d: d.y > 22, took=lambda d: d.t * (d.x1 > 9)
    )
    work = {
        "ratio": lambda e: e.fit("ratio(y, x0) ~ t + x1"),
        "quantile": lambda e: e.fit("quantile(y, 0.9) ~ t + x1"),
        "compliers": lambda e: e.fit("y ~ [took ~ t] + x0"),
        "binomial": lambda e: e.fit(ANCOVA.replace("y", "flag"), family="binomial"),
        "a spline": lambda e: e.fit("y ~ t + bs(x0, df=5)"),
        "6 segments": lambda e: e.segments(ANCOVA, by="g"),
        "check": lambda e: e.check(ANCOVA),
        "adjusted": lambda e: e.adjusted(ANCOVA),
        "learn_theta": lambda _: ra.learn_theta("y ~ x0 + x1", data),
        "plan from history": lambda _: ra.plan("y ~ x0 + x1", data, effect=0.1, power=0.8),
    }
    for name, call in work.items():
        cost(
            f"{name}, {n:,} rows",
            lambda c=call: c(ra.Experiment(data, treatment="t")),
            "ANCOVA",
            ours(data, ANCOVA),
        )


def command(n):
    script = (
        "import sys, pandas, statsmodels.formula.api as smf;"
        "print(smf.ols(sys.argv[2], pandas.read_csv(sys.argv[1])).fit(cov_type='HC2').summary())"
    )
    with tempfile.TemporaryDirectory() as folder:
        users(n).round(4).to_csv(path := f"{folder}/users.csv", index=False)
        race(
            f"regadjust fit on a CSV, {n:,} rows",
            lambda: subprocess.check_output(
                [sys.executable, "-m", "regadjust", "fit", path, ANCOVA, "--treatment", "t"]
            ),
            {
                "a statsmodels script": lambda: subprocess.check_output(
                    [sys.executable, "-c", script, path, ANCOVA]
                )
            },
            2,
        )


def main():
    for n in (2_000, 2_000_000):
        shapes(n)
        command(n)
    calls(2_000_000)
