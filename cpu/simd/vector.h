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

/* For the types of backends/storage.h. */
#define SD_WITH_STORAGE_TYPE(dtype, function, ...)                                                 \
    ((dtype) == SOFTDOT_NVFP4           ? function(SOFTDOT_NVFP4, __VA_ARGS__)                     \
     : (dtype) == SOFTDOT_E2M1_GGUF     ? function(SOFTDOT_E2M1_GGUF, __VA_ARGS__)                 \
     : (dtype) == SOFTDOT_E3M2_UNPACKED ? function(SOFTDOT_E3M2_UNPACKED, __VA_ARGS__)             \
     : (dtype) == SOFTDOT_E2M3_UNPACKED ? function(SOFTDOT_E2M3_UNPACKED, __VA_ARGS__)             \
                                        : function(SOFTDOT_E2M1_UNPACKED, __VA_ARGS__))

SD_INLINE vf vf_div(vf a, vf b) {
    return a / b;
}

SD_INLINE vf load_at(softdot_dtype dtype, const void *x, int64_t i) {
    return vf_load_as(dtype, (const char *)x + i * sd_unit_bytes(dtype));
}

/* All bits set in the last `count` lanes, of 0 to VL, and none in the others. */
SD_INLINE vi last_lanes(int64_t count) {
    static const uint32_t tails[32] = {[16] = ~0U, ~0U, ~0U, ~0U, ~0U, ~0U, ~0U, ~0U,
                                       ~0U,        ~0U, ~0U, ~0U, ~0U, ~0U, ~0U, ~0U};
    return vf_bits(load_at(SOFTDOT_F32, tails, 16 - VL + count));
}

/* Up to VL elements from i, none of them at or past `end`. */
SD_INLINE vf load_until(softdot_dtype dtype, const void *x, int64_t i, int64_t end, float fill) {
    if (i + VL <= end)
        return load_at(dtype, x, i);
    return vf_load_part(dtype, (const char *)x + i * sd_unit_bytes(dtype), end - i, vf_set(fill));
}

SD_INLINE void store_until(softdot_dtype dtype, char *y, int64_t i, int64_t end, vf v,
                           bool stream) {
    if (i + VL <= end)
        vf_store_as(dtype, y + i * sd_unit_bytes(dtype), v, stream);
    else
        vf_store_part(dtype, y + i * sd_unit_bytes(dtype), v, end - i);
}

/* Stores an even number of vectors from element i on. For BF16 a NaN's low half must be zero, as
 * it is if BF16 data or an invalid operation made it. */
SD_INLINE void store_vectors(softdot_dtype dtype, char *y, int64_t i, int count, const vf *v,
                             bool stream) {
    char *to = y + i * sd_unit_bytes(dtype);
#ifdef SD_HAVE_STORE_BF16_PAIR
    if (dtype == SOFTDOT_BF16) {
        EACH (j, count / 2)
            vf_store_bf16_pair(to + j * 4 * VL, v[2 * j], v[2 * j + 1], stream);
        return;
    }
#endif
    if (stream)
        EACH (j, count)
            vf_store_as(dtype, to + j * VL * sd_unit_bytes(dtype), v[j], true);
    else
        EACH (j, count)
            vf_store_as(dtype, to + j * VL * sd_unit_bytes(dtype), v[j], false);
}

/* The elements of an output that fill whole cache lines, which alone may be streamed. */
typedef struct span {
    int64_t begin, end;
} span;

SD_INLINE span whole_lines(softdot_dtype dtype, const char *to, int64_t count) {
    const int64_t bytes = sd_unit_bytes(dtype), line = SD_CACHE_LINE / bytes;
    const int64_t begin = sd_min((int64_t)(-(uintptr_t)to % SD_CACHE_LINE) / bytes, count);
    const int64_t end = begin + (count - begin) / line * line;
    /* A store that has to wait for its line would hold up the streamed ones behind it. */
    if (end < count)
        sd_prefetch(to + end * bytes);
    return (span){begin, end};
}

/* Transposes the first `columns`, a constant, of a square of VL by VL floats. */
SD_INLINE void transpose_first(int64_t columns, const float *from, int64_t from_pitch, float *to,
                               int64_t to_pitch) {
    vf v[VL];
    EACH (i, VL)
        v[i] = vf_load(from + i * from_pitch);
    vf_transpose(v);
    EACH (i, columns)
        vf_store(to + i * to_pitch, v[i]);
}

SD_INLINE void transpose(const float *from, int64_t from_pitch, float *to, int64_t to_pitch) {
    transpose_first(VL, from, from_pitch, to, to_pitch);
}

typedef enum reduction { BY_SUM, BY_MAX, BY_BITS /* the vi_max */, BY_INTEGER_SUM } reduction;

/* Lane i of the result is the reduction of each[i], for VL vectors. */
SD_INLINE vf reduce_each(reduction how, const vf *each) {
    vf v[VL];
    EACH (i, VL)
        v[i] = each[i];
    EACH (node, VL - 1) {
        const vf left = v[2 * node % VL], right = v[(2 * node + 1) % VL];
        const vf a = vf_unzip(left, right, false, node == VL - 2);
        const vf b = vf_unzip(left, right, true, node == VL - 2);
        v[node] = how == BY_SUM    ? vf_add(a, b)
                  : how == BY_MAX  ? vf_max(a, b)
                  : how == BY_BITS ? vi_float(vi_max(vf_bits(a), vf_bits(b)))
                                   : vi_float(vi_add(vf_bits(a), vf_bits(b)));
    }
    return v[VL - 2];
}

SD_INLINE vf vf_add4(const vf *v) {
    return vf_add(vf_add(v[0], v[1]), vf_add(v[2], v[3]));
}

/* Stores `count` floats as `dtype`, `stride` bytes apart. */
SD_INLINE void store_run(softdot_dtype dtype, char *to, int64_t stride, const float *from,
                         int64_t count, bool stream) {
    if (stride != sd_unit_bytes(dtype)) {
        int64_t i = 0;
        for (; dtype != SOFTDOT_F32 && i + VL <= count; i += VL) {
            uint16_t halves[VL];
            vf_store_as(dtype, halves, vf_load(from + i), false);
            EACH (j, VL)
                memcpy(to + (i + j) * stride, &halves[j], sizeof *halves);
        }
        for (; i < count; i++)
            sd_store(dtype, to + i * stride, 0, from[i]);
        return;
    }
    const span lines = stream ? whole_lines(dtype, to, count) : (span){0, count / VL * VL};
    for (int64_t i = 0; i < lines.begin; i += VL)
        store_until(dtype, to, i, lines.begin, load_until(SOFTDOT_F32, from, i, count, 0), false);
    for (int64_t i = lines.begin; i < lines.end; i += VL)
        vf_store_as(dtype, to + i * stride, vf_load(from + i), stream);
    for (int64_t i = lines.end; i < count; i += VL)
        store_until(dtype, to, i, count, load_until(SOFTDOT_F32, from, i, count, 0), false);
}

/* Loads `count` elements as floats, and pads the last vector with `fill`. */
SD_INLINE void load_run(softdot_dtype dtype, float *to, const char *from, int64_t stride,
                        int64_t count, float fill) {
    int64_t i = 0;
    if (stride == sd_unit_bytes(dtype)) {
        for (; i + VL <= count; i += VL)
            vf_store(to + i, load_at(dtype, from, i));
        if (i < count)
            vf_store(to + i, load_until(dtype, from, i, count, fill));
        return;
    }
    /* f16 is converted in vectors, many at a time: a load would wait for stores just before it. */
    while (dtype == SOFTDOT_F16 && i < count) {
        uint16_t halves[128];
        const int64_t run = sd_min(128, count - i);
        for (int64_t j = 0; j < run; j++)
            memcpy(&halves[j], from + (i + j) * stride, sizeof *halves);
        for (int64_t j = 0; j < run; j += VL, i += VL)
            vf_store(to + i, load_until(dtype, halves, j, run, fill));
    }
    for (; i < count; i++)
        to[i] = sd_load(dtype, from + i * stride, 0);
    for (; i % VL; i++)
        to[i] = fill;
}

#endif
