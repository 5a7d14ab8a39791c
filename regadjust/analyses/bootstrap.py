"""Intervals and p-values from resampling the units."""

import math

import numpy as np

from regadjust.analyses.fit import Fit
from regadjust.analyses.resampled import Resampled, calibrated_row, failure_notes, fitted
from regadjust.engines.steps import run
from regadjust.errors import RegadjustError, require_choice, require_whole
from regadjust.estimation.means import Question
from regadjust.formula.parser import Formula
from regadjust.model.design import Design
from regadjust.model.linear import solve_model
from regadjust.model.scores import Estimate
from regadjust.model.timeline import times
from regadjust.resampling import pairs
from regadjust.resampling.wild import WEBB_UP_TO, wild_draws

_FEW_CLUSTERS = 100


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
        return _wild(*fitted(design, formula, question, draws, seed, "The wild bootstrap"), draws, seed)
    fit, estimate = fitted(design, formula, question, draws, seed)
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
    notes = failure_notes(draws - len(metrics), draws)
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
        row = calibrated_row(fit, arm, below / wild.error, p)
        upper = calibrated_row(fit, arm, above / wild.error, p)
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
