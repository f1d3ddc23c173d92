"""A fitted ensemble of networks, and its Laplace predictive distribution."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mdnreg._core import mdn as core
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import Architecture
from mdnreg._mdn.adaptive.curvature import KroneckerCurvature
from mdnreg._mdn.adaptive.embeddings import COORDINATE, EmbeddingTables
from mdnreg._mdn.adaptive.head import Head
from mdnreg._mdn.context import KernelArrays, make_predictive_config
from mdnreg._mdn.inputs import InputEncoder
from mdnreg._mdn.targets import Targets
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array

# The possible values of `FittedNetwork.split_nodes`.
UNSPLIT_NODES = np.array([[1.0, 0, 0, 0]])
# Two-point Gauss-Hermite quadrature over an uncertain log scale.
LOG_SCALE_NODES = np.array([[0.5, -1, 0, 0], [0.5, 1, 0, 0]])
ROUNDING_NODES = np.array(defaults.ROUNDING_NODES)
NO_COORDINATES = InputEncoder.from_definitions([], max_abs_value=1)


def _choose_split_nodes(head: Head, curvature: KroneckerCurvature) -> Array:
    """Return the nodes for the main cause of non-Gaussian kernels: rounding or scale variance."""
    masses = curvature.kernel_masses
    if len(head.targets) == 1 and head.targets.columns[0].resolution:
        rounding_mass = np.vdot(head.min_added_variance, curvature.centre_information)
        if rounding_mass > defaults.MIN_ROUNDING_VARIANCE_FRACTION * masses.sum():
            return ROUNDING_NODES
    variance_sum = np.vdot(curvature.log_scale_variances, masses) * curvature.prior_inflation
    if variance_sum > defaults.MIN_LOG_SCALE_DEVIATION**2 * masses.sum():
        return LOG_SCALE_NODES
    return UNSPLIT_NODES


@dataclass(frozen=True)
class FittedNetwork:
    """One network with its posterior uncertainty. Variances are (c, K), in the head's units."""

    architecture: Architecture
    weights: Array
    # A row's leverage is |leverage_root @ h|**2, where h is its last hidden layer.
    leverage_root: Array
    # The posterior variances at a leverage of 1.
    centre_variances: Array
    log_scale_variances: Array
    # The bounds on each kernel's variance.
    min_variances: Array
    max_variances: Array
    # Prediction splits each kernel into one kernel per row. The columns, which
    # the core's `SplitNode` defines, are weight, log_scale_shift, mean_shift, variance_reduction.
    split_nodes: Array
    # What the uncertainty of the skip connection adds to each row's relative variance.
    skip_variance: float = 0.0
    embeddings: EmbeddingTables | None = None

    @classmethod
    def from_weights(
        cls,
        architecture: Architecture,
        weights: Array,
        input_transform: Array | None,
        curvature: KroneckerCurvature | None,
    ) -> FittedNetwork:
        """Merge `input_transform` into the first layer. Without `curvature`, weights are exact."""
        # Only the prior of training distinguishes the columns that splits have added.
        weights, head = weights.copy(), replace(architecture.head, n_split_columns=0)
        architecture = replace(architecture, head=head)
        if input_transform is not None:
            first_layer = architecture.split_by_layer(weights)[0]
            first_layer[:] = first_layer @ input_transform
            if architecture.has_skip:
                skip = architecture.split_by_block(weights)[-1]
                transformed_skip = skip @ input_transform[:-1, :-1]
                skip[:] = transformed_skip
        min_variances, max_variances = head.variance_bounds
        if curvature is None:
            leverage_root = np.zeros((1, architecture.layer_sizes[-2] + 1))
            centre_variances = log_scale_variances = np.zeros(min_variances.shape)
            split_nodes = UNSPLIT_NODES
        else:
            leverage_root = curvature.leverage_root
            centre_variances = curvature.centre_variances
            log_scale_variances = curvature.log_scale_variances
            split_nodes = _choose_split_nodes(head, curvature)
        return cls(
            architecture=architecture,
            weights=weights,
            leverage_root=leverage_root,
            centre_variances=centre_variances,
            log_scale_variances=log_scale_variances,
            min_variances=min_variances,
            max_variances=max_variances,
            split_nodes=split_nodes,
            skip_variance=curvature.skip_variance if curvature else 0.0,
        )


@dataclass(frozen=True)
class Ensemble(PickleFieldsMixin):
    """A mixture of `networks`, with mixing coefficients `network_weights`."""

    inputs: InputEncoder
    networks: list[FittedNetwork]
    network_weights: Array
    # The coordinates that the networks' embeddings read.
    coordinates: InputEncoder = NO_COORDINATES

    @property
    def _head(self) -> Head:
        """The first network's head, for attributes that do not depend on the kernel count."""
        return self.networks[0].architecture.head

    @property
    def targets(self) -> Targets:
        return self._head.targets

    @cached_property
    def _n_kernels(self) -> int:
        n_network_kernels = sum(
            network.architecture.head.n_kernels * len(network.split_nodes)
            for network in self.networks
        )
        return n_network_kernels + len(self.targets.background_weights)

    def replace_targets(self, targets: Targets) -> Ensemble:
        networks = []
        for network in self.networks:
            head = replace(network.architecture.head, targets=targets)
            networks.append(replace(network, architecture=replace(network.architecture, head=head)))
        return replace(self, networks=networks)

    def remove_unused_coordinates(self) -> Ensemble:
        """Return the ensemble without the coordinates that no table reads."""
        tables = [network.embeddings for network in self.networks]
        is_used = np.zeros(len(self.coordinates), bool)
        for entry in filter(None, tables):
            is_used[entry.lookups[:, COORDINATE]] = True
        networks = [
            replace(network, embeddings=entry and entry.renumber_coordinates(is_used.cumsum() - 1))
            for network, entry in zip(self.networks, tables, strict=True)
        ]
        return replace(self, networks=networks, coordinates=self.coordinates.select_inputs(is_used))

    def make_predictive(self) -> core.Predictive:
        scales = np.array([target.scale for target in self.targets.columns])
        shared_scales = scales * self._head.has_shared_scale
        return core.EnsemblePredictive(
            make_predictive_config(self.inputs, self.targets),
            coordinates=self.coordinates,
            networks=self.networks,
            network_weights=self.network_weights,
            spherical_factors=(shared_scales / (shared_scales.max() or 1)) ** 2,
        )

    def allocate_kernels(self, n_rows: int, *, with_model_variances: bool) -> KernelArrays:
        shape = len(self.targets), self._n_kernels, n_rows
        return KernelArrays(
            np.empty(shape[1:]),
            np.empty(shape),
            np.empty(shape),
            np.empty(shape) if with_model_variances else None,
            np.zeros((shape[0], *shape)) if self._head.regression_pairs else None,
        )
