"""Transforms from the scale of the data to normal scores and to latent variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from mdnreg._core import copula as core
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.prediction import MAX_ABS_NORMAL_SCORE
from mdnreg._margins import Margin
from mdnreg._margins.table import TableMargin, build_splines
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._schema import ColumnSchema
from mdnreg.distributions._warp import Warp, compute_margin_logpdf


class NormalScoreTransform:
    """Converts between (n, d) rows and (d, n) blocks of normal scores.

    All the columns that have a `TableMargin` are converted by one call into the core.
    """

    def __init__(self, margins: Sequence[Margin]) -> None:
        tables: dict[int, TableMargin] = {}
        self._transforms: dict[int, ColumnTransform] = {}
        self._warps: dict[int, Warp] = {}
        for j, margin in enumerate(margins):
            if isinstance(margin, TableMargin):
                tables[j] = margin
            elif isinstance(margin, ColumnTransform):
                self._transforms[j] = margin
            else:
                self._warps[j] = margin
        self._splines = build_splines(tables)

    def _fill_smooth_columns(self, rows: Array, z: Array, log_derivatives: Array | None) -> None:
        """Write z, and log(dz / dx) unless it is None, for the columns without a schema."""
        self._splines.forward(rows.T, z, log_derivatives)
        for j, warp in self._warps.items():
            z[j], log_derivative = warp.forward(np.ascontiguousarray(rows[:, j]))
            if log_derivatives is not None:
                log_derivatives[j] = log_derivative

    def to_normal_scores(self, rows: Array, outside_score: float = np.inf) -> Array:
        """Return a new block of normal scores. An interval is represented by its median.

        A value beyond a bound of a schema gets `outside_score`, with the sign of its side.
        """
        z = np.empty(rows.shape[::-1])
        self._fill_smooth_columns(rows, z, None)
        for j, transform in self._transforms.items():
            lows, highs, _ = transform.to_intervals(rows[:, j])
            z[j], is_interval = lows, lows < highs
            z[j, is_interval] = _compute_interval_medians(lows[is_interval], highs[is_interval])
            is_outside = _is_whole_line(lows, highs)
            signs = np.where(rows[is_outside, j] <= transform.schema.low, -1, 1)
            z[j, is_outside] = signs * outside_score
        return z

    def to_clipped_normal_scores(self, rows: Array, offsets: Array | None) -> Array:
        """Return normal scores clipped to MAX_ABS_NORMAL_SCORE, even outside the support.

        If `offsets` is given, subtract the marginal log densities from it in place. That requires
        that no margin is a `ColumnTransform`.
        """
        if offsets is None:
            z, log_derivatives = self.to_normal_scores(rows), None
        else:
            z, log_derivatives = np.empty(rows.shape[::-1]), np.empty(rows.shape[::-1])
            self._fill_smooth_columns(rows, z, log_derivatives)
        core.clip_normal_scores(z, MAX_ABS_NORMAL_SCORE, log_derivatives, offsets)
        return z

    def to_intervals(self, rows: Array) -> Array:
        """Return (3, d, n) low ends, high ends and log factors. See `Transform.to_intervals`."""
        out = np.empty((3, *rows.shape[::-1]))
        self._fill_smooth_columns(rows, out[0], out[2])
        out[1] = out[0]
        for j, transform in self._transforms.items():
            out[:, j] = transform.to_intervals(rows[:, j])
        return out

    def to_nearest_intervals(self, rows: Array) -> Array:
        """Return (2, d, n) low and high ends, also for values beyond a bound.

        Such a value stands for all those within the same distance of the bound on its inner side.
        It therefore says less about the other columns the further out it is.
        """
        out = self.to_intervals(rows)[:2]
        for j, transform in self._transforms.items():
            if (is_outside := _is_whole_line(out[0, j], out[1, j])).any():
                x, bounds = rows[is_outside, j], (transform.schema.low, transform.schema.high)
                nearest = np.clip(x, *bounds)
                with np.errstate(over="ignore"):
                    reflected = np.clip(nearest + (nearest - x), *bounds)
                lows, highs, _ = transform.to_intervals(reflected)
                out[0, j, is_outside] = np.where(x < nearest, -np.inf, lows)
                out[1, j, is_outside] = np.where(x < nearest, highs, np.inf)
        return out

    def to_upper_ends(self, rows: Array) -> Array:
        """Return the clipped normal scores of the right-continuous distribution functions."""
        z = np.empty(rows.shape[::-1])
        self._fill_smooth_columns(rows, z, None)
        for j, transform in self._transforms.items():
            z[j] = transform.to_upper_ends(rows[:, j])
        return np.clip(z, -MAX_ABS_NORMAL_SCORE, MAX_ABS_NORMAL_SCORE, out=z)

    def from_normal_scores(self, z: Array, rows: Array) -> None:
        """Write to `rows` the values whose normal scores are `z`."""
        self._splines.inverse(z, rows.T)
        for j, margin in (self._warps | self._transforms).items():
            rows[:, j] = margin.inverse(z[j])


def _is_whole_line(lows: Array, highs: Array) -> Mask:
    """Return which intervals belong to a value beyond a bound."""
    return (lows == -np.inf) & (highs == np.inf)


def _compute_interval_medians(lows: Array, highs: Array) -> Array:
    """Return the medians of a standard normal restricted to each interval."""
    signs = np.where(lows > -highs, -1.0, 1.0)
    log_tails = np.logaddexp(log_ndtr(signs * lows), log_ndtr(signs * highs)) - np.log(2)
    return signs * ndtri_exp(log_tails)


@dataclass(frozen=True)
class LatentWarp:
    """The warp from one column of the data, through normal scores, to its latent variable."""

    margin: Warp
    latent: LatentMixture
    column: int

    def forward(self, x: Array) -> tuple[Array, Array]:
        z, log_derivative = self.margin.forward(x)
        y, latent_log_density = self.latent.map_margin(self.column, z)
        return y, compute_margin_logpdf(z, log_derivative) - latent_log_density

    def inverse(self, y: Array) -> Array:
        return self.margin.inverse(self.latent.latent_to_scores(self.column, y))

    @cached_property
    def knots(self) -> Array:
        # The warp also bends around each kernel of the latent margin. A conditional distribution
        # may have no kernel near those points, so they are added here.
        mixture = self.latent.get_margin(self.column)
        points = mixture.means.T + mixture.scales.T * np.linspace(-5, 5, 41)
        return np.union1d(self.margin.knots, self.inverse(points))


@dataclass(frozen=True)
class LatentTransform:
    """The `Transform` from a column that has a schema, through normal scores, to its latent one."""

    margin: ColumnTransform
    latent: LatentMixture
    column: int

    @property
    def schema(self) -> ColumnSchema:
        return self.margin.schema

    @cached_property
    def warp(self) -> Warp:
        return LatentWarp(self.margin.warp, self.latent, self.column)

    @cached_property
    def point_mass_intervals(self) -> Array:
        intervals = self.margin.point_mass_intervals
        return np.vstack([intervals[:1], self.latent.scores_to_latent(self.column, intervals[1:])])

    def to_intervals(self, y: Array) -> Array:
        out = self.margin.to_intervals(y)
        is_point = out[0] == out[1]
        log_densities = compute_margin_logpdf(out[0, is_point], out[2, is_point])
        out[:2], latent_log_densities = self.latent.map_margin(self.column, out[:2])
        out[1, is_point] = out[0, is_point]
        out[2, is_point] = log_densities - latent_log_densities[0, is_point]
        return out

    def to_upper_ends(self, y: Array) -> Array:
        return self.latent.scores_to_latent(self.column, self.margin.to_upper_ends(y))

    def inverse(self, latent: Array) -> Array:
        return self.margin.inverse(self.latent.latent_to_scores(self.column, latent))


@dataclass(frozen=True)
class AffineWarp:
    """The warp y = (x - location) / scale to a latent variable of a `GaussianMixtureModel`."""

    location: float
    scale: float

    def forward(self, x: Array) -> tuple[Array, Array]:
        with np.errstate(over="ignore"):
            y = np.asarray((x - self.location) / self.scale)
        return y, np.where(np.isfinite(y), -np.log(self.scale), -np.abs(y))

    def inverse(self, y: Array) -> Array:
        with np.errstate(over="ignore"):
            return self.location + self.scale * y

    @property
    def knots(self) -> Array:
        return np.array([self.location])
