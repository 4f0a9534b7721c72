/* Softmax and its backward: arguments to a problem. */
#include <math.h>

#include "api/dispatch.h"
#include "backends/loops.h"

#define INPUT_TYPES (SD_FLOAT_TYPES | SD_TYPE(SOFTDOT_F64))

static unsigned output_types(softdot_dtype input) {
    return SD_TYPE(input) | (sd_dtype_bits(input) == 16 ? SD_TYPE(SOFTDOT_F32) : 0);
}

static softdot_status read_options(const softdot_softmax_options *given, const sd_view *input,
                                   softdot_softmax_options *o) {
    SD_TRY(sd_read_struct(given, o, SD_SIZE_THROUGH(softdot_softmax_options, scale), "options",
                          "SOFTDOT_SOFTMAX_OPTIONS_INIT"));
    if (o->axis < -input->rank || o->axis >= input->rank)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.axis is %d, but %s has rank %d, so it must be from %d to %d",
                       (int)o->axis, input->name, input->rank, -input->rank, input->rank - 1);
    if (!(o->scale > 0) || isinf(o->scale))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.scale is %g, but must be finite and positive", o->scale);
    if (o->axis < 0)
        o->axis += input->rank;
    return SOFTDOT_OK;
}

static void reduce(const sd_view *const *views, int axis, sd_softmax_problem *p) {
    p->in_type = views[SD_IN]->dtype;
    p->out_type = views[SD_OUT]->dtype;
    p->length = views[SD_IN]->shape[axis];
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        p->data[v] = views[v]->data;
        p->step[v] = p->length > 1 ? views[v]->stride[axis] : sd_softmax_bytes(p, v);
    }
    for (int d = 0; d < views[SD_IN]->rank; d++) {
        const int64_t stride[SD_MAX_VIEWS] = {views[SD_OUT]->stride[d], views[SD_IN]->stride[d],
                                              views[SD_GRAD]->stride[d]};
        if (d != axis)
            sd_add_loop(&p->lines, views[SD_IN]->shape[d], stride);
    }
    sd_finish_loops(&p->lines);
}

static softdot_status run(const sd_call *call, const softdot_softmax_options *options) {
    const sd_view *views = call->views;
    const bool backward = call->count > SD_GRAD;
    SD_TRY(sd_check_same_shape(&views[SD_OUT], &views[SD_IN]));
    softdot_softmax_options o = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    SD_TRY(read_options(options, &views[SD_IN], &o));

    sd_problem problem = {SD_SOFTMAX,
                          .softmax = {.backward = backward, .log = o.log != 0, .scale = o.scale}};
    const sd_view *const roles[] = {&views[SD_OUT], &views[SD_IN],
                                    &views[backward ? SD_GRAD : SD_IN]};
    reduce(roles, o.axis, &problem.softmax);
    return sd_dispatch(call, &problem);
}

softdot_status softdot_softmax(const softdot_context *ctx, const softdot_tensor *x,
                               const softdot_tensor *y, const softdot_softmax_options *options,
                               const softdot_exec *exec) {
    sd_enter(__func__);
    sd_view views[SD_SOFTMAX_VIEWS];
    SD_TRY(sd_check_view(x, "x", INPUT_TYPES, &views[SD_IN]));
    SD_TRY(sd_check_view(y, "y", output_types(x->dtype), &views[SD_OUT]));
    const sd_call call = {__func__, ctx, exec, views, .outputs = 1, .count = 2, .in_place = true};
    return run(&call, options);
}

softdot_status softdot_softmax_backward(const softdot_context *ctx, const softdot_tensor *y,
                                        const softdot_tensor *dy, const softdot_tensor *dx,
                                        const softdot_softmax_options *options,
                                        const softdot_exec *exec) {
    sd_enter(__func__);
    sd_view views[SD_SOFTMAX_VIEWS];
    SD_TRY(sd_check_view(y, "y", INPUT_TYPES, &views[SD_IN]));
    SD_TRY(sd_check_view(dy, "dy", SD_TYPE(y->dtype), &views[SD_GRAD]));
    SD_TRY(sd_check_view(dx, "dx", output_types(y->dtype), &views[SD_OUT]));
    SD_TRY(sd_check_same_shape(&views[SD_GRAD], &views[SD_IN]));
    const sd_call call = {__func__, ctx, exec, views, .outputs = 1, .count = 3, .in_place = true};
    return run(&call, options);
}
