/* Runs one softmax call on the target, and checks each element against its bound. */
#ifndef SOFTDOT_TESTS_SOFTMAX_CHECK_H
#define SOFTDOT_TESTS_SOFTMAX_CHECK_H

#include "tests/harness/array.h"

/* Element i of a line of `length`. */
typedef double value_source(int64_t line, int64_t i, int64_t length);

typedef enum in_place { APART, OVER_FIRST, OVER_SECOND } in_place;

/* A bias or a mask; or a sink or scales, whose extent on the axis is always 1. */
typedef struct overlay {
    bool present;
    unsigned repeats; /* bit d gives axis d an extent of 1 */
    int missing;      /* leading axes that it lacks */
    layout layout;
    softdot_dtype dtype;  /* unless it is a mask; 0 means x's */
    value_source *values; /* for an overlay that is not broadcast */
} overlay;

/* Zeroed fields mean dense f32, forward, scale 1, random values. */
typedef struct softmax_case {
    shape shape;
    int axis;
    softdot_dtype in, out;
    layout x_layout, dy_layout, out_layout;
    in_place in_place;
    int slices; /* if set, lines are cut into so many at random, and meet by their statistics */
    double scale;
    value_source *x, *dy;   /* going backward, x is y */
    value_source *expected; /* if set, the output is this, rounded to its type */
    overlay bias, mask;
    double cap;
    int64_t window;
    overlay sink, line_scale;
    bool backward, log, causal, zero_empty, reproducible;
    bool logsumexp;      /* the call is that, or going backward its gradient */
    bool line_outputs;   /* a softmax also gives its logsumexp, and a gradient that of any sink */
    bool dscale;         /* a gradient also gives that of the scale */
    uint64_t *checksums; /* if set, receives one for the output bits of each line */
} softmax_case;

void check_softmax(softmax_case c);

/* Runs a case with slices on the views {x, dy, output}. */
void run_in_slices(const softmax_case *c, const softdot_tensor *views,
                   const softdot_softmax_options *options);

/* With about so many elements. */
shape random_shape(double elements);
softmax_case random_softmax(double elements);
/* Any options, slices or logsumexp, and sometimes F64. */
void add_random_options(softmax_case *c);

/* The kernel that the case would use if its views were dense. */
const char *softmax_kernel(softmax_case c);

/* Calls `check`, which must run the case, with a small one for each kernel not reached so far. */
void for_each_new_kernel(void (*check)(softmax_case));

/* Every pair of input and output types that is computed in f32, and then F64. */
enum { F32_TYPE_PAIRS = 5, TYPE_PAIRS = 6 };
void set_type_pair(softmax_case *c, int pair);

/* Softmax, log-softmax, and the backward of each. */
enum { MODES = 4 };
void set_mode(softmax_case *c, int mode);

double zeros(int64_t line, int64_t i, int64_t length);
double uniform(int64_t line, int64_t i, int64_t length); /* 1 / length */

#endif
