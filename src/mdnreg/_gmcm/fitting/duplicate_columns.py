"""Columns whose normal scores are equal, or equal with opposite signs.

Their likelihood is unbounded, so they would dominate the search unless they were removed.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from mdnreg._gmcm.fitting.defaults import DUPLICATE_TOLERANCE, MIN_DUPLICATE_ROWS
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._utils.types import Array, Indices


class DuplicateColumns(NamedTuple):
    """Column j equals `signs[j]` times column `representative_indices[j]`."""

    representative_indices: Indices
    signs: Array

    @classmethod
    def from_scores(cls, z: Array) -> Self:
        """Detect the duplicates among (d, n) normal scores."""
        representatives, signs = np.arange(len(z)), np.ones(len(z))
        if z.shape[1] < MIN_DUPLICATE_ROWS:
            return cls(representatives, signs)
        # Duplicates have checksums of equal magnitude, so they are adjacent in that order.
        weights = np.sqrt(np.arange(1, MIN_DUPLICATE_ROWS + 1))
        checksums = np.nansum(z[:, :MIN_DUPLICATE_ROWS] * weights, axis=1)
        magnitudes: Array = np.abs(checksums)
        order = np.argsort(magnitudes, kind="stable")
        spacings: Array = np.diff(magnitudes[order])
        is_close = spacings < DUPLICATE_TOLERANCE * float(weights.sum())
        for position in np.flatnonzero(is_close):
            i, j = representatives[order[position]], order[position + 1]
            sign = np.copysign(1.0, checksums[i] * checksums[j])
            if np.allclose(z[j], sign * z[i], rtol=0, atol=DUPLICATE_TOLERANCE, equal_nan=True):
                representatives[j], signs[j] = i, sign
        return cls(representatives, signs)

    @property
    def distinct_indices(self) -> Indices:
        return np.unique(self.representative_indices)

    def reduce_mixture(self, mixture: LatentMixture) -> LatentMixture:
        """Return the mixture over `distinct_indices`, given that over all columns."""
        return mixture.select_columns(self.distinct_indices)

    def expand_mixture(self, mixture: LatentMixture) -> LatentMixture:
        """Return the mixture over all columns, given that over `distinct_indices`."""
        indices = self.distinct_indices.searchsorted(self.representative_indices)
        is_duplicated = (np.bincount(indices) > 1)[indices]
        factors = np.outer(self.signs, self.signs) + np.diag(DUPLICATE_TOLERANCE * is_duplicated)
        covariances = mixture.covariances[:, indices[:, None], indices] * factors
        means = mixture.means[:, indices] * self.signs
        return replace(mixture, means=means, covariances=covariances).standardize_margins()
