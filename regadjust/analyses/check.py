"""Checks of the data that a formula would analyse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regadjust.arrays import Array
from regadjust.display.charts import Chart, Mark
from regadjust.display.result import Result, Row, frame
from regadjust.display.view import Table, View, number, p_phrase
from regadjust.engines.base import ClusterJob, Clusters, RowJob, Rows, Sums
from regadjust.engines.expr import apply, equals
from regadjust.engines.steps import Steps, attempt, together
from regadjust.errors import RegadjustError
from regadjust.estimation.sandwich import Sandwich, Targets
from regadjust.formula.parser import Formula
from regadjust.model.balance import imbalance
from regadjust.model.design import Design, Finding, arm_sums
from regadjust.model.diagnostics import free_checks, rare_events
from regadjust.model.estimators import estimate_of
from regadjust.model.measure import weighted
from regadjust.model.sample import Sample, prepare
from regadjust.model.split import ALARM

_DOMINANT_SHARE = 0.3


@dataclass(frozen=True, repr=False)
class Checks(Result):
    """The result of `Experiment.check`."""

    formula: str
    notes: tuple[str, ...]
    _findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return all(finding.passed is not False for finding in self._findings)

    @property
    def table(self) -> pd.DataFrame:
        """`check, status, p_value, finding, advice`. The status is pass, fail or skipped."""
        return frame(self.records()["table"])

    def records(self) -> dict[str, Sequence[Row]]:
        return {
            "table": [
                {
                    "check": one.check,
                    "status": one.status,
                    "p_value": one.p_value,
                    "finding": one.found,
                    "advice": "Nothing to do." if one.passed else one.advice,
                }
                for one in self._findings
            ]
        }

    def charts(self) -> list[Chart]:
        tests = [one for one in self._findings if not math.isnan(one.p_value)]
        marks = [
            Mark("bars", [-math.log10(max(one.p_value, 1e-12))], [y], 1 if one.passed else 2)
            for y, one in enumerate(tests)
        ]
        rows = [f"{one.check} ({one.status})" for one in tests]
        caption = "The checks that are tests. A bar past the rule is an alarm."
        return [
            Chart(
                "Evidence of a fault",
                "-log10 of the p-value",
                marks,
                rows=rows,
                x_rule=-math.log10(ALARM),
                caption=caption,
            )
        ]

    def view(self) -> View:
        failed = [one.check for one in self._findings if one.passed is False]
        answer = f"Failed: {', '.join(failed)}." if failed else "No check failed."
        table = Table(
            ["check", "status", "finding"], [[one.check, one.status, one.found] for one in self._findings], 3
        )
        advice = [
            f"{one.check[0].upper()}{one.check[1:]}: {one.advice}" for one in self._findings if not one.passed
        ]
        return View(
            f"Checks for {self.formula}",
            answer,
            [table],
            advice,
            [("Alarms", f"a test fails at p < {ALARM}")],
            self.notes,
        )


def check(design: Design, formula: Formula) -> Steps[Checks]:
    findings = [
        design.ratio_check
        or Finding(
            "sample ratio", None, "No split was declared.", "Pass the planned shares to Experiment as split=."
        )
    ]
    if design.declared.missing_outcome == "error":  # what is missing is a thing to report
        design = replace(design, declared=replace(design.declared, missing_outcome="drop"))
    sample = yield from attempt(prepare(design, formula, None))
    if isinstance(sample, RegadjustError):
        if findings[0].passed is not False:
            raise sample
        return Checks(formula.text, (f"The other checks could not run. {sample}",), tuple(findings))
    free = {finding.check: finding for finding in free_checks(sample)}
    free.setdefault(
        "outcome loss", Finding("outcome loss", True, "No row is left out for a missing outcome.", "")
    )
    swept = yield from together(
        [_balance(sample), _dominant_cluster(sample), _zeros(sample), _moving_rows(sample)]
    )
    findings += (
        free | {finding.check: finding for found in swept for finding in found if finding.check not in free}
    ).values()
    notes = [note for note in (*design.notes, *sample.model.notes) if note not in findings[0].notes]
    return Checks(formula.text, tuple(notes), tuple(findings))


def _balance(sample: Sample) -> Steps[list[Finding]]:
    terms: dict[str, list[Any]] = {}
    for covariate in sample.model.covariates:
        terms.setdefault(covariate.term, []).append(covariate.expr)
    if not terms:
        return []
    totals, findings = sample.by_arm(sample.moments.cell_total), []
    p_values = yield from imbalance(sample, list(terms.values()))
    for (term, columns), p in zip(terms.items(), p_values, strict=True):
        maps = sample.maps(columns)
        means, spread = totals @ maps.T / totals[:, :1], np.sqrt(maps @ sample.moments.variance)
        gap = (np.abs(means[1:] - means[0]) / np.where(spread > 0, spread, np.inf)).max()
        found = f"The arms differ by up to {gap:.3f} standard deviations; {p_phrase(p)}."
        advice = (
            "If it was measured after treatment, take it out; if not, look for a fault in the assignment."
        )
        findings.append(Finding(f"balance of {term}", p * len(terms) >= ALARM, found, advice, p))
    return findings


def _dominant_cluster(sample: Sample) -> Steps[list[Finding]]:
    clustering, design = sample.clustering, sample.design
    if clustering is None:
        return []

    def sizes(rows: Rows) -> tuple[Array, Array]:
        return rows.z[:0], weighted(rows, rows.z)

    def largest(clusters: Clusters) -> Sums:
        return {"largest": [clusters.sums.max(0)]}

    arms = tuple(equals(design.arm, arm) for arm in range(len(design.arms)))
    block = sample.block._replace(columns=arms, shift=(0.0,) * len(arms))
    (sums,) = yield [ClusterJob(block, clustering.ids, clustering.nested, sizes, largest)]
    shares = np.max(sums["largest"], axis=0) / sample.by_arm(sample.moments.weight).sum(1)
    dominant = (shares > _DOMINANT_SHARE) & (shares > 1.5 / clustering.per_arm)
    found = f"One cluster holds {shares.max():.1%} of arm {design.arms[int(shares.argmax())]}."
    advice = "The result is largely that cluster's. Refit without it, or analyse one row for each cluster."
    return [Finding("dominant cluster", not dominant.any(), found, advice)]


def _zeros(sample: Sample) -> Steps[list[Finding]]:
    if sample.model.kind == "quantile":
        return []
    events = (
        yield from arm_sums(sample.design.block([apply("ne", sample.model.target, 0)], sample.block.where))
    )[0][:, 0]
    if sample.outcome_is_flag:
        events = np.minimum(events, sample.rows_per_arm - events)
    return [rare_events(events, sample)] if events.sum() <= sample.moments.n / 2 else []


def _moving_rows(sample: Sample) -> Steps[list[Finding]]:
    """Rows whose removal alone would move an effect by over half a standard error."""
    if sample.model.kind in ("quantile", "complier"):
        return []
    estimate = yield from attempt(estimate_of(sample, sample.model))
    if isinstance(estimate, RegadjustError):
        return [Finding("fit", False, "The formula cannot be fitted.", str(estimate))]
    regression, arms = estimate.linear.regression, range(1, len(sample.design.arms))
    errors = np.sqrt([estimate.means.variance(arm, 0, "population") for arm in arms])
    contrasts = regression.gradient[:, 1:] / np.where(errors > 0, errors, np.inf)
    sandwich = Sandwich(
        regression, Targets(regression.gradient, regression.spread, contrasts), "HC3", level=sample.level
    )
    limit, position = max(0.5, 5 / math.sqrt(sample.moments.n)), sample.position[sample.model.target]

    def kernel(rows: Rows) -> Sums:
        squared = sandwich.moves(rows, sample.linearisation[0]) ** 2
        scale = rows.inverse_root(squared, limit**2)
        marks = squared * scale * scale
        return {
            "rows": rows.sums(marks),
            "move": rows.sums(squared * scale),
            "value": rows.dots(marks, rows.z[position][None]),
        }

    (sums,) = yield [RowJob(sample.block, kernel, width=sandwich.width, code=sample.level)]
    worst = int(sums["rows"].sum(0).argmax())
    count, move, value = (float(sums[name].sum(0)[worst]) for name in ("rows", "move", "value"))
    advice = (
        "Check those rows. If they are real, cap the outcome with winsorize(y, 0.999) and report both "
        "results."
    )
    if count < 0.5:
        return [
            Finding(
                "influential rows",
                True,
                f"No row moves an effect by over {limit:.2g} standard errors.",
                advice,
            )
        ]
    which = "1 row, with" if count < 1.5 else f"Each of {count:.0f} rows, with on average"
    outcome = (
        f"{next(iter(sample.model.outcomes))} = {number(value / count + sample.moments.shift[position])}"
    )
    return [
        Finding(
            "influential rows",
            False,
            f"{which} {outcome}, moves an effect by {move / count:.2f} standard errors.",
            advice,
        )
    ]
