"""A quick slice of the calibration grid: skewed outcomes in a small arm."""

from pathlib import Path

import pytest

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
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    from calibration import FLOOR, cells
    from scenarios import Scenario

    for cell in cells(Scenario(*levels), names, DRAWS):
        assert cell["coverage"] >= FLOOR, cell
        assert not cell["lift_coverage"] < FLOOR, cell
        assert abs(cell["bias"]) < 0.25, cell
        assert cell["refused"] < 0.05, cell
