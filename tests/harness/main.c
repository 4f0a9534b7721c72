#include <inttypes.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdatomic.h>

#include "tests/harness/array.h"

#define SKIPPED 77
#define FAILURES_SHOWN 10

extern const test_case softmax_value_cases[], softmax_shape_cases[], softmax_threshold_cases[],
    softmax_mask_cases[], softmax_logit_cases[], scheduler_cases[], softmax_slice_cases[],
    softmax_reproducible_cases[], softmax_long_sum_cases[], softmax_large_cases[], quantize_cases[],
    scaled_dot_cases[], error_cases[], model_error_cases[], context_cases[], thread_cases[],
    fork_cases[], fma_cases[], narrow_cases[], topology_cases[], planner_cases[],
    pinned_plan_cases[], stream_cases[], softmax_kernel_cases[], property_cases[],
    allocation_cases[], dot_kernel_cases[], dot_route_cases[], option_kernel_cases[],
    gpu_allocation_cases[], storage_cases[], storage_product_cases[], dot_gradient_cases[],
    exact_sum_cases[], gpu_surroundings_cases[], ptx_only_cases[], loss_cases[],
    linear_loss_cases[], sample_cases[], top_k_cases[], group_cases[], layer_cases[], fp8_cases[];

static const struct {
    const char *name;
    const test_case *cases;
} groups[] = {
    {"softmax_values", softmax_value_cases},
    {"softmax_shapes", softmax_shape_cases},
    {"softmax_thresholds", softmax_threshold_cases},
    {"softmax_logits", softmax_logit_cases},
    {"softmax_masks", softmax_mask_cases},
    {"softmax_slices", softmax_slice_cases},
    {"softmax_reproducible", softmax_reproducible_cases},
    {"softmax_long_sums", softmax_long_sum_cases},
    {"softmax_large", softmax_large_cases},
    {"quantize", quantize_cases},
    {"scaled_dot", scaled_dot_cases},
    {"storage", storage_cases},
    {"storage_products", storage_product_cases},
    {"dot_gradients", dot_gradient_cases},
    {"fp8", fp8_cases},
    {"loss", loss_cases},
    {"linear_loss", linear_loss_cases},
    {"sample", sample_cases},
    {"top_k", top_k_cases},
    {"groups", group_cases},
    {"experts", layer_cases},
    {"properties", property_cases},
    {"allocations", allocation_cases},
    {"errors", error_cases},
    {"model_errors", model_error_cases},
    {"contexts", context_cases},
    {"threads", thread_cases},
    {"fork", fork_cases},
    {"fma", fma_cases},
    {"narrow", narrow_cases},
    {"topology", topology_cases},
    {"planner", planner_cases},
    {"scheduler", scheduler_cases},
    {"pinned_plans", pinned_plan_cases},
#ifdef SD_HAVE_CUDA
    {"streams", stream_cases},
    {"dot_kernels", dot_kernel_cases},
    {"dot_routes", dot_route_cases},
    {"softmax_kernels", softmax_kernel_cases},
    {"option_kernels", option_kernel_cases},
    {"gpu_allocations", gpu_allocation_cases},
    {"exact_sums", exact_sum_cases},
    {"gpu_surroundings", gpu_surroundings_cases},
    {"ptx_only", ptx_only_cases},
#endif
};

softdot_context *target, *golden;
const char *target_level;

static const char *target_backend;
static _Thread_local char subject[512];
static atomic_int failures;
static uint64_t random_state;

void describe(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(subject, sizeof subject, format, arguments);
    va_end(arguments);
}

void report_failure(const char *file, int line, const char *format, ...) {
    if (++failures > FAILURES_SHOWN)
        return;
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    printf("  %s:%d: %s\n    in %s\n", strrchr(file, '/') + 1, line, message, subject);
}

void *allocate(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    if (!memory) {
        printf("cannot allocate %zu bytes\n", bytes);
        exit(EXIT_FAILURE);
    }
    return memory;
}

/* SplitMix64 */
uint64_t random_bits(void) {
    uint64_t z = random_state += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}

/* Near enough to normal: the sum of three uniform numbers, with variance 1. */
double random_normal(void) {
    const uint64_t bits = random_bits(), mask = (1 << 21) - 1;
    return (double)((bits & mask) + (bits >> 21 & mask) + (bits >> 42 & mask)) * 0x1.00000001p-20 -
           3;
}

static softdot_status create(int threads, softdot_context **ctx) {
    softdot_context_options options = SOFTDOT_CONTEXT_OPTIONS_INIT;
    options.threads = threads;
    if (strcmp(target_backend, "cpu") == 0)
        options.max_isa = target_level;
    return softdot_create(target_backend, &options, ctx);
}

softdot_context *open_target(int threads) {
    softdot_context *ctx;
    CHECK_OK(create(threads, &ctx));
    return ctx;
}

/* 0 if the target is there. Three threads divide work unevenly, and on any machine. */
static int start_target(const char *name) {
    const bool gpu = strcmp(name, "cuda") == 0;
    target_backend = gpu ? "cuda" : "cpu";
    target_level = gpu || strcmp(name, "cpu") == 0 ? NULL : name;
    const softdot_status status = create(3, &target);
    if (status != SOFTDOT_OK) {
        const char *required = getenv("SOFTDOT_REQUIRE_GPU");
        const bool skip = status == SOFTDOT_ERROR_UNAVAILABLE && !(required && *required == '1');
        printf("%s: %s\n", skip ? "skipped" : "failed", softdot_last_error());
        return skip ? SKIPPED : EXIT_FAILURE;
    }
    softdot_plan plan = SOFTDOT_PLAN_INIT;
    softdot_exec exec = SOFTDOT_EXEC_INIT;
    exec.dry_run = &plan;
    const softdot_tensor empty = softdot_matrix(NULL, SOFTDOT_F32, 0, 0);
    if (softdot_softmax(target, &empty, &empty, NULL, &exec) != SOFTDOT_OK)
        return EXIT_FAILURE;
    if (target_level && strcmp(plan.level, target_level) != 0) {
        printf("skipped: this processor's best level is %s\n", plan.level);
        return SKIPPED;
    }
    target_level = plan.level;
    return gpu && softdot_create("cpu", NULL, &golden) != SOFTDOT_OK ? EXIT_FAILURE : 0;
}

static int run_cases(const test_case *cases, const char *only, uint64_t seed) {
    int passed = 0, failed = 0;
    for (; cases->name; cases++) {
        if (only && strcmp(only, cases->name) != 0)
            continue;
        random_state = seed;
        failures = 0;
        protect_pages = false;
        describe("%s", cases->name);
        cases->run();
        printf("%s %s\n", failures ? "FAIL" : "ok  ", cases->name);
        ++*(failures ? &failed : &passed);
    }
    printf("%d passed, %d failed\n", passed, failed);
    return failed || !passed ? EXIT_FAILURE : EXIT_SUCCESS;
}

#ifdef SD_SANITIZED
/* LLVM's OpenMP runtime does not free the teams of threads that have ended. */
const char *__lsan_default_suppressions(void) {
    return "leak:libomp.so";
}
#endif

int main(int argc, char **argv) {
#ifdef __GLIBC__
    /* Fresh pages for every case would take longer than the cases do. */
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
    const test_case *cases = NULL;
    for (int g = 0; g < COUNT(groups) && argc >= 3; g++)
        if (strcmp(argv[2], groups[g].name) == 0)
            cases = groups[g].cases;
    if (!cases) {
        printf("usage: softdot-tests cpu|cuda|LEVEL GROUP [CASE]\ngroups:");
        for (int g = 0; g < COUNT(groups); g++)
            printf(" %s", groups[g].name);
        printf("\n");
        return EXIT_FAILURE;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    int status = start_target(argv[1]);
    if (status == 0) {
        const char *text = getenv("SOFTDOT_TEST_SEED");
        const uint64_t seed = text ? strtoull(text, NULL, 0) : 1;
        printf("%s; SOFTDOT_TEST_SEED=%" PRIu64 "\n", softdot_describe(target), seed);
        status = run_cases(cases, argc > 3 ? argv[3] : NULL, seed);
    }
    softdot_destroy(golden);
    softdot_destroy(target);
    return status;
}
