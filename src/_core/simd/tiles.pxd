"""The memory layout that the core's loops share, and basic operations on it.

A block has one row per variable and one column per sample, so that SIMD vectors run along samples.
Loops process a block one tile of columns at a time, in scratch buffers that stay in cache.
"""

from cython cimport floating, view
from libc.stdint cimport uintptr_t
from simd.precision cimport real_exp_negative
from scipy.linalg.cython_blas cimport dgemm, sgemm

# Rows are contiguous, with any stride between them, so that a range of columns needs no copy.
ctypedef const double[:, ::view.contiguous] Block
ctypedef double[:, ::view.contiguous] OutBlock

cdef enum:
    # Columns in a tile: a multiple of every vector width.
    TILE = 192
    # The row stride of a scratch buffer, in elements. An odd number of cache lines maps
    # consecutive rows to different cache sets.
    PITCH = 208
    # Extra elements to allocate, so that `align_pointer` can advance the start of a buffer.
    ALIGNMENT_PADDING = 16


cdef inline void* align_pointer(void* buffer) noexcept nogil:
    """Return the first cache-line boundary in a buffer."""
    return <void*>((<uintptr_t>buffer + 63) & ~(<uintptr_t>63))


cdef inline Py_ssize_t get_row_pitch(Block block) noexcept nogil:
    """Return the row stride in elements. The stride that NumPy gives a single row is arbitrary."""
    return block.strides[0] // 8 if block.shape[0] > 1 else block.shape[1]


cdef inline void gemm(
    char transpose_a, char transpose_b, int n_rows, int n_columns, int n_inner, const floating* a,
    int a_pitch, const floating* b, int b_pitch, floating beta, floating* c, int c_pitch,
) noexcept nogil:
    """C = op(A) op(B) + beta C for row-major matrices, each op being 'N' or 'T'."""
    cdef floating one = 1
    if floating is double:
        dgemm(&transpose_b, &transpose_a, &n_columns, &n_rows, &n_inner, &one, <double*>b, &b_pitch,
              <double*>a, &a_pitch, &beta, c, &c_pitch)
    else:
        sgemm(&transpose_b, &transpose_a, &n_columns, &n_rows, &n_inner, &one, <float*>b, &b_pitch,
              <float*>a, &a_pitch, &beta, c, &c_pitch)


cdef inline double sum_array(const floating* values, Py_ssize_t n) noexcept nogil:
    """Sum n values in eight lanes, because the compiler may not vectorise a sequential sum."""
    cdef double lane_sums[8]
    cdef double result = 0.0
    cdef Py_ssize_t i, lane
    for lane in range(8):
        lane_sums[lane] = 0.0
    for i in range(n // 8):
        for lane in range(8):
            lane_sums[lane] += values[8 * i + lane]
    for i in range(n - n % 8, n):
        result += values[i]
    for lane in range(8):
        result += lane_sums[lane]
    return result


cdef inline void exponentiate_columns(
    floating* values, Py_ssize_t row_pitch, Py_ssize_t n_rows, Py_ssize_t n, floating* maxima,
    floating* sums,
) noexcept nogil:
    """Replace each of n columns by exp(column - maximum), and write its maximum and its new sum."""
    cdef Py_ssize_t i, t
    cdef floating* row
    for t in range(n):
        # The initial maximum is finite, so that a column of -inf gives zeros and not NaN.
        maxima[t] = -1.7e308 if floating is double else -3e38
        sums[t] = 0.0
    for i in range(n_rows):
        row = values + i * row_pitch
        for t in range(n):
            maxima[t] = row[t] if row[t] > maxima[t] else maxima[t]
    for i in range(n_rows):
        row = values + i * row_pitch
        for t in range(n):
            row[t] = real_exp_negative(row[t] - maxima[t])
            sums[t] += row[t]
