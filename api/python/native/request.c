#include "request.h"

#include <stdatomic.h>
#include <stdio.h>

#define MOST_DEVICES 64

const int arrays_of[OPERATIONS] = {
    [SOFTMAX] = 4,         [BACKWARD] = 4, [STATS] = 5,      [FINISH] = 6,    [BACKWARD_STATS] = 4,
    [BACKWARD_FINISH] = 5, [QUANTIZE] = 5, [DEQUANTIZE] = 4, [SCALED_DOT] = 7};
const int outputs_of[OPERATIONS] = {
    [SOFTMAX] = 1,         [BACKWARD] = 1, [STATS] = 2,      [FINISH] = 1,    [BACKWARD_STATS] = 1,
    [BACKWARD_FINISH] = 1, [QUANTIZE] = 3, [DEQUANTIZE] = 1, [SCALED_DOT] = 1};

/* Host arrays get a "cpu" context of their own, so that they never start CUDA. */
softdot_status context_for(int device, const softdot_context **ctx) {
    static _Atomic(softdot_context *) contexts[1 + MOST_DEVICES + 1];
    /* The last slot stays empty: no such device can be opened. */
    _Atomic(softdot_context *) *slot =
        &contexts[1 + (device < MOST_DEVICES ? device : MOST_DEVICES)];
    softdot_context *known = atomic_load(slot), *made;
    if (!known) {
        char name[24] = "cpu";
        if (device != ON_HOST)
            snprintf(name, sizeof name, "cuda:%d", device);
        const softdot_status status = softdot_create(name, NULL, &made);
        if (status != SOFTDOT_OK)
            return status;
        if (atomic_compare_exchange_strong(slot, &known, made))
            known = made;
        else
            softdot_destroy(made);
    }
    *ctx = known;
    return SOFTDOT_OK;
}

/* A bias, mask or tensor scale, or NULL. One without axes broadcasts like one of a single element.
 */
static const softdot_tensor *optional(softdot_tensor *t) {
    if (t->dtype && t->rank == 0)
        t->shape[t->rank++] = 1;
    return t->dtype ? t : NULL;
}

/* False if rows of `k` elements are not what the array holds. */
static bool make_operand(softdot_tensor *arrays, int64_t k, bool swizzled,
                         softdot_operand *operand) {
    optional(&arrays[2]);
    *operand =
        (softdot_operand){sizeof *operand, arrays[0], arrays[1],
                          swizzled ? SOFTDOT_SCALES_SWIZZLED : SOFTDOT_SCALES_PLAIN, arrays[2]};
    softdot_tensor *elements = &operand->elements;
    if (!sd_is_quantized(elements->dtype) || elements->rank < 1)
        return true;
    const int64_t bytes = elements->shape[elements->rank - 1];
    elements->shape[elements->rank - 1] = k;
    return (int64_t)softdot_row_bytes(elements->dtype, k) == bytes;
}

static softdot_status call_softmax(const softdot_context *ctx, request *r,
                                   const softdot_exec *exec) {
    softdot_tensor *t = r->arrays;
    const int64_t axis = r->options[0] < INT32_MIN ? INT32_MIN : r->options[0],
                  flags = r->options[2];
    const bool forward = r->op == SOFTMAX || r->op == STATS || r->op == FINISH;
    const softdot_softmax_options o = {.size = sizeof o,
                                       .axis = (int32_t)(axis > INT32_MAX ? INT32_MAX : axis),
                                       .log = r->options[1] != 0,
                                       .scale = r->scale,
                                       .bias = forward ? optional(&t[1]) : NULL,
                                       .mask = optional(&t[2]),
                                       .causal = (flags & CAUSAL) != 0,
                                       .empty_rows = flags & ZERO_EMPTY ? SOFTDOT_EMPTY_ROWS_ZERO
                                                                        : SOFTDOT_EMPTY_ROWS_NAN,
                                       .reproducible = flags & REPRODUCIBLE};
    switch (r->op) {
    case SOFTMAX: return softdot_softmax(ctx, &t[0], &t[3], &o, exec);
    case BACKWARD: return softdot_softmax_backward(ctx, &t[0], &t[1], &t[3], &o, exec);
    case STATS: return softdot_softmax_stats(ctx, &t[0], &t[3], &t[4], &o, exec);
    case FINISH: return softdot_softmax_finish(ctx, &t[0], &t[3], &t[4], &t[5], &o, exec);
    case BACKWARD_STATS: return softdot_softmax_backward_stats(ctx, &t[0], &t[1], &t[3], &o, exec);
    default: return softdot_softmax_backward_finish(ctx, &t[0], &t[1], &t[3], &t[4], &o, exec);
    }
}

static softdot_status call(const softdot_context *ctx, request *r, softdot_operand *q) {
    softdot_tensor *t = r->arrays;
    const softdot_exec exec = {sizeof exec, r->stream, .dry_run = r->dry_run};
    const int32_t choice = (int32_t)(r->options[0] & CHOICE);
    const bool keep = r->op == QUANTIZE && optional(&t[1]);
    if (keep)
        q[0].tensor_scale = t[1];
    const softdot_quantize_options quantize = {sizeof quantize, choice, keep};
    const softdot_scaled_dot_options dot = {sizeof dot, choice, NULL};
    switch (r->op) {
    case QUANTIZE: return softdot_quantize(ctx, &t[0], &q[0], &quantize, &exec);
    case DEQUANTIZE: return softdot_dequantize(ctx, &q[0], &t[3], NULL, &exec);
    case SCALED_DOT: return softdot_scaled_dot(ctx, &q[0], &q[1], &t[6], &dot, &exec);
    default: return call_softmax(ctx, r, &exec);
    }
}

softdot_status run_request(request *r, const char **error) {
    softdot_operand q[2];
    if ((r->op >= QUANTIZE && !make_operand(r->arrays + (r->op == QUANTIZE ? 2 : 0), r->options[1],
                                            r->options[0] & FIRST_SWIZZLED, &q[0])) ||
        (r->op == SCALED_DOT &&
         !make_operand(r->arrays + 3, r->options[2], r->options[0] & SECOND_SWIZZLED, &q[1]))) {
        *error = "the last axis of an MXTensor's data does not hold k elements";
        return SOFTDOT_ERROR_ARGUMENT;
    }
    const softdot_context *ctx = NULL;
    softdot_status status = context_for(r->device, &ctx);
    if (status == SOFTDOT_OK)
        status = call(ctx, r, q);
    *error = softdot_last_error();
    return status;
}
