/* Quantising to FP8 with float scales, a block at a time. */
#ifndef SOFTDOT_BACKENDS_FP8_H
#define SOFTDOT_BACKENDS_FP8_H

#include <float.h>

#include "backends/problem.h"

typedef struct sd_fp8_block {
    const char *plain;
    char *codes;
    float *scale;
    int64_t rows, columns;
} sd_fp8_block;

SD_INLINE sd_fp8_block sd_fp8_block_at(const sd_convert_problem *p, int64_t item) {
    const int64_t width = sd_block_columns(&p->q), across = sd_ceil_div(p->k, width);
    const int64_t column = item % across, first = column * width;
    int64_t offset[SD_CONVERT_VIEWS];
    sd_loop_offsets(&p->rows, item / across, SD_CONVERT_VIEWS, offset);
    const sd_fp8_block b = {p->plain + offset[SD_PLAIN] + first * p->plain_stride,
                            p->q.data + offset[SD_ELEMENTS] + first * p->q.unit_stride,
                            (float *)(p->q.scales + offset[SD_SCALES] + column * p->q.scale_stride),
                            sd_min(sd_block_rows(&p->q), p->matrix_rows - offset[SD_ROW]),
                            sd_min(width, p->k - first)};
    return b;
}

/* `amax` is as for sd_block_scale. The largest element becomes 448, and stays finite. */
SD_INLINE float sd_fp8_scale(uint32_t amax) {
    const float scale = sd_float(amax) / 448;
    return amax >= SD_F32_INF      ? sd_float(SD_F32_NAN)
           : amax == 0             ? 1
           : scale < FLT_MIN       ? FLT_MIN
           : scale * 448 > FLT_MAX ? sd_float(sd_bits(scale) - 1)
                                   : scale;
}

SD_INLINE uint32_t sd_fp8_code(float value, float scale) {
    return sd_encode(SOFTDOT_E4M3, value / scale, scale > 0 ? SD_SCALE_ONE : SD_SCALE_NAN);
}

#endif
