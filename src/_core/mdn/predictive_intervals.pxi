# Targets that are intervals, on one tile of rows. Each interval is a value and two offsets from it.

from libc.math cimport INFINITY, M_PI, M_SQRT2, sqrt
from simd.normal_interval cimport compute_log_tail_or_density, integrate_normal
from simd.tiles cimport PITCH, TILE
from simd.vecmath cimport log, maximum, minimum

cdef enum:
    # A fixed kernel is integrated once over each distinct interval, if there are at most this many.
    MAX_DISTINCT_INTERVALS = 16


cdef struct Intervals:
    # Whether any value is an interval. If not, the other fields are undefined.
    bint exist
    # Whether every value is a point or a tail. `sides` is 0, or 1 above the value and -1 below.
    bint are_tails
    double sides[TILE]
    double low_offsets[TILE]
    double high_offsets[TILE]
    # The first sample of each distinct interval, and each sample's index among them (-1 for a
    # point). A count above the maximum means that there are more.
    Py_ssize_t n_distinct
    Py_ssize_t first_samples[MAX_DISTINCT_INTERVALS]
    double distinct_indices[TILE]


cdef void load_intervals(
    Intervals* intervals, double location, double scale, Py_ssize_t n, double* values,
    const double* highs, double* log_jacobians,
) noexcept nogil:
    """Describe the intervals from `values` to `highs`, and replace `values` by a point of each.

    That is the midpoint, or the finite end. A probability has no Jacobian, so it is removed.
    """
    cdef double low, high, value, log_scale = log(scale), bound = 1e100
    cdef Py_ssize_t t, index
    cdef int has_two_ends = 0
    intervals.n_distinct = 0
    for t in range(n):
        intervals.distinct_indices[t] = -1.0
        if values[t] == highs[t] or intervals.n_distinct > MAX_DISTINCT_INTERVALS:
            continue
        index = 0
        while index < intervals.n_distinct and (
            values[intervals.first_samples[index]] != values[t]
            or highs[intervals.first_samples[index]] != highs[t]
        ):
            index += 1
        if index == intervals.n_distinct:
            intervals.n_distinct += 1
            if index < MAX_DISTINCT_INTERVALS:
                intervals.first_samples[index] = t
        intervals.distinct_indices[t] = index
    for t in range(n):
        low, high = values[t], highs[t]
        value = low if high == INFINITY else low + 0.5 * (high - low)
        value = value if low > -INFINITY else high if high < INFINITY else location
        values[t] = value
        intervals.low_offsets[t] = maximum((low - value) / scale, -bound)
        intervals.high_offsets[t] = minimum((high - value) / scale, bound)
        intervals.sides[t] = (1.0 if high == INFINITY else 0.0) - (1.0 if low == -INFINITY else 0.0)
        has_two_ends |= (low < high) & (intervals.sides[t] == 0.0)
        log_jacobians[t] += log_scale if low < high else 0.0
    intervals.are_tails = not has_two_ends


cdef void add_log_interval_probabilities(
    const Intervals* intervals, const double* residuals, const double* variances, Py_ssize_t n,
    double* out,
) noexcept nogil:
    """Add the log likelihood of one Gaussian per sample. `residuals` are values less its means."""
    cdef Py_ssize_t t
    if intervals.are_tails:
        for t in range(n):
            out[t] += compute_log_tail_or_density(
                residuals[t], intervals.sides[t], 1.0 / sqrt(variances[t]))
    else:
        for t in range(n):
            out[t] += integrate_normal(residuals[t], intervals.low_offsets[t],
                                       intervals.high_offsets[t],
                                       1.0 / sqrt(variances[t])).log_probability


cdef void add_log_kernel_intervals(
    const Intervals* intervals, const double* values, double a, double b, double log_normalizer,
    Py_ssize_t n, const double* base, double* out,
) noexcept nogil:
    """As `add_log_kernel`, for one linear target, with the `a` and `b` of its `FixedKernel`."""
    cdef double residuals[TILE]
    cdef double low_offsets[TILE]
    cdef double high_offsets[TILE]
    cdef double log_probabilities[TILE]
    cdef double terms[TILE]
    cdef double mean = -b / a, inverse_scale = M_SQRT2 * a, z, label, log_probability
    # `log_normalizer` includes this target's, which a probability does not have.
    cdef double log_peak = log(a / sqrt(M_PI))
    cdef bint is_tabulated = intervals.n_distinct <= MAX_DISTINCT_INTERVALS
    # Whole vectors, since a scalar remainder would take as long.
    cdef Py_ssize_t count = (intervals.n_distinct + 7) // 8 * 8 if is_tabulated else n, index, t
    for index in range(count):
        t = intervals.first_samples[min(index, intervals.n_distinct - 1)] if is_tabulated else index
        residuals[index] = values[t] - mean
        low_offsets[index] = intervals.low_offsets[t]
        high_offsets[index] = intervals.high_offsets[t]
    for index in range(count):
        log_probabilities[index] = integrate_normal(
            residuals[index], low_offsets[index], high_offsets[index], inverse_scale,
        ).log_probability - log_peak
    if is_tabulated:
        for t in range(n):
            z = a * values[t] + b
            terms[t] = -z * z
        for index in range(intervals.n_distinct):
            label, log_probability = index, log_probabilities[index]
            for t in range(n):
                terms[t] = log_probability if intervals.distinct_indices[t] == label else terms[t]
    cdef const double* result = &terms[0] if is_tabulated else &log_probabilities[0]
    for t in range(n):
        out[t] = (base[t] + log_normalizer) + result[t]
