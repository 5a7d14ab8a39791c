"""A model's regression, solved from a sample's moments, with CUPED as its fixed-slope case."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.steps import Steps
from regadjust.errors import RegadjustError, listed
from regadjust.estimation.regression import Regression, regressors, slope
from regadjust.model.binding import Model
from regadjust.model.covariates import Covariate
from regadjust.model.interactions import interactions
from regadjust.model.polish import polished
from regadjust.model.sample import Sample


@dataclass(frozen=True)
class Linear:
    sample: Sample
    model: Model
    regression: Regression
    names: list[str]  # of the regressors that were kept
    slopes: list[tuple[str, int]]  # each one's covariate ("" for an arm's dummy) and arm (0 for all arms)
    theta: Array  # (outcomes, cuped covariates), averaged over folds
    notes: list[str]


def solve_model(sample: Sample, model: Model) -> Steps[Linear]:
    design, moments = sample.design, sample.moments
    arms = len(design.arms)
    common = [*sample.grouping.dummies, *model.playing("slope")]
    interacted = yield from interactions(sample, model)
    outcome = sample.maps(list(model.outcomes.values()))
    theta, offset, notes = _offset(sample, model, outcome)
    under = regressors(arms, _maps(sample, common), interacted.maps, moments.grand_mean)
    regression = polished(sample, Regression.fit(moments, under, outcome, offset))

    slopes = [
        *(("", arm) for arm in range(1, arms)),
        *((covariate.name, 0) for covariate in common),
        *((name, arm) for name in interacted.names for arm in range(1, arms)),
    ]
    dummies = ["", *(f"{design.treatment}[T.{arm}]" for arm in design.arms[1:])]
    names = [":".join(filter(None, (dummies[arm], covariate))) for covariate, arm in slopes]
    slopes[arms - 1 : arms - 1 + len(sample.grouping.dummies)] = [("", 0)] * len(sample.grouping.dummies)
    kept = regression.solution.kept
    if not kept.all():
        notes += _dropped(sample, regression, common, names)
        names, slopes = list(compress(names, kept)), list(compress(slopes, kept))
    if moments.n <= regression.parameters:
        raise RegadjustError(
            f"{moments.n:,} rows cannot estimate {regression.parameters:,} coefficients and their errors. "
            "Use fewer covariates."
        )
    return Linear(sample, model, regression, names, slopes, theta, [*notes, *interacted.notes])


def _maps(sample: Sample, covariates: list[Covariate]) -> Array:
    return sample.maps([covariate.expr for covariate in covariates])


def _offset(sample: Sample, model: Model, outcome: Array) -> tuple[Array, Array, list[str]]:
    """Theta, and each cell's map of theta (x - mean x)."""
    moments, arms = sample.moments, len(sample.design.arms)
    cuped, offset = model.playing("cuped"), np.zeros((len(moments.weight), *outcome.shape))
    offsets = [covariate for covariate in model.playing("offset") if covariate.kind != "missing"]
    if not cuped and not offsets:
        return outcome[:, :0], offset, []
    cells, theta = np.arange(len(offset)), np.zeros((len(offset), len(outcome), len(cuped)))
    notes: list[str] = []
    # A ratio's given slope is in the ratio's units, and acts on its numerator.
    unit = sample.outcome_means[1] if model.kind == "ratio" else 1
    if offsets:
        offset[:, 0] = _maps(sample, offsets).sum(0) * unit
    if isinstance(model.theta, tuple):
        theta[:, 0, [covariate.kind != "missing" for covariate in cuped]] = np.multiply(model.theta, unit)
    elif cuped:
        x, controls, y = (
            _maps(sample, cuped),
            _maps(sample, [*sample.grouping.dummies, *model.playing("slope")]),
            outcome - offset[0],
        )
        teaches = cells % arms == 0 if model.theta == "control" else cells >= 0
        for fold in range(model.folds.size if model.folds else 1):
            own = cells // arms == fold if model.folds else cells >= 0
            learning = teaches & ~own if model.folds else teaches
            theta[own], kept = slope(moments if learning.all() else moments.only(learning), x, controls, y)
        notes += _redundant(sample, list(compress(cuped, ~kept)))
    centred = _maps(sample, cuped)
    centred[:, 0] -= centred @ moments.grand_mean
    offset += theta @ centred
    offset[:, :, 0] -= np.einsum("cmk,ck->m", offset, moments.cell_total) / moments.total_weight
    return theta.mean(0), offset, notes


def _redundant(sample: Sample, covariates: list[Covariate]) -> list[str]:
    """No note is needed for shared gaps, a level with no rows here, or a saved theta's reference level."""
    variance = sample.moments.variance
    names = [
        c.name
        for c in covariates
        if c.kind == "number"
        or (c.kind == "level" and variance[sample.position[c.expr]] and (c.reference or ":" in c.term))
    ]
    return [f"Dropped as constant or made up of other covariates: {listed(names)}."] if names else []


def _dropped(sample: Sample, regression: Regression, common: list[Covariate], names: list[str]) -> list[str]:
    """Name what was dropped, and refuse if the effect cannot be told from a covariate."""
    others, solution = len(sample.design.arms) - 1, regression.solution
    dropped = (~solution.kept).nonzero()[0]
    if dropped[0] < others:
        raise RegadjustError(
            f"The effect is not identified: {names[dropped[0]]!r} does not vary within the levels of the "
            "absorbed factor. If that factor is what was randomised, pass it as unit= and take it out of "
            "the formula."
        )
    main = dropped < others + len(common)
    tied = main & (np.abs(solution.aliases[:others]) > 1e-4).any(0)
    if tied.any():
        others_too = " and the covariates before it" if len({c.term for c in common}) > 1 else ""
        term = common[dropped[tied][0] - others].term
        raise RegadjustError(
            f"The effect is not identified: the arm can be worked out from {term!r}"
            f"{others_too}. Take it out of the formula; if it is what was "
            "randomised, pass it as unit=."
        )
    gone = [common[position - others] for position in dropped[main]]
    notes = _redundant(sample, gone)
    if shared := [
        names[position]
        for position in dropped[~main]
        if not names[position].endswith(tuple(f":{c.name}" for c in gone))
    ]:
        notes.append(
            f"Too little variation in some arm for a slope of its own, so dropped: {listed(shared)}."
        )
    return notes
