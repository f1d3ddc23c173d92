"""A Gaussian mixture of monotone scales of the columns, which are fitted together with it.

A copula cannot take its place. Its margins are fixed, so it compensates for a biased one by moving
the missing values to wherever that margin lacks probability. The margins of a mixture are free, and
its likelihood is valid if missingness depends only on observed values.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mdnreg._gmcm.fitting.copula import fit_mixture
from mdnreg._gmcm.intervals import IntervalEvaluator
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.missingness import defaults
from mdnreg._gmcm.prediction import MAX_ABS_NORMAL_SCORE
from mdnreg._gmcm.transforms import NormalScoreTransform
from mdnreg._margins import Margin
from mdnreg._margins.completion import WorkingScale
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions import Mixture


def estimate_complete_margins(
    X: Array,
    sample_weight: Array,
    margins: Sequence[Any],
    targets: Sequence[int],
    options: dict[str, Any],
) -> list[Margin]:
    """Return the margins over all rows of the `targets`, which index the columns of `X`.

    `margins` describe the observed values, and are tables for the targets. `options` are those of
    `fit_mixture`.
    """
    scores = NormalScoreTransform(margins).to_nearest_intervals(X)
    scores, is_missing = scores.clip(-MAX_ABS_NORMAL_SCORE, MAX_ABS_NORMAL_SCORE), np.isnan(X).T
    scales = {
        j: WorkingScale.from_margin(margins[j], sample_weight @ ~is_missing[j]) for j in targets
    }
    mixture = LatentMixture.create_standard_normal(X.shape[1])
    options = options | {
        "min_variances": np.full(X.shape[1], defaults.MIN_VARIANCE),
        "n_components": None,
        "n_init": None,
        "max_iter": defaults.STEPS_PER_ROUND,
        "tol": defaults.TOLERANCE,
    }
    n_rounds = defaults.N_GAUSSIAN_ROUNDS + defaults.N_MIXTURE_ROUNDS
    for index in range(n_rounds):
        y = _to_working_scales(scores, scales)
        start = None if index == defaults.N_GAUSSIAN_ROUNDS else mixture
        points = _sample_points(mixture, y, options["rng"])
        mixture = fit_mixture(points.T, sample_weight, start=start, **options).latent
        for j in targets if index < n_rounds - 1 else ():
            observed = _average_conditionals(mixture, y, j, ~is_missing[j], sample_weight)
            scales[j] = scales[j].match_distribution(observed)
    return [
        scales[j].complete_margin(
            _average_conditionals(mixture, y, j, is_missing[j], sample_weight),
            sample_weight @ is_missing[j] / sample_weight.sum(),
        )
        for j in targets
    ]


def _to_working_scales(scores: Array, scales: dict[int, WorkingScale]) -> Array:
    """Map (2, d, n) intervals of normal scores, and replace outliers by NaN."""
    y, limit = scores.copy(), defaults.MAX_ABS_WORKING_VALUE
    for j, scale in scales.items():
        y[:, j] = scale.map_scores(scores[:, j])
    y[:, (y[0] > limit) | (y[1] < -limit)] = np.nan
    return y


def _sample_points(mixture: LatentMixture, y: Array, rng: np.random.Generator) -> Array:
    """Return (d, n) points within the intervals `y`. Missing values stay missing."""
    if not (is_interval := y[0] < y[1]).any():
        return y[0].copy()
    return np.where(is_interval, IntervalEvaluator(mixture).sample_points(y, rng), y[0])


def _average_conditionals(
    mixture: LatentMixture, y: Array, column: int, is_selected: Mask, sample_weight: Array
) -> Mixture:
    """Return the mean distribution of `column` given the others, over the selected rows."""
    rows = np.flatnonzero(is_selected)
    if len(rows) > defaults.MAX_AVERAGED_ROWS:
        rows = np.random.default_rng(0).choice(rows, defaults.MAX_AVERAGED_ROWS, replace=False)
    kernels = np.empty((3, len(mixture.weights), len(rows)))
    IntervalEvaluator(mixture).compute_conditional(y.take(rows, axis=2), column, *kernels)
    kernels[0] *= sample_weight[rows] / sample_weight[rows].sum()
    weights, means, scales = kernels.reshape(3, 1, -1)
    return Mixture._from_validated(weights, means, scales, n_threads=1)
