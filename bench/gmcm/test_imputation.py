"""The error of `GMCM.impute` at its defaults, against scikit-learn's `IterativeImputer`."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer

from mdnreg import GMCM

DATA_SETS = [
    "uranium",
    "wind_wave_hindcast",
    "gvhd",
    "sea_state_hs_tz",
    "simulated_A",
    "magic_gamma",
    "freshVsFrozen",
    "simulated_B",
    "stock_returns",
    "u133VsExon",
]
MAX_ROWS = 3000


def load_rows(data, name, rng):
    frame = pd.read_csv(data / "joint" / f"{name}.csv.gz")
    X = frame.drop(columns=["id", "year", "label", "patient"], errors="ignore").to_numpy(float)
    return rng.permutation(X)[:MAX_ROWS]


def draw_missing_mask(X, mechanism, rng):
    """Remove 20% of the values at random, or about 28% by the first column, which is complete."""
    if mechanism == "random":
        return rng.random(X.shape) < 0.2
    scores = special.ndtri(stats.rankdata(X[:, :1], axis=0) / (len(X) + 1))
    is_missing = rng.random(X.shape) < special.expit(2 * scores - 1.5)
    is_missing[:, 0] = False
    return is_missing


def measure_errors(data, name, mechanism, seed):
    """Return each imputer's errors on the missing values, in standard deviations of the columns."""
    rng = np.random.default_rng(seed)
    X = load_rows(data, name, rng)
    is_missing = draw_missing_mask(X, mechanism, rng)
    incomplete = np.where(is_missing, np.nan, X)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        baseline = IterativeImputer(random_state=0).fit_transform(incomplete)
        model = GMCM(random_state=0, n_threads=1).fit(incomplete)
    result = {}
    for label, imputed in ("GMCM", model.impute(incomplete)), ("baseline", baseline):
        errors = ((imputed - X) / X.std(axis=0))[is_missing]
        result[f"{label} MAE"] = np.abs(errors).mean()
        result[f"{label} RMSE"] = np.sqrt(np.mean(errors**2))
    return result


@pytest.mark.parametrize("mechanism", ["random", "dependent"])
def test_imputation_error(report_result, data, is_quick, mechanism):
    """A conditional median minimizes the MAE, so that is the measure for each set."""
    rows = {
        name: pd.DataFrame(
            measure_errors(data, name, mechanism, seed) for seed in range(1 if is_quick else 3)
        ).mean()
        for name in DATA_SETS[: 3 if is_quick else None]
    }
    table = pd.DataFrame(rows).T
    for measure in "MAE", "RMSE":
        table[f"{measure} ratio"] = table[f"GMCM {measure}"] / table[f"baseline {measure}"]
    label = f"GMCM / IterativeImputer, {mechanism} missingness"
    report_result(f"{label}:\n{table.round(3).to_string()}")
    report_result(f"{label}, mean RMSE ratio", table["RMSE ratio"].mean(), ("at most", 1))
    report_result(f"{label}, largest MAE ratio", table["MAE ratio"].max(), ("at most", 1))
