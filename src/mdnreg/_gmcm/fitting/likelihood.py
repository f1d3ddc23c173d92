"""The copula's log-likelihood (eq. 2) on fixed normal scores, with its gradient."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from mdnreg._core import copula as core
from mdnreg._gmcm.fitting import defaults
from mdnreg._gmcm.fitting.defaults import LIKELIHOOD_TOLERANCE
from mdnreg._gmcm.latent import tabulate_margins
from mdnreg._gmcm.missing_patterns import MissingPatternBatch, MixtureParameters
from mdnreg._gmcm.prediction import get_block_row_count
from mdnreg._utils.parallel import Workers, split_rows
from mdnreg._utils.types import Array


class Likelihood(Protocol):
    scores: MissingPatternBatch

    def __call__(self, mixture: MixtureParameters) -> tuple[float, Array]:
        """Return the log-likelihood and its gradient, in the layout of joint_likelihood.pxi."""

    def compute_latent_points(self, mixture: MixtureParameters) -> MissingPatternBatch:
        """Map the scores to this mixture's margins. The result is valid until the next call."""


def create_likelihood(
    scores: MissingPatternBatch, workers: Workers, tolerance: float = LIKELIHOOD_TOLERANCE
) -> Likelihood:
    """Return the implementation that is faster for the size of `scores`."""
    if len(scores) <= defaults.MAX_SORTED_ROWS or scores.values.size <= defaults.MAX_SORTED_VALUES:
        return SortedLikelihood(scores, workers, tolerance)
    return BlockLikelihood(scores, workers, tolerance)


def compute_block_terms(
    scores: MissingPatternBatch, mixture: MixtureParameters, margin_map: core.MarginMap
) -> tuple[float, Array]:
    """Return the contribution of one block of rows to the log-likelihood and its gradient."""
    y, y_gradient = scores.values.copy(), np.empty(scores.values.shape)
    log_margins = np.zeros(len(scores))
    margin_map.apply(y, log_margins[None], 0)
    latent = MissingPatternBatch(y, scores.sample_weight, scores.run_offsets)
    joint_term, gradient = latent.compute_run_terms(mixture, scores.run_offsets, y_gradient)
    margin_gradients = np.empty((scores.n_columns, len(mixture.weights), 3))
    margin_map.compute_gradient(
        scores.values, y, y_gradient, scores.sample_weight, margin_gradients
    )
    core.add_margin_gradients(margin_gradients, gradient)
    return joint_term - float(log_margins @ scores.sample_weight), gradient


class BlockLikelihood:
    """A sum over independent blocks, which stores nothing for any row between passes."""

    def __init__(
        self, scores: MissingPatternBatch, workers: Workers, tolerance: float = LIKELIHOOD_TOLERANCE
    ) -> None:
        self.scores, self._workers, self._tolerance = scores, workers, tolerance
        max_rows = get_block_row_count(min(scores.n_columns, defaults.MAX_BLOCK_SIZING_COLUMNS))
        self._blocks = [scores[rows] for rows in split_rows(len(scores), max_rows)]

    def __call__(self, mixture: MixtureParameters) -> tuple[float, Array]:
        margin_map = tabulate_margins(mixture, self._tolerance, self._workers)
        log_likelihood, gradient = self._workers.map_reduce(
            lambda block: compute_block_terms(block, mixture, margin_map), self._blocks
        )
        return log_likelihood, gradient

    def compute_latent_points(self, mixture: MixtureParameters) -> MissingPatternBatch:
        y = self.scores.values.copy()
        tabulate_margins(mixture, self._tolerance, self._workers).apply(y, None, 0)
        return replace(self.scores, values=y)


class SortedLikelihood:
    """Stores the sorted scores and the buffers of one pass, so it is not thread-safe."""

    def __init__(
        self, scores: MissingPatternBatch, workers: Workers, tolerance: float = LIKELIHOOD_TOLERANCE
    ) -> None:
        self.scores, self._workers = scores, workers
        self._latent = replace(scores, values=np.empty_like(scores.values))
        self._latent_gradient = np.zeros_like(scores.values)

        def sort_column(j: int) -> core.SortedColumn:
            unique_scores, indices = np.unique(scores.values[j], return_inverse=True)
            n_finite = len(unique_scores) - int(np.isnan(unique_scores[-1]))
            counts = np.bincount(indices, scores.sample_weight)[:n_finite].astype(float)
            return core.SortedColumn(
                unique_scores[:n_finite], counts, indices.astype(np.intc), tolerance
            )

        self._columns = self._map_columns(sort_column, defaults.SORT_COST_IN_COMPONENTS)

    def __call__(self, mixture: MixtureParameters) -> tuple[float, Array]:
        n_components, d = mixture.means.shape
        marginal_term = self._run_forward_pass(mixture)
        joint_term, gradient = self._latent.compute_log_likelihood(
            mixture, self._workers, self._latent_gradient
        )
        margin_gradients = np.empty((d, n_components, 3))
        self._map_columns(
            lambda j: self._columns[j].run_backward_pass(
                self._latent_gradient, j, margin_gradients
            ),
            n_components,
        )
        core.add_margin_gradients(margin_gradients, gradient)
        return joint_term - marginal_term, gradient

    def compute_latent_points(self, mixture: MixtureParameters) -> MissingPatternBatch:
        self._run_forward_pass(mixture)
        return self._latent

    def _run_forward_pass(self, mixture: MixtureParameters) -> float:
        """Update the latent points, and return the sum of the marginal log-likelihoods."""
        weights, means, covariances = mixture
        latent = self._latent.values
        return sum(
            self._map_columns(
                lambda j: self._columns[j].run_forward_pass(weights, means, covariances, j, latent),
                len(weights),
            )
        )

    def _map_columns[Result](self, task: Callable[[int], Result], row_cost: int) -> list[Result]:
        columns = range(self.scores.n_columns)
        if row_cost * len(self.scores) < defaults.MIN_THREADED_COLUMN_COST:
            return [task(j) for j in columns]
        return self._workers.map(task, columns)
