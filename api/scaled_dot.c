/* Scaled dot: arguments to a problem. */
#include <inttypes.h>

#include "api/grouped_dot.h"
#include "api/steps.h"

/* Axes are counted from the end here, as broadcasting aligns them: 1 is the last. */
static int64_t extent_at(const sd_view *view, int back) {
    return back <= view->rank ? view->shape[view->rank - back] : 1;
}

static int64_t stride_at(const sd_view *view, int back) {
    return back <= view->rank ? view->stride[view->rank - back] : 0;
}

softdot_status sd_check_dot_shapes(const sd_view *a, const sd_view *b, const sd_view *c) {
    if (a->rank < 2 || b->rank < 2)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s has rank 1, but must have shape [..., rows, K]",
                       a->rank < 2 ? a->name : b->name);
    if (extent_at(a, 1) != extent_at(b, 1))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "a has K = %" PRId64 ", but b has K = %" PRId64
                       "; the shapes must be [..., M, K] and [..., N, K]",
                       extent_at(a, 1), extent_at(b, 1));
    sd_view product = {.name = "the product", .rank = (int)sd_max(a->rank, b->rank)};
    product.shape[product.rank - 1] = extent_at(b, 2);
    product.shape[product.rank - 2] = extent_at(a, 2);
    for (int back = 3; back <= product.rank; back++) {
        const int64_t of_a = extent_at(a, back), of_b = extent_at(b, back);
        if (of_a != of_b && of_a != 1 && of_b != 1)
            return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                           "a has shape %s and b has shape %s, whose batch axes do not broadcast",
                           sd_list_text(a->rank, a->shape).text,
                           sd_list_text(b->rank, b->shape).text);
        product.shape[product.rank - back] = of_a == 1 ? of_b : of_a;
    }
    return sd_check_same_shape(c, &product);
}

void sd_make_dot(const sd_view *views, const sd_checked_operand *a, const sd_checked_operand *b,
                 sd_dot_mode mode, sd_problem *problem) {
    *problem = (sd_problem){SD_SCALED_DOT, .dot = {sd_matrix_of(a), sd_matrix_of(b),
                                                   .fast = mode.fast && !mode.reproducible,
                                                   .reproducible = mode.reproducible,
                                                   .loss = mode.loss, .zeros = mode.zeros,
                                                   .groups = mode.groups, .gating = mode.gating}};
    sd_dot_problem *p = &problem->dot;
    const sd_view *c = &views[SD_C];
    p->m = extent_at(c, 2);
    p->n = extent_at(c, 1);
    p->k = extent_at(&views[SD_A], 1);
    p->out = (sd_output){sd_grid_of(c), sd_grid_of(&views[SD_C_BIAS])};
    for (int back = c->rank; back >= 3; back--) {
        int64_t stride[SD_MAX_VIEWS];
        for (int v = 0; v < SD_DOT_VIEWS; v++)
            stride[v] = stride_at(&views[v], back);
        sd_add_loop(&p->batch, extent_at(c, back), stride);
    }
    sd_finish_loops(&p->batch);
    if (!mode.groups.bounds)
        sd_fold_batch(p, SD_A);
}

softdot_status sd_read_dot_options(const softdot_scaled_dot_options *given,
                                   softdot_scaled_dot_options *o) {
    *o = (softdot_scaled_dot_options)SOFTDOT_SCALED_DOT_OPTIONS_INIT;
    SD_TRY(sd_read_struct(given, o, SD_SIZE_THROUGH(softdot_scaled_dot_options, precision),
                          "options", "SOFTDOT_SCALED_DOT_OPTIONS_INIT"));
    if (o->precision != SOFTDOT_PRECISION_EXACT && o->precision != SOFTDOT_PRECISION_FAST)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.precision is %" PRId64
                       ", but must be SOFTDOT_PRECISION_EXACT or SOFTDOT_PRECISION_FAST",
                       o->precision);
    return SOFTDOT_OK;
}

softdot_status softdot_scaled_dot(const softdot_context *ctx, const softdot_operand *a,
                                  const softdot_operand *b, const softdot_tensor *c,
                                  const softdot_scaled_dot_options *options,
                                  const softdot_exec *exec) {
    sd_enter(__func__);
    softdot_scaled_dot_options o;
    SD_TRY(sd_read_dot_options(options, &o));
    if (o.offsets)
        return sd_grouped_dot((sd_call){__func__, ctx, .exec = exec}, a, b, c, &o);
    sd_view views[SD_DOT_VIEWS];
    sd_checked_operand left = {&views[SD_A], &views[SD_A_SCALES],
                               .tensor_scale = &views[SD_A_TENSOR_SCALE]};
    sd_checked_operand right = {&views[SD_B], &views[SD_B_SCALES],
                                .tensor_scale = &views[SD_B_TENSOR_SCALE]};
    SD_TRY(sd_check_operand(a, SD_OPERAND_NAMES("a"), SD_OPERAND_TYPES, &left));
    SD_TRY(sd_check_operand(b, SD_OPERAND_NAMES("b"), SD_OPERAND_TYPES, &right));
    SD_TRY(sd_check_view(c, "c", SD_FLOAT_TYPES, &views[SD_C]));
    SD_TRY(sd_check_dot_shapes(&views[SD_A], &views[SD_B], &views[SD_C]));
    views[SD_C_BIAS] = (sd_view){.name = NULL};
    if (o.bias) {
        SD_TRY(sd_check_view(o.bias, "options.bias", SD_FLOAT_TYPES, &views[SD_C_BIAS]));
        SD_TRY(sd_broadcast(&views[SD_C_BIAS], &views[SD_C]));
    }

    sd_problem problem;
    sd_make_dot(views, &left, &right, sd_mode_of(&o), &problem);
    const sd_call call = {__func__, ctx, exec, views, .outputs = 1, .count = SD_DOT_VIEWS};
    return sd_dispatch(&call, &problem);
}
