"""Options and fixtures of both the tests and the benchmarks."""

import signal
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="directory of real data sets (docs/benchmarks.md)")


@pytest.fixture
def ctrl_c():
    """Make SIGINT raise KeyboardInterrupt, which a background job otherwise ignores."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def data(request):
    return request.config.getoption("--data") or pytest.skip(
        "needs real data: pass --data=DIRECTORY"
    )
