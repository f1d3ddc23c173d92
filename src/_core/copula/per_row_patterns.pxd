"""The gradient of a Gaussian mixture's log-likelihood, when few rows share a missing pattern.

Sums are accumulated in each component's whitened coordinates, which all patterns have in common.
"""

from copula.components cimport (
    Components, MissingPattern, compute_group_log_terms, get_component_lane, get_vector_width,
    orthogonalize_pattern)
from copula.constants cimport MIN_LOG_RESPONSIBILITY
from libc.string cimport memset
from simd.matrices cimport multiply_matrices
from simd.memory cimport allocate_buffer
from simd.products cimport Doubles
from simd.vecmath cimport exp_negative, log_unchecked, maximum


cdef struct PerRowWorkspace:
    Components components
    MissingPattern pattern
    # In the layout of `components.groups`: the sums of r, r e and r e e^T, for responsibilities r
    # and whitened residuals e. The direction of a missing column counts as a unit residual.
    Doubles* sums
    Doubles* responsibilities  # of the current point, times its sample weight
    Doubles* run_counts  # the sums of `responsibilities` over the current run
    Doubles* residuals
    Doubles* point_gradient
    double* point


cdef inline int allocate_per_row_buffers(PerRowWorkspace* workspace) except -1 nogil:
    """Allocate for `workspace.components`, which must be set. The caller frees `sums`."""
    cdef Py_ssize_t d = workspace.components.d, n_groups = workspace.components.n_groups
    cdef Py_ssize_t n_vectors = n_groups * workspace.components.group_stride
    workspace.sums = <Doubles*>allocate_buffer(
        (2 * n_vectors + (2 + d) * n_groups + d) * sizeof(Doubles)
        + d * (sizeof(double) + sizeof(Py_ssize_t)))
    workspace.pattern.groups = workspace.sums + n_vectors
    workspace.responsibilities = workspace.pattern.groups + n_vectors
    workspace.run_counts = workspace.responsibilities + n_groups
    workspace.residuals = workspace.run_counts + n_groups
    workspace.point_gradient = workspace.residuals + n_groups * d
    workspace.point = <double*>(workspace.point_gradient + d)
    workspace.pattern.columns = <Py_ssize_t*>(workspace.point + d)
    memset(workspace.sums, 0, n_vectors * sizeof(Doubles))
    return 0


cdef inline void add_outer_product(
    Doubles factor, const Doubles* vector, Py_ssize_t d, Doubles* lower_triangle,
) noexcept nogil:
    cdef Doubles scaled
    cdef Py_ssize_t a, b
    for a in range(d):
        scaled = factor * vector[a]
        for b in range(a + 1):
            lower_triangle[a * d + b] += scaled * vector[b]


cdef inline double compute_point_responsibilities(
    PerRowWorkspace* workspace, double sample_weight,
) noexcept nogil:
    """Set the point's responsibilities times `sample_weight`, and return its log density."""
    cdef double* terms = <double*>workspace.responsibilities
    cdef double max_term = -1.7e308, term_sum = 0.0, log_ratio
    cdef Doubles unused
    cdef Py_ssize_t n_groups = workspace.components.n_groups, group, k
    for group in range(n_groups):
        workspace.responsibilities[group] = compute_group_log_terms(
            &workspace.components, &workspace.pattern, group, workspace.point,
            workspace.residuals + group * workspace.components.d, &unused)
    for k in range(workspace.components.n_components):
        max_term = maximum(terms[k], max_term)
    for k in range(n_groups * get_vector_width()):
        log_ratio = terms[k] - max_term
        terms[k] = exp_negative(log_ratio if log_ratio > MIN_LOG_RESPONSIBILITY else -1e3)
    for k in range(workspace.components.n_components):
        term_sum += terms[k]
    for group in range(n_groups):
        workspace.responsibilities[group] = (
            workspace.responsibilities[group] * (sample_weight / term_sum))
    return max_term + log_unchecked(term_sum)


cdef inline void accumulate_point(
    PerRowWorkspace* workspace, Py_ssize_t group, bint needs_point_gradient,
) noexcept nogil:
    cdef Py_ssize_t d = workspace.components.d, a, b
    cdef Py_ssize_t offset = group * workspace.components.group_stride
    cdef const Doubles* whitener = workspace.components.groups + offset + 1 + d
    cdef const Doubles* residuals = workspace.residuals + group * d
    cdef Doubles* sums = workspace.sums + offset
    cdef Doubles responsibility = workspace.responsibilities[group], value
    workspace.run_counts[group] += responsibility
    for a in range(d):
        sums[1 + a] += responsibility * residuals[a]
    add_outer_product(responsibility, residuals, d, sums + 1 + d)
    if needs_point_gradient:
        for a in range(d):
            value = whitener[a * d + a] * residuals[a]
            for b in range(a + 1, d):
                value += whitener[b * d + a] * residuals[b]
            workspace.point_gradient[a] -= responsibility * value


cdef inline double accumulate_run(
    PerRowWorkspace* workspace, const double[:, ::1] y, const double* sample_weight,
    Py_ssize_t start, Py_ssize_t stop, double* y_gradient,
) noexcept nogil:
    """Accumulate points that share one missing pattern, and return their log-likelihood.

    `y_gradient` has the layout of `y`, or is NULL.
    """
    cdef Py_ssize_t d = workspace.components.d, n_groups = workspace.components.n_groups
    cdef Py_ssize_t group_stride = workspace.components.group_stride, row, group, a, k
    cdef MissingPattern* pattern = &workspace.pattern
    cdef const Doubles* basis
    cdef double log_likelihood = 0.0, value
    pattern.n_missing = 0
    for a in range(d):
        if y[a, start] != y[a, start]:
            pattern.columns[pattern.n_missing] = a
            pattern.n_missing += 1
    orthogonalize_pattern(&workspace.components, pattern)
    memset(workspace.run_counts, 0, n_groups * sizeof(Doubles))
    for row in range(start, stop):
        for a in range(d):
            workspace.point[a] = y[a, row]
        log_likelihood += (
            sample_weight[row] * compute_point_responsibilities(workspace, sample_weight[row]))
        memset(workspace.point_gradient, 0, d * sizeof(Doubles))
        for group in range(n_groups):
            accumulate_point(workspace, group, y_gradient != NULL)
        if y_gradient:
            for a in range(d):
                value = 0.0
                for k in range(get_vector_width()):
                    value += (<double*>(workspace.point_gradient + a))[k]
                y_gradient[a * y.shape[1] + row] = value
    for group in range(n_groups):
        workspace.sums[group * group_stride] += workspace.run_counts[group]
        for a in range(pattern.n_missing):
            basis = pattern.groups + group * group_stride + 1 + a * (1 + d)
            add_outer_product(workspace.run_counts[group] * basis[0], basis + 1, d,
                              workspace.sums + group * group_stride + 1 + d)
    return log_likelihood


cdef inline void add_whitened_sums(
    const PerRowWorkspace* workspace, double* whitener, double* scatter, double* product,
    double[:, :, ::1] gradient,
) noexcept nogil:
    """Transform the sums back from whitened coordinates, and add them to `gradient`.

    `whitener`, `scatter` and `product` are (d, d) scratch matrices.
    """
    cdef const Components* components = &workspace.components
    cdef Py_ssize_t d = components.d, width = get_vector_width(), k, a, b
    cdef const double* parameters
    cdef const double* sums
    for k in range(components.n_components):
        parameters = get_component_lane(components, components.groups, k)
        sums = get_component_lane(components, workspace.sums, k)
        gradient[k, d, d] += sums[0]
        for a in range(d):
            for b in range(d):
                whitener[a * d + b] = parameters[(1 + d + a * d + b) * width]
                scatter[a * d + b] = sums[(1 + d + max(a, b) * d + min(a, b)) * width]
                gradient[k, d, b] += whitener[a * d + b] * sums[(1 + a) * width]
            scatter[a * d + a] -= sums[0]
        multiply_matrices(scatter, False, whitener, d, product)
        multiply_matrices(whitener, True, product, d, scatter)
        for a in range(d):
            for b in range(d):
                gradient[k, a, b] += 0.25 * (scatter[a * d + b] + scatter[b * d + a])
