/* The steps on a panel for the two finishes that have moments. A line that runs down a column
 * passes through a buffer, a run at a time. */
#include "cpu/softmax/partials.h"
#include "cpu/softmax/tile.h"

#define RUN INT64_C(256)

static const sd_softmax_factors *factors_of(const sd_tile *t, int64_t line) {
    return &t->factors[t->math.per_line ? line : 0];
}

/* A reproducible logarithm's held values already have their gain. */
static float gain_of(const sd_tile *t, int64_t line) {
    return t->o->reproducible ? 1 : factors_of(t, line)->gain;
}

static int64_t length_of(const sd_tile *t) {
    const sd_panel *in = &t->panel[SD_IN];
    return t->plan->along ? in->width : ((in->rows - 1) * in->width + in->last_width) / t->lines;
}

static void copy_run(const sd_tile *t, int64_t line, int64_t first, int64_t count, float *run,
                     bool back) {
    const sd_panel *in = &t->panel[SD_IN];
    const int64_t fold = t->plan->fold;
    for (int64_t i = 0, row = first / fold, place = first % fold; i < count; i++) {
        float *own = in->values + row * in->pitch + place * t->lines + line;
        *(back ? own : run + i) = back ? run[i] : *own;
        if (++place == fold)
            place = 0, row++;
    }
}

static void set_moments(const sd_tile *t, sd_partials to, int64_t line, sd_moments m,
                        double count) {
    *sd_moment_at(t, to, line, SD_WEIGHTED) = m.weighted;
    *sd_moment_at(t, to, line, SD_DISTANCES) = m.distances;
    *sd_moment_at(t, to, line, SD_COUNT) = count;
}

void sd_tile_moments(sd_tile *t, sd_partials part) {
    const sd_panel *in = &t->panel[SD_IN];
    const int64_t length = length_of(t), most = t->plan->along ? length : RUN;
    for (int64_t line = 0; line < t->lines; line++) {
        sd_moments all = {0, 0};
        for (int64_t first = 0; first < length; first += most) {
            float run[RUN];
            const int64_t count = sd_min(most, length - first);
            if (!t->plan->along)
                copy_run(t, line, first, count, run, false);
            const sd_moments own =
                t->kernels->moments(t->plan->along ? in->values + line * in->pitch : run, count,
                                    gain_of(t, line), t->o->entropy);
            all.weighted += own.weighted, all.distances += own.distances;
        }
        set_moments(t, part, line, all, (double)length);
    }
}

static sd_moments moments_against(const sd_tile *t, sd_partials part, int64_t line, float max) {
    const sd_statistics own = {{part.max[line], part.sum[line]}, sd_moments_in(t, part, line)};
    return t->o->reproducible
               ? own.moments
               : sd_moments_against(factors_of(t, line)->late, own,
                                    *sd_moment_at(t, part, line, SD_COUNT), max, false);
}

void sd_add_moments(const sd_tile *t, bool first, sd_partials whole, sd_partials part) {
    for (int64_t line = 0; line < t->lines; line++) {
        const double count = *sd_moment_at(t, part, line, SD_COUNT);
        if (first) {
            set_moments(t, whole, line, sd_moments_in(t, part, line), count);
            continue;
        }
        const float max = fmaxf(whole.max[line], part.max[line]);
        const sd_moments a = moments_against(t, whole, line, max),
                         b = moments_against(t, part, line, max);
        set_moments(t, whole, line,
                    (sd_moments){a.weighted + b.weighted, a.distances + b.distances},
                    *sd_moment_at(t, whole, line, SD_COUNT) + count);
    }
}

void sd_tile_loss_gradient(sd_tile *t, const float *max, sd_partials whole) {
    const sd_panel *in = &t->panel[SD_IN];
    const int64_t length = length_of(t), most = t->plan->along ? length : RUN;
    for (int64_t line = 0; line < t->lines; line++) {
        const sd_line l = sd_line_of(t, line);
        const double late = factors_of(t, line)->late;
        const sd_gradient_terms terms =
            sd_gradient_terms_of(&l, late, (sd_totals){whole.max[line], t->norm[line].sum},
                                 sd_gap(late, max[line], whole.max[line]));
        /* A NaN may have a payload, which rounding to bf16 does not expect. */
        const bool spoilt = isnan(terms.constant) || isnan(terms.slope) || isnan(terms.uniform);
        for (int64_t first = 0; first < length; first += most) {
            float run[RUN], *held = t->plan->along ? in->values + line * in->pitch : run;
            const int64_t count = sd_min(most, length - first);
            if (!t->plan->along)
                copy_run(t, line, first, count, run, false);
            t->kernels->loss_gradient(held, count, gain_of(t, line), terms);
            for (int64_t i = 0; spoilt && i < count; i++)
                held[i] = sd_float(SD_F32_NAN);
            if (!t->plan->along)
                copy_run(t, line, first, count, run, true);
        }
        t->factor[line] = spoilt ? 1 : factors_of(t, line)->scale;
        t->offset[line] = 0;
    }
}
