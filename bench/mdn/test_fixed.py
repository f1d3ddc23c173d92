"""Accuracy and fitting time of FixedKernelMDN."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from bench.mdn.torch_baseline import TorchMDN
from mdnreg import FixedKernelMDN
from support import problems

PAPER_SIZE = {"n_kernels": 18, "n_centers": 36}


def fit_model(split, n_threads=1, **options):
    model = FixedKernelMDN(random_state=0, n_threads=n_threads, **split.period_options, **options)
    return model.fit(split.X, split.y)


def test_inverse_sine(benchmark, report_result):
    splits = [problems.make_inverse_sine_split(seed) for seed in range(10)]
    models = benchmark.pedantic(lambda: [fit_model(split) for split in splits])
    mean_nll = np.mean(
        [split.compute_test_nll(model) for split, model in zip(splits, models, strict=True)]
    )
    report_result(
        "FixedKernelMDN, inverse sine, mean NLL of 10 seeds", mean_nll, ("at most", -1.03)
    )


@pytest.mark.parametrize(
    ("sizes", "threshold"), [(PAPER_SIZE, 0.55), ({}, 0.49)], ids=["paper", "auto"]
)
def test_simulated_wind(benchmark, report_result, sizes, threshold):
    splits = [problems.make_wind_split(seed) for seed in range(5)]
    models = benchmark.pedantic(lambda: [fit_model(split, **sizes) for split in splits])
    mean_nll = np.mean(
        [split.compute_test_nll(model) for split, model in zip(splits, models, strict=True)]
    )
    report_result(
        f"FixedKernelMDN({sizes}), simulated wind, mean NLL of 5 seeds",
        mean_nll,
        ("at most", threshold),
    )


@pytest.mark.parametrize("name", ["london_wind", "protein_ile_angles"])
def test_real_angles(benchmark, report_result, data, name):
    split = problems.load_real_split(data, name, 0)
    model = benchmark.pedantic(fit_model, [split])
    start = time.perf_counter()
    baseline = TorchMDN(**split.period_options).fit(split.X, split.dequantize(split.y))
    baseline_seconds = time.perf_counter() - start
    unconditional = replace(split, X=0 * split.X, X_test=0 * split.X_test)
    report_result(
        f"FixedKernelMDN, {name}: NLL {split.compute_test_nll(model):.3f} "
        f"in {benchmark.stats.stats.min:.1f} s; "
        f"one PyTorch MDN {split.compute_test_nll(baseline):.3f} in {baseline_seconds:.1f} s; "
        f"unconditional {unconditional.compute_test_nll(fit_model(unconditional)):.3f}"
    )


def test_fit_against_pytorch(benchmark, report_result, is_quick):
    """Average both times over seeds, since early stopping makes the baseline's time vary."""
    splits = [problems.make_wind_split(seed, 10_000) for seed in range(2 if is_quick else 6)]
    benchmark.pedantic(
        lambda: [fit_model(split, **PAPER_SIZE) for split in splits], warmup_rounds=1
    )
    mdnreg_seconds = benchmark.stats.stats.min / len(splits)
    TorchMDN().fit(splits[0].X[:50], splits[0].y[:50])
    start = time.perf_counter()
    for seed, split in enumerate(splits):
        TorchMDN(**split.period_options, seed=seed).fit(split.X, split.y)
    baseline_seconds = (time.perf_counter() - start) / len(splits)
    report_result(
        f"FixedKernelMDN at the paper's size: {mdnreg_seconds:.2f} s, "
        f"one PyTorch MDN {baseline_seconds:.2f}; times faster",
        baseline_seconds / mdnreg_seconds,
        ("at least", 30),
    )


@pytest.mark.parametrize("correlation", [0, 0.7])
def test_two_targets(time_interleaved, report_result, correlation):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    noise = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], len(X))
    y = np.column_stack([np.sin(X[:, 0]), 0.7 * X[:, 1]]) + 0.4 * noise
    two_target_seconds, *one_target_seconds = time_interleaved(
        *(
            partial(FixedKernelMDN(random_state=0, n_threads=1).fit, X, targets)
            for targets in (y, *y.T)
        ),
        rounds=3,
    )
    report_result(
        f"FixedKernelMDN, noise correlation {correlation}: two targets "
        f"({two_target_seconds:.2f} s) over one",
        two_target_seconds / np.mean(one_target_seconds),
        ("at most", 10),
    )


@pytest.mark.parametrize("n_rows", [10_000, 300_000, 2_000_000])
def test_two_threads(time_interleaved, report_result, is_quick, n_rows):
    if is_quick and n_rows > 1e6:
        pytest.skip("large")
    split = problems.make_wind_split(0, n_rows)
    two_thread_seconds, one_thread_seconds = time_interleaved(
        lambda: fit_model(split, 2, **PAPER_SIZE),
        lambda: fit_model(split, **PAPER_SIZE),
        rounds=2 if is_quick else 3,
    )
    report_result(
        f"FixedKernelMDN on {n_rows:,} rows: {two_thread_seconds:.2f} s on two threads, "
        f"{one_thread_seconds:.2f} on one; ratio",
        one_thread_seconds / two_thread_seconds,
        ("at least", 1.7),
    )
