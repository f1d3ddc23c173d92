"""The operations of the head and the predictives that depend on a target's kernel family.

No other file of this module distinguishes the families. Each function branches once per row of a
tile, so its loops stay vectorized. On the standard scale angles are in turns; in the head's units
they are in radians.
"""

from cython cimport floating
from libc.math cimport M_PI, fabs, fmod, sqrt
from mdn.real_interval cimport real_integrate_normal
from simd.log_kernels cimport circular_exponent, circular_log_normalizer, gaussian_log_normalizer
from simd.precision cimport (
    real_abs,
    real_circular_log_normalizer,
    real_circular_variance,
    real_clip,
    real_exp,
    real_sin_half_turns,
    real_wrap_turns,
)
from simd.vecmath cimport cos_turns, log_unchecked, sin_turns

cdef enum:
    # Wide enough for any kernel, and narrow enough for its squares to fit in single precision.
    MAX_ABS_LOG_SCALE = 15
    # On the standard scale. The infinite end of an interval is clipped, but to no less than this.
    MIN_OPEN_WIDTH = 100000


cdef struct Family:
    # The core's form of `mdnreg._mdn.families.Family`.
    Py_ssize_t is_circular


cdef inline double get_unit_factor(Family family) noexcept nogil:
    """Return the factor from the standard scale to the head's units."""
    return 2 * M_PI if family.is_circular else 1.0


cdef inline floating clip_log_scale(floating log_scale) noexcept nogil:
    return real_clip(log_scale, -<double>MAX_ABS_LOG_SCALE, <double>MAX_ABS_LOG_SCALE)


cdef inline void add_gaussian_terms(
    floating added_variance, Py_ssize_t n, floating* residuals, floating* log_scales,
    floating* information, floating* log_joint,
) noexcept nogil:
    """Add log phi (eq. 2) to `log_joint`, and write the Fisher `information` of the centre.

    `residuals` and `log_scales` become the derivatives of -log phi in the centre and log scale.
    """
    cdef Py_ssize_t t
    cdef floating one = 1, half = 0.5, log_sqrt_two_pi = 0.9189385332046728
    cdef floating log_scale, precision, square
    for t in range(n):
        log_scale = clip_log_scale(log_scales[t])
        precision = real_exp(-log_scale - log_scale)
        square = (residuals[t] * residuals[t] + added_variance) * precision
        log_joint[t] -= half * square + log_scale + log_sqrt_two_pi
        residuals[t] *= -precision
        log_scales[t] = one - square
        information[t] = precision


cdef inline void add_gaussian_interval_terms(
    floating added_variance, Py_ssize_t n, const floating* low_offsets,
    const floating* high_offsets, floating* residuals, floating* log_scales, floating* information,
    floating* log_joint,
) noexcept nogil:
    """As `add_gaussian_terms`, with the probability of an interval around each target as phi.

    An interval of width w has the penalty added_variance / (2 (scale**2 + w**2 / 12)), which for a
    point is that of `add_gaussian_terms`. The information is the observed one.
    """
    cdef Py_ssize_t t
    cdef floating zero = 0, one = 1, half = 0.5, twelfth = 1.0 / 12.0, min_mean = 1e-12
    cdef floating log_probability, mean, mean_square
    cdef floating inverse_scale, precision, width, damping, penalty
    for t in range(n):
        inverse_scale = real_exp(-clip_log_scale(log_scales[t]))
        precision = inverse_scale * inverse_scale
        real_integrate_normal(residuals[t], low_offsets[t], high_offsets[t], inverse_scale,
                              &log_probability, &mean, &mean_square)
        width = high_offsets[t] - low_offsets[t]
        damping = one / (one + width * width * precision * twelfth)
        penalty = added_variance * precision * damping
        log_joint[t] += log_probability - half * penalty
        # Smaller magnitudes would be subnormal in single precision, and slow.
        residuals[t] = -inverse_scale * (mean if real_abs(mean) > min_mean else zero)
        log_scales[t] = one - mean_square - penalty * damping
        information[t] = precision * real_clip(one - mean_square + mean * mean, 1e-6, 1)


cdef inline void add_circular_normal_terms(
    floating added_variance, Py_ssize_t n, floating* residuals, floating* log_scales,
    floating* information, floating* log_joint,
) noexcept nogil:
    """As `add_gaussian_terms`, for eq. 16: a density per turn, with concentration 1 / scale**2."""
    cdef Py_ssize_t t
    cdef floating one = 1, two = 2, half = 0.5, turns_per_radian = 0.5 / M_PI
    cdef floating concentration, log_concentration, turns, chord, square, circular_variance
    # `information` holds the concentration until the last loop.
    for t in range(n):
        log_concentration = -two * clip_log_scale(log_scales[t])
        information[t] = concentration = real_exp(log_concentration)
        log_joint[t] += real_circular_log_normalizer(concentration, log_concentration)
    for t in range(n):
        turns = real_wrap_turns(residuals[t] * turns_per_radian)
        chord = two * real_sin_half_turns(turns)
        square = (chord * chord + added_variance) * information[t]
        log_joint[t] -= half * square
        residuals[t] = -information[t] * chord * real_sin_half_turns(half - real_abs(turns))
        log_scales[t] = -square
    for t in range(n):
        concentration = information[t]
        circular_variance = real_circular_variance(concentration)
        log_scales[t] += two * concentration * circular_variance
        information[t] = concentration * real_abs(one - circular_variance)


cdef inline void add_training_terms(
    Family family, floating added_variance, Py_ssize_t n, const floating* low_offsets,
    const floating* high_offsets, floating* residuals, floating* log_scales, floating* information,
    floating* log_joint,
) noexcept nogil:
    """Evaluate one kernel and its derivatives for training. The offsets are NULL for points."""
    if low_offsets:
        add_gaussian_interval_terms(added_variance, n, low_offsets, high_offsets, residuals,
                                    log_scales, information, log_joint)
    elif family.is_circular:
        add_circular_normal_terms(added_variance, n, residuals, log_scales, information, log_joint)
    else:
        add_gaussian_terms(added_variance, n, residuals, log_scales, information, log_joint)


cdef inline void add_log_densities(
    Family family, const double* residuals, const double* variances, Py_ssize_t n, double* out,
) noexcept nogil:
    """Add the log density to `out`. `residuals` are standardized; `variances` are in head units."""
    cdef Py_ssize_t t
    cdef double concentration
    if family.is_circular:
        for t in range(n):
            concentration = 1.0 / variances[t]
            out[t] += circular_log_normalizer(concentration) + circular_exponent(
                residuals[t], concentration)
    else:
        for t in range(n):
            out[t] -= 0.5 * (residuals[t] * residuals[t] / variances[t]
                             + log_unchecked(2 * M_PI * variances[t]))


cdef inline bint has_intervals(
    const floating* low_offsets, const floating* high_offsets, Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t t
    cdef int result = 0
    for t in range(n):
        result |= low_offsets[t] != high_offsets[t]
    return result


cdef inline bint is_in_open_interval(
    floating residual, floating low_offset, floating high_offset,
) noexcept nogil:
    """Whether a mean lies in an open-ended interval, where a regressor's residual counts as 0.

    The value of such an interval is its finite end, and `residual` is that less the mean.
    """
    return ((high_offset - low_offset > <floating>MIN_OPEN_WIDTH) & (residual + low_offset < 0)
            & (residual + high_offset > 0))


cdef inline void add_weighted_means(
    Family family, const double* weights, const double* means, Py_ssize_t n, double* real,
    double* imaginary,
) noexcept nogil:
    """Add weights * means to a complex sum, or weights * exp(i means) for angles in radians."""
    cdef Py_ssize_t t
    if family.is_circular:
        for t in range(n):
            real[t] += weights[t] * cos_turns(means[t] * (0.5 / M_PI))
            imaginary[t] += weights[t] * sin_turns(means[t] * (0.5 / M_PI))
    else:
        for t in range(n):
            real[t] += weights[t] * means[t]


cdef inline void remove_whole_periods(
    Family family, double period, Py_ssize_t n, double* values,
) noexcept nogil:
    """Reduce angles exactly to within +-`period`. Linear values are left unchanged."""
    cdef Py_ssize_t t, n_outside = 0
    if not family.is_circular:
        return
    for t in range(n):
        n_outside += fabs(values[t]) > period
    # fmod is not vectorized, so most tiles should skip it.
    if n_outside:
        for t in range(n):
            values[t] = fmod(values[t], period) if fabs(values[t]) > period else values[t]


cdef struct FixedKernel:
    # The log density is log_normalizer - (a u + b v)**2, with u and v from `compute_kernel_inputs`.
    double log_normalizer, a, b


cdef inline FixedKernel make_fixed_kernel(Family family, double mean, double scale) noexcept nogil:
    """Return the coefficients of a kernel whose `mean` and `scale` are on the standard scale."""
    cdef double factor
    if family.is_circular:
        factor = sqrt(0.5) / (M_PI * scale)
        return FixedKernel(circular_log_normalizer(factor * factor / 2),
                           factor * cos_turns(mean / 2), -factor * sin_turns(mean / 2))
    factor = sqrt(0.5) / scale
    return FixedKernel(gaussian_log_normalizer(scale), factor, -factor * mean)


cdef inline void compute_kernel_inputs(
    Family family, const double* y, Py_ssize_t n, double* u, double* v,
) noexcept nogil:
    """Write (u, v) for standardized `y`: (y, 1), or the sine and cosine of half the angle."""
    cdef Py_ssize_t t
    if family.is_circular:
        for t in range(n):
            u[t] = sin_turns(0.5 * y[t])
            v[t] = cos_turns(0.5 * y[t])
    else:
        for t in range(n):
            u[t], v[t] = y[t], 1.0
