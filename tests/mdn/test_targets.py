"""Both networks on targets with bounds, point masses, counts, skew, censoring and rare regimes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mdnreg import MDN, FixedKernelMDN, metrics
from mdnreg.distributions import Mixture

both_networks = pytest.mark.parametrize("estimator", [MDN, FixedKernelMDN])
N_ROWS = 1500


def make_data(seed=0, n_rows=N_ROWS):
    """Return a generator, one standard normal feature, and standard normal noise."""
    rng = np.random.default_rng(seed)
    return rng, *rng.normal(size=(2, n_rows))


def fit(estimator, x, y, censored=None, **options):
    X = np.reshape(x, (len(y), -1))
    return estimator(random_state=0, n_threads=1, **options).fit(X, y, censored=censored)


@both_networks
def test_unbounded_continuous_target_keeps_a_plain_mixture(estimator):
    _, x, z = make_data(n_rows=400)
    assert type(fit(estimator, x, np.sin(x) + 0.3 * z).predict_distribution([[0]])) is Mixture


@both_networks
def test_zero_probability_follows_the_feature(estimator):
    rng, x, z = make_data()
    y = np.exp(5 + z) * (rng.normal(size=N_ROWS) > x)
    model = fit(estimator, x, y)
    X = np.array([[-1.0], [0.0], [1.0]])
    distribution = model.predict_distribution(X)
    assert_allclose(distribution.pmf(0), stats.norm.cdf(X[:, 0]), atol=0.05)
    assert_allclose(model.log_density(X, np.zeros(3)), np.log(distribution.pmf(0)))
    assert distribution.sample(1000, rng=0).min() == 0
    assert model.point_masses_[0].tolist() == [0]
    assert model.predict(X[2:]) == 0


@both_networks
def test_counts_have_nearly_the_poisson_probabilities(estimator):
    rng, x, _ = make_data(n_rows=2 * N_ROWS)
    rates = np.exp(0.5 * x)
    y = rng.poisson(rates)
    model, test = fit(estimator, x[:N_ROWS], y[:N_ROWS]), slice(N_ROWS, None)
    expected = stats.poisson.logpmf(y, rates)[test].mean()
    assert model.score(x[test, None], y[test]) == pytest.approx(expected, abs=0.02)
    quantiles = model.predict_quantiles([[0.0]], [0.1, 0.55, 0.85])
    assert_array_equal(quantiles, [[0, 1, 2]])
    probabilities = np.exp(model.log_density(np.zeros((40, 1)), np.arange(40)))
    assert probabilities.sum() == pytest.approx(1, abs=1e-6)


@both_networks
def test_lognormal_target_has_the_right_tail(estimator):
    _, x, z = make_data(n_rows=3000)
    distribution = fit(estimator, x, np.exp(0.5 * x + z)).predict_distribution([[0.0]])
    assert distribution.mean() == pytest.approx(np.exp(0.5), rel=0.1)
    assert distribution.icdf(0.99) == pytest.approx(np.exp(2.326), rel=0.2)
    assert distribution.cdf(0) == 0


@pytest.mark.parametrize(("factor", "offset"), [(1e9, 0), (1e-9, 0), (1, 1e9), (-1, 0)])
def test_skewed_target_scores_alike_in_any_units(factor, offset):
    _, x, z = make_data()
    y = np.exp(0.5 * x + z)
    expected = stats.lognorm.logpdf(y, 1, scale=np.exp(0.5 * x)).mean()
    actual = fit(MDN, x, y * factor + offset).score(x[:, None], y * factor + offset)
    assert actual + np.log(abs(factor)) == pytest.approx(expected, abs=0.03)


@both_networks
def test_only_a_given_option_makes_a_value_impossible(estimator):
    rng, x, _ = make_data(n_rows=300)
    y, X, invalid = rng.poisson(2, 300), [[0.0], [0.0]], [-3, 1.5]
    assert np.isfinite(fit(estimator, x, y).log_density(X, invalid)).all()
    strict = fit(estimator, x, y, bounds=(0, None), discrete=True)
    assert_array_equal(strict.log_density(X, invalid), [-np.inf, -np.inf])


@both_networks
@pytest.mark.parametrize("side", [1, -1])
def test_censored_values_do_not_bias_the_fit(estimator, side):
    rng, x, z = make_data(seed=1)
    y, limits = x + z, rng.normal(size=N_ROWS)
    is_censored = side * y > side * limits
    model = fit(estimator, x, np.where(is_censored, limits, y), side * is_censored)
    distribution = model.predict_distribution([[0.0]])
    assert_allclose(distribution.cdf([-1, 0, 1]), stats.norm.cdf([-1, 0, 1]), atol=0.05)
    log_tails = model.log_density([[0.0], [0.0]], [0.5, 0.5], censored=[1, -1])
    assert_allclose(np.exp(log_tails), [distribution.ccdf(0.5)[0], distribution.cdf(0.5)[0]])


def test_end_of_a_study_is_neither_a_bound_nor_a_point_mass():
    rng, x, _ = make_data()
    lifetimes = rng.exponential(np.exp(0.5 * x))
    model = fit(MDN, x, np.minimum(lifetimes, 1.5), lifetimes > 1.5)
    assert not len(model.point_masses_[0])
    assert model.predict_distribution([[0.0]]).ccdf(1.5) == pytest.approx(np.exp(-1.5), abs=0.04)


@pytest.mark.parametrize("noise", [1e-2, 1e-5, 1e-9])
def test_small_noise_sets_the_standard_deviation(noise):
    _, x, z = make_data(n_rows=1000)
    model = fit(MDN, np.c_[x, np.roll(x, 1)], 3 + 2 * x + noise * z)
    distribution = model.predict_distribution([[0.5, 0.0]])
    assert distribution.standard_deviation() == pytest.approx(noise, rel=0.2)
    assert distribution.mean() == pytest.approx(4, abs=noise)
    assert model.feature_relevance_[0] > 0.99


@both_networks
def test_distant_mode_keeps_its_probability(estimator):
    _, x, z = make_data()
    y = x + z - 300 * (np.arange(N_ROWS) % 50 == 0)
    distribution = fit(estimator, x, y).predict_distribution(x[:200, None])
    assert distribution.cdf(-150).mean() == pytest.approx(0.02, rel=0.2)
    assert distribution.ccdf(20).max() < 1e-6


@pytest.mark.parametrize("shift", [8, 40])
def test_feature_identifies_a_rare_regime(shift):
    _, x, z = make_data()
    flag = np.arange(N_ROWS) % 60 == 0
    distribution = fit(MDN, np.c_[x, flag], x + shift * flag + 0.5 * z).predict_distribution(
        [[0, 1]]
    )
    assert_allclose(np.ravel(distribution.interval(0.9)), [shift - 0.82, shift + 0.82], atol=0.6)


def test_background_keeps_scattered_outliers_but_not_a_single_one():
    rng, x, z = make_data()
    y = x + 0.3 * z
    y[0] = 40
    assert fit(MDN, x, y).predict_distribution([[0.0]]).standard_deviation() < 0.35
    y[:30] = rng.normal(0, 100, 30)
    distribution = fit(MDN, x, y).predict_distribution(x[:200, None])
    assert (distribution.cdf(-10) + distribution.ccdf(10)).mean() == pytest.approx(0.018, rel=0.4)


@pytest.mark.parametrize("slope", [2, 15])
def test_rounding_that_exceeds_the_noise_has_nominal_coverage(slope):
    _, x, z = make_data(n_rows=2 * N_ROWS)
    y = np.round(slope * x + 0.3 * z) / 10
    model = fit(MDN, x[:N_ROWS], y[:N_ROWS])
    coverage = metrics.coverage(model, x[N_ROWS:, None], y[N_ROWS:], level=0.9)
    assert coverage == pytest.approx(0.9, abs=0.025)


def test_targets_of_mixed_kinds_keep_their_margins_and_dependence():
    rng, x, z = make_data()
    amounts = np.exp(z) * (rng.random(N_ROWS) < 0.7)
    y = np.c_[amounts, x + z + rng.normal(size=N_ROWS), rng.poisson(np.exp(z)), 30 * x + 5 * z]
    model = fit(MDN, x, y, period=[None, None, None, 360])
    distribution = model.predict_distribution(x[:, None])
    assert_allclose(model.log_density(x[:, None], y), distribution.logpdf(y), atol=1e-6)
    draws = distribution.sample(4, rng=0).reshape(-1, 4)
    assert np.mean(draws[:, 0] == 0) == pytest.approx(np.mean(amounts == 0), abs=0.02)
    assert draws[:, [0, 2]].min() == 0
    assert_array_equal(draws[:, 2], np.rint(draws[:, 2]))
    correlations = [stats.spearmanr(values[:, :3]).statistic for values in (draws, y)]
    assert_allclose(*correlations, atol=0.07)
    assert model.predict_quantiles(x[:5, None], [0.1, 0.9]).shape == (5, 2, 4)


@both_networks
def test_without_a_transform_a_point_mass_is_a_narrow_kernel(estimator):
    _, x, z = make_data(n_rows=400)
    model = fit(estimator, x, np.maximum(x + z, 0), target_transform=None)
    assert type(model.predict_distribution([[0.0]])) is Mixture
    assert model.point_masses_[0].tolist() == [0]
