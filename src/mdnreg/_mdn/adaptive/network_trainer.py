"""The training state of one network during the evidence procedure."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mdnreg._core import mdn_descent as core
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.curvature import KroneckerCurvature
from mdnreg._mdn.adaptive.embedding_trainer import (
    EmbeddingEvidence,
    EmbeddingState,
    EmbeddingTrainer,
)
from mdnreg._mdn.adaptive.encoded_batch import EncodedBatch, FullBatchLikelihood
from mdnreg._mdn.adaptive.joint_curvature import JointCurvature
from mdnreg._mdn.adaptive.kernel_editor import KernelEditor
from mdnreg._mdn.adaptive.kernel_moves import KernelSample
from mdnreg._mdn.adaptive.model import FittedNetwork
from mdnreg._mdn.adaptive.result import Evidence, NetworkState
from mdnreg._mdn.adaptive.start import NetworkStart
from mdnreg._mdn.context import TrainingContext
from mdnreg._optimize.evidence import WeightFit, run_evidence_round
from mdnreg._optimize.gamma_estimators import QuasiNewtonGammaEstimator
from mdnreg._optimize.optimizers import BFGS, Point, minimize
from mdnreg._optimize.state import History
from mdnreg._utils.types import Array


class NetworkTrainer:
    """Trains one network by Adam on minibatches. `history` has one entry for each round."""

    def __init__(
        self,
        context: TrainingContext,
        start: NetworkStart,
        embeddings: EmbeddingTrainer | None,
        batch_size: int,
        regularization: str | float,
        rng: np.random.Generator,
    ) -> None:
        self.architecture = architecture = start.architecture
        self.weights, self._prior, self._embeddings = start.weights, start.prior, embeddings
        self._batch_size, self._rng, self._weight_sum = batch_size, rng, context.dataset.weight_sum
        self._has_fixed_alpha = not isinstance(regularization, str)
        self._counts_all_weights = regularization == "evidence_approx"
        self.history: History = []
        # Each round's alphas by the name of their group, since a split can add groups.
        self.alpha_history: list[dict[str, float]] = []
        # Whether the curvature has yet to be computed for the current architecture.
        self._is_new = True
        self._next_resize_round = 1
        self._mean_weights = self.weights.astype(np.float32)
        self._n_iter, self._tables = 0, EmbeddingEvidence()
        self._added_variance = architecture.head.min_added_variance + start.centre_variances
        if embeddings and start.tables:
            embeddings.restore_tables(*start.tables)
        self._next_row = int(rng.integers(len(context.dataset)))
        self.curvature: KroneckerCurvature
        self._next_prior = start.prior

    def run_round(
        self, batch: EncodedBatch, learning_rate_factors: Array, may_resize: bool
    ) -> None:
        """Update the priors and the kernels, and take one step for each learning rate factor."""
        index, self._prior = len(self.history), self._next_prior
        if may_resize and index >= self._next_resize_round:
            self._resize(batch)
        n_later_rounds = max(index + 1 - defaults.EMBEDDING_SEARCH_ROUNDS, 0)
        if self._embeddings and n_later_rounds % defaults.EMBEDDING_SEARCH_INTERVAL == 0:
            self._embeddings.update_prior(
                self.architecture.layout, self._mean_weights, batch, self._added_variance
            )
        if self._is_new:
            self._update_curvature(batch)
            self._is_new = False
        fit, log_evidence, self._next_prior, _ = run_evidence_round(
            self._prior,
            partial(self._fit_weights, batch, learning_rate_factors),
            fix_alpha=self._has_fixed_alpha,
        )
        tables = self._tables
        log_evidence -= (
            tables.penalty + defaults.TABLE_DETERMINANT_FRACTION * tables.knot_log_determinant / 2
        )
        names = self.architecture.group_names
        self.alpha_history.append(dict(zip(names, self._prior.alphas, strict=True)))
        self.history.append(
            {
                "iteration": self._n_iter,
                "nll": fit.loss / self._weight_sum,
                "gamma": fit.gammas.sum() + tables.level_gamma + tables.knot_gamma,
                "log_evidence": log_evidence,
            }
        )

    def _fit_weights(self, batch: EncodedBatch, learning_rate_factors: Array) -> WeightFit:
        loss = self._update_weights(batch, learning_rate_factors)
        if self._embeddings:
            self._tables = self._embeddings.compute_evidence_terms()
        self._update_curvature(batch)
        # The Occam factor accounts for the uncertainty of the centres, so remove it from the loss.
        min_variance, curvature = self.architecture.head.min_added_variance, self.curvature
        loss -= np.vdot(self._added_variance - min_variance, curvature.centre_information) / 2
        self._added_variance = min_variance + curvature.centre_variances
        return WeightFit(self.weights, loss, self._estimate_gammas(), curvature)

    def _resize(self, batch: EncodedBatch) -> None:
        """Remove redundant kernels, and split those whose residuals are not Gaussian."""
        weights = self._mean_weights
        sample = KernelSample.draw(
            self.architecture,
            weights,
            batch,
            self._added_variance,
            self._make_embedding_state(batch),
            self._weight_sum,
            self._rng,
        )
        editor = KernelEditor(self.architecture, weights.astype(float))
        affected: set[int] = set()
        if len(self.history) >= defaults.FIRST_MERGE_ROUND:
            affected = sample.remove_redundant_kernels(editor)
        n_allowed = defaults.MAX_SPLIT_KERNELS - len(editor.origins)
        proposals = sample.propose_splits(affected)[:n_allowed] if n_allowed > 0 else []
        if not (affected or proposals):
            self._next_resize_round = len(self.history) + defaults.RESIZE_INTERVAL
            return
        for _, kernel, shifts in proposals:
            editor.split_kernel(kernel, shifts)
        old, old_prior = self.architecture, self._prior
        self.architecture, self.weights = editor.build_network()
        self._prior = self.architecture.transfer_prior(old, old_prior, self._weight_sum)
        self._mean_weights, self._is_new = self.weights.astype(np.float32), True
        self._added_variance = np.ascontiguousarray(self._added_variance[:, editor.origins])

    def compute_evidence(self, batch: EncodedBatch) -> Evidence:
        """Return the last round's evidence, with the terms between layers that training omits."""
        record, tables = self.history[-1], self._tables
        levels, weights = tables, self.weights.astype(np.float32)
        if self._embeddings:
            levels = self._embeddings.remove_noise(
                self.architecture.layout, weights, batch, self._added_variance
            )
        with_levels = levels.level_gamma <= defaults.MAX_SKETCHED_LEVEL_GAMMA
        factored_gamma = self.curvature.gamma + tables.knot_gamma + with_levels * levels.level_gamma
        n_rows = np.clip(defaults.SKETCH_ROWS_PER_GAMMA * factored_gamma, *defaults.SKETCH_ROWS)
        joint = JointCurvature.estimate(
            self.architecture,
            self.weights,
            self._prior,
            self._embeddings,
            batch,
            self._added_variance,
            self._weight_sum,
            int(n_rows),
            self._rng,
            with_levels=with_levels,
        )
        if with_levels:
            levels = EmbeddingEvidence()
        log_occam_factor = self.curvature.compute_log_occam_factor(self._prior)
        correction = (
            defaults.TABLE_DETERMINANT_FRACTION * tables.knot_log_determinant
            + tables.level_log_determinant
            - levels.level_log_determinant
            - joint.log_determinant
        ) / 2 - log_occam_factor
        if joint.gamma > defaults.MAX_SKETCH_SATURATION * n_rows:
            # The sketch's extrapolation overshoots, while the factors overcount all but the cost
            # of the output biases.
            bias_cost = np.log1p(self._weight_sum / defaults.OUTPUT_BIAS_PRECISION) / 2
            correction = max(correction, -self.architecture.head.n_outputs * bias_cost)
            factored_gamma -= (1 - defaults.TABLE_DETERMINANT_FRACTION) * tables.knot_gamma
        gamma = min(joint.gamma, factored_gamma) + levels.level_gamma
        # The noise of the levels adds half their gamma to the loss.
        nll = record["nll"] - tables.level_gamma / (2 * self._weight_sum)
        return Evidence(float(record["log_evidence"] + correction), gamma, float(nll))

    def make_network(self, input_transform: Array | None) -> FittedNetwork:
        network = FittedNetwork.from_weights(
            self.architecture, self.weights, input_transform, self.curvature
        )
        if self._embeddings is None:
            return network
        n_targets = len(self.architecture.head.targets)
        return replace(network, embeddings=self._embeddings.make_tables(n_targets))

    def get_state(self) -> NetworkState:
        architecture = self.architecture
        return NetworkState(
            self._next_prior.alphas,
            np.empty(0, np.intp) if architecture.skip_groups is None else architecture.skip_groups,
            architecture.head.n_split_columns,
            architecture.split_by_layer(self.weights)[-1][:, -1].copy(),
            self._embeddings.get_table_variances() if self._embeddings else np.empty(0),
        )

    def _make_embedding_state(self, batch: EncodedBatch) -> EmbeddingState | None:
        return self._embeddings.make_state(batch) if self._embeddings else None

    def _estimate_gammas(self) -> Array:
        if self._counts_all_weights:
            return self._prior.group_sizes
        return self.curvature.compute_gammas(self._prior)

    def measure_kernel_use(self, batch: EncodedBatch) -> KroneckerCurvature:
        """Return a curvature whose kernel masses are sums over the first rows of `batch`."""
        if len(batch) <= defaults.MAX_FISHER_ROWS:
            return self.curvature
        batch = batch.select_rows(slice(defaults.MAX_USAGE_ROWS), np.float32)
        return self._compute_curvature(batch, len(batch))

    def _update_curvature(self, batch: EncodedBatch) -> None:
        self.curvature = self._compute_curvature(batch, defaults.MAX_FISHER_ROWS)

    def _compute_curvature(self, batch: EncodedBatch, max_rows: int) -> KroneckerCurvature:
        return KroneckerCurvature(
            self.architecture,
            self.weights,
            self._prior,
            batch,
            self._added_variance,
            self._weight_sum,
            self._rng,
            max_rows,
            self._make_embedding_state(batch),
            self._tables.knot_gamma,
        )

    def _update_weights(self, batch: EncodedBatch, learning_rate_factors: Array) -> float:
        """Run Adam, and return the mean minibatch loss, scaled to the whole dataset.

        `batch` must end with a copy of its first minibatch, so that a minibatch can wrap around.
        """
        batch_size, n_steps = self._batch_size, len(learning_rate_factors)
        steps, n_rows = np.arange(n_steps), len(batch) - batch_size
        batch_starts = (self._next_row + batch_size * steps) % n_rows
        self._next_row += batch_size * n_steps
        # The expected fraction of the dataset's sample weight in one minibatch.
        weight_fraction = (
            batch_size * float(batch.sample_weight[:n_rows].sum()) / n_rows / self._weight_sum
        )
        warmup_factors = np.minimum((steps + 1) / defaults.WARMUP_STEPS, 1)
        weights = self.weights.astype(np.float32)
        self._mean_weights[:] = 0
        loss_sum = core.run_adam_steps(
            self.architecture.layout,
            weights,
            batch.inputs,
            batch.observations,
            self._added_variance,
            self._make_embedding_state(batch),
            weight_decay=(weight_fraction * self._prior.precisions).astype(np.float32),
            factors=self.curvature.factors,
            input_step_gain=defaults.INPUT_STEP_GAIN,
            batch_starts=batch_starts,
            batch_size=batch_size,
            learning_rate=defaults.LEARNING_RATE,
            rate_factors=learning_rate_factors * warmup_factors,
            beta1=defaults.ADAM_BETA1,
            beta2=defaults.ADAM_BETA2,
            mean_weights=self._mean_weights,
        )
        self.weights = weights.astype(float)
        self._n_iter += n_steps
        loss = loss_sum / (weight_fraction * n_steps)
        return loss - self._weight_sum * self.architecture.head.log_kernel_mass


class QuasiNewtonTrainer(NetworkTrainer):
    """Trains one network by BFGS on all rows, and estimates gamma from the inverse Hessian."""

    def __init__(self, context: TrainingContext, *arguments: Any) -> None:
        super().__init__(context, *arguments)
        self._likelihood = FullBatchLikelihood(self.architecture, context.dataset, context)
        self._optimizer = BFGS(1 / (self._weight_sum + self._prior.precisions))
        self._gamma_estimator = QuasiNewtonGammaEstimator(self._optimizer)

    def _update_weights(self, batch: EncodedBatch, learning_rate_factors: Array) -> float:
        self._likelihood.added_variance = self._added_variance
        loss_function = self._likelihood.compute_loss_and_gradient
        self._point, n_steps, _ = minimize(
            self._optimizer,
            loss_function,
            self._prior.precisions,
            Point.from_weights(self.weights, loss_function),
            n_steps=len(learning_rate_factors),
            tol=0,
        )
        self.weights = self._point.weights
        self._n_iter += n_steps
        return self._point.loss

    def _estimate_gammas(self) -> Array:
        return self._gamma_estimator.estimate_gammas(self._point, self._prior)
