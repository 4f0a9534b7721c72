/* Kernels that write a format: quantising, and storing floats. The encoder is the scalar one that
 * all backends share, vectorised by the compiler. */
#include "cpu/simd/vector.h"

#define BLOCK ((int64_t)SOFTDOT_MX_BLOCK)
#define BATCH (8 * BLOCK) /* elements that pass through each step together */

SD_INLINE uint32_t largest_magnitude(const float *block) {
    int32_t amax = 0;
#pragma omp simd reduction(max : amax)
    for (int i = 0; i < BLOCK; i++) {
        const int32_t magnitude = (int32_t)(sd_bits(block[i]) & ~SD_F32_SIGN);
        amax = magnitude > amax ? magnitude : amax;
    }
    return (uint32_t)amax;
}

/* Packs `count` codes, a multiple of 32, in place. */
SD_INLINE void pack_codes(int bits, uint8_t *codes, int64_t count) {
    if (bits == 4) {
        uint8_t packed[BATCH / 2];
#pragma omp simd
        for (int64_t i = 0; i < count / 2; i++)
            packed[i] = (uint8_t)(codes[2 * i] | codes[2 * i + 1] << 4);
        memcpy(codes, packed, (size_t)count / 2);
    }
    for (int64_t i = 0; bits == 6 && i < count / 4; i++) {
        const uint8_t *four = codes + 4 * i;
        const int word = four[0] | four[1] << 6 | four[2] << 12 | four[3] << 18;
        for (int byte = 0; byte < 3; byte++)
            codes[3 * i + byte] = (uint8_t)(word >> 8 * byte);
    }
}

SD_INLINE void encode_as(softdot_dtype dtype, const sd_matrix *row, int64_t k, const float *values,
                         int64_t count, bool rceil) {
    const int64_t blocks = SOFTDOT_MX_SCALES(count), units = sd_units(dtype, count);
    uint32_t scales[BATCH / BLOCK];
    uint8_t codes[BATCH] = {0};
    for (int64_t b = 0; b < blocks; b++) {
        scales[b] = sd_block_scale(dtype, largest_magnitude(values + b * BLOCK), rceil);
        row->scales[(k / BLOCK + b) * row->scale_stride] = (uint8_t)scales[b];
    }
    for (int64_t b = 0; b < blocks; b++) {
        const uint32_t scale = scales[b];
#pragma omp simd
        for (int64_t i = b * BLOCK; i < (b + 1) * BLOCK; i++)
            codes[i] = (uint8_t)sd_encode(dtype, values[i], scale);
    }
    pack_codes(sd_dtype_bits(dtype), codes, blocks * BLOCK);
    uint8_t *to = (uint8_t *)row->data + sd_units(dtype, k) * row->unit_stride;
    if (row->unit_stride == 1)
        memcpy(to, codes, (size_t)units);
    else
        for (int64_t u = 0; u < units; u++)
            to[u * row->unit_stride] = codes[u];
}

static void quantize(const sd_convert_problem *p, const int64_t *offset, int64_t k, int64_t count) {
    const sd_matrix row = sd_matrix_at(&p->q, offset[SD_ELEMENTS], offset[SD_SCALES]);
    _Alignas(SD_CACHE_LINE) float values[BATCH] = {0};
    for (const int64_t end = k + count; k < end; k += BATCH) {
        const int64_t n = sd_min(BATCH, end - k);
        const char *from = p->plain + offset[SD_PLAIN] + k * p->plain_stride;
        for (int64_t byte = 0; byte < n * sd_unit_bytes(p->plain_type); byte += SD_CACHE_LINE)
            sd_prefetch(from + 2 * BATCH * p->plain_stride + byte);
        SD_WITH_FLOAT_TYPE(p->plain_type, load_run, values, from, p->plain_stride, n, 0);
        for (int64_t i = n; i % BLOCK; i++)
            values[i] = 0;
        SD_WITH_MX_TYPE(row.type, encode_as, &row, k, values, n, p->rceil);
    }
}

static void store(softdot_dtype dtype, char *to, int64_t stride, const float *from, int64_t count) {
    SD_WITH_FLOAT_TYPE(dtype, store_run, to, stride, from, count, false);
}

void SD_AT_LEVEL(sd_install_convert)(sd_cpu_kernels *kernels) {
    kernels->quantize = quantize;
    kernels->store = store;
}
