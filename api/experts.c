/* A mixture-of-experts layer and its gradients: arguments to a chain. */
#include "api/experts.h"

#include <inttypes.h>

static softdot_status check_shape(const sd_view *view, const char *letters, const sd_view *model,
                                  int kept, int more, const int64_t *extents) {
    sd_view wanted = *model;
    wanted.rank = kept + more;
    memcpy(wanted.shape + kept, extents, (size_t)more * sizeof *extents);
    if (view->rank == wanted.rank &&
        memcmp(view->shape, wanted.shape, (size_t)wanted.rank * sizeof *extents) == 0)
        return SOFTDOT_OK;
    return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s has shape %s, but must be %s, which is %s here",
                   view->name, sd_list_text(view->rank, view->shape).text, letters,
                   sd_list_text(wanted.rank, wanted.shape).text);
}

static softdot_status check_tokens(sd_experts *e, const softdot_tensor *x,
                                   const softdot_tensor *indices, const softdot_tensor *weights) {
    SD_TRY(sd_check_view(x, "x", SD_FLOAT_TYPES, &e->x));
    SD_TRY(sd_check_view(indices, "indices", SD_TYPES_OF(SD_KIND_INTEGER), &e->indices));
    SD_TRY(sd_check_view(weights, "weights", SD_FLOAT_TYPES, &e->weights));
    const int last = e->x.rank - 1;
    e->hidden = e->x.shape[last], e->pairs = e->indices.shape[e->indices.rank - 1], e->tokens = 1;
    for (int d = 0; d < last; d++)
        e->tokens *= e->x.shape[d];
    SD_TRY(check_shape(&e->indices, "[..., k]", &e->x, last, 1, &e->pairs));
    return sd_check_same_shape(&e->weights, &e->indices);
}

static softdot_status check_experts(sd_experts *e, const softdot_operand *gate_up,
                                    const softdot_operand *down, const softdot_experts_options *o) {
    SD_TRY(sd_check_own_operand(gate_up, SD_OPERAND_NAMES("gate_up"), &e->gate_up));
    SD_TRY(sd_check_own_operand(down, SD_OPERAND_NAMES("down"), &e->down));
    const sd_view *first = &e->gate_up.elements, *second = &e->down.elements;
    e->experts = first->shape[0], e->inner = second->shape[second->rank - 1];
    SD_TRY(check_shape(second, "[E, H, I]", second, 0, 3,
                       (int64_t[]){e->experts, e->hidden, e->inner}));
    SD_TRY(check_shape(first, "[E, 2 * I, H]", first, 0, 3,
                       (int64_t[]){e->experts, 2 * e->inner, e->hidden}));
    if (sd_max(e->experts, e->pairs) > SD_MOST_SLOTS)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "a token takes %" PRId64 " of %" PRId64
                       " experts, but each number must be at most 2^30",
                       e->pairs, e->experts);
    if (o->gate_up_bias)
        SD_TRY(sd_check_group_bias(o->gate_up_bias, "options.gate_up_bias", e->experts,
                                   2 * e->inner, &e->gate_up_bias));
    return o->down_bias ? sd_check_group_bias(o->down_bias, "options.down_bias", e->experts,
                                              e->hidden, &e->down_bias)
                        : SOFTDOT_OK;
}

static softdot_status check_gradients(sd_experts *e, const softdot_experts_gradients *given) {
    softdot_experts_gradients g = SOFTDOT_EXPERTS_GRADIENTS_INIT;
    SD_TRY(sd_check_pointer(given, "gradients"));
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the last field is a pointer
    SD_TRY(sd_read_struct(given, &g, SD_SIZE_THROUGH(softdot_experts_gradients, down_bias),
                          "gradients", "SOFTDOT_EXPERTS_GRADIENTS_INIT"));
    const sd_view first_bias = {"[E, 2 * I]", .rank = 2, .shape = {e->experts, 2 * e->inner}},
                  second_bias = {"[E, H]", .rank = 2, .shape = {e->experts, e->hidden}};
    const struct {
        const softdot_tensor *tensor;
        const char *name;
        const sd_view *model;
    } all[SD_LAYER] = {{g.x, "gradients.x", &e->x},
                       {g.weights, "gradients.weights", &e->weights},
                       {g.gate_up, "gradients.gate_up", &e->gate_up.elements},
                       {g.gate_up_bias, "gradients.gate_up_bias", &first_bias},
                       {g.down, "gradients.down", &e->down.elements},
                       {g.down_bias, "gradients.down_bias", &second_bias}};
    for (int i = 0; i < SD_LAYER; i++)
        if (all[i].tensor) {
            SD_TRY(sd_check_view(all[i].tensor, all[i].name, SD_FLOAT_TYPES, &e->gradient[i]));
            SD_TRY(sd_check_same_shape(&e->gradient[i], all[i].model));
        }
    return SOFTDOT_OK;
}

typedef struct arguments {
    const softdot_tensor *x, *indices, *weights;
    const softdot_operand *gate_up, *down;
    const softdot_tensor *y;
    const softdot_experts_gradients *gradients;
    bool backward;
} arguments;

static softdot_status run(const char *function, const softdot_context *ctx, const arguments *a,
                          const softdot_experts_options *options, const softdot_exec *exec) {
    sd_enter(function);
    softdot_experts_options o = SOFTDOT_EXPERTS_OPTIONS_INIT;
    SD_TRY(sd_read_struct(options, &o, SD_SIZE_THROUGH(softdot_experts_options, reproducible),
                          "options", "SOFTDOT_EXPERTS_OPTIONS_INIT"));
    if (o.activation != SOFTDOT_ACTIVATION_SWIGLU && o.activation != SOFTDOT_ACTIVATION_GPT_OSS)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.activation is %" PRId64 ", but must be a softdot_activation",
                       o.activation);
    sd_experts e = {.activation = (softdot_activation)o.activation,
                    .reproducible = o.reproducible != 0};
    SD_TRY(check_tokens(&e, a->x, a->indices, a->weights));
    SD_TRY(check_experts(&e, a->gate_up, a->down, &o));
    SD_TRY(sd_check_view(a->y, a->backward ? "dy" : "y", SD_FLOAT_TYPES, &e.y));
    SD_TRY(sd_check_same_shape(&e.y, &e.x));
    if (a->backward)
        SD_TRY(check_gradients(&e, a->gradients));

    /* A token's row is read before its result is written. */
    e.x.reusable = e.y.reusable = !a->backward;
    const sd_view *g = e.gradient;
    const sd_view views[] = {g[0],
                             g[1],
                             g[2],
                             g[3],
                             g[4],
                             g[5],
                             e.y,
                             e.x,
                             e.indices,
                             e.weights,
                             e.gate_up_bias,
                             e.down_bias,
                             e.gate_up.elements,
                             e.gate_up.scales,
                             e.gate_up.tensor_scale,
                             e.down.elements,
                             e.down.scales,
                             e.down.tensor_scale};
    const int skipped = a->backward ? 0 : SD_LAYER;
    const sd_call call = {function,
                          ctx,
                          exec,
                          views + skipped,
                          a->backward ? SD_LAYER : 1,
                          (int)(sizeof views / sizeof *views) - skipped};
    return sd_dispatch_chain(&call, a->backward ? sd_experts_backward : sd_experts_forward, &e);
}

softdot_status softdot_experts(const softdot_context *ctx, const softdot_tensor *x,
                               const softdot_tensor *indices, const softdot_tensor *weights,
                               const softdot_operand *gate_up, const softdot_operand *down,
                               const softdot_tensor *y, const softdot_experts_options *options,
                               const softdot_exec *exec) {
    const arguments a = {x, indices, weights, gate_up, down, y, NULL, false};
    return run(__func__, ctx, &a, options, exec);
}

softdot_status
softdot_experts_backward(const softdot_context *ctx, const softdot_tensor *x,
                         const softdot_tensor *indices, const softdot_tensor *weights,
                         const softdot_operand *gate_up, const softdot_operand *down,
                         const softdot_tensor *dy, const softdot_experts_gradients *gradients,
                         const softdot_experts_options *options, const softdot_exec *exec) {
    const arguments a = {x, indices, weights, gate_up, down, dy, gradients, true};
    return run(__func__, ctx, &a, options, exec);
}
