/* The steps of a mixture-of-experts layer. Tokens go through in pieces, which bounds the scratch.
 *
 *     sort -> gather x -> product with gate_up -> activate -> product with down -> combine into y
 *
 * The first product activates its own sums, so they need no buffer.
 * The gradient takes the first three steps again, and then the others backward. */
#include "api/contraction.h"
#include "api/experts.h"

/* The buffers have a row for each slot. */
typedef struct piece {
    const sd_experts *e;
    sd_routing routing;
} piece;

static int64_t slots_of(const piece *p) {
    return p->routing.tokens * p->routing.pairs;
}

static sd_view buffer_of(sd_chain *chain, const piece *p, softdot_dtype type, int64_t columns) {
    return sd_chain_matrix(chain, type, slots_of(p), columns);
}

static softdot_status multiply(sd_chain *chain, const piece *p, sd_view a,
                               const sd_own_operand *experts, const sd_view *bias, sd_view c,
                               sd_gating gating) {
    const sd_view of_groups = sd_bias_of_groups(bias);
    return sd_multiply(chain, sd_floats_operand(a), *experts, c, &of_groups,
                       (sd_dot_mode){.reproducible = p->e->reproducible,
                                     .groups.bounds = p->routing.bounds,
                                     .gating = gating});
}

static softdot_status gather(sd_chain *chain, const piece *p, const sd_view *tokens, sd_view *to) {
    *to = buffer_of(chain, p, tokens->dtype, p->e->hidden);
    return sd_gather(chain, &p->routing, 0, *to, tokens, false);
}

static softdot_status find_gate_up(sd_chain *chain, const piece *p, sd_view x, sd_view *gate_up) {
    *gate_up = buffer_of(chain, p, SOFTDOT_F32, 2 * p->e->inner);
    return multiply(chain, p, x, &p->e->gate_up, &p->e->gate_up_bias, *gate_up, (sd_gating){false});
}

static softdot_status combine(sd_chain *chain, const piece *p, const sd_view *slots,
                              const sd_view *weights, const sd_view *to) {
    sd_glue_problem glue = sd_glue_on_tokens(
        &p->routing, to, (const sd_view *[SD_TOKEN_VIEWS]){to, [SD_OF_WEIGHTS] = weights});
    glue.from = sd_grid_of(slots);
    return sd_chain_glue(chain, glue, SD_GLUE_COMBINE, p->routing.tokens, p->e->hidden);
}

/* Takes pieces of one size, and at least one. A piece reads each chosen expert once, so it gets
 * most of the workspace. `bytes` are those that a slot needs at most. */
static softdot_status each_piece(sd_chain *chain, const sd_experts *e, int64_t bytes,
                                 softdot_status (*finish)(sd_chain *, const piece *)) {
    const int64_t most = sd_max(sd_chain_device(chain)->chain_bytes / 4 * 3 /
                                    sd_capped_product(bytes + 128, sd_max(e->pairs, 1)),
                                1);
    const int64_t size = sd_max(sd_ceil_div(e->tokens, sd_max(sd_ceil_div(e->tokens, most), 1)), 1);
    for (int64_t first = 0; first == 0 || first < e->tokens; first += size) {
        piece p = {e, .routing = {first, sd_min(size, e->tokens - first), e->pairs,
                                  .groups = (int)e->experts}};
        sd_take_routing(chain, &p.routing);
        SD_TRY(sd_sort_pairs(chain, &p.routing, &e->indices));
        SD_TRY(finish(chain, &p));
        sd_chain_free_buffers(chain, 0);
    }
    return SOFTDOT_OK;
}

/* ---- Forward ---- */

static softdot_status activate(sd_chain *chain, const piece *p, sd_view activation) {
    const sd_experts *e = p->e;
    const bool halves = e->activation == SOFTDOT_ACTIVATION_SWIGLU;
    sd_view x;
    SD_TRY(gather(chain, p, &e->x, &x));
    activation.shape[1] *= 2; /* the columns of the product */
    return multiply(chain, p, x, &e->gate_up, &e->gate_up_bias, activation,
                    (sd_gating){true, e->activation, halves ? e->inner : 0});
}

static softdot_status finish_forward(sd_chain *chain, const piece *p) {
    const sd_experts *e = p->e;
    const sd_view activation = buffer_of(chain, p, e->x.dtype, e->inner);
    const int64_t mark = sd_chain_mark(chain);
    SD_TRY(activate(chain, p, activation));
    sd_chain_free_buffers(chain, mark);
    const sd_view down = buffer_of(chain, p, SOFTDOT_F32, e->hidden);
    SD_TRY(multiply(chain, p, activation, &e->down, &e->down_bias, down, (sd_gating){false}));
    return combine(chain, p, &down, &e->weights, &e->y);
}

softdot_status sd_experts_forward(sd_chain *chain, const void *argument) {
    const sd_experts *e = argument;
    return each_piece(chain, e, 4 * e->hidden + sd_unit_bytes(e->x.dtype) * e->inner,
                      finish_forward);
}

/* ---- Backward ---- */

/* The gradients of a product's matrices and bias. `unit` has a slot's factor for the bias. */
static softdot_status sum_slots(sd_chain *chain, const piece *p, int matrix, sd_view upstream,
                                sd_view input, sd_view unit) {
    const sd_view *out = &p->e->gradient[matrix];
    const bool adds = p->routing.first_token > 0;
    if (out[0].count)
        SD_TRY(sd_sum_groups(chain, upstream, input, out[0], adds, p->routing.bounds));
    return out[1].count ? sd_sum_groups(chain, unit, upstream, sd_bias_of_groups(&out[1]), adds,
                                        p->routing.bounds)
                        : SOFTDOT_OK;
}

/* bf16 has the range that a gradient needs, and f16 has not. */
static softdot_dtype gradient_type(const sd_experts *e) {
    return e->x.dtype == SOFTDOT_BF16 ? SOFTDOT_BF16 : SOFTDOT_F32;
}

static softdot_status finish_backward(sd_chain *chain, const piece *p) {
    const sd_experts *e = p->e;
    const sd_view *out = e->gradient;
    const softdot_dtype narrow = gradient_type(e);
    const sd_view dgate_up = buffer_of(chain, p, narrow, 2 * e->inner);
    const int64_t mark = sd_chain_mark(chain);
    sd_view x, gate_up, dy;
    SD_TRY(gather(chain, p, &e->x, &x));
    SD_TRY(find_gate_up(chain, p, x, &gate_up));
    SD_TRY(gather(chain, p, &e->y, &dy));
    const sd_view dactivation = buffer_of(chain, p, SOFTDOT_F32, e->inner),
                  weighted = buffer_of(chain, p, narrow, out[SD_DOWN].count ? e->inner : 0),
                  weight = buffer_of(chain, p, SOFTDOT_F32, 1);
    SD_TRY(sd_contract_groups(chain, dactivation, dy, &e->down, p->routing.bounds));

    sd_glue_problem glue = sd_glue_on_tokens(
        &p->routing, &e->x,
        (const sd_view *[]){NULL, &e->indices, &e->weights, &out[SD_LAYER_WEIGHTS]});
    glue.activation = e->activation, glue.hidden = e->hidden;
    glue.to = sd_grid_of(&dgate_up), glue.from = sd_grid_of(&gate_up);
    glue.second = sd_grid_of(&dactivation), glue.dy = sd_grid_of(&dy);
    glue.down_bias = sd_grid_of(out[SD_LAYER_WEIGHTS].count ? &e->down_bias : NULL);
    glue.weighted_activation = sd_grid_of(out[SD_DOWN].count ? &weighted : NULL);
    glue.slot_weight = sd_grid_of(&weight);
    SD_TRY(sd_chain_glue(chain, glue, SD_GLUE_ACTIVATE_GRADIENT, slots_of(p), e->inner));

    sd_view ones;
    SD_TRY(sd_chain_ones(chain, slots_of(p), 1, &ones));
    SD_TRY(sum_slots(chain, p, SD_DOWN, dy, weighted, weight));
    SD_TRY(sum_slots(chain, p, SD_GATE_UP, dgate_up, x, ones));
    if (!out[SD_LAYER_X].count)
        return SOFTDOT_OK;
    sd_chain_free_buffers(chain, mark);
    const sd_view dx = buffer_of(chain, p, SOFTDOT_F32, e->hidden);
    SD_TRY(sd_contract_groups(chain, dx, dgate_up, &e->gate_up, p->routing.bounds));
    return combine(chain, p, &dx, NULL, &out[SD_LAYER_X]);
}

softdot_status sd_experts_backward(sd_chain *chain, const void *argument) {
    const sd_experts *e = argument;
    const int64_t narrow = sd_unit_bytes(gradient_type(e)) * e->inner,
                  gathered = (sd_unit_bytes(e->x.dtype) + sd_unit_bytes(e->y.dtype)) * e->hidden;
    return each_piece(chain, e,
                      gathered + 12 * e->inner + (e->gradient[SD_DOWN].count ? 3 : 2) * narrow,
                      finish_backward);
}
