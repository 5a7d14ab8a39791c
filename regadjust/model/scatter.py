"""Cross-products over independent units, for the variance of any weighted mean of z."""

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.base import ClusterJob, Clusters, RowJob, Rows, Sums
from regadjust.engines.steps import Steps
from regadjust.model.grouping import randomised_unit
from regadjust.model.measure import weighted
from regadjust.model.sample import Sample


def unit_scatter(sample: Sample, maps: Array | None = None, by_level: Array | None = None) -> Steps[Array]:
    """(cells, K, K): cross-products of each randomised unit's weighted sum of z, or of `maps` z less
    `by_level`.
    """
    block, unit = sample.block, randomised_unit(sample.design, sample.block.where)

    def values(rows: Rows) -> Array:
        if maps is None:
            return rows.z
        mapped = rows.linear(maps, rows.z)
        return (
            mapped
            if by_level is None or sample.level is None
            else mapped - rows.lookup(by_level, sample.level)
        )

    def by_row(rows: Rows) -> Sums:
        z = values(rows)
        return {"scatter": rows.gram(weighted(rows, z if rows.weight is None else z * rows.weight), z)}

    def by_unit(rows: Rows) -> tuple[Array, Array]:
        return rows.z[:0], weighted(rows, values(rows))

    def squared(clusters: Clusters) -> Sums:
        return {"scatter": clusters.sums.T @ clusters.sums}

    if unit is None and block.weight is None and maps is None:
        return sample.moments.gram
    (sums,) = yield [
        RowJob(block, by_row, code=sample.level)
        if unit is None
        else ClusterJob(block, unit, True, by_unit, squared, code=sample.level)
    ]
    return np.asarray(sums["scatter"])
