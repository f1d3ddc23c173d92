"""Sums of Kronecker products of symmetric matrices, as one GEMM on packed triangles.

A symmetric matrix is packed as its upper triangle, row by row. The sum over samples of
A (x) psi psi^T is then (packed A) (packed psi psi^T)^T, a quarter of the dense work.
"""

from cython cimport floating
from simd.products cimport add_outer_products
from simd.tiles cimport PITCH, gemm

cdef enum:
    # BLAS starts by copying its right operand, which is worthwhile only for this many rows.
    MIN_GEMM_ROWS = 128


cdef inline Py_ssize_t get_packed_size(Py_ssize_t size) noexcept nogil:
    return size * (size + 1) // 2


cdef inline Py_ssize_t get_packed_index(Py_ssize_t i, Py_ssize_t j, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t low = min(i, j)
    return low * size - get_packed_size(low) + max(i, j)


cdef inline void pack_outer_products(
    const floating* vectors, Py_ssize_t row_pitch, Py_ssize_t size, Py_ssize_t n, floating* packed,
) noexcept nogil:
    """Pack v v^T for each of n columns v."""
    cdef Py_ssize_t r, s, t
    for r in range(size):
        for s in range(r, size):
            for t in range(n):
                packed[t] = vectors[r * row_pitch + t] * vectors[s * row_pitch + t]
            packed += PITCH


cdef inline void add_kronecker_products(
    const floating* left, Py_ssize_t n_rows, const floating* right, Py_ssize_t right_size,
    Py_ssize_t n, floating* out,
) noexcept nogil:
    """Add a tile's products to `out`: one row per row of `left`, one column per packed right."""
    cdef Py_ssize_t n_columns = get_packed_size(right_size)
    if n_rows < MIN_GEMM_ROWS:
        add_outer_products(n_rows, n_columns, n, left, PITCH, right, PITCH, out)
    else:
        gemm(c'N', c'T', n_rows, n_columns, n, left, PITCH, right, PITCH, <floating>1, out,
             n_columns)


cdef inline void unpack_kronecker(
    const floating* packed, Py_ssize_t left_size, Py_ssize_t right_size, double* out,
    Py_ssize_t row_pitch,
) noexcept nogil:
    """Write the dense matrix, whose row i * right_size + r pairs left index i with right r."""
    cdef Py_ssize_t i, j, r, s
    cdef const floating* source
    cdef double* row
    for i in range(left_size):
        for r in range(right_size):
            for j in range(left_size):
                source = packed + get_packed_index(i, j, left_size) * get_packed_size(right_size)
                row = out + (i * right_size + r) * row_pitch + j * right_size
                for s in range(r):
                    row[s] = source[s * right_size - get_packed_size(s) + r]
                source += r * right_size - get_packed_size(r)
                for s in range(r, right_size):
                    row[s] = source[s]
