/* The register tile that multiplies packed floats. */
#include "cpu/scaled_dot/register_tile_simd.h"

SD_INLINE void tile_of(int64_t rows, int64_t width, const sd_register_tile *t) {
    const float *strip = t->strip, *panel = t->panel;
    vf sum[DOT_ROWS][2];
    start_sums(rows, width, t, sum);
#pragma GCC unroll 4
    for (int64_t k = 0, depth = t->depth; k < depth; k++) {
        vf columns[2];
        EACH (j, width)
            columns[j] = vf_load(panel + (2 * k + j) * VL);
        EACH (i, rows) {
            const vf value = vf_set(strip[i * SD_DOT_PITCH + k]);
            EACH (j, width)
                sum[i][j] = vf_fma(value, columns[j], sum[i][j]);
        }
    }
    store_sums(rows, width, t, sum);
}

static void multiply(const sd_register_tile *t) {
    WITH_SHAPE(tile_of, t);
}

void SD_AT_LEVEL(sd_install_multiply)(sd_cpu_kernels *kernels) {
    kernels->floats.name = "dot_packed";
    kernels->floats.swapped_name = "dot_packed_swapped";
    kernels->floats.rows = DOT_ROWS;
    kernels->floats.row_step = ROW_STEP;
    kernels->floats.columns = 2 * VL;
    kernels->floats.multiply = multiply;
}
