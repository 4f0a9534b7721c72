/* The gradients of a scaled dot: arguments to a chain of contractions. */
#include "api/contraction.h"
#include "api/grouped_dot.h"

enum { DA, DB, DBIAS, DC, VIEWS };

typedef struct gradients {
    sd_view views[VIEWS];
    sd_own_operand a, b;
    bool fast;
} gradients;

/* da = dc times b, and db = the transpose of dc times a. */
static softdot_status operand_gradient(sd_chain *chain, const gradients *g, int output) {
    const sd_own_operand *other = output == DA ? &g->b : &g->a;
    const int rank = g->views[DC].rank;
    const sd_contraction c = {
        sd_with_rank(&g->views[output], rank),
        output == DB ? sd_transposed(g->views[DC]) : g->views[DC],
        {sd_with_rank(&other->elements, rank), sd_with_rank(&other->scales, rank),
         sd_with_rank(&other->tensor_scale, rank), other->swizzled, other->blocks},
        .fast = g->fast};
    return sd_contract(chain, &c);
}

/* dbias = dc times a column of ones, once an axis that it sums over has become dc's last. */
static softdot_status bias_gradient(sd_chain *chain, const gradients *g) {
    const int rank = g->views[DC].rank, last = rank - 1;
    sd_contraction c = {sd_with_rank(&g->views[DBIAS], rank), .floats = g->views[DC]};
    int axis = last;
    while (axis >= 0 && c.sum.shape[axis] == c.floats.shape[axis])
        axis--;
    if (axis < 0)
        return sd_convert(chain, sd_floats_operand(c.floats), c.sum);
    sd_swap_axes(&c.sum, axis, last);
    sd_swap_axes(&c.floats, axis, last);
    sd_view ones;
    SD_TRY(sd_chain_ones(chain, 1, 1, &ones));
    c.operand = sd_floats_operand(sd_with_rank(&ones, rank));
    return sd_contract(chain, &c);
}

static softdot_status steps(sd_chain *chain, const void *argument) {
    const gradients *g = argument;
    for (int output = DBIAS; output >= DA; output--) {
        if (g->views[output].count)
            SD_TRY(output == DBIAS ? bias_gradient(chain, g) : operand_gradient(chain, g, output));
        sd_chain_free_buffers(chain, 0);
    }
    return SOFTDOT_OK;
}

softdot_status softdot_scaled_dot_backward(const softdot_context *ctx, const softdot_operand *a,
                                           const softdot_operand *b, const softdot_tensor *dc,
                                           const softdot_tensor *da, const softdot_tensor *db,
                                           const softdot_tensor *dbias,
                                           const softdot_scaled_dot_options *options,
                                           const softdot_exec *exec) {
    sd_enter(__func__);
    softdot_scaled_dot_options o;
    SD_TRY(sd_read_dot_options(options, &o));
    if (!da && !db && !dbias)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "da, db and dbias are all NULL");
    if (o.offsets)
        return sd_grouped_dot_backward((sd_call){__func__, ctx, .exec = exec}, a, b, dc,
                                       (const softdot_tensor *[]){da, db, dbias}, &o);
    gradients g = {.fast = sd_mode_of(&o).fast};
    sd_view *v = g.views;
    SD_TRY(sd_check_view(dc, "dc", SD_FLOAT_TYPES, &v[DC]));
    if (v[DC].rank < 2)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "dc has rank 1, but must have shape [..., M, N]");
    if (da) {
        SD_TRY(sd_check_view(da, "da", SD_FLOAT_TYPES, &v[DA]));
        SD_TRY(sd_check_own_operand(b, SD_OPERAND_NAMES("b"), &g.b));
        SD_TRY(sd_check_dot_shapes(&v[DA], &g.b.elements, &v[DC]));
    }
    if (db) {
        SD_TRY(sd_check_view(db, "db", SD_FLOAT_TYPES, &v[DB]));
        SD_TRY(sd_check_own_operand(a, SD_OPERAND_NAMES("a"), &g.a));
        SD_TRY(sd_check_dot_shapes(&g.a.elements, &v[DB], &v[DC]));
    }
    if (da && db)
        SD_TRY(sd_check_same_shape(&v[DA], &g.a.elements));
    if (dbias) {
        SD_TRY(sd_check_view(dbias, "dbias", SD_FLOAT_TYPES, &v[DBIAS]));
        sd_view spread = v[DBIAS];
        SD_TRY(sd_broadcast(&spread, &v[DC]));
    }
    const sd_view views[] = {v[DA],        v[DB],           v[DBIAS],         v[DC],
                             g.a.elements, g.a.scales,      g.a.tensor_scale, g.b.elements,
                             g.b.scales,   g.b.tensor_scale};
    const sd_call call = {__func__, ctx, exec, views, DC, (int)(sizeof views / sizeof *views)};
    return sd_dispatch_chain(&call, steps, &g);
}
