"""How a fit's rows are grouped: its clusters, its strata's weights, and the factor that it absorbs."""

from dataclasses import dataclass

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.base import RowJob, Rows, Sums
from regadjust.engines.expr import ONE, Expr, column, equals, lookup, pair
from regadjust.engines.steps import Steps
from regadjust.errors import RegadjustError, listed, require_choice
from regadjust.estimation.variance import CLUSTER_ERRORS, ROW_ERRORS
from regadjust.model.binding import Model
from regadjust.model.covariates import Covariate
from regadjust.model.design import Design, Ids, arm_sums
from regadjust.model.values import Labels

MAX_DUMMIES = 500


@dataclass(frozen=True)
class Clustering:
    name: str
    ids: Expr
    size: int
    per_arm: Array
    nested: bool  # each cluster is in one arm


@dataclass(frozen=True)
class Grouping:
    se: str
    clustering: Clustering | None
    weight: Expr | None
    absorbed: Labels | None
    levels_in_clusters: bool  # each absorbed level lies inside one cluster
    dummies: tuple[Covariate, ...]  # of the factors that could not be absorbed
    notes: tuple[str, ...]


def group(design: Design, model: Model, se: str | None, *, dummies_for: str | None) -> Steps[Grouping]:
    """`dummies_for` names a purpose that cannot absorb a factor."""
    engine, rows, strata = design.engine, model.where, design.strata
    cluster = design.cluster
    weight, notes = design.weight, []
    if strata is not None:
        units = yield from units_by_level(design, rows, strata)
        weight = _stratum_weight(design, strata, units)
        if _lone_units_matter(units) and (
            cluster is None or engine.census(cluster.expr, strata.code, 0, rows).nested
        ):
            cluster = Ids(strata.name, strata.code)
            notes.append(
                f"Some stratum of {strata.name!r} has one unit in an arm, so errors are clustered on the "
                "strata."
            )
    se = _error_type(se, cluster.name if cluster else None, design.unit)
    if se in CLUSTER_ERRORS and cluster is None:
        cluster = Ids(str(design.unit), column(str(design.unit)))
    clustering = None
    if cluster:
        census = engine.census(cluster.expr, design.arm, len(design.arms), rows)
        clustering = Clustering(*cluster, census.ids, census.per_group, census.nested)

    factors = list({factor.source: factor for factor in (model.absorbed, strata) if factor}.values())
    factors.sort(key=lambda factor: len(factor.labels))
    absorbed = factors.pop() if factors and dummies_for is None else None
    reason = f"{dummies_for or 'Only one factor can be absorbed, so the other'} needs"
    remedy = "Use fewer levels."
    inside = False
    if absorbed and clustering and se[-1] in "23":
        inside = engine.census(absorbed.code, clustering.ids, 0, rows).nested
        if not inside and not engine.census(clustering.ids, absorbed.code, 0, rows).nested:
            factors, absorbed = [*factors, absorbed], None
            reason, remedy = (
                f"Clusters of {clustering.name!r} cross the absorbed levels, so {se} needs",
                "Use se='CR1'.",
            )
    for factor in factors:
        if len(factor.labels) > MAX_DUMMIES:
            raise RegadjustError(
                f"{reason} a dummy for each of the {len(factor.labels):,} levels of {factor.name!r}; the "
                f"limit is {MAX_DUMMIES}. {remedy}"
            )
    dummies = tuple(
        Covariate(
            f"C({factor.name})[T.{label}]", equals(factor.code, code), factor.name, "slope", False, "absorbed"
        )
        for factor in factors
        for code, label in enumerate(factor.labels)
        if code
    )
    return Grouping(se, clustering, weight, absorbed, inside, dummies, tuple(notes))


def _lone_units_matter(units: Array) -> bool:
    """A stratum with one unit in an arm calls for clustering on strata.

    But a stray such stratum beside a few large ones would leave a large experiment almost no degrees of
    freedom.
    """
    lone, sizes = (units == 1).any(0), units.sum(0)
    return bool(lone.any() and (np.count_nonzero(sizes) >= 30 or sizes[lone].sum() >= 0.05 * sizes.sum()))


def count_units(design: Design, rows: Expr | None, analysed: Array) -> Array:
    """Each arm's randomised units among these rows, of which it has `analysed`."""
    unit = randomised_unit(design, rows)
    return analysed if unit is None else design.engine.census(unit, design.arm, len(analysed), rows).per_group


def randomised_unit(design: Design, rows: Expr | None) -> Expr | None:
    """The id of what was randomised, if that is not the row."""
    if design.cluster is None:
        return None
    if design.unit is not None:
        return column(design.unit)
    ids = design.cluster.expr
    return ids if design.engine.census(ids, design.arm, len(design.arms), rows).nested else None


def units_by_level(design: Design, rows: Expr | None, factor: Labels) -> Steps[Array]:
    return units_by_code(design, rows, factor.code, len(factor.labels))


def units_by_code(design: Design, rows: Expr | None, code: Expr, levels: int) -> Steps[Array]:
    """(arms, levels): the randomised units among these rows."""
    arms = len(design.arms)
    if unit := randomised_unit(design, rows):
        cell = pair(design.arm, code, arms, levels) if levels > 1 else design.arm
        return design.engine.census(unit, cell, arms * levels, rows).per_group.reshape(arms, levels)
    if levels == 1:
        return (yield from arm_sums(design.block([ONE], rows)))[0]

    def kernel(chunk: Rows) -> Sums:
        return {
            "units": chunk.totals(chunk.z if chunk.count is None else chunk.z * chunk.count, code, levels)
        }

    (sums,) = yield [RowJob(design.block([ONE], rows), kernel, ("units", code), groups=levels, code=code)]
    return np.asarray(sums["units"][:, 0]) if sums else np.zeros((arms, levels))


def _stratum_weight(design: Design, strata: Labels, units: Array) -> Expr:
    """n_s / n_(s, arm) makes every arm as large as its stratum."""
    lacking = (units == 0) & units.any(0)
    if lacking.any():
        arm = int(lacking.any(1).argmax())
        raise RegadjustError(
            f"Arm {design.arms[arm]!r} has no rows to analyse in these strata of {strata.name!r}: "
            f"{listed(strata.labels[level] for level in lacking[arm].nonzero()[0])}. Merge each with a "
            "neighbour, or drop its rows."
        )
    key = (
        "stratum weight",
        strata.code,
        units.tobytes(),
    )  # equal weights are one expression, and share sweeps
    table = (units.sum(0) / np.maximum(units, 1)).reshape(-1)
    weight: Expr = design.engine.cache.setdefault(
        key, lookup(pair(design.arm, strata.code, *units.shape), table)
    )
    return weight if design.weight is None else weight * design.weight


def _error_type(se: str | None, cluster: str | None, unit: str | None) -> str:
    if se is None:
        return "HC2" if cluster is None else "CR2"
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
    return se
