"""The domain of the training features, and the continuation of a density beyond its edges."""

from dataclasses import dataclass

import numpy as np

from mdnreg._core import mdn as core
from mdnreg._utils.types import Array, Indices

# The core has both constants too. It tests every direction on every row, so there are few.
MAX_DIRECTIONS = 8
# The error due to curvature grows quadratically up to this distance, and linearly beyond it.
MAX_QUADRATIC_DISTANCE = 2
# The last axis of `Extrapolation.edges`.
LIMIT, UNIT, MAX_DISTANCE = range(3)


@dataclass(frozen=True)
class Extrapolation:
    """A domain with a low and a high edge on each axis: m columns of X, and then k directions.

    A row outside it is evaluated at its projection. For each edge that it has passed, let
    t = min(|coordinate - limit| / unit, max_distance), and let (s, a, b, c) be the continuation of
    a target. Its kernels' means gain s t, and their variances gain
    a t + b t**2 + c t**2 min(t, MAX_QUADRATIC_DISTANCE)**2.
    """

    columns: Indices
    # A row's coordinates along the (k, m) directions are directions @ ((x - centers) / scales).
    centers: Array
    scales: Array
    directions: Array
    # Shapes (m + k, 2, 3) and (m + k, 2, c, 4).
    edges: Array
    continuations: Array

    def project_rows(self, X: Array) -> tuple[Array, Array, Array]:
        """Return the projection of float64 `X`, and the (c, n) shifts and added variances."""
        projected = X.copy()
        shifts, variances = np.zeros((2, self.continuations.shape[2], len(X)))
        core.project_rows(self, X, projected, shifts, variances)
        return projected, shifts, variances
