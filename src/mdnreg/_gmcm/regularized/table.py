"""The training rows of the regularized fit: intervals of normal scores, and level codes."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from mdnreg._data.dataset import sample_indices
from mdnreg._gmcm.fitting.defaults import MAX_ABS_TRAINING_SCORE
from mdnreg._gmcm.fitting.ties import has_long_intervals, jitter_tied_values, split_heavy_rows
from mdnreg._gmcm.intervals import sample_within_intervals
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.missing_patterns import MissingPatternBatch
from mdnreg._gmcm.prediction import MAX_ABS_NORMAL_SCORE
from mdnreg._gmcm.regularized import defaults
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array, Indices, Mask


@dataclass(frozen=True)
class ScoreTable:
    """Weighted rows in random order.

    `intervals` are the (2, d, n) normal scores of the Gaussian columns, or else one missing column.
    Unless `is_copula`, they are standardized values, which are their own latent scale. `codes` are
    the (c, n) levels of the level columns, whose marginal probabilities are `level_frequencies`.
    The code of a missing value is the number of levels.
    """

    n_columns: int
    level_columns: list[int]
    intervals: Array
    codes: Indices
    level_frequencies: list[Array]
    sample_weight: Array
    is_copula: bool

    @classmethod
    def from_points(
        cls, points: MissingPatternBatch, rng: np.random.Generator, *, is_copula: bool
    ) -> ScoreTable:
        intervals = np.broadcast_to(points.values, (2, *points.values.shape))
        codes, order = np.empty((0, len(points)), np.intp), rng.permutation(len(points))
        table = cls(points.n_columns, [], intervals, codes, [], points.sample_weight, is_copula)
        return table.take_rows(order, points.sample_weight[order])

    @classmethod
    def from_intervals(
        cls,
        intervals: Array,
        level_edges: dict[int, Array],
        sample_weight: Array,
        rng: np.random.Generator,
        workers: Workers,
    ) -> ScoreTable:
        """Encode the level columns, and turn short intervals and ties into distinct points."""
        intervals, sample_weight = split_heavy_rows(intervals, sample_weight)
        _, d, n = intervals.shape
        codes = np.empty((len(level_edges), n), np.intp)
        for row, (j, edges) in zip(codes, level_edges.items(), strict=True):
            row[:] = edges[1:].searchsorted(ndtr(intervals[:, j]).mean(axis=0))
        scores = np.delete(intervals, list(level_edges), axis=1)
        scores = np.clip(scores, -MAX_ABS_NORMAL_SCORE, MAX_ABS_NORMAL_SCORE, order="C")
        standard_normal = LatentMixture.create_standard_normal(1).parameters
        for ends in scores.swapaxes(0, 1)[:, :, None]:
            if (ends[0] < ends[1]).any() and not has_long_intervals(ends):
                draws = sample_within_intervals(standard_normal, ends, np.zeros(n, np.intp), rng)
                np.copyto(ends, draws, where=ends[0] < ends[1])
        is_point, limit = scores[0] == scores[1], MAX_ABS_TRAINING_SCORE
        points = np.clip(np.where(is_point, scores[0], np.nan), -limit, limit)
        jitter_tied_values(points, sample_weight, rng, workers)
        scores = np.where(is_point, points, scores) if len(points) else np.full((2, 1, n), np.nan)
        frequencies, order = list(map(np.diff, level_edges.values())), rng.permutation(n)
        table = cls(d, list(level_edges), scores, codes, frequencies, sample_weight, True)
        return table.take_rows(order, sample_weight[order])

    @property
    def gaussian_columns(self) -> Indices:
        return np.delete(np.arange(self.n_columns), self.level_columns)

    @cached_property
    def is_point(self) -> Mask:
        return self.intervals[0] == self.intervals[1]

    def __len__(self) -> int:
        return len(self.sample_weight)

    @cached_property
    def weight_sum(self) -> float:
        return float(self.sample_weight.sum())

    @cached_property
    def folds(self) -> list[slice]:
        ends = np.linspace(0, len(self), min(defaults.N_FOLDS, len(self)) + 1).astype(int)
        return [slice(*pair) for pair in pairwise(ends.tolist())]

    @cached_property
    def fold_indices(self) -> Indices:
        return np.repeat(range(len(self.folds)), [fold.stop - fold.start for fold in self.folds])

    @cached_property
    def has_intervals(self) -> bool:
        return bool((self.intervals[0] < self.intervals[1]).any())

    @cached_property
    def is_complete(self) -> bool:
        """Whether every Gaussian value is a point."""
        return bool(self.is_point.all())

    @cached_property
    def level_offsets(self) -> Indices:
        """Where each column's levels start among those of all the columns, and where they end."""
        return np.cumsum([0, *map(len, self.level_frequencies)])

    @cached_property
    def indicators(self) -> sparse.csr_array:
        """The one-hot encoding of all the level columns, with one row for each row."""
        columns, rows = np.nonzero(self.codes < np.diff(self.level_offsets)[:, None])
        indices = rows, self.level_offsets[columns] + self.codes[columns, rows]
        shape = len(self), self.level_offsets[-1]
        return sparse.csr_array((np.ones(len(rows)), indices), shape=shape)

    @cached_property
    def fold_indicators(self) -> list[sparse.csr_array]:
        return [self.indicators[fold] for fold in self.folds]

    def sample_rows(self, max_rows: int, rng: np.random.Generator) -> ScoreTable:
        """Return this table if it has at most `max_rows`, or else that many weighted draws."""
        if len(self) <= max_rows:
            return self
        indices, weights = sample_indices(self.sample_weight, max_rows, rng)
        order = rng.permutation(len(indices))
        return self.take_rows(indices[order], weights[order])

    def take_rows(self, indices: Indices, sample_weight: Array) -> ScoreTable:
        return replace(
            self,
            intervals=self.intervals.take(indices, axis=2),
            codes=self.codes.take(indices, axis=1),
            sample_weight=sample_weight,
        )
