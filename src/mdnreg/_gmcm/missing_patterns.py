"""Points with missing values, grouped by missing pattern for the core."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mdnreg._core import copula as core
from mdnreg._data.dataset import sample_indices
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import Workers, split_rows
from mdnreg._utils.types import Array, Indices, Mask

# A block has about this product of rows, components and monomials, and at least this many rows.
# That amortizes the cost of waking a thread.
BLOCK_COST = 2**20
MIN_BLOCK_ROWS = 4096


class MixtureParameters(NamedTuple):
    """Weights (K,), means (K, d) and covariances (K, d, d), as C-contiguous arrays."""

    weights: Array
    means: Array
    covariances: Array


def count_component_parameters(d: int) -> int:
    """Count the weight, means and distinct covariance entries of one component."""
    return (d + 1) * (d + 2) // 2


def group_by_missing_pattern(is_missing: Mask) -> tuple[Indices | slice, Indices]:
    """Return an order that sorts (d, n) points into runs of one pattern, and the runs' offsets."""
    n_points = is_missing.shape[1]
    if not is_missing.any():
        return slice(None), np.array([0, n_points], np.intp)
    codes = np.packbits(is_missing, axis=0)
    order = np.lexsort(codes)
    run_starts = np.flatnonzero(np.diff(codes[:, order]).any(axis=0)) + 1
    return order, np.concatenate([[0], run_starts, [n_points]]).astype(np.intp)


@dataclass(frozen=True)
class MissingPatternBatch:
    """Weighted (d, n) points. Those between consecutive `run_offsets` miss the same columns."""

    values: Array
    sample_weight: Array
    run_offsets: Indices

    @classmethod
    def from_columns(
        cls, values: Array, sample_weight: Array, *, overwrite: bool = False
    ) -> MissingPatternBatch:
        """Group (d, n) values, dropping points that have no weight or no observed value."""
        is_missing = np.isnan(values)
        is_kept = (sample_weight > 0) & ~is_missing.all(axis=0)
        order, run_offsets = group_by_missing_pattern(
            is_missing if is_kept.all() else is_missing[:, is_kept]
        )
        if not is_kept.all():
            order = np.flatnonzero(is_kept)[order]
        sample_weight = np.ascontiguousarray(sample_weight[order], np.float64)
        if isinstance(order, slice):
            return cls(np.ascontiguousarray(values), sample_weight, run_offsets)
        shape = len(values), len(order)
        buffer = values.ravel() if overwrite else np.empty(shape).ravel()
        ordered = buffer[: shape[0] * shape[1]].reshape(shape)
        for j, column in enumerate(values):
            ordered[j] = column[order]
        return cls(ordered, sample_weight, run_offsets)

    def __getitem__(self, rows: slice) -> MissingPatternBatch:
        """Return a view of a range of points. Copy its values before passing them to the core."""
        run_offsets = self._slice_run_offsets(rows) - rows.start
        return MissingPatternBatch(self.values[:, rows], self.sample_weight[rows], run_offsets)

    def __len__(self) -> int:
        return len(self.sample_weight)

    @property
    def n_columns(self) -> int:
        return len(self.values)

    @cached_property
    def weight_sum(self) -> float:
        return float(self.sample_weight.sum())

    @cached_property
    def _block_cache(self) -> dict[int, list[Indices]]:
        return {}

    def sample_batch(self, max_rows: int, rng: np.random.Generator) -> MissingPatternBatch:
        """Return this batch if it has at most `max_rows`, or else that many weighted draws."""
        if len(self) <= max_rows:
            return self
        indices, sample_weight = sample_indices(self.sample_weight, max_rows, rng)
        return MissingPatternBatch.from_columns(self.values.take(indices, axis=1), sample_weight)

    def _slice_run_offsets(self, rows: slice) -> Indices:
        start, stop = self.run_offsets.searchsorted([rows.start + 1, rows.stop])
        return np.concatenate([[rows.start], self.run_offsets[start:stop], [rows.stop]])

    def _split_runs(self, n_components: int) -> list[Indices]:
        """Split the points into blocks of about equal cost, and return each one's run offsets."""
        if n_components not in self._block_cache:
            row_cost = n_components * count_component_parameters(self.n_columns)
            blocks = split_rows(
                len(self), get_block_size(row_cost, BLOCK_COST, min_rows=MIN_BLOCK_ROWS)
            )
            self._block_cache[n_components] = [self._slice_run_offsets(rows) for rows in blocks]
        return self._block_cache[n_components]

    def compute_log_likelihood(
        self, mixture: MixtureParameters, workers: Workers, value_gradient: Array | None = None
    ) -> tuple[float, Array]:
        """Return the log-likelihood and its gradient, in the layout of joint_likelihood.pxi.

        If `value_gradient` is given, write to it the gradient with respect to `values`.
        """
        blocks = self._split_runs(len(mixture.weights))
        if len(blocks) == 1:
            return self.compute_run_terms(mixture, self.run_offsets, value_gradient)
        log_likelihood, gradient = workers.map_reduce(
            lambda run_offsets: self.compute_run_terms(mixture, run_offsets, value_gradient), blocks
        )
        return log_likelihood, gradient

    def compute_run_terms(
        self, mixture: MixtureParameters, run_offsets: Indices, value_gradient: Array | None
    ) -> tuple[float, Array]:
        """Return the contribution of some runs to `compute_log_likelihood`."""
        n_components, d = mixture.means.shape
        gradient = np.zeros((n_components, d + 1, d + 1))
        log_likelihood = core.add_joint_gradient(
            mixture.weights,
            mixture.means,
            mixture.covariances,
            self.values,
            self.sample_weight,
            run_offsets,
            gradient,
            value_gradient,
        )
        return log_likelihood, gradient
