"""The choice of the level columns: categories, and numbers whose repeated values act as codes."""

from collections.abc import Sequence

import numpy as np
from scipy.special import gammaln, ndtr

from mdnreg._gmcm.regularized import defaults
from mdnreg._utils.types import Array, Indices, Mask


def select_level_edges(
    intervals: Array, sample_weight: Array, is_categorical: Sequence[bool]
) -> dict[int, Array]:
    """Return the edges, from 0 to 1, of the levels of each level column.

    `intervals` are (2, d, n) normal scores. They are the categories of over two levels, the numbers
    whose exact values predict another column much better than their bins do, mutually exclusive
    indicators, and the columns of repeated values that depend strongly on one of those.
    """
    rows = slice(None, None, 1 + len(sample_weight) // defaults.MAX_SEARCH_ROWS)
    midpoints, weights = ndtr(intervals[:, :, rows]).mean(axis=0), sample_weight[rows]
    bins = np.linspace(0, 1, defaults.N_COARSE_BINS + 1).searchsorted(midpoints)
    all_edges, codes = {}, bins.copy()
    for j in np.flatnonzero((intervals[0] < intervals[1]).any(axis=1)).tolist():
        min_count = 1 if is_categorical[j] else defaults.MIN_LEVEL_ROWS
        if (edges := _find_level_edges(ndtr(intervals[:, j]), min_count)) is not None:
            all_edges[j], codes[j] = edges, edges[1:].searchsorted(midpoints[j])

    def is_level_column(j: int) -> bool:
        n_levels = len(all_edges[j]) - 1
        if is_categorical[j] or n_levels <= defaults.N_COARSE_BINS:
            return is_categorical[j] and n_levels > 2
        return any(
            _compute_association(codes[j], other, weights)
            > _compute_association(bins[j], other, weights) + defaults.MIN_LEVEL_GAIN
            for i, other in enumerate(codes[: defaults.MAX_COMPARED_COLUMNS])
            if i != j
        )

    selected = list(filter(is_level_column, all_edges))
    binary = [j for j, edges in all_edges.items() if len(edges) == 3]
    selected += np.compress(_find_exclusive_columns(codes[binary], weights), binary).tolist()

    def follows_levels(j: int) -> bool:
        baseline = _compute_association(np.zeros_like(codes[j]), codes[j], weights)
        return any(
            _compute_association(codes[i], codes[j], weights) > baseline + defaults.MIN_LEVEL_GAIN
            for i in selected[: defaults.MAX_COMPARED_COLUMNS]
        )

    return {j: edges for j, edges in all_edges.items() if j in selected or follows_levels(j)}


def _find_level_edges(ends: Array, min_count: int) -> Array | None:
    """Give each interval of `min_count` rows a level, unless they hold under half of the rows.

    The probability between two such intervals is a level too.
    """
    lows, highs = ends[:, ends[0] < ends[1]]
    _, first_rows, counts = np.unique(lows, return_index=True, return_counts=True)
    if 2 * counts @ (counts >= min_count) < np.count_nonzero(ends[0] == ends[0]):
        return None
    rows = first_rows[counts >= min_count]
    edges = np.sort(np.r_[0, lows[rows], highs[rows], 1])
    return np.r_[0, edges[:-1][np.diff(edges) > defaults.MIN_LEVEL_PROBABILITY][1:], 1]


def _find_exclusive_columns(codes: Indices, sample_weight: Array) -> Mask:
    """Return which two-level columns have a level that never occurs with one of another's.

    One-hot indicators do, and no Gaussian can make many of them exclusive.
    """
    indicators = np.vstack([codes == 0, codes == 1]) * np.sqrt(sample_weight)
    counts = indicators @ indicators.T
    expected = np.outer(counts.diagonal(), counts.diagonal()) / sample_weight.sum()
    is_other = np.tile(~np.eye(len(codes), dtype=bool), (2, 2))
    is_exclusive = is_other & (counts == 0) & (expected >= defaults.MIN_EXCLUDED_COUNT)
    return is_exclusive.any(axis=1).reshape(2, -1).any(axis=0)


def _compute_association(groups: Indices, codes: Indices, sample_weight: Array) -> float:
    """Return the log evidence a row for `codes`, if each group has its own probabilities."""
    frequencies = np.bincount(codes, sample_weight) / sample_weight.sum()
    keys, cells = np.unique(groups * len(frequencies) + codes, return_inverse=True)
    evidences = compute_dirichlet_evidences(
        np.bincount(cells, sample_weight),
        frequencies[keys % len(frequencies)],
        np.bincount(groups, sample_weight),
    )
    return evidences.max() / sample_weight.sum()


def compute_dirichlet_evidences(counts: Array, frequencies: Array, group_counts: Array) -> Array:
    """Return a contingency table's log evidence for each of LEVEL_CONCENTRATIONS.

    `counts` are its positive cells, and `frequencies` are their levels' prior probabilities.
    """
    concentrations = np.array(defaults.LEVEL_CONCENTRATIONS)[:, None]
    priors = concentrations * frequencies
    normalizers = gammaln(concentrations + group_counts) - gammaln(concentrations)
    return (gammaln(priors + counts) - gammaln(priors)).sum(axis=1) - normalizers.sum(axis=1)
