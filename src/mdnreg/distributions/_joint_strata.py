"""The division of a mixture over several targets into strata, one per combination of point masses.

Densities are comparable only within a stratum, and strata only by their probabilities. A Gaussian
kernel that is restricted to an interval is approximated by the Gaussian with the same moments.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._joint import JointMixture
from mdnreg.distributions._joint_transforms import Transforms
from mdnreg.distributions._kernel_list import rank_within_rows
from mdnreg.distributions._transform import Transform

type Indices = NDArray[np.intp]

# Standardized interval ends are clipped to this, so that squared densities do not underflow.
MAX_ABS_NORMAL_SCORE = 20.0
# The moments of a less probable interval lose their digits, and its kernel hardly matters.
MIN_INTERVAL_PROBABILITY = 1e-12
# These keep correlation matrices positive definite despite rounding.
MIN_VARIANCE_RATIO, MIN_PIVOT = 1e-6, 1e-14
# A kernel is omitted from a stratum's density if the fraction of it that lies in the stratum is
# this far below the average. That removes the narrow kernels that represent the point masses.
MIN_RELATIVE_OVERLAP = 1e-3


@dataclass
class Kernels:
    """Modifiable kernels, shaped as in `JointMixture`. The weights need not sum to 1.

    The arrays are column-major, so that NumPy's inner loops run over the rows.
    """

    weights: Array
    means: Array
    scales: Array
    correlations: Array | None

    @classmethod
    def from_mixture(cls, mixture: JointMixture) -> Self:
        """Return read-only kernels. `select_rows` gives a copy that can be modified."""
        correlations = None
        if mixture.correlation_factors is not None:
            factors = np.asfortranarray(mixture.correlation_factors)
            correlations = np.einsum("nkim,nkjm->nkij", factors, factors, order="F")
        return cls(mixture.weights, mixture.means, mixture.scales, correlations)

    def select_rows(self, rows: Indices) -> Kernels:
        def select(array: Array) -> Array:
            return array.T.take(rows, axis=-1).T

        correlations = None if self.correlations is None else select(self.correlations)
        return Kernels(select(self.weights), select(self.means), select(self.scales), correlations)

    def compute_factors(self) -> Array | None:
        """Return the Cholesky factors of the correlations."""
        if self.correlations is None:
            return None
        # This is several times faster than calling LAPACK for each small matrix.
        factors = np.zeros_like(self.correlations)
        for j in range(self.means.shape[2]):
            products = np.einsum("nkim,nkm->nki", factors[..., j:, :j], factors[..., j, :j])
            column = self.correlations[..., j:, j] - products
            column[..., 0] = np.maximum(column[..., 0], MIN_PIVOT)
            factors[..., j:, j] = column / np.sqrt(column[..., :1])
        return factors

    def compute_probabilities(self, j: int, lows: Array, highs: Array) -> Array:
        """Return each kernel's probability that target j is in (n, K)-broadcastable intervals."""
        return ndtr(self._standardize(j, highs)) - ndtr(self._standardize(j, lows))

    def restrict_target(self, j: int, lows: Array, highs: Array, probabilities: Array) -> None:
        """Update the moments, given that target j is in intervals that have these probabilities."""
        if self.correlations is None:
            return
        low_scores, high_scores = self._standardize(j, lows), self._standardize(j, highs)
        normalizer = np.sqrt(2 * np.pi) * np.maximum(probabilities, MIN_INTERVAL_PROBABILITY)
        low_density = np.exp(-0.5 * low_scores**2) / normalizer
        high_density = np.exp(-0.5 * high_scores**2) / normalizer
        mean = low_density - high_density
        reduction = mean**2 + high_scores * high_density - low_scores * low_density
        reduction = np.clip(reduction, 0, 1 - MIN_VARIANCE_RATIO)[..., None]
        slopes = self.correlations[..., j].copy(order="F")
        # An angle is uncorrelated, and its scale may be infinite.
        self.means += np.where(slopes != 0, self.scales, 0.0) * slopes * mean[..., None]
        scale_ratios = np.sqrt(1 - reduction * slopes**2)
        self.scales *= scale_ratios
        self.correlations -= (reduction * slopes)[..., None] * slopes[..., None, :]
        self.correlations /= scale_ratios[..., None] * scale_ratios[..., None, :]

    def scale_correlations(self, j: int, ratios: Array) -> None:
        """Multiply the correlations between target j and the others by `ratios`."""
        if self.correlations is not None:
            self.correlations[..., j, :] *= ratios[..., None]
            self.correlations[..., :, j] *= ratios[..., None]
            self.correlations[..., j, j] = 1

    def remove_target(self, j: int, is_removed: Mask) -> None:
        """Make target j an independent standard normal in the rows where `is_removed`."""
        self.means[is_removed, :, j], self.scales[is_removed, :, j] = 0, 1
        self.scale_correlations(j, np.where(is_removed, 0.0, 1.0)[:, None])

    def _standardize(self, j: int, latent: Array) -> Array:
        scores = (latent - self.means[..., j]) / self.scales[..., j]
        return np.clip(scores, -MAX_ABS_NORMAL_SCORE, MAX_ABS_NORMAL_SCORE)


class Strata(NamedTuple):
    """s strata, sorted by the row of the mixture that each belongs to."""

    rows: Indices
    # (s, c): each target's point mass, or NaN if the target is not at one.
    values: Array
    # The density of the other targets. Only its part outside their point masses is in the stratum.
    kernels: Kernels
    # (s, K): the probability of each kernel and the stratum.
    masses: Array


def get_continuous_range(transform: Transform) -> tuple[float, float]:
    """Return the latent interval between the tails that belong to point masses on the bounds."""
    _, lows, highs = transform.point_mass_intervals
    return highs[lows == -np.inf].max(initial=-np.inf), lows[highs == np.inf].min(initial=np.inf)


def split_into_strata(
    mixture: JointMixture, transforms: Transforms, min_mass: float, max_count: int
) -> Strata:
    """Find each row's `max_count` most probable strata, by a beam search over the targets.

    Strata below `min_mass` are omitted, except for the most probable one of a row.
    """
    rows, values = np.arange(len(mixture)), np.full((len(mixture), len(transforms)), np.nan)
    kernels = restricted = Kernels.from_mixture(mixture)
    split_targets = {
        j: transform
        for j, transform in enumerate(transforms)
        if transform is not None and transform.point_mass_intervals.size
    }
    for j, transform in split_targets.items():
        # The first alternative is that the target is not at a point mass.
        continuous = np.nan, *get_continuous_range(transform)
        choices, lows, highs = np.column_stack([continuous, transform.point_mass_intervals])
        probabilities = restricted.compute_probabilities(
            j, lows[:, None, None], highs[:, None, None]
        )
        weights = restricted.weights * probabilities
        interior_weights = weights[1:][np.isfinite(highs - lows)[1:]].sum(axis=0)
        weights[0] = np.maximum(weights[0] - interior_weights, 0)
        masses = weights.sum(axis=2).T
        parents, chosen = _select_heaviest(rows, masses, min_mass, max_count)
        rows, values, restricted = rows[parents], values[parents], restricted.select_rows(parents)
        values[:, j] = choices[chosen]
        restricted.weights = weights[chosen, parents]
        if j < max(split_targets):
            ends = lows[chosen, None], highs[chosen, None]
            restricted.restrict_target(j, *ends, np.asfortranarray(probabilities[chosen, parents]))
    kernels = kernels.select_rows(rows)
    for j, transform in split_targets.items():
        is_at_mass = ~np.isnan(values[:, j])
        if not is_at_mass.any():
            continue
        lows, highs = np.full((2, len(rows), 1), [[[-np.inf]], [[np.inf]]])
        lows[is_at_mass, 0], highs[is_at_mass, 0], _ = transform.to_intervals(values[is_at_mass, j])
        probabilities = kernels.compute_probabilities(j, lows, highs)
        kernels.weights *= probabilities
        kernels.restrict_target(j, lows, highs, probabilities)
        kernels.remove_target(j, is_at_mass)
    masses = restricted.weights
    mean_overlap = masses.sum(axis=1, keepdims=True) / kernels.weights.sum(axis=1, keepdims=True)
    kernels.weights *= masses >= MIN_RELATIVE_OVERLAP * mean_overlap * kernels.weights
    return Strata(rows, values, kernels, masses)


def _select_heaviest(
    rows: Indices, masses: Array, min_mass: float, max_count: int
) -> tuple[Indices, Indices]:
    """Return the indices of the entries of (s, m) `masses` that the beam search keeps."""
    ranks = rank_within_rows(rows.repeat(masses.shape[1]), masses.ravel()).reshape(masses.shape)
    is_heavy = masses >= max(min_mass, MIN_INTERVAL_PROBABILITY)
    parents, chosen = np.nonzero((ranks == 0) | (is_heavy & (ranks < max_count)))
    return parents, chosen
