"""Which vector instructions this processor and its operating system support."""

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GNUC__)
    #define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    #define HAS_AVX512 (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    #elif defined(_M_X64)
    #include <windows.h>
    #define HAS_AVX2 IsProcessorFeaturePresent(PF_AVX2_INSTRUCTIONS_AVAILABLE)
    #define HAS_AVX512 IsProcessorFeaturePresent(PF_AVX512F_INSTRUCTIONS_AVAILABLE)
    #else
    #define HAS_AVX2 0
    #define HAS_AVX512 0
    #endif
    """
    int HAS_AVX2
    int HAS_AVX512


def get_instruction_sets():
    """Return the names of the builds that this processor can run, fastest first."""
    supported = {"avx512": HAS_AVX512, "avx2": HAS_AVX2, "baseline": 1}
    return [name for name in supported if supported[name]]
