"""The average of n mixtures, as one mixture with a bounded number of kernels.

The exact average has the n K kernels of all rows. If they are too many, similar kernels of a single
target are merged into one with the same moments, and any remaining excess is resampled.
"""

from typing import NamedTuple

import numpy as np

from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import split_rows
from mdnreg._utils.types import Array, Indices

# The maximum number of kernels in the result. Joint `modes` costs its square.
MAX_AVERAGE_KERNELS = 2**14
# This many kernels are added at a time, and as many are carried over, which bounds the memory.
KERNELS_PER_BLOCK = 2**17
# Kernels with large correlation factors are fewer, to stay within this many values.
FACTOR_VALUES_PER_BLOCK = 2**22
# Merged kernels differ by at most half a scale in their means and 19% in their scales, which
# changes their summed density by less than 1% of its maximum.
MEAN_CELLS_PER_SCALE, SCALE_CELLS_PER_OCTAVE = 2, 4
# A circular kernel is not Gaussian, so its cell is at most this fraction of the period.
MAX_CIRCULAR_CELL = 1 / 128
# A circular kernel of this many periods is uniform to rounding error, and has a finite variance.
MAX_SCALE_IN_PERIODS = 1e8
# Resampling always keeps this many of the widest kernels, since they determine the far tails.
N_WIDEST_KERNELS = 64


class KernelTable(NamedTuple):
    """m kernels over c targets: (m,) weights, (m, c, c) factors, and otherwise (m, c) arrays."""

    weights: Array
    means: Array
    scales: Array
    model_variances: Array | None
    factors: Array | None

    def select(self, indices: Indices) -> KernelTable:
        return KernelTable._make(None if array is None else array[indices] for array in self)

    def concatenate(self, other: KernelTable) -> KernelTable:
        pairs = zip(self, other, strict=True)
        return KernelTable._make(
            None if a is None or b is None else np.concatenate([a, b]) for a, b in pairs
        )


def average_kernels(rows: KernelTable, row_weights: Array, periods: Array) -> KernelTable:
    """Return the kernels of the average of n mixtures, with `row_weights` that sum to 1.

    Each array of `rows` has an additional first axis, of length n or 1. A period of 0 is the line.
    """
    n_rows, n_kernels = len(row_weights), rows.weights.shape[1]
    if all(array is None or len(array) == 1 for array in rows[1:]):
        weights = np.einsum("n,nk->k", row_weights, rows.weights)
        return _flatten_rows(rows._replace(weights=weights[None]), slice(0, 1), np.ones(1))
    is_exact = np.count_nonzero(row_weights) * n_kernels <= MAX_AVERAGE_KERNELS
    table = _flatten_rows(rows, slice(0, 0), row_weights)
    max_kernels = get_block_size(
        1 if rows.factors is None else len(periods) ** 2,
        FACTOR_VALUES_PER_BLOCK,
        min_rows=MAX_AVERAGE_KERNELS,
        max_rows=KERNELS_PER_BLOCK,
    )
    for block in split_rows(n_rows, get_block_size(n_kernels, max_kernels)):
        table = table.concatenate(_flatten_rows(rows, block, row_weights))
        if not is_exact:
            if len(periods) == 1:
                table = _merge_similar_kernels(table, periods[0])
            table = _resample_kernels(table, max_kernels)
    return _resample_kernels(table, MAX_AVERAGE_KERNELS)


def _flatten_rows(rows: KernelTable, block: slice, row_weights: Array) -> KernelTable:
    """Return the kernels of a `block` of rows that have a positive weight in the average."""

    def flatten(array: Array) -> Array:
        shape = block.stop - block.start, *array.shape[1:]
        selected = np.broadcast_to(array if len(array) == 1 else array[block], shape)
        return selected.reshape(-1, *array.shape[2:])

    table = KernelTable._make(None if array is None else flatten(array) for array in rows)
    weights = table.weights * row_weights[block].repeat(rows.weights.shape[1])
    return table._replace(weights=weights).select(np.flatnonzero(weights))


def _merge_similar_kernels(table: KernelTable, period: float) -> KernelTable:
    """Merge the kernels of one target that share a cell of a grid over log scale and mean."""
    means, scales = table.means[:, 0], table.scales[:, 0]
    if period:
        means, scales = means % period, np.minimum(scales, MAX_SCALE_IN_PERIODS * period)
    levels = np.floor(SCALE_CELLS_PER_OCTAVE * np.log2(scales))
    widths = np.exp2(levels / SCALE_CELLS_PER_OCTAVE) / MEAN_CELLS_PER_SCALE
    with np.errstate(over="ignore"):
        cells = np.floor(means / np.minimum(widths, MAX_CIRCULAR_CELL * period or np.inf))
    # The second sort is a radix sort, which makes this several times faster than `lexsort`.
    order = np.argsort(means)
    order = order[np.argsort(levels[order].astype(np.int16), kind="stable")]
    levels, cells, means, scales = levels[order], cells[order], means[order], scales[order]
    is_first = np.r_[True, (levels[1:] != levels[:-1]) | (cells[1:] != cells[:-1])]
    is_first |= np.isinf(cells)
    starts, groups = np.flatnonzero(is_first[: len(order)]), is_first[: len(order)].cumsum() - 1
    weights = np.add.reduceat(table.weights[order], starts)
    fractions = table.weights[order] / weights[groups]

    def average(values: Array) -> Array:
        return np.add.reduceat(fractions * values, starts)[:, None]

    # Offsets from each cell's first mean keep their digits far from the origin.
    offsets = means - means[starts][groups]
    mean_offsets, variances = average(offsets), table.model_variances
    return KernelTable(
        weights,
        means[starts, None] + mean_offsets,
        np.sqrt(average(scales**2 + (offsets - mean_offsets[groups, 0]) ** 2)),
        None if variances is None else average(variances[order, 0]),
        None,
    )


def _resample_kernels(table: KernelTable, max_count: int) -> KernelTable:
    """Return at most `max_count` kernels, by the resampling of Fearnhead and Clifford.

    Kernels above a threshold keep their weight. The others are sampled systematically in the order
    of the first target's mean, and those selected take the threshold as their weight.
    """
    if len(table.weights) <= max_count:
        return table
    is_kept = np.zeros(len(table.weights), bool)
    log_volumes = np.log(table.scales).sum(axis=1)
    is_kept[np.argpartition(log_volumes, -N_WIDEST_KERNELS)[-N_WIDEST_KERNELS:]] = True
    while True:
        n_draws = max_count - np.count_nonzero(is_kept)
        threshold = table.weights[~is_kept].sum() / n_draws
        is_heavy = ~is_kept & (table.weights > threshold)
        if not 0 < np.count_nonzero(is_heavy) < n_draws:
            break
        is_kept |= is_heavy
    light = np.flatnonzero(~is_kept)
    light = light[np.argsort(table.means[light, 0], kind="stable")]
    positions = threshold * (np.arange(n_draws) + 0.5)
    drawn = light[table.weights[light].cumsum().searchsorted(positions)]
    weights = np.r_[table.weights[is_kept], np.full(n_draws, threshold)]
    return table.select(np.r_[np.flatnonzero(is_kept), drawn])._replace(weights=weights)
