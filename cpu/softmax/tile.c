/* Finds a tile's panels, and takes them through each phase. */
#include "cpu/softmax/tile.h"

void sd_tile_open(sd_tile *t, const sd_cpu_job *job, float *spare) {
    const sd_softmax_problem *p = t->p = &job->problem->softmax;
    const sd_softmax_options *o = t->o = sd_options_of(job->problem);
    t->plan = &job->plan->softmax;
    t->kernels = job->kernels;
    t->math = (sd_softmax_math){
        p->in_type,        p->out_type,    sd_is_backward(p), sd_holds_distances(p),
        job->plan->stream, t->plan->limbs, t->factors,        sd_has(o, SD_LINE_SCALE)};
    t->factors[0] = sd_factors_of(p, o, p->scale);
    t->has_options = job->problem->options != NULL;
    t->lines_differ = t->has_options && sd_lines_differ(o);
    t->spare = spare;
    t->scanned.x = NULL;
    t->overlay = (sd_overlay){.active = t->has_options && sd_is_overlaid(p, o),
                              .capped = o->cap != 0,
                              .kept = o->causal ? t->kept : NULL};
    if (t->plan->along)
        return;
    const size_t bytes =
        (size_t)(t->plan->lines * t->plan->fold + SD_WIDEST_VECTOR) * sizeof(float);
    memset(t->factor, 0, bytes);
    memset(t->offset, 0, bytes);
}

/* ---- Locating ---- */

void sd_tile_move(sd_tile *t, int64_t first_line, int64_t lines) {
    int64_t offset[SD_SOFTMAX_VIEWS];
    sd_loop_offsets(&t->p->lines, first_line, SD_SOFTMAX_VIEWS, offset);
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        t->at[v] = t->p->data[v] + offset[v];
        t->to_next[v] = lines * t->p->lines.stride[sd_across_axis(t->p, t->plan)][v];
    }
    t->first_line = first_line;
    t->lines = lines;
    for (int64_t line = 0; line < lines && t->math.per_line; line++) {
        const sd_line l = sd_line_of(t, line);
        t->factors[line] = sd_factors_of(t->p, t->o, sd_line_scale(&l));
    }
}

/* Returns the index of its first line. */
static int64_t find_tile(const sd_tile *t, int64_t index, int64_t *lines) {
    const int64_t extent = sd_extent_across(t->p, t->plan), width = t->plan->lines;
    const int64_t apart = t->plan->apart, across = sd_ceil_div(extent, width);
    const int64_t first = index / apart % across * width;
    *lines = sd_min(width, extent - first);
    return (index / apart / across * extent + first) * apart + index % apart;
}

void sd_tile_start(sd_tile *t, int64_t index, char *segments) {
    int64_t lines, next[SD_SOFTMAX_VIEWS];
    const int64_t first_line = find_tile(t, index, &lines);
    sd_tile_move(t, first_line, lines);
    t->segments = segments;
    t->segment_bytes = sd_segment_bytes(t->p, t->plan);
    if (t->plan->along)
        return;
    sd_loop_offsets(&t->p->lines,
                    find_tile(t, sd_min(index + 1, sd_tile_count(t->p, t->plan) - 1), &lines),
                    SD_SOFTMAX_VIEWS, next);
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++)
        t->to_next[v] = t->p->data[v] + next[v] - t->at[v];
}

/* Of a view with `step` along its lines, and `across` between them. */
static sd_plane plane_of(const sd_tile *t, const char *data, int64_t step, int64_t across) {
    if (t->plan->along)
        return (sd_plane){data, across, step};
    return (sd_plane){data, step * t->plan->fold,
                      sd_extent_across(t->p, t->plan) == 1 ? step : across};
}

static sd_plane option_plane(const sd_tile *t, int view, int64_t first) {
    const sd_optional_view *v = &t->o->view[view];
    const sd_line l = sd_line_of(t, 0);
    return v->data ? plane_of(t, sd_line_start(&l, view) + first * v->step, v->step,
                              v->stride[sd_across_axis(t->p, t->plan)])
                   : (sd_plane){NULL, 0, 0};
}

static void locate_overlay(sd_tile *t, int64_t first, int64_t length) {
    t->overlay.bias = option_plane(t, SD_BIAS, first);
    t->overlay.mask = option_plane(t, SD_MASK, first);
    t->overlay.x = option_plane(t, SD_X, first);
    t->overlay.bias_type = t->o->view[SD_BIAS].type;
    t->overlay.x_type = t->o->view[SD_X].type;
    if (!t->o->causal)
        return;
    const sd_line l = sd_line_of(t, 0);
    const sd_range kept = sd_kept_range(&l);
    const int64_t step = t->o->view[SD_QUERY].stride[sd_across_axis(t->p, t->plan)];
    for (int64_t line = 0, shift = -first; line < t->lines; line++, shift += step)
        t->kept[line] = (sd_kept){(int32_t)sd_min(sd_max(kept.first + shift, 0), length),
                                  (int32_t)sd_min(sd_max(kept.end + shift, 0), length)};
}

static char *segment_at(const sd_tile *t, int64_t s) {
    return t->segments + s * t->segment_bytes;
}

static sd_partials partials_of(const sd_tile *t, int64_t s) {
    return sd_partials_at(t->plan, segment_at(t, s));
}

/* Where a panel's floats lie. An f32 row that stays in the cache can hold its own, except at its
 * end, because kernels may overrun a panel by a vector. */
static float *values_of(const sd_tile *t, int64_t index, int64_t first, int64_t length) {
    if (!t->plan->keep)
        return t->spare;
    if (t->plan->along && t->lines == 1 && t->p->out_type == SOFTDOT_F32 && !t->math.stream &&
        !t->has_options && first + length + SD_WIDEST_VECTOR <= t->p->length)
        return (float *)t->at[SD_OUT] + first;
    return (void *)(segment_at(t, index) + sd_partials_bytes(t->plan));
}

static void locate_panel(sd_tile *t, int64_t index) {
    const sd_softmax_problem *p = t->p;
    const bool along = t->plan->along;
    const int64_t fold = t->plan->fold, most = t->plan->depth * fold, first = index * most;
    const int64_t length = sd_min(most, p->length - first);
    const int64_t folds = fold > 1 ? sd_ceil_div(length, fold) : length;
    /* A tile that is loaded whole before its first sum prefetches the next tile meanwhile. */
    const bool loaded_whole = t->o->reproducible && t->plan->keep;
    const int64_t width = along ? length : t->lines * fold;
    float *values = values_of(t, index, first, length);
    for (int v = 0; v <= (t->math.backward ? SD_GRAD : SD_IN); v++) {
        char *data = t->at[v] + first * p->step[v];
        const sd_plane plane =
            plane_of(t, data, p->step[v], p->lines.stride[sd_across_axis(p, t->plan)][v]);
        t->panel[v] = (sd_panel){
            .data = data,
            .row_stride = plane.row_stride,
            .column_stride = plane.column_stride,
            .rows = along ? t->lines : folds,
            .width = width,
            .last_width = along ? width : t->lines * (length - (folds - 1) * fold),
            .ahead = loaded_whole || (along && t->math.backward) ? t->to_next[v]
                     : first + length < p->length                ? most * p->step[v]
                                                  : t->to_next[v] - first * p->step[v],
            .values =
                values + (t->math.backward && !along && v != SD_IN ? sd_panel_floats(t->plan) : 0),
            .pitch = (width + t->kernels->lanes - 1) & -(int64_t)t->kernels->lanes};
    }
    if (t->overlay.active)
        locate_overlay(t, first, length);
}

/* ---- Merging ---- */

static void add_maxima(const sd_tile *t, bool first, float *whole, const float *part) {
    for (int64_t line = 0; line < t->lines; line++)
        whole[line] = first || part[line] > whole[line] ? part[line] : whole[line];
}

/* A reproducible part leaves the maxima alone, since other threads may be reading them. */
static void add_part(const sd_tile *t, bool first, sd_partials whole, sd_partials part) {
    if (t->plan->moments)
        sd_add_moments(t, first, whole, part);
    if (!first && !t->o->reproducible) {
        t->kernels->merge(&t->math, t->lines, whole, part);
        return;
    }
    if (!t->o->reproducible)
        add_maxima(t, true, whole.max, part.max);
    for (int limb = 0; limb < t->plan->limbs; limb++) {
        double *to = whole.sum + limb * whole.limb_pitch;
        const double *from = part.sum + limb * part.limb_pitch;
        for (int64_t line = 0; line < t->lines; line++)
            to[line] = first ? from[line] : to[line] + from[line];
    }
}

void sd_tile_gather(sd_tile *t, sd_phase phase, sd_partials whole, bool leads) {
    for (int64_t s = 0; s < t->plan->segments && phase != sd_first_phase(t->o); s++) {
        if (t->o->reproducible)
            add_maxima(t, s == 0, whole.max, partials_of(t, s).max);
        if (phase == SD_PHASE_FINISH)
            add_part(t, s == 0, whole, partials_of(t, s));
    }
    if (phase == SD_PHASE_FINISH)
        sd_tile_close(t, whole, leads);
}

/* ---- The phases ---- */

static sd_partials own_partials(sd_tile *t) {
    return (sd_partials){t->max, t->sum, SD_PANEL_WIDTH};
}

/* Leaves held values in the located panel, and its partials in the tile's own. */
static void hold_panel(sd_tile *t, sd_partials whole) {
    if (!t->o->reproducible || !t->plan->keep)
        t->plan->steps->load(t, t->max);
    if (t->o->reproducible)
        add_maxima(t, true, t->max, whole.max);
    t->plan->steps->sum(t, own_partials(t));
}

static void finish_panel(sd_tile *t, int64_t s, sd_partials whole) {
    if (!t->plan->keep && !t->math.backward)
        hold_panel(t, whole);
    else if (!t->plan->keep && !t->plan->along)
        t->plan->steps->load(t, t->max);
    sd_tile_finish(t,
                   t->o->reproducible ? whole.max
                   : t->plan->keep    ? partials_of(t, s).max
                                      : t->max,
                   whole);
}

void sd_tile_segment(sd_tile *t, sd_phase phase, int64_t s, sd_partials whole) {
    if (phase == SD_PHASE_FINISH && !sd_writes_elements(t->p, t->o))
        return;
    const int64_t panels = t->plan->panels, segments = t->plan->segments;
    const int64_t first = panels == segments ? s : panels * s / segments;
    const int64_t end = panels == segments ? s + 1 : panels * (s + 1) / segments;
    for (int64_t index = first; index < end; index++) {
        locate_panel(t, index);
        if (phase == SD_PHASE_MAX) {
            t->plan->steps->load(t, t->max);
            add_maxima(t, index == first, partials_of(t, s).max, t->max);
        } else if (phase == SD_PHASE_MEASURE) {
            hold_panel(t, whole);
            if (t->plan->moments)
                sd_tile_moments(t, own_partials(t));
            add_part(t, index == first, partials_of(t, s), own_partials(t));
        } else {
            finish_panel(t, s, whole);
        }
    }
}

void sd_tile_run_panel(sd_tile *t) {
    locate_panel(t, 0);
    t->plan->steps->load(t, t->max);
    t->plan->steps->sum(t, own_partials(t));
    sd_partials whole = own_partials(t);
    if (t->plan->moments)
        sd_tile_moments(t, whole);
    float of_all_slices[SD_PANEL_WIDTH];
    if (t->o->stage == SD_READS_STATS)
        whole.max = of_all_slices;
    sd_tile_close(t, whole, true);
    if (sd_writes_elements(t->p, t->o))
        sd_tile_finish(t, t->max, whole);
}
