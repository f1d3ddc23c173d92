"""Encoding of the columns of X as a tile of network inputs, and of radial basis functions."""

from cython cimport floating
from libc.math cimport NAN, fabs, floor
from libc.stdint cimport uintptr_t
from mixture1d.lanes cimport prefetch
from simd.products cimport multiply_tile
from simd.tiles cimport PITCH, TILE
from simd.vecmath cimport cos_turns, exp_unchecked, log1p, maximum, minimum, sin_turns

# The members of mdnreg._mdn.inputs.Encoding, in order.
cdef enum:
    LINEAR, COSINE, SINE, MISSING, TABLE, PHASE, LEVEL

cdef enum:
    # The linear encoding is the identity within this many scales of the location.
    LINEAR_RANGE = 3
    CACHE_LINE_BYTES = 64


cdef struct RowView:
    # Consecutive rows of a float64 array. The strides are in bytes.
    const char* data
    Py_ssize_t n_rows, row_stride, column_stride


cdef inline RowView make_row_view(const double[:, :] array) noexcept:
    return RowView(<const char*>&array[0, 0], array.shape[0], array.strides[0], array.strides[1])


cdef inline RowView slice_rows(RowView view, Py_ssize_t start, Py_ssize_t max_rows) noexcept nogil:
    view.data += start * view.row_stride
    view.n_rows = min(max_rows, view.n_rows - start)
    return view


cdef inline void gather_column(
    RowView view, Py_ssize_t column, Py_ssize_t n, double* out,
) noexcept nogil:
    """Copy one column to `out`, and pad it to n values with its first value."""
    cdef const char* data = view.data + column * view.column_stride
    cdef Py_ssize_t t
    for t in range(view.n_rows):
        out[t] = (<const double*>(data + t * view.row_stride))[0]
    # The hardware prefetcher misses large strides. Prefetch the next tile, once per cache line.
    if view.row_stride > CACHE_LINE_BYTES and column % (CACHE_LINE_BYTES // 8) == 0:
        for t in range(view.n_rows):
            prefetch(<uintptr_t>data + (view.n_rows + t) * view.row_stride)
    for t in range(view.n_rows, n):
        out[t] = (<const double*>data)[0]


cdef inline double compress_tail(double z) noexcept nogil:
    """Return z within +-LINEAR_RANGE. Beyond it, grow logarithmically to limit outliers."""
    cdef double limit = LINEAR_RANGE
    cdef double compressed = limit + log1p(minimum(maximum(fabs(z) - limit, 0.0), 1e300))
    return z if fabs(z) <= limit else (compressed if z > 0.0 else -compressed)


cdef struct InputSource:
    # A row of InputEncoder.sources.
    Py_ssize_t column, encoding, table_start, table_size


cdef struct InputSettings:
    # A row of InputEncoder.settings. With v the encoding of (x - location) / scale, or 0 where x is
    # NaN, the input is (clip(v, low, high) - mean) * gain.
    double location, scale, low, high, mean, gain, missing_variance


cdef struct TableRow:
    # A row of InputEncoder.tables.
    double knot, value, variance


cdef struct Encoder:
    Py_ssize_t n_inputs
    const InputSource* sources
    const InputSettings* settings
    const TableRow* tables


cdef inline Encoder make_encoder(encoder):
    """Point to the arrays of an `InputEncoder`, which must outlive the result."""
    cdef const Py_ssize_t[:, ::1] sources = encoder.sources
    cdef const double[:, ::1] settings = encoder.settings
    cdef const double[:, ::1] tables = encoder.tables
    if not sources.shape[0]:
        return Encoder(0, NULL, NULL, NULL)
    cdef const double* table_rows = &tables[0, 0] if tables.shape[0] else NULL
    return Encoder(sources.shape[0], <const InputSource*>&sources[0, 0],
                   <const InputSettings*>&settings[0, 0],
                   <const TableRow*>table_rows)


cdef inline void interpolate_table(
    const TableRow* table, Py_ssize_t size, Py_ssize_t n, double* values, double* variances,
) noexcept nogil:
    """Replace `values` by their interpolants in `size` >= 2 rows, and add to `variances`."""
    cdef int indices[TILE]
    cdef int length = <int>size - 1, half
    cdef const TableRow* row
    cdef double fraction
    cdef Py_ssize_t t
    for t in range(n):
        indices[t] = 0
    # The bisections are interleaved, which hides the latency of their loads.
    while length > 1:
        half = length // 2
        for t in range(n):
            indices[t] += half * (table[indices[t] + half].knot <= values[t])
        length -= half
    for t in range(n):
        row = table + indices[t]
        # Differences of halves cannot overflow.
        fraction = (0.5 * values[t] - 0.5 * row.knot) / (0.5 * row[1].knot - 0.5 * row.knot)
        fraction = minimum(maximum(fraction, 0.0), 1.0)
        values[t] = row.value + fraction * (row[1].value - row.value)
        variances[t] += row.variance + fraction * (row[1].variance - row.variance)


cdef inline void encode_tile(
    Encoder encoder, RowView X, RowView projected, Py_ssize_t n, floating* out,
    Py_ssize_t out_pitch, double* clipping_distances, double* relative_variances,
) noexcept nogil:
    """Write the (D, n) inputs, the squared clipping distances and the relative variances.

    Linear inputs and tables read `projected`. The others read `X`, so a date keeps its cycles.
    """
    cdef double values[TILE]
    cdef double is_observed[TILE]
    cdef InputSettings settings
    cdef double clipped
    # A larger double has almost no fractional part, and so no angle.
    cdef double max_turns = 1e15
    cdef Py_ssize_t index, t, encoding, n_in_tails
    for t in range(n):
        clipping_distances[t] = relative_variances[t] = 0.0
    for index in range(encoder.n_inputs):
        encoding, settings, n_in_tails = encoder.sources[index].encoding, encoder.settings[index], 0
        gather_column(projected if encoding == LINEAR or encoding == TABLE else X,
                      encoder.sources[index].column, n, values)
        if encoding == LEVEL:
            for t in range(n):
                values[t] = values[t] if values[t] < settings.scale else NAN
        for t in range(n):
            is_observed[t] = 1.0 if values[t] == values[t] else 0.0
            values[t] = values[t] if values[t] == values[t] else settings.location
            relative_variances[t] += (1.0 - is_observed[t]) * settings.missing_variance
        if encoding != TABLE:
            for t in range(n):
                values[t] = (values[t] - settings.location) / settings.scale
                n_in_tails += fabs(values[t]) > <double>LINEAR_RANGE
        if encoding == TABLE:
            interpolate_table(encoder.tables + encoder.sources[index].table_start,
                              encoder.sources[index].table_size, n, values, relative_variances)
        elif encoding == LINEAR:
            if n_in_tails:
                for t in range(n):
                    values[t] = compress_tail(values[t])
        elif encoding == MISSING:
            for t in range(n):
                values[t] = 1.0 - is_observed[t]
        elif encoding == LEVEL:
            for t in range(n):
                values[t] = (0.0 if values[t] else 1.0) if is_observed[t] else settings.mean
        elif encoding == PHASE:
            for t in range(n):
                values[t] = values[t] - floor(values[t]) if fabs(values[t]) < max_turns else 0.0
        else:
            for t in range(n):
                values[t] = values[t] if fabs(values[t]) < max_turns else 0.0
                values[t] = is_observed[t] * (
                    cos_turns(values[t]) if encoding == COSINE else sin_turns(values[t]))
        for t in range(n):
            clipped = minimum(maximum(values[t], settings.low), settings.high)
            clipping_distances[t] += (values[t] - clipped) * (values[t] - clipped)
            out[index * out_pitch + t] = <floating>((clipped - settings.mean) * settings.gain)


cdef struct RadialBasis:
    # With p = metric @ inputs, the log of the basis functions is coefficients @ (p, |p|**2, 1).
    Py_ssize_t n_inputs, n_axes, n_centres
    const double* metric
    const double* coefficients
    bint is_diagonal


cdef inline RadialBasis make_radial_basis(
    const double[:, ::1] metric, const double[:, ::1] coefficients,
):
    """Point to the two arrays, which must outlive the result."""
    cdef const double* entries = &metric[0, 0] if metric.shape[1] else NULL
    cdef bint is_diagonal = metric.shape[0] == metric.shape[1]
    cdef Py_ssize_t i
    if is_diagonal:
        for i in range(metric.shape[0] * metric.shape[1]):
            is_diagonal &= entries[i] == 0 or i % (metric.shape[1] + 1) == 0
    return RadialBasis(metric.shape[1], metric.shape[0], coefficients.shape[0], entries,
                       &coefficients[0, 0], is_diagonal)


cdef inline Py_ssize_t get_radial_scratch_size(RadialBasis basis) noexcept nogil:
    """Return the number of doubles in the `points` buffer of `evaluate_radial_tile`."""
    return (basis.n_axes + 2) * PITCH


cdef inline void evaluate_radial_tile(
    RadialBasis basis, const double* inputs, Py_ssize_t input_pitch, Py_ssize_t n, double* points,
    double* out, Py_ssize_t out_pitch,
) noexcept nogil:
    """Write one row per basis function, and a last row of ones. `points` is a scratch buffer."""
    cdef double* squared_norms = points + basis.n_axes * PITCH
    cdef Py_ssize_t _, i, t
    cdef double factor
    # Smaller activations have no effect, and their products would be subnormal.
    cdef double min_exponent = -150.0
    if basis.is_diagonal:
        for i in range(basis.n_axes):
            factor = basis.metric[i * (basis.n_axes + 1)]
            for t in range(n):
                points[i * PITCH + t] = factor * inputs[i * input_pitch + t]
    else:
        multiply_tile(basis.n_axes, n, basis.n_inputs, basis.metric, basis.n_inputs, 1, inputs,
                      input_pitch, points, PITCH)
    for t in range(n):
        squared_norms[t], squared_norms[PITCH + t] = 0.0, 1.0
    for i in range(basis.n_axes):
        for t in range(n):
            squared_norms[t] += points[i * PITCH + t] * points[i * PITCH + t]
    multiply_tile(basis.n_centres, n, basis.n_axes + 2, basis.coefficients, basis.n_axes + 2, 1,
                  points, PITCH, out, out_pitch)
    for _ in range(basis.n_centres):
        for t in range(n):
            out[t] = exp_unchecked(minimum(maximum(out[t], min_exponent), 0.0))
        out += out_pitch
    for t in range(n):
        out[t] = 1.0
