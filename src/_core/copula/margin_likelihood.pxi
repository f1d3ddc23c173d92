"""The map from normal scores z to points y of one latent margin psi, and its gradient.

A mixture is (K,) weights, (K, d) means and (K, d, d) covariances.
"""

import numpy as np

from copula.chebyshev cimport (
    RECURRENCE_BATCH_SIZE, ChebyshevBasis, ChebyshevSeries, combine_rows, evaluate_series,
    initialize_basis, project_onto_nodes)
from copula.probit_gradient cimport (
    KernelGradient, accumulate_kernel_gradients, sum_kernel_gradients)
from libc.math cimport INFINITY, NAN, fabs, sqrt
from libc.string cimport memset
from mixture1d.density cimport compute_log_density_fast
from mixture1d.lanes cimport LANES, Kernel, Lanes, Tile, gather_lanes
from mixture1d.loading cimport load_single_mixture, make_tile
from mixture1d.probit cimport estimate_quantiles, solve_quantiles
from simd.memory cimport allocate_buffer, free_buffer
from simd.vecmath cimport maximum, minimum

cdef enum:
    # An interval with at most this many scores is solved directly, since a panel solves LANES.
    MAX_DIRECT_SCORES = 2 * LANES
    # Bounds the recursion. An interval at this depth is solved directly.
    MAX_PANEL_DEPTH = 64

cdef extern from *:
    # The root solver's tolerance as a fraction of the interpolation's, so its error is negligible.
    const double SOLVER_TOLERANCE_FRACTION "1e-4"

cdef ChebyshevBasis CHEBYSHEV_BASIS
initialize_basis(&CHEBYSHEV_BASIS)


cdef struct Panel:
    # The scores from `start` to `stop`, which one polynomial interpolates.
    Py_ssize_t start, stop
    ChebyshevSeries series
    # Values at the nodes.
    Lanes z
    Lanes y
    Lanes counts


cdef class SortedColumn:
    """The fixed normal scores of one column, prepared for the many passes of a fit.

    y and log psi(y) are smooth in z almost everywhere, so they are solved at the nodes of a few
    panels and interpolated. A panel is bisected until its last coefficients are below `tolerance`.
    The cost for each row then does not grow with the number of components.

    `unique_scores` holds the finite scores in increasing order, and `counts` their total sample
    weights. `score_indices` holds each row's index into them, or len(unique_scores) for NaN.
    """

    cdef double[::1] z, counts, y, y_gradient
    cdef const int[::1] score_indices
    cdef Tile tile
    cdef KernelGradient* kernel_gradients
    cdef double* means
    cdef double* scales
    cdef Panel* panels
    cdef Py_ssize_t n_scores, n_panels
    cdef double tolerance, min_scale

    def __cinit__(self, unique_scores, counts, const int[::1] score_indices, double tolerance):
        self.n_scores = len(unique_scores)
        self.score_indices, self.tolerance = score_indices, tolerance
        padded = np.zeros((4, self.n_scores + RECURRENCE_BATCH_SIZE))
        padded[0, :self.n_scores], padded[1, :self.n_scores] = unique_scores, counts
        padded[2, self.n_scores] = NAN
        self.z, self.counts, self.y, self.y_gradient = padded
        self.panels = <Panel*>allocate_buffer(
            (self.n_scores // MAX_DIRECT_SCORES + 1) * sizeof(Panel))

    def __dealloc__(self):
        free_buffer(self.panels)
        free_buffer(self.tile.kernels)

    cdef int reallocate_kernels(self, Py_ssize_t n_kernels) except -1:
        cdef Kernel* kernels = <Kernel*>allocate_buffer(
            n_kernels * (sizeof(Kernel) + sizeof(KernelGradient) + 2 * sizeof(double)))
        free_buffer(self.tile.kernels)
        self.tile = make_tile(kernels, n_kernels, 0.0)
        self.kernel_gradients = <KernelGradient*>(kernels + n_kernels)
        self.means = <double*>(self.kernel_gradients + n_kernels)
        self.scales = self.means + n_kernels
        return 0

    def run_forward_pass(
        self, const double[::1] weights, const double[:, ::1] means,
        const double[:, :, ::1] covariances, Py_ssize_t j, double[:, ::1] latent,
    ):
        """Write row j of the (d, n) `latent` points. Return the sum of counts times log psi(y)."""
        cdef Py_ssize_t k, i
        cdef double log_likelihood = 0.0
        if weights.shape[0] != self.tile.n_kernels:
            self.reallocate_kernels(weights.shape[0])
        self.min_scale = INFINITY
        for k in range(weights.shape[0]):
            self.means[k], self.scales[k] = means[k, j], sqrt(covariances[k, j, j])
            self.min_scale = minimum(self.scales[k], self.min_scale)
        with nogil:
            load_single_mixture(&self.tile, &weights[0], self.means, self.scales)
            self.n_panels = 0
            if self.n_scores:
                log_likelihood = self.interpolate_interval(0, self.n_scores, NULL, 0)
            for i in range(self.score_indices.shape[0]):
                latent[j, i] = self.y[self.score_indices[i]]
        return log_likelihood

    def run_backward_pass(
        self, const double[:, ::1] latent_gradient, Py_ssize_t j, double[:, :, ::1] out,
    ):
        """Write to out[j] the gradient of latent_gradient[j] . y minus the forward pass's result.

        Its shape is (K, 3): derivatives with respect to the log weight, mean and variance.
        """
        cdef Lanes y_gradient, log_density_gradient
        cdef Panel* panel
        cdef Py_ssize_t next_index = 0, i, k
        with nogil:
            memset(&self.y_gradient[0], 0, 8 * (self.n_scores + 1))
            memset(self.kernel_gradients, 0, self.tile.n_kernels * sizeof(KernelGradient))
            for i in range(self.score_indices.shape[0]):
                self.y_gradient[self.score_indices[i]] += latent_gradient[j, i]
            for i in range(self.n_panels):
                panel = &self.panels[i]
                self.differentiate_directly(next_index, panel.start)
                project_onto_nodes(
                    &CHEBYSHEV_BASIS, &panel.series, &self.z[panel.start],
                    &self.y_gradient[panel.start], panel.stop - panel.start, y_gradient)
                for k in range(LANES):
                    log_density_gradient[k] = -panel.counts[k]
                accumulate_kernel_gradients(&self.tile, panel.z, panel.y, y_gradient,
                                            log_density_gradient, self.kernel_gradients)
                next_index = panel.stop
            self.differentiate_directly(next_index, self.n_scores)
            sum_kernel_gradients(&self.tile, self.kernel_gradients, &out[j, 0, 0])

    cdef void solve_lanes(
        self, const double* z, const ChebyshevSeries* approximation, double* y,
        double* log_densities,
    ) noexcept nogil:
        """Solve for y and log psi(y), starting from `approximation` unless it is NULL."""
        if approximation:
            evaluate_series(approximation, z, LANES, y)
        else:
            estimate_quantiles(&self.tile, z, y)
        solve_quantiles(&self.tile, z, SOLVER_TOLERANCE_FRACTION * self.tolerance, y)
        compute_log_density_fast(&self.tile, y, log_densities)

    cdef double interpolate_interval(
        self, Py_ssize_t start, Py_ssize_t stop, const ChebyshevSeries* approximation, int depth,
    ) noexcept nogil:
        """Set y for the scores from `start` to `stop`. Return the sum of counts times log psi(y).

        `approximation` is the series of the enclosing interval, or NULL.
        """
        if stop - start <= MAX_DIRECT_SCORES or depth == MAX_PANEL_DEPTH:
            return self.solve_directly(start, stop, approximation)
        cdef Panel* panel = &self.panels[self.n_panels]
        cdef ChebyshevSeries series
        cdef Lanes log_densities, log_density_coefficients
        cdef double log_likelihood = 0.0, error
        cdef Py_ssize_t low = start + 1, high = stop - 1, middle, t
        series.center = 0.5 * (self.z[stop - 1] + self.z[start])
        series.radius = 0.5 * (self.z[stop - 1] - self.z[start])
        for t in range(LANES):
            panel.z[t] = series.center + series.radius * CHEBYSHEV_BASIS.nodes[t]
        self.solve_lanes(panel.z, approximation, panel.y, log_densities)
        combine_rows(CHEBYSHEV_BASIS.transposed, panel.y, series.coefficients)
        combine_rows(CHEBYSHEV_BASIS.transposed, log_densities, log_density_coefficients)
        error = maximum(estimate_truncation_error(series.coefficients) / self.min_scale,
                        estimate_truncation_error(log_density_coefficients))
        # The lower bound on the radius keeps its reciprocal finite.
        if error < self.tolerance and series.radius > 1e-300:
            panel.start, panel.stop, panel.series = start, stop, series
            self.n_panels += 1
            evaluate_series(&series, &self.z[start], stop - start, &self.y[start])
            project_onto_nodes(&CHEBYSHEV_BASIS, &series, &self.z[start], &self.counts[start],
                               stop - start, panel.counts)
            for t in range(LANES):
                log_likelihood += panel.counts[t] * log_densities[t]
            return log_likelihood
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.z[middle] < series.center else (low, middle)
        log_likelihood = self.interpolate_interval(start, low, &series, depth + 1)
        return log_likelihood + self.interpolate_interval(low, stop, &series, depth + 1)

    cdef double solve_directly(
        self, Py_ssize_t start, Py_ssize_t stop, const ChebyshevSeries* approximation,
    ) noexcept nogil:
        """Do the work of `interpolate_interval` by solving at every score."""
        cdef Lanes z, y, log_densities
        cdef double log_likelihood = 0.0
        cdef Py_ssize_t offset, t
        for offset from start <= offset < stop by LANES:
            gather_lanes(&self.z[0], 8, stop, offset, z)
            self.solve_lanes(z, approximation, y, log_densities)
            for t in range(min(<Py_ssize_t>LANES, stop - offset)):
                self.y[offset + t] = y[t]
                log_likelihood += self.counts[offset + t] * log_densities[t]
        return log_likelihood

    cdef void differentiate_directly(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Accumulate the kernel gradients of scores that belong to no panel."""
        cdef Lanes z, y, y_gradient, log_density_gradient
        cdef Py_ssize_t offset, t
        for offset from start <= offset < stop by LANES:
            gather_lanes(&self.z[0], 8, stop, offset, z)
            gather_lanes(&self.y[0], 8, stop, offset, y)
            for t in range(LANES):
                y_gradient[t] = self.y_gradient[offset + t] if offset + t < stop else 0.0
                log_density_gradient[t] = -self.counts[offset + t] if offset + t < stop else 0.0
            accumulate_kernel_gradients(
                &self.tile, z, y, y_gradient, log_density_gradient, self.kernel_gradients)


cdef inline double estimate_truncation_error(const double* coefficients) noexcept nogil:
    """Use the last even and the last odd coefficient, since symmetry can make either vanish."""
    return fabs(coefficients[LANES - 2]) + fabs(coefficients[LANES - 1])
