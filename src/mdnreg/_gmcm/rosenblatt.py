"""The Rosenblatt transform: each column's distribution function, given the columns before it."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, softmax

from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.missing_patterns import group_by_missing_pattern
from mdnreg._gmcm.model import JointModel
from mdnreg._gmcm.prediction import MAX_ABS_NORMAL_SCORE
from mdnreg._gmcm.uniforms import OPEN_UNIT_INTERVAL
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import map_row_blocks, serial_blas
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions import Mixture

# A block's innovations and Cholesky factors have about this many values each.
BLOCK_VALUES = 2**20


class SequentialConditional:
    """The latent mixture of one column after another, given each row's earlier observed columns."""

    def __init__(self, latent: LatentMixture, is_missing: Mask) -> None:
        """`is_missing` has shape (d, n)."""
        d, n_rows = is_missing.shape
        self._latent, self._factors = latent, latent.cholesky_factors[None]
        self._patterns = np.zeros(1, np.intp)
        if is_missing.any():
            order, run_offsets = group_by_missing_pattern(is_missing)
            self._patterns = np.empty(n_rows, np.intp)
            self._patterns[order] = np.arange(len(run_offsets) - 1).repeat(np.diff(run_offsets))
            # A missing variable is made independent of the others.
            masks = is_missing[:, order][:, run_offsets[:-1]].T[:, None, None]
            covariances = np.where(masks | masks.mT, np.eye(d), latent.covariances)
            self._factors = np.linalg.cholesky(covariances)
        self._innovations = np.zeros((len(latent.weights), d, n_rows))
        self._log_weights = np.log(latent.weights)[:, None].repeat(n_rows, axis=1)

    def compute_weights(self) -> Array:
        """Return the (K, n) probabilities of the components, given the columns so far."""
        return softmax(self._log_weights, axis=0)

    def predict_column(self, j: int) -> tuple[Array, Array]:
        """Return the (K, n) means and scales of column j."""
        factors, innovations = self._factors[self._patterns, :, j], self._innovations[:, :j]
        if len(factors) == 1:
            shifts = np.vecmat(factors[0, :, :j], innovations)
        else:
            shifts = np.einsum("nkj,kjn->kn", factors[:, :, :j], innovations)
        means = self._latent.means[:, j, None] + shifts
        return means, np.broadcast_to(factors[:, :, j].T, means.shape)

    def observe_number(self, j: int, y: Array, means: Array, scales: Array) -> Array:
        """Condition on the latent values `y` of column j, and return them standardized."""
        limit = MAX_ABS_NORMAL_SCORE
        standardized = np.clip((y - means) / scales, -limit, limit)
        self._innovations[:, j] = np.where(np.isnan(y), 0.0, standardized)
        self._log_weights -= 0.5 * self._innovations[:, j] ** 2 + np.log(scales)
        # Otherwise one distant value would absorb the digits of every later term.
        self._log_weights -= self._log_weights.max(axis=0)
        return standardized

    def observe_level(self, j: int, z: Array) -> None:
        """Condition on the normal scores `z` of the level column j."""
        column = self._latent.level_columns[j]
        self._log_weights += column.log_ratios[:, column.find_levels(z, z)]


def invert_latent_rosenblatt(latent: LatentMixture, tails: Array, is_upper: Mask) -> Array:
    """Return the (d, n) latent points that have these conditional probabilities.

    `tails` are the probabilities above the points where `is_upper`, and below them elsewhere.
    """
    y, conditional = np.empty(tails.shape), SequentialConditional(latent, np.isnan(tails))
    for j, tail in enumerate(np.maximum(tails, OPEN_UNIT_INTERVAL.low)):
        is_missing = np.isnan(tail)
        if column := latent.level_columns.get(j):
            u = np.where(is_upper[j], 1 - tail, tail)
            y[j] = column.compute_quantiles(conditional.compute_weights(), u)
            conditional.observe_level(j, y[j])
            continue
        means, scales = conditional.predict_column(j)
        signs = np.where(is_upper[j], -1.0, 1.0)
        parameters = conditional.compute_weights(), signs * means, np.ascontiguousarray(scales)
        reflected = Mixture._from_validated(*(array.T for array in parameters), n_threads=1)
        y[j] = np.where(is_missing, np.nan, signs * reflected.icdf(np.nan_to_num(tail, nan=0.5)))
        conditional.observe_number(j, y[j], means, scales)
    return y


def apply_rosenblatt(
    model: JointModel, X: Array, rng: np.random.Generator, n_threads: int | None
) -> Array:
    """Return the (n, d) conditional probabilities of `X`, which are NaN where it is.

    A latent value that is only known to lie in an interval is first drawn given its whole row.
    A value beyond a bound gets 0 or 1, and is missing for the later columns.
    """
    out, latent, seed = np.empty(X.shape), model.latent, int(rng.integers(2**63))

    def fill_block(part: slice) -> None:
        z = model.to_normal_scores(X[part])
        is_missing = ~np.isfinite(z)
        y = model.to_observations(np.where(is_missing.T, np.nan, X[part]))
        if y.ndim == 3:
            y = model.sample_latent_points(y, np.random.default_rng([seed, part.start]))
            y[is_missing] = np.nan
        conditional = SequentialConditional(latent, is_missing)
        for j, values in enumerate(y):
            weights = conditional.compute_weights()
            if column := latent.level_columns.get(j):
                cdfs = column.compute_component_cdfs(values)
                conditional.observe_level(j, values)
            else:
                cdfs = ndtr(conditional.observe_number(j, values, *conditional.predict_column(j)))
            out[part, j] = np.where(np.isinf(z[j]), z[j] > 0, (weights * cdfs).sum(axis=0))

    _for_each_block(fill_block, latent, X, n_threads)
    return np.minimum(out, 1.0, out=out)


def invert_rosenblatt(model: JointModel, u: Array, n_threads: int | None) -> Array:
    """Return the (n, d) rows whose conditional probabilities are `u`."""
    out = np.empty(u.shape)

    def fill_block(part: slice) -> None:
        block = np.array(u[part].T, np.float64, order="C")
        y = invert_latent_rosenblatt(model.latent, np.minimum(block, 1 - block), block > 0.5)
        model.from_latent_points(y, out[part])

    _for_each_block(fill_block, model.latent, u, n_threads)
    return out


def _for_each_block(
    task: Callable[[slice], None], latent: LatentMixture, rows: Array, n_threads: int | None
) -> None:
    """Call `task` on blocks of `rows`. Each incomplete row may have Cholesky factors of its own."""
    row_size = latent.covariances.size if np.isnan(rows).any() else latent.means.size
    with serial_blas:
        map_row_blocks(task, len(rows), get_block_size(row_size, BLOCK_VALUES), n_threads)
