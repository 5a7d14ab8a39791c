"""Whether covariates differ between the arms by more than the design's randomisation would make them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from regadjust.arrays import Array
from regadjust.engines.expr import Expr, lookup
from regadjust.engines.steps import Steps, together
from regadjust.model.grouping import units_by_level
from regadjust.model.measure import measure
from regadjust.model.sample import Sample
from regadjust.model.scatter import unit_scatter
from regadjust.model.values import Labels


def imbalance(sample: Sample, terms: Sequence[Sequence[Expr]]) -> Steps[list[float]]:
    """For each term, the p-value that no column differs between an arm and the control, by Bonferroni.

    An arm's total is its units' sum of the centred column, scaled up to all units. The variance is that under
    re-randomisation, so it pools the arms: a rare level may have none in a small arm.
    """
    strata = sample.design.strata
    totals, variance = yield from _within(sample, strata) if strata else _overall(sample)
    varies = (variance > 400 * sample.moments.noise**2).all(0)
    z = np.abs(totals[1:] - totals[0]) / np.sqrt(variance)
    by_term = [z[:, [at for expr in term if varies[at := sample.position[expr]]]] for term in terms]
    return [min(1.0, 2 * one.size * float(special.ndtr(-one.max()))) if one.size else 1.0 for one in by_term]


def _scales(units: Array) -> tuple[Array, Array]:
    """From (arms, strata) counts: what scales an arm up to its stratum, and a unit's square to a variance."""
    size = units.sum(0)
    up = np.maximum(size, 1) / np.maximum(units, 1)
    return up, (up[1:] + up[0]) * size / np.maximum(size - 1, 1)


def _overall(sample: Sample) -> Steps[tuple[Array, Array]]:
    moments = sample.moments
    centred = np.eye(len(moments.shift))
    centred[:, 0] -= moments.grand_mean
    scatter = yield from unit_scatter(sample, centred[None].repeat(sample.block.cells, 0))
    up, to_variance = _scales(sample.randomised_per_arm[:, None])
    return up * (sample.by_arm(moments.cell_total) @ centred.T), to_variance * scatter.sum(0).diagonal()


def _within(sample: Sample, strata: Labels) -> Steps[tuple[Array, Array]]:
    design = sample.design
    block = sample.block._replace(weight=design.weight)
    moments = yield from measure(block, strata.code, len(strata.labels))
    up, to_variance = _scales((yield from units_by_level(design, block.where, strata)))
    totals = sample.by_arm(moments.mean * moments.weight[..., None])
    centre = totals.sum(0) / np.maximum(totals[..., :1].sum(0), 1e-300)

    def scatter(factor: Array) -> Steps[Array]:
        root = lookup(strata.code, np.sqrt(factor))
        scaled = block._replace(weight=root if design.weight is None else root * design.weight)
        by_stratum = replace(sample, block=scaled, grouping=replace(sample.grouping, absorbed=strata))
        return unit_scatter(by_stratum, by_level=centre)

    scatters = yield from together(map(scatter, to_variance))
    variance = np.array([one.sum(0).diagonal() for one in scatters])
    return (up[..., None] * (totals - totals[..., :1] * centre)).sum(1), variance
