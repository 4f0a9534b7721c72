#include "request.h"

#include "arguments.h"
#include "contexts.h"

const binding *binding_in(const void *bytes, size_t size) {
    const binding *b = bytes;
    bool valid = size == sizeof *b && b->call < CALL_COUNT && b->options <= MOST_ARGUMENTS &&
                 b->arrays <= MOST_ARGUMENTS && b->inputs <= b->arrays;
    for (int i = 0; valid && i < MOST_ARGUMENTS; i++)
        valid = b->option[i] <= OPTION_COUNT && b->array[i] < ARRAY_COUNT;
    return valid ? b : NULL;
}

static softdot_status call_softmax(const softdot_context *ctx, const request *r) {
    const softdot_softmax_options o = {
        .size = sizeof o,
        .axis = (int32_t)integer(OPTION(axis), INT32_MAX),
        .log = OPTION(log) != 0,
        .scale = OPTION(scale),
        .bias = with_axis(ARRAY(bias)),
        .mask = with_axis(ARRAY(mask)),
        .causal = OPTION(causal) != 0,
        .empty_rows = OPTION(zero_empty) != 0 ? SOFTDOT_EMPTY_ROWS_ZERO : SOFTDOT_EMPTY_ROWS_NAN,
        .reproducible = OPTION(reproducible) != 0,
        .softcap = OPTION(softcap),
        .window = integer(OPTION(window), INT64_MAX),
        .line_scale = with_axis(ARRAY(line_scale)),
        .sink = with_axis(ARRAY(sink)),
        .logsumexp = ARRAY(logsumexp),
        .dsink = ARRAY(dsink),
        .dscale = ARRAY(dscale),
        .x = ARRAY(x)};
    const softdot_tensor *x = ARRAY(x), *y = ARRAY(y), *dx = ARRAY(dx), *dy = ARRAY(dy),
                         *max = ARRAY(max), *sum = ARRAY(sum);
    const softdot_exec *exec = &r->exec;
    switch (r->call) {
    case CALL_softmax: return softdot_softmax(ctx, x, y, &o, exec);
    case CALL_softmax_backward: return softdot_softmax_backward(ctx, y, dy, dx, &o, exec);
    case CALL_logsumexp: return softdot_logsumexp(ctx, x, o.logsumexp, &o, exec);
    case CALL_logsumexp_backward:
        return softdot_logsumexp_backward(ctx, x, ARRAY(dlogsumexp), dx, &o, exec);
    case CALL_softmax_stats: return softdot_softmax_stats(ctx, x, max, sum, &o, exec);
    case CALL_softmax_finish: return softdot_softmax_finish(ctx, x, max, sum, y, &o, exec);
    case CALL_softmax_backward_stats:
        return softdot_softmax_backward_stats(ctx, y, dy, sum, &o, exec);
    default: return softdot_softmax_backward_finish(ctx, y, dy, sum, dx, &o, exec);
    }
}

static softdot_tensor or_unset(const softdot_tensor *t) {
    return t ? *t : (softdot_tensor)SOFTDOT_NO_TENSOR;
}

softdot_status make_operand(softdot_tensor *const *arrays, const double *options,
                            softdot_operand *q) {
    const int64_t format = integer(options[0], INT32_MAX), k = integer(options[1], INT64_MAX);
    *q = (softdot_operand){sizeof *q,
                           or_unset(arrays[0]),
                           or_unset(arrays[1]),
                           format & SWIZZLED ? SOFTDOT_SCALES_SWIZZLED : SOFTDOT_SCALES_PLAIN,
                           or_unset(with_axis(arrays[2])),
                           format % BLOCK_COLUMNS / BLOCK_ROWS,
                           format / BLOCK_COLUMNS};
    softdot_tensor *elements = &q->elements;
    if (!format || elements->rank < 1)
        return SOFTDOT_OK;
    const softdot_dtype dtype = (softdot_dtype)(format % SWIZZLED);
    const bool byte_scales = !arrays[1] || q->scales.dtype == SOFTDOT_INT8;
    const bool bytes = elements->dtype == SOFTDOT_INT8 && (byte_scales || dtype == SOFTDOT_FP8);
    const int64_t row_bytes = elements->shape[elements->rank - 1];
    elements->dtype = dtype;
    elements->shape[elements->rank - 1] = k;
    if (byte_scales)
        q->scales.dtype = dtype == SOFTDOT_FP8 ? SOFTDOT_E8M0 : sd_scale_type(dtype);
    if (bytes && (int64_t)softdot_row_bytes(elements->dtype, k) == row_bytes)
        return SOFTDOT_OK;
    sd_enter("softdot");
    return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                   "an MXTensor's arrays must be uint8, with k elements in each row of data");
}

static softdot_status call_conversion(const softdot_context *ctx, const request *r) {
    softdot_operand q;
    SD_TRY(MAKE_OPERAND(q));
    if (r->call == CALL_dequantize)
        return softdot_dequantize(ctx, &q, ARRAY(x), NULL, &r->exec);
    const softdot_tensor *given = with_axis(ARRAY(given_tensor_scale));
    if (given)
        q.tensor_scale = *given;
    const softdot_quantize_options o = {sizeof o, (int32_t)integer(OPTION(rounding), INT32_MAX),
                                        given != NULL};
    return softdot_quantize(ctx, ARRAY(x), &q, &o, &r->exec);
}

static softdot_status call_dot(const softdot_context *ctx, const request *r) {
    softdot_operand a, b;
    SD_TRY(MAKE_OPERAND(a));
    SD_TRY(MAKE_OPERAND(b));
    const softdot_scaled_dot_options o = {sizeof o, integer(OPTION(precision), INT32_MAX),
                                          with_axis(ARRAY(bias)), OPTION(reproducible) != 0,
                                          ARRAY(offsets)};
    return ARRAY(c) ? softdot_scaled_dot(ctx, &a, &b, ARRAY(c), &o, &r->exec)
                    : softdot_scaled_dot_backward(ctx, &a, &b, ARRAY(dc), ARRAY(da), ARRAY(db),
                                                  ARRAY(dbias), &o, &r->exec);
}

static softdot_status call(const request *r) {
    const softdot_context *ctx = NULL;
    SD_TRY(context_for(r->device, r->threads, &ctx));
    switch (r->call) {
    case CALL_quantize:
    case CALL_dequantize: return call_conversion(ctx, r);
    case CALL_scaled_dot:
    case CALL_scaled_dot_backward:
    case CALL_grouped_dot:
    case CALL_grouped_dot_backward: return call_dot(ctx, r);
    case CALL_loss:
    case CALL_loss_stats:
    case CALL_loss_backward:
    case CALL_linear_loss:
    case CALL_linear_loss_stats:
    case CALL_linear_loss_backward: return call_loss(ctx, r);
    case CALL_sample: return call_sample(ctx, r);
    case CALL_top_k_softmax:
    case CALL_top_k_softmax_backward: return call_top_k(ctx, r);
    case CALL_experts:
    case CALL_experts_backward: return call_experts(ctx, r);
    default: return call_softmax(ctx, r);
    }
}

softdot_status run_request(const request *r, const char **error) {
    const softdot_status status = call(r);
    *error = softdot_last_error();
    return status;
}
