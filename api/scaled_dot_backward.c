/* The gradients of a scaled dot: arguments to a chain of contractions. */
#include "api/contraction.h"
#include "api/problems.h"

/* The outputs, and then the inputs. An operand has SD_OPERAND_VIEWS. */
enum { DA, DB, DBIAS, DC, A, B = A + SD_OPERAND_VIEWS, VIEWS = B + SD_OPERAND_VIEWS };

typedef struct gradients {
    sd_view views[VIEWS];
    sd_checked_operand a, b;
    bool fast;
} gradients;

/* With leading axes of 1. */
static sd_view with_rank(const sd_view *view, int rank) {
    sd_view wider = *view;
    wider.rank = rank;
    for (int d = 0; d < rank; d++) {
        const int own = d - (rank - view->rank);
        wider.shape[d] = own < 0 ? 1 : view->shape[own];
        wider.stride[d] = own < 0 ? 0 : view->stride[own];
    }
    return wider;
}

/* da = dc times b, and db = the transpose of dc times a. */
static softdot_status operand_gradient(sd_chain *chain, const gradients *g, int output) {
    const sd_checked_operand *other = output == DA ? &g->b : &g->a;
    const int rank = g->views[DC].rank;
    sd_contraction c = {with_rank(&g->views[output], rank),
                        g->views[DC],
                        with_rank(other->elements, rank),
                        with_rank(other->scales, rank),
                        with_rank(other->tensor_scale, rank),
                        other->swizzled,
                        g->fast};
    if (output == DB)
        sd_swap_axes(&c.floats, rank - 2, rank - 1);
    return sd_contract(chain, &c);
}

/* dbias = dc times a column of ones, once an axis that it sums over has become dc's last. */
static softdot_status bias_gradient(sd_chain *chain, const gradients *g) {
    const int rank = g->views[DC].rank, last = rank - 1;
    sd_contraction c = {with_rank(&g->views[DBIAS], rank), g->views[DC], .scales.rank = rank,
                        .tensor_scale.rank = rank};
    int axis = last;
    while (axis >= 0 && c.sum.shape[axis] == c.floats.shape[axis])
        axis--;
    if (axis < 0) {
        sd_problem copy;
        sd_make_dequantize(&(sd_checked_operand){&c.floats, &c.scales, &c.tensor_scale, false},
                           &c.sum, &copy);
        return sd_chain_run(chain, &copy);
    }
    sd_swap_axes(&c.sum, axis, last);
    sd_swap_axes(&c.floats, axis, last);
    char *one = sd_chain_buffer(chain, 2);
    SD_TRY(sd_chain_set_byte(chain, one, 0x80)); /* 1 is 0x3F80 in bf16 */
    SD_TRY(sd_chain_set_byte(chain, one + 1, 0x3F));
    c.elements = with_rank(&(sd_view){.data = one, .dtype = SOFTDOT_BF16}, rank);
    return sd_contract(chain, &c);
}

static softdot_status steps(sd_chain *chain, const void *argument) {
    const gradients *g = argument;
    for (int output = DBIAS; output >= DA; output--) {
        if (g->views[output].count)
            SD_TRY(output == DBIAS ? bias_gradient(chain, g) : operand_gradient(chain, g, output));
        sd_chain_free_buffers(chain);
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
    gradients g = {.fast = false};
    sd_view *v = g.views;
    g.a = (sd_checked_operand){&v[A], &v[A + 1], &v[A + 2], false};
    g.b = (sd_checked_operand){&v[B], &v[B + 1], &v[B + 2], false};
    SD_TRY(sd_check_view(dc, "dc", SD_FLOAT_TYPES, &v[DC]));
    if (v[DC].rank < 2)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "dc has rank 1, but must have shape [..., M, N]");
    if (!da && !db && !dbias)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "da, db and dbias are all NULL");
    if (da) {
        SD_TRY(sd_check_view(da, "da", SD_FLOAT_TYPES, &v[DA]));
        SD_TRY(sd_check_operand(b, SD_OPERAND_NAMES("b"), SD_OPERAND_TYPES, &g.b));
        SD_TRY(sd_check_dot_shapes(&v[DA], &v[B], &v[DC]));
    }
    if (db) {
        SD_TRY(sd_check_view(db, "db", SD_FLOAT_TYPES, &v[DB]));
        SD_TRY(sd_check_operand(a, SD_OPERAND_NAMES("a"), SD_OPERAND_TYPES, &g.a));
        SD_TRY(sd_check_dot_shapes(&v[A], &v[DB], &v[DC]));
    }
    if (da && db)
        SD_TRY(sd_check_same_shape(&v[DA], &v[A]));
    if (dbias) {
        SD_TRY(sd_check_view(dbias, "dbias", SD_FLOAT_TYPES, &v[DBIAS]));
        sd_view spread = v[DBIAS];
        SD_TRY(sd_broadcast(&spread, &v[DC]));
    }
    softdot_scaled_dot_options o;
    SD_TRY(sd_read_dot_options(options, &o));
    g.fast = o.precision == SOFTDOT_PRECISION_FAST;
    const sd_call call = {__func__, ctx, exec, v, .outputs = DC, .count = VIEWS};
    return sd_dispatch_chain(&call, steps, &g);
}
