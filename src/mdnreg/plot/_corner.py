"""The one- and two-dimensional marginals of one row's distribution."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

# pyplot selects a backend and retains figures, so it is imported only if the caller gives none.
lazy from matplotlib import pyplot

from mdnreg._data.column_statistics import wrap_angles
from mdnreg._gmcm.estimator import GMCM
from mdnreg._utils.checks import check_number, get_column_index
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.types import Array
from mdnreg.distributions._checks import as_probabilities
from mdnreg.metrics._model_adapter import (
    Column,
    ModelAdapter,
    Univariate,
    count_rows,
    get_marginals,
    get_schema,
    unwrap_model,
)
from mdnreg.plot._common import (
    ACCENT_COLOR,
    CARTESIAN_TICKS,
    MODEL_COLOR,
    create_density_adapter,
    draw_points,
    set_angle_ticks,
)
from mdnreg.plot._density import BOUND_OFFSET, density
from mdnreg.plot._point_masses import (
    get_point_masses,
    move_off_point_masses,
    round_to_lattice,
    set_lattice_ticks,
)

# More panels are not legible.
MAX_DEFAULT_TARGETS = 10
# An axis has evenly spaced nodes for the tails, and quantiles, which resolve thin modes.
N_EVEN_NODES, N_QUANTILE_NODES = 64, 192
# Nodes keep this fraction of the axis from a bound, where the density may have a negligible spike.
NODE_BOUND_MARGIN = 0.003
# The number of draws from which the contour levels are estimated.
N_SAMPLES = 20_000
# Of those, this many are candidates for a marker on a point mass.
N_MARKED_SAMPLES = 1000
# Contours are interpolated, so log densities are clipped this far below the lowest level.
LOG_DENSITY_RANGE = 30
# The allowance for rounding in the comparison of a log density with a level.
LOG_DENSITY_TOLERANCE = 1e-9
# The opacity that each region adds.
REGION_OPACITY = 0.3
# The side of a panel and the minimum side of a new figure, in inches.
PANEL_SIZE, MIN_FIGURE_SIZE = 1.8, 5.5


@default_errstate
def corner(
    model: Any,
    X: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    row: int = 0,
    targets: Sequence[Column] | None = None,
    names: Sequence[str] | None = None,
    levels: ArrayLike = (0.5, 0.9, 0.99),
    figure: FigureBase | None = None,
) -> FigureBase:
    """Plot every one- and two-dimensional marginal of one row, and return the figure.

    The diagonal has the `density` of each target, shaded at the middle one of `levels`. Below it
    are the highest-density regions of each pair. Where a target is at a point mass, the pair is
    drawn as samples, and the regions divide the remaining probability.

    Parameters
    ----------
    model : distribution, MDN or FixedKernelMDN
    X : array_like of shape (n, d)
        For a distribution, the optional observed values instead.
    y : array_like of shape (n, c), optional
        The observed values, of which those of `row` are marked.
    row : int
        The index of the row.
    targets : sequence of int or str, optional
        By default all of them, if there are at most ten.
    names : sequence of c str, optional
        The names of all the targets. By default they are the columns of the training `y`.
    levels : array_like
        The probability inside each contour, as estimated from 20,000 samples.
    figure : Figure or SubFigure, optional
        The panels are added to it. By default it is a new pyplot figure.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mdnreg.distributions import JointMixture
    >>> wind = JointMixture([0.6, 0.4], [[8, 40], [9, 220]], [1, 15], period=[None, 360])
    >>> len(corner(wind, names=["speed", "direction"], figure=Figure()).axes)
    3
    """
    if figure is not None and not isinstance(figure, FigureBase):
        raise TypeError(f"figure must be a matplotlib Figure, not {type(figure).__name__}.")
    masses = np.unique(as_probabilities("levels", levels, strict=True))[::-1]
    if not masses.size:
        raise ValueError("levels must not be empty.")
    if isinstance(unwrap_model(model)[1], GMCM):
        raise TypeError("model must be an MDN or a distribution; for a GMCM, call pairs.")
    adapter = create_density_adapter(model)
    distribution, observed = _select_row(adapter, X, y, row)
    labels = _check_names(names, getattr(distribution, "_target_names", ()), adapter)
    indices, marginals = _check_targets(targets, labels), get_marginals(distribution)
    if figure is None:
        size = max(PANEL_SIZE * len(indices), MIN_FIGURE_SIZE)
        figure = pyplot.figure(figsize=(size, size), layout="constrained")

    grid = figure.add_gridspec(len(indices), len(indices))
    diagonal: dict[int, Axes] = {}
    nodes: dict[int, Array] = {}
    for position, j in enumerate(indices):
        *row_axes, ax = (
            figure.add_subplot(grid[position, column], sharex=diagonal.get(i))
            for column, i in enumerate(indices[: position + 1])
        )
        diagonal[j] = ax
        values = observed[:, j] if len(observed) else None
        density(marginals[j], values, level=masses[(len(masses) - 1) // 2], ax=ax)
        if legend := ax.get_legend():
            legend.remove()
        ax.set(xlabel="", ylabel="", yticks=[])
        nodes[j] = _select_nodes(marginals[j], *ax.get_xlim())
        for i, panel in zip(indices, row_axes, strict=False):
            _draw_regions(panel, distribution.marginal([i, j]), (nodes[i], nodes[j]), masses)
            if len(observed):
                color = panel.xaxis.label.get_color()
                panel.scatter(observed[:, i], observed[:, j], marker="+", color=color, zorder=3)
            panel.set(xlim=diagonal[i].get_xlim(), ylim=ax.get_xlim())
            _set_ticks(panel.yaxis, marginals[j])
            panel.tick_params(labelleft=i == indices[0])
        if row_axes:
            row_axes[0].set_ylabel(labels[j])
        is_bottom = j == indices[-1]
        for i, panel in zip(indices, [*row_axes, ax], strict=False):
            _set_ticks(panel.xaxis, marginals[i])
            panel.set_xlabel(labels[i] if is_bottom else "")
            panel.tick_params(labelbottom=is_bottom, labelsize="small")
    if len(indices) > 1:
        _add_region_legend(figure, masses)
    return figure


def _select_row(adapter: ModelAdapter, X: Any, y: Any, row: int) -> tuple[Any, Array]:
    """Return the distribution of `row`, and its (m, c) observations. Angles are wrapped."""
    n_rows = count_rows(X) if adapter.is_conditional else len(adapter.predict_distribution(X))
    row = check_number("row", row, -n_rows, integer=True, high=n_rows) % n_rows
    distribution = adapter.predict_distribution(X, [row])
    if (y if adapter.is_conditional else X) is None:
        return distribution, np.empty((0, len(adapter.target_indices)))
    if not adapter.is_conditional and np.ndim(X) == 1 and len(adapter.target_indices) > 1:
        X = np.tile(X, (n_rows, 1))
    observed = adapter.get_observations(X, y)
    periods = [marginal.period for marginal in get_marginals(distribution)]
    return distribution, wrap_angles(observed[[row]] if n_rows > 1 else observed, periods)


def _check_names(names: Any, known_names: Any, adapter: ModelAdapter) -> list[str]:
    """Return `names` if they are given, else `known_names`, else the adapter's."""
    n_targets = len(adapter.target_indices)
    if names is None:
        return list(known_names) if len(known_names) == n_targets else adapter.target_names
    if np.shape(names) != (n_targets,):
        raise ValueError(
            f"names must have one entry for each of {n_targets} targets; got {names!r}."
        )
    return list(map(str, names))


def _check_targets(targets: Any, names: list[str]) -> list[int]:
    """Return the indices of `targets`, by default of all."""
    if targets is None:
        if len(names) > MAX_DEFAULT_TARGETS:
            raise ValueError(
                f"There are {len(names)} targets, but at most {MAX_DEFAULT_TARGETS} are plotted by "
                "default. Select some with targets=."
            )
        return list(range(len(names)))
    if np.ndim(targets) != 1:
        raise TypeError(f"targets must be a sequence of names or indices, not {targets!r}.")
    indices = [get_column_index("targets", target, names) for target in targets]
    if len(set(indices)) < max(len(indices), 1):
        raise ValueError(f"targets must name different targets, not {targets!r}.")
    return indices


def _select_nodes(marginal: Univariate, low: float, high: float) -> Array:
    """Return the sorted nodes of an axis from `low` to `high`, inside the support."""
    schema = get_schema(marginal)
    margin = 0.0 if schema.is_discrete else NODE_BOUND_MARGIN * (high - low)
    low, high = max(low, schema.low + margin), min(high, schema.high - margin)
    quantiles = marginal.icdf((np.arange(N_QUANTILE_NODES) + 0.5) / N_QUANTILE_NODES)
    nodes = np.r_[np.linspace(low, high, N_EVEN_NODES), quantiles].clip(low, high)
    if schema.is_discrete:
        # A node just inside each end of a value's cell makes the contours follow the cells.
        half_width = (0.5 - BOUND_OFFSET) * schema.step
        nodes = round_to_lattice(schema, nodes) + np.array([[-half_width], [half_width]])
    return np.unique(nodes)


def _draw_regions(ax: Axes, pair: Any, nodes: Sequence[Array], masses: Array) -> None:
    """Draw the highest-density regions of two targets, for decreasing probabilities `masses`."""
    schemas = [get_schema(marginal) for marginal in get_marginals(pair)]
    samples = pair.sample(N_SAMPLES, rng=0)[:, 0]
    is_point_mass = np.isin(samples[:, 0], get_point_masses(schemas[0]))
    is_point_mass |= np.isin(samples[:, 1], get_point_masses(schemas[1]))
    if len(marked := samples[:N_MARKED_SAMPLES][is_point_mass[:N_MARKED_SAMPLES]]):
        draw_points(ax, marked[:, 0], marked[:, 1], color=ACCENT_COLOR, zorder=2)
    if is_point_mass.all() or min(map(len, nodes)) < 2:
        return
    thresholds = np.quantile(pair.logpdf(samples[~is_point_mass]), 1 - masses, method="lower")
    values = [
        move_off_point_masses(schema, round_to_lattice(schema, axis_nodes))
        for schema, axis_nodes in zip(schemas, nodes, strict=True)
    ]
    log_density = pair.logpdf(np.stack(np.meshgrid(*values), axis=-1).reshape(-1, 2))
    log_density = np.maximum(log_density, thresholds[0] - LOG_DENSITY_RANGE)
    log_density = log_density.reshape(len(nodes[1]), -1)
    # The discrete value whose probability is the threshold belongs to the region.
    for threshold in thresholds - LOG_DENSITY_TOLERANCE:
        if threshold < log_density.max():
            ax.contourf(
                *nodes, log_density, [threshold, np.inf], colors=MODEL_COLOR, alpha=REGION_OPACITY
            )


def _set_ticks(axis: Any, marginal: Univariate) -> None:
    if marginal.period:
        set_angle_ticks(axis, marginal.period, CARTESIAN_TICKS[:-1])
    else:
        axis.set_major_locator(MaxNLocator(4))
        set_lattice_ticks(axis, get_schema(marginal), n_bins=4)


def _add_region_legend(figure: FigureBase, masses: Array) -> None:
    handles = [
        Patch(fc=(MODEL_COLOR, 1 - (1 - REGION_OPACITY) ** n_layers), label=f"{100 * mass:g}%")
        for n_layers, mass in enumerate(masses, 1)
    ]
    figure.legend(handles=handles[::-1], loc="upper right", title="joint region", frameon=False)
