"""The Gaussian kernels of one row, laid out so that loops vectorize over the kernels."""

from libc.math cimport INFINITY, fabs

from mixture1d.lanes cimport LANES, Lanes, fill_lanes
from mixture1d.loading cimport MixtureView
from simd.matrix_view cimport MatrixView, get_element_pointer
from simd.memory cimport allocate_buffer
from simd.normal cimport scaled_normal_tail
from simd.vecmath cimport exp_negative, maximum

cdef extern from *:
    # A scale is at least this fraction of |mean|, so that quadrature nodes are distinct doubles.
    const double MIN_RELATIVE_SCALE "1e-13"
    # Beyond this many scales, a kernel's tail underflows.
    const double MAX_TAIL_RADIUS "39.0"

cdef enum:
    # From this many kernels, groups of distant ones are skipped, which takes a pass of its own.
    MIN_SKIPPING_KERNELS = 64


cdef struct RowKernels:
    # Each array has `n_padded` entries, a multiple of LANES. Those from `count` on have weight 0.
    Py_ssize_t count, n_padded
    double* weights
    double* means
    double* scales
    double* inverse_scales
    # The column of each kernel in the mixture's arrays.
    Py_ssize_t* columns
    # Scratch for the partition: each kernel's latent range, and its largest panel width.
    double* lows
    double* highs
    double* widths


cdef struct SplitCdf:
    # F(t) = `weight` + `tails`: the weight of the kernels with means below t, and the signed sum of
    # the smaller tails. Subtracting the two parts separately keeps small probabilities accurate.
    double weight, tails


cdef inline int allocate_row_kernels(RowKernels* kernels, Py_ssize_t n_kernels) except -1 nogil:
    """Allocate the arrays. The caller must call `free_buffer(kernels.weights)`."""
    cdef Py_ssize_t size = (n_kernels // LANES + 1) * LANES
    cdef double* buffer = <double*>allocate_buffer(8 * size * sizeof(double))
    kernels.weights, kernels.means, kernels.scales = buffer, buffer + size, buffer + 2 * size
    kernels.inverse_scales, kernels.lows = buffer + 3 * size, buffer + 4 * size
    kernels.highs, kernels.widths = buffer + 5 * size, buffer + 6 * size
    kernels.columns = <Py_ssize_t*>(buffer + 7 * size)
    return 0


cdef inline double get_broadcast_element(
    MatrixView matrix, Py_ssize_t row, Py_ssize_t column,
) noexcept nogil:
    return get_element_pointer(matrix, row if matrix.shape[0] > 1 else 0, column)[0]


cdef inline void load_row_kernels(
    RowKernels* kernels, const MixtureView* mixture, Py_ssize_t row, double min_weight,
) noexcept nogil:
    """Load the kernels of `row` whose weights exceed `min_weight`."""
    cdef Py_ssize_t count = 0, start, k, t
    cdef double weight
    cdef Lanes scales
    for k in range(mixture.weights.shape[1]):
        weight = get_broadcast_element(mixture.weights, row, k)
        kernels.weights[count], kernels.columns[count] = weight, k
        count += weight > min_weight
    for k in range(count):
        kernels.means[k] = get_broadcast_element(mixture.means, row, kernels.columns[k])
        kernels.scales[k] = get_broadcast_element(mixture.scales, row, kernels.columns[k])
    kernels.count, kernels.n_padded = count, (count + LANES - 1) // LANES * LANES
    for k in range(count, kernels.n_padded):
        kernels.weights[k], kernels.means[k], kernels.scales[k] = 0.0, 0.0, 1.0
    for start from 0 <= start < count by LANES:
        for t in range(LANES):
            scales[t] = maximum(
                kernels.scales[start + t], MIN_RELATIVE_SCALE * fabs(kernels.means[start + t]))
        for t in range(LANES):
            kernels.scales[start + t] = scales[t]
        for t in range(LANES):
            kernels.inverse_scales[start + t] = 1.0 / scales[t]


cdef inline double sum_lanes(const double* lanes) noexcept nogil:
    """Sum pairwise, which has a shorter latency than a sequential sum."""
    cdef Lanes sums
    cdef Py_ssize_t t
    for t in range(LANES // 2):
        sums[t] = lanes[t] + lanes[t + LANES // 2]
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))


cdef inline bint are_distant(
    const RowKernels* kernels, Py_ssize_t start, double center, double half_width, double radius,
) noexcept nogil:
    """Return whether the LANES kernels from `start` are all `radius` scales from an interval.

    With few kernels, return False without testing them.
    """
    cdef long long n_near = 0
    cdef Py_ssize_t t
    if kernels.count < MIN_SKIPPING_KERNELS:
        return False
    for t in range(LANES):
        n_near += (fabs(center - kernels.means[start + t]) - half_width) * (
            kernels.inverse_scales[start + t]) < radius
    return n_near == 0


cdef inline SplitCdf compute_split_cdf(const RowKernels* kernels, double point) noexcept nogil:
    cdef SplitCdf result
    cdef Lanes weights, tails
    cdef double z, weight, tail
    cdef Py_ssize_t start, t
    result.weight = result.tails = 0.0
    if point == -INFINITY:
        return result
    fill_lanes(weights, 0.0)
    fill_lanes(tails, 0.0)
    for start from 0 <= start < kernels.count by LANES:
        if are_distant(kernels, start, point, 0.0, MAX_TAIL_RADIUS):
            for t in range(LANES):
                weight = kernels.weights[start + t]
                weights[t] += weight if point > kernels.means[start + t] else 0.0
            continue
        for t in range(LANES):
            z = (point - kernels.means[start + t]) * kernels.inverse_scales[start + t]
            weight = kernels.weights[start + t]
            tail = weight * scaled_normal_tail(fabs(z)) * exp_negative(-0.5 * z * z)
            weights[t] += weight if z > 0.0 else 0.0
            tails[t] += -tail if z > 0.0 else tail
    result.weight, result.tails = sum_lanes(weights), sum_lanes(tails)
    return result


cdef inline double subtract_cdfs(SplitCdf high, SplitCdf low) noexcept nogil:
    return maximum((high.weight - low.weight) + (high.tails - low.tails), 0.0)
