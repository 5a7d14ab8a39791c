import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import trial
from statsmodels.stats.power import NormalIndPower

import regadjust as ra


def test_textbook_sizes():
    sizes = [ra.plan(baseline=0.05, lift=lift, power=0.8).n_per_arm for lift in (0.2, 0.1, 0.05, 0.02, 0.01)]
    assert sizes == [8_155, 31_231, 122_121, 752_700, 2_996_695]


@pytest.mark.parametrize(
    ("option", "factor", "within"),
    [
        ({"rho": 0.6}, 0.64, 1e-12),
        ({"metrics": 20}, 1.90, 0.005),
        ({"cluster_size": 10, "icc": 0.3}, 3.7, 1e-12),
        ({"sequential": "obrien-fleming"}, 1.025, 0.002),
    ],
)
def test_what_each_option_costs(option, factor, within):
    base = {"baseline": 0.05, "lift": 0.1, "power": 0.8}
    assert ra.plan(**base, **option).n_exact / ra.plan(**base).n_exact == pytest.approx(factor, abs=within)


@pytest.mark.parametrize("metric", [{"baseline": 0.05}, {"baseline": 0.9}, {"sd": 3, "rho": 0.5}])
@pytest.mark.parametrize(
    "option",
    [
        {},
        {"split": (1, 99)},
        {"split": {"new": 0.01, "control": 0.99}},
        {"arms": 4},
        {"alternative": "greater"},
        {"sequential": "pocock", "looks": 3},
    ],
)
def test_the_three_are_exact_inverses(metric, option):
    n = ra.plan(effect=0.01, power=0.85, **metric, **option).n_exact
    assert ra.plan(effect=0.01, n_per_arm=n, **metric, **option).power == pytest.approx(0.85, rel=1e-9)
    assert ra.plan(power=0.85, n_per_arm=n, **metric, **option).effect == pytest.approx(0.01, rel=1e-9)


def test_an_unequal_split_and_its_days():
    plan = ra.plan(sd=2, effect=0.1, power=0.9, split=(0.9, 0.1), daily_traffic=2000)
    assert plan.sizes["control"] == pytest.approx(
        NormalIndPower().solve_power(0.05, None, 0.05, 0.9, 1 / 9), abs=1
    )
    assert plan.days == 28  # 46,700 units take 24 days


def test_history_gives_the_residual_variance():
    history = trial(n=3000).query("t == 0")
    plan = ra.plan(
        "y ~ variant + cuped(x, g)", history, lift=0.01, power=0.8, design={"treatment": "variant"}
    )
    stated = {"baseline": history.y.mean(), "lift": 0.01, "power": 0.8}
    assert plan.n_exact == pytest.approx(
        ra.plan(sd=smf.ols("y ~ x + g", history).fit().scale ** 0.5, **stated).n_exact, rel=0.003
    )
    assert plan.unadjusted.n_exact == pytest.approx(ra.plan(sd=history.y.std(), **stated).n_exact)


def test_simulated_power_matches_a_plan_for_a_clustered_ratio():
    rng = np.random.default_rng(0)

    def users(n, effect):
        user = np.repeat(np.arange(n), 3)
        x, t, views = rng.normal(size=n)[user], user % 2, rng.poisson(4, 3 * n)
        rate = 0.4 + 0.08 * x + 0.05 * rng.normal(size=n)[user] + effect * t
        return pd.DataFrame(
            {"user": user, "t": t, "x": x, "views": views, "clicks": rng.binomial(views, rate.clip(0, 1))}
        )

    plan = ra.plan(
        "ratio(clicks, views) ~ x", users(20_000, 0), effect=0.04, power=0.8, design={"unit": "user"}
    )
    fits = (
        ra.Experiment(users(plan.n_total, 0.04), treatment="t", unit="user").fit(
            "ratio(clicks, views) ~ t + x"
        )
        for _ in range(800)
    )
    power = np.mean([fit.effect_rows()[0]["p_value"] < 0.05 for fit in fits])
    print(f"power {power:.1%}")
    assert power == pytest.approx(0.8, abs=0.04)
    assert plan.unadjusted.n_per_arm > 1.2 * plan.n_per_arm


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"baseline": 0.05, "lift": 0.1}, "exactly two"),
        ({"baseline": 20, "lift": 0.1, "power": 0.8}, "give sd="),
        ({"baseline": 0.5, "lift": 5, "power": 0.8}, "A lift is a fraction"),
        ({"baseline": 0.5, "lift": 0, "power": 0.8}, "smallest one that matters"),
        ({"baseline": 0.5, "lift": 0.1, "power": 80}, "power"),
        ({"sd": 1, "lift": 0.1, "power": 0.8}, "needs a positive baseline"),
        ({"sd": 1, "effect": 0.1, "power": 0.8, "split": (0.5, 0.3)}, "add up"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ra.RegadjustError, match=message):
        ra.plan(**arguments)


def test_a_history_with_arms_needs_no_treatment_term():
    plans = [
        ra.plan(formula, trial(), effect=0.5, power=0.8, design={"treatment": "t"}).n_per_arm
        for formula in ("y ~ x", "y ~ t + x")
    ]
    assert plans[0] == pytest.approx(plans[1])
