/* What the register tiles share. One has `rows` by `width` vectors of sums, both constants. */
#ifndef SOFTDOT_CPU_SCALED_DOT_REGISTER_TILE_SIMD_H
#define SOFTDOT_CPU_SCALED_DOT_REGISTER_TILE_SIMD_H

#include "cpu/simd/vector.h"

#define ROW_STEP ((DOT_ROWS + 2) / 3)

/* Each calls `function` with the smallest shape that covers the sd_register_tile `t`. */
#define WITH_WIDTH(rows, function, t)                                                              \
    ((t)->columns <= VL ? function(rows, 1, t) : function(rows, 2, t))
#define WITH_SHAPE(function, t)                                                                    \
    ((t)->rows <= ROW_STEP       ? WITH_WIDTH(ROW_STEP, function, t)                               \
     : (t)->rows <= 2 * ROW_STEP ? WITH_WIDTH(2 * ROW_STEP, function, t)                           \
                                 : WITH_WIDTH(DOT_ROWS, function, t))

SD_INLINE void start_sums(int64_t rows, int64_t width, const sd_register_tile *t, vf sum[][2]) {
    EACH (i, rows)
        EACH (j, width) {
            sd_prefetch(t->sums + i * t->pitch + j * VL);
            sum[i][j] = vf_set(0);
        }
}

SD_INLINE void store_sums(int64_t rows, int64_t width, const sd_register_tile *given, vf sum[][2]) {
    const sd_register_tile t = *given;
    EACH (i, rows)
        EACH (j, width) {
            float *to = t.sums + i * t.pitch + j * VL;
            vf_store(to, t.add ? vf_add(vf_load(to), sum[i][j]) : sum[i][j]);
        }
}

#endif
