"""The log density of a tile of mixtures."""

from mixture1d.gaussian_family cimport gaussian_max_density
from mixture1d.lanes cimport LANES, Kernel, Lanes, Tile, fill_lanes, logsumexp_terms, read_lanes
from mixture1d.loading cimport MixtureView
from simd.inlining cimport noinline_void
from simd.log_kernels cimport gaussian_exponent
from simd.matrix_view cimport MatrixView
from simd.vecmath cimport exp_negative, log

cdef extern from *:
    # A smaller density may be inaccurate if summed in linear space. No max_density exceeds 1e100,
    # so a term whose exponential underflowed is below 1e-207.
    const double MIN_LINEAR_DENSITY "1e-180"


cdef inline noinline_void compute_log_density(
    Tile* tile, const double* y, double* out,
) noexcept nogil:
    """Write log p(y), and set each kernel's term to the log of its weighted density."""
    cdef Kernel* kernel
    cdef Py_ssize_t k, t
    tile.set_exponents(tile, y)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            kernel.term[t] += log(kernel.weight[t] * kernel.max_density[t])
    logsumexp_terms(tile, out)


cdef inline void compute_log_density_fast(Tile* tile, const double* y, double* out) noexcept nogil:
    """Write log p(y) by summing in linear space, with one logarithm for each row.

    Lanes whose density is below MIN_LINEAR_DENSITY fall back on `compute_log_density`.
    """
    cdef Lanes density, log_density
    cdef Kernel* kernel
    cdef bint has_underflow = False
    cdef Py_ssize_t k, t
    tile.set_exponents(tile, y)
    fill_lanes(density, 0.0)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            density[t] += kernel.weight[t] * kernel.max_density[t] * exp_negative(kernel.term[t])
    for t in range(LANES):
        out[t] = log(density[t])
    for t in range(LANES):
        has_underflow |= density[t] < MIN_LINEAR_DENSITY
    if has_underflow:
        compute_log_density(tile, y, log_density)
        for t in range(LANES):
            out[t] = log_density[t] if density[t] < MIN_LINEAR_DENSITY else out[t]


cdef inline bint stream_gaussian_log_density(
    const MixtureView* mixture, MatrixView y, Py_ssize_t start, double* out,
) noexcept nogil:
    """Write log p(y) for LANES Gaussian mixtures from row `start`, without loading a tile.

    Evaluating each kernel as it is read overlaps arithmetic with memory latency. Return False if
    any density is below MIN_LINEAR_DENSITY.
    """
    cdef MatrixView weights = mixture.weights, means = mixture.means, scales = mixture.scales
    cdef Lanes point, weight, mean, scale, density
    cdef double inverse_scale
    cdef int has_underflow = 0
    cdef Py_ssize_t k, t
    read_lanes(y, start, 0, point)
    fill_lanes(density, 0.0)
    for k in range(weights.shape[1]):
        read_lanes(weights, start, k, weight)
        read_lanes(means, start, k, mean)
        read_lanes(scales, start, k, scale)
        for t in range(LANES):
            inverse_scale = 1.0 / scale[t]
            density[t] += weight[t] * gaussian_max_density(inverse_scale) * exp_negative(
                gaussian_exponent((point[t] - mean[t]) * inverse_scale))
    for t in range(LANES):
        out[t] = log(density[t])
        has_underflow |= density[t] < MIN_LINEAR_DENSITY
    return not has_underflow
