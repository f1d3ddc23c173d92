"""A Bayesian linear regression as a member of the ensemble: a network with no hidden layer."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from mdnreg._core import mdn as core
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import Architecture
from mdnreg._mdn.adaptive.encoded_batch import EncodedBatch
from mdnreg._mdn.adaptive.head import Head
from mdnreg._mdn.adaptive.linear import LinearRegression
from mdnreg._mdn.adaptive.model import LOG_SCALE_NODES, Ensemble, FittedNetwork
from mdnreg._mdn.adaptive.result import Evidence
from mdnreg._utils.types import Array


def make_linear_network(
    regression: LinearRegression, template: Architecture, batch: EncodedBatch, weight_sum: float
) -> tuple[FittedNetwork, Evidence]:
    """Return the network for the inputs and targets of `template`, and its evidence on `batch`."""
    head = replace(template.head, n_adaptive_kernels=1, edited_basis=None, n_split_columns=0)
    architecture = Architecture(template.input_columns, (), head)
    weights, n_targets = np.zeros(architecture.n_weights), len(head.targets)
    (layer,) = architecture.split_by_layer(weights)
    layer[head.mean_starts] = np.column_stack([regression.coefficients, regression.intercepts])
    scales = _write_conditionals(regression, head, layer)

    rows = batch.select_rows(slice(defaults.MAX_USAGE_ROWS), np.float64)
    loss = core.compute_loss_and_gradient(
        architecture.layout,
        weights,
        rows.inputs,
        rows.observations,
        head.min_added_variance,
        np.empty_like(weights),
    )
    nll = loss / rows.sample_weight.sum() - head.log_kernel_mass
    n_pairs = len(head.regression_pairs)
    information = np.r_[scales**-2, np.full(n_targets, 2), np.ones(n_pairs)] * weight_sum
    bias_terms = np.log1p(information / defaults.OUTPUT_BIAS_PRECISION).sum() / 2
    evidence = Evidence(
        log_evidence=regression.log_occam_factor - bias_terms - weight_sum * nll,
        gamma=regression.gammas.sum(),
        nll=nll,
    )
    # The networks do not shrink their correlations, so only the predictions use that covariance.
    shrunk = replace(regression, covariance=regression.predictive_covariance)
    scales = _write_conditionals(shrunk, head, layer)
    # Prediction multiplies the variance of the log scale by the leverage, too.
    mean_leverage = (regression.gammas.mean() + 1) / weight_sum
    degrees_of_freedom = np.maximum(weight_sum - 1 - regression.gammas[:, None], 1)
    network = replace(
        FittedNetwork.from_weights(architecture, weights, None, None),
        leverage_root=regression.leverage_root,
        centre_variances=scales[:, None] ** 2,
        log_scale_variances=1 / (2 * degrees_of_freedom * mean_leverage),
    )
    if 2 * degrees_of_freedom.min() < defaults.MIN_LOG_SCALE_DEVIATION**-2:
        network = replace(network, split_nodes=LOG_SCALE_NODES)
    return network, evidence


def _write_conditionals(regression: LinearRegression, head: Head, layer: Array) -> Array:
    """Write the biases of `layer` that describe the covariance. Return the conditional scales."""
    coefficients, scales = head.compute_conditionals(regression.covariance)
    layer[head.coefficient_starts, -1] = coefficients
    layer[head.scale_starts, -1] = np.log(scales)
    return scales


def add_linear_member(
    ensemble: Ensemble,
    evidence: Evidence,
    linear: FittedNetwork,
    linear_evidence: Evidence,
    weight_sum: float,
) -> tuple[Ensemble, Evidence]:
    """Mix the linear model into `ensemble`, with odds that follow the log Bayes factor.

    Return the new ensemble, and the evidence of whichever model has the larger weight.
    """
    difference = linear_evidence.log_evidence - evidence.log_evidence
    # One mode's Laplace approximation understates a network's evidence. Akaike's criterion has no
    # such bias, and counts as far as gamma is small enough for it to hold.
    akaike_difference = weight_sum * (evidence.nll - linear_evidence.nll)
    akaike_difference += evidence.gamma - linear_evidence.gamma
    saturation = evidence.gamma / (weight_sum * len(ensemble.targets))
    difference += akaike_difference * max(1 - saturation / defaults.MAX_AKAIKE_SATURATION, 0)
    error = defaults.EVIDENCE_ERROR + defaults.EVIDENCE_ERROR_PER_GAMMA * min(
        evidence.gamma, np.sqrt(defaults.MAX_PROPORTIONAL_GAMMA * evidence.gamma)
    )
    weight = min(float(expit(difference / error)), defaults.MAX_LINEAR_WEIGHT)
    if weight < defaults.MIN_LINEAR_WEIGHT:
        return ensemble, evidence
    weights = np.r_[(1 - weight) * ensemble.network_weights, weight]
    ensemble = replace(ensemble, networks=[*ensemble.networks, linear], network_weights=weights)
    return ensemble, linear_evidence if difference > 0 else evidence
