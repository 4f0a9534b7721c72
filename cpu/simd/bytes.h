/* Vectors of bytes, and their dot products, for AVX2, AVX-512 with VNNI, and NEON with sdot.
 *
 * A quarter is 16 bytes of a vector, and a word is four.
 *
 * vi_load_quarters(rows, at)   quarter q comes from rows[4 * q] + at
 * vi_repeat_quarter(from)      every quarter is these 16 bytes
 * vi_look_up(table, indices)   within each quarter; an index is below 16
 * vi_zip(a, b, high)           alternates the words of each quarter's low or high half
 * vi_dot(sum, left, right)     adds the four products of each word's bytes
 * vi_dot_negate(sum)
 * vi_dot_value(sum)            as floats
 *
 * Bytes are signed, but x86 takes the left ones with DOT_OFFSET added. AVX2 keeps a sum as two
 * 16-bit halves, which may wrap around on the way but must end in range. */
#ifndef SOFTDOT_CPU_SIMD_BYTES_H
#define SOFTDOT_CPU_SIMD_BYTES_H

#include "cpu/simd/vector.h"

#define VECTOR_BYTES (4 * VL)

SD_INLINE vi vi_load(const void *from) {
    return vf_bits(vf_load(from));
}

SD_INLINE void vi_store(void *to, vi v) {
    vf_store(to, vi_float(v));
}

#if defined(SD_LEVEL_AVX512)

#define DOT_OFFSET 0x80U
#define SD_HAVE_WIDE_DOT_SUMS
#define vi_look_up _mm512_shuffle_epi8
#define vi_dot _mm512_dpbusd_epi32
#define vi_dot_value _mm512_cvtepi32_ps

SD_INLINE vi vi_repeat_quarter(const void *from) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128(from));
}
SD_INLINE vi vi_load_quarters(const char *const *rows, int64_t at) {
    vi v = vi_repeat_quarter(rows[0] + at);
    EACH (q, 3)
        v = _mm512_mask_broadcast_i32x4(v, (__mmask16)(0xF0 << 4 * q),
                                        _mm_loadu_si128((const void *)(rows[4 * q + 4] + at)));
    return v;
}
SD_INLINE vi vi_zip(vi a, vi b, bool high) {
    return high ? _mm512_unpackhi_epi32(a, b) : _mm512_unpacklo_epi32(a, b);
}
SD_INLINE vi vi_dot_negate(vi sum) {
    return _mm512_sub_epi32(vi_set(0), sum);
}

#elif defined(SD_LEVEL_AVX2)

#define DOT_OFFSET 0x80U
#define vi_look_up _mm256_shuffle_epi8

SD_INLINE vi vi_repeat_quarter(const void *from) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}
SD_INLINE vi vi_load_quarters(const char *const *rows, int64_t at) {
    return _mm256_loadu2_m128i((const void *)(rows[4] + at), (const void *)(rows[0] + at));
}
SD_INLINE vi vi_zip(vi a, vi b, bool high) {
    return high ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b);
}
SD_INLINE vi vi_dot(vi sum, vi left, vi right) {
    sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(left, right));
    /* Without this the compiler reorders the additions, and runs out of registers. */
    __asm__("" : "+x"(sum));
    return sum;
}
SD_INLINE vi vi_dot_negate(vi sum) {
    return _mm256_sub_epi16(vi_set(0), sum);
}
SD_INLINE vf vi_dot_value(vi sum) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(sum, _mm256_set1_epi16(1)));
}

#else

#define DOT_OFFSET 0U
#define SD_HAVE_WIDE_DOT_SUMS
#define vi_repeat_quarter vi_load

SD_INLINE vi vi_load_quarters(const char *const *rows, int64_t at) {
    return vi_load(rows[0] + at);
}
SD_INLINE vi vi_look_up(vi table, vi indices) {
    return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}
SD_INLINE vi vi_zip(vi a, vi b, bool high) {
    return high ? vzip2q_u32(a, b) : vzip1q_u32(a, b);
}
SD_INLINE vi vi_dot(vi sum, vi left, vi right) {
    return (vi)vdotq_s32((int32x4_t)sum, (int8x16_t)right, (int8x16_t)left);
}
SD_INLINE vi vi_dot_negate(vi sum) {
    return -sum;
}
SD_INLINE vf vi_dot_value(vi sum) {
    return vcvtq_f32_s32((int32x4_t)sum);
}

#endif

/* Lane i of words[j] is word j of the 16 bytes at rows[i] + at. */
SD_INLINE void load_words(const char *const *rows, int64_t at, vi words[4]) {
    vi loaded[4], zipped[4];
    EACH (i, 4)
        loaded[i] = vi_load_quarters(rows + i, at);
    EACH (i, 4)
        zipped[i] = vi_zip(loaded[i / 2], loaded[2 + i / 2], i % 2);
    EACH (i, 4)
        words[i] = vi_zip(zipped[i / 2], zipped[2 + i / 2], i % 2);
}

#endif
