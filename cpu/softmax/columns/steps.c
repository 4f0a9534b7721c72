/* The steps on a panel whose lines run down its columns. Where the view is dense and narrow,
 * several of its rows lie side by side in one row of the panel (the fold), so that vectors are
 * full. */
#include "cpu/softmax/tile.h"

/* Repeats each line's value in all of its columns. */
static void spread(const sd_tile *t, float *values) {
    for (int64_t c = t->lines; c < t->panel[SD_IN].width; c++)
        values[c] = values[c - t->lines];
}

static void load(sd_tile *t, float *max) {
    const sd_panel *in = &t->panel[SD_IN];
    if (t->math.backward)
        t->kernels->panel_load(t->p->in_type, &t->panel[SD_GRAD], 0, max);
    t->kernels->panel_load(t->p->in_type, in, t->p->finish == SD_FINISH_GRADIENT ? 0 : -INFINITY,
                           max);
    if (t->overlay.active && !t->math.backward)
        t->kernels->column_logits(&t->math, in, &t->overlay, NULL, max);
    for (int64_t c = in->width - 1, lines = t->lines; c >= lines; c--)
        max[c - lines] = max[c] > max[c - lines] ? max[c] : max[c - lines];
}

static void sum(sd_tile *t, sd_partials part) {
    spread(t, part.max);
    (t->o->reproducible ? t->kernels->panel_sum_fixed : t->kernels->panel_sum)(&t->math, t->panel,
                                                                               part);
    for (int limb = 0; limb < t->plan->limbs; limb++, part.sum += part.limb_pitch)
        for (int64_t c = t->panel[SD_IN].width - 1, lines = t->lines; c >= lines; c--)
            part.sum[c - lines] += part.sum[c];
}

static bool gradient(sd_tile *t, sd_partials whole) {
    const int64_t lines = t->lines;
    for (int64_t line = 0; line < lines; line++)
        t->factor[line] = (float)whole.sum[line];
    spread(t, t->factor);
    t->kernels->panel_gradient(&t->math, t->panel, t->factor);
    const sd_panel *y = &t->panel[SD_IN];
    for (int64_t c = 0; c < y->width && t->o->zero_empty; c++)
        sd_clear_if_empty(t, whole.max[c % t->lines], SOFTDOT_F32, y->values + c,
                          t->panel[SD_OUT].values + c, y->rows, y->pitch);
    const float scale = t->factors[0].scale;
    for (int64_t line = 0; line < lines; line++)
        t->factor[line] = scale;
    for (int64_t line = 1; line < lines && t->math.per_line; line++)
        t->factor[line] = t->factors[line].scale;
    return true;
}

static void unwind(sd_tile *t) {
    spread(t, t->factor);
    t->kernels->column_logits(&t->math, &t->panel[SD_OUT], &t->overlay, t->factor, NULL);
}

static void write_columns(sd_tile *t) {
    spread(t, t->factor);
    spread(t, t->offset);
    t->kernels->panel_write(&t->math, &t->panel[SD_OUT], t->factor, t->offset);
}

const sd_steps sd_column_steps = {load, sum, gradient, unwind, write_columns};
