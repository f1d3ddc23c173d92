"""Periodic density estimates, from an estimator on the line.

The angles are repeated beyond both ends of one period, so that kernels cross the cut. The two
estimates near the cut are then blended, which makes the density continuous there.
"""

from collections.abc import Callable

import numpy as np

from mdnreg._margins import defaults
from mdnreg._margins.column import Column
from mdnreg._margins.table import TableMargin, integrate_simpson
from mdnreg._utils.types import Array
from mdnreg.distributions._warp import compute_margin_logpdf


def fit_periodic_margin(column: Column, fit_table: Callable[[Column], TableMargin]) -> TableMargin:
    """Return the margin of `column`, whose support is one period, from the estimator given."""
    cut, period = column.low, column.high - column.low
    table = fit_table(_repeat_across_cut(column))

    def compute_density(turns: Array) -> Array:
        """Return the density at fractions of a period from the cut."""
        images = turns + np.array([[-1], [0], [1]])
        depths = np.minimum(images, 1 - images) / defaults.CIRCULAR_BLEND_TURNS
        weights = (1 + np.sin(np.pi / 2 * np.clip(depths, -1, 1))) / 2
        log_densities = compute_margin_logpdf(*table.forward(cut + period * images))
        return (weights * np.exp(log_densities + np.log(period))).sum(axis=0)

    knots = np.r_[table.knots, table.inverse(defaults.CIRCULAR_TAIL_SCORES)]
    nodes = _select_nodes((knots - cut) / period)
    density = compute_density(nodes)
    masses = integrate_simpson(nodes, density, compute_density((nodes[:-1] + nodes[1:]) / 2))
    return TableMargin.from_density(
        cut,
        period,
        nodes,
        density,
        masses,
        bounds=(column.low, column.high),
        reaches_bounds=(True, True),
        is_usable=density > 0,
    )


def _repeat_across_cut(column: Column) -> Column:
    """Return `column` with copies of the values near each end of its support beyond the other."""
    period = column.high - column.low
    padding = defaults.CIRCULAR_PADDING_TURNS * period
    low, high = column.low - padding, column.high + padding
    x = np.r_[column.x - period, column.x, column.x + period]
    weights = None if column.sample_weight is None else np.tile(column.sample_weight, 3)
    repeated = Column(x, weights, column.rows_per_weight).select_rows((x > low) & (x < high))
    # A side without copies gets a power-law tail, which leaves every angle some density.
    return repeated.with_support(
        low - column.resolution / 2 if repeated.min_value < column.low else -np.inf,
        high + column.resolution / 2 if repeated.max_value > column.high else np.inf,
        column.resolution,
    )


def _select_nodes(turns: Array) -> Array:
    """Return the `turns` between 0 and 1, and the nodes of a uniform grid where they are sparse."""
    grid = np.linspace(0, 1, defaults.N_CIRCULAR_CELLS + 1)
    turns = np.unique(turns[(turns > grid[1] / 4) & (turns < 1 - grid[1] / 4)])
    is_distant = turns.searchsorted(grid - grid[1] / 4) == turns.searchsorted(grid + grid[1] / 4)
    return np.union1d(turns, grid[is_distant])
