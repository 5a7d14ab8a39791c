"""One column in memory, as numbers or as codes. The user's data is never written to."""

from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from regadjust.arrays import Array
from regadjust.data.labels import Distinct
from regadjust.errors import RegadjustError

Kind = Literal["number", "time", "text", "category"]
_CACHED_ROWS = 1 << 16


class Column:
    def __init__(self, name: str, values: Any) -> None:
        """`values` is a pandas Series or a NumPy array."""
        self.name = name
        self.values = values

    @property
    def kind(self) -> Kind:
        dtype = self.values.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            return "category"
        if dtype.kind in "biuf":
            return "number"
        if dtype.kind in "mM":
            return "time"
        if dtype.kind == "c":
            raise RegadjustError(f"Column {self.name!r} holds complex numbers. Give its real part.")
        return self._object_kind if pd.api.types.is_object_dtype(dtype) else "text"

    @cached_property
    def _object_kind(self) -> Kind:
        held = pd.api.types.infer_dtype(self.values, skipna=True)
        if held in ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"):
            return "number"
        return "time" if held in ("date", "datetime") else "text"

    @cached_property
    def numbers(self) -> Array:
        """The values in their own dtype and without a copy where possible. Missing is NaN; times are days."""
        values, dtype = self.values, self.values.dtype
        if isinstance(dtype, pd.ArrowDtype) and dtype.pyarrow_dtype == pa.date32():
            return np.asarray(pa.array(values).cast(pa.int32()))
        if self.kind == "time":
            elapsed = pd.Series(values)
            if dtype.kind != "m":
                elapsed = pd.to_datetime(elapsed, utc=True) - pd.Timestamp(0, tz="UTC")
            return np.asarray((elapsed / pd.Timedelta(days=1)).to_numpy(dtype=float, na_value=np.nan))
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            return values if isinstance(values, np.ndarray) else np.asarray(values.values)
        if dtype.kind in "iu" and not values.hasnans:
            return np.asarray(values.to_numpy(dtype=dtype.numpy_dtype))
        return np.asarray(pd.Series(values).to_numpy(dtype=float, na_value=np.nan))

    @cached_property
    def coded(self) -> tuple[Array, Any]:
        """Each row's position in an array of values, or -1 where missing. A value may have no rows."""
        if self.kind == "category":
            return self.values.array.codes, self.values.array.categories
        if self.kind == "number" and (direct := _offsets(self.numbers)):
            return direct
        try:
            codes, values = pd.factorize(self.values)
        except (TypeError, NotImplementedError) as error:
            raise not_scalar(self.name) from error
        return codes, values

    @cached_property
    def tally(self) -> Array:
        """Rows for each of the coded values."""
        codes, values = self.coded
        if len(values) <= 4:
            return np.array([np.count_nonzero(codes == code) for code in range(len(values))], dtype=int)
        return np.bincount(np.add(codes, 1, dtype=np.intp), minlength=len(values) + 1)[1:]

    @cached_property
    def distinct(self) -> Distinct:
        codes, values = self.coded
        present = self.tally > 0
        missing = len(codes) - int(self.tally.sum())
        declared = self.kind == "category"
        return Distinct(
            values[present].tolist(),
            self.tally[present],
            missing,
            declared,
            declared and self.values.dtype.ordered,
        )


def not_scalar(name: str) -> RegadjustError:
    return RegadjustError(
        f"Column {name!r} holds lists or other nested values. Give it one number or label a row."
    )


def _offsets(numbers: Array) -> tuple[Array, Array] | None:
    """Integers in a compact range are their own codes, which is many times quicker than hashing."""
    if numbers.dtype == bool:
        return numbers.astype(np.int8), np.array([False, True])
    if numbers.dtype.kind not in "iu" or not len(numbers):
        return None
    numbers = _narrowed(numbers)
    low, high = int(numbers.min()), int(numbers.max())
    span = high - low + 1
    if span > len(numbers) or span > np.iinfo(numbers.dtype).max or high >= 2**62:
        return None
    codes = numbers - low if low else numbers
    return codes.astype(np.min_scalar_type(-span), copy=False), np.arange(low, high + 1)


def _narrowed(integers: Array) -> Array:
    """In one byte each if they are all small, as arms are. The column is then read from memory only once."""
    narrow = np.empty(len(integers), dtype=np.int8)
    for start in range(0, len(integers), _CACHED_ROWS):
        window = slice(start, start + _CACHED_ROWS)
        if not 0 <= np.bitwise_or.reduce(integers[window]) < 64:
            return integers
        narrow[window] = integers[window]
    return narrow
