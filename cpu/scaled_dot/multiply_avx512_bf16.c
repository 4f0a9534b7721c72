/* The register tile for AVX512-BF16: that of the floats, with a pair in each lane. */
#include "cpu/scaled_dot/bf16.h"
#include "cpu/scaled_dot/register_tile_simd.h"

SD_INLINE void tile_of(int64_t rows, int64_t width, const sd_register_tile *t) {
    const bf16_pair *strip = t->strip, *panel = t->panel;
    vf sum[DOT_ROWS][2];
    start_sums(rows, width, t, sum);
#pragma GCC unroll 2
    for (int64_t pair = 0, pairs = sd_ceil_div(t->depth, 2); pair < pairs; pair++) {
        __m512bh columns[2];
        EACH (j, width)
            columns[j] = (__m512bh)_mm512_load_si512(panel + pair * BF16_COLUMNS + j * VL);
        EACH (i, rows) {
            const __m512bh value = (__m512bh)vi_set(strip[i * BF16_PITCH + pair]);
            EACH (j, width)
                sum[i][j] = _mm512_dpbf16_ps(sum[i][j], value, columns[j]);
        }
    }
    store_sums(rows, width, t, sum);
}

static void multiply(const sd_register_tile *t) {
    WITH_SHAPE(tile_of, t);
}

void sd_install_avx512_bf16(sd_cpu_kernels *kernels) {
    kernels->bf16 = sd_bf16_packing();
    kernels->bf16.fewest_rows = 9;
    kernels->bf16.rows = DOT_ROWS;
    kernels->bf16.row_step = ROW_STEP;
    kernels->bf16.multiply = multiply;
}
