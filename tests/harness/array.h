/* Tensors for tests: poisoned, fenced by guard bytes, and mirrored on the target. */
#ifndef SOFTDOT_TESTS_HARNESS_ARRAY_H
#define SOFTDOT_TESTS_HARNESS_ARRAY_H

#include "tests/harness/test.h"

typedef struct shape {
    int rank;
    int64_t extent[SOFTDOT_MAX_RANK];
} shape;

#define SHAPE(...) ((shape){COUNT(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

typedef enum layout {
    DENSE,
    SHIFTED,    /* dense, one element into its buffer */
    SHIFTED_2,  /* two elements in */
    PADDED,     /* gaps between rows, which stay aligned */
    TRANSPOSED, /* the last two axes are swapped in memory */
    SCATTERED,  /* gaps on every axis, so that none collapse */
    REVERSED,   /* negative strides */
    LAYOUTS,
    REPEATED = LAYOUTS /* zero strides; for inputs only */
} layout;

/* What fills an array outside its view, and inside until it is written. */
typedef enum poison {
    INPUT = 0xFF, /* NaN in every type, so a stray read spoils the result */
    OUTPUT = 0x7B /* a huge number, so a missed store never passes for NaN */
} poison;

typedef struct array {
    softdot_tensor view; /* of the host's copy */
    int64_t count;
    unsigned char *storage, *mirror;
    size_t bytes;
    size_t begin, end; /* the part of the storage that the mirror has */
    void *pages;       /* if set, they hold the mirror */
    poison fill;
    bool dense;
} array;

array make_array(softdot_dtype dtype, shape s, layout l, poison fill);
void free_array(array *a);
shape shape_of(const array *a);

/* While this is set, a view on a CPU target starts or ends at a page that may not be touched. */
extern bool protect_pages;

/* Copies the array to the target, and gives its view there. */
softdot_tensor upload(array *a);
/* Copies it back, and checks that every byte outside the view is still poison. */
void download(array *a);
/* Checks that the target's copy is as it was uploaded. */
void check_unchanged(const array *a);

/* Elements are numbered in row-major order. A code is an element's bits. */
uint64_t get_code(const array *a, int64_t index);
void set_code(array *a, int64_t index, uint64_t code);
double get_value(const array *a, int64_t index);
void set_value(array *a, int64_t index, double value);
unsigned char *gguf_scale(const array *a, int64_t block);

const char *dtype_name(softdot_dtype dtype);
const char *shape_text(shape s); /* valid until the next call */

/* An exec that makes a call a dry run. */
softdot_exec dry_run(softdot_plan *plan);

#endif
