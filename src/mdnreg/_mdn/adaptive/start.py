"""The initial state of each network, from a linear regression and from tests of each input."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import Architecture
from mdnreg._mdn.adaptive.config import NetworkConfig
from mdnreg._mdn.adaptive.encoded_batch import EncodedBatch
from mdnreg._mdn.adaptive.head import Head
from mdnreg._mdn.adaptive.linear import LinearRegression
from mdnreg._mdn.adaptive.result import EvidenceCorrection
from mdnreg._mdn.screening.irrelevance import compute_irrelevance_scores
from mdnreg._optimize.prior import Prior
from mdnreg._utils.types import Array, Float32Array


class StartingTables(NamedTuple):
    """A vector for each row of the candidates, and each table's prior variance, or 0 if unused."""

    vectors: Float32Array
    variances: Array


@dataclass(frozen=True)
class NetworkStart:
    """The last two fields are those of a network that has been trained before."""

    architecture: Architecture
    weights: Array
    prior: Prior
    centre_variances: Array | float = 0.0
    tables: StartingTables | None = None


@dataclass(frozen=True)
class SingleRoundSchedule:
    """The `LearningRateSchedule` of networks that are near their optimum: one linear decay."""

    rate_factor: float
    n_steps: int
    converged: bool = True

    def record_round(self, *statistics: float) -> None:
        """Nothing depends on the evidence."""

    def __iter__(self) -> Iterator[Array]:
        yield np.linspace(self.rate_factor, 0, self.n_steps, endpoint=False)


@dataclass(frozen=True)
class EnsembleStart:
    """Trained networks, of which every second one reads the inputs through `whitening`."""

    networks: list[NetworkStart]
    whitening: Array | None
    # If given, training is one round, in which the learning rate decays from this factor.
    rate_factor: float | None
    # If given, it replaces a new sketch of the joint curvature.
    correction: EvidenceCorrection | None


@dataclass(frozen=True)
class Initializer:
    """A linear regression, in which circular targets are constant, and tests of each input."""

    regression: LinearRegression
    weight_sum: float
    # The arguments of `compute_irrelevance_scores`, which a warm start does not need.
    screening_arrays: tuple[Array, ...]

    @cached_property
    def irrelevance_scores(self) -> Array:
        return compute_irrelevance_scores(*self.screening_arrays)

    @classmethod
    def from_batch(cls, batch: EncodedBatch, head: Head, weight_sum: float) -> Initializer:
        batch = batch.select_rows(slice(None), np.float64)
        inputs, targets = batch.inputs[:-1], batch.observations[: len(head.targets)]
        sample_weight = batch.sample_weight * (weight_sum / batch.sample_weight.sum())
        supports = np.array([target.knots[[0, -1]] for target in head.targets.columns])
        inliers = np.clip(targets, supports[:, :1], supports[:, 1:])
        regression = LinearRegression.fit(
            inputs, inliers * ~head.is_circular[:, None], sample_weight
        )

        rows, bound = slice(defaults.MAX_SCREENING_ROWS), defaults.SCREENING_TARGET_BOUND
        angles = targets[head.is_circular, rows]
        scales = np.sqrt(regression.covariance.diagonal())[:, None]
        bounded_targets, bounded_residuals = [
            np.vstack(
                [values[~head.is_circular].clip(-bound, bound), np.cos(angles), np.sin(angles)]
            )
            for values in (targets[:, rows], regression.residuals[:, rows] / scales)
        ]
        arrays = inputs[:, rows], bounded_targets, bounded_residuals, sample_weight[rows]
        return cls(regression, weight_sum, arrays)

    def start_network(
        self,
        config: NetworkConfig,
        input_transform: Array | None,
        alpha: float | None,
        rng: np.random.Generator,
    ) -> NetworkStart:
        """`alpha` is that of every group, or None if the evidence sets them."""
        architecture, scores = config.architecture, self.irrelevance_scores
        factors = 1 + config.screening_penalty * scores
        if not architecture.has_skip:
            weights = architecture.initialize_weights(rng, config.mean_spread, factors)
            prior = architecture.make_prior(self.weight_sum, alpha, factors)
            return NetworkStart(architecture, weights, prior)

        head, regression = architecture.head, self.regression
        is_irrelevant = scores > defaults.MAX_RELEVANT_SCORE
        architecture = replace(architecture, skip_groups=is_irrelevant.astype(np.intp))
        # A distant cluster makes a linear fit meaningless, and its residuals exceed the scale.
        residual_scales = np.sqrt(regression.covariance.diagonal())
        is_useful = (residual_scales < 1) & ~head.is_circular
        spreads = np.where(is_useful, np.maximum(residual_scales, defaults.MIN_INITIAL_SPREAD), 1)
        weights = architecture.initialize_weights(rng, config.mean_spread, factors, spreads)
        *_, output_layer, skip = architecture.split_by_block(weights)
        gain = np.sqrt(head.n_kernels)
        skip[:] = gain * regression.coefficients * is_useful[:, None]
        if input_transform is not None:
            skip[:] = np.linalg.solve(input_transform[:-1, :-1], skip.T).T
        if is_useful.all():
            output_layer[head.coefficient_starts, -1] = (
                gain * head.compute_conditionals(regression.covariance)[0]
            )
        prior = architecture.make_prior(self.weight_sum, alpha, factors, skip)
        return NetworkStart(architecture, weights, prior)
