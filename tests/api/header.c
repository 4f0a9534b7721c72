/* The public header stands alone. This file is built as strict C99 and, copied, as C++. */
#include "softdot.h"

int main(void) {
    softdot_context_options context = SOFTDOT_CONTEXT_OPTIONS_INIT;
    softdot_softmax_options softmax = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    softdot_quantize_options quantize = SOFTDOT_QUANTIZE_OPTIONS_INIT;
    softdot_dequantize_options dequantize = SOFTDOT_DEQUANTIZE_OPTIONS_INIT;
    softdot_scaled_dot_options dot = SOFTDOT_SCALED_DOT_OPTIONS_INIT;
    softdot_exec exec = SOFTDOT_EXEC_INIT;
    softdot_plan plan = SOFTDOT_PLAN_INIT;

    float values[2] = {7, 7}, square = 0;
    uint8_t codes[2], scale;
    softdot_tensor x = softdot_matrix(values, SOFTDOT_F32, 1, 2);
    softdot_tensor c = softdot_matrix(&square, SOFTDOT_F32, 1, 1);
    softdot_operand q = softdot_operand_matrix(codes, &scale, SOFTDOT_E4M3, 1, 2);
    softdot_context *ctx = NULL;
    int failed = softdot_create("cpu", &context, &ctx) ||
                 softdot_softmax(ctx, &x, &x, &softmax, &exec) ||
                 softdot_quantize(ctx, &x, &q, &quantize, &exec) ||
                 softdot_dequantize(ctx, &q, &x, &dequantize, &exec) ||
                 softdot_scaled_dot(ctx, &q, &q, &c, &dot, &exec);
    exec.dry_run = &plan;
    failed = failed || softdot_softmax(ctx, &x, &x, NULL, &exec) || !plan.kernel;
    softdot_destroy(ctx);
    return failed || values[0] != 0.5F || square != 0.5F;
}
