/* AVX-512 F, BW, DQ and VL. portable.h says what each operation means. */
#ifndef SOFTDOT_CPU_SIMD_AVX512_H
#define SOFTDOT_CPU_SIMD_AVX512_H

#include <immintrin.h>

#include "backends/formats.h"
#include "cpu/scaled_dot/tables.h"

#define VL INT64_C(16)
#define DOT_ROWS INT64_C(12)

typedef __m512 vf;
typedef __m512i vi;

#define vf_set _mm512_set1_ps
#define vf_load _mm512_loadu_ps
#define vf_store _mm512_storeu_ps
#define vf_add _mm512_add_ps
#define vf_sub _mm512_sub_ps
#define vf_mul _mm512_mul_ps
#define vf_max _mm512_max_ps
#define vf_min _mm512_min_ps
#define vf_fma _mm512_fmadd_ps
#define vd_fma _mm512_fmadd_pd
#define vf_fms _mm512_fmsub_ps
#define vf_sum _mm512_reduce_add_ps
#define vf_largest _mm512_reduce_max_ps
#define vf_bits _mm512_castps_si512
#define vf_fence _mm_sfence
#define vi_float _mm512_castsi512_ps
#define vi_add _mm512_add_epi32
#define vi_and _mm512_and_si512
#define vi_or _mm512_or_si512
#define vi_max _mm512_max_epi32

SD_INLINE vi vi_set(uint32_t value) {
    return _mm512_set1_epi32((int)value);
}
SD_INLINE vi vi_shl(vi a, int count) {
    return _mm512_slli_epi32(a, (unsigned)count);
}
SD_INLINE vi vi_shr(vi a, int count) {
    return _mm512_srli_epi32(a, (unsigned)count);
}

/* v * 2^n for a whole n, or zero from n = -127 down, whatever v is. */
#define SD_HAVE_TIMES_POWER
SD_INLINE vf vf_times_power(vf v, vf n) {
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(n, vf_set(-127), _CMP_NLE_UQ), v, n);
}

SD_INLINE vf widen(softdot_dtype dtype, __m256i halves) {
    return dtype == SOFTDOT_F16 ? _mm512_cvtph_ps(halves)
                                : vi_float(vi_shl(_mm512_cvtepu16_epi32(halves), 16));
}

SD_INLINE __m256i narrow(softdot_dtype dtype, vf v) {
    if (dtype == SOFTDOT_F16)
        return _mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT);
    /* Rounding a NaN could carry into its sign, so it becomes the usual one. */
    const vi bias = vi_add(vi_and(vi_shr(vf_bits(v), 16), vi_set(1)), vi_set(0x7FFF));
    const __mmask16 numbers = _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q);
    return _mm512_cvtepi32_epi16(
        vi_shr(_mm512_mask_add_epi32(vi_set(SD_F32_NAN), numbers, vf_bits(v), bias), 16));
}

SD_INLINE unsigned vf_at_least(vf a, vf b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}

SD_INLINE vf vf_load_as(softdot_dtype dtype, const void *from) {
    return dtype == SOFTDOT_F32 ? vf_load(from) : widen(dtype, _mm256_loadu_si256(from));
}

SD_INLINE void vf_store_as(softdot_dtype dtype, void *to, vf v, bool stream) {
    if (dtype == SOFTDOT_F32)
        stream ? _mm512_stream_ps(to, v) : vf_store(to, v);
    else
        stream ? _mm256_stream_si256(to, narrow(dtype, v))
               : _mm256_storeu_si256(to, narrow(dtype, v));
}

/* avx2.h explains the rounding. */
#define SD_HAVE_STORE_BF16_PAIR
SD_INLINE void vf_store_bf16_pair(void *to, vf a, vf b, bool stream) {
    const vi sort =
        _mm512_broadcast_i32x4(_mm_setr_epi8(2, 3, 6, 7, 10, 11, 14, 15, 0, 1, 4, 5, 8, 9, 12, 13));
    const vi first = _mm512_shuffle_epi8(vi_add(vf_bits(a), vi_set(0x8000)), sort);
    const vi second = _mm512_shuffle_epi8(vi_add(vf_bits(b), vi_set(0x8000)), sort);
    const vi highs = _mm512_setr_epi64(0, 2, 4, 6, 8, 10, 12, 14);
    const vi lows = _mm512_setr_epi64(1, 3, 5, 7, 9, 11, 13, 15);
    const vi tie =
        _mm512_subs_epu16(_mm512_set1_epi16(1), _mm512_permutex2var_epi64(first, lows, second));
    const vi codes = _mm512_andnot_si512(tie, _mm512_permutex2var_epi64(first, highs, second));
    stream ? _mm512_stream_si512(to, codes) : _mm512_storeu_si512(to, codes);
}

SD_INLINE __mmask16 first_lanes(int64_t count) {
    return (__mmask16)((1U << count) - 1);
}

SD_INLINE vf vf_load_part(softdot_dtype dtype, const void *from, int64_t count, vf fill) {
    const __mmask16 mask = first_lanes(count);
    if (dtype == SOFTDOT_F32)
        return _mm512_mask_loadu_ps(fill, mask, from);
    return _mm512_mask_mov_ps(fill, mask, widen(dtype, _mm256_maskz_loadu_epi16(mask, from)));
}

SD_INLINE void vf_store_part(softdot_dtype dtype, void *to, vf v, int64_t count) {
    if (dtype == SOFTDOT_F32)
        _mm512_mask_storeu_ps(to, first_lanes(count), v);
    else
        _mm256_mask_storeu_epi16(to, first_lanes(count), narrow(dtype, v));
}

/* Fills 16, 32 or 64 bytes with up to `bytes` from `from`, and then zeros. */
#define SD_HAVE_COPY_PART
SD_INLINE void copy_part(int64_t size, void *to, const void *from, int64_t bytes) {
    const uint64_t mask = bytes >= 64 ? ~UINT64_C(0) : (UINT64_C(1) << bytes) - 1;
    if (size == 16)
        _mm_storeu_si128(to, _mm_maskz_loadu_epi8((__mmask16)mask, from));
    else if (size == 32)
        _mm256_storeu_si256(to, _mm256_maskz_loadu_epi8((__mmask32)mask, from));
    else
        _mm512_storeu_si512(to, _mm512_maskz_loadu_epi8(mask, from));
}

SD_INLINE vi vi_load_bytes(const uint8_t *from) {
    return _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}

SD_INLINE vf vf_keep(const uint8_t *bytes, vf kept, vf fill) {
    const __m128i mask = _mm_loadu_si128((const void *)bytes);
    return _mm512_mask_mov_ps(fill, _mm_test_epi8_mask(mask, mask), kept);
}

SD_INLINE void vi_store_block_bytes(uint8_t *to, const vi *v) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8(v[0]));
    _mm_storeu_si128((void *)(to + VL), _mm512_cvtepi32_epi8(v[1]));
}

SD_INLINE vi vi_load_packed(int bits, const uint8_t *from) {
    uint32_t word[4];
    if (bits == 4) {
        memcpy(word, from, 8);
        const vi words = _mm512_mask_set1_epi32(vi_set(word[0]), 0xFF00, (int)word[1]);
        return _mm512_srlv_epi32(
            words, _mm512_broadcast_i32x8(_mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28)));
    }
    /* Quarter q of the vector takes bytes 3q to 3q + 2 into each of its four lanes. */
    const vi bytes = _mm512_broadcast_i32x4(_mm_maskz_loadu_epi8(0x0FFF, from));
    const vi quarter = _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3);
    const vi picks = vi_add(_mm512_mullo_epi32(quarter, vi_set(0x030303)), vi_set(0x020100));
    return _mm512_srlv_epi32(_mm512_shuffle_epi8(bytes, picks), _mm512_setr4_epi32(0, 6, 12, 18));
}

SD_INLINE vf e2m1_values(void) {
    return _mm512_setr_ps(0.0F, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6);
}

SD_INLINE vf vf_decode_e2m1(vi codes) {
    return _mm512_permutexvar_ps(codes, e2m1_values());
}

/* E3M2 or E2M3, in the low bits of each lane. */
#define SD_HAVE_DECODE_SIX_BITS
SD_INLINE vf vf_decode_six_bits(softdot_dtype dtype, vi codes) {
    static const float tables[2][32] = {
        {0,      0.0625F, 0.125F, 0.1875F, 0.25F, 0.3125F, 0.375F, 0.4375F, 0.5F, 0.625F, 0.75F,
         0.875F, 1,       1.25F,  1.5F,    1.75F, 2,       2.5F,   3,       3.5F, 4,      5,
         6,      7,       8,      10,      12,    14,      16,     20,      24,   28},
        {0,      0.125F, 0.25F,  0.375F, 0.5F,   0.625F, 0.75F, 0.875F, 1,     1.125F, 1.25F,
         1.375F, 1.5F,   1.625F, 1.75F,  1.875F, 2,      2.25F, 2.5F,   2.75F, 3,      3.25F,
         3.5F,   3.75F,  4,      4.5F,   5,      5.5F,   6,     6.5F,   7,     7.5F}};
    const float *table = tables[dtype == SOFTDOT_E2M3];
    const vf magnitude = _mm512_permutex2var_ps(vf_load(table), codes, vf_load(table + VL));
    return vi_float(vi_or(vf_bits(magnitude), vi_and(vi_shl(codes, 26), vi_set(SD_F32_SIGN))));
}

/* The scale multiplies the table, once for both vectors. */
SD_INLINE void look_up_e2m1(vi first, vi second, uint8_t scale, vf *out) {
    const vf table = vf_mul(e2m1_values(), vf_set(sd_by_scale.value[scale]));
    out[0] = _mm512_permutexvar_ps(first, table);
    out[1] = _mm512_permutexvar_ps(second, table);
}

#define SD_HAVE_DECODE_E2M1_BLOCK
SD_INLINE void vf_decode_e2m1_block(const void *from, bool gguf, uint8_t scale, vf *out) {
    if (gguf)
        look_up_e2m1(vi_load_bytes(from), vi_shr(vi_load_bytes(from), 4), scale, out);
    else
        look_up_e2m1(vi_load_packed(4, from), vi_load_packed(4, (const uint8_t *)from + 8), scale,
                     out);
}

/* A broadcast of eight bytes is part of the load, which leaves one shift for each vector. */
#define SD_E2M1_SCRAMBLE(i) ((i) / 16 * 16 + (i) % 2 * 8 + (i) % 16 / 2)
SD_INLINE void vf_decode_e2m1_scrambled(const void *from, uint8_t scale, vf *out) {
    const vi shifts = _mm512_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28);
    vi codes[2];
    for (int64_t i = 0; i < 2; i++) {
        const __m128i half = _mm_loadl_epi64((const void *)((const char *)from + 8 * i));
        codes[i] = _mm512_srlv_epi32(_mm512_broadcastq_epi64(half), shifts);
    }
    look_up_e2m1(codes[0], codes[1], scale, out);
}

SD_INLINE vf vf_decode_bytes(softdot_dtype dtype, const uint8_t *from) {
    const __m128i bytes = _mm_loadu_si128((const void *)from);
    if (dtype == SOFTDOT_INT8)
        return vf_mul(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes)), vf_set(1.0F / 64));
    if (dtype == SOFTDOT_E5M2)
        return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(bytes), 8));
    /* E4M3 goes through f16, as avx2.h explains. */
    const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes), 7);
    const __m256i top = _mm256_and_si256(_mm256_add_epi16(moved, _mm256_set1_epi16(0x80)),
                                         _mm256_set1_epi16(0x4000));
    return vf_mul(_mm512_cvtph_ps(_mm256_xor_si256(moved, top)), vf_set(256));
}

SD_INLINE vf vf_unzip(vf a, vf b, bool odd, bool last) {
    (void)last;
    const vi even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    return _mm512_permutex2var_ps(a, vi_add(even, vi_set(odd)), b);
}

/* Four perfect shuffles of the rows make a transposition. */
SD_INLINE void vf_transpose(vf *v) {
    const vi low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const vi high = vi_add(low, vi_set(8));
    for (int round = 0; round < 4; round++) {
        vf mixed[16];
        for (int64_t i = 0; i < 8; i++) {
            mixed[2 * i] = _mm512_permutex2var_ps(v[i], low, v[i + 8]);
            mixed[2 * i + 1] = _mm512_permutex2var_ps(v[i], high, v[i + 8]);
        }
        for (int i = 0; i < 16; i++)
            v[i] = mixed[i];
    }
}

#endif
