"""From the means of a regression's outcomes to those of its metric."""

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.expr import ONE
from regadjust.engines.steps import Steps
from regadjust.errors import RegadjustError
from regadjust.estimation.means import ArmMeans
from regadjust.estimation.metrics import Compliers, quantiles, ratios
from regadjust.estimation.variance import leverage_power
from regadjust.model.sample import Sample
from regadjust.model.scatter import unit_scatter


def effective_units(sample: Sample) -> Steps[Array | None]:
    """(2, arms): Kish's count of the rows or clusters in each arm, and the same by a ratio's denominator."""
    if sample.model.kind != "ratio" or not leverage_power(sample.se):
        return None
    sizes = sample.maps([ONE, list(sample.model.outcomes.values())[1]])
    sizes[:, 0] += sizes @ sample.moments.shift
    arms, cells, clustering = len(sample.design.arms), sample.block.cells, sample.clustering
    maps = sizes[None].repeat(cells, 0)
    if clustering and not clustering.nested:  # each arm's part of a cluster is summed apart
        maps = np.kron(np.eye(arms)[np.arange(cells) % arms, :, None], sizes)
    scatter = yield from unit_scatter(sample, maps, clustering=clustering)
    squares = sample.by_arm(scatter).diagonal(axis1=1, axis2=2).reshape(-1, arms, 2).sum(0)
    return np.asarray((sample.by_arm(sample.moments.cell_total) @ sizes.T) ** 2 / squares).T


def metric_means(sample: Sample, means: ArmMeans, units: Array | None = None) -> ArmMeans:
    """A ratio's errors need its `effective_units`."""
    model, moments, arms = sample.model, sample.moments, sample.design.arms
    if model.kind == "mean":
        return means
    if model.kind == "quantile":
        return quantiles(means, sample.distributions, model.q)
    top, bottom = model.outcomes
    second, position = means.value[means.arms :], sample.position[model.outcomes[bottom]]
    negligible = 1e-12 * np.sqrt(moments.variance[position])
    if model.kind == "complier":
        if (same := np.abs(second[1:]) <= negligible).any():
            raise RegadjustError(
                f"Arm {arms[int(same.argmax()) + 1]!r} does not change {bottom!r} at all, so there are no "
                "compliers. Fit the outcome on the treatment."
            )
        return Compliers(means.value, means.sample, means.population, means.df, means.influence)
    totals = sample.by_arm(moments.cell_total)
    raw = totals[:, position] / totals[:, 0] + moments.shift[position]
    if (zero := (np.abs(raw) <= negligible) | (raw * (means.to_levels @ second) <= 0)).any():
        raise RegadjustError(
            f"The denominator {bottom!r} is at or near zero in arm {arms[int(zero.argmax())]!r}, so there is "
            f"no ratio. Analyse {top!r} alone."
        )
    if units is not None and (lone := units[1] < 1 + 1e-6).any():
        raise RegadjustError(
            f"In arm {arms[int(lone.argmax())]!r} the total of {bottom!r} rests on one unit, so the ratio's "
            f"error cannot be estimated. Get more data, or analyse {top!r} alone."
        )
    paired = sample.clustering is not None and not sample.clustering.nested
    return ratios(means, units, leverage_power(sample.se), paired)
