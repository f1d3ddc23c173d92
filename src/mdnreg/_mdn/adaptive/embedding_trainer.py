"""The training of one network's embeddings, and the choice of its tables by the evidence."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from mdnreg._core import mdn as core
from mdnreg._data.dataset import Batch, Dataset
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import Architecture, NetworkLayout
from mdnreg._mdn.adaptive.embeddings import (
    COORDINATE,
    IS_STEPWISE,
    SIZE,
    START,
    EmbeddingCandidates,
    EmbeddingTables,
    allocate_vectors,
    get_pitch,
    pack_lookups,
)
from mdnreg._mdn.adaptive.encoded_batch import EncodedBatch
from mdnreg._mdn.context import TrainingContext
from mdnreg._utils.types import Array, Float32Array, Indices, Mask

# TILE of the core. Each tile reads this many vectors of noise.
TILE_ROWS = 192
N_NOISE_OFFSETS = 4096
COUNTING_BLOCK_ROWS = 16_384
# The counts are read once, and `prepare_blocks` caches no block whose rows have this size.
UNCACHED_ROW_BYTES = 2**40
# Keeps the step of a row finite if no sample has weight on it.
MIN_COUNT = 1e-12


@dataclass(frozen=True)
class EmbeddingState:
    """What the core's `EmbeddingTrainer` reads. It updates `vectors` and `curvatures` in place."""

    lookups: Indices
    vectors: Float32Array
    coordinates: Float32Array
    basis: Float32Array
    curvatures: Float32Array
    counts: Float32Array
    precisions: Float32Array
    noise: Float32Array
    noise_key: int
    step_window: float
    min_window: float
    curvature_decay: float
    weight_sum: float


class UsedTables(NamedTuple):
    """The tables in use, packed, with the index and the prior variance of each of their rows."""

    lookups: Indices
    rows: Indices
    variances: Float32Array
    # The ratio of prior to posterior variance, for each row and direction.
    inflations: Float32Array


class EmbeddingEvidence(NamedTuple):
    """The tables lower the log evidence by penalty + knot_log_determinant / 2."""

    penalty: float = 0.0
    # The number of well-determined entries in the tables of levels, and in the interpolated ones.
    level_gamma: float = 0.0
    knot_gamma: float = 0.0
    knot_log_determinant: float = 0.0
    # The penalty includes half of this.
    level_log_determinant: float = 0.0


def count_table_rows(context: TrainingContext, candidates: EmbeddingCandidates) -> Float32Array:
    """Return each row's c: the sum over all samples of weight * interpolation weight**2."""
    blocks = context.dataset.prepare_blocks(
        partial(_count_batch, candidates), COUNTING_BLOCK_ROWS, context.workers, UNCACHED_ROW_BYTES
    )
    return np.maximum(blocks.map_reduce(tuple)[0], MIN_COUNT).astype(np.float32)


def _count_batch(candidates: EmbeddingCandidates, batch: Batch) -> tuple[Array]:
    counts = np.zeros(candidates.n_rows)
    coordinates = candidates.coordinates.encode(batch.X)[0].astype(np.float32)
    core.count_table_rows(
        candidates.lookups,
        coordinates,
        batch.sample_weight.astype(np.float32),
        0,
        len(batch),
        counts,
    )
    return (counts,)


class EmbeddingTrainer:
    """Holds a vector for every row of every candidate. Those of unused tables are zero."""

    def __init__(
        self,
        architecture: Architecture,
        candidates: EmbeddingCandidates,
        counts: Float32Array,
        dataset: Dataset,
        batch_size: int,
        rng: np.random.Generator,
    ) -> None:
        self._lookups, self._counts = candidates.lookups, counts
        self._width = width = architecture.hidden_sizes[0]
        self._weight_sum, self._n_samples, self._rng = dataset.weight_sum, len(dataset), rng
        self._step_window = min(1, defaults.EMBEDDING_WINDOW_STEPS * batch_size / len(dataset))
        self._vectors, pitch = allocate_vectors(len(counts), width), get_pitch(width)
        self._basis = np.eye(width, pitch, dtype=np.float32)
        self._curvatures = np.zeros(pitch, np.float32)
        self._noise = rng.standard_normal(TILE_ROWS * pitch + N_NOISE_OFFSETS, np.float32)
        # The prior variance of each table, which is 0 if it is unused.
        self._variances = np.zeros(len(self._lookups))
        self._has_noise = self._is_started = self._is_restored = False

    def restore_tables(self, vectors: Float32Array, variances: Array) -> None:
        """Start from trained `vectors`, in the basis of the units, and each table's variance."""
        self._vectors[:, : self._width], self._variances = vectors, variances
        self._is_started = self._is_restored = True

    def get_table_variances(self) -> Array:
        """Return the prior variance of each table of `make_tables`."""
        return self._variances[self._variances > 0]

    def make_state(self, batch: EncodedBatch) -> EmbeddingState:
        is_used = self._variances > 0
        return EmbeddingState(
            self._lookups[is_used],
            self._vectors,
            batch.coordinates,
            self._basis,
            self._curvatures,
            self._counts,
            (1 / self._variances[is_used]).astype(np.float32),
            self._noise if self._has_noise else self._noise[:0],
            noise_key=int(self._rng.integers(2**63)),
            step_window=self._step_window,
            min_window=defaults.MIN_EMBEDDING_WINDOW,
            curvature_decay=defaults.EMBEDDING_CURVATURE_DECAY,
            weight_sum=self._weight_sum,
        )

    def update_prior(
        self,
        layout: NetworkLayout,
        weights: Float32Array,
        batch: EncodedBatch,
        added_variance: Array,
    ) -> None:
        """Maximize the evidence of each table, which adds some tables and removes others."""
        gradients, counts = self._compute_gradients(layout, weights, batch, added_variance)
        scores, curvatures = self._compute_scores(gradients, counts, batch)
        variances, gains = np.empty((2, len(self._lookups)))
        core.maximize_embedding_evidence(
            self._lookups, scores, curvatures, counts, variances, gains
        )
        was_used, is_stepwise = self._variances > 0, self._lookups[:, IS_STEPWISE] > 0
        is_used = self._select_tables(gains)
        # The evidence understates tables that training has converged with, and one round would not
        # recover from their removal.
        is_kept, self._is_restored = was_used & self._is_restored, False
        is_used |= is_kept
        # Noise would teach a new network to ignore the levels before it had learned from them.
        self._has_noise = self._is_started and bool((is_used & is_stepwise).any())
        self._is_started = True
        variances = np.minimum(variances, self._compute_variance_limits()) * is_used
        self._variances = np.where(is_kept, self._variances, variances)
        # A new table of levels starts at its posterior mean, before weight decay prunes its path.
        if (is_new := (is_used > was_used) & is_stepwise).any():
            _, rows = pack_lookups(self._lookups[is_new])
            precisions = 1 / self._variances[is_new].repeat(self._lookups[is_new, SIZE])
            self._vectors[rows] = scores[rows] / (curvatures[rows] + precisions[:, None])
        if (was_used > is_used).any():
            self._vectors[np.repeat(~is_used, self._lookups[:, SIZE])] = 0

    def _compute_scores(
        self, gradients: Float32Array, counts: Float32Array, batch: EncodedBatch
    ) -> tuple[Float32Array, Float32Array]:
        """Return the q and the c g of `src/_core/mdn/embedding_evidence.pxi` for each entry."""
        curvatures = counts[:, None] * self._curvatures
        if len((used := self._get_used_tables()).rows):
            # A table's own fit has removed the fraction gamma / n of the squared gradients.
            gammas = np.add.reduceat(1 - 1 / used.inflations, used.lookups[:, START])
            fractions = np.minimum(gammas / self._weight_sum, defaults.MAX_EMBEDDING_LEVERAGE)
            curvatures[used.rows] /= 1 - fractions.repeat(used.lookups[:, SIZE], axis=0)
        scores = curvatures * self._vectors - gradients
        if batch.n_distinct_rows < self._n_samples:
            # The residuals of a new sample include the noise that was fitted in the previous one.
            n_tested_rows = self._count_tested_rows(batch)
            is_knot = (self._lookups[:, IS_STEPWISE] == 0).repeat(self._lookups[:, SIZE])
            for values in scores, curvatures:
                values[is_knot] /= 1 + n_tested_rows / batch.n_distinct_rows
        return scores, curvatures

    def _compute_variance_limits(self) -> Array:
        """Return the maximum prior variance of each table."""
        is_stepwise = self._lookups[:, IS_STEPWISE] > 0
        n_coordinates = self._lookups[:, COORDINATE].max() + 1
        knot_limit = max(defaults.MAX_KNOT_VARIANCE, defaults.KNOT_VARIANCE_SUM / n_coordinates)
        limits = np.where(is_stepwise, defaults.MAX_LEVEL_VARIANCE, knot_limit)
        # A network that has yet to respond to its first layer needs larger vectors to learn from.
        sensitivity = float(self._curvatures.sum()) + MIN_COUNT
        limits *= np.clip(defaults.MIN_SENSITIVITY / sensitivity, 1, defaults.MAX_VARIANCE_BOOST)
        # The noise of a gradient grows with the mean weight, so the prior must bound larger steps.
        return limits / max(self._weight_sum / self._n_samples, 1)

    def _select_tables(self, gains: Array) -> Mask:
        """Return which tables to use, given their gains in log evidence."""
        was_used, is_stepwise = self._variances > 0, self._lookups[:, IS_STEPWISE] > 0
        step_noise = defaults.EMBEDDING_GAIN_PER_ROW * self._weight_sum * ~is_stepwise
        min_gains = defaults.MIN_EMBEDDING_GAIN + step_noise
        is_used = gains > np.where(was_used, defaults.EMBEDDING_RETENTION * min_gains, min_gains)
        # The tables of one coordinate explain the same residuals, so only the best is added.
        new_gains, coordinates = gains * (is_used > was_used), self._lookups[:, COORDINATE]
        best_gains = np.zeros(len(gains))
        np.maximum.at(best_gains, coordinates, new_gains)
        return is_used & (was_used | (new_gains == best_gains[coordinates]))

    def _count_tested_rows(self, batch: EncodedBatch) -> int:
        max_rows = defaults.EMBEDDING_SAMPLE_ROWS_PER_LEVEL * int(self._lookups[:, SIZE].max())
        return min(batch.n_distinct_rows, max(defaults.EMBEDDING_SAMPLE_ROWS, max_rows))

    def _compute_gradients(
        self,
        layout: NetworkLayout,
        weights: Float32Array,
        batch: EncodedBatch,
        added_variance: Array,
    ) -> tuple[Float32Array, Float32Array]:
        """Rotate to the curvature's eigenbasis. Return each row's gradient and c on a sample."""
        n_rows = self._count_tested_rows(batch)
        start = int(self._rng.integers(batch.n_distinct_rows - n_rows + 1))
        width, pitch = self._basis.shape
        gradients, counts = allocate_vectors(len(self._counts), width), self._counts
        sample_weight = float(batch.sample_weight[start : start + n_rows].sum())
        if n_rows < self._n_samples:
            sums = np.zeros(len(counts))
            core.count_table_rows(
                self._lookups, batch.coordinates, batch.sample_weight, start, start + n_rows, sums
            )
            counts = sums.astype(np.float32)
        scatter = np.zeros((pitch, pitch), np.float32)
        core.accumulate_embedding_gradients(
            layout,
            weights,
            batch.inputs,
            batch.observations,
            added_variance,
            self.make_state(batch),
            lookups=self._lookups,
            start=start,
            stop=start + n_rows,
            gradients=gradients,
            scatter=scatter,
        )
        eigenvalues, eigenvectors = np.linalg.eigh(scatter[:width, :width].astype(float))
        rotation = np.zeros((pitch, pitch), np.float32)
        rotation[:width, :width] = eigenvectors
        self._basis, self._vectors[:] = self._basis @ rotation, self._vectors @ rotation
        self._curvatures[:width] = np.maximum(eigenvalues, 0) / (sample_weight + MIN_COUNT)
        return gradients @ rotation, counts

    def _get_used_tables(self) -> UsedTables:
        is_used = self._variances > 0
        lookups, rows = pack_lookups(self._lookups[is_used])
        variances = self._variances[is_used].astype(np.float32).repeat(lookups[:, SIZE])
        inflations = 1 + (variances * self._counts[rows])[:, None] * self._curvatures
        return UsedTables(lookups, rows, variances, inflations)

    def compute_evidence_terms(self) -> EmbeddingEvidence:
        if not self._variances.any():
            return EmbeddingEvidence()
        lookups, rows, variances, inflations = self._get_used_tables()
        is_level = lookups[:, IS_STEPWISE].repeat(lookups[:, SIZE]) > 0
        gammas, log_terms = (1 - 1 / inflations).sum(axis=1), np.log(inflations).sum(axis=1)
        squared_norm = np.einsum("ij,ij->i", *[self._vectors[rows]] * 2) @ (1 / variances)
        level_gamma, level_log_determinant = float(gammas @ is_level), float(log_terms @ is_level)
        # The loss includes the effect of the levels' noise, which is gamma / 2.
        level_terms = level_log_determinant - level_gamma * self._has_noise
        return EmbeddingEvidence(
            penalty=(float(squared_norm) + level_terms) / 2,
            level_gamma=level_gamma,
            knot_gamma=float(gammas @ ~is_level),
            knot_log_determinant=float(log_terms @ ~is_level),
            level_log_determinant=level_log_determinant,
        )

    def remove_noise(
        self,
        layout: NetworkLayout,
        weights: Float32Array,
        batch: EncodedBatch,
        added_variance: Array,
    ) -> EmbeddingEvidence:
        """End training, and return the terms at the posterior mean of the levels.

        Their noise spreads the curvature over directions that the mean does not use.
        """
        if self._has_noise:
            self._has_noise = False
            self._compute_gradients(layout, weights, batch, added_variance)
        return self.compute_evidence_terms()

    def compute_prior_covariance(
        self, coordinates: Float32Array, *, with_levels: bool
    ) -> Float32Array:
        """Return the covariance between samples of one unit's sum over the tables."""
        is_included = (self._variances > 0) & (with_levels | (self._lookups[:, IS_STEPWISE] == 0))
        covariance = np.zeros((coordinates.shape[1],) * 2, np.float32)
        core.add_table_covariances(
            self._lookups[is_included], coordinates, self._variances[is_included], covariance
        )
        return covariance

    def make_tables(self, n_targets: int) -> EmbeddingTables | None:
        """Return the tables that are in use, in the basis of the units."""
        lookups, rows, variances, inflations = self._get_used_tables()
        if not len(lookups):
            return None
        means, sizes = self._vectors[rows], lookups[:, SIZE]
        vectors = allocate_vectors(len(rows), self._width)
        vectors[:, : self._width] = means @ self._basis.T
        # An unseen level resembles the others, whose spread differs between directions.
        is_seen = self._counts[rows, None] > MIN_COUNT
        squares = (means**2 + variances[:, None] / inflations) * is_seen
        n_seen = np.add.reduceat(is_seen, lookups[:, START], dtype=np.float32).clip(1)
        spreads = (np.add.reduceat(squares, lookups[:, START]) / n_seen).repeat(sizes, axis=0)
        spreads *= self._curvatures
        leverages = (spreads / (1 + self._counts[rows, None] * spreads)).sum(axis=1, dtype=float)
        # The variance of the interpolated tables is part of that of the kernels' centres.
        factors = lookups[:, IS_STEPWISE].repeat(sizes) * defaults.LEVEL_VARIANCE_FRACTION
        return EmbeddingTables(lookups, vectors, factors * leverages / n_targets)
