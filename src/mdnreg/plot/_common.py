"""Axes, colours, axis limits and tables for all plots."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PathCollection

# pyplot selects a backend and retains figures, so it is imported only if the caller gives no Axes.
lazy from matplotlib import pyplot

from mdnreg._utils.arrays import get_column_names
from mdnreg._utils.types import Array, Indices
from mdnreg.metrics._model_adapter import Column, ModelAdapter
from mdnreg.metrics._scipy_forecast import ScipyForecast

# The first two colours come from the user's property cycle.
MODEL_COLOR, ACCENT_COLOR, REFERENCE_COLOR = "C0", "C1", "0.55"
# The colour of the histograms of the data.
DATA_COLOR = "0.75"
# Tick positions for circular targets, as fractions of the period.
CARTESIAN_TICKS, POLAR_TICKS = np.linspace(0, 1, 5), np.arange(8) / 8
# Additional markers would overlap, and slow down rendering.
MAX_SCATTER_POINTS = 5000


def create_density_adapter(model: Any, target: Column | None = None) -> ModelAdapter:
    """Return the adapter of a model whose density is plotted."""
    adapter = ModelAdapter(model, target)
    if isinstance(adapter.model, ScipyForecast):
        raise TypeError(
            "model must be an estimator or a distribution of mdnreg. Only pit_histogram and "
            "coverage_curve accept a univariate distribution of SciPy."
        )
    return adapter


def get_or_create_axes(ax: Axes | None, projection: str | None = None) -> Axes:
    """Validate and return `ax`, or create the axes of a new pyplot figure if it is None."""
    if ax is None:
        return pyplot.figure(layout="constrained").add_subplot(projection=projection)
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    if projection and ax.name != projection:
        raise ValueError(f'ax must have projection="{projection}"; got "{ax.name}".')
    return ax


def subsample_rows(n_rows: int, max_rows: int = MAX_SCATTER_POINTS) -> Indices:
    """Return the sorted indices of at most `max_rows` rows, sampled with a fixed seed."""
    if n_rows <= max_rows:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, max_rows, replace=False))


def draw_points(ax: Axes, x: Array, y: Array, label: str = "data", **style: Any) -> None:
    """Draw a scatter plot whose marker size and opacity decrease with the number of points.

    The default colour is that of the axis labels.
    """
    rows = subsample_rows(len(x))
    shrink_factor = np.sqrt(max(len(rows), 100) / 100)
    default_style: dict[str, Any] = {
        "color": ax.xaxis.label.get_color(),
        "s": 12 / shrink_factor,
        "alpha": 0.75 / shrink_factor**0.35,
    }
    ax.scatter(x[rows], y[rows], linewidths=0, label=label, **default_style | style)


def compute_axis_limits(values: Array, margin: float = 0.04) -> tuple[float, float]:
    """Return the range of `values` without NaN and outliers, padded by the fraction `margin`."""
    low, high = np.nanquantile(values, [0.01, 0.99])
    max_distance = 2 * (high - low) or np.inf
    inliers = values[(values >= low - max_distance) & (values <= high + max_distance)]
    padding = margin * np.ptp(inliers)
    return inliers.min() - padding, inliers.max() + padding


def make_table_like(X: Any, columns: Sequence[Any]) -> Any:
    """Return `columns` as a table with the type and column names of X, which models validate."""
    if names := get_column_names(X):
        # An Arrow table has no public constructor.
        return getattr(X, "from_pydict", type(X))(dict(zip(names, columns, strict=True)))
    return np.column_stack(columns)


def set_angle_ticks(axis: Axis, period: float, fractions: Array, axis_scale: float = 1.0) -> None:
    """Set ticks at `fractions` of `period`. The axis coordinate is the angle times `axis_scale`."""
    if np.isclose(period, 2 * np.pi):
        labels = [_format_pi_multiple(Fraction(2 * fraction)) for fraction in fractions]
    else:
        labels = [f"{period * fraction:.4g}" for fraction in fractions]
    axis.set_ticks(axis_scale * period * fractions, labels)


def _format_pi_multiple(multiple: Fraction) -> str:
    if not multiple:
        return "0"
    numerator = "π" if multiple.numerator == 1 else f"{multiple.numerator}π"
    return numerator if multiple.denominator == 1 else f"{numerator}/{multiple.denominator}"


def add_legend(ax: Axes, loc: Any = "best", **options: Any) -> None:
    """Add a legend in a small font, whose scatter markers are opaque and of a fixed size."""
    for handle in ax.legend(loc=loc, fontsize="small", **options).legend_handles:
        if isinstance(handle, PathCollection):
            handle.set(sizes=[16], alpha=1)
