"""The cost of target transforms and schema inference, against plain targets in the same run."""

from functools import cache, partial

import numpy as np
import pytest

from mdnreg import MDN, FixedKernelMDN
from mdnreg.distributions import Mixture, Warped

N_TRAINING_ROWS, N_BATCH_ROWS, N_FEATURES = 5000, 100_000, 3
# Each function makes a target from a generator, the signal and standard normal noise.
TARGETS = {
    "plain": lambda rng, signal, noise: signal + noise,
    "lognormal": lambda rng, signal, noise: np.exp(signal + noise),
    "zero-inflated": lambda rng, signal, noise: (
        (rng.random(len(signal)) < 0.5) * np.exp(signal + noise)
    ),
    "counts": lambda rng, signal, noise: rng.poisson(3 * np.exp(signal)).astype(float),
}
# Limits on the ratio of times: transformed to plain, and "auto" to `target_transform=None`.
MAX_TRANSFORMED_RATIO, MAX_INFERENCE_RATIO = 1.5, 1.1

parametrize_model_type = pytest.mark.parametrize("model_type", [MDN, FixedKernelMDN])
parametrize_batch = pytest.mark.parametrize("is_batch", [False, True], ids=["one_row", "batch"])


def simulate_rows(target_name, n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, N_FEATURES))
    return X, TARGETS[target_name](rng, 0.5 * X[:, 0], rng.normal(size=n_rows))


def fit_model(model_type, X, y, target_transform="auto"):
    return model_type(target_transform=target_transform, random_state=0, n_threads=1).fit(X, y)


@cache
def get_fitted_model(model_type, target_name, target_transform="auto"):
    X, y = simulate_rows(target_name, N_TRAINING_ROWS, seed=0)
    model = fit_model(model_type, X, y, target_transform)
    expected_type = Mixture if target_name == "plain" else Warped
    assert isinstance(model.predict_distribution(X[:1]), expected_type)
    return model


def make_call(model, method, X, y):
    """Return a call of `method`. For `icdf` and `sample`, it excludes the forward pass."""
    if method == "log_density":
        return partial(model.log_density, X, y)
    if method in ("predict", "predict_distribution"):
        return partial(getattr(model, method), X)
    distribution = model.predict_distribution(X)
    if method == "icdf":
        return partial(distribution.icdf, 0.9)
    return partial(distribution.sample, rng=np.random.default_rng(0))


@pytest.fixture
def time_method(time_interleaved, is_batch):
    """Return a function that gives the row count, and the seconds per call of each model."""
    n_rows, n_calls = (N_BATCH_ROWS, 1) if is_batch else (1, 200)

    def measure_times(method, models_and_target_names):
        calls = [
            make_call(model, method, *simulate_rows(target_name, n_rows, seed=1))
            for model, target_name in models_and_target_names
        ]
        return n_rows, *time_interleaved(*calls, rounds=7, calls=n_calls)

    return measure_times


@parametrize_batch
@pytest.mark.parametrize("method", ["log_density", "icdf", "sample"])
@pytest.mark.parametrize("target_name", ["lognormal", "zero-inflated", "counts"])
@parametrize_model_type
def test_transformed_target(time_method, report_result, model_type, target_name, method):
    n_rows, seconds, plain_seconds = time_method(
        method, [(get_fitted_model(model_type, name), name) for name in (target_name, "plain")]
    )
    report_result(
        f"{model_type.__name__}, {method}, {n_rows:,} row(s): {target_name} {1e6 * seconds:,.1f} "
        f"us, plain {1e6 * plain_seconds:,.1f}; ratio",
        seconds / plain_seconds,
        ("at most", MAX_TRANSFORMED_RATIO),
    )


@parametrize_batch
@pytest.mark.parametrize("method", ["log_density", "predict", "predict_distribution"])
@parametrize_model_type
def test_plain_target_prediction(time_method, report_result, model_type, method):
    n_rows, seconds, baseline_seconds = time_method(
        method,
        [(get_fitted_model(model_type, "plain", option), "plain") for option in ("auto", None)],
    )
    report_result(
        f"{model_type.__name__}, {method}, {n_rows:,} row(s) of a plain target: "
        f"{1e6 * seconds:,.1f} us, with target_transform=None {1e6 * baseline_seconds:,.1f}; ratio",
        seconds / baseline_seconds,
        ("at most", MAX_INFERENCE_RATIO),
    )


@pytest.mark.parametrize("n_rows", [500, 5000, 50_000])
@parametrize_model_type
def test_plain_target_fitting(time_interleaved, report_result, is_quick, model_type, n_rows):
    if is_quick and n_rows > N_TRAINING_ROWS:
        pytest.skip("large")
    X, y = simulate_rows("plain", n_rows, seed=0)
    seconds, baseline_seconds = time_interleaved(
        *(partial(fit_model, model_type, X, y, option) for option in ("auto", None)),
        rounds=2 if is_quick else 5,
    )
    report_result(
        f"{model_type.__name__}, fit, {n_rows:,} rows of a plain target: {seconds:.3f} s, "
        f"with target_transform=None {baseline_seconds:.3f}; ratio",
        seconds / baseline_seconds,
        ("at most", MAX_INFERENCE_RATIO),
    )
