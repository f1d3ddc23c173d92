import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from mdnreg._data import design_effect


def test_serial_design_effect_matches_the_autoregression_formula():
    series = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(2, 100_000)))
    series[1, ::7] = np.nan
    correlations = design_effect.compute_autocorrelations(series, 60)
    assert_allclose(correlations, [0.8 ** np.arange(1, 61)] * 2, atol=0.03)
    assert_allclose(design_effect.compute_autocorrelations(series, 1), correlations[:, :1])
    effect = design_effect.compute_serial_design_effect(*correlations)
    assert effect == pytest.approx((1 + 0.8**2) / (1 - 0.8**2), rel=0.05)


def test_intraclass_correlation_matches_the_variance_ratio():
    rng = np.random.default_rng(0)
    groups = rng.integers(4000, size=20_000)
    values = np.array([[0], [1], [3]]) * rng.normal(size=4000)[groups] + rng.normal(size=20_000)
    correlations, _ = design_effect.compute_intraclass_correlations(values, groups)
    assert_allclose(correlations, [0, 0.5, 0.9], atol=0.025)
    effects = design_effect.compute_group_design_effects(np.array([0, 1, 0, 0]), 0.5)
    assert_allclose(effects, [2, 1, 2, 2])


def test_sorted_variables_may_have_ties_and_missing_values():
    values = np.array([[1, 1, 2, np.nan, 5, 6], [6, 5, 5, 3, 2, 2], [1, 3, 2, 5, 4, 6]])
    assert design_effect.find_sorted(values).tolist() == [True, True, False]
