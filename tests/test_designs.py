"""Strata, absorbed factors, weights and counts."""

import dense
import numpy as np
import pandas as pd
import pytest
from helpers import assert_row, assert_same, first, kidney_stones, trial
from scipy import stats

import regadjust as ra

DATA = trial(arms=3).assign(desk=lambda d: d.shop * 2 + d.k % 2, shop_t=lambda d: d.shop % 3)


def check(fit, want, arms=(1, 2)):
    for arm in arms:
        assert_row(fit.effects.iloc[arm - 1], want.contrast(arm, 0), 1e-8)
    np.testing.assert_allclose(fit.means["mean"], want.means)
    np.testing.assert_allclose(fit.covariance, want.population, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("factor", "t", "design", "se"),
    [
        *(("k", "t", {}, se) for se in ("classical", "HC1", "HC2", "HC3")),
        *(("region", "shop_t", {"unit": "shop"}, se) for se in ("CR1", "CR2", "CR3")),  # clusters in levels
        *(("desk", "t", {"cluster": "shop"}, se) for se in ("CR0", "CR2", "CR3")),  # levels in clusters
        *(("g", "shop_t", {"unit": "shop"}, se) for se in ("CR1", "CR2")),  # crossed
    ],
)
def test_an_absorbed_factor_is_its_dummies(factor, t, design, se, weights):
    common = np.c_[DATA.x, dense.dummies(DATA[factor].to_numpy(str))[:, 1:]]
    options = {"se": se, "cluster": DATA.shop if design else None, "weight": DATA.w if weights else None}
    experiment = ra.Experiment(DATA, treatment=t, weights=weights, **design)
    fit = experiment.fit(f"y ~ {t} * x | {factor}", se=se)
    check(fit, dense.fit(DATA.y, DATA[t], common, DATA.x, **options))
    assert_same(fit, experiment.fit(f"y ~ {t} * x + C({factor})", se=se), 1e-8)


def test_absorbing_drops_what_is_constant_in_levels_and_partials_theta():
    experiment = ra.Experiment(DATA.assign(size=np.sqrt(DATA.shop) + 1e3), treatment="t")
    fit = experiment.fit("y ~ t + cuped(x) + size | shop")
    assert_same(fit, experiment.fit("y ~ t + cuped(x) + C(shop)"))
    assert "'size'" in fit.notes[0]
    np.testing.assert_allclose(
        experiment.adjusted("y ~ t + x | shop"), experiment.adjusted("y ~ t + x + C(shop)")
    )
    assert experiment.to_statsmodels("y ~ t + x | shop").bse["t[T.1]"] == pytest.approx(
        first(experiment.fit("y ~ t + x | shop")).std_error
    )


def test_a_hundred_thousand_levels():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"f": np.arange(300_000) // 3, "t": rng.integers(0, 2, 300_000), "x": rng.normal(size=300_000)}
    )
    data["y"] = data.x + data.t + data.f % 7 + rng.normal(size=300_000)
    within = data - data.groupby("f").transform("mean")
    experiment = ra.Experiment(data, treatment="t")
    assert first(experiment.fit("y ~ t + x | f")).estimate == pytest.approx(
        dense.slopes(within.y, within[["t", "x"]])[0]
    )
    with pytest.raises(ra.RegadjustError, match="CR1"):
        ra.Experiment(data.assign(c=data.index % 1000), treatment="t", cluster="c").fit("y ~ t | f")


@pytest.mark.parametrize("unit", [None, "shop"])
def test_strata_reweight_by_units(unit):
    data = DATA.assign(t=np.minimum(DATA.shop % 4, 1) if unit else np.minimum(DATA.t, 1), s=DATA.shop >= 8)
    data.loc[data.shop == 9, "t"] = 0
    units = data.drop_duplicates("shop") if unit else data
    counts = pd.crosstab(units.s, units.t)
    weight = [counts.loc[s].sum() / counts.loc[s, t] for s, t in zip(data.s, data.t, strict=True)]
    want = dense.fit(
        data.y,
        data.t,
        np.c_[data.x, data.s],
        data.x,
        weight=weight,
        se="CR2" if unit else "HC2",
        cluster=data.shop if unit else None,
    )
    check(ra.Experiment(data, treatment="t", strata="s", unit=unit).fit("y ~ t * x"), want, [1])


def test_pairs_give_the_paired_t_test():
    data = trial(n=60).sort_values("t").assign(pair=np.arange(60) % 30)
    test = stats.ttest_rel(data.y[30:], data.y[:30])
    fit = ra.Experiment(data, treatment="t", strata="pair").fit("y ~ t")
    assert_row(first(fit), {"statistic": test.statistic, "p_value": test.pvalue, "df": 29})
    with pytest.raises(ra.RegadjustError, match="Arm 0 has no rows.*'pair': 0"):
        ra.Experiment(data[1:], treatment="t", strata="pair").fit("y ~ t")


def test_kidney_stones():
    data = kidney_stones()
    design = {"treatment": "method", "control": "B", "counts": "patients"}
    raw = ra.Experiment(data, **design)
    assert first(raw.fit("success ~ method")).estimate == pytest.approx(273 / 350 - 289 / 350)
    within = (357 * (81 / 87 - 234 / 270) + 343 * (192 / 263 - 55 / 80)) / 700
    assert first(
        ra.Experiment(data, strata="stone", **design).fit("success ~ method")
    ).estimate == pytest.approx(within)
    assert "strata='stone'" in raw.fit("success ~ method | stone").notes[0]
    segments = raw.segments("success ~ method", by="stone")
    assert segments.reversal
    assert "Simpson's paradox" in " ".join(str(segments).split())


@pytest.mark.parametrize("se", ["classical", "HC1", "HC2", "HC3"])
def test_weights_scale_the_rows(se):
    fit = ra.Experiment(DATA, treatment="t", weights="w").fit("y ~ t * x", se=se)
    check(fit, dense.fit(DATA.y, DATA.t, DATA.x, DATA.x, se=se, weight=DATA.w))
    assert f"worth {DATA.w.sum() ** 2 / (DATA.w**2).sum():.0f} (Kish" in " ".join(str(fit).split())


@pytest.mark.parametrize("design", [{}, {"weights": "w"}, {"cluster": "shop"}, {"strata": "region"}])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ t", {}),
        ("y ~ t * (x + g)", {}),
        ("y ~ t + cuped(gappy) + bs(z, df=4)", {}),
        ("y ~ t + x | desk", {}),
        ("ratio(y, z) ~ t + scale(x)", {}),
        ("quantile(y, 0.7) ~ t + x", {}),
        ("k ~ t + x", {"family": "poisson"}),
    ],
)
def test_counts_are_repeated_rows(formula, options, design):
    data = DATA.assign(repeats=DATA.repeats.mask(DATA.k == 3, 0), gappy=DATA.x.mask(DATA.k < 9))
    repeated = data.loc[data.index.repeat(data.repeats)]
    assert_same(
        ra.Experiment(data, treatment="t", counts="repeats", **design).fit(formula, **options),
        ra.Experiment(repeated, treatment="t", **design).fit(formula, **options),
        1e-7,
    )


@pytest.mark.parametrize(
    ("role", "value", "message"),
    [("weights", -1, "negative"), ("weights", np.nan, "missing"), ("counts", 1.5, "fractional")],
)
def test_bad_weights(role, value, message):
    with pytest.raises(ra.RegadjustError, match=message):
        ra.Experiment(DATA.assign(v=np.where(DATA.k == 0, value, 1)), treatment="t", **{role: "v"})


def test_a_stray_stratum_does_not_cost_a_large_experiment_its_freedom():
    data = trial(n=2000).assign(t=np.arange(2000) % 2, s=np.digitize(np.arange(2000), [3, 900]))
    with_it, without = (
        first(ra.Experiment(rows, treatment="t", strata="s").fit("y ~ t")) for rows in (data, data[3:])
    )
    assert_row(with_it, without[["std_error", "df"]], 0.02)


def test_a_family_on_pairs_of_clusters():
    rng, unit = np.random.default_rng(0), np.repeat(np.arange(60), 20)
    data = pd.DataFrame({"unit": unit, "pair": unit // 2, "t": unit % 2, "y": rng.poisson(3 + unit % 2)})
    experiment = ra.Experiment(data, treatment="t", unit="unit", strata="pair")
    assert_row(
        first(experiment.fit("y ~ t", family="poisson")),
        first(experiment.fit("y ~ t"))[["estimate", "std_error"]],
        0.01,
    )
