"""The pilot density of the adaptive diffusion: Gaussian kernels, reflected at any boundaries."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from mdnreg._margins import defaults
from mdnreg._margins.axis import AsinhAxis
from mdnreg._margins.bandwidth import select_bandwidth
from mdnreg._margins.defaults import GROUP_LOG_ODDS_STEP, MAX_GROUP_LOG_ODDS, N_GROUP_QUANTILES
from mdnreg._utils.types import Array, Indices

# Groups have equal counts in the center of the data, and decreasing counts towards the extremes.
GROUP_QUANTILE_LEVELS = np.r_[
    np.arange(1, N_GROUP_QUANTILES) / N_GROUP_QUANTILES,
    expit(np.arange(-MAX_GROUP_LOG_ODDS, MAX_GROUP_LOG_ODDS + 0.1, GROUP_LOG_ODDS_STEP)),
]
# Exponents are clipped here, which keeps products clear of slow subnormal numbers.
MIN_EXPONENT = -300


@dataclass(frozen=True)
class Boundary:
    """A `position` on the axis where the density ends abruptly.

    `side` is -1 for a lower boundary and 1 for an upper one. Outside, the density decreases by a
    factor of e per `decay_length`, which is infinite for a declared bound.
    """

    position: float
    side: float
    decay_length: float


def detect_boundaries(axis: AsinhAxis, *, include_uncertain: bool = False) -> list[Boundary]:
    """Return the sharp edges of the data, and the declared bounds that are near the data.

    At an edge where the density jumps, the outer k rows span 1/4 of the distance that the outer
    4 k rows do. The ratio is 1/2 where the density falls linearly to zero, and higher in a tail.
    `include_uncertain` raises the threshold on that ratio.
    """
    boundaries = []
    k = max(defaults.MIN_EDGE_ROWS, 0.5 * math.sqrt(axis.weight_sum))
    if include_uncertain:
        threshold = defaults.UNCERTAIN_EDGE_RATIO_THRESHOLD
    else:
        threshold = defaults.EDGE_RATIO_THRESHOLD - defaults.EDGE_RATIO_CORRECTION / k
    row_counts = np.array([k, 4 * k])
    for side, bound in (-1.0, axis.low), (1.0, axis.high):
        edge = axis.interval_ends[-1 if side > 0 else 0]
        ranks = axis.weight_sum - row_counts if side > 0 else row_counts
        short_span, long_span = np.abs(axis.compute_quantiles(ranks) - edge)
        distance_to_bound = abs(bound - edge)
        if (
            axis.weight_sum >= 5 * k
            and short_span < threshold * long_span
            and distance_to_bound > defaults.MIN_EDGE_SPACINGS_FROM_BOUND * short_span / k
        ):
            boundaries.append(Boundary(edge, side, max(short_span / k, defaults.MIN_RADIUS)))
        elif distance_to_bound < defaults.MAX_RADIUS:
            boundaries.append(Boundary(bound, side, np.inf))
    return boundaries


def reflect_points(y: Array, boundaries: list[Boundary]) -> Array:
    """Return `y` in row 0, followed by one row with its reflection in each boundary."""
    return np.array([y, *(2 * boundary.position - y for boundary in boundaries)])


@dataclass(frozen=True)
class ValueGroups:
    """Runs of adjacent values, which make the cost of a pilot independent of the row count."""

    counts: Array
    means: Array
    variances: Array
    # The distance from each group's median to its RADIUS_NEIGHBOR_COUNT-th neighbor on one side.
    radii: Array
    # The points between the groups, with -inf first and inf last.
    edges: Array

    @classmethod
    def from_axis(cls, axis: AsinhAxis) -> Self:
        y, first = axis.y, _find_group_starts(axis)
        counts = np.add.reduceat(axis.counts, first)
        means = np.add.reduceat(axis.counts * y, first) / counts
        squares = (y - means.repeat(np.diff(first, append=len(y)))) ** 2 + axis.widths**2 / 12
        variances = np.add.reduceat(axis.counts * squares, first) / counts
        edges = np.r_[-np.inf, (y[first[1:] - 1] + y[first[1:]]) / 2, np.inf]
        return cls(counts, means, variances, _compute_group_radii(axis, counts), edges)


def _find_group_starts(axis: AsinhAxis) -> Indices:
    """Return the index in `axis.y` of the first value of each group."""
    y, cumulative = axis.y, axis.cumulative_counts
    is_first = np.r_[True, np.diff(np.floor(y / defaults.MAX_GROUP_WIDTH)) > 0]
    is_first[cumulative[1::2].searchsorted(GROUP_QUANTILE_LEVELS * cumulative[-1])] = True
    # A group must not contain values of two separate clusters.
    first = np.flatnonzero(is_first)
    sizes = np.diff(first, append=len(y))
    spans = (y[first + sizes - 1] - y[first]).repeat(sizes)[1:]
    is_first[1:] |= np.diff(y) > defaults.MAX_GROUP_SPACING_FRACTION * spans
    return np.flatnonzero(is_first)


def _compute_group_radii(axis: AsinhAxis, counts: Array) -> Array:
    """Return the distance from each group's median to its k-th neighbor, on the nearer side."""
    ranks, weight_sum = np.cumsum(counts) - counts / 2, axis.weight_sum
    # With k below half of the rows, every group has k neighbors on at least one side.
    k = min(defaults.RADIUS_NEIGHBOR_COUNT, math.sqrt(weight_sum), weight_sum / 2.01)
    medians = axis.compute_quantiles(ranks)
    below = np.where(ranks > k, medians - axis.compute_quantiles(ranks - k), np.inf)
    above = np.where(ranks + k < weight_sum, axis.compute_quantiles(ranks + k) - medians, np.inf)
    return np.clip(np.minimum(below, above), defaults.MIN_RADIUS, defaults.MAX_RADIUS)


@dataclass(frozen=True)
class Pilot:
    """A Gaussian mixture on the axis, whose kernels are reflected in each of `boundaries`."""

    weights: Array
    means: Array
    scales: Array
    boundaries: list[Boundary]

    def compute_density(self, y: Array) -> Array:
        """Return the density at `y`, which decays exponentially outside a boundary."""
        clipped, log_decay = y, np.zeros(len(y))
        for boundary in self.boundaries:
            excess = boundary.side * (y - boundary.position)
            clipped = np.where(excess > 0, boundary.position, clipped)
            log_decay -= np.maximum(excess, 0) / boundary.decay_length
        offsets = (reflect_points(clipped, self.boundaries)[:, :, None] - self.means) / self.scales
        exponents = np.maximum(-0.5 * offsets * offsets, MIN_EXPONENT)
        terms = np.exp(exponents).sum(axis=0)
        max_densities = self.weights / (self.scales * math.sqrt(2 * math.pi))
        decay = np.exp(np.maximum(log_decay, MIN_EXPONENT))
        return np.einsum("nk,k->n", terms, max_densities) * decay


def fit_kernel_pilot(axis: AsinhAxis) -> Pilot:
    """Return an oversmoothed kernel estimate, with wider kernels where the data are sparse."""
    groups = ValueGroups.from_axis(axis)
    bandwidth = defaults.PILOT_BANDWIDTH_FACTOR * select_bandwidth(axis.column) / axis.scale
    bandwidth = min(bandwidth, defaults.MAX_RADIUS)
    scales = np.sqrt(np.maximum(bandwidth, groups.radii) ** 2 + groups.variances)
    return Pilot(groups.counts / axis.weight_sum, groups.means, scales, detect_boundaries(axis))
