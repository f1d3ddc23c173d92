"""A quick Bayesian regression, whose evidence compares transforms of a target before training."""

import numpy as np
from scipy.linalg import eigh
from scipy.special import xlogy

from mdnreg._margins import defaults
from mdnreg._utils.types import Array


class RegressionEvidence:
    """Ridge regression on a fixed (m, n) `basis`, for any number of (n,) responses."""

    def __init__(self, basis: Array, sample_weight: Array) -> None:
        self._weights = sample_weight / sample_weight.sum()
        self.weight_sum = float(sample_weight.sum())
        centered = basis - (basis @ self._weights)[:, None]
        eigenvalues, vectors = eigh((centered * self._weights) @ centered.T)
        self._eigenvalues = np.maximum(eigenvalues, 0)
        self._basis = vectors.T @ centered

    def compute_log_evidence(self, responses: Array, cell_variances: Array | None) -> Array:
        """Return the log evidence per row of each of the (k, n) `responses`, up to a constant.

        The weight decay and the noise level take their best values. For discrete responses,
        `cell_variances` is added to the squared residuals. Others are credited with most of
        what a varying scale and a free shape of the noise would gain, since a network has both.
        """
        weights, n = self._weights, self.weight_sum
        centered = responses - (responses @ weights)[:, None]
        projections = (centered * weights) @ self._basis.T
        total_variances = centered**2 @ weights
        if cell_variances is not None:
            total_variances += cell_variances @ weights
        decays = defaults.REGRESSION_WEIGHT_DECAYS[:, None] / n
        gains = 1 / (self._eigenvalues + decays)
        noise = np.maximum(total_variances[:, None] - projections**2 @ gains.T, 1e-300)
        evidences = -0.5 * (np.log(noise) + np.log1p(self._eigenvalues / decays).sum(axis=1) / n)
        if cell_variances is not None:
            return evidences.max(axis=1)
        residuals = centered - (projections * gains[evidences.argmax(axis=1)]) @ self._basis
        scale_gains, standardized = self._fit_noise_scales(residuals)
        credits = defaults.SCALE_CREDIT * scale_gains
        credits += defaults.NEGENTROPY_CREDIT * _estimate_negentropies(standardized, weights)
        return evidences.max(axis=1) + credits

    def _fit_noise_scales(self, residuals: Array) -> tuple[Array, Array]:
        """Return the gain in log likelihood from a varying noise scale, and scaled residuals."""
        weights = self._weights
        magnitudes = np.abs(residuals) + 1e-300
        magnitudes /= (magnitudes @ weights)[:, None]
        log_magnitudes = np.log(magnitudes + defaults.SCALE_REGRESSION_OFFSET)
        gains = 1 / (self._eigenvalues + defaults.SCALE_WEIGHT_DECAY / self.weight_sum)
        # The basis is centred, so these have a mean of 0.
        log_scales = ((log_magnitudes * weights) @ self._basis.T * gains) @ self._basis
        scaled = np.copysign(magnitudes, residuals) * np.exp(-log_scales)
        return 0.5 * np.log((magnitudes**2 @ weights) / (scaled**2 @ weights)), scaled


def _estimate_negentropies(residuals: Array, weights: Array) -> Array:
    """Return the gain in log likelihood of each row's histogram over a normal density.

    The bins are even in asinh of the residual, so they follow both a sharp peak and a long tail.
    """
    n_bins, scale = defaults.NEGENTROPY_BINS, defaults.NEGENTROPY_LINEAR_RANGE
    deviations = np.sqrt(residuals**2 @ weights)[:, None] + 1e-300
    positions = np.arcsinh(residuals / (scale * deviations))
    bin_width = 2 * np.arcsinh(defaults.NEGENTROPY_RANGE / scale) / n_bins
    bins = np.clip(positions / bin_width + n_bins / 2, 0, n_bins - 1).astype(np.intp)
    bins += n_bins * np.arange(len(bins))[:, None]
    sums = np.bincount(bins.ravel(), np.tile(weights, len(bins)), n_bins * len(bins))
    masses = sums.reshape(-1, n_bins)
    widths = scale * np.diff(np.sinh(bin_width * (np.arange(n_bins + 1) - n_bins / 2)))
    return xlogy(masses, masses / widths).sum(axis=1) + 0.5 * (np.log(2 * np.pi) + 1)


def build_regression_basis(inputs: Array) -> Array:
    """Return (m, n) basis functions of (d, n) standardized inputs.

    They are the inputs, two hinges on each, and random tanh units for their interactions. The seed
    is fixed, so that the choice of a transform depends on the data alone.
    """
    n_inputs = len(inputs)
    if not n_inputs:
        return np.zeros((1, inputs.shape[1]))
    rng = np.random.default_rng(0)
    n_units = defaults.REGRESSION_HIDDEN_UNITS
    slopes = rng.normal(size=(n_units, n_inputs)) * (defaults.REGRESSION_UNIT_GAIN / n_inputs**0.5)
    units = np.tanh(slopes @ inputs + rng.normal(size=(n_units, 1)))
    if n_inputs > defaults.MAX_HINGED_INPUTS:
        return np.vstack([inputs, units])
    hinges = [np.abs(inputs - position) for position in defaults.HINGE_POSITIONS]
    return np.vstack([inputs, *hinges, units])
