"""The base class of mixtures over one target and over several targets."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._core import mdn as mdn_core
from mdnreg._core import mixture_nd as mixture_nd_core
from mdnreg._utils.arrays import as_sample_weight
from mdnreg._utils.checks import as_generator, check_choice, check_number
from mdnreg._utils.limits import (
    OPERATIONS_PER_KERNEL,
    get_block_size,
    require_memory,
    run_native_call,
)
from mdnreg._utils.parallel import map_row_blocks
from mdnreg._utils.types import Array, Seed
from mdnreg.distributions._average import KernelTable, average_kernels
from mdnreg.distributions._factors import DeferredFactors
from mdnreg.distributions._results import Modes

type VariancePart = Literal["total", "noise", "model"]
VARIANCE_PARTS = get_args(VariancePart.__value__)
# The keyword arguments of a function that is applied to blocks of rows.
type Arguments = dict[str, Any]

# A block of this size takes a few milliseconds, which amortizes the cost of starting a thread.
KERNEL_EVALUATIONS_PER_BLOCK = 2**21
# The core processes this many rows at once, so a block with fewer rows leaves vector lanes unused.
TILE_ROWS = 16
# With fewer than TILE_ROWS rows and more values per row than this, values fill the lanes instead.
MAX_VALUES_PER_LANE = 64
# In this unit or its reciprocal, a variance that would overflow or underflow is a normal number.
EXTREME_MOMENT_UNIT = 2.0**600


def select_rows(array: Any, rows: Any) -> Any:
    """Return `array[rows]`, or `array` itself if it is None or has one row that all rows share."""
    if array is None or len(array) == 1:
        return array
    if isinstance(rows, slice) or isinstance(array, DeferredFactors):
        return array[rows]
    if array.strides[0] != array.itemsize:
        return array[rows]
    # Plain indexing would convert a kernel-major array to row-major, which slows every later use.
    return array.T.take(rows, axis=-1).T


class BaseMixture(ABC):
    """n mixtures of K kernels. Each parameter array has n rows, or one row that all rows share."""

    _ROW_ARRAY_NAMES: ClassVar[tuple[str, ...]] = (
        "_weights",
        "_means",
        "_scales",
        "_model_variances",
    )

    _weights: Array
    _means: Array
    _scales: Array
    _model_variances: Array | None
    _n_rows: int
    n_threads: int | None

    @property
    def weights(self) -> Array:
        """The mixing coefficients: a read-only view of shape (n, K)."""
        return self._broadcast_rows(self._weights)

    @property
    def scales(self) -> Array:
        """The kernels' scales: a read-only view of shape (n, K), or (n, K, c) with c targets."""
        return self._broadcast_rows(self._scales)

    def __len__(self) -> int:
        return self._n_rows

    def __getitem__(self, rows: int | slice | ArrayLike) -> Self:
        """Return the distribution of the selected rows. An integer selects one row."""
        index: Any
        if isinstance(rows, slice):
            index, n_rows = rows, len(range(self._n_rows)[rows])
        elif isinstance(rows, int | np.integer):
            if not -self._n_rows <= rows < self._n_rows:
                raise IndexError(f"Row {rows} is out of range for {self._n_rows} rows.")
            index, n_rows = slice(rows, rows + 1 or None), 1
        else:
            index = np.arange(self._n_rows)[rows]  # type: ignore[index]
            if index.ndim != 1:
                raise IndexError(
                    "rows must be an integer, a slice, or a 1-D index array or mask; "
                    f"got an index of shape {index.shape}."
                )
            n_rows = len(index)
        subset = copy.copy(self)
        subset._n_rows = n_rows
        for name in self._ROW_ARRAY_NAMES:
            setattr(subset, name, select_rows(getattr(self, name), index))
        return subset

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(self._n_rows))

    def average(self, sample_weight: ArrayLike | None = None) -> Self:
        """The distribution of one row whose density is the weighted mean of the rows' densities.

        It is exact if the rows share their kernels, or have at most 16,384 in all. Otherwise it is
        reduced to that many: by merging similar kernels for one target, and by resampling for
        several, where ``marginal(j).average()`` is more accurate than ``average().marginal(j)``.

        Parameters
        ----------
        sample_weight : array_like of shape (n,), optional
            Non-negative weights of the rows, of any scale.
        """
        if not self._n_rows:
            raise ValueError("average needs at least 1 row; the distribution has 0.")
        row_weights = as_sample_weight(sample_weight, self._n_rows)
        row_weights /= row_weights.max()
        kernels, variances = self._get_joint_arguments(), self._model_variances
        rows = KernelTable(
            self.weights,
            kernels["means"],
            kernels["scales"],
            None if variances is None else np.atleast_3d(variances),
            kernels["factors"],
        )
        with np.errstate(under="ignore"):
            table = average_kernels(rows, row_weights / row_weights.sum(), kernels["periods"])
        result = self[0]
        # The fields of the table are in the order of the names, which may omit the factors.
        for name, array in zip(self._ROW_ARRAY_NAMES, table, strict=False):
            if array is not None:
                setattr(result, name, array.reshape(1, -1, *getattr(self, name).shape[2:]))
        return result

    def variance(self, part: VariancePart = "total") -> Array:
        """The variance of each row: shape (n,), or (n, c) with c targets.

        For angles it is ``-2 log(R) (period / 2 pi)**2``, R being the mean resultant length.

        Parameters
        ----------
        part : {"total", "noise", "model"}
            "model" is the weighted mean of `model_variances`, and "noise" is the remainder.
        """
        if check_choice("part", part, VARIANCE_PARTS) == "total":
            return self._compute_total_variance()
        if self._model_variances is None:
            model_variance = np.zeros((self._n_rows, *self._means.shape[2:]))
        else:
            model_variance = self._compute_weighted_mean(self._model_variances)
        if part == "model":
            return model_variance
        return np.maximum(self._compute_total_variance() - model_variance, 0.0)

    def standard_deviation(self) -> Array:
        """The square root of `variance`, also where that overflows."""
        result = np.sqrt(self._compute_total_variance())
        if not (is_finite := np.isfinite(result)).all():
            scaled = copy.copy(self)
            is_linear = np.logical_not(self._get_joint_arguments()["periods"])
            units = np.where(is_linear, EXTREME_MOMENT_UNIT, 1.0)
            with np.errstate(under="ignore"):
                scaled._means, scaled._scales = self._means / units, self._scales / units
            result = np.where(is_finite, result, units * np.sqrt(scaled._compute_total_variance()))
        return result

    def sample(self, shape: int | Sequence[int] = (), *, rng: Seed = None) -> Array:
        """Random draws from every row.

        Parameters
        ----------
        shape : int or tuple of int
            The number of draws from each row, or their shape.
        rng : numpy.random.Generator, int or None
            The source of randomness, or its seed.

        Returns
        -------
        ndarray of shape ``shape + (n,)``, or ``shape + (n, c)`` with c targets
        """
        sizes = _check_sample_shape(shape)
        n_draws, kernels = math.prod(sizes), self._get_joint_arguments()
        n_targets = len(kernels["periods"])
        self._require_output_memory(n_draws * n_targets, "draws")
        key = int(as_generator("rng", rng).integers(2**64, dtype=np.uint64))
        out = np.empty((n_draws, self._n_rows, n_targets))
        if self._n_rows < TILE_ROWS and n_draws > MAX_VALUES_PER_LANE:
            # There are too few rows to fill the vector lanes, so vectorize over the draws.
            for index in range(self._n_rows):
                row = _select_block(kernels, slice(index, index + 1))
                self._fill_samples(row, key, index * n_draws, out[:, index, None])
        elif out.size:
            self._fill_samples(kernels, key, 0, out.transpose(1, 0, 2))
        return out.reshape(*sizes, self._n_rows, *self._means.shape[2:])

    def _fill_samples(self, kernels: Arguments, key: int, first_row: int, out: Array) -> None:
        """Fill `out`, of shape (n, m, c), with m draws from each row of `kernels`."""
        n_kernels, (n_rows, n_draws, n_targets) = self._weights.shape[1], out.shape
        # Each draw compares a uniform with every cumulative weight, then samples each target.
        cost = 1 + n_draws * (0.1 + 8 * n_targets / n_kernels)
        draw_samples = partial(self._call_core, mixture_nd_core.draw_samples, cost, key=key)
        if n_rows <= TILE_ROWS:
            draw_samples(**kernels, first_row=first_row, out=out)
            return

        def fill_block(rows: slice) -> None:
            block = _select_block(kernels, rows)
            draw_samples(**block, first_row=first_row + rows.start, out=out[rows])

        map_row_blocks(fill_block, n_rows, self._compute_block_size(cost), self.n_threads)

    @abstractmethod
    def _compute_total_variance(self) -> Array: ...

    @abstractmethod
    def _get_joint_arguments(self) -> Arguments:
        """Return the kernel parameters as keyword arguments for `mixture_nd`."""

    def _require_output_memory(self, values_per_row: int, item_name: str) -> None:
        """Raise ValueError if `values_per_row` doubles for each row exceed the memory."""
        require_memory(
            8.0 * self._n_rows * values_per_row,
            f"Computing {values_per_row:,} values for each of {self._n_rows:,} rows",
            f"Request fewer {item_name} or rows at a time.",
        )

    def _compute_weighted_mean(self, array: Array) -> Array:
        """Average `array`, of shape (n, K, ...), over the kernels with the mixing weights."""
        out = np.empty((self._n_rows, *array.shape[2:]))
        arguments = {"weights": self._weights, "array": array}
        return self._run_blocks(_average_over_kernels, arguments, out, cost=out[:1].size / 2)

    def _broadcast_rows(self, array: Array) -> Array:
        return np.broadcast_to(array, (self._n_rows, *array.shape[1:]))

    def _compute_block_size(self, cost: float) -> int:
        """Return the number of rows per block, if a row evaluates each kernel `cost` times."""
        row_cost = 1 + cost * self._weights.shape[1]
        return get_block_size(row_cost, KERNEL_EVALUATIONS_PER_BLOCK, min_rows=TILE_ROWS)

    def _call_core(self, function: Callable[..., Any], cost: float, **arguments: Any) -> Any:
        """Call `function` on one block, which may take long because it has at least a tile."""
        n_operations = OPERATIONS_PER_KERNEL * TILE_ROWS * cost * self._weights.shape[1]
        return run_native_call(n_operations, partial(function, **arguments))

    def _run_blocks(
        self, function: Callable[..., object], arguments: Arguments, out: Any, cost: float
    ) -> Any:
        """Call ``function(**arguments, out=out)`` on blocks of rows, in parallel, and return `out`.

        Arguments with at least two dimensions are split by row.
        """
        if len(out) > TILE_ROWS and len(out) > (block_size := self._compute_block_size(cost)):
            map_row_blocks(
                lambda rows: self._call_core(
                    function, cost, **_select_block(arguments, rows), out=out[rows]
                ),
                len(out),
                block_size,
                self.n_threads,
            )
        elif out.size:
            self._call_core(function, cost, **arguments, out=out)
        return out

    def _run_ragged_blocks(
        self,
        function: Callable[..., object],
        arguments: Arguments,
        shape: tuple[int, int, int],
        cost: float,
    ) -> Array:
        """Like `_run_blocks`, for a function that writes a variable number of items per row.

        `function` returns the largest item count of its block. `shape` is (n_rows, max_items,
        item_size). The result is truncated to the largest count and padded with NaN.
        """
        n_rows, max_items, item_size = shape
        blocks: dict[int, Array] = {}

        def run_block(rows: slice) -> None:
            out = np.full((rows.stop - rows.start, max_items, item_size), np.nan)
            count = self._call_core(function, cost, **_select_block(arguments, rows), out=out)
            blocks[rows.start] = out[:, :count].copy()

        if n_rows:
            map_row_blocks(run_block, n_rows, self._compute_block_size(cost), self.n_threads)
        max_count = max((block.shape[1] for block in blocks.values()), default=1)
        items = np.full((n_rows, max_count, item_size), np.nan)
        for start, block in blocks.items():
            items[start : start + len(block), : block.shape[1]] = block
        return items


def sort_modes_by_mass(modes: Array) -> Modes:
    """Sort `modes`, (n, n_modes, c + 1) locations and masses, by decreasing mass, with NaN last."""
    order = np.argsort(-modes[:, :, -1:], axis=1, kind="stable")
    sorted_modes = np.take_along_axis(modes, order, axis=1)
    return Modes(sorted_modes[:, :, :-1].copy(), sorted_modes[:, :, -1].copy())


def sort_univariate_modes(pairs: Array) -> Modes:
    """Like `sort_modes_by_mass` for one target, whose locations have shape (n, n_modes)."""
    locations, masses = sort_modes_by_mass(pairs)
    return Modes(locations[:, :, 0], masses)


def _average_over_kernels(weights: Array, array: Array, out: Array) -> None:
    """Write the sum over k of `weights[:, k] * array[:, k]` to `out`."""
    if array.shape[:-1] == (1,) and weights.strides[0] == 8 and len(weights) > 1:
        # With shared values and kernel-major weights, the result is one matrix product.
        mdn_core.multiply_block(np.ascontiguousarray(array), weights.T, out[None])
    else:
        out[:] = np.einsum("nk,nk...->n...", weights, array)


def _select_block(arguments: Arguments, rows: slice) -> Arguments:
    """Select `rows` from each argument that has at least two dimensions."""
    return {
        name: select_rows(value, rows) if getattr(value, "ndim", 0) > 1 else value
        for name, value in arguments.items()
    }


def _check_sample_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if np.iterable(shape) else [shape]
    return tuple(check_number("shape", size, 0, integer=True) for size in sizes)
