/* Problems: what a call has become once its arguments are checked. A problem has some output that
 * is not empty, its strides are in bytes, and no offset within it overflows. */
#ifndef SOFTDOT_BACKENDS_PROBLEM_H
#define SOFTDOT_BACKENDS_PROBLEM_H

#include "backends/glue/problem.h"
#include "backends/loss/problem.h"
#include "backends/scaled_dot/problem.h"
#include "backends/select/problem.h"

/* SD_ROW has no memory. If rows share their scales, its offset is the row's index in its matrix,
 * and that of SD_SCALES leads to the start of that matrix. */
enum { SD_PLAIN, SD_ELEMENTS, SD_SCALES, SD_TENSOR_SCALE, SD_ROW, SD_CONVERT_VIEWS };

static_assert(SD_CONVERT_VIEWS <= SD_MAX_VIEWS, "the loops must hold every view");

/* Quantise or dequantise. Rows are the steps of `rows`, so the row strides are unused. But when
 * quantising to FP8, a step is the first row of a block, and SD_SCALES leads to that row's scales.
 */
typedef struct sd_convert_problem {
    char *plain;
    softdot_dtype plain_type;
    int64_t plain_stride, plain_row_stride;
    sd_matrix q;
    int64_t k;
    sd_loops rows;
    softdot_rounding rounding;
    int64_t matrix_rows;
    const sd_loops *measured; /* over the tensor scales that quantising writes, or NULL */
} sd_convert_problem;

SD_INLINE int64_t sd_fp8_blocks(const sd_convert_problem *p) {
    return p->rows.count * sd_ceil_div(p->k, sd_block_columns(&p->q));
}

typedef enum sd_operation {
    SD_SOFTMAX,
    SD_LOSS_ROWS,
    SD_SAMPLE,
    SD_TOP_K,
    SD_QUANTIZE,
    SD_DEQUANTIZE,
    SD_SCALED_DOT,
    SD_GLUE
} sd_operation;

typedef struct sd_problem {
    sd_operation operation;
    union {
        sd_softmax_problem softmax;
        sd_convert_problem convert;
        sd_dot_problem dot;
        sd_glue_problem glue;
    };
    const sd_softmax_options *options; /* NULL for a plain softmax */
    /* The operations on rows of logits have one of these beside `softmax` and `options`. */
    const sd_loss *loss;
    const sd_select *select;
} sd_problem;

/* Whether it is one of a chain's small steps between its kernels. */
static inline bool sd_is_glue(const sd_problem *problem) {
    return problem->operation == SD_LOSS_ROWS || problem->operation == SD_GLUE;
}

static inline const sd_softmax_options *sd_options_of(const sd_problem *problem) {
    static const sd_softmax_options none = {0,
                                            0,
                                            0,
                                            0,
                                            SD_WHOLE_LINES,
                                            false,
                                            false,
                                            false,
                                            false,
                                            0,
                                            {0},
                                            {{NULL, SOFTDOT_NONE, 0, {0}}}};
    return problem->options ? problem->options : &none;
}

#endif
