"""The division of a transform's latent line into point masses and pieces on which it is smooth."""

import weakref
from dataclasses import dataclass

import numpy as np

from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._transform import SmoothTransform, Transform
from mdnreg.distributions._warp import Warp

# The curvature of log(dt / dy) defines a local scale, like that of a Gaussian. A cell between two
# knots that spans more such scales than this is bisected, at most that many times. That resolves
# the cell between two clusters that are thousands of their widths apart.
MAX_CELL_WIDTH, MAX_BISECTIONS = 3.0, 12
# These bound the cost of a very irregular warp.
MAX_CELLS, MAX_PIECES = 2**15, 1024
# The width of each cell, in scales, for a warp that has no derivatives.
DEFAULT_CELL_WIDTH = 1.0
# The relative error of a knot and of its latent value, which must not be taken for curvature.
ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True)
class LatentPieces:
    """`breakpoints` run from -inf to inf, and `is_point_mass` describes the piece after each.

    `point_masses` is (3, m): values, and latent low and high ends. Those of a discrete column are
    its point masses and its bounds, whose intervals can hold entire kernels.
    """

    breakpoints: Array
    is_point_mass: Mask
    point_masses: Array
    # Whether the density can diverge at the low and at the high end of the support.
    is_bounded: tuple[bool, bool]


# Keyed by identity, since transforms hold arrays and cannot be hashed.
_cache: dict[tuple[int, float], LatentPieces] = {}


def get_latent_pieces(transform: Transform, width: float) -> LatentPieces:
    """Return pieces of at most `width` local scales. They are cached while `transform` exists."""
    owner = transform.warp if isinstance(transform, SmoothTransform) else transform
    if (pieces := _cache.get(key := (id(owner), width))) is None:
        pieces = _cache[key] = _compute_latent_pieces(transform, width)
        weakref.finalize(owner, _cache.pop, key, None)
    return pieces


def _compute_latent_pieces(transform: Transform, width: float) -> LatentPieces:
    schema, point_masses = transform.schema, transform.point_mass_intervals
    support = transform.inverse(np.array([-np.inf, np.inf]))
    if schema.is_discrete:
        values = np.r_[schema.point_masses, support[np.isfinite(support)]]
        intervals = transform.to_intervals(values)[:2]
        point_masses = np.vstack([values, intervals])[
            :, np.unique(intervals[0], return_index=True)[1]
        ]
    point_masses = point_masses[:, point_masses[1] < point_masses[2]]
    _, lows, highs = point_masses
    points = _find_warp_breakpoints(transform.warp, schema.point_masses, width)
    is_outside = lows.searchsorted(points, "right") == highs.searchsorted(points, "right")
    breakpoints = np.unique(np.r_[-np.inf, points[is_outside], lows, highs, np.inf])
    is_bounded = tuple((np.isfinite(support) & (not schema.is_discrete)).tolist())
    return LatentPieces(breakpoints, np.isin(breakpoints, lows), point_masses, is_bounded)


def _find_warp_breakpoints(warp: Warp, jumps: Array, width: float) -> Array:
    """Return latent points between which `warp` is nearly a polynomial, apart from its `jumps`."""
    knots = warp.knots
    for _ in range(MAX_BISECTIONS):
        knots, latent, widths = _measure_cells(warp, knots, jumps)
        wide_cells = np.flatnonzero(widths > MAX_CELL_WIDTH)
        if not len(wide_cells) or len(knots) > MAX_CELLS:
            break
        midpoints = knots[wide_cells] / 2 + knots[wide_cells + 1] / 2
        latent_midpoints = (latent[wide_cells] + latent[wide_cells + 1]) / 2
        knots = np.unique(np.r_[knots, midpoints, warp.inverse(latent_midpoints)])
    is_curved = (widths > 0) & (np.diff(latent) > 0)
    lows, highs = latent[:-1][is_curved], latent[1:][is_curved]
    local_scales = (highs - lows) / np.minimum(widths[is_curved], MAX_CELL_WIDTH)
    # Dyadic pieces mostly coincide with the panels that the kernels need anyway.
    lengths = np.exp2(np.floor(np.log2(width * local_scales)))
    while True:
        indices = np.floor(lows / lengths), np.floor(highs / lengths), np.ceil(highs / lengths)
        points = np.unique(np.array(indices) * lengths)
        if len(points) <= MAX_PIECES:
            return points
        lengths *= 2


def _measure_cells(warp: Warp, knots: Array, jumps: Array) -> tuple[Array, Array, Array]:
    """Return the knots that have finite latent values, those values, and each cell's width.

    If log(dt / dy) has the second derivative c on a cell of length h, the log of the secant's slope
    differs from the mean at its ends by c h**2 / 12. The width in scales is h sqrt(|c|).
    """
    latent, log_derivatives = warp.forward(knots)
    is_finite = np.isfinite(latent) & np.isfinite(knots)
    knots, latent, log_derivatives = knots[is_finite], latent[is_finite], log_derivatives[is_finite]
    with np.errstate(all="ignore"):
        log_slopes = np.log(np.diff(latent)) - np.log(np.diff(knots))
        deviations = np.abs(log_slopes - (log_derivatives[:-1] + log_derivatives[1:]) / 2)
        for values in knots, latent:
            deviations -= ROUNDING_TOLERANCE * (1 + np.abs(values[1:] / np.diff(values)))
        widths = np.sqrt(12 * np.maximum(deviations, 0))
    is_jump = np.isin(knots, jumps)
    widths[is_jump[:-1] | is_jump[1:] | np.isinf(widths)] = 0
    return knots, latent, np.where(np.isnan(widths), DEFAULT_CELL_WIDTH, widths)
