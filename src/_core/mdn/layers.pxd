"""A multilayer perceptron on one tile of samples.

Layer l has a (sizes[l + 1], sizes[l] + 1) matrix whose last column holds the biases. The weight
vector is the concatenation of these matrices. The last row of each layer's inputs is all ones.

A skip connection adds a linear function of the inputs to some outputs. Its matrix has no biases,
and follows the others. A block is a layer or the skip connection.
"""

from cython cimport floating
from libc.string cimport memcpy
from simd.precision cimport real_sqrt
from simd.products cimport add_outer_products, multiply_tile
from simd.tiles cimport PITCH, TILE

cdef enum:
    # Eight layers and the skip connection.
    MAX_BLOCKS = 9


cdef struct Layers:
    Py_ssize_t count, n_blocks, n_weights, n_units
    # Row i of the skip connection adds to output skip_start + i * skip_stride.
    Py_ssize_t skip_start, skip_stride
    Py_ssize_t fan_in[MAX_BLOCKS]  # including the bias
    Py_ssize_t width[MAX_BLOCKS]
    Py_ssize_t weight_offset[MAX_BLOCKS]
    # A tile of units has one row per unit, and a row of ones after each layer.
    Py_ssize_t unit_offset[MAX_BLOCKS]


cdef inline Layers make_layers(layout):
    """Compute the offsets of a `NetworkLayout`."""
    cdef Layers layers
    cdef Py_ssize_t block
    layers.count, layers.n_blocks = len(layout.layer_sizes) - 1, len(layout.block_shapes)
    layers.skip_start, layers.skip_stride = layout.skip_start, layout.skip_stride
    layers.n_weights = layers.n_units = 0
    for block in range(layers.n_blocks):
        layers.width[block], layers.fan_in[block] = layout.block_shapes[block]
        layers.weight_offset[block], layers.unit_offset[block] = layers.n_weights, layers.n_units
        layers.n_weights += layers.width[block] * layers.fan_in[block]
        layers.n_units += layers.width[block] + 1
    return layers


cdef inline floating* get_layer_rows(
    const Layers* layers, Py_ssize_t layer, const floating* units,
) noexcept nogil:
    return <floating*>units + layers.unit_offset[layer] * PITCH


cdef inline floating* get_output_rows(const Layers* layers, const floating* units) noexcept nogil:
    return get_layer_rows(layers, layers.count - 1, units)


cdef inline floating* get_skip_outputs(const Layers* layers, const floating* units) noexcept nogil:
    """Return the first output that the skip connection adds to."""
    return get_output_rows(layers, units) + layers.skip_start * PITCH


cdef inline bint reads_inputs(const Layers* layers, Py_ssize_t block) noexcept nogil:
    """Return whether `block` reads the network's inputs, and not the layer before it."""
    return block == 0 or block == layers.count


cdef inline void add_rows(
    const floating* rows, Py_ssize_t n_rows, Py_ssize_t n, floating* out, Py_ssize_t out_pitch,
) noexcept nogil:
    cdef Py_ssize_t i, t
    for i in range(n_rows):
        for t in range(n):
            out[i * out_pitch + t] += rows[i * PITCH + t]


cdef inline void apply_activation(
    floating* values, floating* derivatives, Py_ssize_t n,
) noexcept nogil:
    """Apply x (1 + x / sqrt(1 + x**2)) in place: a smooth rectifier that needs no exponential."""
    cdef floating one = 1, x, inverse_norm, gate
    cdef Py_ssize_t t
    for t in range(n):
        x = values[t]
        inverse_norm = one / real_sqrt(one + x * x)
        gate = one + x * inverse_norm
        values[t] = x * gate
        derivatives[t] = gate + x * inverse_norm * inverse_norm * inverse_norm


cdef inline void propagate_forward(
    const Layers* layers, const floating* weights, const floating* inputs, Py_ssize_t input_pitch,
    const floating* offsets, Py_ssize_t n, floating* activations, floating* derivatives,
) noexcept nogil:
    """Write every unit's activation, and the hidden units' `derivatives` unless that is NULL.

    The tile `offsets` is added to the first layer, unless it is NULL.
    """
    cdef floating discarded[TILE]
    cdef Py_ssize_t layer, i, t
    cdef floating* rows = NULL
    cdef const floating* layer_inputs
    cdef bint is_first
    for layer in range(layers.n_blocks):
        is_first = reads_inputs(layers, layer)
        layer_inputs = inputs if is_first else rows
        rows = get_layer_rows(layers, layer, activations)
        multiply_tile(layers.width[layer], n, layers.fan_in[layer],
                      weights + layers.weight_offset[layer], layers.fan_in[layer], 1, layer_inputs,
                      input_pitch if is_first else PITCH, rows, PITCH)
        if offsets and layer == 0:
            add_rows(offsets, layers.width[0], n, rows, PITCH)
        if layer == layers.count:
            add_rows(rows, layers.width[layer], n, get_skip_outputs(layers, activations),
                     layers.skip_stride * PITCH)
        elif layer < layers.count - 1:
            for i in range(layers.width[layer]):
                apply_activation(
                    rows + i * PITCH,
                    get_layer_rows(layers, layer, derivatives) + i * PITCH if derivatives
                    else &discarded[0], n)
            for t in range(n):
                rows[layers.width[layer] * PITCH + t] = 1


cdef inline void propagate_backward(
    const Layers* layers, const floating* weights, const floating* derivatives, Py_ssize_t n,
    floating* deltas,
) noexcept nogil:
    """Compute the hidden rows of the tile `deltas` from its output rows."""
    cdef Py_ssize_t layer, i, t
    cdef floating* delta_rows
    cdef floating* derivative_rows
    if layers.n_blocks > layers.count:
        for i in range(layers.width[layers.count]):
            memcpy(get_layer_rows(layers, layers.count, deltas) + i * PITCH,
                   get_skip_outputs(layers, deltas) + i * layers.skip_stride * PITCH,
                   n * sizeof(floating))
    for layer in range(layers.count - 1, 0, -1):
        delta_rows = get_layer_rows(layers, layer - 1, deltas)
        derivative_rows = get_layer_rows(layers, layer - 1, derivatives)
        multiply_tile(layers.width[layer - 1], n, layers.width[layer],
                      weights + layers.weight_offset[layer], 1, layers.fan_in[layer],
                      get_layer_rows(layers, layer, deltas), PITCH, delta_rows, PITCH)
        for i in range(layers.width[layer - 1]):
            for t in range(n):
                delta_rows[i * PITCH + t] *= derivative_rows[i * PITCH + t]


cdef inline void accumulate_gradient(
    const Layers* layers, const floating* inputs, Py_ssize_t input_pitch,
    const floating* activations, const floating* deltas, Py_ssize_t n, floating* gradient,
) noexcept nogil:
    """Add each block's deltas @ inputs.T to its part of `gradient`."""
    cdef Py_ssize_t block
    cdef bint is_first
    for block in range(layers.n_blocks):
        is_first = reads_inputs(layers, block)
        add_outer_products(
            layers.width[block], layers.fan_in[block], n, get_layer_rows(layers, block, deltas),
            PITCH, inputs if is_first else get_layer_rows(layers, block - 1, activations),
            input_pitch if is_first else PITCH, gradient + layers.weight_offset[block])
