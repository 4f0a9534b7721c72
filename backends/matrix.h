/* A block-scaled operand, once it is checked. */
#ifndef SOFTDOT_BACKENDS_MATRIX_H
#define SOFTDOT_BACKENDS_MATRIX_H

#include "backends/storage.h"

/* Rows of k elements, with a scale for each block. */
typedef struct sd_matrix {
    char *data;
    uint8_t *scales; /* NULL if there are none */
    softdot_dtype type;
    int64_t row_stride, unit_stride; /* a unit is an element, or a byte of a packed type */
    int64_t scale_row_stride, scale_stride;
    bool swizzled;       /* scale_row_stride then leads to the next band */
    float *tensor_scale; /* NULL for 1 */
} sd_matrix;

/* An operand's views are neighbours, in this order: elements, scales, tensor scale. */
#define SD_OPERAND_VIEWS 3

SD_INLINE sd_matrix sd_matrix_at(const sd_matrix *m, const int64_t *offset) {
    sd_matrix moved = *m;
    moved.data += offset[0];
    if (moved.scales)
        moved.scales += offset[1];
    if (moved.tensor_scale)
        moved.tensor_scale = (float *)((char *)moved.tensor_scale + offset[2]);
    return moved;
}

/* Whether it is anything but plain MX or floats. */
SD_INLINE bool sd_is_stored(const sd_matrix *m) {
    return m->swizzled || sd_is_other_storage(m->type);
}

/* From `scales` to the first of a row's, and from there to one of its others. */
SD_INLINE int64_t sd_scale_row_offset(const sd_matrix *m, int64_t row) {
    return m->swizzled ? row / SD_BAND_ROWS * m->scale_row_stride +
                             sd_swizzle((uint64_t)row, 0) * m->scale_stride
                       : row * m->scale_row_stride;
}

SD_INLINE int64_t sd_scale_column_offset(const sd_matrix *m, int64_t column) {
    return (m->swizzled ? sd_swizzle(0, (uint64_t)column) : column) * m->scale_stride;
}

#endif
