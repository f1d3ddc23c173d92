"""Polynomial interpolation at LANES Chebyshev nodes, and the adjoint of that interpolation.

The loops over points vectorize only if the recurrences inside them are fully unrolled. The build
limits unrolling to 8 iterations, so each recurrence is written as two loops of at most that length.
"""

from mixture1d.lanes cimport LANES, Lanes, fill_lanes
from simd.inlining cimport noinline_void
from simd.tiles cimport sum_array
from simd.vecmath cimport cos_turns

cdef enum:
    # Points in one pass of the recurrence: enough independent chains to hide its latency.
    RECURRENCE_BATCH_SIZE = 32


cdef struct ChebyshevBasis:
    Lanes nodes
    # Coefficient n is the sum over nodes t of transform[n][t] times the value at node t.
    Lanes transform[LANES]
    Lanes transposed[LANES]


cdef struct ChebyshevSeries:
    # A sum of Chebyshev polynomials in (z - center) / radius.
    double center
    double radius
    Lanes coefficients


cdef inline void initialize_basis(ChebyshevBasis* basis) noexcept nogil:
    cdef Py_ssize_t n, t
    for t in range(LANES):
        basis.nodes[t] = cos_turns((t + 0.5) / (2.0 * LANES))
        for n in range(LANES):
            basis.transform[n][t] = basis.transposed[t][n] = (
                cos_turns(n * (t + 0.5) / (2.0 * LANES)) * (2.0 if n else 1.0) / <double>LANES)


cdef inline void combine_rows(const Lanes* rows, const double* factors, double* out) noexcept nogil:
    """Write the sum over n of factors[n] * rows[n]."""
    cdef Lanes result
    cdef Py_ssize_t n, t
    fill_lanes(result, 0.0)
    for n in range(LANES):
        for t in range(LANES):
            result[t] += factors[n] * rows[n][t]
    for t in range(LANES):
        out[t] = result[t]


cdef inline noinline_void evaluate_series(
    const ChebyshevSeries* series, const double* z, Py_ssize_t n_points, double* out,
) noexcept nogil:
    """Evaluate the series at `n_points` values of z, by Clenshaw's recurrence."""
    # A local copy cannot alias `out`, so its coefficients can stay in registers.
    cdef ChebyshevSeries local = series[0]
    cdef double scale = 2.0 / local.radius, two_x, current, previous
    cdef Py_ssize_t i, n
    for i in range(n_points):
        two_x, current, previous = (z[i] - local.center) * scale, 0.0, 0.0
        for n in range(LANES - 1, LANES // 2 - 1, -1):
            current, previous = two_x * current + (local.coefficients[n] - previous), current
        for n in range(LANES // 2 - 1, 0, -1):
            current, previous = two_x * current + (local.coefficients[n] - previous), current
        out[i] = 0.5 * two_x * current + (local.coefficients[0] - previous)


cdef inline noinline_void project_onto_nodes(
    const ChebyshevBasis* basis, const ChebyshevSeries* series, const double* z,
    const double* weights, Py_ssize_t n_points, double* out,
) noexcept nogil:
    """Write node weights such that sum_t out[t] p(node t) = sum_i weights[i] p(z[i]).

    This holds for every polynomial p of degree below LANES. Up to RECURRENCE_BATCH_SIZE values
    past the ends of `z` and `weights` are read and ignored.
    """
    cdef double sums[LANES][RECURRENCE_BATCH_SIZE]
    cdef Lanes moments
    cdef double center = series.center, scale = 2.0 / series.radius
    cdef double two_x, current, previous, weight
    cdef Py_ssize_t start, n, t
    for n in range(LANES):
        for t in range(RECURRENCE_BATCH_SIZE):
            sums[n][t] = 0.0
    for start from 0 <= start < n_points by RECURRENCE_BATCH_SIZE:
        for t in range(RECURRENCE_BATCH_SIZE):
            two_x, weight = (z[start + t] - center) * scale, weights[start + t]
            two_x = two_x if start + t < n_points else 0.0
            current = weight if start + t < n_points else 0.0
            previous = 0.5 * two_x * current
            for n in range(LANES // 2):
                sums[n][t] += current
                current, previous = two_x * current - previous, current
            for n in range(LANES // 2, LANES):
                sums[n][t] += current
                current, previous = two_x * current - previous, current
    for n in range(LANES):
        moments[n] = sum_array(&sums[n][0], RECURRENCE_BATCH_SIZE)
    combine_rows(basis.transform, moments, out)
