"""A level column's distributions, as latent mixtures that have one kernel for each level."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri_exp

from mdnreg._gmcm.latent import LatentMixture
from mdnreg._utils.types import Array, Indices
from mdnreg.distributions._warp import compute_margin_logpdf

# In standard deviations. Neighboring kernels then share a probability of 1e-15.
LEVEL_KERNEL_SPACING = 16.0


@dataclass(frozen=True, eq=False)
class LevelKernels(LatentMixture):
    """One column of unit kernels that do not overlap, so that its maps have a closed form."""

    @classmethod
    def from_frequencies(cls, frequencies: Array) -> LevelKernels:
        means = LEVEL_KERNEL_SPACING * np.arange(len(frequencies))
        return cls(frequencies, means[:, None], np.ones((len(means), 1, 1)))

    @cached_property
    def _log_outer_masses(self) -> Array:
        """The (2, L) log probabilities of the levels below each level, and of those above it."""
        below, above = self.weights[:-1].cumsum(), self.weights[:0:-1].cumsum()[::-1]
        with np.errstate(divide="ignore"):
            return np.log([np.r_[0, below], np.r_[above, 0]])

    @cached_property
    def _score_edges(self) -> Array:
        """The normal scores between the levels."""
        below, above = self._log_outer_masses[0, 1:], self._log_outer_masses[1, :-1]
        return np.where(below < above, 1, -1) * ndtri_exp(np.minimum(below, above))

    def map_margin(self, j: int, values: Array, *, to_scores: bool = False) -> tuple[Array, Array]:
        values = np.asarray(values, np.float64)
        with np.errstate(all="ignore"):
            convert = self._map_to_scores if to_scores else self._map_to_latent
            mapped, levels, offsets = convert(values)
            log_densities = compute_margin_logpdf(offsets, np.log(self.weights)[levels])
        return np.where(np.isfinite(values), mapped, values), np.asarray(log_densities)

    def _map_to_scores(self, y: Array) -> tuple[Array, Indices, Array]:
        """Return the normal scores of `y`, its levels, and its offsets from their kernels."""
        levels = (self.means[1:, 0] - LEVEL_KERNEL_SPACING / 2).searchsorted(y)
        offsets, weights = y - self.means[levels, 0], self.weights[levels]
        is_upper = np.exp(self._log_outer_masses[0, levels]) + weights * ndtr(offsets) > 0.5
        signs = np.where(is_upper, -1.0, 1.0)
        log_tails = np.logaddexp(
            self._log_outer_masses[is_upper.astype(np.intp), levels],
            np.log(weights) + log_ndtr(signs * offsets),
        )
        return signs * ndtri_exp(log_tails), levels, offsets

    def _map_to_latent(self, z: Array) -> tuple[Array, Indices, Array]:
        """Return the latent points of `z`, its levels, and the offsets from their kernels."""
        levels, log_tails = self._score_edges.searchsorted(z), log_ndtr(-np.abs(z))
        log_outer = self._log_outer_masses[(z > 0).astype(np.intp), levels]
        log_inner = log_tails + np.log(-np.expm1(np.fmin(log_outer - log_tails, 0)))
        log_inner = np.where(log_outer == -np.inf, log_tails, log_inner)
        log_fractions = np.minimum(log_inner - np.log(self.weights)[levels], 0)
        offsets = np.clip(
            np.where(z > 0, -1.0, 1.0) * ndtri_exp(log_fractions),
            np.where(levels > 0, -LEVEL_KERNEL_SPACING / 2, -np.inf),
            np.where(levels < len(self.weights) - 1, LEVEL_KERNEL_SPACING / 2, np.inf),
        )
        return self.means[levels, 0] + offsets, levels, offsets
