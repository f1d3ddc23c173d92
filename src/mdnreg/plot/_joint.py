"""Plots of the copula models."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from mdnreg._gmcm.estimator import GMCM
from mdnreg._gmcm.idr import Reproducibility
from mdnreg._utils.arrays import require_variation
from mdnreg._utils.checks import check_choice, check_positive, get_column_index
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.summary import get_feature_names
from mdnreg._utils.types import Array
from mdnreg.distributions._checks import as_probabilities
from mdnreg.distributions._schema import ColumnSchema
from mdnreg.metrics._model_adapter import Column, get_schema
from mdnreg.plot._common import (
    ACCENT_COLOR,
    DATA_COLOR,
    MODEL_COLOR,
    REFERENCE_COLOR,
    add_legend,
    compute_axis_limits,
    draw_points,
    get_or_create_axes,
    subsample_rows,
)
from mdnreg.plot._point_masses import (
    compute_bin_edges,
    draw_stems,
    format_point_mass_label,
    get_point_masses,
    move_off_point_masses,
    round_to_lattice,
    set_lattice_ticks,
)

type Scale = Literal["data", "copula"]

# The number of points along each axis at which `contours` evaluates the density.
N_GRID_POINTS = 200
# The number of samples from which contour levels and histograms are estimated.
N_SAMPLES = 20_000
# The opacity that each region of `contours` adds.
REGION_OPACITY = 0.14
# Limits that keep the panels of `pairs` legible.
MAX_PAIR_COLUMNS = 6
MAX_PAIR_POINTS = 2000


@default_errstate
def contours(
    model: GMCM,
    X: ArrayLike,
    *,
    columns: Sequence[Column] = (0, 1),
    scale: Scale = "data",
    levels: ArrayLike = (0.5, 0.8, 0.95, 0.99),
    ax: Axes | None = None,
) -> Axes:
    """Plot the joint density of two columns of a `GMCM`, with the other columns marginalised.

    On the data's scale a point mass is a line, and the contours are those of the remaining
    probability. The contours of a discrete column follow the cells of its values.

    Parameters
    ----------
    model : GMCM
    X : array_like of shape (n, d)
        Drawn as a scatter plot of at most 5,000 rows.
    columns : pair of int or str
    scale : {"data", "copula"}
        "copula" maps each column through its marginal cdf, so that only the dependence remains.
    levels : array_like
        The probability inside each contour, as estimated from 20,000 samples.
    ax : Axes, optional

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> X = np.random.default_rng(0).lognormal(size=(300, 2)).cumsum(axis=1)
    >>> ax = contours(GMCM(1).fit(X), X, scale="copula", ax=Figure().add_subplot())
    """
    values, column_pair = _validate_columns(model, X, columns)
    if len(column_pair) != 2:
        raise ValueError(f"columns must name two columns, not {columns!r}.")
    masses = np.unique(as_probabilities("levels", levels, strict=True))[::-1]
    if not masses.size:
        raise ValueError("levels must not be empty.")
    labels = [get_feature_names(model)[j] for j in column_pair]
    schemas = [get_schema(model.marginals_[j]) for j in column_pair]
    if check_choice("scale", scale, get_args(Scale.__value__)) == "copula":
        values, samples = np.asarray(model.transform(X)), model.copula_.sample(N_SAMPLES, rng=0)
        limits, labels = [(0.0, 1.0)] * 2, [f"F({label})" for label in labels]
        schemas = [ColumnSchema()] * 2
        # A copula's density changes fastest near 0 and 1, so the grid is finest there.
        grid_axes = [(1 - np.cos(np.linspace(0.005, np.pi - 0.005, N_GRID_POINTS))) / 2] * 2
    else:
        model._validate_for_density(X)
        samples = model._sample_rows(N_SAMPLES, np.random.default_rng(0))
        limits = [
            _compute_column_limits(values[:, j], schema, margin=0.06)
            for j, schema in zip(column_pair, schemas, strict=True)
        ]
        grid_axes = [np.linspace(low, high, N_GRID_POINTS) for low, high in limits]

    def compute_log_density(points: Array) -> Array:
        rows = np.full((len(points), values.shape[1]), np.nan)
        for j, schema, column in zip(column_pair, schemas, points.T, strict=True):
            rows[:, j] = move_off_point_masses(schema, round_to_lattice(schema, column))
        if scale == "copula":
            return model.copula_.logpdf(rows)
        return model._model.compute_log_density(rows, model._get_n_threads())

    samples = samples[:, column_pair]
    is_point_mass = [
        np.isin(column, get_point_masses(schema))
        for schema, column in zip(schemas, samples.T, strict=True)
    ]
    # If every sample is on a point mass, they stand for the density next to them.
    is_kept = ~np.any(is_point_mass, axis=0) | np.any(is_point_mass, axis=0).all()
    thresholds = np.quantile(compute_log_density(samples[is_kept]), 1 - masses)
    # Equal thresholds, as for the independence copula, have no contour between them.
    is_distinct = np.diff(thresholds, prepend=-np.inf) > 1e-6
    thresholds, masses = thresholds[is_distinct], masses[is_distinct]
    log_density = compute_log_density(np.stack(np.meshgrid(*grid_axes), axis=-1).reshape(-1, 2))
    # Contours are interpolated, which needs finite values.
    log_density = np.maximum(log_density, thresholds[0] - 30).reshape(N_GRID_POINTS, -1)
    is_visible = thresholds < log_density.max()
    thresholds, masses = thresholds[is_visible], masses[is_visible]

    ax = get_or_create_axes(ax)
    for threshold in thresholds:
        ax.contourf(
            *grid_axes, log_density, [threshold, np.inf], colors=MODEL_COLOR, alpha=REGION_OPACITY
        )
    draw_points(ax, values[:, column_pair[0]], values[:, column_pair[1]], zorder=2)
    ax.contour(
        *grid_axes, log_density, thresholds, colors=MODEL_COLOR, linestyles="-", linewidths=1
    )
    # Inline labels would overlap where the density is steep, so a legend is used.
    handles: list[Artist] = [
        Patch(
            fc=(MODEL_COLOR, 1 - (1 - REGION_OPACITY) ** n_layers),
            ec=MODEL_COLOR,
            label=f"{100 * mass:g}%",
        )
        for n_layers, mass in enumerate(masses, 1)
    ]
    handles.reverse()
    for index, (axis, draw_line) in enumerate([(ax.xaxis, ax.axvline), (ax.yaxis, ax.axhline)]):
        set_lattice_ticks(axis, schemas[index])
        if len(point_masses := get_point_masses(schemas[index], *limits[index])):
            probabilities = model.marginals_[column_pair[index]].pmf(point_masses)
            label = format_point_mass_label(labels[index], point_masses, probabilities)
            style = {"color": ACCENT_COLOR, "linewidth": 2, "zorder": 1.5, "label": label}
            lines = [draw_line(value, **style) for value in point_masses]
            handles.append(lines[0])
    add_legend(ax, handles=handles)
    ax.set(xlabel=labels[0], ylabel=labels[1], xlim=limits[0], ylim=limits[1])
    return ax


@default_errstate
def pairs(
    model: GMCM, X: ArrayLike, *, columns: Sequence[Column] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each pair of columns: the data below the diagonal, and samples of a `GMCM` above it.

    If the model fits well, the grid is nearly symmetric. The diagonal has the histograms of both,
    and a stem with its probability at each point mass. The panels divide `ax`, and are its
    `child_axes` in row-major order.

    Parameters
    ----------
    model : GMCM
    X : array_like of shape (n, d)
    columns : sequence of int or str, optional
        By default all of them, if there are at most six.
    ax : Axes, optional

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> X = np.random.default_rng(0).lognormal(size=(300, 3)).cumsum(axis=1)
    >>> len(pairs(GMCM(1).fit(X), X, ax=Figure().add_subplot()).child_axes)
    9
    """
    values, column_indices = _validate_columns(model, X, columns)
    names, n_columns = get_feature_names(model), len(column_indices)
    if columns is None and n_columns > MAX_PAIR_COLUMNS:
        raise ValueError(
            f"X has {n_columns} columns, but at most {MAX_PAIR_COLUMNS} are plotted by default. "
            "Select some with columns=."
        )
    schemas = {j: get_schema(model.marginals_[j]) for j in column_indices}
    limits = {j: _compute_column_limits(values[:, j], schemas[j]) for j in column_indices}
    samples, rows = (
        model._sample_rows(N_SAMPLES, np.random.default_rng(0)),
        subsample_rows(len(values), MAX_PAIR_POINTS),
    )
    ax = get_or_create_axes(ax)
    ax.set_axis_off()
    for (panel_row, j), (panel_column, i) in itertools.product(enumerate(column_indices), repeat=2):
        left, bottom, size = np.array([panel_column, n_columns - 1 - panel_row, 0.95]) / n_columns
        panel = ax.inset_axes((left, bottom, size, size))
        if panel_row == panel_column:
            _draw_histograms(panel, values[:, j], samples[:, j], schemas[j], limits[j])
        elif panel_row > panel_column:
            draw_points(panel, values[rows, i], values[rows, j])
        else:
            draw_points(panel, samples[: len(rows), i], samples[: len(rows), j], color=MODEL_COLOR)
        is_bottom, is_left = panel_row == n_columns - 1, panel_column == 0
        panel.set(xlim=limits[i], ylim=limits[j])
        panel.set(xlabel=names[i] if is_bottom else "", ylabel=names[j] if is_left else "")
        panel.tick_params(labelbottom=is_bottom, labelleft=is_left, labelsize="small")
        for axis, index in (panel.xaxis, i), (panel.yaxis, j):
            axis.set_major_locator(MaxNLocator(3))
            set_lattice_ticks(axis, schemas[index], n_bins=3)
    add_legend(ax.child_axes[0], frameon=False, handlelength=1)  # type: ignore[arg-type]
    return ax


@default_errstate
def idr_curve(result: Reproducibility, *, threshold: float = 0.05, ax: Axes | None = None) -> Axes:
    """Plot the expected fraction of irreproducible rows against the number of rows selected.

    Parameters
    ----------
    result : the result of `idr`
    threshold : float
        The selection ``result.idr < threshold`` is marked.
    ax : Axes, optional

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mdnreg import idr
    >>> scores = np.random.default_rng(0).normal(size=(1000, 2))
    >>> scores[:200] += 3 + scores[:200, ::-1] / 2
    >>> ax = idr_curve(idr(scores, higher_is_stronger=True), ax=Figure().add_subplot())
    """
    if not isinstance(result, Reproducibility):
        raise TypeError(f"result must be the return value of idr, not {type(result).__name__}.")
    threshold, rates = check_positive("threshold", threshold, high=1), np.sort(result.idr)
    n_selected, ax = int(rates.searchsorted(threshold)), get_or_create_axes(ax)
    ax.plot(np.arange(1, len(rates) + 1), rates)
    ax.plot(
        [0, n_selected, n_selected], [threshold, threshold, 0], color=REFERENCE_COLOR, linestyle=":"
    )
    ax.plot(
        n_selected,
        threshold,
        "o",
        color=ACCENT_COLOR,
        label=f"{n_selected:,} rows below {threshold:g}",
    )
    ax.set(xlabel="rows selected, most reproducible first", ylabel="irreproducible discovery rate")
    ax.set_xlim(0, len(rates))
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    ax.set_ylim(bottom=0, auto=None)
    add_legend(ax, loc="upper left")
    return ax


def _validate_columns(
    model: GMCM, X: Any, columns: Sequence[Column] | None
) -> tuple[Array, list[int]]:
    """Return X as a float array, and the indices of `columns`, by default of all columns."""
    if not isinstance(model, GMCM):
        raise TypeError(f"model must be a GMCM, not {type(model).__name__}.")
    values, names = model._validate_features(X), get_feature_names(model)
    if columns is not None and np.ndim(columns) != 1:
        raise TypeError(f"columns must be a sequence of names or indices, not {columns!r}.")
    requested = names if columns is None else columns
    column_indices = [get_column_index("columns", column, names) for column in requested]
    if len(set(column_indices)) < max(len(column_indices), 1):
        raise ValueError(f"columns must name different columns, not {columns!r}.")
    for j in column_indices:
        require_variation(f"X column {names[j]!r}", values[:, j], values[:, [j]])
    return values, column_indices


def _compute_column_limits(
    values: Array, schema: ColumnSchema, margin: float = 0.04
) -> tuple[float, float]:
    """Return axis limits that contain the whole cell of each discrete value."""
    low, high = compute_axis_limits(values, margin)
    return low - schema.step / 2, high + schema.step / 2


def _draw_histograms(
    panel: Axes, observed: Array, samples: Array, schema: ColumnSchema, limits: tuple[float, float]
) -> None:
    """Draw both histograms scaled to `limits`, since the panel's y-axis is that of its row.

    Point masses are left out of the bins, and their stems have a scale of their own.
    """
    observed, point_masses = observed[~np.isnan(observed)], get_point_masses(schema, *limits)
    n_bins = int(np.clip(np.sqrt(len(observed)), 10, 40))
    edges = compute_bin_edges(schema, *limits, n_bins)

    def scale_to_panel(fractions: Array) -> Array:
        return limits[0] + 0.9 * np.ptp(limits) * fractions / (fractions.max() or 1)

    bin_fractions = [
        np.histogram(values[~np.isin(values, point_masses)], edges)[0] / len(values)
        for values in (observed, samples)
    ]
    data_bars, model_bars = scale_to_panel(np.array(bin_fractions))
    panel.stairs(data_bars, edges, baseline=limits[0], fill=True, color=DATA_COLOR, label="data")
    panel.stairs(
        model_bars, edges, baseline=limits[0], color=MODEL_COLOR, linewidth=1.5, label="model"
    )
    if len(point_masses):
        fractions = np.array(
            [(values[:, None] == point_masses).mean(axis=0) for values in (observed, samples)]
        )
        data_tops, model_tops = scale_to_panel(fractions)
        panel.vlines(point_masses, limits[0], data_tops, color=DATA_COLOR, linewidth=6)
        draw_stems(panel, point_masses, model_tops, bottom=limits[0], color=ACCENT_COLOR)
        index = fractions[1].argmax()
        is_left = point_masses[index] < np.mean(limits)
        panel.annotate(
            f"{fractions[1, index]:.0%}",
            (point_masses[index], model_tops[index]),
            xytext=(5 if is_left else -5, 0),
            textcoords="offset points",
            ha="left" if is_left else "right",
            va="center",
            color=ACCENT_COLOR,
            fontsize="small",
        )
