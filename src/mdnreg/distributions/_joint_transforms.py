"""The maps between points of several targets and their latent values, one transform per target."""

import numpy as np

from mdnreg._utils.types import Array
from mdnreg.distributions._transform import Transform

# None leaves a target unchanged.
type Transforms = tuple[Transform | None, ...]


def invert_in_place(transforms: Transforms, points: Array) -> Array:
    """Map latent `points`, whose last axis is the target, to the targets' values."""
    for j, transform in enumerate(transforms):
        if transform is not None:
            points[..., j] = transform.inverse(points[..., j])
    return points


def to_latent_intervals(transforms: Transforms, points: Array) -> tuple[Array, Array, Array]:
    """Return the latent low and high ends of `points`, and each point's summed log factor."""
    columns = points.reshape(-1, len(transforms)).T
    intervals = np.zeros((3, *columns.shape))
    for j, (values, transform) in enumerate(zip(columns, transforms, strict=True)):
        if transform is None:
            intervals[:2, j] = values
        else:
            intervals[:, j] = transform.to_intervals(values)
    lows, highs = (ends.T.reshape(points.shape) for ends in intervals[:2])
    return lows, highs, intervals[2].sum(axis=0)
