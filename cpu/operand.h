/* From an operand to the windows that kernels take. A window whose scales are swizzled, or strided
 * while its elements are read along K, gets a plain copy of them. */
#ifndef SOFTDOT_CPU_OPERAND_H
#define SOFTDOT_CPU_OPERAND_H

#include "cpu/kernels.h"

/* The most scales of a window, with each row padded to SD_TILE_COLUMNS. */
#define SD_WINDOW_SCALES 12288

/* Where a window's copy of its scales lives. */
typedef struct sd_staging {
    sd_matrix matrix;
    uint8_t scales[SD_WINDOW_SCALES];
} sd_staging;

/* A window on the operand as it lies. */
static inline sd_window sd_window_of(const sd_matrix *m, int64_t row, int64_t rows, int64_t k,
                                     int64_t depth) {
    return (sd_window){m, row, rows, k, depth, m->tensor_scale ? *m->tensor_scale : 1};
}

/* Moves a window to `staging`, whose scales are then unset. */
void sd_stage_output(sd_window *w, sd_staging *staging);

/* The same, with the scales copied. */
void sd_stage_input(sd_window *w, sd_staging *staging);

/* Fills `w` in place. Copying a returned window loads across the stores of its fields, and such a
 * load waits until every earlier streaming store has left for memory. */
static inline void sd_open_window(sd_window *w, const sd_matrix *m, int64_t row, int64_t rows,
                                  int64_t k, int64_t depth, sd_staging *staging) {
    *w = sd_window_of(m, row, rows, k, depth);
    if (m->swizzled || (m->scales && m->scale_stride != 1 && !sd_rows_are_adjacent(m)))
        sd_stage_input(w, staging);
}

/* Swizzles the staged scales of a window of one row into it, and zeroes the padding after them and,
 * if the row is its matrix's last, below. It starts on a tile, and only a row's end is inside one.
 */
void sd_write_swizzled(const sd_window *w, bool last_row, sd_staging *staging);

#endif
