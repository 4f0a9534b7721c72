/* Runs one scaled dot on the target, and checks it against the bounds. */
#ifndef SOFTDOT_TESTS_MX_PRODUCT_H
#define SOFTDOT_TESTS_MX_PRODUCT_H

#include "tests/mx/operand.h"

typedef struct product {
    operand a, b;
    array c, cpu;
    int64_t m, n, k;
    bool random;        /* the normwise bound applies */
    bool fast;          /* only the normwise bound of that precision does */
    const char *kernel; /* set by check_product */
} product;

/* Takes over the operands. */
product make_product(operand a, operand b, softdot_dtype c_type, layout c_layout);
void free_product(product *p);
void check_product(product *p);

operand random_operand(softdot_dtype dtype, shape s, layout l);
operand random_stored(softdot_dtype dtype, shape s, layout l); /* as make_stored */
void check_random(operand a, operand b, softdot_dtype c_type, layout c_layout);
void check_dense(softdot_dtype a, softdot_dtype b, int64_t m, int64_t n, int64_t k);

#endif
