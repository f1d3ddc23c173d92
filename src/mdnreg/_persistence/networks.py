"""Serialization of both network types, and of their targets and trends.

String keys belong to the file format, and are independent of the attribute names.
"""

import math

import numpy as np

from mdnreg._mdn.adaptive.architecture import MAX_HIDDEN_LAYERS, Architecture
from mdnreg._mdn.adaptive.head import Head
from mdnreg._mdn.adaptive.model import Ensemble, FittedNetwork
from mdnreg._mdn.families import CircularNormal, Gaussian
from mdnreg._mdn.fixed.basis import RadialBasis
from mdnreg._mdn.fixed.grid import KernelAxis, KernelGrid
from mdnreg._mdn.fixed.model import FixedKernelNetwork
from mdnreg._mdn.inputs import GAIN, HIGH, LOW, MEAN, InputEncoder
from mdnreg._mdn.targets import Target, Targets
from mdnreg._mdn.trend import LinearTrend
from mdnreg._persistence.embeddings import read_coordinates, read_embeddings, write_embeddings
from mdnreg._persistence.inputs import write_inputs
from mdnreg._persistence.record import (
    FINITE,
    POSITIVE,
    PROBABILITY,
    PROBABILITY_SUM_TOLERANCE,
    STANDARDIZED,
    STANDARDIZED_NON_NEGATIVE,
    STANDARDIZED_POSITIVE,
    Fields,
    Record,
)
from mdnreg._persistence.transforms import read_transform, write_transform
from mdnreg._utils.types import Array, Mask

NON_NEGATIVE_VARIANCE = 0.0, 1e100
POSITIVE_VARIANCE = 1e-100, 1e100
MAX_SPLIT_NODES = 8
MAX_BACKGROUND_KERNELS = 5
# No fit reaches these, and a width times a span has a finite, positive square.
BACKGROUND_WIDTH_BOUNDS = 1e-6, 1e6
# The allowed number of entries in the prediction tables: a constant, plus a multiple of the number
# of stored weights. This keeps memory proportional to the size of the file.
BASE_TABLE_SIZE = 2**22
TABLE_SIZE_PER_WEIGHT = 256


def write_targets(targets: Targets) -> Fields:
    return {
        "columns": [_write_target(target) for target in targets.columns],
        "background_weights": targets.background_weights,
        "background_widths": targets.background_widths,
    }


def read_targets(record: Record) -> Targets:
    weights = record.read_floats("background_weights", (None,), PROBABILITY)
    record.require_field(
        len(weights) <= MAX_BACKGROUND_KERNELS,
        "background_weights",
        f"have at most {MAX_BACKGROUND_KERNELS} entries; got {len(weights)}",
    )
    record.require_field(
        weights[0] > 0 and weights.sum() < 1,
        "background_weights",
        f"have a positive first entry, and sum to less than 1; got {weights.tolist()}",
    )
    widths = record.read_floats("background_widths", weights.shape, BACKGROUND_WIDTH_BOUNDS)
    return Targets(tuple(map(_read_target, record.read_records("columns"))), weights, widths)


def _write_target(target: Target) -> Fields:
    return {
        "period": target.family.period,
        "location": target.location,
        "scale": target.scale,
        "resolution": target.resolution,
        "point_masses": target.point_masses,
        "point_mass_scales": target.point_mass_scales,
        "knots": target.knots,
        "transform": None if target.transform is None else write_transform(target.transform),
        "is_coarse": target.is_coarse,
    }


def _read_target(record: Record) -> Target:
    period = record.read_optional_number("period", POSITIVE)
    point_masses = record.read_floats("point_masses", (None,), STANDARDIZED, allow_empty=True)
    transform_record = record.read_optional_record("transform")
    record.require_field(
        period is None or transform_record is None, "transform", f"be null, since period={period}"
    )
    target = Target(
        family=Gaussian() if period is None else CircularNormal(period),
        location=record.read_number("location", FINITE if period is None else (-period, period)),
        scale=record.read_number("scale", POSITIVE if period is None else (period, period)),
        resolution=record.read_number("resolution", STANDARDIZED_NON_NEGATIVE),
        point_masses=point_masses,
        point_mass_scales=record.read_floats(
            "point_mass_scales", point_masses.shape, STANDARDIZED_POSITIVE
        ),
        knots=record.read_floats("knots", (None,), STANDARDIZED),
        transform=None
        if transform_record is None
        else read_transform(transform_record, allow_period=False),
        is_coarse=record.read_field("is_coarse", bool),
    )
    has_span = target.span >= STANDARDIZED_POSITIVE[0]
    record.require_field(has_span, "knots", f"span a positive length; got {target.span}")
    return target


def write_trend(trend: LinearTrend) -> Fields:
    return {
        "columns": trend.columns.astype(np.int64),
        "centers": trend.centers,
        "coefficients": trend.coefficients,
        "scales": trend.scales,
    }


def read_trend(record: Record, has_missing: Mask, targets: Targets) -> LinearTrend:
    """`has_missing` says for each feature whether it may contain NaN."""
    columns = record.read_indices("columns", None, len(has_missing))
    record.require_field(
        (columns[1:] > columns[:-1]).all() and not has_missing[columns].any(),
        "columns",
        "be strictly ascending, and exclude the features that may contain NaN",
    )
    coefficients = record.read_floats("coefficients", (len(columns), len(targets)))
    for index, target in enumerate(targets.columns):
        is_plain = target.transform is None and not target.family.is_circular
        requirement = f"be 0 for target {index}, which is circular or has a transform"
        is_valid = is_plain or not coefficients[:, index].any()
        record.require_field(is_valid, "coefficients", requirement)
    centers = record.read_floats("centers", columns.shape)
    scales = record.read_floats("scales", columns.shape, (0.0, FINITE[1]))
    return LinearTrend(columns, centers, coefficients, scales)


def write_fixed_kernel_network(network: FixedKernelNetwork) -> Fields:
    return {
        "metric": network.basis.metric,
        "centers": network.basis.centers,
        "width": network.basis.width,
        "is_supervised": network.basis.is_supervised,
        "axes": [{"means": axis.means, "scales": axis.scales} for axis in network.grid.axes],
        "weights": network.weights,
        "diffuse_logits": network.diffuse_logits,
    }


def read_fixed_kernel_network(
    record: Record, inputs: InputEncoder, targets: Targets, n_features: int
) -> FixedKernelNetwork:
    metric = record.read_floats("metric", (None, len(inputs)), STANDARDIZED)
    centers = record.read_floats("centers", (None, len(metric)), STANDARDIZED)
    width = record.read_number("width", (STANDARDIZED_POSITIVE[0], math.sqrt(FINITE[1] / 4)))
    basis = RadialBasis(metric, centers, width, record.read_field("is_supervised", bool))
    axis_records = record.read_records("axes", max_length=2)
    record.require_field(
        len(axis_records) == len(targets),
        "axes",
        f"have one entry for each of {len(targets)} targets; got {len(axis_records)}",
    )
    axes = tuple(map(_read_kernel_axis, axis_records, targets.columns, strict=True))
    n_kernels = math.prod(len(axis.means) for axis in axes)
    weights = record.read_floats("weights", (n_kernels, len(basis)), STANDARDIZED)
    diffuse_logits = record.read_floats("diffuse_logits", (n_kernels,), STANDARDIZED)
    return FixedKernelNetwork(inputs, basis, KernelGrid(targets, axes), weights, diffuse_logits)


def _read_kernel_axis(record: Record, target: Target) -> KernelAxis:
    means, n_point_masses = (
        record.read_floats("means", (None,), STANDARDIZED),
        len(target.point_masses),
    )
    requirement = f"outnumber the target's {n_point_masses} point masses; got {len(means)} entries"
    record.require_field(len(means) > n_point_masses, "means", requirement)
    scales = record.read_floats("scales", means.shape, STANDARDIZED_POSITIVE)
    return KernelAxis(target, means, scales)


def write_ensemble(ensemble: Ensemble) -> Fields:
    head = ensemble.networks[0].architecture.head
    return {
        "covariance": head.covariance,
        "n_rows": float(head.n_rows),
        "networks": [_write_network(network) for network in ensemble.networks],
        "network_weights": ensemble.network_weights,
        "coordinates": write_inputs(ensemble.coordinates),
    }


def read_ensemble(
    record: Record, inputs: InputEncoder, targets: Targets, n_features: int
) -> Ensemble:
    covariance = record.read_choice("covariance", ("full", "diag", "spherical"))
    n_rows = record.read_number("n_rows", (1.0, 1e150))
    coordinates = read_coordinates(record.read_record("coordinates"), n_features)
    networks = [
        _read_network(network_record, inputs, len(coordinates), targets, covariance, n_rows)
        for network_record in record.read_records("networks")
    ]
    # Prediction builds tables that are quadratic in these counts, while the file size is linear.
    kernel_counts = [network.architecture.head.n_kernels for network in networks]
    n_extra_columns = len(networks) + (covariance == "full") * len(targets) ** 2
    table_size = sum(count * (count + n_extra_columns) for count in kernel_counts)
    n_weights = sum(network.weights.size for network in networks)
    record.require_field(
        table_size <= BASE_TABLE_SIZE + TABLE_SIZE_PER_WEIGHT * n_weights,
        "networks",
        f"have fewer kernels; got {sum(kernel_counts)} kernels for {n_weights} weights",
    )
    weights = record.read_probabilities("network_weights", len(networks))
    return Ensemble(inputs, networks, weights, coordinates)


def _write_network(network: FittedNetwork) -> Fields:
    architecture, tables = network.architecture, network.embeddings
    layers, basis = architecture.split_by_layer(network.weights), architecture.head.edited_basis
    skip = architecture.split_by_block(network.weights)[-1] if architecture.has_skip else None
    return {
        "layers": [{"weights": matrix} for matrix in layers],
        "kernel_basis": None if basis is None else {"columns": basis},
        "skip": None if skip is None else {"weights": skip},
        "skip_variance": float(network.skip_variance),
        "embeddings": None if tables is None else write_embeddings(tables, len(layers[0])),
        "leverage_root": network.leverage_root,
        "split_nodes": network.split_nodes,
        "mean_variances": network.centre_variances,
        "log_scale_variances": network.log_scale_variances,
        "min_variances": network.min_variances,
        "max_variances": network.max_variances,
    }


def _read_network(
    record: Record,
    inputs: InputEncoder,
    n_coordinates: int,
    targets: Targets,
    covariance: str,
    n_rows: float,
) -> FittedNetwork:
    mean_variances = record.read_floats(
        "mean_variances", (len(targets), None), NON_NEGATIVE_VARIANCE
    )
    shape = mean_variances.shape
    log_scale_variances = record.read_floats("log_scale_variances", shape, NON_NEGATIVE_VARIANCE)
    min_variances = record.read_floats("min_variances", shape, POSITIVE_VARIANCE)
    max_variances = record.read_floats("max_variances", shape, POSITIVE_VARIANCE)
    is_ordered = (min_variances <= max_variances).all()
    record.require_field(is_ordered, "min_variances", "not exceed max_variances")

    n_kernels = shape[1]
    n_point_masses = sum(len(target.point_masses) for target in targets.columns)
    record.require_field(
        n_kernels > n_point_masses,
        "mean_variances",
        f"have more kernels than the targets' {n_point_masses} point masses; got {n_kernels}",
    )
    basis = None
    if basis_record := record.read_optional_record("kernel_basis"):
        basis = np.ascontiguousarray(basis_record.read_floats("columns", (n_kernels,) * 2, (-2, 2)))
    head = Head(targets, n_kernels - n_point_masses, covariance, n_rows, basis)

    tables, max_offsets = None, np.zeros(1)
    if table_record := record.read_optional_record("embeddings"):
        tables, max_offsets = read_embeddings(table_record, n_coordinates)
    lows, highs, means, gains = inputs.settings[:, [LOW, HIGH, MEAN, GAIN]].T
    max_inputs = np.maximum(np.abs(lows - means), np.abs(highs - means)) * gains
    *hidden_layers, output_layer = blocks = _read_layers(record, max_inputs, max_offsets.max())
    record.require_field(
        tables is None or (hidden_layers and len(max_offsets) == len(blocks[0])),
        "embeddings",
        f"have an entry for each unit of the first hidden layer; got {len(max_offsets)}",
    )
    skip_groups = None
    if skip_record := record.read_optional_record("skip"):
        blocks.append(skip_record.read_floats("weights", (len(targets), None), STANDARDIZED))
        is_valid = blocks[-1].shape[1] == len(inputs)
        is_valid = is_valid and (np.abs(blocks[-1]) @ max_inputs).max() <= STANDARDIZED[1]
        skip_record.require_field(is_valid, "weights", "have a bounded column for each input")
        skip_groups = np.zeros_like(inputs.columns)
    n_outputs, n_output_inputs = output_layer.shape
    # Compare the number of target pairs first, because `head.n_outputs` enumerates them all.
    n_pairs = _count_regression_pairs(targets) if covariance == "full" else 0
    record.require_field(
        n_pairs < n_outputs and n_outputs == head.n_outputs,
        "layers",
        f"have the outputs that the kernels need; got {n_outputs}",
    )
    return FittedNetwork(
        architecture=Architecture(
            inputs.columns, tuple(map(len, hidden_layers)), head, skip_groups
        ),
        weights=np.concatenate([matrix.ravel() for matrix in blocks]),
        leverage_root=record.read_floats("leverage_root", (None, n_output_inputs), STANDARDIZED),
        centre_variances=mean_variances,
        log_scale_variances=log_scale_variances,
        min_variances=min_variances,
        max_variances=max_variances,
        split_nodes=_read_split_nodes(record),
        skip_variance=record.read_number("skip_variance", STANDARDIZED_NON_NEGATIVE),
        embeddings=tables,
    )


def _count_regression_pairs(targets: Targets) -> int:
    """Each linear target that is not coarse is a regressor of every later linear target."""
    linear = [target for target in targets.columns if not target.family.is_circular]
    return sum(n_later for n_later, target in enumerate(linear[::-1]) if not target.is_coarse)


def _read_layers(record: Record, max_inputs: Array, max_offset: float) -> list[Array]:
    """Read the weight matrices, and check that no input or embedding can make a unit overflow."""
    layers: list[Array] = []
    max_activations = max_inputs
    for layer_record in record.read_records("layers", max_length=MAX_HIDDEN_LAYERS + 1):
        shape = None, len(max_activations) + 1
        layers.append(layer_record.read_floats("weights", shape, STANDARDIZED))
        # The activation function at most doubles the magnitude of its argument.
        max_activations = 2 * (np.abs(layers[-1]) @ np.r_[max_activations, 1] + max_offset)
        max_offset = 0.0
        is_bounded = max_activations.max() <= STANDARDIZED[1]
        layer_record.require_field(is_bounded, "weights", "not let the activations overflow")
    return layers


def _read_split_nodes(record: Record) -> Array:
    nodes = record.read_floats("split_nodes", (None, 4), (-10.0, 10.0))
    weights, _, _, variance_reductions = nodes.T
    requirement = f"have at most {MAX_SPLIT_NODES} rows; got {len(nodes)}"
    record.require_field(len(nodes) <= MAX_SPLIT_NODES, "split_nodes", requirement)
    record.require_field(
        (weights > 0).all()
        and abs(weights.sum() - 1) < PROBABILITY_SUM_TOLERANCE
        and (np.abs(variance_reductions) < 1).all(),
        "split_nodes",
        "have positive weights that sum to 1, and variance reductions between -1 and 1",
    )
    return nodes
