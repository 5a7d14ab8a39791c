"""One Arrow table in each real engine. Servers listen on 127.0.0.1 only."""

import glob
import importlib.util
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

import duckdb
import polars as pl
import pyarrow.parquet as pq
from helpers import need

NAMES = (f"table_{number}" for number in itertools.count())


@contextmanager
def parquet():
    with tempfile.TemporaryDirectory() as folder:

        def load(table):
            os.mkdir(path := os.path.join(folder, next(NAMES)))
            for start in range(0, len(table) or 1, 250):
                pq.write_table(table.slice(start, 250), f"{path}/{start:09}.parquet", row_group_size=70)
            return path

        yield load


@contextmanager
def polars():
    yield lambda table: pl.from_arrow(table).lazy()


@contextmanager
def duck():
    with duckdb.connect() as connection:

        def load(table):
            connection.from_arrow(table).create(name := next(NAMES))
            return connection.table(name)

        yield load


@contextmanager
def spark():
    need(importlib.util.find_spec("pyspark") and shutil.which("java"), "PySpark (the test-all extra) or Java")
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.python.sql.dataFrameDebugging.enabled": "false",
            "spark.sql.shuffle.partitions": "2",
            "spark.sql.session.timeZone": "America/Los_Angeles",
            "spark.sql.warehouse.dir": folder,
        }
        session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()

        def load(table):
            pq.write_table(table, path := os.path.join(folder, next(NAMES)))
            return session.read.parquet(path)

        yield load
        session.stop()


@contextmanager
def postgres():
    """The analysis connects in read-only mode, so any write would fail."""
    programs = [shutil.which("initdb"), *glob.glob("/usr/lib/postgresql/*/bin/initdb")]
    initdb = need(next(filter(None, programs), None), "PostgreSQL")
    need(importlib.util.find_spec("ibis"), "Ibis (the test-all extra)")
    import ibis

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def call(program, *arguments):
            command = [os.path.join(os.path.dirname(initdb), program), "-D", folder, *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        call("initdb", "-U", "tests", "-A", "trust", "-E", "UTF8", "--no-sync")
        call("pg_ctl", "-w", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F", "start")
        try:
            address = {"host": "127.0.0.1", "port": port, "user": "tests", "database": "postgres"}
            writer = ibis.postgres.connect(**address)
            reader = ibis.postgres.connect(**address)
            reader.raw_sql("SET default_transaction_read_only = on")

            def load(table):
                writer.create_table(name := next(NAMES), table)
                return reader.table(name)

            yield load
        finally:
            call("pg_ctl", "-m", "immediate", "stop")
