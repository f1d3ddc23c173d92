"""The compiled predictives against NumPy, and against the distributions that they return."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from mdnreg._mdn.adaptive.model import UNSPLIT_NODES, Ensemble, FittedNetwork
from mdnreg._mdn.fixed.basis import RadialBasis
from mdnreg._mdn.fixed.grid import KernelAxis, KernelGrid
from mdnreg._mdn.fixed.model import FixedKernelNetwork
from mdnreg._mdn.inputs import InputEncoder
from mdnreg._mdn.predictor import Predictor
from tests.core.mdn.oracles import CASES, N_ROWS, ReferenceNetwork

pytestmark = pytest.mark.usefixtures("each_instruction_set")

# This encoder only clips both columns to +-2.
ENCODER = InputEncoder(
    np.array([[0, 0, 0, 0], [1, 0, 0, 0]]), np.array([[0.0, 1, -2, 2, 0, 1, 0]] * 2)
)
X = np.random.default_rng(3).uniform(-3, 3, (N_ROWS, 2))
CLIPPED_X = X.clip(-2, 2)
# 1 / (1 + extrapolation odds).
IN_RANGE_PROBABILITY = 16 / (16 + ((X - CLIPPED_X) ** 2).sum(axis=1) ** 2)
SPLIT_NODES = np.array([[0.4, -1, 0.5, 0.1], [0.6, 2, -1, 0.2]])


def predict_kernels(model):
    kernels = model.allocate_kernels(N_ROWS, with_model_variances=True)
    model.make_predictive().write_kernels(X, kernels, 0)
    return kernels


def append_background_weights(targets, weights):
    background = targets.background_weights[:, None] * IN_RANGE_PROBABILITY
    background[0] += 1 - IN_RANGE_PROBABILITY
    kernel_mass = 1 - targets.background_weights.sum()
    return np.vstack([weights * IN_RANGE_PROBABILITY * kernel_mass, background])


def make_ensemble(reference):
    """Return two perturbed copies of `reference`, and set its inputs to the encoding of X."""
    rng, size = np.random.default_rng(2), reference.architecture.hidden_sizes[-1] + 1
    reference.inputs = np.vstack([CLIPPED_X.T, np.ones(N_ROWS)])
    networks, shape = [], (len(reference.y), reference.head.n_kernels)
    for split_nodes in SPLIT_NODES, UNSPLIT_NODES:
        network = FittedNetwork(
            architecture=reference.architecture,
            weights=reference.weights + 0.1 * rng.normal(size=len(reference.weights)),
            leverage_root=rng.normal(size=(size, size)) / size,
            centre_variances=rng.uniform(0, 0.1, shape),
            log_scale_variances=rng.uniform(0, 0.3, shape),
            min_variances=rng.uniform(0.1, 0.5, shape),
            max_variances=rng.uniform(1, 2, shape),
            split_nodes=split_nodes,
        )
        networks.append(network)
    return Ensemble(ENCODER, networks, np.array([0.25, 0.75]))


def compute_laplace_kernels(reference, network):
    """Return weights (K, n), means (c, K, n), and total and model covariances (K, n, c, c).

    All are in the head's units.
    """
    head, n_nodes = reference.head, len(network.split_nodes)
    logits, means, _, log_scales, coefficients = (
        values.repeat(n_nodes, axis=-2) for values in reference.compute_parameters(network.weights)
    )
    centre_variances, log_scale_variances, min_variances, max_variances = (
        values.repeat(n_nodes, axis=1)[..., None]
        for values in (
            network.centre_variances,
            network.log_scale_variances,
            network.min_variances,
            network.max_variances,
        )
    )
    last_hidden_layer = reference.compute_activations(network.weights)[-1]
    leverages = ((network.leverage_root @ last_hidden_layer) ** 2).sum(axis=0)
    nodes = np.tile(network.split_nodes, (head.n_kernels, 1))
    node_weights, log_scale_shifts, mean_shifts, variance_reductions = nodes.T[..., None]
    log_scales += log_scale_shifts * np.sqrt(np.minimum(log_scale_variances * leverages, 1))
    model_variances = np.minimum(centre_variances * leverages, max_variances)
    noise_variances = np.clip(np.exp(2 * log_scales), min_variances, max_variances)
    variances = model_variances + noise_variances - variance_reductions * min_variances
    if (is_shared := head.has_shared_scale).any():
        scales = np.array([target.scale for target in head.targets.columns])[is_shared, None, None]
        variances[is_shared] = (variances[is_shared] * scales**2).max(axis=0) / scales**2
    whitening = np.tile(np.eye(len(means)), (*logits.shape, 1, 1))
    is_adaptive = head.is_adaptive.repeat(n_nodes, axis=1)
    for (j, i), coefficient in zip(head.regression_pairs, coefficients, strict=True):
        whitening[..., j, i] = -coefficient * (is_adaptive[j] & is_adaptive[i])[:, None]
    root = np.linalg.inv(whitening)
    return (
        n_nodes * node_weights * softmax(logits, axis=0),
        means + mean_shifts * np.sqrt(min_variances),
        np.einsum("knij,jkn,knlj->knil", root, variances, root),
        np.einsum("knij,jkn,knlj->knil", root, model_variances, root),
    )


def compute_ensemble_variance(ensemble, weights, means):
    """Return the (c, n) variance of the networks' means, or for angles, of their resultants."""
    is_circular = ensemble.networks[0].architecture.head.is_circular[:, None, None]
    network_means = np.array(
        [
            (kernel_weights * np.where(is_circular, np.exp(1j * values), values)).sum(axis=1)
            for kernel_weights, values in zip(weights, means, strict=True)
        ]
    )
    deviations = network_means - np.tensordot(ensemble.network_weights, network_means, 1)
    return np.tensordot(ensemble.network_weights, abs(deviations) ** 2, 1)


@pytest.mark.parametrize("case_name", CASES)
def test_ensemble_kernels_match_laplace_reference(case_name):
    reference = ReferenceNetwork(CASES[case_name])
    ensemble, head, targets = make_ensemble(reference), reference.head, reference.head.targets
    weights, means, covariances, model_covariances = zip(
        *(compute_laplace_kernels(reference, network) for network in ensemble.networks), strict=True
    )
    ensemble_variance = compute_ensemble_variance(ensemble, weights, means)
    weights = np.vstack(list(map(np.multiply, ensemble.network_weights, weights, strict=True)))
    locations = np.array([target.location for target in targets.columns])[:, None, None]
    scales = np.array([target.scale for target in targets.columns])[:, None, None]
    output_factors, n_kernels = scales / head.unit_factors[..., None], len(weights)

    actual = predict_kernels(ensemble)
    # The layers run in single precision.
    assert_close = partial(assert_allclose, rtol=2e-5, atol=2e-5)
    assert_close(actual.weights, append_background_weights(targets, weights))
    assert_close((actual.means[:, :n_kernels] - locations) / output_factors, np.hstack(means))
    roots = actual.correlation_factors
    if roots is None:
        roots = np.eye(len(targets))[..., None, None]
    roots = roots[:, :, :n_kernels] * (actual.scales / output_factors)[:, None, :n_kernels]
    assert_close(np.einsum("ijkn,ljkn->knil", roots, roots), np.vstack(covariances))
    expected = np.einsum("knjj->jkn", np.vstack(model_covariances)) + ensemble_variance[:, None]
    assert_close(actual.model_variances[:, :n_kernels] / output_factors**2, expected)
    extrapolation_fraction = 1 - targets.background_weights[0] / actual.weights[n_kernels]
    spans = scales[:, 0] * np.array([[target.span] for target in targets.columns])
    expected = extrapolation_fraction * np.minimum(actual.scales[:, n_kernels], spans) ** 2
    assert_allclose(actual.model_variances[:, n_kernels], expected, atol=1e-9)


def make_fixed_kernel_network(reference, rank=2):
    rng, targets = np.random.default_rng(4), reference.head.targets
    axes = tuple(KernelAxis.from_target(target, 9, False) for target in targets.columns)
    grid = KernelGrid(targets, axes)
    basis = RadialBasis(rng.normal(size=(2, 2)), rng.normal(size=(11, 2)), 1.3)
    weights = rng.normal(size=(len(grid), rank)) @ rng.normal(size=(rank, 12))
    return FixedKernelNetwork(ENCODER, basis, grid, weights, rng.normal(size=len(grid)))


@pytest.mark.parametrize("rank", [2, 12])
def test_grid_mixing_coefficients_match_reference(rank):
    model = make_fixed_kernel_network(ReferenceNetwork(CASES["linear"]), rank)
    differences = CLIPPED_X @ model.basis.metric.T - model.basis.centers[:, None]
    activations = np.exp(-(differences**2).sum(axis=2) / (2 * 1.3**2))
    logits = model.weights @ np.vstack([activations, np.ones(N_ROWS)])
    expected = append_background_weights(model.targets, softmax(logits, axis=0))
    assert_allclose(predict_kernels(model).weights, expected, rtol=1e-11)


def test_relative_variance_tempers_grid_logits():
    model = make_fixed_kernel_network(ReferenceNetwork(CASES["linear"]))
    inputs = ENCODER.replace_missing_variances(np.array([0.5, 3]))
    is_missing = np.random.default_rng(5).random(X.shape) < 0.3
    kernels = model.allocate_kernels(N_ROWS, with_model_variances=False)
    rows = np.where(is_missing, np.nan, CLIPPED_X)
    replace(model, inputs=inputs).make_predictive().write_kernels(rows, kernels, 0)
    logits = model.weights @ model.basis.compute_activations(np.nan_to_num(rows).T.copy())
    variances = is_missing @ [0.5, 3]
    expected = softmax((logits + np.outer(model.diffuse_logits, variances)) / (1 + variances), 0)
    actual = kernels.weights[: len(model.grid)]
    assert_allclose(actual / actual.sum(axis=0), expected, rtol=1e-11)


@pytest.mark.parametrize("make_model", [make_ensemble, make_fixed_kernel_network])
@pytest.mark.parametrize("case_name", CASES)
def test_log_density_matches_distribution_logpdf(case_name, make_model):
    reference = ReferenceNetwork(CASES[case_name])
    predictor, targets = Predictor(make_model(reference)), reference.head.targets.columns
    y = reference.y.T * [target.scale for target in targets]
    y += [target.location for target in targets]
    y[:3] *= [[-50], [1e4], [1e100]]
    actual = predictor.compute_log_density(X, y, None, 1)
    expected = predictor.predict_distribution(X, 1).logpdf(y if len(targets) > 1 else y[:, 0])
    assert_allclose(actual, expected, rtol=1e-11, atol=1e-11)
    row_by_row = [predictor.compute_log_density(X[[i]], y[[i]], None, 1)[0] for i in range(N_ROWS)]
    assert_array_equal(row_by_row, actual)
