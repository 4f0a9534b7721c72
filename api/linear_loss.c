/* Log-probabilities and cross-entropy from hidden states: arguments to a chain. */
#include "api/linear_loss.h"

#include <inttypes.h>

#include "api/loss_arguments.h"
#include "api/rows.h"

typedef struct arguments {
    const softdot_tensor *hidden;
    const softdot_operand *weight;
    sd_loss_arguments loss;
    const softdot_tensor *dhidden, *dweight;
} arguments;

static softdot_status check_product(sd_loss_call *c, const arguments *a, sd_linear_loss *l) {
    SD_TRY(sd_check_view(a->hidden, "hidden", SD_FLOAT_TYPES, &l->hidden));
    SD_TRY(sd_check_own_operand(a->weight, SD_OPERAND_NAMES("weight"), &l->weight));
    const sd_view *weight = &l->weight.elements;
    l->depth = l->hidden.shape[l->hidden.rank - 1], l->classes = weight->shape[0];
    l->tokens = sd_rows_with(&l->hidden, 1, "").count;
    if (weight->rank != 2 || weight->shape[1] != l->depth)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "weight has shape %s, but for hidden of shape %s must be [classes, %" PRId64
                       "]",
                       sd_list_text(weight->rank, weight->shape).text,
                       sd_list_text(l->hidden.rank, l->hidden.shape).text, l->depth);
    if (l->tokens > SD_MOST_SLOTS)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "hidden has %" PRId64 " rows, but must have at most 2^30", l->tokens);
    if (c->given.dlogits)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.dlogits is set, but this call never holds all the logits");
    const sd_view *inputs[] = {&l->hidden, weight, &l->weight.scales, &l->weight.tensor_scale};
    for (int i = 0; i < 4; i++)
        sd_add_input(c, inputs[i]);
    sd_view *logits = &c->rows.view[SD_LOGITS];
    *logits = sd_rows_with(&l->hidden, l->classes, "the logits");
    logits->dtype = SOFTDOT_F32, logits->data = NULL;
    memset(logits->stride, 0, sizeof logits->stride);
    return SOFTDOT_OK;
}

static softdot_status check_optional(sd_loss_call *c, const softdot_tensor *tensor,
                                     const char *name, const sd_view *model, sd_view *view,
                                     void (*add)(sd_loss_call *, const sd_view *)) {
    if (!tensor)
        return SOFTDOT_OK;
    SD_TRY(sd_check_view(tensor, name, SD_FLOAT_TYPES, view));
    add(c, view);
    return sd_check_same_shape(view, model);
}

static softdot_status run(const char *function, const softdot_context *ctx, const arguments *a,
                          const softdot_loss_options *options, const softdot_exec *exec) {
    sd_enter(function);
    sd_loss_call c;
    c.call = (sd_call){function, ctx, .exec = exec};
    sd_linear_loss l = {.backward = a->loss.backward};
    SD_TRY(sd_start_loss(&c, &a->loss, options));
    SD_TRY(check_product(&c, a, &l));
    const softdot_loss_options *o = &c.given;
    if (l.backward && !a->dhidden && !a->dweight && !o->dlinear_bias && !o->dscale)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "dhidden, dweight and all other gradients are NULL");
    const sd_view classes = {"the classes", .rank = 1, .shape = {l.classes}};
    SD_TRY(
        check_optional(&c, o->linear_bias, "options.linear_bias", &classes, &l.bias, sd_add_input));
    SD_TRY(check_optional(&c, o->dlinear_bias, "options.dlinear_bias", &classes, &l.dbias,
                          sd_add_output));
    SD_TRY(check_optional(&c, a->dhidden, "dhidden", &l.hidden, &l.dhidden, sd_add_output));
    SD_TRY(
        check_optional(&c, a->dweight, "dweight", &l.weight.elements, &l.dweight, sd_add_output));
    SD_TRY(sd_check_loss(&c, &a->loss));
    l.rows = c.rows;
    return sd_dispatch_chain(&c.call, sd_linear_loss_steps, &l);
}

softdot_status
softdot_linear_cross_entropy(const softdot_context *ctx, const softdot_tensor *hidden,
                             const softdot_operand *weight, const softdot_tensor *targets,
                             const softdot_tensor *loss, const softdot_loss_options *options,
                             const softdot_exec *exec) {
    const arguments a = {hidden, weight,
                         .loss = {SD_CROSS_ENTROPY, false, targets, .results = loss}};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_linear_log_probs(const softdot_context *ctx, const softdot_tensor *hidden,
                                        const softdot_operand *weight,
                                        const softdot_tensor *targets, const softdot_tensor *out,
                                        const softdot_loss_options *options,
                                        const softdot_exec *exec) {
    const arguments a = {hidden, weight, .loss = {SD_LOG_PROBS, false, targets, .results = out}};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_linear_loss_stats(const softdot_context *ctx, const softdot_tensor *hidden,
                                         const softdot_operand *weight,
                                         const softdot_tensor *targets, const softdot_tensor *stats,
                                         const softdot_loss_options *options,
                                         const softdot_exec *exec) {
    const arguments a = {hidden, weight, .loss = {SD_LOSS_STATS, false, targets, .results = stats}};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_linear_cross_entropy_backward(
    const softdot_context *ctx, const softdot_tensor *hidden, const softdot_operand *weight,
    const softdot_tensor *targets, const softdot_tensor *dloss, const softdot_tensor *dhidden,
    const softdot_tensor *dweight, const softdot_loss_options *options, const softdot_exec *exec) {
    const arguments a = {
        hidden, weight, {SD_CROSS_ENTROPY, true, targets, .results = dloss}, dhidden, dweight};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status softdot_linear_log_probs_backward(
    const softdot_context *ctx, const softdot_tensor *hidden, const softdot_operand *weight,
    const softdot_tensor *targets, const softdot_tensor *dout, const softdot_tensor *dhidden,
    const softdot_tensor *dweight, const softdot_loss_options *options, const softdot_exec *exec) {
    const arguments a = {
        hidden, weight, {SD_LOG_PROBS, true, targets, .results = dout}, dhidden, dweight};
    return run(__func__, ctx, &a, options, exec);
}
