"""The log terms, log(weight times density), of a Gaussian mixture at (d, n) points.

NaN marks a missing value. The points must be contiguous along their second axis.
"""

from copula.components cimport (
    Components, MissingPattern, compute_group_log_terms, get_component_lane, get_vector_width,
    orthogonalize_pattern)
from simd.inlining cimport noinline_void
from simd.matrix_view cimport MatrixView, get_element_pointer
from simd.memory cimport allocate_buffer, free_buffer
from simd.products cimport Doubles, get_panel_height, multiply_tile
from simd.tiles cimport PITCH, TILE, exponentiate_columns
from simd.vecmath cimport log

cdef enum:
    # The largest result of `get_panel_height`.
    MAX_WHITENED_ROWS = 6


cdef struct TermWorkspace:
    # Tiles.
    double* terms  # K rows, padded to whole vectors
    double* centered  # d rows
    double* whitened  # the rows of one panel of a matrix product
    # One point.
    Doubles* residuals
    double* point
    MissingPattern pattern


cdef inline int allocate_term_workspace(
    const Components* components, TermWorkspace* workspace,
) except -1 nogil:
    """Allocate one buffer for the whole workspace. The caller frees `terms`."""
    cdef Py_ssize_t d = components.d, n_terms = components.n_groups * get_vector_width()
    cdef Py_ssize_t n_vectors = components.n_groups * components.group_stride
    workspace.terms = <double*>allocate_buffer(
        (n_terms + d + MAX_WHITENED_ROWS) * PITCH * sizeof(double)
        + (n_vectors + d) * sizeof(Doubles) + d * (sizeof(double) + sizeof(Py_ssize_t)))
    workspace.centered = workspace.terms + n_terms * PITCH
    workspace.whitened = workspace.centered + d * PITCH
    workspace.pattern.groups = <Doubles*>(workspace.whitened + MAX_WHITENED_ROWS * PITCH)
    workspace.residuals = workspace.pattern.groups + n_vectors
    workspace.point = <double*>(workspace.residuals + d)
    workspace.pattern.columns = <Py_ssize_t*>(workspace.point + d)
    workspace.pattern.n_missing = -1
    return 0


cdef inline void load_point(
    const Components* components, const double* values, Py_ssize_t stride, Py_ssize_t target,
    TermWorkspace* workspace,
) noexcept nogil:
    """Copy one point, and update the missing pattern if it differs from the previous point's.

    Unless `target` is -1, that column is treated as the last missing one.
    """
    cdef MissingPattern* pattern = &workspace.pattern
    cdef Py_ssize_t n_missing = 0, has_changed = 0, a, is_missing
    for a in range(components.d):
        workspace.point[a] = values[a * stride]
        is_missing = (workspace.point[a] != workspace.point[a]) & (a != target)
        has_changed |= is_missing & (
            n_missing >= pattern.n_missing or pattern.columns[n_missing] != a)
        pattern.columns[n_missing] = a if is_missing else pattern.columns[n_missing]
        n_missing += is_missing
    if target >= 0:
        pattern.columns[n_missing] = target
        n_missing += 1
    if has_changed or n_missing != pattern.n_missing:
        pattern.n_missing = n_missing
        orthogonalize_pattern(components, pattern)


cdef inline void compute_complete_log_terms(
    const Components* components, MatrixView y, Py_ssize_t start, Py_ssize_t n,
    TermWorkspace* workspace,
) noexcept nogil:
    """Set a tile's log terms, vectorized over points. A point with missing values gets NaN."""
    cdef Py_ssize_t d = components.d, width = get_vector_width(), k, a, t, n_rows, row
    cdef const double* parameters
    cdef const double* values
    cdef double* terms
    cdef double mean, log_normalizer
    for k in range(components.n_components):
        parameters = get_component_lane(components, components.groups, k)
        terms = workspace.terms + k * PITCH
        for a in range(d):
            values, mean = get_element_pointer(y, a, start), parameters[(1 + a) * width]
            for t in range(n):
                workspace.centered[a * PITCH + t] = values[t] - mean
        log_normalizer, a = parameters[0], 0
        for t in range(n):
            terms[t] = log_normalizer
        while a < d:
            n_rows = get_panel_height(d - a)
            multiply_tile(n_rows, n, a + n_rows, parameters + (1 + d + a * d) * width, d * width,
                          width, workspace.centered, PITCH, workspace.whitened, PITCH)
            for row in range(n_rows):
                values = workspace.whitened + row * PITCH
                for t in range(n):
                    terms[t] -= 0.5 * values[t] * values[t]
            a += n_rows


cdef inline noinline_void compute_log_terms(
    const Components* components, MatrixView y, Py_ssize_t start, Py_ssize_t n,
    TermWorkspace* workspace, double* n_observed,
) noexcept nogil:
    """Set the log terms of the n points from `start`, and count each point's observed values."""
    cdef Py_ssize_t rows[TILE]
    cdef Py_ssize_t d = components.d, width = get_vector_width(), n_incomplete = 0, n_rows = 0
    cdef Py_ssize_t group, a, i, k, t
    cdef const double* values
    cdef Doubles terms, unused
    for t in range(n):
        n_observed[t] = 0.0
    for a in range(d):
        values = get_element_pointer(y, a, start)
        for t in range(n):
            n_observed[t] += 1.0 if values[t] == values[t] else 0.0
    for t in range(n):
        n_incomplete += n_observed[t] < d
    # If few points are complete, it is faster to process them one at a time with the others.
    cdef bint uses_tile_product = n - n_incomplete > 3 + n // 3
    if uses_tile_product:
        compute_complete_log_terms(components, y, start, n, workspace)
        if not n_incomplete:
            return
    for t in range(n):
        rows[n_rows] = t
        n_rows += (n_observed[t] < d) | (not uses_tile_product)
    for i in range(n_rows):
        load_point(components, get_element_pointer(y, 0, start + rows[i]), y.strides[0] // 8, -1,
                   workspace)
        for group in range(components.n_groups):
            terms = compute_group_log_terms(components, &workspace.pattern, group, workspace.point,
                                            workspace.residuals, &unused)
            for k in range(width):
                workspace.terms[(group * width + k) * PITCH + rows[i]] = (<double*>&terms)[k]


cdef inline int write_log_densities(
    const Components* components, MatrixView y, const double* log_margins, double* out,
) except -1 nogil:
    """Write the mixture's log densities if `log_margins` is NULL, and otherwise its copula's.

    The result is exactly 0 for a point with no observed value, or with only one under the copula.
    """
    cdef TermWorkspace workspace
    allocate_term_workspace(components, &workspace)
    cdef double n_observed[TILE]
    cdef double log_densities[TILE]
    cdef double sums[TILE]
    cdef double min_observed = 2.0 if log_margins else 1.0
    cdef Py_ssize_t start, n, t
    for start from 0 <= start < y.shape[1] by TILE:
        n = min(<Py_ssize_t>TILE, y.shape[1] - start)
        compute_log_terms(components, y, start, n, &workspace, n_observed)
        exponentiate_columns(
            workspace.terms, PITCH, components.n_components, n, log_densities, sums)
        for t in range(n):
            log_densities[t] += log(sums[t])
        if log_margins:
            for t in range(n):
                log_densities[t] -= log_margins[start + t]
        for t in range(n):
            out[start + t] = log_densities[t] if n_observed[t] >= min_observed else 0.0
    free_buffer(workspace.terms)
    return 0
