"""Which covariate to add next. The arms are partialled out, so no treatment effect is seen or selected on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from scipy import special

from regadjust.display.charts import Chart, Mark
from regadjust.display.result import Result, Row, frame
from regadjust.display.view import Table, View, percent
from regadjust.engines.steps import Steps, attempt, together
from regadjust.errors import RegadjustError
from regadjust.estimation.selection import Gains
from regadjust.formula.parser import Formula, parse_terms
from regadjust.model.balance import imbalance
from regadjust.model.covariates import Covariate, bind_covariates
from regadjust.model.design import Design
from regadjust.model.interpreter import Interpreter
from regadjust.model.linear import solve_model
from regadjust.model.measure import NotFinite
from regadjust.model.sample import Sample, prepare
from regadjust.model.scatter import unit_scatter
from regadjust.model.terms import Part, columns_in
from regadjust.model.values import MAX_COLUMNS, MISSING_LEVEL

_LEAST_GAIN = 0.005
_FALSE_FLAGS = 0.001  # the chance that any sound candidate is flagged


@dataclass(frozen=True, repr=False)
class Screen(Result):
    """The result of `Experiment.screen`.

    Attributes:
        formula: The formula that the candidates were added to.
        suggested: That formula with the candidates that forward selection chose.
        variance_reduction: What the suggested formula gains over `formula`.
    """

    formula: str
    suggested: str
    variance_reduction: float
    notes: tuple[str, ...]
    _rows: tuple[Row, ...]

    @property
    def table(self) -> pd.DataFrame:
        """`covariate, variance_reduction, missing, imbalance_p, post_treatment, selected`, best first."""
        return frame(self._rows)

    def records(self) -> dict[str, Sequence[Row]]:
        return {
            "table": self._rows,
            "suggested": [{"formula": self.suggested, "variance_reduction": self.variance_reduction}],
        }

    def charts(self) -> list[Chart]:
        rows = [row for row in self._rows if not math.isnan(row["variance_reduction"])][:25]
        kinds = {
            "not chosen": (False, False),
            "suggested": (True, False),
            "probably post-treatment": (False, True),
        }
        marks = []
        for series, (label, kind) in enumerate(kinds.items()):
            if own := [y for y, row in enumerate(rows) if (row["selected"], row["post_treatment"]) == kind]:
                marks.append(Mark("bars", [rows[y]["variance_reduction"] for y in own], own, series, label))
        caption = "The variance that each candidate would remove on its own."
        return [
            Chart(
                "What each candidate buys",
                "further variance reduction",
                marks,
                rows=[row["covariate"] for row in rows],
                x_rule=0,
                percent="x",
                caption=caption,
            )
        ]

    def view(self) -> View:
        def advice(row: Row) -> str:
            if row["post_treatment"]:
                return "leave out: probably post-treatment"
            return "add" if row["selected"] else "refused" if math.isnan(row["variance_reduction"]) else ""

        cells = [
            [row["covariate"], advice(row), percent(row["variance_reduction"]), percent(row["missing"])]
            for row in self._rows
        ]
        answer = (
            f"Suggested: {self.suggested} (a further {percent(self.variance_reduction)} off the variance)."
            if self.suggested != self.formula
            else "No candidate is worth adding."
        )
        method = [
            (
                "Estimates",
                "each candidate's further variance reduction, corrected for the slopes that it fits",
            ),
            (
                "Flags",
                "a candidate that differs between the arms far beyond chance; passing does not prove that "
                "it came first",
            ),
        ]
        table = Table(["candidate", "advice", "variance cut", "missing"], cells, 2)
        return View(f"Candidates for {self.formula}", answer, [table], (), method, self.notes)


def screen(design: Design, formula: Formula, candidates: Sequence[str]) -> Steps[Screen]:
    if formula.took or formula.outcome.function == "quantile":
        raise RegadjustError(
            "screen works on means and ratios. Screen the plain outcome, then reuse its covariates."
        )
    base = yield from prepare(design, formula, None)
    found = dict(
        zip(
            candidates,
            (yield from together(attempt(_bind(base, text, gaps=False)) for text in candidates)),
            strict=True,
        )
    )
    filled: list[str] = []
    while True:
        bound = {text: columns for text, columns in found.items() if isinstance(columns, list)}
        if not bound:
            raise next(iter(found.values()))  # type: ignore[misc]
        if (size := sum(map(len, bound.values()))) > MAX_COLUMNS:
            raise RegadjustError(
                f"The candidates expand to {size:,} columns; the limit is {MAX_COLUMNS:,}. Screen them in "
                "batches."
            )
        try:
            sample = yield from base.with_columns([c.expr for columns in bound.values() for c in columns])
            break
        except NotFinite as fault:
            spoilt = [
                text for text, columns in bound.items() if any(c.expr in fault.columns for c in columns)
            ]
            gappy = [text for text in spoilt if text not in filled]
            found |= dict.fromkeys(
                spoilt, RegadjustError("It has infinite or undefined values. Correct those rows.")
            )
            found |= zip(
                gappy,
                (yield from together(attempt(_bind(base, text, gaps=True)) for text in gappy)),
                strict=True,
            )
            filled += gappy

    linear = yield from solve_model(sample, sample.model)
    maps = {text: sample.maps([c.expr for c in columns]) for text, columns in bound.items()}
    gains = Gains.of(linear.regression, sample.linearisation, list(maps.values()))
    if (units := sample.randomised_units) < sample.moments.n:
        gains = replace(
            gains,
            judging=(yield from unit_scatter(sample, gains.residual, gains.by_level)).sum(0),
            units=units,
        )
    p_values = yield from imbalance(sample, [[c.expr for c in columns] for columns in bound.values()])
    flagged = [p * len(maps) < _FALSE_FLAGS for p in p_values]
    chosen = _forward(gains, [index for index, flag in enumerate(flagged) if not flag])

    means = sample.moments.grand_mean + sample.moments.shift
    rows = []
    for index, (text, columns) in enumerate(bound.items()):
        gaps = [
            means[sample.position[c.expr]]
            for c in columns
            if c.kind == "missing" or c.name.endswith(f"{MISSING_LEVEL}]")
        ]
        rows.append(
            _row(
                text,
                gains.reduction([index]),
                float(max(gaps, default=0)),
                p_values[index],
                flagged[index],
                index in chosen,
            )
        )
    rows.sort(key=lambda row: -row["variance_reduction"])
    refused = {text: reason for text, reason in found.items() if text not in bound}
    rows += [_row(text, math.nan, math.nan, math.nan, False, False) for text in refused]
    notes = (
        *design.notes,
        *base.model.notes,
        *(f"{text}: Refused. {reason}" for text, reason in refused.items()),
    )
    suggested = formula.with_terms([list(bound)[index] for index in chosen])
    return Screen(formula.text, suggested, gains.reduction(chosen), notes, tuple(rows))


def _row(*values: Any) -> Row:
    return dict(
        zip(
            ("covariate", "variance_reduction", "missing", "imbalance_p", "post_treatment", "selected"),
            values,
            strict=True,
        )
    )


def _bind(base: Sample, text: str, *, gaps: bool) -> Steps[list[Covariate]]:
    design, terms = base.design, parse_terms(text)
    read = columns_in(design, [factor for term in terms for factor in term])
    if (
        not terms
        or design.treatment in read
        or set(read) & set(columns_in(design, [base.model.formula.outcome]))
    ):
        raise RegadjustError(
            "A candidate is a covariate term, made from neither the treatment nor the outcome."
        )
    parts = [Part(term, "slope", False, (len(term) == 1,) * len(term)) for term in terms]
    interpreter = Interpreter(design, base.model.where, outcome=base.model.target)
    return (yield from bind_covariates(interpreter, parts, gaps))


def _forward(gains: Gains, eligible: list[int]) -> list[int]:
    """Add the best candidate while it gains 0.5% and more than the best of so many useless ones would."""
    chosen: list[int] = []
    while rest := [index for index in eligible if index not in chosen]:
        if (before := gains.reduction(chosen)) > 1 - 1e-9:
            break
        gain = {index: (gains.reduction([*chosen, index]) - before) / (1 - before) for index in rest}
        by_chance = {
            index: (special.chdtri(gains.sizes[index], 0.05 / len(eligible)) - 2 * gains.sizes[index])
            / gains.units
            for index in rest
        }
        worthy = [index for index in rest if gain[index] > max(_LEAST_GAIN, by_chance[index])]
        if not worthy:
            break
        chosen.append(max(worthy, key=gain.__getitem__))
    return chosen
