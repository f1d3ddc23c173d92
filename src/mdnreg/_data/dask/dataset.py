"""A `Dataset` over Dask arrays, whose per-chunk tasks run on the user's scheduler."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Any, Self

import dask
import numpy as np
from dask.base import get_scheduler
from dask.delayed import Delayed, delayed

from mdnreg._data import validation
from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset, merge_draws
from mdnreg._data.dask.chunking import (
    Task,
    align_chunks,
    as_sized_array,
    broadcast_lazy_weights,
    make_shape_placeholder,
)
from mdnreg._data.dataset import Batch, PreparedBlocks
from mdnreg._utils.arrays import as_numeric_array
from mdnreg._utils.parallel import Workers

# The number of partial sums that one task adds. The reduction tree is fixed, so the result does not
# depend on the order in which tasks finish.
FAN_IN = 16
# Data up to this size are computed only once. Otherwise each of the tens of passes would run the
# user's graph, and send any arrays that it contains to the cluster.
MAX_PERSISTED_BYTES = 2**28


class DaskDataset(ChunkedDataset):
    """A `ChunkedDataset` in which each chunk is a `Delayed`."""

    @classmethod
    def from_fit_arguments(cls, estimator: Any, X: Any, y: Any, sample_weight: Any) -> Self:
        """Check the shapes of the arguments of `fit`, and record the columns on `estimator`."""
        features = as_sized_array("X", X)
        validation.check_columns(estimator, X, make_shape_placeholder(features), reset=True)
        n_rows, n_features = features.shape
        targets = np.empty((n_rows, 0))
        if estimator.__sklearn_tags__().target_tags.required:
            targets = as_sized_array("y", y)
            validation.check_target_shape(make_shape_placeholder(targets), n_rows)
        aligned = align_chunks(features, targets, broadcast_lazy_weights(sample_weight, n_rows))
        # An optimized graph would release the futures that `align_chunks` has persisted.
        delayed_arrays = [array.to_delayed(optimize_graph=False).ravel() for array in aligned]
        chunks = _map_delayed(_make_chunk, *delayed_arrays)
        if sum(array.nbytes for array in (features, targets)) <= MAX_PERSISTED_BYTES:
            chunks = list(dask.persist(*chunks))
        return cls(chunks, n_features, math.prod(targets.shape[1:]))

    def map_chunks[Result](
        self, task: Callable[..., Result], *arguments: Iterable[Any]
    ) -> list[Result]:
        return list(dask.compute(*_map_delayed(task, self.chunks, *arguments)))

    def transform_chunks(self, task: Callable[..., Chunk], *arguments: Iterable[Any]) -> Self:
        return self._replace_chunks(_map_delayed(task, self.chunks, *arguments))

    def apply_to_sample[Prepared, Result](
        self,
        max_rows: int,
        rng: np.random.Generator,
        prepare: Callable[[Batch], Prepared],
        tasks: Sequence[Callable[[Prepared], Result]],
        workers: Workers,
    ) -> list[Result]:
        if len(self) <= max_rows:
            return super().apply_to_sample(max_rows, rng, prepare, tasks, workers)
        positions, draw_weight = self._draw_positions(max_rows, rng)
        parts = _map_delayed(Chunk.gather_draws, self.chunks, positions)
        (prepared,) = _map_delayed(partial(_prepare_draws, prepare, draw_weight), [parts])
        results = []
        for task, placement in zip(tasks, _generate_placements(), strict=False):
            with dask.annotate(**placement):
                results += _map_delayed(task, [prepared])
        return list(dask.compute(*results))

    def prepare_blocks[Block](
        self, prepare: Callable[[Batch], Block], max_rows: int, workers: Workers, bytes_per_row: int
    ) -> PreparedBlocks[Block]:
        return DaskBlocks(self.chunks, prepare, max_rows)


class DaskBlocks[Block]:
    """`PreparedBlocks` that are recomputed on every pass, since they are larger than the data."""

    def __init__(
        self, chunks: list[Delayed], prepare: Callable[[Batch], Block], max_rows: int
    ) -> None:
        self._chunks, self._prepare, self._max_rows = chunks, prepare, max_rows

    def map_reduce(self, compute_terms: Callable[[Block], tuple[Any, ...]]) -> list[Any]:
        task = partial(_sum_chunk_terms, self._prepare, compute_terms, self._max_rows)
        sums = _map_delayed(task, self._chunks)
        while len(sums) > 1:
            groups = [sums[start : start + FAN_IN] for start in range(0, len(sums), FAN_IN)]
            sums = _map_delayed(_add_partial_sums, groups)
        return list(sums[0].compute())


def _map_delayed(task: Callable[..., Any], *arguments: Iterable[Any]) -> list[Delayed]:
    return list(map(delayed(Task(task), pure=False), *arguments, strict=True))


def _generate_placements() -> Iterator[dict[str, Any]]:
    """Yield annotations that spread tasks over the threads of the current cluster, if there is one.

    The scheduler would queue tasks on the worker that holds their common input. The order reverses
    on each pass over the threads, which balances tasks of decreasing duration.
    """
    client: Any = getattr(get_scheduler(), "__self__", None)
    thread_counts = client.nthreads() if hasattr(client, "nthreads") else {}
    threads = sorted((i, address) for address, count in thread_counts.items() for i in range(count))
    placements = [{"workers": [address], "allow_other_workers": True} for _, address in threads]
    return cycle([*placements, *reversed(placements)] or [{}])


def _prepare_draws[Prepared](
    prepare: Callable[[Batch], Prepared], draw_weight: float, parts: list[Batch]
) -> Prepared:
    return prepare(merge_draws(draw_weight, parts))


def _make_chunk(X: Any, y: Any, sample_weight: Any) -> Chunk:
    targets = as_numeric_array("y", y)
    return Chunk.from_arrays(
        as_numeric_array("X", X),
        targets if targets.ndim == 2 else targets[:, None],
        as_numeric_array("sample_weight", sample_weight),
    )


def _sum_chunk_terms[Block](
    prepare: Callable[[Batch], Block],
    compute_terms: Callable[[Block], tuple[Any, ...]],
    max_rows: int,
    chunk: Chunk,
) -> list[Any]:
    """Sum the terms of a chunk's blocks. Return an empty list if the chunk has no active row."""
    parts = [part for part in chunk.split_rows(max_rows) if len(part)]
    return Workers().map_reduce(lambda part: compute_terms(prepare(part.to_batch())), parts)


def _add_partial_sums(partial_sums: list[list[Any]]) -> list[Any]:
    """Add element-wise into new arrays, because a retried task needs its inputs unchanged."""
    return [sum(terms) for terms in zip(*filter(None, partial_sums), strict=True)]
