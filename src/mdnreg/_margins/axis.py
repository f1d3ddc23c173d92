"""The asinh transformation of a column, on which the adaptive estimates are computed."""

import numpy as np

from mdnreg._margins.column import Column
from mdnreg._margins.defaults import (
    AXIS_LINEAR_RANGE,
    BACKGROUND_SCALE,
    MAX_ABS_AXIS_VALUE,
    MAX_ROUNDING_WIDTH,
)
from mdnreg._utils.types import Array


def invert_asinh(y: Array) -> tuple[Array, Array]:
    """Return the standardized value at each axis coordinate `y`, and its derivative in `y`."""
    return AXIS_LINEAR_RANGE * np.sinh(y / AXIS_LINEAR_RANGE), np.cosh(y / AXIS_LINEAR_RANGE)


class AsinhAxis:
    """The `BinnedValues` of a column in the coordinate y = c asinh((x - location) / (c scale)).

    Here c is AXIS_LINEAR_RANGE. Gaussian kernels in y have heavy tails in x, and a grid of moderate
    size covers any outlier.
    """

    def __init__(self, column: Column) -> None:
        binned, self.held_out_counts = column.merged_values
        self.column, self.counts = column, binned.counts
        self.location, self.scale = column.location_scale
        self.weight_sum = float(self.counts.sum())
        self.low, self.high = (
            float(self.transform_values(np.array(bound))) if np.isfinite(bound) else bound
            for bound in (column.low, column.high)
        )
        self.y = self.transform_values(binned.values)
        self.widths = binned.widths
        if self.widths.any():
            widths = self.widths / self.scale / np.cosh(self.y / AXIS_LINEAR_RANGE)
            self.widths = np.minimum(widths, MAX_ROUNDING_WIDTH)
        # A rounded value is uniform on its interval, so the cumulative count is linear between
        # consecutive interval ends.
        ends = np.column_stack([self.y - self.widths / 2, self.y + self.widths / 2]).ravel()
        self.interval_ends = np.clip(np.maximum.accumulate(ends), self.low, self.high)
        self.cumulative_counts = _accumulate_weights(self.counts)

    def transform_values(self, x: Array) -> Array:
        """Return the axis coordinate of each value in `x`."""
        with np.errstate(over="ignore"):
            standardized = (x - self.location) / self.scale
        standardized = np.clip(standardized, -MAX_ABS_AXIS_VALUE, MAX_ABS_AXIS_VALUE)
        return AXIS_LINEAR_RANGE * np.arcsinh(standardized / AXIS_LINEAR_RANGE)

    def compute_quantiles(self, ranks: Array) -> Array:
        """Return the axis coordinates at which the cumulative count equals `ranks`."""
        return np.interp(ranks, self.cumulative_counts, self.interval_ends)

    def compute_histogram(self, weights: Array, cell_edges: Array) -> Array:
        """Sum `weights`, one for each binned value, over the cells that `cell_edges` separate."""
        cumulative = _accumulate_weights(weights)
        weight_below = np.interp(cell_edges, self.interval_ends, cumulative)
        cell_weights = np.diff(weight_below, prepend=0, append=cumulative[-1])
        return np.maximum(cell_weights, 0)

    def compute_background_density(self, y: Array) -> Array:
        """Return Student's t density with four degrees of freedom, weighted as one extra row."""
        standardized, derivative = invert_asinh(y)
        t = standardized / BACKGROUND_SCALE
        density = 0.375 / BACKGROUND_SCALE * (1 + t**2 / 4) ** -2.5
        return density * derivative / (self.weight_sum + 1) + 1e-120


def _accumulate_weights(weights: Array) -> Array:
    """Return the cumulative weight at the lower and the upper end of each value's interval."""
    return np.r_[0, np.cumsum(weights)].repeat(2)[1:-1]
