"""The mean of the upper quantiles of a distribution on the line."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._utils.types import Array
from mdnreg.distributions import _checks as checks


class LinearDistribution(Protocol):
    def icdf(self, u: ArrayLike, *, outer: bool = False) -> Array: ...

    def mean(self) -> Array: ...

    def _compute_expected_excess(self, y: Array) -> Array: ...


def compute_tail_mean(distribution: LinearDistribution, u: ArrayLike, outer: bool) -> Array:
    """Return q + E[max(Y - q, 0)] / (1 - u) for the quantile q at u.

    Unlike E[Y | Y > q], this counts the part of a point mass at q that lies above the level u.
    """
    levels = checks.as_probabilities("u", u)
    quantiles = distribution.icdf(levels, outer=outer)
    if not quantiles.size:
        return quantiles
    if outer:
        columns, levels = quantiles, levels.reshape(1, -1)
    else:
        shape = -1, quantiles.shape[-1]
        levels = np.broadcast_to(checks.align_with_result(levels), quantiles.shape).reshape(shape).T
        columns = quantiles.reshape(shape).T
    excess = distribution._compute_expected_excess(np.where(np.isfinite(columns), columns, 0.0))
    result = columns + np.divide(excess, 1 - levels, out=np.zeros_like(excess), where=levels < 1)
    if not levels.all():
        result = np.where(levels == 0, distribution.mean()[:, None], result)
    return result if outer else result.T.reshape(quantiles.shape)
