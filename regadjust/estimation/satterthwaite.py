"""Satterthwaite's degrees of freedom from a sandwich's sums, and when fewer sums will do.

The sums are of a = u'S u and d = S u over rows or clusters; docs/mathematics.md has the formula.
"""

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.base import Sums
from regadjust.estimation.regression import Regression


def satterthwaite(sums: Sums, bases: Array, parameters: int) -> tuple[Array, bool]:
    """Also whether the value is sure to move no p-value, as it may without the sum of d d'."""
    seen, aa, add = seen_length(sums), sums["a a"].sum(0), sums["a dd"].sum(0)
    if "d d'" not in sums:
        # |sum d d'|^2 lies between trace^2 / rank and sum a |d|^2.
        doubt = add - sums["dd"].sum(0) ** 2 / parameters
        return seen**2 / (aa - add), harmless(doubt / seen**2)
    norms = _squared_norms(bases, sums["d d'"])
    if "level dd 0" in sums:
        for contrast in range(len(norms)):
            by_level = sums[f"level dd {contrast}"].sum(0) ** 2
            norms[contrast] += by_level[0].sum() + 2 * by_level[1:].sum()
    return seen**2 / (aa - 2 * add + norms), True


def doubt_given_moments(regression: Regression, contrasts: Array) -> Array:
    """How far 1/df can differ between two sets of unweighted rows with the same moments.

    A row's weight t in a contrast is nearly its arm's mean weight, and the moments bound the rest.
    """
    moments, solution, p = regression.moments, regression.solution, regression.parameters
    on_x = contrasts[:-1].T @ solution.r_inverse @ solution.r_inverse.T
    t = on_x @ regression.x
    t[:, :, 0] += contrasts[-1] / moments.n - on_x @ regression.x_mean
    mean, within = (moments.mean @ t.mT)[:, 0], ((moments.root @ t.mT) ** 2).sum((0, 1))
    length = moments.count[:, 0] @ mean**2 + within
    one, some, many = (
        (np.sqrt(rows) * np.abs(mean).max(0) + np.sqrt(within)) ** 2 / length for rows in (1, p, 2 * p)
    )  # the most of a contrast's squared length that so many rows can hold
    return np.asarray(3 * one**2 + 4 * one * some + 2 * many**2)


def harmless(doubt: Array) -> bool:
    """Whether this doubt in 1/df moves no p-value by 1e-9. A p-value's slope in 1/df is under 0.32."""
    return bool((0.32 * doubt < 1e-9).all())


def seen_length(sums: Sums) -> Array:
    """The sum of a - |d|^2: a contrast's squared length, less its weight on rows of leverage 1."""
    return np.asarray((sums["seen"] if "seen" in sums else sums["a"] - sums["dd"]).sum(0))


def _squared_norms(bases: Array, parts: Array) -> Array:
    """For each contrast, of the sum over cells of basis @ part @ basis'. In batches, to bound the memory."""
    bases = bases[:, :, : parts.shape[2]]
    cells, p, r = bases.shape
    stacked, step = bases.mT.reshape(cells * r, p), (1 << 18) // (p * max(p, cells * r)) + 1
    norms = []
    for start in range(0, parts.shape[1], step):
        batch = parts[:, start : start + step]
        right = (batch.reshape(cells, -1, r) @ bases.mT).reshape(cells, -1, r, p).swapaxes(0, 1)
        total = (stacked.T @ right.reshape(-1, cells * r, p)).reshape(-1, p * p)
        norms.append(np.vecdot(total, total))
    return np.concatenate(norms)
