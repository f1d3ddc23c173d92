"""Floating-point constants that several parts of the copula module share."""

cdef extern from *:
    # The log normalizer of the standard normal density.
    const double LOG_SQRT_TWO_PI "0.9189385332046727"
    # Smaller responsibilities are set to 0, since their products would be subnormal and slow.
    const double MIN_RESPONSIBILITY "1e-100"
    const double MIN_LOG_RESPONSIBILITY "(-230.0)"
