"""The probability of a cell in several linear targets, computed for each kernel.

Moment matching gives every kernel's term. It is exact for independent targets and for one interval.
Gauss-Legendre quadrature then replaces the terms that matter, where it is the more accurate.
"""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from mdnreg._core import copula as core
from mdnreg._gmcm.intervals import sum_log_terms
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import map_row_blocks, serial_blas, split_rows
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions import JointMixture
from mdnreg.metrics._cell_quadrature import build_tensor_rule, choose_tensor_order

# The time is cubic in the number of targets. With more, the separable rule is used for every row.
MAX_RECTANGLE_TARGETS = 12
# The entries of the correlation factors in a block of rows, and the terms in a block of quadrature.
BLOCK_FACTOR_VALUES = 2**19
BLOCK_NODE_VALUES = 2**15
# A kernel with a smaller responsibility changes the score by less, even if its term is inexact.
MIN_REFINED_RESPONSIBILITY = 1e-5
# Quadrature is the less accurate with fewer nodes per target than this.
MIN_REFINED_ORDER = 3
# So it is beyond this width per node, in standard deviations of a target given all the others, or
# if the log density changes across the cell by this multiple of the squared number of nodes.
MAX_WIDTH_PER_NODE = 2.3
MAX_SLOPE_PER_SQUARED_ORDER = 3.0


def has_rectangular_cells(resolutions: Array, periods: Iterable[float | None]) -> bool:
    """Return whether this module applies. Untransformed targets have these `resolutions`."""
    # The tensor rule is faster for one rounded target.
    is_rounded = bool(np.count_nonzero(resolutions) > 1)
    return is_rounded and len(resolutions) <= MAX_RECTANGLE_TARGETS and not any(periods)


def compute_log_rectangle_probabilities(
    select_mixture: Callable[[slice], JointMixture],
    ends: Array,
    has_intervals: Mask,
    n_threads: int | None,
) -> Array:
    """Return the log probability between the (2, n, c) `ends`. Equal ends contribute a density.

    The ends are equal in every target that is not in `has_intervals`.
    """
    n_kernels, n_targets = select_mixture(slice(0, 1)).means.shape[1:]
    block_size = get_block_size(n_kernels * n_targets**2, BLOCK_FACTOR_VALUES)

    def run_block(rows: slice) -> Array:
        mixture = select_mixture(rows)
        # Weights may be 0, and ends infinite.
        with np.errstate(all="ignore"):
            return _integrate_mixture(mixture, ends[:, rows], has_intervals)

    with serial_blas:
        return np.concatenate(map_row_blocks(run_block, ends.shape[1], block_size, n_threads))


def _integrate_mixture(mixture: JointMixture, ends: Array, has_intervals: Mask) -> Array:
    (_, n_rows, n_targets), n_kernels = ends.shape, mixture.weights.shape[1]
    shape = n_rows, n_kernels, n_targets
    means, scales = np.broadcast_to(mixture.means, shape), np.broadcast_to(mixture.scales, shape)
    factors = np.eye(n_targets) if mixture._factors is None else np.asarray(mixture._factors)
    factors = np.broadcast_to(factors, (*shape, n_targets))
    # Conditioning on a point is exact, so the points go first.
    order, terms = np.argsort(has_intervals, kind="stable"), np.empty((n_kernels, n_rows))
    core.integrate_rectangles(means, scales, factors, ends[0], ends[1], order, terms)
    log_weights = np.log(mixture.weights.T)
    n_nodes = choose_tensor_order(int(np.count_nonzero(has_intervals)))
    if mixture._factors is not None and n_nodes >= MIN_REFINED_ORDER:
        weighted = terms + log_weights
        k, i = np.nonzero(weighted > weighted.max(axis=0) + np.log(MIN_REFINED_RESPONSIBILITY))
        node_counts = tuple(np.where(has_intervals, n_nodes, 1).tolist())
        refined = _integrate_kernels(
            means[i, k], scales[i, k], factors[i, k], ends[:, i], node_counts
        )
        terms[k, i] = np.where(np.isnan(refined), terms[k, i], refined)
    return sum_log_terms(terms + log_weights)


def _integrate_kernels(
    means: Array, scales: Array, factors: Array, ends: Array, node_counts: tuple[int, ...]
) -> Array:
    """Return the log probabilities of p kernels between the (2, p, c) `ends`, by quadrature.

    The result is NaN where moment matching is the more accurate. At the offset x from the center,
    in cells, the whitened residual is z + A x. Its squared norm is a polynomial in x.
    """
    c, n_nodes = len(node_counts), max(node_counts)
    widths = ((ends[1] - ends[0]) / scales).T
    # Forward substitution turns [diag(widths), residual] into [A, z].
    system, factors = (
        np.zeros((c, c + 1, len(means))),
        np.ascontiguousarray(factors.transpose(1, 2, 0)),
    )
    system[range(c), range(c)], system[:, c] = widths, ((ends[0] - means) / scales).T + widths / 2
    for j in range(c):
        system[j] -= np.einsum("ap,abp->bp", factors[j, :j], system[:j])
        system[j] /= factors[j, j]
    gram = np.einsum("jap,jbp->abp", system, system)
    max_widths = np.sqrt(gram.diagonal()[:, :c].max(axis=1))
    is_accurate = max_widths < MAX_WIDTH_PER_NODE * n_nodes
    is_accurate &= np.abs(gram[c, :c]).max(axis=0) < MAX_SLOPE_PER_SQUARED_ORDER * n_nodes**2
    # The last entry is the constant term, which could underflow.
    coefficients = gram[np.triu_indices(c + 1)][:-1].T[is_accurate]
    (monomials, weights), sums = _tabulate_monomials(node_counts), np.empty(len(coefficients))
    for block in split_rows(len(sums), get_block_size(len(weights), BLOCK_NODE_VALUES)):
        sums[block] = np.exp(coefficients[block] @ monomials) @ weights
    volumes = np.where(widths > 0, widths, 1 / scales.T) / factors.diagonal().T
    out = np.where(is_accurate, np.log(volumes / np.sqrt(2 * np.pi)).sum(axis=0), np.nan)
    out[is_accurate] += np.log(sums) - gram[c, c, is_accurate] / 2
    return out


@cache
def _tabulate_monomials(node_counts: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the factor of each Gram entry in the exponent at each node, and the node weights."""
    nodes, weights = build_tensor_rule(node_counts)
    extended = np.vstack([nodes.T, np.ones(len(nodes))])
    a, b = np.triu_indices(len(extended))
    return (np.where(a == b, -0.5, -1.0)[:, None] * extended[a] * extended[b])[:-1], weights
