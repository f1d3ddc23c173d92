"""The circular normal kernel family. `lanes.Tile` documents the methods that it implements.

Means and points must lie within a few periods of 0. The lower tail starts at 0 and the upper tail
ends at the period, so the tail methods require points in [0, period].
"""

from libc.math cimport INFINITY, M_PI, atan2, fabs, sqrt

from mixture1d.arcs cimport ScaledMasses, integrate_arcs
from mixture1d.lanes cimport (
    LANES,
    Derivatives,
    Kernel,
    Lanes,
    Moments,
    Range,
    Tile,
    fill_lanes,
    make_zero_derivatives,
)
from simd.bessel cimport circular_variance
from simd.inlining cimport noinline_void
from simd.log_kernels cimport circular_exponent, circular_log_normalizer
from simd.vecmath cimport (
    cos_turns,
    exp_negative,
    log,
    log1p,
    maximum,
    minimum,
    round_to_integer,
    sin_turns,
    versine_turns,
    wrap_turns,
)


cdef inline double compute_concentration(double inverse_scale, double period) noexcept nogil:
    """Return the von Mises concentration, which is 1 / scale**2 with the scale in radians."""
    cdef double sqrt_concentration = inverse_scale * (period * (0.5 / M_PI))
    return sqrt_concentration * sqrt_concentration


cdef inline double compute_turn_offset(double y, double mean, double period) noexcept nogil:
    """Return (y - mean) / period, wrapped to [-1/2, 1/2].

    Wrapping before the subtraction keeps small offsets exact across the wrap-around point.
    """
    cdef double shift = period * round_to_integer((y - mean) * (1.0 / period))
    return ((y - shift) - mean if shift > 0.0 else y - (mean + shift)) * (1.0 / period)


cdef inline double wrap_angle(double y, double period) noexcept nogil:
    """Return the equivalent angle in [0, period), for y in [-period, 2 * period]."""
    y = y + period if y < 0.0 else y
    y = y - period if y >= period else y
    return 0.0 if y >= period else y


cdef inline void set_circular_max_densities(Tile* tile) noexcept nogil:
    cdef double period = tile.period, concentration
    cdef Kernel* kernel
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            concentration = compute_concentration(kernel.inverse_scale[t], period)
            kernel.max_density[t] = (
                exp_negative(circular_log_normalizer(concentration)) * (1.0 / period))


cdef inline void set_circular_exponents(Tile* tile, const double* y) noexcept nogil:
    cdef double period = tile.period
    cdef Kernel* kernel
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            kernel.term[t] = circular_exponent(
                compute_turn_offset(y[t], kernel.mean[t], period),
                compute_concentration(kernel.inverse_scale[t], period),
            )


cdef inline ScaledMasses compute_kernel_tails(
    Kernel* kernel, double period, const double* y, const double* side,
) noexcept nogil:
    """Return one kernel's tail probabilities. An upper tail is the lower tail of its reflection."""
    cdef Lanes start, length, concentration, half_mass
    cdef ScaledMasses masses
    cdef Py_ssize_t t
    for t in range(LANES):
        start[t] = side[t] * compute_turn_offset(0.0, kernel.mean[t], period)
        length[t] = (y[t] if side[t] > 0.0 else period - y[t]) / period
        concentration[t] = compute_concentration(kernel.inverse_scale[t], period)
        half_mass[t] = 0.5 / (kernel.max_density[t] * period)
    masses = integrate_arcs(start, length, concentration, half_mass)
    for t in range(LANES):
        masses.factor[t] *= kernel.max_density[t] * period
    return masses


cdef inline void set_circular_log_tails(
    Tile* tile, const double* y, const double* side,
) noexcept nogil:
    cdef ScaledMasses masses
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        masses = compute_kernel_tails(&tile.kernels[k], tile.period, y, side)
        for t in range(LANES):
            tile.kernels[k].term[t] = log(masses.factor[t]) + masses.exponent[t]


cdef inline Derivatives compute_shifted_density(
    Tile* tile, const double* y, const double* shift,
) noexcept nogil:
    """Return the density of the mixture times exp(shift)."""
    cdef Derivatives density = make_zero_derivatives()
    cdef double period = tile.period, radius = period * (0.5 / M_PI)
    cdef double turns, versine, gradient, term, precision
    cdef Kernel* kernel
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            turns = compute_turn_offset(y[t], kernel.mean[t], period)
            versine = versine_turns(turns)
            precision = kernel.inverse_scale[t] * kernel.inverse_scale[t]
            gradient = precision * radius * sin_turns(turns)
            term = exp_negative(shift[t] - precision * radius * radius * versine)
            term *= kernel.weight[t] * kernel.max_density[t]
            density.value[t] += term
            density.first[t] -= term * gradient
            density.second[t] += term * gradient * gradient - term * precision * (1.0 - versine)
    return density


cdef inline Derivatives compute_circular_density(Tile* tile, const double* y) noexcept nogil:
    cdef Lanes shift
    fill_lanes(shift, 0.0)
    return compute_shifted_density(tile, y, shift)


cdef inline Derivatives compute_circular_tail(
    Tile* tile, const double* y, const double* side, const double* shift, const double* target,
) noexcept nogil:
    cdef Derivatives density = compute_shifted_density(tile, y, shift), tail
    cdef ScaledMasses masses
    cdef Py_ssize_t k, t
    for t in range(LANES):
        tail.value[t] = 0.0
        tail.first[t] = density.value[t]
        tail.second[t] = side[t] * density.first[t]
    for k in range(tile.n_kernels):
        masses = compute_kernel_tails(&tile.kernels[k], tile.period, y, side)
        for t in range(LANES):
            tail.value[t] += (
                exp_negative(masses.exponent[t] + shift[t])
                * masses.factor[t] * tile.kernels[k].weight[t]
            )
    return tail


cdef inline void compute_circular_step(
    Tile* tile, const double* y, double step_in_scales, double* step,
) noexcept nogil:
    cdef double period = tile.period, distance, limit
    cdef Lanes min_step
    cdef Kernel* kernel
    cdef Py_ssize_t k, t
    # The density is periodic however wide the kernels are, so scales are capped at period / 12.
    fill_lanes(min_step, step_in_scales * period / 12.0)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            distance = period * fabs(wrap_turns((y[t] - kernel.mean[t]) * (1.0 / period)))
            limit = maximum(step_in_scales * kernel.scale[t], 0.5 * distance)
            min_step[t] = minimum(limit if kernel.weight[t] > 0.0 else INFINITY, min_step[t])
    for t in range(LANES):
        step[t] = min_step[t]


cdef inline Range compute_circular_range(Tile* tile, const double* radius) noexcept nogil:
    cdef Range circle
    fill_lanes(circle.low, 0.0)
    fill_lanes(circle.high, tile.period)
    return circle


cdef inline Moments compute_circular_moments(Tile* tile) noexcept nogil:
    """Return the mean direction, and -2 log R in the target's units for the resultant length R."""
    cdef double period = tile.period, radius = period * (0.5 / M_PI), turns, length, log_length
    cdef Moments moments
    cdef Lanes cosine, sine, variance
    cdef Kernel* kernel
    cdef Py_ssize_t k, t
    fill_lanes(cosine, 0.0)
    fill_lanes(sine, 0.0)
    fill_lanes(variance, 0.0)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            kernel.term[t] = circular_variance(
                compute_concentration(kernel.inverse_scale[t], period))
            turns = kernel.mean[t] * (1.0 / period)
            cosine[t] += kernel.weight[t] * (1.0 - kernel.term[t]) * cos_turns(turns)
            sine[t] += kernel.weight[t] * (1.0 - kernel.term[t]) * sin_turns(turns)
    for t in range(LANES):
        moments.mean[t] = wrap_angle(radius * atan2(sine[t], cosine[t]), period)
    # Summing the circular variance 1 - R directly avoids cancellation when R is close to 1.
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            turns = compute_turn_offset(moments.mean[t], kernel.mean[t], period)
            variance[t] += kernel.weight[t] * (
                kernel.term[t] + (1.0 - kernel.term[t]) * versine_turns(turns)
            )
    for t in range(LANES):
        length = sqrt(cosine[t] * cosine[t] + sine[t] * sine[t])
        log_length = log1p(-variance[t]) if variance[t] < 0.5 else log(length)
        moments.variance[t] = -2.0 * radius * radius * log_length
    return moments


cdef inline void estimate_circular_quantiles(
    Tile* tile, const double* side, const double* tail, const double* normal_score, double* out,
) noexcept nogil:
    """Write the quantiles of the uniform distribution on the circle."""
    cdef double period = tile.period
    cdef Py_ssize_t t
    for t in range(LANES):
        out[t] = period * (tail[t] if side[t] > 0.0 else 1.0 - tail[t])


cdef inline void subtract_circular_origin(Tile* tile, const double* origin) noexcept nogil:
    cdef double period = tile.period
    cdef Kernel* kernel
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            kernel.mean[t] = period * compute_turn_offset(kernel.mean[t], origin[t], period)


cdef inline noinline_void set_circular_family(Tile* tile) noexcept nogil:
    tile.support_low, tile.support_high = 0.0, tile.period
    tile.set_max_densities = set_circular_max_densities
    tile.set_exponents = set_circular_exponents
    tile.set_log_tails = set_circular_log_tails
    tile.compute_density = compute_circular_density
    tile.compute_tail = compute_circular_tail
    tile.compute_step = compute_circular_step
    tile.compute_range = compute_circular_range
    tile.compute_moments = compute_circular_moments
    tile.estimate_quantiles = estimate_circular_quantiles
    tile.subtract_origin = subtract_circular_origin
