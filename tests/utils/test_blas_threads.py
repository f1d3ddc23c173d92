"""The BLAS limit holds on every thread of a fit, and composes with other libraries' limits."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier, local

import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

from mdnreg._utils import blas_threads
from mdnreg._utils.blas_threads import get_blas_controller, serial_blas
from mdnreg._utils.parallel import run_interruptibly, start_workers

OPENBLAS_GETTERS = [
    f"{prefix}openblas_get_num_threads{suffix}"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_")
]


def read_native_counts():
    """Return the thread counts that the current thread's BLAS calls use, without threadpoolctl."""
    counts = set()
    for info in get_blas_controller().select(internal_api="openblas").info():
        library = ctypes.CDLL(info["filepath"])
        names = ["omp_get_max_threads"] if info["threading_layer"] == "openmp" else OPENBLAS_GETTERS
        counts |= {getattr(library, name)() for name in names if hasattr(library, name)}
    return counts


@pytest.fixture
def default_counts():
    """Set two threads, and yield the counts that the current thread then has."""
    if not read_native_counts():
        pytest.skip("needs OpenBLAS")
    limit = get_blas_controller().limit(limits=2)
    # threadpoolctl ignores the limits of other threads until this one exits a limit's context.
    with get_blas_controller().limit(limits=None):
        pass
    yield read_native_counts()
    with limit:
        pass


@pytest.mark.parametrize("other_limit", [1, 3])
@pytest.mark.parametrize("order", sorted(set(itertools.permutations("AABBCC"))), ids="".join)
@pytest.mark.usefixtures("default_counts")
def test_overlapping_limits_hold_and_are_restored(order, other_limit):
    """Threads A and B enter and exit `serial_blas`, and C another limit, in every order."""
    make_context = {
        "A": lambda: serial_blas,
        "B": lambda: serial_blas,
        "C": lambda: get_blas_controller().limit(limits=other_limit),
    }
    contexts = {}

    def enter_or_exit(name):
        if name in contexts:
            contexts.pop(name).__exit__(None, None, None)
        else:
            contexts[name] = make_context[name]()
            contexts[name].__enter__()

    with ExitStack() as stack:
        threads = {name: stack.enter_context(ThreadPoolExecutor(1)) for name in "ABC"}
        initial_counts = threads["A"].submit(read_native_counts).result()
        for name in order:
            threads[name].submit(enter_or_exit, name).result()
            for holder in contexts.keys() - {"C"}:
                assert threads[holder].submit(read_native_counts).result() == {1}
            if contexts.keys() == {"C"}:
                assert threads["C"].submit(read_native_counts).result() == {other_limit}
        for thread in threads.values():
            assert thread.submit(read_native_counts).result() == initial_counts


def test_nested_contexts_restore_the_enclosing_limit(default_counts):
    with threadpool_limits(3):
        with serial_blas:
            with pytest.raises(KeyboardInterrupt), serial_blas:
                raise KeyboardInterrupt
            assert read_native_counts() == {1}
        assert read_native_counts() == {3}
    assert read_native_counts() == default_counts


class PerThreadBlas(local):
    """A controller of a library like MKL, whose count of 0 selects the global count."""

    internal_api = "mkl"
    local_count = 0

    def get_num_threads(self):
        return self.local_count or 8

    def set_num_threads(self, count):
        previous, self.local_count = self.local_count, count
        return previous


def test_worker_threads_inherit_a_per_thread_limit(monkeypatch):
    monkeypatch.setattr(blas_threads, "_process_limit", blas_threads._ProcessLimit())
    library, controller, barrier = PerThreadBlas(), ThreadpoolController(), Barrier(3, timeout=60)
    controller.lib_controllers = [library]
    monkeypatch.setattr(blas_threads, "get_blas_controller", lambda: controller)

    def get_count(_):
        barrier.wait()
        return library.get_num_threads()

    with start_workers(3) as workers:
        with serial_blas:
            assert workers.map(get_count, range(3)) == [1, 1, 1]
            assert run_interruptibly(lambda: library.get_num_threads()) == 1
        assert workers.map(get_count, range(3)) == [8, 8, 8]
    assert library.local_count == 0


def test_worker_threads_use_one_blas_thread(default_counts):
    barrier = Barrier(3, timeout=60)

    def read_counts(_):
        barrier.wait()
        return read_native_counts()

    with start_workers(3) as workers, serial_blas:
        assert workers.map(read_counts, range(3)) == [{1}] * 3
    assert read_native_counts() == default_counts
