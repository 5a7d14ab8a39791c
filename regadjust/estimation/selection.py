"""What further covariates would gain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regadjust.arrays import Array
from regadjust.estimation.regression import Regression


@dataclass(frozen=True)
class Gains:
    """Scatters of [outcome, candidates' columns] with the current regression partialled out."""

    fitting: Array  # over rows: gives the slopes
    judging: Array  # over randomised units: gives the variance
    sizes: list[int]
    units: int
    parameters: int  # of the current regression
    residual: Array  # (cells, columns, K): the maps of the partialled columns
    by_level: Array  # and what each absorbed level takes off them

    @classmethod
    def of(cls, regression: Regression, outcome: Array, candidates: Sequence[Array]) -> "Gains":
        """Over rows. `outcome` weights the regression's outcomes; each candidate is maps of z."""
        moments, columns = regression.moments, np.concatenate(candidates)
        y = np.concatenate(
            [
                outcome @ (regression.outcome - regression.offset),
                np.repeat(columns[None], len(regression.x), 0),
            ],
            axis=1,
        )
        # In units of each column's own length, what the regression already spans is near zero.
        y /= np.sqrt(np.maximum(np.abs(y).max(0) ** 2 @ moments.squares, 1e-300))[:, None]
        partial = Regression.fit(moments, regression.under, np.zeros_like(y[0]), offset=-y)
        scatter, sizes = partial.solution.residual_scatter, [len(one) for one in candidates]
        return cls(
            scatter, scatter, sizes, moments.n, regression.parameters, partial.residual, partial.alpha_left
        )

    @property
    def spare(self) -> int:
        return max(self.units - self.parameters, 2)

    def reduction(self, chosen: Sequence[int]) -> float:
        """k fitted slopes hide k of the residual's degrees of freedom, and add as much again to the effect's
        variance.
        """
        if not chosen:
            return 0.0
        starts = np.cumsum([1, *self.sizes])
        used = np.concatenate([np.arange(starts[index], starts[index + 1]) for index in chosen])
        spread, directions = np.linalg.eigh(self.fitting[np.ix_(used, used)])
        real = spread > 1e-13
        slopes = directions[:, real] / spread[real] @ (directions[:, real].T @ self.fitting[used, 0])
        residual, used = np.append(1, -slopes), np.append(0, used)
        left = residual @ self.judging[np.ix_(used, used)] @ residual / self.judging[0, 0]
        return float(1 - left * (self.spare / max(self.spare - real.sum(), 0.5)) ** 2)
