#include "tests/api/model_calls.h"

#define EXTENTS(...)                                                                               \
    (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), (int64_t[SOFTDOT_MAX_RANK]) {       \
        __VA_ARGS__                                                                                \
    }
#define IN(name, type, ...) m->view(name, false, SOFTDOT_##type, EXTENTS(__VA_ARGS__))
#define OUT(name, type, ...) m->view(name, true, SOFTDOT_##type, EXTENTS(__VA_ARGS__))
#define OPERAND(name, ...) m->operand(name, EXTENTS(__VA_ARGS__))

static softdot_status loss(const softdot_context *ctx, int which, const model_maker *m,
                           const softdot_exec *exec) {
    const int64_t n = m->rows, classes = m->classes;
    const softdot_tensor *x = IN("logits", BF16, n, classes), *targets = IN("targets", I64, n);
    softdot_loss_options o = SOFTDOT_LOSS_OPTIONS_INIT;
    o.bias = IN("options.bias", F32, classes);
    o.mask = IN("options.mask", BOOL, n, classes);
    switch (which) {
    case 0:
        o.dlogits = OUT("options.dlogits", BF16, n, classes);
        return softdot_cross_entropy(ctx, x, targets, OUT("loss", F32, 1), &o, exec);
    case 1:
        o.entropy = OUT("options.entropy", F32, n);
        return softdot_log_probs(ctx, x, targets, OUT("out", F32, n), &o, exec);
    case 2:
        return softdot_cross_entropy_backward(ctx, x, targets, IN("dloss", F32, 1),
                                              OUT("dlogits", F32, n, classes), &o, exec);
    case 3:
        o.stats = IN("options.stats", F64, 2, n, SOFTDOT_LOSS_STATS(1));
        return softdot_log_probs_backward(ctx, x, targets, IN("dout", F32, n),
                                          OUT("dlogits", BF16, n, classes), &o, exec);
    default:
        return softdot_loss_stats(ctx, x, targets, OUT("stats", F64, n, SOFTDOT_LOSS_STATS(1)), &o,
                                  exec);
    }
}

static softdot_status linear_loss(const softdot_context *ctx, int which, const model_maker *m,
                                  const softdot_exec *exec) {
    const int64_t n = m->rows, classes = m->classes, k = m->width;
    const softdot_tensor *x = IN("hidden", F32, n, k), *targets = IN("targets", I32, n);
    const softdot_operand *w = OPERAND("weight", classes, k);
    softdot_loss_options o = SOFTDOT_LOSS_OPTIONS_INIT;
    o.linear_bias = IN("options.linear_bias", F16, classes);
    switch (which) {
    case 0: return softdot_linear_cross_entropy(ctx, x, w, targets, OUT("loss", F32, 1), &o, exec);
    case 1: return softdot_linear_log_probs(ctx, x, w, targets, OUT("out", F32, n), &o, exec);
    case 2:
        return softdot_linear_cross_entropy_backward(ctx, x, w, targets, IN("dloss", F32, 1),
                                                     OUT("dhidden", F32, n, k),
                                                     OUT("dweight", BF16, classes, k), &o, exec);
    case 3:
        o.dlinear_bias = OUT("options.dlinear_bias", F32, classes);
        return softdot_linear_log_probs_backward(ctx, x, w, targets, IN("dout", F32, n),
                                                 OUT("dhidden", F16, n, k), NULL, &o, exec);
    default:
        return softdot_linear_loss_stats(ctx, x, w, targets,
                                         OUT("stats", F64, n, SOFTDOT_LOSS_STATS(1)), &o, exec);
    }
}

static softdot_status selection(const softdot_context *ctx, int which, const model_maker *m,
                                const softdot_exec *exec) {
    const int64_t n = m->rows, k = m->k;
    const softdot_tensor *x = IN("logits", F32, n, m->classes);
    if (which == 0)
        return softdot_top_k_softmax(ctx, x, OUT("weights", F32, n, k), OUT("indices", I32, n, k),
                                     NULL, exec);
    if (which == 1)
        return softdot_top_k_softmax_backward(ctx, x, IN("weights", F32, n, k),
                                              IN("indices", I64, n, k), IN("dweights", F32, n, k),
                                              OUT("dlogits", F32, n, m->classes), NULL, exec);
    softdot_sample_options o = SOFTDOT_SAMPLE_OPTIONS_INIT;
    o.top_k = k;
    o.seeds = IN("options.seeds", I64, n);
    o.top_ps = IN("options.top_ps", F32, n);
    o.mask = IN("options.mask", BOOL, m->classes);
    o.cutoff = OUT("options.cutoff", F32, n);
    return softdot_sample(ctx, x, OUT("tokens", I64, n), &o, exec);
}

static softdot_status grouped(const softdot_context *ctx, int which, const model_maker *m,
                              const softdot_exec *exec) {
    const softdot_operand *a = OPERAND("a", m->rows, m->width);
    const softdot_operand *b = OPERAND("b", m->k, m->classes, m->width);
    softdot_scaled_dot_options o = SOFTDOT_SCALED_DOT_OPTIONS_INIT;
    o.offsets = IN("options.offsets", I32, m->k);
    if (which == 0)
        return softdot_scaled_dot(ctx, a, b, OUT("c", F32, m->rows, m->classes), &o, exec);
    return softdot_scaled_dot_backward(
        ctx, a, b, IN("dc", F32, m->rows, m->classes), OUT("da", F32, m->rows, m->width),
        OUT("db", F32, m->k, m->classes, m->width), OUT("dbias", F32, m->k, m->classes), &o, exec);
}

static softdot_status layer(const softdot_context *ctx, int which, const model_maker *m,
                            const softdot_exec *exec) {
    const int64_t n = m->rows, h = m->width, inner = m->classes / 2, experts = 3;
    const softdot_tensor *x = IN("x", BF16, n, h), *indices = IN("indices", I64, n, m->k);
    const softdot_tensor *weights = IN("weights", F32, n, m->k);
    const softdot_operand *gate_up = OPERAND("gate_up", experts, 2 * inner, h);
    const softdot_operand *down = OPERAND("down", experts, h, inner);
    softdot_experts_options o = SOFTDOT_EXPERTS_OPTIONS_INIT;
    o.down_bias = IN("options.down_bias", F32, experts, h);
    if (which == 0)
        return softdot_experts(ctx, x, indices, weights, gate_up, down, OUT("y", BF16, n, h), &o,
                               exec);
    softdot_experts_gradients g = SOFTDOT_EXPERTS_GRADIENTS_INIT;
    g.x = OUT("gradients.x", BF16, n, h);
    g.weights = OUT("gradients.weights", F32, n, m->k);
    g.down = OUT("gradients.down", F32, experts, h, inner);
    return softdot_experts_backward(ctx, x, indices, weights, gate_up, down, IN("dy", BF16, n, h),
                                    &g, &o, exec);
}

softdot_status model_call(const softdot_context *ctx, int which, const model_maker *m,
                          const softdot_exec *exec) {
    return which < 5    ? loss(ctx, which, m, exec)
           : which < 10 ? linear_loss(ctx, which - 5, m, exec)
           : which < 13 ? selection(ctx, which - 10, m, exec)
           : which < 15 ? grouped(ctx, which - 13, m, exec)
                        : layer(ctx, which - 15, m, exec);
}
