"""The coverage of `MDN` on real series, and what allowing for dependence costs independent rows."""

import time

import numpy as np
import pandas as pd

from mdnreg import MDN, metrics
from mdnreg._mdn import base
from support import problems

N_PERIODS = 4
INDEPENDENT_SETS = "boston", "concrete", "energy", "wine", "yacht"


def report_coverage(report_result, name, coverages):
    label = f"MDN, {name}, mean of the 90% coverages {np.round(coverages, 3)}"
    report_result(label, np.mean(coverages), ("at least", 0.86))
    assert np.mean(coverages) <= 0.94


def test_london_wind(report_result, data):
    coverages = []
    for index in range(N_PERIODS):
        split = problems.load_real_split(data, "london_wind", index)
        model = MDN(random_state=index, n_threads=1, **split.period_options).fit(split.X, split.y)
        coverages.append(metrics.coverage(model, split.X_test, split.y_test, level=0.9))
    report_coverage(report_result, "london_wind", coverages)


def test_wave_height(report_result, data):
    """Each quarter of the year is predicted from the other three."""
    frame = pd.read_csv(data / "joint" / "wind_wave_hindcast.csv.gz")
    X, y = frame[["wind_speed", "tz"]], frame["hs"]
    coverages = []
    for index in range(N_PERIODS):
        is_test = np.arange(len(y)) * N_PERIODS // len(y) == index
        model = MDN(random_state=index, n_threads=1).fit(X[~is_test], y[~is_test])
        coverages.append(metrics.coverage(model, X[is_test], y[is_test], level=0.9))
    report_coverage(report_result, "wind_wave_hindcast", coverages)


def test_independent_rows(report_result, data, monkeypatch):
    """The baseline counts every row, and skips the tests of groups and of order."""

    def measure_fit(split, **options):
        start = time.process_time()
        model = MDN(random_state=0, n_threads=1, **options).fit(split.X, split.y)
        return time.process_time() - start, split.compute_test_nll(model)

    results = []
    for name in INDEPENDENT_SETS:
        for index in range(4):
            split = problems.load_real_split(data, name, index)
            with monkeypatch.context() as patch:
                patch.setattr(base, "temper_dependent_rows", lambda dataset, *_: dataset)
                baseline = measure_fit(split, weight_type="frequency")
            results.append([measure_fit(split), baseline])
    (seconds, nll), (baseline_seconds, baseline_nll) = np.mean(results, axis=0)
    report_result(
        "MDN, independent rows, mean loss in nats", nll - baseline_nll, ("at most", 0.005)
    )
    report_result("MDN, independent rows, time ratio", seconds / baseline_seconds, ("at most", 1.1))
