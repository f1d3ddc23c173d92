# The predictive distribution of the fixed-kernel network.

from libc.math cimport sqrt
from mdn.encoding cimport (
    RadialBasis,
    encode_tile,
    evaluate_radial_tile,
    get_radial_scratch_size,
    make_radial_basis,
)
from mdn.families cimport add_log_densities, get_unit_factor
from simd.normal_interval cimport integrate_normal
from simd.products cimport multiply_tile

cdef enum:
    # The two buffers of `compute_logits` then stay close to the size of the L1 cache.
    GRID_TILE_ROWS = 64


cdef struct GridBuffers:
    # The input and the output of each layer alternate between these two.
    double* first
    double* second
    # The scratch buffer of `evaluate_radial_tile`.
    double* points


cdef class GridPredictive(Predictive):
    """The logits are the radial basis multiplied by each of `layers`, one or two matrices, in turn.

    `means` and `scales` have shape (c, M), and are on the standard scale. `is_movable`, also
    (c, M), is 1 where extrapolation moves a kernel, and 0 for a point mass. A row of relative
    variance r gets the logits (z + r * diffuse_logits) / (1 + r), which multiplies the variance of
    a narrow mode by about 1 + r.
    """

    cdef RadialBasis basis
    cdef const double[:, ::1] kernel_table
    cdef const double[:, ::1] means, scales, is_movable
    cdef const double[::1] diffuse_logits
    cdef const double* layer_weights[2]
    cdef Py_ssize_t layer_widths[2]
    cdef Py_ssize_t n_layers

    def __init__(
        self, config, *, metric, coefficients, list layers, means, scales, is_movable,
        diffuse_logits,
    ):
        super().__init__(config)
        cdef const double[:, ::1] matrix
        self.references.append((metric, coefficients, layers))
        self.basis = make_radial_basis(metric, coefficients)
        self.kernel_table = self.tabulate_kernels(means, scales)
        self.means, self.scales, self.is_movable = means, scales, is_movable
        self.diffuse_logits = diffuse_logits
        for matrix in layers:
            self.layer_weights[self.n_layers] = &matrix[0, 0]
            self.layer_widths[self.n_layers] = matrix.shape[0]
            self.n_layers += 1
        self.n_kernels = self.kernel_table.shape[0] + self.n_background
        self.n_terms, self.tile_rows = 1, GRID_TILE_ROWS

    cdef bytearray allocate_model_buffers(self, Tile* tile, BufferList* buffers):
        cdef GridBuffers grid
        cdef Py_ssize_t n_rows = max(self.kernel_table.shape[0], self.basis.n_centres + 1,
                                     self.basis.n_inputs)
        add_buffer(buffers, &grid.first, n_rows * DOUBLE_ROW_BYTES)
        add_buffer(buffers, &grid.second, n_rows * DOUBLE_ROW_BYTES)
        add_buffer(buffers, &grid.points, get_radial_scratch_size(self.basis) * sizeof(double))
        add_buffer(buffers, &tile.model_buffers, sizeof(grid))
        memory = allocate_buffers(buffers, zero_fill=False)
        (<GridBuffers*>tile.model_buffers)[0] = grid
        return memory

    cdef double* compute_logits(self, Tile* tile, double** free_buffer) noexcept nogil:
        """Return the buffer that holds the logits, and set `free_buffer` to the other one."""
        cdef const GridBuffers* grid = <GridBuffers*>tile.model_buffers
        cdef double* result = grid.first
        cdef double* other = grid.second
        cdef Py_ssize_t fan_in = self.basis.n_centres + 1, layer
        encode_tile(self.encoder, tile.X, tile.projected, tile.n, other, PITCH,
                    tile.clipping_distances, tile.relative_variances)
        evaluate_radial_tile(self.basis, other, PITCH, tile.n, grid.points, result, PITCH)
        for layer in range(self.n_layers):
            multiply_tile(self.layer_widths[layer], tile.n, fan_in, self.layer_weights[layer],
                          fan_in, 1, result, PITCH, other, PITCH)
            result, other, fan_in = other, result, self.layer_widths[layer]
        self.temper_logits(tile, result)
        free_buffer[0] = other
        return result

    cdef void temper_logits(self, const Tile* tile, double* logits) noexcept nogil:
        """Move each row's logits towards `diffuse_logits`, by the fraction r / (1 + r)."""
        cdef double fractions[TILE]
        cdef double diffuse_logit
        cdef Py_ssize_t n = tile.n, n_uncertain = 0, k, t
        for t in range(n):
            n_uncertain += tile.relative_variances[t] > 0.0
        if not n_uncertain:
            return
        for t in range(n):
            fractions[t] = tile.relative_variances[t] / (1.0 + tile.relative_variances[t])
        for k in range(self.diffuse_logits.shape[0]):
            diffuse_logit = self.diffuse_logits[k]
            for t in range(n):
                logits[t] += fractions[t] * (diffuse_logit - logits[t])
            logits += PITCH

    cdef void compute_log_terms(self, Tile* tile, double* log_terms) noexcept nogil:
        cdef double* log_joint
        cdef double* logits = self.compute_logits(tile, &log_joint)
        cdef Py_ssize_t n_kernels = self.kernel_table.shape[0], k
        for k in range(n_kernels):
            add_log_kernel(&self.kernel_table[k, 0], self.n_targets, tile, logits + k * PITCH,
                           log_joint + k * PITCH)
        for k in range(tile.projection.n_outside):
            self.write_extrapolated_terms(tile, tile.projection.outside_rows[k], logits, log_joint)
        fill_row(log_terms, tile.n, 0.0)
        add_log_sum_exp(log_joint, n_kernels, tile.n, log_terms, 1.0)
        add_log_sum_exp(logits, n_kernels, tile.n, log_terms, -1.0)

    cdef void write_extrapolated_terms(
        self, const Tile* tile, Py_ssize_t t, const double* logits, double* log_joint,
    ) noexcept nogil:
        """Rewrite row t of `log_joint` with shifted and widened kernels, vectorized over those."""
        cdef double residuals[TILE]
        cdef double variances[TILE]
        cdef double terms[TILE]
        cdef const Intervals* intervals
        cdef TargetScale target
        cdef Py_ssize_t n_kernels = self.kernel_table.shape[0], start = 0, n, j, k
        cdef double value, shift, added_variance, factor, is_movable, scale
        while start < n_kernels:
            n = min(<Py_ssize_t>TILE, n_kernels - start)
            fill_row(terms, n, 0.0)
            for j in range(self.n_targets):
                target, intervals = self.target_scales[j], &tile.intervals[j]
                value = tile.targets[ROWS_PER_TARGET * j * PITCH + t]
                shift = tile.projection.shifts[j * PITCH + t] / target.scale
                added_variance = tile.projection.variances[j * PITCH + t] / target.scale**2
                factor = get_unit_factor(target.family)**2
                for k in range(n):
                    is_movable, scale = self.is_movable[j, start + k], self.scales[j, start + k]
                    residuals[k] = value - (self.means[j, start + k] + is_movable * shift)
                    variances[k] = factor * (scale * scale + is_movable * added_variance)
                if intervals.exist:
                    for k in range(n):
                        terms[k] += integrate_normal(
                            residuals[k], intervals.low_offsets[t], intervals.high_offsets[t],
                            1.0 / sqrt(variances[k])).log_probability
                else:
                    add_log_densities(target.family, residuals, variances, n, terms)
            for k in range(n):
                log_joint[(start + k) * PITCH + t] = logits[(start + k) * PITCH + t] + terms[k]
            start += n

    cdef void write_model_kernels(self, Tile* tile, const KernelOutputs* out) noexcept nogil:
        cdef double* normalizers
        cdef double* logits = self.compute_logits(tile, &normalizers)
        cdef double* weights = out.weights
        cdef Py_ssize_t n = tile.X.n_rows, n_kernels = self.kernel_table.shape[0], k, t
        exponentiate_columns(logits, PITCH, n_kernels, tile.n, normalizers + PITCH, normalizers)
        for t in range(n):
            normalizers[t] = 1.0 / normalizers[t]
        for k in range(n_kernels):
            for t in range(n):
                weights[t] = logits[k * PITCH + t] * normalizers[t]
            weights += out.kernel_stride
