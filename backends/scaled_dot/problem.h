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

#define SD_MOST_SLOTS (INT64_C(1) << 30) /* rows or groups, where there are groups */

/* The batch is then the groups, and group g has the rows of A and C from bounds[g] to
 * bounds[g + 1]. Along K it has those columns of A and B instead, which are plain floats. Only the
 * device may read the bounds, which never fall. */
typedef struct sd_groups {
    const int32_t *bounds; /* NULL if there are no groups */
    bool along_k;
    int first_row; /* of a piece, among the rows that the bounds count */
} sd_groups;

#define SD_GPT_OSS_LIMIT 7.0F
#define SD_GPT_OSS_GAIN 1.702F

/* With gating, columns 2j and 2j + 1 of the product are a gate and an up, and their activation is
 * column j of C. It comes only with groups of rows, and with a bias that is the same for all rows
 * of a group. */
typedef struct sd_gating {
    bool on;
    softdot_activation activation;
    int64_t half; /* 0, or the row of B at which the ups follow the gates */
} sd_gating;

/* The row of B, and the column of the bias, that belong to a column of the product. */
SD_INLINE int64_t sd_source_row(int64_t half, int64_t column) {
    return half ? (column >> 1) + (column & 1) * half : column;
}

/* A hint that may spare work: the rows of A are zeros from number `*from` on, where the first has
 * the number `first`. Along K, those columns of A and B are zeros instead. Only the device may read
 * `*from`. There are no groups then. */
typedef struct sd_zeros {
    const int32_t *from; /* NULL if nothing is known */
    int first;
    bool along_k;
} sd_zeros;

#define SD_PART_CLASSES 256

/* Of some logits x of a row: their maximum, and the sum of exp(scale * (x - max)). Going backward,
 * `weight` is what multiplies each such exp instead. */
typedef struct sd_part {
    float max, weight;
} sd_part;

/* The product is a block of a loss's logits, with no batch and no bias, and never reaches memory.
 * Going forward it leaves a part for each SD_PART_CLASSES of a row, and C is not written. Going
 * backward each row has one part, and C gets the weighted exps. */
typedef struct sd_fused_loss {
    bool backward;
    float gain2; /* scale * log2(e) */
    sd_grid targets;
    int64_t first_class;
    float *picks;   /* gets a row's logit at its target, if this block has that */
    sd_part *parts; /* [parts][M] */
} sd_fused_loss;

typedef struct sd_dot_problem {
    sd_matrix a, b;
    sd_output out;
    int64_t m, n, k; /* k may be 0, and the operands' pointers are then NULL */
    sd_loops batch;
    bool fast, reproducible;
    bool in_chain;             /* other steps need most of the workspace */
    bool blocks_along_n;       /* B is quantised, and its rows are those of K */
    const sd_fused_loss *loss; /* or NULL */
    sd_zeros zeros;
    sd_groups groups;
    sd_gating gating;
} sd_dot_problem;

/* A batch of one operand against a shared other one is one larger product, in which the shared one
 * is read once. `side` is SD_A or SD_B, whichever has the batch. */
void sd_fold_batch(sd_dot_problem *p, int side);

/* A backend declines such a problem by leaving its plan without a kernel. */
SD_INLINE bool sd_may_decline(const sd_dot_problem *p) {
    return p->blocks_along_n || p->loss;
}

/* Whether C is its own bias, as only a chain may ask. */
SD_INLINE bool sd_adds_to_c(const sd_dot_problem *p) {
    return p->out.bias.data && p->out.bias.data == p->out.c.data;
}

/* The groups that share the rows of A and C, or 0. */
SD_INLINE int sd_groups_of_rows(const sd_dot_problem *p) {
    return p->groups.bounds && !p->groups.along_k ? (int)p->batch.count : 0;
}

#endif
