/* From an operand to the patches that kernels take. A patch whose scales are swizzled, or strided
 * while its elements are read along K, gets a plain copy of them. That of FP8 has a float for
 * each 32 elements. */
#ifndef SOFTDOT_CPU_OPERAND_H
#define SOFTDOT_CPU_OPERAND_H

#include "cpu/kernels.h"

/* The most scales of a patch, with each row padded to SD_TILE_COLUMNS. */
#define SD_PATCH_SCALES 12288

/* Where a patch's copy of its scales lives. */
typedef struct sd_patch_copy {
    sd_matrix matrix;
    union {
        uint8_t scales[SD_PATCH_SCALES];
        float factors[SD_PATCH_SCALES / 2];
    };
} sd_patch_copy;

/* A patch on the operand as it lies. */
static inline sd_patch sd_patch_of(const sd_matrix *m, int64_t row, int64_t rows, int64_t k,
                                   int64_t depth) {
    return (sd_patch){m, row, rows, k, depth, m->tensor_scale ? *m->tensor_scale : 1};
}

/* Moves a patch to `staging`, whose scales are then unset. */
void sd_stage_output(sd_patch *w, sd_patch_copy *staging);

/* The same, with the scales copied. */
void sd_stage_input(sd_patch *w, sd_patch_copy *staging);

/* Fills `w` in place. Copying a returned patch loads across the stores of its fields, and such a
 * load waits until every earlier streaming store has left for memory. */
static inline void sd_open_patch(sd_patch *w, const sd_matrix *m, int64_t row, int64_t rows,
                                 int64_t k, int64_t depth, sd_patch_copy *staging) {
    *w = sd_patch_of(m, row, rows, k, depth);
    if (m->swizzled || m->type == SOFTDOT_FP8 ||
        (m->scales && m->scale_stride != 1 && !sd_rows_are_adjacent(m)))
        sd_stage_input(w, staging);
}

/* Swizzles the staged scales of a patch of one row into it, and zeroes the padding after them and,
 * if the row is its matrix's last, below. It starts on a tile, and only a row's end is inside one.
 */
void sd_write_swizzled(const sd_patch *w, bool last_row, sd_patch_copy *staging);

#endif
