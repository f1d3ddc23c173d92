"""The Gaussian kernel family. `lanes.Tile` documents the methods that it implements."""

from libc.math cimport INFINITY, fabs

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
from simd.inlining cimport noinline_void
from simd.log_kernels cimport gaussian_exponent
from simd.normal cimport scaled_normal_tail
from simd.vecmath cimport exp_negative, log, maximum, minimum

cdef extern from *:
    # At this many scales from the mean the density has underflowed to 0.
    const double MAX_STANDARDIZED_DISTANCE "50.0"
    const double INVERSE_SQRT_TWO_PI "0.3989422804014327"


cdef inline double standardize_point(Kernel* kernel, Py_ssize_t t, double y) noexcept nogil:
    """Return (y - mean) / scale in lane t, clipped so that its square is finite."""
    cdef double z = (y - kernel.mean[t]) * kernel.inverse_scale[t]
    return maximum(minimum(z, MAX_STANDARDIZED_DISTANCE), -MAX_STANDARDIZED_DISTANCE)


cdef inline double gaussian_max_density(double inverse_scale) noexcept nogil:
    return INVERSE_SQRT_TWO_PI * inverse_scale


cdef inline void set_gaussian_max_densities(Tile* tile) noexcept nogil:
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        for t in range(LANES):
            tile.kernels[k].max_density[t] = gaussian_max_density(tile.kernels[k].inverse_scale[t])


cdef inline void set_gaussian_exponents(Tile* tile, const double* y) noexcept nogil:
    cdef Kernel* kernel
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            kernel.term[t] = gaussian_exponent((y[t] - kernel.mean[t]) * kernel.inverse_scale[t])


cdef inline void set_gaussian_log_tails(
    Tile* tile, const double* y, const double* side,
) noexcept nogil:
    cdef Kernel* kernel
    cdef double z, factor, exponent, complement
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            z = side[t] * (y[t] - kernel.mean[t]) * kernel.inverse_scale[t]
            factor, exponent = scaled_normal_tail(fabs(z)), gaussian_exponent(z)
            complement = 1.0 - factor * exp_negative(exponent)
            kernel.term[t] = log(complement if z > 0.0 else factor) + (0.0 if z > 0.0 else exponent)


cdef inline Derivatives compute_gaussian_density(Tile* tile, const double* y) noexcept nogil:
    cdef Derivatives density = make_zero_derivatives()
    cdef Kernel* kernel
    cdef double z, term
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            z = standardize_point(kernel, t, y[t])
            term = kernel.weight[t] * kernel.max_density[t] * exp_negative(gaussian_exponent(z))
            density.value[t] += term
            term *= kernel.inverse_scale[t]
            density.first[t] -= term * z
            density.second[t] += term * kernel.inverse_scale[t] * (z * z - 1.0)
    return density


cdef inline Derivatives compute_gaussian_tail(
    Tile* tile, const double* y, const double* side, const double* shift, const double* target,
) noexcept nogil:
    cdef Derivatives tail = make_zero_derivatives()
    cdef Lanes exp_shift
    cdef Kernel* kernel
    cdef double z, term, outer_tail
    cdef Py_ssize_t k, t
    for t in range(LANES):
        exp_shift[t] = exp_negative(shift[t])
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            z = side[t] * standardize_point(kernel, t, y[t])
            term = kernel.weight[t] * exp_negative(gaussian_exponent(z) + shift[t])
            outer_tail = term * scaled_normal_tail(fabs(z))
            tail.value[t] += kernel.weight[t] * exp_shift[t] - outer_tail if z > 0.0 else outer_tail
            term *= kernel.max_density[t]
            tail.first[t] += term
            tail.second[t] -= term * kernel.inverse_scale[t] * z
    return tail


cdef inline void compute_gaussian_step(
    Tile* tile, const double* y, double step_in_scales, double* step,
) noexcept nogil:
    cdef Lanes min_step
    cdef Kernel* kernel
    cdef double limit
    cdef Py_ssize_t k, t
    fill_lanes(min_step, INFINITY)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            limit = maximum(step_in_scales * kernel.scale[t], 0.5 * fabs(y[t] - kernel.mean[t]))
            min_step[t] = minimum(limit if kernel.weight[t] > 0.0 else INFINITY, min_step[t])
    for t in range(LANES):
        step[t] = min_step[t]


cdef inline Range compute_gaussian_hull(
    Tile* tile, const double* low_z, const double* high_z,
) noexcept nogil:
    """Return min(mean + low_z * scale) and max(mean + high_z * scale) over weighted kernels."""
    cdef Range hull
    cdef Kernel* kernel
    cdef double low, high
    cdef Py_ssize_t k, t
    fill_lanes(hull.low, INFINITY)
    fill_lanes(hull.high, -INFINITY)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            low = kernel.mean[t] + low_z[t] * kernel.scale[t]
            high = kernel.mean[t] + high_z[t] * kernel.scale[t]
            hull.low[t] = minimum(low if kernel.weight[t] > 0.0 else INFINITY, hull.low[t])
            hull.high[t] = maximum(high if kernel.weight[t] > 0.0 else -INFINITY, hull.high[t])
    return hull


cdef inline Range compute_gaussian_range(Tile* tile, const double* radius) noexcept nogil:
    cdef Lanes low_z
    cdef Py_ssize_t t
    for t in range(LANES):
        low_z[t] = -radius[t]
    return compute_gaussian_hull(tile, low_z, radius)


cdef inline Moments compute_gaussian_moments(Tile* tile) noexcept nogil:
    cdef Moments moments
    cdef Lanes error
    cdef Kernel* kernel
    cdef double offset
    cdef Py_ssize_t k, t
    fill_lanes(moments.mean, 0.0)
    fill_lanes(moments.variance, 0.0)
    fill_lanes(error, 0.0)
    for k in range(tile.n_kernels):
        for t in range(LANES):
            moments.mean[t] += tile.kernels[k].weight[t] * tile.kernels[k].mean[t]
    # The second pass also computes the rounding error of the first, which grows with the mean.
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            offset = kernel.mean[t] - moments.mean[t]
            error[t] += kernel.weight[t] * offset
            moments.variance[t] += kernel.weight[t] * offset * offset
            moments.variance[t] += kernel.weight[t] * kernel.scale[t] * kernel.scale[t]
    for t in range(LANES):
        moments.mean[t] += error[t]
        moments.variance[t] = maximum(moments.variance[t] - error[t] * error[t], 0.0)
    return moments


cdef inline void estimate_gaussian_quantiles(
    Tile* tile, const double* side, const double* tail, const double* normal_score, double* out,
) noexcept nogil:
    """Estimate the quantiles by bisection, with a polynomial approximation of Phi.

    This costs as much as two exact steps, and saves the many steps that separated kernels, or wide
    kernels of low weight, would require. The values of the CDF here are offset by -1/2.
    """
    cdef Lanes low, high, low_cdf, high_cdf, midpoint, cdf, target_cdf
    cdef Kernel* kernel
    cdef double quantile, excess_weight, z, square, polynomial, residual, fraction
    cdef Py_ssize_t n_bisections = 3 if tile.n_kernels < 8 else 5 if tile.n_kernels < 20 else 9
    cdef Py_ssize_t k, t
    for t in range(LANES):
        low[t], high[t] = INFINITY, -INFINITY
        target_cdf[t] = side[t] * (tail[t] - 0.5)
        low_cdf[t], high_cdf[t] = -0.5, 0.5
    # The bracket ignores kernels whose weights sum to less than a tenth of the tail probability.
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            quantile = kernel.mean[t] + kernel.scale[t] * normal_score[t]
            excess_weight = kernel.weight[t] * tile.n_kernels - 0.1 * tail[t]
            low[t] = minimum(quantile if excess_weight > 0.0 else INFINITY, low[t])
            high[t] = maximum(quantile if excess_weight > 0.0 else -INFINITY, high[t])
    for _ in range(n_bisections):
        for t in range(LANES):
            midpoint[t], cdf[t] = 0.5 * low[t] + 0.5 * high[t], 0.0
        for k in range(tile.n_kernels):
            kernel = &tile.kernels[k]
            for t in range(LANES):
                z = (midpoint[t] - kernel.mean[t]) * kernel.inverse_scale[t]
                z = maximum(minimum(z, 3.3), -3.3)
                square = z * z
                # A least-squares fit of (Phi(z) - 1/2) / z, to 1e-3, with Phi(3.3) = 1.
                polynomial = (-9.63027825e-07 * square + 4.29029652e-05) * square - 8.16832747e-04
                polynomial = (polynomial * square + 8.95989790e-03) * square - 6.52468236e-02
                polynomial = polynomial * square + 0.39849760
                cdf[t] += kernel.weight[t] * z * polynomial
        for t in range(LANES):
            residual = cdf[t] - target_cdf[t]
            low[t] = maximum(midpoint[t] if residual < 0.0 else -INFINITY, low[t])
            low_cdf[t] = maximum(cdf[t] if residual < 0.0 else -INFINITY, low_cdf[t])
            high[t] = minimum(INFINITY if residual < 0.0 else midpoint[t], high[t])
            high_cdf[t] = minimum(INFINITY if residual < 0.0 else cdf[t], high_cdf[t])
    for t in range(LANES):
        fraction = (target_cdf[t] - low_cdf[t]) / maximum(high_cdf[t] - low_cdf[t], 1e-9)
        out[t] = low[t] + (high[t] - low[t]) * fraction


cdef inline void subtract_gaussian_origin(Tile* tile, const double* origin) noexcept nogil:
    cdef Py_ssize_t k, t
    for k in range(tile.n_kernels):
        for t in range(LANES):
            tile.kernels[k].mean[t] -= origin[t]


cdef inline noinline_void set_gaussian_family(Tile* tile) noexcept nogil:
    tile.support_low, tile.support_high = -INFINITY, INFINITY
    tile.set_max_densities = set_gaussian_max_densities
    tile.set_exponents = set_gaussian_exponents
    tile.set_log_tails = set_gaussian_log_tails
    tile.compute_density = compute_gaussian_density
    tile.compute_tail = compute_gaussian_tail
    tile.compute_step = compute_gaussian_step
    tile.compute_range = compute_gaussian_range
    tile.compute_moments = compute_gaussian_moments
    tile.estimate_quantiles = estimate_gaussian_quantiles
    tile.subtract_origin = subtract_gaussian_origin
