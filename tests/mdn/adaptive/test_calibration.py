"""The weights of the networks in an ensemble, and the shrinkage of their scales."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg import MDN
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.calibration import compute_network_weights


@pytest.mark.parametrize(("n_networks", "expects_shrinkage"), [(1, False), (4, True)])
def test_scales_shrink_with_the_ensemble_gain(monkeypatch, n_networks, expects_shrinkage):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (400, 2))
    y = np.sin(3 * X[:, 0]) + rng.normal(0, 0.1, 400)
    baseline = MDN(n_networks=n_networks, random_state=0).fit(X, y).predict_distribution(X)
    monkeypatch.setattr(defaults, "MIN_SHRINKAGE_ROWS", 0)
    shrunk = MDN(n_networks=n_networks, random_state=0).fit(X, y).predict_distribution(X)
    assert_allclose(shrunk.weights, baseline.weights)
    assert_allclose(shrunk.means, baseline.means)
    ratios = shrunk.scales / baseline.scales
    assert np.exp(-0.1) - 1e-6 < ratios.min() <= ratios.max() < 1 + 1e-6
    assert (np.median(ratios) < 0.999) == expects_shrinkage


def test_network_weights_ignore_small_evidence_differences():
    weights = compute_network_weights(np.array([-100, -110, -500.0]), np.full(3, 50), 400)
    assert weights[0] == weights[1] == pytest.approx(0.5, abs=1e-3)
