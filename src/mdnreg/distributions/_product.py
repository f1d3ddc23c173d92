"""The normalized product of two distributions of any of the four classes."""

import math
from typing import Any

import numpy as np

from mdnreg._utils.checks import check_number
from mdnreg.distributions._alignment import align_transforms
from mdnreg.distributions._base import BaseMixture
from mdnreg.distributions._checks import MAX_SCALE
from mdnreg.distributions._circular_warped import CircularWarped
from mdnreg.distributions._joint import JointMixture
from mdnreg.distributions._joint_transforms import Transforms
from mdnreg.distributions._joint_warped import JointWarped, apply_transforms
from mdnreg.distributions._kernel_list import KernelList, build_parameters
from mdnreg.distributions._kernel_merging import reduce_kernels
from mdnreg.distributions._kernel_splitting import MAX_SPLITS_PER_ROW
from mdnreg.distributions._mixture import Mixture
from mdnreg.distributions._product_curve import NODE_COUNT
from mdnreg.distributions._product_mesh import INITIAL_SCORES, MAX_NODES, multiply_on_mesh
from mdnreg.distributions._product_pairs import multiply_pairs
from mdnreg.distributions._rescaled import RescaledWarped
from mdnreg.distributions._warped import Warped

type Distribution = Mixture | Warped | JointMixture | JointWarped

# Quadrature over this many pairs takes about 0.1 s. Operands that have more are merged first.
MAX_TRANSFORMED_PAIRS = 8192
# A prior this many times wider than a distribution changes only its kernels, which become narrow.
FLAT_PRIOR_WIDTH = 1e3


def multiply_distributions(first: Distribution, second: Any, max_kernels: int) -> Any:
    """Return the product, which has a transform on each target where either operand has one."""
    max_kernels = check_number("max_kernels", max_kernels, 1, integer=True)
    n_rows = _check_operands(first, second)
    first, second = (
        operand.to_mixture() if isinstance(operand, CircularWarped) else operand
        for operand in (first, second)
    )
    if isinstance(first, RescaledWarped):
        return _multiply_rescaled(first, second, n_rows, max_kernels)
    if isinstance(second, RescaledWarped):
        return _multiply_rescaled(second, first, n_rows, max_kernels)
    (left, left_transforms), (right, right_transforms) = (
        _split_transforms(first),
        _split_transforms(second),
    )
    periods, is_joint = left._get_joint_arguments()["periods"], isinstance(left, JointMixture)
    alignments = [
        align_transforms(*transforms, f"target {j}" if is_joint else "the target")
        for j, transforms in enumerate(zip(left_transforms, right_transforms, strict=True))
    ]
    mesh_alignment = None if is_joint else alignments[0]

    if is_joint and any(alignments):
        left, right = _limit_pair_count(left, right)

    def list_kernels(rows: slice) -> KernelList:
        latents = [mixture if len(mixture) == 1 else mixture[rows] for mixture in (left, right)]
        count = rows.stop - rows.start
        if mesh_alignment is None:
            kernels = multiply_pairs(latents[0], latents[1], alignments, count)
        else:
            primary, secondary = latents[::-1] if mesh_alignment.is_swapped else latents
            kernels = multiply_on_mesh(primary, secondary, mesh_alignment, count)
        return reduce_kernels(kernels, periods, max_kernels)

    left_count, right_count = left._weights.shape[1], right._weights.shape[1]
    if mesh_alignment is not None:
        elements_per_row = MAX_NODES + 2 * len(INITIAL_SCORES) * (left_count + right_count)
    else:
        elements_per_row = left_count * right_count * (2 * len(periods)) ** 2
        if any(alignments):
            elements_per_row += MAX_SPLITS_PER_ROW * NODE_COUNT
    cause = "The supports of the operands are disjoint: the product has density 0"
    parameters = build_parameters(
        list_kernels, (n_rows, len(periods)), elements_per_row, left.n_threads, cause
    )
    base = JointMixture._from_validated(
        **parameters, period=periods.tolist(), n_threads=left.n_threads
    )
    transforms = [None if entry is None else entry.transform for entry in alignments]
    product = apply_transforms(base, transforms)
    return product if is_joint else product.marginal(0)


def _multiply_rescaled(
    rescaled: RescaledWarped, other: Any, n_rows: int, max_kernels: int
) -> Warped:
    """Return the product with a distribution that has an affine map for each row."""
    if isinstance(other, RescaledWarped):
        other = _to_plain_mixture(other)
    if isinstance(other, Warped):
        return other.multiply(_to_plain_mixture(rescaled), max_kernels=max_kernels)
    offsets, factors = (
        np.broadcast_to(array, n_rows) for array in (rescaled._offsets, rescaled._factors)
    )
    means = (other._means - offsets[:, None]) / factors[:, None]
    prior = Mixture._from_validated(other._weights, means, other._scales / factors[:, None])
    product = rescaled._original.multiply(prior, max_kernels=max_kernels)
    return RescaledWarped(product, offsets, factors)


def _to_plain_mixture(rescaled: RescaledWarped) -> Mixture:
    """Approximate `rescaled` on the target's scale, by kernels over which its map is linear."""
    low, high = rescaled.interval(0.99)
    scales = FLAT_PRIOR_WIDTH * (high - low)
    mesh = rescaled.multiply(Mixture._from_validated(np.ones(1), low[:, None], scales[:, None]))
    return Mixture._from_validated(mesh.weights, mesh.means, np.minimum(mesh.scales, MAX_SCALE))


def _limit_pair_count(left: JointMixture, right: JointMixture) -> tuple[JointMixture, JointMixture]:
    """Merge similar kernels of the operands until they have MAX_TRANSFORMED_PAIRS pairs."""
    min_count = min(left._weights.shape[1], right._weights.shape[1])
    limit = max(math.isqrt(MAX_TRANSFORMED_PAIRS), MAX_TRANSFORMED_PAIRS // min_count)
    return _merge_kernels(left, limit), _merge_kernels(right, limit)


def _merge_kernels(mixture: JointMixture, max_kernels: int) -> JointMixture:
    _, n_kernels, n_targets = mixture._means.shape
    if n_kernels <= max_kernels:
        return mixture

    def list_kernels(rows: slice) -> KernelList:
        kernels = KernelList.from_mixture(mixture[rows], rows.stop - rows.start)
        # With factors, a merged kernel keeps the correlation that the means of its parts have.
        kernels.factors = kernels.get_factors()
        return reduce_kernels(kernels, mixture._periods, max_kernels)

    shape, n_threads = (len(mixture), n_targets), mixture.n_threads
    parameters = build_parameters(list_kernels, shape, n_kernels * n_targets**2, n_threads)
    return JointMixture._from_validated(**parameters, period=mixture.period, n_threads=n_threads)


def _split_transforms(distribution: Distribution) -> tuple[Any, Transforms]:
    """Return the latent mixture of `distribution`, and the transform of each target."""
    match distribution:
        case Warped():
            return distribution._base, (distribution._transform,)
        case JointWarped():
            return distribution._base, distribution._transforms
        case JointMixture():
            return distribution, (None,) * len(distribution.period)
    return distribution, (None,)


def _check_operands(first: Distribution, second: Any) -> int:
    """Validate `second` against `first`, and return the number of rows in their product."""
    if not isinstance(second, BaseMixture | Warped | JointWarped):
        raise TypeError(
            "other must be a Mixture, JointMixture, Warped or JointWarped, "
            f"not {type(second).__name__}."
        )
    _check_targets(first, second)
    if len(first) != len(second) and 1 not in (len(first), len(second)):
        raise ValueError(
            f"other must have 1 row or the same number of rows, {len(first)}, "
            f"but has {len(second)} rows."
        )
    return len(second) if len(first) == 1 else len(first)


def _check_targets(first: Distribution, second: Any) -> None:
    expected, actual = (
        f"(n, {len(operand.period)})" if isinstance(operand.period, tuple) else "(n,)"
        for operand in (first, second)
    )
    if expected != actual:
        raise ValueError(
            f"other must have the same number of targets, with samples of shape {expected}, but "
            f"its samples have shape {actual}. Use marginal to select targets."
        )
    if first.period != second.period:
        raise ValueError(
            f"other must have the same period, {first.period}, but has period={second.period}."
        )
