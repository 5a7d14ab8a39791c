"""Sums over independent units, for the variance and skew of any weighted mean of z."""

from collections.abc import Callable

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.base import ClusterJob, Clusters, RowJob, Rows, Sums
from regadjust.engines.chunk import ArrayRows
from regadjust.engines.steps import Steps
from regadjust.model.grouping import Clustering, randomised_unit
from regadjust.model.measure import weighted
from regadjust.model.sample import Sample


def over_units(
    sample: Sample,
    summary: Callable[[Rows, Array, Array], Sums],
    maps: Array | None,
    by_level: Array | None,
    clustering: Clustering | None = None,
) -> Steps[Sums]:
    """`summary(rows, u times its repeats, u)`, where u is each randomised unit's weighted sum of z, or of
    `maps` z less `by_level`. A `clustering` takes the place of those units.
    """
    block, nested = sample.block, clustering.nested if clustering else True
    unit = clustering.ids if clustering else randomised_unit(sample.design, block.where)

    def values(rows: Rows) -> Array:
        mapped = rows.z if maps is None else rows.linear(maps, rows.z)
        if by_level is None or sample.level is None:
            return mapped
        return np.asarray(mapped - rows.lookup(by_level, sample.level))

    def by_row(rows: Rows) -> Sums:
        u = values(rows) if rows.weight is None else values(rows) * rows.weight
        return summary(rows, u if rows.count is None else u * rows.count, u)

    def by_unit(rows: Rows) -> tuple[Array, Array]:
        return rows.z[:0], weighted(rows, values(rows))

    def summed(clusters: Clusters) -> Sums:
        u = clusters.sums.T
        return summary(ArrayRows(u, clusters.cell), u, u)

    # Methods that are compared often ask for the same sums.
    key = (
        summary,
        unit,
        sample.level,
        *(None if part is None else part.tobytes() for part in (maps, by_level)),
    )
    (sums,) = yield [
        RowJob(block, by_row, key, code=sample.level)
        if unit is None
        else ClusterJob(block, unit, nested, by_unit, summed, key, code=sample.level)
    ]
    return sums


def unit_scatter(
    sample: Sample,
    maps: Array | None = None,
    by_level: Array | None = None,
    clustering: Clustering | None = None,
) -> Steps[Array]:
    """(cells, K, K): the cross-products of `over_units`' u."""
    single = not (sample.block.weight or clustering or randomised_unit(sample.design, sample.block.where))
    if single and maps is not None and (by_level is None or sample.level is None):
        return sample.moments.products(maps)
    sums = yield from over_units(sample, _scatter, maps, by_level, clustering)
    return np.asarray(sums["scatter"])


def _scatter(rows: Rows, repeated: Array, u: Array) -> Sums:
    return {"scatter": rows.gram(repeated, u)}
