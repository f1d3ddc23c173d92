"""Prediction at values far outside the training range."""

from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mdnreg import GaussianMixtureCopula, datasets, metrics, special
from mdnreg.distributions import JointMixture, Mixture
from support.entry_points import (
    CONDITIONALS,
    DISTRIBUTIONS,
    ESTIMATORS,
    JOINT,
    NETWORKS,
    TRAIN,
    flatten_result,
    parametrize_over,
)
from tests.inputs.cases import ALL, parametrize_over_calls


@parametrize_over(CONDITIONALS)
@pytest.mark.parametrize("extreme", [30, -1e6, 1e100, 1e308])
def test_extreme_features_give_wide_density(entry, extreme):
    distribution = entry.predict_last_column(
        entry.model, np.array([[extreme, 0, 0], [extreme, extreme, 0]])
    )
    low, high = distribution.interval(0.68)
    # The GMCM extrapolates the trend, which eventually overflows float64.
    is_finite = abs(low) < 1e308 if entry in JOINT.values() else ALL
    assert_allclose((distribution.cdf(high) - distribution.cdf(low))[is_finite], 0.68, rtol=1e-5)
    assert ((high - low)[is_finite] / 2 > TRAIN[:, 2].std() * 0.9).all()


@parametrize_over(ESTIMATORS)
def test_extreme_targets_have_finite_log_density_until_square_overflows(entry):
    extreme = np.array([1e3, -1e3, 1e30, 1e100, 2e100, 1e140, 1e308, -1e308])
    log_density = entry.log_density(entry.model, np.c_[np.zeros((len(extreme), 2)), extreme])
    assert np.isfinite(log_density[:-2]).all()
    assert (log_density < -10).all()
    assert (np.diff(log_density[[0, 2, 3, 4, 5]]) < 0).all()


@pytest.mark.parametrize("extreme", [1e15, -1e100, 1.7e308])
def test_crps_of_extreme_rounded_target_equals_its_distance(extreme):
    assert_allclose(metrics.crps(Mixture(1, 0, 1), [extreme], resolution=0.5), abs(extreme))


@parametrize_over(NETWORKS)
def test_networks_have_broad_gaussian_tails(entry):
    outside_range = TRAIN[:, 2].max() + 0.1 * np.ptp(TRAIN[:, 2])
    log_density = entry.model.log_density(np.zeros((4, 2)), [outside_range, 1e3, 1e100, 2e100])
    # The data have no outliers, so the background kernels have their minimum weights.
    assert (log_density[:2] > [-20, -60]).all()
    assert log_density[3] / log_density[2] == pytest.approx(4)


@parametrize_over(
    {name: factory for name, factory in DISTRIBUTIONS.items() if name != "circular"},
    "get_distribution",
)
def test_quantiles_at_1e_300(get_distribution):
    distribution = get_distribution()
    assert_allclose(distribution.logcdf(distribution.icdf(1e-300)), np.log(1e-300), rtol=1e-6)
    assert_allclose(distribution.logccdf(distribution.iccdf(1e-300)), np.log(1e-300), rtol=1e-6)


def test_extreme_tails_match_normal_distribution():
    assert_allclose(special.mixture_icdf(1e-300, [1], [0], [1]), stats.norm.ppf(1e-300))
    expected = stats.norm.logpdf(1e150)
    assert_allclose(special.gaussian_log_kernels([1e150], [0], [1]), expected)
    assert_allclose(Mixture(1, 0, 1).logpdf(1e150), expected)
    assert_allclose(JointMixture(1, [0, 0], 1).logpdf([1e150, 0]), expected)
    correlation, z = [[1, 0.5], [0.5, 1]], stats.norm.ppf([1e-300, 0.3])
    expected = stats.multivariate_normal.logpdf(z, cov=correlation) - stats.norm.logpdf(z).sum()
    copula = GaussianMixtureCopula([1], [[0, 0]], [correlation])
    assert_allclose(copula.logpdf([1e-300, 0.3]), expected)


@parametrize_over_calls(lambda call: {"X", "y"} & set(call.arguments) and call.row_arguments)
def test_finite_input_never_gives_nan(call):
    for extreme in 1e-308, 1e30, -1e200, 1e308:
        keys = {"X", "y"} & set(call.arguments)
        with suppress(ValueError):
            result = call(**{key: np.sign(call.arguments[key]) * extreme for key in keys})
            assert not np.isnan(flatten_result(result)).any()


def test_cmod5n_is_finite_over_its_domain():
    grid = np.ix_(np.linspace(0, 200, 41), np.arange(0, 360, 30), np.linspace(10, 90, 17))
    assert np.isfinite(datasets.cmod5n(*grid)).all()


def test_forty_targets_work_in_log_space():
    """The joint density is far below the smallest positive float64."""
    rng, scale = np.random.default_rng(0), 1e20
    x, noise = rng.normal(size=(600, 1)), rng.normal(size=(600, 40))
    y = scale * (x + noise)
    truth = stats.norm.logpdf(noise[300:]).sum(axis=1).mean() - 40 * np.log(scale)
    assert (
        NETWORKS["MDN"].make_estimator().fit(x[:300], y[:300]).score(x[300:], y[300:]) > truth - 1.5
    )
