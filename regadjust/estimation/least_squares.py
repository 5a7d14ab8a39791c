"""Least squares from moments, with the intercept or a factor absorbed."""

from dataclasses import dataclass

import numpy as np

from regadjust.arrays import Array
from regadjust.estimation.moments import Moments

_MOST_NOISE = 0.05  # a direction that is this much rounding error is redundant


@dataclass(frozen=True)
class Solution:
    """y = alpha_f + x'beta + e, where x and y are maps of z and X, less its level means, is QR."""

    kept: Array  # marks the regressors that are not redundant
    aliases: Array  # (kept, dropped): the kept regressors that make up each dropped one, by share of length
    r_inverse: Array  # (p, p)
    beta: Array  # (p, outcomes)
    level_weight: Array  # (f)
    x_mean: Array  # (f, p)
    y_mean: Array  # (f, outcomes)
    residual_scatter: Array  # (outcomes, outcomes)

    @property
    def all_beta(self) -> Array:
        """Beta with a zero for each dropped regressor."""
        beta = np.zeros((len(self.kept), self.beta.shape[1]))
        beta[self.kept] = self.beta
        return beta


def solve(moments: Moments, x: Array, y: Array) -> Solution:
    """`x` is (cells, p, K) and `y` is (cells, outcomes, K). Of collinear regressors the first is kept."""
    p = x.shape[1]
    maps = np.concatenate([x, y], axis=1).mT
    level_weight = moments.weight.sum(0)
    cell_means = moments.mean @ maps
    weight = moments.weight[..., None]
    level_means = (weight * cell_means).sum(0) / np.maximum(level_weight, 1e-300)[:, None]
    between = np.sqrt(weight) * (cell_means - level_means)
    # These few rows have the same cross-products as all the rows, demeaned, but not their squared condition.
    rows = np.concatenate([moments.root @ maps, between], axis=1).reshape(-1, maps.shape[2])
    triangle = _triangle(rows)

    noise = np.abs(x).max(0) @ moments.noise
    kept, aliases = np.ones(p, dtype=bool), np.zeros((p, 0))
    r_inverse = _inverse(triangle[:p, :p])
    if not (noise @ np.abs(r_inverse) < _MOST_NOISE).all():
        kept = _independent(triangle[:, :p], noise)
        dropped = triangle[:, :p][:, ~kept]
        ordered = np.concatenate([triangle[:, :p][:, kept], triangle[:, p:], dropped], axis=1)
        triangle, p = _triangle(ordered), int(kept.sum())
        r_inverse = _inverse(triangle[:p, :p])
        lengths = np.linalg.norm(ordered, axis=0)
        shares = r_inverse @ triangle[:p, p + y.shape[1] :] * lengths[:p, None]
        length = lengths[p + y.shape[1] :]
        aliases = shares / np.where(length * _MOST_NOISE > noise[~kept], length, np.inf)
    outcomes = slice(p, p + y.shape[1])
    beta = np.linalg.solve(triangle[:p, :p], triangle[:p, outcomes])
    residual = triangle[p:, outcomes]
    x_mean, y_mean = level_means[:, : len(kept)].compress(kept, axis=1), level_means[:, len(kept) :]
    return Solution(kept, aliases, r_inverse, beta, level_weight, x_mean, y_mean, residual.T @ residual)


def _triangle(rows: Array) -> Array:
    if (short := rows.shape[1] - len(rows)) > 0:
        rows = np.concatenate([rows, np.zeros((short, rows.shape[1]))])
    order = np.arange(rows.shape[1])
    packed = np.linalg.qr(rows, mode="raw")[0].T  # mode="r" is slow to zero a small triangle
    return np.where(order[:, None] <= order, packed[: len(order)], 0)


def _inverse(triangle: Array) -> Array:
    try:
        return np.asarray(np.linalg.inv(triangle))
    except np.linalg.LinAlgError:
        return np.full_like(triangle, np.inf)


def _independent(columns: Array, noise: Array) -> Array:
    """Gram-Schmidt in order, passing over each column whose new direction is mostly rounding error."""
    p = columns.shape[1]
    kept = np.zeros(p, dtype=bool)
    basis, recipe = np.zeros((p, len(columns))), np.zeros((p, p))  # basis = recipe @ columns.T
    found = 0
    for j in range(p):
        rest, made_of = columns[:, j].copy(), np.zeros(p)
        made_of[j] = 1
        for _ in range(2):  # a second pass restores the orthogonality that rounding takes
            overlap = basis[:found] @ rest
            rest -= overlap @ basis[:found]
            made_of -= overlap @ recipe[:found]
        length = np.linalg.norm(rest)
        if np.abs(made_of) @ noise < _MOST_NOISE * length:
            kept[j], basis[found], recipe[found] = True, rest / length, made_of / length
            found += 1
    return kept
