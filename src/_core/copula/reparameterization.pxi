"""Unconstrained coordinates for a Gaussian mixture, and the copula's prior.

Coordinates are measured from an origin, in units that make its complete-data Fisher matrix the
identity. With s = 1 / sqrt(origin's weight) and L its Cholesky factor, a component has

    log weight = origin's + s c,   mean = origin's + s L a,   factor = L T,

where T is lower triangular, with s b off the diagonal and exp(s b / sqrt(2)) on it. Its row of
coordinates is c, a, and b row by row. joint_likelihood.pxi describes the layout of a gradient.
"""

from libc.math cimport M_SQRT1_2, exp, log as scalar_log, sqrt
from simd.matrices cimport invert_cholesky_factor, multiply_matrices, multiply_matrix_vector
from simd.memory cimport allocate_buffer, free_buffer


def unpack_coordinates(
    const double[::1] origin_weights, const double[:, ::1] origin_means,
    const double[:, :, ::1] origin_factors, const double[::1] coordinates,
    double[::1] weights, double[:, ::1] means, double[:, :, ::1] factors,
    double[:, :, ::1] covariances,
):
    """Write the weights, means, Cholesky factors and covariances at `coordinates`."""
    cdef Py_ssize_t d = means.shape[1], k, a, b, c
    cdef const double* cursor = &coordinates[0]
    # T is stored in the covariance, until the covariance overwrites it.
    cdef double* relative_factor
    cdef double scale, value, weight_sum = 0.0
    for k in range(weights.shape[0]):
        scale, relative_factor = 1.0 / sqrt(origin_weights[k]), &covariances[k, 0, 0]
        weights[k] = origin_weights[k] * exp(scale * cursor[0])
        weight_sum += weights[k]
        multiply_matrix_vector(&origin_factors[k, 0, 0], cursor + 1, d, &means[k, 0])
        cursor += 1 + d
        for a in range(d):
            means[k, a] = origin_means[k, a] + scale * means[k, a]
            for b in range(a):
                relative_factor[a * d + b] = scale * cursor[b]
                relative_factor[b * d + a] = 0.0
            relative_factor[a * d + a] = exp(M_SQRT1_2 * scale * cursor[a])
            cursor += a + 1
        multiply_matrices(&origin_factors[k, 0, 0], False, relative_factor, d, &factors[k, 0, 0])
        for a in range(d):
            for b in range(a + 1):
                value = 0.0
                for c in range(b + 1):
                    value += factors[k, a, c] * factors[k, b, c]
                covariances[k, a, b] = covariances[k, b, a] = value
    for k in range(weights.shape[0]):
        weights[k] /= weight_sum


def compute_coordinate_gradient(
    const double[::1] origin_weights, const double[:, :, ::1] origin_factors,
    const double[::1] weights, const double[:, :, ::1] factors, const double[:, :, ::1] gradient,
    double multiplier, double[::1] out,
):
    """Write `multiplier` times the gradient with respect to the coordinates."""
    cdef Py_ssize_t d = factors.shape[1], k, a, b, c
    cdef double* factor_gradient = <double*>allocate_buffer(16 * d * d)
    cdef double* relative_factor_gradient = factor_gradient + d * d
    cdef double* cursor = &out[0]
    cdef double scale, value, log_weight_gradient_sum = 0.0
    for k in range(weights.shape[0]):
        log_weight_gradient_sum += gradient[k, d, d]
    for k in range(weights.shape[0]):
        scale = multiplier / sqrt(origin_weights[k])
        cursor[0] = scale * (gradient[k, d, d] - weights[k] * log_weight_gradient_sum)
        for a in range(d):
            cursor[1 + a] = 0.0
            for b in range(d):
                cursor[1 + a] += scale * origin_factors[k, b, a] * gradient[k, d, b]
                value = 0.0
                for c in range(b, d):
                    value += gradient[k, a, c] * factors[k, c, b]
                factor_gradient[a * d + b] = 2.0 * scale * value
        multiply_matrices(
            &origin_factors[k, 0, 0], True, factor_gradient, d, relative_factor_gradient)
        cursor += 1 + d
        for a in range(d):
            for b in range(a + 1):
                cursor[b] = relative_factor_gradient[a * d + b]
            cursor[a] *= M_SQRT1_2 * factors[k, a, a] / origin_factors[k, a, a]
            cursor += a + 1
    free_buffer(factor_gradient)


def add_prior_gradient(
    const double[::1] weights, const double[:, ::1] means, const double[:, :, ::1] covariances,
    double weight_strength, double correlation_strength, double scale_strength,
    double[:, :, ::1] gradient,
):
    """Return the log prior and add its gradient. It is invariant to marginal shifts and scales.

    With S a component's covariance and V[j] the variance of margin j, each component adds

        weight_strength log w - correlation_strength sum_j S[j, j] inv(S)[j, j]
                              - scale_strength sum_j (V[j] / S[j, j] + S[j, j] / V[j]).
    """
    cdef Py_ssize_t n_components = weights.shape[0], d = means.shape[1], k, a, b, c
    cdef double* whitener = <double*>allocate_buffer(16 * d * d)
    cdef double* precision = whitener + d * d
    cdef double log_prior = 0.0, value, mean, variance, ratio, variance_gradient, deviation
    for k in range(n_components):
        log_prior += weight_strength * scalar_log(weights[k])
        gradient[k, d, d] += weight_strength
        invert_cholesky_factor(&covariances[k, 0, 0], d, whitener)
        multiply_matrices(whitener, True, whitener, d, precision)
        for a in range(d):
            log_prior -= correlation_strength * covariances[k, a, a] * precision[a * d + a]
            gradient[k, a, a] -= correlation_strength * precision[a * d + a]
            for b in range(d):
                value = 0.0
                for c in range(d):
                    value += precision[a * d + c] * covariances[k, c, c] * precision[b * d + c]
                gradient[k, a, b] += correlation_strength * value
    for a in range(d):
        mean = variance = variance_gradient = 0.0
        for k in range(n_components):
            mean += weights[k] * means[k, a]
        for k in range(n_components):
            deviation = means[k, a] - mean
            variance += weights[k] * (covariances[k, a, a] + deviation * deviation)
        for k in range(n_components):
            ratio = variance / covariances[k, a, a]
            log_prior -= scale_strength * (ratio + 1.0 / ratio)
            variance_gradient -= scale_strength * (ratio - 1.0 / ratio) / variance
            gradient[k, a, a] += scale_strength * (ratio - 1.0 / ratio) / covariances[k, a, a]
        for k in range(n_components):
            deviation = means[k, a] - mean
            gradient[k, a, a] += variance_gradient * weights[k]
            gradient[k, d, a] += variance_gradient * weights[k] * 2.0 * deviation
            gradient[k, d, d] += (
                variance_gradient * weights[k] * (covariances[k, a, a] + deviation * deviation))
    free_buffer(whitener)
    return log_prior
