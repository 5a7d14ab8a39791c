"""Seeded simulations with a known truth, where simpler methods fail.

With 1,500 draws the standard error of a 95% coverage is 0.56 points.
"""

import numpy as np
import pandas as pd
import pytest
from helpers import coverage
from scipy import special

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


def ratio_at_90_10(rng):
    t, habit = rng.random(3000) < 0.1, rng.gamma(2, 1, 3000)
    rate = rng.beta(4, 12, 3000)
    before, views = rng.poisson(3 * habit), rng.poisson(3 * habit * np.where(t, 1.3, 1))
    data = {
        "t": t,
        "views": views,
        "clicks": rng.binomial(views, rate + 0.05 * t * (rate < 0.95)),
        "a": rng.binomial(before, rate),
        "b": before,
    }
    return data, {}, "ratio(clicks, views) ~ t + cuped(ratio(a, b), theta='pooled')", {}


def logistic(rng):
    t, x = rng.integers(0, 2, 500), rng.choice([-1.0, 0, 2], 500)
    return (
        {"t": t, "x": x, "y": rng.random(500) < special.expit(x + t - 1)},
        {},
        "y ~ t + x",
        {"family": "binomial"},
    )


def overdispersed_counts(rng):
    t, x = rng.integers(0, 2, 500), rng.normal(size=500)
    return (
        {"t": t, "x": x, "y": rng.poisson(np.exp(0.5 * x) * (1 + t) * rng.gamma(3, 1 / 3, 500))},
        {},
        "y ~ t + x",
        {"family": "poisson"},
    )


def clustered_quantile(rng):
    user = np.repeat(np.arange(200), 6)
    t, x = (user % 2), rng.normal(size=200)[user]
    y = np.exp(0.4 * x + 0.4 * rng.normal(size=200)[user] + 0.2 * rng.normal(size=1200)) * (1 + 0.5 * t)
    return {"t": t, "x": x, "y": y, "user": user}, {"unit": "user"}, "quantile(y, 0.8) ~ t + x", {}


def tied_quantile(rng):
    t = rng.integers(0, 2, 1000)
    return {"t": t, "y": rng.poisson(8 + 3 * t) * (rng.random(1000) < 0.4)}, {}, "quantile(y, 0.8) ~ t", {}


def zero_heavy_quantile(rng):
    t = rng.integers(0, 2, 2000)
    return {"t": t, "y": rng.exponential(1 + t) * (rng.random(2000) < 0.2)}, {}, "quantile(y, 0.9) ~ t", {}


def compliers(strength):
    def draw(rng):
        t, keen = rng.integers(0, 2, 500), rng.normal(size=500)
        took = keen + strength * t > 0.5
        return (
            {"t": t, "took": took, "y": 2 * took + 2 * keen + rng.normal(size=500)},
            {},
            "y ~ [took ~ t]",
            {},
        )

    return draw


def ramp(rng):
    phase = np.repeat([0, 1], 600)
    t = rng.random(1200) < np.array([0.1, 0.5])[phase]
    return (
        {"t": t, "phase": phase, "y": 3 * phase + t * (1 + 0.5 * phase) + rng.normal(size=1200)},
        {"strata": "phase"},
        "y ~ t",
        {},
    )


def pairs(rng):
    pair, t, x = np.repeat(np.arange(30), 2), np.tile([0, 1], 30), rng.normal(size=60)
    y = rng.normal(0, 2, 30)[pair] + x + t * rng.normal(1, 1, 30)[pair] + rng.normal(size=60)
    return {"t": t, "x": x, "y": y, "pair": pair}, {"strata": "pair"}, "y ~ t + x", {}


def absorbed(rng):
    t, store = rng.integers(0, 2, 600), rng.integers(0, 100, 600)
    return (
        {"t": t, "store": store, "y": store % 5 + t + rng.normal(size=600) * (1 + t)},
        {},
        "y ~ t | store",
        {},
    )


def oversampled(rng):
    t, heavy, x = rng.integers(0, 2, 800), rng.random(800) < 0.5, rng.normal(size=800)
    data = {"t": t, "x": x, "w": np.where(heavy, 1, 4), "y": x + t * (1 + 2 * heavy) + rng.normal(size=800)}
    return data, {"weights": "w"}, "y ~ t * x", {}


def switchback(rng):
    window = np.repeat(np.arange(48), rng.integers(10, 30, 48))
    t = rng.permutation(np.arange(48) % 2)[window]
    return (
        {"t": t, "window": window, "y": t + rng.normal(size=48)[window] + rng.normal(size=len(t))},
        {"unit": "window"},
        "y ~ t",
        {},
    )


@pytest.mark.parametrize(
    ("simulate", "truth"),
    [
        pytest.param(ratio_at_90_10, 0.05, id="ratio"),
        pytest.param(
            logistic, np.mean(special.expit([-1, 0, 2]) - special.expit([-2, -1, 1])), id="binomial"
        ),
        pytest.param(overdispersed_counts, np.exp(0.125), id="poisson"),
        pytest.param(clustered_quantile, 0.5 * np.exp(0.6 * special.ndtri(0.8)), id="clustered quantile"),
        pytest.param(zero_heavy_quantile, np.log(2), id="zero-heavy quantile"),
        pytest.param(compliers(1.5), 2, id="compliers"),
        pytest.param(ramp, 1.25, id="ramp"),
        pytest.param(pairs, 1, id="pairs"),
        pytest.param(absorbed, 1, id="absorbed"),
        pytest.param(oversampled, 1.4, id="weights"),
        pytest.param(switchback, 1, id="switchback"),
    ],
)
def test_every_metric_and_design(simulate, truth):
    assert 0.93 <= share_covered(simulate, truth) <= 0.97


@pytest.mark.parametrize(
    ("simulate", "truth"),
    [pytest.param(tied_quantile, 3, id="tied quantile"), pytest.param(compliers(0.1), 2, id="weak take-up")],
)
def test_ties_and_weak_take_up_err_on_the_safe_side(simulate, truth):
    assert share_covered(simulate, truth) >= 0.94


def share_covered(simulate, truth):
    def analyse(rng):
        data, design, formula, options = simulate(rng)
        return ra.Experiment(pd.DataFrame(data), treatment="t", **design).fit(formula, **options)

    def or_no_interval(rng):
        try:
            return analyse(rng)
        except ra.RegadjustError as refusal:
            if "no compliers" not in str(refusal):  # take-up can tie exactly when it is weak
                raise
            return or_no_interval(rng)

    share = coverage(or_no_interval, 1000, truth)
    print(f"coverage {share:.1%}")
    return share


@pytest.mark.parametrize("crossing", [False, True])
def test_equal_segments_are_rarely_called_different_with_few_clusters(crossing):
    rng, shop = np.random.default_rng(0), np.repeat(np.arange(24), 12)
    part = np.arange(288) % 3 if crossing else shop // 8
    p_values = []
    for _ in range(400):
        data = pd.DataFrame(
            {
                "t": shop % 2,
                "shop": shop,
                "part": part,
                "y": shop % 2 + rng.normal(size=24)[shop] + rng.normal(size=288),
            }
        )
        p_values.append(
            ra.Experiment(data, treatment="t", unit="shop").segments("y ~ t", by="part").heterogeneity.p_value
        )
    print(f"size {np.mean(np.less(p_values, 0.05)):.1%}")
    assert 0.02 <= np.mean(np.less(p_values, 0.05)) <= 0.075


def test_skewed_revenue_in_a_small_arm():
    def analyse(se):
        def draw(rng):
            t = np.arange(600) < 60
            y = (rng.random(600) < 0.15) * rng.lognormal(3, 1, 600) * (1 + 0.5 * t)
            return ra.Experiment(pd.DataFrame({"t": t, "y": y}), treatment="t").fit("y ~ t", se=se)

        return draw

    effect = 0.5 * 0.15 * np.exp(3.5)
    assert coverage(analyse("HC2"), 500, effect) < 0.9 < 0.935 < coverage(analyse(None), 500, effect)
    assert coverage(analyse(None), 500, 0.5, ("lift_low", "lift_high")) > 0.935


def test_a_ratio_with_a_few_buyers_in_an_arm():
    def draw(rng):
        t = np.arange(1000) < 100
        bought = rng.random(1000) < 0.08
        bought[:2] = True
        spent = bought * rng.normal(30 + 5 * t, 8)
        data = pd.DataFrame({"t": t, "spent": spent, "bought": bought})
        return ra.Experiment(data, treatment="t").fit("ratio(spent, bought) ~ t")

    assert 0.935 < coverage(draw, 1000, 5) < 0.975
