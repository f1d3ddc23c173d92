# cython: language_level=3, wraparound=False, freethreading_compatible=True
"""Three jobs that chain mdnreg's routines without the GIL.

The routines trust their sizes, so each job checks its shapes first. Tables hold one sample per
column.
"""

import numpy as np

from libc.math cimport exp
cimport mdnreg.cython_special as special


cdef require_shapes(bint shapes_agree):
    if not shapes_agree:
        raise ValueError("The shapes of the arguments do not agree.")


def assess_network(
    const double[:, ::1] weights, const double[:, ::1] basis, const double[::1] y,
    const double[::1] means, const double[::1] widths, double alpha, double period=0.0,
):
    """Compute the quantities of an evidence step, for a network with fixed kernels.

    `weights` is (M, R) and `basis` is (R, n). The M `widths` are standard deviations or, given a
    period, concentrations.
    """
    cdef Py_ssize_t m = weights.shape[0], r = weights.shape[1], n = y.shape[0], i
    require_shapes(basis.shape[0] == r and basis.shape[1] == n)
    require_shapes(means.shape[0] == widths.shape[0] == m)
    cdef const double[:, ::1] logits = np.dot(weights, basis)
    cdef double[:, ::1] table = np.empty((m, n)), posteriors = np.empty((m, n))
    cdef double[:, ::1] gradient = np.empty((m, r)), product = np.empty((m, r))
    cdef double[:, ::1] hessian = np.empty((m * r, m * r))
    cdef double[::1] log_density = np.empty(n)
    cdef const double* w = &weights[0, 0]
    cdef const double* psi = &basis[0, 0]
    cdef double* phi = &table[0, 0]
    cdef double loss = 0.0, gamma
    with nogil:
        if period:
            special.circular_log_kernels(n, m, &y[0], &means[0], &widths[0], period, phi)
        else:
            special.gaussian_log_kernels(n, m, &y[0], &means[0], &widths[0], phi)
        special.posteriors(n, m, &logits[0, 0], phi, &posteriors[0, 0], &log_density[0])
        for i in range(m * n):
            phi[i] = exp(phi[i])
        if not (
            special.loss_and_gradient(n, m, r, w, psi, phi, NULL, &loss, &gradient[0, 0])
            and special.hessian_product(
                n, m, r, w, psi, phi, &gradient[0, 0], NULL, &product[0, 0])
            and special.block_hessian(n, m, r, w, psi, phi, NULL, &hessian[0, 0])
        ):
            raise MemoryError
        gamma = special.effective_parameters(m * r, &hessian[0, 0], alpha, NULL, 0.0)
    return {
        "posteriors": np.asarray(posteriors),
        "log_density": np.asarray(log_density),
        "loss": loss,
        "gradient": np.asarray(gradient),
        "hessian_times_gradient": np.asarray(product),
        "hessian": np.asarray(hessian),
        "gamma": gamma,
    }


def map_quantiles(const double[::1] y, const double[:, ::1] source, const double[:, ::1] target):
    """Move values to the same quantiles of another mixture. Rows: weights, means and scales."""
    require_shapes(source.shape[0] == target.shape[0] == 3)
    cdef Py_ssize_t n = y.shape[0]
    cdef double[::1] u = np.empty(n), out = np.empty(n)
    with nogil:
        if not (
            special.mixture_cdf(
                n, source.shape[1], 1, &y[0], &source[0, 0], &source[1, 0], &source[2, 0], &u[0])
            and special.mixture_icdf(
                n, target.shape[1], 1, &u[0], &target[0, 0], &target[1, 0], &target[2, 0], &out[0])
        ):
            raise MemoryError
    return np.asarray(out)


def copula_log_likelihood(
    const double[:, ::1] u, const double[::1] weights, const double[:, ::1] means,
    const double[:, :, ::1] covariances,
):
    """The sum of the log densities of (d, n) points."""
    cdef Py_ssize_t d = u.shape[0], n = u.shape[1], k = weights.shape[0], t
    require_shapes(means.shape[0] == covariances.shape[0] == k)
    require_shapes(means.shape[1] == covariances.shape[1] == covariances.shape[2] == d)
    cdef double[::1] terms = np.empty(n)
    cdef double total = 0.0
    with nogil:
        if not special.copula_log_density(
            n, k, d, &u[0, 0], &weights[0], &means[0, 0], &covariances[0, 0, 0], &terms[0]
        ):
            raise MemoryError
        for t in range(n):
            total += terms[t]
    return total
