#include "api/softmax_options.h"

#include <inttypes.h>
#include <math.h>

/* ---- Numbers and flags ---- */

static softdot_status check_numbers(const softdot_softmax_options *o) {
    if (!(o->scale > 0) || isinf(o->scale))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.scale is %g, but must be finite and positive", o->scale);
    if (o->line_scale && o->scale != 1)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.scale is %g, but must stay 1 when options.line_scale replaces it",
                       o->scale);
    if (!(o->softcap >= 0) || isinf(o->softcap))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.softcap is %g, but must be finite and positive, or 0 for none",
                       o->softcap);
    if (o->window < 0 || (o->window > 0 && !o->causal))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "options.window is %" PRId64 ", but %s", o->window,
                       o->window < 0 ? "must be positive, or 0 for none" : "needs options.causal");
    if (o->empty_rows != SOFTDOT_EMPTY_ROWS_NAN && o->empty_rows != SOFTDOT_EMPTY_ROWS_ZERO)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.empty_rows is %d, but must be a softdot_empty_rows",
                       (int)o->empty_rows);
    return SOFTDOT_OK;
}

static softdot_status check_axis(softdot_softmax_options *o, const sd_view *in) {
    if (o->axis < -in->rank || o->axis >= in->rank)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.axis is %d, but %s has rank %d, so it must be from %d to %d",
                       (int)o->axis, in->name, in->rank, -in->rank, in->rank - 1);
    if (o->axis < 0)
        o->axis += in->rank;
    if (o->causal && (in->rank < 2 || o->axis != in->rank - 1))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.causal needs the last axis of [..., Q, K], but the axis is %d of "
                       "%s's %s",
                       (int)o->axis, in->name, sd_list_text(in->rank, in->shape).text);
    return SOFTDOT_OK;
}

/* The reproducible mode and slices have no double-precision path for f32 data to take. */
static softdot_status check_limits(const softdot_softmax_options *o, const sd_view *in) {
    const bool of_scale = sd_is_extreme(o->scale);
    if (of_scale || sd_is_extreme(o->softcap))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "options.%s is %g, but %s needs 2^-60 to 2^60",
                       of_scale ? "scale" : "softcap", of_scale ? o->scale : o->softcap,
                       o->reproducible ? "options.reproducible" : "this call");
    if (o->reproducible && in->dtype == SOFTDOT_F64)
        return sd_fail(SOFTDOT_ERROR_DTYPE,
                       "%s.dtype is f64, but options.reproducible needs f32, f16 or bf16",
                       in->name);
    if (o->reproducible && in->shape[o->axis] > SD_REPRODUCIBLE_LENGTH)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "%s has lines of %" PRId64
                       " elements, but options.reproducible takes at most 2^30",
                       in->name, in->shape[o->axis]);
    return SOFTDOT_OK;
}

softdot_status sd_check_logit_numbers(const softdot_softmax_options *o, const sd_view *in) {
    SD_TRY(check_numbers(o));
    return check_limits(o, in);
}

/* A forward call and its gradient may share their options, so each clears those it does not use. */
static void clear_unused(const sd_softmax_problem *p, sd_stage stage, softdot_softmax_options *o) {
    if (sd_is_gradient(p))
        o->reproducible = 0;
    if (!sd_is_gradient(p) || stage == SD_WRITES_STATS)
        o->dsink = o->dscale = NULL;
    if (sd_is_backward(p)) { /* y holds what the others did, and a y of 0 gives dx = 0 */
        o->bias = NULL;
        o->empty_rows = sd_is_log(p) ? o->empty_rows : SOFTDOT_EMPTY_ROWS_NAN;
    }
    if (stage == SD_WRITES_STATS || (sd_is_backward(p) && !o->dsink))
        o->sink = o->logsumexp = NULL;
    if (p->finish == SD_FINISH_LOGSUMEXP || p->finish == SD_FINISH_LOGSUMEXP_GRADIENT)
        o->logsumexp = NULL;
}

softdot_status sd_read_softmax_options(sd_softmax_call *c, const softdot_softmax_options *options) {
    softdot_softmax_options *o = &c->given;
    *o = (softdot_softmax_options)SOFTDOT_SOFTMAX_OPTIONS_INIT;
    SD_TRY(sd_read_struct(options, o, SD_SIZE_THROUGH(softdot_softmax_options, reproducible),
                          "options", "SOFTDOT_SOFTMAX_OPTIONS_INIT"));
    SD_TRY(check_axis(o, c->main[SD_IN]));
    SD_TRY(check_numbers(o));
    if (c->stage != SD_WHOLE_LINES && (o->causal || o->reproducible))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "options.%s is set, but needs whole lines",
                       o->causal ? "causal" : "reproducible");
    sd_softmax_problem *p = &c->problem.softmax;
    if (o->log && p->finish == SD_FINISH_SOFTMAX)
        p->finish = SD_FINISH_LOG_SOFTMAX;
    if (o->log && p->finish == SD_FINISH_GRADIENT)
        p->finish = SD_FINISH_LOG_GRADIENT;
    clear_unused(p, c->stage, o);
    return o->reproducible || c->stage != SD_WHOLE_LINES ? check_limits(o, c->main[SD_IN])
                                                         : SOFTDOT_OK;
}

/* ---- Views ---- */

static sd_view lines_of(const sd_softmax_call *c) {
    sd_view lines = *c->main[SD_IN];
    lines.name = "the lines (with the axis as 1)";
    lines.shape[c->given.axis] = lines.count = 1;
    for (int d = 0; d < lines.rank; d++)
        lines.count *= lines.shape[d];
    return lines;
}

static bool is_f64(const sd_softmax_call *c) {
    return c->main[SD_IN]->dtype == SOFTDOT_F64;
}

softdot_status sd_add_line_values(sd_softmax_call *c, const softdot_tensor *tensor,
                                  const char *name, int role) {
    const sd_view lines = lines_of(c);
    SD_TRY(sd_add_view(c, tensor, name, SD_TYPE(is_f64(c) ? SOFTDOT_F64 : SOFTDOT_F32),
                       &c->optional[role]));
    return sd_check_same_shape(c->optional[role], &lines);
}

softdot_status sd_add_line_input(sd_softmax_call *c, const softdot_tensor *tensor, const char *name,
                                 int role) {
    const sd_view lines = lines_of(c);
    SD_TRY(sd_add_view(c, tensor, name, is_f64(c) ? SD_TYPES_OF(SD_KIND_FLOAT) : SD_FLOAT_TYPES,
                       &c->optional[role]));
    return sd_broadcast(c->optional[role], &lines);
}

static softdot_status add_overlay(sd_softmax_call *c, const softdot_tensor *tensor,
                                  const char *name, unsigned types, int role) {
    SD_TRY(sd_add_view(c, tensor, name, types, &c->optional[role]));
    c->optional[role]->reusable = true;
    return (role == SD_X ? sd_check_same_shape(c->optional[role], c->main[SD_IN])
                         : sd_broadcast(c->optional[role], c->main[SD_IN]));
}

softdot_status sd_add_option_outputs(sd_softmax_call *c) {
    const softdot_softmax_options *o = &c->given;
    const bool backward = sd_is_backward(&c->problem.softmax);
    if (o->dsink && (!o->sink || (backward && !o->logsumexp)))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "options.dsink is set, but options.%s is NULL",
                       o->sink ? "logsumexp" : "sink");
    if (o->logsumexp && !backward)
        SD_TRY(sd_add_line_values(c, o->logsumexp, "options.logsumexp", SD_LOGSUMEXP));
    if (o->dsink)
        SD_TRY(sd_add_line_values(c, o->dsink, "options.dsink", SD_DSINK));
    return o->dscale ? sd_add_line_values(c, o->dscale, "options.dscale", SD_DSCALE) : SOFTDOT_OK;
}

/* The soft cap's slope and the scale's gradient cannot be told from y. */
static softdot_status add_x(sd_softmax_call *c) {
    const softdot_softmax_options *o = &c->given;
    const sd_view *in = c->main[SD_IN];
    if (!sd_is_backward(&c->problem.softmax)) {
        c->optional[SD_X] = c->main[SD_IN];
        return SOFTDOT_OK;
    }
    if (!o->x)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.x is NULL, but with options.%s the gradient needs the forward "
                       "call's input",
                       o->softcap != 0 ? "softcap" : "dscale");
    return add_overlay(c, o->x, "options.x",
                       in->dtype == SOFTDOT_F32 ? SD_FLOAT_TYPES : SD_TYPE(in->dtype), SD_X);
}

softdot_status sd_add_option_inputs(sd_softmax_call *c) {
    const softdot_softmax_options *o = &c->given;
    const sd_softmax_problem *p = &c->problem.softmax;
    if (o->bias)
        SD_TRY(add_overlay(c, o->bias, "options.bias", sd_types_beside(c->main[SD_IN]->dtype),
                           SD_BIAS));
    if (o->mask)
        SD_TRY(add_overlay(c, o->mask, "options.mask", SD_TYPE(SOFTDOT_BOOL), SD_MASK));
    if (sd_is_gradient(p) && c->stage != SD_WRITES_STATS && (o->softcap != 0 || o->dscale))
        SD_TRY(add_x(c));
    if (o->line_scale)
        SD_TRY(sd_add_line_input(c, o->line_scale, "options.line_scale", SD_LINE_SCALE));
    if (o->sink)
        SD_TRY(sd_add_line_input(c, o->sink, "options.sink", SD_SINK));
    return o->logsumexp && sd_is_backward(p)
               ? sd_add_line_values(c, o->logsumexp, "options.logsumexp", SD_LOGSUMEXP)
               : SOFTDOT_OK;
}

bool sd_settle_options(const sd_softmax_call *c, sd_softmax_options *o) {
    const softdot_softmax_options *given = &c->given;
    const sd_view *in = c->main[SD_IN], *sums = c->optional[SD_SUMS];
    const int64_t keys = in->shape[given->axis],
                  queries = given->causal ? in->shape[in->rank - 2] : 1;
    const int64_t window = given->window ? sd_min(given->window, keys) : keys;
    const bool causal = queries > 1 || window < keys; /* the last query sees a whole window */
    unsigned present = 0;
    const bool has_views = c->call.count > (c->main[SD_OUT] != in) + 1 + (c->main[SD_GRAD] != in);
    for (int role = 0; role < SD_OPTION_VIEWS && has_views; role++)
        present |= (unsigned)(c->optional[role] && c->optional[role]->count) << role;
    const bool any =
        present || causal || given->softcap != 0 || given->empty_rows || given->reproducible;
    if (any)
        *o = (sd_softmax_options){.cap = given->softcap,
                                  .first_end = keys - queries + 1,
                                  .window = window,
                                  .slices = sums ? sums->shape[given->axis] : 0,
                                  .stage = c->stage,
                                  .causal = causal,
                                  .zero_empty = given->empty_rows == SOFTDOT_EMPTY_ROWS_ZERO,
                                  .reproducible = given->reproducible != 0,
                                  .present = present};
    return any;
}

/* ---- The problem ---- */

void sd_reduce_softmax(sd_softmax_call *c, sd_softmax_options *o, const sd_view *more,
                       sd_optional_view *reduced, int more_count) {
    sd_softmax_problem *p = &c->problem.softmax;
    const sd_view *in = c->main[SD_IN];
    const int axis = c->given.axis, count = o ? SD_OPTION_VIEWS + more_count : 0;
    c->problem.options = o;
    p->in_type = in->dtype;
    p->out_type = c->main[SD_OUT]->dtype;
    p->scale = c->given.scale;
    p->length = in->shape[axis];
    for (int role = 0; role < SD_SOFTMAX_VIEWS; role++) {
        p->data[role] = c->main[role]->data;
        p->step[role] = p->length > 1 ? c->main[role]->stride[axis] : sd_softmax_bytes(p, role);
    }
    static const sd_view absent;
    const sd_view *given[SD_OPTION_VIEWS + SD_MORE_VIEWS];
    sd_optional_view optional[SD_OPTION_VIEWS + SD_MORE_VIEWS];
    for (int role = 0; role < count; role++) {
        const sd_view *view = given[role] = role >= SD_OPTION_VIEWS ? &more[role - SD_OPTION_VIEWS]
                                            : c->optional[role]     ? c->optional[role]
                                                                    : &absent;
        optional[role] = (sd_optional_view){view->data, view->dtype, .step = view->stride[axis]};
    }
    for (int d = 0; d < in->rank; d++) {
        if (d == axis)
            continue;
        const int64_t stride[SD_MAX_VIEWS] = {c->main[SD_OUT]->stride[d], in->stride[d],
                                              c->main[SD_GRAD]->stride[d]};
        int64_t strides[SD_OPTION_VIEWS + SD_MORE_VIEWS];
        for (int role = 0; role < count; role++)
            strides[role] =
                role == SD_QUERY ? o->causal && d == in->rank - 2 : given[role]->stride[d];
        sd_add_loop_with(&p->lines, in->shape[d], stride, optional, count, strides);
    }
    sd_finish_loops_with(&p->lines, optional, count);
    for (int role = 0; role < count; role++)
        *(role < SD_OPTION_VIEWS ? &o->view[role] : &reduced[role - SD_OPTION_VIEWS]) =
            optional[role];
    if (o)
        sd_set_reciprocals(o, &p->lines);
}
