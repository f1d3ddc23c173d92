"""Fitting a copula to normal scores of which some are only known to lie in an interval.

Each round draws the scores within their intervals, given the rest of their rows under the current
copula, and refits the copula to the draws. Draws from the margins alone weaken the dependence.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mdnreg._data.dataset import sample_indices
from mdnreg._gmcm.fitting import defaults
from mdnreg._gmcm.fitting.copula import fit_copula, needs_regularization
from mdnreg._gmcm.fitting.em import MixtureFit
from mdnreg._gmcm.fitting.ties import has_long_intervals, split_heavy_rows
from mdnreg._gmcm.intervals import IntervalEvaluator, to_latent_intervals
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.prediction import get_block_row_count
from mdnreg._gmcm.regularized.fit import fit_regularized
from mdnreg._gmcm.regularized.level_selection import select_level_edges
from mdnreg._gmcm.regularized.table import ScoreTable
from mdnreg._margins import Margin
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.parallel import Workers, split_rows
from mdnreg._utils.types import Array


def has_intervals(margin: Margin) -> bool:
    """Return whether `margin` maps some values to intervals of normal scores."""
    if not isinstance(margin, ColumnTransform):
        return False
    return margin.schema.is_discrete or len(margin.schema.point_masses) > 0


def fit_interval_copula(
    intervals: Array, sample_weight: Array, is_categorical: Sequence[bool], **options: Any
) -> MixtureFit:
    """Fit a copula to the (2, d, n) ends of `intervals`. `options` are those of `fit_copula`."""
    d, rng, workers = intervals.shape[1], options["rng"], options["workers"]
    level_edges = select_level_edges(intervals, sample_weight, is_categorical)
    if level_edges or needs_regularization(d, sample_weight.sum()):
        table = ScoreTable.from_intervals(intervals, level_edges, sample_weight, rng, workers)
        return fit_regularized(table, **options)
    intervals, sample_weight = split_heavy_rows(intervals, sample_weight)

    def sample_scores(latent: LatentMixture) -> Array:
        return sample_normal_scores(latent, intervals, int(rng.integers(2**63)), workers).T

    latent = LatentMixture.create_standard_normal(d)
    if d == 1 or not has_long_intervals(intervals):
        return fit_copula(sample_scores(latent), sample_weight, **options)
    latent = _fit_gaussian_copula(latent, intervals, sample_weight, options)
    round_options: dict[str, Any] = dict(
        options, max_iter=min(defaults.STEPS_PER_ROUND, options["max_iter"])
    )
    fit = fit_copula(sample_scores(latent), sample_weight, **round_options)
    if fit.n_effective_parameters is not None:
        return fit
    latent = fit.latent
    for _ in range(defaults.N_MIXTURE_ROUNDS):
        z = sample_scores(latent)
        latent = fit_copula(z, sample_weight, start=latent, **round_options).latent
    return fit_copula(sample_scores(latent), sample_weight, start=latent, **options)


def sample_normal_scores(
    latent: LatentMixture, intervals: Array, seed: int, workers: Workers
) -> Array:
    """Return (d, n) normal scores within the (2, d, n) `intervals`, given the rest of each row."""
    z, evaluator = intervals[0].copy(), IntervalEvaluator(latent)
    to_scores = latent.latent_to_score_map

    def fill_block(part: slice) -> None:
        ends, rng = intervals[:, :, part], np.random.default_rng([seed, part.start])
        points = evaluator.sample_points(to_latent_intervals(latent, ends), rng)
        to_scores.apply(points, None, 0)
        np.copyto(z[:, part], points, where=ends[0] < ends[1])

    workers.run(fill_block, split_rows(z.shape[1], get_block_row_count(len(z))))
    return z


def _fit_gaussian_copula(
    latent: LatentMixture, intervals: Array, sample_weight: Array, options: dict[str, Any]
) -> LatentMixture:
    """Run cheap rounds with one component, from `latent`, so that the search starts near the end.

    Every round uses the same random numbers, so that the correlations converge.
    """
    rng = options["rng"]
    if len(sample_weight) > defaults.MAX_GAUSSIAN_STAGE_ROWS:
        indices, weights = sample_indices(sample_weight, defaults.MAX_GAUSSIAN_STAGE_ROWS, rng)
        intervals, sample_weight = intervals.take(indices, axis=2), weights
    seed = int(rng.integers(2**63))
    for _ in range(defaults.MAX_GAUSSIAN_ROUNDS):
        z, previous = sample_normal_scores(latent, intervals, seed, options["workers"]), latent
        round_options: dict[str, Any] = options | {
            "n_components": 1,
            "max_iter": defaults.STEPS_PER_ROUND,
            "rng": np.random.default_rng(seed),
        }
        latent = fit_copula(z.T, sample_weight, start=latent, **round_options).latent
        change = np.abs(latent.covariances - previous.covariances).max()
        if change < defaults.GAUSSIAN_ROUND_TOLERANCE:
            break
    return latent
