/* Describes operands to Hopper's copy engine. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_MAPS_H
#define SOFTDOT_CUDA_SCALED_DOT_MAPS_H

#include "cuda/scaled_dot/args.h"

/* Runs of bytes, in one matrix or in a batch of them. */
typedef struct sd_byte_lines {
    const void *data;
    int64_t bytes, count, stride, batch_stride;
    int64_t half; /* as in sd_gating */
} sd_byte_lines;

/* An operand's rows, or its columns if it is stored [K, rows]. */
sd_byte_lines sd_lines_of(const sd_dot_problem *p, int view);
sd_byte_lines sd_panel_lines(const sd_dot_problem *p, const sd_token_panel *panel);

/* A box's coordinates are its byte, its line, 0 and its matrix. Lines that have halves arrive from
 * both in turn; the coordinates are then the byte, 0, the line of each half, and the matrix. */
bool sd_map_lines(void *map, sd_byte_lines l, int64_t matrices, int box_bytes, int box_lines);

#endif
