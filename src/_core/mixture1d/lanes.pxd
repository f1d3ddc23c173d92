"""A tile of mixtures in SIMD layout, and the interface that a kernel family implements on it.

Each lane holds the mixture of one row. Loops over lanes have a fixed length and unused lanes repeat
the last row, so every row executes the same instructions and its result does not depend on its
batch. LANES is small because an iteration continues until its slowest lane has converged.
"""

from libc.math cimport INFINITY
from libc.stdint cimport uintptr_t

from simd.matrix_view cimport MatrixView, get_element_pointer
from simd.memory cimport CACHE_LINE_BYTES
from simd.vecmath cimport exp_negative, log, maximum

cdef extern from *:
    """
    #if defined(__GNUC__) || defined(__clang__)
    #define prefetch(address) __builtin_prefetch((const void*)(address), 0, 2)
    #else
    #define prefetch(address)
    #endif
    """
    # Start loading a cache line into the L2 cache. The address need not be valid.
    void prefetch(uintptr_t address) noexcept nogil

cdef enum:
    LANES = 16

ctypedef double[LANES] Lanes

# Shape (n_rows, n_kernels) or (n_rows, n_points), with any strides. A single row is broadcast.
ctypedef const double[:, :] Table
# Shapes (n_rows, n_kernels, n_targets) and (n_rows, n_kernels, n_targets, n_targets).
ctypedef const double[:, :, :] Parameters
ctypedef const double[:, :, :, :] Factors


cdef struct Kernel:
    Lanes weight
    Lanes mean
    Lanes scale
    Lanes inverse_scale
    Lanes max_density  # the unweighted density of the kernel at its mean
    Lanes term  # scratch


cdef struct Derivatives:
    # The value of a function, and its first and second derivatives.
    Lanes value
    Lanes first
    Lanes second


cdef struct Range:
    Lanes low
    Lanes high


cdef struct Moments:
    Lanes mean
    Lanes variance


cdef struct Tile:
    Kernel* kernels
    Py_ssize_t n_kernels
    double period  # 0 on the real line
    # The `fourier.FourierSeries` of circular mixtures, or NULL.
    void* series

    # The kernel family sets the remaining fields.
    # `side` is 1 for the tail probability below y, and -1 for that above y.

    # The quantiles at probabilities 0 and 1.
    double support_low
    double support_high
    # Set each kernel's max_density from its scale.
    void (*set_max_densities)(Tile*) noexcept nogil
    # Set each kernel's term to log(density(y) / max_density).
    void (*set_exponents)(Tile*, const double* y) noexcept nogil
    # Set each kernel's term to the log of its tail probability.
    void (*set_log_tails)(Tile*, const double* y, const double* side) noexcept nogil
    # Return the density of the mixture.
    Derivatives (*compute_density)(Tile*, const double* y) noexcept nogil
    # Return the mixture's tail probability times exp(shift), differentiated by side * y. If
    # `target` is not NULL, a value far from it needs only an absolute accuracy of 1e-15.
    Derivatives (*compute_tail)(
        Tile*, const double* y, const double* side, const double* shift, const double* target,
    ) noexcept nogil
    # Write a step from y that resolves every kernel: the minimum over kernels of
    # max(step_in_scales * scale, half the distance to the mean).
    void (*compute_step)(Tile*, const double* y, double step_in_scales, double* step) noexcept nogil
    # Return a range that contains all points within `radius` scales of a kernel's mean.
    Range (*compute_range)(Tile*, const double* radius) noexcept nogil
    Moments (*compute_moments)(Tile*) noexcept nogil
    # Write initial points for the search for the quantiles with probability `tail` <= 1/2 on
    # `side`. `normal_score` approximates the standard normal quantile of that tail.
    void (*estimate_quantiles)(
        Tile*, const double* side, const double* tail, const double* normal_score, double* out,
    ) noexcept nogil
    # Replace each kernel's mean by its shortest signed distance from `origin`.
    void (*subtract_origin)(Tile*, const double* origin) noexcept nogil


cdef inline void fill_lanes(double* lanes, double value) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(LANES):
        lanes[t] = value


cdef inline Derivatives make_zero_derivatives() noexcept nogil:
    cdef Derivatives result
    fill_lanes(result.value, 0.0)
    fill_lanes(result.first, 0.0)
    fill_lanes(result.second, 0.0)
    return result


cdef inline void gather_lanes(
    const double* column, Py_ssize_t stride, Py_ssize_t n_rows, Py_ssize_t start, double* lanes,
) noexcept nogil:
    """Read LANES rows of `column`, beginning at row `start`. `stride` is in bytes."""
    cdef Lanes gathered
    cdef Py_ssize_t offset, t
    if n_rows == 1:
        fill_lanes(lanes, column[0])
    elif stride == 8 and start + LANES <= n_rows:
        for t in range(LANES):
            lanes[t] = column[start + t]
    elif start + LANES <= n_rows:
        # A local array cannot alias `column`, so the compiler builds the vectors in registers.
        for t in range(LANES):
            gathered[t] = (<const double*>(<const char*>column + (start + t) * stride))[0]
        for t in range(LANES):
            lanes[t] = gathered[t]
    else:
        for t in range(LANES):
            offset = min(start + t, n_rows - 1) * stride
            lanes[t] = (<const double*>(<const char*>column + offset))[0]


cdef inline void read_lanes(
    MatrixView matrix, Py_ssize_t start, Py_ssize_t column, double* lanes,
) noexcept nogil:
    """Read matrix[start:start + LANES, column], and prefetch the rows two tiles later.

    Hardware prefetchers cannot track one stream for each of a hundred columns.
    """
    cdef Py_ssize_t row_stride = matrix.strides[0], column_stride = matrix.strides[1]
    cdef uintptr_t address = <uintptr_t>matrix.data + (start + 2 * LANES) * row_stride
    address += column * (column_stride if row_stride < column_stride else LANES * column_stride)
    prefetch(address)
    prefetch(address + CACHE_LINE_BYTES)
    gather_lanes(get_element_pointer(matrix, 0, column), row_stride, matrix.shape[0], start, lanes)


cdef inline void write_lanes(
    const double* lanes, MatrixView matrix, Py_ssize_t start, Py_ssize_t column,
) noexcept nogil:
    """Write matrix[start:start + LANES, column], ignoring the lanes beyond the last row."""
    cdef double* destination = get_element_pointer(matrix, start, column)
    cdef Py_ssize_t t
    if matrix.strides[0] == 8 and start + LANES <= matrix.shape[0]:
        for t in range(LANES):
            destination[t] = lanes[t]
    else:
        for t in range(min(<Py_ssize_t>LANES, matrix.shape[0] - start)):
            get_element_pointer(matrix, start + t, column)[0] = lanes[t]


cdef inline void logsumexp_terms(Tile* tile, double* out) noexcept nogil:
    """Write the log of the sum of exp(term) over the kernels."""
    cdef Lanes max_term, term_sum
    cdef Py_ssize_t k, t
    # The initial maximum is finite, so that terms that are all -inf give -inf and not NaN.
    fill_lanes(max_term, -1.7e308)
    fill_lanes(term_sum, 0.0)
    for k in range(tile.n_kernels):
        for t in range(LANES):
            max_term[t] = maximum(tile.kernels[k].term[t], max_term[t])
    for k in range(tile.n_kernels):
        for t in range(LANES):
            term_sum[t] += exp_negative(tile.kernels[k].term[t] - max_term[t])
    for t in range(LANES):
        out[t] = max_term[t] + log(term_sum[t])


cdef inline void normalize_terms(Tile* tile, const double* log_sum) noexcept nogil:
    """Replace each term by exp(term - log_sum), or by its weight where `log_sum` is -inf."""
    cdef Lanes term_sum, inverse_sum
    cdef Kernel* kernel
    cdef double responsibility
    cdef Py_ssize_t k, t
    fill_lanes(term_sum, 0.0)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            responsibility = exp_negative(kernel.term[t] - log_sum[t])
            kernel.term[t] = kernel.weight[t] if log_sum[t] == -INFINITY else responsibility
            term_sum[t] += kernel.term[t]
    # Far in the tails `log_sum` has a large absolute error, so the terms are normalized again.
    for t in range(LANES):
        inverse_sum[t] = 1.0 / term_sum[t]
    for k in range(tile.n_kernels):
        for t in range(LANES):
            tile.kernels[k].term[t] *= inverse_sum[t]
