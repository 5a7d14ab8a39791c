"""The third moments of the randomised units' residuals, where an interval may need them."""

from regadjust.arrays import Array
from regadjust.engines.base import ClusterJob, Clusters, RowJob, Rows, Sums
from regadjust.engines.steps import Steps
from regadjust.estimation.skew import Skew, may_matter
from regadjust.model.grouping import randomised_unit
from regadjust.model.linear import Linear
from regadjust.model.measure import weighted


def skew_of(linear: Linear) -> Steps[Skew | None]:
    sample, regression = linear.sample, linear.regression
    if sample.moments_only or sample.model.kind == "quantile":
        return None
    design, block = sample.design, sample.block
    unit = randomised_unit(design, block.where)
    n = sample.rows_per_arm
    if unit is not None:
        n = design.engine.census(unit, design.arm, len(design.arms), block.where).per_group
    mix, moments = sample.linearisation, sample.moments
    residual, weight = mix @ regression.residual, sample.by_arm(moments.weight).sum(1)
    variance = sample.by_arm(((moments.root @ residual.mT) ** 2).sum((1, 2))) / weight / n
    if not may_matter(n, variance):
        return None
    alpha = regression.alpha @ mix.T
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
    size = weight / n  # of a typical unit
    second, third = (
        sample.by_arm(sums["second"])[:, 0] / size**2,
        sample.by_arm(sums["third"])[:, 0] / size**3,
    )
    has_tail = unit is not None or not sample.is_flag(sample.model.target)
    return Skew(n, variance, second, third, has_tail) if second.any() else None
