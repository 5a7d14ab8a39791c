"""A sample with other counts or other arms, fitted by the same code as the real one."""

from dataclasses import replace

import numpy as np

from regadjust.arrays import Array
from regadjust.data.tables import Table
from regadjust.engines.expr import apply, both, stored
from regadjust.engines.memory import MemoryEngine
from regadjust.engines.steps import Steps, attempt, run
from regadjust.errors import RegadjustError
from regadjust.estimation.means import ArmMeans
from regadjust.model.design import Design, declare
from regadjust.model.estimators import estimate_of, point_estimate
from regadjust.model.sample import Sample, measured, sample_like
from regadjust.model.transforms import analysed_rows, repeated_rows


def one_row_each(design: Design) -> Design:
    """The design on the rows that `counts=` stands for, so that each can be drawn alone."""
    engine = design.engine.in_memory("resampling")
    if design.count is None:
        return design
    index = repeated_rows(engine, design, analysed_rows(engine, design.where))
    table = Table(
        engine.names, len(index), lambda name: engine.table.values(name).take(index), engine.from_file
    )
    return replace(declare(MemoryEngine(table), replace(design.declared, counts=None)), notes=design.notes)


def with_counts(sample: Sample, counts: Array, family: str | None) -> Array:
    """Each arm's metric, or NaN if the draw cannot be fitted."""
    engine, count = sample.design.engine.in_memory("resampling").fork(), stored(counts)
    design = replace(sample.design, engine=engine, count=count)
    model = replace(sample.model, where=both(sample.model.where, apply("gt", count, 0)))

    def steps() -> Steps[ArmMeans]:
        drawn = yield from measured(design, model.as_bound(), sample.grouping)
        return (
            (yield from estimate_of(drawn, drawn.model, family)).means
            if family
            else (yield from point_estimate(drawn, drawn.model))
        )

    means = run(engine, attempt(steps()))
    if isinstance(means, RegadjustError):
        return np.full(len(design.arms), np.nan)
    effects = [0.0, *(means.estimate(arm, 0) for arm in range(1, means.arms))]
    return np.array([effect + means.value[0] for effect in effects])


def with_arms(sample: Sample, arms: Array, family: str | None) -> ArmMeans | None:
    """The fit had the rows been in these arms, or None if it is refused."""
    engine = sample.design.engine.in_memory("resampling").fork()
    design = replace(sample.design, engine=engine, arm=stored(arms))

    def steps() -> Steps[ArmMeans]:
        drawn = yield from sample_like(sample, design, sample.model.as_bound(), family)
        return (yield from estimate_of(drawn, drawn.model, family)).means

    means = run(engine, attempt(steps()))
    return None if isinstance(means, RegadjustError) else means
