# The projection of rows onto the domain of the training features, and the extrapolation from there.
#
# `mdnreg._mdn.extrapolation.Extrapolation` defines the arrays and the formulae.

import numpy as np

from mdn.encoding cimport RowView, gather_column, make_row_view, slice_rows
from simd.tiles cimport PITCH, TILE

cdef enum:
    # As in mdnreg._mdn.extrapolation.
    MAX_DIRECTIONS = 8
    MAX_QUADRATIC_DISTANCE = 2


cdef struct Edge:
    double limit, unit, max_distance


cdef struct Continuation:
    double slope, linear_variance, quadratic_variance, quartic_variance


cdef struct Domain:
    Py_ssize_t n_columns, n_directions, n_targets
    const Py_ssize_t* columns
    const double* centers
    const double* scales
    const double* directions
    # The low and the high edge of each column, and then of each direction.
    const Edge* edges
    # n_targets for each edge.
    const Continuation* continuations


cdef struct Projection:
    # Each array has rows of PITCH values: one row for each column of X, or for each target.
    double* features
    double* shifts
    double* variances
    # The rows of the tile that are outside the domain. Without any, only `features` is written.
    Py_ssize_t n_outside
    int outside_rows[TILE]


cdef Domain make_domain(extrapolation) except *:
    """Point to the arrays of an `Extrapolation`, which must outlive the result."""
    cdef const Py_ssize_t[::1] columns = extrapolation.columns
    cdef const double[::1] centers = extrapolation.centers, scales = extrapolation.scales
    cdef const double[:, ::1] directions = extrapolation.directions
    cdef const double[:, :, ::1] edges = extrapolation.edges
    cdef const double[:, :, :, ::1] continuations = extrapolation.continuations
    cdef const double* direction_rows = &directions[0, 0] if directions.shape[0] else NULL
    return Domain(columns.shape[0], directions.shape[0], continuations.shape[2], &columns[0],
                  &centers[0], &scales[0], direction_rows, <const Edge*>&edges[0, 0, 0],
                  <const Continuation*>&continuations[0, 0, 0, 0])


cdef inline double clip_to_edges(const Edge* edges, double value) noexcept nogil:
    """Clip `value` to the limits of a low and a high edge. NaN is returned unchanged."""
    value = edges[0].limit if value < edges[0].limit else value
    return edges[1].limit if value > edges[1].limit else value


cdef inline void add_continuation(
    const Domain* domain, Py_ssize_t axis, double value, double* shifts, double* variances,
) noexcept nogil:
    """If `value` is beyond an edge of `axis`, add to one row's outputs. Either may be NULL."""
    cdef Py_ssize_t index = 2 * axis + (value > domain.edges[2 * axis + 1].limit), j
    cdef Edge edge = domain.edges[index]
    cdef double distance = (value - edge.limit) / edge.unit * (1.0 if index % 2 else -1.0), capped
    cdef Continuation terms
    if not distance > 0.0:
        return
    distance = min(distance, edge.max_distance)
    capped = min(distance, <double>MAX_QUADRATIC_DISTANCE)
    for j in range(domain.n_targets):
        terms = domain.continuations[index * domain.n_targets + j]
        if shifts:
            shifts[j * PITCH] += terms.slope * distance
        if variances:
            variances[j * PITCH] += distance * (terms.linear_variance + distance * (
                terms.quadratic_variance + terms.quartic_variance * capped * capped))


cdef void project_row(
    const Domain* domain, const double* coordinates, double* features, double* shifts,
    double* variances,
) noexcept nogil:
    """Project one row in place. `coordinates` are those of the original row along the directions.

    Clipping a column can break a relation between columns that the original row satisfies. The
    variance of a direction is therefore that of the original row.
    """
    cdef Py_ssize_t m = domain.n_columns, i, k
    cdef const double* direction
    cdef double* cell
    cdef double coordinate, excess
    for i in range(m):
        cell = features + domain.columns[i] * PITCH
        if cell[0] < domain.edges[2 * i].limit or cell[0] > domain.edges[2 * i + 1].limit:
            add_continuation(domain, i, cell[0], shifts, variances)
            cell[0] = clip_to_edges(domain.edges + 2 * i, cell[0])
    for k in range(domain.n_directions):
        add_continuation(domain, m + k, coordinates[k * PITCH], NULL, variances)
        direction, coordinate = domain.directions + k * m, 0.0
        for i in range(m):
            if direction[i]:
                coordinate += direction[i] / domain.scales[i] * (
                    features[domain.columns[i] * PITCH] - domain.centers[i])
        excess = coordinate - clip_to_edges(domain.edges + 2 * (m + k), coordinate)
        if not abs(excess) > 0.0:
            continue
        add_continuation(domain, m + k, coordinate, shifts, NULL)
        for i in range(m):
            cell = features + domain.columns[i] * PITCH
            cell[0] = clip_to_edges(domain.edges + 2 * i,
                                    cell[0] - excess * direction[i] * domain.scales[i])


cdef void project_tile(
    const Domain* domain, RowView X, Py_ssize_t n_features, Py_ssize_t n, Projection* out,
) noexcept nogil:
    """Project the rows of `X`, padded to `n`. A direction that involves a NaN is not tested."""
    cdef double coordinates[MAX_DIRECTIONS * PITCH]
    cdef double violations[TILE]
    cdef Py_ssize_t m = domain.n_columns, n_outside = 0, i, j, k, t
    cdef const double* values
    cdef double low, high, weight, center
    for i in range(n_features):
        gather_column(X, i, n, out.features + i * PITCH)
    for t in range(n):
        violations[t] = 0.0
    for k in range(domain.n_directions):
        for t in range(n):
            coordinates[k * PITCH + t] = 0.0
        for i in range(m):
            if domain.directions[k * m + i]:
                weight, center = domain.directions[k * m + i] / domain.scales[i], domain.centers[i]
                values = out.features + domain.columns[i] * PITCH
                for t in range(n):
                    coordinates[k * PITCH + t] += weight * (values[t] - center)
    for i in range(m + domain.n_directions):
        low, high = domain.edges[2 * i].limit, domain.edges[2 * i + 1].limit
        if i < m:
            values = out.features + domain.columns[i] * PITCH
        else:
            values = coordinates + (i - m) * PITCH
        for t in range(n):
            violations[t] = 1.0 if (values[t] < low) | (values[t] > high) else violations[t]
    for t in range(X.n_rows):
        n_outside += violations[t] > 0.0
    out.n_outside = 0
    if not n_outside:
        return
    for j in range(domain.n_targets):
        for t in range(n):
            out.shifts[j * PITCH + t] = out.variances[j * PITCH + t] = 0.0
    for t in range(X.n_rows):
        if violations[t]:
            project_row(domain, coordinates + t, out.features + t, out.shifts + t,
                        out.variances + t)
            out.outside_rows[out.n_outside] = <int>t
            out.n_outside += 1


def project_rows(
    extrapolation, const double[:, :] X, double[:, :] projected, double[:, :] shifts,
    double[:, :] variances,
):
    """For rows outside the domain, write the (n, d) `projected` rows and the (c, n) outputs."""
    cdef Domain domain = make_domain(extrapolation)
    cdef Py_ssize_t n_features = X.shape[1], start = 0, index, j, t
    cdef double[:, ::1] scratch = np.empty((n_features + 2 * domain.n_targets, PITCH))
    cdef Projection projection
    cdef RowView features = make_row_view(X), rows
    projection.features, projection.shifts = &scratch[0, 0], &scratch[n_features, 0]
    projection.variances = projection.shifts + domain.n_targets * PITCH
    with nogil:
        while start < features.n_rows:
            rows = slice_rows(features, start, TILE)
            project_tile(&domain, rows, n_features, rows.n_rows, &projection)
            for index in range(projection.n_outside):
                t = projection.outside_rows[index]
                for j in range(n_features):
                    projected[start + t, j] = projection.features[j * PITCH + t]
                for j in range(domain.n_targets):
                    shifts[j, start + t] = projection.shifts[j * PITCH + t]
                    variances[j, start + t] = projection.variances[j * PITCH + t]
            start += rows.n_rows
