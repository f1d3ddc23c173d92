"""A network, its head and its scratch buffers, as used by every training routine.

Those routines have the same first arguments:

layout : mdnreg._mdn.adaptive.architecture.NetworkLayout
weights : (W,), in the precision that the routine works in
inputs : (D + 1, n), in the same precision; the last row is all ones
observations : in the same precision: c targets, 2 c interval offsets or none, the log background
    likelihood, and the sample weights
added_variance : (c, K), added to each squared residual
embeddings : mdnreg._mdn.adaptive.embedding_trainer.EmbeddingState or None; single precision only
"""

from cython cimport floating
from libc.string cimport memset
from mdn.buffers cimport BufferList, add_buffer, allocate_buffers
from mdn.embedding_training cimport EmbeddingTrainer, compute_offsets, update_vectors
from mdn.embeddings cimport make_tables
from mdn.head cimport (
    Head,
    Observations,
    backpropagate_head,
    compute_parameters,
    evaluate_loss,
    get_parameter_tile_size,
    get_sample_weights,
    make_head,
)
from mdn.layers cimport (
    Layers,
    accumulate_gradient,
    get_output_rows,
    make_layers,
    propagate_backward,
    propagate_forward,
)
from simd.products cimport Floats
from simd.tiles cimport PITCH, TILE


cdef struct Workspace:
    Layers layers
    Head head
    # NULL if the network has none.
    EmbeddingTrainer* embeddings
    # Tiles in the precision of the weights.
    void* parameters
    void* parameter_gradients
    void* activations
    void* activation_derivatives
    void* deltas
    # A buffer for the calling routine.
    void* scratch


cdef inline bytearray allocate_workspace(
    Workspace* workspace, layout, Py_ssize_t item_size, Py_ssize_t scratch_bytes,
):
    """Initialize `workspace`, and return the uninitialized memory that it points into."""
    workspace.layers, workspace.head = make_layers(layout), make_head(layout.head)
    workspace.embeddings = NULL
    cdef Py_ssize_t unit_bytes = workspace.layers.n_units * PITCH * item_size
    cdef Py_ssize_t parameter_bytes = get_parameter_tile_size(&workspace.head) * item_size
    cdef BufferList buffers
    buffers.count = 0
    add_buffer(&buffers, &workspace.parameters, parameter_bytes)
    add_buffer(&buffers, &workspace.parameter_gradients, parameter_bytes)
    add_buffer(&buffers, &workspace.activations, unit_bytes)
    add_buffer(&buffers, &workspace.activation_derivatives, unit_bytes)
    add_buffer(&buffers, &workspace.deltas, unit_bytes)
    add_buffer(&buffers, &workspace.scratch, scratch_bytes)
    return allocate_buffers(&buffers, zero_fill=False)


cdef inline bytearray attach_embeddings(Workspace* workspace, state):
    """Set `workspace.embeddings` from an `EmbeddingState` or None, and return its memory."""
    if state is None:
        return None
    cdef EmbeddingTrainer trainer
    cdef const float[:, ::1] coordinates = state.coordinates
    cdef const float[:, ::1] basis = state.basis
    cdef float[::1] curvatures = state.curvatures
    cdef const float[::1] counts = state.counts
    cdef const float[::1] precisions = state.precisions
    cdef const float[::1] noise = state.noise
    trainer.tables = make_tables(state.lookups, state.vectors, workspace.layers.width[0])
    trainer.coordinates, trainer.coordinate_pitch = &coordinates[0, 0], coordinates.shape[1]
    trainer.basis, trainer.curvatures = &basis[0, 0], <Floats*>&curvatures[0]
    trainer.counts = &counts[0]
    trainer.precisions = &precisions[0] if precisions.shape[0] else NULL
    trainer.noise = &noise[0] if noise.shape[0] else NULL
    trainer.n_noise_offsets = noise.shape[0] - TILE * trainer.tables.pitch
    trainer.noise_key, trainer.learning_rate = state.noise_key, 0
    trainer.step_window, trainer.min_window = state.step_window, state.min_window
    trainer.weight_sum = state.weight_sum
    trainer.curvature_decay = state.curvature_decay
    cdef BufferList buffers
    cdef Py_ssize_t n_bytes = PITCH * trainer.tables.pitch * sizeof(float)
    buffers.count = 0
    add_buffer(&buffers, &trainer.sums, n_bytes)
    add_buffer(&buffers, &trainer.scratch, n_bytes)
    add_buffer(&buffers, &trainer.rotated, n_bytes)
    add_buffer(&buffers, &trainer.offsets, n_bytes)
    add_buffer(&buffers, &workspace.embeddings, sizeof(trainer))
    memory = allocate_buffers(&buffers, zero_fill=False)
    workspace.embeddings[0] = trainer
    return memory


cdef inline void run_forward_pass(
    const Workspace* workspace, const floating* weights, const floating* inputs,
    Py_ssize_t input_pitch, Py_ssize_t start, Py_ssize_t n,
) noexcept nogil:
    """Compute the activations, their derivatives and the parameters of n samples from `start`."""
    cdef floating* activations = <floating*>workspace.activations
    cdef const floating* offsets = NULL
    if floating is float and workspace.embeddings:
        offsets = <const floating*>compute_offsets(workspace.embeddings, start, n)
    propagate_forward(&workspace.layers, weights, inputs + start, input_pitch, offsets, n,
                      activations, <floating*>workspace.activation_derivatives)
    compute_parameters(&workspace.head, get_output_rows(&workspace.layers, activations), n,
                       <floating*>workspace.parameters)


cdef inline void run_backward_pass(
    const Workspace* workspace, const floating* weights, Py_ssize_t n,
) noexcept nogil:
    """Backpropagate `workspace.parameter_gradients` to the delta of every unit."""
    cdef floating* deltas = <floating*>workspace.deltas
    backpropagate_head(&workspace.head, <floating*>workspace.parameters,
                       <floating*>workspace.parameter_gradients, n,
                       get_output_rows(&workspace.layers, deltas))
    propagate_backward(&workspace.layers, weights, <floating*>workspace.activation_derivatives, n,
                       deltas)


cdef inline double compute_batch_gradient(
    const Workspace* workspace, const floating* weights, const floating* inputs,
    Py_ssize_t input_pitch, const Observations* data, Py_ssize_t start, Py_ssize_t stop,
    floating* gradient,
) noexcept nogil:
    """Return the loss of the samples from `start` to `stop`, and write its `gradient`.

    Any embeddings take their step here, since their gradient is never stored.
    """
    cdef double loss = 0.0
    cdef Py_ssize_t n
    memset(gradient, 0, workspace.layers.n_weights * sizeof(floating))
    while start < stop:
        n = min(<Py_ssize_t>TILE, stop - start)
        run_forward_pass(workspace, weights, inputs, input_pitch, start, n)
        loss += evaluate_loss(&workspace.head, data, start, n, <floating*>workspace.parameters,
                              <floating*>workspace.parameter_gradients)
        run_backward_pass(workspace, weights, n)
        accumulate_gradient(&workspace.layers, inputs + start, input_pitch,
                            <floating*>workspace.activations, <floating*>workspace.deltas, n,
                            gradient)
        if workspace.embeddings and workspace.embeddings.tables.n_lookups:
            update_vectors(workspace.embeddings, <float*>workspace.deltas,
                           get_sample_weights(data, start, <float*>workspace.deltas), start, n)
        start += n
    return loss
