/* The CPU's entry in the backend table. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/failure.h"
#include "cpu/device.h"
#include "cpu/team.h"

#define BUFFER_BYTES (4 << 20) /* the next step still finds that much in the cache */

extern const sd_backend sd_cpu_backend;

_Static_assert(sizeof(sd_cpu_plan) <= sizeof((sd_plan *)0)->detail, "the plan must fit");

static int cpu_count(char *why, size_t why_size) {
    snprintf(why, why_size, "%s", "");
    return 1;
}

static softdot_status cpu_open(int index, const sd_caps *caps, sd_device **device) {
    sd_cpu *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return sd_fail(SOFTDOT_ERROR_OUT_OF_MEMORY, "no memory for a context");
    sd_cpu_select_kernels(caps->max_isa, &cpu->kernels);
    cpu->topology = sd_host_topology();
    const int threads = sd_thread_limit(caps->threads, cpu->topology->cores);
    cpu->base = (sd_device){&sd_cpu_backend, index,        cpu->kernels.level, "",
                            threads,         BUFFER_BYTES, SD_CHAIN_BYTES};
    snprintf(cpu->base.description, sizeof cpu->base.description, "cpu: %s, %s, %d thread%s",
             cpu->topology->model, cpu->kernels.level, threads, threads > 1 ? "s" : "");
    *device = &cpu->base;
    return SOFTDOT_OK;
}

static void cpu_close(sd_device *device) {
    free(device);
}

static softdot_status cpu_alloc(sd_device *device, size_t bytes, void **memory) {
    (void)device;
    *memory = aligned_alloc(SD_ALIGNMENT, (size_t)sd_round_up((int64_t)bytes, SD_ALIGNMENT));
    return *memory ? SOFTDOT_OK
                   : sd_fail(SOFTDOT_ERROR_OUT_OF_MEMORY,
                             "cannot allocate %zu bytes of host memory", bytes);
}

static softdot_status cpu_free(sd_device *device, void *memory) {
    (void)device;
    free(memory);
    return SOFTDOT_OK;
}

static softdot_status cpu_copy(sd_device *device, void *to, const void *from, size_t bytes,
                               void *stream) {
    (void)device;
    (void)stream;
    memcpy(to, from, bytes);
    return SOFTDOT_OK;
}

static softdot_status cpu_set_byte(sd_device *device, char *to, uint8_t value, void *stream) {
    return cpu_copy(device, to, &value, 1, stream);
}

static softdot_status cpu_synchronize(sd_device *device, void *stream) {
    (void)device;
    (void)stream;
    return SOFTDOT_OK;
}

/* Aligned by hand: aligned_alloc leaves fragments that keep the next call from reusing the pages,
 * and fresh pages cost more than a small call. */
static softdot_status cpu_take_scratch(sd_device *device, size_t bytes, void *stream,
                                       sd_scratch *scratch) {
    (void)device;
    (void)stream;
    char *block = malloc(bytes + SD_ALIGNMENT);
    if (!block)
        return sd_fail(SOFTDOT_ERROR_OUT_OF_MEMORY, "cannot allocate %zu bytes of workspace",
                       bytes);
    *scratch = (sd_scratch){block + (-(uintptr_t)block & (SD_ALIGNMENT - 1)), block};
    return SOFTDOT_OK;
}

static softdot_status cpu_return_scratch(sd_device *device, sd_scratch scratch, void *stream) {
    (void)stream;
    return cpu_free(device, scratch.block);
}

/* The API folds only a batch of A. That of B may leave C strided, which costs a CPU little. */
static const sd_problem *folded(const sd_problem *problem, sd_problem *copy) {
    if (problem->operation != SD_SCALED_DOT || problem->dot.batch.count <= 1 ||
        problem->dot.groups.bounds)
        return problem;
    *copy = *problem;
    sd_fold_batch(&copy->dot, SD_B);
    return copy;
}

static softdot_status cpu_plan(sd_device *device, const sd_problem *problem, void *stream,
                               sd_plan *plan) {
    (void)stream;
    const sd_cpu *cpu = (const sd_cpu *)device;
    sd_cpu_plan *own = memset(plan->detail, 0, sizeof *own);
    sd_problem copy;
    problem = folded(problem, &copy);
    switch (problem->operation) {
    case SD_SOFTMAX: sd_cpu_plan_softmax(cpu, problem, own); break;
    case SD_LOSS_ROWS: sd_cpu_plan_loss(cpu, problem, own); break;
    case SD_SAMPLE:
    case SD_TOP_K: sd_cpu_plan_select(cpu, problem, own); break;
    case SD_QUANTIZE:
    case SD_DEQUANTIZE: sd_cpu_plan_convert(cpu, problem, own); break;
    case SD_SCALED_DOT:
        if (!sd_may_decline(&problem->dot))
            sd_cpu_plan_dot(cpu, &problem->dot, own);
        break;
    case SD_GLUE: sd_cpu_plan_glue(cpu, &problem->glue, own); break;
    }
    own->shared_bytes = sd_round_up(own->shared_bytes, SD_ALIGNMENT);
    own->thread_bytes = sd_round_up(own->thread_bytes, SD_ALIGNMENT);
    plan->kernel = own->kernel;
    plan->workspace_bytes = (size_t)(own->shared_bytes + own->threads * own->thread_bytes);
    return SOFTDOT_OK;
}

static void run_job(const void *argument) {
    const sd_cpu_job *job = argument;
    job->plan->run(job);
}

static softdot_status cpu_run(sd_device *device, const sd_problem *problem, sd_plan *plan,
                              void *stream, void *workspace) {
    (void)stream;
    const sd_cpu *cpu = (const sd_cpu *)device;
    sd_problem copy;
    const sd_cpu_job job = {cpu, &cpu->kernels, folded(problem, &copy), (const void *)plan->detail,
                            workspace};
    sd_with_team(job.plan->threads, device->threads, run_job, &job);
    return SOFTDOT_OK;
}

const sd_backend sd_cpu_backend = {
    .count = cpu_count,
    .open = cpu_open,
    .close = cpu_close,
    .alloc = cpu_alloc,
    .free = cpu_free,
    .copy = cpu_copy,
    .set_byte = cpu_set_byte,
    .synchronize = cpu_synchronize,
    .take_scratch = cpu_take_scratch,
    .return_scratch = cpu_return_scratch,
    .plan = cpu_plan,
    .run = cpu_run,
};
