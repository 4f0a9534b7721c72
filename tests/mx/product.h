/* Runs one scaled dot on the target, and checks it against the bounds. */
#ifndef SOFTDOT_TESTS_MX_PRODUCT_H
#define SOFTDOT_TESTS_MX_PRODUCT_H

#include "tests/mx/operand.h"

typedef struct product {
    operand a, b;
    array c, cpu;
    array bias; /* empty if there is none */
    int64_t m, n, k;
    bool random;        /* the normwise bound applies */
    bool fast;          /* only the normwise bound of that precision does */
    const char *kernel; /* set by check_product */
} product;

/* Takes over the operands. */
product make_product(operand a, operand b, softdot_dtype c_type, layout c_layout);
/* Gives it a random bias, whose extent is 1 on each axis of C that has a bit in `repeats`. */
void add_bias(product *p, softdot_dtype dtype, unsigned repeats, layout l);
/* The same in any form, and most often as one row of C's type. */
void add_any_bias(product *p);
void free_product(product *p);
void check_product(product *p);

operand plain_operand(softdot_dtype dtype, shape s, layout l); /* floats have no scales */
operand random_operand(softdot_dtype dtype, shape s, layout l);
operand random_stored(softdot_dtype dtype, shape s, layout l); /* as make_stored */
/* Dense MXFP4, NVFP4, MXFP8 or FP8, as most checkpoints are. */
#define CHECKPOINT_KINDS 4
operand checkpoint_weights(int kind, shape s);
operand any_operand(shape s, bool stored); /* of any type and layout */
void check_random(operand a, operand b, softdot_dtype c_type, layout c_layout);
void check_dense(softdot_dtype a, softdot_dtype b, int64_t m, int64_t n, int64_t k);

/* A sum of K + 1 and a bias of -K must give 1 in bf16, which two roundings would lose. */
void check_bias_rounds_once(int64_t m, int64_t n, int64_t k);

#endif
