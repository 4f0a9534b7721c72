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
SD_INLINE void decode_in_stream_order(softdot_dtype dtype, const char *block, uint8_t scale,
                                      vf *out) {
#ifdef SD_E2M1_SCRAMBLE
    if (dtype == SOFTDOT_E2M1) {
        vf_decode_e2m1_scrambled(block, (const uint8_t(*)[16])sd_by_scale.e2m1[scale], out);
        return;
    }
#endif
    decode_block(dtype, block, scale, out);
}

// NOLINTNEXTLINE(readability-non-const-parameter): only some levels write
static void stream_order(softdot_dtype b_type, float *a, int64_t depth) {
#ifdef SD_E2M1_SCRAMBLE
    for (int64_t k = 0; k < depth && b_type == SOFTDOT_E2M1; k += BLOCK) {
        float plain[BLOCK];
        memcpy(plain, a + k, sizeof plain);
        EACH (i, BLOCK)
            a[k + i] = plain[SD_E2M1_SCRAMBLE(i)];
    }
#else
    (void)b_type, (void)a, (void)depth;
#endif
}

SD_INLINE void multiply_block(softdot_dtype dtype, int64_t a_rows, const char *block, uint8_t scale,
                              const float *a, int64_t a_pitch, row_sums sum) {
    vf b[BLOCK_VECTORS];
    decode_in_stream_order(dtype, block, scale, b);
    EACH (j, BLOCK_VECTORS) {
        const int64_t chain = j % CHAINS(a_rows);
        EACH (i, a_rows)
            sum[i][chain] = vf_fma(vf_load(a + i * a_pitch + j * VL), b[j], sum[i][chain]);
    }
}

SD_INLINE void along_as(softdot_dtype dtype, int64_t a_rows, const sd_window *w, const float *a,
                        int64_t a_pitch, float *c, int64_t c_pitch) {
    const sd_matrix m = *w->matrix;
    const int64_t block_bytes = BLOCK * sd_dtype_bits(dtype) / 8, blocks = w->depth / BLOCK;
    const int64_t step = scale_step(&m), ahead = ROWS_AHEAD * m.row_stride;
    const int together = TOGETHER(a_rows);
    const int64_t at_once = dtype == SOFTDOT_E2M1 && a_rows == 1 ? 4 : 1; /* blocks */
    for (int64_t first = 0; first < w->rows; first += together) {
        /* A last row without a partner is its own. */
        const int64_t r[2] = {first, sd_min(first + 1, w->rows - 1)};
        const char *data[2];
        const uint8_t *scales[2];
        row_sums sum[2];
        EACH (t, together) {
            data[t] = block_at(dtype, &m, w->row + r[t], w->k);
            scales[t] = scale_at(&m, w->row + r[t], w->k);
            prefetch_bytes((const char *)scales[t] + 2 * ROWS_AHEAD * m.scale_row_stride,
                           step == 1 ? blocks : 0);
            EACH (i, a_rows)
                sum[t][i][0] = sum[t][i][1] = sum[t][i][2] = sum[t][i][3] = vf_set(0);
        }
        int64_t b = 0;
        for (; b + at_once <= blocks; b += at_once) {
            EACH (t, together)
                prefetch_bytes(data[t] + b * block_bytes + ahead, at_once * block_bytes);
            EACH (u, at_once)
                EACH (t, together)
                    multiply_block(dtype, a_rows, data[t] + (b + u) * block_bytes,
                                   scales[t][(b + u) * step], a + (b + u) * BLOCK, a_pitch, sum[t]);
        }
        for (; b * BLOCK < w->depth; b++)
            EACH (t, together) {
                float spare[BLOCK];
                const char *block = data[t] + b * block_bytes;
                if (b == blocks)
                    block = gather_block(dtype, &m, w->row + r[t], w->k + b * BLOCK,
                                         w->depth % BLOCK, spare);
                multiply_block(dtype, a_rows, block, scales[t][b * step], a + b * BLOCK, a_pitch,
                               sum[t]);
            }
        EACH (t, together) {
            if (first + t < w->rows)
                EACH (i, a_rows)
                    c[i * c_pitch + first + t] += vf_sum(vf_add4(sum[t][i]));
        }
    }
}

/* ---- B is contiguous across its rows ---- */

/* A patch of fewer than VL rows or BLOCK elements, gathered in `spare` and padded with zeros. */
static const char *gather_patch(const sd_window *w, int64_t r, int64_t k, float *spare) {
    const sd_matrix *m = w->matrix;
    const int64_t bytes = sd_unit_bytes(m->type), units = sd_units(m->type, BLOCK);
    char *to = memset(spare, 0, (size_t)(units * VL * bytes));
    for (int64_t i = 0; i < sd_min(VL, w->rows - r); i++) {
        float row[BLOCK];
        const char *from =
            gather_block(m->type, m, w->row + r + i, w->k + k, sd_min(BLOCK, w->depth - k), row);
        for (int64_t byte = 0; byte < units * bytes; byte++)
            to[(byte / bytes * VL + i) * bytes + byte % bytes] = from[byte];
    }
    return to;
}

SD_INLINE void across_as(softdot_dtype dtype, int64_t a_rows, const sd_window *given,
                         const float *a, int64_t a_pitch, float *c, int64_t c_pitch) {
    const sd_window w = *given;
    const sd_matrix m = *w.matrix;
    for (int64_t k = 0; k < w.depth; k += BLOCK)
        for (int64_t r = 0; r < w.rows; r += VL) {
            float spare[BLOCK * VL];
            const bool whole = r + VL <= w.rows && k + BLOCK <= w.depth;
            const char *block =
                whole ? block_at(dtype, &m, w.row + r, w.k + k) : gather_patch(given, r, k, spare);
            const int64_t stride = whole ? m.unit_stride : VL * sd_unit_bytes(dtype);
            const vf scale = scales_across(&m, w.row + r, sd_min(VL, w.rows - r), w.k + k);
            prefetch_across(dtype, &m, w.row, r, w.k + k + BLOCK);
            vf sum[SD_STREAM_ROWS][2];
            EACH (i, a_rows)
                sum[i][0] = sum[i][1] = vf_set(0);
            for (int64_t first = 0; first < BLOCK; first += 4, block += sd_units(dtype, 4) * stride)
                EACH (j, 4) {
                    const vf b = vf_mul(decode_across_rows(dtype, block, stride, j), scale);
                    EACH (i, a_rows)
                        sum[i][j % 2] =
                            vf_fma(vf_set(a[i * a_pitch + k + first + j]), b, sum[i][j % 2]);
                }
            EACH (i, a_rows) {
                float *to = c + i * c_pitch + r;
                vf_store(to, vf_add(vf_load(to), vf_add(sum[i][0], sum[i][1])));
            }
        }
}

/* Calls `function` with `dtype` and `a_rows` as constants. */
#define WITH_ROWS(dtype, function, a_rows, ...)                                                    \
    ((a_rows) == 1   ? SD_WITH_OPERAND_TYPE(dtype, function, 1, __VA_ARGS__)                       \
     : (a_rows) == 2 ? SD_WITH_OPERAND_TYPE(dtype, function, 2, __VA_ARGS__)                       \
     : (a_rows) == 3 ? SD_WITH_OPERAND_TYPE(dtype, function, 3, __VA_ARGS__)                       \
                     : SD_WITH_OPERAND_TYPE(dtype, function, 4, __VA_ARGS__))

static void stream_along(const sd_window *b, const float *a, int64_t a_rows, int64_t a_pitch,
                         float *c, int64_t c_pitch) {
    WITH_ROWS(b->matrix->type, along_as, a_rows, b, a, a_pitch, c, c_pitch);
}

static void stream_across(const sd_window *b, const float *a, int64_t a_rows, int64_t a_pitch,
                          float *c, int64_t c_pitch) {
    WITH_ROWS(b->matrix->type, across_as, a_rows, b, a, a_pitch, c, c_pitch);
}

void SD_AT_LEVEL(sd_install_stream)(sd_cpu_kernels *kernels) {
    kernels->stream_order = stream_order;
    kernels->stream_along = stream_along;
    kernels->stream_across = stream_across;
}
