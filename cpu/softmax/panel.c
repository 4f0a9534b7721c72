/* The steps on one panel, for either direction of its lines. */
#include "cpu/softmax/tile.h"

/* Repeats each line's value in all of its columns. */
static void spread(const sd_tile *t, float *values) {
    for (int64_t c = t->lines; c < t->panel[SD_IN].width; c++)
        values[c] = values[c - t->lines];
}

static char *row_at(const sd_tile *t, int view, int64_t row) {
    return t->panel[view].data + row * t->panel[view].row_stride;
}

/* Going backward, contiguous lines are read where they lie, and `max` is that of y if empty lines
 * are constants. */
void sd_panel_load(sd_tile *t, float *max) {
    const sd_softmax_problem *p = t->p;
    const sd_panel *in = &t->panel[SD_IN];
    if (t->plan->along && p->backward) {
        for (int64_t r = 0; r < in->rows; r++)
            max[r] = t->e->zero_empty
                         ? t->kernels->row_max(p->in_type, row_at(t, SD_IN, r), in->width)
                         : 0;
        return;
    }
    if (t->plan->along) {
        t->kernels->lines_load(p->in_type, in, &t->overlay, max);
        return;
    }
    if (p->backward)
        t->kernels->panel_load(p->in_type, &t->panel[SD_GRAD], 0, max);
    t->kernels->panel_load(p->in_type, in, p->backward && !p->log ? 0 : -INFINITY, max);
    if (t->overlaid && !p->backward)
        t->kernels->panel_overlay(in, &t->overlay, max);
    for (int64_t c = in->width - 1, lines = t->lines; c >= lines; c--)
        max[c - lines] = max[c] > max[c - lines] ? max[c] : max[c - lines];
}

void sd_panel_sum(sd_tile *t, sd_partials part) {
    const sd_cpu_kernels *k = t->kernels;
    const sd_panel *in = &t->panel[SD_IN];
    const bool fixed = t->e->reproducible;
    if (t->plan->along && t->p->backward) {
        for (int64_t r = 0; r < in->rows; r++)
            part.sum[r] =
                k->row_sum(&t->math, row_at(t, SD_IN, r), row_at(t, SD_GRAD, r), in->width);
    } else if (t->plan->along) {
        (fixed ? k->lines_sum_fixed : k->lines_sum)(&t->math, in, t->overlay.kept, part);
    } else {
        spread(t, part.max);
        (fixed ? k->panel_sum_fixed : k->panel_sum)(&t->math, t->panel, part);
        for (int limb = 0; limb < t->plan->limbs; limb++, part.sum += part.limb_pitch)
            for (int64_t c = in->width - 1, lines = t->lines; c >= lines; c--)
                part.sum[c - lines] += part.sum[c];
    }
}

/* Writes values * factor + offset, with those of each line. */
static void write_panel(sd_tile *t) {
    const sd_panel *out = &t->panel[SD_OUT];
    if (!t->plan->along) {
        spread(t, t->factor);
        spread(t, t->offset);
        t->kernels->panel_write(&t->math, out, t->factor, t->offset);
        return;
    }
    if (t->p->length <= SD_SHORT_ROW) {
        t->kernels->short_lines_write(t->p->out_type, out, t->factor, t->offset);
        return;
    }
    for (int64_t r = 0; r < out->rows; r++)
        t->kernels->row_write(&t->math, out->values + r * out->pitch, out->width,
                              &(sd_row_output){row_at(t, SD_OUT, r), {t->factor[r], t->offset[r]}});
}

/* An empty line of a log-softmax is a constant. `y` and `dx` have `count` floats, `step` apart. */
static void clear_if_empty(const sd_tile *t, float max, softdot_dtype type, const void *y,
                           float *dx, int64_t count, int64_t step) {
    for (int64_t i = 0; i < count && t->e->zero_empty && max == -INFINITY; i++)
        dx[i * step] = sd_load(type, y, i * step) == -INFINITY ? 0 : dx[i * step];
}

/* Leaves the masked gradient in the output's values, with its scale. */
static void lines_gradient(sd_tile *t, sd_partials whole) {
    sd_panel floats = t->panel[SD_OUT];
    floats.data = (char *)floats.values;
    floats.row_stride = floats.pitch * (int64_t)sizeof(float);
    sd_softmax_math to_floats = t->math;
    to_floats.out_type = SOFTDOT_F32;
    to_floats.stream = false;
    const int64_t ahead[SD_SOFTMAX_VIEWS] = {0, t->panel[SD_IN].ahead, t->panel[SD_GRAD].ahead};
    for (int64_t r = 0; r < floats.rows; r++) {
        char *const at[] = {floats.data + r * floats.row_stride, row_at(t, SD_IN, r),
                            row_at(t, SD_GRAD, r)};
        t->kernels->row_gradient(&to_floats, at, ahead, sd_kept_width(&floats, t->overlay.kept, r),
                                 (float)whole.sum[r]);
        clear_if_empty(t, whole.max[r], t->p->in_type, at[SD_IN], floats.values + r * floats.pitch,
                       sd_kept_width(&floats, t->overlay.kept, r), 1);
    }
    if (t->overlaid)
        t->kernels->lines_load(SOFTDOT_F32, &floats, &t->overlay, t->max);
}

/* Leaves the masked gradient in the output's values, without its scale. */
static void columns_gradient(sd_tile *t, sd_partials whole) {
    for (int64_t line = 0; line < t->lines; line++)
        t->factor[line] = (float)whole.sum[line];
    spread(t, t->factor);
    t->kernels->panel_gradient(&t->math, t->panel, t->factor);
    const sd_panel *y = &t->panel[SD_IN];
    for (int64_t c = 0; c < y->width && t->e->zero_empty; c++)
        clear_if_empty(t, whole.max[c % t->lines], SOFTDOT_F32, y->values + c,
                       t->panel[SD_OUT].values + c, y->rows, y->pitch);
    if (t->overlaid)
        t->kernels->panel_overlay(&t->panel[SD_OUT], &t->overlay, t->max);
}

/* The sign and payload of a computed NaN vary with the processor, and an f32 bias may bring a
 * payload that rounding to bf16 does not expect. So such a line is written again. */
static void write_nans(const sd_tile *t, int64_t line) {
    const sd_panel *out = &t->panel[SD_OUT];
    const int64_t length =
        t->plan->along ? out->width : (out->rows - 1) * t->plan->fold + out->last_width / t->lines;
    char *to = out->data + line * (t->plan->along ? out->row_stride : out->column_stride);
    for (int64_t i = 0; i < length; i++)
        sd_store(t->p->out_type, to + i * t->p->step[SD_OUT], 0, sd_float(SD_F32_NAN));
}

void sd_panel_finish(sd_tile *t, const float *max, sd_partials whole) {
    if (t->p->backward) {
        (t->plan->along ? lines_gradient : columns_gradient)(t, whole);
        for (int64_t line = 0; line < t->lines; line++)
            t->factor[line] = t->plan->along ? 1 : t->math.factors.scale;
        write_panel(t);
        return;
    }
    if (t->e->reproducible)
        t->kernels->finish_fixed(&t->math, t->lines, whole, t->factor, t->offset);
    else
        t->kernels->finish(&t->math, t->lines, whole, max, t->factor, t->offset);
    /* An empty line sums to 0, and its held values are already 0, or -inf for a logarithm. */
    for (int64_t line = 0; line < t->lines && t->e->zero_empty; line++)
        if (whole.sum[line] == 0) {
            t->factor[line] = 1;
            t->offset[line] = 0;
        }
    write_panel(t);
    for (int64_t line = 0; line < t->lines && t->problem->extras; line++)
        if (!(whole.sum[line] > 0) && !(whole.sum[line] == 0 && t->e->zero_empty))
            write_nans(t, line);
}
