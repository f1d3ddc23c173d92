"""The copula's routines and fits, against SciPy, scikit-learn and copulae."""

import time
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri
from sklearn.mixture import GaussianMixture
lazy import copulae

from mdnreg import GaussianMixtureCopula, idr, special
from mdnreg._gmcm.fitting.copula import fit_mixture
from mdnreg._gmcm.fitting.likelihood import create_likelihood
from mdnreg._gmcm.fitting.maximization import Objective
from mdnreg._gmcm.missing_patterns import MissingPatternBatch
from mdnreg._utils.parallel import Workers
from support.copula_oracles import compute_normal_scores, compute_rank_uniforms, make_random_mixture

# The baselines warn about their own convergence and deprecations.
pytestmark = pytest.mark.filterwarnings("ignore:::sklearn", "ignore:::copulae")


def read_table(data, name):
    table = pd.read_csv(data / "joint" / f"{name}.csv.gz")
    return table.drop(columns=["id", "label", "patient", "year"], errors="ignore").to_numpy(float)


def fit_copula(u, n_components="auto"):
    return GaussianMixtureCopula.fit(u, n_components, rng=0, n_threads=1)


def select_mixture_by_bic(x):
    fits = [GaussianMixture(k, random_state=0).fit(x) for k in range(1, 11)]
    return min(fits, key=lambda mixture: mixture.bic(x))


@pytest.mark.parametrize("separation", [1, 3, 10])
def test_inverse_cdf(time_interleaved, report_result, separation):
    u = np.random.default_rng(0).random(10**6)
    mixture = [0.5, 0.3, 0.2], [0, separation, -separation], [0.5, 0.7, 1.1]
    mdnreg_seconds, baseline_seconds = time_interleaved(
        lambda: special.mixture_icdf(u, *mixture, n_threads=1), lambda: ndtri(u), rounds=30
    )
    label = f"10^6 quantiles of 3 components {separation} apart: {1e3 * mdnreg_seconds:.1f} ms"
    report_result(
        f"{label}, ndtri {1e3 * baseline_seconds:.1f}; ratio",
        mdnreg_seconds / baseline_seconds,
        ("at most", 3),
    )


def test_likelihood_and_gradient(time_interleaved, report_result):
    rng = np.random.default_rng(0)
    true_mixture = make_random_mixture(rng, 3, 4)
    z = true_mixture.sample(100_000, rng)
    objective = Objective(
        create_likelihood(MissingPatternBatch.from_columns(z.T, np.ones(len(z))), Workers()),
        true_mixture,
    )
    baseline = GaussianMixture(3, random_state=0).fit(z)
    mdnreg_seconds, baseline_seconds = time_interleaved(
        lambda: objective(np.zeros_like(objective.coordinate_scales)),
        lambda: baseline._m_step(z, baseline._e_step(z)[1]),
        rounds=30,
    )
    label = (
        f"Likelihood and gradient: {1e3 * mdnreg_seconds:.1f} ms, "
        f"an EM iteration {1e3 * baseline_seconds:.1f}"
    )
    report_result(f"{label}; times faster", baseline_seconds / mdnreg_seconds, ("at least", 2))


@pytest.mark.parametrize(
    ("name", "n_components", "threshold"), [("simulated_A", 2, 2390.6), ("simulated_B", 3, 15290.5)]
)
def test_fit_against_copulae(
    time_interleaved, report_result, data, is_quick, name, n_components, threshold
):
    u = compute_rank_uniforms(read_table(data, name))
    report_result(
        f"{name}, log-likelihood",
        fit_copula(u, n_components).logpdf(u).sum(),
        ("at least", threshold),
    )
    with warnings.catch_warnings(action="ignore"):

        def fit_baseline():
            np.random.seed(0)  # noqa: NPY002  (copulae initialises from the global generator)
            copulae.GaussianMixtureCopula(n_components, u.shape[1]).fit(u, method="pem")

        mdnreg_seconds, baseline_seconds = time_interleaved(
            lambda: fit_copula(u, n_components), fit_baseline, rounds=1 if is_quick else 3
        )
    label = f"{name}, fit: {1e3 * mdnreg_seconds:.1f} ms, copulae {baseline_seconds:.2f} s"
    report_result(f"{label}; times faster", baseline_seconds / mdnreg_seconds, ("at least", 100))


def test_random_mixtures(report_result, is_quick):
    is_successful = []
    for seed in range(40 if is_quick else 200):
        rng = np.random.default_rng(seed)
        n_components = int(rng.integers(2, 6))
        true_mixture = make_random_mixture(rng, n_components, 2 + seed % 9, rng.choice([1, 2, 3]))
        u = compute_rank_uniforms(true_mixture.sample(2000, rng))
        log_likelihood = fit_copula(u, n_components).logpdf(u).sum()
        assert np.isfinite(log_likelihood)
        is_successful.append(log_likelihood >= true_mixture.compute_log_density(ndtri(u), 1).sum())
    report_result(
        f"Fraction of {len(is_successful)} fits as likely as the truth",
        np.mean(is_successful),
        ("at least", 0.95),
    )


@pytest.mark.parametrize("name", ["simulated_B", "gvhd"])
def test_component_count_selection(time_interleaved, report_result, data, is_quick, name):
    x = read_table(data, name)[:10_000]
    u = compute_rank_uniforms(x)
    mdnreg_seconds, baseline_seconds = time_interleaved(
        lambda: fit_copula(u), lambda: select_mixture_by_bic(x), rounds=1 if is_quick else 2
    )
    label = (
        f"{name}, n_components selected: {mdnreg_seconds:.2f} s, "
        f"GaussianMixture by BIC {baseline_seconds:.2f}"
    )
    report_result(f"{label}; ratio", mdnreg_seconds / baseline_seconds, ("at most", 1))


@pytest.mark.parametrize(
    "name",
    ["gvhd", "magic_gamma", "sea_state_hs_tz", "stock_returns", "uranium", "wind_wave_hindcast"],
)
def test_held_out_rows(report_result, data, is_quick, name):
    if is_quick and name not in ("stock_returns", "uranium"):
        pytest.skip("a large set")
    rng = np.random.default_rng(0)
    x = rng.permutation(read_table(data, name))
    x, z, n_train = (x - x.mean(axis=0)) / x.std(axis=0), compute_normal_scores(x), 3 * len(x) // 4
    start = time.perf_counter()
    copula = fit_copula(compute_rank_uniforms(x)[:n_train])
    label = f"{name}, copula of {len(copula.weights)} in {time.perf_counter() - start:.2f} s"
    report_result(f"{label}; held-out nats", copula._latent.compute_log_density(z[n_train:]).mean())
    resolutions = np.array([np.diff(np.unique(column)).min() for column in x.T])
    options = {"n_components": None, "n_init": None, "max_iter": 1000, "tol": 1e-5, "rng": rng}
    mixture = fit_mixture(
        x[:n_train].copy(),
        np.ones(n_train),
        min_variances=resolutions**2 / 12,
        workers=Workers(),
        progress=lambda: None,
        **options,
    ).latent
    _, log_densities = mixture.evaluate_mixture(x[n_train:].T)
    gain = log_densities.mean() - select_mixture_by_bic(x[:n_train]).score(x[n_train:])
    report_result(
        f"{name}, Gaussian mixture's held-out gain over the best BIC", gain, ("at least", 0)
    )


def test_idr(benchmark, report_result, data):
    p_values = read_table(data, "u133VsExon")
    result = benchmark.pedantic(
        lambda: idr(p_values, higher_is_stronger=False, n_threads=1), rounds=5
    )
    n_selected = (result.idr < 0.05).sum()
    label = (
        f"idr: {1e3 * benchmark.stats.stats.min:.0f} ms, {n_selected} genes; distance from 3,539"
    )
    report_result(label, abs(n_selected - 3539), ("at most", 10))
