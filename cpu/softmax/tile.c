/* Finds a tile's panels, and takes them through each phase. */
#include "cpu/softmax/tile.h"

void sd_tile_open(sd_tile *t, const sd_cpu_job *job, float *spare) {
    const sd_softmax_problem *p = &job->problem->softmax;
    const sd_softmax_extras *e = sd_extras_of(job->problem);
    t->problem = job->problem;
    t->p = p;
    t->e = e;
    t->plan = &job->plan;
    t->kernels = job->kernels;
    t->math = sd_math_of(job);
    t->spare = spare;
    t->overlaid = e->data[SD_BIAS] || e->data[SD_MASK] || e->causal;
    t->overlay = (sd_overlay){.bias_type = e->bias_type,
                              .scale = (float)p->scale,
                              .fill = p->backward ? 0 : -INFINITY,
                              .kept = e->causal ? t->kept : NULL,
                              .skipped = p->log && !p->backward ? -INFINITY : 0};
    const int64_t width = job->plan.tile_columns * job->plan.fold + SD_WIDEST_VECTOR;
    memset(t->factor, 0, (size_t)width * sizeof(float));
    memset(t->offset, 0, (size_t)width * sizeof(float));
}

/* ---- Locating ---- */

/* Returns the index of its first line. */
static int64_t locate_tile(const sd_tile *t, int64_t index, char **at, int64_t *lines) {
    const int64_t extent = sd_extent_across(t->p, t->plan), width = t->plan->tile_columns;
    const int64_t inner = t->plan->inner, across = sd_ceil_div(extent, width);
    const int64_t first = index / inner % across * width;
    const int64_t line = (index / inner / across * extent + first) * inner + index % inner;
    sd_line_at(t->p, line, at);
    *lines = sd_min(width, extent - first);
    return line;
}

void sd_tile_start(sd_tile *t, int64_t index, char *segments) {
    int64_t next_lines;
    sd_extra_offsets(t->e, locate_tile(t, index, t->at, &t->lines), t->extra);
    locate_tile(t, sd_min(index + 1, sd_tile_count(t->p, t->plan) - 1), t->next, &next_lines);
    t->segments = segments;
}

static int64_t extra_offset(const sd_tile *t, int view, int64_t line) {
    return t->extra[view] + line * t->e->lines.stride[sd_across_axis(t->p, t->plan)][view];
}

/* Of a view with `step` along its lines, and `across` between them. */
static sd_plane plane_of(const sd_tile *t, const char *data, int64_t step, int64_t across) {
    if (t->plan->along)
        return (sd_plane){data, across, step};
    return (sd_plane){data, step * t->plan->fold,
                      sd_extent_across(t->p, t->plan) == 1 ? step : across};
}

static sd_plane extra_plane(const sd_tile *t, int view, int64_t first) {
    const sd_softmax_extras *e = t->e;
    if (!e->data[view])
        return (sd_plane){NULL, 0, 0};
    return plane_of(t, e->data[view] + t->extra[view] + first * e->step[view], e->step[view],
                    e->lines.stride[sd_across_axis(t->p, t->plan)][view]);
}

static void locate_overlay(sd_tile *t, int64_t first, int64_t length) {
    t->overlay.bias = extra_plane(t, SD_BIAS, first);
    t->overlay.mask = extra_plane(t, SD_MASK, first);
    for (int64_t line = 0; line < t->lines && t->e->causal; line++) {
        const int64_t kept = t->e->first_kept + extra_offset(t, SD_KEPT, line) - first;
        t->kept[line] = (int32_t)sd_min(sd_max(kept, 0), length);
    }
}

static char *segment_at(const sd_tile *t, int64_t s) {
    return t->segments + s * sd_segment_bytes(t->p, t->plan);
}

static sd_partials partials_of(const sd_tile *t, int64_t s) {
    return sd_partials_at(t->plan, segment_at(t, s));
}

static void locate_panel(sd_tile *t, int64_t index) {
    const sd_softmax_problem *p = t->p;
    const int64_t fold = t->plan->fold, most = t->plan->tile_rows * fold, first = index * most;
    const int64_t length = sd_min(most, p->length - first), folds = sd_ceil_div(length, fold);
    const bool along = t->plan->along;
    /* What is read next, while this panel is summed, is then the same panel of the next tile. */
    const bool loaded_whole = t->e->reproducible && t->plan->keep;
    const int64_t width = along ? length : t->lines * fold;
    float *values =
        t->plan->keep ? (void *)(segment_at(t, index) + sd_partials_bytes(t->plan)) : t->spare;
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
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
            .ahead = loaded_whole                 ? t->next[v] - t->at[v]
                     : first + length < p->length ? most * p->step[v]
                                                  : t->next[v] - data,
            .values = values + (p->backward && v != SD_IN ? sd_panel_floats(t->plan) : 0),
            .pitch = sd_round_up(width, t->kernels->lanes)};
    }
    if (t->overlaid)
        locate_overlay(t, first, length);
}

/* ---- Merging ---- */

static void add_maxima(const sd_tile *t, bool first, float *whole, const float *part) {
    for (int64_t line = 0; line < t->lines; line++)
        whole[line] = first || part[line] > whole[line] ? part[line] : whole[line];
}

/* A reproducible part leaves the maxima alone, since other threads may be reading them. */
static void add_part(const sd_tile *t, bool first, sd_partials whole, sd_partials part) {
    if (!first && !t->e->reproducible) {
        t->kernels->merge(&t->math, t->lines, whole, part);
        return;
    }
    if (!t->e->reproducible)
        add_maxima(t, true, whole.max, part.max);
    for (int limb = 0; limb < t->plan->limbs; limb++) {
        double *to = whole.sum + limb * whole.limb_pitch;
        const double *from = part.sum + limb * part.limb_pitch;
        for (int64_t line = 0; line < t->lines; line++)
            to[line] = first ? from[line] : to[line] + from[line];
    }
}

static void exchange_stats(const sd_tile *t, sd_partials whole) {
    for (int64_t line = 0; line < t->lines; line++) {
        const int64_t offset[SD_EXTRA_VIEWS] = {[SD_MAXIMA] = extra_offset(t, SD_MAXIMA, line),
                                                [SD_SUMS] = extra_offset(t, SD_SUMS, line)};
        if (t->e->stage == SD_MEASURE) {
            sd_write_stats(t->p, t->e, offset, (sd_totals){whole.max[line], whole.sum[line]});
            continue;
        }
        const sd_totals totals = sd_read_stats(t->p, t->e, offset);
        whole.max[line] = (float)totals.max;
        whole.sum[line] = totals.sum;
    }
}

void sd_tile_gather(const sd_tile *t, sd_phase phase, sd_partials whole) {
    if (t->e->stage == SD_FINISH) {
        exchange_stats(t, whole);
        return;
    }
    for (int64_t s = 0; s < t->plan->segments && phase != sd_first_phase(t->e); s++) {
        if (t->e->reproducible)
            add_maxima(t, s == 0, whole.max, partials_of(t, s).max);
        if (phase == SD_FINISHING)
            add_part(t, s == 0, whole, partials_of(t, s));
    }
}

/* ---- The phases ---- */

static sd_partials own_partials(sd_tile *t) {
    return (sd_partials){t->max, t->sum, SD_PANEL_WIDTH};
}

/* Leaves held values in the located panel, and its partials in the tile's own. */
static void hold_panel(sd_tile *t, sd_partials whole) {
    if (!t->e->reproducible || !t->plan->keep)
        sd_panel_load(t, t->max);
    if (t->e->reproducible)
        add_maxima(t, true, t->max, whole.max);
    sd_panel_sum(t, own_partials(t));
}

void sd_tile_segment(sd_tile *t, sd_phase phase, int64_t s, sd_partials whole) {
    if (phase == SD_FINISHING && t->e->stage == SD_MEASURE) {
        if (s == 0)
            exchange_stats(t, whole);
        return;
    }
    const int64_t panels = sd_panel_count(t->p, t->plan);
    const int64_t first = panels * s / t->plan->segments,
                  end = panels * (s + 1) / t->plan->segments;
    for (int64_t index = first; index < end; index++) {
        locate_panel(t, index);
        if (phase == SD_PEAKING) {
            sd_panel_load(t, t->max);
            add_maxima(t, index == first, partials_of(t, s).max, t->max);
        } else if (phase == SD_SUMMING) {
            hold_panel(t, whole);
            add_part(t, index == first, partials_of(t, s), own_partials(t));
        } else if (t->plan->keep) {
            sd_panel_finish(t, partials_of(t, s).max, whole);
        } else {
            if (t->p->backward)
                sd_panel_load(t, t->max);
            else
                hold_panel(t, whole);
            sd_panel_finish(t, t->max, whole);
        }
    }
}

void sd_tile_run(sd_tile *t, sd_partials whole) {
    for (sd_phase phase = sd_first_phase(t->e); phase <= SD_FINISHING; phase++) {
        sd_tile_gather(t, phase, whole);
        for (int64_t s = 0; s < t->plan->segments; s++)
            sd_tile_segment(t, phase, s, whole);
    }
}

void sd_tile_run_panel(sd_tile *t) {
    locate_panel(t, 0);
    sd_panel_load(t, t->max);
    sd_panel_sum(t, own_partials(t));
    sd_panel_finish(t, t->max, own_partials(t));
}
