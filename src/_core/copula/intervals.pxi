"""A Gaussian mixture at rows whose entries are points, intervals or missing.

Each component is conditioned exactly on a row's points. The intervals then follow in column order:
each contributes its probability under the current Gaussian, which is replaced by the Gaussian with
the moments of its truncation (Mendell and Elston 1974). The probability is exact for one interval.

`lows` and `highs` are (d, n) and finite. They are equal at a point, and NaN at a missing entry.
"""

import numpy as np

cimport libc.math as libm
from libc.math cimport sqrt
from libc.string cimport memcpy, memset
from mixture1d.normal_scores cimport invert_normal_log_tail
from simd.inlining cimport noinline_void
from simd.normal cimport scaled_normal_tail
from simd.normal_interval cimport NormalInterval, integrate_normal
from simd.vecmath cimport maximum, minimum

# Rounding error dominates a variance that conditioning has reduced by this factor.
cdef double MIN_VARIANCE_RATIO = 1e-12


cdef noinline_void eliminate_variable(
    double* matrix, Py_ssize_t pitch, Py_ssize_t size, Py_ssize_t j, double factor,
) noexcept nogil:
    """Subtract `factor` times the outer product of row j from the upper triangle below that row."""
    cdef const double* pivot_row = matrix + j * pitch
    cdef double multiplier
    cdef Py_ssize_t a, b
    for a in range(j + 1, size):
        multiplier = factor * pivot_row[a]
        for b in range(a, size):
            matrix[a * pitch + b] -= multiplier * pivot_row[b]


cdef double draw_truncated_normal(double low, double high, double uniform) noexcept nogil:
    """Return the quantile at `uniform` of a standard normal restricted to an interval."""
    cdef double sign = -1.0 if low + high < 0.0 else 1.0
    cdef double near = minimum(sign * low, sign * high), far = maximum(sign * low, sign * high)
    cdef double log_near = libm.log(scaled_normal_tail(libm.fabs(near))) - 0.5 * near * near
    if near < 0.0:
        log_near = libm.log1p(-libm.exp(log_near))
    cdef double log_far = libm.log(scaled_normal_tail(far)) - 0.5 * far * far
    cdef double log_tail = log_near + libm.log1p(
        (uniform if sign > 0.0 else 1.0 - uniform) * libm.expm1(log_far - log_near))
    cdef bint is_upper = log_tail < -libm.M_LN2
    cdef double z = invert_normal_log_tail(
        log_tail if is_upper else libm.log(maximum(-libm.expm1(log_tail), 1e-300)))
    return sign * minimum(far, maximum(near, z if is_upper else -z))


cdef struct Truncation:
    # The change of a Gaussian's mean, and the factor on its variance.
    double log_probability, step, variance_ratio


cdef inline Truncation truncate_gaussian(
    double low, double high, double mean, double variance,
) noexcept nogil:
    cdef double scale = sqrt(variance)
    cdef NormalInterval interval = integrate_normal(-mean, low, high, 1.0 / scale)
    cdef double ratio = interval.mean_square - interval.mean * interval.mean
    cdef Truncation result
    result.log_probability = interval.log_probability
    # The moments lose their digits in a very short or very distant interval.
    result.step = minimum(high - mean, maximum(low - mean, interval.mean * scale))
    result.variance_ratio = (
        minimum(ratio, 1.0) if ratio > MIN_VARIANCE_RATIO else MIN_VARIANCE_RATIO)
    return result


cdef class IntervalRows:
    """Rows, and the scratch buffers to evaluate them. An instance serves one thread.

    `order` sorts the rows into runs, between consecutive `run_offsets`, that have their points and
    their intervals in the same columns. A run shares one factorization for each component.
    """

    cdef const double[::1] weights
    cdef const double[:, ::1] means, lows, highs
    cdef const double[:, :, ::1] covariances
    cdef const Py_ssize_t[::1] order, run_offsets
    # The columns of the current run: its points, its intervals, and any target.
    cdef Py_ssize_t[::1] columns
    cdef Py_ssize_t n_points, n_observed, size
    # Upper triangles in the order of `columns`. `factor` has the points eliminated.
    cdef double[:, ::1] factor, scratch
    cdef double log_normalizer
    # The current row's mean given its points, and the change that its intervals make.
    cdef double[::1] point_means, shifts
    # Each interval acts as a Gaussian factor exp(linear x - precision x**2 / 2) on its variable.
    cdef double[::1] site_precisions, site_linear_terms

    def __cinit__(self, mixture, lows, highs, order, run_offsets):
        self.weights, self.means, self.covariances = mixture
        self.lows, self.highs, self.order, self.run_offsets = lows, highs, order, run_offsets
        d = len(lows)
        self.columns = np.empty(d, np.intp)
        self.factor, self.scratch = np.empty((2, 2 * d, 2 * d))
        self.point_means, self.shifts, self.site_precisions, self.site_linear_terms = (
            np.empty((4, d)))

    cdef void load_run(self, Py_ssize_t run, Py_ssize_t target) noexcept nogil:
        cdef Py_ssize_t row = self.order[self.run_offsets[run]], size = 0, j
        for j in range(self.lows.shape[0]):
            if j != target and self.lows[j, row] >= self.highs[j, row]:
                self.columns[size], size = j, size + 1
        self.n_points = size
        for j in range(self.lows.shape[0]):
            if j != target and self.lows[j, row] < self.highs[j, row]:
                self.columns[size], size = j, size + 1
        self.n_observed, self.size = size, size + (target >= 0)
        if target >= 0:
            self.columns[size] = target

    cdef void factorize_component(self, Py_ssize_t k) noexcept nogil:
        cdef Py_ssize_t a, b
        for a in range(self.size):
            for b in range(a, self.size):
                self.factor[a, b] = self.covariances[k, self.columns[a], self.columns[b]]
        self.log_normalizer = libm.log(self.weights[k])
        for a in range(self.n_points):
            self.log_normalizer -= 0.5 * libm.log(2.0 * libm.M_PI * self.factor[a, a])
            eliminate_variable(
                &self.factor[0, 0], self.factor.shape[1], self.size, a, 1.0 / self.factor[a, a])

    cdef double condition_on_points(self, Py_ssize_t k, Py_ssize_t row) noexcept nogil:
        """Return the log of component k's weight times the density of the row's points."""
        cdef double log_term = self.log_normalizer, residual, step
        cdef double* point_means = &self.point_means[0]
        cdef Py_ssize_t size = self.size, a, b
        for a in range(size):
            point_means[a] = self.means[k, self.columns[a]]
        for a in range(self.n_points):
            residual = self.lows[self.columns[a], row] - point_means[a]
            step = residual / self.factor[a, a]
            log_term -= 0.5 * step * residual
            for b in range(a + 1, size):
                point_means[b] += step * self.factor[a, b]
        return log_term

    cdef double condition_on_row(self, Py_ssize_t k, Py_ssize_t row) noexcept nogil:
        """Return the log of component k's weight times its likelihood."""
        cdef double log_term = self.condition_on_points(k, row), step, variance, ratio
        cdef double* shifts = &self.shifts[0]
        cdef Py_ssize_t size = self.size, a, b
        cdef Truncation truncation
        memset(shifts, 0, size * sizeof(double))
        for a in range(self.n_points, size):
            memcpy(&self.scratch[a, a], &self.factor[a, a], (size - a) * sizeof(double))
        for a in range(self.n_points, self.n_observed):
            variance = self.scratch[a, a]
            truncation = truncate_gaussian(
                self.lows[self.columns[a], row], self.highs[self.columns[a], row],
                self.point_means[a] + shifts[a], variance)
            log_term += truncation.log_probability
            step, ratio = truncation.step, truncation.variance_ratio
            self.site_precisions[a] = (1.0 / ratio - 1.0) / variance
            self.site_linear_terms[a] = ((shifts[a] + step) / ratio - shifts[a]) / variance
            for b in range(a + 1, size):
                shifts[b] += step / variance * self.scratch[a, b]
            eliminate_variable(
                &self.scratch[0, 0], self.scratch.shape[1], size, a, (1.0 - ratio) / variance)
        return log_term

    def compute_conditional(
        self, Py_ssize_t target, double[:, :] log_terms, double[:, :] means, double[:, :] scales,
    ):
        """Write the (K, n) mixtures of column `target`, with weights as unnormalized logs."""
        cdef Py_ssize_t run, k, i, row, last
        with nogil:
            for run in range(self.run_offsets.shape[0] - 1):
                self.load_run(run, target)
                last = self.size - 1
                for k in range(self.weights.shape[0]):
                    self.factorize_component(k)
                    for i in range(self.run_offsets[run], self.run_offsets[run + 1]):
                        row = self.order[i]
                        log_terms[k, row] = self.condition_on_row(k, row)
                        means[k, row] = self.point_means[last] + self.shifts[last]
                        scales[k, row] = sqrt(self.scratch[last, last])

    cdef void invert_interval_covariance(self) noexcept nogil:
        """Write minus the inverse of the intervals' covariance S to the next block of `factor`.

        It is the Schur complement of S in [[S, I], [I, 0]].
        """
        cdef Py_ssize_t m = self.size - self.n_points, a, b
        for a in range(self.n_points, self.size + m):
            for b in range(self.size, self.size + m):
                self.factor[a, b] = 1.0 if b == a + m else 0.0
            memcpy(&self.scratch[a, a], &self.factor[a, a], (self.size + m - a) * sizeof(double))
        for a in range(self.n_points, self.size):
            eliminate_variable(&self.scratch[0, 0], self.scratch.shape[1], self.size + m, a,
                               1.0 / self.scratch[a, a])
        for a in range(self.size, self.size + m):
            memcpy(&self.factor[a, a], &self.scratch[a, a], (self.size + m - a) * sizeof(double))

    cdef void sample_row(self, Py_ssize_t row, double* values, Py_ssize_t pitch) noexcept nogil:
        """Replace the uniform draws of a row's intervals, which are `pitch` apart in `values`.

        From the last to the first, each is drawn given the values after it and the Gaussian factors
        of the intervals before it. `shifts` holds the linear terms, and then the centered draws.
        """
        cdef Py_ssize_t size = self.size, m = size - self.n_points, a, b, j
        cdef double* shifts = &self.shifts[0]
        cdef double variance, mean, scale
        for a in range(self.n_points, size):
            shifts[a] = 0.0
            for b in range(a, size):
                self.scratch[a, b] = -self.factor[a + m, b + m]
        for a in range(self.n_points, size):
            variance = 1.0 / (self.scratch[a, a] + self.site_precisions[a])
            mean = variance * (shifts[a] + self.site_linear_terms[a])
            for b in range(a + 1, size):
                shifts[b] -= self.scratch[a, b] * mean
            eliminate_variable(&self.scratch[0, 0], self.scratch.shape[1], size, a, variance)
        for a in range(size - 1, self.n_points - 1, -1):
            for b in range(a + 1, size):
                shifts[a] -= self.scratch[a, b] * shifts[b]
            j, scale = self.columns[a], 1.0 / sqrt(self.scratch[a, a])
            mean = self.point_means[a] + shifts[a] * scale * scale
            values[j * pitch] = mean + scale * draw_truncated_normal(
                (self.lows[j, row] - mean) / scale, (self.highs[j, row] - mean) / scale,
                values[j * pitch])
            shifts[a] = values[j * pitch] - self.point_means[a]

    def sample_intervals(self, const Py_ssize_t[::1] components, double[:, ::1] values):
        """Replace the (d, n) uniform `values` at the intervals by draws from each row's component.

        The other entries are left unchanged.
        """
        cdef Py_ssize_t run, k, i, row
        cdef bint is_factorized
        with nogil:
            for run in range(self.run_offsets.shape[0] - 1):
                self.load_run(run, -1)
                for k in range(self.weights.shape[0]):
                    is_factorized = False
                    for i in range(self.run_offsets[run], self.run_offsets[run + 1]):
                        row = self.order[i]
                        if components[row] != k or self.size == self.n_points:
                            continue
                        if not is_factorized:
                            self.factorize_component(k)
                            self.invert_interval_covariance()
                            is_factorized = True
                        self.condition_on_row(k, row)
                        self.sample_row(row, &values[0, row], values.shape[1])
