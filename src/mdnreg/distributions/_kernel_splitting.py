"""The approximation by Gaussians of kernels whose scores have a tabulated, non-Gaussian density."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.special import ndtri

from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._kernel_list import Indices, KernelList, rank_within_rows

# A kernel is split if its weight times its departure from a Gaussian, in units of skewness, exceeds
# this. A skewness of 1 changes about an eighth of the probability.
SPLIT_TOLERANCE = 1e-3
# Below this departure, the parts of a kernel would be no more accurate than one Gaussian.
MIN_DEPARTURE = 0.03
# Each target splits at most this many kernels of a row, which bounds the growth over many targets.
MAX_SPLITS_PER_ROW = 48
# The initial parts are Gaussian windows in the normal score of the tabulated density. Each is about
# 0.57 times as wide as the kernel, which divides the error that skewness causes by 30.
WINDOW_CENTERS, WINDOW_WIDTH = np.arange(-2.0, 3.0), 0.7
# More iterations of EM gain little.
EM_ITERATION_COUNT = 6
# A part's variance is at least this fraction of its kernel's, even if it has only one node.
MIN_VARIANCE_FRACTION = 1e-10
TINY = 1e-300


@dataclass(frozen=True)
class ScoreTable:
    """A quadrature rule for q scores of each of P kernels, sorted by the first score.

    `directions` is (P, q, r), `scores` is (P, q, N), and each row of `masses` (P, N) sums to 1.
    """

    directions: Array
    scores: Array
    masses: Array

    def select(self, selection: Indices | Mask) -> ScoreTable:
        return ScoreTable(
            self.directions[selection], self.scores[selection], self.masses[selection]
        )

    def measure_non_normality(self) -> Array:
        """Return |skewness| + |excess kurtosis| / 2 of the first score, or 0 if it is small."""
        offsets = self.scores[:, 0] - np.vecdot(self.masses, self.scores[:, 0])[:, None]
        offsets /= np.sqrt(np.vecdot(self.masses, offsets**2) + TINY)[:, None]
        with np.errstate(over="ignore", invalid="ignore"):
            cubes = self.masses * offsets * offsets * offsets
            departures = np.abs(cubes.sum(axis=1)) + np.abs(np.vecdot(cubes, offsets) - 3) / 2
        return np.where(departures < MIN_DEPARTURE, 0.0, np.fmin(departures, 1 / SPLIT_TOLERANCE))

    def fit_parts(self) -> Array:
        """Divide `masses` among J Gaussians in the first score by EM. The result is (P, J, N)."""
        masses, scores = self.masses[:, None], self.scores[:, :1]
        levels = np.clip(masses.cumsum(axis=2) - masses / 2, 1e-15, 1 - 1e-15)
        terms = -0.5 * ((ndtri(levels) - WINDOW_CENTERS[:, None]) / WINDOW_WIDTH) ** 2
        offsets = scores - np.vecdot(masses, scores)[..., None]
        min_variances = MIN_VARIANCE_FRACTION * np.vecdot(masses, offsets**2) + 1e-100
        for _ in range(EM_ITERATION_COUNT):
            parts = masses * normalize_log_terms(terms)[0]
            weights = parts.sum(axis=2) + TINY
            squares = (offsets - (np.vecdot(parts, offsets) / weights)[..., None]) ** 2
            variances = np.vecdot(parts, squares) / weights + min_variances
            terms = squares * (-0.5 / variances)[..., None]
            terms += (np.log(weights) - 0.5 * np.log(variances))[..., None]
        return masses * normalize_log_terms(terms)[0]


def normalize_log_terms(terms: Array) -> tuple[Array, Array]:
    """Return the softmax and the logsumexp along axis 1. They are 0 and -inf if all terms are."""
    maxima = terms.max(axis=1, keepdims=True)
    with np.errstate(under="ignore"):
        values = np.exp(terms - np.maximum(maxima, -np.finfo(float).max))
        sums = np.maximum(values.sum(axis=1, keepdims=True), 1)
        values /= sums
    return values, (maxima + np.log(sums))[:, 0]


def select_splits(rows: Indices, errors: Array) -> Mask:
    """Return which kernels to split, given their weighted departures from a Gaussian."""
    is_split = errors > SPLIT_TOLERANCE
    is_split[is_split] = rank_within_rows(rows[is_split], errors[is_split]) < MAX_SPLITS_PER_ROW
    return is_split


def match_moments(kernels: KernelList, table: ScoreTable, parts: Array) -> KernelList:
    """Return a kernel with the moments of each nonzero part of `table`. `parts` is (P, J, N)."""
    weights = parts.sum(axis=2)
    parents, indices = np.nonzero(weights > TINY)
    masses = (parts[parents, indices] / weights[parents, indices, None])[:, None]
    offsets = table.scores[parents]
    means = np.vecdot(masses, offsets)
    offsets -= means[..., None]
    factors = np.zeros((*means.shape, means.shape[1]), order="F")
    # Gram-Schmidt, as in `triangularize`, but a score may have no variance of its own.
    for j in range(means.shape[1]):
        residual_variances = np.vecdot(masses[:, 0], offsets[:, j] ** 2)
        factors[:, j, j] = np.sqrt(residual_variances)
        for i in range(j + 1, means.shape[1]):
            basis = offsets[:, j] / (factors[:, j, j, None] + 1e-100)
            projections = np.vecdot(masses[:, 0] * basis, offsets[:, i])
            factors[:, i, j] = projections
            offsets[:, i] -= factors[:, i, j, None] * basis
    diagonals = np.einsum("pjj->pj", factors)
    np.maximum(diagonals, MIN_VARIANCE_FRACTION, out=diagonals)
    result = kernels.select(parents)
    result.log_weights += np.log(weights[parents, indices])
    result.set_scores(np.asfortranarray(table.directions[parents]), means, factors)
    return result
