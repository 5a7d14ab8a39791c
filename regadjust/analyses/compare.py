"""Unadjusted, CUPED, ANCOVA and Lin side by side, or any named formulas."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from regadjust.analyses.effects import effect_cells, effect_header, refused_rows
from regadjust.analyses.fit import (
    Fit,
    assemble,
    fit,
    prepared,
    shared_facts,
    shared_notes,
)
from regadjust.analyses.pictures import Binned, binned, line_charts, method_charts, rho_chart
from regadjust.display.charts import Chart
from regadjust.display.result import Result, Row, frame
from regadjust.display.view import Table, View, number, percent
from regadjust.engines.steps import Steps, attempt, together
from regadjust.errors import RegadjustError
from regadjust.estimation.means import Question
from regadjust.formula.parser import Formula
from regadjust.formula.syntax import quoted
from regadjust.model.design import Design
from regadjust.model.estimators import estimate_of, unadjusted_estimate
from regadjust.model.linear import Linear, solve_model
from regadjust.model.scores import estimate

_APART = 0.5  # standard errors between two estimates at which they no longer agree
_MOST_SLOPES_SHOWN = 12


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """The result of `Experiment.compare`.

    Attributes:
        notes: What was left out or filled in, and the reason for any method that was refused.
    """

    title: str
    notes: tuple[str, ...]
    _fits: dict[str, Fit | None]
    _units: int
    _standard: bool  # the four methods of one formula
    _pooled: bool = False  # CUPED's theta is the pooled one
    _binned: Binned | None = None

    @property
    def fits(self) -> dict[str, Fit]:
        """The `Fit` of each method that was not refused."""
        return {method: one for method, one in self._fits.items() if one is not None}

    @property
    def effects(self) -> pd.DataFrame:
        """The usual columns, after `method`.

        Then `theta` and `beta`, the two-step and one-step slope of a lone covariate; `shrinkage`, pooled
        CUPED's estimate over ANCOVA's; and `worth_units`, the units that an unadjusted test needs for the
        same error.
        """
        return frame(self._rows())

    @property
    def slopes(self) -> pd.DataFrame:
        """`covariate, theta, beta`, then Lin's slope in each arm."""
        return frame(self._slope_rows(), ["covariate", "theta", "beta"])

    @property
    def _first(self) -> Fit:
        return next(iter(self.fits.values()))

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for method, one in self._fits.items():
            theta = list(one._theta.values()) if one else []
            beta = one._coefficients.common_slopes() if one else []
            for row in one.effect_rows() if one else refused_rows(self._first.arms):
                kept = 1 - row["variance_reduction"]
                extra = {
                    "theta": theta[0] if len(theta) == 1 else math.nan,
                    "beta": beta[0] if len(beta) == 1 else math.nan,
                    "shrinkage": math.nan,
                    "worth_units": self._units / kept if kept > 0 else math.nan,
                }
                rows.append({"method": method, **row, **extra})
        if self._standard:
            ancova = {row["arm"]: row["estimate"] for row in rows if row["method"] == "ancova"}
            for row in rows:
                if row["method"] == "cuped" and ancova[row["arm"]]:
                    row["shrinkage"] = row["estimate"] / ancova[row["arm"]]
        return rows

    def _slope_rows(self) -> list[Row]:
        if not self._standard:
            return []
        cuped, ancova, lin = (self._fits[method] for method in ("cuped", "ancova", "lin"))
        columns = {"theta": cuped._theta if cuped else {}, "beta": _slopes_in(ancova, 0)}
        columns |= {f"lin: {arm}": _slopes_in(lin, index) for index, arm in enumerate(self._first.arms)}
        names = dict.fromkeys([*columns["beta"], *columns["theta"]])
        return [
            {"covariate": name} | {key: values.get(name, math.nan) for key, values in columns.items()}
            for name in names
        ]

    def records(self) -> dict[str, Sequence[Row]]:
        return {"effects": self._rows(), "slopes": self._slope_rows()}

    def charts(self) -> list[Chart]:
        first, rows = self._first, self._rows()
        charts = method_charts(rows, first.metric, first._question)
        if self._binned:
            charts += line_charts(self._binned, first.arms, first.metric)
        if self._standard and "ancova" in self.fits:
            charts.append(rho_chart(self.fits["ancova"].effect_rows()[0]["variance_reduction"]))
        return charts

    def view(self) -> View:
        first, rows = self._first, self._rows()
        arms = first.arms[1:]
        labels = ["method"] if len(arms) == 1 else ["arm", "method"]
        cells = [
            [
                *(str(row[label]) for label in labels),
                *effect_cells(row),
                percent(row["variance_reduction"]),
                number(row["worth_units"], 100),
            ]
            for row in sorted(rows, key=lambda row: arms.index(row["arm"]))
        ]
        tables = [
            Table(
                [*labels, *effect_header(first._question), "variance cut", "worth units"], cells, len(labels)
            )
        ]
        if slopes := self._slope_rows():
            header = ["slope of", "theta (CUPED)", "beta (ANCOVA)", *(f"Lin: {arm}" for arm in first.arms)]
            shown = [
                [row["covariate"], *map(number, list(row.values())[1:])]
                for row in slopes[:_MOST_SLOPES_SHOWN]
            ]
            captions = [f"The first {len(shown)} of {len(slopes)} slopes"] * (len(slopes) > len(shown))
            if family := next(filter(None, (one._question.family for one in self.fits.values())), None):
                captions.append(f"Theta is linear; the other slopes are on the {family} model's scale")
            tables.append(Table(header, shown, caption=". ".join(captions)))
        # The headline method is fixed beforehand, never the one with the best-looking result.
        method = next(
            (name for name in ("lin", "ancova") if self._standard and name in self.fits),
            next(iter(self.fits)),
        )
        lead = self.fits[method]
        answer = " ".join(map(lead.sentence, lead.effect_rows()))
        findings = self._explain(rows, method) if self._standard else self._rank(rows)
        formulas = (
            []
            if self._standard
            else [("Formulas", "; ".join(f"{name}: {one.formula}" for name, one in self.fits.items()))]
        )
        facts = [*shared_facts(self.fits), *formulas, ("Headline", f"the first sentence uses {method}")]
        return View(self.title, answer, tables, findings, facts, self.notes)

    def _explain(self, rows: list[dict[str, Any]], headline: str) -> list[str]:
        """Whether the two-step and one-step estimates agree and, if not, why."""
        by_method = {method: [row for row in rows if row["method"] == method] for method in self.fits}
        sentences = []
        if "cuped" in by_method and "ancova" in by_method:
            gap, row = _widest_gap(by_method["cuped"], by_method["ancova"])
            pooled = self._pooled
            factor = f"multiplies the ANCOVA estimate by {row['shrinkage']:.4f}"
            if gap <= _APART:
                shrinks = f" Pooling theta {factor}." if pooled else ""
                sentences.append(
                    f"Two steps (CUPED) and one step (ANCOVA) agree: they are {gap:.2f} standard errors "
                    f"apart.{shrinks}"
                )
            else:
                cause = (
                    "shrinkage: a pooled theta ignores the arms, so covariates that differ between them "
                    f"take a part of the effect. It {factor}"
                    if pooled
                    else "that theta is not the common slope, so CUPED corrects the covariates' "
                    "imbalance by another amount"
                )
                sentences.append(
                    f"Two steps (CUPED) and one step (ANCOVA) disagree by {gap:.1f} standard errors. The "
                    f"cause is {cause}. Prefer the one-step estimate, and check that the covariates were "
                    "measured before treatment."
                )
        if "lin" in by_method and "ancova" in by_method:
            gap, _ = _widest_gap(by_method["lin"], by_method["ancova"])
            slopes = self.fits["lin"].slopes
            advice = ": with unequal slopes, prefer Lin" if gap > _APART or slopes.p_value < 0.05 else ""
            tested = "" if math.isnan(slopes.df[0]) else f"{slopes.sentence()} "
            sentences.append(f"{tested}Lin is {gap:.2f} standard errors from ANCOVA{advice}.")
        if headline != "unadjusted":
            cut = sum(row["variance_reduction"] for row in by_method[headline]) / len(by_method[headline])
            if cut >= 0.02:
                sentences.append(
                    f"Adjustment cuts the variance by {cut:.1%}: these {self._units:,} units are worth "
                    f"{self._units / (1 - cut):,.0f} unadjusted ones."
                )
            elif not math.isnan(cut):
                sentences.append("Adjustment gains little or nothing here.")
        return sentences

    def _rank(self, rows: list[dict[str, Any]]) -> list[str]:
        if len({one.metric for one in self.fits.values()}) > 1:
            return [
                "The formulas have different outcomes, so their effects are not estimates of one quantity."
            ]
        best = min(
            (row for row in rows if row["arm"] == self._first.arms[1] and row["std_error"] > 0),
            key=lambda row: row["std_error"],
            default=None,
        )
        if best is None:
            return []
        return [
            f"The smallest error is that of {best['method']!r} (variance cut: "
            f"{percent(best['variance_reduction'])}). Choose a method by its error or beforehand, never by "
            "its estimate or p-value."
        ]


def _slopes_in(one: Fit | None, arm: int) -> dict[str, float]:
    return (
        {row["covariate"]: row["slope"] for row in one.slopes._rows if row["arm"] == one.arms[arm]}
        if one
        else {}
    )


def _widest_gap(rows: Sequence[Row], others: Sequence[Row]) -> tuple[float, Row]:
    gaps = [
        abs(row["estimate"] - other["estimate"]) / other["std_error"]
        for row, other in zip(rows, others, strict=True)
    ]
    return max(zip(gaps, rows, strict=True), key=lambda pair: pair[0] if pair[0] >= 0 else -1)


def compare_methods(design: Design, formula: Formula, question: Question) -> Steps[Comparison]:
    sample = yield from prepared(design, formula, question)
    model = sample.model
    left, arm = formula.outcome.code, quoted(design.treatment)
    if not model.covariates:
        raise RegadjustError(
            f"compare needs a covariate to adjust for, as in '{left} ~ {arm} + x'. Without one, use fit."
        )
    arm = f"[{formula.took.code} ~ {arm}]" if formula.took else arm
    absorbed = f" | {formula.absorbed.code}" if formula.absorbed else ""
    terms = list(dict.fromkeys(":".join(factor.code for factor in part.factors) for part in model.parts))
    fixed = f"cuped({', '.join(terms)}, theta='pooled')"
    if any(len(part.factors) > 1 for part in model.parts):  # cuped() takes no interaction
        fixed = f"{' + '.join(terms)}, with pooled slopes held fixed"
    two_step = model.recast("cuped"), f"{left} ~ {arm} + {fixed}"
    if model.theta not in (None, "pooled") or model.folds:
        two_step = model, formula.text
    methods = {
        "cuped": two_step,
        "ancova": (model.recast("slope"), f"{left} ~ {arm} + {' + '.join(terms)}"),
        "lin": (model.recast("slope", interacted=True), f"{left} ~ {arm} * ({' + '.join(terms)})"),
    }
    solved = yield from together(attempt(solve_model(sample, one)) for one, _ in methods.values())
    linears = {method: one for method, one in zip(methods, solved, strict=True) if isinstance(one, Linear)}

    def finished(method: str, linear: Linear | RegadjustError) -> Steps[Any]:
        if isinstance(linear, RegadjustError):
            return linear
        glm = question.family and method != "cuped"
        return (
            yield from attempt(
                estimate_of(sample, linear.model, question.family) if glm else estimate(linear)
            )
        )

    steps: list[Steps[Any]] = [
        unadjusted_estimate(sample),
        *map(finished, methods, solved),
        binned({} if question.family else linears),
    ]
    *estimates, bins = yield from together(steps)
    texts = {"unadjusted": f"{left} ~ {arm}"} | {
        method: text if text == formula.text else text + absorbed for method, (_, text) in methods.items()
    }
    linear = replace(question, family=None) if question.family else question
    fits: dict[str, Fit | RegadjustError] = {}
    for (method, text), found in zip(texts.items(), estimates, strict=True):
        try:
            if isinstance(found, RegadjustError):
                raise found
            asked = question if method in ("ancova", "lin") else linear
            fits[method] = assemble(found, estimates[0].means, asked, text)
        except RegadjustError as refusal:
            fits[method] = refusal
    pooled = two_step[0].theta == "pooled" and not two_step[0].folds
    return replace(
        _comparison(formula.text, fits, sample.randomised_units, standard=True), _pooled=pooled, _binned=bins
    )


def compare_formulas(
    design: Design, formulas: Mapping[str, Formula], question: Question
) -> Steps[Comparison]:
    if not formulas:
        raise RegadjustError("compare needs a formula, or a dict of names and formulas.")
    found = yield from together(attempt(fit(design, formula, question)) for formula in formulas.values())
    units = max((one._units for one in found if isinstance(one, Fit)), default=0)
    return _comparison(
        "Comparison of formulas", dict(zip(formulas, found, strict=True)), units, standard=False
    )


def _comparison(
    title: str, found: Mapping[str, Fit | RegadjustError], units: int, *, standard: bool
) -> Comparison:
    fits = {method: one if isinstance(one, Fit) else None for method, one in found.items()}
    return Comparison(title, shared_notes(found), fits, units, standard)
