"""Conditional distributions that follow the trend beyond the training data.

The copula alone reverts to the target's margin there. The networks' `Extrapolation` is measured on
the model's own samples instead, and applied on the scale of the data.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from mdnreg._gmcm import defaults
from mdnreg._gmcm.model import JointModel
from mdnreg._margins.margin import get_period
from mdnreg._mdn.extrapolation import LIMIT, UNIT, Extrapolation
from mdnreg._mdn.extrapolation_fitting import OUTWARD, fit_extrapolation
from mdnreg._mdn.range_bounds import find_range_bounds
from mdnreg._utils.arrays import as_float_array
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array
from mdnreg.distributions import Mixture, Warped
from mdnreg.distributions._rescaled import RescaledWarped

# The lower quantile, the median and the upper quantile that stand for a distribution.
LEVELS = ndtr(defaults.EXTRAPOLATION_NORMAL_SCORE * np.array([-1, 0, 1]))


@dataclass(frozen=True)
class ConditionalPredictor(PickleFieldsMixin):
    """Extrapolates `model` beyond the (2, d) `ranges` of the training data, unless that is None."""

    model: JointModel
    ranges: Array | None
    effective_sample_size: float

    @cached_property
    def _extrapolations(self) -> dict[int, Extrapolation | None]:
        """Each target's extrapolation, from its first use on."""
        return {}

    def predict_distribution(self, X: Array, target: int, n_threads: int | None) -> Warped:
        if target not in self._extrapolations:
            self._extrapolations[target] = self._fit_extrapolation(target)
        if (extrapolation := self._extrapolations[target]) is None:
            return self.model.compute_conditional(X, target, n_threads)
        X = as_float_array("X", X)
        projected, (shifts,), (variances,) = extrapolation.project_rows(X)
        if len(rows := np.flatnonzero(variances)):
            steps, extra_shifts = _compute_inward_steps(extrapolation, X[rows])
            projected[rows[:, None], extrapolation.columns] += steps
            shifts[rows] += extra_shifts
        distribution = self.model.compute_conditional(projected, target, n_threads)
        if not len(rows):
            return distribution
        schema = distribution._transform.schema
        is_range_bound, bounds = find_range_bounds(schema), np.array([schema.low, schema.high])
        has_density = not (schema.is_discrete or len(schema.point_masses))
        if has_density and (is_range_bound.any() or schema.is_unconstrained):
            fixed_bounds = np.where(is_range_bound, [-np.inf, np.inf], bounds)
            return _rescale_values(distribution, shifts, variances, fixed_bounds)
        return _rescale_kernels(distribution, shifts, variances)

    def _fit_extrapolation(self, target: int) -> Extrapolation | None:
        is_circular = [get_period(margin) is not None for margin in self.model.margins]
        if self.ranges is None or is_circular[target]:
            return None

        def predict_moments(_: Array, probes: Array) -> tuple[Array, Array]:
            distribution = self.model.compute_conditional(probes, target, 1)
            # A probe of correlated columns leaves the data, where the margin's tail is arbitrary.
            low, median, high = np.clip(_compute_quantiles(distribution)[1], *target_limits)
            deviations = (high - low) / (2 * defaults.EXTRAPOLATION_NORMAL_SCORE)
            return median[None], np.maximum(deviations, min_deviation)[None] ** 2

        sample = self.model.sample(defaults.EXTRAPOLATION_SAMPLE_ROWS, np.random.default_rng(0), 1)
        sample = np.where(is_circular, sample, np.clip(sample, *self.ranges))
        span = float(np.ptp(self.ranges[:, target]))
        if not 1 / defaults.MAX_EXTRAPOLATED_SPAN < span < defaults.MAX_EXTRAPOLATED_SPAN:
            return None
        target_limits = self.ranges[:, target] + OUTWARD * span
        min_deviation = defaults.MIN_DEVIATION_PER_SPAN * span
        columns = [j for j in range(sample.shape[1]) if j != target and not is_circular[j]]
        inner_ranges = self.ranges + defaults.EDGE_INSET * (np.median(sample, axis=0) - self.ranges)
        extrapolation = fit_extrapolation(
            sample, columns, predict_moments, [None], self.effective_sample_size, inner_ranges
        )
        if extrapolation is None:
            return None
        edges = extrapolation.edges.copy()
        edges[: len(columns), :, LIMIT] = self.ranges[:, columns].T
        return replace(extrapolation, edges=edges)


def _compute_inward_steps(extrapolation: Extrapolation, X: Array) -> tuple[Array, Array]:
    """Return (n, m) steps from the edges that rows have passed, and the shifts that undo them.

    A margin's extreme value has an extreme normal score, at which the components are unreliable.
    Each step grows from 0 to EDGE_INSET units, so the prediction is continuous at the edge.
    """
    edges = extrapolation.edges[: len(extrapolation.columns)]
    with np.errstate(over="ignore"):
        excesses = OUTWARD * (X[:, extrapolation.columns, None] - edges[..., LIMIT])
        distances = np.fmax(excesses, 0) / edges[..., UNIT]
        depths = np.minimum(defaults.EDGE_INSET_RATE * distances, defaults.EDGE_INSET)
    slopes = extrapolation.continuations[: len(edges), :, 0, 0]
    return (depths * edges[..., UNIT]) @ -OUTWARD, (depths * slopes).sum(axis=(1, 2))


def _compute_quantiles(distribution: Warped) -> tuple[Array, Array]:
    """Return the (3, n) latent quantiles at LEVELS, and their values before any rounding."""
    latent = distribution._base.icdf(LEVELS, outer=True).T
    return latent, distribution._warp.inverse(latent)


def move_within_bounds(values: Array, moves: Array, bounds: Array) -> Array:
    """Return values + moves, except that a bound is approached exponentially."""
    gaps = np.where(moves < 0, values - bounds[0], bounds[1] - values)
    with np.errstate(all="ignore"):
        limited = np.where(gaps > 0, -gaps * np.expm1(-np.abs(moves) / gaps), 0)
    limited_moves = np.copysign(limited, moves)
    return values + np.where(np.isfinite(gaps), limited_moves, moves)


def _rescale_values(distribution: Warped, shifts: Array, variances: Array, bounds: Array) -> Warped:
    """Shift and stretch each row about its median, no further than `bounds` allow."""
    rows = np.flatnonzero(variances)
    outside = distribution[rows]
    low, median, high = _compute_quantiles(outside)[1]
    new_median = move_within_bounds(median, shifts[rows], bounds)
    widths = 2 * defaults.EXTRAPOLATION_NORMAL_SCORE * np.sqrt(variances[rows])
    stretches = np.hypot(1, widths / np.maximum(high - low, widths / defaults.MAX_STRETCH))
    for bound, find_quantile in zip(bounds, (outside.icdf, outside.iccdf), strict=True):
        if np.isfinite(bound):
            extremes = find_quantile(defaults.MAX_OUT_OF_BOUNDS_PROBABILITY)
            with np.errstate(all="ignore"):
                stretches = np.fmin(stretches, np.abs((new_median - bound) / (median - extremes)))
    offsets, factors = np.zeros(len(shifts)), np.ones(len(shifts))
    factors[rows] = np.maximum(stretches, 1 / defaults.MAX_STRETCH)
    offsets[rows] = new_median - factors[rows] * median
    return RescaledWarped(distribution, offsets, factors)


def _rescale_kernels(distribution: Warped, shifts: Array, variances: Array) -> Warped:
    """Map each row's latent kernels affinely, so that its quantiles move as required.

    The median is exact. The latent tails are heavy, so the side that needs less stretch sets it.
    """
    rows, base = np.flatnonzero(variances), distribution._base
    latent, values = _compute_quantiles(distribution[rows])
    radii = np.abs(values - values[1])
    widenings = np.hypot(radii, defaults.EXTRAPOLATION_NORMAL_SCORE * np.sqrt(variances[rows]))
    moves = shifts[rows] + np.array([[-1], [0], [1]]) * (widenings - radii)
    schema, forward = distribution._transform.schema, distribution._warp.forward
    bounds = np.array([schema.low - schema.step / 2, schema.high + schema.step / 2])
    limit = defaults.MAX_EXTRAPOLATED_LATENT
    starts = np.clip(forward(values)[0], -limit, limit)
    ends = np.clip(forward(move_within_bounds(values, moves, bounds))[0], -limit, limit)
    moved = latent + (ends - starts)
    ratios = np.diff(moved, axis=0) / np.diff(latent, axis=0)
    stretches = np.maximum(ratios.min(axis=0), defaults.MIN_STRETCH)[:, None]
    means, scales = np.array(base.means, order="F"), np.array(base.scales, order="F")
    means[rows] = moved[1, :, None] + stretches * (means[rows] - latent[1, :, None])
    scales[rows] *= stretches
    mixture = Mixture._from_validated(base._weights, means, scales, n_threads=base.n_threads)
    return Warped(mixture, distribution._transform)
