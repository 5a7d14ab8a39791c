"""The sandwich: each row's influence on the arm means, summed by row or by cluster, then squared.

With X = QR, a linear function c'beta has the score l'q e, where l = R^-T c. The error types differ only in
the power of (1 - leverage) that scales e.
"""

import math
from dataclasses import dataclass

import numpy as np

from regadjust.arrays import Array
from regadjust.engines.base import Clusters, Rows, Sums
from regadjust.engines.expr import Expr
from regadjust.estimation.means import Influence
from regadjust.estimation.regression import Regression
from regadjust.estimation.satterthwaite import satterthwaite, seen_length
from regadjust.estimation.variance import ROW_ERRORS, Covariance, Variance, leverage_power

_NO_SLACK = 1e-9  # 1 - leverage below this is zero: the fit passes through the row
_SERIES_BELOW = 0.05
_FEW_ENTRIES = 300  # up to here, eigenvalues are quicker than a series


@dataclass(frozen=True)
class Targets:
    """The functions of the fit whose variance is wanted."""

    gradient: Array  # (p + 1, arms)
    spread: Array  # (cells, outcomes, arms, K)
    contrasts: Array  # (p + 1, contrasts): those that need their own degrees of freedom


class Sandwich:
    """Small fixed matrices that turn a row z into [e, level coordinate, q, spread, l'q].

    q has the coordinates of the regressors, then that of the intercept. Where it can, each cell uses its own
    orthonormal basis for them: a row of one arm spans few of Lin's p dimensions.
    """

    def __init__(
        self,
        regression: Regression,
        targets: Targets,
        se: str,
        *,
        level: Expr | None = None,
        level_leverage: bool = True,
        own_bases: bool = True,
        exact_df: bool = True,
        keep_influence: bool = False,
    ) -> None:
        """`level_leverage` is off where clusters hold whole levels: the levels then drop out of CR2."""
        self.regression, self.targets, self.se, self.level = regression, targets, se, level
        self.power = leverage_power(se)
        self.exact_df, self.keep_influence = exact_df, keep_influence
        self.by_level = level is not None and level_leverage and self.power > 0
        solution, total = regression.solution, regression.moments.total_weight
        cells, p, columns = regression.x.shape

        self.bread = np.zeros((p + 1, p + 1))  # [beta, mean outcome] = bread @ Q'y
        self.bread[:p, :p], self.bread[p, p] = solution.r_inverse, total**-0.5
        self.l = self.bread.T @ targets.contrasts if self.power else np.zeros((p + 1, 0))
        q = regression.orthonormal(centred=level is None)
        e, spread = regression.residual, targets.spread / total
        alpha = regression.alpha
        if level is None:
            spread[:, :, 0, 0] += alpha[0] / total
        if level is None and own_bases and len(used := np.flatnonzero(q.any((0, 1)))) <= p:
            self.basis = np.linalg.qr(q[:, :, used]).Q
        else:
            self.basis = np.eye(p + 1)[None].repeat(cells, 0)
        self.outcomes = m = e.shape[1]
        varies = np.asarray(spread.any((0, 3)))  # common slopes give an effect no spread
        varies[:, 0] = True
        self.varies = varies.reshape(-1)

        start, r = m + self.by_level, self.basis.shape[2]
        self.q = slice(start, start + r)
        self.leverage = slice(m, start + r - (level is not None))
        self.spread = slice(start + r, start + r + int(varies.sum()))
        self.t = slice(self.spread.stop, None)
        parts = [e, np.zeros((cells, self.by_level + 0, columns)), self.basis.mT @ q, spread[:, varies]]
        self.maps = np.concatenate([*parts, self.l.T @ q] if se in ROW_ERRORS else parts, axis=1)
        if level is not None:
            q_mean = solution.x_mean @ solution.r_inverse
            self.level_weight = np.where(solution.level_weight > 0, solution.level_weight, np.inf)
            self.level_part = np.zeros((self.maps.shape[1], len(alpha)))
            self.level_part[:m] = -regression.alpha_left.T
            self.level_part[m:start] = self.level_weight**-0.5
            self.level_part[start : start + p] = -q_mean.T
            self.level_part[self.spread][(self.varies.cumsum() - 1)[:: regression.arms]] = alpha.T / total
            if se in ROW_ERRORS:
                self.level_part[self.t] = -(q_mean @ self.l[:p]).T
            self.level_part = np.ascontiguousarray(self.level_part.T)

    @property
    def width(self) -> int:
        return int(self.maps.shape[1] + self.outcomes * self.basis.shape[2] + self.l.shape[1])

    def _derive(self, rows: Rows) -> Array:
        derived = rows.linear(self.maps, rows.z)
        if self.level is not None:
            derived += rows.lookup(self.level_part, self.level)
        return derived

    def _influence(self, derived: Array, e: Array) -> Array:
        """[q e for each outcome, spread]. Overwrites q."""
        q = derived[self.q]
        others = [q * residual for residual in e[:-1]]
        q *= e[-1]
        last = derived[self.q.start : self.spread.stop]
        return np.concatenate([*others, last]) if others else last

    def row_kernel(self, rows: Rows) -> Sums:
        derived = self._derive(rows)
        e, w, sums = derived[: self.outcomes], rows.weight, {}
        if self.power:
            q = derived[self.leverage]
            h = _times(rows.squares(q), w)
            scale = rows.inverse_root(1 - h, _NO_SLACK)
            if self.l.size:
                sums = self._for_df(rows, derived[self.t], q, h, scale)
            e *= scale if self.power == 0.5 else scale * scale
        influence = _times(self._influence(derived, e), w)
        return sums | {"meat": rows.gram(_times(influence, rows.count), influence)}

    def moves(self, rows: Rows, outcome: Array) -> Array:
        """How far leaving each row out would move each contrast, for this mix of the outcomes."""
        derived = self._derive(rows)
        scale = rows.inverse_root(1 - _times(rows.squares(derived[self.leverage]), rows.weight), _NO_SLACK)
        return _times(derived[self.t] * (outcome @ derived[: self.outcomes] * scale * scale), rows.weight)

    def _for_df(self, rows: Rows, t: Array, q: Array, h: Array, scale: Array) -> Sums:
        """The sums of a = t^2 / (1 - h) and d d' = a q q' that the degrees of freedom need. Overwrites t."""
        t *= scale
        a = _times(np.multiply(t, t, out=t), rows.weight)
        repeated = _times(a, rows.count)
        sums = {"a": rows.sums(repeated), "dd": rows.dots(repeated, h[None])}
        if self.power == 0.5:
            sums |= {"a a": rows.dots(repeated, a), "a dd": rows.dots(repeated, a * h)}
            if self.exact_df:
                sums |= self._row_dd(rows, q, _times(repeated, rows.weight))
        return sums

    def _row_dd(self, rows: Rows, q: Array, a: Array) -> Sums:
        """Each level has a coordinate of its own, so that part of d d' is by level."""
        sums = {"d d'": rows.grams(a, q[self.by_level :])}
        if self.level is not None:
            for contrast, weight in enumerate(a):
                sums[f"level dd {contrast}"] = rows.totals(
                    q * (weight * q[0]), self.level, len(self.level_weight)
                )
        return sums

    def cluster_kernel(self, rows: Rows) -> tuple[Array, Array]:
        derived = self._derive(rows)
        w = rows.count if rows.weight is None else _times(rows.weight, rows.count)
        if not self.power:
            return derived[:0], _times(self._influence(derived, derived[: self.outcomes]), w)
        crossed, added = derived[: self.leverage.stop], _times(derived[self.spread], w)
        if self.by_level:
            assert self.level is not None
            which = np.column_stack([np.ones(len(self.level_weight)), np.arange(len(self.level_weight))])
            added = np.concatenate([added, rows.lookup(which, self.level)])
        return _times(crossed, None if w is None else w**0.5), added

    def reduce(self, clusters: Clusters) -> Sums:
        influence, sums = self._corrected(clusters) if self.power else (clusters.sums, {})
        if self.keep_influence:
            sums["influence"] = [(clusters.cell, clusters.ids, influence)]
        return sums | {"meat": np.dot(influence.T, influence)}

    def _corrected(self, clusters: Clusters) -> tuple[Array, Sums]:
        """CR2 and CR3: u = (I - S)^-power l, d = S u and a = u'd in each cluster, where S = Q_g'Q_g."""
        m, spread = self.outcomes, clusters.sums
        S, scores = clusters.gram[:, m:, m:], clusters.gram[:, m:, :m]
        l = self.basis[clusters.cell].T @ self.l  # noqa: E741
        if self.level is not None:  # no contrast has weight on the levels or the intercept
            l = np.concatenate([l[-1:], l[:-1]]) if self.by_level else l[:-1]  # noqa: E741
        both = np.empty_like(S, shape=(len(S), len(l), m + l.shape[1]))
        both[:, :, :m], both[:, :, m:] = scores, l
        corrected, lost = inverse_power(S, both, self.power)
        scores, u = corrected[:, :, :m], corrected[:, :, m:]
        sums = {"seen": ((S.sum(0) @ l) * l).sum(0) - lost[m:]}
        if self.by_level:
            spread, level = spread[:, :-2], np.rint(spread[:, -1] / spread[:, -2]).astype(np.intp)
            share = np.sqrt(self.level_weight[level] / self.regression.moments.total_weight)
            scores = np.concatenate([scores[:, 1:], scores[:, :1] * share[:, None, None]], axis=1)
        elif self.level is not None:
            scores = np.concatenate([scores, np.zeros((len(S), 1, m))], axis=1)
        if self.power == 0.5:
            d = _each_product(S, u)
            a, dd = np.einsum("grc,grc->cg", u, d), np.einsum("grc,grc->cg", d, d)
            sums |= {"a a": np.vecdot(a, a), "a dd": np.vecdot(a, dd)}
            d = np.ascontiguousarray(d.transpose(2, 1, 0))
            sums["d d'"] = np.array([np.dot(one, one.T) for one in d[:, self.by_level :]])
            if self.by_level:
                for contrast, one in enumerate(d):
                    by_level = [np.bincount(level, row, len(self.level_weight)) for row in one * one[0]]
                    sums[f"level dd {contrast}"] = np.array(by_level)
        return np.concatenate([scores.mT.reshape(len(S), -1), spread], axis=1), sums

    def variance(self, sums: Sums, clusters: int) -> Variance:
        """`clusters` is their number, or that of the rows if errors are not clustered."""
        regression, m = self.regression, self.outcomes
        n, residual_df = regression.moments.n, regression.moments.n - regression.parameters
        finite = clusters / (clusters - 1)
        factor = {"HC1": n / residual_df, "CR1": finite * (n - 1) / residual_df}.get(self.se, 1.0)
        to_q = math.sqrt(factor) * _per_outcome(self.basis, m)
        bread, to_means = (
            _per_outcome(part[None], m)[0] for part in (self.bread, self.targets.gradient.T @ self.bread)
        )
        to_spread = math.sqrt(finite) * np.eye(len(self.varies))[:, self.varies]
        k, meat = to_q.shape[2], sums["meat"]
        of_q = (to_q @ meat[:, :k, :k] @ to_q.mT).sum(0)
        cross = to_means @ (to_q @ meat[:, :k, k:]).sum(0) @ to_spread.T
        if self.se == "classical":
            of_q = np.kron(regression.solution.residual_scatter / residual_df, np.eye(len(self.bread)))
            cross[:] = 0
        sample = to_means @ of_q @ to_means.T
        population = sample + cross + cross.T + to_spread @ meat[:, k:, k:].sum(0) @ to_spread.T

        influence = None
        if self.keep_influence:
            batches = sums["influence"]
            scores = np.concatenate([part[:, :k] @ (to_means @ to_q[c]).T for c, _, part in batches])
            spread = np.concatenate([part[:, k:] for _, _, part in batches]) @ to_spread.T
            influence = Influence(np.concatenate([ids for _, ids, _ in batches]), scores, scores + spread)
        contrasts = self.targets.contrasts.shape[1]
        df, settled = np.full(contrasts, residual_df if self.se in ROW_ERRORS else clusters - 1.0), True
        if self.power == 0.5 and contrasts:
            df, settled = satterthwaite(sums, self.basis, regression.parameters)
        unseen = 1 - seen_length(sums) / (self.l**2).sum(0) if self.l.size else np.zeros(contrasts)
        return Variance(Covariance(bread, of_q), sample, population, df, unseen, settled, influence)


def _times(values: Array, factor: Array | None) -> Array:
    return values if factor is None else values * factor


def _per_outcome(maps: Array, outcomes: int) -> Array:
    """Each map, repeated down a diagonal."""
    if outcomes == 1:
        return maps
    cells, rows, columns = maps.shape
    blocks = np.eye(outcomes)[:, None, :, None] * maps[:, None, :, None, :]
    return np.asarray(blocks.reshape(cells, outcomes * rows, outcomes * columns))


def _each_product(S: Array, vectors: Array) -> Array:
    """S @ vectors for each cluster, by whichever loop suits the order in which S is stored."""
    return np.asarray(np.einsum("gij,gjc->gic", S, vectors) if S.strides[0] == S.itemsize else S @ vectors)


def inverse_power(S: Array, vectors: Array, power: float) -> tuple[Array, Array]:
    """(I - S)^-power @ vectors by pseudo-inverse, and the vectors' squared length in the null spaces.

    The traces of S add up to p, so all but a few clusters take the binomial series and no eigenvalues.
    """
    trace = np.einsum("gii->g", S)
    large = trace > (_SERIES_BELOW if len(S) * len(S[0]) ** 2 > _FEW_ENTRIES else -1)
    result, lost = vectors.copy("K"), np.zeros(vectors.shape[2])
    term = vectors
    for order in range(1, math.ceil(math.log(1e-12) / math.log(trace[~large].max(initial=1e-13)))):
        term = _each_product(S, term)
        term *= (power + order - 1) / order
        result += term
    if large.any():
        values, directions = np.linalg.eigh(S[large])
        slack = np.where(1 - values > _NO_SLACK, 1 - values, np.inf)[..., None]
        along = directions.mT @ vectors[large]
        result[large] = directions @ (along * slack**-power)
        lost = (along**2 * np.isinf(slack)).sum((0, 1))
    return result, lost
