#include "api/loss_arguments.h"

#include <inttypes.h>
#include <math.h>

#include "api/rows.h"
#include "api/softmax_options.h"

void sd_add_input(sd_loss_call *c, const sd_view *view) {
    c->views[c->call.count++] = *view;
}

void sd_add_output(sd_loss_call *c, const sd_view *view) {
    c->views[c->call.count++] = c->views[c->call.outputs];
    c->views[c->call.outputs++] = *view;
}

/* ---- Numbers ---- */

static softdot_status check_numbers(const softdot_loss_options *o, sd_loss_kind kind) {
    if (!(o->label_smoothing >= 0 && o->label_smoothing <= 1))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.label_smoothing is %g, but must be from 0 to 1",
                       o->label_smoothing);
    if (!(o->z_loss >= 0) || isinf(o->z_loss))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.z_loss is %g, but must be finite and not negative", o->z_loss);
    if (o->reduction < SOFTDOT_REDUCTION_MEAN || o->reduction > SOFTDOT_REDUCTION_NONE)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.reduction is %" PRId64 ", but must be a softdot_reduction",
                       o->reduction);
    if (o->first_class < 0 || (o->first_class > 0 && !o->stats && kind != SD_LOSS_STATS))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "options.first_class is %" PRId64 ", but %s",
                       o->first_class,
                       o->first_class < 0 ? "must not be negative" : "a slice needs options.stats");
    const char *stray = kind == SD_LOG_PROBS       ? (o->label_smoothing != 0 ? "label_smoothing"
                                                      : o->z_loss != 0        ? "z_loss"
                                                      : o->dlogits            ? "dlogits"
                                                                              : NULL)
                        : kind == SD_CROSS_ENTROPY ? (o->entropy    ? "entropy"
                                                      : o->dentropy ? "dentropy"
                                                                    : NULL)
                                                   : NULL;
    return stray ? sd_fail(SOFTDOT_ERROR_ARGUMENT, "options.%s is set, but belongs to %s", stray,
                           kind == SD_LOG_PROBS ? "cross-entropy" : "log-probabilities")
                 : SOFTDOT_OK;
}

softdot_status sd_start_loss(sd_loss_call *c, const sd_loss_arguments *a,
                             const softdot_loss_options *options) {
    softdot_loss_options *o = &c->given;
    *o = (softdot_loss_options)SOFTDOT_LOSS_OPTIONS_INIT;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the last field is a pointer
    SD_TRY(sd_read_struct(options, o, SD_SIZE_THROUGH(softdot_loss_options, dlinear_bias),
                          "options", "SOFTDOT_LOSS_OPTIONS_INIT"));
    SD_TRY(check_numbers(o, a->kind));
    /* The calls of one training step may share their options, so each clears those it does not use.
     */
    const bool entropy =
        a->backward ? o->dentropy != NULL : o->entropy || (a->kind == SD_LOSS_STATS && o->dentropy);
    if (a->kind == SD_LOSS_STATS)
        o->stats = NULL;
    if (a->kind == SD_LOSS_STATS || a->backward)
        o->entropy = o->dlogits = NULL;
    if (!a->backward)
        o->dentropy = o->dlinear_bias = NULL;
    if (!a->backward && !o->dlogits)
        o->dscale = NULL;
    if (a->kind != SD_CROSS_ENTROPY)
        o->reduction = SOFTDOT_REDUCTION_NONE;
    c->rows = (sd_loss_rows){{.cross_entropy = a->kind == SD_CROSS_ENTROPY,
                              .renormalized = a->top_k && !a->top_k->whole_row,
                              .log_weights = a->top_k && a->top_k->log,
                              .mean = o->reduction == SOFTDOT_REDUCTION_MEAN,
                              .reproducible = o->reproducible != 0,
                              .ignore_index = o->ignore_index,
                              .first_class = o->first_class,
                              .smoothing = o->label_smoothing,
                              .z_loss = o->z_loss},
                             o->scale,
                             o->softcap,
                             .entropy = entropy};
    c->call.views = c->views;
    c->views[0] = (sd_view){.name = NULL};
    return SOFTDOT_OK;
}

/* ---- Views ---- */

static softdot_status check_rows(sd_loss_call *c, const softdot_tensor *tensor, const char *name,
                                 unsigned types, int role, int64_t extent) {
    sd_view *view = &c->rows.view[role];
    SD_TRY(sd_check_view(tensor, name, types, view));
    const bool reads = role == SD_TARGETS || role == SD_DENTROPY || role == SD_CHOSEN_WEIGHTS;
    (reads ? sd_add_input : sd_add_output)(c, view);
    return sd_check_rows(view, &c->rows.view[SD_LOGITS], extent);
}

static softdot_status check_broadcast(sd_loss_call *c, const softdot_tensor *tensor,
                                      const char *name, unsigned types, int role,
                                      const sd_view *model) {
    sd_view *view = &c->rows.view[role];
    SD_TRY(sd_check_view(tensor, name, types, view));
    sd_add_input(c, view);
    return sd_broadcast(view, model);
}

/* The statistics of one slice, or with one more axis in front those of several. */
static softdot_status check_stats(sd_loss_call *c, const softdot_tensor *tensor, bool given) {
    const int64_t numbers = SOFTDOT_LOSS_STATS(c->rows.loss.targets);
    const sd_view model = sd_rows_with(&c->rows.view[SD_LOGITS], numbers, "the rows' statistics");
    sd_view *view = &c->rows.view[given ? SD_GIVEN_STATS : SD_ROW_STATS];
    SD_TRY(sd_check_view(tensor, given ? "options.stats" : "stats", SD_TYPE(SOFTDOT_F64), view));
    (given ? sd_add_input : sd_add_output)(c, view);
    int64_t apart = 0;
    c->rows.loss.slices = 1;
    if (given && view->rank == model.rank + 1 && view->shape[0] > 0) {
        c->rows.loss.slices = view->shape[0], apart = view->stride[0];
        for (int d = 0; d < model.rank; d++)
            view->shape[d] = view->shape[d + 1], view->stride[d] = view->stride[d + 1];
        view->rank--;
    }
    SD_TRY(sd_check_same_shape(view, &model));
    if (view->count && view->stride[view->rank - 1] != sizeof(double))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s must be contiguous along its last axis",
                       view->name);
    view->stride[view->rank - 1] = apart;
    return SOFTDOT_OK;
}

static softdot_status check_total(sd_loss_call *c, const softdot_tensor *tensor, unsigned type) {
    sd_view total;
    SD_TRY(sd_check_view(tensor, "loss", type, &total));
    if (total.count != 1)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "loss has shape %s, but must have one element unless options.reduction is "
                       "SOFTDOT_REDUCTION_NONE",
                       sd_list_text(total.rank, total.shape).text);
    sd_add_output(c, &total);
    c->rows.loss.total = total.data, c->rows.loss.total_type = total.dtype;
    return SOFTDOT_OK;
}

/* It broadcasts to the targets' shape as the caller gave that, or is one number for a total. */
static softdot_status check_upstream(sd_loss_call *c, const sd_loss_arguments *a, unsigned types) {
    const bool total = c->given.reduction != SOFTDOT_REDUCTION_NONE;
    sd_view model = c->rows.view[SD_TARGETS], *view = &c->rows.view[SD_DRESULTS];
    model.rank = a->targets->rank;
    const sd_view one = {.name = "the total",
                         .rank = a->results ? a->results->rank : 1,
                         .count = 1,
                         .shape = {1, 1, 1, 1, 1, 1, 1, 1}};
    SD_TRY(check_broadcast(c, a->results,
                           a->kind == SD_LOG_PROBS ? "dout"
                           : a->kind == SD_ROUTER  ? "dweights"
                                                   : "dloss",
                           types, SD_DRESULTS, total ? &one : &model));
    view->rank = c->rows.view[SD_TARGETS].rank;
    memcpy(view->shape, model.shape, sizeof view->shape);
    return SOFTDOT_OK;
}

softdot_status sd_check_loss(sd_loss_call *c, const sd_loss_arguments *a) {
    const softdot_loss_options *o = &c->given;
    const sd_view *logits = &c->rows.view[SD_LOGITS];
    SD_TRY(sd_check_logit_numbers(&(softdot_softmax_options){.axis = logits->rank - 1,
                                                             .scale = o->scale,
                                                             .reproducible = o->reproducible,
                                                             .softcap = o->softcap,
                                                             .line_scale = o->line_scale},
                                  logits));
    const bool f64 = logits->dtype == SOFTDOT_F64;
    const unsigned result = SD_TYPE(f64 ? SOFTDOT_F64 : SOFTDOT_F32),
                   floats = SD_FLOAT_TYPES | result;
    SD_TRY(check_rows(c, a->targets, a->kind == SD_ROUTER ? "indices" : "targets",
                      SD_TYPES_OF(SD_KIND_INTEGER), SD_TARGETS,
                      a->kind == SD_CROSS_ENTROPY ? 1 : SD_ANY_EXTENT));
    const int64_t targets = c->rows.loss.targets = c->rows.view[SD_TARGETS].shape[logits->rank - 1];

    if (a->kind == SD_LOSS_STATS)
        SD_TRY(check_stats(c, a->results, false));
    else if (a->backward)
        SD_TRY(check_upstream(c, a, floats));
    else if (o->reduction != SOFTDOT_REDUCTION_NONE)
        SD_TRY(check_total(c, a->results, result));
    else
        SD_TRY(check_rows(c, a->results, a->kind == SD_LOG_PROBS ? "out" : "loss", result,
                          SD_RESULTS, targets));
    if (a->kind == SD_ROUTER)
        SD_TRY(check_rows(c, a->weights, "weights", result, SD_CHOSEN_WEIGHTS, targets));
    if (o->entropy)
        SD_TRY(check_rows(c, o->entropy, "options.entropy", result, SD_ENTROPY, 1));
    if (o->dentropy)
        SD_TRY(check_rows(c, o->dentropy, "options.dentropy", floats, SD_DENTROPY, 1));
    if (o->dscale)
        SD_TRY(check_rows(c, o->dscale, "options.dscale", result, SD_ROW_DSCALE, 1));
    if (o->stats)
        SD_TRY(check_stats(c, o->stats, true));

    const sd_view lines = sd_rows_with(logits, 1, "the rows (with the classes as 1)");
    if (o->line_scale)
        SD_TRY(check_broadcast(c, o->line_scale, "options.line_scale", floats, SD_LOGIT_SCALE,
                               &lines));
    if (o->bias)
        SD_TRY(check_broadcast(c, o->bias, "options.bias", sd_types_beside(logits->dtype),
                               SD_LOGIT_BIAS, logits));
    return o->mask ? check_broadcast(c, o->mask, "options.mask", SD_TYPE(SOFTDOT_BOOL),
                                     SD_LOGIT_MASK, logits)
                   : SOFTDOT_OK;
}
