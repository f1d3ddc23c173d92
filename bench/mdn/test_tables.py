"""MDN at its defaults on raw tables, against a preprocessed ensemble, LightGBM and a forest."""

import time

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bench.mdn.table_baselines import PreprocessedEnsemble, QuantileForest, QuantileLightGBM
from mdnreg import MDN
from support import problems

LEVELS = np.arange(1, 20) / 20
N_CELLS = 50
MIN_CELL_PROBABILITY = 1e-9
BASELINES = ["ensemble", "lightgbm", "forest"]
# The two smallest tables that are not held out.
QUICK_TABLES = ["company_values", "house_sales"]

# Test rows have levels and missing values that training did not see.
pytestmark = pytest.mark.filterwarnings("ignore:.*are widened:UserWarning")


class DefaultMDN(MDN):
    """An MDN with the `predict_cdf` of the ensemble."""

    def predict_cdf(self, frame, y):
        return self.predict_distribution(frame).cdf(y)


def compute_cell_score(model, split):
    """Return minus the mean log probability of the cell of each test target.

    The cells are quantile bins of the training targets that never split a tie, and a value that
    would fill a bin is a cell by itself. This can compare densities, counts and point masses.
    """
    values, counts = np.unique(split.y, return_counts=True)
    quantiles = np.quantile(split.y, np.arange(1, N_CELLS) / N_CELLS, method="lower")
    is_frequent = counts >= len(split.y) / N_CELLS
    ends_cell = np.isin(values, quantiles) | is_frequent
    # Entry i is the boundary between values i and i + 1.
    is_edge = ends_cell[:-1] | is_frequent[1:]
    edges = ((values[:-1] + values[1:]) / 2)[is_edge]
    cells = edges.searchsorted(split.y_test)
    lows = model.predict_cdf(split.X_test, edges[np.maximum(cells - 1, 0)])
    highs = model.predict_cdf(split.X_test, edges[np.minimum(cells, len(edges) - 1)])
    probabilities = np.where(cells < len(edges), highs, 1) - np.where(cells > 0, lows, 0)
    return -np.log(np.maximum(probabilities, MIN_CELL_PROBABILITY)).mean()


def evaluate_model(model, split):
    """The pinball loss is doubled, so that it approximates the CRPS."""
    start = time.perf_counter()
    model.fit(split.X, split.y)
    seconds = time.perf_counter() - start
    errors = split.y_test[:, None] - model.predict_quantiles(split.X_test, LEVELS)
    scores = {
        "pinball": 2 * np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean(),
        "coverage": np.mean((errors[:, 0] >= 0) & (errors[:, -1] <= 0)),
        "seconds": seconds,
    }
    if hasattr(model, "predict_cdf"):
        scores["cell score"] = compute_cell_score(model, split)
    return scores


def compare_models(split):
    """Return a dict from (score, model) to its value."""
    models = {
        "MDN": DefaultMDN(random_state=0, n_threads=1),
        "ensemble": PreprocessedEnsemble(),
        "lightgbm": QuantileLightGBM(LEVELS),
        "forest": QuantileForest(),
    }
    return {
        (score, name): value
        for name, model in models.items()
        for score, value in evaluate_model(model, split).items()
    }


@pytest.fixture(scope="module")
def results(data, is_quick):
    """Return one row per table, and one column per pair (score, model)."""
    names = QUICK_TABLES if is_quick else problems.RAW_TABLES
    # PyTorch's first fit includes its initialization.
    split = problems.make_sine_split(0, 250)
    PreprocessedEnsemble().fit(pd.DataFrame(split.X, columns=["a", "b"]), split.y)
    rows = {name: compare_models(problems.load_raw_table(data, name)) for name in names}
    return pd.DataFrame(rows).T


def compute_leads(results):
    return results["cell score", "ensemble"] - results["cell score", "MDN"]


def compute_pinball_ratios(results):
    return results["pinball", "MDN"] / results["pinball"][BASELINES].min(axis=1)


def test_report_scores(report_result, results):
    is_held_out = results.index.isin(problems.HELD_OUT_RAW_TABLES)
    for title, rows in (
        ("Tables used in development", results[~is_held_out]),
        ("Held-out tables", results[is_held_out]),
    ):
        if rows.empty:
            continue
        leads, ratios = compute_leads(rows), compute_pinball_ratios(rows)
        tables = {
            "cell score": rows["cell score"].assign(lead=leads),
            "pinball loss": rows["pinball"].assign(ratio=ratios),
            "coverage of 90% intervals": rows["coverage"],
            "seconds to fit": rows["seconds"],
        }
        for label, table in tables.items():
            report_result(f"{title}, {label}:\n{table.to_string(float_format='{:.3f}'.format)}")
        report_result(f"{title}, mean lead in cell score", leads.mean())
        report_result(f"{title}, geometric mean of the pinball ratio", stats.gmean(ratios))


def test_cell_score_wins(report_result, results, is_quick):
    threshold = None if is_quick else ("at least", 11)
    n_wins = (compute_leads(results) > 0).sum()
    report_result("MDN, raw tables with a better cell score than the ensemble", n_wins, threshold)


def test_worst_cell_score(report_result, results):
    lead = compute_leads(results).min()
    report_result("MDN, raw tables, minimum lead in cell score", lead, ("at least", -0.02))


def test_worst_pinball_loss(report_result, results):
    ratio = compute_pinball_ratios(results).max()
    report_result("MDN, raw tables, worst pinball loss over the best", ratio, ("at most", 1.025))


@pytest.mark.parametrize(("baseline", "threshold"), [("ensemble", 20), ("lightgbm", 4)])
def test_mean_fitting_time(report_result, results, baseline, threshold):
    ratios = results["seconds", baseline] / results["seconds", "MDN"]
    label = f"MDN, raw tables, times faster than {baseline}, geometric mean"
    report_result(label, stats.gmean(ratios), ("at least", threshold))


def test_worst_fitting_time(report_result, results):
    ratios = results["seconds", "ensemble"] / results["seconds", "MDN"]
    report_result(
        "MDN, raw tables, times faster than ensemble, worst", ratios.min(), ("at least", 6)
    )
