"""A warm refit after 5% more rows, against a new fit on the same rows."""

import copy
import time

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from mdnreg import MDN
from support import problems

GROWTH = 1.05
UCI_SETS = ["concrete", "energy", "power", "wine", "kin8nm"]
QUICK_SETS = ["house_sales", "concrete"]
# The largest difference that one test row contributes, in nats.
MAX_ROW_DIFFERENCE = 5

# Test rows have levels and missing values that training did not see.
pytestmark = pytest.mark.filterwarnings("ignore:.*are widened:UserWarning")


def time_fit(model, split):
    start = time.perf_counter()
    model.fit(split.X, split.y)
    return time.perf_counter() - start


def compare_fits(split):
    n_old = int(len(split.y) / GROWTH)
    old = MDN(warm_start=True, random_state=0, n_threads=1).fit(split.X[:n_old], split.y[:n_old])
    new, warm = MDN(random_state=0, n_threads=1), copy.deepcopy(old)
    ratio = time_fit(warm, split) / time_fit(new, split)
    test_data = split.X_test, split.y_test
    gains = warm.log_density(*test_data) - new.log_density(*test_data)
    return {"time": ratio, "gain": gains.clip(-MAX_ROW_DIFFERENCE, MAX_ROW_DIFFERENCE).mean()}


def load_split(data, name):
    if name in UCI_SETS:
        return problems.load_real_split(data, name, 0)
    return problems.load_raw_table(data, name)


@pytest.fixture(scope="module")
def results(data, is_quick):
    names = QUICK_SETS if is_quick else [*problems.RAW_TABLES, *UCI_SETS]
    return pd.DataFrame({name: compare_fits(load_split(data, name)) for name in names}).T


def test_time(report_result, results):
    for name, row in results.iterrows():
        report_result(f"Warm refit, {name}: time ratio {row.time:.2f}, gain {row.gain:+.3f} nats")
    label = "Warm refit over a new fit, geometric mean of the time"
    report_result(label, stats.gmean(results.time), ("at most", 0.25))


def test_score(report_result, results):
    label = "Warm refit less a new fit, mean test log density"
    report_result(label, np.mean(results.gain), ("at least", -0.01))
