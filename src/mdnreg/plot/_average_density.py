"""The average of the rows' densities, against the histogram of their observed targets."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from mdnreg._utils.arrays import as_sample_weight
from mdnreg._utils.checks import check_number
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.parallel import split_rows
from mdnreg._utils.types import Array
from mdnreg.distributions._checks import as_finite_array
from mdnreg.distributions._schema import ColumnSchema
from mdnreg.metrics._model_adapter import MAX_BLOCK_ROWS, Column, get_schema
from mdnreg.plot._common import (
    CARTESIAN_TICKS,
    DATA_COLOR,
    MODEL_COLOR,
    add_legend,
    compute_axis_limits,
    create_density_adapter,
    get_or_create_axes,
    set_angle_ticks,
)
from mdnreg.plot._point_masses import (
    compute_bin_edges,
    draw_point_masses,
    get_point_masses,
    set_lattice_ticks,
)

# The default number of bins is the square root of the row count, within these limits.
MIN_BINS, MAX_BINS = 10, 100


@default_errstate
def average_density(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    bins: int | ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    target: Column | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the average predicted density of the rows over the histogram of their targets.

    Both use the same bins, so they differ only by sampling noise if the model is right. A point
    mass is left out of the bins, and has a stem on a second vertical axis. Parameters that are not
    listed are those of `mdnreg.metrics.coverage`.

    Parameters
    ----------
    bins : int or array_like, optional
        The maximum number of bins, or their increasing edges. A bin includes its upper edge.
    ax : Axes, optional

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mdnreg.distributions import Mixture
    >>> rng = np.random.default_rng(0)
    >>> dist = Mixture(1.0, rng.exponential(size=(1000, 1)), 0.2)
    >>> ax = average_density(dist, dist.sample(rng=rng), ax=Figure().add_subplot())
    """
    adapter = create_density_adapter(model, target)
    adapter.require_one_target()
    observed = adapter.get_observations(X, y)[:, 0]
    adapter, features = adapter.encode_features(X)
    schema = get_schema(adapter.predict_distribution(features, [0]))
    weights = as_sample_weight(sample_weight, len(observed))
    weights /= weights.max()
    weights /= weights.sum()
    edges = _select_edges(bins, observed[weights > 0], schema, adapter.get_resolutions("auto")[0])
    point_masses, turns, points = get_point_masses(schema), np.zeros(len(edges)), edges
    if schema.period:
        # The cdf of an angle is continued past the period, for a bin that contains 0.
        turns, points = np.divmod(edges, schema.period)
        observed = edges[-1] - (edges[-1] - observed) % schema.period

    cumulative, probabilities = np.zeros(len(edges)), np.zeros(len(point_masses))
    for rows in split_rows(len(observed), MAX_BLOCK_ROWS):
        distribution = adapter.predict_distribution(features, rows)
        if weight_sum := weights[rows].sum():
            average = distribution.average(weights[rows] if len(distribution) > 1 else None)
            cumulative += weight_sum * (average.cdf(points) + turns)
            if len(point_masses):
                probabilities += weight_sum * average.pmf(point_masses)
    predicted = np.diff(cumulative) - _sum_in_bins(edges, point_masses, probabilities)
    fractions = _sum_in_bins(edges, observed, weights * ~np.isin(observed, point_masses))

    ax, widths = get_or_create_axes(ax), np.diff(edges) / (schema.step or 1)
    ax.stairs(fractions / widths, edges, fill=True, color=DATA_COLOR, label="observed")
    ax.stairs(predicted / widths, edges, color=MODEL_COLOR, linewidth=1.5, label="predicted")
    ax.set(xlabel=adapter.target_names[0], ylabel="probability" if schema.step else "density")
    set_lattice_ticks(ax.xaxis, schema)
    if schema.period:
        set_angle_ticks(ax.xaxis, schema.period, CARTESIAN_TICKS)
    handles = ax.get_legend_handles_labels()[0]
    if len(point_masses):
        observed_probabilities = weights @ (observed[:, None] == point_masses)
        handles.append(draw_point_masses(ax, point_masses, probabilities, observed_probabilities))
    add_legend(ax, handles=handles)
    return ax


def _select_edges(bins: Any, observed: Array, schema: ColumnSchema, resolution: float) -> Array:
    """Validate `bins`, and return the edges. Each bin holds as many rounded values as the next."""
    if np.ndim(bins):
        edges = as_finite_array("bins", bins)
        if edges.ndim != 1 or len(edges) < 2 or (np.diff(edges) <= 0).any():
            raise ValueError(f"bins must be a count, or at least 2 increasing edges; got {bins!r}.")
        if schema.period and np.ptp(edges) > schema.period:
            raise ValueError(f"bins must span at most period={schema.period:g}; got {bins!r}.")
        return edges
    if bins is None:
        bins = int(np.clip(np.sqrt(len(observed)), MIN_BINS, MAX_BINS))
    bins = check_number("bins", bins, 1, integer=True)
    if schema.period:
        if not resolution:
            return np.linspace(0, schema.period, bins + 1)
        # The bins cover one period, from an edge between two rounded values.
        low = observed[0] % resolution - resolution / 2
        edges = np.unique(np.rint(np.linspace(0, schema.period / resolution, bins + 1)))
        return low + resolution * edges
    low, high = compute_axis_limits(observed)
    if resolution and not schema.is_discrete:
        schema = replace(schema, is_discrete=True, resolution=resolution, offset=observed[0])
    elif low == high:
        low, high = low - max(abs(low), 1) / 2, high + max(abs(high), 1) / 2
    return compute_bin_edges(schema, low, high, bins)


def _sum_in_bins(edges: Array, values: Array, weights: Array) -> Array:
    """Sum `weights` over the bins of `values`, each of which includes its upper edge."""
    return np.bincount(edges.searchsorted(values), weights, len(edges) + 1)[1:-1]
