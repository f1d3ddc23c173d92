"""Detection of rounded targets that have many values, but less noise than one step."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mdnreg._data.schema import is_on_lattice
from mdnreg._mdn import defaults
from mdnreg._mdn.background import remove_background
from mdnreg._mdn.context import FittedModel, TrainingContext
from mdnreg._mdn.target_options import TargetOptions
from mdnreg._mdn.targets import Target
from mdnreg._utils.types import Array


def mark_coarse_rounding(
    model: FittedModel, context: TrainingContext, options: Sequence[TargetOptions]
) -> list[TargetOptions] | None:
    """Return options for a second fit if a continuous target's noise is under a step.

    A smooth density cannot then give each value its probability, and its intervals are too wide.
    """
    columns = context.targets.columns
    is_candidate = [
        not context.trend and _may_be_discrete(target, entry, y)
        for target, entry, y in zip(columns, options, context.sample.y.T, strict=False)
    ]
    if not any(is_candidate):
        return None
    X = context.sample.X[:: 1 + len(context.sample) // defaults.ROUNDING_PROBE_ROWS]
    model = model.replace_targets(remove_background(context.targets))
    kernels = model.allocate_kernels(len(X), with_model_variances=False)
    model.make_predictive().write_kernels(X, kernels, 0)
    offsets = kernels.means - (kernels.weights * kernels.means).sum(axis=1, keepdims=True)
    # The scale of a circular kernel may be infinite, and no circular target is a candidate.
    with np.errstate(invalid="ignore"):
        variances = (kernels.weights * (offsets**2 + kernels.scales**2)).sum(axis=1)
    scales = np.sqrt(np.median(variances, axis=1))
    steps = np.array([target.resolution * target.scale for target in columns])
    is_coarse = is_candidate & (scales < defaults.MAX_COARSE_SCALE * steps)
    if not is_coarse.any():
        return None
    return [
        replace(entry, column=replace(entry.column, is_coarsely_rounded=bool(flag)))
        for entry, flag in zip(options, is_coarse, strict=True)
    ]


def _may_be_discrete(target: Target, options: TargetOptions, y: Array) -> bool:
    step = target.recorded_resolution
    if not (step and options.may_transform and options.column.discrete is None):
        return False
    is_discrete = target.transform is not None and target.transform.schema.is_discrete
    return not is_discrete and bool(is_on_lattice(y, step, y[0]).all())
