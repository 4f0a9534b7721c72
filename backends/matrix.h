/* A block-scaled operand, once it is checked. */
#ifndef SOFTDOT_BACKENDS_MATRIX_H
#define SOFTDOT_BACKENDS_MATRIX_H

#include "backends/storage.h"

#define SD_WHOLE_AXIS 48 /* as a shift: no extent is larger */

/* FP8's blocks are 2^row_shift rows by 32 * 2^column_shift columns. Other types have zeros here. */
typedef struct sd_blocks {
    uint8_t row_shift, column_shift;
    uint8_t scale_type; /* a softdot_dtype */
} sd_blocks;

/* Rows of k elements, with a scale for each block. */
typedef struct sd_matrix {
    char *data;
    uint8_t *scales; /* NULL if there are none */
    softdot_dtype type;
    int64_t row_stride, unit_stride; /* a unit is an element, or a byte of a packed type */
    int64_t scale_row_stride, scale_stride;
    bool swizzled; /* scale_row_stride then leads to the next band */
    sd_blocks blocks;
    float *tensor_scale;         /* NULL for 1 */
    int64_t tensor_scale_stride; /* between rows */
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

/* Whether a value is more than bf16 holds, beyond one factor for the whole matrix. */
SD_INLINE bool sd_has_float_scales(const sd_matrix *m) {
    return m->type == SOFTDOT_FP8 || m->tensor_scale_stride != 0;
}

/* Whether a row's scales depend on its place in the matrix, and not only on a stride. */
SD_INLINE bool sd_rows_share_scales(const sd_matrix *m) {
    return m->swizzled || m->blocks.row_shift > 0;
}

SD_INLINE int64_t sd_block_rows(const sd_matrix *m) {
    return INT64_C(1) << m->blocks.row_shift;
}

SD_INLINE int64_t sd_block_columns(const sd_matrix *m) {
    return (int64_t)SOFTDOT_MX_BLOCK << m->blocks.column_shift;
}

SD_INLINE float sd_fp8_scale_at(const sd_matrix *m, const uint8_t *scale) {
    const softdot_dtype type = (softdot_dtype)m->blocks.scale_type;
    return type == SOFTDOT_E8M0 ? sd_scale_value(*scale) : sd_load(type, scale, 0);
}

SD_INLINE float sd_tensor_scale_of(const sd_matrix *m, int64_t row) {
    return m->tensor_scale
               ? *(const float *)((const char *)m->tensor_scale + row * m->tensor_scale_stride)
               : 1;
}

/* From `scales` to the first of a row's, and from there to one of its others. */
SD_INLINE int64_t sd_scale_row_offset(const sd_matrix *m, int64_t row) {
    return m->swizzled ? row / SD_BAND_ROWS * m->scale_row_stride +
                             sd_swizzle((uint64_t)row, 0) * m->scale_stride
                       : (row >> m->blocks.row_shift) * m->scale_row_stride;
}

SD_INLINE int64_t sd_scale_column_offset(const sd_matrix *m, int64_t column) {
    return (m->swizzled ? sd_swizzle(0, (uint64_t)column) : column >> m->blocks.column_shift) *
           m->scale_stride;
}

#endif
