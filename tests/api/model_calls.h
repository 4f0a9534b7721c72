/* A valid call of each step of a model, on arguments that a test makes, and may spoil. */
#ifndef SOFTDOT_TESTS_API_MODEL_CALLS_H
#define SOFTDOT_TESTS_API_MODEL_CALLS_H

#include <stdbool.h>

#include "softdot.h"

#define MODEL_CALLS 17

typedef struct model_maker {
    int64_t rows, classes, width, k;
    /* `name` is what an error calls the argument. `shape` has SOFTDOT_MAX_RANK extents. */
    const softdot_tensor *(*view)(const char *name, bool is_output, softdot_dtype dtype, int rank,
                                  const int64_t *shape);
    const softdot_operand *(*operand)(const char *name, int rank, const int64_t *shape);
} model_maker;

static inline bool has_products(int which) {
    return (which >= 5 && which < 10) || which >= 13;
}

softdot_status model_call(const softdot_context *ctx, int which, const model_maker *m,
                          const softdot_exec *exec);

#endif
