"""Which columns are missing in a way that depends on others, and which columns predict them."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from mdnreg._gmcm.missingness import defaults
from mdnreg._utils.types import Array, Indices, Mask


def find_biased_columns(
    X: Array, z: Array, sample_weight: Array, categories: Sequence[int]
) -> dict[int, Array]:
    """Test each column's missingness against the normal scores `z` and the levels of the others.

    `X` and `z` have shape (n, d). Map each column that depends on them to the (d,) relevance of
    every column, which adds its correlations with the missingness and with the values.
    """
    is_missing = np.isnan(X)
    counts, weight_sum = sample_weight @ is_missing, sample_weight.sum()
    columns = np.flatnonzero(
        (counts >= defaults.MIN_MISSING_ROWS) & (weight_sum - counts >= defaults.MIN_OBSERVED_ROWS)
    )
    indicators = _standardize(is_missing[:, columns].astype(float), sample_weight)
    weighted, scores = indicators.T * sample_weight, _standardize(z, sample_weight)
    # The magnitude detects values that are missing in both tails of another column.
    statistics = np.maximum(
        np.abs(weighted @ scores), np.abs(weighted @ _standardize(np.abs(z), sample_weight))
    ) / np.sqrt(weight_sum)
    for j in categories:
        statistics[:, j] = _test_levels(X[:, j], indicators, sample_weight)
    threshold = -ndtri(defaults.SIGNIFICANCE_LEVEL / (4 * X.shape[1]))
    return {
        int(j): row / np.sqrt(weight_sum)
        + np.abs(sample_weight * scores[:, j] @ scores) / weight_sum
        for j, row in zip(columns, statistics, strict=True)
        if row.max() > threshold
    }


def _standardize(values: Array, sample_weight: Array) -> Array:
    """Return columns of mean 0 and variance 1, in which a missing value is 0."""
    is_observed, tiny = np.isfinite(values), np.finfo(float).tiny
    values = np.where(is_observed, values, 0)
    values -= is_observed * (sample_weight @ values / np.maximum(sample_weight @ is_observed, tiny))
    deviations = np.sqrt(sample_weight @ values**2 / sample_weight.sum())
    return values / np.maximum(deviations, np.sqrt(np.finfo(float).eps))


def _compute_level_effects(
    codes: Array, values: Array, sample_weight: Array
) -> tuple[Array, Array]:
    """Return each level's (L, m) deviation from the mean of `values`, and its (L,) weight."""
    is_observed = ~np.isnan(codes)
    levels, weights = codes[is_observed].astype(np.intp), sample_weight[is_observed]
    counts = np.bincount(levels, weights)
    sums = np.zeros((len(counts), values.shape[1]))
    np.add.at(sums, levels, weights[:, None] * values[is_observed])
    sums -= np.outer(counts, sums.sum(axis=0) / (counts.sum() or 1))
    return sums / np.where(counts > 0, counts, 1)[:, None], counts


def _test_levels(codes: Array, indicators: Array, sample_weight: Array) -> Array:
    """Return the chi-squared statistic of each indicator between levels, as a normal score."""
    effects, counts = _compute_level_effects(codes, indicators, sample_weight)
    degrees = max(int(np.count_nonzero(counts)) - 1, 1)
    # The approximation of Wilson and Hilferty.
    variance = 2 / (9 * degrees)
    return np.maximum(np.cbrt(counts @ effects**2 / degrees) - 1 + variance, 0) / np.sqrt(variance)


def rank_levels(codes: Array, z: Array, is_missing: Mask, sample_weight: Array) -> Array:
    """Return `codes`, renumbered along the main direction in which levels differ.

    They differ in the (n, m) normal scores `z` of other columns, and in how often those are NaN.
    """
    values = _standardize(np.column_stack([z, is_missing]), sample_weight)
    effects, counts = _compute_level_effects(codes, values, sample_weight)
    direction = np.linalg.svd(np.sqrt(counts)[:, None] * effects, full_matrices=False).Vh[0]
    ranks = np.append((effects @ direction).argsort().argsort(), np.nan)
    return ranks[np.nan_to_num(codes, nan=-1).astype(np.intp)]


def group_columns(
    relevances: dict[int, Array], weight_sum: float
) -> list[tuple[list[int], Indices]]:
    """Return the biased columns of each working model, and all of its columns."""
    size = int(np.clip(weight_sum / defaults.ROWS_PER_MODEL_COLUMN, *defaults.MODEL_COLUMN_RANGE))
    groups: list[tuple[list[int], Indices]] = []
    for j, relevance in relevances.items():
        # Half of a model is left for other biased columns and their predictors.
        n_predictors = size if len(relevance) <= size else size // 2 + 1
        columns = np.union1d([j], np.argsort(-relevance)[:n_predictors])
        for index, (targets, existing) in enumerate(groups):
            if len(merged := np.union1d(existing, columns)) <= size:
                groups[index] = [*targets, j], merged
                break
        else:
            groups.append(([j], columns))
    return groups
