"""The third moments of the randomised units' residuals, where an interval may need them."""

from regadjust.arrays import Array
from regadjust.engines.base import Rows, Sums
from regadjust.engines.steps import Steps
from regadjust.estimation.skew import Skew, Tail, may_matter
from regadjust.model.linear import Linear
from regadjust.model.scatter import over_units


def skew_of(linear: Linear) -> Steps[Skew | None]:
    sample, regression = linear.sample, linear.regression
    if not sample.allow_for_skew or sample.model.kind == "quantile":
        return None
    mix, moments, n = sample.linearisation, sample.moments, sample.randomised_per_arm
    residual = mix @ regression.residual
    weight = sample.by_arm(moments.cell_total[:, 0])
    variance = (sample.by_arm(((moments.root @ residual.mT) ** 2).sum((1, 2))) / weight / n).tolist()
    tail: Tail = "assumed" if sample.model.kind == "complier" else "judged"
    if sample.outcome_is_flag and sample.randomised_units == moments.n:
        tail = "none"
    if not may_matter(n.tolist(), variance, tail):
        return None
    sums = yield from over_units(sample, _powers, residual, regression.alpha_left @ mix.T)
    size = weight / n  # of a typical unit
    second, third = (
        sample.by_arm(sums["second"][:, 0]) / size**2,
        sample.by_arm(sums["third"][:, 0]) / size**3,
    )
    if not second.any():
        return None
    return Skew(n.tolist(), variance, second.tolist(), third.tolist(), tail)


def _powers(rows: Rows, repeated: Array, u: Array) -> Sums:
    return {"second": rows.dots(repeated, u), "third": rows.dots(repeated * u, u)}
