"""What the resampling analyses share: the fit that they start from, and their result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from regadjust.analyses.effects import effect_cells, effect_header, forest, lift_interval
from regadjust.analyses.fit import Fit, fit_sample
from regadjust.display.charts import Chart
from regadjust.display.result import Result, Row, frame
from regadjust.display.view import Table, View
from regadjust.engines.steps import Steps, run
from regadjust.errors import RegadjustError, require_whole
from regadjust.estimation.means import Question
from regadjust.formula.parser import Formula
from regadjust.model.design import Design
from regadjust.model.sample import prepare
from regadjust.model.scores import Estimate
from regadjust.resampling.refit import one_row_each

MAX_DRAWS = 1_000_000
_MOST_FAILED = 0.05
_MOST_DUMMIES = 40


@dataclass(frozen=True, repr=False)
class Resampled(Result):
    """The result of `Experiment.bootstrap` or `Experiment.permutation_test`.

    Attributes:
        method: The method that was used.
        draws: The number of draws, or of assignments if all were enumerated.
        seed: The seed that reproduces them.
        fit: The ordinary fit, whose estimates these share.
    """

    method: str
    draws: int
    seed: int
    fit: Fit
    notes: tuple[str, ...]
    _rows: tuple[Row, ...]
    _description: str

    @property
    def effects(self) -> pd.DataFrame:
        """The usual columns; `df` is missing."""
        return frame(self._rows)

    def records(self) -> dict[str, Sequence[Row]]:
        return {"effects": self._rows}

    def charts(self) -> list[Chart]:
        rows = [
            {"method": name, **row}
            for name, own in ((self.fit.se, self.fit.effect_rows()), (self.method, self._rows))
            for row in own
        ]
        return [
            forest(
                "Resampled and ordinary intervals",
                f"effect on {self.fit.metric}",
                rows,
                "method",
                self.fit._question,
                by_row=True,
            )
        ]

    def view(self) -> View:
        fit, question = self.fit, self.fit._question
        table = Table(
            ["arm", *effect_header(question), "lift interval"],
            [[str(row["arm"]), *effect_cells(row), lift_interval(row)] for row in self._rows],
        )
        answer = " ".join(map(fit.sentence, self._rows))
        facts = [*fit._facts[:2], ("Errors", f"{self._description}; {self.draws:,} draws, seed {self.seed}")]
        return View(f"{fit.formula} ({self.method})", answer, [table], (), facts, self.notes)


@dataclass(frozen=True)
class _Calibrated(Question):
    """A critical value and a p-value that came from resampling."""

    value: float = math.nan
    p: float = math.nan

    def critical(self, df: float) -> float:
        return self.value

    def p_value(self, statistic: float, df: float) -> float:
        return self.p


def fitted(
    design: Design,
    formula: Formula,
    question: Question,
    draws: int,
    seed: int,
    dummies_for: str | None = None,
) -> tuple[Fit, Estimate]:
    require_whole("draws", draws, 19, MAX_DRAWS)
    require_whole("seed", seed, 0, 2**63)
    design = one_row_each(design)
    if question.family or (
        design.strata and len(design.strata.labels) <= _MOST_DUMMIES and not formula.absorbed
    ):
        dummies_for = "Resampling"  # dummies let a whole batch of draws be solved at once

    def steps() -> Steps[tuple[Fit, Estimate]]:
        sample = yield from prepare(design, formula, question.se, dummies_for=dummies_for)
        return (yield from fit_sample(sample, question))  # the draws allow for skew themselves

    return run(design.engine, steps())


def failure_notes(failed: int, draws: int) -> tuple[str, ...]:
    if failed > _MOST_FAILED * draws:
        raise RegadjustError(
            f"{failed:,} of {draws:,} draws could not be fitted. Use fewer covariates, or fit in place of "
            "resampling."
        )
    return (f"{failed:,} draws could not be fitted and are left out.",) if failed else ()


def calibrated_row(fit: Fit, arm: int, critical: float, p: float) -> dict[str, Any]:
    question = _Calibrated(alternative=fit._question.alternative, value=critical, p=p)
    return replace(fit, _question=question).effect_rows()[arm - 1] | {"df": math.nan}
