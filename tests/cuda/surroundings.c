/* GPUs that are not what their name promises: a part of one, one that runs the PTX, one without
 * memory pools, and one whose driver is too old. The linker lets these cases change what the
 * library is told. */
#include <cuda.h>

#include "cuda/kernels.h"
#include "cuda/survey.h"
#include "tests/cuda/routes.h"
#include "tests/cuda/workload.h"
#include "tests/mx/product.h"
#include "tests/softmax/check.h"

extern const test_case stream_cases[];

static struct {
    bool no_pools, hopper_code;
    cudaError_t loading_error;
} pretence;

static _Thread_local sd_gpu surveyed; /* for the latest plan */

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
void __real_sd_open_survey(sd_survey *survey, const struct cudaDeviceProp *device,
                           const sd_caps *caps);
cudaError_t __real_sd_survey_context(sd_survey *survey, unsigned long long context, sd_gpu *gpu);
cudaError_t __real_cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel);

void __wrap_sd_open_survey(sd_survey *survey, const struct cudaDeviceProp *device,
                           const sd_caps *caps) {
    struct cudaDeviceProp told = *device;
    told.memoryPoolsSupported &= !pretence.no_pools;
    __real_sd_open_survey(survey, &told, caps);
}

cudaError_t __wrap_sd_survey_context(sd_survey *survey, unsigned long long context, sd_gpu *gpu) {
    const cudaError_t error = __real_sd_survey_context(survey, context, gpu);
    surveyed = *gpu;
    return error;
}

cudaError_t __wrap_cudaFuncGetAttributes(struct cudaFuncAttributes *attributes,
                                         const void *kernel) {
    const cudaError_t error = __real_cudaFuncGetAttributes(attributes, kernel);
    if (pretence.hopper_code)
        attributes->maxThreadsPerBlock = SD_PROBE_THREADS(true);
    return pretence.loading_error ? pretence.loading_error : error;
}
// NOLINTEND(bugprone-reserved-identifier)

/* The calls for which a whole H100 uses its largest clusters, and cuBLASLt. */
static void check_calls_that_use_clusters(void) {
    check_softmax((softmax_case){SHAPE(1, 50257), .axis = 1});
    check_softmax((softmax_case){SHAPE(2, 131072), .axis = 1});
    check_softmax((softmax_case){SHAPE(2, 131072), 1, .backward = true});
    check_softmax((softmax_case){SHAPE(2, 70000), 1, .reproducible = true});
    check_softmax((softmax_case){SHAPE(8192, 10), .axis = 0});
    check_softmax((softmax_case){SHAPE(9000, 301), 0, .in = SOFTDOT_BF16});
    const int64_t shapes[][3] = {
        {1, 256, 16384}, {128, 256, 4096}, {128, 4096, 4096}, {1536, 2048, 1024}};
    for (int i = 0; i < COUNT(shapes); i++)
        check_dense(SOFTDOT_BF16, SOFTDOT_E2M1, shapes[i][0], shapes[i][1], shapes[i][2]);
}

/* ---- Green contexts ---- */

#if CUDA_VERSION >= 12050
static void look_up(const char *name, void *slot) {
    CHECK_CUDA(cudaGetDriverEntryPointByVersion(name, slot, 12050, cudaEnableDefault, NULL));
}

#define DRIVER(function, ...)                                                                      \
    do {                                                                                           \
        __typeof__(function) *address = NULL;                                                      \
        look_up(#function, &address);                                                              \
        CHECK(address &&address(__VA_ARGS__) == CUDA_SUCCESS, "%s failed", #function);             \
    } while (0)

static CUgreenCtx make_green_context(unsigned multiprocessors, unsigned flags, int *granted) {
    CUdevResource whole = {0}, part = {0};
    CUdevResourceDesc description = NULL;
    CUgreenCtx green = NULL;
    unsigned groups = 1;
    DRIVER(cuDeviceGetDevResource, 0, &whole, CU_DEV_RESOURCE_TYPE_SM);
    multiprocessors = (unsigned)sd_min(multiprocessors, whole.sm.smCount / 2);
    DRIVER(cuDevSmResourceSplitByCount, &part, &groups, &whole, NULL, flags, multiprocessors);
    DRIVER(cuDevResourceGenerateDesc, &description, &part, 1);
    DRIVER(cuGreenCtxCreate, &green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    *granted = (int)part.sm.smCount;
    return green;
}

/* The green context is current, and then only the stream belongs to it. */
static void check_green_context(unsigned multiprocessors, unsigned flags) {
    int granted = 0;
    CUgreenCtx green = make_green_context(multiprocessors, flags, &granted);
    CUcontext context = NULL;
    DRIVER(cuCtxFromGreenCtx, &context, green);
    DRIVER(cuCtxPushCurrent, context);
    check_calls_that_use_clusters();
    printf("  %d multiprocessors, clusters of %d\n", surveyed.multiprocessors,
           surveyed.max_cluster);
    CHECK(surveyed.multiprocessors == granted, "the context has %d", granted);
    DRIVER(cuCtxPopCurrent, &context);

    workload w = make_workload(target);
    cudaStream_t own = w.stream;
    CHECK_CUDA(cudaStreamSynchronize(own));
    DRIVER(cuGreenCtxStreamCreate, &w.stream, green, CU_STREAM_NON_BLOCKING, 0);
    queue_every_call(&w);
    CHECK(surveyed.multiprocessors == granted, "the stream's context was not asked");
    CHECK_OK(softdot_synchronize(target, w.stream));
    CHECK_CUDA(cudaStreamDestroy(w.stream));
    w.stream = own;
    queue_every_call(&w);
    CHECK(surveyed.multiprocessors > granted, "the whole GPU is taken for its part");
    check_outputs(&w);
    free_workload(&w);
    DRIVER(cuGreenCtxDestroy, green);
}

static void green_contexts(void) {
    check_green_context(64, 0);
    check_green_context(16, 0);
    check_green_context(8, CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING);
}
#endif

/* ---- No pools ---- */

static void streams_and_graphs_without_pools(void) {
    softdot_context *usual = target;
    pretence.no_pools = true;
    target = open_target(0);
    check_calls_that_use_clusters();
    CHECK(!surveyed.pools, "the library believes in pools");
    for (const test_case *c = stream_cases; c->name; c++)
        c->run();
    softdot_destroy(target);
    pretence.no_pools = false;
    target = usual;
}

/* ---- The code that was loaded ---- */

static void an_old_driver_is_named(void) {
    softdot_context *ctx = open_target(0);
    void *memory;
    CHECK_OK(softdot_alloc(ctx, 4, &memory));
    const softdot_tensor x = softdot_matrix(memory, SOFTDOT_F32, 1, 1);
    pretence.loading_error = cudaErrorUnsupportedPtxVersion;
    CHECK(softdot_softmax(ctx, &x, &x, NULL, NULL) == SOFTDOT_ERROR_UNAVAILABLE &&
              strstr(softdot_last_error(), "is too old for this build's PTX") &&
              strstr(softdot_last_error(), "CMAKE_CUDA_ARCHITECTURES="),
          "%s", softdot_last_error());
    pretence.loading_error = cudaSuccess;
    CHECK_OK(softdot_free(ctx, memory));
    softdot_destroy(ctx);
}

const test_case gpu_surroundings_cases[] = {
#if CUDA_VERSION >= 12050
    CASE(green_contexts),
#endif
    CASE(streams_and_graphs_without_pools),
    CASE(an_old_driver_is_named),
    END_OF_CASES,
};

/* These run with the driver told to ignore machine code. */

static void plans_follow_the_ptx(void) {
    CHECK(strcmp(target_level, "sm80") == 0, "the level is %s", target_level);
    check_softmax((softmax_case){SHAPE(2, 131072), .axis = 1});
    check_dense(SOFTDOT_BF16, SOFTDOT_E2M1, 128, 4096, 4096);
}

/* Afterwards the process cannot use the GPU. */
static void a_kernel_without_its_body_traps(void) {
    if (surveyed.generation != 9) {
        printf("skipped: only Hopper could be mistaken for Hopper\n");
        return;
    }
    pretence.hopper_code = true;
    softdot_context *ctx = open_target(0);
    void *memory;
    CHECK_OK(softdot_alloc(ctx, 1 << 20, &memory));
    const softdot_operand a = softdot_operand_matrix(memory, NULL, SOFTDOT_BF16, 64, 64);
    const softdot_tensor c = softdot_matrix((char *)memory + (1 << 19), SOFTDOT_F32, 64, 64);
    force(SMALL, 0, 0);
    CHECK_OK(softdot_scaled_dot(ctx, &a, &a, &c, NULL, NULL));
    CHECK(softdot_synchronize(ctx, NULL) == SOFTDOT_ERROR_DEVICE, "the empty kernel succeeded");
    softdot_destroy(ctx);
}

const test_case ptx_only_cases[] = {CASE(plans_follow_the_ptx),
                                    CASE(a_kernel_without_its_body_traps), END_OF_CASES};
