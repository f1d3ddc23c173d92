"""Jittering of tied scores, on which a copula's likelihood would otherwise be unbounded."""

import numpy as np
from scipy.special import ndtr, ndtri

from mdnreg._gmcm.fitting.defaults import MIN_INTERVAL_PROBABILITY, MIN_TIE_FRACTION
from mdnreg._gmcm.missing_patterns import MissingPatternBatch
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array


def jitter_ties(
    points: MissingPatternBatch, rng: np.random.Generator, workers: Workers
) -> MissingPatternBatch:
    """Distribute each tie uniformly over its interval of probability, as if it had been rounded.

    Rows with a large sample weight are first split into copies, so that they are jittered as
    repeated rows would be. `points.values` may be overwritten.
    """
    values, sample_weight = split_heavy_rows(points.values, points.sample_weight)
    if not jitter_tied_values(values, sample_weight, rng, workers) or values is points.values:
        return points
    return MissingPatternBatch.from_columns(values, sample_weight, overwrite=True)


def jitter_tied_values(
    values: Array, sample_weight: Array, rng: np.random.Generator, workers: Workers
) -> bool:
    """Jitter the ties of (d, n) normal scores in place, and return whether any score repeats."""
    min_weight = _get_min_tie_weight(sample_weight.sum())
    min_count = max(2, int(np.ceil(min_weight / sample_weight.max())))
    ties = workers.map(lambda column: _find_repeated_values(column, min_count), list(values))
    for column, candidates in zip(values, ties, strict=True):
        if len(candidates):
            _jitter_column(column, sample_weight, candidates, min_weight, rng)
    return any(map(len, ties))


def has_long_intervals(intervals: Array) -> bool:
    """Return whether any of the (2, d, n) `intervals` is too long to be replaced by one draw."""
    return any(
        (ndtr(highs[lows < highs]) - ndtr(lows[lows < highs]) >= MIN_INTERVAL_PROBABILITY).any()
        for lows, highs in zip(*intervals, strict=True)
    )


def split_heavy_rows(values: Array, sample_weight: Array) -> tuple[Array, Array]:
    """Split each row that is heavy enough to be a tie into copies, along the last axis."""
    min_weight = _get_min_tie_weight(sample_weight.sum())
    if sample_weight.max() < min_weight:
        return values, sample_weight
    n_copies = np.minimum(sample_weight, 2 * sample_weight / min_weight).clip(1).astype(np.intp)
    return values.repeat(n_copies, axis=-1), (sample_weight / n_copies).repeat(n_copies)


def _get_min_tie_weight(weight_sum: float) -> float:
    return max(2.0, MIN_TIE_FRACTION * weight_sum)


def _find_repeated_values(column: Array, min_count: int) -> Array:
    """Return the values that occur at least `min_count` times, in increasing order."""
    ordered = np.sort(column)
    run_ends = ordered[min_count - 1 :]
    return np.unique(run_ends[run_ends == ordered[: 1 - min_count]])


def _jitter_column(
    column: Array,
    sample_weight: Array,
    candidates: Array,
    min_weight: float,
    rng: np.random.Generator,
) -> None:
    """Jitter, in place, those of the `candidates` whose total weight is at least `min_weight`."""
    tie_indices = np.minimum(candidates.searchsorted(column), len(candidates) - 1)
    rows = np.flatnonzero(candidates[tie_indices] == column)
    tie_weights = np.bincount(tie_indices[rows], sample_weight[rows])
    rows = rows[tie_weights[tie_indices[rows]] >= min_weight]
    # Sorting by uniform keys would reproduce the data if those were simulated from the same seed.
    rows = rng.permutation(rows)
    index_type = np.min_scalar_type(len(tie_weights))
    rows = rows[np.argsort(tie_indices[rows].astype(index_type), kind="stable")]
    tie_indices, observed_weight = tie_indices[rows], sample_weight.sum(where=column == column)
    tie_sizes = np.bincount(tie_indices, minlength=len(tie_weights))
    ranks = np.arange(len(rows)) - (tie_sizes.cumsum() - tie_sizes)[tie_indices]
    positions = (ranks + 0.5) / tie_sizes[tie_indices]
    fractions = tie_weights[tie_indices] / observed_weight
    column[rows] = jitter_within_ties(column[rows], fractions, positions)


def jitter_within_ties(scores: Array, fractions: Array, positions: Array) -> Array:
    """Move each score to a position, from 0 to 1, within its tie's fraction of the probability."""
    tails = ndtr(-np.abs(scores))
    jittered = ndtri(tails + (positions - 0.5) * np.minimum(fractions, 2 * tails))
    return np.where(np.isfinite(jittered), -np.copysign(1.0, scores) * jittered, scores)
