"""The targets as the networks see them: latent, standardized, and as points or intervals."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mdnreg._margins.transform import ColumnTransform
from mdnreg._mdn import defaults
from mdnreg._mdn.families import Family
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array, Mask


class Observations(NamedTuple):
    """Standardized targets: (c, n) `values`, and where they stand for intervals, `offsets`.

    `offsets` is (c, 2, n): from each value to the low and the high end of its interval. Both are 0
    for a point, and `offsets` is None if every value is a point.
    """

    values: Array
    offsets: Array | None

    def get_column(self, index: int) -> tuple[Array, Array | None]:
        """Return one target's values, and its offsets unless all its values are points."""
        if self.offsets is None or not self.offsets[index].any():
            return self.values[index], None
        return self.values[index], self.offsets[index]


@dataclass(frozen=True)
class Target:
    """One target. `location` and `scale` are latent, and the arrays are standardized."""

    family: Family
    location: float
    scale: float
    # The rounding step, which limits how narrow a kernel is.
    resolution: float
    # The means of the kernels that are fixed on point masses, and their scales at prediction.
    point_masses: Array
    point_mass_scales: Array
    # Quantiles of the other values. The first and last bound their support.
    knots: Array
    # From the target's values to the latent scale. None stands for the identity.
    transform: ColumnTransform | None = None
    # Whether many values stand for wide intervals, and so say too little to be regressed on.
    is_coarse: bool = False
    # The centres of distant clusters, where training starts a kernel. They are not saved.
    cluster_centers: Array = field(default_factory=lambda: np.empty(0))

    @property
    def span(self) -> float:
        """The length of the standardized support."""
        return float(self.knots[-1] - self.knots[0])

    @property
    def recorded_resolution(self) -> float:
        """The rounding step in the target's own units."""
        if self.transform is not None:
            return self.transform.schema.resolution
        return self.resolution * self.scale

    @property
    def point_mass_values(self) -> Array:
        """The sorted point masses in the target's own units."""
        if self.transform is not None:
            return self.transform.schema.point_masses.copy()
        values = self.location + self.scale * self.point_masses
        magnitude = max(abs(self.location), self.scale)
        values[np.abs(values) < defaults.POINT_MASS_ZERO_TOLERANCE * magnitude] = 0
        return np.sort(values % self.family.period if self.family.period else values)

    def to_intervals(self, y: Array, censored: Array | None) -> Array:
        """Return the (3, n) latent intervals and log factors of `ColumnTransform.to_intervals`."""
        if self.transform is None:
            intervals = np.array([y, y, np.zeros(len(y))])
        else:
            intervals = self.transform.to_intervals(y)
        if censored is not None:
            self._censor(intervals, y, censored)
        return intervals

    def _censor(self, intervals: Array, y: Array, censored: Array) -> None:
        """Replace the intervals of censored values by the tails strictly above or below them."""
        lows, highs, log_factors = intervals
        upper_ends = y if self.transform is None else self.transform.to_upper_ends(y)
        # A value outside the bounds has the whole line as its interval.
        lower_ends = np.where((lows == -np.inf) & (highs == np.inf), upper_ends, lows)
        is_above, is_below = censored > 0, censored < 0
        lows[is_above], highs[is_above] = upper_ends[is_above], np.inf
        lows[is_below], highs[is_below] = -np.inf, lower_ends[is_below]
        log_factors[is_above | is_below] = 0
        # Such a tail lies beyond a bound.
        is_empty = (lows == np.inf) | (highs == -np.inf)
        if self.transform is not None and is_empty.any():
            lows[is_empty], highs[is_empty] = -np.inf, np.inf
            is_strict = self.transform.schema.bounds_are_given
            log_factors[is_empty] = (
                -np.inf if is_strict else np.log(defaults.EMPTY_TAIL_PROBABILITY)
            )

    def standardize(self, y: Array, censored: Array | None) -> tuple[Array, Array | None, Array]:
        """Return (n,) training values, their (2, n) interval offsets or None, and log Jacobians.

        A log Jacobian converts a row's log likelihood on the standard scale to the target's units.
        """
        if self.transform is None and censored is None:
            values = self.family.standardize(y, self.location, self.scale)
            return values, None, np.full(len(y), -np.log(self.scale))
        intervals = self.to_intervals(y, censored)
        latent = y
        if self.transform is not None:
            latent = self.transform.warp.forward(y)[0]
            self._widen_rounded_values(intervals, y, self.transform)
        # A value outside the bounds is the whole line, and moves no weight.
        latent = np.where(
            (intervals[0] == -np.inf) & (intervals[1] == np.inf), self.location, latent
        )
        values, lows, highs = self.family.standardize(
            np.vstack([latent, intervals[:2]]), self.location, self.scale
        )
        is_point = lows == highs
        offsets = None if is_point.all() else np.array([lows - values, highs - values]) * ~is_point
        return values, offsets, intervals[2] - is_point * np.log(self.scale)

    def _widen_rounded_values(self, intervals: Array, y: Array, transform: ColumnTransform) -> None:
        """Use the cell of a rounded value where the transform makes it much wider than most."""
        step = transform.schema.resolution
        if not step or transform.schema.is_discrete:
            return
        lows, highs = transform.to_upper_ends(np.array([y - step / 2, y + step / 2]))
        min_width = max(defaults.WIDE_CELL_RATIO * self.resolution, defaults.MIN_WIDE_CELL)
        is_wide = (intervals[0] == intervals[1]) & (highs > lows + min_width * self.scale)
        intervals[:2, is_wide] = lows[is_wide], highs[is_wide]
        intervals[2, is_wide] = -np.log(step)


@dataclass(frozen=True)
class Targets(PickleFieldsMixin):
    """All the targets, and the broad background kernels that take what the network cannot."""

    columns: tuple[Target, ...]
    background_weights: Array
    # Each kernel's scale, relative to that of a kernel that is nearly flat over the support.
    background_widths: Array

    def __len__(self) -> int:
        return len(self.columns)

    @cached_property
    def is_transformed(self) -> bool:
        return any(target.transform is not None for target in self.columns)

    def to_intervals(self, y: Array, censored: Array | None) -> tuple[Array, Array, Array]:
        """Return the (n, c) latent low and high ends of (n, c) `y`, and the (n,) log factors."""
        if len(self.columns) == 1:
            flags = None if censored is None else censored[:, 0]
            intervals = self.columns[0].to_intervals(y[:, 0], flags)
            return intervals[:1].T, intervals[1:2].T, intervals[2]
        triples = zip(self.columns, y.T, self._split_flags(censored), strict=True)
        stacked = np.array(
            [target.to_intervals(values, flags) for target, values, flags in triples]
        )
        return stacked[:, 0].T, stacked[:, 1].T, stacked[:, 2].sum(axis=0)

    def split_censored(self, y: Array) -> tuple[Array, Array | None]:
        """Separate a training batch's `y` from the censoring flags that may follow its columns."""
        return y[:, : len(self)], y[:, len(self) :] if y.shape[1] > len(self) else None

    def standardize(self, y: Array) -> Observations:
        """Convert the `y` of a training batch."""
        values, offsets, _ = zip(*self._standardize_columns(y), strict=True)
        if all(column is None for column in offsets):
            return Observations(np.array(values), None)
        zeros = np.zeros((2, len(y)))
        return Observations(
            np.array(values), np.array([zeros if column is None else column for column in offsets])
        )

    def compute_log_jacobians(self, y: Array) -> Array:
        """Return each row's log likelihood in the targets' units, less the standardized one."""
        return np.sum([jacobians for _, _, jacobians in self._standardize_columns(y)], axis=0)

    def _standardize_columns(self, y: Array) -> list[tuple[Array, Array | None, Array]]:
        y, censored = self.split_censored(y)
        triples = zip(self.columns, y.T, self._split_flags(censored), strict=True)
        return [target.standardize(values, flags) for target, values, flags in triples]

    def _split_flags(self, censored: Array | None) -> Iterable[Array | None]:
        if censored is None:
            return [None] * len(self)
        return [flags if flags.any() else None for flags in censored.T]

    def get_background_kernels(self) -> tuple[Array, Array]:
        """Return the standardized (c, B) means and scales of the B background kernels."""
        widths = self.background_widths
        midpoints = [(target.knots[0] + target.knots[-1]) / 2 for target in self.columns]
        means = [np.full(len(widths), midpoint) for midpoint in midpoints]
        scales = [target.family.get_broad_scale(target.span) * widths for target in self.columns]
        return np.array(means), np.array(scales)

    def compute_log_background_kernels(self, observations: Observations) -> Array:
        """Return the (B, n) log likelihoods of the background kernels, without their weights."""
        means, scales = self.get_background_kernels()
        log_terms = np.zeros((means.shape[1], 1))
        for j, target in enumerate(self.columns):
            log_kernels = target.family.compute_log_kernels(
                *observations.get_column(j), means[j], scales[j]
            )
            log_terms = log_terms + np.maximum(log_kernels, defaults.MIN_BACKGROUND_LOG_DENSITY)
        return log_terms

    def compute_log_background(self, observations: Observations) -> Array:
        """Return the log of the weighted sum of the background kernels' likelihoods."""
        log_weights = np.log(np.maximum(self.background_weights, defaults.MIN_BACKGROUND_WEIGHT))
        log_kernels = self.compute_log_background_kernels(observations)
        return np.asarray(np.logaddexp.reduce(log_weights[:, None] + log_kernels, axis=0))

    def find_cluster_members(self, values: Array) -> Mask:
        """Return which of (c, n) standardized rows are nearer to a distant cluster than to 0."""
        is_member = np.zeros(values.shape[1], bool)
        for target, column in zip(self.columns, values, strict=True):
            for center in target.cluster_centers:
                in_support = (column >= target.knots[0]) & (column <= target.knots[-1])
                is_member |= in_support & (np.abs(column - center) < np.abs(column))
        return is_member
