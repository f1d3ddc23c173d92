# Gamma and the log determinant of the evidence, from the Kronecker factors of `kronecker.pxd`.
#
# Their eigenvalues l describe the population, as if each direction had n samples of its own, so
# eq. 13 on them can count more weights than there are data. A sample of size n leaves many
# directions less well determined. By random matrix theory, the effect on gamma equals that of a
# prior kappa times stronger, where kappa (1 - gamma / n) = 1 and gamma = sum(l / (l + kappa)).

import numpy as np

from libc.string cimport memcpy
from mdn.buffers cimport BufferList, add_buffer, allocate_buffers
from mdn.kronecker cimport Factor, make_factor
from mdn.layers cimport MAX_BLOCKS
from scipy.linalg.cython_lapack cimport dsyevd
from simd.products cimport multiply_tile
from simd.tiles cimport sum_array
from simd.vecmath cimport log, log1p, maximum


cdef struct EvidenceBuffers:
    # One value per weight.
    double* terms
    # The squared eigenvectors of one factor.
    double* squares
    # The real workspace of dsyevd, followed by its integer workspace.
    double* lapack_work
    int lapack_size


cdef bytearray allocate_evidence_buffers(
    EvidenceBuffers* work, Py_ssize_t n_weights, Py_ssize_t max_order,
):
    """Allocate `work` for dense factors up to `max_order`, and return the memory."""
    # For order m, dsyevd requires 1 + 6 m + 2 m**2 reals and 3 + 5 m integers. It chooses its block
    # size from the surplus, so changing the surplus changes the rounding.
    work.lapack_size = n_weights + 2 * max_order * max_order + 11 * max_order + 4
    cdef BufferList buffers
    buffers.count = 0
    add_buffer(&buffers, &work.terms, n_weights * sizeof(double))
    add_buffer(&buffers, &work.squares, max_order * max_order * sizeof(double))
    add_buffer(&buffers, &work.lapack_work, work.lapack_size * sizeof(double))
    return allocate_buffers(&buffers, zero_fill=False)


cdef bint decompose_factor(Factor factor, double* work, int work_size) noexcept nogil:
    """Scale `factor` by its prior deviations and diagonalize it. Return False if LAPACK fails."""
    cdef int size = factor.size, n_integers = 3 + 5 * size, n_reals = work_size - n_integers
    cdef int info = 0
    cdef Py_ssize_t i, j
    for i in range(size):
        factor.eigenvalues[i] *= factor.deviations[i] * factor.deviations[i]
    if factor.eigenvectors:
        for i in range(size):
            for j in range(i + 1):
                factor.eigenvectors[i * size + j] *= factor.deviations[i] * factor.deviations[j]
        dsyevd(b"V", b"U", &size, factor.eigenvectors, &size, factor.eigenvalues, work, &n_reals,
               <int*>(work + n_reals), &n_integers, &info)
    for i in range(size):
        factor.eigenvalues[i] = maximum(factor.eigenvalues[i], 0.0)
    return info == 0


cdef double solve_prior_inflation(
    const double* eigenvalues, Py_ssize_t size, double n, double* terms,
) noexcept nogil:
    """Return kappa by Newton's method from above, which cannot overshoot a convex equation."""
    cdef double kappa = 1.0 + sum_array(eigenvalues, size) / n, gamma, step = kappa
    # Convergence is quadratic, so the error is far below the last step.
    cdef double relative_tol = 1e-5
    # A step that cancelled more of kappa than this would be dominated by rounding error.
    cdef double min_step_ratio = 1e-3
    cdef Py_ssize_t i
    while step > relative_tol * kappa:
        for i in range(size):
            terms[i] = eigenvalues[i] / (eigenvalues[i] + kappa)
        gamma = sum_array(terms, size)
        for i in range(size):
            terms[i] *= terms[i]
        step = (kappa * (n - gamma) - n) / (n - sum_array(terms, size))
        kappa = maximum(kappa - step, maximum(min_step_ratio * kappa, 1.0))
    return kappa


cdef void distribute_gamma(
    Factor left, Factor right, double* gammas, double* squares, double* product,
) noexcept nogil:
    """Convert `gammas` from pairs of eigenvectors to weights, by their squared components."""
    cdef Py_ssize_t n_rows = left.size, n_columns = right.size, i
    cdef Py_ssize_t n_bytes = n_rows * n_columns * sizeof(double)
    if right.eigenvectors:
        for i in range(n_columns * n_columns):
            squares[i] = right.eigenvectors[i] * right.eigenvectors[i]
        multiply_tile(n_rows, n_columns, n_columns, gammas, n_columns, 1, squares, n_columns,
                      product, n_columns)
        memcpy(gammas, product, n_bytes)
    if left.eigenvectors:
        for i in range(n_rows * n_rows):
            squares[i] = left.eigenvectors[i] * left.eigenvectors[i]
        multiply_tile(n_rows, n_columns, n_rows, squares, 1, n_rows, gammas, n_columns,
                      product, n_columns)
        memcpy(gammas, product, n_bytes)


def compute_evidence_terms(
    list factors, const double[::1] precisions, double n, double[::1] gammas,
    Py_ssize_t output_layer,
):
    """Diagonalize `factors`, and return kappa, gamma and log |I + F| for a sample of size `n`.

    In each layer, the prior's `precisions` must be the product of a row term and a column term,
    except for the biases of `output_layer`. `gammas` receives each weight's contribution to gamma.
    """
    cdef Factor lefts[MAX_BLOCKS]
    cdef Factor rights[MAX_BLOCKS]
    cdef Factor left, right
    cdef Py_ssize_t n_layers = len(factors), n_weights = gammas.shape[0], max_order = 0
    cdef Py_ssize_t layer, i, j, offset = 0
    for layer in range(n_layers):
        lefts[layer] = left = make_factor(factors[layer].left)
        rights[layer] = right = make_factor(factors[layer].right)
        max_order = max(max_order, left.size if left.eigenvectors else 0,
                        right.size if right.eigenvectors else 0)
    cdef EvidenceBuffers work
    _memory = allocate_evidence_buffers(&work, n_weights, max_order)
    # These hold the eigenvalues of the Fisher matrix first, and their gammas later.
    cdef double* values = &gammas[0]
    cdef double kappa, gamma, log_determinant
    cdef bint succeeded = True
    with nogil:
        for layer in range(n_layers):
            left, right = lefts[layer], rights[layer]
            for i in range(left.size):
                left.deviations[i] = (
                    precisions[offset] / precisions[offset + i * right.size]) ** 0.5
            for j in range(right.size):
                right.deviations[j] = precisions[offset + j] ** -0.5
            if layer == output_layer:
                # Approximate the prior on the output biases by one that has the product form.
                right.deviations[right.size - 1] = 2 * right.deviations[0]
            succeeded &= decompose_factor(left, work.lapack_work, work.lapack_size)
            succeeded &= decompose_factor(right, work.lapack_work, work.lapack_size)
            for i in range(left.size):
                for j in range(right.size):
                    values[offset + j] = left.eigenvalues[i] * right.eigenvalues[j]
                offset += right.size
        kappa = solve_prior_inflation(values, n_weights, n, work.terms)
        for i in range(n_weights):
            work.terms[i] = log1p(values[i] / kappa)
            values[i] /= values[i] + kappa
        gamma = sum_array(values, n_weights)
        log_determinant = sum_array(work.terms, n_weights) + n * (log(kappa) - 1 + 1 / kappa)
        for layer in range(n_layers):
            distribute_gamma(lefts[layer], rights[layer], values, work.squares, work.terms)
            values += lefts[layer].size * rights[layer].size
    if not succeeded or gamma != gamma:
        raise np.linalg.LinAlgError(f"The Fisher matrix is not finite; got gamma={gamma}.")
    return kappa, gamma, log_determinant
