"""Triangular factors of many small matrices, which are the last two axes of an array.

The loops run over the targets and NumPy's run over the matrices, which for column-major arrays is
several times faster than calling LAPACK for each matrix.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mdnreg._utils.limits import get_block_size, require_memory
from mdnreg._utils.parallel import split_rows
from mdnreg._utils.types import Array, Indices

# The size of a block of deferred factors, which each thread holds. It has at least two tiles.
FACTOR_BLOCK_BYTES = 2**24
MIN_FACTOR_BLOCK_ROWS = 32


def triangularize(loadings: Array) -> Array:
    """Return the lower Cholesky factors (..., m, m) of A A^T, for `loadings` A of (..., m, c).

    Modified Gram-Schmidt on the rows of A keeps the digits that forming A A^T would lose.
    """
    residuals = np.array(loadings, order="F")
    size = loadings.shape[-2]
    factors = np.zeros((*loadings.shape[:-1], size), order="F")
    for j in range(size):
        row = residuals[..., j, :]
        factors[..., j, j] = np.sqrt((row * row).sum(axis=-1))
        row /= factors[..., j, j, None]
        for i in range(j + 1, size):
            factors[..., i, j] = (residuals[..., i, :] * row).sum(axis=-1)
            residuals[..., i, :] -= factors[..., i, j, None] * row
    return factors


class DeferredFactors:
    """(n, K, c, c) correlation factors that are computed from `inputs`, one block at a time.

    With many targets they take far more memory than the other parameters, or than a model's inputs.
    `compute` maps rows of `inputs` to their factors, and `row_shape` is (K, c, c).
    """

    ndim = 4

    def __init__(
        self, compute: Callable[[Array], Array], inputs: Array, row_shape: tuple[int, ...]
    ) -> None:
        self._compute, self._inputs = compute, inputs
        self.shape = len(inputs), *row_shape
        self.block_size = get_block_size(
            8 * math.prod(row_shape), FACTOR_BLOCK_BYTES, min_rows=MIN_FACTOR_BLOCK_ROWS
        )

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, rows: slice | Indices) -> Array | DeferredFactors:
        """Select rows. The result is an array if they are at most `block_size`."""
        subset = DeferredFactors(self._compute, self._inputs[rows], self.shape[1:])
        if len(subset) > self.block_size:
            return subset
        return self._compute(subset._inputs) if len(subset) else np.empty(subset.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        operation = f"The correlation factors of {len(self):,} rows"
        require_memory(8.0 * math.prod(self.shape), operation, "Select fewer rows at a time.")
        out = np.empty(self.shape, order="F")
        for rows in split_rows(len(self), self.block_size):
            out[rows] = self[rows]
        return out


def select_target_factors(factors: Array | DeferredFactors, indices: list[int]) -> Array:
    """Return the (n, K, m, m) correlation factors of the m targets at `indices`."""
    if not isinstance(factors, DeferredFactors):
        return triangularize(factors[:, :, indices])
    shape = *factors.shape[:2], len(indices), len(indices)
    operation = f"The marginal distributions of {len(factors):,} rows"
    require_memory(8.0 * math.prod(shape), operation, "Select fewer rows at a time.")
    out = np.empty(shape, order="F")
    for rows in split_rows(len(factors), factors.block_size):
        out[rows] = select_target_factors(factors[rows], indices)
    return out
