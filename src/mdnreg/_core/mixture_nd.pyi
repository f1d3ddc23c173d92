from mdnreg._utils.types import Array

def compute_posterior(
    weights: Array,
    means: Array,
    scales: Array,
    factors: Array | None,
    periods: Array,
    y: Array,
    out: Array,
    y_high: Array | None = None,
) -> None: ...
def find_global_mode(
    weights: Array, means: Array, scales: Array, factors: Array | None, periods: Array, out: Array
) -> None: ...
def find_modes(
    weights: Array,
    means: Array,
    scales: Array,
    factors: Array | None,
    periods: Array,
    min_mass: float,
    min_dip: float,
    out: Array,
    masses: Array | None = None,
    log_jacobians: Array | None = None,
    limits: Array | None = None,
) -> int: ...
def draw_samples(
    weights: Array,
    means: Array,
    scales: Array,
    factors: Array | None,
    periods: Array,
    key: int,
    first_row: int,
    out: Array,
) -> None: ...
