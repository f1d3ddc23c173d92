import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg._data import dataset as dataset_module
from mdnreg._data.dataset import Batch
from mdnreg._mdn.fixed.objective import FixedKernelObjective, SearchObjective
from mdnreg._mdn.fixed.search_space import Hyperparameters, SearchSpace
from mdnreg._utils.parallel import Workers
from mdnreg.datasets import make_inverse_sine
from tests import fixed_kernel_oracles as oracles
from tests.mdn.contexts import make_plain_context


def make_objective(n_rows=200, n_kernels=8, n_centers=3, smoothness=1.5, cls=FixedKernelObjective):
    X, y = make_inverse_sine(n_rows, rng=0)
    rng = np.random.default_rng(0)
    batch = Batch(X, y[:, None], rng.uniform(0.5, 1.5, n_rows))
    context = make_plain_context(batch, [None], rng)
    space = SearchSpace(context, Hyperparameters((n_kernels,), n_centers, 0.6, False, smoothness))
    objective = cls(space.build_design(space.list_initial_settings()[0]), batch, Workers())
    return objective, rng.normal(size=objective.design.n_weights)


@pytest.mark.parametrize("smoothness", [0, 1.5])
def test_derivatives_in_the_trained_weights_match_finite_differences(smoothness):
    objective, weights = make_objective(smoothness=smoothness)
    numerical_gradient = oracles.differentiate_numerically(
        lambda w: objective.compute_loss_and_gradient(w)[0], weights
    )
    numerical_hessian = oracles.differentiate_numerically(
        lambda w: objective.compute_loss_and_gradient(w)[1], weights
    )
    assert_allclose(objective.compute_loss_and_gradient(weights)[1], numerical_gradient, atol=1e-7)
    assert_allclose(
        objective.compute_hessian_product(weights, weights), numerical_hessian @ weights, atol=1e-6
    )
    assert_allclose(objective.compute_hessian(weights), numerical_hessian, atol=1e-4)


@pytest.mark.parametrize("sizes", [(8, 3, 0), (8, 3, 1.5), (40, 20, 20)])
def test_search_objective_matches_double_precision(sizes):
    """The last sizes have fewer outputs than basis functions, which reorders the products."""
    exact, weights = make_objective(300, *sizes)
    objective, _ = make_objective(300, *sizes, SearchObjective)
    expected_loss, expected_gradient = exact.compute_loss_and_gradient(weights)
    loss, gradient = objective.compute_loss_and_gradient(weights)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_allclose(gradient, expected_gradient, atol=1e-3)
    assert_allclose(objective.base_rates, exact.base_rates, rtol=1e-5)
    expected_product = exact.compute_hessian_product(weights, weights)
    assert_allclose(objective.compute_hessian(weights) @ weights, expected_product, atol=1e-2)


def test_single_precision_leaves_gamma_accurate_to_four_digits():
    objective, weights = make_objective(2000, 20, 12)
    prior = objective.design.make_prior(1e-4)
    weights = objective.initialize_weights(prior)
    exact_hessian = np.array(
        [
            objective.compute_hessian_product(weights, unit_vector)
            for unit_vector in np.eye(len(weights))
        ]
    )
    curvature = objective.compute_curvature(weights, prior)
    assert_allclose(
        curvature.compute_gammas(prior),
        type(curvature)(exact_hessian, prior).compute_gammas(prior),
        rtol=1e-4,
    )


def test_initial_weights_have_a_lower_loss_than_zero_weights():
    objective, weights = make_objective(500, 20, 8)
    initial_weights = objective.initialize_weights(objective.design.make_prior(0.1))
    assert (
        objective.compute_loss_and_gradient(initial_weights)[0]
        < objective.compute_loss_and_gradient(0 * weights)[0] - 0.4 * objective.weight_sum
    )


def test_kernels_are_uniform_with_the_optimal_variance():
    (axis,) = make_objective()[0].design.grid.axes
    spacing = axis.target.span / 7
    assert_allclose(np.diff(axis.means), spacing)
    assert_allclose(axis.scales**2, spacing**2 * (3 + np.sqrt(6)) / 12)


def test_blocks_that_are_not_cached_give_the_same_sums(monkeypatch):
    objective, weights = make_objective(8000, 100)
    monkeypatch.setattr(dataset_module, "CACHE_BYTES", 0)
    assert (
        make_objective(8000, 100)[0].compute_loss_and_gradient(weights)[0]
        == objective.compute_loss_and_gradient(weights)[0]
    )
