"""A format-1 file keeps the values that its format implied, whatever the current defaults are."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from mdnreg import load
from mdnreg.distributions import JointMixture, Mixture
from tests.persistence.cases import FIXTURE_DIRECTORY, make_fit_arguments, make_table

FORMAT_1_DIRECTORY = FIXTURE_DIRECTORY / "format-1"

# The targets are a point mass, a value on its kernel's flank, one value in the range of each
# background kernel, and an ordinary value whose row is far outside the training range.
PROBE_X = np.array([[0.0, 12, 0, 1]] * 6 + [[9, 12, 0, 1]])
PROBE_Y = np.array([0, 0.005, 20, 200, 1000, 5000, 1])
# The results of mdnreg 0.1.0.
RELEASED_LOG_DENSITIES = {
    "mdn": [3.40143, 2.96575, -18.85014, -25.71808, -30.52171, -66.36824, -2.63311],
    "fixed_kernel": [3.37136, 2.9372, -18.85014, -25.71808, -30.52171, -66.36824, -1.64029],
}


@pytest.mark.parametrize("name", RELEASED_LOG_DENSITIES)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_point_masses_background_and_extrapolation_match_the_release(name):
    model, expected = load(FORMAT_1_DIRECTORY / f"{name}.mdnreg"), RELEASED_LOG_DENSITIES[name]
    # The tolerance is that of the stored results, since layers may run in single precision.
    assert_allclose(model.log_density(PROBE_X, PROBE_Y), expected, atol=1e-4)
    assert_allclose(model.predict_distribution(PROBE_X).logpdf(PROBE_Y), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["mdn", "mdn_rounded", "mdn_coupled", "fixed_kernel"])
def test_network_predicts_plain_mixtures_before_and_after_a_refit(name):
    model = load(FORMAT_1_DIRECTORY / f"{name}.mdnreg")
    assert (model.bounds, model.discrete, model.target_transform) == (None, False, None)
    X, y = make_fit_arguments(name, make_table())
    for fitted in model, clone(model).fit(X, y):
        assert type(fitted.predict_distribution(X)) in (Mixture, JointMixture)


@pytest.mark.parametrize(
    ("name", "expected_bounds"), [("gmcm_plain", None), ("kde", None), ("kde_bounded", (0, 24))]
)
def test_margins_infer_no_bounds_or_lattice(name, expected_bounds):
    model = load(FORMAT_1_DIRECTORY / f"{name}.mdnreg")
    assert (model.bounds, model.discrete) == (expected_bounds, False)
