import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr
from scipy.stats import kstest

from mdnreg._gmcm.fitting.copula import fit_copula, fit_mixture
from mdnreg._gmcm.fitting.defaults import MAX_ROWS_WITHOUT_SAMPLING
from mdnreg._gmcm.fitting.search import BaselineFit
from mdnreg._gmcm.fitting.ties import jitter_ties
from mdnreg._gmcm.missing_patterns import MissingPatternBatch
from mdnreg._utils.parallel import Workers, start_workers
from support.copula_oracles import compute_normal_scores, make_random_mixture


def run_fit(values, n_components=None, *, sample_weight=None, fit_function=fit_copula, **overrides):
    options = {"n_init": None, "max_iter": 1000, "tol": 1e-5, "workers": Workers()} | overrides
    return fit_function(
        values.copy(),
        np.ones(len(values)) if sample_weight is None else sample_weight,
        n_components=n_components,
        rng=np.random.default_rng(0),
        progress=lambda: None,
        **options,
    )


def simulate_scores(n, n_components=3, d=3, seed=1):
    rng = np.random.default_rng(seed)
    true_mixture = make_random_mixture(rng, n_components, d)
    return true_mixture, true_mixture.sample(n, rng)


@pytest.mark.parametrize("n_components", [1, 2, 4])
def test_fit_reaches_the_true_log_likelihood(n_components):
    true_mixture, z = simulate_scores(3000, n_components)
    z[np.random.default_rng(0).random(z.shape) < 0.05] = np.nan
    result = run_fit(z, n_components)
    assert result.converged
    assert result.log_likelihood >= true_mixture.compute_log_density(z).sum()
    assert_allclose(result.log_likelihood, result.latent.compute_log_density(z).sum(), atol=1e-3)
    assert (np.diff(result.latent.weights) <= 0).all()
    margin = result.latent.get_margin(1)
    assert_allclose([margin.mean(), margin.variance()], [[0], [1]], atol=1e-12)


@pytest.mark.parametrize("n_components", [1, 3, 12])
def test_selected_component_count_generalizes(n_components):
    true_mixture, z = simulate_scores(12_000, n_components, d=4)
    latent = run_fit(z[:8000]).latent
    assert n_components <= len(latent.weights) <= 1.4 * n_components
    assert (
        latent.compute_log_density(z[8000:]).mean()
        > true_mixture.compute_log_density(z[8000:]).mean() - 0.05
    )


def test_fit_is_independent_of_thread_count():
    z = simulate_scores(20_000, 4, 6)[1]
    with start_workers(3) as workers:
        threaded = run_fit(z, 4, workers=workers, max_iter=5)
    assert_array_equal(threaded.latent.covariances, run_fit(z, 4, max_iter=5).latent.covariances)


def test_many_rows_are_fitted_from_a_sample():
    true_mixture, z = simulate_scores(MAX_ROWS_WITHOUT_SAMPLING + 1000, 2, 2)
    z[::50, 0] = np.nan
    with start_workers(2) as workers:
        result = run_fit(z, 2, workers=workers)
    assert result.converged
    assert_allclose(result.log_likelihood, result.latent.compute_log_density(z).sum(), atol=0.01)
    assert result.log_likelihood >= true_mixture.compute_log_density(z).sum()


def test_mixture_stops_growing_when_the_baseline_is_unreachable():
    x = np.random.default_rng(0).lognormal(size=(3000, 2))
    options = {"fit_function": fit_mixture, "min_variances": np.zeros(2)}
    reference = run_fit(x, **options)
    mean_log_likelihood = (reference.log_likelihood - reference.latent.n_parameters) / len(x)
    reachable, unreachable = (
        run_fit(x, baseline=BaselineFit(1, mean_log_likelihood + difference), **options).latent
        for difference in (0, 1)
    )
    assert len(reachable.weights) == len(reference.latent.weights) > 2 * len(unreachable.weights)


def test_sample_weight_is_equivalent_to_repeated_rows():
    z = simulate_scores(4000, 2, 2)[1]
    sample_weight = np.random.default_rng(0).integers(0, 3, len(z))
    weighted = run_fit(z, 2, sample_weight=sample_weight.astype(float), n_init=12, tol=1e-8)
    repeated = run_fit(z.repeat(sample_weight, axis=0), 2, n_init=12, tol=1e-8)
    assert_allclose(weighted.log_likelihood, repeated.log_likelihood, atol=0.01)


def make_edge_cases():
    x = np.random.default_rng(0).normal(size=(1000, 3))
    separated = x + 40 * (np.arange(1000) < 300)[:, None]
    return {
        "identical": x[:, [0, 0, 1]],
        "one column": x[:, :1],
        "five rows": x[:5],
        "more columns than rows": x.reshape(-1, 12)[:6],
        "binary": x > 0,
        "half zero": np.maximum(x + x[:, :1], 0),
        "separated clusters": separated,
        "single outlier": x + 9 * (np.arange(1000) < 1)[:, None],
    }


@pytest.mark.parametrize("n_components", [None, 1, 4])
@pytest.mark.parametrize("name", make_edge_cases())
def test_edge_cases_give_a_finite_converged_fit(name, n_components):
    z = compute_normal_scores(make_edge_cases()[name])
    min_variances = np.full(z.shape[1], 1e-4)
    for result in (
        run_fit(z, n_components),
        run_fit(z, n_components, fit_function=fit_mixture, min_variances=min_variances),
    ):
        assert result.converged
        assert np.isfinite(result.log_likelihood)
        assert np.linalg.eigvalsh(result.latent.covariances).min() > 1e-9
        assert np.isfinite(result.latent.compute_log_density(z[::-1] + 0.1)).all()


def test_duplicate_columns_do_not_affect_the_other_columns():
    z = simulate_scores(2000)[1]
    z[::9, 1] = np.nan
    reference, repeated = run_fit(z).latent, run_fit(np.c_[z, z[:, 0], -z[:, 1]]).latent
    missing_columns = np.full((len(z), 2), np.nan)
    assert_allclose(
        repeated.compute_log_density(np.c_[z, missing_columns]),
        reference.compute_log_density(z),
        atol=0.01,
    )
    samples = repeated.sample(100, np.random.default_rng(0))
    assert_allclose(samples[:, 3:], samples[:, :2] * [1, -1], atol=0.02)


def test_five_rows_give_a_wide_density():
    z = np.random.default_rng(0).normal(size=(500, 7))
    assert run_fit(compute_normal_scores(z[:5])).latent.compute_log_density(z).mean() > -2


def test_independent_ties_add_no_log_likelihood():
    z = compute_normal_scores(np.random.default_rng(0).integers(0, 3, (20_000, 2)))
    assert abs(run_fit(z, 5).latent.compute_log_density(z).sum()) < 0.03 * len(z)
    assert len(run_fit(z).latent.weights) == 1


def test_jittered_contingency_table_has_uniform_margins():
    counts = np.array([5000, 1000, 1000, 3000])
    z = compute_normal_scores(np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], counts, axis=0))
    table = MissingPatternBatch.from_columns(z[np.cumsum(counts) - 1].T, counts)
    jittered = jitter_ties(table, np.random.default_rng(0), Workers())
    assert_allclose(jittered.weight_sum, 10_000)
    assert kstest(ndtr(jittered.values[0]), "uniform").statistic < 0.005


def test_outlier_score_does_not_affect_the_other_rows():
    z = simulate_scores(2000, 2, 2)[1]
    expected = run_fit(z, 2).latent.compute_log_density(z).mean()
    result = run_fit(np.vstack([z, [1e3, -1e4]]), 2)
    assert np.isfinite(result.log_likelihood)
    assert result.latent.compute_log_density(z).mean() > expected - 0.05


@pytest.mark.parametrize("outlier", [0.0, 1e12])
def test_gaussian_mixture_fit_reaches_the_true_log_likelihood(outlier):
    true_mixture, z = simulate_scores(4000)
    true_mixture = true_mixture.standardize_margins()
    x = np.column_stack([true_mixture.scores_to_latent(j, column) for j, column in enumerate(z.T)])
    x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
    result = run_fit(
        np.vstack([x, [outlier, 0, 0]]), fit_function=fit_mixture, min_variances=np.zeros(3)
    )
    assert len(result.latent.weights) <= 6
    assert (
        result.latent.evaluate_mixture(x.T)[1].mean()
        > true_mixture.evaluate_mixture(x.T)[1].mean() - 0.01
    )
