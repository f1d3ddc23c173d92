"""Prediction by both networks through the public methods, against the PyTorch baseline."""

import timeit
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest

from bench.mdn.torch_baseline import TorchMDN
from mdnreg import MDN, FixedKernelMDN
from support import problems

PROBLEMS = {
    "1 feature": lambda: problems.make_inverse_sine_split(0, 1000),
    "wind": lambda: problems.make_wind_split(0),
    "10 features": lambda: problems.make_sine_split(0, 40_000, 10),
    "100 features": lambda: problems.make_sine_split(0, 3000, 100),
}
# For batch prediction by each model: the number of baseline networks, and the minimum speedup.
BATCH_BASELINES = {MDN: (5, 1), FixedKernelMDN: (1, 2)}
QUICK_PROBLEMS = ["1 feature", "wind"]


@cache
def get_fitted_model(model_type, name):
    split = PROBLEMS[name]()
    return model_type(random_state=0, n_threads=1, **split.period_options).fit(split.X, split.y)


@cache
def get_baseline(name, n_networks):
    """Fit on a few rows only, since the baseline's prediction time does not depend on its data."""
    split = PROBLEMS[name]()
    return TorchMDN(**split.period_options, n_networks=n_networks).fit(split.X[:40], split.y[:40])


def sample_test_rows(name, n_rows):
    split = PROBLEMS[name]()
    indices = np.random.default_rng(0).integers(len(split.y_test), size=n_rows)
    return split.X_test[indices], split.y_test[indices]


@pytest.fixture(params=PROBLEMS)
def name(request, is_quick):
    if is_quick and request.param not in QUICK_PROBLEMS:
        pytest.skip("large")
    return request.param


@pytest.mark.parametrize("model_type", BATCH_BASELINES)
def test_one_row(time_interleaved, report_result, model_type, name):
    rows = sample_test_rows(name, 1)
    models = get_fitted_model(model_type, name), get_baseline(name, 1)
    mdnreg_seconds, baseline_seconds = time_interleaved(
        *(partial(model.log_density, *rows) for model in models), rounds=10, calls=300
    )
    report_result(
        f"{model_type.__name__}.log_density, one row, {name}: {1e6 * mdnreg_seconds:.1f} us, "
        f"one PyTorch MDN {1e6 * baseline_seconds:.0f}; times faster",
        baseline_seconds / mdnreg_seconds,
        ("at least", 3),
    )


@pytest.mark.parametrize("model_type", BATCH_BASELINES)
def test_batch(time_interleaved, report_result, model_type, name):
    rows, (n_networks, threshold) = sample_test_rows(name, 100_000), BATCH_BASELINES[model_type]
    models = get_fitted_model(model_type, name), get_baseline(name, n_networks)
    mdnreg_seconds, baseline_seconds = time_interleaved(
        *(partial(model.log_density, *rows) for model in models), rounds=5
    )
    report_result(
        f"{model_type.__name__}.log_density, 100,000 rows, {name}: "
        f"{1e3 * mdnreg_seconds:.1f} ms, {n_networks} PyTorch MDN(s) {1e3 * baseline_seconds:.0f}; "
        "times faster",
        baseline_seconds / mdnreg_seconds,
        ("at least", threshold),
    )


@pytest.mark.parametrize("method", ["log_density", "predict"])
@pytest.mark.parametrize("model_type", BATCH_BASELINES)
def test_two_threads(time_interleaved, report_result, is_quick, model_type, method):
    n_rows = (1_000_000 if method == "log_density" else 200_000) // (4 if is_quick else 1)
    X, y = sample_test_rows("wind", n_rows)
    rows = (X, y) if method == "log_density" else (X,)
    model = get_fitted_model(model_type, "wind")

    def make_call(n_threads):
        return lambda: getattr(model.set_params(n_threads=n_threads), method)(*rows)

    two_thread_seconds, one_thread_seconds = time_interleaved(make_call(2), make_call(1), rounds=5)
    model.set_params(n_threads=1)
    report_result(
        f"{model_type.__name__}.{method}, two threads over one",
        one_thread_seconds / two_thread_seconds,
        ("at least", 1.7),
    )


def measure_microseconds_per_row(call, n_rows):
    number, repeat = max(1, 200 // n_rows), 3 if n_rows < 10_000 else 1
    return 1e6 * min(timeit.repeat(call, number=number, repeat=repeat)) / number / n_rows


def time_methods(model, X, y):
    calls = {"log_density": partial(model.log_density, X, y)}
    for statistic in "mode", "mean", "median":
        calls[statistic] = partial(predict_statistic, model, statistic, X)
    calls["distribution"] = partial(model.predict_distribution, X[:250_000])
    sizes = dict.fromkeys(calls, len(X)) | {"distribution": min(len(X), 250_000)}
    return {
        method: measure_microseconds_per_row(call, sizes[method]) for method, call in calls.items()
    }


def predict_statistic(model, statistic, X):
    model.prediction = statistic
    model.predict(X)
    model.prediction = "mode"


def test_every_method(report_result, is_quick):
    """The baseline has no summary statistics, so its forward pass is timed as a lower bound."""
    table = {}
    for name in QUICK_PROBLEMS if is_quick else PROBLEMS:
        for n_rows in 1, 1000, 20_000 if is_quick else 1_000_000:
            X, y = sample_test_rows(name, n_rows)
            for model_type, (n_networks, _) in BATCH_BASELINES.items():
                forward = partial(get_baseline(name, n_networks).predict_kernels, X[:100_000])
                times = time_methods(get_fitted_model(model_type, name), X, y)
                forward_time = measure_microseconds_per_row(forward, min(n_rows, 100_000))
                table[model_type.__name__, name, n_rows] = times | {
                    "baseline's forward pass": forward_time
                }
    for n_targets in [2] if is_quick else [2, 10]:
        X = problems.make_sine_split(0, 2000, 3).X
        y = np.random.default_rng(0).normal(size=(2000, n_targets))
        y = y.cumsum(axis=1) + np.sin(3 * X[:, :1])
        model = MDN(random_state=0, n_threads=1).fit(X, y)
        for n_rows in 1, 1000:
            row = time_methods(model, X[:n_rows], y[:n_rows])
            table["MDN", f"{n_targets} targets", n_rows] = row
    report_result(
        f"Microseconds per row:\n{pd.DataFrame(table).T.sort_index().round(2).to_string()}"
    )
