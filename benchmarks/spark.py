"""Two sizes on local Spark, which give the fixed and the per-row cost in docs/scale.md."""

import tempfile

from harness import cost, users
from pyspark.sql import SparkSession
from regression import LIN, ours


def main():
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as spark,
    ):
        for part in range(4):
            users(1_000_000, seed=part).to_parquet(f"{folder}/large{part}.parquet")
        users(1000).to_parquet(f"{folder}/small.parquet")
        large, small = (spark.read.parquet(f"{folder}/{name}*.parquet") for name in ("large", "small"))
        cost("Lin, HC2, 4,000,000 rows on Spark local[2]", ours(large, LIN), "1,000 rows", ours(small, LIN))
