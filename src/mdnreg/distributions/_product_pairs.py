"""The product of two mixtures, with one kernel for each pair of their kernels.

A pair starts as one Gaussian over the 2c latent variables of both operands. Each target then
conditions it on its two variables giving the same value, which is exact without a transform.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
lazy from scipy.special import i0e

from mdnreg.distributions._alignment import Alignment
from mdnreg.distributions._base import BaseMixture
from mdnreg.distributions._checks import MAX_SCALE
from mdnreg.distributions._kernel_list import KernelList, concatenate_kernels
from mdnreg.distributions._kernel_splitting import SPLIT_TOLERANCE, select_splits
from mdnreg.distributions._product_curve import restrict_to_curve

# Quadrature takes this many kernels at a time, which keeps its tables in the cache.
KERNELS_PER_CHUNK = 2048


def multiply_pairs(
    first: BaseMixture, second: BaseMixture, alignments: Sequence[Alignment | None], n_rows: int
) -> KernelList:
    """Return the latent kernels of the product. Each operand has one row or `n_rows`."""
    periods, n_targets = first._get_joint_arguments()["periods"], len(alignments)
    curves = {
        ((j + n_targets, j) if entry.is_swapped else (j, j + n_targets)): entry
        for j, entry in enumerate(alignments)
        if entry is not None
    }
    pairs = _list_pairs(first, second, n_rows, curves)
    for j, alignment in enumerate(alignments):
        if periods[j]:
            _multiply_angles(pairs, j, j + n_targets, periods[j])
        elif alignment is None:
            _equate_variables(pairs, j, j + n_targets)
    if curves:
        pairs = _restrict_to_curves(pairs, curves)
    swapped = [entry is not None and entry.is_swapped for entry in alignments]
    return pairs.select_variables([j + n_targets * swapped[j] for j in range(n_targets)])


def _list_pairs(
    first: BaseMixture, second: BaseMixture, n_rows: int, curves: dict[tuple[int, int], Alignment]
) -> KernelList:
    """Return the pairs of kernels that have a weight, over the variables of both operands."""
    left, right = (KernelList.from_mixture(mixture, n_rows) for mixture in (first, second))
    log_weights = left.log_weights.reshape(n_rows, -1, 1) + right.log_weights.reshape(n_rows, 1, -1)
    rows, left_indices, right_indices = np.nonzero(log_weights > -np.inf)
    left = left.select(rows * log_weights.shape[1] + left_indices)
    right = right.select(rows * log_weights.shape[2] + right_indices)
    size, factors = left.means.shape[1], None
    if curves or left.factors is not None or right.factors is not None:
        # The second half of the columns is free for `CurveRestriction` to decorrelate a variable.
        is_discrete = any(entry.primary.schema.is_discrete for entry in curves.values())
        factors = np.zeros((len(rows), 2 * size, (4 if is_discrete else 2) * size), order="F")
        factors[:, :size, :size] = left.get_factors()
        factors[:, size:, size : 2 * size] = right.get_factors()
    means, scales = (
        np.vstack([left.means.T, right.means.T]).T,
        np.vstack([left.scales.T, right.scales.T]).T,
    )
    return KernelList(rows, left.log_weights + right.log_weights, means, scales, factors)


def _multiply_angles(pairs: KernelList, i: int, j: int, period: float) -> None:
    """Replace variable i by its product with j. The von Mises parameters add as plane vectors."""
    radius = period / (2 * np.pi)
    first, second = (radius / pairs.scales[:, i]) ** 2, (radius / pairs.scales[:, j]) ** 2
    angles = (pairs.means[:, j] - pairs.means[:, i]) / radius
    cosines, sines = first + second * np.cos(angles), second * np.sin(angles)
    concentrations = np.hypot(cosines, sines)
    # This is first + second - concentrations, without the cancellation.
    sums = np.maximum(first + second + concentrations, np.finfo(float).tiny)
    deficits = 4 * first * (second / sums) * np.sin(angles / 2) ** 2
    pairs.log_weights += np.log(i0e(concentrations) / i0e(first) / i0e(second)) - deficits
    pairs.means[:, i] = np.fmod(pairs.means[:, i] + radius * np.arctan2(sines, cosines), period)
    with np.errstate(divide="ignore"):
        pairs.scales[:, i] = np.minimum(radius / np.sqrt(concentrations), MAX_SCALE)


def _equate_variables(pairs: KernelList, i: int, j: int) -> None:
    """Condition on variables i and j being equal, and leave the result in i."""
    first, second = pairs.scales[:, i], pairs.scales[:, j]
    differences = pairs.means[:, j] - pairs.means[:, i]
    # Both variables end up equal, but the narrower one loses no digits on the way.
    is_narrower = second < first
    if pairs.factors is None:
        scales = np.hypot(first, second)
        with np.errstate(over="ignore"):
            pairs.log_weights -= 0.5 * (differences / scales) ** 2 + np.log(scales)
        pairs.means[:, i] = np.where(
            is_narrower,
            pairs.means[:, j] - differences * (second / scales) ** 2,
            pairs.means[:, i] + differences * (first / scales) ** 2,
        )
        pairs.scales[:, i] = first * (second / scales)
        return
    loadings = first[:, None] * pairs.factors[:, i] - second[:, None] * pairs.factors[:, j]
    scales = np.sqrt((loadings * loadings).sum(axis=1))
    pairs.fix_score(loadings / scales[:, None], differences / scales, scales)
    for array in pairs.means, pairs.scales, pairs.factors:
        np.copyto(array[:, i].T, array[:, j].T, where=is_narrower)


def _restrict_to_curves(pairs: KernelList, curves: dict[tuple[int, int], Alignment]) -> KernelList:
    """Approximate each pair by one Gaussian, and then again by several where the error matters.

    The first pass is needed because a pair's weight is known only after its last target.
    """
    pair_rows, errors = pairs.rows, np.zeros(len(pairs))
    # Within this function, the row of a kernel is the index of its pair.
    pairs, chunks = replace(pairs, rows=np.arange(len(pairs))), []
    for start in range(0, len(pairs), KERNELS_PER_CHUNK):
        kernels = pairs.select(pairs.rows[start : start + KERNELS_PER_CHUNK])
        for variables, alignment in curves.items():
            groups = restrict_to_curve(kernels, variables, alignment, is_coarse=True)
            for group in groups:
                np.maximum.at(errors, group.kernels.rows, group.estimate_errors())
            kernels = concatenate_kernels([group.approximate() for group in groups])
        chunks.append(kernels)
    whole, weights = concatenate_kernels(chunks), np.zeros(len(pairs))
    weights[whole.rows] = replace(whole, rows=pair_rows[whole.rows]).compute_weights()
    is_refined = weights * errors > SPLIT_TOLERANCE
    kernels = pairs.select(is_refined)
    for variables, alignment in curves.items():
        [restriction] = restrict_to_curve(kernels, variables, alignment, is_coarse=False)
        part_weights = weights[kernels.rows] * restriction.kernels.compute_weights()
        part_errors = part_weights * restriction.estimate_errors()
        kernels = restriction.split(select_splits(pair_rows[kernels.rows], part_errors))
    result = concatenate_kernels([whole.select(~is_refined[whole.rows]), kernels])
    return replace(result, rows=pair_rows[result.rows])
