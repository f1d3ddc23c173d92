"""The Gaussian prior on a network's weights, and the re-estimation of its precisions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mdnreg._optimize import defaults
from mdnreg._utils.types import Array, Indices

BIAS_GROUP = -1


@dataclass(frozen=True)
class Prior:
    """A zero-mean Gaussian prior with one precision alpha for each group of weights.

    `groups` gives each weight's index in `alphas`. Weights in `BIAS_GROUP` are not regularized, and
    have the small fixed precision `bias_precision`. `pseudo_count` and `pseudo_square` define a
    Gamma hyperprior on each alpha; if both are zero, the update is eq. 12. An update keeps each
    alpha at or above `min_alpha`, and multiplies it by at most `max_growth`.
    """

    groups: Indices
    alphas: Array
    bias_precision: float = defaults.BIAS_PRECISION
    pseudo_count: float | Array = 0.0
    pseudo_square: float | Array = 0.0
    min_alpha: float | Array = defaults.MIN_ALPHA
    max_growth: float = np.inf

    @cached_property
    def precisions(self) -> Array:
        """The prior precision of each weight."""
        return np.append(self.alphas, self.bias_precision)[self.groups]

    @property
    def group_sizes(self) -> Array:
        """The number of weights in each group."""
        return self.sum_by_group(np.ones(len(self.groups)))

    def sum_by_group(self, values: Array) -> Array:
        """Sum one value per weight within each group, omitting the biases."""
        return np.bincount(self.groups + 1, values, len(self.alphas) + 1)[1:].astype(float)

    def compute_gammas(self, variances: Array) -> Array:
        """Return eq. 13 for each group, given the posterior variance of each weight."""
        return np.maximum(self.sum_by_group(1 - self.precisions * variances), 0)

    def reestimate_alphas(self, gammas: Array, weights: Array) -> Prior:
        """Return a copy with the alphas of eq. 12."""
        squared_norms = self.sum_by_group(weights * weights) + self.pseudo_square
        alphas = (gammas + self.pseudo_count) / np.maximum(squared_norms, defaults.MIN_SQUARED_NORM)
        max_alphas = np.minimum(self.max_growth * self.alphas, defaults.MAX_ALPHA)
        clipped = np.clip(alphas, self.min_alpha, max_alphas)
        # If gamma is 0, the ratio is 0 / 0, and the group keeps its alpha.
        return replace(self, alphas=np.where(alphas > 0, clipped, self.alphas))
