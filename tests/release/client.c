/* Calls every exported function, and sets every field that a CPU reads. */
#include "tests/release/client.h"

#include <math.h>
#include <string.h>

static void require_near(const float *got, const double *expected, int count) {
    for (int i = 0; i < count; i++)
        REQUIRE(fabs(got[i] - expected[i]) < 1e-6);
}

static softdot_context *open_context(void) {
    softdot_context_options options = SOFTDOT_CONTEXT_OPTIONS_INIT;
    options.max_isa = "portable";
    options.max_arch = "sm80";
    options.threads = 1;
    softdot_context *ctx;
    REQUIRE(softdot_create("abacus", &options, &ctx) == SOFTDOT_ERROR_ARGUMENT);
    REQUIRE(strstr(softdot_last_error(), "abacus"));
    CALL(softdot_create("cpu", &options, &ctx));
    REQUIRE(softdot_thread_count(ctx) == 1 && strstr(softdot_describe(ctx), "portable"));
    REQUIRE(softdot_device_count() >= 1 && strcmp(softdot_device_name(0), "cpu") == 0);
    REQUIRE(strtol(softdot_version(), NULL, 10) >= SOFTDOT_VERSION_MAJOR);
    return ctx;
}

static void check_masks(const softdot_context *ctx) {
    /* 2x + bias is 3 everywhere. The causal mask ends row 0 early, and the other empties row 2. */
    float values[3][4] = {{0, 1, 2, 3}, {0, 1, 2, 3}, {0, 1, 2, 3}}, added[] = {3, 1, -1, -3};
    const uint8_t kept[3][4] = {{1, 1, 1, 1}, {0, 1, 0, 1}, {0, 0, 0, 0}};
    const softdot_tensor x = softdot_matrix(values, SOFTDOT_F32, 3, 4);
    const softdot_tensor bias = softdot_contiguous(added, SOFTDOT_F32, 1, (const int64_t[]){4});
    const softdot_tensor mask = softdot_matrix(kept, SOFTDOT_BOOL, 3, 4);
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.scale = 2;
    options.bias = &bias;
    options.mask = &mask;
    options.causal = 1;
    options.reproducible = 1;
    options.empty_rows = SOFTDOT_EMPTY_ROWS_ZERO;
    CALL(softdot_softmax(ctx, &x, &x, &options, NULL));
    require_near(values[0], (const double[]){0.5, 0.5, 0, 0}, 4);
    require_near(values[1], (const double[]){0, 1, 0, 0}, 4);
    require_near(values[2], (const double[]){0, 0, 0, 0}, 4);
}

static void check_slices(const softdot_context *ctx) {
    float xs[] = {5, 5}, ys[2], dys[] = {1, 3}, whole[2], sliced[2];
    double largest = 0, total = 0;
    const softdot_tensor x = softdot_matrix(xs, SOFTDOT_F32, 2, 1);
    const softdot_tensor y = softdot_matrix(ys, SOFTDOT_F32, 2, 1);
    const softdot_tensor dy = softdot_matrix(dys, SOFTDOT_F32, 2, 1);
    const softdot_tensor max = softdot_matrix(&largest, SOFTDOT_F64, 1, 1);
    const softdot_tensor sum = softdot_matrix(&total, SOFTDOT_F64, 1, 1);
    softdot_softmax_options options = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    options.axis = 0;
    options.log = 1;
    CALL(softdot_softmax_stats(ctx, &x, &max, &sum, &options, NULL));
    REQUIRE(largest == 5 && total == 2);
    CALL(softdot_softmax_finish(ctx, &x, &max, &sum, &y, &options, NULL));
    require_near(ys, (const double[]){log(0.5), log(0.5)}, 2);

    softdot_tensor dx = softdot_matrix(whole, SOFTDOT_F32, 2, 1);
    CALL(softdot_softmax_backward(ctx, &y, &dy, &dx, &options, NULL));
    require_near(whole, (const double[]){-1, 1}, 2);
    dx.data = sliced;
    CALL(softdot_softmax_backward_stats(ctx, &y, &dy, &sum, &options, NULL));
    CALL(softdot_softmax_backward_finish(ctx, &y, &dy, &sum, &dx, &options, NULL));
    require_near(sliced, (const double[]){-1, 1}, 2);
}

static void check_product(const softdot_context *ctx) {
    const float values[2] = {3, -6};
    float given = 0.5F, result = 0;
    uint8_t codes = 0, scales[SOFTDOT_SWIZZLED_BYTES(1, 1)] = {0};
    const softdot_operand a = softdot_operand_matrix(values, NULL, SOFTDOT_F32, 1, 2);
    softdot_operand b = softdot_operand_swizzled(&codes, scales, SOFTDOT_NVFP4, 1, 2);
    b.tensor_scale = softdot_matrix(&given, SOFTDOT_F32, 1, 1);
    softdot_quantize_options keeping = SOFTDOT_QUANTIZE_OPTIONS_INIT;
    keeping.keep_tensor_scale = 1;
    CALL(softdot_quantize(ctx, &a.elements, &b, &keeping, NULL));
    REQUIRE(given == 0.5F && codes == 0xF5 && scales[0] == 0x40);

    softdot_scaled_dot_options options = SOFTDOT_SCALED_DOT_OPTIONS_INIT;
    options.precision = SOFTDOT_PRECISION_FAST;
    softdot_plan plan = SOFTDOT_PLAN_INIT;
    softdot_exec exec = SOFTDOT_EXEC_INIT;
    exec.dry_run = &plan;
    softdot_tensor c = softdot_matrix(NULL, SOFTDOT_F32, 1, 1);
    CALL(softdot_alloc(ctx, sizeof result, &c.data));
    CALL(softdot_scaled_dot(ctx, &a, &b, &c, &options, &exec));
    REQUIRE(strcmp(plan.backend, "cpu") == 0 && strcmp(plan.level, "portable") == 0 && plan.kernel);
    exec.dry_run = NULL;
    exec.workspace_bytes = plan.workspace_bytes;
    CALL(softdot_alloc(ctx, exec.workspace_bytes, &exec.workspace));
    CALL(softdot_scaled_dot(ctx, &a, &b, &c, &options, &exec));
    CALL(softdot_synchronize(ctx, exec.stream));
    CALL(softdot_copy(ctx, &result, c.data, sizeof result, exec.stream));
    REQUIRE(result == 45);
    CALL(softdot_free(ctx, exec.workspace));
    CALL(softdot_free(ctx, c.data));
}

int main(void) {
    softdot_context *ctx = open_context();
    check_masks(ctx);
    check_slices(ctx);
    check_product(ctx);
    check_stored_bytes(ctx);
    softdot_destroy(ctx);
    return 0;
}
