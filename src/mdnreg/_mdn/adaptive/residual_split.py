"""The best division of one kernel's standardized residuals into two Gaussians."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from mdnreg._mdn.adaptive import defaults
from mdnreg._utils.types import Array, Mask


class Split(NamedTuple):
    """Two Gaussians over c residuals, and their gain in log likelihood per row over one."""

    gain: float
    # Shapes (2,), (2, c) and (2, c, c).
    weights: Array
    means: Array
    covariances: Array


class ResidualShape(NamedTuple):
    """(c, n) `residuals` with normalized `weights`, and their third and fourth cumulants."""

    residuals: Array
    weights: Array
    # The residuals with mean 0 and covariance I.
    whitened: Array
    # Each (c, c) matrix sums the products of two cumulants that differ in one index.
    skewness: Array
    # The fourth cumulants, contracted over two indices.
    kurtosis: Array

    @classmethod
    def from_residuals(cls, residuals: Array, weights: Array) -> ResidualShape:
        identity, weights = np.eye(len(residuals)), weights / weights.sum()
        centered = residuals - (residuals @ weights)[:, None]
        covariance = centered * weights @ centered.T + defaults.SPLIT_VARIANCE_FLOOR * identity
        whitened = np.linalg.inv(np.linalg.cholesky(covariance)) @ centered
        weighted = whitened * weights
        third = weighted @ (whitened[:, None] * whitened).reshape(identity.size, -1).T
        fourth = weighted * (whitened**2).sum(axis=0) @ whitened.T
        kurtosis = fourth - (len(identity) + 2) * identity
        return cls(residuals, weights, whitened, third @ third.T, kurtosis)

    @property
    def negentropy(self) -> float:
        """An estimate of the divergence from a Gaussian, by the Gram-Charlier series."""
        n_targets = len(self.residuals)
        return float(self.skewness.trace() / 12 + (self.kurtosis**2).sum() / (8 * (n_targets + 5)))

    def fit_split(self, is_correlated: Mask) -> Split:
        """Run EM from three divisions: along a curve, between modes, and into core and tails.

        `is_correlated` marks the entries of a covariance that a kernel can have.
        """
        along_curve = np.linalg.eigh(self.skewness)[1][:, -1] @ self.whitened
        between_modes = np.linalg.eigh(self.kurtosis)[1][:, 0] @ self.whitened
        excess_radii = (self.whitened**2).sum(axis=0) - len(self.whitened)
        # The first candidate has equal responsibilities, so it remains the best single Gaussian.
        log_odds = defaults.INITIAL_SPLIT_SHARPNESS * np.array(
            [np.zeros_like(excess_radii), along_curve, between_modes, excess_radii]
        )
        # Masking a covariance whose other entries do not form blocks can make it indefinite, so
        # targets that are linked through a third count as correlated here.
        is_correlated = is_correlated @ is_correlated
        floor = defaults.SPLIT_VARIANCE_FLOOR * np.eye(len(self.residuals))
        for _ in range(defaults.SPLIT_EM_STEPS):
            masses = expit(np.stack([log_odds, -log_odds], axis=1)) * self.weights
            weights = masses.sum(axis=2) + np.finfo(float).tiny
            masses /= weights[..., None]
            means = masses @ self.residuals.T
            centered = self.residuals - means[..., None]
            covariances = (centered * masses[:, :, None] @ centered.mT) * is_correlated + floor
            inverse_roots = np.linalg.inv(np.linalg.cholesky(covariances))
            log_factors = np.log(weights * inverse_roots.diagonal(0, 2, 3).prod(axis=2))
            log_joints = log_factors[..., None] - ((inverse_roots @ centered) ** 2).sum(axis=2) / 2
            log_odds = log_joints[:, 0] - log_joints[:, 1]
        scores = np.logaddexp(log_joints[:, 0], log_joints[:, 1]) @ self.weights
        gains = (scores - scores[0]) * (
            weights.min(axis=1) * len(self.weights) >= defaults.MIN_CHILD_ROWS
        )
        best = gains.argmax()
        return Split(float(gains[best]), weights[best], means[best], covariances[best])
