"""A `Dataset` that leaves its rows in the user's arrays, and converts one chunk at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from mdnreg._data.dataset import (
    CACHE_BYTES,
    Batch,
    LocalBlocks,
    PreparedBlocks,
    SampleTaskMixin,
    count_draws_by_row,
    draw_stratified_positions,
    draw_validation_mask,
)
from mdnreg._utils.arrays import MIN_ROWS
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import Workers, split_rows
from mdnreg._utils.types import Array, Indices, Mask

# A chunk of a NumPy array has about this many values, so that its float64 copy takes 4 MB.
CHUNK_VALUES = 2**19
# The chunk length for very wide arrays, which bounds the per-chunk overhead.
MIN_CHUNK_ROWS = 1024
# A positive weight is raised to this, so that float32 does not round it to 0.
MIN_WEIGHT = 1e-20

# Why the effective sample size is below the number of rows, or below the sum of their counts.
type Cause = Literal["weights", "duplicates", "groups", "row order"]
CAUSES: tuple[Cause, ...] = get_args(Cause.__value__)
# Takes a chunk and the dataset index of its first active row. Returns a mask over its active rows.
type RowPredicate = Callable[[Chunk, int], Mask]


@dataclass(frozen=True)
class Chunk:
    """Consecutive stored rows in any real dtypes. Only the active rows, in `mask`, are used."""

    X: NDArray[Any]
    y: NDArray[Any]
    sample_weight: NDArray[Any]
    mask: Mask
    # Multiplies `sample_weight`, so that tempering copies no array.
    weight_scale: float = 1.0

    @classmethod
    def from_arrays(cls, X: NDArray[Any], y: NDArray[Any], sample_weight: NDArray[Any]) -> Chunk:
        """Create a chunk whose active rows are those with positive weight."""
        return cls(X, y, sample_weight, sample_weight > 0)

    def __len__(self) -> int:
        """Return the number of active rows."""
        return int(np.count_nonzero(self.mask))

    def split_rows(self, max_rows: int) -> list[Chunk]:
        """Return views of at most `max_rows` stored rows each."""
        X, y, weights, mask = self.X, self.y, self.sample_weight, self.mask
        return [
            Chunk(X[part], y[part], weights[part], mask[part], self.weight_scale)
            for part in split_rows(len(self.mask), max_rows)
        ]

    def to_batch(self, indices: Indices | None = None) -> Batch:
        """Convert the active rows to float64. `indices` selects among the active rows."""
        stored_rows: Any = slice(None) if indices is None else indices
        if not self.mask.all():
            stored_rows = np.flatnonzero(self.mask)[stored_rows]
        X, y = (np.require(values[stored_rows], np.float64, "A") for values in (self.X, self.y))
        return Batch(
            X, y, np.multiply(self.sample_weight[stored_rows], self.weight_scale, dtype=float)
        )

    def get_active_weights(self) -> Array:
        return np.multiply(self.sample_weight[self.mask], self.weight_scale, dtype=float)

    def scale_weights(self, factors: float | Array) -> Chunk:
        """Multiply the weights by a scalar, or by one positive factor for each active row."""
        if not isinstance(factors, np.ndarray):
            return replace(self, weight_scale=self.weight_scale * factors)
        sample_weight = self.sample_weight.astype(np.float64)
        sample_weight[self.mask] *= factors
        return replace(self, sample_weight=sample_weight)

    def replace_weights(self, weights: Array) -> Chunk:
        """Set the weight of each active row. A row whose weight is 0 becomes inactive.

        Weights are rounded to float32, so that they do not depend on the scale that they came from.
        """
        sample_weight = np.zeros(len(self.mask), np.float32)
        sample_weight[self.mask] = np.maximum(weights, MIN_WEIGHT * (weights > 0))
        return Chunk.from_arrays(self.X, self.y, sample_weight)

    def compute_size(self) -> tuple[int, float]:
        """Return the number of active rows and the sum of their weights."""
        with np.errstate(over="ignore"):
            return len(self), float(self.get_active_weights().sum())

    def gather_draws(self, positions: Array) -> Batch:
        """Return the rows at `positions` in the cumulative weight, weighted by draw count."""
        cumulative_weights = np.cumsum(self.get_active_weights())
        indices, counts = count_draws_by_row(cumulative_weights, positions)
        return replace(self.to_batch(indices), sample_weight=counts)

    def count_stored_rows(self) -> int:
        return len(self.mask)

    def append_to_targets(self, columns: NDArray[Any]) -> Chunk:
        return replace(self, y=np.column_stack([self.y, columns]))

    def filter_rows(self, start: int, predicate: RowPredicate) -> Chunk:
        """Return a view in which only the rows that satisfy `predicate` remain active."""
        mask = self.mask.copy()
        mask[self.mask] = predicate(self, start)
        return replace(self, mask=mask)


def merge_draws(draw_weight: float, parts: list[Batch]) -> Batch:
    return Batch.concatenate(parts).scale_weights(draw_weight)


def _repeat_mask(mask: Mask, chunk: Chunk, start: int) -> Mask:
    """Return `mask[i % len(mask)]` for the dataset index i of each active row of `chunk`."""
    return np.resize(np.roll(mask, -start), len(chunk))


class ChunkedDataset(SampleTaskMixin):
    """A `Dataset` of any length. Apart from rounding, no result depends on the chunk boundaries.

    A subclass that stores its chunks elsewhere overrides `map_chunks`, `transform_chunks` and
    `prepare_blocks`. Every task is picklable and idempotent, so a scheduler may run it again.
    """

    def __init__(self, chunks: list[Any], n_features: int, n_targets: int) -> None:
        self.chunks, self.n_features, self.n_targets = chunks, n_features, n_targets
        # The factor by which each cause has divided the effective sample size.
        self.design_effects: dict[Cause, float] = dict.fromkeys(CAUSES, 1.0)
        # Converts weights to the counts of rows that reveal ties. None if each row counts once.
        self.rows_per_weight: float | None = 1.0
        # The two results of `split` are used at the same time, so they divide `CACHE_BYTES`.
        self._cache_fraction = 1.0

    @classmethod
    def from_arrays(cls, X: NDArray[Any], y: NDArray[Any], sample_weight: NDArray[Any]) -> Self:
        n_features, n_targets = X.shape[1], y.shape[1]
        max_rows = get_block_size(n_features + n_targets, CHUNK_VALUES, min_rows=MIN_CHUNK_ROWS)
        chunks = Chunk.from_arrays(X, y, sample_weight).split_rows(max_rows)
        return cls(chunks, n_features, n_targets)

    def map_chunks[Result](
        self, task: Callable[..., Result], *arguments: Iterable[Any]
    ) -> list[Result]:
        """Return `task(chunk, *entries)` for each chunk, with one entry from each argument."""
        return list(map(task, self.chunks, *arguments, strict=True))

    def transform_chunks(self, task: Callable[..., Chunk], *arguments: Iterable[Any]) -> Self:
        """Like `map_chunks`, but the results become the chunks of a new dataset."""
        return self._replace_chunks(self.map_chunks(task, *arguments))

    def _replace_chunks(self, chunks: list[Any]) -> Self:
        dataset = type(self)(chunks, self.n_features, self.n_targets)
        dataset.design_effects = dict(self.design_effects)
        dataset.rows_per_weight = self.rows_per_weight
        return dataset

    def prepare_blocks[Block](
        self, prepare: Callable[[Batch], Block], max_rows: int, workers: Workers, bytes_per_row: int
    ) -> PreparedBlocks[Block]:
        parts = [part for chunk in self.chunks for part in chunk.split_rows(max_rows) if len(part)]
        max_cached_rows = self._cache_fraction * CACHE_BYTES / bytes_per_row
        cumulative_rows = np.cumsum([len(part) for part in parts])
        n_cached = int(cumulative_rows.searchsorted(max_cached_rows, "right"))
        return LocalBlocks(parts, lambda part: prepare(part.to_batch()), workers, n_cached)

    @cached_property
    def _chunk_offsets(self) -> tuple[list[int], Array]:
        """The cumulative row count and weight before each chunk, and after the last."""
        row_counts, weight_sums = zip((0, 0.0), *self.map_chunks(Chunk.compute_size), strict=True)
        with np.errstate(over="ignore"):
            return np.cumsum(row_counts).tolist(), np.cumsum(weight_sums)

    def __len__(self) -> int:
        row_offsets, _ = self._chunk_offsets
        return row_offsets[-1]

    @property
    def row_starts(self) -> list[int]:
        """The dataset index of each chunk's first active row."""
        row_offsets, _ = self._chunk_offsets
        return row_offsets[:-1]

    @property
    def weight_sum(self) -> float:
        _, weight_offsets = self._chunk_offsets
        return float(weight_offsets[-1])

    def temper(self, factors: float | Array, cause: Cause) -> Self:
        """Return the dataset with its weights multiplied by `factors`, and record the `cause`.

        `factors` is a positive scalar, or has one entry for each active row. The effective sample
        size, which is `weight_sum`, does not fall below `MIN_ROWS`.
        """
        if np.all(factors == 1):
            return self
        chunk_factors: Iterable[Any] = [factors] * len(self.chunks)
        if isinstance(factors, np.ndarray):
            chunk_factors = np.split(factors, self.row_starts[1:])
        dataset = self.transform_chunks(Chunk.scale_weights, chunk_factors)
        if dataset.weight_sum < MIN_ROWS:
            correction = MIN_ROWS / dataset.weight_sum
            dataset = dataset.transform_chunks(partial(Chunk.scale_weights, factors=correction))
        design_effect = self.weight_sum / dataset.weight_sum
        dataset.design_effects[cause] = self.design_effects[cause] * design_effect
        if self.rows_per_weight:
            row_count = self.weight_sum * self.rows_per_weight
            is_weighted = not np.isclose(row_count, len(self))
            dataset.rows_per_weight = self.rows_per_weight * design_effect if is_weighted else None
        return dataset

    def get_active_mask(self) -> Mask:
        """Return which of the stored rows are active."""
        return np.concatenate(self.map_chunks(attrgetter("mask")))

    def read_rows(self, indices: Indices) -> Batch:
        """Return the active rows at the ascending `indices`."""
        row_offsets, _ = self._chunk_offsets
        parts = np.split(indices, indices.searchsorted(row_offsets[1:-1]))
        local_indices = [part - start for part, start in zip(parts, row_offsets[:-1], strict=True)]
        return Batch.concatenate(self.map_chunks(Chunk.to_batch, local_indices))

    def get_active_weights(self) -> Array:
        return np.concatenate(self.map_chunks(Chunk.get_active_weights))

    def sample_batch(self, max_rows: int, rng: np.random.Generator) -> Batch:
        """Return the same rows as `Batch.sample_batch` would."""
        if len(self) <= max_rows:
            return Batch.concatenate(self.map_chunks(Chunk.to_batch))
        positions, factor = self._draw_positions(max_rows, rng)
        return merge_draws(factor, self.map_chunks(Chunk.gather_draws, positions))

    def _draw_positions(self, max_rows: int, rng: np.random.Generator) -> tuple[list[Array], float]:
        """Return each chunk's positions for `Chunk.gather_draws`, and the weight of one draw."""
        _, weight_offsets = self._chunk_offsets
        positions = draw_stratified_positions(self.weight_sum, max_rows, rng)
        # A position must exceed its chunk's offset, or it could be assigned to an empty chunk.
        positions = np.clip(positions, np.finfo(float).tiny, self.weight_sum)
        groups = np.split(positions, positions.searchsorted(weight_offsets[1:-1], "right"))
        local_positions = [
            group - offset for group, offset in zip(groups, weight_offsets[:-1], strict=True)
        ]
        return local_positions, min(1, self.weight_sum / max_rows)

    def filter_rows(self, predicate: RowPredicate) -> Self:
        """Return a view of the rows that satisfy `predicate`, which must be picklable."""
        task = partial(Chunk.filter_rows, predicate=predicate)
        return self.transform_chunks(task, self.row_starts)

    @property
    def n_stored_rows(self) -> int:
        """The number of rows, including those of zero weight."""
        return sum(self.map_chunks(Chunk.count_stored_rows))

    def append_to_targets(self, columns: NDArray[Any]) -> Self:
        """Return the dataset with these columns after those of `y`. `n_targets` excludes them."""
        stops = np.cumsum(self.map_chunks(Chunk.count_stored_rows))
        return self.transform_chunks(Chunk.append_to_targets, np.split(columns, stops[:-1]))

    def split(self, fraction: float, rng: np.random.Generator) -> tuple[Self, Self]:
        """Return the same rows as `Batch.split` would."""
        is_validation = draw_validation_mask(len(self), fraction, rng)
        training = self.filter_rows(partial(_repeat_mask, ~is_validation))
        validation = self.filter_rows(partial(_repeat_mask, is_validation))
        training._cache_fraction, validation._cache_fraction = 1 - fraction, fraction
        return training, validation
