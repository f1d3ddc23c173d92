"""The domain of one target: the real line, or a circle with a period.

The two classes have the same methods, so callers do not test whether a target is circular.
"""

from collections.abc import Callable, Sequence

import numpy as np

from mdnreg._core import mixture1d as core
from mdnreg._utils.types import Array

type QuantileFunction = Callable[..., None]


def wrap_angles(angles: Array, period: float) -> Array:
    """Wrap `angles` to [0, period). `np.mod` alone rounds a tiny negative angle to `period`."""
    wrapped = np.mod(angles, period)
    return np.where(wrapped == period, 0.0, wrapped)


def unwrap_angles(angles: Array, cut: float, period: float) -> Array:
    """Wrap `angles` to [cut, cut + period), where `cut` is in (0, period]."""
    wrapped = wrap_angles(angles, period)
    return np.where(wrapped < cut, wrapped + period, wrapped)


class Line:
    """The real line, on which kernels are Gaussian and values need no wrapping."""

    # The core takes a period of 0 to mean the line.
    period = 0.0
    # The cost of a tail probability, relative to that of a Gaussian kernel.
    tail_cost_factor = 1

    def reduce_inputs(self, values: Array) -> Array:
        return values

    def wrap_cdf_inputs(self, values: Array) -> Array:
        return values

    def wrap_outputs(self, values: Array) -> Array:
        return values

    def clip_quantiles(self, quantiles: Array) -> Array:
        return quantiles

    def solve_central_quantiles(
        self,
        functions: Sequence[QuantileFunction],
        weights: Array,
        means: Array,
        scales: Array,
        u: Array,
        out: Array,
    ) -> None:
        """Write the quantiles at `u` from `functions[j]` to `out[:, j]`."""
        _solve_quantiles(functions, weights, means, scales, self.period, u, out)


class Circle:
    """A circle of circumference `period`, on which kernels are circular normal."""

    tail_cost_factor = 4

    def __init__(self, period: float) -> None:
        self.period = period

    def reduce_inputs(self, values: Array) -> Array:
        """Reduce `values` to (-period, period), without rounding."""
        return np.asarray(np.fmod(values, self.period))

    def wrap_cdf_inputs(self, values: Array) -> Array:
        """Wrap `values` to [0, period]. The CDF is 1 at `period`, so that value is kept."""
        return np.where(values == self.period, values, np.mod(values, self.period))

    def wrap_outputs(self, values: Array) -> Array:
        """Wrap `values` to [0, period)."""
        return wrap_angles(values, self.period)

    def clip_quantiles(self, quantiles: Array) -> Array:
        """Keep `quantiles` below `period`. Wrapping them to 0 would break their order."""
        return np.minimum(quantiles, np.nextafter(self.period, 0))

    def solve_central_quantiles(
        self,
        functions: Sequence[QuantileFunction],
        weights: Array,
        means: Array,
        scales: Array,
        u: Array,
        out: Array,
    ) -> None:
        """Like `Line`'s, with probability accumulated from opposite the mean direction."""
        period, moments = self.period, np.empty((len(out), 2))
        core.compute_moments(
            weights=weights, means=means, scales=scales, period=period, out=moments
        )
        origin = moments[:, :1] - period / 2
        _solve_quantiles(functions, weights, means - origin, scales, period, u, out)
        # An interval of one full period would wrap to zero length.
        out[:] = wrap_angles(np.minimum(out, period * (1 - 1e-15)) + origin, period)


type Domain = Line | Circle

LINE = Line()


def make_domain(period: float | None) -> Domain:
    """Return the circle with the given `period`, or the line if `period` is None or 0."""
    return Circle(period) if period else LINE


def _solve_quantiles(
    functions: Sequence[QuantileFunction],
    weights: Array,
    means: Array,
    scales: Array,
    period: float,
    u: Array,
    out: Array,
) -> None:
    for j, function in enumerate(functions):
        column = out[:, j : j + 1]
        function(weights=weights, means=means, scales=scales, period=period, u=u, out=column)
    if len(functions) > 1:
        # If rounding made low > high, an interval would appear to cover the whole circle.
        np.maximum(out[:, 0], out[:, -1], out=out[:, -1])
