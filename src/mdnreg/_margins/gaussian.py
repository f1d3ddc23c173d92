"""The diffusion estimate with one bandwidth: Gaussian kernels, reflected at any bounds."""

import math

import numpy as np
from scipy.special import ndtr

from mdnreg._core import kde as core
from mdnreg._data.column_statistics import compute_quantiles
from mdnreg._margins import defaults
from mdnreg._margins.column import Column
from mdnreg._margins.defaults import CELLS_PER_BANDWIDTH, KERNEL_RADIUS_CELLS, MAX_TABLE_NODES
from mdnreg._margins.table import TableMargin
from mdnreg._utils.types import Array


def fit_gaussian_kde_margin(column: Column, bandwidth: float) -> TableMargin:
    """Tabulate the sum of Gaussian kernels whose standard deviation is `bandwidth`.

    The mass further than TABLE_CUTOFF_BANDWIDTHS from all values is redistributed as power laws.
    """
    spacing = bandwidth / CELLS_PER_BANDWIDTH
    low = max(column.min_value - KERNEL_RADIUS_CELLS * spacing, column.low)
    high = min(column.max_value + KERNEL_RADIUS_CELLS * spacing, column.high)
    if high - low <= defaults.MAX_DENSE_GRID_CELLS * spacing:
        n_cells = max(math.ceil((high - low) / spacing), defaults.MIN_DENSE_GRID_CELLS)
        origin, spacing = low, (high - low) / n_cells
        nodes, grid_counts = np.arange(n_cells + 1.0), np.zeros(n_cells + 1)
        core.bin_linearly(column.x, column.sample_weight, origin, spacing, grid_counts)
    else:
        origin, nodes, grid_counts = _bin_sparsely(column, low, high, spacing)
    # Linear binning has already added a variance of 1/6 of a squared cell.
    scale = math.sqrt((bandwidth / spacing) ** 2 - 1 / 6)
    radius = max(KERNEL_RADIUS_CELLS, math.ceil(6 * scale))
    offsets = np.arange(-radius, radius + 1.0) / scale
    kernel = np.exp(-0.5 * offsets * offsets) / (scale * math.sqrt(2 * math.pi))
    left_masses = np.diff(ndtr(offsets[: radius + 1]))
    padded = _pad_grid(grid_counts, radius, low == column.low, high == column.high)
    density = np.convolve(padded, kernel, "valid")
    masses = np.convolve(padded, np.concatenate([left_masses, left_masses[::-1]]), "valid")
    row_weight = min(1.0, column.weight_sum / len(column.x))
    relative_cutoff = math.exp(-0.5 * defaults.TABLE_CUTOFF_BANDWIDTHS**2)
    return TableMargin.from_density(
        origin,
        spacing,
        nodes,
        density,
        masses[1:-1],
        bounds=(column.low, column.high),
        reaches_bounds=(low == column.low, high == column.high),
        is_usable=density > relative_cutoff * row_weight * kernel[radius],
    )


def widen_bandwidth_for_table(column: Column, bandwidth: float) -> float:
    """Double `bandwidth` until the table of `column` needs at most MAX_TABLE_NODES nodes."""
    max_length = bandwidth / CELLS_PER_BANDWIDTH * MAX_TABLE_NODES
    if column.max_value - column.min_value > max_length:
        spacings = np.diff(column.get_value_counts(bandwidth)[0])
        kernel_length = 2 * KERNEL_RADIUS_CELLS * max_length / MAX_TABLE_NODES
        while np.minimum(spacings, kernel_length).sum() > max_length:
            bandwidth, max_length, kernel_length = 2 * bandwidth, 2 * max_length, 2 * kernel_length
    return bandwidth


def _pad_grid(grid_counts: Array, radius: int, reflect_low: bool, reflect_high: bool) -> Array:
    """Add `radius` nodes at each end: the mirror image at a bound, and zeros otherwise."""
    if not (reflect_low or reflect_high):
        return np.concatenate([np.zeros(radius), grid_counts, np.zeros(radius)])
    # A node on a bound coincides with its own image.
    grid_counts[0] *= 2
    grid_counts[-1] *= 2
    padded = np.pad(grid_counts, radius, "reflect")
    padded[:radius] *= reflect_low
    padded[-radius:] *= reflect_high
    return padded


def _bin_sparsely(
    column: Column, low: float, high: float, spacing: float
) -> tuple[float, Array, Array]:
    """Return an origin, the nodes within a kernel radius of any value, and the count at each.

    Nodes are in units of `spacing` from the origin. Each run of values has its own grid, and the
    grid of a run that ends at a bound is aligned with that bound.
    """
    values, counts = column.get_value_counts(CELLS_PER_BANDWIDTH * spacing)
    origin = float(compute_quantiles(values, counts, 0.5))
    positions = values - origin
    positions /= spacing
    first = np.r_[0, np.flatnonzero(np.diff(positions) > 2 * KERNEL_RADIUS_CELLS + 2) + 1]
    run_sizes = np.diff(first, append=len(values))
    starts = positions[first] - KERNEL_RADIUS_CELLS
    ends = positions[first + run_sizes - 1] + KERNEL_RADIUS_CELLS
    starts[0], ends[-1] = (low - origin) / spacing, (high - origin) / spacing
    n_cells = np.maximum(np.ceil(ends - starts), 1).astype(np.intp)
    # A single run between two bounds has thousands of cells, which shrink slightly to fit.
    cell_width = 1.0
    if high == column.high:
        if len(first) == 1 and low == column.low:
            cell_width = (ends[0] - starts[0]) / n_cells[0]
        else:
            starts[-1] = ends[-1] - n_cells[-1]
    offsets = np.cumsum(n_cells + 1) - (n_cells + 1)
    run_indices = np.repeat(np.arange(len(first)), n_cells + 1)
    nodes = starts[run_indices] + (np.arange(len(run_indices)) - offsets[run_indices]) * cell_width
    # Two separate steps, since adding an offset to the start of a distant run would round it off.
    positions -= starts.repeat(run_sizes)
    positions += (cell_width * offsets).repeat(run_sizes)
    grid_counts = np.zeros(len(nodes))
    core.bin_linearly(positions, counts, 0.0, cell_width, grid_counts)
    return origin, nodes, grid_counts
