/* Softmax, its backward and their sharded forms: arguments to a problem. */
#include <inttypes.h>
#include <math.h>

#include "api/dispatch.h"
#include "backends/loops.h"

#define INPUT_TYPES (SD_FLOAT_TYPES | SD_TYPE(SOFTDOT_F64))
#define MOST_VIEWS 6

/* The tensors of any of the six calls. Going backward, `in` is y. */
typedef struct arguments {
    bool backward;
    sd_stage stage;
    const softdot_tensor *in, *grad, *max, *sum, *out;
} arguments;

/* The checked views in the order that sd_call wants, and the role of each. */
typedef struct views {
    sd_view all[MOST_VIEWS];
    int count;
    sd_view *main[SD_SOFTMAX_VIEWS], *extra[SD_EXTRA_VIEWS];
} views;

/* The input's type, or F32 beside 16 bits. */
static unsigned types_beside(softdot_dtype input) {
    return SD_TYPE(input) | (sd_dtype_bits(input) == 16 ? SD_TYPE(SOFTDOT_F32) : 0);
}

static softdot_status add_view(views *v, const softdot_tensor *tensor, const char *name,
                               unsigned types, sd_view **role) {
    *role = &v->all[v->count++];
    return sd_check_view(tensor, name, types, *role);
}

static softdot_status read_tensors(const arguments *a, views *v, int *outputs) {
    /* The input decides the output's types, and so is checked ahead of its turn. */
    *outputs = a->stage == SD_MEASURE && !a->backward ? 2 : 1;
    v->count = *outputs;
    SD_TRY(add_view(v, a->in, a->backward ? "y" : "x", INPUT_TYPES, &v->main[SD_IN]));
    const sd_view *in = v->main[SD_OUT] = v->main[SD_GRAD] = v->main[SD_IN];
    if (a->backward) {
        SD_TRY(add_view(v, a->grad, "dy", SD_TYPE(in->dtype), &v->main[SD_GRAD]));
        SD_TRY(sd_check_same_shape(v->main[SD_GRAD], in));
    }
    if (a->stage != SD_MEASURE) {
        v->main[SD_OUT] = &v->all[0];
        SD_TRY(sd_check_view(a->out, a->backward ? "dx" : "y", types_beside(in->dtype), v->all));
        SD_TRY(sd_check_same_shape(v->main[SD_OUT], in));
    }
    int next_output = 0;
    for (int role = a->backward ? SD_SUMS : SD_MAXIMA; a->stage != SD_WHOLE && role <= SD_SUMS;
         role++) {
        v->extra[role] = &v->all[a->stage == SD_MEASURE ? next_output++ : v->count++];
        SD_TRY(sd_check_view(role == SD_SUMS ? a->sum : a->max, role == SD_SUMS ? "sum" : "max",
                             SD_TYPE(SOFTDOT_F64), v->extra[role]));
    }
    return SOFTDOT_OK;
}

static softdot_status read_options(const softdot_softmax_options *given, const sd_view *input,
                                   softdot_softmax_options *o) {
    SD_TRY(sd_read_struct(given, o, SD_SIZE_THROUGH(softdot_softmax_options, reproducible),
                          "options", "SOFTDOT_SOFTMAX_OPTIONS_INIT"));
    if (o->axis < -input->rank || o->axis >= input->rank)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.axis is %d, but %s has rank %d, so it must be from %d to %d",
                       (int)o->axis, input->name, input->rank, -input->rank, input->rank - 1);
    if (!(o->scale > 0) || isinf(o->scale))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.scale is %g, but must be finite and positive", o->scale);
    if (o->empty_rows != SOFTDOT_EMPTY_ROWS_NAN && o->empty_rows != SOFTDOT_EMPTY_ROWS_ZERO)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.empty_rows is %d, but must be a softdot_empty_rows",
                       (int)o->empty_rows);
    if (o->axis < 0)
        o->axis += input->rank;
    if (o->causal && (input->rank < 2 || o->axis != input->rank - 1))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.causal needs the last axis of [..., Q, K], but the axis is %d of "
                       "%s's %s",
                       (int)o->axis, input->name, sd_list_text(input->rank, input->shape).text);
    return SOFTDOT_OK;
}

static softdot_status check_reproducible(const sd_softmax_problem *p) {
    if (p->in_type == SOFTDOT_F64)
        return sd_fail(SOFTDOT_ERROR_DTYPE,
                       "x.dtype is f64, but options.reproducible needs f32, f16 or bf16");
    if (p->length > SD_REPRODUCIBLE_LENGTH)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "x has lines of %" PRId64
                       " elements, but options.reproducible takes at most 2^30",
                       p->length);
    return SOFTDOT_OK;
}

static softdot_status check_slices(const views *v, sd_stage stage,
                                   const softdot_softmax_options *o) {
    if (o->causal || o->reproducible)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "options.%s is set, but needs whole lines",
                       o->causal ? "causal" : "reproducible");
    const sd_view *in = v->main[SD_IN], *sum = v->extra[SD_SUMS];
    bool fits = sum->rank == in->rank;
    for (int d = 0; fits && d < in->rank; d++)
        fits = d != o->axis          ? sum->shape[d] == in->shape[d]
               : stage == SD_MEASURE ? sum->shape[d] == 1
                                     : sum->shape[d] >= 1;
    if (!fits)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "sum has shape %s, but must have the shape of %s, %s, with %s on axis %d",
                       sd_list_text(sum->rank, sum->shape).text, in->name,
                       sd_list_text(in->rank, in->shape).text,
                       stage == SD_MEASURE ? "1" : "the number of slices", (int)o->axis);
    return v->extra[SD_MAXIMA] ? sd_check_same_shape(v->extra[SD_MAXIMA], sum) : SOFTDOT_OK;
}

static softdot_status read_bias_and_mask(const softdot_softmax_options *o, views *v) {
    const sd_view *in = v->main[SD_IN];
    if (o->bias) {
        SD_TRY(add_view(v, o->bias, "options.bias", types_beside(in->dtype), &v->extra[SD_BIAS]));
        SD_TRY(sd_broadcast(v->extra[SD_BIAS], in));
    }
    if (o->mask) {
        SD_TRY(add_view(v, o->mask, "options.mask", SD_TYPE(SOFTDOT_BOOL), &v->extra[SD_MASK]));
        SD_TRY(sd_broadcast(v->extra[SD_MASK], in));
    }
    return SOFTDOT_OK;
}

static bool has_extras(sd_stage stage, const softdot_softmax_options *o) {
    return stage != SD_WHOLE || o->bias || o->mask || o->causal || o->empty_rows || o->reproducible;
}

static sd_softmax_extras extras_of(const views *v, sd_stage stage,
                                   const softdot_softmax_options *o) {
    const sd_view *in = v->main[SD_IN], *bias = v->extra[SD_BIAS], *sum = v->extra[SD_SUMS];
    const int64_t queries = o->causal ? in->shape[in->rank - 2] : 1;
    sd_softmax_extras e = {.bias_type = bias ? bias->dtype : in->dtype,
                           .causal = queries > 1, /* the last query sees every key */
                           .zero_empty = o->empty_rows == SOFTDOT_EMPTY_ROWS_ZERO,
                           .reproducible = o->reproducible != 0,
                           .first_kept = in->shape[o->axis] - queries + 1,
                           .stage = stage,
                           .slices = sum ? sum->shape[o->axis] : 0};
    for (int role = 0; role < SD_EXTRA_VIEWS; role++)
        if (v->extra[role]) {
            e.data[role] = v->extra[role]->data;
            e.step[role] = v->extra[role]->stride[o->axis];
        }
    return e;
}

/* `e` may be NULL. */
static void reduce(const views *v, int axis, sd_softmax_problem *p, sd_softmax_extras *e) {
    const sd_view *in = v->main[SD_IN];
    p->in_type = in->dtype;
    p->out_type = v->main[SD_OUT]->dtype;
    p->length = in->shape[axis];
    for (int role = 0; role < SD_SOFTMAX_VIEWS; role++) {
        p->data[role] = v->main[role]->data;
        p->step[role] = p->length > 1 ? v->main[role]->stride[axis] : sd_softmax_bytes(p, role);
    }
    for (int d = 0; d < in->rank; d++) {
        if (d == axis)
            continue;
        const int64_t stride[SD_MAX_VIEWS] = {v->main[SD_OUT]->stride[d], in->stride[d],
                                              v->main[SD_GRAD]->stride[d]};
        int64_t extra[SD_MAX_VIEWS] = {[SD_KEPT] = e && e->causal && d == in->rank - 2};
        for (int role = 0; e && role < SD_KEPT; role++)
            extra[role] = v->extra[role] ? v->extra[role]->stride[d] : 0;
        sd_add_twin_loop(&p->lines, e ? &e->lines : NULL, in->shape[d], stride, extra);
    }
    sd_finish_twin_loops(&p->lines, e ? &e->lines : NULL);
}

static softdot_status run(const char *function, const softdot_context *ctx, const arguments *a,
                          const softdot_softmax_options *options, const softdot_exec *exec) {
    sd_enter(function);
    views v;
    memset(v.extra, 0, sizeof v.extra);
    sd_call call = {function, ctx, exec, .views = v.all};
    SD_TRY(read_tensors(a, &v, &call.outputs));
    softdot_softmax_options o = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    SD_TRY(read_options(options, v.main[SD_IN], &o));
    if (a->stage != SD_WHOLE)
        SD_TRY(check_slices(&v, a->stage, &o));
    if (a->backward) { /* y holds what these options did */
        o.bias = NULL;
        o.reproducible = 0;
        o.empty_rows = o.log ? o.empty_rows : SOFTDOT_EMPTY_ROWS_NAN; /* a y of 0 gives dx = 0 */
    }
    SD_TRY(read_bias_and_mask(&o, &v));
    call.count = v.count;
    /* An element is read before its result is written. Statistics serve a whole line. */
    for (sd_view *in = v.all + 1; in < v.all + v.count && a->stage != SD_MEASURE; in++)
        in->reusable = in != v.extra[SD_MAXIMA] && in != v.extra[SD_SUMS];

    sd_problem problem = {
        SD_SOFTMAX, .softmax = {.backward = a->backward, .log = o.log != 0, .scale = o.scale}};
    sd_softmax_extras extras;
    if (has_extras(a->stage, &o)) {
        extras = extras_of(&v, a->stage, &o);
        problem.extras = &extras;
    }
    reduce(&v, o.axis, &problem.softmax, problem.extras ? &extras : NULL);
    if ((o.reproducible || a->stage != SD_WHOLE) && sd_scale_is_extreme(o.scale))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "options.scale is %g, but %s needs 2^-60 to 2^60",
                       o.scale, o.reproducible ? "options.reproducible" : "this call");
    if (o.reproducible)
        SD_TRY(check_reproducible(&problem.softmax));
    return sd_dispatch(&call, &problem);
}

softdot_status softdot_softmax(const softdot_context *ctx, const softdot_tensor *x,
                               const softdot_tensor *y, const softdot_softmax_options *options,
                               const softdot_exec *exec) {
    return run(__func__, ctx, &(arguments){false, SD_WHOLE, x, .out = y}, options, exec);
}

softdot_status softdot_softmax_backward(const softdot_context *ctx, const softdot_tensor *y,
                                        const softdot_tensor *dy, const softdot_tensor *dx,
                                        const softdot_softmax_options *options,
                                        const softdot_exec *exec) {
    return run(__func__, ctx, &(arguments){true, SD_WHOLE, y, dy, .out = dx}, options, exec);
}

softdot_status softdot_softmax_stats(const softdot_context *ctx, const softdot_tensor *x,
                                     const softdot_tensor *max, const softdot_tensor *sum,
                                     const softdot_softmax_options *options,
                                     const softdot_exec *exec) {
    return run(__func__, ctx, &(arguments){false, SD_MEASURE, x, .max = max, .sum = sum}, options,
               exec);
}

softdot_status softdot_softmax_finish(const softdot_context *ctx, const softdot_tensor *x,
                                      const softdot_tensor *max, const softdot_tensor *sum,
                                      const softdot_tensor *y,
                                      const softdot_softmax_options *options,
                                      const softdot_exec *exec) {
    return run(__func__, ctx, &(arguments){false, SD_FINISH, x, NULL, max, sum, y}, options, exec);
}

softdot_status softdot_softmax_backward_stats(const softdot_context *ctx, const softdot_tensor *y,
                                              const softdot_tensor *dy, const softdot_tensor *sum,
                                              const softdot_softmax_options *options,
                                              const softdot_exec *exec) {
    return run(__func__, ctx, &(arguments){true, SD_MEASURE, y, dy, .sum = sum}, options, exec);
}

softdot_status softdot_softmax_backward_finish(const softdot_context *ctx, const softdot_tensor *y,
                                               const softdot_tensor *dy, const softdot_tensor *sum,
                                               const softdot_tensor *dx,
                                               const softdot_softmax_options *options,
                                               const softdot_exec *exec) {
    return run(__func__, ctx, &(arguments){true, SD_FINISH, y, dy, NULL, sum, dx}, options, exec);
}
