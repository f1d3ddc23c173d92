"""Level columns, for whose levels each component of a mixture has its own probabilities.

A level is an interval of the column's uniform variable, whose length is the level's probability
under the whole mixture. Within a component the column is independent of the others, and its density
is constant on each level. Its latent variable is standard normal, and so equals its normal score.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from mdnreg._utils.types import Array, Indices

# Iterative proportional fitting takes this many steps. A mixing step then removes the rest.
N_SCALING_STEPS = 30
# A quantile stays this fraction of its level from the edges, which rounding could otherwise cross.
MIN_LEVEL_FRACTION = 1e-9


@dataclass(frozen=True)
class LevelColumn:
    """The (K,) `weights` of a mixture, and each component's (K, L) level `probabilities`."""

    weights: Array
    probabilities: Array

    @cached_property
    def frequencies(self) -> Array:
        """The probability of each level under the whole mixture."""
        return self.weights @ self.probabilities

    @cached_property
    def log_ratios(self) -> Array:
        """The (K, L + 1) log densities of the uniform variable, which are 0 for a missing value."""
        return np.pad(np.log(self.probabilities / self.frequencies), [(0, 0), (0, 1)])

    @cached_property
    def _edges(self) -> Array:
        return np.r_[0, np.minimum(self.frequencies.cumsum()[:-1], 1), 1]

    @cached_property
    def _component_edges(self) -> Array:
        inner_edges = np.minimum(self.probabilities.cumsum(axis=1)[:, :-1], 1)
        return np.pad(inner_edges, [(0, 0), (1, 1)], constant_values=[(0, 0), (0, 1)])

    @cached_property
    def _sampling_table(self) -> tuple[Array, Array]:
        """Component k's edges plus 2k, so that one interpolation serves all, and their images."""
        shifted_edges = self._component_edges + 2 * np.arange(len(self.weights))[:, None]
        return shifted_edges.ravel(), np.tile(self._edges, len(self.weights))

    def find_levels(self, lows: Array, highs: Array) -> Indices:
        """Return the level at the middle of each interval of normal scores, or L for NaN."""
        return self._edges[1:].searchsorted((ndtr(lows) + ndtr(highs)) / 2)

    def compute_component_cdfs(self, z: Array) -> Array:
        """Return each component's (K, n) probabilities of a normal score of at most `z`."""
        u = ndtr(z)
        levels = self._edges[1:-1].searchsorted(u)
        lows, highs = self._edges[levels], self._edges[levels + 1]
        fractions = np.where(u == 1, 1, (u - lows) / np.maximum(highs - lows, np.finfo(float).tiny))
        cdfs = self._component_edges.take(levels, axis=1) * (1 - fractions)
        cdfs += self._component_edges.take(levels + 1, axis=1) * fractions
        return np.minimum(cdfs, 1, out=cdfs)

    def split_levels(self, lows: Array, highs: Array) -> tuple[Indices, Array]:
        """Return `find_levels`, and the (2, n) fractions of each level below and above the middle.

        The intervals must not be NaN.
        """
        levels = self.find_levels(lows, highs)
        upper_edges = np.r_[self.frequencies[::-1].cumsum()[-2::-1], 0]
        below = (ndtr(lows) + ndtr(highs)) / 2 - self._edges[levels]
        above = (ndtr(-lows) + ndtr(-highs)) / 2 - upper_edges[levels]
        fractions = np.array([below, above]) / self.frequencies[levels]
        return levels, np.clip(fractions, np.finfo(float).tiny, 1)

    def to_normal_scores(self, levels: Indices, fractions: Array | float) -> Array:
        """Return the normal scores that have these `fractions` of their `levels` below them."""
        fractions = np.clip(fractions, MIN_LEVEL_FRACTION, 1 - MIN_LEVEL_FRACTION)
        return ndtri(self._edges[levels] + fractions * self.frequencies[levels])

    def compute_quantiles(self, responsibilities: Array, u: Array | float) -> Array:
        """Return the normal scores at the probabilities `u`, given (K, n) `responsibilities`."""
        edges = self._component_edges.T @ responsibilities
        levels = (edges[1:-1] < u).sum(axis=0)
        low, high = np.take_along_axis(edges, np.array([levels, levels + 1]), axis=0)
        return self.to_normal_scores(
            levels, (u - low) / np.maximum(high - low, np.finfo(float).eps)
        )

    def from_standard_normal(self, noise: Array, components: Indices) -> Array:
        """Turn standard normal `noise` into normal scores that follow each row's component."""
        u = np.interp(ndtr(noise) + 2 * components, *self._sampling_table)
        return ndtri(np.clip(u, np.finfo(float).epsneg, 1 - np.finfo(float).epsneg))


def match_level_frequencies(weights: Array, probabilities: Array, frequencies: Array) -> Array:
    """Return (K, L) probabilities near the given ones, whose mean is exactly `frequencies`."""
    for _ in range(N_SCALING_STEPS):
        probabilities = probabilities * (frequencies / (weights @ probabilities))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    # Scaling converges slowly where components have few levels, so the rest is added to them all.
    means = weights @ probabilities
    retained = (frequencies / means).min()
    return retained * probabilities + np.maximum(frequencies - retained * means, 0)
