"""Serialization of the state that lets `MDN(warm_start=True)` continue a loaded model."""

import numpy as np

from mdnreg._mdn.adaptive.architecture import SKIP_GROUP_NAMES
from mdnreg._mdn.adaptive.model import Ensemble, FittedNetwork
from mdnreg._mdn.adaptive.result import EnsembleState, EvidenceCorrection, NetworkState
from mdnreg._mdn.adaptive.warm_start.networks import restore_architecture
from mdnreg._mdn.adaptive.warm_start.state import Checksums, DataState
from mdnreg._mdn.adaptive.warm_start.summary import DataSummary
from mdnreg._persistence.record import (
    FINITE,
    POSITIVE,
    PROBABILITY,
    STANDARDIZED,
    STANDARDIZED_POSITIVE,
    Fields,
    Record,
)

NON_NEGATIVE = 0.0, FINITE[1]
MAX_CHECKSUM = 2**32 - 1


def write_warm_state(ensemble: EnsembleState, data: DataState) -> Fields:
    summary, correction = data.summary, ensemble.correction
    return {
        "networks": [_write_network_state(network) for network in ensemble.networks],
        "whitening": None if ensemble.whitening is None else {"matrix": ensemble.whitening},
        "evidence": {
            "network_index": correction.network_index,
            "log_evidence_shift": correction.log_evidence_shift,
            "nll_shift": correction.nll_shift,
            "gamma": correction.gamma,
        },
        "sketch": summary.sketch,
        "mean_log_density": summary.mean_log_density,
        "log_density_deviation": summary.log_density_deviation,
        "missing_counts": summary.missing_counts,
        "target_ranges": summary.target_ranges,
        "tie_fractions": summary.tie_fractions,
        "model_checksum": data.checksums.model,
        "training_checksum": data.checksums.training,
        "initial_size": float(data.initial_size),
        "initial_ranges": data.initial_ranges,
        "stale_fraction": data.stale_fraction,
    }


def read_warm_state(
    record: Record, ensemble: Ensemble, n_features: int
) -> tuple[EnsembleState, DataState]:
    networks = [network for network in ensemble.networks if network.architecture.hidden_sizes]
    records = record.read_records("networks")
    requirement = f"have an entry for each of {len(networks)} trained networks; got {len(records)}"
    record.require_field(len(records) == len(networks), "networks", requirement)
    whitening, n_targets = None, len(ensemble.targets)
    if whitening_record := record.read_optional_record("whitening"):
        shape = (len(ensemble.inputs) + 1,) * 2
        whitening = whitening_record.read_floats("matrix", shape, STANDARDIZED)
    summary = DataSummary(
        sketch=record.read_floats("sketch", (None,), PROBABILITY),
        mean_log_density=record.read_number("mean_log_density"),
        log_density_deviation=record.read_number("log_density_deviation", NON_NEGATIVE),
        missing_counts=record.read_floats("missing_counts", (n_features,), NON_NEGATIVE),
        target_ranges=record.read_floats("target_ranges", (n_targets, 2)),
        tie_fractions=record.read_floats("tie_fractions", (n_targets,), PROBABILITY),
    )
    data = DataState(
        summary,
        Checksums(
            record.read_integer("model_checksum", 0, MAX_CHECKSUM),
            record.read_integer("training_checksum", 0, MAX_CHECKSUM),
        ),
        record.read_number("initial_size", POSITIVE),
        record.read_floats("initial_ranges", (2, n_features)),
        record.read_number("stale_fraction", PROBABILITY),
    )
    states = list(map(_read_network_state, records, networks, strict=True))
    evidence = record.read_record("evidence")
    correction = EvidenceCorrection(
        evidence.read_integer("network_index", 0, len(networks) - 1),
        evidence.read_number("log_evidence_shift"),
        evidence.read_number("nll_shift"),
        evidence.read_number("gamma"),
    )
    return EnsembleState(states, whitening, correction), data


def _write_network_state(state: NetworkState) -> Fields:
    return {
        "alphas": state.alphas,
        "skip_groups": state.skip_groups.astype(np.int64),
        "n_split_columns": int(state.n_split_columns),
        "output_biases": state.output_biases,
        "table_variances": state.table_variances,
    }


def _read_network_state(record: Record, network: FittedNetwork) -> NetworkState:
    architecture, head = network.architecture, network.architecture.head
    n_tables = len(network.embeddings.lookups) if network.embeddings else 0
    n_skip_inputs = len(architecture.input_columns) * architecture.has_skip
    state = NetworkState(
        record.read_floats("alphas", (None,), STANDARDIZED_POSITIVE),
        record.read_indices("skip_groups", n_skip_inputs, len(SKIP_GROUP_NAMES)),
        record.read_integer("n_split_columns", 0, head.n_kernels - 1),
        record.read_floats("output_biases", (head.n_outputs,), STANDARDIZED),
        record.read_floats("table_variances", (n_tables,), STANDARDIZED_POSITIVE),
    )
    n_groups = len(restore_architecture(network, state).group_names)
    requirement = f"have an entry for each of {n_groups} groups; got {len(state.alphas)}"
    record.require_field(len(state.alphas) == n_groups, "alphas", requirement)
    return state
