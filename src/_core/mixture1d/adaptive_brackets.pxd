"""Mode brackets for a tile of arbitrary mixtures, from an adaptive scan in single precision.

The steps are twice as long as those of the double-precision scan, and ten times cheaper. Within a
step, the density is the quintic that matches its value and two derivatives at both ends.
"""

from libc.math cimport INFINITY, M_PI, fabs, sqrt, sqrtf
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from mixture1d.lanes cimport LANES, Kernel, Lanes, Range, Tile, fill_lanes
from mixture1d.mode_brackets cimport (
    Float32Lanes,
    ModeBrackets,
    max_float,
    min_float,
    reset_runs,
    set_relative_densities,
)
from simd.memory cimport allocate_buffer
from simd.vecmath cimport cos_turns, log, maximum, minimum, sin_turns

cdef enum:
    # The number of points at which the quintic of each step is evaluated.
    POINTS_PER_STEP = 8

cdef extern from *:
    # The threshold of a run, as a fraction of the largest density. The points underestimate a
    # maximum by up to 0.2%, and the error of the quintic is below 0.4%.
    const double ADAPTIVE_RUN_FRACTION "0.99"
    # Bounds on standardized means and inverse scales, whose squares must fit in single precision.
    const double MIN_INVERSE_SCALE "1e-6"
    const double MAX_STANDARDIZED_VALUE "1e5"
    # Single precision resolves a kernel only if position / scale is below this ratio.
    const double MAX_CONDITION_NUMBER "1e4"


cdef struct Float32Kernel:
    # A kernel in standardized coordinates. On the line its mean is x, and on the circle its mean
    # direction is the unit vector (x, y).
    Float32Lanes x
    Float32Lanes y
    Float32Lanes max_density  # weighted, and relative to the largest in the lane
    Float32Lanes precision  # 1 / scale**2
    Float32Lanes squared_width  # (2 scale)**2; the step near the kernel is one scale


cdef struct ScanNode:
    # The density and its first two derivatives at a point, and the step to the next point.
    Float32Lanes value
    Float32Lanes first
    Float32Lanes second
    Float32Lanes step


cdef struct AdaptiveBrackets:
    ModeBrackets brackets
    Float32Kernel* kernels
    # The standardized position of each node of the scan.
    Float32Lanes* positions
    Py_ssize_t max_steps
    Range bounds
    # The standardized coordinate of y is (y - location) / scale.
    Lanes location
    Lanes scale
    # The standardized end of the scan, or -1 if single precision cannot resolve the kernels.
    Float32Lanes end


cdef inline void* allocate_scan_buffers(
    AdaptiveBrackets* scan, Py_ssize_t n_kernels,
) except NULL nogil:
    """Allocate the arrays of `scan`. Return the buffer, which the caller must free."""
    # A lane that needs more steps falls back to a double-precision search of its whole range.
    scan.max_steps = 4 * n_kernels + 64
    cdef Py_ssize_t max_nodes = scan.max_steps + 1
    scan.kernels = <Float32Kernel*>allocate_buffer(
        n_kernels * sizeof(Float32Kernel) + (1 + POINTS_PER_STEP) * max_nodes * sizeof(Float32Lanes)
    )
    scan.positions = <Float32Lanes*>(scan.kernels + n_kernels)
    scan.brackets.densities = scan.positions + max_nodes
    return scan.kernels


cdef inline float approximate_gaussian(float square) noexcept nogil:
    """Return exp(-square / 2) with a relative error of 1e-4, for `square` in [0, 170].

    The result is 2**n * 2**f, with an integer n in the exponent bits and a cubic for 2**f.
    """
    cdef float power = <float>-0.72134752 * square, result  # -log2(e) / 2
    cdef float shifted = power + <float>12583039.0  # 1.5 * 2**23 + 127
    cdef float f = power - (shifted - <float>12583039.0)
    cdef uint32_t bits
    memcpy(&bits, &shifted, 4)
    bits <<= 23
    memcpy(&result, &bits, 4)
    return result * (
        ((<float>0.05517167 * f + <float>0.24261112) * f + <float>0.69326098) * f + <float>0.999928
    )


cdef inline void set_linear_bounds(AdaptiveBrackets* scan, Tile* tile) noexcept nogil:
    """Set the bounds, location and scale of a scan on the line, after `set_relative_densities`.

    The global mode lies between the outermost means, at a point where some kernel has a relative
    density of at least 1 / K.
    """
    cdef Range means, candidates
    cdef Lanes zeros, min_radius
    cdef Kernel* kernel
    cdef double min_density = 0.999 / tile.n_kernels, radius
    cdef double radius_in_scales = sqrt(-2.0 * log(min_density))
    cdef Py_ssize_t k, t
    fill_lanes(zeros, 0.0)
    means = tile.compute_range(tile, zeros)
    fill_lanes(candidates.low, INFINITY)
    fill_lanes(candidates.high, -INFINITY)
    fill_lanes(min_radius, INFINITY)
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            radius = radius_in_scales * kernel.scale[t]
            radius = radius if kernel.term[t] >= min_density else -INFINITY
            candidates.low[t] = minimum(kernel.mean[t] - radius, candidates.low[t])
            candidates.high[t] = maximum(kernel.mean[t] + radius, candidates.high[t])
            min_radius[t] = minimum(fabs(radius), min_radius[t])
    for t in range(LANES):
        scan.bounds.low[t] = scan.location[t] = maximum(means.low[t], candidates.low[t])
        scan.bounds.high[t] = minimum(means.high[t], candidates.high[t])
        scan.scale[t] = maximum(scan.bounds.high[t] - scan.bounds.low[t], min_radius[t])


cdef inline void standardize_kernels(AdaptiveBrackets* scan, Tile* tile) noexcept nogil:
    """Set the scan's bounds, and convert the tile's kernels to standardized single precision."""
    cdef Lanes multiplier, condition_number
    cdef Kernel* kernel
    cdef Float32Kernel* converted
    cdef double period = tile.period, offset, inverse_scale
    cdef Py_ssize_t k, t
    set_relative_densities(tile)
    if period:
        for t in range(LANES):
            scan.bounds.low[t] = scan.location[t] = 0.0
            scan.bounds.high[t], scan.scale[t] = period, period * (0.5 / M_PI)
    else:
        set_linear_bounds(scan, tile)
    for t in range(LANES):
        multiplier[t], condition_number[t] = 1.0 / scan.scale[t], 0.0
    for k in range(tile.n_kernels):
        kernel, converted = &tile.kernels[k], &scan.kernels[k]
        for t in range(LANES):
            offset = (kernel.mean[t] - scan.location[t]) * multiplier[t]
            inverse_scale = kernel.inverse_scale[t] * scan.scale[t]
            inverse_scale = maximum(
                inverse_scale if kernel.weight[t] > 0.0 else 0.0, MIN_INVERSE_SCALE
            )
            offset = offset if kernel.weight[t] > 0.0 else 0.0
            # A kernel whose inverse scale was clipped is constant only if its mean is also near.
            condition_number[t] = maximum(
                (fabs(offset) + 1.0) * maximum(inverse_scale, 1.0), condition_number[t]
            )
            inverse_scale = minimum(inverse_scale, MAX_STANDARDIZED_VALUE)
            converted.x[t] = <float>maximum(
                minimum(offset, MAX_STANDARDIZED_VALUE), -MAX_STANDARDIZED_VALUE
            )
            converted.max_density[t] = <float>kernel.term[t]
            converted.precision[t] = <float>(inverse_scale * inverse_scale)
        for t in range(LANES):
            converted.squared_width[t] = <float>4.0 / converted.precision[t]
        if period:
            for t in range(LANES):
                offset = kernel.mean[t] * (1.0 / period)
                converted.x[t], converted.y[t] = <float>cos_turns(offset), <float>sin_turns(offset)
    for t in range(LANES):
        offset = (scan.bounds.high[t] - scan.bounds.low[t]) * multiplier[t]
        scan.end[t] = <float>(offset if condition_number[t] < MAX_CONDITION_NUMBER else -1.0)


cdef inline ScanNode evaluate_node(
    Float32Kernel* kernels, Py_ssize_t n_kernels, const float* position, bint is_circular,
) noexcept nogil:
    """Return the density, its derivatives and the next step at a standardized `position`.

    Distances on the circle are chord lengths, which makes the exponent quadratic as on the line.
    """
    cdef ScanNode node
    cdef Float32Lanes x, y
    cdef Float32Kernel* kernel
    cdef float dx, dy, squared_distance, square, term
    cdef Py_ssize_t k, t
    for t in range(LANES):
        x[t] = <float>cos_turns(position[t] * (0.5 / M_PI)) if is_circular else position[t]
        y[t] = <float>sin_turns(position[t] * (0.5 / M_PI)) if is_circular else 0
        node.value[t] = node.first[t] = node.second[t] = 0
        # This holds (2 step)**2 until the end. The circle's curvature limits the step to half a
        # radian, however broad the kernels are.
        node.step[t] = 1 if is_circular else 4
    for k in range(n_kernels):
        kernel = &kernels[k]
        for t in range(LANES):
            dx = x[t] - kernel.x[t]
            squared_distance = dx * dx
            if is_circular:
                dy = y[t] - kernel.y[t]
                squared_distance, dx = squared_distance + dy * dy, dy * x[t] - dx * y[t]
            # The bound keeps the products below from underflowing.
            square = min_float(squared_distance * kernel.precision[t], 70)
            term = kernel.max_density[t] * approximate_gaussian(square)
            node.value[t] += term
            term *= kernel.precision[t]
            node.first[t] -= term * dx
            if is_circular:
                square += squared_distance * (<float>0.5 - <float>0.25 * square)
            node.second[t] += term * (square - <float>1)
            node.step[t] = min_float(
                max_float(squared_distance, kernel.squared_width[t]), node.step[t]
            )
    for t in range(LANES):
        node.step[t] = <float>0.5 * sqrtf(node.step[t])
    return node


cdef inline void interpolate_step(
    const ScanNode* a, const ScanNode* b, const float* width, Float32Lanes* densities,
    float* max_density,
) noexcept nogil:
    """Write the quintic Hermite interpolant from a to b to `densities`; update `max_density`."""
    cdef float c1, c2, c3, c4, c5, s, density, largest
    # The differences at b between the density and the quadratic Taylor polynomial at a.
    cdef float value_residual, first_residual, second_residual
    cdef Py_ssize_t i, t
    for t in range(LANES):
        c1, c2 = a.first[t] * width[t], <float>0.5 * a.second[t] * width[t] * width[t]
        value_residual = b.value[t] - a.value[t] - c1 - c2
        first_residual = b.first[t] * width[t] - c1 - (c2 + c2)
        second_residual = <float>0.5 * b.second[t] * width[t] * width[t] - c2
        c5 = <float>6 * value_residual - <float>3 * first_residual + second_residual
        c4 = first_residual - <float>3 * value_residual - (c5 + c5)
        c3, largest = value_residual - c4 - c5, max_density[t]
        for i in range(POINTS_PER_STEP):
            s = i * <float>(1.0 / <double>POINTS_PER_STEP)
            density = a.value[t] + s * (c1 + s * (c2 + s * (c3 + s * (c4 + s * c5))))
            densities[i][t], largest = density, max_float(density, largest)
        max_density[t] = largest


cdef inline void compute_adaptive_brackets(AdaptiveBrackets* scan, Tile* tile) noexcept nogil:
    """Compute `scan.brackets` for the rows that are loaded in `tile`."""
    cdef Float32Lanes position, width, max_density
    cdef Float32Lanes* densities
    cdef ScanNode previous, node
    cdef float next_position
    cdef Py_ssize_t n_steps = 0, t
    cdef int any_active
    standardize_kernels(scan, tile)
    for t in range(LANES):
        position[t] = max_density[t] = 0
    while True:
        # A constant argument lets the compiler specialize the inner loop.
        if tile.period:
            node = evaluate_node(scan.kernels, tile.n_kernels, position, True)
        else:
            node = evaluate_node(scan.kernels, tile.n_kernels, position, False)
        if n_steps:
            densities = &scan.brackets.densities[POINTS_PER_STEP * (n_steps - 1)]
            interpolate_step(&previous, &node, width, densities, max_density)
        previous, any_active = node, 0
        for t in range(LANES):
            scan.positions[n_steps][t] = position[t]
            any_active |= position[t] < scan.end[t]
        if not any_active or n_steps == scan.max_steps:
            break
        for t in range(LANES):
            next_position = min_float(position[t] + node.step[t], scan.end[t])
            next_position = max_float(next_position, position[t])
            width[t] = next_position - position[t]
            position[t] = next_position
        n_steps += 1
    for t in range(LANES):
        scan.brackets.densities[POINTS_PER_STEP * n_steps][t] = node.value[t]
        # In a lane whose scan did not reach its end, all points form one run.
        max_density[t] = (
            max_float(node.value[t], max_density[t]) if position[t] == scan.end[t]
            else <float>-INFINITY
        )
    scan.brackets.n_points = POINTS_PER_STEP * n_steps + 1
    reset_runs(&scan.brackets, max_density, ADAPTIVE_RUN_FRACTION)


cdef inline double get_point_location(
    const AdaptiveBrackets* scan, Py_ssize_t point, Py_ssize_t t,
) noexcept nogil:
    """Return the location of `point` in lane t. At or beyond an end, return that bound exactly."""
    cdef Py_ssize_t step = point // POINTS_PER_STEP
    if point <= 0:
        return scan.bounds.low[t]
    if point >= scan.brackets.n_points - 1 or scan.positions[step][t] == scan.end[t]:
        return scan.bounds.high[t]
    cdef double position = scan.positions[step][t], width = scan.positions[step + 1][t] - position
    position += width * (point % POINTS_PER_STEP) * (1.0 / <double>POINTS_PER_STEP)
    return scan.location[t] + scan.scale[t] * position
