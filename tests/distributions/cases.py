"""Test mixtures, and their reference densities computed with SciPy."""

import numpy as np
from scipy import stats
from scipy.special import logsumexp

from mdnreg.distributions import JointMixture, Mixture

PERIODS = [None, 360.0]
# This fills two tiles of the core and part of a third.
N_ROWS = 37


def make_random_mixture(period=None, n_rows=N_ROWS, n_kernels=4, seed=0, **options):
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.ones(n_kernels), n_rows)
    means, scales = (
        rng.uniform(0, 360, (n_rows, n_kernels)),
        5 * 16 ** rng.random((n_rows, n_kernels)),
    )
    return Mixture(weights, means, scales, period=period, **options)


def make_grid_mixture(period=None, n_rows=100, n_kernels=24, seed=0):
    """Return a mixture in which only the weights differ between rows, as in FixedKernelMDN."""
    weights = np.random.default_rng(seed).dirichlet(np.full(n_kernels, 0.5), n_rows)
    means = np.arange(n_kernels) * 360 / n_kernels
    return Mixture(weights, means, 0.67 * means[1], period=period)


def make_ensemble_parameters(centers, n_rows=N_ROWS, seed=0):
    """Return parameters like those of an MDN ensemble.

    It has 40 kernels near the three `centers`, of shape (3, c), and 4 broad low-weight kernels.
    """
    rng = np.random.default_rng(seed)
    cluster, n_targets = np.arange(40) % 3, np.shape(centers)[1]
    weights = rng.uniform(0.2, 1, (n_rows, 40))
    for index, mass in enumerate([0.5, 0.3, 0.2]):
        weights[:, cluster == index] *= mass / weights[:, cluster == index].sum(1, keepdims=True)
    background_weights = 10 ** rng.uniform(-6, -3, (n_rows, 4))
    weights = np.hstack(
        [weights * (1 - background_weights.sum(1, keepdims=True)), background_weights]
    )
    means = np.asarray(centers)[cluster] + rng.normal(0, 3, (n_rows, 40, n_targets))
    means = np.hstack([means, rng.uniform(-500, 800, (n_rows, 4, n_targets))])
    scales = np.hstack(
        [
            rng.uniform(6, 12, (n_rows, 40, n_targets)),
            rng.uniform(200, 5000, (n_rows, 4, n_targets)),
        ]
    )
    return weights, means, scales


def make_ensemble_mixture(period=None, n_rows=N_ROWS):
    weights, means, scales = make_ensemble_parameters([[0.0], [100.0], [220.0]], n_rows)
    return Mixture(weights, means[..., 0], scales[..., 0], period=period)


def make_correlation_factors(rng, shape, period):
    """Return Cholesky factors of correlation matrices in which the angles are independent."""
    n_targets, is_linear = len(period), np.array([p is None for p in period])
    factors = np.tril(rng.normal(0, 0.7, (*shape, n_targets, n_targets)), -1) * np.outer(
        is_linear, is_linear
    ) + np.eye(n_targets)
    return factors / np.linalg.norm(factors, axis=-1, keepdims=True)


def make_joint_mixture(period, correlated, n_rows=N_ROWS, n_kernels=4, seed=0, **options):
    rng = np.random.default_rng(seed)
    shape = n_rows, n_kernels, len(period)
    return JointMixture(
        rng.dirichlet(np.ones(n_kernels), n_rows),
        rng.uniform(0, 360, shape),
        rng.uniform(20, 70, shape),
        period=period,
        correlation_factors=make_correlation_factors(rng, shape[:2], period)
        if correlated
        else None,
        **options,
    )


def compute_log_kernel(y, mean, scale, period):
    if period is None:
        return stats.norm.logpdf(y, mean, scale)
    radius = period / (2 * np.pi)
    angle = compute_difference(y, mean, period) / radius
    return stats.vonmises.logpdf(angle, (radius / scale) ** 2) - np.log(radius)


def compute_log_terms(row, y):
    """Return the log of each weighted kernel of a one-row distribution at m points, as (m, K)."""
    weights, means, scales = row.weights[0], row.means[0], row.scales[0]
    if isinstance(row, Mixture):
        return np.log(weights) + compute_log_kernel(
            np.reshape(y, (-1, 1)), means, scales, row.period
        )
    y, is_linear = np.atleast_2d(y), np.array([p is None for p in row.period])
    terms = np.tile(np.log(weights), (len(y), 1))
    for j in np.flatnonzero(~is_linear):
        terms += compute_log_kernel(y[:, [j]], means[:, j], scales[:, j], row.period[j])
    for k, covariance in enumerate(compute_kernel_covariances(row) if is_linear.any() else []):
        normal = stats.multivariate_normal(
            means[k, is_linear], covariance[np.ix_(is_linear, is_linear)]
        )
        terms[:, k] += normal.logpdf(y[:, is_linear])
    return terms


def compute_kernel_covariances(row):
    factors = row.correlation_factors
    cholesky_factors = row.scales[0][..., None] * (
        np.eye(len(row.period)) if factors is None else factors[0]
    )
    return cholesky_factors @ cholesky_factors.mT


def compute_logpdf(row, y):
    return logsumexp(compute_log_terms(row, y), axis=1)


def tabulate_density(row, size=4000):
    """Return the midpoints, densities and width of equal cells that cover a one-row mixture."""
    low, high = 0, row.period
    if row.period is None:
        low, high = (row.means - 9 * row.scales).min(), (row.means + 9 * row.scales).max()
    width = (high - low) / size
    y = low + width * (np.arange(size) + 0.5)
    return y, np.exp(compute_log_terms(row, y)).sum(axis=1), width


def compute_difference(a, b, period):
    """Return a - b, along the shorter arc if `period` is not None."""
    return np.subtract(a, b) if period is None else (a - b + period / 2) % period - period / 2
