"""Stateless, counter-based random numbers: each is the SplitMix64 hash of a key and a counter."""

from libc.math cimport sqrt
from libc.stdint cimport uint64_t
from simd.vecmath cimport cos_turns, from_bits, log_unchecked


cdef inline uint64_t hash_counter(uint64_t key, uint64_t counter) noexcept nogil:
    """Return output number `counter` of the SplitMix64 generator that is seeded with `key`."""
    cdef uint64_t bits = key + counter * 0x9E3779B97F4A7C15ULL
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return bits ^ (bits >> 31)


cdef inline double draw_uniform(uint64_t key, uint64_t counter) noexcept nogil:
    """Return a uniform variate in the open interval (0, 1)."""
    cdef uint64_t mantissa = hash_counter(key, counter) >> 12
    return from_bits(mantissa | 0x3FF0000000000000ULL) - 0.9999999999999999


cdef inline double box_muller_transform(double u, double v) noexcept nogil:
    """Return a standard normal variate, given independent uniform variates u and v."""
    return sqrt(-2.0 * log_unchecked(u)) * cos_turns(v)
