"""The stretched interval, against the formulas of the mathematical notes."""

import numpy as np
import pandas as pd
import pytest
from helpers import first
from scipy import optimize, stats

import regadjust as ra

N = 200


def upper_bound(data, gain, share):
    """Where the score is critical, for equal arms and a noisier treated one."""
    plain = first(ra.Experiment(data, treatment="t").fit("y ~ t", se="HC2"))
    u = (y := data.y[data.t == 1]) - y.mean()
    slope = share * gain(stats.skew(u)) * (u**3).sum() / (u**2).sum() / N
    slope *= 1 - 0.01 * plain.std_error**2 / slope**2
    critical = stats.t.ppf(0.975, plain.df)
    reach = optimize.brentq(lambda d: d - critical * np.sqrt(plain.std_error**2 + slope * d), 0, 1e3)
    return plain.estimate + reach


def spending(power, factor):
    each = stats.expon.ppf((np.arange(N) + 0.5) / N) ** power
    t = np.repeat([0, 1], N)
    return pd.DataFrame({"t": t, "took": t, "y": np.concatenate([each, factor * each])})


@pytest.mark.parametrize(("power", "factor"), [(0.65, 3), (1, 1.15), (1, 3), (2.5, 3)])
def test_the_noisier_arms_skew_stretches_the_far_side(power, factor):
    data = spending(power, factor)
    experiment = ra.Experiment(data, treatment="t")
    found, plain = (first(experiment.fit("y ~ t", se=se)) for se in (None, "HC2"))
    share = min((1 - N / 5000 - factor**-2) / 0.4, 1)
    wanted = upper_bound(data, lambda g: max(min(3 * g - 1, 2.5, 0.75 * N**0.5 / g), 1), share)
    assert found.conf_high == pytest.approx(wanted)
    assert found.conf_high > plain.conf_high
    assert (found.conf_low, found.p_value) == pytest.approx((plain.conf_low, plain.p_value))


def test_among_compliers_a_tail_is_assumed():
    data = spending(0.65, 1.05)
    found = first(ra.Experiment(data, treatment="t").fit("y ~ [took ~ t]"))
    assert found.conf_high == pytest.approx(upper_bound(data, lambda _: 2.5, 1))
