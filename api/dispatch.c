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

static softdot_status check_workspace(const sd_call *call, const softdot_exec *exec, sd_place place,
                                      size_t needed) {
    if (exec->workspace_bytes < needed)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "exec.workspace_bytes is %zu, but this call needs %zu",
                       exec->workspace_bytes, needed);
    const sd_view workspace = {.name = "exec.workspace",
                               .data = exec->workspace,
                               .dtype = SOFTDOT_INT8,
                               .rank = 1,
                               .count = (int64_t)needed,
                               .shape = {(int64_t)needed},
                               .stride = {1},
                               .high = (int64_t)needed};
    for (int v = 0; v < call->count; v++)
        SD_TRY(sd_check_apart(&workspace, &call->views[v]));
    return check_place(call, place, exec->workspace, workspace.name);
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
    const sd_view *out = &call->views[0];
    fprintf(stderr, "%s: %s %s on %s (%s), kernel %s, %zu bytes of workspace%s%s\n", call->function,
            sd_dtype_name(out->dtype), sd_list_text(out->rank, out->shape).text, plan.backend,
            plan.level, plan.kernel, plan.workspace_bytes, plan.fallback ? "; fallback: " : "",
            plan.fallback ? plan.fallback : "");
}

softdot_status sd_dispatch(const sd_call *call, const sd_problem *problem) {
    SD_TRY(sd_check_pointer(call->ctx, "ctx"));
    softdot_exec exec = SOFTDOT_EXEC_INIT;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the last field is a pointer
    SD_TRY(sd_read_struct(call->exec, &exec, SD_SIZE_THROUGH(softdot_exec, dry_run), "exec",
                          "SOFTDOT_EXEC_INIT"));
    SD_TRY(check_overlap(call));

    const bool empty = !first_written(call);
    sd_device *device = call->ctx->devices.home;
    sd_plan plan; /* its detail is the backend's to fill */
    plan.kernel = "none", plan.fallback = NULL, plan.workspace_bytes = 0;
    if (!empty) {
        SD_TRY(pick_device(call, &device));
        SD_TRY(device->backend->plan(device, problem, exec.stream, &plan));
    }
    if (exec.dry_run)
        return report_plan(exec.dry_run, summary_of(device, &plan));
    if (call->ctx->verbose)
        log_plan(call, summary_of(device, &plan));
    if (empty)
        return SOFTDOT_OK;

    char *workspace = NULL;
    if (plan.workspace_bytes && exec.workspace) {
        SD_TRY(check_workspace(call, &exec, (sd_place){device->backend, device->index},
                               bytes_needed(&plan)));
        workspace = (char *)exec.workspace + (-(uintptr_t)exec.workspace & (SD_ALIGNMENT - 1));
    }
    const char *planned = plan.kernel;
    SD_TRY(device->backend->run(device, problem, &plan, exec.stream, workspace));
    if (call->ctx->verbose && plan.kernel != planned)
        log_plan(call, summary_of(device, &plan));
    return SOFTDOT_OK;
}
