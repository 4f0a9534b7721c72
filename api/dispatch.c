#include "api/dispatch.h"

#include <stdio.h>

#include "api/context.h"
#include "api/overlap.h"

static softdot_status check_overlap(const sd_call *call) {
    for (int o = 0; o < call->outputs; o++) {
        SD_TRY(sd_check_writable(&call->views[o]));
        for (int v = o + 1; v < call->count; v++)
            SD_TRY(sd_check_apart(&call->views[o], &call->views[v]));
    }
    return SOFTDOT_OK;
}

/* The first output that is not empty, or NULL. */
static const sd_view *first_written(const sd_call *call) {
    for (int o = 0; o < call->outputs; o++)
        if (call->views[o].count)
            return &call->views[o];
    return NULL;
}

static softdot_status check_place(const sd_call *call, sd_place expected, const void *pointer,
                                  const char *name) {
    const sd_place place = sd_place_of(&call->ctx->devices, pointer);
    if (place.backend == expected.backend && place.index == expected.index)
        return SOFTDOT_OK;
    return sd_fail(SOFTDOT_ERROR_LOCATION,
                   "%s is in %s memory, but %s is in %s memory; they must be on one device", name,
                   sd_place_name(place), first_written(call)->name, sd_place_name(expected));
}

static softdot_status pick_device(const sd_call *call, sd_device **device) {
    const sd_selection *devices = &call->ctx->devices;
    const sd_place place = sd_place_of(devices, first_written(call)->data);
    for (int v = 1; v < call->count; v++)
        if (call->views[v].count)
            SD_TRY(check_place(call, place, call->views[v].data, call->views[v].name));
    *device = sd_device_at(devices, place);
    if (*device)
        return SOFTDOT_OK;
    return sd_fail(SOFTDOT_ERROR_LOCATION, "%s is in %s memory, but this context runs on %s",
                   first_written(call)->name, place.backend->locate ? sd_place_name(place) : "host",
                   sd_place_name((sd_place){devices->home->backend, devices->home->index}));
}

static softdot_status check_workspace(const sd_call *call, const sd_device *device, void *memory,
                                      size_t needed) {
    const sd_view workspace = {.name = "exec.workspace",
                               .data = memory,
                               .dtype = SOFTDOT_INT8,
                               .rank = 1,
                               .count = (int64_t)needed,
                               .shape = {(int64_t)needed},
                               .stride = {1},
                               .high = (int64_t)needed};
    for (int v = 0; v < call->count; v++)
        SD_TRY(sd_check_apart(&workspace, &call->views[v]));
    return check_place(call, (sd_place){device->backend, device->index}, memory, workspace.name);
}

static softdot_status report_plan(softdot_plan *to, softdot_plan plan) {
    if (to->size < SD_SIZE_THROUGH(softdot_plan, workspace_bytes))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "exec.dry_run->size is %zu; initialise the struct with SOFTDOT_PLAN_INIT",
                       to->size);
    plan.size = to->size;
    memcpy(to, &plan, to->size < sizeof plan ? to->size : sizeof plan);
    return SOFTDOT_OK;
}

/* The caller's workspace may have any alignment, so it must have room to spare. */
static size_t bytes_needed(const sd_plan *plan) {
    return plan->workspace_bytes ? plan->workspace_bytes + SD_ALIGNMENT : 0;
}

static softdot_plan summary_of(sd_device *device, const sd_plan *plan) {
    return (softdot_plan){
        sizeof(softdot_plan),        sd_place_name((sd_place){device->backend, device->index}),
        sd_described(device)->level, plan->kernel,
        bytes_needed(plan),          plan->fallback};
}

static void log_plan(const sd_call *call, softdot_plan plan) {
    const sd_view *out = first_written(call) ? first_written(call) : &call->views[0];
    fprintf(stderr, "%s: %s %s on %s (%s), kernel %s, %zu bytes of workspace%s%s\n", call->function,
            sd_dtype_name(out->dtype), sd_list_text(out->rank, out->shape).text, plan.backend,
            plan.level, plan.kernel, plan.workspace_bytes, plan.fallback ? "; fallback: " : "",
            plan.fallback ? plan.fallback : "");
}

softdot_status sd_begin_call(const sd_call *call, sd_execution *e) {
    SD_TRY(sd_check_pointer(call->ctx, "ctx"));
    e->exec = (softdot_exec)SOFTDOT_EXEC_INIT;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the last field is a pointer
    SD_TRY(sd_read_struct(call->exec, &e->exec, SD_SIZE_THROUGH(softdot_exec, dry_run), "exec",
                          "SOFTDOT_EXEC_INIT"));
    SD_TRY(check_overlap(call));
    e->empty = !first_written(call);
    e->device = call->ctx->devices.home;
    e->plan.kernel = "none", e->plan.fallback = NULL, e->plan.workspace_bytes = 0;
    return e->empty ? SOFTDOT_OK : pick_device(call, &e->device);
}

/* The caller's workspace, or memory from the caller's allocator. */
static softdot_status find_workspace(const sd_call *call, const sd_execution *e, char **workspace) {
    const size_t needed = bytes_needed(&e->plan);
    if (e->exec.workspace && e->exec.workspace_bytes < needed)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "exec.workspace_bytes is %zu, but this call needs %zu",
                       e->exec.workspace_bytes, needed);
    char *memory =
        e->exec.workspace ? e->exec.workspace : e->exec.allocate(e->exec.allocator, needed);
    if (!memory)
        return sd_fail(SOFTDOT_ERROR_OUT_OF_MEMORY, "exec.allocate has no %zu bytes of workspace",
                       needed);
    *workspace = memory + (-(uintptr_t)memory & (SD_ALIGNMENT - 1));
    return check_workspace(call, e->device, memory, needed);
}

static softdot_status run_with_workspace(const sd_call *call, sd_execution *e, sd_work *work,
                                         const void *argument) {
    if (!e->plan.workspace_bytes)
        return work(e, argument, NULL);
    if (e->exec.workspace || e->exec.allocate) {
        char *workspace = NULL;
        SD_TRY(find_workspace(call, e, &workspace));
        return work(e, argument, workspace);
    }
    const sd_backend *backend = e->device->backend;
    sd_scratch scratch;
    SD_TRY(backend->take_scratch(e->device, e->plan.workspace_bytes, e->exec.stream, &scratch));
    const softdot_status status = work(e, argument, scratch.memory),
                         returned = backend->return_scratch(e->device, scratch, e->exec.stream);
    return status == SOFTDOT_OK ? returned : status;
}

softdot_status sd_finish_call(const sd_call *call, sd_execution *e, sd_work *work,
                              const void *argument) {
    if (e->exec.dry_run)
        return report_plan(e->exec.dry_run, summary_of(e->device, &e->plan));
    if (call->ctx->verbose)
        log_plan(call, summary_of(e->device, &e->plan));
    if (e->empty)
        return SOFTDOT_OK;
    const char *planned = e->plan.kernel;
    SD_TRY(run_with_workspace(call, e, work, argument));
    if (call->ctx->verbose && e->plan.kernel != planned)
        log_plan(call, summary_of(e->device, &e->plan));
    return SOFTDOT_OK;
}

static softdot_status run_problem(sd_execution *e, const void *problem, char *workspace) {
    return e->device->backend->run(e->device, problem, &e->plan, e->exec.stream, workspace);
}

softdot_status sd_dispatch(const sd_call *call, const sd_problem *problem) {
    sd_execution e;
    SD_TRY(sd_begin_call(call, &e));
    if (!e.empty)
        SD_TRY(e.device->backend->plan(e.device, problem, e.exec.stream, &e.plan));
    return sd_finish_call(call, &e, run_problem, problem);
}
