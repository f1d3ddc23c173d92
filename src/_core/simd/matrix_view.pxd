"""A strided matrix of doubles that involves no Python object.

Routines that serve both Python and the C interface take a `MatrixView`, because Cython can build a
memoryview only from a Python object. A view owns no memory and is passed by value.
"""


cdef struct MatrixView:
    double* data
    Py_ssize_t shape[2]
    Py_ssize_t strides[2]  # in bytes, as in a memoryview


cdef inline MatrixView make_view(
    const double* data, Py_ssize_t n_rows, Py_ssize_t n_columns, Py_ssize_t row_stride,
    Py_ssize_t column_stride,
) noexcept nogil:
    """Return a view of `data` with strides in bytes. Never write to a view of read-only data."""
    cdef MatrixView view
    view.data = <double*>data
    view.shape[0], view.shape[1] = n_rows, n_columns
    view.strides[0], view.strides[1] = row_stride, column_stride
    return view


cdef inline MatrixView as_view(const double[:, :] matrix) noexcept nogil:
    """Convert a memoryview, which must outlive the result."""
    return make_view(
        &matrix[0, 0], matrix.shape[0], matrix.shape[1], matrix.strides[0], matrix.strides[1])


cdef inline MatrixView view_row_major(
    const double* data, Py_ssize_t n_rows, Py_ssize_t n_columns,
) noexcept nogil:
    return make_view(data, n_rows, n_columns, n_columns * sizeof(double), sizeof(double))


cdef inline MatrixView view_column_major(
    const double* data, Py_ssize_t n_rows, Py_ssize_t n_columns,
) noexcept nogil:
    return make_view(data, n_rows, n_columns, sizeof(double), n_rows * sizeof(double))


cdef inline double* get_element_pointer(
    MatrixView view, Py_ssize_t row, Py_ssize_t column,
) noexcept nogil:
    return <double*>(<char*>view.data + row * view.strides[0] + column * view.strides[1])
