"""Accuracy, calibration and fitting time of MDN at its defaults."""

import time
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bench.mdn.torch_baseline import TorchMDN
from mdnreg import MDN, metrics
from support import problems

# Only one benchmark needs these libraries.
lazy from bench.mdn import packaged_baselines

# The number of splits of each data set, which is limited by the baseline's fitting time.
SPLIT_COUNTS = {
    **dict.fromkeys(["boston", "concrete", "energy", "wine", "yacht"], 10),
    **dict.fromkeys(["geyser", "mcycle", "melbourne_maxtemp", "speed_flow_2", "speed_flow_3"], 5),
    **dict.fromkeys(["kin8nm", "naval", "power", "protein_ile_angles"], 3),
    "london_wind": 4,
    **dict.fromkeys(["protein", "sdss_quasar_photoz"], 1),
}
# These data sets were not used to choose any default.
HELD_OUT_SETS = ["mcycle", "speed_flow_3"]


def fit_mdn(split, seed=0, n_threads=1):
    return MDN(random_state=seed, n_threads=n_threads, **split.period_options).fit(split.X, split.y)


def time_call(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def get_split_counts(is_quick):
    return {name: 1 for name, n in SPLIT_COUNTS.items() if n > 4} if is_quick else SPLIT_COUNTS


@pytest.mark.parametrize(
    ("name", "threshold"),
    [("boston", 2.15), ("concrete", 2.50), ("energy", 0.27), ("yacht", -0.50), ("power", 2.48)],
)
def test_uci(benchmark, report_result, data, is_quick, name, threshold):
    if is_quick and name == "power":
        pytest.skip("large")
    splits = [problems.load_real_split(data, name, index) for index in range(20)]
    models = benchmark.pedantic(lambda: [fit_mdn(split, seed) for seed, split in enumerate(splits)])
    mean_nll = np.mean(
        [split.compute_test_nll(model) for split, model in zip(splits, models, strict=True)]
    )
    report_result(f"MDN, {name}, mean NLL of 20 splits", mean_nll, ("at most", threshold))


def compare_with_baseline(split, seed):
    model, mdnreg_seconds = time_call(fit_mdn, split, seed)
    ensemble = TorchMDN(**split.period_options, n_networks=5, seed=seed)
    _, baseline_seconds = time_call(ensemble.fit, split.X, split.dequantize(split.y))
    y, resolution = split.y_test, split.cell_width
    distribution = model.predict_distribution(split.X_test)
    baseline_distribution = ensemble.predict_distribution(split.X_test)
    return {
        "NLL": split.compute_test_nll(model),
        "baseline NLL": split.compute_test_nll(ensemble),
        "CRPS": metrics.crps(distribution, y, resolution=resolution).mean(),
        "baseline CRPS": metrics.crps(baseline_distribution, y, resolution=resolution).mean(),
        "coverage": metrics.coverage(distribution, y, level=0.9, resolution=resolution),
        "test rows": len(y),
        "seconds": mdnreg_seconds,
        "baseline seconds": baseline_seconds,
    }


@pytest.fixture(scope="module")
def results(data, is_quick):
    """Return one row per data set, with the means over its splits for MDN and the baseline."""
    warm_up = problems.make_inverse_sine_split(0, 50)
    fit_mdn(warm_up), TorchMDN().fit(warm_up.X, warm_up.y)
    means = {
        name: pd.DataFrame(
            [compare_with_baseline(problems.load_real_split(data, name, i), i) for i in range(n)]
        ).mean()
        for name, n in get_split_counts(is_quick).items()
    }
    results = pd.DataFrame(means).T
    return results.assign(speedup=results["baseline seconds"] / results["seconds"])


def test_against_the_ensemble(report_result, results):
    is_held_out = results.index.isin(HELD_OUT_SETS)
    for title, rows in (
        ("Sets used in development", results[~is_held_out]),
        ("Held-out sets", results[is_held_out]),
    ):
        report_result(f"MDN against five PyTorch MDNs. {title}:\n{rows.round(3).to_string()}")
    nll_differences = results["NLL"] - results["baseline NLL"]
    report_result(
        "MDN, fraction of sets with the better NLL", np.mean(nll_differences < 0), ("at least", 0.8)
    )
    report_result("MDN, worst NLL minus the ensemble's", nll_differences.max(), ("at most", 0.05))


def test_coverage(report_result, results):
    coverages = results.loc[results["test rows"] >= 1000, "coverage"]
    if coverages.empty:
        pytest.skip("no set has 1,000 test rows")
    report_result("MDN, minimum coverage of 90% intervals", coverages.min(), ("at least", 0.87))
    report_result("MDN, maximum coverage of 90% intervals", coverages.max(), ("at most", 0.93))


def test_fitting_time(report_result, results):
    report_result(
        "MDN, times faster, geometric mean", stats.gmean(results["speedup"]), ("at least", 20)
    )
    report_result("MDN, times faster on its worst set", results["speedup"].min(), ("at least", 4))


def test_simulated_wind(benchmark, report_result):
    splits = [problems.make_wind_split(seed) for seed in range(5)]
    models = benchmark.pedantic(lambda: [fit_mdn(split, seed) for seed, split in enumerate(splits)])
    mean_nll = np.mean(
        [split.compute_test_nll(model) for split, model in zip(splits, models, strict=True)]
    )
    report_result("MDN, simulated wind, mean NLL of 5 seeds", mean_nll, ("at most", 0.38))


def test_toy_problem(benchmark, report_result):
    splits = [problems.make_inverse_sine_split(seed) for seed in range(10)]
    models = benchmark.pedantic(lambda: [fit_mdn(split, seed) for seed, split in enumerate(splits)])
    mean_nll = np.mean(
        [split.compute_test_nll(model) for split, model in zip(splits, models, strict=True)]
    )
    report_result("MDN, toy problem, mean NLL of 10 seeds", mean_nll, ("at most", -1.08))


def test_small_sine(benchmark, report_result):
    splits = [problems.make_sine_split(seed) for seed in range(20)]
    models = benchmark.pedantic(lambda: [fit_mdn(split, seed) for seed, split in enumerate(splits)])
    mean_nll = np.mean(
        [split.compute_test_nll(model) for split, model in zip(splits, models, strict=True)]
    )
    excess_nll = mean_nll - stats.norm(scale=0.2).entropy()
    report_result(
        "MDN, sine on 200 rows, NLL above the true density, 20 seeds", excess_nll, ("at most", 0.08)
    )


def test_packaged_baselines(report_result, data, is_quick):
    """Compare on the first split of each set. Neither baseline supports circular targets."""
    if is_quick:
        pytest.skip("slow baselines")
    splits = {name: problems.load_real_split(data, name, 0) for name in SPLIT_COUNTS}
    rows = {}
    for name, split in (splits | {"sine": problems.make_sine_split(0)}).items():
        if split.period or len(split.y) > 10_000:
            continue
        model, seconds = time_call(fit_mdn, split)
        rows[name] = {"NLL": split.compute_test_nll(model), "seconds": seconds}
        for library, score_split in [
            ("ngboost", packaged_baselines.score_ngboost),
            ("skpro", packaged_baselines.score_skpro),
        ]:
            with warnings.catch_warnings(action="ignore"):
                log_density, seconds = time_call(score_split, split)
            rows[name] |= {library: -log_density.mean(), f"{library} seconds": seconds}
    report_result(f"MDN against packaged baselines:\n{pd.DataFrame(rows).T.round(2).to_string()}")


@pytest.mark.parametrize("n_rows", [1000, 20_000])
def test_two_threads(time_interleaved, report_result, is_quick, n_rows):
    split = problems.make_wind_split(0, n_rows)
    two_thread_seconds, one_thread_seconds = time_interleaved(
        lambda: fit_mdn(split, n_threads=2), lambda: fit_mdn(split), rounds=2 if is_quick else 3
    )
    report_result(
        f"MDN on {n_rows:,} rows: {two_thread_seconds:.2f} s on two threads, "
        f"{one_thread_seconds:.2f} on one; ratio",
        one_thread_seconds / two_thread_seconds,
        ("at least", 1.7),
    )


@pytest.mark.parametrize(("n_rows", "n_features"), [(1_000_000, 10), (20_000, 500)])
def test_large_data(benchmark, report_result, is_quick, n_rows, n_features):
    if is_quick:
        pytest.skip("large")
    split = problems.make_sine_split(0, n_rows, n_features)
    tracemalloc.start()
    model = benchmark.pedantic(fit_mdn, [split])
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    excess_nll = split.compute_test_nll(model) - stats.norm(scale=0.2).entropy()
    report_result(
        f"MDN, sine on {n_rows:,} rows of {n_features} features: {excess_nll:.3f} above the true "
        f"density in {benchmark.stats.stats.min:.1f} s; MB of working memory",
        megabytes,
        ("at most", 300 + 32e-6 * n_rows),
    )
