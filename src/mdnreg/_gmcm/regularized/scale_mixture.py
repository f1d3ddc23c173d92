"""Heavy joint tails: each cluster is a t distribution, discretized into Gaussians."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import gammainccinv, gammaincinv, gammaln, softmax

from mdnreg._gmcm.missing_patterns import MixtureParameters
from mdnreg._gmcm.regularized import defaults
from mdnreg._utils.types import Array


class ScaleMixture(NamedTuple):
    """The (S,) weights and variance factors of a cluster's Gaussians."""

    weights: Array
    factors: Array

    def expand_clusters(self, clusters: MixtureParameters) -> MixtureParameters:
        """Return the mixture in which cluster k is components k S to k S + S - 1."""
        if len(self.weights) == 1:
            return clusters
        covariances = clusters.covariances[:, None] * self.factors[:, None, None]
        return MixtureParameters(
            np.outer(clusters.weights, self.weights).ravel(),
            clusters.means.repeat(len(self.weights), axis=0),
            covariances.reshape(-1, *clusters.covariances.shape[1:]),
        )


GAUSSIAN = ScaleMixture(np.ones(1), np.ones(1))


@cache
def discretize_student_t(degrees_of_freedom: float) -> ScaleMixture:
    """Apply the trapezoidal rule to the logarithm of the gamma-distributed precision.

    The mean precision is 1, which the M step relies on.
    """
    shape, (upper, lower) = degrees_of_freedom / 2, defaults.SCALE_TAIL_PROBABILITIES
    gammas = np.geomspace(gammainccinv(shape, upper), gammaincinv(shape, lower), defaults.N_SCALES)
    weights = softmax(shape * np.log(gammas) - gammas)
    return ScaleMixture(weights, (weights @ gammas) / gammas)


def fit_scale_mixture(distances: Array, d: int, sample_weight: Array) -> tuple[ScaleMixture, float]:
    """Fit a t distribution in d dimensions to squared Mahalanobis `distances` of unknown scale.

    Also return its gain in log-likelihood over a Gaussian.
    """
    weight_sum, degrees = sample_weight.sum(), np.array(defaults.DEGREES_OF_FREEDOM)
    distances = distances * (d * weight_sum / (distances @ sample_weight))
    relative = np.outer(1 / degrees, distances)
    for _ in range(defaults.N_T_SCALE_STEPS):
        precisions = sample_weight / (1 + relative)
        means = (precisions * relative).sum(axis=1) / precisions.sum(axis=1)
        relative *= (d / (degrees * means))[:, None]
    log_factors = np.log(relative @ sample_weight / (d * weight_sum) * 2)
    log_constants = gammaln((degrees + d) / 2) - gammaln(degrees / 2) + d / 2 * (log_factors + 1)
    gains = weight_sum * log_constants - (degrees + d) / 2 * (np.log1p(relative) @ sample_weight)
    return discretize_student_t(degrees[gains.argmax()]), float(gains.max())
