# Adam on a network's penalized loss, in the eigenbasis of each layer's curvature.
#
# `workspace.pxd` describes the arguments that the training routines have in common.

from libc.math cimport INFINITY, sqrt, sqrtf
from libc.string cimport memcpy
from mdn.buffers cimport BufferList, add_buffer, allocate_buffers
from mdn.head cimport Observations, make_observations
from mdn.kronecker cimport Factor, make_factor
from mdn.layers cimport MAX_BLOCKS, reads_inputs
from mdn.workspace cimport Workspace, allocate_workspace, attach_embeddings, compute_batch_gradient
from simd.products cimport multiply_tile

cdef enum:
    # The number of floats in the widest SIMD vector.
    MAX_VECTOR_FLOATS = 16


cdef struct LayerState:
    # The bases L and R of one layer, with one direction per column. NULL stands for the identity.
    float* left_basis
    float* right_basis
    float* right_basis_transposed
    # The factor on the step size of each input.
    float* step_gains
    # The rows of the right bases and of the matrices below are padded to `pitch`.
    Py_ssize_t n_rows, n_columns, pitch
    float* first_moment
    float* second_moment
    float* update
    float* scratch


cdef void compute_basis(
    Factor factor, const float* step_gains, float* out, Py_ssize_t vector_stride,
    Py_ssize_t element_stride,
) noexcept nogil:
    """Write the eigenvectors of `factor` for weights in units of `step_gains`, normalized to 1."""
    cdef Py_ssize_t size = factor.size, i, j
    cdef double squared_norm, inverse_norm, value
    for i in range(size):
        squared_norm = 0.0
        for j in range(size):
            value = factor.eigenvectors[i * size + j] * factor.deviations[j] / (
                step_gains[j] if step_gains else 1)
            out[i * vector_stride + j * element_stride] = value
            squared_norm += value * value
        inverse_norm = 1 / sqrt(squared_norm)
        for j in range(size):
            out[i * vector_stride + j * element_stride] *= inverse_norm


cdef bytearray allocate_layer_state(LayerState* state, Factor left, Factor right):
    """Allocate the zeroed buffers of `state`, and return the memory that they point into."""
    state.n_rows, state.n_columns = left.size, right.size
    state.pitch = (right.size + MAX_VECTOR_FLOATS - 1) // MAX_VECTOR_FLOATS * MAX_VECTOR_FLOATS
    cdef Py_ssize_t matrix_bytes = state.n_rows * state.pitch * sizeof(float)
    cdef Py_ssize_t left_size = state.n_rows * state.n_rows if left.eigenvectors else 0
    cdef Py_ssize_t right_size = state.n_columns * state.pitch if right.eigenvectors else 0
    cdef BufferList buffers
    buffers.count = 0
    add_buffer(&buffers, &state.first_moment, matrix_bytes)
    add_buffer(&buffers, &state.second_moment, matrix_bytes)
    add_buffer(&buffers, &state.update, matrix_bytes)
    add_buffer(&buffers, &state.scratch, matrix_bytes)
    add_buffer(&buffers, &state.right_basis, right_size * sizeof(float))
    add_buffer(&buffers, &state.right_basis_transposed, right_size * sizeof(float))
    add_buffer(&buffers, &state.step_gains, state.n_columns * sizeof(float))
    add_buffer(&buffers, &state.left_basis, left_size * sizeof(float))
    return allocate_buffers(&buffers, zero_fill=True)


cdef void initialize_bases(
    const LayerState* state, Factor left, Factor right, double step_gain,
) noexcept nogil:
    """Write the step gains and the bases of `state`."""
    cdef Py_ssize_t n_columns = state.n_columns, pitch = state.pitch, i, j
    for j in range(n_columns):
        state.step_gains[j] = min(step_gain * right.deviations[j], 1.0)
    if state.left_basis:
        compute_basis(left, NULL, state.left_basis, 1, state.n_rows)
    if state.right_basis:
        compute_basis(right, state.step_gains, state.right_basis_transposed, pitch, 1)
        for i in range(n_columns):
            for j in range(n_columns):
                state.right_basis[j * pitch + i] = state.right_basis_transposed[i * pitch + j]


cdef void change_basis(const LayerState* state, bint to_weights) noexcept nogil:
    """Replace the matrix V in `state.update` by L^T V R, or by L V R^T if `to_weights`."""
    cdef Py_ssize_t n_rows = state.n_rows, pitch = state.pitch
    cdef Py_ssize_t n_bytes = n_rows * pitch * sizeof(float)
    if state.right_basis:
        multiply_tile(n_rows, pitch, state.n_columns, state.update, pitch, 1,
                      state.right_basis_transposed if to_weights else state.right_basis, pitch,
                      state.scratch, pitch)
    else:
        memcpy(state.scratch, state.update, n_bytes)
    if state.left_basis:
        multiply_tile(n_rows, pitch, n_rows, state.left_basis, n_rows if to_weights else 1,
                      1 if to_weights else n_rows, state.scratch, pitch, state.update, pitch)
    else:
        memcpy(state.update, state.scratch, n_bytes)


cdef void update_layer(
    const LayerState* state, float* gradient, const float* weight_decay, float learning_rate,
    float beta1, float beta2, float* weights,
) noexcept nogil:
    """Take one Adam step on a layer's `weights`. This adds the weight decay to `gradient`."""
    cdef float one = 1, epsilon = 1e-20
    cdef const float* step_gains = state.step_gains
    cdef float* update = state.update
    cdef float* first_moment = state.first_moment
    cdef float* second_moment = state.second_moment
    cdef Py_ssize_t n_columns = state.n_columns, pitch = state.pitch, i, j
    for i in range(state.n_rows * n_columns):
        gradient[i] += weight_decay[i] * weights[i]
    for i in range(state.n_rows):
        for j in range(n_columns):
            update[i * pitch + j] = step_gains[j] * gradient[i * n_columns + j]
    change_basis(state, False)
    for i in range(state.n_rows * pitch):
        first_moment[i] = beta1 * first_moment[i] + (one - beta1) * update[i]
        second_moment[i] = beta2 * second_moment[i] + (one - beta2) * (
            update[i] * update[i] + epsilon)
        update[i] = learning_rate * first_moment[i] / sqrtf(second_moment[i])
    change_basis(state, True)
    for i in range(state.n_rows):
        for j in range(n_columns):
            weights[i * n_columns + j] -= step_gains[j] * update[i * pitch + j]


def run_adam_steps(
    layout, float[::1] weights, const float[:, ::1] inputs, const float[:, ::1] observations,
    const double[:, ::1] added_variance, embeddings=None, *, const float[::1] weight_decay,
    list factors, double input_step_gain, const Py_ssize_t[::1] batch_starts, Py_ssize_t batch_size,
    double learning_rate, const double[::1] rate_factors, double beta1, double beta2,
    float[::1] mean_weights,
):
    """Take one step for each of `batch_starts`, and return the sum of the minibatch losses.

    The prior adds weight_decay * weights to each gradient. Each layer's matrix changes by
    L V R^T diag(step_gains), where Adam trains V, and L and R are the eigenvectors of the layer's
    `factors`. The step gains are 1, except on the inputs, where they are
    min(1, input_step_gain * prior standard deviation). Adam's moments start at zero, and decay at
    the rates `beta1` and `beta2`. `mean_weights` gains the mean of the weights over the second
    half of the steps, which has little of their noise.
    """
    cdef Workspace workspace
    cdef Py_ssize_t layer, step, offset
    memory = [
        allocate_workspace(&workspace, layout, sizeof(float), weights.shape[0] * sizeof(float)),
        attach_embeddings(&workspace, embeddings),
    ]
    cdef Observations data = make_observations(observations, added_variance)
    cdef LayerState states[MAX_BLOCKS]
    cdef Factor left, right
    for layer in range(workspace.layers.n_blocks):
        left, right = make_factor(factors[layer].left), make_factor(factors[layer].right)
        memory.append(allocate_layer_state(&states[layer], left, right))
        initialize_bases(&states[layer], left, right,
                         input_step_gain if reads_inputs(&workspace.layers, layer) else INFINITY)
    cdef float* gradient = <float*>workspace.scratch
    cdef double loss_sum = 0.0, beta1_power = 1.0, beta2_power = 1.0, corrected_rate
    cdef Py_ssize_t n_unaveraged = batch_starts.shape[0] // 2
    cdef float averaging_factor = 1.0 / (batch_starts.shape[0] - n_unaveraged)
    with nogil:
        for step in range(batch_starts.shape[0]):
            if workspace.embeddings:
                workspace.embeddings.learning_rate = rate_factors[step]
            loss_sum += compute_batch_gradient(
                &workspace, &weights[0], &inputs[0, 0], inputs.shape[1], &data, batch_starts[step],
                batch_starts[step] + batch_size, gradient)
            beta1_power, beta2_power = beta1_power * beta1, beta2_power * beta2
            corrected_rate = (
                learning_rate * rate_factors[step] * sqrt(1.0 - beta2_power) / (1.0 - beta1_power))
            for layer in range(workspace.layers.n_blocks):
                offset = workspace.layers.weight_offset[layer]
                update_layer(&states[layer], gradient + offset, &weight_decay[offset],
                             corrected_rate, beta1, beta2, &weights[offset])
            if step >= n_unaveraged:
                for offset in range(weights.shape[0]):
                    mean_weights[offset] += averaging_factor * weights[offset]
    return loss_sum
