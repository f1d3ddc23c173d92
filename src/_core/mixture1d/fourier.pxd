"""Circular mixtures as Fourier series, whose cost per point is independent of n_kernels.

The series has an absolute error of 1e-15 in probability. Small tails, and rows with a kernel that
needs more than MAX_FOURIER_TERMS terms, fall back on the quadrature of `circular_family`.
"""

from libc.math cimport M_PI, fabs

from mixture1d.circular_family cimport compute_circular_tail, compute_concentration
from mixture1d.lanes cimport LANES, Derivatives, Kernel, Lanes, Tile, fill_lanes
from mixture1d.loading cimport (
    MixtureView,
    has_shared_kernels,
    is_single_mixture,
    load_tile,
    make_tile,
)
from simd.inlining cimport noinline_void
from simd.memory cimport allocate_buffer
from simd.vecmath cimport cos_turns, maximum, minimum, round_to_integer, sin_turns

cdef enum:
    # Sufficient for scales down to period / 390.
    MAX_FOURIER_TERMS = 520
    # The number of terms whose sums `combine_kernel_terms` keeps in registers.
    TERM_GROUP_SIZE = 4
    # This limit keeps `FourierSeries.kernel_terms` under 17 MB.
    MAX_TABULATED_KERNELS = 2000

cdef extern from *:
    # Below this tail probability, the series has a relative error above 1e-12.
    const double MIN_SERIES_TAIL "1e-3"


cdef struct FourierTerm:
    Lanes cosine
    Lanes sine


cdef struct FourierSeries:
    # terms[j - 1] holds E cos(j Y) and E sin(j Y), with Y in radians.
    FourierTerm[MAX_FOURIER_TERMS] terms
    Lanes[MAX_FOURIER_TERMS + 2] bessel
    # Positive in each lane that has a kernel too narrow for the series.
    Lanes needs_quadrature
    Py_ssize_t n_terms
    # The terms of each kernel if the rows share their kernels, else NULL.
    # The shape is (n_groups, n_kernels, TERM_GROUP_SIZE, 2), with the cosine first.
    double* kernel_terms


cdef inline int allocate_series_tile(
    Tile* tile, const MixtureView* mixture, double period,
) except -1 nogil:
    """Allocate a tile for `load_series_tile`. The caller must call `free_buffer(tile.kernels)`."""
    cdef Py_ssize_t n_kernels = mixture.means.shape[1], size = n_kernels * sizeof(Kernel)
    cdef bint is_tabulated = has_shared_kernels(mixture) and n_kernels <= MAX_TABULATED_KERNELS
    cdef FourierSeries* series
    if period:
        size += sizeof(FourierSeries)
        size += is_tabulated * n_kernels * 2 * MAX_FOURIER_TERMS * sizeof(double)
    tile[0] = make_tile(<Kernel*>allocate_buffer(size), n_kernels, period)
    if period:
        series = <FourierSeries*>(tile.kernels + n_kernels)
        series.kernel_terms = <double*>(series + 1) if is_tabulated else NULL
        tile.series, tile.compute_tail = series, compute_series_tail
    return 0


cdef inline double count_required_terms(double inverse_scale, double period) noexcept nogil:
    """Return the order j beyond which the Bessel ratio I_j / I_0 is below 1e-15."""
    return round_to_integer(minimum(8.3 * inverse_scale * period * (0.5 / M_PI), 1e6) + 7.0)


cdef inline void pad_series(FourierSeries* series, Py_ssize_t n_terms) noexcept nogil:
    """Append zero terms until the series has at least `n_terms` terms."""
    while series.n_terms < n_terms:
        fill_lanes(series.terms[series.n_terms].cosine, 0.0)
        fill_lanes(series.terms[series.n_terms].sine, 0.0)
        series.n_terms += 1


cdef inline noinline_void add_kernel_terms(
    FourierSeries* series, const Kernel* kernel, const double* weight, double period,
) noexcept nogil:
    """Add weight * I_j / I_0 * exp(i j mean) to term j, using Miller's backward recurrence."""
    cdef Lanes term_count, recurrence_factor, current, previous, real, imaginary, cosine, sine
    cdef FourierTerm* term
    cdef double max_term_count = 0.0, value
    cdef Py_ssize_t n_terms, i, j, t
    for t in range(LANES):
        value = count_required_terms(kernel.inverse_scale[t], period)
        term_count[t] = value if value <= MAX_FOURIER_TERMS else 0.0
        recurrence_factor[t] = 2.0 / maximum(
            compute_concentration(kernel.inverse_scale[t], period), 1e-20)
        current[t] = previous[t] = 0.0
        cosine[t], sine[t] = cos_turns(kernel.mean[t] / period), sin_turns(kernel.mean[t] / period)
    for t in range(LANES):
        max_term_count = maximum(term_count[t], max_term_count)
    n_terms = <Py_ssize_t>max_term_count
    for i in range(n_terms + 1):
        j = n_terms - i
        for t in range(LANES):
            value = (
                ((j + 1) * recurrence_factor[t]) * current[t]
                + (1.0 if term_count[t] == j else previous[t]))
            previous[t], current[t], series.bessel[j][t] = current[t], value, value
    pad_series(series, n_terms)
    for t in range(LANES):
        real[t], imaginary[t] = 1.0 / current[t], 0.0
    for j in range(n_terms):
        term = &series.terms[j]
        for t in range(LANES):
            value = real[t] * cosine[t] - imaginary[t] * sine[t]
            imaginary[t], real[t] = real[t] * sine[t] + imaginary[t] * cosine[t], value
            term.cosine[t] += weight[t] * (series.bessel[j + 1][t] * real[t])
            term.sine[t] += weight[t] * (series.bessel[j + 1][t] * imaginary[t])


cdef inline void tabulate_kernel_terms(FourierSeries* series, Tile* tile) noexcept nogil:
    """Fill `series.kernel_terms` from a tile whose lanes share their kernels."""
    cdef Py_ssize_t n_kernels = tile.n_kernels, n_groups, group, k, j
    cdef double* entry
    cdef double max_term_count = 0.0, term_count
    cdef Lanes unit_weight
    fill_lanes(unit_weight, 1.0)
    for k in range(n_kernels):
        term_count = count_required_terms(tile.kernels[k].inverse_scale[0], tile.period)
        if term_count <= MAX_FOURIER_TERMS:
            max_term_count = maximum(term_count, max_term_count)
    n_groups = (<Py_ssize_t>max_term_count + TERM_GROUP_SIZE - 1) // TERM_GROUP_SIZE
    for k in range(n_kernels):
        series.n_terms = 0
        pad_series(series, n_groups * TERM_GROUP_SIZE)
        add_kernel_terms(series, &tile.kernels[k], unit_weight, tile.period)
        for j in range(series.n_terms):
            group = j // TERM_GROUP_SIZE * n_kernels + k
            entry = series.kernel_terms + 2 * (group * TERM_GROUP_SIZE + j % TERM_GROUP_SIZE)
            entry[0], entry[1] = series.terms[j].cosine[0], series.terms[j].sine[0]


cdef inline void combine_kernel_terms(FourierSeries* series, Tile* tile) noexcept nogil:
    """Set the series to the weighted sum of `kernel_terms`, loading each weight once per group."""
    cdef const double* entry = series.kernel_terms
    cdef const double* weight
    cdef Lanes[2 * TERM_GROUP_SIZE] sums
    cdef Py_ssize_t start, k, j, t
    for start from 0 <= start < series.n_terms by TERM_GROUP_SIZE:
        for j in range(2 * TERM_GROUP_SIZE):
            fill_lanes(sums[j], 0.0)
        for k in range(tile.n_kernels):
            weight = &tile.kernels[k].weight[0]
            for t in range(LANES):
                for j in range(2 * TERM_GROUP_SIZE):
                    sums[j][t] += weight[t] * entry[j]
            entry += 2 * TERM_GROUP_SIZE
        for j in range(TERM_GROUP_SIZE):
            for t in range(LANES):
                series.terms[start + j].cosine[t] = sums[2 * j][t]
                series.terms[start + j].sine[t] = sums[2 * j + 1][t]


cdef inline noinline_void load_series_tile(
    Tile* tile, const MixtureView* mixture, Py_ssize_t start,
) noexcept nogil:
    """Call `load_tile`, and compute the Fourier series if the tile has one."""
    cdef FourierSeries* series = <FourierSeries*>tile.series
    cdef Lanes needs_quadrature
    cdef Kernel* kernel
    cdef double excess
    cdef Py_ssize_t k, t
    load_tile(tile, mixture, start)
    if series == NULL or (start and is_single_mixture(mixture)):
        return
    fill_lanes(needs_quadrature, 0.0)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            excess = count_required_terms(kernel.inverse_scale[t], tile.period) - MAX_FOURIER_TERMS
            needs_quadrature[t] = maximum(minimum(excess, kernel.weight[t]), needs_quadrature[t])
    series.needs_quadrature = needs_quadrature
    if series.kernel_terms != NULL:
        if start == 0:
            tabulate_kernel_terms(series, tile)
        combine_kernel_terms(series, tile)
    else:
        series.n_terms = 0
        for k in range(tile.n_kernels):
            add_kernel_terms(series, &tile.kernels[k], tile.kernels[k].weight, tile.period)


cdef inline Derivatives compute_series_cdf(
    FourierSeries* series, const double* y, double period,
) noexcept nogil:
    """Return the distribution function at y, with the density and the density's derivative."""
    cdef Derivatives cdf
    cdef Lanes cosine, sine, real, imaginary, mass, density, derivative
    cdef FourierTerm* term
    cdef double frequency = 2.0 * M_PI / period, value, order, inverse_order, even, odd
    cdef Py_ssize_t j, t
    for t in range(LANES):
        real[t] = cosine[t] = cos_turns(y[t] / period)
        imaginary[t] = sine[t] = sin_turns(y[t] / period)
        mass[t] = density[t] = derivative[t] = 0.0
    for j in range(series.n_terms):
        term, order = &series.terms[j], j + 1
        inverse_order = 1.0 / order
        for t in range(LANES):
            even, odd = term.cosine[t], term.sine[t]
            value = even * imaginary[t] - odd * real[t]
            mass[t] += inverse_order * (value + odd)
            density[t] += even * real[t] + odd * imaginary[t]
            derivative[t] -= order * value
            value = real[t] * cosine[t] - imaginary[t] * sine[t]
            imaginary[t], real[t] = real[t] * sine[t] + imaginary[t] * cosine[t], value
    for t in range(LANES):
        cdf.value[t] = y[t] / period + mass[t] * (1.0 / M_PI)
        cdf.first[t] = (0.5 + density[t]) * frequency * (1.0 / M_PI)
        cdf.second[t] = derivative[t] * frequency * frequency * (1.0 / M_PI)
    return cdf


cdef inline Derivatives compute_series_tail(
    Tile* tile, const double* y, const double* side, const double* shift, const double* target,
) noexcept nogil:
    """Implement `Tile.compute_tail`, using quadrature only where the series is inaccurate."""
    cdef FourierSeries* series = <FourierSeries*>tile.series
    cdef Derivatives tail = compute_series_cdf(series, y, tile.period), exact
    cdef Lanes needs_refinement, target_distance
    cdef int any_needs_refinement = 0
    cdef Py_ssize_t t
    for t in range(LANES):
        tail.value[t] = maximum(tail.value[t] if side[t] > 0.0 else 1.0 - tail.value[t], 0.0)
        tail.second[t] *= side[t]
        target_distance[t] = 0.0
    if target:
        for t in range(LANES):
            target_distance[t] = fabs(tail.value[t] - target[t]) - 1e-6 * target[t]
    for t in range(LANES):
        needs_refinement[t] = minimum(MIN_SERIES_TAIL - tail.value[t], 1e-14 - target_distance[t])
        needs_refinement[t] = maximum(needs_refinement[t], series.needs_quadrature[t] + shift[t])
        any_needs_refinement |= needs_refinement[t] > 0.0
    if any_needs_refinement:
        exact = compute_circular_tail(tile, y, side, shift, target)
        for t in range(LANES):
            if needs_refinement[t] > 0.0:
                tail.value[t], tail.first[t] = exact.value[t], exact.first[t]
                tail.second[t] = exact.second[t]
    return tail
