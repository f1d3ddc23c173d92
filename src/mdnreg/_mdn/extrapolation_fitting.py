"""Measurement of a fitted model's slope and curvature near each edge of the training features.

Rows near an edge are moved onto it, and then inwards in steps. These are the probes. The edge's
unit of distance is its distance from the median.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mdnreg._mdn import defaults
from mdnreg._mdn.extrapolation import (
    LIMIT,
    MAX_DIRECTIONS,
    MAX_QUADRATIC_DISTANCE,
    UNIT,
    Extrapolation,
)
from mdnreg._mdn.moments import wrap_differences
from mdnreg._utils.parallel import serial_blas
from mdnreg._utils.types import Array, Indices

# From (n, d) rows and their probes, to the probes' (c, n) means and variances.
type MomentFunction = Callable[[Array, Array], tuple[Array, Array]]

# The direction in which a row leaves the low and the high edge.
OUTWARD = np.array([-1.0, 1.0])


def fit_extrapolation(
    X: Array,
    columns: Sequence[int],
    predict_moments: MomentFunction,
    periods: Sequence[float | None],
    effective_sample_size: float,
    ranges: Array | None = None,
) -> Extrapolation | None:
    """Return the extrapolation in the `columns` of a sample `X`, or None if there are none.

    `ranges` has shape (2, d), and replaces the minima and maxima of `X`.
    """
    if not len(columns):
        return None
    if ranges is None:
        ranges = np.array([np.fmin.reduce(X), np.fmax.reduce(X)])
    indices = np.array(columns, np.intp)
    limits = np.clip(ranges[:, indices].T, -defaults.MAX_EDGE_VALUE, defaults.MAX_EDGE_VALUE)
    max_rows = defaults.MAX_DOMAIN_VALUES // len(indices)
    all_rows, X = X, X[:: -(-len(X) // max(max_rows, defaults.MIN_DOMAIN_ROWS))]
    values = np.clip(X[:, indices], *limits.T)
    n_rows = np.clip(defaults.PROBE_ROW_BUDGET // len(indices), *defaults.PROBE_ROW_RANGE)
    prober = _Prober(X, indices, limits, predict_moments, periods, int(n_rows))
    with serial_blas:
        edges = _describe_edges(values, limits)
        moments = prober.evaluate(values, edges, None)
        effects = _compute_effects(*moments)
        centers, scales, directions = _find_narrow_directions(values, edges)
        extrapolation = Extrapolation(
            indices,
            centers,
            scales,
            directions[:0].copy(),
            np.dstack([edges, _compute_max_distances(effects, moments[1])]),
            _fit_continuations(moments, 0.0, effective_sample_size),
        )
        if not len(directions):
            return extrapolation
        # The change of each target for one standard deviation of each column.
        slopes = effects.mean(axis=1) * (scales / edges[..., UNIT].mean(axis=1))[:, None]
        return _add_directions(
            extrapolation, directions, slopes, prober, all_rows, effective_sample_size
        )


def _add_directions(
    extrapolation: Extrapolation,
    directions: Array,
    column_slopes: Array,
    prober: _Prober,
    all_rows: Array,
    effective_sample_size: float,
) -> Extrapolation:
    """Add edges for the `directions` in which a disagreement between columns matters most."""
    columns, centers, scales = extrapolation.columns, extrapolation.centers, extrapolation.scales

    def project_rows(rows: Array) -> Array:
        return _compute_coordinates(
            (np.clip(rows[:, columns], *prober.limits.T) - centers) / scales, directions
        )

    noise, spreads = prober.measure_deviations()
    # The probes of correlated columns leave the data, so the target's spread bounds their slopes.
    slopes = np.minimum(np.sqrt(directions**2 @ column_slopes**2), spreads)
    coordinates = project_rows(prober.X)
    deviations = np.sqrt(np.nanmean(coordinates**2, axis=0))
    priorities = (slopes / noise).max(axis=1) / (deviations + defaults.MIN_DIRECTION_UNIT)
    kept = np.argsort(-priorities, kind="stable")[:MAX_DIRECTIONS]
    directions, slopes, deviations = directions[kept], slopes[kept], deviations[kept]
    edges = _describe_direction_edges(project_rows(all_rows), deviations)
    moments = prober.evaluate(coordinates[:, kept], edges, directions * scales)

    # The narrower a direction is, the less the rows determine the slope across it.
    signals = (slopes * deviations[:, None]) ** 2 * effective_sample_size
    fractions = noise**2 / (noise**2 + signals) + defaults.DIRECTION_SLOPE_ERROR**2
    errors = (slopes * np.sqrt(fractions))[:, None] * edges[..., UNIT, None]
    continuations = _fit_continuations(moments, errors, effective_sample_size)
    # The probes are so close together that they magnify every ripple of the model.
    _, _, quadratic, quartic = np.moveaxis(continuations, -1, 0)
    effects = _compute_effects(*moments)
    max_errors = np.hypot(defaults.MAX_DIRECTION_ERROR_RATIO * errors, effects)
    quadratic[:] = np.minimum(quadratic + MAX_QUADRATIC_DISTANCE**2 * quartic, max_errors**2)
    quartic[:] = 0
    max_distances = _compute_max_distances(np.maximum(slopes[:, None], effects), moments[1])
    scaled_distances = max_distances / np.minimum(edges[..., UNIT], 1)
    edges = np.dstack([edges, scaled_distances])
    return replace(
        extrapolation,
        directions=np.ascontiguousarray(directions),
        edges=np.concatenate([extrapolation.edges, edges]),
        continuations=np.concatenate([extrapolation.continuations, continuations]),
    )


def _describe_edges(values: Array, limits: Array) -> Array:
    """Return the (m, 2, 2) limits and units of (n, m) `values` that may contain NaN."""
    ordered, counts = np.sort(values, axis=0), np.count_nonzero(values == values, axis=0)
    medians = ordered[counts // 2, np.arange(len(limits))]
    units = OUTWARD * (limits - medians[:, None])
    # Where most rows are on one edge, it takes the distance to the median of the other rows.
    for column, side in np.argwhere(~(units > 0)):
        distances = np.abs(values[:, column] - limits[column, side])
        distances = distances[distances > 0]
        units[column, side] = np.median(distances) if len(distances) else 1.0
    return np.ascontiguousarray(np.dstack([limits, units]))


def _find_narrow_directions(values: Array, edges: Array) -> tuple[Array, Array, Array]:
    """Return centers, scales, and the principal axes along which the standardized rows agree."""
    n_rows, n_columns = values.shape
    lows, spans = edges[:, 0, LIMIT], edges[..., UNIT].sum(axis=1)
    is_observed = ~np.isnan(values)
    counts = np.maximum(is_observed.sum(axis=0), 1)
    fractions = np.where(is_observed, (values - lows) / spans, 0)
    means = fractions.sum(axis=0) / counts
    fractions = (fractions - means) * is_observed
    deviations = np.sqrt((fractions**2).sum(axis=0) / counts)
    deviations[deviations == 0] = 1
    centers, scales = lows + means * spans, np.maximum(deviations * spans, np.finfo(float).tiny)
    if n_columns == 1 or n_rows < defaults.MIN_DIRECTION_ROWS_PER_COLUMN * n_columns:
        return centers, scales, np.empty((0, n_columns))
    fractions /= deviations
    pair_counts = n_rows
    if not is_observed.all():
        pair_counts = np.maximum(is_observed.T.astype(float) @ is_observed, 1)
    variances, vectors = np.linalg.eigh(fractions.T @ fractions / pair_counts)
    # The smallest eigenvalue of independent columns, by the Marchenko-Pastur law.
    chance_variance = (1 - np.sqrt(n_columns / n_rows)) ** 2
    directions = vectors.T[variances < defaults.MAX_DIRECTION_VARIANCE * chance_variance]
    magnitudes = np.abs(directions)
    directions[magnitudes < defaults.MIN_LOADING * magnitudes.max(axis=1, keepdims=True)] = 0
    n_complete = (~np.isnan(_compute_coordinates(values * 0, directions))).sum(axis=0)
    return centers, scales, directions[n_complete >= defaults.MIN_DIRECTION_ROWS]


def _compute_coordinates(standardized: Array, directions: Array) -> Array:
    """Return the (n, k) coordinates. They are NaN where a direction involves a missing value."""
    is_missing = np.isnan(standardized)
    coordinates = np.where(is_missing, 0, standardized) @ directions.T
    if is_missing.any():
        coordinates[is_missing @ (directions.T != 0)] = np.nan
    return coordinates


def _describe_direction_edges(coordinates: Array, deviations: Array) -> Array:
    """Return the (k, 2, 2) limits and units. The margin covers the error of the directions."""
    margins = defaults.DIRECTION_MARGIN * deviations + defaults.MIN_DIRECTION_MARGIN
    extremes = np.column_stack([np.fmin.reduce(coordinates), np.fmax.reduce(coordinates)])
    limits = extremes + OUTWARD * margins[:, None]
    direction_units = np.maximum(np.abs(limits), defaults.MIN_DIRECTION_UNIT)
    return np.dstack([limits, direction_units])


@dataclass(frozen=True)
class _Prober:
    """Evaluates the model at the probes of `n_rows` rows of `X` for each edge."""

    X: Array
    columns: Indices
    limits: Array
    predict_moments: MomentFunction
    periods: Sequence[float | None]
    n_rows: int

    def measure_deviations(self) -> tuple[Array, Array]:
        """Return each target's standard deviation given a row of `X`, and over all the rows."""
        rows = self.X[:: -(-len(self.X) // defaults.SPREAD_SAMPLE_ROWS)]
        means, variances = self.predict_moments(rows, rows)
        noise_variances = variances.mean(axis=1)
        offsets = wrap_differences(means - means[:, :1], self.periods)
        return np.sqrt(noise_variances), np.sqrt(noise_variances + offsets.var(axis=1))

    def evaluate(self, coordinates: Array, edges: Array, steps: Array | None) -> Array:
        """Return the means and the variances, each of shape (axis, side, target, probe, row).

        The axes are the columns, or else directions whose unit vectors are the (k, m) `steps`.
        The means are relative to those on the edge.
        """
        n_probes, blocks = len(defaults.PROBE_DEPTHS), []
        # NaN is sorted last.
        order = np.argsort(coordinates, axis=0, kind="stable")
        last = np.maximum(np.count_nonzero(coordinates == coordinates, axis=0) - 1, 0)[:, None]
        ranks = np.rint(last * np.linspace(0, defaults.PROBE_ROW_FRACTION, self.n_rows))
        ranks = np.stack([ranks, last - ranks], axis=1).astype(np.intp)
        all_axes = np.arange(len(edges))
        n_values = 2 * n_probes * self.n_rows * self.X.shape[1] * len(edges)
        n_blocks = min(-(-n_values // defaults.MAX_BLOCK_VALUES), len(edges))
        for axes in np.array_split(all_axes, n_blocks):
            axis_grid = axes[:, None, None, None]
            axis_ranks = ranks[axes, :, None]
            indices = order[axis_ranks, axis_grid].repeat(n_probes, axis=2)
            depths = (OUTWARD * edges[axes, :, UNIT])[:, :, None] * defaults.PROBE_DEPTHS
            positions = (edges[axes, :, LIMIT, None] - depths)[..., None]
            rows = self.X[indices]
            probes = rows.copy()
            if steps is None:
                np.put_along_axis(
                    probes, self.columns[axis_grid][..., None], positions[..., None], axis=4
                )
            else:
                moves = (positions - coordinates[indices, axis_grid])[..., None] * steps[axis_grid]
                probes[..., self.columns] = np.clip(rows[..., self.columns] + moves, *self.limits.T)
            shape = -1, self.X.shape[1]
            moments = self.predict_moments(rows.reshape(shape), probes.reshape(shape))
            means, variances = np.reshape(moments, (2, -1, *indices.shape))
            increments = np.diff(means, axis=3, prepend=means[:, :, :, :1])
            means = wrap_differences(increments, self.periods).cumsum(axis=3)
            blocks.append(np.moveaxis(np.stack([means, variances]), 1, 3))
        return np.concatenate(blocks, axis=1)


def _compute_effects(means: Array, variances: Array) -> Array:
    """Return the (axis, side, target) size of the change in the mean and the scale near an edge."""
    scales = np.sqrt(variances)
    squares = means**2 + (scales - scales[:, :, :, :1]) ** 2
    return np.sqrt(squares.mean(axis=4).max(axis=3))


def _compute_max_distances(effects: Array, variances: Array) -> Array:
    """Return (axis, side) limits, which are short if no target depends much on the axis."""
    noise = np.sqrt(variances.min(axis=3).mean(axis=3))
    relevances = (effects / noise).max(axis=(1, 2)) / defaults.MAX_IRRELEVANT_EFFECT
    low, high = defaults.MAX_DISTANCE_RANGE
    factors = np.minimum(relevances, high) ** defaults.MAX_DISTANCE_EXPONENT
    return np.clip(low * factors, low, high)[:, None].repeat(2, axis=1)


def _fit_continuations(
    moments: Array, min_errors: Array | float, effective_sample_size: float
) -> Array:
    """Return the (axis, side, target, 4) coefficients of `Extrapolation.continuations`."""
    means, variances = moments
    _, short, step, double_step, full = defaults.PROBE_DEPTHS
    secants = -np.moveaxis(means, 3, 0)[1:] / defaults.PROBE_DEPTHS[1:, None, None, None, None]
    short_slopes, slopes, double_slopes, full_slopes = secants.mean(axis=4)
    # Half the second derivative, which is the rate at which a secant changes with its length.
    squared_curvatures = np.maximum(
        ((slopes - double_slopes) / (double_step - step)) ** 2,
        ((double_slopes - full_slopes) / (full - double_step)) ** 2,
    )
    # A secant misses the slope at the edge, and the slope differs between rows.
    squared_errors = (
        (short_slopes - slopes) ** 2 * (step / (step - short)) ** 2
        + squared_curvatures * step**2
        + secants[1].var(axis=3)
        + min_errors**2
    )
    mean_variances = variances.mean(axis=4)
    noise_fraction = defaults.MIN_SLOPE_ERROR**2
    noise_fraction += defaults.SAMPLING_SLOPE_ERROR**2 / effective_sample_size
    noise_errors = noise_fraction * mean_variances[..., 0]
    # A scale that grows towards the edge continues to grow.
    edge_scales, inner_scales = np.sqrt(mean_variances[..., 0]), np.sqrt(mean_variances[..., 3])
    scale_slopes = np.maximum(edge_scales - inner_scales, 0) / double_step
    shrinkage = slopes**2 / (slopes**2 + defaults.SLOPE_SHRINKAGE * (squared_errors + noise_errors))
    # The short secants of an oscillation far exceed its amplitude, which bounds their errors.
    effects = _compute_effects(means, variances)
    max_squared_errors = (defaults.MAX_SLOPE_ERROR_PER_EFFECT * effects) ** 2 + min_errors**2
    squared_errors = np.minimum(squared_errors, max_squared_errors) + noise_errors
    squared_curvatures = np.minimum(
        squared_curvatures, (defaults.MAX_CURVATURE_PER_EFFECT * effects) ** 2
    )
    squared_errors += scale_slopes**2 + (defaults.RELATIVE_SLOPE_ERROR * slopes) ** 2
    terms = shrinkage * slopes, 2 * edge_scales * scale_slopes, squared_errors, squared_curvatures
    return np.ascontiguousarray(np.stack(terms, axis=-1))
