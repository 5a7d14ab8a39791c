"""The wrong unit, peeking and Simpson's paradox. Simulated data. Writes its figure to the current folder."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import regadjust as ra


def finds_effect(result):
    return (result.effects.p_value < 0.05).any()


def wrong_unit(rng):
    user = np.repeat(np.arange(200), 10)
    y = np.sqrt(0.3) * rng.normal(size=200)[user] + np.sqrt(0.7) * rng.normal(size=2000)
    sessions = pd.DataFrame({"user": user, "t": user % 2, "y": y})
    return [
        finds_effect(ra.Experiment(sessions, treatment="t", unit=unit).fit("y ~ t"))
        for unit in (None, "user")
    ]


def peeking(rng):
    users = pd.DataFrame(
        {"t": rng.integers(0, 2, 2000), "day": np.arange(2000) // 200, "y": rng.normal(size=2000)}
    )
    daily = (ra.Experiment(users[users.day <= day], treatment="t").fit("y ~ t") for day in range(10))
    monitored = ra.Experiment(users, treatment="t").monitor("y ~ t", time="day", planned_n=2000)
    return any(map(finds_effect, daily)), finds_effect(monitored)


def ramp_up(rng):
    week = np.repeat([0, 1], 1000)
    t = rng.random(2000) < np.where(week, 0.5, 0.1)
    users = pd.DataFrame({"t": t, "week": week, "y": rng.normal(size=2000) - 0.4 * week})
    return [
        finds_effect(ra.Experiment(users, treatment="t", strata=strata).fit("y ~ t"))
        for strata in (None, "week")
    ]


def main(draws=1000):
    """No treatment here has any effect, so every finding is false."""
    rng = np.random.default_rng(0)
    mistakes = {"wrong unit": wrong_unit, "peeking": peeking, "Simpson's paradox": ramp_up}
    rates = {
        name: np.mean([simulate(rng) for _ in range(draws)], axis=0) for name, simulate in mistakes.items()
    }
    table = pd.DataFrame(rates, index=["mistake", "fixed"]).T
    print(table)

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = table[::-1].plot.barh(
        ax=figure.subplots(), color=["#D55E00", "#0072B2"], xlabel="false-positive rate"
    )
    axes.axvline(0.05, color="#5a5a5a", linewidth=1)
    figure.savefig("false_positives.png", dpi=90)
    return table


if __name__ == "__main__":
    main()
