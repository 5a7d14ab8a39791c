"""The rows that a formula analyses: how they are clustered, and their moments."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.base import Block
from regadjust.engines.expr import ONE, Expr, column, pair
from regadjust.engines.steps import Steps
from regadjust.errors import RegadjustError, listed, require_choice
from regadjust.estimation.moments import Moments
from regadjust.estimation.sandwich import CLUSTER_ERRORS, ROW_ERRORS
from regadjust.formula.parser import Formula
from regadjust.model.binding import Model, bind
from regadjust.model.design import Design
from regadjust.model.measure import NotFinite, measure, shifts


@dataclass(frozen=True)
class Clustering:
    name: str
    count: int
    per_arm: Array
    nested: bool  # each cluster is in one arm

    @property
    def ids(self) -> Expr:
        return column(self.name)


@dataclass(frozen=True)
class Sample:
    design: Design
    model: Model
    se: str
    clustering: Clustering | None
    block: Block
    moments: Moments

    @cached_property
    def position(self) -> dict[Expr, int]:
        return {expr: position for position, expr in enumerate(self.block.columns)}

    def maps(self, columns: list[Expr]) -> Array:
        """The maps of z that pick these columns."""
        maps = np.zeros((len(columns), len(self.position)))
        maps[range(len(columns)), [self.position[expr] for expr in columns]] = 1
        return maps

    @property
    def linearisation(self) -> Array:
        """(1, outcomes): the weights that make one outcome of the model's."""
        return np.ones((1, 1))

    @property
    def linearised_outcome(self) -> Array:
        return self.linearisation @ self.maps(list(self.model.outcomes.values()))

    def with_columns(self, more: list[Expr]) -> Steps["Sample"]:
        columns = tuple(dict.fromkeys([*self.block.columns, *more]))
        block = self.block._replace(columns=columns, shift=shifts(self.design.engine, columns)[0])
        return replace(self, block=block, moments=(yield from measure(block)))

    def by_arm(self, by_cell: Array) -> Array:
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
    def units(self) -> int:
        """The number of independent draws: clusters, or else rows."""
        return self.clustering.count if self.clustering else self.moments.n


def prepare(design: Design, formula: Formula, se: str | None) -> Steps[Sample]:
    """Most tables have no gaps, so they are looked for only once a NaN shows in a sample or in the sums."""
    gaps = any(factor.function in (*design.context, "cupac") for factor in formula.factors)
    while True:
        model = yield from bind(design, formula, gaps=gaps)
        named = (
            {ONE: "1"}
            | {c.expr: c.name for c in model.covariates}
            | {e: n for n, e in model.outcomes.items()}
        )
        shift, seen_gap = shifts(design.engine, list(named))
        if gaps or not seen_gap:
            try:
                return (
                    yield from _sample(
                        design, model, se, design.block(list(named), model.where)._replace(shift=shift)
                    )
                )
            except NotFinite as fault:
                if gaps:
                    raise RegadjustError(
                        f"{listed(map(named.get, fault.columns))} has values "
                        "that are infinite, too large to square, or undefined, like the log of zero. "
                        "Correct those rows, or use a transform that is defined for them, such as np.log1p."
                    ) from None
        gaps = True


def _sample(design: Design, model: Model, se: str | None, block: Block) -> Steps[Sample]:
    se, name = _error_type(se, design.cluster, design.unit)
    if model.folds:
        block = block._replace(
            cell=pair(model.folds.code, design.arm, model.folds.size, block.cells),
            cells=model.folds.size * block.cells,
        )
    clustering = None
    if name is not None:
        census = design.engine.census(column(name), design.arm, len(design.arms), model.where)
        clustering = Clustering(name, census.ids, census.per_group, census.nested)
    sample = Sample(design, model, se, clustering, block, (yield from measure(block)))
    units = clustering.per_arm if clustering else sample.rows_per_arm
    if units.min() < 2:
        what = f"cluster of {name!r}" if clustering else "row"
        raise RegadjustError(
            f"Arm {design.arms[int(units.argmin())]!r} has {'one' if units.min() else 'no'} {what} to "
            "analyse, so its variance cannot be estimated. Each arm needs at least two; get more data or "
            "leave the arm's rows out."
        )
    return sample


def _error_type(se: str | None, cluster: str | None, unit: str | None) -> tuple[str, str | None]:
    if se is None:
        return "HC2" if cluster is None else "CR2", cluster
    se = {name.lower(): name for name in ROW_ERRORS + CLUSTER_ERRORS}.get(str(se).lower(), se)
    require_choice("se", se, ROW_ERRORS + CLUSTER_ERRORS)
    if se in ROW_ERRORS and cluster is not None:
        raise RegadjustError(
            f"se={se!r} takes rows to be independent, but the design groups them by {cluster!r}. "
            f"Choose from {listed(CLUSTER_ERRORS)}, or leave se= out."
        )
    if se in CLUSTER_ERRORS and (cluster or unit) is None:
        raise RegadjustError(
            f"se={se!r} needs clusters. Pass unit= or cluster= to Experiment, or use se='HC2'."
        )
    return se, (cluster or unit) if se in CLUSTER_ERRORS else None
