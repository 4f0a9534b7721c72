/* Block-scaled operands for tests. */
#ifndef SOFTDOT_TESTS_MX_OPERAND_H
#define SOFTDOT_TESTS_MX_OPERAND_H

#include "tests/harness/array.h"

enum { MX_TYPES = 6, OPERAND_TYPES = 9 };
extern const softdot_dtype operand_types[OPERAND_TYPES]; /* the MX types, then the floats */

int code_count(softdot_dtype dtype); /* of an MX type */

typedef struct operand {
    array elements, scales;
    bool scaled;
} operand;

operand make_operand(softdot_dtype dtype, shape s, layout l, bool scaled, poison fill);
void free_operand(operand *o);

/* Finite elements, and scale bytes from 120 to 129. */
void fill_operand(operand *o);

softdot_operand host_operand(const operand *o);
softdot_operand upload_operand(operand *o);

/* Element `index` times its scale. */
double operand_value(const operand *o, int64_t index);

#endif
