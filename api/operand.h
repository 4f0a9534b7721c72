/* A checked operand as the matrix that backends see. */
#ifndef SOFTDOT_API_OPERAND_H
#define SOFTDOT_API_OPERAND_H

#include "api/check.h"
#include "backends/problem.h"

/* The last two axes of an operand. A row of one unit counts as contiguous. */
static inline sd_matrix sd_matrix_of(const sd_view *elements, const sd_view *scales) {
    const int last = elements->rank - 1;
    const bool single = sd_view_units(elements, last) <= 1;
    return (sd_matrix){
        .data = elements->data,
        .scales = (uint8_t *)scales->data,
        .type = elements->dtype,
        .row_stride = last > 0 ? elements->stride[last - 1] : 0,
        .unit_stride = single ? sd_unit_bytes(elements->dtype) : elements->stride[last],
        .scale_row_stride = last > 0 ? scales->stride[last - 1] : 0,
        .scale_stride = scales->shape[last] == 1 ? 1 : scales->stride[last],
    };
}

#endif
