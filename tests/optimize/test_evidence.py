"""On Bayesian linear regression the evidence is known in closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from mdnreg._optimize.cholesky import CholeskyCurvature
from mdnreg._optimize.eigenvalues import EigenvalueCurvature
from mdnreg._optimize.evidence import maximize_evidence
from mdnreg._optimize.gamma_estimators import (
    HessianGammaEstimator,
    QuasiNewtonGammaEstimator,
    WeightCountGammaEstimator,
)
from mdnreg._optimize.optimizers import BFGS, LimitedBFGS, Newton, Point, minimize
from mdnreg._optimize.prior import BIAS_GROUP, Prior
from mdnreg._optimize.state import StoppingCriteria, TrainingState

RNG = np.random.default_rng(0)
X = np.c_[RNG.normal(size=(40, 11)) * np.geomspace(0.05, 2, 11), np.ones(40)]
Y = X @ RNG.normal(0, 3, size=12) + RNG.normal(size=40)
GROUPS = np.r_[np.zeros(11, int), BIAS_GROUP]
OPTIMIZERS = {
    "newton": lambda hessian_product: Newton(hessian_product, lambda v: v / 40),
    "bfgs": lambda hessian_product: BFGS(np.full(12, 1 / 40)),
    "limited": lambda hessian_product: LimitedBFGS(lambda v: v / 40),
}


class LinearRegressionObjective:
    weight_sum = 40.0

    def __init__(self, decompose_hessian):
        self.decompose_hessian = decompose_hessian

    def compute_loss_and_gradient(self, weights):
        return -stats.norm.logpdf(Y, X @ weights).sum(), X.T @ (X @ weights - Y)

    def compute_curvature(self, weights, prior):
        return self.decompose_hessian(X.T @ X, prior)


def compute_exact_log_evidence(prior):
    return stats.multivariate_normal.logpdf(Y, cov=np.eye(40) + X / prior.precisions @ X.T)


def run_evidence_procedure(objective, optimizer, gamma_estimator, prior):
    state = TrainingState(
        Point.from_weights(np.zeros(12), objective.compute_loss_and_gradient), prior
    )
    maximize_evidence(
        state, objective, optimizer, gamma_estimator, StoppingCriteria(5, 2000, 1e-12), lambda: None
    )
    assert state.converged
    return state


@pytest.mark.parametrize("decompose_hessian", [EigenvalueCurvature, CholeskyCurvature])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_procedure_finds_the_alpha_that_maximizes_the_evidence(name, decompose_hessian):
    objective, optimizer = (
        LinearRegressionObjective(decompose_hessian),
        OPTIMIZERS[name](lambda w, v: X.T @ X @ v),
    )
    gamma_estimator = HessianGammaEstimator(objective, optimizer)
    state = run_evidence_procedure(
        objective, optimizer, gamma_estimator, Prior(GROUPS, np.array([50.0]))
    )
    optimum = optimize.minimize_scalar(
        lambda a: -compute_exact_log_evidence(Prior(GROUPS, np.exp([a])))
    )
    assert state.prior.alphas[0] == pytest.approx(np.exp(optimum.x), rel=1e-4)
    assert state.history[-1]["log_evidence"] == pytest.approx(-optimum.fun, abs=1e-8)


def test_each_group_converges_to_its_optimal_alpha():
    groups = np.r_[np.arange(11) % 2, BIAS_GROUP]
    objective, optimizer = LinearRegressionObjective(CholeskyCurvature), OPTIMIZERS["limited"](None)
    state = run_evidence_procedure(
        objective, optimizer, HessianGammaEstimator(objective, optimizer), Prior(groups, np.ones(2))
    )
    optimum = optimize.minimize(
        lambda a: -compute_exact_log_evidence(Prior(groups, np.exp(a))), [0, 0]
    )
    assert_allclose(state.prior.alphas, np.exp(optimum.x), rtol=1e-3)


def test_weight_count_estimator_converges_to_eq_14():
    prior = Prior(GROUPS, np.array([0.1]))
    state = run_evidence_procedure(
        LinearRegressionObjective(None),
        OPTIMIZERS["bfgs"](None),
        WeightCountGammaEstimator(),
        prior,
    )
    assert state.prior.alphas[0] == pytest.approx(
        11 / np.sum(state.point.weights[:11] ** 2), rel=1e-5
    )


def test_quasi_newton_estimator_is_exact_given_the_exact_inverse_hessian():
    prior = Prior(GROUPS, np.array([2.0]))
    hessian = X.T @ X + np.diag(prior.precisions)
    optimizer = BFGS(np.ones(12))
    # Eigenvectors are conjugate directions, after all of which BFGS holds the exact inverse.
    for step in np.linalg.eigh(hessian)[1].T:
        optimizer.record_step(step, hessian @ step)
    gammas = QuasiNewtonGammaEstimator(optimizer).estimate_gammas(None, prior)
    assert_allclose(gammas, EigenvalueCurvature(X.T @ X, prior).compute_gammas(prior))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_converge_from_a_point_of_negative_curvature(name):
    def compute_loss_and_gradient(weights):
        return optimize.rosen(weights), optimize.rosen_der(weights)

    start = Point.from_weights(np.linspace(0.1, 1.4, 12), compute_loss_and_gradient)
    assert np.linalg.eigvalsh(optimize.rosen_hess(start.weights))[0] < 0
    optimizer = OPTIMIZERS[name](optimize.rosen_hess_prod)
    point, _, converged = minimize(
        optimizer, compute_loss_and_gradient, np.zeros(12), start, 3000, 1e-16
    )
    assert converged
    assert_allclose(point.weights, 1, atol=1e-5)
