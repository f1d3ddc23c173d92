"""Eigenvalues and Cholesky factors of symmetric matrices by LAPACK, and gamma from them.

The `c_` function is public: see `cython_special.pxd`.
"""

import numpy as np

from libc.math cimport NAN, sqrt
from libc.stdlib cimport free, malloc
from libc.string cimport memset
from scipy.linalg.cython_blas cimport dsyrk
from scipy.linalg.cython_lapack cimport dpotrf, dsyev, dtrtri
from simd.tiles cimport gemm

cdef enum:
    NO_MEMORY = -1
    NOT_CONVERGED = -2
    # Workspace per matrix row: enough for dsyev to use its blocked algorithm.
    WORK_PER_ROW = 66


cdef bint diagonalize_matrix(
    char job, int size, double* matrix, double* eigenvalues, double* work,
) noexcept nogil:
    """Write the ascending eigenvalues, and return whether LAPACK converged.

    If `job` is 'V', the rows of `matrix` are overwritten with the eigenvectors.
    """
    cdef int work_size = WORK_PER_ROW * size, info = 0
    if size:
        dsyev(&job, b"L", &size, matrix, &size, eigenvalues, work, &work_size, &info)
    return info == 0


cdef void partition_hessian(
    Py_ssize_t size, const double* hessian, const unsigned char* is_bias, double* bias_block,
    double* cross_block, double* weight_block,
) noexcept nogil:
    """Copy the bias-bias, bias-weight and weight-weight blocks of `hessian`."""
    cdef double* cursors[3]
    cdef Py_ssize_t i, j, row_is_bias, column_is_bias
    cursors[0], cursors[1], cursors[2] = weight_block, cross_block, bias_block
    for i in range(size):
        row_is_bias = is_bias != NULL and is_bias[i] != 0
        for j in range(size):
            column_is_bias = is_bias != NULL and is_bias[j] != 0
            if column_is_bias <= row_is_bias:
                cursors[row_is_bias + column_is_bias][0] = hessian[i * size + j]
                cursors[row_is_bias + column_is_bias] += 1


cdef Py_ssize_t compute_block_eigenvalues(
    Py_ssize_t size, const double* hessian, const unsigned char* is_bias, double bias_precision,
    double* eigenvalues,
) noexcept nogil:
    """Write the two results of `eliminate_biases` consecutively.

    Return the number of biases, or NO_MEMORY or NOT_CONVERGED.
    """
    cdef int n_biases = 0, n_weights
    cdef double minus_one = -1.0, one = 1.0, scale
    cdef Py_ssize_t i, j
    if is_bias:
        for i in range(size):
            n_biases += is_bias[i] != 0
    n_weights = size - n_biases
    cdef double* eigenvectors = <double*>malloc(8 * size * (size + WORK_PER_ROW))
    if not eigenvectors:
        return NO_MEMORY
    cdef double* cross_block = eigenvectors + <Py_ssize_t>n_biases * n_biases
    cdef double* whitened_cross_block = cross_block + <Py_ssize_t>n_biases * n_weights
    cdef double* weight_block = whitened_cross_block + <Py_ssize_t>n_biases * n_weights
    cdef double* work = eigenvectors + size * size
    partition_hessian(size, hessian, is_bias, eigenvectors, cross_block, weight_block)
    cdef bint converged = diagonalize_matrix(c'V', n_biases, eigenvectors, eigenvalues, work)
    for i in range(n_biases):
        eigenvalues[i] = max(eigenvalues[i], 0.0)
        scale = 1.0 / sqrt(eigenvalues[i] + bias_precision)
        for j in range(n_biases):
            eigenvectors[i * n_biases + j] *= scale
    if n_biases and n_weights:
        gemm(c'N', c'N', n_biases, n_weights, n_biases, eigenvectors, n_biases, cross_block,
             n_weights, <double>0, whitened_cross_block, n_weights)
        dsyrk(b"L", b"N", &n_weights, &n_biases, &minus_one, whitened_cross_block, &n_weights,
              &one, weight_block, &n_weights)
    converged = converged and diagonalize_matrix(
        c'N', n_weights, weight_block, eigenvalues + n_biases, work)
    free(eigenvectors)
    return n_biases if converged else NOT_CONVERGED


cdef double sum_gamma_terms(
    Py_ssize_t size, const double* eigenvalues, double alpha,
) noexcept nogil:
    """Return the sum of lambda / (lambda + alpha) over the positive eigenvalues lambda."""
    cdef double gamma = 0.0
    cdef Py_ssize_t i
    for i in range(size):
        if not eigenvalues[i] <= 0.0:
            gamma += 1.0 / (1.0 + alpha / eigenvalues[i])
    return gamma


cdef api double c_effective_parameters(
    Py_ssize_t size, const double* hessian, double alpha, const unsigned char* is_bias,
    double bias_precision,
) noexcept nogil:
    cdef double* eigenvalues = <double*>malloc(8 * size)
    if not eigenvalues:
        return NAN
    cdef Py_ssize_t n_biases = compute_block_eigenvalues(
        size, hessian, is_bias, bias_precision, eigenvalues)
    cdef double gamma = NAN
    if n_biases >= 0:
        gamma = sum_gamma_terms(size - n_biases, eigenvalues + n_biases, alpha)
    free(eigenvalues)
    return gamma


def eliminate_biases(
    const double[:, ::1] hessian, const unsigned char[::1] is_bias, double bias_precision,
):
    """Return the eigenvalues of the bias block, clipped at 0, and those of its Schur complement.

    Integrating the biases out leaves that complement as the Hessian of the other weights.
    """
    result = np.empty(hessian.shape[0])
    cdef double[::1] eigenvalues = result
    with nogil:
        n_biases = compute_block_eigenvalues(
            hessian.shape[0], &hessian[0, 0], &is_bias[0], bias_precision, &eigenvalues[0])
    if n_biases == NO_MEMORY:
        raise MemoryError(f"Cannot allocate a copy of a Hessian with {hessian.shape[0]} rows.")
    if n_biases == NOT_CONVERGED:
        raise np.linalg.LinAlgError("The eigenvalues of the Hessian did not converge.")
    return result[:n_biases], result[n_biases:]


def invert_cholesky_in_place(double[:, ::1] matrix):
    """Overwrite a matrix U^T U with the inverse of the upper triangular U.

    Return False if the matrix is not positive definite.
    """
    cdef int size = matrix.shape[0], info, i
    with nogil:
        dpotrf(b"L", &size, &matrix[0, 0], &size, &info)
        if info == 0:
            dtrtri(b"L", b"N", &size, &matrix[0, 0], &size, &info)
            for i in range(size):
                memset(&matrix[i, 0], 0, i * sizeof(double))
    return info == 0


def compute_gamma(const double[::1] eigenvalues, double alpha):
    """Return gamma (eq. 13), given the eigenvalues of the Hessian."""
    if eigenvalues.shape[0] == 0:
        return 0.0
    return sum_gamma_terms(eigenvalues.shape[0], &eigenvalues[0], alpha)
