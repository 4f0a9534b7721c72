/* The two kernels that multiply: a register tile over packed operands, and a stream over B. */
#include "cpu/scaled_dot/decode_simd.h"

SD_INLINE void outer_product(const float *a, const float *b, vf sum[DOT_ROWS][2]) {
    const vf left = vf_load(b), right = vf_load(b + VL);
    EACH (i, DOT_ROWS) {
        const vf value = vf_set(a[i * SD_DOT_PITCH]);
        sum[i][0] = vf_fma(value, left, sum[i][0]);
        sum[i][1] = vf_fma(value, right, sum[i][1]);
    }
}

static void dot_tile(const float *a, const float *panel, int64_t depth, float *c, int64_t c_pitch,
                     bool add) {
    vf sum[DOT_ROWS][2];
    EACH (i, DOT_ROWS) {
        sd_prefetch(c + i * c_pitch);
        sd_prefetch(c + i * c_pitch + VL);
        sum[i][0] = sum[i][1] = vf_set(0);
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; k++)
        outer_product(a + k, panel + k * 2 * VL, sum);
    EACH (i, DOT_ROWS)
        EACH (j, 2) {
            float *to = c + i * c_pitch + j * VL;
            vf_store(to, add ? vf_add(vf_load(to), sum[i][j]) : sum[i][j]);
        }
}

/* Independent sums for each row of A, enough to cover the latency of an FMA. */
#define CHAINS(rows) sd_min((rows) > 2 ? 2 : 4, BLOCK_VECTORS)

SD_INLINE void multiply_block(softdot_dtype dtype, int64_t a_rows, const char *block, float scale,
                              const float *a, int64_t a_pitch, vf sum[SD_STREAM_ROWS][4]) {
    EACH (j, BLOCK_VECTORS) {
        const vf b = vf_mul(decode_along_k(dtype, block, j), vf_set(scale));
        const int64_t chain = j % CHAINS(a_rows);
        EACH (i, a_rows)
            sum[i][chain] = vf_fma(vf_load(a + i * a_pitch + j * VL), b, sum[i][chain]);
    }
}

SD_INLINE void stream_as(softdot_dtype dtype, int64_t a_rows, const sd_window *w, const float *a,
                         int64_t a_pitch, float *c, int64_t c_pitch) {
    static const uint8_t one = SD_SCALE_ONE;
    const sd_matrix m = *w->matrix;
    const int64_t block_bytes = BLOCK * sd_dtype_bits(dtype) / 8, whole = w->depth / BLOCK * BLOCK;
    const int64_t scale_stride = m.scales ? m.scale_stride : 0;
    for (int64_t r = 0; r < w->rows; r++) {
        const int64_t row = w->row + r;
        const char *block = block_at(dtype, &m, row, w->k);
        const uint8_t *scale =
            m.scales ? m.scales + row * m.scale_row_stride + w->k / BLOCK * scale_stride : &one;
        vf sum[SD_STREAM_ROWS][4];
        EACH (i, a_rows)
            sum[i][0] = sum[i][1] = sum[i][2] = sum[i][3] = vf_set(0);
        for (int64_t k = 0; k < whole; k += BLOCK, block += block_bytes, scale += scale_stride) {
            sd_prefetch(block + 2 * m.row_stride);
            multiply_block(dtype, a_rows, block, sd_scale_value(*scale), a + k, a_pitch, sum);
        }
        if (whole < w->depth) {
            float spare[BLOCK];
            block = whole_block(dtype, &m, row, w->k + whole, w->depth - whole, spare);
            multiply_block(dtype, a_rows, block, sd_scale_value(*scale), a + whole, a_pitch, sum);
        }
        EACH (i, a_rows)
            c[i * c_pitch + r] += vf_sum(vf_add4(sum[i]));
    }
}

SD_INLINE void stream_rows(softdot_dtype dtype, const sd_window *b, const float *a, int64_t a_rows,
                           int64_t a_pitch, float *c, int64_t c_pitch) {
    switch (a_rows) {
    case 1: stream_as(dtype, 1, b, a, a_pitch, c, c_pitch); break;
    case 2: stream_as(dtype, 2, b, a, a_pitch, c, c_pitch); break;
    case 3: stream_as(dtype, 3, b, a, a_pitch, c, c_pitch); break;
    default: stream_as(dtype, 4, b, a, a_pitch, c, c_pitch); break;
    }
}

static void stream_dot(const sd_window *b, const float *a, int64_t a_rows, int64_t a_pitch,
                       float *c, int64_t c_pitch) {
    SD_WITH_OPERAND_TYPE(b->matrix->type, stream_rows, b, a, a_rows, a_pitch, c, c_pitch);
}

void SD_AT_LEVEL(sd_install_multiply)(sd_cpu_kernels *kernels) {
    kernels->dot_rows = DOT_ROWS;
    kernels->dot_columns = 2 * VL;
    kernels->dot_tile = dot_tile;
    kernels->stream_dot = stream_dot;
}
