"""Columns that the fit leaves out: identifiers, and the constant columns of an imputer.

Each is put back as an independent standard normal column, so that column indices are the same
everywhere. It is NaN in every prediction, and so has no effect.
"""

from dataclasses import replace

import numpy as np

from mdnreg._gmcm.mixture_margin import MixtureMargin
from mdnreg._gmcm.model import JointModel, create_joint_model
from mdnreg._utils.types import Mask


def insert_values[Value](values: list[Value], is_modelled: Mask, placeholder: Value) -> list[Value]:
    """Return a list with the `values` of the modelled columns, and `placeholder` for the others."""
    remaining = iter(values)
    return [next(remaining) if keep else placeholder for keep in is_modelled]


def insert_placeholders(model: JointModel, is_modelled: Mask) -> JointModel:
    """Return the model of all columns, given that of the columns in `is_modelled`."""
    if is_modelled.all():
        return model
    latent = model.latent.select_columns(np.maximum(is_modelled.cumsum() - 1, 0))
    is_kept = np.outer(is_modelled, is_modelled)
    latent = replace(
        latent,
        means=latent.means * is_modelled,
        covariances=np.where(is_kept, latent.covariances, np.eye(len(is_modelled))),
        level_probabilities={j: p for j, p in latent.level_probabilities.items() if is_modelled[j]},
    )
    ones = np.ones(len(latent.weights))
    placeholder = MixtureMargin(latent.weights, 0 * ones, ones)
    margins = insert_values(list(model.margins), is_modelled, placeholder)
    return create_joint_model(margins, latent)
