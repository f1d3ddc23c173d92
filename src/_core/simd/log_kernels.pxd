"""The log density of one kernel of each family, as a log normalizer plus an exponent."""

from simd.bessel cimport log_i0e
from simd.vecmath cimport log, versine_turns


cdef inline double gaussian_log_normalizer(double scale) noexcept nogil:
    """-log(scale sqrt(2 pi)), from eq. 2."""
    return -log(scale) - 0.9189385332046728


cdef inline double gaussian_exponent(double standardized) noexcept nogil:
    return -0.5 * standardized * standardized


cdef inline double circular_log_normalizer(double concentration) noexcept nogil:
    """s - log I0(s) for concentration s, from eq. 16, for a density per turn."""
    return -log_i0e(concentration)


cdef inline double circular_exponent(double turns, double concentration) noexcept nogil:
    """s (cos(2 pi turns) - 1). Moving s into the normalizer keeps both terms finite."""
    return -concentration * versine_turns(turns)
