"""Rows in memory, gathered into batches of whole clusters."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from regadjust.arrays import Array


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


def within_clusters(crossed: Array, added: Array, sizes: Array) -> tuple[Array, Array]:
    """Each cluster's cross-products of `crossed` and sums of `added`."""
    starts = np.concatenate([[0], sizes.cumsum()])
    r = len(crossed)
    gram = np.empty((len(sizes), r, r))
    runs = [0, *(np.diff(sizes).nonzero()[0] + 1), len(sizes)] if r else []
    for first, last in pairwise(runs):
        stack = crossed[:, starts[first] : starts[last]].reshape(r, last - first, -1).transpose(1, 0, 2)
        np.matmul(stack, stack.transpose(0, 2, 1), out=gram[first:last])
    return gram, np.add.reduceat(added, starts[:-1], axis=1).T
