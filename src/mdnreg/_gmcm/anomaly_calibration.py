"""Anomaly scores that are uniform on new rows, although a fit favors its training rows."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from mdnreg._gmcm.anomalies import AnomalyScorer, Calibration, LowerTail
from mdnreg._gmcm.model import JointModel
from mdnreg._utils.types import Array

# New rows lose about n_parameters / n_rows nats. Up to this many standard deviations of the log
# density, that estimate is accurate enough. Beyond it, a parametric bootstrap measures the loss.
MAX_ASYMPTOTIC_OPTIMISM = 0.15
# A nearly uniform density has less spread than one normal column, and gets that column's.
MIN_LOG_DENSITY_SCALE = 0.7
# The bootstrap fits until it has used this many training values, but no more than this many times.
MIN_BOOTSTRAP_VALUES = 20_000
MAX_BOOTSTRAP_FITS = 4
# The new rows that the bootstrap scores, over all of its fits.
N_BOOTSTRAP_TEST_ROWS = 8000
# float64 cannot tell 1 - p from 1 for a small p. Below this one, p decreases only logarithmically.
MIN_LITERAL_PROBABILITY = 1e-6

type FitModel = Callable[[Array, np.random.Generator], JointModel]


def calibrate_scores(
    scorer: AnomalyScorer, n_parameters: float, n_rows: float, fit_model: FitModel
) -> Calibration:
    """Return the correction for a model that `fit_model` made from `n_rows` independent rows.

    The bootstrap fits models to `n_rows` of this model's draws, and scores further draws by them.
    """
    if not n_rows > 0:
        return partial(np.multiply, 1.0)
    optimism = n_parameters / n_rows / max(scorer.complete_tail.draws.std(), MIN_LOG_DENSITY_SCALE)
    # Scaling log probabilities is exact for a Gaussian of two columns, and conservative for more.
    asymptotic = partial(np.multiply, 1 / (1 + optimism))
    if optimism <= MAX_ASYMPTOTIC_OPTIMISM:
        return asymptotic
    n_values = n_rows * len(scorer.isolated_values.medians)
    n_fits = min(math.ceil(MIN_BOOTSTRAP_VALUES / n_values), MAX_BOOTSTRAP_FITS)
    rng, log_probabilities = np.random.default_rng(1), []
    for _ in range(n_fits):
        training_rows = scorer.sample_ordinary_rows(math.ceil(n_rows), rng)
        test_rows = scorer.sample_ordinary_rows(N_BOOTSTRAP_TEST_ROWS // n_fits, rng)
        # A few draws can be impossible to fit, for example with more components than rows.
        with suppress(ValueError):
            replicate = fit_model(training_rows, rng).anomaly_scorer
            log_probabilities.append(replicate.compute_log_probabilities(test_rows, None, 1))
    if not log_probabilities:
        return asymptotic
    return LowerTail(np.concatenate(log_probabilities)).compute_log_cdf


def to_anomaly_scores(log_probabilities: Array) -> Array:
    """Return 1 - p, with the smallest probabilities p compressed so that they keep their order."""
    probabilities = np.exp(log_probabilities)
    if len(rows := (probabilities < MIN_LITERAL_PROBABILITY).nonzero()[0]):
        excesses = math.log(MIN_LITERAL_PROBABILITY) - log_probabilities[rows]
        probabilities[rows] = MIN_LITERAL_PROBABILITY / (1 + np.log1p(excesses))
    return np.subtract(1, probabilities, out=probabilities)
