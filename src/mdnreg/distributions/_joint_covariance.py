"""The covariance of transformed targets, by a Hermite expansion within each kernel.

Let f and g be functions of standard normal variables with correlation r, and let a_m and b_m be
their coefficients in the orthonormal Hermite polynomials. Mehler's formula gives their covariance
as the sum over m >= 1 of a_m b_m r**m. The matrix of each order m is positive semi-definite.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations

import numpy as np

from mdnreg._utils.types import Array
from mdnreg.distributions._joint import compute_cross_covariance
from mdnreg.distributions._transform import Transform

# Equally spaced nodes resolve the steps of a discrete target better than Gauss-Hermite nodes. The
# radius covers the second moment of a lognormal kernel whose logarithm has a scale of 2.5.
N_NODES, NODE_RADIUS = 160, 8.0
# With steps and r = 0.95, the omitted orders hold about 1% of the covariance.
N_ORDERS = 32


def compute_warped_covariance(
    transforms: Sequence[Transform | None],
    weights: Array,
    means: Array,
    scales: Array,
    factors: Array | None,
    periods: Array,
    mixture_mean: Array,
    variances: Array,
    out: Array,
) -> None:
    """Write the covariances of a block of rows to `out`, with `variances` on the diagonal."""
    means, scales = np.broadcast_arrays(means, scales)
    kernel_means = means.copy()
    kernel_variances = np.where(periods, 0.0, scales) ** 2
    coefficients = np.zeros((len(transforms), N_ORDERS, *means.shape[:2]))
    for j, transform in enumerate(transforms):
        if transform is None:
            coefficients[j, 0] = np.sqrt(kernel_variances[..., j])
        else:
            kernel_means[..., j], kernel_variances[..., j], coefficients[j] = _expand_kernels(
                transform, means[..., j], scales[..., j]
            )
    compute_cross_covariance(weights, kernel_means, scales, None, periods, mixture_mean, out)
    if factors is not None:
        for i, j in combinations(range(len(transforms)), 2):
            correlations = (factors[..., i, :] * factors[..., j, :]).sum(axis=-1)
            series = 0.0
            for product in (coefficients[i] * coefficients[j])[::-1]:
                series = (series + product) * correlations
            out[:, i, j] = out[:, j, i] = out[:, i, j] + (weights * series).sum(axis=1)
    # Rescaling to the marginals' variances, which are more accurate, preserves definiteness.
    diagonal = np.einsum("njj->nj", out)
    approximate_variances = diagonal + (weights[..., None] * kernel_variances).sum(axis=1)
    is_rescaled = (approximate_variances > 0) & [entry is not None for entry in transforms]
    ratios = np.ones_like(variances)
    np.divide(np.sqrt(variances), np.sqrt(approximate_variances), out=ratios, where=is_rescaled)
    out *= ratios[:, :, None] * ratios[:, None, :]
    diagonal[:] = variances


def _expand_kernels(
    transform: Transform, means: Array, scales: Array
) -> tuple[Array, Array, Array]:
    """Return each transformed kernel's mean and variance, and its (N_ORDERS, n, K) coefficients."""
    nodes, weights, weighted_polynomials = _build_quadrature()
    values = transform.inverse(means[..., None] + scales[..., None] * nodes)
    kernel_means = np.einsum("nki,i->nk", values, weights)
    values -= kernel_means[..., None]
    coefficients = np.moveaxis(values @ weighted_polynomials, -1, 0)
    return kernel_means, np.einsum("nki,nki,i->nk", values, values, weights), coefficients


@cache
def _build_quadrature() -> tuple[Array, Array, Array]:
    """Return the nodes, their weights, and those times the polynomials of orders 1 to N_ORDERS."""
    nodes = np.linspace(-NODE_RADIUS, NODE_RADIUS, N_NODES)
    weights = np.exp(-0.5 * nodes**2)
    weights /= weights.sum()
    norms = np.sqrt(np.cumprod(np.arange(1.0, N_ORDERS + 1)))
    polynomials = np.polynomial.hermite_e.hermevander(nodes, N_ORDERS)[:, 1:] / norms
    return nodes, weights, weights[:, None] * polynomials
