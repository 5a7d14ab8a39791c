"""From a sample and a model to an estimate."""

from dataclasses import replace

import numpy as np

from regadjust.engines.steps import Steps
from regadjust.estimation.means import ArmMeans
from regadjust.model.binding import Model
from regadjust.model.glm import estimate_glm
from regadjust.model.linear import solve_model
from regadjust.model.sample import Sample, sample_of
from regadjust.model.scores import Estimate, estimate, metric_means


def estimate_of(sample: Sample, model: Model, family: str | None = None) -> Steps[Estimate]:
    if family is not None:
        return (yield from estimate_glm(sample, model, family))
    return (yield from estimate((yield from solve_model(sample, model))))


def unadjusted_estimate(sample: Sample, *, skew: bool = True) -> Steps[Estimate]:
    """`y ~ t` on the same rows and design. As a yardstick for variance, it has no need of `skew`."""
    model = sample.model
    if model.absorbed:
        plain = replace(model.as_bound(), covariates=(), absorbed=None, folds=None)
        sample = yield from sample_of(sample.design, plain, sample.se)
    linear = yield from solve_model(sample, replace(sample.model, covariates=()))
    return (yield from estimate(linear, skew=skew))


def point_estimate(sample: Sample, model: Model) -> Steps[ArmMeans]:
    """The arm means alone, which need no second sweep."""
    regression = (yield from solve_model(sample, model)).regression
    means = regression.means.reshape(-1)
    unknown = np.zeros((len(means), len(means)))
    return metric_means(sample, ArmMeans(means, unknown, unknown, np.full((regression.arms,) * 2, np.nan)))
