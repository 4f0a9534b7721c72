/* Quantises one block of FP8, whose second pass finds it in the cache. */
#include "backends/fp8.h"
#include "cpu/simd/vector.h"

#define RUN INT64_C(256)

static int64_t load(const sd_convert_problem *p, const sd_fp8_block *b, int64_t row, int64_t first,
                    float *values) {
    const int64_t count = sd_min(RUN, b->columns - first);
    SD_WITH_FLOAT_TYPE(p->plain_type, load_run, values,
                       b->plain + row * p->plain_row_stride + first * p->plain_stride,
                       p->plain_stride, count, 0);
    return count;
}

static void quantize_fp8(const sd_convert_problem *p, int64_t item) {
    const sd_fp8_block b = sd_fp8_block_at(p, item);
    _Alignas(SD_CACHE_LINE) float values[RUN];
    vi sizes = vi_set(0);
    for (int64_t row = 0; row < b.rows; row++)
        for (int64_t first = 0; first < b.columns; first += RUN)
            for (int64_t i = 0, count = load(p, &b, row, first, values); i < count; i += VL)
                sizes = vi_max(sizes, vi_and(vf_bits(vf_load(values + i)), vi_set(~SD_F32_SIGN)));
    uint32_t lanes[VL], amax = 0;
    memcpy(lanes, &sizes, sizeof lanes);
    EACH (lane, VL)
        amax = lanes[lane] > amax ? lanes[lane] : amax;
    const float scale = *b.scale = sd_fp8_scale(amax);
    const int64_t stride = p->q.unit_stride;
    for (int64_t row = 0; row < b.rows; row++)
        for (int64_t first = 0; first < b.columns; first += RUN) {
            const int64_t count = load(p, &b, row, first, values);
            uint8_t spare[RUN], *to = (uint8_t *)b.codes + row * p->q.row_stride + first * stride;
            uint8_t *codes = stride == 1 ? to : spare;
#pragma omp simd
            for (int64_t i = 0; i < count; i++)
                codes[i] = (uint8_t)sd_fp8_code(values[i], scale);
            for (int64_t i = 0; i < count && stride != 1; i++)
                to[i * stride] = spare[i];
        }
}

void SD_AT_LEVEL(sd_install_fp8)(sd_cpu_kernels *kernels) {
    kernels->quantize_fp8 = quantize_fp8;
}
