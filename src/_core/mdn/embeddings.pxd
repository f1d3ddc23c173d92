"""Tables of vectors that are added to the first layer, indexed by a level or by a feature's rank.

A lookup reads a coordinate u in [0, 1] at the position u * n_intervals of its table. It takes the
row before that position if it is stepwise, and otherwise interpolates the two rows around it. The
row after the last is the first, so a table with n_intervals rows is periodic.

The SIMD vectors run along a table's rows here, so tiles have one row per sample.
"""

from libc.string cimport memset
from simd.products cimport Floats
from simd.tiles cimport PITCH, TILE


cdef struct Lookup:
    # A row of `EmbeddingTables.lookups`. The table has `size` rows, from index `start` on.
    Py_ssize_t coordinate, start, size, n_intervals, is_stepwise


cdef struct Stencils:
    # For each sample of a tile: the two rows that a lookup reads, and the weight of the second.
    int first[TILE]
    int second[TILE]
    float fractions[TILE]


cdef struct Tables:
    Py_ssize_t n_lookups
    const Lookup* lookups
    # Each row has `width` entries, and is padded to `pitch`, which is `n_vectors` SIMD vectors.
    Py_ssize_t width, pitch, n_vectors
    Floats* vectors


cdef inline Tables make_tables(
    const Py_ssize_t[:, ::1] lookups, const float[:, ::1] vectors, Py_ssize_t width,
):
    """Point to the two arrays, which must outlive the result."""
    cdef const Py_ssize_t* entries = &lookups[0, 0] if lookups.shape[0] else NULL
    return Tables(lookups.shape[0], <const Lookup*>entries, width, vectors.shape[1],
                  vectors.shape[1] * sizeof(float) // sizeof(Floats), <Floats*>&vectors[0, 0])


cdef inline void locate_rows(
    const Lookup* lookup, const float* coordinates, Py_ssize_t coordinate_pitch, Py_ssize_t n,
    Stencils* out,
) noexcept nogil:
    cdef int start = lookup.start, size = lookup.size, last = lookup.n_intervals - 1, index
    cdef float n_intervals = lookup.n_intervals, is_linear = not lookup.is_stepwise, position
    cdef Py_ssize_t t
    coordinates += lookup.coordinate * coordinate_pitch
    for t in range(n):
        position = coordinates[t] * n_intervals
        index = min(<int>position, last)
        out.first[t] = start + index
        out.second[t] = start + (index + 1 if index + 1 < size else 0)
        out.fractions[t] = is_linear * (position - index)


cdef inline void sum_vectors(
    const Tables* tables, const float* coordinates, Py_ssize_t coordinate_pitch, Py_ssize_t n,
    Floats* sums,
) noexcept nogil:
    """Write each sample's sum over all lookups. `sums` has the shape (n_vectors, n)."""
    cdef Py_ssize_t stride = tables.n_vectors, index, i, t
    cdef const Floats* vectors
    cdef Floats low
    cdef Stencils rows
    memset(sums, 0, n * stride * sizeof(Floats))
    for index in range(tables.n_lookups):
        locate_rows(&tables.lookups[index], coordinates, coordinate_pitch, n, &rows)
        for i in range(stride):
            vectors = tables.vectors + i
            if tables.lookups[index].is_stepwise:
                for t in range(n):
                    sums[i * n + t] += vectors[rows.first[t] * stride]
                continue
            for t in range(n):
                low = vectors[rows.first[t] * stride]
                sums[i * n + t] += low + rows.fractions[t] * (
                    vectors[rows.second[t] * stride] - low)


cdef inline void scatter_deltas(
    const Lookup* lookup, const Stencils* rows, const Floats* deltas, Py_ssize_t stride,
    Py_ssize_t n, Floats* gradients,
) noexcept nogil:
    """Add each sample's delta to the `gradients` of the rows that it read."""
    cdef Py_ssize_t i, t
    cdef Floats delta, part
    for i in range(stride):
        if lookup.is_stepwise:
            for t in range(n):
                gradients[rows.first[t] * stride + i] += deltas[t * stride + i]
            continue
        for t in range(n):
            delta = deltas[t * stride + i]
            part = rows.fractions[t] * delta
            gradients[rows.first[t] * stride + i] += delta - part
            gradients[rows.second[t] * stride + i] += part


cdef inline void transpose_sums(
    const Tables* tables, const Floats* sums, Py_ssize_t n, float* out,
) noexcept nogil:
    """Copy `sums` to a tile with one row per unit, and rows of padding."""
    # A constant stride lets the compiler use shuffles.
    cdef Py_ssize_t n_lanes = sizeof(Floats) // sizeof(float), i, lane, t
    cdef const float* values
    for i in range(tables.n_vectors):
        values = <const float*>(sums + i * n)
        for t in range(n):
            for lane in range(n_lanes):
                out[lane * PITCH + t] = values[t * n_lanes + lane]
        out += n_lanes * PITCH
