/* A scaled dot, once its arguments are checked. */
#ifndef SOFTDOT_BACKENDS_SCALED_DOT_PROBLEM_H
#define SOFTDOT_BACKENDS_SCALED_DOT_PROBLEM_H

#include "backends/loops.h"
#include "backends/matrix.h"
#include "backends/scaled_dot/output.h"

enum {
    SD_C,
    SD_C_BIAS,
    SD_A,
    SD_A_SCALES,
    SD_A_TENSOR_SCALE,
    SD_B,
    SD_B_SCALES,
    SD_B_TENSOR_SCALE,
    SD_DOT_VIEWS
};

static_assert(SD_DOT_VIEWS <= SD_MAX_VIEWS, "the batch loops must hold every view");

typedef struct sd_dot_problem {
    sd_matrix a, b;
    sd_output out;
    int64_t m, n, k; /* k may be 0, and the operands' pointers are then NULL */
    sd_loops batch;
    bool fast;
} sd_dot_problem;

#endif
