/* Most product kernels sum along an operand's blocks, not across them. So the operand is decoded
 * one panel at a time, and each panel is multiplied as floats.
 *
 *                                K
 *                 D          +-------+---+
 *        +------+------+   D | panel |   |      A tile of the sum takes a step for each panel of
 *      R | tile |      |     +-------+---+      its column, and for each matrix that it sums over.
 *        +------+------+     |       |   |      A step's bias is the f32 result of the step before,
 *                            +-------+---+      so only the last step rounds.
 *             floats            operand
 */
#include "api/contraction.h"

/* Panels start on a multiple of this on both axes: a whole band and tile of swizzled scales. */
#define GRAIN SD_BAND_ROWS

/* The axes of `floats`, and then K. */
enum { MOST_AXES = SOFTDOT_MAX_RANK + 1 };

typedef struct walk {
    sd_contraction c;
    int rows, depth, width; /* the numbers of the axes R, D and K */
    bool summed[MOST_AXES];
    int64_t extent[MOST_AXES], tile[MOST_AXES], start[MOST_AXES];
    softdot_dtype panel_type; /* SOFTDOT_NONE if the operand is read where it lies */
    char *panel, *partial[2];
} walk;

/* ---- Sizes ---- */

/* The operand has no axis R. */
static int64_t batch_stride(const walk *w, const sd_view *view, int axis) {
    return axis < w->rows ? view->stride[axis] : 0;
}

/* A summed axis whose matrices follow each other in memory only makes D longer. */
static void fold_into_depth(walk *w, int axis) {
    sd_contraction *c = &w->c;
    const int64_t depth = w->extent[w->depth];
    int64_t *const along_depth[] = {&c->floats.stride[w->depth],
                                    &c->operand.elements.stride[w->rows],
                                    &c->operand.scales.stride[w->rows]};
    const int64_t along_axis[] = {c->floats.stride[axis],
                                  batch_stride(w, &c->operand.elements, axis),
                                  batch_stride(w, &c->operand.scales, axis)};
    bool follows = !c->operand.swizzled && c->operand.blocks.row_shift == 0 &&
                   c->operand.tensor_scale.stride[w->rows] == 0 &&
                   batch_stride(w, &c->operand.tensor_scale, axis) == 0;
    for (int v = 0; v < 3 && depth > 1; v++)
        follows &= along_axis[v] == depth * *along_depth[v];
    for (int v = 0; v < 3 && follows && depth == 1; v++)
        *along_depth[v] = along_axis[v];
    if (follows)
        w->extent[w->depth] *= w->extent[axis], w->extent[axis] = 1;
}

static void find_axes(walk *w) {
    const sd_contraction *c = &w->c;
    w->width = c->floats.rank, w->depth = w->width - 1, w->rows = w->depth - 1;
    w->extent[w->width] = c->sum.shape[w->depth];
    for (int axis = w->depth; axis >= 0; axis--) {
        w->extent[axis] = c->floats.shape[axis];
        w->summed[axis] = axis == w->depth || c->sum.shape[axis] != w->extent[axis];
        if (w->summed[axis] && c->floats.count == 0) /* one product of no depth gives the zeros */
            w->extent[axis] = axis != w->depth;
        else if (w->summed[axis] && axis != w->depth)
            fold_into_depth(w, axis);
    }
}

/* bf16 holds every MX value exactly. An operand that repeats one row is spread out too, because the
 * fast kernels need real strides. */
static softdot_dtype panel_type_of(const walk *w) {
    const sd_contraction *c = &w->c;
    const softdot_dtype type = c->operand.elements.dtype;
    if (w->extent[w->depth] == 0)
        return SOFTDOT_NONE;
    if (sd_is_quantized(type))
        return c->operand.tensor_scale.data || type == SOFTDOT_FP8 ? SOFTDOT_F32 : SOFTDOT_BF16;
    if (c->operand.scales.data)
        return SOFTDOT_F32;
    return w->extent[w->depth] > 1 && c->operand.elements.stride[w->rows] == 0 ? type
                                                                               : SOFTDOT_NONE;
}

/* Equal parts of about `most` at most. */
static int64_t part_of(int64_t extent, int64_t most) {
    const int64_t parts = sd_ceil_div(extent, sd_max(most / GRAIN, 1) * GRAIN);
    return parts <= 1 ? extent : sd_round_up(sd_ceil_div(extent, parts), GRAIN);
}

static bool has_own_matrices(const walk *w, int axis) {
    return axis < w->rows && w->c.operand.elements.shape[axis] > 1;
}

/* The steps of one tile of the sum. */
static int64_t count_steps(const walk *w) {
    int64_t steps = 1;
    for (int axis = 0; axis <= w->depth; axis++)
        if (w->summed[axis] && w->tile[axis] < w->extent[axis])
            steps *= sd_ceil_div(w->extent[axis], w->tile[axis]);
    return steps;
}

/* A panel is about twice as deep as it is wide, unless the operand is too shallow or narrow for
 * that. With groups it has the whole depth, since partial sums would need rows for all of them.
 * Then the other axes get what room the panel and the partial sums have left. */
static void choose_tiles(walk *w, int64_t buffer_bytes) {
    for (int axis = 0; axis <= w->width; axis++)
        w->tile[axis] = w->summed[axis] && axis != w->depth ? 1 : w->extent[axis];
    int64_t *const depth = &w->tile[w->depth], *const width = &w->tile[w->width];
    int64_t matrices = INT64_MAX, rows = INT64_MAX;
    if (w->panel_type) {
        const int64_t room = buffer_bytes / sd_unit_bytes(w->panel_type);
        int64_t side = GRAIN;
        while (8 * side * side <= room)
            side *= 2;
        *width = part_of(*width, sd_max(w->c.bounds ? 0 : side, room / *depth));
        *depth = w->c.bounds ? *depth : part_of(*depth, room / *width);
        matrices = room / (*depth * *width);
    }
    const bool accumulates = count_steps(w) > 1;
    if (accumulates) {
        *width = part_of(*width, buffer_bytes / 4 / sd_min(w->tile[w->rows], GRAIN));
        rows = buffer_bytes / 4 / *width;
    }
    for (int axis = w->rows; axis >= 0; axis--) {
        const bool own = has_own_matrices(w, axis);
        const int64_t most = sd_max(own ? sd_min(rows, matrices) : rows, 1);
        if (w->tile[axis] > most)
            w->tile[axis] = sd_ceil_div(w->tile[axis], sd_ceil_div(w->tile[axis], most));
        const int64_t taken = sd_max(w->tile[axis], 1);
        rows /= taken;
        matrices /= own ? taken : 1;
    }
}

/* ---- The views of one step ---- */

static int64_t length_of(const walk *w, int axis) {
    return sd_min(w->tile[axis], w->extent[axis] - w->start[axis]);
}

/* Keeps the step's part of axis `d` of a view, which runs along `axis`. */
static void cut(const walk *w, sd_view *view, int d, int axis) {
    if (view->data)
        view->data += w->start[axis] * view->stride[d];
    view->shape[d] = length_of(w, axis);
    view->stride[d] = view->shape[d] > 1 ? view->stride[d] : 0;
}

static sd_view floats_now(const walk *w) {
    sd_view view = w->c.floats;
    for (int axis = 0; axis <= w->depth; axis++)
        cut(w, &view, axis, axis);
    return view;
}

static sd_view sum_now(const walk *w) {
    sd_view view = w->c.sum;
    for (int axis = 0; axis <= w->rows; axis++)
        if (!w->summed[axis])
            cut(w, &view, axis, axis);
    cut(w, &view, w->depth, w->width);
    return view;
}

static sd_own_operand operand_now(const walk *w) {
    sd_own_operand own = w->c.operand;
    for (int axis = 0; axis < w->rows; axis++)
        if (own.elements.shape[axis] != 1) {
            cut(w, &own.elements, axis, axis);
            cut(w, &own.scales, axis, axis);
            cut(w, &own.tensor_scale, axis, axis);
        }
    return sd_operand_columns(sd_operand_rows(own, w->start[w->depth], length_of(w, w->depth)),
                              w->start[w->width], length_of(w, w->width));
}

/* Lays out a buffer of the model's shape, with rows that keep the alignment that fast kernels need.
 * Returns its bytes. */
static int64_t lay_out(const sd_view *model, softdot_dtype type, char *data, sd_view *view) {
    *view = (sd_view){.dtype = type, .rank = model->rank};
    view->data = data;
    int64_t bytes = sd_unit_bytes(type);
    for (int d = model->rank - 1; d >= 0; d--) {
        view->shape[d] = model->shape[d];
        view->stride[d] = view->shape[d] > 1 ? bytes : 0;
        bytes = view->shape[d] > 1 ? sd_round_up(bytes * view->shape[d], 16) : bytes;
    }
    return bytes;
}

/* ---- Steps ---- */

/* One step writes `to`, and adds `bias` to it unless that has no data. */
static softdot_status multiply(sd_chain *chain, const walk *w, sd_view to, sd_view bias) {
    const int32_t *bounds = w->c.bounds ? w->c.bounds + w->start[0] : NULL;
    const int32_t *seen = sd_chain_peek(chain, bounds);
    if (seen && seen[0] == seen[length_of(w, 0)]) /* no row needs this panel */
        return SOFTDOT_OK;
    sd_own_operand operand = operand_now(w);
    sd_view b = operand.elements;
    if (w->panel_type) {
        lay_out(&operand.elements, w->panel_type, w->panel, &b);
        SD_TRY(sd_convert(chain, operand, b));
    } else if (w->extent[w->depth] == 0) {
        b.dtype = SOFTDOT_BF16, b.data = NULL;
    }
    sd_dot_mode mode = {w->c.fast, .groups.bounds = bounds, .zeros = w->c.zeros};
    if (mode.zeros.from)
        mode.zeros.first += (int)w->start[mode.zeros.along_k ? w->depth : w->rows];
    return sd_multiply(chain, sd_floats_operand(floats_now(w)), sd_floats_operand(sd_transposed(b)),
                       to, &bias, mode);
}

/* Moves to the next tile on the summed axes, or on the others. After the last comes the first, and
 * the result is then false. */
static bool advance(walk *w, bool summed) {
    for (int axis = w->width; axis >= 0; axis--) {
        if (w->summed[axis] != summed)
            continue;
        w->start[axis] += w->tile[axis];
        if (w->start[axis] < w->extent[axis])
            return true;
        w->start[axis] = 0;
    }
    return false;
}

/* The first tile is the largest. */
static void take_buffers(sd_chain *chain, walk *w) {
    const sd_view elements = operand_now(w).elements;
    sd_view buffer;
    if (w->panel_type)
        w->panel = sd_chain_buffer(chain, lay_out(&elements, w->panel_type, NULL, &buffer));
    const sd_view sum = sum_now(w);
    for (int i = 0; i < sd_min(count_steps(w) - 1, 2); i++)
        w->partial[i] = sd_chain_buffer(chain, lay_out(&sum, SOFTDOT_F32, NULL, &buffer));
}

softdot_status sd_contract(sd_chain *chain, const sd_contraction *contraction) {
    walk w = {.c = *contraction};
    find_axes(&w);
    w.panel_type = panel_type_of(&w);
    choose_tiles(&w, sd_chain_device(chain)->buffer_bytes);
    take_buffers(chain, &w);
    const int64_t steps = count_steps(&w);
    do {
        const sd_view sum = sum_now(&w);
        sd_view before = w.c.adds ? sum : (sd_view){.data = NULL};
        for (int64_t step = 0; step < steps; step++, advance(&w, true)) {
            sd_view to = sum;
            if (step < steps - 1)
                lay_out(&sum, SOFTDOT_F32, w.partial[step % 2], &to);
            SD_TRY(multiply(chain, &w, to, before));
            before = to;
        }
    } while (advance(&w, false));
    return SOFTDOT_OK;
}

softdot_status sd_contract_groups(sd_chain *chain, sd_view sum, sd_view floats,
                                  const sd_own_operand *operand, const int32_t *bounds) {
    bool done = false;
    if (sd_is_quantized(operand->elements.dtype))
        SD_TRY(sd_try_untransposed(chain, floats, *operand, sum, bounds, &done));
    if (done)
        return SOFTDOT_OK;
    sd_contraction c = {sd_with_rank(&sum, 3), sd_with_rank(&floats, 3), *operand,
                        .bounds = bounds};
    c.sum.shape[0] = c.floats.shape[0] = operand->elements.shape[0];
    const int64_t mark = sd_chain_mark(chain);
    SD_TRY(sum.count && c.sum.shape[0] ? sd_contract(chain, &c) : SOFTDOT_OK);
    sd_chain_free_buffers(chain, mark);
    return SOFTDOT_OK;
}
