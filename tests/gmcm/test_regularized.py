"""The fit of wide, mixed and heavy-tailed tables, and clusters that only a margin separates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.metrics import adjusted_rand_score

from mdnreg import GMCM, GaussianMixtureCopula
from mdnreg._core import copula as core
from mdnreg._gmcm.regularized.level_selection import compute_dirichlet_evidences
from mdnreg._gmcm.regularized.scale_mixture import discretize_student_t, fit_scale_mixture
from mdnreg._gmcm.regularized.structures import (
    CovarianceStructure,
    fit_factor_model,
    score_structure,
)


def fit_model(X, *arguments, **options):
    return GMCM(*arguments, random_state=0, **options).fit(X)


def compute_moments(y, groups, n_groups):
    moments = np.zeros((n_groups, len(y) + 1, len(y) + 1))
    core.add_group_moments(y, np.ones(y.shape[1]), groups, moments)
    return moments


def test_structures_at_their_limits():
    rng = np.random.default_rng(0)
    y, groups = rng.normal(size=(3, 3)) @ rng.normal(size=(3, 60)), np.arange(60) % 2
    moments = compute_moments(y, groups, 2)
    own = np.array([np.cov(y[:, groups == k], bias=True) for k in range(2)])
    limits = {
        CovarianceStructure(0, 0, 0): own,
        CovarianceStructure(1e12, 1e12, 0): [own.mean(axis=0)] * 2,
        CovarianceStructure(0, 0, 1e12): own * np.eye(3),
    }
    for structure, expected in limits.items():
        assert_allclose(structure.estimate_gaussians(moments)[1], expected, atol=1e-4)


def test_structure_score_is_the_held_out_log_likelihood():
    y, folds = np.random.default_rng(0).normal(size=(3, 60)), np.arange(60) % 3
    expected = 0
    for fold in range(3):
        others = y[:, folds != fold]
        gaussian = stats.multivariate_normal(others.mean(axis=1), np.cov(others, bias=True))
        expected += gaussian.logpdf(y[:, folds == fold].T).sum()
    score = score_structure(CovarianceStructure(0, 0, 0), compute_moments(y, folds, 3)[:, None])
    assert score - 90 * np.log(2 * np.pi) == pytest.approx(expected, abs=1e-3)


def test_factor_model_recovers_exact_factors():
    loadings = np.random.default_rng(0).uniform(-0.6, 0.6, (20, 2))
    correlations = loadings @ loadings.T
    np.fill_diagonal(correlations, 1)
    assert_allclose(fit_factor_model(correlations, 2), correlations, atol=0.03)


def test_dirichlet_evidence_matches_scipy():
    counts, frequencies = np.array([3, 1, 4]), np.array([0.5, 0.2, 0.3])
    log_orderings = special.gammaln(9) - special.gammaln(counts + 1).sum()
    expected = stats.dirichlet_multinomial.logpmf(counts, 0.1 * frequencies, 8) - log_orderings
    assert compute_dirichlet_evidences(counts, frequencies, 8)[0] == pytest.approx(expected)


def test_scale_mixture_approximates_a_t_distribution():
    weights, factors = discretize_student_t(4)
    x = stats.t(4).isf([0.2, 1e-2, 1e-3])
    actual = weights @ stats.norm.sf(x / np.sqrt(factors)[:, None])
    assert_allclose(actual, [0.2, 1e-2, 1e-3], rtol=0.03)
    t = stats.multivariate_t(shape=np.eye(5), df=4)
    y = t.rvs(5000, random_state=0)
    scales, gain = fit_scale_mixture(7 * np.vecdot(y, y), 5, np.ones(5000))
    assert_array_equal(scales.factors, factors)
    expected = t.logpdf(y).sum() - stats.norm(0, np.sqrt(np.mean(y**2))).logpdf(y).sum()
    assert gain == pytest.approx(expected, abs=3)


def make_factor_clusters(d=30, n=1600):
    rng = np.random.default_rng(0)
    means, loadings = 0.7 * rng.normal(size=(4, d)), 0.6 * rng.normal(size=(4, d, 3))
    labels = rng.integers(4, size=n)
    X = means[labels] + np.matvec(loadings[labels], rng.normal(size=(n, 3)))
    X += 0.6 * rng.normal(size=(n, d))
    covariances = loadings @ loadings.mT + 0.36 * np.eye(d)
    gaussians = map(stats.multivariate_normal, means, covariances, strict=True)
    return X, labels, special.logsumexp([g.logpdf(X) for g in gaussians], axis=0, b=0.25)


@pytest.mark.parametrize("n_components", ["auto", 4])
def test_clusters_in_many_skewed_columns(n_components):
    X, labels, log_densities = make_factor_clusters()
    model = fit_model(np.exp(X[:1000] / 2), n_components)
    assert adjusted_rand_score(labels, model.predict(np.exp(X / 2))) > 0.98
    expected = np.mean(
        log_densities - (X / 2 - np.log(2)).sum(axis=1), where=np.arange(1600) >= 1000
    )
    # The margins lose about 0.5 nats, and full covariances would lose over 1 more.
    assert model.score(np.exp(X[1000:] / 2)) > expected - 1.2


@pytest.mark.parametrize("n_components", ["auto", 2])
@pytest.mark.parametrize(("n_others", "fraction"), [(1, 0.5), (2, 0.1), (12, 0.3)])
def test_clusters_that_only_a_margin_separates(n_components, n_others, fraction):
    rng = np.random.default_rng(0)
    labels = rng.random(600) < fraction
    X = np.c_[rng.exponential(size=(600, n_others)), rng.normal(size=600) + 8 * labels]
    assert adjusted_rand_score(labels, fit_model(X, n_components).predict(X)) > 0.95


@pytest.mark.parametrize("d", [3, 20])
def test_t_copula_has_tail_dependence_and_one_cluster(d):
    X = stats.multivariate_t(shape=0.5 * np.eye(d) + 0.5, df=4).rvs(1500, random_state=0)
    model = fit_model(X)
    corner = np.r_[0.001, 0.001, np.full(d - 2, np.nan)]
    # The true value is 0.26, and that of a Gaussian copula is 0.05.
    assert 0.18 < model.copula_.cdf(corner) / 0.001 < 0.34
    assert model.n_components_ == 1
    assert_allclose(model.predict_proba(X[:5]), np.ones((5, 1)))


@pytest.mark.parametrize("n_rows", [20, 200])
def test_independent_columns_give_a_copula_near_independence(n_rows):
    X = np.random.default_rng(0).normal(size=(n_rows + 500, 30))
    copula = GaussianMixtureCopula.fit(stats.rankdata(X[:n_rows], axis=0) / (n_rows + 1), rng=0)
    assert copula.logpdf(special.ndtr(X[n_rows:])).mean() > -0.1


def make_routes(n=1500):
    """Return a table in which a distance determines the carrier, in no smooth way."""
    rng = np.random.default_rng(0)
    routes = rng.integers(24, size=n)
    carriers = rng.integers(4, size=24)[routes]
    columns = {
        "distance": rng.uniform(100, 3000, 24).round()[routes],
        "carrier": np.array(list("abcd"))[carriers],
        "delay": rng.normal(np.array([0, 3, -2, 1])[carriers]),
    }
    return pd.DataFrame(columns)


def test_numbers_that_act_as_codes_keep_their_values_and_combinations():
    frame = make_routes()
    model = fit_model(frame)
    samples = model.sample(4000, rng=0)
    assert samples["distance"].isin(frame["distance"]).mean() > 0.99
    assert len(samples.merge(frame[["distance", "carrier"]].drop_duplicates())) > 0.97 * 4000
    means = [table.groupby("carrier")["delay"].mean() for table in (samples, frame)]
    assert_allclose(*means, atol=0.2)
    assert np.isfinite(model.score_samples(frame[:5].assign(distance=1234.5))).all()
    limits = pd.DataFrame({"distance": [1500.0], "carrier": [None], "delay": [0.5]})
    expected = np.mean((samples["distance"] <= 1500) & (samples["delay"] <= 0.5))
    assert model.cdf(limits)[0] == pytest.approx(expected, abs=0.025)


def test_table_of_categories_alone():
    frame = make_routes(600)[["carrier"]]
    frame["hub"] = frame["carrier"].map({"a": "x", "b": "y", "c": "z", "d": "z"})
    expected = np.log(frame["carrier"].value_counts(normalize=True)[frame["carrier"]]).mean()
    assert fit_model(frame).score(frame) == pytest.approx(expected, abs=0.02)


def test_more_rows_than_the_search_uses(monkeypatch):
    monkeypatch.setattr("mdnreg._gmcm.regularized.defaults.MAX_SEARCH_ROWS", 500)
    frame = make_routes()[["carrier", "delay"]]
    means = frame["carrier"].map({"a": 0, "b": 3, "c": -2, "d": 1})
    expected = stats.norm.logpdf(frame["delay"], means).mean()
    expected -= stats.entropy(frame["carrier"].value_counts())
    assert fit_model(frame).score(frame) == pytest.approx(expected, abs=0.04)


def test_result_is_independent_of_the_thread_count():
    frame = make_routes(400)
    first, second = (fit_model(frame, n_threads=n).score_samples(frame) for n in (1, 3))
    assert_array_equal(first, second)
