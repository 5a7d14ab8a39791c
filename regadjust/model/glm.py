"""Logistic and Poisson working models. Arm means are average predictions, so effects stay marginal.

Each Newton step is a weighted regression, and the last one gives the sandwich its residuals and leverages.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.base import RowJob, Rows, Sums
from regadjust.engines.expr import Expr, apply, dot, equals, where
from regadjust.engines.steps import Steps
from regadjust.errors import RegadjustError
from regadjust.estimation.means import to_effects
from regadjust.estimation.regression import Regression
from regadjust.model.binding import Model
from regadjust.model.design import arm_sums
from regadjust.model.linear import Linear, solve_model
from regadjust.model.measure import measure, weighted
from regadjust.model.sample import Sample
from regadjust.model.scores import Estimate, Prediction, estimate

_MOST_STEPS = 25


class _Family(NamedTuple):
    link: Callable[[float], float]
    mean: Callable[[Expr], Expr]
    variance: Callable[[Expr], Expr]
    cumulant: Callable[[Expr], Expr]
    highest: float


def _exp(eta: Expr) -> Expr:
    return apply("exp", apply("minimum", eta, 150))


_FAMILIES = {
    "binomial": _Family(
        lambda mu: np.log(mu / (1 - mu)),
        lambda eta: 1 / (1 + _exp(0 - eta)),
        lambda mu: mu * (1 - mu),
        lambda eta: apply("maximum", eta, 0) + apply("log1p", _exp(0 - apply("abs", eta))),
        1,
    ),
    "poisson": _Family(np.log, _exp, lambda mu: mu, _exp, 1e300),
}


def estimate_glm(sample: Sample, model: Model, name: str) -> Steps[Estimate]:
    family, design, moments = _FAMILIES[name], sample.design, sample.moments
    y = yield from _checked_outcome(sample, model, name)
    linear = yield from solve_model(sample, replace(model, covariates=tuple(model.playing("slope"))))
    under, arms = linear.regression.under, len(design.arms)
    offset = sample.maps([c.expr for c in model.playing("offset") if c.kind != "missing"]).sum(0)
    offset[0] = offset @ moments.shift
    z = [
        expr - shift if shift else expr
        for expr, shift in zip(sample.block.columns, sample.block.shift, strict=True)
    ]

    def in_own_arm(maps: Array) -> Expr:
        """The columns whose weight is the same in all arms are summed once."""
        shared = (maps == maps[0]).all(0)
        value = dot(maps[0] * ~shared, z)
        for arm in range(1, arms):
            value = where(equals(design.arm, arm), dot(maps[arm] * ~shared, z), value)
        return value + dot(maps[0] * shared, z)

    def weighted_fit(eta: Array, extra: list[Expr]) -> Steps[tuple[Sample, Regression]]:
        own = in_own_arm(eta)
        variance = apply("maximum", family.variance(family.mean(own)), 1e-14)
        fitted = own - dot(offset, z) if offset.any() else own
        working = fitted + (y - family.mean(own)) / variance
        added = (*(column / variance for column in extra), working)
        weight = variance if sample.block.weight is None else variance * sample.block.weight
        block = sample.block._replace(
            columns=(*sample.block.columns, *added),
            shift=sample.block.shift + (0.0,) * len(added),
            weight=weight,
        )
        found, width = (yield from measure(block)), len(block.columns)
        padded = under @ np.eye(len(z), width)
        regression = Regression.fit(found, padded, np.eye(width)[-1:], np.zeros((arms, 1, width)))
        return replace(sample, block=block, moments=found), regression

    def likelihood(eta: Array) -> Steps[float]:
        own = in_own_arm(eta)
        block = sample.block._replace(columns=(y * own - family.cumulant(own),), shift=(0.0,))
        return float((yield from arm_sums(block))[1].sum())

    eta = np.repeat(offset[None], arms, 0)
    eta[:, 0] += family.link(sample.outcome_means[0]) - offset @ moments.grand_mean
    gram = moments.gram
    best = yield from likelihood(eta)
    for _ in range(_MOST_STEPS):
        _, regression = yield from weighted_fit(eta, [])
        if not regression.solution.kept.all():
            break
        step = (regression.solution.beta[:, 0] @ regression.under)[:, : len(z)] + offset - eta
        step[:, 0] += regression.alpha[0, 0]
        size = np.sqrt(np.einsum("ak,akl,al->", step, gram, step) / moments.total_weight)
        if size < 1e-6:  # and the next would be its square
            eta += step
            return (
                yield from _at_convergence(
                    linear,
                    model,
                    family,
                    [dot(one, z) for one in eta],
                    partial(weighted_fit, eta),
                )
            )
        for _ in range(40 if size > 0.03 else 0):  # a long step can overshoot when a covariate is skewed
            if (reached := (yield from likelihood(eta + step))) >= best - 1e-10 * abs(best):
                best = reached
                break
            step /= 2
        eta = eta + step
    reach = np.abs(step @ np.diag(np.sqrt(moments.variance))).max(0)
    names = [
        c.term
        for c in (*model.covariates, *sample.grouping.dummies)
        if reach[sample.position[c.expr]] > 0.3 * reach.max() > 1e-3
    ]
    raise RegadjustError(
        f"The {name} model has no finite fit (separation): {names[0] if names else design.treatment!r} "
        "predicts the outcome perfectly in some rows. Merge or drop that term, or leave family= out: the "
        "linear model is valid for these outcomes too."
    )


def _checked_outcome(sample: Sample, model: Model, name: str) -> Steps[Expr]:
    if model.kind != "mean" or model.playing("cuped") or sample.se == "classical":
        raise RegadjustError(
            f"family={name!r} goes with a plain outcome, ordinary covariates (+ or *) and robust errors. "
            "Leave family= out, or change those."
        )
    ((outcome, y),) = model.outcomes.items()
    highest = _FAMILIES[name].highest
    marks = [apply("lt", y, 0) | apply("gt", y, highest), apply("gt", y, 0), apply("lt", y, highest)]
    outside, *inside = (yield from arm_sums(sample.design.block(marks, model.where)))[0].T
    if outside.any():
        allowed = "from 0 to 1" if highest == 1 else "0 or more"
        raise RegadjustError(
            f"family={name!r} needs {outcome!r} to be {allowed}; "
            f"{outside.sum():,.0f} rows are not. Leave family= out."
        )
    if not np.all(inside):
        arm = sample.design.arms[int(np.min(inside, axis=0).argmin())]
        raise RegadjustError(
            f"The {name} model has no finite fit (separation): {outcome!r} never varies in arm {arm!r}. "
            "Leave family= out."
        )
    return y


def _at_convergence(
    linear: Linear,
    model: Model,
    family: _Family,
    etas: list[Expr],
    weighted_fit: Callable[[list[Expr]], Steps[tuple[Sample, Regression]]],
) -> Steps[Estimate]:
    """Arm means, their gradient in the coefficients, and each row's spread."""
    sample, arms = linear.sample, len(etas)
    predictions = [family.mean(eta) for eta in etas]
    size = len(sample.block.columns)

    def kernel(rows: Rows) -> Sums:
        return {"gram": rows.gram(weighted(rows, rows.z), rows.z)}

    def averages() -> Steps[Array]:
        added = (*predictions, *map(family.variance, predictions))
        block = sample.block._replace(
            columns=(*sample.block.columns, *added), shift=sample.block.shift + (0.0,) * len(added)
        )
        (sums,) = yield [RowJob(block, kernel)]
        return sums["gram"].sum(0)[size:, :size] / sample.moments.total_weight  # type: ignore[no-any-return]

    average = yield from averages()
    means, slopes = average[:arms, 0], average[arms:]
    working, regression = yield from weighted_fit(
        [prediction - mean for prediction, mean in zip(predictions, means, strict=True)]
    )
    effects = to_effects(arms)
    on_beta = np.einsum("apk,ak->ap", linear.regression.under, slopes) - np.outer(
        slopes[:, 0], regression.x_mean
    )
    spread = np.zeros((arms, 1, arms, len(working.block.columns)))
    spread[..., size : size + arms] = effects * working.moments.total_weight / sample.moments.total_weight
    spread[:, 0, 0, 0] -= regression.alpha[0, 0]
    prediction = Prediction(
        (effects @ means)[None], (effects @ np.column_stack([on_beta, slopes[:, 0]])).T, spread, linear
    )
    found = yield from estimate(
        replace(linear, sample=working, model=model, regression=regression), prediction
    )
    return replace(found, linear=replace(found.linear, sample=sample))
