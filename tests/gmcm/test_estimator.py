"""Tests of GMCM against a model whose density is known."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from mdnreg import GMCM

WEIGHTS, MEANS = np.array([0.6, 0.4]), np.array([[0.0, 0, 0], [3, -2, 2]])
COVARIANCES = np.array(
    [[[1, 0.7, 0], [0.7, 1, 0.3], [0, 0.3, 1]], [[1, -0.6, 0.2], [-0.6, 1, 0], [0.2, 0, 0.5]]]
)
MARGINS = [stats.lognorm(0.6), stats.t(4), stats.gamma(3)]


def draw_rows(n, seed):
    """Return rows drawn from a known GMCM, their components and their true log density."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(2, n, p=WEIGHTS)
    noise = np.linalg.cholesky(COVARIANCES)[labels] @ rng.normal(size=(n, 3, 1))
    y = MEANS[labels] + noise[..., 0]
    latent_kernels = stats.norm(MEANS[:, None], np.sqrt(COVARIANCES[:, None, range(3), range(3)]))
    u, latent = (
        np.tensordot(WEIGHTS, latent_kernels.cdf(y), 1),
        np.tensordot(WEIGHTS, latent_kernels.pdf(y), 1),
    )
    X = np.column_stack([margin.ppf(column) for margin, column in zip(MARGINS, u.T, strict=True)])
    joint = WEIGHTS @ [stats.multivariate_normal.pdf(y, MEANS[k], COVARIANCES[k]) for k in (0, 1)]
    log_margins = sum(margin.logpdf(x) for margin, x in zip(MARGINS, X.T, strict=True))
    return X, labels, np.log(joint / latent.prod(axis=1)) + log_margins


X, LABELS, _ = draw_rows(2000, 0)
X_TEST, _, TRUE_LOG_DENSITY = draw_rows(3000, 1)


def fit_gmcm(X=X, sample_weight=None, **options):
    return GMCM(random_state=0, **options).fit(X, sample_weight=sample_weight)


def copy_with_values(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.fixture(scope="module")
def model():
    return fit_gmcm()


@pytest.fixture(scope="module")
def baseline_score(model):
    return model.score(X_TEST)


def test_default_fit_is_close_to_true_density(model, baseline_score):
    assert model.n_components_ in (2, 3)
    assert baseline_score > TRUE_LOG_DENSITY.mean() - 0.06


def test_true_margins_recover_true_density():
    model = fit_gmcm(n_components=2, marginals=MARGINS)
    assert np.std(model.score_samples(X_TEST) - TRUE_LOG_DENSITY) < 0.2
    assert adjusted_rand_score(LABELS, model.predict(X)) > 0.95
    assert_allclose(model.transform(X)[:, 1], MARGINS[1].cdf(X[:, 1]))
    assert model.n_parameters_ == 1 + 2 * 9 - 6


@pytest.mark.parametrize(
    ("marginals", "max_loss"),
    [
        ("diffusion", 0.5),
        ("adaptive", 0.15),
        ([stats.lognorm, stats.t, stats.gamma], 0.03),
        ({1: stats.t}, 0.06),
    ],
)
def test_other_margin_methods_are_close_to_true_density(marginals, max_loss):
    errors = fit_gmcm(n_components=2, marginals=marginals).score_samples(X_TEST) - TRUE_LOG_DENSITY
    assert errors.mean() > -max_loss


def test_rank_margins_support_all_methods_except_densities():
    model = fit_gmcm(n_components=2, marginals="ranks")
    assert_allclose(model.transform(X), stats.rankdata(X, axis=0) / 2001)
    assert adjusted_rand_score(LABELS, model.predict(X)) > 0.9
    assert model.bic(X) < fit_gmcm(n_components=1, marginals="ranks").bic(X)
    conditional = model.conditional(X_TEST, 0)
    low, high = conditional.interval(0.8)
    assert np.mean((low < X_TEST[:, 0]) & (X_TEST[:, 0] < high)) == pytest.approx(0.8, abs=0.03)
    for call in (
        model.score,
        model.anomaly_score,
        lambda _: conditional.pdf(1),
        lambda _: conditional.mode(),
    ):
        with pytest.raises(ValueError, match=r"ranks.*no density"):
            call(X)


def test_score_matches_scikit_learn_on_gaussian_mixture_data():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(4500, 5)) + rng.normal(0, 3, (3, 5))[rng.choice(3, 4500)]
    baseline_score = GaussianMixture(3, n_init=3, random_state=0).fit(rows[:500]).score(rows[500:])
    assert fit_gmcm(rows[:500]).score(rows[500:]) > baseline_score - 0.02


@pytest.mark.parametrize("is_gaussian_mixture", [False, True])
def test_large_data_model_selection_is_independent_of_thread_count(is_gaussian_mixture):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(101_000, 2)) + 3 * (rng.random((101_000, 1)) < 0.3)
    X = (X if is_gaussian_mixture else np.exp(X / 3)).round(2)
    first, second = (GMCM(2, random_state=0, n_threads=n_threads).fit(X) for n_threads in (1, 3))
    assert first.is_gaussian_mixture_ == is_gaussian_mixture
    X[::7, 0] = np.nan
    for method in "score_samples", "anomaly_score", "predict", "transform", "impute":
        assert_array_equal(getattr(first, method)(X), getattr(second, method)(X))
        assert_allclose(getattr(first, method)(X[-9:]), getattr(first, method)(X)[-9:], atol=1e-12)


def test_gaussian_mixture_model_agrees_with_its_margins_and_copula():
    rng = np.random.default_rng(0)
    X = 1e3 + 5 * rng.normal(size=(3000, 3)) + 20 * (rng.random((3000, 1)) < 0.3)
    model, X = GMCM(2, random_state=0).fit(X), X[:50]
    assert model.is_gaussian_mixture_
    pairs = list(zip(model.marginals_, X.T, strict=True))
    u = np.column_stack([margin.cdf(x) for margin, x in pairs])
    expected = model.copula_.logpdf(u) + sum(margin.logpdf(x) for margin, x in pairs)
    assert_allclose(model.score_samples(X), expected)
    assert_allclose(model.transform(X), u)
    assert_allclose(model.inverse_transform(u), X)
    marginal_log_density = model.score_samples(X * [np.nan, 1, 1])
    assert_allclose(model.conditional(X, 0).logpdf(X[:, 0]), expected - marginal_log_density)
    extreme_log_density = model.score_samples([[1e120, 1e3, np.nan], [1e300, 1e3, 1e3]])
    assert -1e240 < extreme_log_density[0] < -1e237
    assert extreme_log_density[1] == -np.inf


def test_missing_value_is_marginalized(model):
    grid = np.sinh(np.linspace(-9, 9, 20_001))
    joint = np.exp(model.score_samples(np.c_[np.ones_like(grid), grid, np.full_like(grid, 2)]))
    marginalized = model.score_samples([[1, np.nan, 2], [np.nan] * 3])
    assert_allclose(marginalized, [np.log(integrate.trapezoid(joint, grid)), 0], atol=1e-4)


@pytest.mark.parametrize("target", [0, 1, -1])
def test_a_conditional_is_a_ratio_of_densities(model, target):
    rows = copy_with_values(X_TEST[:60], np.random.default_rng(0).random((60, 3)) < 0.3, np.nan)
    rows[:, target] = X_TEST[:60, target]
    without_target = copy_with_values(rows, (slice(None), target), np.nan)
    expected = model.score_samples(rows) - model.score_samples(without_target)
    conditional = model.conditional(rows, target)
    assert_allclose(conditional.logpdf(rows[:, target]), expected, atol=1e-8)
    assert_allclose(conditional.cdf(conditional.icdf(0.01)), 0.01, rtol=1e-7)


def test_summaries_of_a_conditional_match_a_dense_grid(model):
    conditional, grid = model.conditional([[1.1, 0, 3.0]], 1), np.sinh(np.linspace(-6, 6, 40_001))
    density = conditional.pdf(grid)
    assert conditional.mean() == pytest.approx(integrate.trapezoid(grid * density, grid), abs=1e-3)
    assert conditional.entropy() == pytest.approx(
        integrate.trapezoid(special.entr(density), grid), 1e-2
    )
    assert conditional.mode() == pytest.approx(grid[density.argmax()], abs=1e-3)


def test_samples_follow_the_cdf(model):
    draws = model.sample(20_000, rng=0)
    points = copy_with_values(X_TEST[:8], (0, 1), np.nan)
    below = (draws[:, None] <= np.nan_to_num(points, nan=np.inf)).all(axis=2).mean(axis=0)
    assert_allclose(model.cdf(points), below, atol=0.012)
    assert_allclose(model.inverse_transform(model.transform(draws)), draws, atol=1e-6)


def test_anomaly_scores_are_uniform_and_detect_joint_outliers(model):
    incomplete = copy_with_values(X_TEST, (slice(0, 1500), 0), np.nan)
    assert stats.kstest(model.anomaly_score(incomplete), "uniform").statistic < 0.06
    # Each value is common in its own column, but their combination is rare.
    assert model.anomaly_score([[2.0, 2.0, 1.0]]) > 0.99


def test_fit_and_impute_handle_missing_values(baseline_score):
    is_missing = np.random.default_rng(0).random(X.shape) < 0.2
    incomplete = copy_with_values(X, is_missing, np.nan)
    model = fit_gmcm(incomplete)
    assert model.score(X_TEST) > baseline_score - 0.04
    imputed = model.impute(incomplete)
    assert_array_equal(imputed[~is_missing], X[~is_missing])
    assert (
        abs(imputed - X)[is_missing].mean()
        < 0.75 * abs(np.median(X, axis=0) - X)[is_missing].mean()
    )
    assert_array_equal(model.impute(X), X)


def test_fit_handles_duplicate_columns_and_excess_components():
    model = fit_gmcm(X[:500, [0, 0, 1]], n_components=6)
    assert np.isfinite(model.score_samples(X_TEST)).all()
    assert_allclose(model.impute([[np.nan, 1.5, 0]])[0, 0], 1.5, atol=0.05)


def test_extreme_values_have_finite_density(model):
    rows = [[1e3, 0, 1], [1, -1e100, 1], [1e30, 1e30, -1e30], [1e308, 0, 1]]
    log_density = model.score_samples(rows)
    assert np.isfinite(log_density[:3]).all()
    assert (log_density < -10).all()
    assert_allclose(model.predict_proba(rows).sum(axis=1), 1)
    assert not np.isnan(model.conditional(rows, 2).median()).any()


def test_data_frame_column_names_are_used_and_checked(model):
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).convert_dtypes()
    frame_model = fit_gmcm(frame)
    assert_array_equal(
        frame_model.conditional(frame, "b").median(), model.conditional(X, 1).median()
    )
    with pytest.raises(ValueError, match="feature names"):
        frame_model.score(frame[["b", "a", "c"]])
    with pytest.raises(ValueError, match="'z'"):
        frame_model.conditional(frame, "z")


@pytest.mark.parametrize(
    "options",
    [
        {"marginals": "kde"},
        {"marginals": [stats.norm] * 2},
        {"marginals": stats.poisson},
        {"marginals": stats.expon()},
        {"n_components": 0},
        {"n_components": 10**9},
        {"n_init": 1.5},
        {"max_iter": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_invalid_parameter_is_named_in_error(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        fit_gmcm(**options)


@pytest.mark.parametrize("method", ["score", "predict", "cdf", "impute", "bic", "transform"])
def test_unfitted_model_raises(method):
    with pytest.raises(NotFittedError):
        getattr(GMCM(), method)(X)
