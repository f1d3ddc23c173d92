"""A bounding interval hierarchy, with which a tile of many kernels evaluates only the nearby ones.

Scans and quadratures visit about as many points as a mixture has narrow kernels, so evaluating
every kernel at every point takes quadratic time. The tree replaces `compute_density`,
`compute_step` and `compute_tail` of a tile, and calls the kernel family's methods on each leaf
whose interval contains a point. It is correct for any order of the kernels, and fast if they are
sorted by mean.
"""

from libc.math cimport INFINITY, M_PI, fabs

from mixture1d.circular_family cimport compute_turn_offset
from mixture1d.fourier cimport FourierSeries
from mixture1d.lanes cimport (
    LANES,
    Derivatives,
    Kernel,
    Lanes,
    Tile,
    fill_lanes,
    make_zero_derivatives,
)
from mixture1d.loading cimport make_tile
from simd.memory cimport allocate_buffer, free_buffer
from simd.tiles cimport sum_array
from simd.vecmath cimport maximum, minimum, round_to_integer

cdef enum:
    # With fewer kernels than this, the searches that evaluate all of them take milliseconds.
    MIN_TREE_KERNELS = 1024
    # Evaluating this many kernels takes about as long as the descent to their leaf.
    LEAF_KERNELS = 4

cdef extern from *:
    # Beyond this many scales, a kernel has less than 1e-31 of its maximum density.
    const double NEGLIGIBLE_RADIUS "12.0"
    # Beyond this many, its density underflows. Antimodes are compared at densities this small.
    const double UNDERFLOW_RADIUS "39.0"
    # On the circle, intervals are padded by this fraction of the period, since wrapping rounds.
    const double WRAPPING_TOLERANCE "1e-14"


cdef enum TreeQuery:
    DENSITY_QUERY
    STEP_QUERY
    TAIL_QUERY


cdef struct TreeNode:
    # These cover the kernels of positive weight. `low` and `high` include their radii.
    Lanes low, high, min_mean, max_mean, weight


cdef struct KernelTree:
    # This is the first field, so that the tile's methods can cast their argument to the tree.
    Tile tile
    # A binary heap from index 1, with `n_leaves` leaves, or NULL if there are few kernels.
    TreeNode* nodes
    Py_ssize_t n_leaves
    # The tile's method before `build_tree` replaced it.
    Derivatives (*compute_series_tail)(
        Tile*, const double*, const double*, const double*, const double*,
    ) noexcept nogil


cdef inline int allocate_tree(KernelTree* tree) except -1 nogil:
    """Allocate the nodes for `tree.tile`, if it has enough kernels. Call `free_tree` afterwards."""
    tree.nodes, tree.n_leaves, tree.compute_series_tail = NULL, 1, tree.tile.compute_tail
    if tree.tile.n_kernels >= MIN_TREE_KERNELS:
        while tree.n_leaves * LEAF_KERNELS < tree.tile.n_kernels:
            tree.n_leaves *= 2
        tree.nodes = <TreeNode*>allocate_buffer(2 * tree.n_leaves * sizeof(TreeNode))
    return 0


cdef inline void free_tree(KernelTree* tree) noexcept nogil:
    """Free the nodes and the tile's kernels."""
    free_buffer(tree.nodes)
    free_buffer(tree.tile.kernels)


cdef inline void add_kernel_to_node(
    TreeNode* node, const Kernel* kernel, double radius_in_scales, double period,
) noexcept nogil:
    cdef double radius
    cdef Py_ssize_t t
    for t in range(LANES):
        if kernel.weight[t] > 0.0:
            radius = radius_in_scales * kernel.scale[t]
            if period:
                # The exponent depends on the chord, which is at least 2 / pi of the arc.
                radius = minimum(0.5 * M_PI * radius + WRAPPING_TOLERANCE * period, period)
            node.low[t] = minimum(kernel.mean[t] - radius, node.low[t])
            node.high[t] = maximum(kernel.mean[t] + radius, node.high[t])
            node.min_mean[t] = minimum(kernel.mean[t], node.min_mean[t])
            node.max_mean[t] = maximum(kernel.mean[t], node.max_mean[t])
            node.weight[t] += kernel.weight[t]


cdef inline void build_tree(KernelTree* tree, double radius_in_scales) noexcept nogil:
    """Index the tile's current kernels, truncated at this radius. Do nothing if they are few."""
    cdef Tile* tile = &tree.tile
    cdef FourierSeries* series = <FourierSeries*>tile.series
    cdef TreeNode* node
    cdef const TreeNode* children
    cdef Py_ssize_t index, k, t
    if tree.nodes == NULL:
        return
    for index in range(tree.n_leaves):
        node = &tree.nodes[tree.n_leaves + index]
        for t in range(LANES):
            node.low[t] = node.min_mean[t] = INFINITY
            node.high[t] = node.max_mean[t] = -INFINITY
            node.weight[t] = 0.0
        for k in range(index * LEAF_KERNELS, min((index + 1) * LEAF_KERNELS, tile.n_kernels)):
            add_kernel_to_node(node, &tile.kernels[k], radius_in_scales, tile.period)
    for index in range(tree.n_leaves - 1, 0, -1):
        node, children = &tree.nodes[index], &tree.nodes[2 * index]
        for t in range(LANES):
            node.low[t] = minimum(children[0].low[t], children[1].low[t])
            node.high[t] = maximum(children[0].high[t], children[1].high[t])
            node.min_mean[t] = minimum(children[0].min_mean[t], children[1].min_mean[t])
            node.max_mean[t] = maximum(children[0].max_mean[t], children[1].max_mean[t])
            node.weight[t] = children[0].weight[t] + children[1].weight[t]
    tile.compute_density, tile.compute_step = compute_tree_density, compute_tree_step
    tile.compute_tail = compute_tree_tail
    if series != NULL and not sum_array(series.needs_quadrature, LANES):
        tile.compute_tail = tree.compute_series_tail


cdef inline double shift_into_period(double y, double start, double period) noexcept nogil:
    """Return the angle equivalent to y in [start, start + period]."""
    return y - period * round_to_integer((y - start) * (1.0 / period) - 0.5)


cdef inline bint contains_any_point(
    const TreeNode* node, const double* y, double period,
) noexcept nogil:
    cdef long long count = 0
    cdef Py_ssize_t t
    if period:
        for t in range(LANES):
            count += (node.weight[t] > 0.0) & (
                shift_into_period(y[t], node.low[t], period) <= node.high[t])
    else:
        for t in range(LANES):
            count += (node.low[t] <= y[t]) & (y[t] <= node.high[t])
    return count > 0


cdef inline void add_distant_node(
    const TreeNode* node, TreeQuery query, const double* y, const double* side, double period,
    double* result,
) noexcept nogil:
    """Update a step or a tail probability for a node whose interval does not contain y."""
    cdef double distance, mean
    cdef Py_ssize_t t
    if query == TAIL_QUERY:
        for t in range(LANES):
            mean = shift_into_period(node.min_mean[t], 0.0, period) if period else node.min_mean[t]
            result[t] += node.weight[t] if (mean < y[t]) == (side[t] > 0.0) else 0.0
    elif period:
        for t in range(LANES):
            distance = period * minimum(
                fabs(compute_turn_offset(y[t], node.min_mean[t], period)),
                fabs(compute_turn_offset(y[t], node.max_mean[t], period)))
            result[t] = minimum(0.5 * distance if node.weight[t] > 0.0 else INFINITY, result[t])
    else:
        for t in range(LANES):
            distance = maximum(node.min_mean[t] - y[t], y[t] - node.max_mean[t])
            result[t] = minimum(0.5 * distance, result[t])


cdef inline void add_leaves(
    const KernelTree* tree, Py_ssize_t first, Py_ssize_t stop, TreeQuery query, const double* y,
    const double* side, double step_in_scales, Derivatives* result,
) noexcept nogil:
    """Update `result` from the kernels of the leaves from `first` to `stop`."""
    cdef Py_ssize_t start = first * LEAF_KERNELS, t
    cdef Py_ssize_t count = min(stop * LEAF_KERNELS, tree.tile.n_kernels) - start
    cdef Tile leaves = make_tile(tree.tile.kernels + start, count, tree.tile.period)
    cdef Derivatives part
    cdef Lanes zeros
    if query == STEP_QUERY:
        leaves.compute_step(&leaves, y, step_in_scales, part.value)
        for t in range(LANES):
            result.value[t] = minimum(part.value[t], result.value[t])
        return
    if query == TAIL_QUERY:
        fill_lanes(zeros, 0.0)
        part = leaves.compute_tail(&leaves, y, side, zeros, NULL)
    else:
        part = leaves.compute_density(&leaves, y)
    for t in range(LANES):
        result.value[t] += part.value[t]
        result.first[t] += part.first[t]
        result.second[t] += part.second[t]


cdef inline Derivatives query_tree(
    const KernelTree* tree, TreeQuery query, const double* y, const double* side,
    double step_in_scales,
) noexcept nogil:
    """Traverse the tree in order, and evaluate each run of adjacent leaves in one call."""
    cdef Derivatives result = make_zero_derivatives()
    cdef double period = tree.tile.period
    cdef const TreeNode* node
    cdef Py_ssize_t index = 1, first = 0, stop = 0
    cdef Lanes origin
    fill_lanes(origin, 0.0)
    if query == STEP_QUERY:
        fill_lanes(result.value, INFINITY)
    while index:
        node = &tree.nodes[index]
        # A tail on the circle has its other end at the origin.
        if contains_any_point(node, y, period) or (
            query == TAIL_QUERY and period and contains_any_point(node, origin, period)
        ):
            if index < tree.n_leaves:
                index *= 2
                continue
            if index - tree.n_leaves > stop:
                add_leaves(tree, first, stop, query, y, side, step_in_scales, &result)
                first = index - tree.n_leaves
            stop = index - tree.n_leaves + 1
        elif query != DENSITY_QUERY:
            add_distant_node(node, query, y, side, period, result.value)
        # Ascend past every right child, which reaches 0 after the last one.
        while index % 2:
            index //= 2
        index += index > 0
    add_leaves(tree, first, stop, query, y, side, step_in_scales, &result)
    return result


cdef inline Derivatives compute_tree_density(Tile* tile, const double* y) noexcept nogil:
    return query_tree(<KernelTree*>tile, DENSITY_QUERY, y, NULL, 0.0)


cdef inline void compute_tree_step(
    Tile* tile, const double* y, double step_in_scales, double* step,
) noexcept nogil:
    cdef Derivatives result = query_tree(<KernelTree*>tile, STEP_QUERY, y, NULL, step_in_scales)
    cdef Py_ssize_t t
    for t in range(LANES):
        step[t] = result.value[t]


cdef inline Derivatives compute_tree_tail(
    Tile* tile, const double* y, const double* side, const double* shift, const double* target,
) noexcept nogil:
    """Implement `Tile.compute_tail` for a `shift` of 0."""
    return query_tree(<KernelTree*>tile, TAIL_QUERY, y, side, 0.0)
