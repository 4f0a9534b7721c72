/* From a request to the calls for the loss, sampling, the router and experts. */
#include "arguments.h"

/* ---- The loss ---- */

/* Statistics come as pairs of I32. */
static const softdot_tensor *as_stats(softdot_tensor *t) {
    if (!t || t->dtype != SOFTDOT_I32 || t->rank < 1 || t->strides[t->rank - 1] != 1)
        return t;
    t->dtype = SOFTDOT_F64, t->shape[t->rank - 1] /= 2;
    for (int d = 0; d < t->rank - 1; d++)
        t->strides[d] /= 2;
    return t;
}

softdot_status call_loss(const softdot_context *ctx, const request *r) {
    const bool losses = OPTION(losses) != 0;
    const bool measures = r->call == CALL_loss_stats || r->call == CALL_linear_loss_stats;
    const softdot_tensor *x = ARRAY(x), *targets = ARRAY(targets), *out = ARRAY(out),
                         *dout = ARRAY(dout), *dx = ARRAY(dx), *stats = as_stats(ARRAY(stats));
    const softdot_loss_options o = {
        .size = sizeof o,
        .ignore_index = integer(OPTION(ignore_index), INT64_MAX),
        .scale = OPTION(scale),
        .softcap = OPTION(softcap),
        .line_scale = with_axis(ARRAY(line_scale)),
        .bias = with_axis(ARRAY(bias)),
        .mask = with_axis(ARRAY(mask)),
        .reproducible = OPTION(reproducible) != 0,
        .dscale = ARRAY(dscale),
        /* Measuring only asks whether it is set. */
        .entropy = measures && OPTION(with_entropy) != 0 ? x : ARRAY(entropy),
        .dentropy = ARRAY(dentropy),
        .reduction = SOFTDOT_REDUCTION_NONE,
        .label_smoothing = OPTION(label_smoothing),
        .z_loss = OPTION(z_loss),
        .stats = stats,
        .first_class = sd_max(integer(OPTION(first_class), INT64_MAX), 0),
        .linear_bias = ARRAY(linear_bias),
        .dlinear_bias = ARRAY(dlinear_bias)};
    const softdot_exec *exec = &r->exec;
    softdot_operand b;
    SD_TRY(MAKE_OPERAND(b));
    switch (r->call) {
    case CALL_loss_stats: return softdot_loss_stats(ctx, x, targets, stats, &o, exec);
    case CALL_loss:
        return (losses ? softdot_cross_entropy : softdot_log_probs)(ctx, x, targets, out, &o, exec);
    case CALL_loss_backward:
        return (losses ? softdot_cross_entropy_backward
                       : softdot_log_probs_backward)(ctx, x, targets, dout, dx, &o, exec);
    case CALL_linear_loss_stats:
        return softdot_linear_loss_stats(ctx, x, &b, targets, stats, &o, exec);
    case CALL_linear_loss:
        return (losses ? softdot_linear_cross_entropy
                       : softdot_linear_log_probs)(ctx, x, &b, targets, out, &o, exec);
    default:
        return (losses ? softdot_linear_cross_entropy_backward : softdot_linear_log_probs_backward)(
            ctx, x, &b, targets, dout, dx, ARRAY(db), &o, exec);
    }
}

/* ---- Sampling and the router ---- */

static uint64_t of_words(const double *words) {
    return (uint64_t)integer(words[1], UINT32_MAX) << 32 | (uint64_t)integer(words[0], UINT32_MAX);
}

softdot_status call_sample(const softdot_context *ctx, const request *r) {
    const softdot_sample_options o = {sizeof o,
                                      of_words(&OPTION(seed_low)),
                                      of_words(&OPTION(step_low)),
                                      OPTION(temperature),
                                      integer(OPTION(top_k), INT64_MAX),
                                      OPTION(top_p),
                                      OPTION(min_p),
                                      ARRAY(seeds),
                                      ARRAY(steps),
                                      ARRAY(temperatures),
                                      ARRAY(top_ks),
                                      ARRAY(top_ps),
                                      ARRAY(min_ps),
                                      ARRAY(streams),
                                      with_axis(ARRAY(bias)),
                                      with_axis(ARRAY(mask)),
                                      ARRAY(out),
                                      ARRAY(cutoff)};
    return softdot_sample(ctx, ARRAY(x), ARRAY(tokens), &o, &r->exec);
}

softdot_status call_top_k(const softdot_context *ctx, const request *r) {
    const softdot_top_k_options o = {sizeof o, OPTION(whole_row) != 0, OPTION(log) != 0};
    return r->call == CALL_top_k_softmax
               ? softdot_top_k_softmax(ctx, ARRAY(x), ARRAY(weights), ARRAY(indices), &o, &r->exec)
               : softdot_top_k_softmax_backward(ctx, ARRAY(x), ARRAY(weights), ARRAY(indices),
                                                ARRAY(dweights), ARRAY(dx), &o, &r->exec);
}

/* ---- Experts ---- */

softdot_status call_experts(const softdot_context *ctx, const request *r) {
    softdot_operand a, b;
    SD_TRY(MAKE_OPERAND(a));
    SD_TRY(MAKE_OPERAND(b));
    const softdot_experts_options o = {sizeof o, integer(OPTION(activation), INT32_MAX),
                                       with_axis(ARRAY(gate_up_bias)), with_axis(ARRAY(down_bias)),
                                       OPTION(reproducible) != 0};
    if (r->call == CALL_experts)
        return softdot_experts(ctx, ARRAY(x), ARRAY(indices), ARRAY(weights), &a, &b, ARRAY(y), &o,
                               &r->exec);
    const softdot_experts_gradients gradients = {
        sizeof gradients,     ARRAY(dx), ARRAY(dweights),  ARRAY(da),
        ARRAY(dgate_up_bias), ARRAY(db), ARRAY(ddown_bias)};
    return softdot_experts_backward(ctx, ARRAY(x), ARRAY(indices), ARRAY(weights), &a, &b,
                                    ARRAY(dy), &gradients, &o, &r->exec);
}
