"""The empirical margin, which has normal scores but no density."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from mdnreg._margins.column import Column
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class RankMargin:
    """The sorted distinct `values`, and in `levels` the average rank of each divided by N + 1."""

    values: Array
    levels: Array

    @classmethod
    def fit(cls, x: Array, sample_weight: Array) -> Self:
        values, counts = Column(x, sample_weight).value_counts
        last_ranks = np.cumsum(counts)
        return cls(values, (last_ranks - (counts - 1) / 2) / (last_ranks[-1] + 1))

    def forward(self, x: Array) -> tuple[Array, Array]:
        """Return normal scores, interpolated and clipped to the data, and NaN log derivatives."""
        z = np.asarray(ndtri(_interpolate_in_order(x, self.values, self.levels)))
        return z, np.full(np.shape(x), np.nan)

    def inverse(self, z: Array) -> Array:
        return _interpolate_in_order(ndtr(z), self.levels, self.values)

    @property
    def knots(self) -> Array:
        return np.unique(self.inverse(np.linspace(-5, 5, 257)))


def _interpolate_in_order(points: Array, knots: Array, values: Array) -> Array:
    """Call `np.interp` on the sorted `points`, which is several times faster for many `knots`."""
    flat_points = np.ravel(points)
    order, result = np.argsort(flat_points), np.empty(len(flat_points))
    sorted_result = np.interp(flat_points[order], knots, values)
    result[order] = sorted_result
    return result.reshape(np.shape(points))
