"""The margin of all rows of a column, from that of its observed rows and a model of the others.

The model describes the missing values on a working scale t, which increases with the value x. The
completed margin is F(x) = (1 - m) F_observed(x) + m G(t(x)), where m is the missing fraction and G
is the model's average conditional cdf over the rows that lack the column.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import exprel, log_ndtr, ndtri, ndtri_exp

from mdnreg._margins import defaults
from mdnreg._margins.table import TableMargin
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.types import Array
from mdnreg.distributions import Mixture
from mdnreg.distributions._schema import ColumnSchema


@dataclass(frozen=True)
class WorkingScale:
    """The values `t` and their `derivatives` at the knots of `table`, the observed margin.

    `n_observed` is the effective number of observed values.
    """

    schema: ColumnSchema
    table: TableMargin
    n_observed: float
    t: Array
    derivatives: Array

    @classmethod
    def from_margin(cls, margin: TableMargin | ColumnTransform, n_observed: float) -> Self:
        """Return the initial scale: the normal scores of the observed margin."""
        schema, table = ColumnSchema(), margin
        if isinstance(table, ColumnTransform):
            schema, table = table.schema, table.warp
        table = _add_tail_knots(table, schema)
        scale = cls(schema, table, n_observed, table.normal_scores, table.derivatives)
        return scale._extrapolate_tails()

    def map_scores(self, scores: Array) -> Array:
        """Map normal scores under the observed margin to t."""
        t = np.interp(scores, self.table.normal_scores, self.t)
        return np.where(np.abs(scores) < defaults.MAX_MISSING_SCORE, t, scores)

    def match_distribution(self, observed: Mixture) -> Self:
        """Return the scale on which the observed values have the distribution `observed`."""
        grid = defaults.WORKING_SCALE_GRID
        scores = _compute_normal_scores(observed, grid)
        t, slopes = _interpolate_monotone(self.table.normal_scores, scores, grid)
        return replace(self, t=t, derivatives=slopes * self.table.derivatives)._extrapolate_tails()

    def complete_margin(
        self, missing: Mixture, missing_fraction: float
    ) -> TableMargin | ColumnTransform:
        """Return the margin of all rows, if the missing values have the distribution `missing`."""
        table, grid, limit = self.table, defaults.WORKING_SCALE_GRID, defaults.MAX_MISSING_SCORE
        scores, slopes = _interpolate_monotone(self.t, grid, _compute_normal_scores(missing, grid))
        scores = np.array([table.normal_scores, np.clip(scores, -limit, limit)])
        log_weights = np.log([[1 - missing_fraction], [missing_fraction]])
        z = _to_normal_scores(
            np.logaddexp.reduce(log_weights + log_ndtr(scores)),
            np.logaddexp.reduce(log_weights + log_ndtr(-scores)),
        )
        factors = np.exp(log_weights + 0.5 * (z - scores) * (z + scores))
        derivatives = factors[0] * table.derivatives + factors[1] * slopes * self.derivatives
        table = replace(
            table,
            normal_scores=_make_increasing(z),
            derivatives=np.maximum(derivatives, np.exp(defaults.MIN_LOG_DERIVATIVE)),
        )
        is_plain = self.schema.is_unconstrained and not self.schema.period
        return table if is_plain else ColumnTransform(self.schema, table)

    def _extrapolate_tails(self) -> Self:
        """Continue the scale smoothly beyond the outermost few observed values.

        The tails of an estimate are a convention, and would otherwise decide the unobserved values.
        """
        table, schema, scale = self.table, self.schema, np.array([self.t, self.derivatives])
        edge_score = -ndtri(
            np.clip(defaults.EDGE_ROWS / self.n_observed, *defaults.EDGE_FRACTION_RANGE)
        )
        for sign, bound in (-1, schema.low), (1, schema.high):
            scores = sign * table.normal_scores[::sign]
            knots = sign * table.standardized_knots[::sign]
            edge = int(scores.searchsorted(edge_score))
            masses = sign * (schema.point_masses - table.location) / table.scale
            has_cells = schema.is_discrete and np.isfinite(bound)
            if schema.period or has_cells or edge >= len(knots) or (masses >= knots[edge]).any():
                continue
            t, derivatives = scale[:, ::sign]
            standardized_bound = sign * (bound - table.location) / table.scale
            if knots[0] < knots[edge] < standardized_bound:
                tail = _extrapolate_upper_tail(knots, sign * t, edge, standardized_bound)
                t[edge + 1 :], derivatives[edge + 1 :] = sign * tail[0], tail[1]
        return replace(self, t=scale[0], derivatives=scale[1])


def _add_tail_knots(table: TableMargin, schema: ColumnSchema) -> TableMargin:
    """Extend the knots of `table` on each side where `schema` allows any value."""
    knots = np.array([table.standardized_knots, table.normal_scores, table.derivatives])
    distances = np.ptp(np.interp([-2, 2], knots[1], knots[0])) * defaults.TAIL_KNOT_DISTANCES
    for sign, bound, end in (-1, schema.low, 0), (1, schema.high, -1):
        if np.isfinite(bound) or schema.period:
            continue
        candidates = np.unique(knots[0, end] + sign * distances)
        with np.errstate(over="ignore"):
            z, log_derivatives = table.forward(table.location + table.scale * candidates)
        added = np.array([candidates, z, np.exp(log_derivatives + np.log(table.scale))])
        added = added[:, np.isfinite(z) & (sign * (candidates - knots[0, end]) > 0)]
        knots = np.hstack([added, knots][::-sign])
    return replace(table, standardized_knots=knots[0], normal_scores=knots[1], derivatives=knots[2])


def _extrapolate_upper_tail(x: Array, t: Array, edge: int, bound: float) -> tuple[Array, Array]:
    """Return t and dt / dx at the knots `x` after index `edge`, from a curve fitted below it.

    The curve u = b (exp(c t) - 1) / c has its origin at the edge, and is exact for normal and
    lognormal values. u is x, or minus the log of its distance to a finite upper `bound`.
    """
    u, u_derivatives = x - x[edge], np.ones(len(x))
    if np.isfinite(bound):
        distances = np.maximum((bound - x) / (bound - x[edge]), np.finfo(float).eps)
        u, u_derivatives = -np.log(distances), 1 / (distances * (bound - x[edge]))
    # The axes are the depth, the curvature and the point.
    offsets = -np.outer(defaults.TAIL_FIT_DEPTHS, np.linspace(0, 1, defaults.N_TAIL_FIT_POINTS))
    values = np.interp(t[edge] + offsets, t, u)[:, None]
    bases = offsets[:, None] * exprel(defaults.TAIL_CURVATURES[:, None] * offsets[:, None])
    slopes = np.vecdot(bases, values) / np.vecdot(bases, bases)
    errors = np.linalg.norm(slopes[..., None] * bases - values, axis=2)
    norms = np.linalg.norm(values[:, 0], axis=1)
    # A curve that fits badly, or lies within one point mass, gives way to one of another depth.
    relative_errors = np.divide(errors.min(axis=1), norms, out=np.ones(len(norms)), where=norms > 0)
    depth = np.maximum(relative_errors, defaults.TAIL_FIT_TOLERANCE).argmin()
    best = errors[depth].argmin()
    slope, curvature = slopes[depth, best] or -u[0], defaults.TAIL_CURVATURES[best]
    u, u_derivatives = u[edge + 1 :] / slope, u_derivatives[edge + 1 :] / slope
    # A negative curvature has an asymptote, before which the curve continues as a line.
    ratios = np.maximum(1 + curvature * u, defaults.MIN_TAIL_SLOPE_RATIO)
    excesses = (u - (ratios - 1) / curvature) / ratios
    return t[edge] + np.log(ratios) / curvature + excesses, u_derivatives / ratios


def _interpolate_monotone(x: Array, knots: Array, values: Array) -> tuple[Array, Array]:
    """Return a monotone spline and its derivative at `x`. Beyond `knots`, its slope is 1."""
    knots = _make_increasing(knots)
    spline, nearest = PchipInterpolator(knots, values), np.clip(x, knots[0], knots[-1])
    slopes = np.where(x == nearest, np.maximum(spline(nearest, 1), 0), 1)
    return spline(nearest) + (x - nearest), slopes


def _make_increasing(scores: Array) -> Array:
    """Restore a strict order, which rounding can break where a density is negligible."""
    ramp = defaults.MIN_NORMAL_SCORE_STEP * np.arange(len(scores))
    return np.maximum.accumulate(scores - ramp) + ramp


def _compute_normal_scores(mixture: Mixture, t: Array) -> Array:
    return _to_normal_scores(mixture.logcdf(t), mixture.logccdf(t))


def _to_normal_scores(log_below: Array, log_above: Array) -> Array:
    return np.copysign(ndtri_exp(np.minimum(log_below, log_above)), log_below - log_above)
