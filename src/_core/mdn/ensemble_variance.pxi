# The variance of the networks' means, which is part of an ensemble's model variance.
#
# A mean is a complex number: the resultant for a circular target, and real for a linear target.

from mdn.families cimport Family, add_weighted_means


cdef struct MeanMoments:
    # Running sums for one target on one tile. The first index selects the real or imaginary part.
    double network_mean[2][PITCH]
    double ensemble_mean[2][PITCH]
    double ensemble_mean_square[PITCH]


cdef void clear_mean_moments(MeanMoments* moments, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t part
    for part in range(2):
        fill_row(moments.network_mean[part], n, 0.0)
        fill_row(moments.ensemble_mean[part], n, 0.0)
    fill_row(moments.ensemble_mean_square, n, 0.0)


cdef void add_kernel_mean(
    MeanMoments* moments, Family family, const double* weights, const double* means,
    Py_ssize_t n,
) noexcept nogil:
    """Add weights * means to the mean of the current network."""
    add_weighted_means(family, weights, means, n, moments.network_mean[0], moments.network_mean[1])


cdef void finish_network_mean(MeanMoments* moments, double weight, Py_ssize_t n) noexcept nogil:
    """Add the current network's mean to the ensemble's moments with `weight`, and reset it."""
    cdef Py_ssize_t part, t
    cdef double mean
    for part in range(2):
        for t in range(n):
            moments.ensemble_mean[part][t] += weight * moments.network_mean[part][t]
        for t in range(n):
            mean = moments.network_mean[part][t]
            moments.ensemble_mean_square[t] += weight * mean * mean
            moments.network_mean[part][t] = 0.0


cdef void compute_mean_variance(
    const MeanMoments* moments, double factor, Py_ssize_t n, double* out,
) noexcept nogil:
    """Write factor**2 * (E|mean|**2 - |E mean|**2), with expectations over the networks."""
    cdef Py_ssize_t t
    cdef double real, imaginary
    for t in range(n):
        real, imaginary = moments.ensemble_mean[0][t], moments.ensemble_mean[1][t]
        out[t] = factor * factor * maximum(
            moments.ensemble_mean_square[t] - real * real - imaginary * imaginary, 0.0)
