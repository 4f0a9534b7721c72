/* The end of every operation: pick the device, plan, and run. */
#ifndef SOFTDOT_API_DISPATCH_H
#define SOFTDOT_API_DISPATCH_H

#include "api/check.h"
#include "backends/problem.h"

typedef struct sd_call {
    const char *function;
    const softdot_context *ctx;
    const softdot_exec *exec;
    const sd_view *views; /* the outputs, then the inputs */
    int outputs, count;
} sd_call;

/* Checks what concerns the views together (overlap, location), then runs `problem`. If every
 * output is empty, the problem is not read and nothing runs. */
softdot_status sd_dispatch(const sd_call *call, const sd_problem *problem);

#endif
