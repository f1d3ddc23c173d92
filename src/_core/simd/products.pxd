"""Products of a small matrix with a tile, accumulated in registers.

BLAS copies both operands before it multiplies. With a few dozen rows that costs as much as the
product, and these loops are two to three times faster. Large products still use BLAS.

A panel is the block of the result that fits in registers, and a strip is a column of panels.
"""

from cython cimport floating
from libc.stdint cimport uintptr_t
from libc.string cimport memset

# Cython cannot declare a vector type, and compilers spill plain arrays of sums out of registers.
cdef extern from *:
    """
    #if defined(__GNUC__) || defined(__clang__)
    #define VECTOR_ATTRIBUTES __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias))
    #define AlwaysInlineVoid __attribute__((always_inline)) void
    #define NoInlineVoid __attribute__((noinline)) void
    #pragma GCC diagnostic ignored "-Wattributes"
    #else
    #define VECTOR_ATTRIBUTES
    #define NoInlineVoid void
    #define AlwaysInlineVoid void
    #endif
    typedef double Doubles VECTOR_ATTRIBUTES;
    typedef float Floats VECTOR_ATTRIBUTES;
    """
    ctypedef double Doubles
    ctypedef float Floats
    # The return type of a function that is always inlined, so that its loop bounds are constants.
    ctypedef void AlwaysInlineVoid
    # The return type of a function that is never inlined: copies would take minutes to compile.
    ctypedef void NoInlineVoid
    # The width of a panel in vectors, set by the build so that six rows fill the registers.
    const int PANEL

# Callers always pair this type with the matching `floating`.
ctypedef fused Vector:
    Doubles
    Floats


cdef inline Py_ssize_t get_panel_height(Py_ssize_t n_rows) noexcept nogil:
    """Return the next panel's row count. Under three rows cannot hide the multiply latency."""
    return 1 if n_rows < 3 else n_rows if n_rows <= 6 else min(n_rows - 3, 6)


cdef inline AlwaysInlineVoid multiply_panel(
    int n_rows, int n_columns, Py_ssize_t n_inner, const floating* a, Py_ssize_t a_row_stride,
    Py_ssize_t a_column_stride, const floating* b, Py_ssize_t b_pitch, floating* c,
    Py_ssize_t c_pitch, const Vector* zero,
) noexcept nogil:
    """Write n_rows x n_columns vectors of C. Both are constants, so that the loops unroll."""
    cdef Vector sums[6][4]
    cdef Vector row
    cdef Py_ssize_t k
    cdef int i, j
    for i in range(n_rows):
        for j in range(n_columns):
            sums[i][j] = zero[0]
    for k in range(n_inner):
        for i in range(n_rows):
            for j in range(n_columns):
                row = (<const Vector*>(b + k * b_pitch))[j]
                # Cython also generates mismatched specializations, and C rejects this one.
                if not (floating is double and Vector is Floats):
                    sums[i][j] += a[i * a_row_stride + k * a_column_stride] * row
    for i in range(n_rows):
        for j in range(n_columns):
            (<Vector*>(c + i * c_pitch))[j] = sums[i][j]


cdef inline AlwaysInlineVoid multiply_strip(
    Py_ssize_t n_rows, int n_columns, Py_ssize_t n_inner, const floating* a,
    Py_ssize_t a_row_stride, Py_ssize_t a_column_stride, const floating* b, Py_ssize_t b_pitch,
    floating* c, Py_ssize_t c_pitch, const Vector* zero,
) noexcept nogil:
    cdef Py_ssize_t panel_height
    while n_rows:
        panel_height = get_panel_height(n_rows)
        if panel_height == 6:
            multiply_panel(6, n_columns, n_inner, a, a_row_stride, a_column_stride, b, b_pitch, c,
                           c_pitch, zero)
        elif panel_height == 5:
            multiply_panel(5, n_columns, n_inner, a, a_row_stride, a_column_stride, b, b_pitch, c,
                           c_pitch, zero)
        elif panel_height == 4:
            multiply_panel(4, n_columns, n_inner, a, a_row_stride, a_column_stride, b, b_pitch, c,
                           c_pitch, zero)
        elif panel_height == 3:
            multiply_panel(3, n_columns, n_inner, a, a_row_stride, a_column_stride, b, b_pitch, c,
                           c_pitch, zero)
        else:
            multiply_panel(1, n_columns, n_inner, a, a_row_stride, a_column_stride, b, b_pitch, c,
                           c_pitch, zero)
        a += panel_height * a_row_stride
        c += panel_height * c_pitch
        n_rows -= panel_height


cdef inline NoInlineVoid multiply_strips(
    Py_ssize_t n_rows, Py_ssize_t n, Py_ssize_t n_inner, const floating* a, Py_ssize_t a_row_stride,
    Py_ssize_t a_column_stride, const floating* b, Py_ssize_t b_pitch, floating* c,
    Py_ssize_t c_pitch, Vector* zero,
) noexcept nogil:
    cdef Py_ssize_t n_lanes = sizeof(Vector) // sizeof(floating), t = 0, i, k
    cdef floating value
    memset(zero, 0, sizeof(Vector))
    while t + PANEL * n_lanes <= n:
        multiply_strip(n_rows, PANEL, n_inner, a, a_row_stride, a_column_stride, b + t, b_pitch,
                       c + t, c_pitch, zero)
        t += PANEL * n_lanes
    if PANEL > 2 and t + 2 * n_lanes <= n:
        multiply_strip(n_rows, 2, n_inner, a, a_row_stride, a_column_stride, b + t, b_pitch, c + t,
                       c_pitch, zero)
        t += 2 * n_lanes
    while t < n and n >= n_lanes:
        # The last vector may overlap the one before; it writes the same values again.
        t = min(t, n - n_lanes)
        multiply_strip(n_rows, 1, n_inner, a, a_row_stride, a_column_stride, b + t, b_pitch, c + t,
                       c_pitch, zero)
        t += n_lanes
    for t in range(t, n):
        for i in range(n_rows):
            value = 0
            for k in range(n_inner):
                value += a[i * a_row_stride + k * a_column_stride] * b[k * b_pitch + t]
            c[i * c_pitch + t] = value


cdef inline void multiply_tile(
    Py_ssize_t n_rows, Py_ssize_t n, Py_ssize_t n_inner, const floating* a, Py_ssize_t a_row_stride,
    Py_ssize_t a_column_stride, const floating* b, Py_ssize_t b_pitch, floating* c,
    Py_ssize_t c_pitch,
) noexcept nogil:
    """C = A B, for tiles B (n_inner, n) and C (n_rows, n). Swap A's strides to transpose it."""
    cdef Doubles doubles
    cdef Floats floats
    if floating is double:
        multiply_strips(n_rows, n, n_inner, a, a_row_stride, a_column_stride, b, b_pitch, c,
                        c_pitch, &doubles)
    else:
        multiply_strips(n_rows, n, n_inner, a, a_row_stride, a_column_stride, b, b_pitch, c,
                        c_pitch, &floats)


cdef inline AlwaysInlineVoid accumulate_panel(
    int n_rows, int n_columns, Py_ssize_t n, const floating* a, Py_ssize_t a_pitch,
    const floating* b, Py_ssize_t b_pitch, floating* partial, Py_ssize_t partial_pitch,
    const Vector* initial_sums,
) noexcept nogil:
    """Accumulate n_rows x n_columns vectors of partial sums. Both counts are constants.

    The sums start from `initial_sums` if it is not NULL, and otherwise from `partial`.
    """
    cdef Vector sums[6][4]
    cdef Vector right[4]
    cdef Vector left
    cdef Py_ssize_t n_lanes = sizeof(Vector) // sizeof(floating), k, t
    cdef int i, j
    if initial_sums:
        for i in range(n_rows):
            for j in range(n_columns):
                sums[i][j] = initial_sums[0]
    else:
        for i in range(n_rows):
            for j in range(n_columns):
                sums[i][j] = (<Vector*>partial)[i * partial_pitch + j]
    for k in range(n // n_lanes):
        for j in range(n_columns):
            right[j] = (<const Vector*>(b + j * b_pitch))[k]
        for i in range(n_rows):
            left = (<const Vector*>(a + i * a_pitch))[k]
            for j in range(n_columns):
                sums[i][j] += left * right[j]
    for i in range(n_rows):
        for j in range(n_columns):
            (<Vector*>partial)[i * partial_pitch + j] = sums[i][j]
    for t in range(n - n % n_lanes, n):
        for i in range(n_rows):
            for j in range(n_columns):
                partial[(i * partial_pitch + j) * n_lanes] += (
                    a[i * a_pitch + t] * b[j * b_pitch + t])


cdef inline AlwaysInlineVoid accumulate_strip(
    Py_ssize_t n_rows, int n_columns, Py_ssize_t n, const floating* a, Py_ssize_t a_pitch,
    const floating* b, Py_ssize_t b_pitch, floating* partial, Py_ssize_t partial_pitch,
    const Vector* initial_sums,
) noexcept nogil:
    cdef Py_ssize_t panel_height
    while n_rows:
        panel_height = get_panel_height(n_rows)
        if panel_height == 6:
            accumulate_panel(6, n_columns, n, a, a_pitch, b, b_pitch, partial, partial_pitch,
                             initial_sums)
        elif panel_height == 5:
            accumulate_panel(5, n_columns, n, a, a_pitch, b, b_pitch, partial, partial_pitch,
                             initial_sums)
        elif panel_height == 4:
            accumulate_panel(4, n_columns, n, a, a_pitch, b, b_pitch, partial, partial_pitch,
                             initial_sums)
        elif panel_height == 3:
            accumulate_panel(3, n_columns, n, a, a_pitch, b, b_pitch, partial, partial_pitch,
                             initial_sums)
        else:
            accumulate_panel(1, n_columns, n, a, a_pitch, b, b_pitch, partial, partial_pitch,
                             initial_sums)
        a += panel_height * a_pitch
        partial = <floating*>(<Vector*>partial + panel_height * partial_pitch)
        n_rows -= panel_height


cdef inline NoInlineVoid accumulate_strips(
    Py_ssize_t n_rows, Py_ssize_t n_columns, Py_ssize_t n, const floating* a, Py_ssize_t a_pitch,
    const floating* b, Py_ssize_t b_pitch, floating* partial, const Vector* initial_sums,
) noexcept nogil:
    cdef Py_ssize_t j = 0
    while j < n_columns:
        if n_columns - j >= PANEL:
            accumulate_strip(n_rows, PANEL, n, a, a_pitch, b + j * b_pitch, b_pitch,
                             <floating*>(<Vector*>partial + j), n_columns, initial_sums)
            j += PANEL
        else:
            accumulate_strip(n_rows, 1, n, a, a_pitch, b + j * b_pitch, b_pitch,
                             <floating*>(<Vector*>partial + j), n_columns, initial_sums)
            j += 1


cdef inline void accumulate_outer_products(
    Py_ssize_t n_rows, Py_ssize_t n_columns, Py_ssize_t n, const floating* a, Py_ssize_t a_pitch,
    const floating* b, Py_ssize_t b_pitch, floating* partial,
) noexcept nogil:
    """Add A B^T, for tiles A (n_rows, n) and B (n_columns, n), to one vector of sums per entry.

    `partial` has `get_partial_sum_size` elements, which the caller initializes to zero.
    `reduce_partial_sums` converts it to the (n_rows, n_columns) matrix.
    """
    if floating is double:
        accumulate_strips(n_rows, n_columns, n, a, a_pitch, b, b_pitch, partial, <Doubles*>NULL)
    else:
        accumulate_strips(n_rows, n_columns, n, a, a_pitch, b, b_pitch, partial, <Floats*>NULL)


cdef inline void add_outer_products(
    Py_ssize_t n_rows, Py_ssize_t n_columns, Py_ssize_t n, const floating* a, Py_ssize_t a_pitch,
    const floating* b, Py_ssize_t b_pitch, floating* out,
) noexcept nogil:
    """Add A B^T to an (n_rows, n_columns) matrix, reducing partial sums while they are in cache.

    For one or two tiles this is faster than `accumulate_outer_products`, whose partial sums are
    many times the size of the matrix.
    """
    # The partial sums of a 6 x 32 panel, at up to 16 lanes each, a zero vector, and padding.
    cdef floating buffer[6 * 32 * 16 + 32]
    cdef floating sums[6 * 32]
    cdef floating* zero = <floating*>((<uintptr_t>&buffer[0] + 63) & ~(<uintptr_t>63))
    cdef floating* partial = zero + 16
    cdef Py_ssize_t panel_height, first_column, width, i, j
    memset(zero, 0, 64)
    while n_rows:
        panel_height, first_column = get_panel_height(n_rows), 0
        while first_column < n_columns:
            width = min(n_columns - first_column, 32)
            if floating is double:
                accumulate_strips(panel_height, width, n, a, a_pitch, b + first_column * b_pitch,
                                  b_pitch, partial, <Doubles*>zero)
            else:
                accumulate_strips(panel_height, width, n, a, a_pitch, b + first_column * b_pitch,
                                  b_pitch, partial, <Floats*>zero)
            reduce_partial_sums(partial, panel_height * width, &sums[0])
            for i in range(panel_height):
                for j in range(width):
                    out[i * n_columns + first_column + j] += sums[i * width + j]
            first_column += width
        a += panel_height * a_pitch
        out += panel_height * n_columns
        n_rows -= panel_height


cdef inline Py_ssize_t get_partial_sum_size(Py_ssize_t size, Py_ssize_t item_size) noexcept nogil:
    """Return the number of elements in the partial sums of `size` matrix entries."""
    return size * ((sizeof(Doubles) if item_size == 8 else sizeof(Floats)) // item_size)


cdef inline void reduce_partial_sums(
    const floating* partial, Py_ssize_t size, floating* out,
) noexcept nogil:
    """Write the sum of each of the `size` vectors from `accumulate_outer_products`.

    Repeatedly adding adjacent pairs vectorises, whereas a horizontal sum of each vector does not.
    """
    # Each holds the first round's sums for 128 vectors of up to 16 lanes.
    cdef floating pair_sums[2][1024]
    cdef Py_ssize_t n_lanes = get_partial_sum_size(1, sizeof(floating))
    cdef Py_ssize_t count, length, buffer_index, i
    cdef const floating* source
    while size:
        count = min(size, 128)
        source, length, buffer_index = partial, count * n_lanes, 0
        while length > count:
            length //= 2
            for i in range(length):
                pair_sums[buffer_index][i] = source[2 * i] + source[2 * i + 1]
            source, buffer_index = &pair_sums[buffer_index][0], 1 - buffer_index
        for i in range(count):
            out[i] = source[i]
        partial, out, size = partial + count * n_lanes, out + count, size - count
