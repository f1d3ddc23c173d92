"""A column's transform: its spline, with the bounds, point masses and lattice of its schema.

A point mass or a discrete value corresponds to a latent interval, and any other value to a latent
point. The interval of a value on a bound is open-ended.
"""

import numpy as np

from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, floor, rint
from simd.searchsorted cimport SEARCH_BLOCK_SIZE
from simd.vecmath cimport maximum, minimum


cdef class Transform:
    """`splines` holds one spline. `point_masses` is (3, m): values, and latent lows and highs.

    Beyond an inferred bound by d, the log density is `log_outside_density - 2 log(1 + d / spread)`.
    A value is on the lattice within `lattice_tolerance` steps. Off it, the log probability of the
    nearest value gains `log_off_lattice_factor`.
    """

    cdef Splines splines
    cdef const double[:, ::1] point_masses
    cdef double low, high, offset, steps_per_unit, lattice_tolerance
    cdef double spread, log_outside_density, log_off_lattice_factor
    cdef bint bounds_are_given
    # Beyond these latent values the result is a bound, so the slow tails need not be inverted.
    cdef double min_latent, max_latent

    def __cinit__(
        self, Splines splines, schema, const double[:, ::1] point_masses, *, double spread,
        double log_outside_density, double log_off_lattice_factor, double lattice_tolerance,
        bint bounds_are_given,
    ):
        self.splines, self.point_masses = splines, point_masses
        self.low, self.high, self.offset = schema.low, schema.high, schema.offset
        self.steps_per_unit = 1 / schema.step if schema.step else 0
        self.spread, self.lattice_tolerance = spread, lattice_tolerance
        self.log_outside_density, self.bounds_are_given = log_outside_density, bounds_are_given
        self.log_off_lattice_factor = log_off_lattice_factor
        cdef const Spline* spline = splines.splines
        cdef Tail lower = spline.tails[0], upper = spline.tails[1]
        self.min_latent, self.max_latent = -INFINITY, INFINITY
        if spline.location + spline.scale * lower.knot <= self.low:
            self.min_latent = lower.score
        if spline.location + spline.scale * upper.knot >= self.high:
            self.max_latent = upper.score

    cdef void find_cell_edges(
        self, const double* indices, Py_ssize_t n, double side, double* latent,
    ) noexcept nogil:
        """Write the latent lower (`side` -1) or upper (`side` 1) ends of some lattice cells."""
        cdef double edges[SEARCH_BLOCK_SIZE]
        cdef double low = self.low, high = self.high
        cdef Py_ssize_t i
        for i in range(n):
            edges[i] = self.offset + (indices[i] + 0.5 * side) / self.steps_per_unit
        evaluate_block(self.splines.splines, edges, n, latent, NULL)
        for i in range(n):
            latent[i] = -INFINITY if edges[i] < low else INFINITY if edges[i] > high else latent[i]

    cdef void map_continuous(
        self, const double* y, Py_ssize_t n, double* lows, double* highs, double* log_factors,
        double relative_tolerance,
    ) noexcept nogil:
        """A value within `relative_tolerance` of a point mass counts as that point mass."""
        cdef double value, low, high, tolerance
        cdef Py_ssize_t i, k
        evaluate_block(self.splines.splines, y, n, highs, log_factors)
        for i in range(n):
            lows[i] = highs[i]
        for k in range(self.point_masses.shape[1]):
            value, low = self.point_masses[0, k], self.point_masses[1, k]
            high = self.point_masses[2, k]
            # The second bound keeps apart the values of a column with a huge offset.
            tolerance = minimum(relative_tolerance * fabs(value), 1e-9 * self.spread)
            for i in range(n):
                lows[i] = low if fabs(y[i] - value) <= tolerance else lows[i]
                highs[i] = high if fabs(y[i] - value) <= tolerance else highs[i]
                log_factors[i] = 0.0 if fabs(y[i] - value) <= tolerance else log_factors[i]

    cdef void map_discrete(
        self, double* y, Py_ssize_t n, double* lows, double* highs, double* log_factors,
    ) noexcept nogil:
        """Also replace `y` by the nearest values of the lattice."""
        cdef double indices[SEARCH_BLOCK_SIZE]
        cdef double steps
        cdef Py_ssize_t i
        for i in range(n):
            steps = (y[i] - self.offset) * self.steps_per_unit
            indices[i] = rint(steps)
            y[i] = self.offset + indices[i] / self.steps_per_unit
            log_factors[i] = (self.log_off_lattice_factor
                              if fabs(steps - indices[i]) > self.lattice_tolerance else 0.0)
        self.find_cell_edges(indices, n, -1.0, lows)
        self.find_cell_edges(indices, n, 1.0, highs)

    cdef void map_block(
        self, const double[:] y, Py_ssize_t start, Py_ssize_t n, double* lows, double* highs,
        double* log_factors,
    ) noexcept nogil:
        cdef double values[SEARCH_BLOCK_SIZE]
        cdef double distance
        cdef Py_ssize_t i
        for i in range(n):
            values[i] = y[start + i]
        if self.steps_per_unit:
            self.map_discrete(values, n, lows, highs, log_factors)
        else:
            # Sums of decimals, such as 0.1 + 0.2, differ from their value in the last bits.
            self.map_continuous(values, n, lows, highs, log_factors, 32 * DBL_EPSILON)
        for i in range(n):
            distance = maximum(self.low - values[i], values[i] - self.high)
            # The spline may diverge on a bound, which is a possible value even if it was given.
            if distance > 0.0 or (lows[i] == highs[i] and fabs(lows[i]) == INFINITY):
                lows[i], highs[i] = -INFINITY, INFINITY
                log_factors[i] = self.log_outside_density - 2.0 * libm.log1p(
                    minimum(maximum(distance, 0.0) / self.spread, DBL_MAX))
                if distance > 0.0 and self.bounds_are_given:
                    log_factors[i] = -INFINITY

    def to_intervals(self, const double[:] y):
        """Return (3, n): the latent low and high ends, and a term to add to the log likelihood.

        The likelihood is the latent density where the ends are equal, and otherwise the probability
        between them.
        """
        result = np.empty((3, y.shape[0]))
        cdef double[:, ::1] out = result
        cdef Py_ssize_t start
        with nogil:
            for start from 0 <= start < y.shape[0] by SEARCH_BLOCK_SIZE:
                self.map_block(y, start, min(<Py_ssize_t>SEARCH_BLOCK_SIZE, y.shape[0] - start),
                               &out[0, start], &out[1, start], &out[2, start])
        return result

    def find_upper_ends(self, double[::1] y):
        """Replace each y by the latent t for which P(T <= t) = P(Y <= y)."""
        cdef double values[SEARCH_BLOCK_SIZE]
        cdef double lows[SEARCH_BLOCK_SIZE]
        cdef double log_factors[SEARCH_BLOCK_SIZE]
        cdef double* block
        cdef Py_ssize_t start, n, i
        with nogil:
            for start from 0 <= start < y.shape[0] by SEARCH_BLOCK_SIZE:
                block, n = &y[start], min(<Py_ssize_t>SEARCH_BLOCK_SIZE, y.shape[0] - start)
                if self.steps_per_unit:
                    for i in range(n):
                        values[i] = floor(
                            (block[i] - self.offset) * self.steps_per_unit + self.lattice_tolerance)
                    self.find_cell_edges(values, n, 1.0, block)
                else:
                    for i in range(n):
                        values[i] = block[i]
                    self.map_continuous(values, n, lows, block, log_factors, 0.0)
                    for i in range(n):
                        block[i] = (-INFINITY if values[i] < self.low
                                    else INFINITY if values[i] >= self.high else block[i])

    def invert(self, double[::1] latent):
        """Replace each latent value by the value of the column that it stands for."""
        cdef double values[SEARCH_BLOCK_SIZE]
        cdef double clipped[SEARCH_BLOCK_SIZE]
        cdef double value, low, high
        cdef double* block
        cdef Py_ssize_t start, n, i, k
        with nogil:
            for start from 0 <= start < latent.shape[0] by SEARCH_BLOCK_SIZE:
                block = &latent[start]
                n = min(<Py_ssize_t>SEARCH_BLOCK_SIZE, latent.shape[0] - start)
                low, high = self.min_latent, self.max_latent
                for i in range(n):
                    clipped[i] = minimum(high, maximum(low, block[i]))
                invert_block(self.splines.splines, clipped, n, values)
                if self.steps_per_unit:
                    for i in range(n):
                        values[i] = self.offset + rint(
                            (values[i] - self.offset) * self.steps_per_unit) / self.steps_per_unit
                for k in range(self.point_masses.shape[1]):
                    value, low = self.point_masses[0, k], self.point_masses[1, k]
                    high = self.point_masses[2, k]
                    for i in range(n):
                        values[i] = value if (block[i] >= low) & (block[i] <= high) else values[i]
                low, high = self.low, self.high
                for i in range(n):
                    block[i] = minimum(high, maximum(low, values[i]))
