"""The product of two distributions of one target on different scales, as a latent mixture.

The product's log density is known at any latent point. Each row gets a mesh whose spacing follows
that function's curvature, and a kernel at each node whose scale is about the spacing there. The
weights make the mixture equal to the product at the nodes.
"""

from collections.abc import Callable

import numpy as np

from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._alignment import Alignment, fit_kernels_in_cells, to_finite
from mdnreg.distributions._kernel_list import Indices, KernelList, concatenate_kernels
from mdnreg.distributions._kernel_splitting import normalize_log_terms
from mdnreg.distributions._mixture import Mixture
from mdnreg.distributions._warped import Warped

# The first mesh has nodes at these scores of every kernel of both operands.
INITIAL_SCORES = np.array([-8.0, -2.0, 0.0, 2.0, 8.0])
# A round refines an unresolved feature about tenfold, so these find one of 1e-4 of the spacing.
ROUND_COUNT = 5
MAX_NODES = 1000
# The spacing at a mode, in units of its scale. A Gaussian then has about 60 nodes.
RELATIVE_SPACING = 0.15
# Where the probability within one local scale is p, the spacing is wider by p to minus this power.
TAIL_EXPONENT = 1 / 8
# Neighboring spacings differ by at most this fraction, since an abrupt change causes ripples.
MAX_SPACING_GROWTH = 0.15
# The probability of one spacing at the greatest density. It ends the refinement of a jump.
MIN_NODE_MASS = 2e-4
# The mesh ends where a node's probability is this far below the greatest, in nats.
LOG_MASS_RANGE = 32.0
# Log densities are clipped this far below their maximum, which makes their differences finite.
LOG_DENSITY_RANGE = 48.0
# A sum of equal kernels with this ratio of scale to spacing has ripples of 1e-6.
SCALE_PER_SPACING = 0.85
SMOOTHING_PASS_COUNT, WEIGHT_ITERATION_COUNT = 3, 6
# One kernel as wide as the mesh has this weight, so that log densities beyond it stay moderate.
BACKGROUND_WEIGHT = 1e-15


def multiply_on_mesh(
    primary: Mixture, secondary: Mixture, alignment: Alignment, n_rows: int
) -> KernelList:
    """Return the product's latent kernels, from latent mixtures of one row or `n_rows`."""
    other = secondary if alignment.secondary is None else Warped(secondary, alignment.secondary)
    transform, schema = alignment.primary, alignment.primary.schema
    is_unrounded = schema.is_discrete and not (
        alignment.secondary is not None and alignment.secondary.schema.is_discrete
    )

    def compute_log_factors(values: Array) -> Array:
        return _evaluate_rows(other, values) + alignment.compute_log_corrections(values)

    def compute_log_density(latent: Array) -> Array:
        if is_unrounded:
            # The steps of a discrete target would attract nodes, though only their sums matter.
            values = np.clip(transform.warp.inverse(latent), schema.low, schema.high)
        else:
            values = transform.inverse(latent)
        return _evaluate_rows(primary, latent) + compute_log_factors(to_finite(values))

    nodes = _list_initial_nodes(primary, secondary, alignment, n_rows)
    for _ in range(ROUND_COUNT):
        nodes, counts = _refine_mesh(nodes, compute_log_density(nodes))
    lows, highs = nodes[:, :1], nodes[:, -1:]
    if not schema.is_discrete:
        kernels = _fit_mesh_kernels(nodes, counts, compute_log_density)
    else:
        # The values that the mesh spans get a kernel each, unless they are too many.
        ends = (transform.inverse(np.hstack([lows, highs])) - schema.offset) / schema.step
        firsts, lasts = np.rint(ends.T[..., None]) + np.array([-1, 1])[:, None, None]
        is_listed = lasts - firsts < MAX_NODES
        indices = firsts + np.arange(np.max(lasts - firsts, where=is_listed, initial=0) + 1)
        values = schema.offset + indices / (1 / schema.step)
        is_used = is_listed & (indices <= lasts) & (values >= schema.low) & (values <= schema.high)
        log_masses = _evaluate_rows(Warped(primary, transform), values) + compute_log_factors(
            values
        )
        means, scales = fit_kernels_in_cells(transform, values)
        kernels = _to_kernel_list(np.where(is_used, log_masses, -np.inf), means, scales)
        if not is_listed.all():
            smooth = _fit_mesh_kernels(nodes, counts * ~is_listed[:, 0], compute_log_density)
            kernels = concatenate_kernels([kernels, smooth])
    has_weight = np.isin(np.arange(n_rows), kernels.rows)[:, None]
    background = _to_kernel_list(
        np.where(has_weight, 0.0, -np.inf), (lows + highs) / 2, highs - lows
    )
    background.log_weights += np.log(BACKGROUND_WEIGHT)
    return concatenate_kernels([kernels, background])


def _evaluate_rows(distribution: Mixture | Warped, points: Array) -> Array:
    """Return the log densities at `points`, which has shape (n, m)."""
    return distribution.logpdf(points.T[None])[0].T


def _list_initial_nodes(
    primary: Mixture, secondary: Mixture, alignment: Alignment, n_rows: int
) -> Array:
    def list_nodes(mixture: Mixture) -> Array:
        nodes = mixture._means[..., None] + mixture._scales[..., None] * INITIAL_SCORES
        return nodes.reshape(len(nodes), -1)

    own_nodes = list_nodes(primary)
    low, high = own_nodes.min(axis=1, keepdims=True), own_nodes.max(axis=1, keepdims=True)
    # A secondary kernel outside the support moves the product far into the primary's tail.
    other_nodes = alignment.to_primary_latent(list_nodes(secondary))
    other_nodes = np.where(other_nodes == -np.inf, low - 2 * (high - low), other_nodes)
    other_nodes = np.where(other_nodes == np.inf, high + 2 * (high - low), other_nodes)
    breakpoints = alignment.get_breakpoints()[None]
    midpoints = (breakpoints[:, 1:] + breakpoints[:, :-1]) / 2
    parts = own_nodes, other_nodes, breakpoints, midpoints
    return np.sort(np.hstack([np.broadcast_to(part, (n_rows, part.shape[1])) for part in parts]))


def _refine_mesh(nodes: Array, log_densities: Array) -> tuple[Array, Indices]:
    """Return new nodes, and the count of each row. A shorter row repeats its last node."""
    maxima = np.maximum(log_densities.max(axis=1, keepdims=True), -np.finfo(float).max)
    log_densities = np.maximum(log_densities - maxima, -LOG_DENSITY_RANGE)
    lengths = np.diff(nodes)
    widths = _combine_neighbors(np.add, lengths) / 2
    masses = np.exp(log_densities) * widths
    spacings = _compute_spacings(lengths, widths, log_densities, masses.sum(axis=1, keepdims=True))
    is_heavy = masses > np.exp(-LOG_MASS_RANGE) * masses.max(axis=1, keepdims=True)
    is_heavy &= log_densities > -LOG_DENSITY_RANGE
    is_heavy |= log_densities == log_densities.max(axis=1, keepdims=True)
    lows = np.where(is_heavy, nodes, np.inf).min(axis=1, keepdims=True)
    highs = np.where(is_heavy, nodes, -np.inf).max(axis=1, keepdims=True)
    is_inside = ((nodes[:, 1:] >= lows) & (nodes[:, :-1] <= highs)).repeat(2, axis=1)

    # A midpoint lets the spacing grow inside a long interval between two narrow features.
    nodes = _interleave_values(nodes, nodes[:, :-1] + lengths / 2)
    means = (spacings[:, 1:] + spacings[:, :-1]) / 2
    spacings = _limit_growth(nodes, _interleave_values(spacings, np.maximum(means, lengths / 8)))
    return _distribute_nodes(nodes, spacings, is_inside)


def _compute_spacings(lengths: Array, widths: Array, log_densities: Array, total: Array) -> Array:
    """Return the spacing that each node needs. `total` is the integral of the density."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        # The slope between repeated nodes is NaN, which fmax ignores.
        slopes = np.diff(log_densities) / lengths
        squared_rates = np.fmax(_combine_neighbors(np.fmax, slopes**2) / 4, 0)
        squared_rates[:, 1:-1] += np.fmax(np.abs(np.diff(slopes)) / widths[:, 1:-1], 0)
        rates = np.sqrt(squared_rates)
        local_masses = np.minimum(np.exp(log_densities) / (total * rates), 1)
        spacings = RELATIVE_SPACING / (rates * local_masses**TAIL_EXPONENT)
    return np.fmax(np.fmin(spacings, lengths.sum(axis=1, keepdims=True)), MIN_NODE_MASS * total)


def _limit_growth(nodes: Array, spacings: Array) -> Array:
    """Return the greatest function below `spacings` whose slope is at most MAX_SPACING_GROWTH."""
    finest = spacings.argmin(axis=1, keepdims=True)
    ramp = MAX_SPACING_GROWTH * (nodes - np.take_along_axis(nodes, finest, axis=1))
    from_left = np.minimum.accumulate(spacings - ramp, axis=1) + ramp
    from_right = np.minimum.accumulate((spacings + ramp)[:, ::-1], axis=1)[:, ::-1] - ramp
    minimum = np.maximum(np.take_along_axis(spacings, finest, axis=1), np.finfo(float).tiny)
    return np.maximum(np.minimum(from_left, from_right), minimum)


def _distribute_nodes(nodes: Array, spacings: Array, is_inside: Mask) -> tuple[Array, Indices]:
    """Return nodes with the piecewise linear `spacings`, in the intervals where `is_inside`."""
    lengths = np.diff(nodes) * is_inside
    exponents = np.diff(np.log(spacings))
    exponents[exponents == 0] = np.finfo(float).eps
    steps = lengths / spacings[:, :-1] * exponents / np.expm1(exponents)
    totals = np.maximum(steps.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    counts = np.minimum(np.ceil(totals), MAX_NODES - 1).astype(np.intp) + 1
    steps = steps / totals * (counts - 1)
    stops = steps.cumsum(axis=1)
    # The inset keeps the ends of the mesh out of the adjacent intervals of no steps.
    positions = np.clip(np.arange(counts.max()), 1e-6, counts - 1 - 1e-6)
    offsets = MAX_NODES * np.arange(len(nodes))[:, None]
    intervals = (stops + offsets).ravel().searchsorted(positions + offsets)
    intervals = np.minimum(intervals, steps.shape[1] * (offsets // MAX_NODES + 1) - 1)
    starts, lengths, exponents, steps, stops = (
        array.ravel()[intervals] for array in (nodes[:, :-1], lengths, exponents, steps, stops)
    )
    fractions = 1 - (stops - positions) / np.maximum(steps, 1e-100)
    fractions = np.expm1(exponents * fractions.clip(0, 1)) / np.expm1(exponents)
    return starts + lengths * fractions, counts[:, 0]


def _fit_mesh_kernels(
    nodes: Array, counts: Indices, compute_log_density: Callable[[Array], Array]
) -> KernelList:
    """Return kernels at the first `counts` nodes of each row, weighted to match the density."""
    is_used = np.arange(nodes.shape[1]) < counts[:, None]
    is_interior = np.arange(2, nodes.shape[1]) < counts[:, None]
    nodes = nodes.copy()
    for _ in range(SMOOTHING_PASS_COUNT):
        nodes[:, 1:-1] += is_interior * np.diff(nodes, 2) / 4
    widths = _combine_neighbors(np.add, np.diff(nodes)) / 2
    scales = np.maximum(SCALE_PER_SPACING * widths, np.spacing(np.abs(nodes) + 1e-50))
    log_densities = np.where(is_used, compute_log_density(nodes), -np.inf)
    log_weights = log_densities + np.log(scales)
    rows = np.flatnonzero(log_weights.max(axis=1) > -np.inf)
    for _ in range(WEIGHT_ITERATION_COUNT):
        weights = normalize_log_terms(log_weights[rows])[0]
        mixture = Mixture._from_validated(weights, nodes[rows], scales[rows], n_threads=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            corrections = log_densities[rows] - _evaluate_rows(mixture, nodes[rows])
            log_weights[rows] = np.where(weights > 0, np.log(weights) + corrections, -np.inf)
    return _to_kernel_list(log_weights, nodes, scales)


def _to_kernel_list(log_weights: Array, means: Array, scales: Array) -> KernelList:
    """List the kernels of (n, m) arrays that have a weight, and normalize each row's weights."""
    weights = normalize_log_terms(np.where(scales > 0, log_weights, -np.inf))[0]
    used = np.nonzero(weights)
    return KernelList(used[0], np.log(weights[used]), means[used][:, None], scales[used][:, None])


def _combine_neighbors(function: np.ufunc, values: Array) -> Array:
    """Combine the values of the two intervals beside each node. Those beyond the ends are 0."""
    zeros = np.zeros((len(values), 1))
    return function(np.hstack([zeros, values]), np.hstack([values, zeros]))


def _interleave_values(node_values: Array, interval_values: Array) -> Array:
    out = np.empty((len(node_values), 2 * node_values.shape[1] - 1))
    out[:, ::2], out[:, 1::2] = node_values, interval_values
    return out
