import numpy as np
from numpy.typing import NDArray

from mdnreg._utils.types import Array, Float32Array, Mask

def compute_loss_and_gradient(
    weights: Array, basis: Array, densities: Array, sample_weight: Array
) -> tuple[float, Array]: ...
def compute_hessian_product(
    weights: Array, basis: Array, densities: Array, sample_weight: Array, direction: Array
) -> Array: ...
def add_packed_hessian(
    weights: Array,
    basis: Array,
    densities: Array,
    sample_weight: Array,
    packed: NDArray[np.floating],
    kernel_basis: NDArray[np.floating] | None = None,
    kernel_basis_products: NDArray[np.floating] | None = None,
    diagonal: NDArray[np.floating] | None = None,
) -> None: ...
def compute_factored_gradient(
    weights: Float32Array, block: object, kernel_basis: Float32Array | None
) -> tuple[float, Float32Array]: ...
def add_factored_hessian(
    weights: Float32Array,
    block: object,
    packed: Float32Array,
    kernel_basis: Float32Array | None = None,
    kernel_basis_products: Float32Array | None = None,
    diagonal: Float32Array | None = None,
) -> None: ...
def unpack_hessian(packed: Array, n_outputs: int, n_basis: int) -> Array: ...
def gaussian_log_kernels(y: Array, means: Array, scales: Array, out: Array) -> None: ...
def gaussian_log_intervals(
    y: Array, offsets: Array, means: Array, scales: Array, out: Array
) -> None: ...
def circular_log_kernels(
    y: Array, means: Array, concentrations: Array, period: float, out: Array
) -> None: ...
def compute_posteriors(
    logits: Array, log_kernels: Array, out: Array, log_density: Array
) -> None: ...
def softmax_columns(values: Array, log_sums: Array) -> None: ...
def eliminate_biases(
    hessian: Array, is_bias: Mask, bias_precision: float
) -> tuple[Array, Array]: ...
def invert_cholesky_in_place(matrix: Array) -> bool: ...
def compute_gamma(eigenvalues: Array, alpha: float) -> float: ...
