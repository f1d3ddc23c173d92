"""The mean and variance of each target's predicted mixture, on the latent scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mdnreg._mdn import defaults
from mdnreg._mdn.targets import Targets
from mdnreg._utils.types import Array


class Moments(NamedTuple):
    """Each array has shape (c, n). An angle's are those of the closest wrapped normal."""

    means: Array
    variances: Array
    # The part of `variances` that is within the kernels.
    kernel_variances: Array


def compute_moments(weights: Array, means: Array, scales: Array, targets: Targets) -> Moments:
    """`weights` has shape (K, n). `means` and `scales` have shape (c, K, n) or (c, K, 1)."""

    def average(values: Array) -> Array:
        return values[:, 0] @ weights if values.shape[1] == 1 else np.vecdot(weights.T, values.T)

    moments = np.empty((3, len(targets), weights.shape[1]))
    for j, target in enumerate(targets.columns):
        if period := target.family.period:
            radius = period / (2 * np.pi)
            lengths = np.exp(-0.5 * (scales[j] / radius) ** 2)
            resultant = average(lengths * np.exp(1j * means[j] / radius))
            lengths = np.array([np.abs(resultant), average(lengths)])
            lengths = np.clip(lengths, *defaults.RESULTANT_LENGTH_RANGE)
            moments[0, j] = radius * np.angle(resultant)
            moments[1:, j] = -2 * radius**2 * np.log(lengths)
        else:
            offsets = means[j] - target.location
            mean, within = average(offsets), average(scales[j] ** 2)
            between = average(offsets**2) - mean**2
            between = np.maximum(between, 0)
            moments[:, j] = target.location + mean, within + between, within
    return Moments(*moments)


def wrap_differences(differences: Array, periods: Sequence[float | None]) -> Array:
    """Return the (c, ...) `differences`, with those of angles reduced to half a period."""
    return np.array(
        [
            (row + period / 2) % period - period / 2 if period else row
            for row, period in zip(differences, periods, strict=True)
        ]
    )
