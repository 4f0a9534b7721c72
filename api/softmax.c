/* Softmax, logsumexp, their gradients and their sliced forms: arguments to a problem. */
#include "api/softmax_options.h"

#define INPUT_TYPES SD_TYPES_OF(SD_KIND_FLOAT)

/* What tells the eight calls apart. Going backward, `in` is y. `line` is a logsumexp or its
 * gradient. */
typedef struct arguments {
    sd_finish finish; /* if options.log is not set */
    sd_stage stage;
    const softdot_tensor *in, *grad, *max, *sum, *line, *out;
} arguments;

static softdot_status add_elements(sd_softmax_call *c, const softdot_tensor *tensor,
                                   const char *name, unsigned types, int role) {
    SD_TRY(sd_add_view(c, tensor, name, types, &c->main[role]));
    c->main[role]->reusable = true; /* an element is read before its result is written */
    return sd_check_same_shape(c->main[role], c->main[SD_IN]);
}

static softdot_status add_statistics(sd_softmax_call *c, const arguments *a) {
    const sd_view *in = c->main[SD_IN];
    const bool writes = a->stage == SD_WRITES_STATS;
    const int axis = c->given.axis;
    if (!sd_is_backward(&c->problem.softmax))
        SD_TRY(sd_add_view(c, a->max, "max", SD_TYPE(SOFTDOT_F64), &c->optional[SD_MAXIMA]));
    SD_TRY(sd_add_view(c, a->sum, "sum", SD_TYPE(SOFTDOT_F64), &c->optional[SD_SUMS]));
    const sd_view *sum = c->optional[SD_SUMS];
    bool fits = sum->rank == in->rank;
    for (int d = 0; fits && d < in->rank; d++)
        fits = d != axis ? sum->shape[d] == in->shape[d]
               : writes  ? sum->shape[d] == 1
                         : sum->shape[d] >= 1;
    if (!fits)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "sum has shape %s, but must have the shape of %s, %s, with %s on axis %d",
                       sd_list_text(sum->rank, sum->shape).text, in->name,
                       sd_list_text(in->rank, in->shape).text,
                       writes ? "1" : "the number of slices", axis);
    return c->optional[SD_MAXIMA] ? sd_check_same_shape(c->optional[SD_MAXIMA], sum) : SOFTDOT_OK;
}

/* The views that add_outputs adds. */
static int count_outputs(const sd_softmax_call *c, const arguments *a) {
    const bool backward = sd_is_backward(&c->problem.softmax);
    return a->stage == SD_WRITES_STATS ? 2 - backward
                                       : 1 + (c->given.logsumexp && !backward) +
                                             (c->given.dsink != NULL) + (c->given.dscale != NULL);
}

static softdot_status add_outputs(sd_softmax_call *c, const arguments *a) {
    if (a->stage == SD_WRITES_STATS)
        return add_statistics(c, a);
    if (a->finish == SD_FINISH_LOGSUMEXP)
        return sd_add_line_values(c, a->line, "out", SD_LOGSUMEXP);
    SD_TRY(add_elements(c, a->out, sd_is_gradient(&c->problem.softmax) ? "dx" : "y",
                        sd_types_beside(c->main[SD_IN]->dtype), SD_OUT));
    return sd_add_option_outputs(c);
}

static softdot_status add_inputs(sd_softmax_call *c, const arguments *a) {
    const sd_view *in = c->main[SD_IN];
    if (sd_is_backward(&c->problem.softmax))
        SD_TRY(add_elements(c, a->grad, "dy", SD_TYPE(in->dtype), SD_GRAD));
    if (a->stage == SD_READS_STATS)
        SD_TRY(add_statistics(c, a));
    if (a->finish == SD_FINISH_LOGSUMEXP_GRADIENT)
        SD_TRY(sd_add_line_input(c, a->line, "dout", SD_UPSTREAM));
    return sd_add_option_inputs(c);
}

static softdot_status run(const char *function, const softdot_context *ctx, const arguments *a,
                          const softdot_softmax_options *options, const softdot_exec *exec) {
    sd_enter(function);
    sd_softmax_call c;
    c.call = (sd_call){function, ctx, exec, .views = c.views};
    c.problem = (sd_problem){SD_SOFTMAX, .softmax = {.finish = a->finish}};
    c.stage = a->stage;
    memset(c.optional, 0, sizeof c.optional);

    /* The input decides the other views' types and shapes, and so is checked ahead of its turn. */
    sd_view *in = c.main[SD_OUT] = c.main[SD_IN] = c.main[SD_GRAD] = &c.views[1];
    SD_TRY(sd_check_view(a->in, sd_is_backward(&c.problem.softmax) ? "y" : "x", INPUT_TYPES, in));
    in->reusable = true;
    SD_TRY(sd_read_softmax_options(&c, options));
    const int outputs = count_outputs(&c, a);
    if (outputs > 1) {
        c.views[outputs] = *in;
        c.main[SD_OUT] = c.main[SD_IN] = c.main[SD_GRAD] = &c.views[outputs];
    }
    SD_TRY(add_outputs(&c, a));
    c.call.outputs = c.call.count++;
    SD_TRY(add_inputs(&c, a));

    sd_softmax_options o;
    sd_reduce_softmax(&c, sd_settle_options(&c, &o) ? &o : NULL, NULL, NULL, 0);
    return sd_dispatch(&c.call, &c.problem);
}

softdot_status softdot_softmax(const softdot_context *ctx, const softdot_tensor *x,
                               const softdot_tensor *y, const softdot_softmax_options *options,
                               const softdot_exec *exec) {
    const arguments a = {SD_FINISH_SOFTMAX, .in = x, .out = y};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_softmax_backward(const softdot_context *ctx, const softdot_tensor *y,
                                        const softdot_tensor *dy, const softdot_tensor *dx,
                                        const softdot_softmax_options *options,
                                        const softdot_exec *exec) {
    const arguments a = {SD_FINISH_GRADIENT, .in = y, .grad = dy, .out = dx};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_logsumexp(const softdot_context *ctx, const softdot_tensor *x,
                                 const softdot_tensor *out, const softdot_softmax_options *options,
                                 const softdot_exec *exec) {
    const arguments a = {SD_FINISH_LOGSUMEXP, .in = x, .line = out};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_logsumexp_backward(const softdot_context *ctx, const softdot_tensor *x,
                                          const softdot_tensor *dout, const softdot_tensor *dx,
                                          const softdot_softmax_options *options,
                                          const softdot_exec *exec) {
    const arguments a = {SD_FINISH_LOGSUMEXP_GRADIENT, .in = x, .line = dout, .out = dx};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_softmax_stats(const softdot_context *ctx, const softdot_tensor *x,
                                     const softdot_tensor *max, const softdot_tensor *sum,
                                     const softdot_softmax_options *options,
                                     const softdot_exec *exec) {
    const arguments a = {SD_FINISH_SOFTMAX, SD_WRITES_STATS, x, .max = max, .sum = sum};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_softmax_finish(const softdot_context *ctx, const softdot_tensor *x,
                                      const softdot_tensor *max, const softdot_tensor *sum,
                                      const softdot_tensor *y,
                                      const softdot_softmax_options *options,
                                      const softdot_exec *exec) {
    const arguments a = {SD_FINISH_SOFTMAX, SD_READS_STATS, x, .max = max, .sum = sum, .out = y};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_softmax_backward_stats(const softdot_context *ctx, const softdot_tensor *y,
                                              const softdot_tensor *dy, const softdot_tensor *sum,
                                              const softdot_softmax_options *options,
                                              const softdot_exec *exec) {
    const arguments a = {SD_FINISH_GRADIENT, SD_WRITES_STATS, y, dy, .sum = sum};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_softmax_backward_finish(const softdot_context *ctx, const softdot_tensor *y,
                                               const softdot_tensor *dy, const softdot_tensor *sum,
                                               const softdot_tensor *dx,
                                               const softdot_softmax_options *options,
                                               const softdot_exec *exec) {
    const arguments a = {SD_FINISH_GRADIENT, SD_READS_STATS, y, dy, .sum = sum, .out = dx};
    return run(__func__, ctx, &a, options, exec);
}
