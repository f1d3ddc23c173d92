"""The reduction of each row's kernel count, by dropping negligible kernels and merging others."""

from dataclasses import replace

import numpy as np

from mdnreg._utils.types import Array
from mdnreg.distributions._kernel_list import Indices, KernelList, concatenate_kernels

# A row of at most this many kernels keeps them all, so that its far tails remain exact.
MAX_UNPRUNED_KERNELS = 256
# The kernels that a longer row drops have at most this weight in total.
MAX_PRUNED_WEIGHT = 1e-12
# Cells are 2**(exponent / 2) scales wide. The first is 1/32, and the last holds an entire row.
MIN_CELL_EXPONENT, MAX_CELL_EXPONENT = -10, 128
# This keeps a merged correlation matrix positive definite despite rounding.
CORRELATION_JITTER = 1e-13


def reduce_kernels(kernels: KernelList, periods: Array, max_kernels: int) -> KernelList:
    """Return at most `max_kernels` kernels for each row. `kernels` has triangular factors."""
    weights, counts = kernels.compute_weights(), np.bincount(kernels.rows)[kernels.rows]
    is_pruned = counts > min(MAX_UNPRUNED_KERNELS, max_kernels)
    if not is_pruned.any():
        return kernels
    kernels = kernels.select(weights > is_pruned * MAX_PRUNED_WEIGHT / counts)
    is_merged = np.bincount(kernels.rows)[kernels.rows] > max_kernels
    if not is_merged.any():
        return kernels
    excess = kernels.select(is_merged)
    merged = _merge_groups(excess, _assign_cells(excess, periods, max_kernels), periods)
    return concatenate_kernels([kernels.select(~is_merged), merged])


def _assign_cells(kernels: KernelList, periods: Array, max_kernels: int) -> Indices:
    """Return a hash of each kernel's cell, in the finest grid that leaves `max_kernels` in a row.

    The grid is over means, log scales and correlations. Lighter kernels have wider cells.
    """
    rows, weights, factors = kernels.rows, kernels.compute_weights(), kernels.get_factors()
    counts = np.bincount(rows)
    diagonals = np.einsum("pjj->pj", factors)
    # An angle varies over at most a radian, however large its scale is.
    scales = np.minimum(kernels.scales * diagonals, np.where(periods, periods / 2 / np.pi, np.inf))
    centers, units = (
        np.column_stack([np.bincount(rows, weights * column)[rows] for column in array.T])
        for array in (kernels.means, scales)
    )
    means, log_units = (kernels.means - centers) / units, np.log(scales / units)
    shapes = [np.log(kernels.scales * diagonals / units)]
    if kernels.factors is not None:
        shapes.append((factors / diagonals[..., None])[:, *np.tril_indices(len(periods), -1)])
    features = np.hstack(shapes)
    multipliers = np.random.default_rng(0).integers(2**63, size=1 + len(periods) + len(features.T))
    levels = np.maximum(np.floor(-np.log2(weights * counts[rows]) / 2), 0)
    cells, active = np.zeros(len(kernels), np.intp), np.arange(len(kernels))
    for exponent in range(MIN_CELL_EXPONENT, MAX_CELL_EXPONENT + 1):
        exponents = np.minimum(exponent + levels[active, None], MAX_CELL_EXPONENT)
        widths = np.exp2(exponents / 2)
        mean_widths = widths * np.exp(np.rint(log_units[active] / widths) * widths)
        coordinates = np.hstack([exponents, means[active] / mean_widths, features[active] / widths])
        cells[active] = np.rint(coordinates.clip(-(2**62), 2**62)).astype(np.int64) @ multipliers
        keys = cells[active] + rows[active]
        cell_counts = np.bincount(rows[active[np.unique(keys, return_index=True)[1]]])
        if not len(active := active[cell_counts[rows[active]] > max_kernels]):
            break
    return cells


def _merge_groups(kernels: KernelList, cells: Indices, periods: Array) -> KernelList:
    """Replace the kernels that share a row and a cell by one with their mean and covariance."""
    order = np.lexsort((-kernels.log_weights, cells, kernels.rows))
    kernels, cells = kernels.select(order), cells[order]
    is_first = np.r_[True, (cells[1:] != cells[:-1]) | (np.diff(kernels.rows) != 0)]
    starts, groups = np.flatnonzero(is_first), is_first.cumsum() - 1
    weights = replace(kernels, rows=groups).compute_weights()
    merged = kernels.select(starts)
    merged.log_weights -= np.log(weights[starts])
    offsets = kernels.means - merged.means[groups]
    offsets -= periods * np.rint(offsets / np.where(periods, periods, np.inf))
    shifts = np.add.reduceat(weights[:, None] * offsets, starts)
    offsets -= shifts[groups]
    merged.means += shifts
    variances = weights[:, None] * (offsets**2 + kernels.scales**2)
    merged.scales = np.sqrt(np.add.reduceat(variances, starts))
    if kernels.factors is not None:
        loadings = np.dstack([offsets, kernels.scales[..., None] * kernels.factors])
        loadings *= (np.sqrt(weights)[:, None] * (periods == 0) / merged.scales[groups])[..., None]
        correlations = np.add.reduceat(loadings @ loadings.mT, starts) * (1 - CORRELATION_JITTER)
        np.einsum("pjj->pj", correlations)[:] = 1
        merged.factors = np.linalg.cholesky(correlations)
    return merged
