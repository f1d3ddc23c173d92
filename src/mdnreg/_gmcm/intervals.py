"""The latent mixture at observations that may be intervals, as point masses and counts are.

A block of observations has shape (2, d, n): the low and the high ends, which are equal at a point
and NaN at a missing value. intervals.pxi describes the approximation for several intervals.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from mdnreg._core import copula as core
from mdnreg._gmcm.missing_patterns import MixtureParameters, group_by_missing_pattern
from mdnreg._gmcm.prediction import MAX_ABS_NORMAL_SCORE
from mdnreg._utils.types import Array, Indices
lazy from mdnreg._gmcm.latent import LatentMixture


def to_latent_intervals(
    mixture: LatentMixture,
    scores: Array,
    log_factors: Array | None = None,
    offsets: Array | None = None,
) -> Array:
    """Return the latent observations of (2, d, n) intervals of normal scores.

    If the (d, n) `log_factors` of the margins are given, add to `offsets` the mixture's log
    likelihood minus that of the rows. It has one row for each column, or one row for their sum.
    """
    out, is_interval = np.empty(scores.shape), scores[0] < scores[1]
    out[0] = scores[0]
    out[0, is_interval] = np.nan
    core.clip_normal_scores(out[0], MAX_ABS_NORMAL_SCORE, log_factors, offsets)
    mixture.score_to_latent_map.apply(out[0], offsets, 0)
    out[1] = out[0]
    for j in map(int, np.flatnonzero(is_interval.any(axis=1))):
        rows = np.flatnonzero(is_interval[j])
        ends = scores[:, j, rows]
        # The table does not cover an infinite end, and solving for one takes every component.
        is_finite = np.isfinite(ends)
        ends[is_finite] = mixture.scores_to_latent(j, ends[is_finite])
        out[:, j, rows] = np.clip(ends, -MAX_ABS_NORMAL_SCORE, MAX_ABS_NORMAL_SCORE)
        if offsets is not None and log_factors is not None:
            offsets[min(j, len(offsets) - 1), rows] -= log_factors[j, rows]
    return out


@dataclass(frozen=True)
class IntervalEvaluator:
    """The methods of `core.MixtureEvaluator`, for blocks of observations."""

    mixture: LatentMixture

    def compute_log_density(self, y: Array, log_margins: Array | None, out: Array) -> None:
        if _has_only_points(y):
            self.mixture.evaluator.compute_log_density(y[0], log_margins, out)
        else:
            out[:] = sum_log_terms(self.compute_log_terms(y))

    def compute_responsibilities(self, y: Array, out: Array, log_density: Array | None) -> None:
        if _has_only_points(y):
            self.mixture.evaluator.compute_responsibilities(y[0], out, log_density)
        else:
            log_terms = self.compute_log_terms(y)
            out[:] = softmax(log_terms, axis=0)
            if log_density is not None:
                log_density[:] = log_terms.max(axis=0) - np.log(out.max(axis=0))

    def sample_points(self, y: Array, rng: np.random.Generator) -> Array:
        """Draw each row's component, and then (d, n) points within the observations `y`."""
        responsibilities = np.empty((len(self.mixture.weights), y.shape[2]))
        self.compute_responsibilities(y, responsibilities, None)
        components = sample_components(responsibilities, rng)
        return sample_within_intervals(self.mixture.parameters, y, components, rng)

    def predict_component(self, y: Array, out: Indices) -> None:
        if _has_only_points(y):
            self.mixture.evaluator.predict_component(y[0], out)
        else:
            out[:] = self.compute_log_terms(y).argmax(axis=0)

    def compute_conditional(
        self, y: Array, target: int, weights: Array, means: Array, scales: Array
    ) -> None:
        if _has_only_points(y):
            self.mixture.evaluator.compute_conditional(y[0], target, weights, means, scales)
        else:
            rows = core.IntervalRows(self.mixture.parameters, *sort_interval_rows(y))
            rows.compute_conditional(target, weights, means, scales)
            weights[:] = softmax(weights, axis=0)

    def compute_log_terms(self, y: Array) -> Array:
        """Return the (K, n) logs of each component's weight times its likelihood."""
        log_terms = np.zeros((len(self.mixture.weights), y.shape[2]))
        rows = core.IntervalTerms(self.mixture.parameters, *sort_interval_rows(y))
        rows.add_terms(log_terms, np.full(y.shape[2], -np.inf))
        return log_terms


def sum_log_terms(log_terms: Array) -> Array:
    """Return the log of the sum of exp(`log_terms`) over their first axis. They are overwritten."""
    shifts = np.maximum(log_terms.max(axis=0), np.finfo(float).min)
    log_terms -= shifts
    with np.errstate(divide="ignore", under="ignore"):
        return shifts + np.log(np.exp(log_terms, out=log_terms).sum(axis=0))


def sort_interval_rows(y: Array) -> tuple[Array, Array, Indices, Indices]:
    """Return the ends of `y`, and its runs that share a pattern of intervals and NaN."""
    lows, highs = np.ascontiguousarray(y)
    order, run_offsets = group_by_missing_pattern(np.vstack([lows < highs, np.isnan(lows)]))
    return lows, highs, np.arange(y.shape[2])[order], run_offsets


def sample_components(responsibilities: Array, rng: np.random.Generator) -> Indices:
    """Draw one component for each column of the (K, n) `responsibilities`."""
    cumulative = responsibilities.cumsum(axis=0)
    return (cumulative[:-1] < cumulative[-1] * rng.random(cumulative.shape[1])).sum(axis=0)


def sample_within_intervals(
    mixture: MixtureParameters, y: Array, components: Indices, rng: np.random.Generator
) -> Array:
    """Return (d, n) points within the observations `y`, given each row's component.

    A missing value is drawn too, as an interval that is the whole line.
    """
    whole_line = MAX_ABS_NORMAL_SCORE * np.array([-1.0, 1.0])[:, None, None]
    return sample_interval_points(mixture, np.where(np.isnan(y), whole_line, y), components, rng)


def sample_interval_points(
    mixture: MixtureParameters, y: Array, components: Indices, rng: np.random.Generator
) -> Array:
    """Like `sample_within_intervals`, but a missing value stays NaN."""
    points = np.where(y[0] < y[1], rng.random(y.shape[1:]), y[0])
    core.IntervalRows(mixture, *sort_interval_rows(y)).sample_intervals(components, points)
    return points


def sample_missing_points(
    mixture: MixtureParameters, points: Array, components: Indices, rng: np.random.Generator
) -> Array:
    """Return a copy of the (d, n) `points` with its NaN drawn, given each row's component."""
    out, is_missing = points.copy(), np.isnan(points)
    out[is_missing] = rng.standard_normal(np.count_nonzero(is_missing))
    order, run_offsets = group_by_missing_pattern(is_missing)
    rows = core.ConditionalRows(
        mixture, points, points, np.arange(len(components))[order], run_offsets
    )
    rows.sample_missing(components, out)
    return out


def _has_only_points(y: Array) -> bool:
    return not (y[0] < y[1]).any()
