"""What a fitted `MDN` keeps, so that a later fit can continue from it."""

from dataclasses import dataclass
from typing import NamedTuple

from mdnreg._data.chunked_dataset import Cause
from mdnreg._data.table.schema import TableSchema
from mdnreg._mdn.adaptive.model import Ensemble
from mdnreg._mdn.adaptive.result import EnsembleState
from mdnreg._mdn.adaptive.warm_start.summary import DataSummary
from mdnreg._mdn.trend import LinearTrend
from mdnreg._utils.types import Array


class Checksums(NamedTuple):
    """CRC-32 values of the parameters that define the model, and of those that affect training."""

    model: int
    training: int


@dataclass(frozen=True)
class DataState:
    """A description of the data and the parameters that an ensemble was trained with."""

    summary: DataSummary
    checksums: Checksums
    # The effective sample size, and the (2, d) ranges of the features, that the sizes of the
    # networks and their encodings were chosen for.
    initial_size: float
    initial_ranges: Array
    # The fraction of the rows that are newer than the last training to convergence.
    stale_fraction: float = 0.0


@dataclass(frozen=True)
class PreviousFit:
    """The parts of a fitted estimator that a warm refit reads. It modifies none of them."""

    state: DataState
    ensemble: Ensemble
    ensemble_state: EnsembleState
    trend: LinearTrend | None
    schema: TableSchema
    design_effects: dict[Cause, float]
    converged: bool
    # The number of well-determined weights per effective row.
    gamma_per_row: float
