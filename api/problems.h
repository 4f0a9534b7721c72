/* From checked views to problems, for the calls that chain them. */
#ifndef SOFTDOT_API_PROBLEMS_H
#define SOFTDOT_API_PROBLEMS_H

#include "api/operand.h"

#define SD_OPERAND_TYPES (SD_QUANTIZED_TYPES | SD_FLOAT_TYPES)

/* Leaves the defaults if `given` is NULL. */
softdot_status sd_read_dot_options(const softdot_scaled_dot_options *given,
                                   softdot_scaled_dot_options *o);

typedef struct sd_dot_mode {
    bool fast, reproducible;
    sd_groups groups;
    sd_gating gating;
    sd_zeros zeros;
    const sd_fused_loss *loss;
} sd_dot_mode;

static inline sd_dot_mode sd_mode_of(const softdot_scaled_dot_options *o) {
    return (sd_dot_mode){o->precision == SOFTDOT_PRECISION_FAST,
                         .reproducible = o->reproducible != 0};
}

/* Whether c has the shape of a times the transpose of b. */
softdot_status sd_check_dot_shapes(const sd_view *a, const sd_view *b, const sd_view *c);

/* `views` are those of SD_DOT_VIEWS, and the operands point into them. */
void sd_make_dot(const sd_view *views, const sd_checked_operand *a, const sd_checked_operand *b,
                 sd_dot_mode mode, sd_problem *problem);

void sd_make_dequantize(const sd_checked_operand *q, const sd_view *x, sd_problem *problem);

#endif
