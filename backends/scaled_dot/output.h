/* The output of a scaled dot, as every epilogue sees it. An element is its sum plus its bias, in
 * f32, rounded once. */
#ifndef SOFTDOT_BACKENDS_SCALED_DOT_OUTPUT_H
#define SOFTDOT_BACKENDS_SCALED_DOT_OUTPUT_H

#include "backends/dtypes.h"

/* M by N floats. */
typedef struct sd_grid {
    char *data;
    softdot_dtype type;
    int64_t row_stride, column_stride;
} sd_grid;

typedef struct sd_output {
    sd_grid c, bias; /* bias.data is NULL if there is none */
} sd_output;

/* An output's views are neighbours, in this order: C, the bias. */
#define SD_OUTPUT_VIEWS 2

/* The output from this row and column on, in the matrices at `offset`. */
SD_INLINE sd_output sd_output_at(const sd_output *out, const int64_t *offset, int64_t row,
                                 int64_t column) {
    sd_output moved = *out;
    moved.c.data += offset[0] + row * out->c.row_stride + column * out->c.column_stride;
    if (out->bias.data)
        moved.bias.data +=
            offset[1] + row * out->bias.row_stride + column * out->bias.column_stride;
    return moved;
}

SD_INLINE sd_output sd_output_transposed(const sd_output *out) {
    const sd_output turned = {
        {out->c.data, out->c.type, out->c.column_stride, out->c.row_stride},
        {out->bias.data, out->bias.type, out->bias.column_stride, out->bias.row_stride}};
    return turned;
}

#endif
