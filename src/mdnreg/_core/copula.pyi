import numpy as np
from numpy.typing import NDArray

from mdnreg._utils.types import Array, Indices

def unpack_coordinates(
    origin_weights: Array,
    origin_means: Array,
    origin_factors: Array,
    coordinates: Array,
    weights: Array,
    means: Array,
    factors: Array,
    covariances: Array,
) -> None: ...
def compute_coordinate_gradient(
    origin_weights: Array,
    origin_factors: Array,
    weights: Array,
    factors: Array,
    gradient: Array,
    multiplier: float,
    out: Array,
) -> None: ...
def add_prior_gradient(
    weights: Array,
    means: Array,
    covariances: Array,
    weight_strength: float,
    correlation_strength: float,
    scale_strength: float,
    gradient: Array,
) -> float: ...
def add_joint_gradient(
    weights: Array,
    means: Array,
    covariances: Array,
    y: Array,
    sample_weight: Array,
    run_offsets: Indices,
    gradient: Array,
    y_gradient: Array | None,
) -> float: ...
def add_margin_gradients(margin_gradients: Array, gradient: Array) -> None: ...
def run_m_step(
    weights: Array, means: Array, covariances: Array, gradient: Array, min_variances: Array
) -> None: ...

class MarginMap:
    def __init__(self, weights: Array, means: Array, scales: Array) -> None: ...
    def build_table(self, j: int, to_scores: bool, tolerance: float) -> None: ...
    def apply(self, points: Array, log_densities: Array | None, first_column: int) -> None: ...
    def compute_gradient(
        self, z: Array, y: Array, y_gradient: Array, sample_weight: Array, out: Array
    ) -> None: ...

class SortedColumn:
    def __init__(
        self, unique_scores: Array, counts: Array, score_indices: NDArray[np.intc], tolerance: float
    ) -> None: ...
    def run_forward_pass(
        self, weights: Array, means: Array, covariances: Array, j: int, latent: Array
    ) -> float: ...
    def run_backward_pass(self, latent_gradient: Array, j: int, out: Array) -> None: ...

class MixtureEvaluator:
    def __init__(self, weights: Array, means: Array, covariances: Array) -> None: ...
    def compute_log_density(self, y: Array, log_margins: Array | None, out: Array) -> None: ...
    def compute_responsibilities(self, y: Array, out: Array, log_density: Array | None) -> None: ...
    def predict_component(self, y: Array, out: Indices) -> None: ...
    def compute_conditional(
        self, y: Array, target: int, weights: Array, means: Array, scales: Array
    ) -> None: ...

class IntervalRows:
    def __init__(
        self,
        mixture: tuple[Array, Array, Array],
        lows: Array,
        highs: Array,
        order: Indices,
        run_offsets: Indices,
    ) -> None: ...
    def compute_conditional(
        self, target: int, log_terms: Array, means: Array, scales: Array
    ) -> None: ...
    def sample_intervals(self, components: Indices, values: Array) -> None: ...

def add_group_moments(y: Array, sample_weight: Array, groups: Indices, moments: Array) -> None: ...
def sample_mixture(
    weights: Array,
    means: Array,
    cholesky_factors: Array,
    key: int,
    first_row: int,
    y: Array,
    components: Indices,
) -> None: ...
def standardize(
    x: Array, locations: Array, scales: Array, y: Array, offsets: Array | None
) -> None: ...
def unstandardize(y: Array, locations: Array, scales: Array, x: Array) -> None: ...
def to_normal_scores(u: Array, low: float, high: float, z: Array) -> None: ...
def to_uniforms(z: Array, low: float, high: float, u: Array) -> None: ...
def clip_normal_scores(
    z: Array, max_abs_score: float, log_derivatives: Array | None, offsets: Array | None
) -> None: ...
def add_bivariate_cdf(
    limits: Array, sign: float, quadrature: Array, weight: float, out: Array
) -> None: ...

class TiltedOrthant:
    def __init__(self, correlation: Array, draws: Array) -> None: ...
    def add_cdf(self, limits: Array, weight: float, out: Array) -> None: ...

class IntervalTerms(IntervalRows):
    def add_terms(self, log_terms: Array, floors: Array) -> None: ...

def integrate_rectangles(
    means: Array,
    scales: Array,
    factors: Array,
    lows: Array,
    highs: Array,
    order: Indices,
    out: Array,
) -> None: ...
def add_log_tails(
    y: Array, log_terms: Array, means: Array, scales: Array, side: float, out: Array
) -> None: ...

class ConditionalRows(IntervalRows):
    def sample_missing(self, components: Indices, values: Array) -> None: ...
    def compute_missing(
        self, positions: Indices, log_terms: Array, means: Array, scales: Array
    ) -> None: ...
    def compute_observed(
        self, positions: Indices, log_terms: Array, means: Array, scales: Array
    ) -> None: ...
