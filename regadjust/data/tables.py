"""pandas, Polars and Arrow tables behind one small interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa

from regadjust.data.column import Column
from regadjust.errors import RegadjustError

FROM_FILE = "regadjust_from_file"  # in DataFrame.attrs: headers match whatever their case and spacing


@dataclass(frozen=True)
class Table:
    names: list[str]
    rows: int
    values: Callable[[str], Any]
    from_file: bool = False
    index: Any = None  # a pandas table's row labels
    ordered: bool = True  # not so for the rows of a query

    def column(self, name: str) -> Column:
        return Column(name, self.values(name))


def library_of(data: object) -> str:
    return type(data).__module__.partition(".")[0]


def as_table(data: Any) -> Table:
    """A snapshot of the table's columns, so that later edits cannot mix old arms with new rows."""
    if isinstance(data, pd.DataFrame):
        frame = data.copy(deep=False)
        labels = frame.columns.tolist()
        names = [str(label) for label in labels]
        label_of = dict(zip(names, labels, strict=True))
        return Table(
            names, len(frame), lambda name: frame[label_of[name]], FROM_FILE in data.attrs, frame.index
        )
    if isinstance(data, pa.Table | pa.RecordBatch):
        return Table(data.schema.names, data.num_rows, lambda name: from_arrow(data.column(name)))
    if library_of(data) == "polars" and hasattr(data, "get_column"):
        snapshot = data.clone()
        return Table(data.columns, data.height, lambda name: _from_polars(snapshot.get_column(name)))
    raise RegadjustError(
        f"data is a {type(data).__name__}, which is not a table. Give a pandas, Polars, Arrow, DuckDB, Spark "
        "or Ibis table, or the path of a file."
    )


def from_arrow(values: Any) -> Any:
    kind = values.type
    if pa.types.is_string_view(kind):
        values, kind = values.cast(pa.large_string()), pa.large_string()
    if kind in (pa.string(), pa.large_string(), pa.date32()) or pa.types.is_integer(kind):
        return pd.Series(pd.arrays.ArrowExtensionArray(values), copy=False)
    return values.to_pandas()


def _from_polars(values: Any) -> Any:
    if (values.dtype.is_float() or values.dtype.is_integer()) and not values.null_count():
        return values.to_numpy()
    return from_arrow(values.to_arrow())
