/* Quantise and dequantise: arguments to a problem. */
#include <inttypes.h>

#include "api/dispatch.h"
#include "api/problems.h"
#include "backends/loops.h"

static void reduce(const sd_view *plain, const sd_checked_operand *q, sd_convert_problem *p) {
    const int last = plain->rank - 1;
    p->matrix_rows = last > 0 ? plain->shape[last - 1] : 1;
    p->plain = plain->data;
    p->plain_type = plain->dtype;
    p->k = plain->shape[last];
    p->plain_stride = p->k > 1 ? plain->stride[last] : sd_unit_bytes(plain->dtype);
    p->q = sd_matrix_of(q);
    for (int d = 0; d < last; d++) {
        const bool counted = q->swizzled && d == last - 1;
        const int64_t stride[SD_MAX_VIEWS] = {[SD_PLAIN] = plain->stride[d],
                                              [SD_ELEMENTS] = q->elements->stride[d],
                                              [SD_SCALES] = counted ? 0 : q->scales->stride[d],
                                              [SD_TENSOR_SCALE] = q->tensor_scale->stride[d],
                                              [SD_ROW] = counted};
        sd_add_loop(&p->rows, plain->shape[d], stride);
    }
    sd_finish_loops(&p->rows);
}

static softdot_status check_options(const softdot_quantize_options *o,
                                    const sd_checked_operand *q) {
    if (o->rounding != SOFTDOT_ROUNDING_FLOOR && o->rounding != SOFTDOT_ROUNDING_RCEIL)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.rounding is %" PRId32
                       ", but must be SOFTDOT_ROUNDING_FLOOR or SOFTDOT_ROUNDING_RCEIL",
                       o->rounding);
    if (o->rounding == SOFTDOT_ROUNDING_RCEIL && q->elements->dtype == SOFTDOT_NVFP4)
        return sd_fail(
            SOFTDOT_ERROR_ARGUMENT,
            "options.rounding is rceil, but the scales of nvfp4 always round to nearest");
    if (o->keep_tensor_scale && q->elements->count && !q->tensor_scale->count)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.keep_tensor_scale is set, but q.tensor_scale is not");
    return SOFTDOT_OK;
}

softdot_status softdot_quantize(const softdot_context *ctx, const softdot_tensor *x,
                                const softdot_operand *q, const softdot_quantize_options *options,
                                const softdot_exec *exec) {
    sd_enter(__func__);
    sd_view views[4], *plain = &views[3];
    sd_checked_operand to = {&views[0], &views[1], &views[2], false};
    SD_TRY(sd_check_view(x, "x", SD_FLOAT_TYPES, plain));
    SD_TRY(sd_check_operand(q, SD_OPERAND_NAMES("q"), SD_QUANTIZED_TYPES, &to));
    SD_TRY(sd_check_same_shape(to.elements, plain));
    softdot_quantize_options o = SOFTDOT_QUANTIZE_OPTIONS_INIT;
    SD_TRY(sd_read_struct(options, &o, SD_SIZE_THROUGH(softdot_quantize_options, keep_tensor_scale),
                          "options", "SOFTDOT_QUANTIZE_OPTIONS_INIT"));
    SD_TRY(check_options(&o, &to));

    sd_problem problem = {SD_QUANTIZE, .convert = {.rceil = o.rounding == SOFTDOT_ROUNDING_RCEIL}};
    reduce(plain, &to, &problem.convert);
    sd_loops measured;
    const bool measures = to.tensor_scale->count && !o.keep_tensor_scale;
    if (measures) {
        measured = (sd_loops){0};
        for (int d = 0; d < plain->rank; d++)
            sd_add_loop(&measured, to.tensor_scale->shape[d],
                        (int64_t[SD_MAX_VIEWS]){to.tensor_scale->stride[d]});
        sd_finish_loops(&measured);
        problem.convert.measured = &measured;
    }
    const sd_call call = {__func__, ctx, exec, views, .outputs = 2 + measures, .count = 4};
    return sd_dispatch(&call, &problem);
}

void sd_make_dequantize(const sd_checked_operand *q, const sd_view *x, sd_problem *problem) {
    *problem = (sd_problem){SD_DEQUANTIZE, .convert = {0}};
    reduce(x, q, &problem->convert);
}

softdot_status softdot_dequantize(const softdot_context *ctx, const softdot_operand *q,
                                  const softdot_tensor *x,
                                  const softdot_dequantize_options *options,
                                  const softdot_exec *exec) {
    sd_enter(__func__);
    sd_view views[4], *plain = &views[0];
    sd_checked_operand from = {&views[1], &views[2], &views[3], false};
    SD_TRY(sd_check_operand(q, SD_OPERAND_NAMES("q"), SD_OPERAND_TYPES, &from));
    SD_TRY(sd_check_view(x, "x", SD_FLOAT_TYPES, plain));
    SD_TRY(sd_check_same_shape(plain, from.elements));
    softdot_dequantize_options o = SOFTDOT_DEQUANTIZE_OPTIONS_INIT;
    SD_TRY(sd_read_struct(options, &o, SD_SIZE_THROUGH(softdot_dequantize_options, size), "options",
                          "SOFTDOT_DEQUANTIZE_OPTIONS_INIT"));

    sd_problem problem;
    sd_make_dequantize(&from, plain, &problem);
    const sd_call call = {__func__, ctx, exec, views, .outputs = 1, .count = 4};
    return sd_dispatch(&call, &problem);
}
