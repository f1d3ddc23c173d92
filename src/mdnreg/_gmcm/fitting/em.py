"""Expectation-maximization for a Gaussian mixture, and its random initialization."""

from typing import NamedTuple

import numpy as np

from mdnreg._core import copula as core
from mdnreg._gmcm.fitting import defaults
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.missing_patterns import MissingPatternBatch, MixtureParameters
from mdnreg._optimize.cluster_initialization import select_initial_centers
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array


class MixtureFit(NamedTuple):
    """A fitted mixture. The log-likelihood is a sum over rows, and excludes the prior.

    A regularized fit has `n_effective_parameters`, and further optimization would undo it.
    """

    latent: LatentMixture
    log_likelihood: float
    converged: bool
    n_iter: int
    n_effective_parameters: float | None = None

    @property
    def n_parameters(self) -> float:
        """The parameters beyond the location and scale of each margin."""
        count = self.n_effective_parameters
        return self.latent.n_parameters if count is None else count


def run_em(
    points: MissingPatternBatch,
    start: LatentMixture,
    min_variances: Array,
    n_steps: int,
    tol: float,
    workers: Workers,
) -> MixtureFit:
    """Take up to `n_steps`, until one changes the log-likelihood by at most `tol` nats a row."""
    weights, means, covariances = start.weights.copy(), start.means.copy(), start.covariances.copy()
    mixture = MixtureParameters(weights, means, covariances)
    log_likelihood, gradient = points.compute_log_likelihood(mixture, workers)
    for n_iter in range(1, n_steps + 1):
        core.run_m_step(weights, means, covariances, gradient, min_variances)
        previous = log_likelihood
        log_likelihood, gradient = points.compute_log_likelihood(mixture, workers)
        if abs(log_likelihood - previous) <= tol * points.weight_sum:
            return MixtureFit(LatentMixture(*mixture), log_likelihood, True, n_iter)
    return MixtureFit(LatentMixture(*mixture), log_likelihood, False, n_steps)


def initialize_mixture(
    points: MissingPatternBatch, n_components: int, rng: np.random.Generator
) -> LatentMixture:
    """Return isotropic components, centered on random points that tend to be far apart."""
    d = points.n_columns
    max_squared_distance = defaults.MAX_SQUARED_DISTANCE_PER_COLUMN * d
    centers, squared_distances = select_initial_centers(
        np.nan_to_num(points.values), points.sample_weight, n_components, rng, max_squared_distance
    )
    sum_of_squares = np.minimum(squared_distances, max_squared_distance) @ points.sample_weight
    variance = sum_of_squares / (2 * d * points.weight_sum) + defaults.MIN_INITIAL_VARIANCE
    covariances = np.tile(variance * np.eye(d), (n_components, 1, 1))
    return LatentMixture(np.full(n_components, 1 / n_components), centers, covariances)
