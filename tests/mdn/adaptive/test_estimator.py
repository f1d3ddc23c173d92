"""MDN on data whose true density is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.datasets import make_friedman1

from mdnreg import MDN
from mdnreg.datasets import make_inverse_sine, make_scatterometer
from support import problems


def fit_mdn(X, y, **options):
    return MDN(random_state=0, **options).fit(X, y)


def make_sine_data(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1.5, 1.5, (n_rows, 2))
    return X, np.sin(3 * X[:, 0]) + rng.normal(0, 0.2, n_rows)


@pytest.fixture(scope="module")
def inverse_sine_model():
    return fit_mdn(*make_inverse_sine(1000, rng=0))


def test_score_on_small_smooth_data_is_near_the_true_density():
    models = [fit_mdn(*make_sine_data(200, seed)) for seed in range(4)]
    score = np.mean([model.score(*make_sine_data(5000, 99)) for model in models])
    assert score > -stats.norm(scale=0.2).entropy() - 0.08
    assert np.mean([model.feature_relevance_[1] for model in models]) < 0.02


def test_relevance_finds_five_features_among_twenty():
    model = fit_mdn(*make_friedman1(400, 20, noise=1, random_state=0))
    relevance = model.feature_relevance_
    assert relevance.sum() == pytest.approx(1)
    assert relevance[:5].min() > 5 * relevance[5:].max()
    assert model.alpha_groups_[:2] == ["feature 0", "feature 1"]
    assert model.alpha_[:3].max() < model.alpha_[5:20].min()
    assert model.score(*make_friedman1(2000, 20, noise=1, random_state=1)) > -2.0


@pytest.mark.parametrize(("n_rows", "n_features"), [(100, 10), (1000, 10), (300, 300), (5000, 30)])
def test_pure_noise_is_not_overfitted(n_rows, n_features):
    rng = np.random.default_rng(0)
    model = fit_mdn(rng.normal(size=(n_rows, n_features)), rng.normal(size=n_rows))
    score = model.score(rng.normal(size=(4000, n_features)), rng.normal(size=4000))
    assert score > -stats.norm.entropy() - 0.02 - 1.5 / np.sqrt(n_rows)


def test_sparse_signal_is_found_with_as_many_features_as_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3200, 200))
    y = X[:, :4].sum(axis=1) + rng.normal(size=3200)
    assert fit_mdn(X[:200], y[:200]).score(X[200:], y[200:]) > -stats.norm.entropy() - 0.2


def test_relevance_finds_three_features_among_hundreds():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 300))
    y = X[:, 7] * (1 + X[:, 200]) + np.sin(X[:, 0]) + rng.normal(0, 0.3, 4000)
    model = fit_mdn(X[:3000], y[:3000])
    assert set(np.argsort(model.feature_relevance_)[-3:]) == {0, 7, 200}
    assert model.score(X[3000:], y[3000:]) > -stats.norm(scale=0.3).entropy() - 0.35


def test_noiseless_target_has_a_narrow_finite_density():
    X = np.random.default_rng(0).uniform(-1, 1, (1500, 2))
    y = X[:, 0] * X[:, 1]
    assert 3.5 < fit_mdn(X[:500], y[:500]).score(X[500:], y[500:]) < 10


@pytest.mark.parametrize("seed", range(6))
def test_ensemble_has_three_modes_despite_many_kernels(seed):
    """The noise is normal. With the paper's uniform noise, the three branches form one plateau."""
    rng = np.random.default_rng(seed)
    y = rng.random(1000)
    x = y + 0.3 * np.sin(2 * np.pi * y) + 0.04 * rng.normal(size=1000)
    distribution = (
        MDN(random_state=seed).fit(x[:, None], y).predict_distribution([[0.05], [0.5], [0.95]])
    )
    assert distribution.weights.shape[1] > 10
    locations = distribution.modes().locations
    assert np.isfinite(locations).sum(axis=1).tolist() == [1, 3, 1]
    assert_allclose(np.sort(locations[1]), [0.21, 0.5, 0.79], atol=0.03)


def test_intervals_have_nominal_coverage(inverse_sine_model):
    X, y = make_inverse_sine(5000, rng=1)
    low, high = inverse_sine_model.predict_distribution(X).interval(0.9)
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(0.9, abs=0.03)


def test_rounded_untransformed_target_has_a_nearly_uniform_density():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 12, 3000).astype(float)
    X = (y + rng.normal(0, 0.02, 3000))[:, None]
    distribution = fit_mdn(X[:1000], y[:1000], target_transform=None).predict_distribution(X[1000:])
    dequantized = y[1000:] + rng.uniform(-0.5, 0.5, 2000)
    low, high = distribution.interval(0.9)
    assert np.mean((low < dequantized) & (dequantized < high)) == pytest.approx(0.9, abs=0.035)
    assert distribution.logpdf(dequantized).mean() > -0.14
    assert np.median(abs(distribution.mode() - y[1000:])) < 0.05


def test_model_variance_is_large_away_from_training_data():
    def predict_variances(n_rows):
        rng = np.random.default_rng(0)
        x = rng.choice([-1, 1], n_rows) * rng.uniform(1, 2, n_rows)
        model = fit_mdn(x[:, None], np.sin(3 * x) + rng.normal(0, np.where(x > 0, 0.3, 0.1)))
        distribution = model.predict_distribution([[-1.5], [1.5], [0], [50]])
        noise_variance = distribution.variance("noise")
        model_variance = distribution.variance("model")
        assert_allclose(noise_variance + model_variance, distribution.variance())
        return noise_variance, model_variance

    _, small_data_variance = predict_variances(200)
    noise_variance, model_variance = predict_variances(2500)
    assert_allclose(np.sqrt(noise_variance[:2]), [0.1, 0.3], rtol=0.2)
    assert (model_variance[:2] < small_data_variance[:2] / 3).all()
    assert model_variance[2] > 10 * model_variance[:2].max()
    assert model_variance[3] > 10 * noise_variance[3]


def make_correlated_data(n_rows, seed, n_targets=3):
    """Return X, y and the noise distribution, which has correlation 0.8 and unequal scales."""
    rng = np.random.default_rng(seed)
    X, scales = rng.uniform(-1, 1, (n_rows, 2)), 10.0 ** (np.arange(n_targets) % 3)
    noise = stats.multivariate_normal(
        cov=0.09 * (0.8 + 0.2 * np.eye(n_targets)) * np.outer(scales, scales)
    )
    means = np.sin(X[:, :1] * 2 + np.arange(n_targets)) * scales
    return X, means + noise.rvs(n_rows, random_state=rng), noise


def test_full_covariance_learns_the_correlation():
    (X, y, noise), test_data = make_correlated_data(1500, 0), make_correlated_data(3000, 1)[:2]
    full, diagonal = fit_mdn(X, y), fit_mdn(X, y, covariance="diag", n_kernels=1)
    assert full.covariance_ == "full"
    assert full.score(*test_data) > -noise.entropy() - 0.05
    assert_allclose(full.predict_distribution([[0, 0]]).covariance()[0], noise.cov, rtol=0.25)
    independent_entropy = stats.norm(scale=np.sqrt(np.diag(noise.cov))).entropy().sum()
    assert diagonal.score(*test_data) == pytest.approx(-independent_entropy, abs=0.08)


def test_spherical_kernels_have_one_scale_in_original_units():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1000, 1))
    model = fit_mdn(
        X, X * [1, 10] + rng.normal(0, 0.3, (1000, 2)), covariance="spherical", n_kernels=1
    )
    distribution = model.predict_distribution(X[:50])
    scales = distribution.scales[:, :-4]
    assert_allclose(scales[..., 0], scales[..., 1])
    assert np.median(scales) == pytest.approx(0.3, rel=0.1)


@pytest.mark.parametrize(("n_targets", "covariance"), [(30, "full"), (65, "diag")])
def test_covariance_type_and_score_with_many_targets(n_targets, covariance):
    (X, y, noise), test_data = (
        make_correlated_data(600, 0, n_targets),
        make_correlated_data(300, 1, n_targets)[:2],
    )
    model = fit_mdn(X, y, n_networks=2)
    independent_entropy = stats.norm(scale=np.sqrt(np.diag(noise.cov))).entropy().sum()
    min_entropy = noise.entropy() if covariance == "full" else independent_entropy
    assert model.covariance_ == covariance
    assert model.score(*test_data) > -min_entropy - 0.1 * n_targets
    assert model.predict(test_data[0][:3]).shape == (3, n_targets)


def test_linear_and_circular_targets_are_fitted_jointly():
    model = fit_mdn(*make_scatterometer(4000, with_speed=True, rng=0), period=[None, 360])
    X, y = make_scatterometer(500, with_speed=True, rng=1)
    distribution = model.predict_distribution(X)
    assert np.median(abs(distribution.marginal(0).median() - y[:, 0])) < 0.6
    assert -distribution.marginal(1).logpdf(y[:, 1]).mean() - np.log(180 / np.pi) < 0.55
    assert 1.5 <= np.isfinite(distribution.modes().masses).sum(axis=1).mean() <= 4


def test_point_mass_in_one_of_two_targets():
    rng = np.random.default_rng(0)
    X, noise = rng.uniform(-1, 1, (3000, 1)), rng.normal(0, 0.2, (3000, 2))
    is_nonzero = rng.random(3000) < 0.5
    y = np.c_[is_nonzero * (3 + noise[:, 0]), X[:, 0] + is_nonzero + noise.sum(axis=1)]
    model = fit_mdn(X[:2000], y[:2000])
    test_rows = is_nonzero & (np.arange(3000) >= 2000)
    expected = np.log(0.5) + stats.norm.logpdf(noise[test_rows], scale=0.2).sum(axis=1).mean()
    assert model.score(X[test_rows], y[test_rows]) == pytest.approx(expected, abs=0.1)
    marginal = model.predict_distribution(X).marginal(0)
    assert np.mean(marginal.cdf(0.02) - marginal.cdf(-0.02)) == pytest.approx(0.5, abs=0.03)


def test_circular_mean_that_wraps_around():
    rng = np.random.default_rng(0)
    hour = rng.uniform(0, 24, (2000, 1))
    angle = 15 * hour[:, 0] + rng.normal(0, 10, 2000)
    model = fit_mdn(hour[:600], angle[:600], period=360, feature_period=[24])
    assert model.score(hour[600:], angle[600:]) > -stats.norm(scale=10).entropy() - 0.06


@pytest.mark.parametrize(
    ("regularization", "min_score"),
    [("early_stopping", 0.9), ("evidence_bfgs", 0.9), ("evidence_approx", 0.5), (1.0, 1.0)],
)
def test_other_regularization_methods_converge(regularization, min_score):
    model = fit_mdn(*make_inverse_sine(1000, rng=0), regularization=regularization)
    assert model.converged_
    assert model.score(*make_inverse_sine(3000, rng=1)) > min_score
    assert len({len(values) for values in model.history_.values()}) == 1
    if regularization == 1.0:
        assert_array_equal(model.history_["alpha"], 1)


def test_early_stopping_has_no_prior_or_model_variance():
    X, y = make_inverse_sine(300, rng=0)
    model = fit_mdn(X, y, regularization="early_stopping", n_kernels=3, n_hidden=10)
    assert (model.n_networks_, model.n_hidden_) == (1, ((10,),))
    assert not model.alpha_.any()
    assert np.isnan(model.gamma_)
    assert "validation_nll" in model.history_
    assert model.predict_distribution(X).variance("model").max() < 1e-12


def test_history_gamma_and_evidence_are_consistent(inverse_sine_model):
    X, y = make_inverse_sine(1000, rng=0)
    assert inverse_sine_model.history_["alpha"].shape == (
        len(inverse_sine_model.history_["nll"]),
        len(inverse_sine_model.alpha_groups_),
    )
    assert inverse_sine_model.history_["nll"][-1] == pytest.approx(
        -inverse_sine_model.score(X, y), abs=0.04
    )
    # A dense Fisher matrix gives about 33. One fit's gamma varies by about 5 with the seed.
    models = inverse_sine_model, *(MDN(random_state=seed).fit(X, y) for seed in (1, 2))
    assert 25 < np.median([model.gamma_ for model in models]) < 42
    assert (
        0.7 * 1000 * inverse_sine_model.score(X, y)
        < inverse_sine_model.log_evidence_
        < 1000 * inverse_sine_model.score(X, y)
    )


def test_large_data_are_resampled_in_each_round(monkeypatch):
    monkeypatch.setattr("mdnreg._mdn.adaptive.defaults.MAX_SAMPLED_VALUES", 1)
    X, y = make_sine_data(20_000, 0)
    order = np.argsort(X[:, 0])
    model = fit_mdn(X[order], y[order], n_networks=2, n_hidden=15)
    assert model.score(*make_sine_data(20_000, 1)) > -stats.norm(scale=0.2).entropy() - 0.015


@pytest.mark.parametrize(
    "options",
    [
        {"n_hidden": 0},
        {"n_hidden": []},
        {"n_hidden": [4] * 8},
        {"n_hidden": "wide"},
        {"n_networks": 0},
        {"covariance": "tied"},
        {"validation_fraction": 1},
        {"n_hidden": [10**6] * 2},
        {"n_networks": 10**9},
    ],
    ids=str,
)
def test_error_names_the_invalid_parameter(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        fit_mdn(*make_sine_data(50, 0), **options)


@pytest.mark.parametrize(("name", "max_nll"), [("concrete", 2.9), ("geyser", 0.6), ("wine", 1.1)])
def test_nll_on_real_data_is_below_threshold(data, name, max_nll):
    split = problems.load_real_split(data, name, 0)
    assert split.compute_test_nll(fit_mdn(split.X, split.y)) < max_nll
