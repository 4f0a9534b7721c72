#include "contexts.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/failure.h"
#include "cpu/topology.h"

#define MOST_DEVICES 64
#define MOST_THREADS 1024

/* Host arrays get "cpu" contexts, so that they never start CUDA. */
static softdot_status create(int device, int threads, softdot_context **ctx) {
    char name[24] = "cpu";
    if (device != ON_HOST)
        snprintf(name, sizeof name, "cuda:%d", device);
    softdot_context_options options = SOFTDOT_CONTEXT_OPTIONS_INIT;
    SD_TRY(softdot_create(name, &options, ctx));
    const char *variable = getenv("SOFTDOT_NUM_THREADS");
    if (!threads || (variable && strtol(variable, NULL, 10) > 0))
        return SOFTDOT_OK;
    /* A framework may count cores that a container's quota does not let the process use. */
    options.threads =
        sd_min(threads, sd_max(softdot_thread_count(*ctx), sd_host_topology()->cores));
    softdot_destroy(*ctx);
    return softdot_create(name, &options, ctx);
}

softdot_status context_for(int device, int threads, const softdot_context **ctx) {
    /* The last GPU's slot stays empty: no such device can be opened. */
    static _Atomic(softdot_context *) of_gpus[MOST_DEVICES + 1], of_host[MOST_THREADS + 1];
    threads = device == ON_HOST ? (int)sd_min(sd_max(threads, 0), MOST_THREADS) : 0;
    _Atomic(softdot_context *) *slot =
        device == ON_HOST ? &of_host[threads] : &of_gpus[sd_min(device, MOST_DEVICES)];
    softdot_context *known = atomic_load(slot), *made;
    if (!known) {
        SD_TRY(create(device, threads, &made));
        if (atomic_compare_exchange_strong(slot, &known, made))
            known = made;
        else
            softdot_destroy(made);
    }
    *ctx = known;
    return SOFTDOT_OK;
}
