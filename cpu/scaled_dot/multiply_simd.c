/* The register tile that multiplies packed operands. */
#include "cpu/simd/vector.h"

SD_INLINE void outer_product(int width, const float *a, const float *b, vf sum[DOT_ROWS][2]) {
    vf columns[2];
    EACH (j, width)
        columns[j] = vf_load(b + j * VL);
    EACH (i, DOT_ROWS) {
        const vf value = vf_set(a[i * SD_DOT_PITCH]);
        EACH (j, width)
            sum[i][j] = vf_fma(value, columns[j], sum[i][j]);
    }
}

/* `width` counts vectors. */
SD_INLINE void tile_of(int width, const float *a, const float *panel, int64_t depth, float *c,
                       int64_t c_pitch, bool add) {
    vf sum[DOT_ROWS][2];
    EACH (i, DOT_ROWS)
        EACH (j, width) {
            sd_prefetch(c + i * c_pitch + j * VL);
            sum[i][j] = vf_set(0);
        }
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; k++)
        outer_product(width, a + k, panel + k * 2 * VL, sum);
    EACH (i, DOT_ROWS)
        EACH (j, width) {
            float *to = c + i * c_pitch + j * VL;
            vf_store(to, add ? vf_add(vf_load(to), sum[i][j]) : sum[i][j]);
        }
}

static void multiply(const void *a, const void *panel, int64_t depth, float *c, int64_t c_pitch,
                     bool add, bool half) {
    if (half)
        tile_of(1, a, panel, depth, c, c_pitch, add);
    else
        tile_of(2, a, panel, depth, c, c_pitch, add);
}

void SD_AT_LEVEL(sd_install_multiply)(sd_cpu_kernels *kernels) {
    kernels->floats.rows = DOT_ROWS;
    kernels->floats.columns = 2 * VL;
    kernels->floats.multiply = multiply;
}
