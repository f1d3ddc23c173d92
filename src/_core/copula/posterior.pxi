"""Predictions of a fitted Gaussian mixture at (d, n) points, in which NaN marks a missing value."""

from copula.components cimport (
    Components, allocate_components, compute_group_log_terms, get_component_lane, get_vector_width)
from copula.posterior_terms cimport (
    TermWorkspace, allocate_term_workspace, compute_log_terms, load_point, write_log_densities)
from libc.math cimport sqrt
from libc.stdint cimport uint64_t
from simd.hashing cimport box_muller_transform, draw_uniform, hash_counter
from simd.inlining cimport noinline_void
from simd.matrix_view cimport MatrixView, as_view
from simd.memory cimport allocate_buffer, free_buffer
from simd.products cimport Doubles
from simd.tiles cimport PITCH, TILE, Block, OutBlock, exponentiate_columns
from simd.vecmath cimport log, maximum, minimum

cdef extern from *:
    # Latent points are clipped to this magnitude, at which their squares are still finite.
    const double MAX_ABS_LATENT_VALUE "1e100"


cdef class MixtureEvaluator:
    """A thread-safe evaluator for (K,) weights, (K, d) means and (K, d, d) covariances."""

    cdef Components components

    def __cinit__(
        self, const double[::1] weights, const double[:, ::1] means,
        const double[:, :, ::1] covariances,
    ):
        allocate_components(&self.components, means.shape[0], means.shape[1], &weights[0],
                            &means[0, 0], &covariances[0, 0, 0])

    def __dealloc__(self):
        free_buffer(self.components.groups)

    def compute_log_density(self, Block y, const double[::1] log_margins, double[::1] out):
        """Write the (n,) log densities of the copula, or the mixture's if `log_margins` is None."""
        cdef MatrixView points = as_view(y)
        cdef const double* log_margin_data = NULL
        if log_margins is not None:
            log_margin_data = &log_margins[0]
        with nogil:
            write_log_densities(&self.components, points, log_margin_data, &out[0])

    def compute_responsibilities(self, Block y, OutBlock out, double[::1] log_density):
        """Write the (K, n) responsibilities, and the (n,) `log_density` unless it is None."""
        cdef MatrixView points = as_view(y)
        cdef TermWorkspace workspace
        allocate_term_workspace(&self.components, &workspace)
        cdef double n_observed[TILE]
        cdef double max_terms[TILE]
        cdef double sums[TILE]
        cdef bint needs_log_density = log_density is not None
        cdef Py_ssize_t start, n, t
        with nogil:
            for start from 0 <= start < y.shape[1] by TILE:
                n = min(<Py_ssize_t>TILE, y.shape[1] - start)
                compute_log_terms(&self.components, points, start, n, &workspace, n_observed)
                exponentiate_columns(
                    workspace.terms, PITCH, self.components.n_components, n, max_terms, sums)
                if needs_log_density:
                    for t in range(n):
                        log_density[start + t] = max_terms[t] + log(sums[t])
                write_normalized_terms(workspace.terms, n, sums, out, start)
        free_buffer(workspace.terms)

    def predict_component(self, Block y, Py_ssize_t[::1] out):
        """Write the index of each point's most probable component."""
        cdef MatrixView points = as_view(y)
        cdef TermWorkspace workspace
        allocate_term_workspace(&self.components, &workspace)
        cdef double n_observed[TILE]
        # Indices are held as doubles, so that the loop over points vectorizes.
        cdef double best_indices[TILE]
        cdef double term, index
        cdef Py_ssize_t start, n, k, t
        with nogil:
            for start from 0 <= start < y.shape[1] by TILE:
                n = min(<Py_ssize_t>TILE, y.shape[1] - start)
                compute_log_terms(&self.components, points, start, n, &workspace, n_observed)
                for t in range(n):
                    best_indices[t] = 0.0
                for k in range(1, self.components.n_components):
                    index = k
                    for t in range(n):
                        term = workspace.terms[k * PITCH + t]
                        best_indices[t] = maximum(
                            index if term > workspace.terms[t] else 0.0, best_indices[t])
                        workspace.terms[t] = maximum(term, workspace.terms[t])
                for t in range(n):
                    out[start + t] = <int>best_indices[t]
        free_buffer(workspace.terms)

    def compute_conditional(
        self, Block y, Py_ssize_t target, OutBlock weights, OutBlock means, OutBlock scales,
    ):
        """Write the (K, n) mixtures of column `target` given the others. y[target] is ignored."""
        cdef const Components* components = &self.components
        cdef TermWorkspace workspace
        allocate_term_workspace(components, &workspace)
        cdef double max_terms[TILE]
        cdef double sums[TILE]
        cdef const double* variances
        cdef Doubles terms, conditional_means
        cdef Py_ssize_t d = components.d, n_components = components.n_components
        cdef Py_ssize_t width = get_vector_width(), start, n, group, offset, k, t
        with nogil:
            for start from 0 <= start < y.shape[1] by TILE:
                n = min(<Py_ssize_t>TILE, y.shape[1] - start)
                for t in range(n):
                    load_point(components, &y[0, start + t], y.strides[0] // 8, target, &workspace)
                    for group in range(components.n_groups):
                        terms = compute_group_log_terms(
                            components, &workspace.pattern, group, workspace.point,
                            workspace.residuals, &conditional_means)
                        offset = group * width
                        variances = (
                            get_component_lane(components, workspace.pattern.groups, offset)
                            + (1 + (workspace.pattern.n_missing - 1) * (1 + d)) * width)
                        for k in range(min(width, n_components - offset)):
                            workspace.terms[(offset + k) * PITCH + t] = (<double*>&terms)[k]
                            means[offset + k, start + t] = (<double*>&conditional_means)[k]
                            scales[offset + k, start + t] = variances[k]
                for k in range(n_components):
                    for t in range(n):
                        scales[k, start + t] = sqrt(scales[k, start + t])
                exponentiate_columns(workspace.terms, PITCH, n_components, n, max_terms, sums)
                write_normalized_terms(workspace.terms, n, sums, weights, start)
        free_buffer(workspace.terms)


cdef inline noinline_void write_normalized_terms(
    const double* terms, Py_ssize_t n, double* sums, OutBlock out, Py_ssize_t start,
) noexcept nogil:
    """Write terms / sums to the n columns of `out` from `start`. `sums` is overwritten."""
    cdef Py_ssize_t k, t
    for t in range(n):
        sums[t] = 1.0 / maximum(sums[t], 1.0)
    for k in range(out.shape[0]):
        for t in range(n):
            out[k, start + t] = terms[k * PITCH + t] * sums[t]


def sample_mixture(
    const double[::1] weights, const double[:, ::1] means,
    const double[:, :, ::1] cholesky_factors, uint64_t key, uint64_t first_row, double[:, ::1] y,
    Py_ssize_t[::1] components,
):
    """Write (d, n) random points and their components, which depend on `key` and the row index."""
    cdef Py_ssize_t d = y.shape[0], start, n, k, a, b, t
    cdef double* noise = <double*>allocate_buffer(8 * d * PITCH)
    cdef double uniforms[TILE]
    cdef double component_indices[TILE]
    cdef uint64_t first_key, second_key, row
    cdef const double* factor
    cdef double cumulative_weight, value
    with nogil:
        for start from 0 <= start < y.shape[1] by TILE:
            n = min(<Py_ssize_t>TILE, y.shape[1] - start)
            row, first_key = first_row + start, hash_counter(key, 0)
            for t in range(n):
                uniforms[t], component_indices[t] = draw_uniform(first_key, row + t), 0.0
            cumulative_weight = 0.0
            for k in range(weights.shape[0] - 1):
                cumulative_weight += weights[k]
                for t in range(n):
                    component_indices[t] += 1.0 if cumulative_weight <= uniforms[t] else 0.0
            for a in range(d):
                first_key, second_key = hash_counter(key, 2 * a + 1), hash_counter(key, 2 * a + 2)
                for t in range(n):
                    noise[a * PITCH + t] = box_muller_transform(
                        draw_uniform(first_key, row + t), draw_uniform(second_key, row + t))
            for t in range(n):
                k = components[start + t] = <Py_ssize_t>component_indices[t]
                factor = &cholesky_factors[k, 0, 0]
                for a in range(d):
                    value = means[k, a]
                    for b in range(a + 1):
                        value += factor[a * d + b] * noise[b * PITCH + t]
                    y[a, start + t] = value
    free_buffer(noise)


cdef inline double clip_latent_value(double value) noexcept nogil:
    return minimum(MAX_ABS_LATENT_VALUE, maximum(-MAX_ABS_LATENT_VALUE, value))


def standardize(
    const double[:, :] x, const double[::1] locations, const double[::1] scales, double[:, ::1] y,
    double[:, ::1] offsets,
):
    """Write the (d, n) latent points y = (x - locations) / scales, clipped to +-1e100.

    Unless `offsets` is None, add to it the log density of y minus that of x. It has d rows, or one
    for their sum.
    """
    cdef Py_ssize_t n_offsets = 0 if offsets is None else offsets.shape[0], j, i
    cdef double* sums
    cdef double location, scale, log_scale, value, clipped
    with nogil:
        for j in range(y.shape[0]):
            location, scale, log_scale = locations[j], scales[j], log(scales[j])
            for i in range(y.shape[1]):
                y[j, i] = x[j, i]
            for i in range(y.shape[1]):
                y[j, i] = (y[j, i] - location) / scale
            if n_offsets:
                sums = &offsets[min(j, n_offsets - 1), 0]
                for i in range(y.shape[1]):
                    value = y[j, i]
                    clipped = clip_latent_value(value)
                    value = log_scale + 0.5 * (value - clipped) * (value + clipped)
                    sums[i] += value if clipped == clipped else 0.0
            for i in range(y.shape[1]):
                y[j, i] = clip_latent_value(y[j, i])


def unstandardize(
    const double[:, ::1] y, const double[::1] locations, const double[::1] scales, double[:, :] x,
):
    """Write x = locations + scales * y, the inverse of `standardize`."""
    cdef Py_ssize_t j, i
    with nogil:
        for j in range(y.shape[0]):
            for i in range(y.shape[1]):
                x[j, i] = locations[j] + scales[j] * y[j, i]
