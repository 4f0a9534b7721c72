/* Block-scaled operands for tests. */
#ifndef SOFTDOT_TESTS_MX_OPERAND_H
#define SOFTDOT_TESTS_MX_OPERAND_H

#include "tests/harness/array.h"

enum { MX_TYPES = 6, OPERAND_TYPES = 9 };
extern const softdot_dtype operand_types[OPERAND_TYPES]; /* the MX types, then the floats */

enum { STORAGE_TYPES = 5 };
extern const softdot_dtype storage_types[STORAGE_TYPES];

int code_count(softdot_dtype dtype); /* of an MX type */

typedef struct operand {
    array elements, scales;
    bool scaled; /* by the array `scales` */
    bool swizzled;
    array tensor_scale; /* zeroed if there is none */
    int64_t block_rows, block_columns;
} operand;

operand make_operand(softdot_dtype dtype, shape s, layout l, bool scaled, poison fill);
void free_operand(operand *o);

/* Each changes an operand that is not filled yet. The second takes a shape that broadcasts. */
void swizzle_scales(operand *o, layout l);
void add_tensor_scale(operand *o, shape s, layout l);

/* With whichever of those two its type and rank allow, each at random. GGUF rounds K up. */
operand make_stored(softdot_dtype dtype, shape s, layout l, poison fill);

/* With any blocks. A `scale_type` of 0 means any. */
operand make_fp8(shape s, layout l, softdot_dtype scale_type, poison fill);
int64_t fp8_scale_index(const operand *o, int64_t index);

/* Finite elements, and scales near 1. */
void fill_operand(operand *o);

/* Blocks are numbered in row-major order, wherever their scales lie. */
int64_t block_count(const operand *o);
int get_scale(const operand *o, int64_t block);
void set_scale(operand *o, int64_t block, int byte);

/* The element of `tensor_scale` that applies to element `index`, and its value or else 1. */
int64_t tensor_scale_index(const operand *o, int64_t index);
double tensor_scale_of(const operand *o, int64_t index);

softdot_operand host_operand(const operand *o);
softdot_operand upload_operand(operand *o);

/* Each element times its scales; the caller frees them. */
double *operand_values(const operand *o);

#endif
