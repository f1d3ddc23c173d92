"""The improved Sheather-Jones bandwidth of Botev, Grotowski and Kroese (2010)."""

import math

import numpy as np
from scipy.fft import dct, next_fast_len
from scipy.ndimage import maximum_filter1d
from scipy.optimize import brentq

from mdnreg._core import kde as core
from mdnreg._data.column_statistics import compute_quantiles, estimate_location_scale
from mdnreg._margins import defaults
from mdnreg._margins.column import Column
from mdnreg._margins.defaults import INITIAL_GRID_CELLS, MIN_CELLS_PER_BANDWIDTH
from mdnreg._margins.gaussian import widen_bandwidth_for_table
from mdnreg._utils.types import Array, Mask


def select_bandwidth(column: Column) -> float:
    """Return the kernel standard deviation, by the normal reference rule if there is no root."""
    bandwidth = None if column.may_have_ties else _solve_on_unsorted_values(column)
    bandwidth = bandwidth or _solve_on_binned_sample(column) or _solve_on_binned_values(column)
    return widen_bandwidth_for_table(column, bandwidth)


def widen_bandwidth_for_divergence(column: Column, bandwidth: float) -> float:
    """Raise `bandwidth` to span most neighboring values, if the density diverges at a bound.

    The roughness of such a density is infinite, so the plug-in bandwidth tends to zero.
    """
    if column.resolution or not (
        _diverges_at(column, column.low, bandwidth) or _diverges_at(column, column.high, bandwidth)
    ):
        return bandwidth
    values, counts = column.value_counts
    spacings = np.diff(values)
    padded_spacings = np.r_[np.inf, spacings, np.inf]
    distances = np.minimum(padded_spacings[:-1], padded_spacings[1:])
    order = np.argsort(distances)
    level = defaults.NEIGHBOR_DISTANCE_QUANTILE
    return max(bandwidth, float(compute_quantiles(distances[order], counts[order], level)))


def _diverges_at(column: Column, bound: float, bandwidth: float) -> bool:
    """Return whether the weight in the first `bandwidth` from `bound` far exceeds the second's."""
    if not column.min_value - bandwidth < bound < column.max_value + bandwidth:
        return False
    distances = np.abs(column.x - bound)
    is_near = distances < 2 * bandwidth
    weights = None if column.sample_weight is None else column.sample_weight[is_near]
    first, second = np.bincount(distances[is_near] >= bandwidth, weights, minlength=2)
    margin = defaults.MIN_DIVERGENCE_STANDARD_ERRORS * math.sqrt(first + second)
    return bool(first > defaults.MIN_DIVERGENCE_RATIO * second + margin)


def _solve_on_unsorted_values(column: Column) -> float | None:
    """Return the bandwidth, or None if the initial grid does not resolve it."""
    low, high = _compute_grid_range(column, 0.0)
    spacing, grid_counts = (high - low) / INITIAL_GRID_CELLS, np.zeros(INITIAL_GRID_CELLS + 1)
    core.bin_linearly(column.x, None, low, spacing, grid_counts)
    root = _solve_fixed_point(grid_counts, column.weight_sum, MIN_CELLS_PER_BANDWIDTH)
    return root * spacing if root and root > MIN_CELLS_PER_BANDWIDTH else None


def _solve_on_binned_sample(column: Column) -> float | None:
    """Return the bandwidth, or None if `column.binned_sample` is absent or does not resolve it.

    An undetected tie gives a bandwidth below the sample's minimum, and therefore None.
    """
    if not (sample := column.binned_sample):
        return None
    low, high = _compute_grid_range(column, 0.0)
    bandwidth = _solve_on_refined_grids(sample.values, sample.counts, low, high, 0.0)
    return bandwidth if bandwidth and bandwidth >= sample.min_bandwidth else None


def _solve_on_binned_values(column: Column) -> float:
    """Return the bandwidth for data whose ties would otherwise drive it to zero."""
    binned = column.binned_values
    x, weights, min_bandwidth = binned.values, binned.counts, 0.0
    if binned.widths.any():
        order = np.argsort(binned.widths)
        median_width = float(compute_quantiles(binned.widths[order], weights[order], 0.5))
        min_bandwidth = defaults.MIN_BANDWIDTH_IN_RESOLUTIONS * median_width
    if min_bandwidth:
        n_points = defaults.N_DEQUANTIZATION_POINTS
        offsets = (np.arange(n_points) - (n_points - 1) / 2) / n_points
        x = (x[:, None] + binned.widths[:, None] * offsets).ravel()
        weights = np.repeat(weights / n_points, n_points)
    elif column.row_counts.max() > 1:
        # Most rows are untied, so the ties are duplicates, and count once.
        weights = weights / np.maximum(column.row_counts, 1)
    low, high = _compute_grid_range(column, min_bandwidth)
    bandwidth = _solve_on_refined_grids(x, weights, low, high, min_bandwidth)
    return max(bandwidth or _compute_normal_reference(column), min_bandwidth)


def _compute_grid_range(column: Column, min_bandwidth: float) -> tuple[float, float]:
    """Return the ends of the grid, where the cosine transform reflects as kernels do at a bound."""
    data_range = column.max_value - column.min_value
    padding = max(defaults.GRID_PADDING_FRACTION * data_range, 4 * min_bandwidth)
    return max(column.min_value - padding, column.low), min(column.max_value + padding, column.high)


def _solve_on_refined_grids(
    x: Array, weights: Array, low: float, high: float, min_bandwidth: float
) -> float | None:
    """Solve on successively finer grids, and return the last bandwidth found, if any."""
    spacing, n_cells = (high - low) / INITIAL_GRID_CELLS, INITIAL_GRID_CELLS
    weight_sum, bandwidth = weights.sum(), None
    while spacing > defaults.MIN_GRID_SPACING:
        grid_counts = np.zeros(n_cells + 1)
        core.bin_linearly(x, weights, low, spacing, grid_counts)
        min_root = max(MIN_CELLS_PER_BANDWIDTH, min_bandwidth / spacing)
        root = _solve_fixed_point(grid_counts, weight_sum, min_root)
        if root is None:
            break
        bandwidth = root * spacing
        if root > MIN_CELLS_PER_BANDWIDTH:
            break
        # Nearly empty intervals add nothing to the roughness, so the finer grid omits them.
        local_maxima = maximum_filter1d(grid_counts, defaults.EMPTY_CELL_WINDOW, mode="constant")
        is_occupied = local_maxima > defaults.EMPTY_CELL_FRACTION * grid_counts.max()
        n_occupied = int(is_occupied.sum())
        refinement = max(defaults.MIN_REFINEMENT_FACTOR, 4 * INITIAL_GRID_CELLS // n_occupied)
        n_cells = next_fast_len(refinement * n_occupied, real=True)
        if n_cells > defaults.MAX_REFINED_GRID_CELLS:
            break
        x, weights, low = _remove_empty_cells(x, weights, low, spacing, is_occupied)
        spacing /= refinement
    return bandwidth


def _remove_empty_cells(
    x: Array, weights: Array, low: float, spacing: float, is_occupied: Mask
) -> tuple[Array, Array, float]:
    """Shift the runs of occupied cells together, dropping the sorted `x` in all other cells.

    Return the remaining values, their weights and the new lower end of the grid.
    """
    run_edges = np.flatnonzero(np.r_[False, is_occupied] != np.r_[is_occupied, False])
    ends = x.searchsorted(low + run_edges * spacing)
    ends[run_edges == 0], ends[run_edges == len(is_occupied)] = 0, len(x)
    n_removed, run_sizes = np.cumsum(~is_occupied)[run_edges[::2]], ends[1::2] - ends[::2]
    # The largest run is not shifted, so that an outlier costs its values no precision.
    n_removed_before_largest = n_removed[run_sizes.argmax()]
    runs = [slice(start, stop) for start, stop in ends.reshape(-1, 2)]
    new_low = low + n_removed_before_largest * spacing
    if len(runs) == 1:
        return x[runs[0]], weights[runs[0]], new_low
    shifts = (n_removed - n_removed_before_largest) * spacing
    shifted = np.concatenate([x[run] - shift for run, shift in zip(runs, shifts, strict=True)])
    return shifted, np.concatenate([weights[run] for run in runs]), new_low


def _solve_fixed_point(grid_counts: Array, weight_sum: float, min_root: float) -> float | None:
    """Return the smallest bandwidth above `min_root`, in cells, that solves Botev's equation.

    Return `min_root` if a root lies below it, and None if there is no root.
    """
    if weight_sum < defaults.MIN_PLUG_IN_ROWS:
        return None
    probabilities = grid_counts / weight_sum
    probabilities[0] *= 2
    probabilities[-1] *= 2
    power = dct(probabilities, type=1, overwrite_x=True) ** 2

    def compute_residual(log_time: float) -> float:
        return log_time - math.log(core.compute_plug_in_time(power, weight_sum, math.exp(log_time)))

    log_time = 2 * math.log(min_root)
    max_log_time = math.log(defaults.MAX_RELATIVE_TIME * len(grid_counts) ** 2)
    residual = compute_residual(log_time)
    if residual >= 0:
        return min_root
    while log_time < max_log_time:
        # The map is increasing, so no root lies between a time and its image.
        previous = log_time
        log_time = min(log_time - residual + defaults.MIN_LOG_TIME_STEP, max_log_time)
        residual = compute_residual(log_time)
        if residual >= 0:
            return math.exp(0.5 * brentq(compute_residual, previous, log_time, xtol=1e-7))
    return None


def _compute_normal_reference(column: Column) -> float:
    """Return the bandwidth that is optimal for a normal density with the column's robust scale."""
    values, counts = column.value_counts
    location, scale = estimate_location_scale(values, counts)
    median_deviation = float(np.median(np.abs(values[values != location] - location)))
    scale = min(scale, defaults.MAX_SCALE_IN_MEDIAN_DEVIATIONS * median_deviation)
    # The last factor allows for a scale that is underestimated from a small sample.
    return (4 / 3 / column.weight_sum) ** 0.2 * scale * (1 + 2 / column.weight_sum)
