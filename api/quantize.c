/* Quantise and dequantise: arguments to a problem. */
#include <inttypes.h>

#include "api/dispatch.h"
#include "api/problems.h"
#include "backends/loops.h"

static void reduce(const sd_view *plain, const sd_checked_operand *q, bool by_blocks,
                   sd_convert_problem *p) {
    const int last = plain->rank - 1;
    p->matrix_rows = last > 0 ? plain->shape[last - 1] : 1;
    p->plain = plain->data;
    p->plain_type = plain->dtype;
    p->k = plain->shape[last];
    p->plain_stride = p->k > 1 ? plain->stride[last] : sd_unit_bytes(plain->dtype);
    p->q = sd_matrix_of(q);
    p->q.tensor_scale_stride = 0; /* the loops have it */
    p->plain_row_stride = last > 0 ? plain->stride[last - 1] : 0;
    for (int d = 0; d < last; d++) {
        const bool counted = d == last - 1 && (by_blocks || sd_rows_share_scales(&p->q));
        const int64_t rows =
            counted && by_blocks ? sd_min(sd_block_rows(&p->q), plain->shape[d]) : 1;
        const int64_t stride[SD_MAX_VIEWS] = {[SD_PLAIN] = plain->stride[d] * rows,
                                              [SD_ELEMENTS] = q->elements->stride[d] * rows,
                                              [SD_SCALES] =
                                                  counted && !by_blocks ? 0 : q->scales->stride[d],
                                              [SD_TENSOR_SCALE] = q->tensor_scale->stride[d],
                                              [SD_ROW] = counted ? rows : 0};
        sd_add_loop(&p->rows, by_blocks ? q->scales->shape[d] : plain->shape[d], stride);
    }
    sd_finish_loops(&p->rows);
}

static softdot_status check_options(const softdot_quantize_options *o,
                                    const sd_checked_operand *q) {
    const softdot_dtype dtype = q->elements->dtype;
    if (o->rounding < SOFTDOT_ROUNDING_FLOOR || o->rounding > SOFTDOT_ROUNDING_EVEN)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.rounding is %" PRId32 ", but must be a softdot_rounding",
                       o->rounding);
    if (o->rounding != SOFTDOT_ROUNDING_FLOOR && (dtype == SOFTDOT_NVFP4 || dtype == SOFTDOT_FP8))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.rounding is %s, but the scales of %s always round to nearest",
                       o->rounding == SOFTDOT_ROUNDING_EVEN ? "even" : "rceil",
                       sd_dtype_name(dtype));
    if (dtype == SOFTDOT_FP8 && q->scales->dtype != SOFTDOT_F32)
        return sd_fail(SOFTDOT_ERROR_DTYPE,
                       "q.scales.dtype is %s, but quantising to fp8 writes f32",
                       sd_dtype_name(q->scales->dtype));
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
    sd_checked_operand to = {&views[0], &views[1], .tensor_scale = &views[2]};
    SD_TRY(sd_check_view(x, "x", SD_FLOAT_TYPES, plain));
    SD_TRY(sd_check_operand(q, SD_OPERAND_NAMES("q"), SD_QUANTIZED_TYPES, &to));
    SD_TRY(sd_check_same_shape(to.elements, plain));
    softdot_quantize_options o = SOFTDOT_QUANTIZE_OPTIONS_INIT;
    SD_TRY(sd_read_struct(options, &o, SD_SIZE_THROUGH(softdot_quantize_options, keep_tensor_scale),
                          "options", "SOFTDOT_QUANTIZE_OPTIONS_INIT"));
    SD_TRY(check_options(&o, &to));

    sd_problem problem = {SD_QUANTIZE, .convert = {.rounding = (softdot_rounding)o.rounding}};
    reduce(plain, &to, to.elements->dtype == SOFTDOT_FP8, &problem.convert);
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
    reduce(x, q, false, &problem->convert);
}

softdot_status softdot_dequantize(const softdot_context *ctx, const softdot_operand *q,
                                  const softdot_tensor *x,
                                  const softdot_dequantize_options *options,
                                  const softdot_exec *exec) {
    sd_enter(__func__);
    sd_view views[4], *plain = &views[0];
    sd_checked_operand from = {&views[1], &views[2], .tensor_scale = &views[3]};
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
