"""Natural-gradient steps on the tables of `embeddings.pxd`.

The vectors are expressed in the eigenbasis of the first layer's curvature g per unit of sample
weight. A row with count c then has the posterior variance 1 / (c g + alpha) in each direction.

For a table of levels, the forward pass samples that posterior, so that the later layers cannot fit
the noise of rare levels. A step visits only the levels in its batch, so its cost does not depend on
their number. An interpolated table is small and its counts are even, so all its rows step at once.
"""

from libc.math cimport sqrtf
from libc.stdint cimport uint64_t
from libc.string cimport memset
from mdn.embeddings cimport (
    Lookup,
    Stencils,
    Tables,
    locate_rows,
    scatter_deltas,
    sum_vectors,
    transpose_sums,
)
from simd.hashing cimport hash_counter
from simd.products cimport Floats, multiply_tile
from simd.tiles cimport PITCH, TILE, sum_array

# Cython would cast the numerator to a vector, which C forbids.
cdef extern from *:
    """#define divide_by_vector(numerator, vector) ((numerator) / (vector))"""
    Floats divide_by_vector(float numerator, Floats vector) noexcept nogil


cdef struct EmbeddingTrainer:
    Tables tables
    const float* coordinates
    Py_ssize_t coordinate_pitch
    # (width, pitch), with one direction per column.
    const float* basis
    # g for each direction, c for each row, and alpha for each lookup.
    Floats* curvatures
    const float* counts
    const float* precisions
    # Standard normal values, of which each tile reads a random range. NULL gives no noise.
    const float* noise
    uint64_t n_noise_offsets, noise_key
    # The steps of one pass over the data add up to a Newton step, times
    # learning_rate / (step_window + min_window * sample weight / c).
    float learning_rate, step_window, min_window
    # The sum of all sample weights, and the rate at which g follows the squared deltas.
    float weight_sum, curvature_decay
    # Scratch buffers: two with a row per sample or per table row, and two with a row per unit.
    Floats* sums
    Floats* scratch
    float* rotated
    float* offsets


cdef inline void locate_tile(
    const EmbeddingTrainer* trainer, const Lookup* lookup, Py_ssize_t start, Py_ssize_t n,
    Stencils* out,
) noexcept nogil:
    locate_rows(lookup, trainer.coordinates + start, trainer.coordinate_pitch, n, out)


cdef inline void add_posterior_noise(
    EmbeddingTrainer* trainer, Py_ssize_t start, Py_ssize_t n,
) noexcept nogil:
    """Add to `trainer.sums` one draw from the posterior of each sample's levels."""
    cdef Py_ssize_t stride = trainer.tables.n_vectors, index, i, t
    cdef Floats* variances = trainer.scratch
    cdef const float* counts = trainer.counts
    cdef Floats curvature
    cdef Stencils rows
    cdef float alpha
    memset(variances, 0, n * stride * sizeof(Floats))
    for index in range(trainer.tables.n_lookups):
        if trainer.tables.lookups[index].is_stepwise:
            locate_tile(trainer, &trainer.tables.lookups[index], start, n, &rows)
            for i in range(stride):
                curvature, alpha = trainer.curvatures[i], trainer.precisions[index]
                for t in range(n):
                    variances[i * n + t] += divide_by_vector(
                        1, counts[rows.first[t]] * curvature + alpha)
    trainer.noise_key = hash_counter(trainer.noise_key, 1)
    cdef const float* noise = trainer.noise + trainer.noise_key % trainer.n_noise_offsets
    cdef float* sums = <float*>trainer.sums
    for i in range(n * trainer.tables.pitch):
        sums[i] += sqrtf((<float*>variances)[i]) * noise[i]


cdef inline float* compute_offsets(
    EmbeddingTrainer* trainer, Py_ssize_t start, Py_ssize_t n,
) noexcept nogil:
    """Return the tile that is added to the first layer for n samples from `start`, or NULL."""
    cdef const Tables* tables = &trainer.tables
    if not tables.n_lookups:
        return NULL
    sum_vectors(tables, trainer.coordinates + start, trainer.coordinate_pitch, n, trainer.sums)
    if trainer.noise:
        add_posterior_noise(trainer, start, n)
    transpose_sums(tables, trainer.sums, n, trainer.rotated)
    multiply_tile(tables.width, n, tables.width, trainer.basis, tables.pitch, 1,
                  <const float*>trainer.rotated, PITCH, trainer.offsets, PITCH)
    return trainer.offsets


cdef inline const Floats* rotate_deltas(
    const EmbeddingTrainer* trainer, const float* deltas, Py_ssize_t n,
) noexcept nogil:
    """Return the first layer's `deltas` in the eigenbasis, with one row per sample."""
    cdef Py_ssize_t pitch = trainer.tables.pitch
    multiply_tile(n, pitch, trainer.tables.width, deltas, 1, PITCH, trainer.basis, pitch,
                  <float*>trainer.sums, pitch)
    return trainer.sums


cdef inline void update_curvatures(
    EmbeddingTrainer* trainer, const Floats* deltas, const float* sample_weights,
    float tile_weight, Py_ssize_t n,
) noexcept nogil:
    """Move g towards the mean square of `deltas`, which can grow many times within a round."""
    cdef Py_ssize_t stride = trainer.tables.n_vectors, i, t
    cdef float factors[TILE]
    cdef float epsilon = 1e-20, decay = trainer.curvature_decay, retained = 1 - decay
    cdef Floats curvature
    for t in range(n):
        factors[t] = decay / (tile_weight * sample_weights[t] + epsilon)
    for i in range(stride):
        curvature = retained * trainer.curvatures[i]
        for t in range(n):
            curvature += factors[t] * deltas[t * stride + i] * deltas[t * stride + i]
        trainer.curvatures[i] = curvature


cdef inline void update_levels(
    const EmbeddingTrainer* trainer, const Stencils* rows, float alpha, const Floats* deltas,
    const float* sample_weights, Py_ssize_t n,
) noexcept nogil:
    """Step each sample's level. A sample carries its fraction of that level's prior."""
    cdef Py_ssize_t stride = trainer.tables.n_vectors, i, t
    cdef float counts[TILE]
    cdef float rates[TILE]
    cdef float decays[TILE]
    cdef float learning_rate = trainer.learning_rate, step_window = trainer.step_window
    cdef float min_window = trainer.min_window, rate
    cdef Floats* vectors = trainer.tables.vectors
    cdef Floats* vector
    cdef Floats curvature
    for t in range(n):
        counts[t] = trainer.counts[rows.first[t]]
    for t in range(n):
        rate = learning_rate / (step_window * counts[t] + min_window * sample_weights[t])
        rates[t], decays[t] = rate * counts[t], rate * alpha * sample_weights[t]
    for i in range(stride):
        curvature = trainer.curvatures[i]
        for t in range(n):
            vector = vectors + rows.first[t] * stride + i
            vector[0] -= (rates[t] * deltas[t * stride + i] + decays[t] * vector[0]) * (
                divide_by_vector(1, counts[t] * curvature + alpha))


cdef inline void update_interpolated_table(
    const EmbeddingTrainer* trainer, const Lookup* lookup, const Stencils* rows, float alpha,
    const Floats* deltas, float tile_weight, Py_ssize_t n,
) noexcept nogil:
    """Step every row of a table, which must have at most PITCH."""
    cdef Py_ssize_t stride = trainer.tables.n_vectors, row, i
    cdef Floats* gradients = trainer.scratch
    cdef Floats* vectors = trainer.tables.vectors + lookup.start * stride
    cdef const float* counts = trainer.counts + lookup.start
    cdef float decay = alpha * tile_weight / trainer.weight_sum
    cdef float rate = trainer.learning_rate / trainer.step_window
    cdef Floats curvature
    memset(gradients, 0, lookup.size * stride * sizeof(Floats))
    scatter_deltas(lookup, rows, deltas, stride, n, gradients - lookup.start * stride)
    for i in range(stride):
        curvature = trainer.curvatures[i]
        for row in range(lookup.size):
            vectors[row * stride + i] -= rate * (
                gradients[row * stride + i] + decay * vectors[row * stride + i]
            ) / (counts[row] * curvature + alpha)


cdef inline void update_vectors(
    EmbeddingTrainer* trainer, const float* unit_deltas, const float* sample_weights,
    Py_ssize_t start, Py_ssize_t n,
) noexcept nogil:
    """Take one step on every table, given the first layer's deltas for n samples from `start`."""
    cdef const Floats* deltas = rotate_deltas(trainer, unit_deltas, n)
    cdef float tile_weight = sum_array(sample_weights, n), alpha
    cdef const Lookup* lookup
    cdef Stencils rows
    cdef Py_ssize_t index
    update_curvatures(trainer, deltas, sample_weights, tile_weight, n)
    for index in range(trainer.tables.n_lookups):
        lookup, alpha = &trainer.tables.lookups[index], trainer.precisions[index]
        locate_tile(trainer, lookup, start, n, &rows)
        if lookup.is_stepwise:
            update_levels(trainer, &rows, alpha, deltas, sample_weights, n)
        else:
            update_interpolated_table(trainer, lookup, &rows, alpha, deltas, tile_weight, n)
