"""Observations on the probability scale, where a rounded value or a point mass is an interval."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mdnreg._utils.types import Array
from mdnreg.distributions import Mixture
from mdnreg.distributions._schema import LATTICE_TOLERANCE
from mdnreg.metrics._cells import (
    compute_cell_masses,
    compute_distances,
    compute_point_probabilities,
)
from mdnreg.metrics._model_adapter import Univariate, get_period, get_schema

# In a plain mixture a point mass is a kernel. Narrowed by this factor, it is nearly a point.
POINT_MASS_SCALE_FACTOR = 1e-3
# The minimum cell width in units of that kernel's original scale: 10 narrowed scales on each side.
POINT_MASS_CELL_WIDTH = 0.02
# The tolerance, relative to a kernel's scale, within which it is identified with a point mass.
POINT_MASS_TOLERANCE = 1e-3
# This replaces a probability of 0 in a denominator.
MIN_DIVISOR = 1e-300


@dataclass(frozen=True)
class ProbabilityCells:
    """Observations on the probability scale, where each is the interval [start, start + mass].

    For a circular target, probability is measured from the angle opposite each row's mean
    direction, so that results are invariant to rotation. `origin_cdf` is the cdf at that angle,
    and a cell that contains it extends beyond 1. For a linear target, `origin_cdf` is None.
    `observed` and `resolution` are the centres and the width of the cells in the target's units.
    """

    start: Array
    mass: Array
    origin_cdf: Array | None
    observed: Array
    resolution: float

    @classmethod
    def from_observations(
        cls, distribution: Univariate, y: Array, resolution: float, point_masses: Array
    ) -> Self:
        if isinstance(distribution, Mixture) and len(point_masses):
            distribution, min_resolution = _shrink_point_mass_kernels(distribution, point_masses)
            resolution = max(resolution, min_resolution)
        lower_cdf, mass = compute_cell_masses(distribution, y, resolution)
        if period := get_period(distribution):
            origin_cdf = distribution.cdf(distribution.mean() + period / 2)
            return cls(np.mod(lower_cdf - origin_cdf, 1), mass, origin_cdf, y, resolution)
        return cls(lower_cdf, mass, None, y, resolution)

    def __len__(self) -> int:
        return len(self.start)

    def interpolate_cdf(self, fractions: Array) -> Array:
        """Return ``start + fractions * mass``, clipped or wrapped to [0, 1]."""
        u = self.start + fractions * self.mass
        return np.minimum(u, 1) if self.origin_cdf is None else np.mod(u, 1)

    def compute_fraction_between(self, low: Any, high: Any) -> Array:
        """Return the fraction of each cell between the probabilities `low` and `high`.

        For a circular target, `high` may exceed 1.
        """
        turns = [0] if self.origin_cdf is None else [-1, 0, 1]
        fractions = [
            self._compute_fraction_below(high + turn) - self._compute_fraction_below(low + turn)
            for turn in turns
        ]
        return np.sum(fractions, axis=0)

    def compute_fraction_in_hdr(self, distribution: Univariate, level: float) -> Array:
        """Return the fraction of each cell inside the highest-density region of `level`.

        A region with point masses can hold more than `level`. The excess is taken from the least
        probable of them, so that the expected fraction is `level` for a calibrated model.
        """
        intervals = distribution.hdr(level)
        intervals = np.broadcast_to(intervals, (len(self), *intervals.shape[1:]))
        fractions, region_mass = np.zeros((2, len(self)))
        for start, end in intervals.transpose(1, 2, 0):
            interval_fractions, interval_mass = self._measure_interval(distribution, start, end)
            fractions += interval_fractions
            region_mass += interval_mass
        schema = get_schema(distribution)
        if not (schema.is_discrete or len(schema.point_masses)):
            return fractions
        values = _find_least_probable_values(distribution, intervals)
        value_fractions, value_mass = self._measure_interval(distribution, values, values)
        excess = np.clip(region_mass - level, 0, value_mass)
        fractions -= value_fractions * excess / np.maximum(value_mass, MIN_DIVISOR)
        # Some excess remains if several values tie for the least probability.
        return fractions * level / np.maximum(region_mass - excess, level)

    def _measure_interval(
        self, distribution: Univariate, start: Array, end: Array
    ) -> tuple[Array, Array]:
        """Return each cell's fraction in [start, end], and that interval's probability.

        Both are 0 where the ends are NaN.
        """
        is_present = ~np.isnan(start)
        start, end = np.where(is_present, [start, end], 0.0)
        low = distribution.cdf(start) - compute_point_probabilities(distribution, start)
        mass = (distribution.cdf(end) - low + (start > end)) * is_present
        if self.origin_cdf is not None:
            low = np.mod(low - self.origin_cdf, 1)
            return self.compute_fraction_between(low, low + mass), mass
        # The probability scale alone cannot tell a value beyond a bound from one on that bound.
        radius = self.resolution / 2 + LATTICE_TOLERANCE * get_schema(distribution).step
        overlaps = (self.observed + radius >= start) & (self.observed - radius <= end)
        return self.compute_fraction_between(low, low + mass) * overlaps, mass

    def _compute_fraction_below(self, u: Any) -> Array:
        # An exact observation has zero mass, for which the quotient is clipped to 0 or 1.
        with np.errstate(over="ignore"):
            return np.clip((u - self.start) / np.maximum(self.mass, MIN_DIVISOR), 0, 1)


def _find_least_probable_values(distribution: Univariate, intervals: Array) -> Array:
    """Return each row's least probable point mass or discrete end in `intervals`, or NaN."""
    n_rows, point_masses = len(intervals), get_schema(distribution).point_masses
    values, probabilities = np.full(n_rows, np.nan), np.full(n_rows, np.inf)
    for candidates in [*intervals.reshape(n_rows, -1).T, *np.outer(point_masses, np.ones(n_rows))]:
        is_inside = (candidates >= intervals[..., 0].T) & (candidates <= intervals[..., 1].T)
        masses = distribution.pmf(np.nan_to_num(candidates))
        is_less = is_inside.any(axis=0) & (masses > 0) & (masses < probabilities)
        values[is_less], probabilities[is_less] = candidates[is_less], masses[is_less]
    return values


def _shrink_point_mass_kernels(mixture: Mixture, point_masses: Array) -> tuple[Mixture, float]:
    """Return `mixture` with narrower kernels at `point_masses`, and their minimum cell width."""
    # These kernels are identical in every row, and are the narrowest ones centred on those values.
    scales = mixture.scales[0]
    offsets = mixture.means[0, :, None] - point_masses
    distances = compute_distances(offsets, mixture.period).min(axis=1)
    scale = scales[distances < POINT_MASS_TOLERANCE * scales].min()
    has_min_scale = np.isclose(scales, scale, rtol=POINT_MASS_TOLERANCE, atol=0)
    is_point_mass = (distances < POINT_MASS_TOLERANCE * scale) & has_min_scale
    new_scales = np.where(is_point_mass, POINT_MASS_SCALE_FACTOR, 1) * mixture.scales
    new_mixture = Mixture(
        mixture.weights,
        mixture.means,
        new_scales,
        period=mixture.period,
        n_threads=mixture.n_threads,
    )
    return new_mixture, POINT_MASS_CELL_WIDTH * scale
