/* Long products of ones, whose result counts the elements of K that were added. */
#include <inttypes.h>
#include <unistd.h>

#include "tests/cuda/routes.h"
#include "tests/cuda/workload.h"
#include "tests/harness/array.h"

#define ROWS INT64_C(256)
#define PITCH INT64_C(81920) /* elements; no K is longer */

static struct { void *bf16, *e4m3, *scales, *c; } ones;

static void *filled(int64_t count, uint16_t pattern) {
    uint16_t *values = allocate(2 * (size_t)count);
    void *memory;
    for (int64_t i = 0; i < count; i++)
        values[i] = pattern;
    CHECK_OK(softdot_alloc(target, 2 * (size_t)count, &memory));
    CHECK_OK(softdot_copy(target, memory, values, 2 * (size_t)count, NULL));
    free(values);
    return memory;
}

static softdot_operand operand_of_ones(softdot_dtype dtype, int64_t rows, int64_t k) {
    if (!ones.c) {
        ones.bf16 = filled(ROWS * PITCH, 0x3F80);
        ones.e4m3 = filled(ROWS * PITCH / 2, 0x3838);
        ones.scales = filled(ROWS * PITCH / 64, 0x7F7F);
        ones.c = filled(2 * ROWS * ROWS, 0);
    }
    return dtype == SOFTDOT_BF16 ? softdot_operand_matrix(ones.bf16, NULL, dtype, rows, k)
                                 : softdot_operand_matrix(ones.e4m3, ones.scales, dtype, rows, k);
}

static softdot_plan check_count(const softdot_context *ctx, softdot_dtype a_type, bool fast,
                                int64_t m, int64_t n, int64_t k) {
    const softdot_operand a = operand_of_ones(a_type, m, k),
                          b = operand_of_ones(SOFTDOT_E4M3, n, k);
    const softdot_tensor c = softdot_matrix(ones.c, SOFTDOT_F32, m, n);
    softdot_scaled_dot_options options = SOFTDOT_SCALED_DOT_OPTIONS_INIT;
    options.precision = fast;
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    CHECK_OK(softdot_scaled_dot(ctx, &a, &b, &c, &options, &exec));
    describe("%" PRId64 " x %" PRId64 " x %" PRId64 " on %s", m, n, k, plan.kernel);
    CHECK_CUDA(cudaMemset(ones.c, 0, sizeof(float) * (size_t)(m * n)));
    CHECK_OK(softdot_scaled_dot(ctx, &a, &b, &c, &options, NULL));
    static float sums[ROWS * ROWS];
    CHECK_OK(softdot_copy(target, sums, ones.c, sizeof(float) * (size_t)(m * n), NULL));
    for (int64_t i = 0; i < m * n; i++)
        if (!CHECK(sums[i] == (float)k, "element %" PRId64 " is %.9g", i, sums[i]))
            break;
    note_kernel(plan.kernel);
    return plan;
}

/* Just past the multiples at which parts of K come out even, and then anywhere. */
static int64_t ragged_k(int trial, int64_t grain) {
    const int64_t tails[] = {1, 8, 2, 16, 32, 5, 24};
    const int64_t k = trial < 252 ? INT64_C(2048) * (1 + trial / 7) + tails[trial % 7]
                                  : 2049 + random_below(PITCH - 2100);
    return sd_round_up(k, grain);
}

static void sweep(softdot_dtype a_type, bool fast, int64_t grain, const char *prefix) {
    const int64_t shapes[][2] = {{128, 128}, {16, 256}, {256, 64}};
    forget_kernels();
    for (int trial = 0; trial < 320; trial++)
        for (int s = 0; s < COUNT(shapes); s++) {
            const int before = library_products;
            const softdot_plan plan = check_count(target, a_type, fast, shapes[s][0], shapes[s][1],
                                                  ragged_k(trial, grain));
            const bool library = strncmp(plan.kernel, "dot_cublas", 10) == 0;
            CHECK(library == (library_products > before), "cuBLASLt ran against the plan");
            CHECK(forced.route != LIBRARY || library, "%s", plan.fallback);
        }
    if (prefix)
        check_reached(prefix);
}

static void the_planners_own_choices(void) {
    force(PLANNED, 0, 0);
    check_count(target, SOFTDOT_BF16, false, 128, 128, 32776);
    sweep(SOFTDOT_BF16, false, 1, NULL);
    sweep(SOFTDOT_E4M3, true, 8, NULL);
}

static void softdots_own_kernels(void) {
    force(MMA, 0, 0);
    sweep(SOFTDOT_BF16, false, 1, "dot_mma_64x64");
    for (int splits = 1; splits <= 8; splits += splits < 3 ? 2 : 5) {
        force(STREAM, 32, splits);
        sweep(SOFTDOT_BF16, false, 32, "dot_stream_32");
        force(WGMMA, 64, splits);
        if (on_hopper())
            sweep(SOFTDOT_BF16, false, 32, NULL);
        CHECK(!on_hopper() || was_reached("dot_wgmma"), "no case reached the wgmma kernel");
    }
    force(SMALL, 0, 0);
    for (int64_t k = 2080; k <= 4096 && on_hopper(); k += 32)
        CHECK(strcmp(check_count(target, SOFTDOT_BF16, false, 128, 128, k).kernel,
                     "dot_wgmma_small") == 0,
              "another kernel ran");
    force(PLANNED, 0, 0);
}

static void cublaslt(void) {
    const sd_library level = library_level();
    force(LIBRARY, 0, 0);
    if (level >= SD_LIBRARY_BF16)
        sweep(SOFTDOT_BF16, false, 1, "dot_cublas_bf16");
    if (level >= SD_LIBRARY_FP8 && on_hopper())
        sweep(SOFTDOT_E4M3, true, 32, "dot_cublas_fp8");
    force(PLANNED, 0, 0);
}

/* Runs a product that would use cuBLASLt, and checks that the verbose lines hold `words`. */
static softdot_plan check_verbose_lines(const char *words) {
    setenv("SOFTDOT_VERBOSE", "1", 1);
    softdot_context *ctx = open_target(0);
    unsetenv("SOFTDOT_VERBOSE");
    FILE *log = tmpfile();
    const int usual = dup(STDERR_FILENO);
    dup2(fileno(log), STDERR_FILENO);
    const softdot_plan plan = check_count(ctx, SOFTDOT_BF16, false, 256, 256, 4104);
    dup2(usual, STDERR_FILENO);
    close(usual);
    char text[1024] = "";
    rewind(log);
    text[fread(text, 1, sizeof text - 1, log)] = '\0';
    fclose(log);
    CHECK(strstr(text, words), "\"%s\" lacks \"%s\"", text, words);
    softdot_destroy(ctx);
    return plan;
}

static void a_fallback_shows(void) {
    if (!library_level())
        return;
    force(LIBRARY, 0, 0);
    CHECK(!check_verbose_lines("bytes of workspace\n").fallback, "there is a needless fallback");
    forced.library = REFUSES_TO_PLAN;
    const softdot_plan plan = check_verbose_lines("; fallback: cuBLASLt was told to refuse");
    CHECK(plan.fallback && !strstr(plan.kernel, "cublas"), "the plan names %s", plan.kernel);
    forced.library = REFUSES_TO_RUN;
    check_verbose_lines("; fallback: cuBLASLt refused to run");
    force(PLANNED, 0, 0);
}

const test_case exact_sum_cases[] = {
    CASE(the_planners_own_choices),
    CASE(softdots_own_kernels),
    CASE(cublaslt),
    CASE(a_fallback_shows),
    END_OF_CASES,
};
