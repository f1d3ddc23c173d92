"""The options of each target of a network, checked against all the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.column_options import UNBOUNDED, ColumnOptions, check_column_options
from mdnreg._data.schema import require_multiples, require_within_bounds
from mdnreg._mdn.targets import Targets
from mdnreg._utils import arrays
from mdnreg._utils.checks import broadcast_to_columns, is_auto
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class TargetOptions:
    """What is known about one target before its values are read."""

    column: ColumnOptions
    may_transform: bool
    # Whether the transform should stretch a sharp edge, which adaptive kernels cannot follow.
    needs_soft_edges: bool
    # Names the column in errors.
    label: str
    # The minimum and the maximum over all training rows, if they are known.
    value_range: tuple[float, float] | None


def check_target_options(
    estimator: Any, n_targets: int, y: Any, extremes: Array
) -> list[TargetOptions]:
    """Return each target's options. The rows `extremes` include the minima and maxima of `y`."""
    names = arrays.get_column_names(y)
    columns = check_column_options(
        n_targets,
        names,
        period=estimator.period,
        resolution=estimator.resolution,
        bounds=estimator.bounds,
        discrete=estimator.discrete,
    )
    transforms = broadcast_to_columns(
        "target_transform", estimator.target_transform, n_targets, names, default="auto"
    )
    result = []
    for j, (column, transform) in enumerate(zip(columns, transforms, strict=True)):
        label = arrays.format_column_label("y", y, j)
        if transform is not None and not is_auto(transform):
            raise ValueError(f'target_transform must be "auto" or None; got {transform!r}.')
        # A spherical kernel has one variance in the targets' own units.
        is_spherical = getattr(estimator, "covariance", None) == "spherical"
        if transform is None or is_spherical:
            cause = 'covariance="spherical"' if is_spherical else "target_transform=None"
            if column.discrete or column.bounds not in (None, UNBOUNDED):
                raise ValueError(
                    f"{cause} gives {label} a plain mixture, which cannot have bounds "
                    f"or be discrete; got bounds={estimator.bounds!r} and "
                    f"discrete={estimator.discrete!r}."
                )
            column = replace(column, bounds=UNBOUNDED, discrete=False)
        value_range = float(extremes[:, j].min()), float(extremes[:, j].max())
        require_within_bounds(np.array(value_range), column.bounds or UNBOUNDED, label)
        may_transform = not (transform is None or is_spherical or column.period)
        result.append(
            TargetOptions(
                column, may_transform, estimator._has_adaptive_kernels, label, value_range
            )
        )
    return result


def require_discrete_values(
    dataset: ChunkedDataset, targets: Targets, options: Sequence[TargetOptions]
) -> None:
    """Check `discrete=True` on every row, since the targets were described from a sample."""
    for j, (target, target_options) in enumerate(zip(targets.columns, options, strict=True)):
        if target_options.column.discrete:
            dataset.map_chunks(
                partial(
                    _require_multiples_in_chunk, j, target.recorded_resolution, target_options.label
                )
            )


def _require_multiples_in_chunk(column: int, resolution: float, label: str, chunk: Chunk) -> None:
    require_multiples(chunk.y[chunk.mask, column].astype(float), resolution, label)
