"""The standard normal CDF and its inverse, for blocks of values."""

from mixture1d.normal_scores cimport compute_normal_quantiles, normal_cdf
from simd.vecmath cimport maximum, minimum


def to_normal_scores(const double[:, :] u, double low, double high, double[:, ::1] z):
    """Write the normal quantiles of (d, n) probabilities, after clipping them to [low, high]."""
    cdef Py_ssize_t j, i
    cdef double* values = &z[0, 0]
    with nogil:
        for j in range(u.shape[0]):
            for i in range(u.shape[1]):
                z[j, i] = minimum(high, maximum(low, u[j, i]))
        compute_normal_quantiles(values, z.shape[0] * z.shape[1], 2)


def to_uniforms(double[:, ::1] z, double low, double high, double[:, :] u):
    """Write the normal CDF of (d, n) scores, clipped to [low, high]. z is overwritten."""
    cdef Py_ssize_t j, i
    cdef double* values = &z[0, 0]
    with nogil:
        for i in range(z.shape[0] * z.shape[1]):
            values[i] = minimum(high, maximum(low, normal_cdf(values[i])))
        for j in range(u.shape[0]):
            for i in range(u.shape[1]):
                u[j, i] = z[j, i]


def clip_normal_scores(
    double[:, ::1] z, double max_abs_score, const double[:, ::1] log_derivatives,
    double[:, ::1] offsets,
):
    """Clip (d, n) normal scores to +-max_abs_score, in place.

    Unless `offsets` is None, first subtract from it the marginal log densities, which are
    log phi(z) + log_derivatives. It has d rows, or one for their sum. A NaN score is skipped.
    """
    cdef Py_ssize_t n_offsets = 0 if offsets is None else offsets.shape[0], j, i
    cdef double* sums
    cdef double score, term
    with nogil:
        for j in range(z.shape[0]):
            if n_offsets:
                sums = &offsets[min(j, n_offsets - 1), 0]
                for i in range(z.shape[1]):
                    score = z[j, i]
                    term = log_derivatives[j, i] - 0.5 * score * score - 0.9189385332046728
                    sums[i] -= term if score == score else 0.0
            for i in range(z.shape[1]):
                z[j, i] = minimum(max_abs_score, maximum(-max_abs_score, z[j, i]))
