"""Untidy inputs, odd shapes and other models beside their peers; the remaining calls in units of one fit."""

import compileall
import subprocess
import sys
import tempfile

import numpy as np
import pyfixest as pf
import statsmodels.formula.api as smf
import tea_tasting as tt
from harness import cost, race, users
from regression import ANCOVA, TERMS, clustered, ours, peers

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


def other_models(n):
    """A family's peer also averages the predictions, without which it gives no effect."""
    rng = np.random.default_rng(3)
    data = users(n).assign(
        g=np.arange(n) % 6,
        flag=lambda d: 1 * (d.y > 22),
        orders=lambda d: rng.poisson(np.exp(d.y / 10 - 1)),
        took=lambda d: d.t * (d.x1 > 9),
    )
    flag, orders, spline = f"flag ~ t + {TERMS}", f"orders ~ t + {TERMS}", "y ~ t + bs(x0, df=5)"
    lean = {"copy_data": False, "store_data": False}

    def fit(formula, family=None):
        return lambda: ra.Experiment(data, treatment="t").fit(formula, family=family).effects

    def marginal(model, formula):
        return lambda: model(formula, data).fit(disp=0, cov_type="HC0").get_margeff(dummy=True).margeff_se

    races = {
        "A ratio": (
            fit("ratio(y, x0) ~ t + cuped(x1)"),
            {"tea-tasting": lambda: tt.RatioOfMeans("y", "x0", "x1").analyze(data, 0, 1, "t")},
        ),
        "A quantile": (
            fit("quantile(y, 0.9) ~ t + x1"),
            {"statsmodels": lambda: smf.quantreg("y ~ t + x1", data).fit(q=0.9).bse},
        ),
        "Compliers": (
            fit("y ~ [took ~ t] + x0"),
            {"pyfixest": lambda: pf.feols("y ~ x0 | took ~ t", data, vcov="hetero", **lean).se()},
        ),
        "Binomial": (fit(flag, "binomial"), {"statsmodels": marginal(smf.logit, flag)}),
        "Poisson": (fit(orders, "poisson"), {"statsmodels": marginal(smf.poisson, orders)}),
        "A spline": (fit(spline), peers(data, spline)),
        "6 segments": (
            lambda: ra.Experiment(data, treatment="t").segments(ANCOVA, by="g").effects,
            {"pyfixest": lambda: pf.feols(ANCOVA, data, vcov="HC2", split="g", **lean).se()},
        ),
    }
    for label, (own, others) in races.items():
        race(f"{label}, {n:,} rows", own, others, 2)


def calls(n):
    data = users(n)
    work = {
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
    compileall.compile_dir(ra.__path__[0], quiet=1)  # as pip does; an editable install may have no bytecode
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
    for n in (2_000, 500_000):
        other_models(n)
    calls(2_000_000)
