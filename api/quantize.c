/* Quantise and dequantise: arguments to a problem. */
#include <inttypes.h>

#include "api/dispatch.h"
#include "api/operand.h"
#include "backends/loops.h"

static void reduce(const sd_view *plain, const sd_view *elements, const sd_view *scales,
                   sd_convert_problem *p) {
    const int last = plain->rank - 1;
    p->plain = plain->data;
    p->plain_type = plain->dtype;
    p->k = plain->shape[last];
    p->plain_stride = p->k > 1 ? plain->stride[last] : sd_unit_bytes(plain->dtype);
    p->q = sd_matrix_of(elements, scales);
    for (int d = 0; d < last; d++) {
        const int64_t stride[SD_MAX_VIEWS] = {[SD_PLAIN] = plain->stride[d],
                                              [SD_ELEMENTS] = elements->stride[d],
                                              [SD_SCALES] = scales->stride[d]};
        sd_add_loop(&p->rows, plain->shape[d], stride);
    }
    sd_finish_loops(&p->rows);
}

softdot_status softdot_quantize(const softdot_context *ctx, const softdot_tensor *x,
                                const softdot_operand *q, const softdot_quantize_options *options,
                                const softdot_exec *exec) {
    sd_enter(__func__);
    sd_view views[3];
    sd_view *elements = &views[0], *scales = &views[1], *plain = &views[2];
    SD_TRY(sd_check_view(x, "x", SD_FLOAT_TYPES, plain));
    SD_TRY(sd_check_operand(q, SD_OPERAND_NAMES("q"), SD_MX_TYPES, elements, scales));
    SD_TRY(sd_check_same_shape(elements, plain));
    softdot_quantize_options o = SOFTDOT_QUANTIZE_OPTIONS_INIT;
    SD_TRY(sd_read_struct(options, &o, SD_SIZE_THROUGH(softdot_quantize_options, rounding),
                          "options", "SOFTDOT_QUANTIZE_OPTIONS_INIT"));
    if (o.rounding != SOFTDOT_ROUNDING_FLOOR && o.rounding != SOFTDOT_ROUNDING_RCEIL)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.rounding is %" PRId64
                       ", but must be SOFTDOT_ROUNDING_FLOOR or SOFTDOT_ROUNDING_RCEIL",
                       o.rounding);

    sd_problem problem = {SD_QUANTIZE, .convert = {.rceil = o.rounding == SOFTDOT_ROUNDING_RCEIL}};
    reduce(plain, elements, scales, &problem.convert);
    const sd_call call = {__func__, ctx, exec, views, .outputs = 2, .count = 3};
    return sd_dispatch(&call, &problem);
}

softdot_status softdot_dequantize(const softdot_context *ctx, const softdot_operand *q,
                                  const softdot_tensor *x,
                                  const softdot_dequantize_options *options,
                                  const softdot_exec *exec) {
    sd_enter(__func__);
    sd_view views[3];
    sd_view *plain = &views[0], *elements = &views[1], *scales = &views[2];
    SD_TRY(
        sd_check_operand(q, SD_OPERAND_NAMES("q"), SD_MX_TYPES | SD_FLOAT_TYPES, elements, scales));
    SD_TRY(sd_check_view(x, "x", SD_FLOAT_TYPES, plain));
    SD_TRY(sd_check_same_shape(plain, elements));
    softdot_dequantize_options o = SOFTDOT_DEQUANTIZE_OPTIONS_INIT;
    SD_TRY(sd_read_struct(options, &o, SD_SIZE_THROUGH(softdot_dequantize_options, size), "options",
                          "SOFTDOT_DEQUANTIZE_OPTIONS_INIT"));

    sd_problem problem = {SD_DEQUANTIZE, .convert = {0}};
    reduce(plain, elements, scales, &problem.convert);
    const sd_call call = {__func__, ctx, exec, views, .outputs = 1, .count = 3};
    return sd_dispatch(&call, &problem);
}
