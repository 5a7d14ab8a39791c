"""Rows in memory, gathered into batches of whole clusters."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from regadjust.arrays import Array

THIN = 12  # up to this many columns, stacked matrices are stored with the cluster as the fastest axis


class Batch(NamedTuple):
    cell: int
    ids: Array
    sizes: Array
    rows: Array  # cluster after cluster


class Layout:
    """Clusters ordered by cell and size, so that runs of equal clusters multiply out as one stack."""

    def __init__(self, ids: Array, known: int, cell: Array | None, rows: Array | None) -> None:
        """`ids` and `cell` are those of the analysed `rows`; None stands for one cell, and for all rows."""
        sizes = np.bincount(ids, minlength=known)
        cell_of = np.zeros(known, dtype=np.int32)
        if cell is not None:
            cell_of[ids] = cell
        present = sizes.nonzero()[0]
        key = cell_of[present] * (sizes.max() + 1) + sizes[present]
        self.ids = present[key.astype(np.min_scalar_type(key.max())).argsort(kind="stable")]
        self.sizes, self.cells = sizes[self.ids], cell_of[self.ids]
        self.starts = np.concatenate([[0], self.sizes.cumsum()])

        # Sorting rank and row packed in one integer is several times quicker than argsort.
        bits = int(len(ids) if rows is None else rows[-1]).bit_length()
        rank = np.zeros(known, dtype=np.int64)
        rank[self.ids] = np.arange(len(self.ids)) << bits
        self.rows = rank.take(ids)
        self.rows |= np.arange(len(ids)) if rows is None else rows
        self.rows.sort()
        self.rows &= (1 << bits) - 1

    def batches(self, most_rows: int, most_clusters: int) -> Iterator[Batch]:
        cell_ends = self.cells.searchsorted(np.arange(self.cells[-1] + 1), side="right")
        first = 0
        while first < len(self.ids):
            cell = int(self.cells[first])
            full = int(self.starts.searchsorted(self.starts[first] + most_rows))
            last = min(full, first + most_clusters, cell_ends[cell])
            rows = self.rows[self.starts[first] : self.starts[last]]
            yield Batch(cell, self.ids[first:last], self.sizes[first:last], rows)
            first = last


class Stacks:
    """A batch's rows, ordered so that the sums within its clusters are a few array operations.

    Large clusters stay whole, for BLAS. Small ones are interleaved, first rows first, so that NumPy's inner
    loop runs across clusters: a BLAS call for each would cost more than its work, and takes a global lock.
    """

    def __init__(self, batch: Batch) -> None:
        starts = np.concatenate([[0], batch.sizes.cumsum()])
        bounds = [0, *(np.diff(batch.sizes).nonzero()[0] + 1).tolist(), len(batch.sizes)]
        self.clusters, self.rows = len(batch.sizes), batch.rows.copy()
        self.runs = []
        for first, last in pairwise(bounds):
            span, interleaved = slice(starts[first], starts[last]), batch.sizes[first] <= 32 < last - first
            if interleaved:
                self.rows[span] = batch.rows[span].reshape(last - first, -1).T.reshape(-1)
            self.runs.append((slice(first, last), span, int(batch.sizes[first]), interleaved))

    def within(self, crossed: Array, added: Array) -> tuple[Array, Array]:
        """Each cluster's cross-products of `crossed` and sums of `added`."""
        r = len(crossed)
        thin = r <= THIN
        gram = np.empty((r, r, self.clusters)).transpose(2, 0, 1) if thin else np.empty((self.clusters, r, r))
        sums = np.empty((len(added), self.clusters))
        for clusters, span, size, interleaved in self.runs:
            count = clusters.stop - clusters.start
            stack, terms = (
                values[:, span].reshape(-1, size, count)
                if interleaved
                else values[:, span].reshape(-1, count, size).mT
                for values in (crossed, added)
            )
            terms.sum(1, out=sums[:, clusters])
            if interleaved and thin:
                for j in range(r):
                    gram[clusters, j, j:] = gram[clusters, j:, j] = np.einsum(
                        "img,mg->ig", stack[j:], stack[j]
                    ).T
            elif r:
                stack = stack.transpose(2, 0, 1)
                stack = np.ascontiguousarray(stack) if interleaved else stack
                gram[clusters] = stack @ stack.mT
        return gram, sums.T
