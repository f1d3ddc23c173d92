"""The kernels of several rows as one flat list, in which rows may have different kernel counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mdnreg._utils.limits import get_block_size, require_memory
from mdnreg._utils.parallel import map_row_blocks
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._base import Arguments, BaseMixture
from mdnreg.distributions._checks import MAX_SCALE, MIN_SCALE
from mdnreg.distributions._factors import triangularize

type Indices = NDArray[np.intp]

# The temporary arrays of a block of rows have about this many elements, which fit in the cache.
ELEMENTS_PER_BLOCK = 2**18
# The number of such arrays that are alive at once, for the estimate of the working memory.
TEMPORARY_ARRAY_COUNT = 6


@dataclass
class KernelList:
    """P kernels over v variables. The arrays are column-major, so loops run over the kernels.

    A kernel is the distribution of ``means + scales * (factors @ e)`` for a standard normal e.
    `factors` is (P, v, r) with rows of length 1, or None if the variables are independent. `rows`
    holds the row that each kernel belongs to, and the weights need not be normalized.
    """

    rows: Indices
    log_weights: Array
    means: Array
    scales: Array
    factors: Array | None = None

    @classmethod
    def from_mixture(cls, mixture: BaseMixture, n_rows: int) -> Self:
        """List the kernels of `mixture` in row-major order. It has one row or `n_rows`."""
        arguments, n_kernels = mixture._get_joint_arguments(), mixture._weights.shape[1]

        def flatten(array: Array) -> Array:
            rows = np.broadcast_to(array, (n_rows, *array.shape[1:]))
            return np.array(rows.reshape(n_rows * n_kernels, *array.shape[2:]), order="F")

        with np.errstate(divide="ignore"):
            log_weights = flatten(np.log(arguments["weights"]))
        return cls(
            np.arange(n_rows).repeat(n_kernels),
            log_weights,
            flatten(arguments["means"]),
            # A uniform angle has an infinite scale, whose product with a zero factor would be NaN.
            flatten(np.minimum(arguments["scales"], MAX_SCALE)),
            None if arguments["factors"] is None else flatten(arguments["factors"]),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, selection: Indices | Mask) -> KernelList:
        """Return a copy of the kernels that an index array or a mask selects."""
        indices = np.flatnonzero(selection) if selection.dtype == bool else selection

        def take(array: Array) -> Array:
            return array.T.take(indices, axis=-1).T

        factors = None if self.factors is None else take(self.factors)
        return KernelList(
            self.rows[indices], take(self.log_weights), take(self.means), take(self.scales), factors
        )

    def select_variables(self, indices: Sequence[int]) -> KernelList:
        """Return the marginal kernels of the variables `indices`, with triangular factors."""
        factors = None
        if self.factors is not None and len(indices) > 1:
            factors = triangularize(self.factors[:, indices])
        means, scales = self.means[:, indices], self.scales[:, indices]
        return replace(self, means=means, scales=scales, factors=factors)

    def get_factors(self) -> Array:
        """Return `factors`, or read-only identity matrices if it is None."""
        if self.factors is not None:
            return self.factors
        size = self.means.shape[1]
        return np.broadcast_to(np.eye(size), (len(self), size, size))

    def compute_weights(self) -> Array:
        """Return weights that sum to 1 in each row, or are all 0 if its log weights are -inf."""
        maxima = np.full(self.rows.max(initial=-1) + 1, -np.finfo(float).max)
        np.maximum.at(maxima, self.rows, self.log_weights)
        with np.errstate(under="ignore"):
            weights = np.exp(self.log_weights - maxima[self.rows])
            return weights / np.maximum(np.bincount(self.rows, weights), 1)[self.rows]

    def set_scores(self, directions: Array, means: Array, factors: Array) -> None:
        """Give the scores ``directions @ e`` new `means` (P, q) and Cholesky `factors` (P, q, q).

        `directions` is (P, q, r) and orthonormal. Each variable changes by its regression on them.
        """
        slopes = np.einsum("pvr,pqr->pvq", self.get_factors(), directions, order="F")
        self.means += self.scales * np.einsum("pvq,pq->pv", slopes, means, order="F")
        changes = np.einsum("pqs,psr->pqr", factors, directions, order="F") - directions
        loadings = np.einsum("pvq,pqr->pvr", slopes, changes, order="F")
        loadings += self.get_factors()
        norms = np.sqrt(np.einsum("pvr,pvr->pv", loadings, loadings, order="F"))
        loadings /= np.where(norms > 0, norms, 1.0)[..., None]
        self.scales *= norms
        self.factors = loadings

    def fix_score(self, direction: Array, score: Array, scale: Array) -> None:
        """Condition on a linear combination, given its unit `direction`, `score` and `scale`."""
        with np.errstate(over="ignore"):
            self.log_weights = self.log_weights - 0.5 * score * score - np.log(scale)
        self.set_scores(direction[:, None], score[:, None], np.zeros((len(self), 1, 1)))


def concatenate_kernels(parts: Sequence[KernelList]) -> KernelList:
    """Join lists over the same variables."""

    def join(arrays: list[Array]) -> Array:
        return np.concatenate([array.T for array in arrays], axis=-1).T

    is_independent = all(part.factors is None for part in parts)
    return KernelList(
        np.concatenate([part.rows for part in parts]),
        join([part.log_weights for part in parts]),
        join([part.means for part in parts]),
        join([part.scales for part in parts]),
        None if is_independent else join([part.get_factors() for part in parts]),
    )


def rank_within_rows(rows: Indices, scores: Array) -> Indices:
    """Return the rank of each score among those of its row, from 0 for the highest."""
    order = np.lexsort((-scores, rows))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(rows)) - rows[order].searchsorted(rows[order])
    return ranks


def build_parameters(
    list_kernels: Callable[[slice], KernelList],
    shape: tuple[int, int],
    elements_per_row: int,
    n_threads: int | None,
    zero_density_cause: str = "The density is 0",
) -> Arguments:
    """Return `JointMixture` parameters from the kernels that `list_kernels` gives for row blocks.

    `shape` is (n_rows, n_targets). Short rows are padded with kernels of weight 0. A row that has
    no weight raises a ValueError that starts with `zero_density_cause`.
    """
    n_rows, n_targets = shape
    if not n_rows:
        empty = np.empty((0, 1, n_targets))
        return {"weights": np.empty((0, 1)), "means": empty, "scales": empty}
    require_memory(
        8.0 * TEMPORARY_ARRAY_COUNT * elements_per_row, "One row", "Use fewer kernels or targets."
    )

    def run_block(rows: slice) -> Arguments:
        with np.errstate(under="ignore"):
            kernels = list_kernels(rows)
        weights = kernels.compute_weights()
        has_weight = np.bincount(kernels.rows, weights, rows.stop - rows.start) > 0
        if not has_weight.all():
            raise ValueError(f"{zero_density_cause} in row {rows.start + has_weight.argmin()}.")
        return _pad_rows(kernels, weights)

    block_size = get_block_size(elements_per_row, ELEMENTS_PER_BLOCK)
    blocks = map_row_blocks(run_block, n_rows, block_size, n_threads)
    n_kernels = max(block["weights"].shape[1] for block in blocks)
    require_memory(
        8.0 * n_rows * n_kernels * (n_targets + 1) ** 2,
        f"A result of {n_rows:,} rows and {n_kernels:,} kernels",
        "Use fewer rows at a time.",
    )
    parameters = {}
    for name, first in blocks[0].items():
        out, start = np.empty((n_rows, n_kernels, *first.shape[2:]), order="F"), 0
        for block in blocks:
            array = block.pop(name) if block is not blocks[0] else first
            rows = out[start : start + len(array)]
            rows[:, : array.shape[1]] = array
            rows[:, array.shape[1] :] = 0 if name == "weights" else array[:, :1]
            start += len(array)
        parameters[name] = out
    return parameters


def _pad_rows(kernels: KernelList, weights: Array) -> Arguments:
    """Return (n, K, ...) parameters, in which a short row repeats its first kernel at weight 0."""
    order = np.flatnonzero(weights)
    order = order[np.argsort(kernels.rows[order], kind="stable")]
    counts = np.bincount(kernels.rows[order])[:, None]
    ranks = np.arange(counts.max())
    is_used = ranks < counts
    indices = order[counts.cumsum(axis=0) - counts + ranks * is_used]
    parameters = {
        "weights": weights[indices] * is_used,
        "means": kernels.means[indices],
        "scales": np.clip(kernels.scales[indices], MIN_SCALE, MAX_SCALE),
    }
    if kernels.factors is not None:
        parameters["correlation_factors"] = kernels.factors[indices]
    return parameters
