"""Tests of each input's relevance, before any network is trained."""

import numpy as np

from mdnreg._mdn.screening import defaults
from mdnreg._utils.types import Array


def compute_irrelevance_scores(
    inputs: Array, targets: Array, residuals: Array, sample_weight: Array
) -> Array:
    """Return a score per input: near 1 if it explains no more than chance, and otherwise near 0.

    `inputs` is (D, n), and the bounded `targets` and their linear `residuals` are (m, n). An input
    is tested for a correlation with the targets, and against the residuals for a nonlinear effect
    on their mean or their scale, and for an interaction with any other input.
    """
    n_rows = min(len(sample_weight), sample_weight.sum())
    weights = sample_weight / sample_weight.sum()
    unit_inputs = normalize_rows(inputs, weights)
    unit_residuals = normalize_rows(residuals, weights)
    responses = np.vstack([unit_residuals, normalize_rows(np.abs(residuals), weights)])
    correlations = np.hstack(
        [
            unit_inputs @ normalize_rows(targets, weights).T,
            normalize_rows(np.abs(inputs), weights) @ responses.T,
        ]
    )
    ratios = np.maximum(
        _compare_with_chance(n_rows * correlations**2),
        _compare_with_chance(_test_bins(inputs, responses, weights, n_rows)),
    )
    if len(inputs) ** 2 * len(residuals) <= defaults.MAX_TESTED_PAIRS:
        pairs = [_test_pairs(inputs, values * np.sqrt(weights)) for values in unit_residuals]
        ratios = np.maximum(ratios, _compare_with_chance(np.hstack(pairs)))
    return 1 / (1 + ratios**defaults.IRRELEVANCE_SHARPNESS)


def _compare_with_chance(chi_squares: Array) -> Array:
    """Return each row's largest statistic, over what noise gives as the largest of all rows."""
    threshold = 2 * np.log(max(chi_squares.size, 1)) + defaults.THRESHOLD_MARGIN
    return chi_squares.max(axis=1, initial=0) / threshold


def _test_bins(inputs: Array, responses: Array, weights: Array, n_rows: float) -> Array:
    """Return (D, m) analyses of variance over each input's bins, with one degree of freedom."""
    n_bins, bound = defaults.N_BINS, defaults.BIN_BOUND
    bins = np.clip((inputs + bound) * (n_bins / (2 * bound)), 0, n_bins - 1).astype(np.intp)
    bins += n_bins * np.arange(len(inputs))[:, None]

    def sum_by_bin(values: Array) -> Array:
        sums = np.bincount(bins.ravel(), np.tile(values, len(inputs)), n_bins * len(inputs))
        return sums.reshape(-1, n_bins)

    masses = sum_by_bin(weights)
    explained = [
        (sum_by_bin(values * np.sqrt(weights)) ** 2 / (masses + np.finfo(float).tiny)).sum(axis=1)
        for values in responses
    ]
    degrees = np.maximum(np.count_nonzero(masses, axis=1, keepdims=True) - 1, 1)
    # The cube root of a chi-square variate is nearly normal (Wilson and Hilferty).
    variances = 2 / (9 * degrees)
    deviations = np.cbrt(n_rows * np.transpose(explained) / degrees) - 1 + variances
    return np.maximum(deviations, 0) ** 2 / variances


def _test_pairs(inputs: Array, weighted_residuals: Array) -> Array:
    """Return the (D, D) score statistics of products, with variances that allow for heavy tails."""
    sums = (inputs * weighted_residuals) @ inputs.T
    squares = inputs**2
    variances = (squares * weighted_residuals**2) @ squares.T
    return sums**2 / (variances + defaults.NORM_EPSILON**2)


def normalize_rows(values: Array, weights: Array) -> Array:
    """Centre and scale each row, so that dot products between rows are weighted correlations."""
    centred = (values - (values @ weights)[..., None]) * np.sqrt(weights)
    norms = np.linalg.norm(centred, axis=-1, keepdims=True)
    return centred / (norms + defaults.NORM_EPSILON)
