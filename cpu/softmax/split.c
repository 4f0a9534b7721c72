/* How threads divide tiles: each takes whole ones, or all share the segments of a few at a time. */
#include "cpu/softmax/tile.h"

/* The start of a thread's scratch. Its tile's totals follow, then a spare panel unless panels are
 * kept, and then the segments if the thread takes whole tiles. */
typedef struct gathered {
    _Alignas(SD_CACHE_LINE) int64_t tile; /* whose totals these are */
    sd_phase phase;
} gathered;

static int64_t own_segments_offset(const sd_softmax_problem *p, const sd_tile_plan *plan) {
    return (int64_t)sizeof(gathered) + sd_partials_bytes(plan) +
           (plan->keep ? 0 : sd_panel_bytes(p, plan));
}

/* Returns the place of the totals. */
static sd_partials open_thread(sd_tile *t, const sd_cpu_job *job, int thread) {
    char *totals = (char *)sd_thread_scratch(job, thread) + sizeof(gathered);
    sd_tile_open(t, job, (void *)(totals + sd_partials_bytes(&job->plan->softmax)));
    return sd_partials_at(t->plan, totals);
}

static void whole_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    sd_tile t;
    const sd_partials whole = open_thread(&t, job, thread);
    char *segments = (char *)sd_thread_scratch(job, thread) + own_segments_offset(t.p, t.plan);
    for (int64_t index = begin; index < end; index++) {
        sd_tile_start(&t, index, segments);
        if (t.plan->panels == 1) {
            sd_tile_run_panel(&t);
            continue;
        }
        for (sd_phase phase = sd_first_phase(t.o); phase <= SD_PHASE_FINISH; phase++) {
            sd_tile_gather(&t, phase, whole, true);
            for (int64_t s = 0; s < t.plan->segments; s++)
                sd_tile_segment(&t, phase, s, whole);
        }
    }
    job->kernels->fence();
}

static void run_whole(const sd_cpu_job *job) {
    sd_parallel(job->plan->threads, sd_tile_count(&job->problem->softmax, &job->plan->softmax),
                whole_task, job);
}

/* The tiles that threads share at a time. An item is a segment of one of them, and the shared
 * scratch holds what each leaves. */
typedef struct wave {
    const sd_cpu_job *job;
    int64_t first;
    sd_phase phase;
} wave;

static void segments_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const wave *w = argument;
    gathered *known = sd_thread_scratch(w->job, thread);
    sd_tile t;
    const sd_partials whole = open_thread(&t, w->job, thread);
    int64_t s = begin % t.plan->segments, index = w->first + begin / t.plan->segments;
    for (int64_t item = begin; item < end; item++) {
        if (item == begin || s == 0) {
            sd_tile_start(&t, index,
                          w->job->workspace + (item - s) * sd_segment_bytes(t.p, t.plan));
            /* Totals last from one task to the next, but the tile's norms do not. */
            if (s == 0 || t.lines_differ || known->tile != index || known->phase != w->phase)
                sd_tile_gather(&t, w->phase, whole, s == 0);
            *known = (gathered){index, w->phase};
        }
        sd_tile_segment(&t, w->phase, s, whole);
        if (++s == t.plan->segments)
            s = 0, index++;
    }
    w->job->kernels->fence();
}

static void run_split(const sd_cpu_job *job) {
    const sd_tile_plan *plan = &job->plan->softmax;
    const int64_t count = sd_tile_count(&job->problem->softmax, plan);
    for (int thread = 0; thread < job->plan->threads; thread++)
        *(gathered *)sd_thread_scratch(job, thread) = (gathered){-1, SD_PHASE_ALL};
    for (wave w = {job, .first = 0}; w.first < count; w.first += plan->wave)
        for (w.phase = sd_first_phase(sd_options_of(job->problem)); w.phase <= SD_PHASE_FINISH;
             w.phase++)
            sd_parallel(job->plan->threads, sd_min(plan->wave, count - w.first) * plan->segments,
                        segments_task, &w);
}

/* ---- The choice ---- */

/* The scratch in which `threads` threads may keep values between two phases: what their caches hold
 * beside the tensors, and little enough for malloc to serve from pages that it already has. */
static int64_t keep_budget(const sd_cpu *cpu, int threads) {
    return sd_min(threads * sd_min(cpu->topology->share_bytes / 2, 4 << 20), 24 << 20);
}

/* The widest tile, up to `most` lines, that cuts the extent evenly. */
static int64_t tile_width(const sd_softmax_problem *p, const sd_tile_plan *plan, int64_t most) {
    const int64_t extent = sd_extent_across(p, plan), unit = plan->along ? 1 : SD_NARROWEST;
    if (plan->along)
        most = sd_min(most, plan->panels > 1 ? 1 : SD_PANEL_FLOATS / plan->depth);
    most = sd_max(sd_min(most, SD_PANEL_WIDTH) / unit * unit, unit);
    return sd_min(sd_round_up(sd_ceil_div(extent, sd_ceil_div(extent, most)), unit), extent);
}

static void plan_split(const sd_cpu *cpu, const sd_softmax_problem *p, int64_t line_bytes,
                       sd_cpu_plan *plan) {
    sd_tile_plan *own = &plan->softmax;
    const int64_t budget = keep_budget(cpu, plan->threads), fitting = budget / line_bytes;
    own->keep &= fitting >= sd_min(sd_extent_across(p, own), own->along ? 1 : SD_NARROWEST);
    own->lines = tile_width(p, own, own->keep ? fitting : SD_PANEL_WIDTH);
    plan->kernel = own->along  ? "softmax_rows_split"
                   : own->keep ? "softmax_columns_split"
                               : "softmax_columns_twice";
    plan->run = run_split;
    const int64_t tile_bytes = own->segments * sd_segment_bytes(p, own);
    const int64_t wanted =
        own->along ? 64 : sd_ceil_div(INT64_C(32) * plan->threads, own->segments);
    own->wave = sd_min(sd_min(sd_tile_count(p, own), wanted), sd_max(budget / tile_bytes, 1));
    plan->shared_bytes = own->wave * tile_bytes;
    plan->thread_bytes = own_segments_offset(p, own);
}

void sd_share_tiles(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    const sd_softmax_options *o = sd_options_of(problem);
    sd_tile_plan *own = &plan->softmax;
    const int64_t line_bytes = p->length * (1 + sd_is_backward(p)) * (int64_t)sizeof(float);
    /* The lines that one thread's cache holds, and how many of them a tile wants. */
    const int64_t fitting =
        (own->along ? keep_budget(cpu, 1) : cpu->topology->l2_bytes / 2) / line_bytes;
    const int64_t wanted = own->along ? 1 : sd_min(sd_extent_across(p, own), 2 * SD_NARROWEST);
    const bool carries_values = o->stage == SD_WHOLE_LINES && sd_writes_elements(p, o) &&
                                !(own->along && sd_is_backward(p));

    own->segments = sd_min(own->panels, SD_SEGMENTS);
    own->keep = carries_values && own->segments == own->panels;
    own->lines = tile_width(p, own, sd_min(fitting, p->lines.count / plan->threads));
    if (own->panels > 1 && ((carries_values && !own->keep) || fitting < wanted ||
                            sd_shares_unevenly(sd_tile_count(p, own), plan->threads))) {
        plan_split(cpu, p, line_bytes, plan);
        return;
    }
    plan->kernel = own->along ? "softmax_rows" : "softmax_columns";
    plan->run = run_whole;
    plan->threads = (int)sd_min(plan->threads, sd_tile_count(p, own));
    plan->thread_bytes = own_segments_offset(p, own) + own->segments * sd_segment_bytes(p, own);
}
