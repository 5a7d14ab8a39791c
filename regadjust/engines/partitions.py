"""Whole clusters from a stream in which their rows are scattered, in bounded memory."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from regadjust.arrays import Array
from regadjust.engines.base import Clusters

MAX_PARTS = 200  # each is an open file


def partitioned(
    tables: Iterable[pa.Table], ids: Callable[[pa.Table], tuple[Array, Array]], parts: int
) -> Iterator[Iterable[pa.Table]]:
    """Streams with no id in common. `ids` gives each row's code and the codes' values.

    More than one stream takes temporary files, which only this user can read.
    """
    if parts <= 1:
        yield tables
        return
    parts = min(parts, MAX_PARTS)
    with tempfile.TemporaryDirectory(prefix="regadjust-") as folder:
        paths = [str(Path(folder, str(part))) for part in range(parts)]
        used: set[int] = set()
        with ExitStack() as files:
            writers: list[pa.RecordBatchStreamWriter] = []
            for table in tables:
                writers = writers or [
                    files.enter_context(
                        pa.ipc.new_stream(files.enter_context(pa.OSFile(path, "w")), table.schema)
                    )
                    for path in paths
                ]
                codes, values = ids(table)
                values = (
                    values.astype(np.int64) if values.dtype.kind in "iu" else values
                )  # one hash for any width
                home = np.append(pd.util.hash_array(values) % parts, 0).astype(np.uint8)[codes]
                ordered, ends = (
                    table.take(home.argsort(kind="stable")),
                    np.bincount(home, minlength=parts).cumsum(),
                )
                for writer, start, end in zip(writers, [0, *ends], ends, strict=False):
                    writer.write_table(ordered.slice(start, end - start))
                used.update(np.flatnonzero(np.diff(ends, prepend=0)).tolist())
        for part in sorted(used):
            with pa.OSFile(paths[part]) as file:
                yield (pa.table(batch) for batch in pa.ipc.open_stream(file))


class RunningClusters:
    """One cell's clusters, with their sums so far."""

    def __init__(self) -> None:
        self._ids: pd.Index | None = None
        self._gram = self._sums = np.empty(0)

    def add(self, clusters: Clusters) -> None:
        if self._ids is None:
            self._ids, self._gram, self._sums = pd.Index(clusters.ids), clusters.gram, clusters.sums
            return
        slots = self._ids.get_indexer(clusters.ids)
        known = slots >= 0
        self._gram[slots[known]] += clusters.gram[known]
        self._sums[slots[known]] += clusters.sums[known]
        if not known.all():
            self._ids = self._ids.append(pd.Index(clusters.ids[~known]))
            self._gram = np.concatenate([self._gram, clusters.gram[~known]])
            self._sums = np.concatenate([self._sums, clusters.sums[~known]])

    def whole(self, cell: int) -> Clusters:
        return Clusters(cell, np.asarray(self._ids), self._gram, self._sums)
