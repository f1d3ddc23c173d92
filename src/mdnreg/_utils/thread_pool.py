"""A thread pool that also works after the main thread has returned.

`concurrent.futures.ThreadPoolExecutor` refuses work from then on, and cannot even be imported.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from queue import SimpleQueue

from mdnreg._utils.blas_threads import serial_blas


class ThreadPool:
    """Up to `max_threads` threads, each started when a task finds no idle one."""

    def __init__(self, max_threads: int) -> None:
        self.max_threads = max_threads
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        # None tells the threads to exit.
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._n_unfinished_jobs = 0

    def submit[Result](self, task: Callable[[], Result]) -> Future[Result]:
        """Queue `task`, to run with the current thread's context variables and BLAS limit.

        If no thread can be started, the future is returned cancelled.
        """
        future: Future[Result] = Future()
        context = contextvars.copy_context()
        blas_limit = serial_blas if serial_blas.depth else nullcontext()

        def run_job() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                with blas_limit:
                    result = context.run(task)
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        with self._lock:
            if len(self._threads) <= min(self._n_unfinished_jobs, self.max_threads - 1):
                self._start_thread()
            if self._threads:
                self._n_unfinished_jobs += 1
                self._jobs.put(run_job)
            else:
                future.cancel()
        return future

    def shut_down(self, *, wait: bool) -> None:
        """Make the threads exit after the queued tasks, and join them if `wait` is True."""
        self._jobs.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run_jobs, name=f"mdnreg_{len(self._threads)}")
        # A container may limit the number of threads.
        with suppress(RuntimeError):
            thread.start()
            self._threads.append(thread)

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            job()
            # The job refers to the task's arrays, which must not outlive it.
            del job
            with self._lock:
                self._n_unfinished_jobs -= 1
        self._jobs.put(None)
