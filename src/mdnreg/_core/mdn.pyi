# A parameter typed `object` is one of the records of `mdnreg._mdn`, whose fields the core reads by
# name: `layout` is a NetworkLayout, `config` a PredictiveConfig, and `kernels` a KernelArrays.
# `factors` holds LayerFactors, and `networks` holds FittedNetworks. `embeddings` is an
# EmbeddingState or None, and `input_encoder` and `coordinates` are InputEncoders.

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mdnreg._utils.types import Array, Float32Array, Indices

def encode_inputs(
    X: Array, input_encoder: object, out: Array, clipping_distances: Array
) -> None: ...
def evaluate_radial_basis(
    inputs: Array, metric: Array, coefficients: Array, out: Array
) -> None: ...
def multiply_block(matrix: Array, block: Array, out: Array) -> None: ...
def compute_loss_and_gradient(
    layout: object,
    weights: Array,
    inputs: Array,
    observations: Array,
    added_variance: Array,
    gradient: Array,
) -> float: ...
def accumulate_fisher_factors(
    layout: object,
    weights: Float32Array,
    inputs: Float32Array,
    observations: Float32Array,
    added_variance: Array,
    embeddings: object = None,
    *,
    start: int,
    signs: NDArray[np.int8],
    weight_fraction: float,
    factors: Sequence[object],
    information: Array,
) -> None: ...
def write_fisher_roots(
    layout: object,
    weights: Float32Array,
    inputs: Float32Array,
    observations: Float32Array,
    added_variance: Array,
    embeddings: object = None,
    *,
    signs: NDArray[np.int8],
    activations: Float32Array,
    deltas: Float32Array,
) -> None: ...
def add_table_covariances(
    lookups: Indices, coordinates: Float32Array, variances: Array, covariance: Float32Array
) -> None: ...
def count_table_rows(
    lookups: Indices,
    coordinates: Float32Array,
    sample_weights: Float32Array,
    start: int,
    stop: int,
    counts: Array,
) -> None: ...
def accumulate_embedding_gradients(
    layout: object,
    weights: Float32Array,
    inputs: Float32Array,
    observations: Float32Array,
    added_variance: Array,
    embeddings: object,
    *,
    lookups: Indices,
    start: int,
    stop: int,
    gradients: Float32Array,
    scatter: Float32Array,
) -> None: ...
def maximize_embedding_evidence(
    lookups: Indices,
    scores: Float32Array,
    curvatures: Float32Array,
    counts: Float32Array,
    variances: Array,
    gains: Array,
) -> None: ...
def draw_kernel_assignments(
    layout: object,
    weights: Float32Array,
    inputs: Float32Array,
    observations: Float32Array,
    added_variance: Array,
    embeddings: object,
    *,
    uniforms: Float32Array,
    assignments: NDArray[np.intc],
    parameters: Float32Array,
    overlaps: Float32Array,
) -> None: ...
def compute_evidence_terms(
    factors: Sequence[object], precisions: Array, n: float, gammas: Array, output_layer: int
) -> tuple[float, float, float]: ...
def project_rows(
    extrapolation: object, X: Array, projected: Array, shifts: Array, variances: Array
) -> None: ...

class Predictive:
    n_kernels: int
    def write_log_density(
        self, X: Array, y: Array, out: Array, highs: Array | None = None
    ) -> None: ...
    def write_kernels(
        self, X: Array, kernels: object, offset: int, projected: Array | None = None
    ) -> int: ...
    def set_extrapolation(self, extrapolation: object) -> None: ...

class GridPredictive(Predictive):
    def __init__(
        self,
        config: object,
        *,
        metric: Array,
        coefficients: Array,
        layers: list[Array],
        means: Array,
        scales: Array,
        is_movable: Array,
        diffuse_logits: Array,
    ) -> None: ...

class EnsemblePredictive(Predictive):
    def __init__(
        self,
        config: object,
        *,
        coordinates: object,
        networks: Sequence[object],
        network_weights: Array,
        spherical_factors: Array,
    ) -> None: ...
