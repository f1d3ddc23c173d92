"""Several buffers in one allocation, so that each buffer's size is written only once.

Start with `count = 0`, call `add_buffer` for each pointer, and then call `allocate_buffers`.
"""

from cpython.bytearray cimport PyByteArray_FromStringAndSize
from libc.string cimport memcpy, memset
from simd.tiles cimport align_pointer

cdef enum:
    MAX_BUFFERS = 24
    # One cache line, as in `align_pointer`.
    BUFFER_ALIGNMENT = 64


cdef struct BufferList:
    Py_ssize_t count
    # The address of the pointer variable that receives each buffer.
    void* destinations[MAX_BUFFERS]
    Py_ssize_t sizes[MAX_BUFFERS]


cdef inline int add_buffer(BufferList* buffers, void* destination, Py_ssize_t n_bytes) except -1:
    """Request `n_bytes` for the pointer variable at `destination`. A size of 0 gives NULL."""
    if buffers.count == MAX_BUFFERS:
        raise OverflowError(f"A BufferList holds at most {buffers.count} buffers.")
    buffers.destinations[buffers.count] = destination
    buffers.sizes[buffers.count] = (
        (n_bytes + BUFFER_ALIGNMENT - 1) // BUFFER_ALIGNMENT * BUFFER_ALIGNMENT)
    buffers.count += 1
    return 0


cdef inline bytearray allocate_buffers(const BufferList* buffers, bint zero_fill):
    """Set each pointer to its aligned buffer. The caller must keep the returned memory alive."""
    cdef Py_ssize_t index, n_bytes = 0
    for index in range(buffers.count):
        n_bytes += buffers.sizes[index]
    cdef bytearray memory = PyByteArray_FromStringAndSize(NULL, n_bytes + BUFFER_ALIGNMENT)
    cdef char* cursor = <char*>align_pointer(<char*>memory)
    cdef char* address
    if zero_fill:
        memset(cursor, 0, n_bytes)
    for index in range(buffers.count):
        address = cursor if buffers.sizes[index] else NULL
        # memcpy can write to a pointer of any type without violating strict aliasing.
        memcpy(buffers.destinations[index], &address, sizeof(address))
        cursor += buffers.sizes[index]
    return memory
