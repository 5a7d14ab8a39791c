"""Where two steps and one step part ways. Simulated data. Writes its figure to the current folder."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import regadjust as ra

# units, covariates, treated share, effect, extra slope when treated, effect on the covariate, CUPED's theta
SCENARIOS = {
    "small sample": (40, 5, 0.5, 3.0, 0, 0, "'pooled'"),
    "many covariates": (300, 40, 0.5, 1.0, 0, 0, "'pooled'"),
    "90/10 split, unequal slopes": (1000, 1, 0.1, 0.35, 1.5, 0, "'pooled'"),
    "stale theta": (1000, 1, 0.5, 0.2, 0, 0, "2.5"),
    "post-treatment covariate": (1000, 1, 0.5, 0.3, 0, 0.2, "'pooled'"),
}


def one_experiment(rng, n, k, share, effect, extra_slope, leak, theta):
    t, x = rng.permutation(n) < n * share, rng.normal(size=(n, k))
    y = x.sum(1) / np.sqrt(k) + t * (effect + extra_slope * x[:, 0]) + rng.normal(size=n)
    data = pd.DataFrame(x + leak * t[:, None]).add_prefix("x")
    formula = f"y ~ t + cuped({', '.join(data)}, theta={theta})"
    table = ra.Experiment(data.assign(t=t, y=y), treatment="t").compare(formula).effects
    covered = (table.conf_low <= effect) & (effect <= table.conf_high)
    return table.assign(bias=table.estimate - effect, coverage=covered, power=table.p_value < 0.05)


def main(draws=1000):
    rng = np.random.default_rng(0)
    runs = [
        one_experiment(rng, *setting).assign(scenario=name)
        for name, setting in SCENARIOS.items()
        for _ in range(draws)
    ]
    summary = (
        pd.concat(runs)
        .groupby(["scenario", "method"], sort=False)[["bias", "std_error", "coverage", "power"]]
        .mean()
    )
    print(summary.round(3))

    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, column in zip(figure.subplots(1, 3, sharey=True), ("bias", "coverage", "power"), strict=True):
        table = summary[column].unstack(sort=False)
        table.plot.barh(
            ax=axes, title=column, ylabel="", legend=False, color=["#5a5a5a", "#0072B2", "#D55E00", "#009E73"]
        )
        axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig("methods.png", dpi=80)
    return summary


if __name__ == "__main__":
    main()
