"""Mode brackets for mixtures that share their kernels, from a table on a uniform grid.

A row's density on the grid is the product of a banded matrix with its weights. The
double-precision search of a run then uses only the few kernels that overlap the run.
"""

from libc.math cimport INFINITY, M_PI, ceil, fabs, fabsf, floor
from libc.stdint cimport uint64_t
from libc.string cimport memset

from mixture1d.lanes cimport LANES, Kernel, Lanes, Range, Tile
from mixture1d.mode_brackets cimport (
    Float32Lanes,
    ModeBrackets,
    max_float,
    reset_runs,
    set_relative_densities,
)
from simd.memory cimport allocate_buffer
from simd.tiles cimport sum_array
from simd.vecmath cimport exp_negative, maximum, minimum, to_bits

cdef enum:
    # The minimum number of grid points on the circle, which applies if all kernels are broad.
    MIN_CIRCULAR_POINTS = 25
    # A kernel that covers more grid points than this is skipped if its density is negligible.
    MAX_NARROW_BAND_POINTS = 32

cdef extern from *:
    # Beyond this many scales, a kernel is omitted from the grid (it is below 4e-5 of its maximum)
    # and from the double-precision search (below 4e-17).
    const double GRID_RADIUS "4.5"
    const double EXACT_RADIUS "8.7"
    # The grid step, in units of the smallest scale: just under a step of the exact scan.
    const double GRID_STEP_IN_SCALES "0.49"
    # A run's range ends this many steps from the excluded points, so it extends just over half a
    # step beyond the run's own points.
    const double RUN_INSET "0.495"
    # The limit on n_points * n_kernels, which bounds the size of the table.
    const double MAX_TABLE_SIZE "4e6"
    # The limit on |mean| / scale, beyond which grid points are rounded too coarsely.
    const double MAX_OFFSET_IN_SCALES "1e10"
    # The bound on the total relative density of the broad kernels that are skipped.
    const double MAX_SKIPPED_DENSITY "2e-4"
    # The error bound of parabolic interpolation, as a fraction of the second difference.
    const double PARABOLA_ERROR_FRACTION "0.06"
    # The threshold of a run, as a fraction of the largest density. It allows for omitted kernels.
    const double GRID_RUN_FRACTION "0.995"


cdef struct Band:
    # A range of grid points. On the circle it may pass the last point and continue at the first.
    Py_ssize_t first
    Py_ssize_t count


cdef struct GridBrackets:
    # Point g lies at start + g * step.
    double start
    double step
    Py_ssize_t n_points
    Py_ssize_t n_mask_words
    ModeBrackets brackets
    # The density at the grid points, with one point of padding at each end.
    Float32Lanes* padded_densities
    Band* bands
    # Each kernel's density along its band, divided by its maximum.
    float* kernel_values
    # For each point, `n_mask_words` words with a bit set for each kernel within `EXACT_RADIUS`.
    uint64_t* kernel_masks
    # The kernels that overlap each lane's current run.
    Tile run_tile


cdef inline Band compute_band(
    const GridBrackets* grid, Tile* tile, Py_ssize_t k, double radius_in_scales, double margin,
) noexcept nogil:
    """Return the grid points within `radius_in_scales` scales plus `margin` steps of kernel k."""
    cdef double radius = radius_in_scales * tile.kernels[k].scale[0], chord, low, high
    cdef double center = (tile.kernels[k].mean[0] - grid.start) / grid.step
    cdef Py_ssize_t n = grid.n_points
    if tile.period:
        # Convert the radius from a chord to an arc. The cubic is an upper bound on arcsin.
        chord = minimum(radius * M_PI / tile.period, 1.0)
        radius = chord * (1.0 + 0.571 * chord * chord) * tile.period / M_PI
    radius = radius / grid.step + margin
    low, high = ceil(center - radius), floor(center + radius) + 1.0
    if tile.period:
        return Band(<Py_ssize_t>(low - n * floor(low / n)), min(<Py_ssize_t>(high - low), n))
    low, high = maximum(low, 0.0), minimum(high, n)
    return Band(<Py_ssize_t>low, <Py_ssize_t>(high - low))


cdef inline bint choose_grid(GridBrackets* grid, Tile* tile) noexcept nogil:
    """Choose the grid points. Return False if a grid is unsuitable for the kernels of `tile`."""
    cdef double low = INFINITY, high = -INFINITY, min_scale = INFINITY, n_points
    cdef Py_ssize_t n_kernels = tile.n_kernels, k
    for k in range(n_kernels):
        low, high = minimum(tile.kernels[k].mean[0], low), maximum(tile.kernels[k].mean[0], high)
        min_scale = minimum(tile.kernels[k].scale[0], min_scale)
    if tile.period:
        n_points = ceil(tile.period / (GRID_STEP_IN_SCALES * min_scale))
        n_points = maximum(n_points, <double>MIN_CIRCULAR_POINTS)
        grid.start, grid.step = 0.0, tile.period / n_points
    else:
        n_points = ceil((high - low) / (GRID_STEP_IN_SCALES * min_scale)) + 3.0
        grid.start = low - GRID_STEP_IN_SCALES * min_scale
        grid.step = GRID_STEP_IN_SCALES * min_scale
    # A grid with many points per kernel is mostly empty, and the adaptive scan is used instead.
    if (
        n_points > 8 * n_kernels + 64
        or n_points * n_kernels > MAX_TABLE_SIZE
        or fabs(low) > MAX_OFFSET_IN_SCALES * min_scale
    ):
        return False
    grid.n_points, grid.n_mask_words = <Py_ssize_t>n_points, (n_kernels + 63) // 64
    return True


cdef inline void* allocate_grid_buffers(GridBrackets* grid, Tile* tile) except NULL nogil:
    """Allocate the arrays of `grid`, after `choose_grid`. Return the buffer for the caller to free.

    The arrays are in order of decreasing alignment.
    """
    cdef Py_ssize_t n_kernels = tile.n_kernels, n_points = grid.n_points, k
    # A band on the circle may extend up to one period beyond the last point.
    cdef Py_ssize_t n_padded = 2 * n_points + 2, n_words = n_points * grid.n_mask_words
    # Kernel values are written `LANES` at a time, possibly beyond the end of the last band.
    cdef Py_ssize_t n_values = LANES
    for k in range(n_kernels):
        n_values += compute_band(grid, tile, k, GRID_RADIUS, 0.0).count
    cdef Kernel* kernels = <Kernel*>allocate_buffer(
        n_kernels * sizeof(Kernel)
        + (n_points + n_padded) * sizeof(Float32Lanes)
        + n_kernels * sizeof(Band)
        + n_words * sizeof(uint64_t)
        + n_values * sizeof(float)
    )
    grid.run_tile = tile[0]
    grid.run_tile.kernels = kernels
    grid.brackets.densities, grid.brackets.n_points = <Float32Lanes*>(kernels + n_kernels), n_points
    grid.padded_densities = grid.brackets.densities + n_points
    grid.bands = <Band*>(grid.padded_densities + n_padded)
    grid.kernel_masks = <uint64_t*>(grid.bands + n_kernels)
    grid.kernel_values = <float*>(grid.kernel_masks + n_words)
    return kernels


cdef inline void tabulate_kernels(GridBrackets* grid, Tile* tile) noexcept nogil:
    """Fill the bands, kernel values and kernel masks of `grid` from the kernels of `tile`."""
    cdef Py_ssize_t n = grid.n_points, n_kernels = tile.n_kernels, k, i, g, point, t
    cdef Tile one_kernel = tile[0]
    cdef Lanes locations
    cdef Band band
    memset(grid.kernel_masks, 0, n * grid.n_mask_words * sizeof(uint64_t))
    cdef float* values = grid.kernel_values
    for k in range(n_kernels):
        grid.run_tile.kernels[k] = tile.kernels[k]
        grid.bands[k] = band = compute_band(grid, tile, k, GRID_RADIUS, 0.0)
        one_kernel.kernels, one_kernel.n_kernels = &tile.kernels[k], 1
        for i from 0 <= i < band.count by LANES:
            for t in range(LANES):
                locations[t] = grid.start + grid.step * <int>(band.first + i + t)
            one_kernel.set_exponents(&one_kernel, locations)
            for t in range(LANES):
                # The bound on the exponent prevents underflow in single precision.
                values[i + t] = <float>exp_negative(maximum(one_kernel.kernels.term[t], -40.0))
        values += band.count
        band = compute_band(grid, tile, k, EXACT_RADIUS, 1.0)
        for g in range(band.first, band.first + band.count):
            point = g if g < n else g - n
            grid.kernel_masks[point * grid.n_mask_words + k // 64] |= 1ULL << k % 64


cdef inline void compute_grid_brackets(GridBrackets* grid, Tile* tile) noexcept nogil:
    """Compute `grid.brackets` for the rows that are loaded in `tile`."""
    cdef Py_ssize_t n = grid.n_points, count, k, g, t
    cdef Float32Lanes* densities = grid.padded_densities + 1
    cdef const float* values = grid.kernel_values
    cdef Float32Lanes coefficient, max_density
    cdef float* row
    cdef float value, concavity, slope, offset, local_max, error_bound
    set_relative_densities(tile)
    memset(grid.padded_densities, 0, ((2 * n if tile.period else n) + 2) * sizeof(Float32Lanes))
    for k in range(tile.n_kernels):
        count, row = grid.bands[k].count, &densities[grid.bands[k].first][0]
        for t in range(LANES):
            coefficient[t] = <float>tile.kernels[k].term[t]
        # Broad kernels are expensive, and most of them have a negligible density.
        if (
            count > MAX_NARROW_BAND_POINTS
            and sum_array(tile.kernels[k].term, LANES) * tile.n_kernels < MAX_SKIPPED_DENSITY
        ):
            count = 0
        for g in range(count):
            value = values[g]
            for t in range(LANES):
                row[t] += value * coefficient[t]
            row += LANES
        values += grid.bands[k].count
    if tile.period:
        for g in range(n):
            for t in range(LANES):
                densities[g][t] += densities[g + n][t]
    for t in range(LANES):
        grid.padded_densities[0][t] = densities[n - 1 if tile.period else 0][t]
        densities[n][t], max_density[t] = densities[0 if tile.period else n - 1][t], 0
    # Bound the maximum within half a step of each point, by the parabola through three points.
    for g in range(n):
        row = &densities[g][0]
        for t in range(LANES):
            concavity = (row[t] - row[t - LANES]) + (row[t] - row[t + LANES])
            slope = <float>0.5 * fabsf(row[t + LANES] - row[t - LANES])
            offset = slope / max_float(max_float(concavity, slope + slope), 1e-30)
            local_max = row[t] + offset * (slope - <float>0.5 * concavity * offset)
            error_bound = <float>PARABOLA_ERROR_FRACTION * fabsf(concavity)
            grid.brackets.densities[g][t] = local_max + error_bound
            max_density[t] = max_float(local_max - error_bound, max_density[t])
    reset_runs(&grid.brackets, max_density, GRID_RUN_FRACTION)


cdef inline Range select_run_kernels(GridBrackets* grid, Tile* tile) noexcept nogil:
    """Copy the kernels that overlap each lane's run to `grid.run_tile`. Return the runs' ranges."""
    cdef Py_ssize_t[LANES] counts
    cdef Range bounds
    cdef Kernel* source
    cdef Kernel* target
    cdef uint64_t mask
    cdef Py_ssize_t max_count = 0, count, word, bit, g, k, t
    for t in range(LANES):
        bounds.low[t] = grid.start + grid.step * (grid.brackets.before[t] + RUN_INSET)
        bounds.high[t] = grid.start + grid.step * (grid.brackets.after[t] - RUN_INSET)
        count = 0
        if grid.brackets.has_run[t]:
            for word in range(grid.n_mask_words):
                mask = 0
                for g in range(grid.brackets.before[t] + 1, grid.brackets.after[t]):
                    mask |= grid.kernel_masks[g * grid.n_mask_words + word]
                while mask:
                    # The index of the lowest set bit is its exponent when converted to a double.
                    bit = (to_bits(<double>(mask & ~(mask - 1))) >> 52) - 1023
                    source, target = &tile.kernels[64 * word + bit], &grid.run_tile.kernels[count]
                    target.weight[t], target.mean[t] = source.weight[t], source.mean[t]
                    target.scale[t] = source.scale[t]
                    target.inverse_scale[t] = source.inverse_scale[t]
                    target.max_density[t] = source.max_density[t]
                    mask, count = mask & (mask - 1), count + 1
        counts[t], max_count = count, max(count, max_count)
    for k in range(max_count):
        target = &grid.run_tile.kernels[k]
        for t in range(LANES):
            target.weight[t] = target.weight[t] if k < counts[t] else 0.0
    grid.run_tile.n_kernels = max_count
    return bounds
