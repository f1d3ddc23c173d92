"""Quadrature panels for a mixture under a transform, and the transform's values on them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mdnreg._core import mixture1d as core
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import map_row_blocks
from mdnreg._utils.types import Array
from mdnreg.distributions._base import TILE_ROWS, select_rows
from mdnreg.distributions._mixture import Mixture
from mdnreg.distributions._pieces import LatentPieces, get_latent_pieces
from mdnreg.distributions._transform import Transform
from mdnreg.distributions._warp import check_log_derivatives

# The kernels in a block of rows. It amortizes the evaluation of the transform, and bounds the size
# of its table when the rows have no panel in common.
KERNELS_PER_BLOCK = 2**17
MAX_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Resolution:
    """The accuracy of a set of panels, each of which has 16 nodes.

    The default omits the background kernels that only keep log densities moderate, and reaches
    10.5 scales from a mean, as the variance of a log-normal with sigma = 3 needs.
    """

    # A panel spans at most this many scales of any kernel in it, and at least half as many.
    width_in_scales: float
    # The same for the local scale of the transform, whose splines have few continuous derivatives.
    piece_width: float = 3.0
    # A panel with more discrete values than this is integrated as if they were continuous.
    max_cells: int = 64
    # Kernels of at most `min_weight` are omitted, and about `tail_mass` of each other kernel.
    min_weight: float = 1e-12
    tail_mass: float = 1e-24
    # The log(dt / dy) of a node whose value has rounded onto a bound, or None if none is needed.
    fallback_log_derivative: float | None = None
    # The table holds the transform's values divided by this power of 2.
    unit: float = 1.0


# The rule integrates a Gaussian over 6 scales to 1e-12.
MOMENT_RESOLUTION = Resolution(6.0)
# A mean needs less of the tails. Wider pieces halve the time, and keep five digits on a spline.
MEAN_RESOLUTION = Resolution(6.0, piece_width=8.0, tail_mass=1e-16)
# The log of a mixture's density bends sharply between two kernels.
ENTROPY_RESOLUTION = Resolution(3.0, tail_mass=1e-14, fallback_log_derivative=0.0)
# An integral over part of a panel interpolates, which needs narrower panels in the tails.
PARTIAL_MOMENT_RESOLUTION = Resolution(4.0)
# Below the log density of any other node, but with enough digits left to rank such nodes.
MIN_LOG_DERIVATIVE = -2000.0
# Nodes only have to bracket the global mode, which very light kernels never determine.
MODE_RESOLUTION = Resolution(
    11.0,
    piece_width=8.0,
    max_cells=16,
    min_weight=1e-5,
    tail_mass=1e-3,
    fallback_log_derivative=MIN_LOG_DERIVATIVE,
)
# Linear interpolation of the log density between nodes is then accurate to 0.5%.
PROFILE_RESOLUTION = Resolution(2.0, tail_mass=1e-12, fallback_log_derivative=MIN_LOG_DERIVATIVE)


def map_panels[Result](
    task: Callable[[core.Panels, slice], Result],
    base: Mixture,
    transform: Transform,
    resolution: Resolution,
    n_rows: int,
) -> list[Result]:
    """Return the result of `task` for the panels of each block of rows.

    `n_rows` is that of `base`, or any number if `base` has one row.
    """
    if not n_rows:
        return []
    pieces = get_latent_pieces(transform, resolution.piece_width)

    def run_block(rows: slice) -> Result:
        panels = core.Panels(
            select_rows(base._weights, rows),
            select_rows(base._means, rows),
            select_rows(base._scales, rows),
            rows.stop - rows.start,
            pieces.breakpoints,
            pieces.is_point_mass.view(np.uint8),
            pieces.point_masses[1:],
            resolution.width_in_scales,
            resolution.min_weight,
            resolution.tail_mass,
        )
        _tabulate_transform(panels, transform, pieces, resolution)
        return task(panels, rows)

    block_size = get_block_size(
        base._weights.shape[1], KERNELS_PER_BLOCK, min_rows=TILE_ROWS, max_rows=MAX_BLOCK_ROWS
    )
    return map_row_blocks(run_block, n_rows, block_size, base.n_threads)


def _tabulate_transform(
    panels: core.Panels, transform: Transform, pieces: LatentPieces, resolution: Resolution
) -> None:
    """Set the table of `panels`: the cells of each, and the transform at its quadrature nodes."""
    ranges, schema = panels.get_ends(), transform.schema
    is_point_mass = pieces.is_point_mass[pieces.breakpoints.searchsorted(ranges[:, 0], "right") - 1]
    cells = pieces.point_masses.T[pieces.point_masses[1].searchsorted(ranges[is_point_mass, 0])]
    ranges[is_point_mass] = 0.0
    cell_counts = is_point_mass.astype(np.intp)
    if schema.is_discrete:
        end_values = transform.inverse(ranges)
        end_values[is_point_mass] = cells[:, :1]
        ranges, cell_counts, cells = _list_discrete_cells(
            transform, end_values, resolution.max_cells
        )
    values, log_derivatives = np.zeros((2, len(ranges), len(core.PANEL_NODES)))
    if (has_nodes := ranges[:, 0] < ranges[:, 1]).any():
        lows, highs = ranges[has_nodes].T[:, :, None]
        latent = 0.5 * (lows + highs) + 0.5 * (highs - lows) * core.PANEL_NODES
        values[has_nodes], log_derivatives[has_nodes] = _evaluate_nodes(
            transform, latent, resolution.fallback_log_derivative
        )
    cell_offsets = np.zeros(len(ranges) + 1, np.intp)
    cell_counts.cumsum(out=cell_offsets[1:])
    cells = np.ascontiguousarray(cells)
    if (unit := resolution.unit) != 1:
        with np.errstate(over="ignore", under="ignore"):
            values, cells = values / unit, cells / [unit, 1, 1]
    panels.set_table(ranges, values, log_derivatives, cell_offsets, cells, schema.step / unit)


def _evaluate_nodes(
    transform: Transform, latent: Array, fallback_log_derivative: float | None
) -> tuple[Array, Array | float]:
    """Return finite, unrounded values at `latent`, and log(dt / dy) if it has a fallback."""
    with np.errstate(over="ignore"):
        values = transform.warp.inverse(latent)
    if not (is_finite := np.isfinite(values)).all():
        # Far in a tail, a warp may overflow. Those nodes take the most extreme finite values.
        finite_values = values[is_finite] if is_finite.any() else np.zeros(1)
        values = np.clip(values, finite_values.min(), finite_values.max())
    if fallback_log_derivative is None:
        return values, 0.0
    if step := transform.schema.step:
        # The mean derivative over a value's cell includes any jump of the warp there.
        lows, highs, _ = transform.to_intervals(values.ravel())
        with np.errstate(divide="ignore"):
            log_derivatives = np.log((highs - lows) / step).reshape(values.shape)
    else:
        log_derivatives = check_log_derivatives(transform.warp.forward(values)[1])
    return values, np.where(np.isfinite(log_derivatives), log_derivatives, fallback_log_derivative)


def _list_discrete_cells(
    transform: Transform, end_values: Array, max_cells: int
) -> tuple[Array, NDArray[np.intp], Array]:
    """Return the quadrature ranges, cell counts and cells of panels with these (n, 2) end values.

    A panel lists every value from its first to its last. If they are more than `max_cells`, it
    lists only those two, which it shares with its neighbors, and has quadrature nodes between them.
    """
    schema = transform.schema
    firsts, lasts = np.rint((end_values.T - schema.offset) / schema.step)
    has_nodes = lasts - firsts >= max_cells
    counts = np.where(has_nodes, 2, lasts - firsts + 1).astype(np.intp)
    offsets = counts.cumsum() - counts
    indices = np.repeat(firsts, counts) + (np.arange(counts.sum()) - np.repeat(offsets, counts))
    indices[offsets + counts - 1] = lasts
    values = schema.offset + indices / (1 / schema.step)
    lows, highs, _ = transform.to_intervals(values)
    ranges = np.zeros_like(end_values)
    ranges[has_nodes, 0], ranges[has_nodes, 1] = (
        highs[offsets[has_nodes]],
        lows[offsets[has_nodes] + 1],
    )
    return ranges, counts, np.column_stack([values, lows, highs])
