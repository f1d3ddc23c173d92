# The Laplace predictive distribution of one network with adaptive kernels, on one tile of rows.
#
# The layers run in single precision, as in training. All later steps use double precision.

from libc.math cimport sqrt
from mdn.embeddings cimport Stencils, Tables, locate_rows, sum_vectors, transpose_sums
from mdn.families cimport (
    add_log_densities,
    clip_log_scale,
    get_unit_factor,
    is_in_open_interval,
)
from mdn.head cimport (
    Head,
    TargetPair,
    compute_parameters,
    get_block,
    get_target_pair,
    is_fixed,
)
from mdn.layers cimport Layers, get_layer_rows, get_output_rows, propagate_forward
from simd.products cimport Floats, multiply_tile
from simd.vecmath cimport exp_unchecked


cdef struct SplitNode:
    # A row of `FittedNetwork.split_nodes`: one of the kernels that each kernel is split into.
    double weight  # its fraction of the kernel's weight
    double log_scale_shift  # in posterior standard deviations of the log scale
    double mean_shift  # in units of the minimum scale
    double variance_reduction  # in units of the minimum variance


cdef struct Network:
    # The fields of a `FittedNetwork`, and its weight in the ensemble.
    Layers layers
    Head head
    const float* weights
    Tables embeddings
    # For each row of the embeddings, and for every sample: what it adds to the relative variance.
    const float* embedding_variances
    double skip_variance
    const float* leverage_root
    Py_ssize_t leverage_rank
    const double* centre_variances
    const double* log_scale_variances
    const double* min_variances
    const double* max_variances
    const SplitNode* split_nodes
    Py_ssize_t n_nodes
    double weight


cdef struct NetworkTile:
    # The evaluation of one network on n samples.
    const Network* network
    Py_ssize_t n
    const Projection* projection
    const TargetScale* target_scales
    float* inputs
    float* coordinates
    Floats* embedding_sums
    float* embedding_offsets
    float* activations
    float* parameters
    double* leverages
    # The part that the encoder gives, and the total for the current network.
    const double* input_variances
    double* relative_variances
    double* logits
    # One row per target, for the current kernel and split node.
    double* means
    double* variances
    double* model_variances


cdef float* evaluate_embeddings(NetworkTile* state, const Network* network) noexcept nogil:
    """Write the relative variances. Return the first layer's offsets, or NULL if there are none."""
    cdef const Tables* tables = &network.embeddings
    cdef Py_ssize_t n = state.n, index, t
    cdef const float* variances = network.embedding_variances
    cdef double fraction
    cdef Stencils rows
    for t in range(n):
        state.relative_variances[t] = state.input_variances[t] + network.skip_variance
    if not tables.n_lookups:
        return NULL
    for index in range(tables.n_lookups):
        locate_rows(&tables.lookups[index], state.coordinates, PITCH, n, &rows)
        for t in range(n):
            fraction = rows.fractions[t]
            state.relative_variances[t] += (1 - fraction) * (1 - fraction) * variances[
                rows.first[t]] + fraction * fraction * variances[rows.second[t]]
    sum_vectors(tables, state.coordinates, PITCH, n, state.embedding_sums)
    transpose_sums(tables, state.embedding_sums, n, state.embedding_offsets)
    return state.embedding_offsets


cdef void evaluate_network(NetworkTile* state, const Network* network) noexcept nogil:
    """Compute the parameters, the logits and the leverages |R h|**2 of the last layer's input."""
    cdef const Layers* layers = &network.layers
    cdef Py_ssize_t size = layers.fan_in[layers.count - 1], n = state.n, i, t
    cdef float squared_norms[TILE]
    # This buffer holds R h first, and the parameters later.
    cdef float* rows = state.parameters
    state.network = network
    propagate_forward(layers, network.weights, state.inputs, PITCH,
                      evaluate_embeddings(state, network), n, state.activations, <float*>NULL)
    cdef const float* last_inputs = (
        get_layer_rows(layers, layers.count - 2, state.activations) if layers.count > 1
        else state.inputs)
    multiply_tile(network.leverage_rank, n, size, network.leverage_root, size, 1, last_inputs,
                  PITCH, rows, PITCH)
    for t in range(n):
        squared_norms[t] = 0
    for i in range(network.leverage_rank):
        for t in range(n):
            squared_norms[t] += rows[i * PITCH + t] * rows[i * PITCH + t]
    for t in range(n):
        state.leverages[t] = squared_norms[t]
    compute_parameters(&network.head, get_output_rows(layers, state.activations), n, rows)
    for i in range(network.head.n_kernels):
        for t in range(n):
            state.logits[i * PITCH + t] = rows[i * PITCH + t]


cdef inline void compute_target_moments(
    const NetworkTile* state, Py_ssize_t j, Py_ssize_t k, SplitNode node,
) noexcept nogil:
    """Write target j's mean, its variance given earlier targets, and the model's part of that."""
    cdef const Network* network = state.network
    cdef const Head* head = &network.head
    cdef Py_ssize_t n = state.n, index = j * head.n_kernels + k, t
    cdef const float* centre = get_block(head, state.parameters, 1 + j) + k * PITCH
    cdef const float* log_scale = get_block(head, centre, head.n_targets)
    cdef const double* leverages = state.leverages
    cdef const double* relative_variances = state.relative_variances
    cdef double is_adaptive = not is_fixed(head, j, k), noise_variance
    cdef double* mean = state.means + j * PITCH
    cdef double* variance = state.variances + j * PITCH
    cdef double* model_variance = state.model_variances + j * PITCH
    cdef double centre_variance = network.centre_variances[index]
    cdef double log_scale_variance = network.log_scale_variances[index]
    cdef double min_variance = network.min_variances[index]
    cdef double max_variance = network.max_variances[index]
    cdef double shift = node.mean_shift * sqrt(min_variance)
    cdef double reduction = node.variance_reduction * min_variance
    # `variance` holds the log scale until the last loop.
    for t in range(n):
        mean[t], variance[t] = centre[t] + shift, log_scale[t]
    if is_fixed(head, j, k):
        fill_row(mean, n, head.fixed_parameters[index] + shift)
    if node.log_scale_shift:
        for t in range(n):
            variance[t] += node.log_scale_shift * sqrt(
                minimum(log_scale_variance * leverages[t], 1.0))
    for t in range(n):
        noise_variance = minimum(
            maximum(exp_unchecked(2.0 * clip_log_scale(variance[t])), min_variance), max_variance)
        model_variance[t] = minimum(
            centre_variance * leverages[t] + is_adaptive * relative_variances[t] * noise_variance,
            max_variance)
        variance[t] = model_variance[t] - reduction + noise_variance
    if not (is_adaptive and state.projection.n_outside):
        return
    cdef double factor = get_unit_factor(head.families[j]) / state.target_scales[j].scale
    cdef const double* shifts = state.projection.shifts + j * PITCH
    cdef const double* added_variances = state.projection.variances + j * PITCH
    for index in range(state.projection.n_outside):
        t = state.projection.outside_rows[index]
        mean[t] += factor * shifts[t]
        variance[t] += factor * factor * added_variances[t]
        model_variance[t] += factor * factor * added_variances[t]


cdef void compute_kernel_moments(
    const NetworkTile* state, Py_ssize_t k, SplitNode node, const double* spherical_factors,
) noexcept nogil:
    """Write the means and variances of kernel k at `node`.

    Uncertainty and rounding differ among spherical targets, so all take the largest variance.
    """
    cdef double largest[TILE]
    cdef Py_ssize_t n = state.n, n_targets = state.network.head.n_targets, j, t, n_spherical = 0
    cdef double factor
    for j in range(n_targets):
        compute_target_moments(state, j, k, node)
        factor = spherical_factors[j]
        if factor:
            for t in range(n):
                largest[t] = maximum(state.variances[j * PITCH + t] * factor,
                                     largest[t] if n_spherical else 0.0)
            n_spherical += 1
    for j in range(n_targets):
        factor = spherical_factors[j]
        if factor:
            for t in range(n):
                state.variances[j * PITCH + t] = largest[t] / factor


cdef inline const float* get_coefficients(
    const NetworkTile* state, Py_ssize_t block, Py_ssize_t k,
) noexcept nogil:
    """Return kernel k's row of regression coefficients, or NULL if either target is fixed."""
    cdef const Head* head = &state.network.head
    cdef TargetPair pair = get_target_pair(head, block)
    if is_fixed(head, pair.response, k) or is_fixed(head, pair.regressor, k):
        return NULL
    return get_block(head, state.parameters, block) + k * PITCH


cdef void write_correlation_factors(
    const NetworkTile* state, Py_ssize_t k, Py_ssize_t n, double* factors, Py_ssize_t stride,
) noexcept nogil:
    """Write the Cholesky factor of kernel k's correlations, and make its variances marginal.

    With B the regression coefficients, the residuals are (I - B)**-1 times independent residuals.
    """
    cdef const Head* head = &state.network.head
    cdef Py_ssize_t c = head.n_targets, block, i, j, m, t
    cdef const float* coefficients
    cdef double* row
    cdef double model_variance[TILE]
    cdef double variance[TILE]
    for j in range(c):
        fill_row(factors + (j * c + j) * stride, n, 1.0)
    for block in range(1 + 2 * c, head.n_blocks):
        j, i = get_target_pair(head, block).response, get_target_pair(head, block).regressor
        coefficients = get_coefficients(state, block, k)
        if not coefficients:
            continue
        for m in range(i + 1):
            for t in range(n):
                factors[(j * c + m) * stride + t] += (
                    coefficients[t] * factors[(i * c + m) * stride + t])
    # In reverse order, so that each target reads variances that are still conditional.
    for j in range(c - 1, -1, -1):
        fill_row(model_variance, n, 0.0)
        fill_row(variance, n, 0.0)
        for i in range(j + 1):
            row = factors + (j * c + i) * stride
            for t in range(n):
                model_variance[t] += row[t] * row[t] * state.model_variances[i * PITCH + t]
                row[t] *= sqrt(state.variances[i * PITCH + t])
                variance[t] += row[t] * row[t]
        for t in range(n):
            state.model_variances[j * PITCH + t] = model_variance[t]
            state.variances[j * PITCH + t] = variance[t]
            variance[t] = 1.0 / sqrt(variance[t])
        for i in range(j + 1):
            for t in range(n):
                factors[(j * c + i) * stride + t] *= variance[t]


cdef void add_kernel_log_density(
    const NetworkTile* state, Py_ssize_t k, const Tile* tile, double* log_joint,
) noexcept nogil:
    """Add each target's log density given the earlier targets. This overwrites the means."""
    cdef const Head* head = &state.network.head
    cdef Py_ssize_t n = state.n, block, j, t
    cdef TargetPair pair
    cdef const double* y
    cdef const float* coefficients
    cdef const Intervals* intervals
    cdef const double* regressor
    cdef double* residual
    cdef double factor
    for j in range(head.n_targets):
        y, residual = tile.targets + ROWS_PER_TARGET * j * PITCH, state.means + j * PITCH
        factor = 1.0 / get_unit_factor(head.families[j])
        for t in range(n):
            residual[t] = y[t] - factor * residual[t]
    # In reverse order, so that each pair reads a regressor's residual before it is modified.
    for block in range(head.n_blocks - 1, 2 * head.n_targets, -1):
        pair, coefficients = get_target_pair(head, block), get_coefficients(state, block, k)
        if not coefficients:
            continue
        residual = state.means + pair.response * PITCH
        regressor = state.means + pair.regressor * PITCH
        intervals = &tile.intervals[pair.regressor]
        if intervals.exist:
            for t in range(n):
                if not is_in_open_interval(
                    regressor[t], intervals.low_offsets[t], intervals.high_offsets[t],
                ):
                    residual[t] -= coefficients[t] * regressor[t]
        else:
            for t in range(n):
                residual[t] -= coefficients[t] * regressor[t]
    for j in range(head.n_targets):
        residual = state.means + j * PITCH
        if tile.intervals[j].exist:
            add_log_interval_probabilities(
                &tile.intervals[j], residual, state.variances + j * PITCH, n, log_joint)
        else:
            add_log_densities(head.families[j], residual, state.variances + j * PITCH, n, log_joint)
