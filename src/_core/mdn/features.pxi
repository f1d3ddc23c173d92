# Network inputs and radial basis functions for whole blocks of rows. See `encoding.pxd`.

import numpy as np

from mdn.encoding cimport (
    Encoder,
    RadialBasis,
    RowView,
    encode_tile,
    evaluate_radial_tile,
    get_radial_scratch_size,
    make_encoder,
    make_radial_basis,
    make_row_view,
    slice_rows,
)
from simd.products cimport multiply_tile
from simd.tiles cimport ALIGNMENT_PADDING, TILE, Block, OutBlock, align_pointer, get_row_pitch


def encode_inputs(
    const double[:, :] X, input_encoder, OutBlock out, double[::1] clipping_distances,
):
    """Write the (D, n) inputs of X, and each row's squared clipping distance."""
    cdef Encoder encoder = make_encoder(input_encoder)
    cdef double relative_variances[TILE]
    cdef RowView all_rows = make_row_view(X), rows
    cdef Py_ssize_t start = 0
    with nogil:
        while start < all_rows.n_rows:
            rows = slice_rows(all_rows, start, TILE)
            encode_tile(encoder, rows, rows, rows.n_rows,
                        &out[0, start] if encoder.n_inputs else NULL,
                        get_row_pitch(out), &clipping_distances[start], relative_variances)
            start += TILE


def evaluate_radial_basis(Block inputs, metric, coefficients, OutBlock out):
    """Write the (R + 1, n) activations: R basis functions and a row of ones."""
    cdef RadialBasis basis = make_radial_basis(metric, coefficients)
    cdef double[::1] points = np.empty(get_radial_scratch_size(basis) + ALIGNMENT_PADDING)
    cdef Py_ssize_t start = 0, n = inputs.shape[1]
    with nogil:
        while start < n:
            evaluate_radial_tile(
                basis, &inputs[0, start] if basis.n_inputs else NULL, get_row_pitch(inputs),
                min(<Py_ssize_t>TILE, n - start), <double*>align_pointer(&points[0]),
                &out[0, start], get_row_pitch(out))
            start += TILE


def multiply_block(const double[:, ::1] matrix, Block block, OutBlock out):
    """Write out = matrix @ block, for a small `matrix` and a `block` with many columns."""
    with nogil:
        multiply_tile(matrix.shape[0], block.shape[1], matrix.shape[1], &matrix[0, 0],
                      matrix.shape[1], 1, &block[0, 0], get_row_pitch(block), &out[0, 0],
                      get_row_pitch(out))
