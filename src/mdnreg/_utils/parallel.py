"""Parallel work on blocks of rows, using threads that exist only for the duration of one call."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any

lazy from joblib import cpu_count

from mdnreg._utils.blas_threads import serial_blas as serial_blas
from mdnreg._utils.thread_pool import ThreadPool

# The longest time for which `run_interruptibly` delays KeyboardInterrupt.
SIGNAL_POLL_SECONDS = 0.05


def split_rows(n_rows: int, max_rows: int) -> list[slice]:
    """Split `n_rows` rows into nearly equal blocks of at most `max_rows` rows.

    The split does not depend on the thread count, so sums have the same rounding on every machine.
    The block size is chosen for an even block count, which balances the load on two threads.
    """
    if n_rows <= max_rows:
        return [slice(0, n_rows)]
    n_blocks = 2 * -(-n_rows // (2 * max_rows))
    block_size = -(-n_rows // n_blocks)
    return [slice(start, min(start + block_size, n_rows)) for start in range(0, n_rows, block_size)]


def get_default_thread_count() -> int:
    """Return the number of CPUs that this process may use, capped by OMP_NUM_THREADS.

    The count respects the CPU affinity and a container's CPU quota. joblib sets the variable in
    its worker processes.
    """
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return max(1, min(cpu_count(), int(limit))) if limit.isdigit() else cpu_count()


class Workers:
    """The calling thread and those of `pool`. No result depends on the thread count."""

    def __init__(self, pool: ThreadPool | None = None) -> None:
        self._pool = pool

    def run[Item](self, task: Callable[[Item], object], items: Sequence[Item]) -> None:
        """Call `task` on every item.

        The calling thread processes items too, so it receives KeyboardInterrupt between items.
        """
        indices = itertools.count()
        has_failed = False

        def process_items() -> None:
            nonlocal has_failed
            try:
                while not has_failed and (index := next(indices)) < len(items):
                    task(items[index])
            except BaseException:
                has_failed = True
                raise

        futures = []
        if self._pool:
            n_futures = min(self._pool.max_threads, len(items) - 1)
            futures = [self._pool.submit(process_items) for _ in range(n_futures)]
        process_items()
        for future in futures:
            # A future that has not started has no items left. It may be queued behind this very
            # call, so waiting for it could deadlock.
            if not future.cancel():
                future.result()

    def map[Item, Result](
        self, task: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return the result of `task` for each item, in the order of `items`."""
        results: list[Any] = [None] * len(items)
        self.run(lambda index: results.__setitem__(index, task(items[index])), range(len(items)))
        return results

    def map_reduce[Item](
        self, task: Callable[[Item], tuple[Any, ...]], items: Sequence[Item]
    ) -> list[Any]:
        """Return the element-wise sum of the tuples that `task` returns.

        Each tuple is added as soon as those of all earlier items have been, which fixes the
        rounding and bounds the memory. The first item's terms are modified in place.
        """
        lock = threading.Lock()
        pending_terms: dict[int, tuple[Any, ...]] = {}
        sums: list[Any] = []
        n_added = 0

        def accumulate_item(index: int) -> None:
            nonlocal n_added
            terms = task(items[index])
            with lock:
                pending_terms[index] = terms
                while n_added in pending_terms:
                    for position, term in enumerate(pending_terms.pop(n_added)):
                        if n_added:
                            sums[position] += term
                        else:
                            sums.append(term)
                    n_added += 1

        self.run(accumulate_item, range(len(items)))
        return sums


@contextmanager
def start_workers(n_threads: int | None) -> Iterator[Workers]:
    """Start threads for the duration of one call. A persistent pool would hang after a fork."""
    n_pool_threads = (n_threads or get_default_thread_count()) - 1
    if not n_pool_threads:
        yield Workers()
        return
    pool = ThreadPool(n_pool_threads)
    try:
        yield Workers(pool)
    finally:
        pool.shut_down(wait=True)


def map_row_blocks[Result](
    task: Callable[[slice], Result], n_rows: int, max_rows: int, n_threads: int | None
) -> list[Result]:
    """Return the result of `task` for each block of rows. A single block starts no thread."""
    if n_rows <= max_rows:
        return [task(slice(0, n_rows))]
    with start_workers(n_threads) as workers:
        return workers.map(task, split_rows(n_rows, max_rows))


def run_interruptibly[Result](task: Callable[[], Result]) -> Result:
    """Run one long native call on another thread, so that KeyboardInterrupt is not delayed."""
    pool = ThreadPool(1)
    try:
        future = pool.submit(task)
        if future.cancelled():
            return task()
        # A signal that another thread receives does not end a wait, so this one polls.
        while not wait([future], SIGNAL_POLL_SECONDS).done:
            pass
        return future.result()
    finally:
        pool.shut_down(wait=False)
