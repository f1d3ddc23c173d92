"""The adaptive diffusion of Botev, Grotowski and Kroese (2010), with a cross-validated time.

The data diffuse by dg/dt = (g / p)'' / 2, where p is the pilot density. For small t, each value
spreads with variance t / p, which is Abramson's rule. For large t, g converges to p.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from mdnreg._core import kde as core
from mdnreg._margins import defaults
from mdnreg._margins.axis import AsinhAxis, invert_asinh
from mdnreg._margins.column import Column
from mdnreg._margins.pilot import Pilot
from mdnreg._margins.table import TableMargin, integrate_simpson
from mdnreg._utils.types import Array

# The offsets from each kernel, in its scales, at which the required node density is evaluated.
PROBE_OFFSETS = np.sinh(np.arange(-32, 32.1, 0.5))


def fit_adaptive_margin(column: Column, fit_pilot: Callable[[AsinhAxis], Pilot]) -> TableMargin:
    """Diffuse `column` towards the density that `fit_pilot` returns, and tabulate the result."""
    axis = AsinhAxis(column)
    pilot = fit_pilot(axis)
    nodes = _select_nodes(axis, pilot)
    pilot_density = pilot.compute_density(nodes) + axis.compute_background_density(nodes)
    density = _diffuse_data(axis, nodes, pilot_density)
    # Cubic interpolation of the log density gives its value at the midpoint of each cell.
    log_density = np.log(density)
    correction = np.clip(-np.diff(np.gradient(log_density, nodes)) * np.diff(nodes) / 8, -0.5, 0.5)
    midpoint_density = np.exp((log_density[:-1] + log_density[1:]) / 2 + correction)
    masses = integrate_simpson(nodes, density, midpoint_density)
    reaches_bounds = nodes[0] == axis.low, nodes[-1] == axis.high
    for end in 0, -1:
        if not reaches_bounds[end]:
            # The mass of the power-law tail, which is exponential on the axis.
            masses[end] += density[end] * defaults.AXIS_LINEAR_RANGE / defaults.TAIL_INDEX
    standardized, derivative = invert_asinh(nodes)
    return TableMargin.from_density(
        axis.location,
        axis.scale,
        standardized,
        density / derivative,
        masses,
        bounds=(column.low, column.high),
        reaches_bounds=reaches_bounds,
        is_usable=density > 1e-100,
    )


def _select_nodes(axis: AsinhAxis, pilot: Pilot) -> Array:
    """Return nodes that resolve every kernel and boundary, and get denser with the row count."""
    edges = [boundary for boundary in pilot.boundaries if np.isfinite(boundary.decay_length)]
    centers = np.r_[0.0, pilot.means, [edge.position for edge in edges]]
    scales = np.r_[1.0, pilot.scales, [edge.decay_length for edge in edges]]
    # Kernels of similar position and scale need the same nodes, so one of each is enough.
    octaves = np.floor(np.log2(scales))
    _, distinct = np.unique(np.floor(centers / 2**octaves / 2) + 1j * octaves, return_index=True)
    centers, scales = centers[distinct], scales[distinct]
    low = max(axis.interval_ends[0] - defaults.NODE_PADDING, axis.low)
    high = min(axis.interval_ends[-1] + defaults.NODE_PADDING, axis.high)
    probes = np.r_[low, high, (centers + scales * PROBE_OFFSETS[:, None]).flat]
    probes = np.unique(np.clip(probes, low, high))
    distances = np.sqrt(((probes[:, None] - centers) ** 2 + scales**2).min(axis=1))
    spacings = np.minimum(defaults.RELATIVE_NODE_SPACING * distances, defaults.MAX_NODE_SPACING)
    row_count = min(axis.weight_sum, defaults.MAX_RESOLVED_ROWS)
    nodes_per_mass = defaults.NODE_DENSITY_FACTOR * row_count ** (1 / 3)
    node_density = np.maximum(1 / spacings, nodes_per_mass * pilot.compute_density(probes))
    cumulative = np.r_[0, np.cumsum(np.diff(probes) * (node_density[:-1] + node_density[1:]) / 2)]
    levels = np.linspace(0, cumulative[-1], max(int(cumulative[-1]), defaults.MIN_NODES))
    return np.unique(np.interp(levels, cumulative, probes))


def _diffuse_data(axis: AsinhAxis, nodes: Array, pilot_density: Array) -> Array:
    """Return the density at `nodes`, averaged over diffusion times by leave-one-out likelihood."""
    cell_edges = (nodes[:-1] + nodes[1:]) / 2
    cell_widths: Array = np.diff(cell_edges, prepend=nodes[0], append=nodes[-1])
    cell_widths = cell_widths.clip(1e-30)
    pilot_density = pilot_density / (pilot_density * cell_widths).sum()
    pilot_masses = pilot_density * cell_widths
    masses = axis.compute_histogram(axis.counts, cell_edges)
    conductances = _compute_conductances(axis, nodes, cell_edges, pilot_density, masses)
    diffused, diagonals = np.empty((2, len(conductances), len(nodes)))
    for index, row in enumerate(conductances):
        core.diffuse_masses(pilot_masses, row, masses, diffused[index], diagonals[index])

    occupied = np.flatnonzero(masses > 1e-12 * axis.weight_sum)
    held_out = axis.compute_histogram(axis.counts * axis.held_out_counts, cell_edges)
    held_out = held_out[occupied] / masses[occupied]
    remainder = diffused[:, occupied] - held_out * diagonals[:, occupied]
    remainder = np.maximum(remainder, 0)
    ratios = remainder / (np.maximum(axis.weight_sum - held_out, 1e-9) * pilot_masses[occupied])
    blends = np.array(defaults.BLEND_WEIGHTS)
    relative_gains = blends[:, None, None] * (ratios - 1)
    log_gains = np.log1p(relative_gains)
    scores = np.einsum("btn,n->bt", log_gains, masses[occupied])
    # The pilot alone has a score of 0, and as much prior weight as all other candidates together.
    candidate_weights = softmax(np.r_[np.log(scores.size), scores.flat])[1:].reshape(scores.shape)
    time_weights = blends @ candidate_weights
    diffused_density = time_weights @ diffused / (axis.weight_sum * cell_widths)
    return (1 - time_weights.sum()) * pilot_density + diffused_density


def _compute_conductances(
    axis: AsinhAxis, nodes: Array, cell_edges: Array, pilot_density: Array, masses: Array
) -> Array:
    """Return the conductances between adjacent nodes, with one row for each diffusion time."""
    # Each time is set by the fraction of the data that a kernel spans at the typical density.
    typical_density = np.exp(masses @ np.log(pilot_density) / axis.weight_sum)
    row_count = min(axis.weight_sum, defaults.MAX_RESOLVED_ROWS)
    min_span = defaults.MIN_KERNEL_SPAN_FACTOR * row_count ** (-1 / 3)
    spans = np.geomspace(min_span, defaults.MAX_KERNEL_SPAN, defaults.N_DIFFUSION_TIMES)
    times = spans**2 / typical_density
    min_times = (defaults.MIN_DIFFUSION_WIDTHS * np.interp(cell_edges, axis.y, axis.widths)) ** 2
    min_times *= np.minimum(pilot_density[:-1], pilot_density[1:])
    return np.maximum(times[:, None], min_times) / (4 * np.diff(nodes))
