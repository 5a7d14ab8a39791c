"""A formula bound to a table: its outcome and covariates as lazy columns."""

import ast
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from regadjust.engines.expr import Expr, both, stored
from regadjust.engines.steps import Steps, together
from regadjust.errors import BadData, RegadjustError, require_between, require_whole
from regadjust.formula.parser import Formula
from regadjust.formula.syntax import Factor
from regadjust.model.covariates import Covariate, bind_covariates
from regadjust.model.design import Design, arm_sums
from regadjust.model.folds import MAX_FOLDS, assign_folds
from regadjust.model.history import apply_saved, parts_of
from regadjust.model.interpreter import Interpreter, is_ratio
from regadjust.model.terms import Part, Parts, Role, sort_terms
from regadjust.model.theta import Theta
from regadjust.model.values import Labels, Numbers


class Folds(NamedTuple):
    code: Expr
    size: int


@dataclass(frozen=True)
class Model:
    formula: Formula
    outcomes: dict[str, Expr]
    covariates: tuple[Covariate, ...]
    where: Expr | None
    kind: Literal["mean", "ratio", "quantile", "complier"] = "mean"
    q: float = 0.5
    absorbed: Labels | None = None
    raw_outcomes: dict[str, Expr] | None = None  # a quantile's, once its indicator has taken their place
    theta: str | tuple[float, ...] | None = None  # None is a bare cuped()
    theta_is_saved: bool = False
    folds: Folds | None = None
    lost: tuple[int, ...] = ()  # by arm: rows left out for a missing outcome
    notes: tuple[str, ...] = ()
    state: dict[str, Any] = field(default_factory=dict)
    parts: Sequence[Part] = ()  # the covariates as they were written

    @property
    def target(self) -> Expr:
        """What a learner is to predict: a ratio's numerator."""
        return next(iter(self.outcomes.values()))

    def playing(self, role: Role) -> list[Covariate]:
        return [covariate for covariate in self.covariates if covariate.role == role]

    def as_bound(self) -> "Model":
        """Before a quantile's indicator took the place of its outcome."""
        return replace(self, outcomes=self.raw_outcomes or self.outcomes, raw_outcomes=None)

    def in_one_step(self) -> "Model":
        """With CUPED's covariates as regressors."""
        covariates = tuple(c._replace(role="slope") if c.role == "cuped" else c for c in self.covariates)
        return replace(self, covariates=covariates, theta=None)

    def recast(self, role: Role, *, interacted: bool = False) -> "Model":
        """The same covariates, all in one role."""
        unique = {covariate.expr: covariate for covariate in self.covariates}.values()
        covariates = tuple(covariate._replace(role=role, interacted=interacted) for covariate in unique)
        return replace(self, covariates=covariates, theta="pooled", theta_is_saved=False, folds=None)


def bind(design: Design, formula: Formula, *, gaps: bool) -> Steps[Model]:
    """With `gaps` off, nothing is taken to be missing, which saves the sweeps that count it."""
    parts = sort_terms(design, formula)
    outcomes, rows, lost, notes = yield from _outcomes(design, formula, gaps)
    interpreter = Interpreter(design, rows, outcome=next(iter(outcomes.values())))
    if is_ratio(formula.outcome) and any("cupac(" in factor.text for factor in formula.factors):
        interpreter.outcome = (yield from interpreter.number(formula.outcome)).first  # the linearised ratio
    yield from _check_reference(interpreter, parts)
    options = (yield from interpreter.options(parts.cuped)) if parts.cuped else {}
    theta, folds = options.get("theta"), None
    saved = isinstance(theta, Theta)
    written = [part for part in parts.covariates if not (saved and part.role == "cuped")]
    covariates = yield from bind_covariates(interpreter, written, gaps)
    if parts.cuped and isinstance(theta, Theta):
        written += parts_of(theta)
        columns, theta = yield from apply_saved(interpreter, parts.cuped, theta, gaps)
        covariates += columns
    if parts.cuped and theta is not None and not (isinstance(theta, str) and theta in ("pooled", "control")):
        theta = _given_theta(theta, parts.cuped, covariates)
    if "folds" in options:
        if isinstance(theta, tuple):
            raise RegadjustError(
                "folds= estimates theta, so it cannot go with a given theta=. Keep one of the two."
            )
        count = require_whole("folds", options["folds"], 2, MAX_FOLDS)
        values = [*outcomes.values(), *(covariate.expr for covariate in covariates)]
        theta, folds = theta or "pooled", Folds(stored(assign_folds(design, rows, count, values)), count)
    kind, q = _kind(formula), 0.5
    if kind == "quantile":
        q = require_between(
            "quantile's q", (yield from interpreter.evaluate(_quantile_level(formula.outcome))), 0, 1, 0.95
        )
        if isinstance(theta, tuple) or any(covariate.role == "offset" for covariate in covariates):
            raise RegadjustError(
                "A quantile has no use for a fixed slope. Write + x, or cuped(x) with no theta=."
            )
    absorbed = (yield from interpreter.categories(formula.absorbed)) if formula.absorbed else None
    notes = list(dict.fromkeys([*notes, *interpreter.notes, *(absorbed.levels.notes if absorbed else ())]))
    return Model(
        formula=formula,
        outcomes=outcomes,
        covariates=tuple(covariates),
        where=rows,
        kind=kind,
        q=q,
        absorbed=absorbed,
        theta=theta,
        theta_is_saved=saved,
        folds=folds,
        lost=lost,
        notes=tuple(notes),
        state=interpreter.state,
        parts=written,
    )


def _kind(formula: Formula) -> Literal["mean", "ratio", "quantile", "complier"]:
    special = is_ratio(formula.outcome) or formula.outcome.function == "quantile"
    if special and formula.took:
        raise RegadjustError(
            "A complier effect needs a plain outcome, not a ratio or a quantile. Use one or the other."
        )
    return (
        "complier"
        if formula.took
        else "ratio"
        if is_ratio(formula.outcome)
        else "quantile"
        if special
        else "mean"
    )


def _quantile_level(call: Factor) -> ast.expr:
    given = [*(argument.node for argument in call.arguments[1:]), *call.options.values()]
    if not call.arguments or len(given) != 1 or set(call.options) - {"q"}:
        raise RegadjustError(f"{call.text!r} has the wrong arguments. Write quantile(y, 0.95).")
    return given[0]


def _read_outcomes(reader: Interpreter, formula: Formula) -> Steps[dict[str, Numbers]]:
    outcome, kind = formula.outcome, _kind(formula)
    if kind == "ratio":
        values = yield from reader.ratio_parts(outcome)
        factors = (outcome if outcome.function == "ratio" else outcome.arguments[0]).arguments
    else:
        if kind == "quantile":
            _quantile_level(outcome)
        factors = outcome.arguments[:1] if kind == "quantile" else [outcome, *filter(None, [formula.took])]
        values = yield from together(map(reader.number, factors))
    if len(set(factors)) < len(factors):
        raise RegadjustError(f"{factors[0].text!r} is divided by itself. Name two different columns.")
    return {factor.text: value for factor, value in zip(factors, values, strict=True)}


def _outcomes(
    design: Design, formula: Formula, gaps: bool
) -> Steps[tuple[dict[str, Expr], Expr | None, tuple[int, ...], list[str]]]:
    policy, rows, notes = design.declared.missing_outcome, design.where, []
    values = yield from _read_outcomes(Interpreter(design, rows), formula)
    dropped: tuple[int, ...] = ()
    if gaps:
        missing = reduce(or_, [value.missing for value in values.values()])
        lost = (yield from arm_sums(design.block([missing], rows)))[0][:, 0]
        if lost.any():
            by_arm = ", ".join(
                f"{count:,.0f} in arm {arm}" for arm, count in zip(design.arms, lost, strict=True)
            )
            found = f"{' or '.join(map(repr, values))} is missing in {lost.sum():,.0f} rows ({by_arm})"
            if policy == "error":
                raise BadData(
                    f"The outcome {found}. If that means nothing happened, pass missing_outcome='zero'; if "
                    "the outcome is unknown, pass missing_outcome='drop'."
                )
            notes.append(f"{found}; they {'count as zero' if policy == 'zero' else 'are left out'}.")
            if policy == "drop":
                rows, dropped = both(rows, ~missing), tuple(map(int, lost))
            reader = Interpreter(design, rows, missing_is_zero=policy == "zero")
            values = yield from _read_outcomes(reader, formula)
    return {name: value.first for name, value in values.items()}, rows, dropped, notes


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


def _given_theta(theta: Any, cuped: Factor, covariates: Sequence[Covariate]) -> tuple[float, ...]:
    names = [c.name for c in covariates if c.role == "cuped" and c.kind != "missing"]
    if hasattr(theta, "keys"):  # the theta of an earlier fit, or a dict
        theta = [theta[name] for name in names if name in theta]
    given = theta.ravel().tolist() if isinstance(theta, np.ndarray) else theta
    given = given if isinstance(given, list | tuple) else [given]
    finite = [
        value for value in given if isinstance(value, numbers.Real) and -1e150 < cast(float, value) < 1e150
    ]
    if not len(finite) == len(given) == len(names):
        raise RegadjustError(
            f"In {cuped.text!r}, theta must be 'pooled', 'control', a saved Theta, or one finite number for "
            f"each of its {len(names)} columns: {', '.join(names[:12])}."
        )
    return tuple(map(float, finite))
