/* The ways to store an operand beyond plain MX: unpacked elements, GGUF's blocks, NVFP4 and
 * swizzled scales. */
#ifndef SOFTDOT_BACKENDS_STORAGE_H
#define SOFTDOT_BACKENDS_STORAGE_H

#include "backends/formats.h"

/* ---- Swizzled scales ---- */

#define SD_BAND_ROWS INT64_C(128)  /* that share a row of the view */
#define SD_TILE_COLUMNS INT64_C(4) /* that are neighbours in it */

/* Where scale (row, column) lies in the row of the view that holds its band. */
SD_INLINE int64_t sd_swizzle(uint64_t row, uint64_t column) {
    return (int64_t)(column / 4 * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4);
}

/* ---- NVFP4 ----
 *
 * Each step rounds as torchao's does, so that the bytes are the same wherever the block's scale is
 * a normal E4M3. */

#define SD_NVFP4_SCALE_NAN 0x7F
#define SD_NVFP4_LEAST_SCALE 0x1p-9F
#define SD_NVFP4_LEAST_TENSOR_SCALE 0x1p-120F /* that is found from the data */

/* From the largest finite magnitude, which then becomes the largest element under the largest
 * block scale. */
SD_INLINE float sd_nvfp4_tensor_scale(float amax) {
    const float scale = amax / (6 * 448);
    return scale > SD_NVFP4_LEAST_TENSOR_SCALE ? scale : SD_NVFP4_LEAST_TENSOR_SCALE;
}

/* The reciprocal of a tiny tensor scale would overflow, so both it and the values are first
 * multiplied by this. */
SD_INLINE float sd_nvfp4_lift(float tensor_scale) {
    return tensor_scale < 0x1p-100F ? 0x1p50F : 1;
}

/* What a block's lifted values are multiplied by before they round to E2M1. */
SD_INLINE float sd_nvfp4_inverse(uint32_t byte, float tensor_scale) {
    const sd_format f = sd_mx_format(SOFTDOT_E4M3);
    const float inverse = 1 / (tensor_scale * sd_nvfp4_lift(tensor_scale)) /
                          sd_decode_magnitude(byte, f.mantissa, f.bias);
    return ((byte != 0) & (tensor_scale != 0)) ? inverse : 0;
}

/* The scale byte of a block of `plain` values; `amax` is as for sd_block_scale. */
SD_INLINE uint32_t sd_nvfp4_block_scale(uint32_t amax, float tensor_scale, softdot_dtype plain) {
    const sd_format f = sd_mx_format(SOFTDOT_E4M3), e2m1 = sd_mx_format(SOFTDOT_E2M1);
    const float lift = sd_nvfp4_lift(tensor_scale), lifted = sd_float(amax) * lift;
    const float wanted = amax ? lifted / 6 / (tensor_scale * lift) : 0;
    const float capped = wanted < f.largest ? wanted : f.largest;
    const float scale = capped > SD_NVFP4_LEAST_SCALE ? capped : SD_NVFP4_LEAST_SCALE;
    const uint32_t byte = sd_encode_magnitude(sd_bits(scale), f.mantissa, f.bias);

    /* A scale that rounded up may take the largest value past its own type. The next one down is
     * below `wanted`, and so cannot. */
    const float element = lifted * sd_nvfp4_inverse(byte, tensor_scale);
    const uint32_t code = sd_encode_magnitude(
        sd_bits(element < e2m1.largest ? element : e2m1.largest), e2m1.mantissa, e2m1.bias);
    const float restored = sd_decode_magnitude(code, e2m1.mantissa, e2m1.bias) *
                           sd_decode_magnitude(byte, f.mantissa, f.bias) * tensor_scale;
    const uint32_t overflow = plain == SOFTDOT_F16    ? sd_bits(65520.0F)
                              : plain == SOFTDOT_BF16 ? 0x7F7F8000
                                                      : SD_F32_INF;

    /* A tensor scale of 0 can stand for zeros, and for nothing else. */
    const bool usable = (amax < SD_F32_INF) & ((sd_bits(tensor_scale) - 1 < SD_F32_INF - 1) |
                                               ((tensor_scale == 0) & (amax == 0)));
    return usable ? byte - (restored >= sd_float(overflow)) : SD_NVFP4_SCALE_NAN;
}

#endif
