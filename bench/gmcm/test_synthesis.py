"""Whether GMCM's samples can be told from real rows, and whether they copy the training rows."""

import time

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors

from mdnreg import GMCM
from support import problems

MAX_ROWS, MAX_LEVELS, TRAINING_FRACTION = 6000, 30, 0.6
# No constant of the GMCM was tuned on these.
HELD_OUT_TABLES = ["company_values", "earnings", "food_share", "pass_rates", "rainfall"]
QUICK_TABLES = ["house_sales", "lecture_ratings"]


def load_rows(data, name):
    """Return training and test rows of the complete columns that are numbers or have few levels."""
    frame = pd.read_csv(data / "tables" / f"{name}.csv.gz", nrows=MAX_ROWS).dropna(axis=1)
    counts, is_number = frame.nunique(), frame.dtypes.map(pd.api.types.is_numeric_dtype)
    frame = frame.loc[:, (counts > 1) & (is_number | (counts <= MAX_LEVELS))]
    row_count = int(TRAINING_FRACTION * len(frame))
    return frame[:row_count], frame[row_count:]


def compute_detection_auc(real, synthetic):
    rows = pd.concat([real, synthetic], keys=[0, 1])
    rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
    labels, folds = rows.index.get_level_values(0), StratifiedKFold(3, shuffle=True, random_state=0)
    classifier = HistGradientBoostingClassifier(max_iter=60, random_state=0)
    return cross_val_score(classifier, rows, labels, cv=folds, scoring="roc_auc").mean()


def compute_nearest_distances(train, *tables):
    """Return each table's L1 distances to `train`, over relative ranks and unequal levels."""
    rows = pd.concat([train, *tables], keys=range(1 + len(tables)))
    numbers = rows.select_dtypes("number")
    indicators = [
        pd.get_dummies(rows[name]) / 2 for name in rows.columns.difference(numbers.columns)
    ]
    points = pd.concat([numbers.rank(pct=True), *indicators], axis=1)
    first, *others = (part.to_numpy() for _, part in points.groupby(level=0))
    neighbors = NearestNeighbors(n_neighbors=1, metric="manhattan").fit(first)
    return [neighbors.kneighbors(part)[0][:, 0] for part in others]


def evaluate_table(train, real):
    start = time.process_time()
    model = GMCM(random_state=0, n_threads=1).fit(train)
    seconds = time.process_time() - start
    synthetic = pd.DataFrame(model.sample(len(real), rng=0), columns=train.columns)
    distances = compute_nearest_distances(train, synthetic, real)
    return {
        "AUC": compute_detection_auc(real, synthetic),
        # The probability that a sample is nearer to the training rows than a test row is.
        "nearer": 1 - stats.mannwhitneyu(*distances).statistic / len(real) ** 2,
        "copies": np.mean(distances[0] == 0),
        "real copies": np.mean(distances[1] == 0),
        "components": model.n_components_,
        "seconds": seconds,
    }


@pytest.fixture(scope="module")
def results(data, is_quick):
    names = QUICK_TABLES if is_quick else problems.RAW_TABLES
    return pd.DataFrame({name: evaluate_table(*load_rows(data, name)) for name in names}).T


def test_detection(report_result, results):
    report_result(f"GMCM, synthetic tables:\n{results.round(3).to_string()}")
    for is_held_out, rows in results.groupby(results.index.isin(HELD_OUT_TABLES)):
        report_result(
            f"Mean AUC, {'held-out' if is_held_out else 'other'} tables", rows["AUC"].mean()
        )
    report_result("GMCM, mean AUC of synthetic rows", results["AUC"].mean(), ("at most", 0.6))


def test_distance_to_training_rows(report_result, results):
    # Rows from the true distribution would give 0.5, with a standard error of up to 0.02.
    label = "GMCM, highest probability that a sample is nearer than a test row"
    report_result(label, results["nearer"].max(), ("at most", 0.54))
