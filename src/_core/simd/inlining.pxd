"""A return type that prevents the inlining of a large function.

Cython requires every function in a .pxd file to be `inline`, and the build raises the compiler's
inlining limit so that loops vectorize. A function that processes a whole tile gains nothing from
being expanded at each call site, which only lengthens the build. Declare such a function as
`cdef inline noinline_void`.
"""

cdef extern from *:
    """
    #if defined(__GNUC__) || defined(__clang__)
    /* GCC warns about the combination of inline and noinline, and obeys noinline. */
    #pragma GCC diagnostic ignored "-Wattributes"
    #define noinline_void __attribute__((noinline)) void
    #else
    #define noinline_void void
    #endif
    """
    ctypedef void noinline_void
