"""Scores of rounded observations.

The cell of an observation y is the interval (y - h / 2, y + h / 2] of the values that round to it,
with any point masses among them. Its width h is the target's resolution, and 0 means that the
observation is exact.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mdnreg._mdn.base import BaseMDN
from mdnreg._utils.checks import check_n_threads
from mdnreg._utils.types import Array, Indices
from mdnreg.distributions import JointMixture, JointWarped, Warped
from mdnreg.distributions._circular_warped import CircularWarped
from mdnreg.distributions._rescaled import RescaledWarped
from mdnreg.distributions._transform import Transform
from mdnreg.metrics._cell_quadrature import integrate_log_cell_density
from mdnreg.metrics._model_adapter import (
    ModelAdapter,
    Univariate,
    get_period,
    get_schema,
    select_rows,
)
from mdnreg.metrics._rectangles import compute_log_rectangle_probabilities, has_rectangular_cells
from mdnreg.metrics._scipy_forecast import ScipyForecast

# Takes the (n, c) low and high ends of latent intervals, of which points are a special case.
type LatentLogLikelihood = Callable[[Array, Array], Array]

# A smaller difference of cdf values has lost half its digits, so quadrature is used in its place.
MIN_CELL_MASS = 1e-8
# So has the length of a latent interval that is shorter than this, relative to its ends.
MIN_LATENT_CELL_WIDTH = 1e-8
# The CRPS of a distribution that spans more cells is computed as an integral, not as a double sum.
MAX_LATTICE_SIZE = 256
# The lattice is twice as wide as this central interval, so the omitted tails are negligible.
LATTICE_INTERVAL_LEVEL = 0.998
# If an observation is more cells than this from the distribution, a lattice through it has too few
# significant digits where the mass is.
MAX_LATTICE_OFFSET = 1e12


class _LatentModel(NamedTuple):
    """The latent likelihood and the latent mixture of a selection of rows, and their targets."""

    select_likelihood: Callable[[Any], LatentLogLikelihood]
    select_mixture: Callable[[Indices], JointMixture]
    transforms: Sequence[Transform | None]
    periods: Sequence[float | None]
    n_threads: int | None


def compute_unwrapped_cdf(distribution: Univariate, y: Array) -> Array:
    """Return the cdf at `y`. For a circular target it increases by 1 in every period."""
    if period := get_period(distribution):
        turns, angles = np.divmod(y, period)
        return turns + distribution.cdf(angles)
    return distribution.cdf(y)


def compute_point_probabilities(distribution: Univariate, y: Array) -> Array:
    """Return the `pmf` at `y`, without evaluating any kernel if no value has a probability."""
    schema = get_schema(distribution)
    has_probabilities = schema.is_discrete or len(schema.point_masses)
    return distribution.pmf(y) if has_probabilities else np.zeros(len(y))


def compute_cell_masses(
    distribution: Univariate, y: Array, resolution: float
) -> tuple[Array, Array]:
    """Return the probability below the cell of each `y`, and the probability inside it."""
    upper_cdf = compute_unwrapped_cdf(distribution, y + resolution / 2)
    if resolution:
        lower_cdf = compute_unwrapped_cdf(distribution, y - resolution / 2)
    else:
        lower_cdf = np.maximum(upper_cdf - compute_point_probabilities(distribution, y), 0)
    return lower_cdf, np.clip(upper_cdf - lower_cdf, 0, 1)


def compute_log_cell_density(distribution: Any, y: Array, resolutions: Array) -> Array:
    """Return log(cell probability / cell volume) for each row of the (n, c) array `y`."""
    if not resolutions.any():
        return distribution.logpdf(y)
    if isinstance(distribution, ScipyForecast):
        return distribution.compute_log_cell_density(y[:, 0], resolutions[0])
    if isinstance(distribution, Warped | JointWarped | JointMixture) and not isinstance(
        distribution, RescaledWarped | CircularWarped
    ):
        return _compute_warped_log_cell_density(distribution, y, resolutions)
    _, masses = compute_cell_masses(distribution, y[:, 0], resolutions[0])
    log_density = np.log(np.maximum(masses, MIN_CELL_MASS) / resolutions[0])
    needs_quadrature = masses < MIN_CELL_MASS
    if needs_quadrature.any():
        log_density[needs_quadrature] = _integrate_distribution(
            select_rows(distribution, needs_quadrature), y[needs_quadrature], resolutions
        )
    return log_density


def _compute_warped_log_cell_density(
    distribution: Warped | JointWarped | JointMixture, y: Array, resolutions: Array
) -> Array:
    """Score the cell of a transformed target as a latent interval, and integrate over any other."""
    base: Any = getattr(distribution, "_base", distribution)
    transforms: Sequence[Transform | None]
    if isinstance(distribution, JointMixture):
        transforms = [None] * len(resolutions)
    elif isinstance(distribution, JointWarped):
        transforms = distribution._transforms
    else:
        transforms = (distribution._transform,)
        base = JointMixture._from_validated(
            base.weights, base.means[..., None], base.scales[..., None], n_threads=base.n_threads
        )

    def select(rows: Any) -> LatentLogLikelihood:
        return partial(select_rows(base, rows)._compute_log_likelihood, outer=False)

    model = _LatentModel(
        select, partial(select_rows, base), transforms, base.period, base.n_threads
    )
    return _compute_latent_log_cell_density(model, y, resolutions)


def is_scored_by_network(adapter: ModelAdapter, resolutions: Array) -> bool:
    """Return whether `compute_network_log_cell_density` applies, which stores no kernels."""
    model = adapter.model
    if not isinstance(model, BaseMDN) or len(resolutions) < model.n_targets_:
        return False
    # The cell of a single target has an exact probability, from the cdf of its distribution.
    return not resolutions.any() or (model.n_targets_ > 1 and not model._predictor.trend)


def compute_network_log_cell_density(
    model: BaseMDN, X: Array, y: Array, resolutions: Array
) -> Array:
    """Like `compute_log_cell_density`, for the encoded features `X`."""
    predictor, n_threads = model._predictor, check_n_threads(model.n_threads)
    if not resolutions.any():
        return predictor.compute_log_density(X, y, None, n_threads)

    def select(rows: Any) -> LatentLogLikelihood:
        return partial(predictor.compute_latent_log_likelihood, X[rows], n_threads=n_threads)

    def select_mixture(rows: Indices) -> Any:
        distribution = predictor.predict_distribution(X[rows], 1, with_model_variances=False)
        return getattr(distribution, "_base", distribution)

    transforms = [target.transform for target in predictor.model.targets.columns]
    latent_model = _LatentModel(select, select_mixture, transforms, predictor.periods, n_threads)
    return _compute_latent_log_cell_density(latent_model, y, resolutions)


def _compute_latent_log_cell_density(model: _LatentModel, y: Array, resolutions: Array) -> Array:
    """Score each cell under the latent likelihood of `model`."""
    transforms = model.transforms
    is_plain = np.array([transform is None for transform in transforms])
    intervals = np.zeros((3, *y.shape))
    for j, transform in enumerate(transforms):
        if transform is not None:
            intervals[:, :, j] = _map_cells_to_intervals(transform, y[:, j], resolutions[j])

    def select_log_density(rows: Any) -> Callable[[Array], Array]:
        compute_log_likelihood, ends = model.select_likelihood(rows), intervals[:2, rows]
        return lambda points: compute_log_likelihood(*np.where(is_plain, points, ends))

    def integrate_rectangles(rows: Indices) -> Array:
        plain_ends = np.array([y[rows] - resolutions / 2, y[rows] + resolutions / 2])
        log_probabilities = compute_log_rectangle_probabilities(
            lambda block: model.select_mixture(rows[block]),
            np.where(is_plain, plain_ends, intervals[:2, rows]),
            (resolutions > 0) | ~is_plain,
            model.n_threads,
        )
        # Rounding changes the width of a narrow cell, and may reduce it to a point.
        widths = (plain_ends[1] - plain_ends[0]) * is_plain
        return log_probabilities - np.log(np.where(widths > 0, widths, 1)).sum(axis=1)

    plain_resolutions = resolutions * is_plain
    is_rectangular = has_rectangular_cells(plain_resolutions, model.periods)
    log_density = integrate_log_cell_density(
        select_log_density, y, plain_resolutions, integrate_rectangles if is_rectangular else None
    )
    return log_density + intervals[2].sum(axis=1)


def _integrate_distribution(distribution: Any, y: Array, resolutions: Array) -> Array:
    return integrate_log_cell_density(
        lambda rows: select_rows(distribution, rows).logpdf, y, resolutions
    )


def _map_cells_to_intervals(transform: Transform, y: Array, resolution: float) -> Array:
    """Return the (3, n) result of `transform.to_intervals`, for the cell of each `y`.

    A cell that is too narrow to resolve, or holds no possible value, is scored as `y` itself.
    """
    intervals = transform.to_intervals(y)
    if resolution:
        lows = transform.to_upper_ends(y - resolution / 2)
        highs = transform.to_upper_ends(y + resolution / 2)
        magnitudes = np.minimum(np.abs(lows), np.abs(highs))
        magnitudes = np.maximum(magnitudes, 1)
        with np.errstate(invalid="ignore"):
            is_resolved = (highs - lows >= MIN_LATENT_CELL_WIDTH * magnitudes) & (highs > lows)
        intervals[:2, is_resolved] = lows[is_resolved], highs[is_resolved]
        intervals[2, is_resolved] = -np.log(resolution)
    return intervals


def compute_rounded_crps(distribution: Univariate, y: Array, resolution: float) -> Array:
    """Return the CRPS of `distribution` after rounding it to the lattice that contains `y`."""
    if resolution <= get_schema(distribution).step:
        return distribution.crps(y)
    period, (low, high) = get_period(distribution), distribution.interval(LATTICE_INTERVAL_LEVEL)
    width = np.mod(high - low, period) if period else high - low
    width = np.broadcast_to(width, y.shape)
    # Sizes are rounded up to powers of 2, so that rows can be processed in a few groups.
    lattice_sizes = 2 ** np.ceil(np.log2(2 * width / resolution + 4))
    if period:
        lattice_sizes = np.minimum(lattice_sizes, np.ceil(period / resolution - 1e-6))
    scores, center_offsets = np.empty(len(y)), low + width / 2 - y
    is_distant = np.abs(center_offsets) / MAX_LATTICE_OFFSET > resolution
    uses_integral = (lattice_sizes > MAX_LATTICE_SIZE) | is_distant
    for n_cells in np.unique(lattice_sizes[~uses_integral]):
        rows = ~uses_integral & (lattice_sizes == n_cells)
        first_cell = np.rint(center_offsets[rows] / resolution - n_cells / 2)
        scores[rows] = _compute_lattice_crps(
            select_rows(distribution, rows), y[rows], resolution, first_cell, int(n_cells)
        )
    if uses_integral.any():
        subset, observed = select_rows(distribution, uses_integral), y[uses_integral]
        # The sum over cells is the midpoint rule for the integral. Apply that rule's error term,
        # which depends on the density alone.
        _, correction = compute_cell_masses(subset, observed, resolution)
        correction -= compute_point_probabilities(subset, observed)
        if period:
            correction -= compute_cell_masses(subset, observed + period / 2, resolution)[1]
        scores[uses_integral] = subset.crps(observed) - resolution / 12 * correction
    return scores


def _compute_lattice_crps(
    distribution: Univariate, y: Array, resolution: float, first_cell: Array, n_cells: int
) -> Array:
    """Return ``E|Y - y| - E|Y - Y'| / 2``, summed over `n_cells` consecutive cells.

    `first_cell` is the offset of each row's first cell from `y`, in cells.
    """
    period, cell_indices = get_period(distribution), np.arange(n_cells)[:, None]
    offsets = resolution * (first_cell + cell_indices)
    edge_cdfs = np.array(
        [compute_unwrapped_cdf(distribution, y + offset - resolution / 2) for offset in offsets[1:]]
    ).reshape(n_cells - 1, len(y))
    if period:
        edge_cdfs -= compute_unwrapped_cdf(distribution, y + offsets.mean(axis=0) - period / 2)
    masses = np.diff(edge_cdfs, axis=0, prepend=0, append=1)
    cell_distances = compute_distances(resolution * (cell_indices - cell_indices.T), period)
    mean_distances = cell_distances @ masses
    return (masses * (compute_distances(offsets, period) - mean_distances / 2)).sum(axis=0)


def compute_distances(offsets: Array, period: float | None) -> Array:
    """Return the absolute `offsets`, along the shorter arc if `period` is given."""
    wrapped_offsets = offsets - period * np.rint(offsets / period) if period else offsets
    return np.abs(wrapped_offsets)
