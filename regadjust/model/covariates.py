"""Terms to columns: dummies, products, and filled gaps with their indicators."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import mul
from typing import Any, Literal, NamedTuple

from regadjust.engines.expr import Expr, equals, where
from regadjust.engines.steps import Steps, together
from regadjust.errors import RegadjustError
from regadjust.formula.syntax import Factor
from regadjust.model.design import arm_sums
from regadjust.model.interpreter import Interpreter
from regadjust.model.terms import Part, Role
from regadjust.model.values import MAX_COLUMNS, Labels, Numbers


class Covariate(NamedTuple):
    name: str
    expr: Expr
    term: str
    role: Role
    interacted: bool
    kind: Literal["number", "level", "missing", "absorbed"]
    support: Expr | None = None  # the rows of its level, where it has one
    reference: str | None = None  # the level that its term leaves out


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
