"""Merging the M modes in one lane of a `CriticalPointList`, in O(M log M) time.

Mode m is point 2 m + 1, and owns the minimum on its left. The modes form a circular linked list,
and a tournament tree finds the smallest key. Both are stored in the brackets of the points, which
the search no longer needs. On the line, the outer minimum has a density that no merge crosses.
"""

from libc.math cimport INFINITY

from mixture1d.critical_points cimport CriticalPoint, CriticalPointList
from simd.vecmath cimport minimum


cdef struct ModeQueue:
    CriticalPoint* points
    Py_ssize_t lane, count
    # The key of a mode is the dip at its left minimum, or else its mass.
    bint is_keyed_by_dip


cdef inline Py_ssize_t get_previous_mode(const ModeQueue* queue, Py_ssize_t mode) noexcept nogil:
    return <Py_ssize_t>queue.points[2 * mode].low[queue.lane]


cdef inline Py_ssize_t get_next_mode(const ModeQueue* queue, Py_ssize_t mode) noexcept nogil:
    """Return the mode to the right, or -1 if `mode` has been merged."""
    return <Py_ssize_t>queue.points[2 * mode].high[queue.lane]


cdef inline void link_modes(ModeQueue* queue, Py_ssize_t left, Py_ssize_t right) noexcept nogil:
    queue.points[2 * left].high[queue.lane], queue.points[2 * right].low[queue.lane] = right, left


cdef inline double get_key(const ModeQueue* queue, Py_ssize_t mode) noexcept nogil:
    return queue.points[2 * mode + 1].low[queue.lane]


cdef inline Py_ssize_t get_winner(const ModeQueue* queue, Py_ssize_t node) noexcept nogil:
    """Return the mode of smallest key below `node`. The root is 1, and leaves start at `count`."""
    if node >= queue.count:
        return node - queue.count
    return <Py_ssize_t>queue.points[2 * node + 1].high[queue.lane]


cdef inline void set_winner(ModeQueue* queue, Py_ssize_t node) noexcept nogil:
    cdef Py_ssize_t a = get_winner(queue, 2 * node), b = get_winner(queue, 2 * node + 1)
    if get_key(queue, b) < get_key(queue, a) or (get_key(queue, b) == get_key(queue, a) and b < a):
        a = b
    queue.points[2 * node + 1].high[queue.lane] = a


cdef inline void set_key(ModeQueue* queue, Py_ssize_t mode) noexcept nogil:
    cdef CriticalPoint* points = queue.points
    cdef Py_ssize_t t = queue.lane, previous = get_previous_mode(queue, mode)
    cdef double key = points[2 * mode + 1].scratch[t]
    if queue.is_keyed_by_dip:
        key = 1.0 - points[2 * mode].density[t] / minimum(
            points[2 * previous + 1].density[t], points[2 * mode + 1].density[t])
    if key != key or get_next_mode(queue, mode) < 0:
        key = INFINITY
    points[2 * mode + 1].low[t] = key


cdef void update_key(ModeQueue* queue, Py_ssize_t mode) noexcept nogil:
    cdef Py_ssize_t node = (queue.count + mode) // 2
    set_key(queue, mode)
    while node:
        set_winner(queue, node)
        node //= 2


cdef inline void move_point(
    CriticalPoint* points, Py_ssize_t t, Py_ssize_t source, Py_ssize_t target,
) noexcept nogil:
    """Copy all but the bracket."""
    points[target].x[t], points[target].density[t] = points[source].x[t], points[source].density[t]
    points[target].scratch[t] = points[source].scratch[t]


cdef void merge_into_neighbor(ModeQueue* queue, Py_ssize_t mode, bint to_right) noexcept nogil:
    """Add the mass of `mode` to a neighbor. Remove it and the minimum between them."""
    cdef CriticalPoint* points = queue.points
    cdef Py_ssize_t t = queue.lane
    cdef Py_ssize_t left = get_previous_mode(queue, mode), right = get_next_mode(queue, mode)
    points[2 * (right if to_right else left) + 1].scratch[t] += points[2 * mode + 1].scratch[t]
    if to_right:
        move_point(points, t, 2 * mode, 2 * right)
    link_modes(queue, left, right)
    points[2 * mode].high[t] = -1.0
    update_key(queue, mode)
    update_key(queue, left)
    update_key(queue, right)


cdef void merge_below_threshold(
    CriticalPointList* extrema, Py_ssize_t t, double threshold, bint is_keyed_by_dip,
) noexcept nogil:
    """Merge modes, smallest key first, until no key is below `threshold` or one mode is left."""
    cdef CriticalPoint* points = extrema.points
    cdef Py_ssize_t count = extrema.end[t] // 2, end = 0, mode, neighbor, _
    cdef ModeQueue queue = ModeQueue(points, t, count, is_keyed_by_dip)
    if count < 2:
        return
    for mode in range(count):
        link_modes(&queue, mode, mode + 1 if mode + 1 < count else 0)
    for mode in range(count):
        set_key(&queue, mode)
    for mode in range(count - 1, 0, -1):
        set_winner(&queue, mode)
    for _ in range(count - 1):
        mode = get_winner(&queue, 1)
        if not get_key(&queue, mode) < threshold:
            break
        if not is_keyed_by_dip:
            neighbor = get_next_mode(&queue, mode)
            merge_into_neighbor(
                &queue, mode, points[2 * neighbor].density[t] > points[2 * mode].density[t])
            continue
        neighbor = get_previous_mode(&queue, mode)
        if points[2 * neighbor + 1].density[t] < points[2 * mode + 1].density[t]:
            merge_into_neighbor(&queue, neighbor, True)
        else:
            merge_into_neighbor(&queue, mode, False)
    for mode in range(count):
        if get_next_mode(&queue, mode) >= 0:
            move_point(points, t, 2 * mode, end)
            move_point(points, t, 2 * mode + 1, end + 1)
            end += 2
    move_point(points, t, extrema.end[t], end)
    points[end].density[t], extrema.end[t] = points[0].density[t], end


cdef void merge_by_dip(CriticalPointList* extrema, Py_ssize_t t, double min_dip) noexcept nogil:
    """Merge each mode whose dip is below `min_dip` into its higher neighbor, smallest dip first.

    The dip between two modes is 1 - (density at the antimode) / (density at the lower mode).
    """
    merge_below_threshold(extrema, t, min_dip, True)


cdef void merge_by_mass(CriticalPointList* extrema, Py_ssize_t t, double min_mass) noexcept nogil:
    """Merge each mode with less than `min_mass` across its higher antimode, smallest mass first."""
    merge_below_threshold(extrema, t, min_mass, False)
