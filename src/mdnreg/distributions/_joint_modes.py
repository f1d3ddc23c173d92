"""The modes of a mixture over several transformed targets.

Within each stratum, the core maximizes the latent density times the transforms' Jacobian. A
discrete target is treated as continuous in that ascent, and is then moved along its lattice.
"""

import itertools
from typing import NamedTuple

import numpy as np

from mdnreg._core import mixture_nd as core
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import map_row_blocks
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._base import TILE_ROWS, sort_modes_by_mass
from mdnreg.distributions._defaults import MIN_MODE_DIP
from mdnreg.distributions._joint import JointMixture
from mdnreg.distributions._joint_strata import (
    Indices,
    Kernels,
    Strata,
    get_continuous_range,
    rank_within_rows,
    split_into_strata,
)
from mdnreg.distributions._joint_transforms import Transforms, invert_in_place, to_latent_intervals
from mdnreg.distributions._mixture import Mixture
from mdnreg.distributions._results import Modes
from mdnreg.distributions._transform import Transform

# A transform has a few dozen knots, so this gives many nodes between two of them.
N_JACOBIAN_NODES = 512
# The table extends past the knots by this fraction of their range, to reach the tails' slopes.
JACOBIAN_MARGIN = 0.1
# The Jacobian may diverge at a bound, so an ascent stops where this probability lies beyond it.
# That includes the mode of a lognormal whose logarithm has a standard deviation of up to 3.
MAX_TAIL_PROBABILITY, MIN_TAIL_PROBABILITY = 1e-3, 1e-9
# A continuous mode keeps this latent distance from a point mass, so that their values differ.
POINT_MASS_MARGIN = 1e-6
# A lighter local maximum is not the global mode, however high the Jacobian makes its density.
MIN_GLOBAL_MODE_MASS = 0.02
# The global mode is sought in this many strata. One with less mass can hardly hold the heaviest
# mode, unless it is the most probable stratum.
MAX_GLOBAL_MODE_STRATA, MIN_GLOBAL_MODE_STRATUM_MASS = 3, 0.15
# The number of strata grows exponentially with the targets. The default min_mass allows this many.
MAX_STRATA = 100
# Up to this many discrete targets, the 3**d - 1 moves on the lattice include the diagonal ones.
MAX_DIAGONAL_TARGETS = 3
# The ascent on the lattice starts next to a maximum, so it rarely needs more than two moves.
MAX_LATTICE_MOVES = 16
# This limits the temporary arrays of a block of rows to about 8 MB each.
VALUES_PER_BLOCK = 2**20


class LocalModes(NamedTuple):
    """m modes: the row and the stratum of each, its (m, c) location, and its probability."""

    rows: Indices
    strata: Indices
    locations: Array
    masses: Array
    # Whether the density still increases towards a bound where the ascent was stopped.
    is_on_limit: Mask


class ModeSearch:
    """Finds the modes of the distributions that `transforms` make of latent mixtures."""

    def __init__(self, transforms: Transforms) -> None:
        self._transforms = transforms
        self._log_jacobians = np.array([_tabulate_log_jacobian(entry) for entry in transforms])
        self._steps = np.array([0 if entry is None else entry.schema.step for entry in transforms])

    def find_global_mode(self, mixture: JointMixture) -> Array:
        """Return the (n, c) highest modes in the strata of the heaviest modes."""
        out = np.empty((len(mixture), len(self._transforms)))

        def write_block(rows: slice) -> None:
            block = _select_block(mixture, rows)
            strata = split_into_strata(
                block, self._transforms, MIN_GLOBAL_MODE_STRATUM_MASS, MAX_GLOBAL_MODE_STRATA
            )
            modes = self._find_local_modes(block, strata, MIN_GLOBAL_MODE_MASS, MIN_MODE_DIP)
            is_heaviest = rank_within_rows(modes.rows, modes.masses) == 0
            is_candidate = modes.strata == modes.strata[is_heaviest][modes.rows]
            # The density on a limit may be arbitrarily high, so only the mass can rank it.
            is_candidate &= is_heaviest | ~modes.is_on_limit
            row_indices, locations = modes.rows[is_candidate], modes.locations[is_candidate]
            if len(locations) > len(block):
                log_likelihoods = self._compute_log_likelihood(block[row_indices], locations)
                locations = locations[rank_within_rows(row_indices, log_likelihoods) == 0]
            out[rows] = locations

        if len(mixture):
            block_size = self._compute_block_size(mixture, MAX_GLOBAL_MODE_STRATA)
            map_row_blocks(write_block, len(mixture), block_size, mixture.n_threads)
        return out

    def find_modes(self, mixture: JointMixture, min_mass: float, min_dip: float) -> Modes:
        """Return every row's modes, in order of decreasing mass and padded with NaN."""

        def find_block_modes(rows: slice) -> Array:
            block = _select_block(mixture, rows)
            strata = split_into_strata(block, self._transforms, min_mass, MAX_STRATA)
            modes = self._find_local_modes(block, strata, min_mass, min_dip)
            # Several latent maxima may lead to the same point of the lattice.
            keys = np.column_stack([modes.rows + rows.start, modes.locations])
            keys, groups = np.unique(keys, axis=0, return_inverse=True)
            masses = modes.masses / np.bincount(modes.rows, modes.masses)[modes.rows]
            return np.column_stack([keys, np.bincount(groups, masses)])

        n_rows, n_targets = len(mixture), len(self._transforms)
        if not n_rows:
            return sort_modes_by_mass(np.empty((0, 1, n_targets + 1)))
        block_size = self._compute_block_size(mixture, MAX_STRATA)
        table = np.vstack(map_row_blocks(find_block_modes, n_rows, block_size, mixture.n_threads))
        row_indices = table[:, 0].astype(np.intp)
        ranks = rank_within_rows(row_indices, table[:, -1])
        padded = np.full((n_rows, ranks.max() + 1, n_targets + 1), np.nan)
        padded[row_indices, ranks] = table[:, 1:]
        return sort_modes_by_mass(padded)

    def _compute_block_size(self, mixture: JointMixture, max_strata: int) -> int:
        _, n_kernels, n_targets = mixture._means.shape
        counts = [1 + entry.point_mass_intervals.shape[1] for entry in self._transforms if entry]
        n_strata = min(np.prod(counts, dtype=float), max_strata)
        row_size = int(n_strata * n_kernels * max([n_targets**2, *counts]))
        return get_block_size(row_size, VALUES_PER_BLOCK, min_rows=TILE_ROWS)

    def _find_local_modes(
        self, mixture: JointMixture, strata: Strata, min_mass: float, min_dip: float
    ) -> LocalModes:
        kernels = strata.kernels
        tail_probability = np.clip(min_mass / 4, MIN_TAIL_PROBABILITY, MAX_TAIL_PROBABILITY)
        limits = np.full((len(strata.rows), 2, len(self._transforms)), [[-np.inf], [np.inf]])
        for j, transform in enumerate(self._transforms):
            if transform is None:
                continue
            if transform.schema.step:
                _smooth_discrete_target(kernels, j, transform)
            else:
                limits[..., j] = _compute_limits(kernels, j, transform, tail_probability)
                limits[~np.isnan(strata.values[:, j]), :, j] = 0
        out = np.full((*kernels.weights.shape, len(self._transforms) + 1), np.nan)
        core.find_modes(
            kernels.weights,
            kernels.means,
            kernels.scales,
            kernels.compute_factors(),
            mixture._periods,
            min_mass,
            min_dip,
            out,
            masses=strata.masses,
            log_jacobians=self._log_jacobians,
            limits=limits,
        )
        indices, ranks = np.nonzero(~np.isnan(out[..., -1]))
        modes, values, rows = out[indices, ranks], strata.values[indices], strata.rows[indices]
        latent = mixture._wrap_points(modes[:, :-1])
        is_on_limit = ((latent == limits[indices, 0]) != (latent == limits[indices, 1])).any(axis=1)
        for j, transform in enumerate(self._transforms):
            if transform is not None:
                _leave_point_masses(transform, latent[:, j])
        locations = invert_in_place(self._transforms, latent)
        locations = np.where(np.isnan(values), locations, values)
        if self._steps.any():
            self._ascend_lattice(mixture[rows], locations)
        return LocalModes(rows, indices, locations, modes[:, -1], is_on_limit)

    def _ascend_lattice(self, mixture: JointMixture, points: Array) -> None:
        """Move the discrete targets of each row's point to a local maximum of the likelihood."""
        moves, active = _list_lattice_moves(self._steps), np.arange(len(points))
        for _ in range(MAX_LATTICE_MOVES):
            subset, trials = mixture[active], points[active] + moves[:, None]
            for j, transform in enumerate(self._transforms):
                if transform is not None and transform.schema.step:
                    trials[..., j] = _round_to_lattice(transform, trials[..., j])
            best = np.argmax([self._compute_log_likelihood(subset, y) for y in trials], axis=0)
            points[active] = trials[best, np.arange(len(active))]
            active = active[best > 0]
            if not len(active):
                return

    def _compute_log_likelihood(self, mixture: JointMixture, points: Array) -> Array:
        lows, highs, log_factors = to_latent_intervals(self._transforms, points)
        return mixture._compute_log_likelihood(lows, highs, outer=False) + log_factors


def _select_block(mixture: JointMixture, rows: slice) -> JointMixture:
    block = mixture[rows]
    block.n_threads = 1
    return block


def _tabulate_log_jacobian(transform: Transform | None) -> Array:
    """Return the first latent node, the inverse spacing, and log(d latent / dy) at every node."""
    if transform is None:
        return np.r_[0.0, 1.0, np.zeros(N_JACOBIAN_NODES)]
    warp, schema = transform.warp, transform.schema
    knots = warp.forward(warp.knots)[0]
    low, high = knots[np.isfinite(knots)][[0, -1]]
    margin = JACOBIAN_MARGIN * (high - low)
    nodes, spacing = np.linspace(low - margin, high + margin, N_JACOBIAN_NODES, retstep=True)
    log_jacobians = warp.forward(np.clip(warp.inverse(nodes), schema.low, schema.high))[1]
    is_finite = np.isfinite(log_jacobians)
    return np.r_[
        nodes[0], 1 / spacing, np.interp(nodes, nodes[is_finite], log_jacobians[is_finite])
    ]


def _compute_limits(
    kernels: Kernels, j: int, transform: Transform, tail_probability: float
) -> Array:
    """Return (s, 2) latent quantiles of the part of target j that is not on a bound."""
    weights = kernels.weights / kernels.weights.sum(axis=1, keepdims=True)
    marginal = Mixture._from_validated(
        weights, kernels.means[..., j], kernels.scales[..., j], n_threads=1
    )
    low, high = get_continuous_range(transform)
    below = marginal.cdf(low) if low > -np.inf else 0.0
    above = marginal.ccdf(high) if high < np.inf else 0.0
    tail = tail_probability * np.maximum(1 - below - above, 0)
    levels = np.minimum([below + tail, above + tail], 1)
    return np.clip(
        np.column_stack([marginal.icdf(levels[0]), marginal.iccdf(levels[1])]), low, high
    )


def _leave_point_masses(transform: Transform, latent: Array) -> None:
    """Move each of `latent` that lies in the interval of a point mass just past its nearer end."""
    for _, low, high in transform.point_mass_intervals.T:
        is_inside = (latent >= low) & (latent <= high)
        is_near_low = latent[is_inside] - low < high - latent[is_inside]
        latent[is_inside] = np.where(is_near_low, low - POINT_MASS_MARGIN, high + POINT_MASS_MARGIN)


def _smooth_discrete_target(kernels: Kernels, j: int, transform: Transform) -> None:
    """Modify the kernels so that their density in target j approximates its probabilities."""
    means, scales = kernels.means[..., j], kernels.scales[..., j]
    values = transform.inverse(means)
    lows, highs, _ = transform.to_intervals(values.ravel()).reshape(3, *means.shape)
    # A value on a bound has a whole tail. Its cell is taken to be symmetric about its latent value.
    centers = transform.warp.forward(values)[0]
    is_on_bound = np.isinf(highs - lows)
    edges = np.where(np.isinf(lows), highs, lows)
    widths = np.where(is_on_bound, 2 * np.abs(edges - centers), highs - lows)
    # Contract kernels that lie beyond it towards the cell's edge, which preserves its probability.
    is_beyond = is_on_bound & (np.abs(means - edges) > widths / 2)
    scales[is_beyond] *= (centers - edges)[is_beyond] / (means - edges)[is_beyond]
    means[is_beyond] = centers[is_beyond]
    # With this scale, a kernel that lies inside one cell has the height 1 / width.
    smoothed_scales = np.hypot(scales, widths / np.sqrt(2 * np.pi))
    kernels.scale_correlations(j, scales / smoothed_scales)
    scales[:] = smoothed_scales


def _list_lattice_moves(steps: Array) -> Array:
    """Return the offsets from a point to itself and to its neighbors. Continuous `steps` are 0."""
    if np.count_nonzero(steps) <= MAX_DIAGONAL_TARGETS:
        return np.array(
            [*itertools.product(*([0, -step, step] if step else [0] for step in steps))]
        )
    axes = np.diag(steps)[steps > 0]
    return np.vstack([np.zeros_like(steps), -axes, axes])


def _round_to_lattice(transform: Transform, y: Array) -> Array:
    """Return the nearest values of a discrete column, rounded as `Transform.inverse` does."""
    schema = transform.schema
    steps_per_unit = 1 / schema.step
    values = schema.offset + np.rint((y - schema.offset) * steps_per_unit) / steps_per_unit
    return np.clip(values, schema.low, schema.high)
