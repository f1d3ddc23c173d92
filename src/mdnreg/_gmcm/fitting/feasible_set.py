"""The lattices to which generated rows are rounded, and the constraints that they satisfy."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from mdnreg._data.chunked_dataset import ChunkedDataset
from mdnreg._data.lattice import Lattice, drop_stray_values, infer_lattice, infer_monthly_lattice
from mdnreg._data.table.columns import Kind
from mdnreg._data.table.decoding import SECONDS_PER_UNIT
from mdnreg._data.table.schema import FeatureSchema
from mdnreg._gmcm import defaults
from mdnreg._gmcm.constraints.detection import detect_constraints
from mdnreg._gmcm.constraints.enforcement import FeasibleSet
from mdnreg._gmcm.domain import Domain
from mdnreg._gmcm.fitting.joint import ColumnConfig
from mdnreg._gmcm.placeholders import insert_values
from mdnreg._gmcm.training_data import TrainingData
from mdnreg._margins import METHODS, Margin
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.types import Array


def fit_feasible_set(
    data: TrainingData,
    dataset: ChunkedDataset,
    configs: Sequence[ColumnConfig],
    margins: Sequence[Margin],
) -> FeasibleSet:
    """`dataset` and `configs` have the modelled columns, and `margins` has all of them."""
    sample = dataset.sample_batch(defaults.MAX_DOMAIN_ROWS, np.random.default_rng(0))
    features = list(compress(data.schema.features, data.is_modelled))
    fitted_margins = list(compress(margins, data.is_modelled))
    lattices = list(map(_fit_lattice, sample.X.T, features, configs, fitted_margins, strict=True))
    constraints = detect_constraints(dataset, sample, features, Domain(fitted_margins, lattices))
    return FeasibleSet(
        Domain(margins, insert_values(lattices, data.is_modelled, Lattice())),
        [constraint.map_columns(np.flatnonzero(data.is_modelled)) for constraint in constraints],
    )


def _fit_lattice(x: Array, feature: FeatureSchema, config: ColumnConfig, margin: Margin) -> Lattice:
    """Return a column's lattice, unless the options rule it out or the margin applies it."""
    is_inferred = isinstance(config.method, str) and config.method in METHODS
    if not is_inferred or config.options.discrete is not None:
        return Lattice()
    observed, period = x[~np.isnan(x)], config.options.period
    values, counts = np.unique(observed % period if period else observed, return_counts=True)
    is_date = feature.kind is Kind.DATETIME and not period
    if is_date and (lattice := infer_monthly_lattice(values)).step:
        return lattice
    if isinstance(margin, ColumnTransform) and margin.schema.is_discrete:
        return Lattice()
    return infer_lattice(
        drop_stray_values(values, counts.astype(float)), SECONDS_PER_UNIT.get(feature.kind, 1)
    )
