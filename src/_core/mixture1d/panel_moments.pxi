"""Expectations under transformed Gaussian mixtures, as sums over the nodes of each row.

Each function takes `Panels` whose table is set, and writes one row of `out` for each of its rows.
"""

from libc.math cimport fabs

from mixture1d.lanes cimport LANES, Lanes, Table, fill_lanes
from mixture1d.row_kernels cimport get_broadcast_element
from simd.matrix_view cimport MatrixView, as_view
from simd.vecmath cimport log

# LEGENDRE_VALUES[n][j] is the Legendre polynomial P_n at node j.
cdef Lanes[LANES + 1] LEGENDRE_VALUES
# UPPER_FRACTIONS[j][i] is the fraction of the mass of node j that lies above node i.
cdef Lanes[LANES] UPPER_FRACTIONS


cdef void evaluate_legendre(double point, double* out) noexcept nogil:
    """Write P_0 to P_LANES at `point`."""
    cdef int n
    out[0], out[1] = 1.0, point
    for n in range(1, LANES):
        out[n + 1] = ((2 * n + 1) * point * out[n] - n * out[n - 1]) / (n + 1)


cdef void compute_upper_fractions(double point, double* out) noexcept nogil:
    """Write each node's weight in an integral from `point` to 1, relative to its full weight.

    The integral is that of the polynomial through the nodes. In the Legendre basis, (2 n + 1) P_n
    integrates to P_(n-1)(point) - P_(n+1)(point).
    """
    cdef double[LANES + 1] legendre
    cdef Py_ssize_t n, t
    evaluate_legendre(point, legendre)
    fill_lanes(out, 0.5 * (1.0 - point))
    for n in range(1, LANES):
        for t in range(LANES):
            out[t] += 0.5 * (legendre[n - 1] - legendre[n + 1]) * LEGENDRE_VALUES[n][t]


cdef void initialize_legendre_tables() noexcept nogil:
    cdef double[LANES + 1] values
    cdef Py_ssize_t i, j
    for i in range(LANES):
        evaluate_legendre(PANEL_POINTS[i], values)
        for j in range(LANES + 1):
            LEGENDRE_VALUES[j][i] = values[j]
    for i in range(LANES):
        compute_upper_fractions(PANEL_POINTS[i], values)
        for j in range(LANES):
            UPPER_FRACTIONS[j][i] = values[j]


initialize_legendre_tables()


cdef double compute_node_mean(const Node* nodes, Py_ssize_t count) noexcept nogil:
    """Return the mean. Deviations from the heaviest node's value avoid cancellation."""
    cdef double total_mass = 0.0, moment = 0.0, max_mass = -1.0, origin = 0.0
    cdef Py_ssize_t i
    for i in range(count):
        if nodes[i].mass > max_mass:
            max_mass, origin = nodes[i].mass, nodes[i].value
    for i in range(count):
        total_mass += nodes[i].mass
        moment += nodes[i].mass * (nodes[i].value - origin)
    return origin + moment / total_mass


def compute_panel_means(Panels panels, double[:] out):
    """Write the mean of each row."""
    cdef RowNodes row_nodes = RowNodes(panels, is_for_mean=True)
    cdef Py_ssize_t row
    with nogil:
        for row in range(panels.n_rows):
            row_nodes.load_row(row)
            out[row] = compute_node_mean(row_nodes.nodes, row_nodes.count)


def compute_panel_moments(Panels panels, double[:, :] out):
    """Write the mean, the variance and the entropy to the three columns of `out`."""
    cdef RowNodes row_nodes = RowNodes(panels)
    cdef double log_step = log(panels.step or 1.0), mean, variance, entropy, deviation
    # Sheppard's correction: the values of the quadrature nodes of a discrete column are unrounded.
    cdef double rounding_variance = panels.step * panels.step / 12.0
    cdef const Node* node
    cdef Py_ssize_t row, i
    with nogil:
        for row in range(panels.n_rows):
            row_nodes.load_row(row)
            mean, variance, entropy = compute_node_mean(row_nodes.nodes, row_nodes.count), 0.0, 0.0
            for i in range(row_nodes.count):
                node = &row_nodes.nodes[i]
                deviation = node.value - mean
                variance += node.mass * deviation * deviation
                variance += node.mass * rounding_variance if node.kind == QUADRATURE_NODE else 0.0
                entropy -= node.mass * (node.log_density + log_step)
            out[row, 0], out[row, 1], out[row, 2] = mean, variance, entropy


cdef void accumulate_upper_sums(Node* nodes, Py_ssize_t count, double mean) noexcept nogil:
    """Sum the masses, and their products with value - `mean`, from each node to the last."""
    cdef double mass = 0.0, moment = 0.0
    cdef Py_ssize_t i
    for i in range(count - 1, -1, -1):
        mass += nodes[i].mass
        moment += nodes[i].mass * (nodes[i].value - mean)
        nodes[i].cumulative_mass, nodes[i].cumulative_moment = mass, moment


cdef double compute_node_excess(
    const Node* nodes, Py_ssize_t count, double mean, double y, double latent,
) noexcept nogil:
    """Return E[max(Y - y, 0)], where Y > y above `latent`, given `accumulate_upper_sums`."""
    cdef Py_ssize_t first = 0, stop = count, middle, t
    cdef double excess = 0.0
    cdef Lanes fractions
    while first < stop:
        middle = (first + stop) // 2
        if nodes[middle].high > latent:
            stop = middle
        else:
            first = middle + 1
    cdef const Node* node = &nodes[first]
    if first < count and node.kind == QUADRATURE_NODE and node.low < latent:
        compute_upper_fractions(2.0 * (latent - node.low) / (node.high - node.low) - 1.0, fractions)
        for t in range(LANES):
            excess += fractions[t] * node[t].mass * (node[t].value - y)
        first += LANES
    if first < count:
        excess += nodes[first].cumulative_moment + nodes[first].cumulative_mass * (mean - y)
    return excess if excess > 0.0 else 0.0


cdef double compute_half_mean_difference(
    const Node* nodes, Py_ssize_t count, double mean,
) noexcept nogil:
    """Return E|Y - Y'| / 2 = -2 E[(Y - mean) P(Y' > Y)], in which a tie counts as one half."""
    cdef double result = 0.0, mass_above
    cdef Lanes upper_tails
    cdef Py_ssize_t first = 0, j, t
    while first < count:
        if nodes[first].kind != QUADRATURE_NODE:
            mass_above = nodes[first].cumulative_mass - 0.5 * nodes[first].mass
            result += nodes[first].mass * (nodes[first].value - mean) * mass_above
            first += 1
            continue
        mass_above = nodes[first + LANES].cumulative_mass if first + LANES < count else 0.0
        fill_lanes(upper_tails, mass_above)
        for j in range(LANES):
            for t in range(LANES):
                upper_tails[t] += UPPER_FRACTIONS[j][t] * nodes[first + j].mass
        for t in range(LANES):
            result += nodes[first + t].mass * (nodes[first + t].value - mean) * upper_tails[t]
        first += LANES
    return -2.0 * result


def compute_panel_excess(Panels panels, double[:, :] out, Table y, Table latent, bint is_crps):
    """Write E[max(Y - y, 0)], or the CRPS at y. P(Y <= y) is the latent CDF at `latent`."""
    cdef RowNodes row_nodes = RowNodes(panels)
    cdef MatrixView y_view = as_view(y), latent_view = as_view(latent)
    cdef Node* nodes = row_nodes.nodes
    cdef double mean, half_mean_difference = 0.0, value, excess
    cdef Py_ssize_t row, j
    with nogil:
        for row in range(panels.n_rows):
            row_nodes.load_row(row)
            mean = compute_node_mean(nodes, row_nodes.count)
            accumulate_upper_sums(nodes, row_nodes.count, mean)
            if is_crps:
                half_mean_difference = compute_half_mean_difference(nodes, row_nodes.count, mean)
            for j in range(out.shape[1]):
                value = get_broadcast_element(y_view, row, j)
                excess = compute_node_excess(
                    nodes, row_nodes.count, mean, value, get_broadcast_element(latent_view, row, j))
                if is_crps:
                    excess = fabs(excess + (excess + (value - mean)) - half_mean_difference)
                out[row, j] = excess
