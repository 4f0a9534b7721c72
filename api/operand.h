/* Checks an operand, and turns it into the matrix that backends see. */
#ifndef SOFTDOT_API_OPERAND_H
#define SOFTDOT_API_OPERAND_H

#include "api/check.h"
#include "backends/problem.h"

typedef struct sd_operand_names {
    const char *operand, *elements, *scales, *tensor_scale;
} sd_operand_names;
#define SD_OPERAND_NAMES(name)                                                                     \
    ((sd_operand_names){name, name ".elements", name ".scales", name ".tensor_scale"})

/* The views lie in the caller's list. All have the elements' rank, and one that is absent is empty
 * and has no data. */
typedef struct sd_checked_operand {
    sd_view *elements, *scales, *tensor_scale;
    bool swizzled;
    sd_blocks blocks;
} sd_checked_operand;

softdot_status sd_check_operand(const softdot_operand *operand, sd_operand_names names,
                                unsigned types, sd_checked_operand *checked);

/* The last two axes. A row of one unit counts as contiguous. */
sd_matrix sd_matrix_of(const sd_checked_operand *operand);

#endif
