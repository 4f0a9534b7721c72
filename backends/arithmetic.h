/* Integer arithmetic and the bits of floats, for host and device code alike. */
#ifndef SOFTDOT_BACKENDS_ARITHMETIC_H
#define SOFTDOT_BACKENDS_ARITHMETIC_H

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__CUDACC__)
#define SD_INLINE static __host__ __device__ __forceinline__
#elif defined(__GNUC__) && !defined(SD_SANITIZED) /* instrumenting each copy would take minutes */
#define SD_INLINE static inline __attribute__((always_inline))
#else
#define SD_INLINE static inline
#endif

/* CUDA code also uses these in constant expressions. */
#ifdef __CUDACC__
#define SD_CONSTEXPR SD_INLINE constexpr
#else
#define SD_CONSTEXPR SD_INLINE
#endif

#define SD_F32_INF 0x7F800000U
#define SD_F32_NAN 0x7FC00000U
#define SD_F32_SIGN 0x80000000U

SD_INLINE int64_t sd_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}
SD_INLINE int64_t sd_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}
SD_INLINE int64_t sd_abs(int64_t a) {
    return a < 0 ? -a : a;
}
SD_INLINE int64_t sd_ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}
SD_INLINE int64_t sd_round_up(int64_t a, int64_t b) {
    return sd_ceil_div(a, b) * b;
}

SD_INLINE uint32_t sd_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SD_INLINE float sd_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SD_INLINE uint64_t sd_double_bits(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SD_INLINE double sd_double(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#endif
