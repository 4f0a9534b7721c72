/* Sampling and top-k: arguments to a problem. */
#include <inttypes.h>

#include "api/rows.h"
#include "api/softmax_options.h"

#define INTEGERS SD_TYPES_OF(SD_KIND_INTEGER)

typedef struct select_call {
    sd_call call;
    sd_softmax_call logits;
    sd_select select;
    sd_view role[SD_SELECT_VIEWS];
    sd_view views[SD_SELECT_VIEWS + 3]; /* for sd_call */
} select_call;

static softdot_status start(select_call *c, const softdot_tensor *logits) {
    sd_enter(c->call.function);
    sd_softmax_call *z = &c->logits;
    sd_view *in = z->main[SD_OUT] = z->main[SD_IN] = z->main[SD_GRAD] = &z->views[0];
    SD_TRY(sd_check_view(logits, "logits", SD_FLOAT_TYPES, in));
    if (in->shape[in->rank - 1] > SD_LONGEST_SELECTION)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "logits has %" PRId64 " classes, but must have fewer than 2^31",
                       in->shape[in->rank - 1]);
    z->call.count = 1;
    z->given = (softdot_softmax_options){.axis = in->rank - 1, .scale = 1};
    z->problem.softmax.finish = SD_FINISH_LOGSUMEXP;
    c->call.views = c->views;
    return SOFTDOT_OK;
}

static softdot_status add_output(select_call *c, const softdot_tensor *tensor, const char *name,
                                 unsigned types, int role, int64_t extent) {
    SD_TRY(sd_check_view(tensor, name, types, &c->role[role]));
    c->views[c->call.count++] = c->role[role];
    c->call.outputs++;
    return sd_check_rows(&c->role[role], c->logits.main[SD_IN], extent);
}

static softdot_status finish(select_call *c, sd_operation operation) {
    sd_softmax_call *z = &c->logits;
    for (int v = 0; v < z->call.count; v++)
        c->views[c->call.count++] = z->views[v];
    sd_softmax_options o = {.cap = 0};
    sd_settle_options(z, &o);
    sd_reduce_softmax(z, &o, c->role, c->select.view, SD_SELECT_VIEWS);
    z->problem.operation = operation;
    z->problem.select = &c->select;
    return sd_dispatch(&c->call, &z->problem);
}

/* ---- Sampling ---- */

static softdot_status read_numbers(const softdot_sample_options *o, sd_settings *s) {
    *s = (sd_settings){o->seed,         o->step,        0, o->top_k, (float)o->temperature,
                       (float)o->top_p, (float)o->min_p};
    const int bad = sd_bad_setting(s);
    if (bad == SD_TOP_KS)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.top_k is %" PRId64 ", but must be positive, or 0 for no limit",
                       o->top_k);
    if (bad == SD_TEMPERATURES)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.temperature is %g, but must be from 0 to 2^60", o->temperature);
    return bad ? sd_fail(SOFTDOT_ERROR_ARGUMENT, "options.%s is %g, but must be from 0 to 1",
                         bad == SD_TOP_PS ? "top_p" : "min_p",
                         bad == SD_TOP_PS ? o->top_p : o->min_p)
               : SOFTDOT_OK;
}

/* The rows that share a seed are numbered, in row-major order. */
static void number_streams(select_call *c, const sd_view *seeds) {
    const sd_view *in = c->logits.main[SD_IN];
    int64_t rows = 1;
    for (int d = in->rank - 2; d >= 0; d--) {
        const int own = d - (in->rank - seeds->rank);
        const bool shared = own < 0 || seeds->shape[own] == 1;
        c->role[SD_STREAMS].stride[d] = shared ? rows : 0;
        rows *= shared ? in->shape[d] : 1;
    }
}

static softdot_status add_settings(select_call *c, const softdot_sample_options *o) {
    const unsigned floats = SD_TYPES_OF(SD_KIND_FLOAT);
    const struct {
        const softdot_tensor *tensor;
        const char *name;
        unsigned types;
    } given[] = {{o->seeds, "options.seeds", INTEGERS},
                 {o->steps, "options.steps", INTEGERS},
                 {o->temperatures, "options.temperatures", floats},
                 {o->top_ks, "options.top_ks", INTEGERS},
                 {o->top_ps, "options.top_ps", floats},
                 {o->min_ps, "options.min_ps", floats},
                 {o->streams, "options.streams", INTEGERS}};
    const sd_view *in = c->logits.main[SD_IN];
    const sd_view rows = sd_rows_with(in, 1, "the rows (with the classes as 1)");
    for (int role = SD_SEEDS; role < SD_SELECT_VIEWS; role++) {
        sd_view *view = &c->role[role];
        const softdot_tensor *tensor = given[role - SD_SEEDS].tensor;
        if (tensor) {
            SD_TRY(sd_check_view(tensor, given[role - SD_SEEDS].name, given[role - SD_SEEDS].types,
                                 view));
            c->views[c->call.count++] = *view;
            sd_give_class_axis(view, in);
        }
        if (role == SD_SEEDS)
            number_streams(c, view);
        if (tensor)
            SD_TRY(sd_broadcast(view, &rows));
    }
    return SOFTDOT_OK;
}

softdot_status softdot_sample(const softdot_context *ctx, const softdot_tensor *logits,
                              const softdot_tensor *tokens, const softdot_sample_options *options,
                              const softdot_exec *exec) {
    select_call c = {.call = {__func__, ctx, .exec = exec}};
    SD_TRY(start(&c, logits));
    softdot_sample_options o = SOFTDOT_SAMPLE_OPTIONS_INIT;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the last field is a pointer
    SD_TRY(sd_read_struct(options, &o, SD_SIZE_THROUGH(softdot_sample_options, cutoff), "options",
                          "SOFTDOT_SAMPLE_OPTIONS_INIT"));
    SD_TRY(read_numbers(&o, &c.select.settings));
    SD_TRY(add_output(&c, tokens, "tokens", INTEGERS, SD_TOKENS, 1));
    if (o.log_probs)
        SD_TRY(add_output(&c, o.log_probs, "options.log_probs", SD_TYPE(SOFTDOT_F32),
                          SD_TOKEN_WEIGHTS, 1));
    if (o.cutoff)
        SD_TRY(add_output(&c, o.cutoff, "options.cutoff", SD_TYPE(SOFTDOT_F32), SD_CUTOFF, 1));
    SD_TRY(add_settings(&c, &o));
    c.logits.given.bias = o.bias, c.logits.given.mask = o.mask;
    SD_TRY(sd_add_option_inputs(&c.logits));
    return finish(&c, SD_SAMPLE);
}

/* ---- Top-k ---- */

softdot_status sd_read_top_k_options(const softdot_top_k_options *given, softdot_top_k_options *o) {
    *o = (softdot_top_k_options)SOFTDOT_TOP_K_OPTIONS_INIT;
    return sd_read_struct(given, o, SD_SIZE_THROUGH(softdot_top_k_options, log), "options",
                          "SOFTDOT_TOP_K_OPTIONS_INIT");
}

softdot_status softdot_top_k_softmax(const softdot_context *ctx, const softdot_tensor *logits,
                                     const softdot_tensor *weights, const softdot_tensor *indices,
                                     const softdot_top_k_options *options,
                                     const softdot_exec *exec) {
    select_call c = {.call = {__func__, ctx, .exec = exec}};
    SD_TRY(start(&c, logits));
    softdot_top_k_options o;
    SD_TRY(sd_read_top_k_options(options, &o));
    const int last = logits->rank - 1;
    SD_TRY(
        add_output(&c, weights, "weights", SD_TYPE(SOFTDOT_F32), SD_TOKEN_WEIGHTS, SD_ANY_EXTENT));
    const int64_t k = c.role[SD_TOKEN_WEIGHTS].shape[last];
    if (k > sd_min(logits->shape[last], SOFTDOT_MAX_TOP_K))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "k, the last extent of weights, is %" PRId64
                       ", but must not exceed %d or the %" PRId64 " classes",
                       k, SOFTDOT_MAX_TOP_K, logits->shape[last]);
    SD_TRY(add_output(&c, indices, "indices", INTEGERS, SD_TOKENS, k));
    c.select.settings.top_k = k, c.select.renormalize = !o.whole_row, c.select.log = o.log != 0;
    return finish(&c, SD_TOP_K);
}
