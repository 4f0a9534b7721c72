/* The loss of one row in plain float64, with the bounds of docs/loss.md. */
#ifndef SOFTDOT_TESTS_LOSS_EXPECTED_H
#define SOFTDOT_TESTS_LOSS_EXPECTED_H

#include "tests/harness/calls.h"

enum { MOST_TARGETS = 5, IGNORED = -7 };

typedef struct estimate {
    double value, bound;
} estimate;

typedef struct loss_row {
    int64_t classes, targets;
    const double *x, *bias; /* a masked class has x = NaN and bias = -inf */
    int64_t target[MOST_TARGETS];
    double upstream[MOST_TARGETS], dentropy;
    double scale, cap, smoothing, z_loss;
    bool losses, rounds; /* the second, a logit to f32 after its bias */
    double unit;         /* the rounding error of one operation */
    double slack;        /* the error that x already has */

    estimate result[MOST_TARGETS], entropy, dscale;
    estimate *dx; /* the caller's room for each class */
} loss_row;

void expect_loss(loss_row *row);

#endif
