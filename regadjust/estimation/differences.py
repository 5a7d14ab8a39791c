"""What the sandwich comes to when the arms are the only regressors, as in CUPED: a row's leverage is 1/n.

With independent rows of equal weight the moments hold all that it needs, so there is no second sweep.
"""

from itertools import combinations

import numpy as np

from regadjust.arrays import Array
from regadjust.estimation.means import ArmMeans, to_effects
from regadjust.estimation.moments import Moments
from regadjust.estimation.variance import Covariance, Variance, leverage_power


def raw_means(moments: Moments, outcome: Array, se: str) -> ArmMeans:
    """Plain arm means, from moments with one cell for each arm."""
    n, roots = moments.count[:, 0], moments.root @ outcome.T
    effects = to_effects(len(n))
    means = effects @ (moments.mean[:, 0] + moments.shift) @ outcome.T
    covariance = _of_levels(effects, roots.mT @ roots, n, se)
    return ArmMeans(means.T.reshape(-1), covariance, covariance, np.full((len(n), len(n)), np.nan))


def variance_of_differences(moments: Moments, residual: Array, offset: Array, arms: int, se: str) -> Variance:
    """`residual` and `offset` are each cell's maps of z. The offset is the spread of the control mean."""
    m, n = residual.shape[1], moments.count.reshape(-1, arms).sum(0)
    total = moments.n
    products = moments.products(np.concatenate([residual, offset / total], axis=1))
    products = products.reshape(-1, arms, 2 * m, 2 * m).sum(0)

    # [control mean, effects, mean outcome] from the arms' means
    mixes = np.concatenate([to_effects(arms), n[None] / total])
    joint = _of_levels(mixes, products[:, :m, :m], n, se).reshape(m, arms + 1, m, arms + 1)
    coefficients, sample = joint[:, 1:, :, 1:], joint[:, :-1, :, :-1]
    finite = total / (total - 1)
    population = sample.copy()
    population[:, 0, :, 0] += finite * products[:, m:, m:].sum(0)
    if se != "classical":
        cross = np.einsum("ba,aij->ibj", mixes[:-1] * (_scale(n, se) * finite**0.5), products[:, :m, m:])
        population[..., 0] += cross
        population[:, 0] += cross.transpose(2, 0, 1)

    by_pair = df_of_differences(n) if se == "HC2" else np.full((arms, arms), total - arms, dtype=float)
    df = np.array([by_pair[pair] for pair in combinations(range(arms), 2)])
    coefficients, sample, population = (
        part.reshape(m * arms, -1) for part in (coefficients, sample, population)
    )
    return Variance(
        Covariance(np.eye(m * arms), coefficients), sample, population, df, np.zeros(len(df)), True, None
    )


def df_of_differences(n: Array) -> Array:
    """(arms, arms): Satterthwaite's, for means of n units."""
    share, doubt = 1 / n, 1 / n**2 / (n - 1)
    return np.asarray((share + share[:, None]) ** 2 / (doubt + doubt[:, None]))


def _scale(n: Array, se: str) -> Array:
    """The factor on a residual in its arm's mean."""
    factor = 1 / (1 - len(n) / n.sum()) if se in ("HC1", "classical") else 1.0
    return np.array([factor**0.5 / size / (1 - 1 / size) ** leverage_power(se) for size in n.tolist()])


def _of_levels(mixes: Array, scatter: Array, n: Array, se: str) -> Array:
    """The covariance of mixes of the arms' means, outcome by outcome, from each arm's residual scatter."""
    if se == "classical":
        scatter = scatter.sum(0) * (n / n.sum())[:, None, None]
    scaled = mixes * _scale(n, se)
    covariance = np.einsum("aij,ba,ca->ibjc", scatter, scaled, scaled)
    return np.asarray(covariance.reshape(len(mixes) * scatter.shape[1], -1))
