"""What text cells say: a number, a truth value, nothing, or a word."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from regadjust.arrays import Array
from regadjust.errors import listed

EMPTY_WORDS = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", ".", "-"])
_TRUTH = {"true": "1", "false": "0"}
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Cells:
    """The distinct values of a text column, read as numbers where they are."""

    text: Array
    numbers: Array
    empty: Array

    @classmethod
    def read(cls, values: Sequence[object]) -> "Cells":
        text = np.array([str(value).strip() for value in values], dtype=object)
        folded = [cell.lower() for cell in text]
        spelt = pd.Series([_TRUTH.get(cell, cell) for cell in folded], dtype=object)
        numbers = pd.to_numeric(spelt, errors="coerce").to_numpy(dtype=float)
        return cls(text, numbers, np.array([cell in EMPTY_WORDS for cell in folded], dtype=bool))

    @property
    def words(self) -> Array:
        """Marks the values that are neither a number nor a spelling of "missing"."""
        return np.asarray(np.isnan(self.numbers) & ~self.empty)

    @property
    def numerals(self) -> Array:
        """Marks the values that a person would read as a number, such as 1,234 or $5."""
        pattern = re.compile(r"[-+(]?[$€£]?\s?-?\d[\d.,'\s]*[%$€£)]?")
        return np.asarray(~np.isnan(self.numbers) | [bool(pattern.fullmatch(cell)) for cell in self.text])

    def complaint(self, column: str) -> str:
        """Why the column is not numeric, and the remedy."""
        words = self.text[self.words].tolist()
        found = f"Column {column!r} should hold numbers but has text: {listed(words, 4)}."
        if any(_THOUSANDS_OR_DECIMAL.fullmatch(word) for word in words):
            return (
                f"{found} The mark could be decimal or a thousands separator. Settle it with decimal=',' or "
                "decimal='.' in ra.read_table (--decimal on the command line)."
            )
        return f"{found} Correct or empty those cells, or compare with a label: I({column} == {words[0]!r})."
