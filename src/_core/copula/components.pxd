"""Gaussian log densities of one point with missing values, vectorized over the components.

Let W be the inverse Cholesky factor of a covariance. The squared Mahalanobis distance over the
observed columns is the minimum of |W (y - mean)|**2 over the missing values. It is computed by
projecting out the missing columns of W, so a pattern of q missing values costs q**2 d operations,
where a new factorization would cost d**3.
"""

from copula.constants cimport LOG_SQRT_TWO_PI
from libc.math cimport INFINITY
from libc.string cimport memset
from simd.inlining cimport noinline_void
from simd.matrices cimport invert_cholesky_factor
from simd.memory cimport allocate_buffer
from simd.products cimport Doubles
from simd.vecmath cimport log, log_unchecked


cdef struct Components:
    Py_ssize_t n_components, n_groups, d
    # The number of vectors in one group.
    Py_ssize_t group_stride
    # A group holds one component in each lane: the log of weight times maximum density, the d
    # means, and W as d rows of d. Padding lanes have a weight of 0.
    Doubles* groups


cdef struct MissingPattern:
    Py_ssize_t n_missing
    Py_ssize_t* columns
    # For each group, `group_stride` vectors: the log of weight times maximum density without these
    # columns. Then, for each missing column, its variance given the observed and the later missing
    # columns, followed by its orthogonalized column of W.
    Doubles* groups


cdef inline Py_ssize_t get_vector_width() noexcept nogil:
    return sizeof(Doubles) // sizeof(double)


cdef inline double* get_component_lane(
    const Components* components, const Doubles* groups, Py_ssize_t k,
) noexcept nogil:
    """Return a pointer to component k's first value. Its values lie one vector width apart."""
    cdef Py_ssize_t width = get_vector_width()
    return <double*>(groups + k // width * components.group_stride) + k % width


cdef inline int allocate_components(
    Components* components, Py_ssize_t n_components, Py_ssize_t d, const double* weights,
    const double* means, const double* covariances,
) except -1 nogil:
    """Initialize from row-major (K,), (K, d) and (K, d, d) arrays. The caller frees `groups`."""
    cdef Py_ssize_t width = get_vector_width(), k, a
    components.n_components, components.d = n_components, d
    components.n_groups = (n_components + width - 1) // width
    components.group_stride = 1 + d + d * d
    cdef Py_ssize_t n_vectors = components.n_groups * components.group_stride
    components.groups = <Doubles*>allocate_buffer(
        n_vectors * sizeof(Doubles) + d * d * sizeof(double))
    cdef double* whitener = <double*>(components.groups + n_vectors)
    cdef double* lane
    for k in range(components.n_groups * width):
        lane = get_component_lane(components, components.groups, k)
        lane[0] = -INFINITY
        if k < n_components:
            lane[0] = (
                log(weights[k]) + invert_cholesky_factor(covariances + k * d * d, d, whitener)
                - LOG_SQRT_TWO_PI * d)
        for a in range(d):
            lane[(1 + a) * width] = means[min(k, n_components - 1) * d + a]
        for a in range(d * d):
            lane[(1 + d + a) * width] = whitener[a]
    return 0


cdef inline Doubles project_out_columns(
    const Doubles* basis, Py_ssize_t n_columns, Py_ssize_t d, Doubles* vector,
) noexcept nogil:
    """Project the first `n_columns` > 0 out of `vector`. Return the coefficient of the last."""
    cdef Doubles coefficient = vector[0]
    cdef Py_ssize_t a, _i
    for _i in range(n_columns):
        coefficient = basis[1] * vector[0]
        for a in range(1, d):
            coefficient += basis[1 + a] * vector[a]
        coefficient *= basis[0]
        for a in range(d):
            vector[a] -= coefficient * basis[1 + a]
        basis += 1 + d
    return coefficient


cdef inline noinline_void orthogonalize_pattern(
    const Components* components, MissingPattern* pattern,
) noexcept nogil:
    """Compute `pattern.groups` from `pattern.columns`, by Gram-Schmidt orthogonalization."""
    cdef Py_ssize_t d = components.d, group, i, a, k
    cdef const Doubles* parameters
    cdef Doubles* reduced
    cdef Doubles* basis
    cdef Doubles squared_norm, log_squared_norm
    for group in range(components.n_groups):
        parameters = components.groups + group * components.group_stride
        reduced = pattern.groups + group * components.group_stride
        reduced[0] = parameters[0]
        for i in range(pattern.n_missing):
            basis = reduced + 1 + i * (1 + d)
            for a in range(d):
                basis[1 + a] = parameters[1 + d + a * d + pattern.columns[i]]
            if i:
                project_out_columns(reduced + 1, i, d, basis + 1)
            squared_norm = basis[1] * basis[1]
            for a in range(1, d):
                squared_norm += basis[1 + a] * basis[1 + a]
            for k in range(get_vector_width()):
                (<double*>basis)[k] = 1.0 / (<double*>&squared_norm)[k]
                (<double*>&log_squared_norm)[k] = log_unchecked((<double*>&squared_norm)[k])
            reduced[0] += LOG_SQRT_TWO_PI - 0.5 * log_squared_norm


cdef inline Doubles compute_group_log_terms(
    const Components* components, const MissingPattern* pattern, Py_ssize_t group,
    const double* point, Doubles* residuals, Doubles* conditional_mean,
) noexcept nogil:
    """Return the logs of weight times density for a group. `point` is NaN in the missing columns.

    Write the d whitened `residuals`, and the `conditional_mean` of the last missing column, if any.
    """
    cdef Py_ssize_t d = components.d, n_missing = pattern.n_missing, a, b
    cdef const Doubles* parameters = components.groups + group * components.group_stride
    cdef const Doubles* reduced = pattern.groups + group * components.group_stride
    cdef Doubles value, squared_distance
    for a in range(d):
        residuals[a] = point[a] - parameters[1 + a]
    for a in range(n_missing):
        memset(residuals + pattern.columns[a], 0, sizeof(Doubles))
    for a in range(d - 1, -1, -1):
        value = parameters[1 + d + a * d] * residuals[0]
        for b in range(1, a + 1):
            value += parameters[1 + d + a * d + b] * residuals[b]
        residuals[a] = value
    conditional_mean[0] = parameters[1 + (pattern.columns[n_missing - 1] if n_missing else 0)]
    if n_missing:
        conditional_mean[0] -= project_out_columns(reduced + 1, n_missing, d, residuals)
    squared_distance = residuals[0] * residuals[0]
    for a in range(1, d):
        squared_distance += residuals[a] * residuals[a]
    return reduced[0] - 0.5 * squared_distance
