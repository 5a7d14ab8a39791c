"""One formula's fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from regadjust.analyses.coefficients import Coefficients, Slopes
from regadjust.analyses.effects import effect_cells, effect_header, forest, lift_interval, verdict
from regadjust.data.labels import label_text
from regadjust.display.charts import Chart
from regadjust.display.result import Result, Row, frame
from regadjust.display.view import Table, View, number, percent
from regadjust.engines.steps import Steps, attempt, together
from regadjust.errors import RegadjustError, listed
from regadjust.estimation.differences import raw_means
from regadjust.estimation.heterogeneity import shares_differ
from regadjust.estimation.means import ArmMeans, Question
from regadjust.formula.parser import Formula
from regadjust.model.design import Design
from regadjust.model.diagnostics import free_checks
from regadjust.model.estimators import estimate_of, point_estimate, unadjusted_estimate
from regadjust.model.grouping import units_by_level
from regadjust.model.metrics import effective_units, metric_means
from regadjust.model.sample import Sample, prepare
from regadjust.model.scores import Estimate
from regadjust.model.values import Labels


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
    _kind: str
    _question: Question
    _means: ArmMeans
    _unadjusted: ArmMeans
    _rows: tuple[int, ...]
    _units_per_arm: tuple[int, ...]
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
        return pd.DataFrame(
            self._means.levels(self._question.target)[1], index=list(self.arms), columns=list(self.arms)
        )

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
        keys, wanted = list(map(label_text, self.arms)), [label_text(a), label_text(b)]
        if wanted[0] == wanted[1] or not set(wanted) <= set(keys):
            raise RegadjustError(
                f"contrast({a!r}, {b!r}) needs two different arms from {listed(self.arms, 50)}."
            )
        return frame([self._effect(*map(keys.index, wanted))])

    def effect_rows(self) -> list[dict[str, Any]]:
        return [self._effect(arm, 0) for arm in range(1, len(self.arms))]

    def sentence(self, row: Row, question: Question | None = None, name: str = "interval") -> str:
        metric = self.metric + " among compliers" * (self._kind == "complier")
        return verdict(row, metric, self.arms[0], question or self._question, name)

    def _effect(self, a: int, b: int) -> dict[str, Any]:
        row = self._means.effect(a, b, self._question)
        before = self._unadjusted.variance(a, b, self._question.target)
        reduction = 1 - self._means.variance(a, b, self._question.target) / before if before > 0 else math.nan
        return {"arm": self.arms[a], **row, "variance_reduction": reduction}

    def _mean_rows(self) -> list[Row]:
        means, covariance = self._means.levels(self._question.target)
        errors = np.sqrt(covariance.diagonal().clip(0))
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

    def charts(self) -> list[Chart]:
        return [
            forest(
                f"Effect against arm {self.arms[0]}",
                f"effect on {self.metric}",
                self.effect_rows(),
                "arm",
                self._question,
            )
        ]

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
            ["arm", "rows", "mean" if self._kind == "complier" else self._kind, "std error"],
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
        answer = " ".join(map(self.sentence, rows))
        return View(self.formula, answer, [effects, means], findings, self._facts, self.notes)


def fit(design: Design, formula: Formula, question: Question) -> Steps[Fit]:
    return (yield from fit_sample((yield from prepared(design, formula, question)), question))[0]


def prepared(design: Design, formula: Formula, question: Question) -> Steps[Sample]:
    dummies_for = question.family and f"family={question.family!r}"
    sample = yield from prepare(design, formula, question.se, dummies_for=dummies_for)
    return replace(sample, allow_for_skew=question.se is None)


def fit_sample(sample: Sample, question: Question) -> Steps[tuple[Fit, Estimate]]:
    model = sample.model
    if not model.covariates and not model.absorbed:
        adjusted = yield from estimate_of(sample, model, question.family)
        unadjusted = adjusted.means
    elif sample.is_plain and not model.absorbed:
        adjusted = yield from estimate_of(sample, model, question.family)
        raw = raw_means(sample.moments, sample.maps(list(model.outcomes.values())), sample.se)
        unadjusted = metric_means(sample, raw, (yield from effective_units(sample)))
    else:
        adjusted, yardstick = yield from together(
            [
                estimate_of(sample, model, question.family),
                unadjusted_estimate(replace(sample, allow_for_skew=False)),
            ]
        )
        unadjusted = yardstick.means
    result = assemble(adjusted, unadjusted, question, model.formula.text)
    if model.theta is None and model.playing("cuped"):
        yield from _refuse_shrinkage(adjusted)
    if model.theta_is_saved:
        result = yield from _with_share_kept(result, sample)
    if model.absorbed and not (sample.design.strata and sample.design.strata.source == model.absorbed.source):
        result = yield from _with_share_warning(result, sample, model.absorbed)
    return result, adjusted


def _with_share_warning(result: Fit, sample: Sample, factor: Labels) -> Steps[Fit]:
    if sample.level is None or sample.clustering or sample.design.strata:
        units = yield from units_by_level(sample.design, sample.model.where, factor)
    else:
        units = sample.by_arm(sample.moments.count)
    if not shares_differ(units):
        return result
    note = (
        f"The arms' shares differ by {factor.name!r}, so this effect weights its levels by more than their "
        f"size. For the average effect, declare strata={factor.name!r}."
    )
    return replace(result, notes=(*result.notes, note))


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
    elif round(kept, 2) > 1:
        note = f"The saved theta gave {kept:.0%} of the variance reduction that slopes fitted here would."
    else:
        note = f"The saved theta kept {kept:.0%} of the best available variance reduction."
    return replace(result, reduction_kept=kept, notes=(*result.notes, note))


def _refuse_shrinkage(cuped: Estimate) -> Steps[None]:
    """Pooled theta takes chance imbalance for a slope, and so takes away a part of any real effect."""
    sample, model = cuped.linear.sample, cuped.linear.model
    ancova = yield from point_estimate(sample, model.in_one_step())
    moved = max(
        abs(ancova.estimate(arm, 0) - cuped.means.estimate(arm, 0)) / math.sqrt(variance)
        if (variance := cuped.means.variance(arm, 0, "population")) > 0
        else 0
        for arm in range(1, ancova.arms)
    )
    if moved > 0.5:
        inside = " + ".join(dict.fromkeys(c.term for c in model.playing("cuped") if c.kind != "missing"))
        raise RegadjustError(
            f"Pooled theta would shrink this estimate by {moved:.1f} standard errors: the covariates differ "
            "between the arms, by chance or because they were measured after treatment. Use ANCOVA (+ "
            f"{inside}) or cuped(..., folds=5), or insist with cuped(..., theta='pooled')."
        )


def assemble(adjusted: Estimate, unadjusted: ArmMeans, question: Question, text: str) -> Fit:
    linear, means = adjusted.linear, adjusted.means
    sample, model, design = linear.sample, linear.model, linear.sample.design
    metric = model.formula.outcome.text
    notes = [*design.notes, *model.notes, *sample.grouping.notes, *linear.notes]
    notes += [note for finding in free_checks(sample) for note in finding.notes]
    untestable = [arm for arm in range(1, means.arms) if not means.variance(arm, 0, question.target) > 0]
    if untestable and means.may_be_exact:
        notes.append(
            "The quantile lies deep inside a run of tied values, so it shows no sampling error. Another "
            "quantile may say more."
        )
        untestable = []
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
    if model.kind == "complier":
        if any(
            math.isinf(row["conf_low"]) and math.isinf(row["conf_high"])
            for row in (means.effect(arm, 0, question) for arm in range(1, means.arms))
        ):
            notes.append(
                "Take-up is not clearly different between the arms, so the data put no bound on the "
                "complier effect."
            )
    elif not means.value[0] > question.critical(means.df[0, 1:].min()) * math.sqrt(means.population[0, 0]):
        notes.append(
            "Lift is left out: the control mean is not clearly above zero, so a share of it means nothing."
        )
    elif model.kind == "mean" and model.formula.outcome.function in ("log", "np.log"):
        notes.append(
            "Lift is a share of the mean logarithm. The geometric mean changes by a share of exp(effect) - 1."
        )
    cuped = model.playing("cuped")
    theta = {
        covariate.name if len(model.outcomes) == 1 else f"{outcome} ~ {covariate.name}": value
        for outcome, values in zip(model.outcomes, linear.theta.tolist(), strict=True)
        for covariate, value in zip(cuped, values, strict=True)
    }
    if isinstance(model.theta, tuple) and cuped:
        theta = dict(zip((c.name for c in cuped if c.kind != "missing"), model.theta, strict=True))
    return Fit(
        text,
        metric,
        tuple(design.arms),
        sample.se,
        tuple(notes),
        model.kind,
        question,
        replace(means, influence=None) if means.influence else means,
        replace(unadjusted, influence=None) if unadjusted.influence else unadjusted,
        tuple(sample.rows_per_arm.tolist()),
        tuple(
            (
                sample.clustering.per_arm
                if sample.clustering and sample.clustering.nested
                else sample.rows_per_arm
            ).tolist()
        ),
        sample.randomised_units,
        Coefficients.of(adjusted),
        theta,
        facts(sample, question, any(any(means.leans(arm, 0)[0]) for arm in range(1, means.arms))),
    )


def facts(sample: Sample, question: Question, skewed: bool = False) -> tuple[tuple[str, str], ...]:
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
    errors = sample.se + (f", {clustering.size:,} clusters of {clustering.name}" if clustering else "")
    if sample.se.endswith("2"):
        errors += ", Satterthwaite degrees of freedom"
    if skewed:
        errors += "; the interval is stretched for a skewed outcome"
    if question.alternative != "two-sided" or question.margin:
        side = {"greater": "above", "less": "below"}.get(question.alternative, "other than")
        errors += f"; the test is for an effect {side} {question.margin:g}"
    model, metric = sample.model, sample.model.formula.outcome.text
    last = list(model.outcomes)[-1]
    what = {
        "mean": f"the average effect per row on {metric}",
        "ratio": f"the difference in the ratio of sums {metric}",
        "quantile": f"the difference in the marginal {metric}",
        "complier": f"the effect of {last} on {metric} among compliers, if the arm acts only through it",
    }[model.kind]
    what += f", against arm {design.arms[0]}, {among}"
    if question.family:
        what += f", by averaging a {question.family} model's predictions"
    if design.strata:
        what += f"; strata of {design.strata.name} are weighted by their size"
    if design.weight:
        rows += (
            "; weighted, they are worth "
            f"{sample.moments.total_weight**2 / sample.moments.squared_weight:,.0f} (Kish's effective n)"
        )
    return ("Estimates", what), ("Rows", rows), ("Errors", errors)


def shared_notes(found: Mapping[Any, Fit | RegadjustError]) -> tuple[str, ...]:
    """The notes of many fits, each once and with the fits that it concerns. Raises if all were refused."""
    if not any(isinstance(one, Fit) for one in found.values()):
        raise next(iter(found.values()))  # type: ignore[misc]
    owners: dict[str, list[str]] = {}
    for name, one in found.items():
        for note in one.notes if isinstance(one, Fit) else [f"Refused. {one}"]:
            owners.setdefault(note, []).append(str(name))
    fitted = sum(isinstance(one, Fit) for one in found.values())
    return tuple(
        note if len(names) == fitted and not note.startswith("Refused") else f"{', '.join(names)}: {note}"
        for note, names in owners.items()
    )


def shared_facts(fits: Mapping[str, Fit]) -> list[tuple[str, str]]:
    """The first fit's facts, with the fullest account of errors and a word if another's rows differ."""
    (name, first), facts = next(iter(fits.items())), [dict(one._facts) for one in fits.values()]
    shown = dict(first._facts) | {"Errors": max((one["Errors"] for one in facts), key=len)}
    if any(one["Rows"] != shown["Rows"] for one in facts):
        shown["Rows"] += f" for {name}; others differ"
    return list(shown.items())
