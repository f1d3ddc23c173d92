"""Serialization of a Gaussian mixture copula."""

import math
from dataclasses import replace

import numpy as np

from mdnreg._gmcm.copula import GaussianMixtureCopula
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._persistence.record import POSITIVE, Fields, Record
from mdnreg._utils.types import Array


def write_model(copula: GaussianMixtureCopula) -> Fields:
    size, n_scales = copula.effective_sample_size_, copula._latent.n_scales
    levels = [
        {"column": int(column), "probabilities": probabilities}
        for column, probabilities in copula._latent.level_probabilities.items()
    ]
    return (
        {
            "weights": copula.weights,
            "means": copula.means,
            "covariances": copula.covariances,
            "effective_sample_size": None if math.isnan(size) else size,
        }
        | ({"levels": levels} if levels else {})
        | ({"n_scales": n_scales} if n_scales > 1 else {})
    )


def read_model(record: Record, cls: type[GaussianMixtureCopula]) -> GaussianMixtureCopula:
    weights = record.read_probabilities("weights", None)
    means = record.read_floats("means", (len(weights), None))
    covariances = record.read_floats("covariances", (*means.shape, means.shape[1]))
    # The constructor validates the covariances. Its result is discarded, because its rescaling
    # would change the least significant bits.
    cls(weights, means, covariances)
    size = record.read_optional_number("effective_sample_size", POSITIVE)
    n_scales = record.read_integer("n_scales", 2, len(weights)) if "n_scales" in record else 1
    record.require_field(len(weights) % n_scales == 0, "n_scales", "divide the number of weights")
    gaussian = LatentMixture(weights, means, covariances, n_scales=n_scales)
    records = record.read_records("levels", means.shape[1]) if "levels" in record else []
    levels = dict(_read_level_column(child, gaussian) for child in records)
    return cls._from_latent(replace(gaussian, level_probabilities=levels), size or math.nan)


def _read_level_column(record: Record, mixture: LatentMixture) -> tuple[int, Array]:
    n_components, d = mixture.means.shape
    column = record.read_integer("column", 0, d - 1)
    errors = np.c_[mixture.means[:, column], mixture.covariances[:, column] - np.eye(d)[column]]
    record.require_field(
        np.allclose(errors, 0), "column", "have an independent standard normal latent variable"
    )
    probabilities = record.read_floats("probabilities", (n_components, None), POSITIVE)
    record.require_field(
        np.allclose(probabilities.sum(axis=1), 1), "probabilities", "have rows that sum to 1"
    )
    return column, probabilities
