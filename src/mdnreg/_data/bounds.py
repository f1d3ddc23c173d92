"""Inference of a column's bounds from its sorted unique values and their counts.

A wrong bound costs a later value tens of nats, so each rule needs evidence that the data stop. The
rules find a lower bound. The upper one is the lower bound of the negated column.
"""

import numpy as np
from scipy.special import ndtr

from mdnreg._data.column_statistics import compute_quantiles, find_inlier_range
from mdnreg._utils.types import Array

# A natural bound, such as 0, is accepted with this much evidence, in nats.
MIN_LOG_ODDS = 3.0
# It must also be within reach: closer to the minimum than this fraction of the distance from the
# minimum to the median. A normal column that fails has under 1e-7 of its probability beyond it.
MAX_BOUND_DISTANCE = 0.6
# A discrete column ends at its minimum if a log-concave tail would have put this many rows on the
# next value.
MIN_MISSING_COUNT = 8.0
# A sharp edge is tested on the outermost rows, at two scales. At each, the next interval of the
# same width must hold a count within these ratios. The ratio is about 1 at the edge of a uniform or
# exponential density, and above 4 in a normal tail.
EDGE_TESTS = ((60, 0.4, 1.7), (15, 0.0, 2.7))
# An edge that noise has blurred can pass both, but its outermost rows are far apart. The mean of
# this many spacings may exceed that of the first test by this ratio, as in 99% of sharp edges.
OUTERMOST_SPACINGS = 6
MAX_OUTERMOST_RATIO = 2.6
# Where the first test spans fewer steps of a rounded column, the rule for discrete columns decides.
MIN_EDGE_STEPS = 2
# In a smaller sample, the tests cannot tell a blurred edge from a sharp one.
MIN_EDGE_SAMPLE_SIZE = 700
# The bound lies this many mean spacings beyond a sharp edge. A new row passes it with probability
# exp(-3) / n.
EDGE_MARGIN = 3.0
# A natural bound replaces the bound of a sharp edge if it is within this many margins of the edge.
MAX_SNAP_MARGINS = 10.0
# Among this many rows, a single value is an outlier if it is this many ranges from all the others.
MIN_OUTLIER_SAMPLE_SIZE = 50
OUTLIER_SPACING = 3.0
# With this many non-negative rows that reach past 1/2 and not past 1, a column is a proportion.
MIN_PROPORTION_ROWS = 200


def infer_bounds(
    values: Array, counts: Array, point_masses: Array, resolution: float, is_discrete: bool
) -> tuple[float, float]:
    """Return the lower and upper bound, or infinities."""
    values, counts = drop_single_outliers(values, counts)
    # A column that was scaled to its own range has one 0 and one 1, and neither is a bound.
    is_rescaled = values[0] == 0 and values[-1] == 1 and max(counts[[0, -1]]) <= counts.min()
    natural_low = 0.0 if values[0] >= 0 and not is_rescaled else None
    low = _infer_lower_bound(values, counts, point_masses, resolution, is_discrete, natural_low)
    # Proportions that concentrate at 1 may give no evidence of the bound at 0.
    is_proportion = natural_low is not None and values[-1] <= 1
    is_percentage = natural_low is not None and low >= 0 and values[-1] <= 100
    natural_high = -1.0 if is_proportion else -100.0 if is_percentage else None
    high = -_infer_lower_bound(
        -values[::-1], counts[::-1], -point_masses, resolution, is_discrete, natural_high
    )
    if is_proportion and low >= 0 and values[-1] > 0.5 and counts.sum() >= MIN_PROPORTION_ROWS:
        high = min(high, 1.0)
    return low + 0.0, high + 0.0


def drop_single_outliers(values: Array, counts: Array) -> tuple[Array, Array]:
    """One stray value at either end, such as a sentinel, is no evidence against a bound."""
    if len(values) < 4:
        return values, counts
    max_spacing = OUTLIER_SPACING * (values[-2] - values[1])
    if max(values[1] - values[0], values[-1] - values[-2]) <= max_spacing:
        return values, counts
    if counts.sum() < MIN_OUTLIER_SAMPLE_SIZE * counts.min():
        return values, counts
    is_outlier = (np.diff(values)[[0, -1]] > max_spacing) & (counts[[0, -1]] == counts.min())
    kept = slice(int(is_outlier[0]), len(values) - int(is_outlier[1]))
    return values[kept], counts[kept]


def _infer_lower_bound(
    values: Array,
    counts: Array,
    point_masses: Array,
    resolution: float,
    is_discrete: bool,
    natural_bound: float | None,
) -> float:
    minimum = float(values[0])
    if len(point_masses) and minimum in point_masses:
        return minimum
    if minimum == natural_bound and (is_discrete or counts[0] > 1):
        return minimum
    if is_discrete and _ends_abruptly(counts):
        return minimum
    is_continuous = ~np.isin(values, point_masses) if len(point_masses) else slice(None)
    margin = _find_edge_margin(values[is_continuous], counts[is_continuous], resolution)
    if natural_bound is not None:
        distances = values - natural_bound
        if margin and distances[0] <= MAX_SNAP_MARGINS * margin:
            return natural_bound
        if not margin and _supports_zero_bound(distances[distances > 0], counts[distances > 0]):
            return natural_bound
    return minimum - max(margin, resolution / 2) if margin else -np.inf


def _ends_abruptly(counts: Array) -> bool:
    return bool(counts[0] ** 2 >= MIN_MISSING_COUNT * max(counts[0], counts[1]))


def _is_clearly_tail(values: Array, counts: Array) -> bool:
    """Return whether unrounded values must fail the first edge test, without computing ranks."""
    row_count, _, max_ratio = EDGE_TESTS[0]
    index = int(row_count * (1 + max_ratio)) + 2
    return bool(
        index < len(values)
        and values[index] - values[row_count] < values[row_count] - values[0]
        # Larger weights further from the edge can only raise the ratio.
        and counts[counts[: row_count + 1].argmax()] == counts[counts.argmin()]
    )


def _find_edge_margin(values: Array, counts: Array, resolution: float) -> float:
    """Return how far below the minimum a sharp edge may lie, or 0 if the density tails off."""
    if not resolution and _is_clearly_tail(values, counts):
        return 0.0
    # Equal weights of any size are no more evidence of an edge than single rows. Only
    # rounding repeats every value.
    ranks = np.cumsum(counts) / (1 if resolution else counts.min())
    if ranks[-1] < MIN_EDGE_SAMPLE_SIZE:
        return 0.0
    spacings = []
    for row_count, min_ratio, max_ratio in EDGE_TESTS:
        edge, next_edge = np.interp([0, row_count], ranks - ranks[0], values)
        width = next_edge - edge
        ratio = (np.interp(next_edge + width, values, ranks) - ranks[0]) / row_count - 1
        if not min_ratio <= ratio <= max_ratio:
            return 0.0
        spacings.append(width / row_count)
    # Within a step or two, interpolated ranks look uniform whatever the tail.
    if spacings[0] * EDGE_TESTS[0][0] < MIN_EDGE_STEPS * resolution:
        return resolution / 2 if _ends_abruptly(counts) else 0.0
    outermost = (
        np.interp(OUTERMOST_SPACINGS, ranks - ranks[0], values) - values[0]
    ) / OUTERMOST_SPACINGS
    return (
        EDGE_MARGIN * float(max(spacings))
        if outermost <= MAX_OUTERMOST_RATIO * spacings[0]
        else 0.0
    )


def _supports_zero_bound(values: Array, counts: Array) -> bool:
    """Whether positive values are likelier to be bounded by 0 than to be normal.

    The evidence is the larger of two log likelihood ratios against a normal distribution: that of
    its truncation at 0, and that of a normal cube root, which is close to a gamma distribution.
    """
    median = compute_quantiles(values, counts, 0.5)
    if values[0] > MAX_BOUND_DISTANCE * (median - values[0]):
        return False
    is_inlier = values <= find_inlier_range(values, counts)[1]
    values, counts = values[is_inlier] / median, counts[is_inlier]
    roots = np.cbrt(values)
    mean, root_mean = np.array([values, roots]) @ counts / counts.sum()
    deviation, root_deviation = np.sqrt(
        np.array([values - mean, roots - root_mean]) ** 2 @ counts / counts.sum()
    )
    if not root_deviation:
        return False
    truncation = counts.sum() * ndtr(-mean / deviation)
    skew = counts @ np.log(deviation / (3 * root_deviation * roots**2))
    return max(truncation, skew) >= MIN_LOG_ODDS
