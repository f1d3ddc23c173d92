"""Bayesian linear regression: where every network starts, and the model that it must improve on."""

from dataclasses import dataclass

import numpy as np

from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.screening.ridge import maximize_ridge_evidence
from mdnreg._utils.types import Array

# Keeps the residual variance of an exact fit positive, relative to the target's variance.
MIN_RESIDUAL_FRACTION = 1e-12
# The prior variances of a coefficient that are tried, over the noise variance of a mean.
PRIOR_VARIANCE_RATIOS = np.geomspace(1e-4, 1e12, 129)
# The number of shrinkages of the correlations that are tried.
N_SHRINKAGES = 30
# Keeps the leverage finite if the regression interpolates the rows.
MIN_RESIDUAL_DEGREES = 1e-6


@dataclass(frozen=True)
class LinearRegression:
    """A ridge regression of each of c targets on D inputs, whose penalty maximizes the evidence."""

    # Shapes (c, D) and (c,).
    coefficients: Array
    intercepts: Array
    # The (c, n) residuals, and their (c, c) covariance, corrected for the degrees of freedom.
    residuals: Array
    covariance: Array
    # The same, with the correlations shrunk as far as leave-one-out validation supports.
    predictive_covariance: Array
    # For each target, the number of well-determined coefficients.
    gammas: Array
    # The log evidence less the log likelihood, apart from the intercepts and the covariance.
    log_occam_factor: float
    # R such that |R (x, 1)|**2 is the posterior variance at x, relative to the noise variance.
    leverage_root: Array

    @classmethod
    def fit(cls, inputs: Array, targets: Array, sample_weight: Array) -> LinearRegression:
        """`inputs` has shape (D, n), and `targets` has shape (c, n)."""
        weight_sum, roots = sample_weight.sum(), np.sqrt(sample_weight)
        input_means = inputs @ sample_weight / weight_sum
        target_means = targets @ sample_weight / weight_sum
        design = (inputs - input_means[:, None]) * roots
        responses = (targets - target_means[:, None]) * roots
        eigenvalues, eigenvectors = _decompose_design(design)
        projections = responses @ design.T @ eigenvectors
        squares = (responses**2).sum(axis=1) + MIN_RESIDUAL_FRACTION
        ratios, variances, log_determinants, _ = maximize_ridge_evidence(
            eigenvalues,
            projections,
            squares,
            MIN_RESIDUAL_FRACTION * squares,
            weight_sum - 1,
            PRIOR_VARIANCE_RATIOS / weight_sum,
        )
        penalties = 1 / ratios[:, None]
        coefficients = projections / (eigenvalues + penalties) @ eigenvectors.T
        intercepts = target_means - coefficients @ input_means
        residuals = targets - coefficients @ inputs - intercepts[:, None]
        gammas = (eigenvalues / (eigenvalues + penalties)).sum(axis=1)
        prior_terms = penalties[:, 0] * (coefficients**2).sum(axis=1) / variances

        if len(inputs) <= defaults.MAX_LEVERAGE_INPUTS:
            root = (eigenvectors / np.sqrt(eigenvalues + np.median(penalties))).T
            root = np.column_stack([root, -root @ input_means])
            mean_leverage = 1 / weight_sum
        else:
            root = np.empty((0, len(inputs) + 1))
            mean_leverage = (
                weight_sum / max(weight_sum - 1 - gammas.mean(), MIN_RESIDUAL_DEGREES) - 1
            )
        root = np.vstack([root, np.r_[np.zeros(len(inputs)), np.sqrt(mean_leverage)]])
        units = _normalize_rows(residuals * roots)
        # The correlations are singular if the targets outnumber the rows.
        min_shrinkage = np.clip(
            (len(units) / weight_sum) ** 2, defaults.MIN_CORRELATION_SHRINKAGE, 1
        )
        shrinkage = _validate_shrinkage(units, sample_weight, min_shrinkage)
        return cls(
            coefficients,
            intercepts,
            residuals,
            _estimate_covariance(units, variances, min_shrinkage),
            _estimate_covariance(units, variances, shrinkage),
            gammas,
            log_occam_factor=-(log_determinants + prior_terms).sum() / 2,
            leverage_root=root,
        )


def _decompose_design(design: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of design @ design.T, in time linear in its size."""
    if len(design) <= max(design.shape[1], defaults.MAX_LEVERAGE_INPUTS):
        eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T)
        return np.maximum(eigenvalues, 0), eigenvectors
    eigenvectors, singular_values, _ = np.linalg.svd(design, full_matrices=False)
    return singular_values**2, eigenvectors


def _normalize_rows(values: Array) -> Array:
    return values / (np.linalg.norm(values, axis=1, keepdims=True) + np.finfo(float).tiny)


def _validate_shrinkage(units: Array, sample_weight: Array, min_shrinkage: float) -> float:
    """Return the shrinkage of the correlations that has the best leave-one-out likelihood.

    `units` holds the weighted residuals of each target, with a norm of 1. Leaving out one repeat of
    a row is a rank-one update of the correlations.
    """
    if len(units) == 1:
        return min_shrinkage
    weight_sum = sample_weight.sum()
    eigenvalues, eigenvectors = np.linalg.eigh(units @ units.T)
    rows = np.flatnonzero(sample_weight)[: defaults.MAX_USAGE_ROWS]
    weights = sample_weight[rows]
    squares = (eigenvectors.T @ units[:, rows]) ** 2 * weight_sum / weights
    shrinkages = np.geomspace(min_shrinkage, 1, N_SHRINKAGES)[:, None]
    gains = (1 - shrinkages) / (weight_sum - 1)
    variances = gains * weight_sum * eigenvalues.clip(0) + shrinkages
    distances = (1 / variances) @ squares
    remainders = np.maximum(1 - gains * np.minimum(weights, 1) * distances, np.finfo(float).eps)
    losses = np.average(np.log(remainders) + distances / remainders, axis=1, weights=weights)
    return float(shrinkages[np.argmin(losses + np.log(variances).sum(axis=1)), 0])


def _estimate_covariance(units: Array, variances: Array, shrinkage: float) -> Array:
    correlations = (1 - shrinkage) * units @ units.T
    np.fill_diagonal(correlations, 1)
    return correlations * np.outer(np.sqrt(variances), np.sqrt(variances))
