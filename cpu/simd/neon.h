/* AArch64 Advanced SIMD. portable.h says what each operation means. */
#ifndef SOFTDOT_CPU_SIMD_NEON_H
#define SOFTDOT_CPU_SIMD_NEON_H

#include <arm_neon.h>

#include "backends/formats.h"
#include "cpu/scaled_dot/tables.h"

#define VL INT64_C(4)
#define DOT_ROWS INT64_C(12)

typedef float32x4_t vf;
typedef uint32x4_t vi;

#define vf_set vdupq_n_f32
#define vf_load vld1q_f32
#define vf_store vst1q_f32
#define vf_add vaddq_f32
#define vf_sub vsubq_f32
#define vf_mul vmulq_f32
#define vf_max vmaxq_f32
#define vf_min vminq_f32
#define vf_sum vaddvq_f32
#define vf_largest vmaxvq_f32
#define vf_bits vreinterpretq_u32_f32
#define vi_float vreinterpretq_f32_u32
#define vi_set vdupq_n_u32
#define vi_add vaddq_u32
#define vi_and vandq_u32
#define vi_or vorrq_u32
#define vi_max vmaxq_u32

SD_INLINE vi vi_shl(vi a, int count) {
    return vshlq_u32(a, vdupq_n_s32(count));
}
SD_INLINE vi vi_shr(vi a, int count) {
    return vi_shl(a, -count);
}
#define vd_fma(a, b, c) vfmaq_f64(c, a, b)

SD_INLINE vf vf_fma(vf a, vf b, vf c) {
    return vfmaq_f32(c, a, b);
}
SD_INLINE vf vf_fms(vf a, vf b, vf c) {
    return vfmaq_f32(vnegq_f32(c), a, b);
}

/* Arm cores notice by themselves when whole lines are written, and stop allocating them. */
SD_INLINE void vf_fence(void) {}

SD_INLINE vf widen(softdot_dtype dtype, uint16x4_t halves) {
    return dtype == SOFTDOT_F16 ? vcvt_f32_f16(vreinterpret_f16_u16(halves))
                                : vi_float(vshll_n_u16(halves, 16));
}

SD_INLINE uint16x4_t narrow(softdot_dtype dtype, vf v) {
    if (dtype == SOFTDOT_F16)
        return vreinterpret_u16_f16(vcvt_f16_f32(v));
    /* Rounding a NaN could carry into its sign, so it becomes the usual one. */
    const vi bias = vi_add(vi_and(vi_shr(vf_bits(v), 16), vi_set(1)), vi_set(0x7FFF));
    return vshrn_n_u32(vbslq_u32(vceqq_f32(v, v), vi_add(vf_bits(v), bias), vi_set(SD_F32_NAN)),
                       16);
}

SD_INLINE unsigned vf_at_least(vf a, vf b) {
    return vaddvq_u32(vandq_u32(vcgeq_f32(a, b), (uint32x4_t){1, 2, 4, 8}));
}

SD_INLINE vf vf_load_as(softdot_dtype dtype, const void *from) {
    return dtype == SOFTDOT_F32 ? vf_load(from) : widen(dtype, vld1_u16(from));
}

SD_INLINE void vf_store_as(softdot_dtype dtype, void *to, vf v, bool stream) {
    (void)stream;
    if (dtype == SOFTDOT_F32)
        vf_store(to, v);
    else
        vst1_u16(to, narrow(dtype, v));
}

/* There are no masked accesses. Lanes past the end repeat the last element instead. */
SD_INLINE vf vf_load_part(softdot_dtype dtype, const void *from, int64_t count, vf fill) {
    const int64_t second = count > 1, third = sd_min(2, count - 1), last = count - 1;
    const float *floats = from;
    const uint16_t *halves = from;
    const vf v =
        dtype == SOFTDOT_F32
            ? (vf){floats[0], floats[second], floats[third], floats[last]}
            : widen(dtype, (uint16x4_t){halves[0], halves[second], halves[third], halves[last]});
    return vbslq_f32(vcltq_u32((vi){0, 1, 2, 3}, vi_set((uint32_t)count)), v, fill);
}

SD_INLINE void vf_store_part(softdot_dtype dtype, void *to, vf v, int64_t count) {
    for (int i = 0; i < VL; i++) {
        if (i < count && dtype == SOFTDOT_F32)
            ((float *)to)[i] = v[i];
        else if (i < count)
            ((uint16_t *)to)[i] = narrow(dtype, v)[i];
    }
}

/* Four bytes, in the low half. */
SD_INLINE uint8x8_t load_four(const uint8_t *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return vcreate_u8(word);
}

SD_INLINE vi vi_load_bytes(const uint8_t *from) {
    return vmovl_u16(vget_low_u16(vmovl_u8(load_four(from))));
}

SD_INLINE vf vf_keep(const uint8_t *bytes, vf kept, vf fill) {
    return vbslq_f32(vceqzq_u32(vi_load_bytes(bytes)), fill, kept);
}

SD_INLINE void vi_store_block_bytes(uint8_t *to, const vi *v) {
    for (int half = 0; half < 2; half++, v += 4, to += 16) {
        const uint16x8_t first =
            vuzp1q_u16(vreinterpretq_u16_u32(v[0]), vreinterpretq_u16_u32(v[1]));
        const uint16x8_t second =
            vuzp1q_u16(vreinterpretq_u16_u32(v[2]), vreinterpretq_u16_u32(v[3]));
        vst1q_u8(to, vuzp1q_u8(vreinterpretq_u8_u16(first), vreinterpretq_u8_u16(second)));
    }
}

SD_INLINE vi vi_load_packed(int bits, const uint8_t *from) {
    const uint32_t word =
        from[0] | (uint32_t)from[1] << 8 | (bits == 6 ? (uint32_t)from[2] << 16 : 0);
    return vshlq_u32(vi_set(word), (int32x4_t){0, -bits, -2 * bits, -3 * bits});
}

/* A table lookup gives the top two bytes of each value; an index past the table gives zero. */
SD_INLINE vf vf_decode_e2m1(vi codes) {
    const uint8x16_t table = {0x00, 0x00, 0x80, 0xC0, 0x00, 0x40, 0x80, 0xC0,
                              0x00, 0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40};
    const vi picks = vmlaq_n_u32(vi_set(0x0800FFFF), vi_and(codes, vi_set(7)), 0x01010000);
    const vi magnitude = vreinterpretq_u32_u8(vqtbl1q_u8(table, vreinterpretq_u8_u32(picks)));
    return vi_float(vbslq_u32(vi_set(SD_F32_SIGN), vi_shl(codes, 28), magnitude));
}

#define SD_HAVE_DECODE_E2M1_BLOCK
SD_INLINE void vf_decode_e2m1_block(const void *from, bool gguf, uint8_t scale, vf *out) {
    const uint8_t *low = sd_by_scale.e2m1[scale][0], *high = sd_by_scale.e2m1[scale][1];
    const uint8x16_t bytes = vld1q_u8(from);
    const uint8x16x2_t nibbles = {{vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8(bytes, 4)}};
    const uint8x16x2_t codes = gguf ? nibbles : vzipq_u8(nibbles.val[0], nibbles.val[1]);
    for (int64_t half = 0; half < 2; half++) {
        const uint8x16x2_t values = vzipq_u8(vqtbl1q_u8(vld1q_u8(low), codes.val[half]),
                                             vqtbl1q_u8(vld1q_u8(high), codes.val[half]));
        for (int64_t i = 0; i < 2; i++) {
            const uint16x8_t eight = vreinterpretq_u16_u8(values.val[i]);
            out[4 * half + 2 * i] = widen(SOFTDOT_BF16, vget_low_u16(eight));
            out[4 * half + 2 * i + 1] = vi_float(vshll_high_n_u16(eight, 16));
        }
    }
}

SD_INLINE vf vf_decode_bytes(softdot_dtype dtype, const uint8_t *from) {
    const int16x4_t codes = vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_four(from))));
    if (dtype == SOFTDOT_INT8)
        return vcvtq_n_f32_s32(vmovl_s16(codes), 6);
    if (dtype == SOFTDOT_E5M2)
        return widen(SOFTDOT_F16, vreinterpret_u16_s16(vshl_n_s16(codes, 8)));
    /* E4M3 goes through f16, as avx2.h explains. */
    const uint16x4_t moved = vreinterpret_u16_s16(vshl_n_s16(codes, 7));
    const uint16x4_t top = vand_u16(vadd_u16(moved, vdup_n_u16(0x80)), vdup_n_u16(0x4000));
    return vmulq_n_f32(widen(SOFTDOT_F16, veor_u16(moved, top)), 256);
}

SD_INLINE vf vf_unzip(vf a, vf b, bool odd, bool last) {
    (void)last;
    return odd ? vuzp2q_f32(a, b) : vuzp1q_f32(a, b);
}

/* Two perfect shuffles of the rows make a transposition. */
SD_INLINE void vf_transpose(vf *v) {
    for (int round = 0; round < 2; round++) {
        const float32x4x2_t low = vzipq_f32(v[0], v[2]), high = vzipq_f32(v[1], v[3]);
        v[0] = low.val[0];
        v[1] = low.val[1];
        v[2] = high.val[0];
        v[3] = high.val[1];
    }
}

#endif
