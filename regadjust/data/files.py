"""The one reader of files, shared by the library and the command."""

import csv
import io
import os
import re
import statistics
import zipfile
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from regadjust.data.numerals import typed_columns
from regadjust.data.tables import FROM_FILE
from regadjust.errors import RegadjustError, listed, require_choice

PARQUET_SUFFIXES = (".parquet", ".pq")
_HEAD_LINES = 200


def is_parquet(path: str | os.PathLike[str]) -> bool:
    """A Parquet file, or a folder or pattern, which can only be of Parquet files."""
    file = Path(path).expanduser()
    is_pattern = re.search(r"[*?[]", str(file)) and not file.exists()
    return bool(file.suffix.lower() in PARQUET_SUFFIXES or is_pattern or file.is_dir())


def read_table(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, gzip, xlsx or Parquet file as people save it.

    `Experiment(path, ...)` does this with the defaults. Call it yourself to settle what a file leaves open.

    Args:
        path: The file.
        separator: The character between cells. Detected among comma, semicolon, tab and bar.
        decimal: `"."` or `","`. Needed only when every number could be read both ways, like `1,234`.
        dates: `"dmy"` or `"mdy"`. Needed only when every date could be read both ways, like `01/02/2024`.
        encoding: The text encoding, such as `"cp1252"` or `"utf-16"`.
        sheet: The sheet of a workbook that has several.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise RegadjustError(f"There is no file at {str(file)!r}. Check the path.")
    if decimal is not None:
        require_choice("decimal", decimal, (".", ","))
    if dates is not None:
        require_choice("dates", dates, ("dmy", "mdy"))
    try:
        if file.suffix.lower() in PARQUET_SUFFIXES:
            frame = pd.read_parquet(file)
        elif file.suffix.lower() == ".xlsx":
            frame = typed_columns(_workbook_cells(file, sheet), decimal, dates)
        else:
            frame = typed_columns(_text_cells(file, separator, encoding), decimal, dates)
    except RegadjustError:
        raise
    except (UnicodeError, LookupError) as error:
        raise RegadjustError(
            f"{file.name} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding, as in "
            "ra.read_table(path, encoding='cp1252') or --encoding utf-16."
        ) from error
    except (OSError, ValueError, csv.Error, zipfile.BadZipFile, pa.ArrowException) as error:
        raise RegadjustError(
            f"{file.name} cannot be read as a table: {str(error)[:300]}. Correct the file or save it again; "
            "if its separator was mistaken, name it with separator= in ra.read_table (--separator)."
        ) from error
    frame.attrs[FROM_FILE] = True
    return frame


def _text_cells(file: Path, separator: str | None, encoding: str) -> pa.Table:
    with io.TextIOWrapper(pa.input_stream(file), encoding=encoding, newline=None) as stream:
        text = stream.read().removeprefix("\ufeff")
    head = list(islice(io.StringIO(text[: 1 << 20]), _HEAD_LINES))
    separator = _separator(head, file) if separator is None else separator.replace("\\t", "\t")
    if len(separator) != 1:
        raise RegadjustError(f"separator={separator!r} must be one character, such as ';'.")
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    rows = [(row, reader.line_num) for row in reader]
    header, end = rows[_header_position([row for row, _ in rows], file)]
    slots = [str(index) for index in range(len(header))]
    body = text[sum(map(len, head[:end])) :] or "\n"
    cells = pyarrow.csv.read_csv(
        pa.BufferReader(body.encode()),
        read_options=pyarrow.csv.ReadOptions(column_names=slots, use_threads=False),
        parse_options=pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(separator + " \t\x1a") else "skip",
        ),
        convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(slots, pa.string())),
    )
    return cells.rename_columns([name.strip() for name in header])


def _separator(head: Iterable[str], file: Path) -> str:
    # The sniffer counts marks on each line, so it is shown the lines that have cells, less quoted text.
    lines = re.sub(r'"[^"]*"', "x", "".join(head)).replace("'", "").splitlines()
    sample = [line for line in lines if re.search(r"[,;\t|]", line)]
    if not sample:
        raise RegadjustError(
            f"{file.name} has no columns separated by a comma, semicolon, tab or bar. If it uses another "
            "mark, name it with separator= in ra.read_table (--separator)."
        )
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", "|", ","]  # a comma is the likeliest to sit inside cells
    return sniffer.sniff("\n".join(sample[len(sample) // 2 :]), delimiters=",;\t|").delimiter


def _header_position(rows: Sequence[Sequence[str]], file: Path) -> int:
    """The first row that is as wide as the table and names its columns; what is above is a title."""
    filled = [{index for index, cell in enumerate(row) if cell.strip()} for row in rows]
    if any(filled):
        width = statistics.mode(
            len(row) for row, cells in zip(rows[::-1], filled[::-1], strict=True) if cells
        )
        used = set().union(*filled)
        for position, (row, cells) in enumerate(zip(rows, filled, strict=True)):
            if len(row) == width and len(cells) >= max(2, len(used) - 1):
                return position
    raise RegadjustError(f"{file.name} has no header row. Put a name above each column.")


def _workbook_cells(file: Path, sheet: str | None) -> pa.Table:
    sheets: dict[str, Any] = pd.read_excel(file, sheet_name=None, header=None, dtype=str, na_filter=False)
    sheets = {name: cells for name, cells in sheets.items() if not cells.empty}
    if sheet is None and len(sheets) == 1:
        (sheet,) = sheets
    if sheet not in sheets:
        raise RegadjustError(
            f"{file.name} has data on these sheets: {listed(sheets) or 'none'}. Name one with sheet= in "
            "ra.read_table (--sheet)."
        )
    cells = sheets[sheet].fillna("")
    position = _header_position(cells.head(_HEAD_LINES).to_numpy().tolist(), file)
    columns = [pa.array(cells[label].iloc[position + 1 :].tolist(), pa.string()) for label in cells]
    return pa.table(columns, names=[name.strip() for name in cells.iloc[position]])
