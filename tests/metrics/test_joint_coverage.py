"""`joint_coverage` against the ellipses of a normal density, and on calibrated samples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mdnreg import GMCM, metrics
from mdnreg.distributions import JointMixture, JointWarped, Mixture
from tests.distributions.test_joint_warped import COUNT, FLOOR, LOG

LEVELS = np.array([0.5, 0.9, 0.99])


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("correlation", [0.0, 1.0])
def test_matches_chi_squared_ellipses(correlation, is_shared):
    rng = np.random.default_rng(1)
    z = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 2000)
    means, weights = rng.normal(size=(1 if is_shared else 2000, 2)), rng.random(2000)
    dist = JointMixture([1.0], means[:, None], 1.0)
    is_inside = (z**2).sum(axis=1, keepdims=True) < stats.chi2(2).ppf(LEVELS)
    result = metrics.joint_coverage(dist, means + z, level=LEVELS, sample_weight=weights)
    assert_allclose(result, np.average(is_inside, axis=0, weights=weights), atol=0.008)


@pytest.mark.parametrize("transforms", [[COUNT, COUNT], [FLOOR, LOG], [FLOOR, FLOOR]])
def test_calibrated_point_masses_have_nominal_coverage(transforms):
    dist = JointWarped(JointMixture([1.0], [[0.0, 0.0]], 1.0), transforms)
    y = dist.sample(1500, rng=1)[:, 0]
    assert_allclose(metrics.joint_coverage(dist, y, level=[0.2, 0.8]), [0.2, 0.8], atol=0.03)


def test_default_is_deterministic_and_distant_rows_are_outside():
    dist = JointMixture([1.0], [[0.0, 0.0]], 1.0, period=[None, 360])
    y = dist.sample(200, rng=1)[:, 0]
    assert metrics.joint_coverage(dist, y) == metrics.joint_coverage(dist, y)
    assert metrics.joint_coverage(dist, [[9.0, 0.0]], level=0.999) == 0


def test_one_target_equals_hdr_coverage():
    dist, y = Mixture([0.5, 0.5], [0.0, 6.0], 1.0), np.linspace(-2, 8, 50)
    assert metrics.joint_coverage(dist, y) == metrics.coverage(dist, y, region="hdr")


def test_invalid_arguments_raise():
    dist = JointMixture([1.0], [[0.0, 0.0]], 1.0)
    with pytest.raises(ValueError, match="level"):
        metrics.joint_coverage(dist, [[0.0, 0.0]], level=90)
    with pytest.raises(ValueError, match="3 column"):
        metrics.joint_coverage(dist, [[0.0, 0.0, 0.0]])
    with pytest.raises(TypeError, match="GMCM"):
        metrics.joint_coverage(GMCM(), [[0.0, 0.0]])
