"""The probabilities of rectangles under Gaussian kernels that differ between rows.

They are approximated by moment matching, as intervals.pxi describes.
"""

from copula.components cimport get_vector_width
from libc.math cimport log as scalar_log
from libc.string cimport memset
from simd.memory cimport allocate_buffer, free_buffer
from simd.products cimport Doubles
from simd.vecmath cimport maximum, minimum

cdef extern from *:
    # In scales. Below this width, a difference of tails is less accurate than the central density.
    const double MIN_RECTANGLE_WIDTH "1e-6"
    # In scales. It replaces an infinite end, and its square is finite.
    const double MAX_RECTANGLE_END "1e100"


cdef inline double standardize_offset(double offset, double inverse_scale) noexcept nogil:
    return minimum(maximum(offset * inverse_scale, -MAX_RECTANGLE_END), MAX_RECTANGLE_END)


cdef void multiply_factors(
    const Doubles* factors, const Py_ssize_t* order, Py_ssize_t c, Doubles* triangle,
) noexcept nogil:
    """Write the packed upper triangle of L L^T, with its rows and columns in `order`."""
    cdef Py_ssize_t a, b, j
    for a in range(c):
        for b in range(a, c):
            triangle[0] = factors[order[a] * c] * factors[order[b] * c]
            for j in range(1, min(order[a], order[b]) + 1):
                triangle[0] += factors[order[a] * c + j] * factors[order[b] * c + j]
            triangle += 1


def integrate_rectangles(
    const double[:, :, :] means, const double[:, :, :] scales, const double[:, :, :, :] factors,
    const double[:, :] lows, const double[:, :] highs, const Py_ssize_t[::1] order,
    double[:, ::1] out,
):
    """Write the (K, n) log probabilities of the rectangles from the (n, c) `lows` to `highs`.

    `means` and `scales` have shape (n, K, c), and `factors` are the (n, K, c, c) lower Cholesky
    factors of the correlations. Equal ends contribute a density. Targets are truncated in `order`.
    """
    cdef Py_ssize_t c = order.shape[0], width = get_vector_width(), start, count, k, a, j, t, row
    cdef Py_ssize_t n_bytes = (2 * c + 3) * c * sizeof(Doubles)
    cdef Doubles* lane_factors = <Doubles*>allocate_buffer(n_bytes)
    cdef Doubles* triangle = lane_factors + c * c
    cdef Doubles* lane_means = triangle + c * c
    cdef Doubles* lane_lows = lane_means + c
    cdef Doubles* lane_highs = lane_lows + c
    cdef double low, high, mean, origin, inverse_scale
    with nogil:
        memset(lane_factors, 0, n_bytes)
        for start from 0 <= start < out.shape[1] by width:
            count = min(width, out.shape[1] - start)
            for k in range(out.shape[0]):
                for t in range(count):
                    out[k, start + t] = 0.0
                for a in range(c):
                    for j in range(a + 1):
                        for t in range(count):
                            get_lanes(lane_factors + a * c + j)[t] = factors[start + t, k, a, j]
                    j = order[a]
                    for t in range(count):
                        row = start + t
                        low, high, mean = lows[row, j], highs[row, j], means[row, k, j]
                        inverse_scale = 1.0 / scales[row, k, j]
                        if (high - low) * inverse_scale < MIN_RECTANGLE_WIDTH:
                            out[k, row] += scalar_log(inverse_scale) + (
                                scalar_log(high - low) if low < high else 0.0)
                            low = high = low + 0.5 * (high - low)
                        # Offsets from the rectangle's point nearest the mean keep its width.
                        origin = minimum(maximum(mean, low), high)
                        get_lanes(lane_means + a)[t] = standardize_offset(
                            mean - origin, inverse_scale)
                        get_lanes(lane_lows + a)[t] = standardize_offset(
                            low - origin, inverse_scale)
                        get_lanes(lane_highs + a)[t] = standardize_offset(
                            high - origin, inverse_scale)
                multiply_factors(lane_factors, &order[0], c, triangle)
                truncate_sequentially(c, lane_lows, lane_highs, lane_means, triangle)
                for a in range(c):
                    for t in range(count):
                        out[k, start + t] += get_lanes(lane_means + a)[t]
    free_buffer(lane_factors)
