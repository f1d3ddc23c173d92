"""The exact margin of a Gaussian mixture."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from mdnreg._gmcm.defaults import ASYMPTOTIC_NORMAL_SCORE, MIN_RELATIVE_NODE_SPACING
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._margins.table import TableMargin, integrate_simpson
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array
from mdnreg.distributions._warp import LOG_SQRT_TWO_PI


@dataclass(frozen=True)
class MixtureMargin(PickleFieldsMixin):
    """A univariate Gaussian mixture. `weights`, `means` and `scales` each have shape (K,)."""

    weights: Array
    means: Array
    scales: Array

    def __post_init__(self) -> None:
        for name in "weights", "means", "scales":
            object.__setattr__(self, name, np.asarray(getattr(self, name), dtype=float))

    def forward(self, x: Array) -> tuple[Array, Array]:
        values = np.ravel(x)
        means, scales = self._active_kernels
        radii = ASYMPTOTIC_NORMAL_SCORE * scales
        is_asymptotic = ~((values > (means - radii).min()) & (values < (means + radii).max()))
        mixture, location, scale = self._standardized_mixture
        standardized = (np.where(is_asymptotic, location, values) - location) / scale
        z, log_density = mixture.map_margin(0, standardized, to_scores=True)
        log_derivative = log_density + 0.5 * z * z + (LOG_SQRT_TWO_PI - np.log(scale))
        if is_asymptotic.any():
            z[is_asymptotic], log_derivative[is_asymptotic] = self._evaluate_asymptote(
                values[is_asymptotic]
            )
        return z.reshape(np.shape(x)), log_derivative.reshape(np.shape(x))

    def inverse(self, z: Array) -> Array:
        mixture, location, scale = self._standardized_mixture
        with np.errstate(over="ignore"):
            return np.asarray(location + scale * mixture.scores_to_latent(0, z))

    @property
    def knots(self) -> Array:
        means, scales = self._active_kernels
        kernel_grids = means + scales * np.arange(-8, 8.1, 0.25)[:, None]
        return np.unique(kernel_grids)

    def compute_probability_outside(self, low: float, high: float) -> float:
        distances = np.array([self.means - low, high - self.means])
        return float(ndtr(-distances / self.scales).sum(axis=0) @ self.weights)

    def tabulate_truncated(self, low: float, high: float) -> TableMargin:
        """Return the table of the mixture restricted to the range from `low` to `high`."""
        _, location, scale = self._standardized_mixture
        means, scales = (self.means - location) / scale, self.scales / scale
        ends = (np.array([low, high]) - location) / scale
        nodes = np.unique(np.clip((self.knots - location) / scale, *ends))
        # Close knots of different kernels would leave cells whose mass is mostly rounding error.
        is_distinct = np.diff(nodes[:-1]) > MIN_RELATIVE_NODE_SPACING * scales.min()
        nodes = nodes[np.r_[True, is_distinct, True]]

        def compute_density(x: Array) -> Array:
            return np.exp(-0.5 * ((x[:, None] - means) / scales) ** 2) @ (self.weights / scales)

        density = compute_density(nodes)
        masses = integrate_simpson(nodes, density, compute_density((nodes[:-1] + nodes[1:]) / 2))
        return TableMargin.from_density(
            location,
            scale,
            nodes,
            density,
            masses,
            bounds=(low, high),
            reaches_bounds=(nodes[0] == ends[0], nodes[-1] == ends[1]),
            is_usable=density > 0,
        )

    def _evaluate_asymptote(self, x: Array) -> tuple[Array, Array]:
        """Return z and log(dz / dx) far in the tails, where the nearest kernel dominates."""
        means, scales = self._active_kernels
        with np.errstate(over="ignore"):
            kernel_scores = (x[:, None] - means) / scales
        nearest = np.abs(kernel_scores).argmin(axis=1)
        z = kernel_scores[np.arange(len(x)), nearest]
        nearest_log_scales = np.log(scales[nearest])
        return z, np.where(np.isfinite(z), -nearest_log_scales, -abs(z))

    @cached_property
    def _standardized_mixture(self) -> tuple[LatentMixture, float, float]:
        """The mixture standardized by its heaviest kernel, and that kernel's mean and scale."""
        location, scale = self.means[self.weights.argmax()], self.scales[self.weights.argmax()]
        means, scales = (self.means[:, None] - location) / scale, self.scales[:, None, None] / scale
        return LatentMixture(self.weights, means, scales**2), location, scale

    @property
    def _active_kernels(self) -> tuple[Array, Array]:
        """The means and scales of the kernels of positive weight."""
        return self.means[self.weights > 0], self.scales[self.weights > 0]
