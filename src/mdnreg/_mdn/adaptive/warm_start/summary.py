"""A small summary of the training data, which tells a later fit how much they have changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.column_statistics import count_unique_values
from mdnreg._data.excess_ties import hash_rows, mix_bits
from mdnreg._mdn.adaptive.warm_start import defaults
from mdnreg._mdn.context import TrainingContext
from mdnreg._mdn.target_options import TargetOptions
from mdnreg._mdn.targets import Targets
from mdnreg._utils.types import Array

# A float64 holds this many bits of a hash exactly.
HASH_BITS = 53


@dataclass(frozen=True)
class DataSummary:
    """Statistics of the training data, and of one model's log densities on a sample of them."""

    # The smallest hashes of the rows, as ascending fractions of 1: a bottom-k sketch.
    sketch: Array
    mean_log_density: float
    log_density_deviation: float
    # The weighted number of NaN in each feature of the sample.
    missing_counts: Array
    # Shape (c, 2): the minimum and the maximum of each target.
    target_ranges: Array
    # For each target, the largest fraction of the rows on one value that has no probability mass.
    tie_fractions: Array

    @classmethod
    def from_sample(
        cls,
        dataset: ChunkedDataset,
        target_options: Sequence[TargetOptions],
        context: TrainingContext,
        log_densities: Array,
    ) -> DataSummary:
        """`log_densities` are those of the rows of `context.sample`, in the targets' units."""
        sample, targets = context.sample, context.targets
        log_jacobians = np.nan_to_num(context.log_jacobians, posinf=0, neginf=0)
        bounded = np.fmax(log_densities - log_jacobians, defaults.MIN_LOG_LIKELIHOOD * len(targets))
        weights = sample.sample_weight / sample.weight_sum
        hashes = np.unique(np.concatenate(dataset.map_chunks(_sketch_chunk)))
        return cls(
            sketch=hashes[: defaults.SKETCH_SIZE],
            mean_log_density=float(weights @ (bounded + log_jacobians)),
            log_density_deviation=float(np.sqrt(weights @ (bounded - weights @ bounded) ** 2)),
            missing_counts=sample.sample_weight @ np.isnan(sample.X),
            target_ranges=np.array([options.value_range for options in target_options]),
            tie_fractions=_compute_tie_fractions(targets, sample.y, weights),
        )

    def estimate_changed_fraction(self, previous: DataSummary) -> float:
        """Return the fraction of the rows of both datasets that only one of them has."""
        union = np.union1d(self.sketch, previous.sketch)[: defaults.SKETCH_SIZE]
        return float(1 - np.mean(np.isin(union, self.sketch) & np.isin(union, previous.sketch)))


def _sketch_chunk(chunk: Chunk) -> Array:
    batch = chunk.to_batch()
    hashes = mix_bits(hash_rows(np.hstack([batch.X, batch.y]))) >> (64 - HASH_BITS)
    hashes.sort()
    is_first = np.ones(len(hashes), bool)
    is_first[1:] = hashes[1:] != hashes[:-1]
    return hashes[is_first][: defaults.SKETCH_SIZE] / 2.0**HASH_BITS


def _compute_tie_fractions(targets: Targets, y: Array, weights: Array) -> Array:
    fractions = np.zeros(len(targets))
    for j, target in enumerate(targets.columns):
        if target.transform is None or not target.transform.schema.is_discrete:
            values, counts = count_unique_values(y[:, j], weights)
            fractions[j] = counts[~np.isin(values, target.point_mass_values)].max(initial=0)
    return np.minimum(fractions, 1)
