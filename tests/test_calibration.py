"""A quick slice of the calibration grid: skewed outcomes in a small arm."""

from pathlib import Path

import pytest
from helpers import coverage

import regadjust as ra

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
DRAWS = 250


@pytest.mark.parametrize(
    ("levels", "names"),
    [
        (("revenue", "90/10", "small", "independent", "constant"), ("unadjusted", "cuped", "ancova", "lin")),
        (("revenue", "90/10", "small", "clustered", "null"), ("ratio",)),
        (("revenue", "90/10", "small", "stratified", "constant"), ("complier",)),
        (("conversion", "90/10", "small", "independent", "heterogeneous"), ("glm",)),
    ],
)
def test_hard_cells(levels, names, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from calibration import FLOOR, cells
    from scenarios import Scenario

    for cell in cells(Scenario(*levels), names, DRAWS):
        assert cell["coverage"] >= FLOOR, cell
        assert not cell["lift_coverage"] < FLOOR, cell
        assert abs(cell["bias"]) < 0.25, cell
        assert cell["refused"] < 0.05, cell


def test_an_effect_on_the_largest_spenders(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from scenarios import Scenario, draw, truths

    scenario = Scenario("revenue", "50/50", "small", "independent", "heterogeneous")
    effect, _ = truths(scenario.outcome, scenario.design, scenario.effect)["mean"]

    def covered(se):
        return coverage(
            lambda rng: ra.Experiment(draw(rng, scenario), treatment="t").fit("y ~ t", se=se), 1000, effect
        )

    assert covered("HC2") < 0.935 < covered(None)
