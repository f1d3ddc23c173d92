"""The storage of one Kronecker factor of a layer's block of the Fisher matrix.

A factor of order m is an array with m columns. Row 0 holds the prior standard deviations, and row 1
the eigenvalues of the factor in those units. The next m rows first accumulate the factor, and are
then replaced by its eigenvectors. A diagonal factor lacks those rows, and accumulates in row 1.
"""


cdef struct Factor:
    int size
    double* deviations
    double* eigenvalues
    double* eigenvectors  # NULL if the factor is diagonal


cdef inline Factor make_factor(double[:, ::1] array):
    """Point to `array`, which must outlive the result."""
    cdef double* eigenvectors = &array[2, 0] if array.shape[0] > 2 else NULL
    return Factor(array.shape[1], &array[0, 0], &array[1, 0], eigenvectors)
