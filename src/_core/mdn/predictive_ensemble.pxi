# The Laplace predictive distribution of an ensemble of networks with adaptive kernels.
#
# `predictive_network.pxi` evaluates each network. This file mixes them and adds the background.

from libc.math cimport sqrt
from mdn.embeddings cimport make_tables
from mdn.encoding cimport Encoder, encode_tile, make_encoder
from mdn.families cimport get_unit_factor
from mdn.head cimport get_parameter_tile_size, make_head
from mdn.layers cimport make_layers

cdef enum:
    # Fewer than TILE, since each row also has double-precision buffers that must stay in cache.
    ENSEMBLE_TILE_ROWS = 128


cdef struct EnsembleBuffers:
    NetworkTile state
    # One row for each split kernel of the current network.
    double* log_joint
    # One struct for each target.
    MeanMoments* moments


cdef class EnsemblePredictive(Predictive):
    """The mixture of `networks`, a list of `FittedNetwork`, with the given `network_weights`.

    Targets with a nonzero `spherical_factors` entry have equal values of variance * entry.
    """

    cdef Network* networks
    cdef Encoder coordinate_encoder
    cdef const double[::1] spherical_factors, spans
    cdef const double[:, :] background_means, background_scales
    cdef Py_ssize_t max_units, max_parameters, max_kernels, max_split_kernels, max_embedding_pitch

    def __init__(self, config, *, coordinates, list networks, network_weights, spherical_factors):
        super().__init__(config)
        self.references.append(coordinates)
        self.coordinate_encoder = make_encoder(coordinates)
        cdef Network* network
        cdef Py_ssize_t index, n_split_kernels
        self.spherical_factors = spherical_factors
        self.spans = np.array([target.span for target in config.targets.columns])
        self.background_means = config.background_means
        self.background_scales = config.background_scales
        self.n_terms, self.n_kernels = len(networks), self.n_background
        self.tile_rows = ENSEMBLE_TILE_ROWS
        self.networks = <Network*>self.allocate_bytes(len(networks) * sizeof(Network))
        for index in range(len(networks)):
            network = &self.networks[index]
            self.load_network(network, networks[index], network_weights[index])
            n_split_kernels = network.head.n_kernels * network.n_nodes
            self.n_kernels += n_split_kernels
            self.max_units = max(self.max_units, network.layers.n_units)
            self.max_parameters = max(self.max_parameters, get_parameter_tile_size(&network.head),
                                      network.leverage_rank * PITCH)
            self.max_embedding_pitch = max(self.max_embedding_pitch, network.embeddings.pitch)
            self.max_kernels = max(self.max_kernels, network.head.n_kernels)
            self.max_split_kernels = max(self.max_split_kernels, n_split_kernels)

    cdef load_network(self, Network* network, fitted, double weight):
        """Initialize `network` from the `FittedNetwork` `fitted`."""
        layout = fitted.architecture.layout
        self.references.append(layout)
        network.layers, network.head = make_layers(layout), make_head(layout.head)
        network.weights = self.retain_floats(fitted.weights)
        if (tables := fitted.embeddings) is not None:
            self.references.append(tables)
            network.embeddings = make_tables(
                tables.lookups, tables.vectors, network.layers.width[0])
            network.embedding_variances = self.retain_floats(tables.relative_variances)
        network.skip_variance = fitted.skip_variance
        network.leverage_rank = len(fitted.leverage_root)
        network.leverage_root = self.retain_floats(fitted.leverage_root)
        network.centre_variances = self.retain_doubles(fitted.centre_variances)
        network.log_scale_variances = self.retain_doubles(fitted.log_scale_variances)
        network.min_variances = self.retain_doubles(fitted.min_variances)
        network.max_variances = self.retain_doubles(fitted.max_variances)
        network.split_nodes = <const SplitNode*>self.retain_doubles(fitted.split_nodes)
        network.n_nodes, network.weight = len(fitted.split_nodes), weight

    cdef const float* retain_floats(self, array) except NULL:
        """Return `array` as float32 in C order, in memory that lives as long as this object."""
        flat_array = array.astype(np.float32, order="C").ravel()
        self.references.append(flat_array)
        cdef const float[::1] values = flat_array
        return &values[0]

    cdef const double* retain_doubles(self, array) except NULL:
        """Return `array` in C order, in memory that lives as long as this object."""
        flat_array = array.ravel()
        self.references.append(flat_array)
        cdef const double[::1] values = flat_array
        return &values[0]

    cdef bytearray allocate_model_buffers(self, Tile* tile, BufferList* buffers):
        cdef EnsembleBuffers ensemble
        cdef NetworkTile* state = &ensemble.state
        add_buffer(buffers, &state.inputs, (self.encoder.n_inputs + 1) * FLOAT_ROW_BYTES)
        add_buffer(buffers, &state.coordinates, self.coordinate_encoder.n_inputs * FLOAT_ROW_BYTES)
        add_buffer(buffers, &state.embedding_sums, self.max_embedding_pitch * FLOAT_ROW_BYTES)
        add_buffer(buffers, &state.embedding_offsets, self.max_embedding_pitch * FLOAT_ROW_BYTES)
        add_buffer(buffers, &state.relative_variances, DOUBLE_ROW_BYTES)
        add_buffer(buffers, &state.activations, self.max_units * FLOAT_ROW_BYTES)
        add_buffer(buffers, &state.parameters, self.max_parameters * sizeof(float))
        add_buffer(buffers, &state.leverages, DOUBLE_ROW_BYTES)
        add_buffer(buffers, &state.logits, self.max_kernels * DOUBLE_ROW_BYTES)
        add_buffer(buffers, &state.means, self.n_targets * DOUBLE_ROW_BYTES)
        add_buffer(buffers, &state.variances, self.n_targets * DOUBLE_ROW_BYTES)
        add_buffer(buffers, &state.model_variances, self.n_targets * DOUBLE_ROW_BYTES)
        add_buffer(buffers, &ensemble.log_joint, self.max_split_kernels * DOUBLE_ROW_BYTES)
        add_buffer(buffers, &ensemble.moments, self.n_targets * sizeof(MeanMoments))
        add_buffer(buffers, &tile.model_buffers, sizeof(ensemble))
        memory = allocate_buffers(buffers, zero_fill=False)
        (<EnsembleBuffers*>tile.model_buffers)[0] = ensemble
        return memory

    cdef NetworkTile encode_rows(self, Tile* tile) noexcept nogil:
        """Return the buffers for evaluating a network, with the inputs of `tile` encoded."""
        cdef NetworkTile state = (<EnsembleBuffers*>tile.model_buffers).state
        cdef Py_ssize_t t
        state.n = tile.n
        # The second call overwrites the distances and the variances of the first.
        encode_tile(self.coordinate_encoder, tile.X, tile.projected, state.n, state.coordinates,
                    PITCH, tile.clipping_distances, tile.relative_variances)
        encode_tile(self.encoder, tile.X, tile.projected, state.n, state.inputs, PITCH,
                    tile.clipping_distances, tile.relative_variances)
        state.projection, state.target_scales = &tile.projection, self.target_scales
        state.input_variances = tile.relative_variances
        for t in range(state.n):
            state.inputs[self.encoder.n_inputs * PITCH + t] = 1
        return state

    cdef void compute_log_terms(self, Tile* tile, double* log_terms) noexcept nogil:
        cdef NetworkTile state = self.encode_rows(tile)
        cdef const double* spherical_factors = &self.spherical_factors[0]
        cdef const Network* network
        cdef double* log_joint_rows = (<EnsembleBuffers*>tile.model_buffers).log_joint
        cdef double* log_joint
        cdef double log_weight
        cdef Py_ssize_t n = state.n, index, n_kernels, k, node, t
        for index in range(self.n_terms):
            network, log_joint = &self.networks[index], log_joint_rows
            n_kernels = network.head.n_kernels
            evaluate_network(&state, network)
            for k in range(n_kernels):
                for node in range(network.n_nodes):
                    log_weight = log(network.split_nodes[node].weight)
                    for t in range(n):
                        log_joint[t] = state.logits[k * PITCH + t] + log_weight
                    compute_kernel_moments(&state, k, network.split_nodes[node], spherical_factors)
                    add_kernel_log_density(&state, k, tile, log_joint)
                    log_joint += PITCH
            fill_row(log_terms, n, log(network.weight))
            add_log_sum_exp(log_joint_rows, n_kernels * network.n_nodes, n, log_terms, 1.0)
            add_log_sum_exp(state.logits, n_kernels, n, log_terms, -1.0)
            log_terms += PITCH

    cdef void write_model_kernels(self, Tile* tile, const KernelOutputs* out) noexcept nogil:
        cdef NetworkTile state = self.encode_rows(tile)
        cdef const double* spherical_factors = &self.spherical_factors[0]
        cdef const Network* network
        cdef MeanMoments* moments = (<EnsembleBuffers*>tile.model_buffers).moments
        cdef double max_logits[TILE]
        cdef double normalizers[TILE]
        cdef double* weights
        cdef double node_weight, network_weight
        cdef Py_ssize_t n = tile.X.n_rows, offset = 0, index, j, k, node, t
        for j in range(self.n_targets):
            clear_mean_moments(&moments[j], n)
        for index in range(self.n_terms):
            network = &self.networks[index]
            network_weight = network.weight
            evaluate_network(&state, network)
            exponentiate_columns(state.logits, PITCH, network.head.n_kernels, state.n,
                                 &max_logits[0], &normalizers[0])
            for t in range(n):
                normalizers[t] = 1.0 / normalizers[t]
            for k in range(network.head.n_kernels):
                for node in range(network.n_nodes):
                    node_weight, weights = network.split_nodes[node].weight, out.weights + offset
                    for t in range(n):
                        weights[t] = node_weight * state.logits[k * PITCH + t] * normalizers[t]
                    compute_kernel_moments(&state, k, network.split_nodes[node], spherical_factors)
                    if out.correlation_factors:
                        write_correlation_factors(&state, k, n, out.correlation_factors + offset,
                                                  out.target_stride)
                    if out.model_variances:
                        for j in range(self.n_targets):
                            add_kernel_mean(&moments[j], network.head.families[j], weights,
                                            state.means + j * PITCH, n)
                    self.write_kernel(&state, out, offset, n)
                    for t in range(n):
                        weights[t] *= network_weight
                    offset += out.kernel_stride
            if out.model_variances:
                for j in range(self.n_targets):
                    finish_network_mean(&moments[j], network_weight, n)
        if out.model_variances:
            self.add_ensemble_variance(moments, n, out)

    cdef double get_output_factor(self, Py_ssize_t j) noexcept nogil:
        """Return the factor from the head's units to the original units of target j."""
        return self.target_scales[j].scale / get_unit_factor(self.target_scales[j].family)

    cdef void write_kernel(
        self, const NetworkTile* state, const KernelOutputs* out, Py_ssize_t offset, Py_ssize_t n,
    ) noexcept nogil:
        """Write the current kernel at `offset`, in the targets' original units."""
        cdef Py_ssize_t j, t
        cdef double location, factor
        for j in range(self.n_targets):
            location, factor = self.target_scales[j].location, self.get_output_factor(j)
            for t in range(n):
                out.means[offset + t] = location + factor * state.means[j * PITCH + t]
            for t in range(n):
                out.scales[offset + t] = factor * sqrt(state.variances[j * PITCH + t])
            if out.model_variances:
                for t in range(n):
                    out.model_variances[offset + t] = (
                        factor * factor * state.model_variances[j * PITCH + t])
            offset += out.target_stride

    cdef void add_ensemble_variance(
        self, const MeanMoments* moments, Py_ssize_t n, const KernelOutputs* out,
    ) noexcept nogil:
        """Add the variance of the networks' means to each non-background model variance."""
        cdef double variances[TILE]
        cdef double* row
        cdef Py_ssize_t j, k, t
        for j in range(self.n_targets):
            compute_mean_variance(&moments[j], self.get_output_factor(j), n, variances)
            for k in range(self.n_kernels - self.n_background):
                row = out.model_variances + j * out.target_stride + k * out.kernel_stride
                for t in range(n):
                    row[t] += variances[t]

    cdef void write_background_kernels(
        self, const Tile* tile, const KernelOutputs* out,
    ) noexcept nogil:
        """The weight that the first kernel gains from extrapolation counts as model variance."""
        cdef Py_ssize_t c = self.n_targets, n = tile.X.n_rows, j, k, t, offset
        cdef double location, scale, deviation, odds, base_weight = self.background_weights[0]
        for j in range(c):
            location, scale = self.target_scales[j].location, self.target_scales[j].scale
            for k in range(self.n_background):
                offset = (self.n_kernels - self.n_background + k) * out.kernel_stride
                if out.correlation_factors:
                    fill_row(out.correlation_factors + (j * c + j) * out.target_stride + offset, n,
                             1.0)
                offset += j * out.target_stride
                fill_row(out.means + offset, n, location + scale * self.background_means[j, k])
                fill_row(out.scales + offset, n, scale * self.background_scales[j, k])
                if not out.model_variances:
                    continue
                deviation = 0.0 if k else scale * minimum(self.background_scales[j, k],
                                                          self.spans[j])
                for t in range(n):
                    odds = compute_extrapolation_odds(tile.clipping_distances[t])
                    out.model_variances[offset + t] = deviation * deviation * (1 - base_weight) * (
                        odds / (base_weight + odds))
