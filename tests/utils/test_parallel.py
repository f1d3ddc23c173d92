import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mdnreg._utils import parallel


@given(st.integers(1, 5000), st.integers(1, 700))
def test_blocks_cover_each_row_once(n_rows, max_rows):
    blocks = [range(n_rows)[part] for part in parallel.split_rows(n_rows, max_rows)]
    assert [row for block in blocks for row in block] == list(range(n_rows))
    assert all(0 < len(block) <= max_rows for block in blocks)


def test_map_reduce_adds_in_item_order():
    last_done = threading.Event()
    terms = [1e16, 1.0, -1e16, 1.0]

    def get_term(index):
        if index == 0:
            last_done.wait(10)
        if index == 3:
            last_done.set()
        return (terms[index],)

    with parallel.start_workers(2) as workers:
        assert workers.map_reduce(get_term, range(4)) == [((1e16 + 1.0) - 1e16) + 1.0]


def test_exception_propagates_and_threads_are_joined():
    thread_count = threading.active_count()
    with pytest.raises(ZeroDivisionError), parallel.start_workers(3) as workers:
        workers.map(lambda value: 1 / value, range(-50, 50))
    assert threading.active_count() == thread_count


def test_calling_thread_does_the_work_if_no_thread_can_start(monkeypatch):
    def refuse_start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse_start)
    with parallel.start_workers(3) as workers:
        assert workers.map(abs, range(-3, 0)) == [3, 2, 1]
    assert parallel.run_interruptibly(lambda: 1) == 1


def test_nested_calls_do_not_exceed_the_thread_count():
    def get_thread_ids(_):
        return workers.map(lambda _: threading.get_ident(), range(20))

    with parallel.start_workers(3) as workers:
        assert len(set().union(*workers.map(get_thread_ids, range(20)))) <= 3


def test_default_thread_count_follows_joblib(monkeypatch):
    """joblib applies this variable in the same way as a container's CPU quota."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert parallel.get_default_thread_count() == 1
