/* A softmax case's arrays, and what the definitions in docs/numerics.md make of them. */
#ifndef SOFTDOT_TESTS_SOFTMAX_EXPECTED_H
#define SOFTDOT_TESTS_SOFTMAX_EXPECTED_H

#include "tests/softmax/check.h"

typedef struct lines {
    int64_t count, length, inner;
} lines;

static inline int64_t line_start(lines l, int64_t line) {
    return line / l.inner * l.length * l.inner + line % l.inner;
}

/* Going backward X is y, and FORWARD_X is options.x. One that the case lacks is empty. */
enum { X, DY, BIAS, MASK, FORWARD_X, LINE_SCALE, SINK, UPSTREAM, GIVEN_LOGSUMEXP, INPUTS };

/* The outputs with a value for each line. */
enum { LOGSUMEXP, DSINK, DSCALE, LINE_OUTPUTS };

typedef struct bounded {
    double exact, bound;
} bounded;

typedef struct expected {
    bounded *element; /* line after line */
    bounded (*line)[LINE_OUTPUTS];
} expected;

expected expectations(const softmax_case *c, lines l, const array *in);

#endif
