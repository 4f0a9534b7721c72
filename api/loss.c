/* Log-probabilities and cross-entropy of logits: arguments to a chain. */
#include "api/loss_arguments.h"
#include "api/rows.h"
#include "api/softmax_options.h"

static softdot_status steps(sd_chain *chain, const void *argument) {
    sd_loss_rows r = *(const sd_loss_rows *)argument;
    if (sd_is_present(&r.view[SD_ROW_STATS]))
        return sd_measure_rows(chain, &r);
    r.view[SD_ROW_STATS] = sd_stats_scratch(chain, &r);
    if (!sd_is_present(&r.view[SD_DLOGITS]))
        return sd_rows_results(chain, &r);
    r.view[SD_ROW_GRADIENT] = sd_gradient_scratch(chain, &r);
    SD_TRY(sd_count_rows(chain, &r));
    SD_TRY(sd_rows_gradient(chain, &r));
    return sd_is_present(&r.view[SD_DRESULTS]) ? SOFTDOT_OK : sd_write_results(chain, &r, 0);
}

static softdot_status run(const char *function, const softdot_context *ctx,
                          const softdot_tensor *logits, const sd_loss_arguments *a,
                          const softdot_tensor *dlogits, const softdot_loss_options *options,
                          const softdot_exec *exec) {
    sd_enter(function);
    sd_loss_call c;
    c.call = (sd_call){function, ctx, .exec = exec};
    SD_TRY(sd_start_loss(&c, a, options));
    if (c.given.linear_bias || c.given.dlinear_bias)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.%s is set, but belongs to the softdot_linear_ calls",
                       c.given.linear_bias ? "linear_bias" : "dlinear_bias");
    sd_view *in = &c.rows.view[SD_LOGITS], *out = &c.rows.view[SD_DLOGITS];
    SD_TRY(sd_check_view(logits, "logits", SD_TYPES_OF(SD_KIND_FLOAT), in));
    in->reusable = true;
    sd_add_input(&c, in);
    if (a->backward || c.given.dlogits) {
        SD_TRY(sd_check_view(a->backward ? dlogits : c.given.dlogits,
                             a->backward ? "dlogits" : "options.dlogits",
                             sd_types_beside(in->dtype), out));
        SD_TRY(sd_check_same_shape(out, in));
        out->reusable = true;
        sd_add_output(&c, out);
    }
    SD_TRY(sd_check_loss(&c, a));
    return sd_dispatch_chain(&c.call, steps, &c.rows);
}

softdot_status softdot_log_probs(const softdot_context *ctx, const softdot_tensor *logits,
                                 const softdot_tensor *targets, const softdot_tensor *out,
                                 const softdot_loss_options *options, const softdot_exec *exec) {
    const sd_loss_arguments a = {SD_LOG_PROBS, false, targets, .results = out};
    return run(__func__, ctx, logits, &a, NULL, options, exec);
}

softdot_status softdot_log_probs_backward(const softdot_context *ctx, const softdot_tensor *logits,
                                          const softdot_tensor *targets, const softdot_tensor *dout,
                                          const softdot_tensor *dlogits,
                                          const softdot_loss_options *options,
                                          const softdot_exec *exec) {
    const sd_loss_arguments a = {SD_LOG_PROBS, true, targets, .results = dout};
    return run(__func__, ctx, logits, &a, dlogits, options, exec);
}

softdot_status softdot_cross_entropy(const softdot_context *ctx, const softdot_tensor *logits,
                                     const softdot_tensor *targets, const softdot_tensor *loss,
                                     const softdot_loss_options *options,
                                     const softdot_exec *exec) {
    const sd_loss_arguments a = {SD_CROSS_ENTROPY, false, targets, .results = loss};
    return run(__func__, ctx, logits, &a, NULL, options, exec);
}

softdot_status
softdot_cross_entropy_backward(const softdot_context *ctx, const softdot_tensor *logits,
                               const softdot_tensor *targets, const softdot_tensor *dloss,
                               const softdot_tensor *dlogits, const softdot_loss_options *options,
                               const softdot_exec *exec) {
    const sd_loss_arguments a = {SD_CROSS_ENTROPY, true, targets, .results = dloss};
    return run(__func__, ctx, logits, &a, dlogits, options, exec);
}

softdot_status softdot_loss_stats(const softdot_context *ctx, const softdot_tensor *logits,
                                  const softdot_tensor *targets, const softdot_tensor *stats,
                                  const softdot_loss_options *options, const softdot_exec *exec) {
    const sd_loss_arguments a = {SD_LOSS_STATS, false, targets, .results = stats};
    return run(__func__, ctx, logits, &a, NULL, options, exec);
}

softdot_status
softdot_top_k_softmax_backward(const softdot_context *ctx, const softdot_tensor *logits,
                               const softdot_tensor *weights, const softdot_tensor *indices,
                               const softdot_tensor *dweights, const softdot_tensor *dlogits,
                               const softdot_top_k_options *options, const softdot_exec *exec) {
    sd_enter(__func__);
    softdot_top_k_options o;
    SD_TRY(sd_read_top_k_options(options, &o));
    const sd_loss_arguments a = {SD_ROUTER, true, indices, dweights, weights, &o};
    return run(__func__, ctx, logits, &a, dlogits, NULL, exec);
}
