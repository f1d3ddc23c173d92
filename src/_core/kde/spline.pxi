"""Increasing rational quadratic splines (Gregory and Delbourgo) from values to normal scores.

Between two knots, let t be the relative position and s = 1 - t. The fraction of the increase in z
is then (t**2 + a t s) / (t**2 + s**2 + (a + b) t s), where a and b are the derivatives at the two
knots divided by the slope of the secant. This increases for any positive derivatives. Outside the
knots, the tail probability is a power law. A spline to a latent scale has linear tails instead.
"""

import numpy as np

cimport libc.math as libm
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, fabs, sqrt
from libc.string cimport memset
from mixture1d.normal_scores cimport invert_normal_log_tail
from simd.memory cimport allocate_buffer, free_buffer
from simd.normal cimport scaled_normal_tail
from simd.searchsorted cimport SEARCH_BLOCK_SIZE, SearchIndex, build_search_index, search_sorted
from simd.vecmath cimport log, maximum, minimum

cdef enum:
    # Limits the memory of each search index.
    MAX_SEARCH_HINTS = 32768

cdef double LOG_SQRT_TWO_PI = 0.9189385332046728


cdef struct Tail:
    # At a standardized distance d past the end knot, the tail probability is
    # exp(log_mass) (1 + d / length)**-index. Towards a finite bound, `length` and `index` are
    # negative. The density is continuous at the knot. `side` is -1 (lower tail) or 1 (upper).
    double side, knot, bound, log_mass, length, index
    # A linear tail instead has z = score + side derivative d. Towards a finite bound, d is replaced
    # by length log(1 + d / length), and `standardized_bound` keeps the digits of values near it.
    bint is_linear
    double score, derivative, standardized_bound


cdef struct Spline:
    Py_ssize_t column
    # The knots are values of (x - location) / scale.
    double location, scale
    SearchIndex knots, normal_scores
    const double* derivatives
    Tail tails[2]


cdef struct SplineCells:
    # For each point of a block: the ends of its cell on both axes, and the derivatives there.
    double x0[SEARCH_BLOCK_SIZE]
    double x1[SEARCH_BLOCK_SIZE]
    double z0[SEARCH_BLOCK_SIZE]
    double z1[SEARCH_BLOCK_SIZE]
    double derivative0[SEARCH_BLOCK_SIZE]
    double derivative1[SEARCH_BLOCK_SIZE]


cdef double compute_normal_log_ccdf(double z) noexcept nogil:
    """Return log(1 - Phi(z)), accurately in both tails."""
    cdef double log_smaller_tail = libm.log(scaled_normal_tail(fabs(z))) - 0.5 * z * z
    return log_smaller_tail if z > 0.0 else libm.log1p(-libm.exp(log_smaller_tail))


cdef void initialize_tail(Spline* spline, Py_ssize_t end, double bound, double index) noexcept:
    """Set the lower (`end` 0) or upper (`end` 1) tail. `index` applies if `bound` is infinite."""
    cdef Tail* tail = &spline.tails[end]
    cdef Py_ssize_t knot_index = end * (spline.knots.size - 1)
    tail.side, tail.knot, tail.bound = 2.0 * end - 1.0, spline.knots.values[knot_index], bound
    tail.score = spline.normal_scores.values[knot_index]
    tail.derivative = spline.derivatives[knot_index]
    tail.standardized_bound = (bound - spline.location) / spline.scale
    cdef double z = tail.side * tail.score
    tail.log_mass = compute_normal_log_ccdf(z)
    cdef double hazard = spline.derivatives[knot_index] * libm.exp(
        -0.5 * z * z - LOG_SQRT_TWO_PI - tail.log_mass)
    cdef double distance = tail.side * (tail.standardized_bound - tail.knot)
    tail.length = (
        index / hazard if fabs(bound) == INFINITY else -maximum(minimum(distance, 1e100), 1e-300))
    tail.index = hazard * tail.length


cdef double evaluate_linear_tail(
    const Tail* tail, double standardized, double* log_derivative,
) noexcept nogil:
    log_derivative[0] = libm.log(tail.derivative)
    if fabs(tail.bound) == INFINITY:
        return minimum(maximum(
            tail.score + tail.derivative * (standardized - tail.knot), -DBL_MAX), DBL_MAX)
    cdef double fraction = tail.side * (standardized - tail.standardized_bound) / tail.length
    if fraction <= 0.0:
        log_derivative[0] = -INFINITY
        return tail.side * INFINITY
    log_derivative[0] -= libm.log(fraction)
    return tail.score + tail.side * tail.derivative * tail.length * libm.log(fraction)


cdef double invert_linear_tail(const Tail* tail, double z) noexcept nogil:
    """Return the standardized value."""
    cdef double offset = (z - tail.score) / tail.derivative
    if fabs(tail.bound) == INFINITY:
        return tail.knot + offset
    return tail.standardized_bound + tail.side * tail.length * libm.exp(
        tail.side * offset / tail.length)


cdef double evaluate_tail(
    const Tail* tail, double x, double standardized, double* log_derivative,
) noexcept nogil:
    """Return the normal score of an `x` past the end knot, and write log(dz / d standardized)."""
    if fabs(x) == INFINITY or tail.side * x > tail.side * tail.bound:
        log_derivative[0] = -INFINITY
        return tail.side * INFINITY
    if tail.is_linear:
        return evaluate_linear_tail(tail, standardized, log_derivative)
    cdef double ratio = tail.side * (standardized - tail.knot) / tail.length
    # A value on the bound is in the support, so its normal score must be finite.
    cdef double log_base = libm.log1p(minimum(maximum(ratio, 1e-15 - 1.0), DBL_MAX))
    cdef double log_mass = tail.log_mass - tail.index * log_base
    cdef double z
    if log_mass < -libm.M_LN2:
        z = invert_normal_log_tail(log_mass)
    else:
        z = -invert_normal_log_tail(log(-libm.expm1(log_mass)))
    log_derivative[0] = (
        log_mass - log_base + libm.log(tail.index / tail.length) + 0.5 * z * z + LOG_SQRT_TWO_PI)
    return tail.side * z


cdef double invert_tail(const Spline* spline, const Tail* tail, double z) noexcept nogil:
    """Return the value of a normal score `z` that lies past the end knot."""
    if fabs(z) == INFINITY:
        return tail.bound
    cdef double log_base, standardized
    if tail.is_linear:
        standardized = invert_linear_tail(tail, z)
    else:
        log_base = (tail.log_mass - compute_normal_log_ccdf(tail.side * z)) / tail.index
        standardized = tail.knot + tail.side * tail.length * libm.expm1(log_base)
    return minimum(maximum(spline.location + spline.scale * standardized, -DBL_MAX), DBL_MAX)


cdef inline Py_ssize_t gather_cells(
    const Spline* spline, const SearchIndex* search_index, const double* points, Py_ssize_t n,
    SplineCells* cells,
) noexcept nogil:
    """Fill `cells` for `n` points, and return the number of points outside the knots."""
    cdef int indices[SEARCH_BLOCK_SIZE]
    cdef Py_ssize_t n_outside = search_sorted(search_index, points, n, indices), i, k
    cdef const double* knots = spline.knots.values
    cdef const double* normal_scores = spline.normal_scores.values
    cdef const double* derivatives = spline.derivatives
    for i in range(n):
        k = indices[i]
        cells.x0[i], cells.x1[i] = knots[k], knots[k + 1]
        cells.z0[i], cells.z1[i] = normal_scores[k], normal_scores[k + 1]
        cells.derivative0[i], cells.derivative1[i] = derivatives[k], derivatives[k + 1]
    return n_outside


cdef void evaluate_block(
    const Spline* spline, const double* x, Py_ssize_t n, double* z, double* log_derivatives,
) noexcept nogil:
    """Write the normal scores of `n` values, and log(dz / dx) unless `log_derivatives` is NULL."""
    cdef SplineCells cells
    cdef double standardized[SEARCH_BLOCK_SIZE]
    cdef double derivatives[SEARCH_BLOCK_SIZE]
    cdef double log_scale = log(spline.scale), inverse_width, rise, inverse_secant
    cdef double a, b, t, s, reciprocal, log_derivative
    cdef Py_ssize_t n_outside, end, i
    for i in range(n):
        standardized[i] = (x[i] - spline.location) / spline.scale
    n_outside = gather_cells(spline, &spline.knots, standardized, n, &cells)
    for i in range(n):
        inverse_width, rise = 1.0 / (cells.x1[i] - cells.x0[i]), cells.z1[i] - cells.z0[i]
        inverse_secant = (cells.x1[i] - cells.x0[i]) / rise
        a, b = cells.derivative0[i] * inverse_secant, cells.derivative1[i] * inverse_secant
        t = (standardized[i] - cells.x0[i]) * inverse_width
        s = (cells.x1[i] - standardized[i]) * inverse_width
        reciprocal = 1.0 / (t * t + s * s + (a + b) * t * s)
        z[i] = cells.z0[i] + rise * t * (t + a * s) * reciprocal
        derivatives[i] = (
            rise * inverse_width * (b * t * t + 2.0 * t * s + a * s * s) * reciprocal * reciprocal)
    if log_derivatives:
        for i in range(n):
            # The derivative can underflow in the wide cell before an outlier.
            log_derivatives[i] = log(maximum(1e-300, derivatives[i])) - log_scale
    if n_outside:
        for i in range(n):
            end = standardized[i] > spline.tails[1].knot
            if end or standardized[i] < spline.tails[0].knot:
                z[i] = evaluate_tail(&spline.tails[end], x[i], standardized[i], &log_derivative)
                if log_derivatives:
                    log_derivatives[i] = log_derivative - log_scale


cdef void invert_block(
    const Spline* spline, const double* z, Py_ssize_t n, double* x,
) noexcept nogil:
    """Write the values of `n` normal scores. In each cell, the ratio t / s solves a quadratic."""
    cdef SplineCells cells
    cdef Py_ssize_t n_outside = gather_cells(spline, &spline.normal_scores, z, n, &cells), end, i
    cdef double location = spline.location, scale = spline.scale
    cdef double low = spline.tails[0].bound, high = spline.tails[1].bound
    cdef double width, inverse_rise, below, above, linear, root, t, s, from_left, from_right
    for i in range(n):
        width, inverse_rise = cells.x1[i] - cells.x0[i], 1.0 / (cells.z1[i] - cells.z0[i])
        below, above = (z[i] - cells.z0[i]) * inverse_rise, (cells.z1[i] - z[i]) * inverse_rise
        linear = (
            (cells.derivative0[i] * above - cells.derivative1[i] * below) * width * inverse_rise)
        root = fabs(linear) + sqrt(linear * linear + 4.0 * below * above)
        t = 2.0 * below if linear >= 0.0 else root
        s = root if linear >= 0.0 else 2.0 * above
        width /= t + s
        # Measure from the nearer knot, since a cell between two clusters can be very wide.
        from_left, from_right = cells.x0[i] + t * width, cells.x1[i] - s * width
        x[i] = location + scale * (from_left if t < s else from_right)
    if n_outside:
        for i in range(n):
            end = z[i] > spline.normal_scores.values[spline.normal_scores.size - 1]
            if end or z[i] < spline.normal_scores.values[0]:
                x[i] = invert_tail(spline, &spline.tails[end], z[i])
    for i in range(n):
        x[i] = minimum(high, maximum(low, x[i]))


cdef class Splines:
    """Splines for some of the rows of a (d, n) block. The other rows are not read or written.

    `tables` maps a row index to an object with the fields of `TableMargin`. Towards an infinite
    bound, the probability beyond x decreases as x**-tail_index.
    """

    cdef Spline* splines
    cdef Py_ssize_t n_splines
    # Owns the memory that the splines point to.
    cdef list arrays

    def __cinit__(self, dict tables, double tail_index):
        cdef const double[:, ::1] array
        cdef Spline* spline
        self.splines, self.arrays = <Spline*>allocate_buffer(len(tables) * sizeof(Spline)), []
        memset(self.splines, 0, len(tables) * sizeof(Spline))
        for column, table in tables.items():
            self.arrays.append(
                np.array([table.standardized_knots, table.normal_scores, table.derivatives], float))
            array, spline = self.arrays[self.n_splines], &self.splines[self.n_splines]
            self.n_splines += 1
            spline.column, spline.location, spline.scale = column, table.location, table.scale
            spline.knots = build_search_index(&array[0, 0], array.shape[1], MAX_SEARCH_HINTS)
            spline.normal_scores = build_search_index(
                &array[1, 0], array.shape[1], MAX_SEARCH_HINTS)
            spline.derivatives = &array[2, 0]
            spline.tails[0].is_linear = spline.tails[1].is_linear = table.has_linear_tails
            initialize_tail(spline, 0, table.low, tail_index)
            initialize_tail(spline, 1, table.high, tail_index)

    def __dealloc__(self):
        for j in range(self.n_splines):
            free_buffer(self.splines[j].knots.hints)
            free_buffer(self.splines[j].normal_scores.hints)
        free_buffer(self.splines)

    def forward(self, const double[:, :] x, double[:, ::1] z, double[:, ::1] log_derivatives):
        """Write the normal scores of `x`, and log(dz / dx) unless `log_derivatives` is None."""
        cdef double values[SEARCH_BLOCK_SIZE]
        cdef bint needs_derivatives = log_derivatives is not None
        cdef Py_ssize_t index, start, n, j, i
        with nogil:
            for index in range(self.n_splines):
                j = self.splines[index].column
                for start from 0 <= start < x.shape[1] by SEARCH_BLOCK_SIZE:
                    n = min(<Py_ssize_t>SEARCH_BLOCK_SIZE, x.shape[1] - start)
                    for i in range(n):
                        values[i] = x[j, start + i]
                    evaluate_block(&self.splines[index], values, n, &z[j, start],
                                   &log_derivatives[j, start] if needs_derivatives else NULL)

    def inverse(self, const double[:, ::1] z, double[:, :] x):
        """Write to `x` the values whose normal scores are `z`."""
        cdef double values[SEARCH_BLOCK_SIZE]
        cdef Py_ssize_t index, start, n, j, i
        with nogil:
            for index in range(self.n_splines):
                j = self.splines[index].column
                for start from 0 <= start < x.shape[1] by SEARCH_BLOCK_SIZE:
                    n = min(<Py_ssize_t>SEARCH_BLOCK_SIZE, x.shape[1] - start)
                    invert_block(&self.splines[index], &z[j, start], n, values)
                    for i in range(n):
                        x[j, start + i] = values[i]


def compute_fraction_above(const double[::1] sorted_values, double[::1] points):
    """Replace each point by the fraction of `sorted_values` (at least two) that exceed it."""
    cdef int indices[SEARCH_BLOCK_SIZE]
    cdef Py_ssize_t size = sorted_values.shape[0], start, n, n_at_most, i
    cdef SearchIndex search_index = build_search_index(&sorted_values[0], size, points.shape[0])
    with nogil:
        for start from 0 <= start < points.shape[0] by SEARCH_BLOCK_SIZE:
            n = min(<Py_ssize_t>SEARCH_BLOCK_SIZE, points.shape[0] - start)
            search_sorted(&search_index, &points[start], n, indices)
            for i in range(n):
                n_at_most = indices[i] + (sorted_values[0] <= points[start + i])
                n_at_most += sorted_values[size - 1] <= points[start + i]
                points[start + i] = 1.0 - n_at_most / <double>size
    free_buffer(search_index.hints)
