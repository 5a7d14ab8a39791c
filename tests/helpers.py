"""Seeded data and assertions that the tests share."""

import os

import numpy as np
import pandas as pd
import pytest


def trial(n=240, arms=2, seed=0):
    """Real and unequal effects, unequal errors, and a column of each kind."""
    rng = np.random.default_rng(seed)
    shop = np.sort(rng.integers(0, 24, n))
    frame = pd.DataFrame(
        {
            "t": rng.permutation(np.arange(n) % arms),
            "x": rng.normal(5, 2, n),
            "z": rng.gamma(2, 1, n),
            "k": rng.integers(0, 40, n),
            "g": rng.choice(["north", "south", "west"], n),
            "shop": shop,
            "region": shop // 6,
            "w": rng.uniform(0.5, 3, n),
            "repeats": rng.integers(1, 4, n),
        }
    )
    frame["shop_t"] = shop % arms
    for outcome, arm in (("y", frame.t), ("shop_y", frame.shop_t)):
        noise = rng.normal(size=n) * (1 + arm) + rng.normal(size=24)[shop]
        frame[outcome] = (
            20 + frame.x + np.log(frame.z) + (frame.g == "west") + arm * (1 + 0.4 * frame.x) + noise
        )
    return frame


def assert_row(row, expected, rel=1e-9):
    for column, value in expected.items():
        assert row[column] == pytest.approx(value, rel=rel), column


def assert_same(first, second, rel=1e-9):
    """Two results have the same numbers in their effects tables."""
    first, second = (result.effects.drop(columns="arm").select_dtypes("number") for result in (first, second))
    pd.testing.assert_frame_equal(first, second, rtol=rel, atol=1e-14)


def need(found, what):
    """CI installs everything, so there a missing part is a failure."""
    if not found:
        (pytest.fail if os.environ.get("REGADJUST_SKIP_NOTHING") else pytest.skip)(f"{what} is not installed")
    return found


def first(result):
    return result.effects.iloc[0]


def coverage(analyse, draws, truth, bounds=("conf_low", "conf_high"), seed=0):
    """The share of seeded draws whose first interval holds the truth."""
    rng = np.random.default_rng(seed)
    rows = [analyse(rng).records()["effects"][0] for _ in range(draws)]
    return np.mean([row[bounds[0]] <= truth <= row[bounds[1]] for row in rows])


def kidney_stones():
    """Charig et al. (1986), BMJ 292: 879-882."""
    groups = [
        ("A", "small", 81, 87),
        ("A", "large", 192, 263),
        ("B", "small", 234, 270),
        ("B", "large", 55, 80),
    ]
    rows = [
        (method, stone, success, good if success else all_ - good)
        for method, stone, good, all_ in groups
        for success in (0, 1)
    ]
    return pd.DataFrame(rows, columns=["method", "stone", "success", "patients"])
