"""Scalar functions of the targets, whose regressions show which inputs affect the density."""

from itertools import combinations

import numpy as np
from numpy.polynomial.legendre import legvander

from mdnreg._data.dataset import Batch
from mdnreg._mdn.screening import defaults
from mdnreg._mdn.targets import Targets
from mdnreg._utils.types import Array


def compute_ranks(values: Array, sample_weight: Array) -> Array:
    """Return the weighted mid-ranks of `values`, in (0, 1). Equal values have equal ranks."""
    indices = np.unique(values, return_inverse=True)[1]
    weights = np.bincount(indices, sample_weight)
    return ((np.cumsum(weights) - weights / 2) / weights.sum())[indices]


def standardize_rows(rows: Array, sample_weight: Array) -> Array:
    """Give each row mean 0 and variance 1. A constant row becomes 0."""
    row_weights = sample_weight / sample_weight.sum()
    centered = rows - (rows @ row_weights)[:, None]
    variances = (centered**2 @ row_weights)[:, None]
    is_varying = variances > defaults.MIN_RESPONSE_VARIANCE
    return is_varying * centered / np.sqrt(np.where(is_varying, variances, 1))


def compute_location_responses(targets: Targets, sample: Batch) -> Array:
    """Return standardized rows: a linear target clipped to its support, or an angle's cos, sin."""
    rows = []
    for target, values in zip(targets.columns, targets.standardize(sample.y).values, strict=True):
        if target.family.is_circular:
            rows += [np.cos(2 * np.pi * values), np.sin(2 * np.pi * values)]
        else:
            support = np.r_[target.knots, target.point_masses]
            rows.append(np.clip(values, support.min(), support.max()))
    return standardize_rows(np.array(rows), sample.sample_weight)


def compute_shape_responses(residuals: Array, sample_weight: Array, max_degree: int) -> Array:
    """Return standardized rows that measure the scale, shape and dependence of `residuals`.

    They are the Legendre polynomials of each row's ranks, of degrees 2 to `max_degree`, and the
    product of the ranks of each pair of rows. All are bounded, so outliers have little effect.
    """
    ranks = [2 * compute_ranks(row, sample_weight) - 1 for row in residuals]
    rows = [polynomial for row in ranks for polynomial in legvander(row, max_degree).T[2:]]
    rows += [first * second for first, second in combinations(ranks, 2)]
    return standardize_rows(np.array(rows), sample_weight)
