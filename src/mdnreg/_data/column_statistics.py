"""Weighted statistics of one column: quantiles, robust scale, resolution and point masses.

Most functions take the `unique_values` and `counts` that `count_unique_values` returns.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import convolve1d

from mdnreg._data.near_ties import merge_near_ties
from mdnreg._utils.types import Array, Mask

# The robust scale is this quantile of the absolute deviations, so 10% of values may be outliers.
SCALE_QUANTILE = 0.9
# The `SCALE_QUANTILE` quantile of |z| for a standard normal z.
NORMAL_ABS_QUANTILE = 1.645

# Outliers are measured from the range that leaves this many rows in each tail, so that a single
# outlier cannot widen it. As a fraction of the rows, the tail is clipped to TAIL_FRACTION_RANGE.
TAIL_ROWS = 1.5
TAIL_FRACTION_RANGE = 0.01, 0.1

# These quantiles of the spacings are tried as the resolution, from the coarsest to the finest.
RESOLUTION_CANDIDATE_QUANTILES = 0.5, 0.1, 0.0
# A candidate's error accumulates across a spacing, so wider multiples are not informative.
MAX_SPACING_MULTIPLE = 20
# A spacing is on the lattice if it is this close to a multiple, in units of the candidate. This
# allows for values that were stored in float32.
LATTICE_TOLERANCE = 0.02
# The fraction of spacings that must be on the lattice, so that a few unrounded values are allowed.
MIN_LATTICE_FRACTION = 0.9
# The smallest spacing of continuous values trivially matches itself, so several must be tested.
MIN_TESTED_SPACINGS = 5

# Each point mass costs a comparison for every value, so only the most frequent are kept.
MAX_POINT_MASSES = 32
# A point mass has at least this count, and this fraction of the weight. Rarer ties are ignored.
MIN_POINT_MASS_COUNT = 5
MIN_POINT_MASS_FRACTION = 0.005
# A point mass's count exceeds this multiple of (1 + an adjacent value's count). Rounding alone
# gives adjacent values similar counts.
MIN_POINT_MASS_RATIO = 4
# A heap on a round number is a point mass too. Its count exceeds both adjacent counts by the first
# factor, and the mean of the four nearest counts by the second and by this many standard errors.
MIN_HEAP_RATIOS = 1.2, 1.8
MIN_HEAP_DEVIATION = 4.0
# The number of other unique values that must remain, so that a density can be fitted to them.
MIN_CONTINUOUS_VALUES = 5


def count_unique_values(values: Array, sample_weight: Array) -> tuple[Array, Array]:
    """Return the sorted unique values, and the sum of `sample_weight` for each."""
    unique_values, inverse = np.unique(values, return_inverse=True)
    return unique_values, np.bincount(inverse, sample_weight).astype(float)


def count_rows_by_value(
    values: Array, sample_weight: Array, rows_per_weight: float | None
) -> Array:
    """Return the number of rows at each unique value, which weights that are not counts hide.

    See `ChunkedDataset.rows_per_weight`.
    """
    counts = sample_weight * rows_per_weight if rows_per_weight else np.ones(len(values))
    # Rounding error must not turn a count of 1 into a tie.
    return count_unique_values(values, counts.astype(np.float32))[1]


def compute_quantiles(unique_values: Array, counts: Array, levels: ArrayLike) -> Array:
    """Return the weighted quantiles at `levels`, without interpolation."""
    cumulative_counts = np.cumsum(counts)
    positions = np.asarray(levels) * cumulative_counts[-1]
    return unique_values[cumulative_counts.searchsorted(positions)]


def estimate_location_scale(unique_values: Array, counts: Array) -> tuple[float, float]:
    """Return the median, and a robust scale that equals the standard deviation on normal data.

    The scale excludes values equal to the median, so it is positive for any two distinct values.
    """
    median = float(compute_quantiles(unique_values, counts, 0.5))
    differs = unique_values != median
    deviations = np.abs(unique_values[differs] - median)
    order = np.argsort(deviations, kind="stable")
    deviation = compute_quantiles(deviations[order], counts[differs][order], SCALE_QUANTILE)
    return median, float(deviation) / NORMAL_ABS_QUANTILE


def find_inlier_range(unique_values: Array, counts: Array) -> tuple[float, float]:
    """Return the first and last values that lie within one length of the central range."""
    tail_fraction = float(np.clip(TAIL_ROWS / counts.sum(), *TAIL_FRACTION_RANGE))
    low, high = compute_quantiles(unique_values, counts, [tail_fraction, 1 - tail_fraction])
    margin = high - low
    if low == high and len(unique_values) > 1:
        # The definition of the scale puts another value within two scales of this one.
        margin = 2 * estimate_location_scale(unique_values, counts)[1]
    inliers = unique_values[(unique_values >= low - margin) & (unique_values <= high + margin)]
    return float(inliers[0]), float(inliers[-1])


def detect_resolution(unique_values: Array) -> float:
    """Return the spacing of a lattice that contains nearly all `unique_values`, or 0 if none.

    Values that differ only by floating-point error count as one.
    """
    spacings = np.diff(merge_near_ties(unique_values, np.ones(len(unique_values)))[0])
    min_tested_spacings = min(MIN_TESTED_SPACINGS, len(spacings) / 2)
    for candidate in np.quantile(spacings, RESOLUTION_CANDIDATE_QUANTILES, method="lower"):
        multiples = spacings[spacings <= MAX_SPACING_MULTIPLE * candidate] / candidate
        on_lattice = np.abs(multiples - np.rint(multiples)) < LATTICE_TOLERANCE
        on_lattice &= multiples > 0.5  # The nearest multiple must not be 0.
        if on_lattice.mean() >= MIN_LATTICE_FRACTION and len(multiples) >= min_tested_spacings:
            return float(candidate)
    return 0.0


def detect_point_masses(
    counts: Array, max_count: int = MAX_POINT_MASSES, *, includes_heaps: bool = False
) -> Mask:
    """Return a mask of the values that are frequent, and far more so than the adjacent values."""
    padded_counts = np.pad(counts, 1)
    adjacent_counts = np.maximum(padded_counts[:-2], padded_counts[2:])
    is_point_mass = counts >= max(MIN_POINT_MASS_COUNT, MIN_POINT_MASS_FRACTION * counts.sum())
    is_prominent = counts > MIN_POINT_MASS_RATIO * (adjacent_counts + 1)
    if includes_heaps:
        means = convolve1d(counts, np.array([1, 1, 0, 1, 1]) / 4, mode="mirror")
        limits = MIN_HEAP_RATIOS[0] * adjacent_counts, MIN_HEAP_RATIOS[1] * means
        deviations = np.sqrt(1.25 * means + 1)
        is_prominent |= counts > np.max([*limits, means + MIN_HEAP_DEVIATION * deviations], axis=0)
    is_point_mass &= is_prominent
    order = np.argsort(np.where(is_point_mass, -counts, 0), kind="stable")
    is_point_mass[order[max_count:]] = False
    return is_point_mass & (np.count_nonzero(~is_point_mass) >= MIN_CONTINUOUS_VALUES)


def wrap_angles(y: Array, periods: Sequence[float | None]) -> Array:
    """Return (n, c) `y` with each circular column reduced modulo its period."""
    if not any(periods):
        return y
    columns = zip(y.T, periods, strict=True)
    return np.column_stack([values % period if period else values for values, period in columns])
