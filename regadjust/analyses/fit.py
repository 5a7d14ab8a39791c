"""One formula's fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from regadjust.analyses.coefficients import Coefficients, Slopes
from regadjust.analyses.effects import effect_cells, effect_header, lift_interval, verdict
from regadjust.analyses.result import Result, Row, frame
from regadjust.arrays import Array
from regadjust.data.labels import label_key
from regadjust.display.view import Table, View, number, percent
from regadjust.engines.steps import Steps, attempt, together
from regadjust.errors import RegadjustError, listed
from regadjust.estimation.means import ArmMeans, Question
from regadjust.estimation.sandwich import raw_means
from regadjust.formula.parser import Formula
from regadjust.model.binding import Model
from regadjust.model.design import Design
from regadjust.model.linear import solve_model
from regadjust.model.sample import Sample, prepare
from regadjust.model.scores import Estimate, estimate


@dataclass(frozen=True, repr=False)
class Fit(Result):
    """The result of `Experiment.fit`.

    Attributes:
        formula: The formula, as typed.
        metric: Its left side.
        arms: The arms, control first.
        se: The error type.
        notes: What was left out, filled in, merged or dropped, and any failed check.
        reduction_kept: With a saved theta, its variance reduction over that of slopes fitted on this data.
    """

    formula: str
    metric: str
    arms: tuple[Any, ...]
    se: str
    notes: tuple[str, ...]
    _question: Question
    _means: ArmMeans
    _unadjusted: ArmMeans
    _rows: tuple[int, ...]
    _units: int
    _coefficients: Coefficients
    _theta: dict[str, float]
    _facts: tuple[tuple[str, str], ...]
    reduction_kept: float = math.nan

    @property
    def effects(self) -> pd.DataFrame:
        """One row for each arm but the control."""
        return frame(self.effect_rows())

    @property
    def means(self) -> pd.DataFrame:
        """`arm, n, mean, std_error`: each arm's adjusted mean."""
        return frame(self._mean_rows())

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariance of the adjusted arm means, under the fit's target."""
        return pd.DataFrame(self._covariance(), index=list(self.arms), columns=list(self.arms))

    @property
    def coefficients(self) -> pd.DataFrame:
        """`term, estimate, std_error`. Covariates are centred inside interactions with the treatment."""
        return frame(self._coefficients.rows())

    @cached_property
    def slopes(self) -> Slopes:
        """Each arm's slopes (`.table`), and the test that they are parallel (`.p_value`)."""
        return self._coefficients.by_arm(self.arms)

    @property
    def theta(self) -> pd.Series:
        """The fixed slope of each column in `cuped()`; empty without one."""
        return pd.Series(self._theta, name="theta", dtype=float)

    def contrast(self, a: Any, b: Any) -> pd.DataFrame:
        """Arm `a` less arm `b`, as one row like those of `effects`. The lift is over `b`."""
        keys = [str(label_key(arm)).casefold() for arm in self.arms]
        wanted = [str(label_key(arm)).casefold() for arm in (a, b)]
        if wanted[0] == wanted[1] or not set(wanted) <= set(keys):
            raise RegadjustError(
                f"contrast({a!r}, {b!r}) needs two different arms from {listed(self.arms, 50)}."
            )
        return frame([self._effect(*map(keys.index, wanted))])

    def effect_rows(self) -> list[dict[str, Any]]:
        return [self._effect(arm, 0) for arm in range(1, len(self.arms))]

    def _effect(self, a: int, b: int) -> dict[str, Any]:
        row = self._means.effect(a, b, self._question)
        before = self._unadjusted.variance(a, b, self._question.target)
        reduction = 1 - self._means.variance(a, b, self._question.target) / before if before > 0 else math.nan
        return {"arm": self.arms[a], **row, "variance_reduction": reduction}

    def _covariance(self) -> Array:
        levels = self._means.to_levels
        return np.asarray(levels @ self._means.covariance(self._question.target) @ levels.T)

    def _mean_rows(self) -> list[Row]:
        means, errors = (
            self._means.to_levels @ self._means.value,
            np.sqrt(self._covariance().diagonal().clip(0)),
        )
        return [
            {"arm": arm, "n": n, "mean": mean, "std_error": error}
            for arm, n, mean, error in zip(
                self.arms, self._rows, means.tolist(), errors.tolist(), strict=True
            )
        ]

    def records(self) -> dict[str, Sequence[Row]]:
        return {
            "effects": self.effect_rows(),
            "means": self._mean_rows(),
            "coefficients": self._coefficients.rows(),
            "theta": [{"covariate": name, "theta": value} for name, value in self._theta.items()],
            **self.slopes.records(),
        }

    def view(self) -> View:
        rows = self.effect_rows()
        effects = Table(
            ["arm", *effect_header(self._question), "lift interval", "variance cut"],
            [
                [str(row["arm"]), *effect_cells(row), lift_interval(row), percent(row["variance_reduction"])]
                for row in rows
            ],
        )
        means = Table(
            ["arm", "rows", "mean", "std error"],
            [
                [
                    str(r["arm"]),
                    f"{r['n']:,}",
                    *(number(r[c], rows[0]["std_error"]) for c in ("mean", "std_error")),
                ]
                for r in self._mean_rows()
            ],
        )
        findings = [] if math.isnan(self.slopes.df[0]) else [self.slopes.sentence()]
        answer = " ".join(verdict(row, self.metric, self.arms[0], self._question) for row in rows)
        return View(self.formula, answer, [effects, means], findings, self._facts, self.notes)


def fit(design: Design, formula: Formula, se: str | None, question: Question) -> Steps[Fit]:
    sample = yield from prepare(design, formula, se)
    adjusted, unadjusted = yield from with_yardstick(sample)
    result = assemble(adjusted, unadjusted, question)
    if sample.model.theta is None and sample.model.playing("cuped"):
        yield from _refuse_shrinkage(adjusted)
    if sample.model.theta_is_saved:
        result = yield from _with_share_kept(result, sample)
    return result


def estimate_of(sample: Sample, model: Model) -> Steps[Estimate]:
    return (yield from estimate((yield from solve_model(sample, model))))


def unadjusted_estimate(sample: Sample) -> Steps[Estimate]:
    return (yield from estimate_of(sample, replace(sample.model, covariates=())))


def with_yardstick(sample: Sample) -> Steps[tuple[Estimate, ArmMeans]]:
    """The model's estimate, and the unadjusted means that its variance reduction is measured against."""
    if sample.model.covariates and not sample.is_plain:
        adjusted, unadjusted = yield from together(
            [estimate_of(sample, sample.model), unadjusted_estimate(sample)]
        )
        return adjusted, unadjusted.means
    adjusted = yield from estimate_of(sample, sample.model)
    if not sample.model.covariates:
        return adjusted, adjusted.means
    return adjusted, raw_means(sample.moments, adjusted.linear.regression.outcome, sample.se)


def _with_share_kept(result: Fit, sample: Sample) -> Steps[Fit]:
    """How a saved theta does against slopes fitted here, both measured from the formula without them."""
    without = replace(sample.model, covariates=tuple(c for c in sample.model.covariates if c.role != "cuped"))
    bounds = yield from together(
        attempt(estimate_of(sample, model)) for model in (without, sample.model.in_one_step())
    )
    means = [*(bound.means for bound in bounds if isinstance(bound, Estimate)), result._means]
    if len(means) < 3:
        return result
    none, best, saved = (
        sum(one.variance(arm, 0, result._question.target) for arm in range(1, one.arms)) for one in means
    )
    kept = (none - saved) / (none - best) if best < none else math.nan
    if saved > none:
        note = (
            f"The saved theta adds {saved / none - 1:.0%} to the variance here. Learn it again, or use "
            "ANCOVA."
        )
    elif math.isnan(kept):
        note = "The saved theta's covariates offer no variance reduction here."
    else:
        note = f"The saved theta kept {kept:.0%} of the best available variance reduction."
    return replace(result, reduction_kept=kept, notes=(*result.notes, note))


def _refuse_shrinkage(cuped: Estimate) -> Steps[None]:
    """Pooled theta takes chance imbalance for a slope, and so takes away a part of any real effect."""
    sample, model = cuped.linear.sample, cuped.linear.model
    ancova = (yield from solve_model(sample, model.in_one_step())).regression.means
    errors = np.sqrt(cuped.means.population.diagonal()).reshape(ancova.shape)
    moved = np.nan_to_num(np.abs(ancova - cuped.linear.regression.means) / errors, posinf=0)[:, 1:].max()
    if moved > 0.5:
        inside = " + ".join(dict.fromkeys(c.term for c in model.playing("cuped") if c.kind != "missing"))
        raise RegadjustError(
            f"Pooled theta would shrink this estimate by {moved:.1f} standard errors: the covariates differ "
            "between the arms, by chance or because they were measured after treatment. Use ANCOVA (+ "
            f"{inside}) or cuped(..., folds=5), or insist with cuped(..., theta='pooled')."
        )


def assemble(adjusted: Estimate, unadjusted: ArmMeans, question: Question) -> Fit:
    linear, means = adjusted.linear, adjusted.means
    sample, model, design = linear.sample, linear.model, linear.sample.design
    metric = model.formula.outcome.text
    notes = [*design.notes, *model.notes, *linear.notes]
    untestable = [arm for arm in range(1, means.arms) if not means.variance(arm, 0, question.target) > 0]
    if len(untestable) == means.arms - 1:
        flat = not unadjusted.population.any()
        raise RegadjustError(
            f"{metric!r} does not vary within the arms, so no error can be estimated. Check the column."
            if flat
            else f"The covariates determine {metric!r} exactly, which leaves no error. Take out any that "
            "is computed from it."
        )
    if untestable:
        notes.append(
            f"{metric!r} varies in neither the control nor "
            f"{listed(design.arms[arm] for arm in untestable)}, so there is no test."
        )
    if not means.value[0] > question.critical(means.df[0, 1:].min()) * math.sqrt(means.population[0, 0]):
        notes.append(
            "Lift is left out: the control mean is not clearly above zero, so a share of it means nothing."
        )
    cuped = model.playing("cuped")
    theta = {
        covariate.name if len(model.outcomes) == 1 else f"{outcome} ~ {covariate.name}": value
        for outcome, values in zip(model.outcomes, linear.theta.tolist(), strict=True)
        for covariate, value in zip(cuped, values, strict=True)
        if covariate.kind != "missing" or not isinstance(model.theta, tuple)
    }
    return Fit(
        model.formula.text,
        metric,
        tuple(design.arms),
        sample.se,
        tuple(notes),
        question,
        means,
        unadjusted,
        tuple(sample.rows_per_arm.tolist()),
        sample.units,
        Coefficients.of(adjusted),
        theta,
        facts(sample, question),
    )


def facts(sample: Sample, question: Question) -> tuple[tuple[str, str], ...]:
    """What is estimated, on which rows, and with which errors."""
    design, clustering = sample.design, sample.clustering
    among = (
        "in the population that the sample was drawn from"
        if question.target == "population"
        else "in this sample"
    )
    rows = ", ".join(
        f"{n:,} in arm {arm}" for arm, n in zip(design.arms, sample.rows_per_arm.tolist(), strict=True)
    )
    errors = sample.se + (f", {clustering.count:,} clusters of {clustering.name}" if clustering else "")
    if sample.se.endswith("2"):
        errors += ", Satterthwaite degrees of freedom"
    if question.alternative != "two-sided" or question.margin:
        side = {"greater": "above", "less": "below"}.get(question.alternative, "other than")
        errors += f"; the test is for an effect {side} {question.margin:g}"
    return (
        (
            "Estimates",
            f"the average effect per row on {sample.model.formula.outcome.text}, against arm "
            f"{design.arms[0]}, {among}",
        ),
        ("Rows", rows),
        ("Errors", errors),
    )
