import numpy as np
from numpy.typing import NDArray

from mdnreg._utils.types import Array

def logpdf(
    weights: Array, means: Array, scales: Array, period: float, y: Array, out: Array
) -> None: ...
def cdf(
    weights: Array, means: Array, scales: Array, period: float, y: Array, out: Array
) -> None: ...
def ccdf(
    weights: Array, means: Array, scales: Array, period: float, y: Array, out: Array
) -> None: ...
def logcdf(
    weights: Array, means: Array, scales: Array, period: float, y: Array, out: Array
) -> None: ...
def logccdf(
    weights: Array, means: Array, scales: Array, period: float, y: Array, out: Array
) -> None: ...
def icdf(
    weights: Array, means: Array, scales: Array, period: float, u: Array, out: Array
) -> None: ...
def iccdf(
    weights: Array, means: Array, scales: Array, period: float, u: Array, out: Array
) -> None: ...
def compute_responsibilities(
    weights: Array, means: Array, scales: Array, period: float, y: Array, out: Array
) -> None: ...
def compute_moments(
    weights: Array, means: Array, scales: Array, period: float, out: Array
) -> None: ...
def get_max_mode_count(n_kernels: int) -> int: ...
def find_modes(
    weights: Array,
    means: Array,
    scales: Array,
    period: float,
    min_mass: float,
    min_dip: float,
    out: Array,
) -> int: ...
def find_highest_density_region(
    weights: Array, means: Array, scales: Array, period: float, coverage: Array, out: Array
) -> int: ...
def find_global_mode(
    weights: Array, means: Array, scales: Array, period: float, out: Array
) -> None: ...
def compute_entropy(
    weights: Array, means: Array, scales: Array, period: float, out: Array
) -> None: ...
def integrate_pair_distances(
    weights: Array, means: Array, scales: Array, period: float, out: Array
) -> None: ...
def compute_circular_crps(
    weights: Array, means: Array, scales: Array, period: float, y: Array, out: Array
) -> None: ...
def compute_gaussian_crps(
    weights: Array, means: Array, scales: Array, period: float, y: Array, out: Array
) -> None: ...
def evaluate_intervals(
    weights: Array,
    means: Array,
    scales: Array,
    period: float,
    y: Array,
    highs: Array,
    out: Array,
    writes_responsibilities: bool = False,
) -> None: ...
def compute_expected_excess(
    weights: Array, means: Array, scales: Array, period: float, y: Array, out: Array
) -> None: ...

MIN_INDEXED_KERNELS: int
PANEL_NODES: Array

class Panels:
    def __init__(
        self,
        weights: Array,
        means: Array,
        scales: Array,
        n_rows: int,
        breakpoints: Array,
        is_point_mass: NDArray[np.uint8],
        intervals: Array,
        width_in_scales: float,
        min_weight: float,
        tail_mass: float,
    ) -> None: ...
    def get_ends(self) -> Array: ...
    def set_table(
        self,
        ranges: Array,
        values: Array,
        log_derivatives: Array,
        cell_offsets: NDArray[np.intp],
        cells: Array,
        step: float,
    ) -> None: ...

def compute_panel_means(panels: Panels, out: Array) -> None: ...
def compute_panel_moments(panels: Panels, out: Array) -> None: ...
def compute_panel_excess(
    panels: Panels, out: Array, y: Array, latent: Array, is_crps: bool
) -> None: ...
def find_panel_mode(
    panels: Panels, out: Array, is_bounded: tuple[bool, bool], min_dip: float, min_mass: float
) -> None: ...
def find_panel_modes(
    panels: Panels, is_bounded: tuple[bool, bool], min_dip: float, min_mass: float
) -> Array: ...
def find_panel_regions(panels: Panels, is_bounded: tuple[bool, bool], coverage: Array) -> Array: ...
