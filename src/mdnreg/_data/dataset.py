"""The `Dataset` interface to training data, its in-memory implementation, and weighted sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mdnreg._utils.parallel import Workers, split_rows
from mdnreg._utils.types import Array, Indices, Mask

# Prepared blocks beyond this size are recomputed on each pass, which bounds the memory use.
CACHE_BYTES = 160 * 2**20
# A validation mask repeats after this many rows, which bounds its size for any dataset. The period
# is prime, so that it does not align with a shorter cycle in the data.
VALIDATION_MASK_PERIOD = 65_521


class PreparedBlocks[Block](Protocol):
    """A dataset that is encoded for a model. Every training quantity is a sum over its blocks."""

    def map_reduce(self, compute_terms: Callable[[Block], tuple[Any, ...]]) -> list[Any]:
        """Return the element-wise sum of `compute_terms`, which must be picklable, over blocks."""


class Dataset(Protocol):
    """The operations that training may use on weighted rows, which need not be in memory."""

    def __len__(self) -> int: ...

    @property
    def n_features(self) -> int: ...

    @property
    def weight_sum(self) -> float:
        """The sum of the sample weights."""

    def sample_batch(self, max_rows: int, rng: np.random.Generator) -> Batch:
        """Return every row if there are at most `max_rows`, or else `max_rows` weighted draws."""

    def apply_to_sample[Prepared, Result](
        self,
        max_rows: int,
        rng: np.random.Generator,
        prepare: Callable[[Batch], Prepared],
        tasks: Sequence[Callable[[Prepared], Result]],
        workers: Workers,
    ) -> list[Result]:
        """Return the result of each task for `prepare(sample_batch(max_rows, rng))`.

        The tasks run in parallel, where the rows are stored, so every function must be picklable.
        """

    def split(self, fraction: float, rng: np.random.Generator) -> tuple[Dataset, Dataset]:
        """Return a training set, and a validation set with a random `fraction` of the rows."""

    def prepare_blocks[Block](
        self, prepare: Callable[[Batch], Block], max_rows: int, workers: Workers, bytes_per_row: int
    ) -> PreparedBlocks[Block]:
        """Apply `prepare`, which must be picklable, to batches of at most `max_rows` rows.

        `bytes_per_row` is the size of its output, and determines how many blocks are cached.
        """


class SampleTaskMixin:
    """`Dataset.apply_to_sample` for rows that this process holds."""

    def apply_to_sample[Prepared, Result](
        self: Dataset,
        max_rows: int,
        rng: np.random.Generator,
        prepare: Callable[[Batch], Prepared],
        tasks: Sequence[Callable[[Prepared], Result]],
        workers: Workers,
    ) -> list[Result]:
        prepared = prepare(self.sample_batch(max_rows, rng))
        return workers.map(lambda task: task(prepared), tasks)


@dataclass(frozen=True)
class Batch(SampleTaskMixin):
    """An in-memory `Dataset`: features `X` (n, d), targets `y` (n, c) and frequency weights."""

    X: Array
    y: Array
    sample_weight: Array

    @classmethod
    def concatenate(cls, batches: Sequence[Batch]) -> Batch:
        if len(batches) == 1:
            return batches[0]
        fields = zip(*((batch.X, batch.y, batch.sample_weight) for batch in batches), strict=True)
        return cls(*map(np.concatenate, fields))

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, index: slice | NDArray[Any]) -> Batch:
        return Batch(self.X[index], self.y[index], self.sample_weight[index])

    @property
    def n_features(self) -> int:
        return self.X.shape[1]

    @cached_property
    def weight_sum(self) -> float:
        return float(self.sample_weight.sum())

    def scale_weights(self, factor: float) -> Batch:
        """Return the same rows with `sample_weight` multiplied by `factor`."""
        return replace(self, sample_weight=self.sample_weight * factor)

    def sample_batch(self, max_rows: int, rng: np.random.Generator) -> Batch:
        if len(self) <= max_rows:
            return self
        indices, sample_weight = sample_indices(self.sample_weight, max_rows, rng)
        return Batch(self.X[indices], self.y[indices], sample_weight)

    def split(self, fraction: float, rng: np.random.Generator) -> tuple[Batch, Batch]:
        is_validation = np.resize(draw_validation_mask(len(self), fraction, rng), len(self))
        return self[~is_validation], self[is_validation]

    def prepare_blocks[Block](
        self, prepare: Callable[[Batch], Block], max_rows: int, workers: Workers, bytes_per_row: int
    ) -> PreparedBlocks[Block]:
        parts = split_rows(len(self), max_rows)
        n_cached = CACHE_BYTES // (bytes_per_row * parts[0].stop)
        return LocalBlocks(parts, lambda part: prepare(self[part]), workers, n_cached)


def draw_validation_mask(n_rows: int, fraction: float, rng: np.random.Generator) -> Mask:
    """Return a random mask, in which row i is a validation row if `mask[i % len(mask)]`.

    `fraction` of its entries are True. At least one is True, and at least one is False.
    """
    length = min(n_rows, VALIDATION_MASK_PERIOD)
    n_validation = min(max(1, round(fraction * length)), length - 1)
    return rng.permutation(length) < n_validation


def sample_indices(
    sample_weight: Array, n_draws: int, rng: np.random.Generator
) -> tuple[Indices, Array]:
    """Draw `n_draws` rows by stratified sampling, with probability proportional to weight.

    Return the sorted distinct row indices and their new weights. Each draw has weight 1, or less if
    the new weights would otherwise sum to more than `sample_weight` does.
    """
    weight_sum = float(sample_weight.sum())
    positions = draw_stratified_positions(weight_sum, n_draws, rng)
    indices, counts = count_draws_by_row(np.cumsum(sample_weight), positions)
    return indices, counts * min(1, weight_sum / n_draws)


def draw_shuffled_rows(sample_weight: Array, n_draws: int, rng: np.random.Generator) -> Indices:
    """Return `n_draws` row indices in random order, repeated in proportion to their weights."""
    positions = draw_stratified_positions(float(sample_weight.sum()), n_draws, rng)
    indices, counts = count_draws_by_row(np.cumsum(sample_weight), positions)
    return rng.permutation(np.repeat(indices, counts.astype(np.intp)))


def draw_stratified_positions(weight_sum: float, n_draws: int, rng: np.random.Generator) -> Array:
    """Draw one uniform position from each of `n_draws` equal intervals of [0, weight_sum).

    Stratification covers sorted data evenly.
    """
    return (np.arange(n_draws) + rng.random(n_draws)) * (weight_sum / n_draws)


def count_draws_by_row(cumulative_weights: Array, positions: Array) -> tuple[Indices, Array]:
    """Return the rows whose intervals of `cumulative_weights` contain `positions`, with counts."""
    drawn_rows = np.minimum(cumulative_weights.searchsorted(positions), len(cumulative_weights) - 1)
    indices, counts = np.unique(drawn_rows, return_counts=True)
    return indices, counts.astype(float)


class LocalBlocks[Block]:
    """`PreparedBlocks` on this process's threads. The first `n_cached` are prepared only once."""

    def __init__(
        self,
        parts: Sequence[Any],
        prepare: Callable[[Any], Block],
        workers: Workers,
        n_cached: int = 0,
    ) -> None:
        self._parts, self._prepare, self._workers = parts, prepare, workers
        self._cached_blocks = workers.map(prepare, parts[:n_cached]) if n_cached else []

    def __getitem__(self, index: int) -> Block:
        if index < len(self._cached_blocks):
            return self._cached_blocks[index]
        return self._prepare(self._parts[index])

    def map_reduce(self, compute_terms: Callable[[Block], tuple[Any, ...]]) -> list[Any]:
        if len(self._parts) == 1:
            return list(compute_terms(self[0]))
        indices = range(len(self._parts))
        return self._workers.map_reduce(lambda index: compute_terms(self[index]), indices)
