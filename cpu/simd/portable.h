/* The compiler's generic vectors and OpenMP SIMD loops, for any processor. This is also the
 * reference for what each operation means. */
#ifndef SOFTDOT_CPU_SIMD_PORTABLE_H
#define SOFTDOT_CPU_SIMD_PORTABLE_H

#include <math.h>

#include "backends/formats.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define VL INT64_C(4)
#define DOT_ROWS INT64_C(4) /* of the microkernel's tile, which is two vectors wide */

typedef float vf __attribute__((vector_size(16)));
typedef uint32_t vi __attribute__((vector_size(16)));

SD_INLINE vf vf_set(float value) {
    return (vf){value, value, value, value};
}
SD_INLINE vi vi_set(uint32_t value) {
    return (vi){value, value, value, value};
}

SD_INLINE vf vf_load(const float *from) {
    vf r;
    memcpy(&r, from, sizeof r);
    return r;
}

SD_INLINE void vf_store(float *to, vf v) {
    memcpy(to, &v, sizeof v);
}

SD_INLINE vi vf_bits(vf v) {
    return (vi)v;
}
SD_INLINE vf vi_float(vi v) {
    return (vf)v;
}
SD_INLINE vf vf_add(vf a, vf b) {
    return a + b;
}
SD_INLINE vf vf_sub(vf a, vf b) {
    return a - b;
}
SD_INLINE vf vf_mul(vf a, vf b) {
    return a * b;
}
SD_INLINE vi vi_add(vi a, vi b) {
    return a + b;
}
SD_INLINE vi vi_and(vi a, vi b) {
    return a & b;
}
SD_INLINE vi vi_or(vi a, vi b) {
    return a | b;
}
SD_INLINE vi vi_shl(vi a, int count) {
    return a << count;
}
SD_INLINE vi vi_shr(vi a, int count) {
    return a >> count;
}

SD_INLINE vf choose(vi mask, vf a, vf b) {
    return (vf)(((vi)a & mask) | ((vi)b & ~mask));
}

/* A NaN in b comes through. One in a may or may not. */
SD_INLINE vf vf_max(vf a, vf b) {
    return choose((vi)(a > b), a, b);
}
SD_INLINE vf vf_min(vf a, vf b) {
    return choose((vi)(a < b), a, b);
}

/* A bit for each lane in which a >= b. */
SD_INLINE unsigned vf_at_least(vf a, vf b) {
    const vi bits = (vi)(a >= b) & (vi){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

/* Of integers below 2^31. */
SD_INLINE vi vi_max(vi a, vi b) {
    typedef int32_t vs __attribute__((vector_size(16)));
    return (vi)choose((vi)((vs)a > (vs)b), (vf)a, (vf)b);
}

/* Without the instruction, fmaf is a call. A product of floats is exact in a double, so it is
 * enough to round the sum twice, unless the first rounding lands midway between two floats. The
 * last 29 bits show that for normal results. */
SD_INLINE vf fused(vf a, vf b, vf c) {
#if defined(__SSE2__) && !defined(FP_FAST_FMAF)
    const __m128d low = _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c);
    const __m128d high = _mm_cvtps_pd(_mm_movehl_ps(a, a)) * _mm_cvtps_pd(_mm_movehl_ps(b, b)) +
                         _mm_cvtps_pd(_mm_movehl_ps(c, c));
    const vf rounded = _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
    const vi last = (vi)_mm_shuffle_ps((vf)low, (vf)high, _MM_SHUFFLE(2, 0, 2, 0));
    const vi midway = (vi)(last << 3 == vi_set(0x80000000U));
    const vi tiny = (vi)((vf)((vi)rounded & 0x7FFFFFFFU) <= vf_set(0x1p-126F));
    if (!_mm_movemask_ps((vf)(midway | tiny)))
        return rounded;
#endif
    return (vf){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
                fmaf(a[3], b[3], c[3])};
}

/* a * b + c and a * b - c: fused where the processor can, or at any cost in a file that defines
 * SD_ALWAYS_FUSE. */
SD_INLINE vf vf_fma(vf a, vf b, vf c) {
#if defined(FP_FAST_FMAF) || defined(SD_ALWAYS_FUSE)
    return fused(a, b, c);
#else
    return a * b + c;
#endif
}

/* For vectors of doubles, in which nothing depends on fusing. */
#define vd_fma(a, b, c) ((a) * (b) + (c))

SD_INLINE vf vf_fms(vf a, vf b, vf c) {
    return vf_fma(a, b, -c);
}

SD_INLINE vi vi_load_bytes(const uint8_t *from) {
    return (vi){from[0], from[1], from[2], from[3]};
}

/* `kept` in the lanes whose byte is not zero, and `fill` in the others. */
SD_INLINE vf vf_keep(const uint8_t *bytes, vf kept, vf fill) {
    return choose((vi)(vi_load_bytes(bytes) == 0), fill, kept);
}

/* Stores the low byte of each lane of a block's worth of vectors. */
SD_INLINE void vi_store_block_bytes(uint8_t *to, const vi *v) {
    uint32_t lanes[SOFTDOT_MX_BLOCK];
    memcpy(lanes, v, sizeof lanes);
#pragma omp simd
    for (int i = 0; i < SOFTDOT_MX_BLOCK; i++)
        to[i] = (uint8_t)lanes[i];
}

/* The vector form of sd_from_f16. */
SD_INLINE vf from_f16(vi codes) {
    const vi magnitude = codes & 0x7FFF;
    const vf normal = (vf)((magnitude << 13) + (112U << 23));
    const vi special = (vi)(normal >= 65536) & SD_F32_INF;
    return (vf)((vi)vf_min(normal + normal - 0x1p-14F, normal) | special | (codes & 0x8000) << 16);
}

/* VL elements of F32, F16 or BF16. */
SD_INLINE vf vf_load_as(softdot_dtype dtype, const void *from) {
    if (dtype == SOFTDOT_F32)
        return vf_load(from);
    uint16_t halves __attribute__((vector_size(8)));
    memcpy(&halves, from, sizeof halves);
    const vi codes = __builtin_convertvector(halves, vi);
    return dtype == SOFTDOT_F16 ? from_f16(codes) : (vf)(codes << 16);
}

/* VL elements of E4M3, E5M2 or INT8. */
SD_INLINE vf vf_decode_bytes(softdot_dtype dtype, const uint8_t *from) {
    const vi codes = vi_load_bytes(from);
    if (dtype == SOFTDOT_INT8) /* with its sign flipped, the code is a fraction of 2^17 + 2 */
        return (vf)(codes ^ (sd_bits(0x1p17F) | 0x80)) - (0x1p17F + 2);
    if (dtype == SOFTDOT_E5M2)
        return from_f16(codes << 8);
    /* E4M3 moved into an f16 is its value / 256. NaN alone carries into the top exponent bit. */
    const vi moved = (codes & 0x7F) << 7;
    return from_f16(moved | ((moved + 0x80) & 0x4000) | (codes & 0x80) << 8) * 256;
}

SD_INLINE float vf_sum(vf v) {
    return (v[0] + v[2]) + (v[1] + v[3]);
}

SD_INLINE float vf_largest(vf v) {
    float largest = v[0];
    for (int i = 1; i < VL; i++)
        largest = v[i] > largest ? v[i] : largest;
    return largest;
}

/* With `stream`, `to` is aligned to the store's size and the caches may be bypassed; vf_fence
 * then orders such stores before later ones. */
SD_INLINE void vf_store_as(softdot_dtype dtype, void *to, vf v, bool stream) {
    (void)stream;
    if (dtype == SOFTDOT_F32) {
        vf_store(to, v);
        return;
    }
    float values[VL];
    vf_store(values, v);
#pragma omp simd
    for (int i = 0; i < VL; i++)
        sd_store(dtype, to, i, values[i]);
}

SD_INLINE void vf_fence(void) {}

/* The first `count` elements, 0 < count <= VL; no other memory is touched. */
static inline vf vf_load_part(softdot_dtype dtype, const void *from, int64_t count, vf fill) {
    for (int i = 0; i < VL; i++)
        if (i < count)
            fill[i] = sd_load(dtype, from, i);
    return fill;
}

static inline void vf_store_part(softdot_dtype dtype, void *to, vf v, int64_t count) {
    for (int i = 0; i < VL; i++)
        if (i < count)
            sd_store(dtype, to, i, v[i]);
}

/* VL packed codes of 4 or 6 bits, one in the low bits of each lane. Higher bits are arbitrary. */
SD_INLINE vi vi_load_packed(int bits, const uint8_t *from) {
    const uint32_t word =
        from[0] | (uint32_t)from[1] << 8 | (bits == 6 ? (uint32_t)from[2] << 16 : 0);
    return (vi){word, word >> bits, word >> 2 * bits, word >> 3 * bits};
}

/* The values of the E2M1 codes in the low bits of each lane. */
SD_INLINE vf vf_decode_e2m1(vi codes) {
    static const float values[16] = {0.0F,  0.5F,  1,  1.5F,  2,  3,  4,  6,
                                     -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    return (vf){values[codes[0] & 15], values[codes[1] & 15], values[codes[2] & 15],
                values[codes[3] & 15]};
}

/* The even or the odd lanes of a, and then those of b. A level may order them otherwise, so long as
 * reduce_each gets the same pairs, and its `last` step leaves them in order. */
SD_INLINE vf vf_unzip(vf a, vf b, bool odd, bool last) {
    (void)last;
    return (vf){a[odd], a[2 + odd], b[odd], b[2 + odd]};
}

/* Transposes VL vectors in place. */
SD_INLINE void vf_transpose(vf *v) {
    const vf old[VL] = {v[0], v[1], v[2], v[3]};
    for (int i = 0; i < VL; i++)
        v[i] = (vf){old[0][i], old[1][i], old[2][i], old[3][i]};
}

#endif
