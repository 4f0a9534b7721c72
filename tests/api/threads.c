/* The CPU gives the same bits however it is threaded, and wherever it is called from. */
#include <fenv.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "tests/harness/array.h"

#define INPUT_FLOATS 1200000

static float *input;

static uint64_t checksum(uint64_t sum, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        sum = (sum ^ ((const unsigned char *)data)[i]) * 0x100000001B3;
    return sum;
}

/* Two experts with few tokens and with many, under each activation. */
static uint64_t run_experts(const softdot_context *ctx, uint64_t sum, float *out) {
    enum { TOKENS = 100, HIDDEN = 200, INNER = 403 };
    int32_t chosen[TOKENS];
    for (int t = 0; t < TOKENS; t++)
        chosen[t] = t % 40 == 0;
    const softdot_tensor x = softdot_matrix(input, SOFTDOT_F32, TOKENS, HIDDEN),
                         indices = softdot_matrix(chosen, SOFTDOT_I32, TOKENS, 1),
                         weights = softdot_matrix(input + 32, SOFTDOT_F32, TOKENS, 1),
                         y = softdot_matrix(out, SOFTDOT_F32, TOKENS, HIDDEN);
    softdot_operand gate_up = softdot_operand_matrix(input, NULL, SOFTDOT_F32, 1, 1),
                    down = gate_up;
    gate_up.elements =
        softdot_contiguous(input, SOFTDOT_F32, 3, (int64_t[]){2, INT64_C(2) * INNER, HIDDEN});
    down.elements = softdot_contiguous(input, SOFTDOT_F32, 3, (int64_t[]){2, HIDDEN, INNER});
    softdot_experts_options options = SOFTDOT_EXPERTS_OPTIONS_INIT;
    for (options.activation = 0; options.activation < 2; options.activation++) {
        CHECK_OK(softdot_experts(ctx, &x, &indices, &weights, &gate_up, &down, &y, &options, NULL));
        sum = checksum(sum, out, sizeof(float) * TOKENS * HIDDEN);
    }
    return sum;
}

/* A checksum over one call of each loop nest. */
static uint64_t run_everything(const softdot_context *ctx) {
    const int64_t shapes[][3] = {{999, 100, 1}, {7, 9000, 1},   {1, 131072, 1}, {2, 540000, 1},
                                 {1, 500, 300}, {1, 30000, 40}, {1, 20000, 10}, {9000, 7, 1},
                                 {3000, 9, 3},  {4, 300, 700}};
    float *out = allocate(sizeof(float) * INPUT_FLOATS);
    uint64_t sum = 0;
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.axis = 1;
    for (int s = 0; s < COUNT(shapes); s++) {
        const softdot_tensor x = softdot_contiguous(input, SOFTDOT_F32, 3, shapes[s]);
        const softdot_tensor y = softdot_contiguous(out, SOFTDOT_F32, 3, shapes[s]);
        const size_t bytes = sizeof(float) * (size_t)(shapes[s][0] * shapes[s][1] * shapes[s][2]);
        CHECK_OK(softdot_softmax(ctx, &x, &y, &options, NULL));
        sum = checksum(sum, out, bytes);
        CHECK_OK(softdot_softmax_backward(ctx, &y, &x, &y, &options, NULL));
        sum = checksum(sum, out, bytes);
        if (s % 3 == 0 || bytes > 1000000)
            continue;
        softdot_softmax_options biased = options;
        biased.bias = &x;
        biased.reproducible = s % 3 == 1;
        CHECK_OK(softdot_softmax(ctx, &x, &y, &biased, NULL));
        sum = checksum(sum, out, bytes);
    }
    const int64_t n = 700, k = 600;
    uint8_t *bytes = allocate((size_t)(n * k * 2));
    const softdot_tensor weights = softdot_matrix(input, SOFTDOT_F32, n, k);
    float tensor_scale = 0;
    softdot_operand b[] = {softdot_operand_matrix(bytes, bytes + n * k, SOFTDOT_E4M3, n, k),
                           softdot_operand_swizzled(bytes + n * k / 4 * 5, bytes + n * k / 4 * 7,
                                                    SOFTDOT_NVFP4, n, k)};
    b[1].tensor_scale = softdot_matrix(&tensor_scale, SOFTDOT_F32, 1, 1);
    for (int i = 0; i < COUNT(b); i++)
        CHECK_OK(softdot_quantize(ctx, &weights, &b[i], NULL, NULL));
    sum = checksum(sum, bytes, (size_t)(n * k * 2));
    const int64_t rows[] = {1, 3, 32, 100, 197};
    for (int i = 0; i < COUNT(rows); i++) {
        const int64_t m = rows[i];
        const softdot_operand a = softdot_operand_matrix(input, NULL, SOFTDOT_F32, m, k);
        const softdot_tensor c = softdot_matrix(out, SOFTDOT_F32, m, n);
        CHECK_OK(softdot_scaled_dot(ctx, &a, &b[i % 2], &c, NULL, NULL));
        sum = checksum(sum, out, sizeof(float) * (size_t)(m * n));
    }
    /* Those bytes as integer formats, with one scale that is too large for integer sums. */
    const softdot_operand left = softdot_operand_matrix(bytes, bytes + n * k, SOFTDOT_INT8, 50, k),
                          right = softdot_operand_matrix(bytes, bytes + n * k, SOFTDOT_E2M1, n, k);
    bytes[n * k + 40] = 200;
    const softdot_tensor c = softdot_matrix(out, SOFTDOT_F32, 50, n);
    CHECK_OK(softdot_scaled_dot(ctx, &left, &right, &c, NULL, NULL));
    sum = checksum(sum, out, sizeof(float) * (size_t)(50 * n));
    sum = run_experts(ctx, sum, out);
    free(bytes);
    free(out);
    return sum;
}

/* The checksum on the target, over an input with a block of subnormals. */
static uint64_t reference(void) {
    if (!input)
        input = allocate(sizeof(float) * INPUT_FLOATS);
    for (int i = 0; i < INPUT_FLOATS; i++)
        input[i] = (float)(random_normal() * (i < 32 ? 1e-39 : 3));
    return run_everything(target);
}

static void any_thread_count(void) {
    const uint64_t expected = reference();
    const int counts[] = {1, 2, 16};
    for (int i = 0; i < COUNT(counts); i++) {
        softdot_context *ctx = open_target(counts[i]);
        CHECK(run_everything(ctx) == expected, "%d threads give other bits", counts[i]);
        softdot_destroy(ctx);
    }
}

static void *run_in_thread(void *sum) {
    *(uint64_t *)sum = run_everything(target);
    return NULL;
}

static void threads_share_a_context(void) {
    const uint64_t expected = reference();
    pthread_t threads[8];
    uint64_t sums[8] = {0};
    for (int i = 0; i < COUNT(threads); i++)
        pthread_create(&threads[i], NULL, run_in_thread, &sums[i]);
    for (int i = 0; i < COUNT(threads); i++) {
        pthread_join(threads[i], NULL);
        CHECK(sums[i] == expected, "thread %d got other bits", i);
    }
}

static void inside_a_callers_parallel_region(void) {
    const uint64_t expected = reference();
#ifdef _OPENMP
#pragma omp parallel num_threads(2)
#endif
    CHECK(run_everything(target) == expected, "the bits differ");
}

static void a_forked_child_finishes(void) {
    const uint64_t expected = reference();
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        _exit(run_everything(target) != expected);
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0, "the child ended with status %#x",
          status);
}

static void the_callers_float_mode_is_ignored_and_kept(void) {
    const uint64_t expected = reference();
    fenv_t saved;
    fegetenv(&saved);
#ifdef __x86_64__
    const unsigned flush = 0x8040;
    _mm_setcsr(_mm_getcsr() | flush);
    CHECK(run_everything(target) == expected && (_mm_getcsr() & flush) == flush,
          "flush-to-zero matters");
#endif
    fesetround(FE_TOWARDZERO);
    CHECK(run_everything(target) == expected && fegetround() == FE_TOWARDZERO,
          "the rounding mode matters");
    fesetenv(&saved);
}

const test_case thread_cases[] = {
    CASE(any_thread_count),
    CASE(threads_share_a_context),
    CASE(inside_a_callers_parallel_region),
    CASE(the_callers_float_mode_is_ignored_and_kept),
    END_OF_CASES,
};

const test_case fork_cases[] = {CASE(a_forked_child_finishes), END_OF_CASES};
