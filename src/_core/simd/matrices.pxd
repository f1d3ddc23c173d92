"""Operations on (d, d) row-major matrices so small that a call to LAPACK would dominate."""

from libc.math cimport log, sqrt
from simd.products cimport multiply_tile
from simd.vecmath cimport maximum


cdef inline bint factor_cholesky(const double* matrix, Py_ssize_t d, double* factor) noexcept nogil:
    """Write the lower Cholesky factor L of `matrix`, with the reciprocals of L's diagonal.

    Only the lower triangle is read, and `factor` may alias `matrix`. Return False if a pivot is not
    positive. Each pivot is raised to at least 1e-16 times its diagonal entry, so the factor of a
    matrix that rounding has made singular is still finite.
    """
    cdef double value
    cdef bint is_positive_definite = True
    cdef Py_ssize_t i, j, k
    for i in range(d):
        for j in range(i + 1):
            value = matrix[i * d + j]
            for k in range(j):
                value -= factor[i * d + k] * factor[j * d + k]
            if j < i:
                factor[i * d + j], factor[j * d + i] = value * factor[j * d + j], 0.0
            else:
                is_positive_definite &= value > 0.0
                factor[i * d + i] = 1.0 / sqrt(maximum(value, 1e-16 * matrix[i * d + i]))
    return is_positive_definite


cdef inline void solve_cholesky(const double* factor, Py_ssize_t d, double* vector) noexcept nogil:
    """Overwrite `vector` with the solution of L L^T x = vector, for L from `factor_cholesky`."""
    cdef Py_ssize_t i, k
    for i in range(d):
        for k in range(i):
            vector[i] -= factor[i * d + k] * vector[k]
        vector[i] *= factor[i * d + i]
    for i in range(d - 1, -1, -1):
        for k in range(i + 1, d):
            vector[i] -= factor[k * d + i] * vector[k]
        vector[i] *= factor[i * d + i]


cdef inline double invert_cholesky_factor(
    const double* covariance, Py_ssize_t d, double* out,
) noexcept nogil:
    """Write the inverse of the lower Cholesky factor, and return the inverse's log determinant.

    The result is finite even if rounding has made `covariance` singular: see `factor_cholesky`.
    """
    cdef double value, log_determinant = 0.0
    cdef Py_ssize_t i, j, k
    factor_cholesky(covariance, d, out)
    for i in range(d):
        log_determinant += log(out[i * d + i])
        for j in range(i):
            value = 0.0
            for k in range(j, i):
                value -= out[i * d + k] * out[k * d + j]
            out[i * d + j] = value * out[i * d + i]
    return log_determinant


cdef inline void multiply_matrices(
    const double* left, bint transpose, const double* right, Py_ssize_t d, double* out,
) noexcept nogil:
    """Write left @ right, or left^T @ right if `transpose` is true."""
    multiply_tile(d, d, d, left, 1 if transpose else d, d if transpose else 1, right, d, out, d)


cdef inline void multiply_matrix_vector(
    const double* matrix, const double* vector, Py_ssize_t d, double* out,
) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(d):
        out[i] = 0.0
        for j in range(d):
            out[i] += matrix[i * d + j] * vector[j]
