"""The evaluator of a latent mixture that has level columns."""

from collections.abc import Callable

import numpy as np

from mdnreg._gmcm.intervals import IntervalEvaluator
from mdnreg._utils.types import Array, Indices
lazy from mdnreg._gmcm.latent import LatentMixture
lazy from mdnreg._gmcm.prediction import Evaluator

# Responsibilities are raised to this, so that some term of every row is positive.
MIN_RESPONSIBILITY = 1e-300


class LevelEvaluator:
    """The methods of `core.MixtureEvaluator`, for blocks of points or of intervals.

    `create_evaluator` gives the evaluator of the Gaussian columns, which determines the kind of
    block. Level columns then multiply each component's term by their density ratios.
    """

    def __init__(
        self, mixture: LatentMixture, create_evaluator: Callable[[LatentMixture], Evaluator]
    ) -> None:
        self._levels, self._n_components = mixture.level_columns, len(mixture.weights)
        self._gaussian_columns = mixture.gaussian_columns.tolist()
        self._other_columns = [j for j in self._levels if j not in self._gaussian_columns]
        self._base = create_evaluator(mixture.gaussian_mixture)
        self._standard_normal = IntervalEvaluator(mixture.create_standard_normal(1))

    def compute_log_density(self, y: Array, log_margins: Array | None, out: Array) -> None:
        self.compute_responsibilities(y, np.empty((self._n_components, y.shape[-1])), out)
        if log_margins is not None:
            out -= log_margins

    def compute_responsibilities(self, y: Array, out: Array, log_density: Array | None) -> None:
        self._base.compute_responsibilities(self._select_gaussian_columns(y), out, log_density)
        log_sums = self._apply_levels(y, out)
        if log_density is not None:
            log_density += log_sums
            if self._other_columns:
                ends = _get_ends(y, self._other_columns)
                log_margins = np.empty(ends.shape[1:])
                self._standard_normal.compute_log_density(
                    ends.reshape(2, 1, -1), None, log_margins.ravel()
                )
                log_density += log_margins.sum(axis=0)

    def predict_component(self, y: Array, out: Indices) -> None:
        responsibilities = np.empty((self._n_components, y.shape[-1]))
        self.compute_responsibilities(y, responsibilities, None)
        responsibilities.argmax(axis=0, out=out)

    def compute_conditional(
        self, y: Array, target: int, weights: Array, means: Array, scales: Array
    ) -> None:
        """Write the (K, n) mixtures of `target`, which must not be a level column."""
        index = self._gaussian_columns.index(target)
        self._base.compute_conditional(
            self._select_gaussian_columns(y), index, weights, means, scales
        )
        self._apply_levels(y, weights)

    def _select_gaussian_columns(self, y: Array) -> Array:
        return y.take(self._gaussian_columns, axis=-2)

    def _apply_levels(self, y: Array, responsibilities: Array) -> Array:
        """Update `responsibilities` in place, and return the log of the change in the density."""
        terms = np.log(np.maximum(responsibilities, MIN_RESPONSIBILITY))
        for j, column in self._levels.items():
            terms += column.log_ratios.take(column.find_levels(*_get_ends(y, j)), axis=1)
        maxima = terms.max(axis=0)
        terms -= maxima
        sums = np.exp(terms, out=terms).sum(axis=0)
        np.divide(terms, sums, out=responsibilities)
        return maxima + np.log(sums)


def _get_ends(y: Array, column: int | list[int]) -> Array:
    """Return the low and high ends of some columns of a block of points or of intervals."""
    return y[:, column] if y.ndim == 3 else np.array([y[column], y[column]])
