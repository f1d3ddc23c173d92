# The evidence for each table of `embeddings.pxd`, whether or not the network uses it yet.
#
# Around the current network, the log likelihood of one entry e of a table is q e - c g e**2 / 2.
# With a prior variance v, its log evidence exceeds that of e = 0 by
# (q**2 v / (1 + c g v) - log(1 + c g v)) / 2.

import numpy as np

from libc.string cimport memset
from mdn.embedding_training cimport locate_tile, rotate_deltas
from mdn.embeddings cimport Lookup, Stencils, locate_rows, scatter_deltas
from mdn.head cimport Observations, evaluate_loss, get_sample_weights, make_observations
from mdn.workspace cimport (
    Workspace,
    allocate_workspace,
    attach_embeddings,
    run_backward_pass,
    run_forward_pass,
)
from simd.precision cimport real_log
from simd.products cimport Floats
from simd.tiles cimport TILE, gemm, sum_array
from simd.vecmath cimport maximum, minimum

cdef enum:
    # Fisher scoring from v = 0 is then within a few percent of the maximum.
    N_SCORING_STEPS = 5
    # The entries of a table that are processed at once.
    SCORING_BLOCK_SIZE = 1024


cdef void add_counts(
    const Stencils* rows, const float* sample_weights, Py_ssize_t n, double* counts,
) noexcept nogil:
    """Add sample weight * interpolation weight**2 to the count of each row that is read."""
    cdef Py_ssize_t t
    cdef float fraction, one = 1
    for t in range(n):
        fraction = rows.fractions[t]
        counts[rows.first[t]] += sample_weights[t] * (one - fraction) * (one - fraction)
        counts[rows.second[t]] += sample_weights[t] * fraction * fraction


def count_table_rows(
    const Py_ssize_t[:, ::1] lookups, const float[:, ::1] coordinates,
    const float[::1] sample_weights, Py_ssize_t start, Py_ssize_t stop, double[::1] counts,
):
    """Add the samples from `start` to `stop` to each row's count c."""
    cdef Py_ssize_t index, n
    cdef Stencils rows
    with nogil:
        while start < stop:
            n = min(<Py_ssize_t>TILE, stop - start)
            for index in range(lookups.shape[0]):
                locate_rows(<const Lookup*>&lookups[index, 0], &coordinates[0, start],
                            coordinates.shape[1], n, &rows)
                add_counts(&rows, &sample_weights[start], n, &counts[0])
            start += n


cdef void add_row_weights(
    const Stencils* rows, Py_ssize_t n, int row, float factor, float* out,
) noexcept nogil:
    """Add `factor` times each sample's interpolation weight on one `row` of a table."""
    cdef Py_ssize_t t
    cdef float zero = 0, one = 1, fraction
    for t in range(n):
        fraction = rows.fractions[t]
        out[t] += factor * ((one - fraction if rows.first[t] == row else zero)
                            + (fraction if rows.second[t] == row else zero))


def add_table_covariances(
    const Py_ssize_t[:, ::1] lookups, const float[:, ::1] coordinates, const double[::1] variances,
    float[:, ::1] covariance,
):
    """Add the (n, n) covariance between the samples' lookups, given each table's prior variance."""
    cdef Py_ssize_t n_samples = coordinates.shape[1], index, start, n, i
    cdef const Lookup* lookup
    cdef Stencils sample, tile
    with nogil:
        for index in range(lookups.shape[0]):
            lookup, start = <const Lookup*>&lookups[index, 0], 0
            while start < n_samples:
                n = min(<Py_ssize_t>TILE, n_samples - start)
                locate_rows(lookup, &coordinates[0, start], n_samples, n, &tile)
                for i in range(n_samples):
                    locate_rows(lookup, &coordinates[0, i], n_samples, 1, &sample)
                    add_row_weights(&tile, n, sample.first[0],
                                    variances[index] * (1 - sample.fractions[0]),
                                    &covariance[i, start])
                    add_row_weights(&tile, n, sample.second[0],
                                    variances[index] * sample.fractions[0], &covariance[i, start])
                start += n


def accumulate_embedding_gradients(
    layout, const float[::1] weights, const float[:, ::1] inputs, const float[:, ::1] observations,
    const double[:, ::1] added_variance, embeddings, *, const Py_ssize_t[:, ::1] lookups,
    Py_ssize_t start, Py_ssize_t stop, float[:, ::1] gradients, float[:, ::1] scatter,
):
    """Add the samples from `start` to `stop` to each table of `lookups`, without noise.

    `gradients` gains the loss's gradient in each row, and the (pitch, pitch) `scatter` gains
    delta delta^T over the sample weight. Both are in the basis of `embeddings`.
    """
    cdef Workspace workspace
    _memory = allocate_workspace(&workspace, layout, sizeof(float), 0)
    _embedding_memory = attach_embeddings(&workspace, embeddings)
    workspace.embeddings.noise = NULL
    cdef Observations data = make_observations(observations, added_variance)
    cdef Py_ssize_t pitch = gradients.shape[1], stride = workspace.embeddings.tables.n_vectors
    cdef Py_ssize_t n, index, i, t
    cdef const float* sample_weights
    cdef const Floats* deltas
    cdef Floats* scaled = workspace.embeddings.scratch
    cdef float factor
    cdef const Lookup* lookup
    cdef Stencils rows
    with nogil:
        while start < stop:
            n = min(<Py_ssize_t>TILE, stop - start)
            run_forward_pass(&workspace, &weights[0], &inputs[0, 0], inputs.shape[1], start, n)
            evaluate_loss(&workspace.head, &data, start, n, <float*>workspace.parameters,
                          <float*>workspace.parameter_gradients)
            run_backward_pass(&workspace, &weights[0], n)
            deltas = rotate_deltas(workspace.embeddings, <float*>workspace.deltas, n)
            for index in range(lookups.shape[0]):
                lookup = <const Lookup*>&lookups[index, 0]
                locate_tile(workspace.embeddings, lookup, start, n, &rows)
                scatter_deltas(lookup, &rows, deltas, stride, n, <Floats*>&gradients[0, 0])
            sample_weights = get_sample_weights(&data, start, &weights[0])
            for t in range(n):
                factor = 1 / (sample_weights[t] + 1e-20)
                for i in range(t * stride, (t + 1) * stride):
                    scaled[i] = factor * deltas[i]
            gemm(c'T', c'N', pitch, pitch, n, <const float*>deltas, pitch, <const float*>scaled,
                 pitch, <float>1, &scatter[0, 0], pitch)
            start += n


cdef void center_scores(
    float* scores, const float* counts, Py_ssize_t size, Py_ssize_t pitch, float* sums,
) noexcept nogil:
    """Remove the part of q that a shift of all rows explains, since the biases provide that."""
    cdef Py_ssize_t row, i
    cdef float count_sum = sum_array(counts, size) + 1e-30, fraction
    memset(sums, 0, pitch * sizeof(float))
    for row in range(size):
        for i in range(pitch):
            sums[i] += scores[row * pitch + i]
    for row in range(size):
        fraction = counts[row] / count_sum
        for i in range(pitch):
            scores[row * pitch + i] -= fraction * sums[i]


cdef double compute_scoring_step(
    const float* scores, const float* curvatures, Py_ssize_t size, float variance,
) noexcept nogil:
    """Return the next v of Fisher scoring, given q and c g for each entry."""
    cdef float numerators[SCORING_BLOCK_SIZE]
    cdef float denominators[SCORING_BLOCK_SIZE]
    cdef float one = 1, factor, score, curvature
    cdef double numerator = 0.0, denominator = 1e-300
    cdef Py_ssize_t n, i
    while size:
        n = min(size, <Py_ssize_t>SCORING_BLOCK_SIZE)
        for i in range(n):
            factor = one / (one + curvatures[i] * variance)
            score, curvature = scores[i] * factor, curvatures[i] * factor
            numerators[i] = score * score - curvature * factor
            denominators[i] = curvature * curvature
        numerator += sum_array(&numerators[0], n)
        denominator += sum_array(&denominators[0], n)
        scores, curvatures, size = scores + n, curvatures + n, size - n
    return numerator / denominator


cdef double compute_evidence_gain(
    const float* scores, const float* curvatures, Py_ssize_t size, float variance,
) noexcept nogil:
    cdef float terms[SCORING_BLOCK_SIZE]
    cdef float one = 1, inflation
    cdef double gain = 0.0
    cdef Py_ssize_t n, i
    while size:
        n = min(size, <Py_ssize_t>SCORING_BLOCK_SIZE)
        for i in range(n):
            inflation = one + curvatures[i] * variance
            terms[i] = scores[i] * variance / inflation * scores[i] - real_log(inflation)
        gain += sum_array(&terms[0], n) / 2
        scores, curvatures, size = scores + n, curvatures + n, size - n
    return gain


def maximize_embedding_evidence(
    const Py_ssize_t[:, ::1] lookups, float[:, ::1] scores, const float[:, ::1] curvatures,
    const float[::1] counts, double[::1] variances, double[::1] gains,
):
    """Write each table's most probable prior variance, and its gain in log evidence.

    `scores` holds q, and is overwritten. `curvatures` holds c g.
    """
    cdef Py_ssize_t pitch = scores.shape[1], index, start, size, _
    cdef float[::1] sums = np.empty(pitch, np.float32)
    # This only keeps single precision finite.
    cdef double variance, max_variance = 1e12
    with nogil:
        for index in range(lookups.shape[0]):
            start = (<const Lookup*>&lookups[index, 0]).start
            size = (<const Lookup*>&lookups[index, 0]).size
            center_scores(&scores[start, 0], &counts[start], size, pitch, &sums[0])
            variance = 0.0
            for _ in range(N_SCORING_STEPS):
                variance = minimum(maximum(compute_scoring_step(
                    &scores[start, 0], &curvatures[start, 0], size * pitch, variance), 0.0),
                    max_variance)
                if not variance:
                    break
            variances[index] = variance
            gains[index] = compute_evidence_gain(
                &scores[start, 0], &curvatures[start, 0], size * pitch, variance)
