"""`gamma_` and `log_evidence_`, against a dense Fisher matrix from finite differences."""

import numpy as np
import pandas as pd
import pytest

from mdnreg import MDN
from mdnreg._mdn.adaptive.network_trainer import NetworkTrainer
from mdnreg._optimize.prior import BIAS_GROUP
from mdnreg.datasets import make_inverse_sine
from tests.core.mdn.oracles import ReferenceNetwork, make_interpolation_matrix


class TrainedNetwork(ReferenceNetwork):
    """The reference equations, with the weights, tables and data of a `NetworkTrainer`."""

    def __init__(self, trainer, batch):
        self.architecture, self.weights = trainer.architecture, trainer.weights
        self.head, self.precisions = self.architecture.head, trainer._prior.precisions
        batch = batch.select_rows(slice(None), np.float64)
        self.inputs, self.y = batch.inputs, batch.observations[: len(self.head.targets)]
        self.log_background, self.sample_weight = batch.observations[-2:]
        self.added_variance = self.head.min_added_variance
        # Both are in units of the tables' prior standard deviations.
        self.design = np.empty((len(batch), 0))
        self.vectors = np.empty((0, self.architecture.hidden_sizes[0]))
        if trainer._embeddings and (tables := trainer._embeddings.make_tables(1)):
            deviations = np.sqrt(trainer._embeddings._get_used_tables().variances)
            self.design = make_interpolation_matrix(tables.lookups, batch.coordinates) * deviations
            self.vectors = tables.vectors[:, : self.vectors.shape[1]] / deviations[:, None]
        self.first_layer_offsets = (self.design @ self.vectors).T

    def compute_evidence(self):
        """Return gamma without the output biases, and Laplace's log evidence."""
        roots = self.compute_finite_differences(self.compute_channels)
        roots *= np.sqrt(self.compute_channel_information() * self.sample_weight)
        # An entry of a table acts like its unit's bias, times the interpolation weight.
        biases = self.architecture.split_by_layer(np.arange(len(roots)))[0][:, -1]
        table_roots = np.einsum("nr,ucn->rucn", self.design, roots[biases])
        roots = roots.reshape(len(roots), -1) / np.sqrt(self.precisions)[:, None]
        roots = np.vstack([roots, table_roots.reshape(-1, roots.shape[1])])
        hessian = np.eye(len(roots)) + roots @ roots.T
        gammas = 1 - np.linalg.inv(hessian).diagonal()
        is_output_bias = self.architecture._group_indices == BIAS_GROUP
        gamma = gammas.sum() - gammas[np.flatnonzero(is_output_bias)].sum()
        loss = self.compute_loss(self.weights)
        loss -= self.sample_weight.sum() * self.head.log_kernel_mass
        penalty = self.precisions @ self.weights**2 + np.sum(self.vectors**2)
        log_jacobian = -self.sample_weight.sum() * np.log(self.head.targets.columns[0].scale)
        return gamma, log_jacobian - loss - (penalty + np.linalg.slogdet(hessian)[1]) / 2


def make_problem(name, n_rows, seed=0):
    if name == "inverse sine":
        return make_inverse_sine(n_rows, rng=seed)
    rng = np.random.default_rng(seed)
    X, noise = rng.normal(size=(n_rows, 5)), rng.normal(0, 0.3, n_rows)
    if name == "linear":
        return X, X.sum(axis=1) + noise
    if name == "interaction":
        return X, X[:, 0] * X[:, 1] + np.sin(X[:, 2]) + noise
    if name == "knots":
        x = rng.random(n_rows)
        return x[:, None], np.sin(10 * np.pi * x) + noise
    n_levels = int(name.removesuffix(" levels"))
    levels = rng.integers(n_levels, size=n_rows)
    frame = pd.DataFrame({"x": X[:, 0], "shop": pd.Categorical(levels)})
    return frame, X[:, 0] + rng.normal(size=n_levels)[levels] + noise


def fit_with_reference(monkeypatch, X, y, **options):
    """Return a fitted model, and the `TrainedNetwork` whose evidence it reports."""
    compute_evidence, references = NetworkTrainer.compute_evidence, []

    def record_network(trainer, batch):
        references.append(TrainedNetwork(trainer, batch))
        return compute_evidence(trainer, batch)

    monkeypatch.setattr(NetworkTrainer, "compute_evidence", record_network)
    return MDN(target_transform=None, **options).fit(X, y), references[0]


@pytest.mark.parametrize(
    ("name", "n_rows", "n_kernels", "n_hidden", "has_tables"),
    [
        ("linear", 200, 1, 8, False),
        ("inverse sine", 200, 3, 8, False),
        ("interaction", 300, 2, (8, 6), False),
        ("knots", 1100, 1, 6, True),
        ("30 levels", 600, 2, 12, True),
        ("200 levels", 1500, 1, 5, True),
    ],
)
def test_evidence_matches_dense_fisher_matrix(
    monkeypatch, name, n_rows, n_kernels, n_hidden, has_tables
):
    options = {"n_kernels": n_kernels, "n_hidden": n_hidden, "n_networks": 1, "random_state": 0}
    model, reference = fit_with_reference(monkeypatch, *make_problem(name, n_rows), **options)
    assert reference.vectors.size or not has_tables
    gamma, log_evidence = reference.compute_evidence()
    assert model.gamma_ == pytest.approx(gamma, rel=0.25)
    # The loss is a mean over minibatches, and the log determinant's error grows with gamma.
    assert model.log_evidence_ == pytest.approx(log_evidence, abs=2 + 0.3 * gamma)


@pytest.mark.parametrize("n_rows", [200, 1000, 10_000])
def test_gamma_of_a_linear_problem_is_its_number_of_slopes(n_rows):
    model = MDN(random_state=0).fit(*make_problem("linear", n_rows))
    assert model.gamma_ == pytest.approx(5, rel=0.25)


def test_gamma_counts_the_slopes_of_a_removed_trend():
    X, noisy = make_problem("linear", 200)
    model = MDN(random_state=0).fit(X, X.sum(axis=1) + 1e-5 * (noisy - X.sum(axis=1)))
    assert model.gamma_ == pytest.approx(5, rel=0.25)
