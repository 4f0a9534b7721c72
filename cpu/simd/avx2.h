/* AVX2 with FMA and F16C. portable.h says what each operation means. */
#ifndef SOFTDOT_CPU_SIMD_AVX2_H
#define SOFTDOT_CPU_SIMD_AVX2_H

#include <immintrin.h>

#include "backends/formats.h"
#include "cpu/scaled_dot/tables.h"

#define VL INT64_C(8)
#define DOT_ROWS INT64_C(6)

typedef __m256 vf;
typedef __m256i vi;

#define vf_set _mm256_set1_ps
#define vf_load _mm256_loadu_ps
#define vf_store _mm256_storeu_ps
#define vf_add _mm256_add_ps
#define vf_sub _mm256_sub_ps
#define vf_mul _mm256_mul_ps
#define vf_max _mm256_max_ps
#define vf_min _mm256_min_ps
#define vf_fma _mm256_fmadd_ps
#define vd_fma _mm256_fmadd_pd
#define vf_fms _mm256_fmsub_ps
#define vf_bits _mm256_castps_si256
#define vf_fence _mm_sfence
#define vi_float _mm256_castsi256_ps
#define vi_add _mm256_add_epi32
#define vi_and _mm256_and_si256
#define vi_or _mm256_or_si256
#define vi_max _mm256_max_epi32
#define vi_shl _mm256_slli_epi32
#define vi_shr _mm256_srli_epi32

SD_INLINE vi vi_set(uint32_t value) {
    return _mm256_set1_epi32((int)value);
}

SD_INLINE unsigned vf_at_least(vf a, vf b) {
    return (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}

SD_INLINE float vf_sum(vf v) {
    __m128 x = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    x = _mm_add_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)));
}

SD_INLINE float vf_largest(vf v) {
    __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    x = _mm_max_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)));
}

SD_INLINE vf widen(softdot_dtype dtype, __m128i halves) {
    return dtype == SOFTDOT_F16 ? _mm256_cvtph_ps(halves)
                                : vi_float(vi_shl(_mm256_cvtepu16_epi32(halves), 16));
}

SD_INLINE __m128i narrow(softdot_dtype dtype, vf v) {
    if (dtype == SOFTDOT_F16)
        return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
    /* Rounding a NaN could carry into its sign, so it becomes the usual one. */
    const vi bias = vi_add(vi_and(vi_shr(vf_bits(v), 16), vi_set(1)), vi_set(0x7FFF));
    const vf nan = _mm256_cmp_ps(v, v, _CMP_UNORD_Q);
    const vi codes = vi_shr(vf_bits(_mm256_blendv_ps(vi_float(vi_add(vf_bits(v), bias)),
                                                     vi_float(vi_set(SD_F32_NAN)), nan)),
                            16);
    return _mm_packus_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1));
}

SD_INLINE vf vf_load_as(softdot_dtype dtype, const void *from) {
    if (dtype != SOFTDOT_BF16)
        return dtype == SOFTDOT_F32 ? vf_load(from) : widen(dtype, _mm_loadu_si128(from));
    /* The broadcast is part of the load, which leaves one shuffle. */
    const vi picks = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1, 0x0908,
                                       -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
    return vi_float(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)), picks));
}

SD_INLINE void vf_store_as(softdot_dtype dtype, void *to, vf v, bool stream) {
    if (dtype == SOFTDOT_F32)
        stream ? _mm256_stream_ps(to, v) : vf_store(to, v);
    else
        stream ? _mm_stream_si128(to, narrow(dtype, v)) : _mm_storeu_si128(to, narrow(dtype, v));
}

/* Rounds half up. A low half that is then zero was a tie, which clears the code's last bit. */
#define SD_HAVE_STORE_BF16_PAIR
SD_INLINE void vf_store_bf16_pair(void *to, vf a, vf b, bool stream) {
    const vi sort = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(2, 3, 6, 7, 10, 11, 14, 15, 0, 1, 4, 5, 8, 9, 12, 13));
    const vi first = _mm256_shuffle_epi8(vi_add(vf_bits(a), vi_set(0x8000)), sort);
    const vi second = _mm256_shuffle_epi8(vi_add(vf_bits(b), vi_set(0x8000)), sort);
    const vi tie = _mm256_subs_epu16(_mm256_set1_epi16(1), _mm256_unpackhi_epi64(first, second));
    const vi codes = _mm256_permute4x64_epi64(
        _mm256_andnot_si256(tie, _mm256_unpacklo_epi64(first, second)), 0xD8);
    stream ? _mm256_stream_si256(to, codes) : _mm256_storeu_si256(to, codes);
}

SD_INLINE vi first_lanes(int64_t count) {
    return _mm256_cmpgt_epi32(vi_set((uint32_t)count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

SD_INLINE vf vf_load_part(softdot_dtype dtype, const void *from, int64_t count, vf fill) {
    const vi mask = first_lanes(count);
    if (dtype == SOFTDOT_F32)
        return _mm256_blendv_ps(fill, _mm256_maskload_ps(from, mask), vi_float(mask));
    /* Masks count 32-bit words, so an odd last element comes from a load of its own. */
    const __m128i pairs = _mm256_castsi256_si128(first_lanes(count / 2));
    const __m128i last = _mm_set1_epi16(((const int16_t *)from)[count - 1]);
    const __m128i halves = _mm_blendv_epi8(last, _mm_maskload_epi32(from, pairs), pairs);
    return _mm256_blendv_ps(fill, widen(dtype, halves), vi_float(mask));
}

/* Plain stores of falling size: a masked store takes tens of cycles on AMD processors. */
SD_INLINE void vf_store_part(softdot_dtype dtype, void *to, vf v, int64_t count) {
    if (count == VL) {
        vf_store_as(dtype, to, v, false);
        return;
    }
    const int64_t bytes = count * sd_unit_bytes(dtype);
    char *at = to;
    __m128i rest = dtype == SOFTDOT_F32 ? _mm256_castsi256_si128(vf_bits(v)) : narrow(dtype, v);
    if (bytes & 16) {
        memcpy(at, &rest, 16);
        rest = _mm256_extracti128_si256(vf_bits(v), 1);
        at += 16;
    }
    if (bytes & 8) {
        memcpy(at, &rest, 8);
        rest = _mm_srli_si128(rest, 8);
        at += 8;
    }
    if (bytes & 4) {
        memcpy(at, &rest, 4);
        rest = _mm_srli_si128(rest, 4);
        at += 4;
    }
    if (bytes & 2)
        memcpy(at, &rest, 2);
}

SD_INLINE vi vi_load_bytes(const uint8_t *from) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}

SD_INLINE vf vf_keep(const uint8_t *bytes, vf kept, vf fill) {
    const vi masked = _mm256_cmpeq_epi32(vi_load_bytes(bytes), vi_set(0));
    return _mm256_blendv_ps(kept, fill, vi_float(masked));
}

SD_INLINE void vi_store_block_bytes(uint8_t *to, const vi *v) {
    const vi low = vi_set(0xFF);
    const vi first = _mm256_packus_epi32(vi_and(v[0], low), vi_and(v[1], low));
    const vi second = _mm256_packus_epi32(vi_and(v[2], low), vi_and(v[3], low));
    _mm256_storeu_si256((void *)to,
                        _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second),
                                                    _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

SD_INLINE vi vi_load_packed(int bits, const uint8_t *from) {
    uint32_t low, high;
    memcpy(&low, from, 4);
    if (bits == 4)
        return _mm256_srlv_epi32(vi_set(low), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    memcpy(&high, from + 2, 4);
    return _mm256_srlv_epi32(_mm256_blend_epi32(vi_set(low), vi_set(high), 0xF0),
                             _mm256_setr_epi32(0, 6, 12, 18, 8, 14, 20, 26));
}

SD_INLINE vf vf_decode_e2m1(vi codes) {
    const vf magnitude =
        _mm256_permutevar8x32_ps(_mm256_setr_ps(0, 0.5F, 1, 1.5F, 2, 3, 4, 6), codes);
    return vi_float(vi_or(vf_bits(magnitude), vi_and(vi_shl(codes, 28), vi_set(SD_F32_SIGN))));
}

/* Looks 32 codes up in sd_by_scale.e2m1. Byte p of lane l becomes element 4l + p % 8 / 2 of
 * vector p / 8 * 2 + p % 2. */
SD_INLINE void look_up_e2m1(vi nibbles, uint8_t scale, vf *out) {
    const vi codes = vi_and(nibbles, vi_set(0x0F0F0F0F));
    vi halves[2];
    for (int i = 0; i < 2; i++)
        halves[i] = _mm256_shuffle_epi8(
            _mm256_broadcastsi128_si256(_mm_load_si128((const void *)sd_by_scale.e2m1[scale][i])),
            codes);
    const vi pairs[2] = {_mm256_unpacklo_epi8(halves[0], halves[1]),
                         _mm256_unpackhi_epi8(halves[0], halves[1])};
    for (int64_t i = 0; i < 2; i++) {
        out[2 * i] = vi_float(vi_shl(pairs[i], 16));
        out[2 * i + 1] = vi_float(vi_and(pairs[i], vi_set(0xFFFF0000)));
    }
}

/* Odd elements lie in high nibbles, and the multiplication moves the even ones there too. In GGUF
 * the second half of the block lies there. */
#define SD_HAVE_DECODE_E2M1_BLOCK
SD_INLINE void vf_decode_e2m1_block(const void *from, bool gguf, uint8_t scale, vf *out) {
    const vi picks = gguf ? _mm256_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 0, 8, 1, 9, 2, 10, 3, 11, 4,
                                             12, 5, 13, 6, 14, 7, 15, 4, 12, 5, 13, 6, 14, 7, 15)
                          : _mm256_setr_epi8(0, 4, 0, 4, 1, 5, 1, 5, 8, 12, 8, 12, 9, 13, 9, 13, 2,
                                             6, 2, 6, 3, 7, 3, 7, 10, 14, 10, 14, 11, 15, 11, 15);
    const vi bytes = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)), picks);
    look_up_e2m1(gguf ? _mm256_srlv_epi64(bytes, _mm256_setr_epi64x(0, 4, 0, 4))
                      : _mm256_srli_epi16(_mm256_mullo_epi16(bytes, vi_set(0x00010010)), 4),
                 scale, out);
}

/* The same for less work, with nibble SD_E2M1_SCRAMBLE(i) of the block in place i. The first half
 * of the places holds the first half of the nibbles. */
#define SD_E2M1_SCRAMBLE(i) ((i) / 16 * 16 + (i) % 4 * 4 + (i) % 16 / 4)
SD_INLINE void vf_decode_e2m1_scrambled(const void *from, uint8_t scale, vf *out) {
    const vi bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128(from));
    look_up_e2m1(_mm256_srlv_epi64(bytes, _mm256_setr_epi64x(0, 0, 4, 4)), scale, out);
}

SD_INLINE vf vf_decode_bytes(softdot_dtype dtype, const uint8_t *from) {
    const __m128i bytes = _mm_loadl_epi64((const void *)from);
    if (dtype == SOFTDOT_INT8)
        return vf_mul(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes)), vf_set(1.0F / 64));
    if (dtype == SOFTDOT_E5M2)
        return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), bytes));
    /* E4M3 moved into an f16 is its value / 256. The shift leaves a copy of the sign in the top
     * exponent bit. Adding 1 to the code carries into that bit for NaN alone, so the XOR clears
     * it for numbers and sets it for NaN. */
    const __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(bytes), 7);
    const __m128i top =
        _mm_and_si128(_mm_add_epi16(moved, _mm_set1_epi16(0x80)), _mm_set1_epi16(0x4000));
    return vf_mul(_mm256_cvtph_ps(_mm_xor_si128(moved, top)), vf_set(256));
}

/* Only the last step crosses the halves. */
SD_INLINE vf vf_unzip(vf a, vf b, bool odd, bool last) {
    if (last)
        return odd ? _mm256_permute2f128_ps(a, b, 0x31) : _mm256_permute2f128_ps(a, b, 0x20);
    return odd ? _mm256_shuffle_ps(a, b, 0xDD) : _mm256_shuffle_ps(a, b, 0x88);
}

SD_INLINE void vf_transpose(vf *v) {
    vf pairs[8], quads[8];
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
    }
    for (int i = 0; i < 8; i += 2) {
        const int first = (i & 4) + (i >> 1 & 1);
        quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xEE);
    }
    for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

#endif
