"""One column of data, with the rounding intervals that its ties imply."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mdnreg._core import kde as core
from mdnreg._data.column_statistics import (
    count_rows_by_value,
    count_unique_values,
    estimate_location_scale,
)
from mdnreg._data.near_ties import merge_near_ties
from mdnreg._margins import defaults
from mdnreg._utils.types import Array, Mask


@dataclass(frozen=True)
class BinnedValues:
    """Sorted distinct `values`, each the center of an interval whose length is in `widths`.

    `resolution` is the spacing of the rounding lattice, or 0 if there is none.
    """

    values: Array
    counts: Array
    widths: Array
    resolution: float


class BinnedSample(NamedTuple):
    """Sorted values and counts that approximate a column for bandwidths from `min_bandwidth` up."""

    values: Array
    counts: Array
    min_bandwidth: float


class Column:
    """Values `x` with a positive `sample_weight`, on the support from `low` to `high`.

    `resolution` is the spacing of the lattice to which they were rounded, or 0. Sorting costs more
    than a whole estimate with one bandwidth, so it is done lazily. See `ChunkedDataset` for
    `rows_per_weight`.
    """

    def __init__(
        self, x: Array, sample_weight: Array | None, rows_per_weight: float | None = 1.0
    ) -> None:
        self.rows_per_weight = rows_per_weight
        self.x = np.ascontiguousarray(x)
        self.sample_weight = None
        if sample_weight is not None and (sample_weight != 1).any():
            self.sample_weight = np.ascontiguousarray(sample_weight)
        self.weight_sum = float(len(x) if self.sample_weight is None else self.sample_weight.sum())
        self.low, self.high, self.resolution = -np.inf, np.inf, 0.0
        sample = self.untied_sample
        extremes = (sample[0][0], sample[0][-1]) if sample else (self.x.min(), self.x.max())
        self.min_value, self.max_value = map(float, extremes)

    def select_rows(self, mask: Mask) -> Column:
        """Return a new column of the rows in `mask`."""
        weights = None if self.sample_weight is None else self.sample_weight[mask]
        return Column(self.x[mask], weights, self.rows_per_weight)

    def with_support(self, low: float, high: float, resolution: float) -> Self:
        """Return a copy with this support and resolution. Call it before using `binned_values`."""
        column = copy.copy(self)
        column.low, column.high, column.resolution = low, high, resolution
        return column

    @cached_property
    def may_have_ties(self) -> bool:
        """Whether the column has weights, or a subsample of it contains a tie."""
        if self.sample_weight is not None:
            return True
        return bool((self._sorted_subsample[1:] == self._sorted_subsample[:-1]).any())

    @cached_property
    def _sorted_subsample(self) -> Array:
        stride = 2 * len(self.x) // defaults.TIE_SAMPLE_SIZE
        if stride < 3:
            return np.sort(self.x)
        # Pairs of consecutive rows are taken, since ties are adjacent if the input is sorted.
        return np.sort(np.concatenate([self.x[::stride], self.x[1::stride]]))

    @cached_property
    def untied_sample(self) -> tuple[Array, Array] | None:
        """Sorted values and counts that are exact in both tails, or None if there may be ties."""
        if self.may_have_ties:
            return None
        subsample, n = self._sorted_subsample, len(self.x)
        if len(subsample) == n:
            return subsample, np.ones(n)
        rank = defaults.MIN_TAIL_RANK + defaults.EXACT_TAIL_ROWS * len(subsample) // n
        low, high, tails = subsample[rank], subsample[-rank - 1], np.empty(n)
        tails = np.sort(tails[: core.extract_tails(self.x, low, high, tails)])
        if tails[0] == tails[1] or tails[-1] == tails[-2]:
            return None
        center = subsample[rank + 1 : -rank - 1 : defaults.CENTER_SAMPLE_STRIDE]
        n_below = tails.searchsorted(high)
        values = np.concatenate([tails[:n_below], center, tails[n_below:]])
        counts = np.ones(len(values))
        counts[n_below : n_below + len(center)] = (n - len(tails)) / len(center)
        return values, counts

    @cached_property
    def binned_sample(self) -> BinnedSample | None:
        """For many untied values, an approximation to `value_counts` that sorts only the tails."""
        n_cells, tail_divisor = defaults.BINNED_SAMPLE_CELLS, defaults.BINNED_SAMPLE_TAIL_DIVISOR
        if len(self.x) < 2 * n_cells or self.may_have_ties:
            return None
        subsample = self._sorted_subsample
        low, high = subsample[[len(subsample) // tail_divisor, -len(subsample) // tail_divisor]]
        spacing, grid_counts = (high - low) / n_cells, np.zeros(n_cells + 1)
        # Floating-point numbers could not represent the nodes of so fine a grid.
        if spacing < 1e-13 * max(abs(low), abs(high), 1e-290):
            return None
        core.bin_linearly(self.x, None, low, spacing, grid_counts)
        below, above = np.sort(self.x[self.x < low]), np.sort(self.x[self.x > high])
        grid_counts[[0, -1]] -= len(below), len(above)
        occupied = np.flatnonzero(grid_counts > 0)
        values = np.concatenate([below, low + spacing * occupied, above])
        counts = np.concatenate([np.ones(len(below)), grid_counts[occupied], np.ones(len(above))])
        return BinnedSample(values, counts, defaults.BINNED_SAMPLE_CELLS_PER_BANDWIDTH * spacing)

    def get_value_counts(self, bandwidth: float) -> tuple[Array, Array]:
        """Return sorted values and counts: those of `binned_sample` if it resolves `bandwidth`."""
        sample = self.binned_sample
        if sample and bandwidth >= sample.min_bandwidth:
            return sample.values, sample.counts
        return self.value_counts

    @cached_property
    def value_counts(self) -> tuple[Array, Array]:
        """The sorted distinct values, and the sum of the weights of each."""
        if self.sample_weight is not None:
            return count_unique_values(self.x, self.sample_weight)
        sorted_values = np.sort(self.x)
        is_distinct = sorted_values[1:] != sorted_values[:-1]
        if is_distinct.all():
            return sorted_values, np.ones(len(sorted_values))
        ends = np.flatnonzero(np.r_[True, is_distinct, True])
        return sorted_values[ends[:-1]], np.subtract(ends[1:], ends[:-1], dtype=float)

    @cached_property
    def distinct_value_counts(self) -> tuple[Array, Array]:
        """`value_counts`, after merging the values that differ only by floating-point error."""
        return merge_near_ties(*self.value_counts)

    @cached_property
    def row_counts(self) -> Array:
        """The number of rows at each value of `distinct_value_counts`."""
        if self.sample_weight is None or self.rows_per_weight == 1:
            return self.distinct_value_counts[1]
        counts = count_rows_by_value(self.x, self.sample_weight, self.rows_per_weight)
        return merge_near_ties(self.value_counts[0], counts)[1]

    @cached_property
    def binned_values(self) -> BinnedValues:
        """The distinct values with their rounding intervals."""
        (values, counts), resolution = self.distinct_value_counts, self.resolution
        if not (is_tied := self.row_counts > 1).any():
            return BinnedValues(values, counts, np.zeros(len(values)), 0.0)
        spacings = np.diff(values)
        lower_spacings, upper_spacings = np.r_[spacings[0], spacings], np.r_[spacings, spacings[-1]]
        min_spacings = np.minimum(lower_spacings, upper_spacings)
        if resolution:
            widths = np.minimum(min_spacings, resolution)
        else:
            # Ties off a lattice usually come from rounding on another scale, as in logs of counts.
            widths = np.where(is_tied, min_spacings, 0.0)
        return BinnedValues(values, counts, widths, resolution)

    @cached_property
    def merged_values(self) -> tuple[BinnedValues, Array]:
        """The result of `_merge_neighbors` for `binned_values`."""
        return _merge_neighbors(self.binned_values, self.row_counts)

    @cached_property
    def location_scale(self) -> tuple[float, float]:
        """The robust location and scale of the column."""
        merged, _ = self.merged_values
        return estimate_location_scale(merged.values, merged.counts)


def _merge_neighbors(binned: BinnedValues, row_counts: Array) -> tuple[BinnedValues, Array]:
    """Merge narrow runs of values if there are more than MAX_DISTINCT_VALUES.

    A merged run is uniform on the interval that it spans. Also return, for each resulting value,
    the weight of the rows that are held out together in leave-one-out cross-validation.
    """
    values, counts, widths = binned.values, binned.counts, binned.widths
    # Off a lattice, duplicates are held out together, or cross-validation would favor a spike.
    held_out_counts = counts / np.maximum(row_counts, 1) if binned.resolution else counts
    if (n := len(values)) <= defaults.MAX_DISTINCT_VALUES:
        return binned, held_out_counts
    run_length = max(defaults.MIN_MERGED_RUN_LENGTH, 4 * n // defaults.MAX_DISTINCT_VALUES)
    runs = values[: n - n % run_length].reshape(-1, run_length)
    spans, central_range = runs[:, -1] - runs[:, 0], values[-n // 20] - values[n // 20]
    is_merged = spans < defaults.MAX_MERGED_RUN_SPAN * central_range
    # A run that is mostly one spacing may join two clusters.
    is_merged &= np.diff(runs).max(axis=1) < 0.5 * spans
    is_first = np.ones(n, bool)
    is_first[: runs.size].reshape(runs.shape)[is_merged, 1:] = False
    first = np.flatnonzero(is_first)
    last = np.r_[first[1:], n] - 1
    lows, highs = values[first] - widths[first] / 2, values[last] + widths[last] / 2
    run_counts = np.add.reduceat(counts, first)
    merged = replace(
        binned, values=lows + (highs - lows) / 2, counts=run_counts, widths=highs - lows
    )
    return merged, np.add.reduceat(counts * held_out_counts, first) / run_counts
