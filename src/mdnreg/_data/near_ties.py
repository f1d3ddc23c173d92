"""Merging of the values of a column that differ only by floating-point error."""

import numpy as np
from scipy.ndimage import rank_filter

from mdnreg._utils.types import Array, Mask

# The step around a spacing is the one of this rank, from the largest, in a window of this size. An
# outlier or the space between two clusters therefore does not set it.
NEAR_TIE_SPACING_RANK = 4
NEAR_TIE_WINDOW = 33
# A spacing below this fraction of the step is floating-point error.
NEAR_TIE_TOLERANCE = 1e-9
# So is one below both these fractions, of the value and of the step, which allows for arithmetic in
# single precision.
SINGLE_PRECISION_TOLERANCE = 1e-6
MAX_NEAR_TIE_STEP_FRACTION = 1e-3
# About this many windows are inspected, and values are merged only if this fraction of their
# spacings are near ties. That is ten times what chance gives continuous values.
NEAR_TIE_SAMPLE_WINDOWS = 64
MIN_NEAR_TIE_FRACTION = 0.03


def merge_near_ties(values: Array, counts: Array) -> tuple[Array, Array]:
    """Merge values that differ only by floating-point error, as sums of decimals do.

    Each group is represented by its most frequent value.
    """
    if len(values) < 2:
        return values, counts
    sample, window_size = values, NEAR_TIE_WINDOW
    if (stride := len(values) // (NEAR_TIE_SAMPLE_WINDOWS * window_size)) > 1:
        sample = values[: len(values) - len(values) % window_size].reshape(-1, window_size)
        sample = sample[::stride].ravel()
    if _find_near_ties(sample).mean() < MIN_NEAR_TIE_FRACTION:
        return values, counts
    is_first = np.r_[True, ~_find_near_ties(values)]
    first = np.flatnonzero(is_first)
    merged = values[np.lexsort((-counts, is_first.cumsum()))[first]]
    # Both extremes are kept, so that bounds inferred from the result hold for every value.
    merged[[0, -1]] = values[[0, -1]]
    return merged, np.add.reduceat(counts, first)


def _find_near_ties(values: Array) -> Mask:
    """Return which spacings of the sorted `values` are negligible beside those around them."""
    spacings, rank = np.diff(values), NEAR_TIE_SPACING_RANK
    if len(spacings) < rank:
        return np.zeros(len(spacings), bool)
    steps = rank_filter(spacings, -rank, NEAR_TIE_WINDOW, mode="constant")
    single_precision_errors = np.minimum(
        SINGLE_PRECISION_TOLERANCE * np.abs(values[1:]),
        MAX_NEAR_TIE_STEP_FRACTION * steps,
    )
    return spacings < np.maximum(NEAR_TIE_TOLERANCE * steps, single_precision_errors)
