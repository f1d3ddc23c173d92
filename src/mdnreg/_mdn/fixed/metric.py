"""The metrics in which the radial basis measures distances between inputs."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaln

from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.inputs import ENCODING, Encoding, InputEncoder
from mdnreg._mdn.screening.surrogate import LinearPosterior, Surrogate
from mdnreg._utils.limits import decompose_symmetric
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class Metric:
    """A linear map that gives the inputs a total variance of 1.

    A supervised metric depends on regression coefficients. Their posterior mean fits the training
    rows better than new ones, whereas a posterior draw leaves residuals of the noise's variance. So
    training uses a draw, and prediction uses the mean and adds the posterior variance.
    """

    matrix: Array
    prediction_matrix: Array
    # The posterior variance of a prediction, relative to the noise variance.
    relative_variance: float = 0.0
    # The nats of log evidence that fitting the metric to the targets has cost.
    penalty: float = 0.0

    def compute_axis_variances(self, covariance: Array) -> Array:
        """Return the principal variances of the mapped inputs, given the inputs' `covariance`."""
        return np.maximum(decompose_symmetric(self.matrix @ covariance @ self.matrix.T)[0], 0)


def estimate_covariance(inputs: Array, sample_weight: Array) -> Array:
    """Return the covariance of the (D, n) `inputs`, without their outliers."""
    magnitudes = np.abs(inputs).max(axis=0, initial=0)
    is_inlier = magnitudes <= max(defaults.MAX_ABS_METRIC_INPUT, np.median(magnitudes))
    row_weights = sample_weight * is_inlier
    row_weights /= row_weights.sum()
    centered = inputs - (inputs @ row_weights)[:, None]
    return (centered * row_weights) @ centered.T


def make_unsupervised_metrics(covariance: Array) -> list[Metric]:
    """Return two metrics that treat all inputs alike. The second also decorrelates them."""
    variances, eigenvectors = decompose_symmetric(covariance)
    is_kept = variances > defaults.MIN_RELATIVE_INPUT_VARIANCE * variances.max(initial=0)
    if not is_kept.any():
        matrices = [np.eye(max(len(covariance), 1), len(covariance))] * 2
    else:
        matrices = [
            np.eye(len(covariance)) / np.sqrt(variances.sum()),
            (eigenvectors[:, is_kept] / np.sqrt(variances[is_kept] * is_kept.sum())).T.copy(),
        ]
    return [Metric(matrix, matrix) for matrix in matrices]


def compute_information_root(
    surrogates: list[Surrogate], inputs: InputEncoder, covariance: Array
) -> Array:
    """Return R such that R.T @ R approximates the density's Fisher information about the inputs.

    That is the mean outer product of the surrogates' gradients, over their noise variances. The
    first rows of R are the linear parts. The others are diagonal, and come from nonlinear terms.
    """
    diagonal = np.zeros(len(inputs))
    for surrogate in surrogates:
        for entry in surrogate.nonlinear_terms:
            information = entry.variance * entry.frequency / surrogate.linear.noise_variance
            diagonal[list(entry.term.input_indices)] += information
    # A function of an angle needs both its cosine and its sine, which is the next input.
    for index in np.flatnonzero(inputs.sources[:, ENCODING] == Encoding.COSINE):
        diagonal[index : index + 2] = diagonal[index : index + 2].mean()
    variances = np.maximum(covariance.diagonal(), defaults.MIN_METRIC_INPUT_VARIANCE)
    linear_rows = [s.linear.mean / np.sqrt(s.linear.noise_variance) for s in surrogates]
    return np.vstack([linear_rows, np.diag(np.sqrt(diagonal / variances))[diagonal > 0]])


def make_supervised_metrics(
    root: Array,
    posteriors: list[LinearPosterior],
    covariance: Array,
    weight_sum: float,
    rng: np.random.Generator,
) -> list[Metric]:
    """Return metrics whose axes' variances are powers of the Fisher information along them.

    `root` is the information's, and `posteriors` are those of its first rows. The list is empty if
    no input has an effect.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(root @ covariance @ root.T)
    if eigenvalues[-1] < defaults.MIN_INFORMATION:
        return []
    is_kept = eigenvalues > defaults.MIN_RELATIVE_INFORMATION * eigenvalues[-1]
    eigenvalues, eigenvectors = eigenvalues[is_kept], eigenvectors[:, is_kept]

    drawn_root, relative_variance = root.copy(), 0.0
    n_inputs, n_used = len(covariance), np.count_nonzero(root.any(axis=0))
    penalty = float(-betaln(n_used + 1, n_inputs - n_used + 1) - np.log(n_inputs + 1))
    for row, posterior in zip(drawn_root, posteriors, strict=False):
        if posterior.gamma > defaults.MIN_DRAWN_COEFFICIENTS_PER_AXIS * len(eigenvalues):
            deviation = posterior.draw_deviation(rng)
            row += deviation / np.sqrt(posterior.noise_variance)
            leverage = posterior.gamma / max(weight_sum - posterior.gamma, 1)
            relative_variance = max(relative_variance, leverage)
        # The network's own evidence accounts for coefficients along the axes.
        penalty += posterior.divergence * max(1 - len(eigenvalues) / n_used, 0)
    # With one axis all exponents agree, and with every axis the exponent 0 is the whitened metric.
    exponents = [e for e in defaults.METRIC_EXPONENTS if e or len(eigenvalues) < n_inputs]
    metrics = []
    for exponent in exponents[: len(eigenvalues)]:
        variances = eigenvalues**exponent
        axes = (eigenvectors * np.sqrt(variances / variances.sum() / eigenvalues)).T
        metrics.append(Metric(axes @ drawn_root, axes @ root, relative_variance, penalty))
    return metrics
