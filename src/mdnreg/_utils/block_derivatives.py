"""The loss of the fixed-kernel network and its derivatives, summed over blocks of rows.

`special` and `FixedKernelMDN` both use these sums, so they are in a layer below both.

Each block's term is a module-level function, so that it can be pickled, and a worker on another
machine calls its own build of the core.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdnreg._core import fixed_kernel as core
from mdnreg._utils.limits import get_block_size, run_native_call
from mdnreg._utils.types import Array, Float32Array

# A block has enough values to amortize the cost of dispatching it to a thread.
VALUES_PER_BLOCK = 300_000
MIN_BLOCK_ROWS = 512
# A matrix product does this many operations in the time that other loops take for one.
MATRIX_PRODUCT_SPEEDUP = 8
# Smaller relative densities are raised to this, since single precision would underflow.
MIN_FACTOR = 1e-11


class SampleBlock(NamedTuple):
    """The (R, n) basis functions, (M, n) kernel densities and (n,) weights of n samples."""

    basis: Array
    densities: Array
    sample_weight: Array


class FactoredBlock(NamedTuple):
    """A `SampleBlock` in the format of `src/_core/fixed_kernel/single_precision.pxi`."""

    basis: Float32Array
    first: Float32Array
    second: Float32Array
    background: Float32Array
    sample_weight: Float32Array
    # What the normalization of each sample's densities has removed from the loss.
    loss_offset: float

    @classmethod
    def from_factors(
        cls, basis: Array, first: Array, second: Array, background: Array, sample_weight: Array
    ) -> FactoredBlock:
        """The density of kernel (i, j) is first[i] * second[j] + background."""
        second_maxima = second.max(axis=0)
        scales = first.max(axis=0) * second_maxima + background
        factors = first * (second_maxima / scales), second / second_maxima, background / scales
        arrays = basis, *(np.maximum(factor, MIN_FACTOR) for factor in factors), sample_weight
        singles = [np.ascontiguousarray(values, np.float32) for values in arrays]
        return cls._make([*singles, -float(sample_weight @ np.log(scales))])


type BlockFunction = Callable[[Any], tuple[Any, ...]]
# Applies a function to every block, and returns the element-wise sum of the resulting tuples.
type MapReduce = Callable[[BlockFunction], list[Any]]


def get_block_row_count(n_kernels: int, n_basis: int) -> int:
    return get_block_size(n_kernels + n_basis, VALUES_PER_BLOCK, min_rows=MIN_BLOCK_ROWS)


def compute_loss_and_gradient(map_reduce: MapReduce, weights: Array) -> tuple[float, Array]:
    """Return eqs. 8 and 9 at the (M, R) `weights`."""
    loss, gradient = map_reduce(partial(_compute_block_loss_and_gradient, weights))
    return loss, gradient


def _compute_block_loss_and_gradient(weights: Array, block: SampleBlock) -> tuple[float, Array]:
    return core.compute_loss_and_gradient(
        weights, block.basis, block.densities, block.sample_weight
    )


def compute_factored_gradient(
    map_reduce: MapReduce, weights: Array, kernel_basis: Array | None
) -> tuple[float, Array]:
    """Return the loss of `FactoredBlock`s and its gradient in V, for logit weights B V.

    `weights` is V, and `kernel_basis` is B or None for the identity.
    """
    vectors = None if kernel_basis is None else np.ascontiguousarray(kernel_basis, np.float32)
    # A trial step of a line search may overflow. Its loss is then NaN.
    with np.errstate(over="ignore"):
        task = partial(_compute_factored_block_gradient, weights.astype(np.float32), vectors)
    loss, gradient = map_reduce(task)
    return loss, gradient


def _compute_factored_block_gradient(
    weights: Float32Array, kernel_basis: Float32Array | None, block: FactoredBlock
) -> tuple[float, Array]:
    loss, gradient = core.compute_factored_gradient(weights, block, kernel_basis)
    return loss + block.loss_offset, gradient.astype(float)


def compute_hessian_product(map_reduce: MapReduce, weights: Array, direction: Array) -> Array:
    """Return the Hessian of eq. 11 times the (M, R) `direction`."""
    return map_reduce(partial(_compute_block_hessian_product, weights, direction))[0]


def _compute_block_hessian_product(
    weights: Array, direction: Array, block: SampleBlock
) -> tuple[Array]:
    product = core.compute_hessian_product(
        weights, block.basis, block.densities, block.sample_weight, direction
    )
    return (product,)


def compute_hessian(
    map_reduce: MapReduce,
    weights: Array,
    kernel_basis: Array | None = None,
    dtype: type[np.floating] = np.float64,
) -> Array:
    """Return eq. 11 or, given a `kernel_basis` B, the Hessian in V, where weights = B V.

    Each block is summed in `dtype`, and the blocks are added in double precision.
    """
    n_outputs, n_basis = weights.shape
    projection, products = {}, None
    if kernel_basis is not None:
        n_outputs = kernel_basis.shape[1]
        projection["kernel_basis"] = vectors = np.ascontiguousarray(kernel_basis, dtype)
        row_indices, column_indices = np.triu_indices(n_outputs)
        products = vectors.T[row_indices] * vectors.T[column_indices]
        # The term diag(eta - pi) is multiplied first by the smaller of its two Kronecker factors.
        if n_outputs <= n_basis:
            projection["kernel_basis_products"] = np.ascontiguousarray(products)
    shape = n_outputs * (n_outputs + 1) // 2, n_basis * (n_basis + 1) // 2
    packed, *diagonal = map_reduce(
        partial(_compute_block_hessian, weights, projection, shape, dtype)
    )
    if diagonal:
        packed += products @ diagonal[0].astype(dtype)
    return core.unpack_hessian(packed, n_outputs, n_basis)


def _compute_block_hessian(
    weights: Array,
    projection: dict[str, NDArray[Any]],
    shape: tuple[int, int],
    dtype: type[np.floating],
    block: SampleBlock | FactoredBlock,
) -> tuple[Array, ...]:
    sums: dict[str, NDArray[Any]] = {"packed": np.zeros(shape, dtype)}
    if projection.keys() == {"kernel_basis"}:
        sums["diagonal"] = np.zeros((len(weights), shape[1]), dtype)
    if isinstance(block, FactoredBlock):
        add_terms = partial(core.add_factored_hessian, weights.astype(np.float32), block)
    else:
        add_terms = partial(core.add_packed_hessian, weights, *block)
    run_native_call(
        shape[0] * shape[1] * len(block.sample_weight) / MATRIX_PRODUCT_SPEEDUP,
        lambda: add_terms(**sums, **projection),
    )
    return tuple(values.astype(float, copy=False) for values in sums.values())
