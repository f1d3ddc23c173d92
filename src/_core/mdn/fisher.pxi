# The Kronecker factors of the complete-data Fisher matrix of a network with adaptive kernels.
#
# A channel's derivative in one layer's weights is delta a^T, where a is the layer's input. That
# layer's block of the Fisher matrix is the sum over samples and channels of
# (delta delta^T) (x) (a a^T). It is approximated by the Kronecker product of the two separate sums.
#
# `workspace.pxd` describes the arguments that the training routines have in common.

from libc.math cimport sqrt
from libc.string cimport memcpy, memset
from mdn.head cimport (
    Observations,
    compute_fisher_roots,
    evaluate_loss,
    get_sample_weights,
    make_observations,
    project_logit_roots,
)
from mdn.kronecker cimport Factor, make_factor
from mdn.layers cimport MAX_BLOCKS, get_layer_rows, reads_inputs
from mdn.workspace cimport (
    Workspace,
    allocate_workspace,
    attach_embeddings,
    run_backward_pass,
    run_forward_pass,
)
from scipy.linalg.cython_blas cimport dsyrk
from simd.products cimport add_outer_products
from simd.tiles cimport PITCH, TILE, sum_array

cdef enum:
    # Up to this order, computing both triangles costs less than the copies that BLAS makes.
    MAX_DIRECT_FACTOR_SIZE = 32


cdef void accumulate_factor(
    const float* rows, Py_ssize_t row_pitch, int n, const double* multipliers, double* scratch,
    Factor factor,
) noexcept nogil:
    """Add v v^T to `factor` for each column v of rows * multipliers.

    The sums use double precision, since single precision would lose the small eigenvalues.
    """
    cdef Py_ssize_t i, t
    cdef int pitch = PITCH
    cdef double one = 1.0
    cdef double* row
    for i in range(factor.size):
        row = scratch + i * PITCH
        for t in range(n):
            row[t] = rows[i * row_pitch + t] * multipliers[t]
        if not factor.eigenvectors:
            for t in range(n):
                row[t] *= row[t]
            factor.eigenvalues[i] += sum_array(row, n)
    if factor.eigenvectors and factor.size <= MAX_DIRECT_FACTOR_SIZE:
        add_outer_products(factor.size, factor.size, n, scratch, PITCH, scratch, PITCH,
                           factor.eigenvectors)
    elif factor.eigenvectors:
        dsyrk(b"U", b"T", &factor.size, &n, &one, scratch, &pitch, &one, factor.eigenvectors,
              &factor.size)


cdef void backpropagate_roots(
    const Workspace* workspace, const float* weights, const float[:, ::1] inputs,
    const Observations* data, Py_ssize_t start, Py_ssize_t n, const signed char* signs,
    Py_ssize_t sign_pitch, double* information,
) noexcept nogil:
    """Write the activations of n samples, and the deltas of their channels' signed Fisher roots.

    `information` gains each channel's Fisher information, unless it is NULL.
    """
    cdef double squares[TILE]
    cdef float* parameters = <float*>workspace.parameters
    cdef float* roots = <float*>workspace.parameter_gradients
    cdef float* row
    cdef Py_ssize_t i, t
    run_forward_pass(workspace, weights, &inputs[0, 0], inputs.shape[1], start, n)
    evaluate_loss(&workspace.head, data, start, n, parameters, roots)
    compute_fisher_roots(&workspace.head, parameters, get_sample_weights(data, start, roots), n,
                         roots)
    for i in range(workspace.head.n_kernels * (1 + 2 * workspace.head.n_targets)):
        row = roots + i * PITCH
        for t in range(n):
            squares[t] = row[t] * row[t]
        for t in range(n):
            row[t] = -row[t] if signs[i * sign_pitch + t] < 0 else row[t]
        if information:
            information[i] += sum_array(&squares[0], n)
    project_logit_roots(&workspace.head, parameters, roots, n)
    run_backward_pass(workspace, weights, n)


def write_fisher_roots(
    layout, const float[::1] weights, const float[:, ::1] inputs, const float[:, ::1] observations,
    const double[:, ::1] added_variance, embeddings=None, *, const signed char[:, ::1] signs,
    float[:, ::1] activations, float[:, ::1] deltas,
):
    """Write every unit's activation and delta for each sample, with its channels summed by `signs`.

    Both outputs have the rows of a tile of units, as `layers.pxd` defines it.
    """
    cdef Workspace workspace
    cdef Py_ssize_t start = 0, n, i
    _memory = allocate_workspace(&workspace, layout, sizeof(float), 0)
    _embedding_memory = attach_embeddings(&workspace, embeddings)
    cdef Observations data = make_observations(observations, added_variance)
    # Some rows of the tiles are never written.
    memset(workspace.activations, 0, workspace.layers.n_units * PITCH * sizeof(float))
    memset(workspace.deltas, 0, workspace.layers.n_units * PITCH * sizeof(float))
    with nogil:
        while start < signs.shape[1]:
            n = min(<Py_ssize_t>TILE, signs.shape[1] - start)
            backpropagate_roots(&workspace, &weights[0], inputs, &data, start, n, &signs[0, start],
                                signs.shape[1], NULL)
            for i in range(workspace.layers.n_units):
                memcpy(&activations[i, start], <float*>workspace.activations + i * PITCH,
                       n * sizeof(float))
                memcpy(&deltas[i, start], <float*>workspace.deltas + i * PITCH, n * sizeof(float))
            start += n


def accumulate_fisher_factors(
    layout, const float[::1] weights, const float[:, ::1] inputs, const float[:, ::1] observations,
    const double[:, ::1] added_variance, embeddings=None, *, Py_ssize_t start,
    const signed char[:, ::1] signs, double weight_fraction, list factors, double[::1] information,
):
    """Add the samples from `start` on, one for each column of `signs`, to `factors`.

    `factors` has a `LayerFactors` for each layer. The lower triangle of `left` gains the sum of
    delta delta^T divided by `weight_fraction`, which is these samples' fraction of the total sample
    weight. That of `right` gains the mean of a a^T. One backward pass serves all channels: they are
    summed with the signs of the random (n_channels, n) array `signs`, so their cross terms cancel
    in expectation. `information`, which is zero on entry, gets each channel's Fisher information
    over `weight_fraction`.
    """
    cdef Workspace workspace
    cdef Py_ssize_t n_done = 0, n, layer, i, t, input_pitch = 0
    _memory = allocate_workspace(&workspace, layout, sizeof(float),
                                 sizeof(double) * PITCH * (max(layout.layer_sizes) + 1))
    _embedding_memory = attach_embeddings(&workspace, embeddings)
    cdef Observations data = make_observations(observations, added_variance)
    cdef Factor left[MAX_BLOCKS]
    cdef Factor right[MAX_BLOCKS]
    for layer in range(workspace.layers.n_blocks):
        left[layer] = make_factor(factors[layer].left)
        right[layer] = make_factor(factors[layer].right)
    cdef double left_multipliers[TILE]
    cdef double right_multipliers[TILE]
    cdef double* scratch = <double*>workspace.scratch
    cdef const float* sample_weights = get_sample_weights(&data, start, &weights[0])
    cdef const float* layer_inputs = NULL
    cdef float* row
    cdef double weight_sum
    with nogil:
        weight_sum = sum_array(sample_weights, signs.shape[1])
        while n_done < signs.shape[1]:
            n = min(<Py_ssize_t>TILE, signs.shape[1] - n_done)
            backpropagate_roots(&workspace, &weights[0], inputs, &data, start + n_done, n,
                                &signs[0, n_done], signs.shape[1], &information[0])
            for t in range(n):
                left_multipliers[t] = sqrt(1 / weight_fraction)
                right_multipliers[t] = sqrt(sample_weights[n_done + t] / weight_sum)
            for layer in range(workspace.layers.n_blocks):
                if reads_inputs(&workspace.layers, layer):
                    layer_inputs, input_pitch = &inputs[0, start + n_done], inputs.shape[1]
                row = get_layer_rows(&workspace.layers, layer, <float*>workspace.deltas)
                accumulate_factor(row, PITCH, n, left_multipliers, scratch, left[layer])
                accumulate_factor(layer_inputs, input_pitch, n, right_multipliers, scratch,
                                  right[layer])
                layer_inputs, input_pitch = get_layer_rows(
                    &workspace.layers, layer, <float*>workspace.activations), PITCH
            n_done += n
        for i in range(information.shape[0]):
            information[i] /= weight_fraction
