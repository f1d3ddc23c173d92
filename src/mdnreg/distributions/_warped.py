"""Mixtures under a monotone transform, which may have bounds, point masses or discrete values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._core import mixture1d as core
from mdnreg._utils.checks import check_choice
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import map_row_blocks, split_rows
from mdnreg._utils.types import Array, Mask, Seed
from mdnreg.distributions import _checks as checks
from mdnreg.distributions import _quadrature as quadrature
from mdnreg.distributions._base import (
    EXTREME_MOMENT_UNIT,
    VARIANCE_PARTS,
    VariancePart,
    select_rows,
    sort_univariate_modes,
)
from mdnreg.distributions._defaults import MAX_PRODUCT_KERNELS, MIN_MODE_DIP, MIN_MODE_MASS
from mdnreg.distributions._mixture import SEARCH_COST, Mixture
from mdnreg.distributions._pieces import get_latent_pieces
from mdnreg.distributions._quadrature import Resolution
from mdnreg.distributions._results import Interval, Modes
from mdnreg.distributions._schema import LATTICE_TOLERANCE
from mdnreg.distributions._tail_mean import compute_tail_mean
from mdnreg.distributions._transform import SmoothTransform, Transform
from mdnreg.distributions._warp import Warp, check_log_derivatives
from mdnreg.distributions._warped_base import BaseWarped
lazy from mdnreg.distributions._product import multiply_distributions

# This replaces an infinite argument of the base distribution. Its square is still finite.
MAX_BASE_VALUE = 1e150
# A latent quantile this close above the edge of a discrete value's interval is on that edge, up to
# rounding, so `icdf(cdf(k))` is k.
LATENT_EDGE_TOLERANCE = 1e-10
# By Stein's lemma, the mean derivative of a transform g under a kernel is E[z g(mean + z scale)] /
# scale. The midpoint rule on these z is symmetric, and normalized to be exact for a linear g.
SLOPE_NODES = np.arange(0.25, 4, 0.5)
SLOPE_WEIGHTS = SLOPE_NODES * np.exp(-0.5 * SLOPE_NODES**2)
SLOPE_WEIGHTS /= 2 * SLOPE_WEIGHTS @ SLOPE_NODES
# The rounded mode of a discrete column's density is within this many steps of that of its pmf.
MODE_SEARCH_STEPS = 2
# Transforming or scoring this many values takes at most tens of milliseconds, and a few MB.
VALUES_PER_BLOCK = 2**17
# Each block rebuilds a row's quadrature nodes, which costs as much as scoring hundreds of values.
MIN_SCORED_VALUES = 1024
# Between this and its reciprocal, no term that matters to a variance underflows or overflows.
MIN_ACCURATE_VARIANCE = 1e-280


class Warped(BaseWarped[Mixture]):
    """One distribution for each row: that of a `Mixture` mapped through a monotone transform.

    The MDNs return it for a transformed target, as do `GMCM.conditional` and `DiffusionKDE`. It may
    have bounds, point masses or discrete values. The methods and their shapes are those of
    `Mixture`. Densities, tails, quantiles and samples are exact, and the other methods use
    quadrature. Users do not need to call the constructor.

    Examples
    --------
    >>> from mdnreg import DiffusionKDE
    >>> dist = DiffusionKDE().fit(np.linspace(0, 2, 500)).distribution_
    >>> dist.median().round(2)
    array([1.])
    """

    def __init__(self, base: Mixture, transform: Transform) -> None:
        # Other modules of the package read both attributes.
        self._base, self._transform = base, transform

    @classmethod
    def of_margin(cls, margin: Warp | Transform) -> Self:
        """Return the distribution whose latent values under `margin` are standard normal."""
        transform: Any = margin if hasattr(margin, "schema") else SmoothTransform(margin)
        return cls(Mixture._from_validated(np.ones(1), np.zeros(1), np.ones(1)), transform)

    def __repr__(self) -> str:
        return f"<Warped: {len(self)} rows>"

    @property
    def period(self) -> float | None:
        """The period of a circular column, or None for one on the line."""
        return None

    @property
    def means(self) -> Array:
        """Each kernel's latent mean in the target's units, which is its median: shape (n, K)."""
        return self._base._broadcast_rows(self._transform.inverse(self._base._means))

    @property
    def scales(self) -> Array:
        """Half the distance between the images of each latent mean +- scale: shape (n, K).

        It is positive, but tiny for a kernel that lies within one point mass or discrete value.
        """
        means, scales = self._base._means, self._base._scales
        lows, highs = map(self._transform.inverse, (means - scales, means + scales))
        return self._base._broadcast_rows(np.maximum(highs / 2 - lows / 2, checks.MIN_SCALE))

    def pdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The probability of a point mass or a discrete value, and the density at any other y."""
        with np.errstate(under="ignore"):
            return np.exp(log_density := self.logpdf(y, outer=outer), out=log_density)

    def logpdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The log of `pdf`."""
        lows, highs, log_factors = self._to_intervals(checks.as_finite_array("y", y))
        if lows is highs or (lows == highs).all():
            result = self._base.logpdf(lows, outer=outer)
        else:
            result = self._base._evaluate_at(
                core.evaluate_intervals, "y", lows, outer, SEARCH_COST, highs=highs
            )
        result += checks.align_with_result(log_factors)
        return result

    def pmf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The probability of exactly y: 0 unless y is a point mass or a discrete value."""
        values, schema = checks.as_finite_array("y", y), self._transform.schema
        if schema.is_discrete:
            steps = (np.clip(values, schema.low, schema.high) - schema.offset) / schema.step
            nearest = schema.offset + np.rint(steps) * schema.step
            has_mass = np.abs(values - nearest) <= LATTICE_TOLERANCE * schema.step
        else:
            has_mass = np.isin(values, schema.point_masses)
        if not has_mass.any():
            return np.zeros(self._base._get_result_shape("y", values, outer))
        return _fill_unless(has_mass, self.pdf(values, outer=outer), 0.0)

    def cdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The probability at or below y."""
        return self._base.cdf(self._to_upper_ends(y), outer=outer)

    def ccdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The probability above y, accurate where ``1 - cdf(y)`` would round to 0."""
        return self._base.ccdf(self._to_upper_ends(y), outer=outer)

    def logcdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The log of `cdf`, accurate in both tails."""
        points = self._to_upper_ends(y)
        return _fill_unless(
            points > -MAX_BASE_VALUE, self._base.logcdf(points, outer=outer), -np.inf
        )

    def logccdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The log of `ccdf`, accurate in both tails."""
        points = self._to_upper_ends(y)
        return _fill_unless(
            points < MAX_BASE_VALUE, self._base.logccdf(points, outer=outer), -np.inf
        )

    def icdf(self, u: ArrayLike, *, outer: bool = False) -> Array:
        """The quantile: the smallest value whose `cdf` is at least u."""
        return self._map_quantiles(self._base.icdf(u, outer=outer))

    def iccdf(self, u: ArrayLike, *, outer: bool = False) -> Array:
        """The smallest value whose `ccdf` is at most u."""
        return self._map_quantiles(self._base.iccdf(u, outer=outer))

    def median(self) -> Array:
        """The median of each row."""
        return self._map_quantiles(self._base.median())

    def interval(self, coverage: ArrayLike) -> Interval:
        """The interval about the median that leaves at most (1 - coverage) / 2 on each side."""
        return Interval(*map(self._map_quantiles, self._base.interval(coverage)))

    def support(self) -> Interval:
        """The minimum and the maximum of each row, which may be infinite."""
        low, high = self._transform.inverse(np.array([-np.inf, np.inf]))
        return Interval(np.full(len(self), low), np.full(len(self), high))

    def sample(self, shape: int | Sequence[int] = (), *, rng: Seed = None) -> Array:
        """Random draws from every row, of shape ``shape + (n,)``."""
        return self._invert_in_place(self._base.sample(shape, rng=rng))

    def responsibilities(self, y: ArrayLike) -> Array:
        """The probability that each kernel produced y, of shape (n, K)."""
        base = self._base
        column, n_rows = base._pair_with_rows("y", checks.as_finite_array("y", y))
        lows, highs = self._transform.to_intervals(column[:, 0])[:2, :, None]
        arguments = base._get_arguments() | {"y": lows, "highs": highs}
        function = partial(core.evaluate_intervals, writes_responsibilities=True)
        out = np.empty((n_rows, base._weights.shape[1]), order="F")
        return base._run_blocks(function, arguments, out, SEARCH_COST)

    def multiply(
        self, other: Mixture | Warped, *, max_kernels: int = MAX_PRODUCT_KERNELS
    ) -> Warped:
        """The normalized product of `pdf` and that of `other`. See `Mixture.multiply`.

        The product keeps the bounds, point masses and discrete values. It is a new latent mixture,
        which misplaces about 1e-4 of the probability or less.
        """
        return multiply_distributions(self, other, max_kernels)

    def mean(self) -> Array:
        """The mean of each row."""
        out = np.empty(len(self))
        self._map_panels(
            lambda panels, rows: core.compute_panel_means(panels, out[rows]),
            quadrature.MEAN_RESOLUTION,
        )
        return out

    def variance(self, part: VariancePart = "total") -> Array:
        """The variance of each row.

        Parameters
        ----------
        part : {"total", "noise", "model"}
            "model" is the weighted mean of the kernels' model variances, each multiplied by the
            square of the transform's mean slope under that kernel, and at most the total. "noise"
            is the remainder.
        """
        check_choice("part", part, VARIANCE_PARTS)
        model_variances = self._base._model_variances
        if part == "model" and model_variances is None:
            return np.zeros(len(self))
        scaled_variances, units = self._compute_scaled_variances()
        with np.errstate(over="ignore", under="ignore"):
            total = scaled_variances * units * units
        if part == "total" or model_variances is None:
            return total
        model_variance = np.minimum(self._map_model_variances(model_variances), total)
        return model_variance if part == "model" else total - model_variance

    def standard_deviation(self) -> Array:
        """The square root of `variance`, also where that overflows or underflows."""
        scaled_variances, units = self._compute_scaled_variances()
        return np.sqrt(scaled_variances) * units

    def tail_mean(self, u: ArrayLike, *, outer: bool = False) -> Array:
        """The mean of the quantiles above u, which is also called the expected shortfall.

        A point mass at the quantile counts with the part of its probability that lies above u.
        """
        return compute_tail_mean(self, u, outer)

    def entropy(self) -> Array:
        """The mean of ``-logpdf``, in nats. For a discrete column it is the Shannon entropy."""
        return self._compute_moments(quadrature.ENTROPY_RESOLUTION)[2]

    def crps(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The continuous ranked probability score, in the units of y. Lower is better."""
        values = checks.as_finite_array("y", y)
        shape = self._base._get_result_shape("y", values, outer)
        if outer or not values.size:
            return self._integrate_excess(values.reshape(1, -1), is_crps=True).reshape(shape)
        columns = values.reshape(-1, len(self) if values.ndim else 1).T
        return self._integrate_excess(columns, is_crps=True).T.reshape(shape)

    def mode(self) -> Array:
        """The point of greatest density in each row, or the most probable discrete value.

        A point mass is the mode only if its probability exceeds that of the basin of the greatest
        density. A spike of negligible probability at a bound is never the mode.
        """
        out, is_bounded = (
            np.empty((len(self), 2)),
            self._get_bounded_ends(quadrature.MODE_RESOLUTION),
        )

        def fill_block(panels: core.Panels, rows: slice) -> None:
            core.find_panel_mode(panels, out[rows], is_bounded, MIN_MODE_DIP, MIN_MODE_MASS)

        self._map_panels(fill_block, quadrature.MODE_RESOLUTION)
        modes = self._transform.inverse(out[:, 0])
        if self._transform.schema.is_discrete and len(rows := np.flatnonzero(out[:, 1])):
            modes[rows] = self[rows]._maximize_pmf(modes[rows])
        return modes

    def modes(self, min_mass: float = MIN_MODE_MASS, *, min_dip: float = MIN_MODE_DIP) -> Modes:
        """The location and the mass of every mode, by decreasing mass. See `Mixture.modes`.

        A point mass is an entry of its own, and does not split the basin around it. One with less
        than `min_mass` counts towards that basin. The modes of a discrete column are its pmf's.
        """
        thresholds = checks.check_merge_thresholds(min_mass, min_dip)
        is_bounded = self._get_bounded_ends(quadrature.PROFILE_RESOLUTION)
        pairs = self._collect_pairs(
            lambda panels, _: core.find_panel_modes(panels, is_bounded, **thresholds),
            len(self),
        )
        is_used = ~np.isnan(pairs[:, :, 0])
        pairs[is_used, 0] = self._transform.inverse(pairs[is_used, 0])
        return sort_univariate_modes(pairs)

    def hdr(self, coverage: ArrayLike) -> Array:
        """The closed intervals of the highest-density region. See `Mixture.hdr`.

        Point masses are considered by decreasing probability. One joins the region, as an interval
        of zero length, if its probability exceeds the continuous probability that would otherwise
        remain outside. A discrete column takes its most probable values. The region holds more than
        `coverage` only where a point mass or a discrete value cannot be divided.
        """
        levels = checks.as_probabilities("coverage", coverage, strict=True)
        column, n_rows = self._base._pair_with_rows("coverage", levels)
        is_bounded = self._get_bounded_ends(quadrature.PROFILE_RESOLUTION)

        def find_regions(panels: core.Panels, rows: slice) -> Array:
            return core.find_panel_regions(panels, is_bounded, select_rows(column, rows))

        intervals = self._collect_pairs(find_regions, n_rows)
        is_used = ~np.isnan(intervals)
        intervals[is_used] = self._transform.inverse(intervals[is_used])
        return intervals

    @property
    def _warp(self) -> Warp:
        return self._transform.warp

    def _get_bounded_ends(self, resolution: Resolution) -> tuple[bool, bool]:
        return get_latent_pieces(self._transform, resolution.piece_width).is_bounded

    def _to_upper_ends(self, y: ArrayLike) -> Array:
        """Validate y, and return the finite latent t for which P(T <= t) = P(Y <= y)."""
        latent = self._map_values(self._transform.to_upper_ends, checks.as_finite_array("y", y))
        return _clip_latent_values(latent)

    def _to_intervals(self, y: Array) -> tuple[Array, Array, Array]:
        """Return finite latent low and high ends, and log factors, each with the shape of y."""
        if isinstance(self._transform, SmoothTransform) and y.size <= VALUES_PER_BLOCK:
            latent, log_derivatives = self._transform.warp.forward(y)
            points = _clip_latent_values(latent)
            return points, points, check_log_derivatives(log_derivatives)
        intervals = self._map_values(self._transform.to_intervals, y.ravel()).reshape(3, *y.shape)
        lows, highs = _clip_latent_values(intervals[:2])
        return lows, highs, check_log_derivatives(intervals[2])

    def _map_values(self, function: Callable[[Array], Array], values: Array) -> Array:
        """Apply an element-wise `function`, whose result may have leading axes, block by block."""
        if values.size <= VALUES_PER_BLOCK:
            return function(values)
        flat = values.ravel()
        blocks = map_row_blocks(
            lambda block: function(flat[block]), len(flat), VALUES_PER_BLOCK, self.n_threads
        )
        return np.concatenate(blocks, axis=-1).reshape(*blocks[0].shape[:-1], *values.shape)

    def _map_quantiles(self, latent: Array) -> Array:
        if self._transform.schema.is_discrete:
            latent -= LATENT_EDGE_TOLERANCE
        return self._invert_in_place(latent)

    def _invert_in_place(self, latent: Array) -> Array:
        """Map `latent` to the target's units, without a second array if it is large."""
        if latent.size <= VALUES_PER_BLOCK:
            return self._transform.inverse(latent)
        values = latent.reshape(-1)

        def invert_block(block: slice) -> None:
            values[block] = self._transform.inverse(values[block])

        map_row_blocks(invert_block, len(values), VALUES_PER_BLOCK, self.n_threads)
        return values.reshape(latent.shape)

    def _map_panels(
        self, task: Callable[[core.Panels, slice], None], resolution: Resolution
    ) -> None:
        quadrature.map_panels(task, self._base, self._transform, resolution, len(self))

    def _compute_moments(self, resolution: Resolution) -> Array:
        """Return (3, n) means, variances and entropies. The last need log derivatives."""
        out = np.empty((3, len(self)))
        self._map_panels(
            lambda panels, rows: core.compute_panel_moments(panels, out.T[rows]), resolution
        )
        return out

    def _compute_scaled_variances(self) -> tuple[Array, Array]:
        """Return each row's variance divided by the square of a unit, and that unit."""
        variances, units = (
            self._compute_moments(quadrature.MOMENT_RESOLUTION)[1],
            np.ones(len(self)),
        )
        for unit, is_extreme in [
            (1 / EXTREME_MOMENT_UNIT, variances < MIN_ACCURATE_VARIANCE),
            (EXTREME_MOMENT_UNIT, ~(variances < 1 / MIN_ACCURATE_VARIANCE)),
        ]:
            if len(rows := np.flatnonzero(is_extreme)):
                resolution = replace(quadrature.MOMENT_RESOLUTION, unit=unit)
                scaled = self[rows]._compute_moments(resolution)[1]
                # A variance of 0 at a large value overflows in the small unit.
                is_finite = np.isfinite(scaled)
                variances[rows[is_finite]], units[rows[is_finite]] = scaled[is_finite], unit
        return variances, units

    def _compute_expected_excess(self, y: Array) -> Array:
        """Return E[max(Y - y, 0)] for finite y of shape (n, m). One row accepts any n."""
        columns = y.reshape(1, -1) if len(self) == 1 else y
        return self._integrate_excess(columns, is_crps=False).reshape(y.shape)

    def _integrate_excess(self, y: Array, is_crps: bool) -> Array:
        """Return the (n, m) expected excesses or CRPS, at y of shape (n, m) or (1, m)."""
        out, latent = np.empty((len(self), y.shape[1])), self._to_upper_ends(y)

        def fill_block(panels: core.Panels, rows: slice) -> None:
            n_rows = rows.stop - rows.start
            block_size = get_block_size(n_rows, VALUES_PER_BLOCK, min_rows=MIN_SCORED_VALUES)
            for block in split_rows(y.shape[1], block_size):
                values, ends = (select_rows(array, rows)[:, block] for array in (y, latent))
                core.compute_panel_excess(panels, out[rows, block], values, ends, is_crps)

        if out.size:
            self._map_panels(fill_block, quadrature.PARTIAL_MOMENT_RESOLUTION)
        return out

    def _map_model_variances(self, model_variances: Array) -> Array:
        """Return the weighted mean of the latent `model_variances`, in the target's units."""
        base, out = self._base, np.empty(len(self))

        def fill_block(rows: slice) -> None:
            weights, means, scales, variances = (
                select_rows(array, rows)
                for array in (base._weights, base._means, base._scales, model_variances)
            )
            inverse = self._transform.inverse
            with np.errstate(over="ignore", invalid="ignore"):
                slopes = sum(
                    weight / scales * (inverse(means + z * scales) - inverse(means - z * scales))
                    for z, weight in zip(SLOPE_NODES, SLOPE_WEIGHTS, strict=True)
                )
                # A kernel without model variance adds none, even if its slope has overflowed.
                out[rows] = np.nansum(weights * variances * slopes * slopes, axis=1)

        block_size = get_block_size(base._weights.shape[1], quadrature.KERNELS_PER_BLOCK)
        map_row_blocks(fill_block, len(self), block_size, base.n_threads)
        return out

    def _maximize_pmf(self, values: Array) -> Array:
        """Return each row's most probable discrete value near its entry of `values`."""
        schema = self._transform.schema
        offsets = np.arange(-MODE_SEARCH_STEPS, MODE_SEARCH_STEPS + 1)
        indices = np.rint((values - schema.offset) / schema.step)[:, None] + offsets
        candidates = np.clip(schema.offset + indices / (1 / schema.step), schema.low, schema.high)
        lows, highs, _ = self._to_intervals(candidates)
        arguments = self._base._get_arguments() | {"y": lows, "highs": highs}
        log_probabilities = self._base._run_blocks(
            core.evaluate_intervals, arguments, np.empty(lows.shape), SEARCH_COST * len(offsets)
        )
        return candidates[np.arange(len(self)), log_probabilities.argmax(axis=1)]

    def _collect_pairs(self, task: Callable[[core.Panels, slice], Array], n_rows: int) -> Array:
        """Return the pairs that `task` lists, as (n_rows, max_count, 2), padded with NaN.

        `task` returns a row of its block and a pair in each line, ordered by row.
        """
        blocks = quadrature.map_panels(
            lambda panels, rows: task(panels, rows) + np.array([rows.start, 0, 0]),
            self._base,
            self._transform,
            quadrature.PROFILE_RESOLUTION,
            n_rows,
        )
        triples = np.concatenate([np.empty((0, 3)), *blocks])
        rows = triples[:, 0].astype(np.intp)
        ranks = np.arange(len(rows)) - rows.searchsorted(rows)
        out = np.full((n_rows, ranks.max(initial=0) + 1, 2), np.nan)
        out[rows, ranks] = triples[:, 1:]
        return out


def _clip_latent_values(latent: Array) -> Array:
    # On a few values, `np.clip` takes several times as long.
    return np.asarray(np.minimum(np.maximum(latent, -MAX_BASE_VALUE), MAX_BASE_VALUE))


def _fill_unless(is_kept: Mask, result: Array, fill_value: float) -> Array:
    """Overwrite `result` where `is_kept`, which is shaped like a method's argument, is False."""
    np.copyto(result, fill_value, where=~checks.align_with_result(is_kept))
    return result
