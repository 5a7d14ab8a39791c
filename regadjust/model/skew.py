"""How an effect's variance moves with its value, when the arms are unequal and the outcome is skewed.

A small arm that happens to miss the rare large values has a low mean and a low variance at once, so its t
interval misses far too often on one side. In equal arms the two skews cancel.
"""

from regadjust.arrays import Array
from regadjust.engines.base import ClusterJob, Clusters, RowJob, Rows, Sums
from regadjust.engines.steps import Steps
from regadjust.estimation.means import HARMLESS_SKEW
from regadjust.model.grouping import randomised_unit
from regadjust.model.linear import Linear
from regadjust.model.measure import weighted

_MOST_SKEW = 100  # of one unit's residual; arms too large or equal for this to matter save the sweep


def leans(linear: Linear) -> Steps[Array | None]:
    """(arms, arms): b (1/n_a - 1/n_b), where b is the third moment of the units' residuals over the second.

    All arms' units estimate b, since the small arm's own are the ones that mislead.
    """
    sample, regression = linear.sample, linear.regression
    if sample.moments_only or sample.model.kind == "quantile":
        return None
    design, block = sample.design, sample.block
    unit = randomised_unit(design, block.where)
    n = sample.rows_per_arm
    if unit is not None:
        n = design.engine.census(unit, design.arm, len(design.arms), block.where).per_group
    fewest, most = int(n.min()), int(n.max())
    reach = (1 / fewest - 1 / most) / (1 / fewest + 1 / most) ** 0.5
    if reach * min(_MOST_SKEW, (most * len(n)) ** 0.5) < HARMLESS_SKEW:
        return None

    mix = sample.linearisation
    residual, alpha = mix @ regression.residual, regression.alpha @ mix.T
    if sample.level is None:
        residual[:, :, 0] -= alpha[0]

    def residuals(rows: Rows) -> Array:
        e = rows.linear(residual, rows.z)
        return e if sample.level is None else e - rows.lookup(alpha, sample.level)

    def by_row(rows: Rows) -> Sums:
        e = residuals(rows)
        u = e if rows.weight is None else e * rows.weight
        squares = weighted(rows, e) * u
        return {"second": rows.sums(squares), "third": rows.dots(squares, u)}

    def by_unit(rows: Rows) -> tuple[Array, Array]:
        return rows.z[:0], weighted(rows, residuals(rows))

    def powers(clusters: Clusters) -> Sums:
        return {"second": (clusters.sums**2).sum(0), "third": (clusters.sums**3).sum(0)}

    (sums,) = yield [
        RowJob(block, by_row, code=sample.level)
        if unit is None
        else ClusterJob(block, unit, True, by_unit, powers, code=sample.level)
    ]
    size = sample.by_arm(sample.moments.weight).sum(1) / n  # of a typical unit
    second, third = (
        sample.by_arm(sums[name])[:, 0] @ size**-power for name, power in (("second", 2), ("third", 3))
    )
    return third / second * (1 / n[:, None] - 1 / n) if second > 0 else None
