"""Theta from history."""

import numpy as np

from regadjust.engines.steps import Steps
from regadjust.errors import RegadjustError
from regadjust.estimation.least_squares import solve
from regadjust.formula.parser import Formula
from regadjust.model.design import Design
from regadjust.model.history import scales
from regadjust.model.sample import prepare
from regadjust.model.theta import Theta


def learn(design: Design, formula: Formula) -> Steps[Theta]:
    special = [
        factor for term in formula.terms for factor in term if factor.function in ("cuped", "offset", "cupac")
    ]
    if (
        special
        or not formula.terms
        or formula.absorbed
        or formula.took
        or formula.outcome.function == "quantile"
    ):
        raise RegadjustError(
            "learn_theta takes an outcome and plain covariates, with no treatment: 'revenue ~ pre_revenue "
            "+ country'."
        )
    sample = yield from prepare(design, formula, None)
    covariates, moments = sample.model.covariates, sample.moments
    outcome = sample.linearised_outcome
    solution = solve(moments, sample.maps([covariate.expr for covariate in covariates])[None], outcome[None])
    total = float(((moments.root[0] @ outcome[0]) ** 2).sum())
    spare = moments.n - len(solution.beta) - 1
    if spare < 2 or total == 0:
        raise RegadjustError(
            f"The history's {moments.n:,} rows cannot fit these slopes. Give more rows, with an outcome "
            "that varies."
        )
    shares = moments.grand_mean + moments.shift
    slopes: dict[str, float] = {}
    levels: dict[str, dict[str, float]] = {}
    for covariate, slope in zip(covariates, solution.all_beta[:, 0].tolist(), strict=True):
        if covariate.reference is not None:
            slopes.setdefault(covariate.reference, 0.0)
            base, own = (name[len(covariate.term) + 3 : -1] for name in (covariate.reference, covariate.name))
            term = levels.setdefault(covariate.term, {base: 1.0})
            term[own] = float(shares[sample.position[covariate.expr]])
            term[base] -= term[own]
        if covariate.kind != "missing":
            slopes[covariate.name] = slope
    reduction = 1 - float(np.squeeze(solution.residual_scatter)) / spare / (total / (moments.n - 1))
    state = {key: value for key, value in sample.model.state.items() if not key.startswith("fill of ")}
    return Theta(
        formula.text,
        moments.n,
        reduction,
        slopes,
        levels,
        (yield from scales(design, sample.model.where, formula)),
        state,
    )
