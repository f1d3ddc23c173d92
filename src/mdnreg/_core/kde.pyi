from typing import Any

from mdnreg._utils.types import Array

def bin_linearly(
    x: Array, weights: Array | None, origin: float, spacing: float, out: Array
) -> None: ...
def extract_tails(x: Array, low: float, high: float, out: Array) -> int: ...
def compute_plug_in_time(power: Array, weight_sum: float, time: float) -> float: ...
def diffuse_masses(
    pilot: Array, conductances: Array, masses: Array, out: Array, diagonal: Array
) -> None: ...
def fit_mixture(
    images: Array,
    counts: Array,
    variances: Array,
    penalties: Array,
    background: Array,
    kernels: Array,
    max_iter: int,
    tol: float,
) -> float: ...

class Splines:
    def __init__(self, tables: dict[int, Any], tail_index: float) -> None: ...
    def forward(self, x: Array, z: Array, log_derivatives: Array | None) -> None: ...
    def inverse(self, z: Array, x: Array) -> None: ...

class Transform:
    def __init__(
        self,
        splines: Splines,
        schema: Any,
        point_masses: Array,
        *,
        spread: float,
        log_outside_density: float,
        log_off_lattice_factor: float,
        lattice_tolerance: float,
        bounds_are_given: bool,
    ) -> None: ...
    def to_intervals(self, y: Array) -> Array: ...
    def find_upper_ends(self, y: Array) -> None: ...
    def invert(self, latent: Array) -> None: ...

def compute_fraction_above(sorted_values: Array, points: Array) -> None: ...
