/* CUDA's entry in the backend table. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/failure.h"
#include "cuda/driver.h"
#include "cuda/launch.h"
#include "cuda/scaled_dot/cublas/launch.h"
#include "cuda/scaled_dot/geometry.h"
#include "cuda/scratch.h"
#include "cuda/survey.h"

#define BUFFER_BYTES (64 << 20) /* a step on that much takes far longer than its launch */

extern const sd_backend sd_cuda_backend;

typedef struct gpu_device {
    sd_device base;
    char name[104];
    int capability; /* such as 90 */
    pthread_mutex_t description_lock;
    sd_survey survey;
    sd_scratch_source scratch;
} gpu_device;

/* What planning leaves for running. */
typedef struct planned {
    sd_gpu gpu;
    sd_cuda_plan plan;
} planned;

_Static_assert(sizeof(planned) <= sizeof((sd_plan *)0)->detail, "the plan must fit");

/* The build has no machine code that the driver will load, so it turned to the PTX. */
static softdot_status report_refused_code(cudaError_t error, const gpu_device *device) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    char cause[160];
    if (error == cudaErrorUnsupportedPtxVersion)
        snprintf(cause, sizeof cause,
                 "the NVIDIA driver (CUDA %d.%d) is too old for this build's PTX (CUDA %d.%d); "
                 "update the driver, or",
                 driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                 CUDART_VERSION % 1000 / 10);
    else
        snprintf(cause, sizeof cause, "the NVIDIA driver did not compile the PTX (%s);",
                 cudaGetErrorString(error));
    return sd_fail(SOFTDOT_ERROR_UNAVAILABLE,
                   "cuda:%d cannot load softdot's kernels: %s build with "
                   "CMAKE_CUDA_ARCHITECTURES=%d for machine code",
                   device->base.index, cause, device->capability);
}

static softdot_status report(cudaError_t error, const sd_device *device, const char *action) {
    if (error == cudaSuccess)
        return SOFTDOT_OK;
    cudaGetLastError(); /* a program that shares our runtime must not find it later */
    if (error == cudaErrorUnsupportedPtxVersion || error == cudaErrorJitCompilerNotFound ||
        error == cudaErrorJitCompilationDisabled || error == cudaErrorNoKernelImageForDevice)
        return report_refused_code(error, (const gpu_device *)device);
    return sd_fail(error == cudaErrorMemoryAllocation ? SOFTDOT_ERROR_OUT_OF_MEMORY
                                                      : SOFTDOT_ERROR_DEVICE,
                   "cuda:%d failed to %s: %s", device->index, action, cudaGetErrorString(error));
}

/* Runs `call` in the stream's context, which is then `visit.context`, and returns its result. */
#define RETURN_IN_CONTEXT(device, stream, action, call)                                            \
    do {                                                                                           \
        sd_cuda_visit visit;                                                                       \
        cudaError_t error = (cudaError_t)sd_cuda_enter((device)->index, stream, &visit);           \
        if (error == cudaSuccess)                                                                  \
            error = (call);                                                                        \
        sd_cuda_leave(&visit);                                                                     \
        return report(error, device, action);                                                      \
    } while (0)

static softdot_status cuda_open(int index, const sd_caps *caps, sd_device **device) {
    gpu_device own = {.base = {.backend = &sd_cuda_backend,
                               .index = index,
                               .buffer_bytes = BUFFER_BYTES,
                               .chain_bytes = SD_CHAIN_BYTES}};
    struct cudaDeviceProp properties;
    SD_TRY(report(cudaGetDeviceProperties(&properties, index), &own.base, "describe itself"));
    snprintf(own.name, sizeof own.name, "%.100s", properties.name);
    own.capability = 10 * properties.major + properties.minor;
    if (properties.major < 8)
        return sd_fail(SOFTDOT_ERROR_UNAVAILABLE,
                       "cuda:%d is the device %s with compute capability %d.%d, but softdot needs "
                       "8.0 or later",
                       index, own.name, properties.major, properties.minor);
    gpu_device *made = malloc(sizeof *made);
    if (!made)
        return sd_fail(SOFTDOT_ERROR_OUT_OF_MEMORY, "no memory for a context");
    *made = own;
    pthread_mutex_init(&made->description_lock, NULL);
    sd_open_survey(&made->survey, &properties, caps);
    sd_open_scratch_source(&made->scratch, index, made->survey.whole.pools);
    *device = &made->base;
    return SOFTDOT_OK;
}

static void cuda_close(sd_device *device) {
    gpu_device *own = (gpu_device *)device;
    sd_close_scratch_source(&own->scratch);
    sd_close_survey(&own->survey);
    pthread_mutex_destroy(&own->description_lock);
    free(own);
}

/* The level is that of the code that the driver loads, and loading it starts a CUDA context. */
static void cuda_describe(sd_device *device) {
    gpu_device *own = (gpu_device *)device;
    pthread_mutex_lock(&own->description_lock);
    if (!device->level) {
        sd_cuda_visit visit;
        sd_gpu gpu;
        const bool usable = sd_cuda_enter(device->index, NULL, &visit) == cudaSuccess &&
                            sd_survey_context(&own->survey, visit.context, &gpu) == cudaSuccess;
        sd_cuda_leave(&visit);
        if (!usable)
            cudaGetLastError();
        device->level = !usable ? "unusable" : gpu.arch == 90 ? "sm90" : "sm80";
        snprintf(device->description, sizeof device->description,
                 "cuda:%d: %s, %s, %d multiprocessors", device->index, own->name, device->level,
                 own->survey.whole.multiprocessors);
    }
    pthread_mutex_unlock(&own->description_lock);
}

static softdot_status cuda_alloc(sd_device *device, size_t bytes, void **memory) {
    char action[64];
    snprintf(action, sizeof action, "allocate %zu bytes", bytes);
    RETURN_IN_CONTEXT(device, NULL, action, cudaMalloc(memory, bytes));
}

static softdot_status cuda_free(sd_device *device, void *memory) {
    RETURN_IN_CONTEXT(device, NULL, "free memory", cudaFree(memory));
}

static cudaError_t copy_and_wait(void *to, const void *from, size_t bytes, cudaStream_t stream) {
    const cudaError_t error = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
    return error == cudaSuccess ? cudaStreamSynchronize(stream) : error;
}

static softdot_status cuda_copy(sd_device *device, void *to, const void *from, size_t bytes,
                                void *stream) {
    RETURN_IN_CONTEXT(device, stream, "copy", copy_and_wait(to, from, bytes, stream));
}

static softdot_status cuda_set_byte(sd_device *device, char *to, uint8_t value, void *stream) {
    RETURN_IN_CONTEXT(device, stream, "queue the work", cudaMemsetAsync(to, value, 1, stream));
}

static softdot_status cuda_synchronize(sd_device *device, void *stream) {
    RETURN_IN_CONTEXT(device, stream, "finish its queued work", cudaStreamSynchronize(stream));
}

static softdot_status cuda_take_scratch(sd_device *device, size_t bytes, void *stream,
                                        sd_scratch *scratch) {
    RETURN_IN_CONTEXT(
        device, stream, "allocate workspace",
        sd_take_scratch(&((gpu_device *)device)->scratch, visit.context, bytes, stream, scratch));
}

static softdot_status cuda_return_scratch(sd_device *device, sd_scratch scratch, void *stream) {
    RETURN_IN_CONTEXT(device, stream, "free workspace", sd_return_scratch(scratch, stream));
}

static cudaError_t plan_in_context(gpu_device *device, unsigned long long context,
                                   const sd_problem *problem, sd_plan *plan) {
    planned own;
    const cudaError_t error = sd_survey_context(&device->survey, context, &own.gpu);
    if (error != cudaSuccess)
        return error;
    /* cuBLASLt is large, so only a plan that wants it loads it, and asks whether it can serve. */
    for (;;) {
        sd_cuda_make_plan(&own.gpu, problem, &own.plan);
        const bool fp8 = own.plan.kernel == SD_CUDA_DOT_CUBLAS_FP8;
        const char *refusal = own.plan.order.route == SD_ROUTE_CUBLAS
                                  ? sd_cublas_refusal(&own.gpu, &problem->dot, &own.plan)
                                  : NULL;
        if (!refusal)
            break;
        plan->fallback = refusal;
        own.gpu.library = fp8 ? SD_LIBRARY_BF16 : SD_LIBRARY_NONE;
    }
    const bool declined = problem->operation == SD_SCALED_DOT && own.plan.blocks == 0;
    plan->kernel = declined ? NULL : sd_cuda_variant_of(&own.plan)->name;
    plan->workspace_bytes = (size_t)own.plan.workspace_bytes;
    memcpy(plan->detail, &own, sizeof own);
    return cudaSuccess;
}

static softdot_status cuda_plan(sd_device *device, const sd_problem *problem, void *stream,
                                sd_plan *plan) {
    RETURN_IN_CONTEXT(device, stream, "plan the work",
                      plan_in_context((gpu_device *)device, visit.context, problem, plan));
}

static cudaError_t run_in_context(const sd_problem *problem, sd_plan *plan, cudaStream_t stream,
                                  void *workspace) {
    planned own;
    memcpy(&own, plan->detail, sizeof own);
    const cudaError_t error = sd_cuda_launch(&own.gpu, problem, &own.plan, stream, workspace);
    if (error != SD_LIBRARY_REFUSED)
        return error;
    /* cuBLASLt can still refuse now. The kernel that takes any product then does all of it, unless
     * some pieces may have been added to C already. */
    const sd_dot_problem seen =
        own.plan.order.swapped ? sd_dot_swapped(&problem->dot) : problem->dot;
    if (sd_adds_to_c(&seen) && sd_piece_count(&seen, &own.plan) > 1)
        return cudaErrorNotSupported;
    own.plan = sd_mma_geometry(&own.gpu, &problem->dot);
    plan->kernel = sd_cuda_variant_of(&own.plan)->name;
    plan->fallback = "cuBLASLt refused to run the algorithm that it had offered";
    return sd_cuda_launch(&own.gpu, problem, &own.plan, stream, NULL);
}

static softdot_status cuda_run(sd_device *device, const sd_problem *problem, sd_plan *plan,
                               void *stream, void *workspace) {
    RETURN_IN_CONTEXT(device, stream, "queue the work",
                      run_in_context(problem, plan, stream, workspace));
}

const sd_backend sd_cuda_backend = {
    .count = sd_cuda_count,
    .open = cuda_open,
    .close = cuda_close,
    .describe = cuda_describe,
    .locate = sd_cuda_locate,
    .alloc = cuda_alloc,
    .free = cuda_free,
    .copy = cuda_copy,
    .set_byte = cuda_set_byte,
    .synchronize = cuda_synchronize,
    .take_scratch = cuda_take_scratch,
    .return_scratch = cuda_return_scratch,
    .plan = cuda_plan,
    .run = cuda_run,
};
