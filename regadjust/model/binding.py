"""A formula bound to a table: its outcome and covariates as lazy columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product
from operator import mul, or_
from typing import Any, Literal, NamedTuple

import numpy as np

from regadjust.engines.expr import Expr, both, equals, where
from regadjust.engines.steps import Steps, together
from regadjust.errors import RegadjustError
from regadjust.formula.parser import Formula
from regadjust.formula.syntax import Factor
from regadjust.model.design import Design, arm_sums
from regadjust.model.interpreter import Interpreter
from regadjust.model.terms import Part, Parts, Role, sort_terms
from regadjust.model.values import Labels, Numbers

MAX_COLUMNS = 1_000


class Covariate(NamedTuple):
    name: str
    expr: Expr
    term: str
    role: Role
    interacted: bool
    kind: Literal["number", "level", "missing"]
    support: Expr | None = None  # the rows of its level, where it has one
    reference: str | None = None  # the level that its term leaves out


@dataclass(frozen=True)
class Model:
    formula: Formula
    outcomes: dict[str, Expr]
    covariates: tuple[Covariate, ...]
    where: Expr | None
    theta: str | tuple[float, ...] | None = None  # None is a bare cuped()
    notes: tuple[str, ...] = ()
    state: dict[str, Any] = field(default_factory=dict)

    def playing(self, role: Role) -> list[Covariate]:
        return [covariate for covariate in self.covariates if covariate.role == role]

    def recast(self, role: Role, *, interacted: bool = False) -> "Model":
        """The same covariates, all in one role."""
        unique = {covariate.expr: covariate for covariate in self.covariates}.values()
        covariates = tuple(covariate._replace(role=role, interacted=interacted) for covariate in unique)
        return replace(self, covariates=covariates, theta="pooled")


def bind(design: Design, formula: Formula, *, gaps: bool) -> Steps[Model]:
    """With `gaps` off, nothing is taken to be missing, which saves the sweeps that count it."""
    parts = sort_terms(design, formula)
    outcomes, rows, notes = yield from _outcomes(design, formula, gaps)
    interpreter = Interpreter(design, rows)
    yield from _check_reference(interpreter, parts)
    covariates = yield from bind_covariates(interpreter, parts.covariates, gaps)
    theta = yield from _theta(interpreter, parts.cuped, covariates)
    notes = list(dict.fromkeys([*notes, *interpreter.notes]))
    return Model(formula, outcomes, tuple(covariates), rows, theta, tuple(notes), interpreter.state)


def _outcomes(
    design: Design, formula: Formula, gaps: bool
) -> Steps[tuple[dict[str, Expr], Expr | None, list[str]]]:
    factors = [formula.outcome]
    policy, rows, notes = design.declared.missing_outcome, design.where, []
    values = yield from together(map(Interpreter(design, rows).number, factors))
    if gaps:
        missing = reduce(or_, [value.missing for value in values])
        lost = (yield from arm_sums(design.block([missing], rows)))[0][:, 0]
        if lost.any():
            by_arm = ", ".join(
                f"{count:,.0f} in {arm!r}" for arm, count in zip(design.arms, lost, strict=True)
            )
            found = f"{formula.outcome.text!r} is missing in {lost.sum():,.0f} rows ({by_arm})"
            if policy == "error":
                raise RegadjustError(
                    f"The outcome {found}. If that means nothing happened, pass missing_outcome='zero'; if "
                    "the outcome is unknown, pass missing_outcome='drop'."
                )
            notes.append(f"{found}; they {'count as zero' if policy == 'zero' else 'are left out'}.")
            rows = both(rows, ~missing) if policy == "drop" else rows
            reader = Interpreter(design, rows, missing_is_zero=policy == "zero")
            values = yield from together(map(reader.number, factors))
    return {factor.text: value.first for factor, value in zip(factors, values, strict=True)}, rows, notes


def _check_reference(interpreter: Interpreter, parts: Parts) -> Steps[None]:
    for factor in parts.treatments:
        if factor.function == "C":
            named = yield from interpreter.evaluate(factor.node)
            control = interpreter.design.arms[0]
            if named.reference is not None and named.levels.find(named.reference) != named.levels.find(
                control
            ):
                raise RegadjustError(
                    f"{factor.text} compares with {named.reference!r}, but the control is {control!r}. "
                    f"Pass control={named.reference!r} to Experiment."
                )


def bind_covariates(interpreter: Interpreter, parts: Sequence[Part], gaps: bool) -> Steps[list[Covariate]]:
    factors = list(dict.fromkeys(factor for part in parts for factor in part.factors))
    values = dict(zip(factors, (yield from together(map(interpreter.term, factors))), strict=True))
    _check_size(parts, values, len(interpreter.design.arms))
    gap_of = (yield from _fill(interpreter, values)) if gaps else {}

    covariates: dict[tuple[Role, Expr], Covariate] = {}
    for part in parts:
        if part.role == "offset" and not isinstance(values[part.factors[0]], Numbers):
            raise RegadjustError(f"offset({part.name}) needs numbers, not categories. Write + {part.name}.")
        indicators = [
            Covariate(
                f"missing({factor.text})",
                gap,
                f"missing({factor.text})",
                part.role,
                part.interacted,
                "missing",
                gap,
            )
            for factor in part.factors
            if (gap := gap_of.get(factor))
        ]
        for covariate in (*_columns(part, [values[factor] for factor in part.factors]), *indicators):
            known = covariates.setdefault((part.role, covariate.expr), covariate)
            if part.interacted > known.interacted:
                covariates[part.role, covariate.expr] = known._replace(interacted=True)
    return list(covariates.values())


def _check_size(parts: Sequence[Part], values: dict[Factor, Numbers | Labels], arms: int) -> None:
    widths = {
        factor: len(value.labels if isinstance(value, Labels) else value.parts)
        for factor, value in values.items()
    }
    sizes = [
        math.prod(widths[factor] for factor in part.factors) * (arms - 1 if part.interacted else 1)
        for part in parts
    ]
    if sum(sizes) > MAX_COLUMNS:
        widest = parts[sizes.index(max(sizes))]
        raise RegadjustError(
            f"The formula expands to {sum(sizes):,} columns, {max(sizes):,} of them from {widest.name!r}; "
            f"the limit is {MAX_COLUMNS:,}. Absorb a factor with many levels, as in 'y ~ t + x | store', or "
            "use fewer terms."
        )


def _fill(interpreter: Interpreter, values: dict[Factor, Numbers | Labels]) -> Steps[dict[Factor, Expr]]:
    """Put the pooled mean in each gap, in place, and return the gaps of the factors that have any."""
    numeric = {factor: value for factor, value in values.items() if isinstance(value, Numbers)}
    counts = (
        arm_sums(interpreter.design.block([value.missing], interpreter.rows)) for value in numeric.values()
    )
    means = (
        interpreter.average(f"fill of {factor.text}", list(value.parts.values()), value.missing)
        for factor, value in numeric.items()
    )
    found: list[Any] = yield from together([*counts, *means])
    gaps = {}
    for (factor, value), (counted, _), fills in zip(
        numeric.items(), found, found[len(numeric) :], strict=False
    ):
        if counted.any():
            gaps[factor] = value.missing
            filled = {
                suffix: where(value.missing, fill, part)
                for (suffix, part), fill in zip(value.parts.items(), fills, strict=True)
            }
            values[factor] = Numbers(filled, value.inputs)
            interpreter.notes.append(
                f"{factor.text!r} is missing in {counted.sum():,.0f} rows; they are kept, with its mean "
                "filled in."
            )
    return gaps


def _columns(part: Part, values: Sequence[Numbers | Labels]) -> list[Covariate]:
    """Every product of one column from each factor."""
    choices, reference = [], None
    for factor, value, reduced in zip(part.factors, values, part.reduced, strict=True):
        if isinstance(value, Numbers):
            choices.append([(factor.text + suffix, expr, False) for suffix, expr in value.parts.items()])
            continue
        base = (0 if value.reference is None else value.levels.find(value.reference)) if reduced else None
        names = [f"{factor.text}[{'T.' if reduced else ''}{label}]" for label in value.labels]
        choices.append(
            [(name, equals(value.code, code), True) for code, name in enumerate(names) if code != base]
        )
        reference = names[base] if base is not None and len(values) == 1 else None
    columns = []
    for chosen in product(*choices):
        names, exprs, is_level = map(list, zip(*chosen, strict=True))
        levels = [expr for _, expr, level in chosen if level]
        columns.append(
            Covariate(
                ":".join(names),
                reduce(mul, exprs),
                part.name,
                part.role,
                part.interacted,
                "level" if all(is_level) else "number",
                reduce(mul, levels) if levels else None,
                reference,
            )
        )
    return columns


def _theta(
    interpreter: Interpreter, cuped: Factor | None, covariates: Sequence[Covariate]
) -> Steps[str | tuple[float, ...] | None]:
    if cuped is None or "theta" not in cuped.options:
        return None
    theta = yield from interpreter.evaluate(cuped.options["theta"])
    if isinstance(theta, str) and theta in ("pooled", "control"):
        return theta
    names = [
        covariate.name
        for covariate in covariates
        if covariate.role == "cuped" and covariate.kind != "missing"
    ]
    if hasattr(theta, "keys"):  # the theta of an earlier fit, or a dict
        theta = [theta[name] for name in names if name in theta]
    given = (
        list(theta)
        if isinstance(theta, list | tuple)
        else theta.ravel().tolist()
        if isinstance(theta, np.ndarray)
        else [theta]
    )
    if len(given) != len(names) or not all(
        isinstance(value, int | float | np.number) and abs(value) < 1e300 for value in given
    ):
        raise RegadjustError(
            f"In {cuped.text!r}, theta must be 'pooled', 'control', or one finite number for each of its "
            f"{len(names)} columns: {', '.join(names[:12])}."
        )
    return tuple(map(float, given))
