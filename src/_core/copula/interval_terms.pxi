"""The likelihoods of rows with intervals, vectorized over pairs of a row and a component.

Fitting and scoring need nothing else of a row, and this is several times faster than
`condition_on_row`, which keeps each step for the sampler and the conditionals.
"""

from copula.components cimport get_vector_width
from libc.math cimport INFINITY
from libc.string cimport memcpy, memset
from simd.inlining cimport noinline_void
from simd.memory cimport allocate_buffer, free_buffer
from simd.products cimport Doubles

cdef enum:
    MAX_LANES = 8


cdef noinline_void truncate_lanes(
    Py_ssize_t n, const double* lows, const double* highs, const double* means,
    const double* variances, double* results,
) noexcept nogil:
    """Write the fields of n truncations to three consecutive rows of n `results`."""
    cdef Truncation truncation
    cdef Py_ssize_t t
    for t in range(n):
        truncation = truncate_gaussian(lows[t], highs[t], means[t], variances[t])
        results[t], results[n + t] = truncation.log_probability, truncation.step
        results[2 * n + t] = truncation.variance_ratio


cdef inline double* get_lanes(Doubles* vector) noexcept nogil:
    return <double*>vector


cdef void truncate_sequentially(
    Py_ssize_t m, Doubles* lows, Doubles* highs, Doubles* means, Doubles* triangle,
) noexcept nogil:
    """Replace each of m `means` by the log probability of its interval, given those before it.

    `triangle` is the packed upper triangle of the covariance, and is overwritten.
    """
    cdef Doubles* pivot_row = triangle
    cdef Doubles* row
    cdef Doubles results[3]
    cdef Doubles multiplier, mean_gains, variance_gains
    cdef Py_ssize_t a, b, c
    for a in range(m):
        truncate_lanes(get_vector_width(), get_lanes(lows + a), get_lanes(highs + a),
                       get_lanes(means + a), get_lanes(pivot_row), get_lanes(results))
        means[a] = results[0]
        mean_gains = results[1] / pivot_row[0]
        variance_gains = (1.0 - results[2]) / pivot_row[0]
        row = pivot_row + m - a
        for b in range(1, m - a):
            means[a + b] += mean_gains * pivot_row[b]
            multiplier = variance_gains * pivot_row[b]
            for c in range(m - a - b):
                row[c] -= multiplier * pivot_row[b + c]
            row += m - a - b
        pivot_row += m - a


cdef class IntervalTerms(IntervalRows):
    """`IntervalRows` that queue pairs in the lanes of vectors, and truncate them together."""

    cdef Py_ssize_t n_queued
    # A lane's component is -1 until it holds a covariance of the current run.
    cdef Py_ssize_t lane_rows[MAX_LANES]
    cdef Py_ssize_t lane_components[MAX_LANES]
    # The packed upper triangle of the intervals' covariance given the points, and a working copy.
    cdef Doubles* lane_covariances
    cdef Doubles* triangle
    # One vector for each interval.
    cdef Doubles* lane_means
    cdef Doubles* lane_lows
    cdef Doubles* lane_highs

    def __cinit__(self, mixture, lows, highs, order, run_offsets):
        cdef Py_ssize_t d = len(lows), n_entries = d * (d + 1) // 2
        self.lane_covariances = <Doubles*>allocate_buffer((2 * n_entries + 3 * d) * sizeof(Doubles))
        # Unused lanes are computed too, and their results are ignored.
        memset(self.lane_covariances, 0, (2 * n_entries + 3 * d) * sizeof(Doubles))
        self.triangle = self.lane_covariances + n_entries
        self.lane_means = self.triangle + n_entries
        self.lane_lows, self.lane_highs = self.lane_means + d, self.lane_means + 2 * d

    def __dealloc__(self):
        free_buffer(self.lane_covariances)

    cdef void load_lane(self, Py_ssize_t lane, Py_ssize_t k, Py_ssize_t row) noexcept nogil:
        """Copy the pair of the last call to `condition_on_points` to a lane."""
        cdef Doubles* entries = self.lane_covariances
        cdef Py_ssize_t first = self.n_points, a, b
        for a in range(first, self.size):
            get_lanes(self.lane_means + a - first)[lane] = self.point_means[a]
            get_lanes(self.lane_lows + a - first)[lane] = self.lows[self.columns[a], row]
            get_lanes(self.lane_highs + a - first)[lane] = self.highs[self.columns[a], row]
        if self.lane_components[lane] != k:
            for a in range(first, self.size):
                for b in range(a, self.size):
                    get_lanes(entries + b - a)[lane] = self.factor[a, b]
                entries += self.size - a
        self.lane_rows[lane], self.lane_components[lane] = row, k

    cdef void flush_queue(self, double[:, ::1] log_terms) noexcept nogil:
        """Add the log probability of each queued pair's intervals to `log_terms`."""
        cdef Py_ssize_t m = self.size - self.n_points, lane, a
        memcpy(self.triangle, self.lane_covariances, m * (m + 1) // 2 * sizeof(Doubles))
        truncate_sequentially(m, self.lane_lows, self.lane_highs, self.lane_means, self.triangle)
        for a in range(m):
            for lane in range(self.n_queued):
                log_terms[self.lane_components[lane], self.lane_rows[lane]] += (
                    get_lanes(self.lane_means + a)[lane])
        self.n_queued = 0

    def add_terms(self, double[:, ::1] log_terms, const double[::1] floors):
        """Add to the (K, n) `log_terms` the log of each component's weight times its likelihood.

        A term of -inf is skipped. One that its points alone put below the row's entry of `floors`
        becomes -inf.
        """
        cdef Py_ssize_t run, k, i, row, lane
        cdef bint is_factorized
        with nogil:
            for run in range(self.run_offsets.shape[0] - 1):
                self.load_run(run, -1)
                for lane in range(MAX_LANES):
                    self.lane_components[lane] = -1
                for k in range(self.weights.shape[0]):
                    is_factorized = False
                    for i in range(self.run_offsets[run], self.run_offsets[run + 1]):
                        row = self.order[i]
                        if log_terms[k, row] == -INFINITY:
                            continue
                        if not is_factorized:
                            self.factorize_component(k)
                            is_factorized = True
                        log_terms[k, row] += self.condition_on_points(k, row)
                        if log_terms[k, row] < floors[row]:
                            log_terms[k, row] = -INFINITY
                        elif self.size > self.n_points:
                            self.load_lane(self.n_queued, k, row)
                            self.n_queued += 1
                            if self.n_queued == get_vector_width():
                                self.flush_queue(log_terms)
                if self.n_queued:
                    self.flush_queue(log_terms)
