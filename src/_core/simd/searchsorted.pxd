"""Vectorised search in sorted values: a table suggests each index, and bisection corrects it."""

from libc.math cimport fabs
from simd.memory cimport allocate_buffer
from simd.vecmath cimport maximum, minimum

cdef enum:
    # The maximum number of points in one call to `search_sorted`, whose buffers are on the stack.
    SEARCH_BLOCK_SIZE = 128


cdef struct SearchIndex:
    const double* values
    Py_ssize_t size
    # The parameters of `compute_bucket`. There are 2 half_count + 1 buckets.
    double location, scale, half_count
    # For each bucket, the index in `values` to try first.
    int* hints


cdef inline int compute_bucket(
    double x, double location, double scale, double half_count,
) noexcept nogil:
    """Return the bucket of x, or 0 for NaN. Buckets widen away from `location` to cover any x."""
    cdef double fraction = (x - location) / (scale + fabs(x - location))
    return <int>(half_count * (1.0 + minimum(maximum(fraction, -1.0), 1.0)))


cdef inline SearchIndex build_search_index(
    const double* values, Py_ssize_t size, Py_ssize_t max_hints,
) except *:
    """Index `size` >= 2 sorted values, with at most about `max_hints` buckets.

    The caller must pass the result's `hints` to `free_buffer`.
    """
    cdef SearchIndex index
    cdef Py_ssize_t half_count = min(4 * size, max_hints // 2), n_filled = 0, k, last_bucket
    index.values, index.size, index.half_count = values, size, half_count
    index.location = values[size // 2]
    index.scale = 0.5 * (values[3 * size // 4] - values[size // 4])
    index.hints = <int*>allocate_buffer((2 * half_count + 1) * sizeof(int))
    # If the values outnumber the buckets, a subsample of them is enough to set the hints.
    cdef Py_ssize_t stride = 1 + size // (2 * half_count + 1)
    for k from 0 <= k < size - 1 by stride:
        last_bucket = 2 * half_count
        if k + stride < size - 1:
            last_bucket = compute_bucket(
                values[k + stride], index.location, index.scale, index.half_count)
        while n_filled <= last_bucket:
            index.hints[n_filled] = <int>k
            n_filled += 1
    return index


cdef inline Py_ssize_t search_sorted(
    const SearchIndex* index, const double* points, Py_ssize_t n, int* out,
) noexcept nogil:
    """For each of n points, write the last k < size - 1 with values[k] <= point, or else 0.

    n must not exceed SEARCH_BLOCK_SIZE. Return the number of points outside the values' range.
    """
    cdef const double* values = index.values
    cdef double location = index.location, scale = index.scale, half_count = index.half_count
    cdef double lows[SEARCH_BLOCK_SIZE]
    cdef double highs[SEARCH_BLOCK_SIZE]
    cdef int missed[SEARCH_BLOCK_SIZE]
    # This holds the buckets, then the flags of incorrect hints, then the bisection's lower bounds.
    cdef int scratch[SEARCH_BLOCK_SIZE]
    cdef int last = <int>index.size - 2, length = last + 1, any_missed = 0, half, k
    cdef Py_ssize_t n_missed = 0, n_outside = 0, i
    for i in range(n):
        scratch[i] = compute_bucket(points[i], location, scale, half_count)
    for i in range(n):
        k = index.hints[scratch[i]]
        out[i] = min(k + (values[k + 1] <= points[i]), last)
    for i in range(n):
        lows[i], highs[i] = values[out[i]], values[out[i] + 1]
    for i in range(n):
        scratch[i] = (points[i] < lows[i]) | (points[i] >= highs[i])
        any_missed |= scratch[i]
    if not any_missed:
        return 0
    for i in range(n):
        missed[n_missed] = <int>i
        n_missed += scratch[i]
    for i in range(n_missed):
        scratch[i] = 0
        n_outside += (points[missed[i]] < values[0]) | (points[missed[i]] > values[last + 1])
    # The bisections are interleaved, which hides the latency of their loads.
    while length > 1:
        half = length // 2
        for i in range(n_missed):
            scratch[i] += half * (values[scratch[i] + half] <= points[missed[i]])
        length -= half
    for i in range(n_missed):
        out[missed[i]] = scratch[i]
    return n_outside
