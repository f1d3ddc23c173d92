"""Timing against baselines in the same run, and the final table of results and thresholds."""

import operator
import sys
import time

import pytest
from threadpoolctl import threadpool_limits

COMPARISONS = {"at most": operator.le, "at least": operator.ge}
REPORT_LINES = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="fewer splits and no large data sets")


@pytest.fixture(scope="session")
def is_quick(request):
    return request.config.getoption("--quick")


@pytest.fixture(scope="session", autouse=True)
def _limit_to_one_thread():
    """Limit every library to one thread, so that time ratios are per core."""
    # Collection has imported PyTorch only if a selected benchmark needs it.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    with threadpool_limits(1):
        yield


@pytest.fixture
def time_interleaved(benchmark):
    """Return a function that gives the minimum seconds per call of a function and its baselines.

    The measurements are interleaved, so that machine noise affects all functions equally. Each
    measurement is `calls` consecutive calls, as an optimiser or a service would make them.
    """

    def measure_times(function, *baselines, rounds, calls=1):
        baseline_times = [[] for _ in baselines]

        def time_baselines():
            for baseline, times in zip(baselines, baseline_times, strict=True):
                start = time.perf_counter()
                call_repeatedly(baseline)
                times.append(time.perf_counter() - start)

        def call_repeatedly(timed_function):
            for _ in range(calls):
                timed_function()

        benchmark.pedantic(lambda: call_repeatedly(function), setup=time_baselines, rounds=rounds)
        min_times = benchmark.stats.stats.min, *map(min, baseline_times)
        return [seconds / calls for seconds in min_times]

    return measure_times


@pytest.fixture
def report_result(request):
    """Return a function that adds a result to the table.

    The benchmark fails if `value` does not meet `threshold`, such as ("at least", 10).
    """
    lines = request.config.stash.setdefault(REPORT_LINES, [])

    def add_result(label, value=None, threshold=None):
        is_met, status = True, ""
        if threshold:
            comparison, limit = threshold
            is_met = COMPARISONS[comparison](value, limit)
            status = f"  ({comparison} {limit}: {'met' if is_met else 'MISSED'})"
        lines.append(label if value is None else f"{label}: {value:.3f}{status}")
        assert is_met, lines[-1]

    return add_result


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("results")
    for line in config.stash.get(REPORT_LINES, []):
        terminalreporter.line(line)
