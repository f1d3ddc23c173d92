"""Random draws from mixtures over one or more targets. The arguments are as in posterior.pxi.

The generator is counter-based: each random number is a hash of a key and of the draw's index in the
result. The loops therefore vectorize, and no draw depends on the block size or the thread count.
"""

from libc.math cimport fabs, sqrt
from libc.stdint cimport uint64_t, uintptr_t

from mixture1d.circular_family cimport compute_concentration, wrap_angle
from mixture1d.lanes cimport (
    LANES,
    Factors,
    Lanes,
    Parameters,
    Table,
    fill_lanes,
    prefetch,
    read_lanes,
)
from simd.hashing cimport box_muller_transform, draw_uniform, hash_counter
from simd.matrix_view cimport MatrixView, as_view
from simd.memory cimport allocate_buffer, free_buffer
from simd.vecmath cimport exp_negative, maximum, round_to_integer, versine_turns

cdef enum:
    # Draws are queued until there are this many, which gives the prefetches time to complete.
    BATCH_SIZE = 128
    # Only the first draws of a row prefetch. Later ones mostly find their kernels in the cache.
    MAX_PREFETCHED_DRAWS = 4

cdef extern from *:
    # Up to this concentration, rejection sampling uses uniform proposals instead of Gaussian ones.
    const double MAX_UNIFORM_CONCENTRATION "0.5"

ctypedef double[BATCH_SIZE] BatchValues


cdef struct DrawBatch:
    Py_ssize_t count
    uint64_t key
    # For each queued draw: its generator counter, its row, its kernel and its output address.
    uint64_t[BATCH_SIZE] counter
    Py_ssize_t[BATCH_SIZE] row
    Py_ssize_t[BATCH_SIZE] kernel
    char* out[BATCH_SIZE]


cdef inline Py_ssize_t round_up_to_lanes(Py_ssize_t count) noexcept nogil:
    """Round `count` up to a multiple of `LANES`, so that every draw uses the same instructions."""
    return (count + LANES - 1) // LANES * LANES


cdef void draw_normals(const DrawBatch* batch, uint64_t key, double* out) noexcept nogil:
    """Write one standard normal variate for each draw of `batch` to `out`."""
    cdef uint64_t first_key = hash_counter(key, 0), second_key = hash_counter(key, 1)
    cdef Py_ssize_t i
    for i in range(round_up_to_lanes(batch.count)):
        out[i] = box_muller_transform(
            draw_uniform(first_key, batch.counter[i]), draw_uniform(second_key, batch.counter[i])
        )


cdef void draw_circular_normals(
    DrawBatch* batch, uint64_t key, const double* scales, double period, double* out,
) noexcept nogil:
    """Write circular normal angles with mean 0, in turns, to `out` by rejection sampling.

    For |t| <= 1/2, 1 - cos(2 pi t) >= 8 t**2, so a Gaussian is an envelope of the density. A broad
    kernel uses uniform proposals instead. At least 63% of the proposals are accepted.
    """
    cdef uint64_t[BATCH_SIZE] counter = batch.counter
    cdef Py_ssize_t[BATCH_SIZE] index
    cdef BatchValues concentration, turns, acceptance_margin
    cdef uint64_t stream = 0, first_key, second_key, acceptance_key
    cdef double u, z, kappa, angle, margin
    cdef Py_ssize_t n_pending = batch.count, n_rejected, i
    for i in range(round_up_to_lanes(n_pending)):
        index[i], concentration[i] = i, compute_concentration(1.0 / scales[i], period)
    while n_pending:
        first_key, second_key = hash_counter(key, stream), hash_counter(key, stream + 1)
        acceptance_key = hash_counter(key, stream + 2)
        for i in range(round_up_to_lanes(n_pending)):
            u, kappa = draw_uniform(first_key, counter[i]), concentration[i]
            z = box_muller_transform(u, draw_uniform(second_key, counter[i]))
            angle = 0.25 * z / sqrt(maximum(kappa, MAX_UNIFORM_CONCENTRATION))
            angle = angle if kappa > MAX_UNIFORM_CONCENTRATION else u - 0.5
            z = z if kappa > MAX_UNIFORM_CONCENTRATION else 0.0
            margin = (
                exp_negative(0.5 * z * z - kappa * versine_turns(angle))
                - draw_uniform(acceptance_key, counter[i])
            )
            turns[i], acceptance_margin[i] = angle, margin if fabs(angle) <= 0.5 else -1.0
        n_rejected = 0
        for i in range(n_pending):
            out[index[i]] = turns[i]
            index[n_rejected], counter[n_rejected] = index[i], counter[i]
            concentration[n_rejected] = concentration[i]
            n_rejected += acceptance_margin[i] < 0.0
        n_pending, stream = n_rejected, stream + 3


cdef inline void gather_parameter(
    const DrawBatch* batch, const double* data, const Py_ssize_t* shape, const Py_ssize_t* strides,
    double* out,
) noexcept nogil:
    """Write `data[row, kernel]` to `out` for each draw of `batch`. `strides` are in bytes."""
    cdef Py_ssize_t row_stride = strides[0] if shape[0] > 1 else 0, kernel_stride = strides[1], i
    for i in range(batch.count):
        out[i] = (<const double*>(
            <const char*>data + batch.row[i] * row_stride + batch.kernel[i] * kernel_stride))[0]


cdef void flush_batch(
    DrawBatch* batch, Parameters means, Parameters scales, Factors factors, bint is_correlated,
    const double[::1] periods, Py_ssize_t target_stride, BatchValues* noise,
) noexcept nogil:
    """Draw from the selected kernels, write the results, and empty `batch`."""
    cdef BatchValues mean, scale, entry, value
    cdef double period, angle
    cdef Py_ssize_t n = round_up_to_lanes(batch.count), i, j, m
    for i in range(batch.count, n):
        batch.counter[i], mean[i], scale[i], entry[i] = 0, 0.0, 1.0, 0.0
    for j in range(periods.shape[0]):
        period = periods[j]
        if not period:
            draw_normals(batch, hash_counter(batch.key, j + 1), noise[j])
        gather_parameter(batch, &means[0, 0, j], means.shape, means.strides, mean)
        gather_parameter(batch, &scales[0, 0, j], scales.shape, scales.strides, scale)
        if period:
            draw_circular_normals(batch, hash_counter(batch.key, j + 1), scale, period, noise[j])
            for i in range(batch.count):
                angle = mean[i] + period * noise[j][i]
                angle -= period * round_to_integer(angle * (1.0 / period))
                value[i] = wrap_angle(angle, period)
        else:
            for i in range(n):
                value[i] = 0.0 if is_correlated else noise[j][i]
            if is_correlated:
                for m in range(j + 1):
                    if periods[m]:
                        continue
                    gather_parameter(
                        batch, &factors[0, 0, j, m], factors.shape, factors.strides, entry
                    )
                    for i in range(n):
                        value[i] += entry[i] * noise[m][i]
            for i in range(n):
                value[i] = mean[i] + scale[i] * value[i]
        for i in range(batch.count):
            (<double*>(batch.out[i] + j * target_stride))[0] = value[i]
    batch.count = 0


cdef inline void select_kernels(
    const Lanes* cumulative_weights, Py_ssize_t n_kernels, uint64_t key, const uint64_t* counter,
    Py_ssize_t* out,
) noexcept nogil:
    """Draw a kernel index for each lane, by inverting the cumulative weights at a uniform."""
    cdef Lanes level
    cdef Py_ssize_t[LANES] index
    cdef Py_ssize_t k, t
    for t in range(LANES):
        # Scaling by the sum ensures that rounding never selects a last kernel of zero weight.
        level[t], index[t] = draw_uniform(key, counter[t]) * cumulative_weights[n_kernels - 1][t], 0
    for k in range(n_kernels - 1):
        for t in range(LANES):
            index[t] += cumulative_weights[k][t] < level[t]
    for t in range(LANES):
        out[t] = index[t]


def draw_samples(
    Table weights, Parameters means, Parameters scales, Factors factors,
    const double[::1] periods, uint64_t key, uint64_t first_row, double[:, :, :] out,
):
    """Write m draws from each row to `out`, of shape (n, m, c).

    `first_row` is the index of this block's first row among all the rows that use `key`.
    """
    cdef Py_ssize_t n_kernels = weights.shape[1], n_draws = out.shape[1], start, n_rows, j, k, t
    cdef MatrixView weights_view = as_view(weights)
    cdef bint is_correlated = factors is not None
    cdef bint has_row_kernels = means.shape[0] > 1 and scales.shape[0] > 1
    cdef Lanes* cumulative_weights = <Lanes*>allocate_buffer(
        n_kernels * sizeof(Lanes) + periods.shape[0] * sizeof(BatchValues)
    )
    cdef BatchValues* noise = <BatchValues*>(cumulative_weights + n_kernels)
    cdef Py_ssize_t stride = out.strides[2], slot
    cdef Lanes weight, weight_sum
    cdef DrawBatch batch
    cdef char* address
    batch.count, batch.key = 0, key
    with nogil:
        for start from 0 <= start < out.shape[0] by LANES:
            if start == 0 or weights.shape[0] > 1:
                fill_lanes(weight_sum, 0.0)
                for k in range(n_kernels):
                    read_lanes(weights_view, start, k, weight)
                    for t in range(LANES):
                        weight_sum[t] += weight[t]
                        cumulative_weights[k][t] = weight_sum[t]
            n_rows = min(<Py_ssize_t>LANES, out.shape[0] - start)
            for j in range(n_draws):
                slot, address = batch.count, <char*>&out[start, j, 0]
                for t in range(LANES):
                    batch.counter[slot + t] = (first_row + start + t) * n_draws + j
                    batch.row[slot + t] = start + t
                    batch.out[slot + t] = address + t * out.strides[0]
                select_kernels(
                    cumulative_weights, n_kernels, hash_counter(key, 0), &batch.counter[slot],
                    &batch.kernel[slot],
                )
                if has_row_kernels and j < MAX_PREFETCHED_DRAWS:
                    for t in range(n_rows):
                        prefetch(<uintptr_t>&means[start + t, batch.kernel[slot + t], 0])
                        prefetch(<uintptr_t>&scales[start + t, batch.kernel[slot + t], 0])
                batch.count += n_rows
                if batch.count + LANES > BATCH_SIZE:
                    flush_batch(
                        &batch, means, scales, factors, is_correlated, periods, stride, noise
                    )
        flush_batch(&batch, means, scales, factors, is_correlated, periods, stride, noise)
    free_buffer(cumulative_weights)
