/* One call of the library, as both the Python function and the XLA handler describe it. */
#ifndef SOFTDOT_PYTHON_REQUEST_H
#define SOFTDOT_PYTHON_REQUEST_H

#include "backends/dtypes.h"

#define REQUEST_OPTIONS 3
#define REQUEST_ARRAYS 7
#define ON_HOST (-1)

/* The numbers, and the order of the arrays, are those of softdot/_codes.py. */
typedef enum operation {
    SOFTMAX,
    BACKWARD,
    STATS,
    FINISH,
    BACKWARD_STATS,
    BACKWARD_FINISH,
    QUANTIZE,
    DEQUANTIZE,
    SCALED_DOT,
    OPERATIONS
} operation;

/* The bits of a softmax's last option. */
enum { CAUSAL = 1, ZERO_EMPTY = 2, REPRODUCIBLE = 4 };

/* The bits of the other operations' first option. */
enum { CHOICE = 0xFF, FIRST_SWIZZLED = 0x100, SECOND_SWIZZLED = 0x200 };

/* Outputs come last. */
extern const int arrays_of[OPERATIONS], outputs_of[OPERATIONS];

typedef struct request {
    operation op;
    int64_t options[REQUEST_OPTIONS];
    double scale;
    /* MX elements come as the bytes that hold them. An absent array is zeroed. */
    softdot_tensor arrays[REQUEST_ARRAYS];
    int device; /* a CUDA device, or ON_HOST */
    void *stream;
    softdot_plan *dry_run;
} request;

/* Needs no interpreter. On failure *error is this thread's sentence. */
softdot_status run_request(request *r, const char **error);

/* The context that serves a device, made on first use and kept. */
softdot_status context_for(int device, const softdot_context **ctx);

#endif
