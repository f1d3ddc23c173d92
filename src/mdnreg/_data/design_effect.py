"""Correlations between rows, and the design effect: the number of rows that are worth one.

A regression coefficient's variance grows by 1 + sum(r_e r_x), over the other rows, where r_e is the
correlation of two rows' residuals and r_x that of their features. For the mean of a column, r_x is
1. Every array of values has one row per variable and one column per sample.
"""

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft

from mdnreg._utils.types import Array, Indices, Mask

# A variable is sorted if its ascents outnumber its descents, or the reverse, by this fraction of
# both. That allows for data that are sorted within a few classes.
MIN_SORTED_FRACTION = 0.9
# A correlation below this many standard errors is treated as 0.
MIN_CORRELATION_DEVIATION = 4.0
# Autocorrelations are summed up to this fraction of the series. Later ones are mostly noise.
MAX_LAG_FRACTION = 0.1
# Values are clipped to this many standard deviations, so that a few outliers make no correlation.
MAX_ABS_STANDARDIZED = 3.0


def find_sorted(values: Array) -> Mask:
    """Return which variables are constant or in order. Ties and NaN are ignored."""
    ascents = (values[:, 1:] > values[:, :-1]).sum(axis=1)
    descents = (values[:, 1:] < values[:, :-1]).sum(axis=1)
    return np.abs(ascents - descents) >= MIN_SORTED_FRACTION * (ascents + descents)


def standardize_robustly(values: Array) -> Array:
    """Return clipped values with mean 0 and mean square 1. NaN and constants become 0."""
    is_observed = ~np.isnan(values)
    counts = np.maximum(is_observed.sum(axis=1, keepdims=True), 1)
    values = np.where(is_observed, values, 0)
    values = values / np.abs(values).max(axis=1, keepdims=True, initial=np.finfo(float).tiny)
    for bound in MAX_ABS_STANDARDIZED, np.inf:
        values = (values - values.sum(axis=1, keepdims=True) / counts) * is_observed
        deviations = np.sqrt((values**2).sum(axis=1, keepdims=True) / counts)
        values = (
            np.clip(values / np.where(deviations > 0, deviations, 1), -bound, bound) * is_observed
        )
    return values


def compute_autocorrelations(values: Array, n_lags: int | None = None) -> Array:
    """Return each variable's autocorrelations at the lags 1 to `n_lags`. NaN is skipped."""
    n_rows = values.shape[1]
    n_lags = n_lags or max(int(MAX_LAG_FRACTION * n_rows), 1)
    series = np.array([standardize_robustly(values), ~np.isnan(values)])
    if n_lags == 1:
        products, counts = np.vecdot(series[..., 1:], series[..., :-1])[..., None]
    else:
        size = next_fast_len(n_rows + n_lags, real=True)
        products, counts = irfft(np.abs(rfft(series, size)) ** 2, size)[..., 1 : n_lags + 1]
    return np.asarray(products / np.maximum(counts, 1))


def is_significant(correlation: float, n_pairs: float) -> bool:
    return bool(correlation * np.sqrt(n_pairs) > MIN_CORRELATION_DEVIATION)


def compute_serial_design_effect(
    residual_correlations: Array, feature_correlations: Array | float = 1.0
) -> float:
    """Sum the products of two sequences of autocorrelations, while the first is positive."""
    is_summed = np.logical_and.accumulate(residual_correlations > 0)
    return float(1 + 2 * (residual_correlations * np.maximum(feature_correlations, 0)) @ is_summed)


def compute_intraclass_correlations(values: Array, groups: Indices) -> tuple[Array, float]:
    """Return each variable's correlation within the `groups`, and the effective number of pairs.

    Each group counts in proportion to its rows, and not to its pairs.
    """
    standardized, sizes = standardize_robustly(values), np.bincount(groups)
    sums = np.array([np.bincount(groups, row) for row in standardized]).reshape(-1, len(sizes))
    squares = np.array([np.bincount(groups, row**2) for row in standardized]).reshape(sums.shape)
    is_shared = sizes > 1
    n_rows = max(sizes @ is_shared, 1)
    correlations = (sums**2 - squares) @ (is_shared / np.maximum(sizes - 1, 1)) / n_rows
    variance = 2 * (sizes / np.maximum(sizes - 1, 1)) @ is_shared / n_rows**2
    return np.clip(correlations, 0, 1), float(1 / variance if variance else 0)


def compute_group_design_effects(groups: Indices, correlation: float) -> Array:
    """Return each row's design effect, given the product of the two intraclass correlations."""
    return np.asarray(1 + (np.bincount(groups)[groups] - 1) * correlation)
