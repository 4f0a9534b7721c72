/* Kernels for a few rows of A, in which B goes from memory to the multipliers. */
#include "cpu/scaled_dot/decode_simd.h"

/* ---- B is contiguous along K ---- */

/* Rows of B that share each load of A, and independent sums for each pair of rows: enough to cover
 * the latency of an FMA. */
#define TOGETHER(a_rows) ((a_rows) > 2 ? 1 : 2)
#define CHAINS(a_rows) sd_min((a_rows) > 1 ? 2 : 4, BLOCK_VECTORS)
#define ROWS_AHEAD INT64_C(4)

typedef vf row_sums[SD_STREAM_ROWS][4];

/* The order of K within a block is free, so long as A's is the same as B's. */
// NOLINTNEXTLINE(readability-non-const-parameter): only some levels write
static void stream_order(softdot_dtype b_type, float *a, int64_t depth) {
#ifdef SD_E2M1_SCRAMBLE
    for (int64_t k = 0; k < depth && sd_dtype_bits(b_type) == 4; k += BLOCK) {
        float plain[BLOCK];
        memcpy(plain, a + k, sizeof plain);
        if (b_type == SOFTDOT_E2M1_GGUF)
            EACH (i, BLOCK)
                a[k + i] = plain[SD_E2M1_SCRAMBLE(i) / 2 + SD_E2M1_SCRAMBLE(i) % 2 * 16];
        else
            EACH (i, BLOCK)
                a[k + i] = plain[SD_E2M1_SCRAMBLE(i)];
    }
#else
    (void)b_type, (void)a, (void)depth;
#endif
}

/* The limits leave room for the sums of multiply_nvfp4, which lack their scales. */
static bool stream_scale(float tensor_scale, float *a, int64_t depth) {
    int lost = !(fabsf(tensor_scale) * (6 * 448) < INFINITY);
#pragma omp simd reduction(| : lost)
    for (int64_t k = 0; k < depth; k++) {
        const float before = fabsf(a[k]), after = fabsf(a[k] * tensor_scale);
        lost |= (before > 0) & (before < INFINITY) & ((after < 0x1p-125F) | (after > 0x1p123F));
        a[k] *= tensor_scale;
    }
    return !lost;
}

/* For one row of A it is less work to scale the sum of each half than its elements. */
SD_INLINE void multiply_nvfp4(scaled_block block, const float *a, vf *sum) {
    vf b[BLOCK_VECTORS];
    decode_nvfp4(block.data, true, b);
    EACH (half, 2) {
        const int64_t first = half * BLOCK_VECTORS / 2;
        vf part = vf_mul(vf_load(a + first * VL), b[first]);
        EACH (j, BLOCK_VECTORS / 2 - 1)
            part = vf_fma(vf_load(a + (first + 1 + j) * VL), b[first + 1 + j], part);
        sum[half] = vf_fma(part, vf_set(sd_by_scale.nvfp4[block.scale[half]]), sum[half]);
    }
}

SD_INLINE void multiply_block(softdot_dtype dtype, int64_t a_rows, scaled_block block,
                              const float *a, int64_t a_pitch, row_sums sum) {
    if (dtype == SOFTDOT_NVFP4 && a_rows == 1) {
        multiply_nvfp4(block, a, sum[0]);
        return;
    }
    vf b[BLOCK_VECTORS];
    decode_block(dtype, block, true, b);
    EACH (j, BLOCK_VECTORS) {
        const int64_t chain = j % CHAINS(a_rows);
        EACH (i, a_rows)
            sum[i][chain] = vf_fma(vf_load(a + i * a_pitch + j * VL), b[j], sum[i][chain]);
    }
}

SD_INLINE void along_as(softdot_dtype dtype, int64_t a_rows, const sd_patch *w, const float *a,
                        int64_t a_pitch, float *c, int64_t c_pitch) {
    const sd_matrix m = *w->matrix;
    const int64_t block_bytes = block_bytes_of(dtype), blocks = w->depth / BLOCK;
    const int64_t step = dtype == SOFTDOT_FP8 ? (int64_t)sizeof(float)
                                              : sd_dtype_bits(dtype) <= 8 || m.scales,
                  ahead = ROWS_AHEAD * m.row_stride;
    const int together = TOGETHER(a_rows);
    const int64_t at_once = sd_dtype_bits(dtype) == 4 && a_rows == 1 ? 4 : 1; /* blocks */
    const int64_t per_block = sd_scale_count(dtype, BLOCK);
    for (int64_t first = 0; first < w->rows; first += together) {
        /* A last row without a partner is its own. */
        const int64_t r[2] = {first, sd_min(first + 1, w->rows - 1)};
        const char *data[2];
        const uint8_t *scales[2];
        row_sums sum[2];
        EACH (t, together) {
            data[t] = block_at(dtype, &m, w->row + r[t], w->k);
            scales[t] = scale_at(dtype, &m, w->row + r[t], w->k);
            prefetch_bytes((const char *)scales[t] + 2 * ROWS_AHEAD * m.scale_row_stride,
                           step == 1 ? per_block * blocks : 0);
            EACH (i, a_rows)
                sum[t][i][0] = sum[t][i][1] = sum[t][i][2] = sum[t][i][3] = vf_set(0);
        }
        int64_t b = 0;
        for (; b + at_once <= blocks; b += at_once) {
            EACH (t, together)
                prefetch_bytes(data[t] + b * block_bytes + ahead, at_once * block_bytes);
            EACH (u, at_once)
                EACH (t, together)
                    multiply_block(dtype, a_rows,
                                   with_scales(dtype, data[t] + (b + u) * block_bytes,
                                               scales[t] + (b + u) * per_block * step, step),
                                   a + (b + u) * BLOCK, a_pitch, sum[t]);
        }
        for (; b * BLOCK < w->depth; b++)
            EACH (t, together) {
                float spare[BLOCK];
                const scaled_block block =
                    b < blocks ? with_scales(dtype, data[t] + b * block_bytes,
                                             scales[t] + b * per_block * step, step)
                               : gather_scaled(dtype, &m, w->row + r[t], w->k + b * BLOCK,
                                               w->depth % BLOCK, spare);
                multiply_block(dtype, a_rows, block, a + b * BLOCK, a_pitch, sum[t]);
            }
        EACH (t, together) {
            if (first + t < w->rows)
                EACH (i, a_rows)
                    c[i * c_pitch + first + t] += vf_sum(vf_add4(sum[t][i]));
        }
    }
}

/* ---- B is contiguous across its rows ---- */

SD_INLINE void multiply_across(softdot_dtype dtype, int64_t a_rows, across_block in, const float *a,
                               int64_t a_pitch, float *c, int64_t c_pitch) {
    const char *block = in.data;
    vf sum[SD_STREAM_ROWS][2];
    EACH (i, a_rows)
        sum[i][0] = sum[i][1] = vf_set(0);
    for (int64_t first = 0; first < in.count; first += 4, block += sd_units(dtype, 4) * in.stride)
        EACH (j, 4) {
            const vf b = vf_mul(decode_across_rows(dtype, block, in.stride, j),
                                scale_across(dtype, &in, first));
            EACH (i, a_rows)
                sum[i][j % 2] = vf_fma(vf_set(a[i * a_pitch + first + j]), b, sum[i][j % 2]);
        }
    EACH (i, a_rows)
        vf_store(c + i * c_pitch, vf_add(vf_load(c + i * c_pitch), vf_add(sum[i][0], sum[i][1])));
}

SD_INLINE void across_as(softdot_dtype dtype, int64_t a_rows, const sd_patch *given, const float *a,
                         int64_t a_pitch, float *c, int64_t c_pitch) {
    const sd_matrix m = *given->matrix;
    sd_patch w = *given;
    w.matrix = &m;
    float spare[BLOCK * VL];
    for (int64_t k = 0; k < w.depth; k += BLOCK) {
        int64_t r = 0;
        for (; is_whole_across(&w, r, k); r += VL)
            multiply_across(dtype, a_rows, open_across(dtype, true, &w, r, k, spare), a + k,
                            a_pitch, c + r, c_pitch);
        for (; r < w.rows; r += VL)
            multiply_across(dtype, a_rows, open_across(dtype, false, &w, r, k, spare), a + k,
                            a_pitch, c + r, c_pitch);
    }
}

/* Each type and row count is a function of its own. Within one large function, the compiler keeps
 * the inner loops' sums and pointers on the stack. */
// clang-format off
#define ACROSS_TYPES(X, way) \
    X(way, F32) X(way, F16) X(way, BF16) X(way, E4M3) X(way, E5M2) X(way, E3M2) X(way, E2M3) \
    X(way, E2M1) X(way, INT8) X(way, NVFP4)
#define ALONG_TYPES(X, way) \
    ACROSS_TYPES(X, way) X(way, E3M2_UNPACKED) X(way, E2M3_UNPACKED) X(way, E2M1_UNPACKED) \
    X(way, E2M1_GGUF) X(way, FP8)

#define KERNEL(way, type, rows) \
    static void way##_##type##_##rows(const sd_patch *b, const float *a, int64_t a_pitch, \
                                      float *c, int64_t c_pitch) { \
        way##_as(SOFTDOT_##type, rows, b, a, a_pitch, c, c_pitch); \
    }
#define KERNELS(way, type) \
    KERNEL(way, type, 1) KERNEL(way, type, 2) KERNEL(way, type, 3) KERNEL(way, type, 4)
#define ENTRY(way, type) \
    [SOFTDOT_##type] = {way##_##type##_1, way##_##type##_2, way##_##type##_3, way##_##type##_4},

ALONG_TYPES(KERNELS, along)
ACROSS_TYPES(KERNELS, across)

static sd_stream_kernel *const along[][SD_STREAM_ROWS] = {ALONG_TYPES(ENTRY, along)};
static sd_stream_kernel *const across[][SD_STREAM_ROWS] = {ACROSS_TYPES(ENTRY, across)};
// clang-format on

void SD_AT_LEVEL(sd_install_stream)(sd_cpu_kernels *kernels) {
    kernels->stream_order = stream_order;
    kernels->stream_scale = stream_scale;
    kernels->stream_along = along;
    kernels->stream_across = across;
}
