"""Split and merge moves on the components of a Gaussian mixture."""

import numpy as np

from mdnreg._gmcm.fitting import defaults
from mdnreg._gmcm.fitting.em import run_em
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.missing_patterns import MissingPatternBatch
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array, Indices


def split_components(
    points: MissingPatternBatch,
    mixture: LatentMixture,
    n_splits: int,
    min_variances: Array,
    rng: np.random.Generator,
    workers: Workers,
) -> LatentMixture:
    """Split every component, run EM, and keep the `n_splits` splits that gain most likelihood."""
    n_components, d = mixture.means.shape
    # Each component is split along two directions, and keeps the pair with the larger gain.
    best_gains = np.full(n_components, -np.inf)
    best_pairs = _split_all(mixture, np.zeros((n_components, d)))
    first_indices, second_indices = np.arange(2 * n_components).reshape(2, -1)
    for directions in _find_split_directions(points, mixture, rng):
        offsets = np.einsum("kab,kb->ka", mixture.cholesky_factors, directions)
        start = _split_all(mixture, defaults.SPLIT_OFFSET * offsets)
        pairs = run_em(points, start, min_variances, defaults.SPLIT_EM_STEPS, 0.0, workers).latent
        gains = _compute_merge_losses(points, pairs, first_indices, second_indices)
        is_better = np.tile(gains > best_gains, 2)
        for best, candidate in zip(best_pairs.parameters, pairs.parameters, strict=True):
            best[is_better] = candidate[is_better]
        best_gains = np.maximum(best_gains, gains)
    order = np.argsort(-best_gains, kind="stable")
    split_indices: Indices = np.concatenate([order[:n_splits], order[:n_splits] + n_components])
    unsplit_indices: Indices = order[n_splits:]
    parameters: list[Array] = []
    for unsplit, split in zip(mixture.parameters, best_pairs.parameters, strict=True):
        parts = unsplit[unsplit_indices], split[split_indices]
        parameters.append(np.concatenate(parts))
    weights, means, covariances = parameters
    return LatentMixture(weights / weights.sum(), means, covariances)


def merge_components(
    points: MissingPatternBatch, mixture: LatentMixture, n_merges: int
) -> LatentMixture:
    """Merge `n_merges` times the overlapping pair whose merger loses the least log-likelihood."""
    for _ in range(n_merges):
        responsibilities = mixture.evaluate_mixture(points.values)[0]
        overlaps = (responsibilities * points.sample_weight) @ responsibilities.T
        np.fill_diagonal(overlaps, -1.0)
        partners = (overlaps / mixture.weights**0.5).argmax(axis=1)
        k = np.argmin(_compute_merge_losses(points, mixture, np.arange(len(partners)), partners))
        pair = np.array([[k], [partners[k]]])
        merged = _merge_pairs(mixture, pair[0], pair[1])
        weights, means, covariances = (
            np.concatenate([np.delete(old, pair, 0), new])
            for old, new in zip(mixture.parameters, merged.parameters, strict=True)
        )
        mixture = LatentMixture(weights, means, covariances)
    return mixture


def has_concentric_components(mixture: LatentMixture) -> bool:
    """Return whether there are a few components near one center, as heavy tails would give."""
    weights, means, covariances = mixture.parameters
    if not 1 < len(weights) <= defaults.MAX_CONCENTRIC_COMPONENTS:
        return False
    deviations = means - weights @ means
    between = deviations.T @ (weights[:, None] * deviations)
    within = np.tensordot(weights, covariances, 1)
    return bool(np.trace(np.linalg.solve(within, between)) < defaults.MAX_CONCENTRIC_SEPARATION)


def _find_split_directions(
    points: MissingPatternBatch, mixture: LatentMixture, rng: np.random.Generator
) -> list[Array]:
    """Return whitened (K, d) unit vectors of maximum skewness, and of minimum kurtosis."""
    counts = mixture.evaluate_mixture(points.values)[0] * points.sample_weight
    skewness, min_kurtosis = np.empty((2, *mixture.means.shape))
    for k, whitener in enumerate(np.linalg.inv(mixture.cholesky_factors)):
        rows = np.flatnonzero(counts[k] > defaults.MIN_SPLIT_RESPONSIBILITY * points.sample_weight)
        residuals = whitener @ np.nan_to_num(points.values[:, rows] - mixture.means[k, :, None])
        third_moments = residuals * (counts[k, rows] * np.einsum("jn,jn->n", residuals, residuals))
        noise = defaults.SPLIT_DIRECTION_NOISE * rng.standard_normal(len(residuals))
        skewness[k] = third_moments.sum(axis=1) + noise
        min_kurtosis[k] = np.linalg.eigh(third_moments @ residuals.T)[1][:, 0]
    return [skewness / np.linalg.norm(skewness, axis=1, keepdims=True), min_kurtosis]


def _split_all(mixture: LatentMixture, offsets: Array) -> LatentMixture:
    """Replace component k by k and K + k, at plus and minus offsets[k], preserving its moments."""
    covariances = mixture.covariances - offsets[:, :, None] * offsets[:, None, :]
    return LatentMixture(
        np.tile(mixture.weights / 2, 2),
        np.concatenate([mixture.means + offsets, mixture.means - offsets]),
        np.concatenate([covariances, covariances]),
    )


def _merge_pairs(
    mixture: LatentMixture, first_indices: Indices, second_indices: Indices
) -> LatentMixture:
    """Return one component for each pair, with the pair's weight, mean and covariance."""
    pairs = np.array([first_indices, second_indices])
    weights, means, covariances = (array[pairs] for array in mixture.parameters)
    fractions = weights / weights.sum(axis=0)
    merged_means = np.einsum("hk,hka->ka", fractions, means)
    deviations = means - merged_means
    second_moments = covariances + deviations[..., None] * deviations[..., None, :]
    merged_covariances = np.einsum("hk,hkab->kab", fractions, second_moments)
    return LatentMixture(weights.sum(axis=0), merged_means, merged_covariances)


def _compute_merge_losses(
    points: MissingPatternBatch,
    mixture: LatentMixture,
    first_indices: Indices,
    second_indices: Indices,
) -> Array:
    """Return the log-likelihood that merging each pair alone would lose."""
    responsibilities, log_density = mixture.evaluate_mixture(points.values)
    merged = _merge_pairs(mixture, first_indices, second_indices)
    merged_responsibilities, merged_log_density = merged.evaluate_mixture(points.values)
    log_ratios = np.minimum(merged_log_density - log_density, defaults.MAX_MERGE_LOG_DENSITY_RATIO)
    ratios = merged_responsibilities * np.exp(log_ratios)
    ratios += 1 - responsibilities[first_indices] - responsibilities[second_indices]
    return -np.log(np.maximum(ratios, defaults.MIN_MERGE_DENSITY_RATIO)) @ points.sample_weight
