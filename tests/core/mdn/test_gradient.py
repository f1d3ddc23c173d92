"""The training routines of the adaptive network, against NumPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg._mdn.adaptive.curvature import LayerFactors
from mdnreg._mdn.adaptive.defaults import MAX_ABS_ENCODED_TARGET
from tests.core.mdn.oracles import CASES, N_ROWS, ReferenceNetwork


@pytest.fixture(scope="module", params=CASES)
def network(request):
    network = ReferenceNetwork(CASES[request.param])
    network.gradient = network.compute_finite_differences(network.compute_loss)
    return network


def make_zero_factors(network, is_diagonal):
    return [
        LayerFactors(*(np.zeros((2 if is_diagonal else 2 + size, size)) for size in shape))
        for shape in network.architecture.block_shapes
    ]


def make_unit_factors(network, bases=None):
    """Return factors with unit prior deviations: diagonal, or with eigenvectors `bases`."""
    factors = make_zero_factors(network, is_diagonal=bases is None)
    for layer, layer_factors in enumerate(factors):
        for side, factor in enumerate(layer_factors):
            factor[0] = 1
            if bases is not None:
                factor[2:] = bases[layer][side].T
    return factors


def to_float32(*arrays):
    return [array.astype(np.float32) for array in arrays]


def run_sign_step(core, network, observations):
    """Return the float32 loss and the signs of its gradient, from an Adam step with betas of 0."""
    weights, inputs, observations = to_float32(network.weights, network.inputs, observations)
    loss = core("mdn_descent").run_adam_steps(
        network.layout,
        weights,
        inputs,
        observations,
        network.added_variance,
        weight_decay=np.zeros_like(weights),
        factors=make_unit_factors(network),
        input_step_gain=1,
        batch_starts=np.array([0]),
        batch_size=N_ROWS,
        learning_rate=1,
        rate_factors=np.ones(1),
        beta1=0,
        beta2=0,
        mean_weights=np.zeros_like(weights),
    )
    return loss, network.weights - weights


def compute_core_gradient(core, network, weights, rows=slice(None)):
    gradient = np.empty(len(weights))
    inputs, observations = network.inputs[:, rows].copy(), network.observations[:, rows].copy()
    loss = core("mdn").compute_loss_and_gradient(
        network.layout, weights, inputs, observations, network.added_variance, gradient
    )
    return loss, gradient


def test_loss_and_gradient_match_reference(core, network):
    loss, gradient = compute_core_gradient(core, network, network.weights)
    assert loss == pytest.approx(network.compute_loss(network.weights), rel=1e-12)
    assert_allclose(gradient, network.gradient, atol=1e-7 * abs(network.gradient).max())


@pytest.mark.parametrize("log_scale", [-4, -1, 0, 3])
def test_single_precision_is_accurate_at_any_concentration(core, log_scale):
    network = ReferenceNetwork(CASES["circular"])
    biases = network.architecture.split_by_layer(network.weights)[-1][:, -1]
    biases[network.head.scale_starts] += log_scale * np.sqrt(network.head.n_kernels)
    network.added_variance = np.zeros_like(network.added_variance)
    loss, step = run_sign_step(core, network, network.observations)
    assert loss == pytest.approx(network.compute_loss(network.weights), abs=1e-5 * N_ROWS)
    gradient = network.compute_finite_differences(network.compute_loss)
    is_significant = abs(gradient) > 1e-3 * abs(gradient).max()
    assert_allclose(step[is_significant], np.sign(gradient[is_significant]), atol=1e-5)


def test_outlier_has_background_loss_and_zero_gradient(core, network):
    if network.head.is_circular[0]:
        pytest.skip("a circular target has no outliers")
    with_outlier, without_outlier = network.observations.copy(), network.observations.copy()
    with_outlier[:-2, 0], without_outlier[-1, 0] = MAX_ABS_ENCODED_TARGET, 0
    loss, step = run_sign_step(core, network, with_outlier)
    inlier_loss, expected_step = run_sign_step(core, network, without_outlier)
    outlier_loss = -network.sample_weight[0] * network.log_background[0]
    assert loss == pytest.approx(inlier_loss + outlier_loss)
    assert_allclose(step, expected_step, atol=1e-12)


@pytest.mark.parametrize("is_diagonal", [False, True])
def test_fisher_factors_match_dense_fisher_matrix(core, network, is_diagonal):
    """A bias adds to its unit's pre-activation, so G is the biases' block of the Fisher matrix."""
    head, weights = network.head, network.weights
    start, weight_fraction, n_passes = 5, 0.25, 32
    # Over the rows of a Hadamard matrix, the channels' cross terms cancel exactly.
    hadamard = np.array(
        [[(-1) ** (i & j).bit_count() for j in range(head.n_channels)] for i in range(n_passes)]
    )
    factors = make_zero_factors(network, is_diagonal)
    information = np.zeros((n_passes, head.n_channels))
    for signs, pass_information in zip(hadamard.astype(np.int8), information, strict=True):
        core("mdn").accumulate_fisher_factors(
            network.layout,
            *to_float32(weights, network.inputs, network.observations),
            network.added_variance,
            start=start,
            signs=signs[:, None].repeat(N_ROWS - start, axis=1),
            weight_fraction=weight_fraction,
            factors=factors,
            information=pass_information,
        )

    sample_weight = network.sample_weight * (np.arange(N_ROWS) >= start)
    row_information = network.compute_channel_information() * sample_weight / weight_fraction
    assert_allclose(information.mean(axis=0), row_information.sum(axis=1), rtol=1e-4)

    layer_indices = network.architecture.split_by_layer(np.arange(len(weights)))
    bias_indices = [indices[:, -1] for indices in layer_indices]
    block_inputs = network.compute_activations(weights)
    if network.architecture.has_skip:
        bias_indices.append(bias_indices[-1][head.mean_starts])
        block_inputs.append(network.inputs[:-1])
    for (left, right), indices, inputs in zip(factors, bias_indices, block_inputs, strict=True):
        jacobian = network.compute_finite_differences(network.compute_channels, indices)
        for actual, dense in [
            (left, np.einsum("icn,cn,jcn->ij", jacobian, row_information, jacobian)),
            (right, (inputs * sample_weight) @ inputs.T / sample_weight.sum()),
        ]:
            assert_allclose(
                (actual[1] if is_diagonal else np.tril(actual[2:])) / n_passes,
                np.diag(dense) if is_diagonal else np.tril(dense),
                atol=1e-4 * abs(dense).max(),
            )


@pytest.mark.parametrize("is_rotated", [False, True])
def test_steps_match_adam_in_the_eigenbasis(core, network, is_rotated):
    rng, architecture = np.random.default_rng(1), network.architecture
    beta1, beta2, batch_size, input_step_gain = 0.8, 0.9, 200, 2
    bases = [
        [np.linalg.qr(rng.normal(size=(n, n)))[0] if is_rotated else np.eye(n) for n in shape]
        for shape in architecture.block_shapes
    ]
    weight_decay = rng.uniform(1, 5, len(network.weights))
    factors = make_unit_factors(network, bases if is_rotated else None)
    step_gains, input_deviations = np.ones(len(network.weights)), {0: [0.1, 0.3, 2]}
    if architecture.has_skip:
        input_deviations[-1] = [3, 0.2]
    for block, deviations in input_deviations.items():
        factors[block].right[0] = deviations
        input_gains = np.minimum(input_step_gain * np.array(deviations), 1)
        bases[block][1] = bases[block][1] * (deviations / input_gains)[:, None]
        bases[block][1] /= np.linalg.norm(bases[block][1], axis=0)
        architecture.split_by_block(step_gains)[block][:] = input_gains

    batch_starts, learning_rates = np.array([0, 11, 5]), np.array([1e-3, 2e-3, 1e-3])
    expected_weights, expected_loss, first_moment, second_moment = network.weights.copy(), 0, 0, 0
    iterates = []
    for step, (start, rate) in enumerate(zip(batch_starts, learning_rates, strict=True), 1):
        rows = slice(start, start + batch_size)
        loss, gradient = compute_core_gradient(core, network, expected_weights, rows)
        expected_loss += loss
        gradient = step_gains * (gradient + weight_decay * expected_weights)
        layers = zip(bases, architecture.split_by_block(gradient), strict=True)
        rotated = np.concatenate([left.T @ g @ right for (left, right), g in layers], axis=None)
        first_moment = beta1 * first_moment + (1 - beta1) * rotated
        second_moment = beta2 * second_moment + (1 - beta2) * rotated**2
        update = first_moment / (1 - beta1**step) / np.sqrt(second_moment / (1 - beta2**step))
        layers = zip(bases, architecture.split_by_block(rate * update), strict=True)
        update = np.concatenate([left @ v @ right.T for (left, right), v in layers], axis=None)
        expected_weights -= step_gains * update
        iterates.append(expected_weights.copy())

    weights, mean_weights = to_float32(network.weights, 0 * network.weights)
    loss = core("mdn_descent").run_adam_steps(
        network.layout,
        weights,
        *to_float32(network.inputs, network.observations),
        network.added_variance,
        weight_decay=weight_decay.astype(np.float32),
        factors=factors,
        input_step_gain=input_step_gain,
        batch_starts=batch_starts,
        batch_size=batch_size,
        learning_rate=0.01,
        rate_factors=learning_rates / 0.01,
        beta1=beta1,
        beta2=beta2,
        mean_weights=mean_weights,
    )
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_allclose(weights, expected_weights, atol=1e-5)
    assert_allclose(mean_weights, np.mean(iterates[1:], axis=0), atol=1e-5)
