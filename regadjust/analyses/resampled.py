"""The bootstrap, the permutation test and the A/A test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from regadjust.analyses.effects import effect_cells, effect_header, forest, lift_interval, verdict
from regadjust.analyses.fit import Fit, fit_sample
from regadjust.display.charts import Chart
from regadjust.display.result import Result, Row, frame
from regadjust.display.view import Table, View, interval, percent
from regadjust.engines.steps import Steps, run
from regadjust.errors import RegadjustError, require_choice, require_whole
from regadjust.estimation.means import Question
from regadjust.formula.parser import Formula
from regadjust.model.design import Design
from regadjust.model.linear import solve_model
from regadjust.model.sample import prepare
from regadjust.model.scores import Estimate
from regadjust.model.timeline import times
from regadjust.progress import progress
from regadjust.resampling import pairs
from regadjust.resampling.refit import one_row_each, with_arms
from regadjust.resampling.rerandomise import assignment, permutation_reference, shuffled_arms
from regadjust.resampling.wild import WEBB_UP_TO, wild_draws

MAX_DRAWS = 1_000_000
_FEW_CLUSTERS = 100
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
        answer = " ".join(verdict(row, fit.metric, fit.arms[0], question) for row in self._rows)
        facts = [*fit._facts[:2], ("Errors", f"{self._description}; {self.draws:,} draws, seed {self.seed}")]
        return View(f"{fit.formula} ({self.method})", answer, [table], (), facts, self.notes)


@dataclass(frozen=True, repr=False)
class AATest(Result):
    """The result of `Experiment.aa_test`."""

    formula: str
    alpha: float
    notes: tuple[str, ...]
    _rows: tuple[Row, ...]
    _facts: tuple[tuple[str, str], ...]

    @property
    def table(self) -> pd.DataFrame:
        """`arm, draws, false_positive_rate, conf_low, conf_high, passed`, with an exact 95% interval."""
        return frame(self._rows)

    def records(self) -> dict[str, Sequence[Row]]:
        return {"table": self._rows}

    def charts(self) -> list[Chart]:
        rows = [
            {
                **row,
                "lift": row["false_positive_rate"],
                "lift_low": row["conf_low"],
                "lift_high": row["conf_high"],
            }
            for row in self._rows
        ]
        return [
            forest(
                "False positives with no true effect",
                "rate; the rule is alpha",
                rows,
                "arm",
                Question(margin=self.alpha),
                lifts=True,
            )
        ]

    def view(self) -> View:
        cells = [
            [
                str(r["arm"]),
                f"{r['draws']:,}",
                percent(r["false_positive_rate"]),
                interval(percent(r["conf_low"]), percent(r["conf_high"])),
            ]
            for r in self._rows
        ]
        answer = (
            f"With no true effect, false positives are not clearly above the {100 * self.alpha:g}% allowed."
            if all(row["passed"] for row in self._rows)
            else "With no true effect, this analysis finds one too often. Use permutation_test, or cap a "
            "heavy-tailed outcome."
        )
        return View(
            f"A/A test of {self.formula}",
            answer,
            [Table(["arm", "draws", "false positives", "95% interval"], cells)],
            (),
            self._facts,
            self.notes,
        )


@dataclass(frozen=True)
class _Calibrated(Question):
    """A critical value and a p-value that came from resampling."""

    value: float = math.nan
    p: float = math.nan

    def critical(self, df: float) -> float:
        return self.value

    def p_value(self, statistic: float, df: float) -> float:
        return self.p


def _fitted(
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


def bootstrap(
    design: Design,
    formula: Formula,
    question: Question,
    method: str | None,
    draws: int,
    seed: int,
    time: str | None,
    block_length: int | None,
) -> Resampled:
    if method is not None:
        method = str(method).lower()
        require_choice("method", method, ("percentile", "bca", "wild", "block"))
    if method != "block" and (time, block_length) != (None, None):
        raise RegadjustError("time= and block_length= belong to the block bootstrap. Add method='block'.")
    if method == "block" and time is None and not design.engine.ordered:
        raise RegadjustError("A query's rows have no order to cut blocks by. Name the column in time=.")
    if method == "wild":
        return _wild(*_fitted(design, formula, question, draws, seed, "The wild bootstrap"), draws, seed)
    fit, estimate = _fitted(design, formula, question, draws, seed)
    sample = estimate.linear.sample
    if (
        method is None
        and sample.clustering
        and sample.units < _FEW_CLUSTERS
        and sample.model.kind == "mean"
        and not question.family
    ):
        return bootstrap(design, formula, question, "wild", draws, seed, None, None)
    method, engine = method or "percentile", sample.design.engine.in_memory("resampling")
    what = f"clusters of {sample.clustering.name}" if sample.clustering else "rows"
    if method == "block":
        when = (
            None
            if time is None
            else engine.collect(times(engine, engine.require(time, "time="))[0]).astype(float)
        )
        length = None if block_length is None else require_whole("block_length", block_length, 1, 10**9)
        units, drawer, length = pairs.in_time_blocks(sample, when, length)
        description = (
            f"percentile bootstrap of blocks of {length} {what}, in the order of {time or 'the table'}"
        )
    else:
        units, drawer = pairs.within_groups(sample)
        description = f"{'BCa' if method == 'bca' else method} bootstrap of {what}"
    metrics = pairs.draw_metrics(estimate.linear, question.family, units, drawer, draws, seed)
    metrics = metrics[np.isfinite(metrics).all(1)]
    notes = _failures(draws - len(metrics), draws)
    if sample.clustering and sample.units < _FEW_CLUSTERS / 2:
        notes += ("With few clusters this interval tends to be too narrow. Prefer fit, or method='wild'.",)
    skew = run(engine, pairs.accelerations(sample, question.family)) if method == "bca" else None

    rows = []
    for arm, row in enumerate(fit.effect_rows()):
        effects = metrics[:, arm + 1] - metrics[:, 0]
        low, high, p = pairs.interval(
            effects, row["estimate"], question.alpha, None if skew is None else skew[0, arm]
        )
        error = float(effects.std(ddof=1))
        row |= {
            "std_error": error,
            "statistic": row["estimate"] / error if error else math.nan,
            "df": math.nan,
            "p_value": p,
            "conf_low": low,
            "conf_high": high,
        }
        if not math.isnan(row["lift"]):
            lifts = np.where(
                metrics[:, 0] > 0, effects / np.maximum(metrics[:, 0], 1e-150), np.sign(effects) * 1e300
            )
            row["lift_low"], row["lift_high"], _ = pairs.interval(
                lifts, row["lift"], question.alpha, None if skew is None else skew[1, arm]
            )
        rows.append(row)
    return Resampled(method, draws, seed, fit, (*fit.notes, *notes), tuple(rows), description)


def _failures(failed: int, draws: int) -> tuple[str, ...]:
    if failed > _MOST_FAILED * draws:
        raise RegadjustError(
            f"{failed:,} of {draws:,} draws could not be fitted. Use fewer covariates, or fit in place of "
            "resampling."
        )
    return (f"{failed:,} draws could not be fitted and are left out.",) if failed else ()


def _row(fit: Fit, arm: int, critical: float, p: float) -> dict[str, Any]:
    question = _Calibrated(alternative=fit._question.alternative, value=critical, p=p)
    return replace(fit, _question=question).effect_rows()[arm - 1] | {"df": math.nan}


def _wild(fit: Fit, estimate: Estimate, draws: int, seed: int) -> Resampled:
    sample, question = estimate.linear.sample, fit._question
    model, engine = sample.model, sample.design.engine
    if model.kind != "mean" or question.family:
        raise RegadjustError(
            "The wild bootstrap is for a linear model of a plain outcome. Use method='percentile' or "
            "'bca', or permutation_test."
        )
    # An estimated theta must vary between draws, as the slopes of the one-step regression do.
    linear = run(
        engine, solve_model(sample, model if isinstance(model.theta, tuple) else model.in_one_step())
    )
    plain, rows = fit.effect_rows(), []
    for arm, wild in enumerate(
        run(engine, wild_draws(linear, [row["std_error"] for row in plain], draws, seed)), 1
    ):
        effect, p = plain[arm - 1]["estimate"], wild.p_value(plain[arm - 1]["estimate"])
        below, above = (wild.reach(question.alpha, side) for side in (1, -1))
        row = _row(fit, arm, below / wild.error, p)
        upper = _row(fit, arm, above / wild.error, p)
        rows.append(row | {"conf_high": effect + above, "lift_high": upper["lift_high"]})
    weights = "Webb" if sample.units <= WEBB_UP_TO else "Rademacher"
    what = f"{sample.units:,} clusters of {sample.clustering.name}" if sample.clustering else "rows"
    return Resampled(
        "wild",
        draws,
        seed,
        fit,
        fit.notes,
        tuple(rows),
        f"wild bootstrap-t of {what}, with the null imposed and {weights} weights",
    )


def permutation_test(
    design: Design, formula: Formula, question: Question, draws: int, seed: int
) -> Resampled:
    fit, estimate = _fitted(design, formula, question, draws, seed)
    rows, notes, exact, used = [], list(fit.notes), True, 0
    for arm, plain in enumerate(fit.effect_rows(), 1):
        reference = permutation_reference(estimate.linear, question, arm, draws, seed)
        turn = {"two-sided": np.abs, "greater": np.positive, "less": np.negative}[question.alternative]
        statistics, observed = (
            turn(reference.draws[~np.isnan(reference.draws)]),
            float(turn(reference.observed)),
        )
        notes += _failures(len(reference.draws) - len(statistics), len(reference.draws))
        statistics = np.sort(statistics if reference.exact else np.append(statistics, observed))
        p = (
            float(np.mean(statistics >= observed - 1e-7 * (1 + min(abs(observed), 1e300))))
            if math.isfinite(plain["p_value"])
            else math.nan
        )
        beyond = math.ceil(question.alpha * len(statistics)) - 1
        # The reference statistic has an error of its own, in whose units its quantile is.
        scale = plain["statistic"] / reference.observed if abs(reference.observed) > 1e-6 else 1.0
        critical = float(statistics[-beyond - 1]) * abs(scale) if beyond else math.inf
        rows.append(_row(fit, arm, critical, p))
        exact, used = exact and reference.exact, max(used, len(reference.draws))
    description = "studentised permutation test, " + (
        "exact over all assignments" if exact else "keeping the actual split"
    )
    return Resampled(
        "permutation",
        used,
        seed,
        fit,
        tuple(dict.fromkeys(notes)),
        tuple(rows),
        f"{description}; the interval uses its critical value",
    )


def aa_test(design: Design, formula: Formula, question: Question, draws: int, seed: int) -> AATest:
    fit, estimate = _fitted(design, formula, question, draws, seed)
    sample = replace(estimate.linear.sample, allow_for_skew=question.se is None)  # as fit would
    rng = np.random.default_rng(seed)
    assigned, arms = assignment(sample), range(1, len(fit.arms))
    fits = (
        with_arms(sample, shuffled_arms(assigned, rng), question.family)
        for _ in progress(range(draws), "A/A test")
    )
    rejected = np.array(
        [
            [means.effect(arm, 0, question)["p_value"] < question.alpha for arm in arms]
            for means in fits
            if means
        ]
    )
    notes, n = _failures(draws - len(rejected), draws), len(rejected)
    rows = []
    for arm, k in zip(fit.arms[1:], rejected.sum(0).tolist(), strict=True):
        low = float(special.betaincinv(k, n - k + 1, 0.025)) if k else 0.0
        high = float(special.betaincinv(k + 1, n - k, 0.975)) if k < n else 1.0
        rows.append(
            {
                "arm": arm,
                "draws": n,
                "false_positive_rate": k / n,
                "conf_low": low,
                "conf_high": high,
                "passed": low <= question.alpha,
            }
        )
    how = (
        f"the arms of {assigned.units.size:,} units are "
        f"shuffled{' within strata' if design.strata else ''}, seed {seed}"
    )
    return AATest(
        formula.text, question.alpha, (*fit.notes, *notes), tuple(rows), (("Draws", how), *fit._facts[1:])
    )
