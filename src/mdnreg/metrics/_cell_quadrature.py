"""The mean of a density over the cell of each observation, by Gauss-Legendre quadrature."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mdnreg._utils.types import Array, Indices

# Takes a selection of the rows, and returns the function from their (m, c) points to log densities.
type SelectLogDensity = Callable[[Any], Callable[[Array], Array]]

# Limits on the number of nodes of the tensor rule: along one rounded target, and in a whole cell.
MAX_NODES_PER_TARGET = 8
MAX_NODES_PER_CELL = 512
# With fewer rounded targets, the tensor rule has few enough nodes to be used for every row.
MIN_SEPARABLE_TARGETS = 3
# The separable rule is accepted up to this bound on its error, in nats. The bound is reached only
# by perfectly correlated targets, and typical errors are 30 times smaller.
MAX_SEPARABLE_ERROR = 0.02


def integrate_log_cell_density(
    select: SelectLogDensity,
    y: Array,
    resolutions: Array,
    integrate_rows: Callable[[Indices], Array] | None = None,
) -> Array:
    """Return the log mean density of the cells of widths `resolutions` around the (n, c) `y`.

    If `integrate_rows` is given, it replaces the tensor rule for the rows that it receives.
    """
    n_rounded_targets = max(int(np.count_nonzero(resolutions)), 1)
    order = choose_tensor_order(n_rounded_targets)
    log_density, rows = np.empty(len(y)), np.arange(len(y))
    if n_rounded_targets >= MIN_SEPARABLE_TARGETS:
        log_density, error_bounds = _apply_separable_rule(select(slice(None)), y, resolutions)
        is_accepted = error_bounds <= MAX_SEPARABLE_ERROR
        if order == 1 and not integrate_rows:
            # A tensor rule of one node is less accurate still, but its result is never NaN.
            is_accepted = np.isfinite(log_density)
        rows = rows[~is_accepted]
    if len(rows) and integrate_rows:
        log_density[rows] = integrate_rows(rows)
    elif len(rows):
        log_density[rows] = _apply_tensor_rule(select(rows), y[rows], resolutions, order)
    return log_density


def choose_tensor_order(n_rounded_targets: int) -> int:
    """Return the number of nodes along each rounded target."""
    # The 1e-9 keeps an exact root from being truncated to the integer below it.
    return min(int(MAX_NODES_PER_CELL ** (1 / n_rounded_targets) + 1e-9), MAX_NODES_PER_TARGET)


def build_tensor_rule(orders: Iterable[int]) -> tuple[Array, Array]:
    """Return the (m, c) nodes and (m,) weights for the unit cube that is centered on 0."""
    rules = [np.column_stack(np.polynomial.legendre.leggauss(order)) / 2 for order in orders]
    points: Array = np.array(list(itertools.product(*rules)), dtype=np.float64)
    return points[..., 0], points[..., 1].prod(axis=1)


def _apply_tensor_rule(
    logpdf: Callable[[Array], Array], y: Array, resolutions: Array, order: int
) -> Array:
    log_density = np.full(len(y), -np.inf)
    for nodes, weight in zip(*build_tensor_rule(np.where(resolutions, order, 1)), strict=True):
        log_terms = logpdf(y + nodes * resolutions) + np.log(weight)
        log_density = np.logaddexp(log_density, log_terms)
    return log_density


def _apply_separable_rule(
    logpdf: Callable[[Array], Array], y: Array, resolutions: Array
) -> tuple[Array, Array]:
    """Return the log mean densities from 2 m + 1 nodes for m rounded targets, and error bounds.

    The density at the center is multiplied by its relative mean along each axis, which is exact for
    independent targets. With the gradient g and the Hessian H of the log density in units of cells,
    the leading error is the sum over i != j of (H_ij**2 + 2 H_ij g_i g_j) / 576. The bound follows
    from H_ij**2 <= H_ii H_jj.
    """
    (_, _, node), (side_weight, center_weight, _) = np.divide(np.polynomial.legendre.leggauss(3), 2)
    center = logpdf(y)
    log_density, (curvature_sum, product_sum) = center.copy(), np.zeros((2, len(y)))
    with np.errstate(over="ignore", invalid="ignore"):
        for step in np.diag(node * resolutions)[resolutions > 0]:
            below, above = logpdf(y - step) - center, logpdf(y + step) - center
            sides = np.log(side_weight) + np.logaddexp(below, above)
            log_density += np.logaddexp(sides, np.log(center_weight))
            curvatures = np.abs(below + above) / node**2
            curvature_sum += curvatures
            product_sum += np.sqrt(curvatures) * np.abs(above - below) / (2 * node)
        return log_density, (curvature_sum**2 + 2 * product_sum**2) / 576
