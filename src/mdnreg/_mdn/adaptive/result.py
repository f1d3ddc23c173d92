"""What every training method returns."""

from dataclasses import dataclass

from mdnreg._mdn.adaptive.model import Ensemble
from mdnreg._optimize.state import History
from mdnreg._utils.types import Array, Indices


@dataclass(frozen=True)
class Evidence:
    """The log evidence of one model, its number of well-determined weights and its mean loss."""

    log_evidence: float
    gamma: float
    nll: float


@dataclass(frozen=True)
class EvidenceCorrection:
    """What the terms between layers change in the last round's record of the best network."""

    network_index: int
    log_evidence_shift: float
    nll_shift: float
    gamma: float

    @classmethod
    def from_evidence(cls, index: int, history: History, evidence: Evidence) -> EvidenceCorrection:
        log_evidence_shift = float(evidence.log_evidence - history[-1]["log_evidence"])
        nll_shift = float(evidence.nll - history[-1]["nll"])
        return cls(index, log_evidence_shift, nll_shift, float(evidence.gamma))

    def apply(self, history: History) -> Evidence:
        log_evidence = float(history[-1]["log_evidence"] + self.log_evidence_shift)
        return Evidence(log_evidence, self.gamma, float(history[-1]["nll"] + self.nll_shift))


@dataclass(frozen=True)
class NetworkState:
    """What training needs to continue a `FittedNetwork`, and prediction does not."""

    alphas: Array
    # Those of `Architecture` and `Head`. `skip_groups` is empty without a skip connection.
    skip_groups: Indices
    n_split_columns: int
    # The biases before their calibration.
    output_biases: Array
    # The prior variance of each of the network's tables.
    table_variances: Array


@dataclass(frozen=True)
class EnsembleState:
    """The state of each trained network, and the input transform of every second one."""

    networks: list[NetworkState]
    whitening: Array | None
    correction: EvidenceCorrection


@dataclass(frozen=True)
class TrainingResult:
    """A fitted ensemble and the diagnostics of its training."""

    ensemble: Ensemble
    # For each round, the mean over the networks.
    history: History
    # The group of weights for each alpha in `history`.
    group_names: list[str]
    converged: bool
    # The mean over the ensemble. None for early stopping.
    evidence: Evidence | None = None
    # None for early stopping.
    state: EnsembleState | None = None
