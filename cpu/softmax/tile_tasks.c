/* How threads divide tiles. */
#include "cpu/softmax/tile.h"

/* The start of a thread's scratch. Its tile's totals follow, then a spare panel unless panels are
 * kept, and then the segments if the thread takes whole tiles. */
typedef struct gathered {
    _Alignas(SD_CACHE_LINE) int64_t tile; /* whose totals these are */
    sd_phase phase;
} gathered;

static int64_t own_segments_offset(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return (int64_t)sizeof(gathered) + sd_partials_bytes(plan) +
           (plan->keep ? 0 : sd_panel_bytes(p, plan));
}

int64_t sd_tile_thread_bytes(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return own_segments_offset(p, plan) +
           (plan->run == sd_run_whole_tiles ? plan->segments * sd_segment_bytes(p, plan) : 0);
}

/* Returns the place of the totals. */
static sd_partials open_thread(sd_tile *t, const sd_cpu_job *job, int thread) {
    char *totals = (char *)sd_thread_scratch(job, thread) + sizeof(gathered);
    sd_tile_open(t, job, (void *)(totals + sd_partials_bytes(&job->plan)));
    return sd_partials_at(&job->plan, totals);
}

static void whole_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    sd_tile t;
    const sd_partials whole = open_thread(&t, job, thread);
    char *segments = (char *)sd_thread_scratch(job, thread) + own_segments_offset(t.p, t.plan);
    for (int64_t index = begin; index < end; index++) {
        sd_tile_start(&t, index, segments);
        if (job->plan.segments == 1 && t.e->stage == SD_WHOLE)
            sd_tile_run_panel(&t);
        else
            sd_tile_run(&t, whole);
    }
    job->kernels->fence();
}

void sd_run_whole_tiles(const sd_cpu_job *job) {
    sd_parallel(job->plan.threads, sd_tile_count(&job->problem->softmax, &job->plan), whole_task,
                job);
}

/* The shared scratch holds the segments of a wave. */
static void segments_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_wave *w = argument;
    const sd_cpu_plan *plan = &w->job->plan;
    gathered *known = sd_thread_scratch(w->job, thread);
    sd_tile t;
    const sd_partials whole = open_thread(&t, w->job, thread);
    for (int64_t item = begin; item < end; item++) {
        const int64_t s = item % plan->segments, index = w->first + item / plan->segments;
        if (item == begin || s == 0)
            sd_tile_start(&t, index, w->job->workspace + (item - s) * sd_segment_bytes(t.p, plan));
        if (known->tile != index || known->phase != w->phase)
            sd_tile_gather(&t, w->phase, whole);
        *known = (gathered){index, w->phase};
        sd_tile_segment(&t, w->phase, s, whole);
    }
    w->job->kernels->fence();
}

void sd_run_split_tiles(const sd_cpu_job *job) {
    for (int thread = 0; thread < job->plan.threads; thread++)
        *(gathered *)sd_thread_scratch(job, thread) = (gathered){-1, SD_PEAKING};
    sd_run_waves(job, sd_tile_count(&job->problem->softmax, &job->plan),
                 sd_first_phase(sd_extras_of(job->problem)), segments_task);
}
