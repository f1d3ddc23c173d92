"""The routines of `mdnreg.special` on plain memory, for Cython code that holds no GIL.

There are n samples, M kernels and R basis functions; equation numbers are those of Hjorth and
Nabney (1999). Arrays are C-contiguous, and tables hold one sample per column: they are the
transposes of the Python functions' tables. n may be 0; every other size is at least 1.

Nothing is checked, and no output may overlap an input. Each call runs on the calling thread and
keeps no state. A routine that returns `bint` returns False if it could not allocate scratch space.
"""

# out[M, n] = log N(y[n] | means[M], scales[M]**2), eq. 2.
cdef void gaussian_log_kernels(
    Py_ssize_t n, Py_ssize_t n_kernels, const double* y, const double* means, const double* scales,
    double* out,
) noexcept nogil

# out[M, n] = the log circular-normal densities of eq. 16, per unit of y. Concentrations may be 0.
cdef void circular_log_kernels(
    Py_ssize_t n, Py_ssize_t n_kernels, const double* y, const double* means,
    const double* concentrations, double period, double* out,
) noexcept nogil

# out[M, n] = the posteriors of eq. 10, and log_density[n] = log p(y), from logits[M, n] and
# log_kernels[M, n].
cdef void posteriors(
    Py_ssize_t n, Py_ssize_t n_kernels, const double* logits, const double* log_kernels,
    double* out, double* log_density,
) noexcept nogil

# The loss of eq. 8 and its gradient[M, R], eq. 9. The logits are weights[M, R] @ basis[R, n], and
# densities[M, n] is the exponential of a table of log kernels. sample_weight[n] may be NULL.
cdef bint loss_and_gradient(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_basis, const double* weights,
    const double* basis, const double* densities, const double* sample_weight, double* loss,
    double* gradient,
) noexcept nogil

# out[M R, M R] = the Hessian of that loss, eq. 11, in the order of the weights.
cdef bint block_hessian(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_basis, const double* weights,
    const double* basis, const double* densities, const double* sample_weight, double* out,
) noexcept nogil

# out[M, R] = that Hessian times direction[M, R], for about the cost of a gradient.
cdef bint hessian_product(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_basis, const double* weights,
    const double* basis, const double* densities, const double* direction,
    const double* sample_weight, double* out,
) noexcept nogil

# Gamma, eq. 13, from a symmetric hessian[size, size]; NaN if memory or LAPACK fails. Weights marked
# in is_bias[size], which may be NULL, have a prior of precision bias_precision and are not counted.
cdef double effective_parameters(
    Py_ssize_t size, const double* hessian, double alpha, const unsigned char* is_bias,
    double bias_precision,
) noexcept nogil

# out[n] = the distribution function of a mixture of normals at y[n]. weights, means and scales are
# [M, n_mixtures], where n_mixtures is 1, or n for one mixture per value. Weights sum to 1.
cdef bint mixture_cdf(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_mixtures, const double* y,
    const double* weights, const double* means, const double* scales, double* out,
) noexcept nogil

# out[n] = the inverse of mixture_cdf at u[n], which lies in [0, 1].
cdef bint mixture_icdf(
    Py_ssize_t n, Py_ssize_t n_kernels, Py_ssize_t n_mixtures, const double* u,
    const double* weights, const double* means, const double* scales, double* out,
) noexcept nogil

# out[n] = the log density at u[d, n] of the copula of a Gaussian mixture with weights[K],
# means[K, d] and covariances[K, d, d]. An entry of u lies in [0, 1], or is NaN and is marginalised.
cdef bint copula_log_density(
    Py_ssize_t n, Py_ssize_t n_components, Py_ssize_t d, const double* u, const double* weights,
    const double* means, const double* covariances, double* out,
) noexcept nogil
