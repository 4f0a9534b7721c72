#include "api/chain.h"

/* The workspace holds the buffers, and after them what the running step needs for itself. */
struct sd_chain {
    sd_chain_steps *steps;
    const void *argument;
    sd_execution *execution;
    bool planning;
    bool named; /* the call's plan has some step's kernel */
    char *workspace;
    int64_t taken;                    /* by the buffers now */
    int64_t buffer_bytes, step_bytes; /* the most of each that planning saw */
};

const sd_device *sd_chain_device(const sd_chain *chain) {
    return chain->execution->device;
}

char *sd_chain_buffer(sd_chain *chain, int64_t bytes) {
    char *buffer = chain->workspace + chain->taken;
    chain->taken += sd_round_up(bytes, SD_ALIGNMENT);
    chain->buffer_bytes = sd_max(chain->buffer_bytes, chain->taken);
    return buffer;
}

int64_t sd_chain_mark(const sd_chain *chain) {
    return chain->taken;
}

void sd_chain_free_buffers(sd_chain *chain, int64_t mark) {
    chain->taken = mark;
}

bool sd_chain_is_on_host(const sd_chain *chain) {
    return !chain->execution->device->backend->locate;
}

const void *sd_chain_peek(const sd_chain *chain, const void *buffer) {
    return sd_chain_is_on_host(chain) && !chain->planning ? buffer : NULL;
}

bool sd_chain_will_peek(const sd_chain *chain) {
    return sd_chain_is_on_host(chain) && chain->planning;
}

softdot_status sd_chain_ask(sd_chain *chain, const sd_problem *problem, bool *accepted) {
    const sd_execution *e = chain->execution;
    sd_plan plan = {.kernel = NULL};
    SD_TRY(e->device->backend->plan(e->device, problem, e->exec.stream, &plan));
    *accepted = plan.kernel != NULL;
    return SOFTDOT_OK;
}

softdot_status sd_chain_run(sd_chain *chain, const sd_problem *problem) {
    sd_execution *e = chain->execution;
    const sd_backend *backend = e->device->backend;
    sd_plan plan = {.kernel = NULL};
    SD_TRY(backend->plan(e->device, problem, e->exec.stream, &plan));
    if (problem->operation == SD_SCALED_DOT && !plan.kernel)
        return sd_fail(SOFTDOT_ERROR_DEVICE, "the device declined a product that it had accepted");
    if (chain->planning)
        chain->step_bytes = sd_max(chain->step_bytes, (int64_t)plan.workspace_bytes);
    else if ((int64_t)plan.workspace_bytes > chain->step_bytes)
        return sd_fail(SOFTDOT_ERROR_DEVICE, "the device changed its plan during the call");
    else
        SD_TRY(backend->run(e->device, problem, &plan, e->exec.stream,
                            plan.workspace_bytes ? chain->workspace + chain->buffer_bytes : NULL));
    if (!sd_is_glue(problem) || !chain->named)
        e->plan.kernel = plan.kernel;
    chain->named = true;
    e->plan.fallback = plan.fallback ? plan.fallback : e->plan.fallback;
    return SOFTDOT_OK;
}

softdot_status sd_chain_set_byte(sd_chain *chain, char *to, uint8_t value) {
    const sd_execution *e = chain->execution;
    return chain->planning ? SOFTDOT_OK
                           : e->device->backend->set_byte(e->device, to, value, e->exec.stream);
}

static softdot_status run_steps(sd_execution *e, const void *planned, char *workspace) {
    sd_chain chain = *(const sd_chain *)planned;
    chain.execution = e, chain.planning = false, chain.workspace = workspace, chain.taken = 0;
    chain.named = false;
    return chain.steps(&chain, chain.argument);
}

softdot_status sd_dispatch_chain(const sd_call *call, sd_chain_steps *steps, const void *argument) {
    sd_execution e;
    SD_TRY(sd_begin_call(call, &e));
    /* A planner looks only at a buffer's alignment. */
    char *const nowhere = (char *)SD_ALIGNMENT; // NOLINT(performance-no-int-to-ptr)
    sd_chain chain = {steps, argument, &e, .planning = true, .workspace = nowhere};
    if (!e.empty)
        SD_TRY(steps(&chain, argument));
    e.plan.workspace_bytes = (size_t)(chain.buffer_bytes + chain.step_bytes);
    return sd_finish_call(call, &e, run_steps, &chain);
}
