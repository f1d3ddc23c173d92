"""The choice of a network's kernel count: merges, removals, and splits that raise the evidence."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from mdnreg._core import mdn as core
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import Architecture
from mdnreg._mdn.adaptive.embedding_trainer import EmbeddingState
from mdnreg._mdn.adaptive.encoded_batch import EncodedBatch
from mdnreg._mdn.adaptive.head import Head
from mdnreg._mdn.adaptive.kernel_editor import KernelEditor
from mdnreg._mdn.adaptive.residual_split import ResidualShape, Split
from mdnreg._utils.types import Array, Float32Array, Indices

# Keeps the scale of a diverged kernel finite and positive.
MAX_ABS_LOG_SCALE = 30


class SplitProposal(NamedTuple):
    log_evidence_gain: float
    kernel: int
    # For each child and block of parameters, the difference from the parent.
    shifts: Array


@dataclass(frozen=True)
class KernelSample:
    """Training rows, each with a kernel that is drawn from its responsibilities."""

    head: Head
    added_variance: Array
    observations: Float32Array
    assignments: Indices
    # The (n_blocks, n) parameters of each row's kernel.
    parameters: Float32Array
    # The (K, K) sums of products of weighted responsibilities.
    overlaps: Array
    # The sum of all the sample weights, over that of these rows.
    weight_factor: float
    rng: np.random.Generator

    @classmethod
    def draw(
        cls,
        architecture: Architecture,
        weights: Float32Array,
        batch: EncodedBatch,
        added_variance: Array,
        embeddings: EmbeddingState | None,
        weight_sum: float,
        rng: np.random.Generator,
    ) -> KernelSample:
        head, n_rows = architecture.head, min(batch.n_distinct_rows, defaults.MAX_USAGE_ROWS)
        assignments = np.empty(n_rows, np.intc)
        parameters = np.empty((len(head.block_starts), n_rows), np.float32)
        overlaps = np.zeros((head.n_kernels,) * 2, np.float32)
        core.draw_kernel_assignments(
            architecture.layout,
            weights,
            batch.inputs,
            batch.observations,
            added_variance,
            embeddings,
            uniforms=rng.random(n_rows, np.float32),
            assignments=assignments,
            parameters=parameters,
            overlaps=overlaps,
        )
        observations = batch.observations[:, :n_rows]
        factor = weight_sum / float(observations[-1].sum())
        return cls(
            head,
            added_variance,
            observations,
            assignments.astype(np.intp),
            parameters,
            overlaps.astype(float),
            factor,
            rng,
        )

    def remove_redundant_kernels(self, editor: KernelEditor) -> set[int]:
        """Remove kernels that explain no row, or the same rows as another. Return all affected."""
        n_kernels, sample_weight = self.head.n_adaptive_kernels, self.observations[-1]
        masses = self.overlaps.sum(axis=1)[:n_kernels]
        norms = np.sqrt(self.overlaps.diagonal()) + np.finfo(np.float32).tiny
        similarities = (self.overlaps / norms / norms[:, None])[:n_kernels, :n_kernels]
        min_mass = defaults.MIN_KEPT_KERNEL_ROWS * float(sample_weight.mean()) ** 2
        order, affected = np.argsort(masses, kind="stable").tolist(), set()
        for position, kernel in enumerate(order[:-1]):
            heavier = order[position + 1 :]
            other = heavier[similarities[kernel, heavier].argmax()]
            if masses[kernel] >= min_mass:
                if similarities[kernel, other] < defaults.MIN_MERGE_SIMILARITY:
                    continue
                shifts = np.zeros(len(self.head.block_starts))
                shifts[0] = np.log1p(masses[kernel] / masses[other])
                editor.shift_biases(editor.origins.index(other), shifts)
                masses[other] += masses[kernel]
                affected.add(other)
            editor.remove_kernel(kernel)
            affected.add(kernel)
        return affected

    def propose_splits(self, excluded: set[int]) -> list[SplitProposal]:
        """Return the splits that raise the evidence, best first."""
        head, sample_weight = self.head, self.observations[-1]
        n_parameters, proposals = 1 + len(set(head.block_starts[1:])), []
        masses = self.weight_factor * np.bincount(self.assignments, sample_weight, head.n_kernels)
        min_gain = defaults.MIN_SPLIT_GAIN_PER_ROW
        if len(head.targets) == 1:
            min_gain = defaults.MIN_UNIVARIATE_SPLIT_GAIN_PER_ROW
        for kernel in sorted(set(range(head.n_adaptive_kernels)) - excluded):
            rows = np.flatnonzero(self.assignments == kernel)[: defaults.MAX_SPLIT_ROWS]
            mass = masses[kernel]
            if min(len(rows), mass) < defaults.MIN_SPLIT_ROWS_PER_PARAMETER * n_parameters:
                continue
            # The Occam factor of the new biases, and a penalty for the time that a kernel takes.
            cost = n_parameters * np.log(mass) * defaults.SPLIT_COST + min_gain * masses.sum()
            # A fit to a subsample is too good by half a nat for each parameter.
            cost += n_parameters / 2 * max(mass / len(rows) - 1, 0)
            shape = ResidualShape.from_residuals(
                self._standardize_residuals(kernel, rows), sample_weight[rows].astype(float)
            )
            if defaults.NEGENTROPY_MARGIN * mass * shape.negentropy < cost:
                continue
            split = shape.fit_split(head.is_correlated)
            if (gain := mass * split.gain - cost) > 0:
                proposals.append(SplitProposal(gain, kernel, self._compute_shifts(split, rows)))
        return sorted(proposals, key=lambda proposal: -proposal.log_evidence_gain)

    def _standardize_residuals(self, kernel: int, rows: Indices) -> Array:
        """Return (c, n) residuals that are standard normal if the kernel fits its rows."""
        head, n_targets = self.head, len(self.head.targets)
        parameters = self.parameters[:, rows]
        observations = self.observations[:, rows].astype(float)
        residuals = observations[:n_targets] - parameters[1 : 1 + n_targets]
        log_scales = parameters[1 + n_targets : 1 + 2 * n_targets]
        scales = np.exp(log_scales.clip(-MAX_ABS_LOG_SCALE, MAX_ABS_LOG_SCALE), dtype=float)
        centered = residuals.copy()
        for (j, i), values in zip(
            head.regression_pairs, parameters[1 + 2 * n_targets :], strict=True
        ):
            centered[j] -= values * residuals[i]
        noise = self.rng.standard_normal(centered.shape)
        centered += np.sqrt(self.added_variance[:, kernel, None]) * noise
        if head.is_circular.any():
            centered[head.is_circular] = (centered[head.is_circular] + np.pi) % (2 * np.pi) - np.pi
        standardized = centered / scales
        if len(observations) > n_targets + 2:
            # An interval shows no shape within it, so draw its value from the kernel.
            offsets = observations[n_targets:-2].reshape(n_targets, 2, -1).swapaxes(0, 1)
            lows, highs = ndtr(standardized + offsets / scales)
            draws = ndtri(lows + ndtr(noise) * (highs - lows))
            has_width = offsets[0] < offsets[1]
            standardized = np.where(has_width, draws, standardized)
        is_wrapped = head.is_circular[:, None] & (scales > defaults.MAX_SPLIT_ANGLE_SCALE)
        bound = defaults.MAX_ABS_SPLIT_RESIDUAL
        return np.where(is_wrapped, noise, standardized).clip(-bound, bound)

    def _compute_shifts(self, split: Split, rows: Indices) -> Array:
        """Convert `split` to the head's parameters, at the mean of the kernel's own on `rows`."""
        head, n_targets = self.head, len(self.head.targets)
        parent = self.parameters[1 + n_targets :, rows].mean(axis=1, dtype=float)
        coefficients = np.eye(n_targets)
        for pair, value in zip(head.regression_pairs, parent[n_targets:], strict=True):
            coefficients[pair] = -value
        parent_scales = np.exp(parent[:n_targets])
        scale_matrix = np.diag(parent_scales)
        root = np.linalg.solve(coefficients, scale_matrix)
        shifts = []
        for weight, mean, covariance in zip(*split[1:], strict=True):
            values, scales = head.compute_conditionals(root @ covariance @ root.T)
            shifts.append(
                np.r_[np.log(weight), root @ mean, np.r_[np.log(scales), values] - parent]
            )
        return np.array(shifts)
