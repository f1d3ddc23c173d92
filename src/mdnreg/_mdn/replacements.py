"""Draws of a column's values given the other columns, by predictive mean matching.

A column's normal scores are regressed on the other columns by forward selection. A predictor is
another column's normal scores, or a separate line for each group of its values, which finds
categories and non-monotone relations.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from mdnreg._mdn import defaults
from mdnreg._utils.types import Array, Indices


def draw_replacements(X: Array, columns: Indices, grouped_columns: Indices, rows: Indices) -> Array:
    """Return GROUP_SIZE values of each of `columns` for each of `rows`, shape (k, n, GROUP_SIZE).

    They are the observed values closest to the row's fitted value plus the residuals of rows with
    similar fitted values. The rows of `X` must be in random order. Only `grouped_columns` are
    tried as nonlinear predictors.
    """
    scores, groups = _rank_columns(X)
    all_fitted = _regress_columns(scores, groups, columns, grouped_columns)
    size = defaults.GROUP_SIZE
    replacements = np.empty((len(columns), len(rows), size))
    for column, fitted, out in zip(columns, all_fitted, replacements, strict=True):
        # Single precision restores the ties that rounding errors would break.
        order = fitted.astype(np.float32).argsort(kind="stable")
        starts = np.minimum(order.argsort()[rows] // size * size, len(X) - size)
        donors = order[starts[:, None] + np.arange(size)]
        out[:] = X[donors, column]
        if fitted.any():
            observed = np.flatnonzero(~np.isnan(X[:, column]))
            levels, indices = np.unique(scores[column, observed], return_index=True)
            shifted = scores[column, donors] + fitted[rows, None] - fitted[donors]
            nearest = observed[indices[((levels[1:] + levels[:-1]) / 2).searchsorted(shifted)]]
            np.copyto(out, X[nearest, column], where=~np.isnan(out))
    return replacements


def _regress_columns(
    scores: Array, groups: Indices, columns: Indices, grouped_columns: Indices
) -> Array:
    """Return the (k, n) fitted `scores` of `columns`."""
    n_columns, n_rows = scores.shape
    responses = np.arange(len(columns))[:, None]
    # `membership` has one row for each group of each of `grouped_columns`.
    n_groups = groups[grouped_columns].max(axis=1) + 1
    starts = np.cumsum(n_groups) - n_groups
    group_indices = groups[grouped_columns] + starts[:, None]
    entries = group_indices.ravel(), np.tile(np.arange(n_rows), len(grouped_columns))
    membership = csr_array((np.ones(group_indices.size), entries))
    counts = np.maximum(np.bincount(entries[0]), 1)
    offsets = scores[grouped_columns].ravel()
    offsets -= (np.bincount(entries[0], offsets) / counts)[entries[0]]
    slope_weights = csr_array((offsets, entries))
    squared_offsets = np.bincount(entries[0], offsets**2) + defaults.MIN_RESIDUAL_VARIANCE
    # Laurent and Massart's bound: chi-squared exceeds this with probability under exp(-t).
    t = np.log(n_columns + len(grouped_columns)) + defaults.PREDICTOR_SIGNIFICANCE
    degrees = n_groups - 1
    thresholds = np.r_[np.full(n_columns, 2 * t), degrees + 2 * np.sqrt(degrees * t) + 2 * t]
    is_own_column = np.r_[np.arange(n_columns), grouped_columns][:, None] == columns

    residuals = scores[columns]
    basis = np.zeros((len(columns), defaults.MAX_PREDICTORS, n_rows))
    for step in range(defaults.MAX_PREDICTORS):
        means = membership @ residuals.T / counts[:, None]
        explained = np.vstack(
            [(scores @ residuals.T) ** 2, np.add.reduceat(counts[:, None] * means**2, starts)]
        )
        variances = np.vecdot(residuals, residuals) / n_rows + defaults.MIN_RESIDUAL_VARIANCE
        excess = np.where(is_own_column, -1, explained / variances - thresholds[:, None])
        best, is_significant = excess.argmax(axis=0), excess.max(axis=0) > 0
        if not is_significant.any():
            break
        is_linear, grouping = best < n_columns, np.maximum(best - n_columns, 0)
        slopes = slope_weights @ residuals.T / squared_offsets[:, None]
        selection = group_indices[grouping], responses
        lines = means[selection] + slopes[selection] * offsets.reshape(-1, n_rows)[grouping]
        vectors = np.where(is_linear[:, None], scores[best * is_linear], lines)
        vectors -= np.vecmat(np.matvec(basis, vectors), basis)
        basis[:, step] = vectors = _normalize_rows(vectors) * is_significant[:, None]
        residuals = residuals - vectors * np.vecdot(vectors, residuals)[:, None]
    return np.vecmat(np.matvec(basis, scores[columns]), basis)


def _rank_columns(X: Array) -> tuple[Array, Indices]:
    """Return the (d, n) normal scores, with mean 0 and norm 1, and each value's group index.

    A group is a distinct value if values repeat, and otherwise a quantile bin.
    """
    n_rows, is_missing = len(X), np.isnan(X.T)
    values = np.where(is_missing, np.inf, X.T)
    order = values.argsort(axis=1)
    values = np.take_along_axis(values, order, axis=1)
    is_first = np.ones(values.shape, bool)
    is_first[:, 1:] = values[:, 1:] != values[:, :-1]
    ranks = np.maximum.accumulate(is_first * np.arange(n_rows), axis=1)
    codes = is_first.cumsum(axis=1) - 1
    has_repeats = defaults.MIN_ROWS_PER_VALUE * codes[:, -1:] < n_rows
    scores, groups = np.empty(values.shape), np.empty(values.shape, np.intp)
    np.put_along_axis(scores, order, ndtri((np.arange(n_rows) + 0.5) / n_rows)[ranks], axis=1)
    bins = ranks // defaults.ROWS_PER_BIN
    np.put_along_axis(groups, order, np.where(has_repeats, codes, bins), axis=1)
    scores[is_missing] = 0
    counts = n_rows - is_missing.sum(axis=1, keepdims=True)
    scores -= scores.sum(axis=1, keepdims=True) / counts.clip(1)
    scores[is_missing] = 0
    return _normalize_rows(scores), groups


def _normalize_rows(vectors: Array) -> Array:
    """Return unit vectors, or 0 for a vector that is only rounding error."""
    squared_norms = np.vecdot(vectors, vectors)[:, None]
    is_nonzero = squared_norms > defaults.MIN_RESIDUAL_VARIANCE
    return vectors / np.sqrt(np.where(is_nonzero, squared_norms, np.inf))
