"""The two-component copula of Li et al. (2011), for scores from replicated experiments.

The null component is standard normal. The signal component has one mean, one standard deviation
and one correlation for all replicates. The four coordinates are the logit of the null weight, the
log of the mean, the log of the standard deviation and the logit of the correlation.
"""

from functools import partial

import numpy as np
from scipy.special import expit, logit

from mdnreg._gmcm.fitting import defaults
from mdnreg._gmcm.fitting.em import MixtureFit
from mdnreg._gmcm.fitting.likelihood import Likelihood, create_likelihood
from mdnreg._gmcm.fitting.maximization import (
    BoundedStepOptimizer,
    add_prior_gradient,
    minimize_loss,
)
from mdnreg._gmcm.fitting.ties import jitter_ties
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.missing_patterns import MissingPatternBatch, MixtureParameters
from mdnreg._optimize.optimizers import Point
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array


def unpack_mixture(coordinates: Array, d: int) -> MixtureParameters:
    """Return the null and the signal component for d replicates."""
    mean, std, correlation = *np.exp(coordinates[1:3]), expit(coordinates[3])
    signal_covariance = std**2 * (correlation + (1 - correlation) * np.eye(d))
    return MixtureParameters(
        weights=expit(coordinates[0] * np.array([1.0, -1.0])),
        means=np.outer([0.0, mean], np.ones(d)),
        covariances=np.array([np.eye(d), signal_covariance]),
    )


def compute_penalized_loss(likelihood: Likelihood, coordinates: Array) -> tuple[float, Array]:
    """Return the negative log posterior a row, and its gradient."""
    d, weight_sum = likelihood.scores.n_columns, likelihood.scores.weight_sum
    weights, means, covariances = mixture = unpack_mixture(coordinates, d)
    log_posterior, gradient = likelihood(mixture)
    log_posterior += add_prior_gradient(mixture, weight_sum, gradient)
    covariance_gradient = gradient[1, :d, :d]
    off_diagonal_sum = covariance_gradient.sum() - covariance_gradient.trace()
    coordinate_gradient = [
        weights[1] * gradient[0, d, d] - weights[0] * gradient[1, d, d],
        gradient[1, d, :d] @ means[1],
        2 * np.vdot(covariance_gradient, covariances[1]),
        off_diagonal_sum * covariances[1, 0, 1] * expit(-coordinates[3]),
    ]
    # A score between two distant components gains up to separation**2 / 2 in each column, which
    # is unbounded. This penalty cancels that gain, and is 0 for components that overlap.
    mean, std = np.exp(coordinates[1:3])
    separation = mean / (1 + std)
    excess = max(separation - 1, 0)
    penalty = 2 * d * excess**2
    penalty_gradient = 4 * d * excess * separation * np.array([0, 1, -std / (1 + std), 0])
    return (
        (penalty - log_posterior) / weight_sum,
        (penalty_gradient - coordinate_gradient) / weight_sum,
    )


def fit_reproducibility(z: Array, workers: Workers) -> MixtureFit | None:
    """Fit (n, d) normal scores, in which larger is stronger. The null component comes first.

    Return None if too few rows have a score, or if BIC prefers independence, since either
    component could then be the noise.
    """
    points = MissingPatternBatch.from_columns(z.T.copy(), np.ones(len(z)))
    if len(points) < defaults.IDR_MIN_ROWS:
        return None
    # Without jitter, rows that round to the same scores would count as perfect agreement.
    rng = np.random.default_rng(0)
    points = jitter_ties(points, rng, workers)
    tolerance = defaults.IDR_LIKELIHOOD_TOLERANCE
    trial_likelihood = likelihood = create_likelihood(points, workers, tolerance)
    if len(points) > defaults.MAX_ROWS_WITHOUT_SAMPLING:
        sample = points.sample_batch(defaults.MAX_SEARCH_ROWS, rng)
        trial_likelihood = create_likelihood(sample, workers, tolerance)
    optimizers = [BoundedStepOptimizer(np.ones(4)) for _ in defaults.IDR_STARTS]
    trials = [
        _minimize_from(
            trial_likelihood, np.array([logit(weight), *np.log([mean, std]), logit(rho)]), optimizer
        )
        for (weight, mean, std, rho), optimizer in zip(defaults.IDR_STARTS, optimizers, strict=True)
    ]
    best_index = np.argmin([point.loss for point, _, _ in trials])
    point, converged, n_iter = trials[best_index]
    if trial_likelihood is not likelihood:
        point, converged, n_iter = _minimize_from(likelihood, point.weights, optimizers[best_index])
    mixture = unpack_mixture(point.weights, z.shape[1])
    log_likelihood = likelihood(mixture)[0]
    # Ranks never reach the tails, which gives a copula of noise a small gain in each column.
    if log_likelihood < 2 * np.log(points.weight_sum) + 2 * z.shape[1]:
        return None
    return MixtureFit(LatentMixture(*mixture), log_likelihood, converged, n_iter)


def _minimize_from(
    likelihood: Likelihood, start: Array, optimizer: BoundedStepOptimizer
) -> tuple[Point, bool, int]:
    loss_function = partial(compute_penalized_loss, likelihood)
    return minimize_loss(
        loss_function, start, optimizer, defaults.IDR_MAX_ITER, defaults.IDR_TOLERANCE, lambda: None
    )
