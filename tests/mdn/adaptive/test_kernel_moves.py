import io

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mdnreg
from mdnreg import MDN
from mdnreg._mdn.adaptive.kernel_editor import KernelEditor
from mdnreg._mdn.adaptive.residual_split import ResidualShape
from tests.core.mdn.oracles import CASES, ReferenceNetwork


def apply_edits(network, editor):
    """Make the NumPy reference `network` evaluate the edited architecture."""
    network.architecture, network.weights = editor.build_network()
    network.head = network.architecture.head
    network.added_variance = network.added_variance[:, editor.origins]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_split_into_equal_children_keeps_the_density(case):
    network = ReferenceNetwork(case)
    expected = network.compute_log_density(network.weights)
    editor = KernelEditor(network.architecture, network.weights)
    shifts = np.zeros((2, len(network.head.block_starts)))
    shifts[:, 0] = np.log([0.3, 0.7])
    editor.split_kernel(0, shifts)
    apply_edits(network, editor)
    assert network.head.n_adaptive_kernels == case.n_adaptive_kernels + 1
    assert_allclose(network.compute_log_density(network.weights), expected, rtol=1e-10)


@pytest.mark.parametrize("name", ["linear", "spherical", "full", "point mass"])
def test_removal_keeps_the_other_kernels(name):
    network = ReferenceNetwork(CASES[name])
    _, *expected = network.compute_parameters(network.weights)
    editor = KernelEditor(network.architecture, network.weights)
    editor.split_kernel(1, np.zeros((2, len(network.head.block_starts))))
    editor.remove_kernel(0)
    apply_edits(network, editor)
    _, *actual = network.compute_parameters(network.weights)
    for values, original in zip(actual, expected, strict=True):
        assert_allclose(values, original[:, editor.origins], atol=1e-12)


def test_split_recovers_two_gaussians_and_their_gain():
    rng = np.random.default_rng(0)
    residuals = rng.normal(size=(2, 4000))
    weights, is_correlated = np.ones(4000), np.ones((2, 2), bool)
    assert ResidualShape.from_residuals(residuals, weights).fit_split(is_correlated).gain < 0.003
    residuals[1] += np.where(np.arange(4000) < 2000, 3, -3)
    split = ResidualShape.from_residuals(residuals, weights).fit_split(is_correlated)
    assert_allclose(np.sort(split.means[:, 1]), [-3, 3], atol=0.1)
    mixture = np.log(stats.norm.pdf(residuals[1, :, None], [-3, 3]).mean(axis=1))
    expected = np.mean(mixture - stats.norm.logpdf(residuals[1], 0, np.sqrt(10)))
    assert split.gain == pytest.approx(expected, abs=0.005)


def test_splits_follow_a_thin_arc_and_survive_saving():
    rng = np.random.default_rng(0)
    X, angles = rng.normal(size=(2000, 1)), rng.uniform(0, np.pi, 2000)
    radii = rng.normal(1, 0.03, 2000)
    y = X + radii[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    expected = np.mean(stats.norm.logpdf(radii, 1, 0.03) - np.log(np.pi * radii))
    model = MDN(n_networks=2, random_state=0).fit(X[:1000], y[:1000])
    assert model.score(X[1000:], y[1000:]) > expected - 0.25
    fixed = MDN(3, n_networks=2, random_state=0).fit(X[:1000], y[:1000])
    assert fixed.n_kernels_ == (3, 3)
    assert fixed.score(X[1000:], y[1000:]) < expected - 0.4
    assert np.isfinite(model.history_["alpha"]).all()
    assert len(model.alpha_) == len(model.alpha_groups_)
    file = io.BytesIO()
    mdnreg.save(model, file)
    file.seek(0)
    assert mdnreg.load(file).score(X, y) == model.score(X, y)
