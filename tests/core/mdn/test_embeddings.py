"""The embeddings' lookups, steps and evidence, against dense interpolation matrices."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar

from mdnreg._mdn.adaptive.embedding_trainer import N_NOISE_OFFSETS, TILE_ROWS, EmbeddingState
from mdnreg._mdn.adaptive.embeddings import EmbeddingTables, allocate_vectors, get_pitch
from mdnreg._mdn.adaptive.model import Ensemble, FittedNetwork
from mdnreg._mdn.inputs import LOW, Encoding, InputDefinition, InputEncoder
from tests.core.mdn.oracles import CASES, N_ROWS, ReferenceNetwork, make_interpolation_matrix
from tests.core.mdn.test_gradient import make_unit_factors, to_float32

# A table of 9 levels, one of 6 knots, and a periodic one of 4 knots.
LOOKUPS = np.array([[0, 0, 9, 9, 1], [1, 9, 6, 5, 0], [1, 15, 4, 4, 0]])
N_LEVELS, N_TABLE_ROWS = 9, 19


class EmbeddedNetwork(ReferenceNetwork):
    """A reference network with random tables, whose vectors are stored in a random basis."""

    def __init__(self, case):
        super().__init__(case)
        rng, self.width = np.random.default_rng(1), case.hidden_sizes[0]
        self.pitch = get_pitch(self.width)
        self.coordinates = rng.random((2, N_ROWS), np.float32)
        self.coordinates[:, :2] = 0, 1
        self.design = make_interpolation_matrix(LOOKUPS, self.coordinates)
        self.basis = np.linalg.qr(rng.normal(size=(self.width, self.width)))[0]
        self.vectors = rng.normal(0, 0.3, (N_TABLE_ROWS, self.width))
        self.first_layer_offsets = self.basis @ (self.design @ self.vectors).T
        self.curvatures = rng.uniform(0.5, 2, self.width)
        self.counts = self.sample_weight @ self.design**2
        self.precisions = np.array([2.0, 3, 5])

    def pad_columns(self, values):
        padded = allocate_vectors(len(values), self.width)
        padded[:, : self.width] = values
        return padded

    def make_state(self):
        return EmbeddingState(
            LOOKUPS,
            self.pad_columns(self.vectors),
            self.coordinates,
            self.pad_columns(self.basis),
            self.pad_columns(self.curvatures[None])[0],
            *to_float32(self.counts, self.precisions, np.empty(0)),
            noise_key=1,
            step_window=0.8,
            min_window=0.3,
            curvature_decay=0.1,
            weight_sum=self.sample_weight.sum(),
        )

    def compute_deltas(self):
        """Return each sample's gradient in its summed vector, by differences in the biases."""
        biases = self.architecture.split_by_layer(np.arange(len(self.weights)))[0][:, -1]
        gradients = self.compute_finite_differences(self.compute_log_density, biases)
        return -(gradients * self.sample_weight).T @ self.basis

    def run_step(self, core, state, start, n_rows, rate):
        """Step the tables of `state` with fixed weights, and return the loss."""
        weights, inputs, observations = to_float32(self.weights, self.inputs, self.observations)
        return core("mdn_descent").run_adam_steps(
            self.layout,
            weights,
            inputs,
            observations,
            self.added_variance,
            state,
            weight_decay=np.zeros_like(weights),
            factors=make_unit_factors(self),
            input_step_gain=1,
            batch_starts=np.array([start]),
            batch_size=n_rows,
            learning_rate=0,
            rate_factors=np.array([rate], float),
            beta1=0,
            beta2=0,
            mean_weights=np.zeros_like(weights),
        )


@pytest.fixture(scope="module", params=["wide", "skip"])
def network(request):
    return EmbeddedNetwork(CASES[request.param])


def test_counts_sum_the_squared_interpolation_weights(core, network):
    counts, weights = np.ones(N_TABLE_ROWS), network.sample_weight.astype(np.float32)
    core("mdn").count_table_rows(LOOKUPS, network.coordinates, weights, 3, N_ROWS - 2, counts)
    assert_allclose(counts - 1, weights[3:-2] @ network.design[3:-2] ** 2, rtol=1e-5)


def test_loss_matches_reference(core, network):
    state = network.make_state()
    loss = network.run_step(core, state, 0, N_ROWS, rate=0)
    assert loss == pytest.approx(network.compute_loss(network.weights), rel=1e-5)
    assert_array_equal(state.vectors, network.make_state().vectors)


def test_noise_has_the_posterior_variance_of_the_levels(core, network, monkeypatch):
    """With every noise value equal to 1, each sample moves by one standard deviation."""
    noise = np.ones(TILE_ROWS * network.pitch + N_NOISE_OFFSETS, np.float32)
    state = replace(network.make_state(), noise=noise, curvature_decay=0)
    loss = network.run_step(core, state, 0, N_ROWS, rate=0)
    precisions = np.outer(network.counts[:N_LEVELS], network.curvatures) + network.precisions[0]
    shifts = network.basis @ (network.design[:, :N_LEVELS] @ precisions**-0.5).T
    monkeypatch.setattr(network, "first_layer_offsets", network.first_layer_offsets + shifts)
    assert loss == pytest.approx(network.compute_loss(network.weights), rel=1e-5)


def test_gradients_and_scatter_match_finite_differences(core, network):
    gradients = allocate_vectors(N_TABLE_ROWS, network.width)
    scatter = np.zeros((network.pitch, network.pitch), np.float32)
    core("mdn").accumulate_embedding_gradients(
        network.layout,
        *to_float32(network.weights, network.inputs, network.observations),
        network.added_variance,
        network.make_state(),
        lookups=LOOKUPS,
        start=5,
        stop=N_ROWS,
        gradients=gradients,
        scatter=scatter,
    )
    deltas, width = network.compute_deltas()[5:], network.width
    expected = network.design[5:].T @ deltas
    assert_allclose(gradients, network.pad_columns(expected), atol=1e-4 * abs(expected).max())
    expected = deltas.T / network.sample_weight[5:] @ deltas
    assert_allclose(scatter[:width, :width], expected, atol=1e-4 * abs(expected).max())


def test_step_follows_the_natural_gradient(core, network):
    state, rate, rows = network.make_state(), 0.5, slice(7, 107)
    network.run_step(core, state, 7, 100, rate)

    deltas, design = network.compute_deltas()[rows], network.design[rows]
    weights, counts = network.sample_weight[rows], network.counts
    mean_squares = (deltas**2).T @ (1 / weights) / weights.sum()
    curvatures = network.curvatures + state.curvature_decay * (mean_squares - network.curvatures)
    alphas = network.precisions.repeat(LOOKUPS[:, 2])[:, None]
    variances = 1 / (np.outer(counts, curvatures) + alphas)
    gradients = design.T @ deltas + alphas * weights.sum() / state.weight_sum * network.vectors
    expected = network.vectors - rate / state.step_window * variances * gradients
    expected[:N_LEVELS] = network.vectors[:N_LEVELS]
    for level, delta, weight in zip(design[:, :N_LEVELS].argmax(1), deltas, weights, strict=True):
        fraction = weight / counts[level]
        gradient = delta + fraction * alphas[level] * expected[level]
        window = state.step_window + state.min_window * fraction
        expected[level] -= rate / window * variances[level] * gradient
    assert_allclose(state.curvatures[: network.width], curvatures, rtol=1e-4)
    assert_allclose(state.vectors, network.pad_columns(expected), atol=1e-5)


@pytest.mark.parametrize("true_variance", [0, 0.05, 30])
def test_prior_variance_maximizes_the_marginal_likelihood(core, true_variance):
    """Each score is normal, with variance h + v h**2 for a curvature h and a prior variance v."""
    rng, lookups = np.random.default_rng(0), np.array([[0, 0, 150, 150, 1], [1, 150, 9, 8, 0]])
    counts = rng.uniform(1, 20, 159)
    curvatures = np.outer(counts, np.geomspace(0.01, 1, 16))
    scores = rng.normal(0, np.sqrt(0.7 * curvatures + true_variance * curvatures**2))
    variances, gains = np.empty((2, 2))
    core("mdn").maximize_embedding_evidence(
        lookups, *to_float32(scores + counts[:, None], curvatures, counts), variances, gains
    )
    for rows, variance, gain in zip(np.s_[:150, 150:], variances, gains, strict=True):
        h = curvatures[rows]
        q = scores[rows] - np.outer(counts[rows], scores[rows].sum(axis=0)) / counts[rows].sum()

        def compute_loss(v, q=q, h=h):
            return np.sum(q**2 / (h + v * h**2) + np.log(h + v * h**2)) / 2

        optimum = minimize_scalar(compute_loss, bounds=(0, 100), options={"xatol": 1e-8})
        assert variance == pytest.approx(optimum.x, rel=0.03, abs=1e-6)
        assert gain == pytest.approx(compute_loss(0) - optimum.fun, rel=1e-3, abs=1e-3)


@pytest.mark.usefixtures("each_instruction_set")
def test_prediction_adds_the_vectors_and_their_variances():
    network = EmbeddedNetwork(CASES["wide"])
    X = np.vstack([network.inputs[:2].clip(-3, 3), network.coordinates]).T
    network.inputs[:2] = X.T[:2]
    inputs, coordinates = (
        InputEncoder.from_definitions([InputDefinition(j, Encoding.LINEAR) for j in pair], bound)
        for pair, bound in (((0, 1), 3), ((2, 3), 1))
    )
    coordinates.settings[:, LOW] = 0
    variances = np.linspace(0, 0.5, N_TABLE_ROWS)
    vectors = network.pad_columns(network.vectors @ network.basis.T)
    fitted = replace(
        FittedNetwork.from_weights(network.architecture, network.weights, None, None),
        embeddings=EmbeddingTables(LOOKUPS, vectors, variances),
        skip_variance=0.25,
        max_variances=np.full((1, 2), 1e6),
    )
    ensemble = Ensemble(inputs, [fitted], np.ones(1), coordinates)
    kernels = ensemble.allocate_kernels(N_ROWS, with_model_variances=False)
    ensemble.make_predictive().write_kernels(X, kernels, 0)

    _, means, _, log_scales, _ = network.compute_parameters(network.weights)
    (target,) = ensemble.targets.columns
    scales = np.exp(log_scales) * np.sqrt(1.25 + network.design**2 @ variances)
    assert_allclose(kernels.means[:, :2], target.location + target.scale * means, atol=1e-5)
    assert_allclose(kernels.scales[:, :2], target.scale * scales, rtol=1e-5)


def test_table_covariances_match_dense_product(core):
    coordinates = np.random.default_rng(0).random((2, N_ROWS), np.float32)
    coordinates[:, :2] = 0, 1
    variances, design = np.array([0.5, 2, 3]), make_interpolation_matrix(LOOKUPS, coordinates)
    covariance = np.ones((N_ROWS, N_ROWS), np.float32)
    core("mdn").add_table_covariances(LOOKUPS, coordinates, variances, covariance)
    expected = 1 + design * variances.repeat(LOOKUPS[:, 2]) @ design.T
    assert_allclose(covariance, expected, rtol=1e-5)
