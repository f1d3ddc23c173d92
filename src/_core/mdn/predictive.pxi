# Prediction by a fitted model, from the rows of X to the targets' original units in one pass.
#
# A `Predictive` holds pointers into a model's arrays, so that a call on one row needs no setup.
# Tiles are padded to whole vectors, so a row's result does not depend on its index in the batch.
# This file has what both models share: the inputs, the targets' scales and the background kernels.

import numpy as np

from mdn.buffers cimport BufferList, add_buffer, allocate_buffers
from mdn.encoding cimport Encoder, RowView, gather_column, make_encoder, make_row_view, slice_rows
from mdn.families cimport (
    Family,
    FixedKernel,
    compute_kernel_inputs,
    has_intervals,
    make_fixed_kernel,
    remove_whole_periods,
)
from simd.products cimport get_partial_sum_size
from simd.tiles cimport PITCH, TILE, exponentiate_columns
from simd.vecmath cimport log, maximum, minimum

cdef enum:
    # The rows of `Tile.targets` for one target: its standardized values, then u and v.
    ROWS_PER_TARGET = 3
    FLOAT_ROW_BYTES = 4 * PITCH
    DOUBLE_ROW_BYTES = 8 * PITCH


cdef struct TargetScale:
    double location, scale
    Family family


cdef struct Tile:
    RowView X
    # The rows of X, projected onto the domain of the training features.
    RowView projected
    # Its shifts and variances are in the units of the latent targets.
    Projection projection
    Py_ssize_t n_features
    # X.n_rows, rounded up to whole vectors.
    Py_ssize_t n
    # ROWS_PER_TARGET rows for each target. `compute_kernel_inputs` defines u and v.
    double* targets
    # One for each target.
    Intervals* intervals
    # Each row's squared distance from the clipping range of the inputs. The subclass writes it.
    double* clipping_distances
    # Each row's variance is multiplied by 1 + this. The subclass writes it, and applies it.
    double* relative_variances
    # n_terms rows for the model, followed by one for each background kernel.
    double* log_terms
    # The subclass's own struct of buffers.
    void* model_buffers


cdef struct KernelOutputs:
    # One tile of the arrays of `mdnreg._mdn.context.KernelArrays`. NULL marks an omitted array.
    double* weights
    double* means
    double* scales
    double* model_variances
    double* correlation_factors
    Py_ssize_t kernel_stride, target_stride


cdef inline void fill_row(double* row, Py_ssize_t n, double value) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(n):
        row[t] = value


cdef inline void add_log_sum_exp(
    double* rows, Py_ssize_t n_rows, Py_ssize_t n, double* out, double sign,
) noexcept nogil:
    """Add sign * log(sum(exp(rows))) to `out`, column by column. This overwrites `rows`."""
    cdef double maxima[TILE]
    cdef double sums[TILE]
    cdef Py_ssize_t t
    exponentiate_columns(rows, PITCH, n_rows, n, &maxima[0], &sums[0])
    for t in range(n):
        out[t] += sign * (maxima[t] + log(sums[t]))


cdef inline void add_log_kernel(
    const double* kernel, Py_ssize_t n_targets, const Tile* tile, const double* base, double* out,
) noexcept nogil:
    """Write out = base + the log density of `kernel`, a row of `tabulate_kernels`, on the tile."""
    cdef const double* u = tile.targets + PITCH
    cdef double log_normalizer = kernel[0], a, b, z
    cdef Py_ssize_t n = tile.n, j, t
    for j in range(n_targets):
        a, b = kernel[1 + 2 * j], kernel[2 + 2 * j]
        if tile.intervals[j].exist:
            add_log_kernel_intervals(&tile.intervals[j], u, a, b, log_normalizer, n, base, out)
        else:
            for t in range(n):
                z = a * u[t] + b * u[PITCH + t]
                out[t] = (base[t] + log_normalizer) - z * z
        u, base, log_normalizer = u + ROWS_PER_TARGET * PITCH, out, 0.0


cdef inline double compute_extrapolation_odds(double clipping_distance) noexcept nogil:
    """Return the odds that a row is too far outside the training inputs for the network to apply.

    That fraction of the row's weight goes to the first background kernel. The odds are
    (distance / 2)**4, so they reach 1 at two standard deviations outside the range. A model that
    projects its rows onto the domain has a clipping distance only for extreme training values.
    """
    return clipping_distance * clipping_distance * 0.0625


cdef class Predictive:
    """The base class of the compiled models. `config` is a `PredictiveConfig`."""

    cdef readonly Py_ssize_t n_kernels
    cdef Py_ssize_t n_targets, n_background, n_terms, tile_rows
    cdef Encoder encoder
    # It has no columns unless `set_extrapolation` was called.
    cdef Domain domain
    cdef TargetScale* target_scales
    cdef const double[::1] background_weights
    cdef const double[:, ::1] background_table
    # The sum of the targets' log scales, and the total weight of the non-background kernels.
    cdef double log_scale, kernel_mass
    # Keeps alive the objects that the pointers refer to.
    cdef list references

    def __init__(self, config):
        cdef Py_ssize_t j
        self.references = [config]
        self.encoder = make_encoder(config.inputs)
        self.n_targets, self.n_background = config.background_means.shape
        self.target_scales = <TargetScale*>self.allocate_bytes(self.n_targets * sizeof(TargetScale))
        for j, target in enumerate(config.targets.columns):
            self.target_scales[j] = TargetScale(
                target.location, target.scale, Family(target.family.is_circular))
            self.log_scale += log(target.scale)
        self.background_weights = config.targets.background_weights
        self.kernel_mass = 1 - config.targets.background_weights.sum()
        self.background_table = self.tabulate_kernels(
            config.background_means, config.background_scales)

    def set_extrapolation(self, extrapolation):
        """Evaluate rows outside the domain of an `Extrapolation` at its edge, and continue them."""
        self.references.append(extrapolation)
        self.domain = make_domain(extrapolation)

    cdef void* allocate_bytes(self, Py_ssize_t n_bytes) except NULL:
        """Return zeroed, aligned memory that lives as long as this object."""
        cdef void* address
        cdef BufferList buffers
        buffers.count = 0
        add_buffer(&buffers, &address, n_bytes)
        self.references.append(allocate_buffers(&buffers, zero_fill=True))
        return address

    cdef tabulate_kernels(self, const double[:, :] means, const double[:, :] scales):
        """Return a row per fixed kernel: its log normalizer, then a and b for each target.

        `FixedKernel` defines a and b.
        """
        cdef double[:, ::1] table = np.zeros((means.shape[1], 1 + 2 * self.n_targets))
        cdef FixedKernel kernel
        cdef Py_ssize_t k, j
        for k in range(means.shape[1]):
            for j in range(self.n_targets):
                kernel = make_fixed_kernel(self.target_scales[j].family, means[j, k], scales[j, k])
                table[k, 0] += kernel.log_normalizer
                table[k, 1 + 2 * j], table[k, 2 + 2 * j] = kernel.a, kernel.b
        return table

    cdef void compute_log_terms(self, Tile* tile, double* log_terms) noexcept nogil:
        """Write n_terms rows whose exponentials sum to the model's density at the targets."""

    cdef void write_model_kernels(self, Tile* tile, const KernelOutputs* out) noexcept nogil:
        """Write the non-background kernels, with weights that sum to 1."""

    cdef void write_background_kernels(
        self, const Tile* tile, const KernelOutputs* out,
    ) noexcept nogil:
        """Write the background kernels' parameters other than weights, if they vary by row."""

    cdef bytearray allocate_model_buffers(self, Tile* tile, BufferList* buffers):
        """Add the subclass's buffers to `buffers`, allocate all, and set `tile.model_buffers`."""
        raise NotImplementedError

    cdef bytearray allocate_tile(self, Tile* tile, Py_ssize_t n_features):
        """Allocate the buffers of one call, and return the memory that `tile` points into."""
        cdef BufferList buffers
        buffers.count = 0
        tile.n_features, tile.projection.n_outside = n_features, 0
        if self.domain.n_columns:
            add_buffer(&buffers, &tile.projection.features, n_features * DOUBLE_ROW_BYTES)
            add_buffer(&buffers, &tile.projection.shifts, self.n_targets * DOUBLE_ROW_BYTES)
            add_buffer(&buffers, &tile.projection.variances, self.n_targets * DOUBLE_ROW_BYTES)
        add_buffer(&buffers, &tile.clipping_distances, DOUBLE_ROW_BYTES)
        add_buffer(&buffers, &tile.relative_variances, DOUBLE_ROW_BYTES)
        add_buffer(&buffers, &tile.targets, ROWS_PER_TARGET * self.n_targets * DOUBLE_ROW_BYTES)
        add_buffer(&buffers, &tile.intervals, self.n_targets * sizeof(Intervals))
        add_buffer(&buffers, &tile.log_terms, (self.n_terms + self.n_background) * DOUBLE_ROW_BYTES)
        return self.allocate_model_buffers(tile, &buffers)

    cdef void select_rows(self, Tile* tile, RowView X, Py_ssize_t start) noexcept nogil:
        """Point `tile` to the rows of X from `start` on, and project them."""
        cdef Py_ssize_t vector_floats = get_partial_sum_size(1, 4)
        tile.X = tile.projected = slice_rows(X, start, self.tile_rows)
        tile.n = (tile.X.n_rows + vector_floats - 1) // vector_floats * vector_floats
        if self.domain.n_columns:
            project_tile(&self.domain, tile.X, tile.n_features, tile.n, &tile.projection)
            tile.projected = RowView(<const char*>tile.projection.features, tile.n, sizeof(double),
                                     DOUBLE_ROW_BYTES)

    cdef void standardize_targets(
        self, const Tile* tile, RowView lows, const RowView* highs, double* log_jacobians,
    ) noexcept nogil:
        """Write `tile.targets` from points `lows`, or from intervals unless `highs` is NULL."""
        cdef Py_ssize_t n = tile.n, j, t
        cdef double* row
        cdef TargetScale target
        # This overflows when squared, giving a density of 0, but cannot produce inf - inf.
        cdef double bound = 1e200
        fill_row(log_jacobians, n, -self.log_scale)
        for j in range(self.n_targets):
            row, target = tile.targets + ROWS_PER_TARGET * j * PITCH, self.target_scales[j]
            gather_column(lows, j, n, row)
            tile.intervals[j].exist = False
            if highs:
                gather_column(highs[0], j, n, row + PITCH)
                tile.intervals[j].exist = has_intervals(row, row + PITCH, n)
            if tile.intervals[j].exist:
                load_intervals(&tile.intervals[j], target.location, target.scale, n, row,
                               row + PITCH, log_jacobians)
            remove_whole_periods(target.family, target.scale, n, row)
            for t in range(n):
                row[t] = minimum(maximum((row[t] - target.location) / target.scale, -bound), bound)
            compute_kernel_inputs(target.family, row, n, row + PITCH, row + 2 * PITCH)

    def write_log_density(
        self, const double[:, :] X, const double[:, :] y, double[::1] out,
        const double[:, :] highs=None,
    ):
        """Write log p(y | x) to `out`, for `X` of shape (n, d) and latent `y` of shape (n, c).

        Where an entry of `highs` exceeds that of `y`, the target is the interval between them.
        """
        cdef bint takes_intervals = highs is not None
        cdef RowView high_ends = make_row_view(highs if takes_intervals else y), tile_highs
        cdef Tile tile
        _memory = self.allocate_tile(&tile, X.shape[1])
        cdef RowView features = make_row_view(X), targets = make_row_view(y)
        cdef double* log_terms = tile.log_terms
        cdef double* background_terms = log_terms + self.n_terms * PITCH
        cdef double log_weights[TILE]
        cdef double result[TILE]
        cdef double odds, weight, log_kernel_mass = log(self.kernel_mass)
        cdef Py_ssize_t start = 0, n, k, t
        with nogil:
            while start < features.n_rows:
                self.select_rows(&tile, features, start)
                tile_highs = slice_rows(high_ends, start, tile.X.n_rows)
                self.standardize_targets(&tile, slice_rows(targets, start, tile.X.n_rows),
                                         &tile_highs if takes_intervals else NULL, result)
                self.compute_log_terms(&tile, log_terms)
                n = tile.n
                for k in range(self.n_terms):
                    for t in range(n):
                        log_terms[k * PITCH + t] += log_kernel_mass
                # The weights sum to 1 + odds, and `result` gains the normalization.
                for k in range(self.n_background):
                    weight = self.background_weights[k]
                    if k == 0:
                        for t in range(n):
                            odds = compute_extrapolation_odds(tile.clipping_distances[t])
                            log_weights[t] = log(weight + odds)
                            result[t] -= log(1.0 + odds)
                    else:
                        fill_row(log_weights, n, log(weight))
                    add_log_kernel(&self.background_table[k, 0], self.n_targets, &tile, log_weights,
                                   background_terms + k * PITCH)
                add_log_sum_exp(log_terms, self.n_terms + self.n_background, n, result, 1.0)
                for t in range(tile.X.n_rows):
                    out[start + t] = result[t]
                start += tile.X.n_rows

    def write_kernels(
        self, const double[:, :] X, kernels, Py_ssize_t offset, const double[:, :] projected=None,
    ):
        """Write the mixtures of `X` to the `KernelArrays` `kernels`, from index `offset` on.

        `kernels.correlation_factors` must be zero on entry. Shared arrays are not written, so the
        caller must extrapolate them. `projected`, if given, replaces the projection of `X`.
        Return the number of rows that are outside the domain.
        """
        cdef double[:, ::1] weights = kernels.weights
        cdef double[:, :, ::1] means = None, scales = None, model_variances = None
        cdef double[:, :, :, ::1] correlation_factors = None
        if not kernels.is_shared:
            means, scales = kernels.means, kernels.scales
            model_variances = kernels.model_variances
            correlation_factors = kernels.correlation_factors
        cdef Tile tile
        _memory = self.allocate_tile(&tile, X.shape[1])
        cdef bint has_projected = projected is not None
        cdef RowView features = make_row_view(X)
        cdef RowView projected_rows = make_row_view(projected) if has_projected else features
        cdef KernelOutputs out = KernelOutputs(NULL, NULL, NULL, NULL, NULL, weights.shape[1],
                                               weights.shape[0] * weights.shape[1])
        cdef Py_ssize_t start = 0, n_outside = 0
        with nogil:
            while start < features.n_rows:
                out.weights = &weights[0, offset + start]
                if means is not None:
                    out.means = &means[0, 0, offset + start]
                    out.scales = &scales[0, 0, offset + start]
                if model_variances is not None:
                    out.model_variances = &model_variances[0, 0, offset + start]
                if correlation_factors is not None:
                    out.correlation_factors = &correlation_factors[0, 0, 0, offset + start]
                self.select_rows(&tile, features, start)
                if has_projected:
                    tile.projected = slice_rows(projected_rows, start, tile.X.n_rows)
                n_outside += tile.projection.n_outside
                self.write_model_kernels(&tile, &out)
                self.add_background_weights(&tile, out.weights, out.kernel_stride)
                self.write_background_kernels(&tile, &out)
                start += tile.X.n_rows
        return n_outside

    cdef void add_background_weights(
        self, const Tile* tile, double* weights, Py_ssize_t kernel_stride,
    ) noexcept nogil:
        """Write the background's weights after the model's, and normalize all of them."""
        cdef double normalizers[TILE]
        cdef const double* distances = tile.clipping_distances
        cdef Py_ssize_t n = tile.X.n_rows, _, k, t
        cdef double kernel_mass = self.kernel_mass, weight
        for t in range(n):
            normalizers[t] = 1.0 / (1.0 + compute_extrapolation_odds(distances[t]))
        for _ in range(self.n_kernels - self.n_background):
            for t in range(n):
                weights[t] *= kernel_mass * normalizers[t]
            weights += kernel_stride
        for k in range(self.n_background):
            weight = self.background_weights[k]
            for t in range(n):
                weights[t] = (weight + (
                    compute_extrapolation_odds(distances[t]) if k == 0 else 0.0)) * normalizers[t]
            weights += kernel_stride
