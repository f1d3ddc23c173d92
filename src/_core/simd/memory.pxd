"""Allocation of cache-aligned scratch buffers, without the GIL."""

from libc.stdlib cimport free, malloc

from simd.tiles cimport align_pointer

cdef enum:
    CACHE_LINE_BYTES = 64


cdef inline void* allocate_buffer(size_t size) except NULL nogil:
    """Return `size` uninitialized bytes that start on a cache line. Free with `free_buffer`.

    The pointer that malloc returned is stored immediately before the buffer.
    """
    cdef void* memory = malloc(size + CACHE_LINE_BYTES + sizeof(void*))
    if memory == NULL:
        with gil:
            raise MemoryError(f"Cannot allocate {size} bytes of working memory.")
    cdef void** buffer = <void**>align_pointer(<char*>memory + sizeof(void*))
    (buffer - 1)[0] = memory
    return buffer


cdef inline void free_buffer(void* buffer) noexcept nogil:
    """Free a buffer from `allocate_buffer`. Do nothing if `buffer` is NULL."""
    if buffer != NULL:
        free((<void**>buffer - 1)[0])
