"""Covariance structures: full, tied, low-rank, diagonal, and every degree of shrinkage between.

Moments have shape (..., K, d + 1, d + 1). They are each component's weighted sums of the outer
products of (y, 1).
"""

from dataclasses import dataclass, replace

import numpy as np

from mdnreg._gmcm.regularized import defaults
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class CovarianceStructure:
    """The strengths, in rows, with which a component's covariance is shrunk.

    `variance_strength` pulls its variances towards those of all the components, and
    `tied_strength` does the same for its correlations. `factor_strength` then pulls the
    correlations towards a factor model of `rank` factors, which is the identity for a rank of 0.
    """

    variance_strength: float = 4.0
    tied_strength: float = 16.0
    factor_strength: float = 1.0
    rank: int = 0

    def estimate_gaussians(self, moments: Array) -> tuple[Array, Array]:
        """Return the (..., K, d) means and the (..., K, d, d) covariances."""
        counts = np.maximum(moments[..., -1, -1:], defaults.MIN_VARIANCE)
        means = moments[..., -1, :-1] / counts
        scatters = moments[..., :-1, :-1] - moments[..., :-1, -1:] * means[..., None, :]
        count_sums = counts.sum(axis=-2, keepdims=True)
        pooled = scatters.sum(axis=-3, keepdims=True) / count_sums[..., None]
        variances = _get_diagonals(scatters) + self.variance_strength * _get_diagonals(pooled)
        variances = np.maximum(variances / (counts + self.variance_strength), defaults.MIN_VARIANCE)
        scale_products = _multiply_outer(np.sqrt(variances))
        correlations = _normalize(
            scatters / scale_products + self.tied_strength * _normalize(pooled)
        )
        row_counts = np.minimum(counts + self.tied_strength, count_sums)[..., None]
        fractions = self.factor_strength / (self.factor_strength + row_counts)
        is_shared = means.shape[-2] > defaults.MAX_FACTORED_CLUSTERS
        targets = fit_factor_model(_normalize(pooled) if is_shared else correlations, self.rank)
        correlations += fractions * (targets - correlations)
        correlations += defaults.CORRELATION_RIDGE * np.eye(means.shape[-1])
        return means, correlations * scale_products

    def count_own_correlations(self, d: int, row_count: float) -> float:
        """Return about how many free correlations a component of `row_count` rows has."""
        n_pairs, strength = d * (d - 1) / 2, self.factor_strength
        fraction = strength / (strength + row_count + self.tied_strength)
        count = n_pairs + fraction * (d * self.rank - n_pairs)
        return count * row_count / (row_count + self.tied_strength)


def _get_diagonals(matrices: Array) -> Array:
    return matrices.diagonal(0, -2, -1)


def _multiply_outer(vectors: Array) -> Array:
    return vectors[..., :, None] * vectors[..., None, :]


def _normalize(matrices: Array) -> Array:
    """Return the correlation matrices. A variance of 0 gets no correlations."""
    matrices = matrices + defaults.MIN_VARIANCE * np.eye(matrices.shape[-1])
    return matrices / _multiply_outer(np.sqrt(np.abs(_get_diagonals(matrices))))


def fit_factor_model(correlations: Array, rank: int) -> Array:
    """Return correlation matrices W W' + diag(psi) near the given ones, with `rank` columns in W.

    Each step is one of maximum-likelihood factor analysis, whose leading eigenvectors come from a
    subspace iteration. That costs d**2 times the rank, where a full decomposition would cost d**3.
    """
    d = correlations.shape[-1]
    if not rank:
        return np.eye(d)
    size = min(d, rank + defaults.EXTRA_SUBSPACE_VECTORS)
    basis = correlations @ np.random.default_rng(0).standard_normal((d, size))
    uniquenesses = np.full(correlations.shape[:-1], 0.5)
    for _ in range(defaults.N_FACTOR_STEPS):
        scales = np.sqrt(uniquenesses)[..., None]
        basis = np.linalg.qr(correlations @ (basis / scales) / scales).Q
        values, vectors = np.linalg.eigh((basis / scales).mT @ correlations @ (basis / scales))
        lengths = np.sqrt(np.maximum(values[..., None, -rank:] - 1, 0))
        loadings = scales * (basis @ vectors[..., -rank:]) * lengths
        uniquenesses = np.maximum(1 - (loadings**2).sum(axis=-1), defaults.MIN_UNIQUENESS)
    return _normalize(loadings @ loadings.mT + uniquenesses[..., None] * np.eye(d))


def score_structure(structure: CovarianceStructure, fold_moments: Array) -> float:
    """Return the log-likelihood of each fold's moments under the other folds', up to a constant."""
    means, covariances = structure.estimate_gaussians(fold_moments.sum(axis=0) - fold_moments)
    counts, sums = fold_moments[..., -1, -1], fold_moments[..., -1, :-1]
    cross_terms = (sums - counts[..., None] * means / 2)[..., :, None] * means[..., None, :]
    scatters = fold_moments[..., :-1, :-1] - 2 * cross_terms
    log_determinants = np.linalg.slogdet(covariances).logabsdet
    return -0.5 * float(
        np.vdot(counts, log_determinants) + np.vdot(np.linalg.inv(covariances), scatters)
    )


def select_structure(start: CovarianceStructure, fold_moments: Array) -> CovarianceStructure:
    """Climb from `start` to a local maximum of `score_structure`, one coordinate at a time."""
    n_components, d = fold_moments.shape[1], fold_moments.shape[-1] - 1
    fold_moments = fold_moments[:, :: max(1, n_components // defaults.MAX_STRUCTURE_CLUSTERS)]
    best, best_score = start, score_structure(start, fold_moments)

    def accept_if_better(candidate: CovarianceStructure) -> bool:
        nonlocal best, best_score
        score = score_structure(candidate, fold_moments)
        if is_better := score > best_score + defaults.MIN_STRUCTURE_GAIN:
            best, best_score = candidate, score
        return is_better

    def climb_strength(name: str, minimum: float) -> None:
        for factor in defaults.STRENGTH_STEP, 1 / defaults.STRENGTH_STEP:
            first = best
            while minimum <= (value := getattr(best, name) * factor) <= defaults.MAX_STRENGTH:
                if not accept_if_better(replace(best, **{name: value})):
                    break
            if best is not first:
                return

    # A rank has no effect unless its strength is comparable with a component's rows, and the
    # pull towards the tied correlations is weak.
    row_count = fold_moments[..., -1, -1].sum() / fold_moments.shape[1]
    base = replace(best, factor_strength=max(best.factor_strength, row_count))
    base = replace(base, tied_strength=min(base.tied_strength, CovarianceStructure.tied_strength))
    previous_score = -np.inf
    for rank in (rank for rank in defaults.RANKS if defaults.COLUMNS_PER_FACTOR * rank <= d):
        score = score_structure(candidate := replace(base, rank=rank), fold_moments)
        if score < previous_score + defaults.MIN_STRUCTURE_GAIN:
            break
        if (previous_score := score) > best_score + defaults.MIN_STRUCTURE_GAIN:
            best, best_score = candidate, score
    climb_strength("factor_strength", defaults.MIN_STRENGTH)
    if n_components > 1:
        climb_strength("tied_strength", defaults.MIN_STRENGTH)
        climb_strength("variance_strength", defaults.MIN_VARIANCE_STRENGTH)
    return best
