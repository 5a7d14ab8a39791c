"""CUPED is ANCOVA in two steps. Simulated data. Writes its figures to the current folder."""

import regadjust as ra


def main():
    experiment = ra.Experiment(ra.datasets.search_experiment(), treatment="variant")
    methods = experiment.compare("search_rate ~ variant + pre_search_rate")
    base = "search_rate ~ variant + pre_search_rate"
    richer = experiment.compare(
        {
            "one covariate": base,
            "three covariates": f"{base} + pre_sessions + device",
            "polynomial": f"{base} + pre_sessions + device + poly(tenure_days, 2)",
            "interaction": f"{base} + pre_sessions * device + poly(tenure_days, 2)",
        }
    )
    for name, comparison in (("methods", methods), ("richer", richer)):
        print(comparison, end="\n\n")
        comparison.plot().savefig(f"{name}.png", dpi=80)
    return methods.effects, richer.effects


if __name__ == "__main__":
    main()
