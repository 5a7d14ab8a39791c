"""The rows that a formula analyses, and their moments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.base import Block, Engine
from regadjust.engines.expr import ONE, Expr, apply, lookup, pair
from regadjust.engines.steps import Steps
from regadjust.errors import BadData, RegadjustError, listed
from regadjust.estimation.metrics import Distribution
from regadjust.estimation.moments import Moments
from regadjust.formula.parser import Formula
from regadjust.model.binding import Folds, Model, bind
from regadjust.model.design import Design
from regadjust.model.grouping import Clustering, Grouping, count_units, group
from regadjust.model.measure import NotFinite, measure, shifts
from regadjust.model.transforms import analysed_rows

_FEWEST_BEYOND = 5  # rows on the far side of a quantile


@dataclass(frozen=True)
class Sample:
    design: Design
    model: Model
    grouping: Grouping
    block: Block
    moments: Moments
    distributions: tuple[Distribution, ...] = ()  # of each arm, for a quantile
    keep_influence: bool = False  # of each cluster, to relate this fit to others
    moments_only: bool = False  # errors too come from the moments, as if residuals ignored the covariates
    allow_for_skew: bool = False  # in the intervals, which costs a job in the second sweep

    @property
    def se(self) -> str:
        return self.grouping.se

    @property
    def clustering(self) -> Clustering | None:
        return self.grouping.clustering

    @property
    def level(self) -> Expr | None:
        return self.grouping.absorbed.code if self.grouping.absorbed else None

    @cached_property
    def position(self) -> dict[Expr, int]:
        return {expr: position for position, expr in enumerate(self.block.columns)}

    def maps(self, columns: Sequence[Expr]) -> Array:
        """The maps of z that pick these columns."""
        maps = np.zeros((len(columns), len(self.position)))
        for row, expr in enumerate(columns):
            maps[row, self.position[expr]] = 1
        return maps

    @property
    def outcome_means(self) -> Array:
        outcomes = self.maps(list(self.model.outcomes.values()))
        return np.asarray(outcomes @ (self.moments.grand_mean + self.moments.shift))

    @cached_property
    def linearisation(self) -> Array:
        """(1, outcomes): the weights that make one outcome of a ratio's two, at the pooled means."""
        if self.model.kind != "ratio":
            return np.eye(1, len(self.model.outcomes))
        top, bottom = self.outcome_means
        return np.array([[1, -top / bottom]]) / bottom  # type: ignore[no-any-return]

    @property
    def linearised_outcome(self) -> Array:
        return self.linearisation @ self.maps(list(self.model.outcomes.values()))

    def with_columns(self, more: Sequence[Expr]) -> Steps["Sample"]:
        engine, columns = self.design.engine, tuple(dict.fromkeys([*self.block.columns, *more]))
        block = self.block._replace(columns=columns, shift=shifts(engine, columns)[0])
        block, moments = yield from _measure(engine, block, self.grouping)
        return replace(self, block=block, moments=moments)

    def is_flag(self, expr: Expr) -> bool:
        """Whether a column is 0 or 1: only then is its variance mean (1 - mean)."""
        position, moments = self.position[expr], self.moments
        if self.block.shift[position] not in (0, 1):
            return False
        mean = moments.grand_mean[position] + moments.shift[position]
        return bool(0 < mean < 1 and abs(moments.variance[position] / (mean - mean**2) - 1) < 1e-9)

    @cached_property
    def outcome_is_flag(self) -> bool:
        return self.is_flag(self.model.target)

    def by_arm(self, by_cell: Array) -> Array:
        if len(by_cell) == len(self.design.arms):
            return by_cell
        return np.asarray(by_cell.reshape(-1, len(self.design.arms), *by_cell.shape[1:]).sum(0))

    @cached_property
    def rows_per_arm(self) -> Array:
        return np.asarray(np.rint(self.by_arm(self.moments.count).sum(1)).astype(np.int64))

    @property
    def is_plain(self) -> bool:
        """Independent rows of equal weight, in one cell for each arm."""
        return (
            self.clustering is None
            and self.block.weight is None
            and self.moments.weight.size == len(self.design.arms)
        )

    @property
    def randomised_per_arm(self) -> Array:
        return count_units(self.design, self.block.where, self.rows_per_arm)

    @cached_property
    def randomised_units(self) -> int:
        return int(self.randomised_per_arm.sum())

    @property
    def units(self) -> int:
        """The number of independent draws: clusters, or else rows."""
        return self.clustering.size if self.clustering else self.moments.n


def prepare(
    design: Design,
    formula: Formula,
    se: str | None,
    *,
    dummies_for: str | None = None,
    split: Folds | None = None,
) -> Steps[Sample]:
    """Most tables have no gaps, so they are looked for only once a NaN shows in a sample or in the sums."""
    gaps = any(f"{name}(" in formula.text for name in (*design.context, "cupac"))  # too slow to call twice
    if formula.outcome.function == "quantile":
        design.engine.in_memory("quantile()")  # before any scan is spent on sums
    while True:
        model = yield from bind(design, formula, gaps=gaps)
        try:
            shift, seen_gap = shifts(design.engine, _own_columns(model))
            if gaps or not seen_gap:
                grouping = yield from group(design, model, se, dummies_for=dummies_for)
                return (yield from measured(design, model, grouping, shift, split))
        except NotFinite as fault:
            if gaps:
                names = {c.expr: c.name for c in model.covariates} | {
                    e: name for name, e in model.outcomes.items()
                }
                raise BadData(
                    f"{listed(map(names.get, fault.columns))} has values that are infinite, too large to "
                    "square, or undefined, like the log of zero. Correct those rows, or use a transform "
                    "that is defined for them, such as np.log1p."
                ) from None
        gaps = True


def sample_like(
    sample: Sample, design: Design, model: Model, dummies_for: str | None = None
) -> Steps[Sample]:
    """Of another design or model, with this sample's kind of errors and intervals."""
    grouping = yield from group(design, model, sample.se, dummies_for=dummies_for)
    return replace((yield from measured(design, model, grouping)), allow_for_skew=sample.allow_for_skew)


def _own_columns(model: Model) -> list[Expr]:
    return list(
        dict.fromkeys([ONE, *(covariate.expr for covariate in model.covariates), *model.outcomes.values()])
    )


def measured(
    design: Design,
    model: Model,
    grouping: Grouping,
    shift: tuple[float, ...] | None = None,
    split: Folds | None = None,
) -> Steps[Sample]:
    """`split` divides each arm into further cells, as the model's folds would."""
    own, arms, split = _own_columns(model), len(design.arms), split or model.folds
    columns = tuple(dict.fromkeys([*own, *(dummy.expr for dummy in grouping.dummies)]))
    shift = (shift or shifts(design.engine, own)[0]) + (0.0,) * (len(columns) - len(own))
    cell, cells = (
        (pair(split.code, design.arm, split.size, arms), split.size * arms) if split else (design.arm, arms)
    )
    block = Block(columns, shift, cell, cells, model.where, grouping.weight, design.count)
    block, moments = yield from _measure(design.engine, block, grouping)
    sample = Sample(design, model, grouping, block, moments)

    clustering = grouping.clustering
    units = clustering.per_arm if clustering else sample.rows_per_arm
    if units.min() < 2:
        what = f"cluster of {clustering.name!r}" if clustering else "row"
        raise RegadjustError(
            f"Arm {design.arms[int(units.argmin())]!r} has {'one' if units.min() else 'no'} {what} to "
            "analyse, so its variance cannot be estimated. Each arm needs at least two; get more data or "
            "leave the arm's rows out."
        )
    return (yield from _with_indicator(sample)) if model.kind == "quantile" else sample


def _measure(engine: Engine, block: Block, grouping: Grouping) -> Steps[tuple[Block, Moments]]:
    """The moments, and the block with the shifts that they were taken about."""
    absorbed = grouping.absorbed
    level, levels = (absorbed.code, len(absorbed.labels)) if absorbed else (None, 1)
    moments = yield from measure(engine.quicker(block), level, levels, careful=block)
    return block._replace(shift=tuple(moments.shift.tolist())), moments


def _with_indicator(sample: Sample) -> Steps[Sample]:
    """A quantile's regression is that of "at or below the arm's own quantile"."""
    design, model, block = sample.design, sample.model, sample.block
    engine = design.engine.in_memory("quantile()")
    ((name, y),) = model.outcomes.items()
    if (beyond := sample.rows_per_arm.min() * min(model.q, 1 - model.q)) < _FEWEST_BEYOND - 1e-9:
        raise RegadjustError(
            f"An arm has about {beyond:.1f} rows beyond its {model.q:g} quantile; an interval needs "
            f"{_FEWEST_BEYOND}. Choose a quantile nearer the median."
        )
    arm = np.where(analysed_rows(engine, block.where), engine.collect(design.arm), -1)
    factors = [factor for factor in (block.weight, block.repeats) if factor]
    weights = (
        np.prod([engine.collect(factor).astype(float) for factor in factors], axis=0) if factors else None
    )
    values = engine.collect(y).astype(float)
    distributions = tuple(
        Distribution.of(values[arm == code], None if weights is None else weights[arm == code], rows)
        for code, rows in enumerate(sample.rows_per_arm.tolist())
    )
    below = apply("le", y, lookup(design.arm, np.array([one.cut(model.q)[0] for one in distributions])))
    extended = yield from sample.with_columns([below])
    return replace(
        extended,
        model=replace(model, outcomes={name: below}, raw_outcomes=model.outcomes),
        distributions=distributions,
    )
