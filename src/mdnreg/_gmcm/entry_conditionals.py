"""The distributions of many entries of each row, given its other values, by one conditioning."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri_exp, softmax

from mdnreg._core import copula as core
from mdnreg._gmcm.intervals import IntervalEvaluator, sort_interval_rows, sum_log_terms
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import map_row_blocks
from mdnreg._utils.types import Array, Indices, Mask
from mdnreg.distributions import Mixture
from mdnreg.distributions._circular_warped import create_warped
lazy from mdnreg._gmcm.model import JointModel

# A block has up to this many kernels over all of its entries, which bounds the memory.
MAX_BLOCK_KERNELS = 2**20
# Longer blocks of few columns leave the cache.
MAX_BLOCK_ROWS = 2**14
# Up to this many columns, conditioning for each one is faster, as it vectorizes over components.
MAX_COLUMNWISE_COLUMNS = 16
# Leaving an entry out subtracts its squared residual from a sum, which keeps enough digits of the
# other terms up to this distance from a latent margin's mean, in its standard deviations.
MAX_ABS_STANDARDIZED_LATENT = 1e5


class EntryMixtures(NamedTuple):
    """The (K, n_entries) latent mixtures of some entries, in the order of their columns."""

    log_terms: Array
    means: Array
    scales: Array


def for_each_entry_block(
    task: Callable[[slice], None], latent: LatentMixture, n_rows: int, n_threads: int | None
) -> None:
    max_rows = get_block_size(latent.means.size, MAX_BLOCK_KERNELS, max_rows=MAX_BLOCK_ROWS)
    map_row_blocks(task, n_rows, max_rows, n_threads)


def compute_entry_mixtures(
    latent: LatentMixture, y: Array, is_target: Mask, *, is_observed: bool
) -> EntryMixtures:
    """Return the mixtures of all the observed entries of `y`, or of all the missing ones.

    `y` is a block from `to_observations`, and `is_target` is the (d, n) mask of those entries.
    """
    ends = np.broadcast_to(y, (2, *is_target.shape))
    positions = (is_target.cumsum(dtype=np.intp) - 1).reshape(is_target.shape)
    out = EntryMixtures(*np.empty((3, len(latent.weights), positions[-1, -1] + 1)))
    mixture, gaussian_ends, gaussian_positions = latent, ends, positions
    if latent.level_columns:
        # A level column is independent of the others within a component, so the core omits it.
        mixture, columns = latent.gaussian_mixture, latent.gaussian_columns
        gaussian_ends, gaussian_positions = ends[:, columns], positions[columns]
        log_terms = IntervalEvaluator(mixture).compute_log_terms(gaussian_ends)
        out.log_terms[:] = log_terms.take(is_target.nonzero()[1], axis=1)
        out.means[:], out.scales[:] = 0.0, 1.0
    rows = core.ConditionalRows(mixture.parameters, *sort_interval_rows(gaussian_ends))
    (rows.compute_observed if is_observed else rows.compute_missing)(gaussian_positions, *out)
    if latent.level_columns:
        log_ratios = {
            j: column.log_ratios.take(column.find_levels(*ends[:, j]), axis=1)
            for j, column in latent.level_columns.items()
        }
        total = np.sum(list(log_ratios.values()), axis=0)
        for j, indices, entries in _generate_columns(is_target):
            out.log_terms[:, entries] += (total - log_ratios.get(j, 0.0)).take(indices, axis=1)
    return out


def _generate_columns(is_target: Mask) -> Iterator[tuple[int, Indices, slice]]:
    """Yield each column that has entries, their rows, and their positions among all entries."""
    stop = 0
    for j in is_target.any(axis=1).nonzero()[0].tolist():
        (rows,) = is_target[j].nonzero()
        yield j, rows, slice(stop, stop := stop + len(rows))


def _condition_by_column(
    model: JointModel, y: Array, columns: list[tuple[int, Indices, slice]]
) -> Array:
    """Return the (3, K, n_entries) weights, means and scales of the entries of `columns`."""
    out = np.empty((3, len(model.latent.weights), columns[-1][2].stop))
    for j, rows, entries in columns:
        model.evaluator.compute_conditional(y.take(rows, axis=-1), j, *out[:, :, entries])
    return out


def impute_block(model: JointModel, rows: Array, categorical_columns: Sequence[int]) -> None:
    """Replace each NaN of `rows` by its conditional median, or its most probable category."""
    is_missing, latent = np.isnan(rows.T), model.latent
    if not (columns := list(_generate_columns(is_missing))):
        return
    y = model.to_observations(rows)
    if len(is_missing) <= MAX_COLUMNWISE_COLUMNS and not latent.level_columns:
        weights, means, scales = _condition_by_column(model, y, columns)
    else:
        log_terms, means, scales = compute_entry_mixtures(latent, y, is_missing, is_observed=False)
        weights = softmax(log_terms, axis=0)
    mixtures = Mixture._from_validated(weights.T, means.T, scales.T, n_threads=1)
    medians = mixtures.median()
    for j, indices, entries in columns:
        if (transform := model.get_latent_transform(j)).schema.period:
            rows[indices, j] = create_warped(mixtures[entries], transform).median()
        elif not (column := latent.level_columns.get(j)):
            # For a category of two levels, the median is the more probable one.
            rows[indices, j] = transform.inverse(medians[entries])
        elif j in categorical_columns:
            rows[indices, j] = (column.probabilities.T @ weights[:, entries]).argmax(axis=0)
        else:
            z = column.compute_quantiles(weights[:, entries], 0.5)
            rows[indices, j] = model.margins[j].inverse(z)


def compute_quantile_residuals(
    model: JointModel, X: Array, categorical_columns: list[int], n_threads: int | None
) -> Array:
    """Return the normal score of each entry's distribution function, given the rest of its row.

    The midpoint of a jump is used. Categories are ordered by their conditional probabilities.
    """
    out, latent = np.full(X.shape, np.nan), model.latent
    centers = (latent.weights @ latent.means)[:, None]
    spreads = np.ptp(latent.means, axis=0) + latent.covariances.diagonal(0, 1, 2).max(axis=0) ** 0.5
    radii = MAX_ABS_STANDARDIZED_LATENT * spreads[:, None]

    def fill_block(part: slice) -> None:
        y = np.clip(model.to_observations(X[part]), centers - radii, centers + radii)
        ends = np.broadcast_to(y, (2, *y.shape[-2:]))
        is_observed = ~np.isnan(ends[0])
        mixtures = compute_entry_mixtures(latent, y, is_observed, is_observed=True)
        for j, indices, entries in _generate_columns(is_observed):
            column_mixtures = EntryMixtures(*(array[:, entries] for array in mixtures))
            log_tails = _compute_log_tails(
                latent, j, column_mixtures, ends[:, j, indices], j in categorical_columns
            )
            signs = np.where(log_tails[0] < log_tails[1], 1.0, -1.0)
            out[part][indices, j] = signs * ndtri_exp(log_tails.min(axis=0))

    for_each_entry_block(fill_block, latent, len(X), n_threads)
    return out


def _compute_log_tails(
    latent: LatentMixture, j: int, mixtures: EntryMixtures, ends: Array, is_categorical: bool
) -> Array:
    """Return the (2, n) log probabilities below and above the latent intervals `ends`.

    Each includes half of the interval's own probability.
    """
    if column := latent.level_columns.get(j):
        probabilities = column.probabilities.T @ softmax(mixtures.log_terms, axis=0)
        levels, fractions = column.split_levels(*ends)
        keys = probabilities if is_categorical else np.arange(len(probabilities))[:, None]
        sides = np.sign(keys - np.take_along_axis(keys, levels[None], axis=0))
        included = np.where(sides == 0, fractions[:, None], [sides < 0, sides > 0])
        return np.log((included * probabilities).sum(axis=1) + np.finfo(float).tiny)
    n_ends = 2 if (ends[0] < ends[1]).any() else 1
    # Without its maximum, a large log term would absorb the digits of the tails.
    log_terms = mixtures.log_terms - mixtures.log_terms.max(axis=0)
    terms = np.empty((2, n_ends, *log_terms.shape))
    for side, side_terms in zip((-1.0, 1.0), terms, strict=True):
        for y, out in zip(np.ascontiguousarray(ends), side_terms, strict=False):
            core.add_log_tails(y, log_terms, *mixtures[1:], side, out)
    log_tails = sum_log_terms(terms.reshape(2, -1, ends.shape[1]).swapaxes(0, 1))
    log_tails -= np.logaddexp(*log_tails)
    if is_categorical:
        # Of two levels, the observed one has twice the probability of its smaller tail.
        log_tails.sort(axis=0)
        return np.where(log_tails[0] < np.log(0.25), log_tails, log_tails[::-1])
    return log_tails
