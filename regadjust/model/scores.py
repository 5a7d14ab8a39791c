"""The second sweep: a regression's scores, summed by row or by cluster, give its arm means' covariance."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.base import ClusterJob, RowJob, Sums
from regadjust.engines.chunk import ArrayRows
from regadjust.engines.memory import add_up
from regadjust.engines.steps import Steps, together
from regadjust.errors import RegadjustError
from regadjust.estimation.differences import variance_of_differences
from regadjust.estimation.means import ArmMeans
from regadjust.estimation.regression import Regression
from regadjust.estimation.sandwich import Sandwich, Targets
from regadjust.estimation.satterthwaite import doubt_given_moments, harmless
from regadjust.estimation.variance import Variance
from regadjust.model.linear import Linear
from regadjust.model.metrics import effective_units, metric_means
from regadjust.model.skew import skew_of

_MOST_SLOPE_DFS = 12
_SMALL_SAMPLE = 2_000  # units; past this a slope's own degrees of freedom hardly matter
_LARGE_SAMPLE, _FEW_REGRESSORS = 1_000_000, 20  # up to so many rows of so many, exact df cost little time
_FEW_NUMBERS = 10_000  # rows x regressors x contrasts; below this a cell's own basis saves no time


@dataclass(frozen=True)
class Estimate:
    linear: Linear
    means: ArmMeans
    variance: Variance
    slope_df: float  # typical of the interactions' coefficients


class Prediction(NamedTuple):
    """Arm means and their linearisation, as in `Regression`, for a model that is not linear."""

    means: Array
    gradient: Array
    spread: Array
    linear: Linear  # the same model by least squares, whose residuals are on the outcome's scale


def estimate(linear: Linear, prediction: Prediction | None = None) -> Steps[Estimate]:
    sample, regression = linear.sample, linear.regression
    predicted, arms = prediction or regression, regression.arms
    pairs = list(combinations(range(arms), 2))
    sweeps: list[Steps[Any]] = [
        _variance(linear, predicted),
        skew_of(prediction.linear if prediction else linear),
        effective_units(sample),
    ]
    variance, skew, units = yield from together(sweeps)
    # A marginal effect leans on the levels of its clusters, as an arm's mean does; the spread accounts for
    # those.
    if not (prediction and sample.clustering) and not variance.unseen[: len(pairs)].max() < 1e-5:
        raise RegadjustError(
            f"The effect rests on {'clusters' if sample.clustering else 'rows'} that the model fits "
            "exactly, so its variance cannot be estimated. Use fewer covariates, or common slopes (+ in "
            "place of *)."
        )
    df = np.full((arms, arms), np.nan)
    for (a, b), value in zip(pairs, variance.df, strict=False):
        df[a, b] = df[b, a] = value
    slope_df = variance.df[len(pairs) :] if len(variance.df) > len(pairs) else variance.df
    variance = _without_noise(linear, variance)
    means = ArmMeans(
        predicted.means.reshape(-1), variance.sample, variance.population, df, variance.influence
    )
    means = metric_means(sample, means, units)
    return Estimate(
        linear,
        replace(means, skew=skew) if skew else means,
        variance,
        len(slope_df) / float((1 / slope_df).sum()),
    )


def _variance(linear: Linear, predicted: Prediction | Regression) -> Steps[Variance]:
    """With the degrees of freedom of each pair of arms, then of some interactions."""
    sample, regression, gradient = linear.sample, linear.regression, predicted.gradient
    arms = regression.arms
    if len(linear.names) < arms and (sample.clustering or sample.block.weight or sample.level) is None:
        return variance_of_differences(
            sample.moments, regression.residual, regression.offset, arms, sample.se
        )
    contrasts = [
        gradient[:, a] - gradient[:, b] if b else gradient[:, a] for b, a in combinations(range(arms), 2)
    ]
    tested = [position for position, (covariate, arm) in enumerate(linear.slopes) if covariate and arm]
    if tested and sample.units <= _SMALL_SAMPLE:
        contrasts += list(np.eye(len(gradient))[tested[:: len(tested) // _MOST_SLOPE_DFS + 1]])
    targets = Targets(gradient, predicted.spread, np.array(contrasts).T)

    large = sample.units * max(len(gradient) / _FEW_REGRESSORS, 1) > _LARGE_SAMPLE
    if sample.clustering or sample.moments_only or not large:
        return (yield from _swept(linear, targets))
    return (yield from _sparing_df(linear, targets))


def _sparing_df(linear: Linear, targets: Targets) -> Steps[Variance]:
    """The sums for the df are a good part of a long sweep. Leave out those that can move no p-value."""
    sample, regression = linear.sample, linear.regression
    if (
        sample.is_plain
        and sample.level is None
        and harmless(doubt_given_moments(regression, targets.contrasts))
    ):
        rough = yield from _swept(replace(linear, sample=replace(sample, moments_only=True)), targets)
        variance = yield from _swept(linear, replace(targets, contrasts=targets.contrasts[:, :0]))
        return variance._replace(df=rough.df, unseen=rough.unseen)
    # The df's last term can be bounded instead, which will do if each column has many rows.
    columns = len(linear.names) + 4 * len(regression.alpha) ** 2 / sample.moments.n + 1
    exact_df = columns > 8e-9 * float(sample.rows_per_arm.min()) ** 2
    variance = yield from _swept(linear, targets, exact_df)
    return variance if variance.df_is_settled else (yield from _swept(linear, targets))


def _swept(linear: Linear, targets: Targets, exact_df: bool = True) -> Steps[Variance]:
    sample, clustering = linear.sample, linear.sample.clustering
    size = sample.moments.n * len(targets.gradient) * max(targets.contrasts.shape[1], 1)
    sandwich = Sandwich(
        linear.regression,
        targets,
        sample.se,
        level=sample.level,
        level_leverage=not sample.grouping.levels_in_clusters,
        keep_influence=sample.keep_influence,
        own_bases=(clustering is None or clustering.nested) and size > _FEW_NUMBERS,
        exact_df=exact_df,
    )
    if clustering:
        (sums,) = yield [
            ClusterJob(
                sample.block,
                clustering.ids,
                clustering.nested,
                sandwich.cluster_kernel,
                sandwich.reduce,
                width=sandwich.width,
                code=sample.level,
            )
        ]
    else:
        job = RowJob(
            sample.block,
            sandwich.row_kernel,
            width=sandwich.width,
            groups=sample.moments.weight.shape[1],
            code=sample.level,
        )
        (sums,) = _on_stand_ins(linear, job) if sample.moments_only else (yield [job])
    return sandwich.variance(sums, sample.units)


def _on_stand_ins(linear: Linear, job: RowJob) -> list[Sums]:
    moments, parts = linear.sample.moments, []
    for cell in moments.count[:, 0].nonzero()[0].tolist():
        z, count = moments.stand_ins(cell)
        parts.append((0, cell, job.kernel(ArrayRows(z, cell, count=count))))
    return add_up([job], [parts])


def _without_noise(linear: Linear, variance: Variance) -> Variance:
    """A variance that is only rounding error is zero, so that it never yields a p-value."""
    regression = linear.regression
    noise = np.abs(regression.residual).max(0) @ regression.moments.noise
    floor = noise**2 * (100 / regression.moments.total_weight / regression.moments.n)
    parts = [variance.sample, variance.population]
    real = np.array([part.diagonal() for part in parts]) > floor.repeat(regression.arms)
    if real.all():
        return variance
    sample, population = (part * np.outer(kept, kept) for part, kept in zip(parts, real, strict=True))
    varies = real[0].reshape(len(floor), -1).any(1).repeat(len(regression.gradient))
    return variance._replace(
        coefficients=variance.coefficients.of(np.diag(varies)), sample=sample, population=population
    )
