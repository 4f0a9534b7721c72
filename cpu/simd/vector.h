/* The vector vocabulary of the kernel sources, which are compiled once for each level.
 *
 * A level's header defines VL, the types vf (VL floats) and vi (VL 32-bit integers), and the
 * operations that portable.h documents. This header adds what follows from those. Functions that
 * take a dtype expect a constant, and leave only that type's code behind. */
#ifndef SOFTDOT_CPU_SIMD_VECTOR_H
#define SOFTDOT_CPU_SIMD_VECTOR_H

#include <math.h>

#include "cpu/kernels.h"

#if defined(SD_LEVEL_AVX512)
#include "cpu/simd/avx512.h"
#define SD_AT_LEVEL(name) name##_avx512
#elif defined(SD_LEVEL_AVX2)
#include "cpu/simd/avx2.h"
#define SD_AT_LEVEL(name) name##_avx2
#elif defined(SD_LEVEL_NEON)
#include "cpu/simd/neon.h"
#define SD_AT_LEVEL(name) name##_neon
#else
#include "cpu/simd/portable.h"
#define SD_AT_LEVEL(name) name##_portable
#endif

#ifdef __GNUC__
#define sd_prefetch(address) __builtin_prefetch(address)
#else
#define sd_prefetch(address) ((void)(address))
#endif

/* A loop over registers, which must unroll. Clang does that unasked, and if asked does it before it
 * knows the count. */
#if defined(__GNUC__) && !defined(__clang__)
#define EACH(i, count) _Pragma("GCC unroll 32") for (int64_t i = 0; (i) < (count); (i)++)
#else
#define EACH(i, count) for (int64_t i = 0; (i) < (count); (i)++)
#endif

/* Calls `function` with `dtype` as a constant first argument. */
#define SD_WITH_FLOAT_TYPE(dtype, function, ...)                                                   \
    ((dtype) == SOFTDOT_F32   ? function(SOFTDOT_F32, __VA_ARGS__)                                 \
     : (dtype) == SOFTDOT_F16 ? function(SOFTDOT_F16, __VA_ARGS__)                                 \
                              : function(SOFTDOT_BF16, __VA_ARGS__))

#define SD_WITH_MX_TYPE(dtype, function, ...)                                                      \
    ((dtype) == SOFTDOT_E4M3   ? function(SOFTDOT_E4M3, __VA_ARGS__)                               \
     : (dtype) == SOFTDOT_E5M2 ? function(SOFTDOT_E5M2, __VA_ARGS__)                               \
     : (dtype) == SOFTDOT_E3M2 ? function(SOFTDOT_E3M2, __VA_ARGS__)                               \
     : (dtype) == SOFTDOT_E2M3 ? function(SOFTDOT_E2M3, __VA_ARGS__)                               \
     : (dtype) == SOFTDOT_E2M1 ? function(SOFTDOT_E2M1, __VA_ARGS__)                               \
                               : function(SOFTDOT_INT8, __VA_ARGS__))

#define SD_WITH_OPERAND_TYPE(dtype, ...)                                                           \
    (sd_is_mx(dtype) ? SD_WITH_MX_TYPE(dtype, __VA_ARGS__) : SD_WITH_FLOAT_TYPE(dtype, __VA_ARGS__))

/* A sum whose error does not grow with the number of terms (Kahan's method). */
typedef struct vsum {
    vf total, excess;
} vsum;

SD_INLINE vsum vsum_zero(void) {
    return (vsum){vf_set(0), vf_set(0)};
}

SD_INLINE vsum vsum_add(vsum sum, vf term) {
    const vf corrected = vf_sub(term, sum.excess), total = vf_add(sum.total, corrected);
    return (vsum){total, vf_sub(vf_sub(total, sum.total), corrected)};
}

SD_INLINE vf vf_add4(const vf *v) {
    return vf_add(vf_add(v[0], v[1]), vf_add(v[2], v[3]));
}

/* Stores `count` floats as `dtype`, `stride` bytes apart. */
SD_INLINE void store_run(softdot_dtype dtype, char *to, int64_t stride, const float *from,
                         int64_t count) {
    const int64_t bytes = sd_unit_bytes(dtype);
    int64_t i = 0;
    if (stride == bytes) {
        for (; i + VL <= count; i += VL)
            vf_store_as(dtype, to + i * bytes, vf_load(from + i), false);
        if (i < count)
            vf_store_part(dtype, to + i * bytes,
                          vf_load_part(SOFTDOT_F32, from + i, count - i, vf_set(0)), count - i);
        return;
    }
    for (; i < count; i++)
        sd_store(dtype, to + i * stride, 0, from[i]);
}

/* Loads `count` elements as floats, and pads the last vector with `fill`. */
SD_INLINE void load_run(softdot_dtype dtype, float *to, const char *from, int64_t stride,
                        int64_t count, float fill) {
    const int64_t bytes = sd_unit_bytes(dtype);
    int64_t i = 0;
    if (stride == bytes) {
        for (; i + VL <= count; i += VL)
            vf_store(to + i, vf_load_as(dtype, from + i * bytes));
        if (i < count)
            vf_store(to + i, vf_load_part(dtype, from + i * bytes, count - i, vf_set(fill)));
        return;
    }
    for (; i < count; i++)
        to[i] = sd_load(dtype, from + i * stride, 0);
    for (; i % VL; i++)
        to[i] = fill;
}

#endif
