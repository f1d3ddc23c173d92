"""The conditional distributions of many entries of a row, from one factorization of that row.

Within a component, eliminating entry a of a row subtracts gains[a] times the outer product of its
covariances with the later entries, and moves their means by steps[a] times those covariances. An
interval acts as a noisy observation, as intervals.pxi describes, so its gain is below 1 / variance.
"""

import numpy as np

from libc.math cimport M_PI, sqrt
from libc.string cimport memcpy
from simd.inlining cimport noinline_void
from simd.normal_interval cimport compute_log_tail_or_density, integrate_normal
from simd.vecmath cimport log_unchecked, maximum


cdef noinline_void add_log_tail_row(
    Py_ssize_t n, const double* y, const double* log_terms, const double* means,
    const double* scales, double side, double* out,
) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(n):
        out[t] = log_terms[t] + compute_log_tail_or_density(y[t] - means[t], side, 1.0 / scales[t])


def add_log_tails(
    const double[::1] y, const double[:, :] log_terms, const double[:, :] means,
    const double[:, :] scales, double side, double[:, ::1] out,
):
    """Write the (K, n) `log_terms` plus each kernel's log probability beyond the (n,) points `y`.

    `side` is 1 for the upper tail and -1 for the lower. Rows must be contiguous, and n positive.
    """
    cdef Py_ssize_t k
    with nogil:
        for k in range(out.shape[0]):
            add_log_tail_row(y.shape[0], &y[0], &log_terms[k, 0], &means[k, 0], &scales[k, 0],
                             side, &out[k, 0])


cdef class ConditionalRows(IntervalRows):
    """`IntervalRows` that give each entry's mixture, given the other observed entries of its row.

    Entry [j, i] is written to column positions[j, i] of the (K, n_entries) outputs. `log_terms` are
    the logs of each component's weight times the likelihood of those other entries.
    """

    # Row a holds the covariances of the innovation of entry a with the entries before it. In
    # `shared_loadings`, only the points have been eliminated.
    cdef double[:, ::1] shared_loadings, loadings
    cdef double[::1] gains, steps, explained_variances, mean_updates

    def __cinit__(self, mixture, lows, highs, order, run_offsets):
        d = len(lows)
        self.shared_loadings, self.loadings = np.empty((2, d, d))
        self.gains, self.steps, self.explained_variances, self.mean_updates = np.empty((4, d))

    cdef bint append_missing_columns(self, Py_ssize_t run) noexcept nogil:
        """Append them to the `columns` of the loaded `run`, and return whether there are any."""
        cdef Py_ssize_t row = self.order[self.run_offsets[run]], j
        for j in range(self.lows.shape[0]):
            if self.lows[j, row] != self.lows[j, row]:
                self.columns[self.size] = j
                self.size += 1
        return self.size > self.n_observed

    def sample_missing(self, const Py_ssize_t[::1] components, double[:, ::1] values):
        """Turn the (d, n) standard normal `values` at the missing entries into joint draws.

        Each row is conditioned on its points, under its component. It must have no intervals.
        """
        cdef Py_ssize_t run, k, i, row, a, b
        cdef bint is_factorized
        cdef double step
        with nogil:
            for run in range(self.run_offsets.shape[0] - 1):
                self.load_run(run, -1)
                if not self.append_missing_columns(run):
                    continue
                for k in range(self.weights.shape[0]):
                    is_factorized = False
                    for i in range(self.run_offsets[run], self.run_offsets[run + 1]):
                        row = self.order[i]
                        if components[row] != k:
                            continue
                        if not is_factorized:
                            self.factorize_component(k)
                            for a in range(self.n_points, self.size):
                                eliminate_variable(&self.factor[0, 0], self.factor.shape[1],
                                                   self.size, a, 1.0 / self.factor[a, a])
                                self.gains[a] = 1.0 / sqrt(self.factor[a, a])
                            is_factorized = True
                        self.condition_on_points(k, row)
                        for a in range(self.n_points, self.size):
                            step = self.gains[a] * values[self.columns[a], row]
                            for b in range(a, self.size):
                                self.point_means[b] += step * self.factor[a, b]
                            values[self.columns[a], row] = self.point_means[a]

    def compute_missing(
        self, const Py_ssize_t[:, ::1] positions, double[:, ::1] log_terms, double[:, ::1] means,
        double[:, ::1] scales,
    ):
        """Write the mixtures of the missing entries."""
        cdef Py_ssize_t run, k, i, row, a, position
        cdef double log_term
        with nogil:
            for run in range(self.run_offsets.shape[0] - 1):
                self.load_run(run, -1)
                if not self.append_missing_columns(run):
                    continue
                for k in range(self.weights.shape[0]):
                    self.factorize_component(k)
                    for i in range(self.run_offsets[run], self.run_offsets[run + 1]):
                        row = self.order[i]
                        log_term = self.condition_on_row(k, row)
                        for a in range(self.n_observed, self.size):
                            position = positions[self.columns[a], row]
                            log_terms[k, position] = log_term
                            means[k, position] = self.point_means[a] + self.shifts[a]
                            scales[k, position] = sqrt(self.scratch[a, a])

    cdef void eliminate_loadings(
        self, double* loadings, const double* covariances, Py_ssize_t first, Py_ssize_t stop,
    ) noexcept nogil:
        """Eliminate entries `first` to `stop`, given the upper triangle of their `covariances`."""
        cdef Py_ssize_t d = self.loadings.shape[1], pitch = self.factor.shape[1], a, b, j
        cdef double multiplier
        for b in range(first, stop):
            for a in range(b + 1, self.size):
                loadings[a * d + b] = covariances[b * pitch + a]
                multiplier = self.gains[b] * covariances[b * pitch + a]
                for j in range(b):
                    loadings[a * d + j] -= multiplier * loadings[b * d + j]

    cdef void accumulate_later_entries(self, Py_ssize_t row) noexcept nogil:
        """Write what the entries after each entry explain of it. Call `condition_on_row` first."""
        cdef Py_ssize_t n_points = self.n_points, a, j
        cdef double* explained_variances = &self.explained_variances[0]
        cdef double* mean_updates = &self.mean_updates[0]
        cdef const double* loadings
        cdef double ratio, gain, step
        for a in range(n_points):
            self.steps[a] = self.gains[a] * (self.lows[self.columns[a], row] - self.point_means[a])
        for a in range(n_points, self.size):
            ratio = 1.0 / (1.0 + self.site_precisions[a] * self.scratch[a, a])
            self.gains[a] = self.site_precisions[a] * ratio
            self.steps[a] = ratio * self.site_linear_terms[a] - self.gains[a] * self.shifts[a]
            memcpy(&self.loadings[a, 0], &self.shared_loadings[a, 0], n_points * sizeof(double))
        self.eliminate_loadings(&self.loadings[0, 0], &self.scratch[0, 0], n_points, self.size)
        for a in range(self.size):
            loadings = &self.shared_loadings[a, 0] if a < n_points else &self.loadings[a, 0]
            gain, step = self.gains[a], self.steps[a]
            explained_variances[a] = mean_updates[a] = 0.0
            for j in range(a):
                explained_variances[j] += gain * loadings[j] * loadings[j]
                mean_updates[j] += step * loadings[j]

    cdef double leave_out_entry(
        self, Py_ssize_t a, Py_ssize_t row, double* mean, double* scale,
    ) noexcept nogil:
        """Write the moments of entry a given the others, and return its part of the log term.

        That part is the entry's likelihood given the earlier ones, times the factor by which the
        later ones change that of its noisy observation. The exact probability of an interval would
        not cancel the approximation in the log term, whose error is large far from a component.
        """
        cdef double gain = self.gains[a], step = self.steps[a], update = self.mean_updates[a]
        cdef double explained = self.explained_variances[a], divisor = 1.0 + gain * explained
        cdef double prior_mean = self.point_means[a] + self.shifts[a]
        cdef double prior_variance = self.factor[a, a], variance = prior_variance
        if a >= self.n_points:
            prior_variance = self.scratch[a, a]
            variance = maximum(prior_variance - explained * (1.0 - gain * prior_variance),
                               MIN_VARIANCE_RATIO * prior_variance)
        mean[0] = prior_mean + (step * explained + update) / divisor
        scale[0] = sqrt(variance / divisor)
        cdef double low = self.lows[self.columns[a], row], residual = low - prior_mean
        cdef double later_term = 0.5 * (
            step * (step * explained + 2.0 * update) - gain * update * update) / divisor
        if a < self.n_points:
            return later_term + 0.5 * (
                log_unchecked(divisor * gain * (0.5 / M_PI)) - gain * residual * residual)
        return later_term + 0.5 * log_unchecked(divisor) + integrate_normal(
            -prior_mean, low, self.highs[self.columns[a], row], 1.0 / sqrt(prior_variance),
        ).log_probability

    def compute_observed(
        self, const Py_ssize_t[:, ::1] positions, double[:, ::1] log_terms, double[:, ::1] means,
        double[:, ::1] scales,
    ):
        """Write the mixtures of the observed entries, each of which is left out in turn."""
        cdef Py_ssize_t run, k, i, row, a, position
        cdef double log_term
        with nogil:
            for run in range(self.run_offsets.shape[0] - 1):
                self.load_run(run, -1)
                for k in range(self.weights.shape[0]):
                    self.factorize_component(k)
                    for a in range(self.n_points):
                        self.gains[a] = 1.0 / self.factor[a, a]
                    self.eliminate_loadings(
                        &self.shared_loadings[0, 0], &self.factor[0, 0], 0, self.n_points)
                    for i in range(self.run_offsets[run], self.run_offsets[run + 1]):
                        row = self.order[i]
                        log_term = self.condition_on_row(k, row)
                        self.accumulate_later_entries(row)
                        for a in range(self.size):
                            position = positions[self.columns[a], row]
                            log_terms[k, position] = log_term - self.leave_out_entry(
                                a, row, &means[k, position], &scales[k, position])
