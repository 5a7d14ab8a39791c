"""Seeded simulations with a known truth, where simpler methods fail.

With 1,500 draws the standard error of a 95% coverage is 0.56 points.
"""

import numpy as np
import pandas as pd
from helpers import coverage

import regadjust as ra

DRAWS = 1500


def near_nominal(share):
    print(f"coverage {share:.1%}")
    return 0.935 <= share <= 0.967


def test_lin_under_strong_heterogeneity():
    def analyse(target):
        def draw(rng):
            t, x = rng.integers(0, 2, 500), rng.normal(size=500)
            data = pd.DataFrame({"t": t, "x": x, "y": x + t * (1 + 2 * x) + rng.normal(size=500)})
            return ra.Experiment(data, treatment="t").fit("y ~ t * x", target=target)

        return draw

    assert near_nominal(coverage(analyse("population"), DRAWS, 1))
    assert coverage(analyse("sample"), 400, 1) < 0.88


def test_large_lift_with_a_strong_covariate():
    def draw(rng):
        t, x = rng.integers(0, 2, 1000), rng.normal(size=1000)
        y = 2 + 0.97 * x + np.sqrt(1 - 0.97**2) * rng.normal(size=1000) + t
        return ra.Experiment(pd.DataFrame({"t": t, "x": x, "y": y}), treatment="t").fit(
            "y ~ t + cuped(x, theta='pooled')"
        )

    assert near_nominal(coverage(draw, DRAWS, 0.5, ("lift_low", "lift_high")))


def test_users_with_no_pre_period():
    def draw(rng):
        t, x, new = rng.integers(0, 2, 1000), rng.normal(10, 3, 1000), rng.random(1000) < 0.3
        y = np.where(new, 6, x) + t * np.where(new, 3, 1) + rng.normal(size=1000)
        data = pd.DataFrame({"t": t, "x": np.where(new, np.nan, x), "y": y})
        return ra.Experiment(data, treatment="t").fit("y ~ t + cuped(x, theta='pooled')")

    assert near_nominal(coverage(draw, DRAWS, 1.6))


def test_twelve_unequal_markets():
    market = np.repeat(np.arange(12), [400, 200, 100, 60, 40, 30, 20, 15, 10, 10, 8, 7])

    def analyse(se):
        def draw(rng):
            t, x = rng.permutation(np.arange(12) % 2)[market], rng.normal(size=len(market))
            y = x + t + rng.normal(0, 0.5, 12)[market] + rng.normal(size=len(market))
            data = pd.DataFrame({"t": t, "x": x, "y": y, "market": market})
            return ra.Experiment(data, treatment="t", unit="market").fit("y ~ t + x", se=se)

        return draw

    default, stata = coverage(analyse(None), DRAWS, 1), coverage(analyse("CR1"), 400, 1)
    print(f"coverage {default:.1%}, CR1 {stata:.1%}")
    assert default >= 0.9
    assert stata < 0.85
