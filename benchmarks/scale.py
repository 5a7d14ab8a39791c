"""Tables that stay where they are: queries beside tea-tasting, and streamed Parquet."""

import subprocess
import sys
import tempfile

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from harness import row, users
from metrics import metric_table, race_scorecard
from regression import LIN

# A fresh process, whose peak is the whole of what a user's would be.
FIT = """
import sys, time
from regadjust import Experiment
start = time.perf_counter()
Experiment(sys.argv[1], treatment="t").fit(sys.argv[2]).effects
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def streamed(millions):
    with tempfile.TemporaryDirectory() as folder:
        path, schema = f"{folder}/users.parquet", pa.table(users(1)).schema
        with pq.ParquetWriter(path, schema) as writer:
            for seed in range(millions):
                writer.write_table(pa.table(users(1_000_000, seed=seed)))
        seconds, kilobytes = subprocess.check_output([sys.executable, "-c", FIT, path, LIN]).split()
    return float(seconds), int(kilobytes) * 1024 / 1e6


def queries():
    for rows in (100_000, 2_000_000):
        table = metric_table(rows, 20)
        with duckdb.connect() as connection:
            connection.from_arrow(table.to_arrow()).create("users")
            for name, source in (("DuckDB", connection.table("users")), ("lazy Polars", table.lazy())):
                race_scorecard(f"20 CUPED metrics, {rows:,} rows in {name}", source, 20, 1)


def main():
    queries()
    (small, _), (large, peak) = streamed(10), streamed(100)
    label = "Lin, HC2, 100,000,000 rows of Parquet"
    row(
        label,
        f"{large:.1f} s",
        f"10,000,000 rows {small:.1f} s",
        f"{large / small:.1f}x the cost",
        "at most 12x",
        large <= 12 * small,
    )
    row(
        "Its peak process memory",
        f"{peak:.0f} MB",
        "columns 5,600 MB",
        f"{peak / 5600:.0%}",
        "under 700 MB",
        peak < 700,
    )
