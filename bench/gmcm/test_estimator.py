"""Held-out likelihood of GMCM at its defaults, against a Gaussian mixture and a vine copula."""

import time
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import pyvinecopulib
from scipy import special, stats
from sklearn.mixture import GaussianMixture

from mdnreg import GMCM

# The file name, the row filter and the columns of each data set.
DATA_SETS = {
    "gvhd_control": ("gvhd", "patient == 'control'", "CD4 CD8b CD3 CD8"),
    "gvhd_positive": ("gvhd", "patient == 'pos'", "CD4 CD8b CD3 CD8"),
    "magic_gamma": (
        "magic_gamma",
        None,
        "fLength fWidth fSize fConc fConc1 fAsym fM3Long fM3Trans fAlpha fDist",
    ),
    "sea_state_hs_tz": ("sea_state_hs_tz", None, "hs tz"),
    "stock_returns": ("stock_returns", None, "INTC MSFT GE"),
    "uranium": ("uranium", None, "U Li Co K Cs Sc Ti"),
    "wind_wave_hindcast": ("wind_wave_hindcast", None, "wind_speed hs tz"),
}


class Fold(NamedTuple):
    """`train` and `test` are the raw rows plus uniform noise as wide as `resolutions`."""

    raw_train: np.ndarray
    raw_test: np.ndarray
    train: np.ndarray
    test: np.ndarray
    resolutions: np.ndarray


def load_folds(data, name):
    file, query, columns = DATA_SETS[name]
    frame = pd.read_csv(data / "joint" / f"{file}.csv.gz")
    frame = frame.query(query) if query else frame
    X, rng = frame[columns.split()].to_numpy(float), np.random.default_rng(0)
    resolutions = np.array([np.diff(np.unique(column)).min() for column in X.T])
    dequantized = X + rng.uniform(-0.5, 0.5, X.shape) * resolutions
    folds = rng.permutation(len(X)) % 5
    if "year" in frame:
        folds = frame["year"].to_numpy() % 5
    return [
        Fold(X[~is_test], X[is_test], dequantized[~is_test], dequantized[is_test], resolutions)
        for is_test in folds == np.arange(5)[:, None]
    ]


def score_gmcm(fold):
    """Score a point mass or a discrete value by its probability over the width of its cell."""
    model = GMCM(random_state=0, n_threads=1).fit(fold.raw_train)
    pairs = zip(model.marginals_, fold.raw_test.T, strict=True)
    has_probability = np.column_stack([margin.pmf(column) > 0 for margin, column in pairs])
    log_densities = model.score_samples(np.where(has_probability, fold.raw_test, fold.test))
    return np.mean(log_densities - has_probability @ np.log(fold.resolutions))


def score_best_bic_mixture(fold):
    """Fit standardised data, adding components until the last three have not improved the BIC."""
    mean, scale, models = fold.train.mean(axis=0), fold.train.std(axis=0), []
    train, test = (fold.train - mean) / scale, (fold.test - mean) / scale
    while not models or len(models) - np.argmin([bic for bic, _ in models]) <= 3:
        model = GaussianMixture(len(models) + 1, max_iter=500, random_state=0).fit(train)
        models.append((model.bic(train), model))
    return min(models, key=lambda pair: pair[0])[1].score(test) - np.log(scale).sum()


def score_vine(fold):
    """Fit transformation local likelihood pair copulas, on Gaussian kernel density margins."""
    train, test = fold.train, fold.test
    u, log_margins = np.empty(test.shape), 0
    for j, (x, x_test) in enumerate(zip(train.T, test.T, strict=True)):
        kde = stats.gaussian_kde(x)
        bandwidth = np.sqrt(kde.covariance.item())
        log_margins += kde.logpdf(x_test)
        u[:, j] = [special.ndtr((value - x) / bandwidth).mean() for value in x_test]
    controls = pyvinecopulib.FitControlsVinecop(family_set=[pyvinecopulib.BicopFamily.tll])
    copula = pyvinecopulib.Vinecop.from_data(pyvinecopulib.to_pseudo_obs(train), controls=controls)
    return np.mean(np.log(copula.pdf(np.clip(u, 1e-10, 1 - 1e-10))) + log_margins)


SCORE_FUNCTIONS = {
    "GMCM": score_gmcm,
    "best_bic_mixture": score_best_bic_mixture,
    "vine": score_vine,
}


def test_held_out_likelihood(report_result, data, is_quick):
    rows = {}
    for name in ["stock_returns", "uranium", "wind_wave_hindcast"] if is_quick else DATA_SETS:
        folds, rows[name] = load_folds(data, name)[: 1 if is_quick else 5], {}
        for model_name, score_fold in SCORE_FUNCTIONS.items():
            start = time.perf_counter()
            rows[name][model_name] = np.mean([score_fold(fold) for fold in folds])
            rows[name][f"{model_name} seconds"] = (time.perf_counter() - start) / len(folds)
    table = pd.DataFrame(rows).T
    report_result(f"GMCM, held-out log-likelihood per row:\n{table.round(3).to_string()}")
    min_gain = (table["GMCM"] - table["best_bic_mixture"]).min()
    is_best = table["GMCM"] > table[["best_bic_mixture", "vine"]].max(axis=1)
    report_result("GMCM, worst gain over the best-BIC mixture", min_gain, ("at least", -0.02))
    report_result("GMCM, fraction of sets above both baselines", is_best.mean(), ("at least", 0.8))


@pytest.mark.parametrize("separation", [0.5, 1, 3])
def test_wide_fitting_time(time_interleaved, report_result, separation):
    rng = np.random.default_rng(0)
    labels, factors = rng.integers(6, size=5000), rng.normal(size=(6, 20, 20)) / np.sqrt(20)
    X = separation * rng.normal(size=(6, 20))[labels] + 0.3 * rng.normal(size=(5000, 20))
    X += np.matvec(factors[labels], rng.normal(size=(5000, 20)))
    seconds, baseline_seconds = time_interleaved(
        lambda: GMCM(6, random_state=0, n_threads=1).fit(X),
        lambda: GaussianMixture(6, n_init=3, random_state=0).fit(X),
        rounds=3,
    )
    label = f"GMCM(6) on 5,000 x 20, means of scale {separation}: {seconds:.2f} s; over the mixture"
    report_result(label, seconds / baseline_seconds, ("at most", 3))


def test_fitting_time(time_interleaved, report_result, data, is_quick):
    X = pd.read_csv(data / "joint" / "simulated_B.csv.gz").drop(columns="label").to_numpy()
    seconds, baseline_seconds = time_interleaved(
        lambda: GMCM(random_state=0, n_threads=1).fit(X),
        lambda: [GaussianMixture(k, random_state=0).fit(X).bic(X) for k in range(1, 11)],
        rounds=1 if is_quick else 3,
    )
    label = f"GMCM().fit: {seconds:.2f} s, GaussianMixture 1 to 10 {baseline_seconds:.2f}"
    report_result(f"{label}; times faster", baseline_seconds / seconds, ("at least", 1))
