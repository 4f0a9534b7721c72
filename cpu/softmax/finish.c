/* From the sums of a tile's lines to its output, for every finish and either direction of lines. */
#include "backends/softmax/slices.h"
#include "cpu/softmax/tile.h"

static void close_line(sd_tile *t, int64_t line, sd_partials whole, bool leads) {
    const sd_line l = sd_line_of(t, line);
    const double late = t->factors[t->math.per_line ? line : 0].late;
    sd_totals totals = {0, 0};
    if (t->o->stage == SD_READS_STATS) {
        totals = sd_read_stats(&l, late);
        whole.max[line] = (float)totals.max;
        whole.sum[line] = totals.sum;
    } else {
        totals = (sd_totals){whole.max[line], whole.sum[line]};
    }
    if (leads && t->plan->moments)
        sd_statistics_of(&l)->moments = sd_moments_in(t, whole, line);
    if (t->o->stage != SD_WRITES_STATS && !t->math.backward)
        t->norm[line] = sd_close_line(&l, totals, leads, false);
    else if (leads && t->o->stage == SD_WRITES_STATS)
        sd_write_stats(&l, late, totals);
    else if (leads)
        sd_close_gradient(&l, totals.sum, false);
}

void sd_tile_close(sd_tile *t, sd_partials whole, bool leads) {
    for (int limb = 1; limb < t->plan->limbs; limb++)
        for (int64_t line = 0; line < t->lines; line++)
            whole.sum[line] += whole.sum[limb * whole.limb_pitch + line];
    if (t->lines_differ || t->o->stage != SD_WHOLE_LINES)
        for (int64_t line = 0; line < t->lines; line++)
            close_line(t, line, whole, leads);
}

/* The sign and payload of a computed NaN vary with the processor, and an f32 option may bring a
 * payload that rounding to bf16 does not expect. So a line of NaNs is made of the usual one. */
static void fill_with_nans(sd_tile *t, int64_t line) {
    const sd_panel *out = &t->panel[SD_OUT];
    const bool along = t->plan->along;
    for (int64_t r = along ? line : 0; r < (along ? line + 1 : out->rows); r++)
        for (int64_t c = along ? 0 : line; c < out->width; c += along ? 1 : t->lines)
            out->values[r * out->pitch + c] = sd_float(SD_F32_NAN);
    t->factor[line] = 1;
    t->offset[line] = 0;
}

static void finish_forward(sd_tile *t, const float *max, sd_partials whole) {
    const sd_norm *norm = t->lines_differ ? t->norm : NULL;
    t->kernels->finish(&t->math, t->lines, whole, max, norm, t->factor, t->offset);
    for (int64_t line = 0; line < t->lines && t->has_options; line++)
        if (norm ? !(norm[line].sum > 0) || isnan(norm[line].share) : !(whole.sum[line] > 0))
            fill_with_nans(t, line);
}

void sd_tile_finish(sd_tile *t, const float *max, sd_partials whole) {
    if (t->p->finish == SD_FINISH_LOSS_GRADIENT)
        sd_tile_loss_gradient(t, max, whole);
    else if (!t->math.backward)
        finish_forward(t, max, whole);
    else if (!t->plan->steps->gradient(t, whole))
        return;
    if (t->overlay.active && sd_is_gradient(t->p)) {
        t->plan->steps->unwind(t);
        for (int64_t line = 0; line < t->lines; line++)
            t->factor[line] = 1;
    }
    t->plan->steps->write(t);
}
