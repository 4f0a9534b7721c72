/* CUDA's entry in the backend table. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/backend.h"
#include "backends/failure.h"
#include "cuda/driver.h"
#include "cuda/launch.h"
#include "cuda/scaled_dot/blas.h"

#define POOL_KEEPS (UINT64_C(512) << 20) /* bytes that the pool holds on to between calls */

extern const sd_backend sd_cuda_backend;

_Static_assert(sizeof(sd_cuda_plan) <= sizeof((sd_plan *)0)->detail, "the plan must fit");

typedef struct gpu_device {
    sd_device base;
    sd_gpu gpu;
    /* Made on first use: creating it starts a CUDA context, which an idle GPU should be spared. */
    pthread_mutex_t pool_lock;
    cudaMemPool_t pool;
} gpu_device;

static softdot_status report(cudaError_t error, const sd_device *device, const char *action) {
    if (error == cudaSuccess)
        return SOFTDOT_OK;
    cudaGetLastError(); /* a program that shares our runtime must not find it later */
    return sd_fail(error == cudaErrorMemoryAllocation ? SOFTDOT_ERROR_OUT_OF_MEMORY
                                                      : SOFTDOT_ERROR_DEVICE,
                   "cuda:%d failed to %s: %s", device->index, action, cudaGetErrorString(error));
}

/* Runs `call` with the device current, and returns its result. */
#define RETURN_ON_DEVICE(device, action, call)                                                     \
    do {                                                                                           \
        sd_cuda_visit visit;                                                                       \
        cudaError_t error = (cudaError_t)sd_cuda_enter((device)->index, &visit);                   \
        if (error == cudaSuccess)                                                                  \
            error = (call);                                                                        \
        sd_cuda_leave(&visit);                                                                     \
        return report(error, device, action);                                                      \
    } while (0)

static sd_gpu describe(const struct cudaDeviceProp *device, const sd_caps *caps) {
    /* Hopper's features exist only in the sm_90a machine code. Later GPUs, and any GPU that is
     * told to ignore machine code, run the compute_80 PTX. */
    const char *jit = getenv("CUDA_FORCE_PTX_JIT");
    const bool hopper =
        device->major == 9 && caps->max_arch >= 90 && !(jit && strcmp(jit, "1") == 0);
    /* Only a whole chip is sure to have 16 multiprocessors in one group. */
    const int cluster = device->multiProcessorCount >= 114 ? 16 : 8;
    /* cuBLASLt cannot be held to an older architecture. Whether it is there is found out later. */
    const bool library = caps->cublas && (caps->max_arch >= 90 || device->major < 9);
    return (sd_gpu){.arch = hopper ? 90 : 80,
                    .multiprocessors = device->multiProcessorCount,
                    .max_cluster = hopper ? cluster : 1,
                    .shared_bytes = (int)device->sharedMemPerBlockOptin,
                    .library = library ? SD_LIBRARY_FP8 : SD_LIBRARY_NONE};
}

static softdot_status cuda_open(int index, const sd_caps *caps, sd_device **device) {
    const sd_device base = {.backend = &sd_cuda_backend, .index = index};
    struct cudaDeviceProp properties;
    SD_TRY(report(cudaGetDeviceProperties(&properties, index), &base, "describe itself"));
    if (properties.major < 8)
        return sd_fail(SOFTDOT_ERROR_UNAVAILABLE,
                       "cuda:%d is the device %.100s with compute capability %d.%d, but softdot "
                       "needs 8.0 or later",
                       index, properties.name, properties.major, properties.minor);
    gpu_device *made = malloc(sizeof *made);
    if (!made)
        return sd_fail(SOFTDOT_ERROR_OUT_OF_MEMORY, "no memory for a context");
    *made = (gpu_device){.base = base, .gpu = describe(&properties, caps)};
    pthread_mutex_init(&made->pool_lock, NULL);
    made->base.level = made->gpu.arch == 90 ? "sm90" : "sm80";
    snprintf(made->base.description, sizeof made->base.description,
             "cuda:%d: %.100s, %s, %d multiprocessors", index, properties.name, made->base.level,
             made->gpu.multiprocessors);
    *device = &made->base;
    return SOFTDOT_OK;
}

static void cuda_close(sd_device *device) {
    gpu_device *own = (gpu_device *)device;
    if (own->pool)
        cudaMemPoolDestroy(own->pool); /* takes effect once queued work has freed its scratch */
    pthread_mutex_destroy(&own->pool_lock);
    free(own);
}

static softdot_status cuda_alloc(sd_device *device, size_t bytes, void **memory) {
    char action[64];
    snprintf(action, sizeof action, "allocate %zu bytes", bytes);
    RETURN_ON_DEVICE(device, action, cudaMalloc(memory, bytes));
}

static softdot_status cuda_free(sd_device *device, void *memory) {
    RETURN_ON_DEVICE(device, "free memory", cudaFree(memory));
}

static cudaError_t copy_and_wait(void *to, const void *from, size_t bytes, cudaStream_t stream) {
    const cudaError_t error = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
    return error == cudaSuccess ? cudaStreamSynchronize(stream) : error;
}

static softdot_status cuda_copy(sd_device *device, void *to, const void *from, size_t bytes,
                                void *stream) {
    RETURN_ON_DEVICE(device, "copy", copy_and_wait(to, from, bytes, stream));
}

static softdot_status cuda_synchronize(sd_device *device, void *stream) {
    RETURN_ON_DEVICE(device, "finish its queued work", cudaStreamSynchronize(stream));
}

static void cuda_plan(const sd_device *device, const sd_problem *problem, sd_plan *plan) {
    sd_cuda_plan own;
    sd_gpu gpu = ((const gpu_device *)device)->gpu;
    sd_cuda_make_plan(&gpu, problem, &own);
    /* The library is large, so only a plan that wants it loads it. */
    if ((own.kernel == SD_CUDA_DOT_PANELS || own.kernel == SD_CUDA_DOT_FP8) &&
        sd_blas_load() < gpu.library) {
        gpu.library = sd_blas_load();
        sd_cuda_make_plan(&gpu, problem, &own);
    }
    plan->kernel = sd_cuda_variant_of(&own)->name;
    plan->workspace_bytes = (size_t)own.workspace_bytes;
    memcpy(plan->detail, &own, sizeof own);
}

static cudaError_t create_pool(gpu_device *device) {
    const struct cudaMemPoolProps properties = {
        .allocType = cudaMemAllocationTypePinned,
        .location = {.type = cudaMemLocationTypeDevice, .id = device->base.index}};
    uint64_t keep = POOL_KEEPS;
    const cudaError_t error = cudaMemPoolCreate(&device->pool, &properties);
    return error == cudaSuccess
               ? cudaMemPoolSetAttribute(device->pool, cudaMemPoolAttrReleaseThreshold, &keep)
               : error;
}

static cudaError_t launch_with_scratch(gpu_device *device, const sd_problem *problem,
                                       const sd_cuda_plan *plan, cudaStream_t stream) {
    /* A graph capture under way, on this thread or another, forbids pool calls in other modes. */
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    pthread_mutex_lock(&device->pool_lock);
    cudaError_t error = device->pool ? cudaSuccess : create_pool(device);
    pthread_mutex_unlock(&device->pool_lock);
    void *scratch = NULL;
    if (error == cudaSuccess)
        error =
            cudaMallocFromPoolAsync(&scratch, (size_t)plan->workspace_bytes, device->pool, stream);
    if (error == cudaSuccess) {
        error = sd_cuda_launch(&device->gpu, problem, plan, stream, scratch);
        const cudaError_t freed = cudaFreeAsync(scratch, stream);
        error = error == cudaSuccess ? freed : error;
    }
    cudaThreadExchangeStreamCaptureMode(&mode);
    return error;
}

static softdot_status cuda_run(sd_device *device, const sd_problem *problem, const sd_plan *plan,
                               void *stream, void *workspace) {
    gpu_device *own = (gpu_device *)device;
    sd_cuda_plan detail;
    memcpy(&detail, plan->detail, sizeof detail);
    RETURN_ON_DEVICE(device, "queue the work",
                     detail.workspace_bytes && !workspace
                         ? launch_with_scratch(own, problem, &detail, stream)
                         : sd_cuda_launch(&own->gpu, problem, &detail, stream, workspace));
}

const sd_backend sd_cuda_backend = {
    .count = sd_cuda_count,
    .open = cuda_open,
    .close = cuda_close,
    .locate = sd_cuda_locate,
    .alloc = cuda_alloc,
    .free = cuda_free,
    .copy = cuda_copy,
    .synchronize = cuda_synchronize,
    .plan = cuda_plan,
    .run = cuda_run,
};
