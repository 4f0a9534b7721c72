/* The steps on a panel whose lines lie along its rows. Rows are read where they lie, unless they
 * are strided, or the logits step or the reproducible sum wants them as floats first. */
#include "cpu/softmax/tile.h"

static bool works_on_floats(const sd_tile *t) {
    return t->overlay.active || t->o->reproducible;
}

static char *row_at(const sd_tile *t, int view, int64_t row) {
    return t->panel[view].data + row * t->panel[view].row_stride;
}

static sd_softmax_math math_of(const sd_tile *t, int64_t row) {
    sd_softmax_math math = t->math;
    math.factors += math.per_line ? row : 0;
    return math;
}

/* Moves each input's panel to a contiguous copy, if it is strided. */
static void gather(sd_tile *t) {
    const int64_t bytes = sd_unit_bytes(t->p->in_type);
    for (int v = SD_IN; v <= (t->math.backward ? SD_GRAD : SD_IN); v++) {
        sd_panel *in = &t->panel[v];
        char *copy = t->gathered[v - SD_IN];
        if (in->column_stride == bytes)
            continue;
        t->kernels->gather_rows(t->p->in_type, in, copy);
        in->data = copy, in->ahead = 0;
        in->row_stride = in->width * bytes, in->column_stride = bytes;
    }
}

/* Going backward, `max` is that of y if empty lines are constants. */
static void load(sd_tile *t, float *max) {
    const sd_panel *in = &t->panel[SD_IN];
    gather(t);
    if (t->math.backward && !t->o->zero_empty)
        memset(max, 0, (size_t)in->rows * sizeof *max);
    else if (!t->math.backward && works_on_floats(t))
        t->kernels->row_logits(&t->math, in, &t->overlay, NULL, max);
    else if (t->p->length <= SD_SHORT_ROW)
        t->kernels->rows_max(t->p->in_type, in, max);
    else if (in->data == t->scanned.x && in->width == t->scanned.count)
        *max = t->scanned.max;
    else
        for (int64_t r = 0; r < in->rows; r++)
            max[r] = t->kernels->row_max(t->p->in_type, row_at(t, SD_IN, r), in->width);
}

/* A block of a long row finds the maximum of the next meanwhile. It must then be this thread's to
 * read, as it is if the output lies elsewhere. */
static void sum_blocks(sd_tile *t, sd_partials part) {
    const sd_panel *in = &t->panel[SD_IN];
    const char *next = in->data + in->width * in->column_stride;
    const int64_t left =
        in->data == t->gathered[0] ? 0 : t->p->length - (next - t->at[SD_IN]) / in->column_stride;
    const bool apart = t->at[SD_OUT] != t->at[SD_IN] || !sd_writes_elements(t->p, t->o);
    t->scanned =
        left && apart ? (sd_block){next, sd_min(left, in->width), 0} : (sd_block){NULL, 0, 0};
    for (int64_t r = 0; r < in->rows; r++)
        part.sum[r] =
            t->kernels->row_hold(&t->math, &(sd_block){row_at(t, SD_IN, r), in->width, part.max[r]},
                                 in->values + r * in->pitch, &t->scanned, NULL);
}

static void sum(sd_tile *t, sd_partials part) {
    const sd_cpu_kernels *k = t->kernels;
    const sd_panel *in = &t->panel[SD_IN];
    if (t->math.backward)
        for (int64_t r = 0; r < in->rows; r++)
            part.sum[r] =
                k->row_sum(&t->math, row_at(t, SD_IN, r), row_at(t, SD_GRAD, r), in->width);
    else if (t->o->reproducible)
        k->rows_sum_fixed(&t->math, in, t->overlay.kept, part);
    else if (t->overlay.active || t->p->length <= SD_SHORT_ROW)
        k->rows_sum(&t->math, in, t->overlay.active ? &t->overlay : NULL, part);
    else
        sum_blocks(t, part);
}

static bool gradient(sd_tile *t, sd_partials whole) {
    const sd_panel *out = &t->panel[SD_OUT];
    gather(t);
    const bool to_floats = t->overlay.active || t->o->zero_empty;
    const int64_t ahead[SD_SOFTMAX_VIEWS] = {0, t->panel[SD_IN].ahead, t->panel[SD_GRAD].ahead};
    for (int64_t r = 0; r < out->rows; r++) {
        float *values = out->values + r * out->pitch;
        char *const at[] = {to_floats ? (char *)values : row_at(t, SD_OUT, r), row_at(t, SD_IN, r),
                            row_at(t, SD_GRAD, r)};
        const int64_t count = sd_kept_of(out, t->overlay.kept, r).end;
        sd_softmax_math math = math_of(t, r);
        math.out_type = to_floats ? SOFTDOT_F32 : math.out_type;
        math.stream &= !to_floats && t->p->length > SD_SHORT_ROW;
        t->kernels->row_gradient(&math, at, ahead, count, (float)whole.sum[r]);
        sd_clear_if_empty(t, whole.max[r], t->p->in_type, at[SD_IN], values, count, 1);
        t->factor[r] = 1;
        t->offset[r] = 0;
    }
    return to_floats;
}

static void unwind(sd_tile *t) {
    t->kernels->row_logits(&t->math, &t->panel[SD_OUT], &t->overlay, t->factor, NULL);
}

static void write_rows(sd_tile *t) {
    const sd_panel *out = &t->panel[SD_OUT];
    if (t->p->length <= SD_SHORT_ROW)
        t->kernels->rows_write(&t->math, out, t->factor, t->offset);
    else
        for (int64_t r = 0; r < out->rows; r++)
            t->kernels->row_write(
                &t->math, out->values + r * out->pitch, out->width,
                &(sd_row_output){row_at(t, SD_OUT, r), {t->factor[r], t->offset[r]}});
}

const sd_steps sd_row_steps = {load, sum, gradient, unwind, write_rows};
