"""Fits from several threads at once."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import polars as pl
import pytest
from helpers import trial
from threadpoolctl import threadpool_info, threadpool_limits

import regadjust as ra
from regadjust.engines import memory


@pytest.mark.parametrize(
    "convert", [lambda data: data, lambda data: pl.from_pandas(data).lazy()], ids=["memory", "query"]
)
@pytest.mark.parametrize("design", [{}, {"cluster": "shop"}])
def test_concurrent_fits_give_the_serial_answers_and_leave_blas_alone(design, convert, monkeypatch):
    monkeypatch.setattr(memory, "CHUNK_ROWS", 1024)  # so that each fit has threads of its own
    data, formulas = convert(trial(n=6000)), ["y ~ t * x + g", "y ~ t + cuped(z)", "z ~ t + C(region)"] * 4
    serial = [
        ra.Experiment(data, treatment="t", **design).fit(formula).effects for formula in formulas[:3]
    ] * 4
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(6) as pool:
        before, shared = threadpool_info(), ra.Experiment(data, treatment="t", **design)
        for fit, expected in zip(pool.map(shared.fit, formulas), serial, strict=True):
            pd.testing.assert_frame_equal(fit.effects, expected, rtol=1e-11)
        assert threadpool_info() == before
