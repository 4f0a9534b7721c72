/* The two readers of pack_simd.c, which take any format and layout. */
#ifndef SOFTDOT_CPU_SCALED_DOT_PACK_SIMD_H
#define SOFTDOT_CPU_SCALED_DOT_PACK_SIMD_H

#include "cpu/simd/vector.h"

#define read_rows SD_AT_LEVEL(sd_read_rows)
#define read_across_rows SD_AT_LEVEL(sd_read_across_rows)

/* One or two rows are gathered faster alone. */
static inline bool reads_across(const sd_patch *w) {
    return sd_rows_are_adjacent(w->matrix) && w->rows > 2;
}

/* To out[row * pitch + k], up to the end of the last block. */
void read_rows(const sd_patch *w, float *out, int64_t pitch);

/* The block at `k` of VL adjacent rows from `r` on, to out[k * pitch + row], in fours along K. */
void read_across_rows(const sd_patch *w, int64_t r, int64_t k, float *out, int64_t pitch);

#endif
