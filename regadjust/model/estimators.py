"""From a sample and a model to an estimate."""

from dataclasses import replace

import numpy as np

from regadjust.engines.steps import Steps
from regadjust.estimation.means import ArmMeans
from regadjust.model.binding import Model
from regadjust.model.glm import estimate_glm
from regadjust.model.linear import solve_model
from regadjust.model.metrics import metric_means
from regadjust.model.sample import Sample, sample_like
from regadjust.model.scores import Estimate, estimate


def estimate_of(sample: Sample, model: Model, family: str | None = None) -> Steps[Estimate]:
    if family is not None:
        return (yield from estimate_glm(sample, model, family))
    return (yield from estimate((yield from solve_model(sample, model))))


def unadjusted_estimate(sample: Sample) -> Steps[Estimate]:
    """`y ~ t` on the same rows and design."""
    if sample.model.absorbed:
        plain = replace(sample.model.as_bound(), covariates=(), absorbed=None, folds=None)
        sample = yield from sample_like(sample, sample.design, plain)
    return (yield from estimate_of(sample, replace(sample.model, covariates=())))


def point_estimate(sample: Sample, model: Model) -> Steps[ArmMeans]:
    """The arm means alone, which need no second sweep."""
    regression = (yield from solve_model(sample, model)).regression
    means = regression.means.reshape(-1)
    unknown = np.zeros((len(means), len(means)))
    return metric_means(sample, ArmMeans(means, unknown, unknown, np.full((regression.arms,) * 2, np.nan)))
