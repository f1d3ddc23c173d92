"""The interval likelihood of both networks, against mpmath, SciPy and finite differences."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import log_softmax

from tests.core.mdn.oracles import CASES, N_ROWS, ReferenceNetwork
from tests.core.mdn.test_gradient import compute_core_gradient, run_sign_step

OPEN = 1e6
OFFSET_KINDS = np.array([[0, 0], [-0.3, 0.3], [-0.01, 0.02], [-OPEN, 0], [0, OPEN]])


class IntervalNetwork(ReferenceNetwork):
    """A network whose linear targets are points, cells, and tails on either side."""

    def __init__(self, case, kinds=OFFSET_KINDS):
        super().__init__(case)
        choices = np.random.default_rng(1).integers(len(kinds), size=self.y.shape)
        self.offsets = kinds[choices * ~self.head.is_circular[:, None]].transpose(0, 2, 1)
        rows = self.y, *self.offsets, self.log_background, self.sample_weight
        self.observations = np.ascontiguousarray(np.vstack(rows))

    def compute_log_joint(self, weights):
        logits, means, _, log_scales, coefficients = self.compute_parameters(weights)
        lows, highs = (self.y + self.offsets[:, end] for end in (0, 1))
        widths, centres = highs - lows, means.copy()
        for (j, i), coefficient in zip(self.head.regression_pairs, coefficients, strict=True):
            is_inside = (widths[i] > OPEN / 2) & (lows[i] < means[i]) & (means[i] < highs[i])
            centres[j] += coefficient * (self.y[i] - means[i]) * ~is_inside
        log_joint = log_softmax(logits, axis=0)
        for j, scales in enumerate(np.exp(log_scales)):
            if self.head.is_circular[j]:
                log_joint += stats.vonmises.logpdf(self.y[j], scales**-2, centres[j])
                log_joint += np.log(2 * np.pi)
            else:
                a, b = (lows[j] - centres[j]) / scales, (highs[j] - centres[j]) / scales
                masses = stats.norm.cdf(np.minimum(b, -a)) - stats.norm.cdf(np.minimum(a, -b))
                densities = stats.norm.pdf(a) / scales
                log_joint += np.log(np.where(widths[j], masses, densities))
            log_joint -= self.added_variance[j, :, None] / (scales**2 + widths[j] ** 2 / 12) / 2
        return log_joint


@pytest.fixture(scope="module", params=["linear", "spherical", "full"])
def network(request):
    network = IntervalNetwork(CASES[request.param])
    network.gradient = network.compute_finite_differences(network.compute_loss)
    return network


def test_loss_and_gradient_match_reference(core, network):
    loss, gradient = compute_core_gradient(core, network, network.weights)
    assert loss == pytest.approx(network.compute_loss(network.weights), rel=1e-11)
    assert_allclose(gradient, network.gradient, atol=1e-6 * abs(network.gradient).max())


def test_single_precision_follows_the_same_gradient(core, network):
    loss, signs = run_sign_step(core, network, network.observations)
    assert loss == pytest.approx(network.compute_loss(network.weights), rel=1e-5)
    is_clear = abs(network.gradient) > 1e-3 * abs(network.gradient).max()
    assert (np.sign(signs) == np.sign(network.gradient))[is_clear].all()


@pytest.mark.parametrize("width", [1e-5, 1e-3, 0.03, 0.1, 1.0, 30.0])
def test_single_precision_is_accurate_at_any_width(core, width):
    network = IntervalNetwork(CASES["one kernel"], np.array([[-width / 4, 3 * width / 4]]))
    loss, signs = run_sign_step(core, network, network.observations)
    assert loss == pytest.approx(network.compute_loss(network.weights), abs=1e-5 * N_ROWS)
    gradient = network.compute_finite_differences(network.compute_loss)
    is_clear = abs(gradient) > 1e-2 * abs(gradient).max() + 1e-4
    assert (np.sign(signs) == np.sign(gradient))[is_clear].all()


@pytest.mark.parametrize("low", [-300.0, -40.0, -5.0, -0.5, 0.0, 2.0, 40.0, 1e4])
@pytest.mark.parametrize("width", [1e-20, 1e-5, 0.1, 3.0, 100.0, 1e15])
def test_log_probability_matches_mpmath(core, low, width):
    out = np.empty((1, 1))
    offsets = np.array([[0.0], [width]])
    core("fixed_kernel").gaussian_log_intervals(
        np.array([low]), offsets, np.zeros(1), np.ones(1), out
    )
    with mpmath.workdps(80):
        a, b = mpmath.mpf(low), mpmath.mpf(low) + mpmath.mpf(width)
        a, b = (a, b) if a + b < 0 else (-b, -a)
        expected = float(mpmath.log(mpmath.ncdf(b) - mpmath.ncdf(max(a, -1e6))))
    # The difference of two tails loses the digits of the width.
    assert out[0, 0] == pytest.approx(expected, rel=1e-12, abs=1e-9)
