"""The default thresholds of `modes` merge the oscillations of a flat density, and no real mode."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg import MDN, FixedKernelMDN
from mdnreg.distributions import JointMixture, Mixture


def make_univariate(weights, means):
    return Mixture(weights, means, 1)


def make_bivariate(weights, means):
    return JointMixture(weights, np.outer(means, [0.6, 0.8]), 1)


@pytest.mark.parametrize("make_mixture", [make_univariate, make_bivariate])
@pytest.mark.parametrize(("weights", "distance"), [([0.5, 0.5], 3.5), ([0.98, 0.02], 6)])
def test_separated_modes_are_kept(make_mixture, weights, distance):
    assert_allclose(make_mixture(weights, [0, distance]).modes().masses, [weights], atol=2e-3)


@pytest.mark.parametrize("make_mixture", [make_univariate, make_bivariate])
def test_explicit_min_dip_separates_oscillations(make_mixture):
    dist = make_mixture([0.25] * 4, [0, 3, 6, 9])
    assert dist.modes().masses.shape == (1, 1)
    assert dist.modes(min_dip=0.2).masses.shape == (1, 4)


@pytest.mark.parametrize(("estimator", "n_targets"), [(MDN, 1), (FixedKernelMDN, 1), (MDN, 2)])
def test_uniform_noise_has_one_mode(estimator, n_targets):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 1))
    y = X + rng.uniform(-1, 1, (2000, n_targets))
    model = estimator(random_state=0).fit(X, y.squeeze())
    masses = model.predict_distribution(X[:200]).modes().masses
    assert np.mean(np.isfinite(masses).sum(axis=1) > 1) <= 0.03
