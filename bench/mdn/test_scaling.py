"""Time and working memory of the two networks as memory-mapped rows grow, at fixed model size."""

import tracemalloc
from functools import cache

import numpy as np
import pytest

from mdnreg import MDN, FixedKernelMDN

MODELS = {
    "MDN": lambda: MDN(4, (31, 31), n_networks=2, random_state=0, n_threads=1),
    "FixedKernelMDN": lambda: FixedKernelMDN(
        30, 20, basis_width=1.0, kernel_smoothness=2.0, whiten=True, random_state=0, n_threads=1
    ),
}
MAX_ROWS, MAX_QUICK_ROWS = 10**7, 10**5
parametrize_model = pytest.mark.parametrize("name", MODELS)
parametrize_size = pytest.mark.parametrize("n_rows", [10**5, 10**6, MAX_ROWS])


@pytest.fixture(scope="module")
def load_rows(tmp_path_factory, is_quick):
    """Yield a function that memory-maps the first rows of float32 X and y, and uint8 weights."""
    directory, rng = tmp_path_factory.mktemp("rows"), np.random.default_rng(0)
    max_rows = MAX_QUICK_ROWS if is_quick else MAX_ROWS
    X = rng.standard_normal((max_rows, 4), np.float32)
    mode_offset = rng.choice(np.float32([-1, 1]), max_rows) * np.tanh(X[:, 3])
    y = (
        np.sin(X[:, 0])
        + X[:, 1] * X[:, 2] / 2
        + mode_offset
        + rng.standard_normal(max_rows, np.float32) / 5
    )
    paths = [directory / f"{name}.npy" for name in ("X", "y", "counts")]
    for path, values in zip(
        paths, (X, y, rng.integers(3, size=max_rows, dtype=np.uint8)), strict=True
    ):
        np.save(path, values)
    del X, y, mode_offset

    def map_first_rows(n_rows):
        if n_rows > max_rows:
            pytest.skip("too large for --quick")
        return [np.load(path, mmap_mode="r")[:n_rows] for path in paths]

    yield map_first_rows
    for path in paths:
        path.unlink()


@pytest.fixture(scope="module")
def get_fitted_model(load_rows):
    return cache(lambda name: MODELS[name]().fit(*load_rows(10**4)[:2]))


@parametrize_model
@parametrize_size
def test_fit(name, n_rows, load_rows, time_interleaved, report_result):
    X, y, _ = load_rows(n_rows)
    full_seconds, tenth_seconds = time_interleaved(
        lambda: MODELS[name]().fit(X, y),
        lambda: MODELS[name]().fit(X[: n_rows // 10], y[: n_rows // 10]),
        rounds=2 if n_rows < 10**6 else 1,
    )
    report_result(
        f"{name}.fit, {n_rows:,} rows ({full_seconds:.1f} s) over a tenth",
        full_seconds / tenth_seconds,
        ("at most", 11),
    )


@parametrize_model
@parametrize_size
def test_log_density(name, n_rows, load_rows, get_fitted_model, time_interleaved, report_result):
    (X, y, _), model = load_rows(n_rows), get_fitted_model(name)

    def predict_in_tenths():
        """Process all rows in ten calls, so that both measurements are equally exposed to noise."""
        for start in range(0, n_rows, n_rows // 10):
            model.log_density(X[start : start + n_rows // 10], y[start : start + n_rows // 10])

    full_seconds, split_seconds = time_interleaved(
        lambda: model.log_density(X, y), predict_in_tenths, rounds=2 + 10**6 // n_rows
    )
    label = f"{name}.log_density, {n_rows:,} rows ({full_seconds:.2f} s) over a tenth"
    report_result(label, 10 * full_seconds / split_seconds, ("at most", 11))


@parametrize_model
@parametrize_size
def test_working_memory(name, n_rows, load_rows, report_result):
    """Measure the peak allocation by Python and NumPy, which excludes memory-mapped pages."""
    X, y, counts = load_rows(n_rows)
    model, threshold = MODELS[name](), ("at most", 300 + 32 * n_rows / 1e6)
    calls = {
        "fit": lambda: model.fit(X, y, counts),
        "log_density": lambda: model.log_density(X, y),
        "score": lambda: model.score(X, y, counts),
    }
    for method, call in calls.items():
        tracemalloc.start()
        try:
            result_bytes = getattr(call(), "nbytes", 0)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        report_result(
            f"{name}.{method}, {n_rows:,} rows, MB beyond the result",
            (peak_bytes - result_bytes) / 1e6,
            threshold,
        )
