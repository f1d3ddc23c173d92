"""Joint probabilities in which an angle is counted from 0.

The latent variable of a circular column starts at the column's cut instead. A range of angles is
therefore a signed sum of up to three latent half-lines.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from mdnreg._margins import Margin
from mdnreg._margins.margin import get_period
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.types import Array


def sum_over_arcs(
    integrate: Callable[[Array], Array], margins: Sequence[Margin], X: Array, *, is_upper: bool
) -> Array:
    """Return the orthant probabilities of `X`, given `integrate`, which counts from each cut."""
    # For each circular column, the terms of its sum: the column, its limits and the signs.
    column_terms: list[list[tuple[int, Array | float, Array | float]]] = []
    for j, margin in enumerate(margins):
        if isinstance(margin, ColumnTransform) and (period := get_period(margin)):
            angles, last_angle = X[:, j], np.nextafter(period, 0)
            is_observed = ~np.isnan(angles)
            ends = margin.to_upper_ends(np.r_[last_angle, angles])
            wraps = is_observed & ((ends[1:] > ends[0]) == is_upper)
            column_terms.append(
                [(j, angles, 1.0), (j, last_angle, -1.0 * is_observed), (j, np.nan, 1.0 * wraps)]
            )
    if not column_terms:
        return integrate(X)
    out = np.zeros(len(X))
    for terms in itertools.product(*column_terms):
        corner = np.array(X, np.float64)
        signs = np.ones(len(X))
        for j, limits, sign in terms:
            corner[:, j] = limits
            signs *= sign
        if len(rows := np.flatnonzero(signs)):
            out[rows] += signs[rows] * integrate(corner[rows])
    return np.clip(out, 0, 1)
