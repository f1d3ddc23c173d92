"""From a smooth curve to the spline of a column's transform, with closed gaps and with jumps."""

from dataclasses import replace

import numpy as np

from mdnreg._margins import defaults
from mdnreg._margins.curves import Curve
from mdnreg._margins.table import TableMargin
from mdnreg._utils.types import Array


def tabulate_curve(
    curve: Curve, value_range: tuple[float, float], clusters: Array
) -> tuple[Array, Array, Array]:
    """Return knots across `value_range`, with the curve's latent values and derivatives there.

    The latent space between two `clusters` is shortened. The curve continues as a line for a margin
    beyond each, and one cell of the spline covers the rest of the gap.
    """
    low, high = value_range
    knots = np.unique(np.r_[low, high, clusters.ravel(), curve.place_knots(low, high)])
    knots = knots[(knots >= low) & (knots <= high)]
    latent, derivatives = curve.evaluate(knots)
    # Rounding can undo the order of knots that are very close.
    is_distinct = np.r_[np.diff(latent) > defaults.MIN_LATENT_STEP * np.ptp(latent), True]
    table = np.array([knots, latent, derivatives])[:, is_distinct | np.isin(knots, clusters)]
    if len(clusters):
        lengths = np.diff(curve.evaluate(clusters.ravel())[0])[::2]
        for start, stop in clusters.ravel()[1:-1].reshape(-1, 2):
            table = _close_gap(table, start, stop, defaults.CLUSTER_MARGIN * lengths.max())
    return table[0], table[1], table[2]


def _close_gap(table: Array, start: float, stop: float, margin: float) -> Array:
    """Shorten the latent distance between the knots `start` and `stop` to three margins."""
    left, right = table[:, table[0] <= start], table[:, table[0] >= stop]
    left_end = left[:, -1] + [margin / left[2, -1], margin, 0]
    right_end = right[:, 0] - [margin / right[2, 0], margin, 0]
    excess = right_end[1] - left_end[1] - margin
    if excess <= 0 or left_end[0] >= right_end[0]:
        return table
    right = np.column_stack([right_end, right]) - [[0], [excess], [0]]
    return np.column_stack([left, left_end, right])


def insert_jumps(table: TableMargin, values: Array, heights: Array) -> TableMargin:
    """Return a spline with a knot at each of the sorted `values`, where it jumps by `heights`."""
    latent, log_derivatives = table.forward(values)
    # Far past the knots, distances shrink to their logarithm, so that a jump keeps its digits.
    nearest = np.clip(latent, *table.normal_scores[[0, -1]])
    reach = defaults.MAX_POINT_MASS_DISTANCE * np.ptp(table.normal_scores)
    latent = nearest + reach * np.arcsinh((latent - nearest) / reach)
    knots = (values - table.location) / table.scale
    inserted = np.array([knots, latent, np.exp(log_derivatives) * table.scale])
    existing = np.array([table.standardized_knots, table.normal_scores, table.derivatives])
    existing = existing[:, ~np.isin(existing[0], knots)]
    cumulative_heights = np.r_[0, np.cumsum(heights)]
    existing[1] += cumulative_heights[knots.searchsorted(existing[0])]
    inserted[1] += cumulative_heights[:-1]
    upper_ends = (inserted + np.outer([0, 1, 0], heights))[:, heights > 0]
    merged = np.hstack([existing, inserted, upper_ends])
    knots, latent, derivatives = merged[:, np.argsort(merged[0], kind="stable")]
    if knots[-1] == knots[-2]:
        # A value on the last knot is evaluated in the last cell, which must have a width.
        rise = defaults.LAST_CELL_RISE * np.ptp(table.normal_scores)
        limit = (knots[-1] + (table.high - table.location) / table.scale) / 2
        end = max(min(knots[-1] + rise / derivatives[-1], limit), np.nextafter(knots[-1], np.inf))
        knots, latent = np.r_[knots, end], np.r_[latent, latent[-1] + rise]
        derivatives = np.r_[derivatives, derivatives[-1]]
    return replace(table, standardized_knots=knots, normal_scores=latent, derivatives=derivatives)
