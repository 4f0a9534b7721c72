#include "api/steps.h"

/* ---- Views ---- */

softdot_status sd_check_own_operand(const softdot_operand *operand, sd_operand_names names,
                                    sd_own_operand *own) {
    sd_checked_operand parts = sd_parts_of(own);
    SD_TRY(sd_check_operand(operand, names, SD_OPERAND_TYPES, &parts));
    own->swizzled = parts.swizzled, own->blocks = parts.blocks;
    return SOFTDOT_OK;
}

sd_own_operand sd_floats_operand(sd_view floats) {
    return (sd_own_operand){floats, .scales.rank = floats.rank, .tensor_scale.rank = floats.rank};
}

sd_view sd_with_rank(const sd_view *view, int rank) {
    sd_view wider = *view;
    wider.rank = rank;
    for (int d = 0; d < rank; d++) {
        const int own = d - (rank - view->rank);
        wider.shape[d] = own < 0 ? 1 : view->shape[own];
        wider.stride[d] = own < 0 ? 0 : view->stride[own];
    }
    return wider;
}

sd_view sd_transposed(sd_view view) {
    sd_swap_axes(&view, view.rank - 2, view.rank - 1);
    return view;
}

sd_view sd_slice_of(sd_view view, int d, int64_t first, int64_t count) {
    if (view.data)
        view.data += first * view.stride[d];
    view.count = view.count ? view.count / view.shape[d] * count : 0;
    view.shape[d] = count;
    view.stride[d] = count > 1 ? view.stride[d] : 0;
    return view;
}

sd_own_operand sd_operand_rows(sd_own_operand operand, int64_t first, int64_t count) {
    const sd_checked_operand parts = sd_parts_of(&operand);
    const sd_matrix whole = sd_matrix_of(&parts);
    operand.elements = sd_slice_of(operand.elements, operand.elements.rank - 2, first, count);
    if (operand.scales.data)
        operand.scales.data += sd_scale_row_offset(&whole, first);
    if (operand.tensor_scale.data)
        operand.tensor_scale.data += first * whole.tensor_scale_stride;
    return operand;
}

sd_own_operand sd_operand_columns(sd_own_operand operand, int64_t first, int64_t count) {
    const sd_checked_operand parts = sd_parts_of(&operand);
    const sd_matrix whole = sd_matrix_of(&parts);
    operand.elements.shape[operand.elements.rank - 1] = count;
    if (operand.elements.data)
        operand.elements.data += sd_units(whole.type, first) * whole.unit_stride;
    if (operand.scales.data)
        operand.scales.data += sd_scale_column_offset(&whole, sd_scale_count(whole.type, first));
    return operand;
}

softdot_status sd_check_group_bias(const softdot_tensor *tensor, const char *name, int64_t groups,
                                   int64_t columns, sd_view *view) {
    SD_TRY(sd_check_view(tensor, name, SD_FLOAT_TYPES, view));
    return sd_broadcast(view, &(sd_view){"[groups, columns]", .rank = 2,
                                         .count = sd_capped_product(groups, columns),
                                         .shape = {groups, columns}});
}

sd_view sd_bias_of_groups(const sd_view *bias) {
    if (!sd_is_present(bias))
        return *bias;
    sd_view wider = sd_with_rank(bias, 3);
    sd_swap_axes(&wider, 0, 1);
    return wider;
}

sd_view sd_chain_matrix(sd_chain *chain, softdot_dtype type, int64_t rows, int64_t columns) {
    const int64_t bytes = sd_unit_bytes(type), pitch = sd_round_up(columns * bytes, 16);
    return (sd_view){"scratch",
                     sd_chain_buffer(chain, sd_capped_product(rows, pitch)),
                     type,
                     2,
                     rows * columns,
                     {rows, columns},
                     .stride = {pitch, bytes}};
}

softdot_status sd_chain_ones(sd_chain *chain, int64_t rows, int64_t columns, sd_view *ones) {
    char *one = sd_chain_buffer(chain, 2);
    *ones = (sd_view){"ones", one, SOFTDOT_BF16, 2, rows * columns, .shape = {rows, columns}};
    SD_TRY(sd_chain_set_byte(chain, one, 0x80)); /* 1 is 0x3F80 in bf16 */
    return sd_chain_set_byte(chain, one + 1, 0x3F);
}

/* ---- Products ---- */

softdot_status sd_convert(sd_chain *chain, sd_own_operand from, sd_view to) {
    const sd_checked_operand parts = sd_parts_of(&from);
    sd_problem problem;
    sd_make_dequantize(&parts, &to, &problem);
    return sd_chain_run(chain, &problem);
}

static bool is_empty(const sd_view *view) {
    bool empty = false;
    for (int d = 0; d < view->rank; d++)
        empty |= view->shape[d] == 0;
    return empty;
}

/* Returns false if there is nothing to compute. */
static bool make_product(sd_own_operand a, sd_own_operand b, sd_view c, const sd_view *bias,
                         sd_dot_mode mode, sd_problem *problem) {
    if (mode.groups.bounds && c.rank == 2) {
        c = sd_with_rank(&c, 3);
        c.shape[0] = b.elements.shape[0];
    }
    if (is_empty(&c))
        return false;
    const sd_view views[SD_DOT_VIEWS] = {c,
                                         bias ? *bias : (sd_view){.name = NULL},
                                         a.elements,
                                         a.scales,
                                         a.tensor_scale,
                                         b.elements,
                                         b.scales,
                                         b.tensor_scale};
    const sd_checked_operand left = sd_parts_of(&a), right = sd_parts_of(&b);
    sd_make_dot(views, &left, &right, mode, problem);
    problem->dot.in_chain = true;
    return true;
}

softdot_status sd_multiply(sd_chain *chain, sd_own_operand a, sd_own_operand b, sd_view c,
                           const sd_view *bias, sd_dot_mode mode) {
    sd_problem problem;
    return make_product(a, b, c, bias, mode, &problem) ? sd_chain_run(chain, &problem) : SOFTDOT_OK;
}

softdot_status sd_can_multiply(sd_chain *chain, sd_own_operand a, sd_own_operand b, sd_view c,
                               sd_dot_mode mode, bool *can) {
    sd_problem problem;
    *can = make_product(a, b, c, NULL, mode, &problem);
    return *can ? sd_chain_ask(chain, &problem, can) : SOFTDOT_OK;
}

softdot_status sd_try_untransposed(sd_chain *chain, sd_view a, sd_own_operand b, sd_view c,
                                   const int32_t *bounds, bool *done) {
    sd_problem problem;
    *done = !make_product(sd_floats_operand(a), b, c, NULL, (sd_dot_mode){.groups.bounds = bounds},
                          &problem);
    if (*done)
        return SOFTDOT_OK;
    problem.dot.blocks_along_n = true;
    SD_TRY(sd_chain_ask(chain, &problem, done));
    return *done ? sd_chain_run(chain, &problem) : SOFTDOT_OK;
}

softdot_status sd_sum_groups(sd_chain *chain, sd_view left, sd_view right, sd_view sums, bool adds,
                             const int32_t *bounds) {
    return sd_multiply(chain, sd_floats_operand(sd_transposed(left)),
                       sd_floats_operand(sd_transposed(right)), sums, adds ? &sums : NULL,
                       (sd_dot_mode){.groups = {bounds, .along_k = true}});
}

/* ---- Glue ---- */

sd_grid sd_grid_of(const sd_view *view) {
    if (!view || view->rank == 0)
        return (sd_grid){.data = NULL};
    const int last = view->rank - 1;
    return (sd_grid){view->data, view->dtype, last > 0 ? view->stride[last - 1] : 0,
                     view->shape[last] > 1 ? view->stride[last] : sd_unit_bytes(view->dtype)};
}

/* A token's number must not depend on the strides, so the loops keep the axes' order. */
sd_glue_problem sd_glue_on_tokens(const sd_routing *routing, const sd_view *model,
                                  const sd_view *const *of_token) {
    sd_glue_problem glue = {.routing = *routing};
    sd_loops *loops = &glue.token_loops;
    for (int v = 0; v < SD_TOKEN_VIEWS; v++)
        glue.of_token[v] = sd_grid_of(of_token[v]);
    for (int d = 0; d < model->rank - 1; d++) {
        if (model->shape[d] == 1)
            continue;
        for (int v = 0; v < SD_TOKEN_VIEWS; v++)
            loops->stride[loops->rank][v] = of_token[v] ? of_token[v]->stride[d] : 0;
        loops->extent[loops->rank++] = model->shape[d];
    }
    sd_finish_loops(loops);
    return glue;
}

softdot_status sd_chain_glue(sd_chain *chain, sd_glue_problem glue, sd_glue_step step,
                             int64_t items, int64_t columns) {
    glue.step = step, glue.items = items, glue.columns = columns;
    return items ? sd_chain_run(chain, &(sd_problem){SD_GLUE, .glue = glue}) : SOFTDOT_OK;
}

void sd_take_routing(sd_chain *chain, sd_routing *routing) {
    const int64_t bytes = routing->tokens * routing->pairs * (int64_t)sizeof(int32_t);
    routing->bounds =
        (void *)sd_chain_buffer(chain, (routing->groups + INT64_C(2)) * (int64_t)sizeof(int32_t));
    routing->pair_in = (void *)sd_chain_buffer(chain, bytes);
    routing->slot_of = (void *)sd_chain_buffer(chain, bytes);
}

softdot_status sd_sort_pairs(sd_chain *chain, const sd_routing *routing, const sd_view *choices) {
    const sd_view *const views[SD_TOKEN_VIEWS] = {[SD_OF_CHOICES] = choices};
    return sd_chain_glue(chain, sd_glue_on_tokens(routing, choices, views), SD_GLUE_SORT, 1, 0);
}

softdot_status sd_gather(sd_chain *chain, const sd_routing *routing, int64_t first, sd_view to,
                         const sd_view *tokens, bool clears) {
    sd_glue_problem glue =
        sd_glue_on_tokens(routing, tokens, (const sd_view *[SD_TOKEN_VIEWS]){tokens});
    glue.first_slot = first, glue.to = sd_grid_of(&to), glue.clears = clears;
    return sd_chain_glue(chain, glue, SD_GLUE_GATHER, to.shape[1] ? to.shape[0] : 0, to.shape[1]);
}

softdot_status sd_scatter(sd_chain *chain, const sd_routing *routing, int64_t first, sd_view from,
                          const sd_view *tokens) {
    sd_glue_problem glue =
        sd_glue_on_tokens(routing, tokens, (const sd_view *[SD_TOKEN_VIEWS]){tokens});
    glue.first_slot = first, glue.from = sd_grid_of(&from);
    return sd_chain_glue(chain, glue, SD_GLUE_SCATTER, from.shape[1] ? from.shape[0] : 0,
                         from.shape[1]);
}

softdot_status sd_add_rows(sd_chain *chain, sd_view to, const sd_view *from,
                           const sd_view *second) {
    const sd_glue_problem glue = {
        .to = sd_grid_of(&to), .from = sd_grid_of(from), .second = sd_grid_of(second)};
    return sd_chain_glue(chain, glue, SD_GLUE_ADD, to.shape[1] ? to.shape[0] : 0, to.shape[1]);
}
