"""`serial_blas`, the context in which BLAS and LAPACK run on one thread.

Threaded BLAS rounds differently for each thread count, and on a busy machine it slows a fit's many
small products severalfold. MKL and OpenMP builds keep a thread count for each calling thread, which
is simply set and restored. The OpenBLAS in NumPy's and SciPy's wheels has only a process-wide count
(`openblas_set_num_threads_local` sets that too), which `_ProcessLimit` manages.
"""

import os
import threading
from collections.abc import Callable
from functools import cache, partial

from threadpoolctl import LibController, ThreadpoolController
lazy from scipy.linalg import blas


@cache
def get_blas_controller() -> ThreadpoolController:
    """Return a controller of this process's BLAS libraries. The search takes milliseconds."""
    # Only loaded libraries are found, so resolve the lazy import of the BLAS that the core calls.
    _ = blas
    return ThreadpoolController().select(user_api="blas")


def _has_per_thread_count(library: LibController) -> bool:
    return library.internal_api == "mkl" or (
        library.internal_api == "openblas" and library.threading_layer == "openmp"
    )


class _ProcessLimit:
    """Limits the libraries with a process-wide count to one thread, while any thread holds it.

    Other code, such as scikit-learn's `KMeans`, also saves, sets and restores that count, through
    threadpoolctl. If its limit overlapped ours without nesting, it would lift ours early, or one of
    us would save the other's temporary count and restore it permanently. So threadpoolctl's getter
    and setter are wrapped. While this limit is held they access a deferred count, which the last
    holder applies on release. At other times they call the library.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder_ids: set[int] = set()
        # Both are keyed by the library's path. The accessors are the unwrapped getter and setter.
        self._accessors: dict[str, tuple[Callable[[], int], Callable[[int], None]]] | None = None
        self._deferred_counts: dict[str, int] = {}

    def acquire(self, libraries: list[LibController]) -> None:
        """Hold the limit for the current thread. `libraries` must be the same in every call."""
        with self._lock:
            if self._accessors is None:
                self._accessors = {}
                for controller_type in {type(library) for library in libraries}:
                    self._accessors |= self._wrap_accessors(controller_type, libraries)
            self._holder_ids.add(threading.get_ident())
            for path, (get_count, set_count) in self._accessors.items():
                if path not in self._deferred_counts:
                    self._deferred_counts[path] = get_count()
                    set_count(1)

    def release(self) -> None:
        """End the current thread's hold, if it has one."""
        with self._lock:
            self._holder_ids.discard(threading.get_ident())
            self._apply_deferred_counts()

    def _apply_deferred_counts(self) -> None:
        if self._accessors and not self._holder_ids:
            for path, count in self._deferred_counts.items():
                _, set_count = self._accessors[path]
                set_count(count)
            self._deferred_counts.clear()

    def _wrap_accessors(
        self, controller_type: type[LibController], libraries: list[LibController]
    ) -> dict[str, tuple[Callable[[], int], Callable[[int], None]]]:
        """Wrap the class's getter and setter. Return the originals, bound to its `libraries`."""
        # OpenBLASController.set_num_threads ignores all threads but one, and then calls this.
        setter_name = "_real_set_num_threads"
        if not hasattr(controller_type, setter_name):
            setter_name = "set_num_threads"
        getter, setter = controller_type.get_num_threads, getattr(controller_type, setter_name)

        def get_num_threads(library: LibController) -> int:
            with self._lock:
                return self._deferred_counts.get(library.filepath) or getter(library)

        def set_num_threads(library: LibController, num_threads: int) -> None:
            with self._lock:
                if library.filepath in self._deferred_counts:
                    self._deferred_counts[library.filepath] = num_threads
                else:
                    setter(library, num_threads)

        controller_type.get_num_threads = get_num_threads
        setattr(controller_type, setter_name, set_num_threads)
        return {
            library.filepath: (partial(getter, library), partial(setter, library))
            for library in libraries
            if type(library) is controller_type
        }

    def register_fork_handlers(self) -> None:
        """Make a fork wait for the lock, and its child discard the holds of other threads."""

        def reset_in_child() -> None:
            self._holder_ids &= {threading.get_ident()}
            self._apply_deferred_counts()
            self._lock.release()

        os.register_at_fork(
            before=self._lock.acquire,
            after_in_parent=self._lock.release,
            after_in_child=reset_in_child,
        )


_process_limit = _ProcessLimit()
if hasattr(os, "register_at_fork"):
    _process_limit.register_fork_handlers()


class _SerialBlas(threading.local):
    """A re-entrant context in which the current thread's BLAS calls use one thread."""

    def __init__(self) -> None:
        self.depth = 0
        self._saved_counts: list[tuple[LibController, int]] = []

    def __enter__(self) -> None:
        if not self.depth:
            try:
                self._set_limits()
            except BaseException:
                self._restore_limits()
                raise
        self.depth += 1

    def __exit__(self, *exception_info: object) -> None:
        self.depth -= 1
        if not self.depth:
            self._restore_limits()

    def _set_limits(self) -> None:
        libraries = get_blas_controller().lib_controllers
        _process_limit.acquire([item for item in libraries if not _has_per_thread_count(item)])
        for library in filter(_has_per_thread_count, libraries):
            count = library.get_num_threads()
            local_count = library.set_num_threads(1)
            # MKL returns the thread's previous count, where 0 means that the global one applies.
            is_mkl = library.internal_api == "mkl"
            self._saved_counts.append((library, local_count if is_mkl else count))

    def _restore_limits(self) -> None:
        # Libraries may share one OpenMP runtime, so the order is reversed.
        while self._saved_counts:
            library, count = self._saved_counts.pop()
            library.set_num_threads(count)
        _process_limit.release()


serial_blas = _SerialBlas()
