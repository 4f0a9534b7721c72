/* The register tile that multiplies packed operands. */
#include "cpu/simd/vector.h"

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

void SD_AT_LEVEL(sd_install_multiply)(sd_cpu_kernels *kernels) {
    kernels->dot_rows = DOT_ROWS;
    kernels->dot_columns = 2 * VL;
    kernels->dot_tile = dot_tile;
}
