"""Two real experiments from the causaldata package. Writes its figures to the current folder."""

import causaldata

import regadjust as ra


def job_training():
    experiment = ra.Experiment(causaldata.nsw_mixtape.load_pandas().data, treatment="treat")
    formula = "re78 ~ treat + re74 + re75 + educ"
    print(experiment.check(formula), end="\n\n")
    print(experiment.screen(formula, candidates=["age", "black", "hisp", "marr", "nodegree"]), end="\n\n")
    comparison = experiment.compare(formula)
    print(comparison, experiment.permutation_test(formula, draws=9999), sep="\n\n", end="\n\n")
    comparison.plot().savefig("job_training.png", dpi=80)
    return comparison.effects


def weather_insurance():
    """Every household of a village has the same default, so the village is the unit."""
    farmers = causaldata.social_insure.load_pandas().data
    formula = "takeup_survey ~ default + age + male + agpop + ricearea_2010 + literacy"
    comparison = ra.Experiment(farmers, treatment="default", unit="address").compare(formula)
    by_row = ra.Experiment(farmers, treatment="default").fit(formula)
    print(comparison, by_row, sep="\n\n")
    comparison.plot().savefig("weather_insurance.png", dpi=80)
    return comparison.effects, by_row.effects


def main():
    return job_training(), *weather_insurance()


if __name__ == "__main__":
    main()
