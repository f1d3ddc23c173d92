"""The Laplace posterior of a network's weights, from Kronecker factors of its Fisher matrix."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdnreg._core import mdn as core
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import Architecture
from mdnreg._mdn.adaptive.embedding_trainer import EmbeddingState
from mdnreg._mdn.adaptive.encoded_batch import EncodedBatch
from mdnreg._optimize.prior import Prior
from mdnreg._utils.types import Array

# These prevent 0 / 0 for a kernel with no responsibility, and for a zero eigenvalue.
MASS_EPSILON = 1e-9
EIGENVALUE_EPSILON = 1e-12


class LayerFactors(NamedTuple):
    """The factors of one layer's Fisher block, in the format of `src/_core/mdn/kronecker.pxd`."""

    # G, over the layer's units.
    left: Array
    # Psi, over the layer's inputs.
    right: Array


class KroneckerCurvature:
    """A block-diagonal Fisher matrix, with one Kronecker product G (x) Psi for each layer.

    It is valid only for the `prior` that it was constructed with.
    """

    def __init__(
        self,
        architecture: Architecture,
        weights: Array,
        prior: Prior,
        batch: EncodedBatch,
        added_variance: Array,
        weight_sum: float,
        rng: np.random.Generator,
        max_rows: int = defaults.MAX_FISHER_ROWS,
        embeddings: EmbeddingState | None = None,
        table_gamma: float = 0.0,
    ) -> None:
        """`table_gamma` is that of the interpolated tables, which have no Kronecker factors."""
        self._head, self._output_layer = architecture.head, len(architecture.hidden_sizes)
        self.factors = [
            LayerFactors(_allocate_factor(n_units), _allocate_factor(n_inputs))
            for n_units, n_inputs in architecture.block_shapes
        ]
        n_rows, n_channels = min(len(batch), max_rows), self._head.n_channels
        start = _choose_sample_start(batch.sample_weight, n_rows, rng)
        information = np.zeros(n_channels)
        core.accumulate_fisher_factors(
            architecture.layout,
            weights.astype(np.float32),
            batch.inputs,
            batch.observations,
            added_variance,
            embeddings,
            start=start,
            signs=draw_signs(n_channels, n_rows, rng),
            weight_fraction=float(batch.sample_weight[start : start + n_rows].sum()) / weight_sum,
            factors=self.factors,
            information=information,
        )
        # The (c, K) Fisher information of each kernel's centre and log scale.
        by_block = information[self._head.n_kernels :].reshape(2, *added_variance.shape)
        self.centre_information, self.scale_information = by_block
        self._weight_gammas = np.empty(len(weights))
        n_observations = weight_sum * len(self._head.targets)
        # prior_inflation is the kappa of `src/_core/mdn/kfac_evidence.pxi`.
        self.prior_inflation, self.gamma, self._log_determinant = core.compute_evidence_terms(
            self.factors, prior.precisions, n_observations, self._weight_gammas, self._output_layer
        )
        blocks = architecture.split_by_block(self._weight_gammas)
        self._skip_gamma = float(blocks[-1].sum()) if architecture.has_skip else 0.0
        self._table_gamma = table_gamma
        self._n_observations = n_observations

    def compute_gammas(self, prior: Prior) -> Array:
        return prior.sum_by_group(self._weight_gammas)

    def compute_log_occam_factor(self, prior: Prior) -> float:
        return -self._log_determinant / 2

    @property
    def kernel_masses(self) -> Array:
        """The (c, K) sums of responsibilities. Each row gives a log scale an information of 2."""
        return self.scale_information / 2

    @cached_property
    def _centre_gammas(self) -> Array:
        """The (c, K) degrees of freedom that each centre removes from its residuals."""
        masses, uniform = self.kernel_masses, defaults.UNIFORM_GAMMA_FRACTION
        kernel_fractions = masses / np.maximum(masses.sum(axis=1, keepdims=True), MASS_EPSILON)
        kernel_fractions = (1 - uniform) * kernel_fractions + uniform / masses.shape[1]
        # 1 - 1 / kappa equals gamma / n.
        saturation = (1 - 1 / self.prior_inflation) ** defaults.CENTRE_GAMMA_EXPONENT
        min_fraction = defaults.CENTRE_GAMMA_FRACTION
        centre_fraction = min_fraction + (1 - min_fraction) * saturation
        gamma = (
            centre_fraction * (self.gamma - self._skip_gamma)
            + self._skip_gamma
            + defaults.TABLE_CENTRE_FRACTION * self._table_gamma
        )
        return gamma / len(masses) * kernel_fractions + MASS_EPSILON

    @cached_property
    def centre_variances(self) -> Array:
        """The (c, K) posterior variance of each centre at a typical training row.

        Added to each squared residual, it gives MacKay's noise estimate, with N - gamma for N.
        """
        precisions = self.centre_information / self._centre_gammas
        return self._head.is_adaptive / (precisions + defaults.CENTRE_PRIOR_PRECISION)

    @property
    def log_scale_variances(self) -> Array:
        """The (c, K) posterior variance of each log scale at a typical training row."""
        precisions = self.scale_information / self._centre_gammas
        return 2 * self._head.is_adaptive / (precisions + defaults.LOG_SCALE_PRIOR_PRECISION)

    @property
    def skip_variance(self) -> float:
        """The posterior variance of the skip connection at a new row, over the noise variance.

        The networks agree on that connection, so their disagreement does not contain it.
        """
        kappa = self.prior_inflation
        counted = defaults.LEVERAGE_FACTOR * kappa**defaults.LEVERAGE_EXPONENT
        return max(kappa - counted, 0) * self._skip_gamma / self._n_observations

    @property
    def leverage_root(self) -> Array:
        """R such that |R h|**2 is the posterior variance at a new row, relative to a training row.

        h is the last hidden layer, whose uncertainty approximates that of the whole network.
        """
        output_factors, kappa = self.factors[self._output_layer], self.prior_inflation
        deviations, eigenvalues, eigenvectors = _unpack_factor(output_factors.right)
        products = np.outer(output_factors.left[1], eigenvalues)
        gammas = (products / (products + kappa)).sum(axis=0)
        epsilon = EIGENVALUE_EPSILON
        variances = (gammas + epsilon) / (eigenvalues + epsilon) / (gammas.sum() + epsilon)
        scales = np.sqrt(defaults.LEVERAGE_FACTOR * kappa**defaults.LEVERAGE_EXPONENT * variances)
        return scales[:, None] * eigenvectors * deviations


def draw_signs(n_channels: int, n_rows: int, rng: np.random.Generator) -> NDArray[np.int8]:
    """Return random bytes, which are negative with probability 1/2."""
    random_bits = rng.integers(2**64, size=n_channels * n_rows // 8 + 1, dtype=np.uint64)
    return random_bits.view(np.int8)[: n_channels * n_rows].reshape(n_channels, n_rows)


def _choose_sample_start(sample_weight: Array, n_rows: int, rng: np.random.Generator) -> int:
    """Return the start of a random range of `n_rows` rows whose weight is not negligible.

    The rows are shuffled, so any contiguous range is a random sample.
    """
    max_start = len(sample_weight) - n_rows
    start = int(rng.integers(max_start + 1))
    min_mean_weight = defaults.MIN_FISHER_WEIGHT_RATIO * sample_weight.mean()
    if sample_weight[start : start + n_rows].mean() < min_mean_weight:
        return min(int(sample_weight.argmax()), max_start)
    return start


def _allocate_factor(size: int) -> Array:
    is_diagonal = size > defaults.MAX_DENSE_FACTOR_SIZE
    return np.zeros((2 if is_diagonal else 2 + size, size))


def _unpack_factor(factor: Array) -> tuple[Array, Array, Array]:
    """Return the prior standard deviations, the eigenvalues, and the eigenvectors as rows."""
    return factor[0], factor[1], factor[2:] if len(factor) > 2 else np.eye(factor.shape[1])
