"""The second sweep: a regression's scores, summed by row or by cluster, give its arm means' covariance."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.base import ClusterJob, RowJob, Sums
from regadjust.engines.chunk import ArrayRows
from regadjust.engines.memory import add_up
from regadjust.engines.steps import Steps
from regadjust.errors import RegadjustError
from regadjust.estimation.means import ArmMeans
from regadjust.estimation.sandwich import Sandwich, Targets, Variance
from regadjust.model.linear import Linear

_MOST_SLOPE_DFS = 12
_SMALL_SAMPLE = 2_000  # units; past this a slope's own degrees of freedom hardly matter


@dataclass(frozen=True)
class Estimate:
    linear: Linear
    means: ArmMeans
    variance: Variance
    slope_df: float  # typical of the interactions' coefficients


def estimate(linear: Linear) -> Steps[Estimate]:
    sample, regression = linear.sample, linear.regression
    arms, gradient = regression.arms, regression.gradient
    pairs = list(combinations(range(arms), 2))
    contrasts = [gradient[:, a] - gradient[:, b] if b else gradient[:, a] for b, a in pairs]
    if sample.units <= _SMALL_SAMPLE:
        tested = [position for position, (covariate, arm) in enumerate(linear.slopes) if covariate and arm]
        contrasts += list(np.eye(len(gradient))[tested[:: len(tested) // _MOST_SLOPE_DFS + 1]])
    targets = Targets(gradient, regression.spread, np.array(contrasts).T)

    # The last term of the df moves a p-value by about p / n^2 in the smallest arm.
    exact_df = (
        sample.clustering is not None or regression.parameters > 2e-10 * float(sample.rows_per_arm.min()) ** 2
    )
    variance = yield from _variance(linear, targets, exact_df)
    if not variance.df_is_settled:
        variance = yield from _variance(linear, targets, True)
    if not variance.unseen[: len(pairs)].max() < 1e-5:
        raise RegadjustError(
            f"The effect rests on {'clusters' if sample.clustering else 'rows'} that the model fits "
            "exactly, so its variance cannot be estimated. Use fewer covariates, or common slopes (+ in "
            "place of *)."
        )
    df = np.full((arms, arms), np.nan)
    for (a, b), value in zip(pairs, variance.df, strict=False):
        df[a, b] = df[b, a] = value
    slope_df = variance.df[len(pairs) :] if len(contrasts) > len(pairs) else variance.df
    given_x, population = _without_noise(linear, variance)
    means = ArmMeans(regression.means.reshape(-1), given_x, population, df)
    return Estimate(linear, means, variance, float(1 / np.mean(1 / slope_df)))


def _variance(linear: Linear, targets: Targets, exact_df: bool) -> Steps[Variance]:
    sample, clustering = linear.sample, linear.sample.clustering
    from_moments = (
        clustering is None and sample.block.weight is None and len(linear.names) < len(sample.design.arms)
    )
    sandwich = Sandwich(
        linear.regression,
        targets,
        sample.se,
        own_bases=clustering is None or clustering.nested,
        exact_df=exact_df or from_moments,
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
            )
        ]
    else:
        job = RowJob(sample.block, sandwich.row_kernel, width=sandwich.width)
        # With no regressor but the arm, every sum is a quadratic in z: the moments hold it already.
        (sums,) = _on_stand_ins(linear, job) if from_moments else (yield [job])
    return sandwich.variance(sums, sample.units)


def _on_stand_ins(linear: Linear, job: RowJob) -> list[Sums]:
    moments, parts = linear.sample.moments, []
    for cell in moments.count[:, 0].nonzero()[0].tolist():
        z, count = moments.stand_ins(cell)
        parts.append((0, cell, job.kernel(ArrayRows(z, cell, count=count))))
    return add_up([job], [parts])


def _without_noise(linear: Linear, variance: Variance) -> list[Array]:
    """A variance that is only rounding error is zero, so that it never yields a p-value."""
    regression = linear.regression
    noise = np.abs(regression.residual).max(0) @ regression.moments.noise
    floor = (
        np.repeat(noise**2 / regression.moments.total_weight / regression.moments.n, regression.arms) * 100
    )
    real = [part.diagonal() > floor for part in (variance.sample, variance.population)]
    return [variance.sample * np.outer(real[0], real[0]), variance.population * np.outer(real[1], real[1])]
