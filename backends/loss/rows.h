/* The steps of backends/loss/problem.h. Both backends run this code, one item to a thread. No
 * multiplication here may be fused with an addition unless the code says so. */
#ifndef SOFTDOT_BACKENDS_LOSS_ROWS_H
#define SOFTDOT_BACKENDS_LOSS_ROWS_H

#include "backends/loss/problem.h"
#include "backends/softmax/f64.h"

typedef struct sd_loss_row {
    sd_line line;
    const sd_loss *loss;
    char *at[SD_LOSS_VIEWS]; /* NULL for a view that is absent */
} sd_loss_row;

SD_INLINE sd_loss_row sd_loss_row_of(sd_line line, const sd_loss *loss) {
    sd_loss_row r = {line, loss, {NULL}};
    for (int v = 0; v < SD_LOSS_VIEWS; v++)
        if (loss->view[v].data)
            r.at[v] = loss->view[v].data + sd_offset_in(&line, &loss->view[v]);
    return r;
}

SD_INLINE char *sd_loss_at(const sd_loss_row *r, int view, int64_t i) {
    return r->at[view] + i * r->loss->view[view].step;
}

SD_INLINE double sd_loss_get(const sd_loss_row *r, int view, int64_t i) {
    return sd_load_double(r->loss->view[view].type, sd_loss_at(r, view, i));
}

SD_INLINE void sd_loss_put(const sd_loss_row *r, int view, int64_t i, double value) {
    sd_store_result(r->loss->view[view].type, sd_loss_at(r, view, i), value);
}

SD_INLINE sd_row_stats *sd_stats_of(const sd_loss_row *r) {
    return (sd_row_stats *)r->at[SD_ROW_STATS];
}

SD_INLINE sd_row_gradient *sd_gradient_of(const sd_loss_row *r) {
    return (sd_row_gradient *)r->at[SD_ROW_GRADIENT];
}

/* ---- Targets ---- */

SD_INLINE int64_t sd_target(const sd_loss_row *r, int64_t i) {
    return sd_load_integer(r->loss->view[SD_TARGETS].type, sd_loss_at(r, SD_TARGETS, i));
}

SD_INLINE bool sd_is_ignored(const sd_loss_row *r, int64_t i) {
    return sd_target(r, i) == r->loss->ignore_index;
}

SD_INLINE bool sd_has_bad_target(const sd_loss_row *r) {
    bool bad = false;
    for (int64_t i = 0; i < r->loss->targets; i++)
        bad |= !sd_is_ignored(r, i) &&
               (sd_target(r, i) < 0 || (double)sd_target(r, i) >= sd_stats_of(r)->classes);
    return bad;
}

/* The value of element i with the bits that the f32 kernels give it. */
SD_INLINE double sd_picked_value(const sd_f64_part *row, int64_t i, double x) {
    const sd_line *l = &row->line;
    const sd_logits *z = &row->logits;
    if (l->p->in_type == SOFTDOT_F64 || sd_is_masked(l, z, i))
        return sd_logit_value(l, z, i, x);
    const float early = (float)z->scaling.early,
                v = z->cap != 0 ? sd_capped((float)x, sd_factors_of(l->p, l->o, z->scale).cap_gain)
                                : (float)x;
    const sd_optional_view *bias = &l->o->view[SD_BIAS];
    return z->bias ? fmaf(v, early, sd_load(bias->type, z->bias + i * bias->step, 0)) : v * early;
}

SD_INLINE void sd_loss_pick(const sd_loss_row *r) {
    const int64_t length = r->line.p->length, first = r->loss->first_class;
    const sd_f64_part row = sd_f64_part_of(r->line, 0, 1, length);
    sd_row_stats *stats = sd_stats_of(r);
    stats->classes = (double)length, stats->late = row.logits.scaling.late;
    for (int64_t i = 0; i < r->loss->targets; i++) {
        const int64_t target = sd_target(r, i);
        sd_pick pick = {-1, 0, -INFINITY, 0};
        if (!sd_is_ignored(r, i) && target >= first && target - first < length) {
            pick.x = sd_f64_get(&row, SD_IN, target - first);
            pick.value = sd_picked_value(&row, target - first, pick.x);
            pick.place = sd_is_masked(&r->line, &row.logits, target - first) ? -1 : target - first;
        }
        ((double *)(stats + 1))[i] = pick.value;
        if (sd_gradient_of(r))
            ((sd_pick *)(sd_gradient_of(r) + 1))[i] = pick;
    }
}

/* ---- Slices ---- */

SD_INLINE void sd_add_slice(sd_row_stats *whole, const sd_row_stats *slice, int64_t targets) {
    if (slice->classes == 0)
        return;
    double *values = (double *)(whole + 1);
    const double *more = (const double *)(slice + 1);
    for (int64_t i = 0; i < targets; i++)
        values[i] = whole->classes == 0 || more[i] != -INFINITY ? more[i] : values[i];
    if (whole->classes == 0) {
        *whole = *slice;
        return;
    }
    const sd_totals a = whole->line.totals, b = slice->line.totals;
    const double late = slice->late, max = a.max > b.max ? a.max : b.max;
    const sd_moments first = sd_moments_against(late, whole->line, whole->classes, max, true),
                     second = sd_moments_against(late, slice->line, slice->classes, max, true);
    const sd_statistics both = {
        {max, sd_sum_against(late, a, max) + sd_sum_against(late, b, max)},
        {first.weighted + second.weighted, first.distances + second.distances}};
    whole->line = both;
    whole->classes += slice->classes;
}

SD_INLINE void sd_loss_start(const sd_loss_row *r) {
    const int64_t parts = r->at[SD_ROW_PARTS] ? sd_ceil_div(r->line.p->length, SD_PART_CLASSES) : 0;
    float max = -INFINITY;
    for (int64_t i = 0; i < parts; i++)
        max = fmaxf(max, ((const sd_part *)sd_loss_at(r, SD_ROW_PARTS, i))->max);
    sd_statistics own = {{max, 0}, {NAN, NAN}};
    for (int64_t i = 0; i < parts; i++) {
        const sd_part part = *(const sd_part *)sd_loss_at(r, SD_ROW_PARTS, i);
        const float gap = (part.max - fmaxf(max, -FLT_MAX)) * (float)r->line.p->scale;
        own.totals.sum += (double)part.weight * expf(gap);
    }
    sd_stats_of(r)->line = own;
}

SD_INLINE void sd_loss_merge(const sd_loss_row *r) {
    const sd_row_stats none = {{{0, 0}, {0, 0}}, 0, 0};
    if (!r->loss->continues)
        *sd_stats_of(r) = none;
    for (int64_t i = 0; i < r->loss->targets && !r->loss->continues; i++)
        ((double *)(sd_stats_of(r) + 1))[i] = 0;
    for (int64_t s = 0; s < r->loss->slices; s++)
        sd_add_slice(sd_stats_of(r), (const sd_row_stats *)sd_loss_at(r, SD_GIVEN_STATS, s),
                     r->loss->targets);
}

/* ---- Results ---- */

SD_INLINE double sd_entropy_of(const sd_statistics *s) {
    return log(s->totals.sum) - s->moments.weighted / s->totals.sum;
}

/* A kernel's maximum may be a rounding away from the value of the same element here. */
SD_INLINE double sd_distance_of(const sd_row_stats *s, double value) {
    const double max = s->line.totals.max;
    return value == -INFINITY ? value : value >= max ? 0 : sd_distance(value, max, s->late);
}

/* The steps of the reproducible log-softmax, for one element. */
SD_INLINE double sd_reproducible_log(const sd_row_stats *s, double value) {
    const float shrink = s->late < 1 ? 0.5F : 1, gain = (float)(s->late / shrink);
    const sd_norm n = {s->line.totals.sum, 1, 0};
    return ((float)value * shrink - (float)s->line.totals.max * shrink) * gain +
           sd_last_step(true, n);
}

SD_INLINE double sd_result_of(const sd_loss *loss, const sd_row_stats *s, double value) {
    if (loss->reproducible && !loss->cross_entropy)
        return sd_reproducible_log(s, value);
    const double sum = s->line.totals.sum;
    const double log_sum = loss->reproducible ? sd_log_sum(sum) : log(sum);
    const double log_p = sd_distance_of(s, value) - log_sum;
    if (!loss->cross_entropy)
        return log_p;
    const double logsumexp = s->late * s->line.totals.max + log_sum;
    double result = loss->smoothing < 1 ? 0 - (1 - loss->smoothing) * log_p : 0;
    if (loss->smoothing != 0)
        result -= loss->smoothing * (s->line.moments.distances / s->classes - log_sum);
    return loss->z_loss != 0 ? result + loss->z_loss * logsumexp * logsumexp : result;
}

SD_INLINE bool sd_is_spoilt(const sd_row_stats *s) {
    return s->classes == 0 || !(s->line.totals.sum > 0) || isnan(s->late);
}

SD_INLINE void sd_loss_result(const sd_loss_row *r) {
    const sd_row_stats *s = sd_stats_of(r);
    const bool spoilt = sd_is_spoilt(s) || sd_has_bad_target(r);
    for (int64_t i = 0; i < r->loss->targets; i++)
        sd_loss_put(r, SD_RESULTS, i,
                    sd_is_ignored(r, i) ? 0
                    : spoilt            ? NAN
                                        : sd_result_of(r->loss, s, ((const double *)(s + 1))[i]));
    if (r->at[SD_ENTROPY])
        sd_loss_put(r, SD_ENTROPY, 0, spoilt ? NAN : sd_entropy_of(&s->line));
}

/* ---- The gradient ---- */

SD_INLINE double sd_chosen_weight(const sd_loss_row *r, int64_t i) {
    const double stored = sd_loss_get(r, SD_CHOSEN_WEIGHTS, i);
    return r->loss->log_weights ? exp(stored) : stored;
}

/* The gradient of a target's log-probability, or of its row's loss. */
SD_INLINE double sd_upstream_of(const sd_loss_row *r, int64_t i) {
    const double given = r->at[SD_DRESULTS] ? sd_loss_get(r, SD_DRESULTS, i) : 1;
    if (r->at[SD_CHOSEN_WEIGHTS] && !r->loss->log_weights)
        return given * sd_chosen_weight(r, i);
    return r->loss->mean ? given / r->loss->tally->rows : given;
}

SD_INLINE void sd_loss_weigh(const sd_loss_row *r) {
    const sd_loss *loss = r->loss;
    const sd_row_stats *s = sd_stats_of(r);
    sd_row_gradient *g = sd_gradient_of(r);
    const double of_entropy = r->at[SD_DENTROPY] ? sd_loss_get(r, SD_DENTROPY, 0) : 0;
    double sum = 0;
    g->idle = of_entropy == 0;
    for (int64_t i = 0; i < loss->targets; i++) {
        if (sd_is_ignored(r, i))
            continue;
        const double upstream = sd_upstream_of(r, i);
        ((sd_pick *)(g + 1))[i].spike =
            loss->cross_entropy ? (loss->smoothing - 1) * upstream : upstream;
        sum += upstream;
        g->idle = false;
    }
    /* A softmax over the chosen classes alone leaves the others without a gradient. */
    for (int64_t i = 0; loss->renormalized && i < loss->targets; i++)
        ((sd_pick *)(g + 1))[i].spike -= sum * sd_chosen_weight(r, i);
    sum = loss->renormalized ? 0 : sum;
    const sd_loss_terms of_loss = {sum, 2 * loss->z_loss * sum, 0,
                                   sum == 0 ? 0 : -loss->smoothing * sum / s->classes};
    const sd_loss_terms of_log_probs = {
        of_entropy == 0 ? -sum : -sum - of_entropy * sd_entropy_of(&s->line), 0, -of_entropy, 0};
    g->terms = loss->cross_entropy ? of_loss : of_log_probs;
    if (!g->idle && sd_has_bad_target(r))
        g->terms.constant = NAN;
    g->stored = sd_to_stored(r->line.p, s->late, s->line.totals);
    g->dscale = 0;
    if (!r->at[SD_ROW_PARTS])
        return;
    const sd_totals whole = s->line.totals;
    const sd_part part = {
        (float)whole.max,
        (float)(sd_smooth_gradient(&g->terms, s->late, whole, 0) * r->line.p->scale)};
    *(sd_part *)r->at[SD_ROW_PARTS] = part;
}

/* Shell's sort, which brings a class that is picked twice together. */
SD_INLINE void sd_sort_picks(sd_pick *picks, int64_t count) {
    for (int64_t gap = count; gap > 1;) {
        gap = gap / 3 + 1 < gap ? gap / 3 + 1 : 1;
        for (int64_t i = gap; i < count; i++) {
            const sd_pick moved = picks[i];
            int64_t to = i;
            for (; to >= gap && picks[to - gap].place > moved.place; to -= gap)
                picks[to] = picks[to - gap];
            picks[to] = moved;
        }
    }
}

/* Returns the gradient of the scale. */
SD_INLINE double sd_patch_targets(const sd_loss_row *r, const sd_f64_part *row) {
    const sd_row_stats *s = sd_stats_of(r);
    const sd_row_gradient *g = sd_gradient_of(r);
    sd_pick *picks = (sd_pick *)(sd_gradient_of(r) + 1);
    sd_sort_picks(picks, r->loss->targets);
    double dscale = g->dscale, spike = 0;
    for (int64_t i = 0; i < r->loss->targets; i++) {
        const sd_pick *pick = &picks[i];
        if (pick->place < 0)
            continue;
        spike = pick->spike + (i > 0 && pick[-1].place == pick->place ? spike : 0);
        const double slope = row->logits.cap != 0 ? sd_cap_slope(&row->logits, pick->x) : 1;
        const double smooth =
            sd_smooth_gradient(&g->terms, s->late, s->line.totals, sd_distance_of(s, pick->value));
        sd_f64_put(row, pick->place, (smooth + spike) * slope * row->logits.scale);
        dscale += isinf(pick->x) ? 0 : pick->spike * slope * pick->x;
    }
    return dscale;
}

SD_INLINE void sd_loss_patch(const sd_loss_row *r) {
    const sd_f64_part row = sd_f64_part_of(r->line, 0, 1, r->line.p->length);
    const bool idle = sd_gradient_of(r)->idle, spoilt = sd_is_spoilt(sd_stats_of(r));
    for (int64_t i = 0; idle && spoilt && i < row.end; i++)
        sd_f64_put(&row, i, 0);
    const double dscale = idle || row.end == 0 ? 0 : spoilt ? NAN : sd_patch_targets(r, &row);
    if (r->at[SD_ROW_DSCALE])
        sd_loss_put(r, SD_ROW_DSCALE, 0,
                    r->loss->continues ? sd_loss_get(r, SD_ROW_DSCALE, 0) + dscale : dscale);
}

/* ---- Sums over rows ---- */

SD_INLINE void sd_loss_tally(sd_line l, const sd_loss *loss) {
    const int64_t run = l.index, rows = l.p->lines.count, span = sd_ceil_div(rows, SD_TALLY_RUNS);
    sd_tally own = {0, 0};
    for (l.index = run * span; l.index < sd_min(run * span + span, rows); l.index++) {
        const sd_loss_row r = sd_loss_row_of(l, loss);
        own.rows += !sd_is_ignored(&r, 0);
        own.sum += loss->total ? sd_loss_get(&r, SD_RESULTS, 0) : 0;
    }
    loss->tally[1 + run] = own;
}

SD_INLINE void sd_loss_total(const sd_loss *loss) {
    sd_tally all = {0, 0};
    for (int run = 1; run <= SD_TALLY_RUNS; run++)
        all.rows += loss->tally[run].rows, all.sum += loss->tally[run].sum;
    *loss->tally = all;
    if (loss->total)
        sd_store_result(loss->total_type, loss->total,
                        !loss->mean    ? all.sum
                        : all.rows > 0 ? all.sum / all.rows
                                       : NAN);
}

/* l.index is the item, of sd_loss_items. */
SD_INLINE void sd_run_loss_item(sd_line l, const sd_loss *loss) {
    if (loss->steps >= SD_LOSS_TALLY) {
        loss->steps == SD_LOSS_TALLY ? sd_loss_tally(l, loss) : sd_loss_total(loss);
        return;
    }
    const sd_loss_row r = sd_loss_row_of(l, loss);
    if (loss->steps & SD_LOSS_START)
        sd_loss_start(&r);
    if (loss->steps & SD_LOSS_PICK)
        sd_loss_pick(&r);
    if (loss->steps & SD_LOSS_MERGE)
        sd_loss_merge(&r);
    if (loss->steps & SD_LOSS_WEIGH)
        sd_loss_weigh(&r);
    if (loss->steps & SD_LOSS_RESULT)
        sd_loss_result(&r);
    if (loss->steps & SD_LOSS_PATCH)
        sd_loss_patch(&r);
}

#endif
