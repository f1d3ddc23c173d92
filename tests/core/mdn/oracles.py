"""A NumPy reference implementation of the adaptive network, for several kinds of head."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import i0e, i1e, log_softmax, logsumexp

from mdnreg._data.dataset import Batch
from mdnreg._mdn.adaptive.architecture import Architecture
from mdnreg._mdn.adaptive.head import Head
from tests.mdn.contexts import make_plain_context


class Case(NamedTuple):
    periods: list
    covariance: str
    n_adaptive_kernels: int
    hidden_sizes: tuple
    # Whether target 1 has a point mass.
    has_point_mass: bool = False
    has_skip: bool = False


CASES = {
    "one kernel": Case([None], "diag", 1, (3,)),
    "linear": Case([None], "diag", 3, (7, 5)),
    "wide": Case([None], "diag", 2, (37,)),
    "circular": Case([360], "diag", 2, (4,)),
    "spherical": Case([None, 24, None], "spherical", 2, (4,)),
    "full": Case([None, None, 360, None], "full", 2, (4, 3, 4)),
    "point mass": Case([None, None, None], "full", 2, (4,), has_point_mass=True),
    "skip": Case([None, 360, None], "full", 3, (5, 4), has_skip=True),
}
# More than one tile, and not a multiple of any vector width.
N_ROWS = 211


def make_interpolation_matrix(lookups, coordinates):
    """Return each sample's weight on each row of the consecutive tables of `lookups`."""
    blocks = []
    for coordinate, _, size, n_intervals, is_stepwise in lookups:
        positions, rows = coordinates[coordinate].astype(float) * n_intervals, np.eye(size)
        if is_stepwise:
            blocks.append(rows[positions.astype(int).clip(max=size - 1)])
        else:
            columns = [np.interp(positions, range(size), row, period=size) for row in rows]
            blocks.append(np.transpose(columns))
    return np.hstack(blocks)


class ReferenceNetwork:
    """Random weights and data for a `Case`, with the network's equations in NumPy."""

    def __init__(self, case):
        rng, n_targets = np.random.default_rng(0), len(case.periods)
        y = rng.normal(size=(N_ROWS, n_targets)) * np.arange(1, n_targets + 1)
        y *= [period / 9 if period else 1 for period in case.periods]
        if case.has_point_mass:
            y[:60, 1] = 0.5
        self.sample_weight = rng.uniform(0.5, 2, N_ROWS)
        batch = Batch(y, y, self.sample_weight)
        targets = make_plain_context(batch, case.periods).targets
        self.head = head = Head(targets, case.n_adaptive_kernels, case.covariance, N_ROWS)
        assert len(head.point_masses) == case.has_point_mass
        skip_groups = np.arange(2) if case.has_skip else None
        self.architecture = Architecture(np.arange(2), case.hidden_sizes, head, skip_groups)
        self.layout = self.architecture.layout
        self.weights = self.architecture.initialize_weights(rng)
        self.weights += 0.02 * rng.normal(size=len(self.weights))
        self.inputs = np.r_[rng.normal(size=(2, N_ROWS)), np.ones((1, N_ROWS))]
        self.y = targets.standardize(y).values * head.unit_factors
        self.log_background = rng.normal(-4 * n_targets, 1, N_ROWS)
        variance = rng.uniform(0, 0.1)
        self.added_variance = np.where(head.is_adaptive, variance, head.min_added_variance)
        self.observations = np.vstack([self.y, self.log_background, self.sample_weight])
        # What embeddings add to the first layer.
        self.first_layer_offsets = 0

    def compute_activations(self, weights):
        """Return the input of each layer, including its row of ones."""
        activations, offsets = [self.inputs], self.first_layer_offsets
        for matrix in self.architecture.split_by_layer(weights)[:-1]:
            x, offsets = matrix @ activations[-1] + offsets, 0
            activations.append(np.r_[x * (1 + x / np.hypot(1, x)), np.ones_like(x[:1])])
        return activations

    def compute_parameters(self, weights):
        """Return logits (K, n); means, centres, log scales (c, K, n); coefficients (P, K, n)."""
        head, n_kernels, n_targets = self.head, self.head.n_kernels, len(self.y)
        output_layer = self.architecture.split_by_layer(weights)[-1]
        outputs = output_layer @ self.compute_activations(weights)[-1]
        if self.architecture.has_skip:
            skip = self.architecture.split_by_block(weights)[-1]
            outputs[head.mean_starts] += skip @ self.inputs[:-1]
        blocks = np.array([outputs[start : start + n_kernels] for start in head.block_starts[1:]])
        blocks = head.kernel_basis @ blocks + head.block_offsets[1:, None, None]
        fixed, coefficients = head.fixed_parameters[:, :, None], blocks[2 * n_targets :]
        means, log_scales = np.split(np.where(np.isnan(fixed), blocks[: 2 * n_targets], fixed), 2)
        centres = means.copy()
        for (j, i), coefficient in zip(head.regression_pairs, coefficients, strict=True):
            is_adaptive = head.is_adaptive[j] & head.is_adaptive[i]
            centres[j] += is_adaptive[:, None] * coefficient * (self.y[i] - means[i])
        logits = head.kernel_basis[:, 1:] @ outputs[: n_kernels - 1]
        return logits, means, centres, log_scales, coefficients

    def compute_log_joint(self, weights):
        logits, _, centres, log_scales, _ = self.compute_parameters(weights)
        log_joint, scales = log_softmax(logits, axis=0), np.exp(log_scales)
        for j, is_circular in enumerate(self.head.is_circular):
            if is_circular:
                log_joint += stats.vonmises.logpdf(self.y[j], scales[j] ** -2, centres[j])
                log_joint += np.log(2 * np.pi)
            else:
                log_joint += stats.norm.logpdf(self.y[j], centres[j], scales[j])
            log_joint -= self.added_variance[j, :, None] / scales[j] ** 2 / 2
        return log_joint

    def compute_log_density(self, weights):
        log_mixture = logsumexp(self.compute_log_joint(weights), axis=0)
        return np.logaddexp(log_mixture, self.log_background)

    def compute_loss(self, weights):
        return -self.sample_weight @ self.compute_log_density(weights)

    def compute_channels(self, weights):
        """Return the log mixing coefficients, the centres and the log scales, one per row."""
        logits, _, centres, log_scales, _ = self.compute_parameters(weights)
        return np.vstack([log_softmax(logits, axis=0), *centres, *log_scales])

    def compute_channel_information(self):
        """Return the complete-data Fisher information of `compute_channels`, per unit weight."""
        weights, is_circular = self.weights, self.head.is_circular
        logits, _, _, log_scales, _ = self.compute_parameters(weights)
        eta = np.exp(log_softmax(logits, axis=0))
        pi = np.exp(self.compute_log_joint(weights) - self.compute_log_density(weights))
        precision = np.exp(-2 * log_scales)
        precision[is_circular] *= (i1e(precision) / i0e(precision))[is_circular]
        return np.vstack([eta, *(pi * precision), *(2 * pi + 0 * precision)])

    def compute_finite_differences(self, function, indices=slice(None)):
        """Return the central differences of `function` in the weights at `indices`."""
        steps = 1e-6 * np.eye(len(self.weights))[indices]
        return np.array(
            [(function(self.weights + h) - function(self.weights - h)) / 2e-6 for h in steps]
        )
