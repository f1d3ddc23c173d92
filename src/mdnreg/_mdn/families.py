"""The Gaussian and circular normal kernel families, behind one interface.

Training uses each target on a standard scale. A linear target is measured in robust standard
deviations from its median, and a circular target in turns from its mean direction, within +-1/2.
"""

from typing import Protocol

import numpy as np

from mdnreg._core import fixed_kernel as core
from mdnreg._data.column_statistics import (
    count_unique_values,
    estimate_location_scale,
    find_inlier_range,
)
from mdnreg._utils.types import Array

# Keeps squares finite. A target this extreme has a zero gradient, whatever its exact value.
MAX_ABS_STANDARDIZED_TARGET = 1e15


class Family(Protocol):
    """The operations that depend on whether a target is linear or circular."""

    period: float | None
    is_circular: bool
    # The factor from the standard scale to the units in which a kernel's precision is 1 / scale**2.
    unit_factor: float

    def estimate_location_scale(self, y: Array, sample_weight: Array) -> tuple[float, float]:
        """Return the location and the scale that define the standard scale."""

    def standardize(self, y: Array, location: float, scale: float) -> Array:
        """Return `y` on the standard scale."""

    def estimate_support(self, unique_values: Array, counts: Array) -> tuple[float, float]:
        """Return the range of the sorted standardized `unique_values`, excluding outliers."""

    def get_broad_scale(self, span: float) -> float:
        """Return the scale of a kernel that is nearly flat over a support of length `span`."""

    def make_positions(self, n_kernels: int) -> Array:
        """Return the positions of evenly spaced kernels, as fractions of the support."""

    def compute_distances(self, positions: Array) -> Array:
        """Return the matrix of pairwise distances between `positions`."""

    def compute_log_kernels(
        self, targets: Array, offsets: Array | None, means: Array, scales: Array
    ) -> Array:
        """Return the (M, n) log likelihoods of M kernels at n standardized targets.

        (2, n) `offsets` lead to the ends of intervals. Where they differ, the result is a log
        probability.
        """

    def draw_initial_means(
        self, knots: Array, n_kernels: int, spread: float, rng: np.random.Generator
    ) -> Array:
        """Return evenly spaced quantiles of `knots`, in random order.

        If the family has a centre, the distances from it are multiplied by `spread`.
        """


class Gaussian:
    """The kernel of eq. 2."""

    period: float | None = None
    is_circular = False
    unit_factor = 1.0

    def estimate_location_scale(self, y: Array, sample_weight: Array) -> tuple[float, float]:
        return estimate_location_scale(*count_unique_values(y, sample_weight))

    def standardize(self, y: Array, location: float, scale: float) -> Array:
        bound = MAX_ABS_STANDARDIZED_TARGET
        with np.errstate(over="ignore"):
            return np.clip((y - location) / scale, -bound, bound)

    def estimate_support(self, unique_values: Array, counts: Array) -> tuple[float, float]:
        return find_inlier_range(unique_values, counts)

    def get_broad_scale(self, span: float) -> float:
        return span / 2

    def make_positions(self, n_kernels: int) -> Array:
        return np.linspace(0, 1, n_kernels)

    def compute_distances(self, positions: Array) -> Array:
        return np.abs(positions[:, None] - positions)

    def compute_log_kernels(
        self, targets: Array, offsets: Array | None, means: Array, scales: Array
    ) -> Array:
        log_kernels = np.empty((len(means), len(targets)))
        if offsets is None:
            core.gaussian_log_kernels(targets, means, scales, log_kernels)
        else:
            core.gaussian_log_intervals(targets, offsets, means, scales, log_kernels)
        return log_kernels

    def draw_initial_means(
        self, knots: Array, n_kernels: int, spread: float, rng: np.random.Generator
    ) -> Array:
        return _draw_quantiles(knots, n_kernels, 0.5, rng) * spread


class CircularNormal:
    """The kernel of eq. 16, with concentration 1 / (2 pi scale)**2 for a scale in turns."""

    is_circular = True
    unit_factor = 2 * np.pi

    def __init__(self, period: float) -> None:
        self.period: float | None = period
        # The same value, typed as never None.
        self._period = period

    def estimate_location_scale(self, y: Array, sample_weight: Array) -> tuple[float, float]:
        # Using the mean direction as the location makes the fit equivariant under rotation.
        resultant = sample_weight @ np.exp(2j * np.pi * (y % self._period / self._period))
        return float(np.angle(resultant)) / (2 * np.pi) * self._period, self._period

    def standardize(self, y: Array, location: float, scale: float) -> Array:
        turns = (y % scale - location) / scale
        return turns - np.rint(turns)

    def estimate_support(self, unique_values: Array, counts: Array) -> tuple[float, float]:
        return -0.5, 0.5

    def get_broad_scale(self, span: float) -> float:
        return np.inf

    def make_positions(self, n_kernels: int) -> Array:
        return (np.arange(n_kernels) + 0.5) / n_kernels

    def compute_distances(self, positions: Array) -> Array:
        # Chord lengths give a positive definite covariance; arc lengths do not.
        return np.abs(np.sin(np.pi * (positions[:, None] - positions))) / np.pi

    def compute_log_kernels(
        self, targets: Array, offsets: Array | None, means: Array, scales: Array
    ) -> Array:
        log_kernels = np.empty((len(means), len(targets)))
        core.circular_log_kernels(targets, means, (2 * np.pi * scales) ** -2, 1.0, log_kernels)
        return log_kernels

    def draw_initial_means(
        self, knots: Array, n_kernels: int, spread: float, rng: np.random.Generator
    ) -> Array:
        # A circle has no preferred origin, so a random rotation diversifies an ensemble.
        return _draw_quantiles(knots, n_kernels, rng.random(), rng)


def _draw_quantiles(knots: Array, count: int, offset: float, rng: np.random.Generator) -> Array:
    """Interpolate the quantiles `knots` at the levels (i + offset) / count, in random order."""
    levels = (rng.permutation(count) + offset) / count
    return np.interp(levels, np.linspace(0, 1, len(knots)), knots)
