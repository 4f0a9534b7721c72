#include "api/grouped_dot.h"

#include <inttypes.h>

#include "api/contraction.h"

enum { DA, DB, DBIAS, GRADIENTS };

typedef struct grouped {
    sd_view gradient[GRADIENTS], c, bias, offsets; /* going backward, c is dc */
    sd_own_operand a, b;
    sd_dot_mode mode;
} grouped;

/* ---- Checks ---- */

static softdot_status check_shape(const sd_view *view, const char *letters, int rank,
                                  const int64_t *shape) {
    if (view->rank == rank && memcmp(view->shape, shape, (size_t)rank * sizeof *shape) == 0)
        return SOFTDOT_OK;
    return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                   "%s has shape %s, but with options.offsets must be %s, which is %s here",
                   view->name, sd_list_text(view->rank, view->shape).text, letters,
                   sd_list_text(rank, shape).text);
}

static softdot_status check_start(grouped *g, const softdot_tensor *c, const char *name,
                                  const softdot_scaled_dot_options *o) {
    g->mode = sd_mode_of(o);
    SD_TRY(sd_check_view(c, name, SD_FLOAT_TYPES, &g->c));
    SD_TRY(sd_check_view(o->offsets, "options.offsets", SD_TYPES_OF(SD_KIND_INTEGER), &g->offsets));
    if (g->offsets.rank != 1 || g->c.rank != 2)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.offsets has rank %d and %s has rank %d, but their shapes must be "
                       "[G] and [T, N]",
                       g->offsets.rank, name, g->c.rank);
    if (sd_max(g->c.shape[0], g->offsets.shape[0]) > SD_MOST_SLOTS)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "there are %" PRId64 " rows in %" PRId64
                       " groups, but each number must be at most 2^30",
                       g->c.shape[0], g->offsets.shape[0]);
    return SOFTDOT_OK;
}

/* Of whichever are present. */
static softdot_status check_shapes(const grouped *g) {
    const sd_view *left[] = {&g->a.elements, &g->gradient[DA]},
                  *right[] = {&g->b.elements, &g->gradient[DB]};
    const sd_view *first = sd_is_present(left[0]) ? left[0] : left[1];
    const int64_t k = first->rank ? first->shape[first->rank - 1] : 0, rows = g->c.shape[0],
                  n = g->c.shape[1], groups = g->offsets.shape[0];
    for (int i = 0; i < 2; i++) {
        if (sd_is_present(left[i]))
            SD_TRY(check_shape(left[i], "[T, K]", 2, (int64_t[]){rows, k}));
        if (sd_is_present(right[i]))
            SD_TRY(check_shape(right[i], "[G, N, K]", 3, (int64_t[]){groups, n, k}));
    }
    if (g->a.swizzled || g->a.blocks.row_shift > 0)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "a's rows share their scales, but with options.offsets each needs its own");
    return sd_is_present(&g->gradient[DBIAS])
               ? check_shape(&g->gradient[DBIAS], "[G, N]", 2, (int64_t[]){groups, n})
               : SOFTDOT_OK;
}

static softdot_status dispatch(sd_call call, const grouped *g, bool backward,
                               sd_chain_steps *steps) {
    SD_TRY(check_shapes(g));
    const sd_view views[] = {
        g->gradient[DA],   g->gradient[DB], g->gradient[DBIAS], g->c,
        g->bias,           g->offsets,      g->a.elements,      g->a.scales,
        g->a.tensor_scale, g->b.elements,   g->b.scales,        g->b.tensor_scale};
    call.views = views + (backward ? 0 : GRADIENTS);
    call.outputs = backward ? GRADIENTS : 1;
    call.count = (int)(sizeof views / sizeof *views) - (backward ? 0 : GRADIENTS);
    return sd_dispatch_chain(&call, steps, g);
}

/* ---- Steps ---- */

/* It also writes what no group does of `c`, unless that is NULL. */
static softdot_status find_bounds(sd_chain *chain, const grouped *g, const sd_view *c,
                                  sd_glue_problem *glue) {
    *glue =
        (sd_glue_problem){.routing = {.tokens = g->c.shape[0], .groups = (int)g->offsets.shape[0]},
                          .to = sd_grid_of(c),
                          .from = sd_grid_of(&g->offsets)};
    sd_take_routing(chain, &glue->routing);
    return sd_chain_glue(chain, *glue, SD_GLUE_BOUNDS, 1, c ? c->shape[1] : 0);
}

/* Writes what no group does. `out` has rows of tokens, or else matrices of groups. */
static softdot_status fill(sd_chain *chain, sd_glue_problem glue, const sd_view *out,
                           bool of_tokens) {
    const sd_view whole = sd_with_rank(out, 3);
    glue.clears = of_tokens;
    for (int64_t i = 0; i < whole.shape[0] && whole.count; i++) {
        const sd_view matrix = sd_slice_of(whole, 0, i, 1);
        glue.to = sd_grid_of(&matrix);
        SD_TRY(sd_chain_glue(chain, glue, SD_GLUE_FILL, whole.shape[1], whole.shape[2]));
    }
    return SOFTDOT_OK;
}

static softdot_status forward_steps(sd_chain *chain, const void *argument) {
    const grouped *g = argument;
    sd_glue_problem glue;
    SD_TRY(find_bounds(chain, g, &g->c, &glue));
    sd_dot_mode mode = g->mode;
    mode.groups.bounds = glue.routing.bounds;
    const sd_view bias = sd_bias_of_groups(&g->bias);
    return sd_multiply(chain, g->a, g->b, g->c, &bias, mode);
}

static softdot_status weights_gradient(sd_chain *chain, const grouped *g, const int32_t *bounds) {
    sd_view floats = g->a.elements;
    if (floats.count && (sd_is_quantized(floats.dtype) || g->a.scales.data)) {
        floats = sd_chain_matrix(chain, SOFTDOT_F32, floats.shape[0], floats.shape[1]);
        SD_TRY(sd_convert(chain, g->a, floats));
    }
    floats.dtype = floats.count ? floats.dtype : SOFTDOT_F32;
    return sd_sum_groups(chain, g->c, floats, g->gradient[DB], false, bounds);
}

static softdot_status backward_steps(sd_chain *chain, const void *argument) {
    const grouped *g = argument;
    const sd_view *out = g->gradient;
    sd_glue_problem glue;
    SD_TRY(find_bounds(chain, g, NULL, &glue));
    const int32_t *bounds = glue.routing.bounds;
    if (out[DBIAS].count) {
        sd_view ones;
        SD_TRY(sd_chain_ones(chain, g->c.shape[0], 1, &ones));
        SD_TRY(sd_sum_groups(chain, ones, g->c, sd_bias_of_groups(&out[DBIAS]), false, bounds));
    }
    if (out[DB].count)
        SD_TRY(weights_gradient(chain, g, bounds));
    if (out[DA].count)
        SD_TRY(sd_contract_groups(chain, out[DA], g->c, &g->b, bounds));
    for (int i = 0; i < GRADIENTS; i++)
        SD_TRY(fill(chain, glue, &out[i], i == DA));
    return SOFTDOT_OK;
}

/* ---- The calls ---- */

softdot_status sd_grouped_dot(sd_call call, const softdot_operand *a, const softdot_operand *b,
                              const softdot_tensor *c, const softdot_scaled_dot_options *o) {
    grouped g = {.c.name = NULL};
    SD_TRY(sd_check_own_operand(a, SD_OPERAND_NAMES("a"), &g.a));
    SD_TRY(sd_check_own_operand(b, SD_OPERAND_NAMES("b"), &g.b));
    SD_TRY(check_start(&g, c, "c", o));
    if (o->bias)
        SD_TRY(sd_check_group_bias(o->bias, "options.bias", g.offsets.shape[0], g.c.shape[1],
                                   &g.bias));
    return dispatch(call, &g, false, forward_steps);
}

softdot_status sd_grouped_dot_backward(sd_call call, const softdot_operand *a,
                                       const softdot_operand *b, const softdot_tensor *dc,
                                       const softdot_tensor *const *gradients,
                                       const softdot_scaled_dot_options *o) {
    static const char *const names[] = {"da", "db", "dbias"};
    grouped g = {.c.name = NULL};
    SD_TRY(check_start(&g, dc, "dc", o));
    for (int i = 0; i < GRADIENTS; i++)
        if (gradients[i])
            SD_TRY(sd_check_view(gradients[i], names[i], SD_FLOAT_TYPES, &g.gradient[i]));
    if (gradients[DA])
        SD_TRY(sd_check_own_operand(b, SD_OPERAND_NAMES("b"), &g.b));
    if (gradients[DB])
        SD_TRY(sd_check_own_operand(a, SD_OPERAND_NAMES("a"), &g.a));
    return dispatch(call, &g, true, backward_steps);
}
