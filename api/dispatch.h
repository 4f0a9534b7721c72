/* The end of every operation: pick the device, plan, and run. */
#ifndef SOFTDOT_API_DISPATCH_H
#define SOFTDOT_API_DISPATCH_H

#include "api/check.h"
#include "backends/backend.h"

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

/* ---- The two halves of sd_dispatch, between which the call is planned ---- */

typedef struct sd_execution {
    softdot_exec exec;
    sd_device *device;
    bool empty; /* every output is, so there is nothing to plan */
    sd_plan plan;
} sd_execution;

typedef softdot_status sd_work(sd_execution *e, const void *argument, char *workspace);

softdot_status sd_begin_call(const sd_call *call, sd_execution *e);

/* Reports the plan of a dry run, or does `work` with the plan's workspace. */
softdot_status sd_finish_call(const sd_call *call, sd_execution *e, sd_work *work,
                              const void *argument);

#endif
