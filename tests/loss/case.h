/* A random loss with all its options, whether its logits are given or come from a product. */
#ifndef SOFTDOT_TESTS_LOSS_CASE_H
#define SOFTDOT_TESTS_LOSS_CASE_H

#include "tests/loss/expected.h"

enum { TARGETS, UPSTREAM, DENTROPY, BIAS, MASK, SCALES, RESULTS, ENTROPY, DSCALE, LOSS_ARRAYS };

typedef struct loss_case {
    shape rows, logits;
    int64_t row_count, classes, targets;
    bool losses, f64;
    softdot_loss_options options; /* with the arrays uploaded */
    array array[LOSS_ARRAYS];     /* one that is absent is zeroed */
    const softdot_tensor *view[LOSS_ARRAYS];
} loss_case;

/* `ignored` is the share of such rows. */
loss_case make_loss_case(int64_t rows, int64_t classes, softdot_dtype logits, double ignored);
/* One whose only options are a scale, a reduction, a z-loss and several targets. */
loss_case make_plain_loss_case(int64_t rows, int64_t classes, softdot_dtype logits, double ignored);

bool is_ignored(const loss_case *c, int64_t row);

/* Checks the results and dscale against these logits, each row of which is within `slack`. Returns
 * the logits' gradient, which the caller frees. */
estimate *check_loss_case(loss_case *c, const double *x, const double *slack);

#endif
