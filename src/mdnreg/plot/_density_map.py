"""The conditional density over the range of one feature."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Colormap, PowerNorm
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.utils import _safe_indexing

from mdnreg._data.table.schema import FeatureSchema
from mdnreg._gmcm.estimator import GMCM
from mdnreg._utils.arrays import (
    as_float_array,
    find_columns_with_missing,
    get_column_names,
    require_variation,
)
from mdnreg._utils.checks import check_number, get_column_index
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.types import Array
from mdnreg.distributions import Modes
from mdnreg.distributions._schema import ColumnSchema
from mdnreg.metrics._model_adapter import Column, ModelAdapter, get_period, get_schema
from mdnreg.plot._common import (
    ACCENT_COLOR,
    CARTESIAN_TICKS,
    add_legend,
    compute_axis_limits,
    draw_points,
    get_or_create_axes,
    make_table_like,
    set_angle_ticks,
    subsample_rows,
)
from mdnreg.plot._feature_axis import get_level_positions, set_feature_axis
from mdnreg.plot._point_masses import (
    compute_bin_edges,
    format_point_mass_label,
    get_point_masses,
    set_lattice_ticks,
)

# The width and the height of the image.
N_PIXELS = 240
# Modes with less probability are not drawn.
MIN_MODE_MASS = 0.03
# Modes in adjacent pixel columns are connected if they are closer than this fraction of the y-axis.
# A larger distance means that one mode ends as another starts, or that an angle wraps around.
MAX_MODE_DISTANCE = 0.04
# The band of a point mass is at most this thick, as a fraction of the y-axis.
MAX_BAND_THICKNESS = 0.06
BAND_COLOR = "C2"
# The colour scale ignores this many pixels next to a bound, where the density may diverge.
N_BOUND_PIXELS = 4
# An exponent below 1 keeps modes of low density visible.
COLOR_EXPONENT = 0.6


@default_errstate
def density_map(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    feature: Column | None = None,
    target: Column | None = None,
    row: int | None = None,
    branches: bool = True,
    cmap: str | Colormap = "Blues",
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot the density of a target against one feature, with the data and the modes.

    With several features, the map averages the densities of the rows of X that are near each value
    of `feature`. It then estimates the density conditional on that feature alone, and no modes are
    drawn. Pass `row` for a slice instead.

    The map of a discrete target shows probabilities. A point mass of a continuous target is a
    horizontal band, whose thickness is proportional to its probability.

    Parameters
    ----------
    model : MDN, FixedKernelMDN or GMCM, or a Pipeline or fitted search that ends in one
    X : array_like of shape (n, d)
    y : array_like of shape (n,) or (n, c), optional
        Drawn as a scatter plot of at most 5,000 rows.
    feature : int or str, optional
        The column of X along the horizontal axis, if there are several. A categorical column has
        a strip for each level.
    target : int or str, optional
        One of several targets, or the column that a GMCM predicts from the others.
    row : int, optional
        Fix the other features at their values in this row of X. Only that row is then drawn.
    branches : bool
        Trace each mode, with a line whose width increases with its probability.
    cmap : str or Colormap
    colorbar : bool
    ax : Axes, optional

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mdnreg import FixedKernelMDN
    >>> from mdnreg.datasets import make_inverse_sine
    >>> X, y = make_inverse_sine(300, rng=0)
    >>> ax = density_map(FixedKernelMDN().fit(X, y), X, y, ax=Figure().add_subplot())
    """
    adapter = ModelAdapter(model, target)
    adapter.require_one_target()
    if not adapter.is_conditional:
        raise TypeError(
            f"model must depend on features; got {type(adapter.model).__name__}. For a single "
            "density, use plot.density."
        )
    table_schema, names = adapter.get_table_schema(X), list(map(str, get_column_names(X)))
    adapter, X = adapter.encode_features(X)
    # Predicting one row also validates the columns of X.
    first_row = adapter.predict_distribution(X, slice(1))
    period, schema = get_period(first_row), get_schema(first_row)
    is_gmcm, columns = isinstance(adapter.model, GMCM), _split_columns(X)
    names = names or [f"x{j}" for j in range(len(columns))]
    feature_indices = [
        j for j in range(len(names)) if not (is_gmcm and j in adapter.target_indices)
    ]
    x_index = _get_feature_index(feature, names, feature_indices)
    x, observed = _get_numeric_column(columns, names, x_index), None
    x_schema = table_schema.features[x_index] if table_schema else FeatureSchema()
    if n_levels := len(x_schema.levels):
        x = get_level_positions(x, n_levels, names[x_index])
    require_variation(f"X column {names[x_index]!r}", x, x[:, None])
    rows = subsample_rows(len(x))
    if is_gmcm:
        observed = _get_numeric_column(columns, names, adapter.target_indices[0])
    elif y is not None:
        observed = adapter.get_observations(X, y)[:, 0]

    if n_levels:
        x_edges = np.arange(n_levels + 1) - 0.5
    else:
        x_edges = np.linspace(*_compute_feature_limits(x), N_PIXELS + 1)
    if period:
        y_edges = np.linspace(0, period, N_PIXELS + 1)
        observed = None if observed is None else observed % period
    else:
        y_values = observed
        if y_values is None or not np.fmin.reduce(y_values) < np.fmax.reduce(y_values):
            y_values = np.ravel(adapter.predict_distribution(X, rows).interval(0.99))
            if not np.ptp(y_values):
                y_values = y_values[0] + np.array([-1.0, 1.0]) * (
                    schema.step or abs(y_values[0]) or 1
                )
        y_edges = compute_bin_edges(schema, *compute_axis_limits(y_values), N_PIXELS)
    point_masses = get_point_masses(schema, y_edges[0], y_edges[-1])
    x_centers, modes = (x_edges[1:] + x_edges[:-1]) / 2, None
    if row is None and len(feature_indices) > 1:
        rows = rows[~np.isnan(x[rows])]
        compute_weights = _compute_level_weights if n_levels else _compute_smoothing_weights
        weights = compute_weights(x_centers, x[rows])
        row_values = _evaluate_pixels(adapter.predict_distribution(X, rows), y_edges, point_masses)
        densities, probabilities = (weights @ values for values in row_values)
    else:
        fixed_row = (
            0 if row is None else check_number("row", row, -len(x), integer=True, high=len(x))
        )
        slice_columns = _split_columns(
            _safe_indexing(X, np.full(len(x_centers), fixed_row % len(x)))
        )
        slice_columns[x_index] = x_centers
        distribution = adapter.predict_distribution(make_table_like(X, slice_columns))
        densities, probabilities = _evaluate_pixels(distribution, y_edges, point_masses)
        modes = distribution.modes(MIN_MODE_MASS) if branches and not n_levels else None

    ax, target_name = get_or_create_axes(ax), adapter.target_names[0]
    image = ax.imshow(
        densities.T,
        cmap=cmap,
        norm=_make_color_norm(densities, schema, y_edges),
        extent=(x_edges[0], x_edges[-1], y_edges[0], y_edges[-1]),
        origin="lower",
        aspect="auto",
        interpolation="nearest" if schema.is_discrete or n_levels else "bilinear",
    )
    if colorbar:
        suffix = ", rest" if row is not None and len(feature_indices) > 1 else ""
        label = f"{'P' if schema.is_discrete else 'p'}({target_name} | {names[x_index]}{suffix})"
        ax.figure.colorbar(image, ax=ax, label=label, extend="max")
    background_color = image.cmap(0.0)
    foreground_color = "black" if np.mean(background_color[:3]) > 0.5 else "white"
    if observed is not None:
        scatter_rows = slice(None) if row is None else [row]
        draw_points(ax, x[scatter_rows], observed[scatter_rows], color=foreground_color, zorder=2)
    y_limits = y_edges[[0, -1]]
    if len(point_masses):
        y_limits = _draw_bands(ax, x_centers, point_masses, probabilities, y_limits, target_name)
    if modes is not None:
        ax.add_collection(_make_mode_lines(x_centers, modes, np.ptp(y_edges)), autolim=False)
    if modes is not None or len(point_masses):
        add_legend(ax, facecolor=background_color, labelcolor=foreground_color)
    set_feature_axis(ax.xaxis, names[x_index], x_schema)
    ax.set(ylabel=target_name, xlim=x_edges[[0, -1]], ylim=y_limits)
    set_lattice_ticks(ax.yaxis, schema)
    if period:
        set_angle_ticks(ax.yaxis, period, CARTESIAN_TICKS)
    return ax


def _split_columns(X: Any) -> list[Any]:
    """Return the columns of X in their own dtypes, since a pipeline may accept strings."""
    if names := get_column_names(X):
        return [X[name] for name in names]
    return list((as_float_array("X", X) if np.ma.isMaskedArray(X) else np.asarray(X)).T)


def _get_numeric_column(columns: list[Any], names: list[str], index: int) -> Array:
    """Return `columns[index]` as floats. It may have missing values, but not infinite ones."""
    label = f"X column {names[index]!r}"
    values = as_float_array(label, columns[index])
    # This call raises ValueError for an infinite value.
    find_columns_with_missing(label, values, values[:, None])
    return values


def _get_feature_index(feature: Column | None, names: list[str], feature_indices: list[int]) -> int:
    """Return the index of `feature`, which is optional if `feature_indices` has one entry."""
    if feature is None and len(feature_indices) == 1:
        return feature_indices[0]
    index = None if feature is None else get_column_index("feature", feature, names)
    if index is None or index not in feature_indices:
        choices = [names[j] for j in feature_indices]
        raise ValueError(f"feature must be one of {choices}; got {feature!r}.")
    return index


def _compute_feature_limits(x: Array) -> tuple[float, float]:
    """Return the range of `x` without its extreme tails, where the model would extrapolate."""
    inlier_limits = compute_axis_limits(x, margin=0)
    low, high = np.nanquantile(x, [0.002, 0.998], method="nearest").clip(*inlier_limits)
    return (low, high) if low < high else inlier_limits


def _evaluate_pixels(distribution: Any, edges: Array, point_masses: Array) -> tuple[Array, Array]:
    """Return each row's mean density in each pixel, and its probability at `point_masses`.

    The mean includes kernels narrower than a pixel, and excludes the point masses. For a discrete
    target it is the mean probability of the pixel's values.
    """
    probabilities = np.empty((len(distribution), 0))
    if get_period(distribution):
        # The circular cdf is expensive, and no circular kernel is much narrower than a pixel.
        return distribution.pdf((edges[1:] + edges[:-1]) / 2, outer=True), probabilities
    if len(point_masses):
        probabilities = distribution.pmf(point_masses, outer=True)
    cdf = distribution.cdf(edges, outer=True) - probabilities @ (point_masses[:, None] <= edges)
    pixel_sizes = np.diff(edges) / (get_schema(distribution).step or 1)
    return np.maximum(np.diff(cdf), 0) / pixel_sizes, probabilities


def _draw_bands(
    ax: Axes, x: Array, values: Array, probabilities: Array, y_limits: Array, target_name: str
) -> Array:
    """Draw a band at each of `values` from (len(x), m) `probabilities`. Return new `y_limits`."""
    max_thickness = min(
        MAX_BAND_THICKNESS * np.ptp(y_limits), np.diff(values).min(initial=np.inf) / 2
    )
    half_widths = max_thickness / 2 * probabilities.T / (probabilities.max() or 1)
    label = format_point_mass_label(target_name, values, probabilities)
    for index, (value, half_width) in enumerate(zip(values, half_widths, strict=True)):
        style: dict[str, Any] = {
            "color": BAND_COLOR,
            "linewidth": 0,
            "label": None if index else label,
        }
        ax.fill_between(x, value - half_width, value + half_width, alpha=0.8, zorder=1.5, **style)
    return np.array(
        [min(y_limits[0], values[0] - max_thickness), max(y_limits[1], values[-1] + max_thickness)]
    )


def _compute_smoothing_weights(x_centers: Array, x: Array) -> Array:
    """Return (n_pixels, n_rows) Gaussian weights, with nearest-neighbour bandwidths."""
    distances = np.abs(x_centers[:, None] - x)
    n_neighbors = min(len(x) - 1, int(np.sqrt(len(x)) / 2))
    neighbor_distances = np.partition(distances, n_neighbors, axis=1)[:, n_neighbors]
    bandwidths = np.maximum(neighbor_distances, np.ptp(x_centers) / 60)
    return softmax(-((distances / bandwidths[:, None]) ** 2) / 2, axis=1)


def _compute_level_weights(codes: Array, x: Array) -> Array:
    """Return (n_levels, n_rows) weights that average the rows of each level."""
    is_member = codes[:, None] == x
    return is_member / np.maximum(is_member.sum(axis=1, keepdims=True), 1)


def _make_color_norm(densities: Array, schema: ColumnSchema, y_edges: Array) -> PowerNorm:
    """Return a normalization under which modes of low density remain visible.

    Its maximum is set by a quantile, not by a few extreme pixels.
    """
    n_low, n_high = N_BOUND_PIXELS * (y_edges[[0, -1]] == [schema.low, schema.high])
    densities = densities[:, n_low : densities.shape[1] - n_high]
    quantile = np.quantile(densities, 0.8, weights=densities + 1e-300, method="inverted_cdf")
    return PowerNorm(COLOR_EXPONENT, 0, min(1.6 * float(quantile), densities.max()))


def _make_mode_lines(x_centers: Array, modes: Modes, y_range: float) -> LineCollection:
    """Connect the modes in adjacent pixel columns that are mutual nearest neighbours."""
    locations, masses = modes
    distances = np.abs(locations[:-1, :, None] - locations[1:, None, :])
    distances = np.nan_to_num(distances, nan=np.inf)
    is_connected = distances < MAX_MODE_DISTANCE * y_range
    for axis in 1, 2:
        is_connected &= distances == distances.min(axis=axis, keepdims=True)
    pixel, left_mode, right_mode = np.nonzero(is_connected)
    starts = np.c_[x_centers[pixel], locations[pixel, left_mode]]
    ends = np.c_[x_centers[pixel + 1], locations[pixel + 1, right_mode]]
    return LineCollection(
        list(np.stack([starts, ends], axis=1)),
        linewidths=0.5 + 2 * masses[pixel, left_mode],
        colors=ACCENT_COLOR,
        capstyle="round",
        label="modes",
        zorder=3,
    )
