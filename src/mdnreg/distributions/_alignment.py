"""The choice of a latent scale for the product of two distributions of one target."""

from dataclasses import dataclass, replace

import numpy as np

from mdnreg._utils.types import Array
from mdnreg.distributions._schema import LATTICE_TOLERANCE, ColumnSchema
from mdnreg.distributions._transform import Transform
from mdnreg.distributions._warp import Warp

# A kernel that stands for a discrete value has this many scales across that value's interval.
SCALES_PER_CELL = 24
# The slope of a transform diverges at a bound, so that even the lightest of wide kernels has a huge
# density there. The product of two such densities would put all its probability on the bound.
# Fitted latent values are about standard normal, so hardly any data lie beyond this one.
MAX_ABS_LATENT = 5.0


@dataclass(frozen=True)
class ClippedTransform:
    """A transform whose values are clipped to the narrower bounds of `schema`."""

    inner: Transform
    schema: ColumnSchema

    @property
    def warp(self) -> Warp:
        return self.inner.warp

    @property
    def point_mass_intervals(self) -> Array:
        intervals = self.inner.point_mass_intervals
        return intervals[:, np.isin(intervals[0], self.schema.point_masses)]

    def to_intervals(self, y: Array) -> Array:
        intervals = self.inner.to_intervals(y)
        intervals[2, (y < self.schema.low) | (y > self.schema.high)] = -np.inf
        return intervals

    def to_upper_ends(self, y: Array) -> Array:
        latent = np.where(y >= self.schema.high, np.inf, self.inner.to_upper_ends(y))
        return np.where(y < self.schema.low, -np.inf, latent)

    def inverse(self, latent: Array) -> Array:
        return np.clip(self.inner.inverse(latent), self.schema.low, self.schema.high)


@dataclass(frozen=True)
class Alignment:
    """The transforms of one target in two operands. The product uses the primary's latent scale.

    `is_swapped` says that the primary operand is the second. `transform` is the product's: the
    primary's, clipped to the secondary's support.
    """

    primary: Transform
    secondary: Transform | None
    is_swapped: bool
    transform: Transform

    def compute_log_corrections(self, values: Array) -> Array:
        """Return a term for the secondary's log density, which is -inf at impossible `values`.

        Near a bound, it removes the growth of the transform's slope beyond MAX_ABS_LATENT.
        """
        corrections = np.zeros(values.shape)
        if self.secondary is None:
            return corrections
        schema, (low, high) = self.secondary.schema, _get_support(self.secondary)
        if schema.is_discrete:
            steps = (values - schema.offset) / schema.step
            corrections[np.abs(steps - np.rint(steps)) > LATTICE_TOLERANCE] = -np.inf
        else:
            for side, bound in (-1, low), (1, high):
                limit = self.secondary.inverse(np.array([side * MAX_ABS_LATENT]))
                is_beyond = (side * values > side * limit) & (side * values < side * bound)
                if np.isfinite(bound) and is_beyond.any():
                    log_slopes = self.secondary.to_intervals(np.r_[limit, values[is_beyond]])[2]
                    corrections[is_beyond] = np.minimum(log_slopes[0] - log_slopes[1:], 0)
        corrections[(values < low) | (values > high)] = -np.inf
        return corrections

    def to_primary_latent(self, latent: Array) -> Array:
        """Map latent values of the secondary operand. They are infinite outside the support."""
        values = latent if self.secondary is None else self.secondary.inverse(latent)
        return self.primary.to_upper_ends(to_finite(values))

    def get_breakpoints(self) -> Array:
        """Return the latent ends of the point masses and of the product's support, if finite."""
        bounds = np.array(_get_support(self.transform))
        points = np.r_[
            self.primary.point_mass_intervals[1:].ravel(),
            self.primary.to_upper_ends(bounds[np.isfinite(bounds)]),
        ]
        return np.unique(points[np.isfinite(points)])


def align_transforms(
    first: Transform | None, second: Transform | None, label: str
) -> Alignment | None:
    """Return the alignment of two transforms, or None if neither exists. `label` names the target.

    The primary operand is the one with the coarser lattice, or else with more point masses, or else
    with the narrower support, since the product can take only values that it takes.
    """
    if first is None or second is None:
        transform = first or second
        return None if transform is None else Alignment(transform, None, first is None, transform)
    supports = _get_support(first), _get_support(second)
    low, high = max(ends[0] for ends in supports), min(ends[1] for ends in supports)

    def get_point_masses(transform: Transform) -> Array:
        values = transform.schema.point_masses
        return values[(values >= low) & (values <= high)]

    def get_priority(transform: Transform) -> tuple[float, int, int]:
        ends = _get_support(transform)
        bound_count = (ends[0] == low) + (ends[1] == high)
        return transform.schema.step, len(get_point_masses(transform)), bound_count

    is_swapped = get_priority(second) > get_priority(first)
    primary, secondary = (second, first) if is_swapped else (first, second)
    schema, point_masses = primary.schema, get_point_masses(primary)
    needs_clipping = _get_support(primary) != (low, high)
    if schema.is_discrete:
        steps = (np.array([low, high]) - schema.offset) / schema.step
        steps = np.array(
            [np.ceil(steps[0] - LATTICE_TOLERANCE), np.floor(steps[1] + LATTICE_TOLERANCE)]
        )
        low, high = (schema.offset + steps / (1 / schema.step)).tolist()
    if low > high or (low == high and not schema.is_discrete):
        description = " and ".join(f"[{ends[0]:g}, {ends[1]:g}]" for ends in supports)
        raise ValueError(f"The supports of {label} are disjoint: {description}.")
    if not (schema.is_discrete or np.isin(get_point_masses(secondary), point_masses).all()):
        raise ValueError(
            f"The point masses of {label} in one operand must include those in the other; got "
            f"{first.schema.point_masses.tolist()} and {second.schema.point_masses.tolist()}."
        )
    if not needs_clipping:
        return Alignment(primary, secondary, is_swapped, primary)
    schema = replace(schema, low=low, high=high, point_masses=point_masses)
    return Alignment(primary, secondary, is_swapped, ClippedTransform(primary, schema))


def fit_kernels_in_cells(transform: Transform, values: Array) -> tuple[Array, Array]:
    """Return latent means and scales of kernels that each lie within one of the discrete values."""
    lows, highs, _ = transform.to_intervals(values.ravel()).reshape(3, *values.shape)
    # An open end is replaced by a point at a distance of 1, the order of the latent scale.
    lows = np.where(np.isinf(lows), np.where(np.isinf(highs), 0.0, highs - 1), lows)
    highs = np.where(np.isinf(highs), lows + 1, highs)
    return (lows + highs) / 2, (highs - lows) / SCALES_PER_CELL


def to_finite(values: Array) -> Array:
    """Replace the infinities of a transform that has overflowed by the extreme finite numbers."""
    return np.clip(values, -np.finfo(float).max, np.finfo(float).max)


def _get_support(transform: Transform | None) -> tuple[float, float]:
    ends = np.array([-np.inf, np.inf])
    low, high = (ends if transform is None else transform.inverse(ends)).tolist()
    return low, high
