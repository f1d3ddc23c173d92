"""The quantile y of a Gaussian mixture at a normal score z: the solution of Psi(y) = Phi(z).

Psi is the distribution function of the mixture, which every lane of the tile holds.
"""

from libc.math cimport fabs

from mixture1d.density cimport compute_log_density
from mixture1d.gaussian_family cimport compute_gaussian_hull
from mixture1d.lanes cimport LANES, Kernel, Lanes, Range, Tile, fill_lanes
from mixture1d.roots cimport RootSearch, advance_search, start_search
from mixture1d.tails cimport invert_tail, sum_log_tails
from simd.inlining cimport noinline_void
from simd.normal cimport scaled_normal_tail
from simd.vecmath cimport exp_negative, log, maximum, minimum

cdef extern from *:
    # Up to this |z|, the tail probability (5e-198) is far from underflow.
    const double MAX_LINEAR_NORMAL_SCORE "30.0"
    # Beyond this |z| the log weights are below the rounding error of z**2 / 2.
    const double MAX_SOLVED_NORMAL_SCORE "1e9"


cdef inline void bracket_quantiles(Tile* tile, const double* z, RootSearch* search) noexcept nogil:
    """Set the bracket to the range of the kernels' quantiles, which contains the mixture's."""
    cdef Range hull = compute_gaussian_hull(tile, z, z)
    cdef Py_ssize_t t
    for t in range(LANES):
        search.low[t], search.high[t], search.resolution[t] = hull.low[t], hull.high[t], 0.0


cdef inline void solve_extreme_quantiles(
    Tile* tile, const double* z, const double* sides, double* y,
) noexcept nogil:
    """Write y where |z| > MAX_LINEAR_NORMAL_SCORE, by Newton's method in log space."""
    cdef Lanes log_tail, log_density, residual, step
    cdef RootSearch search
    cdef double error, abs_z
    cdef bint needs_solving
    cdef Py_ssize_t t
    bracket_quantiles(tile, z, &search)
    for t in range(LANES):
        search.x[t] = search.high[t] if z[t] > 0.0 else search.low[t]
    start_search(&search)
    while True:
        compute_log_density(tile, search.x, log_density)
        sum_log_tails(tile, search.x, sides, log_tail)
        for t in range(LANES):
            abs_z = fabs(z[t])
            error = log_tail[t] - (log(scaled_normal_tail(abs_z)) - 0.5 * abs_z * abs_z)
            # Beyond MAX_SOLVED_NORMAL_SCORE the initial point is already the solution.
            needs_solving = (abs_z > MAX_LINEAR_NORMAL_SCORE) & (abs_z < MAX_SOLVED_NORMAL_SCORE)
            error = error if needs_solving else 0.0
            residual[t] = sides[t] * error if fabs(error) > 4e-16 * abs_z * abs_z else 0.0
            step[t] = residual[t] * exp_negative(minimum(log_tail[t] - log_density[t], 700.0))
        if not advance_search(&search, residual, step):
            break
    for t in range(LANES):
        y[t] = search.x[t] if fabs(z[t]) > MAX_LINEAR_NORMAL_SCORE else y[t]


cdef inline noinline_void solve_quantiles(
    Tile* tile, const double* z, double tolerance, double* y,
) noexcept nogil:
    """Replace the initial estimates in `y` by the quantiles at `z`, which must not be NaN.

    `tolerance` is the relative error allowed in the tail probability, in addition to rounding.
    """
    cdef Lanes clipped_z, sides, target, shift, tolerances
    cdef RootSearch search
    cdef double max_abs_z = 0.0
    cdef Py_ssize_t t
    for t in range(LANES):
        clipped_z[t] = maximum(minimum(z[t], MAX_LINEAR_NORMAL_SCORE), -MAX_LINEAR_NORMAL_SCORE)
        sides[t] = -1.0 if z[t] > 0.0 else 1.0
        target[t] = scaled_normal_tail(fabs(clipped_z[t])) * exp_negative(
            -0.5 * clipped_z[t] * clipped_z[t])
        tolerances[t] = tolerance + 1e-14 + 1e-15 * clipped_z[t] * clipped_z[t]
        shift[t], search.x[t] = 0.0, y[t]
    bracket_quantiles(tile, clipped_z, &search)
    invert_tail(tile, sides, target, shift, tolerances, &search)
    for t in range(LANES):
        y[t] = search.x[t]
    for t in range(LANES):
        max_abs_z = maximum(fabs(z[t]), max_abs_z)
    if max_abs_z > MAX_LINEAR_NORMAL_SCORE:
        solve_extreme_quantiles(tile, z, sides, y)


cdef inline void estimate_quantiles(Tile* tile, const double* z, double* y) noexcept nogil:
    """Write the weighted mean of the kernels' quantiles, as the input of `solve_quantiles`."""
    cdef Kernel* kernel
    cdef Py_ssize_t k, t
    fill_lanes(y, 0.0)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            y[t] += kernel.weight[t] * (kernel.mean[t] + kernel.scale[t] * z[t])
