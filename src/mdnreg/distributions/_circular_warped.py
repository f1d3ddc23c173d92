"""A `Warped` distribution of an angle, whose latent line maps to one period from a cut."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._core import mixture1d as core
from mdnreg._utils.parallel import split_rows
from mdnreg._utils.types import Array
from mdnreg.distributions import _checks as checks
from mdnreg.distributions._base import VariancePart
from mdnreg.distributions._defaults import MIN_MODE_DIP, MIN_MODE_MASS
from mdnreg.distributions._domain import Circle, unwrap_angles
from mdnreg.distributions._mixture import SEARCH_COST, Mixture
from mdnreg.distributions._results import Interval, Modes
from mdnreg.distributions._transform import Transform
from mdnreg.distributions._warped import MAX_BASE_VALUE, Warped

# `to_mixture` gives a kernel to each cell between these probabilities. The cells shrink to 4e-5 in
# the tails.
CELL_EDGES = np.sin(np.linspace(0, np.pi / 2, 257)) ** 2
# Kernels whose scale is this fraction of their spacing sum to a density with a ripple of 0.2%.
KERNEL_SCALE_FRACTION = 0.6
# The scale of a kernel within a point mass, in periods.
MIN_KERNEL_TURNS = 1e-7
# A copula's conditional density has a notch within this many periods of the cut, where the latent
# values are extreme. `modes` smooths a row on that scale, but by at most this many of its standard
# deviations, if it has more than this probability there.
CUT_RADIUS_TURNS = 1 / 48
MAX_SMOOTHING_DEVIATIONS = 0.3
MIN_CUT_PROBABILITY = 1e-3
# The kernels of this many rows take a few MB.
BLOCK_ROWS = 1024


def create_warped(base: Mixture, transform: Transform) -> Warped:
    """Return the distribution of `base` under `transform`, which may be that of an angle."""
    return (CircularWarped if transform.schema.period else Warped)(base, transform)


class CircularWarped(Warped):
    """The methods have the meanings that they have for a `Mixture` with a period.

    Densities, tails, quantiles and samples are exact. Moments, modes, the CRPS and products are
    those of a mixture of circular normal kernels at 256 quantiles.
    """

    def __repr__(self) -> str:
        return f"<Warped: {len(self)} rows, period {self.period:g}>"

    @property
    def period(self) -> float:
        """The period of the angle."""
        return self._transform.schema.period or 0.0

    @property
    def scales(self) -> Array:
        """Half the arc between the images of each latent mean +- scale: shape (n, K)."""
        means, scales = self._base._means, self._base._scales
        lows, highs = map(self._warp.inverse, (means - scales, means + scales))
        return self._base._broadcast_rows(np.maximum((highs - lows) / 2, checks.MIN_SCALE))

    def pmf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        angles = checks.as_finite_array("y", y)
        return super().pmf(unwrap_angles(angles, self._cut, self.period), outer=outer)

    def cdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        with np.errstate(under="ignore"):
            return np.exp(self.logcdf(y, outer=outer))

    def ccdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        with np.errstate(under="ignore"):
            return np.exp(self.logccdf(y, outer=outer))

    def logcdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        origins, ends, is_past_cut = self._locate_angles(y)
        return self._compute_log_arc_probability(origins, ends, is_past_cut, outer)

    def logccdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        origins, ends, is_past_cut = self._locate_angles(y)
        return self._compute_log_arc_probability(ends, origins, ~is_past_cut, outer)

    def icdf(self, u: ArrayLike, *, outer: bool = False) -> Array:
        return self._compute_quantiles(checks.as_probabilities("u", u), outer)

    def iccdf(self, u: ArrayLike, *, outer: bool = False) -> Array:
        return self._compute_quantiles(1 - checks.as_probabilities("u", u), outer)

    def support(self) -> Interval:
        return Interval(np.zeros(len(self)), np.full(len(self), self.period))

    def tail_mean(self, u: ArrayLike, *, outer: bool = False) -> Array:
        return self[:0].to_mixture().tail_mean(u, outer=outer)

    def mean(self) -> Array:
        return self._map_blocks(Mixture.mean)

    def variance(self, part: VariancePart = "total") -> Array:
        return self._map_blocks(lambda mixture: mixture.variance(part))

    def standard_deviation(self) -> Array:
        return self._map_blocks(Mixture.standard_deviation)

    def median(self) -> Array:
        return self._find_angles(self._compute_antipode_levels() + 0.5)

    def interval(self, coverage: ArrayLike) -> Interval:
        levels = checks.as_probabilities("coverage", coverage)
        # An interval of one full period would wrap to zero length.
        tails = np.maximum((1 - self._base._pair_with_rows("coverage", levels)[0][:, 0]) / 2, 1e-12)
        origins = self._compute_antipode_levels()
        return Interval(self._find_angles(origins + tails), self._find_angles(origins - tails))

    def crps(self, y: ArrayLike, *, outer: bool = False) -> Array:
        return self.to_mixture().crps(y, outer=outer)

    def modes(self, min_mass: float = MIN_MODE_MASS, *, min_dip: float = MIN_MODE_DIP) -> Modes:
        mixture, radius = self.to_mixture(), CUT_RADIUS_TURNS * self.period
        if self._base._weights.shape[1] > 1:
            near_cut = self._base.cdf(self._to_upper_ends(self._cut + radius))
            near_cut += self._base.ccdf(self._to_upper_ends(self._cut - radius))
            widths = np.minimum(radius, MAX_SMOOTHING_DEVIATIONS * mixture.standard_deviation())
            scales = np.hypot(mixture.scales, (widths * (near_cut > MIN_CUT_PROBABILITY))[:, None])
            mixture = Mixture(
                mixture.weights, mixture.means, scales, period=self.period, n_threads=self.n_threads
            )
        return mixture.modes(min_mass, min_dip=min_dip)

    def hdr(self, coverage: ArrayLike) -> Array:
        intervals = super().hdr(coverage)
        rows, last = np.arange(len(intervals)), (~np.isnan(intervals[:, :, 0])).sum(axis=1) - 1
        # Join the first and the last interval if they meet at the cut.
        gaps = (intervals[:, 0, 0] - intervals[rows, last, 1]) / self.period
        rows = rows[(last > 0) & (np.abs(gaps - np.rint(gaps)) < MIN_KERNEL_TURNS)]
        intervals[rows, 0, 0] = intervals[rows, last[rows], 0]
        intervals[rows, last[rows]] = np.nan
        intervals = np.take_along_axis(intervals, np.argsort(intervals[:, :, :1], axis=1), axis=1)
        return intervals[:, : (~np.isnan(intervals[:, :, 0])).sum(axis=1).max(initial=1)]

    def to_mixture(self) -> Mixture:
        """Approximate each row by circular normal kernels at its quantiles."""
        levels = (CELL_EDGES[:-1] + CELL_EDGES[1:]) / 2
        means = self._warp.inverse(self._base.icdf(levels, outer=True))
        spacings = np.diff(means, prepend=-np.inf, append=np.inf)
        # The smaller spacing keeps a kernel out of the gap between two clusters.
        scales = KERNEL_SCALE_FRACTION * np.minimum(
            np.gradient(means, axis=1), 2 * np.minimum(spacings[:, :-1], spacings[:, 1:])
        )
        return Mixture._from_validated(
            np.diff(CELL_EDGES)[None],
            means % self.period,
            np.maximum(scales, MIN_KERNEL_TURNS * self.period),
            period=self.period,
            n_threads=self.n_threads,
        )

    @property
    def _cut(self) -> float:
        return float(self._warp.inverse(np.array([-np.inf]))[0])

    @property
    def _latent_origin(self) -> float:
        """The latent value of the angle 0, below any point mass there."""
        return float(self._to_intervals(np.zeros(1))[0][0])

    def _map_blocks(self, summarize: Callable[[Mixture], Array]) -> Array:
        parts = split_rows(len(self), BLOCK_ROWS) if len(self) else [slice(0)]
        return np.concatenate([summarize(self[rows].to_mixture()) for rows in parts])

    def _locate_angles(self, y: ArrayLike) -> tuple[Array, Array, Any]:
        """Return the latent values of 0 and of y, and whether the arc between them has the cut."""
        angles = Circle(self.period).wrap_cdf_inputs(checks.as_finite_array("y", y))
        origins = np.full(angles.shape, self._latent_origin)
        ends = np.where(angles == self.period, origins, self._to_upper_ends(angles))
        return origins, ends, angles >= self._cut

    def _compute_log_arc_probability(
        self, starts: Array, ends: Array, contains_cut: Any, outer: bool
    ) -> Array:
        """Return the log probability of the arcs from the latent `starts` to `ends`."""

        def compute_log_probability(lows: Array, highs: Array) -> Array:
            result = self._base._evaluate_at(
                core.evaluate_intervals, "y", lows, outer, SEARCH_COST, highs=np.fmax(lows, highs)
            )
            return np.where(checks.align_with_result(lows < highs), result, -np.inf)

        first = compute_log_probability(starts, np.where(contains_cut, MAX_BASE_VALUE, ends))
        second = compute_log_probability(np.where(contains_cut, -MAX_BASE_VALUE, ends), ends)
        return np.minimum(np.logaddexp(first, second), 0.0)

    def _compute_quantiles(self, levels: Array, outer: bool) -> Array:
        """Return the angles that have the probabilities `levels` between 0 and them."""
        shape = self._base._get_result_shape("u", levels, outer)
        levels = levels.reshape(-1, 1, 1) if outer else checks.align_with_result(levels)
        shifted = levels + self._base.cdf(self._latent_origin)
        angles = self._find_angles(shifted)
        # Rounding can move the quantile of a level near 0 or 1 across the origin.
        is_past_cut, last_angle = shifted >= 1, np.nextafter(self.period, 0)
        is_near_origin = np.abs(levels - np.rint(levels)) < 1e-6
        is_across = is_near_origin & (is_past_cut != (angles >= self._cut))
        angles = np.where(is_across, np.rint(levels) * last_angle, angles)
        angles = np.where(levels == 0, 0.0, angles)
        return angles[:, 0].T.reshape(shape) if outer else angles

    def _compute_antipode_levels(self) -> Array:
        """Return the probability from the cut to the angle opposite each row's mean direction."""
        return self._base.cdf(self._to_upper_ends(self.mean() + self.period / 2))

    def _find_angles(self, levels: Array) -> Array:
        """Return the angles that have the probabilities `levels`, modulo 1, from the cut."""
        return self._transform.inverse(self._base.icdf(levels % 1))
